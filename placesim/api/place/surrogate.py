"""A model on one chip as a workload, in which each op has a cost of its own on each device.

The simulator's costs are not quite so: fusion and on-chip memory make an op's time depend on its
neighbours' devices. These are the least that each op can take, which make a true lower bound.
"""

from collections.abc import Sequence
from functools import cache, partial
from math import inf

from placesim.api.place import workloads
from placesim.cost import lower_bounds
from placesim.cost.kernel_time import cost
from placesim.lowering.kernels import Hosted, KernelCounters, Target
from placesim.lowering.search_space import TunableTarget
from placesim.passes.pins import pinned_times
from placesim.pipeline import Run
from placesim.schedule.workload import Route, Workload
from placesim.search.serial import Serial


def floor_of(run: Run, family: Target, options: Sequence[Sequence[int]]) -> Serial:
    """`options` are the devices that each op may have, by their place in the profile."""
    graph, profile = run.graph, family.profile
    devices, runtime = list(profile.devices), profile.runtime
    used = {device for each in options for device in each}
    columns = [
        _least_ms(run, family, name) if at in used else [inf] * len(options)
        for at, name in enumerate(devices)
    ]
    pinned_ms = pinned_times(graph, run.scenario.pins)
    columns = [
        [pinned_ms.get(op.name, ms) for op, ms in zip(graph.ops, column, strict=True)]
        for column in columns
    ]
    routes = [[_route(family, source, target) for target in devices] for source in devices]
    memories = [profile.devices[name].memory for name in devices]
    is_apart = len({memories[device] for device in used}) > 1
    sizes = _weights(run, family) if is_apart else [0] * len(options)
    work = Workload(
        tasks=[op.name for op in graph.ops],
        devices=devices,
        costs_ms=[
            [ms if device in able else inf for device, ms in enumerate(costs)]
            for able, costs in zip(options, zip(*columns, strict=True), strict=True)
        ],
        flows=workloads.tensor_flows(graph, {})
        if any(any(each) for row in routes for each in row)
        else (),
        routes=routes,
        sizes=sizes,
        room=[_room(run, memory, sizes) if is_apart else inf for memory in memories],
        groups=range(len(options)),
    )
    # A bag's ops are run device by device, whatever their order.
    in_turn = graph.structure != "bag"
    launch_ms = [runtime.launch_ms.get(name, 0.0) * in_turn for name in devices]
    return Serial(work, launch_ms, runtime.switch_ms * in_turn, list(map(memories.index, memories)))


def _least_ms(run: Run, family: Target, device: str) -> list[float]:
    profile = family.profile
    if isinstance(family, TunableTarget) and device in profile.runtime.with_partners(
        run.placement.target
    ):
        return _physical_ms(run, family, device)

    @cache
    def time_ms(work: KernelCounters | None) -> float:
        return cost(profile, device, work, family.terms(device, work)).duration_ms if work else 0.0

    own = (
        partial(family.least_work, device=device)
        if isinstance(family, lower_bounds.Floored)
        else None
    )
    return list(map(time_ms, (own or lower_bounds.least_work)(run.graph)))


def _physical_ms(run: Run, family: Target, device: str) -> list[float]:
    """On a card, neighbours settle layouts too, so only a kernel's limit is sure."""
    least_ms, floor = dict.fromkeys(run.placement.ops, 0.0), family.profile.floor(device)
    limit_ms = cache(lambda work: family.terms(device, work).limit_ms * floor)
    modelled = run.modelled
    for kernel, task in zip(modelled.kernels, modelled.problem.tasks, strict=True):
        if kernel.device == device and kernel.name in least_ms:
            least_ms[kernel.name] = min(limit_ms(kernel.work), task.duration_ms) + task.launch_ms
    return list(least_ms.values())


def _route(family: Target, source: str, target: str) -> Route:
    profile = family.profile
    for link in profile.links.values():
        if (link.source, link.target) == (source, target):
            return Route(link.latency_ms, 1e-6 / link.bandwidth_gb_per_s, 0.0, 1.0)
    ends = [profile.devices[name].memory for name in (source, target, profile.runtime.accelerator)]
    if isinstance(family, Hosted) and ends[0] != ends[1]:
        bus = family.bus(to_host=ends[0] == ends[2])
        return Route(bus.latency_ms, 1 / bus.bytes_per_ms, 0.0, 1.0)
    return Route()


def _weights(run: Run, family: Target) -> list[int]:
    """By op, those that it is the first to read."""
    seen, sizes = set[str](), []
    for op in run.graph.ops:
        new = {t.name: t for t in op.inputs if t.constant and t.name not in seen}
        sizes.append(sum(family.weight_bytes(t, run.placement.target) for t in new.values()))
        seen.update(new)
    return sizes


def _room(run: Run, memory: str, sizes: Sequence[int]) -> float:
    """What a memory has left for weights beside the activations that the run holds in it."""
    profile = run.profile
    use = next(each for each in run.memory if each.level == profile.memories[memory].level)
    placed = zip(sizes, run.placement.ops.values(), strict=True)
    held = sum(n for n, each in placed if profile.devices[each.choice.device].memory == memory)
    return max(use.capacity_bytes - max((use.peak_bytes or 0) - held, 0), 0)
