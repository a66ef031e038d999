"""The `[fit]` section of a profile. docs/profiles.md describes each key."""

from typing import Annotated

from pydantic import Field

from placesim.hardware.quantities import Rate, Uncertainty
from placesim.strict_models import Record

Amount = Annotated[float, Field(ge=0)]
RowCount = Annotated[int, Field(ge=0)]
FittedRange = Annotated[list[Amount], Field(min_length=2, max_length=2)]


class FittedClass(Record):
    """What is known of one class of kernels on one device."""

    factors: dict[str, Rate]
    """What each term's time at the profile's rates is multiplied by."""
    rows: RowCount = 0
    """The distinct timings of such a kernel alone, on this chip."""
    flops: FittedRange = Field(default_factory=lambda: [0.0, 0.0])
    bytes: FittedRange = Field(default_factory=lambda: [0.0, 0.0])
    dtypes: list[str] = Field(default_factory=list)
    """The dtypes that were timed. A class with none only follows related classes."""
    interval: Uncertainty | None = None


class HeldOut(Record):
    """The error on timings that were left out of a fit."""

    left_out: str
    cases: RowCount
    median_error: Amount
    coverage: Annotated[float, Field(ge=0, le=1)]


class FittedDevice(Record):
    """The fit of one device."""

    classes: dict[str, FittedClass] = Field(default_factory=dict)
    model_interval: Uncertainty | None = None
    """A whole model's interval is at least this wide."""
    floor: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The least time of a kernel, as a part of its time at peak rates."""
    op_error: HeldOut | None = None
    model_error: HeldOut | None = None


class DataSource(Record):
    """A file of measurements."""

    path: str
    rows: RowCount
    repository: str | None = None
    commit: str | None = None


class Fit(Record):
    """The `[fit]` section of a profile, which holds all that was learnt from measurements."""

    model_version: int
    """The version of the family's cost model, whose terms the factors multiply."""
    enabled: bool = True
    note: str | None = None
    """A note that every result which rests on this fit carries."""
    data: list[DataSource] = Field(default_factory=list)
    devices: dict[str, FittedDevice] = Field(default_factory=dict)
