"""A row as every format gives it: a plain dict, the place where a person would find it, and its limits."""

from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from leandpo.errors import UserError, printable

MAX_ROW_CHARS = 2_000_000
MAX_DEPTH = 100
TOO_LARGE = f"the row is over the limit of {MAX_ROW_CHARS:,} characters: shorten or remove it"
TOO_DEEP = f"lists and objects are nested over the limit of {MAX_DEPTH} deep: flatten or remove them"
TEMPLATE_ARGUMENTS = "chat_template_kwargs"  # the column

Row = dict[str, Any]


class Place(NamedTuple):
    file: str
    row: int  # from 1: a line of JSON Lines, a spreadsheet's row (the header is 1), or a position in a list

    def __str__(self) -> str:
        return f"{printable(self.file)}, row {self.row}"


def plain_name(column: object) -> str:
    return "_".join(str(column).lower().lstrip("\ufeff").split())  # joined files keep their byte-order marks


def check_depth(value: Any) -> None:
    """Level by level, as it guards all that recurses later: hashing, JSON and chat templates."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nested = [item for item in level if isinstance(item, (dict, list, tuple))]
        if not nested:
            return
        level = [child for item in nested for child in (item.values() if isinstance(item, dict) else item)]
    raise UserError(TOO_DEEP)


def bounded_lines(file: IO[str], name: str) -> Iterator[str]:
    """The file's lines. One that is too long is refused before the rest of it is read."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARS:
            raise UserError(f"{name}, line {number}: {TOO_LARGE}")
        yield line
