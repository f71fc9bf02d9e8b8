"""The terminal: printing that cannot fail, with a copy in the run folder, and progress bars.

`tee` dies of the Ctrl-C that asks a run to save. In a log file or a pipe, progress is a plain line now and then.
"""

import io
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from tqdm import tqdm

from leandpo.redaction import redacted

FILE = "console.log"
CURSOR_UP, COLOUR = "\x1b[A", re.compile(r"\x1b\[[\d;]*m")
LINE_SECONDS = 30.0


class _Stream:
    file: Path | None = None
    waiting = ""  # for a run folder, or for the end of its line, so that no secret is cut in two

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        encoding = self.stream.encoding or "utf-8"
        with suppress(OSError):
            self.stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        if "\n" in text:  # Python would keep a file's lines back, and somebody may be watching it
            self.flush()
        if "\r" not in text and CURSOR_UP not in text:  # a progress bar's
            copy(text)
        return len(text)

    def flush(self) -> None:
        try:
            self.stream.flush()
        except OSError:  # from now on nothing reaches it, or Python's last flush would change the exit status
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.stream.fileno())


@contextmanager
def guarded() -> Iterator[None]:
    before = sys.stdout, sys.stderr
    streams: list[Any] = [each if isinstance(each, _Stream) else _Stream(each) for each in before]
    sys.stdout, sys.stderr = streams
    try:
        yield
    finally:
        sys.stdout, sys.stderr = before


def start_run() -> None:
    _Stream.file, _Stream.waiting = None, ""


def copy_to(run_dir: Path) -> None:
    """Each worker appends to the same file."""
    _Stream.file = run_dir / FILE
    copy("")


def copy(text: str) -> None:
    _Stream.waiting += text
    if _Stream.file and "\n" in _Stream.waiting:
        lines, _, _Stream.waiting = _Stream.waiting.rpartition("\n")
        with suppress(OSError), open(_Stream.file, "a", encoding="utf-8", errors="backslashreplace") as file:
            # In a terminal, wandb writes in colour and progress bars leave empty lines behind.
            file.writelines(f"{line}\n" for line in redacted(COLOUR.sub("", lines)).split("\n") if line)


def progress_of(what: str, unit: str, items: Iterable | None = None, brief: bool = False, **options: Any) -> tqdm:
    """With tqdm's options, and a singular `unit`. A `brief` task shows only after a while, and leaves no last line."""
    options |= {"desc": what, "unit": unit, "leave": not brief}
    if sys.stdout.isatty():
        return tqdm(items, file=sys.stdout, delay=2 * brief, dynamic_ncols=True, **options)
    # tqdm's own cursor moves go to a buffer, and with miniters its monitor thread forces no line between ours.
    return _Lines(items, file=io.StringIO(), mininterval=LINE_SECONDS, miniters=1, **options)


class _Lines(tqdm):
    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is not None or self.n == self.initial:  # it is being wiped, or has only just begun
            return
        seconds, done = self.format_dict["elapsed"], f"{self.n:,} {self.unit}s"
        if self.total:
            done = f"{100 * self.n // self.total}% ({self.n:,} of {self.total:,} {self.unit}s)"
        line = f"{self.desc}: {done} in {self.format_interval(seconds)}"
        if self.n < (self.total or 0):
            line += f", about {self.format_interval(seconds * (self.total - self.n) / (self.n - self.initial))} left"
        print(line, flush=True)
