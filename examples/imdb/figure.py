"""The frontier beside the optimum, and a table of how much more KL each run spends than its reward needs."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import optimum

from leandpo.evaluation import plots, tables
from leandpo.evaluation.intervals import Estimate, estimate, with_margin
from leandpo.evaluation.results import Group, comparable_results, make_groups
from leandpo.evaluation.runs import find_runs, read_lines, samples_file


def groups_in(folder: Path) -> list[Group]:
    runs = find_runs(folder)
    return [group for group in make_groups(runs, comparable_results(runs, 1.0), {}, False) if group.runs]


def last_point(group: Group) -> tuple[Estimate, Estimate]:
    return group.finals["kl"], group.finals["reward"]


def draw(sft: Path, tuned: Path, methods: Sequence[str], output: Path) -> None:
    """`methods` name the folders in `tuned`. The SFT run has been evaluated with best_of."""
    picked, trained = groups_in(sft), {}
    best_of = {f"best of {group.best_of}" if group.best_of > 1 else "SFT": last_point(group) for group in picked}
    for method in methods:
        for group in groups_in(tuned / method):
            seeds = f", {len(group.runs)} seeds" if len(group.runs) > 1 else ""
            trained[method + group.label.removeprefix(group.loss) + seeds] = last_point(group)
    samples = samples_file(sft, {"examples": picked[-1].ends[0], "temperature": 1.0, "best_of": picked[-1].best_of})
    best = optimum.frontier(np.array([line["rewards"] for line in read_lines(samples)]))

    curves = {name: [point] for name, point in trained.items()} | {"best of N": list(best_of.values())}
    curves["optimum"] = [(estimate(p.kls.tolist()), estimate(p.rewards.tolist())) for p in [*best[:-1:2], best[-1]]]
    lines = [(number, name, points) for number, (name, points) in enumerate(curves.items())]
    # A run that diverges would squeeze the others, so the figure ends at a KL of 25. The table has every run.
    plots.draw(output / "frontier", plots.KL_AXIS, "Reward", [(-1, "SFT", [best_of["SFT"]]), *lines], most_kl=25)

    table = [["Run", "Reward", "KL", "The optimum's KL for that reward"]]
    for name, (kl, reward) in (best_of | trained).items():
        cells = with_margin(reward.mean, reward.margin, 3), with_margin(kl.mean, kl.margin, 2)
        table.append([name, *cells, needed_kl(best, reward)])
    caption = "± is a 95% confidence interval. The estimate of the optimum ends at a reward of "
    caption += f"{best[-1].rewards.mean():.3f}. Its KLs, and those of best of N, are upper bounds."
    (output / "optimum.md").write_text(text := tables.markdown(table, caption), encoding="utf-8")
    print(text)


def needed_kl(best: list[optimum.Point], reward: Estimate) -> str:
    """For the top of the reward's interval, since the curve is flat and a small error there is a large one here."""
    kl = optimum.least_kl(best, reward.mean + (reward.margin or 0))
    return "beyond the estimate" if kl is None else f"at most {kl:.2f}"
