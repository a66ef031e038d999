"""How a family is added: `Toy` is a whole one, and `TiledToy` selects several kernels for an op."""

import pytest

import placesim
from helpers import ROOT, blob, by_name, compute_plan, model, peaks, t
from placesim import targets
from placesim.lowering.counters import KernelCounters
from placesim.lowering.sequences import KernelSequence, Launch, Storage
from placesim.lowering.target import Reason, Target
from placesim.passes.fusion import ACTIVATION, MATMUL, Fusion

TOY = ROOT / "tests/released/profile-v1.toml"


class Toy(Target):
    """An NPU that fuses an activation onto a matmul, and leaves a softmax to its host."""

    fusions = (Fusion("activation", ACTIVATION.of(MATMUL), device="npu"),)

    def __init__(self, profile):
        self.profile = profile

    def unsupported(self, op, device):
        return Reason("no softmax here") if (op.kind, device) == ("softmax", "npu") else None


class TiledToy(Toy):
    """It copies a matmul's input into one 32x32 tile, and then runs the matmul in two halves."""

    def describe_group(self, group):
        kernel = super().describe_group(group)
        return (group.head.flops, tuple(kernel.storage)) if group.head.kind == "matmul" else kernel

    def select(self, signature, layouts, config):
        flops, operands = signature
        x, weight, result, tile, partial = range(5)
        half = KernelCounters(matrix_flops=flops // 2)
        copy = KernelCounters(vector_flops=32 * 32)
        launches = [
            Launch("tilize", "npu", copy, (x,), (tile,), is_inserted=True),
            Launch("top", "npu", half, (tile, weight), (partial,)),
            Launch("bottom", "npu", half, (tile, weight, partial), (result,)),
        ]
        half_bytes = operands[result].size_bytes // 2
        storage = (*operands, Storage(32 * 32 * 2, "hbm"), Storage(half_bytes, "hbm"))
        return TiledMatmul(
            input_count=2, launches=launches, main=launches[-1], storage=storage, results=(result,)
        )


class TiledMatmul(KernelSequence):
    def explain(self, launch, op):
        return "matmuls take tiles" if launch.is_inserted else ""


@pytest.fixture(autouse=True)
def _register(monkeypatch):
    monkeypatch.setitem(targets.TARGETS, "toy", Toy)


GRAPH = model(
    f"{t(10, 20)} x",
    f"{t(10, 50)} dense = linear(x = x, weight = {blob(50, 20)})",
    f"{t(10, 50)} act = relu(x = dense)",
    f"{t(10, 50)} soft = softmax(x = act)",
    f"{t(10, 50)} out = abs(x = act)",
    outputs="soft, out",
)


def test_the_host_runs_beside_the_accelerator_after_a_transfer():
    result = placesim.simulate(GRAPH, TOY)
    rows = by_name(result)
    assert (rows["act"].duration_ms, rows["act"].fused_into) == (0, "dense")
    # 20,000 FLOPs take 20 ms on the NPU. 1,000 bytes then take 1 ms, and the link's latency
    # another. 2,500 FLOPs take 25 ms on the host.
    assert (rows["out"].start_ms, rows["soft"].start_ms) == pytest.approx((20, 22))
    assert result.latency_ms == pytest.approx(47)
    assert result.interval_ms == pytest.approx((23.5, 94))
    assert result.critical_path == ("dense", "act", "soft")
    assert [(each.ops, each.reason) for each in result.islands] == [
        (("soft",), "unsupported: no softmax here")
    ]


def test_its_tensors_overflow_its_memory():
    result = placesim.simulate(GRAPH, TOY)
    assert peaks(result) == {"hbm": 400 + 2000 + 1000 + 1000, "ram": 2000}
    assert [use.fits for use in result.memory] == [False, True]
    assert "DOES NOT FIT" in placesim.render(result)


def test_another_familys_records_are_set_aside(load):
    graph = model(f"{t(8)} x", f'{t(8)} out = abs(x = x)[SelectedBackend = string("ane")]')
    result = placesim.simulate(graph, TOY)
    assert (result.policy, result.ops[0].device) == ("vendor", "npu")
    assert "recorded on apple hardware is ignored" in result.warnings[0]
    with pytest.raises(placesim.PlacesimError, match="needs its shapes"):
        placesim.simulate(load(compute_plan({"0_relu_x": ("ANE", "ANE", 100)})), TOY)


def test_split_fused_and_inserted_kernels_roll_up_to_rows(monkeypatch):
    monkeypatch.setitem(targets.TARGETS, "toy", TiledToy)
    result = placesim.simulate(GRAPH, TOY)
    rows, tilize = by_name(result), "dense/tilize#0"
    assert list(rows) == ["dense", "act", "soft", "out", tilize]
    assert (rows["dense"].start_ms, rows["dense"].duration_ms) == pytest.approx((1.024, 20))
    assert (rows["act"].duration_ms, rows["act"].fused_into) == (0, "dense")
    assert (rows[tilize].kind, rows[tilize].reason) == ("tilize", "matmuls take tiles")
    assert sum(row.share_pct for row in result.ops) == pytest.approx(100)
    assert result.critical_path == (tilize, "dense", "act", "soft")
    # The second half holds the input, the weight, the tile, the first half and the result.
    assert peaks(result)["hbm"] == 400 + 2000 + 2048 + 500 + 1000
