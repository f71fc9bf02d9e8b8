"""Which examples each update trains on, and how they are dealt to workers and micro-batches.

The examples of an update depend on the seed alone. The layout of workers only decides who computes which.
"""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np

from leandpo.examples import Example


@dataclass(frozen=True)
class Schedule:
    """The run's global batches. Each epoch is a new shuffle, and ends with a short batch if examples are left over."""

    epoch_size: int
    n_examples: int  # in the whole run
    batch_size: int
    seed: int

    @property
    def full_batch_size(self) -> int:
        return min(self.batch_size, self.epoch_size, self.n_examples)

    def __len__(self) -> int:
        epochs, rest = divmod(self.n_examples, self.epoch_size)
        return epochs * math.ceil(self.epoch_size / self.batch_size) + math.ceil(rest / self.batch_size)

    def __iter__(self) -> Iterator[list[int]]:
        for epoch in count():
            remaining = self.n_examples - epoch * self.epoch_size
            if remaining <= 0:
                return
            order = np.random.default_rng([self.seed, epoch]).permutation(self.epoch_size)[:remaining]
            for start in range(0, len(order), self.batch_size):
                yield order[start : start + self.batch_size].tolist()


@dataclass(frozen=True)
class MicroBatch:
    examples: list[Example]
    positions: list[int]  # of the examples in their global batch
    # A worker with nothing to do still has to join the others' collectives. It computes a filler that weighs nothing.
    is_filler: bool = False


def n_tokens(example: Example) -> int:
    return len(example.prompt) + sum(map(len, example.responses))


def padded_tokens(examples: Sequence[Example]) -> int:
    rows = [len(example.prompt) + len(response) for example in examples for response in example.responses]
    return len(rows) * max(rows)


def deal(
    batch: Sequence[Example],
    rank: int,
    n_ranks: int,
    max_rounds: int,
    max_tokens: int | None = None,
    pads: bool = False,
) -> list[MicroBatch]:
    """This rank's micro-batches of a global batch: as many as every other rank's, with about as many tokens."""
    lengths = [n_tokens(example) for example in batch]
    piles = split_evenly(lengths, n_ranks, max_rounds, max_tokens)
    while pads and max_tokens:  # on padded rows, the padding counts too
        if all(len(pile) < 2 or padded_tokens([batch[place] for place in pile]) <= max_tokens for pile in piles):
            break
        piles = split_evenly(lengths, n_ranks, len(piles) // n_ranks + 1, max_tokens)
    shortest = min(reversed(range(len(batch))), key=lengths.__getitem__)
    micro_batches = []
    for round_ in range(len(piles) // n_ranks):
        # Piles of like size run in the same round, where sharded workers wait for each other. Dealing back and forth
        # evens out the totals too.
        seat = rank if round_ % 2 == 0 else n_ranks - 1 - rank
        own = piles[round_ * n_ranks + seat]
        positions = sorted(own) or [shortest]
        micro_batches.append(MicroBatch([batch[position] for position in positions], positions, is_filler=not own))
    return micro_batches


def split_evenly(lengths: Sequence[int], n_ranks: int, n_rounds: int, max_tokens: int | None) -> list[list[int]]:
    """The positions in each of all ranks' micro-batches, the heaviest first. Some may be empty.

    There are more rounds than asked for if `max_tokens` needs them. An example that is longer than that goes alone.
    """
    limit = max_tokens or sum(lengths)
    fewest_rounds = math.ceil(sum(min(length, limit) for length in lengths) / (limit * n_ranks))
    n_rounds = min(max(n_rounds, fewest_rounds), math.ceil(len(lengths) / n_ranks))
    longest_first = sorted(range(len(lengths)), key=lambda position: -lengths[position])
    while True:
        piles: list[tuple[int, list[int]]] = [(0, []) for _ in range(n_rounds * n_ranks)]
        for position in longest_first:
            tokens, positions = piles[0]  # the lightest
            heapq.heapreplace(piles, (tokens + lengths[position], [*positions, position]))
        if all(tokens <= limit or len(positions) == 1 for tokens, positions in piles):
            return [positions for _, positions in sorted(piles, reverse=True)]
        n_rounds += 1
