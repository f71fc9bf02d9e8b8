"""One process per GPU. They take whole batches, so the numbers are the same however many there are."""

import copy
import multiprocessing
import os
import pickle
import signal
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import torch
import transformers

from leandpo import devices
from leandpo.errors import UserError, refuse_if, whole_number
from leandpo.evaluation.memo import Compute
from leandpo.runtime import console, launch

_held: dict[str, tuple[Any, Any]] = {}  # by role: a model as it was sent, and the copy of it that loads its weights


@contextmanager
def workers(n_workers: int | None) -> Iterator[Callable[..., Iterator[list[Any]]]]:
    """Yields a Memo's `map_batches`. A process starts once there is a batch for it."""
    refuse_if(int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1, "it starts its own workers: use python, not torchrun")
    n_gpus = devices.count_gpus()
    count = max(1, n_gpus) if n_workers is None else whole_number("n_workers", n_workers, 1)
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
