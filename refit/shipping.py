"""A built-in profile out of a fit that several chips share."""

from collections.abc import Mapping, Sized
from posixpath import normpath

from placesim.api.validation import refining
from placesim.hardware import Profile
from placesim.hardware.schema import DataSource
from refit import origin


def shipped(published: Profile, fitted: Profile, samples: Mapping[str, Sized]) -> Profile:
    """Return a chip's own figures with a sibling's fit. `samples` are by their file."""
    sources = [
        DataSource(**origin(normpath(f"{published.family}/{path}")), rows=len(some))
        for path, some in samples.items()
    ]
    return refining.with_sources(published.model_copy(update={"fit": fitted.fit}), sources, None)
