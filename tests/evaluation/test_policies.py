"""Samples and KLs, against the enumeration of all responses of two models with four tokens."""

import itertools
import math
from collections import Counter

import pytest
import torch
from helpers import compose, plain_logps, plain_model
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from leandpo.data.prompts import Prompt
from leandpo.data.tokenization import load_tokenizer
from leandpo.evaluation.intervals import summarize
from leandpo.evaluation.policies import Policy, Sample, TokenizedPrompt
from leandpo.evaluation.work import Memo
from leandpo.model.weights import Source

GOING = [list(tokens) for length in range(4) for tokens in itertools.product([1, 2, 3], repeat=length)]
RESPONSES = [tokens if len(tokens) == 3 else [*tokens, 0] for tokens in GOING]
QUESTIONS = [TokenizedPrompt(Prompt(number, "a b", None), [1, 2], 3) for number in range(2000)]


@pytest.fixture(scope="module")
def two(tmp_path_factory, tiny):
    words, folder = models.WordLevel({"<eos>": 0, "a": 1, "b": 2, "c": 3}, "c"), tmp_path_factory.mktemp("words")
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words), eos_token="<eos>").save_pretrained(folder)
    sources = [Source(str(tiny("llama", seed=seed, vocab_size=4))) for seed in (1, 2)]
    return [Policy(source, compose([]), load_tokenizer(str(folder))) for source in sources]


def sample(policy, questions, temperature=1.0, n=1, *options):
    return policy.sample(questions, temperature, range(n), compose(["batch_size=1000", *options], "eval"), Memo())


@pytest.mark.parametrize("n", [1, 4])
@torch.no_grad()
def test_the_kl_is_that_by_enumeration_and_for_the_best_of_n_a_bound(n, two):
    plain = [plain_model(policy.folder) for policy in two]
    p, q = (torch.stack([plain_logps(m, [1, 2], r).sum() for r in RESPONSES]).double().exp() for m in plain)
    best = p.cumsum(0) ** n - (p.cumsum(0) - p).clamp(min=0) ** n  # a response's reward is its place in the list
    exact, of_picking = (torch.xlogy(best, best / each).sum().item() for each in (q, p))
    bound = exact + math.log(n) - (n - 1) / n - of_picking
    assert exact > 0.5 and abs(exact - torch.xlogy(q, q / best).sum()) > 0.1  # so the other direction would not pass
    kls = two[0].kls(two[1], [Sample(QUESTIONS[0], tokens, "") for tokens in RESPONSES], n, 7, Memo())
    assert (best * torch.tensor(kls)).sum() == pytest.approx(bound, rel=1e-5) and bound > exact - 1e-9
    picked = [max(own, key=lambda each: RESPONSES.index(each.tokens)) for own in sample(two[0], QUESTIONS, 1.0, n)]
    found = summarize("kl", two[0].kls(two[1], picked, n, 100, Memo()))
    assert abs(found["kl"] - bound) < 3 * found["kl_stderr"] < 0.15 * exact


@pytest.mark.parametrize("temperature", [0.0, 0.5, 2.0])
@torch.no_grad()
def test_samples_follow_the_tempered_distribution(temperature, two):
    counts = Counter(tuple(only.tokens) for (only,) in sample(two[0], QUESTIONS, temperature))
    model = plain_model(two[0].folder)
    for response in RESPONSES:
        logits = model(torch.tensor([[1, 2, *response]])).logits[0, 1:-1]
        chance = (logits / max(temperature, 1e-6)).softmax(1)[range(len(response)), response].prod().item()
        assert abs(counts[tuple(response)] / 2000 - chance) <= 4 * math.sqrt(chance * (1 - chance) / 2000) + 1e-3


def test_a_sample_depends_on_its_prompt_room_and_seed_and_not_on_its_batch(two):
    questions = [TokenizedPrompt(Prompt(n, "a", None), [1] * (1 + n % 3), 1 + n % 7) for n in range(20)]
    alone = sample(two[0], questions, 2.0, 1, "batch_size=1")
    assert sample(two[0], questions, 2.0) == alone != sample(two[0], questions, 2.0, 1, "seed=1")
