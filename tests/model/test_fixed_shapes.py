"""Rows of a few fixed lengths: the same numbers, in few graphs."""

import random

import helpers
import pytest
import torch
from helpers import ARCHITECTURES, REAL_DATA, assert_same_run, needs_real_data, weights_in
from loss_cases import FILES, options_for
from plain_training import ONE, SPLIT, TWO_ACCUMULATED
from scoring import CANNOT_BE_PACKED, assert_equals_plain_forward, fixed_scorer, random_examples
from transformers import AutoConfig, AutoModelForCausalLM

from leandpo import attention, fixed_shapes, probe
from leandpo.architecture import find_blocks
from leandpo.batching import n_tokens
from leandpo.errors import UserError
from leandpo.examples import Example
from leandpo.fixed_shapes import fixed_length
from leandpo.probe import check_packs

FIXED = "fixed_shapes=true"


def test_the_lengths_are_few_and_add_at_most_half():
    lengths = {n: fixed_length(n) for n in range(1, 8193)}
    assert sorted(set(lengths.values())) == [128, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192]
    assert all(n <= length <= max(1.5 * n, 256) and fixed_length(length) == length for n, length in lengths.items())


@pytest.mark.parametrize("architecture", [name for name in ARCHITECTURES if name not in CANNOT_BE_PACKED])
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
    scorer, saved = fixed_scorer(tiny("gemma2")), []
    assert_equals_plain_forward(scorer, tiny("gemma2"), random_examples(1))
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        scorer([Example([1] * 200, [[2] * 100, [3] * 50])])
    assert 0 < max(each.numel() for each in saved) < 384**2


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in ("tdpo", "otpo") else pytest.mark.slow) for name in FILES]
)
def test_every_loss_equals_plain_training(name, check_against_plain_training, tiny, tmp_path):
    check_against_plain_training([*options_for(name, tiny, tmp_path), FIXED, "batch_size=8", "n_examples=13"], [ONE])


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["llama", "gpt_neox", "qwen3", "gemma2", "mixtral"])
def test_sharded_runs_equal_plain_training(architecture, check_against_plain_training, tiny):
    settings = [f"model.name_or_path={tiny(architecture)}", FIXED, "batch_size=1", "n_examples=3"]
    check_against_plain_training(settings, [TWO_ACCUMULATED, SPLIT])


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


def count_graphs(micro_batches, folder):
    """Each block has to compile whole."""
    scorer, graphs = fixed_scorer(folder), []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    for block in find_blocks(scorer.model, None):
        block.forward = torch.compile(block.forward, backend=backend, dynamic=False, fullgraph=True)
    for examples in micro_batches:
        scorer(examples)
    return len(graphs)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["llama", "gpt_neox", "mistral"])
def test_the_blocks_share_one_graph_for_each_length(architecture, tiny):
    micro_batches = [[Example([1] * n, [[2] * 20, [3] * 9])] for n in (5, 120, 40, 130, 77)]
    assert count_graphs(micro_batches, tiny(architecture)) == 2


@pytest.mark.slow
def test_a_block_with_a_soft_cap_compiles_whole(tiny):
    """Its layers with and without a window get a graph each."""
    assert count_graphs([[Example([1] * n, [[2] * 20])] for n in (300, 330)], tiny("gemma2")) == 2


@pytest.mark.slow
@needs_real_data
def test_hh_needs_few_graphs_and_little_padding(arguments, tiny):
    settings = [
        f"datasets=[{REAL_DATA / 'hh'}]",
        "max_length=512",
        "model.tokenizer_name_or_path=EleutherAI/pythia-14m",
    ]
    data = helpers.data_of(arguments(*settings)).train
    drawn = random.Random(0).sample(range(len(data)), 1600)
    blank = [Example([1] * len(data[n].prompt), [[2] * len(each) for each in data[n].responses]) for n in drawn]
    micro_batches = [blank[start : start + 8] for start in range(0, 1600, 8)]
    used = [sum(map(n_tokens, examples)) - 16 for examples in micro_batches]  # last tokens are not fed
    padding, n_graphs = 1 - sum(used) / sum(map(fixed_length, used)), count_graphs(micro_batches, tiny())
    print(f"{n_graphs} graphs, {padding:.1%} padding")
    assert n_graphs <= 8 and padding < 0.18
