"""The built-in losses on lists. Each has a file in config/loss/. Run folders hold these class names.

In the equations r is β times a response's log-ratio, i ≻ j means that i has the higher score, and L(z) = −log σ(z).
No loss depends on the order of a list, so two responses of equal score are never compared.
"""

# mypy: disable-error-code="override"
import torch
from torch.nn.functional import logsigmoid

from leandpo.lists import ListLoss, ListOutput, Lists, gaps, mean_where
from leandpo.loss_api import Columns
from leandpo.loss_config import checked_number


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
