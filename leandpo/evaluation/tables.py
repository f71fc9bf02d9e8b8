"""Each group's last numbers as a table, in Markdown and in LaTeX. A label stays text in both."""

import re

from leandpo.errors import UserError, printable
from leandpo.evaluation.intervals import difference, with_margin
from leandpo.evaluation.results import FINISHED, JUDGED, Group, Result, samples_of, say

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
BASES = {"kl": "reference", "rewards_eval/accuracies": "held-out examples"}  # that a difference needs in common
N_PROMPTS = 5  # whose samples are shown
GREEK = "alpha beta gamma delta epsilon lambda mu pi rho sigma tau theta Delta"
LATEX = {character: f"\\{character}" for character in "&%$#_{}"}
LATEX |= {letter: f"$\\{name}$" for letter, name in zip("αβγδελμπρστθΔ", GREEK.split(), strict=True)}
LATEX |= {"±": r"$\pm$", "†": r"$^\dagger$", "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
LATEX |= {"`": r"\textasciigrave{}", '"': r"\texttt{\char34}"}  # or they would curl
LATEX |= {"[": "{[}", "*": "{*}"}  # at the start of a row, the line break before it would take them for its own

Rows = list[list[str]]  # the first is the heading


def results_table(groups: list[Group], results: list[Result]) -> tuple[Rows, str]:
    """With its caption. All of a row is from one checkpoint: the last evaluated."""
    metrics = metrics_of(groups)
    rows = [["Run", "Seeds", "Examples", *(COLUMNS[each][0] for each in metrics)]]
    for group in groups:
        ends = sorted(set(group.ends))
        examples = f"{ends[0]} to {ends[-1]}" if ends[1:] else str(ends[0])
        rows.append([group.label, str(len(group.runs) or 1), examples, *(cell(group, each) for each in metrics)])
    caption = "Means ± a 95% confidence interval over prompts, and over seeds where there are several."
    if shown := [result for result in results if result.is_shown]:
        caption += about_samples(max(shown, key=lambda each: (JUDGED in each.estimates, each.row["max_new_tokens"])))
    if "rewards_eval/accuracies" in metrics:
        caption += " Accuracy is on the held-out examples, by each loss's own rewards."
        accuracies = filter(None, (group.finals.get("rewards_eval/accuracies") for group in groups))
        if len({each.basis for each in accuracies if each.basis}) > 1:
            caption += " Those examples are not the same in all rows."
    if any(len(set(group.ends)) > 1 for group in groups):
        caption += " Under early stopping, each seed counts at its own last evaluated checkpoint."
    if len({reference for group in groups if (kl := group.finals.get("kl")) for reference in kl.basis}) > 1:
        caption += " The KLs are from different references."
    if any(group.best_of > 1 for group in groups):
        caption += " The KL of a best of N is an upper bound."
    means = [group.finals.get(metric) for group in groups for metric in metrics if metric not in (FINISHED, JUDGED)]
    if any(mean and mean.margin is None for mean in means):
        caption += " Some numbers have no ± because their error over prompts is not known."
    return rows, caption


def metrics_of(groups: list[Group]) -> list[str]:
    """Beside the measures of samples, a page has no room for the loss, nor for a second reward."""
    metrics = [metric for metric in COLUMNS if any(metric in group.finals for group in groups)]
    left_out = ["loss/eval"] if FINISHED in metrics else []
    if all("reward" in group.finals for group in groups if "reward/eval" in group.finals):
        left_out.append("reward/eval")
    return [metric for metric in metrics if metric not in left_out]


def cell(group: Group, metric: str) -> str:
    if (value := group.finals.get(metric)) is None:
        return ""
    digits = COLUMNS[metric][1]
    return f"{round(value.mean, digits):g}" if metric == JUDGED else with_margin(value.mean, value.margin, digits)


def about_samples(result: Result) -> str:
    row = result.row
    text = f" Samples: {row['n_prompts']} held-out prompts, up to {row['max_new_tokens']} tokens"
    text += f" at temperature {row['temperature']:g}. Finished is the share that ended by themselves."
    if JUDGED in result.estimates:
        labeller = row["judge"] or row["reward_model"]
        rival = "the chosen responses" if row["against"] == "chosen" else "another model's samples"
        how = "decided by the function" if labeller.get("input") == "function" else "model-labelled, by"
        text += f" Wins over {rival} are {how} {labeller.get('model') or labeller['name']}."
        text += " Judged counts the prompts that a win rate rests on, per seed."
    return text


def differences_table(groups: list[Group], baseline: Group) -> tuple[Rows, str]:
    metrics = [metric for metric in metrics_of(groups) if metric not in UNCOMPARED and metric in baseline.finals]
    others = [group for group in groups if group is not baseline]
    rows = [[group.label, *(difference_cell(group, baseline, metric) for metric in metrics)] for group in others]
    if not any(any(cells) for _, *cells in rows):
        raise UserError(f"no other row has a number to compare with {baseline.label}: run eval.py on both")
    caption = f"Each row minus {baseline.label}, ± a 95% confidence interval. They are paired by prompt, and by seed"
    caption += " where both have the same seeds. † marks an interval that excludes 0, uncorrected for their number."
    if any(len(group.runs) == 1 and group.ends[0] for group in groups):
        caption += " A row of one seed stands for that trained model, not for its method."
    return [["Run", *(f"Δ {COLUMNS[metric][0]}" for metric in metrics)], *rows], caption


def difference_cell(group: Group, baseline: Group, metric: str) -> str:
    ours, theirs, (heading, digits) = group.finals.get(metric), baseline.finals.get(metric), COLUMNS[metric]
    if not (ours and theirs):
        return ""
    if metric in BASES and not (ours.basis and ours.basis == theirs.basis):
        say(f"{group.label} has no Δ {heading}: it is not known to have the same {BASES[metric]} as {baseline.label}.")
        return ""
    seeds = [[run.config.seed for run in each.runs] for each in (group, baseline)]
    gap = difference(ours, theirs, same_seeds=bool(seeds[0]) and seeds[0] == seeds[1])
    text = with_margin(gap.mean, gap.margin, digits, sign="+")
    return f"{text}†" if gap.margin and "±" in text and abs(gap.mean) > gap.margin else text


def side_by_side(groups: list[Group], results: list[Result]) -> str:
    """A table for each of the first held-out prompts, which were not picked for their samples."""
    rows: dict[str, Rows] = {}
    for group in groups:
        for prompt, sample in samples_of(group, results).items():
            rows.setdefault(prompt, [["Prompt", prompt]]).append([group.label, sample])
    return "".join(markdown(table, "", ":--") for table in list(rows.values())[:N_PROMPTS])


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def markdown(rows: Rows, caption: str, alignment: str = "--:") -> str:
    def plain(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$@]|:(?! )", r"\\\g<0>", one_line(text))

    lines = [list(map(plain, row)) for row in rows]
    lines.insert(1, ["---", *[alignment] * (len(rows[0]) - 1)])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) + f"\n{plain(caption)}\n"


def latex(rows: Rows, caption: str) -> str:
    """It needs no package. If the paper has graphicx, a table that is too wide is scaled to fit."""

    def plain(text: str) -> str:
        text = one_line(text).translate(str.maketrans(LATEX))
        text = re.sub(r"^[-+](?=\d)", r"$\g<0>$", text)  # a minus, not a hyphen
        return re.sub(r"([-,'])(?=\1)", r"\1{}", text)  # or two hyphens would become a dash

    heading, *body = (" & ".join(map(plain, row)) + r" \\" for row in rows)
    table = "table" if len(rows[0]) <= 5 else "table*"  # across both columns, if there are two
    parts = [
        rf"\begin{{{table}}}",
        r"\centering\scriptsize\setlength{\tabcolsep}{3pt}\sbox0{%",
        rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}",
        *(r"\hline", heading, r"\hline", *body, r"\hline"),
        r"\end{tabular}}",
        r"\ifdim\wd0>\linewidth\ifdefined\resizebox\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi\fi",
        r"\usebox0",
        rf"\caption{{{plain(caption)}}}",
        rf"\end{{{table}}}",
    ]
    return "\n".join([*parts, ""])
