"""Draw runs' training curves and reward-KL frontier, and write their results as a table.

    python report.py runs/sweep runs/baseline --output figures/
    python report.py runs/sweep --baseline start          # which runs are really better than their start model?
    python report.py runs/sweep --baseline 'dpo beta=0.1' --rename start SFT

Runs that differ only in their seed are averaged, and every ± is a 95% confidence interval. Rewards, KLs and win rates
need eval.py's results. docs/report.md has the method.
"""

from pathlib import Path

from leandpo.cli import one_line_errors, parser_for


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("folders", nargs="+", help="runs, or folders that hold runs")
    parser.add_argument("--output", type=Path, default=Path("report"))
    parser.add_argument("--temperature", type=float, help="which of eval.py's to show: by default the only one, or 1")
    parser.add_argument("--rename", nargs=2, action="append", default=[], metavar=("OLD", "NEW"), help="in the labels")
    parser.add_argument("--ignore-code", action="store_true", help="average seeds even if their code differs")
    parser.add_argument("--baseline", metavar="LABEL", help="a row's label or folder: adds paired differences from it")
    given = parser.parse_args()
    from leandpo.evaluation.report_command import report  # only now, so that --help takes no time

    with one_line_errors():
        report(given.folders, given.output, given.temperature, dict(given.rename), given.ignore_code, given.baseline)


if __name__ == "__main__":
    main()
