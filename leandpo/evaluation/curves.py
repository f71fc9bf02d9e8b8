"""Runs' stored numbers: which can stand in one table, and each with an interval from its prompts' own values."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, combinations
from pathlib import Path
from typing import Any

import numpy as np

from leandpo.data.records import stable_hash
from leandpo.errors import UserError, printable
from leandpo.evaluation.intervals import (
    MOST_UNUSABLE,
    RATE,
    Estimate,
    Z,
    estimate,
    is_pass_or_fail,
    margin_from,
    mean_of_seeds,
)
from leandpo.evaluation.runs import RESULTS, Run, checkpoint_identity, read_lines, read_results, samples_file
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


def say(line: str) -> None:
    """Labels and folders' names may come from someone else's runs."""
    print(printable(line))


def place_of(row: Row) -> str:
    return f"{row['folder']} after {row['examples']} examples at temperature {row['temperature']:g}"


def current_rows(run: Run) -> list[Row]:
    rows = []
    for row in read_results(run.folder):
        row["folder"], checkpoint = run.folder, run.checkpoints.get(row["examples"])
        if row["unusable"] > MOST_UNUSABLE * (row["unusable"] + n_judged(row)):
            say(f"{place_of(row)} has no win rate: {row['unusable']} of its verdicts are unusable.")
            row["win_rate"] = None
        if row.get("unscored") and row["reward"] is None:
            say(f"{place_of(row)} has no reward: {row['unscored']} of its texts are too long for the reward model.")
        now = checkpoint_identity(checkpoint, row["examples"]) if checkpoint else {}
        if all(row.get(key, value) == value for key, value in now.items()):
            # A row names a model that it was up against, but the data's responses are only in its samples' file.
            lines = lines_of(row) if row.get("against") == "chosen" and has_win_rate(row) else []
            if values_of("win_rate", row, lines):
                row["responses_to_beat"] = stable_hash([line.get("against") for line in lines])
            rows.append(row)
        else:
            say(f"{place_of(row)} is left out: it is of other weights than are there now. Run eval.py.")
    return rows


def differences(row: Row, other: Row) -> list[str]:
    """What two rows would have to share to stand in one table."""
    agree = {key: row.get(key) == other.get(key) for key in ("n_prompts", "prompts_hash", "max_new_tokens", "code")}
    agree["max_new_tokens"] |= min(row["finished"], other["finished"]) >= 1 - MOST_UNUSABLE  # it has cut next to none
    ours, theirs = (each.get("reward_model_hash") or each.get("reward_model") for each in (row, other))
    # A row that does not say is from a release that misread some texts, or scored them in part.
    agree["reward_model"] = ours == theirs and {row.get("corrected"), other.get("corrected")} != {True, None}
    return [key for key in agree if not agree[key]]


def results_at(runs: Sequence[Run], temperature: float | None, results: list[list[Row]]) -> list[list[Row]]:
    """Each run's rows of eval.jsonl at one temperature. Rows that measure different things are never drawn together."""
    found = sorted({row["temperature"] for rows in results for row in rows})
    if temperature is None:
        temperature = found[0] if len(found) == 1 else 1.0
    if found and temperature not in found:
        raise UserError(f"nothing was evaluated at temperature {temperature:g}: give --temperature one of {found}")
    results = [[row for row in rows if row["temperature"] == temperature] for rows in results]
    placed = list(chain(*results))
    for first, row in combinations(placed, 2):
        if differing := differences(row, first):
            raise UserError(
                f"{place_of(first)} and {place_of(row)} were evaluated with another {', '.join(differing)}: "
                f"run eval.py on both with the same options, max_new_tokens too, or delete a stale line of {RESULTS}"
            )
    if len(pickers := {row["picked_by_hash"]: place_of(row) for row in placed if row["best_of"] > 1}) > 1:
        raise UserError(
            f"the best of N of {' and '.join(pickers.values())} were picked by different rewards: "
            f"run eval.py on them with the same best_of_model, or delete a stale line of {RESULTS}"
        )
    keep_one_contest(list(filter(has_win_rate, placed)))
    if len({row.get("reference") for row in placed} - {None}) > 1:
        say("These runs' KLs are from different references. eval.py's reference= gives them a common one.")
    for run, rows in zip(runs, results, strict=True):
        if placed and not rows:
            say(f"{run.folder} has not been evaluated at temperature {temperature:g}.")
    return results


def keep_one_contest(rows: list[Row]) -> None:
    """Clears the win rates that have another judge or opponent than the latest checkpoint's."""
    latest = max(rows, key=lambda row: (row["examples"], "responses_to_beat" in row), default={})
    for row in rows:
        if not same_contest(row, latest):
            say(
                f"The win rate of {place_of(row)} is left out: it has another judge or opponent than "
                f"{place_of(latest)}, or other chosen responses. eval.py's against= or datasets= gives them the same."
            )
            row["win_rate"] = None


def same_contest(row: Row, other: Row) -> bool:
    """Rounds of iterative DPO have the same prompts, but each its own chosen responses."""
    keys = ["judge", "against", *{"responses_to_beat"} & row.keys() & other.keys()]
    return all(row.get(key) == other.get(key) for key in keys)


def measured_alike(shown: list[Row], rows: list[Row]) -> list[Row]:
    """The win rates, at any temperature, that can be set beside those that the table shows."""
    beside, alike = {(row["examples"], row["best_of"]): row for row in shown if has_win_rate(row)}, []
    for row in filter(has_win_rate, rows):
        if (other := beside.get((row["examples"], row["best_of"]))) is None:
            continue
        same_picker = row.get("picked_by_hash") == other.get("picked_by_hash")
        if same_picker and same_contest(row, other) and not differences(row, other):
            alike.append(row)
        else:
            say(f"The win rate of {place_of(row)} is left out: it was measured with other options than the table's.")
    return alike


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
