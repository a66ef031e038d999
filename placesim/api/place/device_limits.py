"""Where a user allows ops to run: `--pin` and `--forbid` among devices of equal rank."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from math import inf

from placesim.api.place.machines import Machine
from placesim.errors import PlacesimError, unknown_name
from placesim.formatting import list_names
from placesim.lowering.placement import matching
from placesim.names import match_name

Forbidden = Mapping[str, Sequence[str]]
"""Devices by a pattern of ops."""


def named(text: str, devices: Iterable[str], flag: str) -> set[str]:
    """One device, all that a glob matches, or 'card' for card0, card1 and so on."""
    names = list(devices)
    if (text := match_name(text, names)) in names:
        return {text}
    found = {n for n in names if fnmatchcase(n, text) or n.rstrip("0123456789") == text}
    if not found:
        raise PlacesimError(f"{flag}: {unknown_name('device', text, names)}")
    return found


def limited(machine: Machine, pins: Mapping[str, str], forbidden: Forbidden) -> Machine:
    """The machine on which ops cost nothing finite where they may not run. A later pin wins."""
    work, graph = machine.work, machine.graph
    place = {name: at for at, name in enumerate(work.tasks)}
    allowed: dict[int, set[str]] = {}
    reasons, warnings = dict(machine.reasons), list(machine.warnings)
    for pattern, text in pins.items():
        flag = f"--pin {pattern}={text}"
        devices = named(text, work.devices, flag)
        tasks = [place[name] for name in matching(graph, pattern)]
        refused = {n for n in tasks if all(work.devices[d] not in devices for d in work.options[n])}
        if refused:
            ops = list_names(f"'{work.tasks[task]}'" for task in sorted(refused))
            if len(refused) == len(tasks):
                raise PlacesimError(f"{flag}: {ops} cannot run there")
            warnings.append(f"Ignored {flag} for what cannot run there: {ops}.")
        for task in (each for each in tasks if each not in refused):
            allowed[task], reasons[task] = devices, f"pinned by {flag}"
    for pattern, texts in forbidden.items():
        flag = f"--forbid {pattern}={','.join(texts)}"
        devices = {device for text in texts for device in named(text, work.devices, flag)}
        for task in (place[name] for name in matching(graph, pattern, flag="--forbid")):
            allowed[task] = allowed.get(task, set(work.devices)) - devices
    return replace(confined(machine, allowed), reasons=reasons, warnings=warnings)


def confined(machine: Machine, allowed: Mapping[int, set[str]]) -> Machine:
    """The machine on which some tasks have only some devices."""
    if not allowed:
        return machine
    work, costs_ms = machine.work, list(machine.work.costs_ms)
    for task, devices in allowed.items():
        costs = zip(work.devices, costs_ms[task], strict=True)
        costs_ms[task] = [ms if device in devices else inf for device, ms in costs]
    return replace(machine, work=replace(work, costs_ms=costs_ms))
