"""Text and conversations to token ids: the chat template, BOS, EOS and truncation.

A prompt and its response are tokenised as one text, so the model trains on the tokens it meets at inference.
"""

import json
import os
import re
from collections.abc import Mapping
from copy import copy
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from leandpo.chat_template import NOT_ARGUMENTS, PLACEHOLDER, ChatTemplate, TemplateFailure, save_arguments, saved_in
from leandpo.data import dropped_text
from leandpo.data.messages import USUAL_ROLES, Message, Text
from leandpo.data.values import Skip, TooLong
from leandpo.errors import UserError, whole_number
from leandpo.stop_tokens import adopt_stop_tokens, end_of_call, ending_of_text, settings_in, stop_tokens, turn_markers

Tokenizer = PreTrainedTokenizerBase

ARGUMENT_EXAMPLE = "+model.chat_template_kwargs.enable_thinking=false"
# What asks for the reply at the end of a plain prompt: a short label such as "Assistant:", or a model's markers.
CLOSING_HEADER = re.compile(r"(\n+[^\n]{1,24}[:：]|\s\S+[:：]|\s?\[/INST]|(<[|｜]\S+[|｜]>\s*)+\w*)\s*$")
HEADER_TOKENS = 64
NEAR_MISS = 0.65  # how alike thinking and enable_thinking are, at least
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
    saved = saved_in(tokenizer.chat_template)  # a checkpoint's arguments outlast its template
    if chat_template == "chatml":
        tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
        tokenizer.chat_template = bos + CHATML
    elif chat_template and os.path.isfile(chat_template):
        tokenizer.chat_template = Path(chat_template).read_text(encoding="utf-8-sig")
    elif chat_template:
        if "{{" not in chat_template:
            raise UserError(f"model.chat_template={chat_template!r:.60} is not chatml, a file or Jinja text")
        tokenizer.chat_template = chat_template
    elif not tokenizer.chat_template:
        of_processor = settings_in(name_or_path, "chat_template.json")  # where older vision-language models keep it
        tokenizer.chat_template = of_processor.get("chat_template") or bos + HUMAN_ASSISTANT
    if chat_template:
        tokenizer.chat_template = saved + tokenizer.chat_template
    adopt_stop_tokens(tokenizer, name_or_path)
    return tokenizer


def adds_bos(tokenizer: Tokenizer) -> bool:
    return tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]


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
        self.has_own_template = not str(tokenizer.chat_template).endswith(HUMAN_ASSISTANT)
        self.stops = tuple(stop_tokens(self.template))
        self.stop_ids = list(map(tokenizer.convert_tokens_to_ids, self.stops))
        self.ending, self.markers = ending_of_text(self.template), turn_markers(self.template)
        self.end_of_call = end_of_call(self.template, self.ending)
        self.opens_a_turn = set(map(tokenizer.convert_tokens_to_ids, self.markers)) - set(self.stop_ids)

    @classmethod
    def of(cls, config: DictConfig, tokenizer: Tokenizer, max_length: int) -> "Encoder":
        """`max_length` is the config's, or where that is null, the most that the run's models take.

        The tokenizer's template is given the config's arguments as its defaults.
        """
        max_prompt_length = max_length // 2 if config.max_prompt_length is None else config.max_prompt_length
        if whole_number("max_prompt_length", max_prompt_length, 1) >= max_length:
            raise UserError(f"max_prompt_length={max_prompt_length} must be below max_length={max_length}")
        given = OmegaConf.select(config, "model.chat_template_kwargs", default=None)
        if not isinstance(given, DictConfig | None):
            raise UserError(f"model.chat_template_kwargs={given} names no arguments: add each as {ARGUMENT_EXAMPLE}")
        arguments: Any = OmegaConf.to_container(given, resolve=True) if given else {}
        if reserved := [name for name in arguments if name in NOT_ARGUMENTS or not str(name).isidentifier()]:
            raise UserError(f"model.chat_template_kwargs.{reserved[0]} is no variable of a chat template: remove it")
        save_arguments(tokenizer, arguments)
        cuts = config.max_length is not None
        cuts_every_prompt = not cuts and config.max_prompt_length is not None
        return cls(tokenizer, max_length, max_prompt_length, arguments, cuts, cuts_every_prompt)

    def with_arguments(self, of_row: dict[str, Any]) -> "Encoder":
        encoder = copy(self)
        encoder.template_arguments = self.template_arguments | of_row
        return encoder

    def render(self, prompt: Text, responses: list[Text], tools: list[Any] | None) -> list[str]:
        """The prompt's text, then each whole text, with nothing after the stop token that closes it."""
        if isinstance(prompt, str):
            texts = [prompt, *(self.up_to_first_stop(f"{prompt}{response}") for response in responses)]
        else:
            texts = self._render_conversations(prompt, responses, tools)  # type: ignore[arg-type]
        try:
            "".join(texts).encode()
        except UnicodeEncodeError:
            raise Skip("broken Unicode (half a surrogate pair)") from None
        return texts

    def _render_conversations(
        self, prompt: list[Message], responses: list[list[Message]], tools: list[Any] | None
    ) -> list[str]:
        wholes = []
        for *others, last in responses:
            # A decoded sample brings its own stop token.
            reply = [*others, last | {"content": self.split_off_stops(last["content"])[0]}]
            whole = self.render_chat([*prompt, *reply], tools).removesuffix(self.ending.after)
            closing = self.end_of_call if last.get("tool_calls") else self.ending.token
            wholes.append(self.up_to_first_stop(whole + closing))
        context = self.render_chat(prompt, tools, add_generation_prompt=True)
        if any(map(context.startswith, wholes)):
            raise Skip("empty response")
        if not all(whole.startswith(context) for whole in wholes):
            # Some templates write an earlier turn differently once a reply follows it. Scoring from that
            # difference on would score the user's words, so the context is then what precedes a reply.
            shared = len(os.path.commonprefix([context, *wholes]))
            if prompt[-1]["content"].strip() in context[shared:]:
                context = self.render_chat([*prompt, PLACEHOLDER], tools).rpartition(PLACEHOLDER["content"])[0]
        return [context, *wholes]

    def render_chat(self, turns: list[Message], tools: list[Any] | None, add_generation_prompt: bool = False) -> str:
        arguments = self.template_arguments
        if reserved := NOT_ARGUMENTS & arguments.keys():
            raise Skip(f"chat_template_kwargs holds {min(reserved)}, which is no variable of a chat template")
        for name in arguments.keys() - self.template.names:  # another model's argument does nothing, and no harm
            if meant := get_close_matches(name, self.template.names - NOT_ARGUMENTS, 1, NEAR_MISS):
                raise Skip(f"the chat template does not read the argument {name:.40}, but has {meant[0]}")
        if roles := {turn["role"] for turn in turns} - USUAL_ROLES - self.template.names:
            raise Skip(f"the chat template does not know the role {min(roles):.40}")
        given = json.dumps([turns, tools, arguments.get("documents")], ensure_ascii=False, default=str)
        if marker := next((marker for marker in self.markers if marker in given), None):
            raise Skip(f"a message holds {marker}, which would open or close a turn")
        render = partial(self.template.render, add_generation_prompt=add_generation_prompt, arguments=arguments)
        try:
            rendered = render(turns, tools)
        except TemplateFailure as error:
            raise Skip(f"refused by the chat template ({str(error)[:80]})") from None
        dropped_text.check_prompt(render, turns, tools, rendered)
        return rendered

    def through_steps(self, texts: list[str], steps: str) -> str:
        """The context, up to the end of the steps with which each reply starts."""
        start = texts[1].find(steps.strip(), len(os.path.commonprefix(texts[:2])))
        if start < 0:
            raise Skip("the chat template changes the shared steps")
        return texts[1][: start + len(steps.strip())]

    def broken_off(self, whole: str) -> str:
        """Without what the template puts before the stop token. That token is taken off its ids."""
        before, token, _ = self.ending
        return whole.removesuffix(before + token) + token if whole.endswith(token) else whole

    def split_off_stops(self, text: str) -> tuple[str, str]:
        """The text before the stop tokens that it ends in, with any space between them, and the first of those."""
        cut, first, end = len(text), "", len(text)
        while end:
            if stop := next((stop for stop in self.stops if text.endswith(stop, 0, end)), None):
                cut, first = end - len(stop), stop
                end = cut
            elif text[end - 1].isspace():
                end -= 1
            else:
                break
        return text[:cut], first

    def up_to_first_stop(self, text: str) -> str:
        return "".join(self.split_off_stops(text))

    def split(self, ids: list[list[int]], is_chat: bool) -> tuple[list[int], list[list[int]]]:
        """The ids of `render`'s texts to a context, which may be empty, and responses that end in one EOS."""
        if self.adds_bos and not is_chat:  # a template decides on BOS itself
            ids = [tokens if tokens[:1] == [self.bos] else [self.bos, *tokens] for tokens in ids]
        wholes = [tokens if tokens and tokens[-1] in self.stop_ids else [*tokens, self.eos] for tokens in ids[1:]]
        shared = len(os.path.commonprefix([ids[0], *(whole[:-1] for whole in wholes)]))  # type: ignore[type-var]
        return ids[0][:shared], [whole[shared:] for whole in wholes]

    def truncate(
        self, prompt: list[int], responses: list[list[int]], keep_start: bool, is_chat: bool
    ) -> tuple[list[int], list[list[int]]]:
        """A long prompt gives way first, and the responses keep all the room that it leaves."""
        longest = max(map(len, responses))
        gives_way = self.cuts_every_prompt or (self.cuts and len(prompt) + longest > self.max_length)
        if gives_way and len(prompt) > self.max_prompt_length:
            if is_chat or self.opens_a_turn.intersection(prompt[1:]):  # a text may come with the template applied
                raise TooLong("a chat's prompt is never cut, and this one is too long (max_length, max_prompt_length)")
            from_start = self.max_prompt_length - self._header_length(prompt) if keep_start else prompt[0] == self.bos
            prompt = prompt[:from_start] + prompt[len(prompt) - self.max_prompt_length + from_start :]
        if len(prompt) + longest > self.max_length and not self.cuts:
            raise TooLong(f"over {self.max_length:,} tokens (max_length would cut it, or allow more)")
        return prompt, [response[: self.max_length - len(prompt)] for response in responses]

    def _header_length(self, prompt: list[int]) -> int:
        tail, decode = prompt[-HEADER_TOKENS:], self.tokenizer.decode
        if not (header := CLOSING_HEADER.search(str(decode(tail)))):
            return 0
        for length in range(1, self.max_prompt_length):
            if len(decode(tail[:-length])) <= header.start():
                return length
        raise TooLong("max_length and max_prompt_length leave no room for more than the prompt's closing header")
