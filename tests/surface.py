"""What the package offers, as lines in the form of tests/released/api.txt.

That file holds only the lines that the manual shows, and only those are promised. When the manual
gains a name, an argument, a flag or a JSON key, copy its line from: python tests/surface.py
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
    """Yield a line for each argument. `_` stands for any name, where only the position is shown."""
    yield f"{name}()"
    for at, each in enumerate(inspect.signature(function).parameters.values()):
        default = "" if each.default is each.empty else f"={each.default!r}"
        if each.kind is each.VAR_KEYWORD:
            yield f"{name}(**)"
        elif each.kind is each.KEYWORD_ONLY:
            yield f"{name}({each.name}{default})"
        elif each.name != "self":
            yield from (f"{name}({word}{default}) at {at}" for word in (each.name, "_"))


def of_class(name, cls):
    yield name
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    if fields and cls.__dataclass_params__.frozen:
        yield f"{name} is a frozen dataclass"
    for member in {*(each.name for each in fields), *dir(cls)} - set(dir(ValueError)):
        if not member.startswith("_"):
            value, path = getattr(cls, member, None), f"{name}.{member}"
            yield from of_function(path, value) if inspect.isfunction(value) else [path]


def exports():
    public = {name: getattr(placesim, name) for name in placesim.__all__ if name != "plots"}
    plots = placesim.plots
    return public | {f"plots.{name}": getattr(plots, name) for name in plots.__all__}


def of_python():
    for name, value in exports().items():
        if inspect.isfunction(value) or value is placesim.Scenario:
            yield from of_function(name, value)
        if inspect.isclass(value):
            yield from of_class(name, value)


def of_commands():
    for name, command in typer.main.get_command(app).commands.items():
        for parameter in command.params:
            flags = (*parameter.opts, *parameter.secondary_opts)
            yield from (f"placesim {name} {flag}" for flag in flags if flag.startswith("-"))


def keys_of(prefix, value):
    """Yield the keys of a JSON object, and of the objects in its lists."""
    for key, each in value.items():
        yield f"{prefix}{key}"
        for item in each if isinstance(each, list | tuple) else ():
            if isinstance(item, dict):
                yield from keys_of(f"{prefix}{key}[].", item)


def of_json():
    graph, timings = placesim.load(EXAMPLE), ROOT / "plans/squeezenet-timings.csv"
    config = ROOT / "plans/llama-3.1-8b.config.json"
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
        "llm": placesim.llm(config, "ascend", batch=512, advise=True),
        "llm --search": placesim.search_llm(config, "ascend", batch=1, max_chips=1),
    }
    for name, result in results.items():
        yield from keys_of(f"json {name} ", result.to_dict())
    yield from keys_of("json hw ", placesim.describe_hardware("ane"))
    yield from (f"--hw {each['name']}" for each in placesim.list_hardware())


def lines():
    return sorted({*of_python(), *of_commands(), *of_json()})


if __name__ == "__main__":
    print(*lines(), sep="\n")
