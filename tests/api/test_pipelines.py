"""Throughput: the paper's graphs and cost rule, and systems of several chips."""

import json
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import placesim
from helpers import EXAMPLE, ROOT, conv_chain, damaged, source
from placesim import PlacesimError
from placesim.api.place import workloads
from placesim.frontends import partitioning
from placesim.search import annealing, bounds, budget, coarsening

# Tarnawski et al. (2020), as their program computes them: the best contiguous splits.
AUTHORS_MS = {
    "layer_graphs/bert24_inference": 17.7899,
    "layer_graphs/bert24_training": 41.7458,
    "layer_graphs/gnmt_inference": 32.9107,
    "layer_graphs/resnet50_inference": 33.7747,
    "layer_graphs/inceptionv3_inference": 51.5519,
    "operator_graphs/bert_l-3_inference": 27.9186,
    "operator_graphs/bert_l-3_training": 65.3031,
    "operator_graphs/bert_l-6_training": 72.865,
    "operator_graphs/bert_l-12_inference": 147.478,
    "operator_graphs/resnet50_inference": 124.349,
    "operator_graphs/resnet50_training": 255.194,
}
SYSTEM = """
format_version = 1
family = "system"
[members.card]
profile = "npu.toml"
count = {count}
[links.ring]
source = "card"
target = "card"
topology = "ring"
both_ways = true
latency_ms = 0.25
bandwidth_gb_per_s = 1
"""
NPU = """
format_version = 1
extends = "roofline"
devices.npu = {{ matrix_tflops = 1, bandwidth_gb_per_s = 1e9 }}
memories.dram.capacity_bytes = {room}
runtime.kernel_ms.npu = 0
"""


@pytest.fixture(autouse=True)
def _steps_alone_end_a_search(monkeypatch):
    monkeypatch.setattr(budget, "_CLOCK_SHARE", 1e6)


def period_by_the_paper(data, where):
    """The largest load, or None if a rule is broken. `where` has each node's device by its id."""
    nodes, loads = data["nodes"], []
    classes = {(n["colorClass"], where[n["id"]]) for n in nodes if "colorClass" in n}
    if len(classes) > len({color for color, _ in classes}):
        return None
    for device in set(where.values()):
        own = [node for node in nodes if where[node["id"]] == device]
        if device.startswith("cpu"):
            loads.append(sum(node["cpuLatency"] for node in own))
            continue
        if sum(n["size"] for n in own) > data["maxSizePerFPGA"] or not all(
            node["supportedOnFpga"] for node in own
        ):
            return None
        crossing = {
            edge["sourceId"]: edge["cost"]
            for edge in data["edges"]
            if (where[edge["sourceId"]] == device) != (where[edge["destId"]] == device)
        }
        loads.append(sum(node["fpgaLatency"] for node in own) + sum(crossing.values()))
    return max(loads)


def devices_of(graph, result):
    return {op.position: row.device for op, row in zip(graph.ops, result.ops, strict=True)}


@st.composite
def small_files(draw):
    ids, amount = [3 * n + 1 for n in range(draw(st.integers(2, 5)))], st.integers(0, 9)
    nodes = [
        {
            "id": number,
            "supportedOnFpga": draw(st.sampled_from([1, True, True, 0])),
            "cpuLatency": 3 * draw(amount),
            "fpgaLatency": draw(amount),
            "size": draw(amount),
            "isBackwardNode": draw(st.booleans()),
            **({"colorClass": 7} if draw(st.integers(0, 3)) == 0 else {}),
        }
        for number in ids
    ]
    costs = {number: draw(amount) / 2 for number in ids}
    edges = [
        {"sourceId": a, "destId": b, "cost": costs[a]}
        for a, b in product(ids, ids)
        if a < b and draw(st.booleans())
    ]
    counts = {"maxFPGAs": draw(st.integers(1, 3)), "maxCPUs": 1}
    return {"maxSizePerFPGA": draw(st.integers(5, 30)), **counts, "nodes": nodes, "edges": edges}


def least_period(data):
    names = [*(f"acc{n}" for n in range(data["maxFPGAs"])), "cpu0"]
    ids = [node["id"] for node in data["nodes"]]
    ways = (dict(zip(ids, each, strict=True)) for each in product(names, repeat=len(ids)))
    return min(ms for where in ways if (ms := period_by_the_paper(data, where)) is not None)


@settings(max_examples=60)
@given(small_files(), st.booleans())
def test_the_period_agrees_with_brute_force(data, without_annealing):
    graph, least_ms = partitioning.read(source(json.dumps(data))), least_period(data)
    with pytest.MonkeyPatch.context() as patch:
        if without_annealing:
            patch.setattr(annealing.Annealer, "anneal", lambda _, start, *rest: start)
        found = placesim.place(graph, time_limit=2)
    assert (found.objective, found.optimal) == ("throughput", True)
    assert found.period_ms == least_ms == period_by_the_paper(data, devices_of(graph, found))
    units, _ = coarsening.contract(workloads.from_task_graph(graph, graph.costs))
    assert bounds.period_ms(units, bounds.prices(units), budget.Budget(10)) <= least_ms + 1e-9


@pytest.mark.parametrize("name", AUTHORS_MS)
def test_the_authors_contiguous_splits_are_matched(data, name):
    path = data / "data/placement" / f"{name}.json"
    graph = placesim.load(path)
    found = placesim.place(graph, contiguous=True, time_limit=1)
    assert found.period_ms == pytest.approx(AUTHORS_MS[name], rel=1e-4)
    where = devices_of(graph, found)
    assert found.period_ms == pytest.approx(
        period_by_the_paper(json.loads(path.read_text()), where)
    )


def test_a_split_that_is_not_contiguous(data):
    """The paper's integer program gives 21.91."""
    found = placesim.place(
        placesim.load(data / "data/placement/operator_graphs/bert_l-3_inference.json")
    )
    assert (found.period_ms, found.lower_bound_ms) == pytest.approx((21.91, 21.91), abs=0.005)
    assert "less than the 27.9 ms of --contiguous" in placesim.render(found)
    again = placesim.simulate(found.plan)
    assert (again.latency_ms, again.period_ms) == (found.latency_ms, found.period_ms)


def test_clusters_find_what_single_moves_miss(data):
    path = data / "data/placement/operator_graphs/bert_l-12_inference.json"
    found = placesim.place(graph := placesim.load(path))
    period_ms = period_by_the_paper(json.loads(path.read_text()), devices_of(graph, found))
    assert found.period_ms == pytest.approx(period_ms)
    assert period_ms < 0.9 * 147.478


NODES = [
    {"id": n, "supportedOnFpga": 1, "cpuLatency": 50, "fpgaLatency": 4, "size": 1} for n in range(3)
]
EDGES = [{"sourceId": 0, "destId": n, "cost": n} for n in (1, 2)]
FORK = json.dumps(
    {"maxSizePerFPGA": 1, "maxFPGAs": 3, "maxCPUs": 0, "nodes": NODES, "edges": EDGES}, indent=1
)


def test_a_result_leaves_once_and_passes_through_the_host(load):
    found = placesim.place(load(FORK))
    assert [each.load_ms for each in found.loads] == [4 + 2] * 3
    assert found.latency_ms == 4 + 2 + 2 + 4
    assert "the largest counts: 0" in found.warnings[0]


@given(damaged(FORK))
def test_a_damaged_file_gives_a_result_or_an_error(text):
    try:
        result = placesim.simulate(partitioning.read(source(text)))
    except PlacesimError:
        return
    assert result.period_ms >= 0


@pytest.fixture
def system(write):
    def system(count, room=10**9):
        write(NPU.format(room=room), "rack/npu.toml")
        return write(SYSTEM.format(count=count), "rack/rack.toml")

    return system


# Four convs, each of 2 x 512 x 512 x 9 x 32 x 32 FLOPs, that hand on 2 x 512 x 32 x 32 bytes.
CHAIN = conv_chain(4, (1, 512, 32, 32))
CONV_MS = 4.831838208 * (1 + 2 / 32)  # A row's border is worked on too.
COPY_MS = 0.25 + 1.048576


def test_a_pipeline_over_two_cards(system):
    found = placesim.place(CHAIN, system(2), objective="throughput")
    assert [op.device for op in found.ops] in (
        ["card0"] * 2 + ["card1"] * 2,
        ["card1"] * 2 + ["card0"] * 2,
    )
    assert (found.period_ms, found.optimal) == (pytest.approx(2 * CONV_MS + COPY_MS), True)
    assert found.latency_ms == pytest.approx(4 * CONV_MS + COPY_MS)
    assert found.baseline_ms == pytest.approx(4 * CONV_MS)
    assert found.interval_ms[0] < found.latency_ms < found.interval_ms[1]
    assert placesim.place(CHAIN, system(2)).latency_ms == pytest.approx(4 * CONV_MS)


def test_a_copy_across_a_ring_takes_two_hops(system):
    result = placesim.simulate(CHAIN, system(4), pins={"*": "card0", "out": "card2"})
    assert result.latency_ms == pytest.approx(4 * CONV_MS + 2 * COPY_MS)


def test_memory_forces_a_split_or_is_named(system):
    weights, activations = 2 * 512 * 512 * 9, 3 * 2**20
    found = placesim.place(CHAIN, system(2, 2 * weights + activations))
    assert found.latency_ms == pytest.approx(4 * CONV_MS + COPY_MS)
    assert [use.fits for use in found.memory] == [True, True]
    assert min(use.peak_bytes for use in found.memory) > 2 * weights
    with pytest.raises(PlacesimError, match="the memory of card0, card1 holds"):
        placesim.place(CHAIN, system(2, weights + activations))


def test_the_built_in_system(cli, tmp_path):
    flags = ("--hw", "tt-p150-x4", "--json")
    search = ("--objective", "throughput", "--time-limit", 0.5, "--forbid", "*=card3")
    found = json.loads(cli("place", "zoo:resnet18", *flags, *search, "-o", tmp_path / "p.json")[1])
    one = placesim.simulate(placesim.load("zoo:resnet18"), "tt-p150").latency_ms
    assert found["baseline_ms"] == pytest.approx(one)
    assert found["lower_bound_ms"] <= found["period_ms"] < one / 2
    assert [each["op_count"] > 0 for each in found["loads"]][:4] == [True, True, True, False]
    again = json.loads(cli("simulate", tmp_path / "p.json", *flags)[1])
    assert (again["latency_ms"], again["period_ms"]) == (found["latency_ms"], found["period_ms"])
    assert "Dropped:" in cli("simulate", tmp_path / "p.json", "--hw", "tt-p150")[1]
    assert "links.ethernet.bandwidth_gb_per_s" in cli("hw", "tt-p150-x4")[1]


def test_what_a_card_lacks_goes_to_the_host():
    result = placesim.simulate(
        placesim.load(EXAMPLE), "tt-p150-x4", overrides={"card.rules.unsupported_ops": ["cumsum"]}
    )
    assert [op.type for op in result.ops if op.device == "host"] == ["cumsum"]


def test_a_system_takes_figures_and_a_precision():
    graph = placesim.load("zoo:resnet18")
    plain = placesim.simulate(graph, "tt-p150-x4")
    changes = {"members.card.count": 2, "weights": "bfp8_b"}
    changed = placesim.simulate(graph, "tt-p150-x4", overrides=changes)
    assert [each.device for each in changed.loads] == ["card0", "card1", "host"]
    assert changed.memory[0].peak_bytes < 0.7 * plain.memory[0].peak_bytes
    with pytest.raises(PlacesimError, match=r"as in card\.rules\.clock_ghz"):
        placesim.simulate(graph, "tt-p150-x4", overrides={"rules.clock_ghz": 1})


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('target = "card"', 'target = "cart"', "links.ring: unknown member 'cart'"),
        (
            "[links.ring]",
            '[members.host]\nprofile = "cpu"\n[links.ring]',
            "none lead from card0 to host",
        ),
        ('"npu.toml"', '"tt-p15"', "members.card.profile: unknown hardware 'tt-p15'"),
        ('"npu.toml"', '"rack.toml"', "members.card: .*this is a system of several chips"),
        ("count = 2", "count = 0", "members.card.count: input should be greater"),
    ],
)
def test_a_bad_system(system, old, new, cause):
    path = system(2)
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(PlacesimError, match=f"rack.toml: .*{cause}"):
        placesim.describe_hardware(path)


def test_the_verbs_for_one_chip_refuse_a_system(cli):
    status, _, error = cli("validate", ROOT / "plans/squeezenet-timings.csv", "--hw", "tt-p150-x4")
    assert (status, "this is a system of several chips" in error) == (2, True)


def test_a_released_system_opens():
    described = placesim.describe_hardware(ROOT / "tests/released/system-v1.toml")
    assert list(described["members"]) == ["card0", "card1", "host"]
