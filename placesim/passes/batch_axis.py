"""Which axes of a graph's inputs are its batch and its sequence, from how its ops use them."""

import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from enum import Enum, auto

from placesim.errors import PlacesimError
from placesim.formatting import format_shape
from placesim.ir import axes
from placesim.ir.graph import Graph
from placesim.ir.op import Op
from placesim.ir.tensor import Tensor
from placesim.passes.dim_propagation import InputAxis, Propagation


class Use(Enum):
    """Something that an op does with a dimension."""

    ITEMS = auto()
    """A convolution, an attention or a recurrence has it as its batch."""
    STEPS = auto()
    """An attention or a recurrence runs along it."""
    SOFTMAX = auto()
    CONTRACTED = auto()
    REDUCED = auto()
    """A norm or a reduction mixes its values."""
    INDEXED = auto()
    """An op takes one of its several positions, as each step of an unrolled loop does."""
    STACKED = auto()
    """A matmul of two activations is done once for each of its values."""
    ROWS = auto()
    """It runs along the rows of such a matmul, as the queries of an attention do."""


_MIXING = {Use.STEPS, Use.SOFTMAX, Use.CONTRACTED, Use.REDUCED, Use.INDEXED}
_USE_OF_FIELD = {
    ("conv", "batch"): Use.ITEMS,
    ("attention", "batch"): Use.ITEMS,
    ("attention", "queries"): Use.STEPS,
    ("attention", "keys"): Use.STEPS,
    ("recurrent", "m"): Use.ITEMS,
    ("recurrent", "batch"): Use.STEPS,
    ("matmul", "k"): Use.CONTRACTED,
}


class Trial:
    """The result of propagating one axis of an input through the graph as if it were the batch."""

    def __init__(self, graph: Graph, tensor: Tensor, axis: int) -> None:
        self.seed, self.size = InputAxis(tensor.name, axis), tensor.shape[axis]
        self.propagation = Propagation(graph, "batch", self.size, is_batch=True).propagate(
            [self.seed]
        )
        self.uses = set(_find_uses(self.propagation))

    @property
    def is_sequence(self) -> bool:
        """Whether a recurrence or an attention runs along the axis, as one op or as several."""
        return Use.STEPS in self.uses or self.uses >= {Use.SOFTMAX, Use.CONTRACTED}

    @property
    def is_independent(self) -> bool:
        """Whether every op can follow the axis, and none mixes values along it."""
        return not self.propagation.refusal and not self.uses & _MIXING


def find_main_batch(graph: Graph) -> InputAxis:
    """Return the batch axis of the main input. Raises if it has none, or if that is ambiguous."""
    return _choose_axis(graph, _require_main_input(graph, "batch")).seed


def find_batch(graph: Graph, *, is_flexible: bool = False) -> list[list[InputAxis]]:
    """Return the batch axes of the inputs, as one list for each tower, the main input's first.

    Raises if the graph has no batch, or if the batch is ambiguous. `is_flexible` says that the
    source lets leading axes vary, which settles any doubt in their favour.
    """
    lead = _require_main_input(graph, "batch")
    main = _choose_axis(graph, lead, is_flexible=is_flexible)
    towers, propagation = [[main.seed]], main.propagation
    for tensor in _find_data_inputs(graph):
        if marks := propagation.marks.get(tensor.name):
            if tensor is not lead:
                towers[0].append(InputAxis(tensor.name, marks[0].axis))
        elif joined := _join_batch(propagation, tensor, main):
            towers[0].append(joined[0])
            propagation = joined[1]
        elif other := _find_tower(graph, propagation, tensor, main):
            if other.size != main.size and not is_flexible:
                cause = f"{lead.name} and {tensor.name} have batches of different sizes"
                raise _make_ambiguity_error(cause, [main.seed, other.seed])
            towers.append([other.seed])
        elif _is_unexplained(graph, propagation, tensor, main):
            towers[0].append(InputAxis(tensor.name, 0))
    towers[0] += _find_vectors(graph, propagation, main.size)
    return towers


def find_batch_names(graph: Graph, open_axes: Mapping[str, str]) -> list[str]:
    """Return the dynamic dimensions that are the batch, the main input's first.

    `open_axes` gives the dimension that sets each dynamic 'INPUT.AXIS'. A leading one counts unless
    the ops show that it is something else, such as a sequence.
    """
    lead = _find_main_input(graph)
    towers = find_batch(graph, is_flexible=True) if lead and _has_batch(lead) else []
    found = [axis for tower in towers for axis in tower]
    leading = {
        open_axes[key]: each for each in graph.inputs if (key := f"{each.name}.0") in open_axes
    }
    others = {
        open_axes.get(f"{axis.input}.{at}")
        for axis in found
        for at in range(len(next(each.shape for each in graph.inputs if each.name == axis.input)))
    }
    names = [open_axes[str(axis)] for axis in found if str(axis) in open_axes]
    for name, tensor in leading.items():
        if name not in others and not (tensor.elements and Trial(graph, tensor, 0).is_sequence):
            names.append(name)
    return list(dict.fromkeys(names))


def find_sequence(graph: Graph) -> list[InputAxis]:
    """Return the sequence axes of the inputs, the main input's first. Raises if there is none."""
    lead = _find_main_input(graph)
    if lead and _has_batch(lead) and not _has_sequence(lead) and Trial(graph, lead, 0).is_sequence:
        return [InputAxis(lead.name, 0)]
    lead = _require_main_input(graph, "seq")
    first = Trial(graph, lead, 0)
    if first.is_sequence and not (first.size == 1 and Trial(graph, lead, 1).is_sequence):
        axis = 0
    else:
        axis = int(_choose_axis(graph, lead).seed.axis == 0)
    states = _find_recurrent_states(graph)
    alike = [
        each
        for each in _find_data_inputs(graph)
        if each.shape[:2] == lead.shape[:2] and _has_sequence(each) and each.name not in states
    ]
    return [InputAxis(name, axis) for name in dict.fromkeys(t.name for t in (lead, *alike))]


def _find_uses(propagation: Propagation, known: Collection[object] = ()) -> Iterator[Use]:
    """Yield what ops do with the marked axes of their operands, but for the `known` tensors."""
    for op in propagation.reached_ops():
        marked = {
            (at, mark.axis)
            for at, tensor in enumerate(op.inputs)
            if tensor.name not in known
            for mark in propagation.marks_at(op, at)
        }
        if any((0, axis) in marked for axis in axes.mixed_axes(op)):
            yield Use.SOFTMAX if op.kind == "softmax" else Use.REDUCED
        if _drops_axis(op):
            kept = {
                end
                for link in propagation.links.get(op.name, ())
                if link.ends[1:]
                for end in link.ends
            }
            if any(at == 0 and op.inputs[0].shape[axis] > 1 for at, axis in marked - kept):
                yield Use.INDEXED
        for link in propagation.links.get(op.name, ()):
            if (use := _USE_OF_FIELD.get((op.kind, link.field))) and marked & set(link.ends):
                yield use
            is_stack = op.kind == "matmul" and all(map(_is_stack, op.inputs[:2]))
            if is_stack and link.field in ("batch", "m") and marked & set(link.ends):
                yield Use.STACKED if link.field == "batch" else Use.ROWS


def _drops_axis(op: Op) -> bool:
    """Return whether the op drops an axis of its first operand by indexing, as `x[t]` does."""
    is_indexing = op.kind in ("slice", "gather") and bool(op.inputs and op.outputs)
    return is_indexing and len(op.outputs[0].shape) < len(op.inputs[0].shape)


def _is_stack(tensor: Tensor) -> bool:
    return len(tensor.shape) > 2 and not tensor.constant


def _choose_axis(graph: Graph, lead: Tensor, *, is_flexible: bool = False) -> Trial:
    """Return the trial of the main input's batch axis.

    Raise if that is ambiguous. The batch is axis 0, unless ops mix values along that and leave
    another axis alone.
    """
    first = Trial(graph, lead, 0)
    is_mixed = bool(first.uses & _MIXING)
    # One sequence of N steps and N items of one step have the same shape.
    is_column = _has_sequence(lead) and lead.shape[1] == 1 < first.size
    is_column &= Use.STACKED not in first.uses
    is_queries = Use.ROWS in first.uses and Use.STACKED not in first.uses
    is_doubtful = is_mixed or is_column or is_queries
    if not first.is_sequence and (Use.ITEMS in first.uses or not is_doubtful):
        return first
    others = [Trial(graph, lead, axis) for axis in _list_possible_axes(lead)[1:]]
    free = [each for each in others if not each.uses & _MIXING]
    stacked = [each for each in free if Use.STACKED in each.uses]
    if is_queries and len(stacked) == 1:
        return stacked[0]
    if not (is_mixed or is_column):
        return first
    carried = [each for each in others if Use.ITEMS in each.uses and not each.is_sequence]
    best = carried or [each for each in free if each.is_independent]
    described = f"{lead.name} {format_shape(lead.shape)}"
    if first.is_sequence:
        if len(best := best or free) == 1:
            return best[0]
        cause = f"axis 0 of {described} is a sequence, and no other is clearly the batch"
        raise _make_ambiguity_error(cause, [each.seed for each in best or (first, *others)])
    cause = f"the ops do not tell which axis of {described} is the batch"
    if Use.INDEXED in first.uses and free and not carried:
        raise _make_ambiguity_error(cause, [each.seed for each in (first, *free)])
    settled = [each for each in (first, *best) if each.size == graph.batch_size]
    if settled or not best or (is_flexible and not is_mixed):
        return (settled or [first])[0]
    if is_mixed and len(best) == 1 and (carried or first.uses & _MIXING != {Use.REDUCED}):
        return best[0]
    raise _make_ambiguity_error(cause, [each.seed for each in (first, *best)])


def _join_batch(
    propagation: Propagation, tensor: Tensor, main: Trial
) -> tuple[InputAxis, Propagation] | None:
    """Return an axis of an input that can grow with the batch, and the marks with it added."""
    for axis in _rank_axes(tensor, main):
        if tensor.shape[axis] != main.size:
            continue
        seed = InputAxis(tensor.name, axis)
        both = propagation.propagate([seed])
        is_paired = any(
            len(both.marks[key]) > max(1, len(was)) for key, was in propagation.marks.items()
        )
        uses = set(_find_uses(both, propagation.marks))
        is_apart = axis == main.seed.axis or Use.ITEMS in uses or _broadcasts(propagation, both)
        is_mixed = uses & _MIXING - main.uses
        if both.refusal == propagation.refusal and is_apart and not is_paired and not is_mixed:
            return seed, both
    return None


def _find_vectors(graph: Graph, propagation: Propagation, size: int) -> Iterator[InputAxis]:
    """Yield the inputs of one real number an item, such as a time step. A scale has no layers."""
    for tensor in (each for each in graph.inputs if each.shape == (size,) and not _has_batch(each)):
        if _has_own_layers(graph, propagation, tensor) and Trial(graph, tensor, 0).is_independent:
            yield InputAxis(tensor.name, 0)


def _broadcasts(propagation: Propagation, both: Propagation) -> bool:
    """Return whether a newly marked tensor is an operand of an op that has the batch already."""
    return any(
        any(each.name in propagation.marks for each in op.outputs)
        and any(
            each.name in both.marks and each.name not in propagation.marks for each in op.inputs
        )
        for op in propagation.reached_ops()
    )


def _find_tower(
    graph: Graph, propagation: Propagation, tensor: Tensor, main: Trial
) -> Trial | None:
    """Return the batch of an input that has its own layers and shares no axis with `main`."""
    if not _has_own_layers(graph, propagation, tensor):
        return None
    for axis in _rank_axes(tensor, main)[:2]:
        trial = Trial(graph, tensor, axis)
        if trial.is_sequence:
            continue
        shared = trial.propagation.marks.keys() & propagation.marks.keys()
        is_broadcast = any(
            {mark.axis for mark in trial.propagation.marks[key]}
            & {m.axis for m in propagation.marks[key]}
            for key in shared
        )
        reaches_input = any(each.name in shared for each in graph.inputs)
        return None if is_broadcast or reaches_input else trial
    return None


def _has_own_layers(graph: Graph, propagation: Propagation, tensor: Tensor) -> bool:
    """Return whether the input passes through a layer with weights before it meets the batch."""
    own = {tensor.name}
    for op in graph.ops:
        is_batched = any(each.name in propagation.marks for each in op.outputs)
        if not is_batched and any(each.name in own for each in op.inputs):
            if op.dims and any(each.constant for each in op.inputs):
                return True
            own.update(each.name for each in op.outputs)
    return False


def _is_unexplained(graph: Graph, propagation: Propagation, tensor: Tensor, main: Trial) -> bool:
    """Return whether an input leads with the batch's size, and nothing shows that it is shared.

    Such an input is not left behind in silence: the op that cannot follow it is refused.
    """
    if tensor.shape[0] != main.size:
        return False
    trial = Trial(graph, tensor, 0)
    is_another_axis = any(
        each.name in trial.propagation.marks and each.name in propagation.marks
        for each in graph.inputs
    )
    return not (trial.is_sequence or Use.CONTRACTED in trial.uses or is_another_axis)


def _find_data_inputs(graph: Graph) -> list[Tensor]:
    """Return the inputs but for weights, which are among them in a file that marks none."""
    weights = {each.name for op in graph.ops if op.kind == "conv" for each in op.inputs[1:]}
    for op in graph.ops:
        roles = zip(op.roles, op.inputs, strict=False)
        if op.kind == "matmul":
            weights.update(each.name for role, each in roles if role == "weight")
        elif op.kind == "gather" and "indices" in op.roles[1:] and len(op.inputs[0].shape) == 2:
            weights.add(op.inputs[0].name)
    return [each for each in graph.inputs if _has_batch(each) and each.name not in weights]


def _find_recurrent_states(graph: Graph) -> set[str]:
    """Return the tensors that a recurrence takes its initial states from."""
    states: set[str] = set()
    for op in reversed(graph.ops):
        if op.kind == "recurrent":
            states.update(each.name for each in op.inputs[1:])
        elif op.kind in ("view", "slice") and any(each.name in states for each in op.outputs):
            states.update(each.name for each in op.inputs)
    return states


def _list_possible_axes(tensor: Tensor) -> list[int]:
    """Return the axes that may be the batch.

    The last axis of real numbers holds features, and tokens have no such axis.
    """
    count = len(tensor.shape) if _is_tokens(tensor) else len(tensor.shape) - 1
    return list(range(count))


def _rank_axes(tensor: Tensor, main: Trial) -> list[int]:
    return sorted(_list_possible_axes(tensor), key=lambda axis: axis != main.seed.axis)


def _make_ambiguity_error(cause: str, choices: Sequence[InputAxis]) -> PlacesimError:
    flags = " or ".join(f"--dim {shlex.quote(f'{each}=N')}" for each in choices)
    return PlacesimError(f"{cause}. Name the axis instead, as {flags}")


def _require_main_input(graph: Graph, name: str) -> Tensor:
    """Return the main input. Raises if its rank leaves no room for the 'batch' or the 'seq'."""
    lead = _find_main_input(graph)
    if lead and (_has_batch if name == "batch" else _has_sequence)(lead):
        return lead
    op = next((each for each in graph.ops if lead in each.inputs), graph.ops[0])
    given = f"its input {format_shape(lead.shape)}" if lead else "the model"
    advice = f". Name an axis, as --dim {shlex.quote(f'{lead.name}.AXIS=N')}" if lead else ""
    raise PlacesimError(
        f"op '{op.name}' ({op.type}) cannot follow: {given} has no {name} axis{advice}"
    )


def _is_tokens(tensor: Tensor) -> bool:
    return "int" in tensor.dtype


def _has_batch(tensor: Tensor) -> bool:
    """Return whether a tensor can have a batch axis.

    An empty tensor, a scalar and a vector of real numbers cannot.
    """
    least = 1 if _is_tokens(tensor) else 2
    return tensor.elements >= least and len(tensor.shape) >= least


def _has_sequence(tensor: Tensor) -> bool:
    rank = len(tensor.shape)
    return _has_batch(tensor) and (rank == 3 or (rank == 2 and _is_tokens(tensor)))


def _find_main_input(graph: Graph) -> Tensor | None:
    """Return the input that the first large matmul or conv works on, which is no mask or weight."""
    if not graph.has_edges:
        return None
    if len(graph.inputs) < 2:
        return next(iter(graph.inputs), None)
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
