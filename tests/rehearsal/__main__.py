"""Model a run's time and memory on H100s at full size: python -m rehearsal [OPTION=VALUE ...]

The options are train.py's, with a model from config/model/ that rehearsal/stand_ins.py knows. Without any, it takes
the README's commands and the runs on which the dry run is checked. Every figure is modelled, and none is measured.
"""

import argparse
import sys

from benchmarks.gpu import EPOCH_PAIRS
from rehearsal.run import CARDS_COMMAND, MEMORY_RUNS, MEMORY_TOLERANCE, Rehearsal, in_own_process

RATED_FLOPS = 989e12
N_BATCHES = 63  # of made-up data, as in a sample of 4,000 pairs at the DPO paper's batch size
ON_HH = [CARDS_COMMAND, ["experiment=pythia28_sft"], ["experiment=pythia28_dpo"]]


def seconds_per_batch(rehearsal: Rehearsal, overlap: bool) -> float:
    """The median batch's update and reference pass, with the collectives behind the computation or after it."""
    phases = [each[1] for each in (rehearsal.named("update"), rehearsal.named("reference")) if each]
    return sum(max(p.seconds, p.link_seconds) if overlap else p.seconds + p.link_seconds for p in phases)


def describe(rehearsal: Rehearsal, is_hh: bool) -> list[str]:
    config, update = rehearsal.config, rehearsal.named("update")[1]
    best, worst = (seconds_per_batch(rehearsal, overlap) for overlap in (True, False))
    passes = 2 + (config.adapter.name == "none") + bool(rehearsal.named("reference"))
    utilisation = passes * rehearsal.useful_flops / (config.n_workers * RATED_FLOPS * best)
    costs = [f"{name} {seconds / update.seconds:.0%}" for name, seconds in update.by_operator.most_common(6)]
    lines = [
        f"peak memory: {rehearsal.peak_memory_gb:.1f} GB; the dry run says {rehearsal.plan.peak_memory_gb:.1f}",
        f"the median batch: {best:.3f} to {worst:.3f} s, at best {utilisation:.0%} of bfloat16's rated peak",
        f"its update: {update.kernels:,} kernels; {', '.join(costs)}",
    ]
    if is_hh:
        minutes = [EPOCH_PAIRS / config.batch_size * seconds / 60 for seconds in (best, worst)]
        planned = rehearsal.plan.hours * 60 * EPOCH_PAIRS / config.batch_size / rehearsal.plan.updates
        lines.append(f"an epoch of HH: {minutes[0]:.1f} to {minutes[1]:.1f} minutes; the dry run says {planned:.0f}")
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="OPTION=VALUE")
    parser.add_argument("--data", help="a local copy of HH, for real lengths; it downloads Pythia's tokenizer")
    parser.add_argument("--length", type=int, help="in place of HH's lengths: the tokens in a prompt and one response")
    given = parser.parse_args()
    runs = [([*command, f"n_workers={n}"], None) for command in ON_HH for n in (1, 4)] + list(MEMORY_RUNS.values())
    failed = False
    for overrides, length in [(given.overrides, given.length)] if given.overrides else runs:
        data = {"length": length} if length else {"hh": given.data, "n_batches": N_BATCHES}
        rehearsal = in_own_process(overrides, None, **data)
        faults = rehearsal.faults()
        if abs(rehearsal.plan.peak_memory_gb / rehearsal.peak_memory_gb - 1) > MEMORY_TOLERANCE:
            faults.append(f"the dry run's memory is off by more than {MEMORY_TOLERANCE:.0%}")
        failed |= bool(faults)
        lines = describe(rehearsal, is_hh=not length) + [f"FAULT: {fault}" for fault in faults]
        print(f"Modelled: {' '.join(overrides)}", *lines, sep="\n  ", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
