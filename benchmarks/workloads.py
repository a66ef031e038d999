"""Seeded task graphs for the benchmarks."""

from random import Random


def task_graph(count: int, random: Random, reach: int = 20, traffic: float = 1.0) -> dict:
    """Each task needs one to three of the `reach` before it, on 4 devices of unlike speeds.

    A task's time is its work over its device's speed, as SAGA has it. At a `traffic` of 1, an
    edge takes about as long as a task.
    """
    speeds = {f"d{n}": random.uniform(0.5, 2.0) for n in range(4)}
    works = [random.uniform(1, 20) for _ in range(count)]
    return {
        "devices": [{"name": name} for name in speeds],
        "tasks": [
            {"name": f"t{n}", "cost_ms": {name: work / speed for name, speed in speeds.items()}}
            for n, work in enumerate(works)
        ],
        "edges": [
            {"from": f"t{a}", "to": f"t{b}", "transfer_ms": traffic * random.uniform(1, 16)}
            for b in range(1, count)
            for a in sorted(
                {random.randrange(max(b - reach, 0), b) for _ in range(random.randint(1, 3))}
            )
        ],
    }
