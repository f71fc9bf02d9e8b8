"""The sampler's KV cache, in which a prompt's samples share one row, and the attention that reads it.

    keys of a row   prompt     padding   step 0    step 1    ...
    seen by         all        none      0 1 2     0 1 2          (the row's three samples)

So a step reads a prompt's keys once, in one call for all rows. Only attention sees the places of finished samples.
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from leandpo.attention import Layer, attend_in_segments, centre_of, in_kernels_dtype, is_unrounded, weigh_values
from leandpo.devices import to_device
from leandpo.packing import Segments


class SharedCache:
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
