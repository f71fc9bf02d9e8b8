"""A resumed run equals an unbroken one, on any layout and with a fork's own state."""

import resource
import shutil
from fractions import Fraction

import helpers
import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import assert_same_run, weights_in
from resuming import FSDP, SIX, TP, assert_identical, cut_back
from torch.distributed.checkpoint import FileSystemReader

import trainers
from leandpo.errors import UserError
from leandpo.runtime.checkpoints import State
from trainers import BasicTrainer


def own(kind):
    return f"trainer._target_=test_state.{kind.__name__}"


class Keeping(BasicTrainer):
    def __init__(self, job):
        super().__init__(job)
        self.state = self.fresh()

    def fresh(self):
        return {"seen": [], "by_size": {}, "mean": np.float32(0), "pair": (torch.zeros(2), None)}

    def update(self, batch, caught_signals=()):
        state = self.state
        state["seen"].append(torch.tensor(batch[0].prompt))
        state["by_size"][len(batch)] = "text"
        state["mean"] = np.float64(state["mean"] + 0.5)
        state["pair"][0].add_(1)
        return super().update(batch, caught_signals)

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


def test_state_may_grow_and_nest(run, tmp_path):
    unbroken = run(*SIX, own(Keeping))
    resumed = run(*SIX, own(Keeping), cut_back(unbroken, 14, tmp_path / "cut"))
    first, second = (torch.load(each.folder / "LATEST/resume/extra_state.pt") for each in (unbroken, resumed))
    assert repr(first) == repr(second) and (first["mean"], len(first["seen"]), first["pair"][0][0]) == (3, 6, 6)


class StartingFromNone(BasicTrainer):
    first = None

    def update(self, batch, caught_signals=()):
        self.first = self.first or batch[0].prompt
        return super().update(batch, caught_signals)

    def get_extra_state(self):
        return self.first

    def set_extra_state(self, state):
        self.first = state


def test_state_may_start_as_none(run, tmp_path):
    unbroken = run(*SIX, own(StartingFromNone))
    resumed = run(*SIX, own(StartingFromNone), cut_back(unbroken, 14, tmp_path / "cut"))
    first, second = (torch.load(each.folder / "LATEST/resume/extra_state.pt") for each in (unbroken, resumed))
    assert first and first == second


def test_state_that_cannot_be_saved_never_costs_the_weights(run, monkeypatch, capsys):
    monkeypatch.setattr(StartingFromNone, "get_extra_state", lambda self: self.first and (lambda: 0))
    assert run(own(StartingFromNone)).weights() and "a resumed run will refuse" in capsys.readouterr().out
    monkeypatch.delattr(StartingFromNone, "set_extra_state")
    with pytest.raises(UserError, match="needs set_extra_state"):
        run(own(StartingFromNone))


class Disagreeing(Keeping):
    def fresh(self):
        return super().fresh() | {"rank": torch.tensor(dist.get_rank())}

    def set_extra_state(self, state):
        print(f"worker {dist.get_rank()} got the state of {state['rank']}\n", end="")
        super().set_extra_state(state)


@pytest.mark.slow
def test_workers_whose_states_differ_each_get_their_own_back(run, tmp_path):
    settings = ["eval_every=7", own(Disagreeing)]
    unbroken = run(*settings, "n_workers=2")
    cut = cut_back(unbroken, 7, tmp_path / "cut")
    with pytest.raises(UserError, match="each of the 2 workers"):
        run(*settings, cut)
    resumed = run(*settings, cut, "n_workers=2")
    assert_same_run(resumed, unbroken, {})
    assert all(f"worker {rank} got the state of {rank}" in resumed.printed_by_workers() for rank in (0, 1))


class KeepingAnObject(Keeping):
    def fresh(self):
        return super().fresh() | {"object": Fraction(1, 3)}


def test_state_that_would_not_come_back_is_named_when_it_is_saved(run, tmp_path):
    unbroken = run("eval_every=7", own(KeepingAnObject), "n_workers=2")
    assert "will refuse the fractions.Fraction" in unbroken.printed_by_workers()
    cut = cut_back(unbroken, 7, tmp_path / "cut")
    with pytest.raises(UserError, match="add_safe_globals"):
        run("eval_every=7", own(KeepingAnObject), cut)
    with torch.serialization.safe_globals([Fraction]):
        assert_same_run(run("eval_every=7", own(KeepingAnObject), cut), unbroken, {})


@pytest.mark.slow
def test_resuming_on_the_same_layout_is_exact_even_without_the_caches(run, tmp_path):
    settings = [*SIX, *FSDP, "sample_during_eval=true", "n_eval_model_samples=1", "max_length=32"]
    unbroken = run(*settings)
    shutil.rmtree(tmp_path / "cache")
    resumed = run(*settings, cut_back(unbroken, 14, tmp_path / "cut"))
    assert_identical(resumed, unbroken)
    assert resumed.read("samples.jsonl") == unbroken.read("samples.jsonl")


@pytest.mark.slow
@pytest.mark.parametrize("first, then", [(FSDP, []), ([], TP), (TP, ["trainer=FSDPTrainer", "n_workers=3"])], ids=str)
def test_resuming_on_another_layout(first, then, run, tiny, tmp_path, capsys):
    unbroken = run(*SIX, *first)
    resumed = run(*SIX, *then, "gradient_accumulation_steps=2", cut_back(unbroken, 14, tmp_path / "cut"))
    assert "Resuming from" in (resumed.printed_by_workers() if then else capsys.readouterr().out)
    assert_same_run(resumed, unbroken, weights_in(tiny()))


def test_a_failure_in_the_last_evaluation_loses_nothing(run, arguments, monkeypatch):
    command = arguments("do_first_eval=false")
    with monkeypatch.context() as patch, pytest.raises(UserError, match="out of memory"):
        patch.setattr(trainers.BasicTrainer, "log_samples", lambda self, *_: self.progress.updates and bytes(2**60))
        helpers.run(command)
    monkeypatch.setattr(trainers.BasicTrainer, "update", None)
    resumed = helpers.run(command)
    monkeypatch.undo()
    assert_identical(resumed, run("do_first_eval=false"))


class FreezesSome(trainers.FSDPTrainer):
    def __init__(self, job):
        super().__init__(job)
        for name, weight in self.weights.items():
            weight.requires_grad_("mlp" not in name)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [["trainer=FSDPTrainer"], FSDP], ids=str)
def test_weights_that_a_fork_freezes_stay_as_they_are(layout, run, tiny, tmp_path):
    settings = [*SIX, *layout, "weight_decay=0.1", "trainer._target_=test_state.FreezesSome"]
    unbroken, start = run(*settings), weights_in(tiny())
    assert all(weight.equal(start[name]) == ("mlp" in name) for name, weight in unbroken.weights().items())
    assert_identical(run(*settings, cut_back(unbroken, 7, tmp_path / "cut")), unbroken)


@pytest.mark.slow
@pytest.mark.parametrize("limit", [20_000, 200_000])
def test_a_full_disk_spares_the_last_checkpoint(limit, run, tmp_path):
    """A limit on file sizes makes writes fail as a full disk does."""
    unbroken = run(*SIX, "keep_checkpoints=null")
    settings = [*SIX, "keep_checkpoints=1", cut_back(unbroken, 7, tmp_path / "cut")]
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1]))
    try:
        with pytest.raises(UserError, match="cannot write .*step-14.*disk full"):
            run(*settings)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert {path.name for path in (tmp_path / "cut").iterdir() if path.is_dir()} == {"step-7"}
    assert_identical(run(*settings), unbroken)


def stored_for_resuming(checkpoint):
    return set(FileSystemReader(checkpoint / "resume").read_metadata().state_dict_metadata)


@pytest.mark.slow
@pytest.mark.parametrize(
    "architecture, more",
    [
        ("gpt_neox", ["optimizer=RMSprop"]),  # its head has another name in the file
        ("mixtral", []),  # its experts are split up there
        ("qwen2", ["model.fsdp_policy_mp=bfloat16", "model.pad_token='<pad>'"]),  # tied, and grown
        ("gptj", ["adapter=lora", "adapter.train_embeddings=true"]),
        ("qwen2", ["adapter=qlora", "model.pad_token='<pad>'"]),
        ("llama", [*TP, "n_workers=4", "trainer.tp_size=2", "n_epochs=1"]),
    ],
    ids=str,
)
def test_weights_are_stored_once_and_come_back_exactly(architecture, more, run, tiny, tmp_path):
    settings = [*SIX, f"model.name_or_path={tiny(architecture)}", *more]
    unbroken = run(*settings)
    assert {key.partition(".")[0] for key in stored_for_resuming(unbroken.folder / "step-7")} == {"optimizer"}
    assert_identical(run(*settings, cut_back(unbroken, 7, tmp_path / "cut")), unbroken)


class WithOwnWeight(trainers.BasicTrainer):
    def load(self, *arguments, **options):
        scorer = super().load(*arguments, **options)
        scorer.model.gain = torch.nn.Parameter(torch.ones(()))
        return scorer

    def get_batch_metrics(self, *arguments):
        losses, metrics = super().get_batch_metrics(*arguments)
        return losses * self.policy.model.gain, metrics


class ExportsHalfPrecision(trainers.BasicTrainer):
    def gather_state_dict(self):
        return {name: weight.bfloat16() for name, weight in super().gather_state_dict().items()}


@pytest.mark.parametrize("fork, n_stored", [("WithOwnWeight", 1), ("ExportsHalfPrecision", 21)])
def test_a_forks_weights_that_the_export_would_lose_are_stored_too(fork, n_stored, run, tmp_path):
    settings = [*SIX, f"trainer._target_=test_state.{fork}"]
    unbroken = run(*settings)
    assert sum(key.startswith("model.") for key in stored_for_resuming(unbroken.folder / "step-7")) == n_stored
    assert_identical(run(*settings, cut_back(unbroken, 7, tmp_path / "cut")), unbroken)


def test_a_checkpoint_that_lacks_a_part_is_named(run, tiny, tmp_path):
    cut = cut_back(run(*SIX), 7, tmp_path / "cut")
    checkpoint = tmp_path / "cut" / "step-7"
    (checkpoint / "checksums.json").unlink()  # as in format 1
    shutil.copytree(tiny(intermediate_size=32), checkpoint, dirs_exist_ok=True)
    with pytest.raises(UserError, match="step-7: it does not hold .*mlp"):
        run(*SIX, cut)
    (checkpoint / "model.safetensors").unlink()
    with pytest.raises(UserError, match="cannot read .*step-7 as weights"):
        run(*SIX, cut)
    shutil.rmtree(checkpoint / "resume")
    with pytest.raises(UserError, match="cannot resume from .*step-7"):
        run(*SIX, cut)


def test_each_save_has_a_new_temporary_name_and_old_ones_are_removed(run, tmp_path, monkeypatch):
    names, save = [], State.save
    monkeypatch.setattr(State, "save", lambda self, at, *rest: names.append(at.name) or save(self, at, *rest))
    for left_over in [".unfinished", ".unfinished-1"]:
        (tmp_path / "run0" / left_over).mkdir(parents=True)
    assert not list(run("eval_every=7").folder.glob(".unfinished*")) and len(set(names)) == 3
