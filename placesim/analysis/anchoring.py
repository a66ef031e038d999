"""A profiler's time for each op, carried over to a what-if."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from placesim import schedule
from placesim.analysis import timing, trust
from placesim.analysis.basis import Before, Timed
from placesim.analysis.timing import Timing
from placesim.devices import Family, Lowered
from placesim.errors import PlacesimError
from placesim.graph import Graph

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


def timed(graph: Graph, family: Family, before: Before, kernels: Lowered) -> Timed:
    """An op keeps its measured time, times its prediction now over its prediction as recorded."""
    now, chip = timing.modelled(family, kernels), graph.recording.chip if graph.recording else None
    if not family.profile.is_of(chip):
        unused = f"The trace's times are not used. They are of another chip, {chip}."
        return Timed(now, trust.basis(now), warnings=(unused,))
    if before.is_edited and not graph.has_shapes:
        raise PlacesimError(
            f"without shapes it can only be replayed as it ran. {graph.shapes_from}"
        )
    times_ms, new_ms = measured_ms(before.graph), _by_op(now)
    old_ms = _by_op(before.modelled()) if before.is_edited else new_ms
    tasks, costs = list(now.problem.tasks), list(now.costs)
    as_measured = _MEASURED if graph.has_shapes else {**_MEASURED, "bound": None}
    for at, (kernel, cost) in enumerate(zip(now.kernels, now.costs, strict=True)):
        if cost and kernel.ops and (name := kernel.ops[0]) in times_ms:
            share = cost.duration_ms / old_ms[name] if old_ms[name] else 1.0
            known = as_measured if new_ms[name] == old_ms[name] else {}
            cost = cost._replace(duration_ms=times_ms[name] * share, **known)
            tasks[at], costs[at] = tasks[at]._replace(duration_ms=cost.duration_ms), cost
    scaled = replace(now, problem=replace(now.problem, tasks=tuple(tasks)), costs=tuple(costs))
    warnings = () if chip else ("The trace does not say which chip it is from. Check --hw.",)
    if any(cost and cost.duration_ms and cost.basis != "measured" for cost in costs):
        note = "Ops keep their measured times, scaled by the predicted change where there is one."
        return Timed(
            scaled, trust.basis(scaled), notes=(note,), warnings=warnings, is_anchored=True
        )
    done = schedule.run(scaled.problem)
    note = "Each time is the profiler's. `placesim validate` compares them with the predictions."
    if not graph.has_shapes:
        note = f"Each time is the profiler's. Predicting them needs shapes. {graph.shapes_from}."
    interval_ms = trust.interval_ms(family.profile, scaled, done.latency_ms)
    return Timed(scaled, "measured", done.latency_ms, interval_ms, (note,), warnings, done)


def _by_op(modelled: Timing) -> dict[str, float]:
    times_ms: dict[str, float] = defaultdict(float)
    for kernel, task in zip(modelled.kernels, modelled.problem.tasks, strict=True):
        times_ms["".join(kernel.ops[:1])] += task.duration_ms
    return times_ms
