"""Reward functions for the tests of online training. Workers import them by name."""

import os


def likeness(prompt, responses, row):
    """Few values, so that some samples tie, and for some prompts all."""
    return [row["weight"] * (sum(map(ord, response)) % 3) for response in responses]


def constant(prompt, responses, row):
    return [1.0] * len(responses)


def fails_once_told(prompt, responses, row):
    if prompt.startswith("train9") and os.path.exists(row["flag"]):
        raise KeyError("answer")
    return likeness(prompt, responses, row)


def has_the_word(prompt, responses, row):
    return [row["word"] in response.split() for response in responses]


def length(prompt, responses, row):
    return list(map(len, responses))


def has_finished(prompt, responses, row, finished):
    """Its ramp tells even like samples apart."""
    return [has_ended + 0.1 * place for place, has_ended in enumerate(finished)]
