"""Kernels to a scheduling problem: costed by the device's model, or scaled from shares."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache

from placesim.devices import Family, Kernel, Lowered, Work
from placesim.devices.costing import Cost, cost
from placesim.graph import Choice, Graph
from placesim.schedule import Link, Problem, Task


@dataclass(frozen=True, slots=True)
class Timing:
    """A problem with one task for each kernel, and how each task's time is to be read."""

    kernels: tuple[Kernel, ...]
    problem: Problem
    costs: tuple[Cost | None, ...]
    """What the cost model made of each kernel, where the times come from it."""
    op_times: Mapping[str, float] = field(default_factory=dict)
    """Where times are known by op, each op's part of each of its kernels. Otherwise a kernel's
    main op has all of its time."""


def one_kernel_each(graph: Graph, choices: Mapping[str, Choice]) -> Lowered:
    """The lowering of a graph without shapes, of which nothing can be known to fuse."""
    nothing = Work()
    kernels = (
        Kernel(op.name, op.kind, choices[op.name].device, (op.name,), nothing) for op in graph.ops
    )
    return Lowered(tuple(kernels), {})


def modelled(family: Family, lowered: Lowered) -> Timing:
    """Times from the family's cost model and the profile's overheads."""
    profile = family.profile

    @cache
    def cost_of(device: str, work: Work) -> Cost:
        return cost(profile, device, work, family.terms(device, work))

    costs = tuple(cost_of(kernel.device, kernel.work) for kernel in lowered.kernels)
    links = {
        (link.source, link.target): Link(
            link.latency_ms, link.bandwidth_gb_per_s * 1e6, profile.devices[link.target].memory
        )
        for link in profile.links.values()
    }
    problem = Problem(
        tasks=tuple(
            _task(kernel, each.duration_ms, kernel.launch_ms)
            for kernel, each in zip(lowered.kernels, costs, strict=True)
        ),
        buffers=lowered.buffers,
        concurrent=profile.runtime.concurrent,
        launch_ms=profile.runtime.launch_ms,
        switch_ms=profile.runtime.switch_ms,
        links=links,
    )
    return Timing(lowered.kernels, problem, costs)


def from_shares(lowered: Lowered, shares: Mapping[str, float], total: float) -> Timing:
    """`total` dealt out to the ops by their shares, in turn and with no overheads."""
    scale = total / (sum(shares.values()) or 1.0)
    kernel_counts = Counter(name for kernel in lowered.kernels for name in kernel.ops)
    times = {name: shares.get(name, 0.0) * scale / n for name, n in kernel_counts.items()}
    tasks = (_task(each, sum(times[name] for name in each.ops)) for each in lowered.kernels)
    problem = Problem(tasks=tuple(tasks), buffers=lowered.buffers)
    return Timing(lowered.kernels, problem, (None,) * len(lowered.kernels), times)


def scaled(timing: Timing, factor: float) -> Timing:
    """The same problem with every time multiplied by `factor`."""
    old = timing.problem
    problem = replace(
        old,
        tasks=tuple(
            task._replace(duration_ms=task.duration_ms * factor, launch_ms=task.launch_ms * factor)
            for task in old.tasks
        ),
        launch_ms={device: ms * factor for device, ms in old.launch_ms.items()},
        switch_ms=old.switch_ms * factor,
        links={
            ends: Link(link.latency_ms * factor, link.bytes_per_ms / factor, link.memory)
            for ends, link in old.links.items()
        },
    )
    return replace(timing, problem=problem)


def _task(kernel: Kernel, duration_ms: float, launch_ms: float = 0.0) -> Task:
    return Task(kernel.name, kernel.device, duration_ms, kernel.reads, kernel.writes, launch_ms)
