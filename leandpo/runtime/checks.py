"""Refuse a config that cannot work, before any weights load."""

from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from omegaconf import DictConfig, OmegaConf
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from leandpo import devices
from leandpo.architecture import find_blocks, head_of, max_positions
from leandpo.batching import is_online
from leandpo.data.splits import dataset_names, dataset_options
from leandpo.errors import UserError, import_target, whole_number
from leandpo.loss_api import Loss, Needs
from leandpo.loss_config import build_for_model, build_loss
from leandpo.loss_optimizer import check_optimizer
from leandpo.model import adapters, reward_head, weights
from leandpo.model.adapters import has_adapter, is_quantized
from leandpo.model.assembly import has_fixed_shapes
from leandpo.model.classes import check_takes_text, no_new_tokens, skeleton
from leandpo.model.precision import Precision, check_dtypes
from leandpo.model.weights import Source, tokenizer_for, vocabulary_of
from leandpo.optimizers import DECAYS, step_on_stand_ins
from leandpo.reference import moves
from leandpo.runtime.earlier_settings import RATIO
from leandpo.runtime.provenance import Code, identify
from leandpo.runtime.settings import check_keys


@dataclass(frozen=True)
class Checked:
    """What a config names, once it is known to fit together."""

    needs: Needs
    policy: Source
    reference: Source | None
    skeletons: dict[Source, PreTrainedModel]  # those two and the frozen ones, without weights
    tokenizer: PreTrainedTokenizerBase
    trains_new_tokens: bool
    code: Code
    max_length: int
    frozen: dict[str, Source]


def check_config(config: DictConfig) -> None:
    if not isinstance(config.wandb, DictConfig):
        raise UserError("wandb is a group of keys: to turn it off, set wandb.enabled=false")
    for key in ("name_or_path", "tokenizer_name_or_path", "archive", "reference"):
        if not isinstance(config.model[key], str | None):
            config.model[key] = str(config.model[key])  # the command line reads a folder named 7 as a number
    check_keys(config)
    if config.n_epochs is None and config.n_examples is None:
        raise UserError("n_epochs and n_examples are both null, so the run would never end")
    if (config.fsdp_port or 0) > 65535:
        raise UserError(f"fsdp_port={config.fsdp_port} is not a port")
    if shadowed := {"lr", "weight_decay"} & set(config.optimizer_kwargs):
        raise UserError(f"set {min(shadowed)} by its own key, not in optimizer_kwargs")
    if config.max_grad_norm == 0:
        raise UserError("max_grad_norm=0 would erase every gradient; null turns clipping off")
    if config.lr_schedule not in DECAYS:
        raise UserError(f"unknown lr_schedule {config.lr_schedule!r}: choose from {', '.join(DECAYS)}")
    if (config.warmup_steps or 0) > 1 and config.warmup_steps % 1:
        raise UserError(f"warmup_steps={config.warmup_steps} must be a whole number, or below 1 a share of the updates")
    online = config.get("online", {})
    if not isinstance(online, dict | DictConfig):
        raise UserError("online is a group of keys: to turn it on, set online.n_samples=4")
    if not is_online(config) and (online.get("reward_model") or online.get("reward_function")):
        raise UserError("an online reward is set, but nothing is sampled: set online.n_samples=4")
    check_route(config)
    check_dtypes(config.model)
    if config.get("reference_update") not in (None, {"every": None, "rate": 1}):
        from leandpo.model import moving_reference

        moving_reference.check_settings(config)
    _check_optimizer(config)
    if has_adapter(config):
        _check_adapter(config)


def _check_optimizer(config: DictConfig) -> None:
    try:  # adapters are all matrices, which some optimisers need
        step_on_stand_ins(config, [(2, 2)] if has_adapter(config) else [(2, 2), (2,)])
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"optimizer={config.optimizer} cannot be used so: {error}") from None


def _check_adapter(config: DictConfig) -> None:
    adapter = config.adapter
    adapters.require("peft", *(["bitsandbytes"] if is_quantized(config) else []))
    numeric = type(adapter.r) is int and all(type(adapter[key]) in (int, float) for key in ("alpha", "dropout"))
    if not (numeric and adapter.r > 0 and adapter.alpha > 0 and 0 <= adapter.dropout < 1):
        raise UserError(
            "adapter.r must be a whole number above 0, adapter.alpha above 0, and adapter.dropout in [0, 1)"
        )
    if Precision.of_reference(config.model) != Precision.of_policy(config.model) and not config.model.reference:
        raise UserError("an adapter run's reference shares the policy's base: leave model.reference_dtype out")


def trainer_class(config: DictConfig) -> Any:
    return import_target("trainer", str(config.trainer._target_))


def check_models(config: DictConfig, n_workers: int, more_code: tuple = ()) -> Checked:
    """`more_code` is what the run's numbers depend on besides its loss and trainer, as `Code` takes it."""
    loss, trainer = build_loss(config.loss), trainer_class(config)
    for name in dataset_names(config.datasets):
        if loader := dataset_options(name, config.sources).loader:
            with suppress(ImportError, ValueError):  # now, so that the run's record has its code
                import_module(loader.rpartition(".")[0])
    code = Code(type(loss), trainer, *more_code)
    needs, policy = Needs(loss), weights.policy_source(config.model)
    reference = weights.reference_source(config.model) if needs.reference else None
    if config.model.reference is not None and reference is None:
        raise UserError(f"model.reference is set, but loss={config.loss.name} uses no reference")
    frozen = weights.frozen_sources(config.model)
    if missing := [name for name in needs.frozen if name not in frozen]:
        raise UserError(f"loss={config.loss.name} reads a frozen model: add +model.frozen.{missing[0]}=<a model>")
    if scorers := [name for name in frozen if reward_head.is_reward_model(frozen[name])]:
        raise UserError(
            f"model.frozen.{scorers[0]} is a reward model, and a frozen model gives log-probabilities: "
            "put its rewards in the data, as score_chosen and score_rejected"
        )
    sample_only_where_it_works(config)
    skeletons, max_length = {}, weights.length_of_run(config)
    for source in dict.fromkeys(filter(None, [policy, reference, *frozen.values()])):
        skeletons[source] = check_model(config, source, is_policy=source == policy)
        trainer.check(config, skeletons[source], n_workers)
        check_model_takes_route(config, trainer, skeletons[source], max_length, n_workers)
    tokenizer = tokenizer_for(config.model)
    for key, other in {"reference": reference, **{f"frozen.{name}": frozen[name] for name in frozen}}.items():
        other_tokens = vocabulary_of(other) if other and other != policy else None
        if other_tokens and not other_tokens.items() <= tokenizer.get_vocab().items():
            raise UserError(f"model.{key}={OmegaConf.select(config.model, key)} has another vocabulary than the policy")
    if moves(config):
        from leandpo.model import moving_reference

        moving_reference.check_models(config, skeletons[policy], skeletons[reference] if reference else None)
    if needs.classifier:
        reward_head.check_model(skeletons[policy])
        reward_head.pad_with_eos(tokenizer, config.model.pad_token, policy)
    loss = build_for_model(config, skeletons[policy], tokenizer)
    if needs.classifier:
        reward_head.check_head(loss)
    check_optimizer(config, loss)
    check_loss_fits_device(loss, needs)
    _check_new_tokens(skeletons[policy], policy, tokenizer)
    known_tokens = vocabulary_of(policy) if has_adapter(config) else None
    n_known = len(known_tokens) if known_tokens else policy.config().get_text_config().vocab_size
    return Checked(needs, policy, reference, skeletons, tokenizer, len(tokenizer) > n_known, code, max_length, frozen)


def check_new_run(config: DictConfig, checked: Checked) -> None:
    """What would give wrong numbers. A run that an earlier release began with one of these still goes on."""
    for source, model in checked.skeletons.items():
        if (positions := max_positions(model.config)) and checked.max_length > positions:
            raise UserError(f"max_length={config.max_length} is above the {positions} positions of {source.base}")
        if not checked.needs.classifier and reward_head.is_reward_model(source):
            raise UserError(f"{source.adapter or source.base} is a reward model, whose LM head was not trained with it")
    if config.model.policy_dtype == "bfloat16" and not has_adapter(config):
        raise UserError(
            "bfloat16 weights would round most updates away. For mixed precision, "
            "set model.fsdp_policy_mp=bfloat16 in place of model.policy_dtype=bfloat16"
        )
    if build_loss(config.loss).is_policy_gradient and not is_online(config):
        raise UserError(f"loss={config.loss.name} needs the policy's own samples: set online.n_samples and a reward")
    if RATIO in config:
        raise UserError(f"there is no {RATIO}: a warmup_steps below 1 is a share of the updates")


def _check_new_tokens(model: PreTrainedModel, source: Source, tokenizer: PreTrainedTokenizerBase) -> None:
    """Some models embed more tokens than they predict, such as an image's mark, and a resize would lose that margin."""
    n_predicted = getattr(head_of(model), "out_features", len(tokenizer))
    embeddings: Any = model.get_input_embeddings()
    has_margin = n_predicted < len(tokenizer) and n_predicted < embeddings.num_embeddings
    if has_margin and len(tokenizer) > len(vocabulary_of(source) or tokenizer):
        raise no_new_tokens(model)


def check_model(config: DictConfig, source: Source, is_policy: bool) -> PreTrainedModel:
    """Returns the model's skeleton, for further checks."""
    model_config = source.config()
    if getattr(model_config, "quantization_config", None):
        raise UserError(f"{source.base} is already quantised: name the plain model, with adapter=qlora if need be")
    if source.adapter:
        adapters.require("peft")
    model = skeleton(model_config, source.trust_remote_code)
    check_takes_text(model, model_config)
    if config.sample_during_eval and not hasattr(model, "generate"):
        raise UserError(f"{type(model).__name__} has no generate method: set sample_during_eval=false")
    if is_policy:
        find_blocks(model, config.model.block_name)
        if has_adapter(config):
            adapters.check_start(model, config.adapter, source.adapter)
    return model


def check_unedited(config: DictConfig, loss: type) -> None:
    """A worker imports the code anew, some time after the run has recorded it."""
    if recorded := OmegaConf.select(config, "run_info.code", default=None):
        now = identify(loss, trainer_class(config))
        if edited := [part for part in now if recorded[-1][part] != now[part]]:
            raise UserError(f"the code of the {edited[0]} was edited while this run started: repeat the command")


def check_route(config: DictConfig) -> None:
    kind, cp_size = devices.kind_here(), config.trainer.get("cp_size", 1)
    whole_number("trainer.cp_size", cp_size, 1)
    if config.get("activation_offload") and not config.activation_checkpointing:
        raise UserError("activation_offload=true needs activation_checkpointing=true")
    for setting in kind.lacks:
        key, _, value = setting.partition("=")
        if str(OmegaConf.select(config, "adapter.name" if key == "adapter" else key)).lower() == value:
            raise UserError(f"{setting} does not work on a {kind.name}")
    if cp_size > 1 and has_fixed_shapes(config):
        raise UserError("trainer.cp_size does not work with fixed shapes, nor on a device that needs them")
    if not kind.compiles_each_shape:
        return
    if config.get("fixed_shapes") is False:
        raise UserError(f"a {kind.name} would compile for every batch without fixed shapes: leave fixed_shapes out")
    if is_online(config):
        raise UserError(f"online training does not work on a {kind.name}, which would compile for each sampled token")


def check_loss_fits_device(loss: Loss, needs: Needs) -> None:
    """Where the loss and its parameters are on the host, its vocab_term still runs on the device."""
    kind = devices.kind_here()
    if kind.compiles_each_shape and needs.vocab_term and list(loss.parameters()):
        raise UserError(f"a loss with both a vocab_term and parameters does not work on a {kind.name}")


def sample_only_where_it_works(config: DictConfig) -> None:
    if config.sample_during_eval and (kind := devices.kind_here()).compiles_each_shape:
        print(f"A {kind.name} would compile for each sampled token, so this run has sample_during_eval=false.")
        config.sample_during_eval = False


def check_model_takes_route(
    config: DictConfig, trainer: Any, skeleton: PreTrainedModel, max_length: int, n_workers: int
) -> None:
    """The imports are here so that a fork can delete those files."""
    if config.trainer.get("cp_size", 1) > 1:
        from leandpo import sequence_parallel

        if not trainer.SHARES_ROWS:
            raise UserError("trainer.cp_size needs trainer=FSDPTrainer")
        sequence_parallel.check(config.trainer.cp_size, skeleton, max_length, n_workers)
    elif has_fixed_shapes(config):
        from leandpo.packed_only import check_packs

        check_packs(skeleton, max_length, "fixed_shapes")
