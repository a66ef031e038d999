"""Tasks that are still to be placed, and what each choice costs. Tasks and devices go by index."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import inf
from typing import NamedTuple

from placesim.schedule.problem import Problem, Task

Assignment = Sequence[int]
"""The device of each task."""


class Flow(NamedTuple):
    """A result of one task that others need. It goes to each of their devices once."""

    source: int
    targets: tuple[int, ...]
    size: float


class Route(NamedTuple):
    """The way from one device to another, which any number of flows share with no loss."""

    latency_ms: float = 0.0
    ms_per_size: float = 0.0
    sender: float = 0.0
    receiver: float = 0.0
    """The parts of a copy's time that count towards the loads of its two ends."""

    def time_ms(self, size: float) -> float:
        """Return the time that one copy of this size takes."""
        return self.latency_ms + size * self.ms_per_size


@dataclass(frozen=True, kw_only=True)
class Workload:
    """The tasks and devices of a placement problem.

    A flow's source is listed before its targets. A device holds the bytes of its tasks throughout.
    """

    tasks: Sequence[str]
    devices: Sequence[str]
    costs_ms: Sequence[Sequence[float]]
    """The time of each task on each device, which is infinite where it cannot run."""
    flows: Sequence[Flow]
    routes: Sequence[Sequence[Route]]
    """The route from each device to each other. A device's route to itself is free."""
    sizes: Sequence[int]
    room: Sequence[float]
    """The capacity of each device in bytes, which is infinite where there is no limit."""
    groups: Sequence[int]
    """For each task, the first of the tasks that must share its device."""
    backward: frozenset[int] = frozenset()
    """The tasks that go through a pipeline in reverse."""

    @cached_property
    def inputs(self) -> list[list[tuple[int, float]]]:
        """For each task, the tasks that it needs, each with the size of what it gets from them."""
        inputs: list[list[tuple[int, float]]] = [[] for _ in self.tasks]
        for source, targets, size in self.flows:
            for target in targets:
                inputs[target].append((source, size))
        return inputs

    @cached_property
    def outputs(self) -> list[list[tuple[int, float]]]:
        """For each task, the tasks that need it, each with the size of what they get from it."""
        outputs: list[list[tuple[int, float]]] = [[] for _ in self.tasks]
        for source, targets, size in self.flows:
            outputs[source] += [(target, size) for target in targets]
        return outputs

    @cached_property
    def members(self) -> dict[int, list[int]]:
        """The tasks of each group."""
        members = defaultdict(list)
        for task, group in enumerate(self.groups):
            members[group].append(task)
        return dict(members)

    @cached_property
    def group_sizes(self) -> dict[int, int]:
        """The bytes of each group."""
        return {group: sum(self.sizes[n] for n in tasks) for group, tasks in self.members.items()}

    @cached_property
    def options(self) -> list[list[int]]:
        """For each task, the devices on which its whole group can run."""
        able = [[d for d, ms in enumerate(costs) if ms < inf] for costs in self.costs_ms]
        for task, group in enumerate(self.groups):
            if task != group:
                able[group] = [device for device in able[group] if device in able[task]]
        return [able[group] for group in self.groups]

    def held_bytes(self, assignment: Assignment) -> list[int]:
        """Return the bytes that each device holds under an assignment."""
        held = [0] * len(self.devices)
        for device, size in zip(assignment, self.sizes, strict=True):
            held[device] += size
        return held

    def allows(self, assignment: Assignment) -> bool:
        """Return whether each task is with its group, can run there, and fits in memory."""
        return all(
            device == assignment[group] and costs[device] < inf
            for device, group, costs in zip(assignment, self.groups, self.costs_ms, strict=True)
        ) and all(a <= b for a, b in zip(self.held_bytes(assignment), self.room, strict=True))

    def loads_ms(self, assignment: Assignment) -> list[float]:
        """Return the time that each device spends on one input. The largest is a pipeline's period.

        A sender pays once for a flow, at the most expensive of its routes.
        """
        loads = [0.0] * len(self.devices)
        for device, costs in zip(assignment, self.costs_ms, strict=True):
            loads[device] += costs[device]
        for flow in self.flows:
            source, sent_ms = assignment[flow.source], 0.0
            for target in {assignment[task] for task in flow.targets} - {source}:
                route = self.routes[source][target]
                loads[target] += route.receiver * route.time_ms(flow.size)
                sent_ms = max(sent_ms, route.sender * route.time_ms(flow.size))
            loads[source] += sent_ms
        return loads

    def problem(self, assignment: Assignment, order: Sequence[int]) -> Problem:
        """Return the scheduling problem of an assignment, with the tasks in `order`."""
        reads: list[list[str]] = [[] for _ in self.tasks]
        writes: list[list[str]] = [[] for _ in self.tasks]
        transit_ms = {}
        for number, (source, targets, size) in enumerate(self.flows):
            writes[source].append(name := str(number))
            routes = self.routes[assignment[source]]
            for target in targets:
                reads[target].append(name)
                if time_ms := routes[device := assignment[target]].time_ms(size):
                    transit_ms[name, self.devices[device]] = time_ms
        tasks = (
            Task(
                self.tasks[at],
                self.devices[assignment[at]],
                self.costs_ms[at][assignment[at]],
                tuple(reads[at]),
                tuple(writes[at]),
            )
            for at in order
        )
        return Problem(tasks=tuple(tasks), concurrent=True, in_order=True, transit_ms=transit_ms)
