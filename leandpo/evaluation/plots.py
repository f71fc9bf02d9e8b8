"""Figures one column wide, as PNG and PDF. Each line has its own marker and dashes, so none needs its colour."""

import statistics
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from leandpo.errors import printable
from leandpo.evaluation.curves import Curve
from leandpo.evaluation.groups import Group
from leandpo.evaluation.intervals import Estimate

WIDTH, HEIGHT = 3.3, 2.3  # inches, without the legend
MOST_POINTS = 24
STYLE: Any = {
    "font.size": 8,
    "legend.fontsize": 7,
    "legend.frameon": False,
    "legend.handlelength": 2.6,
    "legend.handletextpad": 0.3,
    "legend.columnspacing": 0.6,
    "legend.labelspacing": 0.3,
    "legend.borderpad": 0.1,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "text.parse_math": False,  # a $ in a label is a dollar sign
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "savefig.dpi": 300,
}
# Their numbers share no factor, so the combinations do not repeat.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#000000", "#B8860B", "#56B4E9"]
COLOURS += ["#7B3294", "#8C510A", "#E7298A", "#66A61E"]
START_STYLE = -1  # a grey cross, whatever else is drawn
MARKERS = ["o", "s", "^", "D", "X", "v", "P", "*", "<"]
DASHES = ["-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1))]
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
SCATTERS = {"frontier": ("kl", "reward"), "win_rate_length": ("length", "win_rate")}
WIN_RATE_AXES = {  # the figure's name and its x axis
    "temperature": ("win_rate_temperature", "Sampling temperature"),
    "length": ("win_rate_length_gap", "Length minus the rival's, characters"),
}

Line = tuple[int, str, list[Estimate], list[Estimate]]  # the number of its style, its label, x and y


def draw_all(groups: Sequence[Group], folder: Path) -> list[str]:
    """Returns the figures' names."""
    figures: dict[tuple[str, str, str], list[Line]] = defaultdict(list)  # by name and axes
    starts = [(START_STYLE - n, group) for n, group in enumerate(group for group in groups if group.is_start)]
    trained = [group for group in groups if not group.is_start]
    losses = {group.loss for group in trained if {"loss/train", "loss/eval"} & set(group.curves)}
    for number, group in [*starts, *enumerate(trained)]:
        for name, (x, y) in SCATTERS.items():
            if (at := group.final(x)) and (value := group.final(y)):
                figures[name, KL_AXIS if x == "kl" else AXES[x], AXES[y]].append((number, group.label, [at], [value]))
        for name, by_examples in group.win_rates.items():
            if len(points := by_examples.get(group.last, {})) > 1:
                xs, (figure_name, x_label) = [Estimate(x, None) for x in points], WIN_RATE_AXES[name]
                figures[figure_name, x_label, AXES["win_rate"]].append((number, group.label, xs, [*points.values()]))
        if not group.is_start:
            for key, line in over_training(group, has_one_loss=len(losses) == 1):
                figures[key].append((number, group.label, *line))
    with matplotlib.rc_context(STYLE):
        for (name, x_label, y_label), lines in figures.items():
            figure = draw(x_label, y_label, lines, joined=name != "frontier_checkpoints")
            if x_label == KL_AXIS:
                use_square_root_scale(figure.axes[0])
            figure.savefig(folder / f"{name}.png")
            figure.savefig(folder / f"{name}.pdf")
    return [name for name, _, _ in figures]


def over_training(
    group: Group, has_one_loss: bool
) -> Iterator[tuple[tuple[str, str, str], tuple[list[Estimate], list[Estimate]]]]:
    """Each figure that shows the group's checkpoints or updates, with their x and y."""
    curves = group.curves
    if shared := [examples for examples in curves.get("reward", {}) if examples in curves.get("kl", {})]:
        kls, rewards = ([curves[name][examples] for examples in shared] for name in ("kl", "reward"))
        yield ("frontier_checkpoints", KL_AXIS, AXES["reward"]), (kls, rewards)
    for metric in filter(curves.get, AXES):
        name = metric.replace("/", "_")
        if metric.startswith("loss/") and not has_one_loss:  # they share no scale
            name += "_" + "".join(letter if letter.isalnum() else "_" for letter in group.loss)
        yield (name, "Examples seen", AXES[metric]), thinned(curves[metric])


def use_square_root_scale(axes: Any, limit: float = np.inf) -> None:
    """KL grows as the square of a change to the weights, so on a linear axis the early checkpoints lie in one heap."""
    largest = min(max(axes.dataLim.x1, 1e-6), limit)
    axes.set_xscale("function", functions=(lambda x: np.sign(x) * np.abs(x) ** 0.5, lambda x: np.sign(x) * x**2))
    ticks = [step * 10.0**power for power in range(-8, 6) for step in (1, 2, 5)]
    ticks = [0, *(tick for tick in ticks if largest / 20 <= tick <= largest)]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set_xlim(-0.002 * largest, 1.05 * largest)


def thinned(curve: Curve) -> tuple[list[Estimate], list[Estimate]]:
    """A long curve as the means of runs of points. Their errors are averaged too, as neighbours are not independent."""
    points = list(curve.items())
    size = -(-len(points) // MOST_POINTS)
    xs, ys = [], []
    for start in range(0, len(points), size):
        examples, estimates = zip(*points[start : start + size], strict=True)
        errors = [each.stderr for each in estimates if each.stderr is not None]
        xs.append(Estimate(statistics.fmean(examples), None))
        by_seed = tuple(map(statistics.fmean, zip(*(each.by_seed for each in estimates), strict=True)))
        mean = statistics.fmean(each.mean for each in estimates)
        ys.append(Estimate(mean, statistics.fmean(errors) if errors else None, by_seed, bounds=estimates[0].bounds))
    return xs, ys


def draw(x_label: str, y_label: str, lines: list[Line], joined: bool = True) -> Figure:
    """Bars are the tables' ±. Each seed is also drawn by itself, faintly."""
    figure = Figure(figsize=(WIDTH, HEIGHT), layout="constrained")
    axes, handles = figure.subplots(), []
    for number, _, xs, ys in lines:
        style, x, y = style_of(number), [each.mean for each in xs], [each.mean for each in ys]
        is_line = joined and len(x) > 1
        x_errors, y_errors = ([each.margin or 0 for each in values] for values in (xs, ys))
        axes.errorbar(x, y, y_errors, x_errors, fmt="none", ecolor=style["color"], elinewidth=0.5, alpha=0.6)
        for seed in range(min(len(each.by_seed) for each in ys)):
            own = ([each.by_seed[seed] if each.by_seed else each.mean for each in values] for values in (xs, ys))
            faint: Any = {"marker": "none", "linewidth": 0.4} if is_line else {"linestyle": "none", "markersize": 2}
            axes.plot(*own, **style | faint, alpha=0.45)
        style |= {} if is_line else {"linestyle": "none", "markersize": 5}
        handles += axes.plot(x, y, **style, zorder=3)
    axes.set(xlabel=x_label, ylabel=y_label)
    if all(each.bounds for *_, ys in lines for each in ys):  # a bar is as long on both sides, but a rate ends
        axes.set_ylim(max(axes.get_ylim()[0], -0.03), min(axes.get_ylim()[1], 1.03))
    axes.locator_params(axis="x", nbins=5)
    axes.grid(linewidth=0.3, color="0.88")
    add_legend(figure, handles, [label for _, label, _, _ in lines])
    return figure


def add_legend(figure: Figure, handles: list[Any], labels: list[str]) -> None:
    """Below the axes, in as many columns as fit. The figure grows by its height."""
    labels = [textwrap.fill(printable(" ".join(label.split())), 44) for label in labels]
    for n_columns in (3, 2, 1):
        legend = figure.legend(handles, labels, loc="outside lower center", ncols=n_columns)
        width, height = (pixels / figure.dpi for pixels in legend.get_window_extent().size)
        if width < WIDTH or n_columns == 1:
            return figure.set_figheight(HEIGHT + height)
        legend.remove()


def style_of(number: int) -> dict[str, Any]:
    """Start models count down from START_STYLE."""
    style = {"linewidth": 1, "markersize": 4, "markeredgewidth": 0.8, "linestyle": DASHES[number % len(DASHES)]}
    if number < 0:
        return style | {"color": "0.4", "marker": "x+12"[(START_STYLE - number) % 4]}
    colour = COLOURS[number % len(COLOURS)]
    marker = {"marker": MARKERS[number % len(MARKERS)], "markerfacecolor": "white" if number % 2 else colour}
    return style | marker | {"color": colour}
