"""From a `Source` to a `Scorer`: read the weights, add adapters, move and shard block by block, and probe.

An import inside a function is of a file that a fork can delete.
"""

from collections.abc import Callable

import torch
from omegaconf import DictConfig
from torch import nn
from transformers import PreTrainedModel

from leandpo import devices
from leandpo.architecture import find_blocks, modules_outside, other_parts
from leandpo.errors import UserError
from leandpo.logprobs import Scorer
from leandpo.model import adapters, loading
from leandpo.model.adapters import has_adapter, is_quantized
from leandpo.model.fsdp import reshard
from leandpo.model.pythia import make_keys_exact
from leandpo.model.weights import Source
from leandpo.parallel import World, gather
from leandpo.probe import choose_rows

Shard = Callable[[Scorer, nn.Module, list[nn.Module]], None]


def load_with_adapter(
    source: Source,
    dtype: torch.dtype,
    config: DictConfig,
    n_tokens: int,
    trainable: bool = False,
    trains_new_tokens: bool = False,
    read_weights: bool = True,
) -> tuple[PreTrainedModel, nn.Module | None]:
    """The model on the CPU, and peft's wrapper if it has adapters."""
    if has_adapter(config) or source.adapter:
        adapters.import_peft()  # before anything else imports bitsandbytes
    model, wrapper = loading.load_model(source, dtype, n_tokens, read_weights=read_weights), None
    # An adapter run does not merge even a frozen adapter, since half precision would round most of it away.
    if has_adapter(config) and (trainable or source.adapter):
        torch.manual_seed(config.seed)
        wrapper = adapters.add_adapter(model, config.adapter, source.adapter, trains_new_tokens)
    elif source.adapter and read_weights:
        model = adapters.merge_adapter(model, source.adapter).requires_grad_()
        loading.freeze_other_parts(model)
    elif source.adapter:
        adapters.untie_for(model, source.adapter)
    if not trainable:
        model.requires_grad_(False)
    return model, wrapper


def scorer_for(model: PreTrainedModel, config: DictConfig, world: World, compute_dtype: torch.dtype) -> Scorer:
    if world.cp_group:
        from leandpo.sequence_parallel import SlicedScorer

        sliced = SlicedScorer(model, world.device, compute_dtype)
        sliced.group = world.cp_group
        return sliced
    if has_fixed_shapes(config):
        from leandpo.fixed_shapes import FixedScorer

        return FixedScorer(model, world.device, compute_dtype)
    return Scorer(model, world.device, compute_dtype)


def has_fixed_shapes(config: DictConfig) -> bool:
    return bool(config.get("fixed_shapes")) or devices.kind_here().compiles_each_shape


def onto_workers(scorer: Scorer, blocks: list[nn.Module], config: DictConfig, trainable: bool, shard: Shard) -> None:
    """No worker's device ever holds more than one block unsharded."""
    towers = [part for part in other_parts(scorer.model) if isinstance(part, PreTrainedModel)]
    rest = modules_outside(scorer.model, blocks + towers)
    for tower in towers:  # units of their own, which FSDP never has to gather
        loading.broadcast_weights(tower.modules(), scorer.device)
        shard(scorer, tower, list(tower.modules()))
    for block in blocks:
        loading.broadcast_weights(block.modules(), scorer.device)
        if is_quantized(config):
            from leandpo.model.quantization import quantize

            quantize(block, scorer.compute_dtype)
        make_keys_exact(block.modules(), scorer.compute_dtype)
        if config.get("compile"):
            block.forward = devices.compiled(block.forward, scorer.device, has_fixed_shapes(config))  # type: ignore[method-assign]
        if config.activation_checkpointing and trainable:
            loading.recompute_in_backward(block)
        shard(scorer, block, list(block.modules()))
        if config.get("activation_offload") and trainable:  # a recomputed block saves nothing but its input
            block.forward = devices.saving_on_the_host(scorer.device)(block.forward)  # type: ignore[method-assign]
    loading.broadcast_weights(rest, scorer.device)
    make_keys_exact(rest, scorer.compute_dtype)
    shard(scorer, scorer, rest)


def probe_on_workers(scorer: Scorer, max_length: int, world: World) -> None:
    try:
        reason = next(filter(None, gather(scorer.probe(max_length))), None)
    except UserError as error:
        if world.tp_size > 1:
            raise UserError(f"{error}. Its tensor-parallel plan may be the cause: try trainer=FSDPTrainer") from error
        raise
    reshard(scorer)  # a pass that failed leaves a block gathered
    choose_rows(scorer, reason, world.say)


def onto_one_device(
    model: PreTrainedModel, config: DictConfig, compute_dtype: torch.dtype, device: torch.device, max_length: int
) -> Scorer:
    """Outside training, where there are no workers."""
    if is_quantized(config):
        from leandpo.model.quantization import quantize

        for block in find_blocks(model, None):
            quantize(block.to(device), compute_dtype)
    make_keys_exact(model.modules(), compute_dtype)
    scorer = Scorer(model.to(device), device, compute_dtype)
    choose_rows(scorer, scorer.probe(max_length), print)
    return scorer
