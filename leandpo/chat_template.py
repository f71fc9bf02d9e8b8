"""A tokenizer's chat template, which gives the same text on every day, and what it writes between messages."""

import inspect
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any

from transformers import PreTrainedTokenizerBase

from leandpo.errors import UserError

Message = dict[str, Any]

TODAY = datetime(2026, 1, 1)  # for a template that prints the date
DATE_FIELDS = [f"%{field}" for field in (*"aAbBcdDeFHIjmMpSTuwxXyYzZ", "-d", "-m")]
# transformers lets no function of ours into a template, so this macro goes in front of it and hides the clock.
STOPPED_CLOCK = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f" | replace('{field}', '{TODAY.strftime(field)}')" for field in DATE_FIELDS)
    + " }}{% endmacro %}\n"
)
# apply_chat_template would take these for its own options, where a template's variables are meant.
NOT_ARGUMENTS = {*inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters, "messages"} - {"documents"}
# The lines in front of a template that give it the arguments it was trained with, unless the caller gives others.
SAVED_ARGUMENTS = re.compile(r"(\{% set \w+ = .* %}\{# as trained #}\n)*")

# Stand-ins, which show what a template writes around each kind of message.
MARK = "PLACEHOLDER"
SYSTEM = {"role": "system", "content": MARK}
QUESTION = {"role": "user", "content": MARK}
PLACEHOLDER = {"role": "assistant", "content": f"{MARK}-REPLY"}
CALL_ID = "call00001"  # some templates insist on nine characters
CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "id": CALL_ID, "function": {"name": "f", "arguments": {"x": MARK}}}],
}
RESULT = {"role": "tool", "name": "f", "tool_call_id": CALL_ID, "content": MARK}


class TemplateFailure(Exception):
    """The template raised this on a conversation."""


def save_arguments(tokenizer: PreTrainedTokenizerBase, arguments: Mapping[str, Any]) -> None:
    """Into the template itself, so that any program that loads a checkpoint writes a prompt as training did."""
    lines = [
        # transformers always passes documents, if only as None.
        f"{{% set {name} = {name} | default({value!r}, {name == 'documents'}) %}}{{# as trained #}}\n"
        for name, value in arguments.items()
    ]

    def with_lines(template: str) -> str:
        earlier = saved_in(template).splitlines(keepends=True)
        kept = [line for line in earlier if line.split()[2] not in arguments]
        return "".join(sorted(kept + lines)) + template.removeprefix("".join(earlier))

    given = tokenizer.chat_template
    is_several = isinstance(given, dict)
    tokenizer.chat_template = {name: with_lines(given[name]) for name in given} if is_several else with_lines(given)


def saved_in(template: object) -> str:
    found = SAVED_ARGUMENTS.match(str(template))
    return found[0] if found else ""


class ChatTemplate:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer, self.takes_parts = tokenizer, False
        if not self.after([QUESTION, PLACEHOLDER]):
            # A vision-language model's template may read a message only as a list of parts.
            self.takes_parts = True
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
        try:
            source = self.tokenizer.get_chat_template(tools=tools)
            text = self.tokenizer.apply_chat_template(
                list(turns),
                tools=tools,
                chat_template=STOPPED_CLOCK + source if "strftime_now" in source else source,
                add_generation_prompt=add_generation_prompt,
                tokenize=False,
                **(arguments or {}),
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise TemplateFailure(str(error)) from None
        return str(text)

    @cached_property
    def names(self) -> set[str]:
        """Its words, among which are the variables and the roles that it knows."""
        given = self.tokenizer.chat_template
        sources = given.values() if isinstance(given, dict) else [given]
        return {name for source in sources for name in re.findall(r"\w+", source.removeprefix(saved_in(source)))}

    def after(self, stand_ins: Sequence[Message]) -> list[str]:
        """The text after each stand-in, up to the next. Empty if the template refuses them, or leaves one out."""
        try:
            _, *texts = self.render(stand_ins).replace(PLACEHOLDER["content"], MARK).split(MARK)
        except TemplateFailure:
            return []
        return texts[-len(stand_ins) :] if len(texts) >= len(stand_ins) else []
