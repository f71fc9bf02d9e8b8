"""Finished runs, reward models and reports to evaluate with."""

import json
import shutil
from pathlib import Path

import helpers
import pytest
import torch
from helpers import Run, compose, tiny_tokenizer
from transformers import AutoConfig, AutoModelForSequenceClassification, PreTrainedTokenizerFast

import eval as eval_script
import make_pairs
import report as report_script
from leandpo.evaluation import plots


def evaluate(folder, *overrides):
    eval_script.evaluate(compose([f"run='{folder}'", "max_new_tokens=6", *overrides], "eval"))
    return Run(folder).read("eval.jsonl") if (folder / "eval.jsonl").exists() else None


def samples_of(folder, examples=15, temperature=1.0):
    return Run(folder).read(f"eval_samples/step-{examples}_temperature-{temperature}.jsonl")


def write_rows(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def save_classifier(folder, architecture="bert", template=None, **settings):
    sizes = dict(helpers.GQA, vocab_size=len(tiny_tokenizer()), initializer_range=0.3)
    torch.manual_seed(0)
    config = AutoConfig.for_model(architecture, **{**sizes, "num_labels": 1, "pad_token_id": 0, **settings})
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=tiny_tokenizer().backend_tokenizer, pad_token="<|endoftext|>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return folder


def plain_scores(folder, texts):
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    return torch.cat([model(torch.tensor([tiny_tokenizer().encode(text)])).logits.detach() for text in texts])


@pytest.fixture(scope="session")
def reward_model(tmp_path_factory):
    return save_classifier(tmp_path_factory.mktemp("reward"))


@pytest.fixture(scope="session")
def finished(tmp_path_factory, tiny, pairs):
    folder = tmp_path_factory.mktemp("finished")
    return helpers.run(helpers.small_run(tiny(), pairs, folder / "cache", folder / "run", "eval_every=14")).folder


@pytest.fixture
def trained(finished, tmp_path):
    """A DPO run with checkpoints after 14 and 15 examples."""
    return Path(shutil.copytree(finished, tmp_path / "trained"))


def length(prompt, responses, row):
    return list(map(len, responses))


def solved(prompt, responses, row):
    return [1] * len(responses)


def spread(prompt, responses, row):
    return [sum(map(ord, text)) % 97 + 100 * int(prompt[4]) for text in responses]


def pairs_from(output, *overrides):
    make_pairs.write_pairs(compose([f"output={output}", "max_new_tokens=5", *overrides], "pairs"))
    return Run(output).read("train.jsonl")


@pytest.fixture(autouse=True)
def drawn(monkeypatch):
    """By name, each figure's lines. Drawing them takes most of a report's time."""
    figures = {}

    def draw(path, x_label, y_label, lines, **_):
        figures[path.name] = {label: points for _, label, points in lines}

    monkeypatch.setattr(plots, "draw", draw)
    return figures


def tables_of(*folders, **options):
    """Each table's rows by label."""
    output = folders[0].parent / "report"
    report_script.report(list(map(str, folders)), output, None, {}, **options)
    found = []
    for block in (output / "results.md").read_text().split("\n\n")[::2]:
        heading, _, *rows = (line[2:-2].split(" | ") for line in block.splitlines())
        found.append({row[0]: dict(zip(heading, row, strict=True)) for row in rows})
    return found
