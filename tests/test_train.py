"""train.py as it is typed."""

import json
import math
import os
import re
import shutil
import subprocess
import sys

import helpers
import pytest
import torch
from helpers import REAL_DATA, ROOT, command, compose, needs_real_data, plain_model
from omegaconf import OmegaConf
from scripts import Script

from benchmarks import gpu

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


def write_like_hh(folder):
    folder.mkdir()
    for split in ["train", "test"]:
        prompts = [f"\n\nHuman: Is {split} {n} good?\n\nAssistant: Why?\n\nHuman: So.\n\nAssistant:" for n in range(9)]
        rows = [{"chosen": f"{prompt} Yes, very good.", "rejected": f"{prompt} No."} for prompt in prompts]
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


@pytest.mark.slow
def test_the_headline_command(tiny, tmp_path):
    """In a new interpreter that spawns its workers, with wandb on and nobody logged in."""
    typed = ["model=pythia28", "datasets=[hh]", "loss=dpo", "trainer=FSDPTrainer"]
    smaller = [f"model.name_or_path={tiny('gpt_neox')}", f"sources.hh.path={write_like_hh(tmp_path / 'hh')}"]
    environment = {key: value for key, value in os.environ.items() if key not in ("WANDB_MODE", "WANDB_API_KEY")}
    environment |= {"HOME": str(tmp_path), "NETRC": str(tmp_path / "netrc")}
    arguments = [*typed, *smaller, "n_examples=8", "n_eval_examples=3", "n_workers=2"]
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
@pytest.mark.slow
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


@pytest.mark.parametrize("mistake, hint", [("optimizer=Adamm", "Did you mean Adam?"), ("loss=dop", "dpo")])
def test_a_mistake_is_one_line_on_standard_error(mistake, hint, tmp_path):
    script = Script(["model=gpt2", mistake], cwd=tmp_path)
    assert mistake.partition("=")[2] in script.error() and hint in script.err
    assert not script.out and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_gpu_benchmark_runs_on_a_cpu(capsys):
    gpu.main(["--layers=1", "--width=80", "--updates=2", "--batch-size=1", "model.fsdp_policy_mp=null"])
    expected = r"Losses: 0\.6931 .*TFLOP/s.*One epoch.*paper's method takes.*up to (.e-0[5-9]|0e)"
    assert re.search(expected, capsys.readouterr().out, re.DOTALL)


NO_NETWORK = """
import runpy, sys
def refuse(event, arguments):
    if event in ("socket.getaddrinfo", "socket.connect"):
        print("NETWORK", arguments, file=sys.stderr)
        raise ConnectionRefusedError
sys.addaudithook(refuse)
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.slow
def test_local_files_need_no_network(arguments, tmp_path):
    """In new interpreters, where bitsandbytes is not imported yet. It only looks on a CPU with AVX-512 bfloat16."""
    training = arguments("adapter=qlora", "model.policy_dtype=bfloat16", "n_examples=7")
    for script, given in [("train.py", training), ("merge.py", [tmp_path / "run0/LATEST", tmp_path / "merged"])]:
        done = subprocess.run([sys.executable, "-c", NO_NETWORK, ROOT / script, *given], capture_output=True, text=True)
        assert done.returncode == 0 and "NETWORK" not in done.stderr and "kernel" not in done.stderr, done.stderr


def test_names_with_accents_and_spaces_work_as_typed(arguments, pairs, tmp_path):
    shutil.copytree(pairs, tmp_path / "données (2)"), shutil.copytree(pairs, tmp_path / "数据")
    given = arguments("local_run_dir=données/run", "datasets=[données (2),数据]", "exp_name=l'été 2", "n_examples=7")
    assert Script(given, cwd=tmp_path).wait().status == 0
    config = OmegaConf.load(tmp_path / "données/run/config.yaml")
    assert (config.datasets, config.exp_name) == (["données (2)", "数据"], "l'été 2")
    assert Script(["run=données/run", "max_new_tokens=2"], "eval.py", cwd=tmp_path).wait().status == 0


@pytest.mark.parametrize(
    "mistake, advice",
    [
        ("loss.bta=0.2", "no key 'loss.bta'. Did you mean loss.beta?"),
        ("+loss.bta=0.2", "Did you mean beta?"),
        ("trainer.cp_size=2", "It comes with another choice of trainer=."),
        ("batchsize=2", "Did you mean batch_size?"),
        ("model.chat_template_kwargs={a:1}", "with a plus: +model.chat_template_kwargs.NAME="),
        ("+learning_rate=1e-3", "nothing reads the key learning_rate. Did you mean lr?"),
        ("+max_new_tokens=9", "Did you mean online.max_new_tokens?"),
        ("+dtype=bfloat16", "Did you mean model.fsdp_policy_mp?"),
        ("+lora_rank=4", "Did you mean adapter.r?"),
        ("+beta=0.2", "Did you mean loss.beta?"),
        ("+model.policy_dtpye=bfloat16", "Did you mean model.policy_dtype?"),
        ("+num_train_epochs=3", "Did you mean n_epochs?"),
        ("+bf16=true", "Did you mean model.fsdp_policy_mp?"),
        ("warmup_ratio=0.1", "Did you mean warmup_steps?"),
        ("zzz=2", "To add a key of your own: +zzz="),
        ("model=owner/name", "set model.name_or_path=owner/name"),
        ("model.name_or_path=./typo", "'./typo': there is no such folder"),
        ("model.tokenizer_name_or_path=./typo", "./typo: there is no such folder"),
        ("model.reference=runs/sft/LATEST", "there is no such folder"),
    ],
)
def test_a_mistake_names_its_fix(mistake, advice, arguments):
    assert Script(arguments(mistake)).error().partition(advice)[1]


@pytest.mark.parametrize("script", sorted(path.name for path in ROOT.glob("*.py") if "__name__ ==" in path.read_text()))
def test_help_has_an_example(script):
    done = Script(["--help"], script).wait()
    assert done.status == 0 and f"\n    python {script} " in done.out
    assert script != "train.py" or all(word in done.out for word in ["zephyr_dpo", "FSDPTrainer", "warmup_steps"])
