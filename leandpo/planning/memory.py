"""The bytes on a worker's GPU, by arithmetic on the model's shape. `make rehearse` checks the formulas.

They take the model to be a transformer of like blocks on packed rows.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from omegaconf import DictConfig
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from leandpo.architecture import count_frozen, find_blocks, head_of, head_sizes
from leandpo.batching import is_online
from leandpo.devices import CHUNK_TOKENS, has_fixed_shapes
from leandpo.errors import refuse_if
from leandpo.fixed_shapes import fixed_length
from leandpo.model.adapters import has_adapter, is_quantized
from leandpo.model.flops import Flops
from leandpo.model.precision import Precision, has_exact_keys
from leandpo.reference import moves
from leandpo.runtime import disk
from leandpo.runtime.checks import Checked, trainer_class

FLOAT32, FOUR_BITS, FOUR_BIT_SCALES = 4, 0.5, 0.016  # bytes per weight. Every worker holds all of the scales
PINNED = 1.5  # host memory is pinned in powers of two, which adds about half
ALIVE_IN_BACKWARD = 0.6  # of a block's passing activations, the share whose gradients exist at once: from the rehearsal
Lengths = list[list[int]]  # of some examples: the tokens in each one's prompt and responses
Parts = dict[str, float]


class Shape:
    """Numbers of weights, and widths."""

    def __init__(self, skeleton: PreTrainedModel) -> None:
        config, blocks = skeleton.config.get_text_config(), find_blocks(skeleton, None)
        refuse_if(not blocks, f"dry_run cannot estimate a {type(skeleton).__name__}, in which it finds no blocks")
        sizes = [(name, weight.numel()) for block in blocks for name, weight in block.named_parameters()]
        self.layers, self.weights, self.in_blocks = len(blocks), skeleton.num_parameters(), sum(n for _, n in sizes)
        self.experts = sum(size for name, size in sizes if "experts." in name) / self.layers  # in one block
        self.idle = count_frozen(skeleton)  # such as a vision tower: stored, but never gathered or trained
        self.outer = self.weights - self.in_blocks - self.idle  # the embeddings and the head
        self.vocabulary, self.width = head_of(skeleton).weight.shape
        self.heads, self.key_heads, head_size = head_sizes(config)
        self.query_width, self.key_width = self.heads * head_size, self.key_heads * head_size
        as_if_dense = Flops(2 * self.in_blocks, 4 * self.query_width * self.layers, 2 * self.vocabulary * self.width)
        self.flops = Flops.of(skeleton) or as_if_dense
        self.mlp_matrices = 3 if any(part in name for name, _ in sizes for part in ("gate", ".v1", ".w3")) else 2
        in_mlp = self.flops.per_token / 2 / self.layers - 2 * self.width * (self.query_width + self.key_width)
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
        self.n_trained = disk.count_trained(config, skeletons[checked.policy], checked.trains_new_tokens)
        trains_outer = self.is_full or config.adapter.train_embeddings or checked.trains_new_tokens
        self.trained_outer = shape.outer if trains_outer else 0

        # What is kept between updates. A model whose values are cached has left before the policy comes.
        others = [skeletons[source].num_parameters() for source in checked.frozen.values()]
        staying = sum(others) if is_online(config) else 0
        if checked.reference:
            others.append(skeletons[checked.reference].num_parameters())
            is_live = config.live_reference or needs.vocab_term or moves(config) or is_online(config)
            staying += others[-1] if is_live and (self.is_full or config.model.reference) else 0
        block_size = FOUR_BITS if is_quantized(config) else weight_size
        self.other_weights, self.largest_other = sum(others), max(others, default=0) * block_size / self.shards
        base = shape.in_blocks * block_size + (shape.outer + shape.idle) * weight_size
        trained = self.n_trained * (weight_size if self.is_full else FLOAT32)
        adapters = 0 if self.is_full else trained - self.trained_outer * weight_size
        self.stored = {
            "weights": (base * (1 + staying / shape.weights) + adapters) / self.shards,
            "optimiser": trained * disk.optimizer_copies(config) / self.shards,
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
        return Row(*(math.ceil(count / self.cp_size) for count in (tokens, keys, responses)))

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
        mlp = 2 * size * shape.mlp_width * (shape.mlp_matrices - 1)
        mask = row.tokens * size if has_fixed_shapes(self.config) else 0
        return row.tokens * (norms + inputs + mask + (attention + mlp) / self.tp_size)

    def passing(self, tokens: int) -> float:
        """The activations that are alive at once in a block that keeps none."""
        wide = (self.shape.mlp_matrices + (0 if self.is_full else 1)) * self.shape.mlp_width / self.tp_size
        return tokens * (wide * self.size + 4 * self.shape.width * self.stream_size)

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
        activations = max(cache + self.passing(n_samples * prompt_length), self.passing(row.tokens))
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
