"""Data and weights are known by their content, wherever they lie."""

import json
import shutil
from pathlib import Path

import helpers
import pytest
from evaluating import evaluate, pairs_from, save_classifier, write_rows
from helpers import Run
from resuming import assert_identical, cut_back
from stored_runs import LORA, merged, swap_five_rows, table_of

from leandpo.errors import UserError
from leandpo.model.weights import Source


@pytest.mark.slow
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


@pytest.mark.slow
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
    assert "unchecked" not in capsys.readouterr().out
    assert merged(shutil.copytree("lora/step-14", stored / "alone"), stored / "unchecked", "model")
    assert "so it is put on model unchecked" in capsys.readouterr().out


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


@pytest.mark.slow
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
