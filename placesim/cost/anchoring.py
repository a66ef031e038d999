"""A profiler's time for each op, carried over to a what-if."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from placesim import schedule
from placesim.cost import intervals, timing
from placesim.cost.basis import Before, Timed
from placesim.cost.timing import Timing
from placesim.errors import PlacesimError
from placesim.hardware import Profile
from placesim.hardware.loader import boards_of
from placesim.ir import Graph
from placesim.lowering.kernels import KernelCounters

# Repeats of a kernel in the public traces differ by up to about this much, at a file's median.
_REPEAT_NOISE = 0.02
_MEASURED: dict[str, Any] = {
    "low": 1 - _REPEAT_NOISE,
    "high": 1 + _REPEAT_NOISE,
    "basis": "measured",
    "doubt": None,
}


def measured_ms(graph: Graph) -> dict[str, float]:
    """The times that the ops carry."""
    records = ((op.name, op.recorded) for op in graph.ops if op.recorded)
    return {name: record.measured_ms for name, record in records if record.measured_ms}


def timed(graph: Graph, before: Before, now: Timing) -> Timed:
    """Give each op its measured time, times its prediction now over its prediction as recorded."""
    chip, profile = graph.recording.chip if graph.recording else None, before.family.profile
    if not profile.is_of(chip):
        if not graph.has_shapes:
            raise PlacesimError(
                f"it was timed on another chip, {chip}, and predicting its times on this one needs "
                f"shapes. {graph.shapes_from}"
            )
        unused = f"The trace's times are not used. They are of another chip, {chip}."
        return Timed(now, intervals.basis(now), warnings=(unused,))
    if before.is_edited and not graph.has_shapes:
        raise PlacesimError(
            f"without shapes it can only be replayed as it ran. {graph.shapes_from}"
        )
    times_ms, new = measured_ms(before.graph), _by_op(now)
    old = _by_op(before.modelled()) if before.is_edited else new
    tasks, costs = list(now.problem.tasks), list(now.costs)
    as_measured = _MEASURED if graph.has_shapes else {**_MEASURED, "bound": None}
    for at, (kernel, cost) in enumerate(zip(now.kernels, now.costs, strict=True)):
        is_open = cost and cost.basis != timing.PINNED_BASIS and kernel.ops
        if cost and is_open and (name := kernel.ops[0]) in times_ms:
            old_ms = sum(time_ms for time_ms, _ in old[name])
            share = cost.duration_ms / old_ms if old_ms else 1.0
            known = as_measured if new[name] == old[name] else {}
            cost = cost._replace(duration_ms=times_ms[name] * share, **known)
            tasks[at], costs[at] = tasks[at]._replace(duration_ms=cost.duration_ms), cost
    scaled = replace(now, problem=replace(now.problem, tasks=tuple(tasks)), costs=tuple(costs))
    found = Timed(scaled, "measured", warnings=_doubts(chip, profile), measured_ops=times_ms)
    if any(cost and cost.duration_ms and cost.basis != "measured" for cost in costs):
        note = "Ops keep their measured times, scaled by the predicted change where there is one."
        return replace(found, basis=intervals.basis(scaled), notes=(note,), is_anchored=True)
    done = schedule.run(scaled.problem)
    note = "Each time is the profiler's. `placesim validate` compares them with the predictions."
    if not graph.has_shapes:
        note = f"Each time is the profiler's. Predicting them needs shapes. {graph.shapes_from}."
    interval_ms = intervals.interval_ms(profile, scaled, done.latency_ms)
    return replace(
        found, total_ms=done.latency_ms, interval_ms=interval_ms, notes=(note,), done=done
    )


def _doubts(chip: str | None, profile: Profile) -> tuple[str, ...]:
    """Return a warning if only the user's --hw says that the trace is of this very board."""
    taken = f"Its times are taken as those of {profile.chip or profile.name}, so check --hw."
    if chip is None:
        return (f"The trace does not say which chip it is from. {taken}",)
    if len(boards := boards_of(chip)) > 1:
        return (f"The trace does not tell which board it is from: {' or '.join(boards)}. {taken}",)
    return ()


def _by_op(modelled: Timing) -> dict[str, list[tuple[float, KernelCounters]]]:
    """Return the predicted time and the work of each op's kernels."""
    kernels = defaultdict(list)
    for kernel, task in zip(modelled.kernels, modelled.problem.tasks, strict=True):
        kernels["".join(kernel.ops[:1])].append((task.duration_ms, kernel.work))
    return kernels
