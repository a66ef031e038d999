"""`compare`, `sweep`, `tile` and `report` on systems of several chips."""

import json
import shlex
from dataclasses import replace

import pytest

import placesim
from helpers import conv_chain, source
from placesim import PlacesimError, Scenario
from placesim.config import narrowing
from placesim.frontends import plan
from placesim.report import layout
from placesim.report.tiling import page
from tests.api.test_pipelines import CHAIN, CONV_MS, COPY_MS, NPU, SYSTEM
from tt import Net

SMALL = conv_chain(3, (1, 64, 32, 32))
# Room for the activations of CHAIN, and for the weights of two of its four convs.
TWO_CONVS_BYTES = 2 * (2 * 512 * 512 * 9) + 3 * 2**20 + 10**5


@pytest.fixture
def rack(write):
    write(NPU.format(room=TWO_CONVS_BYTES), "npu.toml")
    return write(SYSTEM.format(count=2), "rack.toml")


def make_rank(**attrs):
    net = Net(512, 1024)
    net.op("all_reduce", net.matmul(net.matmul(net.x, 2048), 1024), **attrs)
    return net.graph()


def reopen(graph):
    return plan.read(source(plan.write(graph)))


def test_compare_ranks_a_system_beside_a_chip_that_is_too_small(rack):
    alone, both = placesim.compare(CHAIN, [rack.with_name("npu.toml"), rack]).rows
    assert (alone.fits, alone.rank, both.fits, both.rank) == (False, None, True, 1)
    assert both.planned_ms == pytest.approx(4 * CONV_MS + COPY_MS)
    assert both.interval_ms[0] < both.planned_ms < both.interval_ms[1]
    assert 2 * (2 * 512 * 512 * 9) < both.peak_bytes <= TWO_CONVS_BYTES
    assert (both.hardware, both.precision) == ("rack", "fp16")


@pytest.mark.parametrize("chip", ["tt-p150", "ascend-910b2"])
def test_idle_cards_neither_win_nor_lose_against_one(chip):
    found = placesim.compare(SMALL, [chip, f"{chip}-x2"])
    one, two = found.rows
    assert (two.name, two.rank, one.rank, two.plan) == (f"{chip}-x2", 1, 1, one.plan)
    assert f"{chip}-x2: Every op runs on card0, and the other devices are idle." in found.notes


def test_a_sweep_varies_a_system_and_resumes_until_a_member_changes(rack, tmp_path):
    def run():
        vary = {"members.card.count": [1, 2], "links.ring.latency_ms": [0.25, 1.25]}
        return placesim.sweep(Scenario(CHAIN, rack), vary, output=tmp_path / "rows.csv")

    rows = run().rows
    assert [row["fits"] for row in rows] == [False, False, True, True]
    split_ms = 4 * CONV_MS + COPY_MS
    assert [row["latency_ms"] for row in rows[2:]] == pytest.approx([split_ms, split_ms + 1])
    assert run().resumed == 4
    rack.with_name("npu.toml").write_text(NPU.format(room=10**9))
    assert run().resumed == 0


def test_a_sweep_refuses_what_a_system_does_not_take():
    with pytest.raises(PlacesimError, match=r"Did you mean 'card\.rules\.clock_ghz'"):
        placesim.sweep(Scenario(SMALL, "t3k"), {"rules.clock_ghz": [1]})
    with pytest.raises(PlacesimError, match="--total-ms is for one chip"):
        placesim.sweep(Scenario(SMALL, "t3k", total_ms=1), {"batch": [1]})


def test_work_that_spills_onto_the_host_is_fallback():
    vary = {"members.card.memory_bytes": [1, 10**9]}
    rows = placesim.sweep(Scenario(SMALL, "tt-p150-x2"), vary).rows
    assert [row["fallback_pct"] for row in rows] == [100, 0]


def test_a_split_model_is_tiled_and_replays():
    alone = placesim.tile(SMALL, "tt-n300")
    split = placesim.tile(SMALL, "t3k", pins={"out": "card1"})
    assert {op.name: op.chosen for op in split.ops} == {op.name: op.chosen for op in alone.ops}
    assert {op.name: op.device for op in split.ops}["out"] == "card1"
    assert alone.latency_ms < split.latency_ms < split.default_ms
    assert " on card1" in layout.as_string(page(split, 5), 200)
    assert split.settings == {"card.rules.lowering": "tuned"}
    again = placesim.simulate(saved := reopen(split.plan))
    assert (again.hardware, again.latency_ms, again.warnings) == (
        "tt-n300-x8",
        split.latency_ms,
        (),
    )
    assert "layouts and tilings are ignored" in placesim.simulate(saved, "ascend-x8").warnings[-1]
    moved = placesim.place(saved, time_limit=0.05)
    assert placesim.simulate(reopen(moved.plan)).latency_ms == moved.latency_ms


def test_a_pin_on_a_system_may_be_a_layout():
    pins = {"out": "width_sharded"}
    [out] = (op for op in placesim.tile(SMALL, "t3k", pins=pins).ops if op.name == "out")
    assert (out.verdict, out.chosen.choice.partition(":")[0]) == ("pinned", "width_sharded")
    with pytest.raises(PlacesimError, match=r"unknown device 'wide'.* Nor is it a layout"):
        placesim.tile(SMALL, "t3k", pins={"out": "wide"})


@pytest.mark.usefixtures("_without_rendering")
def test_the_review_of_a_system_shows_each_device(rack):
    review = placesim.review(Scenario(CHAIN, rack), require_fit=True)
    assert review.passed
    assert review.verdict.endswith("The ops run on 2 of the 2 devices: card0 (2), card1 (2).")
    assert "| card1 | 2 |" in review.to_markdown()
    assert "<h2>By device</h2>" in review.to_html()
    events = json.loads(review.to_trace())["traceEvents"]
    assert len({each["tid"] for each in events if each.get("cat") == "conv"}) == 2


def test_ranks_are_told_apart_by_their_systems():
    graph, systems = make_rank(), ["tt-n300-x2", "t3k"]
    two, eight = placesim.compare(graph, systems, plan=False).rows
    assert [(row.name, row.hardware) for row in (two, eight)] == [
        ("tt-n300-x2",) * 2,
        ("tt-n300-x8",) * 2,
    ]
    for row, chips in ((two, 2), (eight, 8)):
        alone = placesim.simulate(graph, "tt-n300", overrides={"rules.group_size": chips})
        assert row.planned_ms == alone.latency_ms
    rows = placesim.sweep(Scenario(graph, "t3k"), {"hw": systems}).rows
    assert [row["latency_ms"] for row in rows] == [two.planned_ms, eight.planned_ms]
    assert placesim.simulate(graph, "t3k").hardware == "tt-n300-x8"


def test_a_system_that_is_too_small_for_a_rank_is_a_row_with_an_error():
    small, large = placesim.compare(make_rank(group_size=8), ["tt-n300-x2", "t3k"], plan=False).rows
    assert ("among 8 chips" in small.error, large.rank) == (True, 1)


def test_a_timing_of_a_rank_scales_its_edits():
    rows = placesim.sweep(Scenario(make_rank(), "t3k", total_ms=5), {"hw": ["t3k"]}).rows
    assert rows[0]["latency_ms"] == pytest.approx(5)


@pytest.mark.parametrize("key", ["rules.clock_ghz", "card.rules.clock_ghz"])
def test_the_plan_of_a_rank_replays_on_its_system(key):
    pins = {"all_reduce": "0.5ms"}
    tiling = placesim.tile(make_rank(), "t3k", overrides={key: 0.5}, pins=pins)
    for hw in (None, "t3k"):
        again = placesim.simulate(reopen(tiling.plan), hw)
        assert (again.hardware, again.latency_ms) == (tiling.hardware, tiling.latency_ms)
        assert (tiling.hardware, again.warnings) == ("tt-n300-x8", ())
    faster = placesim.simulate(reopen(tiling.plan), overrides={key: 1})
    assert faster.latency_ms < tiling.latency_ms


@pytest.mark.parametrize("hw", ["tt-n300", "tt-n300-x4"])
def test_the_plan_of_a_rank_keeps_the_runtime_settings_elsewhere(hw):
    tiling = placesim.tile(make_rank(group_size=2), "t3k", overrides={"rules.dispatch": "untraced"})
    again = placesim.simulate(reopen(tiling.plan), hw)
    assert again.latency_ms == tiling.latency_ms
    assert again.warnings[0].endswith("Dropped: nothing.")


@pytest.mark.parametrize("graph", [make_rank(), SMALL])
def test_advice_on_a_system_can_be_pasted(cli, tmp_path, graph):
    placesim.save(graph, path := tmp_path / "model.json")
    given = (path, "--hw", "tt-n300-x2", "--set", "card.rules.dispatch=untraced", "--json")
    found = json.loads(cli("report", *given)[1])
    flagged = {each["flags"]: each["latency_ms"] for each in found["advice"] if each["flags"]}
    assert (found["hardware"], "--set card.rules.dispatch=traced" in flagged) == (
        "tt-n300-x2",
        True,
    )
    for flags, latency_ms in flagged.items():
        pasted = json.loads(cli("simulate", *given, "--no-advice", *shlex.split(flags))[1])
        assert pasted["latency_ms"] == latency_ms


@pytest.mark.parametrize("hw", ["tt-n300", "tt-n300-x2"])
def test_each_verb_narrows_a_request_once(monkeypatch, hw):
    def double_batch(request):
        return replace(request, hw="tt-n300", dims={"batch": 2 * request.dims["batch"]})

    wanted = Scenario(SMALL, "tt-n300", dims={"batch": 4})
    default_ms, tiled_ms = wanted.simulate().latency_ms, wanted.tile().latency_ms
    monkeypatch.setattr(narrowing, "narrow_to_one_chip", double_batch)
    asked = Scenario(SMALL, hw, dims={"batch": 2})
    [row], review = placesim.compare(asked).rows, placesim.review(asked)
    assert (row.hardware, row.default_ms, row.planned_ms) == (hw, default_ms, tiled_ms)
    assert (review.result.latency_ms, review.tiling.latency_ms) == (default_ms, tiled_ms)
    assert not any("--dim" in (each.flags or "") for each in review.result.advice)
    assert placesim.sweep(asked.set(batch=1), {"batch": [2]}).rows[0]["latency_ms"] == default_ms
