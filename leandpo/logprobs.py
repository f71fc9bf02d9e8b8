"""Examples to per-token log-probabilities: the packed row through the model's body, then the chunked head.

Not every architecture survives packing, so `Scorer.probe` compares that route with the model's own forward pass.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from leandpo.attention import PACKED, attention_named
from leandpo.devices import has_bfloat16_kernels
from leandpo.examples import Example
from leandpo.head import Logits, VocabTerm, token_logps, vocab_terms
from leandpo.packing import Rows, packed_row, padded_rows
from leandpo.probe import control_model, why_not_packed
from leandpo.sampling import longest_sample, sample


class Scorer(nn.Module):
    """The root of the sharding: FSDP gathers the head's weight only while this module's `forward` runs."""

    def __init__(self, model: Any, device: torch.device, compute_dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self.device, self.compute_dtype = model, device, compute_dtype
        self.plain_attention = model.config._attn_implementation
        self.packed = False  # until the probe has passed

    def forward(
        self,
        examples: Sequence[Example],
        vocab_term: VocabTerm | None = None,
        reference: Logits | None = None,
        keep_logits: bool = False,
    ) -> tuple[Tensor, Any]:
        """The response tokens' log-probabilities, [n], and with them the logits or `vocab_term`'s values, if asked."""
        logits, targets = self.logits(examples)
        logps = token_logps(logits, targets)
        if keep_logits:  # as copies, since FSDP frees the gathered head
            owned = {name: value.clone() for name, value in vars(logits).items() if isinstance(value, Tensor)}
            return logps, replace(logits, **owned)  # type: ignore[arg-type]
        return logps, vocab_terms(vocab_term, logits, reference) if vocab_term and reference else None

    def logits(self, examples: Sequence[Example]) -> tuple[Logits, Tensor]:
        """The logits that predict the n response tokens, and those tokens."""
        rows = (packed_row if self.packed else padded_rows)(examples, self.device)
        return self._packed_logits(rows) if self.packed else self._plain_logits(rows), rows.targets

    def autocast(self) -> AbstractContextManager:
        return torch.autocast(self.device.type, self.compute_dtype, enabled=self.compute_dtype != torch.float32)

    def _packed_logits(self, rows: Rows) -> Logits:
        with self.autocast():
            hidden = self.model.base_model(**rows.inputs, use_cache=False)[0].squeeze(0)  # [tokens, d]
        hidden = hidden.index_select(0, rows.predictors)  # [n, d]
        config, head = self.model.config.get_text_config(), self.model.get_output_embeddings()
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        # Tensor parallelism stores the head in pieces. CPUs and old GPUs cannot multiply bfloat16 into float32.
        weight, bias = (p.full_tensor() if isinstance(p, DTensor) else p for p in (head.weight, head.bias))
        dtype = self.compute_dtype if has_bfloat16_kernels(self.device) else torch.float32
        softcap = getattr(config, "final_logit_softcapping", None)
        return Logits(hidden.to(dtype) * scale, weight.to(dtype), bias, softcap)

    def _plain_logits(self, rows: Rows) -> Logits:
        with self.autocast():
            logits = self.model(**rows.inputs, use_cache=False).logits  # [rows, length, V]
        return Logits(logits.flatten(0, 1).index_select(0, rows.predictors))

    @torch.compiler.set_stance("force_eager")
    def sample(self, tokenizer: Any, prompts: Sequence[list[int]], max_length: int) -> list[list[int]]:
        width = max(map(len, prompts))
        positions = getattr(self.model.config.get_text_config(), "max_position_embeddings", None) or 2 * max_length
        max_new_tokens = min(longest_sample(width, max_length), positions) - width
        with attention_named(self.model, self.plain_attention), self.autocast():
            return sample(self.model, tokenizer, prompts, max_new_tokens, self.device)

    def use_packed_rows(self) -> None:
        self.packed = True
        self.model.config._attn_implementation = PACKED

    def probe(self, max_length: int) -> str | None:
        """Why this model cannot take packed rows, or None if it can."""
        return why_not_packed(self, max_length)

    def use_padded_rows(self, reason: str) -> str:
        """Returns what to tell the user, once a control has shown that the cause lies in the model and not with us."""
        control = Scorer(control_model(self.model).to(self.device), self.device, self.compute_dtype)
        if fault := why_not_packed(control, max_length=64):
            raise RuntimeError(f"packed rows are broken on this {self.device.type} device, for any model: {fault}")
        return f"Falling back to padded rows, which is slower: {type(self.model).__name__} cannot be packed ({reason})."
