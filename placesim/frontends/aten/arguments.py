"""The arguments of a logged call, `((T([8, 3], f16), 1), {})`, read without running them."""

import ast
import warnings
from dataclasses import replace
from itertools import count
from typing import Any

from placesim.errors import PlacesimError
from placesim.frontends.aten.dtypes import DTYPE_OF
from placesim.ir import Tensor
from placesim.ir.tensor import dense_strides

_MOST_CHARACTERS = 200_000
_LARGEST = 2**64
_NUMBERS = {"inf": float("inf"), "nan": float("nan")}
_FORM = "the arguments are not of the form ((T([2, 3], f16), ...), {...})"


def parse(text: str, name: str) -> tuple[list[Any], dict[str, Any]]:
    """Return a logged call's positional and keyword arguments. Tensors are named after `name`."""
    if len(text) > _MOST_CHARACTERS:
        raise PlacesimError(f"the arguments are over the limit of {_MOST_CHARACTERS:,} characters")
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text.strip(), mode="eval").body
        match tree:
            case ast.Tuple([ast.Tuple(args) | ast.List(args), ast.Dict(keys, values)]):
                reader = _Reader(name)
                return [reader.evaluate(each) for each in args], {
                    str(reader.evaluate(key)): reader.evaluate(value)
                    for key, value in zip(keys, values, strict=True)
                }
    except PlacesimError:
        raise
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        pass
    raise PlacesimError(_FORM)


class _Reader:
    def __init__(self, name: str) -> None:
        self.names = (f"{name}:in{index}" for index in count())

    def evaluate(self, node: ast.expr | None) -> Any:
        match node:
            case ast.Constant(int(number)) if number > _LARGEST:
                raise PlacesimError("a whole number is over the limit of 2^64")
            case ast.Constant(bool() | int() | float() | str() | None as value):
                return value
            case ast.UnaryOp(ast.USub(), operand) if isinstance(
                negated := self.evaluate(operand), int | float
            ):
                return -negated
            case ast.List(items) | ast.Tuple(items):
                return [self.evaluate(item) for item in items]
            case ast.Name(word) | ast.Attribute(ast.Name("torch"), word):
                return _NUMBERS.get(word, DTYPE_OF.get(word, word))
            case ast.Call(ast.Name("T" | "ST" as maker), args, keywords):
                named = {keyword.arg: self.evaluate(keyword.value) for keyword in keywords}
                return self._make_tensor(maker, [self.evaluate(each) for each in args], named)
            case ast.Call(ast.Name("device") | ast.Attribute(ast.Name("torch"), "device")):
                return "device"
        raise PlacesimError("only tensors, numbers, strings and lists are allowed as arguments")

    def _make_tensor(self, maker: str, args: list[Any], named: dict[str | None, Any]) -> Tensor:
        given: list[Any] = [*args, None, None, None]
        shape, dtype, strides = given[:3]
        # A sparse tensor's third argument is its layout. It is counted as dense.
        strides = named.get("stride", strides) if maker == "T" else None
        dtype = named.get("dtype", dtype)
        if not (_is_sizes(shape) and isinstance(dtype, str) and _is_sizes(strides or [])):
            raise PlacesimError("a tensor needs a list of sizes and a dtype, as in T([2, 3], f16)")
        tensor = Tensor(next(self.names), tuple(shape), dtype, strides=tuple(strides or ()) or None)
        is_dense = tensor.strides and tensor.strides == dense_strides(tensor.shape)
        return replace(tensor, strides=None) if is_dense else tensor


def _is_sizes(value: Any) -> bool:
    return isinstance(value, list) and all(type(n) is int and abs(n) < 2**63 for n in value)
