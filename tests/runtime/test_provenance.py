"""A run folder is enough to repeat its run, and holds no secret."""

import importlib
import os
import random
import shutil
import subprocess
import sys
import time
from types import SimpleNamespace

import helpers
import pytest
import torch
from helpers import ROOT, Run
from resuming import assert_identical, cut_back
from scripts import Script

import trainers
from leandpo import provenance, redaction
from leandpo.errors import UserError
from repeat import prepare_repeat

# Put together here, so that this file holds nothing that looks like a secret.
TOKEN, PASSWORD, KEY = "hf_" + "a1B2" * 9, "open" + "sesame42", "0123" + "abcd" * 9


def git(folder, *arguments):
    names = ["-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    subprocess.run(["git", *names, *arguments], cwd=folder, check=True, capture_output=True)


def repository(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    git(folder, "init"), git(folder, "add", "-A"), git(folder, "commit", "-m", "First")
    return folder


def test_the_diff_has_every_change_and_of_new_files_only_those_that_the_run_uses(tmp_path, monkeypatch):
    tracked = {"a.py": b"a\n", "notes.md": b"n\n", "gone.py": b"g\n", "picture": b"\0", ".gitignore": b"ignored.py\n"}
    checkout = repository(tmp_path / "checkout", tracked)
    clean = shutil.copytree(checkout, tmp_path / "clean")
    wanted = {
        "a.py": b"b\r\n\xe9",
        "notes.md": b"m\n",
        "my loss/é[1].py": b"x",
        "config/loss/x.yaml": b"y\n",
        "staged.py": b"s\n",
    }
    unwanted = [".env", "data.jsonl", "staged.csv", "ignored.py", "out/config.yaml", "keys.py", "config/loss/y.yaml"]
    for name, content in (wanted | dict.fromkeys([*unwanted, "env/pyvenv.cfg", "env/lib/x.py"], b"no\n")).items():
        (checkout / name).parent.mkdir(parents=True, exist_ok=True)
        (checkout / name).write_bytes(content)
    (checkout / "picture").write_bytes(b"\0\0")
    git(checkout, "add", "staged.py", "staged.csv"), git(checkout, "rm", "gone.py")
    git(checkout, "config", "diff.noprefix", "true")
    monkeypatch.setattr(provenance, "ROOT", checkout)
    for name in ("my loss/é[1].py", "staged.py"):
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(__file__=str(checkout / name)))
    hydra = SimpleNamespace(runtime=SimpleNamespace(choices={"loss": "x"}))
    monkeypatch.setattr(provenance, "HydraConfig", SimpleNamespace(initialized=lambda: True, get=lambda: hydra))
    (tmp_path / "diff").write_bytes(provenance.uncommitted_changes().encode(errors="surrogateescape"))
    git(clean, "apply", tmp_path / "diff")
    files = {
        str(path.relative_to(clean)): path for path in clean.rglob("*") if path.is_file() and ".git" not in str(path)
    }
    assert {name: path.read_bytes() for name, path in files.items()} == wanted | {"picture": b"\0"}


class Talkative(trainers.BasicTrainer):
    def observe_update(self, batch, record):
        print("logging in with", os.environ["MY_SERVICE_KEY"], self.config.hub.hf_token, self.config.address)


@pytest.mark.slow
def test_a_run_records_its_start_and_no_secret(arguments, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_SERVICE_KEY", KEY)
    checkout = repository(tmp_path / "checkout", {"a.py": b"a\n"})
    (checkout / "a.py").write_text(f'login("{TOKEN}")\npassword = "{PASSWORD}"\neos_token = "<|endoftext|>"\n')
    secrets = [f"+hub.hf_token={PASSWORD}", "+header=${oc.env:MY_SERVICE_KEY}", f"+address='db://me:{PASSWORD}@here'"]
    command = arguments(*secrets, "trainer._target_=test_provenance.Talkative", "n_workers=2", "eval_every=7")
    script = Script(command, before=In(checkout)).wait()
    folder = tmp_path / "run0"
    assert script.status == 0 and KEY in script.out
    everything = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    assert not [secret for secret in (TOKEN, PASSWORD, KEY) if secret.encode() in everything]
    assert '+eos_token = "<|endoftext|>"' in (folder / "code.diff").read_text()
    log = (folder / "console.log").read_text()
    assert all(part in log for part in ["nothing reads the key header", "15 rows read", "logging in with", "Saved "])
    (start,) = Run(folder).read("starts.jsonl")
    assert start["command"][1:12] == command[:11] and start["packages"]["torch"] == torch.__version__
    assert len(start["packages"]) > 40 and start["hardware"]["cores"] and len(start["git_commit"]) == 40

    resumed = Script([*command, cut_back(Run(folder), 7, tmp_path / "cut")], before=In(checkout)).wait()
    assert resumed.status == 0 and [each["examples"] for each in Run(tmp_path / "cut").read("starts.jsonl")] == [0, 7]
    with pytest.raises(UserError, match="did not record the secret in hub.hf_token"):
        prepare_repeat(folder, tmp_path / "again", [], its_code=False)


class In:
    def __init__(self, checkout):
        self.checkout = checkout

    def __call__(self):
        provenance.ROOT = self.checkout


def test_wandb_is_told_no_secret(arguments, tmp_path):
    assert Script(arguments(f"+hf_token={TOKEN}", "wandb.enabled=true", "n_examples=7")).wait().status == 0
    files = [path for path in (tmp_path / "run0").rglob("*") if path.is_file()]
    assert any(path.suffix == ".wandb" for path in files) and not any(TOKEN.encode() in f.read_bytes() for f in files)


def test_ordinary_code_is_not_taken_for_a_secret_and_no_text_is_slow():
    for file in [*ROOT.glob("*.py"), *ROOT.glob("leandpo/**/*.py"), *ROOT.glob("config/**/*.yaml")]:
        assert redaction.redacted(file.read_text()) == file.read_text(), file
    rng, started = random.Random(0), time.monotonic()
    for piece in ["://", "sk-", "api_key=", "hf_", "a", " ", "password='"]:
        redaction.redacted("".join(rng.choices([piece, "a"], k=50_000)))
    assert time.monotonic() - started < 60  # a quadratic pattern would take far longer


@pytest.mark.slow
def test_one_command_repeats_a_run_with_the_code_that_it_had(tiny, pairs, tmp_path):
    """In a checkout of its own, and new interpreters."""
    names = [*ROOT.glob("*.py"), ROOT / ".gitignore", *ROOT.glob("leandpo/**/*.py"), *ROOT.glob("config/**/*.yaml")]
    checkout = repository(tmp_path / "checkout", {str(path.relative_to(ROOT)): path.read_bytes() for path in names})
    shutil.copytree(pairs, checkout / "data")
    loss, committed = checkout / "leandpo/losses.py", (ROOT / "leandpo/losses.py").read_text()
    loss.write_text(committed.replace(" logsigmoid(", " logsigmoid(-"))
    assert loss.read_text() != committed

    def command(script, *given, cwd=checkout):
        environment = os.environ | {"PYTHONPATH": ""}
        done = subprocess.run(
            [sys.executable, checkout / script, *given], cwd=cwd, env=environment, capture_output=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.decode()

    command("train.py", *helpers.small_run(tiny(), "data", "cache", "runs/first"))
    first = Run(checkout / "runs/first")
    loss.write_text(committed.replace(" logsigmoid(", " logsigmoid(2 * "))
    with open(checkout / "config/config.yaml", "a") as file:
        file.write("a_newer_key: null\n")
    git(checkout, "commit", "-am", "Later")
    assert "WARNING" not in command("repeat.py", first.folder, "again", "--its-code", cwd=tmp_path)
    assert_identical(Run(tmp_path / "again"), first)
    assert (tmp_path / "again/code.diff").read_text() == (first.folder / "code.diff").read_text()
    assert "WARNING: the code of the loss changed" in command("repeat.py", "runs/first", "runs/today")
    assert Run(checkout / "runs/today").series("loss/train") != first.series("loss/train")


def test_a_package_outside_the_checkout_is_recorded_whole(tmp_path, monkeypatch):
    texts = {"pack/__init__.py": "from . import other\n", "pack/other.py": "A = 1\n"}
    texts["pack/loss.py"] = "from leandpo.losses import DPO\nclass Mine(DPO): pass\n"
    repository(tmp_path, {name: text.encode() for name, text in texts.items()})
    monkeypatch.syspath_prepend(tmp_path)
    assert provenance.Code(importlib.import_module("pack.loss").Mine, trainers.BasicTrainer).outside == texts


def test_a_key_that_nothing_reads_gets_a_warning(arguments):
    read = ["+address=here", "+hub.hf_token=x", "++model.tf32=true"]
    unread = ["+ema.decay=0.9", "+trainer.dropout=1"]
    script = Script(arguments(*unread, *read, "trainer._target_=test_provenance.Talkative", "n_examples=0")).wait()
    warnings = [line.partition("the key ")[2] for line in script.out.splitlines() if "nothing reads" in line]
    assert script.status == 0 and [line.partition(",")[0] for line in warnings] == ["ema.decay", "trainer.dropout"]
    assert "Did you mean n_prompts?" in Script(["+n_prompt=1"], "eval.py").error()
