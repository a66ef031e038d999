"""A model on a system. Each op costs what it does when its chip runs the whole model."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from math import floor, inf
from pathlib import Path
from typing import Any, NamedTuple

from placesim.api.place import workloads
from placesim.api.place.machines import Machine, Unit
from placesim.api.scenario import Scenario
from placesim.config.setup import Setup, set_up
from placesim.cost.kernel_time import Cost
from placesim.errors import PlacesimError, located
from placesim.formatting import list_names
from placesim.hardware.system import System, load_system
from placesim.ir import Graph
from placesim.loading.sizing import at_sizes
from placesim.passes.pins import keep_choices
from placesim.passes.precision import Precision
from placesim.pipeline import Run, run_of
from placesim.schedule.workload import Route, Workload

# Of two ways between devices, the one that is quicker for this many bytes is taken.
_TYPICAL_BYTES = 2**20
_HOW = (
    "Each op costs what it does when its chip runs the whole model. A device holds its ops' "
    "weights, and room for the model's peak of activations. Links have no contention, and the "
    "model's own inputs and outputs are not copied. No such system was measured."
)


class _Member(NamedTuple):
    run: Run
    costs_ms: list[float]
    weights: list[int]
    unit: Unit


def checked_system(hw: str | Path, overrides: Mapping[str, Any]) -> System:
    """A system whose members and links are sound."""
    system = load_system(hw, _own(overrides))
    _setups(hw, system, overrides)
    with located(str(hw)):
        _routes(system)
    return system


def machine_of(scenario: Scenario) -> Machine:
    """The scenario's model on its system."""
    hw, graph = scenario._chip, at_sizes(scenario.graph, scenario.dims)
    system = load_system(hw, _own(scenario.overrides))
    setups = _setups(hw, system, scenario.overrides)
    with located(str(hw)):
        routes = _routes(system)
    if not graph.has_shapes or graph.cut_off:
        cause = (
            "the whole model, and it is cut off"
            if graph.cut_off
            else f"shapes. {graph.shapes_from}"
        )
        raise PlacesimError(f"{graph.name}: a system needs {cause}")
    bare = replace(graph, choices=None, settings=None) if graph.choices or graph.settings else graph
    times = keep_choices(scenario.pins, ())
    members = {name: _member(bare, system, name, setup, times) for name, setup in setups.items()}
    first = next(iter(members.values()))
    each = [members[name] for name in system.devices.values()]
    # The workload counts bytes as the first member stores them, and the others in proportion.
    factors = {name: sum(m.weights) / (sum(first.weights) or 1) or 1 for name, m in members.items()}
    units = [
        members[name].unit._replace(bytes_factor=factors[name]) for name in system.devices.values()
    ]
    work = Workload(
        tasks=[op.name for op in graph.ops],
        devices=list(system.devices),
        costs_ms=list(zip(*(member.costs_ms for member in each), strict=True)),
        flows=workloads.tensor_flows(graph, first.run.graph.tensors),
        routes=routes,
        sizes=first.weights,
        room=[
            floor(max((unit.capacity_bytes or 0) - unit.reserved_bytes, 0) / unit.bytes_factor)
            for unit in units
        ],
        groups=_groups(graph, [member.run for member in members.values()]),
    )
    return Machine(
        scenario=scenario,
        graph=graph,
        name=system.name,
        family=system.family,
        work=work,
        units=units,
        default_policy="fill",
        notes=[_HOW, *_notes(graph, first.run, setups, _own(scenario.overrides))],
        warnings=list(_warnings(graph, members)),
    )


def _own(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The system's own figures. A key such as 'card.rules.clock_ghz' is a member's."""
    return {
        key: value for key, value in overrides.items() if key.startswith(("members.", "links."))
    }


def _setups(hw: str | Path, system: System, overrides: Mapping[str, Any]) -> dict[str, Setup]:
    shared = {key: value for key, value in overrides.items() if key in Precision._fields}
    for key in overrides.keys() - shared.keys() - _own(overrides).keys():
        if key.partition(".")[0] not in system.members:
            raise PlacesimError(
                f"--set {key}: on a system, name the member first, as in "
                f"{next(iter(system.members))}.{key}"
            )
    setups = {}
    for name, member in system.members.items():
        given = (key for key in overrides if key.startswith(f"{name}."))
        own = {key.removeprefix(f"{name}."): overrides[key] for key in given}
        with located(f"{hw}: members.{name}"):
            # A precision is meant for the accelerators, which come first.
            is_first = member.profile == next(iter(system.members.values())).profile
            setups[name] = set_up(member.profile, (shared if is_first else {}) | own, None)
    return setups


def _member(
    graph: Graph, system: System, name: str, setup: Setup, times: Mapping[str, str]
) -> _Member:
    family, profile = setup.family, setup.family.profile
    chip = Scenario(graph, system.members[name].profile, overrides=setup.overrides, pins=times)
    run, accelerator = run_of(chip, setup), profile.runtime.accelerator
    memory = profile.devices[accelerator].memory
    there = {
        op: profile.devices[placed.choice.device].memory == memory
        for op, placed in run.placement.ops.items()
    }
    names = [op.name for op in graph.ops]
    times_ms = workloads.op_times_ms(run.timed.timing, dict.fromkeys(names))
    stored = {
        t.name: family.weight_bytes(t, accelerator)
        for t in run.graph.tensors.values()
        if t.constant
    }
    held = {op.name: {t.name for t in op.inputs if t.constant} for op in run.graph.ops}
    weights = [sum(stored[tensor] for tensor in held.get(op, ())) for op in names]
    use = next(each for each in run.memory if each.level == run.main_level)
    placed_bytes = sum(stored[t] for t in {t for op in held if there[op] for t in held[op]})
    # The run's weights may be smaller than these, where it folds some into others.
    resting_bytes = min(placed_bytes, *(size for _, size in use.timeline or [(0, 0)]))
    latency_ms, (low, high) = run.done.latency_ms or 1.0, run.interval_ms or (0.0, 0.0)
    costed = zip(run.timed.timing.kernels, run.timed.timing.costs, strict=True)
    unit = Unit(
        level=use.level,
        capacity_bytes=system.members[name].memory_bytes or use.capacity_bytes,
        reserved_bytes=max((use.peak_bytes or 0) - resting_bytes, 0),
        trust=Cost(0.0, None, low / latency_ms or 1.0, high / latency_ms or 1.0, run.timed.basis),
        bounds={kernel.name: cost.bound for kernel, cost in costed if cost},
        failures=[each for each in run.lowered.failures if each.memory != use.level],
    )
    return _Member(
        run, [times_ms[op] if there.get(op, True) else inf for op in names], weights, unit
    )


def _groups(graph: Graph, runs: Sequence[Run]) -> list[int]:
    """Ops that any member fuses stay together."""
    import networkx

    place = {op.name: at for at, op in enumerate(graph.ops)}
    joined = networkx.utils.UnionFind(place.values())
    for kernel in (kernel for run in runs for kernel in run.lowered.kernels if kernel.ops[1:]):
        joined.union(*(place[op] for op in kernel.ops if op in place))
    firsts: dict[int, int] = {}
    return [firsts.setdefault(joined[at], at) for at in place.values()]


def _routes(system: System) -> list[list[Route]]:
    """A copy is stored whole at each device on its way, and only the two ends spend time on it."""
    import networkx

    links: networkx.DiGraph[str] = networkx.DiGraph()
    links.add_nodes_from(system.devices)
    for source, target, wire in system.wires():
        route = Route(wire.latency_ms, 1e-6 / wire.bandwidth_gb_per_s)
        time_ms = route.time_ms(_TYPICAL_BYTES)
        if time_ms < links.get_edge_data(source, target, {"weight": inf})["weight"]:
            links.add_edge(source, target, weight=time_ms, route=route)
    routes: list[list[Route]] = []
    for source in system.devices:
        paths = networkx.single_source_dijkstra_path(links, source)
        routes.append([])
        for target in system.devices:
            if target not in paths:
                raise PlacesimError(f"links: none lead from {source} to {target}")
            hops = [links.edges[ends]["route"] for ends in networkx.utils.pairwise(paths[target])]
            latency_ms, rate = (sum(hop[at] for hop in hops) for at in (0, 1))
            routes[-1].append(Route(latency_ms, rate, 1.0, 1.0) if hops else Route())
    return routes


def _notes(
    graph: Graph, first: Run, setups: Mapping[str, Setup], own: Mapping[str, Any]
) -> Iterator[str]:
    yield from (note for note in first.graph.notes if note not in graph.notes)
    if own:
        yield f"The system is changed: {', '.join(f'{k} = {v}' for k, v in own.items())}."
    for name, setup in setups.items():
        yield from (f"On each {name}: {note[:1].lower()}{note[1:]}" for note in setup.notes())


def _warnings(graph: Graph, members: Mapping[str, _Member]) -> Iterator[str]:
    sayers: dict[str, list[str]] = defaultdict(list)
    for name, member in members.items():
        run = member.run
        for warning in (*run.graph.warnings, *run.lowered.warnings, *run.timed.warnings):
            sayers[warning] += [name] * (warning not in graph.warnings)
    for warning, names in sayers.items():
        yield from [f"For the {list_names(names)}: {warning}"] * bool(names)
