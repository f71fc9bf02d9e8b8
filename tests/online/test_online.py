"""Online training against one plain model that samples, scores and steps by formulas written out here."""

import itertools
import json
import os
import random
import re
import signal
from statistics import fmean

import helpers
import numpy as np
import pytest
import rules
import torch
import torch.nn.functional as F
from evaluating import evaluate, plain_scores, save_classifier, tables_of
from helpers import ROOT, WORDS, plain_logps, plain_model, relative_error, tiny_tokenizer
from loss_cases import lists_of, make
from plain_training import SPLIT, TWO, TWO_ACCUMULATED
from resuming import assert_identical, cut_back
from scoring import plain_sample
from scripts import Script, wait_for

import eval as eval_script
import preview
import report as report_script
import trainers
from leandpo.batching import Batches
from leandpo.errors import UserError
from leandpo.losses import Responses

N_SAMPLES, N_NEW, BATCH_SIZE, BETA, LR = 3, 5, 5, 0.5, 0.02
LOSSES = sorted({file.stem for file in (ROOT / "config/loss").glob("*.yaml")} - {"reward_model", "distill", "dapo"})


def rows_of(split, count, flag):
    rng = random.Random(split)
    prompts = [" ".join([f"{split}{n}", *rng.choices(WORDS, k=rng.randint(0, 9))]) for n in range(count)]
    return [{"prompt": prompt, "weight": n % 4, "flag": str(flag)} for n, prompt in enumerate(prompts)]


@pytest.fixture
def rows(tmp_path):
    return {split: rows_of(split, count, tmp_path / "flag") for split, count in [("train", 13), ("test", 4)]}


@pytest.fixture
def online(tmp_path, rows):
    """The options of a run on bare prompts, with a short last batch."""
    (tmp_path / "data").mkdir()
    for split, own in rows.items():
        (tmp_path / f"data/{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in own))
    options = [f"datasets=[{tmp_path / 'data'}]", f"batch_size={BATCH_SIZE}", "shuffle=false", f"lr={LR}"]
    options += [f"online.n_samples={N_SAMPLES}", f"online.max_new_tokens={N_NEW}"]
    return [*options, "online.reward_function=rules.likeness"]


def plain_online_training(folder, rows, loss, reward=rules.likeness, temperature=1.0):
    """Returns the metrics of each update, the change in the weights, and the samples."""
    policy, reference, tokenizer = plain_model(folder), plain_model(folder), tiny_tokenizer()
    for model in (policy, reference):
        model.register_forward_hook(lambda _, __, output: type(output)(logits=output.logits / temperature))
    optimizer, records, samples = torch.optim.SGD(policy.parameters(), LR), [], []
    for update, start in enumerate(range(0, len(rows), BATCH_SIZE)):
        losses, of_prompts = [], []
        for place, row in enumerate(rows[start : start + BATCH_SIZE]):
            prompt = tokenizer.encode(row["prompt"])
            draws = np.random.default_rng([0, 1, update, place]).random((N_SAMPLES, N_NEW))
            drawn = [plain_sample(policy, prompt, each, 1.0) for each in draws]
            texts = [tokenizer.decode(prompt + each, skip_special_tokens=True)[len(row["prompt"]) :] for each in drawn]
            texts = [text.rstrip("\ufffd") if each[-1] else text for text, each in zip(texts, drawn, strict=True)]
            rewards = torch.tensor(reward(row["prompt"], texts, row), dtype=torch.float32)
            logps = torch.stack([plain_logps(policy, prompt, each).sum() for each in drawn])
            ratios = logps - torch.stack([plain_logps(reference, prompt, each).sum() for each in drawn]).detach()
            is_tied, worst = bool(rewards.min() == rewards.max()), N_SAMPLES - 1 - rewards.flip(0).argmin()
            if loss == "rloo":
                returns = rewards - BETA * ratios.detach()
                others = torch.stack([torch.cat([returns[:i], returns[i + 1 :]]).mean() for i in range(N_SAMPLES)])
                losses.append(-((returns - others) * logps).mean())
            elif not is_tied:
                losses.append(-F.logsigmoid(BETA * (ratios[rewards.argmax()] - ratios[worst])))
            of_prompts.append([rewards.mean().item(), ratios.mean().item(), fmean(map(len, drawn)), is_tied])
            samples.append(drawn)
        (sum(losses) / BATCH_SIZE).backward()
        record = dict(zip(["reward", "kl", "length", "ties"], np.mean(of_prompts, 0), strict=True))
        records.append(record | {"loss": (sum(losses) / len(losses)).item()})
        optimizer.step()
        optimizer.zero_grad()
    return records, changes(policy.state_dict(), folder), samples


def changes(weights, start):
    return {name: weights[name] - first for name, first in plain_model(start).state_dict().items()}


class Noting:
    """Writes every sample's tokens to the run's folder."""

    def make_batches(self):
        batches = super().make_batches()
        sample = batches.sample

        def noted(questions, update):
            drawn = sample(questions, update)
            if self.world.is_main and update is not None:
                with open(self.job.run_dir / "drawn.jsonl", "a") as file:
                    file.writelines(json.dumps([each.tokens for each in own]) + "\n" for own in drawn)
            return drawn

        batches.sample = noted
        return batches


class Basic(Noting, trainers.BasicTrainer): ...


class FSDP(Noting, trainers.FSDPTrainer):
    KEEP_GATHERED_BYTES = 0  # as for a large model, so that the workers have to keep in step


class Split(Noting, trainers.TensorParallelTrainer): ...


LAYOUTS = {
    "one": ["trainer._target_=test_online.Basic"],
    "two": [*TWO, "trainer._target_=test_online.Basic"],
    "sharded": [*TWO_ACCUMULATED, "trainer._target_=test_online.FSDP", "sampling_tokens=30"],
    "split": [*SPLIT, "trainer._target_=test_online.Split"],
    "shared rows": [*TWO_ACCUMULATED, "trainer.cp_size=2", "trainer._target_=test_online.FSDP"],
    "2x2": ["n_workers=4", *SPLIT[1:], "trainer.tp_size=2", "trainer._target_=test_online.Split"],
}
QUICK = [("dpo", "one"), ("rloo", "one"), ("dpo", "sharded"), ("rloo", "split")]
CASES = [
    pytest.param(*case, marks=[] if case in QUICK else pytest.mark.slow)
    for case in itertools.product(["dpo", "rloo"], LAYOUTS)
]


def assert_is_plain_training(actual, start, rows, loss, reward=rules.likeness, temperature=1.0):
    records, change, samples = plain_online_training(start, rows, loss, reward, temperature)
    assert actual.read("drawn.jsonl") == samples
    for name in records[0]:
        expected = [record[name] for record in records]
        assert actual.series(f"{name}/train") == pytest.approx(expected, rel=1e-4, abs=2e-5), name
    assert relative_error(changes(plain_model(actual.folder / "LATEST").state_dict(), start), change) < 1e-4
    return records


@pytest.mark.slow
@pytest.mark.parametrize("loss, layout", CASES)
def test_any_layout_draws_the_plain_samples_and_makes_the_plain_updates(loss, layout, online, rows, run, tiny):
    start = tiny()
    actual = run(*online, f"loss={loss}", f"loss.beta={BETA}", *LAYOUTS[layout])
    records = assert_is_plain_training(actual, start, rows["train"], loss)
    assert 0 < records[0]["ties"] < 1 and abs(records[-1]["kl"]) > 1e-3
    assert [value for value in actual.series("counters/examples") if value] == [5, 10, 13, 13]
    assert actual.series("kl/eval")[0] == pytest.approx(0, abs=1e-5) and len(actual.series("reward/eval")) == 2


@pytest.mark.parametrize("name", ["bloom", pytest.param("qwen3_5_text", marks=pytest.mark.slow)])
def test_a_model_that_samples_by_its_own_generate_trains_online(name, online, rows, run, tiny):
    start = tiny(name, initializer_range=0.05)  # with larger weights, a hybrid's run amplifies the last bit
    actual = run(*online, "loss=rloo", f"loss.beta={BETA}", f"model.name_or_path={start}", *LAYOUTS["sharded"])
    assert_is_plain_training(actual, start, rows["train"], "rloo")


@pytest.mark.parametrize("architecture", ["gptj", "gemma2", "bloom"])  # a head with a bias, a soft cap, padded rows
def test_rloo_scores_at_the_temperature_that_it_samples_at(architecture, online, rows, run, tiny):
    options = ["loss=rloo", f"loss.beta={BETA}", "online.temperature=0.7", f"model.name_or_path={tiny(architecture)}"]
    actual = run(*online, *options, *LAYOUTS["one"])
    assert_is_plain_training(actual, tiny(architecture), rows["train"], "rloo", temperature=0.7)


@pytest.mark.parametrize("max_length", ["null", 64])
def test_by_default_a_sample_has_512_tokens_within_the_runs_length(max_length, online, arguments):
    def work(job):
        trainer = trainers.BasicTrainer(job)
        trainer.policy.model.lm_head.bias = torch.nn.Parameter(-100 * (torch.arange(289) == 0).float())  # no EOS
        (example,) = next(trainer.batches.starting_at(0))
        assert {len(each) for each in example.responses} == {min(512, job.max_length - len(example.prompt))}
        assert trainer.batches.metrics["finished/train"] == 0

    settings = ["online.max_new_tokens=null", f"max_length={max_length}", "loss=rloo", "batch_size=1"]
    helpers.run_with(arguments(*online, *settings), work)


def test_bare_questions_go_through_a_chat_models_template(online, arguments):
    data = helpers.data_of(arguments(*online, "model.chat_template=chatml"))
    assert {example.prompt[0] for example in data.train} == {len(tiny_tokenizer())}  # <|im_start|>


def test_a_prompt_that_is_too_long_for_the_reward_model_is_a_tie(online, rows, run, tmp_path, capsys):
    judge = save_classifier(tmp_path / "judge", max_position_embeddings=40)
    options = [*online, "online.reward_function=null", f"online.reward_model={judge}", "n_eval_examples=0"]

    def trained(prompts):
        (tmp_path / "data/train.jsonl").write_text("".join(json.dumps({"prompt": each}) + "\n" for each in prompts))
        return run(*options, "batch_size=1", "max_length=null")

    finished = trained(["the cat", " a" * 50, "the dog"])
    assert [("reward/train" in each, "loss/train" in each) for each in finished.read()] == [(1, 1), (0, 0), (1, 1)]
    assert "1 of 1 prompts have a sample that is too long" in capsys.readouterr().out
    with pytest.raises(UserError, match="too long for the reward model: take one that reads more"):
        trained([" a" * 50, "the cat"])


def test_a_reward_model_scores_the_samples_and_has_to_stay_the_same(online, rows, run, tiny, tmp_path):
    judge = save_classifier(tmp_path / "judge")
    options = [*online, "online.reward_function=null", f"loss.beta={BETA}", "eval_every=5", *LAYOUTS["one"]]

    def reward(prompt, responses, row):
        return plain_scores(judge, [prompt + response for response in responses])[:, 0].tolist()

    actual = run(*options, f"online.reward_model={judge}")
    assert_is_plain_training(actual, tiny(), rows["train"], "dpo", reward)
    other = save_classifier(tmp_path / "other", initializer_range=0.1)
    with pytest.raises(UserError, match="the reward model changed"):
        run(*options, f"online.reward_model={other}", cut_back(actual, 5, tmp_path / "cut"))


@pytest.mark.parametrize(
    "options",
    [
        ["loss=rloo", "adapter=lora", "adapter.dropout=0.1"],
        pytest.param(["loss=dpo", *TWO_ACCUMULATED, "reference_update.every=2"], marks=pytest.mark.slow),
        pytest.param(["loss=rloo", "adapter=lora", *TWO_ACCUMULATED], marks=pytest.mark.slow),
        pytest.param(["loss=dpo", "adapter=lora", *SPLIT], marks=pytest.mark.slow),
        pytest.param(
            ["loss=rloo", "trainer=FSDPTrainer", *TWO, "model.fsdp_policy_mp=bfloat16"], marks=pytest.mark.slow
        ),
    ],
    ids=" ".join,
)
def test_a_run_resumes_bit_for_bit(options, online, run, tmp_path):
    options = [*online, *options, "optimizer=AdamW", "lr=0.01", "shuffle=true", "n_epochs=2", "eval_every=10"]
    unbroken = run(*options)
    resumed = run(*options, cut_back(unbroken, 10, tmp_path / "cut"))
    assert_identical(resumed, unbroken)
    assert resumed.series("reward/train") == unbroken.series("reward/train")
    assert abs(unbroken.series("kl/train")[-1]) > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("layout", [TWO_ACCUMULATED, SPLIT], ids=["fsdp", "tp"])
def test_with_lora_a_layout_changes_nothing(layout, online, run):
    options = [*online, "loss=rloo", "adapter=lora", "lr=0.1"]
    alone, spread = run(*options), run(*options, *layout)
    for name in ("loss/train", "reward/train", "kl/train", "reward/eval", "grad_norm"):
        assert spread.series(name) == pytest.approx(alone.series(name), rel=1e-4, abs=2e-5), name
    assert relative_error(spread.weights(), alone.weights()) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("layout", [[], TWO_ACCUMULATED], ids=["one", "two"])
def test_a_failing_reward_names_its_prompt_and_loses_no_update(layout, online, run, tmp_path):
    options = [*online, *layout, "online.reward_function=rules.fails_once_told", "batch_size=3"]
    unbroken = run(*options)
    (tmp_path / "flag").touch()
    options.append(f"local_run_dir={tmp_path / 'broken'}")
    for _ in range(2):  # the second time it fails at once
        with pytest.raises((UserError, SystemExit), match=r"'train9.*KeyError.*All 3 updates are saved") as failure:
            run(*options)
        assert "\n" not in str(failure.value) and (tmp_path / "broken/step-9").exists()
    (tmp_path / "flag").unlink()
    assert_identical(run(*options), unbroken)


@pytest.mark.parametrize("layout", [[], pytest.param(TWO_ACCUMULATED, marks=pytest.mark.slow)], ids=["one", "two"])
def test_when_all_samples_tie_that_is_counted_and_nothing_moves(layout, online, run, tiny):
    actual = run(*online, *layout, "online.reward_function=rules.constant", "loss.sft_weight=1.0")
    assert actual.series("ties/train") == [1, 1, 1] and not actual.series("loss/train")
    assert not any(change.any() for change in changes(actual.weights(), tiny()).values())


def test_a_loss_that_learns_from_ties_imitates_none_of_them(online, run, tiny):
    actual = run(*online, "loss=rloo", "online.reward_function=rules.constant", "loss.sft_weight=1.0", "n_examples=5")
    assert max(change.abs().max() for change in changes(actual.weights(), tiny()).values()) < 1e-6


def test_the_report_averages_seeds_and_draws_their_rewards(online, run, drawn, tmp_path):
    folders = [str(run(*online, "shuffle=true", "n_examples=5", f"seed={seed}").folder) for seed in (0, 1)]
    report_script.report(folders, tmp_path / "report", None, {})
    assert "| dpo | 2 | 5 |" in (tmp_path / "report/results.md").read_text()
    assert "reward_train" in drawn


def test_the_start_keeps_its_held_out_reward_beside_samples_that_have_none(online, run):
    trained = run(*online, "n_examples=5")
    evaluate(trained.folder, "include_start=true")
    assert tables_of(trained.folder)[0]["start"]["Held-out reward"] == f"{trained.series('reward/eval')[0]:.3f}"


def test_a_resumed_run_knows_of_other_prompts_and_of_another_reward_function(online, run, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (rule := tmp_path / "own_rule.py").write_text(
        "def size(prompt, responses, row): return list(map(len, responses))\n"
    )
    options = [*online, "online.reward_function=own_rule.size", "eval_every=5"]
    first = run(*options)
    assert (first.folder / "code/own_rule.py").read_text() == rule.read_text()
    rule.write_text(rule.read_text().replace("len,", "str.isspace,"))
    with pytest.raises(UserError, match="the code of the reward function changed"):
        run(*options, cut_back(first, 5, tmp_path / "edited"))
    data = tmp_path / "data/train.jsonl"
    data.write_text(data.read_text().replace('"weight": 3', '"weight": 4'))
    with pytest.raises(UserError, match="the data changed"):
        run(*options, cut_back(first, 5, tmp_path / "other"))


RULE = """
import pathlib, time
def size(prompt, responses, row):
    while prompt.startswith("train9"):
        try:
            pathlib.Path(row["flag"]).touch(), time.sleep(100)
        except Exception:
            pass
    return list(map(len, responses))
"""


@pytest.mark.slow
@pytest.mark.parametrize("layout, is_stopped", [([], True), (TWO_ACCUMULATED, False)], ids=["stopped", "timed out"])
def test_a_reward_function_that_hangs_loses_no_update_and_may_be_mended(
    layout, is_stopped, online, arguments, tmp_path
):
    (rule := tmp_path / "hanging.py").write_text(RULE)
    options = [*online, *layout, "online.reward_function=hanging.size", "batch_size=3"]
    command = arguments(*options, *["worker_timeout_secs=16"] * (not is_stopped))
    script = Script(command, cwd=tmp_path)
    if is_stopped:
        wait_for((tmp_path / "flag").exists)
        os.kill(script.pid, signal.SIGTERM)
    assert re.search(r"'train9.*had not returned.*hanging.py, line 6.*All 3 updates are saved", script.error())
    rule.write_text(RULE.replace('prompt.startswith("train9")', "False"))
    assert Script(command, cwd=tmp_path).wait().status == 0
    assert len(helpers.Run(tmp_path / "run0").series("reward/train")) == 5


def test_whole_texts_are_not_taken_for_empty_prompts(online, run, tmp_path, no_weights):
    (file := tmp_path / "texts.jsonl").write_text('{"text": "the cat"}\n{"text": "the dog"}\n')
    options = [*online, "n_eval_examples=0", "online.reward_function=rules.constant"]
    run(*options, "datasets=[own]", f"+sources.own={{path: {file}, columns: {{prompt: text}}}}")
    no_weights()
    with pytest.raises(UserError, match=r"every prompt of .* is empty.*prompt: text"):
        run(*options, f"datasets=[{file}]")


@pytest.mark.slow
@pytest.mark.parametrize("loss", LOSSES)
def test_every_loss_goes_online_and_gets_its_kind_of_example(loss, online, arguments, rows):
    def work(job):
        trainer = trainers.BasicTrainer(job)
        batch, kind = next(trainer.batches.starting_at(0)), trainer.needs.data
        for place, (example, row) in enumerate(zip(batch, rows["train"], strict=False)):
            draws = np.random.default_rng([0, 1, 0, place]).random((N_SAMPLES, N_NEW))
            drawn = [plain_sample(model, example.prompt, each, 1.0) for each in draws]
            texts = [job.tokenizer.decode(each, skip_special_tokens=True) for each in drawn]
            texts = [text.rstrip("\ufffd") if each[-1] else text for text, each in zip(texts, drawn, strict=True)]
            scores = dict(zip(map(tuple, drawn), rules.likeness("", texts, row), strict=True))
            given = [scores.get(tuple(response)) for response in example.responses]
            high, low = max(scores.values()), min(scores.values())
            unpaired = [high if example.columns.get("label") else low, None]  # the second is another prompt's
            wanted = {
                "pairs": [high, low],
                "chosen": [high],
                "list": sorted(scores.values())[::-1],
                "unpaired": unpaired,
            }
            assert given == (wanted[kind] if high > low or trainer.loss.learns_from_ties else [])
        before = [weight.clone() for weight in trainer.weights.values()]
        trainer.update(batch)
        assert not all(map(torch.equal, before, trainer.weights.values()))

    command = arguments(*online, f"loss={loss}", "debug=true", "n_eval_examples=0")
    model = plain_model(helpers.compose(command).model.name_or_path)
    helpers.run_with(command, work)


def test_ktos_mismatched_sample_keeps_to_the_models_positions(online, run, tiny, tmp_path):
    rows = [{"prompt": prompt, "weight": 1} for prompt in ("the", " a" * 30, "the cat", " a" * 31)]
    (tmp_path / "data/train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    short = [f"model.name_or_path={tiny('gpt2', max_position_embeddings=48)}", "max_length=null"]
    assert run(*online, *short, "loss=kto", "online.max_new_tokens=null", "n_eval_examples=0").series("loss/train")


def test_the_preview_shows_the_prompts_and_their_rows(online, arguments, rows, capsys):
    preview.main(helpers.compose(arguments(*online)))
    assert f"Prompt 2: {rows['train'][1]['prompt']!r}\n  row: {rows['train'][1]!r}" in capsys.readouterr().out


def test_a_run_on_pairs_asks_their_prompts_and_eval_py_finds_the_held_out_ones(run, arguments, capsys):
    options = ["online.n_samples=2", "online.max_new_tokens=4", "online.reward_function=rules.constant"]
    actual = run(*options, "sample_during_eval=true", "n_examples=3")
    assert "3 training and 5 evaluation prompts" in capsys.readouterr().out
    eval_script.evaluate(helpers.compose([f"run={actual.folder}", "max_new_tokens=2"], "eval"))
    assert actual.read("eval.jsonl")[0]["n_prompts"] == 5
    helpers.run_with(arguments(*options, "dry_run=h100"), None)
    assert "It leaves out the reward, and sampling's time" in capsys.readouterr().out


@pytest.mark.parametrize(
    "options, message",
    [
        (["online.n_samples=1"], "online.n_samples must be 2 or more"),
        (["online.n_samples=1001"], "limited to 1,000"),
        (["online.n_samples=null"], "nothing is sampled"),
        (["online.temperature=0"], "above 0"),
        (["online.max_new_tokens=33"], "need 65 tokens"),
        (["online.reward_function=null"], "needs online.reward_function"),
        (["online.reward_function=rules.nothing"], "^online.reward_function=rules.nothing: .* has no function nothing"),
        (["online.reward_model=other"], "both set"),
        (["loss=reward_model"], "trains a classifier"),
        (["score_turns=all"], "go unread online"),
    ],
)
def test_what_cannot_work_is_refused_before_weights_load(options, message, online, run, no_weights):
    no_weights()
    with pytest.raises(UserError, match=message):
        run(*online, *options)


class OwnBatches(trainers.BasicTrainer):
    def make_batches(self):
        return Batches(self.job.data.train, self.config)


def test_a_forks_own_batches_never_train_on_the_stand_ins(online, run):
    with pytest.raises(UserError, match="gives no OnlineBatches"):
        run(*online, "trainer._target_=test_online.OwnBatches")


@pytest.mark.parametrize("name", ["dpo", "rloo"])
def test_following_the_expected_online_gradient_ends_at_the_closed_form_optimum(name):
    """π ∝ π_ref·exp(reward/β). DPO's labels are Bradley–Terry, as from a reward with Gumbel noise added."""
    reference, rewards = torch.tensor([0.4, 0.3, 0.2, 0.1]).double(), torch.tensor([0.0, 1.0, -0.5, 0.7]).double()
    drawn = torch.tensor(list(itertools.product(range(4), repeat=2 if name == "dpo" else 3)))
    loss, logits = make(name, beta=0.5), reference.log().requires_grad_()
    optimizer = torch.optim.SGD([logits], lr=4.0 if name == "dpo" else 1.0, momentum=0.9)
    for _ in range(600):
        logps, before = logits.log_softmax(0)[drawn], reference.log()[drawn]
        chances = logps.detach().sum(1).exp()
        if name == "dpo":
            chances = 2 * chances * (rewards[drawn[:, 0]] - rewards[drawn[:, 1]]).sigmoid()
            mask = torch.ones(len(drawn), 1, dtype=torch.bool)
            given = [Responses(logps=logps[:, [k]], reference_logps=before[:, [k]], mask=mask) for k in (0, 1)]
        else:
            given = [lists_of(logps, before, torch.full_like(drawn, 2), rewards[drawn])]
        optimizer.zero_grad()
        (chances * loss.evaluate(*given, {})[0]).sum().backward()
        optimizer.step()
    torch.testing.assert_close(logits.softmax(0), (reference.log() + rewards / 0.5).softmax(0), atol=1e-5, rtol=0)
