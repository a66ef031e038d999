"""Choosing one function of a program that has several, and the limits on inlining the others."""

from collections.abc import Collection

from placesim.errors import PlacesimError, unknown_name
from placesim.formatting import list_names

MAX_CALL_DEPTH = 50
MOST_PREFIX_CHARACTERS = 500
"""Of a call's name, which goes before the name of all that is inlined."""


def choose(
    names: Collection[str], wanted: str | None, default: str = "main", most_named: int = 4
) -> tuple[str, list[str]]:
    """The function to read, and a warning if the user did not say to leave the others out."""
    if not names:
        raise PlacesimError("the program has no function")
    if wanted is not None:
        if wanted not in names:
            raise unknown_name("function", wanted, names)
        return wanted, []
    name = default if default in names else next(iter(names))
    others = list_names((other for other in names if other != name), most_named)
    warning = f"Only function '{name}' is read, not {others}. Choose another with --model."
    return name, [warning] if others else []
