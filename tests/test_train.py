"""The command line, the config keys, the run folder and the reference cache."""

import json
import math
import os
import re
import shutil
import weakref

import helpers
import pytest
import torch
import torch.nn.functional as F
from helpers import REAL_DATA, assert_same_run, command, compose, needs_real_data, plain_logps, plain_model
from omegaconf import OmegaConf
from scoring import Operations

import trainers
from benchmarks import gpu
from leandpo import optimizers
from leandpo.errors import UserError
from leandpo.model.flops import Flops
from leandpo.runtime.folders import get_local_dir

LN2 = math.log(2)


def test_the_defaults_are_the_dpo_papers_but_for_the_length_and_the_warm_up():
    config = compose(["model=pythia28", "datasets=[hh]", "loss=dpo", "trainer=FSDPTrainer"])
    expected = {
        **dict(seed=0, batch_size=4, gradient_accumulation_steps=1, eval_batch_size=16, n_eval_examples=256),
        **dict(datasets=["hh"], max_length=None, n_epochs=1, n_examples=None, optimizer="RMSprop", lr=5e-7),
        **dict(warmup_steps=None, max_grad_norm=10.0, activation_checkpointing=False, eval_every=20000, debug=False),
        **dict(do_first_eval=True, sample_during_eval=True, n_eval_model_samples=16, local_dirs=[".cache"]),
        **dict(minimum_log_interval_secs=1.0, fsdp_port=None, weight_decay=0, lr_schedule="constant"),
        **{"wandb.enabled": True, "wandb.entity": None, "wandb.project": "direct-preference-optimization"},
        **{"loss.beta": 0.1, "loss.label_smoothing": 0, "loss.reference_free": False, "model.archive": None},
        **{"model.policy_dtype": "float32", "model.fsdp_policy_mp": None, "model.reference_dtype": None},
        **{"model.name_or_path": "EleutherAI/pythia-2.8b", "model.trust_remote_code": False},
    }
    assert {key: OmegaConf.select(config, key, default="absent") for key in expected} == expected
    for recipe in map(compose, [["experiment=pythia28_sft"], ["experiment=pythia28_dpo"]]):
        assert (recipe.max_length, recipe.warmup_steps) == (512, 150)


@pytest.mark.parametrize(
    "setting, message",
    [
        ("model.policy_dtype=bfloat16", "round most updates away.*model.fsdp_policy_mp=bfloat16"),
        ("loss=rloo", "needs the policy's own samples: set online.n_samples"),
        ("+warmup_ratio=0.1", "Did you mean warmup_steps"),
    ],
)
def test_what_would_train_to_a_wrong_number_is_refused(setting, message, run, no_weights):
    no_weights()
    for more in ([], ["dry_run=h100"]):
        with pytest.raises(UserError, match=message):
            run(setting, *more)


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


def write_like_hh(folder):
    folder.mkdir()
    for split in ["train", "test"]:
        prompts = [f"\n\nHuman: Is {split} {n} good?\n\nAssistant: Why?\n\nHuman: So.\n\nAssistant:" for n in range(9)]
        rows = [{"chosen": f"{prompt} Yes, very good.", "rejected": f"{prompt} No."} for prompt in prompts]
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


@pytest.mark.parametrize("n_workers", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_the_headline_command(n_workers, tiny, tmp_path):
    """In a new interpreter that spawns its workers, with wandb on and nobody logged in."""
    typed = ["model=pythia28", "datasets=[hh]", "loss=dpo", "trainer=FSDPTrainer"]
    smaller = [f"model.name_or_path={tiny('gpt_neox')}", f"sources.hh.path={write_like_hh(tmp_path / 'hh')}"]
    environment = {key: value for key, value in os.environ.items() if key not in ("WANDB_MODE", "WANDB_API_KEY")}
    environment |= {"HOME": str(tmp_path), "NETRC": str(tmp_path / "netrc")}
    arguments = [*typed, *smaller, "n_examples=8", "n_eval_examples=3", f"n_workers={n_workers}"]
    result = command("train.py", arguments, cwd=tmp_path, env=environment, input="")
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("wandb is not logged in") == result.stdout.count("No model.archive") == 1
    assert "Training: 100%" in result.stdout and "padded rows" not in result.stdout

    (folder,) = (tmp_path / ".cache").glob("*/*_dpo_hh_20*")
    assert not (tmp_path / "outputs").exists() and list(folder.glob("wandb/offline-run-*"))
    run = helpers.Run(folder)
    assert run.series("loss/train")[0] == pytest.approx(LN2) and run.series("rewards_eval/accuracies")[0] == 0.5
    assert run.series("counters/updates") == [0, 1, 2, 2] and run.series("counters/examples") == [0, 4, 8, 8]
    for split, record in zip(["eval", "train"], run.read(), strict=False):
        names = {f"loss/{split}", f"logps_{split}/chosen", f"logps_{split}/rejected"}
        names |= {f"rewards_{split}/{name}" for name in ["chosen", "rejected", "accuracies", "margins"]}
        assert names | ({"grad_norm", "examples_per_second"} if split == "train" else set()) <= record.keys()
    assert not list(folder.glob("wandb/offline-run-*/files/media/table/*"))
    assert {row["table"] for row in run.read("samples.jsonl")} == {"policy_samples", "reference_samples"}
    info = OmegaConf.load(folder / "config.yaml").run_info
    assert info.versions.torch == torch.__version__ and "git_commit" in info


@needs_real_data
def test_the_originals_sft_flags_and_then_dpo(tiny, tmp_path):
    common = [f"model.name_or_path={tiny('gpt_neox')}", f"sources.hh.path={REAL_DATA / 'hh'}", "n_examples=32"]
    common += ["n_eval_examples=8", f"local_dirs=[{tmp_path}]", "wandb.enabled=false", "n_workers=2"]
    common += ["exp_name=x", "gradient_accumulation_steps=2", "batch_size=16", "eval_batch_size=16"]
    common += ["trainer=FSDPTrainer", "sample_during_eval=false", "model.fsdp_policy_mp=bfloat16"]
    sft = helpers.run([*common, "loss=sft", "lr=0.01"])
    saved = torch.load(sft.folder / "LATEST" / "policy.pt")
    assert saved.keys() == {"step_idx", "state", "metrics"} and saved["step_idx"] == 32
    assert saved["metrics"]["loss/eval"] == sft.series("loss/eval")[-1] == -sft.series("logps_eval/chosen")[-1]
    plain_model(tiny("gpt_neox")).load_state_dict(saved["state"])
    assert {weight.dtype for weight in saved["state"].values()} == {torch.float32}

    dpo = helpers.run([*common, "loss=dpo", "loss.beta=0.1", f"model.archive={sft.folder}/LATEST/policy.pt"])
    assert dpo.series("loss/train")[0] == pytest.approx(LN2, abs=1e-6)


@pytest.mark.parametrize("mistake, hint", [("optimizer=Adamm", "AdamW"), ("loss=dop", "dpo")])
def test_a_mistake_is_one_line_on_standard_error(mistake, hint, tmp_path):
    result = command("train.py", ["model=gpt2", mistake], cwd=tmp_path)
    assert result.returncode == 1 and not result.stdout and not list(tmp_path.iterdir())
    (line,) = result.stderr.splitlines()
    assert line.startswith("error: ") and mistake.partition("=")[2] in line and hint in line


@pytest.mark.parametrize(
    "override, message",
    [
        ("model.name_or_path=null", "no model"),
        ("model.name_or_path=/no/such/model", "cannot open the model"),
        ("datasets=[nothing.jsonl]", "nothing.jsonl"),
        ("model.archive=nothing/policy.pt", "model.archive=nothing/policy.pt does not exist"),
        ("model.archive=/", "is not a checkpoint"),
        ("model.reference=nothing.pt", "does not exist"),
        ("max_length=4096", "above the 2048 positions"),
        ("model.block_name=Blok", "block_name=Blok"),
        ("model.policy_dtype=float16", "bfloat16"),
        ("model.fsdp_policy_mp=float16", "bfloat16"),
        ("model.fsdp_policy_mp=bf16", "must be one of"),
        ("optimizer=LBFGS", "cannot be used"),
        ("+optimizer_kwargs.momentun=0.9", "momentun"),
        ("lr_schedule=cos", "cosine"),
        ("batch_size=0", "batch_size must be"),
        ("micro_batch_tokens=0", "micro_batch_tokens must be"),
        ("model.tf32=off", "true or false"),
        ("lr=fast", "lr must be"),
        ("debug=no", "true or false"),
        ("n_epochs=null", "never end"),
        ("model.archive=123", "does not exist"),
        ("+optimizer_kwargs.lr=0.5", "by its own key"),
        ("loss.name=sft", "use loss=sft"),
    ],
)
def test_bad_input_is_refused_before_weights_load(override, message, run, no_weights, tmp_path):
    no_weights()
    with pytest.raises(UserError, match=message) as error:
        run(override)
    assert "\n" not in str(error.value) and not (tmp_path / "run0").exists()


def test_good_input_gets_as_far_as_loading_weights(run, no_weights):
    no_weights()
    with pytest.raises(helpers.WeightsLoaded):
        run()


def test_a_non_finite_update_is_never_applied_or_saved(run, tmp_path):
    with pytest.raises(UserError, match="not finite"):
        run("lr=1e38", "eval_every=7", "n_eval_examples=0", "loss=sft")
    for folder in (tmp_path / "run0").glob("step-*"):
        assert all(weight.isfinite().all() for weight in helpers.weights_in(folder).values())
    assert not (tmp_path / "run0" / "LATEST").exists()


def test_broken_weight_files_are_named(run, tiny, tmp_path):
    model = shutil.copytree(tiny(), tmp_path / "model")
    (model / "model.safetensors").write_bytes((model / "model.safetensors").read_bytes()[:9000])
    torch.save([1], tmp_path / "policy.pt")
    for archive in [model, tmp_path / "policy.pt"]:
        with pytest.raises(UserError, match=f"cannot read {archive} as weights"):
            run(f"model.archive={archive}")


def test_out_of_memory_names_what_helps(run, monkeypatch):
    monkeypatch.setattr(trainers.BasicTrainer, "concatenated_forward", lambda *_: torch.empty(2**60, dtype=torch.int8))
    with pytest.raises(UserError, match="out of memory.*gradient_accumulation_steps.*activation_checkpointing"):
        run()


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


@pytest.mark.parametrize(
    "schedule, after", [("constant", [1, 1, 1]), ("linear", [1, 2 / 3, 1 / 3]), ("cosine", [1, 0.75, 0.25])]
)
def test_learning_rates(schedule, after, run):
    rates = run(f"lr_schedule={schedule}", "warmup_steps=2", "batch_size=3", "n_eval_examples=0").series("lr")
    assert rates == pytest.approx([0.02 * factor for factor in [1 / 3, 2 / 3, *after]])


def test_weight_decay_is_only_what_the_config_says(run, tiny):
    """Embeddings of tokens that never occur get no gradient."""
    start = helpers.weights_in(tiny())["model.embed_tokens.weight"][helpers.tiny_tokenizer().get_vocab()["~"]]
    for decay in [0, 0.5]:
        weights = run("optimizer=AdamW", f"weight_decay={decay}", "n_examples=7").weights()
        row = weights["model.embed_tokens.weight"][helpers.tiny_tokenizer().get_vocab()["~"]]
        torch.testing.assert_close(row, start * (1 - 0.02 * decay))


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


@pytest.mark.parametrize("trainer", ["BasicTrainer", "FSDPTrainer"])
def test_dbrx_trains_in_mixed_precision(trainer, run, tiny):
    settings = [f"model.name_or_path={tiny('dbrx')}", f"trainer={trainer}", "n_examples=7", "n_eval_examples=0"]
    mixed, exact = run(*settings, "model.fsdp_policy_mp=bfloat16"), run(*settings)
    assert mixed.series("grad_norm") == pytest.approx(exact.series("grad_norm"), rel=0.1)


def test_splitting_the_optimisers_groups_changes_no_update(run, tiny, monkeypatch):
    whole = run("optimizer=RMSprop", "lr=1e-4", "warmup_steps=2")
    monkeypatch.setattr(optimizers, "GROUP_ELEMENTS", 5000)
    assert len(optimizers.build_optimizer(compose([]), helpers.plain_model(tiny()).parameters()).param_groups) > 3
    assert_same_run(run("optimizer=RMSprop", "lr=1e-4", "warmup_steps=2"), whole, helpers.weights_in(tiny()), 1e-9)


def test_the_gpu_benchmark_runs_on_a_cpu(capsys):
    gpu.main(["--layers=1", "--width=80", "--updates=2", "--batch-size=1", "model.fsdp_policy_mp=null"])
    expected = r"Losses: 0\.6931 .*Utilisation.*\d%.*One epoch.*paper's method takes.*up to (.e-0[5-9]|0e)"
    assert re.search(expected, capsys.readouterr().out, re.DOTALL)


def test_local_dirs(tmp_path):
    assert get_local_dir([tmp_path / "a", tmp_path, tmp_path / "b"]) == tmp_path
    assert get_local_dir([tmp_path / "a", tmp_path / "b"]) == tmp_path / "b"
    assert list(tmp_path.iterdir()) == [tmp_path / "b"]


def test_a_sweep_gives_each_run_a_folder_and_shares_the_reference(arguments, tmp_path):
    result = command("train.py", ["-m", *arguments("loss.beta=0.1,0.5")], cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert {path.parent.name for path in tmp_path.glob("run0/*/LATEST")} == {"loss.beta=0.1", "loss.beta=0.5"}
    assert ": 20 examples computed" in result.stdout and ": 0 examples computed" in result.stdout


def test_the_names_that_forks_import():
    logps = torch.tensor([[-1.0], [-4.0], [-2.0], [-3.0]])
    losses, chosen_rewards, rejected_rewards = trainers.preference_loss(*logps, beta=0.5)
    assert (losses, chosen_rewards, rejected_rewards) == (-F.logsigmoid(torch.tensor(1.0)), 0.5, -0.5)
    for trainer in [trainers.FSDPTrainer, trainers.TensorParallelTrainer]:  # test_released.py overrides every method
        assert trainer.concatenated_forward is trainers.BasicTrainer.concatenated_forward
