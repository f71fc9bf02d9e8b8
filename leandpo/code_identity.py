"""Hashes of the code that decides a number. Comments, docstrings, layout and a file's place are no part of them."""

import ast
import functools
import hashlib
import importlib
import inspect
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from importlib.util import resolve_name
from pathlib import Path
from types import ModuleType

FORWARD_PASS = ("leandpo.logprobs", "leandpo.packing", "leandpo.attention", "leandpo.long_attention", "leandpo.head")
# Of the forward pass and of the sampler. Put in new ones after a change that moves no number beyond rounding.
RELEASED = ("26e373e666c9eabf", "32eb13f64b46824b")
# A run resumes only under the code that began it. Raise this after a refactoring, which then counts as no edit.
RELEASE = "3"
STANDARD_LIBRARY = sysconfig.get_path("stdlib")
DEFINITIONS = (ast.ClassDef, ast.FunctionDef)


def edits() -> list[str]:
    identities = of_forward_pass(), of_modules(map(importlib.import_module, ("leandpo.sampling", "leandpo.kv_cache")))
    return list(filter(unless_released, identities))


def of_forward_pass() -> str:
    return of_modules(map(importlib.import_module, FORWARD_PASS))


def unless_released(identity: str) -> str | None:
    """For a cache's key, which then stays the same through every release that keeps the numbers."""
    return None if identity in RELEASED else identity


def of_modules(modules: Iterable[ModuleType]) -> str:
    return _digest(_text(_tree(module)) for module in modules)


def of_class(kind: type, without: tuple[str, ...] = ()) -> str:
    """Of the class and whatever it names outside libraries, so another class in the same file changes nothing."""
    return _digest(code for codes in reach(kind, without).values() for code in codes)


def of_name(module: ModuleType, name: str) -> str:
    """The same for whatever a module has under a name, such as a function."""
    reached = _reach_from([(module, name)], module.__name__.partition(".")[0])
    return _digest(code for codes in reached.values() for code in codes)


def statements_in(source: str) -> set[str]:
    """In the form in which `reach` gives them."""
    return set(map(_text, _parse(source).body))


def reach(kind: type, without: tuple[str, ...] = ()) -> dict[tuple[ModuleType, str], list[str]]:
    """The top-level statements behind each (module, name) that a class leads to, `without` some packages."""
    bases = [(sys.modules.get(base.__module__), base.__qualname__.partition(".")[0]) for base in kind.__mro__]
    return _reach_from(bases, kind.__module__.partition(".")[0], without)


def _reach_from(
    waiting: list[tuple[ModuleType | None, str]], home: str, without: tuple[str, ...] = ()
) -> dict[tuple[ModuleType, str], list[str]]:
    found: dict[tuple[ModuleType, str], list[str]] = {}
    while waiting:
        module, name = waiting.pop()
        if module is None or (module, name) in found:
            continue
        package = module.__name__.partition(".")[0]
        if package in without or (is_library(module) and package not in (home, "leandpo")):
            continue
        for star in _tree(module).body:
            if isinstance(star, ast.ImportFrom) and star.names[0].name == "*":
                waiting.append((_origin(star, module), name))
        statements = [statement for statement in _tree(module).body if name in _bound_by(statement)]
        found[module, name] = [_text(each) for each in statements if not _is_import(each)]
        for node in (node for statement in statements for node in ast.walk(statement)):
            if isinstance(node, ast.Name):
                waiting.append((module, node.id))
            elif isinstance(node, ast.Attribute) and (owner := _module_named(node.value, module)):
                waiting.append((owner, node.attr))
            elif isinstance(node, ast.ImportFrom):
                origin = _origin(node, module)
                is_whole = node not in statements  # inside a function, or a condition
                waiting += [(origin, each.name) for each in node.names if is_whole or name in (each.name, each.asname)]
    return found


def is_library(module: ModuleType) -> bool:
    file = getattr(module, "__file__", None)
    if not file or {"site-packages", "dist-packages"} & set(Path(file).parts):
        return True
    return Path(file).is_relative_to(STANDARD_LIBRARY)


def _origin(statement: ast.ImportFrom, module: ModuleType) -> ModuleType | None:
    return sys.modules.get(resolve_name("." * statement.level + (statement.module or ""), module.__package__))


def _module_named(node: ast.expr, module: ModuleType) -> ModuleType | None:
    owner = _module_named(node.value, module) if isinstance(node, ast.Attribute) else module
    value = vars(owner).get(getattr(node, "attr", getattr(node, "id", ""))) if owner else None
    return value if isinstance(value, ModuleType) else None


def _is_import(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Import | ast.ImportFrom)


def _bound_by(node: ast.AST) -> Iterator[str]:
    """The names that a statement defines, or changes a part of."""
    if isinstance(node, DEFINITIONS):
        yield node.name
    elif isinstance(node, ast.alias):
        yield node.asname or node.name
    elif isinstance(getattr(node, "ctx", None), ast.Store):
        yield from (part.id for part in ast.walk(node) if isinstance(part, ast.Name))
    else:
        for child in ast.iter_child_nodes(node):
            yield from _bound_by(child)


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


def _digest(parts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(sorted(parts)).encode()).hexdigest()[:16]
