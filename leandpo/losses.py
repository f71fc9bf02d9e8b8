"""The built-in losses on pairs. Each has a file in config/loss/, which names its class and gives its arguments.

In the equations a and b are the log-ratios log π(y|x) − log π_ref(y|x) of the chosen response y+ and the rejected
one y−, h = a − b, |y| counts tokens, and L(z) = −log σ(z). Run folders hold these class names: do not rename them.
"""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from leandpo.loss_api import Columns as Columns, Loss as Loss, LossOutput as LossOutput, Responses as Responses
from leandpo.loss_config import checked_flag, checked_number


class SFT(Loss):
    """−log π(y+|x), summed over the response's tokens."""

    needs_reference = False
    data = "chosen"

    def forward(self, chosen: Responses, rejected: Responses, columns: Columns) -> LossOutput:
        return LossOutput(-chosen.sum_logps)


class LossWithBeta(Loss):
    """A loss with a positive `beta`, which is all that most of them need to be built."""

    def __init__(self, beta: float) -> None:
        super().__init__()
        self.beta = checked_number("beta", beta, zero=False)


class DPO(LossWithBeta):
    """(1−ε)·L(βh) + ε·L(−βh). Rafailov et al. 2023, arXiv:2305.18290.

    ε > 0 is conservative DPO (Mitchell 2023, ericmitchell.ai/cdpo.pdf). `reference_free` takes log π_ref = 0.
    """

    def __init__(self, beta: float, label_smoothing: float = 0.0, reference_free: bool = False) -> None:
        super().__init__(beta)
        self.label_smoothing = checked_number("label_smoothing", label_smoothing, below=0.5)
        self.needs_reference = not checked_flag("reference_free", reference_free)

    def forward(self, chosen: Responses, rejected: Responses, columns: Columns) -> LossOutput:
        if self.needs_reference:
            a, b = chosen.logratio, rejected.logratio
        else:
            a, b = chosen.sum_logps, rejected.sum_logps
        h, beta, epsilon = a - b, self.beta, self.label_smoothing
        losses = -(1 - epsilon) * logsigmoid(beta * h) - epsilon * logsigmoid(-beta * h)
        return LossOutput(losses, chosen_rewards=beta * a, rejected_rewards=beta * b)


class RobustDPO(LossWithBeta):
    """[(1−ε)·L(βh) − ε·L(−βh)] / (1−2ε): unbiased if a share ε of labels is flipped.

    Chowdhury et al. 2024, arXiv:2403.00409.
    """

    def __init__(self, beta: float, label_smoothing: float) -> None:
        super().__init__(beta)
        self.label_smoothing = checked_number("label_smoothing", label_smoothing, below=0.5)

    def forward(self, chosen: Responses, rejected: Responses, columns: Columns) -> LossOutput:
        chosen_rewards, rejected_rewards = self.beta * chosen.logratio, self.beta * rejected.logratio
        margins, flipped = chosen_rewards - rejected_rewards, self.label_smoothing
        losses = (flipped * logsigmoid(-margins) - (1 - flipped) * logsigmoid(margins)) / (1 - 2 * flipped)
        return LossOutput(losses, chosen_rewards, rejected_rewards)


class IPO(LossWithBeta):
    """(h − 1/(2β))², where β is the paper's τ. Azar et al. 2023, arXiv:2310.12036.

    `average_log_prob` takes h = a/|y+| − b/|y−|, as TRL does.
    """

    def __init__(self, beta: float, average_log_prob: bool = False) -> None:
        super().__init__(beta)
        self.average_log_prob = checked_flag("average_log_prob", average_log_prob)

    def forward(self, chosen: Responses, rejected: Responses, columns: Columns) -> LossOutput:
        n_chosen, n_rejected = (chosen.length, rejected.length) if self.average_log_prob else (1, 1)
        a = chosen.sum_logps / n_chosen - chosen.sum_reference_logps / n_chosen
        b = rejected.sum_logps / n_rejected - rejected.sum_reference_logps / n_rejected
        return LossOutput((a - b - 1 / (2 * self.beta)) ** 2, self.beta * a, self.beta * b)


class Hinge(LossWithBeta):
    """max(0, 1 − βh): SLiC's loss, on log-ratios. Liu et al. 2023, arXiv:2309.06657."""

    def forward(self, chosen: Responses, rejected: Responses, columns: Columns) -> LossOutput:
        chosen_rewards, rejected_rewards = self.beta * chosen.logratio, self.beta * rejected.logratio
        return LossOutput(torch.relu(1 - (chosen_rewards - rejected_rewards)), chosen_rewards, rejected_rewards)


class SLiC(Loss):
    """max(0, δ − log π(y+|x) + log π(y−|x)) − λ·log π(y+|x). Zhao et al. 2023, arXiv:2305.10425."""

    needs_reference = False

    def __init__(self, delta: float, nll_weight: float = 0.1) -> None:
        super().__init__()
        self.delta, self.nll_weight = checked_number("delta", delta), checked_number("nll_weight", nll_weight)

    def forward(self, chosen: Responses, rejected: Responses, columns: Columns) -> LossOutput:
        losses = torch.relu(self.delta - chosen.sum_logps + rejected.sum_logps) - self.nll_weight * chosen.sum_logps
        return LossOutput(losses, chosen.sum_logps, rejected.sum_logps)


class Unlikelihood(Loss):
    """−log π(y+|x) + α·log π(y−|x): the DPO paper's baseline. It has no minimum, so long runs degenerate."""

    needs_reference = False

    def __init__(self, alpha: float) -> None:
        super().__init__()
        self.alpha = checked_number("alpha", alpha)

    def forward(self, chosen: Responses, rejected: Responses, columns: Columns) -> LossOutput:
        return LossOutput(self.alpha * rejected.sum_logps - chosen.sum_logps, chosen.sum_logps, rejected.sum_logps)


class APOZero(LossWithBeta):
    """1 − σ(βa) + σ(βb): raises y+ and lowers y−. D'Oosterlinck et al. 2024, arXiv:2408.06266."""

    def forward(self, chosen: Responses, rejected: Responses, columns: Columns) -> LossOutput:
        chosen_rewards, rejected_rewards = self.beta * chosen.logratio, self.beta * rejected.logratio
        losses = torch.sigmoid(-chosen_rewards) + torch.sigmoid(rejected_rewards)
        return LossOutput(losses, chosen_rewards, rejected_rewards)


class APODown(LossWithBeta):
    """σ(βa) + 1 − σ(βh): lowers both responses, y− the more. D'Oosterlinck et al. 2024, arXiv:2408.06266."""

    def forward(self, chosen: Responses, rejected: Responses, columns: Columns) -> LossOutput:
        chosen_rewards, rejected_rewards = self.beta * chosen.logratio, self.beta * rejected.logratio
        losses = torch.sigmoid(chosen_rewards) + torch.sigmoid(rejected_rewards - chosen_rewards)
        return LossOutput(losses, chosen_rewards, rejected_rewards)


class LengthNormalizedDPO(LossWithBeta):
    """L(β·(a/|y+| − b/|y−|)). Lambert et al. 2024 (Tülu 3), arXiv:2411.15124."""

    def forward(self, chosen: Responses, rejected: Responses, columns: Columns) -> LossOutput:
        chosen_rewards = self.beta * chosen.logratio / chosen.length
        rejected_rewards = self.beta * rejected.logratio / rejected.length
        return LossOutput(-logsigmoid(chosen_rewards - rejected_rewards), chosen_rewards, rejected_rewards)


class LengthRegularizedDPO(LossWithBeta):
    """L(βh + α·(|y+| − |y−|)): DPO for a reward that charges α per token. Park et al. 2024, arXiv:2403.19159."""

    def __init__(self, beta: float, alpha: float) -> None:
        super().__init__(beta)
        self.alpha = checked_number("alpha", alpha)

    def forward(self, chosen: Responses, rejected: Responses, columns: Columns) -> LossOutput:
        chosen_rewards, rejected_rewards = self.beta * chosen.logratio, self.beta * rejected.logratio
        # Added, not subtracted: a win that length already explains should teach the policy less.
        explained = self.alpha * (chosen.length - rejected.length)
        return LossOutput(-logsigmoid(chosen_rewards - rejected_rewards + explained), chosen_rewards, rejected_rewards)


class SimPO(LossWithBeta):
    """L(β·(log π(y+|x)/|y+| − log π(y−|x)/|y−|) − γ). Meng et al. 2024, arXiv:2405.14734."""

    needs_reference = False

    def __init__(self, beta: float, gamma: float) -> None:
        super().__init__(beta)
        self.gamma = checked_number("gamma", gamma)

    def forward(self, chosen: Responses, rejected: Responses, columns: Columns) -> LossOutput:
        chosen_rewards, rejected_rewards = self.beta * chosen.mean_logps, self.beta * rejected.mean_logps
        return LossOutput(-logsigmoid(chosen_rewards - rejected_rewards - self.gamma), chosen_rewards, rejected_rewards)


class CPO(LossWithBeta):
    """L(β·(log π(y+|x) − log π(y−|x))) − log π(y+|x)/|y+|. Xu et al. 2024, arXiv:2401.08417."""

    needs_reference = False

    def forward(self, chosen: Responses, rejected: Responses, columns: Columns) -> LossOutput:
        chosen_rewards, rejected_rewards = self.beta * chosen.sum_logps, self.beta * rejected.sum_logps
        nll = -chosen.mean_logps
        losses = nll - logsigmoid(chosen_rewards - rejected_rewards)
        return LossOutput(losses, chosen_rewards, rejected_rewards, {"nll": nll})


class ORPO(LossWithBeta):
    """−log p+ + β·L(log odds(p+) − log odds(p−)), with p = π(y|x)^(1/|y|). β is the paper's λ.

    Hong et al. 2024, arXiv:2403.07691.
    """

    needs_reference = False

    def forward(self, chosen: Responses, rejected: Responses, columns: Columns) -> LossOutput:
        nll = -chosen.mean_logps
        losses = nll - self.beta * logsigmoid(self.log_odds(chosen.mean_logps) - self.log_odds(rejected.mean_logps))
        return LossOutput(losses, self.beta * chosen.mean_logps, self.beta * rejected.mean_logps, {"nll": nll})

    @staticmethod
    def log_odds(logp: Tensor) -> Tensor:
        """log(p / (1 − p)). A memorised response has p = 1 in float32, so 1 − p is kept above float32's precision."""
        return logp - torch.log(-torch.expm1(logp.clamp(max=-1e-7)))


class KTO(LossWithBeta):
    """λ+·σ(β(z − a)) for a desirable completion, λ−·σ(β(a − z)) for an undesirable one.

    z estimates KL(π ‖ π_ref) from mismatched completions, without gradient. Ethayarajh et al. 2024, arXiv:2402.01306.
    """

    data = "unpaired"

    def __init__(self, beta: float, desirable_weight: float = 1.0, undesirable_weight: float = 1.0) -> None:
        super().__init__(beta)
        self.desirable_weight = checked_number("desirable_weight", desirable_weight)
        self.undesirable_weight = checked_number("undesirable_weight", undesirable_weight)

    def batch_columns(self, chosen: Responses, rejected: Responses, columns: Columns) -> Columns:
        # The paper takes this mean per micro-batch. Over the global batch it does not depend on the sharding.
        return {"kl": rejected.logratio.mean().clamp(min=0).expand(len(rejected.mask))}

    def forward(self, chosen: Responses, rejected: Responses, columns: Columns) -> LossOutput:
        rewards = self.beta * chosen.logratio
        gains = rewards - self.beta * columns["kl"]
        if_desirable = self.desirable_weight * torch.sigmoid(-gains)
        if_undesirable = self.undesirable_weight * torch.sigmoid(gains)
        losses = torch.where(columns["label"] == 1, if_desirable, if_undesirable)
        return LossOutput(losses, rewards, rewards, {"kl": columns["kl"]})


def preference_loss(
    policy_chosen_logps: Tensor,
    policy_rejected_logps: Tensor,
    reference_chosen_logps: Tensor,
    reference_rejected_logps: Tensor,
    beta: float,
    label_smoothing: float = 0.0,
    ipo: bool = False,
    reference_free: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """DPO or IPO under the signature in the DPO paper's code, for scripts. Training does not call it."""
    a = policy_chosen_logps - reference_chosen_logps
    b = policy_rejected_logps - reference_rejected_logps
    h = policy_chosen_logps - policy_rejected_logps if reference_free else a - b
    if ipo:
        losses = (h - 1 / (2 * beta)) ** 2
    else:
        losses = -(1 - label_smoothing) * logsigmoid(beta * h) - label_smoothing * logsigmoid(-beta * h)
    return losses, beta * a.detach(), beta * b.detach()
