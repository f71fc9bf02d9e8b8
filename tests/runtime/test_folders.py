"""A run folder holds one run, and a run overwrites nothing of a user's."""

import json
import shutil

import pytest
from helpers import Run
from resuming import SIX, assert_identical, cut_back
from scripts import Script

from leandpo.errors import UserError
from leandpo.runtime.folders import get_local_dir, locked, read_config


def test_local_dirs(tmp_path):
    assert get_local_dir([tmp_path / "a", tmp_path, tmp_path / "b"]) == tmp_path
    assert get_local_dir([tmp_path / "a", tmp_path / "b"]) == tmp_path / "b"
    assert list(tmp_path.iterdir()) == [tmp_path / "b"]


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


def test_what_would_change_the_numbers_is_refused(run, tiny, pairs, tmp_path, capsys):
    model, data = shutil.copytree(tiny(), tmp_path / "model"), shutil.copytree(pairs, tmp_path / "data")
    settings = [*SIX, f"model.name_or_path={model}", f"datasets=[{data}]"]
    finished = run(*settings)
    metrics = finished.read()
    assert run(*settings, f"local_run_dir={finished.folder}").read() == metrics
    assert "already finished" in capsys.readouterr().out

    settings.append(cut_back(finished, 7, tmp_path / "cut"))
    with pytest.raises(UserError, match=r"loss.beta \(0.1 there, 0.2 here\), seed \(0 there, 1 here\)\."):
        run(*settings, "loss.beta=0.2", "seed=1", "eval_every=3")
    shutil.copy(tiny(seed=1) / "model.safetensors", model)
    with pytest.raises(UserError, match="the start weights and reference changed"):
        run(*settings)
    shutil.copy(tiny() / "model.safetensors", model)
    info = tmp_path / "cut" / "step-7" / "leandpo.json"
    info.write_text(json.dumps(json.loads(before := info.read_text()) | {"format_version": 99}))
    with pytest.raises(UserError, match="format 99"):
        run(*settings)
    info.write_text(before)
    (data / "train.jsonl").write_text((data / "train.jsonl").read_text().replace('" yes', '" good', 1))
    with pytest.raises(UserError, match="the data changed"):
        run(*settings)
    assert Run(tmp_path / "cut").read() == metrics


def test_two_runs_cannot_share_a_folder(run, tmp_path):
    with locked(tmp_path / "run0"), pytest.raises(UserError, match="another run is writing"):
        run()
