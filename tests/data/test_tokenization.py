"""Token ids, checked against what the tokenizer itself makes of the whole text or conversation."""

import json
import random
import re
from functools import partial

import pyarrow
import pyarrow.parquet
import pytest
from data_helpers import GPT2, PYTHIA, SMOLLM, assistant, decoded, pair, prepare, pretrained, sentencepiece_style, user

from leandpo.chat_template import stop_token_ids
from leandpo.data.tokenization import Encoder, load_tokenizer
from leandpo.errors import UserError

TURNS = "{% for m in messages %}[{{ m.role }}]BODY{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
WORDS = ["the", " sky", " is", "blue", " ", "  ", "\n", "\n\n", "Colour:", " red", "é", "你好", "🙂", "1.50", ".", "'s"]


@pytest.fixture
def with_template(tmp_path):
    """A tokenizer that adds BOS, whose template writes each turn as [role] and then `body`."""

    def build(body="{{ m.content }}</s>", start=""):
        return sentencepiece_style(tmp_path / "tokenizer", chat_template=start + TURNS.replace("BODY", body))

    return build


@pytest.fixture(
    params=[SMOLLM, *(pytest.param(name, marks=pytest.mark.slow) for name in (GPT2, PYTHIA)), "sentencepiece"]
)
def tokenizer(request, tmp_path):
    return sentencepiece_style(tmp_path / "sp") if request.param == "sentencepiece" else pretrained(request.param)


def random_text(rng, tag):
    pieces = [*rng.choices(WORDS, k=rng.randint(0, 8)), tag]
    rng.shuffle(pieces)
    return "".join(pieces)


def assert_longest_shared_context(example, prompt_ids, wholes):
    assert [example.prompt + response for response in example.responses] == wholes
    n = len(example.prompt)
    assert example.prompt == prompt_ids[:n]
    assert n == len(prompt_ids) or any(whole[n] != prompt_ids[n] for whole in wholes)


def test_plain_text_has_the_tokenizers_own_ids(tmp_path, tokenizer):
    rng = random.Random(0)
    rows = [pair("Q: " + random_text(rng, "x"), random_text(rng, "yes"), random_text(rng, "no")) for _ in range(150)]
    for row, example in zip(rows, prepare(tmp_path, rows, tokenizer, source={"chat": False}).train, strict=True):
        texts = [row["prompt"] + row[side] for side in ("chosen", "rejected")]
        wholes = [tokenizer(text)["input_ids"] + [tokenizer.eos_token_id] for text in texts]
        assert_longest_shared_context(example, tokenizer(row["prompt"])["input_ids"], wholes)


def test_conversations_have_the_templates_own_ids(tmp_path, tokenizer):
    rng = random.Random(1)
    rows = []
    for _ in range(60):
        turns = [{"role": "system", "content": random_text(rng, "rules")}] * rng.randint(0, 1)
        turns += [(user, assistant)[i % 2](random_text(rng, "x")) for i in range(rng.choice([1, 3, 5]))]
        rows.append(pair(turns, [assistant(random_text(rng, "yes"))], [assistant(random_text(rng, "no"))]))
    for row, example in zip(rows, prepare(tmp_path, rows, tokenizer).train, strict=True):
        wholes = [tokenizer.apply_chat_template(row["prompt"] + row[k])["input_ids"] for k in ("chosen", "rejected")]
        if tokenizer.name_or_path == SMOLLM:  # a newline follows its terminator, and the model never has to write it
            assert [tokenizer.decode(whole.pop()) for whole in wholes] == ["\n", "\n"]
        prompt_ids = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"]
        assert_longest_shared_context(example, prompt_ids, wholes)
        assert all(response[-1] == tokenizer.eos_token_id for response in example.responses)


@pytest.mark.parametrize("keep_start", [False, True])
def test_truncation_follows_its_rule(tmp_path, keep_start):
    tokenizer, rng = sentencepiece_style(tmp_path / "sp"), random.Random(2)
    rows = [
        pair(
            " ".join(rng.choices(["sky", "red", "go"], k=rng.randint(1, 30))),
            " yes" * rng.randint(1, 30),
            " no" * rng.randint(1, 30),
        )
        for _ in range(200)
    ]
    source = {"keep_prompt_start": keep_start}
    data = prepare(tmp_path, rows, tokenizer, source=source, max_length=24, max_prompt_length=9)
    for row, example in zip(rows, data.train, strict=True):
        prompt = tokenizer.encode(row["prompt"])
        responses = [tokenizer.encode(row["prompt"] + row[k])[len(prompt) :] + [2] for k in ("chosen", "rejected")]
        longest = max(map(len, responses))
        if len(prompt) + longest > 24:
            prompt = prompt[:9] if keep_start else [1] + prompt[1:][-8:]
        assert (example.prompt, example.responses) == (prompt, [each[: 24 - len(prompt)] for each in responses])


LONG_CHAT, EOS = [user(" a" * 600)], "<|endoftext|>"
LENGTHS = [  # rows, options, the examples' lengths, and a line of the report
    ([pair(" a" * 700, " yes" * n, " no") for n in (323, 324)], {}, [[700, 324, 2]], "1 skipped, over 1,024 tokens"),
    ([pair(" a" * 3, " yes" * 515, " no")], {"max_length": 512}, [[3, 509, 2]], "1 truncated in a response"),
    (
        [pair(" a" * 50, " yes" * 900, " no"), pair(LONG_CHAT, "a", "b")],
        {"max_prompt_length": 20},
        [[20, 901, 2]],
        "never cut",
    ),
    (
        [pair("Q:", " a" * n + "!", " a" * 91) for n in (1, 90)],
        {"max_length": 32},
        [[2, 3, 30]],
        "identical after truncation: row 2",
    ),
]


@pytest.mark.parametrize("rows, options, lengths, note", LENGTHS)
def test_only_a_given_length_cuts_and_a_response_keeps_all_its_room(tmp_path, capsys, rows, options, lengths, note):
    assert prepare(tmp_path, rows, pretrained(GPT2), **options).train.lengths.tolist() == lengths
    assert note in capsys.readouterr().out


@pytest.mark.parametrize("keep_start", [False, True])
def test_a_chats_prompt_is_never_cut(tmp_path, capsys, keep_start):
    tokenizer, turns = pretrained(SMOLLM), [user("word " * 600)]
    templated = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    rows = [pair(prompt, "yes", "no") for prompt in ([user("word " * 400)], turns, templated)]
    [example] = prepare(tmp_path, rows, tokenizer, source={"keep_prompt_start": keep_start}, max_length=512).train
    assert len(example.prompt) > 400 and "2 skipped, a chat's prompt is never cut" in capsys.readouterr().out


@pytest.mark.parametrize("header", ["\n\nAssistant:", " TL;DR:", "\n\n### Response:", " [/INST]"])
def test_a_plain_prompt_that_keeps_its_start_keeps_its_closing_header_too(tmp_path, header):
    rows, tokenizer = [pair("Start" + " go" * 99 + header, " yes", " no")], sentencepiece_style(tmp_path / "sp")
    cut = partial(prepare, tmp_path, rows, tokenizer, source={"keep_prompt_start": True}, max_length=64)
    [example] = cut().train
    assert len(example.prompt) == 32
    assert re.fullmatch(f"<s> Start( go)+{re.escape(header)}", tokenizer.decode(example.prompt))
    with pytest.raises(UserError, match="no room for more than the prompt's closing header"):
        cut(max_prompt_length=2)


@pytest.mark.parametrize("last", ["loop.last", "loop.index == messages | length - (messages[-1].role == 'user')"])
def test_only_the_last_reply_is_scored_when_the_template_marks_it(tmp_path, with_template, last):
    tokenizer = with_template(
        "{% if m.role == 'assistant' and " + last + " %}<think></think>{% endif %}{{ m.content }}</s>"
    )
    turns = [user("one"), assistant("1"), user("two"), assistant("2"), user("three")]
    [(prompt, chosen, rejected)] = decoded(prepare(tmp_path, [pair(turns, "3", "4")], tokenizer).train, tokenizer)
    assert "[user]three</s>[assistant]" in prompt
    assert [reply.removeprefix("<think></think>") for reply in (chosen, rejected)] == ["3</s>", "4</s>"]


RAISES = "{% if m.role == 'system' %}{{ raise_exception('No system role') }}{% endif %}{{ m.content }}"


@pytest.mark.parametrize(
    "body, change, reason",
    [
        ("{{ m.content.split('</think>')[-1] }}", {"chosen": "<think>3*4</think>12"}, "drops words of the reply"),
        ("{{ m.content | trim }}", {"chosen": " no"}, "identical after the chat template and tokenizer"),
        (
            "{{ m.content | tojson if m.role != 'context' }}",
            {"history": [{"role": "context", "content": "x"}]},
            "drops the context text",
        ),
        ("{{ m.content }}", {"prompt": [{"role": "prompter", "content": "x"}]}, "does not know the role prompter"),
        ("{{ m.content if m.role != 'system' }}", {"system": "Be brief"}, "drops the system text"),
        (RAISES, {"system": "Be brief"}, r"refused by the chat template \(No system role"),
    ],
)
def test_a_row_that_the_template_would_change_is_skipped(tmp_path, with_template, capsys, body, change, reason):
    row, tokenizer = pair([user('is "11"')], "yes", "no", system=""), with_template(body)
    [(_, chosen, _)] = decoded(prepare(tmp_path, [row, row | change], tokenizer).train, tokenizer)
    assert chosen.replace('"', "") == "yes</s>"  # a template with no stop token gets EOS
    assert re.search(f"1 skipped, .*{reason}.*: row 2", capsys.readouterr().out)


def tool_row():
    def call(b):
        function = {"name": "add", "arguments": {"a": 2, "b": b}}
        return assistant(None, tool_calls=[{"type": "function", "function": function}])

    schema = {"type": "function", "function": {"name": "add", "description": "Adds two numbers"}}
    turns = [user("Add"), call(9), {"role": "tool", "content": "eleven"}, user("Again")]
    outputs = {"preferred_output": [call(3)], "non_preferred_output": [call(4)]}
    return {"input": {"messages": turns, "tools": [schema]}, **outputs}


@pytest.mark.parametrize("template", [None, "chatml"])
def test_tools_and_results_are_context_and_calls_are_scored(tmp_path, template):
    tokenizer = sentencepiece_style(tmp_path / "sp", chat_template=template)
    [(prompt, chosen, rejected)] = decoded(prepare(tmp_path, [tool_row()], tokenizer).train, tokenizer)
    assert "Adds two numbers" in prompt and "eleven" in prompt
    assert '"b": 3' in chosen and '"b": 4' in rejected and "eleven" not in chosen and "None" not in chosen


def test_tool_calls_have_the_same_tokens_however_they_are_stored(tmp_path):
    tokenizer, rows = sentencepiece_style(tmp_path / "sp"), [tool_row(), tool_row()]
    rows[1]["preferred_output"][0]["tool_calls"][0]["function"]["arguments"]["c"] = 1
    rows[1]["input"]["tools"][0]["function"]["strict"] = True
    expected = list(prepare(tmp_path, rows, tokenizer).train)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")  # adds c and strict as null
    assert list(prepare(tmp_path, tmp_path / "rows.parquet", tokenizer).train) == expected
    function = rows[0]["preferred_output"][0]["tool_calls"][0]["function"]
    function["arguments"] = json.dumps(function["arguments"])  # as OpenAI writes them
    assert list(prepare(tmp_path, rows, tokenizer).train) == expected


def test_texts_with_no_prompt_column_lose_nothing(tmp_path, capsys):
    tokenizer, eos = pretrained(GPT2), "<|endoftext|>"
    texts = [("up", "down"), ("go", "go on"), ("same", "same"), ("The sky is blue", "The sky is black"), ("a", "")]
    data = prepare(tmp_path, [{"chosen": chosen, "rejected": rejected} for chosen, rejected in texts], tokenizer)
    assert decoded(data.train, tokenizer) == [
        [eos, "up" + eos, "down" + eos],
        [eos, "go" + eos, "go on" + eos],
        ["The sky is", " blue" + eos, " black" + eos],
    ]
    report = capsys.readouterr().out
    assert "2 used with no prompt but the start token: rows 1, 2" in report
    assert "1 skipped, identical: row 3" in report and "1 skipped, empty response: row 5" in report


def test_one_token_replies_and_one_terminator(tmp_path):
    tokenizer = pretrained(SMOLLM)  # its template ends each turn with EOS and a newline
    rows = [
        pair([user("Pick")], "A", "B"),
        pair([user("Pick")], "A<|im_end|>", "B"),
        pair("Pick\n", "A<|im_end|>\n", "B"),
    ]
    a, b, end = tokenizer.convert_tokens_to_ids(["A", "B", "<|im_end|>"])
    assert [example.responses for example in prepare(tmp_path, rows, tokenizer).train] == [[[a, end], [b, end]]] * 3


def test_bos_once_and_every_eos_scored(tmp_path, with_template):
    tokenizer = with_template(start="{{ bos_token }}")
    assert tokenizer.pad_token_id == tokenizer.eos_token_id == 2
    rows = [pair("Hi", " yes</s>no", " no"), pair("<s>Hi", " yes</s>no</s>", " no"), pair([user("Hi")], "yes", "no")]
    data = prepare(tmp_path, rows, tokenizer)
    assert [[response.count(2) for response in each.responses] for each in data.train] == [[2, 1], [2, 1], [1, 1]]
    for example in data.train:
        assert example.prompt[0] == 1 and (example.prompt + example.responses[0]).count(1) == 1


def test_overrides_survive_a_checkpoint(tmp_path):
    first = sentencepiece_style(tmp_path / "base", chat_template="chatml", pad_token="<pad>")
    first.save_pretrained(tmp_path / "checkpoint")
    second = load_tokenizer(str(tmp_path / "checkpoint"))
    assert stop_token_ids(second) == stop_token_ids(first) == first.convert_tokens_to_ids(["</s>", "<|im_end|>"])
    assert second.pad_token == "<pad>"
    rows = [pair([user("Hi")], "yes", "no")]
    before, after = (prepare(tmp_path / name, rows, tokenizer) for name, tokenizer in (("a", first), ("b", second)))
    assert before.fingerprint == after.fingerprint
    assert decoded(after.train, second) == [
        ["<s><|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n", "yes<|im_end|>", "no<|im_end|>"]
    ]


@pytest.mark.parametrize(
    "override, message",
    [
        ({"chat_template": "chatlm"}, "not chatml, a file"),
        ({"chat_template": "{{ x"}, "fails on a plain exchange"),
        ({"pad_token": ["PAD"]}, "model.pad_token=.*quote it"),
    ],
)
def test_a_bad_override_is_refused(tmp_path, override, message):
    with pytest.raises(UserError, match=message):
        stop_token_ids(sentencepiece_style(tmp_path, **override))


def test_long_runs_of_stop_tokens_and_spaces_take_linear_time():
    """Any of these would take hours if a step were quadratic, or worse."""
    encoder = Encoder(pretrained(GPT2), 8, 4)
    for filler in [EOS * 100_000, " " * 500_000, f"{EOS}\n" * 100_000]:
        assert encoder.render(filler, ["!" + EOS + filler], None) == [filler, f"{filler}!{EOS}"]
    assert encoder.split([[1] * 10**6, [2] * 10**6], is_chat=True)[0] == []
