"""A model on a system. Each op costs what it does when its chip runs the whole model."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from math import floor, inf
from pathlib import Path
from typing import Any, NamedTuple

from placesim.api.build_result import build_result
from placesim.api.place import workloads
from placesim.api.place.layouts import Layouts, read_layouts
from placesim.api.place.machines import Machine, Unit
from placesim.api.saving import with_choices
from placesim.config.request import Request
from placesim.config.setup import Setup, set_up
from placesim.cost.kernel_time import Cost
from placesim.errors import PlacesimError, located
from placesim.hardware.loader import hardware_name
from placesim.hardware.system import System, load_system, pick_own_figures
from placesim.ir import Graph
from placesim.ir.diagnostics import Diagnostic, note, warning
from placesim.lowering.placement import OPTIMAL
from placesim.names import match_name
from placesim.on_demand import evolve
from placesim.passes.pins import REWRITTEN, keep_choices
from placesim.passes.precision import is_precision_key
from placesim.pipeline import Pipeline, Run
from placesim.report.messages import word_all
from placesim.schedule.workload import Route, Workload

# Of two ways between devices, the one that is quicker for this many bytes is taken.
_TYPICAL_BYTES = 2**20


class _Member(NamedTuple):
    run: Run
    costs_ms: list[float]
    weights: list[int]
    unit: Unit


def check_system(hw: str | Path, overrides: Mapping[str, Any]) -> System:
    """Load a system, and raise unless its members and links are sound."""
    system = load_system(hw, pick_own_figures(overrides))
    set_up_members(hw, system, overrides)
    with located(str(hw)):
        _find_routes(system)
    return system


def build_machine(
    request: Request, pipeline: Pipeline | None = None, layouts: Layouts | None = None
) -> Machine:
    """Return the request's model on its system. `layouts` replace those of a plan."""
    pipeline = pipeline or Pipeline()
    hw, graph = request.chip, pipeline.bind_sizes(request)
    system = load_system(hw, pick_own_figures(request.overrides))
    setups = set_up_members(hw, system, request.overrides)
    with located(str(hw)):
        routes = _find_routes(system)
    if not graph.has_shapes or graph.cut_off:
        cause = (
            "the whole model, and it is cut off"
            if graph.cut_off
            else f"shapes. {graph.shapes_from}"
        )
        raise PlacesimError(f"{graph.name}: a system needs {cause}")
    bare = evolve(graph, choices=None, settings=None) if graph.choices or graph.settings else graph
    ignored: tuple[Diagnostic, ...] = ()
    if layouts is None:
        layouts, ignored = _find_layouts(request, system, setups)
    if timed := request.timed_base:
        ignored += (warning("place.timing_ignored", time_ms=timed.total_ms),)
    members, chip_pins = {}, set[str]()
    for name, setup in setups.items():
        patterns = list_chip_pins(request.placement_pins, system, setup)
        own = with_choices(bare, setup.profile.family, layouts[name]) if name in layouts else bare
        pins = keep_choices(request.pins, patterns)
        alone = Request(own, setup.hw, overrides=setup.overrides, pins=pins)
        members[name] = _read_member(pipeline.run(alone, may_fold=False), system, name)
        chip_pins.update(patterns)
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
        flows=workloads.list_tensor_flows(graph, first.run.graph.tensors),
        routes=routes,
        sizes=first.weights,
        room=[
            floor(max((unit.capacity_bytes or 0) - unit.working_bytes, 0) / unit.bytes_factor)
            for unit in units
        ],
        groups=_group_fused_ops(graph, [member.run for member in members.values()]),
    )
    return Machine(
        request=request,
        pipeline=pipeline,
        graph=graph,
        name=system.name,
        family=system.family,
        work=work,
        units=units,
        default_policy="fill",
        diagnostics=(*_diagnose(members, setups, pick_own_figures(request.overrides)), *ignored),
        system=system,
        members={name: member.run for name, member in members.items()},
        chip_pins=frozenset(chip_pins),
    )


def _find_layouts(
    request: Request, system: System, setups: Mapping[str, Setup]
) -> tuple[Layouts, tuple[Diagnostic, ...]]:
    """Return a plan's layouts if they were chosen for these chips, and a warning if not."""
    choices, saved = request.graph.choices, request.graph.settings
    if not choices or choices.family != system.family or request.policy not in (None, OPTIMAL):
        return {}, ()
    if {each.device for each in choices.ops.values()} - system.devices.keys():
        return {}, ()  # All of its choices are ignored, with a warning.
    layouts = read_layouts(choices, system, setups)
    keys = [f"members.{name}.profile" for name in layouts]
    if not (layouts and saved) or (
        saved.hardware == hardware_name(request.chip)
        and all(saved.overrides.get(key) == request.overrides.get(key) for key in keys)
    ):
        return layouts, ()
    return {}, (warning("place.layouts_ignored"),)


def list_chip_pins(pins: Mapping[str, str], system: System, setup: Setup) -> list[str]:
    """Return the patterns of the pins that are for a chip's own runtime, and name no device."""
    patterns = []
    for pattern, text in pins.items():
        with suppress(PlacesimError):  # What no chip takes is refused as an unknown device.
            is_device = match_name(text, names := [*system.devices, *system.members]) in names
            knobs = setup.target.knobs
            if text == REWRITTEN or (not is_device and knobs and knobs.parse(text).is_tuned):
                patterns.append(pattern)
    return patterns


def set_up_members(
    hw: str | Path, system: System, overrides: Mapping[str, Any]
) -> dict[str, Setup]:
    """Return each member's chip, with the settings that are for it."""
    shared = {key: value for key, value in overrides.items() if is_precision_key(key)}
    for key in overrides.keys() - shared.keys() - pick_own_figures(overrides).keys():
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


def _read_member(run: Run, system: System, name: str) -> _Member:
    """Return each op's time and weights, from a chip's run of the whole model."""
    assert run.setup
    target, profile, accelerator = run.setup.target, run.profile, run.profile.runtime.accelerator
    memory = profile.devices[accelerator].memory
    names, timing = [op.name for op in run.sized.ops], run.estimate.timing
    # A task is one of the user's ops, with all that the member's converter makes of it.
    there, held, times_ms = dict[str, bool](), dict[str, set[str]](), dict.fromkeys(names, 0.0)
    tasks = {op.name: op.owner for op in run.graph.ops if op.owner in times_ms}
    for part, time_ms in workloads.sum_op_times_ms(timing, tasks).items():
        times_ms[tasks[part]] += time_ms
    for op in run.graph.ops:
        is_there = profile.devices[run.placement.choices[op.name].device].memory == memory
        there[op.owner] = there.get(op.owner, True) and is_there
        held.setdefault(op.owner, set()).update(t.name for t in op.inputs if t.constant)
    stored = {
        t.name: target.weight_bytes(t, accelerator)
        for t in run.graph.tensors.values()
        if t.constant
    }
    weights = [sum(stored[tensor] for tensor in held.get(op, ())) for op in names]
    use = next(each for each in run.memory if each.level == run.main_level)
    placed_bytes = sum(stored[t] for t in {t for op in held if there[op] for t in held[op]})
    # The run's weights may be smaller than these, where it folds some into others.
    resting_bytes = min(placed_bytes, *(size for _, size in use.timeline or [(0, 0)]))
    latency_ms, (low, high) = run.schedule.latency_ms or 1.0, run.interval_ms or (0.0, 0.0)
    costed = zip(run.program.kernels, timing.costs, strict=True)
    factors = low / latency_ms or 1.0, high / latency_ms or 1.0
    unit = Unit(
        level=use.level,
        capacity_bytes=system.members[name].memory_bytes or use.capacity_bytes,
        reserved_bytes=0 if system.members[name].memory_bytes else use.reserved_bytes,
        working_bytes=max((use.peak_bytes or 0) - resting_bytes, 0),
        uncertainty=Cost(0.0, None, *factors, run.estimate.basis),
        bounds={kernel.name: cost.bound for kernel, cost in costed if cost},
        failures=[each for each in build_result(run).failures if each.memory != use.level],
    )
    return _Member(
        run, [times_ms[op] if there.get(op, True) else inf for op in names], weights, unit
    )


def _group_fused_ops(graph: Graph, runs: Sequence[Run]) -> list[int]:
    """Return for each op the first of its group. Ops that any member fuses stay together."""
    import networkx

    position = {op.name: at for at, op in enumerate(graph.ops)}
    joined = networkx.utils.UnionFind(position.values())
    for run in runs:
        sources = {op.name: op.sources or (op.name,) for op in run.graph.ops}
        for kernel in run.program.kernels:
            names = (name for op in kernel.ops for name in sources[op])
            joined.union(*(position[name] for name in names if name in position))
    firsts: dict[int, int] = {}
    return [firsts.setdefault(joined[at], at) for at in position.values()]


def _find_routes(system: System) -> list[list[Route]]:
    """Return the quickest route between each two devices.

    A copy is stored whole at each device on its way, and only the two ends spend time on it.
    """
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


def _diagnose(
    members: Mapping[str, _Member],
    setups: Mapping[str, Setup],
    figures: Mapping[str, Any],
) -> Iterator[Diagnostic]:
    yield note("place.system")
    ported = next(iter(members.values())).run.graph
    yield from (each for each in ported.diagnostics if each.severity == "note")
    if figures:
        yield note("place.system_changed", figures=figures)
    warned: dict[str, list[str]] = defaultdict(list)
    for name, (run, *_) in members.items():
        of_setup = list(setups[name].diagnose())
        for each in of_setup:
            if each.severity == "note":
                yield note("place.on_member", member=name, text=each)
        left_out = (*run.placement.diagnostics, *of_setup)
        for text in word_all((each for each in run.diagnostics if each not in left_out), "warning"):
            warned[text].append(name)
    for text, names in warned.items():
        yield warning("place.for_members", members=names, text=text)
