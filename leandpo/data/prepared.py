"""Tokenise once, hold out, and keep the result on disk for every worker and every later run.

A cache entry is a folder. tokens.bin holds all ids end to end; train.npy and eval.npy say, for each example, where
its prompt and responses lie in it; workers memory-map those three. report.json is the data report, and prompts/
is what a run keeps for its evaluation. For lists, turns and token columns, tokens.bin also holds what extras.py says.
"""

import hashlib
import json
import shutil
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, partial
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from filelock import FileLock

from leandpo import checksums
from leandpo.data.conversations import Record, repeats_its_prompt
from leandpo.data.dropped_text import check_replies
from leandpo.data.extras import NO_EXTRAS, Details, Extras, packed, unpacked, without_unscored_end
from leandpo.data.hold_out import IN_TRAINING, HoldOut, prompt_hash, shuffled
from leandpo.data.messages import as_turns
from leandpo.data.prompts import Prompt, add_prompts, in_order, save_prompts
from leandpo.data.records import Records, Report, Split, pool_scores, read_records, select, stable_hash
from leandpo.data.rows import Place
from leandpo.data.token_columns import describe_responses
from leandpo.data.tokenization import Encoder, Tokenizer
from leandpo.data.turns import from_first_reply
from leandpo.data.values import Skip, TooLong
from leandpo.errors import UserError
from leandpo.examples import DataKind, Example
from leandpo.files import atomically, read_json, writing_to
from leandpo.progress import progress_of

DATA_MODULES = (*sorted(path.stem for path in Path(__file__).parent.glob("*.py")), "../chat_template", "../stop_tokens")
MAPPED = ("tokens.bin", "train.npy", "eval.npy")
PROMPTS = "prompts"
FORMAT_VERSION = 1
RULES_VERSION = 3  # of what tokens a row gets. A run of earlier rules goes on with the tokens that it stored
BATCH_CHARACTERS = 500_000  # while it works, a tokenizer needs a few hundred bytes for each
BATCHES_AHEAD = 2
LIBRARIES = ("transformers", "tokenizers", "beautifulsoup4")

Rendered = tuple[Place, Record, int, list[str]]  # an example, its prompt's hash and the texts to tokenise


class Examples(Sequence[Example]):
    """The first `length` examples of a table in a cache entry. Pickles as its path."""

    def __init__(self, table_path: Path, length: int) -> None:
        self.table_path, self.length = table_path, length

    def __reduce__(self) -> tuple[type, tuple[Path, int]]:
        return Examples, (self.table_path, self.length)

    @cached_property
    def table(self) -> np.ndarray:
        return np.load(self.table_path, mmap_mode="r")[: self.length]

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
        return self.length

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[i] for i in range(self.length)[index]]
        spans, values = self.table[index]
        columns = dict(zip(values.dtype.names, values.item(), strict=True))
        if spans.shape[1] > 2:
            return unpacked(self.tokens, spans.tolist(), columns)
        prompt, *responses = (self.tokens[start : start + length].tolist() for start, length in spans.tolist())
        return Example(prompt, responses, columns)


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

    @property
    def longest_response(self) -> int:
        """A list counts with all its responses."""
        return int(max(side.lengths[:, 1:].max(initial=0) for side in (self.train, self.eval)))

    def watch(self) -> None:
        if self.entry:
            for name in MAPPED:
                checksums.watch(self.entry / name, self.sums[name])


@dataclass
class Tokenized:
    """One split, once its ids are in tokens.bin."""

    report: Report
    examples: np.ndarray  # spans, columns, prompt_hash, response_hash, file and row of each
    files: list[str]
    hold_out: HoldOut  # with each row's prompt, whatever the loss and tokenizer made of the row
    forms: set[str]  # "has_chats" and "has_texts", as they apply


def prepare(
    datasets: Sequence[tuple[Split, Split | None]],
    encoder: Encoder,
    kind: DataKind,
    columns: Sequence[str],
    n_eval_examples: int,
    cache_dir: Path,
    caller: Path,
    extras: Extras = NO_EXTRAS,
) -> PreparedData:
    """Load each dataset's (training, test) splits from the cache, building the entry if need be; print the report.

    Forks edit the data code, so its text is part of the key: that of this package's modules and of the `caller`.
    """
    tokenizer = encoder.tokenizer
    backend = getattr(tokenizer, "backend_tokenizer", None)
    key = [
        [[split and (split.name, split.source, split.content) for split in splits] for splits in datasets],
        backend.to_str() if backend else sorted(tokenizer.get_vocab().items()),
        (tokenizer.chat_template, tokenizer.special_tokens_map, tokenizer.split_special_tokens, encoder.adds_bos),
        (encoder.stops, encoder.template_arguments, encoder.cuts, encoder.cuts_every_prompt),
        [version(library) for library in LIBRARIES],
        (encoder.max_length, encoder.max_prompt_length, kind, list(columns), n_eval_examples > 0, extras),
        [path.read_bytes() for path in (caller, *(Path(__file__).parent / f"{name}.py" for name in DATA_MODULES))],
    ]
    digest = hashlib.sha256(ascii(key).encode()).hexdigest()[:24]
    entry = cache_dir.resolve() / "tokens" / f"v{FORMAT_VERSION}-{digest}"
    cached = build_once(entry, lambda new: build(new, datasets, encoder, kind, columns, n_eval_examples > 0, extras))

    summary = read_json(entry / "report.json")
    n_eval = min(n_eval_examples, summary["n_eval"])
    print(*summary["report"], sep="\n")
    status = "read from" if cached else "tokenised into"
    print(f"Data: {summary['n_train']:,} training and {n_eval:,} evaluation examples, {status} {entry}", flush=True)
    train, held_out = Examples(entry / "train.npy", summary["n_train"]), Examples(entry / "eval.npy", n_eval)
    fingerprint = f"{summary['digest']}-{n_eval}"
    return PreparedData(train, held_out, fingerprint, entry, checksums.read(entry), **summary["forms"])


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
    return hashlib.sha256(b"".join(checksums.sha256_of(entry / name) for name in MAPPED)).hexdigest()[:24]


def build(
    folder: Path,
    datasets: Sequence[tuple[Split, Split | None]],
    encoder: Encoder,
    kind: DataKind,
    columns: Sequence[str],
    hold_out: bool,
    extras: Extras,
) -> None:
    parts, held_prompts = [], []
    with open(folder / "tokens.bin", "wb") as file:
        for train_split, test_split in datasets:
            fraction = train_split.source.holdout if hold_out and not test_split else 0
            train = tokenize(train_split, encoder, kind, columns, file, fraction, extras)
            test = [tokenize(test_split, encoder, kind, columns, file, 1, extras)] if test_split else []
            parts.append([train, *test])
            own = np.unique(train.hold_out.prompts)
            held = np.setdiff1d(test[0].hold_out.prompts, own) if test else own[own < train.hold_out.limit(fraction)]
            held_prompts.append(held)
    train_tables, eval_tables, report = [], [], []
    for index, (train, *test) in enumerate(parts):
        hashes, others = train.examples["prompt_hash"], held_prompts[:index] + held_prompts[index + 1 :]
        held_here = np.isin(hashes, held_prompts[index])
        held_elsewhere = np.isin(hashes, np.concatenate(others) if others else [])
        note_all(train, held_elsewhere & ~held_here, "skipped, another dataset holds out its prompt")
        train_tables.append(train.examples[~held_here & ~held_elsewhere])
        evaluated = test[0] if test else train
        is_held = np.isin(evaluated.examples["prompt_hash"], held_prompts[index])
        eval_tables.append(evaluated.examples[is_held])
        report += describe(train.report, f"{len(train_tables[-1]):,} examples used, {held_here.sum():,} held out")
        if test:
            note_all(evaluated, ~is_held, IN_TRAINING)
            report += describe(evaluated.report, f"{is_held.sum():,} examples held out")
        if not len(train_tables[-1]):
            raise train.report.nothing_usable()
        for part in parts[index]:
            part.report.check(datasets[index][0].source.max_skipped)

    train_table, eval_table = np.concatenate(train_tables), shuffled(np.concatenate(eval_tables))
    prompts: dict[int, Prompt] = {}
    for (split, _), pair, held in zip(datasets, parts, held_prompts, strict=True):
        ids = set(held.tolist())
        records = [(place, record) for place, record, key in pair[-1].hold_out.kept if key in ids]
        add_prompts(prompts, records, split.source.keep_prompt_start, report.append)
    (folder / PROMPTS).mkdir()
    save_prompts(folder / PROMPTS, in_order(prompts), np.unique(train_table["prompt_hash"]))
    if kind == "unpaired":
        add_mismatched(train_table, train_table[:0], encoder.max_length)
        add_mismatched(eval_table, train_table, encoder.max_length)
    for name, table in (("train.npy", train_table), ("eval.npy", eval_table)):
        kept = ["spans", "columns"]
        np.save(folder / name, table[kept].astype([(part, table.dtype[part]) for part in kept]))
    summary: dict[str, Any] = {"n_train": len(train_table), "n_eval": len(eval_table), "digest": digest_of(folder)}
    summary["forms"] = {form: True for train, *_ in parts for form in sorted(train.forms)}
    (folder / "report.json").write_text(json.dumps(summary | {"report": report}, indent=1))


def tokenize(
    split: Split, encoder: Encoder, kind: DataKind, columns: Sequence[str], file: BinaryIO, share: float, extras: Extras
) -> Tokenized:
    """Append the split's ids to `file`, a batch of texts at a time. `share` is how much to keep as text too."""
    report, hold_out = Report(split.name), HoldOut(share)
    names = [*columns, *(["label"] if kind == "unpaired" else [])]
    has_details, forms = kind == "list" or extras.per_token, set()
    # The start and length of each sequence, and of its details.
    dtype: list[Any] = [("spans", np.int64, (2 if kind in ("chosen", "list") else 3, 4 if has_details else 2))]
    dtype += [("columns", [(name, np.float64) for name in names])]
    dtype += [("prompt_hash", np.int64), ("response_hash", np.int64), ("file", np.int32), ("row", np.int32)]
    tables, files = [np.empty(0, dtype)], dict[str, int]()
    records = progress_of("Tokenising", "row", read_records(split, columns, report, extras), brief=True)
    stream = render(pool_scores(hold_out.watching(records), kind, report), encoder, kind, report, extras)
    for batch, ids in with_ids(in_batches(stream), encoder.tokenizer):
        tokens, rows, offset = array("i"), [], file.tell() // 4
        for place, example, prompt_key, texts in batch:
            own_ids, details = [ids[text] for text in texts], []
            try:
                if missing := [name for name in names if name not in example.columns]:
                    raise UserError(f"the loss reads the column {missing[0]}, but this is no pair of scored responses")
                if has_details:
                    note = partial(report.note, place=place)
                    details = describe_responses(example, texts, own_ids, encoder, extras, kind == "list", note)
                sequences = truncated(example, own_ids, encoder, split, place, report)
            except Skip as reason:
                report.skip(reason, place)
                continue
            except UserError as error:
                raise UserError(f"{place}: {error}") from None
            spans = append(tokens, offset, sequences, details, is_list=kind == "list")
            forms.add("has_texts" if isinstance(example.prompt, str) else "has_chats")
            response_key = 0
            if kind == "unpaired":  # of the response's start, so that two that differ here still do when cut
                response_key = stable_hash(sequences[1][: encoder.max_length - encoder.max_prompt_length])
                spans.append([0] * len(spans[0]))  # for add_mismatched
            values = tuple(example.columns[name] for name in names)
            rows.append((spans, values, prompt_key, response_key, files.setdefault(place.file, len(files)), place.row))
        tokens.tofile(file)
        tables.append(np.array(rows, dtype))
    table = np.concatenate(tables)
    for name, index in files.items():  # a row that gave some example is not lost
        for row in np.unique(table["row"][table["file"] == index]).tolist():
            report.lost.pop(Place(name, row), None)
    return Tokenized(report, table, list(files), hold_out, forms)


def append(
    tokens: "array[int]", offset: int, sequences: list[list[int]], details: list[Details], is_list: bool
) -> list[list[int]]:
    """Add an example to the part of tokens.bin that starts at `offset`, and return its spans."""

    def span(words: Iterable[int]) -> list[int]:
        start = len(tokens)
        tokens.extend(words)
        return [offset + start, len(tokens) - start]

    if not details:
        return list(map(span, sequences))
    prompt, *responses = sequences
    responses = list(map(without_unscored_end, responses, details))
    details = [each | {"length": len(response)} for each, response in zip(details, responses, strict=True)]
    groups = [slice(None)] if is_list else [slice(index, index + 1) for index in range(len(responses))]
    return [[*span(prompt), 0, 0], *(span(chain(*responses[each])) + span(packed(details[each])) for each in groups)]


def in_batches(stream: Iterator[Rendered]) -> Iterator[list[Rendered]]:
    batch, size = [], 0
    for rendered in stream:
        batch.append(rendered)
        size += sum(map(len, rendered[-1]))
        if size > BATCH_CHARACTERS or len(batch) == 512:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def with_ids(
    batches: Iterator[list[Rendered]], tokenizer: Tokenizer
) -> Iterator[tuple[list[Rendered], dict[str, list[int]]]]:
    """Each batch with its texts' ids. The tokenizer works on every core, while Python gets on with other batches."""

    def encode(batch: list[Rendered]) -> tuple[list[Rendered], dict[str, list[int]]]:
        flat = list({text for *_, texts in batch for text in texts})  # a row's pairs share most of their texts
        encoded = tokenizer(flat, add_special_tokens=False, return_attention_mask=False, verbose=False)
        return batch, dict(zip(flat, encoded["input_ids"], strict=True))

    with ThreadPoolExecutor(BATCHES_AHEAD) as threads:  # one tokenises while another turns its ids into lists
        waiting: deque[Future] = deque()
        for batch in batches:
            waiting.append(threads.submit(encode, batch))
            if len(waiting) > BATCHES_AHEAD:
                yield waiting.popleft().result()
        yield from (each.result() for each in waiting)


def render(records: Records, encoder: Encoder, kind: DataKind, report: Report, extras: Extras) -> Iterator[Rendered]:
    for place, record in records:
        of_row = encoder.with_arguments(record.template_arguments)
        for example in select(record, kind, place, report):
            if len(example.responses) > (most := extras.max_responses or len(example.responses)):
                report.note("responses left out by max_responses", place, len(example.responses) - most)
                example = example.only(np.linspace(0, len(example.responses) - 1, most).round().astype(int).tolist())
            if extras.all_turns and (kind == "chosen" or example.label is not None) and not record.steps:
                example = from_first_reply(example)
            try:
                texts = of_row.render(example.prompt, example.responses, example.tools)
                check_meaning(example, texts, of_row, partial(report.note, place=place))
                if extras.whole_texts and not isinstance(example.prompt, str):
                    wholes = [[*example.prompt, *as_turns(each, "assistant")] for each in example.responses]
                    texts[1:] = [of_row.render_chat(turns, example.tools) for turns in wholes]
                if example.steps:
                    texts[0] = encoder.through_steps(texts, example.steps)
            except Skip as reason:
                report.skip(reason, place)
                continue
            for index, response in enumerate(example.responses, 1):
                if isinstance(response, list) and example.cut[index - 1] and not extras.whole_texts:
                    texts[index] = encoder.broken_off(texts[index])
            yield place, example, prompt_hash(record), texts


def check_meaning(example: Record, texts: list[str], encoder: Encoder, note: Callable[[str], None]) -> None:
    """Skips an example that would not be what its author meant."""
    if not isinstance(example.prompt, str):
        for name in encoder.template_arguments.keys() - encoder.template.names:
            note(f"with the argument {name:.40}, which the chat template does not read")
        render = partial(encoder.template.render, arguments=encoder.template_arguments)
        check_replies(render, example, texts, note)
    elif repeats_its_prompt(example):
        raise Skip("the responses start with the prompt again (for whole texts, set columns: {prompt: null})")


def truncated(
    example: Record, ids: list[list[int]], encoder: Encoder, split: Split, place: Place, report: Report
) -> list[list[int]]:
    """The example's prompt and responses, within the length limits."""
    is_chat = not isinstance(example.prompt, str)
    context, wholes = encoder.split(ids, is_chat)
    for is_cut, tokens in zip(example.cut, wholes, strict=True):
        if is_cut and len(tokens) > 1:
            tokens.pop()  # its EOS
    if wholes.count(wholes[0]) == len(wholes) > 1:
        raise Skip("identical after the chat template and tokenizer")
    prompt, responses = encoder.truncate(context or encoder.start, wholes, split.source.keep_prompt_start, is_chat)
    if responses.count(responses[0]) == len(responses) > 1:
        raise TooLong("identical after truncation")
    if not example.prompt or not context:
        report.note("used with no prompt but the start token", place)
    if len(prompt) < len(context):
        report.note("truncated in the prompt", place)
    if responses != wholes:
        report.note("truncated in a response", place)
    return [prompt, *responses]


def add_mismatched(table: np.ndarray, spare: np.ndarray, max_length: int) -> None:
    """Give each example a response to another prompt, from its own table or else from `spare`: KTO's baseline."""

    def differ(rows: np.ndarray, donors: np.ndarray) -> np.ndarray:
        return (rows["prompt_hash"] != donors["prompt_hash"]) & (rows["response_hash"] != donors["response_hash"])

    spans, waiting = table["spans"], np.arange(len(table))
    random = np.random.RandomState(0)  # the one generator whose stream NumPy keeps the same in every version
    for _ in range(64 if len(table) else 0):
        donors = table[random.randint(len(table), size=len(waiting))]
        spans[waiting, 2] = donors["spans"][:, 1]
        waiting = waiting[~differ(table[waiting], donors)]
    for index in waiting:
        donors = table[differ(table[index], table)]
        donors = donors if len(donors) else spare[differ(table[index], spare)]
        if not len(donors):
            raise UserError("this loss needs, for each example, another with a different prompt and response")
        spans[index, 2] = donors["spans"][random.randint(len(donors)), 1]
    spans[:, 2, 1] = np.minimum(spans[:, 2, 1], max_length - spans[:, 0, 1])


def note_all(part: Tokenized, mask: np.ndarray, what: str) -> None:
    for file, row in part.examples[["file", "row"]][mask].tolist():
        part.report.note(what, Place(part.files[file], row))


def describe(report: Report, outcome: str) -> list[str]:
    lines = [f"columns: {report.columns}", *report.notes()]
    return [f"{report.name}: {report.n_rows:,} rows read, {outcome}", *(f"  {line}" for line in lines)]
