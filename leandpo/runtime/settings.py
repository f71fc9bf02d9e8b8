"""What each config key may hold, and which keys decide a run's numbers. config/config.yaml gives the rest."""

import functools
import math
import re
import sys
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf, open_dict

from leandpo.batching import is_online
from leandpo.errors import CannotResume, UserError, did_you_mean, true_or_false, whole_number
from leandpo.files import CONFIG_FOLDER
from leandpo.redaction import MARK, redacted_tree

# The least that each may be. A whole number here asks for a whole number.
LEAST = {
    **dict.fromkeys(["seed", "n_epochs", "n_examples", "n_eval_examples", "n_eval_model_samples"], 0),
    **dict.fromkeys(["n_preview_examples", "n_test_prompts", "judge.max_retries"], 0),
    **dict.fromkeys(["batch_size", "gradient_accumulation_steps", "micro_batch_tokens", "sampling_tokens"], 1),
    **dict.fromkeys(["n_workers", "fsdp_port", "worker_timeout_secs", "trainer.cp_size", "adapter.r"], 1),
    **dict.fromkeys(["eval_every", "eval_batch_size", "keep_checkpoints", "reference_update.every"], 1),
    **dict.fromkeys(["max_prompt_length", "max_new_tokens", "online.max_new_tokens"], 1),
    **dict.fromkeys(["n_prompts", "judge.n_parallel"], 1),
    **dict.fromkeys(["online.n_samples", "online.updates_per_batch", "early_stopping.patience"], 1),
    **dict.fromkeys(["max_length", "max_responses", "n_samples"], 2),
    **dict.fromkeys(["lr", "loss_lr", "weight_decay", "warmup_steps", "max_grad_norm"], 0.0),
    **dict.fromkeys(["reference_update.rate", "adapter.alpha", "adapter.dropout", "minimum_log_interval_secs"], 0.0),
}
NULLABLE = ("n_epochs", "max_grad_norm", "sampling_tokens")  # like every key whose default is null
# A resumed run may change these, and what is under them: the updates stay the same, up to rounding.
FREE = """
    trainer.cp_size trainer.tp_size trainer.cpu_offload n_workers gradient_accumulation_steps micro_batch_tokens
    sampling_tokens model.block_name fsdp_port worker_timeout_secs activation_checkpointing activation_offload
    fixed_shapes compile live_reference model.tf32 optimizer_kwargs.foreach optimizer_kwargs.fused
    eval_every do_first_eval eval_batch_size sample_during_eval n_eval_model_samples
    exp_name local_dirs local_run_dir keep_checkpoints debug wandb minimum_log_interval_secs run_info
    dry_run check_precision allow_other_base n_preview_examples
""".split()  # noqa: SIM905
LENGTHS = ("n_epochs", "n_examples")  # which it may raise, if that leaves the learning rates so far as they were
# These decide which examples a run has.
OF_DATA = ["datasets", "sources", "max_length", "max_prompt_length", "max_responses", "score_turns", "n_eval_examples"]
OF_DATA += ["loss.name"]
# These decide which tensors a checkpoint holds, so not even resume_from may change them.
OF_STATE = ["optimizer", "optimizer_kwargs.momentum", "model.trainable", "model.policy_dtype", "adapter.name"]
OF_STATE += [f"adapter.{key}" for key in ("r", "alpha", "target_modules", "train_embeddings")]
BUILT_IN_TRAINER = re.compile(r"(leandpo\.app\.)?trainers\.(Basic|FSDP|TensorParallel)Trainer")  # all give the same
# Keys that say where to look. What is found there is known by its fingerprint.
PLACES = re.compile(
    r"datasets|resume_from|sources\..+\.(path|loader)|online\.reward_model"
    r"|model\.(name_or_path|tokenizer_name_or_path|archive|reference|chat_template|frozen\..+)"
)
# What transformers, TRL and others call our keys.
OTHER_NAMES = {
    "lr": "learning_rate",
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
    "online.updates_per_batch": "num_iterations",
    "resume_from": "resume_from_checkpoint",
    "adapter.r": "lora_r lora_rank",
    **{f"adapter.{name}": f"lora_{name}" for name in ("alpha", "dropout", "target_modules")},
}
CHECKED_WHERE_USED = re.compile(r"(loss|sources|run_info|hydra|judge\.request|model\.frozen|.*_kwargs)\..*")


def flatten(tree: Any, prefix: str = "") -> dict[str, Any]:
    if not isinstance(tree, dict):
        return {prefix.removesuffix("."): tree}
    return {key: value for name, branch in tree.items() for key, value in flatten(branch, f"{prefix}{name}.").items()}


@functools.cache
def _keys_in(file: Path) -> dict[str, Any]:
    tree: Any = OmegaConf.to_container(OmegaConf.load(file))
    return {key: tree[key] for key in tree if key not in ("defaults", "hydra")}


def declared_keys(config_name: str = "config") -> dict[str, Any]:
    """With their defaults. For training, also those of every choice in a group, such as trainer.cp_size."""
    if config_name != "config":
        shared, own = (flatten(_keys_in(CONFIG_FOLDER / f"{name}.yaml")) for name in ("sampling", config_name))
        return shared | own
    keys: dict[str, Any] = {}
    for group in ("model", "loss", "trainer", "adapter"):
        for file in sorted(CONFIG_FOLDER.glob(f"{group}/*.yaml")):
            keys |= flatten(_keys_in(file), f"{group}.")
    return keys | flatten(_keys_in(CONFIG_FOLDER / "config.yaml"))


def defaults_for(config: DictConfig) -> dict[str, Any]:
    """A key that is newer than a stored run counts at its default: give a new key the default that changes nothing."""
    defaults, file = _keys_in(CONFIG_FOLDER / "config.yaml"), CONFIG_FOLDER / f"loss/{config.loss.get('name')}.yaml"
    if file.exists() and _keys_in(file).get("_target_") == config.loss.get("_target_"):  # a fork's may lie elsewhere
        defaults = defaults | {"loss": _keys_in(file)}
    adapter = "none" if OmegaConf.select(config, "adapter.name", default="none") == "none" else "lora"
    return defaults | {"adapter": _keys_in(CONFIG_FOLDER / f"adapter/{adapter}.yaml")}


def check_values(config: DictConfig, config_name: str = "config") -> None:
    for key, default in declared_keys(config_name).items():
        group = key.partition(".")[0]
        if group != key and group in config and not isinstance(config[group], DictConfig):
            raise UserError(f"{group} is a group of keys, such as {key}")
        value = OmegaConf.select(config, key, default=default)
        if group == "loss" or (value is None and (default is None or key in NULLABLE)):
            continue
        if type(LEAST.get(key)) is int:
            whole_number(key, value, int(LEAST[key]))
        elif key in LEAST and (type(value) not in (int, float) or not 0 <= value < math.inf):
            raise UserError(f"{key} must be a number from 0 up, not {value!r}")
        elif key == "fixed_shapes" or (isinstance(default, bool) and key != "dry_run"):
            true_or_false(key, value)


def added_keys(config: DictConfig, config_name: str = "config") -> dict[str, Any]:
    declared, own = declared_keys(config_name), flatten(OmegaConf.to_container(config))
    under_one = tuple(f"{key}." for key in declared)  # such as a dict in place of a null
    added = [key for key in own if not (f"{key}.".startswith(under_one) or CHECKED_WHERE_USED.fullmatch(key))]
    return {key: own[key] for key in sorted(added)}


def check_added_keys(config: DictConfig, config_name: str, own_code: str = "") -> None:
    """A key that neither config/ declares nor a fork's trainer reads is a mistake if it resembles one of ours."""
    known = [
        key
        for key in declared_keys(config_name)
        if not key.startswith("loss.") or OmegaConf.select(config, key) is not None
    ]
    for key in added_keys(config, config_name):
        name = key.rpartition(".")[2]
        is_read = re.search(rf"(config|cfg)[\w.]*(\.|\.get\(.|\[.){re.escape(name)}\b", own_code)
        if is_read or f"${{{key}}}" in " ".join(sys.argv):
            continue
        ours = [each for each, others in OTHER_NAMES.items() if name.lower().replace("-", "_") in others.split()]
        hint = f" Did you mean {ours[0]}?" if ours and config_name == "config" else did_you_mean(key, known)
        if hint and not (own_code and key.startswith("trainer.")):
            raise UserError(f"nothing reads the key {key}.{hint} A key of your own goes in config/config.yaml")
        print(f"WARNING: nothing reads the key {key}, unless your own code does.")


def settings_of(config: DictConfig) -> dict[str, Any]:
    """The keys that decide a run's updates, such as {"loss.beta": 0.1}."""
    own: Any = OmegaConf.to_container(config, resolve=True)
    settings = flatten(defaults_for(config)) | flatten(own)
    names = own["datasets"] if isinstance(own["datasets"], list) else [own["datasets"]]
    paths = {name: settings.get(f"sources.{name}.path") for name in [*own["sources"], *defaults_for(config)["sources"]]}
    free = [f"sources.{name}" for name, path in paths.items() if name not in names and path not in names]
    free += [*FREE, *([] if is_online(config) else ["online"])]
    free += ["trainer._target_"] if BUILT_IN_TRAINER.fullmatch(str(config.trainer._target_)) else []
    return {key: value for key, value in settings.items() if not any(f"{key}.".startswith(f"{each}.") for each in free)}


def without_places(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if not PLACES.fullmatch(key)}


def check_same_numbers(saved: DictConfig, config: DictConfig) -> None:
    """What the stored config took for a secret, it does not know."""
    before, now = (without_places(settings_of(each)) for each in (saved, config))
    if config.lr_schedule == "constant" and not saved.get("run_info", {}).get("has_fixed_length"):
        limited = [key for key in LENGTHS if before[key] is not None]
        before |= {key: now[key] for key in limited if now[key] is None or now[key] > before[key]}
    shown = redacted_tree(now)
    changes = [
        f"{key} ({before.get(key)} there, {shown.get(key)} here)"
        for key in sorted(before | now)
        if before.get(key) != now.get(key) and not (MARK in str(before.get(key)) and key in now)
    ]
    if changes:
        problem = f"{config.local_run_dir} holds a run with other settings: {', '.join(changes)}"
        raise CannotResume(f"{problem}. Choose a new local_run_dir")


def differing(config: DictConfig, other: DictConfig, keys: list[str]) -> list[str]:
    return [key for key in keys if OmegaConf.select(config, key) != OmegaConf.select(other, key)]


def keep_warmup(config: DictConfig, saved: DictConfig) -> None:
    """A run that was made longer keeps the warm-up of its first length, which its command does not say."""
    if saved.run_info.get("has_fixed_warmup") and (config.warmup_steps is None or 0 < config.warmup_steps < 1):
        config.warmup_steps = saved.warmup_steps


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
