"""dry_run: a run's updates, memory, disk and hours, from its config and the lengths of its examples.

The memory is arithmetic on the model's shape: like blocks, on packed rows. `make rehearse` checks it.
"""

import copy
import heapq
import json
import math
import shutil
from dataclasses import asdict, dataclass
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig, OmegaConf
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from leandpo import devices
from leandpo.architecture import cached_per_token, find_blocks, head_of, head_sizes, language_weights, recurrent_layers
from leandpo.batching import Schedule, in_batches, is_online, split_evenly
from leandpo.data.prepared import PreparedData
from leandpo.devices import CHUNK_TOKENS, has_fixed_shapes
from leandpo.errors import UserError, refuse_if
from leandpo.files import CONFIG_FOLDER
from leandpo.fixed_shapes import fixed_length
from leandpo.loss_api import REFERENCE
from leandpo.model.adapters import count_trained, has_adapter, is_quantized
from leandpo.model.flops import Flops
from leandpo.model.precision import Precision, has_exact_keys
from leandpo.optimizers import needs_whole_weights, optimizer_copies
from leandpo.reference import runs_live
from leandpo.runtime.checks import Checked, trainer_class
from leandpo.runtime.folders import bytes_to_write, count_saves, make_folder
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
FLOAT32, FOUR_BITS, FOUR_BIT_SCALES = 4, 0.5, 0.016  # bytes per weight. Every worker holds all of the scales
PINNED = 1.5  # host memory is pinned in powers of two, which adds about half
ALIVE_IN_BACKWARD = 0.6  # of a block's passing activations, the share whose gradients exist at once: from the rehearsal
SCAN_COPIES = 22  # of a scan's values in float32, in transformers' own backward pass without a kernel: likewise
Lengths = list[list[int]]  # of some examples: the tokens in each one's prompt and responses
Parts = dict[str, float]


# ---- The bytes on a worker's GPU


class Shape:
    """Numbers of weights, and widths."""

    def __init__(self, skeleton: PreTrainedModel) -> None:
        config, blocks = skeleton.config.get_text_config(), find_blocks(skeleton, None)
        refuse_if(not blocks, f"dry_run cannot estimate a {type(skeleton).__name__}, in which it finds no blocks")
        sizes = [(name, weight.numel()) for block in blocks for name, weight in block.named_parameters()]
        self.layers, self.weights, self.in_blocks = len(blocks), skeleton.num_parameters(), sum(n for _, n in sizes)
        self.experts = sum(size for name, size in sizes if "experts." in name) / self.layers  # in one block
        self.idle = self.weights - sum(map(torch.numel, language_weights(skeleton)))  # such as a vision tower
        self.outer = self.weights - self.in_blocks - self.idle  # the embeddings and the head
        self.vocabulary, self.width = head_of(skeleton).weight.shape
        self.heads, self.key_heads, head_size = head_sizes(config)
        self.query_width, self.key_width = self.heads * head_size, self.key_heads * head_size
        as_if_dense = Flops(2 * self.in_blocks, 4 * self.query_width * self.layers, 2 * self.vocabulary * self.width)
        self.flops = Flops.of(skeleton) or as_if_dense
        self.mlp_matrices = 3 if any(part in name for name, _ in sizes for part in ("gate", ".v1", ".w3")) else 2
        recurrent = recurrent_layers(skeleton)
        self.recurring = len(recurrent) / self.layers  # shares of the blocks
        self.attending = self.flops.per_attended_token / as_if_dense.per_attended_token
        inside: list[Any] = [each for layer in recurrent[:1] if "A_log" in dir(layer) for each in layer.children()]
        self.conv_width = sum(each.in_channels for each in inside if isinstance(each, nn.Conv1d))
        self.scan_width = max([0, *(x.in_features for x in inside if getattr(x, "out_features", 0) == self.width)])
        in_recurrent = sum(weight.numel() for layer in recurrent for weight in layer.parameters()) / self.layers
        in_attention = self.attending * 2 * self.width * (self.query_width + self.key_width)
        in_mlp = self.flops.per_token / 2 / self.layers - in_attention - in_recurrent
        self.mlp_width = max(in_mlp, 0) / self.width / self.mlp_matrices  # over a token's experts
        modules: list[Any] = [module for block in blocks for module in block.modules()]
        inputs = [module.in_features for module in modules if isinstance(module, nn.Linear)]
        self.linear_inputs = sum(inputs + [each.nx for each in modules if isinstance(each, Conv1D)]) / self.layers
        n_norms = sum(isinstance(module, nn.LayerNorm) for module in modules) // self.layers  # 0 with RMS norms
        self.layer_norm_inputs = min(n_norms, 1) if getattr(config, "use_parallel_residual", False) else n_norms
        self.has_exact_keys = has_exact_keys(config, torch.bfloat16)


@dataclass(frozen=True)
class Row:
    """A worker's part of a micro-batch."""

    tokens: int
    keys: int  # a prompt counts once for each response
    response_tokens: int
    padded: int = 0  # with every prompt and response as long as the longest


def fullest(*moments: Parts) -> Parts:
    return max(moments, key=lambda parts: sum(parts.values()))


class Memory:
    """Of one worker under one config. A `size` is the bytes of one number."""

    def __init__(self, config: DictConfig, checked: Checked, shape: Shape, n_workers: int) -> None:
        self.config, self.shape, self.n_workers, self.is_full = config, shape, n_workers, not has_adapter(config)
        precision, needs, skeletons = Precision.of_policy(config.model), checked.needs, checked.skeletons
        self.tp_size, self.cp_size = trainer_class(config).tp_size(config, n_workers), config.trainer.get("cp_size", 1)
        self.is_sharded, self.offloads = "cpu_offload" in config.trainer, config.trainer.get("cpu_offload", False)
        self.shards = n_workers if self.is_sharded else 1
        self.uses_fsdp = self.shards > 1 or self.offloads
        self.size, weight_size = precision.compute.itemsize, precision.weights.itemsize
        self.stream_size = self.size if self.is_sharded else weight_size  # autocast alone leaves the residual stream
        self.n_trained = count_trained(config, skeletons[checked.policy], checked.trains_new_tokens)
        trains_outer = self.is_full or config.adapter.train_embeddings or checked.trains_new_tokens
        self.trained_outer = min(shape.outer, self.n_trained) if trains_outer else 0

        # What is kept between updates. A model whose values are cached has left before the policy comes.
        others = [skeletons[source].num_parameters() for source in checked.frozen.values()]
        stays = partial(runs_live, config=config, needs=needs, known_in_advance=not is_online(config))
        staying = sum(compress(others, map(stays, checked.frozen)))
        if checked.reference:
            others.append(skeletons[checked.reference].num_parameters())
            staying += others[-1] if stays(REFERENCE) and (self.is_full or config.model.reference) else 0
        block_size = FOUR_BITS if is_quantized(config) else weight_size
        self.other_weights, self.largest_other = sum(others), max(others, default=0) * block_size / self.shards
        base = shape.in_blocks * block_size + (shape.outer + shape.idle) * weight_size
        trained = self.n_trained * (weight_size if self.is_full else FLOAT32)
        adapters = 0 if self.is_full else trained - self.trained_outer * weight_size
        self.stored = {
            "weights": (base * (1 + staying / shape.weights) + adapters) / self.shards,
            "optimiser": trained * optimizer_copies(config) / self.shards,
            "gradients": trained / self.shards,
        }
        self.resident = dict.fromkeys(self.stored, 0.0) if self.offloads else dict(self.stored)

        # Copies of weights, which FSDP gathers or mixed precision rounds.
        copy_size, block = self.size if self.uses_fsdp or self.size < weight_size else 0, shape.in_blocks / shape.layers
        self.outer_copy, self.block_copy, self.expanded = shape.outer * copy_size, block * copy_size / self.tp_size, 0.0
        if is_quantized(config):  # a block is expanded one matrix at a time, or all its experts at once
            self.resident["weights"] += FOUR_BIT_SCALES * shape.in_blocks
            self.block_copy = block * FOUR_BITS if self.uses_fsdp else 0
            self.expanded = self.size * (shape.experts or shape.width * shape.mlp_width)

    def row(self, lengths: Lengths) -> Row:
        responses = sum(sum(example[1:]) for example in lengths)
        tokens = sum(sum(example) - len(example) + 1 for example in lengths)  # a response's last token is not fed
        if has_fixed_shapes(self.config):
            return Row(fixed_length(tokens), fixed_length(tokens), fixed_length(responses))
        keys = tokens + sum(prompt * (len(others) - 1) for prompt, *others in lengths)
        keys *= self.cp_size // math.gcd(self.cp_size, self.shape.key_heads)  # workers may share a key head
        wholes = [prompt + response for prompt, *others in lengths for response in others]
        padded = len(wholes) * max(wholes)
        if self.config.micro_batch_tokens and len(lengths) > 1:  # the trainer would split it further
            padded = min(padded, self.config.micro_batch_tokens)
        return Row(*(math.ceil(count / self.cp_size) for count in (tokens, keys, responses, padded)))

    def stream(self, row: Row) -> float:
        """One copy of the hidden states."""
        return row.tokens * self.shape.width * self.stream_size

    def joined(self, row: Row) -> float:
        """The last hidden states of a row that several workers share."""
        return self.stream(row) * self.cp_size if self.cp_size > 1 else 0

    def kept_by_block(self, row: Row) -> float:
        """The activations that one block keeps for its backward pass."""
        shape, size = self.shape, self.size
        # transformers' two RMS norms keep a float32 copy, and what their weight multiplies if it trains.
        rms_norms = 2 * shape.width * (FLOAT32 + (self.stream_size if self.is_full else 0))
        norms = shape.layer_norm_inputs * shape.width * self.stream_size or rms_norms
        inputs: float = 2 * shape.width * size  # of attention and of the MLP
        mask_size = 1 if self.config.adapter.get("dropout") else 0
        is_cast = size < FLOAT32 and not self.is_sharded and (self.stream_size == FLOAT32 or not self.is_full)
        if is_cast and self.is_full:  # each linear layer gets a copy of its own, but for two that follow a cast one
            inputs = (shape.linear_inputs - shape.mlp_width - shape.query_width) * size
        elif is_cast or mask_size:  # so does each adapter, from a cast or from dropout
            inputs = shape.linear_inputs * (size + mask_size) - shape.mlp_width * size
        if shape.has_exact_keys and size < FLOAT32:  # a norm's input and output, in place of the rounded output
            inputs += shape.width * (2 * FLOAT32 - size)
        attention = 2 * size * (shape.query_width + shape.key_width * row.keys / row.tokens)
        recurrent = 3 * size * shape.conv_width + (3 * FLOAT32 + size) * shape.scan_width  # with its gated norm
        attention = shape.attending * attention + shape.recurring * recurrent * self.tp_size  # which stays whole
        mlp = 2 * size * shape.mlp_width * (shape.mlp_matrices - 1)
        mask = row.tokens * size if has_fixed_shapes(self.config) else 0
        return row.tokens * (norms + inputs + mask + (attention + mlp) / self.tp_size)

    def passing(self, tokens: int) -> float:
        """The activations that are alive at once in a block that keeps none."""
        wide = (self.shape.mlp_matrices + (0 if self.is_full else 1)) * self.shape.mlp_width / self.tp_size
        return tokens * (wide * self.size + 4 * self.shape.width * self.stream_size)

    def in_scan(self, n_padded: int) -> float:
        return SCAN_COPIES * FLOAT32 * self.shape.scan_width * n_padded

    def in_update(self, row: Row, is_accumulating: bool) -> Parts:
        """At the fullest moment of the backward pass."""
        shape, size, held, recomputes = self.shape, self.size, self.resident, self.config.activation_checkpointing
        stream, in_block = self.stream(row), self.kept_by_block(row)
        saved = stream if recomputes else in_block  # by each block
        activations = 3 * stream + (0 if self.config.activation_offload else shape.layers * saved)
        start = held | {"gradients": held["gradients"] if is_accumulating else 0, "activations": activations}
        # Rounded weights and expanded experts are kept like activations. FSDP keeps the block that it gathers ahead.
        by_block = (0 if self.uses_fsdp else self.block_copy) + (self.expanded if shape.experts else 0)
        copies = self.outer_copy + self.block_copy if self.uses_fsdp else self.outer_copy / 2
        copies += 0 if recomputes else shape.layers * by_block
        buffer = self.outer_copy if self.uses_fsdp else 0  # gathered weights arrive in it, and are copied out

        head, rounded = shape.vocabulary * shape.width if self.trained_outer else 0, size if size < FLOAT32 else 0
        logits = min(row.response_tokens, CHUNK_TOKENS["other"]) * shape.vocabulary * (2 * FLOAT32 + rounded)
        head_sums = head * FLOAT32 * (2 if rounded else 1)  # the gradient so far, and a chunk's share of it
        in_head = {"copies of weights": copies, "temporary": max(logits, 3 * self.joined(row)) + head_sums}

        of_head_copy = head * size if self.outer_copy else 0  # its gradient, which waits until the end
        sent_and_received = FLOAT32 * (1 + self.tp_size / self.n_workers) if self.uses_fsdp else 0
        of_block = shape.in_blocks / shape.layers / self.tp_size * (size + sent_and_received) if self.is_full else 0
        recomputed = (in_block if recomputes else 0) + ALIVE_IN_BACKWARD * self.passing(row.tokens)
        recomputed += self.in_scan(row.padded)
        in_a_block = {"copies of weights": copies + self.block_copy + self.expanded}
        in_a_block["temporary"] = recomputed + of_block + of_head_copy

        at_the_end: float = of_head_copy + (head * FLOAT32 if is_accumulating else 0)
        if self.uses_fsdp:  # the outer weights' gradients are computed and copied to be sent before a shard is added
            at_the_end = self.trained_outer * (size + FLOAT32 - (0 if is_accumulating else FLOAT32 / self.shards))
        moments = [start | {"copies of weights": copies + buffer}, start | in_head, start | in_a_block]
        moments.append(held | {"activations": saved, "temporary": at_the_end})
        if recomputes:  # the blocks' gradients may come faster than their saved inputs go
            of_blocks = held["gradients"] * (1 - self.trained_outer / self.n_trained)
            moments.append(held | {"gradients": of_blocks, "activations": 3 * stream} | in_a_block)
        return fullest(*moments)

    def in_evaluation(self, row: Row, n_samples: int, prompt_length: int, longest_sample: int) -> Parts:
        cache = 2 * self.shape.layers * self.shape.key_width * self.size * n_samples * longest_sample / self.tp_size
        sampling = self.shape.attending * cache + self.passing(n := n_samples * prompt_length) + self.in_scan(n) / 2
        activations = max(sampling, self.passing(row.tokens) + self.in_scan(row.padded) / 2)  # half needs no gradient
        copies = self.outer_copy + self.block_copy * (2 if self.uses_fsdp else 1) + self.expanded
        parts = {"gradients": 0.0, "activations": max(activations, 2 * self.joined(row)), "copies of weights": copies}
        return self.resident | parts

    def on_the_host(self, row: Row) -> float:
        """What all workers offload."""
        config, stored = self.config, self.stored
        n_gradients = 2 if config.gradient_accumulation_steps > 1 or config.micro_batch_tokens else 1
        state = PINNED * (stored["weights"] + n_gradients * stored["gradients"]) + stored["optimiser"]
        inputs = PINNED * self.shape.layers * self.stream(row) if config.activation_offload else 0
        return self.n_workers * (inputs + (state if self.offloads else 0))


# ---- The whole run, and what would make it fit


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
        self.evaluated = in_batches(data.eval.lengths_of(range(len(data.eval))), config.eval_batch_size)

    def plan(self) -> Plan:
        config, memory = self.config, self.memory_with([])
        (parts, on_the_host), n_saves = self.peak(memory), count_saves(self.schedule, config.eval_every)
        n_frozen = self.shape.weights - memory.n_trained
        size = bytes_to_write(config, memory.n_trained, n_saves, config.keep_checkpoints, n_frozen=n_frozen)
        would_fit = self.would_fit()
        return Plan(
            updates=self.schedule.n_updates - self.schedule.start.updates,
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
        return max(computing, len(self.schedule) * self.schedule.updates_per_batch * share * sent / (link * 1e9))

    def flops(self, memory: Memory) -> float:
        """Of the updates, and of one pass of the reference and of each frozen model."""
        examples = self.data.train
        some = examples.lengths_of(range(0, len(examples), 1 + len(examples) // 1000))
        forward = sum(self.shape.flops.of_lengths(*lengths) for lengths in some) / len(some)
        passes = 3 if memory.is_full else 2  # frozen weights need no gradient
        passes += 1 if self.config.activation_checkpointing else 0
        passes *= self.schedule.updates_per_batch
        return self.schedule.n_new_examples * forward * (passes + memory.other_weights / self.shape.weights)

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
        return [each for each in remedies if not ("trainer" in each and needs_whole_weights(config))]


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
