"""What ATC makes of a graph by default: its types, its UB fusions and its slices of a batch."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import placesim
from cann import KEEP_FP32, inserted
from placesim.ir import Graph, Tensor
from placesim.ir.builder import make_op
from spelling import Spelling
from tt import Net

P310 = "ascend-310p3"
EAGER = {"rules.mode": "eager"}


def list_launches(result):
    launches = (each.launch for each in result.run.program.kernels)
    return [each for each in launches if each.counters.launches and not each.is_inserted]


def count_kernels(net, hw=P310, overrides=None):
    return len(list_launches(net.simulate(hw, overrides=overrides or {})))


def weights_bytes(result):
    tensors = {t.name: t for op in result.run.graph.ops for t in op.inputs if t.constant}
    return {name: each.stored_bytes for name, each in tensors.items()}


def residual_block(dtype="fp16", batch=1):
    net = Net(batch, 64, 56, 56, dtype=dtype)
    net.op("relu", net.op("add", net.conv(net.x, 64), net.x))
    return net


def test_an_fp32_graph_runs_as_its_fp16_twin():
    wide, narrow = residual_block("fp32"), residual_block()
    assert wide.simulate(P310).latency_ms == narrow.simulate(P310).latency_ms
    assert any("fp32 as fp16" in each for each in wide.simulate(P310).notes)


@pytest.mark.parametrize(
    "overrides", [KEEP_FP32, EAGER, {"activations": "fp32", "weights": "fp32"}]
)
def test_fp32_stays_where_it_is_asked_for_or_nothing_compiles(overrides):
    net = Net(64, 256, dtype="fp32")
    net.matmul(net.x, 512)
    assert weights_bytes(net.simulate("ascend", overrides=overrides)) == {"w0": 4 * 256 * 512}


def test_a_bf16_graph_keeps_its_type():
    net = Net(64, 256, dtype="bf16")
    net.matmul(net.x, 512)
    assert [each.op.dtype for each in list_launches(net.simulate("ascend"))] == ["bf16"]


@pytest.mark.parametrize(
    ("hw", "overrides", "kernels"),
    # On an A2 the cube has no vector unit beside it, so the add and the relu fuse without it.
    [(P310, {}, 1), ("ascend-910a", {}, 1), ("ascend", {}, 2), (P310, EAGER, 3)],
)
def test_a_conv_takes_its_residual_add_and_relu(hw, overrides, kernels):
    assert count_kernels(residual_block(), hw, overrides) == kernels


@pytest.mark.parametrize(("length", "kernels"), [(2, 1), (29, 1), (30, 2)])
def test_automatic_ub_fusion_takes_up_to_29_elementwise_ops(length, kernels):
    net = Net(64, 256, dtype="fp16")
    x = net.x
    for _ in range(length):
        x = net.op("abs", x)
    assert count_kernels(net) == kernels


@pytest.mark.parametrize(("length", "kernels"), [(5, 1), (6, 2), (12, 2)])
def test_a_reduction_takes_up_to_5_elementwise_ops_after_it(length, kernels):
    net = Net(64, 256, dtype="fp16")
    x = net.op("reduce_sum", net.op("abs", net.x), shape=(64, 1), axes=(1,))
    for _ in range(length):
        x = net.op("abs", x)
    assert count_kernels(net) == kernels


def test_a_fused_chain_moves_only_its_ends():
    net = Net(64, 256, dtype="fp16")
    net.op("exp", net.op("abs", net.op("sqrt", net.x)))
    [launch] = list_launches(net.simulate("ascend"))
    assert sum(t.moved_bytes for t in (*launch.op.inputs, *launch.op.outputs)) == 2 * 64 * 256 * 2


def test_a_result_of_the_model_is_not_fused_away():
    net = Net(64, 256, dtype="fp16")
    inner = net.op("abs", net.x)
    graph = net.graph(inner, net.op("exp", inner))
    written = (t for each in list_launches(placesim.simulate(graph, P310)) for t in each.op.outputs)
    assert sum(each.moved_bytes for each in written) == 2 * 64 * 256 * 2


@pytest.mark.parametrize(("channels", "kernels"), [(32, 2), (24, 3)])
def test_convs_write_whole_fractals_of_a_concat_in_place(channels, kernels):
    net = Net(1, 64, 28, 28, dtype="fp16")
    parts = net.conv(net.x, channels), net.conv(net.x, 32, kernel=1)
    net.op("concat", *parts, shape=(1, channels + 32, 28, 28), axis=1)
    assert count_kernels(net) == kernels


@pytest.mark.parametrize(("hw", "kernels"), [("ascend", 1), (P310, 2)])
def test_an_add_joins_its_layer_norm_from_the_a2_on(hw, kernels):
    net = Spelling()
    total = net.sum(net.tensor(512, 1024), net.tensor(512, 1024))
    scales = [("gamma", net.weight(1024)), ("beta", net.weight(1024))]
    out = Tensor("y", total.shape, "fp16")
    net.add(make_op("norm", "layer_norm", "layer_norm", [("x", total), *scales], [out], {}))
    assert len(list_launches(placesim.simulate(net.graph("net", [out]), hw))) == kernels


@pytest.mark.parametrize(
    ("hw", "heads", "tokens", "is_fused"),
    [
        (P310, 16, 128, True),
        (P310, 8, 128, False),
        (P310, 16, 200, False),
        ("ascend", 16, 128, False),
    ],
)
def test_only_the_310p_fuses_attention_and_only_with_berts_shapes(hw, heads, tokens, is_fused):
    net = Spelling()
    query, key, value = (net.tensor(2, heads, tokens, 64) for _ in range(3))
    scores = net.mul(net.matmul(query, net.transpose(key, perm=(0, 1, 3, 2))), 0.125)
    weights = net.softmax(net.sum(scores, net.tensor(2, 1, tokens, tokens)), axis=-1)
    result = placesim.simulate(net.graph("net", [net.matmul(weights, value)]), hw)
    assert ("AttentionScore" in [each.kernel for each in list_launches(result)]) == is_fused


def test_a_small_channel_conv_pads_3_channels_to_4_and_not_to_16():
    net = Net(8, 3, 224, 224, dtype="fp16")
    net.conv(net.x, 64, kernel=7, stride=2)
    usual, small = (
        list_launches(net.simulate(P310, overrides={"rules.small_channel": choice}))[0]
        for choice in ("never", "always")
    )
    image_bytes = [each.op.inputs[0].moved_bytes for each in (usual, small)]
    assert image_bytes == [8 * channels * 224 * 224 * 2 for channels in (16, 4)]


def test_small_channel_is_off_by_default_in_int8_too():
    net = Net(8, 3, 224, 224, dtype="fp16")
    net.conv(net.x, 64, kernel=7, stride=2)
    launches = list_launches(net.simulate(P310, overrides={"activations": "int8"}))
    [conv] = (each for each in launches if each.op.kind == "conv")
    assert conv.op.inputs[0].moved_bytes == 8 * 32 * 224 * 224


def test_a_batch_that_outgrows_the_l2_runs_in_slices():
    # Each image is 0.4 MB in and as much out, so 64 of them are three times the 310P's 16 MiB.
    sliced, whole = (
        residual_block(batch=64).simulate(P310, overrides={"rules.slices_batch": choice})
        for choice in (True, False)
    )
    assert [list_launches(each)[0].op.slices > 1 for each in (sliced, whole)] == [True, False]
    assert list_launches(residual_block().simulate(P310))[0].op.slices == 1


def test_formats_are_kept_from_conv_to_conv():
    net = Net(1, 64, 56, 56, dtype="fp16")
    net.conv(net.op("relu", net.conv(net.x, 64)), 64)
    assert inserted(net.simulate(P310)) == ["TransData ND to NC1HWC0", "TransData NC1HWC0 to ND"]


@pytest.mark.parametrize("change", [{"activations": "int8"}, {"weights": "int8"}])
def test_quantising_leaves_a_language_models_embedding_and_head(change):
    sizes = {"layers": 1, "width": 256, "ffn": 512, "heads": 4, "kv_heads": 4, "vocab": 1000}
    llama = placesim.load("zoo:llama-decode", dims=sizes)
    graph = placesim.simulate(llama, "ascend", overrides=change).run.graph
    matrices = {t for op in graph.ops for t in op.inputs if t.constant and t.elements >= 256 * 256}
    assert {(1000 in each.shape, each.dtype) for each in matrices} == {
        (True, "fp16"),
        (False, "int8"),
    }


@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["abs", "exp", "add", "conv", "softmax"]),
            st.integers(0, 9),
            st.integers(0, 9),
        ),
        min_size=1,
        max_size=10,
    )
)
def test_fusion_runs_each_op_once_and_keeps_what_others_read(steps):
    net = Net(1, 16, 8, 8, dtype="fp16")
    values = [net.x]
    for operator, *places in steps:
        x, y = (values[at % len(values)] for at in places)
        values.append(
            net.conv(x, 16)
            if operator == "conv"
            else net.op(operator, *[x, y][: 1 + (operator == "add")])
        )
    read = {each.name for op in net.ops for each in op.inputs}
    graph = Graph(
        "net", tuple(net.ops), (net.x,), tuple(t for t in values[1:] if t.name not in read)
    )
    kernels = placesim.simulate(graph, P310).run.program.kernels
    assert sorted(name for each in kernels for name in each.ops) == sorted(
        op.name for op in net.ops
    )
    known = {"x"} | {each.name for op in net.ops for each in op.inputs if each.constant}
    for kernel in kernels:
        assert set(kernel.reads) <= known
        known |= set(kernel.writes)
    assert {each.name for each in graph.outputs} <= known


@pytest.mark.parametrize(("hw", "is_offered"), [(P310, True), ("ascend-310b1", False)])
def test_flash_attention_is_offered_only_where_torch_npu_has_it(hw, is_offered):
    net = Spelling()
    query, key, value = (net.tensor(1, 8, 512, 64) for _ in range(3))
    scores = net.mul(net.matmul(query, net.transpose(key, perm=(0, 1, 3, 2))), 0.125)
    graph = net.graph("net", [net.matmul(net.softmax(scores, axis=-1), value)])
    notes = placesim.simulate(graph, hw).notes
    assert any("npu_prompt_flash_attention" in each for each in notes) == is_offered
