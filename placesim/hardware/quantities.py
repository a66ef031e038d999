"""The kinds of number that a profile holds."""

from typing import Annotated

from pydantic import Field

from placesim.strict_models import Record

# The bounds are far beyond any chip, and keep every time that is derived from them finite.
Rate = Annotated[float, Field(ge=1e-9, le=1e12)]
Milliseconds = Annotated[float, Field(ge=0, le=1e9)]
Count = Annotated[int, Field(ge=1, le=2**62)]


class Uncertainty(Record):
    """The factors between which a true time is expected, relative to the prediction."""

    low: Annotated[float, Field(gt=0, le=1)]
    high: Annotated[float, Field(ge=1, le=1e6)]
