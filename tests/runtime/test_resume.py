"""Runs that are stopped, killed or starved of disk, and then started again with the same command."""

import json
import multiprocessing
import os
import random
import resource
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import nullcontext, suppress
from pathlib import Path
from types import SimpleNamespace

import helpers
import pytest
import torch
import torch.distributed as dist
import transformers
from helpers import ROOT, Run, assert_same_run, weights_in
from resuming import FSDP, SIX, TP, assert_identical, cut_back, have_ended
from scripts import Script, n_records, wait_for
from torch.distributed.checkpoint import FileSystemReader
from transformers import AutoModelForCausalLM

import train
import trainers
from leandpo.cli import one_line_errors
from leandpo.errors import UserError
from leandpo.runtime.folders import locked
from leandpo.runtime.state import State


def test_resuming_on_the_same_layout_is_exact_even_without_the_caches(run, tmp_path):
    settings = [*SIX, *FSDP, "sample_during_eval=true", "n_eval_model_samples=1", "max_length=32"]
    unbroken = run(*settings)
    shutil.rmtree(tmp_path / "cache")
    resumed = run(*settings, cut_back(unbroken, 14, tmp_path / "cut"))
    assert_identical(resumed, unbroken)
    assert resumed.read("samples.jsonl") == unbroken.read("samples.jsonl")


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


def test_wandb_continues_the_same_run(run, tmp_path):
    unbroken = run(*SIX, "wandb.enabled=true")
    resumed = run(*SIX, "wandb.enabled=true", cut_back(unbroken, 14, tmp_path / "cut"))
    parts = [path.name for path in resumed.folder.glob("wandb/offline-run-*")]
    assert len(parts) == 2 and len({name.rpartition("-")[2] for name in parts}) == 1


class StandInForWandb:
    url = "https://wandb.example/run"

    def __init__(self, **options):
        self.options, self.axes, self.logged = options, [], []

    def define_metric(self, name, step_metric):
        self.axes.append((name, step_metric))

    def log(self, record):  # with no step of wandb's own, which could not go back after a crash
        self.logged.append(record)

    def finish(self): ...


@pytest.mark.parametrize("is_logged_in, samples", [(True, False), (True, True), (False, False)])
def test_wandb_gets_numbers_and_text_only_if_asked(is_logged_in, samples, run, monkeypatch, capsys):
    import wandb

    runs = []
    monkeypatch.setattr(wandb, "setup", lambda: SimpleNamespace(settings=SimpleNamespace(mode="online")))
    monkeypatch.setattr(wandb, "login", lambda **_: is_logged_in)
    monkeypatch.setattr(wandb, "init", lambda **options: runs.append(StandInForWandb(**options)) or runs[0])
    done = run("wandb.enabled=true", "sample_during_eval=true", "n_examples=7", *["wandb.samples=true"] * samples)
    (sent,), printed = runs, capsys.readouterr().out
    texts = {name for record in sent.logged for name, value in record.items() if not isinstance(value, int | float)}
    assert texts == ({"policy_samples", "reference_samples"} if samples else set()) and done.read("samples.jsonl")
    assert sent.axes == [("*", "counters/examples")] and all("counters/examples" in each for each in sent.logged)
    assert sent.options["resume"] == "allow" and sent.options["settings"].console == "off"
    assert (f"go to {sent.url}" if is_logged_in else f"`wandb sync {done.folder}/wandb`") in printed


class FreezesSome(trainers.FSDPTrainer):
    def __init__(self, job):
        super().__init__(job)
        for name, weight in self.weights.items():
            weight.requires_grad_("mlp" not in name)


@pytest.mark.parametrize("layout", [["trainer=FSDPTrainer"], FSDP], ids=str)
def test_weights_that_a_fork_freezes_stay_as_they_are(layout, run, tiny, tmp_path):
    settings = [*SIX, *layout, "weight_decay=0.1", "trainer._target_=test_resume.FreezesSome"]
    unbroken, start = run(*settings), weights_in(tiny())
    assert all(weight.equal(start[name]) == ("mlp" in name) for name, weight in unbroken.weights().items())
    assert_identical(run(*settings, cut_back(unbroken, 7, tmp_path / "cut")), unbroken)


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


def test_what_would_change_the_numbers_is_refused(run, tiny, pairs, tmp_path, capsys):
    model, data = shutil.copytree(tiny(), tmp_path / "model"), shutil.copytree(pairs, tmp_path / "data")
    settings = [*SIX, f"model.name_or_path={model}", f"datasets=[{data}]"]
    finished = run(*settings)
    metrics = finished.read()
    assert run(*settings, f"local_run_dir={finished.folder}").read() == metrics
    assert "already finished" in capsys.readouterr().out

    settings.append(cut_back(finished, 7, tmp_path / "cut"))
    with pytest.raises(UserError, match=r"loss.beta \(0.1 there, 0.2 here\), seed \(0 there, 1 here\)\."):
        run(*settings, "loss.beta=0.2", "seed=1", "eval_every=3")
    shutil.copy(tiny(seed=1) / "model.safetensors", model)
    with pytest.raises(UserError, match="the start weights and reference changed"):
        run(*settings)
    shutil.copy(tiny() / "model.safetensors", model)
    info = tmp_path / "cut" / "step-7" / "leandpo.json"
    info.write_text(json.dumps(json.loads(info.read_text()) | {"format_version": 99}))
    with pytest.raises(UserError, match="format 99"):
        run(*settings)
    (data / "train.jsonl").write_text((data / "train.jsonl").read_text().replace('" yes', '" good', 1))
    with pytest.raises(UserError, match="the data changed"):
        run(*settings)
    assert Run(tmp_path / "cut").read() == metrics


def test_two_runs_cannot_share_a_folder(run, tmp_path):
    with locked(tmp_path / "run0"), pytest.raises(UserError, match="another run is writing"):
        run()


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


def as_a_script(arguments):
    """train.py's process without its seconds of imports. Nothing has run in it, so it can fork its workers."""
    multiprocessing.current_process()._config["daemon"] = False
    helpers.launch.START_METHOD = "fork"
    with one_line_errors():
        train.run(helpers.compose(arguments))


def start(arguments):
    process = multiprocessing.get_context("forkserver").Process(target=as_a_script, args=(arguments,))
    process.start()
    return process


def workers_of(process):
    with suppress(FileNotFoundError):
        return [int(pid) for pid in Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()]
    return []


@pytest.mark.parametrize("seeds", [range(1, 3), pytest.param(range(3, 23), marks=pytest.mark.slow)], ids=["2", "20"])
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


def stored_for_resuming(checkpoint):
    return set(FileSystemReader(checkpoint / "resume").read_metadata().state_dict_metadata)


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
    settings = [*SIX, f"trainer._target_=test_resume.{fork}"]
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
