"""Figures one column wide, as PNG and PDF. Each line has its own marker and dashes, so none needs its colour."""

import math
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from leandpo.evaluation.intervals import Estimate
from leandpo.evaluation.results import WIN_RATE_AT, Group
from leandpo.evaluation.tables import one_line

WIDTH, HEIGHT = 3.3, 2.3  # inches, without the legend
MOST_POINTS = 24
STYLE: Any = {"font.size": 8, "axes.spines.top": False, "axes.spines.right": False, "savefig.dpi": 300}
STYLE |= {"text.parse_math": False, "pdf.fonttype": 42}  # a $ is a dollar sign, and publishers refuse Type 3 fonts
LEGEND: Any = dict(fontsize=7, handlelength=2.6, handletextpad=0.3, columnspacing=0.6, labelspacing=0.3, borderpad=0.1)
# Their numbers share no factor, so the combinations do not repeat.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#000000", "#B8860B", "#56B4E9"]
COLOURS += ["#7B3294", "#8C510A", "#E7298A", "#66A61E"]
MARKERS, DASHES = "os^DXvP*<", ["-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1))]
AXES = {
    "loss/train": "Training loss",
    "loss/eval": "Held-out loss",
    "rewards_train/accuracies": "Training accuracy",
    "rewards_eval/accuracies": "Held-out accuracy",
    "rewards_eval/margins": "Held-out reward margin",
    "logps_eval/chosen": "Held-out log p(chosen)",
    "logps_eval/rejected": "Held-out log p(rejected)",
    "reward/train": "Reward of the training samples",
    "reward/eval": "Reward of held-out samples",
    "kl/train": "KL of the training samples, nats",
    "kl": "KL(policy ‖ reference), nats",
    "reward": "Reward",
    "length": "Sample length, tokens",
    "win_rate": "Win rate",
}
KL_AXIS = f"{AXES['kl']}, square-root scale"

XY = list[tuple[Estimate, Estimate]]
Line = tuple[int, str, XY]  # the number of its style, which is negative for a start model, and its label


def draw_all(groups: list[Group], folder: Path) -> list[str]:
    """Returns the figures' names."""
    figures: dict[tuple[str, str, str], list[Line]] = defaultdict(list)  # by name and axes
    n_starts = sum(not group.runs for group in groups)
    losses = {group.loss for group in groups if group.curves.keys() & {"loss/train", "loss/eval"}}
    for number, group in enumerate(groups, -n_starts):
        for name, x_label, y_label, points in lines_of(group):
            if name.startswith("loss_") and len(losses) > 1:  # they share no scale
                name += "_" + re.sub(r"\W", "_", group.loss)
            figures[name, x_label, y_label].append((number, group.label, points))
    for (name, x_label, y_label), lines in figures.items():
        draw(folder / name, x_label, y_label, lines, joined=name != "frontier_checkpoints")
    return [name for name, _, _ in figures]


def lines_of(group: Group) -> Iterator[tuple[str, str, str, XY]]:
    """Each figure that shows the group, with its axes' labels."""
    if (kl := group.finals.get("kl")) and (reward := group.finals.get("reward")):
        yield "frontier", KL_AXIS, "Reward", [(kl, reward)]
    if (length := group.finals.get("length")) and (win_rate := group.finals.get("win_rate")):
        yield "win_rate_length", AXES["length"], "Win rate", [(length, win_rate)]
        named = [name for name in group.finals if name.startswith(WIN_RATE_AT)]
        if len(rates := {float(name.removeprefix(WIN_RATE_AT)): group.finals[name] for name in named}) > 1:
            points = [(Estimate(temperature), rates[temperature]) for temperature in sorted(rates)]
            yield "win_rate_temperature", "Sampling temperature", "Win rate", points
    kls, rewards = group.curves.get("kl", {}), group.curves.get("reward", {})
    if both := [(kls[examples], rewards[examples]) for examples in kls if examples in rewards]:
        yield "frontier_checkpoints", KL_AXIS, "Reward", both
    for metric in AXES:
        if curve := group.curves.get(metric):
            yield metric.replace("/", "_"), "Examples seen", AXES[metric], list(thinned(curve))


def thinned(curve: dict[int, Estimate]) -> Iterator[tuple[Estimate, Estimate]]:
    """A long curve as the means of runs of points. Their errors are averaged too, as neighbours are not independent."""
    points, size = list(curve.items()), math.ceil(len(curve) / MOST_POINTS)
    for start in range(0, len(points), size):
        examples, ys = zip(*points[start : start + size], strict=True)
        margin = fmean([y.margin for y in ys if y.margin is not None] or [0])
        by_seed = tuple(map(fmean, zip(*(y.by_seed for y in ys), strict=True)))
        yield Estimate(fmean(examples)), Estimate(fmean(y.mean for y in ys), margin, by_seed, bounds=ys[0].bounds)


@matplotlib.rc_context(STYLE)
def draw(
    path: Path, x_label: str, y_label: str, lines: list[Line], joined: bool = True, most_kl: float = np.inf
) -> None:
    """Bars are the tables' ±. Each seed is also drawn by itself, faintly."""
    figure = Figure(figsize=(WIDTH, HEIGHT), layout="constrained")
    axes, handles = figure.subplots(), []
    for number, _, points in lines:
        style, is_line = style_of(number), joined and len(points) > 1
        x, y = np.transpose([[each.mean for each in point] for point in points])
        x_errors, y_errors = np.transpose([[each.margin or 0 for each in point] for point in points])
        axes.errorbar(x, y, y_errors, x_errors, fmt="none", ecolor=style["color"], elinewidth=0.5, alpha=0.6)
        for seed in range(len(points[0][1].by_seed)):
            own = [[each.by_seed[seed] if each.by_seed else each.mean for each in point] for point in points]
            faint: Any = {"marker": "none", "linewidth": 0.4} if is_line else {"linestyle": "none", "markersize": 2}
            axes.plot(*np.transpose(own), **style | faint, alpha=0.45)
        style |= {} if is_line else {"linestyle": "none", "markersize": 5}
        handles += axes.plot(x, y, **style, zorder=3)
    axes.set(xlabel=x_label, ylabel=y_label)
    if all(y.bounds for *_, points in lines for _, y in points):  # a bar is as long on both sides, but a rate ends
        axes.set_ylim(max(axes.get_ylim()[0], -0.03), min(axes.get_ylim()[1], 1.03))
    axes.locator_params(axis="x", nbins=5)
    axes.grid(linewidth=0.3, color="0.88")
    if x_label == KL_AXIS:
        use_square_root_scale(axes, min(max(axes.dataLim.x1, 1e-6), most_kl))
    labels = [textwrap.fill(one_line(label), 44) for _, label, _ in lines]
    for n_columns in (3, 2, 1):  # as many as fit
        legend = figure.legend(handles, labels, loc="outside lower center", ncols=n_columns, frameon=False, **LEGEND)
        width, height = (pixels / figure.dpi for pixels in legend.get_window_extent().size)
        if width < WIDTH or n_columns == 1:
            break
        legend.remove()
    figure.set_figheight(HEIGHT + height)
    figure.savefig(f"{path}.png")
    figure.savefig(f"{path}.pdf")


def use_square_root_scale(axes: Any, largest: float) -> None:
    """KL grows as the square of a change to the weights, so on a linear axis the early checkpoints lie in one heap."""
    axes.set_xscale("function", functions=(lambda x: np.sign(x) * np.abs(x) ** 0.5, lambda x: np.sign(x) * x**2))
    ticks = [step * 10.0**power for power in range(-8, 6) for step in (1, 2, 5)]
    ticks = [0, *(tick for tick in ticks if largest / 20 <= tick <= largest)]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set_xlim(-0.002 * largest, 1.05 * largest)


def style_of(number: int) -> dict[str, Any]:
    style = {"linewidth": 1, "markersize": 4, "markeredgewidth": 0.8, "linestyle": DASHES[number % len(DASHES)]}
    if number < 0:
        return style | {"color": "0.4", "marker": "21+x"[number % 4]}
    colour, marker = COLOURS[number % len(COLOURS)], MARKERS[number % len(MARKERS)]
    return style | {"color": colour, "marker": marker, "markerfacecolor": "white" if number % 2 else colour}
