"""Time DPO training beside TRL and the DPO paper's method: python -m benchmarks.speed [--data FOLDER]

The rivals take turns on the same batches of 8 pairs for several rounds. A figure is the median over rounds, with the
least and the most in brackets. The run fails if any rival's losses differ from ours.

These optimisations are left out of leandpo on purpose:
- Sharing the tokens that both responses begin with: HH has almost none.
- Blocked attention, a fused rotary embedding, flushing denormals, prefetching, and leaving the prompt out of the last
  block: each is worth about 1% or less.
- oneDNN's linear layers: faster on some CPUs and slower on others, and only private operators reach them.
- Larger batches in the reference pass: they round otherwise, so the first loss would not be exactly ln 2.
- Synchronising FSDP's gradients only once per update: each worker would hold them whole.
- Saving in the background: it needs a host copy of the state, and makes atomic checkpoints harder.
"""

import argparse
import random
import statistics
import tempfile
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import harness, lists
from benchmarks.harness import DEVICE, OURS, Batches, Result, Rival, check_losses, ours, quietly
from benchmarks.original import padded_loop
from benchmarks.rivals import trl_dpo
from benchmarks.workloads import (
    SHRUNK,
    SMALL_VOCABULARY,
    folded,
    in_batches,
    longer_row,
    random_model,
    read_examples,
    saved,
    typical,
)
from leandpo.devices import peak_memory
from leandpo.examples import Example
from utils import one_line_errors

PARTS = ("body", "pretrained", "hybrids", "lists", "bf16", "memory")
TRL, TRL_TUNED = "TRL, defaults", "TRL, tuned (no checkpointing, reference precomputed)"
RIVALS: dict[str, Any] = {OURS: ours, TRL: trl_dpo, TRL_TUNED: partial(trl_dpo, tuned=True)}
IN_BFLOAT16 = {name: partial(rival, bf16=True) for name, rival in RIVALS.items()}
IN_BFLOAT16[OURS] = partial(ours, overrides=["model.fsdp_policy_mp=bfloat16"])


class LinearFlops(TorchDispatchMode):
    """Of the matrix products in linear layers and experts."""

    total = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), keywords: Any = None) -> Any:
        if (name := operator.overloadpacket.__name__) in ("mm", "addmm", "addmm_", "_grouped_mm"):
            left, right = args[1:3] if name.startswith("add") else args[:2]
            self.total += 2 * left.numel() * right.shape[-1]
        return operator(*args, **(keywords or {}))


def race(title: str, rivals: dict[str, Any], model: str, batches: Batches, rounds: int, tolerance: float) -> None:
    """With the ratios that it would have if time followed the FLOPs of each trainer's linear layers."""
    print(f"## {title}")
    results, flops = harness.race({name: (rival, batches) for name, rival in rivals.items()}, model, rounds), {}
    for name, rival in rivals.items():
        with LinearFlops() as counter:
            quietly(rival, model, batches)
        flops[name] = counter.total
        bound, ratio = flops[name] / flops[OURS], statistics.median(harness.time_ratios(results[name], results[OURS]))
        print(f"{name:<56}computes {bound:.2f}x our FLOPs, and the measured ratio is {ratio / bound:.0%} of that")
    check_losses(list(chain(*results.values())), tolerance)


def on_random_model(rivals: dict[str, Any], model: str, pairs: list[Example], args: Any, tolerance: float) -> None:
    title = f"A random GPT-NeoX of width {args.width} and {args.layers} layers, random batches"
    race(title, rivals, model, typical(in_batches(folded(pairs)), args.steps), args.rounds, tolerance)
    batches = typical(in_batches(sorted(folded(pairs), key=longer_row)), args.steps, lambda batch: longer_row(batch[0]))
    rivals = {name: rivals[name] for name in (OURS, TRL_TUNED)}
    race("The same on length-sorted batches, TRL's best case", rivals, model, batches, args.rounds, tolerance)


def peak_bytes(rival: Rival, model: str, batches: Batches) -> tuple[int, Result]:
    """What a run adds to the peak of a fresh process. Our trainer restarts a GPU's peak at each update."""
    before, result = peak_memory(DEVICE), quietly(rival, model, batches)
    return max(peak_memory(DEVICE), int(result.peak_memory_gb * 1e9)) - before, result


def memory(model: str, title: str) -> None:
    print(f"## Peak memory above weights and optimiser state: {title}, 2 pairs of 1,536 + 512 tokens")
    held = 3 * Path(model, "model.safetensors").stat().st_size  # the weights and AdamW's two moments
    tokens, results = partial(random.Random(0).sample, range(150_000)), []
    # The short first batch makes the optimiser's state, which the second then has beside it.
    batches = [[Example(tokens(3 * n), [tokens(n), tokens(n)]) for _ in range(2)] for n in (2, 512)]
    for name in (OURS, TRL_TUNED):
        with harness.in_fresh_process() as process:
            peak, result = process.submit(peak_bytes, RIVALS[name], model, batches).result()
        results.append(result)
        print(f"{name:<56}{(peak - held) / 2**20:,.0f} MiB, with {held / 2**20:,.0f} MiB below it")
    check_losses(results)


def main(folder: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", default="hh", help="as in train.py's datasets")
    parser.add_argument("--list-data", help="a local copy of Stack Exchange (default: one site of the hub's)")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="the pretrained model, and all tokenising")
    for name, default in [("max-length", 512), ("width", 384), ("layers", 3), ("steps", 3), ("rounds", 8)]:
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    args = parser.parse_args()

    harness.print_machine()
    examples = read_examples(args.data, args.model, args.max_length) if set(args.parts) - {"lists", "memory"} else []
    pairs = [examples[index] for index in random.Random(0).sample(range(len(examples)), min(len(examples), 4000))]
    model = random_model(folder / "body", args.width, args.layers, SMALL_VOCABULARY)
    if "body" in args.parts:
        on_random_model(RIVALS | {"The DPO paper's method": padded_loop}, model, pairs, args, harness.LOSS_TOLERANCE)
    if "pretrained" in args.parts:
        race(args.model, RIVALS, args.model, typical(in_batches(pairs), 2), 2, harness.LOSS_TOLERANCE)
    for name, settings in SHRUNK.items() if "hybrids" in args.parts else ():
        shrunk, batches = saved(folder / name, **settings), typical(in_batches(folded(pairs)), args.steps)
        race(
            f"A random model at the proportions of {name}", RIVALS, shrunk, batches, args.rounds, harness.LOSS_TOLERANCE
        )
    if "lists" in args.parts:
        source = {"path": args.list_data} if args.list_data else {"data_dir": lists.HUB_SITE}
        lists.compare(model, list(read_examples("se", args.model, 512, "list", **source)))
    if "bf16" in args.parts and (DEVICE.type == "cuda" or torch.cpu._is_avx512_bf16_supported()):
        print("# In bfloat16 mixed precision")
        on_random_model(IN_BFLOAT16, model, pairs, args, tolerance=5e-3)
    elif "bf16" in args.parts:
        print("bfloat16 is skipped: this CPU only emulates it.")
    if "memory" in args.parts:
        memory(random_model(folder / "large-vocabulary", args.width, args.layers, 150_000), "GPT-NeoX")
        own_vocabulary: dict[str, Any] = {"vocab_size": 248_320, "tie_word_embeddings": True}
        memory(saved(folder / "hybrid", **SHRUNK["Qwen3.5-4B"] | own_vocabulary), "Qwen3.5")


if __name__ == "__main__":
    with one_line_errors(), tempfile.TemporaryDirectory() as name:
        main(Path(name))
