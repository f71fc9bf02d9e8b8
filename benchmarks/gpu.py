"""Time the DPO paper's Pythia-2.8B epoch on one GPU, with no download: python -m benchmarks.gpu [OPTION=VALUE ...]

Random weights of that shape train on random tokens with HH's lengths, in the settings of experiment=pythia28_dpo.
Further arguments override them as they would in train.py. It needs 80 GB on the card, or activation_checkpointing=true
and about 48 GB, and 6 GB of temporary disk. The method of the DPO paper's code then runs on the first few batches,
and with --trl so does TRL.
"""

import argparse
import gc
import random
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from transformers import logging

from benchmarks.harness import DEVICE, Batches, Result, compose, in_fresh_process, ours, quietly
from benchmarks.original import padded_loop
from benchmarks.workloads import longer_row, random_model
from leandpo.architecture import skeleton
from leandpo.devices import count_gpus, name_of
from leandpo.examples import Example
from leandpo.model.flops import Flops, peak_rate
from leandpo.model.precision import Precision
from leandpo.model.weights import Source
from leandpo.runtime.checks import check_config
from utils import one_line_errors

# The mean length in each sixteenth of HH's prompts and responses: Pythia's tokens, cut to a max_length of 512.
PROMPT_LENGTHS = [16, 19, 21, 27, 42, 61, 76, 93, 110, 128, 148, 173, 204, 243, 270, 353]
RESPONSE_LENGTHS = [6, 10, 13, 16, 20, 23, 27, 32, 37, 43, 51, 59, 70, 84, 109, 183]
EPOCH_PAIRS, VOCABULARY, HEAD_SIZE = 160_800, 50_304, 80
SHARDING = ["trainer=FSDPTrainer", "model.fsdp_policy_mp=bfloat16"]
SETTINGS = [*SHARDING, "gradient_accumulation_steps=2"]
SETTINGS += ["optimizer=RMSprop", "lr=5e-7", "warmup_steps=150", "max_grad_norm=10"]


def save_random_pythia(folder: Path, layers: int = 32, width: int = 2560) -> str:
    return random_model(folder, width, layers, VOCABULARY, HEAD_SIZE, torch.bfloat16)


def random_batches(count: int, batch_size: int) -> Batches:
    rng = random.Random(0)

    def tokens(lengths: list[int]) -> list[int]:
        return rng.choices(range(VOCABULARY), k=rng.choice(lengths))

    def pair() -> Example:
        return Example(tokens(PROMPT_LENGTHS), [tokens(RESPONSE_LENGTHS), tokens(RESPONSE_LENGTHS)])

    return [[pair() for _ in range(batch_size)] for _ in range(count)]


def train(model: str, batches: Batches, overrides: Sequence[str]) -> Result:
    return ours(model, batches, overrides=[*SETTINGS, *overrides])


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="OPTION=VALUE")
    for name, default in [("updates", 30), ("batch-size", 64), ("layers", 32), ("width", 2560), ("rival-updates", 5)]:
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--trl", action="store_true", help="race TRL too, which has to be installed")
    args = parser.parse_args(arguments)
    if min(args.updates, args.batch_size, args.layers, args.width) < 1 or args.width % HEAD_SIZE:
        parser.error(f"the numbers must be at least 1, and --width a multiple of {HEAD_SIZE}")
    if not count_gpus() and args.layers > 2:
        parser.error("there is no GPU here. To try it on a CPU: --layers 1 --width 80 --updates 2 --batch-size 2")

    logging.disable_progress_bar()
    if fixed := {"batch_size", "n_examples", "n_epochs", "n_workers"} & {each.split("=")[0] for each in args.overrides}:
        parser.error(f"{min(fixed)} is set here: there is one worker, and --batch-size and --updates choose its work")
    config = compose(*SETTINGS, *args.overrides)
    check_config(config)
    warm_up, *batches = random_batches(1 + args.updates, args.batch_size)
    with tempfile.TemporaryDirectory() as folder:
        model = save_random_pythia(Path(folder), args.layers, args.width)
        flops = Flops.of(skeleton(Source(model).config(), trust_remote_code=False))
        train(model, [warm_up], args.overrides)  # pays for loading kernels, and for compiling
        gc.collect()
        result = train(model, batches, args.overrides)
        report(result, batches, flops, config)
        if few := batches[: max(0, args.rival_updates)]:
            race_the_original(model, few, config, args.overrides)
        if few and args.trl:
            race_trl(model, save_random_pythia(Path(folder, "one block"), 1, args.width), few, args.overrides)


def race_the_original(model: str, batches: Batches, config: Any, overrides: Sequence[str]) -> None:
    """In micro-batches of 4 pairs: padded to 512 tokens, more would not fit beside its reference."""
    own = train(model, batches, overrides)
    gc.collect()
    padded_loop(model, [batches[0][:1]], config)
    theirs = padded_loop(model, batches, config, micro_batch_size=4)
    difference = max(abs(a - b) for a, b in zip(own.losses, theirs.losses, strict=True))
    ratio = theirs.seconds / own.seconds
    print(f"The DPO paper's method takes {ratio:.2f} times as long. The losses differ by up to {difference:.0e}")


def race_trl(model: str, one_block: str, batches: Batches, overrides: Sequence[str]) -> None:
    """Both in bfloat16 with fused AdamW. TRL gets micro-batches of 8 pairs, or of 4 without checkpointing."""
    own = ours(model, batches, overrides=[*SHARDING, "gradient_accumulation_steps=3", *overrides])
    print(f"With AdamW, a batch and its reference pass take {own.seconds / len(batches):.2f} s")
    gc.collect()
    torch.cuda.empty_cache()
    by_length = [sorted(batch, key=longer_row) for batch in batches]
    races = {"defaults": (batches, False, 8), "tuned": (batches, True, 4), "tuned and sorted": (by_length, True, 4)}
    for name, (its_batches, tuned, size) in races.items():
        with in_fresh_process() as process:  # our trainer has changed torch's settings in this one
            theirs = process.submit(time_trl, model, one_block, its_batches, tuned, size).result()
        print(f"TRL, {name}, takes {theirs.seconds / own.seconds:.2f} times as long")


def time_trl(model: str, one_block: str, batches: Batches, tuned: bool, micro_batch_size: int) -> Result:
    from benchmarks.rivals import trl_dpo

    rival = partial(trl_dpo, tuned=tuned, bf16=True, parts=max(1, len(batches[0]) // micro_batch_size))
    quietly(rival, one_block, batches)  # compiles its kernels, and plans attention for each length
    return quietly(rival, model, batches)


def report(result: Result, batches: Batches, flops: Any, config: Any) -> None:
    pairs, peak = list(chain(*batches)), peak_rate(DEVICE, Precision.of_policy(config.model).compute)
    passes = 4 if config.adapter.name == "none" else 3  # the reference, the policy, and its backward pass at 2 or 1
    rate, minutes = passes * flops.forward(pairs) / result.seconds, EPOCH_PAIRS / len(pairs) * result.seconds / 60
    print(f"\n{name_of(DEVICE)}, torch {torch.__version__}: {len(batches)} updates of {len(batches[0])} pairs")
    print(f"Losses: {result.losses[0]:.4f} at first, {result.losses[-1]:.4f} at the end")
    print(f"Seconds: {result.seconds:.1f}, of which the reference pass took {result.reference_seconds:.1f}")
    print(f"On useful tokens: {rate / 1e12:.3g} TFLOP/s" + (f", {rate / peak:.0%} of the rated peak" if peak else ""))
    print(f"One epoch of HH, without evaluating and saving: {minutes:.0f} minutes")
    print(f"Peak memory: {result.peak_memory_gb:.1f} GB")


if __name__ == "__main__":
    with one_line_errors():
        main(sys.argv[1:])
