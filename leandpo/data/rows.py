"""A row as every format gives it: a plain dict, its place and limits, and its values as files spell them."""

import json
import math
import re
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from leandpo.errors import UserError, printable

MAX_ROW_CHARS = 2_000_000
MAX_DEPTH = 100
TOO_LARGE = f"the row is over the limit of {MAX_ROW_CHARS:,} characters: shorten or remove it"
TOO_DEEP = f"lists and objects are nested over the limit of {MAX_DEPTH} deep: flatten or remove them"
TEMPLATE_ARGUMENTS = "chat_template_kwargs"  # the column

Row = dict[str, Any]
LABELS = {"true": True, "1": True, "1.0": True, "yes": True, "false": False, "0": False, "0.0": False, "no": False}
MISSING = {"", "nan", "na", "n/a", "#n/a", "<na>", "null", "none", "-"}  # where no text is expected
MEDIA = re.compile(
    r"(.*_)?(image|img|picture|photo|audio|video|pixel_value)s?(_?(path|url|file|name|file_?name|list|bytes|base64|\d+)s?)?"
)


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


class Skip(Exception):
    """A row or example that cannot be trained on. The message is its reason in the data report."""


class Filtered(Skip):
    """Sound data has such rows, ties for one, so any number of them may be left out."""


class TooLong(Skip):
    """Nothing is wrong with the row, but the run's length has no room for it."""


def optional(row: Row, column: str, default: Any = None) -> Any:
    value = row.get(column)
    return default if value is None or value != value else value  # pandas writes a missing value as NaN


def required(row: Row, column: str) -> Any:
    if (value := optional(row, column)) is None:
        raise Skip("missing value")
    return value


def word(row: Row, column: str) -> str:
    """In lower case, and empty if it is missing."""
    spelled = str(optional(row, column, "")).strip().lower()
    return "" if spelled in MISSING else spelled


def number(row: Row, column: str) -> float:
    if not word(row, column):
        raise Skip("missing value")
    value = row[column]
    try:
        if math.isfinite(float(value)):
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    doubt = ": its mark may separate thousands" if getattr(value, "is_in_doubt", False) else ""
    raise UserError(f"{column} holds {value!a:.40}, not a finite number written like 1.5 or -1200{doubt}")


def check_no_media(fields: dict[str, Any]) -> None:
    """Of a row, a message or one of its parts. A flag or a count, such as has_image, holds none."""
    for name, value in fields.items():
        is_binary = isinstance(value, dict) and value.keys() == {"bytes", "path"}  # as `datasets` stores them
        if is_binary or (MEDIA.fullmatch(name) and not re.fullmatch(r"true|false|[\d.]*|\[]|{}", word(fields, name))):
            hint = f"If it is a column that the text does not need, drop it with columns: {{{name}: null}}"
            raise UserError(f"{name} holds images, audio or video, and only text can be trained on. {hint}")


def flag(row: Row, column: str) -> bool | None:
    value = word(row, column)
    if value and value not in LABELS:
        raise UserError(f"{column} holds {value!r:.40}, not true or false. To ignore it: columns: {{{column}: null}}")
    return LABELS.get(value)


def from_json(value: Any) -> Any:
    """CSV files and some datasets keep lists and objects as JSON text. Any other value comes back as it is."""
    if not isinstance(value, str):
        return value
    try:
        value = json.loads(value)
    except ValueError:
        return value
    except RecursionError:
        raise UserError(TOO_DEEP) from None
    check_depth(value)
    return value


def structured(row: Row, column: str) -> list[Any]:
    """An optional list."""
    value = from_json(optional(row, column) or [])
    if not isinstance(value, list):
        raise UserError(f"{column} holds {row[column]!r:.40}, not a list. To ignore it: columns: {{{column}: null}}")
    return value


def arguments(row: Row, column: str) -> dict[str, Any]:
    """An optional object, without the nulls that Arrow gives it for the keys of other rows."""
    value = from_json(optional(row, column)) or {}
    if not isinstance(value, dict):
        raise UserError(f"{column} holds {value!r:.40}, not a JSON object. To ignore it: columns: {{{column}: null}}")
    return {key: value[key] for key in sorted(value) if value[key] is not None}
