"""Where the project's own files are, how to write one so that it is whole or absent, and how to read one back."""

import errno
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf

from leandpo.errors import UserError

PACKAGE = Path(__file__).parent
ROOT = PACKAGE / "app" if (PACKAGE / "app").is_dir() else PACKAGE.parent  # of the scripts: in a wheel, or a checkout
CONFIG_FOLDER = ROOT / "config"
ADVICE = {
    **dict.fromkeys([errno.ENOSPC, errno.EDQUOT, errno.EFBIG], "Make room on that disk, then repeat the command"),
    **dict.fromkeys([errno.EROFS, errno.EACCES, errno.EPERM], "Change its permissions, or use another folder"),
    **dict.fromkeys([errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ENAMETOOLONG], "Choose another path"),
    **dict.fromkeys([errno.EIO, errno.ESTALE], "Check that disk, then repeat the command"),
}


class CannotWrite(UserError, OSError):
    pass


@contextmanager
def explaining_file_errors() -> Iterator[None]:
    """Those that come of the user's disk become one line. The others may be bugs, and keep their traceback."""
    try:
        yield
    except OSError as error:
        if error.errno not in ADVICE:
            raise
        where = error.filename or "a file in the run or cache folder"
        raise UserError(f"cannot use {where}: {error.strerror}. {ADVICE[error.errno]}") from None


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """A failed write does not say which file it was."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if not is_failed_write(error):
            raise
        advice = ADVICE.get(getattr(error, "errno", 0), "Is the disk full, or the folder read-only?")
        cause = getattr(error, "strerror", None) or str(error).splitlines()[0]
        raise CannotWrite(f"cannot write {path}: {cause}. {advice}") from None


def is_failed_write(error: BaseException) -> bool:
    return isinstance(error, OSError) or "(os error " in str(error)  # as safetensors and tokenizers put it


@contextmanager
def atomically(path: Path, unfinished: Path | None = None) -> Iterator[Path]:
    """Yields a place to write, which then becomes `path`. If it is large, name it, so that kills do not leave many."""
    unfinished = unfinished or path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with writing_to(path):
            yield unfinished
            publish(unfinished, path)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)
        with suppress(OSError):
            unfinished.unlink()


def publish(unfinished: Path, path: Path) -> None:
    for each in [*unfinished.rglob("*"), unfinished]:
        flush(each)
    unfinished.replace(path)
    flush(path.parent)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def follow_umask(folder: Path) -> None:
    """safetensors makes its files private. The folder's own mode shows what the umask allows."""
    mode = folder.stat().st_mode & 0o666
    for file in folder.glob("*.safetensors"):
        with suppress(OSError):  # some file systems have no modes
            file.chmod(mode)


def read_json(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except (ValueError, RecursionError):
        raise UserError(f"{file} is damaged: it is not valid JSON. Restore it from a copy") from None


def read_yaml(file: Path) -> Any:
    """One that we wrote. Those are resolved, so they have no need to read the reader's environment."""
    try:
        text = file.read_text(encoding="utf-8")
        tree = OmegaConf.create(text)
    except (yaml.YAMLError, ValueError, AssertionError, RecursionError):
        tree = None
    if not isinstance(tree, DictConfig) or not text.endswith("\n"):
        raise UserError(f"{file} is damaged. Restore it from a copy")
    if _calls_a_resolver(OmegaConf.to_container(tree)):
        raise UserError(f"{file} calls a resolver, as in ${{oc.env:...}}: write the value in its place")
    return tree


def _calls_a_resolver(tree: Any) -> bool:
    if isinstance(tree, dict | list):
        return any(map(_calls_a_resolver, tree.values() if isinstance(tree, dict) else tree))
    return bool(re.search(r"(?<!\\)(\\\\)*\$\{[^}]*:", str(tree)))  # an odd number of backslashes makes it text


def sound_lines(log: Path, size: int | None = None) -> bytes:
    """The whole records among the first bytes of a JSONL file that we wrote."""
    text = log.read_bytes()[:size] if log.exists() else b""
    sound = b"".join(line for line in text.splitlines(keepends=True) if line.endswith(b"}\n") and b"\0" not in line)
    if len(sound) < (len(text) if size is None else size):
        print(f"WARNING: {log} was damaged, and has lost lines.")
    return sound
