"""TTIR and TTNN, which share most op names. tt-torch's op tables use TTNN's."""

import re
from collections.abc import Callable
from dataclasses import replace
from math import prod

from placesim.errors import PlacesimError
from placesim.frontends.mlir import fused_calls, tt_attention, tt_configs, tt_experts
from placesim.frontends.mlir.attributes import integers
from placesim.frontends.mlir.dialect import (
    Node,
    describe_general_conv,
    infer_conv_dims,
    infer_dot_dims,
    read_axis_orders,
)
from placesim.ir import ConvDims, Recording
from placesim.ir.operators import bind_arguments, check_window, vocabulary
from placesim.ir.shapes import BAD_ARGUMENTS, count_windows

OPERATOR_OF = vocabulary(
    {
        "conv": "conv2d conv3d convolution",
        "conv_transpose": "conv_transpose2d",
        "matmul": "dot_general linear topk_router_gpt",
        "grouped_matmul": "moe_compute moe_gpt sparse_matmul",
        "scaled_dot_product_attention": """chunked_scaled_dot_product_attention flash_mla_prefill
            paged_flash_mla_decode paged_flash_multi_latent_attention_decode
            paged_scaled_dot_product_attention_decode scaled_dot_product_attention_decode""",
        "sub": "subtract",
        "mul": "multiply",
        "real_div": "div divide",
        "mod": "remainder",
        "equal": "eq",
        "not_equal": "ne",
        "greater": "gt",
        "greater_equal": "ge",
        "less": "lt",
        "less_equal": "le",
        "bitwise": """bitwise_and bitwise_not bitwise_or bitwise_xor logical_left_shift
            logical_right_shift""",
        "is_finite": "isfinite",
        "select": "where",
        "rotary_embedding": "rotary_embedding_llama",
        "clip": "clamp clamp_scalar clamp_tensor",
        "sigmoid_hard": "hardsigmoid",
        "activation_backward": "gelu_bw silu_bw",
        "inverse": "reciprocal",
        "pow": "cbrt pow_scalar pow_tensor power",
        "exp": "expm1",
        "log": "log1p",
        "transcendental": "atan2 erfc logit",
        "batch_norm": "batch_norm_inference",
        "rms_norm": "distributed_rms_norm rms_norm_post_all_gather",
        "layer_norm": "distributed_layer_norm layer_norm_post_all_gather",
        "reduce_sum_square": "layer_norm_pre_all_gather rms_norm_pre_all_gather",
        "all_reduce": "all_reduce_async",
        "all_to_all": """all_to_all_combine all_to_all_dispatch all_to_all_dispatch_metadata
            selective_reduce_combine""",
        "reduce_sum": "sum",
        "reduce_mean": "mean",
        "reduce_max": "max reduce_or",
        "reduce_min": "min reduce_and",
        "reduce_prod": "prod",
        "reduce_argmax": "argmax",
        "cumsum": "cumprod moreh_cumsum",
        "max_pool": "max_pool2d max_pool2d_with_indices",
        "avg_pool": "avg_pool2d global_avg_pool2d pooling",
        "upsample_nearest_neighbor": "upsample upsample2d",
        "argsort": "sort",
        "cast": "to_dtype typecast",
        "quantize": "requantize",
        "gather": "embedding index_select moe_expert_token_remap",
        "scatter": "embedding_backward embedding_bw scatter_in_dim",
        "cache_update": "fill_cache paged_fill_cache paged_update_cache update_cache",
        "slice_by_index": "index select slice slice_dynamic slice_static",
        "tile": "repeat repeat_interleave",
        "transpose": "permute",
        "split_heads": """nlp_create_qkv_heads nlp_create_qkv_heads_decode
            split_query_key_value_and_split_heads""",
        "merge_heads": "concatenate_heads nlp_concat_heads nlp_concat_heads_decode",
        "expand_dims": "unsqueeze",
        "relayout": """from_device prepare_conv2d_bias prepare_conv2d_weights
            prepare_conv3d_weights prepare_conv_transpose2d_bias prepare_conv_transpose2d_weights
            prepare_moe_compute_w0_w1_weights prepare_moe_compute_w2_weights to_device to_layout
            to_memory_config""",
        "fill": "constant full ones zeros",
        "range_1d": "arange",
        "random_uniform": "rand",
        "send": """aggregate_tensor collective_broadcast collective_permute distribute_tensor
            mesh_partition mesh_shard point_to_point""",
    },
    same="""abs acos add all_gather all_reduce all_to_all asin atan batch_norm batch_norm_training
        broadcast ceil concat cos cumsum dequantize dropout empty erf exp floor gather gelu
        group_norm layer_norm leaky_relu log logical_and logical_not logical_or logical_xor matmul
        maximum minimum mish neg pad pow quantize reduce_scatter relu relu6 reshape reverse rms_norm
        rotary_embedding round rsqrt scaled_dot_product_attention scatter sigmoid sign silu sin
        softmax softsign sqrt square squeeze tan tanh topk transpose""",
)
_WAYS = ("depth", "height", "width")
_GROUP_OPERATORS = ("all_gather", "all_reduce", "all_to_all", "reduce_scatter")
_MESH = re.compile(r'(?:meshes<\[<"\w+" = |meshShape = |mesh_shape )(\d{1,4})x(\d{1,4})\b')
_SYSTEM = re.compile(
    r"arch = <(wormhole|blackhole)\w*>, grid = (\d{1,3})x(\d{1,3}),"
    r".{0,999}?\bl1_unreserved_base = (\d{1,9})"
)


def read_recording(text: str) -> Recording:
    """Return the chip that a TTNN file was compiled for, from its system description."""
    if not (found := _SYSTEM.search(text)):
        return Recording(family="tenstorrent")
    setup = zip(
        ("grid_y", "grid_x", "l1_reserved_bytes"), map(int, found.groups()[1:]), strict=True
    )
    return Recording(family="tenstorrent", chip=found[1], setup=dict(setup))


def read_mesh(text: str) -> tuple[int, ...]:
    """Return the rows and columns of the mesh of chips that a file is for, or () if it has none."""
    return tuple(map(int, found.groups())) if (found := _MESH.search(text)) else ()


def describe(node: Node) -> None:
    """Fill in a node's operator and dimensions."""
    node.operator = OPERATOR_OF.get(node.base_name)
    node.attrs |= tt_configs.read_configs(node.text, node.aliases)
    for side in ("kernel", "stride", "padding", "dilation"):
        # Older compilers give each axis an attribute of its own.
        height, width = (integers(node.attrs.pop(f"{side}_{way}", None)) for way in _WAYS[1:])
        if height and width:
            node.attrs["kernel_size" if side == "kernel" else side] = height + width
    node.attrs |= {word: True for word in ("decode", "paged") if _is_for(word, node.base_name)}
    if node.operator in _GROUP_OPERATORS or "cluster_axis" in node.attrs:
        _count_group(node)
    if rule := _RULES.get(node.base_name) or _RULES.get(node.operator or ""):
        rule(node)


def _get_integer(node: Node, name: str, default: int | None = None) -> int:
    found = integers(node.attrs.get(name, default))
    if not found:
        raise PlacesimError(f"it needs the attribute '{name}'")
    return found[0]


def _is_for(word: str, name: str) -> bool:
    """Return whether an op's name says that it is for a decode step, or for a paged cache."""
    return word in name or ("update_cache" if word == "decode" else "chunked") in name


def _count_group(node: Node) -> None:
    """Give a collective its `group_size`: by its shapes if they tell, and else by the mesh."""
    sizes = sorted(each.elements for each in (*node.inputs[:1], *node.outputs[:1]))
    if node.operator in ("all_gather", "reduce_scatter") and len(sizes) == 2 and sizes[0]:
        node.attrs["group_size"] = sizes[1] // sizes[0]
    elif node.mesh:
        axis = next(iter(integers(node.attrs.get("cluster_axis"))), None)
        node.attrs["group_size"] = prod(node.mesh) if axis not in (0, 1) else node.mesh[axis]


def _describe_conv(node: Node) -> None:
    transposed = node.operator == "conv_transpose"
    if "input_height" in node.attrs:
        node.dims = infer_flattened_conv_dims(node, transposed)
        return
    shapes = node.shapes(2)
    rank = len(shapes[0])
    order = [0, rank - 1, *range(1, rank - 1)]
    if "channel_dim" in node.attrs:
        names = ("batch", "channel", *_WAYS[5 - rank :])
        order = [_get_integer(node, f"{name}_dim") for name in names]
    groups = _get_integer(node, "groups", 1)
    node.dims = infer_conv_dims(shapes, (order, range(len(shapes[1])), order), groups, transposed)


def infer_flattened_conv_dims(node: Node, transposed: bool, is_padded: bool = False) -> ConvDims:
    """Return the dimensions of a TTNN convolution from its attributes.

    TTNN flattens images to [1, 1, N*H*W, C], so the shapes do not give their geometry. `is_padded`
    is for an output that may have more rows than pixels.
    """
    axes = _WAYS[0 if "input_depth" in node.attrs else 1 :]
    in_size = tuple(_get_integer(node, f"input_{axis}") for axis in axes)
    x, weight, out = node.shapes(2)
    attrs = node.canonical_attrs()
    check_window("conv", attrs)
    kernel = integers(attrs.get("kernel_sizes")) or weight[2:]
    try:
        out_size = count_windows(bind_arguments("conv", (), attrs), in_size, kernel, transposed)
    except BAD_ARGUMENTS:
        raise PlacesimError(
            "its window needs a size, a stride and a padding for each axis"
        ) from None
    dims = ConvDims(
        batch=_get_integer(node, "batch_size"),
        in_channels=_get_integer(node, "in_channels", prod(x[-1:])),
        out_channels=_get_integer(node, "out_channels", prod(out[-1:])),
        in_size=in_size,
        out_size=out_size,
        kernel=kernel,
        groups=_get_integer(node, "groups", 1),
        transposed=transposed,
    )
    rows, pixels = prod(out[:-1]), dims.batch * prod(out_size)
    if rows < pixels or (rows > pixels and not is_padded):
        raise PlacesimError(
            f"its attributes give {pixels:,} output pixels, and its output has {rows:,}"
        )
    return dims


def _describe_dot_general(node: Node) -> None:
    axes = (integers(node.attrs.get(f"{role}_dims_lhs")) for role in ("batch", "contract"))
    right = (integers(node.attrs.get(f"{role}_dims_rhs")) for role in ("batch", "contract"))
    node.dims = infer_dot_dims(node, next(axes), next(axes), [at for each in right for at in each])


def _describe_attention(node: Node) -> None:
    node.attrs.setdefault("is_causal", len(node.inputs) < 4)
    tt_attention.describe_attention(node, node.base_name)


def _describe_cache_update(node: Node) -> None:
    if not node.outputs and node.inputs:
        node.outputs = [
            replace(node.inputs[0], name=node.name, constant=False, compression=None, value=None)
        ]


def _describe_embedding(node: Node) -> None:
    node.inputs = node.inputs[1::-1]


def _describe_pooling(node: Node) -> None:
    node.operator = "max_pool" if node.attrs.get("pooling_method") == "Max" else "avg_pool"


def _describe_upsample(node: Node) -> None:
    if node.attrs.get("mode") == "bilinear":
        node.operator = "upsample_bilinear"


def _describe_broadcast(node: Node) -> None:
    if "broadcast_dimensions" in node.attrs:  # These are repeats, where HLO's are axes.
        node.attrs["repeats"] = node.attrs.pop("broadcast_dimensions")


def _describe_fill(node: Node) -> None:
    if node.base_name in ("zeros", "ones"):
        node.scalars["value"] = int(node.base_name == "ones")
    node.take_scalar("value", "fill_value")


def _describe_mesh_shard(node: Node) -> None:
    if node.attrs.get("shard_type") == "identity":  # It only retypes what is already sharded.
        node.operator = "identity"


_RULES: dict[str, Callable[[Node], None]] = {
    "conv": _describe_conv,
    "conv_transpose": _describe_conv,
    "convolution": lambda node: describe_general_conv(node, read_axis_orders(node)),
    "dot_general": _describe_dot_general,
    "scaled_dot_product_attention": _describe_attention,
    "cache_update": _describe_cache_update,
    "sparse_matmul": tt_experts.describe_sparse_matmul,
    "grouped_matmul": tt_experts.describe_fused_experts,
    "topk_router_gpt": tt_experts.describe_router,
    "group_norm": fused_calls.describe_group_norm,
    "clip": Node.take_bounds,
    "embedding": _describe_embedding,
    "pooling": _describe_pooling,
    "upsample_nearest_neighbor": _describe_upsample,
    "broadcast": _describe_broadcast,
    "mesh_shard": _describe_mesh_shard,
    "fill": _describe_fill,
    "pow_scalar": lambda node: node.take_scalar("y", "rhs"),
}
