"""Getting a graph from whatever the user has, and saving one as a plan."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from placesim import files, formats, zoo
from placesim.analysis import joining, modules
from placesim.errors import PlacesimError, located
from placesim.formats import plan as plan_format
from placesim.formats.traces import Trace
from placesim.garbage import uncollected
from placesim.graph import Graph, Op
from placesim.graph.sizes import CARRIED, Sizes, no_such_size, offer

# The formats whose readers pick a function or a device themselves.
_WITH_FUNCTIONS = (
    "tracy",
    "msprof",
    "cann-kernel-config",
    "mlir",
    "coreml-mil",
    "coreml-analytics-mil",
    "coreml-mlpackage",
    "coreml-mlperf",
    "torch-export",
)


@uncollected()
def load(
    path: str | Path,
    *,
    graph: str | Path | None = None,
    dims: Mapping[str, int] | None = None,
    model: str | None = None,
) -> Graph:
    """Read a file, a Core ML folder, standard input ('-') or 'zoo:NAME'.

    A compute plan has no shapes. It gets them from `graph`, else from a `model.mil` beside it,
    else from a zoo model that matches it, and otherwise stays a chain. `dims` sets flexible
    dimensions by name, and any graph's 'batch' and 'seq'. `model` picks one model of an op table,
    or one function of a program, which for a compute plan is `graph`.
    """
    sizes = _checked(dims)
    first = _read(path, sizes, model)
    is_for_graph = graph is not None and not _picks(first)
    first = first if is_for_graph else _picked(first, path, model)
    shaped = _shaped(first, path, graph, sizes, model if is_for_graph else None)
    found = _sized(shaped, path, sizes)
    if sizes.offered and files.STANDARD_STREAM not in (path, graph):
        # Nothing else holds the graph yet, and a copy would be checked all over again.
        origin = _Origin(_anywhere(path), graph and _anywhere(graph), sizes, model, found.ops)
        object.__setattr__(found, "origin", origin)
    return found


class _Origin(NamedTuple):
    path: str | Path
    graph: str | Path | None
    sizes: Sizes
    model: str | None
    ops: tuple[Op, ...]
    """Those that were read. A graph that has others has been edited since."""


def at_sizes(graph: Graph, dims: Mapping[str, int]) -> Graph:
    """The graph as `load` would have given it with these `dims`."""
    sizes, origin = _checked(dims), graph.origin
    if sizes.keys() <= set(CARRIED) - set(flexible_dims(graph)) or not flexible_dims(graph):
        with located(graph.name):
            return _carried(graph, sizes)
    again = load(origin.path, graph=origin.graph, dims=origin.sizes | sizes, model=origin.model)
    if "batch" in sizes.keys() - origin.sizes.keys():
        from placesim.graph.resizing import batch_of

        # The size that the same axis was given under its own name has outranked it.
        if batch_of(again) == batch_of(graph) is not None:
            with located(graph.name):
                again = _carried(again, {"batch": sizes["batch"]})
    return replace(again, name=graph.name, choices=graph.choices)


def flexible_dims(graph: Graph) -> tuple[str, ...]:
    """The dimensions that the graph's source sets, if it can be read again."""
    return graph.origin.sizes.offered if graph.origin and graph.origin.ops is graph.ops else ()


def _anywhere(path: str | Path) -> str | Path:
    return path if is_zoo(path) else Path(path).absolute()


def _sized(shaped: Graph, path: str | Path, sizes: Sizes) -> Graph:
    with located(formats.describe(path)):
        return _carried(shaped, {key: n for key, n in sizes.items() if key not in sizes.offered})


def _carried(graph: Graph, dims: Mapping[str, int]) -> Graph:
    for name, size in dims.items():
        from placesim.graph.resizing import resized

        if name not in CARRIED and graph.has_shapes:
            raise no_such_size(name, "this graph's shapes are fixed")
        if not graph.has_shapes:
            raise PlacesimError(f"--dim needs shapes. {graph.shapes_from}")
        with located(f"--dim {name}={size}"):
            graph = resized(graph, name, size)
    return graph


def load_timed(
    path: str | Path, graph: str | Path | None, dims: Mapping[str, int] | None
) -> Graph | Trace:
    """Like `load`, but a trace keeps its times."""
    sizes = _checked(dims)
    found = _read(path, sizes) if is_zoo(path) else formats.read_timed(path, sizes, None)
    if isinstance(found, Trace) and sizes:
        raise PlacesimError(
            f"{formats.describe(path)}: --dim {min(sizes)}: a trace's shapes are fixed"
        )
    if isinstance(found, Trace):
        return found
    return _sized(_shaped(found, path, graph, sizes), path, sizes)


def is_zoo(path: str | Path) -> bool:
    """Whether it names a built-in model."""
    return isinstance(path, str) and path.startswith(zoo.PREFIX)


def _checked(dims: Mapping[str, int] | None) -> Sizes:
    for name, size in (dims or {}).items():
        least = 0 if "past" in name else 1  # A decoder's first step has an empty cache.
        if type(size) is not int or not least <= size <= 2**40:
            raise PlacesimError(f"--dim {name}: must be a whole number from {least} to 2^40")
    return Sizes(dims or {})


def from_torch(
    module: Any, example_inputs: Any = (), *, example_kwargs: Mapping[str, Any] | None = None
) -> Graph:
    """The graph of a PyTorch module, traced by `torch.export` at the example inputs' shapes.

    Args:
        module: A `torch.nn.Module`, which may be on the meta device, or an `ExportedProgram`.
            Call `eval()` on it first to get the inference graph.
        example_inputs: A tensor, or a tuple of `forward`'s positional arguments.
        example_kwargs: Its keyword arguments.
    """
    from placesim.formats.aten import fx

    return fx.read(module, example_inputs, example_kwargs or {})


def _shaped(
    model: Graph,
    path: str | Path,
    graph: str | Path | None,
    dims: Sizes,
    function: str | None = None,
) -> Graph:
    if graph is not None:
        if model.has_shapes or model.costs:
            own = "costs" if model.costs else "shapes"
            raise PlacesimError(f"{formats.describe(path)}: it has its own {own}; drop --graph")
        return _join(model, graph, dims, function)
    if model.has_shapes or model.costs or (model.recording and model.recording.activity):
        return model
    for sibling in _siblings(path):
        try:
            return _join(model, sibling, dims)
        except PlacesimError as error:
            model = replace(model, warnings=(*model.warnings, f"Not joined: {error}."))
    offer(dims, ())
    with located(formats.describe(path)):
        return joining.recognise(model) or model


def save(graph: Graph, path: str | Path) -> None:
    """Write a graph as a placesim plan. If that fails, an existing file stays whole."""
    files.write_text(path, plan_format.write(graph))


def _read(path: str | Path, dims: Sizes, model: str | None = None) -> Graph:
    if is_zoo(path):
        with located(str(path)):
            return zoo.build(str(path).removeprefix(zoo.PREFIX), dims)
    return formats.read(path, dims, model)


def _picks(graph: Graph) -> bool:
    return (graph.format or "").startswith(_WITH_FUNCTIONS)


def _picked(graph: Graph, path: str | Path, model: str | None) -> Graph:
    if model is None or _picks(graph):
        return graph
    with located(formats.describe(path)):
        return modules.only_model(graph, model)


def _join(plan: Graph, path: str | Path, dims: Sizes, function: str | None = None) -> Graph:
    graph = _picked(_read(path, dims, function), path, function)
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
