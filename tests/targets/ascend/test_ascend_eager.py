"""Eager mode: vllm-ascend's layers, the copies of views, and the types that aclnn refuses."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import placesim
from cann import one_op, row, trace
from placesim.ir import Graph, Tensor
from placesim.ir.builder import make_op
from placesim.targets.ascend.views import is_written_by_ai_core
from tt import Net

EAGER = {"rules.mode": "eager"}
LAYERS = {**EAGER, "rules.fused_layers": True}
SMALL = {"layers": 2, "width": 256, "heads": 4, "kv_heads": 2, "ffn": 512, "vocab": 1000}
# The order of a layer in vllm-ascend's profile of Qwen3, whose MLP is of experts.
MLP = ["MatMul", "AddRmsNorm", "MatMul", "SwiGlu", "MatMul", "AddRmsNorm"]


def run(graph, hw="ascend-910b3", overrides=EAGER, **more):
    return placesim.simulate(graph, hw, overrides={**overrides, **more})


def list_launches(result):
    return [each.launch for each in result.run.program.kernels if each.launch.counters.launches]


def list_kernels(result):
    return [each.kernel for each in list_launches(result)]


def llama(phase, **dims):
    return placesim.load(f"zoo:llama-{phase}", dims=SMALL | dims)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def export(torch):
    def export(function, *inputs, decompose=False):
        module = type("Net", (torch.nn.Module,), {"forward": lambda _, *a: function(*a)})()
        program = torch.export.export(module, inputs)
        return placesim.from_torch(program.run_decompositions() if decompose else program)

    return export


@pytest.mark.parametrize("hw", ["ascend-910b3", "ascend-310p3"])
def test_a_decode_layer_has_the_kernels_of_vllm_ascend(hw):
    result = run(llama("decode"), hw, LAYERS)
    layer = ["MatMul", "RotaryPositionEmbedding", "Scatter", "Scatter", "FusedInferAttentionScore"]
    assert list_kernels(result) == ["Gather", "RmsNorm", *(layer + MLP) * 2, "MatMul"]
    weights = [each.op.inputs[1].shape for each in list_launches(result) if each.kernel == "MatMul"]
    assert weights[:4] == [(256 + 128 + 128, 256), (256, 256), (2 * 512, 256), (256, 512)]
    assert any("rules.fused_layers=false" in each for each in result.notes)


def test_a_prefill_copies_its_projection_apart_and_moves_no_heads():
    layer = ["MatMul", *["Slice"] * 3, "RotaryPositionEmbedding", "FusedInferAttentionScore"]
    assert list_kernels(run(llama("prefill"), overrides=LAYERS))[2:14] == layer + MLP


def test_the_layers_keep_the_work_the_weights_and_every_row():
    graph = llama("prefill")
    fused, plain = run(graph, overrides=LAYERS), run(graph)

    def count(result):
        matmuls = [each.counters for each in list_launches(result) if each.kernel == "MatMul"]
        return sum(it.matrix_flops for it in matmuls), sum(it.weight_bytes for it in matmuls)

    assert count(fused) == count(plain)
    assert {op.name for op in fused.ops} == {op.name for op in graph.ops}


def test_deep_layers_stay_folded_and_cost_what_unrolled_ones_do():
    graph = llama("prefill", layers=12)
    result = run(graph, overrides=LAYERS)
    assert result.run.program.repeats
    assert result.latency_ms == pytest.approx(result.run.unrolled.latency_ms)


@pytest.mark.parametrize(("hw", "overrides"), [("ascend-910b3", EAGER), ("ascend-910a", LAYERS)])
def test_plain_pytorch_runs_a_pattern_op_by_op(hw, overrides):
    result = run(llama("decode"), hw, overrides)
    assert list_kernels(result)[1:7] == ["Pow", "ReduceMean", "Add", "Rsqrt", "Mul", "Mul"]
    assert "vllm-ascend" not in str(result.notes)


def find_offers_of_layers(graph, hw, overrides=EAGER):
    advice = placesim.simulate(graph, hw, overrides=overrides, advise=True).advice
    return [each for each in advice if "vllm-ascend" in each.change]


@pytest.mark.parametrize("hw", ["ascend-910b3", "ascend-310p3"])
def test_the_advice_offers_the_layers_to_a_transformer(hw):
    graph = llama("decode", layers=1)
    [offer] = find_offers_of_layers(graph, hw)
    assert offer.flags == "--set rules.fused_layers=true"
    assert offer.latency_ms == pytest.approx(run(graph, hw, LAYERS).latency_ms)


def test_the_layers_are_not_offered_where_vllm_ascend_cannot_run():
    net = Net(64, 256, dtype="fp16")
    linear = net.graph(net.matmul(net.x, 512))
    assert run(linear, "ascend-310p3", LAYERS).latency_ms < run(linear, "ascend-310p3").latency_ms
    assert find_offers_of_layers(linear, "ascend-310p3") == []
    assert find_offers_of_layers(llama("decode", layers=1), "ascend-910a") == []


def test_w8a8_quantises_each_input_once():
    kernels = list_kernels(run(llama("decode"), overrides=LAYERS, activations="int8"))
    pair = ["AscendQuantV2", "QuantBatchMatmulV3"]
    assert kernels[1:5] == ["RmsNorm", *pair, "RotaryPositionEmbedding"]
    assert kernels[8:17] == [*pair, "AddRmsNorm", *pair, "SwiGlu", *pair, "AddRmsNorm"]


@pytest.mark.parametrize(
    ("view", "kernels"),
    [
        (lambda x: x[2:5], []),
        (lambda x: x[3], []),
        (lambda x: x[3:4, 8:24], []),
        (lambda x: x.chunk(2)[1], []),
        (lambda x: x[:, :16], ["Slice"]),
        (lambda x: x[:, 3], ["Slice"]),
        (lambda x: x[::2], ["Slice"]),
        (lambda x: x[:, ::3], ["StridedSlice"]),
        (lambda x: x.chunk(2, 1)[1], ["Slice"]),
        (lambda x: x.t(), ["Transpose"]),
        (lambda x: x[:1].expand(8, 64), ["BroadcastTo"]),
    ],
)
def test_a_view_is_copied_unless_it_is_contiguous(torch, export, view, kernels):
    graph = export(lambda x: view(x).exp(), torch.zeros(16, 64))
    assert list_kernels(run(graph)) == [*kernels, "Exp"]


@pytest.mark.parametrize(
    ("operator", "strides", "kernels"),
    [
        ("exp", (1, 16), ["Transpose", "Exp"]),
        ("exp", (1, 64), ["Slice", "Transpose", "Exp"]),
        ("exp", (0, 2), ["Slice", "BroadcastTo", "Exp"]),
        ("matmul", (1, 16), ["MatMul"]),
        ("matmul", (64, 1), ["Slice", "MatMul"]),
    ],
)
@pytest.mark.parametrize("structure", ["dag", "bag"])
def test_a_strided_input_is_copied_first(operator, strides, kernels, structure):
    x, y = Tensor("x", (16, 32), "fp16", strides=strides), Tensor("y", (32, 32), "fp16")
    operands = [("x", x), ("y", y)][: 1 + (operator == "matmul")]
    op = make_op("op", operator, operator, operands, [out := Tensor("z", (16, 32), "fp16")])
    ends = ((x, y), (out,)) if structure == "dag" else ((), ())
    result = run(Graph("net", (op,), *ends, structure=structure))
    assert list_kernels(result) == kernels
    assert sum(each.duration_ms for each in result.ops) > 0


def write_to(index):
    def write(x, values):
        x = x.clone()
        x[index] = values
        return x

    return write


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("decompose", [False, True])
@pytest.mark.parametrize(
    ("index", "kernel", "device"),
    [
        (np.s_[2:4], "TensorMove", "vector"),
        (np.s_[:, 2:4], "ViewCopy", "vector"),
        (np.s_[:, :, ::2], "ViewCopy", "vector"),
        (np.s_[:, 2:4, :32], "ViewCopy", "vector"),
        (np.s_[:, 2:4, :16], "ViewCopy", "aicpu"),
        (np.s_[:, :, 1::3], "ViewCopy", "aicpu"),
    ],
)
def test_a_write_through_a_view(torch, export, index, kernel, device, decompose):
    x = torch.zeros(8, 8, 64)
    graph = export(write_to(index), x, x[index].clone(), decompose=decompose)
    last = list_launches(run(graph))[-1]
    assert (last.kernel, last.device) == (kernel, device)


def test_the_strided_write_of_a_310p_profile(torch, export):
    """Its two such kernels took 166 and 220 us."""
    graph = export(
        write_to(np.s_[:, 1::3]), torch.zeros(3072, 32).half(), torch.zeros(3072, 11).half()
    )
    [island] = run(graph, "ascend-310p3").islands
    assert (island.device, "strides (32, 3)" in island.reason) == ("aicpu", True)
    assert 0.16 < island.duration_ms < 0.225
    assert run(graph, "ascend-310p3", **{"rules.takes_any_view": True}).islands == ()


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.tuples(*[st.integers(low, 4) for low in (2, 0, 1)]), min_size=1, max_size=3))
def test_short_runs_are_on_the_ai_core_only_if_evenly_spaced(axes):
    """Each axis has the size of the view, the room that is left after it, and a step."""
    sizes = [(size - 1) * step + 1 + room for size, room, step in axes]
    base = np.arange(np.prod(sizes)).reshape(sizes)
    view = base[tuple(slice(0, (size - 1) * step + 1, step) for size, _, step in axes)]
    strides = tuple(each // view.itemsize for each in view.strides)
    runs = np.split(view.ravel(), np.flatnonzero(np.diff(view.ravel()) != 1) + 1)
    is_even = len({*map(len, runs)}) == 1 and len({*np.diff([run[0] for run in runs])}) <= 1
    assert is_even or not is_written_by_ai_core(view.shape, strides, least_run=1000)


@pytest.mark.parametrize(
    ("op_type", "inputs", "output", "cause", "fix"),
    [
        ("ViewCopy", "98304;2:INT64;3072,11", "98304", "strides", "step of 1"),
        ("IndexPut", "1,32;1;1:INT64", "1,32", "indices", "index_copy_"),
        ("Cast", "256:FLOAT", "256:INT64", "from fp32 to int64", "Keep the tensor in fp32"),
        ("OnesLike", "64,64:BOOL", "64,64:BOOL", "bool", "torch.full"),
        ("Cumsum", "256:INT64", "256:INT64", "int64", "Cast it to int32"),
        ("Add", "256;256", "256", "does not show", "other ops"),
    ],
)
def test_a_traced_ai_cpu_kernel_has_its_true_cause(load, op_type, inputs, output, cause, fix):
    graph = load(trace(row(op_type, 0, 100, inputs, output, core="AI_CPU", blocks=1)))
    [island] = placesim.simulate(graph, "ascend-310p3").islands
    assert (cause in island.reason, fix in island.rewrite) == (True, True)


@pytest.mark.parametrize("mode", ["graph", "eager"])
@pytest.mark.parametrize(
    ("function", "dtype", "fix"),
    [
        (lambda x, at: x[at], "complex64", "index_select"),
        (lambda x, at: x.index_select(0, at), "complex64", None),
        (lambda x, _: x.repeat_interleave(2, 1), "float64", "fp32"),
        (lambda x, _: x.repeat(1, 2), "float64", None),
        (lambda x, _: x @ x, "int32", "fp"),
    ],
)
def test_a_refused_type_is_a_launch_error(torch, export, function, dtype, fix, mode):
    x, at = torch.zeros(8, 8, dtype=getattr(torch, dtype)), torch.zeros(4, dtype=torch.int64)
    result = run(export(function, x, at), overrides={"rules.mode": mode})
    found = [("161002" in each.message, fix in each.change) for each in result.failures]
    assert (result.fits, found) == ((False, [(True, True)]) if fix else (True, []))


@pytest.mark.parametrize("hw", ["ascend-910a", "ascend-310p3"])
def test_eager_mode_does_not_convert_a_type_that_the_chip_lacks(hw):
    graph = one_op("matmul", "bf16", "bf16", shape=(64, 64))
    [failure] = run(graph, hw).failures
    assert ("has no bf16" in failure.message, "activations=fp16" in failure.change) == (True, True)
    fixes = ({"activations": "fp16"}, {"rules.converted_float": "fp16"}, {"rules.mode": "graph"})
    assert [run(graph, hw, **each).fits for each in fixes] == [True] * 3


def test_masked_scatter_is_slow_and_index_copy_is_its_fix(torch, export):
    """sglang's pull request 30205 gives 45 ms for these shapes."""
    with torch.device("meta"):
        x, rows = (torch.empty(n, 8192, dtype=torch.bfloat16) for n in (6102, 2592))
        mask, at = torch.empty(6102, 1, dtype=torch.bool), torch.empty(2592, dtype=torch.int64)
    expanded = export(lambda x, m, new: x.masked_scatter(m.expand_as(x), new), x, mask, rows)
    by_rows = export(lambda x, m, new: x.masked_scatter(m, new), x, mask, rows)
    indexed = export(lambda x, at, new: x.index_copy(0, at, new), x, at, rows)
    slow, *fast = (run(each, overrides={}) for each in (expanded, by_rows, indexed))
    assert slow.latency_ms == pytest.approx(45, rel=0.2)
    assert "index_copy_" in slow.ops[-1].reason
    assert max(each.latency_ms for each in fast) < 1
    assert [each.device for each in run(by_rows, "ascend-310p3", activations="fp16").islands] == [
        "aicpu"
    ]
