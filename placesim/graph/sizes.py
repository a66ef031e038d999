"""The sizes that a user asks for by name, on their way to the source of a graph."""

from collections.abc import Iterable, Mapping

from placesim.errors import PlacesimError

CARRIED = ("batch", "seq")
"""What can be carried through a graph whose source has no such dimension."""


class Sizes(dict[str, int]):
    """Sizes by name, from a caller who sees to any of `CARRIED` that the source does not set."""

    offered: tuple[str, ...] = ()
    """The dimensions that the source has."""


def offer(asked: Mapping[str, int], names: Iterable[str]) -> dict[str, int]:
    """The sizes that are for a source with these dimensions to set, or to refuse."""
    if not isinstance(asked, Sizes):
        return dict(asked)
    asked.offered = tuple(names)
    return {key: size for key, size in asked.items() if key in asked.offered or key not in CARRIED}


def no_such_size(name: str, cause: str) -> PlacesimError:
    """The error of a source that has no flexible dimension."""
    return PlacesimError(f"--dim {name}: {cause}. Only {' and '.join(CARRIED)} can be changed")
