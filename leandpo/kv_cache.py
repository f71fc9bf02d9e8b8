"""The sampler's KV cache, in which a prompt's samples share one row, and the attention that reads it.

    keys of a row   prompt     padding   step 0    step 1    ...
    seen by         all        none      0 1 2     0 1 2          (the row's three samples)

So a step reads a prompt's keys once, in one call for all rows. Only attention sees the places of finished samples.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from leandpo.attention import Window, attend_in_segments, centre_of, in_kernels_dtype, is_unrounded
from leandpo.devices import to_device

CACHED = "leandpo_cached"


class SharedCache:
    def __init__(self, lengths: list[int], n_slots: int, n_steps: int, device: torch.device) -> None:
        """For prompts of these lengths, with up to `n_slots` samples each."""
        self.lengths, self.width = np.array(lengths), max(lengths)
        self.n_slots, self.n_steps, self.device = n_slots, n_steps, device
        self.prompt_of_row = np.arange(len(lengths))
        self.layers: list[list[Tensor]] = []  # keys and values, each [rows, key heads, columns, head size]
        self.centres: dict[nn.Module, Tensor] = {}  # by layer: all its keys have to lose the same one
        self.step = -1
        self.in_prompts = to_device(np.flatnonzero(np.arange(self.width) < self.lengths[:, None]), device)

    def add_prompts(self, *keys_and_values: Tensor) -> None:
        """One layer's, each [packed tokens, key heads, head size]."""
        self.layers.append([])
        for states in keys_and_values:
            _, heads, size = states.shape
            stored = states.new_empty(len(self.lengths), heads, self.width + self.n_slots * self.n_steps, size)
            stored[:, :, : self.width] = self._by_row(states, self.in_prompts, self.width)
            self.layers[-1].append(stored)

    def start_step(self, prompts: np.ndarray, slots: np.ndarray) -> Tensor:
        """Given each unfinished sample's prompt and slot. Returns the positions of the tokens that they feed in."""
        unfinished = np.isin(self.prompt_of_row, prompts)
        if unfinished.sum() <= len(unfinished) / 2:  # copying the cache pays only now and then
            self.prompt_of_row, kept = (
                self.prompt_of_row[unfinished],
                to_device(np.flatnonzero(unfinished), self.device),
            )
            for layer in self.layers:
                layer[:] = [stored.index_select(0, kept) for stored in layer]
        self.step += 1
        self.places = to_device(np.searchsorted(self.prompt_of_row, prompts) * self.n_slots + slots, self.device)
        self.layers_to_come = iter(self.layers)
        self.masks: dict[tuple[int | None, int], Tensor] = {}
        return to_device(self.lengths[prompts] + self.step, self.device)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, cap: float | None
    ) -> Tensor:
        """For the next layer. [samples, heads, head size] in and out."""
        keys, values = next(self.layers_to_come)
        end, groups = self.width + (self.step + 1) * self.n_slots, query.shape[1] // key.shape[1]
        for stored, new in ((keys, key), (values, value)):
            stored[:, :, end - self.n_slots : end] = self._by_row(new, self.places, self.n_slots)
        keys, values = keys[:, :, :end], values[:, :, :end]
        # Heads that share keys count as further queries: [rows, key heads, groups × slots, head size].
        queries = self._by_row(query, self.places, self.n_slots).unflatten(1, (-1, groups)).flatten(2, 3)
        if (window, groups) not in self.masks:
            self.masks[window, groups] = self._mask(window, query.dtype).repeat(1, 1, groups, 1)
        mask = self.masks[window, groups]
        if cap is None:
            output = F.scaled_dot_product_attention(queries, keys, values, mask, scale=scale)
        else:
            scores = cap * torch.tanh(queries @ keys.mT * (scale / cap)) + mask
            output = scores.softmax(-1, dtype=torch.float32).to(values.dtype) @ values
        by_place = output.unflatten(2, (groups, -1)).flatten(1, 2).transpose(1, 2).flatten(0, 1)
        return by_place.index_select(0, self.places)

    def _by_row(self, states: Tensor, places: Tensor, width: int) -> Tensor:
        """[n, heads, head size] to [rows, heads, width, head size], with zeros in the other places."""
        padded = states.new_zeros(len(self.prompt_of_row) * width, *states.shape[1:]).index_copy_(0, places, states)
        return padded.unflatten(0, (-1, width)).transpose(1, 2)

    def _mask(self, window: int | None, dtype: torch.dtype) -> Tensor:
        """[rows, 1, slots, columns so far], to add to the scores."""
        lengths = to_device(self.lengths[self.prompt_of_row], self.device)[:, None, None, None]
        columns = torch.arange(self.width + (self.step + 1) * self.n_slots, device=self.device)
        sampled, slots = columns - self.width, torch.arange(self.n_slots, device=self.device)[:, None]
        visible = torch.where(sampled < 0, columns < lengths, sampled % self.n_slots == slots)
        if window:
            positions = torch.where(sampled < 0, columns, lengths + sampled // self.n_slots)
            visible &= lengths + self.step - positions < window
        return torch.where(visible, 0.0, -torch.inf).to(dtype)


@torch.compiler.disable
def cached_attention(
    module: nn.Module,
    query: Tensor,  # [1, heads, tokens, head size]: all prompts' tokens, or later one token for each sample
    key: Tensor,
    value: Tensor,
    attention_mask: Window,
    shared_cache: SharedCache,
    **keywords: Any,
) -> tuple[Tensor, None]:
    settings = keywords.get("scaling") or query.shape[-1] ** -0.5, attention_mask.size, keywords.get("softcap")

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if "segments" not in keywords:
            return shared_cache.attend(query, key, value, *settings)
        shared_cache.add_prompts(key, value)
        return attend_in_segments(query, key, value, keywords["segments"], *settings)

    if "segments" in keywords and is_unrounded(value):
        shared_cache.centres[module] = centre_of(key)
    return in_kernels_dtype(attend, query, key, value, shared_cache.centres.get(module))[None], None


AttentionInterface.register(CACHED, cached_attention)
AttentionMaskInterface.register(CACHED, lambda local_size=None, **_: Window(local_size))
