"""A dataset's splits to what a run uses, still as text: its records, the hold-out, and each loss's examples.

Pairs to train on and prompts to sample from both come this way. Whatever is left out is counted in a `Report`.
"""

import json
import math
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain, combinations, islice, permutations

import numpy as np

from leandpo.checksums import stable_hash
from leandpo.data import layouts, values
from leandpo.data.conversations import CHAT_COLUMNS, Record, as_chat, check_turns, is_unmarked, runs_on, with_steps
from leandpo.data.layouts import MAX_RESPONSES, PROMPTS, TOO_MANY, Layout, find_layout
from leandpo.data.messages import SPEAKER, as_turns, check_no_media, is_blank
from leandpo.data.per_token import columns_for, read_token_columns
from leandpo.data.readers import ABOVE_HEADER, HEADER_HINT, MAX_ROW_CHARS, TOO_LARGE, UNNAMED, Rows
from leandpo.data.splits import OPTIONS_HINT, Split, Splits
from leandpo.data.tokenization import Encoder
from leandpo.data.values import Filtered, Place, Row, Skip, TooLong, number, plain_name, renamed
from leandpo.errors import UserError, printable, refuse_if
from leandpo.examples import DataKind

PAIR_SCORES = ("score_chosen", "score_rejected")  # a pair has these columns if it was made from scored responses
ALONE = "no other response to its prompt"
ONE_RESPONSE_HINT = ". Rows with one response suit loss=sft, or loss=kto if they have a label"
RUN_TOGETHER = "WARNING: its prompts run into their responses, as in Why?Because. Call that column question, "
RUN_TOGETHER += "or if they are meant to, set chat: false"
MOST_TOO_LONG = 0.5  # a length is expected to cost a dataset its longest rows, but not most of them
HEAD = 100  # rows that show a split's columns, since a row of JSON may leave out a column that the others have
ROWS_JUDGED, BARE_SHARE = 2000, 0.25  # well above the share of continuations that begin inside a word


@dataclass(frozen=True)
class Wanted:
    """What a run reads of its data."""

    kind: DataKind = "chosen"
    columns: tuple[str, ...] = ()
    token_columns: tuple[str, ...] = ()
    all_turns: bool = False
    max_responses: int | None = None
    whole_texts: bool = False  # a classifier is given all that the chat template writes, past the stop token too
    only_prompts: bool = False


class Report:
    """What became of a split's rows."""

    def __init__(self, name: str, remark: str = "") -> None:
        self.name, self.remark, self.n_rows = printable(name), remark, 0
        self.columns: dict[str, bool] = {}  # whether each is read
        self.counts: Counter[str] = Counter()
        self.first_places: dict[str, list[Place]] = defaultdict(list)
        self.lost: dict[Place, tuple[bool, str]] = {}  # each unusable row: whether it is only too long, and the cause
        self.last_used: Place | None = None

    def note(self, what: str, place: Place, count: int = 1) -> None:
        self.counts[what] += count
        self.first_places[what] = sorted({*self.first_places[what], place})[:6]  # pooled rows come out of order

    def skip(self, reason: Skip, place: Place) -> None:
        self.note(f"skipped, {reason.args[0]}", place)
        if not isinstance(reason, Filtered) and place != self.last_used:
            self.lost.setdefault(place, (isinstance(reason, TooLong), "".join(reason.args)))

    @contextmanager
    def at(self, place: Place) -> Iterator[None]:
        """Work on one row: a `Skip` is counted, and an error says where it is."""
        try:
            yield
        except Skip as reason:
            self.skip(reason, place)
        except UserError as error:
            raise UserError(f"{place}: {error}") from None

    def use(self, place: Place) -> None:
        """A row that gives some example is not lost. Its examples come one after the other."""
        self.last_used = place
        self.lost.pop(place, None)

    def check(self, max_skipped: float, advice: str = f"Mend them, or raise max_skipped. {OPTIONS_HINT}") -> None:
        """What remains of a dataset that loses many rows is not the data that the user meant."""
        for of_length, share in [(False, max_skipped), (True, max(max_skipped, MOST_TOO_LONG))]:
            causes = {place: cause for place, (is_long, cause) in self.lost.items() if is_long == of_length}
            if causes and len(causes) / self.n_rows > share:
                [(cause, count)] = Counter(causes.values()).most_common(1)
                first = min(place for place in causes if causes[place] == cause)
                raise UserError(
                    f"{self.name}: {len(causes):,} of {self.n_rows:,} rows are unusable, which is over {share:.0%}. "
                    f"{count:,} of them, such as {first}: {cause}. {advice}"
                )

    def nothing_usable(self, what: str) -> UserError:
        reasons = "; ".join(self.notes()) or "all are held out"
        return UserError(f"{self.name}: no usable {what}. {reasons}{ONE_RESPONSE_HINT if ALONE in reasons else ''}")

    def notes(self) -> list[str]:
        lines = []
        for what, count in sorted(self.counts.items()):
            places = self.first_places[what]
            rows = [str(place.row) if place.file == self.name else f"{place.file}:{place.row}" for place in places[:5]]
            lines.append(f"{count:,} {what}: row{'s' * (len(rows) > 1)} {', '.join(rows)}{', ...' * (len(places) > 5)}")
        return list(map(printable, lines))

    def describe(self, outcome: str, unread: str = "ignored") -> str:
        read = ", ".join(name for name, is_read in self.columns.items() if is_read)
        others = ", ".join(name for name, is_read in self.columns.items() if not is_read)
        columns = f"columns: {read}" + (f" ({unread}: {others})" if others else "")
        lines = [f"{self.name}: {self.n_rows:,} rows read, {outcome}", self.remark, columns, *self.notes()]
        return "\n  ".join(printable(line) for line in lines if line)


def prompt_id(record: Record) -> int:
    """A hash of the prompt's words, which is the same for a transcript and for its messages."""
    prompt = record.prompt or record.best.text  # texts with no prompt must not all share a hash
    words = " ".join(turn["content"] for turn in as_turns(prompt, "user"))
    return stable_hash(" ".join(SPEAKER.sub(" ", words).split()))


def prompt_key(*parts: object) -> int:
    """Of all that a model is shown: the text, the tools and the template's arguments."""
    return stable_hash(json.dumps(parts, sort_keys=True, default=str))


class Reading:
    """One pass over a split. It notes each record's prompt, and keeps the records that a `share` may hold out."""

    def __init__(self, split: Split, wanted: Wanted, share: float) -> None:
        self.split, self.wanted, self.share = split, wanted, share
        table = layouts.BEST_FIRST if split.source.best_first else layouts.LAYOUTS
        self.table = layouts.WITHOUT_RESPONSES if wanted.only_prompts else table
        self.report, self.kept = Report(split.name, split.remark), list[Record]()
        self.ids, self.files, self.rows = array("q"), list[str](), array("q")
        self.sound_ids = array("q")  # of the records that every loss could use, whatever the tokenizer
        self.trained = self.held = np.array([], np.int64)  # the ids on each side, once `hold_out` has decided

    def __iter__(self) -> Iterator[Record]:
        lowest_sound = 2**63
        for record in self.records():
            self.ids.append(record.id)
            self.files.append(record.place.file)
            self.rows.append(record.place.row)
            if record.id < self.share * 2**63 or (self.share and record.id <= lowest_sound):
                self.kept.append(record)
            if len(set(map(str, record.texts))) == len(record.texts) and not any(map(is_blank, record.texts)):
                self.sound_ids.append(record.id)
                lowest_sound = min(record.id, lowest_sound)
            yield record

    def named_rows(self) -> Rows:
        """Those that are within the limits, with their columns under plain names."""
        for place, row in self.split.rows():
            self.report.n_rows += 1
            with self.report.at(place):
                if row is ABOVE_HEADER:
                    raise Filtered("above the header")
                if (is_deep := values.is_too_deep(row)) or len(str(row)) > MAX_ROW_CHARS:
                    refuse_if(not self.split.from_hub, values.TOO_DEEP if is_deep else TOO_LARGE)
                    raise Skip("too large")  # nobody can edit the hub's row
                yield place, {plain_name(column): value for column, value in row.items()}

    def records(self) -> Iterator[Record]:
        source, wanted, rows = self.split.source, self.wanted, self.named_rows()
        head = list(islice(rows, HEAD))
        if not any(row for _, row in head):
            raise UserError(f"{self.split.name} has no rows")
        header = {column for _, row in head for column in row} - {UNNAMED}
        try:
            layout_for = cache(partial(self.layout_for, *self.usual_layout([row for _, row in head])))
        except UserError as error:
            raise UserError(f"{self.report.name}: {error}. {OPTIONS_HINT}") from None
        for place, given in chain(head, rows):
            with self.report.at(place):
                if all(isinstance(given.get(name), str) and plain_name(given[name]) == name for name in header):
                    raise Filtered("repeats the header")
                check_no_media(row := renamed(given, source.columns) if source.columns else given)
                layout, numbers = layout_for(tuple(row))
                record = layout.read(row)
                if reform := as_chat if source.chat else self.split.reform:
                    record = reform(record)
                check_turns(record, wanted.all_turns)
                for name in wanted.token_columns:
                    read_token_columns(row, record, name, layout.of_responses)
                record.columns = {column: number(row, plain_name(column)) for column in numbers}
                record.id, record.place, record.row = prompt_id(record), place, given | row
                yield record

    def usual_layout(self, head: list[Row]) -> tuple[Layout, list[str]]:
        """For the columns of all the first rows together, which it returns too."""
        source, found = self.split.source, dict.fromkeys(column for row in head for column in row)
        listed = ", ".join(f"{column:.30}" for column in list(found)[:20])
        columns = list(renamed(found, source.columns))
        self.report.columns = dict.fromkeys([*columns, *values.unread_fields(head, source.columns)], False)
        if self.table is layouts.BEST_FIRST:
            layouts.check_best_first(columns)
        if not (layout := find_layout(columns, self.table)):
            header_hint = f" {HEADER_HINT}." if re.search(r"(?i)\.[ct]sv", self.split.name) else ""
            raise UserError(
                f"no known layout has the columns {listed}.{header_hint} Map other names, or fields such as info.post, "
                "with columns: {prompt: ..., chosen: ..., rejected: ...}"
            )
        if absent := [name for name in self.wanted.columns if plain_name(name) not in (*columns, *PAIR_SCORES)]:
            raise UserError(f"the loss reads the column {absent[0]}, but the columns are {listed}")
        return layout, columns

    def layout_for(self, usual: Layout, usual_columns: list[str], own: tuple[str, ...]) -> tuple[Layout, list[str]]:
        """A row is read by its own columns. But a chat stays one without its system text, and half a pair is a pair.

        Also returns the columns that the row has to have for the loss.
        """
        implied = [*CHAT_COLUMNS, *(["chosen", "rejected"] if {"chosen", "rejected"} & set(own) else [])]
        layout = find_layout({*own, *(set(implied) & set(usual_columns))}, self.table, usual.prompt) or usual
        known = [*own, *usual_columns]
        numbers = [name for name in self.wanted.columns if name in known or name not in PAIR_SCORES]
        used = [*layout.used, *map(plain_name, numbers)]
        used += columns_for(self.wanted.token_columns, layout.of_responses, known)
        self.report.columns |= {name: name in used or self.report.columns.get(name, False) for name in known}
        return layout, numbers

    def finish(self) -> "Reading":
        for _ in self:
            pass
        self.report.check(self.split.source.max_skipped)
        return self

    def side(self, held_out: bool) -> list[Record]:
        ids = set((self.held if held_out else self.trained).tolist())
        return [record for record in self.kept if record.id in ids]

    def note_prompts(self, ids: np.ndarray, what: str) -> None:
        for index in np.flatnonzero(np.isin(self.ids, ids)):
            self.report.note(what, Place(self.files[index], self.rows[index]))


def read_whole(split: Split, only_prompts: bool = False) -> Reading:
    """All of a split, in memory, for its prompts. Where its responses cannot be read, they are a reward function's."""
    reading = Reading(split, Wanted(only_prompts=only_prompts), share=1)
    try:
        if not reading.finish().kept:
            raise reading.report.nothing_usable("row")
    except UserError as error:  # such as no response, an answer that is 1.5, or a label that is "B"
        columns = reading.report.columns.keys()
        if only_prompts or not columns & PROMPTS or columns >= {"chosen", "rejected"}:
            raise
        reading = read_whole(split, only_prompts=True)
        if (columns & layouts.known_columns()) - {*PROMPTS, *CHAT_COLUMNS}:
            remarks = [split.remark, f"Only the prompts of this split are read: {error}"]
            reading.report.remark = ". ".join(filter(None, remarks))
    return reading


def hold_out(datasets: Sequence[Sequence[Reading]]) -> list[Reading]:
    """Decide each prompt's side, once all splits are read. Returns their readings as one list.

    Without a test split, the ids below a limit are held out, and so the same for every loss, tokenizer and order.
    """
    for train, *tests in datasets:
        own, share = np.unique(train.ids), train.split.source.holdout
        for test in tests:
            test.held = np.setdiff1d(test.ids, own)
            test.note_prompts(own, "left out of evaluation, as the training split has the same prompt")
        if share and len(own) and not tests:
            ids = train.sound_ids or train.ids  # a small file still has one on each side, a sound one if it can
            limit = min(max(int(share * 2**63), min(ids) + 1), max(ids))
            train.held = own if share == 1 else own[own < limit]
        train.trained = np.setdiff1d(own, train.held)
    readings = list(chain(*datasets))
    held = np.concatenate([reading.held for reading in readings])
    for train, *_ in datasets:
        train.note_prompts(np.intersect1d(train.trained, held), "skipped, another dataset holds out its prompt")
        train.trained = np.setdiff1d(train.trained, held)
    return readings


def with_template(splits: Splits, encoder: Encoder) -> Splits:
    """Where `chat` is not given, a dataset of bare questions goes through the model's own chat template.

    The start of its training split decides for both splits. A text that has markers of its own stays as it is.
    """
    train, markers = splits[0], encoder.template.markers
    if train.reform or train.source.chat is not None:
        return splits
    start = replace(train, source=replace(train.source, max_skipped=1), rows=lambda: islice(train.rows(), ROWS_JUDGED))
    try:
        plain = [record for record in read_whole(start).kept if is_unmarked(record.prompt, markers)]
    except UserError:  # whoever reads all the rows will say where
        plain = []
    # A model without a template may well be meant to continue a prompt that has no response.
    judged = [record for record in plain if encoder.template.is_the_models or any(record.texts)]
    is_bare = sum(map(runs_on, judged)) > BARE_SHARE * len(plain)
    if not encoder.template.is_the_models:
        return [replace(split, remark=RUN_TOGETHER) for split in splits] if is_bare else splits
    remark = "Its plain texts get no chat template (chat: true gives them the model's)" if plain else ""
    if is_bare:
        remark = "Its bare prompts go through the model's chat template (chat: false keeps them)"
    return [replace(split, reform=partial(_reformed, markers, is_bare), remark=remark) for split in splits]


def _reformed(markers: Collection[str], is_bare: bool, record: Record) -> Record:
    if not is_unmarked(record.prompt, markers):
        return record
    if not is_bare and str(record.prompt).endswith(tuple("?？.。!！")) and runs_on(record):
        raise Skip("a bare question among plain texts (set chat: true or chat: false)")
    return as_chat(record) if is_bare else record


def pool_scores(records: Iterable[Record], kind: DataKind, report: Report) -> Iterator[Record]:
    """Compare the scored rows that share a prompt, wherever they are in the split. Other rows pass through."""
    pools: dict[int, list[Record]] = defaultdict(list)
    for record in records:
        if record.competes and (kind == "chosen" or len(record.responses) == 1):
            pools[prompt_key(record.prompt, record.tools, record.template_arguments)].append(record)
        else:
            yield record
    for pool in pools.values():
        pool.sort(key=lambda record: -record.best.score)
        if kind == "chosen" or len(pool) == 1:
            yield pool[0]
            for record in pool[1:]:
                report.note("skipped, not the prompt's top-scored response", record.place)
        elif len(pool) > MAX_RESPONSES:
            for record in pool:
                report.skip(Skip(TOO_MANY), record.place)
        else:
            for group in [pool] if kind == "list" else combinations(pool, 2):
                yield replace(group[0], responses=[record.best for record in group])


def select(record: Record, kind: DataKind, report: Report) -> Iterator[Record]:
    """One record per example, holding only that example's responses, from best to worst."""
    responses, place = record.responses, record.place
    if kind == "chosen" and record.label is False:
        return report.note("skipped, labelled undesirable", place)
    if kind == "list" and record.has_scores and len(responses) > 2:
        yield from whole_list(record, report)
        return
    if kind == "chosen" or (kind == "unpaired" and record.label is not None):
        groups = [[record.best]]
    elif len(responses) == 1:
        return report.skip(Skip(ALONE, ONE_RESPONSE_HINT), place)
    else:
        if record.pairs is None:
            groups = [[better, worse] for better, worse in permutations(responses, 2) if better.score > worse.score]
            n_ties = math.comb(len(responses), 2) - len(groups)
        else:
            groups = [[responses[better], responses[worse]] for better, worse in record.pairs]
            n_ties = 0 if groups else 1  # the dataset's own filter has taken them all
        if n_ties:
            report.note("skipped, tied or too close", place, n_ties)
    for group in groups:
        example = with_steps(replace(record, responses=group))
        if any(is_blank(response.text) for response in group):
            report.skip(Skip("empty response"), place)
        elif len(group) == 2 and (group[0].text, group[0].cut) == (group[1].text, group[1].cut):
            report.skip(Skip("identical"), place)
        elif kind == "unpaired":
            for response, label in zip(example.responses, [record.label is not False, False], strict=False):
                yield replace(example, responses=[response], columns=record.columns | {"label": float(label)})
        else:
            if len(group) == 2 and record.has_scores:
                example.columns = dict(zip(PAIR_SCORES, (group[0].score, group[1].score), strict=True)) | record.columns
            yield example


def whole_list(record: Record, report: Report) -> Iterator[Record]:
    """If anything in it is better than anything else."""
    kept = [response for response in record.responses if not is_blank(response.text)]
    if n_empty := len(record.responses) - len(kept):
        report.note("empty responses left out of their lists", record.place, n_empty)
    if len(kept) < 2:
        report.skip(Skip(ALONE), record.place)
    elif len({response.score for response in kept}) == 1:
        report.note("skipped, all responses tied", record.place)
    else:
        yield replace(record, responses=sorted(kept, key=lambda response: -response.score))
