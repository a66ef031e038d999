"""The grouping of ops by module, and by model in an op table that mixes several."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from placesim.errors import PlacesimError, unknown_name
from placesim.formatting import pluralise
from placesim.ir import Graph

NO_MODULE = "(none)"


def groups(graph: Graph, modules: Iterable[str | None]) -> dict[str | None, str]:
    """Return the group of each module, which is its first name below the prefix that all share.

    In an op table, each model is a group of its own.
    """
    named = dict.fromkeys(modules)
    if graph.is_op_table:
        return {module: module or NO_MODULE for module in named}
    paths = {module: module.split(".") for module in named if module}
    levels = zip(*paths.values(), strict=False)
    shared = next((at for at, names in enumerate(levels) if len(set(names)) > 1), None)
    depth = min(map(len, paths.values()), default=1) - 1 if shared is None else shared
    # A bare number says nothing without the name of its list.
    return {
        module: ".".join(path[depth - (depth > 0 and path[depth].isdigit()) : depth + 1])
        if (path := paths.get(module or ""))
        else NO_MODULE
        for module in named
    }


def models(graph: Graph) -> dict[str, int]:
    """Return the op count of each model of an op table, the largest first."""
    names = (op.module for op in graph.ops if op.module and graph.is_op_table)
    return dict(Counter(names).most_common())


def only_model(graph: Graph, wanted: str) -> Graph:
    """Return an op table with the ops of one model alone.

    The model's name may leave out its suite, as in 'resnet18'.
    """
    known = models(graph)
    if not known:
        raise PlacesimError(f"--model {wanted}: this file holds one model only")
    matches = [name for name in known if name == wanted] or [
        name for name in known if f"/{name}".lower().endswith(f"/{wanted}".lower())
    ]
    if len(matches) > 1:
        raise PlacesimError(f"--model {wanted} could be {' or '.join(matches)}")
    if not matches:
        raise PlacesimError(f"{unknown_name('model', wanted, known)} `inspect --json` lists them")
    ops = tuple(op for op in graph.ops if op.module == matches[0])
    note = f"Only the {pluralise(len(ops), 'op')} of {matches[0]} count, of {len(graph.ops):,}."
    names = {op.name for op in ops}
    uncounted = tuple(
        replace(gap, ops=tuple(name for name in gap.ops if name in names))
        for gap in graph.uncounted
        if not gap.ops or names.intersection(gap.ops)
    )
    return replace(graph, name=matches[0], ops=ops, uncounted=uncounted, notes=(*graph.notes, note))
