"""Prompts to the tokens that a model continues, and its continuations back to text."""

import heapq
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase

from leandpo.data.prompts import Prompt
from leandpo.data.tokenization import Encoder
from leandpo.data.values import Skip
from leandpo.errors import UserError
from leandpo.sampling import SAMPLE_TOKENS, sample_length

MEASURED = 1000  # responses: the one with the most tokens is looked for among so many with the most bytes


@dataclass(frozen=True)
class TokenizedPrompt:
    """A prompt as one tokenizer reads it."""

    prompt: Prompt
    tokens: list[int]
    room: int | None = None  # the most tokens in a sample of it


def default_new_tokens(encoder: Encoder, prompts: Sequence[Prompt]) -> int:
    """For the longest response to any of the prompts. A sample also ends at `encoder.max_length`, with its prompt."""
    longest = heapq.nlargest(MEASURED, prompts, key=lambda prompt: len((prompt.chosen or "").encode()))
    return sample_length(max((_response_length(encoder, each) for each in longest), default=0), encoder.max_length)


def encode_prompts(
    encoder: Encoder, prompts: Sequence[Prompt], n_wanted: int, max_new_tokens: int | None, positions: int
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
            tokens, (kept,) = encoder.truncate(whole, [[0] * needed], prompt.keep_start, _is_chat(prompt))
            needed = max_new_tokens or len(kept)
        if len(tokens) + needed > limit:
            skipped[no_room] += 1
        else:
            n_cut += len(tokens) < len(whole)
            questions.append(TokenizedPrompt(prompt, tokens, min(n_new, limit - len(tokens))))
    if max_new_tokens and skipped[no_room] > len(questions):
        raise UserError(f"max_new_tokens={max_new_tokens} does not fit after most prompts, in {limit} positions")
    for cause, count in (+skipped).items():
        print(f"  {count:,} prompts are skipped: {cause}")
    if n_cut:
        print(f"  {n_cut:,} prompts are cut to the run's max_prompt_length, to leave room for a reply")
    return questions


def _is_chat(prompt: Prompt) -> bool:
    return not isinstance(prompt.text, str)


def _tokens(encoder: Encoder, prompt: Prompt, response: str | None = None) -> tuple[list[int], list[int]]:
    """As training has them."""
    replies = [[{"role": "assistant", "content": response}] if _is_chat(prompt) else response] if response else []
    texts = encoder.with_arguments(prompt.template_arguments).render(prompt.text, list(replies), prompt.tools)
    context, *whole = (encoder.tokenizer.encode(text, add_special_tokens=False, verbose=False) for text in texts)
    context, (reply,) = encoder.split([context, *(whole or [[*context, encoder.eos]])], _is_chat(prompt))
    return context, reply


def _response_length(encoder: Encoder, prompt: Prompt) -> int:
    """0 if the data has none that could be trained on."""
    with suppress(Skip):
        return len(_tokens(encoder, prompt, prompt.chosen)[1]) if prompt.chosen else 0
    return 0


def text_of(tokenizer: PreTrainedTokenizerBase, question: TokenizedPrompt, tokens: list[int], stops: list[int]) -> str:
    """Decoded after its prompt, since some tokenizers drop the space at the start of a text."""
    context, whole = (
        str(tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))
        for ids in (question.tokens, question.tokens + [token for token in tokens if token not in stops])
    )
    text = whole[len(context) :]
    return text.lstrip() if _is_chat(question.prompt) else text  # a template adds its own space
