"""TRL's trainers, run on given tokens and watched."""

import os

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # before TRL is imported: its trainers report their use
os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"

import tempfile
import uuid
from collections.abc import Callable
from itertools import chain
from typing import Any

import datasets
import transformers
import trl
from trl.experimental import cpo, online_dpo, orpo  # noqa: F401  # for the other files, after the settings above

from benchmarks.harness import BETA, DEVICE, LR, Batches, Result, now, stand_in_tokenizer
from benchmarks.original import load


def run_trl(make_trainer: Callable, config: Any, rows: list[dict[str, Any]], result: Result, **settings: Any) -> Result:
    """At a constant rate, with clipping at 1. It adds the updates' seconds to the result's."""
    marks = []

    class Watcher(transformers.TrainerCallback):
        def on_train_begin(self, *args: Any, **keywords: Any) -> None:
            marks.append(now())

        on_step_end = on_train_begin

        def on_pre_optimizer_step(self, *args: Any, **keywords: Any) -> None:
            result.keep_gradients()

    common = {"bf16": False, "use_cpu": DEVICE.type == "cpu", "max_grad_norm": 1, "lr_scheduler_type": "constant"}
    common |= {"logging_steps": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    with tempfile.TemporaryDirectory() as folder:
        args, data = config(folder, **common | settings), datasets.Dataset.from_list(rows)
        trainer = make_trainer(args=args, train_dataset=data, callbacks=[Watcher()])
        result.watch(dict(trainer.model.named_parameters()))
        trainer.train()
    records = [record for record in trainer.state.log_history if "loss" in record]
    result.losses, result.grad_norms = ([record[name] for record in records] for name in ("loss", "grad_norm"))
    result.seconds += marks[-1] - marks[0]
    return result


class OnTokens:
    def _prepare_dataset(self, dataset: Any, *args: Any) -> Any:
        return dataset


def score_only_responses() -> None:
    """On a CPU, TRL sends prompts and padding through its head too. Here the name decides only that, and no kernel."""
    assert hasattr(trl.trainer.utils, "_use_triton"), "this benchmark was written for TRL 1.20"
    trl.trainer.utils._use_triton = lambda device: True


def trl_dpo(model: str, batches: Batches, tuned: bool = False, bf16: bool = False, parts: int = 1) -> Result:
    """DPOTrainer. By default it recomputes activations and runs the reference at every update; tuned, neither."""
    score_only_responses()
    result = Result()

    class Timed(OnTokens, trl.DPOTrainer):
        def compute_ref_log_probs(self, *args: Any) -> Any:  # called only to precompute
            with result.timing():
                return super().compute_ref_log_probs(*args)

    def make_trainer(**given: Any) -> Any:
        trainer = Timed(load(model), None if tuned else load(model), processing_class=stand_in_tokenizer(), **given)
        assert (result.seconds > 0) == tuned, "TRL's reference pass was skipped"
        return trainer

    # `run` keeps TRL's cache from hitting. In a real sweep it misses as soon as beta or the output folder changes.
    names = "prompt_ids", "chosen_ids", "rejected_ids", "run"
    rows = [dict(zip(names, (e.prompt, *e.responses, uuid.uuid4().hex), strict=True)) for e in chain(*batches)]
    settings: dict[str, Any] = {"activation_checkpointing": False, "precompute_ref_log_probs": True} if tuned else {}
    settings |= {"per_device_train_batch_size": len(batches[0]) // parts, "gradient_accumulation_steps": parts}
    settings |= {"max_steps": len(batches), "max_length": None, "train_sampling_strategy": "sequential"}
    settings |= {"beta": BETA, "bf16": bf16, "optim": "adamw_torch_fused", "learning_rate": LR}
    settings |= {"router_aux_loss_coef": 0.0}  # we add no balancing loss to a mixture of experts
    return run_trl(make_trainer, trl.DPOConfig, rows, result, **settings)
