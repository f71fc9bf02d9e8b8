"""Preference data from a model's own samples, ranked by a reward."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any

from omegaconf import DictConfig

from leandpo.data.layouts import known_columns
from leandpo.data.prompts import Prompt
from leandpo.evaluation.memo import Memo
from leandpo.evaluation.policies import Policy, Sample
from leandpo.evaluation.questions import TokenizedPrompt
from leandpo.evaluation.reward_function import Reward, RewardFunction, rewards_by_prompt

PAIRINGS = ("all", "best_worst", "list")


def make_pairs(
    policy: Policy, reward_model: Reward | None, questions: Sequence[TokenizedPrompt], options: DictConfig, memo: Memo
) -> tuple[list[dict[str, Any]], Counter[str]]:
    """The rows of a data file, and how many samples and pairs were left out for each reason."""
    samples = policy.sample_several(questions, options.temperature, options, memo, range(options.n_samples))
    rewards = rewards_by_prompt(reward_model, samples, memo) if reward_model else [[] for _ in samples]
    labeller = "labelled by the function" if isinstance(reward_model, RewardFunction) else "model-labelled by"
    source = {"label_source": f"{labeller} {reward_model.name}"} if reward_model else {}

    rows, left_out = [], Counter[str]()
    for question, own, scores in zip(questions, samples, rewards, strict=True):
        made = [as_list(own, scores)] if options.pairs == "list" else as_pairs(own, scores, options.pairs, left_out)
        read = other_columns(question.prompt) if isinstance(reward_model, RewardFunction) else {}
        rows += [read | asked(question.prompt, policy) | responses | source for responses in made]
    return rows, +left_out


def other_columns(prompt: Prompt) -> dict[str, Any]:
    """So that the function can score a model that was trained on these rows. None may be taken for their layout."""
    taken = known_columns() - {"answer"}  # it is a response only in a row that has no other
    kept = [name for name in prompt.row if name not in taken and not re.search("chosen|rejected|responses", name)]
    return dict(json.loads(json.dumps({name: prompt.row[name] for name in kept}, default=str)))


def asked(prompt: Prompt, policy: Policy) -> dict[str, Any]:
    row: dict[str, Any] = {"prompt": prompt.text} | ({"tools": prompt.tools} if prompt.tools else {})
    arguments = policy.encoder.template_arguments | prompt.template_arguments
    return row | ({"chat_template_kwargs": arguments} if arguments and isinstance(prompt.text, list) else {})


def as_list(samples: list[Sample], scores: list[float]) -> dict[str, Any]:
    """As they were drawn, with any repeats, so that the row is a fair sample of the model."""
    row = {"responses": [each.text for each in samples], "responses_cut": [not each.finished for each in samples]}
    return row | ({"scores": scores} if scores else {})


def as_pairs(samples: list[Sample], scores: list[float], pairs: str, left_out: Counter[str]) -> Iterator[dict]:
    written = [(sample, score) for sample, score in zip(samples, scores, strict=True) if sample.text.strip()]
    distinct = {sample.text: (sample, score) for sample, score in written}
    ranked = sorted(distinct.values(), key=lambda item: -item[1])
    left_out["empty samples"] += len(samples) - len(written)
    left_out["repeated samples"] += len(written) - len(distinct)
    left_out["prompts without two different samples"] += len(ranked) < 2
    if pairs == "best_worst":
        ranked = ranked[:1] + ranked[1:][-1:]
    for (chosen, high), (rejected, low) in combinations(ranked, 2):
        left_out["tied pairs"] += high == low
        if high > low:
            row: dict[str, Any] = {"chosen": chosen.text, "rejected": rejected.text}
            row |= {"chosen_cut": not chosen.finished, "rejected_cut": not rejected.finished}
            yield row | {"score_chosen": high, "score_rejected": low}
