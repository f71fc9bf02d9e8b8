"""Examples to per-token log-probabilities: the packed row through the model's body, then the chunked head.

Not every architecture survives packing. The others take padded rows: see probe.py.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial, wraps
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from leandpo.architecture import body_name, head_of, length_limit, logit_scale_and_cap, recurrent_layers
from leandpo.attention import PACKED, attending_by
from leandpo.chat_template import stop_token_ids
from leandpo.devices import multiplies_into_float32, to_device
from leandpo.errors import UserError
from leandpo.examples import Example
from leandpo.head import Logits, VocabTerm, token_logps, vocab_terms
from leandpo.packing import Rows, packed_row, padded_rows
from leandpo.parallel import unsharded
from leandpo.sampling import SAMPLING_TOKENS, Continuation, Pace, Prompts, Sampler


def with_weights(function: Callable) -> Callable:
    """For a function of a scorer that computes with its weights, other than `forward`."""
    return wraps(function)(lambda scorer, *args, **keywords: scorer.run(partial(function, scorer, *args, **keywords)))


class Scorer(nn.Module):
    """The root of the sharding: FSDP gathers the head's weight only while this module's `forward` or `run` runs."""

    packed = False  # until the probe has passed
    has_plain_head = False  # likewise. Packed rows need one, and with it padded rows get the chunked head too
    packed_only_for: str | None = None  # the setting that leaves no padded rows to fall back on
    temperature = 1.0  # of the distribution that it scores with
    peft_model: Any = None  # peft's wrapper around the model, if it has adapters

    def __init__(self, model: PreTrainedModel, device: torch.device, compute_dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self.device, self.compute_dtype = model, device, compute_dtype
        self.body_name, self.own_attention = body_name(model), model.config.get_text_config()._attn_implementation
        self.blocks: list[nn.Module] = []  # the units of sharding and recomputation

    def forward(
        self,
        examples: Sequence[Example],
        vocab_term: VocabTerm | None = None,
        *others: Logits,
        keep_logits: bool = False,
    ) -> tuple[Tensor, Logits | Tensor | None]:
        """The n response tokens' log-probabilities. A frozen model adds its logits, a policy the `vocab_term`."""
        logits, targets = self.logits(examples)
        logps, terms = self.through_head(logits, targets, vocab_term, others)
        return logps, logits.copy() if keep_logits else terms  # FSDP frees the gathered head

    def run(self, function: Callable[[], Any]) -> Any:
        return function()

    def use_packed_rows(self) -> None:
        self.packed = self.has_plain_head = True
        self.model.config.get_text_config()._attn_implementation = PACKED

    def rows(self, examples: Sequence[Example]) -> Rows:
        return packed_row(examples, self.device) if self.packed else padded_rows(examples, self.device)

    def logits(self, examples: Sequence[Example]) -> tuple[Logits, Tensor]:
        """The logits that predict the n response tokens, and those tokens."""
        rows = self.rows(examples)
        return self.logits_at(rows.inputs, rows.predictors), rows.targets

    def logits_at(self, inputs: dict[str, Any], predictors: Tensor, earlier: Logits | None = None) -> Logits:
        """`earlier` logits lend their head, so that the sampler gathers and rounds it only once."""
        if self.has_plain_head:
            return self.with_head(self.through_body(inputs).index_select(0, predictors), earlier)
        with self.autocast():
            logits = self.model(**inputs, use_cache=False).logits  # [padded rows, length, V]
        return Logits(logits.flatten(0, 1).index_select(0, predictors))

    def through_body(self, inputs: dict[str, Any]) -> Tensor:
        """The last hidden states, [tokens, d]."""
        with self.autocast():
            return self.model.get_submodule(self.body_name)(**inputs, use_cache=False)[0].flatten(0, 1)

    def with_head(self, hidden: Tensor, earlier: Logits | None = None) -> Logits:
        head: Any = earlier or head_of(self.model)
        weight, bias = unsharded(head.weight), unsharded(head.bias)  # tensor parallelism splits them
        scale, softcap = logit_scale_and_cap(self.model.config)
        # CPUs and old GPUs cannot multiply bfloat16 into float32.
        dtype = self.compute_dtype if multiplies_into_float32(self.device) else torch.float32
        return Logits(hidden.to(dtype) * scale, weight.to(dtype), bias, softcap)

    def through_head(
        self, logits: Logits, targets: Tensor, vocab_term: VocabTerm | None, others: Sequence[Logits]
    ) -> tuple[Tensor, Tensor | None]:
        models = [each.at_temperature(self.temperature) for each in (logits, *others)]
        return token_logps(models[0], targets), vocab_terms(vocab_term, *models) if vocab_term else None

    def autocast(self) -> AbstractContextManager:
        return torch.autocast(self.device.type, self.compute_dtype, enabled=self.compute_dtype != torch.float32)

    @with_weights
    def with_hidden_states(
        self, examples: Sequence[Example], vocab_term: VocabTerm | None, others: Sequence[Logits], with_logps: bool
    ) -> dict[str, Tensor]:
        """In place of `forward`: the policy's part of `Responses`. Without the head, the log-probabilities are NaN."""
        # A response's last token is not fed to the model, so each gets one more, whose prediction is thrown away.
        longer = [Example(each.prompt, [[*response, 0] for response in each.responses]) for each in examples]
        is_real = [np.arange(len(each)) < len(each) - 1 for example in longer for each in example.responses]
        real, targets = np.flatnonzero(np.concatenate(is_real)), self.rows(examples).targets
        places = to_device(np.pad(real, (0, len(targets) - len(real))), self.device)  # fixed shapes pad the targets

        states, logits = self.states_and_logits(self.rows(longer))  # [n + responses, d]
        scored = {"hidden_before": states.index_select(0, places), "hidden": states.index_select(0, places + 1)}
        if not with_logps and not vocab_term:
            return scored | {"logps": states.new_full(places.shape, torch.nan)}
        logits = replace(logits, hidden=logits.hidden.index_select(0, places))
        scored["logps"], terms = self.through_head(logits, targets, vocab_term, others)
        return scored if terms is None else scored | {"vocab_term": terms}

    def states_and_logits(self, rows: Rows) -> tuple[Tensor, Logits]:
        if self.has_plain_head:
            states = self.through_body(rows.inputs).index_select(0, rows.predictors)
            return states.float(), self.with_head(states)
        outputs, body = list[Tensor](), self.model.get_submodule(self.body_name)
        with body.register_forward_hook(lambda _, __, output: outputs.append(output[0])):
            logits = self.logits_at(rows.inputs, rows.predictors)
        if len(outputs) != 1 or outputs[0].shape[:-1] != rows.inputs["input_ids"].shape:
            raise UserError(f"the loss needs hidden states, but {type(self.model).__name__} has not one for each token")
        return outputs.pop().flatten(0, 1).index_select(0, rows.predictors).float(), logits

    @with_weights
    def draw_samples(
        self,
        tokenizer: PreTrainedTokenizerBase,
        prompts: Prompts,  # a prompt stands once for every sample that is wanted of it
        draws: Tensor,  # [prompts, most new tokens] float64
        temperature: float = 1.0,
        max_tokens: int = SAMPLING_TOKENS,  # in the KV cache
        pace: Pace | None = None,
        max_length: int | None = None,  # of a sample with its prompt. None: the model's positions
    ) -> list[Continuation]:
        stops, pad, pace = stop_token_ids(tokenizer), tokenizer.pad_token_id, pace or Pace()
        is_hybrid = self.packed and bool(recurrent_layers(self.model))  # only `generate` keeps those layers' states
        decodes = self.packed and not is_hybrid
        sampler = Sampler(self.model, self.logits_at, decodes, stops, pad, temperature, self.temperature, pace)
        with self.autocast(), attending_by(self.own_attention, self.model) if is_hybrid else nullcontext():
            return sampler.draw(prompts, draws.to(self.device), max_tokens, max_length)

    def sample(
        self,
        tokenizer: PreTrainedTokenizerBase,
        prompts: Prompts,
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
        drawn = self.draw_samples(tokenizer, prompts, draws[:, :n_new], temperature, max_tokens, max_length=limit)
        return [each.tokens for each in drawn]
