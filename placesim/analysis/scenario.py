"""A what-if: a model, a chip and every setting, as one value that edits never change."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from placesim.analysis.loading import flexible_dims
from placesim.devices.apple.whatifs import COMPUTE_UNITS
from placesim.errors import PlacesimError
from placesim.graph import Graph
from placesim.graph.sizes import CARRIED
from placesim.tables import as_known

if TYPE_CHECKING:
    from placesim.analysis.layouts.tiles import Tiling
    from placesim.analysis.result import Result

PIN = "pin:"
OPTIONS = ("hw", "policy", "compute_units", "kernels")


@dataclass(frozen=True, repr=False)
class Scenario:
    """A graph on a chip. The fields are `simulate`'s arguments, and `load`'s `dims`.

    >>> import placesim
    >>> base = placesim.Scenario(placesim.load("zoo:resnet18"), "ane")
    >>> base.set(batch=8, weights="int8").pin("pool", "gpu")
    <Scenario of 'resnet18' on ane: --dim batch=8 --set weights=int8 --pin pool=gpu>
    """

    graph: Graph
    hw: str | Path | None = None
    """A task graph needs none."""
    _: KW_ONLY
    dims: Mapping[str, int] = field(default_factory=dict)
    overrides: Mapping[str, Any] = field(default_factory=dict)
    pins: Mapping[str, str] = field(default_factory=dict)
    policy: str | None = None
    compute_units: str | None = None
    kernels: str | Path | None = None
    total_ms: float | None = None
    """Your own timing of this scenario. Its edits on the same chip are scaled from it."""
    name: str | None = None
    """What tables call it."""
    _timed: Scenario | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.graph, Graph):
            raise PlacesimError("a scenario needs a graph, as placesim.load gives it")
        if not (isinstance(self.hw, str | Path) or (self.hw is None and self.graph.costs)):
            raise PlacesimError(
                f"{self.graph.name}: a model needs a chip: a profile's name or path, as --hw"
            )
        for key in ("dims", "overrides", "pins"):
            object.__setattr__(self, key, dict(getattr(self, key) or {}))
        for key, known in (("policy", ["optimal"]), ("compute_units", COMPUTE_UNITS)):
            if isinstance(given := getattr(self, key), str):
                object.__setattr__(self, key, as_known(given, known))

    def __repr__(self) -> str:
        chip = f" on {self.hw}" if self.hw else ""
        return f"<Scenario of '{self.graph.name}'{chip}: {flags(self) or 'as it is'}>"

    def set(self, settings: Mapping[str, Any] | None = None, /, **more: Any) -> Scenario:
        """A scenario like this one, with some settings changed. None takes one back.

        A key is a dimension, such as `batch` or `seq`; `weights`, `activations` or `fidelity`; a
        figure of the profile, such as 'rules.clock_ghz'; `hw`, `policy`, `compute_units`,
        `kernels` or `name`; or 'pin:PATTERN'.
        """
        tables: dict[str, Any] = {
            key: {**getattr(self, key)} for key in ("dims", "overrides", "pins")
        }
        options: dict[str, Any] = {"name": None}
        for key, value in {**(settings or {}), **more}.items():
            if (option := key.replace("-", "_")) in (*OPTIONS, "name"):
                options[option] = value if isinstance(value, Path | None) else str(value)
                continue
            table = "pins" if key.startswith(PIN) else "dims" if self._is_dim(key) else "overrides"
            tables[table].pop(key.removeprefix(PIN), None)
            if value is not None:
                tables[table][key.removeprefix(PIN)] = str(value) if table == "pins" else value
        timed = self if self.total_ms is not None else self._timed
        return replace(self, **tables, **options, total_ms=None, _timed=timed)

    def pin(self, pattern: str, choice: str) -> Scenario:
        """A scenario in which some ops have a device, a layout or a tiling, or are 'rewritten'."""
        return self.set({PIN + pattern: choice})

    def simulate(self, *, advise: bool | None = False) -> Result:
        """Like `placesim.simulate`."""
        from placesim.analysis.simulation import simulated

        return simulated(self, advise)

    def tile(self) -> Tiling:
        """Like `placesim.tile`."""
        from placesim.analysis.layouts.tiling import planned

        return planned(self)[0]

    @property
    def _chip(self) -> str | Path:
        """Its profile, for the verbs that have no use for a task graph."""
        if self.hw is None or self.graph.costs:
            raise PlacesimError(f"{self.graph.name}: it has no shapes. {self.graph.shapes_from}")
        return self.hw

    def _is_dim(self, key: str) -> bool:
        return key in CARRIED or key in self.dims or key in flexible_dims(self.graph)


def settings_of(scenario: Scenario) -> dict[str, Any]:
    """All that `set` could have changed."""
    options = {key: value for key in OPTIONS if (value := getattr(scenario, key)) is not None}
    pins = {PIN + pattern: choice for pattern, choice in scenario.pins.items()}
    return {**options, **scenario.dims, **scenario.overrides, **pins}


def flags(scenario: Scenario, other: Scenario | None = None) -> str:
    """Its settings as a command line has them, less the chip and those that `other` shares."""
    shared = settings_of(other) if other else {}

    def parts() -> Iterator[str]:
        for key, value in settings_of(scenario).items():
            if key == "hw" or shared.get(key) == value:
                continue
            text = str(value).lower() if isinstance(value, bool) else str(value)
            if key in OPTIONS:
                yield from (f"--{key.replace('_', '-')}", text)
            else:
                flag = (
                    "--pin" if key.startswith(PIN) else "--dim" if key in scenario.dims else "--set"
                )
                yield from (flag, f"{key.removeprefix(PIN)}={text}")

    return shlex.join(parts())
