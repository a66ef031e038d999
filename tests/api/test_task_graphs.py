"""Users' own costs: reading them, the policies, and the search for the least latency."""

import json
import os
import random
import signal
from dataclasses import replace

import pytest
from hypothesis import given, settings

import placesim
import tasks
from helpers import ROOT, TRICKY, by_name, damaged, source
from placesim import PlacesimError
from placesim.api.place import workloads
from placesim.frontends import plan, task_graph
from placesim.search import bounds, budget, makespan
from placesim.search.list_scheduling import IdleSlots
from tasks import HEFT_PAPER, PEFT_PAPER, assert_valid, graph_of, textbook

PAIR = {
    "devices": [{"name": "npu", "memory_bytes": 1000}, {"name": "cpu"}],
    "tasks": [
        {"name": "a", "cost_ms": {"npu": 1, "cpu": 9}, "bytes": 600},
        {"name": "b", "cost_ms": {"cpu": 2}},
    ],
    "edges": [{"from": "a", "to": "b", "transfer_ms": 0.5}],
}


@pytest.fixture
def pair(write):
    return write(json.dumps(PAIR), "pair.json")


@pytest.mark.parametrize(("paper", "heft", "best"), [(HEFT_PAPER, 80, 73), (PEFT_PAPER, 133, 113)])
def test_the_textbook_instances(paper, heft, best):
    graph = graph_of(data := textbook(*paper))
    assert placesim.simulate(graph).latency_ms == heft
    assert placesim.simulate(graph, policy="optimal").latency_ms == best
    found = placesim.place(graph)
    assert (found.latency_ms, found.lower_bound_ms, found.optimal) == (best, best, True)
    assert (found.baseline, found.baseline_ms, found.saved_ms) == ("heft", heft, heft - best)
    assert_valid(data, found)


def test_the_command_and_its_replay(cli, pair, tmp_path):
    status, output, _ = cli("place", pair, "-o", tmp_path / "placed.json", "--json")
    found = json.loads(output)
    assert (status, found["latency_ms"], found["lower_bound_ms"]) == (0, 3.5, 3.5)
    assert [(op["device"], op["start_ms"]) for op in found["ops"]] == [("npu", 0), ("cpu", 1.5)]
    [memory] = found["memory"]
    assert [memory[key] for key in ("device", "peak_bytes", "fits")] == ["npu", 600, True]
    again = json.loads(cli("simulate", tmp_path / "placed.json", "--json")[1])
    assert (again["latency_ms"], again["policy"]) == (3.5, "saved")
    assert again.keys() < found.keys()
    assert "ignored" in cli("simulate", pair, "--hw", "ane")[1]
    assert cli("simulate", pair, "--require-device", "cpu")[0] == 1
    assert cli("simulate", pair, "--policy", "cpu", "--require-device", "cpu")[0] == 0


@settings(max_examples=120)
@given(tasks.small_graphs())
def test_the_search_agrees_with_brute_force(data):
    graph, least_ms = graph_of(data), tasks.least_latency(data)
    if least_ms is None:
        with pytest.raises(PlacesimError, match="no placement is feasible"):
            placesim.place(graph)
        return
    found = placesim.place(graph)
    assert (found.latency_ms, found.optimal) == (least_ms, True)
    assert_valid(data, found)
    saved = plan.read(source(plan.write(found.plan)))
    assert (saved, placesim.simulate(saved).latency_ms) == (found.plan, least_ms)
    work = workloads.from_task_graph(graph, graph.costs)
    assert bounds.makespan_ms(work, bounds.prices(work), bounds.tails_ms(work)) <= least_ms + 1e-9


@settings(max_examples=60)
@given(tasks.small_graphs())
def test_branch_and_bound_needs_no_help(data):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(makespan._LocalSearch, "explore", lambda *_: None)
        if (least_ms := tasks.least_latency(data)) is not None:
            assert placesim.place(graph_of(data)).latency_ms == least_ms


def test_a_large_search_is_valid_repeatable_and_beats_every_policy(monkeypatch):
    monkeypatch.setattr(budget, "_CLOCK_SHARE", 1e6)
    data = tasks.layered(150, random.Random(1))
    graph = graph_of(data)
    found, again, other = (placesim.place(graph, time_limit=0.3, seed=seed) for seed in (1, 1, 2))
    assert found == again != other
    assert_valid(data, found)
    usual = [placesim.simulate(graph, policy=each).latency_ms for each in ("heft", "fill", "d0")]
    assert found.lower_bound_ms < found.latency_ms < min(usual)
    assert found.gap_pct == pytest.approx(100 * (1 - found.lower_bound_ms / found.latency_ms))
    assert placesim.place(found.plan, time_limit=1e-6).latency_ms <= found.latency_ms


def test_the_clock_ends_a_search():
    found = placesim.place(graph_of(tasks.layered(60, random.Random(2))), time_limit=1e-6)
    assert found.latency_ms <= found.baseline_ms
    limited = budget.Budget(1e-9)
    limited.steps = 1e9
    assert (limited.spend(1), limited.stopped_by) == (False, "clock")


def test_ctrl_c_gives_the_best_so_far(monkeypatch, cli, write, tmp_path):
    data, changes = tasks.layered(60, random.Random(3)), makespan._LocalSearch.neighbour_schedules

    def interrupted(search, turns):
        for turn, each in enumerate(changes(search, turns)):
            if turn == 20:
                os.kill(os.getpid(), signal.SIGINT)
            yield each

    monkeypatch.setattr(makespan._LocalSearch, "neighbour_schedules", interrupted)
    before, saved = signal.getsignal(signal.SIGINT), tmp_path / "placed.json"
    file = write(json.dumps(data), "tasks.json")
    status, output, _ = cli("place", file, "--time-limit", 3600, "-o", saved, "--json")
    found = json.loads(output)
    assert (status, found["stopped_by"]) == (0, "interrupt")
    assert "best placement so far" in found["warnings"][0]
    assert placesim.simulate(placesim.load(saved)).latency_ms == found["latency_ms"]
    assert signal.getsignal(signal.SIGINT) is before


def test_pins_and_forbids():
    data = textbook(*HEFT_PAPER)
    data["tasks"][9]["kind"] = "softmax"
    found = placesim.place(graph_of(data), pins={"t[0-2]": "p0"}, forbid={"softmax": ["p1", "p2"]})
    ops = by_name(found)
    assert {ops[name].device for name in ("t0", "t1", "t2", "t9")} == {"p0"}
    assert ops["t0"].reason == "pinned by --pin t[0-2]=p0"
    assert found.optimal
    moved = placesim.simulate(found.plan, pins={"t9": "p1"})
    assert {op.name for op in moved.ops if op.device != ops[op.name].device} == {"t9"}


def capped(rooms, sizes):
    devices = [{"name": f"d{n}", "memory_bytes": room} for n, room in enumerate(rooms)]
    cost_ms = {device["name"]: 1 for device in devices}
    listed = [{"name": f"t{n}", "cost_ms": cost_ms, "bytes": size} for n, size in enumerate(sizes)]
    return {"devices": devices, "tasks": listed, "edges": []}


@pytest.mark.parametrize(
    ("rooms", "sizes", "cause"),
    [
        ((5, 8), (1, 9), "op 't1' needs 9 bytes, and the largest memory that could serve, d1's"),
        ((5, 8), (7, 7, 1), "the memory of d1 holds 8 bytes, and the ops that can go nowhere else"),
        ((5, 5), (4, 4, 3), "the memory of d0, d1 holds 10 bytes, .* need 11: 't0', 't1', 't2'"),
        ((5, 5), (3, 3, 3), "'t0', 't1', 't2' cannot be packed whole into the memory of d0, d1"),
    ],
)
def test_what_prevents_a_placement_is_named(rooms, sizes, cause):
    graph = graph_of(capped(rooms, sizes))
    with pytest.raises(PlacesimError, match=f"no placement is feasible: {cause}"):
        placesim.place(graph)
    assert placesim.simulate(graph).fits is False


def test_a_packing_that_no_greedy_rule_finds():
    data = capped((10, 10), (5, 4, 3, 3, 3, 2))
    assert_valid(data, placesim.place(graph_of(data)))
    assert placesim.simulate(graph_of(data)).fits


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"to": "b"', '"to": "c"', "the edge from 'a' to 'c': unknown task 'c'"),
        ('"to": "b"', '"to": "a"', "the ops form a cycle: a -> a"),
        ('"name": "b"', '"name": "a"', "two ops are named 'a'"),
        ('"name": "cpu"', '"name": "npu"', "two devices are named 'npu'"),
        ('{"cpu": 2}', "{}", "task 'b' has a cost on no device"),
        ('{"cpu": 2}', '{"cpv": 2}', "task 'b': unknown device 'cpv'. Did you mean 'cpu'?"),
        ('{"cpu": 2}', '{"cpu": -2}', "the cost of task 'b' must be from 0"),
        ('{"cpu": 2}', '{"cpu": NaN}', "tasks.1.cost_ms.cpu: input should be a finite number"),
        ('"bytes": 600', '"byte": 600', "tasks.0.byte: unknown key"),
        ("0.5", "-1", "the time of an edge from 'a' must be from 0"),
    ],
)
def test_a_bad_file(cli, write, old, new, cause):
    file = write(json.dumps(PAIR).replace(old, new), "bad.json")
    status, output, error = cli("place", file)
    assert (status, output) == (2, "")
    assert f"{file}: {cause}" in error


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("place --pin b=npu", "--pin b=npu: 'b' cannot run there"),
        ("place --forbid b=cpu", "op 'b' has no device left to run on"),
        ("place --forbid x=cpu", "--forbid x: no op has such a name"),
        ("place --forbid a=gpu", "unknown device 'gpu'"),
        ("place --time-limit 0", "--time-limit must be a positive number"),
        ("place --objective speed", "unknown objective 'speed'"),
        ("place --objective latency --contiguous", "--contiguous is for the throughput"),
        ("simulate --policy recorded", "unknown policy 'recorded'"),
        ("simulate --set weights=int8", "--set is for one chip"),
        ("simulate --dim batch=2", "--dim needs shapes"),
        *(
            (f"{verb} --hw ane", "A task graph has its own devices and costs")
            for verb in (
                "tile",
                "compare",
                "report -o x.html",
                "sweep --vary weights=int8",
                "validate",
            )
        ),
    ],
)
def test_bad_usage(cli, pair, arguments, cause):
    verb, *flags = arguments.split()
    status, _, error = cli(verb, pair, *flags)
    assert status == 2
    assert cause in error


def test_a_model_still_needs_a_chip(cli):
    status, _, error = cli("place", "zoo:resnet18")
    assert (status, "--hw" in error) == (2, True)


def test_an_order_against_an_edge_is_refused():
    saved = placesim.place(graph_of(PAIR)).plan
    with pytest.raises(PlacesimError, match="'b' comes before 'a', which it needs"):
        placesim.simulate(replace(saved, choices=replace(saved.choices, order=("b", "a"))))


@given(damaged(json.dumps(PAIR, indent=1)))
def test_a_damaged_file_gives_a_result_or_an_error(text):
    try:
        result = placesim.place(task_graph.read(source(text)))
    except PlacesimError:
        return
    assert result.lower_bound_ms <= result.latency_ms


def test_tricky_names_stay_text_and_the_plots_draw():
    data = textbook(*HEFT_PAPER)
    text = json.dumps(data).replace('"p0"', '"$p[red]$"')
    for n, name in enumerate(TRICKY):
        text = text.replace(f'"t{n}"', json.dumps(name))
    found = placesim.place(task_graph.read(source(text)))
    page = placesim.render(found)
    assert "$p[red]$" in page
    assert "\x1b" not in page
    assert "<script>" not in found._repr_html_()
    assert list(found.to_frame("moves").columns)[:2] == ["source", "target"]
    from matplotlib.figure import Figure

    for plot in (placesim.plots.timeline, placesim.plots.dag, placesim.plots.memory):
        plot(found, Figure().add_subplot()).figure.draw_without_rendering()


def test_a_released_plan_from_task_graph_replays():
    result = placesim.simulate(placesim.load(ROOT / "tests/released/plan-v1-tasks.json"))
    assert (result.policy, result.latency_ms) == ("saved", 3.5)


@pytest.mark.parametrize("seed", range(3))
def test_a_task_takes_the_first_gap_that_holds_it(seed):
    draws, gaps, busy = random.Random(seed), IdleSlots(0), []
    for turn in range(900):
        # Many narrow gaps come first, and then tasks that must pass over most of them.
        ready = 10 * turn if turn < 600 else draws.randrange(3000)
        cost = draws.randint(1, 8) if turn >= 600 or turn % 90 == 0 else draws.randint(7, 9)
        expected = ready
        for start, end in sorted(busy):
            expected = end if start < expected + cost and end > expected else expected
        at, start = gaps.find(ready, cost)
        assert start == expected
        gaps.fill(at, start, start + cost)
        busy.append((start, start + cost))


def test_saved_is_a_results_policy_but_none_to_ask_for():
    data = {
        "devices": [{"name": "d0"}],
        "tasks": [{"name": "t0", "cost_ms": {"d0": 1}}],
        "edges": [],
    }
    saved = placesim.place(graph_of(data)).plan
    assert placesim.simulate(saved).policy == "saved"
    with pytest.raises(PlacesimError, match="unknown policy 'saved'"):
        placesim.simulate(saved, policy="saved")
