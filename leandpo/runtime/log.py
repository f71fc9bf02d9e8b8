"""Where a run's records go: files in its folder, the console and wandb. No failure here ends a run."""

import json
import shlex
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch.distributed as dist
from omegaconf import DictConfig, OmegaConf
from tqdm import tqdm

from leandpo.files import atomically, flush, sound_lines
from leandpo.redaction import redacted, redacted_tree
from leandpo.runtime.metrics import BY_EXAMPLE, LOGS, METRICS, SAMPLES, Table

AXIS = "counters/examples"


class Log:
    """Only the first worker's does anything."""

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
