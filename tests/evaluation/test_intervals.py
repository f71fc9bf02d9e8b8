"""Every ±, against worked formulas and by how often it covers the truth."""

import math

import numpy as np
import pytest

from leandpo.evaluation.intervals import RATE, difference, estimate, mean_of_seeds, student_t, summarize, with_margin

T = {1: 12.7062, 2: 4.3027, 3: 3.1824, 4: 2.7764, 10: 2.2281, 30: 2.0423, 120: 1.9799, 10**6: 1.9600}


def margin(values):
    return T[len(values) - 1] * np.std(values, ddof=1) / math.sqrt(len(values))


def of_seeds(table, bounds=None):
    return mean_of_seeds([estimate(list(map(float, row)), bounds=bounds) for row in table])


def test_one_run_gets_the_t_interval_and_the_examples_of_a_prompt_count_as_one():
    assert {degrees: student_t(degrees) for degrees in T} == pytest.approx(T, abs=1e-4)
    values = [1.0, 2.0, 4.0, 9.0]
    found = [estimate(values).margin, summarize("kl", values)["kl_margin"], estimate(values * 6, "abcd" * 6).margin]
    assert found == pytest.approx([margin(values)] * 3, rel=1e-4)
    assert estimate([2.0]).margin is summarize("kl", [2.0])["kl_margin"] is None
    jackknife = math.sqrt(2 / 3 * sum((without - 4) ** 2 for without in [13 / 2, 12 / 3, 7 / 3]))
    assert estimate([*values, None], "aabcd").margin == pytest.approx(T[2] * jackknife, rel=1e-4)


@pytest.mark.parametrize("n_right, longer_side", [(48, 1 - 0.9259), (42, 0.875 - 0.7530), (0, 0.0741)])
def test_a_rate_gets_the_longer_side_of_wilsons_interval(n_right, longer_side):
    values = [1.0] * n_right + [0.0] * (48 - n_right)
    assert of_seeds([values] * 3, RATE).margin == pytest.approx(longer_side, abs=1e-4)
    assert summarize("reward", values)["reward_margin"] == pytest.approx(longer_side, abs=1e-4)  # it passes or fails
    assert summarize("length", [1] * 9)["length_margin"] == 0


def test_seeds_add_their_own_error_and_a_difference_is_paired():
    theirs = np.array([[1, 20, 40, 90], [12, 30, 50, 101], [0, 25, 44, 94]])
    ours = theirs + (gaps := np.array([[1, 2, 1, 3], [2, 2, 1, 1], [1, 4, 2, 3]]))
    for found, table, of_each_seed in [
        (of_seeds(ours), ours, [ours]),
        (of_seeds([ours[0]] * 9), ours[:1], []),
        (difference(of_seeds(ours), of_seeds(theirs), same_seeds=True), gaps, [gaps]),
        (difference(of_seeds(ours), of_seeds(theirs)), gaps, [ours, theirs]),
    ]:
        expected = math.hypot(margin(table.mean(0)), *(margin(each.mean(1)) for each in of_each_seed))
        assert (found.mean, found.margin) == pytest.approx((table.mean(), expected), rel=1e-4)
    assert difference(*[of_seeds([[1] * 48], RATE)] * 2).margin == pytest.approx(0.0741, abs=1e-4)


def test_no_margin_is_shown_as_zero():
    shown = [with_margin(*each, 3) for each in [(0.875, 0.122), (0.99991, 0.0002), (-1e-9, 1e-9), (24, 0), (1, None)]]
    assert shown == ["0.875 ± 0.122", "0.9999 ± 0.0002", "0.000", "24.000", "1.000"]


def crossed(rng, n_seeds, of_seeds):
    return of_seeds * rng.normal(size=(n_seeds, 1)) + rng.normal(size=(1, 24)) + rng.normal(size=(n_seeds, 24))


def clustered(rng):
    prompts = np.repeat(np.arange(30), rng.geometric(0.25, 30))
    right = rng.random(len(prompts)) < rng.beta(1.6, 0.4, 30)[prompts]
    return estimate(right.astype(float).tolist(), prompts.tolist(), RATE)


def paired(rng):
    shared = 5 * crossed(rng, 3, 1)
    return difference(of_seeds(shared + crossed(rng, 3, 0.5) + 1), of_seeds(shared), same_seeds=True)


def paired_rates(rng):
    skill = rng.random(48)
    return difference(*(of_seeds([skill + 0.1 * rng.random(48) < cut], RATE) for cut in (0.85, 0.65)))


CASES = {  # the truth, one experiment, and the most that it may cover
    "five prompts": (0, lambda rng: of_seeds(rng.normal(size=(1, 5))), 0.97),
    "two seeds that differ": (0, lambda rng: of_seeds(crossed(rng, 2, 1)), 0.98),
    "three seeds that do not": (0, lambda rng: of_seeds(crossed(rng, 3, 0)), 0.995),
    "a rate near 1": (0.93, lambda rng: of_seeds(rng.random((1, 48)) < 0.93, RATE), 1),
    "several pairs per prompt": (0.8, clustered, 0.99),
    "a paired difference": (1, paired, 0.99),
    "a difference of rates": (0.2, paired_rates, 0.995),
}


@pytest.mark.parametrize("case", CASES)
def test_intervals_cover_the_truth_95_times_in_100(case):
    (truth, experiment, most), rng = CASES[case], np.random.default_rng(0)
    covered = np.mean([abs((found := experiment(rng)).mean - truth) <= found.margin for _ in range(1000)])
    assert 0.935 <= covered <= most  # a thousand trials tell it to ± 0.014
