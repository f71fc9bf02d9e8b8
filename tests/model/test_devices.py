"""What a GPU run depends on and a CPU can show. tests/rehearsal/ has the rest, and test_gpu.py what needs a GPU."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same_run, compose, weights_in
from scoring import probed_scorer

import trainers
from leandpo import devices
from leandpo.batching import Batches
from leandpo.errors import UserError
from leandpo.examples import Example
from leandpo.probe import why_not_packed
from leandpo.runtime.log import describe_run

MIXED = "model.fsdp_policy_mp=bfloat16"


@pytest.fixture
def tf32_on():
    torch.backends.cuda.matmul.allow_tf32 = True
    yield
    torch.backends.cuda.matmul.allow_tf32 = False


def test_gpus_that_torch_cannot_start_are_refused(run, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(UserError, match="2 GPU.*driver may be too old"):
        run()
    assert not (tmp_path / "run0").exists()


def test_a_gpu_without_kernels_is_named(monkeypatch):
    def no_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch, "ones", no_kernel)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: SimpleNamespace(name="Tesla V100"))
    with pytest.raises(UserError, match="no kernels for the Tesla V100"):
        devices.set_up(torch.device("cuda"), tf32=True)


def test_tf32_has_its_own_reference_cache(run, monkeypatch, capsys):
    run("n_examples=0")
    monkeypatch.setattr(devices, "uses_tf32", lambda _: True)
    run("n_examples=0")
    assert capsys.readouterr().out.count(": 5 examples computed") == 2


def test_rotary_angles_and_the_probe_never_use_tf32(tiny, monkeypatch, tf32_on):
    scorer, seen = probed_scorer(tiny()), {}

    def watched(name, function, *arguments):
        seen[name] = torch.backends.cuda.matmul.allow_tf32
        return function(*arguments)

    monkeypatch.setattr(torch.Tensor, "cos", lambda angles: watched("cos", torch.cos, angles))
    monkeypatch.setattr(F, "linear", partial(watched, "linear", F.linear))
    scorer([Example([1], [[2, 3]])])
    assert seen == {"cos": False, "linear": True}
    scorer.model.config._attn_implementation = "sdpa"
    why_not_packed(scorer, 64)
    assert seen == {"cos": False, "linear": False} and torch.backends.cuda.matmul.allow_tf32


@pytest.mark.parametrize(
    "capability, settings, expected",
    [
        ((8, 0), [], "float32 with TF32.\nmodel.fsdp_policy_mp=bfloat16 is faster"),
        ((7, 5), [MIXED], "bfloat16.\nThis GPU only emulates bfloat16"),
        ((9, 0), [MIXED, "batch_size=3"], "bfloat16.\nbatch_size=3 counts over all workers, so 1 of them"),
    ],
)
def test_a_run_names_its_device_and_what_wastes_it(capability, settings, expected, monkeypatch, tf32_on):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: SimpleNamespace(name="Card"))
    config, said = compose(settings), []
    world = SimpleNamespace(device=torch.device("cuda"), dp_size=4, cp_size=1, say=said.append)
    world.mesh = SimpleNamespace(size=lambda: 4)
    describe_run(config, world, Batches([Example([1], [[2]])], config))
    assert "\n".join(said).startswith(f"Workers: 4 x Card, computing in {expected}")


class KeepsBlocksGathered(trainers.FSDPTrainer):
    def shard(self, scorer, unit, modules):
        super().shard(scorer, unit, modules)
        unit.set_reshard_after_forward(unit is scorer, recurse=False)


def test_a_fork_that_tunes_fsdp_or_sets_tf32_its_own_way_still_runs(run, tiny, tf32_on):
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    forked = run("trainer=FSDPTrainer", "trainer._target_=test_devices.KeepsBlocksGathered")
    assert_same_run(forked, run(), weights_in(tiny()))
