"""Tokenise once, hold out, and keep the result on disk for every worker and every later run.

A cache entry is a folder. tokens.bin holds all ids end to end; train.npy and eval.npy say, for each example, where
its prompt and responses lie in it; workers memory-map those three. report.json is the data report, and prompts/
is what a run keeps for its evaluation. For lists, turns and token columns, tokens.bin also holds JSON with each
response's "length", and as wanted its "score", "turns" and "columns".
"""

import json
import shutil
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from importlib.metadata import version
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from filelock import FileLock

from leandpo import checksums
from leandpo.checksums import short_hash, stable_hash
from leandpo.console import progress_of
from leandpo.data.conversations import Record
from leandpo.data.per_token import describe_tokens, from_first_reply
from leandpo.data.prompts import distinct_prompts, save_prompts
from leandpo.data.records import Reading, Wanted, hold_out, pool_scores, select, with_template
from leandpo.data.splits import Splits
from leandpo.data.tokenization import Encoder, Ids, Tokenizer
from leandpo.data.values import Skip, TooLong
from leandpo.errors import UserError, refuse_if
from leandpo.examples import NOT_SCORED, Example
from leandpo.files import PACKAGE, ROOT, atomically, read_json, writing_to

# Forks edit the data code, so its text is part of an entry's key.
CODE = [*sorted(PACKAGE.glob("data/*.py")), PACKAGE / "chat_template.py", ROOT / "preference_datasets.py"]
LIBRARIES = ("transformers", "tokenizers", "beautifulsoup4")
MAPPED, PROMPTS = ("tokens.bin", "train.npy", "eval.npy"), "prompts"
RULES_VERSION = 3  # of what tokens a row gets
BATCH_CHARACTERS, BATCH_EXAMPLES = 500_000, 512  # while it works, a tokenizer needs a few hundred bytes a character

Batch = list[tuple[Record, list[str]]]  # examples, each with its context and whole texts


class Examples(Sequence[Example]):
    """Some `rows` of a table in a cache entry, or all. Pickles as its path."""

    def __init__(self, table_path: Path, rows: list[int] | None = None) -> None:
        self.table_path, self.rows = table_path, rows

    def __reduce__(self) -> tuple[type, tuple]:
        return Examples, (self.table_path, self.rows)

    @cached_property
    def table(self) -> np.ndarray:
        table = np.load(self.table_path, mmap_mode="r")
        return table if self.rows is None else table[self.rows]

    @cached_property
    def tokens(self) -> np.ndarray:
        return np.memmap(self.table_path.with_name("tokens.bin"), dtype=np.int32, mode="r").view(np.ndarray)

    @property
    def lengths(self) -> np.ndarray:
        """[examples, 1 + responses]: the tokens in the prompt and in each response. A list's count as one."""
        return np.asarray(self.table["spans"][:, :, 1])

    def lengths_of(self, indices: Sequence[int]) -> list[list[int]]:
        """The same for a few examples, with a list's responses one by one."""
        return [[len(self[index].prompt), *map(len, self[index].responses)] for index in indices]

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        spans, values = self.table[index]
        columns = dict(zip(values.dtype.names, values.item(), strict=True))
        prompt, *runs = (self.tokens[start : start + length].tolist() for start, length, *_ in spans.tolist())
        if spans.shape[1] == 2:
            return Example(prompt, runs, columns)
        responses, details = [], []
        for ids, (start, length) in zip(runs, spans[1:, 2:].tolist(), strict=True):
            for each in json.loads(self.tokens[start : start + length].tobytes()):
                responses.append(without_unscored_end(ids[: each["length"]], each))
                details.append(each)
                del ids[: each["length"]]

        def cut(values: Iterable[list[Any]]) -> list[list[Any]]:
            return [own[: len(response)] for own, response in zip(values, responses, strict=True)]

        scores = [each["score"] for each in details] if "score" in details[0] else None
        token_columns = {name: cut(each["columns"][name] for each in details) for name in details[0]["columns"]}
        turns = cut(each["turns"] for each in details) if "turns" in details[0] else None
        return Example(prompt, responses, columns, scores, token_columns, turns)


@dataclass(frozen=True)
class PreparedData:
    train: Examples  # in file order
    eval: Examples  # in a fixed random order
    fingerprint: str  # of the token ids, the columns and who is on which side
    entry: Path | None = None  # in the cache
    sums: dict[str, str] = field(default_factory=dict)  # the checksums of its files
    rules: int = RULES_VERSION
    has_chats: bool = False  # whether the chat template wrote any example
    has_texts: bool = False  # whether any is plain text
    eval_ids: Sequence[int] = ()  # each prompt's in the table of `eval`, which may hold more than are evaluated
    sample_tokens: int = 0  # online, the most new tokens in a sample

    @classmethod
    def at(cls, entry: Path, digest: str, n_eval: int, **more: Any) -> "PreparedData":
        n_eval = min(n_eval, len(Examples(entry / "eval.npy")))
        train, held_out = Examples(entry / "train.npy"), Examples(entry / "eval.npy", list(range(n_eval)))
        return cls(train, held_out, f"{digest}-{n_eval}", entry, checksums.read(entry), **more)

    def evaluated_without(self, ids: set[int]) -> "PreparedData":
        """Other held-out examples take the place of these prompts'. The fingerprint stays, as it is the data's."""
        if not (n_seen := sum(prompt in ids for prompt in self.eval_ids[: len(self.eval)])):
            return self
        rows = [row for row, prompt in enumerate(self.eval_ids) if prompt not in ids][: len(self.eval)]
        print(f"Evaluation has {len(rows):,} examples, without {n_seen:,} that an earlier run trained on.")
        return replace(self, eval=Examples(self.eval.table_path, rows))

    @property
    def longest_response(self) -> int:
        """A list counts with all its responses."""
        return int(max(side.lengths[:, 1:].max(initial=0) for side in (self.train, self.eval)))

    def watch(self) -> None:
        if self.entry:
            checksums.watched |= {self.entry / name: self.sums[name] for name in MAPPED}


def prepare(datasets: Sequence[Splits], encoder: Encoder, wanted: Wanted, n_eval: int, cache_dir: Path) -> PreparedData:
    """From the cache, where the entry is built if need be. It prints the data report."""
    tokenizer = encoder.tokenizer
    backend = getattr(tokenizer, "backend_tokenizer", None)
    key = [
        [[(split.name, split.source, split.content) for split in splits] for splits in datasets],
        backend.to_str() if backend else sorted(tokenizer.get_vocab().items()),
        (tokenizer.chat_template, tokenizer.special_tokens_map, tokenizer.split_special_tokens, encoder.adds_bos),
        (encoder.template.stops, encoder.template_arguments, wanted),
        (encoder.max_length, encoder.max_prompt_length, encoder.cuts, encoder.cuts_every_prompt),
        (list(map(version, LIBRARIES)), list(map(Path.read_bytes, CODE))),
    ]
    entry = cache_dir.resolve() / "tokens" / f"v1-{short_hash(ascii(key).encode())}"
    was_there = build_once(entry, partial(build, datasets=datasets, encoder=encoder, wanted=wanted))
    summary = read_json(entry / "report.json")
    data = PreparedData.at(entry, summary["digest"], n_eval, eval_ids=summary["eval_ids"], **summary["forms"])
    counts = f"{len(data.train):,} training and {len(data.eval):,} evaluation examples"
    print(*summary["report"], sep="\n")
    print(f"Data: {counts}, {'read from' if was_there else 'tokenised into'} {entry}", flush=True)
    return data


def build_once(entry: Path, fill: Callable[[Path], None]) -> bool:
    """Returns whether the entry was there already."""
    if is_whole(entry):
        return True
    with writing_to(entry):
        entry.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(entry.with_suffix(".lock")).acquire()  # a run that has to wait finds the entry built
    with lock:
        if is_whole(entry):
            return True
        if entry.exists():
            print(f"{entry} was damaged, so it is built again.")
        for old in (entry, entry.with_suffix(".partial")):
            shutil.rmtree(old, ignore_errors=True)
        with atomically(entry, entry.with_suffix(".partial")) as unfinished:
            unfinished.mkdir()
            fill(unfinished)
            checksums.write(unfinished, checksums.of_files(unfinished, checksums.files_in(unfinished)))
    return False


def is_whole(entry: Path) -> bool:
    return (entry / checksums.FILE).exists() and not checksums.find_damage(entry)


def digest_of(entry: Path) -> str:
    return short_hash(b"".join(checksums.sha256_of(entry / name) for name in MAPPED))


def build(folder: Path, datasets: Sequence[Splits], encoder: Encoder, wanted: Wanted) -> None:
    by_dataset = []
    for splits in datasets:
        train, *tests = with_template(splits, encoder)
        share = 0 if tests else train.source.holdout
        by_dataset.append([Reading(train, wanted, share), *(Reading(test, wanted, 1) for test in tests)])
    with open(folder / "tokens.bin", "wb") as file:
        tables = [tokenize(reading, encoder, file) for reading in chain(*by_dataset)]
    readings, training = hold_out(by_dataset), [train for train, *_ in by_dataset]
    trained, held, lines, forms = [], [], [], set()
    for reading, table in zip(readings, tables, strict=True):
        trained.append(table[np.isin(table["id"], reading.trained)])
        held.append(table[np.isin(table["id"], reading.held)])
        if reading in training and not len(trained[-1]):
            raise reading.report.nothing_usable("training example")
        reading.report.check(reading.split.source.max_skipped)
        lines.append(reading.report.describe(f"{len(trained[-1]):,} examples used, {len(held[-1]):,} held out"))
        forms |= set(table["is_chat"].tolist() if reading in training else [])
    train_table, eval_table = np.concatenate(trained), shuffled(np.concatenate(held))
    save_prompts(folder / PROMPTS, distinct_prompts(readings, held_out=True), train_table["id"])
    if wanted.kind == "unpaired":
        add_mismatched(train_table, train_table[:0], encoder.max_length)
        add_mismatched(eval_table, train_table, encoder.max_length)
    for name, table in (("train.npy", train_table), ("eval.npy", eval_table)):
        np.save(folder / name, table[["spans", "columns"]].astype([(n, table.dtype[n]) for n in ("spans", "columns")]))
    summary = {"digest": digest_of(folder), "forms": {"has_chats": True in forms, "has_texts": False in forms}}
    summary |= {"report": lines, "eval_ids": eval_table["id"].tolist()}
    (folder / "report.json").write_text(json.dumps(summary, indent=1))


def tokenize(reading: Reading, encoder: Encoder, file: BinaryIO) -> np.ndarray:
    """Append a split's ids to `file`. Returns a table of its examples."""
    wanted, report = reading.wanted, reading.report
    names = [*wanted.columns, *(["label"] if wanted.kind == "unpaired" else [])]
    has_details = wanted.kind == "list" or wanted.all_turns or bool(wanted.token_columns)
    # The start and length of each sequence, and of its details.
    shape = 2 if wanted.kind in ("chosen", "list") else 3, 4 if has_details else 2
    dtype: list[Any] = [("spans", np.int64, shape), ("columns", [(name, np.float64) for name in names])]
    dtype += [("id", np.int64), ("response_hash", np.int64), ("is_chat", bool)]
    tables = [np.empty(0, dtype)]

    for batch, ids in with_ids(rendered(reading, encoder), encoder.tokenizer):
        rows, tokens, offset = [], array("i"), file.tell() // 4
        for example, texts in batch:
            with report.at(example.place):
                if absent := [name for name in names if name not in example.columns]:
                    raise UserError(f"the loss reads the column {absent[0]}, but this is no pair of scored responses")
                prompt, responses, details = sequences_of(example, texts, ids, reading, encoder)
                spans = append(tokens, offset, prompt, responses, details if has_details else [], wanted)
                response_hash = 0
                if wanted.kind == "unpaired":  # of the response's start, so that two that differ here still do when cut
                    response_hash = stable_hash(responses[0][: encoder.max_length - encoder.max_prompt_length])
                    spans.append([0] * shape[1])  # for add_mismatched
                values = tuple(example.columns[name] for name in names)
                rows.append((spans, values, example.id, response_hash, isinstance(example.prompt, list)))
                report.use(example.place)
        tokens.tofile(file)
        tables.append(np.array(rows, dtype))
    return np.concatenate(tables)


def append(tokens: array, offset: int, prompt: Ids, responses: list[Ids], details: list[dict], wanted: Wanted) -> list:
    """Add an example to the part of tokens.bin that starts at `offset`, and return its spans."""

    def span(words: Iterable[int]) -> list[int]:
        tokens.extend(added := array("i", words))
        return [offset + len(tokens) - len(added), len(added)]

    if not details:
        return list(map(span, [prompt, *responses]))
    spans, responses = [[*span(prompt), 0, 0]], list(map(without_unscored_end, responses, details))
    details = [each | {"length": len(response)} for each, response in zip(details, responses, strict=True)]
    for part in [slice(None)] if wanted.kind == "list" else [slice(i, i + 1) for i in range(len(responses))]:
        text = json.dumps(details[part], separators=(",", ":")).encode()
        spans.append(span(chain(*responses[part])) + span(text + b" " * (-len(text) % 4)))  # in whole 32-bit words
    return spans


def rendered(reading: Reading, encoder: Encoder) -> Iterator[Batch]:
    wanted, report = reading.wanted, reading.report
    batch, size = [], 0
    for record in pool_scores(progress_of("Tokenising", "row", iter(reading), brief=True), wanted.kind, report):
        of_row, note = encoder.with_arguments(record.template_arguments), partial(report.note, place=record.place)
        for example in select(record, wanted.kind, report):
            if wanted.max_responses and (n_responses := len(example.responses)) > wanted.max_responses:
                note("responses left out by max_responses", count=n_responses - wanted.max_responses)
                ranks = np.linspace(0, n_responses - 1, wanted.max_responses).round().astype(int)
                example = replace(example, responses=[example.responses[rank] for rank in ranks])
            if wanted.all_turns and (wanted.kind == "chosen" or example.label is not None) and not example.steps:
                example = from_first_reply(example)
            with report.at(record.place):
                batch.append((example, texts := of_row.render_example(example, note, wanted.whole_texts)))
                size += sum(map(len, texts))
            if size > BATCH_CHARACTERS or len(batch) == BATCH_EXAMPLES:
                yield batch
                batch, size = [], 0
    if batch:
        yield batch


def with_ids(batches: Iterator[Batch], tokenizer: Tokenizer) -> Iterator[tuple[Batch, dict[str, Ids]]]:
    """Each batch with its texts' ids. The tokenizer works on every core, while Python gets on with the next batch."""

    def encode(batch: Batch) -> tuple[Batch, dict[str, Ids]]:
        flat = list({text for _, texts in batch for text in texts})  # a row's pairs share most of their texts
        encoded = tokenizer(flat, add_special_tokens=False, return_attention_mask=False, verbose=False)
        return batch, dict(zip(flat, encoded["input_ids"], strict=True))

    with ThreadPoolExecutor(2) as threads:  # one tokenises while another turns its ids into lists
        started: Iterable[Any] = chain((threads.submit(encode, batch) for batch in batches), [None])
        yield from (current.result() for current, _ in pairwise(started))


def sequences_of(
    example: Record, texts: list[str], ids: dict[str, Ids], reading: Reading, encoder: Encoder
) -> tuple[Ids, list[Ids], list[dict[str, Any]]]:
    """The example's prompt and responses, within the length limits, and each response's details."""
    wanted, is_chat = reading.wanted, isinstance(example.prompt, list)
    note, details = partial(reading.report.note, place=example.place), list[dict[str, Any]]()
    context, wholes = encoder.split([ids[text] for text in texts], is_chat)
    for index, (response, tokens) in enumerate(zip(example.responses, wholes, strict=True)):
        details.append({"columns": {}})
        if wanted.kind == "list":  # a bare pair is a list of two, scored 1 and 0
            details[-1]["score"] = response.score if example.has_scores else 1.0 - index
        if wanted.all_turns or wanted.token_columns:
            whole, of_row = texts[1 + index], encoder.with_arguments(example.template_arguments)
            details[-1] |= describe_tokens(example, response, whole, len(tokens), of_row, wanted.all_turns, note)
        if response.cut and len(tokens) > 1:
            tokens.pop()  # its EOS
    if wholes.count(wholes[0]) == len(wholes) > 1:
        raise Skip("identical after the chat template and tokenizer")
    keep_start = reading.split.source.keep_prompt_start
    prompt, responses = encoder.truncate(context or encoder.start, wholes, keep_start, is_chat)
    if responses.count(responses[0]) == len(responses) > 1:
        raise TooLong("identical after truncation")
    if not example.prompt or not context:
        note("used with no prompt but the start token")
    if len(prompt) < len(context):
        note("truncated in the prompt")
    if responses != wholes:
        note("truncated in a response")
    return prompt, responses, details


def without_unscored_end(response: Ids, details: dict[str, Any]) -> Ids:
    """A response that was cut inside another speaker's turn need not carry that turn's start."""
    end = len(response)
    while "turns" in details and details["turns"][end - 1] == NOT_SCORED:
        end -= 1
    return response[:end]


def shuffled(table: np.ndarray) -> np.ndarray:
    """Order examples by a hash of the prompt, so that SFT and DPO evaluate on much the same ones."""
    seen, ranks = Counter[int](), []
    for prompt in table["id"].tolist():
        ranks.append(stable_hash((prompt, seen[prompt])))
        seen[prompt] += 1
    return table[np.argsort(ranks)]


def add_mismatched(table: np.ndarray, spare: np.ndarray, max_length: int) -> None:
    """Give each example a response to another prompt, from its own table or else from `spare`: KTO's baseline."""

    def differ(rows: np.ndarray, donors: np.ndarray) -> np.ndarray:
        return (rows["id"] != donors["id"]) & (rows["response_hash"] != donors["response_hash"])

    spans, waiting = table["spans"], np.arange(len(table))
    random = np.random.RandomState(0)  # the one generator whose stream NumPy keeps the same in every version
    for _ in range(64 if len(table) else 0):
        donors = table[random.randint(len(table), size=len(waiting))]
        spans[waiting, 2] = donors["spans"][:, 1]
        waiting = waiting[~differ(table[waiting], donors)]
    for index in waiting:
        donors = table[differ(table[index], table)]
        donors = donors if len(donors) else spare[differ(table[index], spare)]
        refuse_if(not len(donors), "this loss needs, for each example, another with a different prompt and response")
        spans[index, 2] = donors["spans"][random.randint(len(donors)), 1]
    spans[:, 2, 1] = np.minimum(spans[:, 2, 1], max_length - spans[:, 0, 1])
