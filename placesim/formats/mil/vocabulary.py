"""What each MIL op is, as of coremltools 9."""

_OPS_BY_KIND = {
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
KIND_OF = {op: kind for kind, ops in _OPS_BY_KIND.items() for op in ops.split()}

COMPRESSION_OF = {
    "constexpr_affine_dequantize": ("affine",),
    "constexpr_blockwise_shift_scale": ("blockwise",),
    "constexpr_cast": ("cast",),
    "constexpr_lut_to_dense": ("palette",),
    "constexpr_lut_to_sparse": ("palette", "sparse"),
    "constexpr_sparse_blockwise_shift_scale": ("blockwise", "sparse"),
    "constexpr_sparse_to_dense": ("sparse",),
}
"""Statements that unpack a stored weight. They are constants, not work."""

WRAPPERS = frozenset({"tensor_buffer_to_tensor", "tensor_to_tensor_buffer"})
"""Statements by which the compiler marks a model's inputs and outputs."""

DATA_ROLES = frozenset(
    """a attn_mask b beta bias bias_back cond data gamma indices initial_c initial_h key mean
    peephole peephole_back query update updates value values variance weight weight_hh
    weight_hh_back weight_ih weight_ih_back x y""".split()  # noqa: SIM905
)
"""Parameters that carry data. A small constant passed as any other is a setting."""
