"""A row, as every format gives it, and its numbers, flags and lists, in the ways that files spell them."""

import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from leandpo.errors import UserError, printable, refuse_if

MAX_DEPTH = 100
TOO_DEEP = f"lists and objects are nested over the limit of {MAX_DEPTH} deep: flatten or remove them"
LABELS = {"true": True, "1": True, "1.0": True, "yes": True, "false": False, "0": False, "0.0": False, "no": False}
MISSING = {"", "nan", "na", "n/a", "#n/a", "<na>", "null", "none", "-"}  # where no text is expected
LISTS = ("responses", "completions")  # the columns that hold several responses
ABSENT = object()  # a field that is not there, unlike one that is null

Row = dict[str, Any]


class Place(NamedTuple):
    file: str
    row: int  # from 1: a line of JSON Lines, a spreadsheet's row (the header is 1), or a position in a list

    def __str__(self) -> str:
        return f"{printable(self.file)}, row {self.row}"


class Skip(Exception):
    """A row or example that cannot be trained on. It takes its reason in the data report, then any detail."""


class Filtered(Skip):
    """Sound data has such rows, ties for one, so any number of them may be left out."""


class TooLong(Skip):
    """Nothing is wrong with the row, but the run's length has no room for it."""


def plain_name(column: object) -> str:
    return "_".join(str(column).lower().lstrip("\ufeff").split())  # joined files keep their byte-order marks


def is_too_deep(value: Any, depth: int = 0) -> bool:
    """It guards all that recurses later: hashing, JSON and chat templates."""
    if not isinstance(value, (dict, list, tuple)):
        return False
    items = value.values() if isinstance(value, dict) else value
    return depth == MAX_DEPTH or any(is_too_deep(item, depth + 1) for item in items)


def from_json(value: Any) -> Any:
    """CSV files and some datasets keep lists and objects as JSON text. Any other value comes back as it is."""
    if isinstance(value, str):
        try:
            refuse_if(is_too_deep(value := json.loads(value)), TOO_DEEP)
        except RecursionError:
            raise UserError(TOO_DEEP) from None
        except ValueError:
            pass
    return value


def optional(row: Row, column: str, default: Any = None) -> Any:
    value = row.get(column)
    return default if value is None or value != value else value  # pandas writes a missing value as NaN


def missing(row: Row, column: str) -> Skip:
    return Skip("missing value", f" (it has {', '.join(row):.200}, with nothing in {column})")


def required(row: Row, column: str) -> Any:
    if (value := optional(row, column)) is None:
        raise missing(row, column)
    return value


def word(row: Row, column: str) -> str:
    """In lower case, and empty if it is missing."""
    spelled = str(optional(row, column, "")).strip().lower()
    return "" if spelled in MISSING else spelled


def number(row: Row, column: str) -> float:
    if not word(row, column):
        raise missing(row, column)
    with suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(value := float(row[column])):
            return value
    raise UserError(f"{column} holds {row[column]!a:.40}, not a finite number written like 1.5 or -1200")


def _is_not(kind: str, row: Row, column: str) -> UserError:
    return UserError(f"{column} holds {row[column]!r:.40}, not {kind}. To ignore it: columns: {{{column}: null}}")


def flag(row: Row, column: str) -> bool | None:
    if (value := word(row, column)) and value not in LABELS:
        raise _is_not("true or false", row, column)
    return LABELS.get(value)


def structured(row: Row, column: str) -> list[Any]:
    """An optional list."""
    if not isinstance(value := from_json(optional(row, column) or []), list):
        raise _is_not("a list", row, column)
    return value


def arguments(row: Row, column: str) -> dict[str, Any]:
    """An optional object, without the nulls that Arrow gives it for the keys of other rows."""
    if not isinstance(value := from_json(optional(row, column)) or {}, dict):
        raise _is_not("a JSON object", row, column)
    return {key: value[key] for key in sorted(value) if value[key] is not None}


def beside(row: Row, of_responses: Sequence[str], suffix: str, n_responses: int) -> list[tuple[Row, str]]:
    """Where each response has its value of a column such as chosen_cut, or its item of one such as responses_cut."""
    columns = [f"{name}_{suffix}" for name in of_responses]
    if not columns or of_responses[0] not in LISTS:
        return [(row, column) for column in columns]
    values = structured(row, columns[0]) or [None] * n_responses
    if len(values) != n_responses:
        raise UserError(f"{columns[0]} needs a value for each of the {n_responses} responses, not {len(values)}")
    return [({columns[0]: value}, columns[0]) for value in values]


# ---- The `columns` option: {our name: a column or field of the file, several as one list, or None}


def mapped_names(columns: Row) -> list[str]:
    return [name for old in columns.values() if old for name in (old if isinstance(old, list) else [old])]


def path_to(name: str, row: Row) -> list[str]:
    """Of `query`, `info.post`, `summaries.0.text` or `-answers.rank`. A column of the very name comes first."""
    name = name if name in row else name.removeprefix("-")
    return [name] if name in row else name.split(".")


def follow(value: Any, path: Sequence[str]) -> Any:
    """In a list, a number picks one item, and a name picks that field of every item. ABSENT if there is none."""
    if not path:
        return value
    if isinstance(value := from_json(value), dict):
        return follow({plain_name(key): item for key, item in value.items()}.get(path[0], ABSENT), path[1:])
    if not isinstance(value, list):
        return ABSENT
    if re.fullmatch(r"-?[0-9]{1,9}", path[0]):
        return follow(value[int(path[0])], path[1:]) if -len(value) <= int(path[0]) < len(value) else ABSENT
    return ABSENT if ABSENT in (items := [follow(item, path) for item in value]) else items


def field_of(row: Row, name: str) -> Any:
    if (value := follow(row, path_to(name, row))) is ABSENT:
        return None
    if name in row or not name.startswith("-") or not word({name: value}, name):
        return value
    if isinstance(ranks := from_json(value), list):  # the minus marks a rank, where lower is better
        return [-number({name: rank}, name) for rank in ranks]
    return -number({name: value}, name)


def renamed(row: Row, columns: Row) -> Row:
    """A column that is mapped from, in whole or in part, is no longer there under its own name."""
    gone = {*columns, *(path_to(name, row)[0] for name in mapped_names(columns))}
    result = {column: value for column, value in row.items() if column not in gone}
    for new, old in sorted(columns.items(), key=lambda item: not isinstance(item[1], list)):
        if old and isinstance(old, list):
            values = result[new] = [field_of(row, name) for name in old]
            while values and optional({new: values[-1]}, new, "") == "":  # a shorter list leaves its last cells empty
                values.pop()
        elif old:
            result[new] = field_of(row, old)
    return result


def unread_fields(rows: Sequence[Row], columns: Row) -> list[str]:
    """Those beside the mapped ones, in an object. It refuses a mapping that none of the rows can serve."""
    found, unread = dict.fromkeys(column for row in rows for column in row), []
    paths = [path_to(name, found) for name in mapped_names(columns)]
    for path in paths:
        if (column := path[0]) not in found:
            raise UserError(f"the config maps the column {column}, but the columns are {', '.join(found):.300}")
        held = next(row[column] for row in rows if column in row)
        if all(follow(row, path) is ABSENT for row in rows):
            raise UserError(f"the config maps the field {'.'.join(path)}, but {column} holds {held!r:.120}")
        if path[1:] and isinstance(held := from_json(held), dict):
            unread += [[column, plain_name(key)] for key in held]
    return [".".join(field) for field in unread if field not in [path[:2] for path in paths]]
