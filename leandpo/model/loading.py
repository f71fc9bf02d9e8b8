"""The one way to open a model: from a `Source` to a `Scorer` on the devices, with adapters, sharded and probed.

Only the first worker reads weights. The others start from memory that is never touched, so it costs nothing, and
each block is quantised and sharded before the next arrives.
"""

import re
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
import torch.distributed as dist
from omegaconf import DictConfig
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.initialization import no_init_weights

from leandpo import devices, probe, recurrent
from leandpo.architecture import (
    auto_class,
    find_blocks,
    modules_outside,
    no_new_tokens,
    other_parts,
    skeleton,
    trained_weights,
)
from leandpo.errors import UserError
from leandpo.fixed_shapes import FixedScorer
from leandpo.logprobs import Scorer
from leandpo.model import adapters
from leandpo.model.adapters import quantize
from leandpo.model.fsdp import reshard
from leandpo.model.patches import make_keys_exact, patch_layers
from leandpo.model.precision import Precision
from leandpo.model.weights import Source
from leandpo.parallel import World, gather
from leandpo.sequence_parallel import SlicedScorer

# Causal masks and rotary frequencies, which transformers once saved with the weights and now computes.
OBSOLETE_BUFFERS = re.compile(r"\.(attn|attention)\.(masked_)?bias$|\.inv_freq$|\.embed_positions$")
Shard = Callable[[Scorer, nn.Module, list[nn.Module]], None]  # given a unit and its own modules


def load_scorer(
    source: Source,
    precision: Precision,
    config: DictConfig,
    n_tokens: int,
    max_length: int,
    world: World | None = None,  # None: outside training, on one device
    shard: Shard | None = None,  # with `world`
    trainable: bool = False,
    trains_new_tokens: bool = False,
) -> Scorer:
    if adapters.has_adapter(config):
        adapters.import_peft()  # before anything else imports bitsandbytes
    read_weights, peft_model = world is None or world.is_main, None
    # An adapter run does not merge even a frozen adapter, since half precision would round most of it away.
    if adapters.has_adapter(config) and (trainable or source.adapter):
        model = load_model(source, precision.weights, n_tokens, read_weights)
        torch.manual_seed(config.seed)
        peft_model = adapters.add_adapter(model, config.adapter, source.adapter, trains_new_tokens)
    else:
        model = load_merged(source, precision.weights, n_tokens, read_weights)
    if not trainable:
        model.requires_grad_(False)
    elif config.model.trainable:
        _train_only(model, config.model.trainable, trains_new_tokens)

    scorer = _new_scorer(model, precision.compute, config, world)
    vars(scorer)["peft_model"] = peft_model  # not as a submodule, since it holds the model too
    scorer.blocks = find_blocks(model, config.model.block_name if trainable else None)
    _put_on_devices(scorer, config, shard, trainable)
    _choose_rows(scorer, max_length, world)
    return scorer


def _new_scorer(model: PreTrainedModel, dtype: torch.dtype, config: DictConfig, world: World | None) -> Scorer:
    if world is None:
        return Scorer(model, devices.default_device(), dtype)
    if world.cp_group:
        return SlicedScorer(model, world.device, dtype, world.cp_group)
    return (FixedScorer if devices.has_fixed_shapes(config) else Scorer)(model, world.device, dtype)


def _put_on_devices(scorer: Scorer, config: DictConfig, shard: Shard | None, trainable: bool) -> None:
    """No worker's device ever holds more than one block unsharded."""
    # A tower is a unit of its own, which FSDP never has to gather.
    units = [part for part in other_parts(scorer.model) if isinstance(part, PreTrainedModel)] + scorer.blocks
    unit: Any
    for unit in [*units, scorer]:
        modules = partial(modules_outside, scorer.model, units) if unit is scorer else unit.modules
        move_weights(modules(), scorer.device, from_first_worker=shard is not None)
        is_block = unit in scorer.blocks
        if is_block and adapters.is_quantized(config):
            quantize(unit, scorer.compute_dtype)
        if scorer.compute_dtype != torch.float32:
            make_keys_exact(modules())
        if shard is None:
            continue
        if is_block and config.compile:
            unit.forward = devices.compiled(unit.forward, scorer.device, devices.has_fixed_shapes(config))
        if is_block and trainable and config.activation_checkpointing:  # transformers' own needs training mode
            unit.forward = partial(checkpoint, unit.forward, use_reentrant=False)
        shard(scorer, unit, list(modules()))
        if is_block and trainable and config.activation_offload:  # a recomputed block saves only its input
            unit.forward = devices.saving_on_the_host(scorer.device)(unit.forward)


def _choose_rows(scorer: Scorer, max_length: int, world: World | None) -> None:
    """Packed rows, unless the probe on some worker gives a reason."""
    try:
        reason = probe.why_not_packed(scorer, max_length)
    except UserError as error:
        if world and world.tp_size > 1:
            raise UserError(f"{error}. Its tensor-parallel plan may be the cause: try trainer=FSDPTrainer") from error
        raise
    reason = next(filter(None, gather(reason)), None) if world else reason
    reshard(scorer)  # a pass that failed leaves a block gathered
    say = world.say if world else print
    for package in recurrent.missing_kernels(scorer.model, scorer.device) if scorer.device.type == "cuda" else ():
        say(f'The recurrent layers lack their GPU kernel, which is faster: pip install ".[{package}]"')
    if not reason:
        return scorer.use_packed_rows()
    if scorer.packed_only_for:
        raise probe.needs_packed_rows(scorer.packed_only_for, scorer.model, reason)
    say(f"Falling back to padded rows, which is slower: {type(scorer.model).__name__} cannot be packed ({reason}).")


def load_merged(source: Source, dtype: torch.dtype, n_tokens: int, read_weights: bool = True) -> PreTrainedModel:
    """All of the source as one plain model, on the CPU."""
    model = load_model(source, dtype, n_tokens, read_weights)
    if source.adapter and read_weights:
        model = adapters.merge_adapter(model, source.adapter).requires_grad_()
        _train_only(model)
    elif source.adapter:
        adapters.untie_for(model, source.adapter)
    return model


def load_model(source: Source, dtype: torch.dtype, n_tokens: int, read_weights: bool = True) -> PreTrainedModel:
    """The source's base and state, on the CPU, with room for the tokenizer's `n_tokens`."""
    config = source.config()
    options: dict[str, Any] = {"dtype": dtype, "trust_remote_code": source.trust_remote_code}
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # the default kernel ignores the cap
    if read_weights:
        model: Any = _read_weights(source, config, options)
    else:
        with no_init_weights():
            model = auto_class(config).from_config(config, **options)
        model.tie_weights()
    model.config.get_text_config().output_router_logits = False  # a mixture of experts adds no balancing loss
    patch_layers(model)
    recurrent.keep_to_segments(model)
    if n_tokens > model.get_input_embeddings().num_embeddings:
        _grow_vocabulary(model, n_tokens)
    _train_only(model)
    return model.eval()  # which turns off every kind of dropout and router noise, also where it is not a module


def _read_weights(source: Source, config: PreTrainedConfig, options: dict[str, Any]) -> PreTrainedModel:
    name = source.state or source.base
    architecture: Any = auto_class(config)
    try:
        if source.state is None:
            model, report = architecture.from_pretrained(name, config=config, output_loading_info=True, **options)
        else:
            state = torch.load(name, map_location="cpu", weights_only=True, mmap=True)["state"]
            state = {key: value for key, value in state.items() if not OBSOLETE_BUFFERS.search(key)}
            empty = skeleton(config, source.trust_remote_code)
            architecture, config = type(empty), empty.config  # a text-only class takes a part of the config
            model, report = architecture.from_pretrained(
                None, config=config, state_dict=state, output_loading_info=True, **options
            )
    except (OSError, RuntimeError, LookupError, TypeError, ValueError, UnpicklingError, SafetensorError) as error:
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        raise UserError(f"cannot read {name} as weights for a {config.model_type} model: {reason}") from None
    wrong = sorted(report["missing_keys"])
    if source.state:  # a folder may hold more, such as another task's head
        wrong = wrong or sorted(report["unexpected_keys"])
    if wrong:
        frame = source.base if source.state else "its config as a language model"
        raise UserError(f"{name} does not fit {frame}: {len(wrong)} weights do not match, such as {wrong[0]}")
    if source.state or model.config.model_type != config.model_type:
        # Saving undoes what loading renamed. A policy.pt, or a wrapper's files, do not show how this class's are named.
        model._weight_conversions = None
    return model


def _grow_vocabulary(model: PreTrainedModel, n_tokens: int) -> None:
    """New rows are the mean of the old and not random, so that policy and reference agree in every run."""
    if model.get_output_embeddings() is None:  # transformers would grow the embeddings alone
        raise no_new_tokens(model)
    before = {name: weight.shape for name, weight in model.named_parameters(remove_duplicate=False)}
    model.resize_token_embeddings(n_tokens, mean_resizing=False)
    for name, weight in model.named_parameters():  # Gemma 4 has more embeddings, for each layer
        if weight.shape > before[name]:
            n_known = before[name][0]
            weight.data[n_known:] = weight.data[:n_known].mean(0)


def _train_only(model: PreTrainedModel, pattern: str | None = None, has_new_tokens: bool = False) -> None:
    """Never a vision tower, which would get no gradient, but weight decay and optimiser state."""
    trained = trained_weights(model, pattern, has_new_tokens)
    for weight in model.parameters():
        if weight not in trained:
            weight.requires_grad_(False)


def skipped_weights(source: Source, model: PreTrainedModel) -> dict[str, Tensor]:
    """Those in the source's files that the class knows but does not load, such as layers for speculative decoding."""
    patterns = list(model._keys_to_ignore_on_load_unexpected or [])
    if not patterns or model.config.model_type != source.config().model_type:  # a text-only class skips the towers
        return {}
    loaded = model.state_dict()
    skipped: dict[str, Tensor] = {}
    for file in sorted((source.hub_folder() or Path(source.base)).glob("model*.safetensors")):
        with safe_open(file, "pt") as opened:
            names = [name for name in opened.keys() if re.search("|".join(patterns), name)]  # noqa: SIM118
            skipped |= {name: opened.get_tensor(name) for name in names if not OBSOLETE_BUFFERS.search(name)}
    # A file may name a loaded weight with or without the body's prefix, and that copy would be stale.
    return {name: weight for name, weight in skipped.items() if not any(each.endswith(name) for each in loaded)}


def move_weights(modules: Iterable[nn.Module], device: torch.device, from_first_worker: bool) -> None:
    """Put these modules' own parameters and buffers on the device."""
    stores: list[Any] = [store for module in modules for store in (module._parameters, module._buffers)]
    moved = {tensor: tensor for store in stores for tensor in store.values() if tensor is not None}  # tied ones once
    # Reading weights may keep some in float32, and unfreezes those that their class froze.
    kinds = [(tensor.dtype, tensor.requires_grad) for tensor in moved]
    if from_first_worker:
        dist.broadcast_object_list(kinds, src=0)
    for tensor, (dtype, trains) in zip(moved, kinds, strict=True):
        if from_first_worker:
            data = torch.empty(tensor.shape, dtype=dtype, device=device)
            dist.broadcast(data.copy_(tensor.detach()) if dist.get_rank() == 0 else data, src=0)
        else:
            data = tensor.detach().to(device)
        moved[tensor] = nn.Parameter(data, trains) if isinstance(tensor, nn.Parameter) else data
    for store in stores:
        store.update({name: moved[tensor] for name, tensor in store.items() if tensor is not None})
