"""What a run shows: its opening, the warm-up, the table, progress and utilisation; and the scripts' help."""

import io
import re
import sys

import datasets
import helpers
import pytest
import torch
from helpers import ROOT, compose
from scripts import Script
from transformers import TrainingArguments, get_scheduler

import trainers
from leandpo import progress
from leandpo.batching import Schedule, n_tokens
from leandpo.data.splits import DataSource, from_hub
from leandpo.errors import UserError
from leandpo.model import flops
from leandpo.optimizers import count_warmup, learning_rate
from leandpo.runtime import console, metrics
from leandpo.runtime.checks import check_config
from leandpo.runtime.metrics import ROWS_PER_HEADER, Table

# ---- The warm-up


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_a_ratio_gives_transformers_warm_up_and_its_rates_after_that(schedule):
    for ratio, n_updates in [(0.1, 478), (0.1, 470), (0.07, 100), (0.03, 5), (0, 9)]:
        config = compose([f"warmup_steps={ratio}", f"lr_schedule={schedule}", "lr=1"])
        n_warmup = TrainingArguments.get_warmup_steps(type("Arguments", (), {"warmup_steps": ratio}), n_updates)
        optimizer = torch.optim.SGD([torch.ones(1)], lr=1)
        (factor,) = get_scheduler(schedule, optimizer, n_warmup, n_updates).lr_lambdas
        assert count_warmup(config, n_updates) == n_warmup
        rates = [learning_rate(config, update, n_updates) for update in range(n_updates)]
        assert rates[n_warmup:] == pytest.approx(list(map(factor, range(n_warmup, n_updates))))
        assert rates[:n_warmup] == pytest.approx([(k + 1) / (n_warmup + 1) for k in range(n_warmup)])


@pytest.mark.parametrize("steps", ["1.5", "-0.1", "half", "true"])
def test_a_warm_up_is_a_count_or_a_share(steps):
    with pytest.raises(UserError, match="warmup_steps"):
        check_config(compose([f"warmup_steps={steps}"]))


def test_the_default_warm_up_fits_the_run_and_a_given_one_is_obeyed():
    lengths = (1, 25, 1499, 10**5)
    assert [count_warmup(compose([]), n_updates) for n_updates in lengths] == [0, 2, 149, 150]
    for steps in (0, 1, 150):
        config = compose(["experiment=zephyr_dpo", f"warmup_steps={steps}"])
        assert {count_warmup(config, n_updates) for n_updates in lengths} == {steps}


class StepsTwice(trainers.BasicTrainer):
    def update(self, batch, caught_signals=()):
        return super().update(batch, caught_signals) or super().update(batch, caught_signals)


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_a_schedule_is_never_followed_past_its_end(schedule, run, tmp_path):
    with pytest.raises(UserError, match="ends after 3 updates"):
        run(f"lr_schedule={schedule}", "trainer._target_=test_terminal.StepsTwice")
    rates = helpers.Run(tmp_path / "run0").series("lr")
    assert len(rates) == 3 and rates == sorted(rates, reverse=True) and rates[-1] > 0


# ---- A whole run


def cells(header, row):
    """By title. Each value has to end where its title does."""
    ends = {found[0]: found.end() for found in re.finditer(r"chosen logp|mem GB|\S+", header)}
    values = {found.end(): found[0] for found in re.finditer(r"\S+", row[5:].rjust(len(row)))}
    assert set(values) <= set(ends.values())
    return {title: values[end] for title, end in ends.items() if end in values}


def test_a_log_opens_with_the_run_and_goes_on_in_aligned_rows(run, arguments, tiny, capsys):
    options = ["adapter=lora", "n_epochs=2", "n_examples=20", "warmup_steps=3", "minimum_log_interval_secs=0"]
    tiny()  # whose first use saves the model, with a bar
    capsys.readouterr()
    done = run(*options)
    out, err = capsys.readouterr()
    train = helpers.data_of(arguments()).train
    tokens = sum(n_tokens(train[index]) for batch in Schedule.of(compose(arguments(*options)), 15) for index in batch)
    assert (
        "Workers: 1 x CPU, computing in float32.\n"
        f"Updates: 4 at batch size 7, on 20 examples and {tokens:,} tokens.\n"
        "Learning rate: 0.02 for SGD, constant after a warm-up of 3 updates.\n"
        f"Trained parameters: {sum(map(torch.numel, done.weights().values())):,}, with adapter=lora.\n"
        "Reference: 100% (20 of 20 examples) in "
    ) in out
    assert not re.search("[\r\x1b█]", out + err)
    header, *rows = [line for line in out.splitlines() if line.startswith(("train ", "eval ", "     update"))]
    assert len(header) <= 80 and [row.split()[0] for row in rows] == ["eval", *["train"] * 4, "eval"]
    for row, record in zip(rows[1:5], done.read()[1:], strict=False):
        shown = cells(header, row)
        assert int(shown["update"]) == record["counters/updates"]
        names = {"loss": "loss/train", "chosen logp": "logps_train/chosen", "lr": "lr", "grad": "grad_norm"}
        for title, name in names.items():
            assert float(shown[title]) == pytest.approx(record[name], rel=0.01)
        assert float(shown["mem GB"]) == pytest.approx(record["peak_memory_gb"], abs=0.051)
    assert float(cells(header, rows[-1])["loss"]) == pytest.approx(done.series("loss/eval")[-1], abs=1e-4)


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_reward_model_counts_no_head_that_it_does_not_run(is_tied, run, arguments, tiny, capsys):
    model = tiny(tie_word_embeddings=is_tied)
    options = [f"model.name_or_path={model}", "batch_size=15", "n_eval_examples=0", "debug=true"]
    (record,) = run("loss=reward_model", *options).read()
    # The embeddings, two blocks of 9,216 weights in matrices and 64 in norms, and the last norm.
    assert f"Trained parameters: {289 * 32 + 2 * 9280 + 32:,}, and 32 in the loss." in capsys.readouterr().out
    forward = flops.Flops(2 * 2 * 9216, 4 * 32 * 2, 0).forward(helpers.data_of(arguments(*options)).train)
    assert record["tflops_per_second"] * 1e12 == pytest.approx(3 * forward * record["examples_per_second"] / 15)


# ---- The table


@pytest.mark.parametrize("value", [0, 3e-9, -4e-4, 0.5, -99.9999, 1234.567, -98765.4, 3.2e7, -1e30])
def test_a_value_of_any_size_keeps_to_its_column_and_its_sign(value):
    names = {"loss": "loss/train", "margin": "rewards_train/margins", "chosen logp": "logps_train/chosen"}
    shown = cells(*Table().lines({"counters/updates": 123456, **dict.fromkeys(names.values(), value)}).splitlines())
    assert [float(shown[title]) for title in names] == pytest.approx([value] * 3, rel=0.07, abs=0)


def test_the_header_comes_again_and_follows_the_metrics(monkeypatch):
    table, record = Table(), {"counters/updates": 1, "loss/train": 1.0}
    texts = [table.lines(record) for _ in range(ROWS_PER_HEADER + 1)]
    assert [n for n, text in enumerate(texts) if "loss" in text] == [0, ROWS_PER_HEADER] and "acc" not in texts[0]
    online = {"reward/train": 0.25, "kl/train": 2.0, "length/train": 9.0, "ties/train": 1.0, "finished/train": 0.5}
    header, row = table.lines(record | online | {"logps_train/chosen": -3.0}).splitlines()
    assert len(header) <= 80 and (cells(header, row)["reward"], cells(header, row)["kl"]) == ("0.250", "2.000")
    assert cells(header, row)["done"] == "0.50"
    assert "loss" not in cells(header, table.lines({"counters/updates": 2, **online}))  # all samples tied
    assert cells(header, table.lines(record | online | {"ties/train": 1 / 256}))["ties"] == "0.00"
    monkeypatch.setattr(metrics, "SHOWN", ("shortfall",))
    header, row = table.lines(record | {"shortfall/train": 0.125}).splitlines()
    assert cells(header, row)["shortfall"] == "0.125"


# ---- Progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_long_task_shows_life_in_a_log_and_a_short_one_nothing(monkeypatch, capsys):
    assert sum(progress.progress_of("Tokenising", "row", iter(range(4)), brief=True)) == 6
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(progress, "LINE_SECONDS", 0)
    list(progress.progress_of("Tokenising", "row", iter(range(2)), brief=True))
    assert re.fullmatch(r"(Tokenising: [12] rows in \d\d:\d\d\n){2}", capsys.readouterr().out)
    with progress.progress_of("Training", "example", total=4000, initial=1000) as bar:
        bar.start_t -= 60
        bar.update(1000)
    assert re.match(
        r"Training: 50% \(2,000 of 4,000 examples\) in 01:0\d, about 02:\d\d left\n", capsys.readouterr().out
    )


def test_a_terminal_gets_bars_and_the_runs_own_log_none(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "stdout", terminal := Terminal())
    with console.guarded():
        console.copy_to(tmp_path)
        with progress.progress_of("Outer", "row", total=1), progress.progress_of("Inner", "row", total=1):
            progress.tqdm.write("A \x1b[1;34mrow\x1b[0m")
    assert "\rOuter:   0%|" in terminal.getvalue() and console.CURSOR_UP in terminal.getvalue()
    assert (tmp_path / console.FILE).read_text() == "A row\n"


def test_a_line_reaches_a_file_at_once(monkeypatch, tmp_path):
    with open(tmp_path / "log", "w") as file:
        monkeypatch.setattr(sys, "stdout", file)
        with console.guarded():
            print("A row")
            assert (tmp_path / "log").read_text() == "A row\n"


def test_the_datasets_library_draws_no_bar_into_a_log(pairs, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    datasets.enable_progress_bars()
    assert set(from_hub(DataSource(path=str(pairs)), str(tmp_path))) == {"train", "test"}
    assert "\r" not in "".join(capsys.readouterr())


# ---- Help


@pytest.mark.parametrize("script", sorted(path.name for path in ROOT.glob("*.py") if "__main__" in path.read_text()))
def test_help_has_an_example(script):
    done = Script(["--help"], script).wait()
    assert done.status == 0 and f"\n    python {script} " in done.out
    assert script != "train.py" or all(word in done.out for word in ["zephyr_dpo", "FSDPTrainer", "warmup_steps"])
