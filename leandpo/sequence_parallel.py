"""Sequence parallelism, `trainer.cp_size`: the workers of a group share one packed row. A fork can delete this file.

    the blocks      each worker has every n-th token
    attention       they trade those for all tokens of a few heads, and back (Ulysses: Jacobs et al. 2023)
    the LM head     each has every n-th response token
    the loss        each computes all of it

Every exchange has its true derivative, so the group's gradients add up to n times the loss's. FSDP divides by n.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from leandpo.architecture import attention_named
from leandpo.attention import PACKED, Window, packed_attention
from leandpo.errors import UserError
from leandpo.head import Logits, VocabTerm
from leandpo.packed_only import PackedOnlyScorer, check_packs
from leandpo.packing import Segments
from leandpo.sampling import Continuation

SLICED = "leandpo_sliced"
Group = dist.ProcessGroup


def check(size: int, skeleton: PreTrainedModel, max_length: int, n_workers: int) -> None:
    if n_workers % size:
        raise UserError(f"trainer.cp_size={size} does not divide the {n_workers} worker(s): set n_workers")
    for heads in check_packs(skeleton, max_length, SlicedScorer.packed_only_for):
        if heads % size:
            raise UserError(f"trainer.cp_size={size} does not divide the {heads} heads of {type(skeleton).__name__}")


class SlicedScorer(PackedOnlyScorer):
    """Its results are whole, and alike on the group's workers."""

    packed_only_for, attention = "trainer.cp_size", SLICED
    group: Group

    def draw_samples(self, *arguments: Any, **keywords: Any) -> list[Continuation]:
        """Each worker samples for prompts of its own."""
        with attention_named(self.model, PACKED):
            return super().draw_samples(*arguments, **keywords)

    def through_body(self, inputs: dict[str, Any]) -> Tensor:
        if self.model.config.get_text_config()._attn_implementation != SLICED:  # the probe and the sampler
            return super().through_body(inputs)
        group, segments = self.group, inputs["segments"]
        own = {name: _slice(inputs[name][0], group)[None] for name in ("input_ids", "attention_mask", "position_ids")}
        # Some rotary embeddings go by the largest position that they see, so every slice ends in padding that has it.
        own["position_ids"][:, -1:].fill_(max(segments.key_lengths) - 1)
        with self._own_dropout():
            return _joined(super().through_body({**own, "segments": segments, "group": group}), group)

    @contextmanager
    def _own_dropout(self) -> Iterator[None]:
        """Neighbouring tokens must not share their masks. Without dropout, a loss draws what it would on one worker."""
        has_dropout = any(isinstance(module, nn.Dropout) and module.training and module.p for module in self.modules())
        seed = torch.initial_seed()
        if has_dropout:
            torch.manual_seed(seed + 1 + self.group.rank())
        yield
        if has_dropout:
            torch.manual_seed(seed + 1 + self.group.size())  # the loss is alike on all workers

    def through_head(
        self, logits: Logits, targets: Tensor, vocab_term: VocabTerm | None, reference: Logits | None
    ) -> tuple[Tensor, Tensor | None]:
        def sliced(whole: Logits) -> Logits:
            return replace(whole, hidden=_slice(whole.hidden, self.group))

        def joined(own: Tensor) -> Tensor:
            return _joined(own, self.group)[: len(targets)].clone()  # FSDP warns of views

        own_targets = _slice(targets, self.group)
        logps, terms = super().through_head(sliced(logits), own_targets, vocab_term, reference and sliced(reference))
        return joined(logps), None if terms is None else joined(terms)


@torch.compiler.disable
def sliced_attention(
    module: nn.Module,
    query: Tensor,  # [1, heads, this worker's tokens, head size]
    key: Tensor,
    value: Tensor,
    attention_mask: Window,
    segments: Segments,
    group: Group,
    **keywords: Any,
) -> tuple[Tensor, None]:
    n, n_own, length = group.size(), query.shape[2], sum(segments.query_lengths)

    def with_own_heads(states: Tensor) -> Tensor:
        states = states[0].to(value.dtype)
        if (copies := n // math.gcd(n, len(states))) > 1:  # a key head may serve the queries of several workers
            states = states.repeat_interleave(copies, 0)
        received = _Exchange.apply(states.unflatten(0, (n, -1)), group)  # [n, heads / n, tokens / n, head size]
        by_token = received.permute(2, 0, 1, 3).flatten(0, 1)[:length]
        return by_token.transpose(0, 1)[None]

    output, _ = packed_attention(
        module, *map(with_own_heads, (query, key, value)), attention_mask, segments, **keywords
    )
    by_worker = F.pad(output[0], (0, 0, 0, 0, 0, n * n_own - length)).unflatten(0, (n_own, n)).transpose(0, 1)
    received = _Exchange.apply(by_worker, group)  # [n, tokens / n, heads / n, head size]
    return received.transpose(0, 1).flatten(1, 2)[None], None


def _slice(whole: Tensor, group: Group) -> Tensor:
    """Every n-th row. All workers get as many, and at least one of padding, which repeats the last row."""
    n_own = math.ceil(len(whole) / group.size()) + 1
    places = group.rank() + group.size() * torch.arange(n_own, device=whole.device)
    return whole.index_select(0, places.clamp(max=len(whole) - 1))


def _joined(own: Tensor, group: Group) -> Tensor:
    """All workers' slices in the order of the whole, with their padding at its end."""
    return _Exchange.apply(own.expand(group.size(), *own.shape), group).transpose(0, 1).flatten(0, 1)


class _Exchange(torch.autograd.Function):
    """Piece i of the first dimension goes to worker i. The gradients go back the same way."""

    @staticmethod
    def forward(ctx: Any, pieces: Tensor, group: Group) -> Tensor:
        ctx.group, pieces = group, pieces.contiguous()
        received = torch.empty_like(pieces)
        dist.all_to_all_single(received, pieces, group=group)
        return received

    @staticmethod
    def backward(ctx: Any, gradients: Tensor) -> tuple[Tensor, None]:
        return _Exchange.apply(gradients, ctx.group), None


AttentionInterface.register(SLICED, sliced_attention)
AttentionMaskInterface.register(SLICED, AttentionMaskInterface()[PACKED])
