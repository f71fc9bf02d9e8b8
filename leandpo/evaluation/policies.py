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
from omegaconf import DictConfig, OmegaConf
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from leandpo import code_identity, devices, kv_cache, sampling
from leandpo.architecture import length_limit, max_positions
from leandpo.data.tokenization import Encoder, load_tokenizer
from leandpo.errors import UserError
from leandpo.evaluation.memo import Memo
from leandpo.evaluation.questions import TokenizedPrompt, text_of
from leandpo.evaluation.workers import Task
from leandpo.examples import Example
from leandpo.files import CONFIG_FOLDER
from leandpo.head import vocab_terms
from leandpo.logprobs import Scorer
from leandpo.model import adapters, assembly
from leandpo.model.adapters import adapter_identity, is_quantized
from leandpo.model.checkpoint_info import ADAPTER_CONFIG, AdapterBase, check_whole
from leandpo.model.precision import Precision, check_dtypes
from leandpo.model.pythia import has_exact_keys
from leandpo.model.weights import Source, check_base, find_weights, policy_source, tokenizer_for
from leandpo.packing import by_example
from leandpo.stop_tokens import stop_token_ids

DEVICE = devices.default_device()
_IDENTITIES = (code_identity.of_forward_pass(), code_identity.of_modules([sampling, kv_cache]))
EDITS = list(filter(code_identity.unless_released, _IDENTITIES))  # of the code that makes samples and KLs

Draw = tuple[int, int, int, list[int]]  # the sample's room and number, and its prompt's id and tokens


@dataclass(frozen=True)
class Sample:
    question: TokenizedPrompt
    tokens: list[int]  # with the token that stopped it, if one did
    text: str
    finished: bool  # False: it ran out of room


class Policy:
    """The weights in `source`, in the precision and with the adapters and quantisation of the run in `config`."""

    def __init__(self, source: Source, config: DictConfig, tokenizer: PreTrainedTokenizerBase) -> None:
        self.source, self.config, self.tokenizer = source, config, tokenizer
        self.folder = Path(source.adapter or source.base)  # or its name on the hub
        self.precision = Precision.of_policy(config.model)
        self.positions = max_positions(source.config()) or sys.maxsize
        if source.adapter or is_quantized(config):
            adapters.require("peft", *(["bitsandbytes"] if is_quantized(config) else []))

    @classmethod
    def of_checkpoint(
        cls, folder: Path, config: DictConfig, trust_remote_code: bool, tokenizer: PreTrainedTokenizerBase | None = None
    ) -> "Policy":
        check_whole(folder)
        tokenizer = tokenizer or load_tokenizer(str(folder), trust_remote_code=trust_remote_code)
        return cls(_weights_of(folder, config, trust_remote_code), config, tokenizer)

    def checked(self, options: DictConfig) -> "Policy":
        self.source.check_whole()
        check_base(self.source, options.get("allow_other_base", False))
        return self

    @cached_property
    def fingerprint(self) -> str:
        return self.source.fingerprint()

    @cached_property
    def identity(self) -> list[Any]:
        exact_keys = ["exact keys"] if has_exact_keys(self.source.config(), self.precision.compute) else []
        return [self.fingerprint, repr(self.precision), *adapter_identity(self.config, self.source), *exact_keys]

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
        stops, max_tokens = stop_token_ids(self.tokenizer), options.get("sampling_tokens") or sampling.SAMPLING_TOKENS
        generate = Task(partial(_generate, seed=options.seed, temperature=temperature, max_tokens=max_tokens), (self,))
        setting = [self.identity, stops, float(temperature)]

        def split(item: Draw) -> tuple[list[Any], Any]:
            room, draw, *prompt = item
            return [*setting, room, options.seed, draw, *EDITS], prompt

        items = [(q.room or options.max_new_tokens, draw, q.prompt.id, q.tokens) for q in questions for draw in draws]
        drawn = iter(memo.get("Sampling", split, items, generate, options.batch_size))
        return [
            [
                Sample(question, tokens, text_of(self.tokenizer, question, tokens, stops), finished=tokens[-1] in stops)
                for tokens in islice(drawn, len(draws))
            ]
            for question in questions
        ]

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


def model_options(options: DictConfig) -> dict[Any, Any]:
    """Those that the user has set."""
    return {key: value for key, value in options.model.items() if value is not None and value != {}}


def open_model(name: str, options: DictConfig, settings: dict[str, Any]) -> Policy:
    """A model that is no run, with training's defaults under `settings`. Only its positions bound a prompt."""
    is_adapter = (Path(name).expanduser() / ADAPTER_CONFIG).exists()  # which knows its base
    model = {"archive": name if is_adapter else None} | settings
    model |= {"name_or_path": None if is_adapter else name, "trust_remote_code": options.model.trust_remote_code}
    defaults = OmegaConf.load(CONFIG_FOLDER / "config.yaml")
    config: Any = OmegaConf.merge(defaults, {"model": model, "adapter": {"name": "none"}})
    check_dtypes(config.model)
    policy = Policy(policy_source(config.model), config, tokenizer_for(config.model)).checked(options)
    policy.encoder.max_length = policy.positions
    return policy


def _generate(policy: Policy, batch: list[Draw], seed: int, temperature: float, max_tokens: int) -> list[list[int]]:
    n_new, max_length = max(room for room, *_ in batch), max(room + len(tokens) for room, *_, tokens in batch)
    numbers = np.stack([np.random.default_rng([seed, draw, prompt]).random(n_new) for _, draw, prompt, _ in batch])
    prompts = [tokens for *_, tokens in batch]
    drawn = policy.scorer.draw_samples(
        policy.tokenizer, prompts, torch.from_numpy(numbers), temperature, max_tokens, max_length=max_length
    )
    return [each.tokens[:room] for each, (room, *_) in zip(drawn, batch, strict=True)]  # the limits were the batch's


@torch.no_grad()
def _kls(policy: Policy, reference: Policy, batch: list[tuple[list[int], list[int]]]) -> list[float]:
    examples = [Example(prompt, [tokens]) for prompt, tokens in batch]
    terms = vocab_terms(token_kl, policy.scorer.logits(examples)[0], reference.scorer.logits(examples)[0])
    if not terms.isfinite().all():
        raise UserError(f"the KL of {policy.folder} is not finite")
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
