"""Matmuls and convs as the cube sees them: a batch of products of two matrices."""

from math import prod
from typing import NamedTuple

from placesim.frontends.cann.layouts import FRACTAL_ROWS, usual_c0
from placesim.integers import ceil_div, round_up
from placesim.ir import ConvDims, MatmulDims
from placesim.ir.dtypes import DTYPES
from placesim.targets.ascend.rules import Rules
from placesim.targets.ascend.signatures import Operand, OpSignature


class Side(NamedTuple):
    """How one operand comes into L1."""

    element_bytes: float
    stride: int = 0
    """The elements between its rows in ND. It is 0 in a fractal format, which comes in one run."""
    runs_along_k: bool = True
    fetched: float = 1.0
    """An image is fetched once, and unfolded for each kernel position on its way out of L1."""


class CubeMatmul(NamedTuple):
    """Sizes are padded to whole fractals."""

    batch: int
    m: int
    k: int
    n: int
    depth: int
    """How much of k the cube takes in a cycle."""
    c0: int
    a: Side
    b: Side
    shares_b: bool = True
    """Every product of the batch has the same second matrix."""
    splits_k: bool = False
    """Cores may share one sum, as they do for the gradient of a conv's weights."""


def depth_of(rules: Rules, signature: OpSignature) -> int:
    """fp32 runs as HF32 where a trace or the profile says so."""
    allowed = rules.hf32_matmuls if signature.kind == "matmul" else rules.hf32_convs
    is_hf32 = allowed if signature.setting("hf32") is None else signature.setting("hf32")
    name = (
        "hf32"
        if signature.dtype == "fp32" and is_hf32 and "hf32" in rules.cube_depth
        else signature.dtype
    )
    usual = max(rules.cube_depth["fp16"] * 16 // DTYPES[signature.dtype].bits, 1)
    return rules.cube_depth.get(name, usual)


def matmul_in_fractals(rules: Rules, signature: OpSignature) -> CubeMatmul:
    """The product of a job that has a conv's or a matmul's dimensions."""
    dims, c0, size = signature.dims, usual_c0(signature.dtype), DTYPES[signature.dtype].bits / 8
    splits_k = signature.setting("variant") == "weight"
    if isinstance(dims, ConvDims):
        batch, m, k, n, a, b = _conv(signature, dims, c0, size)
        shares_b = dims.groups == 1 and not splits_k
    else:
        assert isinstance(dims, MatmulDims)
        batch, m, k, n = dims.batch, dims.m, dims.k, dims.n
        first, second = (
            *signature.inputs,
            *signature.inputs,
            *signature.outputs,
            *signature.outputs,
        )[:2]
        if (shares_b := prod(second.shape) <= k * n) and signature.kind == "matmul":
            batch, m = 1, batch * m
        a_along_k = not signature.count("transpose_x")
        b_along_k = signature.operator == "linear" or bool(signature.count("transpose_y"))
        a = _side(first, k if a_along_k else m, a_along_k)
        b = _side(second, k if b_along_k else n, b_along_k)
    m, n, k = (round_up(max(n, 1), step) for n, step in ((m, 16), (n, 16), (k, c0)))
    return CubeMatmul(
        max(batch, 1), m, k, n, depth_of(rules, signature), c0, a, b, shares_b, splits_k
    )


def _side(operand: Operand, row: int, along_k: bool) -> Side:
    stride = 0 if operand.form.layout else row
    return Side(DTYPES[operand.form.dtype].bits / 8, stride, along_k)


def _conv(
    signature: OpSignature, dims: ConvDims, c0: int, size: float
) -> tuple[int, int, int, int, Side, Side]:
    """Groups with few channels are merged until they fill a fractal, with zeros between them."""
    ins, outs = (max(each // dims.groups, 1) for each in (dims.in_channels, dims.out_channels))
    merged = min(dims.groups, max(FRACTAL_ROWS // min(ins, outs), 1))
    groups, taps = ceil_div(dims.groups, merged) * dims.passes, prod(dims.kernel)
    given, made = (max(prod(each), 1) for each in (dims.in_size, dims.out_size))
    ins, outs, plain = ins * merged, outs * merged, Side(size)
    if signature.setting("variant") == "weight":
        image = Side(size, fetched=min(given / (made * taps or 1), 1))
        depth = dims.batch * round_up(made, FRACTAL_ROWS)
        return groups, outs, depth, round_up(ins, c0) * taps, plain, image
    if signature.kind == "conv_backward":
        ins, outs, given, made = outs, ins, made, given
    image = Side(size, fetched=min(given / (made * taps or 1), 1))
    return dims.batch * groups, made, round_up(ins, c0) * taps, outs, image, plain
