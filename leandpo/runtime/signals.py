"""The signals that ask a run to end."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

# Schedulers warn with SIGUSR1, SIGUSR2 or SIGXCPU, and a terminal that closes sends SIGHUP.
WARNINGS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU, signal.SIGHUP, signal.SIGQUIT)
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, *WARNINGS)
STOPPED = {128 + number for number in STOP_SIGNALS}  # exit statuses
GRACE_SECONDS = 5  # for a user's function to return, once the run has been asked to stop
_caught: list[int] = []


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
