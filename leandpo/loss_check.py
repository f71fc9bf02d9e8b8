"""Refuse the two ways in which a loss comes to depend on the sharding, where they show on a run's first micro-batch.

It never calls the loss, which may keep state. So a reduction without gradient escapes it: the tests find that too.
"""

import random
from typing import Any

import numpy as np
import torch

from leandpo import devices
from leandpo.errors import UserError
from leandpo.loss_api import Loss, Responses

DRAWS = (
    "draws its own random numbers in forward, so they depend on which examples share a micro-batch. "
    'Set needs_random = True, and read columns["random"] or token_columns["random"]'
)
REDUCES = (
    "reduces over its micro-batch in forward, so an example's loss depends on which examples share that. "
    "Take a statistic of the whole batch in batch_columns"
)


def watch_first_micro_batch(loss: Loss, device: torch.device) -> None:
    before: list[object] = []

    def note_states(*_: Any) -> None:
        before[:] = random_states(device)

    def look(_: Any, arguments: tuple, output: Any) -> None:
        if not (loss.training and torch.is_grad_enabled()):
            return
        for hook in hooks:
            hook.remove()
        if random_states(device) != before:
            raise UserError(f"{type(loss).__name__} {DRAWS}")
        if _reaches_other_examples(getattr(output, "losses", None), arguments):
            raise UserError(f"{type(loss).__name__} {REDUCES}")

    hooks = [loss.register_forward_pre_hook(note_states), loss.register_forward_hook(look)]


def random_states(device: torch.device) -> list[object]:
    of_numpy: Any = np.random.get_state()
    return [random.getstate(), of_numpy[1].tobytes(), of_numpy[2], *devices.random_states(device)]


def _reaches_other_examples(losses: Any, arguments: tuple) -> bool:
    """Whether the first example's loss has a gradient for anything that the policy made of another example."""
    given = [value for each in arguments if isinstance(each, Responses) for value in vars(each).values()]
    inputs = [value for value in given if isinstance(value, torch.Tensor) and value.requires_grad]
    if not (inputs and isinstance(losses, torch.Tensor) and losses.requires_grad and losses.numel() > 1):
        return False
    try:
        gradients = torch.autograd.grad(losses.flatten()[0], inputs, retain_graph=True, materialize_grads=True)
    except RuntimeError:  # compiled code and reentrant checkpoints allow only the update's own backward pass
        return False
    return any(bool((gradient[1:].abs() > 0).any()) for gradient in gradients)
