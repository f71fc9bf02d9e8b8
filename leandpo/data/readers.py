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
from typing import IO, Any, NamedTuple

import pyarrow
import pyarrow.parquet

from leandpo.data.rows import MAX_ROW_CHARS, TOO_DEEP, TOO_LARGE, Place, Row, bounded_lines, plain_name
from leandpo.data.values import from_json
from leandpo.errors import UserError, printable

DATA_FILE = re.compile(r"\.(jsonl|ndjson|json|csv|tsv|parquet|arrow)(\.gz)?$", re.IGNORECASE)
MAX_EXPANSION, ALWAYS_ALLOWED = 200, 100_000_000  # times the file's size, and bytes
JSON_HINT = "The file must hold one object per line, or one array of objects"
HEADER_ROWS = 20
HEADER_HINT = f"One of the first {HEADER_ROWS} rows must name the columns, or else name them with header: [...]"
ABOVE_HEADER: Row = {}  # stands for each row of a title, so that the data report can count it
UNNAMED = "(unnamed)"  # the column that holds whatever is under empty header cells, such as pandas's index
NUMBER = re.compile(r"\s*[-+]?\d+([.,])\d+([eE][-+]?\d+)?\s*")
THOUSANDS = re.compile(r"\s*[-+]?[1-9]\d{0,2}[.,]\d{3}\s*")  # or three decimals: only the file's other numbers tell


def read_file(
    path: Path, header: Sequence[str] | None = None, known: Collection[str] = ()
) -> Iterator[tuple[Place, Row]]:
    name, extension = printable(path), DATA_FILE.search(path.name)
    if extension is None:
        raise UserError(f"{name}: not a .jsonl, .json, .csv, .tsv or .parquet file (or one of them with .gz)")
    file_format = extension[1].lower()
    open_file: Any = gzip.open if extension[2] else open
    try:
        limit = max(MAX_EXPANSION * path.stat().st_size, ALWAYS_ALLOWED)
        if extension[2]:
            with gzip.open(path) as packed:
                check_expansion(map(len, iter(lambda: packed.read(2**20), b"")), name, limit)
        if file_format in ("parquet", "arrow"):
            with open_file(path, "rb") as file:
                yield from read_arrow(file, name, file_format, limit)
        else:
            with open_file(path, "rt", encoding="utf-8-sig") as file:
                is_table = file_format in ("csv", "tsv")
                yield from read_csv(file, name, header, known) if is_table else read_json(file, name)
    except UnicodeDecodeError:
        raise UserError(f"{name}: the text is not UTF-8: save it again as UTF-8") from None
    except (OSError, EOFError, zlib.error, pyarrow.ArrowException) as error:
        raise UserError(f"{name}: cannot be read as {extension[0]}: {error}") from None


def check_expansion(sizes: Iterable[int], name: str, limit: float) -> None:
    """A pass of its own that keeps nothing, so that the refusal comes before any row is tokenised."""
    if any(total > limit for total in accumulate(sizes)):
        raise UserError(
            f"{name}: it unpacks to over the limit of {MAX_EXPANSION} times its size, and over "
            f"{ALWAYS_ALLOWED // 10**6} MB. If it really holds that much data, save it as plain JSON Lines"
        )


def read_arrow(file: IO[bytes], name: str, file_format: str, limit: float) -> Iterator[tuple[Place, Row]]:
    """`limit` is the most bytes that it may unpack to."""

    def batches() -> Iterable[Any]:
        file.seek(0)
        return parquet_batches(file, name, limit) if file_format == "parquet" else pyarrow.ipc.open_stream(file)

    check_expansion((batch.nbytes for batch in batches()), name, limit)
    return arrow_rows(name, batches())


def parquet_batches(file: IO[bytes], name: str, limit: float) -> Iterable[Any]:
    parquet = pyarrow.parquet.ParquetFile(file)
    sizes = []
    for group in map(parquet.metadata.row_group, range(parquet.num_row_groups)):
        chunks = map(group.column, range(group.num_columns))
        # A run of equal values takes no room in the file, and a word each in memory.
        sizes.append(sum(chunk.total_uncompressed_size + 8 * chunk.num_values for chunk in chunks))
    check_expansion(sizes, name, limit)
    # A repeated text is stored once, so each row of a batch may be as large as its whole group is in the file.
    batches: Iterable[Any] = parquet.iter_batches(batch_size=int(min(1024, limit / max([1, *sizes]))))
    return batches


def arrow_rows(name: str, batches: Iterable[Any]) -> Iterator[tuple[Place, Row]]:
    rows = (as_written(row, pyarrow.struct(batch.schema)) for batch in batches for row in batch.to_pylist())
    return ((Place(name, number), row) for number, row in enumerate(rows, 1))


def as_written(value: Any, kind: Any, in_tool: bool = False) -> Any:
    """Undoes the two ways in which Arrow holds objects that differ in their keys.

    It keeps them as JSON text. Or it gives each the keys of all, as nulls, which a template writes out for a tool.
    """
    if getattr(kind, "extension_name", None) == "arrow.json":
        return from_json(value)
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [as_written(item, kind.value_type, in_tool) for item in value]
    if isinstance(value, dict):
        items = ((key, item) for key, item in value.items() if item is not None or not in_tool)
        return {key: as_written(item, kind[key].type, in_tool or key in ("tools", "tool_calls")) for key, item in items}
    return value


def read_json(file: IO[str], name: str) -> Iterator[tuple[Place, Row]]:
    """One object per line, or one array of objects: both are found under both extensions."""
    is_array = file.read(4096).lstrip().startswith("[")
    file.seek(0)
    if is_array:
        rows: Iterable[tuple[int, Any]] = enumerate(parsed(file.read(), name, 1), 1)
    else:  # joined files keep their byte-order marks
        lines = enumerate((line.lstrip("\ufeff").rstrip() for line in bounded_lines(file, name)), 1)
        rows = ((number, parsed(line, name, number)) for number, line in lines if line)
    for number, row in rows:
        if not isinstance(row, dict):
            problem = f"a row must be a JSON object, not a {type(row).__name__}"
            raise UserError(f"{Place(name, number)}: {problem}. {JSON_HINT}")
        yield Place(name, number), row


def parsed(text: str, name: str, line: int) -> Any:
    """Of a text that starts on this line."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        problem = f"{error.msg.removesuffix(' at')} at {text[error.pos : error.pos + 20]!r}"
        raise UserError(f"{name}, line {line + error.lineno - 1}: not valid JSON ({problem}). {JSON_HINT}") from None
    except (ValueError, RecursionError) as error:
        problem = TOO_DEEP if isinstance(error, RecursionError) else "a number has too many digits"
        raise UserError(f"{Place(name, line)}: {problem}") from None


class Number(str):
    """Such as 4,5 where semicolons separate the cells. Only its column can tell whether it is text or a number."""

    is_in_doubt = False

    def __float__(self) -> float:
        if self.is_in_doubt:
            raise ValueError(self)
        return float(self.replace(",", "."))


class Start(NamedTuple):
    """The header, or the first row of a file that has none."""

    number: int
    separator: str
    cells: list[str]


def read_csv(
    file: IO[str], name: str, header: Sequence[str] | None, known: Collection[str] = ()
) -> Iterator[tuple[Place, Row]]:
    """With any separator, and maybe a title above the header, which the `known` column names tell from it."""
    csv.field_size_limit(MAX_ROW_CHARS)
    if declared := re.fullmatch(r'"?sep=([^"\n])"?[,;\s]*', file.readline(100)):  # Excel's, which it shows as no row
        separators = declared[1]
    else:
        separators = "\t,;|" if ".tsv" in name.lower() else ",\t;|"
        file.seek(0)
    position = file.tell()
    sample = file.read(MAX_ROW_CHARS)
    start = find_start(sample, separators, header, known)
    numbers = filter(None, map(NUMBER.fullmatch, re.split(r'[;"\n]', sample) if start.separator == ";" else []))
    marks = {found[1] for found in numbers if not THOUSANDS.fullmatch(found[0])} or {","}  # the decimal ones
    file.seek(position)
    # Only a header can show that a space after the separator is no text.
    spaced = header is None and len(start.cells) > 1 and all(cell.startswith(" ") for cell in start.cells[1:])
    for place, cells in filled_rows(file, name, start.separator, spaced):
        if place.row < start.number:
            yield place, ABOVE_HEADER
        elif header is None:
            header = cells
            named = [plain_name(cell) for cell in cells if cell.strip()]
            if len(set(named)) < len(named):
                raise UserError(f"{place}: two columns have the same name. {HEADER_HINT}")
        elif any(cell.strip() for cell in cells[len(header) :]):
            raise UserError(
                f"{place}: {len(cells)} cells under {len(header)} column name(s). "
                f"Put quotes around text that holds the separator. {HEADER_HINT}"
            )
        else:
            yield place, as_row(header, cells, start.separator, marks)


def find_start(sample: str, separators: str, header: Sequence[str] | None, known: Collection[str]) -> Start:
    """The earliest row that names known columns, under any separator. Of those that fit equally, the first counts."""

    def n_known(start: Start) -> int:
        return len({name for cell in start.cells if (name := plain_name(cell.strip(' "'))) in known})

    firsts, headers = [], []
    for separator in separators:
        with suppress(UserError):  # the quotes do not suit this separator
            rows = islice(filled_rows(io.StringIO(sample), "", separator), 1 if header else HEADER_ROWS)
            for index, (place, cells) in enumerate(rows):
                start = Start(place.row, separator, cells)
                firsts += [start] if index == 0 else []
                is_title = len(cells) > 1 and not any(map(str.strip, cells[1:]))
                if n_known(start) > (index > 0 or is_title):  # further down, one known word could be data
                    headers.append(start)

    def fit(start: Start) -> tuple[int, bool]:
        return len(start.cells) == len(header) if header else n_known(start), len(start.cells) > 1

    if headers and not header:
        return max(headers, key=lambda start: (-start.number, *fit(start)))
    return max(firsts, key=fit, default=Start(1, separators[0], []))


def filled_rows(file: IO[str], name: str, separator: str, spaced: bool = False) -> Iterator[tuple[Place, list[str]]]:
    number, size = 1, 0

    def lines() -> Iterator[str]:
        nonlocal size
        for line in bounded_lines(file, name):
            size += len(line)
            if size > 2 * MAX_ROW_CHARS:  # a quote in a cell is written twice
                raise UserError(f"{Place(name, number)}: {TOO_LARGE}")
            yield line

    try:
        for cells in csv.reader(lines(), delimiter=separator, skipinitialspace=spaced, strict=True):
            if any(cell.strip() for cell in cells):
                yield Place(name, number), cells
            number, size = number + 1, 0
    except csv.Error as error:
        problem = TOO_LARGE if "field limit" in str(error) else f"bad quoting ({error}): double each quote in a cell"
        raise UserError(f"{Place(name, number)}: {problem}") from None


def as_row(header: Sequence[str], cells: list[str], separator: str, decimal_marks: set[str]) -> Row:
    row: Row = {}
    for column, cell in zip(header, cells, strict=False):
        if column.strip() and separator == ";" and (found := NUMBER.fullmatch(cell)):
            row[column] = Number(cell)
            row[column].is_in_doubt = bool(THOUSANDS.fullmatch(cell)) and decimal_marks != {found[1]}
        elif column.strip():
            row[column] = cell
        elif cell.strip():
            row.setdefault(UNNAMED, []).append(cell)
    return row
