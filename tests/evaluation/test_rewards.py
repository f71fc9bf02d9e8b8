"""Reward models, against their own forward pass on one unpadded text at a time."""

import copy
import json
from pathlib import Path

import helpers
import own_reward_models
import pytest
import torch
from evaluating import plain_scores, save_classifier
from own_reward_models import Gated, Value, ValueConfig
from tokenizers.processors import TemplateProcessing
from transformers import LlamaConfig, PreTrainedTokenizerFast, dynamic_module_utils
from transformers.models.llama import modeling_llama

from leandpo.data.prompts import Prompt
from leandpo.errors import UserError
from leandpo.evaluation.rewards import RewardModel

TRUST = "model.trust_remote_code=true"
TEMPLATE = "{% for m in messages %}{{ '#' if m.role == 'assistant' else '>' }}{{ m.content }}{% endfor %}"
ASKED = ["a", "the cat sat on the mat", "very good dog", "no tree", "the dog ran under a very bad tree"]
ROWS = [helpers.tiny_tokenizer().encode(f">{text}#yes") for text in ASKED]
CLASSIFIER = "AutoModelForSequenceClassification"


@pytest.fixture(autouse=True)
def own_modules(tmp_path_factory, monkeypatch):
    """transformers copies a repository's code to this folder before it runs it."""
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path_factory.getbasetemp() / "modules"))


def save(folder, kind, auto="AutoModel", first_line="", **settings):
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=helpers.tiny_tokenizer().backend_tokenizer,
        pad_token="<|endoftext|>",
        chat_template=TEMPLATE,
        model_input_names=["input_ids", "attention_mask", *(["token_type_ids"] if kind is Gated else [])],
    )
    sizes = dict(helpers.GQA, vocab_size=len(tokenizer), initializer_range=0.3, pad_token_id=0)
    config = (LlamaConfig if kind is Gated else ValueConfig)(**sizes | settings, header_id=tokenizer.encode("#")[0])
    torch.manual_seed(0)
    model = kind(config).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    own_config = {} if kind is Gated else {"AutoConfig": "own.ValueConfig"}
    change_config(folder, auto_map={auto: f"own.{kind.__name__}", **own_config})
    (folder / "own.py").write_text(f"{first_line}\n{Path(own_reward_models.__file__).read_text()}")
    return model


def change_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def opened(folder, *options):
    return RewardModel(helpers.compose([f"reward_model={folder}", "batch_size=3", *options], "eval"))


def rewards_of(folder, *options, asked=ASKED):
    return opened(folder, *options).rewards([Prompt(0, text, None) for text in asked], [" yes"] * len(asked))


def plain(model, rows=ROWS):
    outputs = [model(torch.tensor([row]), torch.ones(1, len(row), dtype=torch.long)) for row in rows]
    return pytest.approx([output["logits"].item() for output in outputs], abs=1e-5)


def test_a_classifier_gives_its_labels_probability_and_scores_no_text_in_part(tmp_path):
    save_classifier(tmp_path, num_labels=3, id2label={0: "sad", 1: "POSITIVE", 2: "odd"}, max_position_embeddings=6)
    for expected, label in zip(plain_scores(tmp_path, ["a yes"]).softmax(1)[0, 1:], ["null", "Odd"], strict=True):
        assert rewards_of(tmp_path, f"reward_label={label}", asked=[" the" * 6, "a"]) == [None, pytest.approx(expected)]
    with pytest.raises(UserError, match="one of sad, positive, odd"):
        opened(tmp_path, "reward_label=happy")


@pytest.mark.parametrize("pad_token_id", [0, None])
def test_a_chat_model_reads_turns_through_its_own_template_unless_its_config_says_otherwise(pad_token_id, tmp_path):
    save_classifier(tmp_path, "llama", TEMPLATE, pad_token_id=pad_token_id)
    change_config(tmp_path, auto_map={CLASSIFIER: "absent.LlamaForSequenceClassification"})  # transformers has it
    asked = ["\n\nHuman: a\n\nAssistant: no\n\nHuman: cat\n\nAssistant:", [{"role": "user", "content": "dog"}], "tree"]
    expected = plain_scores(tmp_path, [">a#no>cat#yes", ">dog#yes", ">tree#yes"])[:, 0].tolist()
    assert rewards_of(tmp_path, asked=asked) == pytest.approx(expected, abs=1e-5)
    change_config(tmp_path, reward_input="text")
    assert (opened(tmp_path).input, opened(tmp_path, "reward_input=chat").input) == ("text", "chat")


@pytest.mark.parametrize("reward_input", ["chat", "text"])
def test_a_templated_prompt_gets_one_bos_and_one_template(reward_input, tmp_path):
    tokenizer = copy.deepcopy(helpers.tiny_tokenizer())
    tokenizer.add_special_tokens({"bos_token": "<s>", "extra_special_tokens": ["<|user|>", "<|assistant|>"]})
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", None, [("<s>", tokenizer.bos_token_id)])
    tokenizer.chat_template = "<s>{% for m in messages %}<|{{ m.role }}|> {{ m.content + eos_token }}{% endfor %}"
    tokenizer.save_pretrained(save_classifier(tmp_path, "llama", vocab_size=len(tokenizer)))
    text, option = "<|user|> cat<|endoftext|><|assistant|>", f"reward_input={reward_input}"
    expected = plain(opened(tmp_path).model, [tokenizer.encode(f"{text} yes<|endoftext|>")] * 2)
    assert rewards_of(tmp_path, option, asked=[text, f"<s>{text}"]) == expected
    with pytest.raises(UserError, match="another chat template"):
        rewards_of(tmp_path, asked=["<|im_start|>user\ncat<|im_end|>\n<|im_start|>assistant\n"])


def test_pythia_is_not_rounded(tmp_path):
    assert opened(save_classifier(tmp_path, "gpt_neox"), "reward_dtype=bfloat16").model.dtype == torch.float32


def test_a_gated_model_gives_its_score(tmp_path, monkeypatch):
    monkeypatch.delattr(modeling_llama, "LLAMA_INPUTS_DOCSTRING", raising=False)
    old_import = "from transformers.models.llama.modeling_llama import LLAMA_INPUTS_DOCSTRING"
    original = save(tmp_path, Gated, CLASSIFIER, old_import, num_labels=1, pad_token_id=1)
    assert rewards_of(tmp_path, TRUST) == plain(original)
    with pytest.raises(UserError, match="fails with ValueError"):  # plain text has no header
        rewards_of(tmp_path, TRUST, "reward_input=text")


def test_the_reward_token_ends_every_text_once_and_counts_towards_its_length(tmp_path):
    original = save(tmp_path, Value, reward_token_id=7, max_position_embeddings=len(ROWS[2]))
    short, full = rewards_of(tmp_path, TRUST, asked=[ASKED[0], ASKED[2]])
    assert [short] == plain(original, [[*ROWS[0], 7]]) and full is None
    change_config(tmp_path, reward_token_id=ROWS[0][-1], max_position_embeddings=99)
    assert rewards_of(tmp_path, TRUST) == plain(original)


def test_one_number_per_text_is_the_reward_and_no_column_is_guessed(tmp_path):
    original = save(tmp_path, Value)
    for gives in ("tensor", "score", "last position"):
        change_config(tmp_path, gives=gives)
        assert rewards_of(tmp_path, TRUST) == plain(original)
    for gives, message in {"tokens": "the shape", "objectives": r"the shape \[1, 3", "unnamed": "no such"}.items():
        change_config(tmp_path, gives=gives)
        with pytest.raises(UserError, match=f"must give score or logits .* but gives {message}"):
            rewards_of(tmp_path, TRUST)


@pytest.mark.parametrize("kind, auto", [(Gated, CLASSIFIER), (Value, "AutoModel")])
def test_no_code_runs_without_leave_and_its_failure_takes_one_line(kind, auto, tmp_path):
    save(tmp_path, kind, auto, f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    with pytest.raises(UserError, match="to allow it, model.trust_remote_code=true$"):
        opened(tmp_path)
    assert not (tmp_path / "ran").exists() and rewards_of(tmp_path, TRUST) and (tmp_path / "ran").exists()
    save(tmp_path / "old", Gated, auto, "from transformers import LongGone")
    with pytest.raises(UserError, match="fails with ImportError: .*LongGone"):
        rewards_of(tmp_path / "old", TRUST)


def test_mistakes_are_named_before_any_weights_load(tmp_path, no_weights):
    save(tmp_path, Gated)
    no_weights()
    with pytest.raises(UserError, match="leave reward_label out"):
        opened(tmp_path, TRUST, "reward_label=LABEL_1")
    change_config(tmp_path, auto_map={"AutoModel": "own.Gated", "AutoModelForCausalLM": "own.Gated"})
    with pytest.raises(UserError, match="not a sequence classifier"):
        opened(tmp_path, TRUST)
    (tmp_path / "config.json").rename(tmp_path / "adapter_config.json")
    with pytest.raises(UserError, match=f"is an adapter: run `python merge.py {tmp_path} merged/`"):
        opened(tmp_path)
