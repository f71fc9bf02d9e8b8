"""A train.py command on fake H100s, as its first worker would run it: the start, three updates and an evaluation.

Each rehearsal needs a process of its own.
"""

import io
import multiprocessing
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import bitsandbytes  # noqa: F401  # first, or it would look for its CUDA library
import hydra
import numpy as np
import torch
import torch.distributed as dist
import transformers
from omegaconf import OmegaConf
from torch.testing._internal.distributed.fake_pg import FakeStore

import train
from benchmarks.harness import compose
from leandpo import parallel, probe, sampling
from leandpo.batching import Schedule, n_tokens
from leandpo.data.prepared import PreparedData
from leandpo.examples import Example
from leandpo.model import loading, precision
from leandpo.model.precision import Precision, has_exact_keys
from leandpo.runtime import dry_run, launch
from leandpo.runtime.checks import check_config
from leandpo.runtime.job import Job
from rehearsal import fake_cuda, stand_ins
from rehearsal.meter import Meter, Phase

CARDS_COMMAND = ["model=pythia28", "datasets=[hh]", "loss=dpo", "trainer=FSDPTrainer"]
LLAMA = "model=llama3-8b loss=dpo trainer=FSDPTrainer sample_during_eval=false batch_size=8 eval_batch_size=8"
MIXED, FROZEN = "model.fsdp_policy_mp=bfloat16", "model.policy_dtype=bfloat16"
LONG = f"{MIXED} n_workers=8 activation_checkpointing=true batch_size=2 eval_batch_size=2"
# Where the dry run's memory has to agree with the meter's: the overrides, and the examples' length.
MEMORY_RUNS: dict[str, tuple[list[str], int | None]] = {
    name: ([*LLAMA.split(), *more.split(), f"max_length={length}"], length)
    for name, more, length in [
        ("full", f"{MIXED} n_workers=8", 2048),
        ("LoRA", f"{FROZEN} adapter=lora n_workers=4", 2048),
        ("QLoRA", f"{FROZEN} adapter=qlora gradient_accumulation_steps=4", 1024),
        ("checkpointed", f"{MIXED} n_workers=4 activation_checkpointing=true", 2048),
        ("32k tokens", f"{MIXED} n_workers=8 activation_checkpointing=true", 32768),
        ("128k tokens", f"{LONG} trainer.cp_size=8", 131072),
        ("128k tokens, offloaded", f"{LONG} trainer.cp_size=4 activation_offload=true", 131072),
    ]
}
MEMORY_RUNS["Qwen3.5"] = ["experiment=qwen35_dpo_lora", "sample_during_eval=false", "max_length=256"], 256
MEMORY_TOLERANCE = 0.10


@dataclass
class Rehearsal:
    config: Any
    plan: dry_run.Plan  # the dry run's, for the same command without sampling
    phases: list[Phase]
    micro_batches: int  # the most in an update
    useful_flops: float  # of the median batch's forward pass
    has_exact_keys: bool  # so that a quarter of each block's products are in float32

    def named(self, name: str) -> list[Phase]:
        return [phase for phase in self.phases if phase.name == name]

    @property
    def peak_memory_gb(self) -> float:
        """Leaves out the start, the reference pass and sampling, which use spare memory where there is some."""
        names = ["update"] if self.config.sample_during_eval else ["update", "evaluation"]
        return max(phase.peak for phase in self.phases if phase.name in names) / 1e9

    def faults(self) -> list[str]:
        """A wrong device, dtype or argument has raised by now, and so has a fall back to padded rows."""
        faults = []
        is_mixed = Precision.of_policy(self.config.model).compute != torch.float32
        for update in self.named("update"):
            if update.waits > 1:
                faults.append(f"the host waits for the device {update.waits} times in an update")
            # Offloaded gradients have to arrive before the host can use them.
            if update.event_waits > self.micro_batches * self.config.trainer.get("cpu_offload", False):
                faults.append(f"the host waits for {update.event_waits} events in an update")
            if is_mixed and update.float32_flops > (0.01 + 0.25 * self.has_exact_keys) * update.flops:
                faults.append("a bfloat16 update multiplies in float32")
        return list(dict.fromkeys(faults))


def in_own_process(overrides: Sequence[str], plant: Callable[[], None] | None = None, **options: Any) -> Rehearsal:
    """`plant` may put a fault into that process first."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "trainers", "peft"])
    with ProcessPoolExecutor(1, context, initializer=plant) as process:
        return process.submit(_rehearse_or_fail, overrides, options).result()


def _rehearse_or_fail(overrides: Sequence[str], options: dict[str, Any]) -> Rehearsal:
    try:
        return rehearse(overrides, **options)
    except Exception as error:  # some of torch's cannot be sent to another process
        raise RuntimeError(f"{type(error).__name__}: {error}") from error


def rehearse(
    overrides: Sequence[str],
    layers: int | None = None,
    length: int | None = None,
    hh: str | None = None,
    n_batches: int = 3,
    capability: tuple[int, int] = (9, 0),
) -> Rehearsal:
    """The model is cut to `layers`. The data is the folder `hh`, or else made up, as `stand_ins.write_pairs` says."""
    with tempfile.TemporaryDirectory() as name, ExitStack() as cleanup, redirect_stdout(io.StringIO()):
        folder, config = Path(name), compose(*overrides)
        config.n_workers, config.debug, config.local_dirs = config.n_workers or 1, True, [name]
        config.model.name_or_path = str(stand_ins.save_model(folder / "model", config.model.name_or_path, layers))
        if hh:
            config.datasets, config.model.tokenizer_name_or_path = [hh], "EleutherAI/pythia-14m"
        else:
            config.model.tokenizer_name_or_path = str(stand_ins.save_tokenizer(folder / "tokenizer"))
            config.datasets = [str(stand_ins.write_pairs(folder / "data", config.batch_size * n_batches, length))]
        OmegaConf.resolve(config)
        check_config(config)
        # The peak that it is compared with leaves sampling out.
        planning: Any = OmegaConf.merge(config, {"dry_run": "h100", "sample_during_eval": False})
        planned = train.dry_run(planning)

        transformers.logging.set_verbosity_error()  # generate() doubts the values that it is given
        meter = Meter(config.n_workers)
        mode = fake_cuda.pretend(meter, capability)
        _stand_in_for_weights_and_peers()
        job = train.prepare(config, cleanup)
        assert job
        results: list[Rehearsal] = []
        with mode:
            work = partial(_train, meter, planned, results.append)
            launch.work_in_group(work, job, FakeStore(), 0, config.n_workers, 60)
        return results[0]


def _train(meter: Meter, planned: dry_run.Plan, report: Callable[[Rehearsal], None], job: Job) -> None:
    config, data, size = job.config, job.data, job.config.batch_size
    schedule = Schedule(len(data.train), len(data.train), size, config.seed)
    batches = [[data.train[index] for index in indices] for indices in schedule if len(indices) == size]
    batches.sort(key=lambda batch: sum(map(n_tokens, batch)))
    # The first update has no optimiser state yet. Then come the median batch, for the time, and the largest.
    chosen = [batches[0], batches[len(batches) // 2], batches[-1]]
    few: Any = data.eval[: config.eval_batch_size]
    in_order: Any = sum(chosen, [])
    job, config.shuffle = replace(job, data=PreparedData(in_order, few, "")), False

    kind: Any = hydra.utils.get_class(config.trainer._target_)

    class Metered(kind):
        def score_batch(self, scorer: Any, batch: list[Example], train: bool) -> Any:
            with meter.phase("reference" if train else "reference of the evaluation"):
                super().score_batch(scorer, batch, train)
            return [np.ones(sum(map(len, each.responses)), np.float32) for each in batch]  # the other workers' too

        def update(self, *args: Any) -> bool:
            with meter.phase("update"):
                super().update(*args)
            return False  # whether to stop is read from the device, which has no values

        def evaluate(self) -> None:
            with meter.phase("evaluation"):
                super().evaluate()

    trainer = Metered(job)
    trainer.train()
    with meter.phase("saving and resuming"):  # their work on the device, without the files
        trainer.gather_state_dict()
        if not trainer.policy.peft_model:
            trainer.training_state().load_exported(Path(job.policy.base), trainer.weights)
    rounds = max(len(trainer.deal(batch, train=True)) for batch in chosen)
    useful = trainer.flops[trainer.job.policy].forward(chosen[1])
    is_exact = has_exact_keys(trainer.policy.model.config, trainer.policy.compute_dtype)
    report(Rehearsal(config, planned, meter.phases, rounds, useful, is_exact))


def _stand_in_for_weights_and_peers() -> None:
    """Weights are never read, and the other workers always agree with this one."""
    load_model, why_not_packed, init_process_group = loading.load_model, probe.why_not_packed, dist.init_process_group

    def load_on_meta(source: Any, dtype: torch.dtype, n_tokens: int, read_weights: bool = True) -> Any:
        with torch.device("meta"):
            return load_model(source, dtype, n_tokens, read_weights=False)

    def has_to_pack(*arguments: Any) -> None:
        assert not (reason := why_not_packed(*arguments)), f"it fell back to padded rows: {reason}"

    def gather_from_all(values: list[Any], value: Any) -> None:
        values[:] = [value] * len(values)

    def nothing(*args: Any, **keywords: Any) -> None: ...

    for owner, name, stand_in in [
        (loading, "load_model", load_on_meta),
        (probe, "why_not_packed", has_to_pack),
        (dist, "init_process_group", lambda backend, **options: init_process_group("fake", **options)),
        (dist, "all_gather_object", gather_from_all),
        (dist, "broadcast_object_list", nothing),
        (dist, "barrier", nothing),
        (sampling, "split_evenly", lambda lengths, *_: [list(range(len(lengths)))]),  # no peer draws any
        (sampling, "SAMPLE_TOKENS", 3),  # without values no sample would stop
        (PreparedData, "longest_response", 3),
        (precision, "LOWEST_COSINE", 0),  # and a cosine means nothing
        (dist.ProcessGroup, "set_timeout", nothing),
        (parallel.World, "check_links", nothing),  # its thread would not see the fake device
    ]:
        setattr(owner, name, stand_in)
