"""What a release stored still opens. Mend a failure here in the code, never in tests/released/."""

import json
import re
import shlex
import shutil
import sys
from contextlib import chdir
from pathlib import Path

import helpers
import pytest
from evaluating import evaluate, write_rows
from helpers import Run, assert_same_run, weights_in
from omegaconf import OmegaConf
from resuming import assert_identical, cut_back
from scripts import Script
from stored_runs import RECORD, RELEASE, merged, swap_five_rows, unpacked, without_own_ids

import eval as eval_script
from leandpo import devices, provenance
from leandpo.errors import UserError
from leandpo.runtime import reference_cache
from repeat import prepare_repeat


def repeat(folder, new_folder, *overrides):
    (_, _, *given), _ = prepare_repeat(Path(folder), new_folder, list(overrides), its_code=False)
    return Script(given, cwd=Path.cwd()).wait()


def test_a_released_run_is_repeated_on_its_own_tokens_or_not_at_all(stored):
    assert "leandpo was upgraded" in repeat("lora", stored / "again").out
    helpers.assert_same_run(Run(stored / "again"), Run(stored / "unbroken/lora"), {}, tolerance=1e-4)
    swap_five_rows(stored / "data")
    assert "keeps its old tokens" in repeat("lora", stored / "cached").out
    assert_identical(Run(stored / "cached"), Run(stored / "again"))
    for cache in list(stored.rglob("tokens")):
        shutil.rmtree(cache)
    assert "the data has other tokens than when" in repeat("lora", stored / "other", "seed=1").error()
    with pytest.raises(UserError, match="not an empty folder"):
        repeat("lora", stored / "data")


def test_a_released_run_that_is_resumed_gains_the_new_records(stored):
    before = OmegaConf.load("lora/config.yaml").run_info
    helpers.run([*RECORD["runs"]["lora"], "local_run_dir=lora"])
    after = OmegaConf.load("lora/config.yaml").run_info
    assert all(after[key] == before[key] for key in before) and after.format_version == 3
    assert [(each["from"], "loss" in each) for each in after.code] == [(0, False), (14, True)]
    shutil.rmtree("data")
    assert [row["examples"] for row in evaluate(Path("lora"))] == [14, 29, 30]
    Path("lora/config.yaml").write_text(
        Path("lora/config.yaml").read_text().replace("format_version: 3", "format_version: 9")
    )
    with pytest.raises(UserError, match="format 9: upgrade"):
        evaluate(Path("lora"))


@pytest.mark.parametrize("name, layout", [("full", []), ("full", ["n_workers=1"]), ("lora", [])], ids=str)
def test_a_stored_run_resumes_to_the_same_weights(name, layout, stored, capsys):
    start = weights_in(stored / name / "step-14")
    resumed = helpers.run([*RECORD["runs"][name], f"local_run_dir={name}", *layout])
    printed = resumed.printed_by_workers() if (name, layout) == ("full", []) else capsys.readouterr().out
    assert "Resuming from" in printed and ": 0 examples computed" in printed
    unbroken = Run(stored / "unbroken" / name)
    assert_same_run(resumed, unbroken, start)
    assert helpers.relative_error(resumed.weights(), unbroken.weights()) < 1e-5
    assert max((weight - unbroken.weights()[key]).abs().max() for key, weight in resumed.weights().items()) < 1e-5


@pytest.mark.parametrize("arguments", RECORD["mixed"], ids=["BasicTrainer", "FSDPTrainer"])
def test_a_stored_bfloat16_reference_cache_hits_unless_its_keys_were_rounded(arguments, stored, capsys, monkeypatch):
    monkeypatch.setattr(devices, "uses_tf32", lambda _: True)  # as on a GPU, where it is new
    assert helpers.run(arguments).series("rewards_eval/chosen") == [0]
    assert ": 5 examples computed" in capsys.readouterr().out
    monkeypatch.setattr(reference_cache, "has_exact_keys", lambda *_: False)  # as for any model but a GPT-NeoX
    (loss,) = helpers.run(arguments).series("loss/eval")
    assert ": 0 examples computed" in capsys.readouterr().out and loss == pytest.approx(0.6931, abs=5e-3)


CHAT_RUN = ["model.name_or_path=model", "datasets=[chats.jsonl]", "local_dirs=[cache]", "loss=dpo", "max_length=64"]
CHAT_RUN += ["batch_size=4", "eval_every=8", "n_eval_examples=2", "optimizer=SGD", "lr=0.02", "warmup_steps=0"]
CHAT_RUN += ["sample_during_eval=false", "wandb.enabled=false", "local_run_dir=run"]


@pytest.fixture
def chat_run(tmp_path, monkeypatch):
    return unpacked("6dd3ac1-chat", tmp_path, monkeypatch)


def test_it_resumes_from_its_old_tokens_and_is_evaluated_and_repeated(chat_run, capsys):
    start, unbroken = weights_in(Path("run/step-8")), Run(Path("unbroken"))
    assert_same_run(helpers.run(CHAT_RUN), unbroken, start)
    assert "keeps its old tokens" in capsys.readouterr().out
    shutil.rmtree("run/LATEST")  # and once more, now that today's code has written to its folder
    assert_same_run(helpers.run(CHAT_RUN), unbroken, start)
    eval_script.evaluate(helpers.compose(["run=run", "max_new_tokens=2"], "eval"))
    assert len(Run(Path("run")).read("eval.jsonl")) >= 3
    (_, _, *command), _ = prepare_repeat(Path("run"), chat_run / "again", [], its_code=False)
    assert "keeps its old tokens" in Script(command, cwd=chat_run).wait().out
    assert_same_run(Run(Path("again")), unbroken, start)


@pytest.mark.parametrize("lose", [shutil.rmtree, lambda entry: (entry / "tokens.bin").write_bytes(bytes(4000))])
def test_without_them_it_says_so_and_its_advice_works(chat_run, lose, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", *CHAT_RUN])
    lose(next(path for path in Path("cache/tokens").iterdir() if path.is_dir()))
    with pytest.raises(UserError, match="not in .*tokens. To go on: ") as error:
        helpers.run(CHAT_RUN)
    went_on = helpers.run(shlex.split(str(error.value).partition("To go on: ")[2])[2:])
    assert went_on.series("loss/eval")[0] < 0.68  # it starts ahead of the same reference


@pytest.mark.parametrize("text", ['{"prompt": "Q", "chosen": " a", "rejected": " b"}', "{"])
def test_it_keeps_them_whatever_its_files_hold_but_not_for_other_files(chat_run, text):
    Path("chats.jsonl").write_text(text + "\n" + text.replace("Q", "R"))
    with pytest.raises(UserError, match="the data changed|not valid JSON"):
        helpers.run([*CHAT_RUN, f"datasets=[{shutil.copy('chats.jsonl', 'other.jsonl')}]"])
    assert_same_run(helpers.run(CHAT_RUN), Run(Path("unbroken")), weights_in(Path("run/step-8")))


def test_a_run_of_todays_rules_never_falls_back_to_old_tokens(chat_run):
    arguments = [*CHAT_RUN[:-1], "local_run_dir=new"]
    helpers.run(arguments)
    Path("chats.jsonl").write_text(Path("chats.jsonl").read_text().replace("No", "Never"))
    with pytest.raises(UserError, match="the data changed since"):
        helpers.run(arguments)


SECOND = json.loads((RELEASE.parent / "6be426d.json").read_text())


@pytest.fixture
def second(tmp_path, monkeypatch):
    """The current folder holds what tests/released/freeze.py made."""
    return unpacked("6be426d", tmp_path, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("name", SECOND["runs"])
def test_a_run_resumes_under_its_own_command_with_the_lengths_warm_up_and_tokens_that_it_stored(name, second):
    start, unbroken = weights_in(second / name / "step-8"), Run(second / "unbroken" / name)
    tolerance = 0.2 if name == "bfloat16_weights" else 1e-4  # CPUs round it in their own ways
    for _ in range(2):  # the second from the folder as today's code left it
        script = Script([*SECOND["runs"][name], f"local_run_dir={name}"], cwd=second).wait()
        assert script.status == 0 and "Resuming from" in script.out, script.err
        assert not re.search(r": [1-9]\d* examples computed", script.out) or name == "bfloat16_weights"
        assert_same_run(Run(second / name), unbroken, start, tolerance)
        assert Run(second / name).series("lr") == unbroken.series("lr")
        shutil.rmtree(second / name / "LATEST")


@pytest.mark.slow
@pytest.mark.parametrize("change", ["max_length=256", "warmup_steps=3", "warmup_ratio=0.2", "+learning_rate=1"])
def test_it_still_refuses_other_settings(change, second):
    assert "other settings" in Script([*SECOND["runs"]["full"], "local_run_dir=full", change], cwd=second).error()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lora", "slic", "online_chat"])
def test_it_is_repeated_with_them_too(name, second):
    (_, _, *command), _ = prepare_repeat(Path(name), second / "again", [], its_code=False)
    assert Script(command, cwd=second).wait().status == 0
    assert_same_run(Run(second / "again"), Run(second / "unbroken" / name), weights_in(second / name / "step-8"))


def test_an_online_run_finds_its_own_prompts_among_those_of_other_seeds(second):
    command = [*SECOND["runs"]["online_chat"], "+sources.own={path: questions.jsonl, chat: false}", "max_length=512"]
    helpers.run([*command, "seed=1", "local_run_dir=other"])
    assert len(list(second.glob("cache/tokens/online-*/"))) == 3
    resumed = helpers.run([*SECOND["runs"]["online_chat"], "local_run_dir=online_chat"])
    assert_same_run(resumed, Run(second / "unbroken/online_chat"), weights_in(second / "online_chat/step-8"))


@pytest.mark.parametrize("name", ["full", "online_chat"])
def test_a_new_run_goes_on_from_a_released_one(name, second):
    for _ in range(2):  # the second time it resumes
        child = helpers.run([*SECOND["runs"][name], f"resume_from={name}/step-8", "local_run_dir=child", "n_workers=1"])
        assert helpers.relative_error(child.weights(), Run(second / "unbroken" / name).weights()) < 1e-5
        shutil.rmtree(child.folder / "LATEST")


def test_the_prompts_of_earlier_runs_are_left_out_though_a_released_run_recorded_only_its_own(run, pairs, tmp_path):
    seen, new = Run(pairs).read("train.jsonl"), Run(pairs).read("test.jsonl")
    first, other = run().folder, write_rows(tmp_path / "other.jsonl", new[:2])
    with chdir(without_own_ids(first / "LATEST").parent):
        second = run("adapter=lora", "model.archive=LATEST", f"datasets=[{other}]", "n_eval_examples=0").folder
    without_own_ids(second / "LATEST")
    (data := tmp_path / "data").mkdir()
    write_rows(data / "train.jsonl", new[2:4]), write_rows(data / "test.jsonl", seen[:3] + new[:2] + new[4:])

    def n_evaluated(model):
        return len(run(f"model.archive={model}", f"datasets=[{data}]").read("by_example.jsonl")[0]["loss"])

    assert n_evaluated(second / "LATEST") == 1
    merged(second / "LATEST", tmp_path / "merged")
    shutil.rmtree(first), shutil.rmtree(second)
    assert n_evaluated(tmp_path / "merged") == 1


@pytest.mark.slow
def test_a_sweep_is_found_finished(second):
    assert Script(SECOND["sweep"], cwd=second).wait().out.count("has already finished") == 4


def test_a_loss_that_was_edited_since_an_earlier_release_is_refused(run, tmp_path, monkeypatch):
    def trained(text, *more):
        (tmp_path / "own_loss.py").write_text(f"from leandpo.losses import DPO\nclass Mine(DPO):\n    {text}\n")
        sys.modules.pop("own_loss", None)
        return run("loss._target_=own_loss.Mine", "eval_every=7", *more)

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    cut = cut_back(trained("rate = 1"), 7, tmp_path / "cut")
    monkeypatch.setattr(provenance, "RELEASE", "the next")
    with pytest.raises(UserError, match="the code of the loss changed"):
        trained("rate = 2", cut)
    assert trained("rate = 1\nclass Other(Mine): ...", cut).weights()


def test_a_run_with_no_record_of_its_prompts_is_checked_by_its_old_tokens_or_refused(chat_run):
    assert evaluate(Path("run"), "last_only=true")[0]["n_prompts"]
    shutil.rmtree("cache")
    for options in ([], ["datasets=[chats.jsonl]"]):
        with pytest.raises(UserError, match="nothing tells what it trained on"):
            evaluate(Path("run"), *options)
