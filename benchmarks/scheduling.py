"""List scheduling and search, side by side with the HEFT of SAGA.

Usage: python benchmarks/scheduling.py     (about five minutes)

SAGA's licence bars commercial use, so placesim does not depend on it. Run this in an environment
that you throw away: pip install . anrg-saga==2.0.2
"""

import json
import logging
import sys
import tempfile
import time
from itertools import combinations_with_replacement
from pathlib import Path
from random import Random
from statistics import mean

from saga import Network, TaskGraph
from saga.schedulers import HeftScheduler
from workloads import task_graph

import placesim
from placesim.api.place.workloads import from_task_graph
from placesim.search.list_scheduling import ListScheduler

TASKS, GRAPHS, LEAST_RATIO = 5000, 20, 100


def by_saga(data: dict) -> tuple[float, float]:
    """Return SAGA's makespan, and the seconds of the scheduler alone."""
    first = data["tasks"][0]["cost_ms"]
    speeds = {name: first["d0"] / ms for name, ms in first.items()}
    pairs = combinations_with_replacement(speeds, 2)
    network = Network.create(
        list(speeds.items()), [(a, b, float("inf") if a == b else 1.0) for a, b in pairs]
    )
    graph = TaskGraph.create(
        [(task["name"], task["cost_ms"]["d0"]) for task in data["tasks"]],
        [(edge["from"], edge["to"], edge["transfer_ms"]) for edge in data["edges"]],
    )
    start = time.perf_counter()
    return HeftScheduler().schedule(network, graph).makespan, time.perf_counter() - start


def loaded(data: dict) -> placesim.Graph:
    """Return a task graph as placesim reads it from a file."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "tasks.json")).write_text(json.dumps(data))
        return placesim.load(path)


def speed() -> bool:
    """Print the times of both, and say whether the target is met."""
    graph = loaded(data := task_graph(TASKS, Random(0)))
    their_ms, their_s = by_saga(data)
    print(f"| {TASKS:,} tasks | Time | Makespan | Faster by |\n|---|--:|--:|--:|")
    print(f"| SAGA's HEFT | {their_s:.1f} s | {their_ms:,.1f} ms | |")
    jobs = {
        "placesim's HEFT": lambda: (
            ListScheduler(from_task_graph(graph, graph.costs)).heft().makespan_ms
        ),
        "All of `simulate`": lambda: placesim.simulate(graph).latency_ms,
    }
    ratios = []
    for title, job in jobs.items():
        start = time.perf_counter()
        makespan_ms, taken_s = job(), time.perf_counter() - start
        ratios.append(their_s / taken_s)
        print(f"| {title} | {taken_s:.3f} s | {makespan_ms:,.1f} ms | {ratios[-1]:.0f} times |")
    return ratios[0] >= LEAST_RATIO


def quality() -> bool:
    """Print what the search gains on each graph, and say whether it never loses."""
    print("\n| Tasks | Reach | Traffic | SAGA | `place` | Gain | Gap | Time |\n" + "|--:" * 8 + "|")
    gains, gaps = [], []
    for seed in range(GRAPHS):
        count = round(100 * 10 ** (seed / (GRAPHS - 1)))
        reach, traffic = (5, 10, 20, 100)[seed % 4], (0.2, 1, 5)[seed % 3]
        data = task_graph(count, Random(seed), reach, traffic)
        their_ms, graph, start = by_saga(data)[0], loaded(data), time.perf_counter()
        best = placesim.place(graph)
        gains.append(100 * (1 - best.latency_ms / their_ms))
        gaps.append(best.gap_pct)
        print(
            f"| {count} | {reach} | {traffic} | {their_ms:,.1f} | {best.latency_ms:,.1f} "
            f"| {gains[-1]:.1f}% | {gaps[-1]:.1f}% | {time.perf_counter() - start:.1f} s |"
        )
    print(f"\ngain  {mean(gains):.1f}% on average, from {min(gains):.1f}% to {max(gains):.1f}%")
    print(f"gap   {mean(gaps):.1f}% on average, and {max(gaps):.1f}% at most")
    return min(gains) > -1e-9


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    sys.exit(int(not all([speed(), quality()])))
