"""Concrete sizes for the `?` of a model that was exported with flexible shapes.

Models compute shapes from shapes, so small integer tensors are followed by value too.
"""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from placesim.errors import MissingSizesError
from placesim.formatting import format_shape
from placesim.frontends.mil.syntax import Function, strip_types
from placesim.frontends.mil.values import Value
from placesim.frontends.spellings import canonicalise
from placesim.ir import Attribute
from placesim.ir.operators import bind_arguments, infer_shapes
from placesim.ir.shapes import BAD_ARGUMENTS, Shape, slice_ranges
from placesim.ir.sizes import check_names, offer, offer_axes

# No rule takes this for a number, so one that needs such an attribute fails.
_UNKNOWN = "?"
_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "floor_div": operator.floordiv,
    "mul": operator.mul,
    "sub": operator.sub,
}


@dataclass(frozen=True, slots=True)
class Call:
    """One statement's operator and operands, from which its open results are inferred."""

    operator: str
    operands: Mapping[str, list[Value]]

    @property
    def has_stand_in(self) -> bool:
        """Whether the shape or the contents of any operand follow from a stand-in size."""
        passed = (each for part in self.operands.values() for each in part)
        return any(each.tensor.dynamic or each.stands_in for each in passed)

    def infer_shape(self, output: int) -> Shape | None:
        """Return the shape of an output, or None where it depends on data or has no rule.

        A stand-in may be too small for the op, so what follows from one is at least 1.
        """
        try:
            sizes = infer_shapes(
                self.operator, self._list_shapes(), self._collect_attrs(), lenient=True
            )[output]
        except BAD_ARGUMENTS:
            return None
        sizes = tuple(max(size, 1) for size in sizes) if self.has_stand_in else sizes
        return sizes if sizes and all(type(n) is int and n >= 0 for n in sizes) else None

    def infer_items(self) -> tuple[int, ...] | None:
        """Return the contents of a small integer output, if shapes and constants settle them."""
        try:
            items = tuple(self._evaluate())
        except BAD_ARGUMENTS:
            return None
        return items if items and all(abs(item) < 2**63 for item in items) else None

    def _evaluate(self) -> Sequence[int]:
        if apply := _ARITHMETIC.get(self.operator):
            x, y = self._get_items("x"), self._get_items("y")
            return [apply(x[at % len(x)], y[at % len(y)]) for at in range(max(len(x), len(y)))]
        match self.operator:
            case "cast" | "expand_dims" | "identity" | "reshape" | "squeeze":
                return self._get_items("x")
            case "concat" | "stack":
                return self._get_items("values")
            case "gather":
                return [self._get_items("x")[at] for at in self._get_items("indices")]
            case "shape":
                return self.operands["x"][0].tensor.shape
            case "slice_by_index":
                args = bind_arguments(self.operator, self._list_shapes(), self._collect_attrs())
                [taken], x = slice_ranges(args).values(), self._get_items("x")
                return [x[at] for at in taken] if isinstance(taken, range) else [x[taken]]
        return ()

    def _get_items(self, role: str) -> list[int]:
        if any(value.items is None for value in self.operands[role]):
            raise LookupError(role)
        return [int(item) for value in self.operands[role] for item in value.items or ()]

    def _list_shapes(self) -> list[tuple[str, Shape]]:
        tensors = ((role, each.tensor) for role, part in self.operands.items() for each in part)
        return [(role, each.shape) for role, each in tensors if each.dtype != "object"]

    def _collect_attrs(self) -> dict[str, Attribute]:
        attrs = {
            role: _UNKNOWN if passed[0].items is None else passed[0].setting
            for role, passed in self.operands.items()
            if passed
        }
        x = self.operands.get("x")
        return canonicalise(self.operator, self.operator, attrs, len(x[0].tensor.shape) if x else 0)


def bind_input_shapes(
    function: Function, asked: Mapping[str, int]
) -> tuple[dict[str, tuple[int, ...]], list[str], list[str]]:
    """Return each input's shape, a note on each flexible one, and the names that set them.

    A size is keyed 'input.axis'. Any other name is left for the run-time sizes.
    """
    defaults = dict(
        _find_default_shapes(strip_types(function.attrs.get("FlexibleShapeInformation")))
    )
    open_axes = [
        f"{name}.{axis}"
        for declared, name in function.inputs
        for axis, size in enumerate(declared.shape)
        if size is None
    ]
    leading = [key for key in open_axes if key.endswith(".0")]
    accepted = [*open_axes, "batch"] if leading else open_axes
    dims = offer(asked, accepted)
    offer_axes(asked, {key: key for key in open_axes})
    if "batch" in dims:
        dims = dict.fromkeys(leading, dims.pop("batch")) | dims
    shapes, notes = {}, []
    for declared, name in function.inputs:
        default = dict(enumerate(defaults.get(name, ())))
        shape = []
        for axis, declared_size in enumerate(declared.shape):
            key = f"{name}.{axis}"
            size = dims.get(key, default.get(axis)) if declared_size is None else declared_size
            if size is None:
                check_names(dims, accepted, "flexible dimension")
                message = f"input '{name}' has no default shape. Give --dim {key}=N"
                raise MissingSizesError(message, [key])
            shape.append(size)
        shapes[name] = tuple(shape)
        if None in declared.shape:
            notes.append(
                _describe_input(name, shape, defaults.get(name), declared.shape.index(None))
            )
    return shapes, notes, accepted


def _describe_input(name: str, shape: list[int], default: list[int] | None, axis: int) -> str:
    start = f"Input '{name}' is flexible, and is simulated at {format_shape(shape)}"
    if shape == default:
        return f"{start}, its default. Change it with --dim {name}.{axis}=N."
    return (
        f"{start}. Away from the default shape, Core ML may leave the ANE unless the shapes "
        "are enumerated; that is not simulated."
    )


def _find_default_shapes(info: Any) -> Iterator[tuple[str, list[int]]]:
    match info:
        case ["DefaultShapes", list(pairs)]:
            for pair in pairs:
                match pair:
                    case [str(name), list(sizes)] if all(type(size) is int for size in sizes):
                        yield name, sizes
        case list():
            for part in info:
                yield from _find_default_shapes(part)
