"""Half precision that is sound on Pythia, and on any other GPT-NeoX.

Its queries and keys are very large, and all keys share most of their size. Rounded as they are, they lose the
differences that attention depends on, and the gradient is mostly noise. So they are made in float32, and attention
rounds them, to float16, only once it has taken out what the keys share.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from leandpo.attention import centre_of
from leandpo.model.precision import weights_as

CENTRED = "leandpo_centred"


def has_exact_keys(config: PreTrainedConfig, compute_dtype: torch.dtype) -> bool:
    """For caches, which must not give the numbers of a release that rounded them."""
    return config.model_type == "gpt_neox" and compute_dtype != torch.float32


def make_keys_exact(modules: Iterable[Any], compute_dtype: torch.dtype) -> None:
    """After they are quantised, and before they are sharded."""
    for module in list(modules) if compute_dtype != torch.float32 else []:
        if type(module).__name__ == "GPTNeoXRotaryEmbedding":
            module.forward = partial(_angles_in_float32, module.forward)
        elif type(module).__name__ == "GPTNeoXLayer":
            module.attention.config._attn_implementation = CENTRED
            for part in (module.input_layernorm, module.attention.query_key_value):
                part.forward, part.stays_float32 = partial(_in_float32, part, part.forward), True
                for layer in part.modules():
                    if hasattr(layer, "quant_state"):  # the dtype that 4-bit weights are expanded to
                        layer.quant_state.dtype = torch.float32


def _angles_in_float32(forward: Callable, hidden: Tensor, position_ids: Tensor) -> Any:
    return forward(hidden[..., :0].float(), position_ids)  # it only reads the dtype


def _in_float32(part: nn.Module, forward: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    with weights_as(list(part.modules()), torch.float32), torch.autocast(hidden.device.type, enabled=False):
        output = forward(hidden.float())
    return torch.ops.aten._unsafe_view(output, output.shape)  # FSDP warns of a view, which nothing here changes


def centred_attention(module: nn.Module, query: Tensor, key: Tensor, *arguments: Any, **keywords: Any) -> Any:
    """On padded rows, which the probe compares packed ones with."""
    return AttentionInterface()["sdpa"](module, query, key - centre_of(key), *arguments, **keywords)


AttentionInterface.register(CENTRED, centred_attention)
AttentionMaskInterface.register(CENTRED, AttentionMaskInterface()["sdpa"])
