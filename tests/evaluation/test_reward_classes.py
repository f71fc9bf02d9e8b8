"""Reward models with a class of their own, against that class's forward pass on one unpadded text at a time."""

import json
from pathlib import Path

import helpers
import own_reward_models
import pytest
import torch
from evaluating import save_classifier
from own_reward_models import Gated, Value, ValueConfig, ValueForSequenceClassification
from transformers import LlamaConfig, PreTrainedTokenizerFast, dynamic_module_utils
from transformers.models.llama import modeling_llama

from leandpo.data.prompts import Prompt
from leandpo.errors import UserError
from leandpo.evaluation.memo import Memo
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


def rewards_of(model, folder):
    return model.rewards([Prompt(0, text, None) for text in ASKED], [" yes"] * len(ASKED), Memo(folder))


def plain(model, rows=ROWS):
    outputs = [model(torch.tensor([row]), torch.ones(1, len(row), dtype=torch.long)) for row in rows]
    return pytest.approx([output["logits"].item() for output in outputs], abs=1e-5)


@pytest.mark.parametrize("pad_token_id", [0, 1])
def test_a_gated_model_gives_its_score(pad_token_id, tmp_path, monkeypatch):
    monkeypatch.delattr(modeling_llama, "LLAMA_INPUTS_DOCSTRING", raising=False)
    old_import = "from transformers.models.llama.modeling_llama import LLAMA_INPUTS_DOCSTRING"
    original = save(tmp_path, Gated, CLASSIFIER, old_import, num_labels=1, pad_token_id=pad_token_id)
    model = opened(tmp_path, TRUST)
    assert rewards_of(model, tmp_path) == plain(original)


def test_the_reward_token_ends_every_text_and_counts_towards_its_length(tmp_path):
    original = save(tmp_path, Value, reward_token_id=7, max_position_embeddings=len(ROWS[2]))
    asked = [Prompt(0, ASKED[index], None) for index in (0, 2)]
    short, full = opened(tmp_path, TRUST).rewards(asked, [" yes"] * 2, Memo(None))
    assert [short] == plain(original, [[*ROWS[0], 7]]) and full is None


def test_a_reward_token_is_not_doubled(tmp_path):
    original = save(tmp_path, Value, reward_token_id=ROWS[0][-1])
    assert rewards_of(opened(tmp_path, TRUST), tmp_path) == plain(original)


@pytest.mark.parametrize("gives", ["tensor", "score", "last position"])
def test_other_outputs_and_a_class_that_reads_padding(gives, tmp_path):
    original = save(tmp_path, Value)
    change_config(tmp_path, gives=gives)
    model = opened(tmp_path, TRUST)
    assert rewards_of(model, tmp_path) == plain(original)


@pytest.mark.parametrize(
    "kind, gives, message",
    [
        (Value, "tokens", "must give one number per text"),
        (Value, "objectives", r"must give one number per text, but gives \[1, 3\] for 1"),
        (Value, "unnamed", "no tensor named score or logits"),
        (ValueForSequenceClassification, "tokens", "must give one number per text"),
    ],
)
def test_no_column_is_guessed(kind, gives, message, tmp_path):
    save(tmp_path, kind, gives=gives, num_labels=1)
    with pytest.raises(UserError, match=message):
        rewards_of(opened(tmp_path, TRUST), tmp_path)


@pytest.mark.parametrize("kind, auto", [(Gated, CLASSIFIER), (Value, "AutoModel")])
def test_no_code_runs_without_leave(kind, auto, tmp_path):
    save(tmp_path, kind, auto, f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    with pytest.raises(UserError, match="to allow it, model.trust_remote_code=true$"):
        opened(tmp_path)
    assert not (tmp_path / "ran").exists()
    rewards_of(opened(tmp_path, TRUST), tmp_path)
    assert (tmp_path / "ran").exists()


def test_failures_of_its_code_take_one_line(tmp_path):
    save(tmp_path / "old", Gated, CLASSIFIER, "from transformers import LongGone")
    with pytest.raises(UserError, match="fails with ImportError: .*LongGone"):
        rewards_of(opened(tmp_path / "old", TRUST), tmp_path)
    save(tmp_path, Gated, CLASSIFIER)
    with pytest.raises(UserError, match="fails with ValueError"):  # plain text has no header
        rewards_of(opened(tmp_path, TRUST, "reward_input=text"), tmp_path)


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


def test_a_class_that_transformers_has_taken_in_needs_no_leave(tmp_path):
    save_classifier(tmp_path, "llama")
    change_config(tmp_path, auto_map={CLASSIFIER: "absent.LlamaForSequenceClassification"})
    assert len(rewards_of(opened(tmp_path), tmp_path)) == len(ASKED)


def test_the_config_names_the_default_input(tmp_path):
    save_classifier(tmp_path, "llama", TEMPLATE)
    assert opened(tmp_path).input == "chat"
    change_config(tmp_path, reward_input="text")
    assert (opened(tmp_path).input, opened(tmp_path, "reward_input=chat").input) == ("text", "chat")
