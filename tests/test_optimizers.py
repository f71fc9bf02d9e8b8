"""The learning rate, its warm-up, and what the optimiser is given."""

import helpers
import pytest
import torch
from helpers import assert_same_run, compose
from transformers import TrainingArguments, get_scheduler

import trainers
from leandpo import optimizers
from leandpo.errors import UserError
from leandpo.optimizers import count_warmup, learning_rate
from leandpo.runtime.checks import check_config


@pytest.mark.parametrize(
    "schedule, after", [("constant", [1, 1, 1]), ("linear", [1, 2 / 3, 1 / 3]), ("cosine", [1, 0.75, 0.25])]
)
def test_learning_rates(schedule, after, run):
    rates = run(f"lr_schedule={schedule}", "warmup_steps=2", "batch_size=3", "n_eval_examples=0").series("lr")
    assert rates == pytest.approx([0.02 * factor for factor in [1 / 3, 2 / 3, *after]])


def test_weight_decay_is_only_what_the_config_says(run, tiny):
    """Embeddings of tokens that never occur get no gradient."""
    start = helpers.weights_in(tiny())["model.embed_tokens.weight"][helpers.tiny_tokenizer().get_vocab()["~"]]
    for decay in [0, 0.5]:
        weights = run("optimizer=AdamW", f"weight_decay={decay}", "n_examples=7").weights()
        row = weights["model.embed_tokens.weight"][helpers.tiny_tokenizer().get_vocab()["~"]]
        torch.testing.assert_close(row, start * (1 - 0.02 * decay))


def test_splitting_the_optimisers_groups_changes_no_update(run, tiny, monkeypatch):
    whole = run("optimizer=RMSprop", "lr=1e-4", "warmup_steps=2")
    monkeypatch.setattr(optimizers, "GROUP_ELEMENTS", 5000)
    assert len(optimizers.build_optimizer(compose([]), helpers.plain_model(tiny()).parameters()).param_groups) > 3
    assert_same_run(run("optimizer=RMSprop", "lr=1e-4", "warmup_steps=2"), whole, helpers.weights_in(tiny()), 1e-9)


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_a_ratio_gives_transformers_warm_up_and_its_rates_after_that(schedule):
    for ratio, n_updates in [(0.1, 478), (0.1, 470), (0.07, 100), (0.03, 5), (0, 9)]:
        config = compose([f"warmup_steps={ratio}", f"lr_schedule={schedule}", "lr=1"])
        n_warmup = TrainingArguments.get_warmup_steps(type("Arguments", (), {"warmup_steps": ratio}), n_updates)
        optimizer = torch.optim.SGD([torch.ones(1)], lr=1)
        (factor,) = get_scheduler(schedule, optimizer, n_warmup, n_updates).lr_lambdas
        assert count_warmup(config, n_updates) == n_warmup
        rates = [learning_rate(config, update, n_updates) for update in range(n_updates)]
        assert rates[n_warmup:] == pytest.approx(list(map(factor, range(n_warmup, n_updates))))
        assert rates[:n_warmup] == pytest.approx([(k + 1) / (n_warmup + 1) for k in range(n_warmup)])


@pytest.mark.parametrize("steps", ["1.5", "-0.1", "half", "true"])
def test_a_warm_up_is_a_count_or_a_share(steps):
    with pytest.raises(UserError, match="warmup_steps"):
        check_config(compose([f"warmup_steps={steps}"]))


def test_the_default_warm_up_fits_the_run_and_a_given_one_is_obeyed():
    lengths = (1, 25, 1499, 10**5)
    assert [count_warmup(compose([]), n_updates) for n_updates in lengths] == [0, 2, 149, 150]
    for steps in (0, 1, 150):
        config = compose(["experiment=zephyr_dpo", f"warmup_steps={steps}"])
        assert {count_warmup(config, n_updates) for n_updates in lengths} == {steps}


class StepsTwice(trainers.BasicTrainer):
    def update(self, batch, caught_signals=()):
        return super().update(batch, caught_signals) or super().update(batch, caught_signals)


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_a_schedule_is_never_followed_past_its_end(schedule, run, tmp_path):
    with pytest.raises(UserError, match="ends after 3 updates"):
        run(f"lr_schedule={schedule}", "trainer._target_=test_optimizers.StepsTwice")
    rates = helpers.Run(tmp_path / "run0").series("lr")
    assert len(rates) == 3 and rates == sorted(rates, reverse=True) and rates[-1] > 0


class OwnOptimizer(trainers.BasicTrainer):
    def __init__(self, job):
        super().__init__(job)
        self.optimizer = torch.optim.SGD(self.weights.values())


def test_a_forks_own_optimizer_also_trains_the_losss_parameters(run):
    assert_same_run(run("loss=reward_model", f"trainer._target_={__name__}.OwnOptimizer"), run("loss=reward_model"), {})
