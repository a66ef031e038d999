"""What a plain port makes of each pattern, and the kernels that TT-NN then runs."""

from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import placesim
from placesim.ir import Tensor
from placesim.ir.builder import make_op
from placesim.ir.masks import CAUSAL_WINDOW
from spelling import Spelling

SWAP = (0, 2, 1, 3)


def simulate(net, *outputs, **overrides):
    graph = replace(net.graph("net", outputs), needs_conversion=True)
    return placesim.simulate(graph, "tt-n150", overrides={"rules.lowering": "plain", **overrides})


def list_kernels(result):
    """Return the names of all launches in order, but for those that only stand for a view."""
    launches = (each for sequence in result.run.program.sequences for each in sequence.launches)
    return [each.kernel for each in launches if not each.is_view]


def run(build, *shape, **overrides):
    net = Spelling()
    return simulate(net, build(net, net.tensor(*shape)), **overrides)


def spell_rms_norm(net, x):
    variance = net.reduce_mean(net.pow(x, 2), axes=(-1,), keep_dims=True)
    return net.mul(net.mul(x, net.rsqrt(net.sum(variance, 1e-6))), net.weight(x.shape[-1]))


def spell_layer_norm(net, x):
    return spell_rms_norm(net, net.sub(x, net.reduce_mean(x, axes=(-1,), keep_dims=True)))


def spell_gelu(net, x):
    return net.mul(net.mul(x, 0.5), net.sum(net.erf(net.real_div(x, 2**0.5)), 1))


def spell_attention(net, x):
    scores = net.matmul(x, net.transpose(x, perm=(0, 1, 3, 2)))
    return net.matmul(net.softmax(net.mul(scores, 0.125), axis=-1), x)


@pytest.mark.parametrize(
    ("spelt", "fused"),
    [
        (spell_rms_norm, lambda net, x: net.rms_norm(x, net.weight(64), axes=(-1,))),
        (spell_gelu, lambda net, x: net.gelu(x)),
        (spell_attention, lambda net, x: net.scaled_dot_product_attention(x, x, x)),
        (lambda net, x: net.minimum(net.maximum(x, 0), 6), lambda net, x: net.relu6(x)),
    ],
)
def test_a_pattern_that_is_fused_costs_what_its_op_does(spelt, fused):
    first, second = (run(each, 1, 4, 256, 64) for each in (spelt, fused))
    assert (len(list_kernels(first)), first.latency_ms) == (1, second.latency_ms)


def test_a_layer_norm_stays_spelt_out_and_the_output_says_so():
    result = run(spell_layer_norm, 256, 64)
    assert (len(list_kernels(result)), result.run.spelt_out) == (8, {"layer_norm": 1})
    assert any("torch.nn.LayerNorm" in each for each in result.notes)


def attend(net, x, heads=(4, 2, 2), size=64, biases=(True,) * 3):
    parts = []
    for count, has_bias in zip(heads, biases, strict=True):
        bias = [net.weight(count * size)] * has_bias
        part = net.linear(x, net.weight(count * size, x.shape[-1]), *bias)
        parts.append(net.transpose(net.reshape(part, shape=(1, -1, count, size)), perm=SWAP))
    y = net.transpose(net.scaled_dot_product_attention(*parts), perm=SWAP)
    return net.reshape(y, shape=(1, -1, heads[0] * size))


def test_projections_are_one_matmul_and_one_split_into_heads():
    result = run(attend, 1, 128, 256)
    assert list_kernels(result) == [
        *("matmul", "nlp_create_qkv_heads", "scaled_dot_product_attention", "concatenate_heads")
    ]
    [joint] = [op for op in result.run.graph.ops if op.kind == "matmul"]
    assert (joint.macs, joint.inputs[1].elements) == (128 * 256 * 512, 256 * 512)
    linears = [op for op in result.ops if op.type == "linear"]
    assert [op.fused_into for op in linears] == [None, linears[0].name, linears[0].name]


@settings(max_examples=25)
@given(
    st.tuples(*[st.sampled_from([1, 2, 4])] * 2),
    st.sampled_from([1, 20, 32]),
    st.tuples(*[st.booleans()] * 3),
    st.sampled_from([1, 7, 64]),
)
def test_joining_projections_keeps_the_work_and_every_op_of_the_model(heads, size, biases, length):
    net = Spelling()
    x = net.tanh(net.tensor(1, length, 32))
    y = attend(net, x, (heads[0] * heads[1], heads[1], heads[1]), size, biases)
    result = simulate(net, y)
    converted = replace(result.run.graph)
    assert sum(op.macs for op in converted.ops) == sum(op.macs for op in net.ops)
    assert [op.name for op in result.ops if not op.inserted] == [op.name for op in net.ops]


def test_a_decode_step_has_its_own_attention_kernel():
    assert "scaled_dot_product_attention_decode" in list_kernels(run(attend, 1, 1, 256))


def test_projections_stay_apart_if_only_some_have_a_bias():
    kernels = list_kernels(run(lambda net, x: attend(net, x, biases=(1, 0, 1)), 1, 128, 256))
    assert (kernels.count("matmul"), kernels.count("transpose")) == (3, 3)


def test_heads_that_are_no_whole_tiles_are_permuted_and_reshaped():
    kernels = Counter(list_kernels(run(lambda net, x: attend(net, x, size=48), 1, 128, 256)))
    assert (kernels["matmul"], kernels["transpose"], kernels["reshape"]) == (1, 4, 4)


@pytest.mark.parametrize(("activation", "groups"), [("silu", 1), ("gelu", 1), ("relu", 2)])
def test_a_matmul_takes_only_some_activations(activation, groups):
    result = run(lambda net, x: getattr(net, activation)(net.linear(x, net.weight(64, 64))), 64, 64)
    assert len(result.run.program.nodes) == groups


@pytest.mark.parametrize(
    ("build", "kernels"),
    [
        (lambda net, x: net.hardswish(x), ["unary", "binary"]),
        (lambda net, x: net.gated_activation(x, net.relu(x)), ["unary", "unary", "binary"]),
        (lambda net, x: net.channel_shuffle(x, groups=2), ["transpose"]),
        (lambda net, x: net.rotary_embedding(x, net.weight(32, 64)), ["rotary_embedding"]),
        (lambda net, x: net.group_norm(x, groups=2), ["group_norm"]),
        (
            lambda net, x: net.dynamic_quantize(x, dtype="uint8"),
            ["reduce_min", "reduce_max", "quantize"],
        ),
    ],
)
def test_the_kernels_of_a_canonical_op(build, kernels):
    assert list_kernels(run(build, 1, 8, 32, 64)) == kernels


def test_heads_that_are_repeated_for_a_matmul_are_copied():
    def build(net, x):
        repeated = Tensor("repeated", (2, 4, 32, 64), x.dtype, strides=(2048, 0, 64, 1))
        net.add(make_op("expand", "broadcast", "broadcast", [("x", x)], [repeated]))
        return net.matmul(net.reshape(repeated, shape=(8, 32, 64)), net.tensor(8, 64, 32))

    assert list_kernels(run(build, 2, 1, 32, 64)) == ["tile", "matmul"]


def test_an_8_bit_matmul_runs_in_floats():
    net = Spelling()
    weight = net.parameter(Tensor("w", (64, 64), "int8"))
    result = simulate(net, net.linear(net.tensor(32, 64, dtype="uint8"), weight))
    assert list_kernels(result) == ["dequantize", "matmul", "quantize"]
    [matmul] = [op for op in result.run.graph.ops if op.kind == "matmul"]
    assert {each.dtype for each in matmul.inputs + matmul.outputs} == {"bf16"}


def count_attention(queries=1024, kv_heads=8, mask=None, **attrs):
    net = Spelling()
    query, cache = net.tensor(1, 8, queries, 64), net.tensor(1, kv_heads, 1024, 64)
    masks = [net.tensor(*mask)] if mask else []
    result = simulate(net, net.scaled_dot_product_attention(query, cache, cache, *masks, **attrs))
    return result.run.program.sequences[0].main.counters


@pytest.mark.parametrize("window", [None, 128, 512, 4096])
@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_skips_the_scores_that_no_query_sees(is_causal, window):
    reach = window or 4096
    # The offsets that tt-mlir's decomposition of the op leaves unmasked.
    seen = range(reach) if is_causal else range(-reach // 2, reach // 2 + 1)
    scores = sum(max(1024 - abs(offset), 0) for offset in seen)
    attrs = {"is_causal": is_causal} | ({"window": window} if window else {})
    assert count_attention(**attrs).flops == pytest.approx(8 * scores * 4 * 64, rel=0.01)


def test_a_decode_step_reads_each_kv_head_once():
    query_bytes = 8 * 32 * 64 * 2
    assert count_attention(1, kv_heads=2).dram_bytes == 2 * query_bytes + 2 * 2 * 1024 * 64 * 2


def test_each_head_reads_the_mask():
    extra_bytes = count_attention(mask=(1, 1, 1024, 1024)).dram_bytes - count_attention().dram_bytes
    assert extra_bytes == 8 * 1024 * 1024 * 2


def test_a_constant_causal_mask_stays_a_tensor():
    def build(net, x):
        scores = net.matmul(x, net.transpose(x, perm=(0, 1, 3, 2)))
        masked, operands = replace(scores, name="masked"), [scores, net.weight(256, 256)]
        pairs = list(zip("xy", operands, strict=True))
        net.add(make_op("masked", "add", "add", pairs, [masked], {CAUSAL_WINDOW: 0}))
        return net.matmul(net.softmax(masked, axis=-1), x)

    result = run(build, 1, 4, 256, 64)
    [op] = result.run.graph.ops
    assert (op.roles[3:], result.run.spelt_out) == (("attn_mask",), {"causal_mask": 1})
