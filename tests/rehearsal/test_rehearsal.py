"""The commands that users type, at one layer on fake H100s; and faults, which it has to notice: make rehearse."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

import train
import trainers
from benchmarks.harness import compose
from leandpo import attention, devices, fixed_shapes, head, logprobs, packing, probe
from leandpo.model import fsdp, loading, patches
from rehearsal import stand_ins
from rehearsal.run import CARDS_COMMAND, MEMORY_RUNS, MEMORY_TOLERANCE, in_own_process

RECIPES = sorted(file.stem for file in Path(__file__).parents[2].glob("config/experiment/*.yaml"))
FEW = ["batch_size=8", "eval_batch_size=4", "n_eval_model_samples=2"]
SMALL = ["model=llama3-8b", "loss=dpo", "trainer=FSDPTrainer", "model.fsdp_policy_mp=bfloat16", "n_workers=2", *FEW]
SMALL += ["gradient_accumulation_steps=2", "sample_during_eval=false", "check_precision=false"]
PYTHIA = "experiment=pythia28_dpo"
COMMANDS = [
    # Qwen2's offloaded tensors are real, and need eight workers to be small. The check of precision has its turn below.
    *(f"experiment={name} n_workers={8 if 'qwen2' in name else 4} check_precision=false" for name in RECIPES),
    f"{' '.join(CARDS_COMMAND)} n_workers=1",
    "experiment=mixtral_qlora n_workers=1",
    f"{PYTHIA} n_workers=2 trainer=BasicTrainer micro_batch_tokens=600",
    f"{PYTHIA} n_workers=4 trainer.cpu_offload=true live_reference=true",
    f"{PYTHIA} n_workers=1 adapter=lora live_reference=true activation_checkpointing=true",
    f"{PYTHIA} n_workers=4 trainer.cp_size=2 activation_checkpointing=true activation_offload=true",
]


@pytest.mark.parametrize("command", COMMANDS)
def test_each_recipe_and_route_waits_for_the_device_once_in_an_update(command):
    rehearsal = in_own_process([*command.split(), *FEW], layers=4 if "qwen35" in command else 1)  # one attends
    assert rehearsal.faults() == [] and [update.waits for update in rehearsal.named("update")] == [1, 1, 1]


ONE_NODE = [("h100", 4), ("a100-40gb", 8)]
STATED_CARDS = dict.fromkeys(["zephyr_sft", "zephyr_dpo", "llama3_simpo", "tulu3_dpo"], ONE_NODE)
STATED_CARDS |= {"gptj_tldr_dpo": [("h100", 2), ("a100-40gb", 4)]}
STATED_CARDS |= dict.fromkeys(["qwen3_dpo_lora", "qwen35_dpo_lora"], [("rtx4090", 1)])


@pytest.mark.parametrize("name", STATED_CARDS)
def test_a_recipe_fits_the_cards_that_the_manual_states(name, tmp_path):
    """With all layers, and every example at max_length."""
    config = compose(f"experiment={name}", f"local_dirs=[{tmp_path}]")
    config.model.name_or_path = str(stand_ins.save_model(tmp_path / "model", config.model.name_or_path, None))
    config.model.tokenizer_name_or_path = str(stand_ins.save_tokenizer(tmp_path / "tokenizer"))
    config.datasets = [str(stand_ins.write_pairs(tmp_path / "data", config.batch_size, config.max_length))]
    manual = (Path(__file__).parents[2] / "docs/training.md").read_text()
    (row,) = [line for line in manual.splitlines() if line.startswith(f"| `{name}`")]
    for config.dry_run, config.n_workers in STATED_CARDS[name]:
        plan = train.dry_run(config)
        assert plan.fits and f"{config.n_workers} × {config.dry_run}: {plan.peak_memory_gb:.0f}" in row


def test_a_gpu_from_before_ampere_keeps_packed_rows():
    rehearsal = in_own_process([PYTHIA, *FEW], layers=1, capability=(7, 5))
    assert rehearsal.faults() == ["a bfloat16 update multiplies in float32"]  # the head does, there


def test_one_gpu_makes_none_of_the_copies_that_it_can_do_without():
    command = [PYTHIA, *FEW, "sample_during_eval=false", "check_precision=false"]
    update = in_own_process(command, layers=1).named("update")[1]
    assert "_fused_adam_" in update.by_operator and not {"chunk_cat", "_foreach_sqrt"} & set(update.by_operator)
    float32_norms = partial(setattr, patches.LayerNorm, "forward", torch.nn.LayerNorm.forward)
    assert update.peak < in_own_process(command, float32_norms, layers=1).named("update")[1].peak


@pytest.mark.parametrize(
    "name, layers, more",
    [*((name, 4, []) for name in MEMORY_RUNS), ("128k tokens", 1, ["batch_size=1", "eval_batch_size=16"])],
)
def test_the_dry_runs_memory_agrees_with_the_meter(name, layers, more):
    """In the last, the evaluation of a shared row takes the most."""
    overrides, length = MEMORY_RUNS[name]
    rehearsal = in_own_process([*overrides, "check_precision=false", *more], layers=layers, length=length)
    assert rehearsal.faults() == []
    assert rehearsal.plan.peak_memory_gb == pytest.approx(rehearsal.peak_memory_gb, rel=MEMORY_TOLERANCE)


def compile_each_shape():
    """CUDA gets the TPU's entry, and all rows one length. Unlike a CPU, it shows what is on the device."""
    devices.ACCELERATORS["cuda"] = replace(devices.ACCELERATORS["tpu"], needs_torchrun=False)
    fixed_shapes.SHORTEST = 4096


@pytest.mark.parametrize("loss", ["dpo", "kto", "reward_model"])
def test_on_a_device_that_compiles_no_shape_follows_the_examples(loss):
    alone = ["n_workers=1"] if loss == "kto" else []  # it would need the other workers' examples
    _, median, largest = in_own_process([*SMALL, f"loss={loss}", *alone], compile_each_shape, layers=1).named("update")
    assert median.shapes == largest.shapes


# ---- Planted faults


def buffer_on_the_host():
    """Llama moves its own buffers as it uses them, so it gets one like Gemma's scale of the embeddings."""
    receive = loading.move_weights

    def receive_and_leave_a_buffer(modules, device, from_first_worker):
        receive(modules := list(modules), device, from_first_worker)
        for module in modules:
            if isinstance(module, torch.nn.Embedding):
                module.register_buffer("scale", torch.ones(1, dtype=torch.bfloat16))
                module.register_forward_hook(lambda embedding, _, output: output * embedding.scale)

    loading.move_weights = receive_and_leave_a_buffer


def change_segments(field, change):
    def packed_row(examples, device):
        row = packing.packed_row(examples, device)
        segments = row.inputs["segments"]
        row.inputs["segments"] = replace(segments, **{field: change(getattr(segments, field))})
        return row

    logprobs.packed_row = probe.packed_row = packed_row


def zeros_on_the_host(tensor):
    return torch.zeros(tensor.shape, dtype=tensor.dtype)


def multiply_in_the_head(out_dtype=None):
    head._matmul = partial(torch.mm, out_dtype=out_dtype) if out_dtype else lambda left, right: left.float() @ right


def change_the_kernels_call(shorter=0, **changes):
    varlen_attn = attention.varlen_attn
    attention.varlen_attn = lambda *given, **options: varlen_attn(*given[:-1], given[-1] - shorter, **options | changes)


FAULTS = {
    "a buffer on the host": (buffer_on_the_host, "device"),
    "offsets on the host": (partial(change_segments, "key_offsets", zeros_on_the_host), "on the host|device"),
    "key_index on the host": (partial(change_segments, "key_index", zeros_on_the_host), "fell back to padded rows"),
    "int64 offsets": (partial(change_segments, "query_offsets", torch.Tensor.long), "int64"),
    "float32 by bfloat16": (multiply_in_the_head, "float32 by torch.bfloat16"),
    "out_dtype=float64": (partial(multiply_in_the_head, torch.float64), "out_dtype"),
    "enable_gqa=False": (partial(change_the_kernels_call, enable_gqa=False), "enable_gqa"),
    "a wrong longest key": (partial(change_the_kernels_call, shorter=1), "max_k"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_ends_the_run(name):
    plant, message = FAULTS[name]
    with pytest.raises(Exception, match=message):
        in_own_process(SMALL, plant, layers=1)


def read_a_scalar():
    get_batch_metrics = trainers.BasicTrainer.get_batch_metrics

    def reading(*arguments):
        losses, metrics = get_batch_metrics(*arguments)
        int(losses[0])
        return losses, metrics

    trainers.BasicTrainer.get_batch_metrics = reading


def test_a_further_wait_is_a_fault_and_without_fixed_shapes_many_follow_the_examples():
    rehearsal = in_own_process(SMALL, read_a_scalar, layers=1)
    _, median, largest = rehearsal.named("update")
    assert "waits for the device 3 times" in rehearsal.faults()[0] and len(largest.shapes - median.shapes) > 100


def let_fsdp_add():
    fsdp.adding_on_the_host = nullcontext


def test_fsdps_own_adding_of_offloaded_gradients_is_a_fault():
    faults = in_own_process([*SMALL, "trainer.cpu_offload=true", "adapter=lora"], let_fsdp_add, layers=1).faults()
    assert "waits for the device 15 times" in faults[0]
