"""The seam for a loss on lists: B prompts, each with up to K scored responses of up to T tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from leandpo.devices import to_device
from leandpo.errors import UserError
from leandpo.examples import Example
from leandpo.loss_api import Columns, Loss, Responses, accuracies


@dataclass(frozen=True, kw_only=True)
class Lists(Responses):
    """`Responses` with one more axis: [B, K, T] for [B, T], and [B, K] for [B]. Empty responses pad a short list."""

    scores: Tensor  # [B, K] float64, so that no two become a tie. Higher is better

    @property
    def present(self) -> Tensor:
        """[B, K] False for an empty response."""
        return self.mask.any(-1)

    @property
    def beats(self) -> Tensor:
        """[B, K, K] whether response i has a higher score than response j, both being present."""
        return (gaps(self.scores) > 0) & self.present[:, :, None] & self.present[:, None, :]

    @property
    def best(self) -> Tensor:
        """[B, K] those that no other beats."""
        return self.present & ~self.beats.any(1)

    @property
    def worst(self) -> Tensor:
        return self.present & ~self.beats.any(2)


def as_lists(responses: Responses, examples: Sequence[Example]) -> Lists:
    """From tensors of [K, B, T]."""
    if any(len(example.scores or []) != len(example.responses) for example in examples):
        raise UserError("the loss takes lists, so an example needs a score for each of its responses")
    scores = [[*(each.scores or []), *[0.0] * (len(responses.mask) - len(each.responses))] for each in examples]
    by_example = responses.map(lambda values: values.transpose(0, 1))
    return Lists(**vars(by_example), scores=to_device(scores, responses.mask.device, torch.float64))


def gaps(values: Tensor) -> Tensor:
    """[B, K] to [B, K, K]: response i's value minus response j's."""
    return values[:, :, None] - values[:, None, :]


def mean_where(values: Tensor, counted: Tensor) -> Tensor:
    """[B, ...] to [B]. It is 0 for a list in which nothing counts."""
    return values.where(counted, 0).flatten(1).sum(1) / counted.flatten(1).sum(1).clamp(min=1)


@dataclass(frozen=True)
class ListOutput:
    losses: Tensor  # [B]
    rewards: Tensor | None = None  # [B, K], only logged
    metrics: Columns = field(default_factory=dict)  # each [B]


class ListLoss(Loss):
    """A `Loss` whose `forward`, and `batch_columns` if it has one, take `lists` in place of chosen and rejected."""

    data = "list"

    def forward(self, lists: Lists, columns: Columns) -> ListOutput:  # type: ignore[override]
        """One loss per list. Reduce over its K responses, and never over B."""
        raise NotImplementedError

    def evaluate(self, lists: Lists, columns: Columns) -> tuple[Tensor, Columns]:  # type: ignore[override]
        """The best responses stand for the chosen one, and the worst for the rejected one."""
        output = self(lists, columns)
        if not isinstance(output, ListOutput):
            raise UserError(f"{type(self).__name__}.forward must return ListOutput(losses, ...).")
        self.check_per_example({"losses": output.losses, **output.metrics}, len(lists.mask))
        losses = output.losses
        if self.sft_weight:  # where all tie, none is worth imitating
            losses = losses - self.sft_weight * mean_where(lists.mean_logps, lists.best & ~lists.worst)
        metrics = {"loss": losses, **_standard_metrics(lists, output.rewards), **output.metrics}
        return losses, {name: values.detach() for name, values in metrics.items()}


@torch.no_grad()
def _standard_metrics(lists: Lists, rewards: Tensor | None) -> Columns:
    sides, beats, metrics = {"chosen": lists.best, "rejected": lists.worst}, lists.beats, {}
    if rewards is not None:
        metrics = {f"rewards/{side}": mean_where(rewards, counted) for side, counted in sides.items()}
        for name, of_pairs in {"accuracies": accuracies(gaps(rewards)), "margins": gaps(rewards)}.items():
            metrics[f"rewards/{name}"] = mean_where(of_pairs, beats).where(beats.flatten(1).any(1), torch.nan)
    return metrics | {f"logps/{side}": mean_where(lists.sum_logps, counted) for side, counted in sides.items()}
