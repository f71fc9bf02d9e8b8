"""Set up a script and its run folder: the folder's name, its lock, and the config that it remembers."""

import fcntl
import functools
import getpass
import os
import re
import subprocess
import sys
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import ConfigCompositionException, HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from leandpo.errors import UserError

CONFIG_FOLDER = Path(__file__).parent / "config"
LIBRARIES = ("leandpo", "torch", "transformers", "datasets", "tokenizers", "peft", "bitsandbytes")
# A resumed run may change these keys, and whatever is under them: they leave its updates the same, up to rounding.
FREE_KEYS = (
    *("trainer", "n_workers", "gradient_accumulation_steps", "activation_checkpointing", "live_reference", "compile"),
    *("fsdp_port", "worker_timeout_secs", "model.block_name", "optimizer_kwargs.foreach", "optimizer_kwargs.fused"),
    *("eval_every", "do_first_eval", "eval_batch_size", "sample_during_eval", "n_eval_model_samples"),
    *("exp_name", "local_dirs", "local_run_dir", "keep_checkpoints", "debug", "wandb", "minimum_log_interval_secs"),
    *("n_preview_examples", "run_info", "micro_batch_tokens", "dry_run", "check_precision", "model.tf32"),
)


def run_script(main: Callable[..., None]) -> Callable[..., None]:
    """End a user's mistake with one line instead of a traceback.

    It goes on both sides of `@hydra.main`: outside for Hydra's own errors, and inside so that a sweep stops at once.
    """

    @functools.wraps(main)
    def script(*arguments: Any) -> None:
        os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises its errors, where it would print them at length
        sys.argv[1:] = map(_quote_path, sys.argv[1:])
        try:
            main(*arguments)
        except MissingConfigException as error:
            sys.exit(f"error: there is no {error.missing_cfg_file}; the choices are {', '.join(error.options or [])}")
        except ConfigCompositionException as error:
            message = str(error).splitlines()[0]
            sys.exit(f"error: {re.sub(r'^Could not override', 'config/ and the chosen groups have no key', message)}")
        except OverrideParseException as error:
            sys.exit(f"error: cannot read the argument {error.override}: quote a value with spaces, commas or brackets")
        except (UserError, HydraException, OmegaConfBaseException) as error:
            sys.exit(f"error: {str(error).splitlines()[0]}")
        except KeyboardInterrupt:
            sys.exit(130)

    return script


def _quote_path(argument: str) -> str:
    """A sweep's folders have names like loss.beta=0.1,seed=0, which Hydra would take for its own syntax."""
    key, _, value = argument.partition("=")
    return f"{key}='{value}'" if "=" in value and not key.startswith("-") and os.path.exists(value) else argument


def get_local_dir(local_dirs: Sequence[str]) -> Path:
    """The first folder that exists, else the last one, created."""
    if isinstance(local_dirs, str) or not local_dirs:
        raise UserError("local_dirs must be a list of folders, such as local_dirs=[/scratch,.cache]")
    folders = [Path(str(folder)).expanduser().resolve() for folder in local_dirs]
    folder = next((folder for folder in folders if folder.is_dir()), folders[-1])
    return _make(folder)


def _make(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot create the folder {folder}: {error.strerror}") from None
    return folder


def name_run(config: DictConfig) -> Path:
    """Fill in `exp_name` and `local_run_dir`. In a sweep, each run's names get its own values of the swept keys."""
    swept = _swept_values()
    if config.exp_name is None:
        names = [config.model.name_or_path or "archive", config.loss.get("name", "loss")]
        datasets = [config.datasets] if isinstance(config.datasets, str) else config.datasets
        config.exp_name = "_".join([*(Path(name).name for name in names), *(Path(str(d)).stem for d in datasets)])
    config.exp_name = f"{config.exp_name}_{swept}" if swept else str(config.exp_name)
    if config.local_run_dir is None:
        name = f"{_file_name(config.exp_name)}_{datetime.now():%Y-%m-%d_%H-%M-%S_%f}"
        run_dir = get_local_dir(config.local_dirs) / getpass.getuser() / name
    else:
        run_dir = Path(str(config.local_run_dir)).expanduser().resolve() / _file_name(swept)
    config.local_run_dir = str(run_dir)
    return run_dir


def _swept_values() -> str:
    """Such as "loss.beta=0.1,seed=0", or "" outside a sweep."""
    if not HydraConfig.initialized() or HydraConfig.get().mode != RunMode.MULTIRUN:
        return ""
    parse = OverridesParser.create().parse_overrides
    typed = parse([argument for argument in sys.argv[1:] if "=" in argument and not argument.startswith("-")])
    fixed = {override.key_or_group for override in typed if not override.is_sweep_override()}
    own = parse(list(HydraConfig.get().overrides.task))
    return ",".join(str(override.input_line) for override in own if override.key_or_group not in fixed)


def _file_name(text: str) -> str:
    return re.sub(r"[^\w.,=+-]", "_", text)[:200]


@contextmanager
def locked(run_dir: Path) -> Iterator[None]:
    """Keep other runs out of a folder. The system lets go when this process ends, however it ends."""
    with open(_make(run_dir) / ".lock", "w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another run is writing to {run_dir}") from None
        try:
            yield
        finally:
            if list(run_dir.iterdir()) == [run_dir / ".lock"]:  # the run was refused
                (run_dir / ".lock").unlink()
                with suppress(OSError):
                    run_dir.rmdir()


def read_config(run_dir: Path) -> Any:
    return OmegaConf.load(run_dir / "config.yaml")


def settings_of(config: DictConfig) -> dict[str, Any]:
    """The keys that decide a run's updates, such as {"loss.beta": 0.1}.

    A key that is newer than a stored run counts at its default, so give a new key the default that changes nothing.
    """
    own: Any = OmegaConf.to_container(config)
    datasets = own["datasets"] if isinstance(own["datasets"], list) else [own["datasets"]]
    own["sources"] = {
        name: source
        for name, source in own["sources"].items()
        if name in datasets or (isinstance(source, dict) and source.get("path") in datasets)
    }
    free = tuple(f"{key}." for key in FREE_KEYS)
    settings = _defaults(config) | _flatten(own)
    return {key: value for key, value in settings.items() if not f"{key}.".startswith(free)}


def _defaults(config: DictConfig) -> dict[str, Any]:
    """Of config.yaml, and of the run's loss and adapter."""
    adapter = "none" if config.adapter.name == "none" else "lora"  # qlora.yaml only renames it
    files = {"": "config", "loss.": f"loss/{config.loss.get('name')}", "adapter.": f"adapter/{adapter}"}
    defaults: dict[str, Any] = {}
    for prefix, name in files.items():
        if (file := CONFIG_FOLDER / f"{name}.yaml").exists():  # a fork's loss may lie elsewhere
            tree: Any = OmegaConf.to_container(OmegaConf.load(file))
            if prefix != "loss." or tree.get("_target_") == config.loss.get("_target_"):
                defaults |= _flatten({key: tree[key] for key in tree if key not in ("defaults", "hydra")}, prefix)
    return defaults


def check_same_numbers(saved: DictConfig, config: DictConfig) -> None:
    before, now = settings_of(saved), settings_of(config)
    changes = [
        f"{key} ({before.get(key)} there, {now.get(key)} here)"
        for key in sorted(before | now)
        if before.get(key) != now.get(key)
    ]
    if changes:
        folder = config.local_run_dir
        raise UserError(f"{folder} holds a run with other settings: {', '.join(changes)}. Choose a new local_run_dir")


def _flatten(tree: Any, prefix: str = "") -> dict[str, Any]:
    if not isinstance(tree, dict):
        return {prefix.removesuffix("."): tree}
    return {key: value for name, branch in tree.items() for key, value in _flatten(branch, f"{prefix}{name}.").items()}


def describe_run(fingerprints: dict[str, str]) -> dict[str, Any]:
    """What config.yaml records beside the options."""
    versions = {package.name: package.version for package in distributions() if package.name in LIBRARIES}
    commit = None
    if (Path(__file__).parent / ".git").exists():  # an installed copy may lie inside someone else's repository
        with suppress(OSError):
            command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            commit = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True).stdout.strip()
    return {"id": uuid.uuid4().hex, "git_commit": commit, "versions": versions, "fingerprints": fingerprints}


def write_config(run_dir: Path, config: DictConfig) -> None:
    OmegaConf.save(config, run_dir / "config.tmp")
    (run_dir / "config.tmp").replace(run_dir / "config.yaml")
