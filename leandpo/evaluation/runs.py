"""Run folders as evaluation reads them, and the JSON Lines files in them."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from omegaconf import DictConfig, OmegaConf

from leandpo import checksums
from leandpo.data.records import stable_hash
from leandpo.errors import UserError
from leandpo.files import atomically, read_yaml
from leandpo.model.checkpoint_info import checkpoint_info
from leandpo.runtime import checkpoints
from leandpo.runtime.folders import read_config, with_paths_found
from leandpo.runtime.metrics import METRICS

RESULTS, SAMPLES_FOLDER = "eval.jsonl", "eval_samples"
MODEL_RECORD = "evaluated.yaml"  # marks the results of a model that is no run


@dataclass(frozen=True)
class Run:
    folder: Path
    config: DictConfig
    checkpoints: dict[int, Path]  # by examples seen, oldest first

    @property
    def last(self) -> Path:
        return self.checkpoints[max(self.checkpoints)]


def find_runs(path: object) -> list[Run]:
    """The run in a folder, the run of a checkpoint with only that checkpoint, or every run below a sweep's folder."""
    folder = Path(str(path)).expanduser()
    if not folder.exists():
        raise UserError(f"{path} does not exist: name a run's folder, a checkpoint in it, or a sweep's folder")
    folder = folder.parent if folder.name == "policy.pt" else folder
    if is_run(parent := folder.resolve().parent):
        run = _open(parent)
        if own := {examples: each for examples, each in run.checkpoints.items() if each == folder.resolve()}:
            return [Run(run.folder, run.config, own)]
    runs = [_open(file.parent) for file in sorted(folder.rglob(METRICS)) if is_run(file.parent)]
    if not runs:
        raise UserError(f"{path} holds no run: a run's folder has the config.yaml and {METRICS} that train.py wrote")
    return runs


def find_one_run(path: object) -> Run:
    """For its last checkpoint."""
    run, *others = find_runs(path)
    if others:
        raise UserError(f"{path} holds {len(others) + 1} runs: name one of them, such as {run.folder}")
    if not run.checkpoints:
        raise UserError(f"{run.folder} has no checkpoint")
    return run


def run_of(model: Path) -> Run | None:
    """The run that saved a model: the one that it lies in, or else the one that it names, as a copy does."""
    model = model.expanduser().resolve()
    folder = model.parent if model.name == "policy.pt" else model
    places = [folder.parent, Path(checkpoint_info(folder).get("run_dir") or folder.parent)]
    return next((_open(place) for place in places if is_run(place)), None)


def find_evaluated_models(path: object) -> list[Run]:
    """For the report: each as a run of one seed that never trained, with the model's name in place of a loss's."""
    models = []
    for file in sorted(Path(str(path)).expanduser().rglob(MODEL_RECORD)):
        record = read_yaml(file)
        if not {"name", "identity"} <= set(record):
            raise UserError(f"{file} is damaged: evaluate the model again, into a new folder")
        config = {"seed": 0, "loss": {"name": record.name}, "run_info": {"fingerprints": {"model": record.identity}}}
        models.append(Run(file.parent, OmegaConf.create(config), {}))
    return models


def is_run(folder: Path) -> bool:
    config = folder / "config.yaml"
    return (folder / METRICS).exists() and config.exists() and "run_info" in read_config(folder)


def _open(folder: Path) -> Run:
    by_examples = {}
    for checkpoint in [*checkpoints.step_folders(folder), *folder.glob(checkpoints.FINAL)]:
        with unless_deleted(checkpoint):
            by_examples[checkpoints.read_progress(checkpoint).examples] = checkpoint
    return Run(folder, with_paths_found(read_config(folder), folder), by_examples)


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
def claiming(output: Path, name: str, record: dict[str, Any], result: str, free: Sequence[str]) -> Iterator[None]:
    """Keep a folder for one command. Once it has its `result`, only the `free` keys of its record may differ."""
    file = output / name
    is_ours = file.exists() and list(record)[-1] in read_yaml(file)  # a user's file may have that name
    if not is_ours and (output.is_file() or any(output.glob("[!.]*"))):
        raise UserError(f"output={output} exists and is not an empty folder")
    output.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(output / ".output.lock", timeout=0).acquire()
    except Timeout:
        raise UserError(f"another command is writing to {output}: choose a new output") from None
    with lock:
        if not (output / result).exists():
            write_text(file, OmegaConf.to_yaml(record))
        before: Any = OmegaConf.to_container(read_yaml(file))
        if changed := [key for key in record if key not in free and before.get(key) != record[key]]:
            made = f"made with another {', '.join(changed)}"
            what = "the results of another model, precision or template" if result == RESULTS else f"pairs {made}"
            raise UserError(f"{output} holds {what}: choose a new output")
        yield


def checkpoint_identity(folder: Path, examples: int) -> dict[str, str]:
    """For a row of results. A run that went back to an earlier checkpoint makes other ones under the same names."""
    weights = [value for name, value in sorted(checksums.read(folder).items()) if name.endswith(".safetensors")]
    return {"checkpoint_hash": f"{stable_hash(weights):016x}"} if weights and examples else {}


def samples_file(folder: Path, row: dict[str, Any]) -> Path:
    """Of a row of results."""
    picked = f"_best-of-{row['best_of']}" if row.get("best_of", 1) > 1 else ""
    return folder / SAMPLES_FOLDER / f"step-{row['examples']}_temperature-{row['temperature']}{picked}.jsonl"


def read_results(folder: Path) -> list[dict[str, Any]]:
    rows = read_lines(folder / RESULTS)
    if not all(isinstance(row, dict) and {"examples", "temperature", "n_prompts"} <= row.keys() for row in rows):
        raise UserError(f"{folder / RESULTS} was not written by eval.py, whose results have that name: rename it")
    return [{"best_of": 1} | row for row in rows]


def read_lines(file: Path) -> list[dict[str, Any]]:
    rows = []
    for number, line in enumerate(file.read_bytes().splitlines() if file.exists() else [], 1):
        try:
            rows += [json.loads(line)] if line.strip() else []
        except (ValueError, RecursionError):
            raise UserError(f"{file}, line {number}: not valid JSON. Mend or delete that line") from None
    return rows


def write_lines(file: Path, rows: Iterable[dict[str, Any]]) -> None:
    write_text(file, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))


def write_text(file: Path, text: str) -> None:
    """The file is whole or absent, whenever this is interrupted."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with atomically(file) as unfinished:
        unfinished.write_text(text, "utf-8", "backslashreplace")  # half a surrogate pair becomes JSON's own escape
