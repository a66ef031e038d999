"""Plots take and return axes, show the result's own numbers, and stay small for a large model."""

import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure

import placesim
from helpers import EXAMPLE, PEAK_RATES, compute_plan
from placesim import PlacesimError, plots
from placesim.plots.graph_rows import Block, find_blocks, merge_rows
from tt import one_matmul

OF_RESULTS = [plots.timeline, plots.roofline, plots.memory, plots.dag]


def drawn(plot, subject, **options):
    ax = Figure().subplots()
    assert plot(subject, ax, **options) is ax
    return ax


def texts(ax):
    return [each.get_text() for each in ax.texts]


@pytest.fixture(scope="module")
def large():
    result = placesim.simulate(placesim.load("zoo:bert", dims={"layers": 250}), "ane")
    assert len(result.ops) > 5000
    return result


@pytest.mark.parametrize("plot", OF_RESULTS)
def test_five_thousand_ops_make_few_marks(large, plot):
    ax = drawn(plot, large)
    assert len(ax.get_children()) < 200
    assert sum(len(each.get_offsets()) + len(each.get_paths()) for each in ax.collections) < 300


@pytest.mark.parametrize("plot", OF_RESULTS)
def test_a_plan_without_shapes_is_drawn_or_says_why_not(load, plot):
    plan = compute_plan({"1_conv_x": ("ANE", "ANE CPU", 75), "2_relu_x": ("CPU", "CPU", 25)})
    ax = drawn(plot, placesim.simulate(load(plan), "ane"))
    assert any(each in " ".join(texts(ax)) for each in ("conv", "shapes"))


def test_the_timeline_has_a_lane_for_each_device_and_covers_the_run():
    result = placesim.simulate(placesim.load(EXAMPLE), "ane")
    ax = drawn(plots.timeline, result)
    bars = [path.get_extents().width for each in ax.collections for path in each.get_paths()]
    assert [each.get_text().split()[0] for each in ax.get_yticklabels()] == ["ane", "cpu"]
    assert sum(bars) == pytest.approx(result.latency_ms) == ax.get_xlim()[1]


def test_slices_lose_no_peak_of_memory(large):
    drawn_mib = drawn(plots.memory, large, level="sram").patches[0].get_data().values
    assert max(drawn_mib) * 2**20 == large.memory[1].peak_bytes
    with pytest.raises(PlacesimError, match="Choose from: dram, sram"):
        drawn(plots.memory, large, level="l9")


def test_a_large_matmul_at_peak_rates_is_on_the_roof():
    result = placesim.simulate(
        one_matmul(4096, 4096, 4096).graph(), "ane", policy="gpu", overrides=PEAK_RATES
    )
    [(intensity, tflops)] = drawn(plots.roofline, result).collections[0].get_offsets()
    # 2 n^3 FLOPs over three fp16 matrices of n^2, on the M4's GPU of 2.82 TFLOP/s.
    assert (intensity, tflops) == pytest.approx((4096 / 3, 2.82), rel=0.01)


def test_a_transformer_is_one_layer_times_its_depth(large):
    shown = texts(drawn(plots.dag, large))
    assert (
        shown.count("x250"),
        sum("attention [" in each or "scaled_dot" in each for each in shown),
    ) == (1, 1)


def test_a_block_starts_where_fewest_tensors_pass():
    assert find_blocks("xbabababy", [0] * 2 + [1, 5] * 4) == [Block(1, 2, 3)]
    assert find_blocks("xbabababy", [9] * 2 + [1, 5] * 4) == [Block(2, 2, 3)]


@given(
    st.lists(st.tuples(st.text("abc", min_size=1, max_size=4), st.integers(1, 5))),
    st.integers(1, 9),
)
def test_folding_keeps_every_op_once_within_the_rows(runs, most):
    ops = "".join(block * times for block, times in runs)
    repeats = find_blocks(ops, [0] * len(ops))
    rows = merge_rows(repeats, [ord(each) % 3 for each in ops], ops, most)
    assert sorted(at for row in rows for at in row.items) == list(range(len(ops)))
    assert len(rows) <= most
    assert all(
        ops[start:].startswith(ops[start : start + n] * times) for start, n, times in repeats
    )


def test_padding_and_shards_of_a_tensor_of_ten_by_two_tiles():
    graph = one_matmul(300, 64, 64).graph()
    tiling = placesim.tile(graph, "tt-n150", pins={"matmul": "height_sharded:4"})
    assert "6.2%" in texts(drawn(plots.padding, tiling))  # 300 rows in 320.
    ax = drawn(plots.shards, tiling)
    assert (texts(ax), "4 of 64 cores" in ax.get_xlabel()) == (["6", "6", "6", "2"], True)
    assert texts(drawn(plots.shards, tiling, planned=False)) == texts(ax)
    unpinned = placesim.tile(graph, "tt-n150")
    assert "No tensor is sharded" in texts(drawn(plots.shards, unpinned, planned=False))[0]


def test_without_axes_a_plot_makes_its_own():
    from matplotlib import pyplot

    pyplot.switch_backend("agg")
    sweep = placesim.sweep(placesim.Scenario(placesim.load(EXAMPLE), "ane"), {"batch": [1, 8]})
    ax = plots.pareto(sweep)
    assert (ax.figure is pyplot.gcf(), texts(ax)) == (True, ["batch=1", "batch=8"])
    pyplot.close()


def test_graphs_and_results_are_tables(monkeypatch):
    graph = placesim.load("zoo:resnet18")
    result = placesim.simulate(graph, "ane")
    assert graph.to_frame().query("kind in ('conv', 'matmul')")["flops"].sum() == 3_628_146_688
    assert result.to_frame()["share_pct"].sum() == pytest.approx(100)
    assert list(result.to_frame("memory")["level"]) == ["dram", "sram"]
    for page in (graph._repr_html_(), result._repr_html_()):
        assert (page.count("<tr>"), f"{len(graph.ops) - 20} more rows" in page) == (21, True)
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(PlacesimError, match=r"pip install '\.\[pandas\]'"):
        graph.to_frame()
