"""Prompts to sample from: their rows and sides, the room for a sample, and a sample's text."""

import copy

import pytest
from data_helpers import pair, save, sides_of, user, write_jsonl
from helpers import tiny_tokenizer
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from leandpo.data.prompts import (
    HELD_OUT,
    Prompt,
    TokenizedPrompt,
    encode_prompts,
    load_prompts,
    plain_text_of,
    read_sides,
    text_of,
)
from leandpo.data.records import with_template
from leandpo.data.splits import find_splits
from leandpo.data.tokenization import Encoder, load_tokenizer
from leandpo.errors import UserError

TALK = [user("Hi"), {"role": "assistant", "content": "Hello"}, user("1+1?")]
FILES = [  # a row, then its prompt and its chosen response
    ({"prompt": "1+1?"}, "1+1?", None),
    ({"prompt": "1+1?", "answer": 2}, "1+1?", "2"),
    ({"prompt": "1+1?", "answer": 2.5}, "1+1?", None),
    ({"prompt": "1+1?", "answer": True, "score": 1, "rating": 2}, "1+1?", None),
    ({"prompt": "1+1?", "answer": [2, 3]}, "1+1?", None),
    ({"prompt": "1+1?", "completion": {"value": 2}}, "1+1?", None),
    ({"prompt": "1+1?", "label": "two"}, "1+1?", None),
    ({"prompt": "1+1?", "solution": "2", "score": None}, "1+1?", None),
    ({"prompt": "1+1?", "responses": ["2", "3"]}, "1+1?", None),
    ({"question": "1+1?", "answer": "2"}, [user("1+1?")], "2"),
    ({"question": "1+1?", "answers": ["2", "two"]}, [user("1+1?")], None),
    ({"prompt": TALK, "solution": 2}, TALK, None),
    ({"messages": TALK[:1], "solution": 2}, TALK[:1], None),
    ({"messages": TALK, "label": "B"}, TALK, None),
    ({"messages": TALK, "answer": 2}, TALK, "2"),
    ({"messages": TALK[:2], "label": "greeting"}, TALK[:1], "Hello"),
]


@pytest.mark.parametrize(("row", "text", "chosen"), FILES)
def test_a_prompt_keeps_its_row_whatever_else_is_in_it(tmp_path, row, text, chosen):
    (prompt,), _ = sides_of(write_jsonl(tmp_path / "rows.jsonl", [row]))
    assert (prompt.text, prompt.chosen, prompt.row) == (text, chosen, row)


def test_rows_have_plain_and_mapped_names_and_stay_with_their_prompts(tmp_path, capsys):
    path = save(tmp_path / "rows.csv", "Export\nProblem,Answer 2\nz?,1\na?,2\nz?,3\n")
    asked, _ = sides_of(path, columns={"prompt": "Problem", "gold": "Answer 2"}, holdout=0)
    assert [each.row for each in asked] == [
        dict(problem=q, answer_2=a, prompt=q, gold=a) for q, a in [("z?", "3"), ("a?", "2")]
    ]
    printed = capsys.readouterr().out
    assert "1 with the prompt of an earlier row, which is asked once: row 5" in printed
    assert "columns: prompt (only for a reward function: gold)" in printed and "Only the" not in printed

    for shard in "ab":  # rows of the same number, in files of the same name; a decimal only after the first 100
        rows = [{"prompt": f"{shard} {n}", "answer": n if n < 120 else n + 0.5} for n in range(130)]
        write_jsonl(tmp_path / "shards" / shard / "train.jsonl", rows)
    asked = sum(sides_of(tmp_path / "shards"), [])
    assert len(asked) == 260 and "Only the prompts of" in capsys.readouterr().out
    assert all(p.row["prompt"] == p.text and int(p.row["answer"]) == int(p.text[2:]) for p in asked)
    with pytest.raises(UserError, match="rejected holds 1.5"):  # broken pairs are no file of prompts
        sides_of(write_jsonl(tmp_path / "pairs.jsonl", [pair("a", "b", 1.5)]))


def test_a_run_keeps_held_out_prompts_with_their_arguments_and_without_their_rows(tmp_path, load):
    rows = [pair([user(f"{i}?")], "yes", "no", chat_template_kwargs={"think": False}, key="SECRET") for i in range(4)]
    folder = load(rows, n_eval_examples=9).entry / "prompts"
    (training, held_out), (kept, trained) = sides_of(tmp_path / "rows.jsonl"), load_prompts(folder)
    assert kept == held_out and trained == {prompt.id for prompt in training}
    assert kept[0].template_arguments == {"think": False} and "SECRET" not in (folder / HELD_OUT).read_text()


@pytest.mark.parametrize("others", [{}, {"answer": 1.5}, {"label": "B"}, {"answer": "So."}])
def test_bare_prompts_go_through_the_template_on_both_sides(tmp_path, real, others):
    write_jsonl(tmp_path / "data" / "train.jsonl", [{"prompt": "Why?", **others}])
    write_jsonl(tmp_path / "data" / "test.jsonl", [{"prompt": "Say why:", **others}])
    splits = with_template(find_splits(str(tmp_path / "data"), {}, None, True), Encoder(real("smollm2"), 8, 4))
    assert [prompt.text for (prompt,) in read_sides([splits])] == [[user("Why?")], [user("Say why:")]]


def test_by_default_a_prompt_is_treated_as_in_training_and_leaves_all_the_room_it_can(tiny, capsys):
    def asked(max_length, cuts, rows, given=None, as_chat=False):
        encoder = Encoder(load_tokenizer(str(tiny())), max_length, max_length // 2, cuts=cuts)
        texts = [([{"role": "user", "content": " a" * n}] if as_chat else " a" * n, m) for n, m in rows]
        prompts = [Prompt(0, text, " a" * m or None) for text, m in texts]
        return [(len(each.tokens), each.room) for each in encode_prompts(encoder, prompts, 9, given, 2048)]

    assert asked(2048, False, [(3, 5), (2000, 5)]) == [(3, 512), (2000, 48)]
    assert asked(2048, False, [(3, 5), (3, 700), (2000, 60), (2000, 0), (1900, 0)]) == [(3, 701), (3, 701), (1900, 148)]
    assert "2 skipped, a reply does not fit" in capsys.readouterr().out
    assert asked(100, True, [(80, 5), (80, 30), (3, 200)]) == [(80, 20), (50, 50), (3, 97)]
    assert asked(100, False, [(80, 30), (3, 200)]) == [(3, 97)]
    ((length, room),) = asked(100, True, [(60, 5), (60, 30)], as_chat=True)
    assert length > 60 and length + room == 100
    assert asked(100, True, [(80, 5)], 200) == [(50, 200)]
    assert asked(100, True, [(60, 5)], 200, as_chat=True) == [(length, 200)]
    assert asked(2048, False, [(1800, 5), (1900, 5)], 200) == [(1800, 200)]


def test_a_samples_text_is_its_replys_own_words_in_whole_characters():
    def text(tokenizer, tokens, raw=False):
        question = TokenizedPrompt(Prompt(0, [{"role": "user", "content": "a"}], None), [1])
        return (plain_text_of if raw else text_of)(tokenizer, question, tokens, [0])

    tokenizer = copy.deepcopy(tiny_tokenizer())
    tokenizer.add_tokens(["<|start|>", "<|channel|>", "<|message|>", "<|end|>"], special_tokens=True)
    tokenizer.chat_template = (
        "{% for m in messages %}<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>"
        "{{ m.content }}<|end|>{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
    )
    thought, final = "<|channel|>analysis<|message|>5 or 6", "<|channel|>final<|message|>6"
    for written, expected in {
        f"{final}<|endoftext|>": "6",
        f"{thought}<|end|><|start|>assistant{final}": "6",
        thought: "",
        "6": "6",
    }.items():
        assert text(tokenizer, tokenizer.encode(written)) == expected
    assert text(tokenizer, tokenizer.encode("a 天地")[:-1]) == "a 天"
    assert text(tokenizer, tokenizer.encode(f"{final}天")[:-1], raw=True) == "final6\ufffd"

    vocabulary = {"<eos>": 0, "a": 1} | {f"<0x{byte:02X}>": 2 + byte for byte in range(256)}
    backend = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    backend.decoder = decoders.ByteFallback()  # which gives up on a whole run of bytes
    by_bytes = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template="{{ messages[0].content }}")
    assert text(by_bytes, by_bytes.encode("天地")[:-1]) == "天"


def test_most_prompts_may_not_be_lost_and_a_broken_one_is_counted(tmp_path, tokenizer, capsys):
    rows = [{"prompt": [user(text)]} for text in ("go", "go " * 80, "no " * 80, "\ud83d")]
    asked, _ = sides_of(write_jsonl(tmp_path / "rows.jsonl", rows), holdout=0)
    assert "1 skipped, broken Unicode (half a surrogate pair): row 4" in capsys.readouterr().out
    with pytest.raises(UserError, match="2 of 3 rows are unusable.*row 2: a reply does not fit"):
        encode_prompts(Encoder(tokenizer, 64, 32), asked, 9, None, 64)
