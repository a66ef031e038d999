"""The operator table: its shape rules against PyTorch, and one spelling for every source."""

import json
from itertools import product

import pytest

import placesim
from helpers import ints, model, t
from placesim.ir.kinds import KINDS
from placesim.ir.operators import OP_DEFS, infer_shapes


def test_every_kind_has_an_operator_and_only_matmul_like_ones_have_a_work_rule():
    assert {each.kind for each in OP_DEFS.values()} == set(KINDS)
    assert all(KINDS[each.kind].dims for each in OP_DEFS.values() if each.work)


def test_windows_are_counted_as_pytorch_counts_them():
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional
    for size, width, stride, pad, gap in product((7, 8, 11), (2, 3), (1, 2, 3), (0, 1), (1, 2)):
        x, weight = torch.zeros(1, 2, size), torch.zeros(2, 4, width)
        window = {"strides": (stride,), "pad": (pad, pad), "dilations": (gap,)}
        for ceil_mode in (False, True):
            attrs = {**window, "kernel_sizes": (width,), "ceil_mode": ceil_mode}
            wanted = functional.max_pool1d(x, width, stride, pad, gap, ceil_mode=ceil_mode)
            assert infer_shapes("max_pool", [("x", (1, 2, size))], attrs) == [wanted.shape]
        operands = [("x", (1, 2, size)), ("weight", (2, 4, width))]
        wanted = functional.conv_transpose1d(x, weight, None, stride, pad, stride - 1, 1, gap)
        attrs = {**window, "output_padding": (stride - 1,)}
        assert infer_shapes("conv_transpose", operands, attrs) == [wanted.shape]


def aten(load, op, args):
    return load(f"Operator: aten.{op}\ncnt: 1, (({args},), {{}})").ops[0]


def test_no_reader_starts_a_window_in_the_padding(load):
    pool = (
        f"max_pool(x = x, kernel_sizes = {ints(2, 2)}, strides = {ints(2, 2)}, "
        f'pad = {ints(1, 1, 1, 1)}, pad_type = string("custom"), ceil_mode = bool(true))'
    )
    [ours] = model(f"{t(1, 8, 11, 11)} x", f"{t(1, 8, '?', '?')} out = {pool}").ops
    theirs = aten(load, "max_pool2d", "T([1, 8, 11, 11], f16), [2, 2], [], [1], [1], True")
    assert ours.outputs[0].shape == theirs.outputs[0].shape == (1, 8, 6, 6)
    assert (theirs.attrs["strides"], theirs.attrs["pad"]) == ((2, 2), (1, 1, 1, 1))


X, Y, Z = "tensor<2x3x4xf32>", "tensor<2x4x3xf32>", "tensor<3x4xf32>"


@pytest.mark.parametrize(
    ("line", "attrs"),
    [
        (f"stablehlo.transpose %x, dims = [0, 2, 1] : ({X}) -> {Y}", {"perm": (0, 2, 1)}),
        (
            f'"ttir.permute"(%x) <{{permutation = array<i64: 0, 2, 1>}}> : ({X}) -> {Y}',
            {"perm": (0, 2, 1)},
        ),
        (
            f'"ttir.transpose"(%x) <{{dim0 = -1 : si32, dim1 = 1 : si32}}> : ({X}) -> {Y}',
            {"perm": (0, 2, 1)},
        ),
        (f'"ttir.softmax"(%x) <{{dimension = 1 : si32}}> : ({X}) -> {X}', {"axis": 1}),
        (
            f'"ttir.sum"(%x) <{{dim_arg = [0 : i32], keep_dim = false}}> : ({X}) -> {Z}',
            {"axes": (0,), "keep_dims": False},
        ),
    ],
)
def test_mlir_dialects_give_canonical_attributes(load, line, attrs):
    text = f"module {{\nfunc.func @main(%x: {X}) {{\n%y = {line}\nreturn %y\n}}\n}}"
    assert load(text).ops[0].attrs == attrs


@pytest.mark.parametrize(
    ("op", "args", "attrs"),
    [
        ("transpose.int", "1, -1", {"perm": (0, 2, 1)}),
        ("movedim.int", "0, 2", {"perm": (1, 2, 0)}),
        ("argmax.default", "1", {"axes": (1,)}),
        ("constant_pad_nd.default", "[1, 2, 3, 4]", {"pad": (3, 4, 1, 2)}),
        ("gelu.default", "'tanh'", {"mode": "TANH_APPROXIMATION"}),
    ],
)
def test_pytorch_gives_canonical_attributes(load, op, args, attrs):
    assert aten(load, op, f"T([2, 3, 4], f16), {args}").attrs == attrs


IMAGE, WEIGHT = [1, 32, 32, 32], [32, 32, 3, 3]
CONV = {"batch": 1, "in_channels": 32, "out_channels": 32, "kernel": [3, 3]}
CONV |= {"in_size": [32, 32], "out_size": [32, 32]}


@pytest.mark.parametrize(
    ("op_type", "operator", "old", "new"),
    [
        ("aten.transpose.int", "transpose", {"first": 1, "second": 2}, {"perm": [0, 2, 1, 3]}),
        ("stablehlo.transpose", "transpose", {"axes": [0, 1, 3, 2]}, {"perm": [0, 1, 3, 2]}),
        (
            "aten.layer_norm.default",
            "layer_norm",
            {"normalized": [32], "axes": [-1]},
            {"axes": [-1]},
        ),
        ("Conv", "conv", {"pad": [0, 1, 2, 1]}, {"pad": [0, 2, 1, 1]}),
        (
            "ttir.conv2d",
            "conv",
            {"dilation": [2, 2], "padding": [2, 2]},
            {"dilations": [2, 2], "pad": [2, 2, 2, 2]},
        ),
    ],
)
def test_a_version_1_plan_is_respelt(load, tmp_path, op_type, operator, old, new):
    def plan(version, attrs):
        tensors = {name: {"shape": IMAGE, "dtype": "fp16"} for name in "xy"}
        op = {"name": "op", "kind": OP_DEFS[operator].kind, "type": op_type, "same_as": operator}
        op |= {"inputs": ["x"], "outputs": ["y"], "attrs": attrs}
        if operator == "conv":
            tensors["w"] = {"shape": WEIGHT, "dtype": "fp16", "constant": True}
            op |= {"inputs": ["x", "w"], "conv": CONV}
        head = {"format": "placesim-plan", "version": version, "name": "model"}
        body = {"inputs": ["x"], "outputs": ["y"], "tensors": tensors, "ops": [op]}
        return load(json.dumps(head | body))

    graph = plan(1, old)
    assert graph == plan(2, new)
    placesim.save(graph, tmp_path / "again.json")
    assert placesim.load(tmp_path / "again.json") == graph
