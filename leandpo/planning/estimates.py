"""A run's memory and time per worker, by arithmetic on the model's shape. `make rehearse` checks the formulas.

They take the model to be a transformer of like blocks on packed rows. Sizes are in bytes.
"""

import math
import os
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass

import torch
from omegaconf import DictConfig
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from leandpo.architecture import count_frozen, find_blocks, head_of, head_sizes, language_weights
from leandpo.batching import is_online
from leandpo.devices import CHUNK_TOKENS
from leandpo.errors import UserError
from leandpo.model.adapters import has_adapter
from leandpo.model.assembly import has_fixed_shapes
from leandpo.model.flops import Flops
from leandpo.model.precision import Precision
from leandpo.model.pythia import has_exact_keys
from leandpo.planning.cards import Card
from leandpo.reference import moves
from leandpo.runtime import disk
from leandpo.runtime.checks import Checked, trainer_class

# The shares of a card's rated FLOPs and bandwidth that kernels reach, and the bytes a second to and from the host.
FLOP_SHARE, BANDWIDTH_SHARE, HOST_RATE = 0.70, 0.85, 20e9
FOUR_BIT_SCALES = 0.016  # bytes per weight, on every worker


class Shape:
    def __init__(self, skeleton: PreTrainedModel) -> None:
        config, blocks = skeleton.config.get_text_config(), find_blocks(skeleton, None)
        if not blocks:
            raise UserError(f"dry_run cannot estimate a {type(skeleton).__name__}, in which it finds no blocks")
        sizes = [(name, weight.numel()) for block in blocks for name, weight in block.named_parameters()]
        modules = [module for block in blocks for module in block.modules()]
        self.layers, in_blocks = len(blocks), sum(size for _, size in sizes)
        self.vocabulary, self.width = head_of(skeleton).weight.shape
        self.heads, self.key_heads, head_size = head_sizes(config)
        self.query_width, self.key_width = self.heads * head_size, self.key_heads * head_size
        as_if_dense = Flops(2 * in_blocks, 4 * self.query_width * self.layers, 2 * self.vocabulary * self.width)
        self.flops = Flops.of(skeleton) or as_if_dense
        self.is_gated = any(part in name for name, _ in sizes for part in ("gate", ".v1", ".w3"))
        mlp_weights = self.flops.per_token / 2 / self.layers - 2 * self.width * (self.query_width + self.key_width)
        self.mlp_width = max(mlp_weights, 0) / self.width / (3 if self.is_gated else 2)  # over a token's experts
        self.block_weights = in_blocks / self.layers
        self.expert_weights = sum(size for name, size in sizes if "experts." in name) / self.layers  # of those
        self.outer_weights = sum(map(torch.numel, language_weights(skeleton))) - in_blocks  # embeddings and head
        self.idle_weights = count_frozen(skeleton)  # such as a vision tower: stored, but never gathered or trained
        self.weights = in_blocks + self.outer_weights + self.idle_weights
        inputs = [module.in_features for module in modules if isinstance(module, nn.Linear)]
        inputs += [module.nx for module in modules if isinstance(module, Conv1D)]
        self.linear_inputs = sum(inputs) / self.layers  # the input widths of a block's linear layers, added up
        # The inputs that a block's LayerNorms keep: 0 if it has RMS norms.
        n_norms = sum(isinstance(module, nn.LayerNorm) for module in modules) // self.layers
        self.layer_norms = min(n_norms, 1) if getattr(config, "use_parallel_residual", False) else n_norms
        self.has_exact_keys = has_exact_keys(config, torch.bfloat16)  # in mixed precision: see model/pythia.py


class Setup:
    """The settings that memory and time depend on."""

    def __init__(self, config: DictConfig, checked: Checked, n_workers: int, card: Card) -> None:
        precision, needs, skeletons = Precision.of_policy(config.model), checked.needs, checked.skeletons
        self.tp_size = trainer_class(config).tp_size(config, n_workers)
        self.dp_size = n_workers // self.tp_size  # with the workers that share a row
        self.cp_size, self.is_sharded = config.trainer.get("cp_size", 1), "cpu_offload" in config.trainer
        self.on_cpu, self.fixed_shapes = card.kind == "cpu", has_fixed_shapes(config)
        self.offloads = config.trainer.get("cpu_offload", False) and not self.on_cpu
        self.offloads_activations = config.get("activation_offload", False) and not self.on_cpu
        self.recomputes = config.activation_checkpointing
        self.n_rounds, self.max_tokens = config.gradient_accumulation_steps, config.get("micro_batch_tokens")
        self.weight_size, self.compute_size = precision.weights.itemsize, precision.compute.itemsize  # bytes
        self.adapter, self.adapter_dropout = config.adapter.name, config.adapter.get("dropout", 0) > 0
        self.n_trained: float = disk.count_trained(config, skeletons[checked.policy], checked.trains_new_tokens)
        self.trains_head = not has_adapter(config) or config.adapter.train_embeddings or checked.trains_new_tokens
        self.optimizer_copies = disk.optimizer_copies(config)
        self.reference = "cached" if needs.reference else "none"
        if needs.reference and (config.live_reference or needs.vocab_term or moves(config) or is_online(config)):
            self.reference = "adapter" if has_adapter(config) and not config.model.reference else "model"
        self.reference_weights = skeletons[checked.reference or checked.policy].num_parameters()
        self.frozen_weights = [skeletons[source].num_parameters() for source in checked.frozen.values()]
        self.frozen_stay = is_online(config)  # in memory, since no cache can hold their values
        self.scores_twice = needs.batch_columns is not None  # the loss sees the whole batch first
        at_once = min(config.n_eval_model_samples, config.eval_batch_size, config.n_eval_examples)
        self.n_samples = at_once if config.sample_during_eval and not needs.classifier else 0  # in an evaluation

    def changed(self, **changes: object) -> "Setup":
        other = copy(self)
        vars(other).update(changes)
        return other

    @property
    def uses_fsdp(self) -> bool:
        return self.is_sharded and (self.dp_size * self.tp_size > 1 or self.offloads)

    @property
    def shards(self) -> int:
        return self.dp_size * self.tp_size if self.is_sharded else 1

    @property
    def trained_bytes(self) -> float:
        return self.n_trained * (self.weight_size if self.adapter == "none" else 4)

    @property
    def residual_size(self) -> int:
        """Autocast alone leaves the embeddings, and so the residual stream, in the weights' dtype."""
        return self.compute_size if self.is_sharded else self.weight_size


@dataclass(frozen=True)
class Row:
    """A micro-batch."""

    tokens: int
    keys: int  # a prompt counts once for each response
    response_tokens: int

    def on_a_worker(self, shape: Shape, setup: Setup) -> "Row":
        if setup.fixed_shapes:
            from leandpo.fixed_shapes import fixed_length

            return Row(fixed_length(self.tokens), fixed_length(self.tokens), fixed_length(self.response_tokens))
        copies = setup.cp_size // math.gcd(setup.cp_size, shape.key_heads)
        counts = (self.tokens, self.keys * copies, self.response_tokens)
        return Row(*(math.ceil(count / setup.cp_size) for count in counts))


def stored(shape: Shape, setup: Setup) -> dict[str, float]:
    """What a worker keeps between updates, and its gradients: on its device, or on the host if it offloads."""
    in_blocks, outside = shape.layers * shape.block_weights, shape.outer_weights + shape.idle_weights
    base = in_blocks * (0.5 if setup.adapter == "qlora" else setup.weight_size) + outside * setup.weight_size
    others = (setup.reference == "model") * setup.reference_weights + setup.frozen_stay * sum(setup.frozen_weights)
    weights = base * (1 + others / shape.weights)
    if setup.adapter != "none":  # trained embeddings replace the base's
        weights += setup.trained_bytes - setup.trains_head * shape.outer_weights * setup.weight_size
    trained = setup.trained_bytes / setup.shards
    return {"weights": weights / setup.shards, "optimiser": trained * setup.optimizer_copies, "gradients": trained}


def kept_by_block(shape: Shape, setup: Setup, row: Row) -> float:
    """The activations that one block keeps for its backward pass."""
    size, residual, is_full = setup.compute_size, setup.residual_size, setup.adapter == "none"
    if shape.layer_norms:
        norms = shape.layer_norms * shape.width * residual
    else:  # transformers' RMS norms keep a float32 copy, and what their weight multiplies
        norms = 2 * shape.width * (4 + is_full * residual)
    inputs: float = 2 * shape.width * size
    if setup.adapter_dropout or (size < 4 and not setup.is_sharded and (residual == 4 or not is_full)):
        # Each linear layer gets a copy of its own, from a cast or from dropout, which also keeps a mask.
        copied = shape.linear_inputs - (shape.mlp_width + shape.query_width) * is_full
        inputs = copied * (size + setup.adapter_dropout) - shape.mlp_width * size * (not is_full)
    if shape.has_exact_keys and size < 4:  # float32 copies of a norm's input and output, in place of the rounded output
        inputs += shape.width * (8 - size)
    attention = 2 * size * (shape.query_width + shape.key_width * row.keys / row.tokens)
    if setup.on_cpu and size < 4:  # it attends in float32, and the next layer keeps the rounded output
        attention = attention * 4 / size + size * shape.query_width
    mlp = shape.mlp_width * size * (4 if shape.is_gated else 2)
    mask = setup.fixed_shapes * row.tokens * size
    return row.tokens * (norms + inputs + mask + (attention + mlp) / setup.tp_size)


def passing_through(shape: Shape, setup: Setup, tokens: int) -> float:
    """The activations that are alive at once in a block that keeps none."""
    n_wide = 2 + shape.is_gated + (setup.adapter != "none")
    return tokens * (
        n_wide * shape.mlp_width * setup.compute_size / setup.tp_size + 4 * shape.width * setup.residual_size
    )


def joined(shape: Shape, setup: Setup, row: Row) -> float:
    """The last hidden states of a row that several workers share. A few copies are on their way at once."""
    return row.tokens * setup.cp_size * shape.width * setup.residual_size * (setup.cp_size > 1)


@dataclass(frozen=True)
class Copies:
    """Of weights, gathered by FSDP or rounded for mixed precision."""

    outer: float
    block: float
    expanded: float  # what a 4-bit block is expanded to: all its experts, or one matrix at a time

    @classmethod
    def of(cls, shape: Shape, setup: Setup) -> "Copies":
        size, is_copied = setup.compute_size, setup.uses_fsdp or setup.compute_size < setup.weight_size
        outer, block = is_copied * shape.outer_weights * size, shape.block_weights / setup.tp_size
        if setup.adapter != "qlora":
            return cls(outer, is_copied * block * size, 0.0)
        return cls(outer, setup.uses_fsdp * block / 2, size * (shape.expert_weights or shape.width * shape.mlp_width))


def memory_in_update(shape: Shape, setup: Setup, row: Row, n_rounds: int, kind: str) -> dict[str, float]:
    """By part, at the fullest moment of the backward pass."""
    size, fsdp, copies = setup.compute_size, setup.uses_fsdp, Copies.of(shape, setup)
    head, block = shape.vocabulary * shape.width * setup.trains_head, shape.block_weights * (setup.adapter == "none")
    held, in_block = resident(shape, setup), kept_by_block(shape, setup, row)
    stream = row.tokens * shape.width * setup.residual_size
    by_block = 0 if setup.offloads_activations else stream if setup.recomputes else in_block
    activations = shape.layers * by_block + 3 * stream
    # Rounded weights and expanded experts are kept like activations. FSDP keeps only the block that it gathers ahead.
    kept_copies = (copies.block * (not fsdp) + copies.expanded * bool(shape.expert_weights)) * (not setup.recomputes)
    kept_copies = shape.layers * kept_copies + (copies.outer + copies.block if fsdp else copies.outer / 2)
    start = held | {"gradients": held["gradients"] * (n_rounds > 1), "activations": activations}

    logits = min(row.response_tokens, CHUNK_TOKENS[kind]) * shape.vocabulary * (8 + size % 4)
    head_gradient = head * (4 if size == 4 else 8)  # a float32 sum, and in bfloat16 each chunk's share of it
    block_gradient = block / setup.tp_size * (size + fsdp * (4 + 4 / setup.dp_size))  # computed, sent and received
    in_a_block = setup.recomputes * in_block + 0.6 * passing_through(shape, setup, row.tokens) + block_gradient
    if fsdp:  # the outer weights' gradients are computed and then copied to be sent, and only then is a shard added
        at_the_end = setup.trains_head * shape.outer_weights * (size + 4 - 4 / setup.shards * (n_rounds == 1))
    else:
        at_the_end = head * (size * bool(copies.outer) + 4 * (n_rounds > 1))
    passing = {
        "copies of weights": kept_copies + copies.block + copies.expanded,
        "temporary": in_a_block + head * size * bool(copies.outer),
    }
    moments = [
        start | {"copies of weights": kept_copies + copies.outer * fsdp},  # they arrive in a buffer, and are copied out
        start
        | {"copies of weights": kept_copies, "temporary": max(logits, 3 * joined(shape, setup, row)) + head_gradient},
        start | passing,
        held | {"activations": stream if setup.recomputes else in_block, "temporary": at_the_end},
    ]
    if setup.recomputes:  # the blocks' gradients may come faster than their saved inputs go
        to_come = setup.trains_head * shape.outer_weights / setup.n_trained
        moments.append(held | {"gradients": held["gradients"] * (1 - to_come), "activations": 3 * stream} | passing)
    return max(moments, key=lambda parts: sum(parts.values()))


def left_by_malloc(shape: Shape, setup: Setup, row: Row) -> float:
    """On a CPU, the holes that freed tensors leave in glibc's heap. The shares are fitted to runs with glibc 2.36."""
    if "MALLOC_MMAP_THRESHOLD_" in os.environ:  # freed memory then goes back to the system
        return 0.0
    largest_in_heap = 2**25
    widths = [shape.width, shape.mlp_width]
    in_heap = sum(row.tokens * width * setup.compute_size < largest_in_heap for width in widths) / len(widths)
    share = 1.0 if setup.recomputes or setup.adapter != "none" else 0.4
    gathered = 2 * Copies.of(shape, setup).block * setup.uses_fsdp
    per_block = share * in_heap * kept_by_block(shape, setup, row) + gathered * (gathered < 2 * largest_in_heap)
    return 0.15e9 + shape.layers * per_block  # the first is left from loading


def memory_in_evaluation(
    shape: Shape, setup: Setup, row: Row, prompt_length: int, longest_sample: int
) -> dict[str, float]:
    copies, held = Copies.of(shape, setup), resident(shape, setup) | {"gradients": 0.0}
    n_cached = setup.n_samples * longest_sample
    cache = 2 * shape.layers * shape.key_width * setup.compute_size * n_cached / setup.tp_size
    sampling = cache + passing_through(shape, setup, setup.n_samples * prompt_length)
    return held | {
        "activations": max(sampling, passing_through(shape, setup, row.tokens), 2 * joined(shape, setup, row)),
        "copies of weights": copies.outer + copies.block * (1 + setup.uses_fsdp) + copies.expanded,
    }


def resident(shape: Shape, setup: Setup) -> dict[str, float]:
    """The part of `stored` that is on the device."""
    parts = {name: 0.0 if setup.offloads else size for name, size in stored(shape, setup).items()}
    parts["weights"] += (setup.adapter == "qlora") * FOUR_BIT_SCALES * shape.layers * shape.block_weights
    return parts


def on_the_host(shape: Shape, setup: Setup, row: Row | None = None) -> float:
    """What all workers offload. Pinned blocks are rounded up to a power of two, which adds about half."""
    parts = stored(shape, setup)
    gradients = parts["gradients"] * (2 if setup.n_rounds > 1 or setup.max_tokens else 1)
    state = setup.offloads * setup.shards * (1.5 * (parts["weights"] + gradients) + parts["optimiser"])
    inputs = shape.layers * row.tokens * shape.width * setup.residual_size if row and setup.offloads_activations else 0
    return state + 1.5 * inputs * setup.dp_size * setup.tp_size


def seconds_of_pass(shape: Shape, setup: Setup, card: Card, lengths: Sequence[Sequence[int]], backward: bool) -> float:
    """For one micro-batch, given the tokens in each example's prompt and responses."""
    row, flops, is_full = row_of(lengths).on_a_worker(shape, setup), shape.flops, setup.adapter == "none"
    attended = sum(p * p / 2 + sum(n * (p + n / 2) for n in responses) for p, *responses in lengths)
    attended = row.tokens**2 if setup.fixed_shapes else attended / setup.cp_size
    forwards, backwards = 1 + backward * setup.recomputes, backward * (1 + is_full)
    per_token = flops.per_token
    if shape.has_exact_keys and setup.compute_size < 4:  # attention's inputs are made in TF32, at half the rate
        per_token += 2 * shape.layers * shape.width * (shape.query_width + 2 * shape.key_width)
    work = (forwards + backwards) * per_token * row.tokens / setup.tp_size
    work += 2 * (forwards + 2.5 * backward) * flops.per_attended_token * attended / setup.tp_size  # at half the rate
    work += (1 + backward * (2 + setup.trains_head)) * flops.per_response_token * row.response_tokens

    # Element-wise kernels move a few times what a block keeps, and logits are read several times.
    moved = (
        (2.4 * forwards + 3.4 * backward) * shape.layers * kept_by_block(shape, setup, row) * (1 if is_full else 1.6)
    )
    moved += (30 + 30 * backward) * shape.vocabulary * row.response_tokens
    whole = stored(shape, setup)["weights"] * setup.shards / setup.tp_size * setup.compute_size / setup.weight_size
    gathered, reduced = (1 + backward) * whole, backward * setup.trained_bytes / setup.tp_size
    if setup.uses_fsdp or setup.compute_size < setup.weight_size:
        moved += 2 * gathered + 3 * reduced
    sent = setup.uses_fsdp * (gathered + reduced) * (1 - 1 / setup.dp_size)
    on_device = work / (FLOP_SHARE * card.flop_rate) + moved / (BANDWIDTH_SHARE * card.byte_rate)
    between_layers = 4 * (forwards + backward) * shape.layers * row.tokens * shape.width * setup.compute_size
    on_device += between_layers * (1 - 1 / setup.tp_size) / card.link_rate
    exchanged = (forwards + backward) * shape.layers * row.tokens * 2 * (shape.query_width + shape.key_width)
    on_device += exchanged * setup.compute_size * (1 - 1 / setup.cp_size) / card.link_rate
    inputs = backward * setup.offloads_activations * shape.layers * row.tokens * shape.width * setup.residual_size
    on_device += 2 * inputs / HOST_RATE
    from_host = setup.offloads * (gathered + reduced) / setup.dp_size / HOST_RATE
    return max(on_device, sent / card.link_rate) + from_host


def seconds_of_step(shape: Shape, setup: Setup, card: Card) -> float:
    """Summing the gradients if FSDP has not, clipping them, and the optimiser."""
    moved = stored(shape, setup)["gradients"] * (7 + 2 * setup.optimizer_copies)
    sent = 0 if setup.is_sharded else 2 * setup.trained_bytes * (1 - 1 / setup.dp_size)
    return moved / (HOST_RATE if setup.offloads else BANDWIDTH_SHARE * card.byte_rate) + sent / card.link_rate


def row_of(lengths: Sequence[Sequence[int]]) -> Row:
    tokens = sum(sum(example) - len(example) + 1 for example in lengths)  # a response's last token is not fed
    repeated = sum(prompt * (len(responses) - 1) for prompt, *responses in lengths)
    return Row(tokens, tokens + repeated, sum(sum(responses) for _, *responses in lengths))
