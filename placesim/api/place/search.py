"""`place`: the best placement that a time limit allows, and how far from the optimum it can be."""

import signal
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from placesim.api.place import multi_device, single_chip
from placesim.api.place.device_limits import Forbidden
from placesim.api.scenario import Scenario
from placesim.api.simulate import has_peers
from placesim.errors import PlacesimError, unknown_name
from placesim.formatting import format_pct
from placesim.ir import Graph
from placesim.results.placement import BestPlacement, Move, Searched
from placesim.results.simulation import OpResult, Result, run_behind
from placesim.search.budget import DEFAULT_S, Budget
from placesim.signals import handle_signal

OBJECTIVES = ("latency", "throughput")
# A minimum cut and HiGHS prove their results to about this part.
_PROVEN = 1e-6
_STOPS = {
    "interrupt": "The search was interrupted. This is the best placement so far.",
    "clock": "The time limit ended the search before its steps did, so another run may differ.",
}


def place(
    graph: Graph,
    hw: str | Path | None = None,
    *,
    objective: str | None = None,
    time_limit: float = DEFAULT_S,
    seed: int = 0,
    pins: Mapping[str, str] | None = None,
    forbid: Mapping[str, str | Sequence[str]] | None = None,
    contiguous: bool = False,
    compute_units: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    kernels: str | Path | None = None,
) -> BestPlacement:
    """Search for the device of each op. On Ctrl-C it returns its best so far.

    Args:
        graph: What `load` returns.
        hw: The name or path of a chip's or a system's profile. A task graph needs none.
        objective: 'latency', or 'throughput' for the least period of a pipeline. The default is
            'latency', but for dnn-partitioning's graphs.
        time_limit: In seconds. With the seed it settles the result.
        seed: Of the search's random choices.
        pins: The devices that ops must have, by a pattern of op names, types, kinds or modules.
        forbid: The device or devices that they must not have, likewise.
        contiguous: For throughput, give each device one stretch of the model.
        compute_units: Core ML's setting. By default the search may use every device.
        overrides: As for `simulate`.
        kernels: As for `simulate`.

    Raises:
        PlacesimError: For any bad input, and where no placement is feasible.
    """
    options: dict[str, Any] = {"compute_units": compute_units, "kernels": kernels}
    scenario = Scenario(graph, hw, overrides=overrides or {}, pins=pins or {}, **options)
    forbidden = {k: [v] if isinstance(v, str) else list(v) for k, v in (forbid or {}).items()}
    if objective is None:
        objective = OBJECTIVES[bool(graph.costs and graph.costs.rule == "producers") or contiguous]
    if objective not in OBJECTIVES:
        raise unknown_name("objective", objective, OBJECTIVES)
    if not (isinstance(time_limit, int | float) and 0 < time_limit < 1e7):
        raise PlacesimError(f"--time-limit must be a positive number of seconds, not {time_limit}")
    if contiguous and not (objective == "throughput" and has_peers(scenario)):
        raise PlacesimError("--contiguous is for the throughput of a task graph or a system")
    return _best(scenario, forbidden, objective, time_limit, seed, contiguous)


def as_simulated(scenario: Scenario) -> Result:
    """The result of `--policy optimal`, which has only `simulate`'s fields."""
    best = _best(scenario, {}, "latency", DEFAULT_S, 0, False)
    plain: dict[str, Any] = {each.name: getattr(best, each.name) for each in fields(Result)}
    how = "optimal" if best.optimal else f"within {format_pct(best.gap_pct)} of the optimum"
    note = f"This placement is {how}. `placesim place` shows its moves, and saves it as a plan."
    return replace(Result(**plain), notes=(*best.notes, note))._of(run_behind(best))


def _best(
    scenario: Scenario,
    forbidden: Forbidden,
    objective: str,
    limit_s: float,
    seed: int,
    contiguous: bool,
) -> BestPlacement:
    budget = Budget(limit_s)

    def interrupt(*_: object) -> None:
        if budget.stopped_by == "interrupt":
            raise KeyboardInterrupt
        budget.interrupt()

    with handle_signal(signal.SIGINT, interrupt):
        if has_peers(scenario):
            found = multi_device.searched(scenario, forbidden, objective, budget, seed, contiguous)
        else:
            found = single_chip.searched(scenario, forbidden, objective, budget, seed)
        return _reported(found, objective, seed, budget.stopped_by)


def _reported(found: Searched, objective: str, seed: int, stopped_by: str | None) -> BestPlacement:
    value_ms, baseline_ms = (
        (each.latency_ms if objective == "latency" else each.period_ms) or 0.0
        for each in (found.result, found.baseline)
    )
    is_proven = found.bound_ms >= value_ms * (1 - _PROVEN)
    result = replace(
        found.result,
        lower_bound_ms=min(found.bound_ms, value_ms),
        notes=(*found.result.notes, *found.notes),
        warnings=(
            *found.result.warnings,
            *found.warnings,
            *filter(None, [_STOPS.get(stopped_by or "")]),
        ),
    )
    return BestPlacement(
        **{each.name: getattr(result, each.name) for each in fields(Result)},
        objective=objective,
        optimal=is_proven and result.complete,
        gap_pct=0.0 if is_proven else 100 * (1 - found.bound_ms / value_ms),
        method=found.method,
        baseline=found.baseline.policy,
        baseline_ms=baseline_ms,
        baseline_fits=found.baseline.fits,
        saved_ms=baseline_ms - value_ms,
        saved_pct=100 * (1 - value_ms / baseline_ms) if baseline_ms else 0.0,
        moves=tuple(sorted(_moves(found.baseline, result), key=lambda m: m.after_ms - m.before_ms)),
        contiguous_period_ms=found.contiguous_ms,
        seed=seed,
        stopped_by=stopped_by,
        plan=found.plan,
    )._of(run_behind(found.result))


def _moves(before: Result, after: Result) -> Iterator[Move]:
    old = {op.name: op for op in before.ops if not op.inserted}
    moved: dict[tuple[str, str], list[OpResult]] = defaultdict(list)
    for op in after.ops:
        if op.name in old and old[op.name].device != op.device:
            moved[old[op.name].device, op.device].append(op)
    for (source, target), ops in moved.items():
        yield Move(
            source=source,
            target=target,
            ops=tuple(op.name for op in ops),
            before_ms=sum(old[op.name].duration_ms or 0.0 for op in ops),
            after_ms=sum(op.duration_ms or 0.0 for op in ops),
        )
