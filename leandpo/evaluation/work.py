"""Samples, KLs, rewards and verdicts are computed once, and kept under a hash of everything that they depend on.

There is one process per GPU. They take whole batches, so the numbers are the same however many there are.
"""

import copy
import hashlib
import json
import multiprocessing
import os
import pickle
import signal
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
import transformers

from leandpo import console, devices
from leandpo.batching import in_batches
from leandpo.console import progress_of
from leandpo.errors import UserError, refuse_if
from leandpo.files import writing_to
from leandpo.runtime import launch

FILE_NAME = ".eval_cache-v1.jsonl"  # hidden, so that a folder of pairs does not seem to hold another data file
Compute = Callable[..., list[Any]]  # (batch, *models) to a value for each item
_held: dict[str, tuple[Any, Any]] = {}  # by role: a model as it was sent, and the copy of it that loads its weights


def map_here(compute: Compute, batches: list[list[Any]], models: dict[str, Any]) -> Iterator[list[Any]]:
    return (compute(batch, *models.values()) for batch in batches)


class Memo:
    def __init__(self, folder: Path | None = None, map_batches: Callable[..., Iterator[list[Any]]] = map_here) -> None:
        self.values: dict[str, Any] = {}
        self.map_batches = map_batches
        self.move_to(folder)

    def move_to(self, folder: Path | None) -> None:
        """Its file grows by a batch at a time. What the folders before it knew is copied in, as it is used."""
        self.path, self.in_file = folder / FILE_NAME if folder else None, dict[str, Any]()
        for line in self.path.read_bytes().splitlines() if self.path and self.path.exists() else []:
            with suppress(ValueError, TypeError):  # a blank line, or one that an interruption has spoilt
                self.in_file |= json.loads(line)
        self.values |= self.in_file

    def get(
        self,
        what: str,
        causes: list[list[Any]],
        items: list[Any],
        compute: Compute,
        batch_size: int,
        models: dict[str, Any] | None = None,
        suffix: str = "",
        is_final: Callable[[Any], bool] = lambda value: value is not None,
    ) -> list[Any]:
        """The value of each item, which depends on its `causes` alone. One that is not final is not kept."""
        texts = [json.dumps([what, *each]) for each in causes]
        keys = [hashlib.sha256(text.encode()).hexdigest()[:32] + suffix for text in texts]
        values = {key: self.values[key] for key in keys if is_final(self.values.get(key))}
        self._keep(values)
        by_length = sorted(range(len(items)), key=lambda index: -len(texts[index]))  # for less padding
        missing = list({keys[index]: items[index] for index in by_length if keys[index] not in values}.items())
        batches = list(map(dict, in_batches(missing, batch_size)))
        answers = self.map_batches(compute, [list(batch.values()) for batch in batches], models or {})
        with progress_of(what, "item", total=len(missing), brief=True) as bar:
            for batch, answer in zip(batches, answers, strict=True):
                values |= zip(batch, answer, strict=True)
                self._keep({key: values[key] for key in batch if is_final(values[key])})
                bar.update(len(batch))
        return [values[key] for key in keys]

    def _keep(self, values: dict[str, Any]) -> None:
        new = {key: value for key, value in values.items() if self.in_file.get(key) != value}
        self.values |= new
        self.in_file |= new
        if new and self.path:
            with writing_to(self.path), open(self.path, "a") as file:
                file.write(f"\n{json.dumps(new)}")


@contextmanager
def workers(n_workers: int | None) -> Iterator[Callable[..., Iterator[list[Any]]]]:
    """Yields a Memo's `map_batches`. A process starts once there is a batch for it."""
    refuse_if(int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1, "it starts its own workers: use python, not torchrun")
    n_gpus = devices.count_gpus()
    count = n_workers or n_gpus or 1
    refuse_if(0 < n_gpus < count, f"n_workers={count}, but this machine shows {n_gpus} GPUs")
    transformers.logging.disable_progress_bar()
    pool, pickled = None, lru_cache(maxsize=8)(pickle.dumps)  # a tokenizer takes long to pickle and to unpickle
    if count > 1:
        context = multiprocessing.get_context(launch.START_METHOD)
        pool = ProcessPoolExecutor(count, context, _start, (context.Value("i", 0), count))

    def map_batches(compute: Compute, batches: list[list[Any]], models: dict[str, Any]) -> Iterator[list[Any]]:
        if pool and models and batches:
            return pool.map(partial(_work, compute, {role: pickled(each) for role, each in models.items()}), batches)
        return map(partial(_work, compute, models), batches)

    try:
        yield map_batches
    except (MemoryError, torch.OutOfMemoryError, BrokenExecutor) as error:
        cause = "a worker died, perhaps out of memory" if isinstance(error, BrokenExecutor) else "out of memory"
        raise UserError(f"{cause}: lower batch_size, or set reward_dtype=bfloat16. Finished work is kept") from None
    finally:
        _held.clear()
        if pool:
            for process in list(pool._processes.values()):  # or it would first finish its batch
                process.kill()
            pool.shutdown()


def _start(n_started: Any, count: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C ends the command, which ends its workers
    launch.settle_in(count)
    transformers.logging.disable_progress_bar()
    with n_started.get_lock():
        if devices.is_accelerator(devices.default_device()):
            devices.claim(n_started.value)
        n_started.value += 1


def _work(compute: Compute, models: dict[str, Any], batch: list[Any]) -> list[Any]:
    """A model stays loaded until another takes its role."""
    for role, model in models.items():
        if role not in _held or _held[role][0] != model:
            _held[role] = model, pickle.loads(model) if isinstance(model, bytes) else copy.copy(model)
    with console.guarded():
        return compute(batch, *(_held[role][1] for role in models))
