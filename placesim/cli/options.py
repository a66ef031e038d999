"""The options that commands share, and the reading of their KEY=VALUE pairs."""

import re
import tomllib
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import typer

import placesim
from placesim import files
from placesim.errors import PlacesimError
from placesim.file_kinds import FileKind
from placesim.ir.sizes import CARRIED

_FILE_HELP = (
    "A Core ML model, plan or report; an ONNX, .pt2 or MLIR model; an op table; a trace; a CANN "
    "kernel config or a folder of them; an LLM's config.json or hf:ORG/NAME; a task graph; "
    "a placesim plan; '-' for standard input; or "
    "zoo:NAME."
)
File = Annotated[str, typer.Argument(metavar="FILE", help=_FILE_HELP)]
Files = Annotated[
    list[str],
    typer.Argument(
        metavar="FILE...",
        help=f"{_FILE_HELP} Several models, or a folder of them, are one job.",
    ),
]
Calls = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME=N",
        help="Call a model of a job N times, and not once. NAME may be a glob, or NAME:FUNCTION. "
        "Repeatable.",
    ),
]
OneAtATime = Annotated[
    bool,
    typer.Option("--one-at-a-time", help="Unload each model of a job before the next is loaded."),
]
Hardware = Annotated[
    str,
    typer.Option(
        "--hw",
        metavar="HW",
        help="A profile's name (see `placesim hw`) or path, an Apple device's name, or a CANN "
        ".ini.",
    ),
]
AnyHardware = Annotated[
    str | None,
    typer.Option(
        "--hw",
        metavar="HW",
        help="The name (see `placesim hw`) or path of a chip's or a system's profile, an Apple "
        "device's name, or a CANN .ini. A task graph needs none, nor does a plan that `tile` or "
        "`place` saved.",
    ),
]
PlanHardware = Annotated[
    str | None,
    typer.Option(
        "--hw",
        metavar="HW",
        help="The name (see `placesim hw`) or path of a chip's or a system's profile, an Apple "
        "device's name, or a CANN .ini. A plan that `tile` or `place` saved needs none.",
    ),
]
GraphFile = Annotated[
    str | None,
    typer.Option(
        "--graph", metavar="GRAPH", help="The Core ML model with a plan's or report's shapes."
    ),
]
Dims = Annotated[
    list[str] | None,
    typer.Option(
        "--dim", metavar="NAME=N", help="Set batch, seq, INPUT.AXIS or a named size. Repeatable."
    ),
]
Model = Annotated[
    str | None,
    typer.Option(
        "--model",
        metavar="NAME",
        help="One model of an op table, function of a program, device of a trace, or op of a "
        "folder of kernel configs. For an LLM's config, prefill or decode. "
        "In a job, the models that count, with commas.",
    ),
]
Overrides = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="Change weights, activations, sparsity, fidelity or kv_cache, as in weights=int8 or "
        "'weights:*mlp*=int4', or a figure that `placesim hw NAME` lists. Repeatable.",
    ),
]
Kernels = Annotated[
    str | None,
    typer.Option(
        "--kernels",
        metavar="PATH",
        help="CANN's kernel configs, a file or a folder. They decide for the ops that they cover.",
    ),
]
Chips = Annotated[
    list[str],
    typer.Option(
        "--hw",
        metavar="HW",
        help="The name or path of a chip's or a system's profile, an Apple device's name, or one "
        "of the groups iphones, ipads and macs. Repeatable.",
    ),
]
Policy = Annotated[
    str | None,
    typer.Option(
        metavar="recorded|vendor|optimal|DEVICE",
        help="Place ops as the file says (the default, where it does), as the vendor's "
        "runtime would, as `place` does, or on one device with fallback. A task graph or a system "
        "also takes heft and fill.",
    ),
]
TotalMs = Annotated[
    float | None,
    typer.Option(metavar="T", help="Your own timing of the model, to be dealt out by share."),
]
ComputeUnits = Annotated[
    str | None,
    typer.Option(
        metavar="UNITS",
        help="all, cpu-and-ne, cpu-and-gpu or cpu-only. By default the file's, or cpu-and-ne.",
    ),
]
Pins = Annotated[
    list[str] | None,
    typer.Option(
        metavar="PATTERN=CHOICE",
        help="Put ops on a device, give them a layout as `tile` writes it or a time, or take them "
        "as 'rewritten', by a glob of their name, type, kind or module. For a time: "
        "--pin 'op=2.5ms'. Repeatable.",
    ),
]
Vary = Annotated[
    list[str] | None,
    typer.Option(
        metavar="KEY=V1,V2",
        help="Try each value of a key of --dim or --set, of compute-units or policy, or of "
        "pin:PATTERN. Repeatable.",
    ),
]
Plot = Annotated[
    str | None, typer.Option(metavar="FILE", help="Save the plot as .png, .svg or .pdf.")
]
MaxMs = Annotated[
    float | None, typer.Option(metavar="T", help="Exit with 1 unless the latency is within T.")
]
RequireFit = Annotated[bool, typer.Option("--require-fit", help="Exit with 1 unless it fits.")]
RequireDevice = Annotated[
    str | None, typer.Option(metavar="DEVICE", help="Exit with 1 unless every op runs on it.")
]
Json = Annotated[bool, typer.Option("--json", help="Print everything as one JSON object.")]


def load_model(
    file: str | list[str],
    graph: str | None,
    dim: list[str] | None,
    model: str | None,
    calls: list[str] | None = None,
    one_at_a_time: bool = False,
) -> placesim.Graph:
    """Load the model or the job that a command's options name."""
    return make_loader(file, graph, model, calls, one_at_a_time)(dims=parse_values("--dim", dim))


def make_loader(
    file: str | list[str],
    graph: str | None,
    model: str | None,
    calls: list[str] | None,
    one_at_a_time: bool,
) -> Callable[..., placesim.Graph]:
    """Return a function that loads what a command's options name, at the `dims` that it gets."""
    job: dict[str, Any] = {"calls": parse_values("--calls", calls), "one_at_a_time": one_at_a_time}
    return partial(placesim.load, file, graph=graph, model=model, **job)


def check_plan_output(path: str | None) -> None:
    """Refuse the path of a plan's `-o`, if there is one and it cannot be written."""
    if path is not None:
        files.check_writable(path, kind=FileKind.PLAN)


def check_plot(path: str | None) -> None:
    """Refuse the path of `--plot`, if there is one and it cannot be written."""
    if path is not None:
        from placesim.plots import style

        style.check_picture(path)


def make_scenario(
    graph: placesim.Graph,
    hw: str | None,
    overrides: list[str] | None,
    pin: list[str] | None,
    **more: Any,
) -> placesim.Scenario:
    """Return the what-if that a command's options name."""
    given = parse_values("--set", overrides)
    if carried := sorted(given.keys() & set(CARRIED)):
        raise PlacesimError(f"--set {carried[0]}: it is a dimension, so give it with --dim")
    return placesim.Scenario(graph, hw, overrides=given, pins=parse_pairs("--pin", pin), **more)


def parse_pairs(flag: str, given: list[str] | None) -> dict[str, str]:
    """Return KEY=VALUE pairs in order. Of two with one key, the later counts."""
    found: dict[str, str] = {}
    for pair in given or []:
        key, _, value = (part.strip() for part in pair.rpartition("="))
        if not (key and value):
            raise PlacesimError(f"{flag} {pair}: write it as KEY=VALUE")
        found.pop(key, None)
        found[key] = value
    return found


def parse_values(flag: str, given: list[str] | None) -> dict[str, Any]:
    """Return pairs whose values are read as in TOML, with a bare word as a string."""
    return {key: _parse_value(text) for key, text in parse_pairs(flag, given).items()}


def parse_lists(flag: str, given: list[str] | None) -> dict[str, list[Any]]:
    """Return KEY=V1,V2 pairs. A key that is given again has the values of both."""
    found: dict[str, list[Any]] = {}
    for key, text in (each for pair in given or [] for each in parse_pairs(flag, [pair]).items()):
        parts = [part.strip() for part in re.split(r",(?![^\[]*\])", text)]
        if not all(parts):
            raise PlacesimError(f"{flag} {key}={text}: a value is empty")
        found.setdefault(key, []).extend(map(_parse_value, parts))
    return found


def _parse_value(text: str) -> Any:
    literal = f"0{text}" if text.startswith(".") else text
    try:
        return tomllib.loads(f"value = {literal}")["value"]
    except (ValueError, RecursionError):
        return text
