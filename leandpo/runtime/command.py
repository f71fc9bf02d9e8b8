"""A run's command line: taking it as it was typed, and giving it back as the way to resume."""

import os
import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig

from leandpo.errors import CONTROL
from leandpo.runtime.settings import escaped
from leandpo.runtime.signals import STOPPED

typed: list[str] = []  # the script and its arguments. Empty if a program made the config itself
to_resume: list[str] | None = None  # where that is another command: a sweep's


def under_torchrun() -> bool:
    return {"RANK", "WORLD_SIZE", "LOCAL_RANK"} <= os.environ.keys()


def parses(argument: str) -> bool:
    try:
        OverridesParser.create().parse_overrides([argument])
    except HydraException:
        return False
    return True


def quoted(argument: str) -> str:
    """Hydra's grammar takes no accents in a bare value, and reads a sweep's folder, seed=0,lr=1, as its own syntax."""
    key, _, value = argument.partition("=")
    if not value or key.startswith("-"):
        return argument
    if "=" in value and os.path.exists(value):
        return override(key, value)
    if parses(argument) or value[0] in "'\"":
        return argument
    if "," not in value and value[0] not in "[{":
        return override(key, value)
    if "'" in value or '"' in value:
        return argument
    word = r"[^\[\]{},:\s](?:[^\[\]{},:]*[^\[\]{},:\s])?"
    each = re.sub(word, lambda found: found[0] if found[0].isascii() else f"'{found[0]}'", value)
    return f"{key}={each}" if parses(f"{key}={each}") else argument


def override(key: str, value: object) -> str:
    text = str(value)
    if re.fullmatch(r"[A-Za-z/][\w./+-]*", text, re.ASCII):
        return f"{key}={text}"
    return f"{key}={QuotedString(text, Quote.single).with_quotes()}"


def with_overrides(command: list[str], **values: object) -> list[str]:
    """Hydra wants all overrides side by side, so the new ones go where the old ones are."""
    kept = [part for part in command if part.partition("=")[0].lstrip("+") not in values]
    place = max((index + 1 for index, part in enumerate(kept) if index and is_override(part)), default=len(kept))
    return [*kept[:place], *(override(key, escaped(value)) for key, value in values.items()), *kept[place:]]


def is_override(argument: str) -> bool:
    return ("=" in argument or argument.startswith("~")) and not argument.startswith("-")


def as_text(command: list[str]) -> str:
    """For a shell."""
    if under_torchrun():
        return f"torchrun <its options> {_for_shell(command)}"
    python = Path(sys.executable)
    is_active = str(python.parent) == os.environ.get("PATH", "").partition(os.pathsep)[0]
    return _for_shell([python.name if is_active else str(python), *command])


def _for_shell(words: list[str]) -> str:
    """A control character leaves its quotes for $'...', so that it does not steer the terminal."""
    as_bytes = r"\x{:02x}".format
    return CONTROL.sub(lambda found: f"'$'{''.join(map(as_bytes, os.fsencode(found[0])))}''", shlex.join(words))


@contextmanager
def advising_on_a_stop(config: DictConfig) -> Iterator[None]:
    try:
        yield
    except SystemExit as stop:
        if stop.code in STOPPED and config.local_run_dir and os.environ.get("RANK", "0") == "0":
            folder = config.local_run_dir
            command = to_resume or (typed and with_overrides(typed, local_run_dir=folder, exp_name=config.exp_name))
            print(f"Stopped. To go on: {as_text(command) if command else f'run again with local_run_dir={folder}'}")
        raise
