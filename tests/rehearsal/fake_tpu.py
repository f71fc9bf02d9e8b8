"""train.py on the CPU, under the TPU's entry in leandpo/devices.py: python -m rehearsal.fake_tpu [OPTION=VALUE ...]

The numbers are real. It stands in for what we ask of TorchTPU, and any call of CUDA from our own code raises.
"""

import functools
import inspect
import runpy
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from leandpo import devices

ROOT = Path(__file__).parents[2]


def pretend(put: Callable[[Any, str, Any], None] = setattr) -> None:
    """A test passes a `put` that it can undo."""
    # A CPU has neither the TPU's collectives and compiler, nor out_dtype.
    entry = replace(devices.ACCELERATORS["tpu"], backend="gloo", compiler="aot_eager", multiplies_into_float32=False)
    put(devices, "ACCELERATORS", devices.ACCELERATORS | {"cpu": entry})
    answers = {
        "current_accelerator": devices.HOST,
        "device_count": 4,
        "current_device_index": None,
        "get_memory_info": (2**33, 2**34),
        "max_memory_allocated": 2**30,
        "reset_peak_memory_stats": None,
        "synchronize": None,
    }
    for module in (torch.cuda, torch.accelerator):
        for name, function in inspect.getmembers(module, inspect.isfunction):
            put(module, name, _for_our_code(function, answers if module is torch.accelerator else {}, name))
    card = SimpleNamespace(get_device_properties=lambda: SimpleNamespace(name="TPU v6e (rehearsed)"))
    put(torch, "get_device_module", _for_our_code(torch.get_device_module, {"module": card}, "module"))


def _for_our_code(function: Callable, answers: dict[str, Any], name: str) -> Callable:
    """Libraries go on seeing a CPU."""

    @functools.wraps(function)
    def stand_in(*arguments: Any, **keywords: Any) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if caller.partition(".")[0] not in ("leandpo", "trainers", "train", "utils", "preference_datasets"):
            return function(*arguments, **keywords)
        if name not in answers:
            raise RuntimeError(f"{caller} calls {function.__module__}.{name}, which a TPU does not have")
        return answers[name]

    return stand_in


if __name__ == "__main__":
    pretend()
    sys.argv[0] = str(ROOT / "train.py")
    runpy.run_path(sys.argv[0], run_name="__main__")
