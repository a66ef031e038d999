"""A profile of several chips and their links. docs/placement.md describes each key."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from placesim.errors import PlacesimError, located, unknown_name
from placesim.hardware import loader
from placesim.hardware.schema import Count, Figure, Milliseconds, Rate
from placesim.ir.task_costs import MOST_DEVICES
from placesim.strict_models import Record, validating


class Member(Record):
    """One or more equal chips."""

    profile: str
    count: Annotated[int, Field(ge=1, le=MOST_DEVICES)] = 1
    memory_bytes: Count | None = None
    """Each chip's memory, in place of its profile's main memory."""


class SystemLink(Record):
    """Links from each device of `source` to each of `target`. Either is a member or a device."""

    source: str
    target: str
    latency_ms: Milliseconds
    bandwidth_gb_per_s: Rate
    both_ways: bool = False
    topology: Literal["all", "ring", "within_groups", "between_groups"] = "all"
    """Among a member's own devices, 'ring' joins each to the next. The last two join those that
    are in one group, and those that are not."""
    group_size: Count = 1
    """A member's devices form groups of so many, in order."""

    def list_ends(self, sources: Sequence[str], targets: Sequence[str]) -> list[tuple[str, str]]:
        """Return the source and the target of each direct link among some devices."""
        if self.topology == "all":
            return list(product(sources, targets))
        if self.topology == "ring":
            return list(zip(sources, [*sources[1:], sources[0]], strict=True))
        groups = {device: at // self.group_size for at, device in enumerate(sources)}
        is_within = self.topology == "within_groups"
        return [
            (a, b) for a, b in product(sources, targets) if (groups[a] == groups[b]) == is_within
        ]


class System(Record):
    """Several chips and their links. Each chip is one device, which runs one op at a time."""

    format_version: int
    name: str
    description: str = ""
    family: Literal["system"]
    sources: dict[str, str] = Field(default_factory=dict)
    members: Annotated[dict[str, Member], Field(min_length=1)]
    links: dict[str, SystemLink] = Field(default_factory=dict)
    figures: dict[str, Figure] = Field(default_factory=dict, repr=False)

    @property
    def devices(self) -> dict[str, str]:
        """Return each device's member. Several chips are 'card0', 'card1', and one is 'card'."""
        return {
            f"{name}{at}" if member.count > 1 else name: name
            for name, member in self.members.items()
            for at in range(member.count)
        }

    def wires(self) -> Iterator[tuple[str, str, SystemLink]]:
        """Yield the source device, the target device and the figures of each direct link."""
        for wire in self.links.values():
            sources, targets = self._named(wire.source), self._named(wire.target)
            for source, target in wire.list_ends(sources, targets):
                if source != target:
                    yield source, target, wire
                    if wire.both_ways:
                        yield target, source, wire

    def list_keys(self) -> list[str]:
        """Return the dotted keys that a user can set, without those of the members' chips."""
        optional = product(self.members, ("memory_bytes", "count"))
        return [*self.figures, *(f"members.{name}.{key}" for name, key in optional)]

    def _named(self, name: str) -> list[str]:
        return [device for device, member in self.devices.items() if name in (device, member)]

    @model_validator(mode="after")
    def _check_references(self) -> Self:
        count = sum(member.count for member in self.members.values())
        if count > MOST_DEVICES:
            raise ValueError(f"members: {count} devices pass the limit of {MOST_DEVICES}")
        if len(self.devices) < count:
            raise ValueError("members: one is named as a device of another is")
        for name, wire in self.links.items():
            for end in (each for each in (wire.source, wire.target) if not self._named(each)):
                known = dict.fromkeys((*self.members, *self.devices))
                raise ValueError(f"links.{name}: {unknown_name('member', end, known)}")
            if wire.topology != "all" and wire.source != wire.target:
                kind = "a ring" if wire.topology == "ring" else "a link by groups"
                raise ValueError(f"links.{name}: {kind} has one member as source and target")
        return self


def load_system(hw: str | Path, overrides: Mapping[str, Any] | None = None) -> System:
    """Load a system by name or path, with `overrides` by dotted key laid over it."""
    figures = loader.figures_of(hw)
    with located(str(hw)):
        system = _validate(figures)
    if not overrides:
        return system
    with located("--set"):
        return _validate(figures | loader.as_figures(overrides, system.list_keys()))


def pick_own_figures(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the system's own figures. A key such as 'card.rules.clock_ghz' is a member's."""
    return {
        key: value for key, value in overrides.items() if key.startswith(("members.", "links."))
    }


def narrow_overrides(hw: str | Path, overrides: Mapping[str, Any]) -> tuple[Member, dict[str, Any]]:
    """Return a system's accelerators, which are its first member, and the settings of one."""
    own = pick_own_figures(overrides)
    if links := [key for key in own if key.startswith("links.")]:
        raise PlacesimError(
            f"--set {links[0]}: collectives run on the links under the chip's own rules, which "
            "`placesim hw CHIP` lists"
        )
    name, member = next(iter(load_system(hw, own).members.items()))
    settings = {k.removeprefix(f"{name}."): v for k, v in overrides.items() if k not in own}
    if member.memory_bytes:
        chip = loader.load_profile(member.profile)
        memory = chip.devices[chip.runtime.accelerator].memory
        settings = {f"memories.{memory}.capacity_bytes": member.memory_bytes, **settings}
    return member, settings


def _validate(figures: Mapping[str, Figure]) -> System:
    with validating():
        return System.model_validate(loader.nest(figures))
