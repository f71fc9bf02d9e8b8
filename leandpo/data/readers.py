"""Files to rows.

Only a JSON array is held in memory. No type is guessed: text that looks like a number, a date or "NA" stays text.
"""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, islice
from pathlib import Path
from typing import IO, Any

import pyarrow
import pyarrow.parquet

from leandpo.data.values import TOO_DEEP, Place, Row, from_json, plain_name
from leandpo.errors import UserError, printable

DATA_FILE = re.compile(r"\.(jsonl|ndjson|json|csv|tsv|parquet|arrow)(\.gz)?$", re.IGNORECASE)
MAX_ROW_CHARS = 2_000_000
TOO_LARGE = f"the row is over the limit of {MAX_ROW_CHARS:,} characters: shorten or remove it"
MAX_EXPANSION, ALWAYS_ALLOWED = 200, 100_000_000  # times the file's size, and bytes
JSON_HINT = "The file must hold one object per line, or one array of objects"
HEADER_ROWS = 20
HEADER_HINT = f"One of the first {HEADER_ROWS} rows must name the columns, or else name them with header: [...]"
ABOVE_HEADER: Row = {}  # stands for each row of a title, so that the data report can count it
UNNAMED = "(unnamed)"  # the column that holds whatever is under empty header cells, such as pandas's index
NUMBER = re.compile(r"\s*[-+]?\d+([.,])\d+([eE][-+]?\d+)?\s*")
THOUSANDS = re.compile(r"\s*[-+]?[1-9]\d{0,2}[.,]\d{3}\s*")  # or three decimals: only the file's other numbers tell

Rows = Iterator[tuple[Place, Row]]


def read_file(path: Path, header: Sequence[str] | None = None, known: Collection[str] = ()) -> Rows:
    name, extension = printable(path), DATA_FILE.search(path.name)
    if extension is None:
        raise UserError(f"{name}: not a .jsonl, .json, .csv, .tsv or .parquet file (or one of them with .gz)")
    kind, limit = extension[1].lower(), max(MAX_EXPANSION * path.stat().st_size, ALWAYS_ALLOWED)
    open_file: Any = gzip.open if extension[2] else open
    try:
        with open_file(path, "rb") as file:
            if extension[2]:
                check_expansion(map(len, iter(lambda: file.read(2**20), b"")), name, limit)
                file.seek(0)
            if kind in ("parquet", "arrow"):
                check_expansion((batch.nbytes for batch in arrow_batches(file, kind, name, limit)), name, limit)
                yield from arrow_rows(name, arrow_batches(file, kind, name, limit))
            else:
                text = io.TextIOWrapper(file, encoding="utf-8-sig")
                yield from read_csv(text, name, header, known) if kind in ("csv", "tsv") else read_json(text, name)
    except UnicodeDecodeError:
        raise UserError(f"{name}: the text is not UTF-8: save it again as UTF-8") from None
    except (OSError, EOFError, zlib.error, pyarrow.ArrowException) as error:
        raise UserError(f"{name}: cannot be read as {extension[0]}: {error}") from None


def check_expansion(sizes: Iterable[int], name: str, limit: int) -> None:
    """A pass of its own that keeps nothing, so that the refusal comes before any row is tokenised."""
    if any(total > limit for total in accumulate(sizes)):
        raise UserError(f"{name}: it unpacks to over the limit of {MAX_EXPANSION} times its size: save it as .jsonl")


def arrow_batches(file: IO[bytes], kind: str, name: str, limit: int) -> Any:
    file.seek(0)
    if kind == "arrow":
        return pyarrow.ipc.open_stream(file)
    parquet = pyarrow.parquet.ParquetFile(file)
    # A run of equal values takes no room in the file, and a word each in memory.
    sizes = [
        group.total_byte_size + 8 * sum(group.column(index).num_values for index in range(group.num_columns))
        for group in map(parquet.metadata.row_group, range(parquet.num_row_groups))
    ]
    check_expansion(sizes, name, limit)
    # A repeated text is stored once, so each row of a batch may be as large as its whole group is in the file.
    return parquet.iter_batches(batch_size=min(1024, limit // max([1, *sizes])))


def arrow_rows(name: str, batches: Iterable[Any]) -> Rows:
    rows = (as_written(row, pyarrow.struct(batch.schema)) for batch in batches for row in batch.to_pylist())
    return ((Place(name, number), row) for number, row in enumerate(rows, 1))


def as_written(value: Any, kind: Any, in_tool: bool = False) -> Any:
    """Arrow holds objects that differ in their keys as JSON text, or adds nulls, which a template writes for a tool."""
    if getattr(kind, "extension_name", None) == "arrow.json":
        return from_json(value)
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [as_written(item, kind.value_type, in_tool) for item in value]
    if isinstance(value, dict):
        items = ((key, item) for key, item in value.items() if item is not None or not in_tool)
        return {key: as_written(item, kind[key].type, in_tool or key in ("tools", "tool_calls")) for key, item in items}
    return value


def read_json(file: IO[str], name: str) -> Rows:
    """One object per line, or one array of objects: both are found under both extensions."""
    is_array = file.read(4096).lstrip().startswith("[")
    file.seek(0)
    if is_array:
        rows: Iterable[tuple[int, Any]] = enumerate(parsed(file.read(), name, 1), 1)
    else:
        lines = enumerate((line.lstrip("\ufeff").rstrip() for line in file), 1)  # joined files keep these marks
        rows = ((number, parsed(line, name, number)) for number, line in lines if line)
    for number, row in rows:
        if not isinstance(row, dict):
            raise UserError(f"{Place(name, number)}: a row must be a JSON object. {JSON_HINT}")
        yield Place(name, number), row


def parsed(text: str, name: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        problem = f"not valid JSON ({error.msg.removesuffix(' at')} at {text[error.pos : error.pos + 20]!r})"
        raise UserError(f"{name}, line {first_line + error.lineno - 1}: {problem}. {JSON_HINT}") from None
    except (ValueError, RecursionError) as error:
        problem = TOO_DEEP if isinstance(error, RecursionError) else "a number has too many digits"
        raise UserError(f"{Place(name, first_line)}: {problem}") from None


class Number(str):
    """Such as 4,5 where semicolons separate the cells. Only its column can tell whether it is text or a number."""

    decimal_marks: set[str]  # of the file's other numbers

    def __float__(self) -> float:
        if THOUSANDS.fullmatch(self) and self.decimal_marks != set(self) & set(".,"):
            raise UserError(f"the mark in {self} may separate thousands: leave it out, or write more decimals")
        return float(self.replace(",", "."))


def read_csv(file: IO[str], name: str, header: Sequence[str] | None, known: Collection[str]) -> Rows:
    """With any separator, and maybe a title above the header, which the `known` column names tell from it."""
    csv.field_size_limit(MAX_ROW_CHARS)
    if declared := re.fullmatch(r'"?sep=([^"\n])"?[,;\s]*', file.readline(100)):  # Excel's, which it shows as no row
        separators = declared[1]
    else:
        separators = "\t,;|" if ".tsv" in name.lower() else ",\t;|"
        file.seek(0)
    position, sample = file.tell(), file.read(MAX_ROW_CHARS)
    file.seek(position)
    first_row, separator, first_cells = find_start(sample, separators, header, known)
    numbers = filter(None, map(NUMBER.fullmatch, re.split(r'[;"\n]', sample) if separator == ";" else []))
    decimal_marks = {found[1] for found in numbers if not THOUSANDS.fullmatch(found[0])} or {","}
    # Only a header can show that a space after the separator is no text.
    spaced = header is None and len(first_cells) > 1 and all(cell.startswith(" ") for cell in first_cells[1:])
    for place, cells in filled_rows(file, name, separator, spaced):
        if place.row < first_row:
            yield place, ABOVE_HEADER
        elif header is None:
            header, named = cells, [plain_name(cell) for cell in cells if cell.strip()]
            if len(set(named)) < len(named):
                raise UserError(f"{place}: two columns have the same name. {HEADER_HINT}")
        elif any(map(str.strip, cells[len(header) :])):
            problem = f"{len(cells)} cells under {len(header)} column name(s)"
            raise UserError(f"{place}: {problem}. Put quotes around text that holds the separator. {HEADER_HINT}")
        else:
            row: Row = {}
            for column, cell in zip(header, cells, strict=False):
                if separator == ";" and NUMBER.fullmatch(cell):
                    cell = Number(cell)
                    cell.decimal_marks = decimal_marks
                if column.strip():
                    row[column] = cell
                elif cell.strip():
                    row.setdefault(UNNAMED, []).append(cell)
            yield place, row


def find_start(
    sample: str, separators: str, header: Sequence[str] | None, known: Collection[str]
) -> tuple[int, str, list[str]]:
    """The number, separator and cells of the earliest row that names known columns, or else of the first row."""
    starts = []
    for separator in separators:
        with suppress(UserError):  # the quotes do not suit this separator
            rows = islice(filled_rows(io.StringIO(sample), "", separator), 1 if header else HEADER_ROWS)
            for index, (place, cells) in enumerate(rows):
                n_known = len({plain_name(cell.strip(' "')) for cell in cells}.intersection(known))
                is_title = len(cells) > 1 and not any(map(str.strip, cells[1:]))
                n_needed = 2 if index > 0 or is_title else 1  # further down, one word could be data
                is_header = not header and n_known >= n_needed
                if is_header or index == 0:
                    fit = len(cells) == len(header) if header else n_known
                    rank = is_header, -place.row if is_header else 0, fit, len(cells) > 1
                    starts.append((rank, (place.row, separator, cells)))
    return max(starts, key=lambda start: start[0])[1] if starts else (1, separators[0], [])


def filled_rows(file: IO[str], name: str, separator: str, spaced: bool = False) -> Iterator[tuple[Place, list[str]]]:
    number = 0
    try:
        for number, cells in enumerate(csv.reader(file, delimiter=separator, skipinitialspace=spaced, strict=True), 1):
            if any(map(str.strip, cells)):
                yield Place(name, number), cells
    except csv.Error as error:
        problem = TOO_LARGE if "field limit" in str(error) else f"bad quoting ({error}): double each quote in a cell"
        raise UserError(f"{Place(name, number + 1)}: {problem}") from None
