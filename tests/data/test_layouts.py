"""Every layout and dialect to the same tokens, and no row without its prompt."""

import json
from itertools import product

import numpy as np
import pytest
from data_helpers import SMOLLM, assistant, pair, pretrained, read, user, write_jsonl
from helpers import REAL_DATA, ROOT, needs_real_data

from leandpo.data import layouts
from leandpo.data.conversations import joined
from leandpo.errors import UserError

Q, CHAT = "Is it blue?", {"chat": True}
EXCHANGE = [f"\n\nHuman: {Q}\n\nAssistant:", " yes", " no"]
YES, NO = [user(Q), assistant("yes")], [user(Q), assistant("no")]
TRANSCRIPTS = {"chosen": EXCHANGE[0] + " yes", "rejected": EXCHANGE[0] + " no"}
ANSWERS = [{"answer": "no", "score": 1, "rank": 2.0}, {"answer": "yes", "score": 2, "rank": 1.0}]
SUMMARIES = {"info": {"post": Q, "title": "Sky"}, "summaries": [{"text": "no"}, {"text": "yes"}], "choice": 1}
OF_SUMMARIES = {"prompt": "info.post", "response_0": "summaries.0.text", "response_1": "summaries.1.text"}


def valued(role, *parts):
    return {"role": role, "content": [{"type": kind, "value": value} for kind, value in parts]}


def arena(questions, first, second, winner, spell=json.dumps):
    texts = {"prompt": spell(questions), "response_a": spell(first), "response_b": spell(second)}
    return texts | {f"winner_{side}": int(side == winner) for side in ("model_a", "model_b", "tie")}


def mapped(**columns):
    return CHAT | {"columns": columns}


def sides(first, second, **more):
    return {"prompt": Q, f"response_{first}": "no", f"response_{second}": "yes", **more}


ASKED = valued("user", ("text", "Is it "), ("text", "blue?"))
SAME_PAIR = {
    "text": (pair(*EXCHANGE), {}),
    "wrapped text": (pair(Q, "yes", "no"), CHAT),
    "transcripts": (TRANSCRIPTS, {}),
    "wrapped transcripts": (TRANSCRIPTS, CHAT),
    "wrapped transcript prompt": (pair(*EXCHANGE), CHAT),
    "text parts": (pair([user([{"type": "text", "text": Q}])], [assistant([{"text": "yes"}])], "no"), {}),
    "a role with spaces": (pair([{"role": " User ", "content": Q}], "yes", "no"), {}),
    "conversations": ({"chosen": YES, "rejected": NO}, {}),
    "prompt repeated": (pair(Q, YES, NO), {}),
    "messages repeated": (pair([user(Q)], YES, NO), {}),
    "messages end with the reply": ({"messages": YES, "chosen": "yes", "rejected": "no"}, {}),
    "beside another answer": (pair(*EXCHANGE, messages=json.dumps([user(Q), assistant("It is")]), question="it"), {}),
    "empty history": (pair(Q, "yes", "no", history=[]), {}),
    "only history": ({"history": [user(Q)], "chosen": "yes", "rejected": "no"}, {}),
    "scored answers": ({"question": Q, "answers": ANSWERS}, {}),
    "system and question": ({"system": "", "question": Q, "chosen": "yes", "rejected": "no"}, {}),
    "NaN": ({"instruction": Q, "chosen": "yes", "rejected": "no"} | dict.fromkeys(["system", "input"], np.nan), {}),
    "no media": (pair(*EXCHANGE, images=[], image=None, has_image=False, n_images=0, video_id="x"), {}),
    "dropped media": (pair(Q, "yes", "no", images=["a.png"]), mapped(images=None)),
    "ShareGPT": (pair([{"from": "human", "value": Q}], {"from": "gpt", "value": "yes"}, "no"), {}),
    "OpenAI": ({"input": {"messages": [user(Q)]}, "preferred_output": YES[1:], "non_preferred_output": NO[1:]}, {}),
    "ms-swift": ({"messages": YES, "rejected_response": "no"}, {}),
    "ms-swift, whole": ({"messages": YES, "rejected_messages": NO}, {}),
    "ms-swift, older": ({"prompt": [user(Q)], "response": "yes", "rejected_response": "no"}, {}),
    "LLaMA-Factory": ({"chosen_messages": [ASKED, YES[1]], "rejected_messages": [ASKED, NO[1]]}, {}),
    "Arena": (arena([Q], ["no"], ["yes"], "model_b"), {}),
    "Arena, as lists": (arena([Q], ["yes"], ["no"], "model_a", list), {}),
    "winner b": (sides("a", "b", winner="model_b"), CHAT),
    "winner 1 of 0 and 1": (sides(0, 1, label=1), CHAT),
    "winner 1 of 1 and 2": (sides(2, 1, label=1), CHAT),
    "two scores": (sides("a", "b", score_a="9", score_b="10"), CHAT),
    "two ranks": (sides("a", "b", x="2", y="1"), mapped(score_a="-x", score_b="-y")),
    "signed": ({"context": [user(Q)], "response1": "yes", "response2": "no", "overall_preference": -2}, {}),
    "score list": ({"prompt": Q, "responses": ["no", "yes"], "scores": [-1, 0.5]}, CHAT),
    "best first": ({"prompt": Q, "responses": ["yes", "no"]}, CHAT | {"best_first": True}),
    "mapped": ({"Q": Q, "good": "yes", "prompt": "no"}, mapped(prompt="Q", chosen="good", rejected="prompt")),
    "ranks in JSON": ({"prompt": Q, "all": json.dumps(ANSWERS)}, mapped(responses="all.answer", scores="-all.rank")),
    "fields": (SUMMARIES, mapped(**OF_SUMMARIES)),
    "the last": ({"L": {"A B": Q}, "d": ["no", "yes"]}, mapped(prompt="l.A B", chosen="d.-1", rejected="d.0")),
    "odd names": ({"a.b": Q, "a": {"b": "x"}, "+": "yes", "-": "no"}, mapped(prompt="a.b", chosen="+", rejected="-")),
}


@pytest.mark.parametrize("layout", SAME_PAIR)
def test_every_layout_gives_the_same_tokens(load, tokenizer, layout):
    row, source = SAME_PAIR[layout]
    prompt = tokenizer.encode(EXCHANGE[0])
    chosen, rejected = (tokenizer.encode(EXCHANGE[0] + reply + "</s>")[len(prompt) :] for reply in EXCHANGE[1:])
    assert [(e.prompt, e.responses) for e in load([row], source=source).train] == [(prompt, [chosen, rejected])]
    assert [(e.prompt, e.responses) for e in load([row], source=source, kind="chosen").train] == [(prompt, [chosen])]


SYSTEM, BEFORE = {"role": "system", "content": "S"}, [user(Q), assistant("a")]


@pytest.mark.parametrize(
    "row",
    [
        pair([SYSTEM, *BEFORE, user(Q)], BEFORE + YES, BEFORE + NO),
        pair([SYSTEM, user(Q)], BEFORE + YES, BEFORE + NO),
        pair([], [SYSTEM, *BEFORE, *YES], [SYSTEM, *BEFORE, *NO], system="S"),
        pair(Q, YES, NO, system=[{"type": "text", "text": "S"}], history=[[Q, "a"]]),
        TRANSCRIPTS | {"system": "S", "history": BEFORE},
        {"system": "S"} | {side: f"{EXCHANGE[0]} a{text}" for side, text in TRANSCRIPTS.items()},
        {"system": "S"} | arena([Q, Q], ["a", "yes"], ["a", "no"], "model_a"),
    ],
)
def test_no_part_of_a_prompt_is_lost_or_doubled(texts, row):
    assert texts([row]) == [[f"\n\nSystem: S{EXCHANGE[0]} a{EXCHANGE[0]}", " yes", " no"]]


def test_joining_agrees_with_trying_every_overlap():
    conversations = [[user(word) for word in words] for n in range(6) for words in product("ab", repeat=n)]
    for first, second in product(conversations, repeat=2):
        is_inside = any(second[start : start + len(first)] == first for start in range(len(second)))
        overlap = max(n for n in range(len(first) + 1) if first[len(first) - n :] == second[:n])
        assert joined(first, second) == (second if is_inside else first + second[overlap:])


ALIKE = {"chosen": "It is 4", "rejected": "It is 5"}
MORE = f" a{EXCHANGE[0]} b"
LISTS, PLAIN = ['["red", "tan"]', '["red"]'], {"chosen": "go on", "rejected": "go no"}
HTML = '<p>Use <code>a &lt; b</code>, <a href="x">see <b>it</b></a><!-- c --></p><pre><code>if a:\n    b()</code></pre>'
POST = {
    "question": "<p>Is it blue?</p>\n",
    "answers": [{"text": "<p>no</p>", "pm_score": 1}, {"text": HTML, "pm_score": 4}],
}
SHP = [
    {"history": Q, "human_ref_A": a, "score_A": i, "human_ref_B": b, "score_B": j, "labels": int(i > j)}
    for a, i, b, j in [("a", 10, "b", 5), ("x", 0, "y", 3), ("a", 10, "c", 19), ("x", 0, "z", 0)]
]
LABELLED = [{"prompt": "Q", "completion": f" {it}", "label": it, "rejected_response": "b"} for it in ("TRUE", False, 1)]
READ_AS = {  # rows, the kind of example, and the examples' texts
    "an input": (
        [{"instruction": "Do", "input": "it", "output": "a"}],
        "chosen",
        [["\n\nHuman: Do\n\nit\n\nAssistant:", " a"]],
    ),
    "an id beside whole texts": ([ALIKE | {"id": "a-1", "start": "It is"}], "pairs", [["It is", " 4", " 5"]]),
    "late": ([PLAIN] * 100 + [pair("Q:", " a", " b")], "pairs", [["go", " on", " no"]] * 100 + [["Q:", " a", " b"]]),
    "a list as the answer": ([arena("List two:", *LISTS, "model_a", str)], "pairs", [["List two:", *LISTS]]),
    "messages as text": ([{"text": YES}, {"text": "go on"}], "chosen", [EXCHANGE[:2], ["", "go on"]]),
    "no rejected reply": ([{"messages": YES, "rejected_response": None}], "chosen", [EXCHANGE[:2]]),
    "labels": (LABELLED, "chosen", [["Q", " TRUE"], ["Q", " 1"]]),
    "steps": (
        [pair("Q", "a", "b", initial_reason_steps=it) for it in ("1:\n", "")],
        "pairs",
        [["Q\n1:\n", "a", "b"], ["Q", "a", "b"]],
    ),
    "hh": ([TRANSCRIPTS | {"chosen": EXCHANGE[0] + MORE}], "pairs", [[EXCHANGE[0], MORE, " no"]]),
    "shp's clear pairs": (SHP, "pairs", [[EXCHANGE[0], " a", " b"], [EXCHANGE[0], " y", " x"]]),
    "shp's top answer": (SHP, "chosen", [[EXCHANGE[0], " c"]]),
    "se": ([POST], "pairs", [[EXCHANGE[0], " Use a < b, see it\nif a:\n    b()", " no"]]),
}


@pytest.mark.parametrize("case", READ_AS)
def test_what_rows_are_read_as(texts, case):
    rows, kind, expected = READ_AS[case]
    assert texts(rows, kind=kind) == expected


UNUSABLE = {
    "messages": ({"conversation": [user("Sum")], "chosen": "4", "rejected": "5"}, "one of conversation"),
    "messages, and answers that begin alike": (ALIKE | {"conversation": [user("2+2?")]}, "one of conversation"),
    "a text, and answers that begin alike": (ALIKE | {"query": "Add two and two"}, "one of query"),
    "an object": (ALIKE | {"task": {"text": "Add two and two"}}, "one of task"),
    "no spaces": (ALIKE | {"query": "你好"}, "one of query"),
    "a history with no question": (ALIKE | {"history": [["Hi there", "Hello"]]}, "one of history"),
    "replies as messages": ({"dialog": [user("2+2?")], "chosen": [assistant("4")], "rejected": "5"}, "empty prompt"),
    "a passage": ({"instruction": "Who?", "context": "Ann did.", "response": "Ann"}, "its context would not be read"),
    "passages": (ALIKE | {"question": "Who?", "context": ["Ann did.", "Or Bob."]}, "its context would not be read"),
    "an input": (ALIKE | {"prompt": "Sum up: ", "input": "A passage"}, "its input would not be read"),
    "earlier turns": (ALIKE | {"prompt": "So?", "messages": [user("Add two"), assistant("4")]}, "its messages would"),
    "beside a text": ({"prompt": "Sky:", "text": " blue"}, "its prompt would not be read"),
    "beside a chat": ({"prompt": "A passage", "messages": YES}, "its prompt would not be read"),
    "an instruction of messages": ({"instruction": YES, "input": "x", "output": "a"}, "instruction holds messages"),
    "an input of messages": ({"instruction": Q, "input": [user("x")], "output": "a"}, "input holds messages"),
    "a post of messages": (SHP[0] | {"history": [user(Q)]}, "history holds messages"),
    "a doubled prompt": (pair("Sky:", "Sky: blue", "Sky: red"), "the responses start with the prompt again"),
    "a begun reply": (pair([user(Q), assistant("Let me see:")], " 5", " 6"), "a reply that has begun"),
    "Arena's tie": (arena([Q], ["a"], ["b"], "tie"), "skipped, tied"),
    "Arena's null": (arena([Q], ["a"], [None], "model_a"), "missing value"),
    "Arena's early fork": (arena([Q, Q], ["a", "b"], ["c", "d"], "model_a"), "a turn that is not the assistant's"),
    "Arena's short list": (arena([Q, Q], ["a", "b"], ["c"], "model_a"), "not JSON, or differ in length"),
    "Arena's Python": (arena([Q], ["a"], ["b"], "model_a") | {"response_b": "['b']"}, "not JSON, or differ in length"),
    "many responses": ({"prompt": Q, "responses": ["a"] * 1001, "scores": [0] * 1001}, "over 1,000 responses"),
    "many tags": (POST | {"question": "<div><p></p>x" * 100_000}, "over 20,000 HTML tags"),
    "images": (pair(Q, "a", "b", images=["a.png"]), "only text can be trained on"),
    "audio": (pair(Q, "a", "b", Audio={"array": [0.1]}), "only text can be trained on"),
    "a video's path": (pair(Q, "a", "b", chosen_video_path="a.mp4"), "only text can be trained on"),
    "bytes": (pair(Q, "a", "b", scan={"bytes": None, "path": "a.png"}), "only text can be trained on"),
    "a message's images": (pair([user(Q) | {"images": ["aGk="]}], "a", "b"), "only text can be trained on"),
    "an image part": (pair([user([{"type": "image", "text": ""}])], "a", "b"), "only text can be trained on"),
    "an image's value": (pair([valued("user", ("image_url", "a.png"))], "a", "b"), "only text can be trained on"),
}


@pytest.mark.parametrize("case", UNUSABLE)
def test_a_row_never_trains_as_less_than_it_holds(load, case):
    row, message = UNUSABLE[case]
    with pytest.raises(UserError, match=message):
        load([row], kind="chosen")


def test_a_transcript_is_not_closed_where_it_has_begun_a_reply_and_keeps_its_tools(load, texts):
    with pytest.raises(UserError, match="a reply that has begun"):
        load([pair(EXCHANGE[0] + " Let me see:", " 5", " 6")], source=CHAT)
    assert "mix" in texts([TRANSCRIPTS | {"tools": [{"name": "mix"}]}])[0][0]


def test_a_field_that_one_row_lacks_is_counted_and_one_that_all_lack_is_refused(tmp_path):
    lacking = [{}, {"info": {"article": Q}}, {"info": None}, {"summaries": [{"text": "a"}]}]
    path = write_jsonl(tmp_path / "rows.jsonl", [SUMMARIES | change for change in lacking])
    report = read(path, columns=OF_SUMMARIES)[1].describe("")
    assert report.endswith("(ignored: info.title)\n  3 skipped, missing value: rows 2, 3, 4")
    with pytest.raises(UserError, match="maps the field info.body, but info holds {'post'"):
        read(path, columns=OF_SUMMARIES | {"prompt": "info.body"})


SCHEMA = {"name": "mix", "description": "Mix two paints", "parameters": {"type": "object", "properties": {}}}
CALLS = [{"name": "mix", "arguments": {"a": "blue", "b": "yellow"}}, {"name": "mix", "arguments": {"a": "red"}}]
CALLS_AS_TEXT = [call | {"arguments": json.dumps(call["arguments"])} for call in CALLS]


def called(calls):
    return assistant("", tool_calls=[{"type": "function", "function": each} for each in calls])


def sharegpt(value):
    return {"from": "function_call", "value": value if isinstance(value, str) else json.dumps(value)}


DIALECTS = [  # a reply, and the same in OpenAI's form
    (sharegpt(CALLS[0]), called(CALLS[:1])),
    (sharegpt(CALLS_AS_TEXT), called(CALLS)),
    ({"from": "function_call", "value": CALLS[0]}, called(CALLS[:1])),
    (sharegpt(json.dumps(CALLS[0]).replace("arguments", "parameters")), called(CALLS[:1])),
    ([{"role": "tool_call", "content": json.dumps(each)} for each in CALLS], called(CALLS)),
    (valued("assistant", *[("tool_call", json.dumps(each)) for each in CALLS]), called(CALLS)),
    (assistant(None, function_call=CALLS_AS_TEXT[0]), called(CALLS[:1]) | {"function_call": CALLS_AS_TEXT[0]}),
    (assistant(None, tool_calls=CALLS_AS_TEXT), assistant("", tool_calls=CALLS)),
    (valued("assistant", ("reasoning", "Hm."), ("text", "a")), assistant("a", reasoning_content="Hm.")),
    *[(sharegpt(bad), assistant(bad)) for bad in ['{"name": "mix", "arguments": {', "[]", '{"name": "f", "a": 1}']],
]


@pytest.mark.parametrize("reply, expected", DIALECTS)
@pytest.mark.parametrize("tools", [json.dumps([SCHEMA]), [{"type": "function", **SCHEMA}]], ids=["bare", "flat"])
def test_calls_and_tools_become_openais_and_a_malformed_call_stays_text(tmp_path, reply, expected, tools):
    prompt = [user(Q), {"from": "observation", "value": "green"}]
    (record,), _ = read(write_jsonl(tmp_path / "rows.jsonl", [pair(prompt, reply, "no", tools=tools)]))
    assert record.texts[0] == [expected] and record.prompt[1] == {"role": "tool", "content": "green"}
    assert record.tools == [{"type": "function", "function": SCHEMA}]


AMBIGUOUS = {
    "helpsteer.jsonl": ("helpfulness, correctness", {"columns": {"score": "helpfulness"}}),
    "pku_saferlhf.jsonl": ("better_response_id, safer_response_id", {"columns": {"winner": "safer_response_id"}}),
    "sparse_feedback_rankings.csv": (
        "header",
        {"header": ["instruction", "input", "response_a", "response_b", "winner"]},
    ),
}


@needs_real_data
@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(REAL_DATA.glob("layouts/*")), ids=lambda path: path.name)
def test_public_files_are_read_whole_under_the_defaults(load, path):
    choice, source = AMBIGUOUS.get(path.name, (None, {}))
    kind, tokenizer = "unpaired" if "kto" in path.name else "pairs", pretrained(SMOLLM)
    if choice:
        with pytest.raises(UserError, match=f"{path.name}.*{choice}"):
            load(path, tokenizer, kind=kind)
    examples = load(path, tokenizer, kind=kind, source=source, model={"name_or_path": SMOLLM}).train
    assert len(examples) >= 16
    for example in examples:
        assert tokenizer.decode(example.prompt).endswith("<|im_start|>assistant\n")
        assert example.responses[0][-1] == tokenizer.eos_token_id


def test_the_manuals_own_layout(texts, monkeypatch):
    monkeypatch.setattr(layouts, "LAYOUTS", list(layouts.LAYOUTS))
    blocks = (ROOT / "docs/data.md").read_text().split("```")
    exec(next(block for block in blocks if "LAYOUTS.insert" in block).removeprefix("python"), {})
    assert texts([{"prompt": "Q:", "before": " no", "after": " yes"}]) == [["Q:", " yes", " no"]]
