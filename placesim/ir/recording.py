"""What a vendor's tool wrote down about a model, as opposed to what placesim works out."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass, field

from placesim.errors import PlacesimError

MAX_MS = 1e12
SHAPES_FROM = {
    "apple": "Add --graph model.mil",
    "ascend": "Profile again with profiler_level=Level1 or higher (msprof: --task-time=l1)",
}
"""What gives shapes to a file that has none, by the family that recorded it."""


def _check_times(times_ms: Iterable[float]) -> None:
    for time_ms in times_ms:
        if not (math.isfinite(time_ms) and 0 <= time_ms <= MAX_MS):
            raise PlacesimError(f"{time_ms} is not a time in milliseconds")


@dataclass(frozen=True, slots=True, kw_only=True)
class Recorded:
    """The record of one op. A backend is a device, or 'device/library' where it has several."""

    backend: str
    supported: tuple[str, ...] | None = None
    """The devices that could have run it, of those that the tool was asked about."""
    share_pct: float | None = None
    """Its share of the vendor's static estimate for the model. Never a timing."""
    estimates_ms: Mapping[str, float] = field(default_factory=dict)
    """The vendor's static estimate, by backend."""
    rejections: Mapping[str, str] = field(default_factory=dict)
    """The vendor's own words for refusing the op, by device."""
    measured_ms: float | None = None
    """What a profiler timed."""

    def __post_init__(self) -> None:
        _check_times([*self.estimates_ms.values(), self.measured_ms or 0.0])
        if self.share_pct is not None and not 0 <= self.share_pct <= 100.01:
            raise PlacesimError(f"{self.share_pct} is not a percentage from 0 to 100")

    @property
    def device(self) -> str:
        """The device that the op was given to."""
        return device_of(self.backend)

    def estimates_on(self, device: str) -> dict[str, float]:
        """Return the vendor's estimate in ms for each backend of one device."""
        return {name: ms for name, ms in self.estimates_ms.items() if device_of(name) == device}


@dataclass(frozen=True, slots=True, kw_only=True)
class Measured:
    """Timings of the whole model: their median, and their 5th and 95th percentile."""

    machine: str
    runs: int
    median_ms: float
    low_ms: float
    high_ms: float

    def __post_init__(self) -> None:
        _check_times([self.low_ms, self.median_ms, self.high_ms])
        if not 0 < self.low_ms <= self.median_ms <= self.high_ms:
            raise PlacesimError("measured times must be positive, and rise from low to high")


@dataclass(frozen=True, slots=True, kw_only=True)
class Activity:
    """What a device did during a trace. Without start times, only sums of tasks are known."""

    compute_ms: float
    communication_ms: float
    """The part that no compute hides."""
    overlapped_ms: float | None = None
    """The part of the communication that ran beside compute."""
    idle_ms: float | None = None
    elapsed_ms: float | None = None
    """Compute, communication and idle time together."""

    def __post_init__(self) -> None:
        _check_times(each or 0.0 for each in astuple(self))


@dataclass(frozen=True, slots=True, kw_only=True)
class Recording:
    """Whose records the ops of a graph carry. Another family ignores them."""

    family: str
    chip: str | None = None
    """The name of its profile or of its architecture, where the file tells which that is."""
    devices: tuple[str, ...] = ()
    """The devices that the tool was asked about."""
    launch_ms: Mapping[str, float] = field(default_factory=dict)
    """What the vendor's planner charged for a segment, by backend."""
    switch_ms: Mapping[str, float] = field(default_factory=dict)
    """What it charged for a change of backend, by 'source>target'."""
    measured: Measured | None = None
    setup: Mapping[str, int] = field(default_factory=dict)
    """What the file says of how the chip was set up, such as the size of its grid of cores."""
    activity: Activity | None = None

    def __post_init__(self) -> None:
        _check_times([*self.launch_ms.values(), *self.switch_ms.values()])


def device_of(backend: str) -> str:
    """Return the device of a backend, such as 'cpu' for 'cpu/bnns'."""
    return backend.partition("/")[0]
