from leandpo.chat_template import adopt_stop_tokens, stop_token_ids  # noqa: F401
