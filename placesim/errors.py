"""The one exception that placesim raises for bad input, and helpers that word it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

_MOST_NAMES_LISTED = 12


class PlacesimError(ValueError):
    """Bad input. The message names the file, the place in it and the cause."""


class MissingSizesError(PlacesimError):
    """A model has open dimensions with no size. `names` are the keys of `--dim` that it needs."""

    def __init__(self, message: str, names: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.names = tuple(names)


@contextmanager
def located(place: str) -> Iterator[None]:
    """Put `place` in front of the message of any `PlacesimError` raised in the block."""
    try:
        yield
    except MissingSizesError as error:
        raise MissingSizesError(f"{place}: {error}", error.names) from None
    except PlacesimError as error:
        raise PlacesimError(f"{place}: {error}") from None


def missing_extra(what: str, extra: str) -> PlacesimError:
    """Return the error for an optional package that is not installed, with the line that installs
    it.
    """
    return PlacesimError(
        f"{what} needs an optional package. In placesim's checkout, run: pip install '.[{extra}]'"
    )


def unknown_name(what: str, name: str, known: Iterable[str]) -> PlacesimError:
    """Return the error for a mistyped name, with the nearest known one or a short list."""
    names = list(known)
    hints = []
    ends_alike = [known for known in names if known.endswith((f"-{name}", f".{name}"))]
    if nearest := ends_alike or get_close_matches(name.lower(), names, n=1, cutoff=0.55):
        hints.append(f" Did you mean '{nearest[0]}'?")
    if 1 < len(names) <= _MOST_NAMES_LISTED or (len(names) == 1 and not nearest):
        hints.append(f" Choose from: {', '.join(names)}.")
    return PlacesimError(f"unknown {what} '{name}'.{''.join(hints)}")
