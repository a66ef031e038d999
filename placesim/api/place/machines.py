"""A model on devices of equal rank that run at once, with every cost known beforehand."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from math import inf
from typing import NamedTuple, Self

from placesim.api.place.constraints import Forbidden, match_devices, match_forbidden
from placesim.config.request import Request
from placesim.config.saved_settings import describe_replay
from placesim.cost.anchoring import Estimate
from placesim.cost.kernel_time import Cost
from placesim.cost.timing import Timing
from placesim.errors import PlacesimError
from placesim.formatting import list_names
from placesim.hardware import Profile
from placesim.hardware.schema import Device, Memory, Runtime
from placesim.hardware.system import System
from placesim.ir import Choice, Graph
from placesim.ir.diagnostics import Diagnostic, warning
from placesim.lowering.counters import KernelCounters
from placesim.lowering.placement import Placed, Placement
from placesim.lowering.program import Kernel, KernelProgram
from placesim.lowering.sequences import Launch
from placesim.lowering.target import Reason
from placesim.memory.plans import Failure, MemoryPlan
from placesim.passes.pins import match_ops
from placesim.pipeline import Compiled, Pipeline, Run
from placesim.results.multi_device_run import MultiDeviceRun, SystemRun
from placesim.results.simulation import PEERS, Load
from placesim.schedule import Buffer
from placesim.schedule.workload import Assignment, Workload


class Unit(NamedTuple):
    """What a workload does not say of one device."""

    level: str
    capacity_bytes: int | None
    """What a model can have of its memory."""
    working_bytes: int = 0
    """What it holds beside its tasks' bytes, if it has any task."""
    reserved_bytes: int = 0
    """What its driver and runtime keep, beyond `capacity_bytes`."""
    bytes_factor: float = 1.0
    """Its tasks' bytes as it stores them, over their bytes in the workload."""
    uncertainty: Cost = Cost(0.0, None, 1.0, 1.0)
    """The interval and the basis of its costs."""
    bounds: Mapping[str, str | None] = {}
    """The resource that limits each op there."""
    failures: Sequence[Failure] = ()
    """Where its runtime would stop, if it had those ops."""


@dataclass(frozen=True, kw_only=True)
class Machine:
    """A task graph on its own devices, or a model on a system."""

    request: Request
    pipeline: Pipeline
    graph: Graph
    name: str
    family: str
    """The family that a plan's choices for this machine are saved under."""
    work: Workload
    units: Sequence[Unit]
    default_policy: str
    diagnostics: tuple[Diagnostic, ...] = ()
    reasons: Mapping[int, str] = field(default_factory=dict)
    """By task, why it has no choice of device."""
    system: System | None = None
    members: Mapping[str, Run] = field(default_factory=dict)
    """By member of the system, the run of the whole model on one such chip."""
    chip_pins: frozenset[str] = frozenset()
    """The patterns of the pins that those runs have taken, as they give a layout or a rewrite."""

    def with_limits(self, pins: Mapping[str, str], forbidden: Forbidden) -> Self:
        """Return the machine under `--pin` and `--forbid`. A later pin wins."""
        work, graph = self.work, self.graph
        position = {name: at for at, name in enumerate(work.tasks)}
        allowed: dict[int, set[str]] = {}
        reasons, diagnostics = dict(self.reasons), list(self.diagnostics)
        for pattern, text in (each for each in pins.items() if each[0] not in self.chip_pins):
            flag = f"--pin {pattern}={text}"
            devices = self._match_devices(text, flag)
            tasks = [position[name] for name in match_ops(graph, pattern)]
            able = [n for n in tasks if any(work.devices[d] in devices for d in work.options[n])]
            if refused := [work.tasks[task] for task in sorted({*tasks} - {*able})]:
                if not able:
                    ops = list_names(f"'{name}'" for name in refused)
                    raise PlacesimError(f"{flag}: {ops} cannot run there")
                diagnostics.append(warning("place.pin_refused", refused, pin=flag))
            for task in able:
                allowed[task], reasons[task] = devices, f"pinned by {flag}"
        for name, devices in match_forbidden(graph, work.devices, forbidden).items():
            allowed[position[name]] = allowed.get(position[name], {*work.devices}) - devices
        return replace(self.restrict(allowed), reasons=reasons, diagnostics=tuple(diagnostics))

    def _match_devices(self, text: str, flag: str) -> set[str]:
        try:
            return match_devices(text, self.work.devices, flag)
        except PlacesimError as error:
            hint = " Nor is it a layout or a tiling that a chip of the system takes."
            raise PlacesimError(f"{error}{hint if self.system else ''}") from None

    def restrict(self, allowed: Mapping[int, set[str]]) -> Self:
        """Return the machine on which some tasks cost infinity on all but their allowed devices."""
        if not allowed:
            return self
        work, costs_ms = self.work, list(self.work.costs_ms)
        for task, devices in allowed.items():
            costs = zip(work.devices, costs_ms[task], strict=True)
            costs_ms[task] = [ms if device in devices else inf for device, ms in costs]
        return replace(self, work=replace(work, costs_ms=costs_ms))

    def run(
        self, policy: str, reason: str, assignment: Assignment, order: Sequence[int]
    ) -> MultiDeviceRun:
        """Return the run of a placement. `reason` is given for each task that had a choice."""
        work, loads_ms = self.work, self.work.loads_ms(assignment)
        own_ms: list[list[float]] = [[] for _ in work.devices]
        for costs, device in zip(work.costs_ms, assignment, strict=True):
            own_ms[device].append(costs[device])
        loads = tuple(
            Load(device=name, op_count=len(own), load_ms=ms, copies_ms=max(ms - sum(own), 0.0))
            for name, own, ms in zip(work.devices, own_ms, loads_ms, strict=True)
        )
        placement = self._make_placement(policy, reason, assignment)
        return self._make_run(placement, assignment, order, loads)

    def _make_placement(self, policy: str, reason: str, assignment: Assignment) -> Placement:
        work = self.work
        plain = [Choice(device=name) for name in work.devices]
        choices = {name: plain[d] for name, d in zip(work.tasks, assignment, strict=True)}
        explain = partial(self._explain, choices, reason)
        devices = tuple(work.devices)
        return Placement(policy, devices[0], devices, choices, explain, self.diagnostics)

    def _explain(self, choices: Mapping[str, Choice], reason: str) -> dict[str, Placed]:
        to_reason = cache(Reason)
        return {
            name: Placed(choice, to_reason(self.reasons.get(at, reason)))
            for at, (name, choice) in enumerate(choices.items())
        }

    def _make_run(
        self,
        placement: Placement,
        assignment: Assignment,
        order: Sequence[int],
        loads: tuple[Load, ...],
    ) -> MultiDeviceRun:
        work, graph, hw = self.work, self.graph, self.request.hw
        buffers = self._list_buffers(assignment)
        problem = replace(work.problem(assignment, order), buffers=buffers)
        launch_of = cache(partial(Launch, counters=KernelCounters()))
        kernels, costs = [], []
        for at, task in zip(order, problem.tasks, strict=True):
            name, unit, kind = task.name, self.units[assignment[at]], graph.ops[at].kind
            kind = "task" if graph.costs and kind == "unknown" else kind
            kernels.append(Kernel(name, (name,), launch_of(kind, task.device)))
            costs.append(Cost(task.duration_ms, unit.bounds.get(name), *unit.uncertainty[2:]))
        failures = tuple(
            failure
            for name, unit in zip(work.devices, self.units, strict=True)
            for failure in unit.failures
            if (choice := placement.choices.get(failure.op)) and choice.device == name
        )
        timing = Timing(KernelProgram(graph, kernels, buffers), problem, costs)
        make = (
            partial(SystemRun, system=self.system, members=self.members)
            if self.system
            else MultiDeviceRun
        )
        return make(
            request=self.request,
            profile=self._make_profile(),
            sized=graph,
            placement=placement,
            compiled=Compiled(timing.program, MemoryPlan(failures=failures)),
            modelled=timing,
            estimate=Estimate(timing, timing.basis),
            replay=tuple(describe_replay(self.request.graph, hw, self.family)) if hw else (),
            loads=loads,
            pipeline=self.pipeline,
        )

    def _list_buffers(self, assignment: Assignment) -> dict[str, Buffer]:
        """Return one buffer for all that a device holds, for each whose memory is limited."""
        held, used, buffers = self.work.held_bytes(assignment), set(assignment), {}
        for at, (name, unit) in enumerate(zip(self.work.devices, self.units, strict=True)):
            if self.work.room[at] < inf and at in used:
                size = held[at] if unit.bytes_factor == 1 else int(held[at] * unit.bytes_factor)
                buffers[f"on {name}"] = Buffer(f"on {name}", size + unit.working_bytes, name, True)
        return buffers

    def _make_profile(self) -> Profile:
        """Return as much of a profile as reports read. It has no rates, as the costs are known."""
        first, *others = names = self.work.devices
        return Profile.model_construct(
            name=self.name,
            family=self.family,
            devices={name: Device.model_construct(memory=name) for name in names},
            memories={
                name: Memory.model_construct(
                    level=unit.level,
                    capacity_bytes=unit.capacity_bytes + unit.reserved_bytes,
                    reserved_bytes=unit.reserved_bytes,
                )
                for name, unit in zip(names, self.units, strict=True)
                if unit.capacity_bytes is not None
            },
            runtime=Runtime(accelerator=first, fallback=first, partners=others, label=PEERS),
        )
