"""Batches on several processes, and the memo that hands them out."""

import multiprocessing
import os
import shutil
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from evaluating import evaluate, pairs_from
from scripts import Script, wait_for

from leandpo import devices
from leandpo.errors import UserError
from leandpo.evaluation.work import FILE_NAME, Memo, workers
from leandpo.runtime import launch

CLAIMED = []


def test_the_memo_computes_only_what_no_folder_of_the_command_has_finished(tmp_path):
    def get(items, compute=None, **options):
        return memo.get("Work", [[item] for item in items], items, compute, 1, **options)

    memo = Memo(tmp_path)
    assert get([1, 2], lambda batch: [""]) == ["", ""] and get([1], lambda batch: ["B"], is_final=bool) == ["B"]
    (tmp_path / FILE_NAME).write_text((tmp_path / FILE_NAME).read_text() + '\n{"an interrupted line')
    memo, other = Memo(tmp_path), tmp_path / "other"
    other.mkdir()
    memo.move_to(other)
    assert get([1]) == ["B"] and list(Memo(other).values.values()) == ["B"]


@pytest.mark.slow
def test_workers_write_the_same_bytes_and_the_command_loads_no_weights(trained, reward_model, tmp_path, no_weights):
    def written(folder, *more):
        reward = [f"reward_model={reward_model}", "batch_size=2", *more]
        evaluate(folder, *reward, "best_of=[1,2]", "last_only=true", f"against={trained}/step-14")
        pairs = pairs_from(folder / "pairs", f"run={trained}", *reward, "n_prompts=2", "n_test_prompts=0")
        return pairs, {file.name: file.read_bytes() for file in [folder / "eval.jsonl", *folder.glob("eval_samples/*")]}

    copy, expected = shutil.copytree(trained, tmp_path / "copy"), written(trained)
    no_weights()  # in this process, but not in the fork server's children
    assert written(copy, "n_workers=2") == expected and not multiprocessing.active_children()


@dataclass(eq=False)
class Model:
    name: int
    n_calls: int = 0


def count_calls(batch, model):
    time.sleep(0.05)
    model.n_calls += 1
    if batch == ["killed"]:
        os.kill(os.getpid(), signal.SIGKILL)
    if batch == ["too large"]:
        raise torch.OutOfMemoryError
    return [*CLAIMED, model.n_calls]


def test_each_worker_claims_a_gpu_and_keeps_a_model_until_another_takes_its_role(monkeypatch):
    monkeypatch.setattr(launch, "START_METHOD", "fork")
    for name, stand_in in {"count_gpus": lambda: 2, "is_accelerator": bool, "claim": CLAIMED.append}.items():
        monkeypatch.setattr(devices, name, stand_in)
    with workers(None) as map_batches:
        for model in (Model(1), Model(2)):
            found = sorted(map_batches(count_calls, [[0]] * 20, {"policy": model}))
            assert {gpu for gpu, _ in found} == {0, 1} and not CLAIMED
            assert sum(dict(found).values()) == 20
    with pytest.raises(UserError, match="shows 2 GPUs"), workers(3):
        pass
    for item, message in {"killed": "a worker died", "too large": "out of memory"}.items():
        with pytest.raises(UserError, match=message), workers(2) as map_batches:
            list(map_batches(count_calls, [[item]], {"policy": model}))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    with pytest.raises(UserError, match="not torchrun"), workers(None):
        pass


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_no_worker_outlives_the_command(stop, trained):
    def is_running(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
        except OSError:
            return False

    script = Script([f"run={trained}", "n_workers=2", "batch_size=1", "max_new_tokens=2000"], "eval.py")
    wait_for(lambda: len(script.workers()) == 2)
    pids = script.workers()
    time.sleep(0.3)  # tests fork their workers, and Python drops an interrupt that lands in a fork's hooks
    os.kill(script.pid, stop)
    wait_for(lambda: not any(map(is_running, pids)), seconds=20)
    assert script.wait().status == (130 if stop == signal.SIGINT else -stop) and "Traceback" not in script.err
