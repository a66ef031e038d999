"""What the canonical forms need to know of an op's operands, whichever format it comes from."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import lru_cache, wraps
from math import prod
from typing import TypeVar
from weakref import WeakKeyDictionary

from placesim.ir import Op, Tensor
from placesim.ir.dtypes import is_float
from placesim.ir.rewriting import rewire
from placesim.ir.use_def import UseDef
from placesim.passes.canonical.expressions import UNKNOWN
from placesim.passes.splicing import Splice

T = TypeVar("T")
ALIASES = "broadcast cast expand_dims flatten2d identity reshape reshape_like squeeze"
"""The operators that can pass values on unchanged and in their order."""
CUTS = ("slice_by_index", "slice_by_size", "split", "split_view")
"""The operators that cut parts out of a tensor."""
_ALIASES = frozenset(ALIASES.split())
# These share an operator with the op that they cost as much as, but compute something else.
_LOOKALIKES = re.compile(
    r"expm1|minus_one|log(1p|10|2|_plus_one)|\b(glu|outer|std|std_mean|nansum|count_nonzero)\b"
    r"|nan_to_num|as_strided|Einsum"
)
_LONGEST_RUN_OF_ALIASES = 16


def cache_per_graph(compute: Callable[[UseDef], T]) -> Callable[[UseDef], T]:
    """Keep a function's result for as long as its graph lives. It must not refer to the index."""
    results = WeakKeyDictionary[UseDef, T]()

    @wraps(compute)
    def look_up(index: UseDef) -> T:
        if (found := results.get(index)) is None:
            found = results[index] = compute(index)
        return found

    return look_up


def is_plain(op: Op) -> bool:
    """Return whether an op computes just what its operator's name says."""
    is_scaled = op.operator in ("add", "sub") and op.attrs.get("alpha", 1) != 1
    return not (is_scaled or "rounding_mode" in op.attrs or _is_lookalike(op.type))


@lru_cache(maxsize=1024)
def _is_lookalike(op_type: str) -> bool:
    return bool(_LOOKALIKES.search(op_type))


def passes_values_on(op: Op) -> bool:
    """Return whether an op only reshapes, repeats or rounds the values of its first input."""
    if op.operator not in _ALIASES or not op.inputs or len(op.outputs) != 1 or not is_plain(op):
        return False
    before, after = op.inputs[0].dtype, op.outputs[0].dtype
    return before == after or (op.operator == "cast" and is_float(before) and is_float(after))


def is_alias(op: Op) -> bool:
    """Return whether an op's result is its first input in another shape or float type."""
    return passes_values_on(op) and op.inputs[0].elements == op.outputs[0].elements


def list_aliases(
    index: UseDef, tensor: Tensor, through: Callable[[Op], bool] = is_alias
) -> list[Tensor]:
    """Return a tensor, and then in turn each tensor that the last is a view or a cast of."""
    aliases = [tensor]
    while (op := index.producer(aliases[-1])) and through(op):
        aliases.append(op.inputs[0])
        if len(aliases) > _LONGEST_RUN_OF_ALIASES:
            break
    return aliases


def get_operand(op: Op, role: str, place: int) -> Tensor | float | None:
    """Return the tensor or the plain number that has a role, or a place if the op has no roles."""
    if role in op.roles:
        return op.inputs[op.roles.index(role)]
    if not op.roles and place < len(op.inputs):
        return op.inputs[place]
    return op.scalar(role)


def get_pair(op: Op) -> Sequence[Tensor | float]:
    """Return the operands of a binary op in order. Older plans lack those that are numbers."""
    if len(op.inputs) > 1 and not ("x" in op.roles and "y" in op.roles and len(op.inputs) == 2):
        return op.inputs
    pair = get_operand(op, "x", 0), get_operand(op, "y", 1)
    return [UNKNOWN if each is None else each for each in pair]


def count_held(tensor: Tensor) -> int:
    """Return how many values a tensor has that are not repeats made by broadcasting."""
    return prod(tensor.held_shape)


def find_varying_axes(operand: Tensor, rank: int) -> tuple[int, ...]:
    """Return the axes of a result of some rank along which a broadcast operand's values differ."""
    held = operand.held_shape
    return tuple(axis for axis, size in enumerate(held, rank - len(held)) if size > 1)


def find_channel_axis(batch_norm: Op) -> int | None:
    """Return the axis that a batch norm scales, or None unless its statistics are constants."""
    x, *parameters = batch_norm.inputs
    axis = batch_norm.attrs.get("feature_index", batch_norm.attrs.get("axis", 1))
    is_frozen = (
        {"mean", "variance"}.issubset(batch_norm.roles)
        and all(each.constant for each in parameters)
        and not batch_norm.attrs.get("training_mode")
    )
    return axis % len(x.shape) if is_frozen and isinstance(axis, int) and x.shape else None


def is_read_outside(index: UseDef, tensor: Tensor, positions: Sequence[int] = ()) -> bool:
    """Return whether the model returns a result, or an op other than those given reads it."""
    readers = index.readers[tensor.name]
    return tensor.name in index.returned or any(at not in positions for at in readers)


def start_splice(index: UseDef, positions: Sequence[int], main: int | None = None) -> Splice | None:
    """Return a splice that writes only the first result of its root, unless the others are read."""
    splice = Splice(index, positions, main)
    root = splice.root
    if any(is_read_outside(index, each) for each in root.outputs[1:]):
        return None
    splice.root = rewire(root, root.inputs, root.outputs[:1])
    return splice
