"""A result in sentences, for the pages that are not a terminal's."""

from collections.abc import Iterator, Sequence

from placesim.formatting import format_bytes, format_ms, format_number, format_pct, pluralise
from placesim.ir.diagnostics import note
from placesim.passes.resizing import batch_of
from placesim.report import routes
from placesim.report.messages import word
from placesim.report.simulation import basis_in_words, latency
from placesim.results.checks import Check, fit_in_words, name_failed_limit
from placesim.results.job_run import list_runs
from placesim.results.multi_device_run import SystemRun, find_chip_run
from placesim.results.simulation import Result

LOAD_TITLES = ("Device", "Ops", "Load", "Hand-overs", "Memory")
_MOST_SLOWDOWN_PCT = 25


def verdict(result: Result) -> str:
    """Say how long a model takes, whether it fits, and where it runs."""
    subject = f"{result.model} on {result.hardware_label}"
    if result.latency_ms is None:
        time = f"The plan of {subject} gives shares, and no time."
    else:
        how = "at least " if not result.complete else "" if result.basis == "measured" else "about "
        verb = "would take" if result.fits is False else "takes"
        time = f"{subject} {verb} {how}{format_ms(result.latency_ms)}."
    return " ".join((time, fit_in_words(result), *([_where(result)] if result.ops else [])))


def tone(result: Result, checks: Sequence[Check]) -> str:
    """Return 'bad' for a failure, 'good' for a whole result that fits its target, or 'doubt'."""
    if result.fits is False or not all(check.passed for check in checks):
        return "bad"
    off_target_pct = sum(island.share_pct or 0.0 for island in result.islands)
    ops_off_target = sum(len(island.ops) for island in result.islands)
    op_count = sum(each.graph.op_count for each in list_runs(result.run))
    is_mostly_off = off_target_pct > 50 or 2 * ops_off_target > op_count
    is_mostly_off |= isinstance(result.run, SystemRun) and result.run.fallback_pct > 50
    return "good" if result.complete and result.fits and not is_mostly_off else "doubt"


def decision(result: Result) -> str | None:
    """Return the first thing to try, if there is one."""
    if not result.complete and result.fits is not False:
        return "Supply the work that is not counted, below, before you rely on these figures."
    best, is_stuck = next(iter(result.advice or ()), None), result.fits is False
    way_out = result.failures[0].change if result.failures else None
    # A setting that fits but is much slower, such as the CPU alone, yields to the failure's fix.
    is_too_slow = best and way_out and best.saved_pct < -_MOST_SLOWDOWN_PCT
    if best is None or (is_stuck and (best.fits is False or is_too_slow)):
        return way_out and f"To get past that, try: {way_out}"
    gain = "make it fit" if is_stuck else f"save {best.saved_pct:.0f}%"
    caveat = f" ({best.caveat})" if best.caveat else ""
    return f"To {gain}: {best.change[:1].lower()}{best.change[1:]}{caveat}."


def facts(result: Result) -> Iterator[tuple[str, str, str]]:
    """Yield the name, the value and a remark of each headline."""
    run = find_chip_run(result.run)
    assert run.setup
    options = run.setup.target.options
    yield "Latency", *latency(result)
    if result.period_ms:
        rate = format_number(1e3 / result.period_ms)
        yield "Period", format_ms(result.period_ms), f"{rate} inputs a second, as a pipeline"
    yield "Basis", result.basis, basis_in_words(result)
    if result.route:
        yield "Route", result.route.name, " ".join(routes.explain(result.route))
    uses, whose = [each for each in result.memory if each.level == run.main_level], ""
    if isinstance(result.run, SystemRun):
        uses = [fullest := result.run.fullest]
        whose = f" on {fullest.device}, the fullest chip"
    for use in (each for each in uses if each.peak_bytes):
        yield (
            "Memory",
            format_bytes(use.peak_bytes or 0),
            f"of {format_bytes(use.capacity_bytes)} of {use.level}{whose}"
            + (f", {use.meaning}" if use.meaning else ""),
        )
    if result.fits is False:
        yield "Fit", "no", f"because of {name_failed_limit(result)}"
    for part in result.by_bound[:1]:
        yield "Bound by", part.name, f"{format_pct(part.share_pct)} of the time"
    dispatch, batch = options.dispatch_of(run.graph, run.placement.usable), batch_of(run.sized)
    setting = f"dispatch {dispatch}, policy {result.policy}"
    setting = f"batch {batch}, {setting}" if batch else setting
    yield "Precision", options.describe_precision(run.program) or "unknown", setting


def list_loads(result: Result) -> Iterator[tuple[str, ...]]:
    """Yield a row under `LOAD_TITLES` for each device that has an op."""
    uses = {use.device: use for use in result.memory}
    for load in (each for each in result.loads if each.op_count):
        use = uses[load.device]
        held = f"{format_bytes(use.peak_bytes or 0)} of {format_bytes(use.capacity_bytes)}"
        times = map(format_ms, (load.load_ms, load.copies_ms))
        yield load.device, f"{load.op_count:,}", *times, held


def _where(result: Result) -> str:
    if result.loads:
        return word(note("place.spread", loads=result.loads))
    away = sum(len(island.ops) for island in result.islands)
    if not away:
        subject = "Every op" if result.complete else "Every op that is counted"
        return f"{subject} runs on the {result.target_label}."
    share = f", for {format_pct(result.fallback_pct)} of the time" if result.fallback_pct else ""
    verb = "runs" if away == 1 else "run"
    return f"{pluralise(away, 'op')} {verb} off the {result.target_label}{share}."
