"""The trainer's losses, reference, evaluations and ends."""

import json
import math
import weakref

import helpers
import pytest
import torch
from helpers import assert_same_run, compose, plain_logps, plain_model
from scoring import Operations

import trainers
from leandpo.errors import UserError
from leandpo.model.flops import Flops

LN2 = math.log(2)


@pytest.mark.parametrize("longest, max_length, n_new", [(5, "null", 512), (700, "null", 701), (5, 64, 63)])
def test_a_logged_sample_has_room_for_the_longest_response(longest, max_length, n_new, arguments, tmp_path):
    rows = [dict(prompt=prompt, chosen=" cat" * longest, rejected=" no") for prompt in ("the", " a")]
    (file := tmp_path / "long.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def work(job):
        trainer = trainers.BasicTrainer(job)
        cat = job.tokenizer.encode(" cat")
        trainer.policy.model.lm_head.bias = torch.nn.Parameter(torch.zeros(289).index_fill(0, torch.tensor(cat), 100))
        assert trainer.get_batch_samples(trainer.policy, [cat]) == [" cat" * n_new]

    helpers.run_with(arguments(f"datasets=[{file}]", f"max_length={max_length}", "loss=sft"), work)
    assert (compose([]).loss.name, compose([]).trainer._target_) == ("sft", "trainers.BasicTrainer")
    presets = {"gptj": "EleutherAI/gpt-j-6b", "llama7b": "huggyllama/llama-7b", "pythia69": "EleutherAI/pythia-6.9b"}
    presets |= {name: f"openai-community/{name}" for name in ["gpt2-large", "gpt2-xl"]} | {"blank_model": None}
    assert {name: compose([f"model={name}"]).model.name_or_path for name in presets} == presets


def test_a_non_finite_update_is_never_applied_or_saved(run, tmp_path):
    with pytest.raises(UserError, match="not finite"):
        run("lr=1e38", "eval_every=7", "n_eval_examples=0", "loss=sft")
    for folder in (tmp_path / "run0").glob("step-*"):
        assert all(weight.isfinite().all() for weight in helpers.weights_in(folder).values())
    assert not (tmp_path / "run0" / "LATEST").exists()


def mean_logps(folder, examples, side=0):
    model = plain_model(folder)
    return sum(plain_logps(model, e.prompt, e.responses[side]).sum().item() for e in examples) / len(examples)


def test_sft_loss_is_the_mean_over_examples_of_the_summed_nll(run, arguments, tiny):
    data = helpers.data_of(arguments("loss=sft"))
    sft = run("loss=sft", "batch_size=15", "eval_batch_size=3")
    assert sft.series("loss/train") == pytest.approx([-mean_logps(tiny(), data.train)], rel=1e-5)
    assert sft.series("loss/eval")[0] == pytest.approx(-mean_logps(tiny(), data.eval), rel=1e-5)


@pytest.mark.parametrize("architecture", ["gpt_neox", "gpt2"])
def test_a_policy_pt_from_the_papers_code_loads(architecture, run, tiny, arguments, tmp_path):
    state = plain_model(tiny(architecture, seed=1)).state_dict()
    if architecture == "gpt_neox":
        state["embed_out.weight"] = state.pop("lm_head.weight")
    for layer in range(2):
        name = f"gpt_neox.layers.{layer}.attention" if architecture == "gpt_neox" else f"transformer.h.{layer}.attn"
        state[f"{name}.bias"], state[f"{name}.masked_bias"] = torch.ones(1, 1, 8, 8).tril().bool(), torch.tensor(-1e9)
        if architecture == "gpt_neox":
            state[f"{name}.rotary_emb.inv_freq"] = torch.ones(1)
    torch.save({"step_idx": 8, "state": state, "metrics": {}}, tmp_path / "policy.pt")
    settings = [f"model.name_or_path={tiny(architecture)}", f"model.archive={tmp_path / 'policy.pt'}", "n_examples=0"]
    (record,) = run(*settings).read()
    expected = mean_logps(tiny(architecture, seed=1), helpers.data_of(arguments()).eval)
    assert (record["logps_eval/chosen"], record["loss/eval"]) == pytest.approx((expected, LN2), rel=1e-5)
    with pytest.raises(UserError, match="policy.pt"):
        run(*settings, f"model.name_or_path={tiny('llama')}")


def test_another_reference(run, arguments, tiny, tmp_path):
    examples, other = helpers.data_of(arguments()).eval, tiny(seed=1)
    torch.save({"state": plain_model(other).state_dict()}, tmp_path / "policy.pt")
    for name, model in [(other, other), (tmp_path / "policy.pt", other), (tiny("gpt2"), tiny("gpt2"))]:
        expected = 0.1 * (mean_logps(tiny(), examples) - mean_logps(model, examples))
        rewards = run(f"model.reference={name}", "n_examples=0").series("rewards_eval/chosen")
        assert rewards == pytest.approx([expected], rel=1e-4)
    with pytest.raises(UserError, match="uses no reference"):
        run(f"model.reference={other}", "loss=sft")


@pytest.mark.parametrize("trainer", ["BasicTrainer", "FSDPTrainer"])
def test_bfloat16_starts_at_ln_2_on_long_replies(trainer, run, tmp_path):
    data = helpers.write_pairs(tmp_path, 2, 6, longest=400)
    settings = [f"datasets=[{data}]", "max_length=512", f"trainer={trainer}", "n_examples=0"]
    (exact,), (mixed,) = run(*settings).read(), run(*settings, "model.fsdp_policy_mp=bfloat16").read()
    assert 0 < abs(mixed["logps_eval/chosen"] / exact["logps_eval/chosen"] - 1) < 0.01
    assert (mixed["rewards_eval/chosen"], mixed["rewards_eval/accuracies"]) == (0, 0.5)
    assert mixed["loss/eval"] == pytest.approx(LN2)
    (repacked,) = run(*settings, "model.fsdp_policy_mp=bfloat16", "eval_batch_size=1").read()  # hits the cache
    assert repacked["loss/eval"] == pytest.approx(LN2, abs=5e-3)
    (other,) = run(*settings, "model.reference_dtype=bfloat16").read()
    assert 0 < abs(other["rewards_eval/chosen"]) < 0.2


@pytest.mark.parametrize("architecture, key", [("llama", "attention_dropout"), ("gpt2", "resid_pdrop")])
def test_dropout_is_off_and_stays_in_the_saved_config(architecture, key, run, tiny):
    dropped = run(f"model.name_or_path={tiny(architecture, **{key: 0.5})}", "lr=0", "batch_size=15", "n_epochs=2")
    first, second = dropped.series("logps_train/chosen")
    assert first == pytest.approx(second, rel=1e-6) and dropped.series("loss/train") == pytest.approx([LN2] * 2)
    assert json.loads((dropped.folder / "LATEST" / "config.json").read_text())[key] == 0.5


@pytest.mark.parametrize("trainer", ["BasicTrainer", "FSDPTrainer"])
def test_another_reference_is_freed_before_the_policy_loads(trainer, run, tiny, monkeypatch):
    loaded, load_scorer = [], trainers.load_scorer

    def watched(*arguments):
        assert not [weight for weight in loaded if weight() is not None]
        scorer = load_scorer(*arguments)
        loaded.extend(map(weakref.ref, scorer.parameters()))
        return scorer

    monkeypatch.setattr(trainers, "load_scorer", watched)
    run(f"model.reference={tiny(seed=1)}", f"trainer={trainer}", "n_examples=0")
    assert len(loaded) == 2 * len(helpers.weights_in(tiny()))


def test_an_update_reads_no_scalar_from_the_device(arguments, monkeypatch):
    def work(job):
        trainer, reads, tolist = trainers.BasicTrainer(job), [], torch.Tensor.tolist
        monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: reads.append(1) or tolist(tensor))
        with Operations() as seen:
            trainer.update(list(job.data.train))
        assert len(reads) == 1 and not [name for name in seen.names if "_local_scalar_dense" in name]

    helpers.run_with(arguments("gradient_accumulation_steps=3", "max_grad_norm=1"), work)


def test_when_a_run_evaluates_saves_and_ends(run):
    def listing(run):
        return sorted(path.name for path in run.folder.glob("[!.]*") if path.is_dir())

    def evaluations(run):
        return [record["counters/examples"] for record in run.read() if "loss/eval" in record]

    usual = run("eval_every=10", "n_epochs=2", "n_examples=25", "minimum_log_interval_secs=1000")
    assert evaluations(usual) == [0, 14, 22, 25] and listing(usual) == ["LATEST", "step-14", "step-22"]
    assert len(usual.series("loss/train")) == 5
    unevaluated = run("eval_every=7", "n_eval_examples=0", "keep_checkpoints=1", "sample_during_eval=true")
    assert evaluations(unevaluated) == [] and listing(unevaluated) == ["LATEST", "step-14"]
    debugged = run("eval_every=7", "debug=true", "wandb.enabled=true", "do_first_eval=false")
    assert evaluations(debugged) == [7, 14, 15] and listing(debugged) == []
    untrained = run("n_examples=0", "do_first_eval=false")
    assert evaluations(untrained) == [0] and listing(untrained) == []


def test_the_seed_orders_the_data_and_nothing_else(run, tiny):
    first, again, other = run(), run("model.block_name=LlamaDecoderLayer"), run("seed=1")
    assert_same_run(again, first, helpers.weights_in(tiny()), tolerance=1e-9)
    assert other.series("logps_train/chosen")[0] != first.series("logps_train/chosen")[0]
    assert other.series("logps_eval/chosen")[0] == first.series("logps_eval/chosen")[0]


@pytest.mark.parametrize("settings, passes", [([], 3), (["live_reference=true"], 4), (["adapter=lora"], 2)], ids=str)
def test_utilisation_counts_the_passes_of_an_update(settings, passes, run, arguments, tiny, monkeypatch):
    monkeypatch.setattr(trainers, "peak_rate", lambda *_: 5e12)
    (record,) = run("batch_size=15", "n_eval_examples=0", *settings).read()
    forward = Flops.of(helpers.plain_model(tiny())).forward(helpers.data_of(arguments()).train)
    assert record["mfu"] == pytest.approx(passes * forward * record["examples_per_second"] / 15 / 5e12)


@pytest.mark.parametrize(
    "loss", [["loss=distill", "+model.frozen.teacher"], ["live_reference=true", "model.reference"]]
)
def test_utilisation_counts_a_larger_frozen_model_at_its_own_size(loss, run, tiny, monkeypatch):
    batches, larger = [], tiny("llama", num_hidden_layers=5)
    monkeypatch.setattr(trainers.BasicTrainer, "observe_update", lambda _, batch, __: batches.append(batch))
    sampled = ["online.n_samples=1", "online.max_new_tokens=3"] if "loss=distill" in loss else []
    (record,) = run("batch_size=15", "n_eval_examples=0", loss[0], f"{loss[1]}={larger}", *sampled).read()
    own, frozen = (Flops.of(plain_model(folder)).forward(batches[0]) for folder in (tiny(), larger))
    assert record["tflops_per_second"] == pytest.approx((3 * own + frozen) * record["examples_per_second"] / 15 / 1e12)


@pytest.mark.parametrize("trainer", ["BasicTrainer", "FSDPTrainer"])
def test_dbrx_trains_in_mixed_precision(trainer, run, tiny):
    settings = [f"model.name_or_path={tiny('dbrx')}", f"trainer={trainer}", "n_examples=7", "n_eval_examples=0"]
    mixed, exact = run(*settings, "model.fsdp_policy_mp=bfloat16"), run(*settings)
    assert mixed.series("grad_norm") == pytest.approx(exact.series("grad_norm"), rel=0.1)


@pytest.mark.parametrize("eval_every, message", [(7, "step-7 holds those weights"), (99, "were not saved")])
def test_a_run_that_diverges_says_what_was_saved_and_its_advice_works(eval_every, message, run, tmp_path):
    with pytest.raises(UserError, match=f"not finite.* after 1 updates.*{message}.*in a new local_run_dir"):
        run("lr=1e30", f"eval_every={eval_every}")
    assert (tmp_path / "run0" / "step-7").exists() == (eval_every == 7)
    assert run(f"eval_every={eval_every}").weights()
