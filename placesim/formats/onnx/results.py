"""A node's outputs: inferred, evaluated, declared by the file, or else stood in for."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from math import prod

from onnx import TensorProto

from placesim.errors import PlacesimError
from placesim.formats.onnx import checks, inference, values, vocabulary
from placesim.formats.onnx.evaluation import Evaluator
from placesim.formats.onnx.inference import Partial
from placesim.formats.onnx.node import Node
from placesim.formats.onnx.values import Value
from placesim.graph import Tensor

DATA_DEPENDENT = (
    "Sizes that depend on the data are stand-ins, as are the sizes that follow from them"
)
DECLARED = "Shapes that cannot be inferred are taken from the file's value_info"
GUESSED = (
    "Shapes that cannot be inferred, and that the file does not give, are taken from the op's "
    "first input, so later sizes may be wrong"
)
NOT_LOADED = (
    "Shapes depend on constants that are external or too large to evaluate, so sizes are "
    "stand-ins. Save the model with its small tensors inside the file"
)

# The most that a size can be, for ops whose data decides it.
_BOUNDS: dict[str, Callable[[Node], int]] = {
    "NonZero": lambda node: node.input(0).tensor.elements,
    "NonMaxSuppression": lambda node: node.input(1).tensor.elements,
}
_SELECTING = (*_BOUNDS, "Compress", "Unique")


def of(
    node: Node, declared: Mapping[str, Partial], evaluator: Evaluator
) -> tuple[list[Value], str | None]:
    """A value for each output that is not left out, and a warning if a shape is in doubt."""
    types, data = _worked_out(node, evaluator)
    is_open = _depends_on_data(node)
    found, doubts = [], []
    for name, inferred, array in zip(node.outputs, types, data, strict=True):
        if not name:
            continue
        stated = declared.get(name, Partial())
        merged = _merged(inferred, stated)
        element_type = merged.element_type or _first(node).element_type
        settled = stated.is_complete and merged == stated and node.key not in _SELECTING
        dynamic = is_open and not settled
        shape = _filled_in(node, merged)
        tensor = Tensor(name, shape, values.dtype_of(element_type), dynamic=dynamic)
        guessed = node.guessed or dynamic or not merged.is_complete
        found.append(Value(tensor, element_type, array, guessed))
        if not inferred.is_complete:
            doubts.append(DECLARED if merged.is_complete and not dynamic else _doubt(node, dynamic))
    if not any(value.guessed for value in found):
        checks.after_inference(node, [value.tensor for value in found])
    return found, max(doubts, key=lambda doubt: doubt != DECLARED, default=None)


def _worked_out(node: Node, evaluator: Evaluator) -> tuple[list[Partial], list[object]]:
    nothing: list[object] = [None] * len(node.outputs)
    try:
        types = inference.infer(node)
        arrays = evaluator.contents(node, types)
    except PlacesimError:
        if not node.guessed:
            raise
        return [Partial()] * len(node.outputs), nothing
    if arrays is None:
        return types, nothing
    if len(arrays) != len(types):
        raise PlacesimError("it has too many outputs")
    pairs = list(zip(types, arrays, strict=True))
    kept = [
        data if values.can_hold(data.shape, each.element_type) else None for each, data in pairs
    ]
    return [replace(each, shape=data.shape) for each, data in pairs], kept


def _depends_on_data(node: Node) -> bool:
    """Whether the sizes of the outputs can differ from run to run."""
    if all(value.tensor.constant for value in node.given):
        return False
    suspect = node.key in _SELECTING or any(value.tensor.dynamic for value in node.given)
    if not suspect and all(value.tensor.constant for value in _settings(node)):
        return False
    try:
        return not all(each.is_complete for each in inference.infer(node, certain=True))
    except PlacesimError:
        return True


def _settings(node: Node) -> list[Value]:
    pairs = zip(vocabulary.roles(node), node.inputs, strict=True)
    return [value for role, value in pairs if value and role.startswith("=")]


def _doubt(node: Node, dynamic: bool) -> str:
    if any(value.tensor.constant and value.data is None for value in _settings(node)):
        return NOT_LOADED
    return DATA_DEPENDENT if dynamic and node.key in vocabulary.OPERATOR_OF else GUESSED


def _merged(inferred: Partial, stated: Partial) -> Partial:
    """Inference comes first, since a file's shapes may be those of another batch size."""
    shape = inferred.shape
    if stated.shape is not None and (shape is None or len(shape) == len(stated.shape)):
        theirs = [None if size is None or size < 0 else size for size in stated.shape]
        pairs = zip(shape or theirs, theirs, strict=True)
        shape = tuple(other if size is None else size for size, other in pairs)
    return Partial(inferred.element_type or stated.element_type, shape)


def _filled_in(node: Node, known: Partial) -> tuple[int, ...]:
    """Unknown sizes are the first input's, or else such that there are as many elements."""
    first = _first(node)
    if known.shape is None:
        return first.shape
    if node.key in _BOUNDS:
        return tuple(_BOUNDS[node.key](node) if size is None else size for size in known.shape)
    if len(known.shape) == len(first.shape):
        pairs = zip(known.shape, first.shape, strict=True)
        return tuple(other if size is None else size for size, other in pairs)
    sizes = [1 if size is None else size for size in known.shape]
    if None in known.shape:
        sizes[known.shape.index(None)] = max(first.tensor.elements // (prod(sizes) or 1), 1)
    return tuple(sizes)


def _first(node: Node) -> Value:
    """What an output is taken to be like. A condition or a trip count says nothing of that."""
    given = [each for each in node.inputs[{"If": 1, "Loop": 2}.get(node.key, 0) :] if each]
    return given[0] if given else Value(Tensor("", (), "fp32"), TensorProto.FLOAT)
