"""A checkpoint's place in its run, what it trained on, whether it is whole, and an adapter's base."""

import os
import re
import shutil
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from leandpo import checksums, migrate
from leandpo.data.prompts import TRAINED, kept_prompts
from leandpo.errors import UserError
from leandpo.files import read_json

FORMAT_VERSION = 3
ADAPTER_CONFIG, CHECKPOINT_INFO, LOSS_WEIGHTS = "adapter_config.json", "leandpo.json", "loss.pt"
FINAL, BEST, UNFINISHED = "LATEST", "BEST", ".unfinished"
WAS_FINAL = ".was-latest"  # marks the earlier end of a run that was made longer
BESIDE_THE_MODEL = ("resume/", "policy.pt")  # a finished run does without them


@dataclass
class Progress:
    updates: int = 0
    examples: int = 0
    evaluation_due: bool = False  # a checkpoint comes before its evaluation, so a resumed run starts with that
    log_sizes: dict[str, int] = field(default_factory=dict)  # in bytes; a resumed run cuts its logs back to them
    updates_on_batch: int = 0  # so far, on a batch that gets more
    eval_metrics: dict[str, float] = field(default_factory=dict)  # of the last evaluation
    at_interval: bool = False  # whether eval_every asks for an evaluation here, and not only the run's end
    best: float | None = None  # of early_stopping.metric
    to_beat: float | None = None  # the best at an interval. Patience goes by these alone, as in one longer run
    evaluations_since_best: int = 0
    ends_early: bool = False

    def count_update(self, n_examples: int, updates_per_batch: int) -> None:
        self.updates += 1
        self.examples += 0 if self.updates_on_batch else n_examples
        self.updates_on_batch = (self.updates_on_batch + 1) % updates_per_batch

    def count_evaluation(self, metric: str, value: float, patience: int) -> bool:
        """Returns whether it is the best so far."""
        sign = -1 if "loss" in metric else 1
        is_best = self.best is None or sign * value > sign * self.best
        self.best = value if is_best else self.best
        if self.at_interval and (self.to_beat is None or sign * value > sign * self.to_beat):
            self.to_beat, self.evaluations_since_best = value, 0
        elif self.at_interval:
            self.evaluations_since_best += 1
        self.ends_early |= self.evaluations_since_best >= patience
        return is_best

    def for_new_run(self, keeps_best: bool) -> "Progress":
        """What resume_from keeps."""
        counters = Progress(self.updates, self.examples, updates_on_batch=self.updates_on_batch)
        return replace(self, log_sizes={}) if keeps_best else counters

    @property
    def folder_name(self) -> str:
        return f"step-{self.examples}" + (f"-update-{self.updates}" if self.updates_on_batch else "")


def checkpoint_info(folder: Path) -> dict[str, Any]:
    """Empty for a folder that another tool wrote."""
    file = folder / CHECKPOINT_INFO
    return migrate.checkpoint_info(read_json(file), folder.parent) if file.exists() else {}


def is_checkpoint(folder: Path) -> bool:
    """A merged model is none, though it names its run and may lie in it."""
    return "progress" in checkpoint_info(folder)


def model_folder(model: Any) -> Path:
    path = Path(model).expanduser().resolve()
    return path.parent if path.name == "policy.pt" else path


def run_dirs_of(folder: Path) -> list[Path]:
    """Where the run that saved a model may be: around it, or for a copy, at the place that it names."""
    return list(dict.fromkeys([folder.parent, Path(checkpoint_info(folder).get("run_dir") or folder.parent)]))


def trained_ids(folder: Path) -> set[int] | None:
    """Of a model's training prompts: its own list, or if it has none, that of its run. None if that is lost."""
    if (folder / TRAINED).exists():
        return set(np.load(folder / TRAINED).tolist())
    for run_dir in run_dirs_of(folder):
        if sides := kept_prompts(run_dir):
            return sides[1]
    if checkpoint_info(folder):
        print(f"{folder} has no run with a record of its prompts, so those that it trained on may be evaluated on.")
        return None
    return set()


def read_progress(folder: Path | None) -> Progress:
    if folder is None:
        return Progress()
    if not (info := checkpoint_info(folder)):
        raise UserError(f"{folder} has no {CHECKPOINT_INFO}, so the run cannot resume from it")
    if info["format_version"] > FORMAT_VERSION:
        raise UserError(f"{folder} is in checkpoint format {info['format_version']}: upgrade leandpo to resume it")
    return Progress(**info["progress"])


def step_folders(run_dir: Path) -> list[Path]:
    """Oldest first."""
    found = filter(None, (re.fullmatch(r"step-(\d+)(?:-update-(\d+))?", path.name) for path in run_dir.glob("step-*")))
    return [run_dir / each[0] for each in sorted(found, key=lambda each: (int(each[1]), float(each[2] or "inf")))]


def prunable_folders(run_dir: Path) -> list[Path]:
    """By keep_checkpoints. Other runs may have an earlier end as their base or reference."""
    return [folder for folder in step_folders(run_dir) if not (folder / WAS_FINAL).exists()]


def newest_checkpoint(run_dir: Path) -> Path | None:
    return next(reversed([*step_folders(run_dir), *run_dir.glob(FINAL)]), None)


def remove_unfinished(run_dir: Path) -> None:
    for folder in run_dir.glob(f"{UNFINISHED}*"):
        shutil.rmtree(folder, ignore_errors=True)


def check_whole(folder: Path, unused: tuple[str, ...] = BESIDE_THE_MODEL) -> None:
    """Of the files that will be read. A refusal names the newest checkpoint before it that can be resumed."""
    if not (damaged := checksums.find_damage(folder, unused)):
        return
    in_order = [*step_folders(folder.parent), *folder.parent.glob(FINAL)]
    earlier = in_order[: in_order.index(folder)] if folder in in_order else []
    advice = "No whole checkpoint comes before it: restore it from a copy, or delete it and train again"
    if whole := next((each for each in reversed(earlier) if not checksums.find_damage(each)), None):
        later = ", ".join(each.name for each in in_order[in_order.index(whole) + 1 :])
        advice = f"{whole} is whole: delete {later} and repeat that run's command to go on from there"
    state = "damaged" if damaged.exists() else "missing"
    raise UserError(f"{damaged} is {state}. {advice}. If you changed it on purpose, delete its {checksums.FILE}")


def moved_along(path: str, old_run_dir: str | None, run_dir: Path) -> str:
    """Where an absolute path is now, if it was moved or copied together with a run folder."""
    if not (old_run_dir and os.path.isabs(path)):
        return path
    moved = os.path.normpath(run_dir.resolve() / os.path.relpath(path, old_run_dir))
    return moved if os.path.exists(moved) else path


@dataclass(frozen=True)
class AdapterBase:
    name: str  # a hub name or a folder
    archive: str | None  # the checkpoint folder or policy.pt over it, if there was one
    fingerprint: str | None  # None if nothing recorded it
    revision: str | None  # on the hub

    @classmethod
    def of(cls, adapter: Path, moved: bool = False) -> "AdapterBase":
        """At the place that it had, or at that which it has if it `moved` together with the run."""
        info = checkpoint_info(adapter)
        name = info.get("base") or read_json(adapter / ADAPTER_CONFIG)["base_model_name_or_path"]
        now = partial(moved_along, old_run_dir=info.get("run_dir") if moved else None, run_dir=adapter.parent)
        archive = info.get("base_archive")
        return cls(
            name and now(name), archive and now(archive), info.get("base_fingerprint"), info.get("base_revision")
        )
