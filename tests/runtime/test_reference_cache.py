"""The reference cache computes only what is new, and is never stale."""

import itertools
import math
import shutil

import helpers
import pytest
from evaluating import write_rows
from helpers import Run
from stored_runs import RECORD, n_computed

import trainers
from leandpo.logprobs import Scorer
from leandpo.runtime import reference_cache

LN2 = math.log(2)


def test_the_reference_cache_computes_only_what_is_new_and_is_never_stale(run, tiny, pairs, tmp_path, capsys):
    model, data = shutil.copytree(tiny(), tmp_path / "model"), shutil.copytree(pairs, tmp_path / "data")

    def computed(*overrides):
        settings = [f"model.name_or_path={model}", f"datasets=[{data}]", "n_eval_examples=0", "lr=0", *overrides]
        losses = run(*settings).series("loss/train")
        assert losses == pytest.approx([LN2] * len(losses), abs=1e-5)  # a stale entry would show here
        return int(capsys.readouterr().out.split("Reference log-probabilities: ")[1].split()[0])

    assert computed("n_examples=4") == 4
    assert computed("n_epochs=2") == 11
    assert computed("loss.beta=0.5", "seed=1", "batch_size=2", "trainer=FSDPTrainer") == 0
    assert computed(f"model.name_or_path={tiny()}") == 0  # the same weights elsewhere
    (data / "train.jsonl").write_text((data / "train.jsonl").read_text().replace('" yes', '" good', 1))
    assert computed() == 1
    assert 0 < computed("max_length=24") < 15
    assert computed("model.fsdp_policy_mp=bfloat16") == 15
    shutil.copy(tiny(seed=1) / "model.safetensors", model)
    assert computed() == 15


class Sharp(trainers.BasicTrainer):
    def shard(self, scorer, unit, modules):
        if unit is scorer:
            scorer.model.lm_head.weight.data *= self.config.trainer.get("alpha", self.config.get("gain", 1.25))


def test_a_forks_trainer_does_not_get_the_plain_reference_cache_in_bfloat16(run, capsys):
    fork = ["trainer._target_=test_reference_cache.Sharp", "+trainer.alpha=1.02"]
    others = [([fork[0], key], 20) for key in ("+trainer.alpha=1.03", "+gain=1.02", "+gain=1.03")]
    for more, expected in [([], 20), (fork, 20), (fork, 0), *others]:
        assert run("model.fsdp_policy_mp=bfloat16", *more).series("rewards_train/chosen")[0] == 0
        assert n_computed(capsys) == expected


def scale_the_logps(monkeypatch, factor, above=0):
    """Those of micro-batches that hold a response of more than so many tokens."""
    forward = Scorer.forward

    def scaled(self, examples, *arguments, **keywords):
        logps, other = forward(self, examples, *arguments, **keywords)
        is_long = max(len(response) for example in examples for response in example.responses) > above
        return logps * (factor if is_long else 1), other

    monkeypatch.setattr(Scorer, "forward", scaled)


@pytest.mark.slow
@pytest.mark.parametrize("factor, more", [(0.5, []), (1.001, []), (1.001, ["model.fsdp_policy_mp=bfloat16"])], ids=str)
def test_an_edited_forward_pass_misses_the_reference_cache(factor, more, run, monkeypatch, capsys):
    run(*more)
    with monkeypatch.context() as edited:
        scale_the_logps(edited, factor)
        if more:  # so small an edit lies within bfloat16's rounding, but it is also in the source
            edited.setattr(reference_cache, "FORWARD_PASS", "edited")
        for expected in (20, 0):
            assert run(*more).series("rewards_train/chosen")[0] == 0 and n_computed(capsys) == expected
    assert run(*more).series("rewards_train/chosen")[0] == 0 and n_computed(capsys) == 0


def test_an_edit_that_touches_only_long_responses_misses_too(run, data, monkeypatch, capsys):
    write_rows(
        data / "train.jsonl", [*Run(data).read("train.jsonl"), dict(prompt="a", chosen=" cat" * 40, rejected=" no")]
    )
    settings = [f"datasets=[{data}]", "batch_size=2", "lr=0"]
    run(*settings)
    scale_the_logps(monkeypatch, 0.5, above=35)
    assert set(run(*settings).series("rewards_train/chosen")) == {0} and n_computed(capsys) == 21


def test_a_forward_pass_that_never_repeats_itself_still_gets_through_the_reference_pass(run, monkeypatch, capsys):
    forward, calls = Scorer.forward, itertools.count(1)
    monkeypatch.setattr(Scorer, "forward", lambda *given: (forward(*given)[0] * next(calls), None))
    for _ in range(2):
        run("n_examples=0")
        assert n_computed(capsys) == 5


def test_a_released_cache_misses_once_the_numbers_differ(stored, monkeypatch, capsys):
    scale_the_logps(monkeypatch, 0.5)
    assert helpers.run([*RECORD["runs"]["lora"], "n_epochs=1"]).series("rewards_train/chosen")[0] == 0
    assert n_computed(capsys) == 20


def test_a_quantised_adapter_as_reference_does_not_get_the_cache_of_a_run_that_starts_from_it(run, capsys):
    sft = run("adapter=qlora", "loss=sft", "lr=0.005", "n_examples=7").folder / "LATEST"
    for key in ("archive", "reference"):
        run("adapter=qlora", f"model.{key}={sft}", "n_examples=0")
        assert n_computed(capsys) == 5
