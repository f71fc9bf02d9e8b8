"""Run folders as evaluation reads them, and the files that it writes there."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from omegaconf import DictConfig, OmegaConf

from leandpo import checksums, migrate
from leandpo.checksums import stable_hash
from leandpo.errors import UserError, refuse_if
from leandpo.evaluation.intervals import MOST_UNUSABLE
from leandpo.files import atomically, read_yaml
from leandpo.model.checkpoint_info import (
    BEST,
    FINAL,
    is_checkpoint,
    model_folder,
    read_progress,
    run_dirs_of,
    step_folders,
)
from leandpo.runtime.folders import read_config, with_paths_found
from leandpo.runtime.log import METRICS

RESULTS = "eval.jsonl"
MODEL_RECORD = "evaluated.yaml"  # marks the results of a model that is no run
MEASURES = {"kl": "kl", "length": "length", "reward": "reward", "win_rate": "win"}  # and their names for one sample
Row = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Run:
    """Any other model counts as a run that has only its start weights."""

    folder: Path
    config: DictConfig
    checkpoints: dict[int, Path]  # by examples seen, oldest first
    as_typed: DictConfig | None = None  # the config, before its paths were found
    end: float = math.inf  # in examples seen, if the user named a checkpoint

    @property
    def last(self) -> Path:
        return self.checkpoints[max(self.checkpoints)]

    @property
    def path(self) -> Path:
        """What the user named."""
        return self.folder if self.end == math.inf else self.last

    def checkpoint_hash(self, examples: int) -> str | None:
        """A run that went back to an earlier checkpoint makes other ones under the same names."""
        files = checksums.read(self.checkpoints[examples]) if examples and examples in self.checkpoints else {}
        weights = [value for name, value in sorted(files.items()) if name.endswith(".safetensors")]
        return f"{stable_hash(weights):016x}" if weights else None


def find_runs(path: object, with_models: bool = False) -> list[Run]:
    """The run in a folder, the run of a checkpoint with only that checkpoint, or every run below a sweep's folder."""
    folder = Path(str(path)).expanduser()
    refuse_if(not folder.exists(), f"{path} does not exist: name a run, a checkpoint in it, or a sweep")
    if is_checkpoint(model := model_folder(folder)) and (run := open_run(model.parent)):
        examples = read_progress(model).examples
        return [replace(run, checkpoints={examples: model}, end=examples)]
    roots = [*filter(Path.is_symlink, folder.glob("*")), folder]  # rglob does not follow links
    run_dirs = {file.parent.resolve(): file.parent for root in roots for file in root.rglob(METRICS)}
    runs = list(filter(None, map(open_run, sorted(run_dirs.values()))))
    for file in sorted(file for root in roots for file in root.rglob(MODEL_RECORD)) if with_models else []:
        refuse_if({"name", "identity"} - set(record := read_yaml(file)), f"{file} is damaged: evaluate the model anew")
        config = {"seed": 0, "loss": {"name": record.name}, "run_info": {"fingerprints": {"model": record.identity}}}
        runs.append(Run(file.parent, OmegaConf.create(config), {}))
    refuse_if(not runs, f"{path} holds no run of train.py. To sample from a model, give model.name_or_path=")
    return runs


def run_of(model: Path) -> Run | None:
    return next(filter(None, map(open_run, run_dirs_of(model_folder(model)))), None)


def open_run(folder: Path) -> Run | None:
    has_files = (folder / METRICS).exists() and (folder / "config.yaml").exists()
    if not has_files or "run_info" not in (config := read_config(folder)):
        return None
    by_examples = {}
    for checkpoint in [*folder.glob(BEST), *step_folders(folder), *folder.glob(FINAL)]:
        with unless_deleted(checkpoint):
            by_examples[read_progress(checkpoint).examples] = checkpoint
    return Run(folder, with_paths_found(config, folder), dict(sorted(by_examples.items())), config)


@contextmanager
def unless_deleted(*folders: Path) -> Iterator[None]:
    """A run that is still training may rename or delete a checkpoint at any moment, and any reader of it then fails."""
    try:
        yield
    except Exception:
        if not (gone := [folder for folder in folders if not folder.exists()]):
            raise
        print(f"  training has since renamed or deleted {gone[0]}")


@contextmanager
def claiming(file: Path, record: Row, result: str, free: Sequence[str]) -> Iterator[None]:
    """Keep the file's folder for one command. Once it has its `result`, only the record's `free` keys may differ."""
    output = file.parent
    is_ours = file.exists() and list(record)[-1] in read_yaml(file)  # a user's file of that name lacks our last key
    if not is_ours:
        refuse_if(output.is_file() or any(output.glob("[!.]*")), f"output={output} exists and is not an empty folder")
    output.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(output / ".output.lock", timeout=0).acquire()
    except Timeout:
        raise UserError(f"another command is writing to {output}: choose a new output") from None
    with lock:
        if not (output / result).exists():
            write_text(file, OmegaConf.to_yaml(record))
        before: Any = OmegaConf.to_container(read_yaml(file))
        changed = ", ".join(key for key in record if key not in free and before.get(key) != record[key])
        changed = changed.replace("identity", "model, precision or template")
        refuse_if(changed, f"{output / result} was made with another {changed}: choose a new output")
        yield


def samples_file(folder: Path, row: Row) -> Path:
    picked = f"_best-of-{row['best_of']}" if row["best_of"] > 1 else ""
    return folder / f"eval_samples/step-{row['examples']}_temperature-{row['temperature']}{picked}.jsonl"


def place_of(row: Row) -> str:
    picked = f", best of {row['best_of']}" if row["best_of"] > 1 else ""
    return f"after {row['examples']} examples, temperature {row['temperature']:g}{picked}"


def missing_figures(row: Row) -> Iterator[str]:
    for name, count in {"reward": "unscored", "win_rate": "unusable"}.items():
        if row[count] and row[name] is None:
            is_judged = name == "win_rate" and row["judge"]
            cause = "the judge gave no verdict" if is_judged else "a text is too long for the reward model"
            yield f"There is no {name}: for over {MOST_UNUSABLE:.0%} of the prompts, {cause}."


def read_results(folder: Path) -> list[Row]:
    rows = read_lines(folder / RESULTS)
    are_ours = all(isinstance(row, dict) and {"examples", "temperature", "n_prompts"} <= row.keys() for row in rows)
    refuse_if(not are_ours, f"{folder / RESULTS} was not written by eval.py, whose results have that name: rename it")
    return list(map(migrate.result, rows))


def read_lines(file: Path) -> list[Row]:
    rows = []
    for number, line in enumerate(file.read_bytes().splitlines() if file.exists() else [], 1):
        try:
            rows += [json.loads(line)] if line.strip() else []
        except (ValueError, RecursionError):
            raise UserError(f"{file}, line {number}: not valid JSON. Mend or delete that line") from None
    return rows


def write_lines(file: Path, rows: Iterable[Row]) -> None:
    write_text(file, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))


def write_text(file: Path, text: str) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with atomically(file) as unfinished:
        unfinished.write_text(text, "utf-8", "backslashreplace")  # half a surrogate pair becomes JSON's own escape
