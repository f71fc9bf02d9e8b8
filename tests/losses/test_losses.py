"""The losses alone, with no model: each against its equation in plain Python, then the seam and `build_loss`."""

import itertools
import math
import random
from dataclasses import dataclass, replace

import pytest
import torch
from helpers import tiny_tokenizer
from loss_cases import FILES, L, make
from omegaconf import OmegaConf
from plain_training import with_batch_columns

from leandpo.errors import UserError
from leandpo.lists import Lists
from leandpo.losses import Loss, LossOutput, Responses, preference_loss

# A loss joins every test that loops over FILES by having its YAML file in one of these folders.


def responses(logps, reference=None, dtype=torch.float64):
    """Lists of per-token log-probabilities, padded. Their gradient arrives in `.logps.grad`."""

    def pad(rows):
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(row, dtype=dtype) for row in rows], batch_first=True)

    return Responses(
        logps=pad(logps).requires_grad_(),
        reference_logps=reference and pad(reference),
        mask=pad([[1] * len(row) for row in logps]).bool(),
    )


def evaluate(loss, chosen, rejected, columns):
    """What a trainer does with a batch that it does not split."""
    inputs = [as_lists_of_two(chosen, rejected)] if loss.data == "list" else [chosen, rejected]
    return loss.evaluate(*with_batch_columns(loss, inputs, columns))


def as_lists_of_two(chosen, rejected):
    def stack(first, second):
        if isinstance(first, dict):
            return {name: stack(first[name], second[name]) for name in first}
        if first is not None:
            return torch.nn.utils.rnn.pad_sequence([first.movedim(1, 0), second.movedim(1, 0)]).movedim((0, 2), (2, 0))

    fields = {name: stack(value, vars(rejected)[name]) for name, value in vars(chosen).items()}
    return Lists(**fields, scores=torch.tensor([1.0, 0.0]).expand(len(chosen.mask), 2))


@dataclass
class Pair:
    """Summed log-probabilities of chosen and rejected under policy and reference, their lengths, and KTO's inputs."""

    pc: float
    pr: float
    rc: float
    rr: float
    nc: int
    nr: int
    label: float
    kl: float

    a = property(lambda self: self.pc - self.rc)
    b = property(lambda self: self.pr - self.rr)
    h = property(lambda self: self.a - self.b)
    nll = property(lambda self: -self.pc / self.nc)


def sigmoid(z):
    return 1 / (1 + math.exp(-z))


def odds(logp):
    return math.exp(logp) / (1 - math.exp(logp))


def kto(p, beta, desirable, undesirable):
    if p.label:
        return desirable * (1 - sigmoid(beta * (p.a - p.kl)))
    return undesirable * (1 - sigmoid(beta * (p.kl - p.a)))


EQUATIONS = [
    ("sft", {}, lambda p: -p.pc),
    ("dpo", {}, lambda p: L(0.1 * p.h)),
    ("dpo", {"beta": 0.7, "label_smoothing": 0.2}, lambda p: 0.8 * L(0.7 * p.h) + 0.2 * L(-0.7 * p.h)),
    ("dpo", {"reference_free": True}, lambda p: L(0.1 * (p.pc - p.pr))),
    ("cdpo", {}, lambda p: 0.9 * L(0.1 * p.h) + 0.1 * L(-0.1 * p.h)),
    ("robust", {}, lambda p: (0.9 * L(0.1 * p.h) - 0.1 * L(-0.1 * p.h)) / 0.8),
    ("ipo", {}, lambda p: (p.h - 5) ** 2),
    ("ipo", {"beta": 0.25, "average_log_prob": True}, lambda p: (p.a / p.nc - p.b / p.nr - 2) ** 2),
    ("hinge", {"beta": 0.6}, lambda p: max(0, 1 - 0.6 * p.h)),
    ("apo_zero", {}, lambda p: 1 - sigmoid(0.1 * p.a) + sigmoid(0.1 * p.b)),
    ("apo_down", {}, lambda p: sigmoid(0.1 * p.a) + 1 - sigmoid(0.1 * p.h)),
    ("length_normalized", {}, lambda p: L(5 * (p.a / p.nc - p.b / p.nr))),
    ("length_regularized", {}, lambda p: L(0.1 * p.h + 0.01 * (p.nc - p.nr))),
    ("simpo", {}, lambda p: L(2 * (p.pc / p.nc - p.pr / p.nr) - 1)),
    ("simpo", {"beta": 3, "gamma": 0.4}, lambda p: L(3 * (p.pc / p.nc - p.pr / p.nr) - 0.4)),
    ("cpo", {}, lambda p: L(0.1 * (p.pc - p.pr)) + p.nll),
    ("orpo", {}, lambda p: p.nll + 0.1 * L(math.log(odds(p.pc / p.nc) / odds(p.pr / p.nr)))),
    ("kto", {}, lambda p: kto(p, 0.1, 1, 1)),
    ("kto", {"beta": 0.5, "desirable_weight": 2, "undesirable_weight": 3}, lambda p: kto(p, 0.5, 2, 3)),
    ("slic", {}, lambda p: max(0, 1 - p.pc + p.pr) - 0.1 * p.pc),
    ("slic", {"delta": 6, "nll_weight": 2}, lambda p: max(0, 6 - p.pc + p.pr) - 2 * p.pc),
    ("unlikelihood", {"alpha": 0.3}, lambda p: -p.pc + 0.3 * p.pr),
    ("list_dpo", {}, lambda p: L(0.1 * p.h)),  # on two responses. test_lists.py has longer lists
    ("plackett_luce", {}, lambda p: L(0.1 * p.h)),
    ("infonca", {"beta": 0.2, "alpha": 2}, lambda p: sigmoid(0.5) * L(0.2 * p.h) + sigmoid(-0.5) * L(-0.2 * p.h)),
    ("rrhf", {}, lambda p: max(0, p.pr / p.nr - p.pc / p.nc) + p.nll),
    ("dpop", {"penalty": 5}, lambda p: L(0.3 * (p.h - 5 * max(0, p.rc - p.pc)))),
]


@pytest.mark.parametrize(("name", "settings", "equation"), EQUATIONS, ids=[row[0] for row in EQUATIONS])
def test_value_and_gradient_follow_the_equation(name, settings, equation):
    for seed, sft_weight in itertools.product(range(8), (0.0, 0.3)):
        rng = random.Random(seed)
        lengths = [[1, 1, 7, *rng.choices(range(1, 10), k=3)], [1, 8, 1, *rng.choices(range(1, 10), k=3)]]
        pc, pr, rc, rr = ([[-rng.uniform(0.05, 4) for _ in range(n)] for n in side] for side in lengths * 2)
        labels = [1.0, 0.0, *rng.choices([0.0, 1.0], k=4)]
        kl = max(0, (sum(map(sum, pr)) - sum(map(sum, rr))) / 6)  # held fixed below: it has no gradient

        def expected(pair, sft_weight=sft_weight):
            return equation(pair) + sft_weight * pair.nll * (pair.label if name == "kto" else 1)

        chosen, rejected = responses(pc, rc), responses(pr, rr)
        loss = make(name, sft_weight=sft_weight, **settings)
        losses, _ = evaluate(loss, chosen, rejected, {"label": torch.tensor(labels)})
        gradients = torch.autograd.grad(losses.sum(), [chosen.logps, rejected.logps], materialize_grads=True)

        for i in range(6):
            pair = Pair(sum(pc[i]), sum(pr[i]), sum(rc[i]), sum(rr[i]), len(pc[i]), len(pr[i]), labels[i], kl)
            assert losses[i].item() == pytest.approx(expected(pair), rel=1e-6, abs=1e-7)
            for gradient, key, n in zip(gradients, ("pc", "pr"), (pair.nc, pair.nr), strict=True):
                up, down = (expected(replace(pair, **{key: getattr(pair, key) + step})) for step in (1e-6, -1e-6))
                assert gradient[i, :n].tolist() == pytest.approx([(up - down) / 2e-6] * n, rel=1e-5, abs=1e-7)


def test_token_dpo_follows_its_equation():
    loss = make("tdpo")
    kl = loss.vocab_term(torch.tensor([[0.5, 0.5]]).log(), torch.tensor([[0.9, 0.1]]).log())
    assert kl.item() == pytest.approx(0.9 * math.log(0.9 / 0.5) + 0.1 * math.log(0.1 / 0.5))

    chosen = replace(responses([[-1, -1]], [[-2, -3]]), vocab_term=torch.tensor([[0.5, 1.5]], requires_grad=True))
    rejected = replace(responses([[-2]], [[-1]]), vocab_term=torch.tensor([[5.0]], requires_grad=True))
    losses, _ = evaluate(loss, chosen, rejected, {})
    losses.sum().backward()
    z = 0.1 * (4 - 0.5 * (5 - 2))
    assert losses.item() == pytest.approx(L(z))
    assert rejected.vocab_term.grad.item() == pytest.approx(0.1 * 0.5 * sigmoid(-z))
    assert chosen.vocab_term.grad is None


def test_beta_dpo_drops_the_outlier_and_changes_its_state_only_in_training():
    loss, h = make("beta_dpo"), [1.0, 1.0, 2.0, 2.0, 44.0]
    batch = responses([[-50 + gap] for gap in h], [[-50]] * 5), responses([[-1]] * 5, [[-1]] * 5), {}
    losses, _ = evaluate(loss, *batch)
    beta = 0.1 * (1 + 0.6 * (1.5 - 1))  # the kept pairs' mean is 1.5; the running mean is a tenth of the batch's 10
    assert losses.mean().item() == pytest.approx((L(beta) + L(2 * beta)) / 2)
    assert (loss.mean.item(), losses[4].item()) == (pytest.approx(1), 0)

    losses, _ = evaluate(loss.eval(), *batch)
    assert loss.mean.item() == pytest.approx(1)
    assert losses.tolist() == pytest.approx([L(0.1 * (1 + 0.6 * (10 - 1)) * gap) for gap in h])


def with_all_else(responses, loss):
    torch.manual_seed(0)
    mask = responses.mask
    hidden, hidden_before = torch.randn(2, *mask.shape, 4) * mask[..., None]
    return replace(
        responses,
        tokens=mask.long(),
        turns=0 * mask.long(),
        token_columns={name: torch.rand(mask.shape) * mask for name in ("random", *loss.token_columns)},
        frozen_logps={name: responses.reference_logps.flip(0) * mask for name in loss.needs_frozen},
        sampled_logps=responses.logps.detach(),
        hidden=hidden,
        hidden_before=hidden_before,
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", FILES)
def test_loss_and_gradient_are_finite_at_the_extremes(name, dtype):
    """Certain, nearly certain and hopeless responses, of 1 and 100 tokens, in every role: log-ratios reach ±8,000."""
    rows = list(itertools.product(*[(0.0, -1e-9, -80.0)] * 4, (1, 100), (1, 100), (0.0, 1.0)))
    chosen = responses([[r[0]] * r[4] for r in rows], [[r[1]] * r[4] for r in rows], dtype)
    rejected = responses([[r[2]] * r[5] for r in rows], [[r[3]] * r[5] for r in rows], dtype)
    loss = make(name, sft_weight=0.1)
    if hasattr(loss, "vocab_term"):
        distributions = torch.tensor([[0.0, -80.0], [-80.0, 0.0]], dtype=dtype)
        term = loss.vocab_term(distributions, distributions.flip(0))[0]
        chosen, rejected = (replace(r, vocab_term=term.expand(*r.mask.shape, *term.shape)) for r in (chosen, rejected))
    columns = {key: torch.tensor([r[6] for r in rows]) for key in ("label", *loss.columns)}
    columns |= {key: 1 + torch.rand(len(rows)) for key in ("batch_tokens", "batch_examples", "max_new_tokens")}
    columns["random"] = torch.rand(len(rows))
    loss.set_up_for_model(4, tiny_tokenizer())
    chosen, rejected = (with_all_else(each, loss) for each in (chosen, rejected))

    losses, _ = evaluate(loss, chosen, rejected, columns)
    gradients = torch.autograd.grad(losses.sum(), [chosen.logps, rejected.logps], materialize_grads=True)
    assert losses.isfinite().all()
    assert torch.cat(gradients).float().norm().isfinite()  # the norm too, which clipping takes


def fit_table(loss, reference, wins, lengths):
    """Minimise the expected loss of a policy over a few responses, where i is preferred to j with weight wins[i, j]."""
    i, j = (~torch.eye(len(reference), dtype=torch.bool)).nonzero().T
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    spread = mask.double() / mask.sum(-1, keepdim=True)  # each response's log-probability, shared out over its tokens
    logits = torch.zeros_like(reference, requires_grad=True)
    optimizer = torch.optim.LBFGS([logits], max_iter=200, tolerance_change=0, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        logps, reference_logps = logits.log_softmax(0)[:, None] * spread, reference.log()[:, None] * spread
        chosen, rejected = (Responses(logps=logps[k], reference_logps=reference_logps[k], mask=mask[k]) for k in (i, j))
        total = (wins[i, j] * loss.evaluate(chosen, rejected, {})[0]).sum()
        total.backward()
        return total

    optimizer.step(closure)
    return logits.detach().softmax(0)


@pytest.mark.parametrize("name", ["dpo", "ipo", "robust", "length_regularized"])
def test_a_tabular_policy_converges_to_the_closed_form(name):
    """Each optimum is π ∝ π_ref·exp(score/β), with a score that the loss's paper derives."""
    reference = torch.tensor([0.4, 0.3, 0.2, 0.1], dtype=torch.float64)
    rewards, lengths = torch.tensor([0.0, 1.0, -0.5, 0.7], dtype=torch.float64), [2, 9, 1, 4]
    preferred = torch.sigmoid(rewards[:, None] - rewards)  # Bradley-Terry: P(i beats j)
    labels, settings, score = preferred, {}, rewards
    if name == "ipo":
        score = preferred @ reference  # the chance to beat a sample from the reference
    if name == "robust":
        labels, settings = 0.8 * preferred + 0.2 * preferred.T, {"label_smoothing": 0.2}  # a fifth are flipped
    if name == "length_regularized":
        score, settings = rewards - 0.2 * torch.tensor(lengths), {"alpha": 0.2}

    policy = fit_table(make(name, beta=0.5, **settings), reference, labels * reference[:, None] * reference, lengths)
    torch.testing.assert_close(policy, (reference.log() + score / 0.5).softmax(0), atol=1e-5, rtol=0)


def test_preference_loss_keeps_the_signature_that_forks_call():
    logps = [torch.tensor([value], requires_grad=True) for value in (-1.0, -5.0, -2.0, -3.0)]  # a = 1, b = −2
    losses, chosen_rewards, rejected_rewards = preference_loss(*logps, 0.5)
    assert (losses.item(), chosen_rewards.item(), rejected_rewards.item()) == pytest.approx((L(1.5), 0.5, -1))
    assert losses.requires_grad and not chosen_rewards.requires_grad
    assert preference_loss(*logps, 0.5, 0.25)[0].item() == pytest.approx(0.75 * L(1.5) + 0.25 * L(-1.5))
    assert preference_loss(*logps, beta=0.5, ipo=True)[0].item() == pytest.approx(4)
    assert preference_loss(*logps, beta=0.5, reference_free=True)[0].item() == pytest.approx(L(2))


def assert_metrics(metrics, expected):
    assert list(metrics) == list(expected)
    for name, values in expected.items():
        assert metrics[name].tolist() == pytest.approx(values, nan_ok=True), name
        assert not metrics[name].requires_grad


def test_metrics_of_pairs_count_a_tie_as_half():
    chosen, rejected = responses([[-1], [-4], [-2 + 1e-6]], [[-2]] * 3), responses([[-1, -2]] * 3, [[-2, -1]] * 3)
    expected = {
        "loss": [L(1), L(-2), L(1e-6)],
        "rewards/chosen": [1, -2, 1e-6],
        "rewards/rejected": [0, 0, 0],
        "rewards/accuracies": [1, 0, 0.5],
        "rewards/margins": [1, -2, 1e-6],
        "logps/chosen": [-1, -4, -2],
        "logps/rejected": [-3, -3, -3],
    }
    assert_metrics(evaluate(make("dpo", beta=1), chosen, rejected, {})[1], expected)
    expected = {"loss": [1, 4, 2], "logps/chosen": [-1, -4, -2]}
    assert_metrics(evaluate(make("sft"), chosen, rejected, {})[1], expected)


def test_metrics_of_unpaired_rows_go_to_the_side_of_their_label():
    completions, mismatched = responses([[-1], [-4], [-1]], [[-2]] * 3), responses([[-1], [-9], [-5]], [[-6]] * 3)
    _, metrics = evaluate(make("kto", beta=1), completions, mismatched, {"label": torch.tensor([1.0, 0.0, 0.0])})
    expected = {
        "loss": [0.5, sigmoid(-3), 0.5],
        "rewards/chosen": [1, math.nan, math.nan],
        "rewards/rejected": [math.nan, -2, 1],
        "rewards/accuracies": [1, 1, 0],
        "rewards/margins": [1, 2, -1],
        "logps/chosen": [-1, math.nan, math.nan],
        "logps/rejected": [math.nan, -4, -1],
        "kl": [1, 1, 1],
    }
    assert_metrics(metrics, expected)


def test_losses_that_have_no_reference_ask_for_none():
    assert not any(make(name).needs_reference for name in ("sft", "simpo", "cpo", "orpo", "slic", "rrhf"))
    assert not make("dpo", reference_free=True).needs_reference


def test_mistakes_in_a_new_loss_are_named():
    class Reduces(Loss):
        def forward(self, chosen, rejected, columns):
            return LossOutput(-chosen.logratio.mean())

    loss, batch = Reduces(), responses([[-1], [-2]], [[-1], [-1]])
    with pytest.raises(UserError, match="Reduces must return losses per example"):
        evaluate(loss, batch, batch, {})
    loss.needs_reference = False
    with pytest.raises(UserError, match="needs_reference"):
        evaluate(loss, batch, batch, {})


@pytest.mark.parametrize("name", FILES)
def test_a_file_carries_its_own_name(name):
    assert OmegaConf.load(FILES[name]).name == name


@pytest.mark.parametrize(
    ("file", "settings", "message"),
    [
        ("hinge", {"label_smoothing": 0.1}, "label_smoothing"),
        ("sft", {"beta": 0.1}, "beta"),
        ("dpop", {"gamma": 1}, "gamma"),
        ("dpo", {"_target_": "leandpo.losses.SimPO", "name": "mine"}, "gamma"),
        ("dpo", {"_target_": "nowhere.Loss"}, "No module named 'nowhere'.*PYTHONPATH"),
        ("dpo", {"_target_": "leandpo.losses.Missing"}, "no attribute 'Missing'"),
        ("dpo", {"_target_": None}, "Cannot import"),
        ("dpo", {"_target_": "torch.nn.Identity"}, "not a subclass"),
        ("dpo", {"name": "ipo"}, "use loss=ipo"),
        ("dpo", {"beta": 0}, "loss.beta must"),
        ("dpo", {"beta": "high"}, "loss.beta must"),
        ("ipo", {"beta": math.nan}, "loss.beta must"),
        ("robust", {"label_smoothing": 0.5}, "loss.label_smoothing must"),
        ("dpo", {"reference_free": "no"}, "true or false"),
        ("kto", {"desirable_weight": -1}, "loss.desirable_weight must"),
        ("dpo", {"sft_weight": -1}, "loss.sft_weight must"),
    ],
)
def test_a_bad_setting_is_one_line(file, settings, message, caplog):
    with pytest.raises(UserError, match=message) as error:
        make(file, **settings)
    assert "\n" not in str(error.value) and not caplog.records
