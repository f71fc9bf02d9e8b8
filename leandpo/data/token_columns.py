"""Columns that give each token of a response a number: as one number per token, or as spans of its characters."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from leandpo.data.conversations import Record
from leandpo.data.extras import Details, Extras
from leandpo.data.messages import Text
from leandpo.data.rows import Row, plain_name
from leandpo.data.tokenization import Encoder
from leandpo.data.turns import turns_of_tokens
from leandpo.data.values import Skip, from_json, number, required, structured
from leandpo.errors import UserError
from leandpo.examples import NOT_SCORED

LISTS = ("responses", "completions")


@dataclass(frozen=True)
class Given:
    """One response's value of one column."""

    column: str
    per_token: list[float] | None = None
    # (start, end, value), counted back from the text's end: its start may turn out to be part of the prompt.
    spans: Sequence[tuple[float, float, float]] = ()


def columns_for(names: Sequence[str], of_responses: Sequence[str], found: Collection[str]) -> list[str]:
    """The file's columns that hold these token columns, such as chosen_weights and rejected_weights."""
    if names and not of_responses:
        raise UserError(f"the loss reads the token column {names[0]}, which this layout cannot have")
    wanted = [f"{column}_{plain_name(name)}" for name in names for column in of_responses]
    if missing := [column for column in wanted if column not in found]:
        field = f"{of_responses[0]}.FIELD" if of_responses[0] in LISTS else "..."
        raise UserError(
            f"the loss reads a number for each token from the column {missing[0]}, but the columns are "
            f"{', '.join(list(found)[:20])}. Map another with columns: {{{missing[0]}: {field}}}"
        )
    return wanted


def read_token_columns(row: Row, record: Record, names: Sequence[str], of_responses: Sequence[str]) -> list[dict]:
    """For each of the record's responses, its `Given` by name."""
    given: list[dict] = [{} for _ in record.responses]
    for name in names:
        columns = [f"{column}_{plain_name(name)}" for column in of_responses]
        texts, values = [row.get(column) for column in of_responses], [required(row, column) for column in columns]
        if of_responses[0] in LISTS:
            texts, values, columns = structured(row, of_responses[0]), structured(row, columns[0]), columns * len(given)
            if len(values) != len(given):
                raise UserError(f"{columns[0]} needs a list for each of the {len(given)} responses, not {len(values)}")
        for own, response, column, text, value in zip(given, record.responses, columns, texts, values, strict=False):
            words = _last_words(response)
            own[name] = _parsed(column, value, len(text if isinstance(text, str) and text.endswith(words) else words))
    return given


def _last_words(response: Text) -> str:
    return response if isinstance(response, str) else response[-1]["content"]


def _parsed(column: str, value: Any, n_characters: int) -> Given:
    items = structured({column: required({column: value}, column)}, column)
    if items and not any(isinstance(item, list | dict) for item in items):
        return Given(column, per_token=[number({column: item}, column) for item in items])
    spans = []
    for item in map(from_json, items):
        if isinstance(item, dict) and set(item) - {"value"} == {"start", "end"}:
            item = [item["start"], item["end"], 1 if item.get("value") is None else item["value"]]
        if not isinstance(item, list) or len(item) not in (2, 3):
            raise UserError(f"{column} holds {item!r:.40}, not a span such as [start, end] or [start, end, value]")
        start, end, weight = (number({column: part}, column) for part in [*item, 1][:3])
        if not (0 <= start < end <= n_characters and start.is_integer() and end.is_integer()):
            raise UserError(f"{column} holds {item!r:.40}, which is no span of a text of {n_characters} characters")
        spans.append((start - n_characters, math.inf if end == n_characters else end - n_characters, weight))
    return Given(column, spans=spans)


def from_numbers(given: Given, turns: Sequence[int], has_eos: bool, note: Callable[[str], None]) -> list[float]:
    """For the tokens of one response. Those that are not scored get 0."""
    numbers, n_scored = given.per_token or [], sum(turn != NOT_SCORED for turn in turns)
    if has_eos and len(numbers) == n_scored - 1:
        note("token columns that are one number short, so that EOS gets 0")
    elif len(numbers) != n_scored:
        raise UserError(
            f"{given.column} has {len(numbers)} numbers, but {n_scored} tokens are scored, with any EOS. "
            "preview.py shows them under loss=dpo or sft. Spans of characters need no count"
        )
    remaining = iter(numbers)
    return [0.0 if turn == NOT_SCORED else next(remaining, 0.0) for turn in turns]


def from_spans(given: Given, offsets: Sequence[tuple[int, int]], whole: str, text_end: int) -> list[float]:
    """For the tokens of one response, given their places in its `whole` text. A later span wins."""
    values = []
    for start, end in offsets:
        piece = whole[start:end]
        start += len(piece) - len(piece.lstrip() or piece)  # the space before a word may end the span before it
        covering = (value for first, last, value in given.spans if start - text_end < last and end - text_end > first)
        values.append([0.0, *covering][-1])
    return values


def end_of_text(example: Record, index: int, whole: str, encoder: Encoder) -> int:
    """Where in `whole` the text ends that spans count in. A template may trim it, and writes more after it."""
    words = _last_words(example.responses[index])
    if isinstance(example.prompt, str):
        return len(example.prompt) + len(words)
    kept = encoder.split_off_stops(words)[0].strip()
    closed = encoder.split_off_stops(whole.removesuffix(encoder.ending.after))[0]
    if (start := closed.rfind(kept)) < 0:
        raise Skip("the chat template changes the text that has spans")
    return start - words.index(kept) + len(words)


def describe_responses(
    example: Record,
    texts: list[str],
    ids: list[list[int]],
    encoder: Encoder,
    extras: Extras,
    with_scores: bool,
    note: Callable[[str], None],
) -> list[Details]:
    """Before truncation. `texts` are the context and then each whole text, and `ids` are theirs."""
    described: list[Details] = [{"columns": {}} for _ in example.responses]
    if with_scores:
        for details, score in zip(described, example.scores or [], strict=True):
            details["score"] = score
    if not extras.per_token:
        return described
    encoder = encoder.with_arguments(example.template_arguments)
    _, responses = encoder.split(ids, is_chat=not isinstance(example.prompt, str))
    for index, (details, whole, response) in enumerate(zip(described, texts[1:], responses, strict=True)):
        offsets = _offsets(whole, encoder)[-len(response) :]
        if not (has_eos := not example.cut[index] or len(response) == 1):
            offsets.pop()
        turns = [0] * len(offsets)
        if extras.all_turns:
            details["turns"] = turns = turns_of_tokens(example, index, whole, offsets, encoder)
        for name in extras.token_columns:
            given = example.token_columns[index][name]
            if given.per_token is not None:
                details["columns"][name] = from_numbers(given, turns, has_eos, note)
            else:
                text_end = end_of_text(example, index, whole, encoder) if given.spans else 0
                details["columns"][name] = from_spans(given, offsets, whole, text_end)
                if any(text_end + end <= offsets[0][0] for _, end, _ in given.spans):
                    note("responses with a span that lies in the prompt, where nothing is scored")
    return described


def _offsets(whole: str, encoder: Encoder) -> list[tuple[int, int]]:
    """The characters of each token. An EOS that is added counts as one more character."""
    if not encoder.tokenizer.is_fast:
        raise UserError(
            "token columns and score_turns=all need a tokenizer that tells where its tokens are: a fast one"
        )
    encoded = encoder.tokenizer(whole, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    offsets = [(min(start, end - 1), end) for start, end in encoded["offset_mapping"]]  # some trim a space to nothing
    return offsets if encoded["input_ids"][-1] in encoder.stop_ids else [*offsets, (len(whole), len(whole) + 1)]
