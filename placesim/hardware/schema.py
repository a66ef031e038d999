"""The schema of a chip's profile. docs/profiles.md describes each key."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from placesim.strict_models import Record

# The bounds are far beyond any chip, and keep every time that is derived from them finite.
Rate = Annotated[float, Field(ge=1e-9, le=1e12)]
Milliseconds = Annotated[float, Field(ge=0, le=1e9)]
Count = Annotated[int, Field(ge=1, le=2**62)]

Amount = Annotated[float, Field(ge=0)]
RowCount = Annotated[int, Field(ge=0)]
FittedRange = Annotated[list[Amount], Field(min_length=2, max_length=2)]
FusionMode = Literal["fused", "as_written", "decomposed"]
"""A runtime makes one op of a pattern, leaves both spellings alone, or spells the one op out."""

FORMAT_VERSION = 1
BORROWED = "borrowed"
"""The source of a figure that is another chip's. Its entry under `sources` names that chip."""
# An interval whose top is this many times its bottom can hide which of two devices is faster.
_WIDE_INTERVAL = 4


class Uncertainty(Record):
    """The factors between which a true time is expected, relative to the prediction."""

    low: Annotated[float, Field(gt=0, le=1)]
    high: Annotated[float, Field(ge=1, le=1e6)]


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
    model_interval_is_whole: bool = False
    """It is from enough unrelated models to stand in for the intervals of measured kernels."""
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


@dataclass(frozen=True, slots=True)
class Figure:
    """One value of a profile, and where it comes from."""

    value: Any
    source: str | None = None
    """A key of the profile's `sources`, 'assumption' or 'override'."""
    note: str | None = None


class Cache(Record):
    """A cache that the hardware manages."""

    capacity_bytes: Count
    bandwidth_gb_per_s: Rate


class Device(Record):
    """A processor's peak rates."""

    matrix_tflops: Rate
    vector_gflops: Rate | None = None
    """The rate of ops without multiply-accumulates, or None where only memory limits them."""
    bandwidth_gb_per_s: Rate
    memory: str
    on_chip: str | None = None
    caches: dict[str, Cache] = Field(default_factory=dict)
    overlaps: bool = True
    """Whether arithmetic and memory traffic run at once, or add up."""
    headroom: Annotated[float, Field(ge=1, le=1e6)] = 2.0
    """How many times faster than these rates a timing may be before it is taken for a mistake."""


class Memory(Record):
    """One level of memory."""

    level: str
    capacity_bytes: Count
    reserved_bytes: Annotated[int, Field(ge=0)] = 0
    """The part of the capacity that the driver and the runtime keep for themselves."""

    @property
    def usable_bytes(self) -> int:
        """The bytes that a process can have."""
        return self.capacity_bytes - self.reserved_bytes

    @model_validator(mode="after")
    def _check_reserve(self) -> Self:
        if self.usable_bytes <= 0:
            raise ValueError("reserved_bytes must be less than capacity_bytes")
        return self


class Link(Record):
    """A one-way path between devices that share no memory."""

    source: str
    target: str
    latency_ms: Milliseconds
    bandwidth_gb_per_s: Rate


class Runtime(Record):
    """How the vendor's software drives the devices. The tables are by device."""

    accelerator: str
    fallback: str
    partners: list[str] = Field(default_factory=list)
    """The devices that form one accelerator with `accelerator`, and take the ops that it cannot."""
    label: str | None = None
    """The name that reports give to the accelerator with its partners."""
    concurrent: bool = False
    switch_ms: Milliseconds = 0.0
    launch_ms: dict[str, Milliseconds] = Field(default_factory=dict)
    kernel_ms: dict[str, Milliseconds] = Field(default_factory=dict)
    name: str = "the runtime"
    """What notes call the software that converts and optimises a graph."""
    fusions: dict[str, FusionMode] = Field(default_factory=dict)
    """What it does with each pattern. One that is not listed stays as it is written."""
    fused_ops: dict[str, str] = Field(default_factory=dict)
    """For a pattern that it does not fuse, what a user can write to get one kernel."""
    own_ops: list[str] = Field(default_factory=list)
    """The op types of its own format that it runs whole, where other formats' are decomposed."""

    def label_of(self, device: str) -> str:
        """Return the name that reports give to a device with its partners."""
        is_labelled = self.accelerator in self.with_partners(device)
        return self.label if self.label and is_labelled else device.upper()

    def with_partners(self, device: str) -> tuple[str, ...]:
        """Return a device, and then any that are one accelerator with it."""
        group = (self.accelerator, *self.partners)
        return tuple(dict.fromkeys((device, *group))) if device in group else (device,)


class Profile(Record):
    """A chip, with the software that drives it."""

    format_version: int
    name: str
    description: str = ""
    family: str
    chip: str | None = None
    """The built-in profile that this one derives from. Timings of another chip do not apply."""
    architecture: str | None = None
    """The chip's architecture, which decides whether a trace applies that names only that."""
    product: str | None = None
    """The iPhone, iPad or Mac whose platform and memory it has."""
    stack: str | None = None
    """The software whose table of fusions it starts from, if that is not its family's usual one."""
    sources: dict[str, str] = Field(default_factory=dict)
    devices: dict[str, Device]
    memories: dict[str, Memory]
    links: dict[str, Link] = Field(default_factory=dict)
    runtime: Runtime
    uncertainty: dict[str, Uncertainty]
    rules: dict[str, Any] = Field(default_factory=dict)
    """The family's own settings and support rules, which the family validates."""
    estimator: dict[str, Any] = Field(default_factory=dict)
    """A model of the vendor's own cost estimates, which the family validates."""
    llm: dict[str, Any] = Field(default_factory=dict)
    """How the vendor's stack serves a language model, which the family validates."""
    fit: Fit | None = None
    figures: dict[str, Figure] = Field(default_factory=dict, repr=False)
    """Every value outside `fit` by its dotted key, with its source."""

    def fitted(self, device: str) -> FittedDevice | None:
        """Return the fit that is in use for a device."""
        return self.fit.devices.get(device) if self.fit and self.fit.enabled else None

    def list_borrowed(self) -> dict[str, Any]:
        """Return the values that are another chip's, by their dotted keys."""
        return {key: each.value for key, each in self.figures.items() if each.source == BORROWED}

    def is_barely_known(self, device: str) -> bool:
        """Return whether a device has no fit, or one whose whole models miss severalfold."""
        fitted = self.fitted(device)
        interval = fitted and fitted.model_interval
        return not fitted or bool(interval and interval.high > _WIDE_INTERVAL * interval.low)

    def is_of(self, chip: str | None) -> bool:
        """Return whether timings of `chip` apply to this profile. None is an unknown chip."""
        return chip in (None, self.chip or self.name, self.architecture)

    def floor(self, device: str) -> float:
        """Return the least time of a kernel on a device, as a part of its time at peak rates."""
        return (self.fitted(device) or FittedDevice()).floor

    @model_validator(mode="after")
    def _check_references(self) -> Self:
        devices = {
            "runtime.accelerator": self.runtime.accelerator,
            "runtime.fallback": self.runtime.fallback,
            **{f"runtime.partners.{at}": name for at, name in enumerate(self.runtime.partners)},
            **{f"runtime.launch_ms.{name}": name for name in self.runtime.launch_ms},
            **{f"runtime.kernel_ms.{name}": name for name in self.runtime.kernel_ms},
            **{f"links.{name}.source": link.source for name, link in self.links.items()},
            **{f"links.{name}.target": link.target for name, link in self.links.items()},
            **{f"fit.devices.{name}": name for name in (self.fit.devices if self.fit else ())},
        }
        for key, name in devices.items():
            if name not in self.devices:
                raise ValueError(f"{key}: there is no device '{name}'")
        for name, device in self.devices.items():
            for memory in {device.memory, device.on_chip} - {None, *self.memories}:
                raise ValueError(f"devices.{name}: there is no memory '{memory}'")
            if name not in self.uncertainty:
                raise ValueError(f"uncertainty.{name}: this key is required")
        return self
