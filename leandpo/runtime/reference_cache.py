"""The disk cache of the reference's per-token log-probabilities.

A folder stands for one set of weights in one precision, and an entry's key is a hash of its example's tokens. Entries
come in Arrow files that never change once written, which lets runs share a folder without locks. A file is named
<random>-<forward pass>-<checksum>. It is used only by that forward pass, and once a sample has come out the same.
"""

import hashlib
import json
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import torch
import torch.distributed as dist
import transformers
from torch import Tensor

from leandpo import checksums, code_identity, devices
from leandpo.batching import Batches, MicroBatch
from leandpo.errors import UserError
from leandpo.examples import Example
from leandpo.files import atomically, writing_to
from leandpo.logprobs import Scorer
from leandpo.model.adapters import adapter_identity
from leandpo.model.precision import Precision
from leandpo.model.pythia import has_exact_keys
from leandpo.packing import by_example
from leandpo.parallel import gather, gather_by_example
from leandpo.runtime.job import Job
from leandpo.runtime.provenance import forks_modules
from leandpo.runtime.settings import settings_of
from leandpo.runtime.unread_keys import added_keys, declared_keys

if TYPE_CHECKING:
    from leandpo.runtime.base import TrainerBase

FORMAT_VERSION = 1
KEY_BYTES = 16
# How far rounding alone may move a batch's values, as a share of their norm.
EXACT, ROUNDED = 2e-4, 1e-2  # in float32; with TF32 or half precision
# Now, as it was imported: the files may be edited later.
FORWARD_PASS = code_identity.unless_released(code_identity.of_forward_pass()) or "released"
SCHEMA = pa.schema({"key": pa.binary(KEY_BYTES), "logps": pa.list_(pa.float32())})


def example_key(example: Example) -> bytes:
    return hashlib.sha256(json.dumps([example.prompt, example.responses]).encode()).digest()[:KEY_BYTES]


def cache_folder(cache_dir: Path, *identity: object) -> Path:
    return cache_dir / f"reference-v{FORMAT_VERSION}" / hashlib.sha256(repr(identity).encode()).hexdigest()[:32]


def folder_for(job: Job, scorer: Scorer, rounds_weights: bool, trainer: type, kind: str = "reference") -> Path:
    """Stored caches are found by the text of these values, so neither their order nor their types may change."""
    weights = (job.config.run_info.fingerprints[kind], len(job.tokenizer), transformers.__version__)
    precision = (Precision.of_reference(job.config.model), rounds_weights, scorer.device.type)
    tf32 = ["tf32"] if scorer.compute_dtype == torch.float32 and devices.uses_tf32(scorer.device) else []
    adapter = adapter_identity(job.config, job.reference)
    own_adapter = ["own adapter"] if all(adapter) and job.reference != job.policy else []  # once quantised too
    exact_keys = ["exact keys"] if has_exact_keys(scorer.model.config, scorer.compute_dtype) else []
    # A fork's trainer may change the model, by less than a sample could tell from rounding.
    fork: list[object] = []
    if rounding_of(scorer) == ROUNDED and (modules := forks_modules(trainer)):
        settings = settings_of(job.config)
        options = [(key, settings[key]) for key in added_keys(settings, declared_keys("config"))]
        fork = [trainer.__name__, code_identity.of_modules(modules), options]
    return cache_folder(job.cache_dir, weights, adapter, precision, *tf32, *own_adapter, *exact_keys, *fork)


def cache_files(folder: Path) -> list[Path]:
    """The whole ones that another forward pass has not written. A damaged one is removed."""
    files = []
    for file in sorted(folder.glob("*.arrow")):
        if "-" in file.stem and f"-{FORWARD_PASS}-" not in file.stem:
            continue
        with suppress(FileNotFoundError):  # another run has just removed it
            if _is_whole(file):
                files.append(file)
            else:
                print(f"{file} was damaged, so its values are computed again.")
                file.unlink()
    return files


def _is_whole(file: Path) -> bool:
    if "-" in file.stem:
        return file.stem.endswith(f"-{checksums.hash_of(file)}")
    try:  # the first release wrote no checksums, but no model is certain of 64 tokens in a row
        content = file.read_bytes()
        pa.ipc.open_file(content).read_all().validate(full=True)
    except FileNotFoundError:
        raise
    except (pa.ArrowException, OSError):
        return False
    return bytes(256) not in content


def rounding_of(scorer: Scorer) -> float:
    return ROUNDED if scorer.compute_dtype != torch.float32 or devices.uses_tf32(scorer.device) else EXACT


def gather_entries(scored: list[tuple[MicroBatch, Tensor]]) -> dict[bytes, np.ndarray]:
    """From each micro-batch's log-probabilities, [n]. Only the first worker gets any."""
    own = []
    for micro_batch, logps in scored:
        keys = map(example_key, micro_batch.examples)
        values = [part.numpy() for part in by_example(logps.cpu(), micro_batch.examples)]
        own.append((micro_batch, list(zip(keys, values, strict=True))))
    entries = dict(gather_by_example(own))
    if not all(np.isfinite(values).all() for values in entries.values()):
        raise UserError("the reference's log-probabilities are not finite: check its weights and its precision")
    return entries if dist.get_rank() == 0 else {}


def write_entries(folder: Path, entries: dict[bytes, np.ndarray]) -> Path:
    name = f"{uuid.uuid4().hex}-{FORWARD_PASS}"
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
    with atomically(unnamed := folder / f"{name}.tmp") as unfinished:
        with open(unfinished, "wb") as sink, pa.ipc.new_file(sink, SCHEMA) as writer:
            writer.write_table(pa.table([list(entries), list(entries.values())], schema=SCHEMA))
        checksum = checksums.hash_of(unfinished)
    return unnamed.rename(folder / f"{name}-{checksum}.arrow")


def add_missing(
    folder: Path,
    files: list[Path],
    batches: Iterable[tuple[list[Example], bool]],
    score: Callable[[list[Example], bool], dict[bytes, np.ndarray]],
    advance: Callable[[int], object],
    rounding: float = ROUNDED,
    own: Collection[Path] = (),
) -> int:
    """Score the examples of each (batch, is for training) that `files` lack, and add files. Returns how many it was.

    A file's first batch is scored again, and so is each batch with a longer prompt or response than any before it.
    A file that is no longer true leaves `files`, so batches before it may then need another pass. The files that
    an earlier pass wrote, its `own`, need no proof.
    """
    cache, proven, computed = ReferenceCache(files), set[Path](), set[bytes]()
    unwritten: dict[bytes, np.ndarray] = {}
    written_at, longest = time.monotonic(), np.zeros(2)
    for batch, train in batches:
        by_key = {example_key(example): example for example in batch}
        fresh, examples = None, by_key.values()
        lengths = np.array([(len(each.prompt), max(map(len, each.responses))) for each in examples]).max(0)
        if (lengths > longest).any():
            longest, proven = np.maximum(longest, lengths), proven - set(map(cache.file_of, examples))
        while unproven := set(filter(None, map(cache.file_of, examples))).difference(proven, own):
            fresh = score(list(examples), train) if fresh is None else fresh
            stale = gather([file for file in unproven if fresh and not cache.agrees(file, batch, fresh, rounding)])[0]
            proven |= unproven - set(stale)
            if stale:
                files[:] = [file for file in files if file not in stale]
                cache = ReferenceCache([file for file in cache.files if file not in stale])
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
        self.files = list(files)
        for file in self.files:
            if "-" in file.stem:
                checksums.watch(file, file.stem.rpartition("-")[2])
        tables = [pa.ipc.open_file(pa.memory_map(str(file))).read_all() for file in files]
        self.ends = np.cumsum([len(table) for table in tables])
        table = pa.concat_tables([SCHEMA.empty_table(), *tables])
        self.logps = table["logps"]
        keys = np.array(table["key"].to_numpy(), dtype=f"S{KEY_BYTES}")
        self.sorted_keys, self.rows = np.unique(keys, return_index=True)

    def file_of(self, example: Example) -> Path | None:
        row = self._row(example)
        return None if row is None else self.files[np.searchsorted(self.ends, row, side="right")]

    def agrees(self, file: Path, batch: list[Example], fresh: dict[bytes, np.ndarray], rounding: float) -> bool:
        """Whether a file's values for the batch are today's."""
        examples = [example for example in batch if self.file_of(example) == file]
        stored, now = self.read(examples).numpy(), np.concatenate([fresh[example_key(each)] for each in examples])
        return stored.shape == now.shape and bool(np.linalg.norm(stored - now) <= rounding * np.linalg.norm(now))

    def _row(self, example: Example) -> int | None:
        key = np.array(example_key(example), dtype=self.sorted_keys.dtype)
        place = int(np.searchsorted(self.sorted_keys, key))
        return int(self.rows[place]) if place < len(self.rows) and self.sorted_keys[place] == key else None

    def __contains__(self, example: Example) -> bool:
        return self._row(example) is not None

    def read(self, examples: Sequence[Example]) -> Tensor:
        """[n] for the examples' response tokens."""
        rows = [self._row(example) for example in examples]
        if None in rows:
            raise UserError(
                "the reference pass saw other batches than training does. Seed what is random in your Batches; "
                "or, if training decides which examples come, set known_in_advance = False on it"
            )
        return torch.from_numpy(np.concatenate([self.logps[row].values.to_numpy() for row in rows]))


@torch.no_grad()
def fill_cache(trainer: "TrainerBase", scorer: Scorer, folder: Path, label: str) -> ReferenceCache:
    """Before training, score whatever the run will use and the cache lacks, in the run's own micro-batches.

    They fit in memory, they round as the policy's first pass will, and they come out the same if a resumed run has to
    compute them again.
    """
    # One view for all workers, while other runs may be writing. Over NFS a look would also hide files to come.
    files = gather(cache_files(folder) if trainer.world.is_main else [])[0]
    to_cache = trainer.batches.schedule
    if type(trainer.batches) is Batches:  # its first epoch has every example
        to_cache = replace(to_cache, n_examples=min(to_cache.n_examples, to_cache.epoch_size))
    score, total = partial(trainer.score_for_cache, scorer), len(trainer.job.data.eval) + to_cache.n_examples
    rounding, found = rounding_of(scorer), set(files)
    n_computed, is_complete = 0, False
    while not is_complete:  # a second pass, if a file turned out to be stale
        held_out = ((batch, False) for batch in trainer.eval_batches())
        training = ((batch, True) for batch in islice(trainer.batches.starting_at(0), len(to_cache)))
        batches, before, own = chain(held_out, training), set(files), set(files) - found
        with trainer.kept_whole(scorer), trainer.progress_bar(label, total) as bar:
            n_computed += add_missing(folder, files, batches, score, bar.update, rounding, own)
        files = gather(files)[0]
        is_complete = before <= set(files)
    trainer.world.say(f"{label} log-probabilities: {n_computed} examples computed, any others were cached.")
    return ReferenceCache(files)
