"""The training loop, and the three ways to spread it over workers. A batch meets the methods from top to bottom.

FSDPTrainer and TensorParallelTrainer only change where the weights live. Loading, logging and saving are inherited
from leandpo/runtime/base.py. docs/change-the-loop.md shows what to override. An import inside a method is of a file
that a fork can delete.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from operator import itemgetter
from typing import Any

import torch
import torch.distributed as dist
from omegaconf import DictConfig
from torch import Tensor, nn
from transformers import PreTrainedModel

from leandpo.batching import Batches, MicroBatch, is_online, split_batch
from leandpo.devices import to_device
from leandpo.errors import UserError
from leandpo.examples import Example
from leandpo.logprobs import Scorer
from leandpo.loss_api import Responses
from leandpo.losses import (
    Columns,
    preference_loss as preference_loss,  # forks of the DPO paper's code import it from here
)
from leandpo.model import adapters, fsdp
from leandpo.optimizers import NEED_WHOLE_WEIGHTS, learning_rate, zero_missing_gradients
from leandpo.packing import arrangement, token_data
from leandpo.parallel import global_norm, local, on_first_host
from leandpo.reference import ReferenceScores
from leandpo.runtime.base import TrainerBase
from leandpo.runtime.metrics import ByExample, MetricMeans
from leandpo.runtime.supervisor import supervising


class BasicTrainer(TrainerBase):
    """Every worker holds the whole model."""

    def make_batches(self) -> Batches:
        if is_online(self.config):
            from leandpo.online.batches import OnlineBatches

            return OnlineBatches(self)
        return Batches(self.job.data.train, self.config)

    def train(self) -> None:
        with supervising(self) as supervisor:
            for batch in self.batches.starting_at(self.progress.updates):
                must_stop = self.update(batch, supervisor.caught_signals)
                supervisor.save_and_evaluate_if_due(batch, must_stop)

    def update(self, batch: list[Example], caught_signals: Sequence[int] = ()) -> bool:
        """One optimiser step on a global batch. Returns whether the run was asked to stop."""
        started = self.start_update()
        means = MetricMeans("train")
        for micro_batch, columns in self.micro_batches(batch, train=True):
            losses, metrics = self.get_batch_metrics(micro_batch.examples, columns)
            # Every example weighs the same, whichever worker or micro-batch has it, and in a short last batch too.
            share = 0.0 if micro_batch.is_filler else 1 / self.batches.schedule.full_batch_size
            self.add_gradients(share * losses.sum())
            means.add(metrics, micro_batch.is_filler)
        zero_missing_gradients(self.weights.values())
        self.sum_gradients()
        self.loss_optimizer.sum_gradients()

        # The update's one wait for the device comes before the step, so that a broken one is never applied.
        record = means.read(grad_norm=self.clip_gradient())
        self.check_finite(record, "loss/train", "grad_norm")
        record["lr"] = learning_rate(self.config, self.progress.updates, len(self.batches))
        for group in self.optimizer.param_groups:
            group["lr"] = record["lr"]
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.loss_optimizer.step(self.progress.updates, len(self.batches))
        self.reference.after_update(self.policy)
        return self.end_update(batch, record, started, caught_signals)

    def micro_batches(self, batch: list[Example], train: bool) -> Iterator[tuple[MicroBatch, Columns]]:
        """This worker's share of a global batch, with the loss's columns. `train` also switches dropout on for it."""
        if not (batch := [example for example in batch if example.responses]):  # online, some may have nothing to teach
            return
        if self.needs.random:
            from leandpo.random_columns import with_random_columns

            batch = with_random_columns(batch, self.config.seed, self.progress.updates if train else None)
        micro_batches = self.deal(batch, train)
        self.loss.train(train)
        columns = self.columns_for_loss(batch, micro_batches)
        with adapters.dropout(self.policy, active=train):
            for micro_batch in micro_batches:
                indices = to_device(micro_batch.positions, self.world.loss_device)
                yield micro_batch, {name: values[indices] for name, values in columns.items()}

    def deal(self, batch: list[Example], train: bool) -> list[MicroBatch]:
        """Shard the batch over the data-parallel workers, and this worker's shard into micro-batches."""
        n_micro_batches = self.config.gradient_accumulation_steps if train else 1
        max_tokens = self.config.get("micro_batch_tokens")
        return split_batch(batch, self.world.dp_rank, self.world.dp_size, n_micro_batches, max_tokens, self.pads_rows)

    @torch.no_grad()
    def columns_for_loss(self, batch: list[Example], micro_batches: list[MicroBatch]) -> Columns:
        """Over the global batch: the data's, and those that a loss such as KTO makes from a first pass over it."""
        columns, device = {}, self.world.loss_device
        for name in batch[0].columns:
            columns[name] = to_device([example.columns[name] for example in batch], device, torch.float32)
        if batch_columns := self.needs.batch_columns:
            columns |= batch_columns(*self.score_whole_batch(micro_batches), columns)
        return columns

    def get_batch_metrics(self, examples: list[Example], columns: Columns) -> tuple[Tensor, Columns]:
        """A micro-batch's losses and metrics, each [B]."""
        arguments: list[Any] = [*self.concatenated_forward(examples), columns]
        return self.loss.evaluate(*arguments)

    def concatenated_forward(self, examples: list[Example]) -> tuple[Responses, ...]:
        """Score all responses in one pass, which computes each prompt once: (chosen, rejected), or (lists,)."""
        needs, device = self.needs, self.world.loss_device
        if needs.data != "list" and {len(example.responses) for example in examples} not in ({1}, {2}):
            raise UserError("only a ListLoss takes more than two responses, or examples that differ in their number")
        flat = token_data(examples, device)  # whatever is in here is [n, ...], over all response tokens
        flat["reference_logps"], reference_logits = self.score_with_reference(examples, bool(needs.vocab_term))
        flat["frozen_logps"] = self.score_with_frozen_models(examples)
        if needs.hidden:
            flat |= self.policy.with_hidden_states(examples, needs.vocab_term, reference_logits, needs.logps)
        else:
            flat["logps"], flat["vocab_term"] = self.policy(examples, needs.vocab_term, reference_logits)
        responses = Responses(**flat).map(arrangement(examples, device))  # [responses per example, B, T]
        if needs.data == "list":
            from leandpo.lists import as_lists

            return (as_lists(responses, examples),)
        # Where an example has one response, as in SFT, the first is also the last.
        return responses.map(itemgetter(0)), responses.map(itemgetter(-1))

    @torch.no_grad()
    def score_with_reference(self, examples: list[Example], keep_logits: bool) -> ReferenceScores:
        if all(example.reference_logps for example in examples) and not keep_logits:
            known = [logp for example in examples for logps in example.reference_logps or [] for logp in logps]
            return to_device(known, self.world.loss_device, torch.float32), None
        return self.reference.score(examples, keep_logits)

    @torch.no_grad()
    def score_with_frozen_models(self, examples: list[Example]) -> dict[str, Tensor | None]:
        return {name: model.score(examples, keep_logits=False)[0] for name, model in self.frozen_models.items()}

    def add_gradients(self, loss: Tensor) -> None:
        loss.backward()

    def sum_gradients(self) -> None:
        if self.world.dp_size > 1:
            gradients = [weight.grad for weight in self.weights.values() if weight.grad is not None]
            transfers = [dist.all_reduce(gradient, async_op=True) for gradient in gradients]
            for transfer in transfers:
                transfer.wait()

    @torch.no_grad()
    def clip_gradient(self) -> Tensor:
        """Returns the global norm before clipping."""
        gradients = [weight.grad for weight in self.weights.values() if weight.grad is not None]
        norm = self.loss_optimizer.added_to_norm(global_norm(gradients))
        if self.config.max_grad_norm is not None:
            scale = (self.config.max_grad_norm / (norm + 1e-6)).clamp(max=1)
            torch._foreach_mul_([local(gradient) for gradient in gradients], scale)
            self.loss_optimizer.scale_gradients(scale)
        return to_device(norm, self.world.loss_device, torch.float32)

    @torch.no_grad()
    def evaluate(self) -> None:
        if not self.job.data.eval:
            return
        self.reseed()
        means, values = MetricMeans("eval"), ByExample()
        for number, batch in enumerate(self.eval_batches()):
            for micro_batch, columns in self.micro_batches(batch, train=False):
                _, metrics = self.get_batch_metrics(micro_batch.examples, columns)
                means.add(metrics, micro_batch.is_filler)
                values.add(number, micro_batch, metrics)
        values.save(self.job.run_dir, self.progress.examples)
        self.end_evaluation(means.read())

    @torch.no_grad()
    def gather_state_dict(self) -> dict[str, Tensor]:
        """The model's weights, or just those that an adapter run trains, on the first worker's CPU, one at a time."""
        named = self.weights if self.peft_model else self.policy.model.state_dict(keep_vars=True)
        # Tied weights stay one tensor, and an offloaded shard is gathered on the device.
        whole: Any = {weight: on_first_host(weight.to(self.world.device)) for weight in dict.fromkeys(named.values())}
        return {name: whole[weight] for name, weight in named.items() if self.world.is_main}


class FSDPTrainer(BasicTrainer):
    """Each worker holds a shard of every weight, gradient and optimiser state, and gathers a block to compute it."""

    KEEP_GATHERED_BYTES = math.inf  # a larger model is never gathered whole, even where there is room
    SHARES_ROWS = True

    @classmethod
    def check(cls, config: DictConfig, model: PreTrainedModel, n_workers: int) -> None:
        if "cpu_offload" not in config.trainer:
            raise UserError(f"{cls.__name__} needs its options: add trainer=FSDPTrainer or TensorParallelTrainer")
        if config.optimizer in NEED_WHOLE_WEIGHTS:
            raise UserError(f"optimizer={config.optimizer} cannot step on sharded weights: use trainer=BasicTrainer")

    def shard(self, scorer: Scorer, unit: nn.Module, modules: list[nn.Module]) -> None:
        if self.needs_fsdp():
            fsdp.shard(scorer, unit, self.world, self.config.trainer.cpu_offload)
        else:
            fsdp.round_weights(scorer, unit, modules)

    def needs_fsdp(self) -> bool:
        """One worker has nothing to shard. It only rounds the weights as FSDP would, without FSDP's copies of them."""
        is_extended = type(self).shard is not FSDPTrainer.shard  # a subclass's `shard` may count on FSDP's modules
        return self.world.dp_size * self.world.cp_size > 1 or self.config.trainer.cpu_offload or is_extended

    def rounds_weights(self) -> bool:
        return fsdp.rounds_weights(self.config)

    def kept_whole(self, scorer: Scorer, cached_tokens: int = 0) -> AbstractContextManager:
        return fsdp.kept_whole(scorer, self.world, cached_tokens, self.KEEP_GATHERED_BYTES)

    def add_gradients(self, loss: Tensor) -> None:
        offloaded = self.weights.values() if self.config.trainer.cpu_offload else ()
        with fsdp.adding_on_the_host(offloaded):
            loss.backward()

    def sum_gradients(self) -> None:
        """FSDP has done it during the backward pass."""


class TensorParallelTrainer(FSDPTrainer):
    """Groups of `tp_size` workers split each layer and share a batch. The groups are FSDP-sharded among themselves."""

    SHARES_ROWS = False
    _checked: frozenset[str] = frozenset()  # the weights whose gradients have shown that the plan is right for them

    @classmethod
    def check(cls, config: DictConfig, model: PreTrainedModel, n_workers: int) -> None:
        from leandpo.model import tensor_parallel

        super().check(config, model, n_workers)
        size = cls.tp_size(config, n_workers)
        tensor_parallel.check_settings(config, size, n_workers)
        tensor_parallel.check_plan(model, size)

    @classmethod
    def tp_size(cls, config: DictConfig, n_workers: int) -> int:
        return n_workers if config.trainer.tp_size is None else config.trainer.tp_size

    def shard(self, scorer: Scorer, unit: nn.Module, modules: list[nn.Module]) -> None:
        from leandpo.model.tensor_parallel import split_layers

        split_layers(scorer.model, modules, self.world.mesh["tp"])
        super().shard(scorer, unit, modules)

    def sum_gradients(self) -> None:
        from leandpo.model.tensor_parallel import check_gradients

        if unchecked := {name: weight for name, weight in self.weights.items() if name not in self._checked}:
            self._checked |= check_gradients(unchecked, self.world)
