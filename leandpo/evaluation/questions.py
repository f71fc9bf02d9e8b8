from typing import Any

from leandpo.data import prompts
from leandpo.data.prompts import TokenizedPrompt, default_new_tokens, encode_prompts  # noqa: F401


def text_of(tokenizer: Any, question: TokenizedPrompt, tokens: list[int], stops: list[int], raw: bool = False) -> str:
    return (prompts.plain_text_of if raw else prompts.text_of)(tokenizer, question, tokens, stops)
