"""Files to rows.

Rows are streamed and no type is guessed, so text that looks like a number, a date or "NA" stays text.
"""

import gzip
import json
import re
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import accumulate, chain, count
from pathlib import Path
from typing import IO, Any

import pyarrow
import pyarrow.parquet

from leandpo.data.csv_files import read_csv
from leandpo.data.rows import MAX_ROW_CHARS, TOO_DEEP, TOO_LARGE, Place, Row, bounded_lines
from leandpo.errors import UserError, printable

DATA_FILE = re.compile(r"\.(jsonl|ndjson|json|csv|tsv|parquet|arrow)(\.gz)?$", re.IGNORECASE)
MAX_EXPANSION, ALWAYS_ALLOWED = 200, 100_000_000  # times the file's size, and bytes
JSON_HINT = "The file must hold one object per line, or one array of objects"
JSON_SPACE = re.compile(r"[ \t\n\r]*")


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


def read_arrow(
    file: IO[bytes], name: str, file_format: str, limit: float = float("inf")
) -> Iterator[tuple[Place, Row]]:
    """`limit` is the most bytes that it may unpack to."""

    def batches() -> Iterable[Any]:
        file.seek(0)
        return parquet_batches(file, name, limit) if file_format == "parquet" else pyarrow.ipc.open_stream(file)

    check_expansion((batch.nbytes for batch in batches()), name, limit)
    return arrow_rows(name, chain.from_iterable(batch.to_pylist() for batch in batches()))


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


def arrow_rows(name: str, rows: Iterable[Row]) -> Iterator[tuple[Place, Row]]:
    return ((Place(name, number), without_filler(row)) for number, row in enumerate(rows, 1))


def without_filler(value: Any, in_tool: bool = False) -> Any:
    """Arrow gives each tool and call the keys of all the others, as nulls, and a template would write them out."""
    if isinstance(value, list):
        return [without_filler(item, in_tool) for item in value]
    if isinstance(value, dict):
        items = ((key, item) for key, item in value.items() if item is not None or not in_tool)
        return {key: without_filler(item, in_tool or key in ("tools", "tool_calls")) for key, item in items}
    return value


def read_json(file: IO[str], name: str) -> Iterator[tuple[Place, Row]]:
    """One object per line, or one array of objects: both are found under both extensions."""
    is_array = file.read(4096).lstrip().startswith("[")
    file.seek(0)
    for place, row in array_items(file, name) if is_array else line_items(file, name):
        if not isinstance(row, dict):
            raise UserError(f"{place}: a row must be a JSON object, not a {type(row).__name__}. {JSON_HINT}")
        yield place, row


def line_items(file: IO[str], name: str) -> Iterator[tuple[Place, Any]]:
    for number, line in enumerate(bounded_lines(file, name), 1):
        line = line.lstrip("\ufeff")  # joined files keep their byte-order marks
        try:
            if line.strip():
                yield Place(name, number), json.loads(line)
        except (ValueError, RecursionError) as error:
            raise json_error(error, Place(name, number), number) from None


def array_items(file: IO[str], name: str) -> Iterator[tuple[Place, Any]]:
    """The json module would hold the whole array. Here it parses one item at a time, in a window on the file."""
    reach = 6 * MAX_ROW_CHARS  # a character may be written as \u00e9
    decoder, window, first_line = json.JSONDecoder(), file.read(2 * reach), 1

    def after_space(position: int) -> int:
        space = JSON_SPACE.match(window, position)
        return space.end() if space else position

    at = window.index("[") + 1
    for number in count(1):
        if at > reach:
            first_line += window.count("\n", 0, at)
            window, at = window[at:] + file.read(at), 0
        try:
            at = after_space(at)
            if number > 1 or not window.startswith("]", at):
                item, at = decoder.raw_decode(window, at)
                yield Place(name, number), item
                at = after_space(at)
            if window.startswith("]", at):
                break
            if not window.startswith(",", at):
                raise json.JSONDecodeError("Expecting ',' or ']'", window, at)
            at += 1
        except (ValueError, RecursionError) as error:
            ran_out = "Unterminated string" in str(error) or getattr(error, "pos", 0) - at > MAX_ROW_CHARS
            if ran_out and len(window) == 2 * reach:
                raise UserError(f"{Place(name, number)}: {TOO_LARGE}") from None
            raise json_error(error, Place(name, number), first_line + getattr(error, "lineno", 1) - 1) from None
    if window[at + 1 :].strip() or any(part.strip() for part in iter(lambda: file.read(reach), "")):
        raise UserError(f"{name}: not valid JSON (there is more after the array's end). {JSON_HINT}")


def json_error(error: Exception, place: Place, line: int) -> UserError:
    if isinstance(error, json.JSONDecodeError):
        problem = f"{error.msg.removesuffix(' at')} at {error.doc[error.pos : error.pos + 20]!r}"
        return UserError(f"{place.file}, line {line}: not valid JSON ({problem}). {JSON_HINT}")
    return UserError(f"{place}: {TOO_DEEP if isinstance(error, RecursionError) else 'a number has too many digits'}")
