"""eval.py on a model that is no run, on several workers, and its answers for AlpacaEval."""

import json
import multiprocessing
import os
import shutil
import signal
import time

import helpers
import pytest
import torch
from evaluating import evaluate, pairs_from, samples_of, tables_of
from helpers import Run, compose
from scripts import Script, wait_for

import eval as eval_script
from leandpo import devices
from leandpo.errors import UserError
from leandpo.evaluation import workers
from leandpo.evaluation.memo import Memo
from leandpo.evaluation.options import explaining_failures
from leandpo.evaluation.workers import Task, Workers

# ruff: noqa: F811


def evaluate_model(name, data, output, *overrides):
    named = [f"model.name_or_path={name}", f"datasets=[{data}]", f"output={output}"]
    eval_script.evaluate(compose([*named, "max_new_tokens=6", *overrides], "eval"))
    return Run(output).read("eval.jsonl")


def test_a_hub_model_gets_the_numbers_of_the_run_that_starts_from_it(hub, trained, pairs, reward_model, tmp_path):
    hub("a" * 40, seed=0)
    reward = f"reward_model={reward_model}"
    start, _ = evaluate(trained, reward, "include_start=true", "last_only=true")
    (row,) = evaluate_model("owner/model", pairs, tmp_path / "hub_model", reward)
    assert row == start | dict.fromkeys(["kl", "kl_stderr", "kl_margin", "reference"])
    table, differences = tables_of(trained, tmp_path / "hub_model", baseline="owner/model")
    assert list(table) == ["start", "dpo", "owner/model"] and table["owner/model"]["KL"] == ""
    assert table["owner/model"]["Reward"] == table["start"]["Reward"] and differences["start"]["Δ Reward"] == "+0.000"
    assert list(tables_of(tmp_path / "hub_model")[0]) == ["owner/model"]


@pytest.mark.slow
@pytest.mark.parametrize("adapter", ["none", "lora"])
def test_a_checkpoint_without_its_run_gets_the_runs_numbers(adapter, run, tiny, pairs, reward_model, tmp_path):
    folder, options = run(f"adapter={adapter}").folder, [f"reward_model={reward_model}", f"against={tiny(seed=1)}"]
    (expected,) = evaluate(folder, *options)
    alone = shutil.copytree(folder / "LATEST", tmp_path / "alone")
    (row,) = evaluate_model(alone, pairs, tmp_path / "results", f"reference={tiny()}", *options)
    for name in ("kl", "reward", "win_rate", "length"):
        assert row[name] == pytest.approx(expected[name], rel=1e-3, abs=1e-6)
    evaluate_model(tiny(seed=1), pairs, tmp_path / "opponent", f"against={tiny(seed=1)}", options[0])
    rivals = [[line["against"] for line in samples_of(tmp_path / name, 0)] for name in ("results", "opponent")]
    assert rivals[0] == rivals[1] and row["against"] != "chosen" and row["kl"] > 0


def test_answers_are_in_alpaca_evals_format(tiny, tmp_path, capsys):
    asked = ["Why is the cat  on the mat? \n", " Écris « non ».", "the dog " * 300]
    rows = [{"dataset": "koala", "instruction": text, "output": "So.", "generator": "other"} for text in asked]
    (tmp_path / "questions.json").write_text(json.dumps(rows))
    evaluate_model(tiny(), tmp_path / "questions.json", tmp_path / "mine", "temperatures=[0.7]")
    answers = json.loads((tmp_path / "mine/alpaca_eval/step-0_temperature-0.7.json").read_text())
    assert sorted(answer.pop("instruction") for answer in answers) == sorted(asked)
    samples = [line["sample"].strip() for line in samples_of(tmp_path / "mine", 0, 0.7)]
    assert answers == [{"output": s, "generator": "mine_step-0_temperature-0.7", "dataset": "koala"} for s in samples]
    assert "are cut" not in capsys.readouterr().out  # as training's default of 512 tokens would


def test_mistakes_are_named_before_any_weights_load(trained, tiny, pairs, tmp_path, no_weights, monkeypatch):
    evaluate_model(tiny(), pairs, tmp_path / "taken")
    no_weights()
    for override, message in [
        (f"run={trained}", "in place of it any model"),
        ("datasets=null", "needs datasets="),
        ("output=null", "output=<folder>"),
        ("include_start=true", "no start weights"),
        ("model.name_or_path=./typo", "no such folder"),
        (f"model.name_or_path={trained}", "is a run folder: name one of its checkpoints"),
        ("model.policy_dtype=int4", "must be one of float32, bfloat16"),
        ("max_new_tokens=2048", "2048 positions"),
        (f"output={trained}", "not an empty folder"),
        (f"model.name_or_path={tiny(seed=1)}", "results of another model"),
        ("model.chat_template=chatml", "results of another model"),
        ("n_workers=0", "n_workers must be"),
    ]:
        with pytest.raises(UserError, match=message):
            evaluate_model(tiny(), pairs, tmp_path / "taken", override)
    for override in ["output=results", "model.policy_dtype=bfloat16", "+model.chat_template_kwargs.a=1"]:
        with pytest.raises(UserError, match="a run has its own"):
            evaluate(trained, override)
    monkeypatch.setattr(devices, "count_gpus", lambda: 4)
    assert workers.count_workers(compose([], "eval")) == 4
    with pytest.raises(UserError, match="shows 4 GPUs"):
        evaluate(trained, "n_workers=5")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    with pytest.raises(UserError, match="not torchrun"):
        evaluate(trained)


# ---- Workers


def test_workers_write_the_same_bytes_and_the_command_loads_no_weights(trained, reward_model, tmp_path, no_weights):
    def written(folder, *more):
        reward = [f"reward_model={reward_model}", "batch_size=2", *more]
        evaluate(folder, *reward, "best_of=[1,2]", "last_only=true", f"against={trained}/step-14")
        pairs = pairs_from(folder / "pairs", f"run={trained}", *reward, "n_prompts=2", "n_test_prompts=0")
        return pairs, {file.name: file.read_bytes() for file in [folder / "eval.jsonl", *folder.glob("eval_samples/*")]}

    copy = shutil.copytree(trained, tmp_path / "copy")
    expected = written(trained)
    no_weights()  # in this process, but not in the fork server's children
    assert written(copy, "n_workers=2") == expected and len(expected[1]) == 3
    assert not multiprocessing.active_children()


class Model:
    n_calls = 0

    def unload(self): ...

    def work(self, batch):
        self.n_calls += 1
        if batch == ["killed"]:
            os.kill(os.getpid(), signal.SIGKILL)
        if batch == ["too large"]:
            raise torch.OutOfMemoryError
        return [[os.getpid(), self.n_calls, 1 / len(item)] for item in batch]


def test_each_worker_keeps_a_model_until_it_is_unloaded_and_finished_work_starts_none(tmp_path):
    task = Task(Model.work, (model := Model(),))
    with Workers(2) as pool:
        first = Memo(tmp_path, workers=pool).get("Work", 0, ["a", "b"], task, 1)
        again = Memo(None, workers=pool).get("Work", 0, ["a", "b"], task, 1)
        pool.unload(model)
        anew = Memo(None, workers=pool).get("Work", 0, ["a", "b"], task, 1)
    assert len({pid for pid, *_ in first} - {os.getpid()}) == 2
    assert [[calls for _, calls, _ in each] for each in (first, again, anew)] == [[1, 1], [2, 2], [1, 1]]
    with Workers(2) as pool:
        assert Memo(tmp_path, workers=pool).get("Work", 0, ["a", "b"], task, 1) == first and not pool.started


@pytest.mark.slow
@pytest.mark.parametrize(
    "item, kind, message",
    [("killed", UserError, "a worker died"), ("too large", UserError, "out of memory"), ("", ZeroDivisionError, None)],
)
def test_a_workers_failure_reaches_the_command(item, kind, message):
    with pytest.raises(kind, match=message), explaining_failures(), Workers(2) as pool:
        Memo(None, workers=pool).get("Work", 0, [item], Task(Model.work, (Model(),)), 1)
    assert not multiprocessing.active_children()


def test_each_worker_claims_its_own_gpu_and_the_command_none(monkeypatch):
    claimed = []
    monkeypatch.setattr(helpers.launch, "START_METHOD", "fork")
    monkeypatch.setattr(devices, "is_accelerator", lambda _: True)
    monkeypatch.setattr(devices, "claim", claimed.append)
    monkeypatch.setattr(Model, "claimed", claimed, raising=False)
    with Workers(3) as pool:
        assert dict(pool.map(Task(what_was_claimed, ()), [[0], [0], [0]])) == {0: [0], 1: [1], 2: [2]}
    assert not claimed


def what_was_claimed(batch):
    return Model.claimed


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_no_worker_outlives_the_command(stop, trained):
    script = Script([f"run={trained}", "n_workers=2", "batch_size=1", "max_new_tokens=2000"], "eval.py")
    wait_for(lambda: len(script.workers()) == 2)
    pids = script.workers()
    time.sleep(0.3)  # tests fork their workers, and Python drops an interrupt that lands in a fork's hooks
    os.kill(script.pid, stop)
    wait_for(lambda: not any(map(is_running, pids)), seconds=20)
    assert script.wait().status == (130 if stop == signal.SIGINT else -stop) and "Traceback" not in script.err


def is_running(pid):
    try:
        with open(f"/proc/{pid}/stat") as file:
            return file.read().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False
