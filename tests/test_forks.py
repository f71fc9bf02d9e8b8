"""What a fork replaces: the batches, the reference and the update. See docs/extending.md."""

import copy
import signal
import statistics

import helpers
import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import assert_same_run, plain_logps, plain_model, relative_error, weights_in
from my_trainers import MovingReferenceTrainer
from resuming import FSDP, TP, assert_identical, cut_back
from torch import nn

import trainers
from leandpo.batching import Batches, Schedule, n_tokens
from leandpo.errors import UserError
from leandpo.examples import Example
from leandpo.packing import by_response
from trainers import BasicTrainer, TensorParallelTrainer

SIX = ["n_epochs=2", "eval_every=7"]  # updates, with a checkpoint after 7, 14, 22 and 29 examples


def example(name):
    return f"trainer._target_=my_trainers.{name}Trainer"


def own(kind):
    return f"trainer._target_=test_forks.{kind.__name__}"


def assert_equals_plain_dpo(run, folder, batches, follow=0.0, adapts_beta=False):
    """The oracle: SGD on transformers' own forward pass, one sequence at a time."""
    policy = plain_model(folder)
    reference, losses, norms = copy.deepcopy(policy).requires_grad_(False), [], []

    def margin(model, example):
        chosen, rejected = (plain_logps(model, example.prompt, response).sum() for response in example.responses)
        return chosen - rejected

    beta, mean_margins = 0.1, []
    for batch in batches:
        margins = torch.stack([beta * (margin(policy, each) - margin(reference, each)) for each in batch])
        total = -F.logsigmoid(margins).sum()
        mean_margins.append(margins.mean().item())
        beta = 0.1 / (1 + abs(statistics.mean(mean_margins))) if adapts_beta else 0.1
        policy.zero_grad()
        (total / 7).backward()
        norms.append(nn.utils.clip_grad_norm_(policy.parameters(), float("inf")).item())
        losses.append(total.item() / len(batch))
        for weight, followed in zip(reference.parameters(), policy.parameters(), strict=True):
            followed.data -= 0.02 * followed.grad
            weight.data += follow * (followed.data - weight.data)
    assert run.series("loss/train") == pytest.approx(losses, rel=1e-4)
    assert run.series("grad_norm") == pytest.approx(norms, rel=1e-4)
    start = weights_in(folder)
    changes = [{name: state[name] - start[name] for name in start} for state in (run.weights(), policy.state_dict())]
    assert relative_error(*changes) < 1e-4


def shuffled_batches(examples):
    return [[examples[index] for index in indices] for indices in Schedule(15, 30, 7, seed=0)]


@pytest.mark.slow
def test_a_curriculum(run, arguments, tiny, tmp_path, capsys):
    settings, examples, batches = [*SIX, *FSDP, example("Curriculum")], helpers.data_of(arguments()).train, []
    for epoch in range(2):
        ordered = sorted((examples[i] for i in np.random.default_rng([0, epoch]).permutation(15)), key=n_tokens)
        batches += [ordered[:7], ordered[7:14], ordered[14:]]
    unbroken = run(*settings)
    assert_equals_plain_dpo(unbroken, tiny(), batches)
    assert_identical(run(*settings, cut_back(unbroken, 22, tmp_path / "cut")), unbroken)
    assert "WARNING" not in capsys.readouterr().out
    with pytest.raises(UserError, match="my_trainers.CurriculumTrainer there"):
        run(*SIX, cut_back(unbroken, 22, tmp_path / "plain"))


@pytest.mark.slow
def test_state_survives_a_resume(run, arguments, tiny, tmp_path):
    settings = [*SIX, *FSDP, "gradient_accumulation_steps=2", example("AdaptiveBeta")]
    unbroken = run(*settings)
    assert_equals_plain_dpo(unbroken, tiny(), shuffled_batches(helpers.data_of(arguments()).train), adapts_beta=True)
    assert_identical(run(*settings, cut_back(unbroken, 22, tmp_path / "cut")), unbroken)
    assert min(unbroken.series("beta")) < 0.099
    cut = cut_back(unbroken, 22, tmp_path / "lost")
    for name in ("resume/extra_state.pt", "checksums.json"):
        (tmp_path / "lost/step-22" / name).unlink()
    with pytest.raises(UserError, match="cannot read the trainer's extra state"):
        run(*settings, "n_workers=1", cut)


class MovingTensorParallel(MovingReferenceTrainer, TensorParallelTrainer):
    pass


@pytest.mark.slow
def test_a_moving_reference_resumes_on_any_layout(run, arguments, tiny, tmp_path):
    settings = [*SIX, example("MovingReference")]
    unbroken = run(*settings, *FSDP)
    assert_equals_plain_dpo(unbroken, tiny(), shuffled_batches(helpers.data_of(arguments()).train), follow=0.1)
    assert "WARNING" not in unbroken.printed_by_workers()
    assert_identical(run(*settings, *FSDP, cut_back(unbroken, 14, tmp_path / "same")), unbroken)
    for name, layout in enumerate(
        [
            ["trainer=FSDPTrainer"],
            ["trainer=FSDPTrainer", "trainer.cpu_offload=true"],
            [*FSDP, "n_workers=3"],
        ]
    ):
        assert_same_run(
            run(*settings, *layout, cut_back(unbroken, 14, tmp_path / str(name))), unbroken, weights_in(tiny())
        )
    split = [*SIX, *TP, own(MovingTensorParallel)]
    cut = cut_back(run(*split, "trainer.tp_size=1"), 14, tmp_path / "split")
    assert_same_run(run(*split, cut), unbroken, weights_in(tiny()))


class Redrawn(Batches):
    def order(self, epoch):
        return np.random.default_rng(epoch).integers(len(self.examples), size=len(self.examples))


class WithReplacement(BasicTrainer):
    def make_batches(self):
        return Redrawn(self.job.data.train, self.config)


def test_an_example_that_is_first_drawn_in_a_later_epoch_is_cached(run, arguments, tiny):
    first, second = (np.random.default_rng(epoch).integers(15, size=15) for epoch in range(2))
    assert set(second) - set(first)
    examples = helpers.data_of(arguments()).train
    batches = [[examples[i] for i in order[start : start + 7]] for order in (first, second) for start in (0, 7, 14)]
    assert_equals_plain_dpo(run(*SIX, own(WithReplacement)), tiny(), batches)


class Fewer(BasicTrainer):
    def make_batches(self):
        return Batches(self.job.data.train[:9], self.config)


def test_examples_can_be_dropped(run):
    assert run(*SIX, own(Fewer), "do_first_eval=false", "eval_every=99").series("counters/examples") == [
        7,
        9,
        16,
        18,
        18,
    ]


@pytest.mark.slow
def test_batches_that_training_decides_get_a_live_reference(run, tiny, tmp_path):
    settings = [*SIX, "trainer=FSDPTrainer", example("SelfPlay")]
    single, sharded = run(*settings), run(*settings, "n_workers=2")
    assert_same_run(sharded, single, weights_in(tiny()))
    assert single.series("logps_train/rejected") != run(*SIX).series("logps_train/rejected")
    assert_identical(run(*settings, cut_back(single, 14, tmp_path / "cut")), single)


class Changing(Batches):
    n_passes = 0

    def starting_at(self, update):
        self.n_passes += 1
        for batch in super().starting_at(update):
            yield [Example([*each.prompt, self.n_passes], each.responses) for each in batch]


class Filtered(Batches):
    def order(self, epoch):
        return range(10)


class Early(Batches):
    def starting_at(self, update):
        return iter(list(super().starting_at(update))[:-1])


class Endless(Batches):
    def starting_at(self, update):
        while True:
            yield from super().starting_at(0)


class Triples(Batches):
    def starting_at(self, update):
        for batch in super().starting_at(update):
            yield [Example(each.prompt, [*each.responses, [1]]) for each in batch]


@pytest.mark.parametrize(
    "kind, message",
    [
        (Changing, "known_in_advance = False"),
        (Filtered, "needs 15 indices"),
        (Early, "fewer batches than its len"),
        (Endless, "more batches than its len"),
        (Triples, "more than two responses"),
    ],
)
def test_batches_that_would_go_wrong_are_named(kind, message, run, monkeypatch, tmp_path):
    monkeypatch.setattr(BasicTrainer, "make_batches", lambda self: kind(self.job.data.train, self.config))
    with pytest.raises(UserError, match=message):
        run()
    assert bool(list(tmp_path.glob("run0/step-*"))) == (kind in (Early, Endless))  # what was trained is kept


class Unseeded(BasicTrainer):
    def make_batches(self):
        batches = super().make_batches()
        batches.order = lambda epoch: np.random.default_rng(dist.get_rank()).permutation(15)
        return batches


def test_workers_that_disagree_on_a_batch_are_stopped(run):
    with pytest.raises(SystemExit, match="different batches"):
        run(own(Unseeded), "n_workers=2", "live_reference=true")


class Careless(BasicTrainer):
    def update(self, batch, caught_signals=()):
        signal.raise_signal(signal.SIGTERM)
        super().update(batch)


def test_an_update_that_drops_the_signals_does_not_keep_a_run_from_stopping(run, tmp_path):
    with pytest.raises(SystemExit, match="143"):
        run(own(Careless))
    assert (tmp_path / "run0/step-7").exists()


def test_a_metric_that_is_not_per_example_is_named(run, monkeypatch):
    losses = torch.zeros(5)
    monkeypatch.setattr(BasicTrainer, "get_batch_metrics", lambda *_: (losses, {"loss": losses, "mine": 1.0}))
    with pytest.raises(UserError, match="the metric mine must be"):
        run()


def test_responses_are_never_given_to_another_prompt():
    arranged = by_response(torch.arange(1, 5), [Example([1], [[2]]), Example([1], [[2], [3], [4]])])
    assert arranged[..., 0].T.tolist() == [[1, 0, 0], [2, 3, 4]]


class Skipping(trainers.BasicTrainer):
    def update(self, batch, caught_signals=()):
        if self.progress.examples != 7:
            return super().update(batch, caught_signals)
        self.progress.examples += len(batch)
        return False


def test_a_fork_that_skips_a_step_still_finishes(run):
    skipped = run("trainer._target_=test_forks.Skipping")
    assert skipped.series("counters/examples") == [0, 7, 15, 15] and skipped.weights()
