"""Which code gave a number: its identity, and what a run folder records of it and of the machine at each start.

An identity is a hash of syntax trees, so comments, docstrings, layout and a file's place are no part of it.
"""

import ast
import functools
import hashlib
import inspect
import json
import os
import platform
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import distributions
from importlib.util import resolve_name
from pathlib import Path
from types import ModuleType
from typing import Any

from hydra.core.hydra_config import HydraConfig

from leandpo import devices
from leandpo.files import PACKAGE, ROOT, atomically, sound_lines
from leandpo.redaction import redacted

FORWARD_PASS = [PACKAGE / f"{name}.py" for name in ("logprobs", "packing", "attention", "recurrent", "head")]
SAMPLER = [PACKAGE / "sampling.py"]
LOOP = [ROOT / "trainers.py", *(PACKAGE / f"{name}.py" for name in ("batching", "optimizers", "reference"))]
# Of the forward pass and of the sampler. After a change that moves no number beyond rounding, put in what
# `edits()` returns, so that the caches still hit.
RELEASED = ("4647f1ea812d1a2d", "f8751bc9c41510cb")
# A run resumes only under the code that began it. Raise this after a refactoring, which then counts as no edit.
RELEASE = "7"
STANDARD_LIBRARY = sysconfig.get_path("stdlib")
DEFINITIONS = (ast.ClassDef, ast.FunctionDef)
STARTS, DIFF, OUTSIDE = "starts.jsonl", "code.diff", "code"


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


# ---- The record of a start


def statements_of(kind: type, without: tuple[str, ...] = ()) -> list[tuple[ModuleType, str]]:
    return statements_behind(sys.modules[kind.__module__], kind.__qualname__.partition(".")[0], without)


def added_by_fork(trainer: type) -> list[tuple[ModuleType, str]]:
    """The built-in trainers all give the same numbers, so they have one identity."""
    return statements_of(trainer, without=("leandpo", "trainers"))


class Code:
    """Taken as a run begins, since the files may be edited while it tokenises."""

    def __init__(self, loss: type, trainer: type, samples: bool = False, reward: Any = None, optimizer: type = object):
        """`reward` is a reward function's module and name."""
        parts = {"loss": statements_of(loss), "trainer": added_by_fork(trainer)}
        parts |= {"reward function": statements_behind(*reward)} if reward else {}
        parts |= {} if is_library(sys.modules[optimizer.__module__]) else {"optimiser": statements_of(optimizer)}
        files = {"forward pass": FORWARD_PASS, "training loop": LOOP}
        files |= {"sampler": [*SAMPLER, PACKAGE / "online.py"]} if samples else {}
        self.identity = {"release": RELEASE} | {part: of_files(own) for part, own in files.items()}
        self.identity |= {part: digest(text for _, text in own) for part, own in parts.items()}
        # Each part's statements that lie outside the checkout, where no upgrade changes them.
        self.own = {part: {(_path(m), text) for m, text in own if _is_outside(m)} for part, own in parts.items()}
        packages = {module.__name__.partition(".")[0] for own in parts.values() for module, _ in own}
        self.outside = {}  # the text of those packages' modules, by their importable paths
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] in packages and _is_outside(module):
                self.outside[_path(module)] = Path(str(module.__file__)).read_text(encoding="utf-8", errors="replace")

    def edited_since(self, run_dir: Path) -> list[str]:
        """The parts with a statement that the run's copies of its module lack. For identities that tell nothing."""
        folders = [run_dir / OUTSIDE, *run_dir.glob(f"{OUTSIDE}.from-*")]

        def is_new(path: str, text: str) -> bool:
            copies = [folder / path for folder in folders if (folder / path).exists()]
            return bool(copies) and not any(text in statements_in(copy.read_text()) for copy in copies)

        return [part for part, statements in self.own.items() if any(is_new(*each) for each in statements)]


def _path(module: ModuleType) -> str:
    file = Path(str(module.__file__))
    return str(Path(*file.parts[-(module.__name__.count(".") + 1 + (file.name == "__init__.py")) :]))


def _is_outside(module: ModuleType) -> bool:
    file = Path(getattr(module, "__file__", None) or "").resolve()
    return file.suffix == ".py" and not is_library(module) and not file.is_relative_to(ROOT.resolve())


def git(*arguments: str) -> str:
    """Nothing if this is no checkout. An installed copy may lie inside someone else's repository."""
    if (ROOT / ".git").exists():
        with suppress(OSError):
            output = subprocess.run(["git", "--literal-pathspecs", *arguments], cwd=ROOT, capture_output=True).stdout
            return output.decode(errors="surrogateescape")
    return ""


def uncommitted_changes() -> str:
    """To the text files that git tracks, and the new files that this run uses. `git apply` takes it."""

    def names(*arguments: str) -> list[str]:
        return git(*arguments, "-z").split("\0")[:-1]

    diff = ("diff", "--no-color", "--no-ext-diff", "--no-textconv", "--no-renames")
    counts = (line.split("\t", 2) for line in names(*diff, "HEAD", "--numstat", "--diff-filter=a"))
    changed = [name for added, _, name in counts if added != "-"]
    files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    imported = set(map(os.path.realpath, filter(None, files)))
    choices = HydraConfig.get().runtime.choices if HydraConfig.initialized() else {}
    composed = tuple(f"/{group}/{choice}.yaml" for group, choice in choices.items())
    new = names(*diff, "HEAD", "--name-only", "--diff-filter=A") + names("ls-files", "--others", "--exclude-standard")
    new = [name for name in new if str(ROOT.resolve() / name) in imported or f"/{name}".endswith(composed)]

    patch = (*diff, "-U3", "--src-prefix=a/", "--dst-prefix=b/")
    parts = [git(*patch, "HEAD", "--", *changed)] if changed else []
    return "".join(parts + [git(*patch, "--no-index", "--", os.devnull, name) for name in sorted(new)])


def record_start(run_dir: Path, code: Code, diff: str, examples: int, revisions: dict[str, str]) -> None:
    """A run that starts from nothing replaces the records. One that resumes keeps its code beside them."""
    suffix = f".from-{examples}" if examples else ""
    texts = {f"{OUTSIDE}{suffix}/{name}": text for name, text in code.outside.items()}
    texts |= {f"{DIFF}{suffix}": diff} if diff else {}
    if any(redacted(text) != text for text in texts.values()):
        print("WARNING: your uncommitted code holds what looks like a secret. The run folder's copy leaves that out.")
    (run_dir / f"{DIFF}{suffix}").unlink(missing_ok=True)
    for name, text in texts.items():
        (run_dir / name).parent.mkdir(parents=True, exist_ok=True)
        with atomically(run_dir / name) as unfinished:
            unfinished.write_bytes(redacted(text).encode(errors="surrogateescape"))
    start = {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "examples": examples,
        "command": list(map(redacted, sys.argv)),
        "cwd": os.getcwd(),
        "git_commit": git("rev-parse", "HEAD").strip() or None,
        "code": code.identity,
        "code_files": sorted(texts),
        "hub_revisions": revisions,
        "python": platform.python_version(),
        "packages": installed_packages(),
        "hardware": {"system": platform.platform(), **devices.describe_machine()},
    }
    earlier = sound_lines(run_dir / STARTS) if examples else b""
    with atomically(run_dir / STARTS) as unfinished:
        unfinished.write_bytes(earlier + f"{json.dumps(start)}\n".encode())


@functools.cache
def installed_packages() -> dict[str, str]:
    """Of two copies, the one that is imported."""
    metadata = reversed([package.metadata for package in distributions()])
    return dict(sorted({each["Name"]: each["Version"] for each in metadata if each and "Name" in each}.items()))
