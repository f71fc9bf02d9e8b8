"""What each config key may hold, and which keys decide a run's numbers."""

import math
import re
from dataclasses import dataclass
from typing import Any

from omegaconf import DictConfig, OmegaConf, open_dict

from leandpo.batching import is_online
from leandpo.errors import UserError, true_or_false, whole_number
from leandpo.files import CONFIG_FOLDER
from leandpo.model.adapters import has_adapter
from leandpo.redaction import MARK, redacted_tree


@dataclass(frozen=True)
class Key:
    kind: type | None = None  # int, float or bool. None: whatever reads it checks it
    minimum: int = 0
    nullable: bool = False
    free: bool = False  # a resumed run may change it, and what is under it: the updates stay the same, up to rounding


KEYS = {
    "max_length": Key(int, minimum=2, nullable=True),
    "seed": Key(int),
    "batch_size": Key(int, minimum=1),
    "n_epochs": Key(int, nullable=True),
    "n_examples": Key(int, nullable=True),
    "lr": Key(float),
    "loss_lr": Key(float, nullable=True),
    "weight_decay": Key(float),
    "shuffle": Key(bool),
    "reference_update.every": Key(int, minimum=1, nullable=True),
    "warmup_steps": Key(float, nullable=True),
    "max_grad_norm": Key(float, nullable=True),
    "model.trust_remote_code": Key(bool),
    "adapter.train_embeddings": Key(bool),
    # Speed and memory
    "trainer.cp_size": Key(free=True),
    "trainer.tp_size": Key(free=True),
    "trainer.cpu_offload": Key(bool, free=True),
    "n_workers": Key(int, minimum=1, nullable=True, free=True),
    "gradient_accumulation_steps": Key(int, minimum=1, free=True),
    "micro_batch_tokens": Key(int, minimum=1, nullable=True, free=True),
    "sampling_tokens": Key(int, minimum=1, nullable=True, free=True),
    "activation_checkpointing": Key(bool, free=True),
    "activation_offload": Key(bool, free=True),
    "fixed_shapes": Key(bool, nullable=True, free=True),
    "compile": Key(bool, free=True),
    "live_reference": Key(bool, free=True),
    "check_precision": Key(bool, free=True),
    "model.tf32": Key(bool, free=True),
    "fsdp_port": Key(int, minimum=1, nullable=True, free=True),
    "worker_timeout_secs": Key(int, minimum=1, free=True),
    "dry_run": Key(free=True),
    "allow_other_base": Key(bool, free=True),
    "model.block_name": Key(free=True),
    "optimizer_kwargs.foreach": Key(free=True),
    "optimizer_kwargs.fused": Key(free=True),
    # Evaluation and output
    "eval_every": Key(int, minimum=1, free=True),
    "do_first_eval": Key(bool, free=True),
    "eval_batch_size": Key(int, minimum=1, free=True),
    "sample_during_eval": Key(bool, free=True),
    "n_eval_model_samples": Key(int, free=True),
    "keep_checkpoints": Key(int, minimum=1, nullable=True, free=True),
    "debug": Key(bool, free=True),
    "wandb.enabled": Key(bool, free=True),
    "wandb.samples": Key(bool, free=True),
    "minimum_log_interval_secs": Key(float, free=True),
    "wandb": Key(free=True),
    "exp_name": Key(free=True),
    "local_dirs": Key(free=True),
    "local_run_dir": Key(free=True),
    "n_preview_examples": Key(free=True),
    "run_info": Key(free=True),
}
BUILT_IN_TRAINER = re.compile(r"(leandpo\.app\.)?trainers\.(Basic|FSDP|TensorParallel)Trainer")  # all give the same
# Keys that say where to look. What is found there is known by its fingerprint.
PLACES = re.compile(
    r"datasets|sources\..+\.(path|loader)"
    r"|model\.(name_or_path|tokenizer_name_or_path|archive|reference|chat_template|frozen\..+)"
    r"|online\.reward_model"
)


def check_keys(config: DictConfig) -> None:
    for name, key in KEYS.items():
        value = OmegaConf.select(config, name, default=False if key.kind is bool else None)
        if value is None and key.nullable:
            continue
        if key.kind is bool:
            true_or_false(name, value)
        elif key.kind is int:
            whole_number(name, value, key.minimum)
        elif key.kind is float and (type(value) not in (int, float) or not key.minimum <= value < math.inf):
            raise UserError(f"{name} must be a number from {key.minimum} up, not {value!r}")


def settings_of(config: DictConfig) -> dict[str, Any]:
    """The keys that decide a run's updates, such as {"loss.beta": 0.1}.

    A key that is newer than a stored run counts at its default, so give a new key the default that changes nothing.
    """
    own: Any = OmegaConf.to_container(config, resolve=True)
    if BUILT_IN_TRAINER.fullmatch(str(own["trainer"]["_target_"])):
        del own["trainer"]["_target_"]
    datasets = own["datasets"] if isinstance(own["datasets"], list) else [own["datasets"]]
    own["sources"] = {
        name: source
        for name, source in own["sources"].items()
        if name in datasets or (isinstance(source, dict) and source.get("path") in datasets)
    }
    free = tuple(f"{name}." for name, key in KEYS.items() if key.free)
    free += () if is_online(config) else ("online.",)
    settings = _defaults(config) | flatten(own)
    return {key: value for key, value in settings.items() if not f"{key}.".startswith(free)}


def _defaults(config: DictConfig) -> dict[str, Any]:
    """Of config.yaml, and of the run's loss and adapter."""
    adapter = "lora" if has_adapter(config) else "none"  # qlora.yaml only renames it
    files = {"": "config", "loss.": f"loss/{config.loss.get('name')}", "adapter.": f"adapter/{adapter}"}
    defaults: dict[str, Any] = {}
    for prefix, name in files.items():
        if (file := CONFIG_FOLDER / f"{name}.yaml").exists():  # a fork's loss may lie elsewhere
            tree: Any = OmegaConf.to_container(OmegaConf.load(file))
            if prefix != "loss." or tree.get("_target_") == config.loss.get("_target_"):
                defaults |= flatten({key: tree[key] for key in tree if key not in ("defaults", "hydra")}, prefix)
    return defaults


def without_places(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if not PLACES.fullmatch(key)}


def check_same_numbers(saved: DictConfig, config: DictConfig) -> None:
    """What the stored config took for a secret, it does not know."""
    before, now = (without_places(settings_of(each)) for each in (saved, config))
    shown = redacted_tree(now)
    changes = [
        f"{key} ({before.get(key)} there, {shown.get(key)} here)"
        for key in sorted(before | now)
        if before.get(key) != now.get(key) and not (MARK in str(before.get(key)) and key in now)
    ]
    if changes:
        folder = config.local_run_dir
        raise UserError(f"{folder} holds a run with other settings: {', '.join(changes)}. Choose a new local_run_dir")


def flatten(tree: Any, prefix: str = "") -> dict[str, Any]:
    if not isinstance(tree, dict):
        return {prefix.removesuffix("."): tree}
    return {key: value for name, branch in tree.items() for key, value in flatten(branch, f"{prefix}{name}.").items()}


def resolve(config: DictConfig) -> None:
    """Once and for all. After OmegaConf's own, a "${" that was escaped would be interpolated at each reading."""
    with open_dict(config):
        for key, value in escaped(OmegaConf.to_container(config, resolve=True)).items():
            config[key] = value


def escaped(tree: Any) -> Any:
    """So that a config gives back each text as it is."""
    if isinstance(tree, dict):
        return {key: escaped(branch) for key, branch in tree.items()}
    if isinstance(tree, list):
        return list(map(escaped, tree))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", tree) if isinstance(tree, str) else tree
