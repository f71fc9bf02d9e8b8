"""Draw runs' training curves and reward-KL frontier, and write their results as a table.

    python report.py runs/sweep runs/baseline --output figures/
    python report.py runs/sweep --baseline 'dpo beta=0.1' --rename start SFT

Runs that differ only in their seed are averaged, and every ± is a 95% confidence interval. Rewards, KLs and win rates
need eval.py's results. docs/evaluation.md has the method.
"""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from leandpo import checksums
from leandpo.errors import UserError, require
from leandpo.evaluation import tables
from leandpo.evaluation.results import Group, comparable_results, make_groups, say
from leandpo.evaluation.runs import find_runs
from leandpo.files import atomically, writing_to
from utils import one_line_errors, parser_for


def report(
    folders: list[str],
    output: Path,
    temperature: float | None,
    renames: dict[str, str],
    ignore_code: bool = False,
    baseline: str | None = None,
) -> None:
    require("plots", "matplotlib")
    from leandpo.evaluation import plots

    runs = list({run.path.resolve(): run for each in folders for run in find_runs(each, with_models=True)}.values())
    results = comparable_results(runs, temperature)
    groups = make_groups(runs, results, renames, ignore_code)
    made = [tables.results_table(groups, results)]
    if baseline is not None:
        made.append(tables.differences_table(groups, find_baseline(groups, baseline)))
    text = "\n".join(tables.markdown(*table) for table in made)
    with writing_to(output), TemporaryDirectory() as temporary:
        Path(temporary, "results.md").write_text(text, "utf-8")
        Path(temporary, "results.tex").write_text("\n".join(tables.latex(*table) for table in made), "utf-8")
        if samples := tables.side_by_side(groups, results):
            Path(temporary, "samples.md").write_text(samples, "utf-8")
        figures = plots.draw_all(groups, Path(temporary))
        copy_over_own_files(Path(temporary), output)
    print(text)
    texts = "results.md, results.tex" + (", samples.md" if samples else "")
    say(f"In {output}: {texts}, and as PNG and PDF: {', '.join(figures) or 'no figure'}")


def find_baseline(groups: list[Group], name: str) -> Group:
    """By its label, in which β may be spelt out, or by the folder of one of its runs."""
    rows = [(run, group) for group in groups if group.best_of == 1 for run in group.runs]
    by_folder = {path.resolve(): [group] for run, group in rows for path in (run.folder, run.path)}
    named = [group for group in groups if name in (group.label, group.label.replace("β", "beta"))]
    if len(named := named or by_folder.get(Path(name).expanduser().resolve(), [])) != 1:
        labels = ", ".join(f"'{group.label}'" for group in groups)
        raise UserError(f"--baseline {name} does not name one row: give a run's folder, or one of {labels}")
    return named[0]


def copy_over_own_files(made: Path, output: Path) -> None:
    record, new = output / ".report_checksums", checksums.of_files(made, checksums.files_in(made))
    ours = [*new.values(), *(record.read_text().split() if record.exists() else [])]
    if theirs := [name for name in new if (output / name).exists() and checksums.hash_of(output / name) not in ours]:
        raise UserError(f"{output} holds {', '.join(theirs)}, not as a report left it: delete that, or change --output")
    output.mkdir(parents=True, exist_ok=True)
    record.write_text("\n".join(dict.fromkeys(ours)))
    for name in new:
        with atomically(output / name) as unfinished:
            shutil.copyfile(made / name, unfinished)


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("folders", nargs="+", help="runs, or folders that hold runs")
    parser.add_argument("--output", type=Path, default=Path("report"))
    parser.add_argument("--temperature", type=float, help="which of eval.py's to show: by default the only one, or 1")
    parser.add_argument("--rename", nargs=2, action="append", default=[], metavar=("OLD", "NEW"), help="in the labels")
    parser.add_argument("--ignore-code", action="store_true", help="average seeds even if their code differs")
    parser.add_argument("--baseline", metavar="LABEL", help="a row's label or folder: adds paired differences from it")
    given = parser.parse_args()
    with one_line_errors():
        report(given.folders, given.output, given.temperature, dict(given.rename), given.ignore_code, given.baseline)
