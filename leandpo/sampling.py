"""Samples from a model's own distribution, for training, evaluation and making pairs.

Each token is found from one given number in [0, 1), so a sample does not depend on what else is drawn, or where.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel
from transformers import GenerationConfig, PreTrainedTokenizerBase

from leandpo.architecture import attention_named, max_positions
from leandpo.devices import WITHOUT_CUDNN, to_device
from leandpo.examples import Example
from leandpo.kv_cache import CACHED, SharedCache
from leandpo.packing import Rows, packed_row
from leandpo.stop_tokens import stop_token_ids

if TYPE_CHECKING:
    from leandpo.logprobs import Scorer

SAMPLING_TOKENS = 16384  # as in the configs
SAMPLE_TOKENS = 512
SHARED_AT_LEAST = 8  # samples in a row of the cache, if they fit
ONE_TOKEN = Example([0], [[0]])


@dataclass(frozen=True)
class Continuation:
    tokens: list[int]  # with the token that stopped it, if one did
    logp: float  # of all of them, as the scorer would give it


class Pace:
    """What the sampler tells of its work. Workers that hold parts of one model use it to keep in step."""

    def anyone_needs_a_pass(self, this_worker_does: bool) -> bool:
        """Asked before each forward pass, and after the last."""
        return this_worker_does

    def advance(self, n_draws: int) -> None:
        """So many more of the given numbers are used, or no longer needed."""


def sample_length(longest_response: int, max_length: int) -> int:
    """The new tokens that a sample may have by default. A shorter limit would measure where it was cut."""
    return min(max(SAMPLE_TOKENS, longest_response), max_length - 1)


@torch.no_grad()
@torch.compiler.set_stance("force_eager")
def draw_samples(
    scorer: "Scorer",
    tokenizer: PreTrainedTokenizerBase,
    prompts: Sequence[list[int]],
    draws: Tensor,  # [prompts, most new tokens] float64
    temperature: float = 1.0,
    max_tokens: int = SAMPLING_TOKENS,
    pace: Pace | None = None,
    max_length: int | None = None,  # of a sample with its prompt. None: the model's positions
) -> list[Continuation]:
    """One for each of `prompts`, in which a prompt stands once for every sample that is wanted of it."""
    pace, drawn, draws = pace or Pace(), dict[int, Continuation](), draws.to(scorer.device)
    positions, lengths = max_positions(scorer.model.config) or sys.maxsize, np.array(list(map(len, prompts)), int)
    rooms = ((max_length or positions) - lengths).clip(1, draws.shape[1])
    if not scorer.packed and lengths.max(initial=0) + rooms.max(initial=0) > positions:
        max_tokens = 1  # one at a time, or a long prompt's padded row would run on past the model's positions
    for rows in within_budget(prompts, rooms.max(initial=1), max_tokens, shares_rows=scorer.packed):
        indices = [index for row in rows for index in row]
        own_draws = draws.index_select(0, to_device(indices, scorer.device))[:, : rooms[indices].max()]
        pace.advance(len(indices) * draws.shape[1] - own_draws.numel())
        if scorer.packed:
            counts, distinct = list(map(len, rows)), [prompts[row[0]] for row in rows]
            stops = stop_token_ids(tokenizer)
            samples = _decode(scorer, stops, distinct, counts, own_draws, rooms[indices], temperature, pace)
        else:
            with scorer.autocast():
                own = [prompts[index] for index in indices]
                samples = _generate(scorer, tokenizer, own, own_draws, rooms[indices], temperature, pace)
        drawn.update(zip(indices, samples, strict=True))
    while pace.anyone_needs_a_pass(False):
        scorer.logits([ONE_TOKEN])  # which gathers the same weights as any other pass
    return [drawn[index] for index in range(len(prompts))]


def within_budget(
    prompts: Sequence[list[int]], n_new: int, max_tokens: int, shares_rows: bool
) -> Iterator[list[list[int]]]:
    """The rows of one cache after another, each with the indices of equal prompts. Too long a sample goes alone."""
    equal: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for index, prompt in enumerate(prompts):
        equal[tuple(prompt)].append(index)
    rows: list[list[int]] = []
    for tokens in sorted(equal, key=len, reverse=True):  # so a cache's first row is its widest
        # Each sample's attention passes over all of its row, so sharing pays only while the prompt is much of that.
        worth_sharing = max(SHARED_AT_LEAST, len(tokens) // n_new)
        most = max(1, min(worth_sharing, (max_tokens - len(tokens)) // n_new)) if shares_rows else 1
        for start in range(0, len(equal[tokens]), most):
            rows.append(equal[tokens][start : start + most])
            if len(rows) > 1 and len(rows) * (len(prompts[rows[0][0]]) + max(map(len, rows)) * n_new) > max_tokens:
                yield rows[:-1]
                rows = rows[-1:]
    if rows:
        yield rows


def next_tokens(logits: Tensor, draws: Tensor, temperature: float, scored_at: float = 1.0) -> tuple[Tensor, Tensor]:
    """From [n, V] and [n], the tokens and their log-probabilities at the temperature `scored_at`, each [n]."""
    if temperature:
        cumulative = (logits / temperature).softmax(1).cumsum(1, dtype=torch.float64)
        tokens = torch.searchsorted(cumulative, draws[:, None] * cumulative[:, -1:], right=True)
        tokens = tokens.clamp(max=logits.shape[1] - 1)
    else:
        tokens = logits.argmax(1, keepdim=True)
    return tokens[:, 0], (logits / scored_at).log_softmax(1).gather(1, tokens)[:, 0]


def _decode(
    scorer: "Scorer",
    stops: list[int],
    prompts: list[list[int]],
    counts: list[int],
    draws: Tensor,
    rooms: np.ndarray,  # [samples] the most new tokens of each
    temperature: float,
    pace: Pace,
) -> list[Continuation]:
    """One packed pass over the prompts, then passes over a row that holds one token for each unfinished sample."""
    device, n_steps = scorer.device, draws.shape[1]
    prompt_of, slot_of = np.repeat(np.arange(len(prompts)), counts), np.concatenate([np.arange(n) for n in counts])
    cache = SharedCache(list(map(len, prompts)), max(counts), n_steps - 1, device)
    samples: list[list[int]] = [[] for _ in draws]
    unfinished, logps = np.arange(len(draws)), draws.new_zeros(len(draws))

    # Autocast keeps its copies of the weights until the outermost context ends, even a disabled one.
    keeping_copies = torch.autocast(device.type, enabled=False)
    with attention_named(scorer.model, CACHED), sdpa_kernel(WITHOUT_CUDNN), keeping_copies:
        row = packed_row([Example(prompt, [[0]]) for prompt in prompts], device)
        predictors = row.predictors.index_select(0, to_device(prompt_of, device))
        inputs: dict[str, Any] = row.inputs | {"shared_cache": cache}
        pace.anyone_needs_a_pass(True)
        logits = scorer._packed_logits(replace(row, inputs=inputs, predictors=predictors))
        for step in range(n_steps):
            indices = to_device(unfinished, device)
            numbers = draws[:, step].index_select(0, indices)
            drawn = [
                next_tokens(logits[part], numbers[part], temperature, scorer.temperature) for part in logits.chunks()
            ]
            tokens, token_logps = map(torch.cat, zip(*drawn, strict=True))
            logps.index_add_(0, indices, token_logps.double())
            ids = np.array(tokens.tolist())  # the step's one wait for the device
            for index, token in zip(unfinished, ids.tolist(), strict=True):
                samples[index].append(token)
            goes_on = ~np.isin(ids, stops) & (step + 1 < rooms[unfinished])
            pace.advance(int(np.where(goes_on, 1, n_steps - step).sum()))
            if not goes_on.any():
                break
            unfinished, tokens = unfinished[goes_on], to_device(ids[goes_on], device)
            positions = cache.start_step(prompt_of[unfinished], slot_of[unfinished])
            inputs = {"input_ids": tokens[None], "position_ids": positions[None], "shared_cache": cache}
            inputs["attention_mask"] = torch.ones_like(tokens[None])
            pace.anyone_needs_a_pass(True)
            logits = scorer._packed_logits(Rows(inputs, torch.arange(len(tokens), device=device), tokens), logits)
    return list(map(Continuation, samples, logps.tolist()))


def _generate(
    scorer: "Scorer",
    tokenizer: PreTrainedTokenizerBase,
    prompts: Sequence[list[int]],
    draws: Tensor,
    rooms: np.ndarray,
    temperature: float,
    pace: Pace,
) -> list[Continuation]:
    """For a model that cannot take packed rows: its own `generate`, on one padded row per sample."""
    model: Any = scorer.model
    width, device = max(map(len, prompts)), draws.device
    padding = [width - len(prompt) for prompt in prompts]
    pad, stops = tokenizer.pad_token_id, stop_token_ids(tokenizer)
    input_ids = torch.tensor([[pad] * n + prompt for n, prompt in zip(padding, prompts, strict=True)], device=device)
    mask = torch.tensor([[0] * n + [1] * (width - n) for n in padding], device=device)
    logps = torch.zeros_like(draws)

    def keep_drawn_token(so_far: Tensor, logits: Tensor) -> Tensor:
        step = so_far.shape[1] - width
        tokens, logps[:, step] = next_tokens(logits, draws[:, step], temperature, scorer.temperature)
        return torch.full_like(logits, -torch.inf).scatter_(1, tokens[:, None], 0.0)

    def announce_pass(*_: object) -> None:
        pace.anyone_needs_a_pass(True)

    # generate() takes whatever is not set from the model's own settings, such as a repetition penalty.
    model.generation_config = GenerationConfig(do_sample=False, eos_token_id=stops, pad_token_id=pad, use_cache=True)
    with sdpa_kernel(WITHOUT_CUDNN), model.register_forward_pre_hook(announce_pass):
        output = model.generate(
            input_ids,
            attention_mask=mask,
            max_new_tokens=draws.shape[1],
            logits_processor=[keep_drawn_token],
            synced_gpus=False,  # its own way of keeping in step needs every worker to call it
        )
    pace.advance(draws.numel())
    continuations = []
    for tokens, of_tokens, room in zip(output[:, width:].tolist(), logps.tolist(), rooms, strict=True):
        end = next((position + 1 for position, token in enumerate(tokens[:room]) if token in stops), room)
        continuations.append(Continuation(tokens[:end], sum(of_tokens[:end])))
    return continuations
