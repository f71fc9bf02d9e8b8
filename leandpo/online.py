"""Training on the policy's own samples. Nothing imports this unless online.n_samples is set.

Before the run, the data's distinct prompts are checked and tokenised. At each update, `OnlineBatches` samples from the
policy, scores the samples, and gives the loss the kind of example that it takes.
"""

import json
import math
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import partial
from itertools import islice, repeat
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from omegaconf import DictConfig, OmegaConf
from torch import Tensor

from leandpo import devices, migrate
from leandpo.batching import Batches, in_batches
from leandpo.chat_template import stop_token_ids
from leandpo.checksums import short_hash
from leandpo.data.layouts import MAX_RESPONSES
from leandpo.data.prepared import PROMPTS, PreparedData, build_once
from leandpo.data.prompts import (
    Prompt,
    TokenizedPrompt,
    Unfinished,
    default_new_tokens,
    encode_prompts,
    in_order,
    read_sides,
    save_prompts,
)
from leandpo.data.records import PAIR_SCORES, with_template
from leandpo.data.splits import find_datasets
from leandpo.data.tokenization import Encoder, Tokenizer
from leandpo.data.values import Skip, number, plain_name
from leandpo.errors import UserError, refuse_if
from leandpo.evaluation.rewards import Reward, reward_from
from leandpo.examples import NOT_SCORED, Example
from leandpo.loss_api import Loss, Needs
from leandpo.model.checkpoint_info import Progress
from leandpo.model.weights import length_of_run
from leandpo.parallel import World, gather
from leandpo.probe import blaming_the_model
from leandpo.runtime.job import REWARD_FAILED, Job
from leandpo.runtime.launch import interrupting
from leandpo.runtime.reference_cache import Score
from leandpo.sampling import Continuation

ASKED = "asked.jsonl"  # a line for each training prompt, then one for each that is evaluated on
IN_USE = "resume/batch.json"  # in a checkpoint that falls between two updates on one batch
TRAINING, EVALUATION = 1, 2  # streams of random numbers
Samples = list[list[Continuation]]  # by prompt


def reward_of(config: DictConfig, device: torch.device = devices.HOST) -> Reward | None:
    """A reward model's weights load when it first scores."""
    options = {**config.online, "batch_size": config.online.n_samples, "model": config.model}
    try:
        return reward_from(OmegaConf.create(options), device)
    except UserError as error:  # it names the keys as eval.py has them
        message = re.sub(r"(?<![^ ])reward_(function|model|label|input|dtype)\b", r"online.\g<0>", str(error))
        raise UserError(message) from None


def check(config: DictConfig, needs: Needs, encoder: Encoder) -> None:
    online, loss = config.online, f"loss={config.loss.name}"
    if online.n_samples > MAX_RESPONSES:
        raise UserError(f"online.n_samples is limited to {MAX_RESPONSES:,}")
    if type(online.temperature) not in (int, float) or not 0 < online.temperature < np.inf:
        raise UserError("online.temperature must be a number above 0, or a prompt's samples would all be the same")
    n_new = online.max_new_tokens or 0
    if encoder.cuts and encoder.max_prompt_length + n_new > encoder.max_length:
        lengths = f"max_prompt_length={encoder.max_prompt_length} and online.max_new_tokens={n_new}"
        raise UserError(f"{lengths} need {encoder.max_prompt_length + n_new} tokens: lower one, or raise max_length")
    refuse_if(needs.classifier, f"{loss} trains a classifier, which cannot sample: leave online.n_samples out")
    refuse_if(needs.token_columns, f"{loss} reads {', '.join(needs.token_columns)} for each token, which samples lack")
    if config.max_responses is not None or config.score_turns != "last":
        raise UserError("max_responses and score_turns apply to the data's responses, which go unread online")
    if not reward_of(config) and needs.reward:
        raise UserError("online training needs online.reward_function=<module.function> or online.reward_model=<model>")
    refuse_if(needs.reward and online.n_samples < 2, f"{loss} compares samples, so online.n_samples must be 2 or more")


def columns_of(prompt: Prompt, needs: Needs) -> dict[str, float]:
    """Those that the loss reads from the row. The others come with the samples."""
    of_samples = ("label",) if needs.data == "unpaired" else PAIR_SCORES if needs.data == "pairs" else ()
    try:
        return {name: number(prompt.row, plain_name(name)) for name in needs.columns if name not in of_samples}
    except (Skip, UserError) as error:
        raise UserError(f"the loss cannot read the row of {prompt.followed_by('')[-60:]!r}: {error.args[0]}") from None


def prepare_prompts(config: DictConfig, tokenizer: Tokenizer, needs: Needs, cache_dir: Path) -> PreparedData:
    """As an entry of the token cache, whose examples have stand-ins for the longest responses that may be drawn.

    Those are stretches of the prompts' text. They serve the dry run and the check of bfloat16.
    """
    encoder, n_new = Encoder.of(config, tokenizer, length_of_run(config)), config.online.max_new_tokens
    check(config, needs, encoder)
    datasets = [with_template(splits, encoder) for splits in find_datasets(config, cache_dir)]
    training, held_out = read_sides(datasets)
    if training and not any(prompt.text for prompt in training):
        raise UserError(
            f"every prompt of {config.datasets} is empty: to ask whole texts, set columns: {{prompt: text}}"
        )

    # A short run tokenises only the prompts that it will reach.
    length = encoder.max_length
    encode = partial(encode_prompts, encoder, max_new_tokens=n_new, positions=length, room=length)
    ordered = in_order(training, config.seed) if config.shuffle else training
    max_skipped = max(splits[0].source.max_skipped for splits in datasets)
    train = encode(ordered, config.n_examples or len(ordered), max_skipped=max_skipped)
    evaluated = encode(in_order(held_out), config.n_eval_examples)
    refuse_if(not train, f"{config.datasets} has no training prompt")
    questions = train + evaluated
    for question in questions:
        columns_of(question.prompt, needs)

    # Of all prompts in the files' order, so that it is the same for every seed and length of run.
    asked = [*training, *(question.prompt for question in evaluated)]
    reading = ascii([sorted(tokenizer.get_vocab().items()), tokenizer.chat_template, [q.tokens for q in evaluated]])
    digest = short_hash("\n".join([reading, *(prompt.as_line(with_row=True) for prompt in asked)]).encode())
    n_new = n_new or default_new_tokens(encoder, asked)
    n_responses = {"list": config.online.n_samples, "chosen": 1}.get(needs.data, 2)
    lines = "".join(question.prompt.as_line(with_row=True) for question in questions)

    def build(folder: Path) -> None:
        tokens = np.concatenate([each.tokens for each in questions], dtype=np.int32)
        np.resize(tokens, max(len(tokens), n_responses * n_new)).tofile(folder / "tokens.bin")
        lengths = np.array([len(each.tokens) for each in questions])
        table = np.zeros(len(questions), [("spans", np.int64, (1 + n_responses, 2)), ("columns", [])])
        table["spans"][:, 0] = np.stack([lengths.cumsum() - lengths, lengths], 1)
        table["spans"][:, 1:] = [(index * n_new, n_new) for index in range(n_responses)]
        table["spans"][:, 1:, 1] = np.minimum(n_new, length - lengths)[:, None]
        np.save(folder / "train.npy", table[: len(train)])
        np.save(folder / "eval.npy", table[len(train) :])
        (folder / ASKED).write_text(lines)
        save_prompts(folder / PROMPTS, held_out, [each.prompt.id for each in train])

    key = [lines, [each.tokens for each in questions], len(train), held_out, n_responses, n_new, length]
    entry = cache_dir.resolve() / "tokens" / f"online-{short_hash(ascii(key).encode())}"
    build_once(entry, build)
    eval_ids = [each.prompt.id for each in evaluated]
    print(f"Data: {len(train):,} training and {len(evaluated):,} evaluation prompts, kept in {entry}", flush=True)
    return PreparedData.at(entry, digest, len(evaluated), eval_ids=eval_ids, sample_tokens=n_new)


class Asked:
    """A worker's view of the prompts behind `data.train` and then `data.eval`, which it parses as it needs them."""

    def __init__(self, data: Any) -> None:
        self.data, self.lines = data, (data.entry / ASKED).read_bytes().splitlines()

    def __getitem__(self, index: int) -> TokenizedPrompt:
        if (place := index - len(self.data.train)) < 0:
            example, line = self.data.train[index], index
        else:
            example, line = self.data.eval[place], len(self.data.train) + self.data.eval.rows[place]
        return TokenizedPrompt(Prompt(**json.loads(self.lines[line])), example.prompt)


class OnlineBatches(Batches):
    """A batch follows from the weights, the seed and the update's number."""

    known_in_advance = False
    samples_online = True

    def __init__(
        self,
        job: Job,
        world: World,
        loss: Loss,
        progress: Progress,
        draw: Callable[[list[list[int]], Tensor], Samples],
        score_with_policy: Score,
        score_with_reference: Score,
        save_checkpoint: Callable[[], None],
    ) -> None:
        super().__init__(job.data.train, job.config)
        self.job, self.world, self.loss, self.progress = job, world, loss, progress
        self.draw, self.save_checkpoint = draw, save_checkpoint
        self.score_with_policy, self.score_with_reference = score_with_policy, score_with_reference
        self.asked, self.reward = Asked(job.data), reward_of(job.config, world.device)
        self.stops = stop_token_ids(job.tokenizer)
        self.n_new = job.config.online.max_new_tokens or job.data.sample_tokens

    def order(self, epoch: int) -> Iterable[int]:
        """The prompts lie in the first epoch's order, so that a run begins as a longer one would."""
        return super().order(epoch) if epoch or migrate.shuffles_twice(self.job.data) else range(len(self.examples))

    def starting_at(self, update: int) -> Iterator[list[Example]]:
        first, n_updates = self.schedule.start.updates, self.schedule.updates_per_batch
        if self.progress.updates_on_batch and self.job.checkpoint:  # the weights that drew it are gone
            self.metrics, examples = json.loads((self.job.checkpoint / IN_USE).read_bytes())
            self.batch = [Example(**each) for each in examples]
            yield from repeat(self.batch, n_updates - self.progress.updates_on_batch)
        for place, indices in enumerate(self.schedule.indices(self.order)):
            if (later := first + place * n_updates) < update:
                continue
            devices.restart_peak_memory(self.world.device)
            self.started = time.perf_counter()
            self.batch = self.make([self.asked[index] for index in indices], later)
            if n_updates > 1:
                self.batch = self.with_sampled_logps(self.batch)
            yield self.batch
            self.started = None
            yield from repeat(self.batch, n_updates - 1)

    def save(self, folder: Path) -> None:
        if self.progress.updates_on_batch:
            (folder / IN_USE).write_text(json.dumps([self.metrics, list(map(asdict, self.batch))]))

    def held_out(self, examples: Sequence[Example]) -> list[Example]:
        """Every evaluation draws the same random numbers, so a change in its figures is a change in the model."""
        return self.make([self.asked[len(self.examples) + index] for index in range(len(examples))], None)

    @torch.no_grad()
    def make(self, questions: list[TokenizedPrompt], update: int | None) -> list[Example]:
        """An example for each question. `update` is None in an evaluation."""
        samples, needs = self.sample(questions, update), Needs(self.loss)
        if not math.isfinite(logp := fmean(each.logp for own in samples for each in own)):
            raise UserError(f"the samples' log-probabilities are not finite after {self.progress.updates} updates")
        scored = self.score(questions, samples) if self.reward else [[0.0] * len(own) for own in samples]
        rewards = [[] if None in scores else scores for scores in scored]
        if n_unscored := rewards.count([]):
            problem = f"{n_unscored} of {len(rewards)} prompts have a sample that is too long for the reward model"
            if not self.progress.updates and 2 * n_unscored > len(rewards):
                raise UserError(f"{problem}: take one that reads more, or lower online.max_new_tokens or max_length")
            self.world.say(f"{problem}, and count as ties.")
        room = {"max_new_tokens": float(self.n_new)}
        lists = [
            Example(question.tokens, [each.tokens for each in own], room | columns_of(question.prompt, needs), scores)
            for question, own, scores in zip(questions, samples, rewards, strict=True)
        ]
        metrics = {
            "length": fmean(len(each.tokens) for own in samples for each in own),
            "finished": fmean(each.tokens[-1] in self.stops for own in samples for each in own),
        }
        if self.reward:
            metrics["ties"] = fmean(len(set(scores)) < 2 for scores in rewards)
            metrics |= {"reward": fmean(map(fmean, filter(None, rewards)))} if any(rewards) else {}
        if needs.reference:
            lists = list(self.with_reference(lists, train=update is not None))
            metrics["kl"] = logp - fmean(sum(logps) for each in lists for logps in each.reference_logps or [])
        self.metrics = {f"{name}/{'eval' if update is None else 'train'}": value for name, value in metrics.items()}
        return [self.for_the_loss(lists, place, update or 0) for place in range(len(lists))]

    def sample(self, questions: list[TokenizedPrompt], update: int | None) -> Samples:
        stream, online = [EVALUATION] if update is None else [TRAINING, update], self.job.config.online
        generators = [np.random.default_rng([self.schedule.seed, *stream, place]) for place in range(len(questions))]
        draws = np.stack([each.random((online.n_samples, self.n_new)) for each in generators])
        with blaming_the_model("this model cannot be trained online, as it fails to sample"):
            return self.draw([question.tokens for question in questions], torch.from_numpy(draws))

    def score(self, questions: list[TokenizedPrompt], samples: Samples) -> list[list[Any]]:
        """One worker scores each prompt, and by itself, so that not even the rounding depends on the sharding."""
        assert self.reward
        job, own, failure = self.job, {}, None
        seconds = job.config.worker_timeout_secs / 2  # before the other workers give up

        def text_of(question: TokenizedPrompt, tokens: list[int]) -> str:
            text = migrate.texts_of(job.data)(job.tokenizer, question, tokens, self.stops)
            return Unfinished.if_cut(text, tokens, self.stops)

        try:
            for index in range(dist.get_rank(), len(questions), dist.get_world_size()):
                texts = [text_of(questions[index], each.tokens) for each in samples[index]]
                with interrupting(seconds) if job.config.online.reward_function else nullcontext():
                    own[index] = self.reward.rewards([questions[index].prompt] * len(texts), texts)
        except UserError as error:
            failure = str(error)
        shares, failures = zip(*gather((own, failure)), strict=True)
        if not (failure := next(filter(None, failures), None)):
            return [shares[index % len(shares)][index] for index in range(len(questions))]
        if self.progress.updates and not job.config.debug:
            self.save_checkpoint()
            (job.run_dir / f"{REWARD_FAILED}{self.progress.examples}").touch()
            failure += f". All {self.progress.updates} updates are saved: to go on, add local_run_dir={job.run_dir}"
        raise UserError(failure)

    def with_reference(self, lists: list[Example], train: bool) -> Iterator[Example]:
        """It scores every sample, since the best and the worst would give a biased KL. The update uses that again."""
        for batch in in_batches(lists, len(lists) if train else self.job.config.eval_batch_size):
            for example, logps in zip(batch, self.score_with_reference(batch, train), strict=True):
                yield replace(example, reference_logps=unflattened(logps, example))

    @torch.no_grad()
    def with_sampled_logps(self, batch: list[Example]) -> list[Example]:
        """From the training pass: the sampler rounds otherwise, which would pass for a change of the policy."""
        trained = [example for example in batch if example.responses]
        scored = iter(self.score_with_policy(trained, True) if trained else [])
        return [
            replace(each, sampled_logps=unflattened(next(scored), each)) if each.responses else each for each in batch
        ]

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
            room = self.job.max_length - len(example.prompt)
            responses = [example.responses[best if is_desirable else worst], other[:room]]
            return Example(example.prompt, responses, example.columns | {"label": float(is_desirable)})

        kept = {"list": ranked, "pairs": [best, worst], "chosen": [best]}[kind]
        of_pair = dict(zip(PAIR_SCORES, (scores[best], scores[worst]), strict=True)) if kind == "pairs" else {}
        responses, turns = [example.responses[index] for index in kept], None
        if not self.loss.learns_from_unfinished:
            turns = [[0 if each[-1] in self.stops else NOT_SCORED] * len(each) for each in responses]
        return Example(
            example.prompt,
            responses,
            example.columns | of_pair,
            [scores[index] for index in kept],
            turns=turns,
            reference_logps=example.reference_logps and [example.reference_logps[index] for index in kept],
        )


def unflattened(logps: np.ndarray, example: Example) -> list[list[float]]:
    """In the shape of its responses."""
    flat = iter(logps.tolist())
    return [list(islice(flat, len(each))) for each in example.responses]
