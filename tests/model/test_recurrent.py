"""Hybrids on the packed row, against transformers' own forward pass on one sequence at a time."""

import json
import sys
import tomllib
from functools import partial

import pytest
import torch
from helpers import ROOT, assert_same_run, weights_in
from resuming import FSDP
from scoring import CPU, HYBRIDS, assert_equals_plain_forward, probed_scorer, random_examples, slow, unprobed_scorer
from torch.utils.checkpoint import checkpoint

from leandpo import devices, recurrent
from leandpo.architecture import find_blocks, recurrent_layers
from leandpo.batching import n_tokens
from leandpo.errors import UserError
from leandpo.examples import Example
from leandpo.probe import why_not_packed
from sweeps.tiny_models import save_tiny_model

SCANS = ["qwen3_5_text", "bamba"]


def takes_row(scorer):
    (layer,) = recurrent_layers(scorer.model)
    return scorer.packed and layer.forward.takes_row


@pytest.mark.parametrize("architecture", HYBRIDS)
@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_any_mixture_of_lengths_equals_the_plain_forward(architecture, as_on_a_gpu, tiny, monkeypatch):
    monkeypatch.setattr(devices, "calls_are_cheap", lambda _: not as_on_a_gpu)
    monkeypatch.setattr(recurrent, "CHUNK", 8)
    monkeypatch.setattr(recurrent, "SHORT_ROW", 0 if as_on_a_gpu else 4096)
    scorer = probed_scorer(tiny(architecture))
    assert scorer.packed and takes_row(scorer) == (architecture != "jamba")
    for seed in range(4):
        examples = random_examples(seed, count=3, n_responses=1 + seed % 3, longest=[20, 20, 9, 1][seed])
        assert_equals_plain_forward(scorer, tiny(architecture), examples)


@pytest.mark.parametrize("architecture", [*SCANS, "lfm2"])
def test_every_projection_sees_each_prompt_once_and_no_padding(architecture, tiny):
    scorer, examples, seen = probed_scorer(tiny(architecture)), random_examples(0), set()
    for module in scorer.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda _, inputs: seen.add(inputs[0].shape[:-1].numel()))
    scorer(examples)
    assert seen == {sum(n_tokens(example) - 2 for example in examples)}


@pytest.mark.parametrize("architecture", ["qwen3_5_text", "jamba"])
def test_a_recomputed_block_has_its_own_row_though_another_came_between(architecture, tiny):
    scorer, examples = probed_scorer(tiny(architecture)), random_examples(0)
    for block in find_blocks(scorer.model, None):
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)

    def interrupted(own):
        logps = scorer(own)
        scorer(random_examples(1))
        return logps

    interrupted.model, interrupted.zero_grad = scorer.model, scorer.zero_grad
    assert_equals_plain_forward(interrupted, tiny(architecture), examples)


def as_flas_kernel(plain, keeps_apart, calls):
    """The documented meaning of its cu_seqlens. The kernel itself runs only on a GPU."""

    def kernel(*inputs, g, beta, cu_seqlens=None, **keywords):
        calls.append(len(g))
        if cu_seqlens is None or not keeps_apart:
            return plain(*inputs, g, beta, **keywords)
        lengths = cu_seqlens.diff().tolist()
        by_sequence = zip(*(each.split(lengths, 1) for each in (*inputs, g, beta)), strict=True)
        return torch.cat([plain(*each, **keywords)[0] for each in by_sequence], 1), None

    return kernel


@pytest.mark.parametrize("keeps_apart", [True, False])
def test_a_kernel_gets_the_row_in_one_call_unless_it_lets_state_leak(keeps_apart, tiny, monkeypatch):
    folder, calls, name = tiny("qwen3_5_text", initializer_range=0.02), [], "torch_chunk_gated_delta_rule"
    module = sys.modules[type(probed_scorer(folder).model).__module__]
    monkeypatch.setattr(module, name, as_flas_kernel(getattr(module, name).args[1], keeps_apart, calls))
    monkeypatch.setattr(devices, "calls_are_cheap", lambda _: False)
    monkeypatch.setattr(devices, "has_kernels_of", lambda *_: True)
    scorer, examples = probed_scorer(folder), random_examples(0)
    assert scorer.packed and takes_row(scorer) == keeps_apart
    calls.clear()
    scorer(examples)
    (n_rows,) = calls
    assert (n_rows == 1) == keeps_apart
    assert_equals_plain_forward(scorer, folder, examples)


@pytest.mark.parametrize("architecture", HYBRIDS)
def test_in_bfloat16_even_a_slow_state_stays_within_its_example(architecture, tiny):
    scorer = unprobed_scorer(tiny(architecture, initializer_range=0.02), torch.bfloat16)
    for name, weight in scorer.named_parameters():
        if name.endswith(("dt_proj.bias", "dt_bias")):
            weight.data.fill_(-6.9)
    assert why_not_packed(scorer, 64) is None
    scorer.use_packed_rows()
    others = random_examples(0)
    first, second = (scorer([Example([n] * 30, [[n] * 9] * 2), *others])[0][18:] for n in (1, 2))
    torch.testing.assert_close(first, second, rtol=0, atol=1e-6)


def test_a_fork_that_sets_training_mode_gives_mambas_fused_kernel_one_segment_at_a_time(tiny, monkeypatch):
    scorer, lengths = probed_scorer(tiny("bamba")).train(), []
    module = sys.modules[type(scorer.model).__module__]
    monkeypatch.setattr(module, "mamba2_split_conv1d_scan_combined", lambda x, *_, **__: lengths.append(x.shape[1]))
    scorer([Example([1] * 5, [[2] * 3, [3] * 4])])
    assert lengths == [7, 8]


def test_falcon_h1_packs_with_its_multiplier_of_the_logits(tmp_path):
    save_tiny_model("falcon_h1", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text()) | {"lm_head_multiplier": 0.04}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert (scorer := probed_scorer(tmp_path)).packed
    assert_equals_plain_forward(scorer, tmp_path, random_examples(0))


@pytest.mark.parametrize("architecture", SCANS)
def test_state_that_leaks_to_the_next_example_fails_the_comparison(architecture, tiny, monkeypatch):
    scorer = probed_scorer(tiny(architecture))
    monkeypatch.setattr(recurrent, "_on_whole_segments", lambda scan, segments, *inputs: scan(*inputs))
    with pytest.raises(AssertionError, match="not close"):
        assert_equals_plain_forward(scorer, tiny(architecture), random_examples(0, n_responses=1))


@pytest.mark.parametrize("architecture, extra", [("qwen3_5_text", "fla"), ("bamba", "mamba_ssm")])
def test_the_missing_kernel_is_named_as_its_extra_is(architecture, extra, tiny):
    assert recurrent.missing_kernels(unprobed_scorer(tiny(architecture)).model, CPU) == {extra}
    assert extra in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


@pytest.mark.parametrize("architecture", ["qwen3_5_text", slow("bamba"), slow("jamba")])
def test_sharded_lists_with_a_live_reference_equal_plain_training(architecture, check_against_plain_training, tiny):
    folder = tiny(architecture, initializer_range=0.1)  # larger weights amplify a scan's rounding, under any chunks
    settings = [f"model.name_or_path={folder}", "loss=list_dpo", "n_examples=13", "batch_size=8"]
    run = check_against_plain_training(settings, [[*FSDP, "live_reference=true", "activation_checkpointing=true"]])
    assert "padded rows" not in run.printed_by_workers()


@pytest.mark.parametrize("more", [["adapter=lora", "live_reference=true"], slow(["compile=true"])], ids=str)
def test_other_settings_follow_padded_rows(more, run, tiny, monkeypatch):
    model = f"model.name_or_path={tiny('qwen3_5_text')}"
    packed = run(model, *more, "activation_checkpointing=true")
    monkeypatch.setattr("leandpo.probe.why_not_packed", lambda *_: "the test says so")
    assert_same_run(packed, run(model, *more, "compile=false"), weights_in(tiny("qwen3_5_text")), 1e-3)


@pytest.mark.parametrize("architecture", ["qwen3_5_text", "jamba", "gpt_oss"])
def test_bfloat16_packs_and_passes_its_check(architecture, run, tiny, capsys):
    model = f"model.name_or_path={tiny(architecture, initializer_range=0.05)}"
    losses = run(model, "trainer=FSDPTrainer", "model.fsdp_policy_mp=bfloat16").series("loss/train")
    printed = capsys.readouterr().out
    assert "Precision check" in printed and "padded" not in printed and losses[0] == pytest.approx(0.693147)


def test_a_row_of_fixed_shape_is_refused_before_the_weights_load(run, tiny, no_weights):
    model = f"model.name_or_path={tiny('lfm2')}"
    no_weights()
    with pytest.raises(UserError, match="fixed_shapes needs.*recurrent layers"):
        run(model, "fixed_shapes=true")
