"""Refuse, before any weights load, what the device, sequence parallelism or fixed shapes cannot do."""

from typing import Any

from omegaconf import DictConfig, OmegaConf
from transformers import PreTrainedModel

from leandpo import devices
from leandpo.batching import is_online
from leandpo.errors import UserError, whole_number
from leandpo.loss_api import Loss, Needs
from leandpo.model.assembly import has_fixed_shapes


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
