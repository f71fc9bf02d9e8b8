"""The cache folder and the run folder: their names, the lock, the config that a run remembers, and its room."""

import copy
import getpass
import math
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import pairwise
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from omegaconf import DictConfig, OmegaConf

from leandpo import checksums, console, migrate
from leandpo.batching import Schedule
from leandpo.data.prompts import HELD_OUT, TRAINED
from leandpo.errors import UserError
from leandpo.files import read_yaml, writing_to
from leandpo.model.adapters import count_trained, has_adapter
from leandpo.model.checkpoint_info import (
    BEST,
    CHECKPOINT_INFO,
    model_folder,
    moved_along,
    newest_checkpoint,
    prunable_folders,
    read_progress,
    remove_unfinished,
    run_dirs_of,
    trained_ids,
)
from leandpo.model.precision import Precision
from leandpo.model.weights import as_earlier_end
from leandpo.optimizers import optimizer_copies
from leandpo.provenance import DIFF, OUTSIDE, STARTS
from leandpo.reference import moves
from leandpo.runtime.log import LOGS, METRICS
from leandpo.runtime.settings import PLACES, defaults_for, escaped, flatten, keep_warmup

FORMAT_VERSION = 3
FROZEN = "frozen model "  # before its name, among a run's fingerprints
# What a run writes, replaces or deletes in its folder.
WRITTEN = ["config.yaml", *LOGS, STARTS, console.FILE, OUTSIDE, DIFF, HELD_OUT, TRAINED, checksums.FILE]


def get_local_dir(local_dirs: Sequence[str]) -> Path:
    """The first folder that exists, else the last one, created."""
    if isinstance(local_dirs, str) or not local_dirs:
        raise UserError("local_dirs must be a list of folders, such as local_dirs=[/scratch,.cache]")
    folders = [Path(str(folder)).expanduser().resolve() for folder in local_dirs]
    return make_folder(next((folder for folder in folders if folder.is_dir()), folders[-1]))


def make_folder(folder: Path) -> Path:
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
    return folder


def default_name(config: DictConfig) -> str:
    if config.exp_name is not None:
        return str(config.exp_name)
    names = [config.model.name_or_path or "archive", config.loss.get("name", "loss")]
    datasets = [config.datasets] if isinstance(config.datasets, str) else config.datasets
    return "_".join([*(Path(str(each)).name for each in names), *(Path(str(each)).stem for each in datasets)])


def file_name(text: str) -> str:
    return re.sub(r"[^\w.,=+-]", "_", text)[:200]


def name_run(config: DictConfig) -> Path:
    """Fill in `exp_name` and `local_run_dir`."""
    name = default_name(config)
    if config.local_run_dir is None:
        own = f"{file_name(name)}_{datetime.now():%Y-%m-%d_%H-%M-%S_%f}"
        run_dir = get_local_dir(config.local_dirs) / getpass.getuser() / own
    else:
        run_dir = Path(str(config.local_run_dir)).expanduser().resolve()
    config.exp_name, config.local_run_dir = escaped([name, str(run_dir)])
    return run_dir


@contextmanager
def locked(run_dir: Path) -> Iterator[None]:
    """Keep other runs out of a folder. The system lets go when this process ends, however it ends."""
    lock = FileLock(make_folder(run_dir) / ".lock", fallback_to_soft=False)  # a mere file would outlive a killed run
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise UserError(f"another run is writing to {run_dir}") from None
    except (OSError, NotImplementedError) as error:
        raise UserError(f"cannot lock {run_dir} ({error}): choose another local_run_dir") from None
    try:
        yield
    finally:
        if list(run_dir.iterdir()) == [run_dir / ".lock"]:  # the run was refused
            (run_dir / ".lock").unlink()
            with suppress(OSError):
                run_dir.rmdir()
        lock.release()


def claim_folder(config: DictConfig, run_dir: Path) -> Any:
    """The config of the run in it, if that got as far as an update. Refuses a user's own files."""
    file, metrics = run_dir / "config.yaml", run_dir / METRICS
    if newest_checkpoint(run_dir) or (metrics.exists() and b"loss/train" in metrics.read_bytes()):
        if not file.exists() or "run_info" not in (saved := read_config(run_dir)):
            raise UserError(f"{run_dir} holds a run that cannot be resumed; model.archive can start from its weights")
        migrate.keep_stored_settings(config, saved)
        keep_warmup(config, saved)
        return saved
    if in_the_way := [name for name in [*WRITTEN, BEST] if os.path.lexists(run_dir / name)]:
        with suppress(OSError, UserError):
            own = read_yaml(file)
            if "run_info" in own and (own.local_run_dir == str(run_dir) or STARTS in in_the_way):
                return None  # a run that starts over, and no mere copy of a config
        raise UserError(f"a run would overwrite {run_dir / in_the_way[0]}: choose another local_run_dir")
    return None


def read_config(run_dir: Path) -> Any:
    """In today's form, whichever release stored it."""
    config = read_yaml(run_dir / "config.yaml")
    if "run_info" not in config and not any(run_dir.glob(f"*/{CHECKPOINT_INFO}")):  # another tool's
        return config
    if "start weights" not in (OmegaConf.select(config, "run_info.fingerprints") or {}):  # they end the file
        raise UserError(f"{run_dir / 'config.yaml'} is damaged. Restore it from a copy")
    if (version := config.run_info.get("format_version", 1)) > FORMAT_VERSION:
        raise UserError(f"{run_dir} is a run folder of format {version}: upgrade leandpo to open it")
    migrate.run_config(config)
    return OmegaConf.merge(defaults_for(config), config)


def with_paths_found(config: DictConfig, run_dir: Path) -> Any:
    """A stored config holds paths as they were typed, in another folder perhaps, and before the project was moved."""

    def found(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(found, value))
        if not isinstance(value, str) or value in config.sources:
            return value
        then = os.path.normpath(os.path.join(config.run_info.get("cwd", ""), os.path.expanduser(value)))
        now = then if os.path.exists(then) else moved_along(then, config.local_run_dir, run_dir)
        return now if os.path.exists(now) else value

    config = copy.deepcopy(config)
    for key, value in flatten(OmegaConf.to_container(config, resolve=True)).items():
        if PLACES.fullmatch(key) and not key.endswith(".loader") and found(value) != value:
            OmegaConf.update(config, key, escaped(found(value)))
    kinds = dict.fromkeys(["model.name_or_path", "model.archive"], "start weights")
    kinds |= {"model.reference": "reference", "online.reward_model": "reward model"}
    kinds |= {f"model.frozen.{name}": FROZEN + name for name in config.model.get("frozen") or {}}
    for key, kind in kinds.items():
        if path := OmegaConf.select(config, key):
            OmegaConf.update(config, key, escaped(as_earlier_end(path, config.run_info.fingerprints.get(kind))))
    return config


def with_ancestors(*models: Any) -> list[Path]:
    """These models' folders, and for one with no list of all that it trained on, those that its run began from."""
    folders, waiting = list[Path](), list(filter(None, models))
    while waiting:
        if (folder := model_folder(waiting.pop())) in folders or not os.access(folder.parent, os.X_OK):
            continue
        folders.append(folder)
        for run_dir in [] if (folder / TRAINED).exists() else run_dirs_of(folder):
            with suppress(OSError, UserError):  # a damaged run's weights are still of use
                if (run_dir / METRICS).exists() and "run_info" in (stored := read_config(run_dir)):
                    config = with_paths_found(stored, run_dir)
                    starts = filter(None, [config.model.archive or config.model.name_or_path, config.resume_from])
                    waiting += [Path(config.run_info.get("cwd", ""), os.path.expanduser(each)) for each in starts]
                    break
    return folders


def all_trained_ids(*models: Any) -> tuple[set[int], bool]:
    """Of these models and their ancestors, and whether all are known. If not, a stored list would hide the gap."""
    lists = [trained_ids(folder) for folder in with_ancestors(*models)]
    return set().union(*filter(None, lists)), None not in lists


# ---- How much a run's checkpoints will take, known before it starts


def count_saves(schedule: Schedule, every: int, done: int = 0) -> int:
    """Still to come after `done` examples: one for each update that passes a multiple of `every`, and the last."""
    seen = schedule.examples_seen()
    return sum(now > done and (now // every > before // every or now == seen[-1]) for before, now in pairwise(seen))


def bytes_to_write(
    config: DictConfig, n_trained: int, n_saves: int, keep: int | None, n_existing: int = 0, n_frozen: int = 0
) -> int:
    """The most that the run folder will have grown by. An old checkpoint goes only once the next one is whole."""
    if config.debug:
        return 0
    n_more = min(n_saves, max(1, (keep or math.inf) + 1 - n_existing))
    n_more += 2 if config.early_stopping.metric and n_saves else 0  # BEST, and the copy that replaces it
    n_for_resuming = n_trained * (optimizer_copies(config) + (1 if moves(config) else 0))
    if has_adapter(config):  # which is in float32
        return int(4 * n_more * (n_trained + n_for_resuming))
    n_models = n_more + bool(n_saves or n_existing)  # policy.pt is one more
    numbers = n_models * (n_trained + n_frozen) + n_more * n_for_resuming
    return int(numbers * Precision.of_policy(config.model).weights.itemsize)


def check_room(config: DictConfig, skeleton: Any, trains_new_tokens: bool, schedule: Schedule, run_dir: Path) -> None:
    """Say what the run will write, and refuse it now if it would fill the disk later."""
    n_trained, n_existing = count_trained(config, skeleton, trains_new_tokens), len(prunable_folders(run_dir))
    n_saves = count_saves(schedule, config.eval_every, read_progress(newest_checkpoint(run_dir)).examples)
    needed, least = (
        bytes_to_write(config, n_trained, n_saves, keep, n_existing, skeleton.num_parameters() - n_trained)
        for keep in (config.keep_checkpoints, 1)
    )
    remove_unfinished(run_dir)
    disk = shutil.disk_usage(run_dir)
    sizes = f"{needed / 1e9:.3g} GB, and {disk.free / 1e9:,.1f} GB are free"
    if needed > disk.free and disk.total:  # some network file systems do not tell
        advice = f"{'keep_checkpoints=1 would fit; or make' if least <= disk.free else 'Make'} room"
        raise UserError(f"the checkpoints in {run_dir} would take {sizes}. {advice}, or choose another local_run_dir")
    if needed:
        print(f"Disk: the checkpoints will take {sizes}.")
