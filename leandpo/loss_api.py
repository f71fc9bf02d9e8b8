"""The seam between the trainer and a loss: what a loss is given, what it returns and what it may ask for.

Shapes: B examples, T response tokens (padded), V vocabulary entries. examples/my_losses.py has worked examples.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import Any, Self, get_args

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from leandpo.batching import MicroBatch
from leandpo.errors import UserError
from leandpo.examples import DataKind
from leandpo.head import VocabTerm
from leandpo.parallel import gather_by_example

Columns = dict[str, Tensor]  # one number per example, [B], by name
REFERENCE = "reference"
TIE = 1e-5  # a smaller margin is float32 rounding between the policy and a cached reference


class ByName(dict[str, Tensor]):
    __hash__ = object.__hash__  # type: ignore[assignment]  # so that it can be a dataclass's default

    def __missing__(self, name: str) -> Tensor:
        raise UserError(f"The loss reads {name}: add +model.frozen.{name}=<a model>, or name it in its token_columns")


@dataclass(frozen=True, kw_only=True)
class Responses:
    """One response per example, scored token by token. Every tensor is 0 at padding. Sums and counts are [B]."""

    logps: Tensor  # [B, T] float32: the policy's log-probability of each token
    mask: Tensor  # [B, T] bool: False at padding
    reference_logps: Tensor | None = None  # [B, T], if the loss needs a reference
    sampled_logps: Tensor | None = None  # [B, T] `logps` before the batch's first update, with no gradient
    vocab_term: Tensor | None = None  # [B, T] or [B, T, K], if the loss defines `vocab_term`
    tokens: Tensor | None = None  # [B, T] token ids
    turns: Tensor | None = None  # [B, T] the assistant turn that each token is in, from 0
    token_columns: dict[str, Tensor] = ByName()  # each [B, T], those that the loss asks for
    frozen_logps: dict[str, Tensor] = ByName()  # each [B, T], by name in `model.frozen`
    hidden: Tensor | None = None  # [B, T, d], if the loss needs it: the policy's last hidden state at each token
    hidden_before: Tensor | None = None  # [B, T, d] the state one position earlier, which predicts the token

    @property
    def length(self) -> Tensor:
        return self.mask.sum(-1)

    @property
    def sum_logps(self) -> Tensor:
        """log π(y|x)"""
        return self.logps.sum(-1)

    @property
    def mean_logps(self) -> Tensor:
        """log π(y|x) / |y|"""
        return self.sum_logps / self.length.clamp(min=1)  # a list is padded with empty responses

    @property
    def sum_reference_logps(self) -> Tensor:
        """log π_ref(y|x)"""
        return self._reference_logps().sum(-1)

    @property
    def logratio(self) -> Tensor:
        """log π(y|x) − log π_ref(y|x)"""
        return self.sum_logps - self.sum_reference_logps

    @property
    def token_logratios(self) -> Tensor:
        """[B, T] the same for each token."""
        return self.logps - self._reference_logps()

    def _reference_logps(self) -> Tensor:
        if self.reference_logps is None:
            raise UserError("The loss reads the reference's log-probabilities, but sets needs_reference = False.")
        return self.reference_logps

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        changed: dict[str, Any] = {}
        for name, value in vars(self).items():
            if isinstance(value, dict):
                changed[name] = ByName({key: function(tensor) for key, tensor in value.items()})
            elif value is not None:
                changed[name] = function(value)
        return replace(self, **changed)


@dataclass(frozen=True)
class LossOutput:
    """Every tensor is [B]. Rewards and metrics are only logged; NaN leaves an example out of a metric's mean."""

    losses: Tensor
    chosen_rewards: Tensor | None = None
    rejected_rewards: Tensor | None = None  # on unpaired data, give the completion's reward as both
    metrics: Columns = field(default_factory=dict)


class Loss(nn.Module):
    """Subclass this and write `forward`. Two more methods are optional, and cost nothing unless they are defined.

    `vocab_term(logps [n, V], reference_logps [n, V]) -> [n] or [n, K]` reduces both models' full distributions at
    each response position. The result arrives, with its gradient, as `Responses.vocab_term`. `vocab_models` may name
    frozen models beside the reference or in its place, each for one argument. Those models run at every update.

    `batch_columns(chosen, rejected, columns) -> Columns` sees the whole global batch, detached and in order, on every
    worker alike, and adds columns for `forward`. It costs one more forward pass. Keep state in buffers, which are
    checkpointed, and change it only here, when `self.training`.

    A loss's `nn.Parameter`s are trained with the policy. For lists of responses, subclass `ListLoss` instead.
    """

    needs_reference: bool = True
    data: DataKind = "pairs"  # "chosen": `rejected` is `chosen` again. "unpaired": it is another prompt's completion
    columns: tuple[str, ...] = ()  # the dataset's numeric columns that the loss reads; unpaired data brings "label"
    token_columns: tuple[str, ...] = ()  # the dataset's columns that give each token a number
    needs_frozen: tuple[str, ...] = ()  # the names in `model.frozen` that it cannot do without
    vocab_models: tuple[str, ...] = (REFERENCE,)  # whose distributions `vocab_term` gets after the policy's
    needs_hidden: bool = False  # for `Responses.hidden` and `.hidden_before`
    needs_random: bool = False  # for "random" in `columns` and `Responses.token_columns`: uniform in [0, 1)
    learns_from_ties: bool = False  # online, it also gets the prompts whose samples all have the same reward
    learns_from_unfinished: bool = True  # False: online, a sample that ran out of room keeps its score, but no tokens
    needs_reward: bool = True  # False: it needs online samples, but no scores for them
    is_policy_gradient: bool = False  # so it needs online samples, and gets log-probabilities at their temperature
    takes_stale_samples: bool = False  # such a loss corrects by `sampled_logps`, so it may make several updates on them
    trains_classifier: bool = False  # the policy scores whole texts, and is saved so: see reward_model.py
    sft_weight: float = 0.0  # set by `build_loss`, and applied by `evaluate`

    def set_up_for_model(self, hidden_size: int, tokenizer: PreTrainedTokenizerBase) -> None:
        """Called once before training, with the run's seed set: the place to make weights that fit the model."""

    def forward(self, chosen: Responses, rejected: Responses, columns: Columns) -> LossOutput:
        """One loss per example. B is whatever share of the batch came here, so never reduce over it.

        For a mean over tokens, `columns` has the global batch's scored "batch_tokens" and its "batch_examples".
        """
        raise NotImplementedError

    def evaluate(self, chosen: Responses, rejected: Responses, columns: Columns) -> tuple[Tensor, Columns]:
        """What the trainer calls: the losses with the `sft_weight` term, and every metric, detached. All are [B]."""
        output = self(chosen, rejected, columns)
        if not isinstance(output, LossOutput):
            raise UserError(f"{type(self).__name__}.forward must return LossOutput(losses, ...).")
        self.check_per_example({"losses": output.losses, **output.metrics}, len(chosen.mask))

        losses = output.losses
        if self.sft_weight:
            desirable = columns["label"] if self.data == "unpaired" else 1.0
            losses = losses - self.sft_weight * desirable * chosen.mean_logps

        metrics = {"loss": losses, **standard_metrics(self.data, output, chosen, rejected, columns), **output.metrics}
        return losses, {name: values.detach() for name, values in metrics.items()}

    def check_per_example(self, returned: Columns, n_examples: int) -> None:
        for name, values in returned.items():
            if values.shape != (n_examples,):  # a mean would broadcast, and move with the sharding
                shapes = f"of shape [{n_examples}] here, not {list(values.shape)}"
                raise UserError(f"{type(self).__name__} must return {name} per example, {shapes}.")


class Needs:
    """What a loss asks of a run. The data, the trainer and the dry run all learn it here."""

    def __init__(self, loss: Loss) -> None:
        name, vocab_term = type(loss).__name__, getattr(loss, "vocab_term", None)
        if loss.data not in get_args(DataKind):
            raise UserError(f"{name}.data must be one of {', '.join(get_args(DataKind))}, not {loss.data!r}")
        for key in ("columns", "token_columns", "needs_frozen", "vocab_models"):
            if isinstance(names := getattr(loss, key), str):
                raise UserError(f'{name}.{key} must be a tuple of names, such as ("{names}",)')
        self.vocab_models = loss.vocab_models if vocab_term else ()  # they have to run live
        if REFERENCE in self.vocab_models and not loss.needs_reference:
            raise UserError(f"{name}.vocab_term takes the reference's distribution: set needs_reference")
        if loss.data == "list" and type(loss).evaluate is Loss.evaluate:
            raise UserError(f"{name} takes a chosen and a rejected response. For lists, subclass ListLoss")
        self.data, self.columns, self.token_columns = loss.data, loss.columns, loss.token_columns
        self.reference, self.reward = loss.needs_reference, loss.needs_reward
        self.frozen = (*loss.needs_frozen, *(name for name in self.vocab_models if name != REFERENCE))
        self.hidden, self.random, self.classifier = loss.needs_hidden, loss.needs_random, loss.trains_classifier
        self.vocab_term: VocabTerm | None = vocab_term
        self.batch_columns: Callable[..., Columns] | None = getattr(loss, "batch_columns", None)
        self.own_samples = loss.is_policy_gradient or not loss.needs_reward
        # Whether the LM head has to run. That is not inherited, since a subclass may read what it gives.
        self.logps = vars(type(loss)).get("needs_logps", True) or loss.sft_weight > 0


def accuracies(margins: Tensor) -> Tensor:
    return torch.where(margins.abs() < TIE, 0.5, (margins > 0).float())


@torch.no_grad()
def standard_metrics(
    data: DataKind, output: LossOutput, chosen: Responses, rejected: Responses, columns: Columns
) -> Columns:
    unpaired = data == "unpaired"

    def by_side(name: str, of_chosen: Tensor, of_rejected: Tensor) -> Columns:
        if unpaired:  # a desirable completion counts as chosen, an undesirable one as rejected
            of_chosen = of_chosen.where(columns["label"] == 1, torch.nan)
            of_rejected = of_rejected.where(columns["label"] == 0, torch.nan)
        return {f"{name}/chosen": of_chosen, f"{name}/rejected": of_rejected}

    metrics: dict[str, Tensor] = {}
    if output.chosen_rewards is not None and output.rejected_rewards is not None:
        metrics |= by_side("rewards", output.chosen_rewards, output.rejected_rewards)
        if unpaired:  # with no partner to beat, a reward is right when its sign is the label's
            margins = torch.where(columns["label"] == 1, output.chosen_rewards, -output.rejected_rewards)
        else:
            margins = output.chosen_rewards - output.rejected_rewards
        metrics["rewards/accuracies"] = accuracies(margins)
        metrics["rewards/margins"] = margins
    if data == "chosen":
        return metrics | {"logps/chosen": chosen.sum_logps}
    return metrics | by_side("logps", chosen.sum_logps, (chosen if unpaired else rejected).sum_logps)


def gather_responses(scored: Iterable[tuple[MicroBatch, Sequence[Responses]]], device: torch.device) -> list[Responses]:
    """For `batch_columns`: the chosen and rejected responses, or the lists, of all workers, in the batch's order."""
    own = []
    for micro_batch, sides in scored:
        on_host = [side.map(Tensor.cpu) for side in sides]
        # Copied, since a view would be sent with all that it is a view of.
        rows = range(len(micro_batch.examples))
        own.append((micro_batch, [[side.map(itemgetter(row)).map(Tensor.clone) for side in on_host] for row in rows]))
    return [_stack(rows).map(lambda values: values.to(device)) for rows in zip(*gather_by_example(own), strict=True)]


def _stack(rows: Sequence[Any]) -> Any:
    """With zeros wherever one is shorter: in its tokens, or in a list's responses."""
    first = rows[0]
    if isinstance(first, Responses):
        return replace(first, **_stack([vars(row) for row in rows]))
    if isinstance(first, dict):
        return {name: None if first[name] is None else _stack([row[name] for row in rows]) for name in first}
    stacked = first.new_zeros(len(rows), *map(max, zip(*(each.shape for each in rows), strict=True)))
    for row, tensor in zip(stacked, rows, strict=True):
        row[tuple(map(slice, tensor.shape))] = tensor
    return stacked
