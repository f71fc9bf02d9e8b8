"""make_pairs.py, and training on what it makes."""

from collections import Counter

import pytest
from evaluating import evaluate, pairs_from, plain_scores, samples_of, write_rows
from filelock import FileLock
from helpers import WORDS, Run

from leandpo.errors import UserError
from leandpo.evaluation import policies

LENGTH = "reward_function=evaluating.length"


def test_pairs_are_ranked_samples_that_train_the_next_round(trained, reward_model, run, tmp_path):
    options = [f"run={trained}", f"reward_model={reward_model}", "n_prompts=2", "n_test_prompts=2"]
    rows, test = pairs_from(tmp_path / "round1", *options), Run(tmp_path / "round1").read("test.jsonl")
    assert list(Counter(row["prompt"] for row in rows).values()) == [6, 6]
    assert all(row["prompt"].startswith("train") and "model-labelled" in row["label_source"] for row in rows)
    assert all(row["prompt"].startswith("test") for row in test)
    texts = [row["prompt"] + row[side] for side in ("chosen", "rejected") for row in rows]
    high, low = plain_scores(reward_model, texts).view(2, -1)
    assert (high > low).all() and [row["score_chosen"] for row in rows] == pytest.approx(high.tolist(), abs=1e-5)
    assert pairs_from(tmp_path / "extremes", *options, "pairs=best_worst") == rows[2::6]
    lists = pairs_from(tmp_path / "lists", *options, "pairs=list")
    assert [max(zip(row["scores"], row["responses"], strict=True))[1] for row in lists] == [
        r["chosen"] for r in rows[::6]
    ]

    second = run(f"datasets=[{tmp_path / 'round1'}]", f"model.archive={trained}/LATEST")
    evaluate(second.folder, "include_start=true", "max_new_tokens=5")
    candidates = {row[side] for row in test for side in ("chosen", "rejected")}
    assert not candidates & {line["sample"] for line in samples_of(second.folder, 0)}  # or the win rate would be biased


def test_a_folder_of_pairs_has_one_writer_and_keeps_what_a_user_put_there(trained, tmp_path, no_weights):
    def refused(message, *more):
        with pytest.raises(UserError, match=message):
            pairs_from(output, *options, *more)

    output, options = tmp_path / "pairs", [f"run={trained}", "pairs=list", "n_prompts=1", "n_test_prompts=0"]
    output.mkdir()
    with FileLock(output / ".output.lock"):
        refused("another command is writing")
    (output / "made_with.yaml").write_text("love: true\n")
    refused("not an empty folder")
    (output / "made_with.yaml").unlink()
    refused("for the prompt 'train.*ValueError", "reward_function=evaluating.spread")
    no_weights()  # the function's failure has lost no sample
    (row,) = pairs_from(output, *options)
    write_rows(output / "train.jsonl", scored := [row | {"scores": [1, 2, 3, 4]}])
    assert pairs_from(output, *options) == scored and list(row) == ["prompt", "responses", "responses_cut"]
    refused("made with another seed", "seed=1")
    refused("made with another reward_weights", LENGTH)
    refused("above 0", "temperature=0")
    refused("set reward_model", "pairs=all")
    (output / "train.jsonl").rename(output / "test.jsonl")
    refused("holds a test.jsonl but no train.jsonl")


@pytest.mark.parametrize("is_run", [True, False])
def test_pairs_are_sampled_from_their_whole_prompt_and_keep_any_column(is_run, trained, tiny, tmp_path, monkeypatch):
    row, asked, generate = {"prompt": " a" * 600, "note": "half \ud83d"}, [], policies._generate
    monkeypatch.setattr(policies, "_generate", lambda batch, *a, **k: asked.extend(batch) or generate(batch, *a, **k))
    model, data = (
        f"run={trained}" if is_run else f"model.name_or_path={tiny()}",
        write_rows(tmp_path / "a.jsonl", [row]),
    )
    (made,) = pairs_from(tmp_path / "pairs", model, LENGTH, f"datasets=[{data}]", "pairs=list")
    assert row.items() <= made.items() and {len(tokens) for *_, tokens in asked} == {600}


@pytest.mark.parametrize("kind, loss", [("all", "dpo"), ("list", "list_dpo")])
@pytest.mark.slow
def test_the_function_that_made_the_data_can_score_the_model_trained_on_it(kind, loss, trained, run, tmp_path):
    chats = [[{"role": "system", "content": "good"}, {"role": "user", "content": word}] for word in WORDS[:6]]
    rows = [{"prompt": turns, "answer": "dog", "weight": 2, "chosen_tags": [1]} for turns in chats]
    write_rows(tmp_path / "train.jsonl", rows[2:]), write_rows(tmp_path / "test.jsonl", rows[:2])
    rule = "reward_function=rules.likeness"  # it reads the weight
    made = pairs_from(tmp_path / "made", f"run={trained}", f"datasets=[{tmp_path}]", rule, f"pairs={kind}")
    assert all(row["prompt"] in chats and row["answer"] == "dog" and "chosen_tags" not in row for row in made)
    (row,) = evaluate(run(f"datasets=[{tmp_path / 'made'}]", f"loss={loss}").folder, rule)
    assert row["reward"] is not None
