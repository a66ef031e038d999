"""A family that is nothing like Apple's, to prove the lowering interface."""

import pytest
from placesim.lowering.kernels import Kernel, KernelCounters, KernelProgram, Reason

import placesim
from helpers import ROOT, blob, by_name, compute_plan, model, peaks, t
from placesim import Tensor, targets
from placesim.cost import roofline
from placesim.ir import Layout
from placesim.schedule import Buffer

TOY = ROOT / "tests/released/profile-v1.toml"


class Toy:
    """It lays a matmul's input out in 32x32 tiles, splits the matmul in two, and fuses a relu."""

    def __init__(self, profile):
        self.profile = profile

    def usable_devices(self, compute_units):
        return ("npu", "host")

    def convert(self, graph):
        return graph

    def refusal(self, op, device):
        return Reason("no softmax here") if (op.kind, device) == ("softmax", "npu") else None

    recorded_refusal = refusal

    def vendor_placement(self, graph, candidates):
        return [options[0] for options in candidates]

    def not_chosen(self, graph, placed, run, device):
        return Reason("a whim")

    def weight_bytes(self, tensor, device):
        return tensor.stored_bytes

    def terms(self, device, work):
        return roofline.terms(self.profile, device, work)

    def lower(self, graph, choices):
        kernels, ops = [], list(graph.ops)
        sizes = {name: tensor.stored_bytes for name, tensor in graph.tensors.items()}
        while ops:
            op = ops.pop(0)
            if op.kind == "matmul":
                kernels += self._matmul(op, ops.pop(0), sizes)
                continue
            reads, work = (
                tuple(each.name for each in op.inputs),
                KernelCounters(vector_flops=op.flops),
            )
            device = choices[op.name].device
            kernels.append(self._kernel(op.name, device, (op.name,), work, reads, op.name))
        homes = {name: each.device for each in kernels for name in each.writes}
        memories = {name: self.profile.devices[homes.get(name, "npu")].memory for name in sizes}
        return KernelProgram(tuple(kernels), {n: Buffer(n, sizes[n], memories[n]) for n in sizes})

    def _matmul(self, op, relu, sizes):
        x, weight = op.inputs
        tiled = Tensor("tiled", x.shape, x.dtype, layout=Layout(block=(32, 32)))
        sizes |= {"tiled": tiled.stored_bytes, "half": sizes.pop(op.name) // 2}
        half, both = KernelCounters(matrix_flops=op.flops // 2), (op.name, relu.name)
        return [
            self._kernel(
                "tilize", "npu", (), KernelCounters(vector_flops=1024), (x.name,), "tiled"
            ),
            self._kernel("top", "npu", both, half, ("tiled", weight.name), "half"),
            self._kernel("bottom", "npu", both, half, ("tiled", weight.name, "half"), relu.name),
        ]

    def _kernel(self, name, device, ops, work, reads, output):
        return Kernel(
            name=name,
            kind="layout",
            device=device,
            ops=ops,
            work=work,
            reads=reads,
            writes=(output,),
            reason="matmuls take tiles",
        )


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    monkeypatch.setitem(targets.TARGETS, "toy", Toy)


@pytest.fixture
def result():
    graph = model(
        f"{t(10, 20)} x",
        f"{t(10, 50)} product = linear(x = x, weight = {blob(50, 20)})",
        f"{t(10, 50)} act = relu(x = product)",
        f"{t(10, 50)} soft = softmax(x = act)",
        f"{t(10, 50)} out = abs(x = act)",
        outputs="soft, out",
    )
    return placesim.simulate(graph, TOY)


def test_split_fused_and_inserted_kernels_roll_up_to_rows(result):
    rows = by_name(result)
    assert list(rows) == ["product", "act", "soft", "out", "tilize"]
    assert (rows["product"].start_ms, rows["product"].duration_ms) == pytest.approx((1.024, 20))
    assert (rows["act"].duration_ms, rows["act"].fused_into) == (0, "product")
    assert (rows["tilize"].kind, rows["tilize"].reason) == ("layout", "matmuls take tiles")
    assert sum(row.share_pct for row in result.ops) == pytest.approx(100)


def test_the_host_runs_beside_the_accelerator_after_a_transfer(result):
    rows = by_name(result)
    # 1,000 bytes take 1 ms and the link's latency another; 2,500 FLOPs take 25 ms on the host.
    assert (rows["out"].start_ms, rows["soft"].start_ms) == pytest.approx((21.024, 23.024))
    assert result.latency_ms == pytest.approx(48.024)
    assert result.interval_ms == pytest.approx((24.012, 96.048))
    assert result.critical_path == ("tilize", "product", "act", "soft")
    assert [(each.ops, each.reason) for each in result.islands] == [
        (("soft",), "unsupported: no softmax here")
    ]


def test_padded_tiles_overflow_its_memory(result):
    assert peaks(result) == {"hbm": 2048 + 2000 + 500 + 1000, "ram": 2000}
    assert [use.fits for use in result.memory] == [False, True]
    assert "DOES NOT FIT" in placesim.render(result)


def test_another_familys_records_are_set_aside(load):
    graph = model(f"{t(8)} x", f'{t(8)} out = abs(x = x)[SelectedBackend = string("ane")]')
    result = placesim.simulate(graph, TOY)
    assert (result.policy, result.ops[0].device) == ("vendor", "npu")
    assert "recorded on apple hardware is ignored" in result.warnings[0]
    with pytest.raises(placesim.PlacesimError, match="needs its shapes"):
        placesim.simulate(load(compute_plan({"0_relu_x": ("ANE", "ANE", 100)})), TOY)
