"""The application, with the commands `simulate`, `inspect`, `convert` and `hw`."""

from typing import Annotated

import typer
from rich.console import Group

import placesim
from placesim import files
from placesim.cli import llm, measuring, options, searches, whatifs
from placesim.cli.output import exit_if_failed, show
from placesim.formatting import pluralise
from placesim.hardware.built_in_systems import LISTED_SYSTEMS
from placesim.hardware.products import name_group
from placesim.passes.completeness import uncounted_in
from placesim.report import hardware, inspection, layout, simulation
from placesim.report import kernels as kernel_configs
from placesim.results.checks import checks_of
from placesim.results.plain_data import as_dict

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"placesim {placesim.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Where each op of a neural network runs and why, how long it takes, and whether it fits.

    \b
    Example: placesim simulate zoo:resnet50 --hw ane
    """


@app.command()
def simulate(
    file: options.Files,
    hw: options.AnyHardware = None,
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
    advice: Annotated[
        bool | None,
        typer.Option(
            "--advice/--no-advice",
            help="Simulate the changes that might save time. The default, but for large models.",
        ),
    ] = None,
    max_ms: options.MaxMs = None,
    require_fit: options.RequireFit = False,
    require_device: options.RequireDevice = None,
    as_json: options.Json = False,
) -> None:
    """Predict a model's placement, latency and memory on a chip, and say what to change.

    \b
    Example: placesim simulate zoo:resnet18 --hw ane --dim batch=8
    Example: placesim simulate zoo:bert zoo:resnet18 --hw ane --calls resnet18=30
    """
    settings = {"policy": policy, "compute_units": compute_units, "kernels": kernels}
    loaded = options.load_model(file, graph, dim, model, calls, one_at_a_time)
    scenario = options.make_scenario(loaded, hw, overrides, pin, total_ms=total_ms, **settings)
    result = scenario.simulate(advise=advice)
    checks = list(checks_of(result, max_ms, require_fit, require_device))
    show(result.to_dict() if as_json else simulation.page(result))
    exit_if_failed(checks)


@app.command()
def inspect(
    file: options.Files,
    graph: options.GraphFile = None,
    dim: options.Dims = None,
    model: options.Model = None,
    calls: options.Calls = None,
    one_at_a_time: options.OneAtATime = False,
    signature: Annotated[
        str | None,
        typer.Option(
            metavar="CALL",
            help="Ask a kernel config which kernel serves a call, such as "
            "'float16, float32, int8 -> int8'.",
        ),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Count a model's ops, FLOPs and parameters, or list the kernels of a kernel config.

    \b
    Example: placesim inspect zoo:bert --dim seq=256
    """
    summary = placesim.inspect(
        options.load_model(file, graph, dim, model, calls, one_at_a_time), signature=signature
    )
    page = kernel_configs.page if summary.kernels else inspection.page
    show(summary.to_dict() if as_json else page(summary))


@app.command()
def convert(
    file: options.Files,
    output: Annotated[
        str,
        typer.Option("--output", "-o", metavar="PLAN", help="The plan's file, or '-' to print it."),
    ],
    graph: options.GraphFile = None,
    dim: options.Dims = None,
    model: options.Model = None,
    calls: options.Calls = None,
    one_at_a_time: options.OneAtATime = False,
    as_json: options.Json = False,
) -> None:
    """Save a model as a placesim plan.

    \b
    Example: placesim convert zoo:resnet18 -o plan.json
    """
    loaded = options.load_model(file, graph, dim, model, calls, one_at_a_time)
    if output == files.STANDARD_STREAM:
        placesim.save(loaded, output)
        return
    options.check_plan_output(output)
    placesim.save(loaded, output)
    gaps = uncounted_in(loaded)
    done = layout.text(f"Wrote {pluralise(len(loaded.ops), 'op')} to {output}")
    data = {
        "output": output,
        "op_count": len(loaded.ops),
        "notes": loaded.notes,
        "warnings": loaded.warnings,
        "complete": not gaps,
        "uncounted": [as_dict(gap) for gap in gaps],
    }
    remarks = layout.remarks(loaded.notes, loaded.warnings)
    show(data if as_json else Group(done, *layout.uncounted(gaps), *remarks))


@app.command()
def hw(
    name: Annotated[
        str | None,
        typer.Argument(
            metavar="[NAME]",
            help="A profile's name or path, an Apple device's name, or iphones, ipads or macs.",
        ),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """List the hardware profiles, or show one with its sources.

    \b
    Example: placesim hw tt-n150
    """
    if name is None:
        profiles = placesim.list_hardware()
        systems = [placesim.describe_hardware(each) for each in LISTED_SYSTEMS]
        products = placesim.list_products()
        data = {"profiles": profiles, "systems": systems, "products": products, "warnings": []}
        show(data if as_json else hardware.listing(profiles, systems, products))
    elif group := name_group(name):
        products = placesim.list_products(group)
        show({"products": products, "warnings": []} if as_json else hardware.devices(products))
    else:
        profile = placesim.describe_hardware(name)
        show({**profile, "warnings": []} if as_json else hardware.page(profile))


for _command in (
    llm.llm,
    searches.place,
    searches.tile,
    whatifs.compare,
    whatifs.sweep,
    whatifs.report,
    measuring.validate,
    measuring.fit,
    measuring.calibrate,
):
    app.command()(_command)
