"""A mixture of experts that transformers does not know, copied into a model folder by test_adapters.py."""

import torch
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput


class OwnConfig(PretrainedConfig):
    model_type = "own_code"

    def __init__(self, vocab_size=289, hidden_size=32, num_hidden_layers=2, **kwargs):
        self.vocab_size, self.hidden_size, self.num_hidden_layers = vocab_size, hidden_size, num_hidden_layers
        super().__init__(**kwargs)


class OwnBlock(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.mix, self.router = nn.Linear(size, size), nn.Linear(size, 16)
        self.experts = nn.ModuleList(nn.Linear(size, size) for _ in range(16))  # so many that some get no token

    def forward(self, hidden):
        hidden = hidden + self.mix(hidden).cumsum(1).tanh()
        choice, update = self.router(hidden).argmax(-1), torch.zeros_like(hidden)
        for number in choice.unique().tolist():
            update[choice == number] = self.experts[number](hidden[choice == number])
        return hidden + update


class OwnModel(PreTrainedModel):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(OwnBlock(config.hidden_size) for _ in range(config.num_hidden_layers))
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def prepare_inputs_for_generation(self, input_ids, **kwargs):  # peft asks for it
        return {"input_ids": input_ids}

    def forward(self, input_ids, **kwargs):
        hidden = self.embed_tokens(input_ids)
        for layer in self.layers:
            hidden = layer(hidden)
        return CausalLMOutput(logits=self.lm_head(hidden))
