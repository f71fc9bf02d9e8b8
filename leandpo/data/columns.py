"""The `columns` option: our names for a file's columns, and for the fields inside them."""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

from leandpo.data.rows import Row, plain_name
from leandpo.data.values import from_json, number, optional


class Field(NamedTuple):
    """Such as `query`, `info.post`, `summaries.0.text` or `-answers.rank`."""

    column: str
    keys: Sequence[str] = ()
    negated: bool = False  # it is a rank, where lower is better

    @classmethod
    def named(cls, name: str, found: Collection[str]) -> "Field":
        """A column that is `found` under the very name comes first, whatever dots or minus it has."""
        if name in found:
            return cls(name)
        path = name.removeprefix("-")
        column, *keys = [path] if path in found else path.split(".")
        return cls(column, keys, negated=path != name)

    def is_in(self, row: Row) -> bool:
        with suppress(LookupError):
            follow(row[self.column], self.keys)
            return True
        return False

    def value_in(self, row: Row) -> Any:
        try:
            value = follow(row[self.column], self.keys)
        except LookupError:
            return None
        if not self.negated:
            return value
        if isinstance(ranks := from_json(value), list):
            return [-number({self.column: rank}, self.column) for rank in ranks]
        return -number({self.column: value}, self.column)


def follow(value: Any, keys: Sequence[str]) -> Any:
    """In a list, a number picks one item, and a name picks that field of every item."""
    if not keys:
        return value
    value, key = from_json(value), keys[0]
    if isinstance(value, dict):
        return follow({plain_name(name): item for name, item in value.items()}[key], keys[1:])
    if not isinstance(value, list):
        raise LookupError(key)
    if re.fullmatch(r"-?[0-9]{1,9}", key):
        return follow(value[int(key)], keys[1:])
    return [follow(item, keys) for item in value]


class Renaming:
    """A column that is mapped from, in whole or in part, is no longer there under its own name.

    Several may be gathered into one list, as in responses: [a, b, c].
    """

    def __init__(self, columns: Mapping[str, Any], found: Collection[str]) -> None:
        named = {plain_name(new): old for new, old in columns.items() if old not in (None, "", [])}
        self.lists = {
            new: [Field.named(plain_name(each), found) for each in old]
            for new, old in named.items()
            if isinstance(old, list)
        }
        self.fields = {new: Field.named(plain_name(old), found) for new, old in named.items() if new not in self.lists}
        self.sources = [*self.fields.values(), *chain(*self.lists.values())]
        self.removed = {*map(plain_name, columns), *(field.column for field in self.sources)}
        self.columns = [column for column in found if column not in self.removed] + list(named)

    def unread_fields(self, row: Row) -> list[str]:
        """Those beside the mapped ones, in an object."""
        read = {f"{field.column}.{field.keys[0]}" for field in self.sources if field.keys}
        columns = dict.fromkeys(field.column for field in self.sources if field.keys)
        objects = {column: value for column in columns if isinstance(value := from_json(row.get(column)), dict)}
        paths = [f"{column}.{plain_name(key)}" for column, value in objects.items() for key in value]
        return [path for path in paths if path not in read]

    def apply(self, row: Row) -> Row:
        kept = {column: value for column, value in row.items() if column not in self.removed}
        gathered = {new: _gathered(row, fields) for new, fields in self.lists.items()}
        return kept | gathered | {new: field.value_in(row) for new, field in self.fields.items()}


def _gathered(row: Row, fields: Sequence[Field]) -> list[Any]:
    """A shorter list leaves its row's last cells empty."""
    fields = list(fields)
    while fields and (not fields[-1].is_in(row) or optional(row, fields[-1].column, "") == ""):
        fields.pop()
    return [field.value_in(row) for field in fields]
