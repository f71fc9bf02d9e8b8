"""report.py's tables and figures, against the values that training and eval.py stored."""

import json
import math
import shutil
import subprocess

import helpers
import numpy as np
import pytest
import torch
from evaluating import T_TABLE, evaluate, samples_of, standard_error, tables_of, write_rows
from helpers import Run, plain_logps, plain_model

import train
from leandpo.errors import UserError
from leandpo.evaluation import plots, tables
from leandpo.evaluation.intervals import estimate
from leandpo.runtime.metrics import BY_EXAMPLE, read_by_example

RULE = "reward_function=test_report.spread"
needs_latex = pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="no pdflatex")


def spread(prompt, responses, row):
    return [sum(map(ord, text)) % 97 + 100 * int(prompt[4]) for text in responses]


@pytest.fixture(scope="module")
def finished(tmp_path_factory, tiny, pairs):
    folder = tmp_path_factory.mktemp("report")
    for name, more in {"a0": [], "a1": ["seed=1"], "b0": ["loss.beta=0.5"], "b1": ["loss.beta=0.5", "seed=1"]}.items():
        helpers.run(helpers.small_run(tiny(), pairs, folder / "cache", folder / "sweep" / name, *more))
    evaluate(folder / "sweep", RULE, "include_start=true", "temperatures=[0,1]")
    return folder / "sweep"


@pytest.fixture
def sweep(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "sweep")


def stored(sweep, group, name, examples=15, temperature=1.0):
    """[seeds, prompts]"""
    folders = sorted(sweep.glob(f"{group}?"))
    return np.array([[line[name] for line in samples_of(folder, examples, temperature)] for folder in folders])


def margin_of(table):
    return math.hypot(T_TABLE[1] * standard_error(table.mean(1)), T_TABLE[4] * standard_error(table.mean(0)))


@pytest.mark.parametrize("trainer", ["BasicTrainer", pytest.param("TensorParallelTrainer", marks=pytest.mark.slow)])
def test_training_keeps_each_held_out_examples_loss_once(trainer, run, arguments, tiny):
    folder = run("n_examples=7", "eval_batch_size=4", "n_workers=2", f"trainer={trainer}").folder
    policy, reference, expected = plain_model(folder / "LATEST"), plain_model(tiny()), []
    for example in helpers.data_of(arguments()).eval:
        a, b = (
            (plain_logps(policy, example.prompt, each) - plain_logps(reference, example.prompt, each)).sum()
            for each in example.responses
        )
        expected.append(-torch.nn.functional.logsigmoid(0.1 * (a - b)).item())
    assert read_by_example(folder)[7]["loss"] == pytest.approx(expected, abs=1e-4) and np.std(expected) > 0.01


def test_pairs_that_share_a_prompt_do_not_narrow_the_interval(run, pairs, tmp_path):
    data = shutil.copytree(pairs, tmp_path / "data")
    write_rows(data / "test.jsonl", Run(data).read("test.jsonl") * 4)
    folders = [run(f"datasets=[{each}]", "n_examples=7").folder for each in (pairs, data)]
    once, four_times = (tables_of(folder)[0]["dpo"] for folder in folders)
    losses = read_by_example(folders[0])[7]["loss"]
    assert len(read_by_example(folders[1])[7]["loss"]) == 20 and once == four_times
    assert once["Held-out loss"] == f"{np.mean(losses):.3f} ± {T_TABLE[4] * standard_error(losses):.3f}"


@pytest.mark.slow
def test_a_record_that_cannot_be_written_or_was_cut_costs_no_run(arguments, capsys):
    def run_after(damage):
        def work(job):
            damage(job.run_dir / BY_EXAMPLE)
            train.work(job)

        return helpers.run_with(arguments("n_examples=7"), work)

    assert Run(run_after(lambda file: file.mkdir())).weights()
    assert "gets no intervals" in capsys.readouterr().out
    assert list(read_by_example(run_after(lambda file: file.write_text('{"counters/examples": 3, "lo')))) == [0, 7]


def test_the_start_comes_first_and_differences_are_paired(sweep):
    table, differences = tables_of(sweep, baseline="dpo beta=0.1")
    assert list(table) == ["start", "dpo β=0.1", "dpo β=0.5"] and list(differences) == ["start", "dpo β=0.5"]
    start, a, b = stored(sweep, "a", "reward", 0), stored(sweep, "a", "reward"), stored(sweep, "b", "reward")
    for label, rewards in zip(table, (start, a, b), strict=True):
        mean, margin = map(float, table[label]["Reward"].split(" ± "))
        assert (mean, margin) == pytest.approx((rewards.mean(), margin_of(rewards)), rel=1e-4)
        assert " ± " in table[label]["Accuracy"]
    assert (table["start"]["KL"], table["start"]["Accuracy"][:5]) == ("0.00", "0.500")
    for label, gaps in {"start": start - a, "dpo β=0.5": b - a}.items():
        mean, margin = map(float, differences[label]["Δ Reward"].rstrip("†").split(" ± "))
        assert (mean, margin) == pytest.approx((gaps.mean(), margin_of(gaps)), rel=1e-4, abs=1e-3)
    assert tables_of(sweep, baseline=str(sweep / "a1"))[1] == differences


def test_only_a_difference_beyond_its_margin_is_marked(sweep):
    for folder, gain in [(sweep / "a0", 0.0), (sweep / "b0", 3.0)]:
        lines = [line | {"reward": 50 * n + gain + n % 2} for n, line in enumerate(samples_of(folder))]
        lines[0]["reward"] += gain / 3
        lines = [line | {"length": 3 + (n + int(gain)) % 2} for n, line in enumerate(lines)]
        means = {name: np.mean([line[name] for line in lines]) for name in ("reward", "length")}
        write_rows(folder / "eval_samples/step-15_temperature-1.0.jsonl", lines)
        write_rows(folder / "eval.jsonl", [Run(folder).read("eval.jsonl")[-1] | means])
    row = tables_of(sweep / "a0", sweep / "b0", baseline="dpo β=0.1")[1]["dpo β=0.5"]
    assert (row["Δ Reward"], row["Δ Length"]) == ("+3.200 ± 0.555†", "+0.2 ± 1.4")


def test_a_baseline_that_names_no_row_lists_them_and_writes_nothing(sweep):
    with pytest.raises(UserError, match="one of 'start', 'dpo β=0.1', 'dpo β=0.5'"):
        tables_of(sweep, baseline="dpo")
    for name in ("eval.jsonl", BY_EXAMPLE):
        (sweep / "a0" / name).unlink()
    with pytest.raises(UserError, match="no other row has a number to compare with dpo"):
        tables_of(sweep / "a0", baseline="dpo")
    assert not (sweep.parent / "report").exists() and not (sweep / "report").exists()


def test_what_an_older_folder_lacks_gets_a_wider_interval_or_none(sweep, capsys):
    before = tables_of(sweep)[0]["dpo β=0.1"]
    (sweep / "a0" / BY_EXAMPLE).unlink()
    shutil.rmtree(sweep / "a0/eval_samples")
    rows = Run(sweep / "a0").read("eval.jsonl")
    write_rows(sweep / "a0/eval.jsonl", [{key: row[key] for key in row if "_margin" not in key} for row in rows])
    table, differences = tables_of(sweep, baseline="dpo β=0.5")
    assert table["dpo β=0.1"]["Accuracy"] == before["Accuracy"].split(" ± ")[0]
    (mean, margin), (same, wider) = (map(float, row["Reward"].split(" ± ")) for row in (before, table["dpo β=0.1"]))
    assert mean == same and margin <= wider < 1.2 * margin
    assert not any("±" in cell or "†" in cell for cell in differences["dpo β=0.1"].values())
    assert "dpo β=0.1 have no ±" in capsys.readouterr().out


def test_values_from_another_evaluation_are_not_used(sweep):
    records = [record | {"rewards/accuracies": [0.25] * 5} for record in Run(sweep / "a0").read(BY_EXAMPLE)]
    write_rows(sweep / "a0" / BY_EXAMPLE, records)
    assert "±" not in tables_of(sweep)[0]["dpo β=0.1"]["Accuracy"]


@pytest.mark.slow
def test_each_start_model_has_its_row_and_other_data_is_not_compared(run, tiny, pairs, tmp_path, capsys):
    data = shutil.copytree(pairs, tmp_path / "data")
    write_rows(data / "test.jsonl", Run(data).read("test.jsonl")[1:])
    changes = [[], ["loss=simpo"], [f"model.name_or_path={tiny(seed=1)}", f"datasets=[{data}]", "loss=ipo"]]
    table, differences = tables_of(*(run("n_examples=7", *each).folder for each in changes), baseline="dpo")
    (start,) = (label for label in table if label.startswith("start"))  # DPO and SimPO agree on nothing at theirs
    assert tiny(seed=1).name in start and table[start]["Held-out loss"] == "25.000"
    assert differences["ipo"]["Δ Accuracy"] == "" and "±" in differences["simpo"]["Δ Accuracy"]
    printed = capsys.readouterr().out
    assert "the same held-out examples" in printed and "differ before training" in printed


def test_other_responses_to_the_same_prompts_are_another_test(sweep, run, pairs, tmp_path, capsys):
    data = shutil.copytree(pairs, tmp_path / "data")
    write_rows(data / "test.jsonl", [row | {"chosen": " yes, quite"} for row in Run(data).read("test.jsonl")])
    other = run(f"datasets=[{data}]", "loss=ipo").folder
    evaluate(other, RULE)
    table, differences = tables_of(sweep / "a0", other, baseline="dpo")
    assert table["dpo"]["Win rate"].startswith(f"{stored(sweep, 'a', 'win')[0].mean():.3f}")
    assert table["ipo"]["Win rate"] == differences["ipo"]["Δ Win rate"] == differences["ipo"]["Δ Accuracy"] == ""
    assert "±" in differences["ipo"]["Δ Reward"] and "other chosen responses" in capsys.readouterr().out
    evaluate(other, RULE, f"datasets=[{pairs}]")
    assert "±" in tables_of(sweep / "a0", other, baseline="dpo")[1]["ipo"]["Δ Win rate"]


def test_kls_from_other_references_have_no_difference(sweep, tiny, capsys):
    evaluate(sweep / "b0", RULE, f"reference={tiny(seed=1)}", "include_start=true")
    table, differences = tables_of(sweep / "a0", sweep / "b0", baseline="start")
    assert differences["dpo β=0.1"]["Δ KL"].rstrip("†") == "+" + table["dpo β=0.1"]["KL"]
    assert differences["dpo β=0.5"]["Δ KL"] == ""
    assert "The KLs are from different references" in (sweep / "report/results.tex").read_text()
    assert "This row is the start of dpo β=0.1" in capsys.readouterr().out


def test_the_start_has_no_accuracy_that_a_run_did_not_confirm(sweep):
    write_rows(sweep / "b0/metrics.jsonl", Run(sweep / "b0").read()[1:])  # as with do_first_eval=false
    assert tables_of(sweep / "a0", sweep / "b0")[0]["start"]["Accuracy"] == ""


def test_the_figures_show_last_checkpoints_and_win_rates(sweep, drawn, capsys):
    tables_of(sweep)
    frontier = drawn["Reward", plots.KL_AXIS, True]
    (kl,), (reward,) = frontier["dpo β=0.5"]
    assert list(frontier) == ["start", "dpo β=0.1", "dpo β=0.5"]
    assert kl.by_seed == pytest.approx(stored(sweep, "b", "kl").mean(1))
    assert reward.margin == pytest.approx(margin_of(stored(sweep, "b", "reward")), rel=1e-4)
    (length,), (rate,) = drawn["Win rate", "Sample length, tokens", True]["dpo β=0.5"]
    assert (length.mean, rate.mean) == pytest.approx([stored(sweep, "b", name).mean() for name in ("length", "win")])

    temperatures, rates = drawn["Win rate", "Sampling temperature", True]["dpo β=0.5"]
    assert [each.mean for each in temperatures] == [0, 1]
    assert [each.mean for each in rates] == pytest.approx([stored(sweep, "b", "win", 15, t).mean() for t in (0.0, 1.0)])
    evaluate(sweep / "b0", RULE, "temperatures=[0]", "max_new_tokens=3")
    tables_of(sweep)
    assert "dpo β=0.5" not in drawn["Win rate", "Sampling temperature", True]
    printed = capsys.readouterr().out
    assert "at temperature 0 is left out" in printed and "β=0.5: not all of its seeds have a win rate at" in printed


def test_a_judge_that_likes_length_shows_in_the_win_rate_by_length(sweep, drawn):
    gaps = [-9, -7, -3, -1, 1, 3, 7, 9]
    lines = [{"sample": "x" * (10 + gap), "against": "x" * 10, "win": float(gap > 0)} for gap in gaps]
    write_rows(sweep / "a0/eval_samples/step-15_temperature-1.0.jsonl", lines)
    write_rows(sweep / "a0/eval.jsonl", [Run(sweep / "a0").read("eval.jsonl")[-1] | {"win_rate": 0.5, "n_prompts": 8}])
    tables_of(sweep / "a0")
    xs, ys = drawn["Win rate", plots.WIN_RATE_AXES["length"][1], True]["dpo"]
    assert [(x.mean, y.mean) for x, y in zip(xs, ys, strict=True)] == [(-8, 0), (-2, 0), (2, 1), (8, 1)]
    assert ys[0].margin == estimate([0.0, 0.0], is_rate=True).margin


def test_the_table_shows_the_share_that_finished_and_no_win_rate_of_too_few_verdicts(sweep, capsys):
    *_, row = Run(sweep / "a0").read("eval.jsonl")
    write_rows(sweep / "a0/eval.jsonl", [row | {"finished": 0.4, "unusable": 3}])
    table = tables_of(sweep / "a0", sweep / "b0")[0]
    assert (table["dpo β=0.1"]["Finished"], table["dpo β=0.1"]["Win rate"]) == ("0.40", "")
    assert "3 of its verdicts are unusable" in capsys.readouterr().out


def test_limits_that_cut_nothing_may_differ_but_a_corrected_reward_meets_no_older_one(sweep):
    def report(ours, theirs):
        write_rows(sweep / "a0/eval.jsonl", [row | ours])
        write_rows(sweep / "a1/eval.jsonl", [row | theirs])
        return tables_of(sweep / "a0", sweep / "a1")[0]["dpo"]["Seeds"]

    *_, row = Run(sweep / "a0").read("eval.jsonl")
    del row["corrected"], row["checkpoint_hash"]
    assert report({"finished": 1, "max_new_tokens": 512}, {"finished": 1}) == report({"corrected": False}, {}) == "2"
    with pytest.raises(UserError, match="another max_new_tokens"):
        report({"finished": 1, "max_new_tokens": 512}, {"finished": 0.5})
    with pytest.raises(UserError, match="another reward_model"):
        report({"corrected": True}, {})


@pytest.mark.parametrize("n_eval", [2, 0])
def test_an_online_run_whose_samples_all_tie_is_shown_at_its_end_with_its_reward(n_eval, run):
    options = ["online.n_samples=2", "online.max_new_tokens=1", "online.reward_function=test_report.solved"]
    row = tables_of(run(*options, f"n_eval_examples={n_eval}").folder)[0]["dpo"]
    assert (row["Examples"], row.get("Held-out reward")) == ("15", "1.000" if n_eval else None)


def solved(prompt, responses, row):
    return [1] * len(responses)


def test_a_report_replaces_only_its_own_files(sweep):
    assert tables_of(sweep / "a0") != tables_of(sweep / "a0", sweep / "a1")
    (sweep / "report/results.tex").write_text("my own table")
    before = (sweep / "report/results.md").read_text()
    with pytest.raises(UserError, match="holds results.tex, not as a report left it"):
        tables_of(sweep / "b0")
    assert [(sweep / f"report/results.{kind}").read_text() for kind in ("tex", "md")] == ["my own table", before]


def test_eleven_runs_and_their_start_share_no_colour():
    assert len({plots.style_of(number)["color"] for number in range(plots.START_STYLE, 11)}) == 12


def compiled(folder, latex, preamble):
    (folder / "paper.tex").write_text(f"{preamble}\n\\begin{{document}}\n{latex}\\end{{document}}\n", encoding="utf-8")
    command = ["pdflatex", "-no-shell-escape", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    log = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", check=True).stdout
    return log, subprocess.check_output(["pdftotext", "-layout", "paper.pdf", "-"], cwd=folder, text=True)


@needs_latex
@pytest.mark.parametrize("options", ["", pytest.param("twocolumn", marks=pytest.mark.slow)])
def test_the_latex_compiles_and_fits_the_page(options, sweep, tmp_path):
    table, _ = tables_of(sweep, baseline="start")
    preamble = rf"\documentclass[{options}]{{article}}\usepackage{{graphicx}}"
    log, text = compiled(tmp_path, (tmp_path / "report/results.tex").read_text(), preamble)
    assert "Overfull" not in log and "Table 2" in text and table["start"]["Reward"].split()[0] in text


@needs_latex
def test_any_label_compiles_with_no_package_and_stays_text(tmp_path):
    latin = map(chr, range(0xA1, 0x180))
    labels = [
        "[a] 5% & \\input{x} #$",
        "*b--c <d>|",
        "α=1 天 🔧",
        "\"q\" 'r' ^~_`",
        *latin,
    ]
    rows = [["Run", "Δ"], *([label, "-1.0 ± 0.5†"] for label in labels[:4])]
    _, text = compiled(tmp_path, tables.latex(rows, " ".join(labels)), r"\documentclass{article}")
    for shown in ["[a] 5% & \\input{x} #$", "*b--c <d>|", "[U+5929] [U+1F527]", "−1.0"]:
        assert shown.replace(" ", "") in text.replace(" ", ""), json.dumps(text)
