"""The optimiser, its learning rate, and the gradients that it is given."""

import inspect
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from omegaconf import DictConfig
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.adam import adam

from leandpo.errors import UserError, did_you_mean, import_target
from leandpo.parallel import local

GROUP_ELEMENTS = 2**28
USUAL_WARMUP = 150  # updates, as in the DPO paper
NEED_WHOLE_WEIGHTS = ("Adafactor", "Muon", "Rprop")
DECAYS = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}


def optimizer_class(name: str) -> Any:
    kind = import_target("optimizer", name) if "." in name else getattr(torch.optim, name, None)
    if not (inspect.isclass(kind) and issubclass(kind, Optimizer)):
        hint = did_you_mean(name, dir(torch.optim))
        raise UserError(f"unknown optimizer {name!r}: give a class in torch.optim, or an import path.{hint}")
    return kind


def needs_whole_weights(config: DictConfig) -> bool:
    """bitsandbytes' kernels know no DTensor."""
    return config.optimizer.rpartition(".")[2] in NEED_WHOLE_WEIGHTS or config.optimizer.startswith("bitsandbytes.")


def build_optimizer(config: DictConfig, parameters: Iterable[Tensor]) -> Optimizer:
    kind = optimizer_class(str(config.optimizer))
    takes = inspect.signature(kind).parameters
    options = {"lr": config.lr, **config.optimizer_kwargs}
    if "weight_decay" in takes or config.weight_decay:
        options["weight_decay"] = config.weight_decay
    if config.optimizer in ("Adam", "AdamW") and not options.get("foreach"):
        options.setdefault("fused", True)
    if config.optimizer == "RMSprop" and set(config.optimizer_kwargs) <= {"alpha", "eps"} and options.get("alpha") != 1:
        kind = FusedRMSprop
    # Batched kernels refuse a mixture of plain tensors and DTensors, or of meshes, and they copy a whole group's state.
    groups, n_elements = defaultdict(list), 0
    for parameter in parameters:
        groups[getattr(parameter, "device_mesh", None), n_elements // GROUP_ELEMENTS].append(parameter)
        n_elements += parameter.numel()
    return kind([{"params": group} for group in groups.values()], **options)


def add_loss_parameters(optimizer: Optimizer, parameters: Iterable[Tensor]) -> None:
    """Those that it lacks, as a group with a rate of its own."""
    stepped = {weight for group in optimizer.param_groups for weight in group["params"]}
    if missing := [weight for weight in parameters if weight not in stepped]:
        optimizer.add_param_group({"params": missing, "is_loss": True})


def step_on_stand_ins(config: DictConfig, shapes: Iterable[tuple[int, ...]]) -> Optimizer:
    """The optimiser after one step on small weights: what it refuses, and what state it keeps."""
    weights = [torch.ones(shape, requires_grad=True) for shape in shapes]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    optimizer: Any = build_optimizer(config, weights)
    optimizer._accelerator_graph_capture_health_check = lambda: None  # it would start CUDA on the first GPU
    optimizer.step()
    return optimizer


def optimizer_copies(config: DictConfig) -> int:
    """How many numbers the optimiser keeps per weight."""
    states = step_on_stand_ins(config, [(2, 2)]).state.values()
    return sum(getattr(value, "shape", None) == (2, 2) for state in states for value in state.values())


class FusedRMSprop(torch.optim.RMSprop):
    """torch's RMSprop and its state, in one pass over the weights where torch takes five.

    torch has no fused kernel for it. But RMSprop is Adam with no momentum and no bias correction: with β1 = 0 the
    gradient is its own first moment, and after very many steps the correction is 1.
    """

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure and closure()
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if not weights:
                continue
            for weight in weights:
                if not self.state[weight]:
                    self.state[weight] = {"step": torch.zeros(()), "square_avg": torch.zeros_like(weight)}
                self.state[weight]["step"] += 1
            gradients = [local(weight.grad) for weight in weights]
            adam(
                params=[local(weight) for weight in weights],
                grads=gradients,
                exp_avgs=gradients,
                exp_avg_sqs=[local(self.state[weight]["square_avg"]) for weight in weights],
                max_exp_avg_sqs=[],
                state_steps=list(gradients[0].new_full([len(weights)], 1e12, dtype=torch.float32)),
                beta1=0.0,
                beta2=group["alpha"],
                fused=True,
                amsgrad=False,
                **{key: group[key] for key in ("lr", "eps", "weight_decay", "maximize")},
            )
        return loss


def count_warmup(config: DictConfig, n_updates: int) -> int:
    """A share of the updates is rounded up, as in transformers."""
    if (steps := config.warmup_steps) is None:
        return min(USUAL_WARMUP, n_updates // 10)
    return math.ceil(n_updates * steps) if steps < 1 else int(steps)


def learning_rate(config: DictConfig, update: int, n_updates: int, peak: float | None = None) -> float:
    """At an update counted from 0. A function of nothing else, so a checkpoint needs no scheduler."""
    peak, n_warmup = config.lr if peak is None else peak, count_warmup(config, n_updates)
    if update < n_warmup:
        return peak * (update + 1) / (n_warmup + 1)
    if update >= n_updates and config.lr_schedule != "constant":
        raise UserError(
            f"lr_schedule={config.lr_schedule} ends after {n_updates} updates, but the trainer takes more: "
            "let its Batches give a batch for each step, or use lr_schedule=constant"
        )
    return peak * DECAYS[config.lr_schedule]((update - n_warmup) / max(1, n_updates - n_warmup))


def set_learning_rates(optimizer: Optimizer, config: DictConfig, update: int, n_updates: int) -> float:
    """Returns the policy's."""
    for group in optimizer.param_groups:
        group["lr"] = learning_rate(config, update, n_updates, config.loss_lr if group.get("is_loss") else None)
    return learning_rate(config, update, n_updates)


def gradients_of(weights: Iterable[Tensor]) -> list[Tensor]:
    """With zeros for those that have none, such as an expert that got no token: all workers have to sum the same."""
    gradients = []
    for weight in weights:
        if not weight.requires_grad:  # a fork froze it, and even a zero would let weight decay and momentum move it
            weight.grad = None
            continue
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
        gradients.append(weight.grad)
    return gradients
