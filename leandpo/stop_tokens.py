"""Which tokens end a reply: in the training data, in sampling, and in a checkpoint's generation settings.

A reply ends at the stop token that the template writes after it. Some templates write that only once another turn
follows, so each kind of reply is rendered both ways.
"""

from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple, cast

from transformers import PreTrainedTokenizerBase
from transformers.utils import cached_file

from leandpo.chat_template import CALL, PLACEHOLDER, QUESTION, RESULT, SYSTEM, ChatTemplate, Message
from leandpo.errors import UserError
from leandpo.files import read_json


class Ending(NamedTuple):
    before: str  # between a reply's words and its stop token
    token: str
    after: str  # what a whole conversation has after that token, which no model has to write


def settings_in(model: str, file: str) -> dict[str, Any]:
    """A JSON file in a model's folder or hub repository. Empty if it has none."""
    try:
        path = cached_file(model, file)
    except OSError:
        return {}
    return read_json(Path(path)) if path else {}


def adopt_stop_tokens(tokenizer: PreTrainedTokenizerBase, model: str) -> None:
    """Note on the tokenizer what a model stops at. An id that is no added token is only some config's default."""
    ids = (settings_in(model, "generation_config.json") or settings_in(model, "config.json")).get("eos_token_id")
    ids, added = ids if isinstance(ids, list) else [ids], tokenizer.added_tokens_decoder
    if any(isinstance(each, list | dict) for each in ids):
        raise UserError(f"the eos_token_id of {model} is {ids}, but must be a number or a list of numbers")
    tokens = [added[each].content for each in ids if each in added]
    tokenizer.model_stop_tokens = [*_declared(tokenizer), *tokens]


def _declared(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    return list(dict.fromkeys([tokenizer.eos_token, *getattr(tokenizer, "model_stop_tokens", [])]))


def _special(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    return [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]


def _first(tokens: Collection[str], text: str) -> str | None:
    return min((token for token in tokens if token in text), key=text.index, default=None)


def _after_reply(template: ChatTemplate, reply: Message, follower: Message) -> tuple[str, str]:
    """What the template writes after a reply at the end of a conversation, and before the message that follows it."""
    at_end, followed = template.after([QUESTION, reply]), template.after([QUESTION, reply, follower])
    return at_end[1] if at_end else "", followed[1] if followed else ""


def ending_of_text(template: ChatTemplate) -> Ending:
    declared = _declared(template.tokenizer)
    at_end, followed = _after_reply(template, PLACEHOLDER, QUESTION)
    token = (
        _first([token for token in declared if token in followed], at_end)  # one that ends a turn, not the whole text
        or _first([*declared, *_special(template.tokenizer)], at_end)  # the template may be new to the model
        or _first(declared, followed)  # the next role's marker
        or declared[0]
    )
    before, _, after = at_end.partition(token)
    return Ending(before, token, after)


def end_of_call(template: ChatTemplate, of_text: Ending) -> str:
    stops = [*_declared(template.tokenizer), of_text.token]
    at_end, followed = _after_reply(template, CALL, RESULT)
    last = [token for token in _special(template.tokenizer) if at_end.endswith(token)]
    return _first(stops, at_end) or _first(stops, followed) or _first(last, at_end) or of_text.token


def stop_tokens(template: ChatTemplate) -> list[str]:
    ending = ending_of_text(template)
    eos, *others = _declared(template.tokenizer)
    return list(dict.fromkeys([eos, ending.token, end_of_call(template, ending), *others]))


def turn_markers(template: ChatTemplate) -> list[str]:
    """The tokens that open or close a turn. The tags around reasoning do neither, though a header may hold them."""
    tokenizer = template.tokenizer
    exchange = [QUESTION, PLACEHOLDER, QUESTION]
    between_turns = "".join(template.after(exchange))
    # Around a tool's result there are also plain tags, which datasets write out in their messages.
    around_others = "".join(template.after([QUESTION, PLACEHOLDER, RESULT]))
    if template.after([SYSTEM, *exchange]):
        around_others += template.render([SYSTEM, *exchange])
    markers = [token for token in tokenizer.get_added_vocab() if token.strip() and token in between_turns]
    markers += [token for token in _special(tokenizer) if token in around_others]
    return sorted({*stop_tokens(template), *(token for token in markers if "think" not in token.lower())})


def stop_token_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    return cast(list[int], tokenizer.convert_tokens_to_ids(stop_tokens(ChatTemplate(tokenizer))))
