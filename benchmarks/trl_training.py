"""Compare whole runs with TRL's, for the moving reference and the reward model: python -m benchmarks.trl_training

Ours starts from text, as train.py does, and TRL's trainer gets its tokens and start weights. Both use SGD, since Adam
would hide a gradient's scale. Each comparison is also made once with a wrong setting, which has to fail it.
"""

import json
import random
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import train
from benchmarks.harness import Batches, Result, compose, quiet
from benchmarks.original import load
from benchmarks.rivals import OnTokens, run_trl, trl
from benchmarks.trl_losses import TOLERANCE, VOCABULARY, word_tokenizer
from leandpo.examples import Example
from leandpo.reward_model import HEAD
from leandpo.runtime.job import Job
from trainers import BasicTrainer

BATCH_SIZE, MAX_LENGTH, BETA, LR = 4, 20, 0.1, 0.05
UPDATES, MOVES = 7, [(2, 0.6), (2, 1.0), (3, 0.25), (1, 0.6)]  # every and rate: each moves twice before the last loss
ARCHITECTURES = "llama", "gpt2", "gpt_neox", "qwen3"
Weights = dict[str, Tensor]
Row = tuple[str, list[float], bool]  # a label, the errors, and whether they should be within the tolerance


@dataclass
class Run(Result):
    start: Weights = field(default_factory=dict)
    end: Weights = field(default_factory=dict)
    gradients: Weights = field(default_factory=dict)  # of the last update, clipped
    batches: Batches = field(default_factory=list)  # ours only: the tokens that it trained on

    def watch(self, weights: Weights) -> None:
        self.start, self.end = {name: weight.detach().cpu().clone() for name, weight in weights.items()}, weights

    def keep_gradients(self) -> None:
        self.gradients = {name: each.grad.cpu().clone() for name, each in self.end.items() if each.grad is not None}

    def change(self) -> Tensor:
        return torch.cat([(self.end[name].detach().cpu() - self.start[name]).flatten() for name in sorted(self.start)])

    def error_of_change(self, theirs: "Run") -> float:
        return ((self.change() - theirs.change()).norm() / theirs.change().norm()).item()


def tiny_model(architecture: str, folder: Path) -> str:
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"num_key_value_heads": 2, "vocab_size": len(VOCABULARY), "eos_token_id": VOCABULARY["<eos>"]}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(architecture, initializer_range=0.2, **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    word_tokenizer().save_pretrained(folder)
    return str(folder)


def our_run(model: str, rows: list[dict[str, Any]], *overrides: str, run: Any = None) -> Run:
    """From text, as train.py does."""
    run = run or Run()

    class Watched(BasicTrainer):
        def clip_gradient(self) -> Tensor:
            norm = super().clip_gradient()
            run.keep_gradients()
            return norm

        def observe_update(self, batch: list[Example], metrics: dict[str, float]) -> None:
            run.batches.append(batch)
            run.losses.append(metrics["loss/train"])
            run.grad_norms.append(metrics["grad_norm"])

    def work(job: Job) -> None:
        trainer = Watched(job)
        assert trainer.policy.packed, "the packed row was to be compared"
        run.watch(trainer.weights | dict(trainer.loss.named_parameters()))
        with run.timing():
            trainer.train()

    settings = f"batch_size={BATCH_SIZE} optimizer=SGD lr={LR} warmup_steps=0 max_grad_norm=1 n_eval_examples=0"
    config = compose(*settings.split(), "n_workers=1", "model.tf32=false", "debug=true", *overrides)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        config.model.name_or_path, config.datasets, config.local_dirs = model, [f"{folder}/rows.jsonl"], [folder]
        train.run(config, work)
    assert len(run.losses) == len(rows) // config.batch_size * config.online.updates_per_batch
    return run


def on_random_pairs(model: str, n_updates: int, *overrides: str) -> tuple[Run, list[Example]]:
    rng = random.Random(0)

    def text(most_words: int) -> str:
        return "".join(f" w{rng.randrange(30)}" for _ in range(rng.randint(1, most_words)))

    rows = [{"prompt": text(10), "chosen": text(24), "rejected": text(24)} for _ in range(n_updates * BATCH_SIZE)]
    run = our_run(model, rows, f"max_length={MAX_LENGTH}", *overrides)
    return run, sum(run.batches, [])


def trl_run(kind: Any, config: Any, models: list[Any], rows: list[dict[str, list[int]]], **settings: Any) -> Any:
    make_trainer = partial(type(kind.__name__, (OnTokens, kind), {}), *models, processing_class=word_tokenizer())
    settings |= {"per_device_train_batch_size": BATCH_SIZE, "num_train_epochs": 1, "max_length": None}
    settings |= {"train_sampling_strategy": "sequential", "optim": "sgd", "learning_rate": LR}
    return run_trl(make_trainer, config, rows, Run(), **settings)


def errors_of(ours: Run, theirs: Run) -> list[float]:
    """In the loss and the gradient norm, at the worst update."""
    pairs = (ours.losses, theirs.losses), (ours.grad_norms, theirs.grad_norms)
    return [(torch.tensor(x).double() / torch.tensor(y) - 1).abs().max().item() for x, y in pairs]


def moving_reference(folder: Path) -> Iterator[Row]:
    model = tiny_model("llama", folder)
    for every, rate in MOVES:
        moves = f"reference_update.every={every}", f"reference_update.rate={rate}"
        ours, examples = on_random_pairs(model, UPDATES, "loss=dpo", f"loss.beta={BETA}", *moves)
        rows = [
            {"prompt_ids": e.prompt, "chosen_ids": e.responses[0], "rejected_ids": e.responses[1]} for e in examples
        ]
        # The likely mistake is to take the rate for the reference's share.
        for alpha in [rate, 1 - rate] if (every, rate) == MOVES[0] else [rate]:
            settings = {"sync_ref_model": True, "ref_model_sync_steps": every, "ref_model_mixup_alpha": alpha}
            theirs = trl_run(trl.DPOTrainer, trl.DPOConfig, [load(model), load(model)], rows, beta=BETA, **settings)
            label = f"every={every} rate={rate}" + ("" if alpha == rate else f", wrong: TRL at {alpha:.1f}")
            yield label, [*errors_of(ours, theirs), ours.error_of_change(theirs)], alpha == rate


def worst_gradient_error(ours: Weights, theirs: Weights) -> float:
    """A weight that one side lacks, such as the language model's head, must have no gradient on the other."""
    # Some gradients are only rounding: the last norm's bias cancels between chosen and rejected.
    floor = 0.01 * torch.stack([each.norm() for each in theirs.values()]).norm()
    pairs = [(ours.get(name, torch.zeros(())), theirs.get(name, torch.zeros(()))) for name in ours | theirs]
    return torch.stack([(x - y).norm() / y.norm().clamp(min=floor) for x, y in pairs]).max().item()


def reward_model(folder: Path) -> Iterator[Row]:
    for architecture in ARCHITECTURES:
        model = tiny_model(architecture, folder / architecture)
        ours, examples = on_random_pairs(model, 1, "loss=reward_model")
        ends = {response[-1] == VOCABULARY["<eos>"] for example in examples for response in example.responses}
        assert ends == {True, False}, "some responses are to end with EOS, and some to be cut"
        rows = [{"chosen_ids": e.prompt + e.responses[0], "rejected_ids": e.prompt + e.responses[1]} for e in examples]
        # Our reward models pad with EOS, so they are read before it. With another pad token TRL reads the EOS itself.
        for pad in ["<eos>", "<pad>"] if architecture == ARCHITECTURES[0] else ["<eos>"]:
            classifier = transformers.AutoModelForSequenceClassification.from_pretrained(model, num_labels=1)
            classifier.get_parameter(HEAD).data.copy_(ours.start[HEAD])
            theirs = trl_run(trl.RewardTrainer, trl.RewardConfig, [classifier], rows, pad_token=pad)
            label = architecture + ("" if pad == "<eos>" else ", wrong: TRL reads the EOS")
            errors = [*errors_of(ours, theirs), worst_gradient_error(ours.gradients, theirs.gradients)]
            yield label, errors, pad == "<eos>"


def print_errors(title: str, compare: Callable[[Path], Iterator[Row]], last_column: str) -> None:
    with tempfile.TemporaryDirectory() as folder, quiet():
        rows = list(compare(Path(folder)))
    print(f"{title:<50}{'loss':>10}{'gradient norm':>16}{last_column:>26}")
    failed = []
    for label, errors, should_agree in rows:
        print(f"  {label:<48}{errors[0]:>10.1e}{errors[1]:>16.1e}{errors[2]:>26.1e}")
        if not all(error < TOLERANCE if should_agree else error > TOLERANCE for error in errors):
            failed.append(label)
    if failed:
        raise SystemExit(f"On the wrong side of {TOLERANCE}: {'; '.join(failed)}")


if __name__ == "__main__":
    print(f"Relative error against TRL {trl.__version__}'s trainers")
    print_errors(f"moving reference, {UPDATES} updates", moving_reference, "change of the weights")
    print_errors("reward model", reward_model, "worst weight's gradient")
