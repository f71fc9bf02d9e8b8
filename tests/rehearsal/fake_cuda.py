"""Make this process believe that it has H100s. It patches torch for good, by internals of the pinned version.

Tensors on "cuda" have shapes, dtypes and strides but no values. Those on the host stay real. torch's fake kernels
check devices but little else, so `check_arguments` adds what the real ones would refuse.
"""

import ctypes
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from leandpo import devices
from rehearsal.meter import PRODUCTS, SLOWDOWN, Meter, factors

aten = torch.ops.aten
CUDA, META = torch.device("cuda", 0), torch.device("meta")
CAPACITY = 85 * 10**9
SCALAR_READS = (aten._local_scalar_dense.default, aten.equal.default)


class WrongArgument(Exception):
    """What a real kernel would refuse, or compute wrongly."""


class Idle:
    """A stream, or a context of streams or devices: every call does nothing."""

    def __getattr__(self, name: str) -> "Idle":
        return self

    def __call__(self, *args: Any, **keywords: Any) -> "Idle":
        return self

    def __enter__(self) -> None: ...

    def __exit__(self, *error: Any) -> None: ...


def pretend(meter: Meter, capability: tuple[int, int] = (9, 0)) -> "FakeDevice":
    """Returns the mode in which "cuda" works."""
    # C++ asks a device guard before every call. The meta device's does nothing, so CUDA gets that one.
    c10 = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
    guards = (ctypes.c_void_p * 21).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    cuda_slot, meta_slot = 1, 14  # c10::DeviceType
    guards[cuda_slot] = guards[meta_slot]
    # Autograd wants some accelerator to exist, and must not start threads for it.
    torch.utils.backend_registration._setup_privateuseone_for_python_backend("rehearsed")
    torch.autograd.set_multithreading_enabled(False)
    torch._C._set_only_lift_cpu_tensors(True)  # torch.tensor(..., device="cuda") then copies from the host
    FakeTensorMode.avoid_device_init = True  # type: ignore[assignment, method-assign]

    class Event(Idle):
        def synchronize(self) -> None:
            meter.wait_for_event()

    card = SimpleNamespace(major=capability[0], minor=capability[1], multi_processor_count=132, total_memory=CAPACITY)
    card.name = "NVIDIA H100 80GB HBM3"
    card.memory_clock_rate, card.memory_bus_width = 2_619_000, 5120  # bitsandbytes chooses its kernel by these
    constants = {
        **dict.fromkeys(["is_available", "is_initialized", "is_bf16_supported"], True),
        **dict.fromkeys(["_lazy_init", "set_device", "manual_seed_all", "set_rng_state"]),
        **dict.fromkeys(["Stream", "stream", "current_stream", "device"], Idle()),
        "is_current_stream_capturing": False,
        "current_device": 0,
        "device_count": meter.n_workers,
        "get_device_name": card.name,
        "get_device_capability": capability,
        "get_device_properties": card,
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
        "Event": Event(),
    }
    for name, value in constants.items():
        setattr(torch.cuda, name, lambda *args, value=value, **keywords: value)
    torch.cuda.synchronize = lambda device=None: meter.wait()
    devices.accelerator = SimpleNamespace(  # type: ignore[assignment]  # torch's own has to go on seeing the one above
        current_accelerator=lambda: torch.device("cuda"),
        is_available=torch.cuda.is_available,
        device_count=torch.cuda.device_count,
        set_device_index=torch.cuda.set_device,
        current_device_index=torch.cuda.current_device,
        synchronize=meter.wait,
        memory_allocated=lambda: meter.held,
        memory_reserved=lambda: meter.held,
        get_memory_info=lambda: (CAPACITY - meter.held, CAPACITY),
        max_memory_allocated=lambda: meter.peak,
        reset_peak_memory_stats=lambda: setattr(meter, "peak", meter.held),
    )
    resize = torch.UntypedStorage.resize_

    def metered_resize(storage: torch.UntypedStorage, size: int) -> Any:
        """FSDP frees and refills gathered weights so, which is no operator."""
        resize(storage, size)
        if id(storage) in meter.sizes:
            meter.hold(storage)
        return storage

    for owner, name, stand_in in [
        (F, "scaled_dot_product_attention", partial(_attend_as_on_a_gpu, F.scaled_dot_product_attention)),
        (torch.UntypedStorage, "resize_", metered_resize),
        (Tensor, "pin_memory", lambda tensor: tensor),
        (Tensor, "is_pinned", lambda tensor: tensor.is_cpu),
        (FakeTensor, "tolist", lambda tensor: tensor.cpu().tolist()),
    ]:
        setattr(owner, name, stand_in)
    return FakeDevice(meter, capability)


def _attend_as_on_a_gpu(
    by_products: Callable, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, **options: Any
) -> Tensor:
    """A build without CUDA would keep the scores. A GPU has a kernel that does not, unless heads share their keys."""
    if not isinstance(query, FakeTensor) or options.get("enable_gqa") or query.shape[-1] % 8:
        return by_products(query, key, value, attn_mask, **options)
    bias = attn_mask
    if bias is not None:
        bias = torch.where(bias, 0.0, -torch.inf) if bias.dtype == torch.bool else bias
        bias = bias.to(query.dtype).expand(*query.shape[:-1], key.shape[-2])
    is_causal, scale = options.get("is_causal", False), options.get("scale")
    return aten._scaled_dot_product_efficient_attention(query, key, value, bias, True, 0.0, is_causal, scale=scale)[0]


class FakeDevice(TorchDispatchMode):
    def __init__(self, meter: Meter, capability: tuple[int, int]) -> None:
        super().__init__()
        self.meter, self.capability = meter, capability
        self.fake_mode = FakeTensorMode(allow_non_fake_inputs=True)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), keywords: Any = None) -> Any:
        keywords = dict(keywords or {})
        if operator is torch.ops.prim.device.default:
            return META if _asked_by_autograd() else args[0].fake_device
        if not set(types) <= {Tensor, FakeTensor, torch.nn.Parameter}:
            return NotImplemented  # a DTensor's operator comes back on its local tensors
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) or operator.namespace == "prim":
            return operator(*args, **keywords)  # DTensor is working out a global shape, or it is only a question

        inputs = _tensors((args, keywords))
        reads_device = any(isinstance(tensor, FakeTensor) for tensor in inputs)
        if keywords.get("device") == META and (reads_device or torch._C._current_graph_task_id() >= 0):
            keywords["device"] = CUDA  # autograd passes on what it was told above
        target = getattr(keywords.get("device"), "type", None)
        if not reads_device and target != "cuda":
            return operator(*args, **keywords)

        if operator in SCALAR_READS:
            self.meter.wait()
            return _stand_in_scalar(operator, args[0].dtype)
        attention_flops = self.check_arguments(operator, args, keywords, inputs)
        if operator is aten._to_copy.default and target == "cpu":
            result = torch.empty(args[0].shape, dtype=keywords.get("dtype") or args[0].dtype)
            result.flatten()[: 2**20] = 1  # the rest is never touched, and so takes no memory
        elif operator is aten.copy_.default and not isinstance(args[0], FakeTensor):
            result = args[0]
        elif operator is aten._grouped_mm.default and args[0].dtype == torch.float32:
            self.meter.wait()  # CUDA then loops over the groups on the host, while the fake kernel refuses
            with self.fake_mode:
                result = operator(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **keywords).float()
        else:
            with self.fake_mode:
                result = operator(*args, **keywords)
        self.record(operator, args, keywords, inputs, _tensors(result), attention_flops)
        return result

    def record(
        self, operator: Any, args: Any, keywords: Any, inputs: list[Tensor], outputs: list[Tensor], flops: float
    ) -> None:
        given = dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False)) | keywords
        changed = [each.name for each in operator._schema.arguments if each.alias_info and each.alias_info.is_write]
        written = _tensors([given.get(name) for name in changed]) or outputs
        for output in outputs:
            if isinstance(output, FakeTensor):
                self.meter.hold(output.untyped_storage())
        self.meter.charge(operator, inputs, written, flops)
        is_copy = operator in (aten._to_copy.default, aten.copy_.default)
        if is_copy and len({isinstance(tensor, FakeTensor) for tensor in inputs + outputs}) == 2:
            if not given.get("non_blocking"):
                self.meter.wait()
            if operator is aten._to_copy.default and args[0].dtype == torch.int32:
                outputs[0].untyped_storage().values = args[0]  # type: ignore[attr-defined]  # attention's offsets

    def check_arguments(self, operator: Any, args: Any, keywords: Any, inputs: list[Tensor]) -> float:
        """Returns attention's FLOPs, which follow from the offsets that are checked here, or else 0."""
        name = operator.overloadpacket.__name__
        if name in PRODUCTS:
            left, right = factors(inputs)
            _require(left.dtype == right.dtype, f"{name} of {left.dtype} by {right.dtype}")
            widens_bfloat16 = operator is aten.mm.dtype and left.dtype == torch.bfloat16
            _require(self.capability >= (8, 0) or not widens_bfloat16, "out_dtype on a GPU older than Ampere")
        if not name.startswith(("_varlen_attn", "_scaled_dot_product_efficient_attention")):
            return 0.0
        given = dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False)) | keywords
        query, key, value = (given[each] for each in ("query", "key", "value"))
        per_attended = (10 if "backward" in name else 4) * query.shape[1] * query.shape[-1]
        if "efficient" in name:  # [rows, heads, tokens, head size]
            share = (0.5 if given.get("is_causal") else 1) * (SLOWDOWN["tf32"] if query.dtype == torch.float32 else 1)
            return share * per_attended * len(query) * query.shape[2] * key.shape[2]
        _require(self.capability >= (8, 0), "FlashAttention on a GPU older than Ampere")
        _require(query.dtype == key.dtype == value.dtype != torch.float32, "attention needs one half-precision dtype")
        _require(all(states.stride(-1) == 1 for states in (query, key, value)), "attention needs contiguous heads")
        lengths = []
        for side, states in [("q", query), ("k", key)]:
            offsets = given[f"cu_seq_{side}"]
            _require(isinstance(offsets, FakeTensor), "attention's offsets are on the host")
            _require(offsets.dtype == torch.int32, f"attention's offsets are {offsets.dtype}")
            values = offsets.untyped_storage().values
            _require((values[0], values[-1]) == (0, len(states)), "attention's offsets do not cover the row")
            _require(given[f"max_{side}"] == values.diff().max(), f"attention's max_{side} is not the longest length")
            lengths.append(values.diff().double())
        queries, keys = lengths
        return per_attended * float((queries * (keys - queries / 2)).sum())


def _require(condition: Any, fault: str) -> None:
    if not condition:
        raise WrongArgument(fault)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _stand_in_scalar(operator: Any, dtype: torch.dtype) -> bool | int | float:
    """Values with which checks pass and generation stops after one token."""
    if operator is aten.equal.default or dtype == torch.bool:
        return True
    return 0.0 if dtype.is_floating_point else 1


def _asked_by_autograd() -> bool:
    """Shown a CUDA tensor, the autograd engine would ask the driver for its streams."""
    frame: Any = sys._getframe(2)
    while frame.f_code.co_filename.endswith(("torch/_compile.py", "_dynamo/eval_frame.py")):
        frame = frame.f_back
    return frame.f_code.co_name == "_engine_run_backward"
