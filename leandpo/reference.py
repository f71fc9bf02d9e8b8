"""The disk cache of the reference's per-token log-probabilities.

A folder stands for one set of weights in one precision, and an entry's key is a hash of its example's tokens, so
nothing can go stale. Entries come in Arrow files that never change once written, which lets runs share a folder
without locks.
"""

import hashlib
import json
import os
import time
import uuid
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from leandpo.examples import Example

FORMAT_VERSION = 1
KEY_BYTES = 16
SCHEMA = pa.schema({"key": pa.binary(KEY_BYTES), "logps": pa.list_(pa.float32())})


def example_key(example: Example) -> bytes:
    return hashlib.sha256(json.dumps([example.prompt, example.responses]).encode()).digest()[:KEY_BYTES]


def cache_folder(cache_dir: Path, *identity: object) -> Path:
    return cache_dir / f"reference-v{FORMAT_VERSION}" / hashlib.sha256(repr(identity).encode()).hexdigest()[:32]


def cache_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.arrow"))


def write_entries(folder: Path, entries: dict[bytes, np.ndarray]) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    unfinished = folder / f"{uuid.uuid4().hex}.tmp"
    with open(unfinished, "wb") as file:
        with pa.ipc.new_file(file, SCHEMA) as writer:
            writer.write_table(pa.table([list(entries), list(entries.values())], schema=SCHEMA))
        file.flush()
        os.fsync(file.fileno())
    return unfinished.rename(unfinished.with_suffix(".arrow"))


def fill(
    folder: Path,
    files: list[Path],
    batches: Iterable[tuple[list[Example], bool]],
    score: Callable[[list[Example], bool], dict[bytes, np.ndarray]],
    advance: Callable[[int], object],
) -> int:
    """Score the examples of each (batch, is for training) that `files` lack, and add files. Returns how many it was."""
    cache, computed = ReferenceCache(files), set[bytes]()
    unwritten: dict[bytes, np.ndarray] = {}
    written_at = time.monotonic()
    for batch, train in batches:
        by_key = {example_key(example): example for example in batch}
        if missing := {key: example for key, example in by_key.items() if key not in computed and example not in cache}:
            computed |= missing.keys()
            unwritten |= score(list(missing.values()), train)
        if unwritten and time.monotonic() - written_at > 60:  # so that an interruption loses little
            files.append(write_entries(folder, unwritten))
            unwritten, written_at = {}, time.monotonic()
        advance(len(batch))
    if unwritten:
        files.append(write_entries(folder, unwritten))
    return len(computed)


class ReferenceCache:
    """The entries of some files, memory-mapped. Where two hold the same key, the earlier file wins."""

    def __init__(self, files: Sequence[Path]) -> None:
        tables = [pa.ipc.open_file(pa.memory_map(str(file))).read_all() for file in files]
        table = pa.concat_tables([SCHEMA.empty_table(), *tables])
        self.logps = table["logps"]
        keys = np.array(table["key"].to_numpy(), dtype=f"S{KEY_BYTES}")
        self.sorted_keys, self.rows = np.unique(keys, return_index=True)

    def _row(self, example: Example) -> int | None:
        key = np.array(example_key(example), dtype=self.sorted_keys.dtype)
        place = int(np.searchsorted(self.sorted_keys, key))
        return int(self.rows[place]) if place < len(self.rows) and self.sorted_keys[place] == key else None

    def __contains__(self, example: Example) -> bool:
        return self._row(example) is not None

    def read(self, examples: Sequence[Example]) -> Tensor:
        """[n] for the examples' response tokens."""
        return torch.from_numpy(np.concatenate([self.logps[self._row(e)].values.to_numpy() for e in examples]))
