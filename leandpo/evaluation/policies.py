"""The models that a command names: their samples, and the KL between two. Weights load only if work is left."""

import math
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

from leandpo import devices, provenance
from leandpo.architecture import length_limit, max_positions
from leandpo.batching import in_batches
from leandpo.chat_template import stop_token_ids
from leandpo.data.prompts import TokenizedPrompt, Unfinished, text_of
from leandpo.data.tokenization import Encoder, Tokenizer, load_tokenizer
from leandpo.errors import UserError, refuse_if
from leandpo.evaluation.rewards import Reward
from leandpo.evaluation.runs import Run, find_runs
from leandpo.evaluation.work import Memo
from leandpo.examples import Example
from leandpo.files import CONFIG_FOLDER
from leandpo.head import vocab_terms
from leandpo.logprobs import Scorer
from leandpo.model import adapters
from leandpo.model.checkpoint_info import ADAPTER_CONFIG, AdapterBase, check_whole
from leandpo.model.loading import load_scorer
from leandpo.model.precision import Precision, check_dtypes, has_exact_keys
from leandpo.model.weights import Source, check_base, find_weights, policy_source, tokenizer_for
from leandpo.packing import by_example
from leandpo.runtime.settings import check_values
from leandpo.sampling import GENERATE_IS_WRONG, SAMPLING_TOKENS

EDITS = provenance.edits()  # of the code that makes samples and KLs

Questions = list[TokenizedPrompt]
Draw = tuple[int, int, int, list[int]]  # the sample's room and number, and its prompt's id and tokens


@dataclass(frozen=True)
class Sample:
    question: TokenizedPrompt
    tokens: list[int]  # with the token that stopped it, if one did
    text: str

    @property
    def finished(self) -> bool:
        return not isinstance(self.text, Unfinished)


class Policy:
    """The weights in `source`, in the precision and with the adapters and quantisation of the run in `config`."""

    def __init__(self, source: Source, config: DictConfig, tokenizer: Tokenizer) -> None:
        self.source, self.config, self.tokenizer = source, config, tokenizer
        self.folder = Path(source.adapter or source.base)  # or its name on the hub
        self.precision = Precision.of_policy(config.model)
        self.positions = max_positions(source.config()) or sys.maxsize
        adapters.require_packages(config, source)

    @cached_property
    def fingerprint(self) -> str:
        return self.source.fingerprint()

    @cached_property
    def identity(self) -> list[Any]:
        keys = ["exact keys"] if has_exact_keys(self.source.config(), self.precision.compute) else []
        return [self.fingerprint, repr(self.precision), *adapters.adapter_identity(self.config, self.source), *keys]

    @cached_property
    def scorer(self) -> Scorer:
        devices.set_up(devices.default_device(), tf32=False)
        return load_scorer(self.source, self.precision, self.config, len(self.tokenizer), self.positions)

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder.of(self.config, self.tokenizer, length_limit(self.config.max_length, self.source.config()))

    def sample(
        self, questions: Questions, temperature: float, draws: Sequence[int], options: DictConfig, memo: Memo
    ) -> list[list[Sample]]:
        """For each question, one per draw. It depends on its prompt, the seed and the draw alone."""
        stops, seed = stop_token_ids(self.tokenizer), options.seed
        items = [(each.room, draw, each.prompt.id, each.tokens) for each in questions for draw in draws]
        setting = [self.identity, stops, float(temperature)]
        setting += ["without a cache"] if GENERATE_IS_WRONG.fullmatch(self.source.config().model_type) else []
        causes = [[[*setting, room, seed, draw, *EDITS], prompt] for room, draw, *prompt in items]
        generate = partial(
            _generate, seed=seed, temperature=temperature, max_tokens=options.sampling_tokens or SAMPLING_TOKENS
        )
        drawn = memo.get("Sampling", causes, items, generate, options.batch_size, {"policy": self})

        def as_sample(question: TokenizedPrompt, ids: list[int]) -> Sample:
            return Sample(question, ids, Unfinished.if_cut(text_of(self.tokenizer, question, ids, stops), ids, stops))

        return [
            [as_sample(question, ids) for ids in own]
            for question, own in zip(questions, in_batches(drawn, len(draws)), strict=True)
        ]

    def kls(self, reference: "Policy", samples: list[Sample], best_of: int, batch_size: int, memo: Memo) -> list[float]:
        """At temperature 1, their mean is the KL between the two distributions over whole responses.

        For the best of N that is KL(best of N ‖ policy) + E[log policy − log reference], and this bounds it.
        """
        of_picking = math.log(best_of) - (best_of - 1) / best_of  # the first term's most, reached if no samples tie
        if self.identity == reference.identity:
            return [of_picking] * len(samples)
        examples = [Example(each.question.tokens, [each.tokens]) for each in samples]

        def get(what: str, compute: Any, **models: Policy) -> list[float]:
            setting = [*(model.identity for model in models.values()), *EDITS]
            causes = [[setting, [each.question.tokens, each.tokens]] for each in samples]
            return memo.get(what, causes, examples, compute, batch_size, models)

        if best_of == 1:
            return get("KL", _kls, policy=self, reference=reference)
        logps = get("Log-probabilities", _logps, policy=self), get("Log-probabilities", _logps, reference=reference)
        return [of_picking + ours - theirs for ours, theirs in zip(*logps, strict=True)]


def rewards_of(samples: list[list[Sample]], reward: Reward | None, memo: Memo) -> list[list[Any]]:
    """For each prompt's samples. None for one that is too long for a reward model."""
    flat = [sample for own in samples for sample in own]
    prompts, texts = [each.question.prompt for each in flat], [each.text for each in flat]
    rewards = iter(reward.rewards(prompts, texts, memo) if reward else [])
    return [list(islice(rewards, len(own))) for own in samples]


def check_options(options: DictConfig, config_name: str) -> None:
    """Of eval.py or make_pairs.py."""
    check_values(options, config_name)
    refuse_if("api_key" in {*options, *options.get("judge", {})}, "a key is never saved: export OPENAI_API_KEY")


def named_runs(options: DictConfig) -> list[Run]:
    """Those under run= that have a checkpoint, or the model that is named in their place."""
    given = {str(key): value for key, value in options.model.items() if value is not None and value != {}}
    refuse_if((options.run is None) == ("name_or_path" not in given), "give either run= or model.name_or_path=")
    if options.run is None:
        refuse_if(not (options.datasets and options.output), "model.name_or_path needs datasets=[...] and output=")
        return [as_run(given["name_or_path"], given, Path(str(options.output)).expanduser())]
    unread = ", ".join(given.keys() - {"trust_remote_code"})
    refuse_if(unread, f"a run has its own model.{unread}: leave it out, or name its checkpoint as model.name_or_path")
    runs = find_runs(options.run)
    waiting = [str(run.folder) for run in runs if not run.checkpoints]
    refuse_if(len(waiting) == len(runs), f"{options.run} has no checkpoint")
    if waiting:
        print(f"Left out, with no checkpoint yet: {', '.join(waiting)}")
    return [run for run in runs if run.checkpoints]


def as_run(name: object, settings: dict[str, Any], folder: Path) -> Run:
    """Any model, with training's defaults under the `settings` of its group."""
    is_adapter = (Path(str(name)).expanduser() / ADAPTER_CONFIG).exists()  # which knows its base
    model = settings | {"name_or_path": None} | {"archive" if is_adapter else "name_or_path": str(name)}
    defaults = OmegaConf.load(CONFIG_FOLDER / "config.yaml")
    config: Any = OmegaConf.merge(defaults, {"model": model, "adapter": {"name": "none"}})
    check_dtypes(config.model)
    return Run(folder, config, {})


def open_policy(run: Run, options: DictConfig, checkpoint: Path | None = None, tokenizer: Any = None) -> Policy:
    """By default, the run's last checkpoint."""
    own_code = options.model.trust_remote_code
    if run.checkpoints:
        check_whole(checkpoint := checkpoint or run.last)
        tokenizer = tokenizer or load_tokenizer(str(checkpoint), trust_remote_code=own_code)
        policy = Policy(_weights_of(checkpoint, run.config, own_code), run.config, tokenizer)
    else:
        policy = Policy(policy_source(run.config.model), run.config, tokenizer_for(run.config.model))
        policy.encoder.max_length = policy.positions  # nothing else bounds its prompts
    policy.source.check_whole()
    check_base(policy.source, options.allow_other_base)
    return policy


def open_only_policy(runs: list[Run], options: DictConfig) -> Policy:
    if len(runs) > 1 or ("run_info" in runs[0].config and not runs[0].checkpoints):
        raise UserError(f"name one run that has a checkpoint, in place of {', '.join(str(run.folder) for run in runs)}")
    return open_policy(runs[0], options)


def _weights_of(checkpoint: Path, config: DictConfig, trust_remote_code: bool) -> Source:
    """An adapter's base may have moved since it was saved, in which case a resumed run's config has the new place."""
    if (checkpoint / ADAPTER_CONFIG).exists() and (fingerprint := AdapterBase.of(checkpoint).fingerprint):
        with suppress(UserError):
            base = replace(policy_source(config.model), adapter=None, trust_remote_code=trust_remote_code)
            if base.config() and base.has_fingerprint(fingerprint):
                return replace(base, adapter=str(checkpoint.resolve()))
    return find_weights(str(checkpoint), None, trust_remote_code)


def _generate(batch: list[Draw], policy: Policy, seed: int, temperature: float, max_tokens: int) -> list[list[int]]:
    n_new, max_length = max(room for room, *_ in batch), max(room + len(tokens) for room, *_, tokens in batch)
    numbers = np.stack([np.random.default_rng([seed, draw, prompt]).random(n_new) for _, draw, prompt, _ in batch])
    prompts = [tokens for *_, tokens in batch]
    drawn = policy.scorer.draw_samples(
        policy.tokenizer, prompts, torch.from_numpy(numbers), temperature, max_tokens, max_length=max_length
    )
    return [each.tokens[:room] for each, (room, *_) in zip(drawn, batch, strict=True)]  # the limits were the batch's


@torch.no_grad()
def _kls(examples: list[Example], policy: Policy, reference: Policy) -> list[float]:
    """Each sample's sum, over its positions, of the exact KL between the two next-token distributions."""

    def token_kl(logps: Tensor, reference_logps: Tensor) -> Tensor:  # two of [n, V], to [n]
        return (logps.exp() * (logps - reference_logps)).sum(1)

    terms = vocab_terms(token_kl, policy.scorer.logits(examples)[0], reference.scorer.logits(examples)[0])
    refuse_if(not terms.isfinite().all(), f"the KL of {policy.folder} is not finite")
    return [part.sum().item() for part in by_example(terms.cpu().double(), examples)]


@torch.no_grad()
def _logps(examples: list[Example], policy: Policy) -> list[float]:
    return [part.sum().item() for part in by_example(policy.scorer(examples)[0].cpu().double(), examples)]
