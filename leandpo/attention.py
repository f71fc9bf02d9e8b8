"""Attention over a packed row, plugged into transformers' models by name.

Each segment attends within itself and to its prompt, so the cost follows the examples' own lengths.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface, AttentionMaskInterface

from leandpo.devices import attends_faster_in_float32, causal_kernel_is_linear, fused_kernel_fits, kernel_shares_keys
from leandpo.long_attention import in_blocks, is_long
from leandpo.older_libraries import if_taken
from leandpo.packing import Segments

PACKED = "leandpo_packed"
# What models pass that changes nothing here. Dropout is off, and the window comes with the mask.
IGNORED_KEYWORDS = {"dropout", "position_ids", "use_cache", "sliding_window", "output_attentions"}
FEATURES = {"s_aux": "attention sinks", "indices": "sparse attention", "position_bias": "a position bias"}


class KernelError(RuntimeError):
    """Our call of the fused kernel failed. That is no reason to blame the model and pad its rows."""


class Unpackable(NotImplementedError):
    """The model asks for what packed attention does not do. The message is for its user."""


@dataclass(frozen=True)
class Window:
    """Stands in for a layer's mask. Some models tell their sliding window to the mask function only."""

    size: int | None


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
    **keywords: Any,
) -> tuple[Tensor, None]:
    if unknown := [name for name, given in keywords.items() if given is not None and name not in IGNORED_KEYWORDS]:
        raise Unpackable(f"it has {FEATURES.get(unknown[0], f'an attention setting of its own, {unknown[0]}')}")
    if not query.shape[2] == key.shape[2] == sum(segments.query_lengths):
        raise Unpackable("its attention does not take one query and one key per token")
    if not isinstance(attention_mask, Window):
        raise Unpackable("it makes its own attention mask")
    scale = scaling or query.shape[-1] ** -0.5
    attend = partial(attend_in_segments, segments=segments, scale=scale, window=attention_mask.size, cap=softcap)
    return in_kernels_dtype(attend, query, key, value)[None], None  # [1, tokens, heads, head size]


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
    """Whether a half-precision model kept attention's inputs in float32, as model/pythia.py does."""
    return value.dtype == torch.float32 and not value.is_meta and torch.is_autocast_enabled(value.device.type)


def centre_of(key: Tensor) -> Tensor:
    """What the keys share, which softmax ignores. They are [rows, heads, tokens, head size]."""
    return key.detach().mean(2, keepdim=True)


def attend_in_segments(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float, window: int | None, cap: float | None
) -> Tensor:
    """[tokens, heads, head size] in and out."""
    if len(segments.key_index) > len(key):  # some prompt serves a second response
        key, value = key.index_select(0, segments.key_index), value.index_select(0, segments.key_index)
    if cap is None and fused_kernel_fits(query, value):
        return _attend_fused(query, key, value, segments, scale, window)
    queries = query.split(segments.query_lengths)
    keys, values = key.split(segments.key_lengths), value.split(segments.key_lengths)
    return torch.cat([_attend(q, k, v, scale, window, cap) for q, k, v in zip(queries, keys, values, strict=True)])


def _attend_fused(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float, window: int | None
) -> Any:
    """All segments in one call, [tokens, heads, head size] in and out."""
    try:
        return varlen_attn(
            query.contiguous(),  # the output takes its layout, and would be copied and kept twice
            key,
            value,
            segments.query_offsets,
            segments.key_offsets,
            max(segments.query_lengths),
            max(segments.key_lengths),
            scale=scale,
            window_size=(window - 1 if window else -1, 0),  # causal, aligned to the last key
            **if_taken(varlen_attn, enable_gqa=query.shape[1] != key.shape[1]),
        )
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise KernelError(f"the fused attention kernel failed: {error}") from error


def _attend(query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, cap: float | None) -> Tensor:
    """One segment, [length, heads, head size] in and out."""
    n_queries, n_keys = len(query), len(key)
    reach, visible = window or n_keys, None  # is_causal is faster, but it aligns the queries with the first keys
    needs_mask = n_queries < n_keys or reach < n_keys or cap is not None
    if is_long(query, key) and (needs_mask or not causal_kernel_is_linear(query, value)):
        return in_blocks(partial(_attend, scale=scale, window=window, cap=cap), query, key, value, window)
    if needs_mask:
        offset = n_keys - n_queries
        visible = torch.ones(n_queries, n_keys, dtype=torch.bool, device=query.device)
        visible = visible.tril(offset).triu(offset - reach + 1)
    return attend_where(visible, query, key, value, scale, cap)


def attend_where(
    visible: Tensor | None, query: Tensor, key: Tensor, value: Tensor, scale: float, cap: float | None
) -> Tensor:
    """Under a mask of [queries, keys], or else causally. [length, heads, head size] in and out."""
    if attends_faster_in_float32(query):
        with torch.autocast(query.device.type, enabled=False):
            return attend_where(visible, query.float(), key.float(), value.float(), scale, cap).to(query.dtype)
    if cap is None and key.dtype == torch.float32:
        # Softmax ignores what all keys share. Pythia's share so much that the kernel's gradient would be 30% off.
        key = key - key[:1].detach()
    query, key, value = (states.transpose(0, 1)[None] for states in (query, key, value))
    groups = query.shape[1] // key.shape[1]
    if groups > 1 and (cap is not None or not kernel_shares_keys(query)):
        key, value, groups = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1), 1
    if cap is None:
        output = F.scaled_dot_product_attention(
            query, key, value, visible, is_causal=visible is None, scale=scale, enable_gqa=groups > 1
        )
    else:
        assert visible is not None
        scores = cap * torch.tanh(query @ key.mT * (scale / cap))
        weights = scores.masked_fill(~visible, -torch.inf).softmax(-1, dtype=torch.float32)
        output = weights.to(value.dtype) @ value
    return output[0].transpose(0, 1)


AttentionInterface.register(PACKED, packed_attention)
AttentionMaskInterface.register(PACKED, lambda local_size=None, **_: Window(local_size))
