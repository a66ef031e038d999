"""What a user asks for: a model, a chip and every setting, as a value that edits never change."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from placesim.config.saved_settings import portable_settings
from placesim.errors import PlacesimError, located
from placesim.hardware.loader import is_built_in, is_system, keys_of, load_profile
from placesim.hardware.system import narrow_overrides
from placesim.ir import Graph
from placesim.ir.kernel_catalog import Catalog
from placesim.ir.settings import OwnTiming, Settings
from placesim.loading.sizing import at_sizes, list_dims
from placesim.lowering.placement import OPTIMAL
from placesim.lowering.runtime_options import COMPUTE_UNITS
from placesim.names import match_name
from placesim.passes.collective_groups import list_unsized, read_group_size
from placesim.passes.pins import split_pins
from placesim.passes.precision import list_op_precisions

PIN = "pin:"
OPTIONS = ("hw", "policy", "compute_units", "kernels")
SERVE = "llm.serve"
"""The setting under which any command takes a language model as its chip's LLM stack runs it."""
_GROUP_SIZE = "rules.group_size"


class _Restored(NamedTuple):
    """How a saved plan's settings were laid under a scenario's own."""

    hw: str | Path
    settings: Settings
    """Those that hold on that hardware."""
    own_keys: frozenset[str]
    """The keys of `Scenario.set` that the user has given or taken back."""


@dataclass(frozen=True, repr=False)
class Request:
    """The input of the pipeline. Users know it as `Scenario`, which can also run itself."""

    graph: Graph
    hw: str | Path | None = None
    """A task graph needs none, and nor does a plan that was saved for a built-in chip."""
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
    _timed: Request | None = None
    _restored: _Restored | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.graph, Graph):
            raise PlacesimError("a scenario needs a graph, as placesim.load gives it")
        if self.hw is None and (saved := self.graph.settings):
            if not is_built_in(saved.hardware):
                raise PlacesimError(
                    f"{self.graph.name}: it was saved for {saved.hardware}. Give that file as --hw"
                )
            object.__setattr__(self, "hw", saved.hardware)
        if not (isinstance(self.hw, str | Path) or (self.hw is None and self.graph.costs)):
            raise PlacesimError(
                f"{self.graph.name}: a model needs a chip: a profile's name or path, as --hw"
            )
        for key in ("dims", "overrides", "pins"):
            object.__setattr__(self, key, dict(getattr(self, key) or {}))
        for key, known in (("policy", [OPTIMAL]), ("compute_units", COMPUTE_UNITS)):
            if isinstance(given := getattr(self, key), str):
                object.__setattr__(self, key, match_name(given, known))
        if (
            self.hw
            and self.graph.settings
            and not (self._restored and self._restored.hw == self.hw)
        ):
            self._restore(self.hw, portable_settings(self.graph.settings, self.hw))

    def __repr__(self) -> str:
        chip = f" on {self.hw}" if self.hw else ""
        return f"<Scenario of '{self.graph.name}'{chip}: {format_flags(self) or 'as it is'}>"

    def set(self, settings: Mapping[str, Any] | None = None, /, **more: Any) -> Self:
        """Return a scenario like this one, with some settings changed. None takes one back.

        A key is a dimension, such as `batch`, `seq` or 'INPUT.AXIS'; `weights`, `activations` or
        `fidelity`, for all ops or as 'weights:PATTERN' for some; `kv_cache`; a figure of the
        profile, such as 'rules.clock_ghz'; `hw`, `policy`, `compute_units`, `kernels` or `name`;
        or 'pin:PATTERN'.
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
        if restored := self._restored:
            keys = {*(settings or {}), *more, *options}
            options["_restored"] = restored._replace(own_keys=restored.own_keys | keys)
        return replace(self, **tables, **options, total_ms=None, _timed=timed)

    def pin(self, pattern: str, choice: str) -> Self:
        """Return a scenario that gives some ops a device, layout, tiling, time or 'rewritten'."""
        return self.set({PIN + pattern: choice})

    @property
    def chip(self) -> str | Path:
        """The name or path of the profile. It raises for a task graph, which has none."""
        if self.hw is None or self.graph.costs:
            raise PlacesimError(f"{self.graph.name}: it has no shapes. {self.graph.shapes_from}")
        return self.hw

    @property
    def is_multi_device(self) -> bool:
        """Whether it is of a task graph or on a system, and not on one chip."""
        return bool(self.graph.costs) or is_system(self.chip)

    @property
    def names_ops(self) -> bool:
        """Whether a pin or a precision is for some ops only."""
        return bool(self.pins) or any(list_op_precisions(self.overrides))

    @property
    def placement_pins(self) -> dict[str, str]:
        """The pins of devices, layouts and rewrites, without any times."""
        return split_pins(self.pins)[0]

    @property
    def kernel_configs(self) -> str | Path | Catalog | None:
        """The user's `kernels`, or else those of a saved plan."""
        if self.kernels is None and self._restored and "kernels" not in self._restored.own_keys:
            return self._restored.settings.kernels
        return self.kernels

    @property
    def timed_base(self) -> Request | None:
        """The request that this one is an edit of, if the user gave a timing of that."""
        return self._timed

    @property
    def saved_timing(self) -> OwnTiming | None:
        """The user's timing that a saved plan holds for this chip."""
        return self._restored.settings.timing if self._restored else None

    def _restore(self, hw: str | Path, saved: Settings) -> None:
        """Lay a plan's settings under the user's, in place of any from another chip."""
        old = self._restored
        own_keys = old.own_keys if old else frozenset(settings_of(self))
        for table, prefix in (("overrides", ""), ("pins", PIN)):
            stale = getattr(old.settings, table) if old else {}
            values = {k: v for k, v in getattr(saved, table).items() if prefix + k not in own_keys}
            for key, value in getattr(self, table).items():
                if prefix + key in own_keys or key not in stale:
                    values[key] = value
            object.__setattr__(self, table, values)
        if "compute_units" not in own_keys:
            object.__setattr__(self, "compute_units", saved.compute_units)
        object.__setattr__(self, "_restored", _Restored(hw, saved, own_keys))

    def _is_dim(self, key: str) -> bool:
        return key in self.dims or key in list_dims(self.graph)


def narrow_to_one_chip(request: Request) -> Request:
    """Return a request on one chip of its system, if collectives show that each runs the graph.

    A collective whose file gives no number of chips is among all of them. A language model's
    config is split over the system first.
    """
    if (taken := _take_llm_rank(request)) is not None:
        return taken
    if request.graph.costs or not request.is_multi_device:
        return request
    collectives = [op for op in request.graph.ops if op.kind == "collective"]
    if not collectives:
        return request
    member, overrides = narrow_overrides(request.chip, request.overrides)
    sizes = [read_group_size(op, request.graph) for op in collectives]
    if list_unsized(request.graph) and _GROUP_SIZE in keys_of(load_profile(member.profile)):
        given = overrides.setdefault(_GROUP_SIZE, member.count)
        sizes += [given] if isinstance(given, int) else []
    if (chips := max(sizes)) > member.count:
        raise PlacesimError(
            f"{request.graph.name}: its collectives are among {chips} chips, and {request.hw} has "
            f"{member.count}"
        )
    return replace(request, hw=member.profile, overrides=overrides)


def _take_llm_rank(request: Request) -> Request | None:
    """Return one rank of a config on a system, or of a model that is to run on its LLM stack."""
    graph, is_served = request.graph, request.overrides.get(SERVE) is True
    is_config = graph.format == "llm-config" and graph.llm and not graph.settings
    if not (is_served or (is_config and request.is_multi_device)):
        return None
    from placesim.config import llm

    if (source := at_sizes(graph, request.dims).llm) is None or graph.settings:
        raise PlacesimError(f"{graph.name}: --set {SERVE} is for a language model's config")
    with located(graph.name):
        chips = llm.Chips.of(request.chip, request.overrides)
        split = source.split or chips.choose_split(None, None, None)
        chips.name_split(split)
        dims = {**request.dims, "tp": split.tp}
        if is_served:
            stack = llm.make_stack(chips, source.decoder, split)
            graph, dims = llm.build_served(stack, source._replace(split=split)), {}
    overrides = {key: value for key, value in chips.overrides.items() if key != SERVE}
    rank = replace(request, graph=graph, hw=chips.chip, dims=dims, overrides=overrides)
    return lay_under(rank, stack.list_settings(source.step)) if is_served else rank


def lay_under(request: Request, settings: Mapping[str, Any]) -> Request:
    """Return a request with some settings as its defaults, which its own then outrank."""
    if not settings:
        return request
    base = replace(request, overrides={}, pins={}).set(settings)
    overrides, pins = {**base.overrides, **request.overrides}, {**base.pins, **request.pins}
    units = request.compute_units or base.compute_units
    return replace(request, overrides=overrides, pins=pins, compute_units=units)


def settings_of(scenario: Request) -> dict[str, Any]:
    """Return every setting that is given, by the key that `set` takes."""
    options = {key: value for key in OPTIONS if (value := getattr(scenario, key)) is not None}
    pins = {PIN + pattern: choice for pattern, choice in scenario.pins.items()}
    return {**options, **scenario.dims, **scenario.overrides, **pins}


def format_flags(scenario: Request, other: Request | None = None) -> str:
    """Return the settings as command-line flags, less the chip and those that `other` shares."""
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
