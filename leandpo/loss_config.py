"""From a file in config/loss/ to a loss, and the checks of its arguments and of how it computes."""

import inspect
import math
import random
from typing import Any

import numpy as np
import torch
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from omegaconf import DictConfig
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from leandpo import devices
from leandpo.architecture import hidden_size
from leandpo.errors import UserError, did_you_mean, import_target, true_or_false
from leandpo.loss_api import Loss, Responses

TESTED = """
    SFT DPO RobustDPO IPO Hinge SLiC Unlikelihood APOZero APODown LengthNormalizedDPO LengthRegularizedDPO SimPO CPO
    ORPO KTO ListDPO PlackettLuce InfoNCA RRHF RLOO GRPO Distill RewardModel
""".split()  # noqa: SIM905
DRAWS = (
    "draws its own random numbers in forward, so they depend on which examples share a micro-batch. "
    'Set needs_random = True, and read columns["random"] or token_columns["random"]'
)
REDUCES = (
    "reduces over its micro-batch in forward, so an example's loss depends on which examples share that. "
    "Take a statistic of the whole batch in batch_columns"
)


def build_loss(config: DictConfig) -> Loss:
    """Call the class that `_target_` names with the other keys, except `name` and `sft_weight`, which any loss has."""
    settings = {str(key): value for key, value in config.items() if key not in ("_target_", "name", "sft_weight")}
    name, target = config.get("name"), str(config.get("_target_"))
    loss_class = import_target("loss._target_", target)
    module, _, class_name = target.rpartition(".")
    if not (isinstance(loss_class, type) and issubclass(loss_class, Loss)):
        raise UserError(f"loss._target_={target} is not a subclass of leandpo.losses.Loss.")
    # The DPO paper's code chose the loss by this key. Here that would train another loss unnoticed.
    if module == "leandpo.losses" and name in ("sft", "dpo", "ipo") and class_name != name.upper():
        raise UserError(f"loss.name only labels the run. For {name.upper()}, use loss={name}.")

    signature = inspect.signature(loss_class)
    try:
        signature.bind(**settings)  # names an unused or a missing key
        loss = instantiate({"_target_": target, **settings}, _convert_="all")
    except (TypeError, InstantiationException) as error:
        hint = "".join(did_you_mean(key, signature.parameters) for key in settings if key not in signature.parameters)
        raise UserError(f"loss={name}: {error.__cause__ or error}{hint and '.'}{hint}") from error
    loss.sft_weight = checked_number("sft_weight", config.get("sft_weight", 0.0))
    return loss


def build_for_model(config: DictConfig, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> Loss:
    """A run's loss with its first weights, which the seed decides. The model may be a skeleton."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        loss = build_loss(config.loss)
        loss.set_up_for_model(hidden_size(model), tokenizer)
    return loss


def checked_number(key: str, value: float, zero: bool = True, below: float = math.inf) -> float:
    """`value`, if it is a number from 0 (allowed only if `zero`) up to `below`."""
    if type(value) not in (int, float) or not 0 <= value < below or (value == 0 and not zero):
        raise UserError(f"loss.{key} must be a number in {'[' if zero else '('}0, {below}), not {value!r}.")
    return value


def checked_flag(key: str, value: bool) -> bool:
    return true_or_false(f"loss.{key}", value)


def watch_first_micro_batch(loss: Loss, device: torch.device) -> None:
    """Refuse the two ways in which a loss comes to depend on the sharding, where they show on its first micro-batch.

    It never calls the loss, which may keep state. So a reduction without gradient escapes it: the tests find that too.
    """
    if type(loss).__name__ in TESTED and type(loss).__module__.startswith("leandpo."):  # it makes the host wait
        return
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
