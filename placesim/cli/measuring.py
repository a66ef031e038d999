"""The commands that work with timings."""

import sys
from typing import Annotated

import typer

import placesim
from placesim.cli import options
from placesim.cli.output import show
from placesim.cli.status import CHECK_FAILED
from placesim.errors import PlacesimError
from placesim.formatting import printable
from placesim.progress import progress_bar

_Traces = Annotated[
    list[str],
    typer.Argument(
        metavar="TRACE...",
        help="A CSV of op, input_shapes, dtype and time_ms; a trace of Tracy, CANN or ONNX "
        "Runtime; a compute plan with shapes; or one model with --total-ms.",
    ),
]
_Total = Annotated[
    float | None, typer.Option(metavar="T", help="Your own timing, where TRACE is one model.")
]
_Output = Annotated[
    str, typer.Option("--output", "-o", metavar="PROFILE", help="The TOML file to write.")
]


def validate(
    traces: _Traces,
    hw: options.Hardware,
    total_ms: _Total = None,
    graph: options.GraphFile = None,
    dim: options.Dims = None,
    overrides: options.Overrides = None,
    plot: options.Plot = None,
    max_error: Annotated[
        float | None,
        typer.Option(
            metavar="F",
            help="Exit with 1 if the median error is above F, such as 0.2, or if the "
            "result is incomplete.",
        ),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Compare a profile's predictions with your timings.

    \b
    Example: placesim validate plans/squeezenet-timings.csv --hw cpu
    """
    from placesim.report import accuracy, scatter

    if max_error is not None and not max_error >= 0:
        raise PlacesimError(f"--max-error {max_error}: must be a fraction, such as 0.2")
    result = placesim.validate(
        traces,
        hw,
        total_ms=total_ms,
        graph=graph,
        dims=options.parse_values("--dim", dim),
        overrides=options.parse_values("--set", overrides),
    )
    if plot is not None:
        scatter.save(result, plot)
    show(result.to_dict() if as_json else accuracy.validation_page(result))
    if max_error is not None and (failure := result.check_error(max_error)):
        print(f"placesim: {printable(failure)}", file=sys.stderr)
        raise typer.Exit(CHECK_FAILED)


def fit(
    traces: _Traces,
    hw: options.Hardware,
    output: _Output,
    total_ms: _Total = None,
    graph: options.GraphFile = None,
    dim: options.Dims = None,
    overrides: options.Overrides = None,
    skip_bad_rows: Annotated[
        bool, typer.Option("--skip-bad-rows", help="Warn of bad rows instead of stopping.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Refine a profile from your timings.

    \b
    Example: placesim fit plans/squeezenet-timings.csv --hw cpu -o my.toml
    """
    from placesim.report import accuracy

    report = placesim.fit(
        traces,
        hw,
        output,
        total_ms=total_ms,
        graph=graph,
        dims=options.parse_values("--dim", dim),
        overrides=options.parse_values("--set", overrides),
        skip_bad_rows=skip_bad_rows,
    )
    show(report.to_dict() if as_json else accuracy.fit_page(report))


def calibrate(
    output: _Output,
    quick: Annotated[
        bool, typer.Option("--quick", help="Take under a minute instead of about three.")
    ] = False,
    threads: Annotated[int, typer.Option(metavar="N", help="The runtime's threads.")] = 1,
    trace: Annotated[
        str | None, typer.Option(metavar="CSV", help="Also keep the timings, as `fit` reads them.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Measure this machine's CPU, and write its profile.

    \b
    Example: placesim calibrate -o my-cpu.toml --quick
    """
    from placesim.report import accuracy

    with progress_bar() as progress:
        report = placesim.calibrate(
            output, quick=quick, threads=threads, trace=trace, progress=progress
        )
    show(report.to_dict() if as_json else accuracy.fit_page(report))
