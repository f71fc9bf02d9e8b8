"""What is known before a run starts: the dry run, and the disk."""

import json
import re
import shutil
from types import SimpleNamespace

import helpers
import numpy as np
import pytest
import torch
from resuming import SIX, cut_back
from scoring import slow
from transformers import AutoConfig

import train
from leandpo import devices
from leandpo.errors import UserError
from leandpo.model import loading
from leandpo.model.weights import Source


def bytes_in(folder):
    """Of tensors: a tiny model's other files are as large."""
    patterns = ["*.safetensors", "*.distcp", "policy.pt"]
    return sum(file.stat().st_size for pattern in patterns for file in folder.rglob(pattern))


@pytest.fixture
def wide(tiny):
    return f"model.name_or_path={tiny(hidden_size=256, intermediate_size=512)}"


@pytest.mark.parametrize(
    "settings",
    [
        ["optimizer=RMSprop", "lr=1e-5", "n_epochs=2", "n_examples=25", "eval_every=10"],
        ["optimizer=AdamW", "lr=1e-5", "eval_every=3", "keep_checkpoints=1"],
        ["optimizer=AdamW", "lr=1e-5", "adapter=lora", "adapter.r=128", "adapter.train_embeddings=true", "loss=sft"],
    ],
    ids=str,
)
def test_a_plan_reads_no_weights_and_agrees_with_the_run(settings, wide, arguments, monkeypatch):
    command = arguments(wide, *settings)
    with monkeypatch.context() as patch:
        for owner, name in [(loading, "load_model"), (Source, "fingerprint")]:
            patch.setattr(owner, name, None)
        folder = helpers.run([*command, "dry_run=h100"]).folder
        assert [path.name for path in folder.iterdir()] == ["plan.json"]
        with pytest.raises(TypeError):
            helpers.run(command)
    plan, run = json.loads((folder / "plan.json").read_text()), helpers.run(command)
    updates = [record for record in run.read() if "loss/train" in record]
    sizes = np.diff([0, *(record["counters/examples"] for record in updates)])
    tokens = sizes @ [record["tokens_per_second"] / record["examples_per_second"] for record in updates]
    assert (plan["updates"], plan["tokens"]) == (len(updates), round(tokens))
    assert plan["disk_gb"] == pytest.approx(bytes_in(folder) / 1e9, rel=0.04)
    assert plan["fits"] and plan["hours"] > 0
    assert plan["peak_memory_gb"] == pytest.approx(sum(plan["memory_gb"].values()))


@pytest.fixture
def plan_8b(tmp_path, arguments):
    """Only its config is there."""
    sizes = dict(hidden_size=4096, intermediate_size=14336, num_key_value_heads=8, vocab_size=128256)
    AutoConfig.for_model("llama", max_position_embeddings=8192, **sizes).save_pretrained(tmp_path / "8b")
    helpers.tiny_tokenizer().save_pretrained(tmp_path / "8b")
    data = helpers.write_pairs(tmp_path, 64, 4, longest=900)
    common = [f"model.name_or_path={tmp_path / '8b'}", f"datasets=[{data}]", "max_length=2048", "batch_size=32"]
    return lambda *more: train.dry_run(helpers.compose(arguments(*common, "optimizer=RMSprop", *more)))


@pytest.mark.parametrize(
    "card, n_workers, needed",
    [
        ("h100", 8, "micro_batch_tokens"),
        ("a100-40gb", 4, "activation_checkpointing"),
        slow("RTX4090", 1, "cpu_offload=true"),
    ],
)
def test_the_settings_that_it_names_fit_and_none_is_spare(card, n_workers, needed, plan_8b, capsys):
    machine = [f"dry_run={card}", f"n_workers={n_workers}"]
    plan = plan_8b(*machine)
    assert not plan.fits and plan.memory_gb["weights"] == pytest.approx(8.03 * 4, rel=1e-3)
    advice = re.search("It would with (.*)", capsys.readouterr().out)[1].split()
    assert advice == plan.would_fit and needed in " ".join(advice) and plan_8b(*machine, *advice).fits
    for spare in (each for each in advice if "cpu_offload" not in needed or "FSDP" not in each):
        assert not plan_8b(*machine, *(each for each in advice if each != spare)).fits, spare


def test_a_plan_counts_the_reference_and_the_host_and_advises_only_what_runs(plan_8b, tiny, tmp_path):
    small = [f"model.name_or_path={tiny()}", f"model.reference={tmp_path / '8b'}", "dry_run=rtx4090"]
    assert all(plan_8b(*small, f"live_reference={live}").peak_memory_gb > 32 for live in (True, False))
    assert "FSDP" not in " ".join(plan_8b("dry_run=h100", "n_workers=8", "optimizer=Adafactor").would_fit)
    offloaded = ["dry_run=h100", "trainer=FSDPTrainer", "trainer.cpu_offload=true"]
    once, twice = (plan_8b(*offloaded, f"gradient_accumulation_steps={n}").host_memory_gb for n in (1, 2))
    assert (once, twice) == pytest.approx((32.1 * (1.5 * 2 + 1), 32.1 * (1.5 * 3 + 1)), rel=0.01)


@pytest.mark.slow
def test_a_plan_for_long_rows_splits_them_and_counts_what_it_offloads(plan_8b, tmp_path):
    config = AutoConfig.from_pretrained(tmp_path / "8b", max_position_embeddings=2**17)
    config.save_pretrained(tmp_path / "8b")
    (file := tmp_path / "long.jsonl").write_text(json.dumps({"prompt": "a", "completion": " cat" * 131000}))
    long = [f"datasets=[{file}]", "loss=sft", "max_length=131072", "n_eval_examples=0", "dry_run=h100", "n_workers=8"]
    advice = plan_8b(*long).would_fit
    assert any(each.startswith("trainer.cp_size=") for each in advice) and plan_8b(*long, *advice).fits
    split = [*long, "trainer=FSDPTrainer", "trainer.cp_size=8", "activation_checkpointing=true"]
    kept, offloaded = plan_8b(*split), plan_8b(*split, "activation_offload=true")
    inputs_gb = 32 * 2**17 * 4096 * 4 / 1e9
    # Offloaded, the peak moves to the end of the backward pass, when the blocks' 7e9 gradients have come.
    assert kept.peak_memory_gb - offloaded.peak_memory_gb == pytest.approx((inputs_gb - 6.98 * 4) / 8, rel=0.01)
    assert (kept.host_memory_gb, offloaded.host_memory_gb) == pytest.approx((0, 1.5 * inputs_gb), rel=0.01)


def test_a_model_whose_layers_differ_is_planned_too(plan_8b, tmp_path):
    AutoConfig.for_model("gemma4_text", num_hidden_layers=6).save_pretrained(tmp_path / "8b")
    assert plan_8b("dry_run=h100", "micro_batch_tokens=4096").fits


def test_more_and_faster_cards_take_less_time(plan_8b):
    common = ["trainer=FSDPTrainer", "model.fsdp_policy_mp=bfloat16", "debug=true"]
    machines = [("a100-80gb", 2), ("h100", 2), ("h100", 4)]
    hours = [plan_8b(*common, f"dry_run={card}", f"n_workers={n}").hours for card, n in machines]
    assert hours == sorted(hours, reverse=True) and hours[0] > 3 * hours[2]
    waiting = plan_8b(*common, "dry_run=rtx4090", "n_workers=4", "batch_size=4")  # for 16 updates' worth of PCIe
    assert waiting.hours * 3600 == pytest.approx(16 * 0.75 * 8.03e9 * (2 + 2 + 4) / 15e9, rel=1e-2)
    with pytest.raises(UserError, match="dry_run must be true, false or one of a100-40gb.*not 'no'"):
        plan_8b("dry_run=no")


def test_true_stands_for_this_machines_gpu(plan_8b, monkeypatch, capsys):
    with pytest.raises(UserError, match="no figures for a CPU: name a GPU"):
        plan_8b("dry_run=true")
    named, card = plan_8b("dry_run=l40s"), SimpleNamespace(name="NVIDIA L40S", total_memory=45 * 2**30)
    monkeypatch.setattr(devices, "kind_here", lambda: devices.ACCELERATORS["cuda"])
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: card)
    assert plan_8b("dry_run=true").hours == named.hours and "1 x NVIDIA L40S" in capsys.readouterr().out


def test_a_run_that_would_fill_the_disk_is_refused_with_what_fits(run, wide, monkeypatch, tmp_path, capsys):
    settings = [*SIX, wide]
    unbroken = run(*settings)
    announced = float(re.search(r"checkpoints will take (\S+) GB", capsys.readouterr().out)[1]) * 1e9
    assert announced == pytest.approx(bytes_in(unbroken.folder), rel=0.04)

    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=1e12, free=0.6 * announced))
    with pytest.raises(UserError, match="would take .* keep_checkpoints=1 would fit"):
        run(*settings)
    assert not (tmp_path / "run1").exists()
    assert bytes_in(run(*settings, "keep_checkpoints=1").folder) < 0.6 * announced
    run(*settings, cut_back(unbroken, 22, tmp_path / "cut"))  # only what is still to come counts


def test_an_online_run_keeps_its_frozen_models_in_memory(wide, arguments):
    def weights_gb(*more):
        online = ["online.n_samples=2", "online.reward_function=rules.constant", "online.max_new_tokens=4"]
        return train.dry_run(helpers.compose(arguments(wide, "dry_run=h100", *online, *more))).memory_gb["weights"]

    assert weights_gb(f"+model.frozen.teacher={wide.partition('=')[2]}") == pytest.approx(weights_gb() * 3 / 2)


def test_a_plan_replaces_only_a_plan(run, tmp_path):
    folder = run("dry_run=h100").folder
    run("dry_run=a10", f"local_run_dir={folder}")
    (folder / "plan.json").write_text('{"mine": 1}')
    with pytest.raises(UserError, match="would overwrite .*plan.json"):
        run("dry_run=a10", f"local_run_dir={folder}")
    assert (folder / "plan.json").read_text() == '{"mine": 1}'
