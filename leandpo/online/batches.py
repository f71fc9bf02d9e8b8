"""One more source of batches: sample from the policy, score the samples, and give the loss the kind that it takes."""

import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import islice
from statistics import fmean
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from leandpo import devices
from leandpo.batching import Batches
from leandpo.data.prepared import RULES_VERSION
from leandpo.data.records import PAIR_SCORES
from leandpo.errors import UserError
from leandpo.evaluation.memo import Memo
from leandpo.evaluation.questions import TokenizedPrompt, text_of
from leandpo.evaluation.reward_function import RewardFunction
from leandpo.examples import Example
from leandpo.online.prompts import Asked, columns_of, reward_of
from leandpo.packing import by_example
from leandpo.parallel import gather, gather_by_example
from leandpo.probe import blaming_the_model
from leandpo.runtime import checkpoints
from leandpo.runtime.base import TrainerBase
from leandpo.runtime.provenance import REWARD_FAILED
from leandpo.runtime.shared_sampling import sample_together
from leandpo.runtime.signals import interrupting
from leandpo.sampling import Continuation
from leandpo.stop_tokens import stop_token_ids

TRAINING, EVALUATION = 1, 2  # streams of random numbers


class OnlineBatches(Batches):
    """It keeps no state: a batch follows from the weights, the seed and the update's number."""

    known_in_advance = False
    samples_online = True

    def __init__(self, trainer: TrainerBase) -> None:
        super().__init__(trainer.job.data.train, trainer.config)
        self.trainer, self.asked = trainer, Asked(trainer.job.data)
        self.raw = trainer.job.data.rules < RULES_VERSION  # a stored run keeps the texts that it was rewarded for
        self.longest_response = trainer.job.data.longest_response
        self.reward, self.stops = reward_of(trainer.config, trainer.world.device), stop_token_ids(trainer.job.tokenizer)

    def starting_at(self, update: int) -> Iterator[list[Example]]:
        for number, indices in islice(enumerate(self.schedule.indices(self.order)), update, None):
            devices.restart_peak_memory(self.trainer.world.device)
            self.started = time.perf_counter()
            yield self.make([self.asked[index] for index in indices], number)

    def held_out(self, examples: Sequence[Example]) -> list[Example]:
        """Every evaluation draws the same random numbers, so a change in its figures is a change in the model."""
        return self.make([self.asked[len(self.examples) + index] for index in range(len(examples))], None)

    @torch.no_grad()
    def make(self, questions: list[TokenizedPrompt], update: int | None) -> list[Example]:
        """An example for each question. `update` is None in an evaluation."""
        samples = self.sample(questions, update)
        rewards = [[] if None in scores else scores for scores in self.score(questions, samples)]
        if n_unscored := rewards.count([]):
            problem = f"{n_unscored} of {len(rewards)} prompts have a sample that is too long for the reward model"
            if not self.trainer.progress.updates and 2 * n_unscored > len(rewards):
                raise UserError(f"{problem}: take one that reads more, or lower online.max_new_tokens or max_length")
            self.trainer.world.say(f"{problem}, and count as ties.")
        lists = [
            Example(q.tokens, [each.tokens for each in own], columns_of(q.prompt, self.trainer.needs), scores)
            for q, own, scores in zip(questions, samples, rewards, strict=True)
        ]
        logp = fmean(each.logp for own in samples for each in own)
        self.trainer.check_finite({"a sample's log-probability": logp}, "a sample's log-probability")
        metrics = {
            **({"reward": fmean(map(fmean, filter(None, rewards)))} if any(rewards) else {}),
            "length": fmean(len(each.tokens) for own in samples for each in own),
            "finished": fmean(each.tokens[-1] in self.stops for own in samples for each in own),
            "ties": fmean(len(set(scores)) < 2 for scores in rewards),
        }
        if self.trainer.needs.reference:
            lists = self.with_reference(lists, train=update is not None)
            metrics["kl"] = logp - fmean(sum(logps) for each in lists for logps in each.reference_logps or [])
        self.metrics = {f"{name}/{'eval' if update is None else 'train'}": value for name, value in metrics.items()}
        return [self.for_the_loss(lists, place, update or 0) for place in range(len(lists))]

    def sample(self, questions: list[TokenizedPrompt], update: int | None) -> list[list[Continuation]]:
        trainer, online = self.trainer, self.trainer.config.online
        stream = [EVALUATION] if update is None else [TRAINING, update]
        generators = [np.random.default_rng([self.schedule.seed, *stream, place]) for place in range(len(questions))]
        shape = online.n_samples, online.max_new_tokens or self.longest_response
        draws = torch.from_numpy(np.stack([each.random(shape) for each in generators]))
        with blaming_the_model("this model cannot be trained online, as it fails to sample"):
            return sample_together(trainer, trainer.policy, [q.tokens for q in questions], draws, online.temperature)

    def score(self, questions: list[TokenizedPrompt], samples: list[list[Continuation]]) -> list[list[Any]]:
        """One worker scores each prompt, and by itself, so that not even the rounding depends on the sharding."""
        tokenizer, own, failure = self.trainer.job.tokenizer, {}, None
        seconds = self.trainer.config.worker_timeout_secs / 2  # before the other workers give up
        try:
            for index in range(dist.get_rank(), len(questions), dist.get_world_size()):
                texts = [text_of(tokenizer, questions[index], s.tokens, self.stops, self.raw) for s in samples[index]]
                with interrupting(seconds) if isinstance(self.reward, RewardFunction) else nullcontext():
                    own[index] = self.reward.rewards([questions[index].prompt] * len(texts), texts, Memo(None))
        except UserError as error:
            failure = str(error)
        shares, failures = zip(*gather((own, failure)), strict=True)
        if any(failures):
            raise UserError(next(filter(None, failures)) + self.save_progress())
        return [shares[index % len(shares)][index] for index in range(len(questions))]

    def save_progress(self) -> str:
        """Returns a sentence for the error's message."""
        trainer, progress = self.trainer, self.trainer.progress
        if trainer.config.debug or not progress.updates:
            return ""
        folder = checkpoints.step_folder(trainer.job.run_dir, progress)
        if not gather(folder.exists())[0]:
            trainer.save()
        (trainer.job.run_dir / f"{REWARD_FAILED}{progress.examples}").touch()
        return f". All {progress.updates} updates are saved: to go on, add local_run_dir={trainer.job.run_dir}"

    def with_reference(self, lists: list[Example], train: bool) -> list[Example]:
        """It scores every sample, since the best and the worst would give a biased KL. The update uses that again."""
        trainer, scored = self.trainer, []
        size = len(lists) if train else trainer.config.eval_batch_size
        for batch in (lists[start : start + size] for start in range(0, len(lists), size)):
            own = []
            for micro_batch in trainer.deal(batch, train):
                logps = trainer.reference.score(micro_batch.examples, keep_logits=False)[0]
                assert logps is not None
                own.append((micro_batch, [part.tolist() for part in by_example(logps.cpu(), micro_batch.examples)]))
            for example, flat in zip(batch, map(iter, gather_by_example(own)), strict=True):
                by_response = [list(islice(flat, len(response))) for response in example.responses]
                scored.append(replace(example, reference_logps=by_response))
        return scored

    def for_the_loss(self, lists: list[Example], place: int, update: int) -> Example:
        """Of samples with equal rewards, the earlier counts as the better. They were drawn alike, so it is a coin."""
        example, kind = lists[place], self.trainer.needs.data
        scores = example.scores or []
        if not scores or (min(scores) == max(scores) and not self.trainer.loss.learns_from_ties):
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
