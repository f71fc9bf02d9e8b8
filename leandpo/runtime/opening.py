"""What a run says before it trains, so that a wrong set-up shows in the first seconds."""

import numpy as np
from omegaconf import DictConfig
from transformers import PreTrainedModel

from leandpo.architecture import head_of
from leandpo.batching import Batches, n_tokens
from leandpo.data.prepared import Examples
from leandpo.loss_api import Loss, Needs
from leandpo.loss_optimizer import trained_weights
from leandpo.model.adapters import has_adapter
from leandpo.optimizers import count_warmup


def describe_updates(config: DictConfig, batches: Batches) -> str:
    if not (n_updates := len(batches)):
        return "Updates: none, so this run only evaluates."
    schedule, unit = batches.schedule, "prompts" if batches.samples_online else "examples"
    amount = f"{schedule.n_examples:,} {unit}"
    if batches.samples_online:  # its examples hold the longest samples that may be drawn
        amount += f" and at most {_count_tokens(batches):,} tokens"
    elif type(batches) is Batches:  # a fork's may draw any examples
        amount += f" and {_count_tokens(batches):,} tokens"
    updates = f"Updates: {n_updates:,} at batch size {schedule.full_batch_size:,}, on {amount}."
    return f"{updates}\nLearning rate: {describe_learning_rate(config, n_updates)}."


def _count_tokens(batches: Batches) -> int:
    examples, schedule = batches.examples, batches.schedule
    tokens = examples.lengths.sum(1) if isinstance(examples, Examples) else np.array(list(map(n_tokens, examples)))
    n_epochs, rest = divmod(schedule.n_examples, schedule.epoch_size)
    return int(n_epochs * tokens.sum() + tokens[schedule.shuffle(n_epochs)[:rest]].sum())


def describe_learning_rate(config: DictConfig, n_updates: int) -> str:
    n_warmup = count_warmup(config, n_updates)
    warmup = f"after a warm-up of {n_warmup:,} update{'s' * (n_warmup > 1)}" if n_warmup else "with no warm-up"
    return f"{config.lr:g} for {config.optimizer}, {config.lr_schedule} {warmup}"


def describe_parameters(config: DictConfig, model: PreTrainedModel, loss: Loss) -> str:
    weights = {weight for weight in model.parameters() if weight.requires_grad}
    if not Needs.of(loss).logps:  # the LM head never runs, so it learns only if it is tied to the embeddings
        weights -= set(head_of(model).parameters()) - set(model.get_input_embeddings().parameters())
    text = f"Trained parameters: {sum(weight.numel() for weight in weights):,}"
    if has_adapter(config):
        text += f", with adapter={config.adapter.name}"
    if n_of_loss := sum(weight.numel() for weight in trained_weights(loss).values()):
        text += f", and {n_of_loss:,} in the loss"
    return f"{text}."
