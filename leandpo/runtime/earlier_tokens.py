"""A run whose tokens a later release corrected goes on with those that it began with, from the token cache."""

import shlex
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
from omegaconf import DictConfig, OmegaConf

from leandpo import checksums
from leandpo.data.prepared import MAPPED, RULES_VERSION, Examples, PreparedData, digest_of
from leandpo.data.tokenization import Tokenizer
from leandpo.errors import UserError
from leandpo.files import read_json
from leandpo.runtime import checkpoints
from leandpo.runtime.folders import earlier_config


def has_earlier_rules(info: DictConfig) -> bool:
    return info.get("token_rules", 1) < RULES_VERSION


def data_of_run(
    todays: Callable[[], PreparedData], config: DictConfig, tokenizer: Tokenizer, run_dir: Path, cache_dir: Path
) -> PreparedData:
    """`todays()`, unless a run of earlier rules is resumed or repeated, and that gives it other tokens or none."""
    stored = earlier_config(run_dir) or config
    folder = run_dir if stored is not config else OmegaConf.select(config, "run_info.repeats", default=None)
    if folder is None or not has_earlier_rules(stored.run_info):
        return todays()
    fingerprint = stored.run_info.fingerprints.data
    try:
        if (data := todays()).fingerprint == fingerprint:
            return data
        cause = "its files or the rules for reading them have changed"
    except UserError as error:
        cause = f"it cannot be used today ({str(error).splitlines()[0]})"

    change = f"the data has other tokens than when {folder} began, as {cause}"
    if cached := find_in_cache(fingerprint, cache_dir):
        print(f"WARNING: {change}. The run keeps its old tokens from {cached.entry}, whatever the files hold now.")
        return cached
    final = Path(folder) / checkpoints.FINAL
    saved = [*checkpoints.step_folders(Path(folder)), *([final] if final.exists() else [])]
    way_on = "Choose a new local_run_dir"
    if saved and stored is not config:
        start = config.model.get("reference") or config.model.archive or config.model.name_or_path
        way_on += f", and go on from its weights with model.archive={shlex.quote(str(saved[-1]))}"
        way_on += f" (and model.reference={shlex.quote(str(start))}, if the loss has a reference)"
    elif stored is config:
        way_on = "Start a new run with train.py"
    raise UserError(f"{change}. Its old tokens are not in {cache_dir / 'tokens'}. {way_on}")


def find_in_cache(fingerprint: str, cache_dir: Path) -> PreparedData | None:
    digest, _, n_eval = fingerprint.rpartition("-")
    for report in sorted(cache_dir.resolve().glob("tokens/*/report.json")):
        with suppress(UserError, OSError, KeyError):  # a damaged entry is as good as none
            entry, summary = report.parent, read_json(report)
            if summary["digest"] == digest == digest_of(entry):
                n_train = len(np.load(entry / "train.npy", mmap_mode="r"))
                train, held_out = Examples(entry / "train.npy", n_train), Examples(entry / "eval.npy", int(n_eval))
                return PreparedData(train, held_out, fingerprint, entry, checksums.of_files(entry, MAPPED), rules=1)
    return None
