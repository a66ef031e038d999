"""The public API as lines of text: names, arguments, attributes, flags and JSON keys.

After an addition, run: python tests/surface.py > tests/released/api.txt
"""

import dataclasses
import inspect
import tempfile
from pathlib import Path

import typer

import placesim
from helpers import EXAMPLE, ROOT
from placesim.cli.commands import app


def of_function(name, function):
    yield f"{name}()"
    for at, each in enumerate(inspect.signature(function).parameters.values()):
        if each.name != "self" and not each.name.startswith("_"):
            place = "" if each.kind in (each.KEYWORD_ONLY, each.VAR_KEYWORD) else f" at {at}"
            default = "" if each.default is each.empty else f"={each.default!r}"
            yield f"{name}({each.name}{default}){place}"


def of_python():
    public = {name: getattr(placesim, name) for name in placesim.__all__}
    public |= {f"plots.{name}": getattr(placesim.plots, name) for name in placesim.plots.__all__}
    for name, value in public.items():
        if inspect.isfunction(value) or name in ("Scenario", "Graph", "Op", "Tensor"):
            yield from of_function(name, value)
        if inspect.isclass(value):
            yield name
            fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
            members = {*(each.name for each in fields), *set(dir(value)) - set(dir(ValueError))}
            for member in (each for each in members if not each.startswith("_")):
                method = getattr(value, member, None)
                is_method = inspect.isfunction(method)
                yield from (
                    of_function(f"{name}.{member}", method) if is_method else [f"{name}.{member}"]
                )


def of_commands():
    for name, command in typer.main.get_command(app).commands.items():
        for parameter in command.params:
            for flag in (*parameter.opts, *parameter.secondary_opts):
                yield f"placesim {name} {flag}"


def keys_of(prefix, value):
    """Those of an object, and of the objects in its lists."""
    for key, each in value.items():
        yield f"{prefix}{key}"
        for item in each if isinstance(each, list | tuple) else ():
            if isinstance(item, dict):
                yield from keys_of(f"{prefix}{key}[].", item)


def of_json():
    graph, timings = placesim.load(EXAMPLE), ROOT / "plans/squeezenet-timings.csv"
    with tempfile.TemporaryDirectory() as folder:
        fitted = placesim.fit(timings, "cpu", Path(folder, "my.toml"))
    results = {
        "simulate": placesim.simulate(graph, "ane", advise=True),
        "inspect": placesim.inspect(graph),
        "place": placesim.place(placesim.load(ROOT / "plans/camera-pipeline.json")),
        "tile": placesim.tile(graph, "tt-n150"),
        "compare": placesim.compare([graph], ["ane", "cpu"]),
        "sweep": placesim.sweep(placesim.Scenario(graph, "ane"), {"batch": [1]}),
        "validate": placesim.validate(timings, "cpu"),
        "fit": fitted,
    }
    for name, result in results.items():
        yield from keys_of(f"json {name} ", result.to_dict())
    yield from keys_of("json hw ", placesim.describe_hardware("ane"))
    yield from (f"--hw {each['name']}" for each in placesim.list_hardware())


def lines():
    return sorted({*of_python(), *of_commands(), *of_json()})


if __name__ == "__main__":
    print(*lines(), sep="\n")
