"""What the data says of a response's single tokens: a column's numbers, and with score_turns=all, whose turn it is."""

import math
import re
from collections.abc import Callable, Collection, Sequence
from itertools import accumulate, groupby, takewhile
from os.path import commonprefix
from typing import Any, NamedTuple

from leandpo.chat_template import Message, TemplateFailure
from leandpo.data.conversations import Record, Response
from leandpo.data.messages import ASSISTANT, SPEAKER, as_turns, is_reply
from leandpo.data.tokenization import Encoder
from leandpo.data.values import LISTS, Row, Skip, beside, from_json, number, plain_name, required, structured
from leandpo.errors import UserError
from leandpo.examples import NOT_SCORED

Range = tuple[int, int]  # of characters, without the last
Note = Callable[[str], None]  # for the data report
WHOLE_TURNS = 32  # past so many, a turn is rendered after a few others, or the time would grow as their square
UNFOUND = "the chat template hides where the assistant's turns are"


def describe_tokens(
    example: Record, response: Response, whole: str, n_tokens: int, encoder: Encoder, all_turns: bool, note: Note
) -> dict[str, Any]:
    """The "columns" and "turns" of one response, which is the last `n_tokens` of its `whole` text, with EOS."""
    if not encoder.tokenizer.is_fast:
        raise UserError("token columns and score_turns=all need a fast tokenizer, which tells where its tokens are")
    encoded = encoder.tokenizer(whole, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    offsets = [(min(start, end - 1), end) for start, end in encoded["offset_mapping"]]  # some trim a space to nothing
    if encoded["input_ids"][-1] not in encoder.stop_ids:
        offsets.append((len(whole), len(whole) + 1))  # the EOS that is added counts as one more character
    offsets = offsets[-n_tokens:]
    if not (has_eos := not response.cut or n_tokens == 1):
        offsets.pop()
    turns = turns_of_tokens(example, response.text, whole, offsets, encoder) if all_turns else [0] * len(offsets)
    columns = {}
    for name, given in response.token_columns.items():
        if given.numbers:
            columns[name] = from_numbers(given, turns, has_eos, note)
        else:
            text_end = end_of_text(example, response.text, whole, encoder) if given.spans else 0
            columns[name] = from_spans(given, offsets, whole, text_end)
            if any(text_end + end <= offsets[0][0] for _, end, _ in given.spans):
                note("responses with a span that lies in the prompt, where nothing is scored")
    return {"columns": columns} | ({"turns": turns} if all_turns else {})


# ---- Token columns


class Given(NamedTuple):
    """One response's value of one column: a number for each token, or else spans of its characters."""

    column: str
    numbers: list[float]
    # (start, end, value), counted back from the text's end: its start may turn out to be part of the prompt.
    spans: list[tuple[float, float, float]]


def columns_for(names: Sequence[str], of_responses: Sequence[str], found: Collection[str]) -> list[str]:
    """The file's columns that hold these token columns, such as chosen_weights and rejected_weights."""
    if names and not of_responses:
        raise UserError(f"the loss reads the token column {names[0]}, which this layout cannot have")
    wanted = [f"{column}_{plain_name(name)}" for name in names for column in of_responses]
    if absent := [column for column in wanted if column not in found]:
        listed = ", ".join(dict.fromkeys(found))
        raise UserError(f"the loss reads each token's number from the column {absent[0]}, but the columns are {listed}")
    return wanted


def read_token_columns(row: Row, record: Record, name: str, of_responses: Sequence[str]) -> None:
    texts = structured(row, of_responses[0]) if of_responses[0] in LISTS else map(row.get, of_responses)
    cells = beside(row, of_responses, plain_name(name), len(record.responses))
    for response, text, (cell, column) in zip(record.responses, texts, cells, strict=False):
        words = as_turns(response.text, "")[-1]["content"]
        length = len(text if isinstance(text, str) and text.endswith(words) else words)
        items = structured({column: required(cell, column)}, column)
        if any(isinstance(item, list | dict) for item in items):
            response.token_columns[name] = Given(column, [], [_span(column, from_json(each), length) for each in items])
        else:
            response.token_columns[name] = Given(column, [number({column: item}, column) for item in items], [])


def _span(column: str, item: Any, length: int) -> tuple[float, float, float]:
    if isinstance(item, dict) and set(item) - {"value"} == {"start", "end"}:
        item = [item["start"], item["end"], 1 if item.get("value") is None else item["value"]]
    if not isinstance(item, list) or len(item) not in (2, 3):
        raise UserError(f"{column} holds {item!r:.40}, not a span such as [start, end] or [start, end, value]")
    start, end, value = (number({column: part}, column) for part in [*item, 1][:3])
    if not (0 <= start < end <= length and start.is_integer() and end.is_integer()):
        raise UserError(f"{column} holds {item!r:.40}, which is no span of a text of {length} characters")
    return start - length, math.inf if end == length else end - length, value


def from_numbers(given: Given, turns: Sequence[int], has_eos: bool, note: Note) -> list[float]:
    """Tokens that are not scored get 0."""
    n_scored = sum(turn != NOT_SCORED for turn in turns)
    if has_eos and len(given.numbers) == n_scored - 1:
        note("token columns that are one number short, so that EOS gets 0")
    elif len(given.numbers) != n_scored:
        problem = f"{given.column} has {len(given.numbers)} numbers, but {n_scored} tokens are scored, with any EOS"
        raise UserError(f"{problem}. preview.py shows them under loss=dpo or sft. Spans of characters need no count")
    remaining = iter(given.numbers)
    return [0.0 if turn == NOT_SCORED else next(remaining, 0.0) for turn in turns]


def from_spans(given: Given, offsets: Sequence[Range], whole: str, text_end: int) -> list[float]:
    """A later span wins."""
    values = []
    for start, end in offsets:
        piece = whole[start:end]
        start += len(piece) - len(piece.lstrip() or piece)  # the space before a word may end the span before it
        covering = (value for first, last, value in given.spans if start - text_end < last and end - text_end > first)
        values.append([0.0, *covering][-1])
    return values


def end_of_text(example: Record, response: Any, whole: str, encoder: Encoder) -> int:
    """Where in `whole` the text ends that spans count in. A template may trim it, and writes more after it."""
    if isinstance(example.prompt, str):
        return len(example.prompt + response)
    words = response[-1]["content"]
    kept = encoder.split_off_stops(words)[0].strip()
    if (start := encoder.without_ending(whole).rfind(kept)) < 0:
        raise Skip("the chat template changes the text that has spans")
    return start - words.index(kept) + len(words)


# ---- Turns


def is_muted(turn: Message) -> bool:
    """As OpenAI's and ms-swift's files mark a reply that is only context."""
    return turn.get("weight") == 0 or turn.get("loss") is False


def from_first_reply(example: Record) -> Record:
    """An example with one response, which now starts at the assistant's first answer to the user."""
    prompt = example.prompt
    whole, start = prompt + example.texts[0], len(prompt)
    if isinstance(prompt, list):
        asked = next((index for index, turn in enumerate(whole) if turn["role"] == "user"), start)
        start = next((i for i in range(asked, len(whole)) if is_reply(whole[i]) and not is_muted(whole[i])), start)
    elif SPEAKER.match(prompt) and ASSISTANT in prompt:
        start = prompt.index(ASSISTANT) + len(ASSISTANT)
    return example.reworded(whole[:start], [whole[start:]])


def turns_of_tokens(
    example: Record, response: Any, whole: str, offsets: Sequence[Range], encoder: Encoder
) -> list[int]:
    gaps, muted = [], []  # the characters between each two of the assistant's turns, and which turns are only context
    if isinstance(example.prompt, list):
        muted = [any(map(is_muted, run)) for is_assistants, run in groupby(response, is_reply) if is_assistants]
        try:
            gaps = [] if all(map(is_reply, response)) else gaps_in_chat(example, response, whole, encoder)
        except TemplateFailure:
            raise Skip(UNFOUND) from None
    elif SPEAKER.match(example.prompt):
        found = re.compile(rf"\n\n(Human|System):.*?({ASSISTANT}|\Z)", re.DOTALL).finditer(whole, len(example.prompt))
        gaps = [(gap.start(), gap.end() if gap[2] else len(whole) + 1) for gap in found]  # the last may take the EOS
    turns, turn = [], 0
    for start, end in offsets:
        while turn < len(gaps) and end > gaps[turn][1]:
            turn += 1
        turns.append(NOT_SCORED if turn < len(gaps) and start >= gaps[turn][0] else turn)
    if turns[0] == NOT_SCORED:
        raise Skip("empty response")
    if any(muted[:1]):
        raise Skip("the reply to be scored first has weight 0")
    renumbered = {old: new for new, old in enumerate(turn for turn in range(len(muted)) if not muted[turn])}
    return [renumbered.get(turn, NOT_SCORED) for turn in turns] if muted else turns


def gaps_in_chat(example: Any, response: list[Message], whole: str, encoder: Encoder) -> list[Range]:
    """From the end of each of the assistant's turns to the end of the header of its next one.

    A template may write a turn differently once others follow it, so lengths of shorter conversations tell nothing.
    Instead each of the assistant's turns is looked for between the others' words.
    """
    prompt = example.prompt
    asked = max((index for index, turn in enumerate(prompt) if not is_reply(turn)), default=0)
    turns, opening = [*prompt[asked:], *response], list(takewhile(lambda turn: not is_reply(turn), prompt))

    def pieces(first: int, count: int, as_prompt: bool = False) -> list[str]:
        before = opening if first else prompt[:asked]
        shown = before + turns[first:count]
        fields, written, texts = encoder.locate(shown, example.tools, len(before), as_prompt=as_prompt)
        if written != [mark // 2 for mark in range(2 * len(fields))]:
            raise Skip(UNFOUND)
        return texts

    between = pieces(0, len(turns))
    if not whole.startswith("".join(between[:-1])):
        raise Skip(UNFOUND)
    edges: list[int] = []  # where each of the assistant's turns starts and ends
    offsets, count, n_marks, last_reply = [0, *accumulate(map(len, between))], 0, 0, 0
    for is_assistants, run in groupby(turns, is_reply):
        size = len(list(run))
        if is_assistants:
            text, offset = between[n_marks], offsets[n_marks]
            first, last_reply = last_reply if asked + count > WHOLE_TURNS else 0, count
            # The first is where the context ends, and the last turn runs to the end of the text.
            start = len(commonprefix([text, pieces(first, count, as_prompt=True)[-1]])) if edges else 0
            edges.append(offset + start)
            if count + size < len(turns):
                known_end = len(commonprefix([text, encoder.without_ending(pieces(first, count + size)[-1])]))
                edges.append(offset + _end_of_turn(text, start, known_end, size, encoder))
        else:
            n_marks += 2 * size
        count += size
    return list(zip(edges[1::2], edges[2::2], strict=True))


def _end_of_turn(text: str, start: int, known_end: int, n_messages: int, encoder: Encoder) -> int:
    """After the stop token that closes it. Where the template writes none, after what is known to be the turn's."""
    stops = list(re.compile("|".join(map(re.escape, encoder.template.stops))).finditer(text, start))
    closing = next((stop for stop in stops[min(n_messages, len(stops)) - 1 :] if stop.end() >= known_end), None)
    if not closing and known_end <= start:
        raise Skip(UNFOUND)
    return closing.end() if closing else known_end
