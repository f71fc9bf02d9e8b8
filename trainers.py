"""The training loop, and the three ways to spread it over workers.

BasicTrainer holds all of the training. Read `update` first: it deals a global batch, calls `concatenated_forward` and
the loss on each micro-batch, and steps. FSDPTrainer and TensorParallelTrainer only change where the weights live.
"""

import gc
import math
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import transformers
from omegaconf import DictConfig
from torch import Tensor, nn
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    MixedPrecisionPolicy,
    OffloadPolicy,
    register_fsdp_forward_method,
)
from torch.distributed.tensor import DTensor
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

from leandpo import adapters, checkpoints, devices, models, reference, tensor_parallel
from leandpo.batching import MicroBatch, Schedule, deal, n_tokens
from leandpo.casting import weights_as, with_weights_as
from leandpo.errors import UserError
from leandpo.examples import Example
from leandpo.flops import Flops, peak_rate
from leandpo.head import Logits
from leandpo.job import Job, Precision, describe_workers, run_length
from leandpo.launch import catching_stop_signals
from leandpo.logprobs import Scorer
from leandpo.losses import Columns, Responses, build_loss
from leandpo.losses import preference_loss as preference_loss  # forks import it from here
from leandpo.metrics import Log, Means
from leandpo.older_libraries import fully_shard
from leandpo.optimizers import NEED_WHOLE_WEIGHTS, build_optimizer, learning_rate
from leandpo.packing import by_example, by_response, to_device
from leandpo.parallel import World, gather, global_norm, largest, local, reshard
from leandpo.precision_check import check_precision
from leandpo.sampling import longest_sample
from leandpo.sources import Source


class BasicTrainer:
    """Every worker holds the whole model."""

    pads_rows = False  # until a policy or reference is loaded that cannot take packed rows

    def __init__(self, job: Job) -> None:
        self.job, self.config = job, job.config
        config, data = job.config, job.data
        self.world = World.join(self.tp_size(config, dist.get_world_size()), config.worker_timeout_secs)
        devices.set_up(self.world.device, tf32=config.model.get("tf32", True))
        self.world.check_links(seconds=max(60, config.worker_timeout_secs / 60))
        self.world.say(describe_workers(config, self.world))
        self.loss = build_loss(config.loss).to(self.world.device)
        self.schedule = Schedule(len(data.train), run_length(config, len(data.train)), config.batch_size, config.seed)
        self.progress = checkpoints.read_progress(job.checkpoint) if job.checkpoint else checkpoints.Progress()
        self.log = Log(config, job.run_dir, self.progress.log_sizes)
        self.eval_metrics: dict[str, float] = {}
        self.flops = Flops.of(models.skeleton(job.policy.config(), job.policy.trust_remote_code))
        self.peak_rate = dist.get_world_size() * peak_rate(self.world.device, Precision.of_policy(config.model).compute)

        self.policy: Scorer
        self.weights: dict[str, nn.Parameter]  # those that are trained
        self.peft_model: Any  # the policy's wrapper, if it has adapters
        # The reference is one of these three, or there is none.
        self.reference_cache: reference.ReferenceCache | None = None
        self.reference_model: Scorer | None = None
        self.start_adapters: list[Tensor] | None = None
        self.load_policy_and_reference()

        self.optimizer = build_optimizer(config, self.weights.values())
        if job.checkpoint:
            own_code = job.policy.trust_remote_code
            checkpoints.load_training_state(job.checkpoint, self.weights, self.optimizer, self.loss, own_code)
            self.world.say(f"Resuming from {job.checkpoint}")

    # ---- Training

    def train(self) -> None:
        config, progress = self.config, self.progress
        if progress.evaluation_due or (progress.updates == 0 and (config.do_first_eval or not self.schedule)):
            self.evaluate()
        bar = self.progress_bar("Training", self.schedule.n_examples, progress.examples)
        with bar, catching_stop_signals() as caught:
            for indices in islice(self.schedule, progress.updates, None):
                must_stop = self.update([self.job.data.train[index] for index in indices], caught)
                bar.update(len(indices))
                passed_a_multiple = progress.examples % config.eval_every < len(indices)
                progress.evaluation_due = passed_a_multiple or progress.examples == self.schedule.n_examples
                if progress.evaluation_due or must_stop:
                    self.save()  # first, so that an evaluation that runs out of memory loses nothing
                if must_stop:
                    self.log.close()
                    self.world.say(f"Stopped. To go on, repeat the command with local_run_dir={self.job.run_dir}")
                    sys.exit(128 + (caught[0] if caught else signal.SIGTERM))
                if progress.evaluation_due:
                    self.evaluate()
        self.finish()
        self.log.close()

    def update(self, batch: list[Example], caught_signals: Sequence[int] = ()) -> bool:
        """One optimiser step on a global batch. Returns whether any worker was asked to stop."""
        started, progress = time.perf_counter(), self.progress
        devices.restart_peak_memory(self.world.device)
        self.reseed()
        means = Means("train")
        for micro_batch, columns in self.micro_batches(batch, train=True):
            losses, metrics = self.get_batch_metrics(micro_batch.examples, columns)
            # One weight for every example, whichever worker or micro-batch has it, and in a short last batch too.
            self.add_gradients(losses.sum() * (0.0 if micro_batch.is_filler else 1 / self.schedule.full_batch_size))
            means.add(metrics, micro_batch.is_filler)
        for weight in self.weights.values():
            if weight.grad is None:  # such as an expert that got no token here
                weight.grad = torch.zeros_like(weight)
        self.sum_gradients()
        grad_norm = self.clip_gradient()

        # The update's one read of the device comes before the step, so that a broken one is never applied.
        record = means.read(grad_norm=grad_norm, stop=torch.full_like(grad_norm, len(caught_signals)))
        must_stop = record.pop("stop") > 0
        self.check_finite(record, "loss/train", "grad_norm")
        rate = learning_rate(self.config, progress.updates, len(self.schedule))
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self.optimizer.step()
        self.optimizer.zero_grad()

        progress.updates += 1
        progress.examples += len(batch)
        record |= {"lr": rate, **self.speed(batch, time.perf_counter() - started)}
        record["peak_memory_gb"] = largest(devices.peak_memory(self.world.device)) / 1e9
        self.log.metrics(record | self.counters(), always_show=progress.examples == self.schedule.n_examples)
        return must_stop

    def micro_batches(self, batch: list[Example], train: bool) -> Iterator[tuple[MicroBatch, Columns]]:
        """This worker's share of a global batch, with the columns that the loss reads."""
        device, own = self.world.device, self.deal(batch, train)
        columns = {key: to_device([e.columns[key] for e in batch], device, torch.float32) for key in batch[0].columns}
        self.loss.train(train)
        if hasattr(self.loss, "batch_columns"):
            with torch.no_grad():
                columns |= self.loss.batch_columns(*self.score_whole_batch(own), columns)  # type: ignore[operator]
        adapters.set_dropout(self.policy, train)  # only while the caller works on these micro-batches
        for micro_batch in own:
            positions = to_device(micro_batch.positions, device)
            yield micro_batch, {key: values[positions] for key, values in columns.items()}
        adapters.set_dropout(self.policy, False)

    def deal(self, batch: list[Example], train: bool) -> list[MicroBatch]:
        rounds = self.config.gradient_accumulation_steps if train else 1
        max_tokens = self.config.get("micro_batch_tokens")
        return deal(batch, self.world.dp_rank, self.world.dp_size, rounds, max_tokens, self.pads_rows)

    def get_batch_metrics(self, examples: list[Example], columns: Columns) -> tuple[Tensor, Columns]:
        """A micro-batch's losses and metrics, each [B]."""
        return self.loss.evaluate(*self.concatenated_forward(examples), columns)

    def concatenated_forward(self, examples: list[Example]) -> tuple[Responses, Responses]:
        """Score the chosen and the rejected responses in one pass, which computes each prompt once."""
        vocab_term: Any = getattr(self.loss, "vocab_term", None)
        reference_logps, reference_logits = self.score_with_reference(examples, keep_logits=vocab_term is not None)
        logps, terms = self.policy(examples, vocab_term, reference_logits)  # [n] over all response tokens
        mask = torch.ones_like(logps, dtype=torch.bool)
        fields = {"logps": logps, "mask": mask, "reference_logps": reference_logps, "vocab_term": terms}
        padded = {name: by_response(values, examples) for name, values in fields.items() if values is not None}
        # Where an example has one response, as in SFT, the two sides are the same.
        chosen, rejected = (Responses(**{name: values[side] for name, values in padded.items()}) for side in (0, -1))
        return chosen, rejected

    @torch.no_grad()
    def score_with_reference(self, examples: list[Example], keep_logits: bool) -> tuple[Tensor | None, Logits | None]:
        if self.reference_cache is not None:
            return to_device(self.reference_cache.read(examples), self.world.device, torch.float32), None
        if self.reference_model is not None:
            return self.reference_model(examples, keep_logits=keep_logits)
        if self.start_adapters is not None:
            with adapters.as_at_start(self.policy, list(self.weights.values()), self.start_adapters):
                return self.policy(examples, keep_logits=keep_logits)
        return None, None

    def add_gradients(self, loss: Tensor) -> None:
        loss.backward()

    def sum_gradients(self) -> None:
        if self.world.dp_size > 1:
            for transfer in [dist.all_reduce(weight.grad, async_op=True) for weight in self.weights.values()]:
                transfer.wait()

    @torch.no_grad()
    def clip_gradient(self) -> Tensor:
        """Returns the global norm before clipping."""
        gradients = [weight.grad for weight in self.weights.values() if weight.grad is not None]
        norm = global_norm(gradients)
        if self.config.max_grad_norm is not None:
            scale = (self.config.max_grad_norm / (norm + 1e-6)).clamp(max=1)
            torch._foreach_mul_([local(gradient) for gradient in gradients], scale)
        return to_device(norm, self.world.device, torch.float32) if norm.is_cpu else norm

    def check_finite(self, record: dict[str, float], *names: str) -> None:
        for name in names:
            if not math.isfinite(record[name]):
                where = f"after {self.progress.updates} updates, and nothing of it was applied or saved"
                raise UserError(f"{name} is not finite ({record[name]}) {where}. Try a lower lr, or float32")

    def reseed(self) -> None:
        """From the seed and the update alone: workers agree, and a resumed run draws what an unbroken one would."""
        torch.manual_seed(int(np.random.SeedSequence([self.config.seed, self.progress.updates]).generate_state(1)[0]))

    def speed(self, batch: list[Example], seconds: float) -> dict[str, float]:
        speed = {"examples_per_second": len(batch) / seconds, "tokens_per_second": sum(map(n_tokens, batch)) / seconds}
        if self.flops:
            # The backward pass costs two forward passes, or one where the base's weights need no gradient.
            is_live = self.reference_model is not None or self.start_adapters is not None
            rate = ((2 if self.peft_model else 3) + is_live) * self.flops.forward(batch) / seconds
            speed |= {"tflops_per_second": rate / 1e12, "mfu": rate / self.peak_rate}
        return speed

    def counters(self) -> dict[str, float]:
        return {"counters/examples": self.progress.examples, "counters/updates": self.progress.updates}

    def progress_bar(self, what: str, total: int, done: int = 0) -> tqdm:
        every = 0.1 if sys.stdout.isatty() else 30.0  # a log file keeps every line
        hidden = not (self.world.is_main and total)
        return tqdm(desc=what, total=total, initial=done, unit="ex", file=sys.stdout, mininterval=every, disable=hidden)

    # ---- For losses that see the whole batch, such as KTO

    def score_whole_batch(self, own: list[MicroBatch]) -> list[Responses]:
        """The chosen and rejected responses of all workers' micro-batches, in the global batch's order."""
        scored = {}  # by position: for each side, each field's row
        for micro_batch in own:
            sides = self.concatenated_forward(micro_batch.examples)
            fields = [{name: value.cpu() for name, value in vars(side).items() if value is not None} for side in sides]
            for row, position in enumerate([] if micro_batch.is_filler else micro_batch.positions):
                scored[position] = [{name: value[row].clone() for name, value in side.items()} for side in fields]
        everyones = {position: sides for part in gather(scored) for position, sides in part.items()}
        whole = []
        for rows in zip(*(everyones[position] for position in sorted(everyones)), strict=True):
            padded = {name: pad_sequence([row[name] for row in rows], batch_first=True) for name in rows[0]}
            whole.append(Responses(**{name: values.to(self.world.device) for name, values in padded.items()}))
        return whole

    # ---- Evaluation

    def eval_batches(self) -> list[list[Example]]:
        examples, size = list(self.job.data.eval), self.config.eval_batch_size
        return [examples[start : start + size] for start in range(0, len(examples), size)]

    @torch.no_grad()
    def evaluate(self) -> None:
        if not self.job.data.eval:
            return
        self.reseed()
        means = Means("eval")
        for batch in self.eval_batches():
            for micro_batch, columns in self.micro_batches(batch, train=False):
                means.add(self.get_batch_metrics(micro_batch.examples, columns)[1], micro_batch.is_filler)
        self.eval_metrics = means.read()
        self.check_finite(self.eval_metrics, "loss/eval")
        self.log.metrics(self.eval_metrics | self.counters(), always_show=True)
        self.log_samples("policy_samples", self.policy)

    def log_samples(self, table: str, scorer: Scorer) -> None:
        prompts = [example.prompt for example in islice(self.job.data.eval, self.config.n_eval_model_samples)]
        if self.config.sample_during_eval and prompts:
            texts = [self.job.tokenizer.decode(prompt) for prompt in prompts]
            self.log.samples(table, self.progress.examples, texts, self.get_batch_samples(scorer, prompts))

    @torch.no_grad()
    def get_batch_samples(self, scorer: Scorer, prompts: list[list[int]]) -> list[str]:
        """Every worker draws the same samples. That takes no longer than a share would, and keeps them in step."""
        config, tokenizer = self.config, self.job.tokenizer
        self.reseed()
        samples: list[list[int]] = []
        for start in range(0, len(prompts), config.eval_batch_size):
            part = prompts[start : start + config.eval_batch_size]
            samples += scorer.sample(tokenizer, part, config.max_length)
        return [tokenizer.decode(tokens, skip_special_tokens=True) for tokens in samples]

    # ---- The reference

    def load_policy_and_reference(self) -> None:
        """The policy starts out as its own reference, so a second model is loaded only where that will not do."""
        job, model = self.job, self.config.model
        is_live = self.config.live_reference or hasattr(self.loss, "vocab_term")
        is_policy = job.reference == job.policy and Precision.of_reference(model) == Precision.of_policy(model)
        if job.reference and (not is_policy or (is_live and self.config.adapter.name == "none")):
            self.reference_model, _ = self.load(job.reference, Precision.of_reference(model), trainable=False)
            self.start_reference(self.reference_model, is_live)
            if not is_live:
                self.reference_model = None
                gc.collect()
            is_policy = False

        self.policy, self.peft_model = self.load(job.policy, Precision.of_policy(model), trainable=True)
        self.weights = {name: weight for name, weight in self.policy.model.named_parameters() if weight.requires_grad}
        if is_policy:
            self.start_reference(self.policy, is_live)
            if is_live:
                self.start_adapters = [local(weight.detach()).clone() for weight in self.weights.values()]

    def start_reference(self, scorer: Scorer, is_live: bool) -> None:
        if not is_live:
            self.reference_cache = self.cache_reference(scorer)
        if not self.job.checkpoint:
            self.log_samples("reference_samples", scorer)

    @torch.no_grad()
    def cache_reference(self, scorer: Scorer) -> reference.ReferenceCache:
        """Score whatever the run will use and the cache lacks.

        It goes by the run's own micro-batches: they fit in memory, they round as the policy's first pass will, and
        they come out the same if a resumed run has to compute them again.
        """
        job, config = self.job, self.config
        identity = (config.run_info.fingerprints.reference, len(job.tokenizer), transformers.__version__)
        adapter = (
            config.adapter.name == "qlora",
            bool(job.reference and job.reference.adapter) and config.adapter.name,
        )
        precision = (Precision.of_reference(config.model), self.rounds_weights(), self.world.device.type)
        tf32 = ["tf32"] if scorer.compute_dtype == torch.float32 and devices.uses_tf32(self.world.device) else []
        folder = reference.cache_folder(job.cache_dir, identity, adapter, precision, *tf32)
        # One view for all workers, while other runs may be writing. Over NFS a look would also hide files to come.
        files = gather(reference.cache_files(folder) if self.world.is_main else [])[0]
        first_epoch = replace(self.schedule, n_examples=min(self.schedule.n_examples, len(job.data.train)))
        batches = chain(
            ((batch, False) for batch in self.eval_batches()),
            (([job.data.train[index] for index in indices], True) for indices in first_epoch),
        )
        with self.progress_bar("Reference", len(job.data.eval) + first_epoch.n_examples) as bar:
            n_computed = reference.fill(folder, files, batches, partial(self.score_for_cache, scorer), bar.update)
        self.world.say(f"Reference log-probabilities: {n_computed} examples computed, any others were cached.")
        return reference.ReferenceCache(gather(files)[0])

    def score_for_cache(self, scorer: Scorer, batch: list[Example], train: bool) -> dict[bytes, np.ndarray]:
        """All workers' entries on the first worker, which writes them, and none on the others."""
        scored = [(micro_batch, scorer(micro_batch.examples)[0]) for micro_batch in self.deal(batch, train)]
        entries = {
            reference.example_key(example): values.numpy()
            for micro_batch, logps in scored
            if not micro_batch.is_filler
            for example, values in zip(micro_batch.examples, by_example(logps.cpu(), micro_batch.examples), strict=True)
        }
        everyones = {key: values for part in gather(entries) for key, values in part.items()}
        if not all(np.isfinite(values).all() for values in everyones.values()):
            raise UserError("the reference's log-probabilities are not finite: check its weights and its precision")
        return everyones if self.world.is_main else {}

    # ---- Loading and saving

    def load(self, source: Source, precision: Precision, trainable: bool) -> tuple[Scorer, Any]:
        """A model on the devices, and peft's wrapper if it has adapters. No worker's device ever holds it unsharded."""
        config, world = self.config, self.world
        model = models.load_model(source, precision.weights, len(self.job.tokenizer), read_weights=world.is_main)
        peft_model = None
        if config.adapter.name != "none" and (trainable or source.adapter):
            torch.manual_seed(config.seed)
            peft_model = adapters.add_adapter(model, config.adapter, source.adapter, self.job.trains_new_tokens)
        elif source.adapter and world.is_main:
            model = adapters.merge_adapter(model, source.adapter).requires_grad_()
        if not trainable:
            model.requires_grad_(False)

        scorer = Scorer(model, world.device, precision.compute)
        blocks = models.find_blocks(model, config.model.block_name if trainable else None)
        rest = models.outside(model, blocks)
        for block in blocks:
            models.receive(block.modules(), world.device)
            if config.adapter.name == "qlora":
                adapters.quantize(block, precision.compute)
            if config.get("compile"):
                block.forward = torch.compile(block.forward, dynamic=True)  # type: ignore[method-assign]
            if config.activation_checkpointing and trainable:
                models.recompute_in_backward(block)
            self.shard(scorer, block, list(block.modules()))
        models.receive(rest, world.device)
        self.shard(scorer, scorer, rest)

        reason = next(filter(None, gather(scorer.probe(config.max_length))), None)
        reshard(scorer)  # a pass that failed leaves a block gathered
        if reason:
            world.say(scorer.use_padded_rows(reason))
            self.pads_rows = True
        else:
            scorer.use_packed_rows()
        if trainable and config.get("check_precision", True) and not self.job.checkpoint:
            check_precision(scorer, blocks, self.job.data.train, world)
        return scorer, peft_model

    def save(self) -> None:
        if self.config.debug:
            return
        job, progress = self.job, self.progress
        if not all(gather(all(local(weight).isfinite().all() for weight in self.weights.values()))):
            raise UserError(f"the weights are not finite after update {progress.updates}, and were not saved: lower lr")
        progress.log_sizes = self.log.sizes()
        with checkpoints.writing(checkpoints.step_folder(job.run_dir, progress)) as folder:
            state = self.gather_state_dict()
            exported = gather(self._export(state, folder) if self.world.is_main else set())[0]
            checkpoints.save_training_state(folder, self.weights, self.optimizer, self.loss, exported)
        if self.world.is_main and progress.examples < self.schedule.n_examples:
            tqdm.write(f"Saved {checkpoints.step_folder(job.run_dir, progress)}")
            checkpoints.keep_newest(job.run_dir, self.config.keep_checkpoints)

    def _export(self, state: dict[str, Tensor], folder: Path) -> set[str]:
        """Write what other tools open. Returns the trained weights that a resumed run can read from it."""
        job = self.job
        if self.peft_model:
            adapters.save_adapter(self.peft_model, state, folder, job.policy.base)
        else:
            model_config = self.policy.model.config
            checkpoints.export_model(folder, model_config, state, job.tokenizer, job.policy.trust_remote_code)
        job.tokenizer.save_pretrained(folder)
        is_quantized = self.config.adapter.name == "qlora"
        checkpoints.write_info(folder, self.progress, job.policy, self.policy.compute_dtype if is_quantized else None)
        # A fork that gathers something else, such as smaller or averaged weights, must not resume from that.
        if type(self).gather_state_dict is not BasicTrainer.gather_state_dict:
            return set()
        return checkpoints.exported_exactly(folder, state, job.policy.trust_remote_code)

    def finish(self) -> None:
        if self.config.debug or not self.schedule:
            return
        state = None if self.peft_model else self.gather_state_dict()
        if self.world.is_main:
            print(f"Saved {checkpoints.make_final(self.job.run_dir, self.progress, state, self.eval_metrics)}")

    @torch.no_grad()
    def gather_state_dict(self) -> dict[str, Tensor]:
        """The model's weights, or just those that an adapter run trains, on the first worker's CPU, one at a time."""
        named = self.weights if self.peft_model else self.policy.model.state_dict(keep_vars=True)
        whole = {}
        for weight in dict.fromkeys(named.values()):  # tied weights stay one tensor
            gathered = weight.to(self.world.device)  # an offloaded slice is gathered on the device
            gathered = gathered.full_tensor() if isinstance(gathered, DTensor) else gathered
            if self.world.is_main:
                whole[weight] = gathered.detach().cpu().contiguous()
        return {name: whole[weight] for name, weight in named.items() if self.world.is_main}

    # ---- What the sharded trainers change

    @classmethod
    def check(cls, config: DictConfig, model: Any, n_workers: int) -> None:
        """Refuse what cannot work, given the model's skeleton."""

    @classmethod
    def tp_size(cls, config: DictConfig, n_workers: int) -> int:
        return 1

    def shard(self, scorer: Scorer, unit: nn.Module, modules: list[nn.Module]) -> None:
        """Called on each block as it arrives, and last on the scorer, with the modules that are in no block."""

    def rounds_weights(self) -> bool:
        """Whether mixed precision rounds every weight, or like autocast only those of matrix products."""
        return False


class FSDPTrainer(BasicTrainer):
    """Each worker holds a slice of every weight, gradient and optimiser state, and gathers a block to compute it."""

    KEEP_GATHERED_BYTES = math.inf  # a larger model is never gathered whole, even where there is room

    @classmethod
    def check(cls, config: DictConfig, model: Any, n_workers: int) -> None:
        if config.optimizer in NEED_WHOLE_WEIGHTS:
            raise UserError(f"optimizer={config.optimizer} cannot step on sharded weights: use trainer=BasicTrainer")

    def shard(self, scorer: Scorer, unit: nn.Module, modules: list[nn.Module]) -> None:
        is_mixed = scorer.compute_dtype != torch.float32
        methods = ["forward", "probe", "sample"] if unit is scorer else ["forward"]
        if not self.needs_fsdp():
            for name in methods if is_mixed else []:
                setattr(unit, name, with_weights_as(getattr(unit, name), modules, scorer.compute_dtype))
            return
        offload = self.config.trainer.cpu_offload
        sharded = fully_shard(
            unit,
            mesh=self.world.mesh["dp"],
            reshard_after_forward=True,  # the root too: left gathered, it would go stale when its slices are replaced
            mp_policy=MixedPrecisionPolicy(
                scorer.compute_dtype if is_mixed else None, reduce_dtype=torch.float32, cast_forward_inputs=False
            ),
            offload_policy=CPUOffloadPolicy(pin_memory=self.world.device.type == "cuda")
            if offload
            else OffloadPolicy(),
        )
        sharded.set_gradient_divide_factor(1.0)  # a sum, as the losses are already divided by the batch size
        sharded.set_force_sum_reduction_for_comms(True)
        for name in methods[1:]:
            register_fsdp_forward_method(unit, name)

    def needs_fsdp(self) -> bool:
        """One worker has nothing to shard. It only rounds the weights as FSDP would, without FSDP's copies of them."""
        is_extended = type(self).shard is not FSDPTrainer.shard  # a subclass's `shard` may count on FSDP's modules
        return self.world.dp_size > 1 or self.config.trainer.cpu_offload or is_extended

    def rounds_weights(self) -> bool:
        precision = Precision.of_reference(self.config.model)
        return precision.compute != precision.weights or (
            precision.compute != torch.float32 and self.config.adapter.name != "none"
        )

    def add_gradients(self, loss: Tensor) -> None:
        """To add to an offloaded gradient, FSDP waits for the device at every weight. So it is given none to add to."""
        earlier = {}
        for weight in self.weights.values() if self.config.trainer.cpu_offload else []:
            if weight.grad is not None:
                earlier[weight], weight.grad = weight.grad, None
        loss.backward()
        for weight, gradient in earlier.items():
            if weight.grad is not None:
                local(gradient).add_(local(weight.grad))
            weight.grad = gradient

    def sum_gradients(self) -> None:
        """FSDP has done it during the backward pass."""

    def cache_reference(self, scorer: Scorer) -> reference.ReferenceCache:
        with self.kept_whole(scorer):
            return super().cache_reference(scorer)

    def get_batch_samples(self, scorer: Scorer, prompts: list[list[int]]) -> list[str]:
        n_at_once, width = min(len(prompts), self.config.eval_batch_size), max(map(len, prompts), default=0)
        n_cached = n_at_once * longest_sample(width, self.config.max_length)
        cache = n_cached * models.cached_per_token(scorer.model.config) * scorer.compute_dtype.itemsize
        with self.kept_whole(scorer, reserved=cache // self.world.tp_size) as is_whole:
            if self.needs_fsdp() and not is_whole:
                self.world.say("Sampling gathers the model for each token, slowly. sample_during_eval=false skips it.")
            return super().get_batch_samples(scorer, prompts)

    @contextmanager
    def kept_whole(self, scorer: Scorer, reserved: int = 0) -> Iterator[bool]:
        """For many forward passes in a row: gather and round the weights once, if they fit in half the free memory."""
        size = sum(p.numel() * min(p.element_size(), scorer.compute_dtype.itemsize) for p in scorer.parameters())
        free = min(gather(devices.free_memory(self.world.device, dist.get_world_size()))) - reserved
        if size / self.world.tp_size > min(free / 2, self.KEEP_GATHERED_BYTES):
            yield False
        elif self.needs_fsdp():
            reshard(scorer, after_each_forward=False)
            yield True
            reshard(scorer)
        else:
            with weights_as(list(scorer.modules()), scorer.compute_dtype):
                yield True


class TensorParallelTrainer(FSDPTrainer):
    """Groups of `tp_size` workers split each layer and share a batch. The groups are FSDP-sharded among themselves."""

    @classmethod
    def check(cls, config: DictConfig, model: Any, n_workers: int) -> None:
        super().check(config, model, n_workers)
        if config.adapter.name == "qlora":
            raise UserError(
                "4-bit weights cannot be split by tensor parallelism: use trainer=FSDPTrainer or adapter=lora"
            )
        if config.get("compile"):
            raise UserError("compile=true does not work with tensor parallelism: use trainer=FSDPTrainer")
        size = cls.tp_size(config, n_workers)
        if type(size) is not int or size < 1 or n_workers % size:
            raise UserError(f"trainer.tp_size={size} does not divide the number of workers, which is {n_workers}")
        tensor_parallel.check_plan(model, size)

    @classmethod
    def tp_size(cls, config: DictConfig, n_workers: int) -> int:
        return n_workers if config.trainer.tp_size is None else config.trainer.tp_size

    def shard(self, scorer: Scorer, unit: nn.Module, modules: list[nn.Module]) -> None:
        tensor_parallel.split_layers(scorer.model, modules, self.world.mesh["tp"])
        super().shard(scorer, unit, modules)
