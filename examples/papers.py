"""Six published methods, each written as a user would write it.

PYTHONPATH=examples python train.py --config-dir examples loss=sampo ...

L(z) is −log σ(z), y+ is the chosen response and y− the rejected one, and r_t is log π − log π_ref at token t.
Each formula was checked against a copy of the code that its class names, not against the paper's own equations, and
no paper's results were reproduced.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid
from transformers import PreTrainedTokenizerBase

from leandpo.losses import Columns, Loss, LossOutput, Responses


class SamPO(Loss):
    """DPO on equally many tokens of both responses. Lu et al. 2024, arXiv:2406.10957.

    The shorter response counts whole, and the longer one by a uniform sample of its tokens, without replacement.
    LuJunru/SamPO draws one sample for the policy and another for the reference. Here one serves both, so that the
    loss starts at ln 2.
    """

    needs_random = True

    def __init__(self, beta: float) -> None:
        super().__init__()
        self.beta = beta

    def reward(self, responses: Responses, n_kept: Tensor) -> Tensor:
        # The tokens with the smallest draws are a uniform sample. Padding has to come last.
        draws = responses.token_columns["random"].masked_fill(~responses.mask, torch.inf)  # [B, T]
        ranks = draws.argsort(dim=-1, stable=True).argsort(dim=-1)
        return self.beta * (responses.token_logratios * (ranks < n_kept[:, None])).sum(-1)

    def forward(self, chosen: Responses, rejected: Responses, columns: Columns) -> LossOutput:
        n_kept = torch.minimum(chosen.length, rejected.length)  # [B]
        a, b = self.reward(chosen, n_kept), self.reward(rejected, n_kept)
        return LossOutput(-logsigmoid(a - b), a, b)


class TISDPO(Loss):
    """L(u+ − u−), where u = β·Σ_t w_t·(r_t − α·KL_t). Liu et al. 2024, arXiv:2410.04350.

    KL_t is KL(π ‖ π_ref) at position t. The weights w_t are the data's chosen_weight and rejected_weight.
    It follows dinhtruongng/Token-BPO's version, whose default α is not confirmed to be the paper's. The weights are
    used as given, where tue09/SWIFT's loader negates the chosen ones.
    """

    token_columns = ("weight",)

    def __init__(self, beta: float, alpha: float) -> None:
        super().__init__()
        self.beta, self.alpha = beta, alpha

    def vocab_term(self, logps: Tensor, reference_logps: Tensor) -> Tensor:
        return (logps.exp() * (logps - reference_logps)).sum(-1)  # [n, V] to [n]

    def reward(self, responses: Responses) -> Tensor:
        assert responses.vocab_term is not None
        terms = responses.token_logratios - self.alpha * responses.vocab_term  # [B, T]
        return self.beta * (responses.token_columns["weight"] * terms).sum(-1)

    def forward(self, chosen: Responses, rejected: Responses, columns: Columns) -> LossOutput:
        a, b = self.reward(chosen), self.reward(rejected)
        return LossOutput(-logsigmoid(a - b), a, b)


class DMPO(Loss):
    """DPO on an agent's trajectories, in which later turns count less. Shi et al. 2024, arXiv:2406.14868.

    Turn k of N, from 0, has the weight γ^k·(1 − γ^(N−k)) / (1 − γ^N). Train with score_turns=all.
    swt-user/DMPO counts turns from the end of the prompt. Here they count from where the trajectories part.
    """

    def __init__(self, beta: float, gamma: float) -> None:
        super().__init__()
        if not 0 < gamma <= 1:
            raise ValueError(f"gamma must be in (0, 1], not {gamma}")
        self.beta, self.gamma = beta, gamma

    def reward(self, responses: Responses) -> Tensor:
        assert responses.turns is not None
        turn, n_turns = responses.turns, responses.turns.amax(-1, keepdim=True) + 1  # [B, T] and [B, 1]
        if self.gamma == 1:  # the formula's limit
            weights = (n_turns - turn) / n_turns
        else:
            weights = self.gamma**turn * (1 - self.gamma ** (n_turns - turn)) / (1 - self.gamma**n_turns)
        return self.beta * (weights * responses.token_logratios).sum(-1)

    def forward(self, chosen: Responses, rejected: Responses, columns: Columns) -> LossOutput:
        a, b = self.reward(chosen), self.reward(rejected)
        return LossOutput(-logsigmoid(a - b), a, b)


class MRPO(Loss):
    """DPO against a weighted harmonic mean of K references, 1 / Σ_k (α_k / π_k(y)). Le et al. 2024, arXiv:2405.16388.

    The first is the run's reference, and `references` names the others in `model.frozen`. Their log-probabilities
    are clipped to (1 ± ε) times the first's. α_k follows how far apart reference k puts y+ and y−.
    thaihungle/MRPO weights each of its two references by the other's confidence, and replaces the first with the best
    checkpoint so far. Here each has its own, as in that code's Multi-DPO baseline.
    """

    def __init__(self, beta: float, clip: float, references: list[str]) -> None:
        super().__init__()
        if isinstance(references, str):
            raise ValueError(f"references must be a list, such as [{references}]")
        self.beta, self.clip = beta, clip
        self.needs_frozen = tuple(references)

    def reference_logps(self, responses: Responses) -> Tensor:
        others = [responses.frozen_logps[name].sum(-1) for name in self.needs_frozen]
        return torch.stack([responses.sum_reference_logps, *others], -1)  # [B, K]

    def forward(self, chosen: Responses, rejected: Responses, columns: Columns) -> LossOutput:
        logps = torch.stack([self.reference_logps(chosen), self.reference_logps(rejected)], 1)  # [B, 2, K]
        confidence = (logps[:, :1] - logps[:, 1:]).abs() + 1e-6  # [B, 1, K]; if all are undecided, all count alike
        alpha = confidence / confidence.sum(-1, keepdim=True)

        # The two responses share `clip`, and the less likely one gets more of it.
        surprise = -logps.sum(-1, keepdim=True)  # [B, 2, 1]
        epsilon = self.clip * surprise / surprise.sum(1, keepdim=True).clamp(min=1e-6)
        first = logps[..., :1]
        clipped = logps.clamp(min=(1 + epsilon) * first, max=(1 - epsilon) * first)

        mean = -(alpha.log() - clipped).logsumexp(-1)  # [B, 2]
        a, b = self.beta * (chosen.sum_logps - mean[:, 0]), self.beta * (rejected.sum_logps - mean[:, 1])
        return LossOutput(-logsigmoid(a - b), a, b, {"first_reference_weight": alpha[:, 0, 0]})


class OTPO(Loss):
    """DPO with token weights from unbalanced optimal transport between y+ and y−. Li et al. 2025, arXiv:2505.18720.

    A token's weight is the mass that it sends or receives. Each response's weights sum to the shorter one's length.
    The costs are divided by their maximum, which in Mimasss2/OTPO also covers the prompt's and the padding's zeroed
    states. The number of iterations is fixed here.
    """

    needs_hidden = True

    def __init__(self, beta: float, entropy: float, marginal: float, n_iterations: int) -> None:
        super().__init__()
        self.beta, self.entropy, self.n_iterations = beta, entropy, n_iterations
        self.damping = marginal / (marginal + entropy)  # 1 would make every token send or receive exactly 1

    @torch.no_grad()
    def plan(self, chosen: Responses, rejected: Responses) -> Tensor:
        assert chosen.hidden_before is not None and rejected.hidden_before is not None
        # Both responses start from one state, and cdist would round that distance of 0 badly in float32.
        cost = torch.cdist(chosen.hidden_before.double(), rejected.hidden_before.double()).float()  # [B, T+, T−]
        rows, columns = chosen.mask[:, :, None], rejected.mask[:, None, :]
        log_kernel = -cost / (cost * rows * columns).amax((1, 2), keepdim=True).clamp(min=1) / self.entropy
        log_v = columns.float().log()  # [B, 1, T−], and −inf at padding
        for _ in range(self.n_iterations):  # Sinkhorn's. A test for convergence would tie a pair to its batch
            log_u = (-self.damping * (log_kernel + log_v).logsumexp(2, keepdim=True)).where(rows, -torch.inf)
            log_v = (-self.damping * (log_kernel + log_u).logsumexp(1, keepdim=True)).where(columns, -torch.inf)
        return (log_u + log_kernel + log_v).flatten(1).softmax(1).view_as(cost)  # a pair's plan sums to 1

    def forward(self, chosen: Responses, rejected: Responses, columns: Columns) -> LossOutput:
        plan = self.plan(chosen, rejected) * torch.minimum(chosen.length, rejected.length)[:, None, None]
        a = self.beta * (plan.sum(2) * chosen.token_logratios).sum(-1)
        b = self.beta * (plan.sum(1) * rejected.token_logratios).sum(-1)
        return LossOutput(-logsigmoid(a - b), a, b)


class TokenBPO(Loss):
    """TBPO-Q: ratio matching at each position t that both responses reach. Nguyen et al. 2026, arXiv:2605.12288.

    The mean of (R_t + log R_t) / s, where log R_t = β·(r−_t − r+_t + b−_t − b+_t). The baseline b is a learned
    function of the hidden state, and b− − b+ is centred over the pair's positions, then clipped.
    Of dinhtruongng/Token-BPO's divergences it has only the default: scaled Basu, with λ = 0.
    """

    needs_hidden = True

    def __init__(self, beta: float, scale: float, width: int, clip: float) -> None:
        super().__init__()
        self.beta, self.scale, self.width, self.clip = beta, scale, width, clip

    def set_up_for_model(self, hidden_size: int, tokenizer: PreTrainedTokenizerBase) -> None:
        self.inner = nn.Linear(hidden_size, self.width)
        self.outer = nn.Linear(self.width, 1, bias=False)  # a bias would cancel in b− − b+

    def baseline(self, responses: Responses, end: int) -> Tensor:
        assert responses.hidden_before is not None
        states = responses.hidden_before[:, :end].detach()  # [B, end, d]; the head must not move the policy
        return self.outer(nn.functional.gelu(self.inner(states.to(self.inner.weight.dtype))))[..., 0]

    def forward(self, chosen: Responses, rejected: Responses, columns: Columns) -> LossOutput:
        end = min(chosen.mask.shape[1], rejected.mask.shape[1])
        shared = chosen.mask[:, :end] & rejected.mask[:, :end]  # [B, end]
        gap = self.baseline(rejected, end) - self.baseline(chosen, end)
        gap = gap - (gap * shared).sum(-1, keepdim=True) / shared.sum(-1, keepdim=True)
        margin = rejected.token_logratios[:, :end] - chosen.token_logratios[:, :end]
        log_ratio = (self.beta * (margin + gap.clamp(-self.clip, self.clip))).clamp(-30, 30)  # exp must not overflow
        losses = ((log_ratio.exp() + log_ratio) * shared).sum(-1) / shared.sum(-1) / self.scale
        return LossOutput(losses, self.beta * chosen.logratio, self.beta * rejected.logratio)
