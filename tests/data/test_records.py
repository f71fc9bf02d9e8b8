"""The data report, what each loss takes of a row, the hold-out, and bare questions."""

import json
import re
from functools import partial

import pytest
from data_helpers import assistant, decoded, numbered_pairs, pair, prepare, prompts, save, sides_of, user, write_jsonl

import preference_datasets
from leandpo.data.prompts import load_prompts
from leandpo.errors import UserError


def test_the_report_accounts_for_every_row(load, capsys):
    rows = [{"prompt": "Q", "chosen": "a"}, pair("Q", "a", None), pair(" ", "a", "b"), pair("Q", "a", " ")]
    rows += [pair("Q", "a", "a"), pair("Q", "\ud83d", "b"), pair("Q", " a", " b", id=7)]
    rows += [pair("Q", [user("Q"), assistant("a"), user("?"), assistant("c")], [user("Q"), assistant("d")])]
    for _ in ("tokenised", "cached"):
        assert len(load(rows, source={"chat": False}).train) == 1
        heading, *lines, _ = capsys.readouterr().out.splitlines()
        assert heading.endswith("rows.jsonl: 8 rows read, 1 examples used, 0 held out")
        assert [line.strip() for line in lines] == [
            "columns: prompt, chosen, rejected (ignored: id)",
            "1 skipped, a turn that is not the assistant's would be scored (score_turns=all leaves it out): row 8",
            "1 skipped, broken Unicode (half a surrogate pair): row 6",
            "1 skipped, empty prompt: row 3",
            "1 skipped, empty response: row 4",
            "1 skipped, identical: row 5",
            "2 skipped, missing value: rows 1, 2",
        ]


LATE = {  # the rows of the start, later ones, and the kind of example
    "label": ({"completion": " a"}, [{"completion": f" {it}", "label": it} for it in (True, False)], "chosen"),
    "score": ({"completion": " a"}, [{"completion": f" {n}", "score": n} for n in (1, 2)], "chosen"),
    "cut": ({"completion": " a"}, [{"completion": " go on", "completion_cut": True}], "chosen"),
    "system": ({"completion": " a"}, [{"completion": "a", "system": "S"}], "chosen"),
    "tools": ({"completion": " a"}, [{"completion": "a", "tools": [{"name": "mix"}]}], "chosen"),
    "scores": ({"chosen": " a", "rejected": " b"}, [{"responses": [" a", " b", " c"], "scores": [1, 3, 2]}], "pairs"),
}


@pytest.mark.parametrize("column", LATE)
def test_every_row_is_read_by_its_own_columns(tmp_path, load, capsys, column):
    usual, later, kind = LATE[column]
    start, later = [{"prompt": f"{n}:", **usual} for n in range(120)], [{"prompt": "Q:", **row} for row in later]
    expected = [*load(start, kind=kind).train, *load(later, kind=kind).train]
    for index, rows in enumerate([start, later]):
        write_jsonl(tmp_path / "data" / f"train-{index}.jsonl", rows)
    capsys.readouterr()
    assert list(load(tmp_path / "data", kind=kind).train) == expected
    assert re.search(f"columns: [^(\n]*{column}", capsys.readouterr().out)


def misnamed(n):
    return [{"question": f"Other {i}:", "chosen": " yes", "rejected": " no"} for i in range(n)]


def test_a_dataset_that_loses_over_a_tenth_is_refused_with_the_cause(tmp_path, load):
    path = write_jsonl(tmp_path / "joined.jsonl", numbered_pairs(100) + misnamed(900))
    with pytest.raises(UserError, match="900 of 1,000 rows.*row 101: .*has question.*nothing in prompt.*max_skipped"):
        load(path)
    assert len(load(path, source={"max_skipped": 0.9}).train) == 100
    assert len(load(write_jsonl(path, numbered_pairs(90) + misnamed(10))).train) == 90
    with pytest.raises(UserError, match="11 of 100 rows"):
        load(write_jsonl(path, numbered_pairs(89) + misnamed(11)))


def test_so_is_a_test_split_and_a_file_of_prompts(tmp_path, load):
    write_jsonl(tmp_path / "data" / "train.jsonl", numbered_pairs(2))
    write_jsonl(tmp_path / "data" / "test.jsonl", [pair("A:", " a", " b"), pair("B:", " a", " a")])
    with pytest.raises(UserError, match="test.jsonl: 1 of 2 rows .*identical"):
        load(tmp_path / "data", n_eval_examples=9)
    path = write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": "A"}, {"question": "B"}])
    with pytest.raises(UserError, match="1 of 2 rows .*nothing in prompt"):
        sides_of(path)


@pytest.mark.parametrize(
    "rows, kind",
    [
        ([{"prompt": "Q", "response_a": "a", "response_b": "b", "winner": it} for it in ("a", "tie")], "pairs"),
        ([{"prompt": "Q", "responses": ["a", "b"], "scores": [1, score]} for score in (0, 1)], "pairs"),
        ([{"prompt": "Q", "responses": ["a", "b"], "pairs": it, "sft_target": "a"} for it in ([[0, 1]], [])], "pairs"),
        ([{"prompt": "Q", "responses": ["a", "b", ""], "scores": [2, 1, 0]}], "pairs"),
        ([{"prompt": "Q", "completion": "a", "label": label} for label in (True, False)], "chosen"),
        ([{"prompt": "Q", "response": str(score), "score": score} for score in range(5)], "chosen"),
    ],
)
def test_ties_filters_and_rows_that_give_some_example_are_not_lost(tmp_path, load, rows, kind):
    assert len(load(write_jsonl(tmp_path / "mine.jsonl", rows), kind=kind).train) == 1


def test_a_length_may_cost_a_dataset_half_of_its_rows(tmp_path, load):
    long, path = pair("Q:", " go" * 2000, " no"), tmp_path / "mine.jsonl"
    assert len(load(write_jsonl(path, [*numbered_pairs(2), long, long])).train) == 2
    with pytest.raises(UserError, match="2 of 3 rows .*over 1,024 tokens .max_length"):
        load(write_jsonl(path, [*numbered_pairs(1), long, long]))


def test_scored_rows_are_compared_wherever_they_are(texts, capsys):
    scored = [("P", " a", 1), ("Q", " x", 5), ("P", " b", 2), ("P", " c", 1), *[("R", " r", n) for n in range(1001)]]
    rows = [{"prompt": prompt, "response": response, "rating": score} for prompt, response, score in scored]
    assert texts(rows) == [["P", " b", " a"], ["P", " b", " c"]]
    assert texts(rows, kind="chosen") == [["P", " b"], ["Q", " x"], ["R", " r"]]
    report = capsys.readouterr().out
    assert "1 skipped, tied or too close: row 1" in report and "no other response to its prompt: row 2" in report
    assert "1,001 skipped, over 1,000 responses" in report and "top-scored response: rows 1, 4, 5, 6, 7, ..." in report


@pytest.mark.parametrize(
    "name, values",
    [
        ("tools", [[{"name": name}] for name in "ab"]),
        ("prompt", ["a b", "a\nb"]),
        ("chat_template_kwargs", [{"think": 0}, json.dumps({"think": 1})]),
    ],
)
def test_prompts_with_the_same_words_are_told_apart(tmp_path, texts, name, values):
    rows = [{"prompt": "Q", name: values[n % 2], "response": f" {n}", "score": n} for n in range(4)]
    assert [[text.strip() for text in each[1:]] for each in texts(rows)] == [["2", "0"], ["3", "1"]]
    asked, _ = sides_of(tmp_path / "rows.jsonl")
    assert [prompt.row[name] for prompt in asked] == values and asked[0].id == asked[1].id


def test_a_finished_twin_of_a_cut_response_keeps_its_eos(load, tokenizer):
    row = {"prompt": "Q", "responses": [" a", " a", " b"], "scores": [3, 2, 1], "responses_cut": [False, True, False]}
    assert decoded(load([row], kind="list").train, tokenizer) == [["<s>Q", " a</s>", " a", " b</s>"]]
    assert decoded(load([pair("Q", " a", " a", Rejected_Cut="1")]).train, tokenizer) == [["<s>Q", " a</s>", " a"]]
    assert decoded(load([pair("Q", " a", " b", chosen_cut=True)], kind="chosen").train, tokenizer) == [["<s>Q", " a"]]


def test_extra_columns_reach_the_loss(tmp_path, load):
    path = save(tmp_path / "rows.csv", "prompt,chosen,rejected,Margin\nP,a,b,1.5\nQ,a,b,\nR,a,b,-2\n")
    examples = load(path, columns=["margin"], source={"max_skipped": 0.5}).train
    assert [example.columns for example in examples] == [{"margin": 1.5}, {"margin": -2}]
    with pytest.raises(UserError, match="the loss reads the column weight"):
        load(path, columns=["weight"])
    with pytest.raises(UserError, match="row 1: margin holds '1,5'"):
        load([pair("P", "a", "b", margin="1,5")], columns=["margin"])


def test_the_hold_out_depends_on_the_prompt_alone(tmp_path, load, real, tokenizer):
    def held_out(rows, tokenizer=tokenizer, **options):
        data = prepare(tmp_path, rows, tokenizer, **({"n_eval_examples": 999} | options))
        assert not prompts(data.train) & prompts(data.eval)
        return [re.findall(r"Question (\d+)", texts[0])[0] for texts in decoded(data.eval, tokenizer)]

    rows = numbered_pairs(400)
    expected = held_out(rows)
    assert 8 < len(expected) < 35
    assert held_out(rows[::-1], seed=5) == held_out(rows, kind="chosen") == held_out(rows, real("qwen3")) == expected
    assert held_out(rows, source={"chat": True}) == expected
    assert held_out(rows, n_eval_examples=3) == expected[:3]
    assert sorted(held_out(rows, kind="unpaired")) == sorted(held_out(rows * 2)) == sorted(expected * 2)
    assert len(load(rows, n_eval_examples=3).train) == 400 - len(expected) and len(load(rows).train) == 400


@pytest.mark.parametrize("n, holdout, n_held", [(1, 0.05, 0), (1, 0.99, 0), (2, 0.001, 1), (3, 0.99, 2), (9, 0, 0)])
def test_small_files_keep_both_sides(load, n, holdout, n_held):
    data = load(numbered_pairs(n), source={"holdout": holdout}, n_eval_examples=9)
    assert (len(data.train), len(data.eval)) == (n - n_held, n_held)


def test_a_small_file_with_no_sound_pair_still_has_both_sides(tmp_path, load):
    path = write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": f"Question {n}"} for n in range(10)])
    assert list(map(len, sides_of(path))) == [9, 1]
    rows = [{"prompt": f"Question {n}", "responses": ["a", "a", "b"], "scores": [1, 1, 0]} for n in range(10)]
    assert len(load(rows, kind="list", n_eval_examples=9).eval) == 1


def test_a_problem_is_held_out_with_all_its_steps(load, tokenizer):
    rows = [pair(f"{n}?", "blue", "red", initial_reason_steps="go " * k) for n in range(60) for k in (1, 2, 3)]
    data = load(rows, n_eval_examples=99)
    trained, held = ({texts[0].split("?")[0] for texts in decoded(side, tokenizer)} for side in (data.train, data.eval))
    assert held and not trained & held and all(tokenizer.eos_token_id not in each.responses[0] for each in data.train)


def test_a_test_split_loses_the_prompts_of_the_training_split(tmp_path, load, tokenizer, capsys):
    rows, folder = numbered_pairs(6), tmp_path / "data"
    write_jsonl(folder / "train.jsonl", rows[:4])
    write_jsonl(folder / "test.jsonl", [pair("Question  0:", " no", " yes"), *rows[3:]])
    data, unseen = load(folder, n_eval_examples=9), {"Question 4:", "Question 5:"}
    assert len(data.train) == 4 and {texts[0].removeprefix("<s>") for texts in decoded(data.eval, tokenizer)} == unseen
    assert {prompt.text for prompt in load_prompts(data.entry / "prompts")[0]} == unseen
    assert {prompt.text for prompt in sides_of(folder)[1]} == unseen
    assert set(preference_datasets.get_dataset(str(folder), "test")) == unseen
    assert capsys.readouterr().out.count("2 left out of evaluation, as the training split has the same prompt") == 3


def test_a_prompt_keeps_its_side_when_only_sft_can_use_its_row(load):
    rows = numbered_pairs(200)
    expected = prompts(load(rows, n_eval_examples=99).eval)
    half_usable = [row | {"rejected": ""} if i % 2 else row for i, row in enumerate(rows)]
    assert prompts(load(half_usable, kind="chosen", n_eval_examples=99).eval) == expected


def test_another_datasets_test_prompt_is_left_out_under_every_loss(tmp_path, load):
    rows = numbered_pairs(4)
    write_jsonl(tmp_path / "a" / "train.jsonl", rows[:1])
    write_jsonl(tmp_path / "a" / "test.jsonl", [rows[1] | {"rejected": ""}])
    sources = {"b": {"path": str(write_jsonl(tmp_path / "b.jsonl", rows[1:])), "holdout": 0}}
    sources["a"] = {"path": str(tmp_path / "a"), "max_skipped": 1}
    for kind in ("chosen", "pairs"):
        data = load("", datasets=["a", "b"], sources=sources, kind=kind, n_eval_examples=9)
        assert len(data.train) == 3


def test_mixed_datasets_share_one_hold_out(tmp_path, load, capsys):
    rows = numbered_pairs(30)
    write_jsonl(tmp_path / "a" / "train.jsonl", rows[:20])
    write_jsonl(tmp_path / "a" / "test.jsonl", rows[20:25])
    data = load("", datasets=[str(tmp_path / "a"), str(write_jsonl(tmp_path / "b.jsonl", rows))], n_eval_examples=99)
    assert not prompts(data.train) & prompts(data.eval) and len(prompts(data.train) | prompts(data.eval)) == 30
    assert len(data.train) > 30 and "skipped, another dataset holds out its prompt: rows 2" in capsys.readouterr().out


WHY = pair("Why?", "Because.", "No.")
BARE = {
    "a pair": [WHY],
    "no question mark": [pair("Name a colour", "Red", "Seven")],
    "some answers with a space": [WHY, pair("How?", " So.", " No.")],
    "scored rows": [{"prompt": "Why?", "response": text, "score": len(text)} for text in ("Because.", "No.")],
}


@pytest.mark.parametrize("case", BARE)
def test_bare_questions_go_through_the_models_own_template(real, texts, capsys, case):
    read = partial(texts, BARE[case], kind="chosen" if case == "a pair" else "pairs")
    by_default = read(real("smollm2"))
    assert "go through the model's chat template" in capsys.readouterr().out
    assert by_default == read(real("smollm2"), source={"chat": True}) and "<|im_start|>user" in by_default[0][0]
    for kept in (read(real("smollm2"), source={"chat": False}), read()):
        assert kept[0][0] == BARE[case][0]["prompt"]
    assert "chat template" not in capsys.readouterr().out


def test_without_a_template_bare_questions_get_a_warning(texts, capsys):
    texts([pair("The sky is", " blue", " red")])
    assert "WARNING" not in capsys.readouterr().out
    texts([WHY])
    assert "WARNING: its prompts run into their responses" in capsys.readouterr().out


@pytest.mark.parametrize(
    "prompt, start",
    [
        ("The sky is", " "),
        ("Why?\n", ""),
        ("A post. TL;DR:", ""),
        ("2+2=", ""),
        ("\n\nHuman: Why?\n\nAssistant:", ""),
        ("[INST] Why? [/INST]", ""),
        ("<|user|>Why?<|assistant|>So", ""),
    ],
)
def test_text_with_its_own_markers_or_separators_stays(real, texts, prompt, start):
    rows = [pair(prompt, f"{start}yes", f"{start}no")]
    assert texts(rows, real("smollm2")) == texts(rows, real("smollm2"), source={"chat": False})


def test_a_templated_row_stays_among_bare_ones_and_a_bare_one_never_runs_on(real, texts, capsys):
    templated = pair("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n", "yes", "no")
    first, second = texts([WHY, templated], real("smollm2"))
    assert first[0].endswith("Why?<|im_end|>\n<|im_start|>assistant\n") and second[0] == templated["prompt"]
    assert len(texts([pair("The sky is", " blue", " red")] * 19 + [WHY], real("smollm2"))) == 19
    assert "a bare question among plain texts (set chat: true or chat: false): row 20" in capsys.readouterr().out
