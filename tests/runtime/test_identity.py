"""Data, weights, reward models and code are known by their content, wherever a result is used again."""

import importlib
import itertools
import json
import shutil
import sys
from pathlib import Path

import helpers
import pytest
from evaluating import evaluate, pairs_from, save_classifier, write_rows
from helpers import Run
from resuming import assert_identical, cut_back
from stored_runs import LORA, RECORD, merged, n_computed, swap_five_rows, table_of

import trainers
from leandpo import code_identity, losses
from leandpo.errors import UserError
from leandpo.logprobs import Scorer
from leandpo.model.weights import Source
from leandpo.runtime import reference_cache
from leandpo.runtime.provenance import Code


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    monkeypatch.setattr("leandpo.evaluation.plots.draw_all", lambda *_: [])


# ---- A path is only where to look


@pytest.mark.parametrize("adapter", [[], LORA], ids=["full", "lora"])
def test_the_same_bytes_resume_from_anywhere(adapter, run, tiny, pairs, tmp_path):
    model = shutil.copytree(tiny(), tmp_path / "model")
    unbroken = run("eval_every=7", f"model.name_or_path={model}", *adapter)
    elsewhere = [f"model.name_or_path={model.rename(tmp_path / 'moved')}", "datasets=[mine]"]
    elsewhere += [f"+sources.mine.path={shutil.copytree(pairs, tmp_path / 'copy')}"]
    resumed = run("eval_every=7", *adapter, *elsewhere, cut_back(unbroken, 7, tmp_path / "cut"))
    assert_identical(resumed, unbroken)
    assert len(evaluate(resumed.folder, "include_start=true")) == 4  # also what it saved before the move
    (row,) = table_of([run("seed=1", *adapter).folder, unbroken.folder], tmp_path / "report")
    assert row["Seeds"] == "2"


def test_a_renamed_project_resumes_evaluates_and_merges(tiny, pairs, tmp_path, monkeypatch):
    def train(name, *more):
        return helpers.run(helpers.small_run("model", "data", "cache", name, "eval_every=7", *more))

    project = tmp_path / "project"
    shutil.copytree(tiny(), project / "model"), shutil.copytree(pairs, project / "data")
    monkeypatch.chdir(project)
    train("sft", "loss=sft", "lr=1e-3")
    train("lora", *LORA, "model.archive=sft/LATEST", "n_examples=7")
    last = [*LORA, "model.archive=lora/LATEST"]
    cut_back(train("dpo", *last), 7, project / "cut")
    expected = merged(project / "dpo/LATEST", tmp_path / "before")

    monkeypatch.chdir(project := project.rename(tmp_path / "renamed"))
    assert_identical(train("cut", *last), Run(project / "dpo"))
    monkeypatch.chdir(tmp_path)
    assert helpers.relative_error(merged(project / "dpo/LATEST", tmp_path / "after"), expected) == 0
    assert evaluate(project / "dpo", "include_start=true")[0]["kl"] == 0


def test_a_hub_model_is_known_by_its_revision(hub, run, tiny, tmp_path):
    snapshot, name = hub("a" * 40, seed=0), "model.name_or_path=owner/model"
    unbroken = run(name, *LORA, "eval_every=7")
    assert json.loads((unbroken.folder / "starts.jsonl").read_text())["hub_revisions"] == {"owner/model": "a" * 40}
    assert Source("owner/model").has_fingerprint(Source(str(tiny())).fingerprint())
    expected = merged(unbroken.folder / "LATEST", tmp_path / "before")

    hub("b" * 40, seed=1)
    resume = [*LORA, "eval_every=7", cut_back(unbroken, 7, tmp_path / "cut")]
    with pytest.raises(UserError, match="start weights and reference changed.*download owner/model --revision a{40}"):
        run(name, *resume)
    assert_identical(run(f"model.name_or_path={snapshot}", *resume), unbroken)
    assert helpers.relative_error(merged(unbroken.folder / "LATEST", tmp_path / "after"), expected) == 0


def test_a_finished_run_says_what_changed(run, tiny, data, tmp_path):
    model = shutil.copytree(tiny(), tmp_path / "model")
    command = [f"datasets=[{data}]", f"model.name_or_path={model}", f"local_run_dir={tmp_path / 'done'}"]
    run(*command)
    swap_five_rows(data)
    with pytest.raises(UserError, match="the data changed since"):
        run(*command)
    shutil.copy(tiny(seed=1) / "model.safetensors", model)
    with pytest.raises(UserError, match="the data and start weights and reference changed since"):
        run(*command)


# ---- An adapter's base


def test_an_adapter_is_refused_on_any_base_but_its_own(run, tiny, tmp_path, capsys, no_weights, monkeypatch):
    sft = run("loss=sft", "lr=1e-3").folder
    lora = run(*LORA, f"model.archive={sft}/LATEST").folder
    adapter, other = lora / "LATEST", run().folder
    expected = merged(adapter, tmp_path / "right")
    kept = sft.rename(tmp_path / "kept")
    run("loss=sft", "lr=2e-3", f"local_run_dir={sft}")
    reward = save_classifier(tmp_path / "reward")

    assert helpers.relative_error(merged(adapter, tmp_path / "moved", kept / "LATEST"), expected) == 0
    assert helpers.relative_error(merged(adapter, tmp_path / "insisted", allow_other_base=True), expected) > 1e-4
    assert run(*LORA, f"model.archive={adapter}", "allow_other_base=true", "n_examples=0").read()
    assert capsys.readouterr().out.count("was trained on other weights") == 2
    no_weights()
    for use in [
        lambda: merged(adapter, tmp_path / "wrong"),
        lambda: merged(adapter, tmp_path / "wrong", tiny()),
        lambda: run(*LORA, f"model.archive={adapter}"),
        lambda: run(f"model.archive={adapter}"),
        lambda: run(f"model.reference={adapter}"),
        lambda: evaluate(lora),
        lambda: evaluate(other, f"reference={adapter}"),
        lambda: evaluate(other, f"against={lora}", f"reward_model={reward}"),
        lambda: pairs_from(tmp_path / "pairs", f"run={lora}", f"reward_model={reward}"),
    ]:
        with pytest.raises(UserError, match="trained on other weights than .* insist with .*allow.other.base"):
            use()
    assert not (tmp_path / "wrong").exists()


def test_a_copied_adapter_is_not_put_on_a_namesake_of_its_base(run, tmp_path):
    for place, lr in [("a", 1e-3), ("b", 2e-3)]:
        run("loss=sft", f"lr={lr}", f"local_run_dir={tmp_path}/{place}/sft")
    lora = run(*LORA, f"model.archive={tmp_path}/a/sft/LATEST", f"local_run_dir={tmp_path}/a/lora").folder
    copy, expected = shutil.copytree(lora, tmp_path / "b/lora"), merged(lora / "LATEST", tmp_path / "right")
    assert helpers.relative_error(merged(copy / "LATEST", tmp_path / "copied"), expected) == 0
    assert evaluate(copy, "include_start=true")[0]["kl"] == 0


def test_a_released_adapter_is_checked_by_its_runs_record(stored, tiny, capsys):
    assert merged("lora/step-14", stored / "right")
    shutil.copy(tiny(seed=5) / "model.safetensors", "model")
    with pytest.raises(UserError, match="trained on other weights"):
        merged("lora/step-14", stored / "wrong")
    shutil.copy(stored / "right" / "model.safetensors", "model")
    assert merged(shutil.copytree("lora/step-14", stored / "alone"), stored / "unchecked", "model")
    assert "unchecked" in capsys.readouterr().out.splitlines()[-2]


# ---- Held-out prompts


def test_data_that_is_split_again_does_not_change_what_was_held_out(run, data, tmp_path, capsys):
    folder = run(f"datasets=[{data}]").folder
    without = run(f"datasets=[{data}]", "n_eval_examples=0").folder
    before = evaluate(folder)
    swap_five_rows(data)
    assert evaluate(folder) == before
    for attempt in [lambda: evaluate(folder, f"datasets=[{data}]"), lambda: evaluate(without)]:
        with pytest.raises(UserError, match="has no held-out prompt"):
            attempt()
        assert "5 prompts are left out" in capsys.readouterr().out
    rows = pairs_from(tmp_path / "pairs", f"run={folder}", f"reward_model={save_classifier(tmp_path / 'reward')}")
    assert all(row["prompt"].startswith("train") for row in rows) and not (tmp_path / "pairs/test.jsonl").exists()
    shutil.rmtree(data)
    assert evaluate(folder) == before


def test_a_released_run_is_refused_on_data_that_was_split_again(stored):
    shutil.copytree("data", "kept")
    swap_five_rows(stored / "data")
    with pytest.raises(UserError, match="the data of full changed since it was trained"):
        evaluate(Path("full"))


@pytest.mark.parametrize("loss", ["sft", "dpo", "kto"])
@pytest.mark.parametrize("holdout", [0.3, 1e-9])
def test_the_kept_prompts_are_those_that_reading_the_data_gives(loss, holdout, run, pairs, tmp_path):
    rows = [dict(prompt=f"the {n % 9}", response=f" cat {n}", score=n) for n in range(27)]
    sources = {"a": pairs / "train.jsonl", "b": write_rows(tmp_path / "scored.jsonl", rows)}
    data = [f"+sources.{name}={{path: {path}, holdout: {holdout}}}" for name, path in sources.items()]
    folder = run(f"loss={loss}", "datasets=[a,b]", *data, "n_examples=2", "lr=1e-4").folder
    (kept,), chosen = evaluate(folder), [each["chosen"] for each in Run(folder).read("held_out.jsonl")]
    (folder / "held_out.jsonl").unlink()
    assert evaluate(folder) == [kept] and kept["n_prompts"] == len(chosen) >= 2
    assert all(int(text.split()[-1]) >= 18 for text in chosen if text.split()[-1].isdigit())  # the top-scored


# ---- Code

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
    reached = "".join(text for _, text in code_identity.statements_behind(losses, "DPO"))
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
        patch.setattr(code_identity, "RELEASE", "the next")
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
    forks = [["trainer._target_=test_identity.Curious"], ["trainer._target_=test_identity.Sharp"]]
    forks.append([*forks[1], "+trainer.alpha=2"])
    runs = [run(*fork, f"seed={seed}", "eval_every=7") for seed, fork in enumerate(forks)]
    rows = table_of([each.folder for each in runs], tmp_path / "report")
    assert [row["Seeds"] for row in rows] == ["1"] * 3 and sum("alpha=2" in row["Run"] for row in rows) == 1
    cut = cut_back(runs[2], 7, tmp_path / "cut")
    for other, key in [([*forks[1], "+trainer.alpha=3"], "trainer.alpha"), ([], "trainer._target_")]:
        with pytest.raises(UserError, match=f"other settings: {key}"):
            run(*other, "seed=2", "eval_every=7", cut)


def test_a_forks_trainer_does_not_get_the_plain_reference_cache_in_bfloat16(run, capsys):
    fork = ["trainer._target_=test_identity.Sharp", "+trainer.alpha=1.02"]
    others = [([fork[0], key], 20) for key in ("+trainer.alpha=1.03", "+gain=1.02", "+gain=1.03")]
    for more, expected in [([], 20), (fork, 20), (fork, 0), *others]:
        assert run("model.fsdp_policy_mp=bfloat16", *more).series("rewards_train/chosen")[0] == 0
        assert n_computed(capsys) == expected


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


def scale_the_logps(monkeypatch, factor, above=0):
    """Those of micro-batches that hold a response of more than so many tokens."""
    forward = Scorer.forward

    def scaled(self, examples, *arguments, **keywords):
        logps, other = forward(self, examples, *arguments, **keywords)
        is_long = max(len(response) for example in examples for response in example.responses) > above
        return logps * (factor if is_long else 1), other

    monkeypatch.setattr(Scorer, "forward", scaled)


@pytest.mark.parametrize("factor, more", [(0.5, []), (1.001, []), (1.001, ["model.fsdp_policy_mp=bfloat16"])], ids=str)
def test_an_edited_forward_pass_misses_the_reference_cache(factor, more, run, monkeypatch, capsys):
    run(*more)
    with monkeypatch.context() as edited:
        scale_the_logps(edited, factor)
        if more:  # so small an edit lies within bfloat16's rounding, but it is also in the source
            edited.setattr(reference_cache, "FORWARD_PASS", "edited")
        for expected in (20, 0):
            assert run(*more).series("rewards_train/chosen")[0] == 0 and n_computed(capsys) == expected
    assert run(*more).series("rewards_train/chosen")[0] == 0 and n_computed(capsys) == 0


def test_an_edit_that_touches_only_long_responses_misses_too(run, data, monkeypatch, capsys):
    write_rows(
        data / "train.jsonl", [*Run(data).read("train.jsonl"), dict(prompt="a", chosen=" cat" * 40, rejected=" no")]
    )
    settings = [f"datasets=[{data}]", "batch_size=2", "lr=0"]
    run(*settings)
    scale_the_logps(monkeypatch, 0.5, above=35)
    assert set(run(*settings).series("rewards_train/chosen")) == {0} and n_computed(capsys) == 21


def test_a_forward_pass_that_never_repeats_itself_still_gets_through_the_reference_pass(run, monkeypatch, capsys):
    forward, calls = Scorer.forward, itertools.count(1)
    monkeypatch.setattr(Scorer, "forward", lambda *given: (forward(*given)[0] * next(calls), None))
    for _ in range(2):
        run("n_examples=0")
        assert n_computed(capsys) == 5


def test_the_released_identities_are_those_of_todays_code():
    """If you changed the numbers on purpose, delete this test. If you kept them, put the new identities in RELEASED."""
    assert code_identity.edits() == []


def test_a_released_cache_misses_once_the_numbers_differ(stored, monkeypatch, capsys):
    scale_the_logps(monkeypatch, 0.5)
    assert helpers.run([*RECORD["runs"]["lora"], "n_epochs=1"]).series("rewards_train/chosen")[0] == 0
    assert n_computed(capsys) == 20


def test_a_quantised_adapter_as_reference_does_not_get_the_cache_of_a_run_that_starts_from_it(run, capsys):
    sft = run("adapter=qlora", "loss=sft", "lr=0.005", "n_examples=7").folder / "LATEST"
    for key in ("archive", "reference"):
        run("adapter=qlora", f"model.{key}={sft}", "n_examples=0")
        assert n_computed(capsys) == 5
