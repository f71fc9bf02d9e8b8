"""Rewards from a plain Python function: function(prompt, responses, row) returns one score per response."""

import copy
import importlib
import inspect
import os
import re
import sys
import traceback
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from omegaconf import DictConfig

from leandpo import code_identity
from leandpo.data.prompts import Prompt
from leandpo.data.records import stable_hash
from leandpo.data.values import optional
from leandpo.errors import UserError, did_you_mean, refuse_if
from leandpo.evaluation.memo import Memo
from leandpo.evaluation.rewards import LARGEST, RewardModel


class RewardFunction:
    label, input = None, "function"

    def __init__(self, name: str) -> None:
        self.name, (path, _, own_name) = name, name.rpartition(".")
        is_dotted = re.fullmatch(r"([\w-]+\.)+\w+", name) and own_name != "py"
        refuse_if(not is_dotted, f"reward_function={name} is not module.function, as rules.correct is for rules.py")
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())  # last, so that no file there stands in for a library
        try:
            self.module = importlib.import_module(path)
        except (Exception, SystemExit) as error:
            source = f"importing {path} from the working directory or PYTHONPATH"
            raise UserError(f"reward_function={name}: {source} raised {_described(error, path)}") from None
        self.function: Any = getattr(self.module, own_name, None)
        hint = did_you_mean(own_name, vars(self.module))
        if not callable(self.function):
            raise UserError(f"reward_function={name}: {path} has no function {own_name}.{hint}")
        try:
            inspect.signature(self.function).bind("prompt", "responses", "row")
        except TypeError:
            raise UserError(f"reward_function={name} must take three arguments: prompt, responses, row") from None
        except ValueError:  # compiled code may not tell
            pass
        self.setting = [own_name, code_identity.of_name(self.module, own_name)]
        self.identity = f"{stable_hash(self.setting):016x}"

    def rewards(self, prompts: Sequence[Prompt], responses: Sequence[str], memo: Memo | None = None) -> list[float]:
        """One call per run of equal prompts. Nothing is memoised: the function may read what its code does not show."""
        runs = groupby(zip(prompts, responses, strict=True), key=lambda pair: (pair[0], pair[0].row))
        return [score for (prompt, _), run in runs for score in self.score(prompt, [response for _, response in run])]

    def score(self, prompt: Prompt, responses: list[str]) -> list[float]:
        text = prompt.text if isinstance(prompt.text, str) else prompt.text[-1]["content"]
        shown = text if len(text) <= 120 else f"{text[:50]} ... {text[-65:]}"
        blamed = f"reward_function={self.name}, for the prompt {shown!r},"
        asked, row = copy.deepcopy((optional(prompt.row, "prompt", prompt.text), prompt.row))
        try:
            scores = _plain(self.function(asked, list(responses), row))
        except (Exception, SystemExit) as error:
            raise UserError(f"{blamed} raised {_described(error, self.module.__name__)}") from None
        if not isinstance(scores, list | tuple) or len(scores) != len(responses):
            raise UserError(f"{blamed} returned {scores!r:.60}, not a list of {len(responses)} scores")
        for score in map(_plain, scores):
            if not (isinstance(score, int | float) and abs(score) <= LARGEST):  # NaN compares as false
                raise UserError(f"{blamed} returned the score {score!r:.60}, not a number within ±{LARGEST:g}")
        return list(map(float, scores))


Reward = RewardModel | RewardFunction


def reward_from(options: DictConfig, device: torch.device | None = None) -> Reward | None:
    if options.reward_function is None:
        return None if options.reward_model is None else RewardModel(options, device)
    refuse_if(options.reward_model is not None, "reward_model and reward_function are both set: choose one")
    return RewardFunction(str(options.reward_function))


def _plain(value: Any) -> Any:
    """Arrays, tensors and their scalars as Python's own types."""
    return value.tolist() if hasattr(value, "tolist") else value


def _described(error: BaseException, module: str) -> str:
    """With the last line that it passed in the user's module."""
    frames = traceback.walk_tb(error.__traceback__)
    places = [
        f"({each.f_code.co_filename}, line {n})" for each, n in frames if each.f_globals.get("__name__") == module
    ]
    return " ".join([f"{type(error).__name__}:", *str(error)[:300].split(), *places[-1:]])
