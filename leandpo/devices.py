"""The device that a worker computes on: whether it can be used, how it rounds, and how much memory it has."""

import os
import re
import resource
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from leandpo.errors import UserError

OTHER_BUILD = 'install a build of torch for it (docs/gpu.md), or set CUDA_VISIBLE_DEVICES="" to use the CPU'


def count_gpus() -> int:
    """torch counts GPUs that its CUDA cannot start, and would then quietly compute on the CPU."""
    n_gpus = torch.cuda.device_count()
    with warnings.catch_warnings(action="ignore"):
        if n_gpus and not torch.cuda.is_available():
            raise UserError(
                f"this machine has {n_gpus} GPU(s), but torch's CUDA {torch.version.cuda} cannot start. "
                f"The driver may be too old: {OTHER_BUILD}"
            )
    return n_gpus


def set_up(device: torch.device, tf32: bool) -> None:
    if device.type != "cuda":
        return
    try:
        torch.ones(1, device=device).sum().item()
    except RuntimeError as error:
        if "no kernel image" not in str(error):
            raise
        raise UserError(f"torch {torch.__version__} has no kernels for the {name_of(device)}: {OTHER_BUILD}") from None
    torch.backends.cuda.matmul.allow_tf32 = tf32
    # cuDNN's attention makes a new plan for each length. It is off for good, not in a context, since a recomputed
    # block has to choose the kernel that its forward pass chose.
    torch.backends.cuda.enable_cudnn_sdp(False)


def uses_tf32(device: torch.device) -> bool:
    return has_bfloat16_kernels(device) and torch.backends.cuda.matmul.fp32_precision == "tf32"


@contextmanager
def without_tf32() -> Iterator[None]:
    before = torch.backends.cuda.matmul.fp32_precision == "tf32"  # reading allow_tf32 raises if this was set directly
    torch.backends.cuda.matmul.allow_tf32 = False
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before


def has_bfloat16_kernels(device: torch.device) -> bool:
    """From Ampere on: TF32, FlashAttention, and products of half-precision matrices that come out in float32."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def name_of(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def free_memory(device: torch.device, n_workers: int) -> int:
    """The bytes that one worker could still allocate. Workers on a CPU share the machine's."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return (_from_proc("meminfo", "MemAvailable") or installed) // n_workers


def restart_peak_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)


def peak_memory(device: torch.device) -> int:
    """In bytes: a GPU's tensors since `restart_peak_memory`, or all that a CPU's process has held at once."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    # getrusage comes second, as it starts from the parent's peak.
    return _from_proc("self/status", "VmHWM") or 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _from_proc(file: str, field: str) -> int | None:
    with suppress(OSError, IndexError):  # sandboxed kernels leave some out
        return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc", file).read_text())[0])
    return None
