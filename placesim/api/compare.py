"""`compare`: plans or scenarios on equal terms, ranked as far as their intervals allow."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from placesim.api.build_result import build_result, word_rank
from placesim.api.latency_limit import hold_to_limit
from placesim.api.place.optimal import SearchingPipeline
from placesim.api.scenario import Scenario
from placesim.api.tile.planning import plan_tiling
from placesim.config.narrowing import load_name, narrow
from placesim.config.request import Request, settings_of
from placesim.config.setup import Setup
from placesim.errors import PlacesimError, unknown_name
from placesim.formatting import format_ms, list_names, pluralise
from placesim.hardware.loader import product_of
from placesim.hardware.products import expand_groups
from placesim.hardware.system import load_system, pick_own_figures
from placesim.ir import Graph
from placesim.ir.diagnostics import note
from placesim.lowering.tunable import TunableTarget
from placesim.on_demand import derive
from placesim.passes.precision import mainly
from placesim.passes.resizing import batch_of
from placesim.pipeline import Run
from placesim.report.messages import word, word_all
from placesim.results.checks import check_max_ms, name_failed_limit
from placesim.results.comparison import Change, Comparison, Diff, Row
from placesim.results.job_run import JobRun, list_runs
from placesim.results.multi_device_run import SystemRun, find_chip_run
from placesim.results.simulation import Result

GROUPINGS = ("kind", "module", "device", "bound")
# A system sums the same kernels as its one busy chip does, but in another order.
_ROUNDING = 1e-9
_SETS_FLOATS = ("activations", "rules.converted_float")


def compare(
    subjects: Graph | Scenario | Iterable[Graph | Scenario],
    hw: str | Path | Iterable[str | Path] = (),
    *,
    by: str = "kind",
    plan: bool = True,
    max_ms: float | None = None,
) -> Comparison:
    """Put graphs or scenarios side by side, each at its chip's usual precision.

    Args:
        subjects: Graphs, scenarios, or one of either.
        hw: The chips or systems to try each on, among which may be the groups 'iphones', 'ipads'
            and 'macs'. Without any, each scenario keeps its own.
        by: What the diffs group ops by: 'kind', 'module', 'device' or 'bound'.
        plan: Whether to rank by the layouts and tilings that `tile` finds, or by the defaults.
        max_ms: A latency to hold each row to. The verdict then names the oldest device within it.

    Raises:
        PlacesimError: For an unknown chip, or if no row can be simulated.
    """
    if by not in GROUPINGS:
        raise unknown_name("grouping", by, GROUPINGS)
    if max_ms is not None:
        check_max_ms(max_ms)
    scenarios = _list_scenarios(subjects, expand_groups([hw] if isinstance(hw, str | Path) else hw))
    blank = [_start_row(each) for each in scenarios]
    names = _name_rows(scenarios, [row.product or row.hardware for row in blank])
    rows, results, changes = [], {}, defaultdict[str, list[str]](list)
    pipeline = SearchingPipeline()
    for scenario, name, unnamed in zip(scenarios, names, blank, strict=True):
        row = replace(unnamed, name=name)
        try:
            row, results[name] = _simulate_row(row, request := narrow(scenario), plan, pipeline)
        except PlacesimError as error:
            rows.append(replace(row, unranked="it cannot be simulated", error=str(error)))
            continue
        rows.append(row)
        if change := _describe_conversion(results[name].run, request):
            changes[change].append(name)
    if not results:
        raise PlacesimError(rows[0].error)
    ranked = _rank(_unrank_shared_traces(rows, scenarios, results))
    timed = [name for name, result in results.items() if result.latency_ms is not None]
    timed = [name for name in timed if results[name].complete]
    converted = [f"{list_names(names)}: {change}." for change, names in changes.items()]
    warned = defaultdict(list)
    for name, warning in ((name, w) for name, each in results.items() for w in each.warnings):
        warned[warning].append(name)
    comparison = Comparison(
        verdict=_word_verdict(ranked),
        rows=ranked,
        diffs=tuple(_diff(results, timed[0], name, by) for name in timed[1:]),
        notes=(
            *converted,
            *_list_routes(results),
            *_list_system_notes(results),
            *_list_fit_notes(results),
            *_list_notes(ranked),
        ),
        warnings=(
            *(f"{row.name}: {row.error}" for row in rows if row.error),
            *(f"{list_names(names)}: {warning}" for warning, names in warned.items()),
        ),
    )
    return comparison if max_ms is None else hold_to_limit(comparison, max_ms)


def _list_scenarios(
    subjects: Graph | Scenario | Iterable[Graph | Scenario], chips: Sequence[str | Path]
) -> list[Scenario]:
    found: list[Scenario] = []
    for subject in [subjects] if isinstance(subjects, Graph | Scenario) else subjects:
        if isinstance(subject, Scenario):
            found += [subject.set(hw=each, name=subject.name) for each in chips] or [subject]
        elif chips:
            found += (Scenario(subject, each) for each in chips)
        else:
            raise PlacesimError("a graph needs a chip to be compared on: give hw")
    if not found:
        raise PlacesimError("there is nothing to compare")
    return found


def _start_row(scenario: Scenario) -> Row:
    row = Row(name="", model=scenario.graph.name, hardware=load_name(scenario.chip))
    if (product := product_of(scenario.chip)) is None:
        return row
    alike = tuple(each.name for each in product.alike)
    return replace(row, product=product.name, year=product.year, alike=alike)


def _name_rows(scenarios: Sequence[Scenario], chips: Sequence[str]) -> list[str]:
    """Return a name for each scenario, made of what tells it from the others."""
    settings = [settings_of(each) for each in scenarios]
    has_models = len({id(each.graph) for each in scenarios}) > 1
    names, seen = [], Counter[str]()
    for scenario, own, chip in zip(scenarios, settings, chips, strict=True):
        told = [key for key in own if key != "hw" and any(s.get(key) != own[key] for s in settings)]
        parts = [scenario.graph.name] if has_models else []
        parts += [f"{key}={own[key]}" for key in told]
        subject = scenario.name or " ".join(parts)
        name = f"{subject} on {chip}" if subject and len(set(chips)) > 1 else subject or chip
        seen[name] += 1
        names.append(f"{name} #{seen[name]}" if seen[name] > 1 else name)
    return names


def _simulate_row(
    row: Row, request: Request, plan: bool, pipeline: SearchingPipeline
) -> tuple[Row, Result]:
    if usual := _list_usual(request, pipeline):
        request = replace(request, overrides={**usual, **request.overrides})
    default = pipeline.run(request)
    setup = find_chip_run(default).setup if request.is_multi_device else pipeline.set_up(request)
    assert setup
    target, options = setup.target, setup.target.options
    before = after = build_result(default)
    how, bar = None, _find_bar(find_chip_run(default), before)
    if plan and not bar and default.graph.has_shapes and isinstance(target, TunableTarget):
        changed, result = _plan_layouts(default)
        if _sort_key(result) < _sort_key(before):
            after, how = result, f"layouts and tilings of {pluralise(changed, 'op')}"
    run = find_chip_run(after.run)
    return replace(
        row,
        unranked=bar or ("it does not fit" if after.fits is False else None),
        precision=options.describe_precision(run.program),
        batch=derive(default.sized, "batch_of", batch_of),
        dispatch=options.dispatch_of(run.graph, run.placement.usable),
        fits=after.fits,
        limit=name_failed_limit(after),
        complete=after.complete,
        uncounted=after.uncounted,
        fallback_pct=after.fallback_pct,
        basis=after.basis,
        default_ms=before.latency_ms,
        default_fits=before.fits,
        planned_ms=after.latency_ms,
        interval_ms=after.interval_ms,
        plan=how,
        peak_bytes=None if after.cut_off else after.run.peak_bytes,
    ), after


def _list_usual(request: Request, pipeline: SearchingPipeline) -> Mapping[str, Any]:
    """Return the settings of the usual precision, for each chip whose floats the user left open."""

    def list_for(setup: Setup) -> Mapping[str, Any]:
        is_set = any(key in setup.overrides for key in _SETS_FLOATS)
        return {} if is_set else setup.target.options.usual(request.graph)

    if not request.is_multi_device:
        return list_for(pipeline.set_up(request))
    from placesim.api.place.systems import set_up_members

    system = load_system(request.chip, pick_own_figures(request.overrides))
    setups = set_up_members(request.chip, system, request.overrides).items()
    return {f"{name}.{k}": v for name, setup in setups for k, v in list_for(setup).items()}


def _plan_layouts(run: Run) -> tuple[int, Result]:
    """Return how many ops `tile` changes in the model or in all of a job's, and the result."""
    plans = [plan_tiling(each.request, each.pipeline) for each in list_runs(run)]
    changed = sum(op.verdict == "changed" for tiling, _ in plans for op in tiling.ops)
    if not isinstance(run, JobRun):
        return changed, plans[0][1]
    runs = [result.run for _, result in plans]
    return changed, build_result(JobRun.of(run.request, run.whole, runs, run.pipeline))


def _sort_key(result: Result) -> tuple[bool, float]:
    return result.fits is False, result.latency_ms or 0.0


def _find_bar(run: Run, result: Result) -> str | None:
    """Return what keeps a row out of the ranking however it is planned, if anything does."""
    graph = run.sized
    maker = "roofline" if graph.format == "onnxruntime-profile" else None
    if graph.recording and graph.is_timed and graph.is_op_table:
        maker = graph.recording.family
    if maker not in (None, run.profile.family):
        return "its kernels were fused and laid out for another make of chip"
    if graph.catalog:
        return "it lists kernels, and is no model"
    if result.cut_off:
        return "the file is cut off, so its time is a lower bound"
    if not result.complete:
        return "some of its work is not counted, so its time is a lower bound"
    return "it gives shares, and no time" if result.latency_ms is None else None


def _describe_conversion(run: Run, request: Request) -> str | None:
    """Say what became of the model's own types, where the user did not ask for that."""
    asked = set(request.overrides)
    if isinstance(run, SystemRun):
        asked = {key.removeprefix(f"{run.main_member}.") for key in asked}
        run = find_chip_run(run)
    if not run.graph.ops:
        return None
    (own, own_weights), (now, weights) = mainly(run.sized), mainly(run.graph)
    if own != now and not asked & {*_SETS_FLOATS, "rules.activation_dtype"}:
        return f"the model's {own} is converted to {now}, as is usual there"
    if own_weights not in (own, weights) and "weights" not in asked:
        return f"its {own_weights} weights are unpacked to {weights}"
    return None


def _unrank_shared_traces(
    rows: Sequence[Row], scenarios: Sequence[Scenario], results: Mapping[str, Result]
) -> list[Row]:
    """Unrank the rows that take one trace for a measurement of several chips."""
    chips, traces = defaultdict(set), {}
    for row, scenario in zip(rows, scenarios, strict=True):
        run = find_chip_run(results[row.name].run) if row.name in results else None
        if run and run.estimate.measured_ops:
            traces[row.name] = id(scenario.graph)
            chips[traces[row.name]].add(run.profile.chip or run.profile.name)
    cause = "the trace does not tell which of these chips it was measured on"
    return [
        replace(row, unranked=row.unranked or cause)
        if row.name in traces and len(chips[traces[row.name]]) > 1
        else row
        for row in rows
    ]


def _rank(rows: Sequence[Row]) -> tuple[Row, ...]:
    able = sorted((row for row in rows if not row.unranked), key=lambda row: row.planned_ms or 0.0)
    times_ms = [row.planned_ms or 0.0 for row in able]
    ranked = {
        row.name: replace(
            row,
            rank=1 + sum(ms < (row.planned_ms or 0) * (1 - _ROUNDING) for ms in times_ms),
            ties=tuple(other.name for other in able if other is not row and _overlap(row, other)),
        )
        for row in able
    }
    return tuple(ranked.get(row.name, row) for row in rows)


def _overlap(one: Row, other: Row) -> bool:
    (low, high), (other_low, other_high) = (
        each.interval_ms or (each.planned_ms or 0.0,) * 2 for each in (one, other)
    )
    return low <= other_high and other_low <= high


def _word_verdict(rows: Sequence[Row]) -> str:
    ranked = sorted((row for row in rows if row.rank), key=lambda row: row.rank or 0)
    if not ranked:
        failed = (f" {row.name} fails on {row.limit}." for row in rows if row.limit)
        return "No row can be ranked." + next(failed, "")
    best, time = ranked[0], format_ms(ranked[0].planned_ms or 0.0)
    if len(ranked) == 1:
        others = ", and no other row can be ranked" if len(rows) > 1 else ""
        return f"{best.name} takes {time}{others}."
    if best.ties:
        return (
            f"{best.name} is expected to be fastest, at {time}, but the intervals cannot separate "
            f"it from {list_names(best.ties)}."
        )
    return f"{best.name} is fastest, at {time}, and its interval is clear of the others."


def _list_routes(results: Mapping[str, Result]) -> Iterator[str]:
    """Yield the route of each row whose file has a choice of routes."""
    routed = defaultdict(list)
    for name, route in ((name, each.route) for name, each in results.items() if each.route):
        routed[f"the route is {route.name}, as {route.reason}."].append(name)
    return (f"{list_names(names)}: {text}" for text, names in routed.items())


def _list_system_notes(results: Mapping[str, Result]) -> Iterator[str]:
    """Yield how each row on a system uses its chips, and what such a row leaves out."""
    noted = defaultdict(list)
    for name, result in results.items():
        placed = [note("place.spread", loads=result.loads), note("place.system")]
        for text in word_all(placed, "note") if result.loads else word_rank(result.run):
            noted[text].append(name)
    return (f"{list_names(names, len(names))}: {text}" for text, names in noted.items())


def _list_fit_notes(results: Mapping[str, Result]) -> Iterator[str]:
    """Yield what the profiles say of their fits, such as that a chip has no timings of its own."""
    noted = defaultdict(list)
    for name, result in results.items():
        diagnostics = find_chip_run(result.run).diagnostics
        for each in (each for each in diagnostics if each.code == "fit"):
            noted[word(each)].append(name)
    return (f"{list_names(names, len(names))}: {text}" for text, names in noted.items())


def _list_notes(rows: Sequence[Row]) -> Iterator[str]:
    ranked = {row.name: row for row in rows if row.rank}
    if len({row.batch for row in ranked.values() if row.batch}) > 1:
        yield "The rows differ in their batch, and are ranked by the time of one run all the same."
    ties = ((row, ranked[name]) for row in ranked.values() for name in row.ties)
    if any(one.hardware == other.hardware and one.rank != other.rank for one, other in ties):
        yield (
            "Rows on one chip share most of their error, so their order is surer than their "
            "intervals suggest."
        )
    if len({row.dispatch == "kernels only" for row in ranked.values()}) > 1:
        yield "A trace's time leaves out the gaps between its kernels, which the other rows count."


def _diff(results: dict[str, Result], before: str, after: str, by: str) -> Diff:
    old, new = (_group_times_ms(results[name], by) for name in (before, after))
    groups = [
        Change(
            name=name,
            before_ms=old.get(name, 0.0),
            after_ms=new.get(name, 0.0),
            change_ms=new.get(name, 0.0) - old.get(name, 0.0),
        )
        for name in old | new
    ]
    groups.sort(key=lambda group: -abs(group.change_ms))
    change_ms = (results[after].latency_ms or 0.0) - (results[before].latency_ms or 0.0)
    return Diff(before=before, after=after, by=by, change_ms=change_ms, groups=tuple(groups))


def _group_times_ms(result: Result, by: str) -> dict[str, float]:
    """Return times by group that add up to the latency. Devices that overlap give one below 0."""
    times = {part.name: part.duration_ms or 0.0 for part in getattr(result, f"by_{by}")}
    rest_ms = (result.latency_ms or 0.0) - sum(times.values())
    is_notable = abs(rest_ms) > 1e-9 * (result.latency_ms or 0.0)
    return times | ({"the rest" if rest_ms > 0 else "overlap": rest_ms} if is_notable else {})
