"""Finished runs, reward models and reports to evaluate with."""

import itertools
import json
import math
import shutil
from pathlib import Path
from types import SimpleNamespace

import helpers
import numpy as np
import pytest
import torch
from helpers import Run, compose, tiny_tokenizer
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForSequenceClassification, PreTrainedTokenizerFast

import eval as eval_script
import make_pairs
import report as report_script
from leandpo.data.tokenization import load_tokenizer
from leandpo.evaluation import plots, policies
from leandpo.model.weights import Source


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


@pytest.fixture(scope="module")
def reward_model(tmp_path_factory):
    return save_classifier(tmp_path_factory.mktemp("reward"))


@pytest.fixture(scope="module")
def finished(tmp_path_factory, tiny, pairs):
    folder = tmp_path_factory.mktemp("finished")
    return helpers.run(helpers.small_run(tiny(), pairs, folder / "cache", folder / "run", "eval_every=14")).folder


@pytest.fixture
def trained(finished, tmp_path):
    """A DPO run with checkpoints after 14 and 15 examples."""
    return Path(shutil.copytree(finished, tmp_path / "trained"))


def length(prompt, responses, row):
    return list(map(len, responses))


@pytest.fixture(scope="module")
def four_tokens(tmp_path_factory, tiny):
    """Two models over <eos>, a, b and c, as folders and as policies."""
    words = Tokenizer(models.WordLevel({"<eos>": 0, "a": 1, "b": 2, "c": 3}, unk_token="c"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    folder = tmp_path_factory.mktemp("words")
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<eos>").save_pretrained(folder)
    folders = [tiny("llama", seed=seed, vocab_size=4) for seed in (1, 2)]
    return folders, [policies.Policy(Source(str(each)), compose([]), load_tokenizer(str(folder))) for each in folders]


def all_responses(horizon):
    going = [list(tokens) for length in range(horizon + 1) for tokens in itertools.product([1, 2, 3], repeat=length)]
    return [tokens if len(tokens) == horizon else [*tokens, 0] for tokens in going]


def pairs_from(output, *overrides):
    make_pairs.write_pairs(compose([f"output={output}", "max_new_tokens=5", *overrides], "pairs"))
    return Run(output).read("train.jsonl")


@pytest.fixture(autouse=True)
def drawn(monkeypatch):
    """By its y and x axes, each figure's lines. Drawing them takes most of a report's time."""
    figures = {}

    def draw(x_label, y_label, lines, joined=True):
        figures[y_label, x_label, joined] = {label: (xs, ys) for _, label, xs, ys in lines}
        return SimpleNamespace(axes=[None], savefig=lambda _: None)

    monkeypatch.setattr(plots, "draw", draw)
    monkeypatch.setattr(plots, "use_square_root_scale", lambda _: None)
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


T_TABLE = {1: 12.7062, 2: 4.3027, 3: 3.1824, 4: 2.7764, 10: 2.2281, 30: 2.0423, 120: 1.9799, 10**6: 1.9600}


def standard_error(values):
    return np.std(values, ddof=1) / math.sqrt(len(values))
