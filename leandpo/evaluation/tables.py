"""Each group's last numbers as a table, in Markdown and in LaTeX. A label stays text in both."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from leandpo.errors import UserError, printable
from leandpo.evaluation.comparable import say
from leandpo.evaluation.curves import EVALUATED, FINISHED, JUDGED
from leandpo.evaluation.groups import Group
from leandpo.evaluation.intervals import difference, with_margin

COLUMNS = {  # the heading, and the digits after the point
    "reward": ("Reward", 3),
    "kl": ("KL", 2),
    "length": ("Length", 1),
    FINISHED: ("Finished", 2),
    "win_rate": ("Win rate", 3),
    JUDGED: ("Judged", 1),
    "reward/eval": ("Held-out reward", 3),
    "rewards_eval/accuracies": ("Accuracy", 3),
    "loss/eval": ("Held-out loss", 3),
}
UNCOMPARED = (FINISHED, JUDGED, "reward/eval", "loss/eval")  # counts, and what each run has on its own scale
NEEDS = {"kl": "reference", "rewards_eval/accuracies": "held-out examples"}  # in common, for a difference
LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # at the start of a row, the line break before it would take these two for its own
    "*": "{*}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",  # or it would curl
    "±": r"$\pm$",
    "†": r"$^\dagger$",
}
GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau phi chi psi omega"
LATEX |= {letter: f"$\\{name}$" for letter, name in zip("αβγδεζηθικλμνξπρστφχψω", GREEK.split(), strict=True)}
LATEX |= {"Δ": r"$\Delta$"}
ACCENTED = re.compile("[a-zA-Z][\u0300-\u0327]|[ßæøœłÆØŒŁ]")
MOST_NARROW_COLUMNS = 5


def make_table(groups: Sequence[Group]) -> list[list[str]]:
    """A heading, then one row per group. All of a row is from one checkpoint: the last evaluated."""
    metrics = metrics_of(groups)
    rows = [["Run", "Seeds", "Examples", *(COLUMNS[each][0] for each in metrics)]]
    for group in groups:
        rows.append([group.label, str(group.n_seeds), str(group.last), *(cell_of(group, each) for each in metrics)])
    return rows


def cell_of(group: Group, metric: str) -> str:
    if (value := group.final(metric)) is None:
        return ""
    digits = COLUMNS[metric][1]
    return f"{round(value.mean, digits):g}" if metric == JUDGED else with_margin(value.mean, value.margin, digits)


def metrics_of(groups: Sequence[Group]) -> list[str]:
    """Beside the measures of samples, a page has no room for the loss, nor for a second reward."""
    metrics = [metric for metric in COLUMNS if any(metric in group.curves for group in groups)]
    left_out = ["loss/eval"] if set(metrics) & set(EVALUATED) else []
    left_out += ["reward/eval"] if all("reward" in each.curves for each in groups if each.final("reward/eval")) else []
    return [metric for metric in metrics if metric not in left_out]


def make_differences(groups: Sequence[Group], baseline: Group) -> list[list[str]]:
    """Each other group minus the baseline."""
    metrics = [metric for metric in metrics_of(groups) if metric not in UNCOMPARED and baseline.final(metric)]
    rows = [["Run", *(f"Δ {COLUMNS[metric][0]}" for metric in metrics)]]
    for group in groups:
        if group is not baseline:
            rows.append([group.label, *(difference_cell(group, baseline, metric) for metric in metrics)])
    if not any(cell for _, *cells in rows[1:] for cell in cells):
        raise UserError(f"no other row has a number to compare with {baseline.label}: run eval.py on both")
    return rows


def difference_cell(group: Group, baseline: Group, metric: str) -> str:
    ours, theirs = group.final(metric), baseline.final(metric)
    if not (ours and theirs):
        return ""
    if metric in NEEDS and not (ours.basis and ours.basis == theirs.basis):
        heading = COLUMNS[metric][0]
        say(f"{group.label} has no Δ {heading}: it is not known to have the same {NEEDS[metric]} as {baseline.label}.")
        return ""
    seeds = [[run.config.seed for run in each.runs] for each in (group, baseline)]
    gap = difference(ours, theirs, same_seeds=seeds[0] == seeds[1] != [])
    cell = with_margin(gap.mean, gap.margin, COLUMNS[metric][1], sign="+")
    return f"{cell}†" if gap.margin and "±" in cell and abs(gap.mean) > gap.margin else cell


def make_caption(result: dict[str, Any] | None) -> str:
    caption = "Means ± a 95% confidence interval over prompts, and over seeds where there are several."
    if result:
        caption += f" Samples: {result['n_prompts']} held-out prompts, up to {result['max_new_tokens']} tokens"
        caption += f" at temperature {result['temperature']:g}. Finished is the share that ended by themselves."
    if result and (labeller := result["judge"] or result["reward_model"]) and result["win_rate"] is not None:
        rival = "the chosen responses" if result["against"] == "chosen" else "another model's samples"
        how = "decided by the function" if labeller.get("input") == "function" else "model-labelled, by"
        caption += f" Wins over {rival} are {how} {labeller.get('model') or labeller['name']}."
        caption += " Judged counts the prompts that a win rate rests on, per seed."
    return caption


def remarks_on(groups: Sequence[Group]) -> str:
    """For the caption. It also tells the user what is missing."""
    metrics, remarks = [each for each in metrics_of(groups) if each not in (FINISHED, JUDGED)], ""
    lacking = [each.label for each in groups if any(x and x.margin is None for x in map(each.final, metrics))]
    if lacking:
        say(f"Some numbers of {', '.join(lacking)} have no ±: the runs kept no values by prompt, or only one.")
    if "rewards_eval/accuracies" in metrics:
        remarks += " Accuracy is on the held-out examples, by each loss's own rewards."
    if len({reference for group in groups if (kl := group.final("kl")) for reference in kl.basis}) > 1:
        remarks += " The KLs are from different references."
    if any(group.best_of > 1 for group in groups):
        remarks += " The KL of a best of N is an upper bound."
    return remarks + " Some numbers have no ± because their error over prompts is not known." * bool(lacking)


def caption_of_differences(groups: Sequence[Group], baseline: Group) -> str:
    caption = f"Each row minus {baseline.label}, ± a 95% confidence interval. They are paired by prompt, and by seed"
    caption += " where both have the same seeds. † marks an interval that excludes 0, uncorrected for their number."
    if any(len(group.runs) == 1 and group.last for group in groups):
        caption += " A row of one seed stands for that trained model, not for its method."
    return caption


def markdown(rows: list[list[str]], caption: str) -> str:
    def plain(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$@]|:(?! )", r"\\\g<0>", printable(" ".join(text.split())))

    lines = [[plain(cell) for cell in row] for row in rows]
    lines.insert(1, ["---", *["--:"] * (len(rows[0]) - 1)])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) + f"\n{plain(caption)}\n"


def latex(rows: list[list[str]], caption: str) -> str:
    """It needs no package. If the paper has graphicx, a table that is too wide is scaled to fit."""
    heading, *body = (" & ".join([latex_text(label), *map(latex_cell, cells)]) + r" \\" for label, *cells in rows)
    table = "table" if len(rows[0]) <= MOST_NARROW_COLUMNS else "table*"  # across both columns, if there are two
    parts = [
        rf"\begin{{{table}}}",
        r"\centering\scriptsize\setlength{\tabcolsep}{3pt}\sbox0{%",
        rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}",
        *(r"\hline", heading, r"\hline", *body, r"\hline"),
        r"\end{tabular}}",
        r"\ifdim\wd0>\linewidth\ifdefined\resizebox\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi\fi",
        r"\usebox0",
        rf"\caption{{{latex_text(caption)}}}",
        rf"\end{{{table}}}",
    ]
    return "\n".join([*parts, ""])


def latex_cell(text: str) -> str:
    return re.sub(r"^[-+](?=\d)", r"$\g<0>$", latex_text(text))  # a minus, not a hyphen


def latex_text(text: str) -> str:
    def escaped(character: str) -> str:
        if character in LATEX or character.isascii() or is_set_by_pdflatex(character):
            return LATEX.get(character, character)
        return rf"\ifdefined\Umathcode {character}\else{{[U+{ord(character):04X}]}}\fi{{}}"  # XeTeX and LuaTeX can

    characters = "".join(map(escaped, printable(unicodedata.normalize("NFC", " ".join(text.split())))))
    return re.sub(r"([-,'])(?=\1)", r"\1{}", characters)  # or two hyphens would become a dash


def is_set_by_pdflatex(character: str) -> bool:
    return character <= "ž" and bool(ACCENTED.fullmatch(unicodedata.normalize("NFD", character)))
