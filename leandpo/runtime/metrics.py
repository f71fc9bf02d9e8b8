"""Metrics: their means over all workers' examples, each held-out example's own, and the table that shows them."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from leandpo.batching import MicroBatch
from leandpo.checksums import stable_hash
from leandpo.errors import UserError
from leandpo.parallel import gather_by_example

LOGS = METRICS, SAMPLES, BY_EXAMPLE = "metrics.jsonl", "samples.jsonl", "by_example.jsonl"
# The table has a column for some of these, and for every other metric: those of a loss or a fork.
STANDARD = re.compile(r"(rewards|logps)_\{\}/(chosen|rejected|accuracies|margins)|counters/.*|.*_per_second|mfu")
ROWS_PER_HEADER = 25
# A metric, with {} for train or eval, and its column's title, width and format.
OF_PAIRS = {
    "rewards_{}/accuracies": ("acc", 5, ".3f"),
    "rewards_{}/margins": ("margin", 7, ".3f"),
    "logps_{}/chosen": ("chosen logp", 11, ".1f"),
}
OF_SAMPLES = {
    "reward/{}": ("reward", 6, ".3f"),
    "kl/{}": ("kl", 6, ".3f"),
    "length/{}": ("length", 6, ".1f"),
    "finished/{}": ("done", 4, ".2f"),
    "ties/{}": ("ties", 4, ".2f"),
}
OF_STEP = {"grad_norm": ("grad", 7, ".3f"), "lr": ("lr", 7, ".1e")}
OF_SPEED = {"tokens_per_second": ("tok/s", 6, ".0f"), "mfu": ("mfu", 4, ".0%")}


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


def by_example(scored: Sequence[tuple[MicroBatch, dict[str, Tensor]]]) -> list[dict[str, Any]]:
    """From this worker's micro-batches, a row for each example of the global batch, for the report's intervals."""
    own = []
    for micro_batch, metrics in scored:
        rows = []
        for example, values in zip(micro_batch.examples, torch.stack(list(metrics.values()), 1).tolist(), strict=True):
            whole = f"{stable_hash([example.prompt, example.responses]):016x}"
            # Texts with no prompt all start from one token, which does not make them alike.
            prompt = f"{stable_hash(example.prompt):016x}" if len(example.prompt) > 1 else whole
            row = {name: value if math.isfinite(value) else None for name, value in zip(metrics, values, strict=True)}
            rows.append({"counters/prompt": prompt, "counters/example": whole} | row)
        own.append((micro_batch, rows))
    return gather_by_example(own)


def read_by_example(run_dir: Path) -> dict[int, dict[str, Any]]:
    """By examples seen, a list for each metric."""
    records = {}
    for line in (run_dir / BY_EXAMPLE).read_bytes().splitlines() if (run_dir / BY_EXAMPLE).exists() else []:
        with suppress(ValueError, TypeError, KeyError, RecursionError):  # the report says where it lacks an interval
            record = json.loads(line)
            records[record["counters/examples"]] = record
    return records


class Table:
    """The console's, which is 80 characters wide."""

    def __init__(self) -> None:
        self.seen: set[str] = set()  # metrics, with {} for their split. A column stays once it has had a value
        self.header, self.n_rows = "", 0

    def lines(self, record: Mapping[str, float]) -> str:
        """The record's row, under the header if that is due."""
        split = "eval" if any(name.endswith("/eval") for name in record) else "train"
        values = {name.replace(f"/{split}", "/{}").replace(f"_{split}/", "_{}/"): record[name] for name in record}
        values = {name: value for name, value in values.items() if isinstance(value, int | float)}
        self.seen |= values.keys()
        # Online, the samples say more than the pairs that were picked from them, and sampling decides the speed.
        of_loss, of_speed = (OF_SAMPLES, {}) if "finished/{}" in self.seen else (OF_PAIRS, OF_SPEED)
        columns = {"loss/{}": ("loss", 7, ".4f")} | {name: of_loss[name] for name in of_loss if name in self.seen}
        columns |= OF_STEP | of_speed | {"peak_memory_gb": ("mem GB", 6, ".1f")}
        for name in sorted(name for name in self.seen - columns.keys() if not STANDARD.fullmatch(name)):
            columns.pop("lr", None)  # to make room
            title = name.replace("/{}", "").replace("_{}", "")
            columns.setdefault(name, (title, max(7, len(title)), ".3f"))
        header = " ".join([f"{'update':>11}", *(title.rjust(width) for title, width, _ in columns.values())])
        cells = [_cell(values.get(name), width, form).rjust(width) for name, (_, width, form) in columns.items()]
        row = " ".join([f"{split:<5}{record['counters/updates']:>6}", *cells]).rstrip()
        is_due = header != self.header or self.n_rows == ROWS_PER_HEADER
        self.header, self.n_rows = header, 1 if is_due else self.n_rows + 1
        return f"{header}\n{row}" if is_due else row


def _cell(value: float | None, width: int, form: str) -> str:
    """With fewer digits if it would not fit, and with an exponent if it would pass for 0 and that fits."""
    if value is None:
        return ""
    texts = [format(value, each) for each in (form, ".2f", ".1f", ".0f", ".1e", ".0e")]
    return next((text for text in texts if len(text) <= width and (text.strip("-0.") or not value)), texts[0])
