"""How examples become epochs, and a batch becomes micro-batches."""

import random

import pytest
import torch
from helpers import assert_same_run, weights_in
from resuming import FSDP, cut_back
from scoring import random_examples

from leandpo.batching import Schedule, n_tokens, split_batch
from leandpo.logprobs import Scorer


@pytest.mark.parametrize("seed", range(40))
def test_dealing_uses_every_example_once_and_balances_tokens(seed):
    rng = random.Random(seed)
    batch, n_ranks, rounds = random_examples(seed, rng.randint(1, 40), longest=99), rng.randint(1, 5), rng.randint(1, 4)
    hands = [split_batch(batch, rank, n_ranks, rounds) for rank in range(n_ranks)]
    assert len({len(hand) for hand in hands}) == 1 and all(each.examples for hand in hands for each in hand)
    real = [each for hand in hands for each in hand if not each.is_filler]
    assert sorted(position for each in real for position in each.positions) == list(range(len(batch)))
    assert all(each.examples == [batch[position] for position in each.positions] for each in real)
    loads = [sum(map(n_tokens, each.examples)) for each in real]
    assert max(loads) - min(loads) <= max(map(n_tokens, batch))


@pytest.mark.parametrize("size, total, batch_size", [(15, 30, 7), (14, 28, 7), (5, 12, 8), (9, 4, 3), (3, 0, 2)])
def test_each_epoch_is_a_permutation(size, total, batch_size):
    schedule = Schedule(size, total, batch_size, seed=0)
    order = [index for batch in schedule for index in batch]
    assert len(order) == total and len(list(schedule)) == len(schedule)
    for start in range(0, total, size):
        epoch = order[start : start + size]
        assert len(set(epoch)) == len(epoch)
    if total > size > 5:
        assert order[:size] != order[size:] and list(schedule) != list(Schedule(size, total, batch_size, seed=1))


@pytest.mark.parametrize("seed", range(60))
def test_micro_batches_keep_within_their_tokens(seed):
    rng = random.Random(seed)
    batch, n_ranks, rounds = random_examples(seed, rng.randint(1, 40), longest=99), rng.randint(1, 5), rng.randint(1, 3)
    limit = rng.choice([1, 100, 300, 1000, 10**6])
    hands = [split_batch(batch, rank, n_ranks, rounds, limit) for rank in range(n_ranks)]
    real = [each for hand in hands for each in hand if not each.is_filler]
    assert len({len(hand) for hand in hands}) == 1
    assert sorted(position for each in real for position in each.positions) == list(range(len(batch)))
    assert all(sum(map(n_tokens, each.examples)) <= limit or len(each.examples) == 1 for each in real)
    if len(hands[0]) > rounds:  # one round fewer would not have done
        fewer = [each for rank in range(n_ranks) for each in split_batch(batch, rank, n_ranks, len(hands[0]) - 1)]
        assert any(sum(map(n_tokens, each.examples)) > limit for each in fewer)
    else:
        assert hands == [split_batch(batch, rank, n_ranks, rounds) for rank in range(n_ranks)]


def test_micro_batch_tokens_bounds_every_pass_and_changes_no_number(run, tiny, tmp_path, monkeypatch):
    sizes, forward = [], Scorer.forward

    def measured(scorer, examples, *args, **keywords):
        sizes.append(sum(map(n_tokens, examples)))
        return forward(scorer, examples, *args, **keywords)

    monkeypatch.setattr(Scorer, "forward", measured)
    bounded = run("micro_batch_tokens=100", "eval_every=7")
    assert 60 < max(sizes) <= 100
    whole = run("eval_every=7")
    assert max(sizes) > 200
    assert_same_run(bounded, whole, weights_in(tiny()))
    resumed = run("micro_batch_tokens=1", "eval_every=7", *FSDP, cut_back(whole, 7, tmp_path / "cut"))
    assert_same_run(resumed, whole, weights_in(tiny()))


def test_on_padded_rows_the_padding_counts(run, tiny):
    sizes = []

    def watch(module, _, inputs):
        if type(module).__name__ == "BloomModel":
            sizes.append(inputs[0].shape[:2].numel())

    with torch.nn.modules.module.register_module_forward_hook(watch):
        run(f"model.name_or_path={tiny('bloom')}", "micro_batch_tokens=200")
    assert 100 < max(sizes) <= 200
