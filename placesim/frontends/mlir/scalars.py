"""The statements that compute no tensor: constants, lists and arithmetic on sizes."""

import operator
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from placesim.ir import Tensor
from placesim.ir.dtypes import DTYPES, is_float, unpack_elements
from placesim.ir.tensor import Number, pack_value
from placesim.names import by_name

_LITERAL = re.compile(r'(?:value\s*=\s*|^\s*)("[^"]*"|true\b|false\b|-?\d[\w.+-]*)')
_DENSE = re.compile(r"dense<([^<>]*)>")
_RAW = re.compile(r'"0x((?:[0-9A-Fa-f]{2})*)"')
_ELEMENT = re.compile(r"[^\s,\[\]]+")
_RULES: dict[str, Callable[..., Any]] = {
    "torch.aten.add.int arith.addi": operator.add,
    "torch.aten.sub.int arith.subi": operator.sub,
    "torch.aten.mul.int arith.muli": operator.mul,
    "torch.aten.floordiv.int arith.divsi arith.divui": operator.floordiv,
    "torch.aten.remainder.int arith.remsi arith.remui": operator.mod,
    "torch.aten.neg.int": operator.neg,
    "torch.aten.Int.Scalar torch_c.from_i64 torch_c.to_i64 arith.index_cast": int,
}
_INTEGER_RULE_OF = by_name(_RULES)
_RULE_OF: dict[str, Callable[..., Any]] = {
    "torch.aten.size.int": lambda tensor, axis: tensor.shape[axis],
    "torch.aten.sym_size.int": lambda tensor, axis: tensor.shape[axis],
    "tensor.dim": lambda tensor, axis: tensor.shape[axis],
    "torch.aten.size": lambda tensor: list(tensor.shape),
    "torch.aten.numel": lambda tensor: tensor.elements,
    "torch.aten.dim": lambda tensor: len(tensor.shape),
    "torch.aten.len.t": len,
    "torch.aten.__getitem__.t": operator.getitem,
    "torch.derefine": lambda value: value,
}
_LARGEST = 2**63


@lru_cache(maxsize=4096)
def parse_literal(text: str) -> Any:
    """Return the value of a constant that is no tensor, from the text after its op's name."""
    if not (found := _LITERAL.search(text)):
        return None
    word = found[1]
    if word in ("true", "false"):
        return word == "true"
    for kind in (int, float):
        with suppress(ValueError):
            return kind(word)
    return parse_number(word, "fp64") if word.startswith("0x") else word.strip('"')


def evaluate(op: str, operands: Sequence[Any]) -> Any:
    """Return the value of a scalar statement, or None where only a run could tell."""
    with suppress(ArithmeticError, AttributeError, LookupError, TypeError):
        if op in _RULE_OF:
            return _RULE_OF[op](*operands)
        if op in _INTEGER_RULE_OF and all(type(each) is int for each in operands):
            value = _INTEGER_RULE_OF[op](*operands)
            return value if abs(value) <= _LARGEST else None
    return None


def parse_number(word: str, dtype: str) -> Number | None:
    """Return the value of one element as MLIR prints it. A float in hexadecimal is its bits."""
    if word in ("true", "false"):
        return int(word == "true")
    with suppress(OverflowError, ValueError):
        if word.startswith("0x") and is_float(dtype):
            bits = int(word, 16).to_bytes(DTYPES[dtype].size_bytes(1), "little")
            return next(iter(unpack_elements(bits, dtype)), None)
        return float(word) if is_float(dtype) else int(word, 0)
    return None


def parse_dense(text: str, tensor: Tensor) -> tuple[Number, ...] | None:
    """Return `Tensor.value` for the `dense<...>` literal in a statement's text."""
    if not (found := _DENSE.search(text)):
        return None
    if raw := _RAW.fullmatch(found[1]):
        numbers: Sequence[Any] = unpack_elements(bytes.fromhex(raw[1]), tensor.dtype)
    else:
        numbers = [parse_number(word, tensor.dtype) for word in _ELEMENT.findall(found[1])]
    return None if None in numbers else pack_value(numbers, tensor.elements, tensor.dtype)
