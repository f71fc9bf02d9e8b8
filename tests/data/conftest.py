"""`load` and `texts` run the data path on rows or a path, with a small tokenizer unless a test names another."""

import re

import pytest
from data_helpers import decoded, prepare, sentencepiece_style

from leandpo.data.tokenization import load_tokenizer
from sweeps import templates


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    # With no marker before the first word, a transcript and its messages have the same ids.
    return sentencepiece_style(tmp_path_factory.mktemp("tokenizer"), prepend_scheme="never")


@pytest.fixture(scope="session")
def real(tmp_path_factory):
    """real("qwen3") is a tokenizer of bytes with that template of TRL's."""
    return lambda name: load_tokenizer(str(templates.save_tokenizer(name, tmp_path_factory.mktemp(name))))


@pytest.fixture
def load(tmp_path, tokenizer):
    return lambda data, tokenizer=tokenizer, **options: prepare(tmp_path, data, tokenizer, **options)


@pytest.fixture
def texts(load, tokenizer):
    """Each training example's prompt and responses, without that small tokenizer's BOS and EOS."""

    def texts(data, tokenizer=tokenizer, **options):
        examples = decoded(load(data, tokenizer, **{"max_length": 4000} | options).train, tokenizer)
        return [[re.sub("^<s>|</s>$", "", text) for text in example] for example in examples]

    return texts
