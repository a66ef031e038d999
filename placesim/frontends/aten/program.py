"""The graph builder for exported programs, which `fx` feeds from memory and `pt2` from a file."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from placesim.errors import PlacesimError, located
from placesim.frontends.aten.calls import Call
from placesim.frontends.aten.dtypes import DTYPE_OF
from placesim.ir import Tensor
from placesim.ir.builder import CAPTURED, Builder, make_op, skipped_body

SCOPES = ("wrap_with_set_grad_enabled", "wrap_with_autocast")
"""Higher-order ops that run their subgraph once, on the arguments that follow it."""
_CONTROL_FLOW = frozenset(
    ("cond", "while_loop", "while_loop_stack_output", "map_impl", "scan", "associative_scan")
)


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
            call, name = Call.of(target, args, keywords), outputs[0].name
            if (op_type := target.rpartition(".")[2]) not in _CONTROL_FLOW:
                return self.add(call.op(name, outputs, module))
            # torch.export passes a body all that it reads, its weights included.
            operands = [(CAPTURED, each) for each in dict.fromkeys(t for _, t in call.tensors())]
            op = make_op(name, op_type, None, operands, outputs, module=module)
            self.uncounted.append(skipped_body(op))
            return self.add(op)


def is_unbacked(symbol: str) -> bool:
    """Return whether this is PyTorch's name for a size that the data decides, such as u0."""
    return symbol[:1] == "u" and symbol[1:].isdecimal()


def make_tensor(name: str, shape: Sequence[int], dtype: str, dynamic: bool = False) -> Tensor:
    """Build a tensor from its shape and PyTorch's name for its dtype."""
    if not all(type(size) is int for size in shape):
        raise PlacesimError(f"tensor '{name}' has a size that is no whole number")
    dtype = dtype.removeprefix("torch.")
    return Tensor(name, tuple(shape), DTYPE_OF.get(dtype, dtype), dynamic=dynamic)
