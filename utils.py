"""Set up a script and its run folder: how mistakes are shown, the folder's name, and its lock."""

import functools
import getpass
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import hydra
from filelock import FileLock, Timeout
from hydra.core.hydra_config import HydraConfig
from hydra.errors import ConfigCompositionException, HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from leandpo.cli import one_line_errors
from leandpo.errors import UserError, did_you_mean
from leandpo.files import ADVICE, CONFIG_FOLDER
from leandpo.older_libraries import if_taken
from leandpo.runtime import command, console, sweep
from leandpo.runtime.earlier_settings import as_hydra_takes_it
from leandpo.runtime.folders import get_local_dir, make_folder
from leandpo.runtime.metrics import METRICS
from leandpo.runtime.settings import escaped
from leandpo.runtime.unread_keys import check_added_keys, choices_with, declared_keys


def run_with_hydra(main: Callable[[DictConfig], Any], config_name: str) -> None:
    run_script(hydra.main(str(CONFIG_FOLDER), config_name, None)(run_script(main)))()


def run_script(main: Callable[..., None]) -> Callable[..., None]:
    """End a user's mistake with one line instead of a traceback.

    It goes on both sides of `@hydra.main`: outside for Hydra's own errors, and inside, where it gets the config.
    """

    @functools.wraps(main)
    def script(*arguments: Any) -> None:
        os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises its errors, where it would print them at length
        with one_line_errors(), _explaining_hydra(), console.guarded():
            if arguments:
                if HydraConfig.initialized() and os.environ.get("RANK", "0") == "0":
                    check_added_keys(arguments[0], str(HydraConfig.get().job.config_name))
                return main(*arguments)
            sys.argv[1:] = [command.quoted(as_hydra_takes_it(argument)) for argument in sys.argv[1:]]
            command.typed = list(sys.argv)
            main()
            sweep.run_queued()

    return script


@contextmanager
def _explaining_hydra() -> Iterator[None]:
    try:
        yield
    except MissingConfigException as error:
        group, _, choice = str(error.missing_cfg_file).partition("/")
        other = f". For a hub name or a folder, set model.name_or_path={choice}" if group == "model" else ""
        choices = ", ".join(error.options or [])
        raise UserError(f"there is no {error.missing_cfg_file}; the choices are {choices}{other}") from None
    except ConfigCompositionException as error:
        message = str(error).splitlines()[0]
        if empty := re.match(r"Could not override '((?:optimizer|model.chat_template)_kwargs)\b", message):
            message = f"{empty[1]} starts empty, so add each key with a plus: +{empty[1]}.NAME=VALUE"
        elif unknown := re.match(r"Could not override '(.*)'", message):
            script = {"eval.py": "eval", "make_pairs.py": "pairs"}.get(Path(sys.argv[0]).name, "config")
            hint = did_you_mean(unknown[1], declared_keys(script)) or f" To add a key of your own: +{unknown[1]}=..."
            if script == "config" and (owners := choices_with(unknown[1])):
                hint = f" It comes with {', '.join(owners)}."
            message = f"config/ and the chosen groups have no key '{unknown[1]}'.{hint}"
        raise UserError(message) from None
    except OverrideParseException as error:
        advice = "put a value with spaces, commas or brackets in two pairs of quotes, as in \"key='a, b'\""
        raise UserError(f"cannot read the argument {error.override}: {advice}") from None
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(str(error)) from None


def name_run(config: DictConfig) -> Path:
    """Fill in `exp_name` and `local_run_dir`. In a sweep, each run's names get its own values of the swept keys."""
    swept = sweep.swept_values()
    if (name := config.exp_name) is None:
        names = [config.model.name_or_path or "archive", config.loss.get("name", "loss")]
        datasets = [config.datasets] if isinstance(config.datasets, str) else config.datasets
        name = "_".join([*(Path(each).name for each in names), *(Path(str(d)).stem for d in datasets)])
    config.exp_name = escaped(f"{name}_{swept}" if swept else str(name))
    if config.local_run_dir is None:
        name = f"{_file_name(config.exp_name)}_{datetime.now():%Y-%m-%d_%H-%M-%S_%f}"
        run_dir = get_local_dir(config.local_dirs) / getpass.getuser() / name
    else:
        run_dir = _folder_in_sweep(Path(str(config.local_run_dir)).expanduser().resolve(), _file_name(swept))
    config.local_run_dir = escaped(str(run_dir))
    return run_dir


def _folder_in_sweep(folder: Path, name: str) -> Path:
    if not name or (folder / name).exists() or not (folder / METRICS).exists():
        return folder / name
    raise UserError(f"{folder} holds one run, not a sweep: to resume it, leave out -m and give that run's own values")


def _file_name(text: str) -> str:
    return re.sub(r"[^\w.,=+-]", "_", text)[:200]


@contextmanager
def locked(run_dir: Path) -> Iterator[None]:
    """Keep other runs out of a folder. The system lets go when this process ends, however it ends."""
    # A lock that is only a file would outlive a killed run.
    lock = FileLock(make_folder(run_dir) / ".lock", **if_taken(FileLock, fallback_to_soft=False))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise UserError(f"another run is writing to {run_dir}") from None
    except (OSError, NotImplementedError) as error:
        if getattr(error, "errno", None) in ADVICE:
            raise
        raise UserError(f"cannot lock {run_dir} ({error}): choose a local_run_dir where flock works") from None
    try:
        yield
    finally:
        if list(run_dir.iterdir()) == [run_dir / ".lock"]:  # the run was refused
            (run_dir / ".lock").unlink()
            with suppress(OSError):
                run_dir.rmdir()
        lock.release()
