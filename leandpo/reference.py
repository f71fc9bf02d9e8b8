"""The reference, π_ref: whatever gives the log-probabilities that the policy's are compared with."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from omegaconf import DictConfig
from torch import Tensor

from leandpo import devices
from leandpo.devices import to_device
from leandpo.examples import Example
from leandpo.head import Logits
from leandpo.logprobs import Scorer
from leandpo.loss_api import REFERENCE, Needs
from leandpo.parallel import local

# The response tokens' log-probabilities, [n], and the logits behind them if those were asked for.
ReferenceScores = tuple[Tensor | None, Logits | None]


def moves(config: DictConfig) -> bool:
    return config.reference_update.every is not None


def runs_live(name: str, config: DictConfig, needs: Needs, known_in_advance: bool) -> bool:
    """Whether the reference or another frozen model has to stay, as no cache can hold what the loss reads of it."""
    is_asked_for = name == REFERENCE and (config.live_reference or moves(config))
    return is_asked_for or name in needs.vocab_models or not known_in_advance


class Reference:
    """As it stands, the reference of a loss that needs none."""

    forward_passes = 0  # per update, for the logged FLOPs

    def score(self, examples: Sequence[Example], keep_logits: bool) -> ReferenceScores:
        return None, None

    def after_update(self, policy: Scorer) -> None:
        """Where a reference that follows the policy would move."""


class CachedReference(Reference):
    """The default: every example was scored once before training, and no second model stays in memory."""

    def __init__(self, cache: Any, device: torch.device) -> None:
        self.cache, self.device = cache, device  # see runtime/reference_cache.py

    def score(self, examples: Sequence[Example], keep_logits: bool) -> ReferenceScores:
        return to_device(self.cache.read(examples), self.device, torch.float32), None


class LiveReference(Reference):
    """A second model, sharded like the policy, that runs at every update."""

    forward_passes = 1

    def __init__(self, scorer: Scorer) -> None:
        self.scorer = scorer

    def score(self, examples: Sequence[Example], keep_logits: bool) -> ReferenceScores:
        return self.scorer(examples, keep_logits=keep_logits)


class MovingReference(Reference):
    """After every so many updates, reference ← (1 − rate)·reference + rate·policy. Each worker moves its own shards."""

    forward_passes = 1

    def __init__(self, live: Any, followed: Mapping[str, Tensor], config: DictConfig, count: Callable[[], int]) -> None:
        self.live, self.followed, self.count_updates = live, followed, count
        self.every, self.rate = config.reference_update.every, config.reference_update.rate
        if isinstance(live, LiveReference):
            self.moved_weights: dict[str, Tensor] = {name: live.scorer.model.get_parameter(name) for name in followed}
        else:  # the policy with other adapters
            self.moved_weights = {name: weight.detach().clone() for name, weight in followed.items()}
            live.start = list(map(local, self.moved_weights.values()))

    def score(self, examples: Sequence[Example], keep_logits: bool) -> ReferenceScores:
        return self.live.score(examples, keep_logits)

    @torch.no_grad()
    def after_update(self, policy: Scorer) -> None:
        if (self.count_updates() + 1) % self.every:  # this update is not counted yet
            return
        for name, weight in self.moved_weights.items():
            own, target = local(weight), local(self.followed[name])
            devices.wait_until_copied(own)
            own.lerp_(target.to(own.dtype), self.rate)
