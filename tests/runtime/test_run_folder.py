"""A run folder is enough to repeat its run and holds no secret. Someone else's is data: opening it runs no code."""

import importlib
import json
import os
import pickle
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import helpers
import pytest
import torch
from evaluating import evaluate, pairs_from, save_classifier
from helpers import ROOT, Run
from omegaconf import OmegaConf
from resuming import SIX, assert_identical, cut_back
from scripts import Script
from stored_runs import LORA, RECORD, merged, swap_five_rows, table_of

import trainers
from leandpo import redaction
from leandpo.errors import UserError
from leandpo.runtime import provenance
from leandpo.runtime.folders import read_config
from leandpo.runtime.state import State
from repeat import prepare_repeat

# Put together here, so that this file holds nothing that looks like a secret.
TOKEN, PASSWORD, KEY = "hf_" + "a1B2" * 9, "open" + "sesame42", "0123" + "abcd" * 9


def git(folder, *arguments):
    names = ["-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    subprocess.run(["git", *names, *arguments], cwd=folder, check=True, capture_output=True)


def repository(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    git(folder, "init"), git(folder, "add", "-A"), git(folder, "commit", "-m", "First")
    return folder


def test_the_diff_has_every_change_and_of_new_files_only_those_that_the_run_uses(tmp_path, monkeypatch):
    tracked = {"a.py": b"a\n", "notes.md": b"n\n", "gone.py": b"g\n", "picture": b"\0", ".gitignore": b"ignored.py\n"}
    checkout = repository(tmp_path / "checkout", tracked)
    clean = shutil.copytree(checkout, tmp_path / "clean")
    wanted = {
        "a.py": b"b\r\n\xe9",
        "notes.md": b"m\n",
        "my loss/é[1].py": b"x",
        "config/loss/x.yaml": b"y\n",
        "staged.py": b"s\n",
    }
    unwanted = [".env", "data.jsonl", "staged.csv", "ignored.py", "out/config.yaml", "keys.py", "config/loss/y.yaml"]
    for name, content in (wanted | dict.fromkeys([*unwanted, "env/pyvenv.cfg", "env/lib/x.py"], b"no\n")).items():
        (checkout / name).parent.mkdir(parents=True, exist_ok=True)
        (checkout / name).write_bytes(content)
    (checkout / "picture").write_bytes(b"\0\0")
    git(checkout, "add", "staged.py", "staged.csv"), git(checkout, "rm", "gone.py")
    git(checkout, "config", "diff.noprefix", "true")
    monkeypatch.setattr(provenance, "ROOT", checkout)
    for name in ("my loss/é[1].py", "staged.py"):
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(__file__=str(checkout / name)))
    hydra = SimpleNamespace(runtime=SimpleNamespace(choices={"loss": "x"}))
    monkeypatch.setattr(provenance, "HydraConfig", SimpleNamespace(initialized=lambda: True, get=lambda: hydra))
    (tmp_path / "diff").write_bytes(provenance.uncommitted_changes().encode(errors="surrogateescape"))
    git(clean, "apply", tmp_path / "diff")
    files = {
        str(path.relative_to(clean)): path for path in clean.rglob("*") if path.is_file() and ".git" not in str(path)
    }
    assert {name: path.read_bytes() for name, path in files.items()} == wanted | {"picture": b"\0"}


class Talkative(trainers.BasicTrainer):
    def observe_update(self, batch, record):
        print("logging in with", os.environ["MY_SERVICE_KEY"], self.config.hub.hf_token, self.config.address)


def test_a_run_records_its_start_and_no_secret(arguments, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_SERVICE_KEY", KEY)
    checkout = repository(tmp_path / "checkout", {"a.py": b"a\n"})
    (checkout / "a.py").write_text(f'login("{TOKEN}")\npassword = "{PASSWORD}"\neos_token = "<|endoftext|>"\n')
    secrets = [f"+hub.hf_token={PASSWORD}", "+header=${oc.env:MY_SERVICE_KEY}", f"+address='db://me:{PASSWORD}@here'"]
    command = arguments(*secrets, "trainer._target_=test_run_folder.Talkative", "n_workers=2", "eval_every=7")
    script = Script(command, before=In(checkout)).wait()
    folder = tmp_path / "run0"
    assert script.status == 0 and KEY in script.out
    everything = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    assert not [secret for secret in (TOKEN, PASSWORD, KEY) if secret.encode() in everything]
    assert '+eos_token = "<|endoftext|>"' in (folder / "code.diff").read_text()
    log = (folder / "console.log").read_text()
    assert all(part in log for part in ["nothing reads the key header", "15 rows read", "logging in with", "Saved "])
    (start,) = Run(folder).read("starts.jsonl")
    assert start["command"][1:12] == command[:11] and start["packages"]["torch"] == torch.__version__
    assert len(start["packages"]) > 40 and start["hardware"]["cores"] and len(start["git_commit"]) == 40

    resumed = Script([*command, cut_back(Run(folder), 7, tmp_path / "cut")], before=In(checkout)).wait()
    assert resumed.status == 0 and [each["examples"] for each in Run(tmp_path / "cut").read("starts.jsonl")] == [0, 7]
    with pytest.raises(UserError, match="did not record the secret in hub.hf_token"):
        prepare_repeat(folder, tmp_path / "again", [], its_code=False)


class In:
    def __init__(self, checkout):
        self.checkout = checkout

    def __call__(self):
        provenance.ROOT = self.checkout


def test_wandb_is_told_no_secret(arguments, tmp_path):
    assert Script(arguments(f"+hf_token={TOKEN}", "wandb.enabled=true", "n_examples=7")).wait().status == 0
    files = [path for path in (tmp_path / "run0").rglob("*") if path.is_file()]
    assert any(path.suffix == ".wandb" for path in files) and not any(TOKEN.encode() in f.read_bytes() for f in files)


def test_ordinary_code_is_not_taken_for_a_secret_and_no_text_is_slow():
    for file in [*ROOT.glob("*.py"), *ROOT.glob("leandpo/**/*.py"), *ROOT.glob("config/**/*.yaml")]:
        assert redaction.redacted(file.read_text()) == file.read_text(), file
    rng, started = random.Random(0), time.monotonic()
    for piece in ["://", "sk-", "api_key=", "hf_", "a", " ", "password='"]:
        redaction.redacted("".join(rng.choices([piece, "a"], k=50_000)))
    assert time.monotonic() - started < 60  # a quadratic pattern would take far longer


# ---- Repeating


@pytest.mark.slow
def test_one_command_repeats_a_run_with_the_code_that_it_had(tiny, pairs, tmp_path):
    """In a checkout of its own, and new interpreters."""
    names = [*ROOT.glob("*.py"), ROOT / ".gitignore", *ROOT.glob("leandpo/**/*.py"), *ROOT.glob("config/**/*.yaml")]
    checkout = repository(tmp_path / "checkout", {str(path.relative_to(ROOT)): path.read_bytes() for path in names})
    shutil.copytree(pairs, checkout / "data")
    loss, committed = checkout / "leandpo/losses.py", (ROOT / "leandpo/losses.py").read_text()
    loss.write_text(committed.replace(" logsigmoid(", " logsigmoid(-"))
    assert loss.read_text() != committed

    def command(script, *given, cwd=checkout):
        environment = os.environ | {"PYTHONPATH": ""}
        done = subprocess.run(
            [sys.executable, checkout / script, *given], cwd=cwd, env=environment, capture_output=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.decode()

    command("train.py", *helpers.small_run(tiny(), "data", "cache", "runs/first"))
    first = Run(checkout / "runs/first")
    loss.write_text(committed.replace(" logsigmoid(", " logsigmoid(2 * "))
    with open(checkout / "config/config.yaml", "a") as file:
        file.write("a_newer_key: null\n")
    git(checkout, "commit", "-am", "Later")
    assert "WARNING" not in command("repeat.py", first.folder, "again", "--its-code", cwd=tmp_path)
    assert_identical(Run(tmp_path / "again"), first)
    assert (tmp_path / "again/code.diff").read_text() == (first.folder / "code.diff").read_text()
    assert "WARNING: the code of the loss changed" in command("repeat.py", "runs/first", "runs/today")
    assert Run(checkout / "runs/today").series("loss/train") != first.series("loss/train")


def repeat(folder, new_folder, *overrides):
    (_, _, *given), _ = prepare_repeat(Path(folder), new_folder, list(overrides), its_code=False)
    return Script(given, cwd=Path.cwd()).wait()


def test_a_released_run_is_repeated_on_its_own_tokens_or_not_at_all(stored):
    assert "leandpo was upgraded" in repeat("lora", stored / "again").out
    helpers.assert_same_run(Run(stored / "again"), Run(stored / "unbroken/lora"), {}, tolerance=1e-4)
    swap_five_rows(stored / "data")
    assert "keeps its old tokens" in repeat("lora", stored / "cached").out
    assert_identical(Run(stored / "cached"), Run(stored / "again"))
    for cache in list(stored.rglob("tokens")):
        shutil.rmtree(cache)
    assert "the data has other tokens than when" in repeat("lora", stored / "other", "seed=1").error()
    with pytest.raises(UserError, match="not an empty folder"):
        repeat("lora", stored / "data")


def test_a_released_run_that_is_resumed_gains_the_new_records(stored):
    before = OmegaConf.load("lora/config.yaml").run_info
    helpers.run([*RECORD["runs"]["lora"], "local_run_dir=lora"])
    after = OmegaConf.load("lora/config.yaml").run_info
    assert all(after[key] == before[key] for key in before) and after.format_version == 3
    assert [(each["from"], "loss" in each) for each in after.code] == [(0, False), (14, True)]
    shutil.rmtree("data")
    assert [row["examples"] for row in evaluate(Path("lora"))] == [14, 29, 30]
    Path("lora/config.yaml").write_text(
        Path("lora/config.yaml").read_text().replace("format_version: 3", "format_version: 9")
    )
    with pytest.raises(UserError, match="format 9: upgrade"):
        evaluate(Path("lora"))


# ---- Someone else's

LOADER = """
import os
from pathlib import Path
Path(__file__).with_name("imported").touch()

def load(split):
    return {f"{split} {n}": {"responses": [" yes", " no"], "pairs": [(0, 1)], "sft_target": " yes"} for n in range(4)}
"""
OWN = ["datasets=[mine]", "+sources.mine={loader: own_loader.load, test_split: test}"]


@pytest.fixture
def with_loader(run, tmp_path, monkeypatch):
    """A run of a loader that leaves a file called `imported` beside itself."""
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "own_loader.py").write_text(LOADER)
    folder = run(*OWN).folder
    del sys.modules["own_loader"]
    (tmp_path / "imported").unlink()
    yield folder
    for name in ["own_loader", "run0", "run0.theirs"]:
        sys.modules.pop(name, None)


def edit_config(folder, key, value):
    config = OmegaConf.load(folder / "config.yaml")
    OmegaConf.update(config, key, value)
    OmegaConf.save(config, folder / "config.yaml")


def test_evaluating_needs_no_loader_and_a_released_runs_is_named(with_loader, tmp_path, capsys):
    rows = evaluate(with_loader)
    table_of([with_loader], tmp_path / "report")
    assert not (tmp_path / "imported").exists()
    (with_loader / "held_out.jsonl").unlink()
    assert evaluate(with_loader) == rows and "Running the loader own_loader.load" in capsys.readouterr().out


@pytest.mark.parametrize(
    "loader, reason",
    [
        ("run0.theirs.load", "it lies in"),
        ("theirs.load", "it lies in"),
        ("os.mkdir", "the standard library"),
        ("own_loader.os.mkdir", "the standard library"),
        ("own_loader.Path", "the standard library"),
        ("pandas.read_pickle", "a library's function"),
        ("leandpo.runtime.folders.make_folder", "a library's function"),
    ],
)
def test_a_stored_loader_from_the_folder_or_a_library_is_not_run(loader, reason, with_loader, tmp_path, monkeypatch):
    (with_loader / "held_out.jsonl").unlink()
    (with_loader / "theirs.py").write_text(LOADER)
    monkeypatch.syspath_prepend(with_loader)
    edit_config(with_loader, "sources.mine", {"loader": loader, "split": str(tmp_path / "made")})
    reward = save_classifier(tmp_path / "reward")
    for use in [
        lambda: evaluate(with_loader),
        lambda: evaluate(with_loader, "datasets=[mine]"),
        lambda: pairs_from(tmp_path / "pairs", f"run={with_loader}", f"reward_model={reward}"),
        lambda: prepare_repeat(with_loader, tmp_path / "again", [], its_code=False),
    ]:
        with pytest.raises(UserError, match=f"names the loader {loader}, which is not run: .*{reason}"):
            use()
    assert not (with_loader / "imported").exists() and not (tmp_path / "made").exists()


def test_a_loader_that_the_user_types_is_run_wherever_it_lies(with_loader):
    (with_loader / "held_out.jsonl").unlink()
    (with_loader / "theirs.py").write_text(LOADER)
    edit_config(with_loader, "sources.mine.loader", "run0.theirs.load")
    assert evaluate(with_loader, "+sources.mine.loader=run0.theirs.load")[0]["n_prompts"] == 4


@pytest.mark.parametrize(
    "key, value, message",
    [
        ("loss._target_", "run0.theirs.Loss", "it lies in"),
        ("trainer._target_", "antigravity_is_not_here.__main__.x", "no function's name"),
        ("loss.beta", {"_target_": "os.mkdir", "path": "made"}, "it may name any function"),
        ("online.reward_function", "os.system", "the standard library"),
        ("model.trust_remote_code", True, "ran its model's own code"),
        ("exp_name", "${oc.env:HOME}", "calls a resolver"),
    ],
)
def test_a_repeat_runs_no_other_code_of_the_folders_unasked(key, value, message, with_loader, tmp_path):
    (with_loader / "theirs.py").write_text(LOADER)
    edit_config(with_loader, key, value)
    with pytest.raises(UserError, match=message):
        prepare_repeat(with_loader, tmp_path / "again", [], its_code=False)
    assert not (with_loader / "imported").exists()


def test_a_repeat_takes_no_settings_for_hydra_from_the_folder(run, tmp_path):
    folder, made = run("n_examples=7").folder, {"()": "os.mkdir", "path": str(tmp_path / "made")}
    edit_config(folder, "hydra", {"job_logging": {"version": 1, "root": {"level": "ERROR"}, "filters": {"x": made}}})
    assert repeat(folder, tmp_path / "again").status == 0 and not (tmp_path / "made").exists()


def test_a_package_outside_the_checkout_is_recorded_whole(tmp_path, monkeypatch):
    texts = {"pack/__init__.py": "from . import other\n", "pack/other.py": "A = 1\n"}
    texts["pack/loss.py"] = "from leandpo.losses import DPO\nclass Mine(DPO): pass\n"
    repository(tmp_path, {name: text.encode() for name, text in texts.items()})
    monkeypatch.syspath_prepend(tmp_path)
    assert provenance.Code(importlib.import_module("pack.loss").Mine, trainers.BasicTrainer).outside == texts


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_resuming_unpickles_no_code(run, tmp_path):
    cut = cut_back(run(*SIX), 7, tmp_path / "cut")
    checkpoint, made = tmp_path / "cut/step-7", tmp_path / "made"
    (checkpoint / "checksums.json").unlink()
    (checkpoint / "resume/.metadata").write_bytes(pickle.dumps(MakesAFolder(made)))
    with pytest.raises(UserError, match="names posix.mkdir, whose loading could run code"):
        run(*SIX, cut)
    assert not made.exists()


class WithText(torch.nn.Module):
    """A loss's state that is no tensor is pickled."""

    def __init__(self, state):
        super().__init__()
        self.state = state

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


def test_state_that_is_no_tensor_is_loaded_only_if_it_is_plain(arguments, tmp_path):
    def work(job):
        optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))])
        for name, state in {"plain": "text", "code": MakesAFolder(tmp_path / "made")}.items():
            State({}, WithText(state), optimizer, {}).save(tmp_path / name, {})
        for name in ("plain", "code"):
            State({}, WithText(""), optimizer, {}).load(tmp_path / name)

    with pytest.raises(UserError, match="cannot resume from .*code: Weights only load failed"):
        helpers.run_with(arguments(), work)
    assert not (tmp_path / "made").exists()


def test_an_adapters_config_cannot_name_a_module_to_import(run, tmp_path):
    adapter = run(*LORA, "n_examples=7").folder / "LATEST"
    config = json.loads((adapter / "adapter_config.json").read_text())
    (adapter / "adapter_config.json").write_text(
        json.dumps(config | {"megatron_config": {"a": 1}, "megatron_core": "x"})
    )
    with pytest.raises(UserError, match="Megatron"):
        merged(adapter, tmp_path / "merged")


# ---- Local files, and what a user types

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


def test_a_key_that_nothing_reads_gets_a_warning(arguments):
    read = ["+address=here", "+hub.hf_token=x", "++model.tf32=true"]
    unread = ["+ema.decay=0.9", "+trainer.dropout=1"]
    script = Script(arguments(*unread, *read, "trainer._target_=test_run_folder.Talkative", "n_examples=0")).wait()
    warnings = [line.partition("the key ")[2] for line in script.out.splitlines() if "nothing reads" in line]
    assert script.status == 0 and [line.partition(",")[0] for line in warnings] == ["ema.decay", "trainer.dropout"]
    assert "Did you mean n_prompts?" in Script(["+n_prompt=1"], "eval.py").error()


@pytest.mark.parametrize("name", ["samples.jsonl", "config.yaml", "metrics.jsonl", "held_out.jsonl", "code/a.py"])
def test_a_run_overwrites_no_file_that_it_did_not_write(name, run, pairs, tmp_path):
    (file := tmp_path / "exp" / name).parent.mkdir(parents=True)
    shutil.copy(pairs / "train.jsonl", file)
    with pytest.raises(UserError, match="would overwrite .*exp/"):
        run(f"local_run_dir={tmp_path / 'exp'}")
    assert file.read_bytes() == (pairs / "train.jsonl").read_bytes()


def test_a_run_shares_its_folder_with_other_files_and_may_start_over_before_its_first_update(run, pairs, tmp_path):
    folder = shutil.copytree(pairs, tmp_path / "exp")
    settings = [f"local_run_dir={folder}", f"datasets=[{folder / 'train.jsonl'}]"]
    run(*settings, "n_examples=0")
    assert run(*settings).weights() and (folder / "train.jsonl").read_bytes() == (pairs / "train.jsonl").read_bytes()


def test_an_escaped_interpolation_stays_text(arguments, tmp_path, monkeypatch):
    monkeypatch.setenv("PLACE", "the reader's own")
    texts = [r"exp_name='\${seed} ${seed}'", r"+model.chat_template_kwargs.note='\${oc.env:PLACE}'"]
    command = arguments(*texts, "eval_every=7", rf"local_run_dir='{tmp_path}/\${{seed}}'")
    assert Script(command).wait().status == 0
    folder = tmp_path / "${seed}"
    config, card = read_config(folder), (folder / "LATEST/README.md").read_text()
    assert (config.exp_name, config.model.chat_template_kwargs.note) == ("${seed} 0", "${oc.env:PLACE}")
    assert '"${seed} 0"' in card and '"${oc.env:PLACE}"' in card
    assert not [file for file in folder.rglob("*") if file.is_file() and b"the reader's own" in file.read_bytes()]
    shutil.rmtree(folder / "LATEST")
    assert "Resuming from" in Script(command).wait().out


@pytest.mark.parametrize("key, value", [("model.eos_token", "<|im_end|>"), ("+separator", "long-and-plain")])
def test_a_value_that_looked_like_a_secret_does_not_stop_a_resume(key, value, run, tmp_path, monkeypatch):
    settings = [f"{key}='{value}'", "eval_every=7"]
    with monkeypatch.context() as shell:
        shell.setenv("MY_TOKEN", value)
        unbroken = run(*settings)
    assert ("<secret>" in (unbroken.folder / "config.yaml").read_text()) == (key == "+separator")
    assert_identical(run(*settings, cut_back(unbroken, 7, tmp_path / "cut")), unbroken)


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
