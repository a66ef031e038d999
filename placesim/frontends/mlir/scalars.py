"""The statements that compute no tensor: constants, lists and arithmetic on sizes."""

import operator
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from placesim.ir import Op
from placesim.ir.tensor import MAX_RANK
from placesim.names import by_name

_LITERAL = re.compile(r'(?:value\s*=\s*|^\s*)("[^"]*"|true\b|false\b|-?\d[\w.+-]*)')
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
_ARITH_OF = {
    "add": "arith.addi",
    "sub": "arith.subi",
    "mul": "arith.muli",
    "real_div": "arith.divsi",
}
_LARGEST = 2**63


@lru_cache(maxsize=4096)
def literal(text: str) -> Any:
    """The value of a constant that is no tensor, from the text after its op's name."""
    if not (found := _LITERAL.search(text)):
        return None
    word = found[1]
    if word in ("true", "false"):
        return word == "true"
    for kind in (int, float):
        with suppress(ValueError):
            return kind(word)
    # MLIR writes infinity and NaN as their bits.
    return float("inf") if word.startswith("0x") else word.strip('"')


def computed(op: str, operands: Sequence[Any]) -> Any:
    """The value of a statement, or None where only a run could tell."""
    with suppress(ArithmeticError, AttributeError, LookupError, TypeError):
        if op in _RULE_OF:
            return _RULE_OF[op](*operands)
        if op in _INTEGER_RULE_OF and all(type(each) is int for each in operands):
            value = _INTEGER_RULE_OF[op](*operands)
            return value if abs(value) <= _LARGEST else None
    return None


def numbers(op: Op, known: Mapping[str, tuple[int, ...]]) -> tuple[int, ...] | None:
    """The values of an op's result, if it only joins or combines known short integer tensors."""
    if not op.inputs or not all(each.name in known for each in op.inputs):
        return None
    operands = [known[each.name] for each in op.inputs]
    if op.operator in ("broadcast", "cast", "concat", "reshape"):
        values = [value for operand in operands for value in operand]
    else:
        arith = _ARITH_OF.get(op.operator, "")
        values = [computed(arith, column) for column in zip(*operands, strict=False)]
    return tuple(values) if None not in values and len(values) <= MAX_RANK else None
