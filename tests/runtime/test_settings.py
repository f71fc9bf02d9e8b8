"""Which keys a resumed run has to keep."""

import shutil

import helpers
import pytest
from helpers import ROOT
from resuming import assert_identical, cut_back

from leandpo.errors import UserError
from leandpo.runtime import settings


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


def test_a_word_in_a_forks_code_does_not_excuse_a_near_miss(monkeypatch):
    config = helpers.compose(["loss=dpo", "+beta=0.5"])
    with pytest.raises(UserError, match="Did you mean loss.beta"):
        settings.check_added_keys(config, "config", "self.loss.beta = beta")
    settings.check_added_keys(config, "config", "self.loss.beta = self.config.beta")
    monkeypatch.setattr("sys.argv", ["train.py", "+beta=0.5", "loss.beta=${beta}"])
    settings.check_added_keys(config, "config")


@pytest.mark.parametrize("name", ["config", "eval", "pairs"])
def test_no_default_key_passes_for_an_added_one(name):
    assert settings.added_keys(helpers.compose([], name), name) == {}
