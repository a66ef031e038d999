"""The `compare`, `sweep` and `report` commands."""

import logging
import signal
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice, product
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Group

import placesim
from placesim import files
from placesim.cli import options
from placesim.cli.output import exit_if_failed, save_plot, show
from placesim.errors import MissingSizesError, PlacesimError
from placesim.file_kinds import FileKind
from placesim.hardware.products import expand_groups
from placesim.report import layout
from placesim.signals import handle_signal

_MOST_COMPARED = 200
_MOST_LOADS = 8


def compare(
    plans: Annotated[list[str], typer.Argument(metavar="FILE...", help="What `simulate` takes.")],
    hw: options.Chips,
    vary: options.Vary = None,
    by: Annotated[
        str, typer.Option(metavar="kind|module|device|bound", help="What the diffs group ops by.")
    ] = "kind",
    plan: Annotated[
        bool, typer.Option(help="Rank by the layouts that `tile` finds, or by the defaults.")
    ] = True,
    max_ms: Annotated[
        float | None,
        typer.Option(
            metavar="T",
            help="Say which rows are within T, and which device is the oldest of those. Exit with "
            "1 if none is.",
        ),
    ] = None,
    plot: options.Plot = None,
    graph: options.GraphFile = None,
    dim: options.Dims = None,
    model: options.Model = None,
    calls: options.Calls = None,
    one_at_a_time: options.OneAtATime = False,
    overrides: options.Overrides = None,
    pin: options.Pins = None,
    policy: options.Policy = None,
    as_json: options.Json = False,
) -> None:
    """Rank plans or scenarios across chips, and show where their times differ.

    \b
    Example: placesim compare zoo:resnet50 --hw ane --hw tt-n150 --vary batch=1,8
    Example: placesim compare zoo:resnet50 --hw iphones --max-ms 5
    """
    from placesim.api.sweep.grid import expand_grid
    from placesim.report import comparison

    varied, scenarios = options.parse_lists("--vary", vary), list[placesim.Scenario]()
    options.check_plot(plot)
    hw = expand_groups(hw)
    if "hw" in varied:
        raise PlacesimError("--vary hw: give --hw for each chip")
    for file in plans:
        load = options.make_loader(file, graph, model, calls, one_at_a_time)
        loaded = _load_at_varied_sizes(load, [file], dim, varied)
        base = options.make_scenario(loaded, hw[0], overrides, pin, policy=policy)
        scenarios += (base.set(point) for point in expand_grid(base, {**varied, "hw": hw}))
    if len(scenarios) > _MOST_COMPARED:
        raise PlacesimError(
            f"{len(scenarios):,} rows are over {_MOST_COMPARED}. Use `placesim sweep`"
        )
    result = placesim.compare(scenarios, by=by, plan=plan, max_ms=max_ms)
    save_plot("latencies", result, plot, 1.4 + 0.35 * len(scenarios))
    show(result.to_dict() if as_json else comparison.page(result))
    exit_if_failed(result.checks)


def sweep(
    file: options.Files,
    hw: options.Chips,
    vary: options.Vary = None,
    output: Annotated[
        str | None,
        typer.Option(
            "--output", "-o", metavar="CSV", help="Keep the rows here, and resume from those in it."
        ),
    ] = None,
    plot: options.Plot = None,
    jobs: Annotated[int, typer.Option(metavar="N", help="Processes to use.")] = 1,
    dask: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="A Dask scheduler, or 'local' for --jobs workers."),
    ] = None,
    graph: options.GraphFile = None,
    dim: options.Dims = None,
    model: options.Model = None,
    calls: options.Calls = None,
    one_at_a_time: options.OneAtATime = False,
    overrides: options.Overrides = None,
    pin: options.Pins = None,
    policy: options.Policy = None,
    compute_units: options.ComputeUnits = None,
    total_ms: Annotated[
        float | None,
        typer.Option(metavar="T", help="Your own timing without --vary, to scale the rows by."),
    ] = None,
    kernels: options.Kernels = None,
    as_json: options.Json = False,
) -> None:
    """Simulate every combination of some settings.

    \b
    Example: placesim sweep zoo:bert --hw ane --vary seq=64,256 --vary weights=fp16,int8 -o out.csv
    """
    from placesim.report.sweep import page

    hw = expand_groups(hw)
    varied = ({"hw": hw} if len(hw) > 1 else {}) | options.parse_lists("--vary", vary)
    options.check_plot(plot)
    load = options.make_loader(file, graph, model, calls, one_at_a_time)
    loaded = _load_at_varied_sizes(load, file, dim, varied)
    if output is not None:
        files.check_writable(output, [plot] if plot else [], kind=FileKind.SWEEP)
    settings = {"policy": policy, "compute_units": compute_units, "kernels": kernels}
    base = options.make_scenario(loaded, hw[0], overrides, pin, total_ms=total_ms, **settings)
    with _offer_resume(output), _silence_logs():
        result = placesim.sweep(base, varied, output=output, jobs=jobs, dask=dask, progress=True)
    save_plot("pareto", result, plot, 4.4)
    show(result.to_dict() if as_json else Group(page(result), *layout.wrote(output, plot)))


def report(
    file: options.Files,
    hw: options.PlanHardware = None,
    output: Annotated[
        list[str] | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="An .html page, a .md summary, or a .json timeline for Perfetto. Repeatable. "
            "Without it, the summary is printed.",
        ),
    ] = None,
    max_ms: options.MaxMs = None,
    require_fit: options.RequireFit = False,
    require_device: options.RequireDevice = None,
    policy: options.Policy = None,
    graph: options.GraphFile = None,
    total_ms: options.TotalMs = None,
    compute_units: options.ComputeUnits = None,
    dim: options.Dims = None,
    model: options.Model = None,
    calls: options.Calls = None,
    one_at_a_time: options.OneAtATime = False,
    overrides: options.Overrides = None,
    pin: options.Pins = None,
    kernels: options.Kernels = None,
    as_json: options.Json = False,
) -> None:
    """Write a review of a model on a chip: the verdict, advice, plots, tables and sources.

    \b
    Example: placesim report zoo:resnet50 --hw tt-n150 -o review.html --require-fit
    """
    from placesim.api.review import kind_for
    from placesim.report import advice

    paths = [each for each in output or [] if each != files.STANDARD_STREAM]
    settings = {"policy": policy, "compute_units": compute_units, "kernels": kernels}
    loaded = options.load_model(file, graph, dim, model, calls, one_at_a_time)
    for at, path in enumerate(paths):
        files.check_writable(path, paths[:at], kind=kind_for(path))
    scenario = options.make_scenario(loaded, hw, overrides, pin, total_ms=total_ms, **settings)
    review = placesim.review(
        scenario, max_ms=max_ms, require_fit=require_fit, require_device=require_device
    )
    for path in paths:
        review.save(path)
    if as_json:
        show({"outputs": paths, **review.to_dict()})
    elif paths == output:
        lines = (*layout.remarks((), review.result.warnings), *advice.what_to_change(review.result))
        show(Group(layout.text(review.verdict, "bold"), *lines, *layout.wrote(*paths)))
    else:
        show(review.to_markdown().rstrip())
    exit_if_failed(review.checks)


def _load_at_varied_sizes(
    load: Callable[..., placesim.Graph],
    paths: list[str],
    dim: list[str] | None,
    varied: Mapping[str, list[Any]],
) -> placesim.Graph:
    """Load a model. Any open dimensions take the first of their varied sizes that works."""
    dims = options.parse_values("--dim", dim)
    try:
        return load(dims=dims)
    except MissingSizesError as error:
        if files.STANDARD_STREAM in paths:
            raise
        needed = [key for key in varied if key == "batch" or key in error.names]
        for sizes in islice(product(*(varied[key] for key in needed)), _MOST_LOADS):
            try:
                return load(dims={**dims, **dict(zip(needed, sizes, strict=True))})
            except PlacesimError:
                continue
        raise


@contextmanager
def _silence_logs() -> Iterator[None]:
    """Silence Dask, which logs tracebacks for a failure that the sweep reports in one line."""
    logging.disable()
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


@contextmanager
def _offer_resume(output: str | None) -> Iterator[None]:
    """Treat a request to end as Ctrl-C, and say how to resume."""
    try:
        with handle_signal(signal.SIGTERM, signal.default_int_handler):
            yield
    except KeyboardInterrupt:
        if output is not None and files.is_file(Path(output)):
            print(f"placesim: stopped. The same command resumes from {output}", file=sys.stderr)
        raise
