"""Whole runs under torchrun, against plain training on the CPU: rehearsed, or by `make test-tpu` on a real TPU."""

import os
import subprocess
import sys

import helpers
import pytest
import torch
from helpers import ROOT
from plain_training import plain_training
from resuming import assert_identical, cut_back

from leandpo import devices
from leandpo.errors import UserError
from leandpo.losses import DPO
from leandpo.runtime.launch import out_of_memory
from rehearsal import fake_tpu

FSDP = "trainer=FSDPTrainer"
RUNS = {
    "orpo, compiled": [FSDP, "loss=orpo", "compile=true", "activation_checkpointing=true", "sample_during_eval=true"],
    "kto, in groups of two": ["loss=kto", "trainer=TensorParallelTrainer", "trainer.tp_size=2", "max_grad_norm=1"],
}


@pytest.fixture(params=[pytest.param(False, marks=pytest.mark.slow), pytest.param(True, marks=pytest.mark.tpu)])
def launch(request, arguments):
    """This process has to leave the chips to its workers, so `make test-tpu` keeps it from loading the backend."""
    if request.param and "TORCH_TPU_TOPOLOGY" not in os.environ:
        pytest.skip("needs a TPU")
    program, n_workers = ("train", os.environ["WORLD_SIZE"]) if request.param else ("rehearsal.fake_tpu", "2")
    environment = {name: value for name, value in os.environ.items() if name != "TORCH_DEVICE_BACKEND_AUTOLOAD"}

    def under_torchrun(*overrides):
        if "trainer.tp_size=2" in overrides and int(n_workers) % 2:
            pytest.skip("needs an even number of chips")
        given = arguments(*overrides)
        command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", n_workers]
        done = subprocess.run(
            [*command, "-m", program, *given], cwd=ROOT, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0 and f"Workers: {n_workers} x TPU" in done.stdout, done.stdout + done.stderr
        return helpers.Run(ROOT / helpers.compose(given).local_run_dir)

    return under_torchrun


@pytest.mark.parametrize("name", RUNS)
def test_a_whole_run_equals_plain_training(name, launch, arguments, tiny):
    expected = plain_training(arguments(*(each for each in RUNS[name] if not each.startswith(("trainer", "compile")))))
    actual = launch(*RUNS[name], f"lr={expected.lr}")
    assert actual.series("loss/train") == pytest.approx(expected.losses, rel=1e-4)
    assert actual.series("grad_norm") == pytest.approx(expected.norms, rel=1e-4)
    start, end = (helpers.plain_model(folder).state_dict() for folder in (tiny(), actual.folder / "LATEST"))
    changes = [{key: weights[key] - start[key] for key in start} for weights in (end, expected.weights)]
    assert helpers.relative_error(*changes) < 1e-4
    assert len(actual.series("loss/eval")) == 2 and not actual.read("samples.jsonl")


def test_lora_in_bfloat16_follows_the_cpu_and_resumes(launch, run, tmp_path):
    settings = [FSDP, "adapter=lora", "model.fsdp_policy_mp=bfloat16", "optimizer=AdamW", "lr=1e-3", "eval_every=7"]
    unbroken = launch(*settings)
    assert unbroken.series("grad_norm") == pytest.approx(run(*settings).series("grad_norm"), rel=0.1)
    assert_identical(launch(*settings, cut_back(unbroken, 7, tmp_path / "cut")), unbroken)


class WithLearnedTerm(DPO):
    def __init__(self, **options):
        super().__init__(**options)
        self.weight = torch.nn.Parameter(torch.ones(()))

    def vocab_term(self, logps, reference_logps):
        return self.weight * (logps - reference_logps).sum(-1)


def test_other_devices_take_a_vocab_term_with_parameters(run):
    assert len(run("loss._target_=test_tpu.WithLearnedTerm", "n_examples=7").series("grad_norm")) == 1


@pytest.mark.parametrize(
    "settings, message",
    [
        (["n_workers=null"], "on a TPU, torchrun has to start the workers"),
        (["adapter=qlora"], "adapter=qlora does not work on a TPU"),
        ([FSDP, "trainer.cpu_offload=true"], "cpu_offload=true does not work on a TPU"),
        ([FSDP, "trainer.cp_size=2"], "cp_size does not work with fixed shapes"),
        (["fixed_shapes=false"], "a TPU would compile for every batch"),
        (["online.n_samples=2"], "online training does not work on a TPU"),
        (["loss._target_=test_tpu.WithLearnedTerm"], "both a vocab_term and parameters does not work on a TPU"),
        (["dry_run=true"], "no figures for a TPU"),
    ],
)
def test_what_a_tpu_cannot_do_is_refused(settings, message, run, monkeypatch, no_weights):
    fake_tpu.pretend(monkeypatch.setattr)
    no_weights()
    with pytest.raises(UserError, match=message):
        run("n_workers=1", *settings)


def test_nothing_starts_the_device_before_the_workers_join(arguments, monkeypatch):
    """Seeding would, and the first worker's runtime would then wait for peers that are waiting for it."""
    settings = arguments("n_workers=1", "adapter=lora", "loss=reward_model")
    fake_tpu.pretend(monkeypatch.setattr)
    monkeypatch.setattr(torch, "manual_seed", None)
    assert len(helpers.data_of(settings).train) == 15


def test_the_rehearsal_notices_a_call_of_cuda(monkeypatch):
    fake_tpu.pretend(monkeypatch.setattr)
    with pytest.raises(RuntimeError, match="leandpo.devices calls torch.accelerator.memory.memory_reserved"):
        devices.free_memory(torch.device("cuda"), 1)


def test_a_tpu_gets_only_advice_that_it_can_take(monkeypatch):
    refused = ["offload", "cp_size", "qlora", "dry_run"]
    assert all(each in out_of_memory() for each in refused)
    fake_tpu.pretend(monkeypatch.setattr)
    assert "adapter=lora" in out_of_memory() and not any(each in out_of_memory() for each in refused)
    advice = out_of_memory(devices.Kind("XPU", "xccl", lacks=("adapter=qlora",)))
    assert [each in advice for each in refused] == [True, True, False, True]


def test_another_accelerator_needs_only_its_entry(monkeypatch):
    claimed, answers = [], {"current_accelerator": torch.device("xpu"), "device_count": 4, "current_device_index": 3}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.accelerator, name, lambda answer=answer: answer)
    monkeypatch.setattr(torch.accelerator, "set_device_index", claimed.append)
    assert devices.claimed_device() == devices.HOST
    monkeypatch.setitem(devices.ACCELERATORS, "xpu", devices.Kind("XPU", "cpu:gloo,xpu:xccl"))
    assert (devices.count_gpus(), devices.claim(3), claimed) == (4, "cpu:gloo,xpu:xccl", [3])
    device = devices.claimed_device()
    assert device == devices.loss_device(device) == torch.device("xpu", 3)
