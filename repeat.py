"""Train a run again from what its folder recorded, into a new folder.

    python repeat.py runs/dpo runs/again
    python repeat.py runs/dpo runs/again seed=1    # and any other key of train.py

Other data or start weights are refused, and other code is named. docs/runs.md says what is recorded.
"""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from leandpo import provenance
from leandpo.data.splits import dataset_names, dataset_options
from leandpo.errors import UserError
from leandpo.files import CONFIG_FOLDER, ROOT, atomically, read_yaml, writing_to
from leandpo.redaction import MARK
from leandpo.runtime.folders import make_folder, read_config, with_paths_found
from leandpo.runtime.foreign_code import check_loader, why_not_import
from leandpo.runtime.settings import escaped, flatten
from utils import one_line_errors, parser_for

NAME = "repeat"
WAY_OUT = "add --its-code"


def prepare_repeat(run_dir: Path, new_dir: Path, overrides: list[str], its_code: bool) -> tuple[list[str], str]:
    """The command, and its PYTHONPATH. train.py then checks the data and the weights against the run's record."""
    run_dir, new_dir = run_dir.resolve(), new_dir.resolve()
    if not (run_dir / "config.yaml").exists() or "run_info" not in (stored := read_config(run_dir)):
        raise UserError(f"{run_dir} holds no run: a run's folder has the config.yaml that train.py wrote")
    earlier = new_dir / f"{NAME}.yaml"
    goes_on = earlier.exists() and OmegaConf.select(read_yaml(earlier), "run_info.repeats") == str(run_dir)
    if new_dir.is_file() or (any(new_dir.glob("*")) and not goes_on):
        raise UserError(f"{new_dir} exists and is not an empty folder")
    if its_code and stored.run_info.git_commit:  # that commit reads the keys of its own time
        stored = read_yaml(run_dir / "config.yaml")
    config, ours = with_paths_found(stored, run_dir), OmegaConf.load(CONFIG_FOLDER / "config.yaml")
    config.local_run_dir, config.run_info.repeats = escaped([str(new_dir), str(run_dir)])
    config.run_info.needs_its_code = its_code
    # Never the folder's own, as both can name code.
    config.defaults = ["_self_", *(each for each in ours.defaults if "override hydra/" in str(each))]
    config.hydra = ours.hydra
    if not Path(config.local_dirs[-1]).expanduser().is_dir():  # as on another machine
        config.local_dirs = [*config.local_dirs, *ours.local_dirs]
    given = {override.partition("=")[0].lstrip("+") for override in overrides}
    values = flatten(OmegaConf.to_container(config))
    if missing := [key for key, value in values.items() if MARK in str(value) and key not in given]:
        raise UserError(f"{run_dir} did not record the secret in {missing[0]}: add {missing[0]}=<its value>")
    if not its_code:
        _check_names(config, values, run_dir, given)
    with writing_to(new_dir):
        OmegaConf.save(config, make_folder(new_dir) / f"{NAME}.yaml")
    home = _check_out(run_dir, new_dir / "checkout", stored) if its_code else ROOT
    path = [str(home), str(run_dir / provenance.OUTSIDE)] if its_code else []
    command = [sys.executable, str(home / "train.py"), f"--config-path={new_dir}", f"--config-name={NAME}", *overrides]
    return command, os.pathsep.join(filter(None, [*path, os.environ.get("PYTHONPATH")]))


def _check_names(config: Any, values: dict[str, Any], run_dir: Path, given: set[str]) -> None:
    """Without --its-code, nothing runs but what is on this machine already."""
    if config.model.trust_remote_code and "model.trust_remote_code" not in given:
        raise UserError(f"{run_dir} ran its model's own code. If you trust it, add model.trust_remote_code=true")
    for key, value in values.items():
        if key in ("loss._target_", "trainer._target_", "online.reward_function", "optimizer") and "." in str(value):
            reason = why_not_import(str(value), [run_dir])
        else:
            reason = "it may name any function" if "_target_" in f"{key}{value}" else None
        if reason and key not in given:
            raise UserError(f"{run_dir} has {key}={value}, which is not run: {reason}. If you trust it, {WAY_OUT}")
    for name in dataset_names(config.datasets):
        if (loader := dataset_options(name, config.sources).loader) and f"sources.{name}.loader" not in given:
            check_loader(loader, [run_dir], WAY_OUT)


def _check_out(run_dir: Path, checkout: Path, stored: Any) -> Path:
    """A clone of this checkout at the run's commit, with the changes that were not committed then."""
    commit, _, is_dirty = str(stored.run_info.git_commit or "").partition("-")
    if is_dirty and not (run_dir / provenance.STARTS).exists():
        raise UserError(f"{run_dir} had uncommitted changes, and no record of them")
    if not commit:  # an installed copy
        return ROOT
    if not (commit.isalnum() and provenance.git("cat-file", "-t", commit).strip() == "commit"):
        raise UserError(f"{run_dir} ran at commit {commit}, which {ROOT} does not have: fetch it")
    if checkout.exists():
        return checkout
    steps = [["clone", "-q", "--shared", "--no-checkout", str(ROOT), "."], ["checkout", "-q", "--detach", commit]]
    if (run_dir / provenance.DIFF).exists():
        steps.append(["apply", "--whitespace=nowarn", str(run_dir / provenance.DIFF)])
    with atomically(checkout) as unfinished:
        unfinished.mkdir()
        for step in steps:
            done = subprocess.run(["git", *step], cwd=unfinished, capture_output=True, text=True)
            if done.returncode:
                raise UserError(f"cannot restore the code of {run_dir}: git {step[0]} says {done.stderr.strip()}")
    return checkout


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("new_folder", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--its-code", action="store_true", help="run the commit and changes that the folder recorded")
    given = parser.parse_intermixed_args()
    with one_line_errors():
        command, python_path = prepare_repeat(given.run, given.new_folder, given.overrides, given.its_code)
    os.execve(command[0], command, os.environ | {"PYTHONPATH": python_path})
