# type: ignore
"""The old steps of loading.load_scorer, until their callers have switched."""

import torch

from leandpo.architecture import find_blocks
from leandpo.devices import has_fixed_shapes  # noqa: F401
from leandpo.model import adapters, loading


def load_with_adapter(source, dtype, config, n_tokens, trainable=False, trains_new_tokens=False, read_weights=True):
    wrapper = None
    if adapters.has_adapter(config):
        adapters.import_peft()
    if adapters.has_adapter(config) and (trainable or source.adapter):
        model = loading.load_model(source, dtype, n_tokens, read_weights)
        torch.manual_seed(config.seed)
        wrapper = adapters.add_adapter(model, config.adapter, source.adapter, trains_new_tokens)
    else:
        model = loading.load_merged(source, dtype, n_tokens, read_weights)
    return model if trainable else model.requires_grad_(False), wrapper


def scorer_for(model, config, world, dtype):
    return loading._new_scorer(model, dtype, config, world)


def onto_workers(scorer, blocks, config, trainable, shard):
    scorer.blocks = blocks
    loading._put_on_devices(scorer, config, shard, trainable)


probe_on_workers = loading._choose_rows


def onto_one_device(model, config, dtype, device, max_length):
    scorer = loading.Scorer(model, device, dtype)
    onto_workers(scorer, find_blocks(model, None), config, False, None)
    loading._choose_rows(scorer, max_length, None)
    return scorer
