"""Graphs as workloads: a task graph's own costs, and a model's costs as a run has shown them."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from math import inf

from placesim.cost.timing import Timing
from placesim.ir import Graph, Tensor
from placesim.ir.task_costs import Costs, Processor
from placesim.schedule.workload import Flow, Route, Workload


def from_task_graph(graph: Graph, costs: Costs) -> Workload:
    """Return a task graph as a workload, in which the size of a flow is its time in ms."""
    position = {op.name: at for at, op in enumerate(graph.ops)}
    tasks, firsts = [costs.tasks[name] for name in position], dict[str, int]()
    return Workload(
        tasks=list(position),
        devices=[device.name for device in costs.devices],
        costs_ms=[[task.cost_ms.get(each.name, inf) for each in costs.devices] for task in tasks],
        flows=list(_list_flows(costs, position)),
        routes=[[_find_route(costs, a, b) for b in costs.devices] for a in costs.devices],
        sizes=[task.bytes for task in tasks],
        room=[inf if each.memory_bytes is None else each.memory_bytes for each in costs.devices],
        groups=[
            at if task.group is None else firsts.setdefault(task.group, at)
            for at, task in enumerate(tasks)
        ],
        backward=frozenset(at for at, task in enumerate(tasks) if task.backward),
    )


def _list_flows(costs: Costs, position: Mapping[str, int]) -> Iterator[Flow]:
    if costs.rule == "edges":
        for edge in costs.edges:
            yield Flow(position[edge.source], (position[edge.target],), edge.transfer_ms)
        return
    by_source = defaultdict(list)
    for edge in costs.edges:
        by_source[edge.source].append(edge)
    for source, edges in by_source.items():
        targets = tuple(dict.fromkeys(position[edge.target] for edge in edges))
        yield Flow(position[source], targets, max(edge.transfer_ms for edge in edges))


def _find_route(costs: Costs, source: Processor, target: Processor) -> Route:
    if source is target:
        return Route()
    if costs.rule == "edges":
        return Route(0.0, 1.0)
    # Between two accelerators a result goes through the host's memory, as two copies.
    copies = source.copies + target.copies
    return Route(0.0, copies, source.copies / copies, target.copies / copies) if copies else Route()


def list_tensor_flows(graph: Graph, stored: Mapping[str, Tensor]) -> list[Flow]:
    """Return a flow for each result that an op reads, with its bytes as `stored` has them."""
    readers: dict[str, dict[int, None]] = defaultdict(dict)
    for at, op in enumerate(graph.ops):
        for tensor in op.inputs:
            readers[tensor.name][at] = None
    return [
        Flow(at, tuple(readers[tensor.name]), stored.get(tensor.name, tensor).stored_bytes)
        for at, op in enumerate(graph.ops)
        for tensor in op.outputs
        if tensor.name in readers
    ]


def sum_op_times_ms(timing: Timing, names: Collection[str]) -> dict[str, float]:
    """Return the time of each op's kernels and launches, without copies to and from a host.

    A fused op has none. An inserted kernel counts with the next op, or at the end with the last.
    """
    times_ms, waiting_ms, last = dict.fromkeys(names, 0.0), 0.0, next(iter(names))
    for kernel, task in zip(timing.program.kernels, timing.problem.tasks, strict=True):
        if not kernel.counters.crosses_bus:
            waiting_ms += task.duration_ms + task.launch_ms
        if kernel.ops and kernel.ops[0] in times_ms:
            times_ms[last := kernel.ops[0]] += waiting_ms
            waiting_ms = 0.0
    times_ms[last] += waiting_ms
    return times_ms
