"""A longer run in the same folder, resume_from, and early ends: each against an unbroken run."""

import json
import shlex
import shutil
import sys

import helpers
import pytest
import torch
from evaluating import evaluate, write_rows
from plain_training import TWO_ACCUMULATED
from resuming import assert_identical, cut_back
from scripts import Script
from stored_runs import LORA, merged, table_of, without_own_ids

import trainers
from leandpo.errors import UserError
from leandpo.evaluation.runs import find_runs
from repeat import prepare_repeat

ADAM = ["optimizer=AdamW", "lr=2e-3", "+optimizer_kwargs.eps=1e-3", "eval_every=4", "batch_size=4"]
ONLINE = ["online.n_samples=3", "online.max_new_tokens=4", "online.reward_function=rules.length", "loss=rloo"]
KINDS = {
    "full": [],
    "lora": ["adapter=lora"],
    "online": [*ONLINE, "loss=grpo", "loss.beta=0.1", "online.updates_per_batch=2"],
    "moving reference": ["reference_update.every=2", "reference_update.rate=0.5"],
}


def assert_ends_alike(actual, expected, tolerance=0):
    n_updates = len(losses := actual.series("loss/train"))
    assert n_updates and losses == pytest.approx(
        expected.series("loss/train")[-n_updates:], rel=tolerance, abs=tolerance
    )
    assert actual.series("lr") == expected.series("lr")[-n_updates:]
    assert actual.series("counters/examples")[-1] == expected.series("counters/examples")[-1]
    assert helpers.relative_error(actual.weights(), expected.weights()) <= tolerance


@pytest.mark.parametrize(
    "short, long",
    [
        (["n_epochs=1"], ["n_epochs=2"]),
        (["n_examples=8"], ["n_examples=null"]),
        (["n_examples=10"], ["n_examples=14"]),  # whose last batch was cut short
        (["n_examples=3"], ["n_examples=8"]),
        ([*ONLINE, "n_examples=8"], [*ONLINE, "n_examples=20", "n_epochs=2"]),
    ],
    ids=str,
)
def test_a_finished_run_goes_on_as_if_it_had_been_longer(short, long, run):
    folder = run(*ADAM, *short).folder
    longer, unbroken = run(*ADAM, *long, f"local_run_dir={folder}"), run(*ADAM, *long)
    assert_ends_alike(longer, unbroken)
    assert longer.series("loss/train") == unbroken.series("loss/train")
    assert len(list(folder.glob("ended-at-*"))) == (short[-1] in ("n_examples=10", "n_examples=3"))


def test_the_samples_do_not_depend_on_prompts_that_come_later(run, tmp_path):
    data = write_rows(tmp_path / "a.jsonl", [{"prompt": f"{n} " + "the " * (9 - n)} for n in range(8)])
    options = [*ADAM, *ONLINE, f"datasets=[{data}]", "online.max_new_tokens=null", "max_length=24", "shuffle=false"]
    short, long = (run(*options, "n_eval_examples=0", f"n_examples={n}") for n in (4, 8))
    assert short.series("grad_norm") == long.series("grad_norm")[:1]


@pytest.mark.slow
def test_a_longer_run_keeps_its_first_end_for_the_runs_that_stand_on_it(run, tmp_path):
    options = [*ADAM, "keep_checkpoints=1", f"local_run_dir={tmp_path / 'first'}"]
    end = run(*options, "n_examples=4").weights()
    child = run(*ADAM, "n_examples=15", f"resume_from={tmp_path / 'first/LATEST'}")
    adapter = run(*LORA, "n_examples=7", f"model.archive={tmp_path / 'first/LATEST'}").folder / "LATEST"
    before, measured = merged(adapter, tmp_path / "before"), evaluate(adapter.parent, "include_start=true")
    with pytest.raises(UserError, match="debug=true saves nothing"):
        run(*options, "debug=true")
    assert helpers.relative_error(run(*options).weights("step-4"), end) == 0
    assert sorted(path.name for path in tmp_path.glob("first/step-*")) == ["step-12", "step-4"]
    assert helpers.relative_error(merged(adapter, tmp_path / "after"), before) == 0
    assert evaluate(adapter.parent, "include_start=true") == measured
    (_, _, *again), _ = prepare_repeat(child.folder, tmp_path / "again", [], its_code=False)
    assert "set resume_from to step-4" in Script(again).error()
    assert Script([*again, f"resume_from={tmp_path / 'first/step-4'}"]).wait().status == 0
    assert_ends_alike(helpers.Run(tmp_path / "again"), child)


def test_the_runs_that_started_from_an_end_find_it_once_that_run_is_longer(run, tmp_path):
    first = run("n_examples=7").folder
    start = f"model.name_or_path={first}/LATEST"
    adapter, full = run(*LORA, start).folder / "LATEST", run(start)
    on_adapter = run(*LORA, start, f"model.archive={adapter}").folder
    student = run(*ONLINE[:2], "loss=distill", f"+model.frozen.teacher={first}/LATEST", "n_examples=7").folder
    before = merged(adapter, tmp_path / "before")
    run(f"local_run_dir={first}")
    assert helpers.relative_error(merged(adapter, tmp_path / "after"), before) == 0
    for folder in (adapter.parent, on_adapter):
        assert evaluate(folder, "include_start=true", "last_only=true")[0]["kl"] == 0
    assert find_runs(student)[0].config.model.frozen.teacher == f"{first}/step-7"
    assert run("model.name_or_path=null", f"resume_from={full.folder}/LATEST", "n_epochs=2").weights()


@pytest.mark.parametrize("key, more", [("resume_from", []), ("model.archive", []), ("model.archive", ONLINE)], ids=str)
def test_what_an_earlier_run_trained_on_is_never_evaluated_on(key, more, run, pairs, tmp_path):
    """Not even once that run is gone."""
    rows, new = helpers.Run(pairs).read("train.jsonl"), helpers.Run(pairs).read("test.jsonl")
    for name, test in {"mixed": rows[:6] + new[:2], "clean": new[:2]}.items():
        (tmp_path / name).mkdir()
        write_rows(tmp_path / name / "train.jsonl", new[2:]), write_rows(tmp_path / name / "test.jsonl", test)
    parent = run(*ADAM, "n_examples=4").folder
    options = [*ADAM, *(more or ["n_eval_examples=2"]), "n_epochs=3", f"{key}={parent}/LATEST"]
    mixed, clean = (run(*options, f"datasets=[{tmp_path / name}]") for name in ("mixed", "clean"))
    assert mixed.read("by_example.jsonl") == clean.read("by_example.jsonl") != []
    (parent / "trained_ids.npy").unlink()
    without_own_ids(parent / "LATEST")
    resumed = run(
        *options,
        f"datasets=[{tmp_path / 'mixed'}]",
        cut_back(mixed, 10 if key == "resume_from" else 6, tmp_path / "cut"),
    )
    assert resumed.read("by_example.jsonl") == clean.read("by_example.jsonl")
    assert evaluate(resumed.folder, "last_only=true")[0]["n_prompts"] == 2


@pytest.mark.slow
def test_a_longer_run_keeps_its_warm_up_through_a_resume(run, tmp_path):
    folder = run(*ADAM, "warmup_steps=0.5").folder
    longer = run(*ADAM, "warmup_steps=0.5", "n_epochs=3", f"local_run_dir={folder}")
    assert_ends_alike(longer, run(*ADAM, "warmup_steps=2", "n_epochs=3"))
    assert_identical(run(*ADAM, "warmup_steps=0.5", "n_epochs=3", cut_back(longer, 23, tmp_path / "cut")), longer)


@pytest.mark.parametrize("layout", [[], pytest.param(TWO_ACCUMULATED, marks=pytest.mark.slow)], ids=["one", "two"])
@pytest.mark.parametrize("kind", KINDS)
def test_resume_from_with_nothing_changed_is_the_unbroken_run(kind, layout, run):
    options = [*ADAM, *KINDS[kind], "n_examples=23", "n_epochs=2", "lr_schedule=cosine", "warmup_steps=3"]
    unbroken = run(*options)
    child = run(*options, *layout, f"resume_from={unbroken.folder / 'step-8'}")
    assert_ends_alike(child, unbroken, tolerance=1e-4 if layout else 0)
    assert "run0/step-8" in (child.folder / "LATEST/README.md").read_text()


@pytest.mark.slow
def test_a_child_keeps_the_reference_and_resumes_without_its_parent(run, tiny, tmp_path):
    options = [*ADAM, "n_epochs=2"]
    unbroken = run(*options, f"model.archive={tiny(seed=1)}")
    parent = shutil.copytree(unbroken.folder, tmp_path / "parent")
    options.append(f"resume_from={parent / 'step-8'}")
    with pytest.raises(UserError, match="had other weights as its reference"):
        run(*options, f"model.reference={tiny()}")
    child = run(*options)
    assert_ends_alike(child, unbroken)
    assert_ends_alike(run(*options, f"resume_from={child.folder / 'step-19'}"), unbroken)
    shutil.rmtree(parent)
    assert_identical(run(*options, cut_back(child, 12, tmp_path / "cut")), child)


class Noting(trainers.BasicTrainer):
    def observe_update(self, batch, metrics):
        with open(self.job.run_dir / "seen.jsonl", "a") as file:
            file.writelines(json.dumps(example.prompt) + "\n" for example in batch)


def test_a_child_goes_on_at_the_same_place_or_on_other_data_from_their_start(run, tmp_path, capsys):
    options = [*ADAM, "trainer._target_=test_going_on.Noting", "n_epochs=2"]
    parent = run(*options)
    options.append(f"resume_from={parent.folder / 'step-8'}")
    child = run(*options, "batch_size=5", "lr=1e-3")
    assert child.read("seen.jsonl") == parent.read("seen.jsonl")[8:] and child.series("lr") == [1e-3] * 5
    data = helpers.write_pairs(tmp_path, 6, 2, longest=3)
    other = run(*options, f"datasets=[{data}]", "n_epochs=1", "lr_schedule=linear")
    assert other.series("lr")[0] == 1e-3 and "first rate is 0.001." in capsys.readouterr().out.rpartition("Going on")[2]
    assert len(set(map(tuple, other.read("seen.jsonl")))) == 6
    assert [other.series(f"counters/{name}")[-1] for name in ("updates", "examples")] == [4, 14]


@pytest.mark.slow
@pytest.mark.parametrize(
    "is_finished, change, updates",
    [
        (True, ["lr=1e-3"], [4, 5, 6]),
        (False, ["lr=1e-3"], [2, 3]),
        (True, ["n_epochs=2", "lr_schedule=linear"], [4, 5, 6]),
        (True, ["max_length=20"], [4, 5, 6]),
        (True, [], [4, 5, 6]),  # but the data's file
        (False, ["optimizer=Adam"], [1, 2, 3]),  # from its weights alone
        (False, ["adapter=lora", "adapter.r=2"], [1, 2, 3]),
    ],
    ids=str,
)
def test_a_refusal_prints_a_command_that_goes_on(is_finished, change, updates, run, arguments, monkeypatch, tmp_path):
    options = [*ADAM, f"datasets=[{helpers.write_pairs(tmp_path, 10, 2) / 'train.jsonl'}]", "n_eval_examples=0"]
    first = run(*options)
    folder = f"local_run_dir={first.folder}" if is_finished else cut_back(first, 4, tmp_path / "cut")
    helpers.write_pairs(tmp_path, 10 if change else 11, 2)
    monkeypatch.setattr(sys, "argv", ["train.py", *arguments(*options, *change, folder)])
    with pytest.raises(UserError) as refusal:
        helpers.run(sys.argv[1:])
    child = helpers.run(shlex.split(str(refusal.value).partition("To go on: ")[2])[2:])
    assert child.folder.name.endswith("-2") and child.series("counters/updates") == updates
    assert child.series("rewards_train/margins")[0] != 0  # its reference is still the first


@pytest.mark.slow
def test_a_child_of_a_longer_run_keeps_the_warm_up_and_outlives_a_change_of_its_parent(run, tmp_path):
    options = [*ADAM, "warmup_steps=0.5"]
    parent = run(*options).folder
    run(*options, "n_epochs=2", f"local_run_dir={parent}")
    of_child = [*options, "n_epochs=6", f"resume_from={parent / 'LATEST'}"]
    assert set((child := run(*of_child)).series("lr")) == {2e-3}
    run(*options, "n_epochs=3", f"local_run_dir={parent}")
    assert_identical(run(*of_child, cut_back(child, 45, tmp_path / "cut")), child)


def test_the_report_averages_the_children_of_seeds(run, tmp_path):
    def child(seed, lr):
        parent = run(f"seed={seed}", f"lr={lr}").folder
        return run(f"seed={seed}", "n_epochs=2", f"resume_from={parent / 'LATEST'}").folder

    rows = table_of([child(0, 0.01), child(1, 0.01), child(2, 0.03)], tmp_path / "report")
    assert sorted(row["Seeds"] for row in rows) == ["1", "2"]


def test_a_dry_run_plans_what_is_left(run, arguments):
    options = [*ADAM, "n_epochs=2", f"resume_from={run(*ADAM).folder / 'step-8'}", "model.name_or_path=null"]
    assert helpers.train.dry_run(helpers.compose(arguments(*options, "dry_run=h100"))).updates == 6


def test_a_child_needs_a_checkpoint_and_a_reference_that_is_meant(run, no_weights):
    parent = run("loss=sft")
    no_weights()
    with pytest.raises(UserError, match="is not a checkpoint"):
        run(f"resume_from={parent.folder}")
    with pytest.raises(UserError, match="had no reference"):
        run(f"resume_from={parent.folder / 'LATEST'}", "n_epochs=2")
    with pytest.raises(UserError, match="another n_eval_examples, the epoch under way would repeat"):
        run("loss=sft", f"resume_from={parent.folder / 'LATEST'}", "n_eval_examples=2")
    with pytest.raises(UserError, match="began with resume_from=null"):
        run("loss=sft", f"resume_from={parent.folder / 'LATEST'}", f"local_run_dir={parent.folder}")


class Scripted(trainers.BasicTrainer):
    """Its evaluations have the values that a test needs."""

    def evaluate(self):
        super().evaluate()
        self.eval_metrics["own_loss/eval"] = [0, 5, 3, 4, 2, 2, 6, 1, 1][self.progress.updates]
        self.eval_metrics = self.eval_metrics | {"own/eval": -torch.tensor(self.eval_metrics["own_loss/eval"])}

    def observe_update(self, batch, metrics):
        metrics["phase"] = "no number"


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["own_loss/eval", "own/eval"])
def test_early_stopping_ends_as_finished_and_keeps_the_best(metric, run, tmp_path, capsys):
    options = [*ADAM, "n_epochs=2", "eval_every=1", "trainer._target_=test_going_on.Scripted"]
    options += [f"early_stopping.metric={metric}", "early_stopping.patience=2"]
    whole, pruned = run(*options), run(*options, "keep_checkpoints=1")
    assert whole.series("counters/updates")[-1] == 6 and not (pruned.folder / "step-15").exists()
    assert helpers.relative_error(pruned.weights("BEST"), whole.weights("step-15")) == 0
    assert list(find_runs(pruned.folder / "BEST")[0].checkpoints) == [15]
    assert_identical(run(*options, cut_back(whole, 19, tmp_path / "cut")), whole)
    for child in (run(*options, f"resume_from={whole.folder / name}") for name in ("step-12", "step-15")):
        assert child.series("counters/updates")[-1] == 6
        assert helpers.relative_error(child.weights("BEST"), whole.weights("BEST")) == 0
    run(*options, f"local_run_dir={whole.folder}")
    assert "has already finished" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("every, first_end", [(8, 12), (12, 8)], ids=["worse", "better"])
def test_the_first_end_of_a_longer_run_costs_no_patience(every, first_end, run):
    options = [
        *ADAM,
        f"eval_every={every}",
        "trainer._target_=test_going_on.Scripted",
        "early_stopping.metric=own/eval",
    ]
    options += ["early_stopping.patience=1", "n_epochs=2"]
    longer = run(*options, f"local_run_dir={run(*options, f'n_examples={first_end}').folder}")
    assert_ends_alike(longer, run(*options))


def test_the_first_end_of_a_longer_run_may_stay_the_best(run):
    options = [*ADAM, "eval_every=100", "trainer._target_=test_going_on.Scripted", "early_stopping.metric=own/eval"]
    folder = run(*options, "n_examples=8").folder
    child = run(f"model.archive={folder}/LATEST").folder
    longer = run(*options, "n_examples=12", f"local_run_dir={folder}")
    assert helpers.relative_error(longer.weights("BEST"), longer.weights("step-8")) == 0
    assert find_runs(child)[0].config.model.archive == f"{folder}/step-8"  # as a later BEST replaces this one


def test_under_another_loss_early_stopping_begins_again(run):
    options = [*ADAM, "early_stopping.metric=loss/eval"]
    child = run(*options, "loss=ipo", f"resume_from={run(*options).folder / 'step-8'}")
    assert (child.folder / "BEST").exists()


def test_after_an_early_stop_the_advice_asks_for_no_more_data(run, monkeypatch):
    options = [*ADAM, "eval_every=1", "trainer._target_=test_going_on.Scripted", "early_stopping.metric=own/eval"]
    folder = run(*options, "early_stopping.patience=1").folder
    monkeypatch.setattr(sys, "argv", ["train.py"])
    with pytest.raises(UserError, match=r"train.py resume_from=\S+ local_run_dir="):
        run(*options, "early_stopping.patience=2", f"local_run_dir={folder}")


@pytest.mark.parametrize("setting", ["model.chat_template=chatml", "model.pad_token='<pad>'"])
def test_a_child_keeps_the_embeddings_that_new_tokens_made_its_parent_train(setting, run, tmp_path):
    parent = run("adapter=lora", setting, "+model.chat_template_kwargs.enable_thinking=false")
    for n_epochs in (2, 3):  # the second time in its own folder
        going_on = [f"resume_from={parent.folder}/LATEST", f"n_epochs={n_epochs}", f"local_run_dir={tmp_path}/child"]
        child = run("adapter=lora", "lr=0", *going_on)
        assert helpers.relative_error(child.weights(), parent.weights()) == 0
    assert find_runs(child.folder)[0].config.model.chat_template_kwargs == {"enable_thinking": False}


class EndsByItsSeed(trainers.BasicTrainer):
    def observe_update(self, batch, metrics):
        if self.progress.updates > self.config.seed:
            self.end_early()


def test_in_the_report_seeds_that_stop_early_count_at_their_own_ends(run, tmp_path, drawn):
    runs = [run(*ADAM, "trainer._target_=test_going_on.EndsByItsSeed", f"seed={seed}") for seed in (0, 2)]
    kls = [evaluate(each.folder, "last_only=true", "include_start=true")[-1]["kl"] for each in runs]
    (row,) = table_of([each.folder for each in runs], tmp_path / "report")
    assert row["Examples"] == "4 to 12" and float(row["KL"].split()[0]) == pytest.approx(sum(kls) / 2, abs=0.005)
    assert sum(kls) > 0.1 and "| dpo |" in (tmp_path / "report/samples.md").read_text()
    assert [x.mean for x, _ in drawn["loss_train"]["dpo"]] == [4]


def test_a_seed_that_is_still_training_has_not_stopped_early(run, tmp_path):
    options = [*ADAM, "early_stopping.metric=loss/eval", "early_stopping.patience=9"]
    finished, unfinished = run(*options).folder, run(*options, "seed=1").folder
    shutil.rmtree(unfinished / "LATEST"), shutil.rmtree(unfinished / "BEST")
    early = [record for record in helpers.Run(unfinished).read() if record["counters/examples"] <= 8]
    write_rows(unfinished / "metrics.jsonl", early)
    assert table_of([finished, unfinished], tmp_path / "report")[0]["Examples"] == "8"


@pytest.fixture
def best_at_8_and_12(run):
    options = [*ADAM, "trainer._target_=test_going_on.Scripted", "early_stopping.metric=own/eval", "n_examples=12"]
    return [run(*options, f"seed={seed}", f"eval_every={every}").folder for seed, every in enumerate([4, 12])]


def test_a_row_of_the_best_checkpoints(best_at_8_and_12, tmp_path):
    for folder in best_at_8_and_12:
        evaluate(folder / "BEST")
    assert table_of(best_at_8_and_12, tmp_path / "report")[0]["Examples"] == "8 to 12"


def test_a_named_checkpoint_ends_its_row(best_at_8_and_12, tmp_path):
    folders = best_at_8_and_12
    best, output = [folder / "BEST" for folder in folders], tmp_path / "report"
    with pytest.raises(UserError, match="BEST and .*LATEST have the same settings and seed"):
        table_of([best[0], folders[0] / "LATEST"], output)
    evaluate(folders[0], "last_only=true", "include_start=true")
    assert table_of(best[:1], output)[0]["Examples"] == "8"  # as training logged it, and not the evaluated start
    other = write_rows(tmp_path / "other.jsonl", [{"prompt": f"new {n}"} for n in range(3)])
    for checkpoint in best:
        evaluate(checkpoint, f"datasets=[{other}]")
    assert table_of(best, output)[0]["Examples"] == "8 to 12"


def test_runs_and_sweeps_that_are_linked_into_a_folder_are_found_once(run, tmp_path):
    (paper := tmp_path / "paper").mkdir()
    alone, swept = run().folder, run(f"local_run_dir={tmp_path}/sweep/a").folder
    for name, target in {"alone": alone, "again": alone, "sweep": swept.parent}.items():
        (paper / name).symlink_to(target)
    assert sorted(found.folder.resolve() for found in find_runs(paper)) == [alone, swept]


def test_a_metric_that_no_evaluation_gives_is_refused(run):
    with pytest.raises(UserError, match="Did you mean rewards_eval/accuracies"):
        run("early_stopping.metric=rewards_eval/accuracy")


class Impatient(trainers.FSDPTrainer):
    def observe_update(self, batch, metrics):
        if self.world.is_main and self.eval_metrics["loss/eval"] < 1 and self.progress.updates == 2:
            self.end_early()


@pytest.mark.parametrize("n_workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_subclass_ends_a_run_as_finished(n_workers, run):
    actual = run("trainer=FSDPTrainer", "trainer._target_=test_going_on.Impatient", f"n_workers={n_workers}")
    assert actual.series("counters/updates") == [0, 1, 2, 2] and (actual.folder / "LATEST/policy.pt").exists()


class Counting(torch.optim.Optimizer):
    """Like many, it keeps plain numbers, with its weights and in its groups."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr, "scale": 1.0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            if any(weight.grad.norm() > 0 for weight in group["params"]):
                group["scale"] *= 0.9
            for weight in group["params"]:
                state = self.state[weight]
                state["count"], state["sum"] = state.get("count", 0) + 1, state.get("sum", 0) + weight.grad
                weight -= group["lr"] * group["scale"] * state["sum"] / state["count"]


@pytest.mark.parametrize(
    "options",
    [
        ["optimizer=test_going_on.Counting"],
        pytest.param(["optimizer=test_going_on.Counting", *TWO_ACCUMULATED], marks=pytest.mark.slow),
        pytest.param(["optimizer=bitsandbytes.optim.AdamW8bit", "lr=1e-3"], marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_any_optimiser_class_trains_and_resumes(options, run, tmp_path):
    options = [*options, "eval_every=7", "n_epochs=2"]
    unbroken = run(*options)
    assert unbroken.series("loss/train")[-1] < 0.69
    assert_identical(run(*options, cut_back(unbroken, 14, tmp_path / "cut")), unbroken)


@pytest.mark.parametrize("layout", [[], pytest.param(TWO_ACCUMULATED, marks=pytest.mark.slow)], ids=["one", "two"])
def test_only_the_matching_weights_train(layout, run, tiny, tmp_path):
    start, options = helpers.weights_in(tiny()), ["n_examples=7", "weight_decay=0.1"]
    part, whole = run(*options, *layout, r"model.trainable='layers\.1\.|lm_head'").weights(), run(*options).weights()
    for name, weight in part.items():  # after one update of SGD, a weight's change does not depend on the others'
        expected = whole[name] if "layers.1." in name or "lm_head" in name else start[name]
        assert torch.allclose(weight, expected, atol=1e-6) and not torch.equal(whole[name], start[name])
    unbroken = run(*(options := [*ADAM, *layout, "model.trainable=mlp"]))
    stored = (unbroken.folder / "LATEST/resume/.metadata").read_bytes()
    assert b"mlp" in stored and b"self_attn" not in stored
    assert_identical(run(*options, cut_back(unbroken, 8, tmp_path / "cut")), unbroken)


@pytest.mark.parametrize("vocab_size", [289, 320], ids=["grown", "with spare rows"])
def test_new_tokens_are_learnt_whatever_else_is_trained(vocab_size, run, tiny):
    options = [f"model.name_or_path={tiny(vocab_size=vocab_size)}", "model.chat_template=chatml", "loss=sft"]
    part, whole = run(*options, "n_examples=7", "model.trainable=mlp"), run(*options, "n_examples=7")
    for name in ("lm_head.weight", "model.embed_tokens.weight"):
        assert torch.allclose(part.weights()[name], whole.weights()[name], atol=1e-6)
    assert whole.series("tflops_per_second") and not part.series("tflops_per_second")


@pytest.mark.parametrize(
    "options, message",
    [
        (["model.trainable=nothing"], "matches no weight. They have names such as model.layers"),
        (["model.trainable='('"], "not a regular expression"),
        (["model.trainable=mlp", "adapter=lora"], "adapter.target_modules"),
        (["optimizer=os.getcwd"], "unknown optimizer"),
        (["early_stopping.metric=loss/train"], "needs held-out examples"),
        (
            [
                "early_stopping.metric=loss/eval",
                "datasets=[demo]",
                "+sources.demo.test_split=null",
                "+sources.demo.holdout=0",
            ],
            "needs held-out",
        ),
        ([*ONLINE, "online.updates_per_batch=2"], "needs fresh samples"),
    ],
    ids=str,
)
def test_what_cannot_work_is_refused_before_weights_load(options, message, run, no_weights):
    no_weights()
    with pytest.raises(UserError, match=message):
        run(*options)
