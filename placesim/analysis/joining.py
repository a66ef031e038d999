"""Giving a compute plan the shapes and edges of a graph, if the two really belong together."""

from dataclasses import replace
from functools import cache
from operator import itemgetter

from placesim import words, zoo
from placesim.devices.apple import Apple, matching
from placesim.devices.apple.estimator import Estimator
from placesim.errors import PlacesimError
from placesim.graph import Graph, Op
from placesim.hardware import load_profile

_MOST_UNLISTED = 0.10
_MOST_MISFITS = 0.15
_MOST_ZOO_DIFFERENCE_PCT = 5.0


def join(plan: Graph, graph: Graph, graph_name: str) -> Graph:
    """The graph with the plan's records. Raises if names or shares say it is another model."""
    ops = _paired(plan, graph)
    match = matching.compare(_estimator(), ops)
    warnings = []
    if match.misfits:
        worst = match.misfits[0]
        finding = (
            f"the shares of {len(match.misfits)} of {words.count(match.compared, 'op')}: "
            f"'{worst.op.name}' has {words.figure(worst.share_pct)}% where its shapes give "
            f"{words.figure(worst.expected_pct)}%"
        )
        if len(match.misfits) > _MOST_MISFITS * match.compared:
            raise PlacesimError(
                f"the op names agree, but its shapes do not explain {finding}. "
                "It is probably another size of the same model"
            )
        warnings.append(f"The shapes from {graph_name} do not explain {finding}.")
    if not match.compared:
        warnings.append(f"The plan has no costs, so {graph_name} is checked by op names alone.")
    if unlisted := [op.type for op in ops if op.recorded is None]:
        warnings.append(
            f"The plan does not list {words.count(len(unlisted), 'op')} of {graph_name} "
            f"({words.tally(unlisted)}). They are placed as Core ML's planner would."
        )
    note = f"Shapes and edges come from {graph_name}, whose ops match the plan's by name"
    note += " and by share." if match.compared and not match.misfits else "."
    return _attached(plan, graph, ops, note, warnings)


def recognise(plan: Graph, dims: dict[str, int]) -> Graph | None:
    """The plan with the shapes of the zoo model that matches it op for op and share for share."""
    matches = []
    for name, model in zoo.MODELS.items():
        graph = zoo.build(name, {}) if model.op_count == len(plan.ops) else None
        if graph and _first_difference(list(zip(plan.ops, graph.ops, strict=True))) is None:
            ops = _paired(plan, graph)
            match = matching.compare(_estimator(), ops)
            enough = match.compared >= (1 - _MOST_UNLISTED) * len(plan.ops)
            if enough and not match.misfits and match.difference_pct <= _MOST_ZOO_DIFFERENCE_PCT:
                matches.append((match.difference_pct, name, graph, ops))
    if not matches:
        return None
    difference_pct, name, graph, ops = min(matches, key=itemgetter(0))
    if dims:
        graph = zoo.build(name, dims)
        ops = _paired(plan, graph)
    note = (
        f"Recognised as the {zoo.MODELS[name].title} ({zoo.PREFIX}{name}): all {len(plan.ops)} ops "
        f"match in order, and its shapes reproduce the plan's shares to {difference_pct:.2f}%. "
        "Shapes and edges come from that built-in graph."
    )
    return _attached(plan, graph, ops, note, [])


@cache
def _estimator() -> Estimator:
    # A plan does not name its chip, and every Apple profile has the same estimator.
    return Apple(load_profile("ane")).estimator


def _attached(plan: Graph, graph: Graph, ops: list[Op], note: str, warnings: list[str]) -> Graph:
    return replace(
        plan,
        ops=tuple(ops),
        inputs=graph.inputs,
        outputs=graph.outputs,
        structure=graph.structure,
        notes=(*plan.notes, note, *graph.notes),
        warnings=(*plan.warnings, *graph.warnings, *warnings),
    )


def _paired(plan: Graph, graph: Graph) -> list[Op]:
    """The graph's ops under the plan's names, matched by position or else by order."""
    at: dict[int | None, Op] = {op.position: op for op in graph.ops if op.position is not None}
    pairs = [(listed, at.get(listed.position)) for listed in plan.ops]
    if len(plan.ops) == len(graph.ops) and _first_difference(pairs):
        pairs = list(zip(plan.ops, graph.ops, strict=True))
    listed_as = {op.name: listed for listed, op in pairs if op}
    sizes = f"it has {words.count(len(graph.ops), 'op')} and the plan {len(plan.ops):,}"
    if difference := _first_difference(pairs):
        raise PlacesimError(f"{sizes}; {difference}")
    if len(listed_as) < max(len(plan.ops), (1 - _MOST_UNLISTED) * len(graph.ops)):
        raise PlacesimError(sizes)
    return [_with_record(op, listed_as.get(op.name)) for op in graph.ops]


def _first_difference(pairs: list[tuple[Op, Op | None]]) -> str | None:
    for listed, op in pairs:
        if op is None:
            return f"it has no op in the place of the plan's '{listed.name}'"
        # The key of an op that placesim does not know cannot be told from its parameters.
        if op.type != listed.type and not (
            listed.kind == "unknown" and listed.type.startswith(op.type)
        ):
            return f"the plan's '{listed.name}' meets its {op.type} '{op.name}'"
    return None


def _with_record(op: Op, listed: Op | None) -> Op:
    if listed is None:
        return replace(op, recorded=None)
    recorded = listed.recorded
    if recorded and op.recorded:
        own = op.recorded
        recorded = replace(recorded, estimates_ms=own.estimates_ms, rejections=own.rejections)
    label = op.label or op.name
    return replace(op, name=listed.name, label=label, position=listed.position, recorded=recorded)
