"""The disk cache of a frozen model's per-token log-probabilities.

A folder stands for one set of weights in one precision, and an entry's key is a hash of its example's tokens. Entries
come in Arrow files that never change once written, which lets runs share a folder without locks. A file is named
<random>-<forward pass>-<checksum>. It is used only by that forward pass, and once a sample has come out the same.
"""

import hashlib
import json
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice, product
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
import torch.distributed as dist
import transformers
from torch import Tensor

from leandpo import checksums, devices, migrate, provenance
from leandpo.batching import Batches
from leandpo.console import progress_of
from leandpo.errors import UserError
from leandpo.examples import Example
from leandpo.files import atomically
from leandpo.logprobs import Scorer
from leandpo.model.adapters import adapter_identity
from leandpo.model.precision import Precision, has_exact_keys
from leandpo.model.weights import Source
from leandpo.parallel import gather
from leandpo.provenance import added_by_fork
from leandpo.runtime.folders import make_folder
from leandpo.runtime.job import Job
from leandpo.runtime.settings import added_keys

KEY_BYTES = 16
# How far rounding alone may move a sample's values, as a share of their norm.
EXACT, ROUNDED = 2e-4, 1e-2  # in float32; with TF32 or half precision
# Now, as it was imported: the files may be edited later.
FORWARD_PASS = "".join(provenance.edits([provenance.FORWARD_PASS])) or "released"
SCHEMA = pa.schema({"key": pa.binary(KEY_BYTES), "logps": pa.list_(pa.float32())})
Batch = tuple[list[Example], bool]  # a global batch, and whether it is for training
Score = Callable[[list[Example], bool], list[np.ndarray]]  # to each example's values. All workers have to call it


def example_key(example: Example) -> bytes:
    return hashlib.sha256(json.dumps([example.prompt, example.responses]).encode()).digest()[:KEY_BYTES]


def rounding_of(scorer: Scorer) -> float:
    return ROUNDED if scorer.compute_dtype != torch.float32 or devices.uses_tf32(scorer.device) else EXACT


def folder_for(job: Job, kind: str, source: Source | None, scorer: Scorer, rounds_weights: bool, trainer: type) -> Path:
    """Stored caches are found by the text of these values, so neither their order nor their types may change."""
    config, adapter = job.config, adapter_identity(job.config, source)
    weights = (config.run_info.fingerprints[kind], len(job.tokenizer), transformers.__version__)
    precision = (Precision.of_reference(config.model), rounds_weights, scorer.device.type)
    identity: list[object] = [weights, adapter, precision]
    identity += ["tf32"] if scorer.compute_dtype == torch.float32 and devices.uses_tf32(scorer.device) else []
    identity += ["own adapter"] if all(adapter) and source != job.policy else []
    identity += ["exact keys"] if has_exact_keys(scorer.model.config, scorer.compute_dtype) else []
    # A fork's trainer may change the model, by less than a sample could tell from rounding.
    if rounding_of(scorer) == ROUNDED and (statements := added_by_fork(trainer)):
        identity += [sorted(text for _, text in statements), added_keys(config)]
    return job.cache_dir / "reference-v1" / hashlib.sha256(repr(tuple(identity)).encode()).hexdigest()[:32]


class ReferenceCache:
    """The entries of some files, memory-mapped. Where two hold the same key, the earlier file wins."""

    def __init__(self, files: Sequence[Path]) -> None:
        checksums.watched |= {file: file.stem.rpartition("-")[2] for file in files}
        tables = [pa.ipc.open_file(pa.memory_map(str(file))).read_all() for file in files]
        table = pa.concat_tables([SCHEMA.empty_table(), *tables])
        keys = np.array(table["key"].to_numpy(), dtype=f"S{KEY_BYTES}")
        self.order = keys.argsort(kind="stable")
        self.sorted_keys, self.logps = keys[self.order], table["logps"]
        self.file_of_row = np.repeat(np.arange(len(files)), [len(each) for each in tables])

    def rows_of(self, example: Example) -> list[int]:
        key = np.array(example_key(example), dtype=self.sorted_keys.dtype)
        return self.order[self.sorted_keys.searchsorted(key) : self.sorted_keys.searchsorted(key, "right")].tolist()

    def read_rows(self, rows: Iterable[int]) -> np.ndarray:
        return np.concatenate([self.logps[row].values.to_numpy() for row in rows])

    def read(self, examples: Sequence[Example]) -> Tensor:
        """[n] for the examples' response tokens."""
        if not all(rows := list(map(self.rows_of, examples))):
            raise UserError(
                "the reference pass saw other batches than training does. Seed what is random in your Batches; "
                "or, if training decides which examples come, set known_in_advance = False on it"
            )
        return torch.from_numpy(self.read_rows(each[0] for each in rows))


@torch.no_grad()
def fill(
    folder: Path, held_out: list[list[Example]], batches: Batches, score: Score, rounding: float, label: str
) -> ReferenceCache:
    """Before training, score whatever the run will use and the cache lacks, in the run's own micro-batches.

    They fit in memory, they round as the policy's first pass will, and they come out the same if a resumed run has to
    compute them again.
    """
    is_main, schedule = dist.get_rank() == 0, batches.schedule
    if type(batches) is Batches:  # a whole epoch has every example
        end = schedule.first_whole_epoch + schedule.epoch_size
        schedule = replace(schedule, n_examples=min(schedule.n_examples, end))

    def in_order() -> Iterator[Batch]:
        yield from ((batch, False) for batch in held_out)
        yield from ((batch, True) for batch in islice(batches.starting_at(schedule.start.updates), len(schedule)))

    # One view for all workers, while other runs may be writing. Over NFS a look would also hide files to come.
    files = gather(_whole_files(folder) if is_main else [])[0]
    files = files and _proven(files, in_order(), score, rounding)
    cache, computed, written_at = ReferenceCache(files), set[bytes](), time.monotonic()
    unwritten: dict[bytes, np.ndarray] = {}
    total = sum(map(len, held_out)) + schedule.n_new_examples
    with progress_of(label, "example", total=total, disable=not (is_main and total)) as bar:
        for batch, train in in_order():
            lacking = {example_key(example): example for example in batch if not cache.rows_of(example)}
            if missing := {key: example for key, example in lacking.items() if key not in computed}:
                computed |= missing.keys()
                values = score(list(missing.values()), train)
                unwritten |= dict(zip(missing, values, strict=True)) if is_main else {}
            if unwritten and time.monotonic() - written_at > 60:  # so that an interruption loses little
                files.append(_write(folder, unwritten))
                unwritten, written_at = {}, time.monotonic()
            bar.update(len(batch))
    files += [_write(folder, unwritten)] if unwritten else []
    if is_main:
        print(f"{label} log-probabilities: {len(computed)} examples computed, any others were cached.")
    return ReferenceCache(gather(files)[0])


def _whole_files(folder: Path) -> list[Path]:
    migrate.reference_files(folder)
    files = []
    for file in sorted(folder.glob(f"*-{FORWARD_PASS}-*.arrow")):
        with suppress(FileNotFoundError):  # another run has just removed it
            if file.stem.endswith(f"-{checksums.hash_of(file)}"):
                files.append(file)
            else:
                print(f"{file} was damaged, so its values are computed again.")
                file.unlink()
    return files


def _proven(files: list[Path], batches: Iterable[Batch], score: Score, rounding: float) -> list[Path]:
    """Those whose values come out the same today, in the batches with their longest prompt and longest response."""
    cache, records = ReferenceCache(files), dict[tuple[int, str], tuple[int, Batch]]()
    for batch in batches:
        for example in batch[0]:
            lengths = {"prompt": len(example.prompt), "response": max(map(len, example.responses))}
            for key in product(cache.file_of_row[cache.rows_of(example)].tolist(), lengths):
                if key not in records or lengths[key[1]] > records[key][0]:
                    records[key] = lengths[key[1]], batch
    agrees: dict[int, bool] = {}
    for (number, _), (_, (examples, train)) in sorted(records.items()):
        fresh = zip(map(cache.rows_of, examples), score(examples, train), strict=True)
        own = {row: values for rows, values in fresh for row in rows if cache.file_of_row[row] == number}
        stored, now = cache.read_rows(own), np.concatenate(list(own.values()))
        is_close = stored.shape == now.shape and np.linalg.norm(stored - now) <= rounding * np.linalg.norm(now)
        agrees[number] = agrees.get(number, True) and bool(is_close)
    return [files[number] for number in agrees if agrees[number]]


def _write(folder: Path, entries: dict[bytes, np.ndarray]) -> Path:
    name = f"{uuid.uuid4().hex}-{FORWARD_PASS}"
    with atomically(unnamed := make_folder(folder) / f"{name}.tmp") as unfinished:
        with open(unfinished, "wb") as sink, pa.ipc.new_file(sink, SCHEMA) as writer:
            writer.write_table(pa.table([list(entries), list(entries.values())], schema=SCHEMA))
        checksum = checksums.hash_of(unfinished)
    return unnamed.rename(folder / f"{name}-{checksum}.arrow")
