"""The built-in systems. CHIP-xN is N chips, linked as a file of hw_profiles/systems says."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from placesim.errors import PlacesimError

SYSTEM_ALIASES = {"t3k": "tt-n300-x8"}
LISTED_SYSTEMS = ("ascend-910b2-x4", "tt-n300-x8", "tt-p150-x4")
"""The usual ones, which lists and suggestions show."""

_NAME = re.compile(r"(.+)-x([0-9]{1,9})")


def name_system(name: str, chips: Mapping[str, str]) -> str | None:
    """Return a system's full name, or None if it is of none. `chips` has the chips' full names."""
    found = _NAME.fullmatch(SYSTEM_ALIASES.get(name, name))
    return f"{chips[found[1]]}-x{int(found[2])}" if found and found[1] in chips else None


def build_system(name: str, folder: Path) -> dict[str, Any]:
    """Return the tables of CHIP-xN, from the file that says how such chips are linked."""
    chip, _, count = name.rpartition("-x")
    tables = (tomllib.loads(path.read_text("utf-8")) for path in folder.glob("*.toml"))
    if (table := next((each for each in tables if chip in each.pop("chips")), None)) is None:
        raise PlacesimError(f"{chip} has no links to others of its kind. Write a system file")
    most = table.pop("most_chips")
    if not 1 <= int(count) <= most:
        raise PlacesimError(f"a built-in system has 1 to {most} of {chip}. Write a system file")
    table["members"] = {"card": {"profile": chip, "count": int(count)}, **table["members"]}
    return table | {"name": name, "description": f"{count} x {chip} {table['description']}"}
