"""The best timing that an input allows, and what it rests on."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

from placesim import schedule
from placesim.cost import intervals, timing
from placesim.cost.timing import Timing
from placesim.errors import PlacesimError
from placesim.formatting import format_ms, format_number, pluralise
from placesim.ir import Graph, Measured
from placesim.lowering.kernels import KernelProgram, Target
from placesim.lowering.placement import Placement, place
from placesim.schedule import Schedule

_SHARES_ONLY = (
    "This plan has no shapes and matches no built-in model, so it gives shares of the vendor's "
    "static estimate and no times. For milliseconds, add --graph model.mil, or --total-ms with "
    "your own timing, which scales the shares and does not make them measured."
)


@dataclass(frozen=True, slots=True)
class Timed:
    """A timing with its basis. A modelled one gets its latency and interval from the schedule."""

    timing: Timing
    basis: str
    total_ms: float | None = None
    interval_ms: tuple[float, float] | None = None
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    done: Schedule | None = None
    """The timing's schedule, if it has been run already."""
    is_anchored: bool = False
    """Its modelled times are scaled to measured ones."""
    measured_ops: Collection[str] = ()
    """The ops whose times rest on a profiler's timing of each."""


class Before(NamedTuple):
    """A graph and a chip as they were measured."""

    graph: Graph
    family: Target
    is_edited: bool
    """Whether what is simulated now differs from them."""

    def modelled(self) -> Timing:
        """What the cost model makes of them."""
        placement = place(self.graph, self.family, "recorded", None, {})
        return timing.modelled(self.family, lowered(self.graph, self.family, placement))


def check_total(total_ms: float | None) -> None:
    """Refuse a user's own timing that is no time."""
    if total_ms is not None and not 1e-9 <= total_ms <= 1e12:
        raise PlacesimError(f"--total-ms must be a positive number of milliseconds, not {total_ms}")


def lowered(graph: Graph, family: Target, placement: Placement) -> KernelProgram:
    """The graph's kernels. A bag has no order, so each device gets its kernels in one run."""
    if not graph.ops:
        return KernelProgram((), {})
    done = (family.lower if graph.has_shapes else timing.one_kernel_each)(graph, placement.choices)
    if graph.structure != "bag":
        return done
    if done.memory:  # Its family has kept the layouts that the file gives, and the kernels' order.
        note = "The latency is the sum of the ops' times, and memory is that of the largest op."
        return replace(done, notes=(note, *done.notes))
    kernels = sorted(done.kernels, key=lambda each: (each.device != placement.target, each.device))
    note = (
        "The latency is the sum of the ops' times, with one launch for each device. Nothing is "
        "fused or kept on chip, and memory is that of the largest op."
    )
    return replace(done, kernels=tuple(kernels), notes=(note, *done.notes))


def timed(graph: Graph, placement: Placement, modelled: Timing, total_ms: float | None) -> Timed:
    """Times from the user's own total, or else from the cost model, or else shares alone."""
    if total_ms is not None:
        dealt, shares = _dealt_out(graph, placement, modelled, total_ms)
        note = f"Times are your {format_ms(total_ms)} dealt out by {shares}."
        return Timed(dealt, "relative", total_ms, notes=(f"{note} No op was measured.",))
    if graph.has_shapes:
        return Timed(modelled, intervals.basis(modelled))
    recorded, lacking = _recorded_shares(graph, placement)
    note = _SHARES_ONLY if recorded else f"There are no shares: {lacking}. Add --graph model.mil."
    return Timed(timing.from_shares(modelled, recorded, 100.0), "relative", notes=(note,))


def anchored(
    graph: Graph, before: Before, placement: Placement, modelled: Timing, measured: Measured
) -> Timed:
    """Return times from the file's measured latency if it is of this chip, or else the model's."""
    recording, profile = before.graph.recording, before.family.profile
    chip = recording.chip if recording else None
    fact = f"{format_ms(measured.median_ms)} on {measured.machine}"
    is_changed = before.is_edited or _has_moved(graph, placement)
    if chip is None and not profile.is_of(measured.machine):
        cause = (
            f"That device has no profile, and {profile.name} is another chip. To scale the times "
            f"to it all the same, add --total-ms {measured.median_ms:g}."
        )
    elif not profile.is_of(chip) or (is_changed and not graph.has_shapes):
        cause = f"It holds for the recorded placement on {chip or measured.machine}."
    elif is_changed:
        before_ms = schedule.run(before.modelled().problem).latency_ms
        return rescaled(modelled, measured.median_ms, before_ms, f"the measured {fact}")
    else:
        return _as_measured(graph, placement, modelled, measured, fact)
    unused = f"The measured {fact} is not used. {cause}"
    return replace(timed(graph, placement, modelled, None), warnings=(unused,))


def _as_measured(
    graph: Graph, placement: Placement, modelled: Timing, measured: Measured, fact: str
) -> Timed:
    if graph.has_shapes or _recorded_shares(graph, placement)[0]:
        dealt, shares = _dealt_out(graph, placement, modelled, measured.median_ms)
        way = f"by {shares}"
    else:
        evenly = dict.fromkeys(placement.ops, 1.0)
        dealt, way = timing.from_shares(modelled, evenly, measured.median_ms), "evenly"
    note = (
        f"Measured: {fact}, the median of {pluralise(measured.runs, 'run')}. The interval is "
        f"their 5th to 95th percentile. No single op was measured: the total is dealt out {way}."
    )
    return Timed(
        dealt, "measured", measured.median_ms, (measured.low_ms, measured.high_ms), (note,)
    )


def rescaled(now: Timing, measured_ms: float, before_ms: float, fact: str) -> Timed:
    """Modelled times, scaled as a measured time is to what the model gives for it."""
    factor = measured_ms / (before_ms or measured_ms)
    note = (
        f"Anchored on {fact}, for which the model gives {format_ms(before_ms)}: every "
        f"time is scaled by {format_number(factor)}."
    )
    return Timed(timing.scaled(now, factor), intervals.basis(now), notes=(note,), is_anchored=True)


def _dealt_out(
    graph: Graph, placement: Placement, modelled: Timing, total_ms: float
) -> tuple[Timing, str]:
    shares, lacking = _recorded_shares(graph, placement)
    if shares:
        return timing.from_shares(modelled, shares, total_ms), "the plan's shares"
    if not graph.has_shapes:
        raise PlacesimError(f"--total-ms has no shares to scale: {lacking}")
    latency_ms = schedule.run(modelled.problem).latency_ms
    if not latency_ms:
        raise PlacesimError("--total-ms has no shares to scale: the model does no work")
    return timing.scaled(modelled, total_ms / latency_ms), "simulated shares"


def _has_moved(graph: Graph, placement: Placement) -> bool:
    recorded = ((op.name, op.recorded.device) for op in graph.ops if op.recorded)
    return any(placement.ops[name].choice.device != device for name, device in recorded)


def _recorded_shares(graph: Graph, placement: Placement) -> tuple[dict[str, float], str]:
    """The file's shares if they still hold, and otherwise why there are none."""
    if _has_moved(graph, placement):
        return {}, "the plan's costs hold only for the devices that it recorded"
    records = ((op.name, op.recorded) for op in graph.ops if op.recorded)
    shares = {name: record.share_pct for name, record in records if record.share_pct}
    return shares, "the plan gives no costs"
