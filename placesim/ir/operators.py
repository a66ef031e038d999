"""The operators that device rules go by, whatever a file calls them.

The vocabulary is Core ML's MIL, as of coremltools 9, with additions for what MIL lacks.
"""

from placesim.errors import unknown_name
from placesim.ir.kinds import KINDS

_MIL = {
    "conv": "conv conv_quantized conv_transpose",
    "matmul": "einsum linear matmul",
    "attention": "scaled_dot_product_attention",
    "recurrent": "gru lstm rnn",
    "elementwise": """abs add band_part ceil equal floor floor_div greater greater_equal less
        less_equal logical_and logical_not logical_or logical_xor maximum minimum mod mul
        not_equal real_div round select sign square sub""",
    "activation": """clamped_relu clip elu gelu leaky_relu linear_activation prelu relu relu6
        scaled_tanh sigmoid sigmoid_hard silu softplus softplus_parametric softsign tanh threshold
        thresholded_relu""",
    "transcendental": """acos asin atan atanh cos cosh erf exp exp2 inverse log pow rsqrt sin sinh
        sqrt tan""",
    "batch_norm": "batch_norm",
    "norm": "instance_norm l2_norm layer_norm local_response_norm",
    "softmax": "softmax",
    "reduce": """cumsum reduce_argmax reduce_argmin reduce_l1_norm reduce_l2_norm reduce_log_sum
        reduce_log_sum_exp reduce_max reduce_mean reduce_min reduce_prod reduce_sum
        reduce_sum_square""",
    "pool": "avg_pool l2_pool max_pool",
    "resize": """affine crop_resize resample resize resize_bilinear resize_nearest_neighbor
        upsample_bilinear upsample_nearest_neighbor""",
    "sort": "argsort classify non_maximum_suppression non_zero topk",
    "cast": "cast dequantize quantize",
    "gather": "gather gather_along_axis gather_nd list_gather list_read",
    "scatter": """list_scatter list_write scatter scatter_along_axis scatter_nd slice_update""",
    "slice": "crop slice_by_index slice_by_size",
    "copy": """concat coreml_update_state pad reverse reverse_sequence sliding_windows split stack
        tile write_state""",
    "transpose": """batch_to_space depth_to_space pixel_shuffle pixel_unshuffle space_to_batch
        space_to_depth transpose""",
    "view": "expand_dims flatten2d identity read_state reshape reshape_like squeeze",
    "fill": """fill fill_like list_length make_list one_hot random_bernoulli random_categorical
        random_normal random_uniform range_1d shape""",
    "unknown": "cond while_loop",
}
_ADDED = {
    "conv_backward": "conv_backward",
    "attention": "attention_backward",
    "recurrent": "recurrent_backward",
    "elementwise": """bitwise dropout elementwise elementwise_backward is_finite neg
        rotary_embedding""",
    "activation": "activation_backward hardswish mish",
    "transcendental": "transcendental",
    "batch_norm": "batch_norm_backward",
    "norm": "batch_norm_training group_norm norm_backward rms_norm",
    "softmax": "log_softmax softmax_backward",
    "reduce": "loss reduce_variance",
    "fft": "fft",
    "pool": "pool_backward",
    "resize": "resize_backward",
    "gather": "embedding_bag",
    "update": "cache_update",
    "copy": "copy relayout",
    "view": "broadcast empty split_view",
    "collective": "all_gather all_reduce all_to_all reduce_scatter send",
}
KIND_OF = {
    operator: kind
    for table in (_MIL, _ADDED)
    for kind, operators in table.items()
    for operator in operators.split()
}


def checked_names(names: list[str]) -> list[str]:
    """A user's list of operators and kinds."""
    if strangers := set(names) - KIND_OF.keys() - KINDS.keys():
        raise unknown_name("operator or kind", min(strangers), [*KIND_OF, *KINDS])
    return names


def vocabulary(table: dict[str, str], same: str = "") -> dict[str, str]:
    """Operators by a source's names, from {operator: its names} and the names that agree."""
    found = {name: operator for operator, names in table.items() for name in names.split()}
    found |= {name: name for name in same.split()}
    if strangers := set(found.values()) - KIND_OF.keys():
        raise ValueError(f"not operators: {sorted(strangers)}")
    return found
