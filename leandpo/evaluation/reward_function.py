"""Rewards from a plain Python function: function(prompt, responses, row) returns one score per response."""

import copy
import importlib
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from itertools import groupby, islice
from types import ModuleType
from typing import Any

import torch
from omegaconf import DictConfig

from leandpo import code_identity
from leandpo.data.prompts import Prompt
from leandpo.data.records import stable_hash
from leandpo.data.values import optional
from leandpo.errors import UserError, did_you_mean
from leandpo.evaluation.memo import Memo
from leandpo.evaluation.policies import DEVICE, Sample
from leandpo.evaluation.rewards import LARGEST, RewardModel


class RewardFunction:
    label, input = None, "function"

    def __init__(self, options: DictConfig) -> None:
        self.name = str(options.reward_function)
        self.module, self.function = _find(self.name)
        own_name = self.name.rpartition(".")[2]
        self.setting = [own_name, code_identity.of_name(self.module, own_name)]
        self.identity = f"{stable_hash(self.setting):016x}"

    def rewards(self, prompts: Sequence[Prompt], responses: Sequence[str], memo: Memo | None = None) -> list[float]:
        """One call per run of equal prompts. Nothing is memoised: the function may read what its code does not show."""
        runs = groupby(zip(prompts, responses, strict=True), key=lambda pair: (pair[0], pair[0].row))
        return [score for (prompt, _), run in runs for score in self.score(prompt, [response for _, response in run])]

    def score(self, prompt: Prompt, responses: list[str]) -> list[float]:
        asked, row = copy.deepcopy((optional(prompt.row, "prompt", prompt.text), prompt.row))
        try:
            returned = self.function(asked, list(responses), row)
        except (Exception, SystemExit) as error:
            raise self.blame(prompt, f"raised {_described(error, self.module)}") from None
        scores = _plain(returned)
        if not isinstance(scores, list | tuple):
            raise self.blame(prompt, f"returned {returned!r:.60}, not a list with one score per response")
        if len(scores) != len(responses):
            raise self.blame(prompt, f"returned {len(scores)} scores for {len(responses)} responses")
        for score in map(_plain, scores):
            if not (isinstance(score, int | float) and abs(score) <= LARGEST):  # NaN compares as false
                raise self.blame(prompt, f"returned the score {score!r:.60}, which is not a number within ±{LARGEST:g}")
        return list(map(float, scores))

    def blame(self, prompt: Prompt, cause: str) -> UserError:
        text = prompt.text if isinstance(prompt.text, str) else prompt.text[-1]["content"]
        shown = text if len(text) <= 120 else f"{text[:50]} ... {text[-65:]}"
        return UserError(f"reward_function={self.name}, for the prompt {shown!r}, {' '.join(cause.split())}")


Reward = RewardModel | RewardFunction


def reward_from(options: DictConfig, device: torch.device = DEVICE) -> Reward | None:
    if options.get("reward_function") is None:
        return None if options.get("reward_model") is None else RewardModel(options, device)
    if options.get("reward_model") is not None:
        raise UserError("reward_model and reward_function are both set: choose one")
    return RewardFunction(options)


def rewards_by_prompt(reward: Reward, samples: Sequence[Sequence[Sample]], memo: Memo) -> list[list[Any]]:
    """None for a sample that is too long for a reward model."""
    flat = [sample for own in samples for sample in own]
    rewards = iter(reward.rewards([each.question.prompt for each in flat], [each.text for each in flat], memo))
    return [list(islice(rewards, len(own))) for own in samples]


def _find(target: str) -> tuple[ModuleType, Callable[..., Any]]:
    path, _, name = target.rpartition(".")
    if name == "py" or not (name.isidentifier() and all(path.split("."))) or os.sep in path:
        raise UserError(f"reward_function={target} is not module.function, such as rules.correct for one in rules.py")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # last, so that no file there stands in for a library
    try:
        module = importlib.import_module(path)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{path}.".startswith(f"{error.name}."):
            problem = f"there is no module {path} in the working directory or on PYTHONPATH"
        else:
            problem = f"importing {path} raised {_described(error, None)}"
        raise UserError(f"reward_function={target}: {problem}") from None
    function = getattr(module, name, None)
    if not callable(function):
        place = getattr(module, "__file__", None) or path
        raise UserError(f"reward_function={target}: {place} has no function {name}.{did_you_mean(name, vars(module))}")
    try:
        inspect.signature(function).bind("prompt", "responses", "row")
    except TypeError:
        raise UserError(f"reward_function={target} must take three arguments: prompt, responses, row") from None
    except ValueError:  # compiled code may not tell
        pass
    return module, function


def _plain(value: Any) -> Any:
    """Arrays, tensors and their scalars as Python's own types."""
    return value.tolist() if hasattr(value, "tolist") else value


def _described(error: BaseException, module: ModuleType | None) -> str:
    """With the last line that it passed in the module, or else in any file."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith("<")]
    last = ([frame for frame in frames if frame.filename == getattr(module, "__file__", None)] or frames)[-1]
    file, line = last.filename, last.lineno
    if isinstance(error, SyntaxError) and module is None:
        file, line = str(error.filename), error.lineno
    return " ".join(f"{type(error).__name__}: {error!s:.300} ({file}, line {line})".split())
