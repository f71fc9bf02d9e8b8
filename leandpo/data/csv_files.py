"""CSV and TSV files as spreadsheets and people save them: any separator, and maybe a title above the header."""

import csv
import io
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import IO, NamedTuple

from leandpo.data.rows import MAX_ROW_CHARS, TOO_LARGE, Place, Row, bounded_lines, plain_name
from leandpo.errors import UserError

HEADER_ROWS = 20
HEADER_HINT = f"One of the first {HEADER_ROWS} rows must name the columns, or else name them with header: [...]"
ABOVE_HEADER: Row = {}  # stands for each row of a title, so that the data report can count it
UNNAMED = "(unnamed)"  # the column that holds whatever is under empty header cells, such as pandas's index
NUMBER = re.compile(r"\s*[-+]?\d+([.,])\d+([eE][-+]?\d+)?\s*")
THOUSANDS = re.compile(r"\s*[-+]?[1-9]\d{0,2}[.,]\d{3}\s*")  # or three decimals: only the file's other numbers tell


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
    """`known` holds the column names by which to tell the header from a title."""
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
