"""A model to evaluate: its samples, and its exact KL divergence from another. Weights load only if work is left."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from leandpo import code_identity, devices, kv_cache, sampling
from leandpo.architecture import length_limit, max_positions
from leandpo.data.prompts import Prompt
from leandpo.data.tokenization import Encoder, load_tokenizer
from leandpo.errors import UserError
from leandpo.evaluation.memo import Memo
from leandpo.evaluation.questions import TokenizedPrompt, encode_prompts, text_of
from leandpo.evaluation.workers import Task
from leandpo.examples import Example
from leandpo.head import vocab_terms
from leandpo.logprobs import Scorer
from leandpo.model import adapters, assembly
from leandpo.model.adapters import adapter_identity, is_quantized
from leandpo.model.checkpoint_info import ADAPTER_CONFIG, AdapterBase, check_whole
from leandpo.model.precision import Precision
from leandpo.model.weights import Source, check_base, find_weights, policy_source
from leandpo.packing import by_example
from leandpo.stop_tokens import stop_token_ids

DEVICE = devices.default_device()
_IDENTITIES = (code_identity.of_forward_pass(), code_identity.of_modules([sampling, kv_cache]))
EDITS = list(filter(code_identity.unless_released, _IDENTITIES))  # of the code that makes samples and KLs


@dataclass(frozen=True)
class Sample:
    question: TokenizedPrompt
    tokens: list[int]  # with the token that stopped it, if one did
    text: str
    finished: bool  # False: it ran into max_new_tokens


class Policy:
    """The weights in `source`, in the precision and with the adapters and quantisation of the run in `config`."""

    def __init__(self, source: Source, config: DictConfig, tokenizer: PreTrainedTokenizerBase) -> None:
        self.source, self.config, self.tokenizer = source, config, tokenizer
        self.precision = Precision.of_policy(config.model)
        self.positions = max_positions(source.config()) or sys.maxsize
        if source.adapter or is_quantized(config):
            adapters.require("peft", *(["bitsandbytes"] if is_quantized(config) else []))

    @classmethod
    def of_checkpoint(cls, folder: Path, config: DictConfig, trust_remote_code: bool) -> "Policy":
        check_whole(folder)
        tokenizer = load_tokenizer(str(folder), trust_remote_code=trust_remote_code)
        return cls(_weights_of(folder, config, trust_remote_code), config, tokenizer)

    def checked(self, options: DictConfig) -> "Policy":
        self.source.check_whole()
        check_base(self.source, options.get("allow_other_base", False))
        return self

    @cached_property
    def fingerprint(self) -> str:
        return self.source.fingerprint()

    @property
    def identity(self) -> list[Any]:
        return [self.fingerprint, repr(self.precision), *adapter_identity(self.config, self.source)]

    @cached_property
    def scorer(self) -> Scorer:
        devices.set_up(DEVICE, tf32=False)
        model, _ = assembly.load_with_adapter(self.source, self.precision.weights, self.config, len(self.tokenizer))
        return assembly.onto_one_device(model, self.config, self.precision.compute, DEVICE, self.positions)

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder.of(self.config, self.tokenizer, length_limit(self.config.max_length, self.source.config()))

    def __getstate__(self) -> dict[str, Any]:
        """For a worker, which loads its own weights. A compiled chat template cannot be pickled."""
        return {name: value for name, value in vars(self).items() if name not in ("scorer", "encoder")}

    def unload(self) -> None:
        vars(self).pop("scorer", None)

    def encode(self, prompts: Sequence[Prompt], n_wanted: int, max_new_tokens: int) -> list[TokenizedPrompt]:
        return encode_prompts(self.encoder, prompts, n_wanted, max_new_tokens, self.positions)

    def sample(
        self, questions: Sequence[TokenizedPrompt], temperature: float, options: DictConfig, memo: Memo, draw: int = 0
    ) -> list[Sample]:
        return [only for (only,) in self.sample_several(questions, temperature, options, memo, [draw])]

    def sample_several(
        self,
        questions: Sequence[TokenizedPrompt],
        temperature: float,
        options: DictConfig,
        memo: Memo,
        draws: Sequence[int],
    ) -> list[list[Sample]]:
        """For each question, one per draw. It depends on its prompt, the seed and the draw alone."""
        n_tokens, stops = options.max_new_tokens, stop_token_ids(self.tokenizer)
        max_tokens = options.get("sampling_tokens") or sampling.SAMPLING_TOKENS
        numbers = {"seed": options.seed, "n_tokens": n_tokens, "temperature": temperature, "max_tokens": max_tokens}
        generate = Task(partial(_generate, **numbers), (self,))
        setting = [self.identity, stops, float(temperature), n_tokens, options.seed]
        items = [(draw, question.prompt.id, question.tokens) for question in questions for draw in draws]
        drawn = iter(
            memo.get(
                "Sampling", lambda item: ([*setting, item[0], *EDITS], item[1:]), items, generate, options.batch_size
            )
        )
        return [
            [
                Sample(question, tokens, self.text_of(question, tokens, stops), finished=tokens[-1] in stops)
                for tokens in islice(drawn, len(draws))
            ]
            for question in questions
        ]

    def text_of(self, question: TokenizedPrompt, tokens: list[int], stops: list[int]) -> str:
        return text_of(self.tokenizer, question, tokens, stops)

    def kl_from(self, reference: "Policy", samples: Sequence[Sample], batch_size: int, memo: Memo) -> list[float]:
        """Each sample's sum, over its positions, of the exact KL between the two next-token distributions.

        Over samples at temperature 1 its mean is the KL between the distributions of whole responses.
        """
        if self.identity == reference.identity:
            reference = self  # one copy of the weights will do
        items = [(each.question.tokens, each.tokens) for each in samples]
        return memo.get(
            "KL", [self.identity, reference.identity, *EDITS], items, Task(_kls, (self, reference)), batch_size
        )

    def logps(self, samples: Sequence[Sample], batch_size: int, memo: Memo) -> list[float]:
        """The log-probability of each whole sample."""
        items = [(each.question.tokens, each.tokens) for each in samples]
        return memo.get("Log-probabilities", [self.identity, *EDITS], items, Task(_logps, (self,)), batch_size)


def _generate(
    policy: Policy,
    batch: list[tuple[int, int, list[int]]],
    seed: int,
    n_tokens: int,
    temperature: float,
    max_tokens: int,
) -> list[list[int]]:
    generators = [np.random.default_rng([seed, draw, prompt_id]) for draw, prompt_id, _ in batch]
    numbers = torch.from_numpy(np.stack([generator.random(n_tokens) for generator in generators]))
    prompts = [tokens for _, _, tokens in batch]
    drawn = policy.scorer.draw_samples(policy.tokenizer, prompts, numbers, temperature, max_tokens)
    return [each.tokens for each in drawn]


@torch.no_grad()
def _kls(policy: Policy, reference: Policy, batch: list[tuple[list[int], list[int]]]) -> list[float]:
    examples = [Example(prompt, [tokens]) for prompt, tokens in batch]
    terms = vocab_terms(token_kl, policy.scorer.logits(examples)[0], reference.scorer.logits(examples)[0])
    if not terms.isfinite().all():
        raise UserError(f"the KL of {policy.source.adapter or policy.source.base} is not finite")
    return [part.sum().item() for part in by_example(terms.cpu().double(), examples)]


@torch.no_grad()
def _logps(policy: Policy, batch: list[tuple[list[int], list[int]]]) -> list[float]:
    examples = [Example(prompt, [tokens]) for prompt, tokens in batch]
    return [part.sum().item() for part in by_example(policy.scorer(examples)[0].cpu().double(), examples)]


def _weights_of(checkpoint: Path, config: DictConfig, trust_remote_code: bool) -> Source:
    """An adapter's base may have moved since it was saved, in which case a resumed run's config has the new place."""
    if (checkpoint / ADAPTER_CONFIG).exists() and (fingerprint := AdapterBase.of(checkpoint).fingerprint):
        with suppress(UserError):
            base = replace(policy_source(config.model), adapter=None, trust_remote_code=trust_remote_code)
            if base.config() and base.has_fingerprint(fingerprint):
                return replace(base, adapter=str(checkpoint.resolve()))
    return find_weights(str(checkpoint), None, trust_remote_code)


def token_kl(logps: Tensor, reference_logps: Tensor) -> Tensor:
    """Two of [n, V], to [n]."""
    if logps.shape != reference_logps.shape:
        raise UserError("the reference has another number of tokens than the policy, so there is no KL between them")
    return (logps.exp() * (logps - reference_logps)).sum(1)
