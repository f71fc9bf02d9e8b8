"""A run's stored numbers as estimates. Each gets its interval from the values of the prompts that it is the mean of."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from leandpo.evaluation.intervals import RATE, Estimate, Z, estimate, is_pass_or_fail, margin_from, mean_of_seeds
from leandpo.evaluation.runs import read_lines, samples_file
from leandpo.runtime.metrics import read_by_example

EVALUATED = ("kl", "length", "reward", "win_rate")
JUDGED = "counters/judged"  # the prompts that a win rate rests on
FINISHED = "counters/finished"  # the share of the samples
LENGTH_BINS = 4

Row = dict[str, Any]
Curve = dict[int, Estimate]  # by examples seen
Points = dict[float, Estimate]


def has_win_rate(row: Row) -> bool:
    return row.get("win_rate") is not None


def lines_of(row: Row) -> list[Row]:
    """One for each prompt, unless that file is gone."""
    return read_lines(samples_file(row["folder"], row))


def read_curves(metrics: list[Row], results: list[Row], folder: Path) -> dict[str, Curve]:
    """From a run's rows of metrics.jsonl and eval.jsonl. Its folder has the values behind them."""
    curves: dict[str, Curve] = defaultdict(dict)
    by_example = read_by_example(folder) if metrics else {}
    for record in metrics:
        examples = record["counters/examples"]
        for name, value in record.items():
            curves[name][examples] = held_out(name, value, by_example.get(examples, {}))
    for row in results:
        if has_win_rate(row):
            curves[JUDGED][row["examples"]] = Estimate(n_judged(row), None)
        curves[FINISHED][row["examples"]] = Estimate(row["finished"], None)
        lines = lines_of(row)
        for name in EVALUATED:
            if row.get(name) is not None:
                basis = frozenset([row["reference"]] if name == "kl" and row.get("reference") else [])
                curves[name][row["examples"]] = replace(sampled(name, row, lines), basis=basis)
    return curves


def held_out(name: str, mean: float, by_example: Row) -> Estimate:
    """A metric that training logged. Only those of its evaluations have values by example."""
    own_name = name.replace("_eval/", "/").removesuffix("/eval")
    values = by_example.get(own_name, []) if own_name != name else []
    if not have_mean(values, mean):
        return Estimate(mean, None)
    found = estimate(values, by_example["counters/prompt"], is_rate=name.endswith("/accuracies"))
    return replace(found, basis=frozenset(by_example.get("counters/example", [])))


def sampled(name: str, row: Row, lines: list[Row]) -> Estimate:
    """Rows are only compared if they have the same prompts in the same order, so a line's number names its prompt."""
    values, is_win_rate = values_of(name, row, lines), name == "win_rate"
    if values:
        return estimate(values, is_rate=is_win_rate or is_pass_or_fail(name, values))
    margin, stderr = row.get(f"{name}_margin"), row.get(f"{name}_stderr")
    if margin is None and stderr is not None:  # an earlier release wrote none
        n = n_judged(row) if is_win_rate else row["n_prompts"]
        margin = margin_from(row[name], stderr, n, RATE if is_win_rate else None)
    return Estimate(row[name], None if margin is None else margin / Z)


def values_of(name: str, row: Row, lines: list[Row]) -> list[float | None]:
    values = [line.get("win" if name == "win_rate" else name) for line in lines]
    return values if len(values) == row.get("n_prompts") and have_mean(values, row[name]) else []


def have_mean(values: Sequence[float | None], mean: float) -> bool:
    """Or they are missing, or left from another evaluation."""
    known = [value for value in values if value is not None]
    return bool(known) and math.isclose(statistics.fmean(known), mean, rel_tol=1e-9, abs_tol=1e-9)


def n_judged(row: Row) -> int:
    return int(row["wins"] + row["ties"] + row["losses"])


def average(curves: Sequence[dict[Any, Estimate]]) -> dict[Any, Estimate]:
    """Over seeds, at the points that all of them have."""
    shared = set.intersection(*map(set, curves)) if curves else set()
    return {point: mean_of_seeds([curve[point] for curve in curves]) for point in sorted(shared)}


def win_rates(results: list[list[Row]], tempered: list[list[Row]], shown: set[int]) -> dict[str, dict[int, Points]]:
    """Of each seed's rows: those at the table's temperature, and those at any. `shown` are the checkpoints."""
    by_temperature = {}
    for at in shown:
        seeds = [{row["temperature"]: row for row in rows if row["examples"] == at} for rows in tempered]
        points = [{key: sampled("win_rate", row, lines_of(row)) for key, row in rows.items()} for rows in seeds]
        by_temperature[at] = average(points)
    return {"temperature": by_temperature, "length": {at: win_rate_by_length(results, at) for at in shown}}


def win_rate_by_length(results: Sequence[list[Row]], examples: int) -> Points:
    """By how many characters longer than its rival a sample is: each quarter of the samples, at its median."""
    seeds = []
    for row in (row for rows in results for row in rows if row["examples"] == examples):
        if not values_of("win_rate", row, lines := lines_of(row)):
            return {}
        judged = [(prompt, line) for prompt, line in enumerate(lines) if line.get("win") is not None]
        seeds.append([(len(line["sample"]) - len(line["against"]), prompt, line["win"]) for prompt, line in judged])
    gaps = np.array([gap for seed in seeds for gap, _, _ in seed])
    edges = np.quantile(gaps, np.arange(1, LENGTH_BINS) / LENGTH_BINS)
    points = {}
    for number in range(LENGTH_BINS):
        own = [{prompt: win for gap, prompt, win in seed if edges.searchsorted(gap) == number} for seed in seeds]
        if estimates := [estimate(list(wins.values()), wins, is_rate=True) for wins in own if wins]:
            points[float(np.median(gaps[edges.searchsorted(gaps) == number]))] = mean_of_seeds(estimates)
    return points
