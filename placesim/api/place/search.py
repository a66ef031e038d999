"""`place`: the best placement that a time limit allows, and how far from the optimum it can be."""

import signal
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from placesim.api.place import multi_device, single_chip
from placesim.api.place.constraints import Forbidden
from placesim.api.place.optimal import SearchingPipeline
from placesim.config.narrowing import narrow
from placesim.config.request import Request
from placesim.errors import PlacesimError, unknown_name
from placesim.ir import Graph
from placesim.ir.diagnostics import note, warning
from placesim.ir.jobs import refuse_job
from placesim.on_demand import defer, derive
from placesim.report.messages import word, word_all
from placesim.results.placement import BestPlacement, Move, SearchOutcome
from placesim.results.simulation import OpResult, Result
from placesim.search.budget import DEFAULT_S, Budget
from placesim.signals import handle_signal

R = TypeVar("R", bound=Result)

OBJECTIVES = ("latency", "throughput")
# A minimum cut and HiGHS prove their results to about this part.
_PROVEN = 1e-6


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
    refuse_job(graph, "`place`")
    options: dict[str, Any] = {"compute_units": compute_units, "kernels": kernels}
    request = Request(graph, hw, overrides=overrides or {}, pins=pins or {}, **options)
    forbidden = {k: [v] if isinstance(v, str) else list(v) for k, v in (forbid or {}).items()}
    if objective is None:
        objective = OBJECTIVES[bool(graph.costs and graph.costs.rule == "producers") or contiguous]
    if objective not in OBJECTIVES:
        raise unknown_name("objective", objective, OBJECTIVES)
    if not (isinstance(time_limit, int | float) and 0 < time_limit < 1e7):
        raise PlacesimError(f"--time-limit must be a positive number of seconds, not {time_limit}")
    request = narrow(request)
    if contiguous and not (objective == "throughput" and request.is_multi_device):
        raise PlacesimError("--contiguous is for the throughput of a task graph or a system")
    return _search(request, forbidden, objective, time_limit, seed, contiguous)


def simulate_optimal(request: Request) -> Result:
    """Return the result of `--policy optimal`, which has only `simulate`'s fields."""
    best = _search(request, {}, "latency", DEFAULT_S, 0, False)
    remark = word(note("place.as_simulated", is_optimal=best.optimal, gap_pct=best.gap_pct))
    return _recast(Result, best, notes=(*best.notes, remark))


def _search(
    request: Request,
    forbidden: Forbidden,
    objective: str,
    limit_s: float,
    seed: int,
    contiguous: bool,
) -> BestPlacement:
    budget, pipeline = Budget(limit_s), SearchingPipeline()

    def interrupt(*_: object) -> None:
        if budget.stopped_by == "interrupt":
            raise KeyboardInterrupt
        budget.interrupt()

    with handle_signal(signal.SIGINT, interrupt):
        if request.is_multi_device:
            outcome = multi_device.search(
                request, pipeline, forbidden, objective, budget, seed, contiguous
            )
        else:
            outcome = single_chip.search(request, pipeline, forbidden, objective, budget, seed)
        return _summarise(outcome, objective, seed, budget.stopped_by)


def _summarise(
    outcome: SearchOutcome, objective: str, seed: int, stopped_by: str | None
) -> BestPlacement:
    result, baseline, diagnostics = outcome.result, outcome.baseline, outcome.diagnostics
    value_ms, baseline_ms = (
        (each.latency_ms if objective == "latency" else each.period_ms) or 0.0
        for each in (result, baseline)
    )
    is_proven = outcome.bound_ms >= value_ms * (1 - _PROVEN)
    if stopped_by:
        diagnostics += (warning(f"place.stopped_by_{stopped_by}"),)
    return _recast(
        BestPlacement,
        result,
        lower_bound_ms=min(outcome.bound_ms, value_ms),
        notes=(*result.notes, *word_all(diagnostics, "note")),
        warnings=(*result.warnings, *word_all(diagnostics, "warning")),
        objective=objective,
        optimal=is_proven and result.complete,
        gap_pct=0.0 if is_proven else 100 * (1 - outcome.bound_ms / value_ms),
        method=outcome.method,
        baseline=baseline.policy,
        baseline_ms=baseline_ms,
        baseline_fits=baseline.fits,
        saved_ms=baseline_ms - value_ms,
        saved_pct=100 * (1 - value_ms / baseline_ms) if baseline_ms else 0.0,
        moves=tuple(sorted(_list_moves(baseline, result), key=lambda m: m.after_ms - m.before_ms)),
        contiguous_period_ms=outcome.contiguous_ms,
        seed=seed,
        stopped_by=stopped_by,
        plan=outcome.plan,
    )


def _recast(kind: type[R], result: Result, **changes: Any) -> R:
    """Copy a result into another class of result, without computing a deferred field."""
    names = (each.name for each in fields(Result) if each.name not in changes)
    copy = defer(kind, {name: partial(getattr, result, name) for name in names}, **changes)
    derive(copy, "run", lambda _: result.run)
    return copy


def _list_moves(before: Result, after: Result) -> Iterator[Move]:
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
