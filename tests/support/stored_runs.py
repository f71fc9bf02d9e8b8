"""What releases stored, and ways to change a run folder."""

import json
import re
import shutil
import tarfile

import helpers
import pytest
import torch
from evaluating import write_rows
from helpers import ROOT, Run

import report as report_script
from leandpo import checksums
from merge import merge

LORA = ["adapter=lora", "adapter.r=2"]


def merged(adapter, output, base=None, **options):
    merge(str(adapter), output, base and str(base), torch.float32, False, **options)
    return helpers.weights_in(output)


def without_own_ids(checkpoint):
    """As released checkpoints are: only their run has a list, of its own prompts."""
    (checkpoint / "trained_ids.npy").unlink()
    checksums.write(checkpoint, checksums.of_files(checkpoint, checksums.files_in(checkpoint)))
    return checkpoint


def table_of(folders, output, **options):
    report_script.report(list(map(str, folders)), output, None, {}, **options)
    heading, _, *rows = [line for line in (output / "results.md").read_text().splitlines() if line.startswith("|")]
    rows = [row for row in rows if not row.startswith("| start")]
    return [dict(zip(heading[2:-2].split(" | "), row[2:-2].split(" | "), strict=True)) for row in rows]


@pytest.fixture
def data(pairs, tmp_path):
    return shutil.copytree(pairs, tmp_path / "data")


def swap_five_rows(data):
    train, test = Run(data).read("train.jsonl"), Run(data).read("test.jsonl")
    write_rows(data / "train.jsonl", test + train[5:])
    write_rows(data / "test.jsonl", train[:5])


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    """hub(commit, seed) publishes owner/model in a local cache of the hub, which is all that is looked at."""
    from huggingface_hub import constants

    repository = tmp_path / "hub" / "models--owner--model"
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def publish(commit, seed):
        (repository / "refs").mkdir(parents=True, exist_ok=True)
        (repository / "refs" / "main").write_text(commit)
        return shutil.copytree(tiny(seed=seed), repository / "snapshots" / commit)

    return publish


def n_computed(capsys):
    return int(re.findall(r"(\d+) examples computed", capsys.readouterr().out)[-1])


RELEASE = ROOT / "tests" / "released" / "6dd3ac1"
RECORD = json.loads(RELEASE.with_suffix(".json").read_text())


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """The current folder holds model/, data/, cache/, the half-finished runs full/ and lora/, and unbroken/."""
    return unpacked("6dd3ac1", tmp_path, monkeypatch)


def unpacked(name, folder, monkeypatch):
    with tarfile.open(RELEASE.parent / f"{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    monkeypatch.chdir(folder)
    return folder
