"""The losses inside the trainer. Every YAML file in config/loss/ and examples/loss/ is checked, a fork's too."""

import json
import math
import random
import shutil
from contextlib import nullcontext

import helpers
import numpy as np
import pytest
import torch
from helpers import assert_same_run, weights_in
from loss_cases import FILES, make, options_for
from plain_training import EXAMPLES, ONE, ONE_ACCUMULATED, SPLIT, TWO, TWO_ACCUMULATED
from resuming import assert_identical, cut_back
from torch.utils.checkpoint import checkpoint

from leandpo.errors import UserError
from leandpo.loss_api import Needs
from leandpo.losses import DPO, LossOutput
from trainers import BasicTrainer


def with_columns(pairs, path, columns):
    """A copy of the training pairs, with a number from 0 to 1 in each of these columns."""
    rng, rows = random.Random(0), map(json.loads, (pairs / "train.jsonl").read_text().splitlines())
    columns = [column for column in columns if column != "label"]
    path.write_text("".join(json.dumps(row | {column: rng.random() for column in columns}) + "\n" for row in rows))
    return path


# Between them they take every seam. `make sweep-tests` tries the others as thoroughly.
TYPICAL = {"sft", "dpo", "kto", "tdpo", "beta_dpo", "list_dpo", "reward_model"}


def thoroughly(name, *more):
    return pytest.param(name, *more, marks=pytest.mark.slow if name in TYPICAL else pytest.mark.sweep, id=name)


def layout_cases():
    """Starting workers takes seconds, so the quick run spares it. test_loss_seams.py shards every seam."""
    for name in FILES:
        yield pytest.param(name, [ONE_ACCUMULATED], id=f"{name}-quick")
        yield thoroughly(name, [ONE, TWO, TWO_ACCUMULATED, SPLIT])


@pytest.mark.parametrize("name, layouts", list(layout_cases()))
def test_every_layout_equals_plain_training(name, layouts, check_against_plain_training, tiny, tmp_path):
    """Batches of 8 and 5 rows of unequal length, with the NLL term, where a mean over tokens would show."""
    overrides = [*options_for(name, tiny, tmp_path), "++loss.sft_weight=0.1", "batch_size=8", "n_examples=13"]
    check_against_plain_training(overrides, layouts)


@pytest.mark.parametrize("name", list(map(thoroughly, FILES)))
def test_every_loss_resumes_bit_for_bit(name, run, tiny, tmp_path):
    options = [*options_for(name, tiny, tmp_path), "optimizer=AdamW", "lr=1e-3", "eval_every=7", "n_examples=14"]
    unbroken = run(*options)
    assert_identical(run(*options, cut_back(unbroken, 7, tmp_path / "cut")), unbroken)


class Reduces(DPO):
    def forward(self, chosen, rejected, columns):
        return LossOutput(super().forward(chosen, rejected, columns).losses * chosen.sum_logps.mean())


class ReducesWithoutGradient(DPO):
    def forward(self, chosen, rejected, columns):
        return LossOutput(super().forward(chosen, rejected, columns).losses * chosen.length / chosen.length.sum())


class ReducesHiddenStates(DPO):
    needs_hidden = True

    def forward(self, chosen, rejected, columns):
        return LossOutput(super().forward(chosen, rejected, columns).losses * chosen.hidden.square().mean())


class Recomputes(DPO):
    def forward(self, chosen, rejected, columns):
        margins = self.beta * (chosen.logratio - rejected.logratio)
        return LossOutput(checkpoint(torch.nn.functional.softplus, -margins, use_reentrant=True))


def test_the_check_lets_a_loss_be_that_allows_one_backward_pass_only(run):
    recomputed = run(f"loss._target_={__name__}.Recomputes", "n_examples=14", "n_eval_examples=0")
    assert recomputed.series("grad_norm") == pytest.approx(run("n_examples=14").series("grad_norm"), rel=1e-4)


class Draws(DPO):
    def draw(self):
        return torch.rand(())

    def forward(self, chosen, rejected, columns):
        return LossOutput(super().forward(chosen, rejected, columns).losses * self.draw())


class DrawsFromNumPy(Draws):
    def draw(self):
        return np.random.rand()


class DrawsFromItsOwn(Draws):
    draw = random.Random(0).random


@pytest.mark.parametrize(
    "kind, cause, is_seen_in_a_run",
    [
        (Reduces, "reduces over its micro-batch.*batch_columns", True),
        (ReducesHiddenStates, "reduces over its micro-batch.*batch_columns", True),
        (ReducesWithoutGradient, "reduces over its micro-batch.*batch_columns", False),
        (Draws, "draws its own.*needs_random", True),
        (DrawsFromNumPy, "draws its own.*needs_random", True),
        (DrawsFromItsOwn, "draws its own.*needs_random", False),
    ],
)
def test_the_check_names_the_cause(kind, cause, is_seen_in_a_run, check_against_plain_training, run):
    overrides = [f"loss._target_={__name__}.{kind.__name__}", "n_examples=14"]
    with pytest.raises(AssertionError, match=f"{kind.__name__} .*{cause}"):
        check_against_plain_training(overrides, [])
    with pytest.raises(UserError, match=f"{kind.__name__} {cause}") if is_seen_in_a_run else nullcontext():
        run(*overrides)


class WeightedDPO(DPO):
    columns = ("weight",)

    def forward(self, chosen, rejected, columns):
        losses = super().forward(chosen, rejected, columns).losses
        heavy = columns["weight"].where(columns["weight"] > 0.5, torch.nan)
        return LossOutput(columns["weight"] * losses, metrics={"weights/heavy": heavy})


def test_a_column_reaches_its_example_and_a_metric_is_averaged(check_against_plain_training, pairs, tmp_path):
    data = with_columns(pairs, tmp_path / "data.jsonl", ["weight"])
    overrides = [f"loss._target_={__name__}.WeightedDPO", f"datasets=[{data}]", "batch_size=15", "n_examples=15"]
    actual = check_against_plain_training(overrides, [TWO_ACCUMULATED])
    weights = torch.tensor([json.loads(line)["weight"] for line in data.read_text().splitlines()])
    assert actual.series("loss/train") == pytest.approx([math.log(2) * weights.mean().item()])
    assert actual.series("weights_train/heavy") == pytest.approx([weights[weights > 0.5].mean().item()])


@pytest.mark.parametrize("batch_size", [1, 3, 4])
def test_kto_takes_its_baseline_from_other_rows(batch_size, check_against_plain_training, arguments, tiny):
    for example in helpers.data_of(arguments("loss=kto")).train:
        assert example.responses[0] != example.responses[1]
    reference = tiny(seed=1, initializer_range=0.3)  # confidently wrong, which makes the log-ratios positive
    overrides = ["loss=kto", f"model.reference={reference}", f"batch_size={batch_size}", "n_examples=8"]
    assert max(check_against_plain_training(overrides, [ONE_ACCUMULATED]).series("kl/train")) > 0.1  # not clamped away


@pytest.mark.parametrize("name", ["dpo", pytest.param("kto", marks=pytest.mark.slow)])
def test_a_cached_and_a_live_reference_give_one_falling_curve(name, run, tiny):
    overrides = [f"loss={name}", "batch_size=6", "n_epochs=null", "n_examples=120"]
    cached, live = run(*overrides), run(*overrides, "live_reference=true")
    assert_same_run(live, cached, weights_in(tiny()))
    curve = cached.series("loss/train")
    assert len(curve) >= 20 and sum(curve[-5:]) < 0.9 * sum(curve[:5])
    assert cached.series("rewards_eval/accuracies")[0] == live.series("rewards_eval/accuracies")[0] == 0.5


def test_a_loss_without_a_reference_runs_no_reference_pass(run, monkeypatch):
    monkeypatch.setattr(BasicTrainer, "start_reference", None)
    assert len(run("loss.reference_free=true").series("loss/train")) == 3
    with pytest.raises(TypeError, match="not callable"):
        run()


def test_the_state_of_a_loss_survives_resume(arguments, tiny):
    command = arguments(EXAMPLES, "loss=beta_dpo", "batch_size=5", "n_epochs=2", "eval_every=15")
    unbroken = helpers.run(command)
    unbroken = helpers.Run(shutil.copytree(unbroken.folder, unbroken.folder.with_name("unbroken")))
    shutil.rmtree(f"{helpers.compose(command).local_run_dir}/LATEST")

    resumed = helpers.run([*command, "n_workers=2"])
    assert_same_run(resumed, unbroken, weights_in(tiny()))
    assert resumed.series("beta/train") == pytest.approx(unbroken.series("beta/train"), rel=1e-4)
    assert resumed.series("examples_per_second")[:3] == unbroken.series("examples_per_second")[:3]  # not run again


@pytest.mark.parametrize(
    "name", [thoroughly(name) for name in FILES if not (make(name).columns or make(name).token_columns)]
)
def test_held_out_accuracy_improves_on_the_demo_data(name, run, tiny):
    if Needs(make(name)).own_samples:
        pytest.skip("it trains only on its own samples")
    settings = ["datasets=[demo]", "max_length=256", "optimizer=AdamW", "lr=1e-3", "batch_size=8"]
    settings += [f"+model.frozen.{each}={tiny(seed=1)}" for each in make(name).needs_frozen]
    # These rank by summed log-probability, which length decides until the model fits.
    epochs = 8 if name in ("cpo", "slic", "unlikelihood") else 2
    actual = run(EXAMPLES, f"loss={name}", f"n_epochs={epochs}", *settings)
    if make(name).data == "chosen":  # it has no accuracy
        before, after = actual.series("loss/eval")
        assert after < 0.8 * before
    else:
        before, after = actual.series("rewards_eval/accuracies")
        assert after > max(before + 0.1, 0.75)
    print(f"{name}: {before:.2f} before, {after:.2f} after")
