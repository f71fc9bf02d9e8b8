"""The GPUs that a dry run can plan for, and this machine's own device."""

from dataclasses import dataclass

import torch
from omegaconf import DictConfig

from leandpo import devices
from leandpo.errors import UserError
from leandpo.model.flops import RATED, matmul_rate, training_rate
from leandpo.model.precision import Precision
from leandpo.runtime.launch import count_workers

# The makers' figures: GiB of memory, its GB/s, and dense TFLOP/s in bfloat16, TF32 and float32. Last comes the GB/s
# that collectives are assumed to reach, over NVLink or PCIe.
CARDS = {
    "a100-40gb": (40, 1555, RATED["A100"], 156, 19.5, 200),
    "a100-80gb": (80, 2039, RATED["A100"], 156, 19.5, 200),
    "h100": (79.6, 3350, RATED["H100"], 494, 67, 350),
    "h200": (140, 4800, RATED["H200"], 494, 67, 350),
    "l40s": (45, 864, 362, 183, 92, 15),
    "a10": (22.5, 600, 125, 62, 31, 15),
    "rtx4090": (24, 1008, 165, 83, 83, 15),
    "rtx3090": (24, 936, 71, 36, 36, 15),
}
HOST_MEMORY = 256e9  # per listed card: as much as large servers have


@dataclass(frozen=True)
class Card:
    name: str
    memory: float  # bytes
    flop_rate: float  # per second, in the run's precision
    byte_rate: float  # to its own memory
    link_rate: float  # to another card
    host_memory: float  # for all workers to offload to
    kind: str = "cuda"


def count_planned_workers(config: DictConfig) -> int:
    if config.dry_run is True:
        if (kind := devices.kind_here()).compiles_each_shape:
            raise UserError(f"dry_run has no figures for a {kind.name}: name a GPU with as much memory, such as a10")
        return count_workers(config)
    if str(config.dry_run).lower() not in CARDS:
        raise UserError(f"dry_run must be true, false or one of {', '.join(CARDS)}, not {config.dry_run!r}")
    return config.n_workers or 1


def find_card(config: DictConfig, n_workers: int) -> Card:
    dtype, tf32 = Precision.of_policy(config.model).compute, config.model.get("tf32", True)
    if config.dry_run is not True:
        name = config.dry_run.lower()
        gib, bandwidth, in_bfloat16, in_tf32, in_float32, link = CARDS[name]
        rate = in_bfloat16 if dtype != torch.float32 else in_tf32 if tf32 else in_float32
        return Card(name, gib * 2**30, rate * 1e12, bandwidth * 1e9, link * 1e9, n_workers * HOST_MEMORY)
    cpu = devices.HOST
    if not devices.count_gpus():
        memory = devices.free_memory(cpu, n_workers) + devices.peak_memory(cpu) / n_workers
        return Card("CPU", memory, training_rate(cpu, dtype) / n_workers, 10e9 / n_workers, 2e9, 0, "cpu")

    device = devices.claimed_device()
    devices.set_up(device, tf32)
    name, memory = devices.name_of(device), devices.gpu_memory(device)
    # Products are timed here, and reach about 0.8 of a rating. Bandwidths are those of the most similar listed card.
    named = [card for key, card in CARDS.items() if key.partition("-")[0] in name.lower().replace(" ", "")]
    _, bandwidth, *_, link = min(named or CARDS.values(), key=lambda card: abs(card[0] * 2**30 - memory))
    rate = matmul_rate(device, dtype, devices.timed_matrix(device)) / 0.8
    return Card(name, memory, rate, bandwidth * 1e9, link * 1e9, devices.free_memory(cpu, 1))
