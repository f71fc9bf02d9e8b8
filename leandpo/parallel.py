"""A worker's place among the others, and the few collectives that the training loop needs."""

import math
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, distribute_tensor

from leandpo import devices
from leandpo.batching import MicroBatch
from leandpo.devices import to_device
from leandpo.errors import UserError

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    """The workers as a grid. Those along "tp" share one batch; those along "dp" each get a part of it.

    Under sequence parallelism, runs of `cp_size` workers along "dp" get the same part. FSDP shards over all of "dp".
    """

    device: torch.device
    mesh: DeviceMesh
    cp_group: dist.ProcessGroup | None = None

    @classmethod
    def join(cls, tp_size: int, timeout_secs: int, cp_size: int = 1) -> "World":
        device, timeout = devices.claimed_device(), timedelta(seconds=timeout_secs)
        shape = (dist.get_world_size() // tp_size, tp_size)
        mesh = init_device_mesh(device.type, shape, mesh_dim_names=("dp", "tp"))
        for group in mesh.get_all_groups() if devices.kind_of(device).times_out else []:  # they do not inherit it
            group.set_timeout(timeout)
        return cls(device, mesh, dist.new_subgroups(cp_size, timeout=timeout)[0] if cp_size > 1 else None)

    def check_links(self, seconds: float) -> None:
        """Where GPUs cannot reach each other, NCCL does not fail: it hangs until the workers' timeout."""
        if dist.get_world_size() == 1 or not devices.kind_of(self.device).times_out:
            return

        def add_up() -> None:
            with torch.accelerator.device_index(self.device.index):
                ones = torch.ones(2**18, device=self.device)
                dist.all_reduce(ones)
                ones[0].item()

        gather(None)  # by the hosts, so that the clock starts when all are here
        try:
            ThreadPoolExecutor(1).submit(add_up).result(seconds)
        except TimeoutError:
            raise UserError(
                f"the workers' devices exchanged nothing in {seconds:g} s. Try NCCL_P2P_DISABLE=1 on one machine, or "
                "NCCL_SOCKET_IFNAME=<interface> on several. NCCL_DEBUG=INFO shows more, and a higher "
                "worker_timeout_secs waits longer"
            ) from None

    @property
    def loss_device(self) -> torch.device:
        return devices.loss_device(self.device)

    @property
    def is_main(self) -> bool:
        return dist.get_rank() == 0

    @property
    def dp_rank(self) -> int:
        return self.mesh.get_local_rank("dp") // self.cp_size

    @property
    def dp_size(self) -> int:
        return self.mesh.size(0) // self.cp_size

    @property
    def cp_size(self) -> int:
        return self.cp_group.size() if self.cp_group else 1

    @property
    def tp_size(self) -> int:
        return self.mesh.size(1)

    def say(self, message: str) -> None:
        if self.is_main:
            print(message, flush=True)


def gather(value: T) -> list[T]:
    """Every worker's value, on every worker. It waits for the device, so keep it out of the micro-batch loop."""
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def gather_by_example(own: Iterable[tuple[MicroBatch, Sequence[T]]]) -> list[T]:
    """From a value for each example of this worker's micro-batches, the global batch's values, in its order."""
    by_index: dict[int, T] = {}
    for micro_batch, values in own:
        if not micro_batch.is_filler:
            by_index.update(zip(micro_batch.positions, values, strict=True))
    for others in gather(by_index):
        by_index.update(others)
    return [by_index[index] for index in sorted(by_index)]


def local(tensor: T) -> T:
    """The part of a tensor that this worker holds."""
    return cast(T, tensor.to_local()) if isinstance(tensor, DTensor) else tensor


def unsharded(tensor: T) -> T:
    """The whole of a tensor, on every worker that holds a part. They all have to call this."""
    return cast(T, tensor.full_tensor()) if isinstance(tensor, DTensor) else tensor


def on_first_host(tensor: Tensor) -> Tensor | None:
    """The whole of a tensor on the first worker's CPU, and None on the others. They all have to call this."""
    whole = unsharded(tensor.detach())
    devices.run_queued(whole.device)
    return whole.cpu().contiguous() if dist.get_rank() == 0 else None


def sharded_like(whole: Tensor, model: Tensor) -> Tensor:
    """This worker's part of a tensor that every worker has, laid out as `model` is."""
    if not isinstance(model, DTensor):
        return whole
    return distribute_tensor(whole, model.device_mesh, model.placements, src_data_rank=None)


def n_copies(tensor: Tensor) -> int:
    """How many workers hold each element of a tensor."""
    if not isinstance(tensor, DTensor):
        return dist.get_world_size()
    splits = [tensor.device_mesh.size(axis) for axis, how in enumerate(tensor.placements) if not how.is_replicate()]
    return dist.get_world_size() // math.prod(splits)


def global_norm(tensors: Sequence[Tensor]) -> Tensor:
    """Of all workers' parts as one vector, on the device of those parts. torch's own fails on a mixture of meshes."""
    shards = [local(tensor) for tensor in tensors]
    copies = to_device([n_copies(tensor) for tensor in tensors], shards[0].device)
    total = (torch.stack(devices.norms(shards)).square() / copies).sum()
    dist.all_reduce(total)
    return total.sqrt().float()


def largest(*values: float) -> list[float]:
    """Of each value, over the workers. It goes by the hosts, so it does not wait for the device."""
    numbers = torch.tensor(values, dtype=torch.float64)
    dist.all_reduce(numbers, dist.ReduceOp.MAX)
    return numbers.numpy().tolist()
