"""The trainer, and the three ways to spread it over workers. A run meets the methods from top to bottom.

FSDPTrainer and TensorParallelTrainer only change where the weights live. docs/extending.md shows what to
override. An import inside a method is of a file that a fork can delete.
"""

import gc
import logging
import math
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from operator import itemgetter
from typing import Any, SupportsFloat

import numpy as np
import torch
import torch.distributed as dist
import transformers
from omegaconf import DictConfig
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from tqdm import tqdm
from transformers import PreTrainedModel

from leandpo import devices, packing, reward_model
from leandpo.architecture import recurrent_layers
from leandpo.batching import (
    Batches,
    MicroBatch,
    Start,
    in_batches,
    is_online,
    n_tokens,
    split_batch,
    with_random_columns,
)
from leandpo.console import progress_of
from leandpo.devices import to_device
from leandpo.errors import UserError, did_you_mean
from leandpo.examples import Example
from leandpo.logprobs import Scorer
from leandpo.loss_api import REFERENCE, Columns, Loss, Needs, Responses, gather_responses
from leandpo.loss_config import build_for_model, watch_first_micro_batch
from leandpo.losses import preference_loss as preference_loss  # forks of the DPO paper's code import it from here
from leandpo.model import adapters, fsdp
from leandpo.model.checkpoint_info import Progress, check_whole, read_progress
from leandpo.model.flops import Flops, peak_rate
from leandpo.model.loading import load_scorer
from leandpo.model.precision import Precision, check_precision
from leandpo.model.weights import Source
from leandpo.optimizers import (
    add_loss_parameters,
    build_optimizer,
    gradients_of,
    needs_whole_weights,
    set_learning_rates,
)
from leandpo.parallel import World, gather, gather_by_example, global_norm, largest, local, on_first_host
from leandpo.probe import blaming_the_model
from leandpo.reference import (
    CachedReference,
    LiveReference,
    MovingReference,
    Reference,
    ReferenceScores,
    moves,
    runs_live,
)
from leandpo.runtime import reference_cache
from leandpo.runtime.checkpoints import EXTRA, State, Writer, load_extra, save_extra, writing
from leandpo.runtime.folders import FROZEN
from leandpo.runtime.job import Job
from leandpo.runtime.launch import catching_stop_signals
from leandpo.runtime.log import Log, MetricMeans, by_example, describe_parameters, describe_run
from leandpo.runtime.reference_cache import ReferenceCache
from leandpo.sampling import Continuation, sample_length, sample_together


class BasicTrainer:
    """Every worker holds the whole model."""

    SHARES_ROWS = False  # whether it takes trainer.cp_size

    def __init__(self, job: Job) -> None:
        self.job, self.config = job, job.config
        self.world = self.join_workers()
        self.progress: Progress = read_progress(job.checkpoint)
        if job.is_new:
            self.progress = self.progress.for_new_run(Start.of(job.config).keeps_best)
        self.eval_metrics = self.progress.eval_metrics
        self.loss = self.load_loss()
        self.batches = self.make_batches()
        if is_online(self.config) and not self.batches.samples_online:
            raise UserError("online.n_samples is set, but the trainer's make_batches gives no OnlineBatches")
        describe_run(self.config, self.world, self.batches)
        self.log = Log(job.config, job.run_dir, self.progress.log_sizes)

        self.pads_rows = False  # until a model is loaded that cannot take packed rows
        self.frozen_models = {name: self.load_frozen(name, source) for name, source in job.frozen.items()}
        self.load_policy_and_reference()
        self.optimizer = build_optimizer(job.config, self.weights.values())
        add_loss_parameters(self.optimizer, self.loss_parameters)
        sources = {job.policy, job.reference or job.policy, *job.frozen.values()}
        self.flops: dict[Source, Any] = {each: Flops.of(each.skeleton(), self.needs.logps) for each in sources}
        is_writer = self.world.is_main and not job.config.debug
        self.checkpoint_writer = Writer(job, self.policy, self.loss, len(self.batches)) if is_writer else None
        if job.checkpoint:
            self.training_state().load(job.checkpoint)
            if self.world.is_main:  # again, since that was minutes ago. It reads only what has been written to since
                check_whole(job.checkpoint, unused=("policy.pt",))
            self.world.say(f"Resuming from {job.checkpoint}")

    @property
    def needs(self) -> Needs:
        return Needs(self.loss)

    @property
    def loss_parameters(self) -> list[nn.Parameter]:
        return [weight for weight in self.loss.parameters() if weight.requires_grad]

    def join_workers(self) -> World:
        transformers.logging.disable_progress_bar()
        logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)  # advice on every save
        config, tp_size = self.config, self.tp_size(self.config, dist.get_world_size())
        world = World.join(tp_size, config.worker_timeout_secs, config.trainer.get("cp_size", 1))
        devices.set_up(world.device, tf32=config.model.tf32)
        world.check_links(seconds=max(60, config.worker_timeout_secs / 60))
        self.job.data.watch()
        return world

    def load_loss(self) -> Loss:
        loss = build_for_model(self.config, self.job.policy.skeleton(), self.job.tokenizer)
        if loss.trains_classifier and self.world.is_main:
            loss.load_state_dict(reward_model.stored_in(self.job.policy), strict=False)
        for weight in loss.to(self.world.loss_device).parameters():
            dist.broadcast(weight.data, src=0)
        if self.job.is_new:
            watch_first_micro_batch(loss, self.world.loss_device)
        return loss

    def make_batches(self) -> Batches:
        if not is_online(self.config):
            return Batches(self.job.data.train, self.config)
        from leandpo.online import OnlineBatches

        def sample(prompts: list[list[int]], draws: Tensor) -> list[list[Continuation]]:
            return self.draw_samples(self.policy, prompts, draws, self.config.online.temperature)

        def by_policy(batch: list[Example], train: bool) -> list[np.ndarray]:
            return self.score_batch(self.policy, batch, train)

        def by_reference(batch: list[Example], train: bool) -> list[np.ndarray]:
            return self.score_batch(partial(self.reference.score, keep_logits=False), batch, train)

        return OnlineBatches(self.job, self.world, self.loss, self.progress, sample, by_policy, by_reference, self.save)

    # ---- The models

    def load_policy_and_reference(self) -> None:
        """The policy starts out as its own reference, so a second model is loaded only where that will not do."""
        job, config = self.job, self.config
        precision, reference_precision = Precision.of_policy(config.model), Precision.of_reference(config.model)
        is_live = runs_live(REFERENCE, config, self.needs, self.batches.known_in_advance)
        starts_as_policy = job.reference == job.policy and reference_precision == precision
        policy_serves = starts_as_policy and (adapters.has_adapter(config) or not is_live)

        self.reference = Reference()
        if job.reference and not policy_serves:
            scorer = self.load(job.reference, reference_precision, trainable=False)
            self.start_reference(scorer, LiveReference(scorer) if is_live else None)
            del scorer  # once it is cached, it makes room for the policy
        self.policy = self.load(job.policy, precision, trainable=True)
        if config.check_precision and job.is_new:
            check_precision(self.policy, job.data.train, self.world)
        self.weights = {name: weight for name, weight in self.policy.model.named_parameters() if weight.requires_grad}
        self.world.say(describe_parameters(config, self.policy.model, self.loss))
        if policy_serves:
            live = adapters.StartAdapters(self.policy, self.weights.values()) if is_live else None
            self.start_reference(self.policy, live)
        if moves(config):
            self.reference = MovingReference(self.reference, self.weights, config, lambda: self.progress.updates)

    def load(self, source: Source, precision: Precision, trainable: bool) -> Scorer:
        gc.collect()  # frees the model before it, if that was only needed to fill a cache
        job, sizes = self.job, (len(self.job.tokenizer), self.job.max_length)
        scorer = load_scorer(
            source, precision, self.config, *sizes, self.world, self.shard, trainable, job.trains_new_tokens
        )
        if self.loss.is_policy_gradient and is_online(self.config):
            scorer.temperature = self.config.online.temperature
        pads_scans = bool(recurrent_layers(scorer.model)) and not devices.calls_are_cheap(scorer.device)
        self.pads_rows |= pads_scans or not scorer.packed
        return scorer

    def load_frozen(self, name: str, source: Source) -> Reference:
        scorer = self.load(source, Precision.of_reference(self.config.model), trainable=False)
        if runs_live(name, self.config, self.needs, self.batches.known_in_advance):
            return LiveReference(scorer)
        return CachedReference(self.fill_cache(FROZEN + name, source, scorer), self.world.loss_device)

    def start_reference(self, scorer: Scorer, live: Reference | None) -> None:
        self.reference = live or CachedReference(self.cache_reference(scorer), self.world.loss_device)
        if self.job.is_new:
            self.log_samples("reference_samples", scorer)

    def cache_reference(self, scorer: Scorer) -> ReferenceCache:
        return self.fill_cache("reference", self.job.reference, scorer)

    def fill_cache(self, kind: str, source: Source | None, scorer: Scorer) -> ReferenceCache:
        folder = reference_cache.folder_for(self.job, kind, source, scorer, self.rounds_weights(), type(self))
        score, rounding = partial(self.score_batch, scorer), reference_cache.rounding_of(scorer)
        with self.kept_whole(scorer):
            return reference_cache.fill(folder, self.eval_batches(), self.batches, score, rounding, kind.capitalize())

    def score_batch(self, scorer: Callable[..., Any], batch: list[Example], train: bool) -> list[np.ndarray]:
        """Each example's log-probabilities under a frozen model. Every worker scores its share, and gets them all."""
        scored = [(micro_batch, scorer(micro_batch.examples)[0]) for micro_batch in self.deal(batch, train)]
        own = ((each, packing.by_example(logps.cpu(), each.examples)) for each, logps in scored)
        of_batch = gather_by_example((each, [part.numpy() for part in parts]) for each, parts in own)
        if not all(np.isfinite(logps).all() for logps in of_batch):
            raise UserError("the reference's log-probabilities are not finite: check its weights and its precision")
        return of_batch

    # ---- The loop

    def train(self) -> None:
        config, progress = self.config, self.progress
        self.restore_extra_state()
        add_loss_parameters(self.optimizer, self.loss_parameters)  # again, if a subclass has replaced either
        if progress.evaluation_due or (self.job.is_new and (config.do_first_eval or not self.batches)):
            self.evaluate_and_compare()
        n_left = len(self.batches) - progress.updates  # counted here: a fork's `update` may take no step, or several
        total, is_quiet = self.batches.schedule.examples_seen()[-1], not (self.world.is_main and self.batches)
        bar = progress_of("Training", "example", total=total, initial=progress.examples, disable=is_quiet)
        with bar, catching_stop_signals() as caught:
            for batch in [] if progress.ends_early else self.batches.starting_at(progress.updates):
                if (n_left := n_left - 1) < 0:
                    break
                # Asked again, as a fork's `update` may not pass the signals on.
                must_stop = self.update(batch, caught) or len(caught) > 0
                must_stop, progress.ends_early = map(bool, largest(must_stop, progress.ends_early))
                bar.update(progress.examples - bar.n)
                has_passed = progress.examples % config.eval_every < len(batch)
                progress.at_interval = has_passed and not progress.updates_on_batch
                progress.evaluation_due = progress.at_interval or n_left == 0 or progress.ends_early
                if progress.evaluation_due or must_stop:
                    self.save()  # first, so that an evaluation that runs out of memory loses nothing
                if must_stop:
                    self.log.close()
                    sys.exit(128 + (caught[0] if caught else signal.SIGTERM))
                if progress.evaluation_due:
                    self.evaluate_and_compare()
                if progress.ends_early:
                    break
        if progress.ends_early:
            self.world.say(f"The run ends early, after {progress.updates:,} of {len(self.batches):,} updates.")
        elif n_left:
            self.save()
            raise UserError(f"the run's Batches gives {'more' if n_left < 0 else 'fewer'} batches than its len says")
        self.finish()

    def update(self, batch: list[Example], caught_signals: Sequence[int] = ()) -> bool:
        """One optimiser step on a global batch. Returns whether the run was asked to stop."""
        self.reseed()
        if self.batches.started is None:
            devices.restart_peak_memory(self.world.device)
        started, means = self.batches.started or time.perf_counter(), MetricMeans("train")
        for micro_batch, columns in self.micro_batches(batch, train=True):
            losses, metrics = self.get_batch_metrics(micro_batch.examples, columns)
            # Every example weighs the same, whichever worker or micro-batch has it, and in a short last batch too.
            share = 0.0 if micro_batch.is_filler else 1 / self.batches.schedule.full_batch_size
            self.add_gradients(share * losses.sum())
            means.add(metrics, micro_batch.is_filler)
        self.sum_gradients()

        # The update's one wait for the device comes before the step, so that a broken one is never applied.
        record = means.read(grad_norm=self.clip_gradient())
        self.check_finite(record, "loss/train", "grad_norm")
        record["lr"] = set_learning_rates(self.optimizer, self.config, self.progress.updates, len(self.batches))
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.reference.after_update(self.policy)
        self.progress.count_update(len(batch), self.batches.schedule.updates_per_batch)
        self.log_update(batch, record, seconds=time.perf_counter() - started)
        return largest(len(caught_signals))[0] > 0

    def end_early(self) -> None:
        """End the run as a finished one, after this update or evaluation. One worker's call is enough."""
        self.progress.ends_early = True

    def reseed(self) -> None:
        """From the seed and the update alone: workers agree, and a resumed run draws what an unbroken one would."""
        torch.manual_seed(int(np.random.SeedSequence([self.config.seed, self.progress.updates]).generate_state(1)[0]))

    def micro_batches(self, batch: list[Example], train: bool) -> Iterator[tuple[MicroBatch, Columns]]:
        """This worker's share of a global batch, with the loss's columns. `train` also switches dropout on for it."""
        if not (batch := [example for example in batch if example.responses]):  # online, some may have nothing to teach
            return
        if self.needs.random:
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
        n_rounds, max_tokens = self.config.gradient_accumulation_steps if train else 1, self.config.micro_batch_tokens
        return split_batch(batch, self.world.dp_rank, self.world.dp_size, n_rounds, max_tokens, self.pads_rows)

    @torch.no_grad()
    def columns_for_loss(self, batch: list[Example], micro_batches: list[MicroBatch]) -> Columns:
        """Over the global batch: the data's, and those that a loss such as KTO makes from a first pass over it."""
        device = self.world.loss_device
        sizes = {"batch_examples": len(batch), "batch_tokens": packing.count_scored(batch)}
        columns = {name: torch.full([len(batch)], float(size), device=device) for name, size in sizes.items()}
        for name in batch[0].columns:
            columns[name] = to_device([example.columns[name] for example in batch], device, torch.float32)
        if batch_columns := self.needs.batch_columns:
            scored = ((each, self.concatenated_forward(each.examples)) for each in micro_batches)
            columns |= batch_columns(*gather_responses(scored, device), columns)
        return columns

    def get_batch_metrics(self, examples: list[Example], columns: Columns) -> tuple[Tensor, Columns]:
        """A micro-batch's losses and metrics, each [B]."""
        arguments: list[Any] = [*self.concatenated_forward(examples), columns]
        return self.loss.evaluate(*arguments)

    def concatenated_forward(self, examples: list[Example]) -> tuple[Responses, ...]:
        """Score all responses in one pass, which computes each prompt once: (chosen, rejected), or (lists,)."""
        needs, device = self.needs, self.world.loss_device
        wanted = needs.vocab_models  # whose logits the loss reads
        if needs.data != "list" and {len(example.responses) for example in examples} not in ({1}, {2}):
            raise UserError("only a ListLoss takes more than two responses, or examples that differ in their number")
        flat = packing.token_data(examples, device)  # whatever is in here is [n, ...], over all response tokens
        with torch.no_grad():
            flat["reference_logps"], of_reference = self.score_with_reference(examples, REFERENCE in wanted)
            frozen = {name: model.score(examples, name in wanted) for name, model in self.frozen_models.items()}
        flat["frozen_logps"] = {name: logps for name, (logps, _) in frozen.items()}
        logits: Any = [of_reference if name == REFERENCE else frozen[name][1] for name in wanted]
        if needs.hidden:
            flat |= self.policy.with_hidden_states(examples, needs.vocab_term, logits, needs.logps)
        else:
            flat["logps"], flat["vocab_term"] = self.policy(examples, needs.vocab_term, *logits)
        flat.setdefault("sampled_logps", flat["logps"].detach())
        responses = Responses(**flat).map(packing.arrangement(examples, device))  # [responses per example, B, T]
        if needs.data == "list":
            from leandpo.lists import as_lists

            return (as_lists(responses, examples),)
        # Where an example has one response, as in SFT, the first is also the last.
        return responses.map(itemgetter(0)), responses.map(itemgetter(-1))

    def score_with_reference(self, examples: list[Example], keep_logits: bool) -> ReferenceScores:
        may_have_moved = moves(self.config) and self.progress.updates_on_batch  # since it scored an online batch
        if all(example.reference_logps for example in examples) and not (keep_logits or may_have_moved):
            known = [logp for example in examples for logps in example.reference_logps or [] for logp in logps]
            return to_device(known, self.world.loss_device, torch.float32), None
        return self.reference.score(examples, keep_logits)

    def add_gradients(self, loss: Tensor) -> None:
        loss.backward()

    def sum_gradients(self) -> None:
        gradients = gradients_of(self.weights.values())
        if self.world.dp_size > 1 and not isinstance(self.policy, FSDPModule):  # which sums in the backward pass
            for transfer in [dist.all_reduce(gradient, async_op=True) for gradient in gradients]:
                transfer.wait()
        # Workers that split layers or rows have the same examples. Their mean keeps their copies from drifting.
        for gradient in gradients_of(self.loss_parameters):
            dist.all_reduce(gradient.div_(self.world.tp_size * self.world.cp_size))

    @torch.no_grad()
    def clip_gradient(self) -> Tensor:
        """Returns the global norm before clipping."""
        gradients, of_loss = gradients_of(self.weights.values()), gradients_of(self.loss_parameters)
        norm = global_norm(gradients)
        norm = torch.hypot(norm, global_norm(of_loss).to(norm.device)) if of_loss else norm
        if self.config.max_grad_norm is not None:
            scale = (self.config.max_grad_norm / (norm + 1e-6)).clamp(max=1)
            torch._foreach_mul_([local(gradient) for gradient in gradients], scale)
            for gradient in of_loss:
                gradient.mul_(to_device(scale, gradient.device, torch.float32))
        return to_device(norm, self.world.loss_device, torch.float32)

    def check_finite(self, record: dict[str, float], *names: str) -> None:
        # There is no loss where all online samples tie.
        if name := next((name for name in names if not math.isfinite(record.get(name, 0))), None):
            latest = self.job.run_dir / self.progress.folder_name
            kept = f"{latest} holds those weights, so do not use it" if latest.exists() else "They were not saved"
            advice = "Start again in a new local_run_dir, with a lower lr or in float32"
            raise UserError(f"{name} is not finite after {self.progress.updates} updates. {kept}. {advice}")

    def log_update(self, batch: list[Example], record: dict[str, float], seconds: float) -> None:
        digest = hash(tuple(map(n_tokens, batch))) % 2**50  # the workers agree if its highest is also its lowest
        peak_memory, highest, minus_lowest = largest(devices.peak_memory(self.world.device), digest, -digest)
        if highest != -minus_lowest:
            raise UserError("the workers got different batches: let your Batches depend only on the epoch and the seed")
        record |= self.batches.metrics
        record["examples_per_second"] = len(batch) / seconds
        record["tokens_per_second"] = sum(map(n_tokens, batch)) / seconds
        if all(self.flops.values()) and not self.config.model.trainable:  # which skips some of the backward pass
            record["tflops_per_second"] = self.count_flops(batch) / seconds / 1e12
            if peak := peak_rate(self.world.device, self.policy.compute_dtype):
                record["mfu"] = 1e12 * record["tflops_per_second"] / (peak * dist.get_world_size())
        record |= {"peak_memory_gb": peak_memory / 1e9, **self.counters()}
        self.observe_update(batch, record)
        self.log.metrics(record, always_show=self.progress.updates in (1, len(self.batches)))

    def count_flops(self, batch: list[Example]) -> float:
        """The backward pass costs two forward passes, or one where the base's weights need no gradient."""
        job = self.job
        passes = [(job.policy, 2 if self.policy.peft_model else 3)]
        passes += [(job.reference or job.policy, self.reference.forward_passes)]
        passes += [(source, self.frozen_models[name].forward_passes) for name, source in job.frozen.items()]
        return sum(count * self.flops[source].forward(batch) for source, count in passes if count)

    def counters(self) -> dict[str, float]:
        return {"counters/examples": self.progress.examples, "counters/updates": self.progress.updates}

    def observe_update(self, batch: list[Example], metrics: dict[str, float]) -> None:
        """After each step, with the metrics about to be logged. All but the timings are alike on every worker."""

    # ---- Evaluation

    @torch.no_grad()
    def evaluate(self) -> None:
        if not self.job.data.eval:
            return
        self.reseed()
        means, rows = MetricMeans("eval"), []
        for batch in self.eval_batches():
            scored = []
            for micro_batch, columns in self.micro_batches(batch, train=False):
                _, metrics = self.get_batch_metrics(micro_batch.examples, columns)
                means.add(metrics, micro_batch.is_filler)
                scored.append((micro_batch, metrics))
            rows += by_example(scored)
        self.eval_metrics = {**means.read(), **self.batches.metrics}
        self.check_finite(self.eval_metrics, "loss/eval")
        self.log.by_example(self.progress.examples, rows)
        self.log.metrics(self.eval_metrics | self.counters(), always_show=True)
        self.log_samples("policy_samples", self.policy)

    def evaluate_and_compare(self) -> None:
        """For early_stopping. Only checkpoints compete."""
        self.evaluate()
        progress, metric, metrics = self.progress, self.config.early_stopping.metric, self.eval_metrics
        if metric and metric not in metrics and "loss/eval" in metrics:  # without it, all online samples tied
            raise UserError(f"no evaluation gives early_stopping.metric={metric}.{did_you_mean(metric, metrics)}")
        if metric in metrics and progress.evaluation_due:
            is_best = progress.count_evaluation(metric, float(metrics[metric]), self.config.early_stopping.patience)
            if is_best and self.checkpoint_writer:
                self.checkpoint_writer.keep_as_best(progress)
        self.progress.ends_early = largest(self.progress.ends_early)[0] > 0

    def eval_batches(self) -> list[list[Example]]:
        return in_batches(self.batches.held_out(self.job.data.eval), self.config.eval_batch_size)

    def log_samples(self, table: str, scorer: Scorer) -> None:
        prompts = [example.prompt for example in self.job.data.eval[: self.config.n_eval_model_samples]]
        if self.config.sample_during_eval and prompts and not self.needs.classifier:
            texts = [str(self.job.tokenizer.decode(prompt)) for prompt in prompts]
            self.log.samples(table, self.progress.examples, texts, self.get_batch_samples(scorer, prompts))

    @torch.no_grad()
    def get_batch_samples(self, scorer: Scorer, prompts: list[list[int]]) -> list[str]:
        self.reseed()
        samples, n_new = [], sample_length(self.job.data.longest_response, self.job.max_length)
        for batch in in_batches(prompts, self.config.eval_batch_size):
            with blaming_the_model("set sample_during_eval=false, as this model's generate method fails"):
                samples += self.draw_samples(scorer, batch, torch.rand(len(batch), 1, n_new, dtype=torch.float64))
        return [str(self.job.tokenizer.decode(each.tokens, skip_special_tokens=True)) for (each,) in samples]

    def draw_samples(
        self, scorer: Scorer, prompts: list[list[int]], draws: Tensor, temperature: float = 1.0
    ) -> list[list[Continuation]]:
        """Each prompt's samples, from `draws` of [prompts, samples, most new tokens]. All workers get them all."""
        limits = self.job.max_length, self.config.sampling_tokens
        return sample_together(
            scorer, self.world, self.job.tokenizer, prompts, draws, temperature, *limits, self.kept_whole
        )

    # ---- Checkpoints

    def training_state(self) -> State:
        moved = self.reference.moved_weights if isinstance(self.reference, MovingReference) else {}
        return State(self.weights, self.loss, self.optimizer, moved, self.job.policy.trust_remote_code)

    def save(self) -> None:
        folder = self.job.run_dir / self.progress.folder_name
        if self.config.debug or gather(folder.exists())[0]:
            return
        if not all(gather(all(local(weight).isfinite().all() for weight in self.weights.values()))):
            self.check_finite({"a weight": math.nan}, "a weight")
        self.progress.log_sizes = self.log.sizes()
        self.progress.eval_metrics = {
            name: float(each) for name, each in self.eval_metrics.items() if isinstance(each, SupportsFloat)
        }
        with writing(folder) as unfinished:
            weights = self.gather_state_dict()
            if self.checkpoint_writer:
                self.checkpoint_writer.write(unfinished, self.progress, weights)
            # A fork that gathers something else, such as smaller or averaged weights, must not resume from that.
            is_plain = type(self).gather_state_dict is BasicTrainer.gather_state_dict
            self.training_state().save(unfinished, weights if is_plain else {})
            if self.world.is_main:
                self.batches.save(unfinished)
            if (extra := self.get_extra_state()) is not NotImplemented:
                save_extra(unfinished, extra, self.world)
        if self.checkpoint_writer and self.progress.updates < len(self.batches):
            tqdm.write(f"Saved {folder}")
            self.checkpoint_writer.keep_newest()

    def finish(self) -> None:
        if self.batches:
            self.save()  # which is done already, unless the run ends before its first update
        self.log.close()
        if self.batches and not self.config.debug:
            weights = {} if self.policy.peft_model else self.gather_state_dict()
            if self.checkpoint_writer:
                print(f"Saved {self.checkpoint_writer.finish(self.progress, weights, self.eval_metrics)}")

    @torch.no_grad()
    def gather_state_dict(self) -> dict[str, Tensor]:
        """The model's weights, or just those that an adapter run trains, on the first worker's CPU, one at a time."""
        named = self.weights if self.policy.peft_model else self.policy.model.state_dict(keep_vars=True)
        # Tied weights stay one tensor, and an offloaded shard is gathered on the device.
        whole: Any = {weight: on_first_host(weight.to(self.world.device)) for weight in dict.fromkeys(named.values())}
        return {name: whole[weight] for name, weight in named.items() if self.world.is_main}

    def get_extra_state(self) -> Any:
        """A fork's own: tensors, numbers and text, in lists and dicts. Every worker is asked at every save."""
        return NotImplemented  # None is a state like any other

    def set_extra_state(self, state: Any) -> None:
        """Called with what `get_extra_state` returned, as a resumed run's `train` begins."""

    def restore_extra_state(self) -> None:
        """Not in `__init__`, since a subclass makes its state after that."""
        if (fresh := self.get_extra_state()) is NotImplemented:
            return
        if type(self).set_extra_state is BasicTrainer.set_extra_state:
            raise UserError(f"{type(self).__name__} defines get_extra_state, so to resume it needs set_extra_state")
        if self.job.checkpoint and (not self.job.is_new or (self.job.checkpoint / EXTRA).exists()):
            self.set_extra_state(load_extra(self.job.checkpoint, fresh))

    # ---- What the sharded trainers change

    @classmethod
    def check(cls, config: DictConfig, model: PreTrainedModel, n_workers: int) -> None:
        """Refuse what cannot work, given the model's skeleton."""

    @classmethod
    def tp_size(cls, config: DictConfig, n_workers: int) -> int:
        return 1

    def shard(self, scorer: Scorer, unit: nn.Module, modules: list[nn.Module]) -> None:
        """Called on each block as it arrives, and last on the scorer, with the modules that are in no block."""

    def rounds_weights(self) -> bool:
        """Whether mixed precision rounds every weight, or like autocast only those of matrix products."""
        return False

    def kept_whole(self, scorer: Scorer, cached_tokens: int = 0) -> AbstractContextManager:
        """Around many forward passes in a row, for which a sharded model is best gathered once."""
        return nullcontext()


class FSDPTrainer(BasicTrainer):
    """Each worker holds a shard of every weight, gradient and optimiser state, and gathers a block to compute it."""

    KEEP_GATHERED_BYTES = math.inf  # a larger model is never gathered whole, even where there is room
    SHARES_ROWS = True

    @classmethod
    def check(cls, config: DictConfig, model: PreTrainedModel, n_workers: int) -> None:
        if "cpu_offload" not in config.trainer:
            raise UserError(f"{cls.__name__} needs its options: add trainer=FSDPTrainer or TensorParallelTrainer")
        if needs_whole_weights(config):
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

        super().sum_gradients()
        if unchecked := {name: weight for name, weight in self.weights.items() if name not in self._checked}:
            self._checked |= check_gradients(unchecked, self.world)
