"""Whether bfloat16 suits a model: a small batch's gradient as the run computes it, against float32's.

Most models agree to a cosine of 0.99. One with very large attention scores may not, though its losses look healthy.
The check uses the loaded policy as it is sharded, and leaves no trace in the run.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from os.path import commonprefix
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from leandpo import devices
from leandpo.architecture import modules_outside
from leandpo.errors import UserError
from leandpo.examples import Example
from leandpo.logprobs import Scorer
from leandpo.model.precision import with_weights_as
from leandpo.packing import by_response
from leandpo.parallel import World, gather, global_norm, local

N_EXAMPLES, PROMPT_TOKENS, RESPONSE_TOKENS = 4, 128, 64
LOWEST_COSINE = 0.9


def check_precision(scorer: Scorer, blocks: list[nn.Module], examples: Sequence[Example], world: World) -> None:
    if scorer.compute_dtype == torch.float32:
        return
    if _bytes_needed(scorer, blocks) > min(gather(devices.free_memory(world.device, world.mesh.size()))):
        return world.say("There is too little free memory to check bfloat16's gradient against float32's.")
    cosine, ratio = compare_gradients(scorer, blocks, examples)
    figures = f"bfloat16's gradient has a cosine of {cosine:.3f} with float32's, and {ratio:.2f} times its norm."
    if cosine >= LOWEST_COSINE:
        return world.say(f"Precision check: {figures}")
    raise UserError(
        f"on this model, {figures} Updates would be largely rounding noise. "
        "Train in float32: model.fsdp_policy_mp=null model.policy_dtype=float32"
    )


def compare_gradients(scorer: Scorer, blocks: list[nn.Module], examples: Sequence[Example]) -> tuple[float, float]:
    """The cosine, and the ratio of the norms. Every worker computes the same examples."""
    short = [_shortened(example) for example in islice(examples, N_EXAMPLES)]
    with _in_float32(scorer, blocks):
        exact = _gradient(scorer, blocks, short)
    rounded = _gradient(scorer, blocks, short)
    norms = [global_norm(rounded), global_norm(exact)]
    torch._foreach_sub_([local(each) for each in rounded], [local(each) for each in exact])
    a, b, between = torch.stack([*norms, global_norm(rounded)]).cpu().double()
    return ((a**2 + b**2 - between**2) / (2 * a * b)).item(), (a / b).item()


def _shortened(example: Example) -> Example:
    """From where the responses part: were they cut to the same tokens, their gradients would cancel to noise."""
    responses = example.responses[:2]
    shared = min(len(commonprefix(responses)), min(map(len, responses)) - 1) if len(responses) == 2 else 0
    prompt = (example.prompt + responses[0][:shared])[:PROMPT_TOKENS]
    return Example(prompt, [response[shared : shared + RESPONSE_TOKENS] for response in responses])


@torch.compiler.set_stance("force_eager")
def _gradient(scorer: Scorer, blocks: list[nn.Module], examples: list[Example]) -> list[Tensor]:
    """That of DPO's first update on pairs, and of SFT's on single responses, up to a factor."""
    with ExitStack() as stack:
        for block in blocks:  # so that the check takes less memory than an update, however short that is
            stack.enter_context(_replaced(block, "forward", partial(checkpoint, block.forward, use_reentrant=False)))
        logps = by_response(scorer(examples)[0], examples)  # [responses, B, T]
        (logps[0].sum() - logps[1:].sum()).backward()
    weights = [weight for weight in scorer.parameters() if weight.requires_grad]
    gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights]
    for weight in weights:
        weight.grad = None
    return gradients


@contextmanager
def _in_float32(scorer: Scorer, blocks: list[nn.Module]) -> Iterator[None]:
    """Under FSDP a worker gathers only the rounded weights, so there it is the same weights in exact arithmetic."""
    units = {block: list(block.modules()) for block in blocks} | {scorer: modules_outside(scorer, blocks)}
    with ExitStack() as stack:
        stack.enter_context(devices.without_tf32())
        stack.enter_context(_replaced(scorer, "compute_dtype", torch.float32))
        for unit, modules in units.items():
            unwrapped = MethodType(type(unit).forward, unit)  # neither compiled nor rounding its weights
            stack.enter_context(_replaced(unit, "forward", with_weights_as(unwrapped, modules, torch.float32)))
        for module in scorer.modules():
            if hasattr(module, "quant_state"):  # the dtype that 4-bit weights are expanded to
                stack.enter_context(_replaced(module.quant_state, "dtype", torch.float32))
        yield


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is None:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


def _bytes_needed(scorer: Scorer, blocks: list[nn.Module]) -> int:
    """Both gradients, and float32 copies of the head, the embeddings and one block, each with a gradient and room."""

    def n_weights(module: nn.Module) -> int:
        return sum(weight.numel() * (2 if weight.dtype == torch.uint8 else 1) for weight in module.parameters())

    in_blocks = [n_weights(block) for block in blocks]
    at_once = n_weights(scorer) - sum(in_blocks) + max(in_blocks, default=0)
    on_device = [local(weight) for weight in scorer.parameters() if weight.requires_grad]
    return 12 * at_once + 2 * sum(shard.nbytes for shard in on_device if shard.device == scorer.device)
