"""eval.py, against the plain forward pass and what training stored."""

import itertools
import json
import math
import shutil
from pathlib import Path
from statistics import fmean, stdev

import helpers
import pytest
import torch
from evaluating import evaluate, pairs_from, plain_scores, samples_of, save_classifier, tables_of, write_rows
from helpers import Run, compose, plain_model, tiny_tokenizer
from peft import LoraConfig, get_peft_model
from stored_runs import merged, unpacked, without_own_ids
from transformers import AutoModelForCausalLM

import eval as eval_script
from leandpo.errors import UserError
from leandpo.evaluation import policies
from leandpo.model import adapters

LENGTH, SPREAD = "reward_function=evaluating.length", "reward_function=evaluating.spread"


def evaluate_model(name, data, output, *overrides):
    named = [f"model.name_or_path={name}", f"datasets=[{data}]", f"output={output}"]
    eval_script.evaluate(compose([*named, "max_new_tokens=6", *overrides], "eval"))
    return Run(output).read("eval.jsonl")


def asked(folder, examples=15):
    return [line["prompt"] for line in samples_of(folder, examples)]


@pytest.mark.parametrize("setting", ["loss=dpo", "loss=sft", "adapter=lora", "adapter=qlora"])
def test_the_kl_of_a_checkpoint_equals_the_plain_forward(setting, run, tiny):
    folder, reference = run(setting).folder, plain_model(tiny())
    start, last = evaluate(folder, "include_start=true", "temperatures=[0]", "n_prompts=2")
    assert (start["examples"], start["kl"], last["examples"], last["reward"]) == (0, 0, 15, None)
    if setting == "adapter=qlora":  # the reference is the rounded base
        adapters.merge_adapter(policy := plain_model(tiny()), folder / "LATEST")
        for block in reference.requires_grad_(False).model.layers:
            adapters.quantize(block, torch.float32)
    else:
        policy = AutoModelForCausalLM.from_pretrained(folder / "LATEST")
    for line in samples_of(folder, temperature=0.0):
        prompt = torch.tensor([tiny_tokenizer().encode(line["prompt"])])
        tokens = policy.generate(prompt, do_sample=False, max_new_tokens=6, eos_token_id=0, pad_token_id=0)
        p, q = (model(tokens).logits[0, prompt.shape[1] - 1 : -1].log_softmax(1) for model in (policy, reference))
        assert line["kl"] == pytest.approx((p.exp() * (p - q)).sum().item(), rel=2e-3, abs=2e-6)
        assert line["length"] == len(p) and line["kl"] > 2e-5


def test_results_are_the_means_of_the_saved_samples(trained, reward_model, pairs):
    rows = evaluate(trained, f"reward_model={reward_model}", "temperatures=[1,0.5]", "max_new_tokens=null")
    assert [(row["examples"], row["temperature"]) for row in rows] == [(14, 0.5), (14, 1), (15, 0.5), (15, 1)]
    lines, chosen = samples_of(trained), {row["prompt"]: row["chosen"] for row in Run(pairs).read("test.jsonl")}
    assert {line["prompt"]: line["against"] for line in lines} == chosen
    assert max(len(tiny_tokenizer().encode(line["prompt"])) + line["length"] for line in lines) == 64  # as the run's
    texts = [line["prompt"] + line[side] for side in ("sample", "against") for line in lines]
    ours, theirs = plain_scores(reward_model, texts).view(2, 5).double()
    expected = {name: [line[name] for line in lines] for name in ("kl", "length")}
    for name, values in (expected | {"reward": ours.tolist(), "win_rate": (ours > theirs).tolist()}).items():
        found = rows[-1][name], rows[-1][f"{name}_stderr"]
        assert found == pytest.approx((fmean(values), stdev(values) / 5**0.5), abs=1e-5)


def test_a_model_against_itself_has_no_kl_and_wins_half(trained, reward_model, tmp_path):
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"Prompt": f"the cat {n}"} for n in range(200)])
    twin = shutil.copytree(trained / "LATEST", tmp_path / "twin")
    (twin / "config.json").write_text((twin / "config.json").read_text() + " ")  # so that it is loaded on its own
    itself = [f"against={trained}", f"reference={twin}", f"datasets=[{prompts}]", "batch_size=200"]
    evaluate(trained / "LATEST", f"reward_model={reward_model}", *itself)
    (row,) = Run(trained).read("eval.jsonl")
    assert (row["kl"], row["n_prompts"], row["ties"]) == (0, 200, 0)
    assert abs(row["win_rate"] - 0.5) < row["win_rate_margin"] < 0.075


def test_a_sample_has_room_for_the_chosen_reply_and_an_opponent_has_as_much(run, trained, tiny, tmp_path, monkeypatch):
    reply = " a" * 600
    for split in ("train", "test"):
        write_rows(tmp_path / f"{split}.jsonl", [{"prompt": split, "chosen": reply, "rejected": " no"}])
    folder, tokens = run(f"datasets=[{tmp_path}]", "max_length=null").folder, [*tiny_tokenizer().encode(reply), 0]
    monkeypatch.setattr(policies, "_generate", lambda batch, *_, **__: [tokens[:room] for room, *_ in batch])
    (row,) = evaluate(folder, *(options := ["max_new_tokens=null", LENGTH]))
    assert (row["win_rate"], row["finished"], row["max_new_tokens"]) == (0.5, 1, 601)
    assert pairs_from(tmp_path / "pairs", f"run={folder}", *options, "pairs=list")[0]["responses"] == [reply] * 4
    data = write_rows(tmp_path / "new.jsonl", [{"prompt": "new"}])
    (row,) = evaluate_model(tiny(), data, tmp_path / "out", f"against={trained}", *options)
    assert (row["win_rate"], row["length"]) == (0.5, 512)


def test_the_best_of_n_is_the_best_of_the_first_n_by_the_reward_or_by_another_model(trained, reward_model):
    def lines_of(n):
        return Run(trained).read(f"eval_samples/step-15_temperature-1.0_best-of-{n}.jsonl")

    model, last = f"reward_model={reward_model}", "last_only=true"
    (plain,) = evaluate(trained, model, last)
    rows = evaluate(trained, model, last, "best_of=[8,1,3]", "temperatures=[0,1]")  # greedy leaves nothing to pick
    assert [row["best_of"] for row in rows] == [1, 1, 3, 8] and rows[1] == plain
    for one, three, eight in zip(samples_of(trained), lines_of(3), by_the_model := lines_of(8), strict=True):
        assert [one["reward"]] == three["rewards"][:1] and three["rewards"] == eight["rewards"][:3]
        score = plain_scores(reward_model, [eight["prompt"] + eight["sample"]]).item()
        assert eight["reward"] == max(eight["rewards"]) == pytest.approx(score, abs=1e-5)
    start, *_ = evaluate(trained, SPREAD, last, "best_of=8", f"best_of_model={reward_model}", "include_start=true")
    assert [line["sample"] for line in lines_of(8)] == [line["sample"] for line in by_the_model]
    assert any(line["reward"] < max(line["rewards"]) for line in lines_of(8))
    assert start["kl"] == pytest.approx(math.log(8) - 7 / 8)


def test_texts_that_are_too_long_for_a_reward_model_give_no_figure(trained, tmp_path, capsys):
    short = save_classifier(tmp_path / "short", max_position_embeddings=24)
    rows = [{"prompt": f"{n}" + " a" * 40 * (n < 2), "chosen": " yes", "rejected": " no"} for n in range(40)]
    few, many = (f"datasets=[{write_rows(tmp_path / f'{n}.jsonl', rows[:n])}]" for n in (40, 20))
    (row,) = evaluate(trained, *(options := ["last_only=true", "max_new_tokens=2"]), few, f"reward_model={short}")
    whole = [line["prompt"] + line["sample"] for line in samples_of(trained) if len(line["prompt"]) < 3]
    assert (row["unscored"], row["unusable"]) == (2, 2) and row["win_rate"] is not None
    assert row["reward"] == pytest.approx(plain_scores(short, whole).mean().item(), abs=1e-5)
    (row,) = evaluate(trained, *options, many, f"reward_model={short}")
    assert row["reward"] is row["win_rate"] is None and "There is no reward: for over 5%" in capsys.readouterr().out
    _, best = evaluate(trained, *options, many, LENGTH, f"best_of_model={short}", "best_of=[1,2]")
    assert best["reward"] is best["kl"] is best["win_rate"] is None

    options = [f"run={trained}", f"reward_model={short}", "max_new_tokens=2", "+sources.a.holdout=0", "datasets=[a]"]
    made = pairs_from(tmp_path / "few", *options, f"+sources.a.path={tmp_path / '40.jsonl'}")
    assert max(len(row["prompt"]) for row in made) == 2 and "8 samples that are too long" in capsys.readouterr().out
    with pytest.raises(UserError, match="8 of 80 samples are too long"):
        pairs_from(tmp_path / "many", *options, f"+sources.a.path={tmp_path / '20.jsonl'}")


def test_finished_work_is_not_repeated_and_nothing_stale_is_read(trained, reward_model, no_weights, monkeypatch):
    first = evaluate(trained, f"reward_model={reward_model}")
    shutil.copy(trained / "step-14/model.safetensors", trained / "LATEST/model.safetensors")
    (trained / "LATEST/checksums.json").unlink()
    longer = evaluate(trained, "max_new_tokens=7", "last_only=true")
    assert longer[0] == first[0] and longer[1]["length"] > 6
    no_weights()
    again, replaced = evaluate(trained, f"reward_model={reward_model}", "batch_size=2")
    assert again == first[0] == replaced | {"examples": 14, "checkpoint_hash": again["checkpoint_hash"]}
    monkeypatch.setattr(policies, "EDITS", ["of the forward pass"])
    with pytest.raises(helpers.WeightsLoaded):
        evaluate(trained)


@pytest.mark.parametrize("owner, step", [(policies, "check_base"), (policies.Policy, "sample")])
def test_a_checkpoint_may_be_deleted_at_any_moment(owner, step, trained, monkeypatch):
    def deleting(*arguments):
        shutil.rmtree(trained / "step-14", ignore_errors=True)
        return original(*arguments)

    original = getattr(owner, step)
    monkeypatch.setattr(owner, step, deleting)
    assert [row["examples"] for row in evaluate(trained)] == [15]


def test_all_checkpoints_share_a_tokenizer(trained):
    options = compose([f"run={trained}", "include_start=true"], "eval")
    plan = eval_script.Evaluator(options, None).plan(*policies.named_runs(options))
    assert len({id(policy.tokenizer) for policy in [*plan.policies.values(), plan.reference]}) == 1


def test_the_prompts_are_those_that_training_held_out(run, arguments, pairs, tmp_path):
    file = shutil.copy(pairs / "train.jsonl", tmp_path)
    data = ["datasets=[mine]", f"+sources.mine={{path: {file}, holdout: 0.3}}", "n_examples=2"]
    evaluate(folder := run(*data).folder)
    held_out = [tiny_tokenizer().decode(example.prompt) for example in helpers.data_of(arguments(*data)).eval]
    assert asked(folder, 2) == held_out and 1 < len(held_out) < 10
    with pytest.raises(UserError, match="held out nothing"):
        evaluate(run(*data, "n_eval_examples=0").folder)
    write_rows(Path(file), [row for row in Run(pairs).read("train.jsonl") if row["prompt"] != held_out[0]])
    with pytest.raises(UserError, match="no longer has 1 of its held-out prompts"):
        evaluate(folder, LENGTH)


def test_no_model_is_asked_what_it_or_a_run_before_it_trained_on(trained, run, pairs, tiny, tmp_path):
    def asked_of(model, *options):
        evaluate_model(model, mixed, output := tmp_path / f"results{next(numbers)}", LENGTH, *options)
        return set(asked(output, 0))

    numbers, new = itertools.count(), [{"prompt": f"new {n}", "chosen": " a", "rejected": " b"} for n in range(4)]
    mixed, unseen = write_rows(tmp_path / "a.jsonl", Run(pairs).read("train.jsonl") + new), {r["prompt"] for r in new}
    evaluate(trained, f"datasets=[{mixed}]")
    assert set(asked(trained)) == asked_of(trained / "LATEST") == unseen
    assert asked_of(shutil.copytree(trained / "LATEST", tmp_path / "a/copy")) == unseen
    assert asked_of(tiny(), f"against={trained}/step-14") == unseen
    data = write_rows(tmp_path / "second.jsonl", new[:1])
    for key in ("model.archive", "resume_from"):
        second = run(f"{key}={trained}/LATEST", f"datasets=[{data}]", "n_eval_examples=0").folder
        assert asked_of(second / "LATEST") == unseen - {"new 0"}, key
    options = [f"model.name_or_path={trained}/LATEST", "datasets=[a]", f"+sources.a={{path: {mixed}, holdout: 0.9}}"]
    pairs_from(tmp_path / "pairs", *options, "pairs=list")
    assert {row["prompt"] for row in Run(tmp_path / "pairs").read("test.jsonl")} <= unseen


@pytest.mark.parametrize("is_ours", [True, False], ids=["our adapter", "peft's adapter on our model"])
def test_a_merged_model_knows_its_training_prompts_once_its_run_is_gone(is_ours, run, pairs, tmp_path):
    folder = run("adapter=lora" if is_ours else "adapter=none").folder
    adapter = folder / "LATEST"
    if not is_ours:
        get_peft_model(plain_model(adapter), LoraConfig(r=2)).save_pretrained(adapter := tmp_path / "peft")
    merged(adapter, model := tmp_path / "merged")
    shutil.rmtree(folder)
    rows = Run(pairs).read("train.jsonl")[:3] + [{"prompt": "new", "chosen": " a", "rejected": " b"}]
    (data := tmp_path / "second").mkdir()
    write_rows(data / "train.jsonl", Run(pairs).read("test.jsonl"))
    evaluate_model(model, write_rows(data / "test.jsonl", rows), tmp_path / "results")
    assert asked(tmp_path / "results", 0) == ["new"]
    assert len(run(f"model.archive={model}", f"datasets=[{data}]").read("by_example.jsonl")[0]["loss"]) == 1


def test_a_merged_model_inside_its_run_is_a_model_and_no_checkpoint(run):
    folder = run("adapter=lora").folder
    merged(folder / "LATEST", model := folder / "merged")
    (row,) = evaluate(folder, LENGTH, f"against={model}", "last_only=true", "temperatures=[0]")
    assert row["ties"] == row["n_prompts"] == 5
    with pytest.raises(UserError, match="give model.name_or_path="):
        evaluate(model)
    with pytest.raises(UserError, match="is not a checkpoint"):
        run("adapter=lora", f"resume_from={model}")


def test_an_earlier_run_without_a_record_of_its_prompts_is_named_until_it_has_one(run, pairs, tmp_path, capsys):
    first, new = run().folder, Run(pairs).read("test.jsonl")
    record = (first / "held_out.jsonl").rename(tmp_path / "record")
    options = [f"datasets=[{write_rows(tmp_path / 'a.jsonl', new[:1])}]", "n_eval_examples=0", "adapter=lora"]
    second = run(f"model.archive={without_own_ids(first / 'LATEST')}", *options).folder / "LATEST"
    merged(second, tmp_path / "merged")
    data = write_rows(tmp_path / "b.jsonl", Run(pairs).read("train.jsonl")[:3] + new)
    for model in (second, tmp_path / "merged"):
        capsys.readouterr()
        assert evaluate_model(model, data, tmp_path / f"before_{model.name}")[0]["n_prompts"] == 7
        assert f"{first}/LATEST has no run with a record of its prompts" in capsys.readouterr().out
    record.rename(first / "held_out.jsonl")
    for model in (second, tmp_path / "merged"):
        assert evaluate_model(model, data, tmp_path / f"after_{model.name}")[0]["n_prompts"] == 4


def test_a_copied_checkpoint_knows_its_training_prompts_when_other_runs_take_the_folders(run, tmp_path):
    rows = [{"prompt": f"new {n}", "chosen": " a", "rejected": " b"} for n in range(3)]
    data = [f"datasets=[{write_rows(tmp_path / f'{n}.jsonl', [row])}]" for n, row in enumerate(rows)]
    first = run(data[0], "n_eval_examples=0").folder
    second = run(data[1], "n_eval_examples=0", f"model.archive={first}/LATEST").folder
    copy = shutil.copytree(second / "LATEST", tmp_path / "kept" / "copy")
    for folder in (first, second):
        shutil.rmtree(folder)
        run(data[2], "n_eval_examples=0", f"local_run_dir={folder}")
    evaluate_model(copy, every := write_rows(tmp_path / "every.jsonl", rows), tmp_path / "results")
    assert asked(tmp_path / "results", 0) == ["new 2"]
    (copy / "trained_ids.npy").write_bytes(b"")
    for use in [lambda: evaluate_model(copy, every, tmp_path / "more"), lambda: run(f"model.archive={copy}")]:
        with pytest.raises(UserError, match="trained_ids.npy is damaged"):
            use()


@pytest.mark.slow
def test_bare_questions_go_through_the_template_unless_the_run_trained_on_plain_texts(run, tiny, tmp_path):
    rows = [{"prompt": f"Why {n}?", "chosen": "Because", "rejected": "No"} for n in range(20)]
    data, other = write_rows(tmp_path / "a.jsonl", rows), write_rows(tmp_path / "b.jsonl", [{"prompt": "How?"}])
    evaluate_model(tiny(), other, tmp_path / "results", chat := "model.chat_template=chatml")
    assert asked(tmp_path / "results", 0) == [[{"role": "user", "content": "How?"}]]
    folder = run(chat, "loss=sft", "n_examples=7", "datasets=[a]", f"+sources.a={{path: {data}, chat: false}}").folder
    evaluate(folder, f"datasets=[{other}]")
    assert asked(folder, 7) == ["How?"]
    pairs_from(tmp_path / "pairs", f"run={folder}", LENGTH, "n_prompts=3")
    example = helpers.data_of(helpers.small_run(tiny(), tmp_path / "pairs", tmp_path, tmp_path / "b", chat)).train[0]
    assert tiny_tokenizer().decode(example.prompt).startswith("Why")


def test_a_hub_model_gets_the_numbers_of_the_run_that_starts_from_it(hub, trained, pairs, tmp_path):
    hub("a" * 40, seed=0)
    start, _ = evaluate(trained, SPREAD, "include_start=true", "last_only=true")
    (row,) = evaluate_model("owner/model", pairs, tmp_path / "hub_model", SPREAD)
    assert row == start | dict.fromkeys(["kl", "kl_stderr", "kl_margin", "reference"])
    table, differences = tables_of(trained, tmp_path / "hub_model", baseline="owner/model")
    assert list(table) == ["start", "dpo", "owner/model"] and differences["start"]["Δ Reward"] == "+0.000"


@pytest.mark.slow
def test_an_adapter_is_put_on_its_own_base_as_a_model_and_as_a_reference(run, tiny, pairs, tmp_path):
    folder, options = run("adapter=lora", "n_examples=7").folder, [SPREAD, f"against={tiny(seed=1)}"]
    (expected,), alone = evaluate(folder, *options), shutil.copytree(folder / "LATEST", tmp_path / "alone")
    (row,) = evaluate_model(alone, pairs, tmp_path / "results", f"reference={tiny()}", *options)
    for name in ("kl", "reward", "win_rate", "length"):
        assert row[name] == pytest.approx(expected[name], rel=1e-3, abs=1e-6)
    second = run("model.name_or_path=null", f"model.archive={alone}", "n_examples=7").folder
    assert evaluate(second)[0]["kl"] == evaluate(second, f"reference={alone}")[0]["kl"] > 0


def test_answers_are_in_alpaca_evals_format(tiny, tmp_path):
    questions = ["Why is the cat  on the mat? \n", " Écris « non ».", "the dog " * 300]
    data = write_rows(
        tmp_path / "a.jsonl", [{"dataset": "koala", "instruction": q, "output": "So."} for q in questions]
    )
    evaluate_model(tiny(), data, tmp_path / "mine", "temperatures=[0.7]")
    answers = json.loads((tmp_path / "mine/alpaca_eval/step-0_temperature-0.7.json").read_text())
    assert sorted(answer.pop("instruction") for answer in answers) == sorted(questions)
    samples = [line["sample"].strip() for line in samples_of(tmp_path / "mine", 0, 0.7)]
    assert answers == [{"output": s, "generator": "mine_step-0_temperature-0.7", "dataset": "koala"} for s in samples]


@pytest.mark.parametrize("release, run, examples", [("6dd3ac1", "full", 14), ("6be426d", "sweep/*0.1,seed=0", 8)])
def test_what_a_release_sampled_is_reused(release, run, examples, tmp_path, monkeypatch, no_weights):
    (folder,) = unpacked(release, tmp_path, monkeypatch).glob(run)
    before = {line["prompt"]: (line["kl"], line.get("reward")) for line in samples_of(folder, examples)}
    no_weights()
    evaluate(folder, *["reward_model=judge"] * (tmp_path / "judge").exists())
    now = {line["prompt"]: (line["kl"], line.get("reward")) for line in samples_of(folder, examples)}
    assert now == {prompt: before[prompt] for prompt in before if not prompt.startswith("p3 ")}  # it trained on that


def test_mistakes_are_named_before_any_weights_load(trained, tiny, pairs, tmp_path, no_weights, monkeypatch):
    evaluate_model(tiny(), pairs, tmp_path / "taken")
    no_weights()
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    for overrides, message in {
        "run=nowhere": "does not exist",
        f"run={tiny()}": "holds no run",
        "n_prompts=0": "n_prompts must be",
        "temperatures=[-1]": "temperature must be",
        "include_start=no": "true or false",
        "max_new_tokens=5000": "does not fit",
        "output=results": "a run has its own",
        "model.policy_dtype=bfloat16": "a run has its own",
        f"reference={tiny('gpt2', max_position_embeddings=8)}": "has 8 positions",
        f"reward_model={tiny()}": "not a sequence classifier",
        f"against={trained}": "needs a reward or judge",
        "judge.model=any": "set OPENAI_API_KEY",
        "judge.model=any judge.base_url=no-scheme": "not an address like",
        "+judge.api_key=sk": "never saved",
        "best_of=4": "needs a reward to pick by",
        f"{LENGTH} best_of=5000": "from 1 to 4,096",
        "best_of_model=any": "nothing to pick from",
    }.items():
        with pytest.raises(UserError, match=message):
            evaluate(trained, *overrides.split())
    for override, message in {
        "model.name_or_path=null": "either run= or",
        "datasets=null": "needs datasets=",
        "include_start=true": "no start weights",
        "model.policy_dtype=int4": "float32, bfloat16",
        f"output={trained}": "not an empty folder",
        f"model.name_or_path={tiny(seed=1)}": "made with another model",
        "model.chat_template=chatml": "made with another model",
    }.items():
        with pytest.raises(UserError, match=message):
            evaluate_model(tiny(), pairs, tmp_path / "taken", override)
    config = trained / "config.yaml"
    config.write_text(config.read_text().replace(str(tiny()), str(tiny(seed=1))))
    with pytest.raises(UserError, match="the reference of .* changed"):
        evaluate(trained)
    (trained / "eval_samples").mkdir()
    for name in ("eval_samples/step-15_temperature-1.0.jsonl", "eval.jsonl"):
        write_rows(trained / name, [{"prompt": "mine"}])
        with pytest.raises(UserError, match=f"{name} was not written by eval.py"):
            evaluate(trained)
