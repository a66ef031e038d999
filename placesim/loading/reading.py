"""The functions that load a graph from whatever the user has, and save one as a plan."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from placesim import files, frontends
from placesim.errors import PlacesimError, located
from placesim.formatting import list_names
from placesim.frontends import plan as plan_format
from placesim.frontends import zoo
from placesim.frontends.stages import Stages
from placesim.frontends.traces import Trace
from placesim.gc_paused import gc_paused
from placesim.ir import Graph, modules
from placesim.ir.jobs import refuse_job
from placesim.ir.sizes import Sizes, offer
from placesim.loading.sizing import add_step, apply_sizes, check_sizes

_Model = str | Path | Graph
# The formats whose readers select a function or a device themselves.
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
    "llm-config",
)


@gc_paused()
def load(
    path: _Model | Sequence[_Model] | Mapping[str, _Model],
    *,
    graph: str | Path | None = None,
    dims: Mapping[str, int] | None = None,
    model: str | None = None,
    calls: Mapping[str, int] | None = None,
    one_at_a_time: bool = False,
) -> Graph:
    """Read a file, a Core ML folder, standard input ('-') or 'zoo:NAME', or a job of several.

    A compute plan has no shapes. It gets them from `graph`, else from a `model.mil` beside it,
    else from a zoo model that matches it, and otherwise stays a chain. `dims` sets flexible
    dimensions by name, and any graph's 'batch', 'seq' and 'INPUT.AXIS'. `model` picks one model of
    an op table, or one function of a program, which for a compute plan is `graph`. The files are
    read only now: a later change to them does not reach the graph, at any size.

    A pipeline, a folder of models, and a list or a mapping of paths and graphs give a job. Each
    model is called once, unless `calls` has a count for its name or for a glob. `model` then lists
    the models that count, with commas. All stay in memory, unless `one_at_a_time` is true.
    """
    sizes = check_sizes(dims)
    given = [path] if isinstance(path, str | os.PathLike | Graph) else path
    sources = list(given.values() if isinstance(given, Mapping) else given)
    if not sources:
        raise PlacesimError("there is no model to load")
    first, found = sources[0], None
    if len(sources) == 1 and not (isinstance(first, Graph) or frontends.list_folder(first)):
        found = _load_file(first, sizes, model, graph)
        if isinstance(found, Graph) and not (calls or found.job or isinstance(given, Mapping)):
            return found
    from placesim.loading.jobs import JobReader, name_sources

    is_one_model = isinstance(found, Graph) and not found.job
    if graph is not None and not is_one_model:
        raise PlacesimError("--graph is for one compute plan. In a job, each has its model beside")
    names = list(given) if isinstance(given, Mapping) else name_sources(sources)
    picks = [each.strip() for each in model.split(",")] if model and not is_one_model else []
    reader = JobReader(_load_file, dict(sizes), calls or {}, picks, one_at_a_time)
    if found is None:
        reader.add_sources(sources, names)
    else:
        reader.add_only_file(names[0], first, found)
    return reader.finish(found.name if isinstance(found, Graph) else list_names(names, 3))


def _load_file(
    path: str | Path, sizes: Sizes, model: str | None, graph: str | Path | None = None
) -> Graph | Stages:
    """Return a model at its sizes, or a pipeline's stages or a saved job as they are."""
    first = _read(path, sizes, model) if is_zoo(path) else frontends.read_models(path, sizes, model)
    if isinstance(first, Stages) or first.job:
        return first
    is_for_graph = graph is not None and not _reader_selects_model(first)
    first = first if is_for_graph else _select_model(first, path, model, sizes)
    shaped = _add_shapes(first, path, graph, sizes, model if is_for_graph else None)
    with located(frontends.describe(path)):
        return apply_sizes(shaped, sizes)


def load_timed(
    path: str | Path, graph: str | Path | None, dims: Mapping[str, int] | None
) -> Graph | Trace:
    """Read a model as `load` does, but return a file of timings as a `Trace`."""
    sizes = check_sizes(dims)
    found = _read(path, sizes) if is_zoo(path) else frontends.read_timed(path, sizes, None)
    if isinstance(found, Trace) and sizes:
        raise PlacesimError(
            f"{frontends.describe(path)}: --dim {min(sizes)}: a trace's shapes are fixed"
        )
    if isinstance(found, Trace):
        return found
    refuse_job(found, "a timing")
    shaped = _add_shapes(found, path, graph, sizes)
    with located(frontends.describe(path)):
        return apply_sizes(shaped, sizes)


def is_zoo(path: str | Path) -> bool:
    """Return whether a path names a built-in model."""
    return isinstance(path, str) and path.startswith(zoo.PREFIX)


def from_torch(
    module: Any,
    example_inputs: Any = (),
    *,
    example_kwargs: Mapping[str, Any] | None = None,
    dims: Mapping[str, int] | None = None,
    **inputs: Any,
) -> Graph:
    """Return the graph of a PyTorch module, traced by `torch.export` at the example inputs' shapes.

    Args:
        module: A `torch.nn.Module`, which may be on the meta device, or an `ExportedProgram`.
            Call `eval()` on it first to get the inference graph. A transformers model may take
            and return a cache, and neither the model nor the cache is changed.
        example_inputs: A tensor, a tuple of `forward`'s positional arguments, or a mapping of its
            keyword arguments, such as a tokenizer returns.
        example_kwargs: Further keyword arguments.
        dims: The sizes that only a run can tell, such as the steps of a loop, by their names.
        inputs: Further keyword arguments, as in `from_torch(model, input_ids=ids)`.
    """
    from placesim.frontends.aten import fx

    keywords = {**(example_kwargs or {}), **inputs}
    return fx.read(module, example_inputs, keywords, dict(check_sizes(dims)))


def _add_shapes(
    model: Graph,
    path: str | Path,
    graph: str | Path | None,
    dims: Sizes,
    function: str | None = None,
) -> Graph:
    """Return the model with shapes from `graph`, a file beside it or the zoo, if it has none."""
    if graph is not None:
        if model.has_shapes or model.costs:
            own = "costs" if model.costs else "shapes"
            raise PlacesimError(f"{frontends.describe(path)}: it has its own {own}; drop --graph")
        return _join(model, graph, dims, function)
    if model.has_shapes or model.costs or (model.recording and model.recording.activity):
        return model
    for sibling in _find_siblings(path):
        try:
            return _join(model, sibling, dims)
        except PlacesimError as error:
            model = replace(model, warnings=(*model.warnings, f"Not joined: {error}."))
    offer(dims, ())
    with located(frontends.describe(path)):
        from placesim.loading import joining

        return joining.recognise(model) or model


def save(graph: Graph, path: str | Path) -> None:
    """Write a graph as a placesim plan. If that fails, an existing file stays whole."""
    files.write_text(path, plan_format.write(graph))


def _read(path: str | Path, dims: Sizes, model: str | None = None) -> Graph:
    if is_zoo(path):
        dims.read_again = partial(zoo.build, str(path).removeprefix(zoo.PREFIX))
        with located(str(path)):
            return dims.read_again(dims)
    return frontends.read(path, dims, model)


def _reader_selects_model(graph: Graph) -> bool:
    """Return whether the graph's reader has applied `--model` itself."""
    return (graph.format or "").startswith(_WITH_FUNCTIONS)


def _select_model(graph: Graph, path: str | Path, model: str | None, dims: Sizes) -> Graph:
    if model is None or _reader_selects_model(graph):
        return graph
    with located(frontends.describe(path)):
        return add_step(dims, partial(modules.only_model, wanted=model))(graph)


def _join(plan: Graph, path: str | Path, dims: Sizes, function: str | None = None) -> Graph:
    graph = _select_model(_read(path, dims, function), path, function, dims)
    if not graph.has_shapes:
        raise PlacesimError(
            f"{frontends.describe(path)}: it has no shapes either. Give a model.mil"
        )
    with located(f"{frontends.describe(path)} is not the graph of plan '{plan.name}'"):
        # A note outlives the run in a saved plan, so it names the file without its folders.
        file = Path(path)
        name = file.parent.name if file.parent.suffix == ".mlmodelc" else file.name
        return add_step(dims, partial(_join_named, plan, name or frontends.describe(path)))(graph)


def _join_named(plan: Graph, name: str, graph: Graph) -> Graph:
    from placesim.loading import joining

    return joining.join(plan, graph, name)


def _find_siblings(path: str | Path) -> list[Path]:
    if path == files.STANDARD_STREAM:
        return []
    stem = frontends.model_name(path)
    names = (f"{stem}.mlmodelc/model.mil", f"{stem}.model.mil", f"{stem}.mil", "model.mil")
    paths = (Path(path).parent / f"{name}{ending}" for name in names for ending in ("", ".gz"))
    return [sibling for sibling in dict.fromkeys(paths) if files.is_file(sibling)]
