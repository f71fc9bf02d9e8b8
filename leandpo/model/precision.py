"""The dtypes that a model is kept in and computes in, and a check of whether half precision suits it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from os.path import commonprefix
from types import MethodType
from typing import Any
from unittest.mock import patch

import torch
from omegaconf import DictConfig
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig

from leandpo import devices
from leandpo.architecture import modules_outside
from leandpo.errors import UserError
from leandpo.examples import Example
from leandpo.logprobs import Scorer
from leandpo.packing import by_response
from leandpo.parallel import World, gather, global_norm, local

N_EXAMPLES, PROMPT_TOKENS, RESPONSE_TOKENS = 4, 128, 64  # of the check's batch
LOWEST_COSINE = 0.9  # most models have 0.99


@dataclass(frozen=True)
class Precision:
    weights: torch.dtype
    compute: torch.dtype

    @classmethod
    def of_policy(cls, model: DictConfig) -> "Precision":
        return cls(getattr(torch, model.policy_dtype), getattr(torch, model.fsdp_policy_mp or model.policy_dtype))

    @classmethod
    def of_reference(cls, model: DictConfig) -> "Precision":
        policy = cls.of_policy(model)
        dtype = getattr(torch, model.reference_dtype) if model.reference_dtype else policy.compute
        return policy if dtype == policy.compute else cls(dtype, dtype)

    def __repr__(self) -> str:
        """Stored caches are keyed by this text, so it must not follow a renamed or added field."""
        return f"Precision(weights={self.weights}, compute={self.compute})"


def check_dtypes(model: DictConfig) -> None:
    for key in ("policy_dtype", "fsdp_policy_mp", "reference_dtype"):
        allowed = ["float32", "bfloat16", *(["float16"] if key == "reference_dtype" else [])]
        if model[key] == "float16" and "float16" not in allowed:
            raise UserError(f"training in float16 overflows without loss scaling: use model.{key}=bfloat16")
        if model[key] not in allowed and (model[key] is not None or key == "policy_dtype"):
            raise UserError(f"model.{key} must be one of {', '.join(allowed)}, not {model[key]!r}")
    if model.policy_dtype == "bfloat16" and model.fsdp_policy_mp == "float32":
        raise UserError("bfloat16 weights compute in bfloat16: leave model.fsdp_policy_mp out")


def has_exact_keys(config: PreTrainedConfig, compute_dtype: torch.dtype) -> bool:
    """Whether `make_keys_exact` in patches.py changes this model's numbers. Stored caches are keyed by it."""
    return config.model_type == "gpt_neox" and compute_dtype != torch.float32


def exact_parts(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """Those whose weights mixed precision must not round: see patches.py."""
    return [module for module in modules if "stays_float32" in vars(module)]


@contextmanager
def weights_as(modules: Sequence[nn.Module], dtype: torch.dtype) -> Iterator[None]:
    """The modules compute on copies. Gradients flow back through the casts, so they have the weights' own dtype."""
    if dtype != torch.float32:
        exact = {module for part in exact_parts(modules) for module in part.modules()}
        modules = [module for module in modules if module not in exact]
    before = [(module._parameters, dict(module._parameters)) for module in modules]
    weights = dict.fromkeys(weight for _, own in before for weight in own.values())  # tied ones once
    copies: Any = {weight: weight.to(dtype) for weight in weights if weight is not None and weight.is_floating_point()}
    try:
        for store, own in before:
            store.update({name: copies.get(weight, weight) for name, weight in own.items()})
        yield
    finally:
        for store, own in before:
            store.update(own)


def with_weights_as(method: Callable, modules: Sequence[nn.Module], dtype: torch.dtype) -> Callable:
    if isinstance(method, partial) and method.func is checkpoint:  # the recomputation has to cast them too
        return partial(checkpoint, with_weights_as(method.args[0], modules, dtype), **method.keywords)
    return weights_as(modules, dtype)(method)


def check_precision(scorer: Scorer, examples: Sequence[Example], world: World) -> None:
    """With very large attention scores, bfloat16's gradient may be noise while the losses look healthy."""
    if scorer.compute_dtype == torch.float32:
        return
    if _bytes_to_compare(scorer) > min(gather(devices.free_memory(world.device, world.mesh.size()))):
        return world.say("There is too little free memory to check bfloat16's gradient against float32's.")
    cosine, ratio = compare_gradients(scorer, examples)
    figures = f"bfloat16's gradient has a cosine of {cosine:.3f} with float32's, and {ratio:.2f} times its norm."
    if cosine >= LOWEST_COSINE:
        return world.say(f"Precision check: {figures}")
    advice = "Train in float32: model.fsdp_policy_mp=null model.policy_dtype=float32"
    raise UserError(f"on this model, {figures} Updates would be largely rounding noise. {advice}")


def compare_gradients(scorer: Scorer, examples: Sequence[Example]) -> tuple[float, float]:
    """The cosine, and the ratio of the norms. Every worker computes the same examples, and the run keeps no trace."""
    short = [_shortened(example) for example in islice(examples, N_EXAMPLES)]
    with _in_float32(scorer):
        exact = _gradient(scorer, short)
    rounded = _gradient(scorer, short)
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
def _gradient(scorer: Scorer, examples: list[Example]) -> list[Tensor]:
    """That of DPO's first update on pairs, and of SFT's on single responses, up to a factor."""
    with ExitStack() as stack:
        for block in scorer.blocks:  # so that the check takes less memory than an update, however short that is
            stack.enter_context(patch.object(block, "forward", partial(checkpoint, block.forward, use_reentrant=False)))
        logps = by_response(scorer(examples)[0], examples)  # [responses, B, T]
        (logps[0].sum() - logps[1:].sum()).backward()
    weights = [weight for weight in scorer.parameters() if weight.requires_grad]
    gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights]
    scorer.zero_grad()
    return gradients


@contextmanager
def _in_float32(scorer: Scorer) -> Iterator[None]:
    """Under FSDP a worker gathers only the rounded weights, so there it is the same weights in exact arithmetic."""
    units = {block: list(block.modules()) for block in scorer.blocks} | {scorer: modules_outside(scorer, scorer.blocks)}
    with devices.without_tf32(), patch.object(scorer, "compute_dtype", torch.float32), ExitStack() as stack:
        for unit, modules in units.items():
            unwrapped = MethodType(type(unit).forward, unit)  # neither compiled nor rounding its weights
            stack.enter_context(patch.object(unit, "forward", with_weights_as(unwrapped, modules, torch.float32)))
        for module in scorer.modules():
            if hasattr(module, "quant_state"):  # the dtype that 4-bit weights are expanded to
                stack.enter_context(patch.object(module.quant_state, "dtype", torch.float32))
        yield


def _bytes_to_compare(scorer: Scorer) -> int:
    """Both gradients, and float32 copies of the head, the embeddings and one block, each with a gradient and room."""

    def n_weights(module: nn.Module) -> int:
        return sum(weight.numel() * (2 if weight.dtype == torch.uint8 else 1) for weight in module.parameters())

    in_blocks = [n_weights(block) for block in scorer.blocks]
    at_once = n_weights(scorer) - sum(in_blocks) + max(in_blocks, default=0)
    on_device = [local(weight) for weight in scorer.parameters() if weight.requires_grad]
    return 12 * at_once + 2 * sum(shard.nbytes for shard in on_device if shard.device == scorer.device)
