"""Each run of a sweep gets a folder, and the sweep outlives a failure and resumes after a stop."""

import os
import re
import shutil
import signal
import subprocess
import sys

import helpers
import pytest
from helpers import ROOT, Run
from resuming import FSDP, LONG, assert_identical, assert_saved_its_last_update
from scripts import Script, n_records, wait_for

import trainers
from leandpo.runtime.sweep import as_override, command_for


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_key_that_is_both_fixed_and_swept_gets_a_folder_for_each_value(arguments, tmp_path):
    (tmp_path / "multirun.yaml").write_text("mine")
    script = Script(["-m", *arguments("n_examples=7"), "lr=0.01,0.03", "seed=0,1"], cwd=tmp_path).wait()
    folders = {path.parent.name: Run(path.parent).series("lr") for path in tmp_path.glob("run0/*/LATEST")}
    assert script.status == 0 and folders == {f"lr={lr},seed={n}": [lr] for lr in (0.01, 0.03) for n in (0, 1)}
    assert (tmp_path / "multirun.yaml").read_text() == "mine" and script.out.count(": 0 examples computed") == 2


@pytest.mark.parametrize("name", ["a\\", "it's \\'", "\x1b[2J é\n", "${seed}", "\\${oc.env:HOME}"], ids=ascii)
def test_the_advised_command_names_the_folder_whatever_its_name(name, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "local_run_dir=null"])
    text = command_for([as_override("local_run_dir", name)])
    printed = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {text}"], text=True)
    assert text.isprintable() and helpers.compose(printed.split("\0")[2:-1]).local_run_dir == name


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_sweep_outlives_its_failures_and_names_them(arguments, tmp_path):
    command = ["-m", *arguments("lr=1e-3,1e30,1e-4")]
    for _ in range(2):
        script = Script(command).wait()
        assert re.findall(r"Run \d: (\S+)", script.out) == ["lr=0.001", "lr=1e+30", "lr=0.0001"]
        assert script.status == 1 and re.search(
            r"error: 1 of 3 runs failed: lr=1e\+30 \(.*not finite.*\)\n$", script.err
        )
        assert {path.parent.name for path in tmp_path.glob("run0/*/LATEST")} == {"lr=0.001", "lr=0.0001"}

    script = Script(["-m", *arguments("seed=1,2,3", "trainer._target_=test_sweep.Crashes")]).wait()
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
