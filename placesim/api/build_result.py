"""Turn a run into the `Result` that users see. Rows for single ops are made on demand."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, TypeVar, overload

from placesim.api.routes import find_route
from placesim.config.narrowing import Rank
from placesim.gc_paused import gc_paused
from placesim.ir.diagnostics import note
from placesim.memory.plans import Failure
from placesim.on_demand import defer, derive, evolve
from placesim.pipeline import Run, judge_fit
from placesim.report.messages import word, word_all
from placesim.results.job_rollup import JobRollup
from placesim.results.job_run import JobRun
from placesim.results.multi_device_run import MultiDeviceRun
from placesim.results.rollup import Rollup, list_weights, sum_vendor_estimates_ms
from placesim.results.simulation import Result
from placesim.schedule import find_longest_chain_ms

R = TypeVar("R", bound=Result)


@overload
def build_result(run: Run, **fields: Any) -> Result: ...
@overload
def build_result(run: Run, kind: type[R], **fields: Any) -> R: ...
def build_result(run: Run, kind: type[Result] = Result, **fields: Any) -> Result:
    """Return the result of a run, as a `Result` or a subclass. `fields` replace the run's own."""
    graph, placement = run.graph, run.placement
    headlines: dict[str, Any] = {
        "model": graph.name,
        "hardware": name_hardware_of(run),
        "product": run.profile.product,
        "structure": graph.structure,
        "policy": placement.policy,
        "target": placement.target,
        "target_label": run.profile.runtime.label_of(placement.target),
        "latency_ms": run.latency_ms,
        "interval_ms": run.interval_ms,
        "basis": run.estimate.basis,
        "memory": run.memory,
        "fits": run.fits,
        "fallback_pct": run.fallback_pct,
        "activity": graph.recording.activity if graph.recording else None,
        "complete": not run.uncounted,
        "uncounted": run.uncounted,
        "cut_off": graph.cut_off,
        "lower_bound_ms": run.latency_ms if run.uncounted else None,
    }
    models = tuple(build_result(each.run) for each in run.models) if isinstance(run, JobRun) else ()
    own = _list_makers(run)
    if isinstance(run, JobRun):
        headlines |= {"model": run.whole.name, "cut_off": any(each.cut_off for each in models)}
        own |= _list_job_makers(run, models)
    elif isinstance(run, MultiDeviceRun):
        headlines |= {"loads": run.loads, "period_ms": max(each.load_ms for each in run.loads)}
        headlines |= {"by_bound": ()} if graph.costs else {}
    elif run.setup and graph.cut_off and run.is_modelled and graph.has_edges:
        headlines |= _bound_by_weights(run)
    values = headlines | fields
    makers = {k: partial(_make, each) for k, each in own.items() if k not in values}
    result = defer(kind, makers, **values)
    derive(result, "run", lambda _: run)
    derive(result, "model_results", lambda _: models)
    return result


def name_hardware_of(run: Run) -> str:
    """Return the name of the chip or the system that the user asked for."""
    return run.request.system if isinstance(run.request, Rank) else run.profile.name


def word_rank(run: Run) -> tuple[str, ...]:
    """Return a note that a run is of one chip of its system, if it is."""
    if not isinstance(run.request, Rank):
        return ()
    return (word(note("place.one_rank", chip=run.profile.name)),)


def word_notes(run: Run) -> tuple[str, ...]:
    """Return the notes of the graph's reader, and then those of each stage."""
    return (*run.graph.notes, *word_rank(run), *word_all(run.diagnostics, "note"))


def word_warnings(run: Run) -> tuple[str, ...]:
    """Return the warnings of the graph's reader, and then those of each stage."""
    return (*run.graph.warnings, *word_all(run.diagnostics, "warning"))


@gc_paused()
def _make(maker: Callable[[], Any]) -> Any:
    return maker()


def _list_makers(run: Run) -> dict[str, Callable[[], Any]]:
    totals = cache(lambda: Rollup(run))
    rows = cache(lambda: Rollup(run.unrolled)) if run.graph.repeats else totals
    return {
        "notes": lambda: word_notes(run),
        "warnings": lambda: word_warnings(run),
        "failures": lambda: _word_failures(run),
        "route": lambda: find_route(run),
        "vendor_estimate_ms": lambda: sum_vendor_estimates_ms(run),
        "by_device": lambda: totals().by_device(),
        "by_kind": lambda: totals().by_kind(),
        "by_bound": lambda: totals().by_bound(),
        "conversions": lambda: totals().conversions(),
        "by_module": lambda: rows().by_module(),
        "islands": lambda: tuple(rows().islands()),
        "segments": lambda: tuple(rows().segments()),
        "ops": lambda: tuple(rows().ops()),
        "critical_path": lambda: rows().critical_path(),
        "longest_chain_ms": lambda: _find_longest_chain_ms(run),
        "weights": lambda: tuple(list_weights(run.unrolled)),
    }


def _list_job_makers(run: JobRun, models: Sequence[Result]) -> dict[str, Callable[[], Any]]:
    rollup, job = JobRollup(run, models), run.job
    return rollup.list_makers() | {
        "route": lambda: None,
        "notes": lambda: (
            *word_all(run.describe_calls(), "note"),
            *job.notes,
            *word_rank(run),
            *rollup.gather("notes"),
        ),
        "warnings": lambda: (*job.warnings, *rollup.gather("warnings")),
    }


def _word_failures(run: Run) -> tuple[Failure, ...]:
    return tuple(replace(each, change=word(fix)) if fix else each for each, fix in run.failures)


def _find_longest_chain_ms(run: Run) -> float | None:
    if not (run.graph.has_edges or run.graph.costs):
        return None
    return find_longest_chain_ms(run.unrolled.estimate.timing.problem)


def _bound_by_weights(run: Run) -> dict[str, Any]:
    """Return the fields for a file that is cut off, whose weights may need more than its ops."""
    bound_ms, memory, notes = run.latency_ms or 0.0, list(run.memory), word_notes(run)
    for weights in (each for each in list_weights(run) if each.device == run.placement.target):
        at = [each.level for each in memory].index(run.main_level)
        peak_bytes = max(memory[at].peak_bytes or 0, weights.stored_bytes)
        # What is cut off may need more room, so only a refusal is certain.
        fits = None if peak_bytes <= weights.capacity_bytes else False
        memory[at] = evolve(memory[at], peak_bytes=peak_bytes, fits=fits)
        if weights.stream_ms > bound_ms:
            bound_ms, device = weights.stream_ms, run.profile.runtime.label_of(weights.device)
            notes += (word(note("weights_bound", device=device, size_bytes=weights.stored_bytes)),)
    return {
        "latency_ms": bound_ms,
        "lower_bound_ms": bound_ms,
        "basis": "spec",
        "memory": tuple(memory),
        "fits": judge_fit(memory, bool(run.compiled.memory_plan.failures)),
        "notes": notes,
    }
