"""Someone else's run folder is data: opening it runs no code."""

import json
import os
import pickle
import sys
from pathlib import Path

import helpers
import pytest
import torch
from evaluating import evaluate, pairs_from, save_classifier
from omegaconf import OmegaConf
from resuming import SIX, cut_back
from scripts import Script
from stored_runs import LORA, merged, table_of

from leandpo.errors import UserError
from leandpo.runtime.checkpoints import State
from repeat import prepare_repeat


def repeat(folder, new_folder, *overrides):
    (_, _, *given), _ = prepare_repeat(Path(folder), new_folder, list(overrides), its_code=False)
    return Script(given, cwd=Path.cwd()).wait()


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


@pytest.mark.slow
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


@pytest.mark.slow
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
