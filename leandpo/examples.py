"""The record that passes from the data code to the training code."""

from dataclasses import dataclass, field
from typing import Literal

# What a loss trains on, and with it what `Example.responses` holds:
#   pairs     [chosen, rejected]
#   chosen    [the SFT target]
#   unpaired  [completion, another row's completion], with columns["label"] 1.0 (desirable) or 0.0
#   list      any number of responses, with `scores`
DataKind = Literal["pairs", "chosen", "unpaired", "list"]
NOT_SCORED = -1  # the turn of a token between two of the assistant's turns


@dataclass(frozen=True)
class Example:
    """One prompt and its responses as token ids. No prompt token is scored."""

    prompt: list[int]  # never empty: its last position predicts each response's first token
    responses: list[list[int]]  # none empty; each ends with its EOS unless it was cut. [] if online samples all tied
    columns: dict[str, float] = field(default_factory=dict)  # the extra columns that the loss asked for
    scores: list[float] | None = None  # one per response of a list; higher is better
    token_columns: dict[str, list[list[float]]] = field(default_factory=dict)  # shaped like `responses`
    turns: list[list[int]] | None = None  # likewise: each token's assistant turn, from 0. None: all are in turn 0
    reference_logps: list[list[float]] | None = None  # likewise, where online training has computed them already
    sampled_logps: list[list[float]] | None = None  # likewise, the policy's as it drew them, if it trains on them twice
