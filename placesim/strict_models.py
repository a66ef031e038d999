"""The strict pydantic base model for files, and its errors as `PlacesimError`."""

from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import BaseModel, ConfigDict, ValidationError

from placesim.errors import PlacesimError

_UNKNOWN_KEY = ("extra_forbidden", "unexpected_keyword_argument")
_PLAINER = {"missing": "this key is required", **dict.fromkeys(_UNKNOWN_KEY, "unknown key")}


class Record(BaseModel):
    """A part of a file: immutable, with no unknown keys, no coercion and no NaN."""

    # Building schemas on first use keeps formats that a run never meets out of start-up time.
    model_config = ConfigDict(
        frozen=True, extra="forbid", strict=True, allow_inf_nan=False, defer_build=True
    )


@contextmanager
def validating(*section: str) -> Iterator[None]:
    """Turn a failed validation into one message that names the key, below `section`."""
    try:
        yield
    except ValidationError as failure:
        errors = failure.errors(include_url=False)
        # A mistyped key is both unknown and missing, and the unknown one is the better clue.
        first = min(errors, key=lambda error: error["type"] not in _UNKNOWN_KEY)
        place = ".".join(str(part) for part in (*section, *first["loc"]))
        cause = _PLAINER.get(first["type"], first["msg"].removeprefix("Value error, "))
        cause = cause[:1].lower() + cause[1:]
        raise PlacesimError(f"{place}: {cause}" if place else cause) from None


def check_version(found: object, newest: int, key: str) -> None:
    """Refuse a format version that this release cannot read."""
    if type(found) is not int or found < 1:
        raise PlacesimError(f"{key}: must be a whole number from 1; this release writes {newest}")
    if found > newest:
        raise PlacesimError(
            f"{key}: version {found} is newer than this placesim reads ({newest}). Upgrade placesim"
        )
