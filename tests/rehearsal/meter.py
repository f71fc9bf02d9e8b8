"""What an H100 would hold and how long it would take, from the operators that a run sends it.

An operator takes the longest of its FLOPs at 70% of the rated peak (attention at half of that), its bytes at 85% of
the memory's bandwidth, and 2 µs. Those shares are assumptions.
"""

import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

FLOP_RATE, BYTE_RATE, LINK_RATE, SHORTEST_KERNEL = 0.70 * 989e12, 0.85 * 3.35e12, 350e9, 2e-6
SLOWDOWN = {"tf32": 2, "float32": 15}  # of a matrix product, against bfloat16
PRODUCTS = {"mm", "addmm", "addmm_", "bmm", "_grouped_mm"}
LOOK_UPS = {"index_select", "embedding", "gather", "index"}  # these read only what they return
OVERWRITES = ("copy_", "fill_", "zero_")  # these do not read what they write


@dataclass
class Phase:
    """One update, one batch of the reference pass, or the like."""

    name: str
    peak: int = 0  # bytes
    kernels: int = 0
    waits: int = 0  # reads of the device, and copies that block the host
    event_waits: int = 0  # FSDP's, for offloaded gradients to arrive
    float32_flops: float = 0.0
    flops: float = 0.0
    link_seconds: float = 0.0
    by_operator: Any = field(default_factory=Counter)  # seconds
    shapes: set[tuple[Any, ...]] = field(default_factory=set)  # each operator with its inputs' shapes

    @property
    def seconds(self) -> float:
        """With the collectives hidden behind the computation."""
        return sum(self.by_operator.values())


class Meter:
    def __init__(self, n_workers: int) -> None:
        self.n_workers = n_workers
        self.sizes: dict[int, int] = {}  # of the live storages, by id
        self.held = self.peak = 0
        self.is_busy = False  # whether anything was sent since the host last waited
        self.current = Phase("start")
        self.phases = [self.current]

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        outer, self.current = self.current, Phase(name, peak=self.held)
        self.phases.append(self.current)
        yield
        self.current = outer

    def hold(self, storage: torch.UntypedStorage) -> None:
        """Count a storage at its present size, until it is freed."""
        key = id(storage)
        if key not in self.sizes:
            weakref.finalize(storage, self._free, key)
        size = (storage.nbytes() + 511) // 512 * 512  # as the allocator rounds
        self.held += size - self.sizes.get(key, 0)
        self.sizes[key] = size
        self.peak, self.current.peak = max(self.peak, self.held), max(self.current.peak, self.held)

    def _free(self, key: int) -> None:
        self.held -= self.sizes.pop(key)

    def wait(self) -> None:
        self.current.waits += 1
        self.is_busy = False

    def wait_for_event(self) -> None:
        self.current.event_waits += self.is_busy
        self.is_busy = False

    def charge(self, operator: Any, inputs: list[Tensor], written: list[Tensor], attention_flops: float) -> None:
        name, phase = operator.overloadpacket.__name__, self.current
        phase.shapes.add((name, *(tuple(tensor.shape) for tensor in inputs)))
        if operator.is_view or "empty" in name or name in ("_unsafe_view", "wait_tensor"):
            return
        self.is_busy = True
        if "c10d" in operator.namespace:
            sent = max(_bytes([tensor]) for tensor in inputs + written) * (self.n_workers - 1) / self.n_workers
            phase.link_seconds += sent * (2 if "allreduce" in name else 1) / LINK_RATE
            return

        if name == "all_gather_copy_in":  # it fills this worker's part of a larger buffer
            inputs = written = inputs[:-1]
        elif name in LOOK_UPS:
            inputs = written
        elif "_like" in name or name.startswith("new_"):
            inputs = []
        elif name.endswith(OVERWRITES) or any(argument.is_out for argument in operator._schema.arguments):
            inputs = [tensor for tensor in inputs if all(tensor is not other for other in written)]
        flop_seconds = 2 * attention_flops / FLOP_RATE
        if name in PRODUCTS:
            left, right = factors(inputs)
            flops = 2 * left.numel() * right.shape[-1]
            phase.flops += flops
            flop_seconds = flops / FLOP_RATE
            if left.dtype == torch.float32:
                phase.float32_flops += flops
                flop_seconds *= SLOWDOWN["tf32" if torch.backends.cuda.matmul.allow_tf32 else "float32"]
        elif name == "gemm_4bit":  # taken to be as fast as one in bfloat16
            flop_seconds = 2 * inputs[0].numel() * written[0].shape[-1] / FLOP_RATE
        phase.kernels += 1
        phase.by_operator[name] += max(flop_seconds, (_bytes(inputs) + _bytes(written)) / BYTE_RATE, SHORTEST_KERNEL)


def factors(inputs: list[Tensor]) -> list[Tensor]:
    """Of a product: they come after any bias, and before any offsets."""
    return [tensor for tensor in inputs if tensor.is_floating_point()][-2:]


def _bytes(tensors: Iterable[Tensor]) -> int:
    """A tensor that is passed twice is read once, and an expanded one is no larger than its storage."""
    distinct = {id(tensor): tensor for tensor in tensors}.values()
    return sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in distinct)
