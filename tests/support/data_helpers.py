"""What the data tests share: tokenizers, and a way to run the data path on a few rows."""

import json
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import tokenizers
from omegaconf import OmegaConf
from transformers import PreTrainedTokenizerFast

from leandpo.data.prompts import read_sides
from leandpo.data.records import Reading, Wanted
from leandpo.data.splits import find_splits
from leandpo.data.tokenization import load_tokenizer
from preference_datasets import prepare_data

ROOT = Path(__file__).parents[2]
GPT2, PYTHIA, SMOLLM = "openai-community/gpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULTS = OmegaConf.load(ROOT / "config" / "config.yaml")
DEFAULTS.model.name_or_path = GPT2  # only its 1,024 positions are read

pretrained = cache(load_tokenizer)


def sentencepiece_style(folder, prepend_scheme="first", **overrides):
    """A small tokenizer built like Llama's: a word marker, byte fallback, and BOS added to every text."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=prepend_scheme)
    corpus = ["Colour: red (none) ping pong Human: Assistant: yes no the sky is blue green go on\n"] * 4
    core.train_from_iterator(corpus, tokenizers.trainers.BpeTrainer(special_tokens=["<unk>", "<s>", "</s>"]))
    spec = json.loads(core.to_str())
    size = len(spec["model"]["vocab"])
    spec["model"]["vocab"] |= {f"<0x{byte:02X}>": size + byte for byte in range(256)}
    spec["model"]["byte_fallback"] = True
    core = tokenizers.Tokenizer.from_str(json.dumps(spec))
    core.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    steps = tokenizers.decoders
    core.decoder = steps.Sequence([steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse()])
    PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>").save_pretrained(folder)
    return load_tokenizer(str(folder), **overrides)


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def prepare(folder, data, tokenizer, kind="pairs", columns=(), source=None, token_columns=(), **options):
    """Run the data path on rows, on a path or on `datasets=[...]`. Nothing is held out unless a test asks.

    Rows may be skipped in any number, where a path has the usual limit.
    """
    if isinstance(data, list):
        data, source = write_jsonl(folder / "rows.jsonl", data), {"max_skipped": 1, **(source or {})}
    settings = {"datasets": [str(data)], "n_eval_examples": 0}
    if source is not None:
        settings |= {"datasets": ["mine"], "sources": {"mine": {"path": data and str(data), **source}}}
    needs = SimpleNamespace(token_columns=token_columns, classifier=False)
    return prepare_data(
        OmegaConf.merge(DEFAULTS, settings | options), tokenizer, kind, columns, folder / "cache", needs
    )


def decoded(examples, tokenizer):
    return [[tokenizer.decode(ids) for ids in (example.prompt, *example.responses)] for example in examples]


def pair(prompt, chosen, rejected, **more):
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected, **more}


def numbered_pairs(n):
    return [pair(f"Question {i}:", f" yes {i}", f" no {i}") for i in range(n)]


def prompts(examples):
    return {tuple(example.prompt) for example in examples}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def read(path, **source):
    """A file's records and its report, with no tokenizer."""
    (split,) = find_splits("mine", {"mine": {"path": str(path), **source}}, None, with_test=False)
    reading = Reading(split, Wanted(), share=0)
    return list(reading), reading.report


def sides_of(path, **source):
    """The training and the held-out prompts."""
    return read_sides([find_splits("mine", {"mine": {"path": str(path), **source}}, None, with_test=True)])


def save(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path
