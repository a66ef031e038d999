"""A new batch or sequence length, carried through a graph of fixed shapes."""

import json
import shutil
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import placesim
from cann import unary
from helpers import EXAMPLE, ROOT, blob, compute_plan, ints, mil, t
from placesim import Graph, Op, PlacesimError, Tensor
from placesim.ir.kinds import KINDS
from placesim.ir.operators import KIND_OF
from placesim.ir.settings import Settings
from placesim.ir.uncounted import Uncounted
from placesim.loading.sizing import at_sizes
from placesim.passes.resizing import batch_of, resize

SMALL = {"bert": {"layers": 1}, "llama": {"layers": 1}, "llama-decode": {"layers": 1}}


def sizes(graph):
    return [(op.dims, [each.shape for each in (*op.inputs, *op.outputs)]) for op in graph.ops]


def built(name, **dims):
    return placesim.load(f"zoo:{name}", dims=SMALL.get(name, {}) | dims)


@settings(max_examples=40)
@given(
    st.sampled_from([*SMALL, "resnet18", "mobilenet-v2", "whisper-tiny-encoder"]),
    *[st.sampled_from([1, 2, 3, 8, 12, 32, 64])] * 2,
)
def test_a_carried_batch_is_the_model_built_at_that_batch(name, old, new):
    assert sizes(resize(built(name, batch=old), {"batch": new})) == sizes(built(name, batch=new))


@settings(max_examples=20)
@given(st.sampled_from(["bert", "llama"]), *[st.sampled_from([2, 12, 32, 64, 100])] * 2)
def test_a_carried_length_is_the_model_built_at_that_length(name, old, new):
    assert sizes(resize(built(name, seq=old), {"seq": new})) == sizes(built(name, seq=new))


@pytest.mark.parametrize(
    "file",
    [
        "apple/mil/whisper-base.TextDecoder.model.mil",
        "apple/mil/silero-vad-v6.model.mil",
        "tenstorrent/ttir/segformer.mlir.gz",
        "tenstorrent/ttir/llama_3_2_1b_decode_layer.mlir.gz",
        "workloads/mlir/stablehlo_tt_distilbert.mlir.gz",
        "workloads/mlir/torch_toy_clip_f32.mlir.gz",
        "workloads/onnx/light_inception_v1.onnx",
    ],
)
def test_real_models_do_three_times_the_work_with_the_same_weights(data, file):
    graph = placesim.load(data / "data" / file)
    one, three = map(placesim.inspect, (graph, resize(graph, {"batch": 3 * batch_of(graph)})))
    products = ("conv", "matmul", "attention")
    # A few products are of positions alone, which all items share.
    expected = pytest.approx([3 * one.flops[key] for key in products], rel=1e-6)
    assert [three.flops[key] for key in products] == expected
    assert three.parameter_elements == one.parameter_elements


def test_the_flag_works_on_a_saved_plan_and_the_result_saves(cli, tmp_path):
    plan, out = ROOT / "plans/resnet18.json", tmp_path / "eight.json"
    assert cli("convert", plan, "--dim", "batch=8", "-o", out)[0] == 0
    # ResNet-18 is 3,628,146,688 FLOPs an image, as its exports in four MLIR dialects agree.
    flops = json.loads(cli("inspect", out, "--json")[1])["flops"]
    assert flops["conv"] + flops["matmul"] == 8 * 3_628_146_688
    assert "batch goes from 1 to 8" in placesim.load(out).notes[-1]


def test_the_same_size_changes_nothing():
    assert placesim.load(EXAMPLE, dims={"batch": 1}) == placesim.load(EXAMPLE)


def test_a_constant_grows_only_for_the_op_that_needs_it(load):
    text = mil(
        f"{t(2, 8)} x, {t(8, 2)} w",
        f"{t(2, 8)} c = const()[val = {blob(2, 8)}]",
        f"{t(2, 8)} y = linear(x = x, weight = {blob(8, 8, offset=1)})",
        f"{t(2, 8)} out = add(x = y, y = c)",
        f"{t(8, 8)} other = matmul(x = w, y = c)",
        outputs="out, other",
    )
    _, add, product = load(text, dims={"x.0": 6}).ops
    assert (add.inputs[1].shape, product.inputs[1].shape) == ((6, 8), (2, 8))


@pytest.mark.parametrize(
    ("statements", "cause"),
    [
        ([f"{t(4, 8)} out = mystery(x = x)"], "no rule"),
        (
            [
                f"{t(32)} flat = reshape(x = x, shape = {ints(32)})",
                f"{t(5)} out = linear(x = flat, weight = {blob(5, 32)})",
            ],
            "weights fix",
        ),
        ([f"{t(4, 4)} out = matmul(x = x, y = x, transpose_y = bool(true))"], "pair each item"),
        (
            [f"{t(1, 8)} out = slice_by_size(x = x, begin = {ints(0, 0)}, size = {ints(1, 8)})"],
            "no whole multiple",
        ),
    ],
)
def test_an_op_that_cannot_follow_is_named(cli, write, statements, cause):
    path = write(mil(f"{t(4, 8)} x", *statements))
    status, _, error = cli("simulate", path, "--hw", "ane", "--dim", "batch=2")
    assert (status, error.count("\n")) == (2, 1)
    assert f"{path}: --dim batch=2: op 'out'" in error
    assert cause in error


def test_a_model_without_such_an_axis_is_refused(load):
    with pytest.raises(PlacesimError, match=r"op 'out' .* \[9\] has no batch axis"):
        load(mil(f"{t(9)} x", f"{t(9)} out = relu(x = x)"), dims={"batch": 2})
    with pytest.raises(PlacesimError, match="has no seq axis"):
        placesim.load(EXAMPLE, dims={"seq": 2})


def test_compiled_layouts_are_not_stretched(data):
    with pytest.raises(PlacesimError, match=r"op '.+' .* its layout was compiled for batch 8"):
        placesim.load(data / "data/tenstorrent/ttnn/resnet50_bs8.mlir.gz", dims={"batch": 2})


def test_a_scenario_reads_a_flexible_source_again_unless_the_graph_was_edited():
    graph = built("llama-decode")
    longer = placesim.Scenario(graph, "ane").set(context=4096).simulate()
    assert longer == placesim.simulate(built("llama-decode", context=4096), "ane")
    edited = replace(graph, ops=graph.ops[:-1], outputs=())
    assert len(placesim.Scenario(edited, "ane").set(batch=2).simulate().ops) == len(edited.ops)


SHAPES = st.lists(st.sampled_from([0, 1, 2, 2, 4]), max_size=4).map(tuple)
SETTINGS = st.dictionaries(
    st.sampled_from(["axis", "axes", "perm"]),
    st.sampled_from([0, 1, -1, 9, (), (0, 0), (1, 0), "x"]),
    max_size=2,
)


@settings(max_examples=300)
@given(
    st.sampled_from([name for name, kind in KIND_OF.items() if not KINDS[kind].dims]),
    st.lists(SHAPES, min_size=2, max_size=4),
    SETTINGS,
)
def test_any_op_follows_or_is_refused(operator, shapes, attrs):
    out, *inputs = (Tensor(f"t{at}", shape, "fp16") for at, shape in enumerate(shapes))
    op = Op("odd", KIND_OF[operator], operator, tuple(inputs), (out,), attrs=attrs)
    graph, refusal = Graph("g", (op,), tuple(inputs), (out,)), ""
    try:
        graph = resize(graph, {"batch": 8})
    except PlacesimError as error:
        refusal = str(error)
    assert (
        refusal.startswith("--dim batch=8: op 'odd'")
        or "Name the axis" in refusal
        or batch_of(graph) == 8
    )


def test_a_later_batch_outranks_the_size_that_its_axis_was_loaded_with(load):
    text = """func.func @main(%x: tensor<?x8xf32>) -> tensor<?x8xf32> {
      %0 = stablehlo.tanh %x : tensor<?x8xf32>
      return %0 : tensor<?x8xf32>
    }"""
    scenario = placesim.Scenario(load(text, dims={"x.0": 2}), "cpu")
    assert scenario.set(batch=6).simulate().ops[0].shape == (6, 8)


OPEN_MLIR = """func.func @main(%x: tensor<?x8xf32>) -> tensor<?x8xf32> {
  %0 = stablehlo.tanh %x : tensor<?x8xf32>
  return %0 : tensor<?x8xf32>
}"""
OPEN_MIL = mil("tensor<fp16, [?, 8]> x", "tensor<fp16, [?, 8]> out = tanh(x = x)")
PLAN = compute_plan({"1_ios16.tanh_x": ("ane", "cpu ane", 1.0)})


@pytest.mark.parametrize(
    ("contents", "given", "key"),
    [
        ({"a.mlir": OPEN_MLIR}, "a.mlir", "batch"),
        ({"a.mlmodelc/model.mil": OPEN_MIL}, "a.mlmodelc", "x.0"),
        ({"a.mlcomputeplan.json": PLAN, "a.mil": OPEN_MIL}, "a.mlcomputeplan.json", "batch"),
        ({"ops/tanh_binary.json": unary("Tanh", "float16")}, "ops", "elements"),
        ({"tanh_binary.json": unary("Tanh", "float16")}, "tanh_binary.json", "elements"),
    ],
)
def test_a_loaded_graph_does_not_change_with_its_files(tmp_path, contents, given, key):
    folder = tmp_path / "files"
    for name, text in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    small, large = (placesim.load(folder / given, dims={key: size}) for size in (2, 64))
    assert small != large
    for name in contents:
        (folder / name).write_text(EXAMPLE.read_text())
    assert at_sizes(small, {key: 64}) == large
    shutil.rmtree(folder)
    assert at_sizes(at_sizes(small, {key: 4}), {key: 64}) == large


@pytest.mark.parametrize("source", [EXAMPLE, "zoo:resnet18"])
def test_a_resized_graph_keeps_its_settings_and_what_was_not_counted(source):
    gap = Uncounted(code="skipped_row", message="Row 3 was skipped.", fix="Mend it.")
    saved = Settings(hardware="cpu", family="roofline", overrides={"weights": "int8"})
    graph = replace(placesim.load(source), settings=saved, uncounted=(gap,))
    larger = at_sizes(graph, {"batch": 4})
    assert (batch_of(larger), larger.settings, larger.uncounted) == (4, saved, (gap,))
    assert not placesim.Scenario(graph).set(batch=4).simulate().complete
