"""The rivals, for benchmarks/harness.py: TRL, and the method of the DPO paper's code."""

import os

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # before TRL is imported: its trainers report their use

import tempfile
import uuid
from itertools import chain
from typing import Any

import datasets
import torch
import transformers
import trl
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from benchmarks.harness import BETA, DEVICE, LR, Batches, Result, now, stand_in_tokenizer
from leandpo.examples import Example


def load(model: str) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)


def trl_dpo(model: str, batches: Batches, tuned: bool = False, bf16: bool = False) -> Result:
    """DPOTrainer. By default it recomputes activations and runs the reference at every update; tuned, neither."""
    # On a CPU, TRL sends prompts and padding through its head too, which it does not on a GPU. In this module the
    # name only decides which positions are scored, so the kernels stay the CPU's.
    assert hasattr(trl.trainer.utils, "_use_triton"), "this benchmark was written for TRL 1.20"
    trl.trainer.utils._use_triton = lambda device: True
    result, marks = Result(), []

    class Timed(trl.DPOTrainer):
        def _prepare_dataset(self, dataset: Any, *args: Any) -> Any:
            return dataset

        def compute_ref_log_probs(self, *args: Any) -> Any:  # called only to precompute
            with result.timing():
                return super().compute_ref_log_probs(*args)

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *args: Any, **keywords: Any) -> None:
            marks.append(now())

        on_step_end = on_train_begin

    # `run` keeps TRL's cache from hitting. In a real sweep it misses as soon as beta or the output folder changes.
    rows = [(example.prompt, *example.responses, uuid.uuid4().hex) for example in chain(*batches)]
    names = "prompt_ids", "chosen_ids", "rejected_ids", "run"
    data = datasets.Dataset.from_list([dict(zip(names, row, strict=True)) for row in rows])
    settings: dict[str, Any] = {"activation_checkpointing": False, "precompute_ref_log_probs": True} if tuned else {}
    settings |= {"per_device_train_batch_size": len(batches[0]), "max_steps": len(batches), "max_length": None}
    settings |= {"train_sampling_strategy": "sequential", "beta": BETA, "bf16": bf16, "use_cpu": DEVICE.type == "cpu"}
    settings |= {"optim": "adamw_torch_fused", "learning_rate": LR, "lr_scheduler_type": "constant"}
    settings |= {"logging_steps": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    with tempfile.TemporaryDirectory() as folder:
        args, reference = trl.DPOConfig(folder, **settings), None if tuned else load(model)
        trainer = Timed(
            load(model), reference, args, train_dataset=data, processing_class=stand_in_tokenizer(), callbacks=[Clock()]
        )
        trainer.train()
    assert (result.seconds > 0) == tuned, "TRL's reference pass was skipped or counted twice"
    result.seconds += marks[-1] - marks[0]
    result.losses = [record["loss"] for record in trainer.state.log_history if "loss" in record]
    return result


def padded_loop(model: str, batches: Batches) -> Result:
    """The method of the DPO paper's code: a padded row per response, logits at every position, a live reference."""
    result, policy, reference = Result(), load(model).to(DEVICE), load(model).to(DEVICE)
    optimizer = torch.optim.AdamW(policy.parameters(), LR, weight_decay=0, fused=True)

    def pad(rows: list[list[int]]) -> Tensor:
        return pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(DEVICE)

    def gaps(scorer: Any, batch: list[Example]) -> Tensor:
        texts = [(example.prompt, example.responses[side]) for side in (0, 1) for example in batch]
        tokens = pad([prompt + response for prompt, response in texts])
        roles = pad([[1] * len(prompt) + [2] * len(response) for prompt, response in texts])  # 0 is padding
        logits = scorer(tokens, attention_mask=roles > 0, use_cache=False).logits[:, :-1]
        logps = logits.log_softmax(-1).gather(2, tokens[:, 1:, None])[..., 0]
        chosen, rejected = (logps * (roles[:, 1:] == 2)).sum(1).chunk(2)
        return chosen - rejected

    with result.timing():
        for batch in batches:
            with torch.no_grad():
                reference_gaps = gaps(reference, batch)
            loss = -torch.nn.functional.logsigmoid(BETA * (gaps(policy, batch) - reference_gaps)).mean()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(policy.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()
            result.losses.append(loss.item())
    return result
