"""Lists of scored responses: the losses against their equations, the data, and a run."""

import itertools
import json
import math
import random

import helpers
import pytest
import torch
from data_helpers import decoded, pair, prepare, write_jsonl
from helpers import assert_same_run, tiny_tokenizer, weights_in
from loss_cases import L, lists_of, make
from plain_training import ONE_ACCUMULATED, TWO_ACCUMULATED, write_data_for

import preview
from leandpo import packing
from leandpo.data.tokenization import load_tokenizer
from leandpo.errors import UserError
from leandpo.list_losses import ListDPO
from leandpo.lists import ListOutput
from leandpo.losses import DPO


def pairs_in(scores):
    return [(i, j) for i, j in itertools.permutations(range(len(scores)), 2) if scores[i] > scores[j]]


def nll_of_the_best(sums, lengths, scores):
    best = [i for i, score in enumerate(scores) if score == max(scores)]
    return -sum(sums[i] / lengths[i] for i in best) / len(best)


def list_dpo(r, p, scores):
    return sum(L(r[i] - r[j]) for i, j in pairs_in(scores)) / len(pairs_in(scores))


def plackett_luce(r, p, scores):
    below = [[j for j in range(len(r)) if scores[j] < scores[i]] for i in range(len(r))]
    return sum(math.log(sum(math.exp(r[j]) for j in [i, *below[i]])) - r[i] for i in range(len(r)))


def infonca(r, p, scores):
    weights, total = [math.exp(score / 0.7) for score in scores], sum(map(math.exp, r))
    return -sum(weight / sum(weights) * math.log(math.exp(own) / total) for weight, own in zip(weights, r, strict=True))


def rrhf(r, p, scores):
    return sum(max(0, p[j] - p[i]) for i, j in pairs_in(scores)) + nll_of_the_best(p, [1] * len(p), scores)


SETTINGS = {list_dpo: {"beta": 0.3}, plackett_luce: {"beta": 0.3}, infonca: {"beta": 0.3, "alpha": 0.7}, rrhf: {}}


@pytest.mark.parametrize("equation", SETTINGS, ids=lambda equation: equation.__name__)
def test_value_and_gradient_follow_the_equation_in_any_order_and_with_ties(equation):
    loss = make(equation.__name__, sft_weight=0.2, **SETTINGS[equation])

    def expected(sums, references, lengths, scores):
        r = [0.3 * (own - reference) for own, reference in zip(sums, references, strict=True)]
        p = [own / length for own, length in zip(sums, lengths, strict=True)]
        return equation(r, p, scores) + 0.2 * nll_of_the_best(sums, lengths, scores)

    for seed in range(10):
        rng, rows = random.Random(seed), []
        for count in (2, 7, 3, 5):
            scores = rng.sample([-2, -1, *rng.choices([-3, -1, 0, 0.5], k=count - 2)], count)
            sums, references = ([-rng.uniform(1, 9) for _ in scores] for _ in range(2))
            rows.append((sums, references, [rng.randint(1, 4) for _ in scores], scores))
        padded = [
            torch.tensor([each + [0] * (7 - len(each)) for each in part]).double() for part in zip(*rows, strict=True)
        ]
        losses, _ = loss.evaluate(lists_of(padded[0].requires_grad_(), *padded[1:]), {})
        losses.sum().backward()
        for (sums, *rest), value, gradient in zip(rows, losses, padded[0].grad, strict=True):
            assert value.item() == pytest.approx(expected(sums, *rest), rel=1e-5)
            for k in range(len(sums)):
                up, down = (expected([*sums[:k], sums[k] + step, *sums[k + 1 :]], *rest) for step in (1e-6, -1e-6))
                assert gradient[k].item() == pytest.approx((up - down) / 2e-6, rel=1e-4, abs=1e-6)


def test_the_metrics_are_over_a_lists_unequal_pairs():
    sums = torch.tensor([[-1.0, -2, -2, -5], [-1, -3, 0, 0]]).double()
    lengths, scores = torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0]]), torch.tensor([[0.0, 2, 1, 2], [-4, -4, 0, 0]])
    _, metrics = make("list_dpo", beta=1).evaluate(lists_of(sums, 0 * sums, lengths, scores), {})
    assert metrics["loss"][1] == 0 and metrics["rewards/accuracies"][1].isnan()  # all tied
    first = {name: values[0].item() for name, values in metrics.items() if name != "loss"}
    rewards = {"chosen": -3.5, "rejected": -1, "accuracies": 0.5 / 5, "margins": (-1 + 0 - 1 - 4 - 3) / 5}
    expected = {f"rewards/{name}": value for name, value in rewards.items()}
    assert first == pytest.approx(expected | {"logps/chosen": -3.5, "logps/rejected": -1})


def test_plackett_luce_reaches_its_closed_form_optimum():
    """Rankings of any three or all four responses, as often as the model draws them, give π ∝ π_ref·exp(reward/β)."""
    reference, rewards = torch.tensor([0.4, 0.3, 0.2, 0.1]).double(), torch.tensor([0.0, 1.0, -0.5, 0.7]).double()
    rankings = [list(ranking) for count in (3, 4) for ranking in itertools.permutations(range(4), count)]
    chances = torch.tensor([math.prod(rewards[each[k:]].softmax(0)[0] for k in range(len(each))) for each in rankings])
    index = torch.tensor([ranking + [0] * (4 - len(ranking)) for ranking in rankings])
    lengths = torch.tensor([[2, 9, 1, 4 * (len(ranking) == 4)] for ranking in rankings])
    scores, loss = -torch.arange(4.0).expand_as(index), make("plackett_luce", beta=0.5)
    logits = torch.zeros_like(reference, requires_grad=True)
    optimizer = torch.optim.LBFGS([logits], max_iter=200, tolerance_change=0, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        lists = lists_of(logits.log_softmax(0)[index], reference.log()[index], lengths, scores)
        (total := (chances * loss.evaluate(lists, {})[0]).sum()).backward()
        return total

    optimizer.step(closure)
    torch.testing.assert_close(logits.softmax(0), (reference.log() + rewards / 0.5).softmax(0), atol=1e-5, rtol=0)


# ---- The data


@pytest.fixture
def tokenizer(tiny):
    return load_tokenizer(str(tiny()))


def as_read(examples, tokenizer):
    texts = [[text.removesuffix(tokenizer.eos_token) for text in each] for each in decoded(examples, tokenizer)]
    return [
        (each[0], dict(zip(each[1:], example.scores, strict=True)))
        for each, example in zip(texts, examples, strict=True)
    ]


SCORED = {" a": 1, " b": 3, " c": 1, " d": 2.5}
LAYOUTS = {
    "two lists": ([{"prompt": "Q", "responses": list(SCORED), "scores": list(SCORED.values())}], {}),
    "objects": ([{"prompt": "Q", "completions": [{"response": text, "score": n} for text, n in SCORED.items()]}], {}),
    "a row each": ([{"prompt": "Q", "response": text, "score": n} for text, n in SCORED.items()], {}),
    "a column each": (
        [
            {"prompt": "Q", "e": ""}
            | {text[1]: text for text in SCORED}
            | {"n": {text[1]: SCORED[text] for text in SCORED}}
        ],
        {"columns": {"responses": list("ABCDE"), "scores": ["n.a", "n.b", "n.c", "n.d"]}},
    ),
    "ranks": (
        [{"prompt": "Q", "responses": list(SCORED), "ranks": [-n for n in SCORED.values()]}],
        {"columns": {"scores": "-ranks"}},
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_list_is_one_example_and_its_pairs_carry_their_scores(layout, tmp_path, tokenizer):
    rows, source = LAYOUTS[layout]
    ((prompt, scores),) = as_read(prepare(tmp_path, rows, tokenizer, "list", source=source).train, tokenizer)
    assert prompt == "Q" and list(scores.items()) == [(" b", 3), (" d", 2.5), (" a", 1), (" c", 1)]

    examples = prepare(tmp_path, rows, tokenizer, columns=["score_chosen", "score_rejected"], source=source).train
    assert len(examples) == 5
    for example, (_, chosen, rejected) in zip(examples, decoded(examples, tokenizer), strict=True):
        assert example.columns == {"score_chosen": SCORED[chosen[:2]], "score_rejected": SCORED[rejected[:2]]}


def test_lists_without_scores_and_pairs_without_lists(tmp_path, tokenizer):
    rows = [{"prompt": "Q", "responses": [" a", " b", " c"]}]
    with pytest.raises(UserError, match="best_first: true"):
        prepare(tmp_path, rows, tokenizer, "list")
    in_order = prepare(tmp_path, rows, tokenizer, "list", source={"best_first": True})
    assert as_read(in_order.train, tokenizer) == [("Q", {" a": 2, " b": 1, " c": 0})]

    rows = [pair("Q", " a", " b")]
    assert as_read(prepare(tmp_path, rows, tokenizer, "list").train, tokenizer) == [("Q", {" a": 1, " b": 0})]
    with pytest.raises(UserError, match="row 1: the loss reads the column score_chosen"):
        prepare(tmp_path, rows, tokenizer, columns=["score_chosen"])
    with pytest.raises(UserError, match="best_first needs a responses column"):
        prepare(tmp_path, rows, tokenizer, "list", source={"best_first": True})
    with pytest.raises(UserError, match="best_first reads responses, but .*chosen, rejected"):
        prepare(tmp_path, [rows[0] | {"responses": [" a", " b"]}], tokenizer, "list", source={"best_first": True})
    gathered = {"columns": {"responses": ["chosen", "rejected"], "scores": ["score_chosen", "score_rejected"]}}
    scored = prepare(tmp_path, [rows[0] | {"score_chosen": 7, "score_rejected": 5}], tokenizer, "list", source=gathered)
    assert as_read(scored.train, tokenizer) == [("Q", {" a": 7, " b": 5})]
    (own,) = prepare(tmp_path, [rows[0] | {"score_chosen": 7}], tokenizer, columns=["score_chosen"]).train
    assert own.columns == {"score_chosen": 7}


def test_whatever_a_list_loses_is_counted(tmp_path, tokenizer, capsys):
    def row(responses, scores):
        return {"prompt": "Q", "responses": responses, "scores": scores}

    rows = [row([" a", " ", " b"], [1, 2, 3]), row([" a", " b", " c"], [2, 2, 2]), row([" a"] * 3, [1, 2, 3])]
    rows += [row([f" {n}" for n in range(9)], list(range(9))), row([" a"] * 1001, list(range(1001))), row([" a"], [1])]
    rows += [row([" a", " b", " c"], [2**53, 2**53 - 1, 0])]
    examples = as_read(prepare(tmp_path, rows, tokenizer, "list", max_responses=3).train, tokenizer)
    expected = [{" b": 3, " a": 1}, {" 8": 8, " 4": 4, " 0": 0}, {" a": 2**53, " b": 2**53 - 1, " c": 0}]
    assert [scores for _, scores in examples] == expected
    printed = capsys.readouterr().out
    for line in [
        "1 empty responses left out of their lists: row 1",
        "1 skipped, all responses tied: row 2",
        "1 skipped, identical after the chat template and tokenizer: row 3",
        "6 responses left out by max_responses: row 4",
        "1 skipped, over 1,000 responses to one prompt: row 5",
        "1 skipped, no other response to its prompt: row 6",
    ]:
        assert line in printed


def test_a_list_is_cut_by_its_longest_response_and_previewed(tmp_path, tokenizer, capsys):
    rows = [{"prompt": "the" + " cat" * 9, "responses": [" mat", " no" * 9, " bad"], "scores": [2, 1, 0]}]
    examples = prepare(tmp_path, rows, tokenizer, "list", max_length=8).train
    assert examples.lengths_of([0]) == [[4, 2, 4, 2]] and examples.lengths.tolist() == [[4, 8]]
    preview.show(examples, tokenizer, "list", 1)
    assert "score 2    [[ mat|<|endoftext|>]]\n  score 1    [[ no| no| no| no]]" in capsys.readouterr().out


@helpers.needs_real_data
def test_stack_exchanges_lists_hold_the_pairs_that_dpo_gets(tmp_path, tokenizer):
    rows = list(map(json.loads, (helpers.REAL_DATA / "se/sample.jsonl").read_text().splitlines()[:25]))
    pairs, lists = (prepare(tmp_path, rows, tokenizer, kind, max_length=10**5).train for kind in ("pairs", "list"))
    from_lists = [
        [each.prompt, *map(each.responses.__getitem__, two)] for each in lists for two in pairs_in(each.scores)
    ]
    assert sorted(from_lists) == sorted([each.prompt, *each.responses] for each in pairs) and len(pairs) > len(lists)


# ---- A run


def test_the_row_holds_the_prompt_once_and_each_response_once(run, tmp_path, monkeypatch):
    prompt, responses, fed = "the cat sat", [" yes very good", " no", " bad dog"], []
    data = write_jsonl(tmp_path / "one.jsonl", [{"prompt": prompt, "responses": responses, "scores": [3, 2, 1]}])

    def recorded(examples, device):
        fed.append((row := packing.packed_row(examples, device)).inputs["input_ids"][0].tolist())
        return row

    monkeypatch.setattr("leandpo.logprobs.packed_row", recorded)
    run("loss=list_dpo", f"datasets=[{data}]", "n_eval_examples=0")
    assert fed == [tiny_tokenizer().encode(prompt + "".join(responses))] * 2  # the reference's, and the policy's


def test_on_pairs_the_list_losses_are_dpo(run, tiny):
    expected = run()
    for name in ("list_dpo", "plackett_luce"):
        actual = run(f"loss={name}")
        assert_same_run(actual, expected, weights_in(tiny()))
        for metric in ("rewards_eval/accuracies", "rewards_train/margins", "logps_train/rejected"):
            assert actual.series(metric) == pytest.approx(expected.series(metric), rel=1e-3, abs=1e-6)


class WithAllSeams(ListDPO):
    token_columns, needs_hidden = ("weight",), True

    def batch_columns(self, lists, columns):
        weighted = (lists.logps * lists.token_columns["weight"]).sum((1, 2)) + (lists.scores * lists.length).sum(1)
        return {"scale": (2 + weighted / weighted.abs().max()).float()}

    def forward(self, lists, columns):
        size = lists.hidden.square().mean(-1).sum((1, 2)) / lists.length.sum(1)
        return ListOutput(columns["scale"] * super().forward(lists, columns).losses + size)


@pytest.mark.slow
@pytest.mark.parametrize("architecture, layout", [("llama", TWO_ACCUMULATED), ("bloom", ONE_ACCUMULATED)])
def test_lists_take_the_other_seams_too(architecture, layout, check_against_plain_training, tiny, tmp_path):
    data = write_data_for(WithAllSeams(0.1), tmp_path / "data.jsonl")
    options = ["loss=list_dpo", f"loss._target_={__name__}.WithAllSeams", f"datasets=[{data}]", "n_examples=15"]
    check_against_plain_training([*options, f"model.name_or_path={tiny(architecture)}"], [layout])


class PairLossOnLists(DPO):
    data = "list"


@pytest.mark.parametrize(
    "overrides, message",
    [
        ([f"loss._target_={__name__}.PairLossOnLists"], "subclass ListLoss"),
        (["max_responses=4"], "the loss takes none"),
        (["loss=list_dpo", "max_responses=1"], "max_responses must be"),
    ],
)
def test_mistakes_are_named_before_any_weights_load(overrides, message, run, no_weights):
    no_weights()
    with pytest.raises(UserError, match=message):
        run(*overrides)
