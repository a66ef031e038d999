"""The workloads of Tarnawski et al., "Efficient Algorithms for Device Placement of DNN Graph
Operators" (NeurIPS 2020), as github.com/msr-fiddle/dnn-partitioning describes them."""

import math
from collections import Counter, defaultdict
from typing import Annotated

from pydantic import ConfigDict, Field
from pydantic.alias_generators import to_camel

from placesim.errors import PlacesimError
from placesim.formatting import list_names
from placesim.frontends.source import Source
from placesim.ir import Graph, Op
from placesim.ir.task_costs import MOST_DEVICES, Costs, Edge, Processor, TaskCost
from placesim.strict_models import Record, validating

_Flag = Annotated[bool, Field(strict=False)]
_Amount = Annotated[float, Field(ge=0)]


class _Part(Record):
    model_config = ConfigDict(extra="ignore", alias_generator=to_camel)


class _Node(_Part):
    id: int
    name: str | None = None
    supported_on_fpga: _Flag
    cpu_latency: _Amount
    fpga_latency: _Amount
    size: _Amount
    is_backward_node: _Flag = False
    color_class: int | None = None


class _Edge(_Part):
    source_id: int
    dest_id: int
    cost: _Amount


class _File(_Part):
    room: _Amount = Field(alias="maxSizePerFPGA")
    accelerators: int = Field(alias="maxFPGAs", ge=0, le=MOST_DEVICES)
    cpus: int = Field(alias="maxCPUs", ge=0, le=MOST_DEVICES)
    nodes: list[_Node] = Field(fail_fast=True)
    edges: list[_Edge] = Field(fail_fast=True)


def read(source: Source) -> Graph:
    """Read a task graph on acc0, acc1, ... and cpu0, ..., under the paper's cost rule."""
    with validating():
        file = _File.model_validate(source.json or {})
    names = _name_nodes(file.nodes)
    room = math.floor(file.room)
    devices = (
        *(
            Processor(name=f"acc{n}", memory_bytes=room, copies=True)
            for n in range(file.accelerators)
        ),
        *(Processor(name=f"cpu{n}") for n in range(file.cpus)),
    )
    for at, edge in enumerate(file.edges):
        for end in {edge.source_id, edge.dest_id} - names.keys():
            raise PlacesimError(f"edges.{at}: no node has the id {end}")
    costs = Costs(
        devices=devices,
        tasks={names[node.id]: _build_cost(node, devices) for node in file.nodes},
        edges=tuple(
            Edge(source=names[each.source_id], target=names[each.dest_id], transfer_ms=each.cost)
            for each in file.edges
        ),
        rule="producers",
    )
    return Graph(
        source.name,
        tuple(_build_op(node, names[node.id]) for node in file.nodes),
        structure="tasks",
        costs=costs,
        warnings=_warn_of_uneven_edges(costs),
        format="dnn-partitioning",
    )


def _name_nodes(nodes: list[_Node]) -> dict[int, str]:
    """Return each node's name by its id. If the file's names are not unique, the ids serve."""
    for number, count in Counter(node.id for node in nodes).items():
        if count > 1:
            raise PlacesimError(f"nodes: {count} have the id {number}")
    names = {node.id: node.name or str(node.id) for node in nodes}
    return names if len(set(names.values())) == len(nodes) else {n: str(n) for n in names}


def _build_op(node: _Node, name: str) -> Op:
    way = "backward" if node.is_backward_node else "forward"
    return Op(
        name, "unknown", way, label=None if node.name == name else node.name, position=node.id
    )


def _build_cost(node: _Node, devices: tuple[Processor, ...]) -> TaskCost:
    return TaskCost(
        cost_ms={
            device.name: node.fpga_latency if device.copies else node.cpu_latency
            for device in devices
            if node.supported_on_fpga or not device.copies
        },
        bytes=math.ceil(node.size),
        group=None if node.color_class is None else str(node.color_class),
        backward=node.is_backward_node,
    )


def _warn_of_uneven_edges(costs: Costs) -> tuple[str, ...]:
    by_source = defaultdict(set)
    for edge in costs.edges:
        by_source[edge.source].add(edge.transfer_ms)
    uneven = [name for name, times in by_source.items() if len(times) > 1]
    warning = (
        f"The edges of a node must have one cost. Where they differ, the largest counts: "
        f"{list_names(uneven)}."
    )
    return (warning,) if uneven else ()
