"""A tokenizer's chat template, which gives the same text on every day, and the tokens at which it ends a reply.

A reply ends at the stop token that the template writes after it: in the training data, in sampling, and in a
checkpoint's generation settings. To learn what a template writes, it is given stand-ins for each kind of message.
"""

import inspect
import re
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase as Tokenizer
from transformers.utils import cached_file

from leandpo.errors import UserError
from leandpo.files import read_json

Message = dict[str, Any]

MARKER = r"<[|｜]\S+[|｜]>"  # how most models spell the tokens that open or close a turn
CONTENT = "{{ m.content or '' }}{% for call in m.tool_calls or [] %}{{ (call.function or call) | tojson }}{% endfor %}"
HUMAN_ASSISTANT = (
    "{% if tools %}{{ '\\n\\nTools: ' }}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}{{ '\\n\\n' + ('Human' if m.role == 'user' else m.role | capitalize) + ': ' }}"
    + CONTENT
    + "{% endfor %}{% if add_generation_prompt %}{{ '\\n\\nAssistant:' }}"
    "{% elif messages[-1].role == 'assistant' %}{{ eos_token }}{% endif %}"
)
CHATML = (
    "{% if tools %}{{ '<|im_start|>tools\\n' }}{{ tools | tojson }}{{ '<|im_end|>\\n' }}{% endif %}"
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}" + CONTENT + "{{ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
TODAY = datetime(2026, 1, 1)  # for a template that prints the date
DATE_FIELDS = [f"%{field}" for field in (*"aAbBcdDeFHIjmMpSTuwxXyYzZ", "-d", "-m")]
# transformers lets no function of ours into a template, so this macro goes in front of it and hides the clock.
STOPPED_CLOCK = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f" | replace('{field}', '{TODAY.strftime(field)}')" for field in DATE_FIELDS)
    + " }}{% endmacro %}\n"
)
# apply_chat_template would take these for its own options, where a template's variables are meant.
NOT_ARGUMENTS = {*inspect.signature(Tokenizer.apply_chat_template).parameters, "messages"} - {"documents"}
# The lines in front of a template that give it the arguments it was trained with, unless the caller gives others.
SAVED_ARGUMENTS = re.compile(r"\A(?:\{% set \w+ = .* %}\{# as trained #}\n)*")

MARK = "PLACEHOLDER"
SYSTEM, QUESTION = {"role": "system", "content": MARK}, {"role": "user", "content": MARK}
PLACEHOLDER = {"role": "assistant", "content": f"{MARK}-REPLY"}
CALL_ID = "call00001"  # some templates insist on nine characters
FUNCTION = {"type": "function", "id": CALL_ID, "function": {"name": "f", "arguments": {"x": MARK}}}
CALL = {"role": "assistant", "content": "", "tool_calls": [FUNCTION]}
RESULT = {"role": "tool", "name": "f", "tool_call_id": CALL_ID, "content": MARK}


class TemplateFailure(Exception):
    """The template raised this on a conversation."""


class Ending(NamedTuple):
    before: str  # between a reply's words and its stop token
    token: str
    after: str  # what a whole conversation has after that token, which no model has to write


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, self.takes_parts = tokenizer, False
        self.is_the_models = not str(tokenizer.chat_template).endswith(HUMAN_ASSISTANT)
        self.declared = list(dict.fromkeys([tokenizer.eos_token, *getattr(tokenizer, "model_stop_tokens", [])]))
        self.special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        if not self.after([QUESTION, PLACEHOLDER]):
            self.takes_parts = True  # a vision-language model's template may read a message only as a list of parts
            self.takes_parts = bool(self.after([QUESTION, PLACEHOLDER]))
        try:
            self.render([QUESTION, PLACEHOLDER])
        except TemplateFailure as error:
            raise UserError(f"the chat template fails on a plain exchange ({error}): fix model.chat_template") from None

    def render(
        self,
        turns: Sequence[Message],
        tools: list[Any] | None = None,
        add_generation_prompt: bool = False,
        arguments: Mapping[str, Any] | None = None,
    ) -> str:
        if self.takes_parts:
            turns = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
        options = {"tools": tools, "add_generation_prompt": add_generation_prompt, **(arguments or {})}
        try:
            source = self.tokenizer.get_chat_template(tools=tools)
            source = STOPPED_CLOCK + source if "strftime_now" in source else source
            return str(self.tokenizer.apply_chat_template(list(turns), chat_template=source, tokenize=False, **options))
        except Exception as error:  # a template is a program, and may raise anything
            raise TemplateFailure(str(error)) from None

    def after(self, stand_ins: Sequence[Message]) -> list[str]:
        """The text after each stand-in, up to the next. Empty if the template refuses them, or leaves one out."""
        try:
            _, *texts = self.render(stand_ins).replace(PLACEHOLDER["content"], MARK).split(MARK)
        except TemplateFailure:
            return []
        return texts[-len(stand_ins) :] if len(texts) >= len(stand_ins) else []

    def after_reply(self, reply: Message, *followers: Message) -> str:
        """Some templates write a stop token only once another turn follows."""
        return "".join(self.after([QUESTION, reply, *followers])[1:2])

    @cached_property
    def names(self) -> set[str]:
        """Its words, among which are the variables and the roles that it knows."""
        given = self.tokenizer.chat_template
        sources = given.values() if isinstance(given, dict) else [given]
        return {name for source in sources for name in re.findall(r"\w+", SAVED_ARGUMENTS.sub("", source))}

    @cached_property
    def around_reply(self) -> tuple[str, str, str]:
        """What it writes after a question: to ask for a reply, before a reply's words, and after them."""
        header, ending = self.after([QUESTION, PLACEHOLDER]) or ("", "")
        return self.render([QUESTION], add_generation_prompt=True).rpartition(MARK)[2], header, ending

    @cached_property
    def ending(self) -> Ending:
        at_end, followed = self.after_reply(PLACEHOLDER), self.after_reply(PLACEHOLDER, QUESTION)
        token = (
            _first([token for token in self.declared if token in followed], at_end)  # of a turn, not the whole text
            or _first([*self.declared, *self.special], at_end)  # the template may be new to the model
            or _first(self.declared, followed)  # the next role's marker
            or self.declared[0]
        )
        before, _, after = at_end.partition(token)
        return Ending(before, token, after)

    @cached_property
    def end_of_call(self) -> str:
        stops = [*self.declared, self.ending.token]
        at_end, followed = self.after_reply(CALL), self.after_reply(CALL, RESULT)
        last = [token for token in self.special if at_end.endswith(token)]
        return _first(stops, at_end) or _first(stops, followed) or _first(last, at_end) or self.ending.token

    @cached_property
    def stops(self) -> list[str]:
        return list(dict.fromkeys([self.declared[0], self.ending.token, self.end_of_call, *self.declared]))

    @cached_property
    def markers(self) -> list[str]:
        """The tokens that open or close a turn. The tags around reasoning do neither, though a header may hold them."""
        exchange = [QUESTION, PLACEHOLDER, QUESTION]
        between_turns = "".join(self.after(exchange))
        # Around a tool's result there are also plain tags, which datasets write out in their messages.
        around_others = "".join(self.after([QUESTION, PLACEHOLDER, RESULT]))
        if self.after([SYSTEM, *exchange]):
            around_others += self.render([SYSTEM, *exchange])
        markers = [token for token in self.tokenizer.get_added_vocab() if token.strip() and token in between_turns]
        markers += [token for token in self.special if token in around_others]
        return sorted({*self.stops, *(token for token in markers if "think" not in token.lower())})


def _first(tokens: Collection[str], text: str) -> str | None:
    return min((token for token in tokens if token in text), key=text.index, default=None)


def stop_token_ids(tokenizer: Tokenizer) -> list[Any]:
    return list(map(tokenizer.convert_tokens_to_ids, ChatTemplate(tokenizer).stops))


def adopt_stop_tokens(tokenizer: Tokenizer, model: str) -> None:
    """Note on the tokenizer what a model stops at. An id that is no added token is only some config's default."""
    ids = (settings_in(model, "generation_config.json") or settings_in(model, "config.json")).get("eos_token_id")
    ids, added = ids if isinstance(ids, list) else [ids], tokenizer.added_tokens_decoder
    if any(isinstance(each, list | dict) for each in ids):
        raise UserError(f"the eos_token_id of {model} is {ids}, but must be a number or a list of numbers")
    earlier = getattr(tokenizer, "model_stop_tokens", [tokenizer.eos_token])
    tokenizer.model_stop_tokens = [*earlier, *(added[each].content for each in ids if each in added)]


def settings_in(model: str, file: str) -> dict[str, Any]:
    """A JSON file in a model's folder or hub repository. Empty if it has none."""
    try:
        path = cached_file(model, file)
    except OSError:
        return {}
    return read_json(Path(path)) if path else {}


def save_arguments(tokenizer: Tokenizer, arguments: Mapping[str, Any]) -> None:
    """Into the template itself, so that any program that loads a checkpoint writes a prompt as training did."""
    lines = [
        # transformers always passes documents, if only as None.
        f"{{% set {name} = {name} | default({value!r}, {name == 'documents'}) %}}{{# as trained #}}\n"
        for name, value in arguments.items()
    ]

    def with_lines(template: str) -> str:
        earlier = SAVED_ARGUMENTS.findall(template)[0].splitlines(keepends=True)
        kept = [line for line in earlier if line.split()[2] not in arguments]
        return "".join(sorted(kept + lines)) + SAVED_ARGUMENTS.sub("", template)

    given = tokenizer.chat_template
    is_several = isinstance(given, dict)
    tokenizer.chat_template = {name: with_lines(given[name]) for name in given} if is_several else with_lines(given)
