"""The optimiser and its learning rate."""

import inspect
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from omegaconf import DictConfig
from torch import Tensor
from torch.optim import Optimizer

from leandpo.errors import UserError

GROUP_ELEMENTS = 2**28
DECAYS = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}


def build_optimizer(config: DictConfig, parameters: Iterable[Tensor]) -> Optimizer:
    known: dict[str, Any] = {kind.__name__: kind for kind in vars(torch.optim).values() if inspect.isclass(kind)}
    del known["Optimizer"]
    if config.optimizer not in known:
        raise UserError(f"unknown optimizer {config.optimizer!r}: torch.optim has {', '.join(sorted(known))}")
    takes = inspect.signature(known[config.optimizer]).parameters
    options = {"lr": config.lr, **config.optimizer_kwargs}
    if "weight_decay" in takes or config.weight_decay:
        options["weight_decay"] = config.weight_decay
    if config.optimizer in ("Adam", "AdamW") and not options.get("foreach"):
        options.setdefault("fused", True)
    # Batched kernels refuse a mixture of plain tensors and DTensors, or of meshes, and they copy a whole group's state.
    groups, n_elements = defaultdict(list), 0
    for parameter in parameters:
        groups[getattr(parameter, "device_mesh", None), n_elements // GROUP_ELEMENTS].append(parameter)
        n_elements += parameter.numel()
    return known[config.optimizer]([{"params": group} for group in groups.values()], **options)


def learning_rate(config: DictConfig, update: int, n_updates: int) -> float:
    """At an update counted from 0. A function of nothing else, so a checkpoint needs no scheduler."""
    if update < config.warmup_steps:
        return config.lr * (update + 1) / (config.warmup_steps + 1)
    return config.lr * DECAYS[config.lr_schedule]((update - config.warmup_steps) / (n_updates - config.warmup_steps))
