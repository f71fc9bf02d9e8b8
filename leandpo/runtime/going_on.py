"""Going on from a run: for longer in its own folder, or with `resume_from` in a new one, under other settings."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from leandpo import migrate
from leandpo.batching import Schedule, Start
from leandpo.data.prepared import PreparedData
from leandpo.errors import CannotResume, UserError, refuse_if
from leandpo.loss_config import build_loss
from leandpo.model.checkpoint_info import CHECKPOINT_INFO, check_whole, newest_checkpoint, read_progress
from leandpo.model.weights import Source
from leandpo.optimizers import count_warmup
from leandpo.reference import moves
from leandpo.runtime.folders import read_config, with_paths_found
from leandpo.runtime.settings import escaped, keep_warmup

# They decide which tensors a checkpoint holds.
STATE = ["optimizer", "model.trainable", "model.policy_dtype", "adapter.name"]
STATE += [f"adapter.{key}" for key in ("r", "alpha", "target_modules", "train_embeddings")]


def one_more_epoch(config: DictConfig) -> dict[str, Any]:
    """As overrides. A limit in examples is doubled."""
    n_epochs, n_examples = config.n_epochs, config.n_examples
    return {"n_epochs": n_epochs and n_epochs + 1} | ({"n_examples": 2 * n_examples} if n_examples else {})


# ---- In its own folder


def lengthen(config: DictConfig, saved: DictConfig, schedule: Schedule, checkpoint: Path) -> Path | None:
    """The checkpoint from which a run now goes where it would have gone if it had been asked for as much at first."""
    earlier = replace(schedule, n_examples=Schedule.of(saved, schedule.epoch_size).n_examples)
    saved.run_info.setdefault("typed_warmup_steps", config.warmup_steps)
    config.warmup_steps = count_warmup(saved, earlier.n_updates)
    progress = read_progress(checkpoint)
    if progress.examples in schedule.examples_seen():
        return checkpoint.rename(checkpoint.with_name(progress.folder_name))
    kept = checkpoint.rename(checkpoint.with_name(f"ended-at-{progress.examples}"))
    before = newest_checkpoint(kept.parent)
    print(f"Its last batch was cut short, so the run goes back to {before or 'its start'}. That end is kept as {kept}.")
    return before


# ---- In a new folder


def parent_checkpoint(config: DictConfig) -> Path | None:
    return None if config.resume_from is None else Path(str(config.resume_from)).expanduser().resolve()


def inherit(config: DictConfig, saved: Any, run_dir: Path) -> Any:
    """Fill in the models that the command leaves out. Returns the parent's config, if the run starts from there."""
    if saved and (saved.resume_from is None) != (config.resume_from is None):
        raise CannotResume(f"{run_dir} holds a run that began with resume_from={saved.resume_from or 'null'}")
    if not (checkpoint := parent_checkpoint(config)):
        return None
    parent = None if newest_checkpoint(run_dir) else _parent_of(checkpoint)
    stored, folder = (parent, checkpoint.parent) if parent else (saved, run_dir)
    migrate.keep_stored_settings(config, stored)
    keep_warmup(config, stored)
    needs_reference, models = build_loss(config.loss).needs_reference, with_paths_found(stored, folder).model
    for key in ["name_or_path", "tokenizer_name_or_path", "archive", *(["reference"] if needs_reference else [])]:
        config.model[key] = escaped(config.model[key] or models[key])
    if not parent:
        return None

    if needs_reference and "reference" not in parent.run_info.fingerprints and config.model.reference is None:
        raise UserError(f"the run of {checkpoint} had no reference: name one with model.reference, such as that folder")
    keys = STATE + (["reference_update.every"] if moves(config) != moves(parent) else [])
    keys += ["online.updates_per_batch", "loss.name"] if read_progress(checkpoint).updates_on_batch else []
    _keep(config, parent, keys, "its state depends on")
    return parent


def _parent_of(checkpoint: Path) -> DictConfig:
    is_in_a_run = (checkpoint / CHECKPOINT_INFO).exists() and (checkpoint.parent / "config.yaml").exists()
    refuse_if(
        not is_in_a_run, f"resume_from={checkpoint} is not a checkpoint in its run's folder, such as <run>/LATEST"
    )
    check_whole(checkpoint, unused=("policy.pt",))
    return read_config(checkpoint.parent)


def _keep(config: DictConfig, parent: DictConfig, keys: list[str], reason: str) -> None:
    then = {key: OmegaConf.select(parent, key) for key in keys}
    if changed := {key: value for key, value in then.items() if OmegaConf.select(config, key) != value}:
        changed = {"adapter": changed["adapter.name"]} if "adapter.name" in changed else changed
        raise CannotResume(f"resume_from cannot change {', '.join(changed)}, which {reason}", changed)


def start_from(config: DictConfig, parent: DictConfig, data: PreparedData, sources: dict[str, Source]) -> Start:
    checkpoint: Any = parent_checkpoint(config)
    known, progress = parent.run_info.fingerprints, read_progress(checkpoint)
    for kind in sorted({"start weights", "reference"} & known.keys() & sources.keys()):
        if not sources[kind].has_fingerprint(known[kind]):
            advice = "Name what it began with, or start a new run on its weights with model.archive"
            raise UserError(f"the run of {checkpoint} had other weights as its {kind}. {advice}")
    began, is_same_data = Start(**parent.run_info.get("start", {})), known.data == data.fingerprint
    position = began.position + progress.examples - began.examples if is_same_data else 0
    if position % len(data.train):
        _keep(config, parent, ["seed", "shuffle"], "would repeat examples of the epoch under way")
    still_due = -progress.updates_on_batch % config.online.updates_per_batch
    if (n_left := Schedule.of(config, len(data.train)).n_examples - position) < 0 or not n_left + still_due:
        raise CannotResume(
            f"{checkpoint} has trained on all that n_epochs and n_examples ask for", one_more_epoch(config)
        )
    place = "at the same place in the data" if is_same_data else "on other data, from their start"
    print(f"Going on from {checkpoint} after {progress.updates:,} updates, {place}.")
    return Start(progress.updates + still_due, progress.examples, position)
