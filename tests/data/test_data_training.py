"""The data path from end to end: public files are read, layouts agree on the loss, and the preview runs."""

import csv
import json
import math

import pytest
from data_helpers import SMOLLM, assistant, pair, prepare, pretrained, user, write_jsonl
from helpers import REAL_DATA, command, needs_real_data, plain_model, tiny_tokenizer

from leandpo.errors import UserError

# What the message must name, and the option that answers it.
AMBIGUOUS = {
    "helpsteer.jsonl": ("helpfulness, correctness", {"columns": {"score": "helpfulness"}}),
    "pku_saferlhf.jsonl": ("better_response_id, safer_response_id", {"columns": {"winner": "safer_response_id"}}),
    "sparse_feedback_rankings.csv": (
        "header",
        {"header": ["instruction", "input", "response_a", "response_b", "winner"]},
    ),
}


@needs_real_data
@pytest.mark.parametrize("path", sorted(REAL_DATA.glob("layouts/*")), ids=lambda path: path.name)
def test_public_files_are_read_whole_under_the_defaults(tmp_path, path):
    choice, source = AMBIGUOUS.get(path.name, (None, {}))
    kind, tokenizer = "unpaired" if "kto" in path.name else "pairs", pretrained(SMOLLM)
    if choice:
        with pytest.raises(UserError, match=f"{path.name}.*{choice}"):
            prepare(tmp_path, path, tokenizer, kind)
    examples = prepare(tmp_path, path, tokenizer, kind, source=source, model={"name_or_path": SMOLLM}).train
    assert len(examples) >= 16
    for example in examples:
        assert tokenizer.decode(example.prompt).endswith("<|im_start|>assistant\n")
        assert example.responses[0][-1] == tokenizer.eos_token_id


@needs_real_data
@pytest.mark.parametrize("name", ["hh", "se"])
def test_named_datasets_train_from_a_local_copy(run, name):
    source = [f"datasets=[{name}]", f"sources.{name}.path={REAL_DATA / name}"]
    result = run(*source, "loss=dpo", "n_examples=14", "n_eval_examples=4", "debug=true")
    before, after = result.series("loss/eval")
    assert before == pytest.approx(math.log(2), abs=1e-5) and math.isfinite(after) and after != before


def test_layouts_and_formats_give_the_same_losses(run, tmp_path):
    rows = [(f"cat {i}?", "yes " * (i % 3) + "good", f"no {i}") for i in range(12)]
    transcripts = [
        {"chosen": f"\n\nHuman: {q}\n\nAssistant: {a}", "rejected": f"\n\nHuman: {q}\n\nAssistant: {b}"}
        for q, a, b in rows
    ]
    write_jsonl(tmp_path / "transcripts.jsonl", transcripts)
    (tmp_path / "chats.json").write_text(
        json.dumps([pair([user(q)], [assistant(a)], [assistant(b)]) for q, a, b in rows])
    )
    with open(tmp_path / "votes.csv", "w", newline="") as file:
        header = ["Question", "Response A", "Response B", "Winner"]
        csv.writer(file, delimiter=";").writerows([header, *([q, b, a, "B"] for q, a, b in rows)])
    runs = [run(f"datasets=[{tmp_path / name}]") for name in ("transcripts.jsonl", "chats.json", "votes.csv")]
    first, *others = [result.series("loss/train") + result.series("loss/eval") for result in runs]
    assert others == [first, first] and len(set(first)) > 2


def test_a_model_that_overfits_says_the_reply_and_stops(run, tmp_path):
    path = write_jsonl(tmp_path / "ping.jsonl", [{"prompt": "ping", "completion": "pong"}])
    result = run(f"datasets=[{path}]", "loss=sft", "optimizer=Adam", "lr=0.01", "n_epochs=30")
    tokenizer, model = tiny_tokenizer(), plain_model(result.folder / "LATEST")
    output = model.generate(**tokenizer("ping", return_tensors="pt"), do_sample=False, max_new_tokens=12)
    assert tokenizer.decode(output[0]) == "pingpong<|endoftext|>"


def test_the_preview_marks_scored_tokens_and_needs_no_weights(tiny, tmp_path):
    (tmp_path / "model").mkdir()
    for file in tiny().glob("*.json"):
        (tmp_path / "model" / file.name).write_bytes(file.read_bytes())
    write_jsonl(
        tmp_path / "rows.jsonl", [pair("Hi", " yes 你", " no"), pair("Hi", " no", " no")] + [pair("Hi", " a", " b")] * 8
    )
    result = command("preview.py", ["model.name_or_path=model", "datasets=[rows.jsonl]", "loss=dpo"], cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert {"1 skipped, identical: row 2", "prompt 'Hi'", "prompt 2 2 2 2 2"} <= set(lines)
    chosen, *_ = [line for line in lines if line.startswith("chosen [[")]
    assert chosen.endswith("|你|<|endoftext|>]]")
