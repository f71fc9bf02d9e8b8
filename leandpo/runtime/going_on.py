"""Going on from a run: for longer in its own folder, or with `resume_from` in a new one, under other settings."""

from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from leandpo import migrate
from leandpo.batching import Schedule, Start
from leandpo.checksums import stable_hash
from leandpo.data.prepared import PreparedData
from leandpo.errors import CannotResume, UserError
from leandpo.loss_config import build_loss
from leandpo.model.checkpoint_info import FINAL, WAS_FINAL, check_whole, is_checkpoint, newest_checkpoint, read_progress
from leandpo.optimizers import count_warmup
from leandpo.reference import moves
from leandpo.runtime.folders import read_config, with_paths_found
from leandpo.runtime.settings import (
    LENGTHS,
    OF_DATA,
    OF_STATE,
    differing,
    escaped,
    keep_warmup,
    settings_of,
    without_places,
)

INHERITED = ["name_or_path", "archive", "tokenizer_name_or_path"]  # of `model`
INHERITED += ["chat_template", "chat_template_kwargs", "eos_token", "pad_token"]


def lengthen(config: DictConfig, saved: DictConfig, schedule: Schedule, checkpoint: Path) -> Path | None:
    """The checkpoint from which a run now goes where it would have gone if it had been asked for as much at first."""
    _fix_warmup(config, saved, schedule.epoch_size)
    progress = read_progress(checkpoint)
    if checkpoint.name == FINAL:
        (checkpoint / WAS_FINAL).touch()
    if progress.examples in schedule.examples_seen():
        return checkpoint.rename(checkpoint.with_name(progress.folder_name))
    kept = checkpoint.rename(checkpoint.with_name(f"ended-at-{progress.examples}"))
    before = newest_checkpoint(kept.parent)
    print(f"Its last batch was cut short, so the run goes back to {before or 'its start'}. That end is kept as {kept}.")
    return before


def _fix_warmup(config: DictConfig, earlier: DictConfig, epoch_size: int) -> None:
    """One that goes by the run's length would begin again."""
    if config.warmup_steps == earlier.warmup_steps:
        config.warmup_steps = count_warmup(earlier, Schedule.of(earlier, epoch_size).n_updates)
        earlier.run_info.has_fixed_warmup = True


# ---- In a new folder


def parent_checkpoint(config: DictConfig) -> Path | None:
    return None if config.resume_from is None else Path(str(config.resume_from)).expanduser().resolve()


def inherit(config: DictConfig, saved: Any, run_dir: Path) -> Any:
    """Fill in what the command leaves out of `model`. Returns the parent's config, if the run starts from there."""
    if saved and saved.resume_from != config.resume_from:
        raise CannotResume(f"{run_dir} holds a run that began with resume_from={saved.resume_from or 'null'}")
    if not (checkpoint := parent_checkpoint(config)):
        return None
    parent = None if saved and newest_checkpoint(run_dir) else _run_of(checkpoint)
    stored, folder = (parent, checkpoint.parent) if parent else (saved, run_dir)
    migrate.keep_stored_settings(config, stored)
    keep_warmup(config, stored)
    needs_reference, models = build_loss(config.loss).needs_reference, with_paths_found(stored, folder).model
    for key in [*INHERITED, *(["reference"] if needs_reference else [])]:
        config.model[key] = escaped(config.model[key] or models[key])
    if not parent:
        return None

    check_whole(checkpoint, unused=("policy.pt",))
    if needs_reference and "reference" not in parent.run_info.fingerprints and config.model.reference is None:
        raise UserError(f"the run of {checkpoint} had no reference: name one with model.reference, such as that folder")
    if keys := _other_state(config, parent, checkpoint):
        raise CannotResume(f"resume_from cannot change {', '.join(keys)}, on which the checkpoint's state depends")
    if differing(config, parent, OF_DATA) == ["n_eval_examples"]:
        _keep(config, parent, ["n_eval_examples"])
    return parent


def _run_of(checkpoint: Path) -> DictConfig:
    if not (is_checkpoint(checkpoint) and (checkpoint.parent / "config.yaml").exists()):
        raise UserError(f"resume_from={checkpoint} is not a checkpoint in its run's folder, such as <run>/LATEST")
    return read_config(checkpoint.parent)


def _other_state(config: DictConfig, parent: DictConfig, checkpoint: Path) -> list[str]:
    keys = OF_STATE + (["reference_update.every"] if moves(config) != moves(parent) else [])
    keys += ["online.updates_per_batch", "loss.name"] if read_progress(checkpoint).updates_on_batch else []
    return differing(config, parent, keys)


def _keep(config: DictConfig, parent: DictConfig, keys: list[str]) -> None:
    if then := {key: parent[key] for key in differing(config, parent, keys)}:
        raise CannotResume(f"with another {' and '.join(then)}, the epoch under way would repeat examples", then)


def start_from(config: DictConfig, parent: DictConfig, data: PreparedData) -> Start:
    checkpoint: Any = parent_checkpoint(config)
    progress, began = read_progress(checkpoint), Start.of(parent)
    is_same_data = parent.run_info.fingerprints.data == data.fingerprint
    position = began.position + progress.examples - began.examples if is_same_data else 0
    if position % len(data.train):
        _keep(config, parent, ["seed", "shuffle"])
    if OmegaConf.select(config, "run_info.repeats") and (then := Start.of(config).examples) != progress.examples:
        advice = f"set resume_from to step-{then} or ended-at-{then} beside it"
        raise UserError(f"{checkpoint} had seen {then} examples when that run began: {advice}")
    still_due = -progress.updates_on_batch % config.online.updates_per_batch  # to the batch under way
    n_left = Schedule.of(config, len(data.train)).n_examples - position
    if n_left < 0 or n_left == still_due == 0:
        raise CannotResume(f"{checkpoint} has trained on all that n_epochs and n_examples ask for", _longer(config))
    if is_same_data:
        _fix_warmup(config, parent, len(data.train))
    place = "at the same place in the data" if is_same_data else "on other data, from their start"
    print(f"Going on from {checkpoint} after {progress.updates:,} updates, {place}.")

    # Without its seed, so that the report averages the children of runs that it would average.
    setup = {**without_places(settings_of(parent)), "seed": None}, dict(parent.run_info.fingerprints), began.parent
    is_same_measure = is_same_data and not differing(config, parent, ["early_stopping", "loss", "online"])
    keeps_best = is_same_measure and not (checkpoint.name == FINAL or (checkpoint / WAS_FINAL).exists())
    return Start(progress.updates + still_due, progress.examples, position, keeps_best, f"{stable_hash(setup):016x}")


# ---- What a refusal advises


def way_on(config: DictConfig, run_dir: Path, refusal: CannotResume) -> dict[str, Any]:
    """The overrides with which this command goes on in a new folder, from its resume_from or its folder's newest."""
    own = newest_checkpoint(run_dir)
    is_own = own and config.resume_from in (None, read_config(run_dir).resume_from)
    if not (checkpoint := own if is_own else parent_checkpoint(config)):
        return {}
    stored = with_paths_found(_run_of(checkpoint), checkpoint.parent)
    if _other_state(config, stored, checkpoint) or not (checkpoint / "resume").exists():  # only its weights will do
        first = stored.model.reference or stored.model.archive or stored.model.name_or_path
        reference = {"model.reference": first} if build_loss(config.loss).needs_reference else {}
        return {"resume_from": None, "model.archive": checkpoint} | reference
    is_same = not (refusal.has_other_data or differing(config, _run_of(checkpoint), [*LENGTHS, *OF_DATA]))
    is_at_the_end = checkpoint.name == FINAL and is_same and not read_progress(checkpoint).ends_early
    return {"resume_from": checkpoint} | (_longer(config) if is_at_the_end else {}) | refusal.overrides


def _longer(config: DictConfig) -> dict[str, Any]:
    """By one epoch, or twice the examples."""
    n_epochs, n_examples = config.n_epochs, config.n_examples
    return {"n_epochs": n_epochs and n_epochs + 1} | ({"n_examples": 2 * n_examples} if n_examples else {})
