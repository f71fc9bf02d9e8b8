"""One split of a dataset to what a loss trains on, still as text. Whatever is left out is counted in a `Report`."""

import hashlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import chain, combinations, islice
from typing import Any

from leandpo.data.columns import Renaming
from leandpo.data.conversations import CHAT_COLUMNS, Record, check_turns, with_steps
from leandpo.data.extras import NO_EXTRAS, Extras
from leandpo.data.layouts import MAX_RESPONSES, TOO_MANY, find_layout, prompt_column, response_columns, scored
from leandpo.data.messages import is_blank
from leandpo.data.readers import ABOVE_HEADER, HEADER_HINT, UNNAMED
from leandpo.data.rows import MAX_ROW_CHARS, TOO_LARGE, Place, Row, check_depth, plain_name
from leandpo.data.token_columns import columns_for, read_token_columns
from leandpo.data.values import Filtered, Skip, TooLong, check_no_media, number, structured, word
from leandpo.errors import UserError, printable
from leandpo.examples import DataKind

OPTIONS_HINT = "Options go in the config: datasets=[mine] '+sources.mine={path: ..., OPTION: ...}'"
PAIR_SCORES = ("score_chosen", "score_rejected")  # a pair has these columns if it was made from scored responses
ALONE = "no other response to its prompt"
ONE_RESPONSE_HINT = ". Rows with one response suit loss=sft, or loss=kto if they have a label"
MOST_TOO_LONG = 0.5  # a length is expected to cost a dataset its longest rows, but not most of them

Records = Iterable[tuple[Place, Record]]


@dataclass
class DataSource:
    """How to read one dataset: an entry of `sources` in the config, where each option is described."""

    path: str | None = None
    loader: str | None = None
    config: str | None = None
    data_dir: str | None = None
    revision: str | None = None
    split: str = "train"
    test_split: str | None = "auto"
    holdout: float = 0.05
    columns: dict[str, Any] = field(default_factory=dict)
    header: list[str] | None = None
    chat: bool | None = None
    keep_prompt_start: bool = False
    best_first: bool = False
    max_skipped: float = 0.1


@dataclass
class Split:
    """The training or the test rows of one dataset, not read yet."""

    name: str
    source: DataSource
    content: object  # changes whenever the rows do: file hashes, or the hub's revision
    rows: Callable[[], Iterable[tuple[Place, Row]]]
    from_hub: bool = False
    reform: Callable[[Record], Record] = lambda record: record  # what the model's template makes of plain text

    def __post_init__(self) -> None:
        self.name = printable(self.name)


Splits = tuple[Split, Split | None]  # a dataset's training split, and its test split if it has one


class Report:
    """What became of a split's rows."""

    def __init__(self, name: str) -> None:
        self.name, self.columns, self.n_rows = name, "", 0
        self.counts: Counter[str] = Counter()
        self.first_places: dict[str, list[Place]] = defaultdict(list)
        self.lost: dict[Place, tuple[bool, str]] = {}  # each unusable row: whether it is only too long, and the cause

    def note(self, what: str, place: Place, count: int = 1) -> None:
        self.counts[what] += count
        self.first_places[what] = sorted({*self.first_places[what], place})[:6]  # pooled rows come out of order

    def skip(self, reason: Skip | str, place: Place, detail: str = "") -> None:
        self.note(f"skipped, {reason}", place)
        if not isinstance(reason, Filtered):
            self.lost.setdefault(place, (isinstance(reason, TooLong), f"{reason}{detail}"))

    def check(self, max_skipped: float) -> None:
        """What remains of a dataset that loses many rows is not the data that the user meant."""
        for of_length, share in [(False, max_skipped), (True, max(max_skipped, MOST_TOO_LONG))]:
            causes = {place: cause for place, (is_long, cause) in self.lost.items() if is_long == of_length}
            if self.n_rows and len(causes) / self.n_rows > share:
                [(cause, count)] = Counter(causes.values()).most_common(1)
                first = min(place for place in causes if causes[place] == cause)
                raise UserError(
                    f"{self.name}: {len(causes):,} of {self.n_rows:,} rows are unusable, which is over {share:.0%}. "
                    f"{count:,} of them, such as {first}: {cause}. Mend them, or raise max_skipped. {OPTIONS_HINT}"
                )

    def nothing_usable(self) -> UserError:
        reasons = "; ".join(self.notes()) or "all are held out"
        return UserError(f"{self.name}: no usable training example. {reasons}{ONE_RESPONSE_HINT * (ALONE in reasons)}")

    def notes(self) -> list[str]:
        lines = []
        for what, count in sorted(self.counts.items()):
            places = self.first_places[what]
            rows = [str(place.row) if place.file == self.name else f"{place.file}:{place.row}" for place in places[:5]]
            lines.append(f"{count:,} {what}: row{'s' * (len(rows) > 1)} {', '.join(rows)}{', ...' * (len(places) > 5)}")
        return list(map(printable, lines))


def read_records(split: Split, extra_columns: Sequence[str], report: Report, extras: Extras = NO_EXTRAS) -> Records:
    rows = named_rows(split, report)
    head = list(islice(rows, 100))  # a row of JSON may leave out a column that the others have
    found = list(dict.fromkeys(column for _, row in head for column in row))
    if not found:
        raise UserError(f"{split.name} has no rows")
    renaming = Renaming(split.source.columns, found)
    try:
        usual = layout_of(split.source, head, found, renaming, extra_columns)
    except UserError as error:
        raise UserError(f"{split.name}: {error}") from None
    usual_prompt = prompt_column([*renaming.columns, *["scores"] * split.source.best_first])
    is_used = dict.fromkeys([*renaming.columns, *renaming.unread_fields(head[0][1])], False)

    @cache
    def reading(own: tuple[str, ...]) -> tuple[Callable[[Row], Record], list[str], list[str]]:
        """A row is read by its own columns. But a chat stays one without its system text, and half a pair is a pair."""
        implied = [*CHAT_COLUMNS, *(["chosen", "rejected"] if {"chosen", "rejected"} & set(own) else [])]
        columns = list(dict.fromkeys([*own, *(name for name in implied if name in renaming.columns)]))
        layout = None if split.source.best_first else find_layout(columns, bool(split.source.chat), usual_prompt)
        (to_record, used), columns = (layout, columns) if layout else (usual, renaming.columns)
        known = [*own, *renaming.columns]
        numbers = [name for name in extra_columns if name in known or name not in PAIR_SCORES]
        of_responses = response_columns(columns) if extras.token_columns else []
        used = [*used, *map(plain_name, numbers), *columns_for(extras.token_columns, of_responses, known)]
        is_used.update({name: name in used or is_used.get(name, False) for name in known})
        read, ignored = (", ".join(name for name in is_used if is_used[name] == wanted) for wanted in (True, False))
        report.columns = printable(read + (f" (ignored: {ignored})" if ignored else ""))
        return to_record, numbers, of_responses

    header = [name for name in found if name != UNNAMED]
    for place, row in chain(head, rows):
        try:
            if all(isinstance(row.get(name), str) and plain_name(row[name]) == name for name in header):
                raise Filtered("repeats the header")
            check_no_media(row := renaming.apply(row))
            to_record, numbers, of_responses = reading(tuple(row))
            record = split.reform(to_record(row))
            check_turns(record, extras.all_turns)
            if extras.token_columns:
                record.token_columns = read_token_columns(row, record, extras.token_columns, of_responses)
            record.columns = {column: number(row, plain_name(column)) for column in numbers}
        except Skip as reason:
            lacks = ", ".join(name for name in [*usual[1], *map(plain_name, extra_columns)] if not word(row, name))
            detail = f" (it has {', '.join(row):.200}, with nothing in {lacks})" if lacks else ""
            report.skip(reason, place, detail if str(reason) == "missing value" else "")
        except UserError as error:
            raise UserError(f"{place}: {error}") from None
        else:
            yield place, record


def named_rows(split: Split, report: Report) -> Iterator[tuple[Place, Row]]:
    """The rows of data that are within the limits, with their columns under plain names."""
    for place, row in split.rows():
        report.n_rows += 1
        if row is ABOVE_HEADER:
            report.note("skipped, above the header", place)
            continue
        try:
            check_depth(row)
            if len(str(row)) > MAX_ROW_CHARS:
                raise UserError(TOO_LARGE)
        except UserError as error:
            if not split.from_hub:
                raise UserError(f"{place}: {error}") from None
            report.skip("too large", place)  # nobody can edit the hub's row
        else:
            yield place, {plain_name(column): value for column, value in row.items()}


def layout_of(
    source: DataSource, head: list[tuple[Place, Row]], found: list[str], renaming: Renaming, extra: Sequence[str]
) -> tuple[Callable[[Row], Record], list[str]]:
    """For the columns of all the first rows together: the function that makes records, and those that it reads."""
    listed = ", ".join(f"{column:.30}" for column in found[:20])
    for wanted in renaming.sources:
        if wanted.column not in found:
            raise UserError(f"the config maps the column {wanted.column}, but the columns are {listed}")
        if not any(wanted.is_in(row) for _, row in head):
            held = next(row[wanted.column] for _, row in head if wanted.column in row)
            path = ".".join([wanted.column, *wanted.keys])
            raise UserError(f"the config maps the field {path}, but {wanted.column} holds {held!r:.120}")
    try:
        layout = (in_order if source.best_first else find_layout)(renaming.columns, bool(source.chat))
    except UserError as error:
        raise UserError(f"{error}. {OPTIONS_HINT}") from None
    if layout is None:
        header_hint = f" {HEADER_HINT}." if re.search(r"\.[ct]sv", head[0][0].file.lower()) else ""
        raise UserError(
            f"no known layout has the columns {listed}.{header_hint} Map other names, or fields such as info.post, "
            f"with columns: {{prompt: ..., chosen: ..., rejected: ...}}. {OPTIONS_HINT}"
        )
    for column in extra:
        if plain_name(column) not in (*renaming.columns, *PAIR_SCORES):
            raise UserError(f"the loss reads the column {column}, but the columns are {listed}")
    return layout


def in_order(columns: Sequence[str], chat: bool) -> tuple[Callable[[Row], Record], list[str]] | None:
    """For lists that come best first, without scores. The last response scores 0, the one before it 1, and so on."""
    column = next((name for name in ("responses", "completions") if name in columns), None)
    layout = find_layout([*columns, "scores"], chat)
    if not (column and layout) or "scores" in columns:
        raise UserError("best_first needs a responses column, and no scores column")
    to_record, used = layout
    if "scores" not in used:
        raise UserError(
            f"best_first reads {column}, but {', '.join(used)} are a layout too. "
            "Drop its responses with columns: {NAME: null}"
        )
    used.remove("scores")
    return lambda row: to_record(row | {"scores": list(range(len(structured(row, column))))[::-1]}), used


def stable_hash(value: object) -> int:
    return int.from_bytes(hashlib.blake2b(ascii(value).encode(), digest_size=8).digest()) >> 1


def prompt_key(*parts: object) -> int:
    """Of all that a model is shown: the text, the tools and the template's arguments."""
    return stable_hash(json.dumps(parts, sort_keys=True, default=str))


def pool_scores(records: Records, kind: DataKind, report: Report) -> Records:
    """Compare the scored rows that share a prompt, wherever they are in the split. Other rows pass through."""
    pools: dict[int, list[tuple[Place, Record]]] = defaultdict(list)
    for place, record in records:
        if record.score is None or (kind != "chosen" and len(record.responses) > 1):
            yield place, record
        else:
            pools[prompt_key(record.prompt, record.tools, record.template_arguments)].append((place, record))
    for pool in pools.values():
        pool.sort(key=lambda item: -(item[1].score or 0))
        if kind == "chosen":
            yield pool[0]
            for place, _ in pool[1:]:
                report.note("skipped, not the prompt's top-scored response", place)
        elif len(pool) == 1:
            report.skip(ALONE, pool[0][0])
        elif len(pool) > MAX_RESPONSES:
            for place, _ in pool:
                report.skip(TOO_MANY, place)
        else:
            for group in [pool] if kind == "list" else combinations(pool, 2):
                yield group[0][0], together([record for _, record in group])


def together(rows: Sequence[Record]) -> Record:
    """Rows of one scored response each as one record, which has the first row's columns."""
    responses, cut = [row.responses[0] for row in rows], [row.cut[0] for row in rows]
    token_columns = [given for row in rows for given in row.token_columns]
    pooled = replace(rows[0], responses=responses, cut=cut, token_columns=token_columns)
    return scored(pooled, [row.score or 0.0 for row in rows])


def select(record: Record, kind: DataKind, place: Place, report: Report) -> Iterator[Record]:
    """One record per example, holding only that example's responses, in order."""
    if kind == "chosen" and record.label is False:
        report.note("skipped, labelled undesirable", place)
        return
    if kind == "list" and record.scores and len(record.responses) > 2:
        yield from whole_list(record, place, report)
        return
    if kind == "chosen" or (kind == "unpaired" and record.label is not None):
        groups: Sequence[Sequence[int]] = [[record.sft_target]]
    else:
        groups = record.pairs
        if record.ties:
            report.note("skipped, tied or too close", place, record.ties)
        elif not groups:
            report.skip(ALONE, place, ONE_RESPONSE_HINT)
    for group in groups:
        example = record.only(group)
        responses = example.responses
        if any(map(is_blank, responses)):
            report.skip("empty response", place)
        elif len(responses) == 2 and responses[0] == responses[1] and example.cut[0] == example.cut[1]:
            report.skip("identical", place)
        elif kind == "unpaired":
            labels = [record.label] if len(responses) == 1 else [True, False]
            for index, label in enumerate(labels):
                yield with_steps(replace(example.only([index]), columns=record.columns | {"label": float(bool(label))}))
        else:
            if len(responses) == 2:
                example.columns = dict(zip(PAIR_SCORES, example.scores or [], strict=False)) | record.columns
                example.scores = example.scores or [1.0, 0.0]  # as a list of two
            yield with_steps(example)


def whole_list(record: Record, place: Place, report: Report) -> Iterator[Record]:
    """From best to worst, if anything in it is better than anything else."""
    scores = record.scores or []
    kept = [index for index, response in enumerate(record.responses) if not is_blank(response)]
    if len(kept) < len(scores):
        report.note("empty responses left out of their lists", place, len(scores) - len(kept))
    if len(kept) < 2:
        report.skip(ALONE, place)
    elif len({scores[index] for index in kept}) == 1:
        report.note("skipped, all responses tied", place)
    else:
        yield record.only(sorted(kept, key=lambda index: -scores[index]))
