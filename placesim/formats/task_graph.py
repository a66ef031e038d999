"""A user's task graph: devices, tasks with a cost on each, and edges with a transfer time."""

import math

from pydantic import Field

from placesim.errors import PlacesimError
from placesim.formats.source import Source
from placesim.graph import Graph, Op
from placesim.graph.costs import Costs, Edge, Processor, TaskCost
from placesim.graph.kinds import KINDS
from placesim.validation import Record, validating


class _Device(Record):
    name: str
    memory_bytes: float | None = Field(default=None, ge=0)


class _Task(Record):
    name: str
    cost_ms: dict[str, float | None]
    bytes: float | None = Field(default=None, ge=0)
    kind: str = "task"
    group: str | None = None


class _Edge(Record):
    source: str = Field(alias="from")
    to: str
    transfer_ms: float = 0.0


class _File(Record):
    name: str | None = None
    devices: list[_Device]
    tasks: list[_Task]
    edges: list[_Edge] = Field(default_factory=list)


def read(source: Source) -> Graph:
    """The tasks as ops, with their costs."""
    with validating():
        file = _File.model_validate(source.json or {})
    if not file.tasks:
        raise PlacesimError("tasks: there are none")
    costs = Costs(
        devices=tuple(map(_processor, file.devices)),
        tasks={task.name: _cost(task) for task in file.tasks},
        edges=tuple(
            Edge(source=edge.source, target=edge.to, transfer_ms=edge.transfer_ms)
            for edge in file.edges
        ),
    )
    ops = tuple(Op(t.name, t.kind if t.kind in KINDS else "unknown", t.kind) for t in file.tasks)
    return Graph(file.name or source.name, ops, structure="tasks", costs=costs, format="task-graph")


def _processor(device: _Device) -> Processor:
    room = device.memory_bytes
    return Processor(name=device.name, memory_bytes=None if room is None else math.floor(room))


def _cost(task: _Task) -> TaskCost:
    cost_ms = {device: ms for device, ms in task.cost_ms.items() if ms is not None}
    return TaskCost(cost_ms=cost_ms, bytes=math.ceil(task.bytes or 0), group=task.group)
