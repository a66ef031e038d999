"""What a profile holds. docs/profiles.md describes each key."""

from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from placesim.validation import Record

FORMAT_VERSION = 1

# The bounds are far beyond any chip, and keep every time that is derived from them finite.
Rate = Annotated[float, Field(ge=1e-9, le=1e12)]
Milliseconds = Annotated[float, Field(ge=0, le=1e9)]
Count = Annotated[int, Field(ge=1, le=2**62)]


@dataclass(frozen=True, slots=True)
class Figure:
    """One value of a profile, and where it comes from."""

    value: Any
    source: str | None = None
    """A key of the profile's `sources`, 'assumption' or 'override'."""
    note: str | None = None


class Device(Record):
    """A processor's peak rates."""

    matrix_tflops: Rate
    vector_gflops: Rate | None = None
    """None where memory, never arithmetic, limits ops without multiply-accumulates."""
    bandwidth_gb_per_s: Rate
    memory: str
    on_chip: str | None = None


class Memory(Record):
    """One level of memory."""

    level: str
    capacity_bytes: Count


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
    concurrent: bool = False
    switch_ms: Milliseconds = 0.0
    launch_ms: dict[str, Milliseconds] = Field(default_factory=dict)
    kernel_ms: dict[str, Milliseconds] = Field(default_factory=dict)


class Uncertainty(Record):
    """The factors between which a device's true time is expected, relative to the prediction."""

    low: Annotated[float, Field(gt=0, le=1)]
    high: Annotated[float, Field(ge=1, le=1e6)]


class Profile(Record):
    """A chip, with the software that drives it."""

    format_version: int
    name: str
    description: str = ""
    family: str
    sources: dict[str, str] = Field(default_factory=dict)
    devices: dict[str, Device]
    memories: dict[str, Memory]
    links: dict[str, Link] = Field(default_factory=dict)
    runtime: Runtime
    uncertainty: dict[str, Uncertainty]
    rules: dict[str, Any] = Field(default_factory=dict)
    """What the devices support. The family checks it."""
    estimator: dict[str, Any] = Field(default_factory=dict)
    """A model of the vendor's own cost estimates. The family checks it."""
    figures: dict[str, Figure] = Field(default_factory=dict, repr=False)
    """Every value by its dotted key, with its source."""

    @model_validator(mode="after")
    def _check_references(self) -> Self:
        devices = {
            "runtime.accelerator": self.runtime.accelerator,
            "runtime.fallback": self.runtime.fallback,
            **{f"runtime.launch_ms.{name}": name for name in self.runtime.launch_ms},
            **{f"runtime.kernel_ms.{name}": name for name in self.runtime.kernel_ms},
            **{f"links.{name}.source": link.source for name, link in self.links.items()},
            **{f"links.{name}.target": link.target for name, link in self.links.items()},
        }
        for key, name in devices.items():
            if name not in self.devices:
                raise ValueError(f"{key}: there is no device '{name}'")
        for name, device in self.devices.items():
            for memory in {device.memory, device.on_chip or device.memory} - self.memories.keys():
                raise ValueError(f"devices.{name}: there is no memory '{memory}'")
            if name not in self.uncertainty:
                raise ValueError(f"uncertainty.{name}: this key is required")
        return self
