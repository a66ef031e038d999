"""The settings that a saved plan was made with, so that it replays without any flag."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from placesim.errors import PlacesimError
from placesim.ir.kernel_catalog import Catalog
from placesim.ir.recording import MAX_MS


@dataclass(frozen=True, slots=True, kw_only=True)
class OwnTiming:
    """A user's timing of a model, beside the cost model's latency for the same run."""

    measured_ms: float
    modelled_ms: float

    def __post_init__(self) -> None:
        if not (0 < self.measured_ms <= MAX_MS and 0 < self.modelled_ms <= MAX_MS):
            raise PlacesimError("both times must be positive numbers of milliseconds")


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    """All that decided a printed result, apart from the graph and its per-op choices."""

    hardware: str
    """The name of a built-in profile or system, or the file name of the user's own."""
    family: str
    overrides: Mapping[str, Any] = field(default_factory=dict)
    """The values of --set."""
    pins: Mapping[str, str] = field(default_factory=dict)
    """The pins that no per-op choice can hold: 'rewritten', and times."""
    compute_units: str | None = None
    kernels: Catalog = ()
    """The configs that --kernels named."""
    timing: OwnTiming | None = None
