"""What training and eval.py stored, as the report's rows: what may be compared, and which runs are seeds of one."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import fmean
from typing import Any

from leandpo.batching import Start
from leandpo.checksums import stable_hash
from leandpo.data.messages import transcript
from leandpo.errors import UserError, printable
from leandpo.evaluation.intervals import MOST_UNUSABLE, Estimate, Values, bounds_of, estimate, mean_of_seeds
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
from leandpo.model.checkpoint_info import BEST, FINAL, read_progress
from leandpo.runtime.log import METRICS, SAMPLES, read_by_example
from leandpo.runtime.settings import settings_of, without_places

JUDGED, FINISHED = "counters/judged", "counters/finished"
CONTEST = {"judge", "opponent", "response to beat"}  # the part of a basis that only a win rate rests on
WIN_RATE_AT = "win_rate at "  # and a temperature: a metric for each one that was evaluated
Curves = dict[str, dict[int, Estimate]]  # by metric and examples seen
# Online, an update or evaluation in which all samples tie has a reward but no loss.
LEADING = (FINISHED, "reward/eval", "loss/eval", "reward/train", "loss/train")
Settings = dict[str, Any]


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
    rows = [(run, row) for run in runs for row in rows_of(run)]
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


def rows_of(run: Run) -> list[Row]:
    """Of a named checkpoint: its own, and the earlier ones that are on the same prompts."""
    rows = [row for row in read_results(run.folder) if row["examples"] <= run.end and is_current(run, row)]
    asked = {row.get("prompts_hash") for row in rows if run.end in (math.inf, row["examples"])}
    return [row for row in rows if row.get("prompts_hash") in asked]


def keep_one_basis(results: list[Result]) -> None:
    """The latest checkpoint sets the basis. A result on another loses its win rate, or if more is shown, is refused."""
    first: dict[str, Result] = {}  # that has each part of the basis
    none_is_cut = all(result.row["finished"] >= 1 - MOST_UNUSABLE for result in results if result.is_shown)
    for result in sorted(results, key=lambda result: (not result.is_shown, -result.row["examples"])):
        for key in result.basis:
            first.setdefault(key, result)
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
                curves[f"{WIN_RATE_AT}{result.row['temperature']}"][examples] = value
    return curves


def training_curves(run: Run) -> Curves:
    """Only the metrics of its evaluations have values by example, and so a ±."""
    file, by_example = run.folder / METRICS, read_by_example(run.folder)
    if run.checkpoints and file.stat().st_size < read_progress(run.last).log_sizes.get(METRICS, 0):
        say(f"WARNING: {file} is shorter than when {run.last.name} was saved, so its curves end early.")
    curves: Curves = defaultdict(dict)
    for record in (each for each in read_lines(file) if each["counters/examples"] <= run.end):
        columns = by_example.get(examples := record["counters/examples"], {})
        for name, mean in record.items():
            if not isinstance(mean, int | float):  # a fork may log text
                continue
            column, found = name.replace("_eval/", "/").removesuffix("/eval"), Estimate(mean)
            if column != name and have_mean(values := columns.get(column, []), mean):
                found = estimate(values, columns["counters/prompt"], bounds_of(name, values))
                found = replace(found, basis=frozenset(columns.get("counters/example", [])))
            if "eval" in name or examples not in curves[name]:  # a batch's later updates know its samples already
                curves[name][examples] = found
    return curves


# ---- Runs that differ in their seed alone: one group, with a label and with numbers averaged over the seeds


@dataclass
class Group:
    label: str
    runs: Sequence[Run]  # in the order of their seeds. A start model has none
    curves: Curves  # at the points that all its seeds have
    ends: Sequence[int]  # each seed's last evaluated checkpoint, in examples seen
    finals: dict[str, Estimate]  # by metric, at those checkpoints
    best_of: int = 1
    sampled: Run | None = None  # of a start model: the run that has its samples

    @classmethod
    def of(cls, label: str, runs: list[Run], results: list[Result], best_of: int) -> "Group":
        """Seeds are compared at the last point that they share, unless each stopped where it had no more to gain."""
        seeds = [curves_of(run, results, best_of) for run in runs]
        curves = averaged(label, seeds)
        have_ended = all(run.checkpoints and run.last.name in (FINAL, BEST) for run in runs)
        have_stopped = have_ended and any(map(stops_early, runs))
        ends = list(map(last_of, seeds)) if have_stopped else [last_of(curves)] * len(runs)
        finals = {}
        for name in seeds[0]:
            at_ends = [own[name][end] for own, end in zip(seeds, ends, strict=True) if end in own.get(name, {})]
            if len(at_ends) == len(seeds):
                finals[name] = mean_of_seeds(at_ends)
        return cls(label, runs, curves, ends, finals, best_of)

    @property
    def loss(self) -> str:
        return str(self.runs[0].config.loss.get("name", "loss"))


def last_of(curves: Curves) -> int:
    return next((max(curves[name]) for name in LEADING if name in curves), 0)


def samples_of(group: Group, results: list[Result]) -> dict[str, str]:
    """By prompt, at the group's last checkpoint and first seed. From eval.py if it has run, else from training."""
    run, examples = group.sampled or group.runs[0], group.ends[0]
    place = examples, group.best_of
    if shown := [result for result in results if result.is_shown]:
        rows = [each.row for each in shown if each.run is run and (each.row["examples"], each.row["best_of"]) == place]
        lines = [line for row in rows for line in read_lines(samples_file(run.folder, row))]
    else:
        logged = read_lines(run.folder / SAMPLES)
        lines = [line for line in logged if line["table"] == "policy_samples" and line["step"] == examples]
    return {transcript(line["prompt"]): line["sample"] for line in lines if "sample" in line}


def make_groups(runs: list[Run], results: list[Result], renames: dict[str, str], ignore_code: bool) -> list[Group]:
    """The start models come first."""
    setups = same_setups(runs, ignore_code)
    labels = [renamed(label, renames) for label in make_labels([settings for settings, _ in setups])]
    groups = []
    for label, (_, seeds) in sorted(zip(labels, setups, strict=True), key=lambda each: sort_key(each[1][0])):
        seeds.sort(key=lambda run: run.config.seed)
        for one, other in pairwise(seeds):
            if one.config.seed == other.config.seed:
                raise UserError(f"{one.path} and {other.path} have the same settings and seed: leave one out")
        label = f"{label} ({seeds[0].folder})" if labels.count(label) > 1 else label
        for n in sorted({1, *(each.row["best_of"] for each in results if each.is_shown and each.run in seeds)}):
            groups.append(Group.of(label if n == 1 else f"{label}, best of {n}", seeds, results, n))
    return [*start_groups(groups, renames), *groups]


def stops_early(run: Run) -> bool:
    return bool(run.config.early_stopping.metric or read_progress(run.last).ends_early)


def averaged(label: str, seeds: list[Curves]) -> Curves:
    points = [{(name, x) for name, curve in each.items() for x in curve} for each in seeds]
    if any(each != points[0] for each in points):
        say(f"{label}: its seeds were not all measured at the same points, and its curves have only the shared ones.")
    curves: Curves = {}
    for name, x in sorted(set.intersection(*points)):
        curves.setdefault(name, {})[x] = mean_of_seeds([each[name][x] for each in seeds])
    return curves


def same_setups(runs: list[Run], ignore_code: bool) -> list[tuple[Settings, list[Run]]]:
    """The runs that have the same settings but for the seed, and the same data, weights and code by content."""
    by_setup: dict[str, tuple[Settings, list[Run]]] = {}
    for run in runs:
        settings = settings_of(run.as_typed) if run.as_typed else {"loss.name": run.config.loss.name}
        settings.pop("seed", None)
        setup = sorted(without_places(settings).items()), sorted(run.config.run_info.fingerprints.items())
        by_setup.setdefault(repr([setup, Start.of(run.config)]), (settings, []))[1].append(run)
    codes = {run: code_of(run) for run in runs if not ignore_code}
    for loss in {run.config.loss.get("_target_") for run in codes}:
        if len({code for run, code in codes.items() if code and run.config.loss.get("_target_") == loss}) > 1:
            say(f"WARNING: the runs of {loss} differ in their code too: see code.diff, or give --ignore-code.")
    setups = []
    for settings, seeds in by_setup.values():
        versions = dict.fromkeys(map(codes.get, seeds))
        if len(versions.keys() - {None}) < 2:  # code that was not recorded is taken to be that of the other seeds
            setups.append((settings, seeds))
            continue
        for code in versions:
            setups.append((settings | {"code": code or "unknown"}, [run for run in seeds if codes[run] == code]))
    return setups


def code_of(run: Run) -> str | None:
    """A short hash of the versions that trained it. None if they were not recorded."""
    versions = [dict(version) for version in run.config.run_info.get("code", []) if len(version) > 1]
    if versions:
        versions[0]["from"] = 0
    return f"{stable_hash([sorted(each.items()) for each in versions]):016x}"[-6:] if versions else None


def start_groups(groups: list[Group], renames: dict[str, str]) -> list[Group]:
    """One for each model that runs started from, with what they measured of it before their first update."""
    by_weights = defaultdict(list)
    for group in groups:
        if group.best_of == 1 and (weights := group.runs[0].config.run_info.fingerprints.get("start weights")):
            by_weights[weights].append(group)
    starts = []
    for own in by_weights.values():
        model = own[0].runs[0].config.model
        label = "start" if len(by_weights) == 1 else f"start ({model.archive or model.name_or_path})"
        starts.append(start_group(renamed(label, renames), own))
    return [start for start in starts if start.finals]


def start_group(label: str, groups: list[Group]) -> Group:
    def at_start(name: str) -> list[Estimate]:
        return [group.curves[name][0] for group in groups if 0 in group.curves.get(name, {})]

    def agree(name: str) -> bool:
        return all(math.isclose(a.mean, b.mean, rel_tol=1e-4, abs_tol=1e-4) for a, b in pairwise(at_start(name)))

    fullest = max(groups, key=lambda group: sum(0 in group.curves.get(name, {}) for name in MEASURES))
    own, has_samples = fullest.curves, any(FINISHED in group.finals for group in groups)
    finals = {name: own[name][0] for name in (*MEASURES, JUDGED, FINISHED) if 0 in own.get(name, {})}
    if has_samples and not finals:
        say(f"{label}: it has not been sampled. Run eval.py with include_start=true.")
    if not all(map(agree, MEASURES)):
        say(f"{label}: the runs measured it differently, as in another precision. This row is {fullest.label}'s start.")
    finals |= {name: own[name][0] for name in own if name.startswith(WIN_RATE_AT) and 0 in own[name]}
    logged = ["rewards_eval/accuracies", *([] if has_samples else ["loss/eval"])]
    logged += [] if any("reward" in group.finals for group in groups) else ["reward/eval"]
    for name in filter(at_start, logged):
        if agree(name) and len(at_start(name)) == sum(name in group.curves for group in groups):
            finals[name] = at_start(name)[0]
        else:
            say(f"{label}: the runs' {name} differ before training, or some have none, so this row has none.")
    return Group(label, [], {}, [0], finals, sampled=fullest.runs[0])


def make_labels(settings: list[Settings]) -> list[str]:
    """The loss's name, and the keys whose values tell that loss's groups apart, such as "dpo β=0.1"."""
    labels = []
    for own in settings:
        peers = [other for other in settings if other.get("loss.name") == own.get("loss.name")]
        varied = [key for key in own if any(tells_apart(key, own, other) for other in peers)]
        values = [f"{'β' if key == 'loss.beta' else key.removeprefix('loss.')}={own[key]}" for key in varied]
        labels.append(" ".join([str(own.get("loss.name", "loss")), *values]))
    return labels


def tells_apart(key: str, own: Settings, other: Settings) -> bool:
    """Beside a run without adapters, adapter.name=lora says enough, and LoRA's own keys add nothing."""
    kind = f"{key.partition('.')[0]}.name"
    return other.get(key) != own[key] and (key in other or key == kind or other.get(kind) == own.get(kind))


def renamed(label: str, renames: dict[str, str]) -> str:
    for old, new in renames.items():
        label = label.replace(old, new)
    return label


def sort_key(settings: Settings) -> tuple[str, list[float]]:
    """By loss, then by value: as text, β=10 would come before β=5."""
    numbers = [value for _, value in sorted(settings.items()) if type(value) in (int, float)]
    return str(settings.get("loss.name")), numbers
