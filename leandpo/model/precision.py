"""The dtypes that a model is kept in and computes in, and mixed precision on one worker, with FSDP's numbers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from omegaconf import DictConfig
from torch import nn
from torch.utils.checkpoint import checkpoint

from leandpo.errors import UserError


@dataclass(frozen=True)
class Precision:
    weights: torch.dtype
    compute: torch.dtype

    @classmethod
    def of_policy(cls, model: DictConfig) -> "Precision":
        return cls(getattr(torch, model.policy_dtype), getattr(torch, model.fsdp_policy_mp or model.policy_dtype))

    @classmethod
    def of_reference(cls, model: DictConfig) -> "Precision":
        policy = cls.of_policy(model)
        dtype = getattr(torch, model.reference_dtype) if model.reference_dtype else policy.compute
        return policy if dtype == policy.compute else cls(dtype, dtype)

    def __repr__(self) -> str:
        """Stored caches are keyed by this text, so it must not follow a renamed or added field."""
        return f"Precision(weights={self.weights}, compute={self.compute})"


def check_dtypes(model: DictConfig) -> None:
    for key in ("policy_dtype", "fsdp_policy_mp", "reference_dtype"):
        allowed = ["float32", "bfloat16", *(["float16"] if key == "reference_dtype" else [])]
        if model[key] == "float16" and "float16" not in allowed:
            raise UserError(f"training in float16 overflows without loss scaling: use model.{key}=bfloat16")
        if model[key] not in allowed and (model[key] is not None or key == "policy_dtype"):
            raise UserError(f"model.{key} must be one of {', '.join(allowed)}, not {model[key]!r}")
    if model.policy_dtype == "bfloat16" and model.fsdp_policy_mp == "float32":
        raise UserError("bfloat16 weights compute in bfloat16: leave model.fsdp_policy_mp out")


def exact_parts(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """Those whose weights mixed precision must not round: see pythia.py."""
    return [module for module in modules if "stays_float32" in vars(module)]


@contextmanager
def weights_as(modules: Sequence[nn.Module], dtype: torch.dtype) -> Iterator[None]:
    """The modules compute on copies. Gradients flow back through the casts, so they have the weights' own dtype."""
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
