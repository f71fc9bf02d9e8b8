"""The two promises: what a release stored still opens, and a program written against it still works.

tests/released/ holds what each release wrote and offered. Mend a failure here in the code, never in that record.
"""

import json
import shutil
import tarfile

import helpers
import pytest
from helpers import ROOT, Run, assert_same_run, weights_in
from test_resume import assert_identical, cut_back

import eval as eval_script
import trainers
from leandpo import devices
from leandpo.errors import UserError
from leandpo.evaluation.groups import make_groups
from leandpo.evaluation.runs import find_runs
from leandpo.model import loading
from leandpo.runtime import checkpoints, settings
from leandpo.runtime.job import Job

RELEASE = ROOT / "tests" / "released" / "6dd3ac1"
RECORD = json.loads(RELEASE.with_suffix(".json").read_text())


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """The current folder holds model/, data/, cache/, the half-finished runs full/ and lora/, and unbroken/."""
    with tarfile.open(f"{RELEASE}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("name, layout", [("full", []), ("full", ["n_workers=1"]), ("lora", [])], ids=str)
def test_a_stored_run_resumes_to_the_same_weights(name, layout, stored, capsys):
    start = weights_in(stored / name / "step-14")
    resumed = helpers.run([*RECORD["runs"][name], f"local_run_dir={name}", *layout])
    printed = resumed.printed_by_workers() if (name, layout) == ("full", []) else capsys.readouterr().out
    assert "Resuming from" in printed and ": 0 examples computed" in printed
    unbroken = Run(stored / "unbroken" / name)
    assert_same_run(resumed, unbroken, start)
    assert helpers.relative_error(resumed.weights(), unbroken.weights()) < 1e-5
    assert max((weight - unbroken.weights()[key]).abs().max() for key, weight in resumed.weights().items()) < 1e-5


@pytest.mark.parametrize("arguments", RECORD["mixed"], ids=["BasicTrainer", "FSDPTrainer"])
def test_a_stored_bfloat16_reference_cache_still_hits(arguments, stored, capsys, monkeypatch):
    monkeypatch.setattr(devices, "uses_tf32", lambda _: True)  # as on a GPU, where it is new
    (loss,) = helpers.run(arguments).series("loss/eval")
    assert ": 0 examples computed" in capsys.readouterr().out and loss == pytest.approx(0.6931, abs=5e-3)


def test_a_stored_evaluation_is_reused_and_reported_with_a_new_seed(stored, monkeypatch):
    rows = Run(stored / "full").read("eval.jsonl")
    with monkeypatch.context() as patch:
        patch.setattr(loading, "load_model", None)
        eval_script.evaluate(helpers.compose(RECORD["evaluation"], "eval"))
        with pytest.raises(TypeError):  # so the line above would have noticed
            eval_script.evaluate(helpers.compose([*RECORD["evaluation"], "seed=1"], "eval"))
    for stored_row, row in zip(rows, Run(stored / "full").read("eval.jsonl"), strict=True):
        assert {key: row[key] for key in stored_row} == stored_row  # a row may have gained keys

    new = helpers.run([*RECORD["runs"]["lora"], "seed=1", "local_run_dir=new"])
    runs = find_runs(stored / "lora") + find_runs(new.folder)
    (group,), _ = make_groups(runs, [settings.settings_of(run.config) for run in runs], None, {})
    assert group.n_seeds == 2


@pytest.mark.parametrize(
    "key, other",
    [("weight_decay", 0.1), ("model.policy_dtype", "bf"), ("loss.label_smoothing", 0.1), ("adapter.dropout", 0.1)],
)
def test_a_key_that_is_newer_than_a_run_counts_at_its_default(key, other):
    common = ["loss=dpo", "adapter=qlora"]
    saved = helpers.compose([*common, f"~{key}", "~sources.shp"])
    settings.check_same_numbers(saved, helpers.compose([*common, "+sources.unused.path=x", "sources.se.holdout=0.5"]))
    with pytest.raises(UserError, match=rf"{key} \(.* there, {other} here\)"):
        settings.check_same_numbers(saved, helpers.compose([*common, f"{key}={other}"]))


@pytest.mark.parametrize("datasets", ["[hh]", "hh", "[Anthropic/hh-rlhf]"])
@pytest.mark.parametrize("change", ["+sources.hh.holdout=0.5", "+optimizer_kwargs.momentum=0.9"])
def test_a_key_that_a_run_did_not_set_still_counts(datasets, change):
    with pytest.raises(UserError, match=change[1:].partition("=")[0]):
        settings.check_same_numbers(*(helpers.compose([f"datasets={datasets}", *more]) for more in ([], [change])))


def test_a_fork_can_add_keys_under_a_half_finished_run(run, tmp_path, monkeypatch):
    unbroken = run("eval_every=7")
    folder = shutil.copytree(ROOT / "config", tmp_path / "fork" / "config")
    (folder / "config.yaml").write_text((folder / "config.yaml").read_text() + "\nema: {decay: 0.0}\n")
    monkeypatch.setattr(settings, "CONFIG_FOLDER", folder)
    monkeypatch.setattr(helpers, "ROOT", folder.parent)
    cut = cut_back(unbroken, 7, tmp_path / "cut")
    with pytest.raises(UserError, match="ema.decay"):
        run("eval_every=7", cut, "ema.decay=0.9")
    assert_identical(run("eval_every=7", cut), unbroken)


class Skipping(trainers.BasicTrainer):
    def update(self, batch, caught_signals=()):
        if self.progress.examples != 7:
            return super().update(batch, caught_signals)
        self.progress.examples += len(batch)
        return False


def test_a_fork_that_skips_a_step_still_finishes(run):
    skipped = run("trainer._target_=test_released.Skipping")
    assert skipped.series("counters/examples") == [0, 7, 15, 15] and skipped.weights()


def test_what_the_release_got_wrong_of_a_quantised_reference_is_not_reused(run, monkeypatch, tmp_path, capsys):
    sft = run("adapter=qlora", "loss=sft", "lr=0.005")
    options = ["adapter=qlora", f"model.reference={sft.folder}/LATEST", "eval_every=7"]
    with monkeypatch.context() as patch:  # under the release's key and format
        patch.setattr(Job, "reference_has_own_adapter", False)
        patch.setattr(checkpoints, "FORMAT_VERSION", 1)
        cut = cut_back(run(*options), 7, tmp_path / "cut")
    capsys.readouterr()
    run(*options, cut)
    printed = capsys.readouterr().out
    assert ": 20 examples computed" in printed and "Repeat the run" in printed


# ---- A released run whose tokens are corrected today


@pytest.fixture
def chat_run(tmp_path, monkeypatch):
    with tarfile.open(helpers.ROOT / "tests" / "released" / "6dd3ac1-chat.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_it_resumes_from_its_old_tokens_and_is_evaluated_and_repeated(chat_run, capsys):
    start, unbroken = helpers.weights_in(Path("run/step-8")), helpers.Run(Path("unbroken"))
    helpers.assert_same_run(helpers.run(ARGUMENTS), unbroken, start)
    printed = capsys.readouterr().out
    assert "keeps its old tokens" in printed and "date is fixed" in printed and "ends at the stop token" in printed
    shutil.rmtree("run/LATEST")  # and once more, now that today's code has written to its folder
    helpers.assert_same_run(helpers.run(ARGUMENTS), unbroken, start)
    eval_script.evaluate(helpers.compose(["run=run", "max_new_tokens=2"], "eval"))
    assert len(helpers.Run(Path("run")).read("eval.jsonl")) >= 3
    assert "keeps its old tokens" in repeat("run", chat_run / "again").out
    helpers.assert_same_run(helpers.Run(Path("again")), unbroken, start)


@pytest.mark.parametrize("lose", [shutil.rmtree, lambda entry: (entry / "tokens.bin").write_bytes(bytes(4000))])
def test_without_them_it_says_what_changed_and_its_advice_works(chat_run, lose):
    lose(next(path for path in Path("cache/tokens").iterdir() if path.is_dir()))
    with pytest.raises(UserError, match="date is fixed.*not in .*tokens. Choose a new local_run_dir") as error:
        helpers.run(ARGUMENTS)
    advice = [word.strip(",") for word in str(error.value).split() if word.startswith("model.")]
    went_on = helpers.run([*ARGUMENTS[:-1], "local_run_dir=new", *advice])
    assert len(advice) == 2 and went_on.series("loss/eval")[0] < 0.68  # it starts ahead of the same reference


@pytest.mark.parametrize("text, cause", [(json.dumps(pair("Q", " a", " b")), "its files or the"), ("{", "valid JSON")])
def test_it_keeps_them_whatever_the_cause(chat_run, capsys, text, cause):
    Path("chats.jsonl").write_text(text + "\n" + text.replace("Q", "R"))
    start = helpers.weights_in(Path("run/step-8"))
    helpers.assert_same_run(helpers.run(ARGUMENTS), helpers.Run(Path("unbroken")), start)
    assert re.search(f"{cause}.* keeps its old tokens", capsys.readouterr().out)


def test_a_run_of_todays_rules_never_falls_back_to_old_tokens(chat_run):
    arguments = [*ARGUMENTS[:-1], "local_run_dir=new"]
    helpers.run(arguments)
    Path("chats.jsonl").write_text(Path("chats.jsonl").read_text().replace("No", "Never"))
    with pytest.raises(UserError, match="the data changed since"):
        helpers.run(arguments)
