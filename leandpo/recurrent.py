"""A hybrid's recurrent and convolutional layers on the packed row, where each segment continues its own prompt.

Any such layer can run on whole segments: a prompt with one response. Most mix tokens only in a convolution and a scan,
which transformers has as functions. Where those two can be kept to the segments, the projections take the row as it is.
"""

import sys
from collections.abc import Callable
from functools import partial, partialmethod
from itertools import accumulate
from math import ceil
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.checkpoint import checkpoint

from leandpo import devices
from leandpo.architecture import recurrent_layers
from leandpo.devices import to_device
from leandpo.examples import Example
from leandpo.packing import Segments, packed_row

# By the name of transformers' function: the package whose kernel it calls on a GPU, if that is installed.
SCANS = {"torch_chunk_gated_delta_rule": "fla", "chunk_kimi_delta_attention": "fla", "mamba2_chunk_scan": "mamba_ssm"}
CHUNK = 64  # the most tokens that a scan takes at a time
SHORT_ROW = 4096  # tokens in its whole segments. On a CPU, its scan's memory is not worth a tenth of the time


def keep_to_segments(model: Any) -> None:
    """Given no segments, the layers and functions do what they did."""
    layers = recurrent_layers(model)
    for layer in layers:
        layer.forward, functions = RecurrentForward(layer), vars(sys.modules[type(layer).__module__])
        for name in functions.keys() & {"causal_conv1d_fn", *SCANS}:
            if not isinstance(plain := functions[name], partial):
                functions[name] = partial(_scan, SCANS[name], plain) if name in SCANS else partial(_convolve, plain)
    for kind in {type(block) for block in model.modules() if set(block.children()).intersection(layers)}:
        if not isinstance(vars(kind).get("forward"), partialmethod):
            kind.forward = partialmethod(_block_forward, kind.forward)


def _block_forward(block: nn.Module, plain: Callable, *args: Any, **keywords: Any) -> Any:
    """Not every block passes its keywords on. One that is recomputed comes here again, with its own row's."""
    for layer in block.children():
        if isinstance(layer.forward, RecurrentForward):
            layer.forward.segments = keywords.get("segments")
    return plain(block, *args, **keywords)


def missing_kernels(model: Any, device: torch.device) -> set[str]:
    names = {name for layer in recurrent_layers(model) for name in vars(sys.modules[type(layer).__module__])}
    return {SCANS[name] for name in names & SCANS.keys() if not devices.has_kernels_of(SCANS[name], device)}


class RecurrentForward:
    def __init__(self, layer: nn.Module) -> None:
        self.layer, self.plain = layer, layer.forward
        self.segments: Segments | None = None
        self.takes_row: bool | None = None  # decided in its first packed pass, which is the probe's

    @torch.compiler.disable
    def __call__(self, hidden_states: Tensor, *args: Any, **keywords: Any) -> Tensor:
        if (segments := self.segments) is None:
            return self.plain(hidden_states, *args, **keywords)
        if self.takes_row is None:
            self.takes_row = self._agrees_on_the_row(hidden_states)
        if self.takes_row and not self.layer.training:  # there, Mamba-2 has a fused kernel that passes our functions by
            return self.plain(hidden_states, segments=segments)
        return _on_whole_segments(self.plain, segments, hidden_states)

    @torch.no_grad()
    def _agrees_on_the_row(self, like: Tensor) -> bool:
        """It does not if a scan is unknown or a kernel ignores the segments. Only equal bits rule out a faint leak."""
        n = CHUNK + 1  # the tokens in a prompt, and in the row for each response
        segments = packed_row([Example([0] * n, [[0] * (n + 1)] * k) for k in (2, 1)], like.device).inputs["segments"]
        hidden = torch.randn(1, 5 * n, like.shape[-1], generator=torch.Generator().manual_seed(0)).to(like)
        expected, found = _on_whole_segments(self.plain, segments, hidden), self.plain(hidden, segments=segments)
        hidden[:, n : 2 * n] *= 30  # the first response, which nothing after it may see
        is_apart = self.plain(hidden, segments=segments)[:, 2 * n :].equal(found[:, 2 * n :])
        rounding = 5e-2 if torch.is_autocast_enabled(like.device.type) else 1e-3
        return is_apart and bool(((found - expected).norm(dim=-1) <= rounding * expected.norm(dim=-1)).all())


# ---- From here on, what has a value for each token is [1, tokens, ...], except in the convolution.


def _on_whole_segments(function: Callable[..., Tensor], segments: Segments, *inputs: Tensor) -> Tensor:
    """A call for each on a CPU. Elsewhere calls cost more than padding, which no token before it can see."""
    lengths, whole = segments.key_lengths, [each.index_select(1, segments.key_index) for each in inputs]
    if devices.calls_are_cheap(inputs[0].device):
        outputs = list(map(function, *(each.split(lengths, 1) for each in whole)))
    else:
        outputs = list(function(*(nn.utils.rnn.pad_sequence(each[0].split(lengths), True) for each in whole)).split(1))
    return _own_tokens(outputs, segments)


def _own_tokens(by_segment: Any, segments: Segments) -> Tensor:
    ends = zip(by_segment, segments.query_lengths, segments.key_lengths, strict=True)
    return torch.cat([whole[:, end - n_own : end] for whole, n_own, end in ends], 1)


def _scan(package: str, plain: Callable, *args: Any, segments: Segments | None = None, **keywords: Any) -> Any:
    if segments is None:
        return plain(*args, **keywords)
    leaves, structure = tree_flatten((args, keywords))
    inputs = [each for each in leaves if getattr(each, "ndim", 0) > 2]
    leaves = [... if getattr(each, "ndim", 0) > 2 else each for each in leaves]  # or `scan` would keep them in memory

    def scan(*tokens: Tensor, **options: Any) -> Tensor:
        own, length = iter(tokens), tokens[0].shape[1]
        args, keywords = tree_unflatten([next(own) if each is ... else each for each in leaves], structure)
        keywords["chunk_size"] = ceil(length / ceil(length / CHUNK)) if tokens[0].is_cpu else CHUNK  # so it hardly pads
        result = plain(*args, **keywords | options)
        return result[0] if package == "fla" else result

    if package == "fla" and devices.has_kernels_of(package, inputs[0].device):
        whole = scan(*(each.index_select(1, segments.key_index) for each in inputs), cu_seqlens=segments.key_offsets)
        output = _own_tokens(whole.split(segments.key_lengths, 1), segments)
    elif inputs[0].is_cpu and len(segments.key_index) <= SHORT_ROW:
        output = _on_whole_segments(scan, segments, *inputs)
    else:  # computed again in the backward pass, which saves keeping its padding and twenty copies of its inputs
        output = checkpoint(_on_whole_segments, scan, segments, *inputs, use_reentrant=False)
    return (output, None) if package == "fla" else output


def _convolve(plain: Callable, x: Tensor, weight: Tensor, *args: Any, segments: Any = None, **keywords: Any) -> Tensor:
    """[1, channels, tokens] in one call. Before each segment go the last tokens of its prompt, or zeros."""
    if segments is None:
        return plain(x, weight, *args, **keywords)
    reach, lengths = (weight.shape[-1] - 1) * keywords.get("dilation", 1), segments.key_lengths
    spans = [np.arange(n - n_own - reach, n) for n_own, n in zip(segments.query_lengths, lengths, strict=True)]
    keys = [np.where(span < 0, -1, start + span) for span, start in zip(spans, accumulate([0, *lengths]), strict=False)]
    sources = F.pad(segments.key_index, (0, 1), value=x.shape[2])[to_device(np.concatenate(keys), x.device)]
    spaced = F.pad(x.mT, (0, 0, 0, 1)).index_select(1, sources)  # -1 led to this token of zeros
    own = np.flatnonzero(np.concatenate([span >= span[reach] for span in spans]))
    return plain(spaced.mT, weight, *args, **keywords).mT.index_select(1, to_device(own, x.device)).mT
