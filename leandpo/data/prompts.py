"""A dataset's distinct prompts, still as text, so that models with different tokenizers can answer the same ones."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from leandpo.data.bare_prompts import as_bare_prompts, with_responses
from leandpo.data.columns import Renaming
from leandpo.data.conversations import Record, as_chat
from leandpo.data.hold_out import prompt_hash, read_side
from leandpo.data.messages import ASSISTANT, Message, Text, transcript
from leandpo.data.records import Records, Report, Split, Splits, pool_scores, prompt_key, select, stable_hash
from leandpo.data.rows import Place, Row, plain_name
from leandpo.data.values import Skip
from leandpo.errors import UserError

HELD_OUT, TRAINED = "held_out.jsonl", "trained_ids.npy"


@dataclass(frozen=True)
class Prompt:
    id: int  # a hash of its words
    text: Text
    chosen: str | None  # the response that SFT would train on, if the data has one
    tools: list[Any] | None = None
    keep_start: bool = False
    template_arguments: dict[str, Any] = field(default_factory=dict)
    row: Row = field(default_factory=dict, compare=False, repr=False)  # the data's columns, for a reward function

    @property
    def key(self) -> int:
        """Tells prompts apart. Several may share an `id`, which only decides the side of the hold-out."""
        return prompt_key(self.text or self.id, self.tools, self.template_arguments)

    def followed_by(self, response: str) -> str:
        """As one plain text."""
        return self.text + response if isinstance(self.text, str) else f"{transcript(self.text)}{ASSISTANT} {response}"

    def messages(self) -> list[Message]:
        try:
            turns = as_chat(Record(self.text, [" reply"])).prompt
        except Skip:  # such as an empty prompt
            turns = self.text
        return [{"role": "user", "content": turns}] if isinstance(turns, str) else turns


def read_prompts(datasets: Sequence[Splits], held_out: bool, seed: int = 0) -> list[Prompt]:
    """The training or the held-out prompts, shuffled. With seed 0 it is the order in which training evaluates them."""
    return in_order(distinct_prompts(datasets, held_out), seed)


def distinct_prompts(datasets: Sequence[Splits], held_out: bool) -> dict[int, Prompt]:
    """By key, in the order of the files. Each has its row: of several, the first with a response, or the last.

    A training split that is given as its own test split is on both sides, whole.
    """
    prompts: dict[int, Prompt] = {}
    for train, test in datasets:
        split = test if test and held_out else train
        of_training = _read_with_rows(train, True, held_out=False)[0] if split.rows is not train.rows else []
        trained = {prompt_hash(record) for _, record in of_training}
        records, report, rows = _read_with_rows(split, test is not None, held_out, trained)
        seen = dict.fromkeys(prompts)
        for place, record in records:
            if (key := _prompt_of(record, None).key) in seen:
                report.note("with the prompt of an earlier row, which is asked once", place)
            seen[key] = None
        side = "held-out" if held_out else "training"
        columns = report.columns.replace("(ignored:", "(only for a reward function:")
        if not any("completion" in map(plain_name, row) for row in rows.values()):  # bare prompts get an empty one
            columns = re.sub("^completion, |, completion", "", columns, count=1)
        print(f"{report.name}: {len(records):,} {side} rows", f"columns: {columns}", *report.notes(), sep="\n  ")
        for key, place in add_prompts(prompts, records, train.source.keep_prompt_start, print).items():
            prompts[key] = replace(prompts[key], row=_named(rows[place], split))
        prompts = {key: prompts[key] for key in seen if key in prompts}  # scored rows were taken out of order
    return prompts


def _read_with_rows(
    split: Split, is_whole: bool, held_out: bool, trained: Collection[int] = ()
) -> tuple[list[tuple[Place, Record]], Report, dict[Place, Row]]:
    """`is_whole`: the dataset has a test split, so that all of this split is on one side."""
    rows: dict[Place, Row] = {}

    def remembering() -> Iterator[tuple[Place, Row]]:
        for place, row in split.rows():
            rows[place] = row
            yield place, row

    def read(readable: Split) -> tuple[list[tuple[Place, Record]], Report, dict[Place, Row]]:
        return *read_side(readable, readable if is_whole else None, held_out, trained), rows

    remembered = replace(split, rows=remembering)
    try:
        return read(with_responses(remembered))
    except UserError as error:  # such as an answer that is 1.5, or a label that is "B": they are a reward function's
        if not (bare := as_bare_prompts(remembered)):
            raise
        result = read(bare)
        print(f"Only the prompts of {split.name} are read, and no responses: {error}")
        return result


def _named(row: Row, split: Split) -> Row:
    row = {plain_name(column): value for column, value in row.items()}
    with suppress(Skip):
        row |= Renaming(split.source.columns, row).apply(row)
    return row


def add_prompts(
    prompts: dict[int, Prompt], records: Records, keep_start: bool, say: Callable[[str], object]
) -> dict[int, Place]:
    """Returns where each prompt that it added or replaced came from."""
    unheeded, places = Report(""), {}
    for place, record in pool_scores(records, "chosen", unheeded):
        known = prompts.get(key := _prompt_of(record, None).key)
        if known is None or known.chosen is None:
            target = next(select(record, "chosen", place, unheeded), None)
            prompt = _prompt_of(record, target.responses[0] if target else None, keep_start)
            if re.search("[\ud800-\udfff]", prompt.followed_by(prompt.chosen or "")):
                say(f"  skipped, broken Unicode (half a surrogate pair): {place}")
            else:
                prompts[key], places[key] = prompt, place
    return places


def _prompt_of(record: Record, response: Text | None, keep_start: bool = False) -> Prompt:
    text, chosen = as_asked(record.prompt, response)
    return Prompt(prompt_hash(record), text, chosen, record.tools, keep_start, record.template_arguments)


def in_order(prompts: dict[int, Prompt], seed: int = 0) -> list[Prompt]:
    return sorted(prompts.values(), key=lambda prompt: (stable_hash((prompt.id, seed)), prompt.key))


def save_prompts(folder: Path, held_out: Iterable[Prompt], trained_ids: np.ndarray) -> None:
    with open(folder / HELD_OUT, "w") as file:
        for prompt in held_out:
            fields = {name: value for name, value in vars(prompt).items() if name != "row"}
            file.write(json.dumps(fields, default=str) + "\n")
    np.save(folder / TRAINED, trained_ids)


def load_prompts(folder: Path) -> tuple[list[Prompt], set[int]]:
    """The held-out prompts, and the ids of those that were trained on."""
    with open(folder / HELD_OUT) as file:
        return [Prompt(**json.loads(line)) for line in file], set(np.load(folder / TRAINED).tolist())


def training_ids(train: Split, test: Split | None, has_hold_out: bool) -> set[int]:
    """Of the prompts that a run may have trained on."""
    records, _ = read_side(train, test if has_hold_out else train, held_out=False)
    return {prompt_hash(record) for _, record in records}


def as_asked(prompt: Text, response: Text | None) -> tuple[Text, str | None]:
    if not isinstance(prompt, str):
        return prompt, None if response is None else transcript(response).removeprefix(ASSISTANT).lstrip()
    asked = prompt.rstrip(" ")  # a space belongs to the token after it, as in training
    return asked, None if response is None else f"{prompt[len(asked) :]}{response}"
