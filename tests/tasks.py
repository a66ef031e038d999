"""Task graphs for tests, and their optima by brute force. None of this uses placesim's searches."""

import json
from itertools import permutations, product

from hypothesis import strategies as st

from helpers import source
from placesim.frontends import task_graph

# Topcuoglu, Hariri and Wu (2002), figure 3; Arabnejad and Barbosa (2014), figure 1.
EDGES = "01 02 03 04 05 17 18 26 37 38 48 57 69 79 89"
HEFT_PAPER = (
    "14,16,9 13,19,18 11,13,19 13,8,17 12,13,10 13,16,9 7,15,11 5,11,14 18,12,20 21,7,16",
    "18 12 9 11 14 19 16 23 27 23 13 15 17 11 13",
)
PEFT_PAPER = (
    "22,21,36 22,18,18 32,27,43 7,10,4 29,27,35 26,17,24 14,25,30 29,23,36 15,21,8 13,16,33",
    "17 31 29 13 7 3 30 16 11 7 57 5 9 42 7",
)


def textbook(costs, weights):
    return {
        "devices": [{"name": f"p{n}"} for n in range(3)],
        "tasks": [
            {"name": f"t{n}", "cost_ms": {f"p{d}": int(ms) for d, ms in enumerate(row.split(","))}}
            for n, row in enumerate(costs.split())
        ],
        "edges": [
            {"from": f"t{a}", "to": f"t{b}", "transfer_ms": int(ms)}
            for (a, b), ms in zip(EDGES.split(), weights.split(), strict=True)
        ],
    }


def layered(count, random, devices=3):
    """Each task needs up to three of the twenty before it."""
    names = [f"d{n}" for n in range(devices)]
    return {
        "devices": [{"name": name} for name in names],
        "tasks": [
            {"name": f"t{n}", "cost_ms": {name: random.uniform(1, 20) for name in names}}
            for n in range(count)
        ],
        "edges": [
            {"from": f"t{a}", "to": f"t{b}", "transfer_ms": random.uniform(0, 15)}
            for b in range(1, count)
            for a in sorted({random.randrange(max(b - 20, 0), b) for _ in range(3)})
        ],
    }


def graph_of(data):
    return task_graph.read(source(json.dumps(data)))


@st.composite
def small_graphs(draw, most=5):
    """With ties, free tasks, like devices, missing costs, groups and tight memories."""
    names = [f"d{n}" for n in range(draw(st.integers(1, 3)))]
    room = st.one_of(st.none(), st.integers(3, 12))
    devices = [{"name": name, "memory_bytes": draw(room)} for name in names]
    are_alike, time_ms = draw(st.booleans()), st.integers(0, 9)
    tasks = []
    for n in range(draw(st.integers(2, most))):
        cost_ms = {name: draw(time_ms) for name in names}
        if are_alike:
            cost_ms = dict.fromkeys(names, cost_ms["d0"])
        elif names[1:] and draw(st.integers(0, 3)) == 0:
            del cost_ms[draw(st.sampled_from(names))]
        group = draw(st.sampled_from([None] * 4 + ["g"]))
        size = draw(st.integers(0, 5))
        tasks.append({"name": f"t{n}", "cost_ms": cost_ms, "bytes": size, "group": group})
    edges = [
        {"from": f"t{a}", "to": f"t{b}", "transfer_ms": draw(time_ms)}
        for b in range(len(tasks))
        for a in range(b)
        if draw(st.integers(0, 2)) == 0
    ]
    return {"devices": devices, "tasks": draw(st.permutations(tasks)), "edges": edges}


def feasible(data):
    """Every way to give each task a device."""
    tasks = data["tasks"]
    for chosen in product(*(task["cost_ms"] for task in tasks)):
        where = {task["name"]: device for task, device in zip(tasks, chosen, strict=True)}
        if is_allowed(data, where):
            yield where


def is_allowed(data, where):
    tasks = data["tasks"]
    for device in (each for each in data["devices"] if each.get("memory_bytes") is not None):
        held = sum(t.get("bytes", 0) for t in tasks if where[t["name"]] == device["name"])
        if held > device["memory_bytes"]:
            return False
    return len({where[task["name"]] for task in tasks if task.get("group")}) <= 1


def least_latency(data):
    costs = {task["name"]: task["cost_ms"] for task in data["tasks"]}
    edges = [(edge["from"], edge["to"], edge["transfer_ms"]) for edge in data["edges"]]
    orders = [o for o in permutations(costs) if all(o.index(a) < o.index(b) for a, b, _ in edges)]

    def latency(where, order):
        ends, free = {}, {}
        for name in order:
            arrivals = [ends[a] + ms * (where[a] != where[b]) for a, b, ms in edges if b == name]
            start = max([free.get(where[name], 0), *arrivals])
            ends[name] = free[where[name]] = start + costs[name][where[name]]
        return max(ends.values())

    return min((latency(where, o) for where in feasible(data) for o in orders), default=None)


def assert_valid(data, result):
    """The result's own rows keep every rule of a task graph."""
    ops = {op.name: op for op in result.ops}
    ends = {name: op.start_ms + op.duration_ms for name, op in ops.items()}
    assert all(
        ops[t["name"]].duration_ms == t["cost_ms"][ops[t["name"]].device] for t in data["tasks"]
    )
    for edge in data["edges"]:
        a, b = ops[edge["from"]], ops[edge["to"]]
        assert b.start_ms >= ends[a.name] + edge["transfer_ms"] * (a.device != b.device) - 1e-9
    free = {}
    for op in sorted(ops.values(), key=lambda op: (op.start_ms, op.duration_ms)):
        assert op.start_ms >= free.get(op.device, 0) - 1e-9
        free[op.device] = ends[op.name]
    assert result.latency_ms == max(ends.values())
    assert is_allowed(data, {name: op.device for name, op in ops.items()})
