"""Cutting a run back, and comparing it with an unbroken one."""

import shutil
from contextlib import suppress
from pathlib import Path

import torch
from helpers import Run

FSDP = ["trainer=FSDPTrainer", "n_workers=2"]
TP = ["trainer=TensorParallelTrainer", "n_workers=2"]
# Six updates over two epochs, with optimiser state and a schedule that a resumed run has to get right.
SIX = ["n_epochs=2", "eval_every=7", "optimizer=AdamW", "lr=2e-3", "+optimizer_kwargs.eps=1e-3", "lr_schedule=cosine"]
LONG = ["batch_size=2", "n_epochs=2", "minimum_log_interval_secs=0"]  # enough to be stopped half-way


def cut_back(run, examples, folder):
    """A copy of a finished run, as if it had been killed while it wrote the next checkpoint."""
    shutil.copytree(run.folder, folder)
    for path in [folder / "LATEST", *folder.glob("step-*")]:
        if path.name == "LATEST" or int(path.name[5:]) > examples:
            shutil.rmtree(path)
    return f"local_run_dir={folder}"


def assert_identical(actual, expected):
    def untimed(run):
        measured = ("per_second", "mfu", "peak_memory_gb")
        return [{k: v for k, v in record.items() if not k.endswith(measured)} for record in run.read()]

    assert untimed(actual) == untimed(expected)
    assert all(torch.equal(weight, actual.weights()[name]) for name, weight in expected.weights().items())


def assert_saved_its_last_update(folder):
    (checkpoint,) = folder.glob("step-*")
    assert checkpoint.name == f"step-{Run(folder).series('counters/examples')[-1]}"


def have_ended(pids):
    def has_ended(pid):
        with suppress(FileNotFoundError, ProcessLookupError):
            return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] == "Z"
        return True

    return all(map(has_ended, pids))
