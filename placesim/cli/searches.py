"""The `place` and `tile` commands."""

from typing import Annotated

import typer
from rich.console import Group

import placesim
from placesim.cli import options
from placesim.cli.output import show
from placesim.report import layout, simulation
from placesim.search.budget import DEFAULT_S

_PlanOutput = Annotated[
    str | None,
    typer.Option("--output", "-o", metavar="PLAN", help="Save a plan that `simulate` replays."),
]


def place(
    file: options.File,
    hw: options.AnyHardware = None,
    objective: Annotated[
        str | None,
        typer.Option(
            metavar="latency|throughput",
            help="The time of one input (the default), or the period of a pipeline.",
        ),
    ] = None,
    time_limit: Annotated[
        float, typer.Option(metavar="SECONDS", help="For the search. Ctrl-C ends it sooner.")
    ] = DEFAULT_S,
    output: _PlanOutput = None,
    pin: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN=DEVICE",
            help="Keep ops on a device, by a glob of their name, type, kind or module. Repeatable.",
        ),
    ] = None,
    forbid: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN=DEVICE,...", help="Keep ops off some devices. Repeatable."),
    ] = None,
    contiguous: Annotated[
        bool, typer.Option("--contiguous", help="Give each device one stretch of a pipeline.")
    ] = False,
    seed: Annotated[int, typer.Option(metavar="N", help="Of the search's random choices.")] = 0,
    compute_units: Annotated[
        str | None,
        typer.Option(
            metavar="UNITS", help="all (the default), cpu-and-ne, cpu-and-gpu or cpu-only."
        ),
    ] = None,
    graph: options.GraphFile = None,
    dim: options.Dims = None,
    model: options.Model = None,
    overrides: options.Overrides = None,
    kernels: options.Kernels = None,
    as_json: options.Json = False,
) -> None:
    """Find the best device for each op, and say how close to the optimum that is.

    \b
    Example: placesim place zoo:resnet50 --hw tt-p150-x4 --objective throughput
    """
    loaded = options.load_model(file, graph, dim, model)
    options.check_plan_output(output)
    forbidden: dict[str, list[str]] = {}
    for pair in forbid or []:
        for pattern, devices in options.parse_pairs("--forbid", [pair]).items():
            forbidden.setdefault(pattern, []).extend(each.strip() for each in devices.split(","))
    best = placesim.place(
        loaded,
        hw,
        objective=objective,
        time_limit=time_limit,
        seed=seed,
        pins=options.parse_pairs("--pin", pin),
        forbid=forbidden,
        contiguous=contiguous,
        compute_units=compute_units,
        overrides=options.parse_values("--set", overrides),
        kernels=kernels,
    )
    if output is not None:
        placesim.save(best.plan, output)
    show(best.to_dict() if as_json else Group(simulation.page(best), *layout.wrote(output)))


def tile(
    file: options.File,
    hw: options.PlanHardware = None,
    output: _PlanOutput = None,
    pin: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN=CHOICE",
            help="Keep a choice, such as 'conv=height_sharded' or 'matmul=base:128x256x64', for "
            "ops by a glob of their name, type, kind or module. Repeatable.",
        ),
    ] = None,
    top: Annotated[
        int, typer.Option(metavar="N", min=1, help="How many ops to show, repeats counting once.")
    ] = 14,
    graph: options.GraphFile = None,
    dim: options.Dims = None,
    model: options.Model = None,
    overrides: options.Overrides = None,
    kernels: options.Kernels = None,
    as_json: options.Json = False,
) -> None:
    """Choose each tensor's layout and each op's tiling, and check that they fit.

    \b
    Example: placesim tile zoo:resnet18 --hw tt-n150 -o tuned.json
    """
    from placesim.report import tiling

    loaded = options.load_model(file, graph, dim, model)
    options.check_plan_output(output)
    result = placesim.tile(
        loaded,
        hw,
        pins=options.parse_pairs("--pin", pin),
        overrides=options.parse_values("--set", overrides),
        kernels=kernels,
    )
    if output is not None and result.plan:
        placesim.save(result.plan, output)
    show(result.to_dict() if as_json else Group(tiling.page(result, top), *layout.wrote(output)))
