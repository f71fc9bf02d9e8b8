"""Rows of a few fixed lengths: the same numbers, in few graphs."""

import pytest
import torch
from helpers import ARCHITECTURES, assert_same_run, weights_in
from loss_cases import options_for
from plain_training import ONE, SPLIT, TWO_ACCUMULATED
from scoring import (
    CANNOT_BE_PACKED,
    HYBRIDS,
    KINDS_OF_LOSS,
    assert_equals_plain_forward,
    fixed_scorer,
    random_examples,
    saved_for_backward,
    slow,
)
from transformers import AutoConfig, AutoModelForCausalLM

from leandpo import attention, fixed_shapes, probe
from leandpo.architecture import find_blocks
from leandpo.errors import UserError
from leandpo.examples import Example
from leandpo.fixed_shapes import fixed_length
from leandpo.probe import check_packs

FIXED = "fixed_shapes=true"


def test_the_lengths_are_few_and_add_at_most_half():
    lengths = {n: fixed_length(n) for n in range(1, 8193)}
    assert sorted(set(lengths.values())) == [128, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192]
    assert all(n <= length <= max(1.5 * n, 256) and fixed_length(length) == length for n, length in lengths.items())


@pytest.mark.parametrize("architecture", [name for name in ARCHITECTURES if name not in CANNOT_BE_PACKED + HYBRIDS])
def test_logps_and_gradients_equal_the_plain_forward(architecture, tiny):
    assert_equals_plain_forward(fixed_scorer(tiny(architecture)), tiny(architecture), random_examples(0))


@pytest.mark.parametrize("seed", range(12))
def test_any_mixture_of_lengths_equals_the_plain_forward(seed, tiny, monkeypatch):
    """With short lengths, so that some rows have no padding, and some more targets than tokens."""
    monkeypatch.setattr(fixed_shapes, "SHORTEST", 2)
    examples = random_examples(seed, count=1 + seed % 4, n_responses=1 + seed % 5, longest=1 + seed)
    assert_equals_plain_forward(fixed_scorer(tiny("mistral")), tiny("mistral"), examples)


def test_a_soft_cap_keeps_no_scores(tiny, monkeypatch):
    monkeypatch.setattr(attention, "BLOCK_QUERIES", 8)
    scorer = fixed_scorer(tiny("gemma2"))
    assert_equals_plain_forward(scorer, tiny("gemma2"), random_examples(1))
    with saved_for_backward() as saved:
        scorer([Example([1] * 200, [[2] * 100, [3] * 50])])
    assert 0 < max(each.numel() for each in saved) < 384**2


@pytest.mark.parametrize("name", [*KINDS_OF_LOSS[:2], *map(slow, KINDS_OF_LOSS[2:])])
def test_every_kind_of_loss_equals_plain_training(name, check_against_plain_training, tiny, tmp_path):
    check_against_plain_training([*options_for(name, tiny, tmp_path), FIXED, "batch_size=8", "n_examples=13"], [ONE])


@pytest.mark.slow
@pytest.mark.parametrize("architecture, layout", [("gemma2", TWO_ACCUMULATED), ("mixtral", SPLIT)], ids=str)
def test_sharded_runs_equal_plain_training(architecture, layout, check_against_plain_training, tiny):
    settings = [f"model.name_or_path={tiny(architecture)}", FIXED, "batch_size=1", "n_examples=3"]
    check_against_plain_training(settings, [layout])


def test_a_run_still_samples_and_has_a_live_reference(run, tiny):
    settings = ["sample_during_eval=true", "n_eval_model_samples=2", "max_length=32", "live_reference=true"]
    fixed, packed = run(*settings, FIXED), run(*settings)
    assert_same_run(fixed, packed, weights_in(tiny()))
    assert fixed.read("samples.jsonl") == packed.read("samples.jsonl") != []


@pytest.mark.parametrize("architecture", CANNOT_BE_PACKED)
def test_a_model_that_needs_padded_rows_is_refused_before_its_weights_load(architecture, run, tiny, no_weights):
    folder = tiny(architecture)
    no_weights()
    with pytest.raises(UserError, match="fixed_shapes needs packed rows, and .* cannot be packed"):
        run(f"model.name_or_path={folder}", FIXED)


@pytest.mark.parametrize("architecture", ["stablelm", "falcon"])
def test_layers_that_drop_our_keywords_show_without_weights(architecture):
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, num_hidden_layers=2))
    with pytest.raises(UserError, match="cannot be packed"):
        check_packs(skeleton, 64, "fixed_shapes")


def test_what_only_values_show_is_refused_too(run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(probe, "why_not_packed", lambda *_: "its logits differ")
        with pytest.raises(UserError, match="fixed_shapes needs packed rows.*its logits differ"):
            run(FIXED)
    attend = fixed_shapes.attend_where
    monkeypatch.setattr(fixed_shapes, "attend_where", lambda _, *arguments: attend(None, *arguments))
    with pytest.raises(UserError, match="with fixed_shapes, the logits of LlamaForCausalLM are not its own"):
        run(FIXED)


@pytest.mark.slow
@pytest.mark.parametrize("architecture, prompts", [("gpt_neox", [5, 120, 40, 130, 77]), ("gemma2", [300, 330])])
def test_the_blocks_compile_whole_into_few_graphs(architecture, prompts, tiny):
    """One for each length, or in Gemma, with its soft cap, for its layers with and without a window."""
    scorer, graphs = fixed_scorer(tiny(architecture)), []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    for block in find_blocks(scorer.model, None):
        block.forward = torch.compile(block.forward, backend=backend, dynamic=False, fullgraph=True)
    for length in prompts:
        scorer([Example([1] * length, [[2] * 20, [3] * 9])])
    assert len(graphs) == 2
