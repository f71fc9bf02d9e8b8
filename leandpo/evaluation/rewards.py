"""Rewards from a Hugging Face reward model, which has one output, or from a classifier's probability of a label."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any

import torch
import transformers
from omegaconf import DictConfig
from safetensors import SafetensorError
from torch import Tensor
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from leandpo.architecture import max_positions
from leandpo.chat_template import QUESTION, ChatTemplate, TemplateFailure
from leandpo.data.messages import ASSISTANT, transcript
from leandpo.data.prompts import Prompt
from leandpo.data.records import stable_hash
from leandpo.data.tokenization import adds_bos
from leandpo.errors import UserError
from leandpo.evaluation.memo import Memo
from leandpo.evaluation.policies import DEVICE
from leandpo.evaluation.questions import around_reply
from leandpo.evaluation.workers import Task
from leandpo.model.checkpoint_info import ADAPTER_CONFIG
from leandpo.model.pythia import has_exact_keys
from leandpo.model.weights import Source

INPUTS = ("text", "pair", "chat", "as_given")
CHAT = "chat"  # under as_given, it follows a text that the template wrote
HAS_BOS = "has BOS"  # it follows a plain text that starts with one, and is part of its key in the cache
TEMPLATED = re.compile(r"\s*(<s>|<bos>|<[|｜]\S+[|｜]>|\[INST\]|\[gMASK\]|<start_of_turn>)")  # by any chat template
LARGEST = 1e12  # a reward. A gradient's norm squares its product with a log-probability's gradient, in float32


def own_auto_class(config: Any) -> Any:
    """The auto class under which a repository offers its weights' class, if transformers lacks that class."""
    offered = {auto: str(path).rpartition(".")[2] for auto, path in getattr(config, "auto_map", {}).items()}
    for auto in (AutoModelForSequenceClassification, AutoModel):
        name = offered.get(auto.__name__, "")
        # Language models are often offered as AutoModel too.
        is_language_model = name in (offered.get("AutoModelForCausalLM"), offered.get("AutoModelForSeq2SeqLM"))
        if name in (config.architectures or []) and not is_language_model and not hasattr(transformers, name):
            return auto
    return None


class RewardModel:
    def __init__(self, options: DictConfig, device: torch.device = DEVICE) -> None:
        self.device = device
        self.name, self.batch_size, self.dtype = str(options.reward_model), options.batch_size, options.reward_dtype
        if (Path(self.name) / ADAPTER_CONFIG).exists():
            command = f"python merge.py {self.name} merged/"
            raise UserError(f"reward_model={self.name} is an adapter: run `{command}`, then set reward_model=merged/")
        self.source = Source(self.name, trust_remote_code=options.model.trust_remote_code)
        self.config: Any = self.source.config()
        self.own_class = own_auto_class(self.config)
        if self.own_class and not self.source.trust_remote_code:
            raise UserError(f"reward_model={self.name} runs its own code: to allow it, model.trust_remote_code=true")
        self.is_classifier = any(name.endswith("ForSequenceClassification") for name in self.config.architectures or [])
        if not self.is_classifier and not self.own_class:
            raise UserError(f"reward_model={self.name} is not a sequence classifier, so it has no trained reward head")
        if self.dtype not in ("float32", "bfloat16"):
            raise UserError(f"reward_dtype must be float32 or bfloat16, not {self.dtype!r}")
        if has_exact_keys(self.config, getattr(torch, self.dtype)):  # which only a policy's forward pass keeps
            self.dtype = "float32"
        self.label = self.find_label(options.reward_label)

        try:
            own_code = self.source.trust_remote_code
            self.tokenizer: Any = AutoTokenizer.from_pretrained(self.name, trust_remote_code=own_code)
        except (OSError, ValueError) as error:
            raise UserError(f"cannot read the tokenizer of reward_model={self.name}: {error}") from None
        if not self.tokenizer.encode("a", add_special_tokens=False):
            raise UserError(f"reward_model={self.name} holds no tokenizer")
        self.tokenizer.padding_side = "right"
        trained_on = getattr(self.config, "reward_input", None)
        self.input = options.reward_input or trained_on or ("chat" if self.tokenizer.chat_template else "text")
        if self.input not in INPUTS or (self.input in ("chat", "as_given") and not self.tokenizer.chat_template):
            raise UserError("reward_input must be text, pair, or for a model with a chat template, chat or as_given")
        self.max_length = min(self.tokenizer.model_max_length, max_positions(self.config) or 2**20)
        # InternLM2's reward is read at this token, which neither its template nor its forward pass adds.
        self.last_token = None if self.is_classifier else getattr(self.config, "reward_token_id", None)
        # A decoder finds the last token by the pad id in its config. Nothing says that a class of its own does.
        pad_id = self.tokenizer.pad_token_id
        if self.own_class or pad_id is None or pad_id != getattr(self.config, "pad_token_id", None):
            self.batch_size = 1
        self.setting = [self.source.fingerprint(), self.label, self.input, self.dtype, self.max_length]
        # Trainers end a plain text with EOS, and a decoder reads its reward there, unless it takes EOS for padding.
        eos, models_pad = self.tokenizer.eos_token_id, getattr(self.config.get_text_config(), "pad_token_id", None)
        is_open_ended = self.tokenizer.encode("a")[-1] not in self.tokenizer.all_special_ids
        self.reads_at_eos = self.is_classifier and self.label is None and self.input in ("text", "as_given")
        self.reads_at_eos &= is_open_ended and None not in (eos, models_pad) and eos != models_pad
        self.setting += ["at EOS"] * self.reads_at_eos
        # By what the tokenizer does, since its files change with the library that saved them.
        behaviour = sorted(self.tokenizer.get_vocab().items()), self.tokenizer.encode("A Probe, of  café\n12345.")
        self.tokens_hash = f"{stable_hash(behaviour):016x}"
        self.identity = f"{stable_hash([self.setting, self.tokens_hash, self.tokenizer.chat_template]):016x}"

    def __getstate__(self) -> dict[str, Any]:
        """For a worker, which loads its own weights. A compiled chat template cannot be pickled."""
        return {name: value for name, value in vars(self).items() if name not in ("model", "template")}

    def find_label(self, wanted: object) -> int | None:
        labels = [str(self.config.id2label[index]).lower() for index in range(self.config.num_labels)]
        has_one_output = len(labels) == 1 or not self.is_classifier  # any config has two labels by default
        if has_one_output and wanted is None:
            return None
        name = "positive" if wanted is None else str(wanted).lower()
        if has_one_output:
            raise UserError(f"{self.name} has one output, which is the reward: leave reward_label out")
        if name not in labels:
            raise UserError(f"set reward_label to the class of {self.name} to reward, one of {', '.join(labels[:20])}")
        return labels.index(name)

    @contextmanager
    def blaming_own_code(self) -> Iterator[None]:
        """Such code is often written for another release of transformers, or for one layout of text."""
        try:
            yield
        except (ImportError, AttributeError, LookupError, TypeError, ValueError) as error:
            if not self.own_class:
                raise
            reason = " ".join(f"{type(error).__name__}: {error}".split())
            raise UserError(f"the code of reward_model={self.name} fails with {reason}") from None

    @cached_property
    def model(self) -> Any:
        if self.own_class and self.config.model_type == "llama":
            from transformers.models.llama import modeling_llama

            vars(modeling_llama).setdefault("LLAMA_INPUTS_DOCSTRING", "")  # ArmoRM imports it; transformers dropped it
        auto = self.own_class or AutoModelForSequenceClassification
        options = {"dtype": self.dtype, "trust_remote_code": self.source.trust_remote_code, "output_loading_info": True}
        try:
            with self.blaming_own_code():
                model, report = auto.from_pretrained(self.name, **options)
        except (OSError, SafetensorError) as error:
            raise UserError(f"cannot read the weights of reward_model={self.name}: {error}") from None
        if missing := sorted(report["missing_keys"]):
            raise UserError(f"reward_model={self.name} lacks {len(missing)} weights, such as {missing[0]}")
        return model.to(self.device).eval()

    def rewards(self, prompts: Sequence[Prompt], responses: Sequence[str], memo: Memo) -> list[float | None]:
        """None for a text that is too long: a part of it would get another reward."""
        texts = [self.texts_for(prompt, response) for prompt, response in zip(prompts, responses, strict=True)]
        fits = [len(self.encode(each)["input_ids"]) <= self.max_length for each in texts]
        task, whole = Task(type(self).score, (self,)), list(compress(texts, fits))
        rewards = iter(memo.get("Rewards", self.setting, whole, task, self.batch_size, self.tokens_hash))
        return [next(rewards) if each else None for each in fits]

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer)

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
            return [text, CHAT] if self.input == "as_given" else [text]
        except TemplateFailure as error:
            raise UserError(f"the chat template of {self.name} refuses a prompt ({error}): see reward_input") from None

    def continued(self, prompt: Prompt, response: str) -> str | None:
        """A prompt that the data has already put through this model's template, with the reply as that writes it."""
        if not isinstance(text := prompt.text, str) or text.endswith(ASSISTANT):
            return None
        (asking, header, ending), bos = around_reply(self.template), self.tokenizer.bos_token or ""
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

    def corrects(self, prompts: Sequence[Prompt]) -> bool:
        """Whether earlier releases gave this model other tokens for the prompts."""
        if self.input == "chat":
            return any([self.continued(prompt, "") for prompt in prompts])
        return self.reads_at_eos or any(self.texts_for(prompt, "")[1:] == [HAS_BOS] for prompt in prompts)

    def encode(self, texts: list[str]) -> dict[str, list[int]]:
        segments, form = (texts, []) if self.input == "pair" else (texts[:1], texts[1:])
        is_chat = self.input == "chat" or form == [CHAT]
        encoded = self.tokenizer(
            *([text] for text in segments),  # outside a batch, an empty second segment would lose its separator
            add_special_tokens=not is_chat,  # a template adds them itself
            return_token_type_ids=None if self.is_classifier or self.input == "pair" else False,
            verbose=False,
        )
        row = {key: values[0][form == [HAS_BOS] :] for key, values in encoded.items()}
        last = self.tokenizer.eos_token_id if self.reads_at_eos and not is_chat else self.last_token
        if last is None or row["input_ids"][-1:] == [last]:
            return row
        return {key: [*values, last if key == "input_ids" else values[-1]] for key, values in row.items()}

    @torch.no_grad()
    def score(self, batch: list[list[str]]) -> list[float]:
        rows = list(map(self.encode, batch))
        model, inputs = self.model, self.tokenizer.pad(rows, padding=len(rows) > 1, return_tensors="pt")
        with self.blaming_own_code():
            output = model(**inputs.to(self.device))
        logits = self.read(output, len(rows)).double()
        if self.label is None:
            rewards = logits[:, 0]
        else:
            is_exclusive = self.config.problem_type != "multi_label_classification"
            rewards = (logits.softmax(1) if is_exclusive else logits.sigmoid())[:, self.label]
        if not (rewards.abs() <= LARGEST).all():
            raise UserError(f"reward_model={self.name} gives a reward that is not a number within ±{LARGEST:g}")
        return rewards.tolist()

    def read(self, output: object, n_rows: int) -> Tensor:
        """[rows, labels]. Another shape may hold objectives or positions, of which none can be taken for the reward."""
        fields = output if isinstance(output, Mapping) else getattr(output, "__dict__", {})
        names = ["logits"] if self.is_classifier else ["score", "logits"]
        values = next((fields[name] for name in names if fields.get(name) is not None), output)
        if not isinstance(values, Tensor):
            raise UserError(f"the output of reward_model={self.name} has no tensor named {' or '.join(names)}")
        width = 1 if self.label is None else self.config.num_labels
        if values.shape[1:] not in [(width,), ()] or values.numel() != n_rows * width:
            wanted = "one number" if width == 1 else f"{width} logits"
            shape = list(values.shape)
            raise UserError(f"reward_model={self.name} must give {wanted} per text, but gives {shape} for {n_rows}")
        return values.reshape(n_rows, width)
