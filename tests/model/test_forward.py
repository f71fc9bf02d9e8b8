"""The packed forward pass against transformers' own, one sequence at a time."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import ARCHITECTURES, plain_logps, plain_model, relative_error
from scoring import (
    CANNOT_BE_PACKED,
    Operations,
    assert_equals_plain_forward,
    probed_scorer,
    random_examples,
    saved_for_backward,
)
from torch.utils.checkpoint import checkpoint

from leandpo import attention, devices
from leandpo.architecture import find_blocks
from leandpo.attention import attend_where
from leandpo.batching import n_tokens
from leandpo.examples import Example
from leandpo.head import Logits
from leandpo.packing import by_response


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


def test_a_teachers_head_is_not_copied_to_float32():
    """A loss reads its logits with gradients on. Only an accelerator, and the meta device, multiply into float32."""
    hidden, weight = (torch.empty(rows, 8, dtype=torch.bfloat16, device="meta") for rows in (3, 100))
    with Operations() as seen:
        assert Logits(hidden, weight)[:].dtype == torch.float32
    assert not [name for name in seen.names if "copy" in name]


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


def test_values_return_to_their_responses():
    examples = [Example([1], [[1, 1], [1]]), Example([1], [[1], [1, 1, 1]])]
    chosen, rejected = by_response(torch.arange(1.0, 8), examples).tolist()
    assert (chosen, rejected) == ([[1, 2, 0], [4, 0, 0]], [[3, 0, 0], [5, 6, 7]])


# ---- Long rows


@pytest.mark.parametrize("architecture", ["gpt_neox", "llama", "mistral", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("block", [1, 3])
def test_attention_in_blocks_equals_the_plain_forward(architecture, block, tiny, monkeypatch):
    monkeypatch.setattr(attention, "BLOCK_QUERIES", block)
    monkeypatch.setattr(attention, "MOST_SCORES", 0)
    examples = random_examples(block, count=2, n_responses=3)
    assert_equals_plain_forward(probed_scorer(tiny(architecture)), tiny(architecture), examples)


@pytest.mark.parametrize("architecture, dtype", [("llama", torch.bfloat16), ("mistral", None), ("gemma2", None)])
def test_twice_the_tokens_take_no_more_than_twice_the_memory(architecture, dtype, tiny, monkeypatch):
    monkeypatch.setattr(attention, "BLOCK_QUERIES", 32)
    monkeypatch.setattr(attention, "MOST_SCORES", 2**10)
    scorer = probed_scorer(tiny(architecture), dtype or torch.float32)

    def sizes(n):
        with Operations() as seen:
            with saved_for_backward() as saved:
                logps = scorer([Example([1] * n, [[2] * n, [3] * n])])[0]
            logps.sum().backward()
        storages = {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in saved}
        return torch.tensor([max(shape.numel() for shape in seen.shapes), sum(storages.values())])

    assert (sizes(384) / sizes(192)).max() < 2.02


def test_many_blocks_add_no_rounding_to_the_gradient(monkeypatch):
    monkeypatch.setattr(attention, "BLOCK_QUERIES", 1)
    states = torch.randn(3, 512, 1, 8, generator=torch.Generator().manual_seed(0)).bfloat16()

    def gradients(dtype):
        query, key, value = (each.to(dtype).requires_grad_() for each in states)
        attend = partial(attend_where, torch.ones(1, 1, dtype=torch.bool), layer=attention.Layer(0.3))
        attention.in_blocks(attend, query, key, value, None).sum().backward()
        return torch.stack([key.grad, value.grad]).flatten(1).float()

    exact = gradients(torch.float32)
    assert ((gradients(torch.bfloat16) - exact).norm(dim=1) / exact.norm(dim=1)).max() < 0.005
