"""Means with 95% confidence intervals, over prompts and over seeds. docs/report.md states the method."""

import functools
import math
import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

Z = statistics.NormalDist().inv_cdf(0.975)
MOST_DIGITS = 6  # a smaller spread is float32's rounding
MOST_UNUSABLE = 0.05  # of a mean's values. They are seldom missing by chance, so with more there is no figure
RATE, DIFFERENCE_OF_RATES = (0.0, 1.0), (-1.0, 1.0)

Shifts = Mapping[Hashable, float]  # by prompt: how far the mean falls when that prompt is left out
Bounds = tuple[float, float] | None


@dataclass(frozen=True)
class Estimate:
    mean: float
    stderr: float | None  # of a normal estimate with as wide an interval. None: the error over prompts is not known
    by_seed: tuple[float, ...] = ()  # each run's own mean, if there are several
    shifts: Shifts | None = None
    bounds: Bounds = None
    basis: frozenset[str] = frozenset()  # a KL's reference, or an accuracy's examples. Empty if that is not known

    @property
    def margin(self) -> float | None:
        """What follows every ±."""
        return None if self.stderr is None else Z * self.stderr


def estimate(values: Sequence[float | None], prompts: Iterable[Hashable] = (), is_rate: bool = False) -> Estimate:
    """Of one run. Each value has a prompt of its own unless they are named, and None is no value."""
    by_prompt = defaultdict(list)
    for prompt, value in zip(list(prompts) or range(len(values)), values, strict=True):
        if value is not None:
            by_prompt[prompt].append(value)
    known = [value for own in by_prompt.values() for value in own]
    mean, bounds = statistics.fmean(known), RATE if is_rate else None
    if len(by_prompt) < 2:
        return Estimate(mean, None)
    shifts = {key: (math.fsum(own) - len(own) * mean) / (len(known) - len(own)) for key, own in by_prompt.items()}
    return Estimate(mean, margin_over_prompts(mean, shifts, bounds) / Z, (), shifts, bounds)


def mean_of_seeds(runs: Sequence[Estimate]) -> Estimate:
    """The seeds answer the same prompts, so they are averaged for each prompt before its error is taken."""
    means = tuple(run.mean for run in runs)
    mean, margins = statistics.fmean(means), [run.margin for run in runs if run.margin is not None]
    if len(runs) == 1:
        return runs[0]
    basis = frozenset[str]().union(*(run.basis for run in runs)) if all(run.basis for run in runs) else frozenset()
    if len(margins) < len(runs):  # the spread of the seeds alone would pass for the whole error
        return Estimate(mean, None, means, basis=basis)
    shifts = weighted_shifts(runs, [1 / len(runs)] * len(runs))
    bounds = RATE if all(run.bounds == RATE for run in runs) else None
    # Without the prompts' own values, the seeds are taken to err alike on each, which is the worst case.
    of_prompts = margin_over_prompts(mean, shifts, bounds) if shifts else statistics.fmean(margins)
    return Estimate(mean, math.hypot(of_prompts, margin_over_seeds(means)) / Z, means, shifts, bounds, basis)


def difference(ours: Estimate, theirs: Estimate, same_seeds: bool = False) -> Estimate:
    """Prompt by prompt, and with `same_seeds` also seed by seed."""
    mean, shifts = ours.mean - theirs.mean, weighted_shifts([ours, theirs], [1, -1])
    if not shifts:
        return Estimate(mean, None)
    bounds = DIFFERENCE_OF_RATES if ours.bounds == theirs.bounds == RATE else None
    if same_seeds:
        of_seeds = [margin_over_seeds([a - b for a, b in zip(ours.by_seed, theirs.by_seed, strict=True)])]
    else:
        of_seeds = [margin_over_seeds(ours.by_seed), margin_over_seeds(theirs.by_seed)]
    return Estimate(mean, math.hypot(margin_over_prompts(mean, shifts, bounds), *of_seeds) / Z, (), shifts, bounds)


def weighted_shifts(estimates: Sequence[Estimate], weights: Sequence[float]) -> Shifts | None:
    total: dict[Hashable, float] = defaultdict(float)
    for each, weight in zip(estimates, weights, strict=True):
        if each.shifts is None:
            return None
        for prompt, shift in each.shifts.items():
            total[prompt] += weight * shift
    return dict(total)


def margin_over_prompts(mean: float, shifts: Shifts, bounds: Bounds) -> float:
    """From the jackknife's standard error. With one value for each prompt, that is the usual one."""
    n = len(shifts)
    return margin_from(mean, math.sqrt((n - 1) / n * math.fsum(each**2 for each in shifts.values())), n, bounds)


def margin_from(mean: float, stderr: float, n: int, bounds: Bounds) -> float:
    """Within bounds, the longer side of Wilson's interval, with the values' own variance in place of p(1 − p)."""
    if bounds is None:
        return student_t(n - 1) * stderr
    (low, high), pull = bounds, Z**2 / (n + Z**2)
    half_width = math.hypot((1 - pull) * Z * stderr * math.sqrt((n - 1) / n), pull * (high - low) / 2)
    return pull * abs((low + high) / 2 - mean) + half_width


def margin_over_seeds(means: Sequence[float]) -> float:
    n = len(means)
    return student_t(n - 1) * float(np.std(means, ddof=1)) / math.sqrt(n) if n > 1 else 0.0


@functools.cache
def student_t(degrees: int) -> float:
    """The 97.5% point. With t = √degrees · tan θ, the density is a power of cos θ, which is summed in small steps."""
    edges = np.linspace(0, min(math.pi / 2, 10 / math.sqrt(degrees)), 20_001)
    areas = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (degrees - 1))
    return math.sqrt(degrees) * math.tan(np.interp(0.95 * areas[-1], areas, edges[1:]))


def with_margin(mean: float, margin: float | None, digits: int, sign: str = "") -> str:
    """With as many more digits as the margin needs. Values that are all the same show no error, so they get no ±."""
    for shown in range(digits, MOST_DIGITS + 1):
        if margin and round(margin, shown):
            return f"{mean:{sign}z.{shown}f} ± {margin:.{shown}f}"
    return f"{mean:{sign}z.{digits}f}"


def is_pass_or_fail(name: str, values: Sequence[float | None]) -> bool:
    """Such a reward is a rate, and is not certain just because every prompt passed."""
    return name == "reward" and set(values) <= {0, 1, None}


def summarize(name: str, values: Sequence[float | None], is_rate: bool = False) -> dict[str, Any]:
    """{name, name_stderr, name_margin} for eval.jsonl, with None for what too few values cannot tell."""
    known = [value for value in values if value is not None]
    mean = statistics.fmean(known) if known and values.count(None) <= MOST_UNUSABLE * len(values) else None
    stderr = margin = None
    if mean is not None and len(known) > 1:
        stderr = statistics.stdev(known) / math.sqrt(len(known))
        margin = margin_from(mean, stderr, len(known), RATE if is_rate or is_pass_or_fail(name, known) else None)
    return {name: mean, f"{name}_stderr": stderr, f"{name}_margin": margin}
