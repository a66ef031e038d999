"""Tables in which several names share an entry, and names as people type them."""

import re
from collections.abc import Collection, Mapping
from typing import TypeVar

Entry = TypeVar("Entry")
# As Xcode, coremltools and Swift write them.
_OTHER_NAMES = {
    "neuralengine": "ane",
    "appleneuralengine": "ane",
    "cpuandneuralengine": "cpuandne",
}


def by_name(table: Mapping[str, Entry]) -> dict[str, Entry]:
    """Expand keys that list several names: {'a b': entry} gives {'a': entry, 'b': entry}."""
    return {name: entry for names, entry in table.items() for name in names.split()}


def match_name(name: str, known: Collection[str]) -> str:
    """Return the one known name that equals `name` but for case and spacing, or else `name`."""
    if name in known:
        return name
    spellings = (bare := _bare(name), _OTHER_NAMES.get(bare))
    alike = [each for each in known if _bare(each) in spellings]
    return alike[0] if len(alike) == 1 else name


def _bare(name: str) -> str:
    return re.sub(r"[-_\s]", "", name.casefold())
