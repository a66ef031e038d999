"""StableHLO, with MHLO and CHLO, which name their ops alike."""

import re
from collections.abc import Mapping, Sequence

from placesim.errors import PlacesimError
from placesim.frontends.mlir import attributes, fused_calls, tenstorrent
from placesim.frontends.mlir.attributes import integers
from placesim.frontends.mlir.dialect import (
    Node,
    describe_general_conv,
    get_first,
    infer_dot_dims,
    make_dot_equation,
    read_axis_orders,
)
from placesim.frontends.mlir.syntax import SYMBOL, Statement
from placesim.frontends.spellings import canonicalise
from placesim.ir import Attribute
from placesim.ir.operators import infer_shapes, vocabulary
from placesim.ir.shapes import BAD_ARGUMENTS, Shape

OPERATOR_OF = vocabulary(
    {
        "conv": "convolution dynamic_conv",
        "matmul": "dot dot_general",
        "add": "broadcast_add",
        "sub": "broadcast_subtract subtract",
        "mul": "broadcast_multiply multiply",
        "real_div": "broadcast_divide divide",
        "maximum": "broadcast_maximum",
        "minimum": "broadcast_minimum",
        "mod": "remainder",
        "neg": "negate",
        "round": "reduce_precision round_nearest_afz round_nearest_even",
        "equal": "broadcast_compare compare",
        "logical_and": "and",
        "logical_or": "or",
        "logical_xor": "xor",
        "logical_not": "not",
        "bitwise": """count_leading_zeros popcnt shift_left shift_right_arithmetic
            shift_right_logical""",
        "elementwise": "complex imag map next_after real",
        "clip": "clamp",
        "sigmoid": "logistic",
        "exp": "exponential exponential_minus_one",
        "log": "log_plus_one",
        "pow": "broadcast_power cbrt power",
        "sin": "sine",
        "cos": "cosine",
        "transcendental": "acosh asinh atan2 digamma erf_inv erfc lgamma",
        "batch_norm": "batch_norm_inference",
        "batch_norm_backward": "batch_norm_grad",
        "reduce_sum": "reduce",
        "avg_pool": "reduce_window",
        "pool_backward": "select_and_scatter",
        "argsort": "sort",
        "topk": "top_k",
        "cast": "convert",
        "quantize": "uniform_quantize",
        "dequantize": "uniform_dequantize",
        "gather": "dynamic_gather torch_index_select",
        "cache_update": "dynamic_update_slice",
        "slice_by_index": "dynamic_slice real_dynamic_slice slice",
        "concat": "concatenate",
        "pad": "dynamic_pad",
        "reshape": "bitcast_convert dynamic_reshape",
        "broadcast": "broadcast_in_dim dynamic_broadcast_in_dim",
        "fill": "constant_like partition_id replica_id",
        "range_1d": "dynamic_iota iota",
        "random_uniform": "rng rng_bit_generator",
        "send": "collective_broadcast collective_permute",
    },
    same="""abs acos add all_gather all_reduce all_to_all asin atan atanh batch_norm_training
        broadcast ceil copy cosh einsum erf fft floor gather is_finite log maximum minimum pad
        reduce_scatter reshape reverse rsqrt scatter select sign sinh sqrt square tan tanh
        transpose""",
)
_COMPARISONS = {
    "NE": "not_equal",
    "GE": "greater_equal",
    "GT": "greater",
    "LE": "less_equal",
    "LT": "less",
}
_COMPARISON = re.compile(rf"\b({'|'.join(_COMPARISONS)})\b")
_REDUCERS = {
    "maximum": "reduce_max",
    "or": "reduce_max",
    "minimum": "reduce_min",
    "and": "reduce_min",
    "multiply": "reduce_prod",
    "compare": "reduce_argmax",
}
_REDUCER = re.compile(r"hlo\.([a-z]+)\b")
_AXES = r"\[([\w\s,]+)\]"
_CONV_LAYOUT = re.compile(rf"{_AXES}\s*x\s*{_AXES}\s*->\s*{_AXES}")
_RANGE = re.compile(r"(\d{1,18}):(\d{1,18})(?::(\d{1,18}))?(?=\s*[,\]])")
_REPLICA_GROUPS = re.compile(r"replica_groups = dense<[^<>]*> : tensor<\d+x(\d{1,9})x")
_ANNOTATIONS = (
    *("Sharding", "SPMDFullToShardShape", "SPMDShardToFullShape", "tt.mark_argument"),
    *("tt.sharding_constraint", "tt.weight_dtype_override"),
)


def describe(node: Node) -> None:
    """Fill in a node's operator and dimensions."""
    name, attrs = node.base_name, node.attrs
    node.operator = OPERATOR_OF.get(name)
    if groups := _REPLICA_GROUPS.search(node.text):
        attrs["group_size"] = int(groups[1])
    if node.operator == "conv":
        layout = _CONV_LAYOUT.search(node.text)
        describe_general_conv(node, _parse_orders(layout) if layout else read_axis_orders(node))
    elif name == "dot":
        node.dims = infer_dot_dims(node, (), (-1,))
    elif name == "dot_general":
        node.dims = infer_dot_dims(node, *_read_dot_axes(attrs, node.text))
    elif name == "einsum":
        attrs["equation"] = str(get_first(attrs, "config", "einsum_config"))
    elif name in ("reduce", "reduce_window"):
        _describe_reduction(node)
    elif node.operator == "equal" and (direction := _COMPARISON.search(node.text)):
        node.operator = _COMPARISONS[direction[1]]
    elif name == "custom_call":
        _describe_custom_call(node)
    else:
        _arrange_operands(node)


def infer_shape(statement: Statement, shapes: Sequence[Shape]) -> Shape | None:
    """Return the shape of a dot_general, a reduce or a transpose, and None for any other op."""
    name = statement.op.partition("hlo.")[2]
    if name not in ("dot_general", "reduce", "transpose"):
        return None
    operator, attrs = OPERATOR_OF[name], attributes.parse(statement.head)
    try:
        if name == "dot_general":
            left, right = shapes
            if not (
                equation := make_dot_equation(left, right, *_read_dot_axes(attrs, statement.head))
            ):
                return (*left, *right)
            attrs["equation"] = equation
        attrs = canonicalise(operator, statement.op, attrs, len(shapes[0]))
        return infer_shapes(operator, list(zip("xy", shapes, strict=False)), attrs)[0]
    except BAD_ARGUMENTS:
        return None


def _arrange_operands(node: Node) -> None:
    """Put the operands in their operator's order, without those that only give a shape."""
    if (name := node.base_name) == "clamp":
        node.inputs = [*node.inputs[1:2], *node.inputs[:1], *node.inputs[2:]]
        node.take_bounds()
    elif name == "slice" and (ranges := _RANGE.findall(node.text)):
        columns = zip(("begin", "end", "stride"), zip(*ranges, strict=True), strict=True)
        node.attrs |= {key: tuple(int(each or 1) for each in texts) for key, texts in columns}
    elif name == "batch_norm_inference" and "feature_index" in node.attrs:
        node.attrs["axis"] = node.attrs.pop("feature_index")
    elif name in ("dynamic_reshape", "dynamic_broadcast_in_dim"):
        node.inputs = node.inputs[:1]
    elif name == "constant_like":
        node.inputs = []
        node.take_scalar("value", "value")
    elif name == "cbrt":
        node.scalars["y"] = 1 / 3


def _parse_orders(layout: re.Match[str]) -> list[list[int]]:
    orders = []
    for axes, leading in zip(layout.groups(), ("bf", "oi", "bf"), strict=True):
        labels = [label.strip() for label in axes.split(",")]
        if sorted(labels) != sorted(wanted := [*leading, *map(str, range(len(labels) - 2))]):
            raise PlacesimError(f"[{axes[:40]}] does not name each axis once")
        orders.append([labels.index(label) for label in wanted])
    return orders


def _read_dot_axes(attrs: Mapping[str, Attribute], text: str) -> tuple[Shape, Shape, Shape]:
    """Return a dot_general's left batch axes, its left summed axes, and both on the right."""
    batch = integers(get_first(attrs, "batching_dims", "lhs_batching_dimensions"))
    summed = integers(get_first(attrs, "contracting_dims", "lhs_contracting_dimensions"))
    patterns = (
        rf"(?:rhs_{role}_dimensions\s*=|{role}_dims\s*=\s*\[[\d, ]*\]\s*x)\s*\[([\d, ]{{0,99}})\]"
        for role in ("batching", "contracting")
    )
    found = (re.search(pattern, text) for pattern in patterns)
    right = (int(axis) for each in found if each for axis in re.findall(r"\d+", each[1]))
    return batch, summed, tuple(right)


def _describe_reduction(node: Node) -> None:
    # Each reduced operand comes with the value that its reduction starts from.
    count = len(node.outputs)
    node.inputs[count:] = [each for each in node.inputs[count:] if each.shape or not each.constant]
    reducer = _REDUCERS.get(found[1], "") if (found := _REDUCER.search(node.text)) else ""
    if node.base_name == "reduce":
        node.operator = reducer or node.operator
    elif _is_cumulative(node):
        node.operator = "cumsum"
    elif reducer == "reduce_max":
        node.operator = "max_pool"


def _is_cumulative(node: Node) -> bool:
    """Return whether a reduce_window is a cumulative sum.

    JAX writes one as a window as long as its axis, with padding to match.
    """
    x, out = node.shapes(1)
    axes = zip(integers(node.attrs.get("window_dimensions")), x, strict=False)
    return x == out and [width == size for width, size in axes if width > 1] == [True]


def _describe_custom_call(node: Node) -> None:
    symbol = re.match(rf"\s*{SYMBOL}", node.text)
    target = symbol[1].strip('"') if symbol else node.attrs.get("call_target_name")
    node.inputs = [] if target == "shape_assertion" else node.inputs
    if target in fused_calls.OPERATOR_OF:
        node.type = str(target)
        fused_calls.describe(node)
    elif str(target).startswith("tt.") and target not in _ANNOTATIONS:  # tt-xla's own ops
        node.type = str(target)
        tenstorrent.describe(node)
    else:
        node.type += f" @{target}"
        node.operator = "identity" if target in _ANNOTATIONS else None
