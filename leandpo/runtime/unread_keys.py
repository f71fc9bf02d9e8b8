"""A config key that no file in config/ declares and no code reads is a mistake if it resembles one of ours."""

import functools
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from leandpo.code_identity import is_library
from leandpo.errors import UserError, did_you_mean, import_target
from leandpo.files import CONFIG_FOLDER, PACKAGE, ROOT
from leandpo.model.checkpoint_info import CHECKPOINT_INFO
from leandpo.runtime.settings import BUILT_IN_TRAINER, flatten

CHECKED_WHERE_USED = (
    *("loss.", "sources.", "optimizer_kwargs.", "model.chat_template_kwargs.", "model.frozen."),
    *("judge.request.", "run_info.", "hydra."),
)
# What transformers, TRL and others call our keys.
OTHER_NAMES = {
    "lr": "learning_rate lr",
    "exp_name": "name run_name",
    "warmup_steps": "warmup_ratio warmup num_warmup_steps",
    "lr_schedule": "lr_scheduler_type lr_scheduler scheduler",
    "n_epochs": "num_train_epochs num_epochs epochs max_epochs",
    "n_examples": "max_steps max_samples train_steps num_train_steps",
    "batch_size": "per_device_train_batch_size train_batch_size global_batch_size micro_batch_size",
    "max_length": "max_seq_length max_seq_len max_len cutoff_len sequence_len max_completion_length",
    "optimizer": "optim",
    "activation_checkpointing": "gradient_checkpointing",
    "eval_every": "eval_steps save_steps",
    "local_run_dir": "output_dir",
    "loss": "loss_type",
    "adapter": "use_peft use_lora load_in_4bit",
    "model.fsdp_policy_mp": "bf16 fp16 dtype torch_dtype mixed_precision",
    "model.name_or_path": "model_name_or_path",
    "online.n_samples": "num_generations",
    "adapter.r": "lora_r lora_rank",
    **{f"adapter.{name}": f"lora_{name}" for name in ("alpha", "dropout", "target_modules")},
}
READING = r"""(?:\.|[]"'), ]*(?:\[|\.get\(|, )["'])"""  # a key from a config: as an attribute, or by its name
GROUPS = ("model", "loss", "trainer", "adapter")


def declared_keys(config_name: str) -> set[str]:
    is_training = config_name not in ("eval", "pairs")
    files = {CONFIG_FOLDER / f"{name}.yaml": "" for name in (["config"] if is_training else [config_name, "sampling"])}
    files |= {file: f"{group}." for group in GROUPS if is_training for file in CONFIG_FOLDER.glob(f"{group}/*.yaml")}
    trees = {file: OmegaConf.to_container(OmegaConf.load(file)) for file in files}
    return {key for file, prefix in files.items() for key in flatten(trees[file], prefix)} - {"defaults"}


def choices_with(key: str) -> list[str]:
    """The choices of a group that have this key, such as trainer=FSDPTrainer."""
    group, _, name = key.partition(".")
    files = sorted(CONFIG_FOLDER.glob(f"{group}/*.yaml")) if group in GROUPS else []
    return [f"{group}={file.stem}" for file in files if name in flatten(OmegaConf.to_container(OmegaConf.load(file)))]


def added_keys(keys: Iterable[str], declared: set[str]) -> list[str]:
    return sorted(key for key in keys if not key.startswith(CHECKED_WHERE_USED) and key not in declared)


def check_added_keys(config: DictConfig, config_name: str) -> None:
    """Before the config is resolved, while it shows which keys other keys use."""
    own: Any = OmegaConf.to_container(config)
    declared = declared_keys(config_name)
    # Of a new group of keys, code may name only the group.
    new = {_first_new_part(key, declared) for key in added_keys(flatten(own), declared)} - {None}
    if not new:
        return
    for group in ("loss", "trainer"):
        with suppress(UserError):
            import_target(group, str(own.get(group, {}).get("_target_")))
    text = _own_code() * ("trainer" in own) + re.sub(r"\$\{", "config.", str(own))
    for key in sorted(map(str, new)):
        path = "".join(READING + re.escape(part) for part in key.split("."))
        if not re.search(rf"\b(?:config|cfg){path}\b", text):
            known = declared - {each for each in declared if each.startswith("loss.") and each not in flatten(own)}
            name = key.split(".")[-1].lower().replace("-", "_")
            ours = [each for each in known | {*GROUPS} if name in OTHER_NAMES.get(each, "").split()]
            hint = f" Did you mean {ours[0]}?" if ours else did_you_mean(key, known)
            is_forks = key.startswith("trainer.") and not BUILT_IN_TRAINER.fullmatch(own["trainer"]["_target_"])
            if hint and not (is_forks or _has_checkpoints(config)):
                raise UserError(f"nothing reads the key {key}.{hint} For a key of your own, choose another name")
            _warn_once(f"WARNING: nothing reads the key {key}, unless your own code does.")


def _has_checkpoints(config: DictConfig) -> bool:
    """Then the stored settings decide: an earlier release let a run begin with such a key."""
    folder = Path(str(config.get("local_run_dir"))).expanduser()
    return any(any(folder.glob(f"{depth}/{CHECKPOINT_INFO}")) for depth in ("*", "*/*"))


def _first_new_part(key: str, declared: set[str]) -> str | None:
    parts = key.split(".")
    for start in (".".join(parts[:length]) for length in range(1, len(parts) + 1)):
        if start in declared:  # such as a dict in place of a null
            return None
        if not any(each.startswith(f"{start}.") for each in declared):
            return start
    return None


def _own_code() -> str:
    loaded = [module for module in list(sys.modules.values()) if module and not is_library(module)]
    files = {*ROOT.glob("*.py"), *PACKAGE.rglob("*.py"), *(Path(str(module.__file__)) for module in loaded)}
    return "\n".join(file.read_text(errors="replace") for file in files if file.suffix == ".py" and file.is_file())


@functools.cache  # a sweep composes many configs
def _warn_once(message: str) -> None:
    print(message)
