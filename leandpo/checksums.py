"""Hashes of values and of files. To show damage, a stored folder's checksums.json has one for each file in it."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import xxhash

from leandpo.errors import UserError
from leandpo.files import atomically, read_json

FILE = "checksums.json"
PIECE, BUFFER = 2**24, 2**18  # bytes. Stored checksums depend on the first
known: dict[tuple, str] = {}  # so that a file is read again only once it has been written to
# Of the caches' files that are memory-mapped, where damage would reach a run long after they were checked.
watched: dict[Path, str] = {}


def stable_hash(value: object) -> int:
    """In [0, 2**63)."""
    return int.from_bytes(hashlib.blake2b(ascii(value).encode(), digest_size=8).digest()) >> 1


def short_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24]


def hash_of(file: Path) -> str:
    return _remembered(_xxh3_in_pieces, file)


def sha256_of(file: Path) -> bytes:
    """Slower, for identities."""
    return bytes.fromhex(_remembered(_sha256, file))


def of_files(folder: Path, names: Iterable[str]) -> dict[str, str]:
    return {name: hash_of(folder / name) for name in sorted(names)}


def _remembered(compute: Callable[[Path], str], file: Path) -> str:
    status = file.stat()
    version = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    key = compute.__name__, str(file.absolute()), version
    if key not in known:
        known[key] = compute(file)
    return known[key]


def _sha256(file: Path) -> str:
    with open(file, "rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def _xxh3_in_pieces(file: Path) -> str:
    """A hash of its pieces' hashes, so that several cores share one large file."""

    def of_piece(start: int) -> bytes:
        digest, buffer = xxhash.xxh3_64(), memoryview(bytearray(BUFFER))
        with open(file, "rb") as opened:
            opened.seek(start)
            while opened.tell() < start + PIECE and (n_read := opened.readinto(buffer)):
                digest.update(buffer[:n_read])
        return digest.digest()

    with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
        return xxhash.xxh3_64_hexdigest(b"".join(pool.map(of_piece, range(0, file.stat().st_size, PIECE))))


def files_in(folder: Path) -> list[str]:
    return [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file() and path.name != FILE]


def write(folder: Path, checksums: dict[str, str]) -> None:
    with atomically(folder / FILE) as unfinished:
        unfinished.write_text(json.dumps(checksums, indent=1))


def read(folder: Path) -> dict[str, str]:
    """Empty for a folder that has none."""
    return read_json(folder / FILE) if (folder / FILE).exists() else {}


def find_damage(folder: Path, unused: tuple[str, ...] = ()) -> Path | None:
    """The first file that is not as it was written, apart from those whose names start with one of `unused`.

    People edit a model's settings on purpose, so JSON passes while it is valid, as damage never leaves it.
    """
    try:
        expected = {name: checksum for name, checksum in read(folder).items() if not name.startswith(unused)}
    except UserError:
        return folder / FILE
    found = of_files(folder, (name for name in expected if (folder / name).is_file()))
    changed = (folder / name for name in expected if found.get(name) != expected[name])
    return next((file for file in changed if not _may_be_edited(file)), None)


def _may_be_edited(file: Path) -> bool:
    if file.suffix == ".json":
        with suppress(OSError, ValueError):
            return bool(json.loads(file.read_bytes()))
    return file.name == "README.md"  # nothing reads it


def check_watched() -> None:
    for file, checksum in watched.items():
        with suppress(FileNotFoundError):  # a deleted file stays mapped
            if hash_of(file) != checksum:
                raise UserError(f"{file} was damaged while this run used it. Repeat the command, which rebuilds it")
