"""The `tile` command."""

from typing import Annotated

import typer
from rich.console import Group

import placesim
from placesim.cli import options
from placesim.cli.output import show
from placesim.report import layout


def tile(
    file: options.File,
    hw: options.PlanHardware = None,
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="PLAN", help="Save a plan that `simulate` replays."),
    ] = None,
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

    loaded = options.loaded(file, graph, dim, model)
    options.check_plan_output(output)
    result = placesim.tile(
        loaded,
        hw,
        pins=options.pairs("--pin", pin),
        overrides=options.values("--set", overrides),
        kernels=kernels,
    )
    if output is not None and result.plan:
        placesim.save(result.plan, output)
    show(result.to_dict() if as_json else Group(tiling.page(result, top), *layout.wrote(output)))
