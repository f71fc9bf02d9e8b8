"""Compare each loss with TRL's, in value and in gradient: python -m benchmarks.trl_losses

Both sides get the same tiny Llamas and the same tokens, and ours goes through the packed forward pass. Nothing is
downloaded. docs/losses.md lists where TRL defines a term otherwise.
"""

import random
import tempfile
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
from omegaconf import OmegaConf
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor

from benchmarks.rivals import cpo, orpo, trl
from leandpo.examples import Example
from leandpo.logprobs import Scorer
from leandpo.loss_config import build_loss
from leandpo.losses import Responses
from leandpo.packing import by_response

TOLERANCE = 1e-4
VOCABULARY = {word: i for i, word in enumerate(["<pad>", "<eos>", *(f"w{i}" for i in range(30))])}
LENGTHS = [(5, 3, 9), (1, 7, 2), (12, 1, 1), (3, 14, 6)]  # words in each pair's prompt, chosen and rejected
TRAINERS: dict[str, tuple[Any, Any]] = {
    "dpo": (trl.DPOTrainer, trl.DPOConfig),
    "kto": (trl.KTOTrainer, trl.KTOConfig),
    "cpo": (cpo.CPOTrainer, cpo.CPOConfig),
    "orpo": (orpo.ORPOTrainer, orpo.ORPOConfig),
}
KTO_WEIGHTS = {"desirable_weight": 1.25, "undesirable_weight": 1.0}
# Our loss and its settings, then TRL's trainer and its settings. Both get our file's beta.
CASES: list[tuple[str, dict[str, Any], str, dict[str, Any]]] = [
    ("sft", {}, "dpo", {"loss_type": ["sft"]}),
    ("dpo", {}, "dpo", {"loss_type": ["sigmoid"]}),
    ("dpo", {"sft_weight": 0.5}, "dpo", {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.5]}),
    ("dpo", {"reference_free": True}, "cpo", {"loss_type": "sigmoid", "cpo_alpha": 0}),
    ("cdpo", {}, "dpo", {"loss_type": ["sigmoid", "robust"], "loss_weights": [1.8, -0.8], "label_smoothing": 0.1}),
    ("robust", {}, "dpo", {"loss_type": ["robust"], "label_smoothing": 0.1}),
    ("ipo", {"average_log_prob": True}, "dpo", {"loss_type": ["ipo"]}),
    ("hinge", {"beta": 0.5}, "dpo", {"loss_type": ["hinge"]}),
    ("apo_zero", {}, "dpo", {"loss_type": ["apo_zero"]}),
    ("apo_down", {}, "dpo", {"loss_type": ["apo_down"]}),
    ("length_normalized", {}, "dpo", {"loss_type": ["sigmoid_norm"]}),
    ("simpo", {}, "cpo", {"loss_type": "simpo", "cpo_alpha": 0, "simpo_gamma": 1.0}),
    ("cpo", {}, "cpo", {"loss_type": "sigmoid", "cpo_alpha": 1}),
    ("orpo", {}, "orpo", {}),
    ("kto", KTO_WEIGHTS, "kto", KTO_WEIGHTS),
]


def tiny_llama(seed: int) -> Any:
    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    # Wide initial weights put the log-ratios far from 0, where the losses differ from one another.
    config = transformers.AutoConfig.for_model("llama", vocab_size=len(VOCABULARY), initializer_range=0.2, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config)


def word_tokenizer() -> Any:
    words = Tokenizer(models.WordLevel(VOCABULARY, unk_token="<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")


def trl_loss(kind: str, settings: dict[str, Any], policy: Any, reference: Any) -> tuple[Tensor, list[Example]]:
    """TRL's loss on one batch, and the tokens that it used."""
    rng = random.Random(0)
    texts = [["".join(f" w{rng.randrange(30)}" for _ in range(n)) for n in pair] for pair in LENGTHS]
    data = datasets.Dataset.from_list([dict(zip(("prompt", "chosen", "rejected"), t, strict=True)) for t in texts])
    trainer_class, config_class = TRAINERS[kind]
    with tempfile.TemporaryDirectory() as folder:
        args = config_class(folder, use_cpu=True, bf16=False, report_to="none", remove_unused_columns=False, **settings)
        both = (policy, reference) if kind in ("dpo", "kto") else (policy,)
        trainer = trainer_class(*both, args=args, train_dataset=data, processing_class=word_tokenizer())
    rows = list(trainer.train_dataset)

    def loss_of(batch: list[dict[str, Any]]) -> Tensor:
        return trainer.compute_loss(trainer.model, trainer.data_collator(batch))

    if kind == "kto":
        responses = [[row["completion_ids"], row["KL_completion_ids"]] for row in rows]
        examples = [Example(r["prompt_ids"], responses[i], {"label": float(r["label"])}) for i, r in enumerate(rows)]
        return loss_of(rows), examples

    if kind == "dpo":
        examples = [Example(row["prompt_ids"], [row["chosen_ids"], row["rejected_ids"]]) for row in rows]
    else:
        responses = [[[t for t in row[f"{side}_labels"] if t >= 0] for side in ("chosen", "rejected")] for row in rows]
        examples = [Example(row["prompt_input_ids"], responses[i]) for i, row in enumerate(rows)]
    if kind == "orpo":
        chosen, rejected, *_ = trainer.concatenated_forward(trainer.model, trainer.data_collator(rows))
        return (-chosen - trainer.odds_ratio_loss(chosen, rejected)[0]).mean(), examples
    losses = torch.stack([loss_of([row]) for row in rows])  # one pair at a time, so that an NLL is per example
    if settings["loss_type"] == ["sft"]:
        losses = losses * torch.tensor([len(example.responses[0]) for example in examples])
    return losses.mean(), examples


def our_loss(loss: Any, policy: Any, reference: Any, examples: list[Example]) -> Tensor:
    """The mean loss of one batch, from packed rows and the chunked head."""

    def score(model: Any) -> Tensor:
        scorer = Scorer(model, torch.device("cpu"), torch.float32)
        scorer.use_packed_rows()
        return by_response(scorer(examples)[0], examples)  # [2, B, T]

    logps, reference_logps = score(policy), score(reference).detach()
    mask = torch.arange(logps.shape[-1]) < torch.tensor([list(map(len, e.responses)) for e in examples]).T[..., None]
    sides = [Responses(logps=logps[i], reference_logps=reference_logps[i], mask=mask[i]) for i in (0, 1)]
    columns = {key: torch.tensor([example.columns[key] for example in examples]) for key in examples[0].columns}
    if hasattr(loss, "batch_columns"):
        with torch.no_grad():
            columns |= loss.batch_columns(*sides, columns)
    return loss.evaluate(*sides, columns)[0].mean()


def gradient(loss: Tensor, model: Any) -> Tensor:
    loss.backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def main() -> None:
    datasets.disable_progress_bars()
    transformers.logging.set_verbosity_error()
    print(f"Relative error against TRL {trl.__version__}, the larger of two runs that swap policy and reference")
    print(f"{'loss':<50}{'value':>10}{'gradient':>10}")
    failed = []
    for name, ours, kind, theirs in CASES:
        config: Any = OmegaConf.merge(OmegaConf.load(Path(__file__).parents[1] / f"config/loss/{name}.yaml"), ours)
        errors = []
        for seeds in ((0, 1), (1, 0)):  # the swap negates every log-ratio, so KTO's baseline is once 0 and once not
            trl_policy, policy = tiny_llama(seeds[0]), tiny_llama(seeds[0])  # TRL patches the models it is given
            settings = {"beta": config.get("beta", 0.1), **theirs}
            expected, examples = trl_loss(kind, settings, trl_policy, tiny_llama(seeds[1]))
            actual = our_loss(build_loss(config), policy, tiny_llama(seeds[1]), examples)
            pairs = (actual, expected), (gradient(actual, policy), gradient(expected, trl_policy))
            errors.append([((x - y).norm() / y.norm()).item() for x, y in pairs])
        worst = torch.tensor(errors).amax(0)
        label = " ".join([name, *(f"{key}={value}" for key, value in ours.items())])
        print(f"{label:<50}{worst[0]:>10.1e}{worst[1]:>10.1e}")
        if not (worst < TOLERANCE).all():
            failed.append(label)
    if failed:
        raise SystemExit(f"Above {TOLERANCE}: {', '.join(failed)}")


if __name__ == "__main__":
    main()
