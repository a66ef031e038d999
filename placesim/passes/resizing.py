"""A graph of fixed shapes at another batch size, sequence length or size of an input's axis."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from placesim.errors import PlacesimError, located, unknown_name
from placesim.formatting import list_names, pluralise
from placesim.ir import constant_folding
from placesim.ir.graph import Graph
from placesim.ir.op import Op
from placesim.ir.sizes import CARRIED
from placesim.ir.tensor import Tensor
from placesim.passes.batch_axis import Trial, find_batch, find_main_batch, find_sequence
from placesim.passes.dim_propagation import InputAxis, Mark, Propagation


def batch_of(graph: Graph) -> int | None:
    """Return the size of the batch, or None if the graph has none or its axis is ambiguous."""
    if not graph.has_edges or not graph.ops:
        return None
    try:
        return size_of(graph, find_main_batch(graph))
    except PlacesimError:
        return None


def size_of(graph: Graph, axis: InputAxis) -> int:
    """Return the size that an axis of an input has in this graph."""
    return _get_input(graph, axis).shape[axis.axis]


def input_axes(graph: Graph) -> dict[str, InputAxis]:
    """Return every axis of every input, by its key 'INPUT.AXIS'."""
    found = (InputAxis(each.name, at) for each in graph.inputs for at in range(len(each.shape)))
    return {str(each): each for each in found}


def resize(graph: Graph, dims: Mapping[str, int]) -> Graph:
    """Return the graph at these sizes, each keyed 'batch', 'seq' or 'INPUT.AXIS'.

    An axis that has its own key is left out of 'batch' and 'seq'. A graph that was timed becomes
    the anchor of the result.
    """
    towers = {}
    for name, size in dims.items():
        with located(f"--dim {name}={size}"):
            towers[name] = [
                [axis for axis in tower if name not in CARRIED or str(axis) not in dims]
                for tower in _find_towers(graph, name)
            ]
    for name, size in dims.items():
        with located(f"--dim {name}={size}"):
            graph = _resize_towers(graph, name, size, towers[name])
    for name, size in dims.items():
        for axis in (tower[0] for tower in towers[name] if tower):
            if (final := size_of(graph, axis)) != size:
                raise PlacesimError(
                    f"--dim {name}={size}: the ops tie {axis} to another --dim, which makes it "
                    f"{final}. Give sizes that agree"
                )
    return graph


def _get_input(graph: Graph, axis: InputAxis) -> Tensor:
    return next(each for each in graph.inputs if each.name == axis.input)


def _find_towers(graph: Graph, name: str) -> list[list[InputAxis]]:
    """Return the axes that a key stands for. Those in one list are followed together."""
    if not graph.has_shapes:
        raise PlacesimError(f"it needs shapes. {graph.shapes_from}")
    if not graph.ops:
        raise PlacesimError("the file has no ops")
    if graph.is_op_table:
        op = graph.ops[0]
        raise PlacesimError(
            f"op '{op.name}' ({op.type}) cannot follow: the file has no edges, so nothing says "
            f"which axis is the {_describe(name)}, and its shapes are fixed"
        )
    if name in CARRIED:
        return find_batch(graph) if name == "batch" else [find_sequence(graph)]
    if name not in (known := input_axes(graph)):
        raise unknown_name("input axis", name, known)
    if not _get_input(graph, known[name]).elements:
        raise PlacesimError("the input is empty, so nothing shows what grows with it")
    return [[known[name]]]


def _describe(name: str) -> str:
    return name if name in CARRIED else f"size of {name}"


def _resize_towers(graph: Graph, name: str, size: int, towers: list[list[InputAxis]]) -> Graph:
    """Return the graph with each tower's axes at `size`, and a note of what changed.

    Towers grow one after another, so that a matmul may pair the items of two of them.
    """
    new, moved, constants, old = graph, list[InputAxis](), 0, size
    for tower in towers:
        if not tower or size_of(new, tower[0]) == size:
            continue
        old = size_of(new, tower[0])
        propagation = _follow(new, name, tower)
        growth = _Growth(propagation, size)
        marked = ((each.name, propagation.marks.get(each.name, ())) for each in new.inputs)
        moved += [InputAxis(input_name, m.axis) for input_name, marks in marked for m in marks]
        new = replace(
            new,
            ops=tuple(map(growth.grow_op, new.ops)),
            inputs=tuple(map(growth.grow_variable, new.inputs)),
            outputs=tuple(map(growth.grow_variable, new.outputs)),
        )
        constants += len(growth.constants)
    if new is graph:
        return graph
    changed = sum(after is not op for after, op in zip(new.ops, graph.ops, strict=True))
    places = " and ".join(
        f"axis {axis} of {list_names([each.input for each in moved if each.axis == axis], 3)}"
        for axis in dict.fromkeys(each.axis for each in moved)
    )
    note = (
        f"The {_describe(name)} goes from {old} to {size}. It is taken to be {places}, "
        f"and changes {changed:,} of {pluralise(len(new.ops), 'op')}"
    )
    note += f", and {pluralise(constants, 'constant')}." if constants else "."
    if any(op.recorded for op in new.ops):
        note += " A recorded placement is kept, unless you give --policy vendor."
    if graph.is_timed:
        note += " The measured times are of the old size, and are scaled to the new one."
    return replace(
        new,
        recording=graph.recording and replace(graph.recording, measured=None, activity=None),
        notes=(*graph.notes, note),
        batch_size=size if name == "batch" else graph.batch_size,
        anchor=graph.anchor or (graph if graph.is_timed else None),
    )


def _follow(graph: Graph, name: str, seeds: Sequence[InputAxis]) -> Propagation:
    """Mark all that grows with these axes. Raises if an op cannot follow."""
    old = size_of(graph, seeds[0])
    if laid_out := next((op for op in graph.ops if any(t.layout for t in op.outputs)), None):
        raise PlacesimError(
            f"op '{laid_out.name}' ({laid_out.type}) cannot follow: its layout was compiled for "
            f"{name} {old}. Give the graph from before it was laid out"
        )
    is_batch = name == "batch"
    if name not in CARRIED:
        trial = Trial(graph, _get_input(graph, seeds[0]), seeds[0].axis)
        is_batch = not trial.is_sequence and not trial.propagation.refusal
    # A multiple of the dimension, such as batch x heads, is reached through the ops.
    whole = [each for each in seeds if size_of(graph, each) == old]
    propagation = Propagation(graph, _describe(name), old, is_batch=is_batch).propagate(whole)
    if propagation.refusal and len(whole) > 1:
        raise PlacesimError(
            f"{propagation.refusal}. If only some inputs have it, name their axes, as "
            f"--dim {seeds[0]}=N"
        )
    if propagation.refusal:
        raise PlacesimError(propagation.refusal)
    return propagation


class _Growth:
    def __init__(self, propagation: Propagation, size: int) -> None:
        self.propagation, self.size = propagation, size
        self.constants: dict[tuple[str, tuple[int, ...]], Tensor] = {}
        self.variables: dict[str, Tensor] = {}

    def grow_variable(self, tensor: Tensor) -> Tensor:
        if tensor.name not in self.variables:
            self.variables[tensor.name] = self._grow(
                tensor, self.propagation.marks.get(tensor.name, ())
            )
        return self.variables[tensor.name]

    def grow_op(self, op: Op) -> Op:
        inputs = tuple(
            self._grow_constant(each, self.propagation.marks_at(op, at))
            if each.constant
            else self.grow_variable(each)
            for at, each in enumerate(op.inputs)
        )
        outputs = tuple(map(self.grow_variable, op.outputs))
        if (inputs, outputs) == (op.inputs, op.outputs) and not op.recorded:
            return op
        dims: Any = op.dims
        for link in (each for each in self.propagation.links.get(op.name, ()) if each.field):
            # A reader may count a matmul's leading axes among its rows, or as its batch.
            is_stacked = link.field == "m" and dims.batch > 1 and self._is_outer(op, link.ends[0])
            field = "batch" if is_stacked or getattr(dims, link.field) % self._old else link.field
            for _ in self.propagation.find_link_marks(op, link):
                dims = replace(dims, **{field: getattr(dims, field) * self.size // self._old})
        recorded = op.recorded and replace(op.recorded, estimates_ms={}, measured_ms=None)
        return replace(op, inputs=inputs, outputs=outputs, dims=dims, recorded=recorded)

    @property
    def _old(self) -> int:
        return self.propagation.size

    @staticmethod
    def _is_outer(op: Op, end: tuple[int, int]) -> bool:
        return op.kind == "matmul" and end[1] < len(op.inputs[0].shape) - 2

    def _grow_constant(self, tensor: Tensor, marks: Sequence[Mark]) -> Tensor:
        """Return a marked constant at the new size, under a name of its own.

        Other ops may still need the constant as it is.
        """
        if not marks:
            return tensor
        grown = self._grow(tensor, marks)
        named = replace(grown, name=f"{tensor.name}:{'x'.join(map(str, grown.shape))}")
        return self.constants.setdefault((tensor.name, grown.shape), named)

    def _grow(self, tensor: Tensor, marks: Sequence[Mark]) -> Tensor:
        if not marks:
            return tensor
        shape = list(tensor.shape)
        for mark in marks:
            shape[mark.axis] = shape[mark.axis] * self.size // self._old
        value = None if tensor.scalar is None else tensor.value
        grown = replace(tensor, shape=tuple(shape), strides=None, compression=None, value=value)
        if not tensor.strides:
            return grown
        held = {axis for axis, step in enumerate(tensor.strides) if step}
        ones = {mark.axis for mark in marks if tensor.shape[mark.axis] == 1}
        return constant_folding.broadcast_except(grown, held if tensor.constant else held | ones)
