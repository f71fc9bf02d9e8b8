"""What a loss may ask for beyond a pair's log-probabilities: frozen models, a moving reference, parameters, chance."""

import gc
import json
import shutil
from pathlib import Path

import helpers
import pytest
import torch
from helpers import assert_same_run, plain_logps, plain_model, relative_error, weights_in
from plain_training import ONE_ACCUMULATED, SPLIT, TWO, TWO_ACCUMULATED, write_data_for
from resuming import assert_identical, cut_back
from torch import nn
from torch.nn.functional import logsigmoid

import train
from leandpo.batching import Batches, Schedule, with_random_columns
from leandpo.errors import UserError
from leandpo.examples import Example
from leandpo.logprobs import Scorer
from leandpo.losses import DPO, LossOutput
from leandpo.model import loading
from trainers import BasicTrainer

MOVING = ["reference_update.every=2", "reference_update.rate=0.6"]
ADAM = ["optimizer=AdamW", "lr=2e-3", "+optimizer_kwargs.eps=1e-3", "lr_schedule=cosine", "n_epochs=2", "eval_every=7"]


class Everything(DPO):
    token_columns, needs_frozen, needs_hidden, needs_random = ("weight",), ("first", "second"), True, True

    def set_up_for_model(self, hidden_size, tokenizer):
        self.head, self.scale, self.unused = nn.Linear(hidden_size, 1), nn.Parameter(torch.ones(())), nn.Linear(1, 1)
        self.eos = tokenizer.eos_token_id

    def reward(self, side):
        weights = side.token_columns["weight"] + side.token_columns["random"] + (side.tokens == self.eos) * side.mask
        others = side.reference_logps + 0.3 * side.frozen_logps["first"] - 0.2 * side.frozen_logps["second"]
        values = self.head(side.hidden - 0.5 * side.hidden_before)[..., 0] * side.mask
        return self.beta * (self.scale * weights * (side.logps - others) + values).sum(-1)

    def forward(self, chosen, rejected, columns):
        return LossOutput(-logsigmoid(self.reward(chosen) - self.reward(rejected) - columns["random"]))


@pytest.fixture
def everything(tiny, tmp_path):
    frozen = [f"+model.frozen.first={tiny(seed=1)}", f"+model.frozen.second={tiny('qwen2')}"]
    data = write_data_for(Everything(0.1), tmp_path / "data.jsonl")
    return [f"loss._target_={__name__}.Everything", f"datasets=[{data}]", *frozen, *MOVING, "loss_lr=0.3"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "layouts",
    [
        pytest.param([ONE_ACCUMULATED, TWO_ACCUMULATED, SPLIT], id="quick"),
        pytest.param(
            [
                TWO,
                [*TWO_ACCUMULATED, "trainer.cpu_offload=true", "activation_checkpointing=true"],
                [*SPLIT, "n_workers=4", "trainer.tp_size=2"],
            ],
            id="rest",
        ),
    ],
)
def test_all_seams_at_once_equal_plain_training(layouts, everything, check_against_plain_training):
    """Five clipped updates, of which the third leaves a worker without an example."""
    actual = check_against_plain_training([*everything, "n_epochs=2", "n_examples=29", "max_grad_norm=0.5"], layouts)
    assert min(actual.series("grad_norm")) > 0.5


@pytest.mark.slow
@pytest.mark.parametrize(
    "before, after",
    [
        pytest.param([], [], id="one"),
        pytest.param(["adapter=lora"], ["adapter=lora"], id="lora"),
        pytest.param(TWO_ACCUMULATED, TWO_ACCUMULATED, id="fsdp"),
        pytest.param(SPLIT, SPLIT, id="split"),
        pytest.param(SPLIT, TWO_ACCUMULATED, id="resharded"),
        pytest.param(["adapter=lora", *TWO_ACCUMULATED], ["adapter=lora", *SPLIT], id="lora resharded"),
    ],
)
def test_all_seams_at_once_resume(before, after, everything, run, tmp_path):
    """From the third update, when the reference has moved and is halfway to its next move."""
    options = [*everything, *ADAM, "loss_lr=0.01", "n_eval_examples=0", "batch_size=5", "eval_every=15"]
    unbroken = run(*options, *before)
    resumed = run(*options, *after, cut_back(unbroken, 15, tmp_path / "cut"))
    of_loss = [torch.load(each.folder / "LATEST/loss.pt") for each in (resumed, unbroken)]
    if before == after:
        assert_identical(resumed, unbroken)
    assert_same_run(resumed, unbroken, weights_in(unbroken.folder / "step-15"), tolerance=1e-3)
    assert relative_error(*of_loss) <= (0 if before == after else 1e-4)


# ---- Frozen models


class ReadsTeacher(DPO):
    def forward(self, chosen, rejected, columns):
        output = super().forward(chosen, rejected, columns)
        return LossOutput(output.losses, metrics={"teacher": chosen.frozen_logps["teacher"].sum(-1)})


TEACHER = f"loss._target_={__name__}.ReadsTeacher"


def test_frozen_models_come_one_at_a_time_and_share_the_references_cache(run, tiny, monkeypatch, capsys):
    def count():
        return sum(type(each) is Scorer for each in gc.get_objects())

    run(f"model.reference={tiny(seed=1)}")
    gc.collect()
    load, before, held = loading.load_model, count(), []
    monkeypatch.setattr(loading, "load_model", lambda *a, **k: (held.append(count() - before), load(*a, **k))[1])
    capsys.readouterr()
    run(TEACHER, f"+model.frozen.teacher={tiny(seed=1)}", f"+model.frozen.other={tiny(seed=2)}", "debug=true")
    assert held == [0, 0, 0]
    printed = capsys.readouterr().out
    assert "teacher log-probabilities: 0 examples" in printed and "other log-probabilities: 20 examples" in printed


class Unforeseen(BasicTrainer):
    def make_batches(self):
        batches = Batches(self.job.data.train, self.config)
        batches.known_in_advance = False
        return batches


def test_a_frozen_model_may_be_an_adapter_and_runs_live_where_it_must(run, arguments, tiny):
    from peft import PeftModel

    adapter = run("loss=sft", "adapter=lora").folder / "LATEST"
    model, examples = PeftModel.from_pretrained(plain_model(tiny()), adapter), helpers.data_of(arguments()).eval
    expected = sum(plain_logps(model, each.prompt, each.responses[0]).sum().item() for each in examples) / len(examples)
    for more in [[], [f"trainer._target_={__name__}.Unforeseen"]]:
        actual = run(TEACHER, f"+model.frozen.teacher={adapter}", "n_examples=0", *more)
        assert actual.series("teacher/eval") == pytest.approx([expected], rel=1e-5)


def test_a_frozen_adapter_goes_on_its_own_base_and_a_reference_that_never_moves_is_named(run, tiny, capsys):
    own_base = f"model.name_or_path={tiny(seed=1)}"
    adapter = run("loss=sft", "adapter=lora", own_base).folder / "LATEST"
    options = [TEACHER, f"+model.frozen.teacher={adapter}", "n_examples=0"]
    expected = run(*options, own_base).series("teacher/eval")
    assert run(*options, "reference_update.every=512").series("teacher/eval") == pytest.approx(expected)
    assert "the reference will never move" in capsys.readouterr().out


def test_a_resumed_run_needs_the_same_frozen_models_wherever_they_are(run, tiny, tmp_path):
    options, other = [TEACHER, "eval_every=7"], f"+model.frozen.other={tiny(seed=2)}"
    unbroken = run(*options, f"+model.frozen.teacher={tiny(seed=1)}", other)
    options.append(cut_back(unbroken, 7, tmp_path / "cut"))
    with pytest.raises(UserError, match="the frozen model teacher changed"):
        run(*options, f"+model.frozen.teacher={tiny(seed=2)}", other)
    with pytest.raises(UserError, match="the frozen model other changed"):
        run(*options, f"+model.frozen.teacher={tiny(seed=1)}")
    moved = shutil.copytree(tiny(seed=1), tmp_path / "moved")
    assert_identical(run(*options, f"+model.frozen.teacher={moved}", other), unbroken)


def test_a_loss_that_reads_a_frozen_model_unannounced_is_told_what_to_add(run):
    with pytest.raises(UserError, match=r"add \+model.frozen.teacher="):
        run(TEACHER)


# ---- The moving reference


@pytest.mark.parametrize("layout", [[], pytest.param(TWO_ACCUMULATED, marks=pytest.mark.slow)], ids=["one", "two"])
def test_an_adapters_reference_is_the_average_of_its_weights(layout, run, arguments, tiny):
    from peft import PeftModel

    options = ["adapter=lora", "shuffle=false", "batch_size=3", "eval_every=3", "lr=0.5", *MOVING]
    actual, examples = run(*options, *layout), helpers.data_of(arguments()).train
    start = run(*options, "lr=0.0", "n_examples=1").folder / "LATEST"

    def model_at(folder):
        return PeftModel.from_pretrained(plain_model(tiny()), folder)

    reference = model_at(start)
    for done in (3, 6, 9, 12):
        policy = model_at(actual.folder / f"step-{done}")
        if done % 6 == 0:
            own, followed = reference.state_dict(), policy.state_dict()
            reference.load_state_dict({name: 0.4 * own[name] + 0.6 * followed[name] for name in own})
        logps = [
            [plain_logps(model, each.prompt, each.responses[0]).sum() for model in (policy, reference)]
            for each in examples[done : done + 3]
        ]
        expected = 0.1 * sum(own - other for own, other in logps).item() / 3
        assert actual.series("rewards_train/chosen")[done // 3] == pytest.approx(expected, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize(
    "more", [[], ["adapter=qlora"], ["trainer=FSDPTrainer", "model.fsdp_policy_mp=bfloat16"]], ids=str
)
def test_at_the_full_rate_the_reference_becomes_the_policy(more, run):
    margins = run("reference_update.every=2", "batch_size=3", "lr=0.1", "check_precision=false", *more)
    assert [abs(margin) < 1e-6 for margin in margins.series("rewards_train/margins")] == [
        True,
        False,
        True,
        False,
        True,
    ]


# ---- Parameters


class Tempered(DPO):
    def __init__(self, **settings):
        super().__init__(**settings)
        self.offset = nn.Parameter(torch.zeros(()))

    def forward(self, chosen, rejected, columns):
        return LossOutput(super().forward(chosen, rejected, columns).losses + self.offset)


TEMPERED = f"loss._target_={__name__}.Tempered"


def offset_of(run):
    return torch.load(run.folder / "LATEST/loss.pt")["offset"].item()


def test_a_parameter_follows_the_schedule_at_its_own_rate(run):
    options = [TEMPERED, "batch_size=5", "warmup_steps=3"]  # three updates, in each of which its gradient is 1
    assert offset_of(run(*options)) == pytest.approx(-0.02 * (1 + 2 + 3) / 4)
    assert offset_of(run(*options, "warmup_steps=0.5")) == pytest.approx(-0.02 * (1 + 2 + 3) / 3)
    assert offset_of(run(*options, "lr=0.0", "loss_lr=2")) == pytest.approx(-2 * (1 + 2 + 3) / 4)


def test_a_run_whose_parameters_were_not_trained_yet_resumes(run, tmp_path, monkeypatch):
    options = [TEMPERED, *ADAM, "n_examples=14"]
    with monkeypatch.context() as patch:
        patch.setattr(Tempered, "set_up_for_model", lambda self, *_: self.offset.requires_grad_(False), raising=False)
        cut = cut_back(run(*options), 7, tmp_path / "cut")
    assert offset_of(run(*options, cut)) == pytest.approx(-2e-3 / 2, rel=1e-2)  # Adam's first step, halfway down


# ---- Order and chance


def test_without_shuffling_every_epoch_has_the_files_order(arguments, tmp_path):
    config = helpers.compose(arguments("shuffle=false", "n_epochs=2", "batch_size=2"))
    assert list(Schedule.of(config, 3)) == [[0, 1], [2], [0, 1], [2]]
    firsts = []

    def work(job):
        firsts.extend(
            job.tokenizer.decode(batch[0].prompt).split()[0] for batch in BasicTrainer(job).batches.starting_at(0)
        )

    helpers.run_with(arguments("shuffle=false"), work)
    assert firsts == ["train0", "train7", "train14"]


def test_random_numbers_are_uniform_and_new_for_each_seed_update_and_example():
    def draws(seed, update):
        examples = with_random_columns([Example([1], [[2] * 500, [3] * 500])] * 2, seed, update)
        return [[each.columns["random"], *sum(each.token_columns["random"], [])] for each in examples]

    numbers = torch.tensor(draws(0, 0) + draws(0, 1) + draws(1, 0) + draws(0, None)[:1])
    assert (
        numbers.corrcoef() - torch.eye(7)
    ).abs().max() < 0.15 and 0 <= numbers.min() < 0.01 < 0.99 < numbers.max() < 1
    assert draws(0, 1) == draws(0, 1) and draws(0, None)[0] == draws(0, None)[1]


def test_an_evaluations_draws_do_not_depend_on_its_batch_size(everything, run, tmp_path):
    options = [*everything, "datasets=[mine]", f"+sources.mine={{path: {tmp_path / 'data.jsonl'}, holdout: 0.4}}"]
    losses = [run(*options, "n_examples=0", f"eval_batch_size={size}").series("loss/eval") for size in (1, 4)]
    assert losses[0] and losses[0] == pytest.approx(losses[1], rel=1e-5)


# ---- Before any weights load


@pytest.mark.parametrize(
    "overrides, message",
    [
        ([f"loss._target_={__name__}.Everything"], r"add \+model.frozen.first="),
        (["+model.frozen.a=./nowhere"], "no such folder"),
        (["+model.frozen.a=nowhere.pt"], "model.frozen.a=nowhere.pt does not exist"),
        (["model.frozen=gpt2"], "a name for each model"),
        (["+model.frozen.a={other}"], "model.frozen.a=.* has another vocabulary"),
        (["reference_update=4"], "is a group of keys"),
        (["reference_update.every=0"], "reference_update.every must be"),
        (["reference_update.rate=0.5"], "does nothing without"),
        ([*MOVING, "reference_update.rate=1.5"], "at most 1"),
        ([*MOVING, "loss=simpo"], "uses no reference"),
        ([*MOVING, "model.reference={wider}"], "the same shapes"),
        ([*MOVING, "model.reference_dtype=bfloat16"], "round the reference's moves away"),
        ([*MOVING, "adapter=lora", "model.reference={wider}"], "leave model.reference out"),
        (["loss_lr=0.1"], "has no parameters"),
        ([TEMPERED, "loss_lr=-1"], "loss_lr must be"),
        ([TEMPERED, "adapter=lora", "optimizer=Muon"], "cannot train the loss's parameters"),
        (["shuffle=no"], "true or false"),
    ],
)
def test_a_mistake_is_named(overrides, message, run, tiny, tmp_path, no_weights):
    other, wider = shutil.copytree(tiny(), tmp_path / "other"), tiny(intermediate_size=96)
    (other / "tokenizer.json").write_text((other / "tokenizer.json").read_text().replace("endoftext", "end"))
    no_weights()
    with pytest.raises(UserError, match=message):
        run(*(override.format(other=other, wider=wider) for override in overrides))


def test_the_dry_run_counts_the_other_models(arguments, everything):
    def plan(*overrides):
        config = helpers.compose(arguments("dry_run=h100", *overrides))
        train.run(config)
        return json.loads((Path(config.local_run_dir) / "plan.json").read_text())

    plain, moving, frozen = plan(), plan(*MOVING), plan(*[each for each in everything if "frozen" in each])
    assert moving["disk_gb"] == pytest.approx(1.5 * plain["disk_gb"]) and frozen["hours"] > plain["hours"]
    assert moving["memory_gb"]["weights"] == pytest.approx(2 * plain["memory_gb"]["weights"])
