"""Draw runs' training curves and reward-KL frontier, and write their results as a table.

    python report.py runs/sweep runs/baseline --output figures/

Runs that differ only in their seed are averaged. The frontier needs eval.py's results, with a reward model.
"""

import argparse
import sys
from importlib.util import find_spec
from pathlib import Path

from leandpo.errors import UserError
from leandpo.evaluation import tables
from leandpo.evaluation.groups import make_groups
from leandpo.evaluation.runs import find_runs
from utils import settings_of


def report(folders: list[str], output: Path, temperature: float | None, renames: dict[str, str]) -> None:
    if find_spec("matplotlib") is None:
        raise UserError('figures need matplotlib: in the checkout, run pip install ".[plots]"')
    from leandpo.evaluation import plots

    runs = list({run.folder.resolve(): run for folder in folders for run in find_runs(folder)}.values())
    groups, result = make_groups(runs, [settings_of(run.config) for run in runs], temperature, renames)
    rows, caption = tables.make_table(groups), tables.make_caption(result)
    output.mkdir(parents=True, exist_ok=True)
    (output / "results.md").write_text(tables.markdown(rows, caption), encoding="utf-8")
    (output / "results.tex").write_text(tables.latex(rows, caption), encoding="utf-8")
    figures = plots.draw_all(groups, output)
    print(tables.markdown(rows, caption))
    print(f"In {output}: results.md, results.tex, and as PNG and PDF: {', '.join(figures) or 'no figure'}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", help="runs, or folders that hold runs")
    parser.add_argument("--output", type=Path, default=Path("report"))
    parser.add_argument("--temperature", type=float, help="which of eval.py's to show: by default the only one, or 1")
    parser.add_argument("--rename", nargs=2, action="append", default=[], metavar=("OLD", "NEW"), help="in the labels")
    given = parser.parse_args()
    try:
        report(given.folders, given.output, given.temperature, dict(given.rename))
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
