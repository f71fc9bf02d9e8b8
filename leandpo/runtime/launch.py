"""Start the workers, or join those that torchrun has started, and end them all as soon as one fails.

`prepare` runs once, before any worker holds a collective open, so tokenising can take as long as it likes. Its job
reaches the workers through their store, and `work` runs in each of them, inside a process group.
"""

import faulthandler
import multiprocessing
import os
import pickle
import re
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from itertools import count
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
import torch.distributed as dist
from omegaconf import DictConfig, OmegaConf

from leandpo import checksums, console, devices
from leandpo.errors import UserError
from leandpo.files import explaining_file_errors
from leandpo.redaction import learn_secrets
from leandpo.runtime.job import Job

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
PIECE = 2**22  # bytes: a store limits the size of one value
launches = count()  # a sweep launches many times under one torchrun
# Schedulers warn with SIGUSR1, SIGUSR2 or SIGXCPU, and a terminal that closes sends SIGHUP.
WARNINGS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU, signal.SIGHUP, signal.SIGQUIT)
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, *WARNINGS)
STOPPED = {128 + number for number in STOP_SIGNALS}  # exit statuses
GRACE_SECONDS = 5  # for a user's function to return, once the run has been asked to stop
_caught: list[int] = []


def under_torchrun() -> bool:
    return {"RANK", "WORLD_SIZE", "LOCAL_RANK"} <= os.environ.keys()


def count_workers(config: DictConfig) -> int:
    if under_torchrun():
        return int(os.environ["WORLD_SIZE"])
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and "RANK" in os.environ:
        raise UserError("RANK and WORLD_SIZE are set, but not LOCAL_RANK: start train.py with torchrun on each machine")
    if (kind := devices.kind_here()).needs_torchrun and config.n_workers != 1:
        raise UserError(f"on a {kind.name}, torchrun has to start the workers (docs/gpus.md): or set n_workers=1")
    if (n_gpus := devices.count_gpus()) and (config.n_workers or 0) > n_gpus:
        raise UserError(f"n_workers={config.n_workers}, but this machine shows {n_gpus} GPUs")
    return config.n_workers or n_gpus or 1


def launch(config: DictConfig, prepare: Callable[[DictConfig], Any], work: Callable[[Any], None]) -> None:
    """`prepare` returns the job, or None if there is nothing to do."""
    console.start_run()
    with console.guarded():
        try:
            with explaining_file_errors():
                (_join_torchrun if under_torchrun() else _start_workers)(config, prepare, work)
        except (Exception, SystemExit) as error:
            console.copy(f"{describe(error)}\n")
            raise


def _start_workers(config: DictConfig, prepare: Callable, work: Callable) -> None:
    if (job := prepare(config)) is None:
        return
    n_workers, seconds = count_workers(config), config.worker_timeout_secs
    if n_workers == 1:  # in this process, where a debugger can reach it
        return work_in_group(work, job, dist.HashStore(), 0, 1, seconds)
    try:  # the store's own socket would take a pickled job from any host
        listener = socket.create_server(("127.0.0.1", config.fsdp_port or 0))
    except (OSError, OverflowError):
        raise UserError(f"fsdp_port={config.fsdp_port} is not free; null takes any free port") from None
    host, port = listener.getsockname()
    store = dist.TCPStore(host, port, is_master=True, master_listen_fd=listener.detach())
    _publish(store, job)  # as an argument, it would block each start until that worker had done its imports
    workers = [partial(_spawned_worker, work, port, rank, n_workers, seconds) for rank in range(n_workers)]
    run_processes({f"worker {rank}": worker for rank, worker in enumerate(workers)})


def _spawned_worker(work: Callable, port: int, rank: int, n_workers: int, seconds: int) -> None:
    store = dist.TCPStore("127.0.0.1", port)
    work_in_group(work, _fetch(store), store, rank, n_workers, seconds)


def _join_torchrun(config: DictConfig, prepare: Callable, work: Callable) -> None:
    store, rank, n_workers = next(dist.rendezvous("env://", timeout=timedelta(days=30)))
    store = dist.PrefixStore(f"leandpo/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(launches)}", store)
    n_local, seconds = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), config.worker_timeout_secs
    settle_in(n_local)
    if config.trainer.get("cpu_offload") and n_local > 1 and os.environ.get("OMP_NUM_THREADS") == "1":
        # That is torchrun's own setting, and would leave the optimiser one core.
        torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // n_local))
    try:
        # An early refusal takes the store down, and a worker that had not reached it yet would wait for it for ever.
        store.set(f"arrived/{rank}", "")
        store.wait([f"arrived/{each}" for each in range(n_workers)], timedelta(seconds=seconds))
        if 0 < (n_gpus := devices.count_gpus()) < n_local:  # on every machine, as their drivers may differ
            raise UserError(f"torchrun starts {n_local} workers on a machine that shows {n_gpus} GPUs")
        if rank == 0:
            with explaining_file_errors():
                _publish(store, prepare(config))
        if (job := _fetch(store)) is not None:
            work_in_group(work, job, store, rank, n_workers, seconds)
    except Exception as error:
        try:
            if store.add("failures", 1) == 1:  # the later ones are its echoes
                print(describe(error), file=sys.stderr, flush=True)
        finally:
            os._exit(1)


def _publish(store: dist.Store, job: Any) -> None:
    pickled: Any = pickle.dumps((job, checksums.known))  # no worker has to hash a file again
    starts = range(0, len(pickled), PIECE)
    for number, start in enumerate(starts):
        store.set(f"job/{number}", pickled[start : start + PIECE])
    store.set("job", str(len(starts)))


def _fetch(store: dist.Store) -> Any:
    job, known = pickle.loads(b"".join(store.get(f"job/{number}") for number in range(int(store.get("job")))))
    checksums.known |= known
    return job


def work_in_group(work: Callable, job: Any, store: dist.Store, rank: int, n_workers: int, seconds: int) -> None:
    backend = devices.claim(int(os.environ["LOCAL_RANK"]) if under_torchrun() else rank)
    for library in () if under_torchrun() else ("GLOO", "NCCL"):  # workers on one machine need listen to no other
        os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo")
    if isinstance(job, Job):  # a fork's `prepare` may return anything
        learn_secrets(OmegaConf.to_container(job.config, resolve=True))
        console.copy_to(job.run_dir)
    try:
        dist.init_process_group(backend, store=store, rank=rank, world_size=n_workers, timeout=timedelta(0, seconds))
        with explaining_file_errors():
            work(job)
        dist.barrier()
    except Exception as error:
        checksums.check_watched()  # a damaged cache can show as any error at all
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            raise UserError(out_of_memory()) from None
        if isinstance(error, RuntimeError) and SILENT_PEER.search(str(error)):
            cause = f"a worker has ended, or was silent for worker_timeout_secs={seconds}"
            raise UserError(f"{cause}. Repeat the command to go on from the last checkpoint") from None
        if not dist.is_initialized() and "gloo" in str(error).lower():
            advice = "name the network interface that they share, as in GLOO_SOCKET_IFNAME=eth0"
            raise UserError(f"the workers cannot connect ({str(error).splitlines()[0]}): {advice}") from None
        raise
    finally:
        checksums.watched.clear()
        if dist.is_initialized() and (n_workers == 1 or not sys.exception()):  # or it could wait for the others
            dist.destroy_process_group()


def out_of_memory(kind: devices.Kind | None = None) -> str:
    """Only the advice that a kind of device can take, by default this machine's."""
    kind = kind or devices.kind_here()
    lacks = (*kind.lacks, *(NEED_FREE_SHAPES if kind.compiles_each_shape else ()))
    helps = ", ".join(each for each in SAVES_MEMORY if each not in lacks)
    estimate = "" if "dry_run=true" in lacks else ". dry_run=true estimates what fits"
    return f"out of memory. These help, the cheapest first: {helps}{estimate}"


def describe(error: BaseException) -> str:
    """What is shown of the error that ends a process. Nothing, for a mere exit status."""
    if isinstance(error, SystemExit):
        return error.code if isinstance(error.code, str) else ""
    return f"error: {error}" if isinstance(error, UserError) else "".join(traceback.format_exception(error)).strip()


def run_processes(tasks: dict[str, Callable[[], None]]) -> None:
    """Each in a process, to which stop signals are passed on. This exits as the first one that fails does."""
    context: Any = multiprocessing.get_context(START_METHOD)
    readers, writers = zip(*(context.Pipe(duplex=False) for _ in tasks), strict=True)
    processes = [
        context.Process(target=_child, args=(task, len(tasks), writer), name=name)
        for (name, task), writer in zip(tasks.items(), writers, strict=True)
    ]
    try:
        with catching_stop_signals(lambda: [each.terminate() for each in processes if each.pid]) as caught:
            for process in processes:
                process.start()
            if caught:  # while some had not started
                sys.exit(128 + caught[0])
            while _all_is_well(processes) and (alive := [each.sentinel for each in processes if each.is_alive()]):
                wait(alive, 0.1)  # a signal that another thread takes would not end the wait
            time.sleep(0 if _all_is_well(processes) else 0.05)  # a killed process's peers can be the first to exit
            statuses = {process.name: process.exitcode or 0 for process in processes}
            if (lowest := min(statuses.values())) < 0 and not caught:  # then the others' errors are only echoes
                name = signal.Signals(-lowest).name
                hint = f"If the system killed it, it may have been {out_of_memory()}"
                hint = hint if name == "SIGKILL" else "Repeat the command to go on"
                raise UserError(f"{min(statuses, key=statuses.__getitem__)} died of {name}. {hint}")
            if lowest >= 0 and (errors := [reader.recv() for reader in readers if reader.poll()]):
                sys.exit(min(errors)[1])
            if caught or any(statuses.values()):
                sys.exit(128 + caught[0] if caught else max(statuses.values()))
    finally:
        for process in filter(lambda each: each.pid, processes):
            process.kill()
            process.join()


def _all_is_well(processes: Sequence[Any]) -> bool:
    return all(process.exitcode in (None, 0, *STOPPED) for process in processes)


def _child(task: Callable[[], None], n_processes: int, errors: Connection) -> None:
    os.setpgid(0, 0)  # Ctrl-C then reaches only the parent, which passes it on once
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # and printing from outside the terminal's group stays allowed
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # before training, it ends the process without a traceback
    faulthandler.enable(2)  # a crash in a library's native code then says where it was
    settle_in(n_processes)
    with console.guarded():
        try:
            task()
        except (Exception, SystemExit) as error:
            if not (message := describe(error)):
                raise
            try:
                errors.send((time.monotonic(), message[-30_000:]))  # more could fill the pipe
            finally:
                os._exit(1)  # at once, as the process group could wait for the others


def settle_in(n_processes: int) -> None:
    """In a new process: take its share of the cores, and end with its launcher, even if that is killed outright."""
    parent, started_by = multiprocessing.parent_process(), os.getppid()

    def watch() -> None:  # a forked sibling would keep the parent's sentinel open
        while os.getppid() == started_by and (parent is None or parent.is_alive()):
            time.sleep(0.1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // n_processes))


# ---- The signals that ask a run to end


@contextmanager
def catching_stop_signals(react: Callable[[], Any] = lambda: None) -> Iterator[list[int]]:
    """Yields a list, to which a stop signal is added in place of ending the process."""

    def catch(number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in _caught:  # pressed again: do not wait for the checkpoint
            raise KeyboardInterrupt
        _caught.append(number)
        react()

    def restore() -> None:
        _caught.clear()
        while before:
            signal.signal(*before.popitem())

    # nohup ignores SIGHUP, and a fork may have its own use for SIGUSR1.
    ours = [each for each in STOP_SIGNALS if each not in WARNINGS or signal.getsignal(each) == signal.SIG_DFL]
    before = {number: signal.signal(number, catch) for number in ours}
    os.register_at_fork(after_in_child=restore)  # a forked process has no use for its parent's handlers
    try:
        yield _caught
    finally:
        restore()


@contextmanager
def interrupting(seconds: float) -> Iterator[None]:
    """Around a user's function that may never return. It stays in the main thread, where it can set its own alarms."""
    is_done = threading.Event()

    def interrupt(*_: Any) -> None:
        if not is_done.is_set():  # SystemExit passes through the function's own `except Exception`
            raise SystemExit("it had not returned when the run was stopped, or after half of worker_timeout_secs")

    def watch(deadline: float) -> None:
        while not is_done.wait(0.5):
            deadline = min(deadline, time.monotonic() + GRACE_SECONDS) if _caught else deadline
            if time.monotonic() > deadline:
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGRTMIN)

    signal.signal(signal.SIGRTMIN, interrupt)
    threading.Thread(target=watch, args=[time.monotonic() + seconds], daemon=True).start()
    try:
        yield
    finally:
        is_done.set()
