"""A model's local functions, and the limits on inlining them."""

from collections.abc import Iterable
from typing import Any

from placesim.errors import PlacesimError
from placesim.formats.onnx.scope import bodies, domain_of

MAX_DEPTH = 50
# Calls multiply, so a file of a few hundred bytes can stand for any number of nodes.
MAX_ADDED_NODES = 100_000


class Functions:
    """FunctionProtos by the nodes that call them."""

    def __init__(self, model: Any) -> None:
        self._functions = {(domain_of(f), f.name, f.overload): f for f in model.functions}
        self._sizes: dict[int, int] = {}
        if self._functions:
            written = sum(len(each.node) for each in (model.graph, *model.functions))
            if self._size(model.graph.node, 0) > written + MAX_ADDED_NODES:
                raise PlacesimError(
                    f"inlining its functions adds more than the limit of {MAX_ADDED_NODES:,} nodes"
                )

    def called_by(self, proto: Any) -> Any:
        """The function that a node calls, or None."""
        return self._functions.get((domain_of(proto), proto.op_type, proto.overload))

    def _size(self, nodes: Iterable[Any], depth: int) -> int:
        """How many nodes these come to when inlined."""
        if depth > MAX_DEPTH:
            raise PlacesimError(f"its functions call themselves, or nest over {MAX_DEPTH} deep")
        size = 0
        for proto in nodes:
            size += 1 + sum(self._size(body.node, depth + 1) for body in bodies(proto.attribute))
            if function := self.called_by(proto):
                if id(function) not in self._sizes:
                    self._sizes[id(function)] = self._size(function.node, depth + 1)
                size += self._sizes[id(function)]
        return size
