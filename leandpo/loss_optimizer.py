"""Training a loss's own parameters. Every worker holds them whole, and they have an optimiser beside the policy's."""

import torch
import torch.distributed as dist
from omegaconf import DictConfig
from torch import Tensor, nn

from leandpo.devices import HOST
from leandpo.errors import UserError
from leandpo.optimizers import build_optimizer, learning_rate, step_on_stand_ins, zero_missing_gradients
from leandpo.parallel import global_norm


def trained_weights(loss: nn.Module) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in loss.named_parameters() if weight.requires_grad}


def check_optimizer(config: DictConfig, loss: nn.Module) -> None:
    if not (weights := trained_weights(loss)):
        if config.get("loss_lr") is not None:
            raise UserError(f"loss_lr is set, but loss={config.loss.name} has no parameters")
        return
    try:
        step_on_stand_ins(config, {(2,) * weight.ndim for weight in weights.values()})
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"optimizer={config.optimizer} cannot train the loss's parameters: {error}") from None


class LossOptimizer:
    """For a loss with no parameters, every method does nothing."""

    def __init__(self, loss: nn.Module, config: DictConfig, tp_size: int) -> None:
        self.weights, self.config, self.tp_size = trained_weights(loss), config, tp_size
        self.gradients: list[Tensor] = []  # from their sum until the step
        if self.weights:
            self.optimizer = build_optimizer(config, self.weights.values())

    def sum_gradients(self) -> None:
        """Workers that split layers or rows have the same examples. Their mean keeps their copies from drifting."""
        zero_missing_gradients(self.weights.values())
        self.gradients = [weight.grad for weight in self.weights.values() if weight.grad is not None]
        for gradient in self.gradients:
            dist.all_reduce(gradient.div_(self.tp_size))

    def added_to_norm(self, norm: Tensor) -> Tensor:
        return torch.hypot(norm, global_norm(self.gradients).to(norm.device)) if self.gradients else norm

    def scale_gradients(self, scale: Tensor) -> None:
        for gradient in self.gradients:
            gradient.mul_(scale.to(gradient.device) if gradient.device == HOST else scale)

    def step(self, update: int, n_updates: int) -> None:
        if self.gradients:
            for group in self.optimizer.param_groups:
                group["lr"] = learning_rate(self.config, update, n_updates, self.config.get("loss_lr"))
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.gradients = []

    def check_not_left_out(self) -> None:
        """After an update. A fork's copy of `update` may not know of this class."""
        if names := ", ".join(name for name, weight in self.weights.items() if weight.grad is not None):
            raise UserError(f"the loss's {names} would not train, as update() does not call loss_optimizer")

    def state(self) -> dict[str, Tensor]:
        """For a checkpoint. The weights themselves are saved with the loss."""
        states = {name: self.optimizer.state[weight] for name, weight in self.weights.items()}
        return {f"loss_optimizer.{name}.{key}": value for name in states for key, value in states[name].items()}

    def make_state(self) -> None:
        """Loading fills tensors in place, and optimisers only make theirs in a step. The weights are loaded too."""
        self.sum_gradients()
        self.step(0, 1)
