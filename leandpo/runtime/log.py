"""What a run tells: what it will do, and then its metrics and samples, in files, the console's table and wandb."""

import json
import math
import re
import shlex
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from omegaconf import DictConfig, OmegaConf
from torch import Tensor
from tqdm import tqdm
from transformers import PreTrainedModel

from leandpo import devices
from leandpo.architecture import head_of
from leandpo.batching import Batches, MicroBatch, n_tokens
from leandpo.checksums import stable_hash
from leandpo.data.prepared import Examples
from leandpo.errors import UserError
from leandpo.files import atomically, flush, sound_lines
from leandpo.loss_api import Loss, Needs
from leandpo.model.adapters import has_adapter
from leandpo.model.precision import Precision
from leandpo.optimizers import count_warmup, learning_rate
from leandpo.parallel import World, gather_by_example
from leandpo.redaction import redacted, redacted_tree

AXIS = "counters/examples"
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


def describe_run(config: DictConfig, world: World, batches: Batches) -> None:
    """The devices, the precision and the updates, with a hint for each setting that wastes the devices."""
    device, schedule = world.device, batches.schedule
    dtype = Precision.of_policy(config.model).compute
    in_tf32 = dtype == torch.float32 and devices.uses_tf32(device)
    precision = "float32 with TF32" if in_tf32 else str(dtype).removeprefix("torch.")
    world.say(f"Workers: {world.mesh.size()} x {devices.name_of(device)}, computing in {precision}.")
    if dtype == torch.float32 and devices.has_bfloat16_kernels(device):
        world.say("model.fsdp_policy_mp=bfloat16 is faster, and checks at its start whether it suits this model.")
    if dtype != torch.float32 and devices.emulates_bfloat16(device):
        world.say("This GPU only emulates bfloat16: float32 is faster on it, and more exact.")
    if (n_idle := (world.dp_size - config.batch_size) * world.cp_size) > 0:
        world.say(f"batch_size={config.batch_size} counts over all workers, so {n_idle} of them get no example.")
    if not batches:
        return world.say("Updates: none, so this run only evaluates.")

    start, unit = schedule.start, "prompts" if batches.samples_online else "examples"
    amount = f"{schedule.n_new_examples:,} {unit}"
    if (batches.samples_online or type(batches) is Batches) and not start.position:  # a fork's may draw any examples
        examples, (n_epochs, rest) = batches.examples, divmod(schedule.n_examples, schedule.epoch_size)
        tokens = examples.lengths.sum(1) if isinstance(examples, Examples) else np.array(list(map(n_tokens, examples)))
        total = n_epochs * tokens.sum() + tokens[list(batches.order(n_epochs))[:rest]].sum()
        amount += f" and {'at most ' if batches.samples_online else ''}{total:,} tokens"
    world.say(f"Updates: {len(batches) - start.updates:,} at batch size {schedule.full_batch_size:,}, on {amount}.")
    n_warmup = count_warmup(config, len(batches))
    warmup = f"after a warm-up of {n_warmup:,} update{'s' * (n_warmup > 1)}" if n_warmup else "with no warm-up"
    world.say(f"Learning rate: {config.lr:g} for {config.optimizer}, {config.lr_schedule} {warmup}.")
    if 0 < start.updates < len(batches):
        first = learning_rate(config, start.updates, len(batches))
        world.say(f"That counts the {start.updates:,} earlier updates, so this run's first rate is {first:.3g}.")


def describe_parameters(config: DictConfig, model: PreTrainedModel, loss: Loss) -> str:
    weights = {weight for weight in model.parameters() if weight.requires_grad}
    if not Needs(loss).logps:  # the LM head never runs, so it learns only if it is tied to the embeddings
        weights -= set(head_of(model).parameters()) - set(model.get_input_embeddings().parameters())
    text = f"Trained parameters: {sum(weight.numel() for weight in weights):,}"
    text += f", with adapter={config.adapter.name}" if has_adapter(config) else ""
    n_of_loss = sum(weight.numel() for weight in loss.parameters() if weight.requires_grad)
    return f"{text}, and {n_of_loss:,} in the loss." if n_of_loss else f"{text}."


# ---- Metrics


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


# ---- Files and wandb


class Log:
    """Only the first worker's does anything. No failure here ends the run."""

    def __init__(self, config: DictConfig, run_dir: Path, sizes: dict[str, int]) -> None:
        """The files are cut back to their `sizes` at the checkpoint, since later lines will be logged again."""
        self.config, self.run_dir, self.active = config, run_dir, dist.get_rank() == 0
        self.table, self.last_shown = Table(), -float("inf")
        self.written, self.unwritten = dict.fromkeys(LOGS, 0), dict.fromkeys(LOGS, b"")
        for name in LOGS if self.active else ():
            with atomically(run_dir / name) as unfinished:
                self.written[name] = unfinished.write_bytes(sound_lines(run_dir / name, sizes.get(name, 0)))
        self.wandb: Any = None
        if self.active and config.wandb.enabled and not config.debug:
            with self._sparing_the_run():
                self.wandb = _start_wandb(config, run_dir)
                if self.wandb:  # wandb's own step cannot go back, as a run does when it resumes after a crash
                    self.wandb.define_metric("*", step_metric=AXIS)

    def metrics(self, record: dict[str, float], always_show: bool = False) -> None:
        self._append(METRICS, [record])
        if self.active and (always_show or time.monotonic() - self.last_shown >= self.config.minimum_log_interval_secs):
            self.last_shown = time.monotonic()
            tqdm.write(self.table.lines(record))
            if self.wandb:
                with self._sparing_the_run():
                    self.wandb.log(record)

    def by_example(self, step: int, rows: list[dict[str, Any]]) -> None:
        if rows:
            self._append(BY_EXAMPLE, [{AXIS: step} | {name: [row.get(name) for row in rows] for name in rows[0]}])

    def samples(self, table: str, step: int, prompts: list[str], samples: list[str]) -> None:
        pairs = zip(prompts, samples, strict=True)
        self._append(SAMPLES, [{"table": table, "step": step, "prompt": p, "sample": s} for p, s in pairs])
        if self.wandb and self.config.wandb.samples:
            import wandb

            columns: list[Any] = ["step", "prompt", "sample"]
            with self._sparing_the_run(), open(self.run_dir / SAMPLES) as file:
                rows = [[row[column] for column in columns] for row in map(json.loads, file) if row["table"] == table]
                self.wandb.log({table: wandb.Table(columns=columns, data=rows), AXIS: step})

    def _append(self, name: str, records: list[dict[str, Any]]) -> None:
        """What cannot be written now is kept, and written with the next records."""
        if not self.active:
            return
        was_failing = bool(self.unwritten[name])
        self.unwritten[name] += "".join(json.dumps(record) + "\n" for record in records).encode()
        try:
            with open(self.run_dir / name, "ab") as file:
                file.truncate(min(self.written[name], file.tell()))  # part of a line may have been written
                file.write(self.unwritten[name])
            self.written[name], self.unwritten[name] = (self.run_dir / name).stat().st_size, b""
        except OSError as error:
            if self.unwritten[name] and not was_failing:
                print(f"WARNING: cannot write {self.run_dir / name}: {error.strerror}. Its lines wait in memory.")

    def sizes(self) -> dict[str, int]:
        """How much of each file a checkpoint made now can count on."""
        for name in LOGS if self.active else ():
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
            print(f"WARNING: wandb failed ({error!r:.200}), so this run logs to {METRICS} alone.")


def _start_wandb(config: DictConfig, run_dir: Path) -> Any:
    if find_spec("wandb") is None:
        return print(f"wandb is not installed, so this run logs to {METRICS} alone.")
    import wandb  # it takes seconds, and only one worker needs it

    settings = redacted_tree(OmegaConf.to_container(config, resolve=True))
    names = {"entity": config.wandb.entity, "project": config.wandb.project, "name": settings["exp_name"]}
    # Numbers and the config only: what a run prints may quote its data. `quiet` spares thirty lines of summary.
    options = wandb.Settings(console="off", save_code=False, x_disable_meta=True, x_save_requirements=False, quiet=True)
    start = partial(wandb.init, **names, id=config.run_info.id, config=settings, dir=run_dir, settings=options)
    typed, sys.argv = sys.argv, list(map(redacted, sys.argv))  # it records them
    try:
        mode: Any = wandb.setup().settings.mode
        if mode != "online":
            return start(mode=mode, resume="allow")
        problem = "is not logged in"
        try:
            if wandb.login(prompt=False):
                run = start(mode="online", resume="allow")
                sent = "metrics, config, held-out prompts and samples" if config.wandb.samples else "metrics and config"
                print(f"This run's {sent} go to {run.url} (wandb.enabled=false keeps them here).")
                return run
        except wandb.Error as error:  # no network, or a key that has expired
            problem = f"cannot connect ({error!r:.200})"
        print(f"wandb {problem}, so it logs offline; `wandb sync {shlex.quote(f'{run_dir}/wandb')}` uploads it later.")
        return start(mode="offline", resume="allow")
    finally:
        sys.argv = typed
