"""What training and eval.py stored, as curves of estimates, and the rule for what may be compared."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from leandpo.data.records import stable_hash
from leandpo.errors import UserError, printable
from leandpo.evaluation.intervals import MOST_UNUSABLE, Estimate, Values, bounds_of, estimate
from leandpo.evaluation.runs import (
    MEASURES,
    Row,
    Run,
    missing_figures,
    place_of,
    read_lines,
    read_results,
    samples_file,
)
from leandpo.model.checkpoint_info import read_progress
from leandpo.runtime.metrics import METRICS, read_by_example

JUDGED, FINISHED = "counters/judged", "counters/finished"
CONTEST = {"judge", "opponent", "response to beat"}  # the part of a basis that only a win rate rests on
Curves = dict[str, dict[Any, Estimate]]  # by metric and examples seen. "win_rate after <examples>" is by temperature


@dataclass
class Result:
    """A row of eval.jsonl."""

    run: Run
    row: Row
    estimates: dict[str, Estimate]
    basis: dict[str, Any]  # how it was measured
    is_shown: bool  # at the report's temperature

    def __str__(self) -> str:
        return f"{self.run.folder} ({place_of(self.row)})"


def say(line: str) -> None:
    """Labels and folders' names may come from someone else's runs."""
    print(printable(line))


def comparable_results(runs: list[Run], temperature: float | None) -> list[Result]:
    rows = [(run, row) for run in runs for row in read_results(run.folder) if is_current(run, row)]
    found = sorted({row["temperature"] for _, row in rows})
    if temperature is None:
        temperature = found[0] if len(found) == 1 else 1.0
    if found and temperature not in found:
        raise UserError(f"nothing was evaluated at temperature {temperature:g}: give --temperature one of {found}")
    results = [read_result(run, row, is_shown=row["temperature"] == temperature) for run, row in rows]
    for run in runs:
        if found and not any(result.is_shown and result.run is run for result in results):
            say(f"{run.folder} has not been evaluated at temperature {temperature:g}.")
    keep_one_basis([result for result in results if result.is_shown or "win_rate" in result.estimates])
    return results


def keep_one_basis(results: list[Result]) -> None:
    """The latest checkpoint sets the basis. A result on another loses its win rate, or if more is shown, is refused."""
    first: dict[str, Result] = {}  # that has each part of the basis
    none_is_cut = all(result.row["finished"] >= 1 - MOST_UNUSABLE for result in results if result.is_shown)
    for result in sorted(results, key=lambda result: (not result.is_shown, -result.row["examples"])):
        first = dict.fromkeys(result.basis, result) | first
        differing = [key for key, value in result.basis.items() if value != first[key].basis[key]]
        if none_is_cut and result.row["finished"] >= 1 - MOST_UNUSABLE:
            differing = [key for key in differing if key != "max_new_tokens"]
        if not differing:
            continue
        problem = f"{result} and {first[differing[0]]} were evaluated with another {', '.join(differing)}"
        advice = "Run eval.py on both with the same options"
        if result.is_shown and not CONTEST.issuperset(differing):
            raise UserError(f"{problem}. {advice}, max_new_tokens too, or delete a stale line of eval.jsonl")
        say(f"{problem}, so the first has no win rate. {advice}, against= or datasets= too.")
        del result.estimates["win_rate"], result.estimates[JUDGED]


def is_current(run: Run, row: Row) -> bool:
    now = run.checkpoint_hash(row["examples"])
    if now and row.get("checkpoint_hash", now) != now:
        say(f"{run.folder} ({place_of(row)}) is left out: it is of other weights than are there now. Run eval.py.")
        return False
    return True


def read_result(run: Run, row: Row, is_shown: bool) -> Result:
    """Only results on the same prompts in the same order meet, so a line's number names its prompt."""
    basis = {key: row.get(key) for key in ("n_prompts", "prompts_hash", "max_new_tokens", "code")}
    basis["reward_model"] = row.get("reward_model_hash")
    basis |= {"best_of_model": row["picked_by_hash"]} if row["best_of"] > 1 else {}
    result = Result(run, row, {FINISHED: Estimate(row["finished"])}, basis, is_shown)
    lines = read_lines(samples_file(run.folder, row))
    for name, column in MEASURES.items():
        if row[name] is not None:
            values = [line.get(column) for line in lines]
            is_known = len(values) == row["n_prompts"] and have_mean(values, row[name])
            stored = Estimate(row[name], row.get(f"{name}_margin"))
            found = estimate(values, bounds=bounds_of(name, values)) if is_known else stored
            result.estimates[name] = replace(found, basis=frozenset([row["reference"]] if name == "kl" else []))
    if "win_rate" in result.estimates:
        result.estimates[JUDGED] = Estimate(row["wins"] + row["ties"] + row["losses"])
        basis |= {"judge": row["judge"], "opponent": row["against"]}
        if row["against"] == "chosen" and result.estimates["win_rate"].shifts:  # each round of DPO has its own
            basis["response to beat"] = stable_hash([line.get("against") for line in lines])
    for reason in missing_figures(row):
        say(f"{result}: {reason}")
    return result


def have_mean(values: Values, mean: float) -> bool:
    """Or they are missing, or left from another evaluation."""
    known = [value for value in values if value is not None]
    return bool(known) and math.isclose(fmean(known), mean, rel_tol=1e-9, abs_tol=1e-9)


def curves_of(run: Run, results: list[Result], best_of: int) -> Curves:
    """The best of N samples is another policy than the one that was trained, so it has no training curves."""
    curves = training_curves(run) if best_of == 1 else defaultdict(dict)
    for result in (each for each in results if each.run is run and each.row["best_of"] == best_of):
        examples = result.row["examples"]
        for name, value in result.estimates.items():
            if result.is_shown:
                curves[name][examples] = value
            if name == "win_rate":
                curves[f"win_rate after {examples}"][result.row["temperature"]] = value
    return curves


def training_curves(run: Run) -> Curves:
    """Only the metrics of its evaluations have values by example, and so a ±."""
    file, by_example = run.folder / METRICS, read_by_example(run.folder)
    if run.checkpoints and file.stat().st_size < read_progress(run.last).log_sizes.get(METRICS, 0):
        say(f"WARNING: {file} is shorter than when {run.last.name} was saved, so its curves end early.")
    curves: Curves = defaultdict(dict)
    for record in read_lines(file):
        columns = by_example.get(examples := record["counters/examples"], {})
        for name, mean in record.items():
            column, found = name.replace("_eval/", "/").removesuffix("/eval"), Estimate(mean)
            if column != name and have_mean(values := columns.get(column, []), mean):
                found = estimate(values, columns["counters/prompt"], bounds_of(name, values))
                found = replace(found, basis=frozenset(columns.get("counters/example", [])))
            curves[name][examples] = found
    return curves
