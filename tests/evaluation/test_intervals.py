"""Every ±, against worked formulas and by how often it covers the truth."""

import math

import numpy as np
import pytest
from evaluating import T_TABLE, standard_error

from leandpo.evaluation.intervals import difference, estimate, mean_of_seeds, student_t, summarize, with_margin


def of_seeds(table, **options):
    return mean_of_seeds([estimate(list(map(float, row)), **options) for row in table])


def test_students_t_is_that_of_the_tables():
    assert {degrees: student_t(degrees) for degrees in T_TABLE} == pytest.approx(T_TABLE, abs=1e-4)


def test_one_run_gets_the_t_interval_in_eval_and_in_the_report():
    values = [1.0, 2.0, 4.0, 9.0]
    expected = T_TABLE[3] * standard_error(values)
    assert estimate(values).margin == pytest.approx(expected, rel=1e-4)
    assert summarize("kl", values)["kl_margin"] == pytest.approx(estimate(values).margin)
    assert estimate([2.0]).margin is None and summarize("kl", [2.0])["kl_margin"] is None


@pytest.mark.parametrize("n_right, interval", [(48, [0.9259, 1]), (42, [0.7530, 0.9414]), (0, [0, 0.0741])])
def test_a_rate_gets_the_longer_side_of_wilsons_interval(n_right, interval):
    values, rate = [1.0] * n_right + [0.0] * (48 - n_right), n_right / 48
    longer = max(rate - interval[0], interval[1] - rate)
    assert of_seeds([values] * 3, is_rate=True).margin == pytest.approx(longer, abs=1e-4)
    assert summarize("reward", values)["reward_margin"] == pytest.approx(longer, abs=1e-4)  # it passes or fails


def test_a_length_of_one_token_is_no_rate():
    assert summarize("length", [1] * 9)["length_margin"] == 0


def test_seeds_add_their_own_error_and_take_none_from_the_prompts():
    table = np.array([[1, 2, 4, 9], [2, 2, 7, 9], [0, 5, 4, 14]])
    expected = math.hypot(T_TABLE[2] * standard_error(table.mean(1)), T_TABLE[3] * standard_error(table.mean(0)))
    assert (of_seeds(table).mean, of_seeds(table).margin) == pytest.approx((table.mean(), expected), rel=1e-4)
    assert of_seeds([table[0]] * 9).margin == pytest.approx(of_seeds(table[:1]).margin)


def test_examples_of_one_prompt_count_as_one():
    values = [1.0, 2.0, 4.0, 9.0]
    assert estimate(values * 6, "abcd" * 6).margin == pytest.approx(estimate(values).margin)
    means_without = [(4 + 9) / 2, (1 + 2 + 9) / 3, (1 + 2 + 4) / 3]  # without a, b and c
    jackknife = math.sqrt(2 / 3 * sum((mean - 4) ** 2 for mean in means_without))
    assert estimate([*values, None], "aabcd").margin == pytest.approx(T_TABLE[2] * jackknife, rel=1e-4)


def test_a_difference_is_paired_by_prompt_and_by_shared_seeds():
    theirs = np.array([[1, 20, 40, 90], [12, 30, 50, 101], [0, 25, 44, 94]])
    gaps = np.array([[1, 2, 1, 3], [2, 2, 1, 1], [1, 4, 2, 3]])
    ours, of_prompts = theirs + gaps, T_TABLE[3] * standard_error(gaps.mean(0))
    paired = difference(of_seeds(ours), of_seeds(theirs), same_seeds=True)
    expected = math.hypot(of_prompts, T_TABLE[2] * standard_error(gaps.mean(1)))
    assert (paired.mean, paired.margin) == pytest.approx((gaps.mean(), expected), rel=1e-4)
    apart = math.hypot(of_prompts, *(T_TABLE[2] * standard_error(each.mean(1)) for each in (ours, theirs)))
    assert difference(of_seeds(ours), of_seeds(theirs)).margin == pytest.approx(apart, rel=1e-4)
    perfect = estimate([1.0] * 48, is_rate=True)
    assert difference(perfect, perfect).margin == pytest.approx(0.0741, abs=1e-4)


def test_no_margin_is_shown_as_zero():
    shown = [with_margin(*each, 3) for each in [(0.875, 0.122), (0.99991, 0.0002), (-1e-9, 1e-9), (24, 0), (1, None)]]
    assert shown == ["0.875 ± 0.122", "0.9999 ± 0.0002", "0.000", "24.000", "1.000"]


def crossed(rng, n_seeds, of_seeds):
    return of_seeds * rng.normal(size=(n_seeds, 1)) + rng.normal(size=(1, 24)) + rng.normal(size=(n_seeds, 24))


def clustered(rng):
    prompts = np.repeat(np.arange(30), rng.geometric(0.25, 30))
    right = rng.random(len(prompts)) < rng.beta(1.6, 0.4, 30)[prompts]
    return estimate(right.astype(float).tolist(), prompts.tolist(), is_rate=True)


def paired(rng):
    shared = 5 * crossed(rng, 3, 1)
    return difference(of_seeds(shared + crossed(rng, 3, 0.5) + 1), of_seeds(shared), same_seeds=True)


def paired_rates(rng):
    skill = rng.random(48)
    return difference(*(of_seeds([skill + 0.1 * rng.random(48) < cut], is_rate=True) for cut in (0.85, 0.65)))


CASES = {  # the truth, one experiment, and the most that it may cover
    "five prompts": (0, lambda rng: of_seeds(rng.normal(size=(1, 5))), 0.97),
    "two seeds that differ": (0, lambda rng: of_seeds(crossed(rng, 2, 1)), 0.98),
    "three seeds that do not": (0, lambda rng: of_seeds(crossed(rng, 3, 0)), 0.995),
    "a rate near 1": (0.93, lambda rng: of_seeds(rng.random((1, 48)) < 0.93, is_rate=True), 1),
    "several pairs per prompt": (0.8, clustered, 0.99),
    "a paired difference": (1, paired, 0.99),
    "a difference of rates": (0.2, paired_rates, 0.995),
}


@pytest.mark.parametrize("case", CASES)
def test_intervals_cover_the_truth_95_times_in_100(case):
    (truth, experiment, most), rng = CASES[case], np.random.default_rng(0)
    covered = np.mean([abs((found := experiment(rng)).mean - truth) <= found.margin for _ in range(1000)])
    assert 0.935 <= covered <= most  # a thousand trials tell it to ± 0.014
