"""Seeded graphs for the benchmarks."""

from random import Random


def task_graph(count: int, random: Random, reach: int = 20, traffic: float = 1.0) -> dict:
    """Return tasks for 4 unlike devices, each of which needs 1 to 3 of the `reach` before it.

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


def plan_without_repeats(count: int) -> dict:
    """Return a plan of `count` ops in a chain, in which no two ops have the same type and shapes.

    A linear layer, an activation and a transpose take turns. The transpose lets both axes change,
    so the tensors stay small and the model fits on every chip.
    """
    random, seen = Random(0), {frozenset((128, 256))}
    shape, last, ops = [128, 256], "x", []
    tensors = {last: {"shape": shape, "dtype": "fp16"}}
    for at in range(count):
        name, (rows, columns) = f"op{at}", shape
        op = {"name": name, "inputs": [last], "outputs": [name], "roles": ["x"]}
        if at % 3 == 0:
            while frozenset(shape) in seen or shape[0] == shape[1]:
                shape = [rows, random.randrange(64, 1024)]
            seen.add(frozenset(shape))
            weight = f"{name}.weight"
            tensors[weight] = {"shape": [shape[1], columns], "dtype": "fp16", "constant": True}
            op |= {"kind": "matmul", "type": "linear"}
            op |= {"inputs": [last, weight], "roles": ["x", "weight"]}
            op["matmul"] = {"batch": 1, "m": rows, "k": columns, "n": shape[1]}
        elif at % 3 == 1:
            op |= {"kind": "activation", "type": "silu"}
        else:
            op |= {"kind": "transpose", "attrs": {"perm": [1, 0]}}
            shape = [columns, rows]
        tensors[name], last = {"shape": shape, "dtype": "fp16"}, name
        ops.append(op)
    ends = {"inputs": ["x"], "outputs": [last]}
    return {"format": "placesim-plan", "version": 1, **ends, "tensors": tensors, "ops": ops}
