"""dry_run: a run's updates, memory, disk and hours, from its config and the lengths of its examples."""

import copy
import heapq
import json
import math
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig, OmegaConf

from leandpo import devices
from leandpo.architecture import cached_per_token
from leandpo.batching import Schedule, is_online, split_evenly
from leandpo.data.prepared import PreparedData
from leandpo.errors import UserError
from leandpo.files import CONFIG_FOLDER
from leandpo.model.adapters import is_quantized
from leandpo.optimizers import NEED_WHOLE_WEIGHTS
from leandpo.planning.memory import Lengths, Memory, Parts, Row, Shape, fullest
from leandpo.runtime import disk
from leandpo.runtime.checks import Checked
from leandpo.runtime.folders import make_folder
from leandpo.runtime.launch import count_workers
from leandpo.sampling import SAMPLING_TOKENS, sample_length

# The makers' figures: GiB of memory, and dense TFLOP/s in bfloat16, TF32 and float32. Last comes the GB/s that
# collectives are assumed to reach, over NVLink or PCIe.
CARDS = {
    "a100-40gb": (40, 312, 156, 19.5, 200),
    "a100-80gb": (80, 312, 156, 19.5, 200),
    "h100": (79.6, 989, 494, 67, 350),
    "h200": (140, 989, 494, 67, 350),
    "l40s": (45, 362, 183, 92, 15),
    "a10": (22.5, 125, 62, 31, 15),
    "rtx4090": (24, 165, 83, 83, 15),
    "rtx3090": (24, 71, 36, 36, 15),
}
HOST_MEMORY = 256e9  # per named card: as much as large servers have
MARGIN_SHARE, MARGIN_BYTES = 0.10, 2e9  # for fragmentation, and the buffers of CUDA and NCCL
UTILISATION = 0.40  # of the rated FLOPs
N_BATCHES = 32  # of the heaviest, that are looked at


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


def count_planned_workers(config: DictConfig) -> int:
    if config.dry_run is not True and str(config.dry_run).lower() not in CARDS:
        raise UserError(f"dry_run must be true, false or one of {', '.join(CARDS)}, not {config.dry_run!r}")
    if config.dry_run is True and (kind := devices.kind_here()).name != "GPU":
        raise UserError(f"dry_run has no figures for a {kind.name}: name a GPU, as in dry_run=h100")
    return count_workers(config) if config.dry_run is True else config.n_workers or 1


def find_card(config: DictConfig, n_workers: int) -> tuple[str, float, tuple[float, ...], float]:
    """Its name, its bytes, its figures in CARDS, and the host's bytes for all to offload to."""
    if config.dry_run is not True:
        figures = CARDS[name := config.dry_run.lower()]
        return name, figures[0] * 2**30, figures, n_workers * HOST_MEMORY
    # This machine's, at the speed of the most similar listed card.
    card = torch.cuda.get_device_properties()
    named = [each for key, each in CARDS.items() if key.partition("-")[0] in card.name.lower().replace(" ", "")]
    figures = min(named or CARDS.values(), key=lambda each: abs(each[0] * 2**30 - card.total_memory))
    return card.name, card.total_memory, figures, devices.free_memory(devices.HOST, 1)


def show_plan(config: DictConfig, checked: Checked, data: PreparedData, run_dir: Path | None, cache_dir: Path) -> Plan:
    if run_dir and (run_dir / "plan.json").exists() and b'"would_fit"' not in (run_dir / "plan.json").read_bytes():
        raise UserError(f"a dry run would overwrite {run_dir / 'plan.json'}: choose another local_run_dir")
    planner = Planner(config, checked, data)
    plan = planner.plan()
    print(f"An estimate for {planner.n_workers} x {planner.card}, on packed rows:")
    print(describe(plan, planner.card_memory, run_dir or cache_dir))
    if is_online(config):
        memory = planner.memory_with([])
        per_token = cached_per_token(checked.policy.config()) * memory.size / memory.tp_size
        cache = (config.sampling_tokens or SAMPLING_TOKENS) * per_token
        left_out = f"the reward, and sampling's time and a KV cache of up to {cache / 1e9:.1f} GB"
        print(f"This takes every sample at its longest. It leaves out {left_out}.")
    if run_dir:
        (make_folder(run_dir) / "plan.json").write_text(json.dumps(asdict(plan), indent=2) + "\n")
    return plan


class Planner:
    def __init__(self, config: DictConfig, checked: Checked, data: PreparedData) -> None:
        self.config, self.checked, self.data, self.n_workers = config, checked, data, count_planned_workers(config)
        self.card, self.card_memory, self.figures, self.host_memory = find_card(config, self.n_workers)
        self.shape, self.schedule = Shape(checked.skeletons[checked.policy]), Schedule.of(config, len(data.train))
        tokens, batches = data.train.lengths.sum(1), list(map(np.array, self.schedule))
        self.n_tokens = sum(int(tokens[batch].sum()) for batch in batches)
        heaviest = heapq.nlargest(N_BATCHES, batches, key=lambda batch: tokens[batch].sum())
        heaviest += heapq.nlargest(N_BATCHES, batches, key=lambda batch: tokens[batch].max())
        self.heaviest = [data.train.lengths_of(batch.tolist()) for batch in heaviest]
        held_out, size = data.eval.lengths_of(range(len(data.eval))), config.eval_batch_size
        self.evaluated = [held_out[start : start + size] for start in range(0, len(held_out), size)]

    def plan(self) -> Plan:
        config, memory = self.config, self.memory_with([])
        (parts, on_the_host), n_saves = self.peak(memory), disk.count_saves(self.schedule, config.eval_every)
        size = disk.bytes_to_write(config, memory.n_trained, n_saves, config.keep_checkpoints, n_frozen=self.shape.idle)
        would_fit = self.would_fit()
        return Plan(
            updates=len(self.schedule),
            tokens=self.n_tokens,
            peak_memory_gb=sum(parts.values()) / 1e9,
            fits=would_fit == [],
            disk_gb=size / 1e9,
            hours=self.seconds(memory) / 3600,
            memory_gb={name: size / 1e9 for name, size in parts.items() if size},
            host_memory_gb=on_the_host / 1e9,
            would_fit=would_fit,
        )

    def seconds(self, memory: Memory) -> float:
        """Computing or communicating, whichever takes longer: with small batches it is the links."""
        config, (_, in_bfloat16, in_tf32, in_float32, link) = self.config, self.figures
        rate = in_bfloat16 if memory.size < 4 else in_tf32 if config.model.tf32 else in_float32
        sent = 2 * 4 * memory.n_trained  # float32 gradients, there and back
        if memory.is_sharded:  # each micro-batch gathers the weights twice, and sends its gradients once
            sent = config.gradient_accumulation_steps * (2 * memory.size * self.shape.weights + 4 * memory.n_trained)
        share = (1 - memory.tp_size / self.n_workers) / memory.tp_size
        computing = self.flops(memory) / (UTILISATION * rate * 1e12 * self.n_workers)
        return max(computing, len(self.schedule) * share * sent / (link * 1e9))

    def flops(self, memory: Memory) -> float:
        """Of the updates, and of one pass of the reference and of each frozen model."""
        examples = self.data.train
        some = examples.lengths_of(range(0, len(examples), 1 + len(examples) // 1000))
        forward = sum(self.shape.flops.of_lengths(*lengths) for lengths in some) / len(some)
        passes = 3 if memory.is_full else 2  # frozen weights need no gradient
        passes += 1 if self.config.activation_checkpointing else 0
        return self.schedule.n_examples * forward * (passes + memory.other_weights / self.shape.weights)

    def memory_with(self, overrides: list[str]) -> Memory:
        config = copy.deepcopy(self.config)
        OmegaConf.set_struct(config, False)
        for override in overrides:
            key, _, value = override.partition("=")
            if key == "trainer":
                config.trainer = OmegaConf.load(CONFIG_FOLDER / key / f"{value}.yaml")
            elif key == "adapter":
                lora = OmegaConf.load(CONFIG_FOLDER / key / "lora.yaml")
                config.adapter = OmegaConf.merge(lora, config.adapter, {"name": value})
            else:
                config.merge_with_dotlist([override])
        return Memory(config, self.checked, self.shape, self.n_workers)

    def peak(self, memory: Memory) -> tuple[Parts, float]:
        """On a worker's device, and on the host."""
        config, n_rows = memory.config, self.n_workers // memory.tp_size // memory.cp_size

        def largest_row(batch: Lengths, n_rounds: int) -> tuple[Row, bool]:
            """And whether there are several rounds."""
            parts = split_evenly(list(map(sum, batch)), n_rows, n_rounds, config.micro_batch_tokens)
            return memory.row([batch[index] for index in parts[0]]), any(parts[n_rows:])

        rows = [largest_row(batch, config.gradient_accumulation_steps) for batch in self.heaviest]
        moments = [memory.in_update(*row) for row in rows]
        moments.append({"the reference's weights": 0 if memory.offloads else memory.largest_other})
        n_samples = min(config.n_eval_model_samples, config.eval_batch_size, config.n_eval_examples)
        n_samples = n_samples if config.sample_during_eval and not self.checked.needs.classifier else 0
        n_new = sample_length(self.data.longest_response, self.checked.max_length)
        for batch in self.evaluated:
            prompt = max(prompt for prompt, *_ in batch)
            longest = min(prompt + n_new, self.checked.max_length)
            moments.append(memory.in_evaluation(largest_row(batch, 1)[0], n_samples, prompt, longest))
        return fullest(*moments), max((memory.on_the_host(row) for row, _ in rows), default=0)

    def fits(self, overrides: list[str]) -> bool:
        parts, on_the_host = self.peak(self.memory_with(overrides))
        on_the_card = sum(parts.values()) * (1 + MARGIN_SHARE) + MARGIN_BYTES
        return on_the_card <= self.card_memory and on_the_host <= self.host_memory

    def would_fit(self) -> list[str] | None:
        """Remedies are taken, the cheapest first, until it fits. Then those that it can do without are dropped."""
        if self.fits([]):
            return []
        batches, remedies = self.heaviest + self.evaluated, self.remedies()
        longest = max((sum(example) for batch in batches for example in batch), default=1)

        def typed(names: list[str], max_tokens: Any = longest) -> list[str]:
            words = [f"micro_batch_tokens={max_tokens}"] if max_tokens else []
            return list({word.partition("=")[0]: word for word in words + " ".join(names).split()}.values())

        prefixes = (remedies[:count] for count in range(len(remedies) + 1))
        if (names := next((names for names in prefixes if self.fits(typed(names))), None)) is None:
            return None
        for name in reversed(names):
            if self.fits(typed(others := [other for other in names if other != name])):
                names = others
        # No limit on the tokens, or as high a one as fits, since large micro-batches are faster.
        most = max(sum(map(sum, batch)) for batch in batches)
        limits = [None, *(2**power for power in range(most.bit_length(), longest.bit_length() - 1, -1)), longest]
        return next(typed(names, limit) for limit in limits if self.fits(typed(names, limit)))

    def remedies(self) -> list[str]:
        """Those that leave the numbers as they are come first."""
        config, memory = self.config, self.memory_with([])
        fsdp = "" if memory.is_sharded else "trainer=FSDPTrainer"
        remedies = ["sample_during_eval=false", fsdp, "activation_checkpointing=true", "model.fsdp_policy_mp=bfloat16"]
        if "tp_size" not in config.trainer and not devices.has_fixed_shapes(config):
            sizes, shared = range(2 * memory.cp_size, self.n_workers + 1), math.gcd(self.n_workers, self.shape.heads)
            remedies += [f"{fsdp} trainer.cp_size={n}" for n in sizes if shared % n == 0]
        remedies += ["activation_checkpointing=true activation_offload=true", f"{fsdp} trainer.cpu_offload=true"]
        if not is_quantized(config):
            remedies.append("adapter=lora model.policy_dtype=bfloat16")
        if memory.tp_size == 1:
            remedies.append("adapter=qlora model.policy_dtype=bfloat16")
        return [each for each in remedies if not ("trainer" in each and config.optimizer in NEED_WHOLE_WEIGHTS)]


def describe(plan: Plan, card_memory: float, folder: Path) -> str:
    parts = ", ".join(f"{name} {size:.1f}" for name, size in plan.memory_gb.items())
    verdict = "yes" if plan.fits else "NO, with any settings. It needs more workers, larger cards or a lower max_length"
    if plan.would_fit:
        verdict = f"NO. It would with {' '.join(plan.would_fit)}"
        if "offload" in verdict:
            verdict += f"\n{'':13}Offloading takes much host memory: a dry run with these settings says how much."
    free = shutil.disk_usage(next(each for each in [folder, *folder.parents] if each.exists())).free / 1e9
    advice = ": set keep_checkpoints, or make room" if plan.disk_gb > free else ""
    time = f"{plan.hours:.1f} hours" if plan.hours >= 1.5 else f"{max(1, 60 * plan.hours):.0f} min"
    lines = {
        "updates": f"{plan.updates:,}",
        "tokens": f"{plan.tokens:,}, with each prompt once",
        "memory": f"{plan.peak_memory_gb:.1f} GB of {card_memory / 1e9:.1f} per worker ({parts})",
        "offloaded": f"{plan.host_memory_gb:.1f} GB of host memory, over all workers" if plan.host_memory_gb else None,
        "fits": verdict,
        "disk": f"{plan.disk_gb:.1f} GB, and {free:,.0f} are free here{advice}",
        "time": f"about {time}, with the reference pass",
    }
    return "\n".join(f"  {name:<10} {text}" for name, text in lines.items() if text)
