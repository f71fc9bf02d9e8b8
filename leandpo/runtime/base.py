"""What a trainer inherits besides the algorithm in trainers.py, in a run's order: load, cache, log and save.

These are methods so that a fork can override them. The work itself is done in leandpo/model/ and the files beside this.
"""

import gc
import math
import time
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from omegaconf import DictConfig
from torch import Tensor, nn
from tqdm import tqdm
from transformers import PreTrainedModel

from leandpo import devices
from leandpo.architecture import find_blocks
from leandpo.batching import Batches, MicroBatch, is_online, n_tokens
from leandpo.errors import UserError
from leandpo.examples import Example
from leandpo.logprobs import Scorer
from leandpo.loss_api import Loss, Needs, Responses
from leandpo.loss_config import build_for_model, watch_first_micro_batch
from leandpo.loss_optimizer import LossOptimizer
from leandpo.model import assembly, loading, reward_head
from leandpo.model.adapters import StartAdapters, has_adapter
from leandpo.model.flops import Flops, peak_rate
from leandpo.model.precision import Precision
from leandpo.model.precision_check import check_precision
from leandpo.model.weights import Source
from leandpo.optimizers import build_optimizer
from leandpo.parallel import gather, largest, local
from leandpo.probe import blaming_the_model
from leandpo.progress import progress_of
from leandpo.reference import CachedReference, LiveReference, Reference, moves
from leandpo.runtime import checkpoints, extra_state, reference_cache
from leandpo.runtime.checks import check_unedited
from leandpo.runtime.export import Export
from leandpo.runtime.job import Job, describe_parameters, describe_updates, describe_workers, join_workers
from leandpo.runtime.metrics import Log
from leandpo.runtime.provenance import FROZEN
from leandpo.runtime.reference_cache import ReferenceCache, fill_cache
from leandpo.runtime.shared_sampling import sample_together
from leandpo.sampling import sample_length
from leandpo.whole_batch import gather_responses


class TrainerBase:
    policy: Scorer
    weights: dict[str, nn.Parameter]  # the policy's trained ones, by name
    peft_model: nn.Module | None  # the policy's wrapper, if it has adapters
    reference = Reference()
    frozen_models: Mapping[str, Reference] = {}
    pads_rows = False  # until a policy or reference is loaded that cannot take packed rows
    _export: Export | None = None  # on the worker that writes the checkpoints

    def __init__(self, job: Job) -> None:
        if job.checkpoint:
            job = replace(job, policy=replace(job.policy, resumed=str(job.checkpoint)))
        self.job, self.config = job, job.config
        self.world = join_workers(job.config, self.tp_size(job.config, dist.get_world_size()))
        skeleton = loading.skeleton(job.policy.config(), job.policy.trust_remote_code)
        self.loss = self.load_loss(skeleton)
        if dist.get_world_size() > 1:
            check_unedited(job.config, type(self.loss))
        job.data.watch()
        self.progress = checkpoints.read_progress(job.checkpoint) if job.checkpoint else checkpoints.Progress()
        self.batches = self.make_batches()
        if is_online(job.config) and not self.batches.samples_online:
            raise UserError(f"online.n_samples is set, but {type(self).__name__}.make_batches gives no OnlineBatches")
        self.log = Log(job.config, job.run_dir, self.progress.log_sizes)
        self.eval_metrics: dict[str, float] = {}
        self.flops = Flops.of(skeleton, with_head=self.needs.logps)
        peak = peak_rate(self.world.device, Precision.of_policy(job.config.model).compute)
        self.peak_rate = dist.get_world_size() * peak
        self.world.say(describe_workers(job.config, self.world))
        self.world.say(describe_updates(job.config, self.batches))

        self.frozen_models = {name: self.load_frozen_model(name) for name in job.frozen}
        self.load_policy_and_reference()
        if moves(job.config):
            from leandpo.model.moving_reference import MovingReference

            self.reference = MovingReference(self.reference, self.weights, job.config, lambda: self.progress.updates)
        if self.world.is_main and not job.config.debug:
            self._export = Export(self)
        self.optimizer = build_optimizer(job.config, self.weights.values())
        if job.checkpoint:
            self._resume(job.checkpoint)

    @property
    def needs(self) -> Needs:
        return Needs(self.loss)

    @cached_property
    def loss_optimizer(self) -> LossOptimizer:
        return LossOptimizer(self.loss, self.config, self.world.tp_size * self.world.cp_size)

    # ---- What trainers.py defines

    @abstractmethod
    def make_batches(self) -> Batches: ...
    @abstractmethod
    def deal(self, batch: list[Example], train: bool) -> list[MicroBatch]: ...
    @abstractmethod
    def concatenated_forward(self, examples: list[Example]) -> tuple[Responses, ...]: ...
    @abstractmethod
    def evaluate(self) -> None: ...
    @abstractmethod
    def gather_state_dict(self) -> dict[str, Tensor]: ...

    # ---- What its sharded trainers change

    SHARES_ROWS = False  # whether it takes trainer.cp_size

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

    # ---- For a fork's own state

    def observe_update(self, batch: list[Example], metrics: dict[str, float]) -> None:
        """After each step, with the metrics about to be logged. All but the timings are alike on every worker."""

    def get_extra_state(self) -> Any:
        """Tensors, numbers and text, in lists and dicts. Every worker is asked at every save."""
        return NotImplemented  # None is a state like any other

    def set_extra_state(self, state: Any) -> None:
        """Called with what `get_extra_state` returned, as a resumed run's `train` begins."""

    # ---- Loading

    def load_loss(self, skeleton: PreTrainedModel) -> Loss:
        loss = build_for_model(self.config, skeleton, self.job.tokenizer)
        if loss.trains_classifier and self.world.is_main:
            loss.load_state_dict(reward_head.stored_in(self.job.policy), strict=False)
        loss.to(self.world.loss_device)
        for weight in loss.parameters():
            dist.broadcast(weight.data, src=0)
        if not (self.job.checkpoint or type(loss).__module__.startswith("leandpo.")):  # the tests have checked ours
            watch_first_micro_batch(loss, self.world.loss_device)
        return loss

    def load_frozen_model(self, name: str) -> Reference:
        """It leaves the memory before the next model comes, unless no cache can hold the run's examples."""
        job = replace(self.job, reference=self.job.frozen[name])
        scorer, _ = self.load(job.frozen[name], Precision.of_reference(self.config.model), trainable=False)
        if not self.batches.known_in_advance:
            return LiveReference(scorer)
        folder = reference_cache.folder_for(job, scorer, self.rounds_weights(), type(self), FROZEN + name)
        cache = fill_cache(self, scorer, folder, f"Frozen model {name}")
        del scorer, _
        gc.collect()
        return CachedReference(cache, self.world.loss_device)

    def load_policy_and_reference(self) -> None:
        """The policy starts out as its own reference, so a second model is loaded only where that will not do."""
        job = self.job
        precision, reference_precision = Precision.of_policy(job.config.model), Precision.of_reference(job.config.model)
        is_live = bool(job.config.live_reference or self.needs.vocab_term or not self.batches.known_in_advance)
        is_live |= moves(job.config)
        starts_as_policy = job.reference == job.policy and reference_precision == precision
        policy_serves = starts_as_policy and (has_adapter(job.config) or not is_live)

        if job.reference and not policy_serves:
            scorer, _ = self.load(job.reference, reference_precision, trainable=False)
            if is_live:
                self.reference = LiveReference(scorer)
            self.start_reference(scorer, is_live)
            del scorer, _  # once it is cached, it makes room for the policy
            gc.collect()
        self.policy, self.peft_model = self.load(job.policy, precision, trainable=True)
        self.weights = {name: weight for name, weight in self.policy.model.named_parameters() if weight.requires_grad}
        self.world.say(describe_parameters(job.config, self.policy.model, self.loss))
        if policy_serves:
            if is_live:
                self.reference = StartAdapters(self.policy, self.weights.values())
            self.start_reference(self.policy, is_live)

    def load(self, source: Source, precision: Precision, trainable: bool) -> tuple[Scorer, nn.Module | None]:
        """A model on the devices, and peft's wrapper if it has adapters."""
        job, config, world = self.job, self.config, self.world
        model, wrapper = assembly.load_with_adapter(
            source, precision.weights, config, len(job.tokenizer), trainable, job.trains_new_tokens, world.is_main
        )
        scorer = assembly.scorer_for(model, config, world, precision.compute)
        if self.loss.is_policy_gradient and is_online(config):
            scorer.temperature = config.online.temperature
        blocks = find_blocks(model, config.model.block_name if trainable else None)
        assembly.onto_workers(scorer, blocks, config, trainable, self.shard)
        assembly.probe_on_workers(scorer, job.max_length, world)
        self.pads_rows |= not scorer.packed
        if trainable and config.get("check_precision", True) and not job.checkpoint:
            check_precision(scorer, blocks, job.data.train, world)
        return scorer, wrapper

    def start_reference(self, scorer: Scorer, is_live: bool) -> None:
        if not is_live:
            self.reference = CachedReference(self.cache_reference(scorer), self.world.loss_device)
        if not self.job.checkpoint:
            self.log_samples("reference_samples", scorer)

    def cache_reference(self, scorer: Scorer) -> ReferenceCache:
        folder = reference_cache.folder_for(self.job, scorer, self.rounds_weights(), type(self))
        return fill_cache(self, scorer, folder, "Reference")

    def score_for_cache(self, scorer: Scorer, batch: list[Example], train: bool) -> dict[bytes, np.ndarray]:
        """All workers' entries on the first worker, which writes them, and none on the others."""
        scored = [(micro_batch, scorer(micro_batch.examples)[0]) for micro_batch in self.deal(batch, train)]
        return reference_cache.gather_entries(scored)

    # ---- Around the updates

    def start_update(self) -> float:
        self.reseed()
        if self.batches.started is not None:
            return self.batches.started
        devices.restart_peak_memory(self.world.device)
        return time.perf_counter()

    def end_update(self, batch: list[Example], record: dict[str, float], started: float, caught: Sequence[int]) -> bool:
        """Count and log an update. Returns whether any worker has caught a stop signal."""
        self.progress.updates += 1
        self.progress.examples += len(batch)
        if self.progress.updates == 1:
            self.loss_optimizer.check_not_left_out()
        record |= self.batches.metrics
        record |= self.speed(batch, time.perf_counter() - started)
        peak_memory, n_signals = largest(devices.peak_memory(self.world.device), len(caught))
        record |= {"peak_memory_gb": peak_memory / 1e9, **self.counters()}
        self.observe_update(batch, record)
        self.log.metrics(record, always_show=self.progress.updates in (1, len(self.batches)))
        return n_signals > 0

    def score_whole_batch(self, own: list[MicroBatch]) -> list[Responses]:
        return gather_responses(own, self.concatenated_forward, self.world.loss_device)

    def reseed(self) -> None:
        """From the seed and the update alone: workers agree, and a resumed run draws what an unbroken one would."""
        torch.manual_seed(int(np.random.SeedSequence([self.config.seed, self.progress.updates]).generate_state(1)[0]))

    def check_finite(self, record: dict[str, float], *names: str) -> None:
        for name in names:
            if not math.isfinite(record.get(name, 0)):  # there is no loss where all online samples tie
                raise self._diverged(f"{name} is not finite ({record[name]})")

    def _diverged(self, what: str) -> UserError:
        latest = checkpoints.step_folder(self.job.run_dir, self.progress)
        kept = f"{latest} holds those weights, so do not use it" if latest.exists() else "Those weights were not saved"
        advice = "Start again in a new local_run_dir, with a lower lr or in float32"
        return UserError(f"{what} after {self.progress.updates} updates. {kept}. {advice}")

    # ---- Logging

    def speed(self, batch: list[Example], seconds: float) -> dict[str, float]:
        speed = {"examples_per_second": len(batch) / seconds, "tokens_per_second": sum(map(n_tokens, batch)) / seconds}
        if self.flops:
            # The backward pass costs two forward passes, or one where the base's weights need no gradient.
            passes = (2 if self.peft_model else 3) + self.reference.forward_passes
            rate = passes * self.flops.forward(batch) / seconds
            speed["tflops_per_second"] = rate / 1e12
            if rate <= self.peak_rate:  # or the machine was busy while that was timed
                speed["mfu"] = rate / self.peak_rate
        return speed

    def counters(self) -> dict[str, float]:
        return {"counters/examples": self.progress.examples, "counters/updates": self.progress.updates}

    def progress_bar(self, what: str, total: int, done: int = 0) -> tqdm:
        return progress_of(what, "example", total=total, initial=done, disable=not (self.world.is_main and total))

    def eval_batches(self) -> list[list[Example]]:
        examples, size = self.batches.held_out(self.job.data.eval), self.config.eval_batch_size
        return [examples[start : start + size] for start in range(0, len(examples), size)]

    def end_evaluation(self, metrics: dict[str, float]) -> None:
        self.eval_metrics = metrics = {**metrics, **self.batches.metrics}
        self.check_finite(metrics, "loss/eval")
        self.log.metrics(metrics | self.counters(), always_show=True)
        self.log_samples("policy_samples", self.policy)

    def log_samples(self, table: str, scorer: Scorer) -> None:
        prompts = [example.prompt for example in islice(self.job.data.eval, self.config.n_eval_model_samples)]
        if self.config.sample_during_eval and prompts and not self.needs.classifier:
            texts = [str(self.job.tokenizer.decode(prompt)) for prompt in prompts]
            self.log.samples(table, self.progress.examples, texts, self.get_batch_samples(scorer, prompts))

    @torch.no_grad()
    def get_batch_samples(self, scorer: Scorer, prompts: list[list[int]]) -> list[str]:
        tokenizer, size = self.job.tokenizer, self.config.eval_batch_size
        self.reseed()
        samples: list[list[int]] = []
        n_new = sample_length(self.job.data.longest_response, self.job.max_length)
        for start in range(0, len(prompts), size):
            batch = prompts[start : start + size]
            draws = torch.rand(len(batch), 1, n_new, dtype=torch.float64)
            with blaming_the_model("set sample_during_eval=false, as this model's generate method fails"):
                samples += [each.tokens for (each,) in sample_together(self, scorer, batch, draws)]
        return [str(tokenizer.decode(tokens, skip_special_tokens=True)) for tokens in samples]

    # ---- Saving and resuming

    def save(self) -> None:
        if self.config.debug:
            return
        run_dir, progress = self.job.run_dir, self.progress
        if not all(gather(all(local(weight).isfinite().all() for weight in self.weights.values()))):
            raise self._diverged("the weights are not finite")
        progress.log_sizes = self.log.sizes()
        with checkpoints.writing(checkpoints.step_folder(run_dir, progress)) as folder:
            state = self.gather_state_dict()
            exported = (self._export or Export(self)).write(self, state, folder) if self.world.is_main else set()
            exported, more = gather(exported)[0], self._more_state()
            checkpoints.save_training_state(folder, self.weights, self.optimizer, self.loss, exported, more)
            extra_state.save(folder, self.get_extra_state(), self.world)
        if self.world.is_main and progress.updates < len(self.batches):
            tqdm.write(f"Saved {checkpoints.step_folder(run_dir, progress)}")
            checkpoints.keep_newest(run_dir, self.config.keep_checkpoints)

    def _resume(self, checkpoint: Path) -> None:
        # Earlier releases did not train a loss's parameters, so their optimiser may have to start now.
        if any(name.startswith("loss_optimizer.") for name in checkpoints.stored_names(checkpoint)):
            self.loss_optimizer.make_state()
        own_code, more = self.job.policy.trust_remote_code, self._more_state()
        checkpoints.load_training_state(checkpoint, self.weights, self.optimizer, self.loss, own_code, more)
        self.world.say(f"Resuming from {checkpoint}")

    def _more_state(self) -> dict[str, Tensor]:
        moved = getattr(self.reference, "moved_weights", {})
        return {f"reference.{name}": weight.detach() for name, weight in moved.items()} | self.loss_optimizer.state()

    def finish(self) -> None:
        if self.config.debug or not self.batches:
            return
        state = None if self.peft_model else self.gather_state_dict()
        if self._export:
            folder = checkpoints.step_folder(self.job.run_dir, self.progress)
            self._export.card.write(folder, self.progress, self.eval_metrics)
        if self.world.is_main:
            print(f"Saved {checkpoints.make_final(self.job.run_dir, self.progress, state, self.eval_metrics)}")
