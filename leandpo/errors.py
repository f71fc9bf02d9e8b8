"""The one exception that users are meant to read, and the checks that many options need."""

import difflib
import importlib
import re
from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any

# What steers a terminal, breaks a line or turns the direction of writing, and what no encoding can write.
CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """Text from a file or its name as one line that is safe to show, with control characters as Python writes them."""
    return CONTROL.sub(lambda found: ascii(found[0])[1:-1], str(text))


class UserError(Exception):
    """A fault the user can fix. The scripts print its message as one line, with no traceback."""

    def __str__(self) -> str:
        return "\n".join(map(printable, super().__str__().split("\n")))


class CannotResume(UserError):
    """The command is not that of the run. With these `overrides`, in a new folder, it can go on from there."""

    def __init__(self, message: str, overrides: dict[str, Any] | None = None, has_other_data: bool = False) -> None:
        super().__init__(message)
        self.overrides, self.has_other_data = overrides or {}, has_other_data


def refuse_if(condition: object, message: str) -> None:
    if condition:
        raise UserError(message)


def whole_number(key: str, value: Any, minimum: int) -> int:
    if type(value) is not int or value < minimum:
        raise UserError(f"{key} must be a whole number from {minimum} up, not {value!r}")
    return value


def true_or_false(key: str, value: Any) -> bool:
    if not isinstance(value, bool):  # the command line reads "no" as text, which would count as true
        raise UserError(f"{key} must be true or false, not {value!r}")
    return value


def require(extra: str, *packages: str) -> None:
    if missing := [package for package in packages if find_spec(package) is None]:
        raise UserError(f'this needs {" and ".join(missing)}: in the checkout, run pip install ".[{extra}]"')


def import_target(key: str, target: str) -> Any:
    """What a key such as loss._target_ names. Hydra's own look-up would log several lines before it raised."""
    try:
        module, _, name = target.rpartition(".")
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError) as error:
        hint = "Check the class's name." if isinstance(error, AttributeError) else "Is its folder on PYTHONPATH?"
        raise UserError(f"Cannot import {key}={target} ({error}). {hint}") from error


def did_you_mean(key: str, known: Iterable[str]) -> str:
    """A sentence to append, or "". It also finds a key in another group, and a short one from its initials."""
    known, name = sorted(set(known) - {key}), key.rpartition(".")[2]
    initials = "".join(word[:1] for word in name.split("_") if "_" in name)
    close = [each for each in known if each.rpartition(".")[2] in (name, initials)]
    close += difflib.get_close_matches(key, known, n=1, cutoff=0.7)
    return f" Did you mean {close[0]}?" if close else ""
