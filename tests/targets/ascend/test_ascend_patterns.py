"""Canonical ops as CANN's kernels, the patterns that each mode fuses, and the bytes touched."""

import csv
from dataclasses import replace
from statistics import median

import pytest

import placesim
from cann import row, trace
from placesim.ir import AttentionDims, Compression, MatmulDims, Tensor
from placesim.ir.builder import make_op
from placesim.targets import load_target
from spelling import Spelling

MODES = ("graph", "eager")
SDPA = "scaled_dot_product_attention"
ROWS, HEADS, LONG = (512, 1024), (1, 8, 512, 64), (1, 8, 4096, 64)


class Net(Spelling):
    def emit(self, operator, shape, result="fp16", dims=None, attrs=None, **operands):
        name = f"{operator}{len(self.ops)}"
        out = Tensor(name, shape, result)
        op = make_op(name, operator, operator, list(operands.items()), [out], attrs, dims=dims)
        return self.add(op)[0]

    def attend(self, *operands, **attrs):
        return getattr(self, SDPA)(*operands, **attrs)

    def expert_matmul(self, x, experts, n, result="bf16"):
        (m, k), attrs = x.shape, {"experts": experts}
        stack = Tensor(f"w{len(self.ops)}", (experts, n, k), x.dtype, constant=True)
        dims = MatmulDims(batch=1, m=m, k=k, n=n)
        return self.emit("grouped_matmul", (m, n), result, dims, attrs, x=x, weight=stack)


def run(build, mode="graph", hw="ascend", advise=False, **overrides):
    net = Net()
    graph = net.graph("net", [build(net)])
    return placesim.simulate(graph, hw, overrides={"rules.mode": mode} | overrides, advise=advise)


def list_launches(result):
    return [each.launch for each in result.run.program.kernels if each.launch.counters.launches]


def list_kernels(result):
    return [each.kernel for each in list_launches(result) if not each.is_inserted]


def count_bytes(result):
    operands = (t for each in list_launches(result) for t in (*each.op.inputs, *each.op.outputs))
    return sum(each.moved_bytes for each in operands)


def weight(*shape, dtype="fp16"):
    return Tensor("w", shape, dtype, constant=True)


def quantised(bits, scheme="blockwise", shape=(1024, 1024)):
    """A weight with a scale of two bytes for each 32 values."""
    elements = shape[0] * shape[1]
    stored = Compression(schemes=(scheme,), stored_bytes=elements * bits // 8 + elements // 16)
    return replace(weight(*shape), compression=stored)


def linear(net, w, dtype="fp16"):
    return net.emit("linear", (1, 1024), x=net.tensor(1, 1024, dtype=dtype), weight=w)


@pytest.mark.parametrize("mode", MODES)
def test_each_mode_lists_every_pattern(mode):
    target = load_target("ascend")
    table = target.profile.runtime.fusions if mode == "graph" else target.rules.eager_fusions
    assert {each.name for each in (*target.rewrites[1:], *target.fusions)} <= table.keys()


KERNELS = {
    "RmsNorm": lambda net: net.rms_norm(net.tensor(*ROWS), axes=(-1,)),
    "GroupNorm": lambda net: net.group_norm(net.tensor(1, 32, 8, 8)),
    "RotaryPositionEmbedding": lambda net: net.rotary_embedding(net.tensor(*HEADS)),
    "SwiGlu": lambda net: net.gated_activation(net.tensor(*ROWS), net.tensor(*ROWS)),
    "GeGlu": lambda net: net.gated_activation(net.tensor(8), net.tensor(8), activation="gelu"),
    "FlashAttentionScore": lambda net: net.attend(*[net.tensor(*HEADS) for _ in "qkv"], window=8),
    "GroupedMatmul": lambda net: net.expert_matmul(net.tensor(4, 64), 8, 64, "fp16"),
    "QuantBatchMatmul": lambda net: linear(net, weight(1024, 1024, dtype="int8"), "int8"),
    "WeightQuantBatchMatmul": lambda net: linear(net, quantised(8)),
    "DynamicQuant": lambda net: net.dynamic_quantize(net.tensor(*ROWS), dtype="int8"),
    "ConfusionTransposeD": lambda net: net.emit("split_heads", HEADS, x=net.tensor(1, 512, 512)),
    "ShuffleChannel": lambda net: net.channel_shuffle(net.tensor(1, 32, 8, 8), groups=2),
    "Softmax": lambda net: net.softmax(net.tensor(*ROWS, dtype="uint8")),
}


@pytest.mark.parametrize(("mode", "hw"), [("graph", "ascend-910b3"), ("eager", "ascend")])
@pytest.mark.parametrize("kernel", KERNELS)
def test_a_canonical_op_is_one_kernel_on_the_ai_core(kernel, mode, hw):
    result = run(KERNELS[kernel], mode, hw)
    assert (list_kernels(result), result.islands, result.complete) == ([kernel], (), True)


def spell_rms_norm(net):
    x = net.tensor(*ROWS)
    mean = net.reduce_mean(net.mul(x, x), axes=(-1,), keep_dims=True)
    return net.mul(x, net.rsqrt(net.sum(mean, 1e-6)))


def spell_gelu(net):
    x = net.tensor(*ROWS)
    return net.mul(net.mul(x, net.sum(net.erf(net.real_div(x, 2**0.5)), 1.0)), 0.5)


def spell_attention(net):
    q, k, v = (net.tensor(*LONG) for _ in "qkv")
    scores = net.matmul(q, net.transpose(k, perm=(0, 1, 3, 2)))
    return net.matmul(net.softmax(net.mul(scores, 0.125), axis=-1), v)


TWINS = {
    "rms_norm": (spell_rms_norm, KERNELS["RmsNorm"]),
    "gelu": (spell_gelu, lambda net: net.gelu(net.tensor(*ROWS))),
    "attention": (spell_attention, lambda net: net.attend(*[net.tensor(*LONG) for _ in "qkv"])),
}


def test_a_graph_runs_a_spelt_out_gelu_as_the_fused_one():
    spelt, fused = map(run, TWINS["gelu"])
    assert (list_kernels(spelt), spelt.latency_ms) == (["Gelu"], pytest.approx(fused.latency_ms))


@pytest.mark.parametrize(
    ("name", "mode", "fused_op"),
    [
        ("rms_norm", "graph", "npu_rms_norm"),
        ("rms_norm", "eager", "npu_rms_norm"),
        ("attention", "graph", "npu_fusion_attention"),
        ("attention", "eager", "npu_fusion_attention"),
        ("gelu", "eager", "nn.GELU"),
    ],
)
def test_advice_offers_the_fused_op_for_what_stays_spelt_out(name, mode, fused_op):
    spelt, fused = run(TWINS[name][0], mode, advise=True), run(TWINS[name][1], mode)
    [advice] = (each for each in spelt.advice if fused_op in each.change)
    assert advice.saved_ms == pytest.approx(spelt.latency_ms - fused.latency_ms)
    assert any(f"{name} x1 stays spelt out" in each for each in spelt.notes)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("hw", ["ascend-910a", "ascend-310p3"])
def test_chips_before_a2_spell_attention_out(hw, mode):
    result = run(TWINS["attention"][1], mode, hw)
    assert list_kernels(result) == ["Mul", "MatMul", "Softmax", "MatMul"]
    assert result.run.spelt_out == ({"attention": 1} if hw == "ascend-310p3" else {})


@pytest.mark.parametrize("mode", MODES)
def test_a_matmul_takes_the_transpose_before_it(mode):
    assert "Transpose" not in list_kernels(run(spell_attention, mode))


@pytest.mark.parametrize(
    ("steps", "batch", "width", "us"), [(100, 8, 256, 1028), (200, 3, 512, 1560)]
)
def test_the_steps_of_an_lstm_wait_for_each_other(steps, batch, width, us):
    """The times are cann-bench's on a 910B2, and among those that set the cost of a step."""

    def build(net):
        x, hidden = net.tensor(steps, batch, width), width // 2
        weights = {
            "weight_ih": net.tensor(4 * hidden, width),
            "weight_hh": weight(4 * hidden, hidden),
        }
        return net.emit("lstm", (steps, batch, hidden), x=x, **weights)

    result = run(build)
    assert list_kernels(result) == ["DynamicRNN"]
    assert result.latency_ms * 1e3 == pytest.approx(us, rel=0.25)


def test_a_trace_is_not_rewritten(load):
    names = ["RealDiv", "Erf", "Add", "Mul", "Mul"]
    rows = (row(name, 10 * at, 5, "64,64", "64,64") for at, name in enumerate(names))
    result = placesim.simulate(load(trace(*rows)), "ascend")
    assert list_kernels(result) == names


def test_flash_attention_skips_the_keys_that_a_query_cannot_see():
    def count_flops(**attrs):
        result = run(lambda net: net.attend(*[net.tensor(*LONG) for _ in "qkv"], **attrs))
        return list_launches(result)[0].counters.matrix_flops

    # Blocks of 128 queries see 1 to 32 blocks of keys, or a window and the block's other 127.
    whole = 4 * 8 * 4096 * 4096 * 64
    assert (count_flops(), count_flops(is_causal=True)) == (whole, whole * 16.5 / 32)
    assert count_flops(is_causal=True, window=257) == whole * 384 / 4096


def test_repeated_keys_are_copied_unless_attention_shares_them():
    def build(net):
        def repeat():
            heads = net.broadcast(net.tensor(1, 2, 1, 512, 64), shape=(1, 2, 4, 512, 64))
            return net.reshape(heads, shape=HEADS)

        return net.attend(net.tensor(*HEADS), repeat(), repeat())

    copied, shared = run(build), run(build, **{"runtime.fusions.repeat_kv": "fused"})
    assert list_kernels(copied) == ["BroadcastTo", "BroadcastTo", "FlashAttentionScore"]
    assert count_bytes(shared) == (8 + 2 + 2 + 8) * 512 * 64 * 2
    assert copied.run.spelt_out == {"repeat_kv": 1}


@pytest.mark.parametrize(
    ("stored", "hw", "weight_bytes"),
    [
        (quantised(4), "ascend", 2**19 + 2**16),
        (quantised(8, "affine"), "ascend-310p3", 2**20 + 2**16),
        (quantised(4), "ascend-310p3", 2**21),
        (quantised(4, "palette"), "ascend", 2**21),
    ],
)
def test_a_quantised_weight_stays_narrow_where_a_kernel_takes_it(stored, hw, weight_bytes):
    result = run(lambda net: linear(net, stored), hw=hw)
    [matmul] = (each for each in list_launches(result) if not each.is_inserted)
    assert matmul.op.inputs[1].moved_bytes == weight_bytes
    assert any("compressed weights" in each for each in result.notes) == (weight_bytes == 2**21)


def test_a_quantised_weight_costs_the_same_in_either_order():
    by_rows = run(lambda net: net.matmul(net.tensor(1, 1024), quantised(4)))
    assert by_rows.latency_ms == run(lambda net: linear(net, quantised(4))).latency_ms


def test_a_precision_replaces_a_quantised_weight():
    result = run(lambda net: linear(net, quantised(4)), weights="fp16")
    assert count_bytes(result) == 2**21 + 2 * 2048


def test_a_note_tells_of_weights_in_the_order_of_an_onnx_export():
    def build(net):
        return net.matmul(net.tensor(128, 3072), weight(3072, 768))

    def build_linear(net):
        return net.emit("linear", (128, 768), x=net.tensor(128, 3072), weight=weight(768, 3072))

    assert ["as [K, N]" in str(run(each).notes) for each in (build, build_linear)] == [True, False]


def test_the_gates_of_an_eager_cell_are_one_kernel():
    torch = pytest.importorskip("torch")
    x, *state = (torch.zeros(3, width) for width in (16, 32, 32))
    graph = placesim.from_torch(torch.nn.LSTMCell(16, 32), (x, tuple(state)))
    result = placesim.simulate(graph, "ascend", overrides={"rules.mode": "eager"})
    assert list_kernels(result) == ["MatMul", "MatMul", "ThnnFusedLstmCell"]
    # It reads both sets of four gates and the old state, and writes the new h and c.
    gates = list_launches(result)[-1].op
    assert [t.shape[-1] for t in (*gates.inputs, *gates.outputs)] == [128, 128, 32, 32, 32]


@pytest.mark.parametrize("mode", MODES)
def test_a_gather_and_a_cache_update_pay_for_their_rows(mode):
    def look_up(net):
        indices = net.tensor(8, dtype="int32")
        return net.emit("gather", (8, 64), x=weight(50_000, 64), indices=indices)

    def update(net):
        cache, at, new = net.tensor(4096, 64), net.tensor(8, 1, dtype="int32"), net.tensor(8, 64)
        return net.emit("scatter_nd", cache.shape, data=cache, indices=at, updates=new)

    assert [count_bytes(run(each, mode)) for each in (look_up, update)] == [2 * 1024 + 32] * 2


def test_paged_attention_reads_its_sequences_and_not_the_pool():
    def build(net):
        query, key, value = net.tensor(2, 8, 64), *[net.tensor(1000, 128, 2, 64) for _ in "kv"]
        dims = AttentionDims(batch=2 * 8, queries=1, keys=256, key_size=64, value_size=64)
        attrs = {"heads": 8, "kv_heads": 2}
        return net.emit(SDPA, query.shape, "fp16", dims, attrs, query=query, key=key, value=value)

    result = run(build)
    assert list_kernels(result) == ["FusedInferAttentionScore"]
    assert count_bytes(result) == 2 * (2 * 2 * 256 * 64 * 2) + 2 * 2048


def test_eight_rows_read_eight_experts_from_hbm():
    result = run(
        lambda net: net.expert_matmul(net.tensor(8, 2048, dtype="bf16"), 128, 1536),
        hw="ascend-910b3",
    )
    expert_bytes = 8 * 2048 * 1536 * 2
    assert count_bytes(result) == expert_bytes + 8 * (2048 + 1536) * 2
    assert 1 < result.latency_ms / (expert_bytes / 1759e6) < 2


@pytest.mark.parametrize(
    ("op_type", "inputs", "output", "expected"),
    [
        ("GatherV2", "50000,64;8:INT32", "8,64", 2 * 1024 + 32),
        ("ScatterNdUpdate", "4096,64;8,1:INT32;8,64", "4096,64", 2 * 1024 + 32),
        ("GroupedMatmul", "2,64;32,64,128", "2,128", 64 * 128 * 2 + 256 + 512),
        (
            "FusedInferAttentionScore",
            "2,8,64;1000,128,128;1000,128,128;2,2:INT32",
            "2,8,64",
            2 * (2 * 128 * 2) + 2 * 2048 + 16,
        ),
    ],
)
def test_a_traced_kernel_pays_for_the_slice_that_its_row_shows(
    load, op_type, inputs, output, expected
):
    """Where it shows none, that is the least: one expert, or one token of each sequence."""
    graph = load(trace(row(op_type, 0, 5, inputs, output)))
    assert count_bytes(placesim.simulate(graph, "ascend")) == expected


@pytest.mark.parametrize(("name", "dtype"), [("BF16", "bf16"), ("W8A8", "int8")])
def test_layers_of_experts_against_timings_that_the_fit_lacks(data, name, dtype):
    """A row times the tokens' unpermuting too, which is left out. They are taken to spread evenly.

    In W8A8, the benchmark's moe_factory.py quantises the tokens first.
    """

    def find_error(timed):
        tokens, chosen, chips = (int(timed[key]) for key in ("Num Tokens", "TopK", "EP Size"))
        rows, experts = max(tokens * chosen // chips, 1), int(timed["Local Experts"])
        width, inner = int(timed["Hidden Size"]), int(timed["Intermediate Size"])

        def build(net):
            x = net.tensor(rows, width, dtype="bf16")
            x = net.quantize(x, dtype=dtype) if dtype == "int8" else x
            gates = net.expert_matmul(x, experts, 2 * inner)
            hidden = net.emit("gated_activation", (rows, inner), dtype, x=gates)
            return net.expert_matmul(hidden, experts, width)

        return abs(run(build).latency_ms * 1e3 / float(timed["Average Duration(us)"]) - 1)

    path = data / f"data/ascend/sweeps/GroupedMatmul_MoE_{name}.csv"
    errors = map(find_error, csv.DictReader(path.read_text("utf-8-sig").splitlines()))
    assert median(errors) < 0.2


def test_both_forms_of_a_quantised_conv_cost_the_same():
    def build_pairs(net):
        x = net.dequantize(net.tensor(1, 64, 32, 32, dtype="int8"), dtype="fp16")
        stored = Compression(schemes=("affine",), stored_bytes=64 * 64 + 64 * 4)
        filters = replace(weight(64, 64, 1, 1), compression=stored)
        return net.quantize(net.emit("conv", x.shape, x=x, weight=filters), dtype="int8")

    def build_integer_op(net):
        x = net.tensor(1, 64, 32, 32, dtype="int8")
        return net.emit("conv", x.shape, "int8", x=x, weight=weight(64, 64, 1, 1, dtype="int8"))

    assert run(build_pairs).latency_ms == run(build_integer_op).latency_ms
    assert list_kernels(run(build_pairs, "eager")) == ["Dequantize", "Conv2D", "Quantize"]
