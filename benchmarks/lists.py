"""An epoch of list_dpo beside DPO over all the pairs in the same lists, ours and TRL's. A part of benchmarks/speed.py.

All three see the same tokens and make the same number of updates, so none saves on optimiser steps. The two DPOs take
the same batches of 8 pairs, shuffled as is usual. list_dpo takes as many lists at a time as hold 8 pairs on average.
It weighs each list alike where DPO weighs each pair alike, so its losses are checked apart, against weighted pairs.
"""

import random
from dataclasses import replace
from functools import partial
from itertools import chain, permutations

import numpy as np

from benchmarks.harness import Batches, Rival, check_losses, ours, quietly, race
from benchmarks.rivals import trl_dpo
from benchmarks.workloads import BATCH_SIZE, folded, in_batches, waste
from leandpo.batching import n_tokens
from leandpo.errors import UserError
from leandpo.examples import Example
from leandpo.loss_api import Columns, LossOutput, Responses
from leandpo.losses import DPO

HUB_SITE = "data/stats.stackexchange.com"  # all sites together are 10.7 million questions
UPDATES, ROUNDS, DRAWS = 12, 5, 50_000
LISTS, PAIRS = "leandpo, list_dpo", "leandpo, DPO on the pairs"
TRL = "TRL, tuned, DPO on the pairs"
list_dpo = partial(ours, loss="list_dpo")


def pairs_in(example: Example) -> list[Example]:
    scored = permutations(zip(example.scores or [], example.responses, strict=True), 2)
    return [Example(example.prompt, [chosen, rejected]) for (high, chosen), (low, rejected) in scored if high > low]


def pair_batches(lists: list[Example]) -> Batches:
    pairs = list(chain(*map(pairs_in, lists)))
    random.Random(0).shuffle(pairs)
    return in_batches(pairs)


def token_counts(lists: list[Example]) -> tuple[float, float, float]:
    """Tokens per list. Then, per token of the lists, those of the pairs with each prompt once, and of padded rows."""
    own = sum(map(n_tokens, lists))
    as_pairs = sum(n_tokens(pair) for example in lists for pair in pairs_in(example)) / own
    return own / len(lists), as_pairs, as_pairs * waste(pair_batches(lists))


def representative(lists: list[Example]) -> list[Example]:
    """Of many random draws that fill both kinds of batch exactly, the one whose token counts are nearest the whole's.

    Pairs grow with the square of a list's length, so a single draw would mostly measure its own luck.
    """
    n_pairs, rng = [len(pairs_in(example)) for example in lists], random.Random(0)
    size = UPDATES * max(1, round(BATCH_SIZE * len(lists) / sum(n_pairs)))
    draws = (rng.sample(range(len(lists)), size) for _ in range(DRAWS if size <= len(lists) else 0))
    fitting = [[lists[i] for i in draw] for draw in draws if sum(n_pairs[i] for i in draw) == UPDATES * BATCH_SIZE]
    if not fitting:
        raise UserError(f"found no {size} lists with {UPDATES * BATCH_SIZE} pairs in all, among {len(lists)} lists")
    whole = token_counts(lists)
    return min(fitting, key=lambda draw: max(abs(x / y - 1) for x, y in zip(token_counts(draw), whole, strict=True)))


class WeightedDPO(DPO):
    def forward(self, chosen: Responses, rejected: Responses, columns: Columns) -> LossOutput:
        output = super().forward(chosen, rejected, columns)
        return replace(output, losses=columns["weight"] * output.losses)


def check_against_weighted_pairs(model: str, lists: list[Example]) -> None:
    """On lists with unlike numbers of pairs, where the weights matter, and thrice, since any first loss is ln 2."""
    by_size = {len(pairs_in(example)): example for example in lists}
    batch = folded([by_size[size] for size in sorted(by_size)[:3]])
    groups = list(map(pairs_in, batch))
    mean_size = sum(map(len, groups)) / len(groups)  # the trainer divides by the number of pairs, not of lists
    pairs = [replace(pair, columns={"weight": mean_size / len(group)}) for group in groups for pair in group]
    weighted = partial(ours, overrides=[f"loss._target_={__name__}.WeightedDPO"])
    print("list_dpo against pairs weighted by 1 / (pairs in their list), in loss and gradient norm:")
    as_lists, as_pairs = quietly(list_dpo, model, [batch] * 3), quietly(weighted, model, [pairs] * 3)
    check_losses([as_lists, as_pairs])
    assert np.allclose(as_lists.grad_norms, as_pairs.grad_norms, rtol=2e-3), "the gradient norms differ"


def compare(model: str, lists: list[Example]) -> None:
    print("## The random model on Stack Exchange: an epoch of lists, against one of all their pairs")
    timed = folded(representative(lists))
    for name, some in {"All the data": lists, "Timed": timed}.items():
        length, packed, padded = token_counts(some)
        sizes = f"{len(some):,} lists of {length:.0f} tokens, {sum(len(pairs_in(each)) for each in some):,} pairs"
        print(f"{name}: {sizes}. Our pairs hold {packed:.2f}x the lists' tokens, and padded rows {padded:.2f}x")
    list_batches, pairs = in_batches(timed, len(timed) // UPDATES), pair_batches(timed)
    print(f"{UPDATES} updates each, of {len(list_batches[0])} lists or {BATCH_SIZE} pairs")
    check_against_weighted_pairs(model, lists)

    rivals: dict[str, tuple[Rival, Batches]] = {LISTS: (list_dpo, list_batches), PAIRS: (ours, pairs)}
    rivals[TRL] = partial(trl_dpo, tuned=True), pairs
    results = race(rivals, model, ROUNDS)
    check_losses(results[PAIRS] + results[TRL])
