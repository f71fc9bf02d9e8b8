"""From a name in `datasets` to splits: folders, the hub, a fork's loader, and `get_dataset`."""

import datasets
import numpy as np
import pytest
from data_helpers import GPT2, decoded, numbered_pairs, pair, prepare, pretrained, prompts, user, write_jsonl

import preference_datasets
from leandpo.data import records
from leandpo.errors import UserError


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
    monkeypatch.setattr(records, "MAX_ROW_CHARS", 99)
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

    rows = [pair([user("Q")], "yes", "no"), pair([user("Q")], "yes", "go")]
    entry = {"responses": [" yes", " no", " go"], "pairs": [(0, 1), (0, 2)], "sft_target": " yes"}
    assert get(rows, "train") == {"\n\nHuman: Q\n\nAssistant:": entry}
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
        ({"data": "x", "source": {"max_skipped": 10}}, "max_skipped one up to 1"),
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
