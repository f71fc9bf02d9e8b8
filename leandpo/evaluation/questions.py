"""Prompts to the tokens that a model continues, and its continuations back to text."""

from collections.abc import Sequence
from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase

from leandpo.data.prompts import Prompt
from leandpo.data.tokenization import Encoder
from leandpo.data.values import Skip
from leandpo.errors import UserError


@dataclass(frozen=True)
class TokenizedPrompt:
    """A prompt as one tokenizer reads it."""

    prompt: Prompt
    tokens: list[int]


def encode_prompts(
    encoder: Encoder, prompts: Sequence[Prompt], n_wanted: int, max_new_tokens: int, positions: int
) -> list[TokenizedPrompt]:
    """The first prompts that the chat template takes, cut as in training if a whole sample would not fit."""
    questions: list[TokenizedPrompt] = []
    n_cut = 0
    for prompt in prompts:
        if len(questions) == n_wanted:
            break
        try:
            text = encoder.with_arguments(prompt.template_arguments).render(prompt.text, [], prompt.tools)[0]
        except Skip as reason:
            print(f"  skipped the prompt {prompt.followed_by('')[-60:]!r}: {reason}")
            continue
        ids = encoder.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        whole, _ = encoder.split([ids, [*ids, encoder.eos]], is_chat=not isinstance(prompt.text, str))
        tokens, _ = encoder.truncate(whole or encoder.start, [[encoder.eos] * max_new_tokens], prompt.keep_start, False)
        if len(tokens) + max_new_tokens > positions:
            room = f"a prompt of {len(tokens)} tokens, in a model of {positions} positions"
            raise UserError(f"max_new_tokens={max_new_tokens} does not fit after {room}")
        n_cut += len(tokens) < len(whole)
        questions.append(TokenizedPrompt(prompt, tokens))
    if n_cut:
        print(f"  {n_cut} prompts are cut to the run's max_prompt_length, to leave room for max_new_tokens")
    return questions


def text_of(tokenizer: PreTrainedTokenizerBase, question: TokenizedPrompt, tokens: list[int], stops: list[int]) -> str:
    """Decoded after its prompt, since some tokenizers drop the space at the start of a text."""
    context, whole = (
        str(tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))
        for ids in (question.tokens, question.tokens + [token for token in tokens if token not in stops])
    )
    text = whole[len(context) :]
    return text if isinstance(question.prompt.text, str) else text.lstrip()  # a template adds its own space
