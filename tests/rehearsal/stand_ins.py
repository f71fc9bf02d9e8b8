"""Models without weights and data without meaning, in the real ones' shapes, so that nothing is downloaded."""

import json
import random
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, PreTrainedTokenizerFast

from benchmarks.gpu import PROMPT_LENGTHS, RESPONSE_LENGTHS

LLAMA = dict(hidden_size=4096, intermediate_size=14336, num_attention_heads=32, num_key_value_heads=8)
MISTRAL = dict(LLAMA, num_hidden_layers=32, vocab_size=32000, sliding_window=4096)
# By the name in config/model/: the model's type and sizes.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "EleutherAI/pythia-2.8b": (
        "gpt_neox",
        dict(hidden_size=2560, intermediate_size=10240, num_attention_heads=32, num_hidden_layers=32, vocab_size=50304),
    ),
    # With the positions of Llama 3.1, for long rows.
    "meta-llama/Meta-Llama-3-8B-Instruct": (
        "llama",
        dict(LLAMA, num_hidden_layers=32, vocab_size=128256, max_position_embeddings=131072),
    ),
    "allenai/Llama-3.1-Tulu-3-8B-SFT": (
        "llama",
        dict(LLAMA, num_hidden_layers=32, vocab_size=128264, max_position_embeddings=131072),
    ),
    "mistralai/Mistral-7B-v0.1": ("mistral", MISTRAL),
    "alignment-handbook/zephyr-7b-sft-full": ("mistral", MISTRAL),
    "CarperAI/openai_summarize_tldr_sft": (
        "gptj",
        dict(hidden_size=4096, num_attention_heads=16, num_hidden_layers=28, rotary_dim=64, vocab_size=50400),
    ),
    "Qwen/Qwen3-4B-Instruct-2507": (
        "qwen3",
        dict(hidden_size=2560, intermediate_size=9728, num_attention_heads=32, num_key_value_heads=8, head_dim=128)
        | dict(num_hidden_layers=36, vocab_size=151936, tie_word_embeddings=True),
    ),
    "Qwen/Qwen3.5-4B": (
        "qwen3_5_text",
        dict(hidden_size=2560, intermediate_size=9216, num_hidden_layers=32, tie_word_embeddings=True),
    ),
    "Qwen/Qwen2-7B": (
        "qwen2",
        dict(hidden_size=3584, intermediate_size=18944, num_attention_heads=28, num_key_value_heads=4)
        | dict(num_hidden_layers=28, vocab_size=152064),
    ),
    "mistralai/Mixtral-8x7B-Instruct-v0.1": ("mixtral", dict(LLAMA, num_hidden_layers=32, vocab_size=32000)),
    "transformers-community/dbrx-instruct": (
        "dbrx",
        dict(d_model=6144, n_heads=48, num_hidden_layers=40, vocab_size=100352, max_seq_len=32768)
        | dict(attn_config=dict(kv_n_heads=8, clip_qkv=8.0, rope_theta=500000.0))
        | dict(ffn_config=dict(hidden_size=6144, ffn_hidden_size=10752, moe_num_experts=16, moe_top_k=4)),
    ),
    "distilbert/distilgpt2": ("gpt2", dict(num_hidden_layers=6)),
}
WORDS = [f"w{number}" for number in range(1000)]


def save_model(folder: Path, name: str, layers: int | None) -> Path:
    """A config alone."""
    model_type, sizes = MODELS[name]
    sizes = sizes | {"num_hidden_layers": layers or sizes["num_hidden_layers"], "bos_token_id": 0, "eos_token_id": 0}
    AutoConfig.for_model(model_type, **sizes).save_pretrained(folder)
    return folder


def save_tokenizer(folder: Path) -> Path:
    """It makes one token of each word."""
    words = Tokenizer(models.WordLevel({word: id_ for id_, word in enumerate(["<eos>", *WORDS])}, unk_token="<eos>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<eos>").save_pretrained(folder)
    return folder


def write_pairs(folder: Path, n_train: int, length: int | None) -> Path:
    """With HH's lengths, or else each with `length` tokens in its prompt and one response, half and half."""
    rng = random.Random(0)

    def text(lengths: list[int], terminators: int) -> str:
        count = length // 2 if length else rng.choice(lengths)
        return "".join(f" {word}" for word in rng.choices(WORDS, k=count - terminators))

    folder.mkdir()
    for split, count in [("train", n_train), ("test", 16)]:
        with open(folder / f"{split}.jsonl", "w") as file:
            for _ in range(count):
                responses = {side: text(RESPONSE_LENGTHS, terminators=1) for side in ("chosen", "rejected")}
                print(json.dumps({"prompt": text(PROMPT_LENGTHS, terminators=0), **responses}), file=file)
    return folder
