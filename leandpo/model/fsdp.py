"""How FSDPTrainer sets torch's FSDP up, and where it works around FSDP's costs and torch 2.11's gaps."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch
from weakref import WeakSet

import torch
from omegaconf import DictConfig
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.fsdp import FSDPModule

from leandpo import devices
from leandpo.architecture import cached_per_token
from leandpo.logprobs import Scorer
from leandpo.model.adapters import has_adapter
from leandpo.model.precision import Precision, exact_parts, weights_as, with_weights_as
from leandpo.parallel import World, gather, local

_slow_to_sample = WeakSet[Scorer]()  # to say so once, and not at every online update


def shard(scorer: Scorer, unit: nn.Module, world: World, offload: bool) -> None:
    # FSDP gathers all of a unit's weights in one dtype, so the parts that stay exact are units of their own.
    parts = [part for part in exact_parts(unit.modules()) if not isinstance(part, FSDPModule)]
    can_pin = devices.is_accelerator(world.device)
    for part in [*parts, unit]:
        dtype = scorer.compute_dtype if part is unit and scorer.compute_dtype != torch.float32 else None
        sharded = fully_shard(
            part,
            mesh=world.mesh["dp"],
            reshard_after_forward=True,  # the root too: left gathered, it would go stale when its shards are replaced
            mp_policy=fsdp.MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
            offload_policy=fsdp.CPUOffloadPolicy(pin_memory=can_pin) if offload else fsdp.OffloadPolicy(),
        )
        # A sum, as the losses are divided by the batch size. But workers that share a row each have its whole loss.
        sharded.set_gradient_divide_factor(float(world.cp_size))
        sharded.set_force_sum_reduction_for_comms(True)
    if unit is scorer:
        fsdp.register_fsdp_forward_method(scorer, "run")


def fully_shard(module: nn.Module, **options: Any) -> Any:
    """torch's, for modules with 4-bit weights, and with experts that may get no token on one of the workers."""
    if hasattr(FSDPModule, "set_reduce_scatter_unused_params"):
        unit: Any = fsdp.fully_shard(module, **options)
        unit.set_reduce_scatter_unused_params(True, recurse=False)
        return unit

    # torch 2.11 makes each shard trainable at first, which bytes cannot be, and would cast them like numbers.
    with patch.object(nn.Parameter.__new__, "__defaults__", (None, False)):
        unit = fsdp.fully_shard(module, **options)
    if (group := unit._get_fsdp_state()._fsdp_param_group) is None:
        return unit
    for each in group.fsdp_params:
        if not each.sharded_param.is_floating_point():
            each.init_dtype_attrs(fsdp.MixedPrecisionPolicy())
            each.init_dtype_attrs = lambda policy: None

    def post_backward(*arguments: Any) -> None:
        """Every worker has to send as many gradients as the others."""
        for each in group.fsdp_params:
            weight = getattr(each, "_unsharded_param", None)
            if weight is not None and weight.requires_grad and weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        type(group).post_backward(group, *arguments)

    group.post_backward = post_backward
    return unit


def round_weights(scorer: Scorer, unit: nn.Module, modules: list[nn.Module]) -> None:
    """FSDP's mixed precision, on one worker and without FSDP."""
    if scorer.compute_dtype != torch.float32:
        for name in ["forward", "run"] if unit is scorer else ["forward"]:
            setattr(unit, name, with_weights_as(getattr(unit, name), modules, scorer.compute_dtype))


def rounds_weights(config: DictConfig) -> bool:
    """Whether the reference has weights that are kept more exactly than it computes. Adapters are float32."""
    precision = Precision.of_reference(config.model)
    return precision.compute != precision.weights or (precision.compute != torch.float32 and has_adapter(config))


def reshard(model: nn.Module, after_each_forward: bool = True) -> None:
    """Free whatever FSDP has gathered, and say whether it goes on doing so by itself."""
    for unit in model.modules():
        if isinstance(unit, FSDPModule):
            unit.reshard()
            unit.set_reshard_after_forward(after_each_forward, recurse=False)


@contextmanager
def kept_whole(scorer: Scorer, world: World, cached_tokens: int, most_bytes: float) -> Iterator[None]:
    """Gather and round the weights once, if they fit in half the memory that a KV cache of so many tokens leaves."""
    itemsize, is_sharded = scorer.compute_dtype.itemsize, isinstance(scorer, FSDPModule)
    size = sum(weight.numel() * min(weight.element_size(), itemsize) for weight in scorer.parameters())
    cache = cached_tokens * cached_per_token(scorer.model.config) * itemsize // world.tp_size
    free = min(gather(devices.free_memory(world.device, world.mesh.size()))) - cache
    if size / world.tp_size > min(free / 2, most_bytes):
        if is_sharded and cached_tokens and scorer not in _slow_to_sample:
            _slow_to_sample.add(scorer)
            world.say(
                "Sampling gathers the model for each token, slowly. A lower sampling_tokens may leave room for it, "
                "and sample_during_eval=false skips the evaluation's samples."
            )
        yield
    elif is_sharded:
        reshard(scorer, after_each_forward=False)
        try:
            yield
        finally:
            reshard(scorer)
    else:
        with weights_as(list(scorer.modules()), scorer.compute_dtype):
            yield


@contextmanager
def adding_on_the_host(offloaded: Iterable[Tensor]) -> Iterator[None]:
    """To add to an offloaded gradient, FSDP waits for the device at every weight. So it is given none to add to."""
    earlier = {weight: weight.grad for weight in offloaded if weight.grad is not None}
    for weight in earlier:
        weight.grad = None
    yield
    for weight, gradient in earlier.items():
        if weight.grad is not None:
            local(gradient).add_(local(weight.grad))
        weight.grad = gradient
