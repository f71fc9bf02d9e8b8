"""Four changes to the loop, written as a user would, outside the package. See docs/extending.md.

PYTHONPATH=examples python train.py trainer=FSDPTrainer trainer._target_=my_trainers.CurriculumTrainer ...
"""

import statistics
from collections.abc import Iterator
from typing import Any

import torch

from leandpo.batching import Batches, n_tokens
from leandpo.examples import Example
from leandpo.logprobs import Scorer
from leandpo.reference import LiveReference
from leandpo.runtime.job import Job
from trainers import FSDPTrainer


class ShortestFirst(Batches):
    def order(self, epoch: int) -> list[int]:
        shuffled = super().order(epoch)  # which breaks the ties
        return sorted(shuffled, key=lambda index: n_tokens(self.examples[index]))


class CurriculumTrainer(FSDPTrainer):
    def make_batches(self) -> Batches:
        return ShortestFirst(self.job.data.train, self.config)


class OwnSamples(Batches):
    known_in_advance = False
    trainer: FSDPTrainer

    def starting_at(self, update: int) -> Iterator[list[Example]]:
        for batch in super().starting_at(update):
            self.trainer.reseed()  # so that every worker, and a resumed run, draws the same
            prompts, tokenizer = [example.prompt for example in batch], self.trainer.job.tokenizer
            samples = self.trainer.policy.sample(tokenizer, prompts, self.trainer.config.max_length, max_new_tokens=8)
            yield [Example(old.prompt, [old.responses[0], new]) for old, new in zip(batch, samples, strict=True)]


class SelfPlayTrainer(FSDPTrainer):
    def make_batches(self) -> Batches:
        batches = OwnSamples(self.job.data.train, self.config)
        batches.trainer = self
        return batches


class AdaptiveBetaTrainer(FSDPTrainer):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.margins: list[float] = []

    def observe_update(self, batch: list[Example], metrics: dict[str, float]) -> None:
        self.margins.append(metrics["rewards_train/margins"])
        self.loss.beta = metrics["beta"] = self.config.loss.beta / (1 + abs(statistics.mean(self.margins)))

    def get_extra_state(self) -> Any:
        return {"margins": self.margins, "beta": self.loss.beta}

    def set_extra_state(self, state: Any) -> None:
        self.margins, self.loss.beta = state["margins"], state["beta"]


class MovingReference(LiveReference):
    @torch.no_grad()
    def after_update(self, policy: Scorer) -> None:
        for own, followed in zip(self.scorer.parameters(), policy.parameters(), strict=True):
            own.lerp_(followed, 0.1)


class MovingReferenceTrainer(FSDPTrainer):
    reference: LiveReference

    def __init__(self, job: Job) -> None:
        assert job.config.adapter.name == "none" and job.config.model.reference_dtype is None
        job.config.live_reference = True
        super().__init__(job)
        self.reference = MovingReference(self.reference.scorer)

    def get_extra_state(self) -> Any:
        return self.reference.scorer.state_dict()

    def set_extra_state(self, state: Any) -> None:
        self.reference.scorer.load_state_dict(state)
