"""The sentiment experiment: its estimate of the optimum, and all of its stages in miniature."""

import importlib
import random
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from evaluating import save_classifier
from helpers import ROOT, WORDS
from omegaconf import OmegaConf
from scripts import Script

from examples.imdb import optimum
from leandpo.evaluation import plots
from leandpo.evaluation.intervals import Estimate
from leandpo.evaluation.runs import read_lines, write_lines

# Two prompts with four responses each.
REFERENCE = np.array([[0.5, 0.3, 0.15, 0.05], [0.1, 0.2, 0.3, 0.4]])
REWARDS = np.array([[0.0, 0.2, 0.9, 1.0], [1.0, 0.1, 0.7, 0.3]])


def sampled(n_repeats, n_samples):
    rng = np.random.default_rng(0)
    return np.concatenate([rng.choice(r, (n_repeats, n_samples), p=p) for r, p in zip(REWARDS, REFERENCE, strict=True)])


def exact(beta):
    """The optimum's reward and KL."""
    policy = REFERENCE * np.exp((REWARDS - 1) / beta)
    policy /= policy.sum(1, keepdims=True)
    return (policy * REWARDS).sum(1).mean(), (policy * np.log(policy / REFERENCE)).sum(1).mean()


@pytest.mark.parametrize("beta", [3.0, 0.3, 0.05])
def test_with_many_samples_the_estimate_is_the_closed_form(beta):
    point = optimum.reweighted(sampled(100, 4000), beta)
    assert (point.rewards.mean(), point.kls.mean()) == pytest.approx(exact(beta), rel=0.01)


def test_with_few_samples_it_claims_no_more_than_is_possible_and_stops_early():
    points = optimum.frontier(sampled(20_000, 16))
    rewards, kls = zip(*map(exact, 2.0 ** np.arange(8, -7, -0.02)), strict=True)
    assert points[0].kls.max() == pytest.approx(0, abs=1e-12) and 5 < len(points) < 20
    for point in points[1:]:
        assert point.n_effective >= optimum.FEWEST_EFFECTIVE
        assert point.rewards.mean() <= np.interp(point.kls.mean(), kls, rewards) + 0.002
    reward, kl = exact(0.5)
    assert kl < optimum.least_kl(points, reward) < 1.2 * kl and optimum.least_kl(points, 0.999) is None


def test_the_table_bounds_the_kl_for_the_top_of_a_rewards_interval(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples/imdb")
    needed_kl = importlib.import_module("figure").needed_kl
    best = [optimum.Point(1.0, np.array([reward]), np.array([kl]), 9.0) for reward, kl in [(0.5, 0.0), (0.9, 4.0)]]
    assert needed_kl(best, Estimate(0.6, 0.1)) == "at most 1.00"
    assert needed_kl(best, Estimate(0.85, 0.1)) == "beyond the estimate"


def without_figures():
    plots.draw_all = lambda *_: []


@pytest.mark.slow
@pytest.mark.parametrize("scale", ["small", "paper"])
def test_every_stage_of_a_plan_runs_in_miniature(tiny, tmp_path, scale, monkeypatch, drawn):
    rng = random.Random(0)
    for split in ("train", "test"):
        write_lines(tmp_path / f"data/{split}.jsonl", [{"text": " ".join(rng.choices(WORDS, k=14))} for _ in range(24)])
    plan = OmegaConf.to_container(OmegaConf.load(ROOT / f"examples/imdb/{scale}.yaml"))
    plan["reviews"] = {"tokenizer": str(tiny()), "completion_tokens": 6}
    plan["train"] |= {"model": "blank_model", "model.name_or_path": str(tiny()), "model.fsdp_policy_mp": "null"}
    plan["train"] |= {"max_length": 16, "batch_size": 8, "lr": 1e-3, "warmup_steps": 0, "local_dirs": "[cache]"}
    plan["sample"] |= {"reward_model": str(save_classifier(tmp_path / "classifier")), "max_new_tokens": 4}
    plan["pairs"] |= {"n_prompts": 8, "n_test_prompts": 2}
    plan["methods"] = {name: runs[:1] for name, runs in plan["methods"].items()}
    plan["methods"]["DPO"].append(plan["methods"]["DPO"][0] | {"seed": 1})
    plan["online"] = {"n_examples": 16}
    plan["best_of"]["sizes"] = [1, 4, 16]
    OmegaConf.save(plan, tmp_path / "tiny.yaml")

    def with_libraries_imported(command):
        """A new interpreter for each stage would take most of the test's time."""
        done = Script(command[2:], command[1], cwd=tmp_path, before=without_figures).wait(seconds=600)
        assert done.status == 0, done.out + done.err
        return SimpleNamespace(returncode=0)

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples/imdb")
    monkeypatch.setattr(sys, "argv", ["run.py", "--scale", str(tmp_path / "tiny"), "--data", "data"])
    experiment = importlib.import_module("run")
    monkeypatch.setattr(experiment, "subprocess", SimpleNamespace(run=with_libraries_imported))
    experiment.main()
    report = tmp_path / "runs/imdb/tiny/report"
    rows = [line.strip("| ").split(" | ") for line in (report / "optimum.md").read_text().splitlines()[2:-2]]
    methods = ["Pref-FT", "unlikelihood", "DPO, 2 seeds", "online-DPO", "RLOO"]
    assert [row[0] for row in rows] == ["SFT", "best of 4", "best of 16", *methods]
    assert rows[0][2] == "0.00" and rows[1][2] == f"{np.log(4) - 0.75:.2f}"
    assert list(drawn["frontier"]) == ["SFT", *methods, "best of N", "optimum"]
    files = ["reviews/train.jsonl", "reviews/test.jsonl", "tuning.jsonl"]
    prompts = [{row["prompt"] for row in read_lines(report.parent / file)} for file in files]
    assert all(prompts) and len(set.union(*prompts)) == sum(map(len, prompts))
