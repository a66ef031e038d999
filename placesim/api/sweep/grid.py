"""`sweep`: every combination of some settings."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from itertools import islice, product
from math import isfinite, prod
from pathlib import Path
from typing import Any

from placesim.api.scenario import Scenario
from placesim.api.sweep import workers
from placesim.api.sweep.journal import Journal
from placesim.api.sweep.outcomes import Evaluator, Outcome
from placesim.config.jobs import unscope
from placesim.config.narrowing import narrow
from placesim.config.request import OPTIONS, Request
from placesim.errors import PlacesimError, located, unknown_name
from placesim.formatting import pluralise
from placesim.hardware import load_profile
from placesim.hardware.loader import is_system, keys_of
from placesim.hardware.products import expand_groups
from placesim.hardware.system import load_system
from placesim.ir.diagnostics import Diagnostic, warning
from placesim.loading.sizing import list_dims
from placesim.passes.precision import Precision, is_precision_key
from placesim.report.messages import word_all
from placesim.results.plain_data import as_dict
from placesim.results.sweep import Sweep, mark_pareto_front
from placesim.signals import defer_interrupt

MAX_SCENARIOS = 100_000
# A batch holds this many ops in all, so that little is lost when a sweep is stopped.
_OPS_PER_BATCH = 30_000
_MOST_PER_BATCH = 64
_MOST_JOBS = 1024
_MOST_WARNINGS = 5


def sweep(
    scenario: Scenario,
    vary: Mapping[str, Iterable[Any]],
    *,
    output: str | Path | None = None,
    jobs: int = 1,
    dask: Any = None,
    progress: Callable[[str, float], None] | bool = False,
) -> Sweep:
    """Simulate a grid of edits of a scenario. One that fails is a row with its error.

    Args:
        scenario: What all rows share.
        vary: Values by any key of `Scenario.set`, such as {'batch': [1, 8], 'hw': ['ane', 'cpu']}.
        output: A CSV file. It is kept up to date, and the rows that it already has are not run.
            Its other rows and columns stay in it.
        jobs: How many processes to use.
        dask: A Dask client, a cluster, a scheduler's address, or 'local'.
        progress: True for a bar, or a function of what is being done and of the part done.

    Raises:
        PlacesimError: For an unknown key or chip, an output that cannot be written or is not
            a sweep's, or a lost worker or scheduler.
    """
    if progress is True:
        from placesim.progress import progress_bar

        with progress_bar() as bar:
            return sweep(scenario, vary, output=output, jobs=jobs, dask=dask, progress=bar)
    if not 1 <= jobs <= _MOST_JOBS:
        raise PlacesimError(f"--jobs must be 1 or more, up to {_MOST_JOBS:,}, not {jobs}")
    points = expand_grid(scenario, {key: _list_values(key, values) for key, values in vary.items()})
    if scenario.total_ms is not None and (timed := narrow(scenario)).is_multi_device:
        from placesim.api.place.multi_device import check_flags

        check_flags(timed)
    journal = Journal(output, scenario, points) if output is not None else None
    done = journal.read() if journal else {}
    resumed, evaluator = len(done), Evaluator(scenario)
    batches = list(_split_into_batches(evaluator, points, done, jobs))
    if dask is not None:
        stream = workers.run_on_dask(evaluator, batches, dask, jobs)
    elif jobs > 1 and len(batches) > 1:
        stream = workers.run_on_processes(evaluator, batches, jobs)
    else:
        stream = workers.run_in_process(evaluator, batches)
    with closing(stream):
        _collect(stream, done, len(points), journal, progress or None)
    rows = [{**point, **as_dict(done[at])} for at, point in enumerate(points)]
    front = mark_pareto_front(rows)
    if journal:
        journal.write(done, front)
    return Sweep(
        model=scenario.graph.name,
        keys=tuple(vary),
        rows=tuple(row | {"pareto": each} for row, each in zip(rows, front, strict=True)),
        resumed=resumed,
        warnings=word_all(_diagnose(rows, journal), "warning"),
    )


def _list_values(key: str, values: Iterable[Any]) -> list[Any]:
    is_one = isinstance(values, str | Path) or not isinstance(values, Iterable)
    listed = [
        _to_plain(each) for each in ([values] if is_one else islice(values, MAX_SCENARIOS + 1))
    ]
    if len(listed) > MAX_SCENARIOS:
        raise PlacesimError(f"--vary {key}: its values pass the limit of {MAX_SCENARIOS:,}")
    if not listed:
        raise PlacesimError(f"--vary {key}: it has no values")
    return expand_groups(listed) if key == "hw" else listed


def _to_plain(value: Any) -> Any:
    """Return a value as JSON and CSV can hold it, unlike a numpy number, a path or a NaN."""
    value = value.item() if hasattr(value, "item") else value
    if isinstance(value, list):
        return [_to_plain(each) for each in value]
    is_number = isinstance(value, float) and isfinite(value)
    return value if is_number or isinstance(value, int | str | None) else str(value)


def expand_grid(base: Request, vary: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    """Return the settings of each scenario of a grid. Raise for a key that no chip knows."""
    if not vary:
        raise PlacesimError("there is nothing to vary. Give --vary KEY=V1,V2")
    if (count := prod(map(len, vary.values()))) > MAX_SCENARIOS:
        raise PlacesimError(f"the grid has {count:,} scenarios; the limit is {MAX_SCENARIOS:,}")
    known = [*list_dims(base.graph), *Precision._fields, *OPTIONS, "compute-units"]
    known += (key for hw in vary.get("hw", [base.chip]) for key in _list_figures(base, str(hw)))
    for key in (*vary, *base.overrides):
        own = unscope(base.graph, key)
        if is_precision_key(own.partition(".")[2]):  # Such as 'card.weights:*mlp*', on a system.
            own = own.partition(":")[0]
        if not (key in known or own in known or key.startswith("pin:") or is_precision_key(own)):
            flag = "--vary" if key in vary else "--set"
            raise PlacesimError(f"{flag}: {unknown_name('key', key, dict.fromkeys(known))}")
    return [dict(zip(vary, values, strict=True)) for values in product(*vary.values())]


def _list_figures(base: Request, hw: str) -> Iterator[str]:
    """Yield the keys of a chip's figures, or of a system's own and of its members' chips."""
    if not is_system(hw):
        yield from keys_of(load_profile(hw))
        return
    system = load_system(hw)
    yield from system.list_keys()
    for name, member in system.members.items():
        with located(f"{hw}: members.{name}"):
            profile = load_profile(base.overrides.get(f"members.{name}.profile", member.profile))
        yield from (f"{name}.{key}" for key in (*keys_of(profile), *Precision._fields))
    # One rank's graph has only one chip, whose keys need no member's name.
    with suppress(PlacesimError):
        if not (rank := narrow(base.set(hw=hw))).is_multi_device:
            yield from keys_of(load_profile(rank.chip))


def _split_into_batches(
    evaluator: Evaluator,
    points: Sequence[Mapping[str, Any]],
    done: Mapping[int, Outcome],
    jobs: int,
) -> Iterator[workers.Batch]:
    """Yield the scenarios still to run. Those that share kernels stay together, for the cache."""
    groups = defaultdict(list)
    for at, point in enumerate(points):
        if at not in done:
            groups[evaluator.lowering_key(point)].append((at, point))
    size = min(_OPS_PER_BATCH // (evaluator.base.graph.op_count or 1), _MOST_PER_BATCH)
    size = max(min(size, len(points) // jobs), 1)
    for group in groups.values():
        yield from (group[start : start + size] for start in range(0, len(group), size))


def _collect(
    stream: Iterable[workers.Done],
    done: workers.Done,
    count: int,
    journal: Journal | None,
    progress: Callable[[str, float], None] | None,
) -> None:
    known = len(done)
    try:
        for finished in stream:
            done.update(finished)
            if journal:
                journal.keep(done)
            if progress:
                progress(f"{len(done):,} of {pluralise(count, 'scenario')}", len(done) / count)
    except BaseException as error:
        with suppress(PlacesimError), defer_interrupt():
            if journal and len(done) > known:
                journal.write(done)
        if isinstance(error, workers.WorkersLostError) and journal and done:
            raise PlacesimError(f"{error}. The same sweep resumes from {journal.path}") from None
        raise


def _diagnose(rows: Sequence[Mapping[str, Any]], journal: Journal | None) -> Iterator[Diagnostic]:
    if errors := [row["error"] for row in rows if row["error"]]:
        yield warning("sweep.failed", count=len(errors), total=len(rows), first=errors[0])
    warned = Counter(row["warning"] for row in rows if row["warning"])
    for text, count in warned.most_common(_MOST_WARNINGS):
        yield warning("sweep.in_rows", count=count, total=len(rows), text=text)
    if len(warned) > _MOST_WARNINGS:
        yield warning("sweep.more_warnings", count=len(warned) - _MOST_WARNINGS)
    if journal and journal.other_rows:
        yield warning("sweep.other_rows", path=journal.path, count=journal.other_rows)
