"""What training and eval.py stored, as one table of estimates for each run, and the rule for what may be compared."""

import math
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, NamedTuple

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

JUDGED, FINISHED, BY_TEMPERATURE = "counters/judged", "counters/finished", "win rate by temperature"
CONTEST = {"judge", "opponent", "response to beat"}  # the part of a basis that only a win rate rests on


class Point(NamedTuple):
    metric: str
    examples: int
    temperature: float | None = None  # only for BY_TEMPERATURE


Table = dict[Point, Estimate]


@dataclass
class Result:
    """A row of eval.jsonl."""

    run: Run
    row: Row
    estimates: dict[str, Estimate]
    basis: dict[str, Any]  # how it was measured
    is_shown: bool = False  # at the report's temperature

    def __str__(self) -> str:
        return f"{self.run.folder} ({place_of(self.row)})"


def say(line: str) -> None:
    """Labels and folders' names may come from someone else's runs."""
    print(printable(line))


def comparable_results(runs: list[Run], temperature: float | None) -> list[Result]:
    results = [read_result(run, row) for run in runs for row in read_results(run.folder) if is_current(run, row)]
    found = sorted({result.row["temperature"] for result in results})
    if temperature is None:
        temperature = found[0] if len(found) == 1 else 1.0
    if found and temperature not in found:
        raise UserError(f"nothing was evaluated at temperature {temperature:g}: give --temperature one of {found}")
    for result in results:
        result.is_shown = result.row["temperature"] == temperature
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


def read_result(run: Run, row: Row) -> Result:
    """Only results on the same prompts in the same order meet, so a line's number names its prompt."""
    basis = {key: row.get(key) for key in ("n_prompts", "prompts_hash", "max_new_tokens", "code")}
    basis["reward_model"] = row.get("reward_model_hash")
    basis |= {"best_of_model": row["picked_by_hash"]} if row["best_of"] > 1 else {}
    result = Result(run, row, {FINISHED: Estimate(row["finished"])}, basis)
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


def sampled_table(results: list[Result]) -> Table:
    table = {}
    for result in results:
        examples = result.row["examples"]
        if result.is_shown:
            table |= {Point(name, examples): value for name, value in result.estimates.items()}
        if "win_rate" in result.estimates:
            table[Point(BY_TEMPERATURE, examples, result.row["temperature"])] = result.estimates["win_rate"]
    return table


def training_table(run: Run) -> Table:
    """Only the metrics of its evaluations have values by example, and so a ±."""
    file, by_example, table = run.folder / METRICS, read_by_example(run.folder), Table()
    if run.checkpoints and file.stat().st_size < read_progress(run.last).log_sizes.get(METRICS, 0):
        say(f"WARNING: {file} is shorter than when {run.last.name} was saved, so its curves end early.")
    for record in read_lines(file):
        examples = record["counters/examples"]
        columns = by_example.get(examples, {})
        for name, mean in record.items():
            column = name.replace("_eval/", "/").removesuffix("/eval")
            found = Estimate(mean)
            if column != name and have_mean(values := columns.get(column, []), mean):
                found = estimate(values, columns["counters/prompt"], bounds_of(name, values))
                found = replace(found, basis=frozenset(columns.get("counters/example", [])))
            table[Point(name, examples)] = found
    return table
