"""Other tools' layouts and dialects, fields that `columns` reaches, and rows built to be slow."""

import json
from itertools import product

import pyarrow
import pyarrow.parquet
import pytest
from data_helpers import assistant, decoded, pair, prepare, read, sentencepiece_style, user, write_jsonl

from leandpo.data.conversations import joined
from leandpo.data.html_text import html_to_text
from leandpo.data.prompts import HELD_OUT, load_prompts, read_prompts
from leandpo.data.records import Report, pool_scores
from leandpo.data.rows import Place
from leandpo.data.splits import find_splits
from leandpo.errors import UserError
from preview import pieces

Q, A, B = "Colour of grass?", "Green.", "Red."


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return sentencepiece_style(tmp_path_factory.mktemp("tokenizer"), prepend_scheme="never")


@pytest.fixture
def records(tmp_path):
    return lambda *rows, **source: read(write_jsonl(tmp_path / "rows.jsonl", rows), **source)[0]


@pytest.fixture
def notes(tmp_path):
    return lambda *rows, **source: read(write_jsonl(tmp_path / "rows.jsonl", rows), **source)[1].notes()


def compared(record):
    return [(record.prompt, record.responses[better], record.responses[worse]) for better, worse in record.pairs]


# ---- Template arguments


def test_template_arguments_are_read_from_any_format(tmp_path):
    given = [{"enable_thinking": False}, {"effort": "low"}, None]
    rows = [pair(Q, A, B, chat_template_kwargs=each) for each in given]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    as_text = [pair(Q, A, B, chat_template_kwargs=json.dumps(each)) for each in given]
    for path in (tmp_path / "rows.parquet", write_jsonl(tmp_path / "rows.jsonl", as_text)):
        found, report = read(path)
        assert [record.template_arguments for record in found] == [*given[:2], {}]
        assert report.columns == "prompt, chosen, rejected, chat_template_kwargs"
    with pytest.raises(UserError, match="row 1: chat_template_kwargs holds 'on', not a JSON object"):
        read(write_jsonl(tmp_path / "rows.jsonl", [pair(Q, A, B, chat_template_kwargs="on")]))


def test_scored_rows_are_compared_only_under_the_same_template_arguments(records):
    rows = [
        {"prompt": Q, "response": str(score), "score": score, "chat_template_kwargs": {"think": score % 2}}
        for score in range(4)
    ]
    pooled = pool_scores([(Place("", 1), record) for record in records(*rows)], "pairs", Report(""))
    assert [(record.responses, record.template_arguments) for _, record in pooled] == [
        (["2", "0"], {"think": 0}),
        (["3", "1"], {"think": 1}),
    ]


@pytest.mark.parametrize(
    "prompts",
    [
        [{"prompt": Q, "tools": [{"name": name}]} for name in "abc"],
        [{"prompt": f"a{gap}b"} for gap in (" ", "\n", "\n\n")],
    ],
    ids=["tools", "line breaks"],
)
def test_prompts_with_the_same_words_are_told_apart(tmp_path, tokenizer, prompts):
    rows = [row | {"response": f" {n}{score}", "score": score} for n, row in enumerate(prompts) for score in (0, 1)]
    pairs = [
        [text.strip()[:2] for text in each[1:]] for each in decoded(prepare(tmp_path, rows, tokenizer).train, tokenizer)
    ]
    assert pairs == [["01", "00"], ["11", "10"], ["21", "20"]]
    for given in (rows, prompts):
        splits = find_splits(str(write_jsonl(tmp_path / "asked.jsonl", given)), {}, None, False)
        asked = read_prompts([splits], held_out=False)
        assert len({prompt.key for prompt in asked}) == 3 and len({prompt.id for prompt in asked}) == 1
        assert {str(prompt.row.get("tools", prompt.text)) for prompt in asked} == {
            str(row.get("tools", row["prompt"])) for row in prompts
        }


def test_held_out_prompts_keep_their_template_arguments(tmp_path, tokenizer):
    rows = [pair([user(f"{i}?")], "yes", "no") for i in range(4)]
    with_arguments = [row | {"chat_template_kwargs": {"think": False}} for row in rows]
    folders = [
        prepare(tmp_path, each, tokenizer, n_eval_examples=9).entry / "prompts" for each in (rows, with_arguments)
    ]
    (plain,), (prompt,) = (load_prompts(folder)[0] for folder in folders)
    assert prompt.template_arguments == {"think": False} and prompt.id == plain.id
    write_jsonl(
        folders[0] / HELD_OUT, [{"id": plain.id, "text": plain.text, "chosen": "yes"}]
    )  # as earlier runs have it
    assert load_prompts(folders[0])[0] == [plain]


# ---- Tool calls

SCHEMA = {"name": "mix", "description": "Mix two paints", "parameters": {"type": "object", "properties": {}}}
CALLS = [{"name": "mix", "arguments": {"a": "blue", "b": "yellow"}}, {"name": "mix", "arguments": {"a": "red"}}]
CALLS_AS_TEXT = [call | {"arguments": json.dumps(call["arguments"])} for call in CALLS]


def openai_row(calls):
    reply = assistant(None, tool_calls=[{"type": "function", "function": call} for call in calls])
    return pair([user(Q)], [reply], B, tools=[{"type": "function", "function": SCHEMA}])


DIALECTS = {
    "ShareGPT": ({"from": "function_call", "value": json.dumps(CALLS[0])}, 1),
    "ShareGPT, several": ({"from": "function_call", "value": json.dumps(CALLS)}, 2),
    "ShareGPT, arguments as text": ({"from": "function_call", "value": json.dumps(CALLS_AS_TEXT)}, 2),
    "ShareGPT, an object": ({"from": "function_call", "value": CALLS[0]}, 1),
    "Llama 3": ({"from": "function_call", "value": json.dumps(CALLS[0]).replace("arguments", "parameters")}, 1),
    "a message for each": ([{"role": "tool_call", "content": json.dumps(call)} for call in CALLS], 2),
    "a part for each": ([assistant([{"type": "tool_call", "value": json.dumps(call)} for call in CALLS])], 2),
}


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("tools", [json.dumps([SCHEMA]), [{"type": "function", **SCHEMA}]], ids=["bare", "flat"])
def test_calls_and_tools_become_openais(records, dialect, tools):
    chosen, n_calls = DIALECTS[dialect]
    row = {"conversations": [{"from": "human", "value": Q}], "tools": tools, "chosen": chosen, "rejected": B}
    assert records(row) == records(openai_row(CALLS[:n_calls]))


def test_calls_in_the_prompt_give_the_same_tokens(tmp_path, tokenizer):
    start = openai_row(CALLS[:1])
    openai = start | pair([user(Q), *start["chosen"], {"role": "tool", "content": "green"}], A, B)
    result = {"role": "function", "content": "green"}
    older = openai | {"prompt": [user(Q), assistant(None, function_call=CALLS_AS_TEXT[0]), result]}
    flat = openai | {"prompt": [user(Q), assistant(None, tool_calls=CALLS_AS_TEXT[:1]), result]}
    turns = zip(["human", "function_call", "observation"], [Q, json.dumps(CALLS[0]), "green"], strict=True)
    sharegpt = pair([{"from": role, "value": value} for role, value in turns], A, B, tools=json.dumps([SCHEMA]))
    first, *others = prepare(tmp_path, [openai, older, flat, sharegpt], tokenizer).train
    assert others == [first] * 3 and "yellow" in tokenizer.decode(first.prompt)


@pytest.mark.parametrize("malformed", ['{"name": "mix", "arguments": {', '{"a": 1}', "[]", '{"name": "f", "a": 1}'])
def test_a_malformed_call_stays_text(records, malformed):
    (record,) = records(openai_row(CALLS) | {"rejected": {"from": "function_call", "value": malformed}})
    assert record.responses[1] == [assistant(malformed)]


def test_a_role_is_trimmed_and_one_that_the_template_does_not_know_is_skipped(tmp_path, tokenizer, records, capsys):
    rows = [pair([{"role": role, "content": Q}], A, B) for role in (" User ", "prompter")]
    assert records(rows[0])[0].prompt == [user(Q)] and len(prepare(tmp_path, rows, tokenizer).train) == 1
    assert "1 skipped, the chat template does not know the role prompter: row 2" in capsys.readouterr().out


# ---- Layouts that need no option


def arena(questions, first, second, winner, spell=json.dumps):
    texts = {"prompt": spell(questions), "response_a": spell(first), "response_b": spell(second)}
    return texts | {f"winner_{side}": int(side == winner) for side in ("model_a", "model_b", "tie")}


@pytest.mark.parametrize("spell", [json.dumps, list])
def test_arena_lists_are_turns(records, spell):
    row = arena(["Hey", Q], ["Hi.", B], ["Hi.", "Green.\nVoilà!"], "model_b", spell)
    expected = [([user("Hey"), assistant("Hi."), user(Q)], [assistant("Green.\nVoilà!")], [assistant(B)])]
    mapped = {"response_0": "response_a", "response_1": "response_b", "winner": "winner_model_b"}
    assert compared(*records(row)) == compared(*records(row, columns=mapped)) == expected


def test_arena_rows_that_are_no_pair_are_counted(notes):
    rows = [arena([Q], [A], [B], "tie"), arena([Q], [A], [None], "model_a")]
    assert notes(*rows, arena(["Hey", Q], ["Hi.", A], ["Yo.", B], "model_a")) == [
        "1 skipped, a turn that is not the assistant's would be scored (score_turns=all leaves it out): row 3",
        "1 skipped, missing value: row 2",
        "1 skipped, tied: row 1",
    ]


@pytest.mark.parametrize("second", ["[null]", None, "['Hi.', 'Red.']"])
def test_arena_lists_that_do_not_fit_are_never_trained_as_text(notes, second):
    row = arena(["Hey", Q], ["Hi.", A], [], "model_a") | {"response_b": second}
    assert notes(row) == ["1 skipped, lists of turns that are not JSON, or differ in length: row 1"]


def test_a_list_that_is_the_answer_stays_text(records):
    for prompt in ("List two colours.", "[" * 5000):
        (record,) = records(arena(prompt, '["red", "tan"]', '["red", "red"]', "model_a", str))
        assert compared(record) == [(prompt, '["red", "tan"]', '["red", "red"]')]


def test_shared_steps_end_a_plain_prompt_and_a_step_has_no_terminator(tmp_path, tokenizer):
    rows = [pair("Sky?", "blue", "red", initial_reason_steps=steps) for steps in ("1: go on\n2:\n", "")]
    examples = decoded(prepare(tmp_path, rows, tokenizer).train, tokenizer)
    assert examples == [["<s>Sky?\n1: go on\n2:\n", "blue", "red"], ["<s>Sky?", "blue", "red"]]


def test_a_problem_is_held_out_with_all_its_steps(tmp_path, tokenizer):
    rows = [pair(f"{n}?", "blue", "red", initial_reason_steps="go " * k) for n in range(60) for k in (1, 2, 3)]
    data = prepare(tmp_path, rows, tokenizer, n_eval_examples=99)
    trained, held_out = (
        {texts[0].split("?")[0] for texts in decoded(side, tokenizer)} for side in (data.train, data.eval)
    )
    assert held_out and not trained & held_out


def valued(role, *parts):
    return {"role": role, "content": [{"type": kind, "value": value} for kind, value in parts]}


EARLIER = [user("Hey"), assistant("Hi."), user(Q)]
VALUED = [valued(turn["role"], ("text", turn["content"])) for turn in EARLIER]
SAME_PAIR = {
    "ms-swift": {"messages": [*EARLIER, assistant(A)], "rejected_response": B},
    "ms-swift, a message": {"messages": [*EARLIER, assistant(A)], "rejected_response": [assistant(B)]},
    "ms-swift, whole": {"messages": [*EARLIER, assistant(A)], "rejected_messages": [*EARLIER, assistant(B)]},
    "ms-swift, older": {"prompt": EARLIER, "response": A, "rejected_response": B},
    "LLaMA-Factory": {
        "chosen_messages": [*VALUED, valued("assistant", ("text", "Gre"), ("text", "en."))],
        "rejected_messages": [*VALUED, valued("assistant", ("text", B))],
    },
}


@pytest.mark.parametrize("layout", SAME_PAIR)
def test_other_trainers_pairs(records, layout):
    assert records(SAME_PAIR[layout]) == records(pair(EARLIER, A, B))


def test_a_conversation_with_no_rejected_reply_still_suits_sft(records):
    row = {"messages": [*EARLIER, assistant(A)]}
    assert records(row | {"rejected_response": None}) == records(row)


def test_a_label_outranks_a_rejected_reply(records):
    assert records({"messages": [*EARLIER, assistant(A)], "label": False, "rejected_response": B})[0].label is False


def test_a_part_with_a_value_is_read_by_its_type(records):
    (record,) = records(pair([user(Q)], [valued("assistant", ("reasoning", "Chlorophyll."), ("text", A))], B))
    assert record.responses[0] == [assistant(A, reasoning_content="Chlorophyll.")]
    with pytest.raises(UserError, match="row 1: a message has a part that is not text"):
        records(pair([valued("user", ("image_url", "grass.png"))], A, B))


# ---- Nested fields and ranks

TRANSCRIPT = f"\n\nHuman: {Q}\n\nAssistant: "
ANSWERS = [{"answer": B, "model": "x", "rank": 2.0}, {"answer": A, "model": "y", "rank": 1.0}]
RANKED = {"responses": "answers.answer", "scores": "-answers.rank"}
MAPPED = {
    "Nectar": ({"prompt": TRANSCRIPT, "answers": ANSWERS}, RANKED),
    "JSON text": ({"prompt": Q, "answers": json.dumps(ANSWERS)}, RANKED),
    "NeMo-RL": (
        {"context": [user(Q)], "completions": [{"rank": i, "completion": [assistant(t)]} for i, t in [(1, B), (0, A)]]},
        {"responses": "completions.completion", "scores": "-completions.rank"},
    ),
    "summarize_from_feedback": (
        {"info": {"post": Q, "title": "Lawn"}, "summaries": [{"text": B}, {"text": A}], "choice": 1},
        {"prompt": "info.post", "response_0": "summaries.0.text", "response_1": "summaries.1.text"},
    ),
    "a rank for each side": (
        {"prompt": Q, "response_a": B, "response_b": A, "place_a": "2", "place_b": "1"},
        {"score_a": "-place_a", "score_b": "-place_b"},
    ),
    "from the end": (
        {"Log": {"User Text": Q, "drafts": [B, "Tan.", A]}},
        {"prompt": "log.User Text", "chosen": "log.drafts.-1", "rejected": "log.drafts.0"},
    ),
    "names with a dot or a minus": (
        {"info.post": Q, "info": {"post": "no"}, "+": A, "-": B},
        {"prompt": "info.post", "chosen": "+", "rejected": "-"},
    ),
}


@pytest.mark.parametrize("layout", MAPPED)
def test_columns_reach_nested_fields_and_ranks(records, layout):
    row, columns = MAPPED[layout]
    assert compared(*records(row, columns=columns, chat=True)) == [([user(Q)], [assistant(A)], [assistant(B)])]


def test_a_field_that_one_row_lacks_is_counted_and_one_that_all_lack_is_refused(records, notes):
    row, columns = MAPPED["summarize_from_feedback"]
    lacking = [row | {"info": {"article": Q}}, row | {"info": None}, row | {"summaries": [{"text": A}]}]
    assert notes(row, *lacking, columns=columns) == ["3 skipped, missing value: rows 2, 3, 4"]
    with pytest.raises(UserError, match="maps the field info.body, but info holds {'post'"):
        records(row, columns=columns | {"prompt": "info.body"})


def test_the_fields_beside_a_mapped_one_are_listed_as_ignored(tmp_path):
    row, columns = MAPPED["summarize_from_feedback"]
    assert read(write_jsonl(tmp_path / "rows.jsonl", [row]), columns=columns)[1].columns.endswith(": info.title)")


def test_ranks_are_never_taken_for_scores(records):
    with pytest.raises(UserError, match="responses: completions.completion, scores: -completions.rank"):
        records(MAPPED["NeMo-RL"][0])


def test_bare_prompts_may_be_nested(tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", [{"info": {"post": Q}}])
    splits = find_splits("mine", {"mine": {"path": str(path), "columns": {"prompt": "info.post"}}}, None, False)
    assert [prompt.text for prompt in read_prompts([splits], held_out=False)] == [Q]


# ---- Time that follows the size


def test_joining_agrees_with_trying_every_overlap():
    conversations = [[user(word) for word in words] for n in range(6) for words in product("ab", repeat=n)]
    for first, second in product(conversations, repeat=2):
        is_inside = any(second[start : start + len(first)] == first for start in range(len(second)))
        overlap = max(n for n in range(len(first) + 1) if first[len(first) - n :] == second[:n])
        assert joined(first, second) == (second if is_inside else first + second[overlap:])


def test_responses_to_one_prompt_are_limited(records, notes):
    def scored(n):
        return {"prompt": Q, "responses": [str(i) for i in range(n)], "scores": [0] * n}

    assert notes(scored(1000), scored(100_000)) == ["1 skipped, over 1,000 responses to one prompt: row 2"]
    rows, report = records(*({"prompt": Q, "response": str(i), "score": i} for i in range(1001))), Report("")
    assert not list(pool_scores([(Place("", 1), record) for record in rows], "pairs", report))
    assert report.counts == {"skipped, over 1,000 responses to one prompt": 1001}


def test_html_with_very_many_tags(notes):
    assert html_to_text("<p>a" * 3000 + "<!-- b --><script>c</script>") == "a" * 3000
    row = {"question": "<div><p></p>x" * 100_000, "answers": [{"text": A, "pm_score": 1}]}
    assert notes(row) == ["1 skipped, over 20,000 HTML tags in one post: row 1"]


@pytest.mark.parametrize("unit", [" the sky 天", " \N{REPLACEMENT CHARACTER}" * 2])
def test_the_preview_decodes_each_token_a_few_times(tokenizer, monkeypatch, unit):
    ids, lengths, decode = tokenizer.encode(unit * 200, add_special_tokens=False), [], tokenizer.decode
    monkeypatch.setattr(tokenizer, "decode", lambda part: lengths.append(len(part)) or decode(part))
    assert "".join(pieces(ids, tokenizer)) == unit * 200 and sum(lengths) < 50 * len(ids)
