"""From a name in `datasets` to examples: formats, layouts, named datasets, the hold-out and the cache."""

import csv
import gzip
import io
import json
import pickle
import random
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import datasets
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from data_helpers import (
    GPT2,
    assistant,
    decoded,
    pair,
    prepare,
    pretrained,
    save,
    sentencepiece_style,
    user,
    write_jsonl,
)

import leandpo.data.prepared
import leandpo.data.records
import preference_datasets
from leandpo.data.prompts import load_prompts, read_prompts
from leandpo.data.rows import MAX_ROW_CHARS
from leandpo.data.splits import find_splits
from leandpo.errors import UserError


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    # With no marker before the first word, a transcript and its messages have the same ids.
    return sentencepiece_style(tmp_path_factory.mktemp("tokenizer"), prepend_scheme="never")


@pytest.fixture
def load(tmp_path, tokenizer):
    return lambda data, **options: prepare(tmp_path, data, tokenizer, **options)


@pytest.fixture
def texts(load, tokenizer):
    """The training examples as text, without BOS and EOS."""

    def read(data, **options):
        examples = decoded(load(data, **options).train, tokenizer)
        return [[re.sub("^<s>|</s>$", "", text) for text in example] for example in examples]

    return read


def numbered_pairs(n):
    return [pair(f"Question {i}:", f" yes {i}", f" no {i}") for i in range(n)]


def prompts(examples):
    return {tuple(example.prompt) for example in examples}


# ---- Formats

TRICKY = [["Sum:", "007", "1.50"], ["Due, José?", "2024-01-02", "NA"], ['Say "hi"; twice:', "hi\nhi", "null"]]
TRICKY_ROWS = [pair(*cells) for cells in TRICKY]


def table(rows=TRICKY, header=("prompt", "chosen", "rejected"), separator=","):
    file = io.StringIO()
    csv.writer(file, delimiter=separator, lineterminator="\n").writerows([header, *rows])
    return file.getvalue()


def parquet(rows):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    return file.getvalue()


LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in TRICKY_ROWS)
SAVED = {
    "array.json": json.dumps(TRICKY_ROWS, indent=2),
    "windows.json": "\ufeff" + json.dumps(TRICKY_ROWS, indent=2).replace("\n", "\r\n"),
    "lines.json": LINES,
    "windows.jsonl": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "capitals.JSONL": LINES.replace('"prompt"', '"Prompt"'),
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
    "plain.csv": table(),
    "windows.csv": "\ufeff" + table(separator=";").replace("\n", "\r\n"),
    "capitals.csv": table(header=("Prompt", "CHOSEN", "Rejected ")),
    "empty_rows.csv": "\n" + table([[], TRICKY[0], ["", "", ""], *TRICKY[1:]]),
    "two_files_joined.csv": table(TRICKY[:1]) + "\ufeff" + table(TRICKY[1:]),
    "spaced.csv": 'prompt, chosen, rejected\nSum:, 007, 1.50\n"Due, José?", 2024-01-02, NA\n'
    + table()[table().index('"Say') :],
    "plain.tsv": table(separator="\t"),
    "packed.csv.gz": gzip.compress(table().encode()),
    "plain.parquet": parquet(TRICKY_ROWS),
    "packed.parquet.gz": gzip.compress(parquet(TRICKY_ROWS)),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_pairs(tmp_path, texts, name):
    assert texts(save(tmp_path / name, SAVED[name])) == TRICKY


def test_a_file_with_no_header_keeps_its_leading_spaces(tmp_path, texts):
    path = save(tmp_path / "rows.csv", "Sky:, blue, red\n")
    assert texts(path, source={"header": ["prompt", "chosen", "rejected"]}) == [["Sky:", " blue", " red"]]


BROKEN = {
    "number.jsonl": (json.dumps({"responses": 2, "pairs": 1, "sft_target": "a"}), "responses holds 2, not a list"),
    "shp.csv": ("history,human_ref_A,human_ref_B,labels\nQ,a,b,2\n", "row 2: labels holds '2', not 1"),
    "headerless.csv": (table(TRICKY[1:], header=TRICKY[0]), r"columns sum:, 007, 1.50.*header: \["),
    "twice.csv": (table(header=("prompt", "chosen", "Chosen")), "row 1: two columns have the same name"),
    "open_quote.csv": ('prompt,chosen,rejected\nQ,a,b\nQ,"a,b\n', "row 3: bad quoting"),
    "latin.csv": (table().encode("cp1252"), "not UTF-8"),
    "cut.jsonl": (LINES + '{"prompt": "Q', "line 4: not valid JSON"),
    "cut.jsonl.gz": (gzip.compress(LINES.encode())[:-12], "cannot be read as .jsonl.gz"),
    "list.jsonl": (LINES + "[1]\n", "row 4: a row must be a JSON object"),
    "float.jsonl": (LINES + json.dumps(pair("Q", 1.5, "b")), "row 4: chosen holds 1.5"),
    "turns.jsonl": (json.dumps(pair(["Hi"], "a", "b")), "row 1: 'Hi' is not a message"),
    "image.jsonl": (json.dumps(pair([user([{"type": "image"}])], "a", "b")), "row 1: .* not text"),
    "pandas.csv": (
        table([["Q", [assistant("a")], [assistant("b")]]]),
        "row 2: chosen holds messages saved as a string",
    ),
    "datasets.csv": (table([[[json.dumps(user("Q"))], "a", "b"]]), "row 2: prompt holds messages saved as a string"),
    "query.jsonl": (json.dumps({"query": "Q", "chosen": "a", "rejected": "b"}), "row 1: no prompt column.*query"),
    "winner.csv": ("prompt,response_a,response_b,winner\nQ,x,y,1\n", "row 2: winner holds '1', not a, b or tie"),
    "unknown.jsonl": (json.dumps({"q": "Q", "good": "a", "bad": "b"}), "columns q, good, bad.*Map other names"),
    "sft.jsonl": (json.dumps({"prompt": "Q", "completion": "a"}), "no usable training example.*loss=sft"),
    "unscored.jsonl": (json.dumps({"prompt": "Q", "responses": [{"text": "a", "score": 1}, "b"]}), "needs a scores"),
    "pairs.jsonl": (json.dumps({"responses": ["a", "b"], "pairs": [0, 1], "sft_target": "a"}), "pairs must hold"),
    "empty.jsonl": ("", "has no rows"),
    "text.parquet": ("not parquet", "cannot be read as .parquet"),
    "sheet.xlsx": ("", "not a .jsonl"),
    "huge.jsonl": (LINES + json.dumps(pair("Q" * MAX_ROW_CHARS, "a", "b")), "line 4: the row is over the limit"),
    "huge.json": (json.dumps([pair("Q" * MAX_ROW_CHARS, "a", "b")]), "row 1: the row is over the limit"),
    "huge.csv": (table([[("Q" * 999 + "\n") * 2001, "a", "b"]]), "row 2: the row is over"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_gets_one_line_that_names_it(tmp_path, load, name):
    content, message = BROKEN[name]
    with pytest.raises(UserError, match=f"{name}.*{message}") as error:
        load(save(tmp_path / name, content))
    assert "\n" not in str(error.value)
    assert not [path for path in (tmp_path / "cache").glob("tokens/*") if path.is_dir()]


def test_the_report_accounts_for_every_row(load, capsys):
    rows = [{"prompt": "Q", "chosen": "a"}, pair("Q", "a", None), pair(" ", "a", "b"), pair("Q", "a", " ")]
    rows += [pair("Q", "a", "a"), pair("Q", "\ud83d", "b"), pair("Q", " a", " b", id=7)]
    rows += [pair("Q", [user("Q"), assistant("a"), user("?"), assistant("c")], [user("Q"), assistant("d")])]
    for _ in ("tokenised", "cached"):
        assert len(load(rows).train) == 1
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


# ---- Layouts

EXCHANGE = ["\n\nHuman: Is it blue?\n\nAssistant:", " yes", " no"]
Q = "Is it blue?"
CHAT = {"chat": True}
SAME_PAIR = {
    "text": ([pair(*EXCHANGE)], {}),
    "wrapped text": ([pair(Q, "yes", "no")], CHAT),
    "transcripts": ([{"chosen": EXCHANGE[0] + " yes", "rejected": EXCHANGE[0] + " no"}], {}),
    "messages": ([pair([user(Q)], [assistant("yes")], [assistant("no")])], {}),
    "text parts": ([pair([user([{"type": "text", "text": Q}])], [assistant([{"text": "yes"}])], "no")], {}),
    "conversations": ([{"chosen": [user(Q), assistant("yes")], "rejected": [user(Q), assistant("no")]}], {}),
    "prompt repeated": ([pair(Q, [user(Q), assistant("yes")], [user(Q), assistant("no")])], {}),
    "messages repeated": ([pair([user(Q)], [user(Q), assistant("yes")], [user(Q), assistant("no")])], {}),
    "wrapped transcripts": ([{"chosen": EXCHANGE[0] + " yes", "rejected": EXCHANGE[0] + " no"}], CHAT),
    "wrapped transcript prompt": ([pair(*EXCHANGE)], CHAT),
    "messages end with the reply": ([{"messages": [user(Q), assistant("yes")], "chosen": "yes", "rejected": "no"}], {}),
    "empty history": ([pair(Q, "yes", "no", history=[])], {}),
    "scored answers": ([{"question": Q, "answers": [{"text": "no", "score": 1}, {"text": "yes", "score": 2}]}], {}),
    "system and question": ([{"system": "", "question": Q, "chosen": "yes", "rejected": "no"}], {}),
    "instruction": ([{"instruction": Q, "input": "", "chosen": "yes", "rejected": "no"}], {}),
    "sharegpt": (
        [
            {
                "conversations": [{"from": "human", "value": Q}],
                "chosen": {"from": "gpt", "value": "yes"},
                "rejected": "no",
            }
        ],
        {},
    ),
    "openai": (
        [
            {
                "input": {"messages": [user(Q)]},
                "preferred_output": [assistant("yes")],
                "non_preferred_output": [assistant("no")],
            }
        ],
        {},
    ),
    "winner b": ([{"prompt": Q, "response_a": "no", "response_b": "yes", "winner": "model_b"}], CHAT),
    "winner 1 of 0 and 1": ([{"prompt": Q, "response_0": "no", "response_1": "yes", "label": 1}], CHAT),
    "winner 1 of 1 and 2": ([{"prompt": Q, "response_1": "yes", "response_2": "no", "label": 1}], CHAT),
    "two scores": ([{"prompt": Q, "response_a": "no", "response_b": "yes", "score_a": "9", "score_b": "10"}], CHAT),
    "signed": ([{"context": [user(Q)], "response1": "yes", "response2": "no", "overall_preference": -2}], {}),
    "score list": ([{"prompt": Q, "responses": ["no", "yes"], "scores": [-1, 0.5]}], CHAT),
    "scored objects": (
        [{"instruction": Q, "completions": [{"response": "no", "score": 1}, {"response": "yes", "score": 2}]}],
        {},
    ),
    "scored rows": ([{"prompt": Q, "response": "no", "score": 0}, {"prompt": Q, "response": "yes", "score": 3}], CHAT),
    "mapped": (
        [{"Q": Q, "good": "yes", "prompt": "no"}],
        CHAT | {"columns": {"prompt": "Q", "chosen": "good", "rejected": "prompt"}},
    ),
}


@pytest.mark.parametrize("layout", SAME_PAIR)
def test_every_layout_gives_the_same_tokens(load, tokenizer, layout):
    rows, source = SAME_PAIR[layout]
    prompt = tokenizer.encode(EXCHANGE[0])
    chosen, rejected = (tokenizer.encode(EXCHANGE[0] + reply + "</s>")[len(prompt) :] for reply in EXCHANGE[1:])
    assert [(e.prompt, e.responses) for e in load(rows, source=source).train] == [(prompt, [chosen, rejected])]
    assert [(e.prompt, e.responses) for e in load(rows, source=source, kind="chosen").train] == [(prompt, [chosen])]


def test_system_history_and_input_join_the_prompt(texts):
    row = {"system": "S", "history": [["q", "a"]], "instruction": "Do", "input": "this", "output": "done"}
    prompt = "\n\nSystem: S\n\nHuman: q\n\nAssistant: a\n\nHuman: Do\n\nthis\n\nAssistant:"
    assert texts([row], kind="chosen") == [[prompt, " done"]]


def test_no_part_of_a_prompt_is_lost_or_invented(texts):
    system = {"role": "system", "content": "S"}
    rows = [
        pair([system, user(Q)], [user(Q), assistant("yes")], [user(Q), assistant("no")]),
        pair([], [system, user(Q), assistant("yes")], [system, user(Q), assistant("no")], system="S"),
        pair(Q, "yes", "no", system=[{"type": "text", "text": "S"}]),
    ]
    expected = ["\n\nSystem: S" + EXCHANGE[0], *EXCHANGE[1:]]
    assert texts(rows) == [expected] * 3
    assert texts([SAME_PAIR["transcripts"][0][0] | {"system": "S"}]) == [expected]
    missing = dict.fromkeys(["system", "input", "history"], float("nan"))
    assert texts([{"instruction": Q, "chosen": "yes", "rejected": "no", **missing}]) == [EXCHANGE]


def test_turns_that_a_response_repeats_appear_once(texts):
    system, turns = {"role": "system", "content": "S"}, [user("go"), assistant("a"), user("go")]
    chosen, rejected = ([*turns, assistant(reply)] for reply in ("yes", "no"))
    rows = [pair([system, *turns], chosen, rejected), pair([system, turns[0]], chosen, rejected)]
    rows += [pair("go", chosen[2:], rejected[2:], system="S", history=[["go", "a"]])]
    prompt = "\n\nSystem: S\n\nHuman: go\n\nAssistant: a\n\nHuman: go\n\nAssistant:"
    assert texts(rows) == [[prompt, " yes", " no"]] * 3


def test_a_prompt_column_that_starts_late_is_read(texts):
    rows = [{"chosen": "go on", "rejected": "go no"}] * 100 + [pair("Sky:", " is blue", " is red")]
    assert texts(rows)[-1] == ["Sky:", " is blue", " is red"]


def test_a_prompt_is_never_doubled(texts, capsys):
    assert texts([pair("Sky:", "Sky: blue", "Sky: red"), pair("Sky:", " blue", " red")]) == [["Sky:", " blue", " red"]]
    assert "1 skipped, the responses start with the prompt again" in capsys.readouterr().out


@pytest.mark.parametrize("chosen, rejected", [("It is 4", "It is 5"), ("4", "5"), ([assistant("4")], [assistant("5")])])
def test_a_prompt_that_is_only_in_the_history_is_read(texts, chosen, rejected):
    [(prompt, *_)] = texts([{"history": [user("2+2?")], "chosen": chosen, "rejected": rejected}])
    assert prompt == "\n\nHuman: 2+2?\n\nAssistant:"


def test_history_and_tools_beside_transcripts_are_read(texts):
    [(prompt, *_)] = texts([SAME_PAIR["transcripts"][0][0] | {"history": [["q", "a"]], "tools": [{"name": "mix"}]}])
    assert "mix" in prompt and prompt.endswith("\n\nHuman: q\n\nAssistant: a" + EXCHANGE[0])


@pytest.mark.parametrize("spelt", [list, json.dumps])
def test_columns_that_repeat_the_prompt_or_hold_another_answer_are_let_be(spelt, texts):
    row = {"prompt": "Add two and two.", "chosen": " 4", "rejected": " 5"}
    more = {"messages": spelt([user(row["prompt"]), assistant("It is four")]), "question": "two and two"}
    assert texts([row | more]) == texts([row])


ALIKE = {"chosen": "It is 4", "rejected": "It is 5"}
UNREAD_PROMPTS = {
    "messages": ({"conversation": [user("Sum")], "chosen": "4", "rejected": "5"}, "one of conversation"),
    "messages, and answers that begin alike": (ALIKE | {"conversation": [user("2+2?")]}, "one of conversation"),
    "a text, and answers that begin alike": (ALIKE | {"query": "Add two and two"}, "one of query"),
    "an object": (ALIKE | {"task": {"text": "Add two and two"}}, "one of task"),
    "a history with no question": (ALIKE | {"history": [["Hi there", "Hello"]]}, "one of history"),
    "replies as messages": ({"dialog": [user("2+2?")], "chosen": [assistant("4")], "rejected": "5"}, "empty prompt"),
    "a passage": ({"instruction": "Who?", "context": "Ann did.", "response": "Ann"}, "its context would not be read"),
    "passages": (ALIKE | {"question": "Who?", "context": ["Ann did.", "Or Bob."]}, "its context would not be read"),
    "a question": (ALIKE | {"instruction": "In French", "question": "Why?"}, "its question would not be read"),
    "an input": (ALIKE | {"prompt": "Sum up: ", "input": "A passage"}, "its input would not be read"),
    "earlier turns": (ALIKE | {"prompt": "So?", "messages": [user("Add two"), assistant("4")]}, "its messages would"),
    "no spaces": (ALIKE | {"query": "你好"}, "one of query"),
    "beside a text": ({"prompt": "Sky:", "text": " blue"}, "its prompt would not be read"),
    "beside a chat": ({"prompt": "A passage", "messages": [user(Q), assistant("yes")]}, "its prompt would not be read"),
    "an instruction of messages": (
        {"instruction": [user(Q)], "input": "x", "output": "a"},
        "instruction holds messages",
    ),
    "an input of messages": ({"instruction": Q, "input": [user("x")], "output": "a"}, "input holds messages"),
    "a post of messages": (
        {"history": [user(Q)], "human_ref_a": "a", "human_ref_b": "b", "labels": 1},
        "holds messages",
    ),
}


@pytest.mark.parametrize("case", UNREAD_PROMPTS)
def test_a_row_never_trains_without_its_prompt(load, case):
    row, message = UNREAD_PROMPTS[case]
    with pytest.raises(UserError, match=message):
        load([row], kind="chosen")


def test_whole_texts_may_have_an_id_and_their_start_beside_them(texts):
    assert texts([ALIKE | {"id": "a-1", "start": "It is"}]) == [["It is", " 4", " 5"]]


@pytest.mark.parametrize(
    "row",
    [
        pair([user("What is 2+3?"), assistant("Let me see:")], " 5", " 6"),
        pair([user("What is 2+3?"), assistant("Let me see:")], [assistant(" 5")], [assistant(" 6")]),
        pair("\n\nHuman: What is 2+3?\n\nAssistant: Let me see:", " 5", " 6"),
    ],
)
def test_a_reply_that_has_begun_is_not_closed(load, row):
    with pytest.raises(UserError, match="the prompt ends in a reply that has begun"):
        load([row], source=CHAT)


@pytest.mark.parametrize(
    "change",
    [
        {"images": ["a.png"]},
        {"Audio": {"array": [0.1], "sampling_rate": 1}},
        {"video_path": "a.mp4"},
        {"chosen_image": "a.png"},
        {"scan": {"bytes": None, "path": "a.png"}},
        {"prompt": [user(Q) | {"images": ["aGk="]}]},
        {"prompt": [user([{"type": "image", "text": ""}, {"type": "text", "text": Q}])]},
    ],
    ids=str,
)
def test_images_audio_and_video_are_refused_in_any_row(load, change):
    with pytest.raises(UserError, match="row 121: .*only text can be trained on"):
        load([*numbered_pairs(120), pair(Q, "yes", "no") | change])


def test_an_empty_or_dropped_column_of_images_is_no_obstacle(load):
    assert len(load([pair(Q, "a", "b", images=[], image=None, has_image=False, n_images=0, video_id="x")]).train) == 1
    assert len(load([pair(Q, "a", "b", images=["a.png"])], source={"columns": {"images": None}}).train) == 1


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


def test_a_finished_twin_of_a_cut_response_keeps_its_eos(load, tokenizer):
    row = {"prompt": "Q", "responses": [" a", " a", " b"], "scores": [3, 2, 1], "responses_cut": [False, True, False]}
    assert decoded(load([row], kind="list").train, tokenizer) == [["<s>Q", " a</s>", " a", " b</s>"]]
    assert decoded(load([pair("Q", " a", " a", rejected_cut=True)]).train, tokenizer) == [["<s>Q", " a</s>", " a"]]


# ---- Datasets that lose many rows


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
        read_prompts([find_splits(str(path), {}, None, False)], held_out=False)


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


# ---- Examples


def test_sft_rows(texts):
    assert texts([{"text": [user(Q), assistant("yes")]}], kind="chosen") == [EXCHANGE[:2]]
    assert texts([{"prompt": "ping", "completion": " pong"}], kind="chosen") == [["ping", " pong"]]
    assert texts([{"messages": [user(Q), assistant("yes")]}], kind="chosen") == [EXCHANGE[:2]]
    assert texts([{"text": "go on", "label": 0}], kind="chosen") == [["", "go on"]]
    labelled = [{"prompt": "Q", "completion": f" {label}", "label": label} for label in ("TRUE", False, 1)]
    assert texts(labelled, kind="chosen") == [["Q", " TRUE"], ["Q", " 1"]]


def test_scores_give_every_unequal_pair(texts, capsys):
    scored = [("P", " a", 1), ("Q", " x", 5), ("P", " b", 2), ("P", " c", 1)]
    rows = [{"prompt": prompt, "response": response, "rating": score} for prompt, response, score in scored]
    assert texts(rows) == [["P", " b", " a"], ["P", " b", " c"]]
    report = capsys.readouterr().out
    assert "1 skipped, tied or too close: row 1" in report and "no other response to its prompt: row 2" in report


def test_the_report_names_the_first_rows_in_file_order(load, capsys):
    load([{"prompt": "P", "response": f" {i}", "score": i} for i in range(9)], kind="chosen")
    assert "8 skipped, not the prompt's top-scored response: rows 1, 2, 3, 4, 5, ..." in capsys.readouterr().out


def test_extra_columns_reach_the_loss(tmp_path, load):
    path = save(tmp_path / "rows.csv", "prompt,chosen,rejected,Margin\nP,a,b,1.5\nQ,a,b,\nR,a,b,-2\n")
    examples = load(path, columns=["margin"], source={"max_skipped": 0.5}).train
    assert [example.columns for example in examples] == [{"margin": 1.5}, {"margin": -2}]
    with pytest.raises(UserError, match="the loss reads the column weight"):
        load(path, columns=["weight"])
    with pytest.raises(UserError, match="row 1: margin holds '1,5'"):
        load([pair("P", "a", "b", margin="1,5")], columns=["margin"])


@pytest.mark.parametrize("seed", range(5))
def test_mismatched_responses_come_from_another_prompt_on_the_same_side(load, tokenizer, seed):
    rng = random.Random(seed)
    rows = [
        {"prompt": f"{i % 12}" + " go" * rng.randint(0, 12), "completion": " no" * rng.randint(1, 9), "label": i % 2}
        for i in range(40)
    ]
    data = load(rows, kind="unpaired", source={"holdout": 0.4}, n_eval_examples=99, max_length=16, max_prompt_length=8)
    assert len(data.train) + len(data.eval) == 40 and {e.columns["label"] for e in data.train} == {0.0, 1.0}
    for side in (data.train, data.eval):
        for example in side:
            own, mismatched = example.responses
            room = 16 - len(example.prompt)
            assert own != mismatched and 0 < len(mismatched) <= room
            assert any(other.responses[0][:room] == mismatched for other in side if other != example)


def test_pairs_split_into_labelled_examples(load, tokenizer):
    data = load(numbered_pairs(2), kind="unpaired")
    assert [example.columns["label"] for example in data.train] == [1, 0, 1, 0]
    for (_, own, mismatched), mine, other in zip(decoded(data.train, tokenizer), "0011", "1100", strict=True):
        assert mine in own and other in mismatched
    with pytest.raises(UserError, match="another with a different prompt"):
        load(numbered_pairs(1), kind="unpaired")


# ---- Named datasets, folders, the hub and a fork's loader


def named(name, path):
    return {"data": name, "sources": {name: {"path": str(path)}}}


def test_hh_prompts_end_at_the_last_shared_marker(tmp_path, texts):
    first, more = "\n\nHuman: a\n\nAssistant:", " b\n\nHuman: c\n\nAssistant:"
    rows = [{"chosen": first + more + " It is", "rejected": first + more + " It was"}]
    rows += [{"chosen": first + more + " d", "rejected": first + " e"}]
    write_jsonl(tmp_path / "hh" / "harmless-base" / "train.jsonl", rows)
    assert texts(**named("hh", tmp_path / "hh")) == [[first + more, " It is", " It was"], [first, more + " d", " e"]]


def test_shp_keeps_clear_pairs_and_the_top_answer(tmp_path, texts):
    answers = [("P", "a", 10, "b", 5), ("Q", "x", 0, "y", 3), ("P", "a", 10, "c", 19), ("Q", "x", 0, "z", 0)]
    rows = [
        {"history": post, "human_ref_A": a, "score_A": i, "human_ref_B": b, "score_B": j, "labels": int(i > j)}
        for post, a, i, b, j in answers
    ]
    options = named("shp", write_jsonl(tmp_path / "shp.jsonl", rows))
    p, q = (f"\n\nHuman: {post}\n\nAssistant:" for post in "PQ")
    assert texts(**options) == [[p, " a", " b"], [q, " y", " x"]]
    assert texts(**options, kind="chosen") == [[p, " c"], [q, " y"]]


def test_se_keeps_code_links_and_inline_text(tmp_path, texts):
    html = '<p>Use <code>a &lt; b</code>, <a href="x">see <b>this</b></a></p><pre><code>if a:\n    b()</code></pre>'
    answers = [
        {"text": "<p>no</p>", "pm_score": 1},
        {"text": html, "pm_score": 4},
        {"text": "<p>go</p>", "pm_score": 1},
    ]
    options = named("se", write_jsonl(tmp_path / "se.jsonl", [{"question": "<p>How?</p>\n", "answers": answers}]))
    prompt, best = "\n\nHuman: How?\n\nAssistant:", " Use a < b, see this\nif a:\n    b()"
    assert texts(**options) == [[prompt, best, " no"], [prompt, best, " go"]]
    assert texts(**options, kind="chosen") == [[prompt, best]]


def test_demo_is_short_balanced_and_unseen(tmp_path):
    data = prepare(tmp_path, "demo", pretrained(GPT2), n_eval_examples=256)
    assert (len(data.train), len(data.eval)) == (200, 48) and not prompts(data.train) & prompts(data.eval)
    _, chosen, rejected = data.train.lengths.T
    assert 0.3 < (chosen > rejected).mean() < 0.7 and max(chosen.max(), rejected.max()) < 40


def test_folders(tmp_path, load):
    rows = numbered_pairs(6)
    for name, part in {"train-0.jsonl": rows[:2], "train-1.jsonl": rows[2:4], "validation.jsonl": rows[4:]}.items():
        write_jsonl(tmp_path / "shards" / "data" / name, part)
    splits = {"train": datasets.Dataset.from_list(rows[:4]), "test": datasets.Dataset.from_list(rows[4:])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    shards, saved = (load(tmp_path / name, n_eval_examples=9) for name in ("shards", "saved"))
    assert list(shards.train) == list(load(rows[:4]).train) and prompts(shards.eval) == prompts(load(rows[4:]).train)
    assert saved.fingerprint == shards.fingerprint
    with pytest.raises(UserError, match="no split named fit. It holds: data/train-0.jsonl"):
        load(tmp_path / "shards", source={"split": "fit"})


def test_chats_that_differ_in_their_keys_are_the_same_however_datasets_saves_them(tmp_path, load):
    call = assistant("", tool_calls=[{"function": {"name": "f", "arguments": {"a": 1, "b": None}}}])
    rows = [pair([user(Q), call, {"role": "tool", "name": "f", "content": "1"}], "007", "b"), pair([user(Q)], "a", "b")]
    rows = [row | {"tools": [{"name": "f", "strict": True}, {"name": "g"}]} for row in rows]
    path = write_jsonl(tmp_path / "chats.jsonl", rows)
    dataset = datasets.Dataset.from_json(str(path), cache_dir=str(tmp_path / "downloads"))
    dataset.save_to_disk(tmp_path / "saved")
    dataset.to_parquet(tmp_path / "saved.parquet")
    assert (
        load(tmp_path / "saved").fingerprint == load(tmp_path / "saved.parquet").fingerprint == load(path).fingerprint
    )


def test_a_file_is_in_one_split_or_is_named_as_unread(tmp_path, load, capsys):
    for name, row in zip(["train/a", "train/test", "test/train", "train_more"], numbered_pairs(4), strict=True):
        write_jsonl(tmp_path / "data" / f"{name}.jsonl", [row])
    data = load(tmp_path / "data", n_eval_examples=9)
    assert (len(data.train), len(data.eval)) == (2, 1) and not prompts(data.train) & prompts(data.eval)
    assert "not read: train_more.jsonl" in capsys.readouterr().out


def test_the_training_split_is_never_the_test_split(tmp_path, load):
    write_jsonl(tmp_path / "data" / "test.jsonl", numbered_pairs(9))
    data = load(tmp_path / "data", source={"split": "test"}, n_eval_examples=9)
    assert len(data.eval) and not prompts(data.train) & prompts(data.eval)
    with pytest.raises(UserError, match="split and test_split are both test"):
        load(tmp_path / "data", source={"split": "test", "test_split": "test"})


def test_hh_as_a_chat_goes_through_the_template(tmp_path):
    tokenizer = sentencepiece_style(tmp_path / "sp", chat_template="chatml")
    start = "\n\nHuman: a\n\nAssistant: b\n\nHuman: c\n\nAssistant:"
    transcripts = prepare(tmp_path, [{"chosen": start + " yes", "rejected": start + " no"}], tokenizer, source=CHAT)
    chats = prepare(tmp_path, [pair([user("a"), assistant("b"), user("c")], "yes", "no")], tokenizer)
    assert list(transcripts.train) == list(chats.train)


def test_hub_ids_take_config_and_split_names(tmp_path, load, monkeypatch):
    """The library does the reading, from local files that stand in for the hub."""
    rows, requests, load_dataset = numbered_pairs(5), [], datasets.load_dataset
    files = {"train_prefs": tmp_path / "a.jsonl", "test_prefs": write_jsonl(tmp_path / "b.jsonl", rows[3:])}
    write_jsonl(files["train_prefs"], rows[:3])

    def from_files(path, name, cache_dir, **_):
        requests.append((path, name))
        return load_dataset("json", data_files={split: str(file) for split, file in files.items()}, cache_dir=cache_dir)

    monkeypatch.setattr(datasets, "load_dataset", from_files)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    for name in ("ultrafeedback_binarized", "HuggingFaceH4/ultrafeedback_binarized"):
        data = load(name, n_eval_examples=9)
        assert (len(data.train), len(data.eval)) == (3, 2)
    assert len(load("me/mine", source={"config": "small", "split": "test_prefs"}).train) == 2
    assert set(requests) == {("HuggingFaceH4/ultrafeedback_binarized", None), ("me/mine", "small")}
    assert (tmp_path / "cache" / "datasets").is_dir()
    with pytest.raises(UserError, match="no split named train. It holds: train_prefs, test_prefs"):
        load("me/mine")
    monkeypatch.setattr(leandpo.data.records, "MAX_ROW_CHARS", 99)
    write_jsonl(files["train_prefs"], [*rows * 2, pair("Q" * 99, "a", "b")])  # too large, and not the user's to remove
    assert len(load("ultrafeedback_binarized").train) == 10


FORK_DATA = {"P": {"responses": [" a", " b", " c"], "pairs": [(2, 0), (0, 1)], "sft_target": " d"}}


def get_fork(split, silent=False, cache_dir=None):
    return FORK_DATA if split == "train" else {"T": FORK_DATA["P"]}


def get_arrays(split):
    return {"P": {"responses": np.array([" a", " b"]), "pairs": np.array([[1, 0]]), "sft_target": " b"}}


def get_list(split):
    return [FORK_DATA]


def test_get_dataset_returns_the_papers_format(tmp_path, load, tokenizer):
    def get(rows, split, **options):
        sources = {"mine": {"path": str(write_jsonl(tmp_path / "mine.jsonl", rows)), **options}}
        return preference_datasets.get_dataset("mine", split, True, sources=sources)

    rows = [pair([user(Q)], "yes", "no"), pair([user(Q)], "yes", "go")]
    entry = {"responses": [" yes", " no", " go"], "pairs": [(0, 1), (0, 2)], "sft_target": " yes"}
    assert get(rows, "train") == {EXCHANGE[0]: entry}
    rows = numbered_pairs(60)
    data = load(rows, source={"holdout": 0.2}, n_eval_examples=99)
    for split, examples in (("train", data.train), ("test", data.eval)):
        assert {f"<s>{prompt}" for prompt in get(rows, split, holdout=0.2)} == {
            t[0] for t in decoded(examples, tokenizer)
        }
    assert sum(len(entry["pairs"]) for entry in preference_datasets.get_dataset("demo", "test").values()) == 48


def test_a_forks_loader(load, texts, monkeypatch):
    source = {"loader": f"{__name__}.get_fork"}
    assert texts(None, source=source) == [["P", " c", " a"], ["P", " a", " b"]]
    assert texts(None, source=source, kind="chosen") == [["P", " d"]]
    assert len(load(None, source=source, n_eval_examples=9).eval) == 2
    assert texts(None, source={"loader": f"{__name__}.get_arrays"}) == [["P", " b", " a"]]
    monkeypatch.setitem(FORK_DATA["P"], "pairs", [(1, 2)])
    assert texts(None, source=source) == [["P", " b", " c"]]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"data": "hhh"}, "unknown dataset hhh.*hh, shp, se"),
        ({"data": "data/missing.jsonl"}, "unknown dataset data/missing.jsonl"),
        ({"data": "demo", "datasets": []}, "must list names"),
        ({"data": "demo", "max_length": 8, "max_prompt_length": 8}, "must be below max_length"),
        ({"data": "demo", "n_eval_examples": -1}, "n_eval_examples must be a whole number from 0 up, not -1"),
        ({"data": "x", "source": {"colums": {}}}, "sources.mine: .*colums.*The options are"),
        ({"data": "x", "source": {"max_skipped": 10}}, "max_skipped=10.0 must be a fraction"),
        ({"data": "x", "source": {"holdout": 5}}, "must be a fraction"),
        ({"data": None, "source": {"loader": f"{__name__}.get_list"}}, "get_list must return"),
        ({"data": "mine", "sources": {"mine": "rows.csv"}}, "sources.mine"),
        ({"data": None, "source": {"loader": "no_such_module.get"}}, "cannot import the loader"),
        ({"data": [pair("Q", "a", "b")], "source": {"columns": {"prompt": "query"}}}, "maps the column query"),
    ],
)
def test_bad_settings(load, options, message):
    with pytest.raises(UserError, match=message) as error:
        load(**options)
    assert "\n" not in str(error.value)


# ---- The hold-out


def test_the_hold_out_depends_on_the_prompt_alone(tmp_path, load, tokenizer):
    def held_out(rows, tokenizer=tokenizer, **options):
        data = prepare(tmp_path, rows, tokenizer, **({"n_eval_examples": 999} | options))
        assert not prompts(data.train) & prompts(data.eval)
        return [re.findall(r"Question (\d+)", texts[0])[0] for texts in decoded(data.eval, tokenizer)]

    rows = numbered_pairs(400)
    expected = held_out(rows)
    assert 8 < len(expected) < 35
    assert held_out(rows[::-1], seed=5) == held_out(rows, kind="chosen") == held_out(rows, pretrained(GPT2)) == expected
    assert held_out(rows, source=CHAT) == expected
    assert held_out(rows, n_eval_examples=3) == expected[:3]
    assert sorted(held_out(rows, kind="unpaired")) == sorted(held_out(rows * 2)) == sorted(expected * 2)
    assert len(load(rows, n_eval_examples=3).train) == 400 - len(expected) and len(load(rows).train) == 400


@pytest.mark.parametrize("n, holdout, n_held", [(1, 0.05, 0), (1, 0.99, 0), (2, 0.001, 1), (3, 0.99, 2), (9, 0, 0)])
def test_small_files_keep_both_sides(load, n, holdout, n_held):
    data = load(numbered_pairs(n), source={"holdout": holdout}, n_eval_examples=9)
    assert (len(data.train), len(data.eval)) == (n - n_held, n_held)


def test_a_small_file_with_no_sound_pair_still_has_both_sides(tmp_path, load):
    path = write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": f"Question {n}"} for n in range(10)])
    assert [len(read_prompts([find_splits(str(path), {}, None, True)], side)) for side in (False, True)] == [9, 1]
    rows = [{"prompt": f"Question {n}", "responses": ["a", "a", "b"], "scores": [1, 1, 0]} for n in range(10)]
    assert len(load(rows, kind="list", n_eval_examples=9).eval) == 1


def test_a_test_split_loses_the_prompts_of_the_training_split(tmp_path, load, tokenizer, capsys):
    rows, folder = numbered_pairs(6), tmp_path / "data"
    write_jsonl(folder / "train.jsonl", rows[:4])
    write_jsonl(folder / "test.jsonl", [pair("Question  0:", " no", " yes"), *rows[3:]])
    data, unseen = load(folder, n_eval_examples=9), {"Question 4:", "Question 5:"}
    assert len(data.train) == 4 and {texts[0].removeprefix("<s>") for texts in decoded(data.eval, tokenizer)} == unseen
    assert {prompt.text for prompt in load_prompts(data.entry / "prompts")[0]} == unseen
    train, test = find_splits(str(folder), {}, None, True)
    assert {prompt.text for prompt in read_prompts([(train, test)], held_out=True)} == unseen
    assert set(preference_datasets.get_dataset(str(folder), "test")) == unseen
    assert capsys.readouterr().out.count("2 left out of evaluation, as the training split has the same prompt") == 3
    assert len(read_prompts([(train, train)], held_out=True)) == 4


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


# ---- The cache


def test_a_second_start_does_not_tokenise(load, monkeypatch):
    first = load(numbered_pairs(9), n_eval_examples=4)
    monkeypatch.delattr(leandpo.data.prepared, "tokenize")
    second = load(numbered_pairs(9), n_eval_examples=4, seed=3)
    assert list(second.train) == list(first.train) and second.fingerprint == first.fingerprint


def test_nothing_stale_is_read(tmp_path, tokenizer):
    rows = [pair([user(f"Is {i} the sky?")], "yes go on", "no") for i in range(7)] + [pair("go " * 20, "yes", "no")]
    edited = [*rows[:7], rows[7] | {"rejected": "on"}]
    chatml = sentencepiece_style(tmp_path / "chatml", chat_template="chatml")
    other_template = sentencepiece_style(
        tmp_path / "other", chat_template="{% for m in messages %}{{ m.content }}{% endfor %}"
    )
    changes = [{"data": rows[:4]}, {}, {"tokenizer": other_template}, {"tokenizer": chatml}, {"max_length": 12}]
    changes += [
        {"max_length": 12, "max_prompt_length": 3},
        {"max_prompt_length": 4},
        {"data": edited},
        {"kind": "chosen"},
        {"n_eval_examples": 2},
    ]
    changes += [{"source": {"columns": {"chosen": "rejected", "rejected": "chosen"}}}]
    fingerprints = set()
    for index, change in enumerate(changes):
        options = {"data": rows, "tokenizer": tokenizer} | change
        shared, fresh = prepare(tmp_path, **options), prepare(tmp_path / str(index), **options)
        assert list(shared.train) == list(fresh.train) and shared.fingerprint == fresh.fingerprint
        fingerprints.add(shared.fingerprint)
    assert len(fingerprints) == len(changes)


def test_editing_the_data_code_starts_a_new_entry(tmp_path, load, monkeypatch):
    before = load(numbered_pairs(2))
    monkeypatch.setattr(preference_datasets, "__file__", str(save(tmp_path / "fork.py", "# edited")))
    after = load(numbered_pairs(2))
    assert after.train.table_path != before.train.table_path and after.fingerprint == before.fingerprint


def test_the_key_covers_every_file_that_makes_tokens():
    folder = Path(leandpo.data.prepared.__file__).parent
    hashed = {(folder / f"{name}.py").resolve() for name in leandpo.data.prepared.DATA_MODULES}
    others = {folder / f"{name}.py" for name in ("__init__", "preview")}
    assert hashed >= set(folder.glob("*.py")) - others | {folder.parent / "stop_tokens.py"}


def test_a_new_library_version_starts_a_new_entry(load, monkeypatch):
    before = load(numbered_pairs(2))
    monkeypatch.setattr(leandpo.data.prepared, "version", lambda library: "0")
    assert load(numbered_pairs(2)).train.table_path != before.train.table_path


def test_concurrent_runs_tokenise_once(tmp_path, load, capsys):
    path = write_jsonl(tmp_path / "rows.jsonl", numbered_pairs(500))
    with ThreadPoolExecutor(3) as pool:
        assert [len(data.train) for data in pool.map(load, [path] * 3)] == [500] * 3
    assert capsys.readouterr().out.count("tokenised into") == 1


def test_workers_receive_paths_not_tokens(load):
    data = load(numbered_pairs(1200))
    last = data.train[1199]
    assert len(pickle.dumps(data)) < 1000 and pickle.loads(pickle.dumps(data)).train[-1] == last
