"""A model's local functions, and the limits on inlining them."""

from collections.abc import Iterable
from typing import Any

from placesim.errors import PlacesimError
from placesim.frontends.functions import MAX_CALL_DEPTH
from placesim.frontends.onnx.scope import domain_of, list_bodies
from placesim.ir.graph import check_count

# Calls multiply, so a file of a few hundred bytes can stand for any number of nodes.
MAX_ADDED_NODES = 100_000


class Functions:
    """A model's FunctionProtos, which are looked up by the nodes that call them."""

    def __init__(self, model: Any) -> None:
        self._functions: dict[tuple[str, str, str], Any] = {}
        for each in model.functions:
            if (
                self._functions.setdefault((domain_of(each), each.name, each.overload), each)
                is not each
            ):
                raise PlacesimError(f"function '{each.name}' is defined twice")
        self._sizes: dict[int, int] = {}
        written = sum(len(each.node) for each in (model.graph, *model.functions))
        check_count(written, "nodes")
        self._most_nodes, self._nodes = written + MAX_ADDED_NODES, 0
        if self._functions:
            self._check(self._count_inlined(model.graph.node, ()))

    def called_by(self, proto: Any) -> Any:
        """Return the function that a node calls, or None."""
        return self._functions.get((domain_of(proto), proto.op_type, proto.overload))

    def count(self, nodes: int) -> None:
        """Count nodes that are about to be read. A graph passed to a function multiplies too."""
        self._nodes += nodes
        if self._functions:
            self._check(self._nodes)

    def _check(self, nodes: int) -> None:
        if nodes > self._most_nodes:
            raise PlacesimError(
                f"inlining its functions adds more than the limit of {MAX_ADDED_NODES:,} nodes"
            )

    def _count_inlined(self, nodes: Iterable[Any], path: tuple[int, ...]) -> int:
        """Return how many nodes these come to when inlined.

        `path` has the ids of the functions that they are in.
        """
        if len(path) > MAX_CALL_DEPTH:
            raise PlacesimError(f"functions and branches nest over {MAX_CALL_DEPTH} deep")
        size = 0
        for proto in nodes:
            size += 1 + sum(
                self._count_inlined(body.node, (*path, 0)) for body in list_bodies(proto.attribute)
            )
            if function := self.called_by(proto):
                if id(function) in path:
                    raise PlacesimError(f"function '{function.name}' calls itself")
                if id(function) not in self._sizes:
                    self._sizes[id(function)] = self._count_inlined(
                        function.node, (*path, id(function))
                    )
                size += self._sizes[id(function)]
        return size
