"""The outputs of an aten call, for sources that give only its arguments."""

from collections.abc import Callable
from math import prod
from typing import Any

from placesim.frontends.aten import shapes
from placesim.frontends.aten.calls import Call, fitting
from placesim.frontends.aten.dtypes import result_dtype
from placesim.frontends.aten.shapes import Results, inserted, replaced, x_of
from placesim.frontends.aten.vocabulary import OPERATOR_OF
from placesim.ir import Tensor
from placesim.ir.operators import KIND_OF
from placesim.names import by_name

Rule = Callable[[Call], Results]


def outputs_of(call: Call, name: str) -> tuple[Tensor, ...] | None:
    """The call's results, or None if no rule knows them. A size that data decides is its most."""
    operator = OPERATOR_OF.get(call.name, "")
    rule = _BY_NAME.get(call.name) or _BY_OPERATOR.get(operator)
    if not (rule := rule or _BY_KIND.get(KIND_OF.get(operator, ""))):
        return None
    masked = any(role == "indices" and each.dtype == "bool" for role, each in call.tensors())
    dynamic = operator == "non_zero" or (operator == "gather" and masked)
    with fitting():
        dtype, tensors = result_dtype(call), []
        for at, result in enumerate(rule(call)):
            typed: Any = result if result and isinstance(result[-1], str) else (result, dtype)
            if not all(type(size) is int for size in typed[0]):
                raise TypeError
            label = f"{name}:{at}" if at else name
            tensors.append(Tensor(label, typed[0], typed[1], dynamic=dynamic))
    return tuple(tensors)


def _like(*roles: str) -> Rule:
    return lambda call: [t.shape for role in roles for has, t in call.tensors() if has == role]


def _same(call: Call) -> Results:
    return [x_of(call)]


def _given(call: Call) -> Results:
    return [tuple(call.args["sizes"])] if "sizes" in call.args else _same(call)


_BY_KIND: dict[str, Rule] = by_name(
    {
        "elementwise activation transcendental": lambda call: [
            shapes.broadcast(*(tensor.shape for _, tensor in call.tensors()))
        ],
        "softmax cast scatter": _same,
        "conv": shapes.conv,
        "batch_norm norm": shapes.norm,
        "reduce": shapes.reduce,
        "pool": shapes.pool,
    }
)
_BY_OPERATOR: dict[str, Rule] = by_name(
    {
        "all_reduce copy cumsum identity pool_backward prelu random_bernoulli reverse": _same,
        "empty fill random_normal random_uniform resize_backward": _given,
        "conv_backward": shapes.conv_backward,
        "matmul": shapes.matmul,
        "linear": lambda call: [(*x_of(call)[:-1], call.args["weight"].shape[0])],
        "scaled_dot_product_attention": lambda call: [
            (*call.args["query"].shape[:-1], call.args["value"].shape[-1])
        ],
        "attention_backward": _like("query", "key", "value"),
        "recurrent_backward": _like("x", "initial_h", "initial_c", "weight"),
        "batch_norm_backward norm_backward": shapes.norm_backward,
        "loss": shapes.loss,
        "upsample_bilinear upsample_nearest_neighbor": shapes.upsample,
        "resample": lambda call: [(*x_of(call)[:2], *call.args["coordinates"].shape[1:-1])],
        "concat": shapes.concat,
        "split": shapes.split,
        "pad": shapes.pad,
    }
)
_BY_NAME: dict[str, Rule] = by_name(
    {
        "_fft_c2c argsort cumprod nll_loss2d_backward nll_loss_backward": _same,
        "reflection_pad1d_backward reflection_pad2d_backward replication_pad2d_backward": _same,
        "arange": shapes.arange,
        "scalar_tensor": lambda call: [()],
        "unfold": shapes.unfold,
        "pixel_shuffle pixel_unshuffle": shapes.pixel_shuffle,
        "as_strided select_backward slice_backward unfold_backward": _given,
        "_sparse_coo_tensor_with_dims_and_tensors": _given,
        "_cudnn_rnn": shapes.cudnn_rnn,
        "native_dropout": lambda call: [x_of(call), (x_of(call), "bool")],
        "glu": lambda call: [
            replaced(x_of(call), axis := call.args.get("axis", -1), x_of(call)[axis] // 2)
        ],
        "grid_sampler_2d_backward": _like("x", "coordinates"),
        "topk": shapes.topk,
        "sort": lambda call: [x_of(call), (x_of(call), "int64")],
        "nonzero": lambda call: [(prod(x_of(call)), len(x_of(call)))],
        "masked_select": lambda call: [(prod(x_of(call)),)],
        "index _unsafe_index": shapes.index,
        "embedding": lambda call: [(*call.args["indices"].shape, x_of(call)[1])],
        "_embedding_bag": lambda call: [(call.args["offsets"].shape[0], x_of(call)[1])],
        "_embedding_bag_per_sample_weights_backward": _like("indices"),
        "_embedding_bag_backward embedding_dense_backward": lambda call: [
            (call.args["rows"], call.args["updates"].shape[-1])
        ],
        "gather": _like("indices"),
        "index_select": lambda call: [
            replaced(x_of(call), call.args["axis"], call.args["indices"].elements)
        ],
        "stack": lambda call: [
            inserted((parts := call.args["values"])[0].shape, call.args.get("axis", 0), len(parts))
        ],
        "repeat tile": lambda call: shapes.spread(call, lambda old, times: old * times),
        "expand broadcast_to": lambda call: shapes.spread(
            call, lambda old, new: old if new == -1 else new
        ),
        "_reshape_alias _unsafe_view reshape view": shapes.reshape,
        "slice": shapes.sliced,
        "select": lambda call: [replaced(x_of(call), call.args["axis"])],
        "squeeze": shapes.squeeze,
        "unsqueeze": lambda call: [inserted(x_of(call), call.args["axis"], 1)],
        "permute": lambda call: [tuple(x_of(call)[axis] for axis in call.args["perm"])],
        "t transpose": shapes.transpose,
        "im2col": shapes.im2col,
        "col2im im2col_backward": shapes.col2im,
    }
)
