"""Layers of transformers that compute otherwise here: the same functions, but faster or more exactly."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.activations import NewGELUActivation

from leandpo.attention import centre_of
from leandpo.devices import emulates_bfloat16, without_tf32
from leandpo.model.precision import weights_as

CENTRED = "leandpo_centred"


def patch_layers(model: nn.Module) -> None:
    for name, module in list(model.named_modules()):
        if isinstance(module, NewGELUActivation):  # one kernel, where GPT-2 and GPT-J take eight
            model.set_submodule(name, nn.GELU(approximate="tanh"))
        elif type(module) is nn.LayerNorm and module.weight is not None:
            module.__class__ = LayerNorm
        elif type(module).__name__.endswith("RotaryEmbedding"):  # TF32 cannot tell position 2,049 from 2,048
            module.forward = partial(_without_tf32, module.forward)
        elif type(module).__name__ == "DbrxExperts":
            module.forward = partial(_grouped_experts, module)


class LayerNorm(nn.LayerNorm):
    """CUDA's autocast would copy a bfloat16 input to float32 and keep the copy. The kernel sums in float32 anyway."""

    def forward(self, input: Tensor) -> Tensor:
        if not input.dtype == self.weight.dtype == torch.bfloat16:
            return super().forward(input)
        with torch.autocast(input.device.type, enabled=False):
            return super().forward(input)


@without_tf32()
def _without_tf32(forward: Callable, *args: Any, **keywords: Any) -> Any:
    return forward(*args, **keywords)


def _grouped_experts(experts: Any, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """DBRX's, as three grouped products. transformers loops over them, and waits for the device several times in each.

    [rows, tokens, d] in and out. Each token's experts and their weights are [rows × tokens, k].
    """
    device, sizes = hidden.device, (experts.ffn_hidden_size, experts.hidden_size)
    top_k_weights = top_k_weights.to(hidden.dtype)  # autocast leaves them in another
    if any(size % 8 for size in sizes) or emulates_bfloat16(device):
        return type(experts).forward(experts, hidden, top_k_index, top_k_weights)

    dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else hidden.dtype
    gate, up, down = (getattr(experts.mlp, name).to(dtype).view(-1, *sizes) for name in ("w1", "v1", "w2"))
    chosen, order = top_k_index.flatten().sort(stable=True)  # [n], a token once for each of its experts
    ends = torch.searchsorted(chosen, torch.arange(experts.num_experts, device=device), right=True, out_int32=True)
    inputs = hidden.flatten(0, -2).to(dtype).index_select(0, order // top_k_index.shape[1])  # [n, d]
    inner = experts.mlp.activation_fn(F.grouped_mm(inputs, gate.mT, offs=ends)) * F.grouped_mm(inputs, up.mT, offs=ends)
    outputs = F.grouped_mm(inner, down, offs=ends).index_select(0, order.argsort())
    weighted = outputs.unflatten(0, top_k_index.shape) * top_k_weights[..., None]  # [rows × tokens, k, d]
    return weighted.sum(1, dtype=hidden.dtype).view_as(hidden)


def make_keys_exact(modules: Iterable[Any]) -> None:
    """Half precision that is sound on Pythia and any other GPT-NeoX. After quantising, and before sharding.

    Its queries and keys are very large, and all keys share most of their size. Rounded as they are, they lose the
    differences that attention depends on, and the gradient is mostly noise. So they are made in float32, and attention
    rounds them, to float16, only once it has taken out what the keys share.
    """
    for module in modules:
        if type(module).__name__ == "GPTNeoXRotaryEmbedding":
            module.forward = partial(_angles_in_float32, module.forward)
        elif type(module).__name__ == "GPTNeoXLayer":
            module.attention.config._attn_implementation = CENTRED
            for part in (module.input_layernorm, module.attention.query_key_value):
                part.forward, part.stays_float32 = partial(_in_float32, part, part.forward), True
            for layer in module.attention.query_key_value.modules():
                if hasattr(layer, "quant_state"):  # the dtype that 4-bit weights are expanded to
                    layer.quant_state.dtype = torch.float32


def _angles_in_float32(forward: Callable, hidden: Tensor, position_ids: Tensor) -> Any:
    return forward(hidden[..., :0].float(), position_ids)  # it only reads the dtype


def _in_float32(part: nn.Module, forward: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    with weights_as(list(part.modules()), torch.float32), torch.autocast(hidden.device.type, enabled=False):
        output = forward(hidden.float())
    return torch.ops.aten._unsafe_view(output, output.shape)  # FSDP warns of a view, which nothing here changes


def _centred_attention(module: nn.Module, query: Tensor, key: Tensor, *arguments: Any, **keywords: Any) -> Any:
    """On padded rows, which the probe compares packed ones with."""
    return AttentionInterface()["sdpa"](module, query, key - centre_of(key), *arguments, **keywords)


AttentionInterface.register(CENTRED, _centred_attention)
AttentionMaskInterface.register(CENTRED, AttentionMaskInterface()["sdpa"])
