"""A reward function for sums.jsonl: online.reward_function=examples.sums.correct"""

from typing import Any


def correct(prompt: str, responses: list[str], row: dict[str, Any]) -> list[bool]:
    return [response.strip() == str(row["answer"]) for response in responses]
