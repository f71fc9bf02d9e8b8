"""Draw runs' training curves and reward-KL frontier, and write their results as a table.

    python report.py runs/sweep runs/baseline --output figures/
    python report.py runs/sweep --baseline start          # which runs are really better than their start model?
    python report.py runs/sweep --baseline 'dpo beta=0.1' --rename start SFT

Runs that differ only in their seed are averaged, and every ± is a 95% confidence interval. Rewards, KLs and win rates
need eval.py's results. docs/report.md has the method.
"""

from pathlib import Path

from leandpo.cli import one_line_errors, parser_for

if __name__ == "__main__":  # before the imports, which take seconds
    parser = parser_for(__doc__)
    parser.add_argument("folders", nargs="+", help="runs, or folders that hold runs")
    parser.add_argument("--output", type=Path, default=Path("report"))
    parser.add_argument("--temperature", type=float, help="which of eval.py's to show: by default the only one, or 1")
    parser.add_argument("--rename", nargs=2, action="append", default=[], metavar=("OLD", "NEW"), help="in the labels")
    parser.add_argument("--ignore-code", action="store_true", help="average seeds even if their code differs")
    parser.add_argument("--baseline", metavar="LABEL", help="a row's label or folder: adds paired differences from it")
    given = parser.parse_args()

import shutil
from collections.abc import Sequence
from importlib.util import find_spec
from tempfile import TemporaryDirectory

from leandpo import checksums
from leandpo.errors import UserError, printable
from leandpo.evaluation import tables
from leandpo.evaluation.groups import Group, make_groups, start_groups
from leandpo.evaluation.runs import Run, find_evaluated_models, find_runs
from leandpo.files import atomically, writing_to
from leandpo.runtime.folders import read_config
from leandpo.runtime.metrics import METRICS
from leandpo.runtime.settings import settings_of

WRITTEN = ".report_checksums"  # of every file that a report has put into its folder


def report(
    folders: list[str],
    output: Path,
    temperature: float | None,
    renames: dict[str, str],
    ignore_code: bool = False,
    baseline: str | None = None,
) -> None:
    if find_spec("matplotlib") is None:
        raise UserError('figures need matplotlib: in the checkout, run pip install ".[plots]"')
    from leandpo.evaluation import plots

    runs = list({run.folder.resolve(): run for folder in folders for run in runs_and_models(folder)}.values())
    as_typed = [  # for the labels
        settings_of(read_config(run.folder)) if "model" in run.config else {"loss.name": run.config.loss.name}
        for run in runs
    ]
    groups, result = make_groups(runs, as_typed, temperature, renames, ignore_code)
    groups = [*start_groups(groups, renames), *groups]
    made = [(tables.make_table(groups), tables.make_caption(result) + tables.remarks_on(groups))]
    if baseline is not None:
        base = find_baseline(groups, baseline)
        made.append((tables.make_differences(groups, base), tables.caption_of_differences(groups, base)))
    text = "\n".join(tables.markdown(*table) for table in made)
    with writing_to(output), TemporaryDirectory() as temporary:
        Path(temporary, "results.md").write_text(text, encoding="utf-8")
        Path(temporary, "results.tex").write_text("\n".join(tables.latex(*table) for table in made), encoding="utf-8")
        figures = plots.draw_all(groups, Path(temporary))
        copy_over_own_files(Path(temporary), output)
    print(text)
    print(f"In {printable(output)}: results.md, results.tex, and as PNG and PDF: {', '.join(figures) or 'no figure'}")


def copy_over_own_files(made: Path, output: Path) -> None:
    new = checksums.of_files(made, checksums.files_in(made))
    ours = [*new.values(), *((output / WRITTEN).read_text().split() if (output / WRITTEN).exists() else [])]
    if theirs := [name for name in new if (output / name).exists() and checksums.hash_of(output / name) not in ours]:
        raise UserError(f"{output} holds {', '.join(theirs)}, not as a report left it: delete that, or change --output")
    output.mkdir(parents=True, exist_ok=True)
    (output / WRITTEN).write_text("\n".join(dict.fromkeys(ours)))
    for name in new:
        with atomically(output / name) as unfinished:
            shutil.copyfile(made / name, unfinished)


def runs_and_models(folder: str) -> list[Run]:
    models = find_evaluated_models(folder)
    return models if models and not any(Path(folder).expanduser().rglob(METRICS)) else [*find_runs(folder), *models]


def find_baseline(groups: Sequence[Group], name: str) -> Group:
    """By its label, in which β may be spelt out, or by the folder of one of its runs."""
    folder = Path(name).expanduser().resolve()
    named = [group for group in groups if name in (group.label, group.label.replace("β", "beta"))]
    named = named or [
        each for each in groups if each.best_of == 1 and folder in [r.folder.resolve() for r in each.runs]
    ]
    if len(named) != 1:
        labels = ", ".join(f"'{group.label}'" for group in groups)
        raise UserError(f"--baseline {name} does not name one row: give a run's folder, or one of {labels}")
    return named[0]


if __name__ == "__main__":
    with one_line_errors():
        report(given.folders, given.output, given.temperature, dict(given.rename), given.ignore_code, given.baseline)
