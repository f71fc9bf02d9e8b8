"""However a run is stopped, it saves, and its advice resumes it. No failure to log costs an update."""

import os
import signal

import pytest
from helpers import Run
from resuming import FSDP, LONG, assert_identical, assert_saved_its_last_update
from scripts import Script, n_records, wait_for

import trainers
from leandpo.runtime import launch


@pytest.mark.slow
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
    assert_identical(run(*LONG, "wandb.enabled=true", "trainer._target_=test_signals.LosesItsLog"), unbroken)
    printed = capsys.readouterr().out
    assert printed.count("wandb failed") == printed.count("Its lines wait in memory") == 1


@pytest.mark.slow
@pytest.mark.parametrize("number", launch.WARNINGS, ids=lambda number: number.name)
def test_every_signal_that_asks_a_job_to_end_saves_first(number, arguments, unbroken, tmp_path):
    is_to_a_worker = number == signal.SIGUSR2
    script = Script(arguments(*LONG, *FSDP * is_to_a_worker, "local_run_dir=null"))
    wait_for(lambda: sum(map(n_records, tmp_path.glob("cache/*/*_dpo_*"))) > 1)
    os.kill(script.workers()[1] if is_to_a_worker else script.pid, number)
    assert script.wait().status in launch.STOPPED and not script.err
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


@pytest.mark.slow
def test_a_worker_that_falls_silent_is_one_line(arguments, tmp_path):
    script = Script(arguments(*LONG, *FSDP, "worker_timeout_secs=5"))
    wait_for(lambda: n_records(tmp_path / "run0") > 1)
    os.kill(script.workers()[1], signal.SIGSTOP)
    assert "silent for worker_timeout_secs=5" in script.error()
