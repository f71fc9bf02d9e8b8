"""Three losses written as a user would write them, outside the package. See docs/extending.md.

PYTHONPATH=examples python train.py --config-dir examples loss=dpop ...
"""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from leandpo.losses import Columns, Loss, LossOutput, Responses


class DPOPositive(Loss):
    """L(β·(h − λ·max(0, −a))): the chosen response may not lose probability. Pal et al. 2024, arXiv:2402.13228."""

    def __init__(self, beta: float, penalty: float) -> None:
        super().__init__()
        self.beta, self.penalty = beta, penalty

    def forward(self, chosen: Responses, rejected: Responses, columns: Columns) -> LossOutput:
        a, b = chosen.logratio, rejected.logratio  # [B]
        shortfall = torch.where(a < -1e-3, -a, 0)  # a starts on the kink, where rounding would pick the gradient
        losses = -logsigmoid(self.beta * (a - b - self.penalty * shortfall))
        return LossOutput(losses, self.beta * a, self.beta * b, {"shortfall": shortfall})


class TokenDPO(Loss):
    """L(β·(h − α·(KL− − stop_gradient(KL+)))), the paper's TDPO2. Zeng et al. 2024, arXiv:2404.11999.

    KL± is KL(π_ref ‖ π) summed over the positions of y±.
    """

    def __init__(self, beta: float, alpha: float) -> None:
        super().__init__()
        self.beta, self.alpha = beta, alpha

    def vocab_term(self, logps: Tensor, reference_logps: Tensor) -> Tensor:
        return (reference_logps.exp() * (reference_logps - logps)).sum(-1)  # [n, V] to [n]

    def forward(self, chosen: Responses, rejected: Responses, columns: Columns) -> LossOutput:
        assert chosen.vocab_term is not None and rejected.vocab_term is not None
        chosen_kl, rejected_kl = chosen.vocab_term.sum(-1), rejected.vocab_term.sum(-1)  # [B, T] to [B]
        a, b = chosen.logratio, rejected.logratio
        losses = -logsigmoid(self.beta * (a - b - self.alpha * (rejected_kl - chosen_kl.detach())))
        metrics = {"kl/chosen": chosen_kl, "kl/rejected": rejected_kl}
        return LossOutput(losses, self.beta * (a + chosen_kl), self.beta * (b + rejected_kl), metrics)


class BetaDPO(Loss):
    """DPO that drops outlying pairs and sets β for each batch. Wu et al. 2024, arXiv:2407.08639.

    β = β0·(1 + α·(the kept pairs' mean h − the running mean of h)), as in the authors' code. That takes its
    statistics over each micro-batch, in evaluation too, and starts the running standard deviation at 0.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, beta: float, alpha: float, keep: float, momentum: float) -> None:
        super().__init__()
        self.beta, self.alpha, self.keep, self.momentum = beta, alpha, keep, momentum
        self.register_buffer("mean", torch.tensor(0.0))
        self.register_buffer("std", torch.tensor(1.0))  # from 0, rounding noise in h would pick the first pairs

    def batch_columns(self, chosen: Responses, rejected: Responses, columns: Columns) -> Columns:
        h = chosen.logratio - rejected.logratio  # [the global batch]
        kept = torch.ones_like(h)
        if self.training:
            self.mean += (1 - self.momentum) * (h.mean() - self.mean)
            self.std += (1 - self.momentum) * (h.std(correction=0) - self.std)
            typical = torch.exp(-0.5 * ((h - self.mean) / (self.std + 1e-6)) ** 2) + 1e-20
            drawn = torch.multinomial(typical, max(1, int(self.keep * len(h))))
            kept = torch.zeros_like(h).index_fill(0, drawn, 1.0)
        weight = kept / kept.mean()  # the trainer's mean over the batch becomes a mean over the kept pairs
        beta = self.beta * (1 + self.alpha * ((weight * h).mean() - self.mean))
        return {"weight": weight, "beta": beta.clamp(min=1e-3).expand_as(h)}

    def forward(self, chosen: Responses, rejected: Responses, columns: Columns) -> LossOutput:
        a, b = chosen.logratio, rejected.logratio
        losses = -columns["weight"] * logsigmoid(columns["beta"] * (a - b))
        return LossOutput(losses, self.beta * a, self.beta * b, {"beta": columns["beta"]})
