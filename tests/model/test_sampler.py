"""The sampler against a loop that runs the model's own forward pass on one whole sequence for every token."""

import random

import helpers
import numpy as np
import pytest
import torch
from scoring import plain_sample, probed_scorer, unprobed_scorer

from leandpo.data.tokenization import load_tokenizer
from leandpo.sampling import Pace, within_budget
from sweeps.tiny_models import save_tiny_model


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return load_tokenizer(str(tiny()))


def some_requests(seed, n_new=9):
    """Prompts of unlike lengths, wanted unlike numbers of times, in no order. A draw of 0 gives the EOS."""
    rng = random.Random(seed)
    distinct = [[rng.randrange(1, 289) for _ in range(length)] for length in (1, 3, 8, 13)]
    prompts = rng.sample(distinct, counts=[3, 1, 4, 2], k=10)
    draws = torch.from_numpy(np.random.default_rng(seed).random((len(prompts), n_new)))
    for index, prompt in enumerate(prompts):
        if len(prompt) != 3 and index != prompts.index(distinct[2]):  # two rows go on, so the cache is cut down
            draws[index, rng.randrange(5)] = 0
    return prompts, draws


@pytest.mark.parametrize("architecture", helpers.ARCHITECTURES)
def test_samples_and_their_log_probabilities_are_the_plain_loops_under_any_budget(tiny, tokenizer, architecture):
    scorer, model = probed_scorer(tiny(architecture)), helpers.plain_model(tiny(architecture))
    in_depth = architecture in ("mistral", "bloom")  # one of each route
    for seed, temperature in enumerate([1.0, 0.7, 0.0] if in_depth else [1.0]):
        prompts, draws = some_requests(seed)
        expected = [plain_sample(model, *each, temperature) for each in zip(prompts, draws, strict=True)]
        logps = [helpers.plain_logps(model, *each).sum().item() for each in zip(prompts, expected, strict=True)]
        assert not temperature or len(set(map(len, expected))) > 3
        for budget in (10_000, 70, 40, 1) if in_depth else (10_000, 40):
            drawn = scorer.draw_samples(tokenizer, prompts, draws, temperature, budget)
            assert [each.tokens for each in drawn] == expected
            assert [each.logp for each in drawn] == pytest.approx(logps, rel=1e-4)


@pytest.mark.parametrize(
    "architecture, settings", [("llama", {}), ("lfm2", {}), ("gpt2", {"max_position_embeddings": 16})]
)
@pytest.mark.parametrize("packs", [True, False])
def test_each_sample_has_the_room_that_its_own_prompt_leaves(architecture, settings, packs, tiny, tokenizer):
    scorer = (probed_scorer if packs else unprobed_scorer)(tiny(architecture, **settings))
    prompts, draws = some_requests(0)
    alone = [
        scorer.sample(tokenizer, [prompt], None, max_new_tokens=min(9, 16 - len(prompt)), draws=own[None])[0]
        for prompt, own in zip(prompts, draws, strict=True)
    ]
    assert scorer.sample(tokenizer, prompts, 16, draws=draws) == alone
    assert max(len(prompt + tokens) for prompt, tokens in zip(prompts, alone, strict=True)) == 16


@pytest.mark.parametrize("architecture", ["bart", "roberta"])
def test_a_model_whose_generate_moves_its_positions_still_draws_its_own_samples(architecture, tokenizer, tmp_path):
    save_tiny_model(architecture, tmp_path)
    model, (prompts, draws) = helpers.plain_model(tmp_path), some_requests(0)
    drawn = probed_scorer(tmp_path).draw_samples(tokenizer, prompts, draws)
    assert [each.tokens for each in drawn] == [plain_sample(model, *x, 1.0) for x in zip(prompts, draws, strict=True)]


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_in_bfloat16_the_log_probabilities_are_near_the_exact_ones(tiny, tokenizer, architecture):
    (prompts, draws), model = some_requests(0), helpers.plain_model(tiny(architecture))
    drawn = probed_scorer(tiny(architecture), torch.bfloat16).draw_samples(tokenizer, prompts, draws)
    exact = [helpers.plain_logps(model, p, each.tokens).sum().item() for p, each in zip(prompts, drawn, strict=True)]
    assert [each.logp for each in drawn] == pytest.approx(exact, rel=0.03)


def test_a_prompt_is_read_once_a_finished_sample_never_and_progress_ends_whole(tiny, tokenizer):
    scorer, (prompts, draws), fed, steps = probed_scorer(tiny()), some_requests(0), [], []
    scorer.model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: fed.append(inputs[0].numel()))
    pace = Pace()
    pace.advance = steps.append
    drawn = scorer.draw_samples(tokenizer, prompts, draws, pace=pace)
    assert fed == [1 + 3 + 8 + 13, *(sum(len(each.tokens) > step for each in drawn) for step in range(1, 9))]
    assert np.count_nonzero(steps) == 9 and sum(steps) == draws.numel()


@pytest.mark.parametrize("shares_rows", [True, False])
def test_every_sample_is_in_one_cache_and_no_cache_is_above_the_budget(shares_rows):
    rng = random.Random(0)
    for _ in range(200):
        distinct = [[number] * rng.choice([1, 5, 20, 300]) for number in range(rng.randint(1, 8))]
        prompts, n_new, budget = rng.choices(distinct, k=rng.randint(0, 40)), rng.randint(1, 30), rng.randint(1, 900)
        caches = list(within_budget(prompts, n_new, budget, shares_rows))
        assert sorted(index for rows in caches for row in rows for index in row) == list(range(len(prompts)))
        for rows in caches:
            assert all(prompts[index] == prompts[row[0]] for row in rows for index in row)
            width, n_slots = max(len(prompts[row[0]]) for row in rows), max(map(len, rows))
            assert len(rows) * (width + n_slots * n_new) <= budget or len(rows) == n_slots == 1
            assert shares_rows or n_slots == 1
            assert n_slots <= max(8, width // n_new)  # or the time would grow as the square of a prompt's samples
