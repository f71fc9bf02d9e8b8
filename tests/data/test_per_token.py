"""What the data says of single tokens: token columns, and with score_turns=all, whose turn each is in."""

import random
from functools import partial
from itertools import groupby
from operator import itemgetter

import pytest
import torch
from data_helpers import SMOLLM, assistant, pair, prepare, pretrained, sentencepiece_style, user, write_jsonl
from helpers import plain_logps, plain_model
from plain_training import ONE_ACCUMULATED, TWO_ACCUMULATED

import preview
from leandpo.chat_template import ChatTemplate
from leandpo.data.tokenization import load_tokenizer
from leandpo.errors import UserError
from sweeps import templates
from sweeps.templates import call


@pytest.fixture
def tokenizer(tiny):
    return load_tokenizer(str(tiny()), chat_template="chatml")


@pytest.fixture
def examples_of(tmp_path, tokenizer):
    def examples(rows, kind="pairs", names=(), tokenizer=tokenizer, **options):
        return prepare(tmp_path, rows, tokenizer, kind, token_columns=names, **options).train

    return examples


def runs(values, tokens, tokenizer):
    """Each run of equal values, with its text."""
    grouped = groupby(zip(values, tokens, strict=True), itemgetter(0))
    return [(value, tokenizer.decode([token for _, token in run])) for value, run in grouped]


def weighted(example, tokenizer):
    return [runs(*each, tokenizer) for each in zip(example.token_columns["w"], example.responses, strict=True)]


def turns(example, tokenizer):
    return [runs(*each, tokenizer) for each in zip(example.turns, example.responses, strict=True)]


EOS, END = "<|endoftext|>", "<|im_end|>"


def test_numbers_per_token_are_cut_with_their_response(examples_of, tokenizer, capsys):
    row = pair("a cat", " no bad cat", " no", chosen_w=[1, 2, 3, 4], Rejected_W="[0.5, -1]")
    assert examples_of([row], names=("w",))[0].token_columns == {"w": [[1, 2, 3, 4], [0.5, -1]]}
    cut = examples_of([row], names=("w",), max_length=4, max_prompt_length=2)
    assert cut[0].token_columns == {"w": [[1, 2], [0.5, -1]]}
    preview.show(cut, tokenizer, "pairs", 1)
    assert "[[ no| bad]]\n    w        1 2\n" in capsys.readouterr().out
    broken_off = examples_of([row | {"chosen_cut": True, "chosen_w": [1, 2, 3]}], names=("w",))
    assert broken_off[0].token_columns["w"][0] == [1, 2, 3] and "short" not in capsys.readouterr().out
    assert examples_of([row | {"chosen_w": [1, 2, 3]}], names=("w",))[0].token_columns["w"][0] == [1, 2, 3, 0]
    assert "1 token columns that are one number short, so that EOS gets 0: row 1" in capsys.readouterr().out


def test_spans_count_in_the_text_as_the_file_has_it(examples_of, tokenizer, capsys):
    spans = {"chosen_w": [[0, 4, 2], {"start": 9, "end": 13}], "rejected_w": []}
    (plain,) = examples_of([pair("Q", " yes very bad", " no", **spans)], names=("w",))
    assert weighted(plain, tokenizer) == [[(2, " yes"), (0, " very"), (1, f" bad{EOS}")], [(0, f" no{EOS}")]]

    chats = [[user("the cat"), assistant("no"), user("why"), assistant(text)] for text in (" yes very bad", "end")]
    (chat,) = examples_of([{"chosen": chats[0], "rejected": chats[1], **spans, "rejected_w": [[0, 1]]}], names=("w",))
    assert weighted(chat, tokenizer) == [[(2, " yes"), (0, " very"), (1, f" bad{END}")], [(1, "e"), (0, f"nd{END}")]]

    start = "\n\nHuman: the cat\n\nAssistant:"
    row = {"chosen": f"{start} yes cat bad", "rejected": f"{start} no", "rejected_w": [[0, 5]]}
    row["chosen_w"] = [[len(start) + 5, len(start) + 9]]  # with the space after the word
    for source, end in [({}, EOS), ({"chat": True}, END)]:
        (whole,) = examples_of([row], names=("w",), source=source)
        assert weighted(whole, tokenizer)[0][1:] == [(1, " cat"), (0, f" bad{end}")]
        assert not any(whole.token_columns["w"][1])
        assert "1 responses with a span that lies in the prompt" in capsys.readouterr().out


@pytest.mark.parametrize("kind", ["sentencepiece", "real"])
def test_a_span_covers_its_word_under_any_tokenizer(kind, examples_of, tmp_path):
    tokenizer = pretrained(SMOLLM) if kind == "real" else sentencepiece_style(tmp_path / "tokenizer")
    rng, rows, wanted = random.Random(0), [], []
    for number in range(30):
        words = rng.choices(["sky", "blue", "naïve", "日本語", "🙂", "x" * 9], k=6)
        place = rng.randrange(5)
        start = sum(len(word) + 1 for word in words[:place]) + 1
        prompt = [user(f"Q{number}")] if number % 2 else f"Q{number}:"
        rows.append(
            {
                "prompt": prompt,
                "completion": " " + " ".join(words),
                "completion_w": [[start, start + len(words[place])]],
            }
        )
        wanted.append([words[place]])
    examples = examples_of(rows, "chosen", ("w",), tokenizer=tokenizer)
    assert [[text.strip() for value, text in weighted(each, tokenizer)[0] if value] for each in examples] == wanted


def test_values_follow_their_response_through_lists_pools_and_ktos_baseline(examples_of, tokenizer):
    value = {" yes": 1, " no": 2, " bad": 3, " cat": 4}
    spans = {text: [[0, len(text), number]] for text, number in value.items()}
    listed = [{"prompt": "Q", "responses": list(value), "scores": [0, 2, 1, 3], "responses_w": list(spans.values())}]
    pooled = [{"prompt": "Q", "response": text, "score": n % 3, "response_w": spans[text]} for text, n in value.items()]
    labelled = [{"prompt": text, "completion": text, "label": True, "completion_w": spans[text]} for text in value]
    cases = [(rows, kind) for rows in (listed, pooled) for kind in ("list", "pairs", "chosen")]
    for rows, kind in [*cases, (labelled, "unpaired")]:
        for example in examples_of(rows, kind, ("w",)):
            assert all(number == value[text.removesuffix(EOS)] for ((number, text),) in weighted(example, tokenizer))


@pytest.mark.parametrize(
    "change, message",
    [
        ({"chosen_w": [1]}, "row 1: chosen_w has 1 numbers, but 3 tokens are scored"),
        ({"chosen_w": [1, "x"]}, "row 1: chosen_w holds 'x', not a finite number"),
        ({"chosen_w": 1}, "chosen_w holds 1, not a list"),
        ({"chosen_w": [[0, 5]]}, "no span of a text of 4 characters"),
        ({"chosen_w": [[0.5, 2]]}, "no span of a text"),
        ({"chosen_w": [[1]]}, "not a span such as"),
        ({"chosen_w": None}, "1 skipped, missing value"),
        ({}, "from the column chosen_w, but the columns are"),
    ],
)
def test_a_bad_token_column_is_named(change, message, examples_of):
    with pytest.raises(UserError, match=message):
        examples_of([pair("Q", " yes", " no", rejected_w=[], **change)], names=("w",))


CALL = assistant("", tool_calls=[{"type": "function", "function": {"name": "f", "arguments": {}}}])
RESULT = {"role": "tool", "content": "sat"}
CALLED = '{"name": "f", "arguments": {}}'


def gap(role, text):
    return -1, f"\n<|im_start|>{role}\n{text}{END}\n<|im_start|>assistant\n"


def test_sft_scores_every_reply_and_nothing_between(examples_of, tokenizer, capsys):
    talk = [user("a"), assistant("yes"), user("yes"), CALL, RESULT, assistant("no")]
    expected = [(0, f"yes{END}"), gap("user", "yes"), (1, CALLED + END), gap("tool", "sat"), (2, f"no{END}")]
    rows = [{"messages": talk}, {"messages": [*talk, user("thanks"), RESULT]}, {"messages": [assistant("hi"), *talk]}]
    examples = examples_of(rows, "chosen", score_turns="all")
    assert [turns(each, tokenizer) for each in examples] == [[expected]] * 3
    assert tokenizer.decode(examples[0].prompt + examples[0].responses[0]) + "\n" == tokenizer.apply_chat_template(
        talk, tokenize=False
    )
    preview.show(examples, tokenizer, "chosen", 1)
    assert f"|{END}]]\\n<|im_start|>user\\nyes{END}\\n<|im_start|>assistant\\n[[" in capsys.readouterr().out
    assert [tokenizer.decode(each.responses[0]) for each in examples_of(rows, "chosen")] == [f"no{END}"] * 2


@pytest.mark.parametrize("mark", [{"weight": 0}, {"loss": False}])
def test_a_reply_of_weight_0_is_only_context(mark, examples_of, tokenizer, capsys):
    def row(*muted):
        replies = [assistant(text) | (mark if text in muted else {}) for text in ("yes", "no", "bad")]
        return {"messages": [turn for reply in replies for turn in (user("why"), reply)]}

    rows = [row("yes"), row("no"), row("bad"), row("yes", "no", "bad")]
    examples = examples_of(rows, "chosen", score_turns="all")
    scored = [[run for run in turns(example, tokenizer)[0] if run[0] >= 0] for example in examples]
    wanted = [("no", "bad"), ("yes", "bad"), ("yes", "no")]
    assert scored == [[(0, first + END), (1, second + END)] for first, second in wanted]
    assert "1 skipped, the reply to be scored first has weight 0: row 4" in capsys.readouterr().out


def test_a_pair_is_scored_from_where_it_parts(examples_of, tokenizer, capsys):
    start = [user("a"), assistant("yes"), user("b")]
    rows = [
        {"chosen": [*start, CALL, RESULT, assistant("good")], "rejected": [*start, assistant("bad"), user("oh")]},
        {"chosen": [*start, assistant("no")], "rejected": [*start[:2], user("c"), assistant("no")]},
    ]
    (example,) = examples_of(rows, score_turns="all")
    assert tokenizer.decode(example.prompt).endswith(f"yes{END}" + gap("user", "b")[1])
    assert turns(example, tokenizer) == [[(0, CALLED + END), gap("tool", "sat"), (1, f"good{END}")], [(0, f"bad{END}")]]
    assert "1 skipped, a turn that is not the assistant's would be scored: row 2" in capsys.readouterr().out
    with pytest.raises(UserError, match=r"\(score_turns=all leaves it out\): row 1"):
        examples_of(rows)
    with pytest.raises(UserError, match="score_turns must be last or all"):
        examples_of(rows, score_turns="every")


def test_transcripts_and_a_model_without_a_template_have_turns_too(examples_of, tiny):
    tokenizer = load_tokenizer(str(tiny()))
    expected = [[(0, " yes"), (-1, "\n\nHuman: b\n\nAssistant:"), (1, f" no{EOS}")]]
    text = "\n\nHuman: a\n\nAssistant: yes\n\nHuman: b\n\nAssistant:"
    chat = [user("a"), assistant("yes"), user("b"), assistant("no")]
    for row in [{"chosen": f"{text} no", "rejected": f"{text} bad"}, {"messages": chat}]:
        (example,) = examples_of([row], "chosen", tokenizer=tokenizer, score_turns="all")
        assert turns(example, tokenizer) == expected


def test_a_cut_ends_at_a_scored_token_and_numbers_skip_the_others(examples_of, tokenizer):
    row = {"messages": [user("a"), assistant(" cat"), user("b"), assistant(" no")], "messages_w": [1, 2, 3, 4]}
    (whole,) = examples_of([row], "chosen", ("w",), score_turns="all")
    assert weighted(whole, tokenizer) == [[(1, " cat"), (2, END), (0, gap("user", "b")[1]), (3, " no"), (4, END)]]
    (cut,) = examples_of(
        [row],
        "chosen",
        ("w",),
        score_turns="all",
        max_length=len(whole.prompt) + 4,
        max_prompt_length=len(whole.prompt),
    )
    assert (cut.turns, cut.token_columns) == ([[0, 0]], {"w": [[1, 2]]})


@pytest.mark.parametrize(
    "name", ["llama3_1", *(pytest.param(each, marks=pytest.mark.slow) for each in ("qwen3", "gptoss"))]
)
def test_scoring_every_turn_renders_each_a_few_times(tmp_path, real, monkeypatch, name):
    tokenizer, lengths, render = real(name), [], ChatTemplate.render
    exchanges = ([user(f"q{n}"), call("it"), templates.RESULT, assistant(f"a{n}")] for n in range(50))
    rows = [{"messages": [turn for exchange in exchanges for turn in exchange]}]
    read = partial(prepare, data=rows, tokenizer=tokenizer, kind="chosen", score_turns="all", max_length=99_999)
    monkeypatch.setattr(
        ChatTemplate,
        "render",
        lambda self, turns, *more, **named: lengths.append(len(turns)) or render(self, turns, *more, **named),
    )
    [example] = read(tmp_path / "a few").train
    assert sum(lengths) < 12 * 200 and max(example.turns[0]) == 99
    monkeypatch.setattr("leandpo.data.per_token.WHOLE_TURNS", 200)
    assert list(read(tmp_path / "all").train) == [example]


def test_the_loss_of_all_turns_is_the_sum_of_each_turn_as_the_last(run, examples_of, tiny, tmp_path):
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    (tmp_path / "template").write_text(template + "{% if add_generation_prompt %}assistant:{% endif %}")
    talk = [user(" the cat"), assistant(" yes"), user(" a dog"), assistant(" no no"), RESULT, assistant(" very bad")]
    tokenizer = load_tokenizer(str(tiny()), chat_template=str(tmp_path / "template"))
    each_as_last = examples_of([{"messages": talk[:end]} for end in (2, 4, 6)], "chosen", tokenizer=tokenizer)
    model = plain_model(tiny())
    loss = -sum(plain_logps(model, each.prompt, each.responses[0]).sum() for each in each_as_last)
    loss.backward()

    options = [f"datasets=[{write_jsonl(tmp_path / 'talk.jsonl', [{'messages': talk}])}]", "n_eval_examples=0"]
    actual = run(
        "loss=sft", "score_turns=all", f"model.chat_template={tmp_path / 'template'}", "max_length=99", *options
    )
    assert actual.series("loss/train") == pytest.approx([loss.item()], rel=1e-5)
    for name, weight in model.named_parameters():
        torch.testing.assert_close(actual.weights()[name], weight - 0.02 * weight.grad, atol=1e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, layout", [("length_normalized", TWO_ACCUMULATED), ("tdpo", ONE_ACCUMULATED), ("kto", ONE_ACCUMULATED)]
)
def test_agents_pairs_train_as_plain_training_does(name, layout, check_against_plain_training, tmp_path):
    steps = [RESULT, assistant(" the cat"), RESULT, assistant(" a dog ran")]
    rows = [
        pair([user(f"Q{n}")], [assistant(" yes"), *steps[: n % 3 * 2]], [assistant(" no"), *steps[n % 2 * 2 :]])
        for n in range(9)
    ]
    options = [f"datasets=[{write_jsonl(tmp_path / 'episodes.jsonl', rows)}]", "score_turns=all", "max_length=256"]
    check_against_plain_training([f"loss={name}", *options, "n_examples=9"], [layout])
