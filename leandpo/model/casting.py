"""Mixed precision on one worker, with FSDP's numbers: a module computes on copies of its weights in another dtype."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


def exact_parts(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """Those whose weights mixed precision must not round: see pythia.py."""
    return [module for module in modules if "stays_float32" in vars(module)]


@contextmanager
def weights_as(modules: Sequence[nn.Module], dtype: torch.dtype) -> Iterator[None]:
    """Gradients flow back through the casts, so they arrive in the weights' own dtype. Also works as a decorator."""
    if dtype != torch.float32:
        exact = {module for part in exact_parts(modules) for module in part.modules()}
        modules = [module for module in modules if module not in exact]
    slots = [
        (module._parameters, name, weight)
        for module in modules
        for name, weight in module._parameters.items()
        if weight is not None and weight.is_floating_point()
    ]
    copies = {weight: weight.to(dtype) for weight in dict.fromkeys(weight for *_, weight in slots)}  # tied ones once
    try:
        for store, name, weight in slots:
            store[name] = copies[weight]  # type: ignore[assignment]
        yield
    finally:
        for store, name, weight in slots:
            store[name] = weight


def with_weights_as(method: Callable, modules: Sequence[nn.Module], dtype: torch.dtype) -> Callable:
    if isinstance(method, partial) and method.func is checkpoint:  # the recomputation has to cast them too
        return partial(checkpoint, with_weights_as(method.args[0], modules, dtype), **method.keywords)
    return weights_as(modules, dtype)(method)
