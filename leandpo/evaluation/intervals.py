"""Means with 95% confidence intervals, over prompts and over seeds. docs/evaluation.md states the method."""

import functools
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean, stdev

import numpy as np

Z = NormalDist().inv_cdf(0.975)
MOST_DIGITS = 6  # a smaller spread is float32's rounding
MOST_UNUSABLE = 0.05  # of a mean's values. They are seldom missing by chance, so with more there is no figure
RATE = (0.0, 1.0)

Values = Sequence[float | None]  # None is no value
Bounds = tuple[float, float] | None


@dataclass(frozen=True)
class Estimate:
    mean: float
    margin: float | None = None  # what follows the ±. None: the error over prompts is not known
    by_seed: tuple[float, ...] = ()  # each run's own mean, if there are several
    shifts: dict[Hashable, float] | None = None  # by prompt: how far the mean falls without that prompt
    bounds: Bounds = None
    basis: frozenset[str] = frozenset()  # a KL's reference, or an accuracy's examples. Empty if that is not known


def bounds_of(name: str, values: Values) -> Bounds:
    """A reward that passes or fails is a rate too, and is not certain just because every prompt passed."""
    is_rate = name.endswith(("win_rate", "/accuracies")) or (name == "reward" and set(values) <= {0, 1, None})
    return RATE if is_rate else None


def summarize(name: str, values: Values) -> dict[str, float | None]:
    """For eval.jsonl, with None for what too few values cannot tell."""
    known = [value for value in values if value is not None]
    mean = fmean(known) if known and values.count(None) <= MOST_UNUSABLE * len(values) else None
    stderr = margin = None
    if mean is not None and len(known) > 1:
        stderr = stdev(known) / math.sqrt(len(known))
        margin = margin_from(mean, stderr, len(known), bounds_of(name, known))
    return {name: mean, f"{name}_stderr": stderr, f"{name}_margin": margin}


def estimate(values: Values, prompts: Sequence[Hashable] = (), bounds: Bounds = None) -> Estimate:
    """Of one run. Each value has a prompt of its own unless they are named."""
    by_prompt = defaultdict(list)
    for prompt, value in zip(prompts or range(len(values)), values, strict=True):
        if value is not None:
            by_prompt[prompt].append(value)
    known = [value for value in values if value is not None]
    mean = fmean(known)
    if len(by_prompt) < 2:
        return Estimate(mean)
    shifts = {key: (math.fsum(own) - len(own) * mean) / (len(known) - len(own)) for key, own in by_prompt.items()}
    return Estimate(mean, over_prompts(mean, shifts, bounds), (), shifts, bounds)


def mean_of_seeds(runs: Sequence[Estimate]) -> Estimate:
    """The seeds answer the same prompts, so they are averaged for each prompt before its error is taken."""
    if len(runs) == 1:
        return runs[0]
    means, margins = tuple(run.mean for run in runs), [run.margin for run in runs if run.margin is not None]
    basis = frozenset[str]().union(*(run.basis for run in runs if all(each.basis for each in runs)))
    if len(margins) < len(runs):  # the spread of the seeds alone would pass for the whole error
        return Estimate(fmean(means), None, means, basis=basis)
    shifts = weighted_shifts(runs, [1 / len(runs)] * len(runs))
    bounds = RATE if all(run.bounds for run in runs) else None
    # Without the prompts' own values, the seeds are taken to err alike on each, which is the worst case.
    of_prompts = over_prompts(fmean(means), shifts, bounds) if shifts else fmean(margins)
    return Estimate(fmean(means), math.hypot(of_prompts, over_seeds(means)), means, shifts, bounds, basis)


def difference(ours: Estimate, theirs: Estimate, same_seeds: bool = False) -> Estimate:
    """Prompt by prompt, and with `same_seeds` also seed by seed."""
    mean, shifts = ours.mean - theirs.mean, weighted_shifts([ours, theirs], [1, -1])
    if not shifts:
        return Estimate(mean)
    of_prompts = over_prompts(mean, shifts, (-1, 1) if ours.bounds and theirs.bounds else None)
    by_seed = [np.subtract(ours.by_seed, theirs.by_seed).tolist()] if same_seeds else [ours.by_seed, theirs.by_seed]
    return Estimate(mean, math.hypot(of_prompts, *map(over_seeds, by_seed)))


def weighted_shifts(estimates: Sequence[Estimate], weights: Sequence[float]) -> dict[Hashable, float] | None:
    total: dict[Hashable, float] = defaultdict(float)
    for each, weight in zip(estimates, weights, strict=True):
        if each.shifts is None:
            return None
        for prompt, shift in each.shifts.items():
            total[prompt] += weight * shift
    return total


def over_prompts(mean: float, shifts: dict[Hashable, float], bounds: Bounds) -> float:
    """From the jackknife's standard error. With one value for each prompt, that is the usual one."""
    n = len(shifts)
    return margin_from(mean, math.sqrt((n - 1) / n) * math.hypot(*shifts.values()), n, bounds)


def over_seeds(means: Sequence[float]) -> float:
    n = len(means)
    return student_t(n - 1) * float(np.std(means, ddof=1)) / math.sqrt(n) if n > 1 else 0.0


def margin_from(mean: float, stderr: float, n: int, bounds: Bounds) -> float:
    """Within bounds, the longer side of Wilson's interval, with the values' own variance in place of p(1 − p)."""
    if bounds is None:
        return student_t(n - 1) * stderr
    (low, high), pull = bounds, Z**2 / (n + Z**2)
    half_width = math.hypot((1 - pull) * Z * stderr * math.sqrt((n - 1) / n), pull * (high - low) / 2)
    return pull * abs((low + high) / 2 - mean) + half_width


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
