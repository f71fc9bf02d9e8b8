"""Compare online DPO, RLOO and GRPO with TRL's trainers, over whole runs: python -m benchmarks.trl_online

Ours samples, and TRL's trainer is handed those samples and rewards in place of its own. Both use SGD, since Adam would
hide a gradient's scale. Each comparison is also made once with a wrong β, which has to fail it.
"""

import random
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers
from torch import Tensor

from benchmarks.harness import Batches
from benchmarks.original import load
from benchmarks.rivals import online_dpo, run_trl, trl
from benchmarks.trl_losses import VOCABULARY
from benchmarks.trl_training import BATCH_SIZE, BETA, LR, Row, Run, errors_of, our_run, print_errors, tiny_model
from leandpo.examples import Example
from leandpo.online import OnlineBatches

UPDATES, NEW_TOKENS = 5, 12
# The loss, the updates per batch, the temperature and β.
GRPO_CASES = [("grpo", n, temperature, beta) for n in (1, 4) for temperature, beta in [(1.0, 0), (0.7, 0.1)]]
GRPO_CASES += [("dr_grpo", 4, 1.0, 0), ("dapo", 4, 1.0, 0)]
IN_TRL: dict[str, dict[str, Any]] = {
    "grpo": {},
    "dr_grpo": {"loss_type": "dr_grpo", "scale_rewards": "none"},
    "dapo": {"epsilon_high": 0.28, "mask_truncated_completions": True},
}


def any_reward(prompt: object, responses: list[str], row: object) -> list[float]:
    """It costs nothing, and has no ties, which TRL's online DPO would train on."""
    return [zlib.crc32(f"{index}{response}".encode()) % 4096 / 4096 for index, response in enumerate(responses)]


def our_online_run(model: str, rows: list[dict[str, Any]], *overrides: str, run: Any = None) -> Run:
    """Its batches hold every sample with its reward, as they were drawn."""
    drawn, for_the_loss = [], OnlineBatches.for_the_loss

    def noting(self: OnlineBatches, lists: list[Example], place: int, update: int) -> Example:
        drawn.extend([lists] if place == 0 else [])
        return for_the_loss(self, lists, place, update)

    with patch.object(OnlineBatches, "for_the_loss", noting):
        run = our_run(model, rows, "online.reward_function=benchmarks.trl_online.any_reward", *overrides, run=run)
    run.batches = drawn
    return run


def trl_run(kind: Any, config: Any, model: str, batches: Batches, run: Any = None, **settings: Any) -> Any:
    surrogates: list[float] = []

    def make_trainer(**given: Any) -> Any:
        tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        tokenizer.pad_token = tokenizer.eos_token  # TRL takes a sample that ends in its pad token for finished
        trainer: Any = kind(load(model), reward_funcs=lambda **_: trainer.rewards, processing_class=tokenizer, **given)
        trainer.batches, trainer.surrogates = iter(batches), surrogates
        return trainer

    rows = [{"prompt": "replaced"} for batch in batches for _ in batch]
    settings = {"max_steps": len(batches) * settings.get("num_iterations", 1), "temperature": 1.0} | settings
    settings |= {"disable_dropout": True}
    run = run_trl(make_trainer, config, rows, run or Run(), **settings)
    run.losses = surrogates or run.losses
    return run


class Replayed:
    batches: Iterator[Any]

    def _tokenize_prompts(self, prompts: list) -> tuple[list[list[int]], None, dict]:
        self.batch = next(self.batches)
        self.rewards = [score for example in self.batch for score in example.scores]
        return [example.prompt for example in self.batch for _ in example.responses], None, {}


class ReplayedGRPO(Replayed, trl.GRPOTrainer):
    def _generate_single_turn(self, *args: Any, **keywords: Any) -> tuple[list[list[int]], None, None]:
        super()._generate_single_turn(*args, **keywords)  # only its time counts
        return [response for example in self.batch for response in example.responses], None, None


class ReplayedRLOO(Replayed, trl.RLOOTrainer):
    surrogates: list[float]

    def _generate_single_turn(self, *args: Any) -> list[list[int]]:
        super()._generate_single_turn(*args)  # only its time counts
        return [response for example in self.batch for response in example.responses]

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        """Its loss is PPO's surrogate, whose value is always 0 here. This is our form of it, from its own numbers."""
        scored = super()._generate_and_score_completions(inputs)
        self.surrogates.append(-(scored["advantages"] * scored["old_logps"]).mean().item())
        return scored


class ReplayedDPO(online_dpo.OnlineDPOTrainer):
    batches: Iterator[Any]

    def _generate(self, model: Any, *args: Any) -> tuple[Tensor | None, ...]:
        batch = next(self.batches)
        self.rewards = [example.scores[side] for side in (0, 1) for example in batch]
        prompts = [torch.tensor(example.prompt) for example in batch] * 2
        responses = [torch.tensor(example.responses[side]) for side in (0, 1) for example in batch]
        padded = [
            trl.trainer.utils.pad(rows, 0, side).to(model.device)
            for tokens, side in [(prompts, "left"), (responses, "right")]
            for rows in (tokens, list(map(torch.ones_like, tokens)))
        ]
        return *padded, None


def trl_groups(loss: str, model: str, batches: Batches, new_tokens: int, parts: int = 1, **settings: Any) -> Run:
    """RLOO or GRPO. It samples a whole batch at once, and makes its other passes in so many `parts`."""
    n_samples = len(batches[0][0].responses)
    settings |= {"per_device_train_batch_size": len(batches[0]) * n_samples // parts}
    settings |= {"gradient_accumulation_steps": parts, "num_generations": n_samples}
    kind, config = (ReplayedRLOO, trl.RLOOConfig) if loss == "rloo" else (ReplayedGRPO, trl.GRPOConfig)
    return trl_run(kind, config, model, batches, max_completion_length=new_tokens, **settings)


def trl_dpo(model: str, batches: Batches, new_tokens: int, **settings: Any) -> Run:
    settings |= {"per_device_train_batch_size": len(batches[0]), "max_new_tokens": new_tokens}
    return trl_run(ReplayedDPO, online_dpo.OnlineDPOConfig, model, batches, **settings)


def comparisons(folder: Path) -> Iterator[Row]:
    model, rng = tiny_model("llama", folder), random.Random(0)
    words = [word for word in VOCABULARY if word.startswith("w")]
    rows = [{"prompt": " ".join(rng.choices(words, k=rng.randint(3, 10)))} for _ in range(UPDATES * BATCH_SIZE)]
    shared = [f"online.max_new_tokens={NEW_TOKENS}", f"loss.beta={BETA}"]
    rivals: dict[str, Any] = {"dpo": trl_dpo, "rloo": partial(trl_groups, "rloo")}
    for loss, n_samples in [("dpo", 2), ("rloo", 2), ("rloo", 4)]:
        ours = our_online_run(model, rows, f"loss={loss}", f"online.n_samples={n_samples}", *shared)
        ends = {each[-1] == VOCABULARY["<eos>"] for batch in ours.batches for one in batch for each in one.responses}
        assert ends == {True, False}, "some samples are to end, and some to be cut"
        for beta in [BETA, 2 * BETA] if n_samples == 2 else [BETA]:
            theirs = rivals[loss](model, ours.batches, NEW_TOKENS, beta=beta, optim="sgd", learning_rate=LR)
            label = f"{loss}, {n_samples} samples" + ("" if beta == BETA else f", wrong: TRL at β {beta}")
            yield label, [*errors_of(ours, theirs), ours.error_of_change(theirs)], beta == BETA

    for loss, n_updates, temperature, beta in GRPO_CASES:
        options = [f"online.updates_per_batch={n_updates}", f"online.temperature={temperature}", f"loss.beta={beta}"]
        ours = our_online_run(model, rows, f"loss={loss}", "online.n_samples=4", shared[0], *options)
        settings: Any = {"num_iterations": n_updates, "temperature": temperature, "beta": beta, **IN_TRL[loss]}
        # By default TRL multiplies the KL term by ρ, which the paper does not.
        settings |= {"use_bias_correction_kl": False, "optim": "sgd", "learning_rate": LR}
        for wrong in [{}, {"epsilon": 0.05}] if (loss, n_updates, temperature) == ("grpo", 4, 1.0) else [{}]:
            theirs = trl_groups(loss, model, ours.batches, NEW_TOKENS, **settings | wrong)
            label = f"{loss}, {n_updates} updates, T {temperature}, β {beta}" + (", wrong: clip 0.05" if wrong else "")
            pairs = (ours.losses, theirs.losses), (ours.grad_norms, theirs.grad_norms)
            gaps = [(torch.tensor(x) - torch.tensor(y)).abs().max().item() for x, y in pairs]  # either may be 0
            yield label, [*gaps, ours.error_of_change(theirs)], not wrong


if __name__ == "__main__":
    print_errors(f"online, {UPDATES} batches, against TRL {trl.__version__}", comparisons, "change of the weights")
