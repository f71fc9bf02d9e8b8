"""report.py's tables and figures, against the values that training and eval.py stored."""

import math
import re
import shutil
import subprocess

import helpers
import numpy as np
import pytest
from evaluating import evaluate, samples_of, save_classifier, tables_of, write_rows
from helpers import Run
from stored_runs import RECORD, unpacked

from leandpo.errors import UserError
from leandpo.evaluation import plots, tables
from leandpo.evaluation.plots import draw as really_draw
from leandpo.evaluation.results import make_labels
from leandpo.runtime.log import read_by_example
from report import report

RULE, A, B = "reward_function=evaluating.spread", "dpo β=0.1", "dpo β=0.5"


@pytest.fixture(scope="module")
def evaluated(tmp_path_factory, tiny, pairs):
    folder = tmp_path_factory.mktemp("report")
    for name, more in {"a0": [], "a1": ["seed=1"], "b0": ["loss.beta=0.5"], "b1": ["loss.beta=0.5", "seed=1"]}.items():
        helpers.run(helpers.small_run(tiny(), pairs, folder / "cache", folder / "sweep" / name, *more))
    evaluate(folder / "sweep", RULE, "include_start=true", "temperatures=[0,1]")
    return folder / "sweep"


@pytest.fixture
def sweep(evaluated, tmp_path):
    return shutil.copytree(evaluated, tmp_path / "sweep")


def saved(sweep, group, name, examples=15, temperature=1.0):
    """[seeds, prompts]"""
    folders = sorted(sweep.glob(f"{group}?"))
    return np.array([[line[name] for line in samples_of(folder, examples, temperature)] for folder in folders])


def interval(table):
    margin = math.hypot(12.7062 * table.mean(1).std(ddof=1) / 2**0.5, 2.7764 * table.mean(0).std(ddof=1) / 5**0.5)
    return pytest.approx([table.mean(), margin], rel=1e-4, abs=1e-3)


def numbers(cell):
    return list(map(float, cell.rstrip("†").split(" ± ")))


def keep_last_row(folder, **changes):
    write_rows(folder / "eval.jsonl", [Run(folder).read("eval.jsonl")[-1] | changes])


def test_each_methods_samples_stand_side_by_side_as_text(sweep, tmp_path):
    file, lines = sweep / "b0/eval_samples/step-15_temperature-1.0.jsonl", samples_of(sweep / "b0", 15, 1.0)
    write_rows(file, [lines[0] | {"sample": "<b>bold</b> |\n# [x](y)"}, *lines[1:]])
    report([str(sweep)], tmp_path / "out", None, {})
    first, *others = (tmp_path / "out/samples.md").read_text().split("| Prompt | ")[1:]
    assert first.startswith(lines[0]["prompt"]) and len(others) == 4
    assert [row.split(" | ")[0] for row in first.strip().splitlines()[2:]] == ["| start", f"| {A}", f"| {B}"]
    assert r"| \<b\>bold\</b\> \| # \[x\](y) |" in first


def test_without_eval_py_the_samples_are_those_of_training(run, tmp_path):
    trained = run("sample_during_eval=true")
    report([str(trained.folder)], tmp_path / "out", None, {})
    last = [each for each in trained.read("samples.jsonl") if each["step"] == 15]
    row = tables.markdown([["Prompt", ""], ["dpo", last[0]["sample"]]], "").splitlines()[2]
    assert row in (tmp_path / "out/samples.md").read_text()


def test_the_start_comes_first_seeds_are_averaged_and_differences_are_paired(sweep, drawn):
    table, differences = tables_of(sweep, baseline="dpo beta=0.1")
    assert list(table) == list(drawn["frontier"]) == ["start", A, B] and list(differences) == ["start", B]
    start, a, b = saved(sweep, "a", "reward", 0), saved(sweep, "a", "reward"), saved(sweep, "b", "reward")
    assert [numbers(row["Reward"]) for row in table.values()] == list(map(interval, (start, a, b)))
    assert [numbers(row["Δ Reward"]) for row in differences.values()] == [interval(start - a), interval(b - a)]
    assert (table["start"]["KL"], table["start"]["Accuracy"][:7], table[A]["Judged"]) == ("0.00", "0.500 ±", "5")
    assert tables_of(sweep, baseline=str(sweep / "a1"))[1] == differences
    assert tables_of(*sweep.glob("*/LATEST"), baseline=str(sweep / "a1/LATEST"))[1] == differences
    ((kl, reward),) = drawn["frontier"][B]
    assert kl.by_seed == pytest.approx(saved(sweep, "b", "kl").mean(1)) and [reward.mean, reward.margin] == interval(b)
    rates = [(t, pytest.approx(saved(sweep, "b", "win", 15, t).mean())) for t in (0.0, 1.0)]
    assert [(x.mean, y.mean) for x, y in drawn["win_rate_temperature"][B]] == rates
    with pytest.raises(UserError, match=f"one of 'start', '{A}', '{B}'"):
        tables_of(sweep, baseline="dpo")


def test_only_a_difference_beyond_its_margin_is_marked(sweep):
    for folder, gain in [(sweep / "a0", 0), (sweep / "b0", 3)]:
        lines = [{"reward": 50 * n + gain + n % 2 + (n == 0) * gain / 3, "length": (n + gain) % 2} for n in range(5)]
        write_rows(folder / "eval_samples/step-15_temperature-1.0.jsonl", lines)
        keep_last_row(folder, **{name: np.mean([line[name] for line in lines]) for name in ("reward", "length")})
    row = tables_of(sweep / "a0", sweep / "b0", baseline=A)[1][B]
    assert (row["Δ Reward"], row["Δ Length"]) == ("+3.200 ± 0.555†", "+0.2 ± 1.4")


def test_values_that_are_gone_or_stale_give_a_wider_interval_or_none(sweep):
    before, records = tables_of(sweep)[0][A], Run(sweep / "a0").read("by_example.jsonl")
    write_rows(sweep / "a0/by_example.jsonl", [record | {"rewards/accuracies": [0.25] * 5} for record in records])
    shutil.rmtree(sweep / "a0/eval_samples")
    write_rows(sweep / "b0/metrics.jsonl", Run(sweep / "b0").read()[1:])  # as with do_first_eval=false
    table, differences = tables_of(sweep, baseline=B)
    assert (table[A]["Accuracy"], table["start"]["Accuracy"]) == (before["Accuracy"].split(" ± ")[0], "")
    (mean, margin), (same, wider) = numbers(before["Reward"]), numbers(table[A]["Reward"])
    assert mean == same and margin <= wider < 1.2 * margin and "±" not in str(differences[A])


@pytest.mark.parametrize(
    "ours, theirs, outcome",
    [
        ({"finished": 1, "max_new_tokens": 512}, {"finished": 1}, "| dpo β=0.5 | 1 | 15 |"),
        ({"finished": 1, "max_new_tokens": 512}, {"finished": 0.5}, "error: .* another max_new_tokens"),
        ({"prompts_hash": "0"}, {}, "error: .* another prompts_hash"),
        ({"code": "edited"}, {}, "error: .* another code"),
        ({"best_of": 2, "picked_by_hash": 0}, {"best_of": 2, "picked_by_hash": 1}, "error: .* another best_of_model"),
        ({"best_of": 2, "picked_by_hash": 0}, {}, "(?s)0.1, best of 2 .* is an upper bound"),
        ({}, {"against": "0"}, "b0 .* another opponent, so the first has no win rate"),
        ({}, {"temperature": 2.0, "max_new_tokens": 3}, "b0 .* another max_new_tokens, so the first has no win rate"),
        ({}, {"reference": "0"}, "(?s)no Δ KL.*The KLs are from different references"),
        ({}, {"checkpoint_hash": "0"}, "b0 .* is of other weights"),
        ({}, {"unusable": 3, "win_rate": None}, "b0 .* There is no win_rate"),
    ],
)
def test_results_meet_only_on_one_basis(ours, theirs, outcome, sweep, capsys):
    keep_last_row(sweep / "a0", **ours), keep_last_row(sweep / "b0", **theirs)
    try:
        tables_of(sweep / "a0", sweep / "b0", baseline=A)
    except UserError as error:
        print("error:", error)
    assert re.search(outcome.replace("|", r"\|"), capsys.readouterr().out)


def test_reward_models_are_matched_by_content(sweep, tmp_path):
    reward = save_classifier(tmp_path / "reward")
    for name, model in {"a0": reward, "a1": shutil.copytree(reward, tmp_path / "copy")}.items():
        evaluate(sweep / name, f"reward_model={model}", "include_start=true")
    assert tables_of(sweep / "a0", sweep / "a1")[0]["dpo"]["Seeds"] == "2"
    for change in (
        "reward_dtype=bfloat16",
        f"reward_model={save_classifier(tmp_path / 'copy', initializer_range=1.0)}",
    ):
        evaluate(sweep / "a1", f"reward_model={reward}", "include_start=true", change)
        with pytest.raises(UserError, match="another reward_model"):
            tables_of(sweep / "a0", sweep / "a1")


@pytest.mark.slow
def test_other_responses_to_the_same_prompts_are_another_test(sweep, run, pairs, tiny, tmp_path, capsys):
    data = shutil.copytree(pairs, tmp_path / "data")
    write_rows(data / "test.jsonl", [row | {"chosen": " yes, quite"} for row in Run(data).read("test.jsonl")])
    evaluate(other := run(f"datasets=[{data}]", "loss=ipo", f"model.name_or_path={tiny(seed=1)}").folder, RULE)
    table, differences = tables_of(sweep / "a0", other, baseline="dpo")
    assert sum(label.startswith("start (") for label in table) == 2 and "±" in differences["ipo"]["Δ Reward"]
    assert table["dpo"]["Win rate"] and table["ipo"]["Win rate"] == differences["ipo"]["Δ Accuracy"] == ""
    assert "examples are not the same in all rows" in (sweep / "report/results.md").read_text()
    evaluate(other, RULE, f"datasets=[{pairs}]")
    assert "±" in tables_of(sweep / "a0", other, baseline="dpo")[1]["ipo"]["Δ Win rate"]
    evaluate(sweep / "b0", RULE, "seed=1", "include_start=true")
    assert tables_of(sweep / "a0", sweep / "b0") and f"This row is {A}'s start" in capsys.readouterr().out


def test_pairs_that_share_a_prompt_do_not_narrow_the_interval(run, pairs, tmp_path):
    data = shutil.copytree(pairs, tmp_path / "data")
    write_rows(data / "test.jsonl", Run(data).read("test.jsonl") * 4)
    folder = run(f"datasets=[{data}]", "n_examples=7").folder
    losses = np.array(read_by_example(folder)[7]["loss"])
    expected = [losses.mean(), 2.7764 * losses.std() / 2]  # that of five
    assert len(losses) == 20 and numbers(tables_of(folder)[0]["dpo"]["Held-out loss"]) == pytest.approx(
        expected, abs=1e-3
    )
    with pytest.raises(UserError, match="no other row has a number"):
        write_rows(folder / "metrics.jsonl", Run(folder).read()[1:])
        tables_of(folder, baseline="dpo")


@pytest.mark.parametrize("n_eval", [2, 0])
def test_an_online_run_whose_samples_all_tie_is_shown_at_its_end_with_its_reward(n_eval, run):
    options = ["online.n_samples=2", "online.max_new_tokens=1", "online.reward_function=evaluating.solved"]
    row = tables_of(run(*options, f"n_eval_examples={n_eval}").folder)[0]["dpo"]
    assert (row["Examples"], row.get("Held-out reward")) == ("15", "1.000" if n_eval else None)


def test_a_stored_sweep_is_reported_as_it_was_and_its_rewards_meet_no_new_ones(tmp_path, monkeypatch):
    sweep = unpacked("6be426d", tmp_path, monkeypatch) / "sweep"
    heading, _, *rows = (
        line[2:-2].split(" | ") for line in (tmp_path / "unbroken/results.md").read_text().splitlines()
    )
    (table,) = tables_of(sweep)
    assert [[row[name] for name in heading] for row in table.values()] == rows[:3]
    keep_last_row(sweep / "loss.beta=0.1,seed=0", unscored=0)  # as today's rows have
    with pytest.raises(UserError, match="another reward_model"):
        tables_of(sweep)


@pytest.mark.slow
def test_a_stored_run_is_averaged_with_a_new_seed(stored):
    new = helpers.run([*RECORD["runs"]["lora"], "seed=1", "local_run_dir=new"])
    assert tables_of(stored / "lora", new.folder)[0]["dpo"]["Seeds"] == "2"


@pytest.mark.slow
def test_figures_are_one_column_wide_and_a_report_replaces_only_its_own_files(sweep, monkeypatch):
    assert tables_of(sweep / "a0") != tables_of(sweep / "a0", sweep / "a1")
    monkeypatch.setattr(plots, "draw", really_draw)
    monkeypatch.setattr(plots, "AXES", {"length": "$\\bad{"})
    tables_of(sweep / "a0", sweep / "a1", sweep / "b0")
    assert b"/MediaBox [ 0 0 237.6 " in (sweep / "report/frontier.pdf").read_bytes()
    monkeypatch.setattr(plots, "draw_all", lambda *_: [])
    (sweep / "report/results.tex").write_text("my own table")
    with pytest.raises(UserError, match="holds results.tex, not as a report left it"):
        tables_of(sweep / "b0")
    assert len({plots.style_of(number)["color"] for number in range(-1, 11)}) == 12


def test_labels_name_what_differs_and_stay_text():
    settings = [{"loss.name": "dpo", "loss.beta": beta, "loss.label_smoothing": 0, "lr": 1} for beta in (0.1, 1)]
    labels = make_labels([*settings, {"loss.name": "sft", "lr": 1}, {"loss.name": "sft", "lr": 2}])
    assert labels == ["dpo β=0.1", "dpo β=1", "sft lr=1", "sft lr=2"]
    adapters = [{"adapter.name": "none"}, *({"adapter.name": "lora", "adapter.r": r, "adapter.a": 1} for r in (8, 4))]
    assert make_labels(adapters)[1] == "loss adapter.name=lora adapter.r=8"
    rows = [["Run"], ["[x](y) a|b <i>\n*5%* & \\input{z}_$^~#--"]]
    assert r"| \[x\](y) a\|b \<i\> \*5%\* \& \\input{z}\_\$^\~#-- |" in tables.markdown(rows, "")
    assert tables.latex(rows, "").splitlines()[6] == (
        r"{[}x](y) a\textbar{}b \textless{}i\textgreater{} {*}5\%{*} \& \textbackslash{}input\{z\}\_\$"
        r"\textasciicircum{}\textasciitilde{}\#-{}- \\"
    )


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="no pdflatex")
@pytest.mark.parametrize("preamble", ["{article}", r"[twocolumn]{article}\usepackage{graphicx}"])
def test_the_latex_compiles_fits_the_page_and_keeps_labels_as_text(preamble, sweep, tmp_path):
    tables_of(sweep, baseline="start")
    labels = ["[a] 5% & \\input{x} #$", "*b--c <d>|", "é α=1 \"q\" 'r' ^~_`"]
    body = (tmp_path / "report/results.tex").read_text() + tables.latex([[each, "-1.0 ± 0.5†"] for each in labels], "")
    (tmp_path / "paper.tex").write_text(f"\\documentclass{preamble}\\begin{{document}}{body}\\end{{document}}")
    log = subprocess.check_output(["pdflatex", "-no-shell-escape", "-interaction=nonstopmode", "paper"], cwd=tmp_path)
    text = subprocess.check_output(["pdftotext", "-layout", "paper.pdf", "-"], cwd=tmp_path, text=True).replace(" ", "")
    assert all(each.replace(" ", "") in text for each in [*labels[:2], "−1.0", "Table 3"])
    assert b"Overfull" not in log or "graphicx" not in preamble


@pytest.mark.parametrize("write, shown", [(tables.markdown, r"\\x1b"), (tables.latex, r"\textbackslash{}x1b")])
def test_a_table_escapes_the_control_characters_in_its_labels_and_caption(write, shown):
    text = write([["Run", "Seeds"], ["dpo\x1b[2j\x07\u202e", "1"]], "by \x1b[2j")
    assert text.count(shown) == 2 and text.replace("\n", "").isprintable()
