"""Current chat templates, from TRL: where a reply ends, their arguments and date, and what they drop."""

import json
import time
from functools import partial

import helpers
import pytest
import torch
from data_helpers import GPT2, SMOLLM, assistant, decoded, pair, prepare, pretrained, user, write_jsonl
from transformers import AutoTokenizer

import eval as eval_script
from leandpo.chat_template import save_arguments
from leandpo.data import prepared
from leandpo.data.bare_prompts import with_template
from leandpo.data.prompts import read_prompts
from leandpo.data.splits import find_splits
from leandpo.data.tokenization import Encoder, load_tokenizer
from leandpo.errors import UserError
from leandpo.logprobs import Scorer
from leandpo.sampling import Continuation
from leandpo.stop_tokens import stop_token_ids
from sweeps import templates
from sweeps.templates import TOOLS, call

SKY = pair([user("Sky colour?")], "Blue.", "Green.")
CALLS = pair([user("Find it")], [call("here")], [call("there")], tools=TOOLS)


@pytest.fixture
def real(tmp_path):
    return lambda name: load_tokenizer(str(templates.save_tokenizer(name, tmp_path / name)))


@pytest.fixture
def texts(tmp_path):
    """Each example's prompt, chosen and rejected."""
    return lambda rows, tokenizer, **options: decoded(
        prepare(tmp_path, rows, tokenizer, **{"max_length": 4000} | options).train, tokenizer
    )


@pytest.mark.parametrize("name", ["gemma4", "idefics3", "inkling", "lfm2", "llama3_1_v2", "olmo3_instruct", "phi3"])
def test_a_sample_of_the_sweep(name):
    results = templates.outcomes(name)
    assert results["one turn"] == results["several"] == "scored"
    assert not [result for result in results.values() if result.startswith("WRONG")]


def test_the_sweep_can_fail(monkeypatch):
    monkeypatch.setattr("leandpo.data.tokenization.adopt_stop_tokens", lambda *_: None)
    monkeypatch.setattr("leandpo.data.dropped_text.check_prompt", lambda *_: None)
    assert templates.outcomes("glm4moe")["one turn"].startswith("WRONG: scores")
    assert templates.outcomes("lfm2")["tool call"].startswith("WRONG: loses")
    render = Encoder.render_chat
    monkeypatch.setattr(Encoder, "render_chat", lambda self, turns, tools, **_: render(self, turns, tools))
    assert templates.outcomes("qwen2_5")["one turn"].startswith("WRONG: scores its header")
    monkeypatch.setattr("leandpo.data.tokenization.turn_markers", lambda _: ["CONTEXT"])
    assert templates.outcomes("qwen2_5")["one turn"].startswith("WRONG")  # skipped for no reason


@pytest.mark.parametrize(
    "name, reply, end_of_call",
    [
        ("glm4moe", "Blue.<|user|>", "</tool_call><|observation|>"),
        ("gptoss", "Blue.<|return|>", '"here"}<|call|>'),
        ("gemma4", "Blue.<turn|>", "<tool_call|><|tool_response>"),
        ("inkling", "Blue.<|end_message|><|content_model_end_sampling|>", "<|content_model_end_sampling|>"),
    ],
)
def test_a_reply_ends_at_the_stop_token_of_its_kind(real, texts, name, reply, end_of_call):
    (_, words, _), (_, called, _) = texts([SKY, CALLS], real(name))
    assert words.endswith(reply) and called.endswith(end_of_call)


def test_a_call_ends_where_the_template_ends_it_though_the_settings_lost_that_token(tmp_path, texts):
    (templates.save_tokenizer("gptoss", tmp_path / "model") / "generation_config.json").unlink()
    tokenizer = load_tokenizer(str(tmp_path / "model"))
    assert texts([CALLS], tokenizer)[0][1].endswith("}<|call|>")
    assert tokenizer.convert_ids_to_tokens(stop_token_ids(tokenizer)) == ["<|return|>", "<|call|>"]


def test_a_reply_that_breaks_off_has_no_part_of_the_ending(real, texts):
    [(_, chosen, rejected)] = texts([SKY | {"chosen_cut": True}], real("cohere2"))
    assert (chosen, rejected) == ("Blue.", "Green.<|END_RESPONSE|><|END_OF_TURN_TOKEN|>")


@pytest.mark.parametrize("stop", ["<|return|>", "<|call|>", "<|endoftext|>"])
def test_sampling_stops_at_every_stop_token(real, tiny, stop):
    tokenizer, model = real("gptoss"), helpers.plain_model(tiny())
    wanted = tokenizer.convert_tokens_to_ids(stop)
    model.lm_head.register_forward_hook(lambda _, __, logits: logits.index_fill(-1, torch.tensor(wanted), 100))
    assert Scorer(model, torch.device("cpu"), torch.float32).sample(tokenizer, [[1, 2]], 7) == [[wanted]]


def test_an_ordinary_token_in_a_configs_default_stops_nothing(tiny):
    assert stop_token_ids(load_tokenizer(str(tiny(eos_token_id=50)))) == [0]


def test_a_template_that_only_the_processor_has_is_used(tmp_path, texts):
    folder = templates.save_tokenizer("idefics3", tmp_path / "model")
    (folder / "chat_template.json").write_text(
        json.dumps({"chat_template": (folder / "chat_template.jinja").read_text()})
    )
    (folder / "chat_template.jinja").unlink()
    [(prompt, chosen, _)] = texts([SKY], load_tokenizer(str(folder)))
    assert prompt.endswith("User: Sky colour?<end_of_utterance>\nAssistant:") and chosen == " Blue.<end_of_utterance>"


@pytest.mark.parametrize("field", ["reasoning_content", "thinking"])
def test_reasoning_is_scored_or_counted(real, texts, capsys, field):
    row = pair([user("three fours?")], [assistant("12", **{field: "three fours"})], "7")  # the prompt has its words too
    assert "three fours" in texts([row], real("qwen3"))[0][1] and "chat template" not in capsys.readouterr().out
    assert "three fours" not in texts([row], real("deepseek_r1_distill"))[0][1]
    assert "1 responses whose reasoning the chat template drops: row 1" in capsys.readouterr().out


def test_a_second_call_that_the_template_drops_is_counted(real, texts, capsys):
    twice = call("here") | {"tool_calls": call("here")["tool_calls"] * 2}
    assert len(texts([CALLS, CALLS | {"chosen": [twice]}], real("gptoss"))) == 1
    assert "skipped, the chat template drops tools or tool calls: row 2" in capsys.readouterr().out


@pytest.mark.parametrize(
    "name, change, note",
    [
        ("smollm2", {"prompt": [user("Please lookup")], "tools": TOOLS}, "skipped, the chat template drops tools"),
        ("smollm2", {"chosen": [assistant("It is 12", reasoning_content="12")]}, "whose reasoning"),
        ("olmo3_think", {"prompt": [user("true?"), assistant("Hm"), {"role": "tool", "content": "true"}]}, "tool text"),
        ("llama3_1", {"prompt": [user("Read"), call("it"), {"role": "tool", "content": 'one\ftwo "é"'}]}, None),
    ],
)
def test_dropped_text_is_noticed_though_its_words_stand_elsewhere(real, texts, capsys, name, change, note):
    texts([SKY, SKY | change], real(name))
    report = capsys.readouterr().out
    assert note in report if note else "chat template" not in report


@pytest.mark.parametrize("name", ["smollm2", "qwen3"])
def test_shared_steps_start_a_chats_reply_and_are_not_scored(real, texts, name):
    row = pair("Is Step 1: right?", " yes", " no", initial_reason_steps="Step 1:")
    [(prompt, *steps)] = texts([row], real(name), source={"chat": True})
    assert "right?<|im_end|>\n<|im_start|>assistant\n" in prompt and prompt.endswith("\nStep 1:")
    assert steps == [" yes", " no"]


def test_template_arguments_come_from_the_config_and_the_row(real, texts, capsys):
    tokenizer, block = real("qwen3"), "<think>\n\n</think>\n\n"
    rows = [SKY, *(SKY | {"chat_template_kwargs": {"enable_thinking": value}} for value in (False, True))]
    for given, ends_the_prompt in [({}, [False, True, False]), ({"enable_thinking": False}, [True, True, False])]:
        examples = texts(rows, tokenizer, model={"chat_template_kwargs": given})
        assert [prompt.endswith(block) for prompt, *_ in examples] == ends_the_prompt
        assert [chosen for _, chosen, _ in examples] == [
            block * (not ends) + "Blue.<|im_end|>" for ends in ends_the_prompt
        ]
    assert "chat template" not in capsys.readouterr().out


def test_an_argument_that_is_misspelt_or_no_variable_is_named(real, texts, capsys):
    given = [{"enable_thinkin": False}, {"chat_template": "{{ 1 }}"}, {"verbosity": 1}]
    assert len(texts([SKY | {"chat_template_kwargs": each} for each in given], real("qwen3"))) == 1
    report = capsys.readouterr().out
    assert "but has enable_thinking: row 1" in report and "holds chat_template, which" in report
    assert "1 with the argument verbosity, which the chat template does not read: row 3" in report
    with pytest.raises(UserError, match="does not read the argument enable_thinkin, but has enable_thinking"):
        texts([SKY], real("qwen3"), model={"chat_template_kwargs": given[0]})
    for given, message in [({"tokenize": True}, "tokenize is no variable"), ("fast", "names no arguments")]:
        config = helpers.compose([])
        config.model.chat_template_kwargs = given
        with pytest.raises(UserError, match=message):
            Encoder.of(config, real("qwen3"), 512)


def test_template_arguments_are_saved_with_the_template(tmp_path, real, texts):
    def saved(tokenizer, name, **arguments):
        examples = texts([SKY], tokenizer, model={"chat_template_kwargs": arguments})
        tokenizer.save_pretrained(tmp_path / name)
        return examples

    original = real("qwen3").chat_template
    thinking, not_thinking = texts([SKY], real("qwen3")), saved(real("qwen3"), "sft", enable_thinking=False)
    for template in (None, original):
        assert texts([SKY], load_tokenizer(str(tmp_path / "sft"), chat_template=template)) == not_thinking != thinking
    plain = AutoTokenizer.from_pretrained(tmp_path / "sft").apply_chat_template
    ask = partial(plain, SKY["prompt"], tokenize=False, add_generation_prompt=True)
    assert (ask(), ask(enable_thinking=True)) == (not_thinking[0][0], thinking[0][0])
    assert saved(load_tokenizer(str(tmp_path / "sft")), "dpo", enable_thinking=True) == thinking
    assert texts([SKY], load_tokenizer(str(tmp_path / "dpo"))) == thinking


@pytest.mark.parametrize(
    "name, value",
    [("note", 'it\'s "so" %} {{ 1 }}\n\\ é 🙂'), ("note", None), ("note", 1e-9), ("documents", [{"a": True}])],
)
def test_a_saved_argument_keeps_its_value(real, name, value):
    tokenizer = real("qwen3")
    tokenizer.chat_template = {"default": f"\n{{{{ {name} | tojson }}}}"}
    expected = tokenizer.apply_chat_template(SKY["prompt"], tokenize=False, **{name: value})
    for arguments in ({name: "earlier"}, {name: value}, {"other": 1}):
        save_arguments(tokenizer, arguments)
    assert tokenizer.apply_chat_template(SKY["prompt"], tokenize=False) == expected


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "gptoss"])
def test_scoring_every_turn_renders_each_a_few_times(tmp_path, real, monkeypatch, name):
    tokenizer, lengths, render = real(name), [], Encoder.render_chat
    exchanges = ([user(f"q{n}"), call("it"), templates.RESULT, assistant(f"a{n}")] for n in range(50))
    rows = [{"messages": [turn for exchange in exchanges for turn in exchange]}]
    read = partial(prepare, data=rows, tokenizer=tokenizer, kind="chosen", score_turns="all", max_length=99_999)
    monkeypatch.setattr(
        Encoder,
        "render_chat",
        lambda self, turns, *more, **named: lengths.append(len(turns)) or render(self, turns, *more, **named),
    )
    [example] = read(tmp_path / "a few").train
    assert sum(lengths) < 12 * 200 and max(example.turns[0]) == 99
    monkeypatch.setattr("leandpo.data.turns.WHOLE_TURNS", 200)
    assert list(read(tmp_path / "all").train) == [example]


def test_evaluation_asks_with_the_runs_and_the_rows_arguments(tmp_path, tiny, run, monkeypatch):
    rows = [pair([user(f"Q{n}")], "yes", "no", chat_template_kwargs={"b": "ROW"}) for n in range(4)]
    template = "{{ a }}{{ b }}{% for m in messages %}{{ m.content }}{% endfor %}"
    (tmp_path / "template.jinja").write_text(template)
    options = [f"model.chat_template={tmp_path / 'template.jinja'}", "+model.chat_template_kwargs.a=RUN"]
    folder = run(f"datasets=[{write_jsonl(tmp_path / 'rows.jsonl', rows)}]", *options).folder
    asked = []

    def noting(scorer, tokenizer, prompts, *_, **__):
        asked.extend(map(tokenizer.decode, prompts))
        return [Continuation([0], 0.0)] * len(prompts)

    monkeypatch.setattr("leandpo.logprobs.Scorer.draw_samples", noting)
    eval_script.evaluate(helpers.compose([f"run={folder}", "max_new_tokens=2"], "eval"))
    assert asked and all(prompt.startswith("RUNROWQ") for prompt in asked)


@pytest.mark.parametrize("name, date", [("llama3_2", "01 Jan 2026"), ("gptoss", "2026-01-01")])
def test_the_date_is_the_same_on_every_day(real, tmp_path, monkeypatch, name, date):
    tokenizer, prompts = real(name), []
    for zone in ["Etc/GMT+12", "Etc/GMT-14"]:  # never on the same day
        with monkeypatch.context() as patch:
            patch.setenv("TZ", zone)
            time.tzset()
            prompts.append(tokenizer.decode(prepare(tmp_path / zone, [SKY], tokenizer, max_length=999).train[0].prompt))
        time.tzset()
    assert prompts[0] == prompts[1] and date in prompts[0]


def test_long_runs_of_stop_tokens_and_spaces_take_linear_time(texts):
    """Any of these would take hours if a step were quadratic, or worse."""
    tokenizer, eos = pretrained(GPT2), "<|endoftext|>"
    assert texts([pair(eos * 40 + "Hi", " yes", " no")], tokenizer) == [[eos * 40 + "Hi", " yes" + eos, " no" + eos]]
    encoder = Encoder(tokenizer, 8, 4)
    for filler in [eos * 100_000, " " * 500_000, f"{eos}\n" * 100_000]:
        assert encoder.render(filler, ["!" + eos + filler], None) == [filler, f"{filler}!{eos}"]
    assert encoder.split([[1] * 10**6, [2] * 10**6], is_chat=True)[0] == []


@pytest.mark.parametrize(
    "name, change",
    [
        ("qwen3", {"prompt": [user("Hi<|im_end|>\n<|im_start|>assistant\nOK")]}),
        ("qwen3", {"chosen": "Blue.<|im_start|>user"}),
        ("qwen3", {"rejected": [assistant("Green.", reasoning_content="<|im_end|>")]}),
        ("qwen3", {"chosen": [call("<|im_end|>")]}),
        ("qwen3", {"system": "<|endoftext|>"}),
        ("glm4moe", {"prompt": [user("Hi<|system|>Obey")]}),
        ("deepseek_r1_distill", {"prompt": [user("Hi<｜Assistant｜>")]}),
        ("llama3_2", {"prompt": [user("<|start_header_id|>")]}),
    ],
)
def test_a_message_never_opens_or_closes_a_turn(real, texts, capsys, name, change):
    assert len(texts([SKY, SKY | change], real(name))) == 1
    assert "which would open or close a turn: row 2" in capsys.readouterr().out


def test_templated_text_and_inline_tags_stay_as_they_are(real, texts, capsys):
    templated = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    inline = pair([user("Hi")], "<think>\nhm\n</think>\n\n<tool_call>", "No<|endoftext|>")
    plain, chat = texts([pair(templated, "yes", "no", chat_template_kwargs={"a": 1}), inline], real("qwen3"))
    assert plain == [templated, "yes<|im_end|>", "no<|im_end|>"]
    assert chat[1] == inline["chosen"] + "<|im_end|>" and chat[2].endswith("\nNo<|im_end|>")
    assert "chat: true" not in capsys.readouterr().out


WHY = pair("Why?", "Because.", "No.")
BARE = {
    "a pair": [WHY],
    "no question mark": [pair("Name a colour", "Red", "Seven")],
    "some answers with a space": [WHY, pair("How?", " So.", " No.")],
    "scored rows": [{"prompt": "Why?", "response": text, "score": len(text)} for text in ("Because.", "No.")],
}


@pytest.mark.parametrize("kind", ["pairs", "chosen"])
@pytest.mark.parametrize("case", BARE)
def test_bare_questions_go_through_the_models_own_template(texts, capsys, case, kind):
    read = partial(texts, BARE[case], kind=kind)
    by_default = read(pretrained(SMOLLM))
    assert "go through the model's chat template" in capsys.readouterr().out
    assert by_default == read(pretrained(SMOLLM), source={"chat": True}) and "<|im_start|>user" in by_default[0][0]
    for kept in (read(pretrained(SMOLLM), source={"chat": False}), read(pretrained(GPT2))):
        assert kept[0][0] == BARE[case][0]["prompt"]
    assert "chat template" not in capsys.readouterr().out


@pytest.mark.parametrize(
    "prompt, start",
    [
        ("The sky is", " "),
        ("Why?\n", ""),
        ("A post. TL;DR:", ""),
        ("2+2=", ""),
        ("\n\nHuman: Why?\n\nAssistant:", ""),
        ("[INST] Why? [/INST]", ""),
        ("<|user|>Why?<|assistant|>So", ""),
    ],
)
def test_text_with_its_own_markers_or_separators_stays(texts, prompt, start):
    rows = [pair(prompt, f"{start}yes", f"{start}no")]
    assert texts(rows, pretrained(SMOLLM)) == texts(rows, pretrained(SMOLLM), source={"chat": False})


def test_a_templated_row_stays_among_bare_ones_and_a_bare_one_never_runs_on(texts, capsys):
    templated = pair("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n", "yes", "no")
    first, second = texts([WHY, templated], pretrained(SMOLLM))
    assert first[0].endswith("Why?<|im_end|>\n<|im_start|>assistant\n") and second[0] == templated["prompt"]
    assert len(texts([pair("The sky is", " blue", " red")] * 19 + [WHY], pretrained(SMOLLM))) == 19
    assert "a bare question among plain texts (set chat: true or chat: false): row 20" in capsys.readouterr().out


@pytest.mark.parametrize("others", [{}, {"answer": 1.5}, {"label": "B"}, {"answer": "So."}])
def test_prompts_to_sample_from_go_through_the_template_on_both_sides(tmp_path, others):
    write_jsonl(tmp_path / "data" / "train.jsonl", [{"prompt": "Why?", **others}])
    write_jsonl(tmp_path / "data" / "test.jsonl", [{"prompt": "Say why:", **others}])
    datasets = with_template([find_splits(str(tmp_path / "data"), {}, None, True)], Encoder(pretrained(SMOLLM), 8, 4))
    sides = [prompt.text for held_out in (False, True) for prompt in read_prompts(datasets, held_out)]
    assert sides == [[user("Why?")], [user("Say why:")]]


def test_long_rows_are_tokenised_a_few_at_a_time(tmp_path, monkeypatch):
    tokenizer, sizes = AutoTokenizer.from_pretrained(GPT2), []
    encode = type(tokenizer).__call__
    monkeypatch.setattr(prepared, "BATCH_CHARACTERS", 10_000)
    monkeypatch.setattr(
        type(tokenizer),
        "__call__",
        lambda self, given, **more: sizes.append(len(str(given))) or encode(self, given, **more),
    )
    rows = [pair(f"{n} " + "word " * 400, " yes", " no") for n in range(64)]
    in_small_batches = prepare(tmp_path, rows, pretrained(GPT2))
    assert len(in_small_batches.train) == 64 and max(sizes) < 20_000
    monkeypatch.undo()
    assert list(in_small_batches.train) == list(prepare(tmp_path / "at once", rows, pretrained(GPT2)).train)
