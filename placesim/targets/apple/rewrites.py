"""What to change in a model so that an op can run on the ANE. Each is to be checked by a user."""

from placesim.names import by_name

_AT_THE_END = "move it to the end of the model or into the app, so that it splits no segment"

_BY_OPS = {
    "gather gather_along_axis gather_nd": (
        "look rows up in the app and pass them as an input, or keep lookups first in the model"
    ),
    "slice_by_index slice_by_size slice_update": (
        "make the bounds constants, or select with a fixed-size mask passed as an input"
    ),
    "scatter scatter_along_axis scatter_nd": "blend with a mask: x * (1 - mask) + update * mask",
    "gru lstm rnn": "unroll the cell into 1x1 convs, sigmoid and tanh",
    "fft": "multiply by constant matrices of sines and cosines",
    "cumsum": "multiply by a constant triangular matrix of ones",
    "band_part": "multiply by a constant mask",
    "one_hot": "pass the one-hot tensor as an fp16 input",
    "range_1d shape fill fill_like": "export with fixed shapes, so that it folds to a constant",
    "reduce_prod": "for positive values, use exp(reduce_sum(log(x)))",
    "mod": "use x - y * floor(x / y)",
    "tan": "use sin(x) / cos(x)",
    "sinh cosh": "build it from exp(x) and exp(-x)",
    "atanh": "use 0.5 * log((1 + x) / (1 - x))",
    "asin acos sin cos": "precompute it if its input is fixed, or use a polynomial",
    "sliding_windows": "use a strided conv, or concat fixed slices",
    "random_bernoulli random_categorical random_normal random_uniform": (
        "draw the noise in the app and pass it as an input"
    ),
    "argsort classify non_maximum_suppression non_zero reduce_argmax reduce_argmin topk": (
        _AT_THE_END
    ),
    "affine crop_resize resample resize": "use a fixed-scale upsample, or resize in the app",
    "cond": "compute both branches and blend them with select",
    "while_loop": "unroll the loop, or run it in the app",
    "cast": "give the model fp16 inputs and outputs, and keep integers out of it",
    "conv conv_transpose": "keep kernels small and axes short: stack convs, or fold into channels",
    "max_pool": "stack several smaller pools",
    "pad": "pad in the app, or fold a long axis into rows first",
    "einsum linear matmul": "split a very long axis into chunks",
}
_BY_OP = by_name(_BY_OPS)


def for_op(op_type: str) -> str:
    """The known rewrite for an op, or the advice that holds for any."""
    return _BY_OP.get(op_type, f"keep it fp16, of fixed shape and of low rank, or {_AT_THE_END}")
