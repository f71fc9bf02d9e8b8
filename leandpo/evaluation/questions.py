"""Prompts to the tokens that a model continues, and its continuations back to text."""

import heapq
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

from transformers import PreTrainedTokenizerBase

from leandpo.chat_template import MARK, PLACEHOLDER, QUESTION, ChatTemplate
from leandpo.data.prompts import Prompt
from leandpo.data.tokenization import Encoder
from leandpo.data.values import Skip
from leandpo.errors import UserError
from leandpo.sampling import SAMPLE_TOKENS, sample_length

MEASURED = 1000  # responses: the one with the most tokens is looked for among so many with the most bytes
Ids = list[int]


@dataclass(frozen=True)
class TokenizedPrompt:
    """A prompt as one tokenizer reads it."""

    prompt: Prompt
    tokens: Ids
    room: int | None = None  # the most tokens in a sample of it


def default_new_tokens(encoder: Encoder, prompts: Sequence[Prompt]) -> int:
    """For the longest response to any of the prompts. A sample also ends at `encoder.max_length`, with its prompt."""
    longest = heapq.nlargest(MEASURED, prompts, key=lambda prompt: len((prompt.chosen or "").encode()))
    return sample_length(max((_response_length(encoder, each) for each in longest), default=0), encoder.max_length)


def encode_prompts(
    encoder: Encoder,
    prompts: Sequence[Prompt],
    n_wanted: int,
    max_new_tokens: int | None,
    positions: int,
    max_skipped: float = 0.5,
) -> list[TokenizedPrompt]:
    """The first prompts that can be asked. Only a given `max_new_tokens` may take a sample past the run's length."""
    questions, skipped, n_cut = list[TokenizedPrompt](), Counter[str](), 0
    limit = positions if max_new_tokens else min(positions, encoder.max_length)
    n_new = max_new_tokens or default_new_tokens(encoder, prompts)
    no_room = f"no room for a reply within {limit:,} tokens"
    for prompt in prompts:
        if len(questions) == n_wanted:
            break
        try:
            whole = tokens = _tokens(encoder, prompt)[0] or encoder.start
        except Skip as reason:
            skipped[str(reason)] += 1
            continue
        # By default it needs the room that it had in training, or with no response to go by, enough for a short one.
        needed = max_new_tokens or _response_length(encoder, prompt) or max(1, min(SAMPLE_TOKENS, limit) // 4)
        with suppress(Skip):  # it may not be cut
            tokens, _ = encoder.truncate(whole, [[0] * needed], prompt.keep_start, isinstance(prompt.text, list))
        needed = max_new_tokens or min(needed, encoder.max_length - encoder.max_prompt_length)  # a response's share
        if len(tokens) + needed > limit:
            skipped[no_room] += 1
        else:
            n_cut += len(tokens) < len(whole)
            questions.append(TokenizedPrompt(prompt, tokens, min(n_new, limit - len(tokens))))
    if skipped[no_room] > len(questions):
        reply = f"max_new_tokens={max_new_tokens}" if max_new_tokens else "a reply"
        raise UserError(f"{reply} does not fit after most prompts, in {limit} positions (see max_length)")
    for cause, count in (+skipped).items():
        if cause != no_room and count > max_skipped * (len(questions) + skipped.total()):
            raise UserError(f"{count:,} prompts are unusable: {cause}. Mend or remove them")
        print(f"  {count:,} prompts are skipped: {cause}")
    if n_cut:
        print(f"  {n_cut:,} prompts are cut to the run's max_prompt_length, to leave room for a reply")
    return questions


def _tokens(encoder: Encoder, prompt: Prompt, response: str | None = None) -> tuple[Ids, Ids]:
    """As training has them."""
    is_chat = isinstance(prompt.text, list)
    replies = [[{"role": "assistant", "content": response}] if is_chat else response] if response else []
    texts = encoder.with_arguments(prompt.template_arguments).render(prompt.text, list(replies), prompt.tools)
    context, *whole = (encoder.tokenizer.encode(text, add_special_tokens=False, verbose=False) for text in texts)
    context, (reply,) = encoder.split([context, *(whole or [[*context, encoder.eos]])], is_chat)
    return context, reply


def _response_length(encoder: Encoder, prompt: Prompt) -> int:
    """0 if the data has none that could be trained on."""
    with suppress(Skip):
        return len(_tokens(encoder, prompt, prompt.chosen)[1]) if prompt.chosen else 0
    return 0


def around_reply(template: ChatTemplate) -> tuple[str, str, str]:
    """What a template writes after a question: to ask for a reply, before a reply's words, and after them."""
    header, ending = template.after([QUESTION, PLACEHOLDER]) or ("", "")
    return template.render([QUESTION], add_generation_prompt=True).rpartition(MARK)[2], header, ending


@lru_cache(maxsize=2)
def _opening(tokenizer: PreTrainedTokenizerBase) -> tuple[Ids, set[int]]:
    """The tokens that a model itself writes before its words, such as gpt-oss's channel, and the special ones."""
    asking, header, _ = around_reply(ChatTemplate(tokenizer))
    ids = tokenizer.encode(header[len(asking) :] if header.startswith(asking) else "", add_special_tokens=False)
    return ids, {each for each, token in tokenizer.added_tokens_decoder.items() if token.special and each in ids}


def text_of(
    tokenizer: PreTrainedTokenizerBase, question: TokenizedPrompt, tokens: Ids, stops: Ids, raw: bool = False
) -> str:
    """A reply's own words, in whole characters. `raw` is for a run that an earlier release began without either."""
    words, is_cut = [token for token in tokens if token not in stops], tokens[-1] not in stops and not raw
    opening, marks = ([], set()) if raw else _opening(tokenizer)
    if start := max((place + 1 for place, token in enumerate(words) if token in marks), default=0):
        was_still_thinking = is_cut and words[:start][-len(opening) :] != opening
        words = [] if was_still_thinking else words[start:]

    def decoded(ids: Ids) -> str:
        """After its prompt, since some tokenizers drop the space at the start of a text."""
        both = tokenizer.batch_decode(
            [question.tokens, question.tokens + ids], skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return both[1][len(both[0]) :]

    if (text := decoded(words)).endswith("\ufffd") and is_cut:  # some decoders then lose the characters before it too
        text = max((decoded(words[: len(words) - n]).rstrip("\ufffd") for n in range(4)), key=len)
    return text.lstrip() if isinstance(question.prompt.text, list) else text  # a template adds its own space
