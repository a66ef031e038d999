import pytest

import made_up_chip
import placesim
from helpers import blob, by_name, model, t

IMAGE = t(1, 16, 32, 32, dtype="fp32")
CONV = f"{IMAGE} y = conv(x = x, weight = {blob(16, 16, 1, 1, dtype='fp32')})"


@pytest.fixture
def simulate(write):
    def simulate(more, *statements):
        hw = write(made_up_chip.PROFILE + more, "npu.toml")
        return placesim.simulate(model(f"{IMAGE} x", *statements), hw)

    return simulate


def test_each_cache_serves_what_it_holds(simulate):
    cache = "[devices.npu.caches.l2]\ncapacity_bytes = 100000\nbandwidth_gb_per_s = 1000"
    result = simulate(cache, f"{IMAGE} out = relu(x = x)")
    assert result.latency_ms == pytest.approx(100000 / 1e9 + (131072 - 100000) / 1e8 + 0.001)
    assert result.basis == "spec"


def test_a_residual_sum_and_a_relu_fuse_onto_a_conv(simulate):
    statements = CONV, f"{IMAGE} z = add(x = y, y = x)", f"{IMAGE} out = relu(x = z)"
    assert [op.fused_into for op in simulate("", *statements).ops] == [None, "y", "y"]
    assert not any(op.fused_into for op in simulate("rules.fuses = false", *statements).ops)


def test_a_conv_cannot_add_its_own_result(simulate):
    scaled = f"{IMAGE} z = mul(x = y, y = {blob(1, 16, 1, 1, dtype='fp32')})"
    result = simulate("", CONV, scaled, f"{IMAGE} out = add(x = z, y = y)")
    assert not any(op.fused_into for op in result.ops)


def test_a_smooth_activation_has_a_kernel_of_its_own(simulate):
    assert simulate("", CONV, f"{IMAGE} out = gelu(x = y)").ops[1].fused_into is None


def test_blocks_of_channels_need_reorders(simulate):
    result = simulate("rules.channel_block = 8", CONV, f"{IMAGE} out = softmax(x = y)")
    assert [op.name for op in result.ops] == ["y", "out", "y/copy#0", "out/copy#0"]
    assert [op.reason for op in result.ops[2:]] == [
        "inserted: y works on blocks of channels",
        "inserted: out works on plain rows",
    ]


def test_a_tensor_is_reordered_once_for_all_its_readers(simulate):
    readers = f"{IMAGE} z = softmax(x = y)", f"{IMAGE} out = sub(x = y, y = z)"
    result = simulate("rules.channel_block = 8", CONV, *readers)
    assert [op.name for op in result.ops[3:]] == ["y/copy#0", "z/copy#0"]


def test_an_unsupported_op_falls_back_to_a_host(simulate):
    host = """rules.unsupported_ops = ["softmax"]
runtime.fallback = "host"
devices.host = { matrix_tflops = 1, bandwidth_gb_per_s = 10, memory = "dram" }
uncertainty.host = { low = 0.5, high = 2 }
"""
    ops = by_name(simulate(host, CONV, f"{IMAGE} out = softmax(x = y)"))
    assert (ops["y"].device, ops["out"].device) == ("npu", "host")
    assert "has no softmax" in ops["out"].reason


def test_the_built_in_cpu_names_its_machine_and_runs_fp32():
    result = placesim.simulate(placesim.load("zoo:resnet18"), "cpu")
    description = placesim.describe_hardware("cpu")["description"]
    assert (result.basis, "1 thread, ONNX Runtime" in description) == ("fitted", True)
    assert description in " ".join(result.notes)
    assert result.weights[0].stored_bytes == pytest.approx(4 * 11.69e6, rel=0.01)
