"""Start the workers, and end them all as soon as one fails.

`prepare` runs once, before any worker holds a collective open, so tokenising can take as long as it likes. `work`
runs in every worker, inside a process group.
"""

import multiprocessing
import os
import pickle
import re
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from itertools import count
from multiprocessing.connection import wait
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from omegaconf import DictConfig, OmegaConf

from leandpo import checksums, devices
from leandpo.devices import count_gpus
from leandpo.errors import UserError
from leandpo.files import explaining_file_errors
from leandpo.redaction import learn_secrets
from leandpo.runtime import console
from leandpo.runtime.command import advising_on_a_stop, under_torchrun
from leandpo.runtime.job import Job
from leandpo.runtime.signals import STOPPED, exit_with, running

START_METHOD = "spawn"
SAVES_MEMORY = (
    *("micro_batch_tokens or a higher gradient_accumulation_steps", "a lower n_eval_model_samples"),
    *("activation_checkpointing=true", "model.fsdp_policy_mp=bfloat16", "trainer=FSDPTrainer"),
    *("activation_offload=true", "trainer.cp_size", "trainer.cpu_offload=true", "adapter=lora", "adapter=qlora"),
    "a lower max_length",
)
# A device that compiles each shape neither samples nor shares rows, and the dry run has no figures for it.
NEED_FREE_SHAPES = ("a lower n_eval_model_samples", "trainer.cp_size", "dry_run=true")
SILENT_PEER = re.compile(r"Timed out waiting|wait timeout|(closed|reset) by peer|Application timeout caused pair")
launches = count()  # a sweep launches many times under one torchrun


def count_workers(config: DictConfig) -> int:
    n_gpus = count_gpus()
    if under_torchrun():
        return int(os.environ["WORLD_SIZE"])
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and "RANK" in os.environ:
        raise UserError("RANK and WORLD_SIZE are set, but not LOCAL_RANK: start train.py with torchrun on each machine")
    if (kind := devices.kind_here()).needs_torchrun and config.n_workers != 1:
        raise UserError(f"on a {kind.name}, torchrun has to start the workers (docs/tpu.md): or set n_workers=1")
    if n_gpus and (config.n_workers or 0) > n_gpus:
        raise UserError(f"n_workers={config.n_workers}, but this machine shows {n_gpus} GPUs")
    return config.n_workers or n_gpus or 1


def launch(config: DictConfig, prepare: Callable[[DictConfig], Any], work: Callable[[Any], None]) -> None:
    """`prepare` returns the job, or None if there is nothing to do."""
    with console.guarded(), explaining_file_errors(), advising_on_a_stop(config):
        timeout = timedelta(seconds=config.worker_timeout_secs)
        (_join_torchrun if under_torchrun() else _start_workers)(config, prepare, work, timeout)


def _start_workers(config: DictConfig, prepare: Callable, work: Callable, timeout: timedelta) -> None:
    if (job := prepare(config)) is None:
        return
    n_workers = count_workers(config)
    if n_workers == 1:  # in this process, where a debugger can reach it
        return _work_in_group(work, job, dist.HashStore(), 0, 0, 1, timeout)

    try:  # the store's own socket would take the pickled job from any host
        listener = socket.create_server(("127.0.0.1", config.fsdp_port or 0))
    except OSError:
        raise UserError(f"fsdp_port={config.fsdp_port} is not free; null takes any free port") from None
    host, port = listener.getsockname()
    store = dist.TCPStore(host, port, is_master=True, master_listen_fd=listener.detach())
    _publish(store, job)  # as an argument, it would block each start until that worker had done its imports
    context: Any = multiprocessing.get_context(START_METHOD)
    workers = [
        context.Process(target=_spawned_worker, args=(work, store.port, rank, n_workers, timeout))
        for rank in range(n_workers)
    ]
    with running(workers) as caught:
        _watch(workers, store, caught)


def _watch(workers: list[Any], store: dist.Store, caught: list[int]) -> None:
    """Return when all have finished, or exit when the first one fails."""
    while alive := [worker.sentinel for worker in workers if worker.exitcode is None]:
        if any(worker.exitcode not in (None, 0, *STOPPED) for worker in workers):
            break
        wait(alive, 0.1)  # a signal that another thread takes would not end the wait
    if any(worker.exitcode for worker in workers):
        time.sleep(0.05)  # a killed worker's peers can be the first to exit
    codes = [worker.exitcode or 0 for worker in workers]
    if min(codes) < 0 and not caught:  # then the others' errors are only echoes
        name = signal.Signals(-min(codes)).name
        hint = f". If the system killed it, it may have been {out_of_memory()}" if name == "SIGKILL" else ""
        raise UserError(f"worker {codes.index(min(codes))} died of {name}{hint or '. Repeat the command to go on'}")
    if store.check(["error"]) and min(codes) >= 0:
        sys.exit(store.get("error").decode())
    if any(codes):
        sys.exit(128 + caught[0] if caught else max(codes))


def settle_in(n_workers: int) -> Callable[[], bool]:
    """In a new process: take its share of the cores, and end with its launcher. Returns whether that is alive."""
    parent: Any = multiprocessing.parent_process()
    started_by = os.getppid()  # a forked sibling would keep the parent's sentinel open

    def launcher_is_alive() -> bool:
        return parent.is_alive() and os.getppid() == started_by

    exit_with(launcher_is_alive)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // n_workers))
    return launcher_is_alive


def _spawned_worker(work: Callable, port: int, rank: int, n_workers: int, timeout: timedelta) -> None:
    os.setpgid(0, 0)  # Ctrl-C then reaches only the parent, which passes it on once
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # and printing from outside the terminal's group stays allowed
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # before training, it ends a worker without a traceback
    launcher_is_alive = settle_in(n_workers)
    store = dist.TCPStore("127.0.0.1", port, timeout=timeout)
    with console.guarded():
        try:
            _work_in_group(work, _fetch(store), store, rank, rank, n_workers, timeout)
        except Exception as error:
            time.sleep(0.05)
            if not launcher_is_alive():  # its store went with it, and asking that would print a C++ stack
                os._exit(1)
            _fail(store, error, rank, show=False)


def _join_torchrun(config: DictConfig, prepare: Callable, work: Callable, timeout: timedelta) -> None:
    launcher = os.getppid()
    exit_with(lambda: os.getppid() == launcher)
    store, rank, n_workers = next(dist.rendezvous("env://", timeout=timedelta(days=30)))
    store = dist.PrefixStore(f"leandpo/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(launches)}", store)
    n_local = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if config.trainer.get("cpu_offload") and n_local > 1 and os.environ.get("OMP_NUM_THREADS") == "1":
        # That is torchrun's own setting, and would leave the optimiser one core.
        torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // n_local))
    try:
        # An early refusal takes the store down, and a worker that had not reached it yet would wait for it for ever.
        if store.add("arrived", 1) == n_workers:
            store.set("all arrived", "")
        with _explaining_failures(timeout):
            store.wait(["all arrived"], timeout)
        if 0 < (n_gpus := count_gpus()) < n_local:  # on every machine, as their drivers may differ
            raise UserError(f"torchrun starts {n_local} workers on a machine that shows {n_gpus} GPUs")
        if rank == 0:
            with explaining_file_errors():
                _publish(store, prepare(config))
        if (job := _fetch(store)) is not None:
            _work_in_group(work, job, store, rank, int(os.environ["LOCAL_RANK"]), n_workers, timeout)
    except Exception as error:
        _fail(store, error, rank, show=True)


def _publish(store: dist.Store, job: Any, piece: int = 2**22) -> None:
    """In pieces, since a store limits the size of one value."""
    pickled = pickle.dumps((job, checksums.known))  # no worker has to hash a file again
    starts = range(0, len(pickled), piece)
    for number, start in enumerate(starts):
        store.set(f"job/{number}", pickled[start : start + piece])  # type: ignore[arg-type]
    store.set("job", str(len(starts)))


def _fetch(store: dist.Store) -> Any:
    job, known = pickle.loads(b"".join(store.get(f"job/{number}") for number in range(int(store.get("job")))))
    checksums.known |= known
    return job


def _work_in_group(
    work: Callable, job: Any, store: dist.Store, rank: int, local_rank: int, n_workers: int, timeout: timedelta
) -> None:
    backend = devices.claim(local_rank)
    for library in () if under_torchrun() else ("GLOO", "NCCL"):  # workers on one machine need listen to no other
        os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo")
    try:
        dist.init_process_group(backend, store=store, rank=rank, world_size=n_workers, timeout=timeout)
    except RuntimeError as error:
        if SILENT_PEER.search(str(error)):
            raise _lost_a_worker(timeout) from None
        if "gloo" not in str(error).lower():
            raise
        advice = "name the network interface that they share, as in GLOO_SOCKET_IFNAME=eth0"
        raise UserError(f"the workers cannot connect ({str(error).splitlines()[0]}): {advice}") from None
    if isinstance(job, Job):  # a fork's `prepare` may return anything
        learn_secrets(OmegaConf.to_container(job.config, resolve=True))
        console.copy_to(job.run_dir)
    try:
        with _explaining_failures(timeout), explaining_file_errors():
            work(job)
            dist.barrier()
    finally:
        checksums.stop_watching()
        if n_workers == 1 or sys.exception() is None:  # after a failure it could wait for the others
            dist.destroy_process_group()


@contextmanager
def _explaining_failures(timeout: timedelta) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        checksums.check_watched()  # a damaged cache can show as any error at all
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            raise UserError(out_of_memory()) from None
        if isinstance(error, RuntimeError) and SILENT_PEER.search(str(error)):
            raise _lost_a_worker(timeout) from None
        raise


def out_of_memory(kind: devices.Kind | None = None) -> str:
    """Only the advice that a kind of device can take, by default this machine's."""
    kind = kind or devices.kind_here()
    lacks = (*kind.lacks, *(NEED_FREE_SHAPES if kind.compiles_each_shape else ()))
    helps = ", ".join(each for each in SAVES_MEMORY if each not in lacks)
    estimate = "" if "dry_run=true" in lacks else ". dry_run=true estimates what fits"
    return f"out of memory. These help, the cheapest first: {helps}{estimate}"


def _lost_a_worker(timeout: timedelta) -> UserError:
    cause = f"a worker has ended, or was silent for worker_timeout_secs={timeout.total_seconds():.0f}"
    return UserError(f"{cause}. Repeat the command to go on from the last checkpoint")


def _fail(store: dist.Store, error: Exception, rank: int, show: bool) -> NoReturn:
    """Only the first error is shown. It is recorded before this worker's exit can make the others fail."""
    message = f"error: {error}" if isinstance(error, UserError) else f"worker {rank} failed:\n{traceback.format_exc()}"
    try:
        if store.add("failures", 1) == 1:
            if show:
                print(message, file=sys.stderr, flush=True)
            store.set("error", message)
        store.wait(["error"], timedelta(seconds=5))
    finally:
        sys.stdout.flush()
        os._exit(1)
