"""The token cache, KTO's mismatched responses in it, and the preview of it."""

import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import helpers
import pytest
from data_helpers import decoded, numbered_pairs, pair, prepare, save, sentencepiece_style, user, write_jsonl
from helpers import plain_model, tiny_tokenizer

import preview
from leandpo.data import prepared
from leandpo.errors import UserError


@pytest.mark.parametrize("seed", range(3))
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


def test_a_second_start_does_not_tokenise(load, monkeypatch):
    first = load(numbered_pairs(9), n_eval_examples=4)
    monkeypatch.delattr(prepared, "tokenize")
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


def test_other_data_code_or_libraries_start_a_new_entry(tmp_path, load, monkeypatch):
    assert {"layouts.py", "chat_template.py", "preference_datasets.py"} < {path.name for path in prepared.CODE}
    found = [load(numbered_pairs(2))]
    for name, value in [("CODE", [save(tmp_path / "fork.py", "# edited")]), ("version", lambda library: "0")]:
        monkeypatch.setattr(prepared, name, value)
        found.append(load(numbered_pairs(2)))
    assert len({data.entry for data in found}) == 3 and len({data.fingerprint for data in found}) == 1


def test_concurrent_runs_tokenise_once_and_workers_receive_only_paths(tmp_path, load, capsys):
    path = write_jsonl(tmp_path / "rows.jsonl", numbered_pairs(1200))
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(load, [path] * 3)
    assert capsys.readouterr().out.count("tokenised into") == 1 and others[0].train[-1] == first.train[1199]
    assert len(pickle.dumps(first)) < 1000 and pickle.loads(pickle.dumps(first)).train[-1] == first.train[1199]


def test_long_rows_are_tokenised_a_few_at_a_time(tmp_path, load, tokenizer, monkeypatch):
    rows, sizes, encode = [pair(f"{n} " + "sky " * 400, " yes", " no") for n in range(64)], [], type(tokenizer).__call__
    at_once = prepare(tmp_path / "at once", rows, tokenizer)
    monkeypatch.setattr(prepared, "BATCH_CHARACTERS", 10_000)
    monkeypatch.setattr(
        type(tokenizer), "__call__", lambda *given, **more: sizes.append(len(str(given[1]))) or encode(*given, **more)
    )
    assert load(rows).fingerprint == at_once.fingerprint and max(sizes) < 20_000


@pytest.mark.slow
def test_a_model_that_overfits_says_the_reply_and_stops(run, tmp_path):
    path = write_jsonl(tmp_path / "ping.jsonl", [{"prompt": "ping", "completion": "pong"}])
    result = run(f"datasets=[{path}]", "loss=sft", "optimizer=Adam", "lr=0.01", "n_epochs=30")
    tokenizer, model = tiny_tokenizer(), plain_model(result.folder / "LATEST")
    output = model.generate(**tokenizer("ping", return_tensors="pt"), do_sample=False, max_new_tokens=12)
    assert tokenizer.decode(output[0]) == "pingpong<|endoftext|>"


def test_the_preview_marks_scored_tokens_and_needs_no_weights(arguments, tmp_path, no_weights, capsys):
    rows = [pair("Hi", " yes 你", " no"), pair("Hi", " no", " no")] + [pair("Hi", " a", " b")] * 8
    config = helpers.compose(arguments(f"datasets=[{write_jsonl(tmp_path / 'rows.jsonl', rows)}]"))
    no_weights()
    preview.main(config)
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"1 skipped, identical: row 2", "prompt 'Hi'", "prompt 2 2 2 2 2"} <= set(lines)
    assert next(line for line in lines if line.startswith("chosen [[")).endswith("|你|<|endoftext|>]]")


def test_the_preview_of_a_child_run_has_its_parents_template(run, arguments, tmp_path, capsys):
    data = write_jsonl(tmp_path / "chats.jsonl", [pair([user(f"Hi {n}")], " yes", " no") for n in range(8)])
    options = [f"datasets=[{data}]", "n_eval_examples=0"]
    parent = run(*options, "model.chat_template=chatml").folder
    capsys.readouterr()
    preview.main(helpers.compose(arguments(*options, f"resume_from={parent}/LATEST")))
    assert "'<|im_start|>user\\nHi " in capsys.readouterr().out


@pytest.mark.parametrize("unit", [" the sky 天", " \N{REPLACEMENT CHARACTER}" * 2])
def test_the_preview_decodes_each_token_a_few_times(tokenizer, monkeypatch, unit):
    ids, lengths, decode = tokenizer.encode(unit * 200, add_special_tokens=False), [], tokenizer.decode
    monkeypatch.setattr(tokenizer, "decode", lambda part: lengths.append(len(part)) or decode(part))
    assert "".join(preview.pieces(ids, tokenizer)) == unit * 200 and sum(lengths) < 50 * len(ids)
