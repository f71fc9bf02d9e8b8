"""Hashes of the code that decides a number. Comments, docstrings, layout and a file's place are no part of them."""

import ast
import functools
import hashlib
import inspect
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from importlib.util import resolve_name
from pathlib import Path
from types import ModuleType

from leandpo.files import PACKAGE, ROOT

FORWARD_PASS = [PACKAGE / f"{name}.py" for name in ("logprobs", "packing", "attention", "head")]
SAMPLER = [PACKAGE / f"{name}.py" for name in ("sampling", "kv_cache")]
LOOP = [ROOT / "trainers.py", *(PACKAGE / f"{name}.py" for name in ("batching", "optimizers", "reference"))]
# Of the forward pass and of the sampler. Put in new ones after a change that moves no number beyond rounding.
RELEASED = ("442912e278238822", "dcd31df91dcd24a3")
# A run resumes only under the code that began it. Raise this after a refactoring, which then counts as no edit.
RELEASE = "4"
STANDARD_LIBRARY = sysconfig.get_path("stdlib")
DEFINITIONS = (ast.ClassDef, ast.FunctionDef)


def edits(parts: Iterable[list[Path]] = (FORWARD_PASS, SAMPLER)) -> list[str]:
    """For a cache's key, which then stays the same through every release that keeps the numbers."""
    return [identity for identity in map(of_files, parts) if identity not in RELEASED]


def of_files(files: Iterable[Path]) -> str:
    return digest(_text(_parse(file.read_text(encoding="utf-8"))) for file in files)


def of_name(module: ModuleType, name: str) -> str:
    return digest(text for _, text in statements_behind(module, name))


def digest(parts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(sorted(parts)).encode()).hexdigest()[:16]


def statements_in(source: str) -> list[str]:
    return list(map(_text, _parse(source).body))


def statements_behind(home: ModuleType, name: str, without: tuple[str, ...] = ()) -> list[tuple[ModuleType, str]]:
    """The top-level statements that a name leads to, outside libraries and the packages in `without`.

    So another class in the same file changes nothing. The name "*" stands for a whole module.
    """
    found, seen = [], set()
    waiting: list[tuple[ModuleType | None, str]] = [(home, name)]
    while waiting:
        module, name = waiting.pop()
        if module is None or (module, name) in seen or module.__name__.partition(".")[0] in without:
            continue
        seen.add((module, name))
        if module is not home and is_library(module) and not module.__name__.startswith("leandpo."):
            continue
        for statement in _tree(module).body:
            if name != "*" and not {name, "*"} & _bound_by(statement):
                continue
            is_import = isinstance(statement, ast.Import | ast.ImportFrom)
            found += [] if is_import else [(module, _text(statement))]
            for node in ast.walk(statement):
                if isinstance(node, ast.Name):
                    waiting.append((module, node.id))
                elif isinstance(node, ast.Import | ast.ImportFrom):
                    waiting += _imported_by(node, module, name if is_import else "*")
    return found


def is_library(module: ModuleType) -> bool:
    file = getattr(module, "__file__", None)
    if not file or {"site-packages", "dist-packages"} & set(Path(file).parts):
        return True
    return Path(file).is_relative_to(STANDARD_LIBRARY)


def _imported_by(node: ast.Import | ast.ImportFrom, module: ModuleType, wanted: str) -> Iterator[tuple]:
    for alias in node.names:
        if wanted != "*" and not {wanted, "*"} & _bound_by(alias):
            continue
        if isinstance(node, ast.Import):
            yield sys.modules.get(alias.name), "*"
        else:
            origin = resolve_name("." * node.level + (node.module or ""), module.__package__)
            yield sys.modules.get(f"{origin}.{alias.name}"), "*"
            yield sys.modules.get(origin), wanted if alias.name == "*" else alias.name


@functools.cache
def _bound_by(node: ast.AST) -> set[str]:
    """The names that a statement defines, or changes a part of."""
    if isinstance(node, DEFINITIONS):
        return {node.name}
    if isinstance(node, ast.alias):
        return {node.asname or node.name.partition(".")[0]}
    if isinstance(getattr(node, "ctx", None), ast.Store):
        return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}
    return set().union(*map(_bound_by, ast.iter_child_nodes(node)))


def _tree(module: ModuleType) -> ast.Module:
    try:
        return _parse(inspect.getsource(module))
    except (OSError, TypeError, SyntaxError):  # such as a notebook's
        return _parse("")


@functools.cache
def _parse(source: str) -> ast.Module:
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, (ast.Module, *DEFINITIONS)) and ast.get_docstring(node) is not None:
            del node.body[0]
    return tree


@functools.cache
def _text(tree: ast.AST) -> str:
    """Unlike ast.dump and ast.unparse, it is the same in every version of Python."""

    def plain(part: object) -> object:
        if isinstance(part, ast.AST):
            fields = [(name, value) for name, value in ast.iter_fields(part) if value is not None and value != []]
            return type(part).__name__, [(name, plain(value)) for name, value in fields]
        return list(map(plain, part)) if isinstance(part, list) else part

    return ascii(plain(tree))
