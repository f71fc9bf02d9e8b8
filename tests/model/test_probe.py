"""What the probe packs, pads and refuses."""

import re

import pytest
import torch
from scoring import (
    Operations,
    random_examples,
    unprobed_scorer,
)

from leandpo import attention, devices, probe
from leandpo.probe import why_not_packed


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_probe_notices_logits_that_the_head_does_not_explain(dtype, tiny):
    scorer = unprobed_scorer(tiny(), dtype)
    assert why_not_packed(scorer, 64) is None
    scorer.model.lm_head.register_forward_hook(lambda module, inputs, logits: logits * 0.9)
    assert "logits in its own way" in why_not_packed(scorer, 64)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_offset_in_the_logits_hides_no_fault_from_the_probe(dtype, tiny, monkeypatch):
    scorer = unprobed_scorer(tiny("gptj"), dtype)
    scorer.model.lm_head.bias.data -= 100  # as GPT-2's are
    assert why_not_packed(scorer, 64) is None
    monkeypatch.setattr(attention, "_attend", lambda query, *_: torch.zeros_like(query))
    assert "logits differ" in why_not_packed(scorer, 64)


def test_the_probe_tells_a_sensitive_models_rounding_from_a_fault(tiny, monkeypatch):
    """Large weights amplify rounding from layer to layer, as Pythia's do."""
    folders = [tiny("gpt_neox", seed, num_hidden_layers=24, hidden_size=64, initializer_range=1.0) for seed in range(4)]
    scorers = [unprobed_scorer(folder, torch.bfloat16) for folder in folders]
    assert not any(why_not_packed(scorer, 64) for scorer in scorers)
    with monkeypatch.context() as patch:
        patch.setattr(probe, "kernel_noise", lambda *_: None)
        assert any(why_not_packed(scorer, 64) for scorer in scorers)
    monkeypatch.setattr(attention, "_attend", lambda query, *_: torch.zeros_like(query))
    assert all("logits differ" in why_not_packed(scorer, 64) for scorer in scorers)


def test_padded_rows_get_the_chunked_head_where_it_is_a_plain_one(tiny, monkeypatch):
    monkeypatch.setitem(devices.CHUNK_TOKENS, "cpu", 16)
    scorer = unprobed_scorer(tiny("bloom"))
    assert "positions or masks" in why_not_packed(scorer, 64)
    with Operations() as seen:
        scorer(random_examples(0, count=40))[0].sum().backward()
    vocabulary = scorer.model.config.vocab_size
    assert max(shape.numel() for shape in seen.shapes if vocabulary in shape) == vocabulary * 32  # the weight


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("change", [lambda logits: logits * 0.98, lambda logits: 30 * torch.tanh(logits / 30)])
@pytest.mark.parametrize("architecture", ["bloom", "llama"])
def test_a_slight_scale_or_a_high_cap_is_no_plain_head(architecture, change, dtype, tiny):
    scorer = unprobed_scorer(tiny(architecture), dtype)
    why_not_packed(scorer, 64)
    assert scorer.has_plain_head
    scorer.model.lm_head.register_forward_hook(lambda module, inputs, logits: change(logits))
    assert why_not_packed(scorer, 64) and not scorer.has_plain_head


def attend_wrongly_with_shared_keys(query, key, *rest, attend=attention._attend):
    return attend(query, key, *rest) * (1 if query.shape[1] == key.shape[1] else 0.5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "broken, reason", [(lambda *_: 1 / 0, "ZeroDivision"), (attend_wrongly_with_shared_keys, "differ")]
)
def test_a_fault_in_our_attention_is_a_reason(broken, reason, dtype, tiny, monkeypatch):
    monkeypatch.setattr(attention, "_attend", broken)
    assert reason in why_not_packed(unprobed_scorer(tiny(), dtype), 64)


def test_a_run_whose_fused_kernel_fails_says_so_and_has_the_same_losses(run, monkeypatch, capsys):
    expected = run().series("loss/train")
    monkeypatch.setattr(devices, "fused_kernel_fits", lambda *_: True)
    monkeypatch.setattr(attention, "varlen_attn", lambda query: query)
    assert run().series("loss/train") == pytest.approx(expected, abs=1e-5)
    assert re.search("Falling back to padded rows.*unexpected keyword", capsys.readouterr().out)
