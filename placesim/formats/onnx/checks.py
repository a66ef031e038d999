"""Faults in a node that onnx's shape inference lets through, or does not survive."""

import re
from collections.abc import Sequence

from placesim import words
from placesim.errors import PlacesimError
from placesim.formats.onnx import vocabulary
from placesim.formats.onnx.node import Node
from placesim.graph import Tensor
from placesim.graph.tensor import MAX_RANK

# Inference divides by these, in native code.
_POSITIVE = ("blocksize", "dilations", "group", "kernel_shape", "num_outputs", "strides")
_MAX_SETTING = 2**31
_TERM = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"


def before_inference(node: Node) -> None:
    """Refuse what could crash native code or make it allocate without bound."""
    if node.key not in vocabulary.OPERATOR_OF:
        return
    settings = node.settings
    for name in _POSITIVE:
        found = settings.get(name, ())
        for size in found if isinstance(found, tuple) else (found,):
            if not isinstance(size, int) or not 0 < size < _MAX_SETTING:
                raise PlacesimError(f"its '{name}' cannot be {size}")
    for role, value in zip(vocabulary.roles(node), node.inputs, strict=True):
        if value and role in ("=shape", "=axes") and max(value.shape, default=0) > MAX_RANK:
            raise PlacesimError(f"its '{role[1:]}' has more than the limit of {MAX_RANK} axes")
    if node.key == "Einsum":
        _equation(str(settings.get("equation")))


def after_inference(node: Node, outputs: Sequence[Tensor]) -> None:
    """Refuse shapes that cannot run."""
    if node.key == "Reshape" and node.input(0).tensor.elements != outputs[0].elements:
        before, after = words.shape(node.input(0).shape), words.shape(outputs[0].shape)
        raise PlacesimError(f"{before} cannot be reshaped to {after}")
    if node.op_type == "Gemm" and not node.domain:
        x, y = node.input(0, 1).shape, node.input(1, 2).shape
        inner = x[-2:][0] if node.integer("transA", 0) else x[-1]
        if inner != y[-1 if node.integer("transB", 0) else -2]:
            raise PlacesimError(f"{words.shape(x)} cannot be multiplied by {words.shape(y)}")


def _equation(equation: str) -> None:
    given, _, result = equation.replace(" ", "").partition("->")
    for term in (*given.split(","), result):
        if len(term) > MAX_RANK + len("...") or not re.fullmatch(_TERM, term):
            raise PlacesimError(f"'{equation[:80]}' is not an einsum equation")
