"""Best-of-N in eval.py, lists from make_pairs.py, and both under a reward function."""

import json
import math
import shutil

import helpers
import pytest
import torch
from evaluating import (
    all_responses,
    evaluate,
    # noqa: F401
    pairs_from,
    plain_scores,
    # noqa: F401
    save_classifier,
    write_rows,
)
from helpers import Run, compose, plain_logps, plain_model, tiny_tokenizer

import report as report_script
from leandpo.data.prompts import Prompt
from leandpo.errors import UserError
from leandpo.evaluation import best_of, intervals, policies
from leandpo.evaluation.memo import Memo

# ruff: noqa: F811
RULE = "reward_function=rules.likeness"


@pytest.fixture(scope="module")
def finished(tmp_path_factory, tiny, pairs):
    """On data in which each row has its own weight, which the rule reads."""
    folder = tmp_path_factory.mktemp("weighted")
    (folder / "data").mkdir()
    for split in ("train", "test"):
        rows = Run(pairs).read(f"{split}.jsonl")
        write_rows(
            folder / f"data/{split}.jsonl",
            [row | {"weight": n + 1, "flag": str(folder / "flag")} for n, row in enumerate(rows)],
        )
    return helpers.run(helpers.small_run(tiny(), folder / "data", folder / "cache", folder / "run")).folder


@pytest.fixture
def trained(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "trained")


def lines_of(folder, n, examples=15):
    return Run(folder).read(f"eval_samples/step-{examples}_temperature-1.0{f'_best-of-{n}' * (n > 1)}.jsonl")


def test_the_best_of_n_is_the_best_of_the_first_n_and_leaves_the_plain_row_alone(trained, finished, no_weights):
    (plain,) = evaluate(trained, RULE)
    rows = evaluate(trained, RULE, "best_of=[8,1,3]", "batch_size=5")
    assert [row["best_of"] for row in rows] == [1, 3, 8] and rows[0] == plain
    weights = {row["prompt"]: row["weight"] for row in Run(finished.parent / "data").read("test.jsonl")}
    for one, three, eight in zip(*(lines_of(trained, n) for n in (1, 3, 8)), strict=True):
        assert [one["reward"]] == three["rewards"][:1] and three["rewards"] == eight["rewards"][:3]
        for line in (three, eight):
            assert (
                line["reward"] == max(line["rewards"]) == weights[line["prompt"]] * (sum(map(ord, line["sample"])) % 3)
            )
    assert rows[0]["reward"] < rows[2]["reward"]
    no_weights()
    assert evaluate(trained, RULE, "best_of=3") == rows


def test_another_model_may_pick_and_the_report_keeps_each_n_apart(trained, reward_model, tmp_path):
    options = [RULE, "best_of=[1,6]", "include_start=true"]
    evaluate(trained, f"reward_model={reward_model}", *options[1:])
    by_the_model = lines_of(trained, 6)
    rows = evaluate(trained, *options, f"best_of_model={reward_model}")
    lines = lines_of(trained, 6)
    assert [line["sample"] for line in lines] == [line["sample"] for line in by_the_model]
    scores = plain_scores(reward_model, [line["prompt"] + line["sample"] for line in lines])[:, 0]
    assert scores.tolist() == pytest.approx([max(line["rewards"]) for line in by_the_model], abs=1e-5)
    assert any(line["reward"] < max(line["rewards"]) for line in lines)
    assert rows[1]["kl"] == pytest.approx(math.log(6) - 5 / 6)  # of the start weights, which are the reference

    report_script.report([str(trained)], tmp_path / "report", None, {})
    *_, plain, picked, _, caption = (tmp_path / "report/results.md").read_text().splitlines()
    assert f"| dpo | 1 | 15 | {rows[2]['reward']:.3f} " in plain and "decided by the function rules.likeness" in caption
    assert "The KL of a best of N is an upper bound" in caption
    assert f"| dpo, best of 6 | 1 | 15 | {rows[3]['reward']:.3f} " in picked
    evaluate(trained, RULE, "best_of=6")
    with pytest.raises(UserError, match="picked by different rewards"):
        report_script.report([str(trained)], tmp_path / "report", None, {})


@torch.no_grad()
def test_the_kl_of_best_of_n_bounds_the_kl_by_enumeration(four_tokens):
    folders, (policy, reference) = four_tokens
    prompt, responses, n = [1, 2], all_responses(3), 4
    p, q = (
        torch.stack([plain_logps(m, prompt, r).sum() for r in responses]).double() for m in map(plain_model, folders)
    )
    at_most = p.exp().cumsum(0)  # a response's reward is its place in the list
    best = at_most**n - (at_most - p.exp()).clamp(min=0) ** n
    exact, of_picking = (torch.xlogy(best, best / each.exp()).sum().item() for each in (q, p))
    slack = math.log(n) - (n - 1) / n - of_picking  # since equal samples tie
    assert slack > 0

    questions = [policies.TokenizedPrompt(Prompt(number, "a b", None), prompt) for number in range(1500)]
    options = compose(["max_new_tokens=3", "batch_size=1000"], "eval")
    samples = policy.sample_several(questions, 1.0, options, Memo(None), range(n))
    picks = best_of.picks([[responses.index(each.tokens) for each in own] for own in samples], n)
    picked = [own[pick] for own, pick in zip(samples, picks, strict=True)]
    estimate = intervals.summarize("kl", best_of.kl_bounds(policy, reference, picked, n, 100, Memo(None)))
    assert abs(estimate["kl"] - exact - slack) < 3 * estimate["kl_stderr"] < 0.15 * exact


def test_under_a_rule_of_0_or_1_it_is_pass_at_k(trained, tmp_path):
    rows = [{"prompt": f"the {a} {b}", "word": a} for a in helpers.WORDS for b in helpers.WORDS[:3]]
    options = [f"datasets=[{write_rows(tmp_path / 'words.jsonl', rows)}]", "reward_function=rules.has_the_word"]
    (row,) = evaluate(trained, *options, "best_of=16")
    passed = [any(line["rewards"]) for line in lines_of(trained, 16)]
    assert 0 < row["reward"] == sum(passed) / len(rows) < 1 and row["win_rate"] is None


def test_greedy_samples_leave_nothing_to_pick(trained):
    rows = evaluate(trained, RULE, "best_of=4", "temperatures=[0,1]")
    assert [(row["temperature"], row["best_of"]) for row in rows] == [(0, 1), (1, 4)]


@pytest.mark.parametrize("kind, loss", [("all", "dpo"), ("list", "list_dpo")])
def test_the_function_that_made_the_data_can_score_the_model_trained_on_it(kind, loss, trained, run, tmp_path):
    rows = [{"prompt": f"the {word}", "answer": "dog", "weight": 2, "chosen_tags": [1]} for word in helpers.WORDS]
    for split, own in {"train": rows[3:], "test": rows[:3]}.items():
        (tmp_path / "asked").mkdir(exist_ok=True)
        write_rows(tmp_path / f"asked/{split}.jsonl", own)
    made = pairs_from(tmp_path / "made", f"run={trained}", f"datasets=[{tmp_path / 'asked'}]", RULE, f"pairs={kind}")
    assert all(row["answer"] == "dog" and "chosen_tags" not in row for row in made)
    (row,) = evaluate(run(f"datasets=[{tmp_path / 'made'}]", f"loss={loss}").folder, RULE)
    assert row["reward"] is not None


def test_mistakes_are_named_before_any_weights_load(trained, tmp_path, no_weights):
    classifier = save_classifier(tmp_path / "three", num_labels=3)
    no_weights()
    for options, message in [
        (["best_of=4"], "needs a reward to pick by"),
        ([RULE, "best_of=[0]"], "best_of"),
        ([RULE, "best_of=[]"], "from 1 to 4,096"),
        ([RULE, "best_of=5000"], "from 1 to 4,096"),
        ([RULE, f"best_of_model={classifier}"], "nothing to pick from"),
        ([RULE, f"reward_model={classifier}"], "choose one"),
    ]:
        with pytest.raises(UserError, match=message):
            evaluate(trained, *options)


def test_a_function_needs_the_runs_rows_to_be_there(run, pairs, tmp_path):
    data = shutil.copytree(pairs, tmp_path / "data")
    folder = run(f"datasets=[{data}]").folder
    write_rows(data / "test.jsonl", Run(data).read("test.jsonl")[2:])
    with pytest.raises(UserError, match="no longer has 2 of its held-out prompts"):
        evaluate(folder, "reward_function=rules.constant")
    shutil.rmtree(data)
    with pytest.raises(UserError, match="reward_function reads the rows of the run's data, but"):
        evaluate(folder, "reward_function=rules.constant")


def test_lists_hold_the_samples_of_the_pairs_and_train_as_they_were_cut(trained, arguments, tmp_path):
    options = [f"run={trained}", "n_prompts=6", "n_test_prompts=0"]
    lists, bare = (
        pairs_from(tmp_path / name, *options, "pairs=list", *more) for name, more in [("a", [RULE]), ("b", [])]
    )
    assert bare == [{key: row[key] for key in ("prompt", "responses", "responses_cut")} for row in lists]
    assert {row["label_source"] for row in lists} == {"labelled by the function rules.likeness"}
    scores = {
        (row["prompt"], text): n for row in lists for text, n in zip(row["responses"], row["scores"], strict=True)
    }
    pairs = pairs_from(tmp_path / "pairs", *options, RULE)
    assert pairs and all(
        scores[row["prompt"], row[side]] == row[f"score_{side}"] for row in pairs for side in ("chosen", "rejected")
    )

    row = {"prompt": "a", "responses": [" cat", " dog", " no"], "scores": [3, 2, 1], "responses_cut": [True, False, 1]}
    for rows, wanted in [(lists, None), ([row], [" cat", " dog<|endoftext|>", " no"])]:
        file = write_rows(tmp_path / "lists.jsonl", rows)
        data = helpers.data_of(arguments(f"datasets=[{file}]", "n_eval_examples=0", "loss=list_dpo"))
        assert wanted in (None, [tiny_tokenizer().decode(response) for response in data.train[0].responses])
    write_rows(file, [row | {"responses_cut": [True]}])
    with pytest.raises(UserError, match="responses_cut needs true or false for each of the 3 responses"):
        helpers.data_of(arguments(f"datasets=[{file}]", "n_eval_examples=0", "loss=list_dpo"))


def test_a_function_that_fails_loses_no_sample(trained, finished, tmp_path, no_weights):
    options = [f"run={trained}", "reward_function=rules.fails_once_told", "n_test_prompts=0"]
    (flag := finished.parent / "flag").touch()
    try:
        with pytest.raises(UserError, match=r"^[^\n]*for the prompt 'train9[^\n]*KeyError[^\n]*$"):
            pairs_from(tmp_path / "pairs", *options)
    finally:
        flag.unlink()
    no_weights()
    assert "train9" in json.dumps(pairs_from(tmp_path / "pairs", *options))
    with pytest.raises(UserError, match="made with another reward_weights"):
        pairs_from(tmp_path / "pairs", *options, RULE)
