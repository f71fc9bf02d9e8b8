"""The scripts as a user starts them, each in a process group of its own, but without their seconds of imports."""

import multiprocessing
import os
import runpy
import shlex
import signal
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import helpers

import train
from utils import one_line_errors


def as_in_a_terminal():
    """Tests that run in the background, or under nohup, inherit these as ignored."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)


def _become(script, arguments, files, cwd, environment, pipe, before):
    os.setsid()
    as_in_a_terminal()
    multiprocessing.current_process()._config["daemon"] = False
    helpers.launch.START_METHOD = "fork"  # nothing has run in this process yet
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:0] = environment["PYTHONPATH"].split(os.pathsep)
    for number, file in enumerate(files, 1):
        os.dup2(pipe.fileno() if pipe else os.open(file, os.O_WRONLY | os.O_APPEND), number)
    sys.stdout.reconfigure(line_buffering=True)
    sys.argv[:] = [str(helpers.ROOT / script), *map(str, arguments)]
    if before:
        before()
    runpy.run_path(sys.argv[0], run_name="__main__")


class Script:
    """With `piped`, both its streams go to `self.reader`, as with `2>&1 | tee`."""

    def __init__(self, arguments, script="train.py", cwd=None, piped=False, before=None):
        self.files = [tempfile.NamedTemporaryFile() for _ in range(2)]  # noqa: SIM115
        self.reader, writer = multiprocessing.Pipe(duplex=False) if piped else (None, None)
        self.cwd = cwd or tempfile.mkdtemp()
        given = (
            script,
            list(arguments),
            [file.name for file in self.files],
            self.cwd,
            dict(os.environ),
            writer,
            before,
        )
        self.process = multiprocessing.get_context("forkserver").Process(target=_become, args=given)
        self.process.start()
        self.pid = self.process.pid

    def wait(self, seconds=120):
        self.process.join(seconds)
        with suppress(ProcessLookupError):
            os.killpg(self.pid, 9)
        assert self.process.exitcode is not None, f"it hangs: {self.out}{self.err}"
        return self

    def workers(self):
        with suppress(FileNotFoundError, ProcessLookupError):
            return list(map(int, Path(f"/proc/{self.pid}/task/{self.pid}/children").read_text().split()))
        return []

    status = property(lambda self: self.process.exitcode)
    out = property(lambda self: Path(self.files[0].name).read_text())
    err = property(lambda self: Path(self.files[1].name).read_text())

    def error(self):
        """Its one line."""
        (line,) = self.wait().err.splitlines()
        assert self.status == 1 and line.startswith("error: ")
        return line

    def follow_advice(self):
        (line,) = [line for line in self.out.splitlines() if "To go on: " in line]
        python, script, *arguments = shlex.split(line.partition("To go on: ")[2])
        return Script(arguments, script, self.cwd).wait()


def as_a_script(arguments):
    """train.py's process without its seconds of imports. Nothing has run in it, so it can fork its workers."""
    multiprocessing.current_process()._config["daemon"] = False
    helpers.launch.START_METHOD = "fork"
    with one_line_errors():
        train.run(helpers.compose(arguments))


def start(arguments):
    process = multiprocessing.get_context("forkserver").Process(target=as_a_script, args=(arguments,))
    process.start()
    return process


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def n_records(folder):
    return (folder / "metrics.jsonl").read_bytes().count(b"\n") if (folder / "metrics.jsonl").exists() else 0


def zero(file, start=1 / 3, length=None):
    """A part of a file, keeping its size."""
    size = file.stat().st_size
    with open(file, "r+b") as opened:
        opened.seek(int(size * start))
        opened.write(bytes(min(length or max(1, size // 3), size - opened.tell())))


def truncate(file, share=1 / 2):
    os.truncate(file, int(file.stat().st_size * share))
