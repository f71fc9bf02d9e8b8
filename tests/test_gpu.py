"""What only a CUDA device can show. Nothing here needs a download: `make test-gpu`."""

import helpers
import pytest
import torch
from test_forward import assert_equals_plain_forward, probed_scorer, random_examples
from test_resume import cut_back

from benchmarks import gpu
from leandpo import attention, launch
from leandpo.metrics import Means
from trainers import BasicTrainer

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
CUDA = torch.device("cuda")


@pytest.fixture(autouse=True)
def spawned_workers(monkeypatch):
    """The fork server imports bitsandbytes, which starts CUDA, and CUDA does not survive a fork."""
    monkeypatch.setattr(launch, "START_METHOD", "spawn")


@pytest.mark.parametrize("architecture", ["gpt_neox", "llama", "mistral", "gemma2", "mixtral"])
def test_float32_equals_the_plain_forward(architecture, tiny):
    scorer = probed_scorer(tiny(architecture), device=CUDA)
    assert scorer.packed
    assert_equals_plain_forward(scorer, tiny(architecture), random_examples(0))


@pytest.mark.parametrize("architecture", ["gpt_neox", "llama", "mistral"])
def test_the_fused_kernel_equals_the_plain_forward(architecture, tiny, monkeypatch):
    monkeypatch.setattr(attention, "_attend", None)  # so that nothing else can do its work
    scorer = probed_scorer(tiny(architecture), torch.bfloat16, CUDA)
    assert scorer.packed
    assert_equals_plain_forward(scorer, tiny(architecture), random_examples(0), tolerance=5e-2)


@pytest.mark.parametrize("trainer", ["BasicTrainer", "FSDPTrainer"])
def test_pythias_blocks_train_in_bfloat16_as_in_float32(trainer, tmp_path):
    """Two blocks of the 2.8B model's shape, on HH's lengths: the fused kernel against one call per segment."""
    model, batches = gpu.save_random_pythia(tmp_path, layers=2), gpu.random_batches(3, batch_size=16)
    exact = gpu.train(model, batches, [f"trainer={trainer}", "model.fsdp_policy_mp=null"])
    mixed = gpu.train(model, batches, [f"trainer={trainer}"])
    assert mixed.losses[0] == pytest.approx(0.6931, abs=1e-3)
    assert mixed.grad_norms == pytest.approx(exact.grad_norms, rel=5e-2)


def test_an_update_waits_for_the_device_once(arguments, monkeypatch):
    read = Means.read

    def allowed_read(*args, **kwargs):
        torch.cuda.set_sync_debug_mode("default")
        record = read(*args, **kwargs)
        torch.cuda.set_sync_debug_mode("error")
        return record

    def work(job):
        trainer = BasicTrainer(job)
        trainer.update(list(job.data.train))
        monkeypatch.setattr(Means, "read", allowed_read)
        torch.cuda.set_sync_debug_mode("error")
        try:
            trainer.update(list(job.data.train))
        finally:
            torch.cuda.set_sync_debug_mode("default")

    helpers.run_with(arguments("model.fsdp_policy_mp=bfloat16", "gradient_accumulation_steps=3", "n_workers=1"), work)


@pytest.mark.parametrize(
    "settings",
    [
        ["trainer=BasicTrainer"],
        ["trainer=FSDPTrainer"],
        ["trainer=FSDPTrainer", "trainer.cpu_offload=true"],
        ["trainer=FSDPTrainer", "adapter=qlora", "activation_checkpointing=true"],
        ["trainer=TensorParallelTrainer", "optimizer=AdamW", "lr=1e-3"],
    ],
    ids=str,
)
def test_two_gpus_follow_one_and_resume(settings, run, tmp_path):
    """With a single GPU, this still runs each trainer's CUDA route."""
    common = ["model.fsdp_policy_mp=bfloat16", "sample_during_eval=true", "eval_every=7", *settings]
    sharded = run(*common, f"n_workers={min(2, torch.cuda.device_count())}")
    resumed = run(*common, "n_workers=1", cut_back(sharded, 7, tmp_path / "cut"))
    assert sharded.series("loss/train")[0] == pytest.approx(0.6931, abs=1e-3)
    for other in [run(*common, "n_workers=1"), resumed]:
        assert sharded.series("loss/train") == pytest.approx(other.series("loss/train"), rel=2e-2)
