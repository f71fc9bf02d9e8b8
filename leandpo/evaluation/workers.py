"""One process per GPU, to which the command hands out whole batches. Only they touch a device.

The batches are the same however many workers there are, so the numbers are too. Files, reward functions and the judge
stay with the command.
"""

import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

import transformers
from omegaconf import DictConfig

from leandpo import devices
from leandpo.errors import UserError, whole_number
from leandpo.runtime import console, launch

_models: dict[int, Any] = {}  # in a worker


@dataclass(frozen=True)
class Task:
    """function(*models, batch). A worker gets each model once, without weights, and keeps what that then loads."""

    function: Callable[..., list[Any]]
    models: tuple[Any, ...]

    def __call__(self, batch: list[Any]) -> list[Any]:
        return self.function(*self.models, batch)


def count_workers(options: DictConfig) -> int:
    if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1:
        raise UserError("this command starts its own workers, one for each GPU: run it with python, not torchrun")
    n_gpus, wanted = devices.count_gpus(), options.get("n_workers")
    count = max(1, n_gpus) if wanted is None else whole_number("n_workers", wanted, 1)
    if 0 < n_gpus < count:
        raise UserError(f"n_workers={count}, but this machine shows {n_gpus} GPUs")
    return count


class Workers:
    """They start once there is a batch for them. With one, the work is done in this process."""

    def __init__(self, count: int = 1) -> None:
        # A pool for each process, so that it is known which models each holds, by their ids in this process.
        self.count, self.started = count, dict[ProcessPoolExecutor, dict[int, Any]]()

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self.started:
            for process in list(worker._processes.values()):  # or it would first finish its batch
                process.kill()
            worker.shutdown()

    def map(self, compute: Callable[[list[Any]], list[Any]], batches: Sequence[list[Any]]) -> Iterator[tuple[int, Any]]:
        """Each batch's index and values, as they are finished."""
        if self.count == 1 or not isinstance(compute, Task):
            yield from enumerate(map(compute, batches))
            return
        context = multiprocessing.get_context(launch.START_METHOD)
        for rank in range(len(self.started), min(self.count, len(batches))):
            self.started[ProcessPoolExecutor(1, context, _start, (rank, self.count))] = {}
        waiting, idle, busy = deque(enumerate(batches)), deque(self.started), dict[Future, Any]()
        while waiting or busy:
            while waiting and idle:
                (index, batch), worker = waiting.popleft(), idle.popleft()
                new = {id(model): model for model in compute.models if id(model) not in self.started[worker]}
                self.started[worker] |= new
                busy[worker.submit(_work, compute.function, new, list(map(id, compute.models)), batch)] = index, worker
            for done in wait(busy, return_when=FIRST_COMPLETED).done:
                index, worker = busy.pop(done)
                idle.append(worker)
                yield index, done.result()

    def unload(self, model: Any) -> None:
        model.unload()
        for worker, held in self.started.items():
            if held.pop(id(model), None):
                worker.submit(_unload, id(model))


def _start(rank: int, count: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C ends the command, which ends its workers
    launch.settle_in(count)
    if devices.is_accelerator(devices.default_device()):
        devices.claim(rank)
    transformers.logging.disable_progress_bar()


def _work(function: Callable[..., list[Any]], new: dict[int, Any], ids: list[int], batch: list[Any]) -> list[Any]:
    _models.update(new)
    with console.guarded():
        return function(*(_models[each] for each in ids), batch)


def _unload(model_id: int) -> None:
    _models.pop(model_id).unload()
