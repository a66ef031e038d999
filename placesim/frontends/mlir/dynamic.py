"""Sizes for the `?` in a function's types: from `--dim`, the file's bindings, or its operands."""

import re
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

from placesim.errors import MissingSizesError
from placesim.frontends import arithmetic
from placesim.frontends.aten.program import is_unbacked
from placesim.frontends.mlir.functions import Argument
from placesim.frontends.mlir.syntax import QUOTED, Function, Module
from placesim.ir import Tensor
from placesim.ir.operators import KIND_OF
from placesim.ir.shapes import Shape, broadcast
from placesim.ir.sizes import RunTimeSizes, check_names, offer, offer_axes

Open = tuple[int | None, ...]

_NAME = re.compile(r"\b[A-Za-z_]\w*\b(?!\()")
_MAP = re.compile(r"\[([\w\s,]*)\]\s*->\s*\(([^<>]*)\)\s*>")
_RANGE = re.compile(r"min_val = (-?\d{1,19}).{0,40}max_val = (\d{1,19})")
_RETYPING = ("torch.copy.to_vtensor", "torch_c.from_builtin_tensor")
_KEEPING_ELEMENTS = ("reshape", "transpose", "expand_dims", "squeeze", "concat")
_POINTWISE = ("elementwise", "activation", "transcendental", "cast")
# These may change any size. A dynamic batch is taken to pass through them.
_RESIZING = ("conv", "pool", "resize", "copy", "slice")


class Bindings:
    """The shapes that one function's torch.bind_symbolic_shape statements give its values."""

    def __init__(self, module: Module, function: Function, dims: Mapping[str, int]) -> None:
        self.dims = dims
        self._unbacked: dict[str, int] = {}
        self.ranges: dict[str, range] = {}
        self._bound: dict[str, tuple[list[str], str]] = {}
        expressions: dict[str, str] = {}
        retyped: dict[str, str] = {}
        for each in function.statements:
            if each.op == "torch.symbolic_int" and (quoted := QUOTED.search(each.text)):
                expressions.update(dict.fromkeys(each.results, quoted[1]))
                if limits := _RANGE.search(each.text):
                    self.ranges[quoted[1]] = range(int(limits[1]), int(limits[2]) + 1)
            elif each.op in _RETYPING:
                retyped.update(zip(each.results, each.operands, strict=False))
            elif each.op == "torch.bind_symbolic_shape" and each.operands:
                value, *symbols = each.operands
                alias = re.search(r"#\w+(?=\s*[:}])", each.text)
                text = module.aliases.get(alias[0], each.text) if alias else each.text
                binding = ([expressions.get(symbol, "unknown") for symbol in symbols], text)
                self._bound[value] = self._bound[retyped.get(value, value)] = binding

    def symbols(self, value: str) -> list[str]:
        """Return the symbols in which a value's shape is written."""
        expressions = self._bound[value][0] if value in self._bound else []
        return [name for expression in expressions for name in _NAME.findall(expression)]

    def fill_unbacked(self, value: str, sizes: RunTimeSizes, place: str) -> bool:
        """Give a size to a value's symbols that data decides. Return whether any stands in."""
        unbacked = list(filter(is_unbacked, self.symbols(value)))
        for name in unbacked:
            limits = self.ranges.get(name) or range(2**63)
            self._unbacked[name] = sizes.symbol(name, place, limits[0], limits[-1])
        return any(sizes.given(name) is None for name in unbacked)

    def shape(self, value: str) -> Shape | None:
        """Return a value's shape if the file binds it and its symbols have sizes, or else None."""
        dims = {**self.dims, **self._unbacked}
        if value not in self._bound or set(self.symbols(value)) - dims.keys():
            return None
        expressions, text = self._bound[value]
        if not (found := _MAP.search(text)):
            return None
        sizes = arithmetic.evaluate(",".join(expressions), dims)
        names = (name.strip() for name in found[1].split(","))
        return tuple(arithmetic.evaluate(found[2], dict(zip(names, sizes, strict=False))))

    def input_shape(self, argument: Argument, declared: Open) -> Open:
        """Return an input's shape, with None for each size that is not bound."""
        return self.shape(argument.value) or tuple(
            self.dims.get(self._name_axis(argument, axis)) if size is None else size
            for axis, size in enumerate(declared)
        )

    def offer_axes(self, argument: Argument, name: str, declared: Open) -> None:
        """Offer the open axes of the input of this name, unless symbols give their sizes."""
        if not self.symbols(argument.value):
            axes = (axis for axis, size in enumerate(declared) if size is None)
            offer_axes(self.dims, {f"{name}.{at}": f"{argument.value[1:]}.{at}" for at in axes})

    def check(self, arguments: Sequence[Argument], known: set[str]) -> tuple[list[str], list[str]]:
        """Raise for an unbound dimension. Return those in use, and all that can be set."""
        needed: dict[str, None] = {}
        leading = []
        for argument in arguments:
            declared = (argument.type and argument.type.shape) or ()
            keys = [
                self._name_axis(argument, at) for at, size in enumerate(declared) if size is None
            ]
            needed |= dict.fromkeys(keys and (self.symbols(argument.value) or keys))
            is_open = declared[:1] == (None,) and f"{argument.value[1:]}.0" not in self.dims
            if is_open and not self.symbols(argument.value):
                leading.append("batch")
        accepted = list(dict.fromkeys((*needed, *leading, *sorted(known))))
        if unbound := [name for name in needed if name not in self.dims]:
            check_names(offer(self.dims, accepted), accepted, "dynamic dimension")
            raise MissingSizesError(
                f"no size for the dynamic dimension{'s' if len(unbound) > 1 else ''} "
                f"{', '.join(map(self._describe_symbol, unbound))}. "
                f"Give {' '.join(f'--dim {name}=N' for name in unbound)}",
                unbound,
            )
        return list(needed), accepted

    def _name_axis(self, argument: Argument, axis: int) -> str:
        key = f"{argument.value[1:]}.{axis}"
        return "batch" if axis == 0 and "batch" in self.dims and key not in self.dims else key

    def _describe_symbol(self, name: str) -> str:
        limits = self.ranges.get(name)
        return f"{name} ({limits[0]} to {limits[-1]})" if limits and limits.stop < 2**62 else name


def collect_symbols(module: Module) -> set[str]:
    """Return the symbols of every function, so that one set of `--dim` flags serves them all."""
    statements = (each for function in module.functions.values() for each in function.statements)
    quoted = (QUOTED.search(each.text) for each in statements if each.op == "torch.symbolic_int")
    return {name for found in quoted if found for name in _NAME.findall(found[1])}


def find_stated_shape(declared: Open, op: str, operands: Sequence[Any]) -> Shape | None:
    """Return the shape that is passed to one of StableHLO's dynamic ops, or None.

    An operand whose value is not known is None.
    """
    lists = [
        each
        for each in operands
        if isinstance(each, list | tuple)
        and len(each) == len(declared)
        and all(type(size) is int for size in each)
    ]
    if op.endswith("real_dynamic_slice") and len(lists) == 3:
        axes = zip(*lists, strict=True)
        return tuple(-((start - stop) // max(step, 1)) for start, stop, step in axes)
    takes_shape = op.endswith(("reshape", "broadcast_in_dim", "iota"))
    return tuple(lists[-1]) if takes_shape and lists else None


def follow(
    declared: Open, operator: str | None, operands: Sequence[Tensor], open_sizes: set[int]
) -> Shape | None:
    """Return a result's shape where its operands leave no doubt, or else None.

    `open_sizes` are the sizes that stand for `?` in the operands' types.
    """
    kind = KIND_OF.get(operator or "")
    alike = [each.shape for each in operands if len(each.shape) == len(declared)]
    if kind in _POINTWISE and alike:
        return broadcast(*alike, lenient=True)
    fixed = prod(size for size in declared if size is not None)
    if operator in _KEEPING_ELEMENTS and declared.count(None) == 1 and fixed:
        fill = (
            sum(each.elements for each in operands[: None if operator == "concat" else 1]) // fixed
        )
    elif len(open_sizes) == 1 and not (kind in _RESIZING and None in declared[1:]):
        [fill] = open_sizes
    else:
        return None
    return tuple(fill if size is None else size for size in declared)
