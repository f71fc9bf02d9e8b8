"""Prompts that come bare: without the markers of a chat, or without any response."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice

from leandpo.data.columns import Renaming
from leandpo.data.conversations import CHAT_COLUMNS, Record, as_chat, repeats_its_prompt
from leandpo.data.layouts import PROMPTS, RESPONSES, find_layout, known_columns
from leandpo.data.messages import Text, text
from leandpo.data.records import Report, Split, Splits, named_rows, read_records
from leandpo.data.rows import Place, Row, plain_name
from leandpo.data.tokenization import Encoder
from leandpo.data.values import Skip, optional
from leandpo.errors import UserError

ROWS_JUDGED = 2000
BARE_SHARE = 0.25  # well above the share of continuations that begin inside a word
MARKERS = re.compile(
    r"<[|｜]\S+[|｜]>|\[/INST\]|<start_of_turn>|\n\nHuman:"  # any model's, anywhere
    r"|(\n|### ?)(Assistant|ASSISTANT|Response|Answer|A):\s*$"  # the header of a reply
)
SEPARATORS = (":", "：", "=", ">", "→")  # at a prompt's end, as in "TL;DR:" and "2 + 2 ="


def with_template(datasets: Sequence[Splits], encoder: Encoder) -> list[Splits]:
    """Where `chat` is not given, a dataset of bare questions goes through the model's own chat template.

    The start of its training split decides for both splits. A text that has markers of its own stays as it is.
    """
    decided = []
    for train, test in datasets:
        if train.source.chat is None and encoder.has_own_template:
            plain = [record for record in _first_records(train) if is_unmarked(record.prompt, encoder)]
            if is_bare := sum(map(_runs_on, plain)) > BARE_SHARE * len(plain):
                print(f"{train.name}: its bare prompts go through the model's chat template (chat: false keeps them)")
            elif plain:
                print(f"{train.name}: its plain texts get no chat template (chat: true gives them the model's)")
            reform = partial(_reformed, encoder=encoder, is_bare=is_bare)
            train, test = replace(train, reform=reform), test and replace(test, reform=reform)
        decided.append((train, test))
    return decided


def _first_records(split: Split) -> list[Record]:
    start = replace(split, rows=lambda: islice(split.rows(), ROWS_JUDGED))
    for read in (with_responses, as_bare_prompts):
        with suppress(UserError):  # whoever reads all the rows will say where
            return [record for _, record in read_records(read(start) or start, [], Report(""))]
    return []


def is_unmarked(prompt: Text, encoder: Encoder) -> bool:
    if not (prompt and isinstance(prompt, str)):
        return False
    return not MARKERS.search(prompt) and not any(marker in prompt for marker in encoder.markers)


def _runs_on(record: Record) -> bool:
    """Whether nothing would stand between a plain prompt and an answer: one of its own, or one yet to be sampled."""
    end, answers = str(record.prompt)[-1], [str(response) for response in record.responses if response] or ["?"]
    is_apart = end.isspace() or end in SEPARATORS or repeats_its_prompt(record)
    return not is_apart and any(re.match(r"[^\s,.;]", answer) for answer in answers)


def _reformed(record: Record, encoder: Encoder, is_bare: bool) -> Record:
    if not is_unmarked(record.prompt, encoder):
        return record
    if not is_bare and str(record.prompt).endswith(tuple("?？.。!！")) and _runs_on(record):
        raise Skip("a bare question among plain texts (set chat: true or chat: false)")
    return as_chat(record) if is_bare else record


def with_responses(split: Split) -> Split:
    """The split itself, if it has responses. Prompts alone are no layout, so their rows get an empty response."""
    head, renaming = _head(split)
    others = [name for name in renaming.columns if name not in ("messages", "conversations")]
    has_responses = find_layout(others if _ends_unanswered(head, renaming) else renaming.columns, chat=False)
    return split if has_responses else as_bare_prompts(split) or split


def as_bare_prompts(split: Split) -> Split | None:
    """Without the columns that could be taken for a response or its score. None without prompts, and for pairs."""
    head, renaming = _head(split)
    asking = [name for name in PROMPTS if name in renaming.columns]
    if not asking or {"chosen", "rejected"} <= set(renaming.columns):
        return None
    unread = known_columns() - {*PROMPTS, *CHAT_COLUMNS}
    columns = {plain_name(new): old for new, old in split.source.columns.items()} | dict.fromkeys(unread)
    if asking[0] in RESPONSES and not _ends_unanswered(head, renaming):  # a conversation that ends with its response
        return replace(split, source=replace(split.source, columns=columns))
    columns.pop("completion", None)

    def rows() -> Iterator[tuple[Place, Row]]:
        for place, row in split.rows():
            is_header = all(isinstance(cell, str) and plain_name(cell) == plain_name(key) for key, cell in row.items())
            yield place, row and row | {"completion": "completion" if is_header else ""}

    return replace(split, source=replace(split.source, columns=columns, best_first=False), rows=rows)


def _head(split: Split) -> tuple[list[Row], Renaming]:
    head = [row for _, row in islice(named_rows(split, Report("")), 100)]
    return head, Renaming(split.source.columns, list(dict.fromkeys(column for row in head for column in row)))


def _ends_unanswered(head: list[Row], renaming: Renaming) -> bool:
    """Whether the prompt column holds conversations, none of which ends with the assistant's turn."""
    asking = [name for name in PROMPTS if name in renaming.columns]
    if not asking or asking[0] not in RESPONSES:
        return False
    try:
        conversations = [text(row, asking[0]) for row in map(renaming.apply, head) if optional(row, asking[0])]
    except (Skip, UserError):  # reading the rows will say where
        return False
    return all(isinstance(turns, list) and turns[-1:] and turns[-1]["role"] != "assistant" for turns in conversations)
