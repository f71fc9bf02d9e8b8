"""loss=reward_model: trained on the packed row, and read by transformers' own classifier."""

import copy
import json

import helpers
import pytest
import torch
from data_helpers import assistant, user, write_jsonl
from helpers import relative_error, weights_in
from plain_training import SPLIT, TWO_ACCUMULATED
from resuming import assert_identical, cut_back
from torch.nn.functional import logsigmoid
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from leandpo import reward_model
from leandpo.data.prompts import Prompt
from leandpo.errors import UserError
from leandpo.evaluation.rewards import RewardModel
from leandpo.losses import LossOutput
from merge import merge

LOSS = "loss=reward_model"


def classifier_in(folder):
    options = {"attn_implementation": "eager", "output_loading_info": True}
    model, report = AutoModelForSequenceClassification.from_pretrained(folder, **options)
    assert not report["missing_keys"] and type(model).__name__ in model.config.architectures
    return model


@pytest.mark.parametrize(
    "architecture, layout",
    [
        ("llama", TWO_ACCUMULATED),
        ("gpt2", []),
        ("gemma2", []),
        ("bloom", []),  # on padded rows
        pytest.param("llama", SPLIT, marks=pytest.mark.slow),
        pytest.param("qwen2", [*TWO_ACCUMULATED, "activation_checkpointing=true"], marks=pytest.mark.slow),
    ],
)
def test_an_update_is_that_of_the_classifier_one_sequence_at_a_time(architecture, layout, run, arguments, tiny):
    options = [LOSS, f"model.name_or_path={tiny(architecture)}", "batch_size=15", "max_length=24"]
    start, actual = run(*options, "lr=0.0"), run(*options, *layout)
    model, examples = classifier_in(start.folder / "LATEST"), helpers.data_of(arguments(*options)).train
    assert {response[-1] == 0 for each in examples for response in each.responses} == {True, False}  # some are cut
    rewards = [[model(torch.tensor([each.prompt + ids])).logits[0, 0] for ids in each.responses] for each in examples]
    loss = -sum(logsigmoid(chosen - rejected) for chosen, rejected in rewards) / 15
    loss.backward()

    assert actual.series("loss/train") == pytest.approx([loss.item()], rel=1e-5)
    after = classifier_in(actual.folder / "LATEST").state_dict()
    changes = {name: after[name] - weight for name, weight in model.named_parameters()}
    assert relative_error(changes, {name: -0.02 * weight.grad for name, weight in model.named_parameters()}) < 1e-4
    assert not actual.series("logps_train/chosen")  # the language model's head did not run


ANSWERS = [(" yes", " no very bad"), (" good good cat", " no")]


def write_splits(folder, rows):
    """The rows are held out, and the same responses to other prompts are trained on."""
    write_jsonl(folder / "test.jsonl", rows)
    other = {str: "the tree", list: [user("the tree")]}
    write_jsonl(folder / "train.jsonl", [row | {"prompt": other[type(row["prompt"])]} for row in rows])


def write_rows(folder, prompts):
    rows = [{"prompt": prompt, "chosen": a, "rejected": b} for prompt, (a, b) in zip(prompts, ANSWERS, strict=True)]
    write_splits(folder, rows)
    return f"datasets=[{folder}]"


def rewards_by_eval(folder, prompts, responses):
    model = RewardModel(helpers.compose([f"reward_model={folder}"], "eval"))
    return model.rewards([Prompt(0, prompt, None) for prompt in prompts], responses)


@pytest.mark.parametrize("adapter", ["none", "lora"])
def test_a_text_gets_its_trained_reward_from_transformers_and_from_eval(adapter, run, tmp_path):
    prompts = ["the cat", "a dog sat on the mat"]
    trained = run(LOSS, write_rows(tmp_path / "data", prompts), f"adapter={adapter}", "sample_during_eval=true")
    folder, expected = trained.folder / "LATEST", trained.series("rewards_eval/chosen")[-1]
    assert expected != pytest.approx(trained.series("rewards_eval/chosen")[0], abs=1e-3)
    assert not (trained.folder / "samples.jsonl").read_text()
    going_on = run(LOSS, write_rows(tmp_path / "data", prompts), f"model.archive={folder}", "seed=1", "n_examples=0")
    assert going_on.series("rewards_eval/chosen") == pytest.approx([expected], abs=1e-5)
    if adapter == "lora":
        with pytest.raises(UserError, match="merge.py"):
            rewards_by_eval(folder, prompts, [])
        merge(str(folder), folder := tmp_path / "merged", None, torch.float32, False)

    model, tokenizer, chosen = classifier_in(folder), AutoTokenizer.from_pretrained(folder), [a for a, _ in ANSWERS]
    for end in ("", tokenizer.eos_token):
        texts = [prompt + response + end for prompt, response in zip(prompts, chosen, strict=True)]
        logits = model(**tokenizer(texts, padding=True, return_tensors="pt")).logits
        assert logits.mean().item() == pytest.approx(expected, abs=1e-5)
    assert sum(rewards_by_eval(folder, prompts, chosen)) / 2 == pytest.approx(expected, abs=1e-5)


def test_a_chat_is_read_where_its_template_ends(run, tmp_path):
    """ChatML writes a line break after the stop token, and that is where a classifier's user reads the reward."""
    prompts, replies = [[user("the cat")], [user("a dog sat")]], ["yes", "good cat"]
    rows = [
        {"prompt": prompt, "chosen": reply, "rejected": "no"} for prompt, reply in zip(prompts, replies, strict=True)
    ]
    write_splits(tmp_path / "data", rows)
    trained = run(LOSS, f"datasets=[{tmp_path / 'data'}]", "model.chat_template=chatml")
    folder, expected = trained.folder / "LATEST", trained.series("rewards_eval/chosen")[-1]
    chats = [[*prompt, assistant(reply)] for prompt, reply in zip(prompts, replies, strict=True)]
    inputs = AutoTokenizer.from_pretrained(folder).apply_chat_template(chats, padding=True, return_tensors="pt")
    assert classifier_in(folder)(**inputs).logits.mean().item() == pytest.approx(expected, abs=1e-5)
    assert sum(rewards_by_eval(folder, prompts, replies)) / 2 == pytest.approx(expected, abs=1e-5)


def test_eval_writes_chats_and_plain_texts_as_training_did(run, tmp_path):
    template = "{{ style }}{{ mark }}{% for m in messages %}{{ m.role + ': ' + m.content + eos_token }}{% endfor %}"
    (file := tmp_path / "chat.jinja").write_text(template + "{{ 'assistant: ' if add_generation_prompt }}")
    chat = {"prompt": [user("the cat")], "chosen": "yes", "rejected": "no", "chat_template_kwargs": {"style": "very "}}
    for name, row in {"chats": chat, "texts": {"prompt": "a dog", "chosen": " sat", "rejected": " no"}}.items():
        write_splits(tmp_path / name, [row])
    options = [f"model.chat_template={file}", "+model.chat_template_kwargs.mark=' good '"]
    trained = run(LOSS, f"datasets=[{tmp_path / 'chats'},{tmp_path / 'texts'}]", *options)
    model = RewardModel(helpers.compose([f"reward_model={trained.folder / 'LATEST'}"], "eval"))
    prompts = [Prompt(0, chat["prompt"], None, template_arguments={"style": "very "}), Prompt(1, "a dog", None)]
    rewards = model.rewards(prompts, ["yes", " sat"])
    assert sum(rewards) / 2 == pytest.approx(trained.series("rewards_eval/chosen")[-1], abs=1e-5)


def test_a_start_models_head_is_taken_from_any_file_and_never_for_a_language_models(run, tiny, tmp_path):
    trained = run(LOSS, f"model.name_or_path={tiny('gpt2')}")
    model, other = classifier_in(trained.folder / "LATEST"), tmp_path / "other"
    model.config.save_pretrained(other)
    helpers.tiny_tokenizer().save_pretrained(other)
    torch.save(model.state_dict(), other / "pytorch_model.bin")
    going_on = run(LOSS, f"model.name_or_path={other}", "n_examples=0", "seed=1")
    assert going_on.series("loss/eval") == pytest.approx(trained.series("loss/eval")[-1:], abs=1e-5)
    with pytest.raises(UserError, match="is a reward model, whose LM head was not trained"):
        run(f"model.name_or_path={other}", "n_examples=0")
    with pytest.raises(UserError, match="frozen.teacher is a reward model"):
        run(f"+model.frozen.teacher={other}")


def test_a_model_that_does_not_pad_with_eos_is_read_and_trained_at_eos(run, tmp_path):
    """As TRL's trainer leaves one, which ends each plain text with EOS."""
    start, prompts, chosen = tmp_path / "start", ["the cat", "a dog"], [a for a, _ in ANSWERS]
    settings = dict(helpers.GQA, vocab_size=290, num_labels=1, pad_token_id=289, tie_word_embeddings=True)
    AutoModelForSequenceClassification.from_config(AutoConfig.for_model("llama", **settings)).save_pretrained(start)
    tokenizer = copy.deepcopy(helpers.tiny_tokenizer())
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    tokenizer.save_pretrained(start)

    def plain(folder, end):
        texts = [prompt + response + end for prompt, response in zip(prompts, chosen, strict=True)]
        return classifier_in(folder)(**tokenizer(texts, padding=True, return_tensors="pt")).logits[:, 0].tolist()

    at_eos = plain(start, tokenizer.eos_token)
    assert rewards_by_eval(start, prompts, chosen) == pytest.approx(at_eos, abs=1e-5)
    assert at_eos != pytest.approx(plain(start, ""), abs=0.01)
    trained = run(LOSS, write_rows(tmp_path / "data", prompts), f"model.name_or_path={start}")
    first, last = trained.series("rewards_eval/chosen")
    assert first == pytest.approx(sum(at_eos) / 2, abs=1e-5)
    assert sum(rewards_by_eval(trained.folder / "LATEST", prompts, chosen)) / 2 == pytest.approx(last, abs=1e-5)


class WithBias(reward_model.RewardModel):
    def set_up_for_model(self, hidden_size, tokenizer):
        self.score = torch.nn.Linear(hidden_size, 1)


class WithLikelihood(reward_model.RewardModel):
    def forward(self, chosen, rejected, columns):
        return LossOutput(super().forward(chosen, rejected, columns).losses - 0.5 * chosen.mean_logps)


def test_a_subclass_may_read_log_probabilities_but_not_have_a_head_that_would_be_lost(run):
    own = run(LOSS, f"loss._target_={__name__}.WithLikelihood")
    assert own.series("loss/train") == pytest.approx(run(LOSS, "loss.sft_weight=0.5").series("loss/train"))
    with pytest.raises(UserError, match="bias=False"):
        run(LOSS, f"loss._target_={__name__}.WithBias")


def test_it_resumes_from_its_classifier_and_says_nothing_of_the_head(run, tmp_path, capfd):
    options = [LOSS, "optimizer=AdamW", "lr=1e-3", "eval_every=7"]
    unbroken = run(*options)
    assert "UNEXPECTED" not in "".join(capfd.readouterr())
    assert_identical(run(*options, cut_back(unbroken, 7, tmp_path / "cut")), unbroken)
    assert json.loads((unbroken.folder / "step-7/config.json").read_text())["reward_input"] == "text"
    assert weights_in(unbroken.folder / "step-7")["score.weight"].shape == (1, 32)


@pytest.mark.parametrize(
    "architecture, more, message",
    [("dbrx", [], "no classifier"), ("llama", ["model.pad_token=PAD"], "pads with its EOS")],
)
def test_what_could_not_be_saved_as_a_classifier_is_refused(architecture, more, message, run, tiny, no_weights):
    folder = tiny(architecture)
    no_weights()
    with pytest.raises(UserError, match=message):
        run(LOSS, f"model.name_or_path={folder}", *more)
