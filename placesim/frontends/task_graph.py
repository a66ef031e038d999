"""A user's task graph: devices, tasks with a cost on each, and edges with a transfer time."""

import math
from collections.abc import Callable
from functools import cache, partial

from pydantic import Field

from placesim.errors import PlacesimError
from placesim.frontends.source import Source
from placesim.ir import Graph, Op
from placesim.ir.kinds import KINDS
from placesim.ir.task_costs import Costs, Edge, Processor, TaskCost
from placesim.names import match_name
from placesim.strict_models import Record, validating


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


class File(Record):
    """Tasks with their own costs. docs/placement.md describes each key."""

    name: str | None = None
    devices: list[_Device] = Field(fail_fast=True)
    tasks: list[_Task] = Field(fail_fast=True)
    edges: list[_Edge] = Field(default_factory=list, fail_fast=True)


def read(source: Source) -> Graph:
    """Read the tasks as ops, with their costs."""
    with validating():
        file = File.model_validate(source.json or {})
    if not file.tasks:
        raise PlacesimError("tasks: there are none")
    device_of = cache(partial(match_name, known=[device.name for device in file.devices]))
    costs = Costs(
        devices=tuple(map(_build_processor, file.devices)),
        tasks={task.name: _build_cost(task, device_of) for task in file.tasks},
        edges=tuple(
            Edge(source=edge.source, target=edge.to, transfer_ms=edge.transfer_ms)
            for edge in file.edges
        ),
    )
    ops = tuple(Op(t.name, t.kind if t.kind in KINDS else "unknown", t.kind) for t in file.tasks)
    return Graph(file.name or source.name, ops, structure="tasks", costs=costs, format="task-graph")


def _build_processor(device: _Device) -> Processor:
    room = device.memory_bytes
    return Processor(name=device.name, memory_bytes=None if room is None else math.floor(room))


def _build_cost(task: _Task, device_of: Callable[[str], str]) -> TaskCost:
    cost_ms = {device_of(name): ms for name, ms in task.cost_ms.items() if ms is not None}
    if len(cost_ms) < len(task.cost_ms) - [*task.cost_ms.values()].count(None):
        raise PlacesimError(f"task '{task.name}' has two costs for one device")
    return TaskCost(cost_ms=cost_ms, bytes=math.ceil(task.bytes or 0), group=task.group)
