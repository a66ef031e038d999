"""`tile`, and the search behind it."""

import ast
import json
from itertools import pairwise, product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import placesim
from helpers import ROOT, by_name
from placesim.lowering.search_space import Option, SearchNode
from placesim.search import tiling as search
from tt import Net, layout, one_matmul


class Chain:
    """Each node turns a state into a state, at a price. State k holds k bytes on chip."""

    capacity_bytes = 2

    def __init__(self, prices):
        self.prices = prices
        self.nodes = [
            SearchNode((f"op{n}",), (f"t{n}",), (f"t{n + 1}",)) for n in range(len(prices))
        ]
        self.last_reads = {f"t{n}": n for n in range(len(prices))}

    def options(self, at, states):
        prices = enumerate(self.prices[at][states[0] or 0])
        return [Option(price, k, (k or None,), (k,), k == 0) for k, price in prices]

    def default(self, at, states):
        return self.options(at, states)[0]

    def overflows(self, chosen):
        return []


def three(each):
    return st.lists(each, min_size=3, max_size=3)


@given(st.lists(three(three(st.integers(1, 50))), min_size=1, max_size=5))
def test_on_a_chain_the_search_agrees_with_brute_force(prices):
    paths = ((0, *each) for each in product(range(3), repeat=len(prices)))
    fitting = (path for path in paths if all(a + b <= 2 for a, b in pairwise(path)))
    best = min(
        sum(prices[at][path[at]][path[at + 1]] for at in range(len(prices))) for path in fitting
    )
    assert (
        sum(
            step.option.time_ms for step in search.find_best_plan(Chain(prices), search.Threshold())
        )
        == best
    )


@pytest.mark.parametrize(("price", "taken"), [(85, 100), (75, 75)])
def test_a_saving_within_the_error_is_a_tie(price, taken):
    [step] = search.find_best_plan(Chain([[[100, price, 200]]]), search.Threshold(tie=0.25))
    assert step.option.time_ms == taken


@st.composite
def nets(draw):
    """Convs, pools and residual adds on an image, and then matmuls on its pixels."""
    side, channels = draw(st.sampled_from([7, 32, 57, 224])), st.sampled_from([3, 32, 100, 512])
    net = Net(draw(st.sampled_from([1, 8])), draw(channels), side, side)
    x = net.x
    for kind in draw(st.lists(st.integers(0, 4), max_size=4)):
        if kind < 2:
            x = net.conv(x, draw(channels), 1 + 2 * kind, draw(st.integers(1, 2)))
        elif kind == 2:
            x = net.op("add", net.op("gelu", net.conv(x, x.shape[1])), x)
        elif kind == 3:
            half = (*x.shape[:2], *(-(-each // 2) for each in x.shape[2:]))
            x = net.op("max_pool", x, shape=half, kernel_sizes=(3, 3))
        else:
            x = net.op("mystery", x)
    x = net.op("reshape", x, shape=(x.elements // x.shape[1], x.shape[1]))
    for _ in range(draw(st.integers(0, 2))):
        x = net.op("softmax", net.op("exp", net.matmul(x, draw(channels))))
    return net.graph()


@settings(max_examples=40)
@given(nets(), st.sampled_from(["tt-n300", "tt-p150"]))
def test_a_plan_is_never_worse_and_replays_as_it_was_costed(graph, hw):
    result = placesim.tile(graph, hw)
    if result.default_fits:
        assert (result.fits, result.latency_ms <= result.default_ms) == (True, True)
    assert sum(op.chosen.duration_ms for op in result.ops) == pytest.approx(result.latency_ms)
    assert sum(op.saved_ms for op in result.ops) == pytest.approx(result.saved_ms, abs=1e-9)
    # What is shown as a choice can be pinned, and is then the same plan.
    pins = {op.name: op.chosen.choice for op in result.ops if op.verdict == "changed"}
    pinned = placesim.simulate(graph, hw, pins=pins, overrides=result.settings)
    assert pinned.latency_ms == pytest.approx(result.latency_ms)
    for way in (each for op in result.ops for each in (op.chosen, *op.runners_up) if each.config):
        assert isinstance(ast.parse(f"call(\n{way.config}\n)").body[0].value, ast.Call)


def test_neighbours_share_a_sharding():
    net = Net(8, 64, 64, 64)
    net.conv(net.conv(net.conv(net.x, 64), 64, name="middle"), 64)
    result = placesim.tile(net.graph(), "tt-n150")
    assert result.ops[1].chosen.kernels == ("halo", "conv2d")
    middle = next(each for each in result.tensors if each.name == "middle")
    # 8 x 64 x 64 rows are 1,024 tiles, or 16 for each of 64 cores, by 2 across.
    assert (middle.memory, middle.shard_shape, middle.bank_bytes) == ("l1", (16, 2), 32 * 2048)
    assert "create_sharded_memory_config((512, 64)" in result.ops[1].chosen.config
    assert result.tensors[-1].memory == "dram"


def test_a_pin_is_kept_and_shows_its_cost():
    graph = one_matmul(1024, 5376, 5376).graph()
    [slow], [aided] = (
        placesim.tile(graph, "tt-p150", pins={"mm": each}, overrides={"rules.grid": "12x10"}).ops
        for each in ("l1 auto", "l1")
    )
    assert (slow.verdict, slow.chosen.cores, slow.saved_ms < -0.5) == ("pinned", 22, True)
    assert (aided.chosen.choice[:11], aided.chosen.duration_ms < 0.4) == ("l1 mcast_2d", True)


def test_a_pinned_sharding_is_the_one_that_the_op_runs_in():
    net = Net(1, 512, 7, 7)
    net.op("gelu", net.op("add", y := net.conv(net.x, 512, name="conv"), y))
    [conv, *_] = placesim.tile(net.graph(), "tt-n150", pins={"conv": "height_sharded"}).ops
    assert conv.chosen.choice.startswith("height_sharded:2 by_height")


def test_a_pin_says_what_it_could_not_apply():
    result = placesim.tile(one_matmul(64, 64, 64).graph(), "tt-n150", pins={"mm": "l1 slices:2"})
    assert result.warnings[0] == "Ignored slices:2 for 1 op that cannot take it: mm."


def test_a_layout_that_does_not_fit_is_mended():
    net = Net(6, 16, 384, 384, dtype="fp32", layout=layout())
    net.op(
        "relu",
        net.op("exp", net.op("relu", net.x, layout=layout("l1")), layout=layout("l1")),
        layout=layout(),
    )
    result = placesim.tile(net.graph(), "tt-n300")
    assert (result.baseline, result.default_fits, result.fits) == ("recorded", False, True)


def test_a_saved_plan_replays_and_is_the_next_default(cli, tmp_path):
    plan = tmp_path / "tuned.json"
    tiled = json.loads(cli("tile", "zoo:resnet18", "--hw", "tenstorrent", "-o", plan, "--json")[1])
    replayed = json.loads(cli("simulate", plan, "--hw", "tt-n150", "--json")[1])
    assert replayed["latency_ms"] == tiled["latency_ms"] < tiled["default_ms"]
    again = placesim.tile(placesim.load(plan), "tt-n150")
    assert (again.baseline, again.default_ms) == ("saved", tiled["latency_ms"])
    assert "Dropped: the choices" in placesim.simulate(placesim.load(plan), "ane").warnings[0]
    keys = {"name", "shape", "dtype", "layout", "memory", "logical_bytes", "stored_bytes"}
    assert (tiled["fits"], keys <= tiled["tensors"][0].keys()) == (True, True)


def test_the_page_groups_by_module_and_folds_repeats(cli):
    page = cli("tile", "zoo:resnet50", "--hw", "tt-n150", "--top", "6")[1]
    # The third stage has six blocks, and five of them have no stride.
    assert ("\nlayer3.*, saves" in page, "layer3.1.conv2 x5" in page) == (True, True)
    assert ("not compiled" in page, max(map(len, page.split("\n"))) <= 100) == (True, True)


def test_a_name_stays_text(cli, tmp_path):
    net = Net(1, 64, 56, 56)
    net.conv(net.conv(net.x, 64, name="[red]\x1b[2J\nimport os"), 64)
    placesim.save(net.graph(), plan := tmp_path / "plan.json")
    page = cli("tile", plan, "--hw", "tt-n150")[1]
    assert ("# [red]\\x1b[2J\\nimport os" in page, "\x1b" in page) == (True, False)


def test_a_table_is_planned_op_by_op():
    result = placesim.tile(placesim.load(ROOT / "plans/op-table.csv"), "tt-n150")
    assert (result.fits, {op.chosen.fits for op in result.ops}) == (None, {True})


@pytest.mark.parametrize("hw", ["ane", "cpu"])
def test_a_runtime_that_takes_no_choices_shows_its_own(hw):
    graph = placesim.load("zoo:resnet18")
    result = placesim.tile(graph, hw)
    assert (result.fits, result.saved_ms, result.plan.ops) == (True, 0, graph.ops)
    assert result.latency_ms == placesim.simulate(graph, hw).latency_ms
    assert {op.verdict for op in result.ops} == {"default"}


def test_released_plans_and_profiles_keep_their_meaning():
    folder = ROOT / "tests/released"
    hw = folder / "profile-v1-tenstorrent.toml"
    ops = by_name(placesim.simulate(placesim.load(folder / "plan-v1-tiled.json"), hw))
    assert (ops["wide"].tiles, ops["head"].basis) == (4, "fitted")
    assert ("mcast_2d" in ops["head"].reason, "at LoFi, into l1" in ops["head"].reason) == (
        True,
        True,
    )
    traced = placesim.simulate(placesim.load(folder / "plan-v1-traced.json"), hw)
    assert (traced.basis, traced.latency_ms) == ("measured", pytest.approx(0.071))


def test_the_default_has_a_basis_of_its_own():
    graph = placesim.load(ROOT / "tests/released/plan-v1-traced.json")
    result = placesim.tile(graph, "tt-n150", pins={"matmul": "cores:1 mcast_in0"})
    assert (result.default_basis, result.basis) == ("measured", "fitted")


def test_the_tuned_graph_is_searched_and_its_rewrites_are_told(cli, tmp_path):
    net = Net(8, 64, 32, 32)
    net.conv(net.op("relu", net.op("add", net.conv(net.x, 64), net.x, name="sum")), 64)
    graph, result = net.graph(), placesim.tile(net.graph(), "tt-n150")
    assert result.default_ms == placesim.simulate(graph, "tt-n150").latency_ms
    assert (result.settings, result.plan.settings.overrides) == ({"rules.lowering": "tuned"},) * 2
    assert [(each.change, each.count) for each in result.rewrites] == [("Fuse relu into add", 1)]
    [fused] = [op for op in result.ops if op.rewritten]
    assert (fused.name, fused.saved_ms) == ("sum", result.rewrites_saved_ms)
    assert (fused.default.kernels[-2:], fused.chosen.kernels[-1]) == (("binary", "unary"), "binary")
    placesim.save(graph, path := tmp_path / "net.json")
    assert "x1  Fuse relu into add" in cli("tile", path, "--hw", "tt-n150")[1]


@pytest.mark.parametrize("lowering", ["tt-mlir", "plain"])
def test_the_users_own_lowering_is_searched_as_it_is(lowering):
    graph, overrides = placesim.load("zoo:bert", dims={"layers": 1}), {"rules.lowering": lowering}
    result = placesim.tile(graph, "tt-n150", overrides=overrides)
    assert (result.settings, result.rewrites, result.rewrites_saved_ms) == ({}, (), 0)
    assert placesim.simulate(result.plan).latency_ms == result.latency_ms < result.default_ms
    assert sum(op.chosen.duration_ms for op in result.ops) == pytest.approx(result.latency_ms)


def test_a_chain_gains_together_though_no_op_beats_the_tie():
    prices = [[[100, 95, 200]] * 3, [[100, 200, 200], [90, 200, 200], [200] * 3]]
    plans = (
        search.find_best_plan(Chain(prices), search.Threshold(tie=0.25, waives_tie_in_chains=each))
        for each in (False, True)
    )
    assert [[step.option.time_ms for step in plan] for plan in plans] == [[100, 100], [95, 90]]


def test_a_whole_transformer_layer_stays_sharded():
    # As in tt-metal's models/demos/metal_BERT_large_11, at batch 8 in its sharded config.
    graph = placesim.load("zoo:bert-large", dims={"batch": 8, "seq": 384, "layers": 3})
    low = {"weights": "bfp8_b", "activations": "bfp8_b", "fidelity": "LoFi"}
    result = placesim.tile(graph, "tt-n150", overrides=low)
    layer = [op for op in result.ops if ".layer.1." in op.name and op.chosen.kernels]
    assert len(layer) >= 8
    assert all("_sharded:" in op.chosen.choice for op in layer)
    replay = placesim.simulate(result.plan)
    assert (replay.latency_ms, replay.fits) == (result.latency_ms, True)


def test_a_trace_keeps_to_its_cores_and_fits(data):
    result = placesim.tile(
        placesim.load(data / "data/tenstorrent/traces/bh20_oft.csv.gz"), "tt-p150"
    )
    ways = [way for op in result.ops for way in (op.chosen, op.default)]
    assert (max(way.cores or 0 for way in ways), {way.fits for way in ways}) == (20, {True})
