"""Examples to per-token log-probabilities: the packed row through the model's body, then the chunked head.

Not every architecture survives packing, so `Scorer.probe` compares that route with the model's own forward pass.
"""

import random
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import AttentionInterface, AttentionMaskInterface

from leandpo.attention import PACKED, attention_named, packed_attention
from leandpo.examples import Example
from leandpo.head import Logits, VocabTerm, token_logps, vocab_terms
from leandpo.packing import Rows, packed_row, padded_rows
from leandpo.sampling import sample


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
            hidden = self.model.base_model(**rows.inputs, use_cache=False)[0][0]  # [tokens, d]
        hidden = hidden.index_select(0, rows.predictors)  # [n, d]
        config, head = self.model.config.get_text_config(), self.model.get_output_embeddings()
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        # Tensor parallelism stores the head in pieces. CPUs cannot multiply half precision into float32.
        weight, bias = (p.full_tensor() if isinstance(p, DTensor) else p for p in (head.weight, head.bias))
        dtype = self.compute_dtype if hidden.is_cuda else torch.float32
        softcap = getattr(config, "final_logit_softcapping", None)
        return Logits(hidden.to(dtype) * scale, weight.to(dtype), bias, softcap)

    def _plain_logits(self, rows: Rows) -> Logits:
        with self.autocast():
            logits = self.model(**rows.inputs, use_cache=False).logits  # [rows, length, V]
        return Logits(logits.flatten(0, 1).index_select(0, rows.predictors))

    @torch.compiler.set_stance("force_eager")
    def sample(self, tokenizer: Any, prompts: Sequence[list[int]], max_length: int) -> list[list[int]]:
        """A batch's samples may be as long as its longest prompt leaves room for, and at least half of `max_length`."""
        width = max(map(len, prompts))
        positions = getattr(self.model.config.get_text_config(), "max_position_embeddings", None) or 2 * max_length
        max_new_tokens = min(max(max_length - width, max_length // 2), positions - width)
        with attention_named(self.model, self.plain_attention), self.autocast():
            return sample(self.model, tokenizer, prompts, max_new_tokens, self.device)

    def use_packed_rows(self) -> None:
        self.packed = True
        self.model.config._attn_implementation = PACKED

    @torch.no_grad()
    @torch.compiler.set_stance("force_eager")
    def probe(self, max_length: int) -> str | None:
        """Why this model cannot take packed rows, or None if it can."""
        config = self.model.config.get_text_config()
        if type(self.model.get_output_embeddings()) is not nn.Linear:
            return "its head is not a plain linear layer"
        if (getattr(config, "attention_chunk_size", None) or max_length) < max_length:
            return "it attends in chunks"  # which a short probe would not see

        def tokens(n: int) -> list[int]:
            return [rng.randrange(min(config.vocab_size, 1000)) for _ in range(n)]

        rng = random.Random(0)
        examples = [Example(tokens(p), [tokens(c), tokens(r)]) for p, c, r in [(4, 3, 4), (1, 4, 1), (3, 1, 5)]]
        calls = []

        def counted_attention(module: nn.Module, *args: Any, **keywords: Any) -> tuple[Tensor, None]:
            calls.append(id(module))  # not the module: the registry keeps this function, and would keep its weights
            return packed_attention(module, *args, **keywords)

        AttentionInterface.register(f"{PACKED}_probe", counted_attention)
        AttentionMaskInterface.register(f"{PACKED}_probe", AttentionMaskInterface()[PACKED])
        try:
            with attention_named(self.model, f"{PACKED}_probe"):
                packed = self._packed_logits(packed_row(examples, self.device))[:]
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # unknown architectures fail in unknown ways
            return f"{type(error).__name__}: {error}".splitlines()[0]
        if len(calls) != config.num_hidden_layers:
            return "some of its layers mix tokens by other means than standard attention"
        plain = self._plain_logits(padded_rows(examples, self.device))[:]
        # Rounding can send a token to another expert, so the worst few tokens are let off.
        difference = (packed.log_softmax(1) - plain.log_softmax(1)).square().mean(1).sqrt().quantile(0.8)
        # Noise grows with the logits' spread, and the model's own logits are rounded with whatever offset they have.
        noise = 2e-3 if self.compute_dtype == torch.float32 else 6e-2
        tolerance = noise * plain.std(1).mean() + torch.finfo(self.compute_dtype).eps / 2 * plain.abs().mean()
        return None if difference <= tolerance else f"its logits differ by {difference:.2g} when packed"
