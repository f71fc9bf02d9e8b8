"""One process per GPU, to which the command hands out whole batches. Only they touch a device.

The batches are the same however many workers there are, so the numbers are too. Files, reward functions and the judge
stay with the command.
"""

import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
import transformers
from omegaconf import DictConfig

from leandpo import devices
from leandpo.errors import UserError, whole_number
from leandpo.runtime import console, launch
from leandpo.runtime.signals import exit_with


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
        self.count, self.started = count, dict[Any, Any]()  # the processes, by their pipes
        self.held: dict[Any, dict[int, Any]] = {}  # each worker's models, by their ids in this process

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, *_: object) -> None:
        while self.started:
            pipe, process = self.started.popitem()
            process.kill()
            process.join()
            pipe.close()

    def map(self, compute: Callable[[list[Any]], list[Any]], batches: Sequence[list[Any]]) -> Iterator[tuple[int, Any]]:
        """Each batch's index and values, as they are finished."""
        if self.count == 1 or not isinstance(compute, Task):
            yield from enumerate(map(compute, batches))
            return
        while len(self.started) < min(self.count, len(batches)):
            self.start_one()
        waiting, busy = list(enumerate(batches))[::-1], dict[Any, int]()
        while waiting or busy:
            for pipe in [pipe for pipe in self.started if pipe not in busy][: len(waiting)]:
                busy[pipe], batch = waiting.pop()
                new = {id(model): model for model in compute.models if id(model) not in self.held[pipe]}
                self.held[pipe] |= new
                self.call(pipe, "send", (new, compute.function, list(map(id, compute.models)), batch))
            for ready in wait(list(busy)):
                if isinstance(values := self.call(ready, "recv"), Exception):
                    self.__exit__()  # or the others' answers would be taken for those of later batches
                    raise values
                yield busy.pop(ready), values

    def unload(self, model: Any) -> None:
        model.unload()
        for pipe in self.started:
            if self.held[pipe].pop(id(model), None):
                self.call(pipe, "send", ({}, None, [id(model)], None))

    def start_one(self) -> None:
        context: Any = multiprocessing.get_context(launch.START_METHOD)
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, len(self.started), self.count), daemon=True)
        process.start()
        theirs.close()
        self.started[ours], self.held[ours] = process, {}

    def call(self, pipe: Any, method: str, *message: object) -> Any:
        try:
            return getattr(pipe, method)(*message)
        except (EOFError, ConnectionError):
            self.started[pipe].join(5)
            code = self.started[pipe].exitcode or 0
            cause = f"died of {signal.Signals(-code).name}" if code < 0 else f"ended with status {code}"
            advice = "If memory ran out, lower batch_size or n_workers. Finished work is kept"
            raise UserError(f"worker {list(self.started).index(pipe)} {cause}. {advice}") from None


def _serve(pipe: Connection, rank: int, count: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C ends the command, which ends its workers
    command: Any = multiprocessing.parent_process()
    started_by = os.getppid()
    exit_with(lambda: command.is_alive() and os.getppid() == started_by)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // count))
    if devices.is_accelerator(devices.default_device()):
        devices.claim(rank)
    transformers.logging.disable_progress_bar()
    models: dict[int, Any] = {}
    with console.guarded(), suppress(EOFError, ConnectionError):  # the command has ended
        while True:
            _answer(pipe, models)


def _answer(pipe: Connection, models: dict[int, Any]) -> None:
    new, function, ids, batch = pipe.recv()
    models |= new
    if function is None:
        return models.pop(ids[0]).unload()
    values: object
    try:
        values = function(*(models[each] for each in ids), batch)
    except (UserError, OSError, MemoryError, torch.OutOfMemoryError) as error:  # the command explains these
        values = error
    except Exception:
        values = RuntimeError(f"a worker failed:\n{traceback.format_exc()}")
    sys.stdout.flush()
    pipe.send(values)
