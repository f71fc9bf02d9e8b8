"""What eval.py and make_pairs.py tell a user: of bad options, before anything loads, and of a full disk or memory."""

import math
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager
from typing import Any

import torch
from omegaconf import DictConfig, ListConfig, OmegaConf

from leandpo.errors import UserError, true_or_false, whole_number
from leandpo.evaluation.workers import count_workers

SMALLEST = {"n_prompts": 1, "n_test_prompts": 0, "n_samples": 2, "max_new_tokens": 1, "batch_size": 1, "seed": 0}
SMALLEST |= {"sampling_tokens": 1, "judge.n_parallel": 1, "judge.max_retries": 0}
FLAGS = ("include_start", "last_only", "allow_other_base", "model.trust_remote_code")


def check_options(options: DictConfig) -> None:
    count_workers(options)  # also refuses GPUs that torch cannot start
    for key, least in SMALLEST.items():
        if (value := OmegaConf.select(options, key, default=least)) is not None or key != "max_new_tokens":
            whole_number(key, value, least)
    for key in FLAGS:
        true_or_false(key, OmegaConf.select(options, key, default=False))
    if "api_key" in options or "api_key" in options.get("judge", {}):
        raise UserError("a key is no option, so that it is never saved: set OPENAI_API_KEY in the environment")


def check_temperatures(value: Any) -> list[float]:
    temperatures = list(value) if isinstance(value, ListConfig) else [value]
    if not temperatures or not all(type(each) in (int, float) and 0 <= each < math.inf for each in temperatures):
        raise UserError(f"a temperature must be a number from 0 up, and there must be one: not {value}")
    return list(dict.fromkeys(map(float, temperatures)))


@contextmanager
def explaining_failures() -> Iterator[None]:
    try:
        yield
    except (MemoryError, torch.OutOfMemoryError, BrokenExecutor) as error:
        cause = "a worker died, perhaps out of memory" if isinstance(error, BrokenExecutor) else "out of memory"
        raise UserError(f"{cause}: lower batch_size, or set reward_dtype=bfloat16. Finished work is kept") from None
    except OSError as error:
        cause = f"cannot use {error.filename}: {error.strerror}" if error.filename else str(error)
        raise UserError(f"{cause}. Finished work is kept") from None
