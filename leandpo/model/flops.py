"""Model FLOPs utilisation: the FLOPs that an update cannot do without, over what its devices could do in its time.

A shared prompt counts once. Padding and recomputation count for nothing, so they lower the figure.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from leandpo.architecture import find_blocks, head_of
from leandpo.devices import name_of
from leandpo.examples import Example

# Rated TFLOP/s in dense bfloat16. The first entry that is found in a device's name counts.
RATED = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "B200": 2250}
RATED |= {"TPU v5e": 197, "TPU v5p": 459, "TPU v6e": 918, "TPU v7": 1153}  # a v7 chip is two devices
WITHOUT_ATTENTION = ("linear_attention", "conv", "moe", "mlp")  # in the layer_types of a hybrid model


@dataclass(frozen=True)
class Flops:
    """Of a model's forward pass, at two per multiply-add."""

    per_token: float  # in the blocks' matrices, with only the experts that a token is sent to
    per_attended_token: int
    per_response_token: int  # in the head
    window: int = 0  # the most tokens that a query sees in some of the layers
    windowed: float = 0.0  # the share of those among the layers that attend

    @classmethod
    def of(cls, skeleton: PreTrainedModel, with_head: bool = True) -> "Flops | None":
        """None for a model whose config does not use the usual names, rather than a wrong count."""
        config = skeleton.config.get_text_config()
        try:
            weights = sum(_weights_per_token(block, config) for block in find_blocks(skeleton, None))
            heads = config.num_attention_heads
            width = heads * (getattr(config, "head_dim", None) or config.hidden_size // heads)
            head = head_of(skeleton).weight.numel() if with_head else 0
            windows = _windows(config)
            limited = list(filter(None, windows))
            window, windowed = min(limited, default=0), len(limited) / max(1, len(windows))
            return cls(2 * weights, 4 * width * len(windows), 2 * head, window, windowed)
        except Exception:  # unknown configs fail in unknown ways, and a logged figure must not stop a run
            return None

    def forward(self, examples: Iterable[Example]) -> float:
        """An online prompt whose samples tied has no responses, and no pass."""
        return sum(self.of_lengths(len(each.prompt), *map(len, each.responses)) for each in examples if each.responses)

    def of_lengths(self, prompt: int, *responses: int) -> float:
        fed = [length - 1 for length in responses]
        attended = self._attended(prompt) + sum(self._attended(prompt + n) - self._attended(prompt) for n in fed)
        in_blocks = self.per_token * (prompt + sum(fed)) + self.per_attended_token * attended
        return in_blocks + self.per_response_token * sum(responses)

    def _attended(self, length: int) -> float:
        """The pairs of a query and a key in a text, as a mean over the layers."""
        beyond = max(0, length - self.window)
        return (length * (length + 1) - self.windowed * beyond * (beyond + 1)) / 2


def _weights_per_token(block: Any, config: Any) -> float:
    total = 0.0
    for name, weight in block.named_parameters():
        owner, is_expert, _ = name.partition("experts.")
        share = 1.0 if weight.ndim > 1 and "bias" not in name else 0.0
        if is_expert and not owner.endswith("shared_"):
            used = config.ffn_config.moe_top_k if config.model_type == "dbrx" else config.num_experts_per_tok
            share *= used / block.get_submodule(f"{owner}experts").num_experts
        total += share * weight.numel()
    return total


def _windows(config: PreTrainedConfig) -> list[int | None]:
    """Of each layer that attends. None if it sees all tokens."""
    if config.model_type == "gpt_neo":
        return [config.window_size if kind == "local" else None for kind in config.attention_layers]
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    half_a_chunk = (getattr(config, "attention_chunk_size", 0) or 0) // 2  # what a query sees on average
    limits = {"sliding_attention": window, "hybrid_sliding": window, "chunked_attention": half_a_chunk}
    return [limits.get(kind) or None for kind in kinds if kind not in WITHOUT_ATTENTION]


def peak_rate(device: torch.device, dtype: torch.dtype) -> float:
    """FLOPs per second by the maker's figure, which papers go by. 0 for a device that has none."""
    words = f" {name_of(device).replace('-', ' ')} "
    rated = next((rate for name, rate in RATED.items() if f" {name} " in words), 0)
    if " MIG " in words:  # a slice of a card
        return 0.0
    # Float32 is held against TF32's rate even where that is off, or a slow run would look healthy.
    return rated * 1e12 / (2 if dtype == torch.float32 else 1)
