"""The canonical ops for which TT-NN has no one kernel, as the ops that it runs instead."""

from dataclasses import replace

from placesim.ir import Op, Tensor
from placesim.ir.builder import make_op
from placesim.ir.dtypes import is_float
from placesim.passes import decompositions
from placesim.passes.canonical.quantisation import EIGHT_BITS
from placesim.passes.decompositions import decompose
from placesim.passes.operand_order import move_bias_last
from placesim.passes.splicing import Splice
from placesim.targets.tenstorrent.storage import TILE

_FLOAT = "bf16"


def _spell_dynamic_quantize(splice: Splice, op: Op) -> Tensor | None:
    """Find the range of the values, of each row if each has a scale, and then quantise."""
    x, (_, *scales) = op.inputs[0], op.outputs
    shape = scales[0].shape if scales else ()
    limits = [
        (operator, splice.add(operator, {"x": x}, part=operator, shape=shape))
        for operator in ("reduce_min", "reduce_max")
    ]
    return splice.append(make_op(op.name, "quantize", "quantize", [("x", x), *limits], op.outputs))


def _spell_in_floats(splice: Splice, op: Op) -> Tensor | None:
    """Run an op on 8-bit codes in floats, between a dequantise and a quantise."""
    is_product = op.kind in ("conv", "matmul")
    codes = [each for each in op.inputs if each.dtype in EIGHT_BITS]
    if not codes or len(op.outputs) > 1 or not (is_product or op.inputs[0] in codes):
        return None
    op, inputs, out = move_bias_last(op), [], op.outputs[0]
    for at, each in enumerate(op.inputs):
        if each.constant and (each in codes or (op.roles[at : at + 1] == ("bias",))):
            each = replace(each, name=f"{each.name}/float", dtype=_FLOAT, compression=None)
        elif each in codes:
            each = splice.add("dequantize", {"x": each}, part="dequantize", dtype=_FLOAT)
        inputs.append(each)
    result = Tensor(f"{out.name}/float", out.shape, out.dtype if is_float(out.dtype) else _FLOAT)
    splice.append(replace(op, inputs=tuple(inputs), outputs=(result,)))
    if is_float(out.dtype):
        return result
    operator = "quantize" if out.dtype in EIGHT_BITS else "cast"
    return splice.add(operator, {"x": result}, part=operator, dtype=out.dtype)


def _spell_ragged_heads(splice: Splice, op: Op) -> Tensor | None:
    return decompositions.spell_merge_heads(splice, op) if op.inputs[0].shape[-1] % TILE else None


_COMPUTING = "activation add conv matmul mul norm pool reduce_mean softmax"
DECOMPOSITIONS = (
    decompose("int8", _COMPUTING, _spell_in_floats),
    decompose("dynamic_quantize", "dynamic_quantize", _spell_dynamic_quantize, keeps_results=True),
    decompositions.HARD_SWISH,
    decompositions.GATED_MLP,
    decompositions.SPLIT_HEADS,
    decompose("ragged_heads", "merge_heads", _spell_ragged_heads),
    decompositions.CHANNEL_SHUFFLE,
)
