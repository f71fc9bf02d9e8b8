"""However a run or a sweep is stopped, it saves, and its advice resumes it. No failure to log costs an update."""

import os
import re
import shutil
import signal
import subprocess
import sys

import helpers
import pytest
from helpers import ROOT, Run
from resuming import FSDP, assert_identical
from scripts import Script, n_records, wait_for

import trainers
from leandpo.errors import UserError
from leandpo.runtime import signals
from leandpo.runtime.sweep import command_for

LONG = ["batch_size=2", "n_epochs=2", "minimum_log_interval_secs=0"]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, tiny, pairs):
    folder = tmp_path_factory.mktemp("unbroken")
    return helpers.run(helpers.small_run(tiny(), pairs, folder / "cache", folder / "run", *LONG))


def assert_saved_its_last_update(folder):
    (checkpoint,) = folder.glob("step-*")
    assert checkpoint.name == f"step-{Run(folder).series('counters/examples')[-1]}"


@pytest.mark.parametrize("number, layout", [(signal.SIGINT, []), (signal.SIGTERM, FSDP)], ids=str)
def test_a_signal_to_a_pipeline_saves_though_its_reader_is_gone(number, layout, arguments, tmp_path):
    script = Script(arguments(*LONG, *layout), piped=True)
    wait_for(lambda: n_records(tmp_path / "run0") > 1)
    script.reader.close()
    os.killpg(script.pid, number)
    assert script.wait().status == 128 + number
    assert_saved_its_last_update(tmp_path / "run0")
    log = (tmp_path / "run0" / "console.log").read_text()
    assert "To go on: " in log and "Saved " in log and "\r" not in log


def print_to_a_full_disk():
    for number in (1, 2):
        os.dup2(os.open("/dev/full", os.O_WRONLY), number)


def test_a_console_that_is_full_from_the_start_costs_nothing(arguments, unbroken, tmp_path):
    assert Script(arguments(*LONG), before=print_to_a_full_disk).wait().status == 0
    assert_identical(Run(tmp_path / "run0"), unbroken)


class LosesItsLog(trainers.BasicTrainer):
    """metrics.jsonl cannot be written during the third to the fifth update."""

    def observe_update(self, batch, record):
        log, aside = self.job.run_dir / "metrics.jsonl", self.job.run_dir / "aside"
        if self.progress.updates == 3:
            log.rename(aside)
            log.mkdir()
        if self.progress.updates == 6:
            log.rmdir()
            aside.rename(log)


def test_a_log_or_wandb_that_fails_costs_no_update_and_no_line(run, unbroken, monkeypatch, capsys):
    class Broken:
        def log(self, *_, **__):
            raise ConnectionResetError("its process has gone")

    monkeypatch.setattr("leandpo.runtime.log._start_wandb", lambda *_: Broken())
    assert_identical(run(*LONG, "wandb.enabled=true", "trainer._target_=test_stopping.LosesItsLog"), unbroken)
    printed = capsys.readouterr().out
    assert printed.count("wandb failed") == printed.count("Its lines wait in memory") == 1


@pytest.mark.parametrize("number", signals.WARNINGS, ids=lambda number: number.name)
def test_every_signal_that_asks_a_job_to_end_saves_first(number, arguments, unbroken, tmp_path):
    is_to_a_worker = number == signal.SIGUSR2
    script = Script(arguments(*LONG, *FSDP * is_to_a_worker, "local_run_dir=null"))
    wait_for(lambda: sum(map(n_records, tmp_path.glob("cache/*/*_dpo_*"))) > 1)
    os.kill(script.workers()[1] if is_to_a_worker else script.pid, number)
    assert script.wait().status in signals.STOPPED and not script.err
    (folder,) = tmp_path.glob("cache/*/*_dpo_*")
    assert_saved_its_last_update(folder)
    if number == signal.SIGUSR1:
        assert script.status == 138 and script.follow_advice().status == 0
        assert_identical(Run(folder), unbroken)


def as_under_nohup():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)


def test_under_nohup_a_closed_terminal_stops_nothing(arguments, tmp_path):
    script = Script(arguments(*LONG), before=as_under_nohup)
    wait_for(lambda: n_records(tmp_path / "run0") > 1)
    os.kill(script.pid, signal.SIGHUP)
    assert script.wait().status == 0 and (tmp_path / "run0" / "LATEST").exists()


def test_a_worker_that_falls_silent_is_one_line(arguments, tmp_path):
    script = Script(arguments(*LONG, *FSDP, "worker_timeout_secs=5"))
    wait_for(lambda: n_records(tmp_path / "run0") > 1)
    os.kill(script.workers()[1], signal.SIGSTOP)
    assert "silent for worker_timeout_secs=5" in script.error()


# ---- Sweeps


def test_the_advice_of_a_stopped_sweep_resumes_it(arguments, unbroken, tmp_path):
    sweep, command = tmp_path / "run0", ["-m", *arguments(*LONG, "seed=1,0,2")]
    script = Script(command)
    wait_for(lambda: n_records(sweep / "seed=0") > 1)
    os.killpg(script.pid, signal.SIGINT)
    assert script.wait().status == 130 and not script.err and not (sweep / "seed=2").exists()
    assert_saved_its_last_update(sweep / "seed=0")
    resumed = script.follow_advice()
    assert resumed.status == 0 and resumed.out.count("already finished") == resumed.out.count("Resuming") == 1
    assert_identical(Run(sweep / "seed=0"), unbroken)


def test_a_key_that_is_both_fixed_and_swept_gets_a_folder_for_each_value(arguments, tmp_path):
    (tmp_path / "multirun.yaml").write_text("mine")
    script = Script(["-m", *arguments("n_examples=7"), "lr=0.01,0.03", "seed=0,1"], cwd=tmp_path).wait()
    folders = {path.parent.name: Run(path.parent).series("lr") for path in tmp_path.glob("run0/*/LATEST")}
    assert script.status == 0 and folders == {f"lr={lr},seed={n}": [lr] for lr in (0.01, 0.03) for n in (0, 1)}
    assert (tmp_path / "multirun.yaml").read_text() == "mine"


@pytest.mark.parametrize("name", ["a\\", "it's \\'", "\x1b[2J é\n", "${seed}", "\\${oc.env:HOME}"], ids=ascii)
def test_the_advised_command_names_the_folder_whatever_its_name(name, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "local_run_dir=null"])
    text = command_for(name)
    printed = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {text}"], text=True)
    assert text.isprintable() and helpers.compose(printed.split("\0")[2:-1]).local_run_dir == name


def test_a_sweep_without_a_folder_gets_one_and_so_resumes_too(arguments, unbroken, tmp_path):
    script = Script([*arguments(*LONG, "seed=0,1", "local_run_dir=null"), "--multirun"])
    wait_for(lambda: sum(map(n_records, tmp_path.glob("cache/*/sweep_*/seed=0"))) > 1)
    os.kill(script.pid, signal.SIGUSR1)
    assert script.wait().status == 138 and script.follow_advice().status == 0
    first, second = sorted(tmp_path.glob("cache/*/sweep_*/seed=*"))
    assert_identical(Run(first), unbroken)
    assert Run(second).weights()
    assert "holds one run, not a sweep" in Script(["-m", *arguments("seed=0,1", f"local_run_dir={first}")]).error()


@pytest.mark.slow
def test_ctrl_c_stops_a_sweep_of_two_workers_in_new_interpreters(arguments, tmp_path):
    given = arguments(*FSDP, "batch_size=2", "n_epochs=40", "seed=0,1", "exp_name=x${hydra:job.num}_${now:%Y}")
    process = subprocess.Popen([sys.executable, ROOT / "train.py", "-m", *given], cwd=tmp_path, start_new_session=True)
    try:
        wait_for(lambda: n_records(tmp_path / "run0/seed=0") > 1)
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(120) == 130
    finally:
        process.kill()
    assert_saved_its_last_update(tmp_path / "run0/seed=0")
    assert "exp_name: x0_2" in (tmp_path / "run0/seed=0/config.yaml").read_text()


class Crashes(trainers.BasicTrainer):
    def observe_update(self, batch, record):
        if self.config.seed == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        1 / (self.config.seed - 2)


def test_a_sweep_outlives_its_failures_and_names_them(arguments, tmp_path):
    command = ["-m", *arguments("lr=1e-3,1e30,1e-4")]
    for _ in range(2):
        script = Script(command).wait()
        assert re.findall(r"Run \d: (\S+)", script.out) == ["lr=0.001", "lr=1e+30", "lr=0.0001"]
        assert script.status == 1 and re.search(
            r"error: 1 of 3 runs failed: lr=1e\+30 \(.*not finite.*\)\n$", script.err
        )
        assert {path.parent.name for path in tmp_path.glob("run0/*/LATEST")} == {"lr=0.001", "lr=0.0001"}

    script = Script(["-m", *arguments("seed=1,2,3", "trainer._target_=test_stopping.Crashes")]).wait()
    assert re.search(r"seed=1 \(it died of SIGKILL.*; seed=2 \(ZeroDivisionError: division by zero\)\n$", script.err)
    assert (tmp_path / "run1/seed=3/LATEST").exists() and "Traceback" in (
        tmp_path / "run1/seed=2/console.log"
    ).read_text()


def test_the_slurm_array_gives_each_task_its_run(tmp_path):
    """Without Slurm: a stand-in for python prints the command that each task would become."""
    (tmp_path / "python").write_text('#!/bin/sh\necho "$@"\n')
    (tmp_path / "python").chmod(0o755)
    file = ROOT / "examples" / "sweep.sbatch"
    last = int(re.search(r"--array=0-(\d+)", file.read_text())[1])
    configs = []
    for task in range(last + 1):
        environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_ARRAY_TASK_ID": str(task)}
        script, *given = subprocess.check_output([shutil.which("bash"), file], env=environment, text=True).split()
        configs.append(helpers.compose(given))
        assert script == "train.py"
    expected = [
        (beta, seed, f"runs/sweep/loss.beta={beta},seed={seed}") for beta in (0.05, 0.1, 0.5) for seed in (0, 1)
    ]
    assert [(config.loss.beta, config.seed, config.local_run_dir) for config in configs] == expected


# ---- A run that diverges


@pytest.mark.parametrize("eval_every, message", [(7, "step-7 holds those weights"), (99, "were not saved")])
def test_a_run_that_diverges_says_what_was_saved_and_its_advice_works(eval_every, message, run, tmp_path):
    with pytest.raises(UserError, match=f"not finite.* after 1 updates.*{message}.*in a new local_run_dir"):
        run("lr=1e30", f"eval_every={eval_every}")
    assert (tmp_path / "run0" / "step-7").exists() == (eval_every == 7)
    assert run(f"eval_every={eval_every}").weights()
