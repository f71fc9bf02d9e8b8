"""Code is known by what it computes with, and a run folder is one experiment."""

import importlib
import sys

import helpers
import pytest
from resuming import assert_identical, cut_back
from stored_runs import table_of

import trainers
from leandpo import losses, provenance
from leandpo.errors import UserError
from leandpo.provenance import Code

LOSS = '''
from dataclasses import replace
from leandpo.losses import DPO
from helper import *
import helper

SIGN = 1

class Mine(DPO):
    """A docstring."""
    def forward(self, chosen, rejected, columns):
        output = super().forward(chosen, rejected, columns)
        return replace(output, losses=SIGN * scaled(output.losses) + helper.OFFSET)

class Other(DPO):
    power = 1
'''
HELPER = "OFFSET = 0\n\ndef scaled(x):\n    return 1 * x\n"


@pytest.fixture
def fork(tmp_path, monkeypatch):
    """fork(old, new) writes a fork's loss with one edit, and returns the class as a new process would see it."""
    monkeypatch.syspath_prepend(folder := tmp_path / "fork")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    folder.mkdir()

    def write(old="", new=""):
        assert old in LOSS + HELPER
        for name, text in {"my_loss": LOSS, "helper": HELPER}.items():
            (folder / f"{name}.py").write_text(text.replace(old, new) if old else text)
            sys.modules.pop(name, None)
        importlib.invalidate_caches()
        return importlib.import_module("my_loss").Mine

    yield write
    sys.modules.pop("my_loss", None), sys.modules.pop("helper", None)


def identity_of(loss):
    return Code(loss, trainers.BasicTrainer).identity["loss"]


def test_a_losss_identity_follows_what_it_computes_with(fork):
    before = identity_of(fork())
    for old, new in [
        ("A docstring.", "Another."),
        ("SIGN = 1", "SIGN=1  # why"),
        ("power = 1", "power = 2"),
    ]:
        assert identity_of(fork(old, new)) == before, old
    for old, new in [
        ("SIGN = 1", "SIGN = -1"),
        ("1 * x", "2 * x"),
        ("OFFSET = 0", "OFFSET = 1"),
        (") + helper", ") - helper"),
    ]:
        assert identity_of(fork(old, new)) != before, old
    reached = "".join(text for _, text in provenance.statements_behind(losses, "DPO"))
    assert [f"('name', '{name}')" in reached for name in ("DPO", "Loss", "Responses", "KTO")] == [1, 1, 1, 0]


def test_a_changed_loss_is_refused_and_never_averaged_as_a_seed(fork, run, tmp_path, capsys, monkeypatch):
    mine = ["loss._target_=my_loss.Mine", "eval_every=7"]
    fork()
    first, same = run(*mine), run(*mine, "seed=2")
    assert (first.folder / "code/helper.py").read_text() == HELPER
    fork("SIGN = 1", "SIGN = -1")
    flipped = run(*mine, "seed=1")
    resumed = [*mine, "seed=2", cut_back(same, 7, tmp_path / "cut")]
    for command in ([*mine, f"local_run_dir={first.folder}"], resumed):
        with pytest.raises(UserError, match="the code of the loss changed.*a folder is one experiment"):
            run(*command)
    with monkeypatch.context() as patch:  # as for a refactoring, which only the run's copy of the loss could disprove
        patch.setattr(provenance, "RELEASE", "the next")
        (tmp_path / "cut/code").rename(tmp_path / "cut/old_code")
        mixed = run(*resumed)
    assert "SIGN = -1" in (mixed.folder / "code.from-7/my_loss.py").read_text()

    rows = table_of([each.folder for each in (first, same, flipped, mixed)], tmp_path / "report")
    assert sorted(row["Seeds"] for row in rows) == ["1", "1", "2"] and all("code=" in row["Run"] for row in rows)
    table_of([first.folder, run(*mine, "loss.beta=0.5").folder], tmp_path / "report")
    assert "differ in their code too" in capsys.readouterr().out.rpartition("Saved")[2]
    (row,) = table_of([first.folder, flipped.folder], tmp_path / "report", ignore_code=True)
    assert (row["Run"], row["Seeds"]) == ("dpo", "2")


class Curious(trainers.BasicTrainer): ...


class Sharp(trainers.BasicTrainer):
    def shard(self, scorer, unit, modules):
        if unit is scorer:
            scorer.model.lm_head.weight.data *= self.config.trainer.get("alpha", self.config.get("gain", 1.25))


def test_a_forks_trainer_and_its_keys_are_settings(run, tmp_path):
    forks = [["trainer._target_=test_code_identity.Curious"], ["trainer._target_=test_code_identity.Sharp"]]
    forks.append([*forks[1], "+trainer.alpha=2"])
    runs = [run(*fork, f"seed={seed}", "eval_every=7") for seed, fork in enumerate(forks)]
    rows = table_of([each.folder for each in runs], tmp_path / "report")
    assert [row["Seeds"] for row in rows] == ["1"] * 3 and sum("alpha=2" in row["Run"] for row in rows) == 1
    cut = cut_back(runs[2], 7, tmp_path / "cut")
    for other, key in [([*forks[1], "+trainer.alpha=3"], "trainer.alpha"), ([], "trainer._target_")]:
        with pytest.raises(UserError, match=f"other settings: {key}"):
            run(*other, "seed=2", "eval_every=7", cut)


def test_a_forks_trainer_resumes_after_an_edit_beside_it_but_not_in_it(run, tmp_path, monkeypatch):
    def resumed(text, *more):
        (tmp_path / "own_trainer.py").write_text(text)
        sys.modules.pop("own_trainer", None)
        return run("trainer._target_=own_trainer.Mine", "eval_every=7", *more)

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    unbroken = resumed(text := "import trainers\nRATE = 1\nclass Mine(trainers.BasicTrainer):\n    rate = RATE\n")
    cut = cut_back(unbroken, 7, tmp_path / "cut")
    with pytest.raises(UserError, match="the code of the trainer changed"):
        resumed(text.replace("1", "20"), cut)
    assert_identical(resumed(text + "class Other(Mine): ...\n", cut), unbroken)


def edit_before_the_workers_import(job):
    job.config.run_info.code[-1]["loss"] = "as it was"
    helpers.train.work(job)


def test_code_that_is_edited_while_a_run_starts_is_refused(arguments):
    with pytest.raises(SystemExit, match="the code of the loss was edited while this run started"):
        helpers.run_with(arguments("n_workers=2"), edit_before_the_workers_import)


def test_the_released_identities_are_those_of_todays_code():
    """If you changed the numbers on purpose, delete this test. If you kept them, put the new identities in RELEASED."""
    assert provenance.edits() == []


def test_a_helper_that_an_earlier_release_did_not_copy_is_no_edit(fork, run, tmp_path, monkeypatch):
    fork()
    mine = ["loss._target_=my_loss.Mine", "eval_every=7"]
    unbroken = run(*mine)
    cut = cut_back(unbroken, 7, tmp_path / "cut")
    (tmp_path / "cut/code/helper.py").unlink()
    monkeypatch.setattr(provenance, "RELEASE", "the next")
    assert run(*mine, cut).series("loss/train") == unbroken.series("loss/train")


def test_workers_start_a_loss_that_imports_its_helper_late(run, tmp_path, monkeypatch):
    (tmp_path / "late_helper.py").write_text("BETA = 0.2\n")
    (tmp_path / "late_loss.py").write_text(
        "from leandpo.losses import DPO\n"
        "class Late(DPO):\n"
        "    def __init__(self, **options):\n"
        "        from late_helper import BETA\n"
        "        super().__init__(BETA)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    late = run("loss._target_=late_loss.Late", "n_workers=2").series("loss/train")
    assert late == pytest.approx(run("loss.beta=0.2").series("loss/train"), rel=1e-4)
