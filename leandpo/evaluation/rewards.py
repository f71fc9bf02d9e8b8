"""A response's reward: from a Python function, a reward model with one output, or a classifier's chance of a label."""

import copy
import importlib
import inspect
import os
import re
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import compress, groupby
from pathlib import Path
from typing import Any

import torch
import transformers
from omegaconf import DictConfig
from safetensors import SafetensorError
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer
from transformers.models.llama import modeling_llama

from leandpo import devices, provenance
from leandpo.architecture import max_positions
from leandpo.chat_template import QUESTION, ChatTemplate, TemplateFailure
from leandpo.checksums import stable_hash
from leandpo.data.messages import ASSISTANT, transcript
from leandpo.data.prompts import Prompt, Unfinished
from leandpo.data.tokenization import adds_bos
from leandpo.data.values import optional
from leandpo.errors import UserError, did_you_mean, refuse_if
from leandpo.evaluation.work import Memo
from leandpo.model.checkpoint_info import ADAPTER_CONFIG
from leandpo.model.precision import has_exact_keys
from leandpo.model.weights import Source

CHAT, HAS_BOS = "chat", "has BOS"  # they follow a text that has its special tokens, or its first, already
TEMPLATED = re.compile(r"\s*(<s>|<bos>|<[|｜]\S+[|｜]>|\[INST\]|\[gMASK\]|<start_of_turn>)")  # by any chat template
LARGEST = 1e12  # a reward. A gradient's norm squares its product with a log-probability's gradient, in float32


class RewardFunction:
    """function(prompt, responses, row) returns one score per response. It may take `finished` too."""

    label, input = None, "function"

    def __init__(self, name: str) -> None:
        self.name, (path, _, own_name) = name, name.rpartition(".")
        is_dotted = re.fullmatch(r"([\w-]+\.)+\w+", name) and own_name != "py"
        refuse_if(not is_dotted, f"reward_function={name} is not module.function, as rules.correct is for rules.py")
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())  # last, so that no file there stands in for a library
        try:
            self.module = importlib.import_module(path)
        except (Exception, SystemExit) as error:
            source = f"importing {path} from the working directory or PYTHONPATH"
            raise UserError(f"reward_function={name}: {source} raised {_described(error, path)}") from None
        self.function: Any = getattr(self.module, own_name, None)
        hint = did_you_mean(own_name, vars(self.module))
        if not callable(self.function):
            raise UserError(f"reward_function={name}: {path} has no function {own_name}.{hint}")
        self.takes_finished = False
        try:
            self.takes_finished = "finished" in (signature := inspect.signature(self.function)).parameters
            signature.bind("prompt", "responses", "row", **self.finished([]))
        except TypeError:
            raise UserError(f"reward_function={name} must take three arguments: prompt, responses, row") from None
        except ValueError:  # compiled code may not tell
            pass
        self.setting = [own_name, provenance.of_name(self.module, own_name)]
        self.identity = f"{stable_hash(self.setting):016x}"

    def rewards(self, prompts: Sequence[Prompt], responses: Sequence[str], memo: Memo | None = None) -> list[float]:
        """One call per run of equal prompts. Nothing is memoised: the function may read what its code does not show."""
        runs = groupby(zip(prompts, responses, strict=True), key=lambda pair: (pair[0], pair[0].row))
        return [score for (prompt, _), run in runs for score in self.score(prompt, [response for _, response in run])]

    def finished(self, responses: list[str]) -> dict[str, list[bool]]:
        return {"finished": [not isinstance(each, Unfinished) for each in responses]} if self.takes_finished else {}

    def score(self, prompt: Prompt, responses: list[str]) -> list[float]:
        text = prompt.text if isinstance(prompt.text, str) else prompt.text[-1]["content"]
        shown = text if len(text) <= 120 else f"{text[:50]} ... {text[-65:]}"
        blamed = f"reward_function={self.name}, for the prompt {shown!r},"
        asked, row = copy.deepcopy((optional(prompt.row, "prompt", prompt.text), prompt.row))
        try:
            scores = _plain(self.function(asked, list(map(str, responses)), row, **self.finished(responses)))
        except (Exception, SystemExit) as error:
            raise UserError(f"{blamed} raised {_described(error, self.module.__name__)}") from None
        if not isinstance(scores, list | tuple) or len(scores) != len(responses):
            raise UserError(f"{blamed} returned {scores!r:.60}, not a list of {len(responses)} scores")
        for score in map(_plain, scores):
            if not (isinstance(score, int | float) and abs(score) <= LARGEST):  # NaN compares as false
                raise UserError(f"{blamed} returned the score {score!r:.60}, not a number within ±{LARGEST:g}")
        return list(map(float, scores))


def _plain(value: Any) -> Any:
    """Arrays, tensors and their scalars as Python's own types."""
    return value.tolist() if hasattr(value, "tolist") else value


def _described(error: BaseException, module: str) -> str:
    """With the last line that it passed in the user's module."""
    frames = traceback.walk_tb(error.__traceback__)
    places = [
        f"({each.f_code.co_filename}, line {n})" for each, n in frames if each.f_globals.get("__name__") == module
    ]
    return " ".join([f"{type(error).__name__}:", *str(error)[:300].split(), *places[-1:]])


def own_auto_class(config: Any) -> Any:
    """The auto class under which a repository offers its weights' class, if transformers lacks that class."""
    offered = {auto: str(path).rpartition(".")[2] for auto, path in getattr(config, "auto_map", {}).items()}
    language_models = offered.get("AutoModelForCausalLM"), offered.get("AutoModelForSeq2SeqLM")  # often AutoModel too
    for auto in (AutoModelForSequenceClassification, AutoModel):
        name = offered.get(auto.__name__, "")
        if name in (config.architectures or []) and name not in language_models and not hasattr(transformers, name):
            return auto
    return None


class RewardModel:
    def __init__(self, options: DictConfig, device: torch.device | None = None, key: str = "reward_model") -> None:
        self.name, self.device = str(options[key]), device or devices.default_device()
        self.option, self.own_code = f"{key}={self.name}", options.model.trust_remote_code
        if (Path(self.name) / ADAPTER_CONFIG).exists():
            raise UserError(f"{self.option} is an adapter: run `python merge.py {self.name} merged/`, and name merged/")
        source = Source(self.name, trust_remote_code=self.own_code)
        config: Any = source.config()
        self.config, self.own_class = config, own_auto_class(config)
        self.is_classifier = any(name.endswith("ForSequenceClassification") for name in config.architectures or [])
        if self.own_class:
            refuse_if(not self.own_code, f"{self.option} runs its own code: to allow it, model.trust_remote_code=true")
        refuse_if(not (self.is_classifier or self.own_class), f"{self.option} is not a sequence classifier")
        refuse_if((dtype := options.reward_dtype) not in ("float32", "bfloat16"), "reward_dtype is float32 or bfloat16")
        self.dtype = "float32" if has_exact_keys(config, getattr(torch, dtype)) else dtype  # only a Scorer keeps those
        self.label = self.find_label(options.reward_label)

        with self.blamed():
            tokenizer: Any = AutoTokenizer.from_pretrained(self.name, trust_remote_code=self.own_code)
        refuse_if(not tokenizer.encode("a", add_special_tokens=False), f"{self.option} holds no tokenizer")
        self.tokenizer, tokenizer.padding_side, template = tokenizer, "right", tokenizer.chat_template
        self.input = options.reward_input or getattr(config, "reward_input", None) or ("chat" if template else "text")
        if self.input not in ("text", "pair", *(["chat", "as_given"] if template else [])):
            raise UserError("reward_input must be text, pair, or for a model with a chat template, chat or as_given")
        self.max_length = min(tokenizer.model_max_length, max_positions(config) or 2**20)
        # A decoder finds the last token by the pad id in its config. Nothing says that a class of its own does.
        can_pad = tokenizer.pad_token_id is not None and tokenizer.pad_token_id == getattr(config, "pad_token_id", None)
        self.batch_size = options.batch_size if can_pad and not self.own_class else 1
        # Trainers end a plain text with EOS, and a decoder reads its reward there, unless it takes EOS for padding.
        eos, pad = tokenizer.eos_token_id, getattr(config.get_text_config(), "pad_token_id", None)
        self.reads_at_eos = self.is_classifier and self.label is None and self.input in ("text", "as_given")
        self.reads_at_eos &= None not in (eos, pad) and eos != pad
        self.reads_at_eos &= tokenizer.encode("a")[-1] not in tokenizer.all_special_ids

        self.setting = [source.fingerprint(), self.label, self.input, self.dtype, self.max_length]
        self.setting += ["at EOS"] if self.reads_at_eos else []
        # By what the tokenizer does, since its files change with the library that saved them.
        behaviour = sorted(tokenizer.get_vocab().items()), tokenizer.encode("A Probe, of  café\n12345.")
        self.tokens_hash = f"{stable_hash(behaviour):016x}"
        self.identity = f"{stable_hash([self.setting, self.tokens_hash, template]):016x}"

    def find_label(self, wanted: object) -> int | None:
        labels = [str(self.config.id2label[index]).lower() for index in range(self.config.num_labels)]
        if len(labels) == 1 or not self.is_classifier:  # any config has two labels by default
            refuse_if(wanted is not None, f"{self.name} has one output, which is the reward: leave reward_label out")
            return None
        if (name := "positive" if wanted is None else str(wanted).lower()) not in labels:
            raise UserError(f"set reward_label to the class of {self.name} to reward, one of {', '.join(labels[:20])}")
        return labels.index(name)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """For damaged files, and for code that was written for another release of transformers or layout of text."""
        try:
            yield
        except (OSError, SafetensorError, ImportError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise UserError(" ".join(f"{self.option} fails with {type(error).__name__}: {error}".split())) from None

    @cached_property
    def model(self) -> Any:
        vars(modeling_llama).setdefault("LLAMA_INPUTS_DOCSTRING", "")  # ArmoRM imports it; transformers dropped it
        with self.blamed():
            model, report = (self.own_class or AutoModelForSequenceClassification).from_pretrained(
                self.name, dtype=self.dtype, trust_remote_code=self.own_code, output_loading_info=True
            )
        if missing := sorted(report["missing_keys"]):
            raise UserError(f"{self.option} lacks {len(missing)} weights, such as {missing[0]}")
        return model.to(self.device).eval()

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer)

    def rewards(self, prompts: Sequence[Prompt], responses: Sequence[str], memo: Memo | None = None) -> list[Any]:
        """None for a text that is too long: a part of it would get another reward."""
        texts = [self.texts_for(prompt, response) for prompt, response in zip(prompts, responses, strict=True)]
        rows = list(map(self.encode, texts))
        fits = [len(row["input_ids"]) <= self.max_length for row in rows]
        causes, rows = [[self.setting, each] for each in compress(texts, fits)], list(compress(rows, fits))
        models, suffix = {self.option: self}, f"-{self.tokens_hash}"
        rewards = iter((memo or Memo()).get("Rewards", causes, rows, _score, self.batch_size, models, suffix))
        return [next(rewards) if each else None for each in fits]

    def texts_for(self, prompt: Prompt, response: str) -> list[str]:
        if self.input == "text" or (self.input == "as_given" and isinstance(prompt.text, str)):
            text, bos = prompt.followed_by(response), self.tokenizer.bos_token
            return [text, HAS_BOS] if bos and text.startswith(bos) and adds_bos(self.tokenizer) else [text]
        if self.input == "pair":
            return [transcript(prompt.text).strip(), response.strip()]
        turns = [*prompt.messages(), {"role": "assistant", "content": response.strip()}]
        # Only a model that was trained here is known to have seen the rows' arguments.
        trained_with = getattr(self.config, "reward_template_arguments", None)
        arguments = None if trained_with is None else trained_with | prompt.template_arguments
        try:
            text = self.continued(prompt, response) or self.template.render(turns, prompt.tools, arguments=arguments)
        except TemplateFailure as error:
            raise UserError(f"the chat template of {self.name} refuses a prompt ({error}): see reward_input") from None
        return [text, CHAT] if self.input == "as_given" else [text]

    def continued(self, prompt: Prompt, response: str) -> str | None:
        """A prompt that the data has already put through this model's template, with the reply as that writes it."""
        if not isinstance(text := prompt.text, str) or text.endswith(ASSISTANT):
            return None
        (asking, header, ending), bos = self.template.around_reply, self.tokenizer.bos_token or ""
        for end in filter(None, [header.strip(), asking.strip()]):
            if text.rstrip().endswith(end):
                start = bos if self.template.render([QUESTION]).startswith(bos) and not text.startswith(bos) else ""
                question = text.rstrip().removesuffix(end)
                return start + question + header.lstrip() + response.strip().removesuffix(ending.strip()) + ending
        if TEMPLATED.match(text):
            raise UserError(
                f"the prompt {text[:60]!r} has been through another chat template than that of {self.name}: "
                "give the prompts as messages, or if that model was trained on such texts, set reward_input=text"
            )
        return None

    def encode(self, texts: list[str]) -> dict[str, list[int]]:
        segments, form = (texts, []) if self.input == "pair" else (texts[:1], texts[1:])
        is_chat = self.input == "chat" or form == [CHAT]
        encoded = self.tokenizer(
            *([text] for text in segments),  # outside a batch, an empty second segment would lose its separator
            add_special_tokens=not is_chat,
            return_token_type_ids=None if self.is_classifier or self.input == "pair" else False,
            verbose=False,
        )
        start = 1 if form == [HAS_BOS] else 0  # after the second BOS, which the tokenizer has added
        row = {key: values[0][start:] for key, values in encoded.items()}
        # InternLM2's reward is read at a token that neither its template nor its forward pass adds.
        last = None if self.is_classifier else getattr(self.config, "reward_token_id", None)
        last = self.tokenizer.eos_token_id if self.reads_at_eos and not is_chat else last
        if last is None or row["input_ids"][-1:] == [last]:
            return row
        return {key: [*values, last if key == "input_ids" else values[-1]] for key, values in row.items()}


@torch.no_grad()
def _score(rows: list[dict[str, list[int]]], reward: RewardModel) -> list[float]:
    model, inputs = reward.model, reward.tokenizer.pad(rows, padding=len(rows) > 1, return_tensors="pt")
    with reward.blamed():
        output = model(**inputs.to(reward.device))
    fields = output if isinstance(output, Mapping) else getattr(output, "__dict__", {})
    names = ["logits"] if reward.is_classifier else ["score", "logits"]
    logits = next((fields[name] for name in names if fields.get(name) is not None), output)
    # Another shape may hold objectives or positions, of which none can be taken for the reward.
    width = 1 if reward.label is None else reward.config.num_labels
    if not torch.is_tensor(logits) or logits.shape[1:] not in [(width,), ()] or logits.numel() != len(rows) * width:
        found = f"the shape {list(logits.shape)}" if torch.is_tensor(logits) else "no such tensor"
        raise UserError(f"{reward.option} must give {' or '.join(names)} of [{len(rows)}, {width}], but gives {found}")
    values = logits.reshape(len(rows), width).double()
    if reward.label is not None:
        values = values.sigmoid() if reward.config.problem_type == "multi_label_classification" else values.softmax(1)
    if not ((rewards := values[:, reward.label or 0]).abs() <= LARGEST).all():
        raise UserError(f"{reward.option} gives a reward that is not a number within ±{LARGEST:g}")
    return rewards.tolist()


Reward = RewardModel | RewardFunction


def reward_from(options: DictConfig, device: torch.device | None = None) -> Reward | None:
    if options.reward_function is None:
        return None if options.reward_model is None else RewardModel(options, device)
    refuse_if(options.reward_model is not None, "reward_model and reward_function are both set: choose one")
    return RewardFunction(str(options.reward_function))
