"""Sequence parallelism, `trainer.cp_size`: the workers of a group share one packed row.

    the blocks      each worker has every n-th token
    attention       they trade those for all tokens of a few heads, and back (Ulysses: Jacobs et al. 2023)
    the LM head     each has every n-th response token
    the loss        each computes all of it

Every exchange has its true derivative, so the group's gradients add up to n times the loss's. FSDP divides by n.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from leandpo.attention import Layer, attend_in_row
from leandpo.errors import UserError, refuse_if
from leandpo.head import Logits, VocabTerm
from leandpo.logprobs import Scorer
from leandpo.packing import Segments
from leandpo.probe import check_packs


def check(size: int, skeleton: PreTrainedModel, max_length: int, n_workers: int) -> None:
    refuse_if(n_workers % size, f"trainer.cp_size={size} does not divide the {n_workers} worker(s): set n_workers")
    for heads in check_packs(skeleton, max_length, SlicedScorer.packed_only_for):
        if heads % size:
            raise UserError(f"trainer.cp_size={size} does not divide the {heads} heads of {type(skeleton).__name__}")


class SlicedScorer(Scorer):
    """Its results are whole, and alike on the group's workers."""

    packed_only_for: str = "trainer.cp_size"

    def __init__(self, model: PreTrainedModel, device: torch.device, dtype: torch.dtype, group: Any) -> None:
        super().__init__(model, device, dtype)
        self.group = group

    def through_body(self, inputs: dict[str, Any]) -> Tensor:
        if "attend" in inputs:  # the probe and the sampler, whose rows are each worker's own
            return super().through_body(inputs)
        own = {name: self._slice(inputs[name][0])[None] for name in ("input_ids", "attention_mask", "position_ids")}
        # Some rotary embeddings go by the largest position that they see, so every slice ends in padding that has it.
        own["position_ids"][:, -1:].fill_(max(inputs["segments"].key_lengths) - 1)
        # Neighbouring tokens must not share dropout's masks. Without dropout, a loss draws what it would on one worker.
        has_dropout = any(isinstance(module, nn.Dropout) and module.training and module.p for module in self.modules())
        seed = torch.initial_seed()
        if has_dropout:
            torch.manual_seed(seed + 1 + self.group.rank())
        hidden = super().through_body(inputs | own | {"attend": self._attend})
        if has_dropout:
            torch.manual_seed(seed + 1 + self.group.size())  # the loss is alike on all workers
        return self._joined(hidden)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, segments: Segments, layer: Layer) -> Tensor:
        """From [1, heads, this worker's tokens, head size] to [this worker's tokens, heads, head size]."""
        n, n_own, length = self.group.size(), query.shape[2], sum(segments.query_lengths)

        def with_own_heads(states: Tensor) -> Tensor:
            states = states[0].to(value.dtype)
            if (copies := n // math.gcd(n, len(states))) > 1:  # a key head may serve the queries of several workers
                states = states.repeat_interleave(copies, 0)
            received = _Exchange.apply(states.unflatten(0, (n, -1)), self.group)  # [n, heads / n, tokens / n, size]
            by_token = received.permute(2, 0, 1, 3).flatten(0, 1)[:length]
            return by_token.transpose(0, 1)[None]

        if layer.sinks is not None:
            layer = replace(layer, sinks=layer.sinks.chunk(n)[self.group.rank()])
        output = attend_in_row(with_own_heads(query), with_own_heads(key), with_own_heads(value), segments, layer)
        by_worker = F.pad(output, (0, 0, 0, 0, 0, n * n_own - length)).unflatten(0, (n_own, n)).transpose(0, 1)
        received = _Exchange.apply(by_worker, self.group)  # [n, tokens / n, heads / n, head size]
        return received.transpose(0, 1).flatten(1, 2)

    def through_head(
        self, logits: Logits, targets: Tensor, vocab_term: VocabTerm | None, others: Sequence[Logits]
    ) -> tuple[Tensor, Tensor | None]:
        def joined(own: Tensor) -> Tensor:
            return self._joined(own)[: len(targets)].clone()  # FSDP warns of views

        logits, *others = (replace(each, hidden=self._slice(each.hidden)) for each in (logits, *others))
        logps, terms = super().through_head(logits, self._slice(targets), vocab_term, others)
        return joined(logps), None if terms is None else joined(terms)

    def _slice(self, whole: Tensor) -> Tensor:
        """Every n-th row. All workers get as many, and at least one of padding, which repeats the last row."""
        n_own = math.ceil(len(whole) / self.group.size()) + 1
        places = self.group.rank() + self.group.size() * torch.arange(n_own, device=whole.device)
        return whole.index_select(0, places.clamp(max=len(whole) - 1))

    def _joined(self, own: Tensor) -> Tensor:
        """All workers' slices in the order of the whole, with their padding at its end."""
        return _Exchange.apply(own.expand(self.group.size(), *own.shape), self.group).transpose(0, 1).flatten(0, 1)


class _Exchange(torch.autograd.Function):
    """Piece i of the first dimension goes to worker i. torch's all_to_all_single_autograd takes far more memory."""

    @staticmethod
    def forward(ctx: Any, pieces: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group, pieces = group, pieces.contiguous()
        received = torch.empty_like(pieces)
        dist.all_to_all_single(received, pieces, group=group)
        return received

    @staticmethod
    def backward(ctx: Any, gradients: Tensor) -> tuple[Tensor, None]:
        return _Exchange.apply(gradients, ctx.group), None
