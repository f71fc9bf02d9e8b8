"""Examples to per-token log-probabilities: the packed row through the model's body, then the chunked head.

Not every architecture survives packing, so `Scorer.probe` compares that route with the model's own forward pass.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from leandpo.architecture import body_name, head_of, length_limit, logit_scale_and_cap
from leandpo.attention import PACKED
from leandpo.devices import multiplies_into_float32
from leandpo.examples import Example
from leandpo.head import Logits, VocabTerm, token_logps, vocab_terms
from leandpo.packing import Rows, packed_row, padded_rows
from leandpo.parallel import unsharded
from leandpo.probe import why_not_packed
from leandpo.sampling import SAMPLING_TOKENS, draw_samples


class Scorer(nn.Module):
    """The root of the sharding: FSDP gathers the head's weight only while this module's `forward` runs."""

    packed_only_for: str | None = None  # the setting that leaves no padded rows to fall back on
    temperature = 1.0  # of the distribution that it scores with

    def __init__(self, model: PreTrainedModel, device: torch.device, compute_dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self.device, self.compute_dtype = model, device, compute_dtype
        self.body_name = body_name(model)
        self.packed = False  # until the probe has passed

    def forward(
        self,
        examples: Sequence[Example],
        vocab_term: VocabTerm | None = None,
        reference: Logits | None = None,
        keep_logits: bool = False,
    ) -> tuple[Tensor, Logits | Tensor | None]:
        """The n response tokens' log-probabilities. A reference adds its logits, and a policy the `vocab_term`."""
        logits, targets = self.logits(examples)
        logps, terms = self.through_head(logits, targets, vocab_term, reference)
        return logps, logits.copy() if keep_logits else terms  # FSDP frees the gathered head

    def with_hidden_states(self, *arguments: Any, **keywords: Any) -> dict[str, Tensor]:
        """In place of `forward`, for a loss that asks for them. FSDP gathers weights only for a method."""
        from leandpo.hidden_states import with_hidden_states

        return with_hidden_states(self, *arguments, **keywords)

    def logits(self, examples: Sequence[Example]) -> tuple[Logits, Tensor]:
        """The logits that predict the n response tokens, and those tokens."""
        rows = self.rows(examples)
        return self._packed_logits(rows) if self.packed else self._plain_logits(rows), rows.targets

    def rows(self, examples: Sequence[Example]) -> Rows:
        return packed_row(examples, self.device) if self.packed else padded_rows(examples, self.device)

    def _packed_logits(self, rows: Rows, earlier: Logits | None = None) -> Logits:
        return self.logits_from(self.through_body(rows.inputs).index_select(0, rows.predictors), earlier)

    def through_body(self, inputs: dict[str, Any]) -> Tensor:
        """A packed row's last hidden states, [tokens, d]."""
        with self.autocast():
            return self.model.get_submodule(self.body_name)(**inputs, use_cache=False)[0].squeeze(0)

    def logits_from(self, hidden: Tensor, earlier: Logits | None = None) -> Logits:
        head: Any = earlier or head_of(self.model)  # the sampler gathers and rounds it only once
        weight, bias = unsharded(head.weight), unsharded(head.bias)  # tensor parallelism splits them
        scale, softcap = logit_scale_and_cap(self.model.config)
        # CPUs and old GPUs cannot multiply bfloat16 into float32.
        dtype = self.compute_dtype if multiplies_into_float32(self.device) else torch.float32
        return Logits(hidden.to(dtype) * scale, weight.to(dtype), bias, softcap)

    def _plain_logits(self, rows: Rows) -> Logits:
        with self.autocast():
            logits = self.model(**rows.inputs, use_cache=False).logits  # [rows, length, V]
        return Logits(logits.flatten(0, 1).index_select(0, rows.predictors))

    def through_head(
        self, logits: Logits, targets: Tensor, vocab_term: VocabTerm | None, reference: Logits | None
    ) -> tuple[Tensor, Tensor | None]:
        logits = logits.at_temperature(self.temperature)
        reference = reference and reference.at_temperature(self.temperature)
        logps = token_logps(logits, targets)
        return logps, vocab_terms(vocab_term, logits, reference) if vocab_term and reference else None

    def autocast(self) -> AbstractContextManager:
        return torch.autocast(self.device.type, self.compute_dtype, enabled=self.compute_dtype != torch.float32)

    draw_samples = draw_samples

    def sample(
        self,
        tokenizer: PreTrainedTokenizerBase,
        prompts: Sequence[list[int]],
        max_length: int | None,
        *,
        max_new_tokens: int | None = None,  # in place of what `max_length` leaves
        temperature: float = 1.0,
        draws: Tensor | None = None,
        max_tokens: int = SAMPLING_TOKENS,
    ) -> list[list[int]]:
        limit = None if max_new_tokens else length_limit(max_length, self.model.config)
        n_new: Any = max_new_tokens or limit
        draws = torch.rand(len(prompts), n_new, dtype=torch.float64) if draws is None else draws
        drawn = draw_samples(self, tokenizer, prompts, draws[:, :n_new], temperature, max_tokens, max_length=limit)
        return [each.tokens for each in drawn]

    def use_packed_rows(self) -> None:
        self.packed = True
        self.model.config.get_text_config()._attn_implementation = PACKED

    def probe(self, max_length: int) -> str | None:
        """Why this model cannot take packed rows, or None if it can."""
        return why_not_packed(self, max_length)
