"""Every line that depends on the kind of device: which one a worker gets, its kernels, and its memory.

Any kind but the CPU is an entry in ACCELERATORS, and goes by torch.accelerator.
"""

import functools
import os
import re
import resource
import subprocess
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import numpy as np
import torch
from omegaconf import DictConfig
from torch import Tensor, accelerator
from torch.nn.attention import SDPBackend

from leandpo.errors import UserError

OTHER_BUILD = 'install a build of torch for it (docs/gpus.md), or set CUDA_VISIBLE_DEVICES="" to use the CPU'
CHUNK_TOKENS = {"cpu": 256, "other": 1024}  # the LM head's logits at a time
# cuDNN's attention, which recent GPUs prefer, makes a new plan for each length, and so for each sampled token.
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
HOST = torch.device("cpu")
MOST_GRAPHS = 256  # of a block with fixed shapes: lengths × kinds of layer × with and without gradients


@dataclass(frozen=True)
class Kind:
    name: str
    backend: str  # of the process group. Offloaded weights and small objects stay on the CPU
    compiler: str = "inductor"
    compiles_each_shape: bool = False  # so rows have fixed shapes, the loss runs on the host, and nothing is sampled
    multiplies_into_float32: bool = False  # torch.mm takes out_dtype
    needs_torchrun: bool = False  # its runtime reads the workers' ranks from there, and shows each its own device
    times_out: bool = True  # its collectives take a timeout, and may be watched from a second thread
    lacks: tuple[str, ...] = ()  # as they are typed on the command line


CPU = Kind("CPU", "gloo")
ACCELERATORS = {
    "cuda": Kind("GPU", "cpu:gloo,cuda:nccl"),
    # From the documentation and source of TorchTPU 0.3: docs/gpus.md.
    "tpu": Kind(
        "TPU",
        "cpu:gloo,tpu:tpu_dist",
        compiler="tpu",
        compiles_each_shape=True,
        multiplies_into_float32=True,
        needs_torchrun=True,
        times_out=False,
        lacks=("adapter=qlora", "trainer.cpu_offload=true", "activation_offload=true"),
    ),
}


def is_accelerator(device: torch.device) -> bool:
    return device.type in ACCELERATORS


def kind_of(device: torch.device) -> Kind:
    return ACCELERATORS.get(device.type, CPU)


def kind_here() -> Kind:
    return kind_of(_machines_device())


def _machines_device() -> torch.device:
    """What this machine trains on. Finding it does not start the device."""
    found = accelerator.current_accelerator()
    return found if found and is_accelerator(found) and accelerator.device_count() else HOST


def has_fixed_shapes(config: DictConfig) -> bool:
    return bool(config.fixed_shapes) or kind_here().compiles_each_shape


# ---- Starting


def count_gpus() -> int:
    """The devices that train.py can start workers on."""
    device = _machines_device()
    n_gpus = accelerator.device_count() if is_accelerator(device) and not kind_of(device).needs_torchrun else 0
    with warnings.catch_warnings(action="ignore"):
        if device.type == "cuda" and not accelerator.is_available():  # torch also counts those that it cannot start
            problem = f"this machine has {n_gpus} GPU(s), but torch's CUDA {torch.version.cuda} cannot start"
            raise UserError(f"{problem}. The driver may be too old: {OTHER_BUILD}")
    return n_gpus


def describe_machine() -> dict[str, object]:
    """It asks the driver's own tool for the GPUs, so as not to start CUDA in the launcher."""
    gpus = []
    with suppress(OSError, subprocess.SubprocessError):
        query = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
        gpus = subprocess.run(query, capture_output=True, text=True, timeout=20, check=True).stdout.splitlines()
    cpu, memory_gb = _from_proc("cpuinfo", r"model name\s*: (.*)"), round(_installed_memory() / 1e9, 1)
    return {"cpu": cpu, "cores": os.cpu_count(), "memory_gb": memory_gb, "gpus": gpus, "cuda": torch.version.cuda}


def default_device() -> torch.device:
    """For a script that samples on one."""
    return HOST if kind_here().compiles_each_shape or not accelerator.is_available() else _machines_device()


def claim(local_rank: int) -> str:
    """Give this worker its device. Returns the backend for its process group."""
    if count_gpus():
        accelerator.set_device_index(local_rank)
    return kind_here().backend


def claimed_device() -> torch.device:
    device = _machines_device()
    return torch.device(device.type, accelerator.current_device_index()) if is_accelerator(device) else HOST


def loss_device(device: torch.device) -> torch.device:
    """A loss's shapes follow the examples, so it stays off a device that would compile each."""
    return HOST if kind_of(device).compiles_each_shape else device


def name_of(device: torch.device) -> str:
    return torch.get_device_module(device.type).get_device_properties().name if is_accelerator(device) else "CPU"


def set_up(device: torch.device, tf32: bool) -> None:
    if device.type == "cuda":
        try:
            torch.ones(1, device=device).sum().item()
        except RuntimeError as error:
            if "no kernel image" not in str(error):
                raise
            problem = f"torch {torch.__version__} has no kernels for the {name_of(device)}"
            raise UserError(f"{problem}: {OTHER_BUILD}") from None
        torch.backends.cuda.matmul.allow_tf32 = tf32
        # For good, not in a context, since a recomputed block has to choose the kernel that its forward pass chose.
        torch.backends.cuda.enable_cudnn_sdp(False)
    elif is_accelerator(device):
        torch.set_float32_matmul_precision("highest")  # a TPU would round float32 products to bfloat16


# ---- Kernels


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


def multiplies_into_float32(device: torch.device) -> bool:
    return has_bfloat16_kernels(device) or kind_of(device).multiplies_into_float32


def emulates_bfloat16(device: torch.device) -> bool:
    return device.type == "cuda" and not has_bfloat16_kernels(device)


def fused_kernel_fits(query: Tensor, value: Tensor) -> bool:
    """FlashAttention needs half precision, an Ampere or newer GPU, and one modest head size."""
    size_fits = query.shape[-1] == value.shape[-1] and query.shape[-1] in range(8, 257, 8)
    return size_fits and query.dtype in (torch.bfloat16, torch.float16) and has_bfloat16_kernels(query.device)


def attends_faster_in_float32(query: Tensor) -> bool:
    """A CPU generates code for each new shape of a half-precision product, and every segment brings several."""
    return query.is_cpu and query.dtype in (torch.bfloat16, torch.float16)


def kernel_shares_keys(query: Tensor) -> bool:
    """Given fewer key heads than query heads, CUDA's kernel for masks and float32 makes way for a quadratic one."""
    return not query.is_cuda


def causal_kernel_is_linear(query: Tensor, value: Tensor) -> bool:
    """Whether torch's causal attention takes these, [tokens, heads, head size], without keeping all their scores."""
    size = query.shape[-1]
    on_cuda = query.is_cuda and query.dtype == torch.float32 and size % 8 == 0  # old GPUs have none for bfloat16
    return (query.is_cpu or on_cuda) and size == value.shape[-1]


def calls_are_cheap(device: torch.device) -> bool:
    """A CPU loses little by a call for each segment. A GPU would wait for every launch."""
    return device.type == "cpu"


@functools.cache
def has_kernels_of(package: str, device: torch.device) -> bool:
    with suppress(Exception):  # as in transformers. A build for another torch raises anything
        return device.type == "cuda" and bool(import_module(package))
    return False


def compiled(function: Callable, device: torch.device, fixed_shapes: bool) -> Callable:
    if fixed_shapes:  # or the ninth graph, and all after it, would not be compiled
        torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, MOST_GRAPHS)
    return torch.compile(function, dynamic=not fixed_shapes, backend=kind_of(device).compiler)


def run_queued(device: torch.device) -> None:
    """Before only one worker reads a result. A device that compiles may put off a collective that nobody reads."""
    if kind_of(device).compiles_each_shape:
        accelerator.synchronize()


def random_states(device: torch.device) -> list[bytes]:
    """Of torch's default generators that a worker can draw from."""
    states = [torch.default_generator.get_state()]
    if device != HOST:
        states.append(torch.get_device_module(device.type).get_rng_state(device))
    return [state.numpy().tobytes() for state in states]


def norms(tensors: list[Tensor]) -> list[Tensor]:
    if tensors[0].is_cpu:  # there a float32 sum drifts, by 1% over a hundred million numbers
        chunk_norms = [torch._foreach_norm(tensor.flatten().split(2**18), dtype=torch.float64) for tensor in tensors]
        return [torch.stack(each).norm() for each in chunk_norms]
    return list(torch._foreach_norm(tensors, dtype=torch.float32))


# ---- Memory


def to_device(values: Sequence | np.ndarray | Tensor, device: torch.device, dtype: torch.dtype = torch.long) -> Tensor:
    """A copy from pinned memory does not make the host wait for the GPU."""
    tensor = torch.as_tensor(values, dtype=dtype)
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


@contextmanager
def saving_on_the_host(device: torch.device) -> Iterator[None]:
    """What autograd saves. Unlike with torch's save_on_cpu, the host waits for neither copy."""

    def pack(tensor: Tensor) -> tuple[Tensor, torch.device]:
        return tensor.detach().to(HOST, non_blocking=device.type == "cuda"), tensor.device

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved[0].to(saved[1], non_blocking=True)):
        yield


def wait_until_copied(tensor: Tensor) -> None:
    """Before overwriting an offloaded tensor, from which the GPU may still be copying."""
    if tensor.is_pinned():
        accelerator.synchronize()


def free_memory(device: torch.device, n_workers: int) -> int:
    """The bytes that one worker could still allocate. Workers on a CPU share the machine's."""
    if is_accelerator(device):
        cached = accelerator.memory_reserved() - accelerator.memory_allocated() if device.type == "cuda" else 0
        return accelerator.get_memory_info()[0] + cached
    kilobytes = _from_proc("meminfo", r"MemAvailable:\s*(\d+)")
    return (1024 * int(kilobytes) if kilobytes else _installed_memory()) // n_workers


def restart_peak_memory(device: torch.device) -> None:
    if is_accelerator(device):
        accelerator.reset_peak_memory_stats()


def peak_memory(device: torch.device) -> int:
    """In bytes: a GPU's tensors since `restart_peak_memory`, or all that a CPU's process has held at once."""
    if is_accelerator(device):
        return accelerator.max_memory_allocated()
    kilobytes = _from_proc("self/status", r"VmHWM:\s*(\d+)")  # first, as getrusage starts from the parent's peak
    return 1024 * int(kilobytes or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def _installed_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _from_proc(file: str, pattern: str) -> str | None:
    with suppress(OSError, IndexError):  # sandboxed kernels leave some out
        return re.findall(pattern, Path("/proc", file).read_text())[0]
    return None
