"""Best-of-N: of a prompt's first N samples, the one that a reward ranks highest."""

import math
from collections.abc import Sequence
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf

from leandpo.errors import UserError, whole_number
from leandpo.evaluation.memo import Memo
from leandpo.evaluation.policies import Policy, Sample
from leandpo.evaluation.reward_function import Reward
from leandpo.evaluation.rewards import RewardModel

MOST_SAMPLES = 4096


def sizes_and_picker(options: DictConfig, reward: Reward | None) -> tuple[list[int], Reward | None]:
    """The values of N, and the reward that picks."""
    given, name = options.get("best_of", 1), options.get("best_of_model")
    sizes = sorted({whole_number("best_of", n, 1) for n in (given if isinstance(given, ListConfig) else [given])})
    if not sizes or sizes[-1] > MOST_SAMPLES:
        raise UserError(f"best_of needs one or more numbers from 1 to {MOST_SAMPLES:,}, as in best_of=[1,4,16]")
    if name is not None and sizes == [1]:
        raise UserError("best_of_model has nothing to pick from: add best_of, as in best_of=[1,4,16]")
    if name is None:
        if sizes != [1] and not reward:
            raise UserError("best_of needs a reward to pick by: set reward_model, reward_function or best_of_model")
        return sizes, reward
    own: Any = OmegaConf.merge(options, {"reward_model": name, "reward_label": None, "reward_input": None})
    try:
        return sizes, RewardModel(own)
    except UserError as error:
        raise UserError(str(error).replace("reward_model=", "best_of_model=")) from None


def picks(scores: Sequence[Sequence[Any]], n: int) -> list[int | None]:
    """Of equals the first, which is as good as a coin: they were drawn alike. None if a sample has no score."""
    return [None if None in own[:n] else max(range(n), key=own.__getitem__) for own in scores]


def kl_bounds(
    policy: Policy, reference: Policy, picked: Sequence[Sample], n: int, batch_size: int, memo: Memo
) -> list[float]:
    """Their mean bounds KL(best-of-N ‖ reference), which is KL(best-of-N ‖ policy) + E[log policy − log reference].

    The first term is at most log N − (N − 1)/N, and equal to that if no two samples tie.
    """
    of_picking = math.log(n) - (n - 1) / n
    if policy.identity == reference.identity:
        return [of_picking] * len(picked)
    logps = (each.logps(picked, batch_size, memo) for each in (policy, reference))
    return [of_picking + ours - theirs for ours, theirs in zip(*logps, strict=True)]
