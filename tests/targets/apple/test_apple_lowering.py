"""Times by hand, from the M4's 19 TFLOP/s, 64.18 GB/s, 0.095 ms a launch and 13 ns a kernel."""

import pytest

import placesim
from helpers import PEAK_RATES, blob, by_name, conv_chain, ints, model, peaks, t

MIB = 2**20
IMAGE = t(1, 256, 64, 64)
CONV = f"{IMAGE} y = conv(x = x, weight = {blob(256, 256, 3, 3)})"
BIAS = f"{IMAGE} z = add(x = y, y = {blob(1, 256, 1, 1)})"


def on_ane(graph, hw="ane", **options):
    return placesim.simulate(graph, hw, policy="ane", **{"overrides": PEAK_RATES, **options})


def test_conv_bias_and_activation_are_one_kernel():
    result = on_ane(model(f"{IMAGE} x", CONV, BIAS, f"{IMAGE} out = relu(x = z)"))
    assert [op.fused_into for op in result.ops] == [None, "y", "y"]
    assert result.ops[0].bound == "matrix compute"
    assert result.latency_ms == pytest.approx(0.095 + 2 * 256 * 256 * 9 * 4096 / 19e9 + 13e-6)


def test_nothing_fuses_past_a_second_reader_or_a_device():
    read_twice = model(f"{IMAGE} x", CONV, f"{IMAGE} out = relu(x = y)", outputs="out, y")
    assert by_name(on_ane(read_twice))["out"].fused_into is None
    split = on_ane(model(f"{IMAGE} x", CONV, f"{IMAGE} out = relu(x = y)"), pins={"relu": "cpu"})
    assert by_name(split)["out"].fused_into is None


def test_a_launch_is_paid_by_segment_and_not_by_op():
    one, many = (on_ane(conv_chain(n, (1, 8, 1, 32), kernel=1)).latency_ms for n in (1, 32))
    assert one == pytest.approx(0.095, abs=1e-4)
    assert many == pytest.approx(0.095, abs=1e-3)


@pytest.mark.parametrize(("hw", "gb_per_s", "weight_bytes"), [("m4", 64.18, 1), ("m1", 60.87, 2)])
def test_int8_weights_stream_small_only_where_the_chip_can(hw, gb_per_s, weight_bytes):
    weight = f"constexpr_affine_dequantize()[quantized_data = {blob(4096, 4096, dtype='int8')}]"
    graph = model(
        f"{t(1, 4096)} x",
        f"{t(4096, 4096)} w = {weight}",
        f"{t(1, 4096)} out = linear(x = x, weight = w)",
    )
    result = on_ane(graph, f"apple-{hw}")
    moved = 4096 * 4096 * weight_bytes + 2 * 8192
    assert result.ops[0].bound == "weight streaming"
    assert result.ops[0].duration_ms == pytest.approx(moved / (gb_per_s * 1e6) + 13e-6)
    assert peaks(result)["dram"] == moved
    assert any("cannot stream affine" in note for note in result.notes) == (hw == "m1")


def test_a_last_axis_of_one_costs_32_times_at_the_edge_only():
    column = t(1, 4096, 1, 1)
    graph = model(f"{column} x", f"{column} y = relu(x = x)", f"{column} out = relu(x = y)")
    result = on_ane(graph)
    assert peaks(result) == {"dram": 2 * 32 * 8192, "sram": 8192}
    assert "Put a long axis last" in result.notes[0]
    assert peaks(placesim.simulate(graph, "ane", policy="cpu"))["dram"] == 3 * 8192


@pytest.mark.parametrize(("mebibytes", "tiles"), [(1, 1), (2, 2), (4, 3), (16, 9)])
def test_tile_counts_that_the_compiler_was_seen_to_use(mebibytes, tiles):
    result = on_ane(conv_chain(2, (1, 64, 64, 128 * mebibytes), kernel=1))
    assert [op.tiles for op in result.ops] == [tiles, tiles]
    assert peaks(result)["sram"] <= 2 * MIB
    assert peaks(result)["dram"] == 2 * mebibytes * MIB + 2 * 64 * 64 * 2


@pytest.mark.parametrize(("axis", "spilled"), [(1, 0), (3, 1), (-1, 1)])
def test_a_softmax_along_the_tiled_axis_spills(axis, spilled):
    big = t(1, 64, 64, 1024)
    graph = model(
        f"{big} x", f"{big} y = relu(x = x)", f"{big} out = softmax(x = y, axis = int32({axis}))"
    )
    result = on_ane(graph)
    assert peaks(result)["dram"] == (2 + spilled) * 8 * MIB
    assert sum("8.00 MiB goes through DRAM" in note for note in result.notes) == spilled


def test_tiling_is_not_used_where_weights_would_cost_more():
    # Three tiles would fetch 32 MiB of weights twice more, to save 8 MiB of traffic.
    assert {op.tiles for op in on_ane(conv_chain(2, (1, 2048, 1, 1024), kernel=2)).ops} == {1}


@pytest.mark.parametrize(("shape", "free"), [((4, 16, 64), True), ((32, 128), False)])
def test_a_reshape_is_free_unless_it_changes_the_last_axis(shape, free):
    graph = model(f"{t(64, 64)} x", f"{t(*shape)} out = reshape(x = x, shape = {ints(*shape)})")
    assert (on_ane(graph).ops[0].duration_ms == 0) == free


def test_a_slow_topk_is_flagged():
    assert "topk" in on_ane(model(f"{t(64)} x", f"{t(4)} out = topk(x = x)")).notes[0]


def test_a_conv_works_through_the_padding_of_a_narrow_input():
    # Rows of 8 fp16 values are padded to 32 where they enter the ANE, and not after that.
    first, second = on_ane(conv_chain(2, (64, 128, 8, 8), kernel=5)).ops
    unpadded_ms = 2 * 64 * 128 * 128 * 25 * 8 * 8 / 19e9
    assert second.duration_ms == pytest.approx(unpadded_ms, rel=0.01)
    assert first.duration_ms == pytest.approx(4 * unpadded_ms, rel=0.01)
