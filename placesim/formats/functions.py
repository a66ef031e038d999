"""Choosing one function of a program that has several."""

from collections.abc import Collection

from placesim import words
from placesim.errors import PlacesimError, unknown_name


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
    others = words.tally((other for other in names if other != name), most_named)
    warning = f"Only function '{name}' is read, not {others}. Choose another with --model."
    return name, [warning] if others else []
