"""What differs in torch 2.11 and transformers 5.17, which GPU nodes often have.

On the pinned versions all of it leaves the libraries as they are.
"""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import transformers
from torch import nn
from torch.distributed import fsdp

# Whether tensor parallelism can gather the logits of a vocabulary that the workers do not divide.
SPLITS_ANY_VOCABULARY = tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 27)


def if_taken(function: Callable, **keywords: Any) -> dict[str, Any]:
    """Those of the keywords that this version of a function knows. For ones that older versions do not need."""
    return {name: value for name, value in keywords.items() if name in _parameters(function)}


@cache
def _parameters(function: Callable) -> set[str]:
    return set(inspect.signature(function).parameters)


def fully_shard(module: nn.Module, **options: Any) -> Any:
    """torch's, for modules with 4-bit weights, and with experts that may get no token on one of the workers."""
    if hasattr(fsdp.FSDPModule, "set_reduce_scatter_unused_params"):
        unit: Any = fsdp.fully_shard(module, **options)
        unit.set_reduce_scatter_unused_params(True, recurse=False)
        return unit

    # It makes each shard trainable at first, which bytes cannot be, and would cast them like numbers.
    defaults, nn.Parameter.__new__.__defaults__ = nn.Parameter.__new__.__defaults__, (None, False)
    try:
        unit = fsdp.fully_shard(module, **options)
    finally:
        nn.Parameter.__new__.__defaults__ = defaults
    if (group := unit._get_fsdp_state()._fsdp_param_group) is None:
        return unit
    for each in group.fsdp_params:
        if not each.sharded_param.is_floating_point():
            each.init_dtype_attrs(fsdp.MixedPrecisionPolicy())
            each.init_dtype_attrs = lambda policy: None

    reduce_gradients = group.post_backward

    def post_backward(*arguments: Any) -> None:
        """Every worker has to send as many gradients as the others."""
        for each in group.fsdp_params:
            weight = getattr(each, "_unsharded_param", None)
            if weight is not None and weight.requires_grad and weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        reduce_gradients(*arguments)

    group.post_backward = post_backward
    return unit
