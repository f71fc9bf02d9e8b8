"""Time DPO training beside TRL and the DPO paper's method: python -m benchmarks.speed [--data FOLDER]

The rivals take turns on the same batches of HH for several rounds. A figure is the median over rounds, with the least
and the most in brackets. The run fails if any rival's losses differ from ours.
"""

import argparse
import random
import statistics
import tempfile
from functools import partial
from importlib.metadata import version
from itertools import chain
from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import logging

from benchmarks import lists, techniques
from benchmarks.harness import (
    DEVICE,
    LOSS_TOLERANCE,
    OURS,
    Batches,
    Result,
    Rival,
    check_losses,
    in_fresh_process,
    ours,
    quietly,
    race,
    ratios,
    spread,
)
from benchmarks.original import padded_loop
from benchmarks.rivals import trl_dpo
from benchmarks.workloads import (
    BATCH_SIZE,
    LAYERS,
    SMALL_VOCABULARY,
    folded,
    in_batches,
    longer_row,
    random_model,
    read_pairs,
    typical,
)
from leandpo.devices import peak_memory
from leandpo.errors import UserError
from leandpo.examples import Example
from leandpo.model.classes import skeleton
from leandpo.model.flops import Flops, matmul_rate
from leandpo.model.weights import Source

PARTS = ("body", "wide", "again", "utilisation", "pretrained", "long", "lists", "bf16", "techniques", "scale", "memory")
TRL, TRL_TUNED = "TRL, defaults", "TRL, tuned (no checkpointing, reference precomputed)"
MAIN_RIVALS: dict[str, Rival] = {OURS: ours, TRL: trl_dpo, TRL_TUNED: partial(trl_dpo, tuned=True)}
WIDE, WIDTH_AT_2_8B = 1024, 2560  # a race at the second would take an hour on two cores


def body_heavy(model: str, shape: str, pairs: list[Example], steps: int, rounds: int) -> None:
    print(f"## A random GPT-NeoX whose body outweighs its head ({shape}), random batches")
    batches = typical(in_batches(pairs), steps)
    seconds = race(MAIN_RIVALS | {"The DPO paper's method": padded_loop}, model, batches, rounds)
    print_bounds(MAIN_RIVALS, model, batches, seconds)
    on_sorted_batches(MAIN_RIVALS, model, pairs, steps, rounds)


def on_sorted_batches(
    rivals: dict[str, Rival],
    model: str,
    pairs: list[Example],
    steps: int,
    rounds: int,
    tolerance: float = LOSS_TOLERANCE,
) -> None:
    print("## The same model on length-sorted batches, TRL's best case")
    batches = typical(in_batches(sorted(pairs, key=longer_row)), steps, lambda batch: longer_row(batch[0]))
    rivals = {name: rivals[name] for name in (OURS, TRL_TUNED)}
    print_bounds(rivals, model, batches, race(rivals, model, batches, rounds, tolerance))


def print_bounds(rivals: dict[str, Rival], model: str, batches: Batches, seconds: dict[str, list[float]]) -> None:
    """The ratios if time followed the FLOPs of the linear layers that each trainer really computes."""
    flops = {}
    for name, rival in rivals.items():
        with FlopCounterMode(display=False) as counter:
            quietly(rival, model, batches)
        counts = counter.get_flop_counts()["Global"]
        flops[name] = counts[torch.ops.aten.mm] + counts[torch.ops.aten.addmm]
    for name in [name for name in rivals if name != OURS]:
        bound, measured = flops[name] / flops[OURS], statistics.median(ratios(seconds[name], seconds[OURS]))
        print(f"{name:<56}computes {bound:.2f}x our FLOPs, and the measured ratio is {measured / bound:.0%} of that")
    print()


def second_run(model: str, pairs: list[Example], cache: Path) -> None:
    """Over more batches than the other races, since a run checks the cache by scoring a few of them again."""
    batches, again = in_batches(pairs)[:24], "leandpo, second run (reference cached)"
    print(f"## A sweep's second run, on {len(batches)} random batches")
    quietly(partial(ours, cache=cache), model, batches)
    seconds = race({OURS: ours, again: partial(ours, cache=cache)}, model, batches, rounds=3)
    print(f"The second run is {spread(ratios(seconds[OURS], seconds[again]))} times as fast\n")


def utilisation(model: str, pairs: list[Example], args: argparse.Namespace, folder: Path) -> None:
    """Whatever is no matrix product costs in proportion to the width, and the products to its square."""
    print("## Our useful FLOPs per second, reference pass included, over this machine's best matrix product")
    batches = typical(in_batches(pairs), args.steps)
    wide = random_model(folder, WIDTH_AT_2_8B, SMALL_VOCABULARY, layers=1)
    for name, path in [(f"width {args.width}", model), (f"one block of Pythia-2.8B's width, {WIDTH_AT_2_8B}", wide)]:
        flops = Flops.of(skeleton(Source(path).config(), trust_remote_code=False))
        assert flops
        rates, peaks = [], []
        for _ in range(3):
            peaks.append(matmul_rate.__wrapped__(DEVICE, torch.float32, size=2048, tries=10))
            rates.append(4 * flops.forward(chain(*batches)) / quietly(ours, path, batches).seconds)
        print(f"{name:<56}{spread([rate / max(peaks) for rate in rates])} of {max(peaks) / 1e9:.0f} GFLOP/s")
    print()


def pretrained(pairs: list[Example], args: argparse.Namespace) -> None:
    print(f"## {args.model}, random batches")
    race(MAIN_RIVALS, args.model, typical(in_batches(pairs), 2), rounds=2)


def long_responses(model: str, pairs: list[Example]) -> None:
    print("## The random model on UltraFeedback, where prompts are short and responses long")
    if not pairs:
        return print("Skipped: with a local --data, name a local copy with --long-data too.\n")
    prompt, responses = sum(len(each.prompt) for each in pairs), sum(len(r) for each in pairs for r in each.responses)
    print(f"{len(pairs)} pairs; mean prompt {prompt / len(pairs):.0f}, mean response {responses / len(pairs) / 2:.0f}")
    race(MAIN_RIVALS, model, typical(in_batches(pairs), 2), rounds=3)


def mixed_precision(model: str, pairs: list[Example], args: argparse.Namespace) -> None:
    print("## The random model in bfloat16 mixed precision")
    if DEVICE.type == "cpu" and not (torch.cpu._is_avx512_bf16_supported() or args.parts == ["bf16"]):
        return print("Skipped: this CPU only emulates bfloat16. --parts bf16 runs it all the same.\n")
    rivals: dict[str, Rival] = {name: partial(rival, bf16=True) for name, rival in MAIN_RIVALS.items()}  # type: ignore[call-arg]
    rivals[OURS] = partial(ours, overrides=["model.fsdp_policy_mp=bfloat16"])
    batches = typical(in_batches(pairs), args.steps)
    print_bounds(rivals, model, batches, race(rivals, model, batches, args.rounds, tolerance=5e-3))
    on_sorted_batches(rivals, model, pairs, args.steps, args.rounds, tolerance=5e-3)


def scale(model: str, pairs: list[Example]) -> None:
    print("## Our time for the same 80 pairs, against ten runs of one batch of 8 (measured once)")
    batches = in_batches(pairs)[:10]
    quietly(ours, model, batches[:1])
    short_runs = sum(quietly(ours, model, [batch]).seconds for batch in batches)
    print(f"One run of ten batches: {quietly(ours, model, batches).seconds / short_runs:.2f}")
    print(f"One batch of 80: {quietly(ours, model, [list(chain(*batches))]).seconds / short_runs:.2f}\n")


def peak_bytes(rival: Rival, model: str, batches: Batches) -> tuple[int, Result]:
    """What a run adds to the peak of a fresh process. Our trainer restarts a GPU's peak at each update."""
    before, result = peak_memory(DEVICE), quietly(rival, model, batches)
    return max(peak_memory(DEVICE), int(result.peak_memory_gb * 1e9)) - before, result


def memory(width: int, folder: Path) -> None:
    print("## Peak memory above weights and optimiser state: vocabulary 150,000, 2 pairs of 1,536 + 512 tokens")
    if DEVICE.type == "cpu" and not Path("/proc/self/status").exists():
        return print("Skipped: it needs Linux or a GPU.")
    model = random_model(folder, width, 150_000)
    held = 3 * (folder / "model.safetensors").stat().st_size  # the weights and AdamW's two moments
    tokens = partial(random.Random(0).sample, range(150_000))
    # The short first batch makes the optimiser's state, which the second then has beside it.
    batches = [[Example(tokens(3 * n), [tokens(n), tokens(n)]) for _ in range(2)] for n in (2, 512)]
    rivals: dict[str, Rival] = {"leandpo, no checkpointing": ours, TRL_TUNED: partial(trl_dpo, tuned=True)}
    peaks, results = [], []
    for name, rival in rivals.items():
        with in_fresh_process() as process:
            peak, result = process.submit(peak_bytes, rival, model, batches).result()
        peaks.append(peak - held)
        results.append(result)
        print(f"{name:<56}{peaks[-1] / 2**20:,.0f} MiB, with {held / 2**20:,.0f} MiB below it")
    print(f"Ours / TRL's: {peaks[0] / peaks[1]:.2f}. Both include the gradients, {held / 3 / 2**20:,.0f} MiB.")
    check_losses(results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", help="a local copy of HH (default: the hub's)")
    parser.add_argument("--long-data", help="a local copy of UltraFeedback (default: the hub's)")
    parser.add_argument("--list-data", help="a local copy of Stack Exchange (default: one site of the hub's)")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="the pretrained model, and all tokenising")
    parser.add_argument("--width", type=int, default=384, help="of the random models")
    parser.add_argument("--steps", type=int, default=3, help="updates per round on the random model")
    parser.add_argument("--rounds", type=int, default=8, help="of the main races on the random model")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    args = parser.parse_args()
    if min(args.steps, args.rounds) < 1 or args.width < 64 or args.width % 64:
        parser.error("--steps and --rounds must be at least 1, and --width a multiple of 64")

    logging.disable_progress_bar()
    hardware = torch.cuda.get_device_name() if DEVICE.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "trl"))
    print(f"{hardware}; {libraries}; float32; {BATCH_SIZE} pairs per batch\n")
    pairs = read_pairs(args.data or "hh", args.model) if set(args.parts) != {"lists"} else []
    has_long_data = "long" in args.parts and (args.long_data or not args.data)
    long_pairs = read_pairs(args.long_data or "ultrafeedback_binarized", args.model, 1024) if has_long_data else []
    has_list_data = "lists" in args.parts and (args.list_data or not args.data)
    scored_lists = lists.read_lists(args.list_data, args.model) if has_list_data else []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = random_model(folder / "body", args.width, SMALL_VOCABULARY)
        if "body" in args.parts:
            body_heavy(model, f"width {args.width}, {LAYERS} layers", folded(pairs), args.steps, args.rounds)
        if "wide" in args.parts:
            wide = random_model(folder / "one-block", WIDE, SMALL_VOCABULARY, layers=1)
            body_heavy(wide, f"width {WIDE}, 1 layer", folded(pairs), args.steps, 3)
        if "again" in args.parts:
            second_run(model, folded(pairs), folder / "cache")
        if "utilisation" in args.parts:
            utilisation(model, folded(pairs), args, folder / "wide")
        if "pretrained" in args.parts:
            pretrained(pairs, args)
        if "long" in args.parts:
            long_responses(model, folded(long_pairs))
        if "lists" in args.parts:
            lists.compare(model, scored_lists)
        if "bf16" in args.parts:
            mixed_precision(model, folded(pairs), args)
        if "techniques" in args.parts:
            techniques.compare(model, args.model, pairs, args.steps)
        if "scale" in args.parts:
            scale(model, folded(pairs))
        if "memory" in args.parts:
            memory(args.width, folder / "large-vocabulary")


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        raise SystemExit(f"error: {error}") from None
