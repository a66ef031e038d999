"""A graph of fixed shapes at another batch size or sequence length."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from placesim import words
from placesim.errors import PlacesimError
from placesim.graph import folding
from placesim.graph.graph import Graph
from placesim.graph.op import Op
from placesim.graph.spreading import Mark, Spread
from placesim.graph.tensor import Tensor

_AXIS = {"batch": 0, "seq": 1}


def batch_of(graph: Graph) -> int | None:
    """The first axis of the main input, where that can be a batch."""
    lead = _lead(graph)
    return lead.shape[0] if lead and _has_axis(lead, "batch") else None


def resized(graph: Graph, name: str, size: int) -> Graph:
    """The graph with its 'batch' or its 'seq' at `size`. It keeps the original as its anchor."""
    old, seeds = _seeds(graph, name)
    if size == old:
        return graph
    if laid_out := next((op for op in graph.ops if any(t.layout for t in op.outputs)), None):
        raise PlacesimError(
            f"op '{laid_out.name}' ({laid_out.type}) cannot follow: its layout was compiled for "
            f"{name} {old}. Give the graph from before it was laid out"
        )
    spread = Spread(graph, name, old)
    spread.follow((tensor, _AXIS[name]) for tensor in seeds)
    growth = _Growth(spread, size)
    ops = tuple(map(growth.op, graph.ops))
    changed = sum(new is not op for new, op in zip(ops, graph.ops, strict=True))
    constants = f", and {words.count(len(growth.constants), 'constant')}" * bool(growth.constants)
    inputs = words.tally([each.name for each in graph.inputs if spread.marks.get(each.name)], 3)
    note = (
        f"The {name} goes from {old} to {size}. It is taken to be axis {_AXIS[name]} of {inputs}, "
        f"and changes {changed:,} of {words.count(len(ops), 'op')}{constants}."
    )
    if any(op.recorded for op in ops):
        note += " A recorded placement is kept, unless you give --policy vendor."
    if graph.is_timed:
        note += " The measured times are of the old size, and a saved plan does not keep them."
    return replace(
        graph,
        ops=ops,
        inputs=tuple(map(growth.variable, graph.inputs)),
        outputs=tuple(map(growth.variable, graph.outputs)),
        recording=graph.recording and replace(graph.recording, measured=None, activity=None),
        notes=(*graph.notes, note),
        anchor=graph.anchor or (graph if graph.is_timed else None),
    )


def _seeds(graph: Graph, name: str) -> tuple[int, list[Tensor]]:
    """The dimension's size now, and the inputs that have it."""
    if not graph.has_shapes:
        raise PlacesimError(f"it needs shapes. {graph.shapes_from}")
    if not graph.ops:
        raise PlacesimError("the file has no ops")
    lead, op = _lead(graph), graph.ops[0]
    if graph.structure == "bag":
        raise PlacesimError(
            f"op '{op.name}' ({op.type}) cannot follow: the file has no edges, so nothing says "
            f"which axis is the {name}, and its shapes are fixed"
        )
    if lead is None or not _has_axis(lead, name):
        op = next((each for each in graph.ops if lead in each.inputs), op)
        given = f"its input {words.shape(lead.shape)}" if lead else "the model"
        raise PlacesimError(f"op '{op.name}' ({op.type}) cannot follow: {given} has no {name} axis")
    kept = lead.shape[: _AXIS[name] + 1]
    # A file that marks no weights has them among its inputs. Those follow only if an op needs it.
    weights = {each.name for op in graph.ops if op.kind == "conv" for each in op.inputs[1:]}
    alike = (each for each in graph.inputs if each.shape[: len(kept)] == kept)
    return kept[-1], [each for each in alike if _has_axis(each, name) and each.name not in weights]


def _has_axis(tensor: Tensor, name: str) -> bool:
    rank, is_tokens = len(tensor.shape), "int" in tensor.dtype
    if tensor.elements <= 1 - is_tokens:  # Empty, or a lone number such as a scale.
        return False
    return rank > 1 - is_tokens if name == "batch" else rank == 3 or (rank == 2 and is_tokens)


def _lead(graph: Graph) -> Tensor | None:
    """The input that the first large product works on. It is neither a mask nor a weight."""
    if graph.structure != "dag" or len(graph.inputs) < 2:
        return next(iter(graph.inputs), None) if graph.structure == "dag" else None
    source = {each.name: each for each in graph.inputs}
    least_macs = max((op.macs for op in graph.ops), default=0) // 1000
    for op in graph.ops:
        roles = op.roles or ("",) * len(op.inputs)
        pairs = sorted(zip(roles, op.inputs, strict=True), key=lambda pair: pair[0] != "indices")
        reached = [source[each.name] for _, each in pairs if each.name in source]
        if reached and op.dims and op.macs >= least_macs and op.inputs[0].name in source:
            return reached[0]
        if reached:
            lead = reached[0] if op.dims or op.kind == "gather" else max(reached, key=_is_batched)
            source.update({each.name: lead for each in op.outputs})
    return max(graph.inputs, key=_is_batched)


def _is_batched(tensor: Tensor) -> bool:
    return len(tensor.shape) > 1


class _Growth:
    def __init__(self, spread: Spread, size: int) -> None:
        self.spread, self.size = spread, size
        self.constants: dict[tuple[str, tuple[int, ...]], Tensor] = {}
        self.variables: dict[str, Tensor] = {}

    def variable(self, tensor: Tensor) -> Tensor:
        if tensor.name not in self.variables:
            self.variables[tensor.name] = self._grown(
                tensor, self.spread.marks.get(tensor.name, ())
            )
        return self.variables[tensor.name]

    def op(self, op: Op) -> Op:
        inputs = tuple(
            self._constant(each, self.spread.marks_at(op, at))
            if each.constant
            else self.variable(each)
            for at, each in enumerate(op.inputs)
        )
        outputs = tuple(map(self.variable, op.outputs))
        if (inputs, outputs) == (op.inputs, op.outputs) and not op.recorded:
            return op
        dims: Any = op.dims
        for link in (each for each in self.spread.links.get(op.name, ()) if each.field):
            # A reader may count a product's leading axes among its rows, or as its batch.
            is_stacked = link.field == "m" and dims.batch > 1 and self._is_outer(op, link.ends[0])
            field = "batch" if is_stacked or getattr(dims, link.field) % self._old else link.field
            for _ in self.spread.of_link(op, link):
                dims = replace(dims, **{field: getattr(dims, field) * self.size // self._old})
        recorded = op.recorded and replace(op.recorded, estimates_ms={}, measured_ms=None)
        return replace(op, inputs=inputs, outputs=outputs, dims=dims, recorded=recorded)

    @property
    def _old(self) -> int:
        return self.spread.size

    @staticmethod
    def _is_outer(op: Op, end: tuple[int, int]) -> bool:
        return op.kind == "matmul" and end[1] < len(op.inputs[0].shape) - 2

    def _constant(self, tensor: Tensor, marks: Sequence[Mark]) -> Tensor:
        """Other ops may need the constant as it is, so the grown one has a name of its own."""
        if not marks:
            return tensor
        grown = self._grown(tensor, marks)
        named = replace(grown, name=f"{tensor.name}:{'x'.join(map(str, grown.shape))}")
        return self.constants.setdefault((tensor.name, grown.shape), named)

    def _grown(self, tensor: Tensor, marks: Sequence[Mark]) -> Tensor:
        if not marks:
            return tensor
        shape = list(tensor.shape)
        for mark in marks:
            shape[mark.axis] = shape[mark.axis] * self.size // self._old
        grown = replace(tensor, shape=tuple(shape), strides=None, compression=None)
        if not tensor.strides:
            return grown
        held = {axis for axis, step in enumerate(tensor.strides) if step}
        ones = {mark.axis for mark in marks if tensor.shape[mark.axis] == 1}
        return folding.held_along(grown, held if tensor.constant else held | ones)
