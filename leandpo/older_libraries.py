"""What differs in torch 2.11 and transformers 5.17, which GPU nodes often have. On the pinned versions it all does
what the library would."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import transformers
from torch.distributed.fsdp import FSDPModule

# Whether tensor parallelism can gather the logits of a vocabulary that the workers do not divide.
SPLITS_ANY_VOCABULARY = tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 27)


def if_taken(function: Callable, **keywords: Any) -> dict[str, Any]:
    """Those of the keywords that this version of a function knows. For ones that older versions do not need."""
    known = _parameters(function)
    return {name: value for name, value in keywords.items() if name in known}


@cache
def _parameters(function: Callable) -> set[str]:
    return set(inspect.signature(function).parameters)


def reduce_unused_weights(unit: FSDPModule) -> None:
    """An expert may get no token on one worker, which must still send FSDP as many gradients as the others."""
    if hasattr(unit, "set_reduce_scatter_unused_params"):
        return unit.set_reduce_scatter_unused_params(True, recurse=False)
    group: Any = unit._get_fsdp_state()._fsdp_param_group
    if group is None:
        return
    reduce_gradients = group.post_backward

    def post_backward(*arguments: Any) -> None:
        for each in group.fsdp_params:
            weight = getattr(each, "_unsharded_param", None)
            if weight is not None and weight.requires_grad and weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        reduce_gradients(*arguments)

    group.post_backward = post_backward
