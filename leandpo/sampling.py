"""Samples from a model's own distribution, for training, evaluation and making pairs.

Each token is found from one given number in [0, 1), so a sample does not depend on what else is drawn, or where.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.nn.attention import sdpa_kernel
from transformers import GenerationConfig, PreTrainedTokenizerBase

from leandpo.architecture import max_positions
from leandpo.attention import (
    Layer,
    attend_in_row,
    attend_in_segments,
    centre_of,
    in_kernels_dtype,
    is_unrounded,
    weigh_values,
)
from leandpo.batching import split_evenly
from leandpo.console import progress_of
from leandpo.devices import WITHOUT_CUDNN, to_device
from leandpo.examples import Example
from leandpo.head import Logits
from leandpo.packing import Segments, packed_row, padded_rows
from leandpo.parallel import World, gather, largest

SAMPLING_TOKENS = 16384  # as in the configs
SAMPLE_TOKENS = 512
SHARED_AT_LEAST = 8  # samples in a row of the cache, if they fit
# Under generate(), left padding or the cache moves these models' logits, as `make sweep-models` shows.
GENERATE_IS_WRONG = re.compile(
    "m?bart|plbart|(bigbird_)?pegasus|blenderbot(-small)?|marian|mvp|trocr|git|kosmos-2.5|recurrent_gemma|rwkv"
    "|xlstm|(xlm-)?roberta.*|camembert|data2vec-text|xmod"
)
Prompts = Sequence[list[int]]


@dataclass(frozen=True)
class Continuation:
    tokens: list[int]  # with the token that stopped it, if one did
    logp: float  # of all of them, as the scorer would give it


@dataclass
class Pace:
    """What the sampler tells of its work. Workers that hold parts of one model use it to keep in step."""

    advance: Callable[[int], object] = lambda _: None  # by the given numbers that are used, or no longer needed
    is_sharded: bool = False

    def anyone_needs_a_pass(self, this_worker_does: bool) -> bool:
        """FSDP gathers weights from all workers, so one that has finished has to go on making passes."""
        return largest(this_worker_does)[0] > 0 if self.is_sharded else this_worker_does


def sample_length(longest_response: int, max_length: int) -> int:
    """The new tokens that a sample may have by default. A shorter limit would measure where it was cut."""
    return min(max(SAMPLE_TOKENS, longest_response), max_length - 1)


def sample_together(
    scorer: Any,
    world: World,
    tokenizer: PreTrainedTokenizerBase,
    prompts: Prompts,
    draws: Tensor,  # [prompts, samples, most new tokens]
    temperature: float,
    max_length: int,
    max_tokens: int | None,
    kept_whole: Callable[[Any, int], AbstractContextManager],
) -> list[list[Continuation]]:
    """Each worker draws for some of the prompts, and all get each prompt's samples. All have to call it alike."""
    (_, n_samples, n_new), max_tokens = draws.shape, max_tokens or SAMPLING_TOKENS
    lengths = [len(prompt) + n_samples * n_new for prompt in prompts]
    own = split_evenly(lengths, world.dp_size * world.cp_size, 1, None)[world.mesh.get_local_rank("dp")]
    repeated, own_draws = [prompts[index] for index in own for _ in range(n_samples)], draws[own].flatten(0, 1)
    longest = min(max(map(len, prompts)) + n_new, max_length)
    cached_tokens = min(len(prompts) * n_samples * longest, max(max_tokens, longest))

    bar = progress_of("Sampling", "token", brief=True, total=own_draws.numel(), disable=not world.is_main)
    with bar, kept_whole(scorer, cached_tokens):
        pace = Pace(bar.update, is_sharded=isinstance(scorer, FSDPModule))
        drawn = scorer.draw_samples(tokenizer, repeated, own_draws, temperature, max_tokens, pace, max_length)
    shares = gather({index: drawn[n * n_samples : (n + 1) * n_samples] for n, index in enumerate(own)})
    by_prompt = {index: samples for share in shares for index, samples in share.items()}
    return [by_prompt[index] for index in range(len(prompts))]


@dataclass
class Sampler:
    model: Any
    forward: Callable[..., Logits]  # as Scorer.logits_at
    is_packed: bool
    stops: list[int]
    pad: int
    temperature: float
    scored_at: float  # the temperature of the log-probabilities
    pace: Pace

    @torch.no_grad()
    @torch.compiler.set_stance("force_eager")
    @sdpa_kernel(WITHOUT_CUDNN)
    def draw(self, prompts: Prompts, draws: Tensor, max_tokens: int, max_length: int | None) -> list[Continuation]:
        positions, lengths = max_positions(self.model.config) or sys.maxsize, np.array(list(map(len, prompts)), int)
        rooms = ((max_length or positions) - lengths).clip(1, draws.shape[1])  # the most new tokens of each sample
        if not self.is_packed and lengths.max(initial=0) + rooms.max(initial=0) > positions:
            max_tokens = 1  # one at a time, or a long prompt's padded row would run on past the model's positions
        drawn: dict[int, Continuation] = {}
        for rows in within_budget(prompts, rooms.max(initial=1), max_tokens, shares_rows=self.is_packed):
            indices, distinct = [index for row in rows for index in row], [prompts[row[0]] for row in rows]
            own_draws = draws.index_select(0, to_device(indices, draws.device))[:, : rooms[indices].max()]
            self.pace.advance(len(indices) * draws.shape[1] - own_draws.numel())
            if self.is_packed:
                # Autocast keeps its copies of the weights until the outermost context ends, which is the scorer's.
                with torch.autocast(draws.device.type, enabled=False):
                    samples = self._decode(distinct, list(map(len, rows)), own_draws, rooms[indices])
            elif GENERATE_IS_WRONG.fullmatch(self.model.config.model_type):
                samples = list(map(self._without_a_cache, distinct, own_draws, rooms[indices]))
            else:
                samples = self._generate(distinct, own_draws, rooms[indices])
            drawn.update(zip(indices, samples, strict=True))
        while self.pace.anyone_needs_a_pass(False):  # any pass gathers the same weights
            idle = (packed_row if self.is_packed else padded_rows)([Example([0], [[0]])], draws.device)
            self.forward(idle.inputs | ({"attend": attend_in_row} if self.is_packed else {}), idle.predictors)
        return [drawn[index] for index in range(len(prompts))]

    def _next_tokens(self, logits: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
        """From [n, V] and [n], the tokens and their log-probabilities, each [n]."""
        if self.temperature:
            cumulative = (logits / self.temperature).softmax(1).cumsum(1, dtype=torch.float64)
            tokens = torch.searchsorted(cumulative, draws[:, None] * cumulative[:, -1:], right=True)
            tokens = tokens.clamp(max=logits.shape[1] - 1)
        else:
            tokens = logits.argmax(1, keepdim=True)
        return tokens[:, 0], (logits / self.scored_at).log_softmax(1).gather(1, tokens)[:, 0]

    def _decode(self, prompts: Prompts, counts: list[int], draws: Tensor, rooms: np.ndarray) -> list[Continuation]:
        """One packed pass over the prompts, then passes over a row that holds one token for each unfinished sample."""
        device, n_steps = draws.device, draws.shape[1]
        prompt_of, slot_of = np.repeat(np.arange(len(prompts)), counts), np.concatenate([np.arange(n) for n in counts])
        cache = SharedCache(list(map(len, prompts)), max(counts), n_steps - 1, device)
        samples: list[list[int]] = [[] for _ in draws]
        unfinished, logps, logits = np.arange(len(draws)), draws.new_zeros(len(draws)), None
        row = packed_row([Example(prompt, [[0]]) for prompt in prompts], device)
        inputs = row.inputs | {"attend": cache.attend_in_prompts}
        predictors = row.predictors.index_select(0, to_device(prompt_of, device))
        for step in range(n_steps):
            self.pace.anyone_needs_a_pass(True)
            logits, indices = self.forward(inputs, predictors, logits), to_device(unfinished, device)
            numbers = draws[:, step].index_select(0, indices)
            drawn = [self._next_tokens(logits[part], numbers[part]) for part in logits.chunks()]
            tokens, token_logps = map(torch.cat, zip(*drawn, strict=True))
            logps.index_add_(0, indices, token_logps.double())
            ids = np.array(tokens.tolist())  # the step's one wait for the device
            for index, token in zip(unfinished, ids.tolist(), strict=True):
                samples[index].append(token)
            goes_on = ~np.isin(ids, self.stops) & (step + 1 < rooms[unfinished])
            self.pace.advance(int(np.where(goes_on, 1, n_steps - step).sum()))
            if not goes_on.any():
                break
            unfinished, fed = unfinished[goes_on], to_device(ids[goes_on], device)[None]
            positions = cache.start_step(prompt_of[unfinished], slot_of[unfinished])
            inputs = {"input_ids": fed, "position_ids": positions[None], "attention_mask": torch.ones_like(fed)}
            inputs |= {"segments": None, "attend": cache.attend_in_step}
            predictors = torch.arange(len(unfinished), device=device)
        return list(map(Continuation, samples, logps.tolist()))

    def _generate(self, prompts: Prompts, draws: Tensor, rooms: np.ndarray) -> list[Continuation]:
        """For a model that cannot take packed rows: its own `generate`, on one left-padded row per sample."""
        width, logps = max(map(len, prompts)), torch.zeros_like(draws)
        input_ids = to_device([[self.pad] * (width - len(prompt)) + prompt for prompt in prompts], draws.device)
        mask = to_device([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], draws.device)

        def keep_drawn_token(so_far: Tensor, logits: Tensor) -> Tensor:
            step = so_far.shape[1] - width
            tokens, logps[:, step] = self._next_tokens(logits, draws[:, step])
            return torch.full_like(logits, -torch.inf).scatter_(1, tokens[:, None], 0.0)

        def announce_pass(*_: object) -> None:
            self.pace.anyone_needs_a_pass(True)

        # generate() takes whatever is not set from the model's own settings, such as a repetition penalty.
        settings = GenerationConfig(do_sample=False, eos_token_id=self.stops, pad_token_id=self.pad, use_cache=True)
        self.model.generation_config = settings
        options = {"attention_mask": mask, "max_new_tokens": draws.shape[1], "logits_processor": [keep_drawn_token]}
        with self.model.register_forward_pre_hook(announce_pass):  # synced_gpus would need every worker to generate
            output = self.model.generate(input_ids, synced_gpus=False, **options)
        self.pace.advance(draws.numel())
        continuations = []
        for tokens, of_tokens, room in zip(output[:, width:].tolist(), logps.tolist(), rooms, strict=True):
            end = next((position + 1 for position, token in enumerate(tokens[:room]) if token in self.stops), room)
            continuations.append(Continuation(tokens[:end], sum(of_tokens[:end])))
        return continuations

    def _without_a_cache(self, prompt: list[int], draws: Tensor, room: int) -> Continuation:
        """A pass over the whole text for each token: slow, but the very pass that scores it."""
        tokens, total = list[int](), 0.0
        while len(tokens) < room and not (tokens and tokens[-1] in self.stops):
            row = padded_rows([Example(prompt + tokens, [[0]])], draws.device)
            self.pace.anyone_needs_a_pass(True)
            token, logp = self._next_tokens(self.forward(row.inputs, row.predictors)[:], draws[len(tokens), None])
            tokens.append(int(token))
            total += float(logp)
        self.pace.advance(len(draws))
        return Continuation(tokens, total)


def within_budget(prompts: Prompts, n_new: int, max_tokens: int, shares_rows: bool) -> Iterator[list[list[int]]]:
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


class SharedCache:
    """The KV cache, in which a prompt's samples share one row, and the attention that reads it.

        keys of a row   prompt     padding   step 0    step 1    ...
        seen by         all        none      0 1 2     0 1 2          (the row's three samples)

    So a step reads a prompt's keys once, in one call for all rows. Only attention sees the places of finished samples.
    """

    def __init__(self, lengths: list[int], n_slots: int, n_steps: int, device: torch.device) -> None:
        """For prompts of these lengths, with up to `n_slots` samples each."""
        self.lengths, self.width = np.array(lengths), max(lengths)
        self.n_slots, self.n_steps, self.device = n_slots, n_steps, device
        self.prompt_of_row, self.step = np.arange(len(lengths)), -1
        self.layers: list[list[Tensor]] = []  # keys and values, each [rows, key heads, columns, head size]
        self.centres: list[Tensor | None] = []  # by layer: all its keys have to lose the same one
        self.places = to_device(np.flatnonzero(np.arange(self.width) < self.lengths[:, None]), device)

    def attend_in_prompts(self, query: Tensor, key: Tensor, value: Tensor, segments: Segments, layer: Layer) -> Tensor:
        """The `attend` of the first pass, over the prompts' packed row."""

        def stored(states: Tensor) -> Tensor:
            _, heads, size = states.shape
            columns = states.new_empty(len(self.lengths), heads, self.width + self.n_slots * self.n_steps, size)
            columns[:, :, : self.width] = self._by_row(states, self.width)
            return columns

        def store_and_attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            self.layers.append([stored(key), stored(value)])
            return attend_in_segments(query, key, value, segments, layer)

        self.centres.append(centre_of(key) if is_unrounded(value) else None)
        return in_kernels_dtype(store_and_attend, query, key, value, self.centres[-1])

    def start_step(self, prompts: np.ndarray, slots: np.ndarray) -> Tensor:
        """Given each unfinished sample's prompt and slot. Returns the positions of the tokens that they feed in."""
        unfinished = np.isin(self.prompt_of_row, prompts)
        if unfinished.sum() <= len(unfinished) / 2:  # copying the cache pays only now and then
            self.prompt_of_row = self.prompt_of_row[unfinished]
            kept = to_device(np.flatnonzero(unfinished), self.device)
            for layer in self.layers:
                layer[:] = [stored.index_select(0, kept) for stored in layer]
        self.step += 1
        self.places = to_device(np.searchsorted(self.prompt_of_row, prompts) * self.n_slots + slots, self.device)
        self.layers_to_come = zip(self.layers, self.centres, strict=True)
        self.masks: dict[tuple[int | None, int], Tensor] = {}
        return to_device(self.lengths[prompts] + self.step, self.device)

    def attend_in_step(self, query: Tensor, key: Tensor, value: Tensor, _: None, layer: Layer) -> Tensor:
        """The `attend` of each later pass, over one token for each sample."""
        stored, centre = next(self.layers_to_come)
        return in_kernels_dtype(partial(self._attend, stored, layer), query, key, value, centre)

    def _attend(self, stored: list[Tensor], layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """[samples, heads, head size] in and out."""
        end, groups = self.width + (self.step + 1) * self.n_slots, query.shape[1] // key.shape[1]
        keys, values = (columns[:, :, :end] for columns in stored)
        keys[:, :, -self.n_slots :] = self._by_row(key, self.n_slots)
        values[:, :, -self.n_slots :] = self._by_row(value, self.n_slots)
        # Heads that share keys count as further queries: [rows, key heads, groups × slots, head size].
        queries = self._by_row(query, self.n_slots).unflatten(1, (-1, groups)).flatten(2, 3)
        if (layer.window, groups) not in self.masks:
            self.masks[layer.window, groups] = self._mask(end, layer.window).to(query.dtype).repeat(1, 1, groups, 1)
        if layer.sinks is not None:
            layer = replace(layer, sinks=layer.sinks.repeat_interleave(self.n_slots))
        output = weigh_values(queries, keys, values, self.masks[layer.window, groups], layer)
        by_place = output.unflatten(2, (groups, -1)).flatten(1, 2).transpose(1, 2).flatten(0, 1)
        return by_place.index_select(0, self.places)

    def _by_row(self, states: Tensor, width: int) -> Tensor:
        """[n, heads, head size] to [rows, heads, width, head size], with zeros in the other places."""
        padded = states.new_zeros(len(self.prompt_of_row) * width, *states.shape[1:])
        return padded.index_copy_(0, self.places, states).unflatten(0, (-1, width)).transpose(1, 2)

    def _mask(self, n_columns: int, window: int | None) -> Tensor:
        """[rows, 1, slots, columns], to add to the scores."""
        lengths = to_device(self.lengths[self.prompt_of_row], self.device)[:, None, None, None]
        columns = torch.arange(n_columns, device=self.device)
        sampled, slots = columns - self.width, torch.arange(self.n_slots, device=self.device)[:, None]
        visible = torch.where(sampled < 0, columns < lengths, sampled % self.n_slots == slots)
        if window:
            positions = torch.where(sampled < 0, columns, lengths + sampled // self.n_slots)
            visible &= lengths + self.step - positions < window
        return torch.where(visible, 0.0, -torch.inf)
