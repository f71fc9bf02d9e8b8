"""One more source of batches: sample from the policy, score the samples, and give the loss the kind that it takes."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import islice
from statistics import fmean
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from leandpo import devices, migrate
from leandpo.batching import Batches, in_batches
from leandpo.chat_template import stop_token_ids
from leandpo.data.prompts import TokenizedPrompt
from leandpo.data.records import PAIR_SCORES
from leandpo.errors import UserError
from leandpo.examples import Example
from leandpo.loss_api import Loss, Needs
from leandpo.model.checkpoint_info import Progress
from leandpo.online.prompts import Asked, columns_of, reward_of
from leandpo.parallel import World, gather
from leandpo.probe import blaming_the_model
from leandpo.runtime.job import REWARD_FAILED, Job
from leandpo.runtime.reference_cache import Score
from leandpo.runtime.signals import interrupting
from leandpo.sampling import Continuation

TRAINING, EVALUATION = 1, 2  # streams of random numbers
Samples = list[list[Continuation]]  # by prompt


class OnlineBatches(Batches):
    """It keeps no state: a batch follows from the weights, the seed and the update's number."""

    known_in_advance = False
    samples_online = True

    def __init__(
        self,
        job: Job,
        world: World,
        loss: Loss,
        progress: Progress,
        draw: Callable[[list[list[int]], Tensor], Samples],
        score_with_reference: Score,
        save: Callable[[], None],
    ) -> None:
        super().__init__(job.data.train, job.config)
        self.job, self.world, self.loss, self.progress = job, world, loss, progress
        self.draw, self.score_with_reference, self.save = draw, score_with_reference, save
        self.asked, self.reward = Asked(job.data), reward_of(job.config, world.device)
        self.stops, self.n_new = stop_token_ids(job.tokenizer), job.data.longest_response

    def starting_at(self, update: int) -> Iterator[list[Example]]:
        for number, indices in islice(enumerate(self.schedule.indices(self.order)), update, None):
            devices.restart_peak_memory(self.world.device)
            self.started = time.perf_counter()
            yield self.make([self.asked[index] for index in indices], number)

    def held_out(self, examples: Sequence[Example]) -> list[Example]:
        """Every evaluation draws the same random numbers, so a change in its figures is a change in the model."""
        return self.make([self.asked[len(self.examples) + index] for index in range(len(examples))], None)

    @torch.no_grad()
    def make(self, questions: list[TokenizedPrompt], update: int | None) -> list[Example]:
        """An example for each question. `update` is None in an evaluation."""
        samples, needs = self.sample(questions, update), Needs(self.loss)
        if not math.isfinite(logp := fmean(each.logp for own in samples for each in own)):
            raise UserError(f"the samples' log-probabilities are not finite after {self.progress.updates} updates")
        rewards = [[] if None in scores else scores for scores in self.score(questions, samples)]
        if n_unscored := rewards.count([]):
            problem = f"{n_unscored} of {len(rewards)} prompts have a sample that is too long for the reward model"
            if not self.progress.updates and 2 * n_unscored > len(rewards):
                raise UserError(f"{problem}: take one that reads more, or lower online.max_new_tokens or max_length")
            self.world.say(f"{problem}, and count as ties.")
        lists = [
            Example(question.tokens, [each.tokens for each in own], columns_of(question.prompt, needs), scores)
            for question, own, scores in zip(questions, samples, rewards, strict=True)
        ]
        metrics = {
            **({"reward": fmean(map(fmean, filter(None, rewards)))} if any(rewards) else {}),
            "length": fmean(len(each.tokens) for own in samples for each in own),
            "finished": fmean(each.tokens[-1] in self.stops for own in samples for each in own),
            "ties": fmean(len(set(scores)) < 2 for scores in rewards),
        }
        if needs.reference:
            lists = list(self.with_reference(lists, train=update is not None))
            metrics["kl"] = logp - fmean(sum(logps) for each in lists for logps in each.reference_logps or [])
        self.metrics = {f"{name}/{'eval' if update is None else 'train'}": value for name, value in metrics.items()}
        return [self.for_the_loss(lists, place, update or 0) for place in range(len(lists))]

    def sample(self, questions: list[TokenizedPrompt], update: int | None) -> Samples:
        stream, online = [EVALUATION] if update is None else [TRAINING, update], self.job.config.online
        generators = [np.random.default_rng([self.schedule.seed, *stream, place]) for place in range(len(questions))]
        draws = np.stack([each.random((online.n_samples, online.max_new_tokens or self.n_new)) for each in generators])
        with blaming_the_model("this model cannot be trained online, as it fails to sample"):
            return self.draw([question.tokens for question in questions], torch.from_numpy(draws))

    def score(self, questions: list[TokenizedPrompt], samples: Samples) -> list[list[Any]]:
        """One worker scores each prompt, and by itself, so that not even the rounding depends on the sharding."""
        job, own, failure = self.job, {}, None
        seconds = job.config.worker_timeout_secs / 2  # before the other workers give up
        text_of = migrate.texts_of(job.data)
        try:
            for index in range(dist.get_rank(), len(questions), dist.get_world_size()):
                texts = [text_of(job.tokenizer, questions[index], s.tokens, self.stops) for s in samples[index]]
                with interrupting(seconds) if job.config.online.reward_function else nullcontext():
                    own[index] = self.reward.rewards([questions[index].prompt] * len(texts), texts)
        except UserError as error:
            failure = str(error)
        shares, failures = zip(*gather((own, failure)), strict=True)
        if not (failure := next(filter(None, failures), None)):
            return [shares[index % len(shares)][index] for index in range(len(questions))]
        if self.progress.updates and not job.config.debug:
            self.save()
            (job.run_dir / f"{REWARD_FAILED}{self.progress.examples}").touch()
            failure += f". All {self.progress.updates} updates are saved: to go on, add local_run_dir={job.run_dir}"
        raise UserError(failure)

    def with_reference(self, lists: list[Example], train: bool) -> Iterator[Example]:
        """It scores every sample, since the best and the worst would give a biased KL. The update uses that again."""
        for batch in in_batches(lists, len(lists) if train else self.job.config.eval_batch_size):
            for example, logps in zip(batch, self.score_with_reference(batch, train), strict=True):
                flat = iter(logps.tolist())
                yield replace(example, reference_logps=[list(islice(flat, len(each))) for each in example.responses])

    def for_the_loss(self, lists: list[Example], place: int, update: int) -> Example:
        """Of samples with equal rewards, the earlier counts as the better. They were drawn alike, so it is a coin."""
        example, kind = lists[place], self.loss.data
        scores = example.scores or []
        if not scores or (min(scores) == max(scores) and not self.loss.learns_from_ties):
            return Example(example.prompt, [])
        ranked = sorted(range(len(scores)), key=lambda index: -scores[index])
        best, worst = ranked[0], ranked[-1]
        if kind == "unpaired":  # by turns, so that the labels are balanced
            is_desirable, other = (place + update) % 2 == 0, lists[place - 1].responses[0]
            responses = [example.responses[best if is_desirable else worst], other]
            return Example(example.prompt, responses, example.columns | {"label": float(is_desirable)})

        kept = {"list": ranked, "pairs": [best, worst], "chosen": [best]}[kind]
        of_pair = dict(zip(PAIR_SCORES, (scores[best], scores[worst]), strict=True)) if kind == "pairs" else {}
        return Example(
            example.prompt,
            [example.responses[index] for index in kept],
            example.columns | of_pair,
            [scores[index] for index in kept],
            reference_logps=example.reference_logps and [example.reference_logps[index] for index in kept],
        )
