"""A damaged cache is rebuilt, a damaged checkpoint is named, and a disk that refuses a write is one line."""

import os
import resource
import shutil
import stat
from functools import partial
from pathlib import Path

import helpers
import pytest
from evaluating import evaluate
from helpers import Run
from resuming import SIX, assert_identical, cut_back
from scripts import Script, truncate, zero
from stored_runs import LORA, RECORD, merged, n_computed, table_of

import trainers
from leandpo import checksums
from leandpo.errors import UserError
from leandpo.evaluation.runs import read_lines
from leandpo.files import read_json

DAMAGE = {"zeroed": zero, "truncated": truncate, "emptied": partial(truncate, share=0), "deleted": Path.unlink}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, tiny, pairs):
    folder = tmp_path_factory.mktemp("unbroken")
    return helpers.run(helpers.small_run(tiny(), pairs, folder / "cache", folder / "run", *SIX))


@pytest.mark.slow
@pytest.mark.parametrize("damage", DAMAGE)
def test_any_damaged_file_of_a_cache_is_rebuilt(damage, run, tmp_path):
    expected = run("n_examples=0").read()
    for pattern in ["*.arrow", "tokens.bin", "eval.npy", "report.json", "checksums.json", "held_out.jsonl"]:
        (file,) = (tmp_path / "cache").rglob(pattern)
        whole = file.read_bytes()
        DAMAGE[damage](file)
        assert run("n_examples=0").read() == expected
        assert [each.read_bytes() for each in (tmp_path / "cache").rglob(pattern)] == [whole], pattern


@pytest.mark.parametrize("damage", ["zeroed", "truncated"])
def test_a_released_reference_cache_has_no_checksums_and_is_rebuilt_too(damage, stored, capsys):
    for file in stored.rglob("*.arrow"):
        DAMAGE[damage](file)
    assert helpers.run([*RECORD["runs"]["lora"], "n_epochs=1"]).series("rewards_train/chosen")[0] == 0
    assert n_computed(capsys) == 20


class DamagesACache(trainers.BasicTrainer):
    def observe_update(self, batch, record):
        if self.progress.updates == 2 and not self.job.checkpoint:
            zero(next(self.job.cache_dir.rglob(self.config.exp_name)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tokens.bin", "train.npy", "'*.arrow'"])
def test_a_cache_that_is_damaged_under_a_run_reaches_no_checkpoint(name, arguments, unbroken, tmp_path):
    command = arguments(*SIX, "trainer._target_=test_damage.DamagesACache", f"exp_name={name}")
    with pytest.raises(UserError, match="was damaged while this run used it"):
        helpers.run(command)
    assert [path.name for path in tmp_path.glob("run0/step-*")] == ["step-7"]
    assert_identical(helpers.run(command), unbroken)


def test_any_damaged_file_of_a_checkpoint_is_named_with_the_whole_one_before(run, unbroken, tmp_path, no_weights):
    cut, checkpoint = cut_back(unbroken, 22, tmp_path / "cut"), tmp_path / "cut" / "step-22"
    names = {*checksums.files_in(checkpoint), checksums.FILE} - {"README.md"}  # the card is for users to edit
    assert {"model.safetensors", "resume/.metadata", "resume/__0_0.distcp", "leandpo.json"} < names
    zero(tmp_path / "cut/step-14/model.safetensors", length=4096)
    no_weights()
    for number, name in enumerate(sorted(names)):
        whole = (checkpoint / name).read_bytes()
        (truncate if number % 2 or name.endswith(".jinja") else partial(zero, length=4096))(checkpoint / name)
        with pytest.raises(UserError, match=f"step-22/{name} is damaged. .*step-7 is whole: delete step-14, step-22 "):
            run(*SIX, cut)
        (checkpoint / name).write_bytes(whole)


def test_the_advice_on_a_damaged_checkpoint_works_and_nothing_else_reads_it(run, unbroken, tmp_path):
    folder = shutil.copytree(unbroken.folder, tmp_path / "copy")
    (folder / "LATEST/generation_config.json").write_text('{"eos_token_id": 0}')  # on purpose
    shutil.rmtree(folder / "LATEST/resume")
    zero(folder / "LATEST/policy.pt", length=4096)
    assert run(f"model.archive={folder}/LATEST", "n_examples=0").read()
    with pytest.raises(UserError, match="LATEST/policy.pt is damaged"):
        run(f"model.archive={folder}/LATEST/policy.pt")
    (folder / "LATEST/policy.pt").unlink()
    assert run(*SIX, f"local_run_dir={folder}").read() == unbroken.read()
    zero(folder / "LATEST/model.safetensors", length=4096)
    for use in [
        lambda: run(*SIX, f"local_run_dir={folder}"),
        lambda: run(f"model.archive={folder}/LATEST"),
        lambda: run(f"model.reference={folder}/LATEST"),
        lambda: evaluate(folder),
    ]:
        with pytest.raises(UserError, match="LATEST/model.safetensors is damaged.* delete LATEST and repeat"):
            use()
    shutil.rmtree(folder / "LATEST")
    assert_identical(run(*SIX, f"local_run_dir={folder}"), unbroken)


@pytest.mark.parametrize("damage", ["zeroed", "truncated"])
def test_the_other_files_of_a_run_folder(damage, run, unbroken, tmp_path, capsys):
    cut, folder = cut_back(unbroken, 22, tmp_path / "cut"), tmp_path / "cut"
    config = (folder / "config.yaml").read_bytes()
    DAMAGE[damage](folder / "config.yaml")
    for use in [lambda: run(*SIX, cut), lambda: table_of([tmp_path], tmp_path / "report")]:
        with pytest.raises(UserError, match="config.yaml is damaged"):
            use()
    (folder / "config.yaml").write_bytes(config)
    for name in ["metrics.jsonl", "starts.jsonl", "held_out.jsonl"]:
        DAMAGE[damage](folder / name)
    assert evaluate(folder, "last_only=true")[0]["n_prompts"] == 5
    resumed = run(*SIX, cut)
    assert capsys.readouterr().out.count("damaged") == 3 and not checksums.find_damage(folder)
    assert helpers.relative_error(resumed.weights(), unbroken.weights()) == 0
    assert set(resumed.series("loss/train")) < set(unbroken.series("loss/train"))


def test_the_report_notices_a_log_that_lost_its_end(unbroken, tmp_path, capsys):
    log = shutil.copytree(unbroken.folder, tmp_path / "copy") / "metrics.jsonl"
    log.write_text("".join(log.read_text().splitlines(keepends=True)[:4]))
    table_of([log.parent], tmp_path / "report")
    assert "its curves end early" in capsys.readouterr().out


def test_a_config_cut_at_any_line_is_never_taken_for_whole(run, unbroken, tmp_path, no_weights):
    cut, file = cut_back(unbroken, 7, tmp_path / "cut"), tmp_path / "cut/config.yaml"
    lines = file.read_text().splitlines(keepends=True)
    no_weights()
    for n_lines in [0, 30, *range(len(lines) - 6, len(lines))]:
        file.write_text("".join(lines[:n_lines]))
        with pytest.raises(UserError, match="damaged|reference changed"):
            run(*SIX, cut)


@pytest.mark.parametrize("name", ["leandpo.json", "adapter_config.json", "tokenizer.json", "resume/.metadata"])
def test_a_truncated_file_of_a_released_checkpoint_is_one_line(name, stored):
    truncate(stored / "lora/step-14" / name)
    with pytest.raises(UserError, match="step-14"):
        merged("lora/step-14", stored / "merged")
        helpers.run([*RECORD["runs"]["lora"], "local_run_dir=lora"])


def limit_files_to(n_bytes):
    resource.setrlimit(resource.RLIMIT_FSIZE, (n_bytes, resource.RLIM_INFINITY))


@pytest.mark.slow
@pytest.mark.parametrize("n_bytes, what", [(1000, "tokens/v1-"), (2000, "run1/")])
def test_a_full_disk_at_the_start_is_one_line_and_the_retry_works(n_bytes, what, arguments):
    if "run" in what:
        helpers.data_of(arguments("local_run_dir=null"))  # fills the token cache
    command = arguments("n_examples=7")
    line = Script(command, before=partial(limit_files_to, n_bytes)).error()
    assert "cannot write" in line and what in line and "Make room" in line
    assert Script(command).wait().status == 0


def test_a_merge_that_fails_leaves_nothing_in_the_way_of_its_retry(run, tmp_path):
    adapter, output = run(*LORA).folder / "LATEST", tmp_path / "merged"
    assert (
        f"cannot write {output}" in Script([adapter, output], "merge.py", before=partial(limit_files_to, 9000)).error()
    )
    (output / ".unfinished").mkdir()  # as a kill leaves it
    assert merged(adapter, output) and not list(output.glob(".*"))
    zero(adapter / "adapter_model.safetensors", length=64)
    with pytest.raises(UserError, match="adapter_model.safetensors is damaged"):
        merged(adapter, tmp_path / "other")


@pytest.mark.slow
def test_a_folder_that_cannot_be_written_is_one_line(run, arguments, tmp_path):
    """Nobody may write in /sys, not even root."""
    (tmp_path / "file").touch()
    lora = run(*LORA, "n_examples=7").folder
    for script, given, place in [
        ("train.py", arguments("local_dirs=[/sys]"), "/sys/tokens"),
        ("train.py", arguments("local_run_dir=/sys"), "/sys"),
        ("train.py", arguments(f"local_run_dir={tmp_path}/file/run"), "file/run"),
        ("merge.py", [lora / "LATEST", "/sys/merged"], "/sys/merged"),
        ("report.py", [lora, "--output", "/sys/report"], "/sys/report"),
    ]:
        assert place in Script(given, script).error()


@pytest.mark.parametrize("umask", [0o022, 0o007])
def test_every_file_follows_the_umask(umask, run, tmp_path):
    before = os.umask(umask)
    try:
        folder = run(*LORA).folder
        run("eval_every=7"), merged(folder / "LATEST", tmp_path / "merged"), evaluate(folder)
    finally:
        os.umask(before)
    modes = {path: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")}
    assert not {path for path, mode in modes.items() if mode != (0o777 if path.is_dir() else 0o666) & ~umask}
    assert len(modes) > 60 and Run(folder).weights()


@pytest.mark.parametrize("reader", [read_json, read_lines])
def test_a_runs_own_json_may_be_damaged_by_nesting(reader, tmp_path):
    (file := tmp_path / "eval.jsonl").write_text("[" * 200_000 + "]" * 200_000)
    with pytest.raises(UserError, match="not valid JSON"):
        reader(file)
