"""Printing that cannot fail, with a copy in the run folder. `tee` dies of the Ctrl-C that asks the run to save."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from leandpo.redaction import redacted

FILE = "console.log"
CURSOR_UP, COLOUR = "\x1b[A", re.compile(r"\x1b\[[\d;]*m")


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
