"""Reward models that transformers does not know, copied into model folders by test_rewards.py."""

from dataclasses import dataclass

import torch
from torch import nn
from transformers import LlamaConfig, LlamaModel, LlamaPreTrainedModel
from transformers.utils import ModelOutput


@dataclass
class GatedOutput(ModelOutput):
    rewards: torch.Tensor | None = None
    score: torch.Tensor | None = None
    logits: torch.Tensor | None = None


class Gated(LlamaPreTrainedModel):
    """Like ArmoRM: objectives come first in the output, and a gate on the prompt mixes them into a score, [batch]."""

    def __init__(self, config):
        super().__init__(config)
        self.model = LlamaModel(config)
        self.objectives, self.gate = nn.Linear(config.hidden_size, 3), nn.Linear(config.hidden_size, 3)
        self.post_init()

    def forward(self, input_ids, attention_mask=None):
        hidden, rows = self.model(input_ids, attention_mask=attention_mask)[0], range(len(input_ids))
        ends = (input_ids != self.config.pad_token_id).sum(1) - 1
        headers = [ids.index(self.config.header_id) for ids in input_ids.tolist()]
        rewards = self.objectives(hidden[rows, ends])
        score = (rewards * self.gate(hidden[rows, headers]).softmax(1)).sum(1)
        return GatedOutput(rewards, score, score)


class ValueConfig(LlamaConfig):
    model_type = "own_value"


class Value(LlamaPreTrainedModel):
    """Like InternLM2's: its own config, and logits of [batch, 1] from where the mask ends. `gives` picks others."""

    config_class = ValueConfig

    def __init__(self, config):
        super().__init__(config)
        self.model, self.head = LlamaModel(config), nn.Linear(config.hidden_size, 1)
        self.post_init()

    def forward(self, input_ids, attention_mask):
        values = self.head(self.model(input_ids, attention_mask=attention_mask)[0])
        last = values[range(len(values)), attention_mask.sum(1) - 1]
        return {
            "logits": {"logits": last},
            "tensor": last.squeeze(),
            "score": {"logits": values, "score": last},
            "last position": {"logits": values[:, -1]},
            "tokens": {"logits": values[..., 0]},
            "objectives": {"score": last.expand(-1, 3)},
            "unnamed": {"rewards": last},
        }[getattr(self.config, "gives", "logits")]
