"""Getting a graph from whatever the user has, and saving one as a plan."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from placesim import files, formats, zoo
from placesim.analysis import joining
from placesim.errors import PlacesimError, located
from placesim.formats import plan as plan_format
from placesim.graph import Graph


def load(
    path: str | Path, *, graph: str | Path | None = None, dims: Mapping[str, int] | None = None
) -> Graph:
    """Read a file, a `.mlmodelc` folder, standard input ('-') or 'zoo:NAME'.

    A compute plan has no shapes. It gets them from `graph`, else from a `model.mil` beside it,
    else from a zoo model that matches it, and otherwise stays a chain. `dims` sets flexible
    dimensions by name.
    """
    dims = dict(dims or {})
    for name, size in dims.items():
        if type(size) is not int or not 1 <= size <= 2**40:
            raise PlacesimError(f"--dim {name}: must be a whole number from 1 to 2^40")
    model = _read(path, dims)
    if graph is not None:
        if model.has_shapes:
            raise PlacesimError(f"{formats.describe(path)}: it has its own shapes; drop --graph")
        return _join(model, graph, dims)
    if model.has_shapes:
        return model
    for sibling in _siblings(path):
        try:
            return _join(model, sibling, dims)
        except PlacesimError as error:
            model = replace(model, warnings=(*model.warnings, f"Not joined: {error}."))
    with located(formats.describe(path)):
        if recognised := joining.recognise(model, dims):
            return recognised
    if dims:
        raise PlacesimError(f"{formats.describe(path)}: --dim needs shapes. Add --graph model.mil")
    return model


def save(graph: Graph, path: str | Path) -> None:
    """Write a graph as a placesim plan. If that fails, an existing file stays whole."""
    files.write_text(path, plan_format.write(graph))


def _read(path: str | Path, dims: Mapping[str, int]) -> Graph:
    if isinstance(path, str) and path.startswith(zoo.PREFIX):
        with located(path):
            return zoo.build(path.removeprefix(zoo.PREFIX), dims)
    return formats.read(path, dims)


def _join(plan: Graph, path: str | Path, dims: Mapping[str, int]) -> Graph:
    graph = _read(path, dims)
    if not graph.has_shapes:
        raise PlacesimError(f"{formats.describe(path)}: it has no shapes either. Give a model.mil")
    with located(f"{formats.describe(path)} is not the graph of plan '{plan.name}'"):
        # A note outlives the run in a saved plan, so it names the file without its folders.
        file = Path(path)
        name = file.parent.name if file.parent.suffix == ".mlmodelc" else file.name
        return joining.join(plan, graph, name or formats.describe(path))


def _siblings(path: str | Path) -> list[Path]:
    if path == files.STANDARD_STREAM:
        return []
    stem = formats.model_name(path)
    names = (f"{stem}.mlmodelc/model.mil", f"{stem}.model.mil", f"{stem}.mil", "model.mil")
    paths = (Path(path).parent / f"{name}{ending}" for name in names for ending in ("", ".gz"))
    return [sibling for sibling in dict.fromkeys(paths) if files.is_file(sibling)]
