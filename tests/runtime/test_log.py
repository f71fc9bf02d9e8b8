"""What a run shows and logs: its opening, the table, progress, and wandb."""

import io
import re
import sys
from types import SimpleNamespace

import datasets
import helpers
import pytest
import torch
from helpers import compose
from resuming import SIX, cut_back

from leandpo import console
from leandpo.batching import Schedule, n_tokens
from leandpo.data.splits import DataSource, from_hub
from leandpo.model import flops
from leandpo.runtime.log import ROWS_PER_HEADER, Table, read_by_example


def test_wandb_continues_the_same_run(run, tmp_path):
    unbroken = run(*SIX, "wandb.enabled=true")
    resumed = run(*SIX, "wandb.enabled=true", cut_back(unbroken, 14, tmp_path / "cut"))
    parts = [path.name for path in resumed.folder.glob("wandb/offline-run-*")]
    assert len(parts) == 2 and len({name.rpartition("-")[2] for name in parts}) == 1


class StandInForWandb:
    url = "https://wandb.example/run"

    def __init__(self, **options):
        self.options, self.axes, self.logged = options, [], []

    def define_metric(self, name, step_metric):
        self.axes.append((name, step_metric))

    def log(self, record):  # with no step of wandb's own, which could not go back after a crash
        self.logged.append(record)

    def finish(self): ...


@pytest.mark.parametrize("is_logged_in, samples", [(True, False), (True, True), (False, False)])
def test_wandb_gets_numbers_and_text_only_if_asked(is_logged_in, samples, run, monkeypatch, capsys):
    import wandb

    runs = []
    monkeypatch.setattr(wandb, "setup", lambda: SimpleNamespace(settings=SimpleNamespace(mode="online")))
    monkeypatch.setattr(wandb, "login", lambda **_: is_logged_in)
    monkeypatch.setattr(wandb, "init", lambda **options: runs.append(StandInForWandb(**options)) or runs[0])
    done = run("wandb.enabled=true", "sample_during_eval=true", "n_examples=7", *["wandb.samples=true"] * samples)
    (sent,), printed = runs, capsys.readouterr().out
    texts = {name for record in sent.logged for name, value in record.items() if not isinstance(value, int | float)}
    assert texts == ({"policy_samples", "reference_samples"} if samples else set()) and done.read("samples.jsonl")
    assert sent.axes == [("*", "counters/examples")] and all("counters/examples" in each for each in sent.logged)
    assert sent.options["resume"] == "allow" and sent.options["settings"].console == "off"
    assert (f"go to {sent.url}" if is_logged_in else f"`wandb sync {done.folder}/wandb`") in printed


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
    header, row = table.lines(record | {"shortfall/train": 0.125}).splitlines()
    assert cells(header, row)["shortfall"] == "0.125"


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_long_task_shows_life_in_a_log_and_a_short_one_nothing(monkeypatch, capsys):
    assert sum(console.progress_of("Tokenising", "row", iter(range(4)), brief=True)) == 6
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(console, "LINE_SECONDS", 0)
    list(console.progress_of("Tokenising", "row", iter(range(2)), brief=True))
    assert re.fullmatch(r"(Tokenising: [12] rows in \d\d:\d\d\n){2}", capsys.readouterr().out)
    with console.progress_of("Training", "example", total=4000, initial=1000) as bar:
        bar.start_t -= 60
        bar.update(1000)
    assert re.match(
        r"Training: 50% \(2,000 of 4,000 examples\) in 01:0\d, about 02:\d\d left\n", capsys.readouterr().out
    )


def test_a_terminal_gets_bars_and_the_runs_own_log_none(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "stdout", terminal := Terminal())
    with console.guarded():
        console.start_run()
        console.copy_to(tmp_path)
        with console.progress_of("Outer", "row", total=1), console.progress_of("Inner", "row", total=1):
            console.tqdm.write("A \x1b[1;34mrow\x1b[0m")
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


@pytest.mark.slow
@pytest.mark.parametrize("layout", [["eval_batch_size=2"], ["n_workers=2", "trainer=FSDPTrainer"]], ids=str)
def test_each_held_out_examples_loss_is_kept_once_also_after_a_resume(layout, run, tmp_path):
    unbroken = run("eval_every=14", *layout)
    resumed = run("eval_every=14", *layout, cut_back(unbroken, 14, tmp_path / "cut"))
    records = resumed.read("by_example.jsonl")
    assert records == unbroken.read("by_example.jsonl") == list(read_by_example(resumed.folder).values())
    assert [sum(each["loss"]) / 5 for each in records] == pytest.approx(unbroken.series("loss/eval"))
    assert [len(set(each["counters/example"])) for each in records] == [5, 5, 5]
