"""The benchmarks' pairs, batches and random models."""

from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.harness import DEVICE, Batches, compose, quiet
from leandpo.batching import n_tokens
from leandpo.examples import Example
from leandpo.model.weights import tokenizer_for
from leandpo.runtime.folders import get_local_dir
from preference_datasets import prepare_data

BATCH_SIZE = 8
SMALL_VOCABULARY = 512  # with the default width the head is then 2% of the work, much as at 2.8B
# Current models at about a fifth of their widths. Each vocabulary leaves the head its share of the work.
SHRUNK: dict[str, dict[str, Any]] = {
    "Qwen3.5-4B": dict(model_type="qwen3_5_text", vocab_size=6144, hidden_size=512, intermediate_size=1843)
    | dict(num_hidden_layers=4, num_attention_heads=6, num_key_value_heads=2, head_dim=128)
    | dict(linear_num_key_heads=6, linear_num_value_heads=12, linear_key_head_dim=64, linear_value_head_dim=64),
    "Granite 4": dict(model_type="granitemoehybrid", vocab_size=2048, hidden_size=448, num_local_experts=0)
    | dict(num_hidden_layers=4, layer_types=["mamba"] * 3 + ["attention"], shared_intermediate_size=1792)
    | dict(num_attention_heads=7, num_key_value_heads=1, mamba_n_heads=14, mamba_d_head=64, mamba_d_state=32),
    "gpt-oss": dict(model_type="gpt_oss", vocab_size=3072, hidden_size=512, intermediate_size=512)
    | dict(num_hidden_layers=2, num_attention_heads=12, num_key_value_heads=2, num_local_experts=32),
}


def read_examples(dataset: str, model: str, max_length: int, kind: Any = "pairs", **source: str) -> Any:
    """The training examples, as train.py would cut them."""
    config = compose(f"model.name_or_path={model}", f"max_length={max_length}", "n_eval_examples=0")
    config.datasets = [dataset]
    if source:
        config.sources[dataset] = {**config.sources[dataset], **source}
    with quiet():
        return prepare_data(config, tokenizer_for(config.model), kind, (), get_local_dir(config.local_dirs)).train


def folded(pairs: list[Example]) -> list[Example]:
    """The same lengths in the random model's small vocabulary."""

    def fold(tokens: list[int]) -> list[int]:
        return [token % SMALL_VOCABULARY for token in tokens]

    return [replace(pair, prompt=fold(pair.prompt), responses=list(map(fold, pair.responses))) for pair in pairs]


def in_batches(pairs: list[Example], size: int = BATCH_SIZE) -> Batches:
    return [pairs[start : start + size] for start in range(0, len(pairs) - size + 1, size)]


def longer_row(pair: Example) -> int:
    return len(pair.prompt) + max(map(len, pair.responses))


def waste(batches: Batches) -> float:
    """Tokens in padded rows, per token of the pairs with each prompt once. It largely decides the ratios."""
    return sum(2 * len(batch) * max(map(longer_row, batch)) for batch in batches) / sum(map(n_tokens, chain(*batches)))


def typical(batches: Batches, count: int, key: Callable = lambda batch: waste([batch])) -> Batches:
    """Batches at evenly spaced ranks. A few drawn at random would mostly measure the luck of the draw."""
    ranked = sorted(batches, key=key)
    picked = [ranked[int((n + 0.5) / count * len(ranked))] for n in range(count)]
    print(f"{count} batches; padded rows hold {waste(picked):.2f}x our tokens ({waste(batches):.2f}x in all batches)")
    return picked


def random_model(folder: Path, width: int, layers: int, vocabulary: int, head_size: int = 64, dtype: Any = None) -> str:
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": width // head_size}
    return saved(folder, "gpt_neox", dtype, vocab_size=vocabulary, num_hidden_layers=layers, **sizes)


def saved(folder: Path, model_type: str, dtype: Any = None, **settings: Any) -> str:
    torch.manual_seed(0)
    with DEVICE:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings), dtype=dtype)
    model.save_pretrained(folder)
    return str(folder)
