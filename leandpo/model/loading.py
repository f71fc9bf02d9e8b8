"""Load a model, and hand it from the first worker to the others one block at a time.

Only the first worker reads weights. The others start from memory that is never touched, so it costs nothing, and
each block can be quantised and sharded before the next arrives.
"""

import re
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
import torch.distributed as dist
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.activations import NewGELUActivation
from transformers.initialization import no_init_weights

from leandpo.architecture import language_weights
from leandpo.devices import without_tf32
from leandpo.errors import UserError
from leandpo.model.classes import auto_class, no_new_tokens, skeleton
from leandpo.model.weights import Source

# Causal masks and rotary frequencies, which transformers once saved with the weights and now computes.
OBSOLETE_BUFFERS = re.compile(r"\.(attn|attention)\.(masked_)?bias$|\.inv_freq$|\.embed_positions$")


def load_model(source: Source, dtype: torch.dtype, n_tokens: int, read_weights: bool = True) -> PreTrainedModel:
    """The source's base and state, on the CPU, with room for the tokenizer's `n_tokens`."""
    config = source.config()
    options: dict[str, Any] = {"dtype": dtype, "trust_remote_code": source.trust_remote_code}
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # the default kernel ignores the cap
    if not read_weights:
        with no_init_weights():
            model = auto_class(config).from_config(config, **options)
        model.tie_weights()
    else:
        model = _read_weights(source, config, options)
    model.config.get_text_config().output_router_logits = False  # a mixture of experts adds no balancing loss
    for name, module in list(model.named_modules()):
        if isinstance(module, NewGELUActivation):  # the same function in one kernel, where GPT-2 and GPT-J take eight
            model.set_submodule(name, nn.GELU(approximate="tanh"))
        if type(module) is nn.LayerNorm and module.weight is not None:
            module.__class__ = LayerNorm
        if type(module).__name__.endswith("RotaryEmbedding"):
            module.forward = partial(_in_exact_float32, module.forward)
        if type(module).__name__ == "DbrxExperts":
            from leandpo.model.dbrx import grouped_experts

            module.forward = partial(grouped_experts, module)

    if n_tokens > model.get_input_embeddings().num_embeddings:
        _grow_vocabulary(model, n_tokens)
    freeze_other_parts(model)
    # Evaluation mode turns off every kind of dropout and router noise, also where it is not a module.
    return model.eval()


def _grow_vocabulary(model: PreTrainedModel, n_tokens: int) -> None:
    """New rows are the mean of the old and not random, so that policy and reference agree in every run."""
    if model.get_output_embeddings() is None:  # transformers would grow the embeddings alone
        raise no_new_tokens(model)
    before = {name: weight.shape for name, weight in model.named_parameters(remove_duplicate=False)}
    model.resize_token_embeddings(n_tokens, mean_resizing=False)
    for name, weight in model.named_parameters():  # Gemma 4 has more embeddings, for each layer
        if weight.shape > before[name]:
            n_known = before[name][0]
            weight.data[n_known:] = weight.data[:n_known].mean(0)


def freeze_other_parts(model: PreTrainedModel) -> None:
    """Only the language layers train. The others would get no gradient, but weight decay and optimiser state."""
    trained = language_weights(model)
    for weight in model.parameters():
        if weight not in trained:
            weight.requires_grad_(False)


class LayerNorm(nn.LayerNorm):
    """CUDA's autocast would copy a bfloat16 input to float32 and keep the copy. The kernel sums in float32 anyway."""

    def forward(self, input: Tensor) -> Tensor:
        if not input.dtype == self.weight.dtype == torch.bfloat16:
            return super().forward(input)
        with torch.autocast(input.device.type, enabled=False):
            return super().forward(input)


def _in_exact_float32(forward: Callable, *args: Any, **keywords: Any) -> Any:
    """Some models find their rotary angles by a matrix product, and TF32 cannot tell position 2,049 from 2,048."""
    with without_tf32():
        return forward(*args, **keywords)


def _read_weights(source: Source, config: PreTrainedConfig, options: dict[str, Any]) -> PreTrainedModel:
    name = source.state or source.base
    architecture: Any = auto_class(config)
    try:
        if source.state is None:
            model, report = architecture.from_pretrained(name, config=config, output_loading_info=True, **options)
        else:
            state = torch.load(name, map_location="cpu", weights_only=True, mmap=True)["state"]
            state = {key: value for key, value in state.items() if not OBSOLETE_BUFFERS.search(key)}
            empty = skeleton(config, source.trust_remote_code)
            architecture, config = type(empty), empty.config  # a text-only class takes a part of the config
            model, report = architecture.from_pretrained(
                None, config=config, state_dict=state, output_loading_info=True, **options
            )
    except (OSError, RuntimeError, LookupError, TypeError, ValueError, UnpicklingError, SafetensorError) as error:
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        raise UserError(f"cannot read {name} as weights for a {config.model_type} model: {reason}") from None
    wrong = sorted(report["missing_keys"])
    if source.state:  # a folder may hold more, such as another task's head
        wrong = wrong or sorted(report["unexpected_keys"])
    if wrong:
        frame = source.base if source.state else "its config as a language model"
        raise UserError(f"{name} does not fit {frame}: {len(wrong)} weights do not match, such as {wrong[0]}")
    if source.state or model.config.model_type != config.model_type:
        # Saving undoes what loading renamed. A policy.pt, or a wrapper's files, do not show how this class's are named.
        model._weight_conversions = None
    return model


def skipped_weights(source: Source, model: PreTrainedModel) -> dict[str, Tensor]:
    """Those in the source's files that the class knows but does not load, such as layers for speculative decoding."""
    patterns = list(model._keys_to_ignore_on_load_unexpected or [])
    if not patterns or model.config.model_type != source.config().model_type:  # a text-only class skips the towers
        return {}
    loaded = model.state_dict()
    skipped: dict[str, Tensor] = {}
    for file in sorted((source.hub_folder() or Path(source.base)).glob("model*.safetensors")):
        with safe_open(file, "pt") as opened:
            names = [name for name in opened.keys() if re.search("|".join(patterns), name)]  # noqa: SIM118
            skipped |= {name: opened.get_tensor(name) for name in names if not OBSOLETE_BUFFERS.search(name)}
    # A file may name a loaded weight with or without the body's prefix, and that copy would be stale.
    return {name: weight for name, weight in skipped.items() if not any(each.endswith(name) for each in loaded)}


def broadcast_weights(modules: Iterable[nn.Module], device: torch.device) -> None:
    """Put the first worker's parameters and buffers of these modules on every worker's device."""
    tensors: dict[Tensor, None] = {}  # in order, and tied weights once
    slots = []
    for module in modules:
        for store in (module._parameters, module._buffers):
            own = {name: tensor for name, tensor in store.items() if tensor is not None}
            tensors |= dict.fromkeys(own.values())
            slots += [(store, name) for name in own]
    # Reading weights may keep some in float32, and unfreezes those that their class froze.
    kinds = [(tensor.dtype, tensor.requires_grad) for tensor in tensors]
    dist.broadcast_object_list(kinds, src=0)
    received = {}
    for tensor, (dtype, trains) in zip(tensors, kinds, strict=True):
        data = torch.empty(tensor.shape, dtype=dtype, device=device)
        if dist.get_rank() == 0:
            data.copy_(tensor.detach())
        dist.broadcast(data, src=0)
        received[tensor] = nn.Parameter(data, trains) if isinstance(tensor, nn.Parameter) else data
    for store, name in slots:
        store[name] = received[store[name]]  # type: ignore[index, assignment]


def recompute_in_backward(block: nn.Module) -> None:
    """Activation checkpointing. transformers' own does nothing in evaluation mode."""
    block.forward = partial(checkpoint, block.forward, use_reentrant=False)  # type: ignore[method-assign]
