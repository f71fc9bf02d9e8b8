"""The oracle for any loss: SGD on whole batches, from transformers' own forward pass on one sequence at a time."""

import json
import math
import random
from dataclasses import dataclass, replace
from operator import itemgetter
from types import SimpleNamespace

import helpers
import torch
from helpers import ROOT, WORDS, plain_model
from torch.nn.utils.rnn import pad_sequence

from leandpo import loss_config
from leandpo.batching import Schedule, with_random_columns
from leandpo.data.tokenization import load_tokenizer
from leandpo.lists import Lists
from leandpo.loss_config import build_for_model
from leandpo.losses import Responses
from trainers import BasicTrainer

EXAMPLES = f"hydra.searchpath=[file://{ROOT / 'examples'}]"  # what --config-dir does
ONE, ONE_ACCUMULATED, TWO = [], ["gradient_accumulation_steps=8"], ["n_workers=2"]
TWO_ACCUMULATED = ["n_workers=2", "gradient_accumulation_steps=2", "trainer=FSDPTrainer"]
SPLIT = ["n_workers=2", "trainer=TensorParallelTrainer"]


def write_data_for(loss, path, n_rows=15):
    """Pairs, or lists of 2 to 5 with ties, with every column that the loss reads."""
    rng, rows = random.Random(0), []

    def text(first):
        return " ".join([first, *rng.choices(WORDS, k=rng.randint(0, 12))])

    def spans():
        return [[0, 2, rng.random()], [2, 3, 1 + rng.random()]]

    for number in range(n_rows):
        row = {"prompt": text(f"row{number}")} | {name: rng.random() for name in loss.columns if name != "label"}
        if loss.data == "list":
            scores = [0, 1, *rng.choices([-1, 0, 0.01, 1], k=number % 4)]
            row |= {"responses": [text(f" no{place}") for place in range(len(scores))], "scores": scores}
            row |= {f"responses_{name}": [spans() for _ in scores] for name in loss.token_columns}
        else:
            row |= {"chosen": text(" yes"), "rejected": text(" no")}
            row |= {f"{side}_{name}": spans() for name in loss.token_columns for side in ("chosen", "rejected")}
        rows.append(row)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def plain_response(loss, models, example, index):
    """One response's scored tokens: a `Responses` whose tensors are [T]."""
    response = example.responses[index]
    tokens, start = torch.tensor([example.prompt + response]), len(example.prompt)
    outputs = {name: model(tokens, output_hidden_states=True) for name, model in models.items()}
    distributions = {name: output.logits[0, start - 1 : -1].log_softmax(-1) for name, output in outputs.items()}
    logps = {name: each[range(len(response)), response] for name, each in distributions.items()}
    turns = torch.tensor(example.turns[index] if example.turns else [0] * len(response))
    states, both = outputs["policy"].hidden_states[-1][0], (distributions["policy"], distributions["reference"])
    return Responses(
        logps=logps.pop("policy"),
        reference_logps=logps.pop("reference"),
        frozen_logps=logps,
        mask=turns >= 0,
        tokens=torch.tensor(response),
        turns=turns,
        token_columns={name: torch.tensor(values[index]) for name, values in example.token_columns.items()},
        vocab_term=loss.vocab_term(*both) if hasattr(loss, "vocab_term") else None,
        hidden=states[start:] if loss.needs_hidden else None,
        hidden_before=states[start - 1 : -1] if loss.needs_hidden else None,
    ).map(itemgetter(turns >= 0))


def stacked(rows):
    def stack(values):
        if isinstance(values[0], dict):
            return {name: stack([value[name] for value in values]) for name in values[0]}
        return None if values[0] is None else pad_sequence(values, batch_first=True)

    return Responses(**{name: stack([vars(row)[name] for row in rows]) for name in vars(rows[0])})


def plain_inputs(loss, models, batch):
    """What the loss's `forward` takes before its columns."""
    if loss.data != "list":
        return [stacked([plain_response(loss, models, example, side) for example in batch]) for side in (0, -1)]
    width, rows = max(len(example.responses) for example in batch), []
    for example in batch:
        rows += [plain_response(loss, models, example, index) for index in range(len(example.responses))]
        rows += [rows[-1].map(itemgetter(slice(0)))] * (width - len(example.responses))
    scores = pad_sequence([torch.tensor(example.scores, dtype=torch.float64) for example in batch], batch_first=True)
    return [Lists(**vars(stacked(rows).map(lambda values: values.unflatten(0, (-1, width)))), scores=scores)]


def with_batch_columns(loss, inputs, columns):
    """The arguments of `loss.evaluate`, as a trainer makes them for a batch that it does not split."""
    if not loss.needs_reference:
        inputs = [replace(each, reference_logps=None) for each in inputs]
    if loss.data == "chosen":
        inputs = [inputs[0], inputs[0]]
    if hasattr(loss, "batch_columns"):
        with torch.no_grad():
            columns = columns | loss.batch_columns(*inputs, columns)
    return [*inputs, columns]


def why_sharding_matters(loss, *arguments):
    """Compares each example's loss and gradient in its batch with those that it has alone."""
    *inputs, columns = arguments

    def outcome(rows, row):
        picked = [each.map(torch.Tensor.detach).map(itemgetter(rows)) for each in inputs]
        free = [value.requires_grad_() for each in picked for value in (each.logps, each.hidden) if value is not None]
        losses, _ = loss.evaluate(*picked, {name: values[rows] for name, values in columns.items()})
        gradients = torch.autograd.grad(losses.sum(), free, materialize_grads=True)
        return torch.cat([losses[row, None].detach(), *(each[row].flatten() for each in gradients)])

    device, name = torch.device("cpu"), type(loss).__name__
    states, everyone = loss_config.random_states(device), list(range(len(inputs[0].mask)))
    for row in everyone:
        together, again, alone = outcome(everyone, row), outcome(everyone, row), outcome([row], 0)
        if loss_config.random_states(device) != states:
            return f"{name} {loss_config.DRAWS}"
        if not torch.equal(again, together):
            return f"{name} changes its state in forward, or {loss_config.DRAWS}"
        if (alone - together).norm() > 1e-4 * together.norm():
            return f"{name} {loss_config.REDUCES}"
    return None


@dataclass
class Trained:
    lr: float
    losses: list
    norms: list
    weights: dict  # the policy's
    of_loss: dict  # the change in the loss's own
    first_of_loss: dict


def plain_training(arguments):
    """At a rate that suits the loss's scale. It fails, with the cause, for a loss that no trainer could shard."""
    config, data = helpers.compose(arguments), helpers.data_of(arguments).train
    policy = plain_model(config.model.name_or_path)
    frozen = {"reference": config.model.reference or config.model.name_or_path, **config.model.frozen}
    models = {"policy": policy} | {name: plain_model(folder).requires_grad_(False) for name, folder in frozen.items()}
    loss = build_for_model(config, policy, load_tokenizer(config.model.name_or_path))
    first = {name: weight.detach().clone() for name, weight in loss.named_parameters()}
    weights, losses, norms = [*policy.parameters(), *loss.parameters()], [], []
    optimizer = torch.optim.SGD([{"params": policy.parameters()}, {"params": loss.parameters()}])
    for update, indices in enumerate(Schedule.of(config, len(data))):
        batch = [data[index] for index in indices]
        batch = with_random_columns(batch, config.seed, update) if loss.needs_random else batch
        inputs = plain_inputs(loss, models, batch)
        columns = {key: torch.tensor([example.columns[key] for example in batch]) for key in batch[0].columns}
        BasicTrainer.reseed(SimpleNamespace(config=config, progress=SimpleNamespace(updates=update)))  # for any draws
        given = with_batch_columns(loss, inputs, columns)
        cause = why_sharding_matters(loss, *given)
        assert not cause, cause
        mean = loss.evaluate(*given)[0].mean()
        (mean * len(indices) / min(config.batch_size, len(data))).backward()  # a short batch weighs less
        losses.append(mean.item())
        norms.append(torch.nn.utils.clip_grad_norm_(weights, config.max_grad_norm or math.inf).item())
        lr = 0.1 / min(norms[0], config.max_grad_norm or math.inf)
        optimizer.param_groups[0]["lr"], optimizer.param_groups[1]["lr"] = lr, config.loss_lr or lr
        optimizer.step()
        optimizer.zero_grad()
        if config.reference_update.every and (update + 1) % config.reference_update.every == 0:
            rate, state = config.reference_update.rate, models["reference"].state_dict()
            moved = {name: (1 - rate) * state[name] + rate * weight for name, weight in policy.state_dict().items()}
            models["reference"].load_state_dict(moved)
    of_loss = {name: weight.detach() - first[name] for name, weight in loss.named_parameters()}
    return Trained(lr, losses, norms, policy.state_dict(), of_loss, first)
