"""The cache folder, and the config and prompts that a run folder remembers."""

import copy
import os
import shutil
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from leandpo import checksums
from leandpo.data.prepared import PROMPTS, PreparedData
from leandpo.data.prompts import HELD_OUT, TRAINED
from leandpo.errors import UserError
from leandpo.files import atomically, read_yaml
from leandpo.model.checkpoint_info import CHECKPOINT_INFO, moved_along
from leandpo.redaction import redacted_tree
from leandpo.runtime import checkpoints, console, earlier_settings
from leandpo.runtime.metrics import BY_EXAMPLE, LOGS, METRICS
from leandpo.runtime.provenance import DIFF, OUTSIDE, STARTS, git, installed_packages
from leandpo.runtime.settings import PLACES, check_same_numbers, escaped, flatten

FORMAT_VERSION = 3  # docs/runs.md says what the earlier ones lack
# What a run writes, replaces or deletes in its folder.
WRITTEN = ["config.yaml", *LOGS, BY_EXAMPLE, STARTS, console.FILE, OUTSIDE, DIFF, HELD_OUT]
WRITTEN += [TRAINED, checksums.FILE, "config.tmp", "record.tmp", "prompts.tmp", "policy.tmp"]
LIBRARIES = ("leandpo", "torch", "transformers", "datasets", "tokenizers", "peft", "bitsandbytes")


def get_local_dir(local_dirs: Sequence[str]) -> Path:
    """The first folder that exists, else the last one, created."""
    if isinstance(local_dirs, str) or not local_dirs:
        raise UserError("local_dirs must be a list of folders, such as local_dirs=[/scratch,.cache]")
    folders = [Path(str(folder)).expanduser().resolve() for folder in local_dirs]
    folder = next((folder for folder in folders if folder.is_dir()), folders[-1])
    return make_folder(folder)


def make_folder(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot create the folder {folder}: {error.strerror}. Choose another") from None
    return folder


def claim_folder(config: DictConfig, run_dir: Path) -> bool:
    """Whether it holds a run already. Refuses one with other settings, and files that a run would overwrite."""
    if saved := earlier_config(run_dir):
        earlier_settings.keep_stored(config, saved)
        check_same_numbers(saved, config)
    elif in_the_way := [name for name in WRITTEN if os.path.lexists(run_dir / name)]:
        with suppress(OSError, UserError):
            own = read_yaml(run_dir / "config.yaml")
            if "run_info" in own and (own.local_run_dir == str(run_dir) or STARTS in in_the_way):
                return False  # a run that never got as far as an update, and no mere copy of a config
        raise UserError(f"a run would overwrite {run_dir / in_the_way[0]}: choose another local_run_dir")
    return bool(saved)


def earlier_config(run_dir: Path) -> Any:
    """The config of the run in this folder, unless that run never got as far as an update."""
    metrics = run_dir / METRICS
    has_checkpoints = checkpoints.step_folders(run_dir) or (run_dir / checkpoints.FINAL).exists()
    if not has_checkpoints and not (metrics.exists() and b"loss/train" in metrics.read_bytes()):
        return None
    if not (run_dir / "config.yaml").exists() or "run_info" not in (saved := read_config(run_dir)):
        raise UserError(f"{run_dir} holds a run that cannot be resumed; model.archive can start from its weights")
    return saved


def read_config(run_dir: Path) -> Any:
    config = read_yaml(run_dir / "config.yaml")
    checkpoint = next(iter([*checkpoints.step_folders(run_dir), *run_dir.glob(checkpoints.FINAL)]), run_dir)
    if "run_info" in config or (checkpoint / CHECKPOINT_INFO).exists():  # then it is ours, and ends with these
        fingerprints = OmegaConf.select(config, "run_info.fingerprints", default=None)
        if not fingerprints or "start weights" not in fingerprints:
            raise UserError(f"{run_dir / 'config.yaml'} is damaged. Restore it from a copy")
    if (version := OmegaConf.select(config, "run_info.format_version", default=1)) > FORMAT_VERSION:
        raise UserError(f"{run_dir} is a run folder of format {version}: upgrade leandpo to open it")
    if version < 3 and "run_info" in config:
        earlier_settings.upgrade(config)
        config.run_info.setdefault("code", [{"from": 0}])
    return config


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
    return config


def describe_run(fingerprints: dict[str, str]) -> dict[str, Any]:
    """What config.yaml records beside the options. starts.jsonl has the rest."""
    versions = {name: version for name, version in installed_packages().items() if name in LIBRARIES}
    commit = git("describe", "--always", "--dirty", "--abbrev=40", "--exclude=*").strip() or None
    return {"id": uuid.uuid4().hex, "git_commit": commit, "versions": versions, "fingerprints": fingerprints}


def write_config(run_dir: Path, config: DictConfig) -> None:
    with atomically(run_dir / "config.yaml", run_dir / "config.tmp") as unfinished:
        OmegaConf.save(redacted_tree(OmegaConf.to_container(config)), unfinished)


def keep_prompts(run_dir: Path, data: PreparedData) -> None:
    """Evaluation then needs neither the data nor its loader."""
    if data.entry is None or f"{PROMPTS}/{HELD_OUT}" not in data.sums:  # as for the tokens of an earlier release
        return
    sums = {name: data.sums[f"{PROMPTS}/{name}"] for name in (HELD_OUT, TRAINED)}
    for name in sums:
        with atomically(run_dir / name, run_dir / "prompts.tmp") as unfinished:
            shutil.copyfile(data.entry / PROMPTS / name, unfinished)
    checksums.write(run_dir, sums)
