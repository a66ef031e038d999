"""`simulate`: place, lower, cost, schedule and roll up."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from placesim import schedule, words
from placesim.analysis import timing
from placesim.analysis.inspection import warnings_of
from placesim.analysis.placement import Placement, place
from placesim.analysis.result import Result
from placesim.analysis.rollup import Rollup
from placesim.analysis.timing import Timing
from placesim.devices import Family, Lowered, load_family
from placesim.errors import PlacesimError, located
from placesim.graph import Graph

_SHARES_ONLY = (
    "This plan has no shapes and matches no built-in model, so it gives shares of the vendor's "
    "static estimate and no times. For milliseconds, add --graph model.mil, or --total-ms with "
    "your own timing, which scales the shares and does not make them measured."
)


def simulate(
    graph: Graph,
    hw: str | Path,
    *,
    policy: str | None = None,
    compute_units: str | None = None,
    total_ms: float | None = None,
    pins: Mapping[str, str] | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Result:
    """Simulate one run of a graph.

    Args:
        graph: What `load` returns.
        hw: A profile's name or path.
        policy: 'recorded', 'vendor' or a device. By default 'recorded' where the file says where
            ops ran, else 'vendor'.
        compute_units: Core ML's setting: 'all', 'cpu-and-ne', 'cpu-and-gpu' or 'cpu-only'.
        total_ms: Your own timing of the whole model, to be dealt out by share.
        pins: Devices by a pattern of op names, types or kinds, such as {'softmax': 'gpu'}.
        overrides: Values of the profile by dotted key, such as {'devices.ane.matrix_tflops': 30}.

    Raises:
        PlacesimError: For any bad input.
    """
    if total_ms is not None and not 1e-9 <= total_ms <= 1e12:
        raise PlacesimError(f"--total-ms must be a positive number of milliseconds, not {total_ms}")
    family = load_family(hw, overrides)
    with located(graph.name):
        graph = _for_family(graph, family.profile.family)
        placement = place(graph, family, policy, compute_units, pins or {})
        choices = {name: placed.choice for name, placed in placement.ops.items()}
        lowered = (family.lower if graph.has_shapes else timing.one_kernel_each)(graph, choices)
        timed, notes = _timed(graph, family, placement, lowered, total_ms)
    if overrides:
        changes = ", ".join(f"{key} = {value}" for key, value in overrides.items())
        notes.append(f"The profile is changed: {changes}.")
    done = schedule.run(timed.problem)
    is_modelled = graph.has_shapes and total_ms is None
    in_ms = is_modelled or total_ms is not None
    rollup = Rollup(graph, placement, timed, done, in_ms)
    return Result(
        model=graph.name,
        hardware=family.profile.name,
        policy=placement.policy,
        target=placement.target,
        latency_ms=done.latency_ms if is_modelled else total_ms,
        interval_ms=rollup.interval_ms(family.profile) if is_modelled else None,
        basis="spec" if is_modelled else "relative",
        vendor_estimate_ms=_vendor_estimate_ms(graph, placement),
        longest_chain_ms=done.longest_chain_ms if graph.has_shapes else None,
        by_device=rollup.by_device(),
        by_kind=rollup.by_kind(),
        by_bound=rollup.by_bound(),
        islands=tuple(rollup.islands()),
        segments=tuple(rollup.segments()),
        notes=(*graph.notes, *lowered.notes, *notes),
        warnings=(*warnings_of(graph), *placement.warnings),
        ops=tuple(rollup.ops()),
        critical_path=rollup.critical_path(),
        memory=tuple(rollup.memory(family.profile)),
    )


def _for_family(graph: Graph, family: str) -> Graph:
    """The graph without the records and choices of any other family."""
    if graph.recording and graph.recording.family != family:
        if not graph.has_shapes:
            raise PlacesimError(
                f"it was made for {graph.recording.family} hardware, and moving it needs its "
                "shapes. Add --graph"
            )
        ignored = f"What the file recorded on {graph.recording.family} hardware is ignored."
        ops = tuple(replace(op, recorded=None) for op in graph.ops)
        graph = replace(graph, ops=ops, recording=None, warnings=(*graph.warnings, ignored))
    if graph.choices and graph.choices.family != family:
        ignored = f"The plan's choices for {graph.choices.family} hardware are ignored."
        graph = replace(graph, choices=None, warnings=(*graph.warnings, ignored))
    return graph


def _timed(
    graph: Graph, family: Family, placement: Placement, lowered: Lowered, total_ms: float | None
) -> tuple[Timing, list[str]]:
    """The best timing that the input allows, and what a reader must know of it."""
    if graph.has_shapes and total_ms is None:
        return timing.modelled(family, lowered), []
    shares, lacking = _recorded_shares(graph, placement)
    if total_ms is None:
        note = _SHARES_ONLY if shares else f"There are no shares: {lacking}. Add --graph model.mil."
        return timing.from_shares(lowered, shares, 100.0), [note]
    note = f"Times are your {words.milliseconds(total_ms)} dealt out by {{}}. No op was measured."
    if shares:
        return timing.from_shares(lowered, shares, total_ms), [note.format("the plan's shares")]
    if not graph.has_shapes:
        raise PlacesimError(f"--total-ms has no shares to scale: {lacking}")
    modelled = timing.modelled(family, lowered)
    latency_ms = schedule.run(modelled.problem).latency_ms
    if not latency_ms:
        raise PlacesimError("--total-ms has no shares to scale: the model does no work")
    return timing.scaled(modelled, total_ms / latency_ms), [note.format("simulated shares")]


def _recorded_shares(graph: Graph, placement: Placement) -> tuple[dict[str, float], str]:
    """The file's shares if they still hold, and otherwise why there are none."""
    records = {op.name: op.recorded for op in graph.ops if op.recorded}
    if any(placement.ops[name].choice.device != each.device for name, each in records.items()):
        return {}, "the plan's costs hold only for the devices that it recorded"
    shares = {name: each.share_pct for name, each in records.items() if each.share_pct}
    return shares, "the plan gives no costs"


def _vendor_estimate_ms(graph: Graph, placement: Placement) -> float | None:
    """The sum of the vendor's own estimates for this placement, if the file has them all."""
    total_ms = 0.0
    for op in graph.ops:
        device = placement.ops[op.name].choice.device
        if op.recorded is None or not (estimates := op.recorded.estimates_on(device)):
            return None
        total_ms += estimates.get(op.recorded.backend, min(estimates.values()))
    return total_ms
