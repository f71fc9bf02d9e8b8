"""How much a run's checkpoints will take, known before it starts."""

import math
import shutil
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from leandpo.architecture import count_frozen, head_of, language_weights
from leandpo.batching import Schedule
from leandpo.errors import UserError
from leandpo.model.adapters import find_targets, has_adapter
from leandpo.model.checkpoint_info import newest_checkpoint, read_progress, remove_unfinished, step_folders
from leandpo.model.precision import Precision
from leandpo.optimizers import step_on_stand_ins
from leandpo.reference import moves


def count_trained(config: DictConfig, skeleton: Any, trains_new_tokens: bool) -> int:
    if not has_adapter(config):
        return sum(weight.numel() for weight in language_weights(skeleton))
    targets = find_targets(skeleton, config.adapter.target_modules)
    count = sum(config.adapter.r * sum(skeleton.get_submodule(name).weight.shape) for name in targets)
    if config.adapter.train_embeddings or trains_new_tokens:
        count += sum(weight.numel() for weight in {skeleton.get_input_embeddings().weight, head_of(skeleton).weight})
    return count


def optimizer_copies(config: DictConfig) -> int:
    """How many numbers the optimiser keeps per weight."""
    states = step_on_stand_ins(config, [(2, 2)]).state.values()
    return sum(getattr(value, "shape", None) == (2, 2) for state in states for value in state.values())


def count_saves(schedule: Schedule, every: int, done: int = 0) -> int:
    """Still to come after `done` examples: one for each update that passes a multiple of `every`, and the last."""
    count, seen = 0, 0
    for size in map(len, schedule):
        seen += size
        count += seen > done and (seen % every < size or seen == schedule.n_examples)
    return count


def bytes_to_write(
    config: DictConfig, n_trained: int, n_saves: int, keep: int | None, n_existing: int = 0, n_frozen: int = 0
) -> int:
    """The most that the run folder will have grown by. An old checkpoint goes only once the next one is whole."""
    if config.debug:
        return 0
    n_more = min(n_saves, max(1, (keep or math.inf) + 1 - n_existing))
    n_for_resuming = n_trained * (optimizer_copies(config) + moves(config))
    if has_adapter(config):  # which is in float32
        return int(4 * n_more * (n_trained + n_for_resuming))
    n_models = n_more + bool(n_saves or n_existing)  # policy.pt is one more
    numbers = n_models * (n_trained + n_frozen) + n_more * n_for_resuming
    return int(numbers * Precision.of_policy(config.model).weights.itemsize)


def check_room(config: DictConfig, skeleton: Any, trains_new_tokens: bool, schedule: Schedule, run_dir: Path) -> None:
    """Say what the run will write, and refuse it now if it would fill the disk later."""
    n_trained, n_existing = count_trained(config, skeleton, trains_new_tokens), len(step_folders(run_dir))
    n_saves = count_saves(schedule, config.eval_every, read_progress(newest_checkpoint(run_dir)).examples)
    needed, least = (
        bytes_to_write(config, n_trained, n_saves, keep, n_existing, count_frozen(skeleton))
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
