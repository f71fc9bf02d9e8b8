"""The commands that users type, at one layer on fake H100s; and faults, which it has to notice: make rehearse."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

import train
import trainers
from benchmarks.harness import compose
from leandpo import attention, devices, fixed_shapes, head, logprobs, packing, probe
from leandpo.logprobs import Scorer
from leandpo.model import loading
from rehearsal import stand_ins
from rehearsal.run import CARDS_COMMAND, MEMORY_RUNS, MEMORY_TOLERANCE, in_own_process

RECIPES = sorted(file.stem for file in Path(__file__).parents[2].glob("config/experiment/*.yaml"))
SMALL = ["model=llama3-8b", "loss=dpo", "trainer=FSDPTrainer", "model.fsdp_policy_mp=bfloat16", "n_workers=2"]
SMALL += ["gradient_accumulation_steps=2", "sample_during_eval=false"]


COMMANDS = [[*CARDS_COMMAND, f"n_workers={n}"] for n in (1, 4)]
# Offloaded tensors are real, and one worker's would take 17 GB.
COMMANDS += [[f"experiment={name}", f"n_workers={n}"] for name in RECIPES for n in ([8] if "qwen2" in name else [1, 4])]


@pytest.mark.parametrize("command", COMMANDS, ids=" ".join)
def test_the_cards_command_and_each_recipe(command):
    rehearsal = in_own_process(command, layers=1)
    assert rehearsal.faults() == [] and [update.waits for update in rehearsal.named("update")] == [1, 1, 1]


ONE_NODE = [("h100", 4), ("a100-40gb", 8)]
STATED_CARDS = dict.fromkeys(["zephyr_sft", "zephyr_dpo", "llama3_simpo", "tulu3_dpo"], ONE_NODE)
STATED_CARDS |= {"qwen3_dpo_lora": [("rtx4090", 1)], "gptj_tldr_dpo": [("h100", 2), ("a100-40gb", 4)]}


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


@pytest.mark.parametrize(
    "more",
    [
        ["trainer=BasicTrainer", "micro_batch_tokens=600"],
        ["trainer.cpu_offload=true", "live_reference=true", "n_workers=4"],
        ["adapter=lora", "live_reference=true", "activation_checkpointing=true", "n_workers=1"],
        ["trainer.cp_size=2", "activation_checkpointing=true", "activation_offload=true", "n_workers=4"],
    ],
    ids=" ".join,
)
def test_other_routes(more):
    assert in_own_process(["experiment=pythia28_dpo", "batch_size=8", "n_workers=2", *more], layers=1).faults() == []


def test_a_gpu_from_before_ampere_keeps_packed_rows():
    rehearsal = in_own_process(["experiment=pythia28_dpo", "batch_size=2"], layers=1, capability=(7, 5))
    assert rehearsal.faults() == ["a bfloat16 update multiplies in float32"]  # the head does, there


def test_one_gpu_makes_none_of_the_copies_that_it_can_do_without():
    update = in_own_process(["experiment=pythia28_dpo"], layers=1).named("update")[1]
    assert not {"chunk_cat", "_foreach_sqrt"} & set(update.by_operator)
    assert "_fused_adam_" in update.by_operator
    with_float32_norms = in_own_process(["experiment=pythia28_dpo"], keep_autocast_in_norms, layers=1)
    assert update.peak < with_float32_norms.named("update")[1].peak


def keep_autocast_in_norms():
    loading.LayerNorm.forward = torch.nn.LayerNorm.forward


@pytest.mark.parametrize("name", MEMORY_RUNS)
def test_the_dry_runs_memory_agrees_with_the_meter(name):
    overrides, length = MEMORY_RUNS[name]
    rehearsal = in_own_process(overrides, layers=4, length=length)
    assert rehearsal.plan.peak_memory_gb == pytest.approx(rehearsal.peak_memory_gb, rel=MEMORY_TOLERANCE)


def test_an_8b_model_fits_eight_cards_at_128k_tokens():
    overrides, length = MEMORY_RUNS["128k tokens"]
    rehearsal = in_own_process([*overrides, "batch_size=1", "eval_batch_size=1"], length=length)
    assert rehearsal.faults() == [] and rehearsal.plan.fits and rehearsal.peak_memory_gb < 70


def test_the_dry_run_counts_a_shared_rows_evaluation():
    overrides, length = MEMORY_RUNS["128k tokens"]
    rehearsal = in_own_process([*overrides, "batch_size=1", "eval_batch_size=16"], length=length, layers=1)
    assert rehearsal.plan.peak_memory_gb == pytest.approx(rehearsal.peak_memory_gb, rel=MEMORY_TOLERANCE)


def compile_each_shape():
    """CUDA gets the TPU's entry, and all rows one length. Unlike a CPU, it shows what is on the device."""
    devices.ACCELERATORS["cuda"], fixed_shapes.SHORTEST = (
        replace(devices.ACCELERATORS["tpu"], needs_torchrun=False),
        4096,
    )
    torch.accelerator.synchronize = lambda: None


@pytest.mark.parametrize("loss", ["dpo", "orpo", "kto", "reward_model"])
def test_on_a_device_that_compiles_no_shape_follows_the_examples(loss):
    alone = ["n_workers=1"] if loss == "kto" else []  # it would need the other workers' examples
    _, median, largest = in_own_process([*SMALL, f"loss={loss}", *alone], compile_each_shape, layers=1).named("update")
    assert median.shapes == largest.shapes


def test_otherwise_many_do():
    _, median, largest = in_own_process(SMALL, layers=1).named("update")
    assert len(largest.shapes - median.shapes) > 100


# ---- Planted faults


def buffer_on_the_host():
    """Llama moves its own buffers as it uses them, so it gets one like Gemma's scale of the embeddings."""
    receive = loading.broadcast_weights

    def receive_and_leave_a_buffer(modules, device):
        receive(modules := list(modules), device)
        for module in modules:
            if isinstance(module, torch.nn.Embedding):
                module.register_buffer("scale", torch.ones(1, dtype=torch.bfloat16))
                module.register_forward_hook(lambda embedding, _, output: output * embedding.scale)

    loading.broadcast_weights = receive_and_leave_a_buffer


def change_segments(field, change):
    def packed_row(examples, device):
        row = packing.packed_row(examples, device)
        segments = row.inputs["segments"]
        row.inputs["segments"] = replace(segments, **{field: change(getattr(segments, field))})
        return row

    logprobs.packed_row = probe.packed_row = packed_row


def on_the_host(tensor):
    return torch.zeros(tensor.shape, dtype=tensor.dtype)


def change_the_kernels_call(**changes):
    varlen_attn = attention.varlen_attn

    def changed(query, key, value, query_offsets, key_offsets, max_q, max_k, enable_gqa, **keywords):
        max_k, enable_gqa = max_k - changes.get("shorter", 0), changes.get("enable_gqa", enable_gqa)
        return varlen_attn(
            query, key, value, query_offsets, key_offsets, max_q, max_k, enable_gqa=enable_gqa, **keywords
        )

    attention.varlen_attn = changed


def product_of_two_dtypes():
    head._matmul = lambda left, right: torch.mm(left.float(), right)


def product_into_float64():
    head._matmul = partial(torch.mm, out_dtype=torch.float64)


FAULTS = {
    "a buffer on the host": (buffer_on_the_host, "device"),
    "offsets on the host": (partial(change_segments, "key_offsets", on_the_host), "on the host|device"),
    "int64 offsets": (partial(change_segments, "query_offsets", torch.Tensor.long), "int64"),
    "float32 by bfloat16": (product_of_two_dtypes, "float32 by torch.bfloat16"),
    "out_dtype=float64": (product_into_float64, "out_dtype"),
    "enable_gqa=False": (partial(change_the_kernels_call, enable_gqa=False), "enable_gqa"),
    "a wrong longest key": (partial(change_the_kernels_call, shorter=1), "max_k"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_ends_the_run_and_does_not_pass_as_padded_rows(name):
    plant, message = FAULTS[name]
    with pytest.raises(Exception, match=message):
        in_own_process(SMALL, plant, layers=1)


def test_a_fault_that_makes_a_run_fall_back_to_padded_rows_is_reported():
    plant = partial(change_segments, "key_index", on_the_host)
    assert "it fell back to padded rows" in in_own_process(SMALL, plant, layers=1).faults()


def read_a_scalar():
    get_batch_metrics = trainers.BasicTrainer.get_batch_metrics

    def reading(*arguments):
        losses, metrics = get_batch_metrics(*arguments)
        int(losses[0])
        return losses, metrics

    trainers.BasicTrainer.get_batch_metrics = reading


def let_fsdp_add_offloaded_gradients():
    trainers.FSDPTrainer.add_gradients = trainers.BasicTrainer.add_gradients


def refuse_to_pack():
    Scorer.probe = lambda *_: "planted"


@pytest.mark.parametrize(
    "plant, more, fault",
    [
        (None, [], None),
        (read_a_scalar, [], "waits for the device 3 times"),
        (
            let_fsdp_add_offloaded_gradients,
            ["trainer.cpu_offload=true", "adapter=lora"],
            "waits for the device 15 times",
        ),
        (refuse_to_pack, [], "padded rows"),
    ],
)
def test_a_slow_route_is_a_fault(plant, more, fault):
    faults = in_own_process([*SMALL, *more], plant, layers=1).faults()
    assert fault in faults[0] if fault else faults == []
