"""What workers need of their machine: its network, cores and memory."""

import os
import socket
import time
import tomllib

import helpers
import pytest
import torch
import torch.distributed as dist
from helpers import ROOT, compose
from packaging.requirements import Requirement
from resuming import FSDP

import train
from leandpo import parallel
from leandpo.errors import UserError
from leandpo.runtime import launch, log


def test_the_declared_ranges_hold_the_pins():
    declared = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    pins = dict(line.split("==") for line in (ROOT / "requirements.txt").read_text().split())
    assert {each.name: pins[each.name] in each.specifier for each in declared} == dict.fromkeys(pins, True)


def join_with_a_dead_link(job):
    world = parallel.World.join(1, 60)
    world.check_links(seconds=30)
    dist.all_reduce = lambda *_: time.sleep(600)
    world.check_links(seconds=0.1)


def test_workers_that_cannot_reach_each_other_say_what_to_try(arguments):
    with pytest.raises(SystemExit, match="error: .*nothing in 0.1 s. Try NCCL_P2P_DISABLE=1"):
        helpers.run_with(arguments("n_workers=2"), join_with_a_dead_link)


def test_a_network_interface_that_gloo_cannot_use_is_one_line(run, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "nothing0")
    with pytest.raises(UserError, match="cannot connect.*nothing0.*GLOO_SOCKET_IFNAME=eth0"):
        run()


@pytest.mark.parametrize("offload, threads", [("true", [6]), ("false", [])])
def test_under_torchrun_an_offloaded_optimiser_gets_its_share_of_the_cores(offload, threads, monkeypatch):
    calls = []
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    for name, value in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(dist, "rendezvous", lambda *_, **__: iter([(dist.HashStore(), 0, 1)]))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(12))
    monkeypatch.setattr(torch, "set_num_threads", calls.append)
    launch.launch(compose(["trainer=FSDPTrainer", f"trainer.cpu_offload={offload}"]), lambda _: None, None)
    assert calls == threads


@pytest.mark.slow
def test_a_run_goes_on_when_wandb_is_missing_or_cannot_connect(run, arguments, monkeypatch, tmp_path, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(log, "find_spec", lambda _: None)
        assert run("wandb.enabled=true").series("loss/train") and "not installed" in capsys.readouterr().out
    with socket.socket() as closed:  # ours, and it refuses every connection
        closed.bind(("127.0.0.1", 0))
        environment = {key: value for key, value in os.environ.items() if key != "WANDB_MODE"}
        environment |= {"WANDB_BASE_URL": f"http://127.0.0.1:{closed.getsockname()[1]}", "WANDB_API_KEY": "0" * 40}
        environment |= {"HOME": str(tmp_path), "WANDB__GRAPHQL_RETRY_MAX": "0"}
        result = helpers.command("train.py", arguments("wandb.enabled=true"), env=environment)
    assert result.returncode == 0 and "wandb cannot connect" in result.stdout, result.stderr
    assert list(tmp_path.glob("run1/wandb/offline-run-*")) and "0" * 40 not in result.stdout


def test_the_gradient_norm_does_not_drift_on_a_cpu(arguments):
    values = torch.randn(30_000_000, generator=torch.Generator().manual_seed(0))

    def work(job):
        norm = parallel.global_norm([values, torch.empty(0, 3), torch.ones(4, dtype=torch.bfloat16)])
        assert norm.item() == pytest.approx((values.double().square().sum() + 4).sqrt().item(), rel=1e-7)

    helpers.run_with(arguments(), work)


def hold_more_on_the_second_worker(job):
    ballast = torch.ones(2**27 * torch.distributed.get_rank())  # noqa: F841
    train.work(job)


@pytest.mark.slow
def test_peak_memory_is_the_fullest_workers(run, arguments):
    even = run(*FSDP).series("peak_memory_gb")
    uneven = helpers.Run(helpers.run_with(arguments(*FSDP), hold_more_on_the_second_worker)).series("peak_memory_gb")
    assert len(even) == 3 and uneven[0] - even[0] == pytest.approx(2**29 / 1e9, rel=0.1)
