"""Scorers on tiny models, and plain forward passes to compare them with."""

import random
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from helpers import plain_logps, plain_model, relative_error
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from leandpo.examples import Example
from leandpo.fixed_shapes import FixedScorer
from leandpo.logprobs import Scorer
from leandpo.model.loading import load_model
from leandpo.model.weights import Source
from leandpo.probe import why_not_packed

CANNOT_BE_PACKED = ["bloom"]  # for its ALiBi
HYBRIDS = ["qwen3_5_text", "bamba", "jamba", "lfm2"]  # the delta rule, Mamba-2, Mamba-1, a convolution alone
CPU = torch.device("cpu")
KINDS_OF_LOSS = ["tdpo", "otpo", "kto", "reward_model", "list_dpo"]  # each asks something else of a scorer
slow = partial(pytest.param, marks=pytest.mark.slow)


def random_examples(seed, count=4, n_responses=2, longest=14):
    rng = random.Random(seed)

    def tokens():
        return rng.choices(range(250), k=rng.choice([1, 2, rng.randint(1, longest), longest]))

    return [Example(tokens(), [tokens() for _ in range(n_responses)]) for _ in range(count)]


def unprobed_scorer(folder, dtype=torch.float32, device=CPU, kind=Scorer):
    return kind(load_model(Source(str(folder)), torch.float32, n_tokens=0).to(device), device, dtype)


def probed_scorer(folder, dtype=torch.float32, device=CPU):
    scorer = unprobed_scorer(folder, dtype, device)
    if why_not_packed(scorer, 64) is None:
        scorer.use_packed_rows()
    return scorer


def assert_equals_plain_forward(scorer, folder, examples, tolerance=1e-4):
    plain = plain_model(folder)
    expected = torch.cat([plain_logps(plain, e.prompt, response) for e in examples for response in e.responses])
    actual = scorer(examples)[0].cpu()
    weights = torch.randn(len(expected), generator=torch.Generator().manual_seed(0))
    scorer.zero_grad()
    (actual @ weights).backward()
    (expected @ weights).backward()
    assert actual.dtype == torch.float32
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    gradients = [{name: p.grad.cpu() for name, p in model.named_parameters()} for model in (scorer.model, plain)]
    assert relative_error(*gradients) < tolerance


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.shapes = [], []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.names.append(str(function))
        self.shapes += [each.shape for each in tree_leaves(result) if torch.is_tensor(each)]
        return result


@contextmanager
def saved_for_backward():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        yield saved


def fixed_scorer(folder, device=CPU):
    scorer = unprobed_scorer(folder, device=device, kind=FixedScorer)
    assert why_not_packed(scorer, 64) is None
    return scorer


@torch.no_grad()
def plain_sample(model, prompt, draws, temperature, stops=(0,)):
    tokens = []
    for draw in draws.tolist():
        logits = model(torch.tensor([prompt + tokens])).logits[0, -1].double()
        drawn = logits.argmax() if temperature == 0 else ((logits / temperature).softmax(0).cumsum(0) <= draw).sum()
        tokens.append(int(drawn))
        if tokens[-1] in stops:
            break
    return tokens
