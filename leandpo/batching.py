"""Which examples each update trains on, and how they are split over workers and micro-batches.

The examples of an update depend on the seed alone. The number of workers only decides who computes which.
"""

import heapq
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, islice
from pathlib import Path
from typing import TypeVar

import numpy as np
from omegaconf import DictConfig

from leandpo.errors import UserError
from leandpo.examples import Example

T = TypeVar("T")


@dataclass(frozen=True)
class Start:
    """Where a run begins: at nothing, unless it goes on from another (`resume_from`)."""

    updates: int = 0  # the counters, at its first new batch
    examples: int = 0
    position: int = 0  # the examples of its data that have been trained on
    keeps_best: bool = False  # whether early stopping goes on too
    parent: str | None = None  # a hash of that run's set-up

    @classmethod
    def of(cls, config: DictConfig) -> "Start":
        return cls(**config.get("run_info", {}).get("start", {}))


@dataclass(frozen=True)
class Schedule:
    """How the run's examples fall into global batches. An epoch ends with a short one if examples are left over."""

    epoch_size: int
    n_examples: int  # in the whole run, from the start of its data
    batch_size: int
    seed: int
    is_shuffled: bool = True
    updates_per_batch: int = 1
    start: Start = Start()

    @classmethod
    def of(cls, config: DictConfig, epoch_size: int) -> "Schedule":
        limits = [config.n_examples, None if config.n_epochs is None else config.n_epochs * epoch_size]
        n_examples = min(limit for limit in limits if limit is not None)
        start, repeats = Start.of(config), config.online.updates_per_batch
        return cls(epoch_size, n_examples, config.batch_size, config.seed, config.shuffle, repeats, start)

    @property
    def full_batch_size(self) -> int:
        return min(self.batch_size, self.epoch_size, self.n_examples)

    @property
    def n_new_examples(self) -> int:
        """Without those that the run it goes on from has trained on."""
        return self.n_examples - self.start.position

    @property
    def first_whole_epoch(self) -> int:
        """The position at which it begins."""
        return math.ceil(self.start.position / self.epoch_size) * self.epoch_size

    @property
    def n_updates(self) -> int:
        """As the counter ends."""
        return self.start.updates + len(self) * self.updates_per_batch

    def __len__(self) -> int:
        """In batches."""
        end_of_first = min(self.first_whole_epoch, self.n_examples)
        epochs, rest = divmod(self.n_examples - end_of_first, self.epoch_size)
        first, whole, last = (
            math.ceil(size / self.batch_size) for size in (end_of_first - self.start.position, self.epoch_size, rest)
        )
        return first + epochs * whole + last

    def examples_seen(self) -> list[int]:
        """The counter, at the start and after each batch."""
        return list(accumulate(map(len, replace(self, is_shuffled=False)), initial=self.start.examples))

    def __iter__(self) -> Iterator[list[int]]:
        return self.indices(self.shuffle)

    def shuffle(self, epoch: int) -> list[int]:
        if not self.is_shuffled:
            return list(range(self.epoch_size))
        return np.random.default_rng([self.seed, epoch]).permutation(self.epoch_size).tolist()

    def indices(self, order: Callable[[int], Iterable[int]]) -> Iterator[list[int]]:
        """Of each batch's examples, given each epoch's order."""
        for epoch, done in enumerate(range(0, self.n_examples, self.epoch_size)):
            indices = list(order(epoch))
            if len(indices) != self.epoch_size:
                raise UserError(
                    f"an epoch's order needs {self.epoch_size} indices, which may repeat: not {len(indices)}"
                )
            yield from in_batches(indices[max(0, self.start.position - done) : self.n_examples - done], self.batch_size)


class Batches:
    """Where the global batches come from. Every worker, and a resumed run, has to arrive at the same ones."""

    known_in_advance = True  # False if training decides which examples come, so that no cache can hold them
    samples_online = False  # see online.py, which also sets the next two
    metrics: Mapping[str, float] = {}  # of the newest batch, to be logged with its own
    started: float | None = None  # when the work on it began, if that counts towards the update's time

    def __init__(self, examples: Sequence[Example], config: DictConfig) -> None:
        self.examples = examples
        self.schedule = Schedule.of(config, len(examples))

    def __len__(self) -> int:
        return self.schedule.n_updates

    def order(self, epoch: int) -> Iterable[int]:
        """Indices into `examples`, as many as there are examples."""
        return self.schedule.shuffle(epoch)

    def starting_at(self, update: int) -> Iterator[list[Example]]:
        """The rest of the run. Each batch is made only once the update before it is done."""
        for indices in islice(self.schedule.indices(self.order), max(0, update - self.schedule.start.updates), None):
            yield [self.examples[index] for index in indices]

    def held_out(self, examples: Sequence[Example]) -> list[Example]:
        return list(examples)

    def save(self, folder: Path) -> None:
        """Whatever a run that resumes from this checkpoint cannot make again."""


def in_batches(items: list[T], size: int) -> list[list[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def is_online(config: DictConfig) -> bool:
    return config.online.n_samples is not None


def with_random_columns(batch: Sequence[Example], seed: int, update: int | None) -> list[Example]:
    """For a loss, a number for each example and token, uniform in [0, 1), whichever worker or micro-batch has it.

    In training they are new at each update and each place in the global batch. In an evaluation, where `update` is
    None, they go by the example's tokens, so that evaluations can be compared whatever their batch size.
    """
    examples = []
    for place, example in enumerate(batch):
        key = [zlib.crc32(repr([example.prompt, example.responses]).encode())] if update is None else [update, place]
        generator = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))
        columns = example.columns | {"random": float(generator.random(dtype=np.float32))}
        per_token = [generator.random(len(response), dtype=np.float32).tolist() for response in example.responses]
        examples.append(replace(example, columns=columns, token_columns=example.token_columns | {"random": per_token}))
    return examples


@dataclass(frozen=True)
class MicroBatch:
    examples: list[Example]
    positions: list[int]  # the examples' indices in their global batch
    is_filler: bool = False  # a dummy batch, of no weight: a worker with no example still has to join the collectives


def split_batch(
    batch: Sequence[Example],
    rank: int,
    n_ranks: int,
    max_rounds: int,
    max_tokens: int | None = None,
    pads: bool = False,
) -> list[MicroBatch]:
    """This rank's micro-batches, one per round: as many as every other rank's, with about as many tokens."""
    lengths = [n_tokens(example) for example in batch]
    parts = split_evenly(lengths, n_ranks, max_rounds, max_tokens)
    while pads and max_tokens and any(_padded_tokens(batch, part) > max_tokens for part in parts if len(part) > 1):
        parts = split_evenly(lengths, n_ranks, len(parts) // n_ranks + 1, max_tokens)
    shortest = min(reversed(range(len(batch))), key=lambda index: lengths[index])
    micro_batches = []
    for round_ in range(len(parts) // n_ranks):
        # Parts of like size run in the same round, where sharded workers wait for each other. Going back and forth
        # over the ranks evens out the totals too.
        turn = rank if round_ % 2 == 0 else n_ranks - 1 - rank
        part = parts[round_ * n_ranks + turn]
        indices = sorted(part) or [shortest]
        micro_batches.append(MicroBatch([batch[index] for index in indices], indices, is_filler=not part))
    return micro_batches


def n_tokens(example: Example) -> int:
    return len(example.prompt) + sum(map(len, example.responses))


def split_evenly(lengths: Sequence[int], n_ranks: int, n_rounds: int, max_tokens: int | None) -> list[list[int]]:
    """The indices in each of all ranks' micro-batches, the heaviest first. Some may be empty.

    There are more rounds than asked for if `max_tokens` needs them. An example that is longer than that goes alone.
    """
    limit = max_tokens or sum(lengths)
    fewest_rounds = math.ceil(sum(min(length, limit) for length in lengths) / (limit * n_ranks))
    n_rounds = min(max(n_rounds, fewest_rounds), math.ceil(len(lengths) / n_ranks))
    longest_first = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    while True:
        parts: list[tuple[int, list[int]]] = [(0, []) for _ in range(n_rounds * n_ranks)]
        for index in longest_first:
            tokens, indices = parts[0]  # the lightest
            heapq.heapreplace(parts, (tokens + lengths[index], [*indices, index]))
        if all(tokens <= limit or len(indices) == 1 for tokens, indices in parts):
            return [indices for _, indices in sorted(parts, reverse=True)]
        n_rounds += 1


def _padded_tokens(batch: Sequence[Example], indices: list[int]) -> int:
    rows = [len(batch[index].prompt) + len(response) for index in indices for response in batch[index].responses]
    return len(rows) * max(rows)
