"""dry_run: a run's updates, memory, disk and hours, from its config and the lengths of its examples."""

import heapq
import json
import shutil
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from omegaconf import DictConfig

from leandpo import devices
from leandpo.architecture import cached_per_token
from leandpo.batching import Schedule, is_online, split_evenly
from leandpo.data.prepared import PreparedData
from leandpo.errors import UserError
from leandpo.optimizers import NEED_WHOLE_WEIGHTS
from leandpo.planning import cards, estimates
from leandpo.planning.cards import Card
from leandpo.planning.estimates import Row, Setup, Shape, row_of
from leandpo.runtime import disk
from leandpo.runtime.checks import Checked
from leandpo.runtime.folders import make_folder
from leandpo.sampling import SAMPLING_TOKENS, sample_length

N_BATCHES = 32  # that are looked at: of the heaviest for the memory, and at even ranks for the time
# For what is not a tensor on a GPU: fragmentation, and the buffers of CUDA and NCCL.
MARGIN_SHARE, MARGIN_BYTES = 0.10, 2e9
DISK_RATE = 1e9
Lengths = list[list[int]]  # of a batch: the tokens in each example's prompt and responses


@dataclass(frozen=True)
class Plan:
    updates: int
    tokens: int
    peak_memory_gb: float  # per worker
    fits: bool  # in memory
    disk_gb: float
    hours: float
    memory_gb: dict[str, float]  # the parts of the peak
    host_memory_gb: float  # what the workers offload, together
    would_fit: list[str] | None  # the overrides with which it fits: empty if it does, None if none help


def show_plan(config: DictConfig, checked: Checked, data: PreparedData, run_dir: Path | None, cache_dir: Path) -> Plan:
    if run_dir and (run_dir / "plan.json").exists() and b'"would_fit"' not in (run_dir / "plan.json").read_bytes():
        raise UserError(f"a dry run would overwrite {run_dir / 'plan.json'}: choose another local_run_dir")
    n_workers = cards.count_planned_workers(config)
    card = cards.find_card(config, n_workers)
    setup = Setup(config, checked, n_workers, card)
    plan = Planner(config, data, checked, card).plan(setup)
    print(describe(plan, card, n_workers, run_dir or cache_dir))
    if is_online(config):
        per_token = cached_per_token(checked.policy.config()) * setup.compute_size / setup.tp_size
        cache = f"a KV cache of up to {(config.sampling_tokens or SAMPLING_TOKENS) * per_token / 1e9:.1f} GB"
        print(f"This takes every sample at its longest. It leaves out the reward, and sampling's time and {cache}.")
    if run_dir:
        (make_folder(run_dir) / "plan.json").write_text(json.dumps(asdict(plan), indent=2) + "\n")
    return plan


class Planner:
    def __init__(self, config: DictConfig, data: PreparedData, checked: Checked, card: Card) -> None:
        self.config, self.card, self.shape = config, card, Shape(checked.skeletons[checked.policy])
        self.max_length = checked.max_length
        self.sample_length = sample_length(data.longest_response, checked.max_length)
        self.schedule = Schedule.of(config, len(data.train))
        lengths_of, batches = data.train.lengths_of, list(map(np.array, self.schedule))
        tokens = data.train.lengths.sum(1)
        totals = [int(tokens[batch].sum()) for batch in batches]
        ranked = [batches[index] for index in np.argsort(totals)]
        with_longest = heapq.nlargest(N_BATCHES, batches, key=lambda batch: tokens[batch].max())
        ranks = [int((n + 0.5) / N_BATCHES * len(ranked)) for n in range(N_BATCHES) if ranked]
        self.n_tokens = sum(totals)
        self.heaviest: list[Lengths] = [lengths_of(batch.tolist()) for batch in ranked[-N_BATCHES:] + with_longest]
        self.typical: list[Lengths] = [lengths_of(ranked[rank].tolist()) for rank in ranks]
        held_out, size = data.eval.lengths_of(range(len(data.eval))), config.eval_batch_size
        self.evaluated: list[Lengths] = [held_out[start : start + size] for start in range(0, len(held_out), size)]
        # On a CPU the interpreter and its libraries count, and a worker has the same ones as this process.
        self.program = {"program": devices.peak_memory(devices.HOST)} if card.kind == "cpu" else {}

    def plan(self, setup: Setup) -> Plan:
        config, parts = self.config, self.memory(setup)
        n_saves = 0 if config.debug else disk.count_saves(self.schedule, config.eval_every)
        n_trained, n_frozen = int(setup.n_trained), self.shape.idle_weights
        written = disk.bytes_to_write(config, n_trained, n_saves, keep=None, n_frozen=n_frozen)
        return Plan(
            updates=len(self.schedule),
            tokens=self.n_tokens,
            peak_memory_gb=sum(parts.values()) / 1e9,
            fits=self.fits(setup),
            disk_gb=disk.bytes_to_write(config, n_trained, n_saves, config.keep_checkpoints, n_frozen=n_frozen) / 1e9,
            hours=(self.seconds(setup) + written / DISK_RATE) / 3600,
            memory_gb={name: size / 1e9 for name, size in parts.items() if size},
            host_memory_gb=self.on_the_host(setup) / 1e9,
            would_fit=self.would_fit(setup),
        )

    def micro_batches(self, batch: Lengths, setup: Setup, n_rounds: int) -> list[Lengths]:
        """The heaviest of each round, which the other workers wait for."""
        n_rows = setup.dp_size // setup.cp_size
        parts = split_evenly([sum(example) for example in batch], n_rows, n_rounds, setup.max_tokens)
        return [[batch[index] for index in part] for part in parts[::n_rows] if part]

    def row(self, micro_batch: Lengths, setup: Setup) -> Row:
        return row_of(micro_batch).on_a_worker(self.shape, setup)

    def on_the_host(self, setup: Setup) -> float:
        rows = [self.row(self.micro_batches(batch, setup, setup.n_rounds)[0], setup) for batch in self.heaviest]
        return estimates.on_the_host(self.shape, setup, max(rows, key=lambda row: row.tokens, default=None))

    def memory(self, setup: Setup) -> dict[str, float]:
        shape, is_cpu = self.shape, self.card.kind == "cpu"
        # A CPU's first worker also holds the whole model while it loads, and some of the file.
        moments = [{"weights": 1.5 * shape.weights * setup.weight_size * is_cpu}]
        cached = [*setup.frozen_weights, *([setup.reference_weights] if setup.reference == "cached" else [])]
        if cached and not setup.offloads:  # one at a time, and each may be a larger model than the policy
            size = 0.5 if setup.adapter == "qlora" else setup.weight_size
            moments.append({"the reference's weights": max(cached) * size / setup.shards})
        for batch in self.heaviest:
            rounds = self.micro_batches(batch, setup, setup.n_rounds)
            row = self.row(rounds[0], setup)
            moments.append(estimates.memory_in_update(shape, setup, row, len(rounds), self.card.kind))
            moments[-1]["unused heap"] = is_cpu * estimates.left_by_malloc(shape, setup, row)
        for batch in self.evaluated:
            row = self.row(self.micro_batches(batch, setup, 1)[0], setup)
            prompt = max(prompt for prompt, *_ in batch)
            longest = min(prompt + self.sample_length, self.max_length)
            moments.append(estimates.memory_in_evaluation(shape, setup, row, prompt, longest))
        return max(moments, key=lambda parts: sum(parts.values())) | self.program

    def fits(self, setup: Setup) -> bool:
        if self.on_the_host(setup) > self.card.host_memory:
            return False
        peak = sum(self.memory(setup).values())
        return peak * (1 + MARGIN_SHARE) + MARGIN_BYTES * (self.card.kind != "cpu") <= self.card.memory

    def seconds(self, setup: Setup) -> float:
        """Of the reference pass and the updates."""

        def of_passes(backward: bool) -> float:
            rounds = [each for batch in self.typical for each in self.micro_batches(batch, setup, setup.n_rounds)]
            seconds = sum(estimates.seconds_of_pass(self.shape, setup, self.card, each, backward) for each in rounds)
            return seconds / N_BATCHES * len(self.schedule)

        n_epochs = max(1, self.schedule.n_examples / self.schedule.epoch_size)
        n_forward = {"none": 0, "cached": 1 / n_epochs}.get(setup.reference, 1)
        n_forward *= setup.reference_weights / self.shape.weights
        n_forward += sum(setup.frozen_weights) / self.shape.weights / n_epochs
        if setup.scores_twice:
            n_forward += 1 + (setup.reference in ("adapter", "model"))
        steps = len(self.schedule) * estimates.seconds_of_step(self.shape, setup, self.card)
        return of_passes(backward=True) + n_forward * of_passes(backward=False) + steps

    def would_fit(self, setup: Setup) -> list[str] | None:
        """Remedies are taken, the cheapest first, until it fits. Then those that it can do without are dropped."""
        if self.fits(setup):
            return []
        longest = max((sum(example) for batch in self.heaviest + self.evaluated for example in batch), default=1)
        remedies = self.remedies(setup)

        def with_(names: list[str], max_tokens: int | None = longest) -> Setup:
            changes = {key: value for name in names for key, value in remedies[name].items()}
            return setup.changed(max_tokens=max_tokens, **changes)

        prefixes = (list(islice(remedies, count)) for count in range(len(remedies) + 1))
        if (names := next((names for names in prefixes if self.fits(with_(names))), None)) is None:
            return None
        for name in reversed(names):
            if self.fits(with_(others := [other for other in names if other != name])):
                names = others
        overrides = list({each.partition("=")[0]: each for name in names for each in name.split()}.values())
        if self.fits(with_(names, setup.max_tokens)):
            return overrides
        # As large as fits, since large micro-batches are faster.
        most = max(sum(map(sum, batch)) for batch in self.heaviest + self.evaluated)
        limits = (limit for limit in (2**power for power in range(most.bit_length(), 0, -1)) if limit > longest)
        max_tokens = next((limit for limit in limits if self.fits(with_(names, limit))), longest)
        return [f"micro_batch_tokens={max_tokens}", *overrides]

    def remedies(self, setup: Setup) -> dict[str, dict[str, Any]]:
        """What to type, and what that changes. Those that leave the numbers as they are come first."""
        shape, sharded = self.shape, "" if setup.is_sharded else "trainer=FSDPTrainer "
        remedies: dict[str, dict[str, Any]] = {
            "sample_during_eval=false": {"n_samples": 0},
            "trainer=FSDPTrainer": {"is_sharded": True},
            "activation_checkpointing=true": {"recomputes": True},
            "model.fsdp_policy_mp=bfloat16": {"compute_size": 2},
        }
        sizes = [size for size in range(2 * setup.cp_size, setup.dp_size + 1) if setup.dp_size % size == 0]
        for size in sizes if "tp_size" not in self.config.trainer and not setup.fixed_shapes else []:
            if shape.heads % size == 0:
                remedies[f"{sharded}trainer.cp_size={size}"] = {"is_sharded": True, "cp_size": size}
        if self.card.kind != "cpu":
            to_the_host = {"recomputes": True, "offloads_activations": True}
            remedies["activation_checkpointing=true activation_offload=true"] = to_the_host
            remedies[f"{sharded}trainer.cpu_offload=true"] = {"is_sharded": True, "offloads": True}
        if self.config.optimizer in NEED_WHOLE_WEIGHTS:
            remedies = {name: changes for name, changes in remedies.items() if "is_sharded" not in changes}
        frozen: dict[str, Any] = {"weight_size": 2, "compute_size": 2}
        if setup.adapter == "none":  # rank 16, on layers whose outputs are about as wide as their inputs
            frozen |= {"n_trained": 16 * 2.2 * shape.linear_inputs * shape.layers, "trains_head": False}
        for adapter in ["lora", "qlora"][setup.adapter == "qlora" : 1 + (setup.tp_size == 1)]:
            remedies[f"adapter={adapter} model.policy_dtype=bfloat16"] = frozen | {"adapter": adapter}
        return remedies


def describe(plan: Plan, card: Card, n_workers: int, folder: Path) -> str:
    parts = ", ".join(f"{name} {size:.1f}" for name, size in plan.memory_gb.items())
    if plan.fits:
        verdict = "yes"
    elif plan.would_fit:
        verdict = f"NO. It would with {' '.join(plan.would_fit)}"
        if any("offload" in each for each in plan.would_fit):
            verdict += f"\n{'':13}Offloading takes much host memory: a dry run with these settings says how much."
    else:
        verdict = "NO, with any settings. It needs more workers, larger cards or a lower max_length"
    free = shutil.disk_usage(next(each for each in [folder, *folder.parents] if each.exists())).free / 1e9
    advice = ": set keep_checkpoints, or make room" if plan.disk_gb > free else ""
    time = f"{plan.hours:.1f} hours" if plan.hours >= 1.5 else f"{max(1, 60 * plan.hours):.0f} min"
    lines = {
        "updates": f"{plan.updates:,}",
        "tokens": f"{plan.tokens:,}, with each prompt once",
        "memory": f"{plan.peak_memory_gb:.1f} GB of {card.memory / 1e9:.1f} per worker ({parts})",
        "offloaded": f"{plan.host_memory_gb:.1f} GB of host memory, over all workers" if plan.host_memory_gb else None,
        "fits": verdict,
        "disk": f"{plan.disk_gb:.1f} GB, and {free:,.0f} are free here{advice}",
        "time": f"about {time}, with the reference pass and saving",
    }
    rows = [f"  {name:<10} {text}" for name, text in lines.items() if text]
    return "\n".join([f"An estimate for {n_workers} x {card.name}, on packed rows:", *rows])
