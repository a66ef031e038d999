"""What torch.export makes, as a graph. `fx` and `pt2` feed it from memory and from a file."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from placesim.errors import PlacesimError, located
from placesim.formats.aten.calls import Call
from placesim.formats.aten.dtypes import DTYPE_OF
from placesim.graph import Tensor
from placesim.graph.builder import Builder

SCOPES = ("wrap_with_set_grad_enabled", "wrap_with_autocast")
"""Higher-order ops that run their subgraph once, on the arguments that follow it."""
_CONTROL_FLOW = ("cond", "while_loop", "map_impl", "scan", "associative_scan")


class Program(Builder):
    """A builder that takes aten calls."""

    def placeholder(self, tensor: Tensor, kind: str) -> Tensor:
        """Declare a 'user_input' or a 'parameter'. Anything else is a constant of the module."""
        if kind == "user_input":
            return self.input(tensor)
        return self.parameter(tensor) if kind == "parameter" else replace(tensor, constant=True)

    def call(
        self,
        target: str,
        args: Sequence[Any],
        keywords: Mapping[str, Any],
        outputs: Sequence[Tensor],
        module: str,
    ) -> tuple[Tensor, ...]:
        """Add a node. One that yields no tensor only checks or computes sizes, and is no op."""
        if not outputs:
            return ()
        with located(f"node '{outputs[0].name}' ({target})"):
            if target.rpartition(".")[2] in _CONTROL_FLOW:
                raise PlacesimError(
                    "branches and loops are not simulated. Export one branch, or one step"
                )
            return self.add(Call.of(target, args, keywords).op(outputs[0].name, outputs, module))


def tensor_of(name: str, shape: Sequence[int], dtype: str) -> Tensor:
    """A tensor from PyTorch's name for its dtype."""
    if not all(type(size) is int for size in shape):
        raise PlacesimError(f"tensor '{name}' has a size that is no whole number")
    dtype = dtype.removeprefix("torch.")
    return Tensor(name, tuple(shape), DTYPE_OF.get(dtype, dtype))
