"""Runs that differ in their seed alone, as one group with a label and with its numbers averaged over the seeds."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, pairwise
from typing import Any

from leandpo.data.records import stable_hash
from leandpo.errors import UserError
from leandpo.evaluation.comparable import current_rows, measured_alike, results_at, say
from leandpo.evaluation.curves import EVALUATED, FINISHED, JUDGED, Curve, Points, Row, average, read_curves, win_rates
from leandpo.evaluation.intervals import Estimate
from leandpo.evaluation.runs import Run, read_lines
from leandpo.runtime.checkpoints import read_progress
from leandpo.runtime.metrics import METRICS
from leandpo.runtime.provenance import history_before
from leandpo.runtime.settings import without_places

START = "start"
# Online, an update or evaluation in which all samples tie has a reward but no loss.
LEADING = (FINISHED, *EVALUATED, "reward/eval", "loss/eval", "reward/train", "loss/train")


@dataclass(frozen=True)
class Group:
    label: str
    loss: str
    n_seeds: int
    curves: dict[str, Curve]  # by the metric's name in metrics.jsonl or eval.jsonl
    best_of: int = 1
    runs: Sequence[Run] = ()  # in the order of their seeds. A start model has none
    win_rates: dict[str, dict[int, Points]] = field(default_factory=dict)  # by what they are drawn against, and when

    @property
    def last(self) -> int:
        """The checkpoint that stands for the group: its last evaluated one."""
        leading = next((name for name in LEADING if name in self.curves), None)
        return max(self.curves[leading]) if leading else 0

    @property
    def is_start(self) -> bool:
        return self.loss == START and not self.runs

    def final(self, metric: str) -> Estimate | None:
        return self.curves.get(metric, {}).get(self.last)


def make_groups(
    runs: Sequence[Run],
    settings: Sequence[dict[str, Any]],
    temperature: float | None,
    renames: Mapping[str, str],
    ignore_code: bool = False,
) -> tuple[list[Group], dict[str, Any] | None]:
    """The groups, and one row of eval.jsonl, for the settings that all share. `settings` are each run's flat config."""
    at_any_temperature = list(map(current_rows, runs))
    results = results_at(runs, temperature, at_any_temperature)
    unseeded = [{key: value for key, value in own.items() if key != "seed"} for own in settings]
    setups = [
        repr([sorted(without_places(own).items()), sorted(run.config.run_info.fingerprints.items())])
        for run, own in zip(runs, unseeded, strict=True)
    ]
    codes = [None] * len(runs) if ignore_code else code_labels(runs, setups)
    members: dict[tuple[str, str | None], list[int]] = defaultdict(list)
    group_settings: dict[object, dict[str, Any]] = {}
    for index, (run, code) in enumerate(zip(runs, codes, strict=True)):
        identity = setups[index], code
        for other in members[identity]:
            if runs[other].config.seed == run.config.seed:
                raise UserError(f"{runs[other].folder} and {run.folder} have the same settings and seed: leave one out")
        members[identity].append(index)
        group_settings.setdefault(identity, unseeded[index] | ({"code": code} if code else {}))

    names = [rename(label, renames) for label in make_labels(list(group_settings.values()))]
    labels = dict(zip(members, names, strict=True))
    groups = []
    for identity, label in sorted(labels.items(), key=lambda each: sort_key(group_settings[each[0]])):
        own = sorted(members[identity], key=lambda index: runs[index].config.seed)
        own_runs, own_results = [runs[i] for i in own], [results[i] for i in own]
        tempered = [measured_alike(results[i], at_any_temperature[i]) for i in own]
        label = f"{label} ({own_runs[0].folder})" if names.count(label) > 1 else label
        for n in sorted({1, *(row["best_of"] for row in chain(*own_results))}):
            groups.append(over_seeds(label if n == 1 else f"{label}, best of {n}", own_runs, own_results, n, tempered))
    by_limit = sorted(chain(*results), key=lambda row: -row["max_new_tokens"])
    return groups, max(by_limit, key=lambda row: row["win_rate"] is not None, default=None)


def over_seeds(label: str, runs: list[Run], results: list[list[Row]], n: int, tempered: list[list[Row]]) -> Group:
    """The best of N samples is another policy than the one that was trained, so it has no training curves."""
    results, tempered = (
        [[row for row in rows if row["best_of"] == n] for rows in each] for each in (results, tempered)
    )
    per_seed = [read_curves(read_metrics(run) if n == 1 else [], results[i], run.folder) for i, run in enumerate(runs)]
    if len({repr({name: list(curve) for name, curve in curves.items()}) for curves in per_seed}) > 1:
        say(f"{label}: its seeds were not all measured at the same points, and only the shared ones are shown.")
    curves = {name: average([each.get(name, {}) for each in per_seed]) for name in per_seed[0]}
    curves = {name: curve for name, curve in curves.items() if curve}
    group = Group(label, str(runs[0].config.loss.get("name", "loss")), len(runs), curves, n, runs)
    shown = {0, group.last} & set(curves.get("win_rate", {}))
    group.win_rates.update(win_rates(results, tempered, shown))
    measured = {row["temperature"] for row in chain(*tempered) if row["examples"] == group.last}
    if group.last in shown and (lost := measured - set(group.win_rates["temperature"][group.last])):
        say(f"{label}: not all of its seeds have a win rate at the temperatures {sorted(lost)}, which are left out.")
    return group


def start_groups(groups: Sequence[Group], renames: Mapping[str, str]) -> list[Group]:
    """One for each model that runs started from, with what they measured of it before their first update."""
    by_weights = defaultdict(list)
    for group in groups:
        if group.best_of == 1 and (weights := group.runs[0].config.run_info.fingerprints.get("start weights")):
            by_weights[weights].append(group)
    starts = []
    for own in by_weights.values():
        model = own[0].runs[0].config.model
        label = rename(START if len(by_weights) == 1 else f"{START} ({model.archive or model.name_or_path})", renames)
        starts.append(start_group(label, own))
    return [start for start in starts if start.curves]


def start_group(label: str, groups: Sequence[Group]) -> Group:
    """Of groups with the same start weights."""

    def at_start(name: str) -> list[Estimate]:
        return [group.curves[name][0] for group in groups if 0 in group.curves.get(name, {})]

    def agree(name: str) -> bool:
        return all(math.isclose(a.mean, b.mean, rel_tol=1e-4, abs_tol=1e-4) for a, b in pairwise(at_start(name)))

    sampled = max(groups, key=lambda group: sum(0 in group.curves.get(name, {}) for name in EVALUATED))
    of_samples = [name for name in (*EVALUATED, JUDGED, FINISHED) if 0 in sampled.curves.get(name, {})]
    curves = {name: {0: sampled.curves[name][0]} for name in of_samples}
    has_samples = any(name in group.curves for group in groups for name in EVALUATED)
    if has_samples and not curves:
        say(f"{label}: it has not been sampled. Run eval.py with include_start=true.")
    if not all(map(agree, EVALUATED)):
        cause = "as under another precision, template, reference or seed of eval.py"
        say(f"{label}: the runs measured it differently, {cause}. This row is the start of {sampled.label}.")
    for name in ["rewards_eval/accuracies", *([] if has_samples else ["reward/eval", "loss/eval"])]:
        if not (found := at_start(name)):
            continue
        if agree(name) and len(found) == sum(name in group.curves for group in groups):
            curves[name] = {0: found[0]}
        else:
            say(f"{label}: the runs' {name} differ before training, or some have none, so this row has none.")
    win_rates = {name: {0: points[0]} for name, points in sampled.win_rates.items() if 0 in points}
    return Group(label, START, 1, curves, win_rates=win_rates)


def code_labels(runs: Sequence[Run], setups: Sequence[str]) -> list[str | None]:
    """None where all runs of a setup had the same code, as far as they recorded it. Else a short hash of the run's."""

    def label(run: Run) -> str | None:
        versions = [version for version in history_before(run.config.run_info, math.inf) if len(version) > 1]
        code = [{**version, "from": version["from"] if place else 0} for place, version in enumerate(versions)]
        return f"{stable_hash([sorted(version.items()) for version in code]):016x}"[-6:] if code else None

    labels, by_setup = list(map(label, runs)), defaultdict(list)
    for index, setup in enumerate(setups):
        by_setup[setup].append(index)
    by_loss: dict[str, dict[str, set[str]]] = defaultdict(dict)
    for run, own, setup in zip(runs, labels, setups, strict=True):
        by_loss[run.config.loss.get("_target_")].setdefault(setup, set()).update([own] if own else [])
    for loss, codes in by_loss.items():
        if len({frozenset(each) for each in codes.values() if each}) > 1:
            say(f"WARNING: the runs of {loss} differ in their code too, not only in their settings. See code.diff.")
    for indices in by_setup.values():
        unknown = [str(runs[index].folder) for index in indices if labels[index] is None]
        is_mixed = len({labels[index] for index in indices} - {None}) > 1
        if is_mixed:
            folders = ", ".join(str(runs[index].folder) for index in indices)
            say(f"These ran with different code, and are averaged only with --ignore-code: {folders}")
        elif unknown and len(indices) > 1:
            say(f"The code of {', '.join(unknown)} was not recorded, and is taken to be that of the other seeds.")
        for index in indices:
            labels[index] = (labels[index] or "unknown") if is_mixed else None
    return labels


def read_metrics(run: Run) -> list[dict[str, Any]]:
    file, last = run.folder / METRICS, run.checkpoints.get(max(run.checkpoints, default=0))
    if last and file.stat().st_size < read_progress(last).log_sizes.get(METRICS, 0):
        say(f"WARNING: {file} is shorter than when {last.name} was saved, so its curves end early.")
    return read_lines(file)


def make_labels(settings: list[dict[str, Any]]) -> list[str]:
    """The loss's name, and the keys whose values tell that loss's groups apart, such as "dpo β=0.1"."""
    labels = []
    for own in settings:
        peers = [other for other in settings if other.get("loss.name") == own.get("loss.name")]
        varied = [key for key in own if any(tells_apart(key, own, other) for other in peers)]
        values = [f"{'β' if key == 'loss.beta' else key.removeprefix('loss.')}={own[key]}" for key in varied]
        labels.append(" ".join([str(own.get("loss.name", "loss")), *values]))
    return labels


def tells_apart(key: str, own: dict[str, Any], other: dict[str, Any]) -> bool:
    """Beside a run without adapters, adapter.name=lora says enough, and LoRA's own keys add nothing."""
    kind = f"{key.partition('.')[0]}.name"
    return other.get(key) != own[key] and (key in other or key == kind or other.get(kind) == own.get(kind))


def rename(label: str, renames: Mapping[str, str]) -> str:
    for old, new in renames.items():
        label = label.replace(old, new)
    return label


def sort_key(settings: dict[str, Any]) -> tuple[str, list[float]]:
    """By loss, then by value: as text, β=10 would come before β=5."""
    numbers = [value for _, value in sorted(settings.items()) if type(value) in (int, float)]
    return str(settings.get("loss.name")), numbers
