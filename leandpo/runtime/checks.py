"""Refuse a config that cannot work, before any weights load."""

import inspect
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from omegaconf import DictConfig, OmegaConf
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from leandpo import devices, provenance, reward_model, sequence_parallel
from leandpo.architecture import check_takes_text, find_blocks, head_of, max_positions, no_new_tokens, trained_weights
from leandpo.batching import is_online
from leandpo.data.splits import dataset_names, dataset_options
from leandpo.devices import has_fixed_shapes
from leandpo.errors import UserError, import_target, refuse_if
from leandpo.loss_api import Needs
from leandpo.loss_config import build_for_model, build_loss
from leandpo.model import adapters, weights
from leandpo.model.adapters import has_adapter
from leandpo.model.precision import Precision, check_dtypes
from leandpo.model.weights import Source, tokenizer_for, vocabulary_of
from leandpo.optimizers import DECAYS, optimizer_class, step_on_stand_ins
from leandpo.probe import check_packs
from leandpo.provenance import Code, added_by_fork
from leandpo.reference import moves
from leandpo.runtime.settings import check_added_keys, check_values


@dataclass(frozen=True)
class Checked:
    """What a config names, once it is known to fit together."""

    needs: Needs
    policy: Source
    reference: Source | None
    frozen: dict[str, Source]
    skeletons: dict[Source, PreTrainedModel]  # of all those, without weights
    tokenizer: PreTrainedTokenizerBase
    trains_new_tokens: bool
    max_length: int
    code: Code
    diff: str  # the checkout's uncommitted changes


def trainer_class(config: DictConfig) -> Any:
    return import_target("trainer._target_", str(config.trainer._target_))


def check_config(config: DictConfig) -> None:
    """What can be told from the config alone."""
    check_values(config)
    check_dtypes(config.model)
    for key in ("name_or_path", "tokenizer_name_or_path", "archive", "reference"):
        if not isinstance(config.model[key], str | None):
            config.model[key] = str(config.model[key])  # the command line reads a folder named 7 as a number
    warmup, rate, online = config.warmup_steps or 0, config.reference_update.rate, config.online
    is_lora, of_reference = has_adapter(config), Precision.of_reference(config.model)
    refuse_if(config.n_epochs is None and config.n_examples is None, "with n_epochs=null, the run would never end")
    refuse_if({"lr", "weight_decay"} & set(config.optimizer_kwargs), "set lr or weight_decay by its own key")
    refuse_if(config.max_grad_norm == 0, "max_grad_norm=0 would erase every gradient; null turns clipping off")
    refuse_if(config.lr_schedule not in DECAYS, f"lr_schedule must be one of {', '.join(DECAYS)}")
    refuse_if(warmup > 1 and warmup % 1, "warmup_steps must be a whole number, or below 1 a share of the updates")
    if online.reward_model or online.reward_function:
        refuse_if(not is_online(config), "an online reward is set, but nothing is sampled: set online.n_samples=4")
    refuse_if(online.updates_per_batch > 1 and not is_online(config), "online.updates_per_batch needs online.n_samples")
    refuse_if(not 0 < rate <= 1, "reference_update.rate must be above 0 and at most 1")
    refuse_if(rate < 1 and not moves(config), "reference_update.rate does nothing without reference_update.every")
    if metric := config.early_stopping.metric:
        problem = "early_stopping.metric needs held-out examples and a metric of theirs, such as loss/eval"
        refuse_if("eval" not in str(metric) or not config.n_eval_examples, problem)
    if is_lora:
        refuse_if(config.model.trainable, "model.trainable is for full training: set adapter.target_modules instead")
        refuse_if(config.adapter.alpha == 0, "adapter.alpha=0 would switch the adapter off")
        refuse_if(config.adapter.dropout >= 1, "adapter.dropout must be below 1")
        is_other = of_reference != Precision.of_policy(config.model) and not config.model.reference
        refuse_if(is_other, "an adapter run's reference shares the policy's base: leave model.reference_dtype out")
        refuse_if(moves(config) and config.model.reference, "here the adapter moves: leave model.reference out")
    elif rate < 1 and of_reference.weights != torch.float32:
        raise UserError("half precision would round the reference's moves away: keep its weights in float32")
    _check_route(config)
    _check_optimizer(config, {2} if is_lora else {1, 2}, "be used so")  # adapters are all matrices


def _check_optimizer(config: DictConfig, dimensions: set[int], what: str) -> None:
    try:
        step_on_stand_ins(config, [(2,) * count for count in dimensions])
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"optimizer={config.optimizer} cannot {what}: {error}") from None


def check_models(config: DictConfig, n_workers: int, reward: tuple[ModuleType, str] | None = None) -> Checked:
    """`reward` is an online run's reward function."""
    loss, trainer, name = build_loss(config.loss), trainer_class(config), f"loss={config.loss.name}"
    for dataset in dataset_names(config.datasets):
        if loader := dataset_options(dataset, config.sources).loader:
            with suppress(ImportError, ValueError):  # now, so that the run's record has its code
                import_module(loader.rpartition(".")[0])
    code = Code(type(loss), trainer, is_online(config), reward, optimizer_class(config.optimizer))
    diff = provenance.uncommitted_changes()
    needs, policy, frozen = Needs(loss), weights.policy_source(config.model), weights.frozen_sources(config.model)
    reference = weights.reference_source(config.model) if needs.reference else None
    if not reference and (config.model.reference is not None or moves(config)):
        raise UserError(f"model.reference or reference_update is set, but {name} uses no reference")
    for key in needs.frozen:
        refuse_if(key not in frozen, f"{name} reads a frozen model: add +model.frozen.{key}=<a model>")
    for key, source in frozen.items():
        advice = "put its rewards in the data, as score_chosen and score_rejected"
        refuse_if(reward_model.is_reward_model(source), f"model.frozen.{key} is a reward model: {advice}")

    skeletons, max_length = {}, weights.length_of_run(config)
    for source in dict.fromkeys(filter(None, [policy, reference, *frozen.values()])):
        skeletons[source] = _check_model(config, source, source == policy, trainer, max_length, n_workers)
    tokenizer = tokenizer_for(config.model)
    for key, other in {"reference": reference, **{f"frozen.{key}": frozen[key] for key in frozen}}.items():
        if other and other != policy and not (vocabulary_of(other) or {}).items() <= tokenizer.get_vocab().items():
            raise UserError(f"model.{key}={other.adapter or other.base} has another vocabulary than the policy")
    if reference and moves(config):
        own, others = ({key: w.shape for key, w in skeletons[each].named_parameters()} for each in (policy, reference))
        refuse_if(own != others, "to follow the policy, model.reference needs the same weights in the same shapes")
    if needs.classifier:
        reward_model.pad_with_eos(tokenizer, config.model.pad_token, policy)
    loss = build_for_model(config, skeletons[policy], tokenizer)
    if needs.classifier:
        reward_model.check_can_be_saved(skeletons[policy], loss)
    if dimensions := {weight.ndim for weight in loss.parameters() if weight.requires_grad}:
        _check_optimizer(config, dimensions, "train the loss's parameters")
        if (kind := devices.kind_here()).compiles_each_shape and needs.vocab_term:  # they are on the host there
            raise UserError(f"a loss with both a vocab_term and parameters does not work on a {kind.name}")
    refuse_if(config.loss_lr is not None and not dimensions, f"loss_lr is set, but {name} has no parameters")
    adds_tokens = _trains_new_tokens(config, skeletons[policy], policy, tokenizer)
    return Checked(needs, policy, reference, frozen, skeletons, tokenizer, adds_tokens, max_length, code, diff)


def check_new_run(config: DictConfig, checked: Checked) -> None:
    """What would give wrong numbers. A run that has begun with one of these still goes on."""
    forks_files = {module for module, _ in added_by_fork(trainer_class(config))}
    check_added_keys(config, "config", "".join(map(inspect.getsource, forks_files)))
    for source, model in checked.skeletons.items():
        if (positions := max_positions(model.config)) and checked.max_length > positions:
            raise UserError(f"max_length={config.max_length} is above the {positions} positions of {source.base}")
        if not checked.needs.classifier and reward_model.is_reward_model(source):
            raise UserError(f"{source.adapter or source.base} is a reward model, whose LM head was not trained with it")
    if config.model.policy_dtype == "bfloat16" and not has_adapter(config):
        advice = "For mixed precision, set model.fsdp_policy_mp=bfloat16 in place of model.policy_dtype=bfloat16"
        raise UserError(f"bfloat16 weights would round most updates away. {advice}")
    if (loss := build_loss(config.loss)).is_policy_gradient:
        if config.early_stopping.metric == "loss/eval":
            raise UserError("a policy gradient's loss says nothing of the model: set early_stopping.metric=reward/eval")
        if config.online.updates_per_batch > 1 and not loss.takes_stale_samples:
            advice = "use loss=grpo, or another that sets takes_stale_samples"
            raise UserError(f"loss={config.loss.name} needs fresh samples. For online.updates_per_batch, {advice}")
    if checked.needs.own_samples and not is_online(config):
        wanted = "online.n_samples and a reward" if checked.needs.reward else "online.n_samples=1"
        raise UserError(f"loss={config.loss.name} needs the policy's own samples: set {wanted}")


def check_unedited(config: DictConfig) -> None:
    """A worker imports the code anew, some time after the run has recorded it."""
    now = Code(type(build_loss(config.loss)), trainer_class(config)).identity
    for part, identity in now.items():
        if config.run_info.code[-1][part] != identity:
            raise UserError(f"the code of the {part} was edited while this run started: repeat the command")


def _check_route(config: DictConfig) -> None:
    kind, shares_rows = devices.kind_here(), config.trainer.get("cp_size", 1) > 1
    if config.activation_offload and not config.activation_checkpointing:
        raise UserError("activation_offload=true needs activation_checkpointing=true")
    for setting in kind.lacks:
        key, _, value = setting.partition("=")
        is_set = str(OmegaConf.select(config, "adapter.name" if key == "adapter" else key)).lower() == value
        refuse_if(is_set, f"{setting} does not work on a {kind.name}")
    if shares_rows and has_fixed_shapes(config):
        raise UserError("trainer.cp_size does not work with fixed shapes, nor on a device that needs them")
    if kind.compiles_each_shape:
        refuse_if(config.fixed_shapes is False, f"a {kind.name} would compile for every batch: leave fixed_shapes out")
        refuse_if(is_online(config), f"online training does not work on a {kind.name}, which compiles for each token")
        if config.sample_during_eval:
            print(f"A {kind.name} would compile for each sampled token, so this run has sample_during_eval=false.")
            config.sample_during_eval = False


def _check_model(
    config: DictConfig, source: Source, is_policy: bool, trainer: Any, max_length: int, n_workers: int
) -> PreTrainedModel:
    """Returns the model's skeleton, for further checks."""
    model_config = source.config()
    if (quantization := getattr(model_config, "quantization_config", None)) and not quantization.get("dequantize"):
        raise UserError(f"{source.base} is already quantised: name the plain model, with adapter=qlora if need be")
    adapters.require_packages(config, source)
    model = source.skeleton()
    check_takes_text(model, model_config)
    if config.sample_during_eval and not hasattr(model, "generate"):
        raise UserError(f"{type(model).__name__} has no generate method: set sample_during_eval=false")
    if has_adapter(config) and source.adapter:
        adapters.note_other_rounding(config.adapter, source.adapter)
    if is_policy:
        find_blocks(model, config.model.block_name)
        if has_adapter(config):
            adapters.check_start(model, config.adapter, source.adapter)
        elif config.model.trainable:
            trained_weights(model, config.model.trainable)  # which refuses a pattern that finds nothing
    trainer.check(config, model, n_workers)
    if (cp_size := config.trainer.get("cp_size", 1)) > 1:
        refuse_if(not trainer.SHARES_ROWS, "trainer.cp_size needs trainer=FSDPTrainer")
        sequence_parallel.check(cp_size, model, max_length, n_workers)
    elif has_fixed_shapes(config):
        check_packs(model, max_length, "fixed_shapes")
    return model


def _trains_new_tokens(
    config: DictConfig, model: PreTrainedModel, source: Source, tokenizer: PreTrainedTokenizerBase
) -> bool:
    # Some models embed more tokens than they predict, such as an image's mark, and a resize would lose that margin.
    n_predicted = getattr(head_of(model), "out_features", len(tokenizer))
    embeddings: Any = model.get_input_embeddings()
    has_margin = n_predicted < len(tokenizer) and n_predicted < embeddings.num_embeddings
    if has_margin and len(tokenizer) > len(vocabulary_of(source) or tokenizer):
        raise no_new_tokens(model)
    known = vocabulary_of(source) if has_adapter(config) or config.model.trainable else None
    return len(tokenizer) > (len(known) if known else source.config().get_text_config().vocab_size)
