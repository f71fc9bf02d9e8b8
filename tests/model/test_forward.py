"""The packed forward pass against transformers' own, one sequence at a time."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import ARCHITECTURES, plain_logps, plain_model, relative_error
from scoring import CANNOT_BE_PACKED, CPU, Operations, assert_equals_plain_forward, probed_scorer, random_examples
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig

from leandpo import attention, devices, head, probe
from leandpo.architecture import find_blocks
from leandpo.batching import Schedule, n_tokens, split_batch
from leandpo.examples import Example
from leandpo.logprobs import Scorer
from leandpo.model.classes import skeleton
from leandpo.model.flops import Flops
from leandpo.model.loading import load_model
from leandpo.model.weights import Source
from leandpo.packing import by_response
from leandpo.probe import why_not_packed


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_logps_and_gradients_equal_the_plain_forward(architecture, tiny, monkeypatch):
    monkeypatch.setitem(devices.CHUNK_TOKENS, "cpu", 16)
    scorer = probed_scorer(tiny(architecture))
    assert scorer.packed == (architecture not in CANNOT_BE_PACKED)
    assert_equals_plain_forward(scorer, tiny(architecture), random_examples(0))
    for block in find_blocks(scorer.model, None):
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    assert_equals_plain_forward(scorer, tiny(architecture), random_examples(1, n_responses=1))


@pytest.mark.parametrize("seed", range(12))
def test_any_mixture_of_lengths_equals_the_plain_forward(seed, tiny):
    examples = random_examples(seed, count=1 + seed % 4, n_responses=1 + seed % 3, longest=1 + seed)
    assert_equals_plain_forward(probed_scorer(tiny("mistral")), tiny("mistral"), examples)


def test_huge_attention_scores_keep_their_gradient(tiny):
    """As in Pythia: the biases make scores of 200,000, nearly all of which softmax takes out again."""
    scorer, exact = probed_scorer(tiny("gpt_neox")), plain_model(tiny("gpt_neox")).double()
    exact.set_attn_implementation("sdpa")  # the eager kind takes its softmax in float32
    for block in [*scorer.model.gpt_neox.layers, *exact.gpt_neox.layers]:
        queries_and_keys = block.attention.query_key_value.bias.data.view(4, 3, 8)[
            :, :2, 2:
        ]  # where they do not rotate
        queries_and_keys += torch.tensor([30.0, 3000.0])[:, None]
    examples = random_examples(0)
    scorer(examples)[0].sum().backward()
    sum(plain_logps(exact, e.prompt, response).sum() for e in examples for response in e.responses).backward()
    assert relative_error(*({name: p.grad for name, p in m.named_parameters()} for m in (scorer.model, exact))) < 0.05


@pytest.mark.parametrize("cap", [None, 5.0])
def test_a_cpu_attends_in_float32_and_rounds_once(cap):
    states = torch.randn(4, 40, 2, 16, generator=torch.Generator().manual_seed(0)).bfloat16()
    visible = torch.ones(40, 40, dtype=torch.bool).tril()
    ours, exact = states[:3].clone().requires_grad_(), states[:3].double().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        output = attention.attend_where(visible, *ours, attention.Layer(0.5, cap=cap))
    scores = 0.5 * torch.einsum("qhd,khd->hqk", exact[0], exact[1])
    scores = scores if cap is None else cap * torch.tanh(scores / cap)
    expected = torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(-1), exact[2])
    output.backward(states[3])
    expected.backward(states[3].double())
    assert output.dtype == torch.bfloat16
    for got, wanted in [(output, expected), (ours.grad, exact.grad)]:
        torch.testing.assert_close(got.double(), wanted, rtol=2**-8, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_probe_notices_logits_that_the_head_does_not_explain(dtype, tiny):
    scorer = probed_scorer(tiny(), dtype)
    assert scorer.packed
    scorer.model.config._attn_implementation = "sdpa"
    scorer.model.lm_head.register_forward_hook(lambda module, inputs, logits: logits * 0.9)
    assert "logits differ" in why_not_packed(scorer, 64)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_offset_in_the_logits_hides_no_fault_from_the_probe(dtype, tiny, monkeypatch):
    scorer = Scorer(load_model(Source(str(tiny("gptj"))), torch.float32, n_tokens=0), CPU, dtype)
    scorer.model.lm_head.bias.data -= 100  # as GPT-2's are
    assert why_not_packed(scorer, 64) is None
    monkeypatch.setattr(attention, "_attend", lambda query, *_: torch.zeros_like(query))
    assert "logits differ" in why_not_packed(scorer, 64)


def test_the_probe_tells_a_sensitive_models_rounding_from_a_fault(tiny, monkeypatch):
    """Large weights amplify rounding from layer to layer, as Pythia's do."""
    folders = [tiny("gpt_neox", seed, num_hidden_layers=24, hidden_size=64, initializer_range=1.0) for seed in range(4)]
    models = [load_model(Source(str(folder)), torch.float32, n_tokens=0) for folder in folders]
    scorers = [Scorer(model, CPU, torch.bfloat16) for model in models]
    assert not any(why_not_packed(scorer, 64) for scorer in scorers)
    with monkeypatch.context() as patch:
        patch.setattr(probe, "kernel_noise", lambda *_: None)
        assert any(why_not_packed(scorer, 64) for scorer in scorers)
    monkeypatch.setattr(attention, "_attend", lambda query, *_: torch.zeros_like(query))
    assert all("logits differ" in why_not_packed(scorer, 64) for scorer in scorers)


def test_activation_checkpointing_keeps_less(tiny):
    def saved_elements(scorer):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
            scorer(random_examples(0, count=16))
        return sum(sizes)

    scorer = probed_scorer(tiny())
    before = saved_elements(scorer)
    for block in find_blocks(scorer.model, None):
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    assert saved_elements(scorer) < before / 4


def test_no_tensor_spans_the_vocabulary_or_the_row_twice(tiny, monkeypatch):
    monkeypatch.setitem(devices.CHUNK_TOKENS, "cpu", 16)
    scorer, examples = probed_scorer(tiny()), random_examples(0, count=40)
    config = scorer.model.config
    row = sum(n_tokens(example) - 2 for example in examples)  # each prompt once, no padding, no last tokens
    with Operations() as seen:
        scorer(examples)[0].sum().backward()
    assert (1, row, config.hidden_size) in seen.shapes
    assert max(shape.numel() for shape in seen.shapes if config.vocab_size in shape) == config.vocab_size * 32
    assert max(shape.numel() for shape in seen.shapes) <= row * config.intermediate_size < row * row
    assert not [name for name in seen.names if "_local_scalar_dense" in name], "a host read"


def test_the_fused_kernel_is_given_the_right_problem(tiny, monkeypatch):
    """It has no CPU kernel. This works its documented meaning out from the arguments; test_gpu.py runs the real one."""

    def worked_out(query, key, value, query_offsets, key_offsets, max_q, max_k, *, scale, window_size, enable_gqa):
        assert query_offsets.dtype == key_offsets.dtype == torch.int32 and enable_gqa
        assert (max_q, max_k) == (query_offsets.diff().max(), key_offsets.diff().max())
        outputs = []
        keys, values = (states.split(key_offsets.diff().tolist()) for states in (key, value))
        for q, k, v in zip(query.split(query_offsets.diff().tolist()), keys, values, strict=True):
            back = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
            visible = (back >= -window_size[1]) & ((back <= window_size[0]) | (window_size[0] == -1))
            heads_first = (states.transpose(0, 1) for states in (q, k, v))
            outputs.append(F.scaled_dot_product_attention(*heads_first, visible, scale=scale, enable_gqa=True))
        return torch.cat(outputs, 1).transpose(0, 1)

    monkeypatch.setattr(devices, "fused_kernel_fits", lambda *_: True)
    monkeypatch.setattr(attention, "varlen_attn", worked_out)
    for architecture in ["llama", "mistral"]:
        scorer = probed_scorer(tiny(architecture))
        assert scorer.packed
        assert_equals_plain_forward(scorer, tiny(architecture), random_examples(0))


def test_half_precision_operands_fit_the_gpu_operators():
    """Shapes and dtypes only: meta tensors go through the operators' own checks."""
    hidden, weight = (torch.empty(n, 64, dtype=torch.bfloat16, device="meta", requires_grad=True) for n in (40, 100))
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(devices.CHUNK_TOKENS, "meta", 16)
        logps = head.token_logps(head.Logits(hidden, weight), torch.empty(40, dtype=torch.long, device="meta"))
        logps.sum().backward()
    assert (logps.dtype, hidden.grad.dtype, weight.grad.dtype) == (torch.float32, torch.bfloat16, torch.bfloat16)


@pytest.mark.parametrize("architecture", ["gpt_neox", "gpt2", "qwen3", "mixtral", "dbrx"])
def test_useful_flops_equal_torchs_count_of_the_plain_forward(architecture, tiny):
    """That pass scores every position and attends to the whole square, so those two parts are scaled to match."""
    model, length = plain_model(tiny(architecture), experts_implementation="eager"), 20
    with FlopCounterMode(display=False) as counter:
        model(torch.arange(length)[None])
    counts = {str(name): count for name, count in counter.get_flop_counts()["Global"].items()}
    flops = Flops.of(model)
    assert counts["aten.mm"] + counts.get("aten.addmm", 0) == length * (flops.per_token + flops.per_response_token)
    assert counts["aten.bmm"] == pytest.approx(length**2 * flops.per_attended_token, rel=2e-3)  # and rotary angles
    # A prompt of 3 and responses of 2 and 3 feed 6 tokens, which attend to 1 + 2 + 3, 4, and 4 + 5.
    assert Flops(10000, 100, 1).forward([Example([1] * 3, [[1] * 2, [1] * 3])]) == 6_19_05


def test_flops_are_not_counted_where_layers_differ():
    config = AutoConfig.for_model("gemma4_text", num_hidden_layers=6)
    assert Flops.of(skeleton(config, trust_remote_code=False)) is None


def test_values_return_to_their_responses():
    examples = [Example([1], [[1, 1], [1]]), Example([1], [[1], [1, 1, 1]])]
    chosen, rejected = by_response(torch.arange(1.0, 8), examples).tolist()
    assert (chosen, rejected) == ([[1, 2, 0], [4, 0, 0]], [[3, 0, 0], [5, 6, 7]])


@pytest.mark.parametrize("seed", range(40))
def test_dealing_uses_every_example_once_and_balances_tokens(seed):
    rng = random.Random(seed)
    batch, n_ranks, rounds = random_examples(seed, rng.randint(1, 40), longest=99), rng.randint(1, 5), rng.randint(1, 4)
    hands = [split_batch(batch, rank, n_ranks, rounds) for rank in range(n_ranks)]
    assert len({len(hand) for hand in hands}) == 1 and all(each.examples for hand in hands for each in hand)
    real = [each for hand in hands for each in hand if not each.is_filler]
    assert sorted(position for each in real for position in each.positions) == list(range(len(batch)))
    assert all(each.examples == [batch[position] for position in each.positions] for each in real)
    loads = [sum(map(n_tokens, each.examples)) for each in real]
    assert max(loads) - min(loads) <= max(map(n_tokens, batch))


@pytest.mark.parametrize("size, total, batch_size", [(15, 30, 7), (14, 28, 7), (5, 12, 8), (9, 4, 3), (3, 0, 2)])
def test_each_epoch_is_a_permutation(size, total, batch_size):
    schedule = Schedule(size, total, batch_size, seed=0)
    order = [index for batch in schedule for index in batch]
    assert len(order) == total and len(list(schedule)) == len(schedule)
    for start in range(0, total, size):
        epoch = order[start : start + size]
        assert len(set(epoch)) == len(epoch)
    if total > size > 5:
        assert order[:size] != order[size:] and list(schedule) != list(Schedule(size, total, batch_size, seed=1))
