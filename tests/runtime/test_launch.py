"""Workers under train.py and under torchrun: starting, failing and being killed."""

import multiprocessing
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import nullcontext, suppress
from pathlib import Path

import helpers
import pytest
import torch
import torch.distributed as dist
import transformers
from helpers import (
    ROOT,
    Run,
    assert_same_run,
    weights_in,
)
from resuming import FSDP, SIX, assert_identical, have_ended
from scripts import Script, n_records, start, wait_for
from transformers import AutoModelForCausalLM

import trainers
from leandpo.errors import UserError


def test_out_of_memory_names_what_helps(run, monkeypatch):
    monkeypatch.setattr(trainers.BasicTrainer, "concatenated_forward", lambda *_: torch.empty(2**60, dtype=torch.int8))
    with pytest.raises(UserError, match="out of memory.*gradient_accumulation_steps.*activation_checkpointing"):
        run()


def check_listeners(*_):
    """Those of the launcher and of this worker."""
    files = [file for pid in (os.getppid(), os.getpid()) for file in Path(f"/proc/{pid}/fd").iterdir()]
    own = {os.readlink(file) for file in files if file.exists()}
    rows = [line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()[1:]]
    addresses = [row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own]
    assert len(addresses) >= 2 and set(addresses) == {"0100007F"}, addresses


def test_spawned_workers_listen_on_loopback_only(arguments):
    assert Script(arguments(*FSDP), before=check_listeners_in_place_of_training).wait().status == 0


def check_listeners_in_place_of_training():
    trainers.FSDPTrainer.__init__, trainers.FSDPTrainer.train = check_listeners, lambda _: None


@pytest.mark.parametrize("size", [1, 2])
def test_a_rank_without_a_local_rank_is_not_taken_for_torchrun(size, run, monkeypatch):
    monkeypatch.setenv("RANK", "0"), monkeypatch.setenv("WORLD_SIZE", str(size))
    with pytest.raises(UserError, match="start train.py with torchrun") if size > 1 else nullcontext():
        assert run("n_examples=7").weights()


def workers_of(process):
    with suppress(FileNotFoundError):
        return [int(pid) for pid in Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()]
    return []


@pytest.mark.parametrize(
    "seeds",
    [pytest.param(range(1, 7), marks=pytest.mark.slow), pytest.param(range(7, 23), marks=pytest.mark.sweep)],
    ids=["6", "16"],
)
def test_kill_9_at_any_moment_loses_nothing(seeds, arguments, tiny, tmp_path):
    def finish(command):
        process = start(command)
        process.join()
        assert process.exitcode == 0

    finish(arguments(*SIX, *FSDP))
    unbroken, during_a_save = Run(tmp_path / "run0"), 0
    for seed in seeds:
        rng, folder = random.Random(seed), tmp_path / f"killed{seed}"
        settings = [*SIX, f"local_run_dir={folder}", f"local_dirs=[{folder}-cache]", "keep_checkpoints=2"]
        process = start(arguments(*settings, *FSDP))
        records = rng.randrange(9)  # of 11: from before the reference pass to the last checkpoints
        wait_for(lambda: len(workers_of(process)) == 2 and n_records(folder) >= records)  # noqa: B023
        workers = workers_of(process)
        if seed % 2:
            wait_for(lambda: any(folder.glob(".unfinished*")))  # noqa: B023
        time.sleep(rng.uniform(0, 0.03 if seed % 2 else 0.3))
        with suppress(ProcessLookupError):
            for victim in [workers[seed % 4 // 2 :][:1], [process.pid], [process.pid, *workers]][seed % 3]:
                os.kill(victim, signal.SIGKILL)
        process.join()
        wait_for(lambda: have_ended(workers), seconds=10)  # noqa: B023
        during_a_save += any(folder.glob(".unfinished*"))
        for checkpoint in folder.glob("step-*"):
            AutoModelForCausalLM.from_pretrained(checkpoint)

        shutil.copytree(folder, f"{folder}-moved")
        finish(arguments(*settings, *FSDP))
        assert_identical(Run(folder), unbroken)
        assert_same_run(
            helpers.run(arguments(*settings, f"local_run_dir={folder}-moved")), unbroken, weights_in(tiny())
        )
    print(f"{during_a_save} of {len(seeds)} kills came during a save")
    assert during_a_save


def fail_on_the_second_worker(job):
    transformers.logging.disable_progress_bar()
    os.dup2(os.open(job.run_dir / "errors.txt", os.O_CREAT | os.O_APPEND | os.O_WRONLY), 2)
    trainer = trainers.FSDPTrainer(job)
    if dist.get_rank() == 1:
        if job.config.exp_name == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        raise ZeroDivisionError("the worker's own words")
    trainer.train()


def test_a_workers_failure_ends_the_job_with_one_message(arguments, tmp_path):
    with pytest.raises(SystemExit) as raised:  # a job that waited for its timeout would never end
        helpers.run_with(arguments(*FSDP, "n_workers=3", "worker_timeout_secs=99999"), fail_on_the_second_worker)
    assert raised.value.code.count("Traceback") == 1
    assert raised.value.code.strip().endswith("the worker's own words")
    with pytest.raises(UserError, match="worker 1 died of SIGKILL"):
        helpers.run_with(arguments(*FSDP, "exp_name=killed"), fail_on_the_second_worker)
    assert [path.read_text() for path in tmp_path.glob("*/errors.txt")] == ["", ""]
    assert not multiprocessing.active_children()


@pytest.mark.slow
def test_a_stop_signal_while_the_workers_start_ends_the_job(arguments, tmp_path):
    """In a new interpreter, whose workers take seconds to import. The job must not block their start."""
    data = helpers.write_pairs(tmp_path, 9000, 1, longest=0)
    command = [sys.executable, ROOT / "train.py", *arguments(*FSDP, f"datasets=[{data}]", "n_examples=7")]
    process = subprocess.Popen(command)
    wait_for(lambda: (tmp_path / "run0" / "config.yaml").exists() and len(workers_of(process)) >= 2)
    workers = workers_of(process)
    process.terminate()
    assert process.wait(60) == 128 + signal.SIGTERM and not (tmp_path / "run0" / "LATEST").exists()
    wait_for(lambda: have_ended(workers), seconds=10)


def start_two_nodes(arguments, **options):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    options["env"] = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    return [subprocess.Popen([*launcher, f"--node-rank={n}", ROOT / "train.py", *arguments], **options) for n in (0, 1)]


def exit_codes(nodes):
    try:
        return [node.wait(300) for node in nodes]
    finally:
        for node in nodes:
            node.terminate()


@pytest.mark.slow
def test_two_torchrun_nodes_equal_one_process(arguments, run, tiny, tmp_path):
    command = arguments("trainer=FSDPTrainer", "local_run_dir=null", "gradient_accumulation_steps=3")
    assert exit_codes(start_two_nodes(command)) == [0, 0]
    (config,) = tmp_path.glob("cache/*/*/config.yaml")
    assert_same_run(Run(config.parent), run(), weights_in(tiny()))


@pytest.mark.slow
def test_torchrun_stops_resumes_and_fails_with_one_message(arguments, run, tmp_path):
    settings = ["trainer=FSDPTrainer", "batch_size=2", "n_epochs=4"]
    command = arguments(*settings)
    nodes = start_two_nodes(command)
    wait_for(lambda: n_records(tmp_path / "run0") > 1)
    nodes[1].terminate()
    assert all(exit_codes(nodes)) and len(list((tmp_path / "run0").glob("step-*"))) == 1
    with open(tmp_path / "errors.txt", "a") as errors:
        assert all(exit_codes(start_two_nodes([*command, "seed=1"], stderr=errors)))
    assert (tmp_path / "errors.txt").read_text().count("holds a run with other settings") == 1
    assert exit_codes(start_two_nodes(command)) == [0, 0]
    assert_identical(Run(tmp_path / "run0"), run(*settings, "n_workers=2"))
