"""Attention over a packed row, plugged into transformers' models by name.

Each segment attends within itself and to its prompt, so the cost follows the examples' own lengths. The sampler, the
probe and sequence parallelism put their own `attend` among the model's inputs, in place of `attend_in_row`.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from leandpo import devices
from leandpo.packing import Segments
from leandpo.parallel import local

PACKED = "leandpo_packed"
# What models pass that changes nothing here. Dropout is off, and the window comes with the mask.
IGNORED_KEYWORDS = {"dropout", "position_ids", "use_cache", "sliding_window", "output_attentions"}
FEATURES = {"indices": "sparse attention", "position_bias": "a position bias"}
TAKES_GQA = "enable_gqa" in inspect.signature(varlen_attn).parameters  # torch 2.11 shares keys without being told
BLOCK_QUERIES = 256
MOST_SCORES = 2**20  # of one head. A segment with no more is computed whole


class Unpackable(NotImplementedError):
    """The model asks for what packed attention does not do. The message is for its user."""


@dataclass(frozen=True)
class Window:
    """Stands in for a layer's mask. Some models tell their sliding window to the mask function only."""

    size: int | None


@dataclass(frozen=True)
class Layer:
    """How one layer attends."""

    scale: float
    window: int | None = None
    cap: float | None = None
    sinks: Tensor | None = None  # [heads]: one more score in each softmax, which weighs no value


@contextmanager
def attending_by(name: str, model: PreTrainedModel) -> Iterator[None]:
    config = model.config.get_text_config()
    before, config._attn_implementation = config._attn_implementation, name
    try:
        yield
    finally:
        config._attn_implementation = before


def window_as_mask(local_size: int | None = None, use_vmap: bool = False, **_: Any) -> Window:
    if local_size and use_vmap:  # the model lays a rule of its own over the mask, which short rows would not show
        raise Unpackable("it makes exceptions to its sliding window")
    return Window(local_size)


@torch.compiler.disable  # traced, it would be compiled again for every batch's segments
def packed_attention(
    module: nn.Module,
    query: Tensor,  # [1, heads, tokens, head size]
    key: Tensor,  # [1, key heads, tokens, head size]
    value: Tensor,
    attention_mask: Window,
    segments: Segments,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    attend: Callable[..., Tensor] | None = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    if unknown := [name for name, given in keywords.items() if given is not None and name not in IGNORED_KEYWORDS]:
        raise Unpackable(f"it has {FEATURES.get(unknown[0], f'an attention setting of its own, {unknown[0]}')}")
    if not isinstance(attention_mask, Window):
        raise Unpackable("it makes its own attention mask")
    layer = Layer(scaling or query.shape[-1] ** -0.5, attention_mask.size, softcap, local(s_aux))
    return (attend or attend_in_row)(query, key, value, segments, layer)[None], None


def attend_in_row(query: Tensor, key: Tensor, value: Tensor, segments: Segments, layer: Layer) -> Tensor:
    """From [1, heads, tokens, head size] to [tokens, heads, head size]."""
    return in_kernels_dtype(partial(attend_in_segments, segments=segments, layer=layer), query, key, value)


def in_kernels_dtype(
    attend: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, centre: Tensor | None = None
) -> Tensor:
    """Given [1, heads, tokens, head size], call `attend` on [tokens, heads, head size]."""
    if not is_unrounded(value):  # under autocast, rotary embeddings leave queries and keys in float32
        return attend(*(states.squeeze(0).transpose(0, 1).to(value.dtype) for states in (query, key, value)))
    # Such keys need all the bits that a fast kernel has: float16's, and none spent on what they share.
    key, device = key - (centre_of(key) if centre is None else centre), value.device.type
    inputs = [states.squeeze(0).transpose(0, 1) for states in (query, key, value)]
    with torch.autocast(device, enabled=False):
        output = attend(*(states.half() for states in inputs)).to(torch.get_autocast_dtype(device))
    if output.requires_grad:
        _scale_gradient_between(output, inputs)
    return output


def _scale_gradient_between(output: Tensor, inputs: list[Tensor]) -> None:
    """Into float16's narrow range, with room for the keys' gradient, which Pythia's queries make far larger."""
    units: list[Tensor] = []

    def normalised(gradient: Tensor) -> Tensor:
        units.append(16 * gradient.abs().amax().float().clamp(min=1e-30).log2().ceil().exp2())
        return gradient / units[-1]

    output.register_hook(normalised)
    for states in inputs:
        if states.requires_grad:
            states.register_hook(lambda gradient: gradient * units[-1])


def is_unrounded(value: Tensor) -> bool:
    """Whether a half-precision model kept attention's inputs in float32, as model/patches.py does for Pythia."""
    return value.dtype == torch.float32 and not value.is_meta and torch.is_autocast_enabled(value.device.type)


def centre_of(key: Tensor) -> Tensor:
    """What the keys share, which softmax ignores. They are [rows, heads, tokens, head size]."""
    return key.detach().mean(2, keepdim=True)


# ---- From here on, queries, keys, values and outputs are [tokens, heads, head size].


def attend_in_segments(query: Tensor, key: Tensor, value: Tensor, segments: Segments, layer: Layer) -> Any:
    if len(segments.key_index) > len(key):  # some prompt serves a second response
        key, value = key.index_select(0, segments.key_index), value.index_select(0, segments.key_index)
    if layer.cap is None and layer.sinks is None and devices.fused_kernel_fits(query, value):
        options: dict[str, Any] = {"enable_gqa": query.shape[1] != key.shape[1]} if TAKES_GQA else {}
        options["window_size"] = (layer.window - 1 if layer.window else -1, 0)  # causal, aligned to the last key
        query = query.contiguous()  # the output takes its layout, and would be copied and kept twice
        offsets = segments.query_offsets, segments.key_offsets
        longest = max(segments.query_lengths), max(segments.key_lengths)
        return varlen_attn(query, key, value, *offsets, *longest, scale=layer.scale, **options)
    queries = query.split(segments.query_lengths)
    keys, values = key.split(segments.key_lengths), value.split(segments.key_lengths)
    return torch.cat([_attend(q, k, v, layer) for q, k, v in zip(queries, keys, values, strict=True)])


def _attend(query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
    """One segment."""
    n_queries, n_keys = len(query), len(key)
    reach, visible = layer.window or n_keys, None  # is_causal is faster, but it aligns the queries with the first keys
    needs_mask = n_queries < n_keys or reach < n_keys or layer.cap is not None or layer.sinks is not None
    is_long = n_queries > BLOCK_QUERIES and n_queries * n_keys > MOST_SCORES
    if is_long and (needs_mask or not devices.causal_kernel_is_linear(query, value)):
        return in_blocks(partial(_attend, layer=layer), query, key, value, layer.window)
    if needs_mask:
        offset = n_keys - n_queries
        visible = torch.ones(n_queries, n_keys, dtype=torch.bool, device=query.device)
        visible = visible.tril(offset).triu(offset - reach + 1)
    return attend_where(visible, query, key, value, layer)


def in_blocks(attend: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, window: int | None) -> Tensor:
    """In linear memory: the backward pass computes each block of queries again, so only one block's scores exist."""

    def of_block(block: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        return attend(block, keys.to(block.dtype), values.to(block.dtype))

    key, value = key.float(), value.float()  # their gradients are sums over hundreds of blocks
    outputs, end = [], len(key) - len(query)
    for block in query.split(BLOCK_QUERIES):  # as in a segment, its queries are the last of its keys
        start, end = max(0, end - window + 1) if window else 0, end + len(block)
        visible = key[start:end], value[start:end]
        outputs.append(checkpoint(of_block, block, *visible, use_reentrant=False, preserve_rng_state=False))
    return torch.cat(outputs)


def attend_where(visible: Tensor | None, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
    """Under a mask of [queries, keys], or else causally."""
    if devices.attends_faster_in_float32(query):
        with torch.autocast(query.device.type, enabled=False):
            return attend_where(visible, query.float(), key.float(), value.float(), layer).to(query.dtype)
    if layer.cap is None and layer.sinks is None and key.dtype == torch.float32:
        # Softmax ignores what all keys share. Pythia's share so much that the kernel's gradient would be 30% off.
        key = key - key[:1].detach()
    query, key, value = (states.transpose(0, 1)[None] for states in (query, key, value))
    groups = query.shape[1] // key.shape[1]
    if groups > 1 and (layer.cap is not None or not devices.kernel_shares_keys(query)):
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    return weigh_values(query, key, value, visible, layer)[0].transpose(0, 1)


def weigh_values(query: Tensor, key: Tensor, value: Tensor, mask: Any, layer: Layer) -> Tensor:
    """torch's attention on [rows, heads, tokens, head size], or by hand under a soft cap, which no kernel takes."""
    if layer.sinks is not None:  # as one more key, whose score comes from a channel of its own. Kernels take them by 8
        channels = F.pad(layer.sinks.to(query.dtype).view(query.shape[1], -1, 1), (7, 0)).expand(*query.shape[:3], 8)
        key, value = F.pad(key, (0, 8, 0, 1)), F.pad(value, (0, 8, 0, 1))
        key[:, :, -1, -1].fill_(1 / layer.scale)
        mask = F.pad(mask, (0, 1), value=mask.dtype == torch.bool)
        return weigh_values(torch.cat([query, channels], 3), key, value, mask, replace(layer, sinks=None))[..., :-8]
    if layer.cap is None:
        options: Any = {"is_causal": mask is None, "enable_gqa": query.shape[1] > key.shape[1]}
        return F.scaled_dot_product_attention(query, key, value, mask, scale=layer.scale, **options)
    scores = layer.cap * torch.tanh(query @ key.mT * (layer.scale / layer.cap))
    scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    return scores.softmax(-1, dtype=torch.float32).to(value.dtype) @ value


AttentionInterface.register(PACKED, packed_attention)
AttentionMaskInterface.register(PACKED, window_as_mask)
