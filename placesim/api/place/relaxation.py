"""A model on one chip as a workload in which an op's cost depends only on its own device.

In the simulator, fusion and on-chip memory make an op's time depend on its neighbours' devices.
These costs are the least that each op can take, so the workload's optimum is a lower bound.
"""

from collections.abc import Sequence
from functools import cache
from math import inf

from placesim.api.place import workloads
from placesim.config.setup import Setup
from placesim.cost import lower_bounds
from placesim.lowering.target import Target
from placesim.lowering.tunable import TunableTarget
from placesim.passes.pins import pinned_times
from placesim.pipeline import Run
from placesim.schedule.workload import Route, Workload
from placesim.search.serial import Serial


def relax(run: Run, setup: Setup, options: Sequence[Sequence[int]]) -> Serial:
    """Return the relaxed problem. `options` has each op's devices, by position in the profile."""
    graph, target, profile = run.graph, setup.target, setup.profile
    devices, runtime = list(profile.devices), profile.runtime
    used = {device for each in options for device in each}
    columns = [
        _least_times_ms(run, setup, name) if at in used else [inf] * len(options)
        for at, name in enumerate(devices)
    ]
    pinned_ms = pinned_times(graph, run.request.pins)
    columns = [
        [pinned_ms.get(op.name, ms) for op, ms in zip(graph.ops, column, strict=True)]
        for column in columns
    ]
    routes = [[_find_route(target, source, end) for end in devices] for source in devices]
    has_copies = any(any(each) for row in routes for each in row)
    memories = [profile.devices[name].memory for name in devices]
    is_apart = len({memories[device] for device in used}) > 1
    sizes = _first_read_bytes(run, target) if is_apart else [0] * len(options)
    work = Workload(
        tasks=[op.name for op in graph.ops],
        devices=devices,
        costs_ms=[
            [ms if device in able else inf for device, ms in enumerate(costs)]
            for able, costs in zip(options, zip(*columns, strict=True), strict=True)
        ],
        flows=workloads.list_tensor_flows(graph, {}) if has_copies else (),
        routes=routes,
        sizes=sizes,
        room=[_room_bytes(run, memory, sizes) if is_apart else inf for memory in memories],
        groups=range(len(options)),
    )
    launch_ms, switch_ms = [runtime.launch_ms.get(name, 0.0) for name in devices], runtime.switch_ms
    if graph.is_op_table:  # Its ops run device by device, whatever their order.
        launch_ms, switch_ms = [0.0] * len(devices), 0.0
    return Serial(work, launch_ms, switch_ms, list(map(memories.index, memories)))


def _least_times_ms(run: Run, setup: Setup, device: str) -> list[float]:
    target, home = setup.target, setup.profile.runtime.with_partners(run.placement.target)
    if isinstance(target, TunableTarget) and device in home:
        return _physical_limits_ms(run, target, device)
    if isinstance(target, lower_bounds.KnowsLeastWork):
        least = target.least_work(run.graph, device)
    else:
        least = lower_bounds.least_work(run.graph)
    return [setup.cost_model.cost(device, each).duration_ms if each else 0.0 for each in least]


def _physical_limits_ms(run: Run, target: Target, device: str) -> list[float]:
    """Return each op's limit on a card, where its neighbours decide its layouts too."""
    least_ms, floor = dict.fromkeys(run.placement.choices, 0.0), target.profile.floor(device)
    limit_ms = cache(lambda counters: target.terms(device, counters).limit_ms * floor)
    for kernel, task in zip(run.program.kernels, run.modelled.problem.tasks, strict=True):
        if kernel.device == device and kernel.name in least_ms:
            own_ms = min(limit_ms(kernel.counters), task.duration_ms)
            least_ms[kernel.name] = own_ms + task.launch_ms
    return list(least_ms.values())


def _find_route(target: Target, source: str, end: str) -> Route:
    profile = target.profile
    for link in profile.links.values():
        if (link.source, link.target) == (source, end):
            return Route(link.latency_ms, 1e-6 / link.bandwidth_gb_per_s, 0.0, 1.0)
    names = source, end, profile.runtime.accelerator
    source_memory, end_memory, card_memory = (profile.devices[name].memory for name in names)
    if source_memory != end_memory and (bus := target.host_link(source_memory == card_memory)):
        return Route(bus.latency_ms, 1 / bus.bytes_per_ms, 0.0, 1.0)
    return Route()


def _first_read_bytes(run: Run, target: Target) -> list[int]:
    """Return, for each op, the size of the weights that it is the first to read."""
    seen, sizes = set[str](), []
    for op in run.graph.ops:
        new = {t.name: t for t in op.inputs if t.constant and t.name not in seen}
        sizes.append(sum(target.weight_bytes(t, run.placement.target) for t in new.values()))
        seen.update(new)
    return sizes


def _room_bytes(run: Run, memory: str, sizes: Sequence[int]) -> float:
    """Return what a memory has left for weights beside the activations that the run holds."""
    profile = run.profile
    use = next(each for each in run.memory if each.level == profile.memories[memory].level)
    placed = zip(sizes, run.placement.choices.values(), strict=True)
    held = sum(size for size, choice in placed if profile.devices[choice.device].memory == memory)
    return max(use.capacity_bytes - max((use.peak_bytes or 0) - held, 0), 0)
