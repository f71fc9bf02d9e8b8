"""Averaging metrics over workers, and logging them to files in the run folder, the console and wandb."""

import json
import math
import shlex
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from omegaconf import DictConfig, OmegaConf
from torch import Tensor
from tqdm import tqdm

from leandpo.batching import MicroBatch
from leandpo.data.records import stable_hash
from leandpo.errors import UserError
from leandpo.examples import Example
from leandpo.files import atomically, flush, writing_to
from leandpo.parallel import gather
from leandpo.redaction import redacted, redacted_tree
from leandpo.runtime.table import Table

LOGS = METRICS, SAMPLES = "metrics.jsonl", "samples.jsonl"
AXIS = "counters/examples"
SHOWN: tuple[str, ...] = ()  # beside table.py's, the console shows the metrics with one of these in their names
BY_EXAMPLE = "by_example.jsonl"


class MetricMeans:
    """Means over the examples of all workers. The sums stay on the device until `read`."""

    def __init__(self, split: str) -> None:
        self.split = split
        self.names: list[str] = []
        self.totals = torch.zeros(())  # becomes [2, metrics]: sums and counts

    def add(self, metrics: dict[str, Tensor], is_filler: bool) -> None:
        """NaN means that a metric does not apply to an example, except in the loss, where it has to be noticed."""
        for name, value in metrics.items():
            if not isinstance(value, Tensor) or value.shape != metrics["loss"].shape:
                raise UserError(f"the metric {name} must be a tensor of one number per example, not {value!r:.40}")
        self.names = list(metrics)
        values = torch.stack([value.double() for value in metrics.values()])  # [metrics, B]
        counted = ~values.isnan()
        counted[self.names.index("loss")].fill_(True)
        counted &= not is_filler
        self.totals = self.totals + torch.stack([values.where(counted, 0).sum(1), counted.sum(1)])

    def read(self, **others: Tensor) -> dict[str, float]:
        """The means under their logged names, and of `others` their means over workers: one read of the device."""
        totals = [self.totals.flatten()] if self.names else []  # none, if all of an online batch's samples tied
        numbers = torch.cat([*totals, *(value.double()[None] for value in others.values())] or [torch.zeros(1)])
        dist.all_reduce(numbers)
        read, n = numbers.tolist(), len(self.names)
        means = {}
        for name, total, count in zip(self.names, read[:n], read[n : 2 * n], strict=True):
            group, _, part = name.partition("/")
            if count:
                means[f"{group}_{self.split}/{part}" if part else f"{group}/{self.split}"] = total / count
        return means | {name: total / dist.get_world_size() for name, total in zip(others, read[2 * n :], strict=False)}


class Log:
    """Only the first worker's does anything. No failure of its own ends a run."""

    def __init__(self, config: DictConfig, run_dir: Path, sizes: dict[str, int]) -> None:
        self.active, self.run_dir = dist.get_rank() == 0, run_dir
        self.interval, self.last_shown = config.minimum_log_interval_secs, -float("inf")
        self.table = Table()
        self.wandb: Any = None
        self.sends_samples = config.wandb.samples
        self.written = {name: _cut_back(run_dir / name, sizes.get(name, 0)) for name in LOGS if self.active}
        self.unwritten = dict.fromkeys(LOGS, b"")
        if self.active and config.wandb.enabled and not config.debug:
            with self._sparing_the_run():
                self.wandb = _start_wandb(config, run_dir)
                if self.wandb:  # wandb's own step cannot go back, as a run does when it resumes after a crash
                    self.wandb.define_metric("*", step_metric=AXIS)

    def metrics(self, record: dict[str, float], always_show: bool = False) -> None:
        if not self.active:
            return
        self._append(METRICS, [record])
        if always_show or time.monotonic() - self.last_shown >= self.interval:
            self.last_shown = time.monotonic()
            tqdm.write(self.table.lines(record, SHOWN))
            if self.wandb:
                with self._sparing_the_run():
                    self.wandb.log(record)

    def samples(self, table: str, step: int, prompts: list[str], samples: list[str]) -> None:
        if not self.active:
            return
        new = [{"table": table, "step": step, "prompt": p, "sample": s} for p, s in zip(prompts, samples, strict=True)]
        self._append(SAMPLES, new)
        if self.wandb and self.sends_samples:
            import wandb

            columns = ["step", "prompt", "sample"]
            with self._sparing_the_run(), open(self.run_dir / SAMPLES) as file:
                rows = [[row[column] for column in columns] for row in map(json.loads, file) if row["table"] == table]
                self.wandb.log({table: wandb.Table(columns=list(columns), data=rows), AXIS: step})

    def _append(self, name: str, records: list[dict[str, Any]]) -> None:
        """What cannot be written now is kept, and written with the next records."""
        was_failing = bool(self.unwritten[name])
        self.unwritten[name] += "".join(json.dumps(record) + "\n" for record in records).encode()
        try:
            with open(self.run_dir / name, "ab") as file:
                if was_failing:  # part of a line may have been written
                    file.truncate(min(self.written[name], file.tell()))
                file.write(self.unwritten[name])
            self.written[name], self.unwritten[name] = (self.run_dir / name).stat().st_size, b""
        except OSError as error:
            if not was_failing:
                print(f"WARNING: cannot write {self.run_dir / name}: {error.strerror}. Its lines wait in memory.")

    def sizes(self) -> dict[str, int]:
        """How much of each file a checkpoint made now can count on."""
        for name in self.written:
            if self.unwritten[name]:
                self._append(name, [])
            with suppress(OSError):
                flush(self.run_dir / name)
        return {name: size + len(self.unwritten[name]) for name, size in self.written.items()}

    def close(self) -> None:
        self.sizes()
        for name in filter(self.unwritten.get, LOGS):
            print(f"WARNING: {len(self.unwritten[name].splitlines())} lines of {self.run_dir / name} are lost.")
        if self.wandb:
            with self._sparing_the_run():
                self.wandb.finish()

    @contextmanager
    def _sparing_the_run(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # its helper process can die of anything, a Ctrl-C too
            self.wandb = None
            cause = " ".join(f"{type(error).__name__}: {error}".split())
            print(f"WARNING: wandb failed ({cause:.200}), so this run logs to {METRICS} alone.", flush=True)


def _cut_back(log: Path, size: int) -> int:
    """To its sound lines up to a checkpoint, since later ones will be logged again. Returns the new size."""
    with writing_to(log), open(log, "a+b") as file:
        file.seek(0)
        text = file.read(size)
        file.truncate(len(text))
    sound = b"".join(line for line in text.splitlines(keepends=True) if line.endswith(b"}\n") and b"\0" not in line)
    if len(sound) < size:
        print(f"WARNING: {log} was damaged, and has lost lines from before the checkpoint.")
        with atomically(log) as unfinished:
            unfinished.write_bytes(sound)
    return len(sound)


def _start_wandb(config: DictConfig, run_dir: Path) -> Any:
    if find_spec("wandb") is None:
        return print(f"wandb is not installed, so this run logs to {METRICS} alone.", flush=True)
    import wandb  # it takes seconds, and only one worker needs it

    sys.argv[1:] = map(redacted, sys.argv[1:])  # it records them
    settings = redacted_tree(OmegaConf.to_container(config, resolve=True))
    names = {"entity": config.wandb.entity, "project": config.wandb.project, "name": settings["exp_name"]}
    # Numbers and the config only: what a run prints may quote its data. `quiet` spares thirty lines of summary.
    options = wandb.Settings(console="off", save_code=False, x_disable_meta=True, x_save_requirements=False, quiet=True)
    start = partial(
        wandb.init, **names, id=config.run_info.id, config=settings, dir=run_dir, settings=options, resume="allow"
    )
    mode: Any = wandb.setup().settings.mode
    if mode != "online":
        return start(mode=mode)
    try:
        if wandb.login(prompt=False):
            run = start(mode="online")
            sent = "metrics, config, held-out prompts and samples" if config.wandb.samples else "metrics and config"
            print(f"This run's {sent} go to {run.url} (wandb.enabled=false keeps them here).", flush=True)
            return run
        problem = "is not logged in"
    except wandb.Error as error:  # no network, or a key that has expired
        problem = f"cannot connect ({' '.join(str(error).split()):.200})"
    upload = shlex.join(["wandb", "sync", str(run_dir / "wandb")])
    print(f"wandb {problem}, so it logs offline; `{upload}` uploads the run later.", flush=True)
    return start(mode="offline")


class ByExample:
    """Each held-out example's metrics in one evaluation, for the report's intervals. On the device until `save`."""

    def __init__(self) -> None:
        self.scored: list[tuple[int, MicroBatch, dict[str, Tensor]]] = []

    def add(self, batch_number: int, micro_batch: MicroBatch, metrics: dict[str, Tensor]) -> None:
        if not micro_batch.is_filler:
            self.scored.append((batch_number, micro_batch, metrics))

    def save(self, run_dir: Path, examples_seen: int) -> None:
        """One line, with a list for each metric. All workers have to call this."""
        own = {}
        for number, micro_batch, metrics in self.scored:
            columns = {name: values.cpu().tolist() for name, values in metrics.items()}
            for index, (place, example) in enumerate(zip(micro_batch.positions, micro_batch.examples, strict=True)):
                row = {name: each[index] if math.isfinite(each[index]) else None for name, each in columns.items()}
                own[number, place] = ids_of(example) | row
        rows = {place: row for part in gather(own) for place, row in part.items()}  # workers may share an example
        if dist.get_rank() or not rows:
            return
        record = {name: [rows[place].get(name) for place in sorted(rows)] for name in rows[min(rows)]}
        try:
            with open(run_dir / BY_EXAMPLE, "ab+") as file:
                file.seek(max(0, file.tell() - 1))
                after_a_cut = "" if file.read(1) in (b"", b"\n") else "\n"
                file.write(f"{after_a_cut}{json.dumps({'counters/examples': examples_seen, **record})}\n".encode())
        except OSError as error:  # that is not worth a run
            print(f"WARNING: cannot write {run_dir / BY_EXAMPLE}: {error.strerror}. This evaluation gets no intervals.")


def ids_of(example: Example) -> dict[str, Any]:
    """Texts with no prompt all start from one token, which does not make them alike."""
    whole = f"{stable_hash([example.prompt, example.responses]):016x}"
    prompt = f"{stable_hash(example.prompt):016x}" if len(example.prompt) > 1 else whole
    return {"counters/prompt": prompt, "counters/example": whole}


def read_by_example(run_dir: Path) -> dict[int, dict[str, Any]]:
    """By examples seen. A resumed run may have evaluated again, and the later line counts."""
    records = {}
    for line in (run_dir / BY_EXAMPLE).read_bytes().splitlines() if (run_dir / BY_EXAMPLE).exists() else []:
        with suppress(ValueError, TypeError, KeyError, RecursionError):  # the report says where it lacks an interval
            record = json.loads(line)
            records[record["counters/examples"]] = record
    return records
