"""Kernels to a scheduling problem: costed by the device's model, or scaled from shares."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from types import MappingProxyType

from placesim.cost.kernel_time import Cost, cost
from placesim.errors import PlacesimError
from placesim.ir import Choice, Graph
from placesim.lowering.kernels import Kernel, KernelCounters, KernelProgram, Target
from placesim.schedule import Link, Problem, Task

PINNED_BASIS = "relative"
"""The basis of an op whose time the user gave, as it is of a model whose total the user gave."""
_NO_TIMES: Mapping[str, float] = MappingProxyType({})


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


def one_kernel_each(graph: Graph, choices: Mapping[str, Choice]) -> KernelProgram:
    """The lowering of a graph without shapes, of which nothing can be known to fuse."""
    nothing = KernelCounters()
    kernels = (
        Kernel(op.name, op.kind, choices[op.name].device, (op.name,), nothing) for op in graph.ops
    )
    return KernelProgram(tuple(kernels), {})


def modelled(
    family: Target, lowered: KernelProgram, pinned_ms: Mapping[str, float] = _NO_TIMES
) -> Timing:
    """Return times from the cost model and the profile, but for ops whose time the user pinned."""
    profile = family.profile

    @cache
    def cost_of(device: str, work: KernelCounters) -> Cost:
        return cost(profile, device, work, family.terms(device, work))

    costs = tuple(cost_of(kernel.device, kernel.work) for kernel in lowered.kernels)
    if pinned_ms:
        costs = _with_pinned_times(lowered.kernels, costs, pinned_ms)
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


def _with_pinned_times(
    kernels: Sequence[Kernel], costs: Sequence[Cost], pinned_ms: Mapping[str, float]
) -> tuple[Cost, ...]:
    """Return the costs with each pinned op's time shared evenly among its own kernels."""
    counts = Counter(kernel.ops[0] for kernel in kernels if kernel.ops)
    for kernel in kernels:
        for name in kernel.ops[1:]:
            if name in pinned_ms and name not in counts:
                raise PlacesimError(
                    f"--pin: '{name}' is fused into '{kernel.ops[0]}', so it has no time of its "
                    "own. Give that op the time of both"
                )
    return tuple(
        Cost(pinned_ms[name] / counts[name], "pinned time", 1.0, 1.0, PINNED_BASIS)
        if kernel.ops and (name := kernel.ops[0]) in pinned_ms
        else each
        for kernel, each in zip(kernels, costs, strict=True)
    )


def from_shares(timing: Timing, shares: Mapping[str, float], total: float) -> Timing:
    """Return the same kernels with `total` dealt out by the ops' shares, and with no overheads."""
    scale, kernels = total / (sum(shares.values()) or 1.0), timing.kernels
    kernel_counts = Counter(name for kernel in kernels for name in kernel.ops)
    times = {name: shares.get(name, 0.0) * scale / n for name, n in kernel_counts.items()}
    tasks = (_task(each, sum(times[name] for name in each.ops)) for each in kernels)
    problem = Problem(tasks=tuple(tasks), buffers=timing.problem.buffers)
    return Timing(kernels, problem, (None,) * len(kernels), times)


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
