"""What only a CUDA device can show. Nothing here needs a download: `make test-gpu`.

With `ARGS=--on-cpu` and no GPU, the tests that do not depend on CUDA run small on the CPU, which keeps them in repair.
"""

from importlib.util import find_spec

import helpers
import pytest
import torch
from resuming import cut_back
from scoring import HYBRIDS, assert_equals_plain_forward, fixed_scorer, probed_scorer, random_examples

from benchmarks import gpu
from benchmarks.harness import DEVICE
from leandpo import attention, devices
from leandpo.examples import Example
from leandpo.optimizers import FusedRMSprop
from leandpo.runtime import launch
from leandpo.runtime.log import MetricMeans
from trainers import BasicTrainer

pytestmark = pytest.mark.gpu
HAS_GPU = DEVICE.type == "cuda"
needs_ampere = pytest.mark.skipif(not devices.has_bfloat16_kernels(DEVICE), reason="needs an Ampere or newer GPU")
needs_qlora = pytest.mark.skipif(not find_spec("peft") or not find_spec("bitsandbytes"), reason="needs bitsandbytes")


@pytest.fixture(autouse=True)
def on_the_device(monkeypatch, request):
    """The fork server imports bitsandbytes, which starts CUDA, and CUDA does not survive a fork."""
    if not HAS_GPU and not request.config.getoption("--on-cpu"):
        devices.count_gpus()  # a GPU that torch cannot start is a failure, not a skip
        pytest.skip("needs a GPU")
    monkeypatch.setattr(launch, "START_METHOD", "spawn")
    devices.set_up(DEVICE, tf32=False)  # an earlier test's trainer may have turned it on


@pytest.mark.parametrize(
    "architecture", ["gpt_neox", "llama", "mistral", "gemma2", "mixtral", "dbrx", "gpt_oss", *HYBRIDS]
)
def test_float32_equals_the_plain_forward(architecture, tiny):
    scorer = probed_scorer(tiny(architecture), device=DEVICE)
    assert scorer.packed
    assert_equals_plain_forward(scorer, tiny(architecture), random_examples(0))


@needs_ampere
@pytest.mark.parametrize("architecture", ["gpt_neox", "llama", "mistral"])
def test_the_fused_kernel_equals_the_plain_forward(architecture, tiny, monkeypatch):
    monkeypatch.setattr(attention, "_attend", None)  # so that nothing else can do its work
    scorer = probed_scorer(tiny(architecture), torch.bfloat16, DEVICE)
    assert scorer.packed
    assert_equals_plain_forward(scorer, tiny(architecture), random_examples(0), tolerance=5e-2)


@pytest.mark.parametrize("architecture", ["gpt_neox", "mistral", "gemma2"])
def test_long_rows_and_fixed_shapes_equal_the_plain_forward(architecture, tiny):
    folder, long = tiny(architecture), [Example([1, 2, 3] * 300, [[4, 5] * 400, [6, 7, 8] * 301])]
    assert_equals_plain_forward(probed_scorer(folder, device=DEVICE), folder, long, tolerance=1e-3)
    assert_equals_plain_forward(fixed_scorer(folder, DEVICE), folder, random_examples(0))


def test_workers_that_share_a_row_and_offload_it_follow_one(run):
    n_workers = min(2, torch.cuda.device_count()) if HAS_GPU else 2
    common = ["trainer=FSDPTrainer", "model.fsdp_policy_mp=bfloat16", "activation_checkpointing=true"]
    shared = run(*common, f"n_workers={n_workers}", f"trainer.cp_size={n_workers}", "activation_offload=true")
    assert shared.series("grad_norm") == pytest.approx(run(*common, "n_workers=1").series("grad_norm"), rel=5e-2)


def test_fused_rmsprop_equals_torchs():
    start = torch.randn(70_001, device=DEVICE, generator=torch.Generator(DEVICE).manual_seed(0))
    weights = [start.clone().requires_grad_() for _ in range(2)]
    optimizers = [kind([w], 0.01, weight_decay=0.1) for kind, w in zip([FusedRMSprop, torch.optim.RMSprop], weights)]  # noqa: B905
    for step in range(5):
        for weight, optimizer in zip(weights, optimizers, strict=True):
            weight.grad = start.roll(step) + weight.detach() * 0.5
            optimizer.step()
    assert helpers.relative_error(*({"": weight.detach() - start} for weight in weights)) < 1e-4


@pytest.mark.parametrize("trainer", ["BasicTrainer", "FSDPTrainer"])
def test_pythias_blocks_train_in_bfloat16_and_tf32_as_in_float32(trainer, tmp_path):
    """Two random blocks of the 2.8B model's shape, on HH's lengths: the fused kernel against one call per segment."""
    model = gpu.save_random_pythia(tmp_path, layers=2, width=2560 if HAS_GPU else 80)
    batches = gpu.random_batches(3, batch_size=16) if HAS_GPU else gpu.random_batches(1, batch_size=2)
    exact = gpu.train(model, batches, [f"trainer={trainer}", "model.fsdp_policy_mp=null", "model.tf32=false"])
    for precision, tolerance in [("null", 5e-3), ("bfloat16", 5e-2)]:
        rounded = gpu.train(model, batches, [f"trainer={trainer}", f"model.fsdp_policy_mp={precision}"])
        assert rounded.losses[0] == pytest.approx(0.6931, abs=1e-3)
        assert rounded.grad_norms == pytest.approx(exact.grad_norms, rel=tolerance)


@needs_ampere
def test_an_update_waits_for_the_device_once(arguments, monkeypatch):
    read = MetricMeans.read

    def allowed_read(*args, **kwargs):
        torch.cuda.set_sync_debug_mode("default")
        record = read(*args, **kwargs)
        torch.cuda.set_sync_debug_mode("error")
        return record

    def work(job):
        trainer = BasicTrainer(job)
        trainer.update(list(job.data.train))
        monkeypatch.setattr(MetricMeans, "read", allowed_read)
        torch.cuda.set_sync_debug_mode("error")
        try:
            trainer.update(list(job.data.train))
        finally:
            torch.cuda.set_sync_debug_mode("default")

    settings = ["model.fsdp_policy_mp=bfloat16", "gradient_accumulation_steps=3", "optimizer=RMSprop", "lr=1e-5"]
    helpers.run_with(arguments(*settings, "n_workers=1"), work)


@pytest.mark.parametrize(
    "settings",
    [
        ["trainer=BasicTrainer"],
        ["trainer=FSDPTrainer", "optimizer=RMSprop", "lr=1e-4"],
        ["trainer=FSDPTrainer", "trainer.cpu_offload=true", "gradient_accumulation_steps=2"],
        pytest.param(["trainer=FSDPTrainer", "adapter=qlora", "activation_checkpointing=true"], marks=needs_qlora),
        ["trainer=TensorParallelTrainer", "optimizer=AdamW", "lr=1e-3"],
    ],
    ids=str,
)
def test_each_trainer_follows_one_plain_worker_and_resumes(settings, run, tmp_path):
    """On two GPUs if there are. On one, offloading and TensorParallelTrainer still go through FSDP."""
    common = ["model.fsdp_policy_mp=bfloat16", "sample_during_eval=true", "max_length=32", "eval_every=7", *settings]
    sharded = run(*common, f"n_workers={min(2, torch.cuda.device_count()) if HAS_GPU else 2}")
    resumed = run(*common, "n_workers=1", cut_back(sharded, 7, tmp_path / "cut"))
    plain = run(*(each for each in common if not each.startswith("trainer")), "n_workers=1")
    assert sharded.series("loss/train")[0] == pytest.approx(0.6931, abs=1e-3)
    assert min(sharded.series("peak_memory_gb")) > 0
    for other in [plain, resumed]:
        assert sharded.series("loss/train") == pytest.approx(other.series("loss/train"), rel=2e-2)
        assert sharded.series("grad_norm") == pytest.approx(other.series("grad_norm"), rel=5e-2)
