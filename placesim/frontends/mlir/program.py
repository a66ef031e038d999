"""The state that all the functions of one MLIR file share while they are read."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

from placesim.errors import PlacesimError, located
from placesim.formatting import clip
from placesim.frontends.control_flow import ControlFlow
from placesim.frontends.functions import MOST_PREFIX_CHARACTERS
from placesim.frontends.mlir.scalars import Comparison, parse_dense, read_comparison
from placesim.frontends.mlir.syntax import SYMBOL, Module, Statement
from placesim.frontends.mlir.types import TensorType, Types
from placesim.ir import Op, Tensor
from placesim.ir.builder import Builder
from placesim.ir.sizes import RunTimeSizes

_SYMBOL = re.compile(rf'{SYMBOL}|sym_name\s*=\s*("[^"]*")')
# What exporters put in front of a parameter's own name.
_PREFIX = re.compile(r"^(?:__auto\.|_params\.|__iree_flow_)")
# The views and casts of a weight that are followed back to what computed it.
_MOST_VIEWS = 8


class Program(Builder):
    """A builder that knows the file's types and globals."""

    def __init__(self, module: Module, dims: Mapping[str, int]) -> None:
        super().__init__()
        self.module, self.dims = module, dims
        self.sizes = RunTimeSizes(dims)
        self.flow = ControlFlow(self, self.sizes)
        self.inlined_sizes: dict[str, Counter[str]] = {}
        self.invariants: dict[str, tuple[list[Any], list[Any]]] = {}
        """The operands and the constant results of each statement in a loop, as it last ran."""
        self.types = Types(module.aliases)
        self.literals: list[Tensor] = []
        """Inline constants. They are the weights of a file that declares no others."""
        self.stored: list[Tensor] = []
        """What is written to state, and so outlives the run."""
        self.destinations: set[str] = set()
        """Empty tensors, which some dialects pass to an op as the place for its result."""
        self.producers: dict[str, Op] = {}
        """The ops of Tenstorrent's and XLA's dialects, by the names of their results."""
        self.mesh: tuple[int, ...] = ()
        """The rows and columns of chips that a file in one of Tenstorrent's dialects is for."""
        self._calls: Counter[str] = Counter()
        self._states: set[Tensor] = set()
        self._globals: dict[str, Tensor | None] = {}
        for statement in module.globals:
            with located(f"line {statement.line}"):
                self._declare(statement)

    def add(self, op: Op, *, once: bool = False) -> tuple[Tensor, ...]:
        """Add an op. Mark one of TTIR whose folded operands hide it from tt-mlir's patterns."""
        if op.type.startswith("ttir.") and any(map(self._is_reshaped_number, op.inputs[1:])):
            op = replace(op, attrs={**op.attrs, "has_reshaped_number": True})
        if op.type == "ttir.multiply" and any(map(self._is_computed_weight, op.inputs)):
            op = replace(op, attrs={**op.attrs, "has_computed_weight": True})
        return super().add(op, once=once)

    def prefix(self, function: str) -> str:
        """Return a new prefix for the names of one call's values, which no other call has."""
        function = clip(function, MOST_PREFIX_CHARACTERS)
        self._calls[function] += 1
        count = self._calls[function]
        return f"{function}/" if count == 1 else f"{function}#{count}/"

    def load(self, statement: Statement) -> Tensor | None:
        """Return the global that a statement names. A mutable one becomes an input of the graph."""
        symbol = _parse_symbol(statement)
        if symbol not in self._globals:
            raise PlacesimError(f"the global @{symbol} is never declared")
        tensor = self._globals[symbol]
        if tensor and not tensor.constant and tensor not in self._states:
            self._states.add(tensor)
            self.input(tensor)
        return tensor

    def find_comparison(self, condition: object) -> Comparison | None:
        """Return the comparison of two known numbers that gave a condition, if one did."""
        op = self.producers.get(condition.name) if isinstance(condition, Tensor) else None
        return read_comparison(op) if op else None

    def note(self, note: str) -> None:
        """Add a note once, however many ops give rise to it."""
        if note not in self.notes:
            self.notes.append(note)

    def _is_reshaped_number(self, tensor: Tensor) -> bool:
        source = self.masks.producers.get(tensor.name) if tensor.scalar is not None else None
        if source and source.type == "ttir.broadcast" and source.inputs:
            source = self.masks.producers.get(source.inputs[0].name)
        return source is not None and source.type == "ttir.reshape"

    def _is_computed_weight(self, tensor: Tensor) -> bool:
        source = self.masks.producers.get(tensor.name)
        for _ in range(_MOST_VIEWS):
            if source and source.kind in ("view", "cast") and source.inputs:
                source = self.masks.producers.get(source.inputs[0].name)
        return source is not None and source.kind == "elementwise"

    def _declare(self, statement: Statement) -> None:
        symbol = _parse_symbol(statement)
        if symbol in self._globals:
            raise PlacesimError(f"the global @{symbol} is declared twice")
        typed = re.search(r"\btype = (tensor<[^<>]*>)", statement.text)
        [declared] = self.types.of_results(f":{typed[1]}" if typed else statement.text, 1)
        tensor = make_tensor(_PREFIX.sub("", symbol), declared) if declared else None
        is_state = re.search(r"\b(?:is_)?mutable\b", statement.text.replace(symbol, ""))
        if tensor and not is_state:
            tensor = self.parameter(replace(tensor, value=parse_dense(statement.text, tensor)))
        self._globals[symbol] = tensor


def make_tensor(
    name: str, declared: TensorType, shape: tuple[int | None, ...] | None = None
) -> Tensor:
    """Build a tensor of a declared type, with `shape` in place of its open sizes.

    Raise if a size or the dtype is still open.
    """
    sizes = declared.shape if shape is None else shape
    if sizes is None or None in sizes or declared.dtype is None:
        raise PlacesimError(
            f"the type of {name} is left open, and cannot be worked out. Export with fixed shapes"
        )
    return Tensor(name, cast("tuple[int, ...]", sizes), declared.dtype, layout=declared.layout)


def _parse_symbol(statement: Statement) -> str:
    if not (found := _SYMBOL.search(statement.text)):
        raise PlacesimError("it names no global")
    return (found[1] or found[2]).strip('"')
