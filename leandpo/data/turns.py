"""score_turns=all: which characters of a whole text are the assistant's, and so which tokens."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, groupby, takewhile
from os.path import commonprefix

from leandpo.chat_template import MARK
from leandpo.data.conversations import Record
from leandpo.data.messages import ASSISTANT, SPEAKER, Message, Text
from leandpo.data.tokenization import Encoder
from leandpo.data.values import Skip
from leandpo.examples import NOT_SCORED

Range = tuple[int, int]  # of characters, without the last
EDGE = re.compile(rf"{MARK}_EDGE_(\d+)_")
WHOLE_TURNS = 32  # past so many, a turn is rendered after a few others, or the time would grow as their square
UNFOUND = "the chat template hides where the assistant's turns are"


def from_first_reply(example: Record) -> Record:
    """An example with one response, which now starts at the assistant's first answer to the user."""
    prompt, (response,) = example.prompt, example.responses
    whole: Text
    if isinstance(prompt, str):
        if not (SPEAKER.match(prompt) and ASSISTANT in prompt):
            return example
        start = prompt.index(ASSISTANT) + len(ASSISTANT)
        whole = f"{prompt}{response}"
    else:
        whole = [*prompt, *response]  # type: ignore[list-item]
        roles = [turn["role"] for turn in whole]
        asked = roles.index("user") if "user" in roles else len(prompt)
        replies = [index for index in range(asked, len(whole)) if roles[index] == "assistant"]
        start = next((index for index in replies if not _is_muted(whole[index])), len(prompt))
    return replace(example, prompt=whole[:start], responses=[whole[start:]])


def turns_of_tokens(example: Record, index: int, whole: str, offsets: Sequence[Range], encoder: Encoder) -> list[int]:
    """For the tokens of one response, given their places in its `whole` text."""
    prompt, response = example.prompt, example.responses[index]
    if isinstance(prompt, str):
        gaps = _gaps_in_transcript(whole, len(prompt)) if SPEAKER.match(prompt) else []
    else:
        gaps = _gaps_in_chat(prompt, response, example.tools, whole, encoder)  # type: ignore[arg-type]
    turns, turn = [], 0
    for start, end in offsets:
        while turn < len(gaps) and end > gaps[turn][1]:
            turn += 1
        is_in_gap = turn < len(gaps) and start >= gaps[turn][0]
        turns.append(NOT_SCORED if is_in_gap else turn)
    if turns[0] == NOT_SCORED:
        raise Skip("empty response")
    return turns if isinstance(response, str) else _without_muted(turns, response)


def _is_muted(message: Message) -> bool:
    """As OpenAI's and ms-swift's files mark a reply that is only context."""
    return message.get("weight") == 0 or message.get("loss") is False


def _without_muted(turns: list[int], response: list[Message]) -> list[int]:
    runs = groupby(response, lambda message: message["role"] == "assistant")
    is_muted = [any(map(_is_muted, run)) for is_assistant, run in runs if is_assistant]
    if is_muted[0]:
        raise Skip("the reply to be scored first has weight 0")
    renumbered = {old: new for new, old in enumerate(turn for turn, muted in enumerate(is_muted) if not muted)}
    return [renumbered.get(turn, NOT_SCORED) for turn in turns]


def _gaps_in_transcript(whole: str, start: int) -> list[Range]:
    """From each of the other speakers to the assistant's next words."""
    gaps = re.compile(rf"\n\n(Human|System):.*?({ASSISTANT}|\Z)", re.DOTALL).finditer(whole, start)
    return [(gap.start(), gap.end() + (not gap[2])) for gap in gaps]  # one that ends the text takes the EOS too


def _gaps_in_chat(
    prompt: list[Message], response: list[Message], tools: list | None, whole: str, encoder: Encoder
) -> list[Range]:
    """From the end of each of the assistant's turns to the end of the header of its next one.

    A template may write a turn differently once others follow it, so lengths of shorter conversations tell nothing.
    Instead the others' words are put between marks, and each assistant turn is looked for between two marks.
    """
    if all(turn["role"] == "assistant" for turn in response):
        return []
    asked = max((index for index, turn in enumerate(prompt) if turn["role"] != "assistant"), default=0)
    turns = [_marked(turn, index) for index, turn in enumerate([*prompt[asked:], *response])]

    opening = list(takewhile(lambda turn: turn["role"] != "assistant", prompt))

    def pieces(first: int, count: int, **options: bool) -> list[str]:
        shown = turns[first:count]
        parts = EDGE.split(encoder.render_chat([*(opening if first else prompt[:asked]), *shown], tools, **options))
        if parts[1::2] != EDGE.findall("".join(turn["content"] for turn in shown)):
            raise Skip(UNFOUND)
        return parts[::2]

    between = pieces(0, len(turns))
    if not whole.startswith("".join(between[:-1])):
        raise Skip(UNFOUND)
    edges: list[int] = []  # where each of the assistant's turns starts and ends
    offsets, count, n_marks, last_reply = [0, *accumulate(map(len, between))], 0, 0, 0
    for is_assistant, run in groupby(turns, lambda turn: turn["role"] == "assistant"):
        size = len(list(run))
        if is_assistant:
            text, offset = between[n_marks], offsets[n_marks]
            first, last_reply = last_reply if asked + count > WHOLE_TURNS else 0, count
            # The first is where the context ends, and the last turn runs to the end of the text.
            header = pieces(first, count, add_generation_prompt=True)[-1] if edges else ""
            start = len(commonprefix([text, header]))
            edges.append(offset + start)
            if count + size < len(turns):
                as_last, _ = encoder.split_off_stops(pieces(first, count + size)[-1].removesuffix(encoder.ending.after))
                edges.append(offset + _end_of_turn(text, start, len(commonprefix([text, as_last])), size, encoder))
        else:
            n_marks += 2 * size
        count += size
    return list(zip(edges[1::2], edges[2::2], strict=True))


def _marked(turn: Message, index: int) -> Message:
    """Inside any space, which a template may trim."""
    if turn["role"] == "assistant":
        return turn
    words, edge = turn["content"].strip(), f"{MARK}_EDGE_{index}_"
    return turn | {"content": turn["content"].replace(words, f"{edge}{words}{edge}", 1)}


def _end_of_turn(text: str, start: int, known_end: int, n_messages: int, encoder: Encoder) -> int:
    """After the stop token that closes it. Where the template writes none, after what is known to be the turn's."""
    stops = list(re.compile("|".join(map(re.escape, encoder.stops))).finditer(text, start))
    closing = next((stop for stop in stops[min(n_messages, len(stops)) - 1 :] if stop.end() >= known_end), None)
    if not closing and known_end <= start:
        raise Skip(UNFOUND)
    return closing.end() if closing else known_end
