"""Train a run again from what its folder recorded, into a new folder.

    python repeat.py runs/dpo runs/again
    python repeat.py runs/dpo runs/again seed=1    # and any other key of train.py

Other data or start weights are refused, and other code is named. docs/runs.md says what is recorded.
"""

import os
from pathlib import Path

from leandpo.cli import one_line_errors, parser_for


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("new_folder", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--its-code", action="store_true", help="run the commit and changes that the folder recorded")
    given = parser.parse_intermixed_args()
    from leandpo.runtime.repeating import prepare_repeat  # only now, so that --help takes no time

    with one_line_errors():
        command, python_path = prepare_repeat(given.run, given.new_folder, given.overrides, given.its_code)
    os.execve(command[0], command, os.environ | {"PYTHONPATH": python_path})


if __name__ == "__main__":
    main()
