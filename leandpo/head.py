"""The LM head, on response tokens only and a chunk at a time: a packed row never has a [tokens, V] tensor."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from leandpo.devices import CHUNK_TOKENS

VocabTerm = Callable[..., Tensor]


@dataclass(frozen=True)
class Logits:
    """The logits at n positions, kept as the factors that make them."""

    hidden: Tensor  # [n, d], or the logits themselves where there is no weight
    weight: Tensor | None = None  # [V, d]
    bias: Tensor | None = None
    softcap: float | None = None

    def chunks(self) -> list[slice]:
        size = CHUNK_TOKENS.get(self.hidden.device.type, CHUNK_TOKENS["other"])
        return [slice(start, start + size) for start in range(0, len(self.hidden), size)]

    def __getitem__(self, rows: slice) -> Tensor:
        """[rows, V] in float32, which the caller may overwrite."""
        if self.weight is None:
            return self.hidden[rows].to(torch.float32, copy=True)
        logits = _matmul(self.hidden[rows], self.weight.T)
        if self.bias is not None:
            logits += self.bias
        return logits if self.softcap is None else self.softcap * torch.tanh(logits / self.softcap)

    def at_temperature(self, temperature: float) -> "Logits":
        if temperature == 1:
            return self
        bias = None if self.bias is None else self.bias / temperature
        return Logits(self.hidden / temperature, self.weight, bias, self.softcap and self.softcap / temperature)

    def copy(self) -> "Logits":
        weight, bias = (None if tensor is None else tensor.clone() for tensor in (self.weight, self.bias))
        return Logits(self.hidden.clone(), weight, bias, self.softcap)


def _matmul(left: Tensor, right: Tensor) -> Tensor:
    """A float32 product. Logits rounded to half precision can be off by whole nats."""
    needs_gradient = torch.is_grad_enabled() and (left.requires_grad or right.requires_grad)
    if left.dtype == torch.float32 or needs_gradient:  # out_dtype has no derivative
        return left.float() @ right.float()
    return torch.mm(left, right, out_dtype=torch.float32)


def token_logps(logits: Logits, targets: Tensor) -> Tensor:
    """[n] float32 log-probabilities of the targets."""
    return _TokenLogps.apply(logits.hidden, logits.weight, logits.bias, logits.softcap, targets)


class _TokenLogps(torch.autograd.Function):
    """Keeps one log-sum-exp per token, and rebuilds each chunk's logits in the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor | None, bias: Tensor | None, softcap: float | None, targets: Tensor
    ) -> Tensor:
        logits = Logits(hidden, weight, bias, softcap)
        logps, normalisers = torch.empty(2, len(targets), device=hidden.device)
        for rows in logits.chunks():
            chunk = logits[rows]
            largest = chunk.amax(1, keepdim=True)
            picked = chunk.sub_(largest).gather(1, targets[rows, None])[:, 0]
            log_total = chunk.exp_().sum(1).log()
            logps[rows], normalisers[rows] = picked - log_total, largest[:, 0] + log_total
        ctx.save_for_backward(hidden, weight, bias, targets, normalisers)
        ctx.softcap = softcap
        return logps.clone()

    @staticmethod
    def backward(ctx: Any, grad_logps: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, normalisers = ctx.saved_tensors
        logits = Logits(hidden, weight, bias, ctx.softcap)
        grad_hidden = torch.empty_like(hidden)
        grad_weight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        grad_bias = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        for rows in logits.chunks():
            chunk = logits[rows]
            slope = None if ctx.softcap is None else 1 - (chunk / ctx.softcap) ** 2
            # d logp / d logits = one-hot(target) - softmax(logits)
            grad = chunk.sub_(normalisers[rows, None]).exp_().mul_(-grad_logps[rows, None])
            grad.scatter_add_(1, targets[rows, None], grad_logps[rows, None])
            if slope is not None:
                grad *= slope
            if grad_bias is not None:
                grad_bias += grad.sum(0)
            grad = grad.to(hidden.dtype)
            grad_hidden[rows] = grad if weight is None else grad @ weight
            if grad_weight is not None and grad.dtype == torch.float32:
                grad_weight.addmm_(grad.T, hidden[rows])
            elif grad_weight is not None:
                grad_weight += _matmul(grad.T, hidden[rows])
        return grad_hidden, grad_weight, grad_bias, None, None


def vocab_terms(term: VocabTerm, *models: Logits) -> Tensor:
    """A loss's own function of some models' full distributions, [n, ...]."""

    def of_chunk(rows: slice) -> Tensor:
        chunks = [logits[rows] for logits in models]
        size = min(chunk.shape[1] for chunk in chunks)  # models of one family pad their vocabulary to different sizes
        return term(*(chunk[:, :size].log_softmax(1) for chunk in chunks))

    return torch.cat([checkpoint(of_chunk, rows, use_reentrant=False) for rows in models[0].chunks()])
