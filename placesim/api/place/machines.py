"""A model on devices of equal rank that run at once, with every cost known beforehand."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import inf
from typing import NamedTuple

from placesim import schedule
from placesim.api.scenario import Scenario
from placesim.api.simulate import result_of
from placesim.cost import intervals
from placesim.cost.basis import Timed
from placesim.cost.kernel_time import Cost
from placesim.cost.timing import Timing
from placesim.hardware import Profile
from placesim.hardware.schema import Device, Memory, Runtime
from placesim.ir import Choice, Graph
from placesim.lowering.kernels import Failure, Kernel, KernelCounters, KernelProgram, Reason
from placesim.lowering.placement import Placed, Placement
from placesim.pipeline import Run
from placesim.results.simulation import PEERS, Load, Result
from placesim.schedule import Buffer
from placesim.schedule.workload import Assignment, Workload


class Unit(NamedTuple):
    """What a workload does not say of one device."""

    level: str
    capacity_bytes: int | None
    reserved_bytes: int = 0
    """What it holds beside its tasks' bytes, if it has any task."""
    bytes_factor: float = 1.0
    """How much larger than the workload says it stores them."""
    trust: Cost = Cost(0.0, None, 1.0, 1.0)
    """The interval and the basis of its costs."""
    bounds: Mapping[str, str | None] = {}
    """What limits each op there."""
    failures: Sequence[Failure] = ()
    """Where its runtime would stop, if it had those ops."""


@dataclass(frozen=True, kw_only=True)
class Machine:
    """A task graph on its own devices, or a model on a system."""

    scenario: Scenario
    graph: Graph
    name: str
    family: str
    """Whose choices a plan for it holds."""
    work: Workload
    units: Sequence[Unit]
    default_policy: str
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()
    reasons: Mapping[int, str] = field(default_factory=dict)
    """By task, why it has no choice of device."""

    def result(self, policy: str, why: str, assignment: Assignment, order: Sequence[int]) -> Result:
        """The simulation of a placement."""
        result = result_of(run := self._run(policy, why, assignment, order), None)
        work, loads_ms = self.work, self.work.loads_ms(assignment)
        own_ms: list[list[float]] = [[] for _ in work.devices]
        for costs, device in zip(work.costs_ms, assignment, strict=True):
            own_ms[device].append(costs[device])
        loads = tuple(
            Load(device=name, op_count=len(own), load_ms=ms, copies_ms=max(ms - sum(own), 0.0))
            for name, own, ms in zip(work.devices, own_ms, loads_ms, strict=True)
        )
        result = replace(result, by_bound=()) if self.graph.costs else result
        return replace(result, period_ms=max(loads_ms), loads=loads, fallback_pct=None)._of(run)

    def _run(self, policy: str, why: str, assignment: Assignment, order: Sequence[int]) -> Run:
        work, ops = self.work, self.graph.ops
        buffers = self._held(assignment)
        problem = replace(work.problem(assignment, order), buffers=buffers)
        kernels, costs, nothing = [], [], KernelCounters()
        for at, task in zip(order, problem.tasks, strict=True):
            name, unit = task.name, self.units[assignment[at]]
            kind = "task" if self.graph.costs and ops[at].kind == "unknown" else ops[at].kind
            kernels.append(Kernel(name, kind, task.device, (name,), nothing))
            low, high, basis = unit.trust.low, unit.trust.high, unit.trust.basis
            costs.append(Cost(task.duration_ms, unit.bounds.get(name), low, high, basis))
        usual = [Placed(Choice(device=name), Reason(why)) for name in work.devices]
        placed = {
            op.name: Placed(usual[device].choice, Reason(self.reasons[at]))
            if at in self.reasons
            else usual[device]
            for at, (op, device) in enumerate(zip(ops, assignment, strict=True))
        }
        failures = tuple(
            failure
            for name, unit in zip(work.devices, self.units, strict=True)
            for failure in unit.failures
            if failure.op in placed and placed[failure.op].choice.device == name
        )
        timing = Timing(tuple(kernels), problem, tuple(costs))
        return Run(
            self.scenario,
            self._profile(),
            self.graph,
            self.graph,
            Placement(policy, work.devices[0], placed, tuple(self.warnings), tuple(work.devices)),
            KernelProgram(timing.kernels, buffers, tuple(self.notes), failures=failures),
            timing,
            Timed(timing, intervals.basis(timing)),
            schedule.run(problem),
        )

    def _held(self, assignment: Assignment) -> dict[str, Buffer]:
        held, used, buffers = self.work.held_bytes(assignment), set(assignment), {}
        for at, (name, unit) in enumerate(zip(self.work.devices, self.units, strict=True)):
            if self.work.room[at] < inf and at in used:
                size = held[at] if unit.bytes_factor == 1 else int(held[at] * unit.bytes_factor)
                buffers[f"on {name}"] = Buffer(f"on {name}", size + unit.reserved_bytes, name, True)
        return buffers

    def _profile(self) -> Profile:
        """What reports ask of a profile. It has no rates, as the costs are known."""
        first, *others = names = self.work.devices
        return Profile.model_construct(
            name=self.name,
            family=self.family,
            devices={name: Device.model_construct(memory=name) for name in names},
            memories={
                name: Memory.model_construct(level=unit.level, capacity_bytes=unit.capacity_bytes)
                for name, unit in zip(names, self.units, strict=True)
                if unit.capacity_bytes is not None
            },
            runtime=Runtime(accelerator=first, fallback=first, partners=others, label=PEERS),
        )
