"""Every reader gives the numbers of a formula in the same way."""

import math
from dataclasses import replace

import numpy
import pytest

import placesim
from helpers import mil, source, t
from placesim import PlacesimError
from placesim.frontends import plan
from placesim.ir.op import form_of

T = "tensor<2x8xf32>"
TORCH = "!torch.vtensor<[2,8],f32>"


def function(kind, *lines):
    body = "\n".join(lines)
    return (
        f"module {{\nfunc.func @main(%x: {kind}) -> {kind} {{\n{body}\nreturn %y : {kind}\n}}\n}}"
    )


# Each computes x ** 2 * 0.125 + -inf.
FORMULAS = {
    "mil": mil(
        f"{t(2, 8)} x",
        f"{t(2, 8)} a = pow(x = x, y = fp16(0x1p+1))",
        f"{t(2, 8)} b = mul(x = a, y = fp16(0.125))",
        f"{t(2, 8)} out = add(x = b, y = fp16(-inf))",
    ),
    "stablehlo": function(
        T,
        f"%two = stablehlo.constant dense<2.000000e+00> : {T}",
        "%d = stablehlo.constant dense<64> : tensor<i32>",
        "%f = stablehlo.convert %d : (tensor<i32>) -> tensor<f32>",
        "%r = stablehlo.rsqrt %f : tensor<f32>",
        f"%scale = stablehlo.broadcast_in_dim %r, dims = [] : (tensor<f32>) -> {T}",
        f"%mask = stablehlo.constant dense<0xFF800000> : {T}",
        f"%a = stablehlo.power %x, %two : {T}",
        f"%b = stablehlo.multiply %a, %scale : {T}",
        f"%y = stablehlo.add %b, %mask : {T}",
    ),
    "ttir": function(
        T,
        f'%scale = "ttir.constant"() <{{value = dense<1.250000e-01> : {T}}}> : () -> {T}',
        f'%mask = "ttir.full"() <{{fill_value = 0xFF800000 : f32}}> : () -> {T}',
        f'%a = "ttnn.pow_scalar"(%x) <{{rhs = 2.000000e+00 : f32}}> : ({T}) -> {T}',
        f'%b = "ttir.multiply"(%a, %scale) : ({T}, {T}) -> {T}',
        f'%y = "ttir.add"(%b, %mask) : ({T}, {T}) -> {T}',
    ),
    "torch": function(
        TORCH,
        "%two = torch.constant.int 2",
        "%one = torch.constant.int 1",
        "%mask = torch.constant.float 0xFFF0000000000000",
        "%scale = torch.vtensor.literal(dense<0.125> : tensor<f32>) : !torch.vtensor<[],f32>",
        f"%a = torch.aten.pow.Tensor_Scalar %x, %two : {TORCH}, !torch.int -> {TORCH}",
        f"%b = torch.aten.mul.Tensor %a, %scale : {TORCH}, !torch.vtensor<[],f32> -> {TORCH}",
        f"%y = torch.aten.add.Scalar %b, %mask, %one : {TORCH}, !torch.float -> {TORCH}",
    ),
}


def check_formula(graph):
    for each in (graph, plan.read(source(plan.write(graph)))):
        numbers = [(op.operator, op.scalar("x"), op.scalar("y")) for op in each.ops]
        assert numbers == [("pow", None, 2), ("mul", None, 0.125), ("add", None, -math.inf)]
        assert [op.attrs for op in each.ops] == [{}] * 3


@pytest.mark.parametrize("name", FORMULAS)
def test_text_formats(load, name):
    check_formula(load(FORMULAS[name]))


def test_onnx(tmp_path):
    onnx = pytest.importorskip("onnx")
    helper, element = onnx.helper, onnx.TensorProto
    nodes = [
        helper.make_node("Cast", ["short"], ["two"], to=element.FLOAT),
        helper.make_node("Pow", ["x", "two"], ["a"]),
        helper.make_node("Constant", [], ["eight"], value_float=8.0),
        helper.make_node("Reciprocal", ["eight"], ["scale"]),
        helper.make_node("Mul", ["a", "scale"], ["b"]),
        helper.make_node("Add", ["b", "mask"], ["y"]),
    ]
    stored = [
        helper.make_tensor("short", element.BFLOAT16, [], b"\x00\x40", raw=True),
        onnx.numpy_helper.from_array(numpy.full((4, 8), -numpy.inf, numpy.float32), "mask"),
    ]
    x, y = ([helper.make_tensor_value_info(name, element.FLOAT, [4, 8])] for name in "xy")
    onnx.save(helper.make_model(helper.make_graph(nodes, "g", x, y, stored)), tmp_path / "m.onnx")
    check_formula(placesim.load(tmp_path / "m.onnx"))


def test_pytorch_in_memory_and_saved(tmp_path):
    torch = pytest.importorskip("torch")

    class Formula(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("half_scale", torch.tensor(0.0625))

        def forward(self, x):
            return x**2 * (self.half_scale * torch.tensor(2.0)) + -math.inf

    program = torch.export.export(Formula(), (torch.ones(2, 8),))
    torch.export.save(program, tmp_path / "m.pt2")
    check_formula(placesim.from_torch(program, ()))
    check_formula(placesim.load(tmp_path / "m.pt2"))


@pytest.mark.parametrize(
    ("call", "numbers"),
    [
        ("rsub.Scalar\ncnt: 1, ((T([4], f16), 1.0), {})", {"x": 1.0, "y": None}),
        ("pow.Scalar\ncnt: 1, ((2, T([4], f16)), {})", {"x": 2, "y": None}),
        ("masked_fill.Scalar\ncnt: 1, ((T([4], f16), T([4], b8), -inf), {})", {"a": -math.inf}),
        ("rms_norm.default\ncnt: 1, ((T([4], f16), [4], None, 1e-06), {})", {"epsilon": 1e-6}),
    ],
)
def test_a_python_number_has_its_operands_role(load, call, numbers):
    [op] = load(f"Operator: aten.{call}").ops
    assert {role: op.scalar(role) for role in numbers} == numbers


@pytest.mark.parametrize("name", ["mil", "torch"])
def test_values_leave_an_ops_form_alone(load, name):
    other = FORMULAS[name].replace("0.125", "0.5").replace("int 2", "int 3")
    first, second = load(FORMULAS[name]), load(other)
    assert first.ops != second.ops
    assert list(map(form_of, first.ops)) == list(map(form_of, second.ops))


def test_a_plan_keeps_sources_and_refuses_a_value_of_the_wrong_length(load):
    graph = load(FORMULAS["mil"])
    graph = replace(graph, ops=tuple(replace(op, sources=("p", "q")) for op in graph.ops))
    text = plan.write(graph)
    assert [op.sources for op in load(text).ops] == [("p", "q")] * 3
    with pytest.raises(PlacesimError, match="one number for all its elements"):
        load(text.replace("[0.125]", "[0.125, 1]"))
