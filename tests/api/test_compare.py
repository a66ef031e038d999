"""`compare` is fair, and ranks no further than it knows."""

import json
from dataclasses import replace

import pytest

import placesim
from helpers import EXAMPLE, ROOT, blob, compute_plan, conv_chain, model, t
from placesim import PlacesimError, Scenario
from tt import tracy

SHAPE = t(2, 256, 32, 32, dtype="fp32")
FP32 = model(
    f"{SHAPE} x", f"{SHAPE} out = conv(x = x, weight = {blob(256, 256, 3, 3, dtype='fp32')})"
)
CHIPS = ["ane", "tt-n150", "ascend", "cpu"]


def test_each_chip_gets_its_usual_precision_and_says_so():
    found = placesim.compare(replace(FP32, needs_conversion=True), CHIPS)
    assert [(row.precision, row.batch, row.dispatch) for row in found.rows] == [
        ("fp16", 2, "cpu-and-ne"),
        ("bf16, HiFi4", 2, "traced"),
        ("fp16", 2, "graph"),
        ("fp32", 2, "op by op"),
    ]
    assert found.notes[:2] == (
        "apple-m4, ascend-910b2: the model's fp32 is converted to fp16, as is usual there.",
        "tt-n150: the model's fp32 is converted to bf16, as is usual there.",
    )


def test_a_precision_that_is_asked_for_stays():
    found = placesim.compare(Scenario(FP32, "ascend").set(activations="fp32"))
    assert (found.rows[0].precision, found.notes) == ("fp32", ())


def test_default_and_planned_are_what_simulate_and_tile_give():
    graph = placesim.load("zoo:resnet18")
    [row], tiling = placesim.compare(graph, "tt-n150").rows, placesim.tile(graph, "tt-n150")
    assert (row.default_ms, row.planned_ms) == (tiling.default_ms, tiling.latency_ms)
    assert row.planned_ms < row.default_ms == placesim.simulate(graph, "tt-n150").latency_ms
    assert placesim.compare(graph, "tt-n150", plan=False).rows[0].planned_ms == row.default_ms


def test_a_plan_that_does_not_fit_is_not_ranked_however_fast():
    base = Scenario(conv_chain(2, (1, 256, 64, 64)), "ane")
    small = base.set({"memories.dram.capacity_bytes": 1000, "devices.ane.matrix_tflops": 99})
    slow, fast = placesim.compare([base, small]).rows
    assert fast.planned_ms < slow.planned_ms
    assert (slow.rank, fast.rank, fast.unranked) == (1, None, "it does not fit")


def test_a_trace_is_ranked_only_on_its_own_family(load):
    trace = load(tracy(("Matmul", 20_000, [(32, 768), (768, 768), (32, 768)], {})))
    own, other = placesim.compare(trace, ["tt-n150", "ascend"], plan=False).rows
    assert (own.rank, own.basis, own.dispatch) == (1, "measured", "kernels only")
    assert (other.rank, "another make" in other.unranked) == (None, True)


def test_the_verdict_says_when_intervals_overlap():
    graph = placesim.load("zoo:resnet18")
    near, far = (
        placesim.compare(graph, ["apple-m4", "apple-m5"]),
        placesim.compare(graph, ["ane", "cpu"]),
    )
    assert ("cannot separate" in near.verdict, near.rows[0].ties) == (True, ("apple-m5",))
    assert (far.verdict.startswith("apple-m4 is fastest"), far.rows[0].ties) == (True, ())


@pytest.mark.parametrize("by", ["kind", "module", "device", "bound"])
def test_a_diffs_groups_add_up_to_the_change(by):
    found = placesim.compare(placesim.load("zoo:resnet18"), CHIPS, by=by, plan=False)
    for diff, row in zip(found.diffs, found.rows[1:], strict=True):
        change_ms = row.planned_ms - found.rows[0].planned_ms
        assert sum(group.change_ms for group in diff.groups) == pytest.approx(change_ms)


def test_a_diff_names_the_ops_that_changed():
    base = Scenario(placesim.load("zoo:llama-decode", dims={"layers": 1}), "ascend")
    [diff] = placesim.compare([base, base.set(context=65536)], plan=False).diffs
    assert (diff.after, diff.groups[0].name) == ("context=65536", "attention")
    assert diff.groups[0].change_ms > 0.8 * diff.change_ms


def test_a_row_that_cannot_be_simulated_keeps_its_place(load):
    shares = load(compute_plan({"1_conv_x": ("ANE", "ANE CPU", 100)}))
    found = placesim.compare(shares, ["ane", "cpu"])
    assert [row.rank for row in found.rows] == [None, None]
    assert "needs its shapes" in found.rows[1].error in found.warnings[0]
    with pytest.raises(PlacesimError, match="needs its shapes"):
        placesim.compare(shares, "cpu")


def test_the_command_crosses_plans_values_and_chips(cli, tmp_path):
    plans, plot = (EXAMPLE, ROOT / "plans/resnet18.json"), tmp_path / "latency.svg"
    flags = ("--hw", "ane", "--hw", "cpu", "--vary", "batch=1,2", "--plot", plot)
    found = json.loads(cli("compare", *plans, *flags, "--json")[1])
    assert [row["name"] for row in found["rows"][:3]] == [
        "speech-commands batch=1 on apple-m4",
        "speech-commands batch=1 on cpu",
        "speech-commands batch=2 on apple-m4",
    ]
    assert (len(found["rows"]), found["warnings"], plot.exists()) == (8, [], True)
    assert any("differ in their batch" in note for note in found["notes"])
    assert "ties with" in cli("compare", *plans, *flags)[1]


@pytest.mark.parametrize("flags", ["--hw nope", "--hw ane --by colour", "--hw ane --set nope=1"])
def test_bad_usage(cli, flags):
    status, output, error = cli("compare", EXAMPLE, "--hw", "cpu", *flags.split())
    assert (status, output, error.count("\n")) == (2, "", 1)
