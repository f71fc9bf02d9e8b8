"""The cosine of bfloat16's gradient with float32's on real models, as the pythia28 recipes compute it.

On a CPU, the roundings of a GPU's kernels are imitated. float32 is transformers' own eager forward pass.
"""

import argparse
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

import train
from benchmarks.harness import compose
from leandpo import devices, logprobs
from leandpo.examples import Example
from leandpo.packing import by_response
from leandpo.runtime.checks import trainer_class
from leandpo.runtime.job import Job

MODELS = [f"EleutherAI/pythia-{size}" for size in ("70m", "160m", "410m")]
aten = torch.ops.aten


class GpuProducts(TorchDispatchMode):
    """Products sum in float32, and those of float32 matrices first round their factors to TF32's 11 bits."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), keywords: Any = None) -> Any:
        if operator not in (aten.mm.default, aten.addmm.default, aten.mm.dtype):
            return operator(*args, **(keywords or {}))
        *bias, left, right = (each for each in args if isinstance(each, Tensor))
        left, right = (
            ((each.float().view(torch.int32) + 2**12) & -(2**13)).view(torch.float32) for each in (left, right)
        )
        product = left @ right + sum(bias)
        return product if operator is aten.mm.dtype else product.to(args[0].dtype)


@contextmanager
def as_on_a_gpu() -> Iterator[None]:
    """A CPU's half-precision attention kernel rounds its probabilities and their gradients, as FlashAttention does."""
    with ExitStack() as stack:
        if not torch.cuda.is_available():
            stack.enter_context(patch.object(devices, "attends_faster_in_float32", lambda _: False))
            stack.enter_context(patch.object(logprobs, "multiplies_into_float32", lambda _: True))
            stack.enter_context(GpuProducts())
        yield


def exact_gradient(name: str, examples: list[Example]) -> dict[str, Tensor]:
    """That of DPO's first update, up to a factor."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager").eval()
    for example in examples:
        for sign, response in zip((1, -1), example.responses, strict=True):
            logits = model(torch.tensor([example.prompt + response[:-1]]), logits_to_keep=len(response)).logits[0]
            (sign * logits.log_softmax(1)[range(len(response)), response].sum()).backward()
    return {name: weight.grad for name, weight in model.named_parameters()}


def measure(name: str, n_pairs: int, overrides: list[str]) -> float:
    cosines = []

    def work(job: Job) -> None:
        examples = job.data.train[:n_pairs]
        with as_on_a_gpu():
            trainer = trainer_class(job.config)(job)
            assert trainer.policy.packed
            chosen, rejected = by_response(trainer.policy(examples)[0], examples)
            (chosen - rejected).sum().backward()
        exact = exact_gradient(name, examples)
        pairs = [(weight.grad.cpu().flatten(), exact[key].flatten()) for key, weight in trainer.weights.items()]
        both, ours, theirs = sum(torch.tensor([a @ b, a @ a, b @ b], dtype=torch.float64) for a, b in pairs)  # type: ignore[misc, union-attr]
        cosines.append(float(both / (ours * theirs).sqrt()))

    with tempfile.TemporaryDirectory() as folder:
        settings = ["experiment=pythia28_dpo", f"model.name_or_path={name}", f"local_run_dir={Path(folder) / 'run'}"]
        settings += ["check_precision=false", "n_workers=1", "n_examples=0", "n_eval_examples=0", "debug=true"]
        train.run(compose(*settings, *overrides), work)
    return cosines[0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="keys of train.py, such as trainer=BasicTrainer")
    parser.add_argument("--data", help="a local copy of HH")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--pairs", type=int, default=8)
    given = parser.parse_args()
    overrides = given.overrides + [f"sources.hh.path={given.data}"] * bool(given.data)
    results = {name: measure(name, given.pairs, overrides) for name in given.models}
    print(*(f"{name}: cosine {cosine:.3f}" for name, cosine in results.items()), sep="\n")
