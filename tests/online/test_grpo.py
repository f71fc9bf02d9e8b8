"""GRPO and distillation against one plain model that samples and steps by formulas written out here."""

import json

import helpers
import numpy as np
import pytest
import rules
import torch
from helpers import plain_logps, plain_model, relative_error, tiny_tokenizer
from plain_training import SPLIT, TWO, TWO_ACCUMULATED
from resuming import assert_identical
from scoring import plain_sample

import trainers
from leandpo.errors import UserError
from leandpo.evaluation.results import training_curves
from leandpo.evaluation.runs import open_run
from leandpo.list_losses import Distill
from leandpo.lists import ListOutput

N_SAMPLES, N_NEW, BATCH_SIZE, LR = 4, 6, 3, 0.03
PROMPTS = ["the cat", "a dog sat on", "yes", "very very good", "no tree", "under the mat ran"]
SHARED_ROWS = [*TWO_ACCUMULATED, "trainer.cp_size=2"]


@pytest.fixture(scope="session")
def talker(tiny, tmp_path_factory):
    """A model of which some samples end, and some run out of room."""
    model, folder = plain_model(tiny("gptj")), tmp_path_factory.mktemp("talker")
    model.lm_head.bias.data[0] += 3
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def online(tmp_path, talker):
    (file := tmp_path / "prompts.jsonl").write_text("".join(json.dumps({"prompt": each}) + "\n" for each in PROMPTS))
    options = [f"model.name_or_path={talker}", f"datasets=[{file}]", f"batch_size={BATCH_SIZE}", "shuffle=false"]
    options += [f"online.n_samples={N_SAMPLES}", f"online.max_new_tokens={N_NEW}", f"lr={LR}", "n_eval_examples=0"]
    return [*options, "loss=grpo", "online.reward_function=rules.has_finished"]


def plain_run(folder, loss_of, n_updates=1, n_samples=N_SAMPLES, temperature=1.0):
    """`loss_of(policy, groups)` gives a function for the loss on those samples. Returns the losses, and the weights."""
    policy, tokenizer, losses = plain_model(folder), tiny_tokenizer(), []
    optimizer = torch.optim.SGD(policy.parameters(), LR)
    for start in range(0, len(PROMPTS), BATCH_SIZE):
        groups = []
        for place, text in enumerate(PROMPTS[start : start + BATCH_SIZE]):
            draws = np.random.default_rng([0, 1, len(losses), place]).random((n_samples, N_NEW))
            prompt = tokenizer.encode(text)
            groups.append((prompt, [plain_sample(policy, prompt, each, temperature) for each in draws]))
        compute = loss_of(policy, groups)
        for _ in range(n_updates):
            (loss := compute()).backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    return losses, policy.state_dict()


def plain_grpo(folder, name, beta, temperature, divide_by):
    reference, is_clipped = plain_model(folder), []

    def logps(model, prompt, sample):
        with model.register_forward_hook(lambda _, __, output: type(output)(logits=output.logits / temperature)):
            return plain_logps(model, prompt, sample)

    def loss_of(policy, groups):
        samples = []
        for prompt, drawn in groups:
            rewards = torch.tensor(rules.has_finished("", [""] * N_SAMPLES, {}, [not x[-1] for x in drawn]))
            advantages = (rewards - rewards.mean()) / (1 if name == "dr_grpo" else rewards.std() + 1e-4)
            kept = [(x, a) for x, a in zip(drawn, advantages, strict=True) if name != "dapo" or not x[-1]]
            samples += [(prompt, x, a, logps(policy, prompt, x).detach()) for x, a in kept]

        def compute():
            of_tokens = []
            for prompt, sample, advantage, old in samples:
                now = logps(policy, prompt, sample)
                ratio, d = (now - old).exp(), logps(reference, prompt, sample).detach() - now
                clipped = ratio.clamp(0.8, 1.28 if name == "dapo" else 1.2) * advantage
                of_tokens.append(-torch.min(ratio * advantage, clipped) + beta * (d.exp() - d - 1))
                is_clipped.append((clipped < ratio * advantage).any())
            if divide_by:
                return torch.stack([each.mean() for each in of_tokens]).mean()
            return torch.cat(of_tokens).sum() / (
                len(samples) * N_NEW if name == "dr_grpo" else sum(map(len, of_tokens))
            )

        return compute

    return loss_of, is_clipped


def assert_trained_as(actual, start, expected):
    (losses, weights), first = expected, plain_model(start).state_dict()
    assert actual.series("loss/train") == pytest.approx(losses, rel=1e-3, abs=1e-5)
    ends = plain_model(actual.folder / "LATEST").state_dict(), weights
    assert relative_error(*({key: end[key] - first[key] for key in first} for end in ends)) < 2e-4


@pytest.mark.parametrize(
    "name, n_updates, beta, temperature, more",
    [
        ("grpo", 1, 0, 1.0, []),
        ("grpo", 4, 0.3, 0.7, ["gradient_accumulation_steps=2"]),
        ("grpo", 2, 0, 1.0, ["loss.divide_by=sample_tokens"]),
        ("dr_grpo", 4, 0, 1.0, []),
        ("dapo", 4, 0, 1.0, ["gradient_accumulation_steps=3"]),
        pytest.param("grpo", 4, 0.3, 0.7, TWO, marks=pytest.mark.slow),
        pytest.param("dapo", 4, 0.3, 1.0, TWO_ACCUMULATED, marks=pytest.mark.slow),
        pytest.param("grpo", 4, 0.3, 0.7, SHARED_ROWS, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_grpo_makes_the_plain_updates(name, n_updates, beta, temperature, more, online, run, talker):
    options = [f"online.updates_per_batch={n_updates}", f"online.temperature={temperature}", f"loss.beta={beta}"]
    actual = run(*online, f"loss={name}", *options, *more)
    loss_of, is_clipped = plain_grpo(talker, name, beta, temperature, "divide_by" in str(more))
    assert_trained_as(actual, talker, plain_run(talker, loss_of, n_updates, temperature=temperature))
    assert any(is_clipped) == any(actual.series("clipped/train")) == (n_updates > 1)
    assert 0 < actual.series("finished/train")[0] < 1 and bool(actual.series("kl/train")) == bool(beta)
    assert actual.series("counters/examples") == [3] * n_updates + [6] * n_updates


@pytest.mark.slow
def test_split_layers_make_the_same_updates(online, run, tiny):
    options = [*online, f"model.name_or_path={tiny()}", "online.reward_function=rules.length", "loss.beta=0.3"]
    alone, split = (run(*options, "online.updates_per_batch=3", *layout) for layout in ([], SPLIT))
    helpers.assert_same_run(split, alone, helpers.weights_in(tiny()), tolerance=1e-3)


def test_one_update_takes_one_forward_pass_and_no_reference(online, arguments):
    def work(job):
        trainer, passes = trainers.BasicTrainer(job), []
        trainer.policy.register_forward_hook(lambda *_: passes.append(torch.is_grad_enabled()))
        trainer.train()
        assert passes == [True, True] and job.reference is None

    helpers.run_with(arguments(*online), work)


def test_dapo_learns_nothing_where_no_sample_finishes(online, run, tiny):
    actual = run(*online, "loss=dapo", f"model.name_or_path={tiny()}", "online.max_new_tokens=1")
    assert actual.series("finished/train") == actual.series("grad_norm") == [0, 0]


def test_a_reference_that_moves_between_the_updates_on_a_batch_scores_it_again(online, run):
    """Where it is always the policy, the KL term and its gradient are 0."""
    options = [*online, "online.updates_per_batch=3"]
    following, without = run(*options, "loss.beta=5", "reference_update.every=1"), run(*options)
    assert following.series("loss/train") == pytest.approx(without.series("loss/train"), abs=1e-5)


def test_the_learning_rate_counts_every_update(online, run):
    rates = run(*online, "online.updates_per_batch=2", "lr_schedule=linear").series("lr")
    assert rates == pytest.approx([LR, 0.75 * LR, 0.5 * LR, 0.25 * LR])


def test_a_training_curve_shows_each_batch_while_its_samples_are_fresh(online, run):
    actual = run(*online, "online.updates_per_batch=3")
    curve = training_curves(open_run(actual.folder))["loss/train"]
    assert [point.mean for point in curve.values()] == actual.series("loss/train")[::3]


def stopping_in_a_batch(job):
    trainer = helpers.train.trainer_class(job.config)(job)
    update = trainer.update
    trainer.update = lambda *given: update(*given) or trainer.progress.updates in (2, 5, 6)
    trainer.train()


@pytest.mark.parametrize("layout", [[], pytest.param(TWO_ACCUMULATED, marks=pytest.mark.slow)], ids=["one", "two"])
def test_a_run_resumes_between_two_updates_on_a_batch(layout, online, run, arguments, tmp_path):
    options = [*online, *layout, "online.updates_per_batch=4", "loss.beta=0.3", "optimizer=AdamW", "lr=0.003"]
    unbroken, folder = run(*options), tmp_path / "stopped"
    for _ in range(3):
        with pytest.raises(SystemExit):
            helpers.run_with(arguments(*options, f"local_run_dir={folder}"), stopping_in_a_batch)
    assert sorted(path.name for path in folder.glob("step-*")) == [
        "step-3-update-2",
        "step-6-update-5",
        "step-6-update-6",
    ]
    assert_identical(run(*options, f"local_run_dir={folder}"), unbroken)
    child = run(*options, f"resume_from={folder / 'step-3-update-2'}")
    assert child.series("loss/train") == unbroken.series("loss/train")[2:]


def plain_distillation(teacher):
    def distribution(model, prompt, sample):
        return model(torch.tensor([prompt + sample])).logits[0, len(prompt) - 1 : -1, :289].log_softmax(1)

    def loss_of(policy, groups):
        def kl(prompt, sample):
            own, taught = distribution(policy, prompt, sample), distribution(teacher, prompt, sample).detach()
            return torch.nn.functional.kl_div(taught, own, log_target=True, reduction="batchmean")

        return lambda: torch.stack([kl(prompt, each) for prompt, drawn in groups for each in drawn]).mean()

    return loss_of


@pytest.mark.parametrize(
    "n_samples, temperature, layout",
    [(1, 1.0, []), (2, 0.7, ["gradient_accumulation_steps=2"])]
    + [pytest.param(2, 1.0, layout, marks=pytest.mark.slow) for layout in (TWO_ACCUMULATED, SHARED_ROWS)],
    ids=str,
)
def test_distill_is_the_kl_to_the_teacher(n_samples, temperature, layout, online, run, talker, tiny):
    teacher = tiny("llama", seed=1, vocab_size=320)  # padded, as within a family of models
    options = ["loss=distill", "online.reward_function=null", f"+model.frozen.teacher={teacher}"]
    actual = run(*online, *options, f"online.n_samples={n_samples}", f"online.temperature={temperature}", *layout)
    assert_trained_as(
        actual, talker, plain_run(talker, plain_distillation(plain_model(teacher)), 1, n_samples, temperature)
    )
    assert not actual.series("reward/train")


class BetweenTwo(Distill):
    needs_reference = needs_reward = True
    vocab_models = ("teacher", "reference")

    def vocab_term(self, logps, teacher_logps, reference_logps):
        return torch.stack([teacher_logps[:, 7], reference_logps[:, 7]], 1) + 0 * logps[:, :1]

    def forward(self, lists, columns):
        first = lists.vocab_term[:, 0, 0]
        return ListOutput(first.sum(1), metrics={"of_teacher": first[:, 0], "of_reference": first[:, 1]})


def test_a_loss_reads_a_teachers_distribution_beside_the_references_offline_too(run, tiny, tmp_path, capsys):
    (file := tmp_path / "row.jsonl").write_text(json.dumps({"prompt": "the", "chosen": " cat", "rejected": " dog"}))
    options = [f"datasets=[{file}]", "n_eval_examples=0", "loss=distill", "loss._target_=test_grpo.BetweenTwo"]
    actual, prompt = run(*options, f"+model.frozen.teacher={tiny(seed=1)}"), tiny_tokenizer().encode("the")
    for name, folder in {"of_teacher": tiny(seed=1), "of_reference": tiny()}.items():
        assert actual.series(f"{name}/train") == pytest.approx(plain_logps(plain_model(folder), prompt, [7]).tolist())
    assert "of_reference" in capsys.readouterr().out  # as a column of the terminal's table


@pytest.mark.parametrize(
    "options, message",
    [
        (["online.n_samples=1"], "must be 2 or more"),
        (["online.reward_function=null"], "needs online.reward_function"),
        (["loss=distill"], r"add \+model.frozen.teacher"),
        (["n_eval_examples=2", "early_stopping.metric=loss/eval"], "set early_stopping.metric=reward/eval"),
        (["loss.divide_by=tokens"], "must be one of batch_tokens"),
        (["online.n_samples=null", "online.reward_function=null", "online.updates_per_batch=2"], "needs online.n_samp"),
    ],
    ids=str,
)
def test_what_cannot_work_is_refused_before_weights_load(options, message, online, run, no_weights):
    no_weights()
    with pytest.raises(UserError, match=message):
        run(*online, *options)
