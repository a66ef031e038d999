"""A request as one chip runs it, which remembers what the user asked for."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from placesim.config.request import OPTIONS, PIN, Request, narrow_to_one_chip
from placesim.hardware import load_profile
from placesim.hardware.loader import hardware_name, is_system
from placesim.hardware.system import load_system, pick_own_figures
from placesim.on_demand import evolve
from placesim.passes.precision import is_precision_key


@dataclass(frozen=True, repr=False, kw_only=True)
class Narrowed(Request):
    """The request that stands for another on one chip, such as one rank of a system."""

    asked: Request


@dataclass(frozen=True, repr=False, kw_only=True)
class Rank(Narrowed):
    """One chip's share of a request on a system."""

    system: str
    """The system's full name."""
    member: str


def narrow(request: Request) -> Request:
    """Return the request that is to be run. It is on a system only if its ops must be placed."""
    if isinstance(request, Narrowed) or (own := narrow_to_one_chip(request)) is request:
        return request
    if not request.is_multi_device or own.is_multi_device:
        return Narrowed(**_list_fields(own), asked=request)
    system = load_system(request.chip)
    member = next(iter(system.members))
    if (saved := request.graph.settings) and saved.hardware == hardware_name(request.chip):
        # All that a plan for this very system has saved holds on its chip too.
        kept = saved.overrides.keys() & request.overrides.keys() - pick_own_figures(saved.overrides)
        overrides = {
            k.removeprefix(f"{member}."): v for k, v in saved.overrides.items() if k in kept
        }
        saved = replace(saved, hardware=hardware_name(own.chip), overrides=overrides)
        own = narrow_to_one_chip(replace(request, graph=evolve(request.graph, settings=saved)))
    return Rank(**_list_fields(own), asked=request, system=system.name, member=member)


def widen(request: Request) -> Request:
    """Return a request as the user gave it."""
    return request.asked if isinstance(request, Narrowed) else request


def edit(request: Request, settings: Mapping[str, Any]) -> Request:
    """Return what is run if the user adds some settings of the chip to their own request."""
    return narrow(widen(request).set(qualify_for(request, settings)))


def qualify(member: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a chip's settings by the keys that they have on a system, as 'card.rules.mode'."""
    return {key if _is_shared(key) else f"{member}.{key}": value for key, value in settings.items()}


def qualify_for(request: Request, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings of a request's chip by the keys that its user would give."""
    return qualify(request.member, settings) if isinstance(request, Rank) else dict(settings)


def load_name(hw: str | Path) -> str:
    """Return what results call a chip or a system."""
    return load_system(hw).name if is_system(hw) else load_profile(hw).name


def _is_shared(key: str) -> bool:
    """Return whether a key names no figure of a chip. 'MODEL/KEY' is for one model of a job."""
    return is_precision_key(key) or key.startswith(PIN) or key in OPTIONS or "/" in key


def _list_fields(request: Request) -> dict[str, Any]:
    return {each.name: getattr(request, each.name) for each in fields(Request)}
