"""`fixed_shapes`: the packed row at a few lengths, for a compiler.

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

from leandpo.attention import Layer, attend_where, in_blocks, is_unrounded, packed_attention, window_as_mask
from leandpo.devices import HOST, loss_device, to_device
from leandpo.examples import Example
from leandpo.logprobs import Scorer
from leandpo.packing import Rows, packed_row
from leandpo.parallel import local

FIXED = "leandpo_fixed"
SHORTEST = 128


def fixed_length(n_tokens: int) -> int:
    """The next of 128, 256, 384, 512, 768, 1024, 1536, 2048, ..."""
    step = max(SHORTEST, 2 ** (n_tokens - 1).bit_length() // 4)
    return -(-n_tokens // step) * step


class FixedScorer(Scorer):
    """The padding leaves its results on the loss's device, so that no shape on this one follows the examples."""

    packed_only_for = "fixed_shapes"

    def use_packed_rows(self) -> None:
        self.packed = True
        self.model.config.get_text_config()._attn_implementation = FIXED

    def rows(self, examples: Sequence[Example]) -> Rows:
        def padded(values: Tensor, padding: int = 0) -> Tensor:
            length = values.shape[-1]
            return to_device(F.pad(values, (0, fixed_length(length) - length), value=padding), self.device)

        row = packed_row(examples, HOST)
        segments = row.inputs.pop("segments")
        inputs = {name: padded(values, padding=int(name == "attention_mask")) for name, values in row.inputs.items()}
        last_queries = (segments.query_offsets[1:].long() - 1).repeat_interleave(torch.tensor(segments.key_lengths))
        until = torch.arange(inputs["input_ids"].shape[1]).scatter_reduce(0, segments.key_index, last_queries, "amax")
        # With the positions, since not every model hands them on to attention.
        layout = {"segments": None, "fixed": (to_device(until, self.device), inputs["position_ids"][0])}
        return Rows(inputs | layout, padded(row.predictors), padded(row.targets))

    def forward(self, examples: Sequence[Example], *arguments: Any, **keywords: Any) -> tuple[Tensor, Any]:
        logps, more = super().forward(examples, *arguments, **keywords)  # a reference's logits stay padded
        return self._for_loss(logps, examples), self._for_loss(more, examples) if isinstance(more, Tensor) else more

    def with_hidden_states(self, examples: Sequence[Example], *arguments: Any, **keywords: Any) -> dict[str, Tensor]:
        scored = super().with_hidden_states(examples, *arguments, **keywords)
        return {name: self._for_loss(values, examples) for name, values in scored.items()}

    def _for_loss(self, values: Tensor, examples: Sequence[Example]) -> Tensor:
        n_real = sum(len(response) for example in examples for response in example.responses)
        return values.to(loss_device(self.device))[:n_real].clone()  # FSDP warns of views


def fixed_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **keywords: Any
) -> tuple[Tensor, None]:
    """Unlike `packed_attention`, which the sampler's rows go on to, a compiler traces it."""
    if "fixed" not in keywords:
        return packed_attention(module, query, key, value, attention_mask, **keywords)
    until, positions = keywords["fixed"]  # each [length]
    scale = keywords.get("scaling") or query.shape[-1] ** -0.5
    layer = Layer(scale, attention_mask.size, keywords.get("softcap"), local(keywords.get("s_aux")))
    places = torch.arange(len(until), device=until.device)
    visible = (places <= places[:, None]) & (places[:, None] <= until)  # [queries, keys]
    if layer.window:
        visible &= positions[:, None] - layer.window < positions
    query, key, value = (states.squeeze(0).transpose(0, 1).to(value.dtype) for states in (query, key, value))

    def attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        return attend_where(visible[len(keys) - len(queries) : len(keys), : len(keys)], queries, keys, values, layer)

    # No kernel takes a soft cap, so every head's scores would be kept.
    with torch.autocast(value.device.type, enabled=False) if is_unrounded(value) else nullcontext():
        output = attend(query, key, value) if layer.cap is None else in_blocks(attend, query, key, value, None)
    return output[None], None


AttentionInterface.register(FIXED, fixed_attention)
AttentionMaskInterface.register(FIXED, window_as_mask)
