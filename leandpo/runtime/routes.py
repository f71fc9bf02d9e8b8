"""Whether the device, the models and the way of sharding them go together."""

from typing import Any

from omegaconf import DictConfig, OmegaConf
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from leandpo import devices
from leandpo.architecture import find_blocks, head_of
from leandpo.batching import is_online
from leandpo.devices import has_fixed_shapes
from leandpo.errors import UserError, refuse_if
from leandpo.model import adapters
from leandpo.model.adapters import has_adapter, is_quantized
from leandpo.model.classes import check_takes_text, no_new_tokens, skeleton
from leandpo.model.weights import Source, vocabulary_of
from leandpo.probe import check_packs


def check_config(config: DictConfig) -> None:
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
    if has_adapter(config):
        adapters.require("peft", *(["bitsandbytes"] if is_quantized(config) else []))


def check_model(
    config: DictConfig, source: Source, is_policy: bool, trainer: Any, max_length: int, n_workers: int
) -> PreTrainedModel:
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
    trainer.check(config, model, n_workers)
    if (cp_size := config.trainer.get("cp_size", 1)) > 1:
        from leandpo import sequence_parallel  # here, so that a fork can delete it

        refuse_if(not trainer.SHARES_ROWS, "trainer.cp_size needs trainer=FSDPTrainer")
        sequence_parallel.check(cp_size, model, max_length, n_workers)
    elif has_fixed_shapes(config):
        check_packs(model, max_length, "fixed_shapes")
    return model


def trains_new_tokens(
    config: DictConfig, model: PreTrainedModel, source: Source, tokenizer: PreTrainedTokenizerBase
) -> bool:
    # Some models embed more tokens than they predict, such as an image's mark, and a resize would lose that margin.
    n_predicted = getattr(head_of(model), "out_features", len(tokenizer))
    embeddings: Any = model.get_input_embeddings()
    has_margin = n_predicted < len(tokenizer) and n_predicted < embeddings.num_embeddings
    if has_margin and len(tokenizer) > len(vocabulary_of(source) or tokenizer):
        raise no_new_tokens(model)
    known = vocabulary_of(source) if has_adapter(config) else None
    return len(tokenizer) > (len(known) if known else source.config().get_text_config().vocab_size)
