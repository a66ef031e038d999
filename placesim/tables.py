"""Tables in which several names share an entry."""

from collections.abc import Mapping
from typing import TypeVar

Entry = TypeVar("Entry")


def by_name(table: Mapping[str, Entry]) -> dict[str, Entry]:
    """{'a': entry, 'b': entry} for {'a b': entry}."""
    return {name: entry for names, entry in table.items() for name in names.split()}
