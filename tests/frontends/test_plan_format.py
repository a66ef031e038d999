import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

import placesim
from helpers import EXAMPLE, ROOT, source
from placesim import Graph, Op, PlacesimError, Tensor
from placesim.frontends import plan
from placesim.ir.dtypes import DTYPES

VERSION_1 = (ROOT / "tests/released/plan-v1.json").read_text()


def test_version_1_opens_whole(load):
    graph = load(VERSION_1)
    assert json.loads(plan.write(graph)) == json.loads(VERSION_1)
    assert placesim.inspect(graph).flops == {
        "conv": 128,
        "matmul": 512,
        "attention": 512,
        "other": 0,
    }


def test_a_saved_plan_simulates_like_its_source(tmp_path):
    graph = placesim.load(EXAMPLE)
    placesim.save(graph, tmp_path / "plan.json")
    again = placesim.load(tmp_path / "plan.json")
    assert placesim.simulate(again, "ane") == placesim.simulate(graph, "ane")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 3', "version 3 is newer"),
        ('"version": 1', '"version": "1"', "version: must be a whole number"),
        ('"dtype": "int4"', '"dtype": "int5"', "tensors.v: unknown dtype"),
        ('"shape": [8, 8]', '"shape": [8, -8]', "tensors.v: .* negative"),
        ('"shape": [8, 8]', '"shap": [8, 8]', "tensors.v.shap: unknown key"),
        ('"m": 4', '"m": 4, "p": 1', "ops.1.matmul.p: unknown key"),
        ('"m": 4', '"m": -4', "ops.1.matmul: a dimension is negative"),
        ('["y", "v"]', '["y", "u"]', "ops.1: tensor 'u' is not listed"),
        ('["y", "v"]', '["y"]', "tensors.v: no op, input or output uses"),
        ('["y", "v"]', '["mixed", "v"]', "cycle: project -> attend -> project"),
        ('"epsilon": 0.5', '"epsilon": NaN', "ops.0.attrs.epsilon"),
        ('"cpu/bnns": 0.25', '"cpu/bnns": 1e999', "ops.0.recorded.estimates_ms"),
        ('"kind": "matmul"', '"kind": "matmal"', "Did you mean 'matmul'"),
    ],
)
def test_bad_plans(load, old, new, message):
    with pytest.raises(PlacesimError, match=message):
        load(VERSION_1.replace(old, new))


def test_a_failed_write_leaves_the_old_file(write, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    path = write(VERSION_1, "plan.json")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(PlacesimError, match="cannot be written: no space left"):
        placesim.save(placesim.load(EXAMPLE), path)
    assert [file.read_text() for file in path.parent.iterdir()] == [VERSION_1]


@st.composite
def graphs(draw):
    scalars = st.booleans() | st.integers(-9, 9) | st.floats(-9, 9) | st.text(max_size=4)
    attrs = st.dictionaries(st.text(max_size=4), scalars | st.tuples(scalars, scalars), max_size=2)
    shapes = st.lists(st.integers(0, 9), max_size=4).map(tuple)
    names = draw(st.lists(st.text(max_size=6), min_size=2, max_size=6, unique=True))
    tensors = [Tensor(name, draw(shapes), draw(st.sampled_from(list(DTYPES)))) for name in names]
    ops = []
    for at, tensor in enumerate(tensors[1:], 1):
        inputs = tuple(draw(st.lists(st.sampled_from(tensors[:at]), max_size=3)))
        kind = draw(st.sampled_from(["elementwise", "view", "softmax", "gather", "unknown"]))
        ops.append(
            Op(tensor.name, kind, draw(st.text(max_size=4)), inputs, (tensor,), attrs=draw(attrs))
        )
    return Graph(draw(st.text(max_size=4)), tuple(ops), (tensors[0],), (tensors[-1],))


@given(graphs())
def test_any_graph_round_trips(graph):
    text = plan.write(graph)
    again = plan.read(source(text, "other name"))
    assert again == graph
    assert plan.write(again) == text


@given(graphs(), st.sampled_from(["vendor", "ane", "gpu"]))
def test_any_graph_simulates_and_renders(graph, policy):
    result = placesim.simulate(graph, "ane", policy=policy)
    assert [op.name for op in result.ops] == [op.name for op in graph.ops]
    assert sum(part.duration_ms for part in result.by_device) == pytest.approx(result.latency_ms)
    assert "\x1b" not in placesim.render(result)


def test_a_version_1_bag_opens_whole():
    path = ROOT / "tests/released/plan-v1-bag.json"
    graph = placesim.load(path)
    assert json.loads(plan.write(graph)) == json.loads(path.read_text())
    assert (graph.ops[0].macs, graph.recording.measured.median_ms) == (2 * 16 * 4, 12)
