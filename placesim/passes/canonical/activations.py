"""GELU, SiLU, hard swish, hard sigmoid and ReLU, and the gate of a gated MLP."""

from __future__ import annotations

import math

from placesim.ir import Attribute, Op, Tensor
from placesim.ir.use_def import UseDef
from placesim.passes.canonical import operands
from placesim.passes.canonical.evaluation import X
from placesim.passes.canonical.expressions import UNKNOWN, Expression, call
from placesim.passes.canonical.formulas import Build, Formula, Spelling, rewrite_formulas
from placesim.passes.fusion import activation_inputs, is_unary
from placesim.passes.splicing import Splice, rewrite_at


def _become(operator: str, **attrs: Attribute) -> Build:
    """Return a function that replaces a spelling by one op."""

    def build(index: UseDef, spelling: Spelling) -> Splice | None:
        is_spelt_out = sum(not operands.is_alias(index.ops[at]) for at in spelling.positions) > 1
        if splice := operands.start_splice(index, spelling.positions) if is_spelt_out else None:
            splice.add(operator, {"x": spelling.x}, attrs, dtype=splice.root.outputs[0].dtype)
        return splice

    return build


def _clip(value: Expression, low: float, high: float) -> Expression:
    return call("minimum", call("maximum", value, low), high)


def _approximate_erf(value: Expression, odd_terms: int, even_terms: int) -> list[Expression]:
    """Return the rational function that XLA and StableHLO expand erf to, clipped and not."""
    value = _clip(value, UNKNOWN, UNKNOWN)
    odd = sum((UNKNOWN * value ** (2 * n + 1) for n in range(1, odd_terms)), UNKNOWN * value)
    even = sum((UNKNOWN * value ** (2 * n) for n in range(2, even_terms)), UNKNOWN * value**2)
    ratio = odd / (even + UNKNOWN)
    return [ratio, _clip(ratio, -1, 1)]


def _list_sigmoids(value: Expression) -> list[Expression]:
    return [call("sigmoid", value), value**0 / (1 + call("exp", -value))]


_SCALED = X / math.sqrt(2)
_ERFS = [*_approximate_erf(_SCALED, 7, 5), *_approximate_erf(_SCALED, 5, 7)]
_TANH = call("tanh", math.sqrt(2 / math.pi) * (X + 0.044715 * X**3))

_GELU = Formula("erf", 0.5 * X * (1 + call("erf", _SCALED)), reach=2)
_GELU_BY_ERFC = Formula("transcendental", 0.5 * X * call("erfc", -_SCALED), reach=2)
_GELU_BY_RATIO = Formula("clip", *(0.5 * X * (1 + erf) for erf in _ERFS), reach=1)
_GELU_BY_TANH = Formula("tanh", 0.5 * X * (1 + _TANH), reach=6, exponent=3)
_GELU_BY_SIGMOID = Formula("exp sigmoid", *(X * s for s in _list_sigmoids(1.702 * X)), reach=2)
_SILU = Formula("exp sigmoid", *(X * sigmoid for sigmoid in _list_sigmoids(X)), reach=1)

_HARD_SIGMOIDS = (
    _clip(X + 3, 0, 6) / 6,
    call("maximum", call("minimum", X + 3, 6), 0) / 6,
    _clip(X / 6 + 0.5, 0, 1),
    call("maximum", call("minimum", X / 6 + 0.5, 1), 0),
    _clip(X, -3, 3) / 6 + 0.5,
)
_CLIPS = "clip minimum relu6 sigmoid_hard"
# coremltools zeroes what lies below -3 first, which does not change the result.
_KEPT = call("thresholded_relu", X, -3)
_HARD_SWISHES = (
    Formula("thresholded_relu", _KEPT * _clip(_KEPT / 6 + 0.5, 0, 1), reach=0),
    *(Formula(_CLIPS, X * each, reach=3) for each in _HARD_SIGMOIDS),
)


def _match_gate(index: UseDef, at: int) -> Splice | None:
    """Match the product of an activation and another tensor of its shape."""
    product = index.ops[at]
    if len(product.inputs) != 2 or product.inputs[0].constant or product.inputs[1].constant:
        return None
    for gate, y in (product.inputs, product.inputs[::-1]):
        aliases = operands.list_aliases(index, gate)
        activation = index.producer(aliases[-1])
        if not activation or activation.operator not in _GATES or len(activation.inputs) != 1:
            continue
        x, result = activation.inputs[0], product.outputs[0]
        if y in aliases or y == x or any(index.sole_reader(each) is None for each in aliases):
            continue
        if not (x.elements == operands.count_held(y) == result.elements and y.shape == gate.shape):
            continue
        positions = [at, *(index.producers[each.name] for each in aliases)]
        attrs = {"activation": activation.operator, **_get_mode(activation)}
        if halves := _find_halves(index, x, y):
            whole, axis, cuts = halves
            splice = Splice(index, [*positions, *cuts], main=positions[-1])
            attrs["axis"] = axis
            splice.add("gated_activation", {"x": whole}, attrs, shape=x.shape, dtype=result.dtype)
            return splice
        if activation.operator in ("gelu", "silu"):
            splice = Splice(index, positions)
            given = {"x": splice.reshape(x, y.shape), "y": y}
            splice.add("gated_activation", given, attrs, dtype=result.dtype)
            return splice
    return None


# A ReLU or a sigmoid gates much else, such as an LSTM, so it counts only on half of a projection.
_GATES = frozenset(("gelu", "relu", "sigmoid", "silu"))


def _get_mode(activation: Op) -> dict[str, Attribute]:
    return {"mode": activation.attrs.get("mode", "EXACT")} if activation.operator == "gelu" else {}


def _find_halves(index: UseDef, x: Tensor, y: Tensor) -> tuple[Tensor, int, list[int]] | None:
    """Return the tensor that two others are the halves of, the axis, and the ops that cut it."""
    cuts = [index.producers.get(each.name) for each in (x, y)]
    positions = [at for at in cuts if at is not None and index.ops[at].operator in operands.CUTS]
    if len(positions) < 2 or x.shape != y.shape or None in map(index.sole_reader, (x, y)):
        return None
    first, second = (index.ops[at] for at in positions)
    whole = first.inputs[0]
    if whole != second.inputs[0] or len(whole.shape) != len(x.shape):
        return None
    if whole.elements != 2 * x.elements or (first is not second and first.attrs == second.attrs):
        return None
    axes = [axis for axis, size in enumerate(whole.shape) if size != x.shape[axis]]
    if len(axes) != 1:
        return None
    return whole, -1 if axes[0] == len(x.shape) - 1 else axes[0], positions


def _name_relu(index: UseDef, at: int) -> Splice | None:
    """Match a ReLU or a ReLU6 that is written as a bound or two on a tensor."""
    op, positions = index.ops[at], [at]
    if not is_unary(op):
        return None
    [x], bounds = activation_inputs(op), _read_bounds(op)
    inner = index.producer(x)
    if bounds == (None, 6) and inner and is_unary(inner) and index.sole_reader(x) is not None:
        positions.append(index.producers[x.name])
        [x], bounds = activation_inputs(inner), (_read_bounds(inner)[0], 6)
        if _read_bounds(inner)[1] is not None:
            return None
    if bounds not in ((0, None), (0, 6)):
        return None
    splice = Splice(index, positions)
    splice.add("relu6" if bounds[1] else "relu", {"x": x})
    return splice


def _read_bounds(op: Op) -> tuple[float | None, float | None]:
    """Return the least and the greatest number that an op lets through, where it has them."""
    if op.operator == "clip":
        return op.scalar("alpha"), op.scalar("beta")
    number = op.scalar("x" if op.inputs[0].constant else "y")
    limits = {"relu": (0, None), "maximum": (number, None), "minimum": (None, number)}
    return limits.get(op.operator, (None, None))


_EXACT = _become("gelu", mode="EXACT")
REWRITES = (
    rewrite_formulas("gelu", (_GELU, _EXACT), (_GELU_BY_ERFC, _EXACT), (_GELU_BY_RATIO, _EXACT)),
    rewrite_formulas(
        "gelu_tanh",
        (_GELU_BY_TANH, _become("gelu", mode="TANH_APPROXIMATION")),
        (_GELU_BY_SIGMOID, _become("gelu", mode="SIGMOID_APPROXIMATION")),
    ),
    rewrite_formulas("silu", (_SILU, _become("silu"))),
    rewrite_formulas(
        "hard_swish",
        *((each, _become("hardswish")) for each in _HARD_SWISHES),
        *(
            (Formula(_CLIPS, each, reach=3), _become("sigmoid_hard", alpha=1 / 6, beta=0.5))
            for each in _HARD_SIGMOIDS
        ),
    ),
    rewrite_at("relu", "clip maximum minimum", _name_relu),
    rewrite_at("gated_mlp", "mul", _match_gate),
)
