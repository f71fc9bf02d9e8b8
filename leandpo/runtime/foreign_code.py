"""A stored config is data, and may be a stranger's. What it names is imported only from the reader's own places."""

import inspect
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from hydra.utils import get_method

from leandpo.errors import UserError
from leandpo.provenance import is_library


def why_not_import(target: str, folders: Sequence[Path]) -> str | None:
    """Found without importing anything. `folders` are the stranger's."""
    parts = target.split(".")
    if parts[0] in sys.stdlib_module_names:
        return "it is in the standard library"
    if "__main__" in parts or not all(part.isidentifier() for part in parts):
        return "it is no function's name"
    for place in _places(parts):
        if folder := next((each for each in folders if place.resolve().is_relative_to(each.resolve())), None):
            return f"it lies in {folder}"
    return None


def _places(parts: list[str]) -> Iterator[Path]:
    """The files and folders that importing a dotted name goes through."""
    spec = find_spec(parts[0])
    for part in [*parts[1:], None]:
        if spec is None:
            return
        folders = list(spec.submodule_search_locations or [])
        yield from map(Path, [*folders, *([spec.origin] if spec.origin and spec.has_location else [])])
        spec = PathFinder.find_spec(part, folders) if part and folders else None


def check_loader(loader: str, folders: Sequence[Path], way_out: str) -> None:
    if not (reason := why_not_import(loader, folders)):
        print(f"Running the loader {loader}, which the config of {folders[0]} names.", flush=True)
        reason = _why_not_call(loader)
    if reason:
        raise UserError(
            f"{folders[0]} names the loader {loader}, which is not run: {reason}. If you trust it, {way_out}"
        )


def _why_not_call(loader: str) -> str | None:
    """The config also chooses the argument, and one's own module leads to all that it imports."""
    try:
        function = get_method(loader)
    except (ImportError, ValueError):
        raise UserError(f"cannot import the loader {loader}: is its folder on PYTHONPATH?") from None
    function = getattr(function, "func", function)
    module = inspect.getmodule(function)
    package = module.__name__.partition(".")[0] if module else "builtins"
    if module is None or package in sys.stdlib_module_names:
        return "it is in the standard library"
    if (is_library(module) or package == "leandpo") and not (
        inspect.isfunction(function) and list(inspect.signature(function).parameters)[:1] == ["split"]
    ):
        return "it is a library's function, and takes no split"
    return None
