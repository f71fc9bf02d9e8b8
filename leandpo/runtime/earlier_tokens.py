"""A run whose tokens a later release corrected goes on with those that it began with, from the token cache."""

import json
import shlex
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from omegaconf import DictConfig, OmegaConf

from leandpo import checksums
from leandpo.batching import is_online
from leandpo.data.messages import transcript
from leandpo.data.prepared import MAPPED, PROMPTS, RULES_VERSION, Examples, PreparedData, digest_of, is_whole
from leandpo.data.prompts import Prompt, in_order
from leandpo.errors import UserError
from leandpo.files import read_json
from leandpo.model.checkpoint_info import FINAL
from leandpo.runtime import checkpoints
from leandpo.runtime.checks import Checked
from leandpo.runtime.folders import earlier_config


def has_earlier_rules(info: DictConfig) -> bool:
    return info.get("token_rules", 1) < RULES_VERSION


def data_of_run(
    todays: Callable[[], PreparedData], config: DictConfig, checked: Checked, run_dir: Path, cache_dir: Path
) -> PreparedData:
    """`todays()`, unless a run of earlier rules is resumed or repeated, and that may give it other tokens or none."""
    stored = earlier_config(run_dir) or config
    folder = run_dir if stored is not config else OmegaConf.select(config, "run_info.repeats", default=None)
    if folder is None or not has_earlier_rules(stored.run_info) or stored.datasets != config.datasets:
        return todays()
    fingerprint = stored.run_info.fingerprints.data
    # An online run's fingerprint covers its prompts' text, but not how they are cut.
    if not (is_online(config) and (cached := _find_prompts(Path(folder), config, checked, fingerprint, cache_dir))):
        with suppress(UserError):
            if (data := todays()).fingerprint == fingerprint:
                return data
        cached = find_in_cache(fingerprint, cache_dir)
    if cached:
        print(f"This run of an earlier release keeps its old tokens, whatever its files hold now: {cached.entry}")
        return cached
    saved = [*checkpoints.step_folders(Path(folder)), *Path(folder).glob(FINAL)]
    way_on = "Start a new run with train.py"
    if saved and stored is not config:
        start = config.model.get("reference") or config.model.archive or config.model.name_or_path
        way_on = (
            f"Choose a new local_run_dir, and go on from its weights with model.archive={shlex.quote(str(saved[-1]))}"
        )
        way_on += f" (and model.reference={shlex.quote(str(start))}, if the loss has a reference)"
    raise UserError(
        f"the data has other tokens than when {folder} began, as its files or the rules for reading them have changed. "
        f"Its old tokens are not in {cache_dir / 'tokens'}. {way_on}"
    )


def find_in_cache(fingerprint: str, cache_dir: Path) -> PreparedData | None:
    for report in sorted(cache_dir.resolve().glob("tokens/*/report.json")):
        with suppress(UserError, OSError, KeyError):  # a damaged entry is as good as none
            summary = read_json(report)
            if summary["digest"] == fingerprint.rpartition("-")[0] == digest_of(report.parent):
                return replace(_opened(report.parent, fingerprint), **summary.get("forms", {}))
    return None


def _find_prompts(
    run_dir: Path, config: DictConfig, checked: Checked, fingerprint: str, cache_dir: Path
) -> PreparedData | None:
    """The one entry that has the run's prompts, in its order and its tokens, with room for its samples."""
    own, found = {f"{PROMPTS}/{name}": each for name, each in checksums.read(run_dir).items()}, []
    shape = [config.online.max_new_tokens] * {"list": config.online.n_samples, "chosen": 1}.get(checked.needs.data, 2)
    for entry in filter(is_whole, cache_dir.resolve().glob("tokens/online-*")):
        data = _opened(entry, fingerprint)
        lines = (entry / "asked.jsonl").read_bytes().splitlines()
        prompts = [Prompt(**json.loads(line)) for line in lines[: len(data.train)]]
        is_shuffled = prompts == in_order(dict(enumerate(prompts)), config.seed)
        read = checked.tokenizer.decode(data.train[0].prompt)
        has_prompts = own.items() <= data.sums.items() and len(lines) == len(data.train) + len(data.eval)
        fits = (
            data.train.lengths[0, 1:].tolist() == shape and data.train.lengths[:, :2].sum(1).max() <= config.max_length
        )
        is_readable = any(word in read for word in transcript(prompts[0].text).split()[1:] or [""])
        if own and has_prompts and fits and is_readable and is_shuffled == config.shuffle:
            found.append(data)
    return found[0] if len(found) == 1 else None


def _opened(entry: Path, fingerprint: str) -> PreparedData:
    train = Examples(entry / "train.npy", len(np.load(entry / "train.npy", mmap_mode="r")))
    held_out = Examples(entry / "eval.npy", int(fingerprint.rpartition("-")[2]))
    return PreparedData(
        train, held_out, fingerprint, entry, checksums.read(entry) | checksums.of_files(entry, MAPPED), rules=1
    )
