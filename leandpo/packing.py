"""Examples to tensors: one packed row that holds each prompt once, or padded rows for models that cannot share.

    tokens      prompt        chosen[:-1]   rejected[:-1]   next prompt ...
    positions   0 1 2 3       4 5 6         4 5             0 1 ...
    segments    |-------- first --------|   |- second -|    (the second also attends to the prompt)

A response's last token is only ever a target, and the prompt's last position predicts the first token of every
response. Whatever is computed per response token comes in one order: by example, then response, then token.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from leandpo.devices import to_device
from leandpo.examples import NOT_SCORED, Example


@dataclass(frozen=True)
class Segments:
    """The attention problems in a packed row. In each, the queries are the last of the keys."""

    query_lengths: list[int]  # they tile the row
    key_lengths: list[int]
    key_index: Tensor  # [sum(key_lengths)] where in the row each segment's keys are
    query_offsets: Tensor  # [segments + 1] the running sums of the lengths, for the fused kernel
    key_offsets: Tensor


@dataclass(frozen=True)
class Rows:
    inputs: dict[str, Any]  # the model's keyword arguments
    predictors: Tensor  # [n] the flattened position whose output predicts each response token
    targets: Tensor  # [n] the response tokens


def packed_row(examples: Sequence[Example], device: torch.device) -> Rows:
    tokens: list[int] = []
    positions: list[int] = []
    predictors: list[int] = []
    key_index: list[int] = []
    query_lengths, key_lengths = [], []
    for example in examples:
        prompt = range(len(tokens), len(tokens) + len(example.prompt))
        tokens += example.prompt
        positions += range(len(prompt))
        for number, response in enumerate(example.responses):
            own = range(len(tokens), len(tokens) + len(response) - 1)
            tokens += response[:-1]
            positions += range(len(prompt), len(prompt) + len(own))
            predictors += [prompt[-1], *own]
            n_queries = len(own) + (len(prompt) if number == 0 else 0)
            if n_queries:  # a later response of one token needs nothing but the prompt's last position
                query_lengths.append(n_queries)
                key_lengths.append(len(prompt) + len(own))
                key_index += [*prompt, *own]
    offsets = [to_device([0, *accumulate(lengths)], device, torch.int32) for lengths in (query_lengths, key_lengths)]
    inputs: dict[str, Any] = {"input_ids": to_device([tokens], device), "position_ids": to_device([positions], device)}
    inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])  # or transformers reads position_ids on the host
    inputs["segments"] = Segments(query_lengths, key_lengths, to_device(key_index, device), *offsets)
    return Rows(inputs, to_device(predictors, device), response_tokens(examples, device))


def padded_rows(examples: Sequence[Example], device: torch.device) -> Rows:
    """One right-padded row per response, which any causal model takes."""
    texts = [(example.prompt, response) for example in examples for response in example.responses]
    rows = [torch.tensor(prompt + response[:-1]) for prompt, response in texts]
    input_ids = pad_sequence(rows, batch_first=True)
    mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
    predictors: list[int] = []
    for row, (prompt, response) in enumerate(texts):
        first = row * input_ids.shape[1] + len(prompt) - 1
        predictors += range(first, first + len(response))
    inputs = {"input_ids": to_device(input_ids, device), "attention_mask": to_device(mask, device)}
    return Rows(inputs, to_device(predictors, device), response_tokens(examples, device))


def response_tokens(examples: Sequence[Example], device: torch.device) -> Tensor:
    return to_device([token for example in examples for token in chain(*example.responses)], device)


def token_data(examples: Sequence[Example], device: torch.device) -> dict[str, Any]:
    """What the data says of each response token, [n], under the names of `Responses`."""
    tokens, columns = response_tokens(examples, device), {}
    for name in examples[0].token_columns:
        values = [value for example in examples for value in chain(*example.token_columns[name])]
        columns[name] = to_device(values, device, torch.float32)
    turns = to_device(np.concatenate(_turns(examples)), device)
    data = {"tokens": tokens, "turns": turns, "mask": turns != NOT_SCORED, "token_columns": columns}
    if sampled := [logp for example in examples for logp in chain(*example.sampled_logps or [])]:
        data["sampled_logps"] = to_device(sampled, device, torch.float32)
    return data


def count_scored(examples: Sequence[Example]) -> int:
    return sum(int((turns != NOT_SCORED).sum()) for turns in _turns(examples))


def _turns(examples: Sequence[Example]) -> list[np.ndarray]:
    """Of each response's tokens."""
    return [
        np.array(example.turns[index]) if example.turns else np.zeros(len(response), int)
        for example in examples
        for index, response in enumerate(example.responses)
    ]


def by_example(values: Tensor, examples: Sequence[Example]) -> Sequence[Tensor]:
    """Values per response token, [n, ...], split into each example's."""
    return values.split([sum(map(len, example.responses)) for example in examples])


def by_response(values: Tensor, examples: Sequence[Example]) -> Tensor:
    return arrangement(examples, values.device)(values)


def arrangement(examples: Sequence[Example], device: torch.device) -> Callable[[Tensor], Tensor]:
    """From values per response token, [n, ...], to those of the scored ones, [K responses, B, T, ...].

    Zeros pad a short response, and a short list. The places are found on the host, which never waits for the device.
    """
    is_scored = [turns != NOT_SCORED for turns in _turns(examples)]
    counts = np.array([len(example.responses) for example in examples])
    lengths = np.zeros((len(examples), counts.max()), int)  # [B, K]
    lengths[np.arange(counts.max()) < counts[:, None]] = [each.sum() for each in is_scored]
    is_filled = np.arange(lengths.max()) < lengths[..., None]  # [B, K, T]
    sources = to_device(np.flatnonzero(np.concatenate(is_scored)), device)
    slots = to_device(np.flatnonzero(is_filled), device)

    def arrange(values: Tensor) -> Tensor:
        padded = values.new_zeros(is_filled.size, *values.shape[1:])
        padded = padded.index_copy(0, slots, values.index_select(0, sources))
        return padded.unflatten(0, is_filled.shape).transpose(0, 1)

    return arrange
