"""The built-in losses on lists. Each has a file in config/loss/. Run folders hold these class names.

In the equations r is β times a response's log-ratio, i ≻ j means that i has the higher score, and L(z) = −log σ(z).
No loss depends on the order of a list, so two responses of equal score are never compared.
"""

# mypy: disable-error-code="override"
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from leandpo.errors import refuse_if
from leandpo.lists import ListLoss, ListOutput, Lists, gaps, mean_where
from leandpo.loss_api import Columns
from leandpo.loss_config import checked_flag, checked_number


class ListLossWithBeta(ListLoss):
    def __init__(self, beta: float) -> None:
        super().__init__()
        self.beta = checked_number("beta", beta, zero=False)


class ListDPO(ListLossWithBeta):
    """The mean of L(r_i − r_j) over a list's pairs i ≻ j."""

    def forward(self, lists: Lists, columns: Columns) -> ListOutput:
        rewards = self.beta * lists.logratio  # [B, K]
        return ListOutput(mean_where(-logsigmoid(gaps(rewards)), lists.beats), rewards)


class PlackettLuce(ListLossWithBeta):
    """Σ_i [logsumexp(r_i, and r_j for each i ≻ j) − r_i]. Rafailov et al. 2023, arXiv:2305.18290, appendix A.3."""

    def forward(self, lists: Lists, columns: Columns) -> ListOutput:
        rewards = self.beta * lists.logratio
        itself = torch.eye(rewards.shape[1], dtype=torch.bool, device=rewards.device)
        of_rivals = (-gaps(rewards)).where(lists.beats | itself, -torch.inf)  # [B, K, K] r_j − r_i
        return ListOutput(of_rivals.logsumexp(2).sum(1), rewards)


class InfoNCA(ListLossWithBeta):
    """The cross-entropy from softmax(scores / α) to softmax(r). Chen et al. 2024, arXiv:2402.05369."""

    def __init__(self, beta: float, alpha: float) -> None:
        super().__init__(beta)
        self.alpha = checked_number("alpha", alpha, zero=False)

    def forward(self, lists: Lists, columns: Columns) -> ListOutput:
        rewards, present = self.beta * lists.logratio, lists.present
        target = (lists.scores / self.alpha).where(present, -torch.inf).softmax(1).to(rewards.dtype)
        predicted = rewards.where(present, -torch.inf).log_softmax(1).where(present, 0)
        return ListOutput(-(target * predicted).sum(1), rewards)


class RRHF(ListLoss):
    """Σ max(0, p_j − p_i) over the pairs i ≻ j, minus the best response's p, where p = log π(y|x) / |y|.

    Yuan et al. 2023, arXiv:2304.05302.
    """

    needs_reference = False

    def forward(self, lists: Lists, columns: Columns) -> ListOutput:
        per_token = lists.mean_logps  # [B, K]
        ranking = torch.relu(-gaps(per_token)).where(lists.beats, 0).sum((1, 2))
        nll = -mean_where(per_token, lists.best)
        return ListOutput(ranking + nll, per_token, {"nll": nll})


class RLOO(ListLoss):
    """The mean of −(R_i − the mean of the other responses' R)·log π(y_i|x), with R = score − r held constant.

    On the policy's own samples its gradient is that of −(reward − β·KL). Ahmadian et al. 2024, arXiv:2402.14740.
    """

    is_policy_gradient = True
    learns_from_ties = True  # the KL penalty still tells such samples apart

    def __init__(self, beta: float) -> None:
        super().__init__()
        self.beta = checked_number("beta", beta)

    def forward(self, lists: Lists, columns: Columns) -> ListOutput:
        penalties, present = self.beta * lists.logratio.detach(), lists.present  # [B, K]
        returns = (lists.scores - penalties).where(present, 0)
        of_others = (returns.sum(1, keepdim=True) - returns) / (present.sum(1, keepdim=True) - 1).clamp(min=1)
        advantages = (returns - of_others).to(penalties.dtype)
        return ListOutput(mean_where(-advantages * lists.sum_logps, present), penalties)


class GRPO(ListLoss):
    """The mean over tokens of −min(ρA, clip(ρ)·A) + β·(exp(d) − d − 1). Shao et al. 2024, arXiv:2402.03300.

    A is a sample's standardised reward, ρ a token's probability over what it was when sampled, and d = log π_ref/π.
    """

    is_policy_gradient = takes_stale_samples = True
    learns_from_ties = True  # their tokens count in the mean

    def __init__(
        self, beta: float, clip_low: float, clip_high: float, standardize: bool, divide_by: str, mask_unfinished: bool
    ) -> None:
        super().__init__()
        self.beta, self.standardize = checked_number("beta", beta), checked_flag("standardize", standardize)
        self.bounds = 1 - checked_number("clip_low", clip_low, below=1), 1 + checked_number("clip_high", clip_high)
        choices = ("batch_tokens", "sample_tokens", "max_new_tokens")
        refuse_if(divide_by not in choices, f"loss.divide_by must be one of {', '.join(choices)}, not {divide_by!r}")
        self.divide_by, self.needs_reference = divide_by, beta > 0
        self.learns_from_unfinished = not checked_flag("mask_unfinished", mask_unfinished)

    def forward(self, lists: Lists, columns: Columns) -> ListOutput:
        advantages = lists.scores - lists.scores.mean(1, keepdim=True)  # [B, K]
        if self.standardize:
            advantages = advantages / (lists.scores.std(1, keepdim=True) + 1e-4)
        advantages = advantages[..., None].to(lists.logps.dtype)
        assert lists.sampled_logps is not None
        ratios = (lists.logps - lists.sampled_logps).exp()  # [B, K, T]
        plain, clipped = ratios * advantages, ratios.clamp(*self.bounds) * advantages
        losses = -torch.minimum(plain, clipped)
        if self.beta:
            d = -lists.token_logratios
            losses = losses + self.beta * (d.exp() - d - 1)

        # The trainer takes the mean over the examples, so each is divided by its share of the tokens.
        divisors = {
            "batch_tokens": (columns["batch_tokens"].clamp(min=1) / columns["batch_examples"])[:, None],
            "sample_tokens": lists.length.clamp(min=1) * lists.scores.shape[1],
            "max_new_tokens": columns["max_new_tokens"][:, None] * lists.scores.shape[1],
        }
        of_samples = losses.where(lists.mask, 0).sum(2) / divisors[self.divide_by]  # [B, K]
        return ListOutput(of_samples.sum(1), metrics={"clipped": mean_where((clipped < plain).float(), lists.mask)})


class Distill(ListLoss):
    """KL(π ‖ teacher) at each position, as a mean over a sample's tokens. Agarwal et al. 2023, arXiv:2306.13649."""

    needs_reference = needs_reward = False
    learns_from_ties = True
    vocab_models = ("teacher",)

    def vocab_term(self, logps: Tensor, teacher_logps: Tensor) -> Tensor:
        return (logps.exp() * (logps - teacher_logps)).sum(1)

    def forward(self, lists: Lists, columns: Columns) -> ListOutput:
        assert lists.vocab_term is not None
        return ListOutput(mean_where(lists.vocab_term.sum(2) / lists.length.clamp(min=1), lists.present))
