"""eval.py, make_pairs.py and report.py, against enumeration, the plain forward pass and a local judge."""

import copy
import itertools
import math
import shutil
import statistics
from collections import Counter
from functools import partial
from pathlib import Path

import helpers
import pytest
import torch
from evaluating import (
    all_responses,
    evaluate,
    pairs_from,
    plain_scores,
    samples_of,
    save_classifier,
    write_rows,
)
from filelock import FileLock
from helpers import Run, compose, plain_logps, plain_model, tiny_tokenizer
from judge_server import judge_server
from tokenizers import Tokenizer, decoders, models
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedTokenizerFast

import eval as eval_script
import report as report_script
from leandpo.data.prompts import Prompt
from leandpo.data.splits import dataset_options
from leandpo.data.tokenization import Encoder, load_tokenizer
from leandpo.errors import UserError
from leandpo.evaluation import frontier, groups, intervals, judge, policies, rewards, tables
from leandpo.evaluation.memo import FILE_NAME, Memo
from leandpo.evaluation.questions import encode_prompts, text_of
from leandpo.model import adapters, quantization
from leandpo.runtime import command

KEY = "sk-test-0123456789abcdef"


# ---- The room for a sample


def test_by_default_a_prompt_is_treated_as_in_training_and_leaves_all_the_room_it_can(tiny, capsys):
    def asked(max_length, cuts, rows, given=None, as_chat=False):
        encoder = Encoder(load_tokenizer(str(tiny())), max_length, max_length // 2, cuts=cuts)
        texts = [([{"role": "user", "content": " a" * n}] if as_chat else " a" * n, m) for n, m in rows]
        prompts = [Prompt(0, text, " a" * m or None) for text, m in texts]
        return [(len(each.tokens), each.room) for each in encode_prompts(encoder, prompts, 9, given, 2048)]

    assert asked(2048, False, [(3, 5), (2000, 5)]) == [(3, 512), (2000, 48)]
    assert asked(2048, False, [(3, 5), (3, 700), (2000, 60), (2000, 0), (1900, 0)]) == [(3, 701), (3, 701), (1900, 148)]
    assert "2 prompts are skipped: no room" in capsys.readouterr().out
    assert asked(100, True, [(80, 5), (80, 30), (3, 200)]) == [(80, 20), (50, 50), (3, 97)]
    assert asked(100, False, [(80, 30), (3, 200)]) == [(3, 97)]
    ((length, room),) = asked(100, True, [(60, 5), (60, 30)], as_chat=True)
    assert length > 60 and length + room == 100
    assert asked(100, True, [(80, 5)], 200) == [(50, 200)]
    assert asked(100, True, [(60, 5)], 200, as_chat=True) == [(length, 200)]
    assert asked(2048, False, [(1800, 5), (1900, 5)], 200) == [(1800, 200)]


def test_a_policy_that_writes_the_long_chosen_reply_ties_with_it(run, tmp_path, monkeypatch, capsys):
    reply = " a" * 600
    for split in ("train", "test"):
        write_rows(tmp_path / f"{split}.jsonl", [{"prompt": split, "chosen": reply, "rejected": " no"}])
    folder = run(f"datasets=[{tmp_path}]", "max_length=null").folder
    tokens = [*tiny_tokenizer().encode(reply), 0]
    monkeypatch.setattr(policies, "_generate", lambda _, batch, **__: [tokens[:room] for room, *_ in batch])
    options = ["max_new_tokens=null", "reward_function=test_evaluation.length"]
    (row,) = evaluate(folder, *options)
    assert (row["win_rate"], row["finished"], row["max_new_tokens"]) == (0.5, 1, 601)
    assert "finished 100%" in capsys.readouterr().out
    rows = pairs_from(tmp_path / "pairs", f"run={folder}", *options, "pairs=list")
    assert rows[0]["responses"] == [reply] * 4 and "finished 100%" in capsys.readouterr().out


def test_an_opponent_with_a_shorter_run_length_gets_as_much_room(run, tiny, tmp_path, monkeypatch):
    folder, data = run("max_length=32").folder, write_rows(tmp_path / "new.jsonl", [{"prompt": "new"}])
    token = tiny_tokenizer().encode(" a")[-1:]
    monkeypatch.setattr(policies, "_generate", lambda _, batch, **__: [token * room for room, *_ in batch])
    options = [f"model.name_or_path={tiny()}", f"against={folder}", f"datasets=[{data}]", f"output={tmp_path / 'out'}"]
    eval_script.evaluate(compose([*options, "reward_function=test_evaluation.length"], "eval"))
    (line,) = samples_of(tmp_path / "out", 0)
    assert (line["win"], line["length"]) == (0.5, 512)


def test_a_sample_keeps_to_its_own_room_whatever_shares_its_batch(trained):
    policy = policies.open_model(f"{trained}/LATEST", compose([], "eval"), {})
    batch = [(2, 0, 0, [5]), (9, 0, 1, [6])]
    sample = partial(policies._generate, policy, seed=0, temperature=1.0, max_tokens=1000)
    assert sample(batch) == [*sample(batch[:1]), *sample(batch[1:])]


def test_a_run_on_bare_questions_is_asked_and_trained_on_as_it_sampled(run, tmp_path):
    rows = [{"prompt": f"Why {n}?", "chosen": "Because", "rejected": "No"} for n in range(20)]
    data, other = write_rows(tmp_path / "a.jsonl", rows), write_rows(tmp_path / "b.jsonl", [{"prompt": "How?"}])
    chat = ["model.chat_template=chatml", "loss=sft", "n_examples=7"]
    folder = run(*chat, "datasets=[mine]", f"+sources.mine={{path: {data}, chat: false}}").folder
    evaluate(folder, f"datasets=[{other}]", "last_only=true")
    assert [line["prompt"] for line in samples_of(folder, 7)] == ["How?"]
    pairs_from(tmp_path / "pairs", f"run={folder}", "reward_function=test_evaluation.length", "pairs=list")
    assert dataset_options(str(tmp_path / "pairs"), {}).chat is False


def test_most_prompts_may_not_be_lost_to_the_length(trained, tmp_path):
    data = write_rows(
        tmp_path / "long.jsonl", [{"prompt": [{"role": "user", "content": " a" * (80 * n + 1)}]} for n in range(3)]
    )
    with pytest.raises(UserError, match="a reply does not fit after most prompts"):
        evaluate(trained, f"datasets=[{data}]", "max_new_tokens=null")


def test_a_pythia_reward_model_is_not_rounded(tiny, tmp_path):
    AutoModelForSequenceClassification.from_pretrained(tiny("gpt_neox"), num_labels=1).save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    options = compose([f"reward_model={tmp_path}", "reward_dtype=bfloat16"], "eval")
    assert rewards.RewardModel(options).model.dtype == torch.float32


def test_a_default_sample_ends_with_the_runs_length(trained):
    (row,) = evaluate(trained, "max_new_tokens=null", "last_only=true")
    ends = {len(tiny_tokenizer().encode(line["prompt"])) + line["length"] for line in samples_of(trained)}
    assert max(ends) == 64 and row["max_new_tokens"] == 63


def test_a_samples_text_is_its_replys_own_words_in_whole_characters():
    def text(tokenizer, tokens, raw=False):
        question = policies.TokenizedPrompt(Prompt(0, [{"role": "user", "content": "a"}], None), [1])
        return text_of(tokenizer, question, tokens, [0], raw)

    tokenizer = copy.deepcopy(tiny_tokenizer())
    tokenizer.add_tokens(["<|start|>", "<|channel|>", "<|message|>", "<|end|>"], special_tokens=True)
    tokenizer.chat_template = (
        "{% for m in messages %}<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>"
        "{{ m.content }}<|end|>{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
    )
    thought, final = "<|channel|>analysis<|message|>5 or 6", "<|channel|>final<|message|>6"
    for written, expected in {
        f"{final}<|endoftext|>": "6",
        f"{thought}<|end|><|start|>assistant{final}": "6",
        thought: "",
        "6": "6",
    }.items():
        assert text(tokenizer, tokenizer.encode(written)) == expected
    assert text(tokenizer, tokenizer.encode("a 天地")[:-1]) == "a 天"
    assert text(tokenizer, tokenizer.encode(f"{final}天")[:-1], raw=True) == "final6\ufffd"

    vocabulary = {"<eos>": 0, "a": 1} | {f"<0x{byte:02X}>": 2 + byte for byte in range(256)}
    backend = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    backend.decoder = decoders.ByteFallback()  # which gives up on a whole run of bytes
    by_bytes = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template="{{ messages[0].content }}")
    assert text(by_bytes, by_bytes.encode("天地")[:-1]) == "天"


# ---- KL and sampling


@torch.no_grad()
def test_the_kl_estimate_equals_the_kl_by_enumeration(four_tokens, tmp_path):
    folders, (policy, reference) = four_tokens
    prompt, responses = [1, 2], all_responses(3)
    p, q = (torch.stack([plain_logps(m, prompt, r).sum() for r in responses]) for m in map(plain_model, folders))
    assert p.exp().sum() == pytest.approx(1)
    exact = (p.exp() * (p - q)).sum().item()
    assert exact > 0.5 and abs(exact - (q.exp() * (q - p)).sum()) > 0.1  # so the other direction would not pass

    questions = [policies.TokenizedPrompt(Prompt(number, "a b", None), prompt) for number in range(4000)]
    every = [policies.Sample(questions[0], response, "", False) for response in responses]
    kls = policy.kl_from(reference, every, 7, Memo(tmp_path))
    assert (p.exp() * torch.tensor(kls)).sum() == pytest.approx(exact, rel=1e-5)  # the estimate's expectation

    samples = policy.sample(questions, 1.0, compose(["max_new_tokens=3", "batch_size=1000"], "eval"), Memo(tmp_path))
    estimate = intervals.summarize("kl", policy.kl_from(reference, samples, 100, Memo(tmp_path)))
    assert abs(estimate["kl"] - exact) < 3 * estimate["kl_stderr"] < 0.05 * exact
    print(f"KL {estimate['kl']:.4f} ± {estimate['kl_stderr']:.4f}, exact {exact:.4f}")


@pytest.mark.parametrize("temperature", [0.0, 0.5, 2.0])
@torch.no_grad()
def test_samples_follow_the_tempered_distribution(temperature, four_tokens, tmp_path):
    (folder, _), (policy, _) = four_tokens
    questions = [policies.TokenizedPrompt(Prompt(number, "a b", None), [1, 2]) for number in range(2000)]
    options = compose(["max_new_tokens=2", "batch_size=1000"], "eval")
    counts = Counter(tuple(each.tokens) for each in policy.sample(questions, temperature, options, Memo(tmp_path)))
    model = plain_model(folder)
    for response in all_responses(2):
        logits = model(torch.tensor([[1, 2, *response]])).logits[0, 1:-1]
        chance = (logits / max(temperature, 1e-6)).softmax(1)[range(len(response)), response].prod().item()
        assert abs(counts[tuple(response)] / 2000 - chance) <= 4 * math.sqrt(chance * (1 - chance) / 2000) + 1e-3


def test_a_sample_depends_on_its_prompt_and_the_seed_alone(trained):
    def texts(*overrides):
        (trained / FILE_NAME).unlink(missing_ok=True)
        evaluate(trained, "last_only=true", *overrides)
        return [line["sample"] for line in samples_of(trained)]

    whole = texts()
    assert texts("batch_size=1", "n_prompts=3") == whole[:3]
    assert not set(texts("seed=1")) & set(whole)


@pytest.mark.parametrize("settings", [[], ["loss=sft"], ["adapter=lora"], ["adapter=qlora"]], ids=str)
@torch.no_grad()
def test_the_kl_of_a_checkpoint_equals_the_plain_forward(settings, run, tiny):
    with torch.enable_grad():
        folder = run(*settings).folder
    start, last = evaluate(folder, "include_start=true", "temperatures=[0]", "n_prompts=2")
    assert (start["examples"], start["kl"], last["examples"], last["reward"], last["win_rate"]) == (
        0,
        0,
        15,
        None,
        None,
    )

    reference = plain_model(tiny())
    if settings == ["adapter=qlora"]:  # the reference is the rounded base
        adapters.merge_adapter(reference, folder / "LATEST")
        policy, reference = reference, plain_model(tiny())
        for block in reference.requires_grad_(False).model.layers:
            quantization.quantize(block, torch.float32)
    else:
        policy = AutoModelForCausalLM.from_pretrained(folder / "LATEST")
    for line in samples_of(folder, temperature=0.0):
        prompt = torch.tensor([tiny_tokenizer().encode(line["prompt"])])
        tokens = policy.generate(prompt, do_sample=False, max_new_tokens=6, eos_token_id=0, pad_token_id=0)
        p, q = (model(tokens).logits[0, prompt.shape[1] - 1 : -1].log_softmax(1) for model in (policy, reference))
        assert line["kl"] == pytest.approx((p.exp() * (p - q)).sum().item(), rel=2e-3, abs=2e-6)
        assert (line["length"], line["kl"] > 2e-5) == (len(p), True)


def test_a_model_against_itself_has_no_kl_and_wins_half(trained, reward_model, tmp_path):
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"Prompt": f"the cat {n}"} for n in range(200)])
    twin = Path(shutil.copytree(trained / "LATEST", tmp_path / "twin"))
    (twin / "config.json").write_text((twin / "config.json").read_text() + " ")  # so that it is loaded on its own
    itself = [f"against={trained}", f"reference={twin}", f"datasets=[{prompts}]", "batch_size=200"]
    evaluate(trained / "LATEST", f"reward_model={reward_model}", *itself)
    (row,) = Run(trained).read("eval.jsonl")
    assert (row["kl"], row["kl_margin"], row["n_prompts"], row["ties"]) == (0, 0, 200, 0)
    assert abs(row["win_rate"] - 0.5) < row["win_rate_margin"] < 0.075
    assert not [key for key in row if key.endswith("_ci")]


# ---- Runs, rewards and finished work


def test_results_are_the_means_of_the_saved_samples(trained, reward_model, pairs):
    rows = evaluate(trained, f"reward_model={reward_model}", "temperatures=[1,0.5]")
    assert [(row["examples"], row["temperature"]) for row in rows] == [(14, 0.5), (14, 1), (15, 0.5), (15, 1)]
    lines, chosen = samples_of(trained), {row["prompt"]: row["chosen"] for row in Run(pairs).read("test.jsonl")}
    assert {line["prompt"]: line["against"] for line in lines} == chosen
    ours, theirs = (
        plain_scores(reward_model, [line["prompt"] + line[side] for line in lines])[:, 0]
        for side in ("sample", "against")
    )
    expected = {name: [line[name] for line in lines] for name in ("kl", "length")}
    for name, values in (expected | {"reward": ours.tolist(), "win_rate": (ours > theirs).double().tolist()}).items():
        assert rows[-1][name] == pytest.approx(statistics.fmean(values), abs=1e-5)
        assert rows[-1][f"{name}_stderr"] == pytest.approx(statistics.stdev(values) / 5**0.5, abs=1e-5)


def test_finished_work_is_not_repeated_and_nothing_stale_is_read(trained, reward_model, no_weights):
    first = evaluate(trained, f"reward_model={reward_model}")
    shutil.copy(trained / "step-14/model.safetensors", trained / "LATEST/model.safetensors")
    (trained / "LATEST/checksums.json").unlink()
    with open(trained / FILE_NAME, "a") as file:
        file.write('\n{"an interrupted line')
    longer = evaluate(trained, "max_new_tokens=7", "last_only=true")
    assert longer[0] == first[0] and longer[1]["length"] > 6
    no_weights()
    assert evaluate(trained, "max_new_tokens=7", "last_only=true") == longer
    again, replaced = evaluate(trained, f"reward_model={reward_model}", "batch_size=2")
    assert again == first[0] == replaced | {"examples": 14, "checkpoint_hash": again["checkpoint_hash"]}


def test_the_prompts_are_those_that_training_held_out(run, arguments, pairs):
    data = ["datasets=[mine]", f"+sources.mine={{path: {pairs}/train.jsonl, holdout: 0.3}}"]
    folder = run(*data, "n_examples=2").folder
    evaluate(folder)
    held_out = [tiny_tokenizer().decode(example.prompt) for example in helpers.data_of(arguments(*data)).eval]
    assert [line["prompt"] for line in samples_of(folder, 2)] == held_out and 1 < len(held_out) < 10
    with pytest.raises(UserError, match="held out nothing"):
        evaluate(run(*data, "n_examples=2", "n_eval_examples=0").folder)


def test_other_prompts_are_asked_only_if_the_run_did_not_train_on_them(trained, pairs, tmp_path, capsys):
    rows = [
        *Run(pairs).read("train.jsonl"),
        *({"prompt": text, "chosen": " a", "rejected": " b"} for text in "x\ud83d"),
    ]
    evaluate(trained, f"datasets=[{write_rows(tmp_path / 'mixed.jsonl', rows)}]", "last_only=true")
    assert [line["prompt"] for line in samples_of(trained)] == ["x"]
    assert "15 prompts are left out" in (printed := capsys.readouterr().out) and "broken Unicode" in printed


def test_no_model_is_asked_what_it_or_a_run_before_it_trained_on(trained, run, pairs, tiny, reward_model, tmp_path):
    def asked(*options):
        output = tmp_path / f"results{next(numbers)}"
        named = [f"datasets=[{mixed}]", f"output={output}", "max_new_tokens=1", f"reward_model={reward_model}"]
        eval_script.evaluate(compose([*named, *options], "eval"))
        return {line["prompt"] for line in samples_of(output, 0)}

    numbers, new = itertools.count(), [{"prompt": f"new {n}", "chosen": " a", "rejected": " b"} for n in range(4)]
    mixed = write_rows(tmp_path / "mixed.jsonl", Run(pairs).read("train.jsonl") + new)
    unseen = {row["prompt"] for row in new}
    assert asked(f"model.name_or_path={trained}/LATEST") == unseen
    assert asked(f"model.name_or_path={shutil.copytree(trained / 'LATEST', tmp_path / 'a/copy')}") == unseen
    assert asked(f"model.name_or_path={tiny()}", f"against={trained}/step-14") == unseen
    data = write_rows(tmp_path / "second.jsonl", new[:1])
    second = run(f"model.archive={trained}/LATEST", f"datasets=[{data}]", "n_eval_examples=0").folder
    assert asked(f"model.name_or_path={second}/LATEST") == unseen - {"new 0"}
    options = [f"model.name_or_path={trained}/LATEST", "datasets=[a]", f"+sources.a={{path: {mixed}, holdout: 0.9}}"]
    pairs_from(tmp_path / "pairs", *options, "pairs=list")
    assert {row["prompt"] for row in Run(tmp_path / "pairs").read("test.jsonl")} <= unseen


@pytest.fixture
def released(tmp_path, monkeypatch):
    def unpack(name):
        shutil.unpack_archive(helpers.ROOT / f"tests/released/{name}.tar.xz", tmp_path, filter="data")
        monkeypatch.chdir(tmp_path)
        for module in (policies, frontier):
            monkeypatch.setattr(module, "EDITS", [])

    return unpack


def test_a_stored_runs_samples_are_reused_without_the_prompt_that_it_trained_on(released, monkeypatch):
    released("6be426d")
    folder = Path("sweep/loss.beta=0.1,seed=0")
    before = {line["prompt"]: line for line in samples_of(folder, 8)}
    monkeypatch.setattr(policies.Policy, "scorer", None)
    assert [row["n_prompts"] for row in evaluate(folder, "include_start=true", "reward_model=judge")] == [4, 4]
    assert {line["prompt"].split()[0] for line in samples_of(folder, 8)} == {"p16", "p17", "p18", "p19"}
    assert all(line["kl"] == before[line["prompt"]]["kl"] for line in samples_of(folder, 8))


def test_a_run_with_no_record_of_its_prompts_is_checked_by_its_old_tokens_or_refused(released):
    released("6dd3ac1-chat")
    assert evaluate(Path("run"), "last_only=true")[0]["n_prompts"]
    shutil.rmtree("cache")
    for options in ([], ["datasets=[chats.jsonl]"]):
        with pytest.raises(UserError, match="nothing tells what it trained on"):
            evaluate(Path("run"), *options)


def test_bare_questions_are_asked_through_the_models_template(tiny, tmp_path):
    data = write_rows(tmp_path / "questions.jsonl", [{"prompt": "Why?"}])
    options = [f"model.name_or_path={tiny()}", f"datasets=[{data}]", "max_new_tokens=1", "++model.chat_template=chatml"]
    eval_script.evaluate(compose([*options, f"output={tmp_path / 'results'}"], "eval"))
    (row,), (line,) = pairs_from(tmp_path / "pairs", *options, "pairs=list"), samples_of(tmp_path / "results", 0)
    assert row["prompt"] == line["prompt"] == [{"role": "user", "content": "Why?"}]


@pytest.mark.parametrize("step", ["checked", "sample_several"])
def test_a_checkpoint_may_be_deleted_at_any_moment_and_all_share_a_tokenizer(step, trained, monkeypatch):
    original, tokenizers = getattr(policies.Policy, step), []

    def deleting(policy, *arguments):
        tokenizers.append(policy.tokenizer)
        shutil.rmtree(trained / "step-14", ignore_errors=True)
        assert policy.source.config()
        return original(policy, *arguments)

    monkeypatch.setattr(policies.Policy, step, deleting)
    assert [row["examples"] for row in evaluate(trained)] == [15]
    assert step == "checked" or tokenizers[0] is tokenizers[1]


def test_texts_that_are_too_long_for_a_reward_model_give_no_figure(trained, reward_model, tmp_path, capsys):
    short = save_classifier(tmp_path / "short", max_position_embeddings=24)
    rows = [{"prompt": f"{n}" + " a" * 40 * (n < 2), "chosen": " yes", "rejected": " no"} for n in range(40)]
    few, many = (f"datasets=[{write_rows(tmp_path / f'{n}.jsonl', rows[:n])}]" for n in (40, 20))
    options = ["last_only=true", "max_new_tokens=2"]
    (row,) = evaluate(trained, *options, few, f"reward_model={short}")
    whole = [line for line in samples_of(trained) if len(line["prompt"]) < 3]
    expected = plain_scores(short, [line["prompt"] + line["sample"] for line in whole]).mean().item()
    assert (row["unscored"], row["unusable"], row["corrected"]) == (2, 2, True)
    assert row["reward"] == pytest.approx(expected, abs=1e-5) and row["win_rate"] is not None
    (row,) = evaluate(trained, *options, many, f"reward_model={short}")
    assert row["reward"] is row["win_rate"] is None and "There is no reward: for over 5%" in capsys.readouterr().out
    _, best = evaluate(
        trained, *options, many, f"reward_model={reward_model}", f"best_of_model={short}", "best_of=[1,2]"
    )
    assert best["reward"] is best["kl"] is best["win_rate"] is None

    options = [f"run={trained}", f"reward_model={short}", "max_new_tokens=2", "+sources.a.holdout=0", "datasets=[a]"]
    made = pairs_from(tmp_path / "few", *options, f"+sources.a.path={tmp_path / '40.jsonl'}")
    assert max(len(row["prompt"]) for row in made) == 2 and "8 samples that are too long" in capsys.readouterr().out
    with pytest.raises(UserError, match="8 of 80 samples are too long"):
        pairs_from(tmp_path / "many", *options, f"+sources.a.path={tmp_path / '20.jsonl'}")


@pytest.mark.parametrize("name", ["eval.jsonl", "eval_samples/step-15_temperature-1.0.jsonl"])
def test_a_users_file_in_a_runs_folder_is_not_overwritten(name, trained, no_weights):
    no_weights()
    (trained / name).parent.mkdir(exist_ok=True)
    write_rows(trained / name, [{"prompt": "mine"}])
    with pytest.raises(UserError, match="was not written by eval.py"):
        evaluate(trained)


def test_an_adapter_as_the_reference_is_put_on_its_own_base(run):
    start = run("adapter=lora", "n_examples=7").folder / "LATEST"
    first = run("model.name_or_path=null", f"model.archive={start}", "n_examples=7").folder
    kls = [row["kl"] for row in evaluate(first, "include_start=true")]
    assert [row["kl"] for row in evaluate(first, "include_start=true", f"reference={start}")] == kls and kls[1] > 0
    second = ["model.name_or_path=null", f"model.archive={first}/LATEST", f"model.reference={start}", "n_examples=0"]
    assert run(*second).series("loss/eval") == pytest.approx(Run(first).series("loss/eval")[-1:])


def test_a_classifier_gives_its_labels_probability_and_scores_no_text_in_part(tmp_path):
    labels = dict(num_labels=3, id2label={0: "sad", 1: "POSITIVE", 2: "odd"}, max_position_embeddings=6)
    folder = save_classifier(tmp_path, **labels)
    expected = plain_scores(folder, ["a cat"]).softmax(1)
    texts = [Prompt(1, " the" * 6, None), Prompt(0, "a", None)], [" dog", " cat"]
    for column, options in [(1, []), (2, ["reward_label=Odd"])]:
        model = rewards.RewardModel(compose([f"reward_model={folder}", *options], "eval"))
        assert model.rewards(*texts, Memo(tmp_path)) == [None, pytest.approx(expected[0, column].item())]
    with pytest.raises(UserError, match="one of sad, positive, odd"):
        rewards.RewardModel(compose([f"reward_model={folder}", "reward_label=happy"], "eval"))


@pytest.mark.parametrize("pad_token_id", [0, None])
def test_a_chat_reward_model_reads_turns_through_its_own_template(pad_token_id, tmp_path):
    template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    folder = save_classifier(tmp_path, "llama", template, pad_token_id=pad_token_id)
    asked = ["\n\nHuman: a\n\nAssistant: no\n\nHuman: cat\n\nAssistant:", [{"role": "user", "content": "dog"}], "tree"]
    model = rewards.RewardModel(compose([f"reward_model={folder}"], "eval"))
    scores = model.rewards([Prompt(0, text, None) for text in asked], [" yes"] * 3, Memo(tmp_path))
    texts = [f"<user>{turns}<assistant>yes" for turns in ("a<assistant>no<user>cat", "dog", "tree")]
    assert scores == pytest.approx(plain_scores(folder, texts)[:, 0].tolist(), abs=1e-5)


def test_mistakes_are_named_before_any_weights_load(trained, tiny, reward_model, no_weights, monkeypatch):
    no_weights()
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    for override, message in [
        ("run=nowhere", "does not exist"),
        (f"run={tiny()}", "holds no run"),
        ("n_prompts=0", "n_prompts must be"),
        ("temperatures=[-1]", "temperature must be"),
        ("include_start=no", "true or false"),
        ("max_new_tokens=5000", "does not fit"),
        (f"reference={tiny('gpt2', max_position_embeddings=8)}", "has 8 positions"),
        (f"reward_model={tiny()}", "not a sequence classifier"),
        (f"against={trained}", "set reward_model, reward_function or judge.model"),
        ("judge.model=any", "set OPENAI_API_KEY"),
        (f"+judge.api_key={KEY}", "never saved"),
        ("datasets=[nothing.jsonl]", "unknown dataset"),
    ]:
        with pytest.raises(UserError, match=message):
            evaluate(trained, override)
    with pytest.raises(helpers.WeightsLoaded):
        evaluate(trained)
    config = trained / "config.yaml"
    config.write_text(config.read_text().replace(str(tiny()), str(tiny(seed=1))))
    with pytest.raises(UserError, match="the reference of .* changed"):
        evaluate(trained)


# ---- The judge


@pytest.mark.parametrize(
    "reply, points",
    [
        *[("Verdict: A", 1), ("A is rude.\n**Verdict:** b.\n", 0), ("So my verdict: Tie", 0.5), ("[[B]]", 0)],
        *[("Verdict: A\nor so it says", None), ("Verdict: A or B", None), ("It is a", None), ("", None)],
    ],
)
def test_only_a_last_line_is_a_verdict(reply, points):
    assert judge.points_for_a(reply) == points


def test_the_judge_is_asked_in_both_orders_and_its_key_is_kept_nowhere(trained, pairs, monkeypatch, capsys):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    chosen = {row["prompt"]: row["chosen"].strip() for row in Run(pairs).read("test.jsonl")}

    def reply(texts):
        theirs, ours = "AB" if texts["response_a"] == chosen[texts["prompt"]] else "BA"
        replies = [f"Verdict: {ours}", f"Verdict: {ours}", "Verdict: A", f"Verdict: {theirs}", f"{KEY}?"]
        return replies[int(texts["prompt"][4])] if ours == "A" or texts["prompt"][4] != "4" else "Verdict: B"

    with judge_server(reply) as (address, requests):
        options = ["last_only=true", "judge.model=local", f"judge.base_url={address}", "judge.max_retries=0"]
        (row,) = evaluate(trained, *options)
        assert evaluate(trained, *options) == [row]
    assert [row[name] for name in ("wins", "ties", "losses", "unusable", "win_rate")] == [2, 1, 1, 1, None]
    orders = {(each["texts"]["response_a"], each["texts"]["response_b"]) for each in requests}
    assert len(requests) == 10 + 1 and orders == {(b, a) for a, b in orders}
    assert {(r["path"], r["key"], r["model"], r["temperature"]) for r in requests} == {
        ("/v1/chat/completions", f"Bearer {KEY}", "local", 0)
    }
    saved = [path.read_bytes() for path in trained.rglob("*") if path.is_file()]
    assert not any(KEY.encode() in text for text in [*saved, "".join(capsys.readouterr()).encode()])


def test_a_failing_judge_loses_no_verdict_and_shows_no_key(trained, monkeypatch, capsys):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    error = {"error": {"message": f"Incorrect key: {KEY}"}}
    replies = iter([*["Verdict: tie"] * 4, (401, error), (200, {}), (400, error), *["Verdict: tie"] * 6])
    with judge_server(lambda _: next(replies)) as (address, requests):
        options = ["last_only=true", "judge.model=local", f"judge.base_url={address}", "judge.n_parallel=1"]
        for message in ["status 401", "not answer with a chat completion"]:
            with pytest.raises(UserError, match=message) as failure:
                evaluate(trained, *options)
            assert KEY not in str(failure.value)
        assert [evaluate(trained, *options)[0]["unusable"] for _ in range(2)] == [1, 0]  # a refusal is asked again
    assert len(requests) == 13 and KEY not in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    "refusal", [(400, {}), (403, {}), (422, {}), (200, {"error": {"message": "flagged"}})], ids=str
)
def test_a_few_refusals_are_left_out_and_many_leave_no_win_rate(refusal, capsys):
    def rate(n_refused):
        def reply(texts):
            return refusal if len(texts["prompt"]) > 20 - n_refused else "Verdict: tie"

        with judge_server(reply) as (address, _):
            options = compose(["judge.model=local", f"judge.base_url={address}"], "eval")
            prompts = [Prompt(n, "a" * n, None) for n in range(1, 21)]
            verdicts = judge.Judge(options.judge).compare(prompts, ["x"] * 20, ["y"] * 20, Memo(None))
        row = frontier.summary([{"win": each.points, "finished": True} for each in verdicts])
        return row["win_rate"], row["unusable"]

    assert (rate(1), rate(15)) == ((0.5, 1), (None, 15))
    assert "the judge refused a request" in capsys.readouterr().out


def test_a_failure_of_the_judge_keeps_the_other_replies_of_its_batch(tmp_path):
    with judge_server(lambda texts: (500, {}) if texts["response_a"] == "x" else "Verdict: A") as (address, _):
        options = compose(["judge.model=local", f"judge.base_url={address}", "judge.max_retries=0"], "eval")
        with pytest.raises(UserError, match="status 500"):
            judge.Judge(options.judge).compare([Prompt(0, "a", None)], ["x"], ["y"], Memo(tmp_path))
    assert list(Memo(tmp_path).values.values()) == ["Verdict: A"]


# ---- Making pairs


def test_pairs_are_ranked_samples_that_train_the_next_round(trained, reward_model, run, tmp_path, no_weights):
    options = [f"run={trained}", f"reward_model={reward_model}", "n_prompts=2", "n_test_prompts=2"]
    rows = pairs_from(tmp_path / "round1", *options)
    assert list(Counter(row["prompt"] for row in rows).values()) == [6, 6]
    assert all(row["prompt"].startswith("train") and "model-labelled" in row["label_source"] for row in rows)
    assert all(row["prompt"].startswith("test") for row in Run(tmp_path / "round1").read("test.jsonl"))
    sides = [[row["prompt"] + row[side] for row in rows] for side in ("chosen", "rejected")]
    high, low = (plain_scores(reward_model, texts)[:, 0] for texts in sides)
    assert (high > low).all() and [row["score_chosen"] for row in rows] == pytest.approx(high.tolist(), abs=1e-5)
    assert pairs_from(tmp_path / "extremes", *options, "pairs=best_worst") == rows[2::6]

    second = run(f"datasets=[{tmp_path / 'round1'}]", f"model.archive={trained}/LATEST")
    assert second.series("counters/examples")[-1] == 12
    evaluate(second.folder, "include_start=true", f"reward_model={reward_model}", "max_new_tokens=5")
    candidates = {row[side] for row in Run(tmp_path / "round1").read("test.jsonl") for side in ("chosen", "rejected")}
    assert not candidates & {line["sample"] for line in samples_of(second.folder, 0)}  # or the win rate would be biased
    assert pairs_from(tmp_path / "round2", *options, f"run={second.folder}") != rows
    no_weights()
    assert pairs_from(tmp_path / "round1", *options) == rows
    with pytest.raises(UserError, match="made with another seed"):
        pairs_from(tmp_path / "round1", *options, "seed=1")
    with pytest.raises(UserError, match="not an empty folder"):
        pairs_from(trained, *options)


def test_a_folder_of_pairs_has_one_writer_and_keeps_what_a_user_put_there(trained, tmp_path):
    output, options = tmp_path / "pairs", [f"run={trained}", "pairs=list", "n_prompts=1", "n_test_prompts=0"]
    output.mkdir()
    with FileLock(output / ".output.lock"), pytest.raises(UserError, match="another command is writing"):
        pairs_from(output, *options)
    (output / "made_with.yaml").write_text("love: true\n")
    with pytest.raises(UserError, match="not an empty folder"):
        pairs_from(output, *options)
    (output / "made_with.yaml").unlink()
    scored = [row | {"scores": [1, 2, 3, 4]} for row in pairs_from(output, *options)]
    write_rows(output / "train.jsonl", scored)
    assert pairs_from(output, *options) == scored
    (output / "train.jsonl").rename(output / "test.jsonl")
    with pytest.raises(UserError, match="holds a test.jsonl but no train.jsonl"):
        pairs_from(output, *options)


@pytest.mark.parametrize("limit", ["max_length=64", "max_prompt_length=32", None])
def test_pairs_are_sampled_from_their_whole_prompt_and_keep_any_column(limit, run, tiny, tmp_path, monkeypatch):
    row, asked, generate = {"prompt": " a" * 600, "note": "half \ud83d"}, [], policies._generate
    monkeypatch.setattr(policies, "_generate", lambda p, batch, **k: asked.extend(batch) or generate(p, batch, **k))
    model = f"run={run('max_length=null', limit).folder}" if limit else f"model.name_or_path={tiny()}"
    options = [model, "reward_function=test_evaluation.length"]
    (made,) = pairs_from(
        tmp_path / "pairs", *options, f"datasets=[{write_rows(tmp_path / 'a.jsonl', [row])}]", "pairs=list"
    )
    assert row.items() <= made.items() and {len(tokens) for *_, tokens in asked} == {600}


def test_pairs_from_a_plain_model_keep_their_conversations(tiny, reward_model, arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    chats = [[{"role": "system", "content": "good"}, {"role": "user", "content": word}] for word in ("cat", "dog")]
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"prompt": turns} for turns in chats])
    options = [f"model.name_or_path={tiny()}", f"+sources.a={{path: {prompts}, holdout: 0}}", "datasets=[a]"]
    options += [f"reward_model={reward_model}", "n_samples=2"]
    rows = pairs_from(tmp_path / "pairs", *options)
    assert sorted((row["prompt"] for row in rows), key=str) == chats
    example = helpers.data_of(arguments(f"datasets=[{tmp_path / 'pairs'}]", "n_eval_examples=0")).train[0]
    whole = tiny_tokenizer().decode(example.prompt + example.responses[0])
    assert whole == f"\n\nSystem: good\n\nHuman: {rows[0]['prompt'][1]['content']}\n\nAssistant: {rows[0]['chosen']}"


@pytest.mark.parametrize("loss", ["sft", "dpo", "kto"])
def test_a_response_that_was_cut_gets_no_terminator(loss, arguments, tmp_path):
    (tmp_path / "cut.csv").write_text(
        "prompt,chosen,rejected,chosen_cut,Rejected_Cut\na, cat sat, dog ran,TRUE,false\nthe, yes, no mat,,1\n"
    )
    data = helpers.data_of(arguments(f"datasets=[{tmp_path / 'cut.csv'}]", "n_eval_examples=0", f"loss={loss}"))
    texts = {tiny_tokenizer().decode(response) for example in data.train for response in example.responses}
    assert texts == {" cat sat", " yes<|endoftext|>"} | (
        {" dog ran<|endoftext|>", " no mat"} if loss != "sft" else set()
    )


# ---- The report


def test_a_sweep_is_evaluated_and_reported_with_its_seeds_averaged(run, reward_model, tmp_path):
    sweep = tmp_path / "sweep"
    for beta, seed in [(10, 0), (10, 1), (5, 0), (5, 1)]:
        run(f"loss.beta={beta}", f"seed={seed}", "lr=1e-3", f"local_run_dir='{sweep}/loss.beta={beta},seed={seed}'")
    evaluate(sweep, f"reward_model={reward_model}", "include_start=true")
    report_script.report([str(sweep)], tmp_path / "report", None, {"dpo": "$\\bad{"})

    heading, _, start, five, ten = (tmp_path / "report/results.md").read_text().splitlines()[:5]
    kls = torch.tensor([[line["kl"] for line in samples_of(folder)] for folder in sweep.glob("loss.beta=10*")])
    margin = math.hypot(12.7062 * kls.mean(1).std() / 2**0.5, 2.7764 * kls.mean(0).std() / 5**0.5)
    cells = dict(zip(heading[2:-2].split(" | "), ten[2:-2].split(" | "), strict=True))
    assert (cells["Seeds"], cells["KL"]) == ("2", f"{kls.mean():.2f} ± {margin:.2f}") and margin > 0.01
    assert start.startswith("| start | 1 | 0 | ") and " ± " in cells["Accuracy"]
    assert "β=5" in five and "β=10" in ten
    for name in ["frontier", "loss_train", "logps_eval_chosen", "length"]:
        assert (tmp_path / f"report/{name}.png").read_bytes().startswith(b"\x89PNG")
        assert b"/MediaBox [ 0 0 237.6 " in (tmp_path / f"report/{name}.pdf").read_bytes()  # 3.3 inches

    one = sweep / "loss.beta=5,seed=0"
    assert compose([command.quoted(f"run={one}")], "eval").run == str(one)
    evaluate(one, "last_only=true")
    with pytest.raises(UserError, match="evaluated with another reward_model"):
        report_script.report([str(sweep)], tmp_path / "report", None, {})


def test_labels_name_what_differs_and_stay_text_in_tables():
    settings = [{"loss.name": "dpo", "loss.beta": beta, "loss.label_smoothing": 0, "lr": 1} for beta in (0.1, 1)]
    labels = groups.make_labels([*settings, {"loss.name": "sft", "lr": 1}, {"loss.name": "sft", "lr": 2}])
    assert labels == ["dpo β=0.1", "dpo β=1", "sft lr=1", "sft lr=2"]
    adapters = [{"adapter.name": "none"}, {"adapter.name": "lora", "adapter.r": 8, "adapter.alpha": 32}]
    assert groups.make_labels(adapters)[1] == "loss adapter.name=lora"
    assert groups.make_labels([*adapters, adapters[1] | {"adapter.r": 4}])[1] == "loss adapter.name=lora adapter.r=8"
    rows = [["Run", "KL"], ["[x](y) a|b <i>\n*5%* & \\input{z}_$^~#--", "1 ± 2"]]
    assert tables.markdown(rows, "").splitlines()[2] == (
        r"| \[x\](y) a\|b \<i\> \*5%\* \& \\input{z}\_\$^\~#-- | 1 ± 2 |"
    )
    assert tables.latex(rows, "").splitlines()[6] == (
        r"{[}x](y) a\textbar{}b \textless{}i\textgreater{} {*}5\%{*} \& \textbackslash{}input\{z\}\_\$"
        r"\textasciicircum{}\textasciitilde{}\#-{}- & 1 $\pm$ 2 \\"
    )
