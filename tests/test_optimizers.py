"""Our fused RMSprop against torch's."""

import pytest
import torch
from helpers import compose, relative_error

from leandpo.optimizers import FusedRMSprop, build_optimizer


@pytest.mark.parametrize("options", [{}, {"weight_decay": 0.1, "alpha": 0.5, "eps": 1e-3}, {"alpha": 0.9999}], ids=str)
@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-5), (torch.bfloat16, 3e-2)])
def test_fused_rmsprop_equals_torchs_and_keeps_its_state(options, dtype, tolerance):
    torch.manual_seed(0)
    weights = [torch.randn(shape).to(dtype).requires_grad_() for shape in [(37, 19), (3,), (0, 4), (5,)]]
    exact = [weight.detach().double().requires_grad_() for weight in weights]
    fused, plain = FusedRMSprop(weights, 0.01, **options), torch.optim.RMSprop(exact, 0.01, **options)
    for step in range(6):
        for weight, twin in zip(weights[:3], exact, strict=False):  # the last has no gradient
            weight.grad = (torch.randn(weight.shape) * 10.0 ** (step - 4)).to(dtype)
            twin.grad = weight.grad.double()
        fused.step()
        plain.step()
    assert relative_error(dict(enumerate(weights)), dict(enumerate(exact))) < tolerance
    for ours, theirs in zip(fused.state.values(), plain.state.values(), strict=True):
        torch.testing.assert_close(ours, theirs, check_dtype=False, rtol=tolerance, atol=0)


@pytest.mark.parametrize("more", ["momentum=0.9", "centered=true", "foreach=true", "alpha=1"])
def test_rmsprops_other_options_are_left_to_torch(more):
    weights = [torch.ones(2, requires_grad=True)]
    assert type(build_optimizer(compose([]), weights)) is FusedRMSprop
    assert type(build_optimizer(compose([f"+optimizer_kwargs.{more}"]), weights)) is torch.optim.RMSprop
