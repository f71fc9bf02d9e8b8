"""`fixed_shapes`: the packed row at a few lengths, for a compiler. A fork that needs no TPU can delete this file.

    tokens    prompt     chosen   rejected   padding
    place     0 1 2 3    4 5 6    7 8        9 10
    until     8 8 8 8    6 6 6    8 8        9 10     a token is seen from its own place until this one

So attention is one call on the whole row, whose shapes say nothing of the examples. Its mask has length² entries.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from leandpo.attention import PACKED, Window, attend_where, is_unrounded
from leandpo.devices import HOST, loss_device, to_device
from leandpo.examples import Example
from leandpo.head import Logits
from leandpo.long_attention import in_blocks
from leandpo.packed_only import PackedOnlyScorer
from leandpo.packing import Rows, packed_row

FIXED = "leandpo_fixed"
SHORTEST = 128


def fixed_length(n_tokens: int) -> int:
    """The next of 128, 256, 384, 512, 768, 1024, 1536, 2048, ..."""
    step = max(SHORTEST, 2 ** (n_tokens - 1).bit_length() // 4)
    return -(-n_tokens // step) * step


def fixed_row(examples: Sequence[Example], device: torch.device) -> Rows:
    row: Any = packed_row(examples, HOST)
    segments = row.inputs.pop("segments")

    def padded(values: Tensor, padding: int = 0) -> Tensor:
        length = values.shape[-1]
        return to_device(F.pad(values, (0, fixed_length(length) - length), value=padding), device)

    inputs = {name: padded(values, padding=int(name == "attention_mask")) for name, values in row.inputs.items()}
    last_queries = (segments.query_offsets[1:].long() - 1).repeat_interleave(torch.tensor(segments.key_lengths))
    until = torch.arange(inputs["input_ids"].shape[1]).scatter_reduce(0, segments.key_index, last_queries, "amax")
    # Not every model hands its position_ids on to attention.
    masking = {"until": to_device(until, device), "row_positions": inputs["position_ids"][0]}
    return Rows({**inputs, **masking}, padded(row.predictors), padded(row.targets))


class FixedScorer(PackedOnlyScorer):
    """The padding leaves its results on the loss's device, so that no shape on this one follows the examples."""

    packed_only_for, attention = "fixed_shapes", FIXED

    def rows(self, examples: Sequence[Example]) -> Rows:
        return fixed_row(examples, self.device)

    def forward(self, examples: Sequence[Example], *arguments: Any, **keywords: Any) -> tuple[Tensor, Any]:
        logps, more = super().forward(examples, *arguments, **keywords)
        stays = more is None or isinstance(more, Logits)  # a reference's, for the policy's padded ones
        return self._for_loss(logps, examples), more if stays else self._for_loss(more, examples)

    def with_hidden_states(self, examples: Sequence[Example], *arguments: Any, **keywords: Any) -> dict[str, Tensor]:
        scored = super().with_hidden_states(examples, *arguments, **keywords)
        return {name: self._for_loss(values, examples) for name, values in scored.items()}

    def _for_loss(self, values: Any, examples: Sequence[Example]) -> Tensor:
        n_real = sum(len(response) for example in examples for response in example.responses)
        return values.to(loss_device(self.device))[:n_real].clone()  # FSDP warns of views


def fixed_attention(
    module: nn.Module,
    query: Tensor,  # [1, heads, length, head size]
    key: Tensor,
    value: Tensor,
    attention_mask: Window,
    until: Tensor,  # [length]
    row_positions: Tensor,  # [length]
    scaling: float | None = None,
    softcap: float | None = None,
    **_: Any,  # the probe has seen that they change nothing
) -> tuple[Tensor, None]:
    places = torch.arange(len(until), device=until.device)
    visible = (places <= places[:, None]) & (places[:, None] <= until)  # [queries, keys]
    if attention_mask.size:
        visible &= row_positions[:, None] - attention_mask.size < row_positions
    query, key, value = (states.squeeze(0).transpose(0, 1).to(value.dtype) for states in (query, key, value))

    def attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        own = visible[len(keys) - len(queries) : len(keys), : len(keys)]
        return attend_where(own, queries, keys, values, scaling or query.shape[-1] ** -0.5, softcap)

    # No kernel takes a soft cap, so every head's scores would be kept.
    with torch.autocast(value.device.type, enabled=False) if is_unrounded(value) else nullcontext():
        output = attend(query, key, value) if softcap is None else in_blocks(attend, query, key, value, None)
    return output[None], None


AttentionInterface.register(FIXED, fixed_attention)
AttentionMaskInterface.register(FIXED, AttentionMaskInterface()[PACKED])
