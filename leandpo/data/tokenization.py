"""Text and conversations to token ids: the chat template, BOS, EOS and truncation.

A prompt and its response are tokenised as one text, so the model trains on the tokens it meets at inference.
"""

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from copy import copy
from difflib import get_close_matches
from os.path import commonprefix
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from leandpo import chat_template as templates
from leandpo.chat_template import MARK, MARKER, NOT_ARGUMENTS, PLACEHOLDER, ChatTemplate, Message, TemplateFailure
from leandpo.data.conversations import Record, repeats_its_prompt
from leandpo.data.messages import Text, is_reply
from leandpo.data.values import Skip, TooLong
from leandpo.errors import UserError

Tokenizer = PreTrainedTokenizerBase
Ids = list[int]
Tools = list[Any] | None

# What asks for the reply at the end of a plain prompt: a short label such as "Assistant:", or a model's markers.
CLOSING_HEADER = re.compile(rf"(\n+[^\n]{{1,24}}[:：]|\s\S+[:：]|\s?\[/INST]|({MARKER}\s*)+\w*)\s*$")
HEADER_TOKENS = 64
NEAR_MISS = 0.65  # how alike thinking and enable_thinking are, at least
USUAL_ROLES = {"system", "developer", "user", "assistant", "tool"}
REASONING = ("reasoning_content", "thinking", "reasoning")
TAG = re.compile(r"<[^<>\s]+>")  # such as <think>, which a template may move, or a sample's stop token


def load_tokenizer(
    name_or_path: str,
    *,
    chat_template: str | None = None,
    eos_token: str | None = None,
    pad_token: str | None = None,
    trust_remote_code: bool = False,
) -> Tokenizer:
    """The tokenizer with the overrides applied. It always has a template, EOS and pad, and saving it keeps them."""
    overrides = {"eos_token": eos_token, "pad_token": pad_token}
    for key, value in (overrides | {"chat_template": chat_template}).items():
        if not isinstance(value, str | None):  # the command line reads [PAD] as a list
            raise UserError(f"model.{key}={value} is not text: quote it twice, as in \"model.{key}='[TEXT]'\"")
    try:
        tokenizer: Tokenizer = AutoTokenizer.from_pretrained(name_or_path, trust_remote_code=trust_remote_code)
    except (OSError, ValueError) as error:
        raise UserError(f"cannot load a tokenizer from {name_or_path}: {str(error).splitlines()[0]}") from None
    if not tokenizer.encode("a", add_special_tokens=False):  # what a model folder without tokenizer files gives
        raise UserError(f"{name_or_path} holds no tokenizer: set model.tokenizer_name_or_path")
    tokenizer.add_special_tokens({name: token for name, token in overrides.items() if token})
    if tokenizer.eos_token is None:
        raise UserError(f"the tokenizer of {name_or_path} has no EOS token: set model.eos_token")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    bos = "{{ bos_token }}" if adds_bos(tokenizer) else ""
    if chat_template == "chatml":
        tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
        chat_template = bos + templates.CHATML
    elif chat_template and os.path.isfile(chat_template):
        chat_template = Path(chat_template).read_text(encoding="utf-8-sig")
    elif chat_template and "{{" not in chat_template:
        raise UserError(f"model.chat_template={chat_template!r:.60} is not chatml, a file or Jinja text")
    if chat_template:  # a checkpoint's arguments outlast its template
        tokenizer.chat_template = templates.SAVED_ARGUMENTS.findall(str(tokenizer.chat_template))[0] + chat_template
    elif not tokenizer.chat_template:
        of_processor = templates.settings_in(name_or_path, "chat_template.json")  # of older vision-language models
        tokenizer.chat_template = of_processor.get("chat_template") or bos + templates.HUMAN_ASSISTANT
    templates.adopt_stop_tokens(tokenizer, name_or_path)
    return tokenizer


def adds_bos(tokenizer: Tokenizer) -> bool:
    return tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]


def _in_order(parts: Iterable[str], text: str) -> bool:
    position = 0
    for part in map(str.strip, parts):
        if (position := text.find(part, position)) < 0:
            return False
        position += len(part)
    return True


class Encoder:
    """The steps on either side of the tokenizer: `render` makes its texts, and `split` and `truncate` cut its ids."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        max_length: int,
        max_prompt_length: int,
        template_arguments: Mapping[str, Any] | None = None,
        cuts: bool = True,  # False: the user asked for no length, so an example that is too long is skipped
        cuts_every_prompt: bool = False,  # they asked for a prompt's length alone, so it holds whatever the response
    ) -> None:
        self.cuts, self.cuts_every_prompt = cuts, cuts_every_prompt
        self.tokenizer, self.max_length, self.max_prompt_length = tokenizer, max_length, max_prompt_length
        self.bos, self.eos, self.adds_bos = tokenizer.bos_token_id, tokenizer.eos_token_id, adds_bos(tokenizer)
        self.start = [self.eos if self.bos is None else self.bos]  # predicts the first token where there is no prompt
        self.template, self.template_arguments = ChatTemplate(tokenizer), dict(template_arguments or {})
        self.stop_ids = set(map(tokenizer.convert_tokens_to_ids, self.template.stops))
        self.opens_a_turn = set(map(tokenizer.convert_tokens_to_ids, self.template.markers)) - self.stop_ids

    @classmethod
    def of(cls, config: DictConfig, tokenizer: Tokenizer, max_length: int) -> "Encoder":
        """`max_length` is the config's, or where that is null, the most that the run's models take."""
        max_prompt_length = max_length // 2 if config.max_prompt_length is None else config.max_prompt_length
        if max_prompt_length >= max_length:
            raise UserError(f"max_prompt_length={max_prompt_length} must be below max_length={max_length}")
        key = "model.chat_template_kwargs"
        if not isinstance(given := OmegaConf.select(config, key), DictConfig | None):
            raise UserError(f"{key}={given} names no arguments: add each as +{key}.enable_thinking=false")
        arguments: Any = OmegaConf.to_container(given, resolve=True) if given else {}
        if reserved := [name for name in arguments if name in NOT_ARGUMENTS or not str(name).isidentifier()]:
            raise UserError(f"{key}.{reserved[0]} is no variable of a chat template: remove it")
        templates.save_arguments(tokenizer, arguments)
        cuts = config.max_length is not None
        cuts_every_prompt = not cuts and config.max_prompt_length is not None
        return cls(tokenizer, max_length, max_prompt_length, arguments, cuts, cuts_every_prompt)

    def with_arguments(self, of_row: dict[str, Any]) -> "Encoder":
        encoder = copy(self) if of_row else self
        encoder.template_arguments = self.template_arguments | of_row
        return encoder

    def render(self, prompt: Text, responses: list[Any], tools: Tools) -> list[str]:
        """The prompt's text, then each whole text, with nothing after the stop token that closes it."""
        if isinstance(prompt, str):
            texts = [prompt, *("".join(self.split_off_stops(prompt + response)) for response in responses)]
        else:
            texts = self._render_conversations(prompt, responses, tools)
        try:
            "".join(texts).encode()
        except UnicodeEncodeError:
            raise Skip("broken Unicode (half a surrogate pair)") from None
        return texts

    def _render_conversations(self, prompt: list[Message], responses: list[list[Message]], tools: Tools) -> list[str]:
        wholes, ending = [], self.template.ending
        for *others, last in responses:
            words, _ = self.split_off_stops(last["content"])  # a decoded sample brings its own stop token
            whole = self.render_chat([*prompt, *others, last | {"content": words}], tools).removesuffix(ending.after)
            closing = self.template.end_of_call if last.get("tool_calls") else ending.token
            wholes.append("".join(self.split_off_stops(whole + closing)))
        context = self.render_chat(prompt, tools, add_generation_prompt=True)
        if any(map(context.startswith, wholes)):
            raise Skip("empty response")
        # Some templates write an earlier turn differently once a reply follows it. Scoring from that
        # difference on would score the user's words, so the context is then what precedes a reply.
        differs = not all(whole.startswith(context) for whole in wholes)
        if differs and prompt[-1]["content"].strip() in context[len(commonprefix([context, *wholes])) :]:
            context = self.render_chat([*prompt, PLACEHOLDER], tools).rpartition(PLACEHOLDER["content"])[0]
        return [context, *wholes]

    def render_chat(self, turns: list[Message], tools: Tools, add_generation_prompt: bool = False) -> str:
        """Skips what the template would not write as it is meant."""
        arguments, names = self.template_arguments, self.template.names
        if reserved := NOT_ARGUMENTS & arguments.keys():
            raise Skip(f"chat_template_kwargs holds {min(reserved)}, which is no variable of a chat template")
        for name in arguments.keys() - names:  # another model's argument does nothing, and no harm
            if meant := get_close_matches(name, names - NOT_ARGUMENTS, 1, NEAR_MISS):
                raise Skip(f"the chat template does not read the argument {name:.40}, but has {meant[0]}")
        if roles := {turn["role"] for turn in turns} - USUAL_ROLES - names:
            raise Skip(f"the chat template does not know the role {min(roles):.40}")
        given = json.dumps([turns, tools, arguments.get("documents")], ensure_ascii=False, default=str)
        if marker := next((marker for marker in self.template.markers if marker in given), None):
            raise Skip(f"a message holds {marker}, which would open or close a turn")
        try:
            rendered = self.template.render(turns, tools, add_generation_prompt, arguments)
        except TemplateFailure as error:
            raise Skip(f"refused by the chat template ({str(error)[:80]})") from None
        if turns[0]["role"] == "system" and turns[0]["content"].strip() not in rendered:
            raise Skip("the chat template drops the system text")
        # Finding a tool's name or a short result proves little, as it may stand elsewhere too.
        uses_tools = tools or any(turn.get("tool_calls") or turn["role"] == "tool" for turn in turns)
        if uses_tools or not _in_order((turn["content"] for turn in turns if not is_reply(turn)), rendered):
            for what, _ in self.dropped(turns, tools):
                if what != "reasoning":
                    raise Skip(f"the chat template drops {what}")
        return rendered

    def render_example(self, example: Record, note: Callable[[str], None], whole_texts: bool) -> list[str]:
        """`render`, for training: the replies are checked too, and steps and cuts are applied."""
        prompt, tools = example.prompt, example.tools
        context, *wholes = self.render(prompt, example.texts, tools)
        if isinstance(prompt, str):
            if repeats_its_prompt(example):
                raise Skip("the responses start with the prompt again (for whole texts, set columns: {prompt: null})")
            return [context, *wholes]
        for name in self.template_arguments.keys() - self.template.names:
            note(f"with the argument {name:.40}, which the chat template does not read")
        asked = prompt[-1]["content"].strip()  # the prompt may hold a reply's words too, so look only after these
        start = context.rfind(asked) + len(asked) if asked and asked in context else 0
        for turns, whole in zip(example.texts, wholes, strict=True):
            *earlier, last = (re.findall(r"\w+", TAG.sub(" ", turn["content"])) for turn in turns)
            if not _in_order(last, whole[start:]):
                raise Skip("the chat template drops words of the reply (set model.chat_template)")
            has_reasoning = any(turn.get(key) for turn in turns for key in REASONING)
            lost = has_reasoning and any(index >= len(prompt) for _, index in self.dropped(prompt + turns, tools))
            if lost or not _in_order((word for words in earlier for word in words), whole[start:]):
                note("responses whose reasoning the chat template drops")
        if whole_texts:
            wholes = [self.render_chat(prompt + turns, tools) for turns in example.texts]
        if example.steps:  # the context runs to their end
            steps = example.steps.strip()
            if (start := wholes[0].find(steps, len(commonprefix([context, wholes[0]])))) < 0:
                raise Skip("the chat template changes the shared steps")
            context = wholes[0][: start + len(steps)]
        before, token, _ = self.template.ending
        for index, response in enumerate(example.responses):
            if response.cut and not whole_texts and wholes[index].endswith(token):  # that token is taken off its ids
                wholes[index] = wholes[index].removesuffix(before + token) + token
        return [context, *wholes]

    def locate(
        self, turns: list[Message], tools: Tools, first: int = 0, deep: bool = False, as_prompt: bool = False
    ) -> tuple[list[tuple[str, int]], list[int], list[str]]:
        """Render with a mark on either side of each field: the others' words from the `first` turn on, and if `deep`,
        reasoning, calls and tools too.

        Returns the fields, each as its kind and turn; which of them each written mark is of; and the text around those.
        """
        fields: list[tuple[str, int]] = []

        def mark(what: str, index: int, text: str = "") -> str:
            edge, words = f"{MARK}_{len(fields)}_", text.strip()  # inside any space, which a template may trim
            fields.append((what, index))
            return text.replace(words, edge + words + edge, 1)

        def marked_function(item: Any, index: int, key: str) -> Any:
            if not isinstance(item, dict):
                return item
            if isinstance(item.get("function"), dict):
                return item | {"function": marked_function(item["function"], index, key)}
            if isinstance(item.get("arguments"), dict):
                item = item | {"arguments": item["arguments"] | {"x": mark("tools or tool calls", index)}}
            return item | {key: mark("tools or tool calls", index)}

        if deep and tools:
            tools = [marked_function(tool, 0, "description") for tool in tools]
        turns = list(map(dict, turns))
        for index, turn in enumerate(turns[first:], first):
            if not is_reply(turn) and (turn["content"].strip() or not deep):
                turn["content"] = mark(f"the {turn['role']} text", index, turn["content"])
            if deep and (keys := [key for key in REASONING if turn.get(key)]):
                turn |= dict.fromkeys(keys, mark("reasoning", index))
            if deep and turn.get("tool_calls"):
                turn["tool_calls"] = [marked_function(call, index, "name") for call in turn["tool_calls"]]
        parts = re.split(rf"{MARK}_(\d+)_", self.template.render(turns, tools, as_prompt, self.template_arguments))
        return fields, list(map(int, parts[1::2])), parts[::2]

    def dropped(self, turns: list[Message], tools: Tools) -> list[tuple[str, int]]:
        try:
            fields, written, _ = self.locate(turns, tools, deep=True)
        except TemplateFailure:  # it looks into what was marked, so it does read that
            return []
        return [fields[number] for number in sorted(set(range(len(fields))) - set(written))]

    def split_off_stops(self, text: str) -> tuple[str, str]:
        """The text before the stop tokens that it ends in, with any space between them, and the first of those."""
        cut, first, end = len(text), "", len(text)
        while end:
            if stop := next((stop for stop in self.template.stops if text.endswith(stop, 0, end)), None):
                cut = end = end - len(stop)
                first = stop
            elif text[end - 1].isspace():
                end -= 1
            else:
                break
        return text[:cut], first

    def without_ending(self, rendered: str) -> str:
        return self.split_off_stops(rendered.removesuffix(self.template.ending.after))[0]

    def split(self, ids: list[Ids], is_chat: bool) -> tuple[Ids, list[Ids]]:
        """The ids of `render`'s texts to a context, which may be empty, and responses that end in one EOS."""
        if self.adds_bos and not is_chat:  # a template decides on BOS itself
            ids = [tokens if tokens[:1] == [self.bos] else [self.bos, *tokens] for tokens in ids]
        wholes = [tokens if tokens and tokens[-1] in self.stop_ids else [*tokens, self.eos] for tokens in ids[1:]]
        shared = len(commonprefix([ids[0], *(whole[:-1] for whole in wholes)]))
        return ids[0][:shared], [whole[shared:] for whole in wholes]

    def truncate(self, prompt: Ids, responses: list[Ids], keep_start: bool, is_chat: bool) -> tuple[Ids, list[Ids]]:
        """A long prompt gives way first, and the responses keep all the room that it leaves."""
        longest = max(map(len, responses))
        gives_way = self.cuts_every_prompt or (self.cuts and len(prompt) + longest > self.max_length)
        if gives_way and len(prompt) > self.max_prompt_length:
            if is_chat or self.opens_a_turn.intersection(prompt[1:]):  # a text may come with the template applied
                raise TooLong("a chat's prompt is never cut, and this one is too long (max_length, max_prompt_length)")
            n_bos = int(prompt[0] == self.bos)
            from_start = self.max_prompt_length - self._header_length(prompt) if keep_start else n_bos
            prompt = prompt[:from_start] + prompt[len(prompt) - self.max_prompt_length + from_start :]
        if len(prompt) + longest > self.max_length and not self.cuts:
            raise TooLong(f"over {self.max_length:,} tokens (max_length would cut it, or allow more)")
        return prompt, [response[: self.max_length - len(prompt)] for response in responses]

    def _header_length(self, prompt: Ids) -> int:
        tail, decode = prompt[-HEADER_TOKENS:], self.tokenizer.decode
        if not (header := CLOSING_HEADER.search(str(decode(tail)))):
            return 0
        for length in range(1, self.max_prompt_length):
            if len(decode(tail[:-length])) <= header.start():
                return length
        raise TooLong("max_length and max_prompt_length leave no room for more than the prompt's closing header")
