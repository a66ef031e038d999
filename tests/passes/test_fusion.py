"""The pattern matcher, and the groups that a table of fusions makes."""

import pytest
from hypothesis import given

import placesim
from helpers import by_name
from placesim.frontends.net import Net, constant
from placesim.ir import Tensor
from placesim.passes.fusion import ACTIVATION, CONV_OR_MATMUL, SCALE, Fusion, fuse
from placesim.passes.patterns import chain, either, find_matches, op, tensor
from stacks import stack, stacks

X = tensor("x")
SILU = Fusion("silu", op("mul", X, op("sigmoid", X), any_order=True))
EPILOGUES = (
    Fusion("scale", SCALE.of(chain(CONV_OR_MATMUL, SCALE))),
    Fusion("activation", ACTIVATION.of(chain(CONV_OR_MATMUL, SCALE))),
    Fusion("residual", op("add", CONV_OR_MATMUL, tensor(), any_order=True)),
)


def build(text, outputs=None):
    """A graph from steps such as 'y=sigmoid x', over the inputs x and z and the constant c."""
    net = Net()
    known = {name: net.input(Tensor(name, (4, 8), "fp16")) for name in "xz"}
    known["c"] = constant("c", 8)
    for step in text.split("; "):
        name, operator, *operands = step.replace("=", " ").split()
        if operator == "linear":
            known[name] = net.linear(name, known[operands[0]], 8)
        else:
            known[name] = net.op(name, operator, dict(zip("xy", map(known.get, operands))))  # noqa: B905
    return net.graph("model", [known[each] for each in outputs or name])


def grouped(graph, fusions, devices=None):
    groups = fuse(graph, devices or ["npu"] * len(graph.ops), fusions)
    return " ".join("".join(each.name for each in group.ops) for group in groups)


@pytest.mark.parametrize(
    ("text", "outputs", "expected"),
    [
        ("s=sigmoid x; m=mul x s", None, "sm"),
        ("s=sigmoid x; m=mul s x", None, "sm"),
        ("s=sigmoid x; m=mul z s", None, "s m"),
        ("s=tanh x; m=mul x s", None, "s m"),
        ("s=sigmoid x; m=mul x s", "ms", "s m"),
        ("s=sigmoid x; m=mul x s; a=add m s", None, "s m a"),
    ],
)
def test_a_dag_pattern_needs_the_same_tensor_and_no_outside_reader(text, outputs, expected):
    assert grouped(build(text, outputs), [SILU]) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("l=linear x; m=mul l c; a=add m c; r=relu a; t=tanh r", "lmar t"),
        ("l=linear x; m=mul l z; r=relu m", "l m r"),
        ("t=tanh z; l=linear x; a=add t l", "t la"),
        # The group would run in the place of l, where t is not ready.
        ("l=linear x; t=tanh z; a=add t l", "l t a"),
    ],
)
def test_epilogues_join_a_matmul(text, expected):
    assert grouped(build(text), EPILOGUES) == expected


def test_nothing_fuses_across_devices_or_on_a_device_that_lacks_the_fusion():
    graph = build("s=sigmoid x; m=mul x s")
    assert grouped(graph, [SILU], ["npu", "cpu"]) == "s m"
    assert grouped(graph, [SILU._replace(device="npu")], ["cpu", "cpu"]) == "s m"
    assert grouped(graph, [SILU._replace(device="cpu")], ["cpu", "cpu"]) == "sm"


def test_a_match_has_its_ops_and_its_captures():
    graph = build("t=tanh z; s=sigmoid t; m=mul s t")
    pattern = op("mul", X, either(op("relu", X), op("sigmoid", X, name="gate")), any_order=True)
    [match] = find_matches(pattern, 2, graph.use_def)
    assert match.positions == (2, 1)
    assert {key: each.name for key, each in match.captures.items()} == {"x": "t", "gate": "s"}


def test_a_misspelt_operator_is_refused():
    with pytest.raises((ValueError, placesim.PlacesimError), match="sigmod"):
        op("sigmod")


@pytest.mark.parametrize("hw", ["ane", "cpu", "tt-n150", "ascend"])
def test_a_profile_can_switch_a_fusion_off(hw):
    graph = stack(["conv", "relu"], 1)
    for mode, expected in (("fused", "block.0.0"), ("as_written", None)):
        result = placesim.simulate(graph, hw, overrides={"runtime.fusions.activation": mode})
        assert by_name(result)["block.0.1"].fused_into == expected
    with pytest.raises(placesim.PlacesimError, match=r"runtime\.fusions\.activation"):
        placesim.simulate(graph, hw, overrides={"runtime.fusions.activaton": "fused"})


@given(stacks)
def test_groups_hold_every_op_once_and_run_in_an_order_that_works(graph):
    groups = fuse(graph, ["npu"] * len(graph.ops), [*EPILOGUES, SILU])
    assert sorted(at for group in groups for at in group.positions) == list(range(len(graph.ops)))
    ready = {each.name for each in graph.inputs}
    for group in groups:
        assert all(each.constant or each.name in ready for each in group.inputs)
        ready.update(each.name for each in group.outputs)
    assert ready >= {each.name for each in graph.outputs}
