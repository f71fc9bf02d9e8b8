"""A row's numbers, flags, lists and objects, in the ways that files spell them."""

import json
import math
import re
from typing import Any

from leandpo.data.rows import TOO_DEEP, Row, check_depth
from leandpo.errors import UserError

LABELS = {"true": True, "1": True, "1.0": True, "yes": True, "false": False, "0": False, "0.0": False, "no": False}
MISSING = {"", "nan", "na", "n/a", "#n/a", "<na>", "null", "none", "-"}  # where no text is expected
MEDIA = re.compile(
    r"(.*_)?(image|img|picture|photo|audio|video|pixel_value)s?(_?(path|url|file|name|file_?name|list|bytes|base64|\d+)s?)?"
)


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
