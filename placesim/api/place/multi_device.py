"""`simulate` and `place` on devices of equal rank: a task graph's own, or a system's."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from placesim.api.place import workloads
from placesim.api.place.constraints import Forbidden
from placesim.api.place.machines import Machine, Unit
from placesim.api.saving import settings_to_save
from placesim.config.request import Request
from placesim.errors import PlacesimError, located, unknown_name
from placesim.ir import Choice, Choices
from placesim.ir.diagnostics import warning
from placesim.loading.sizing import at_sizes
from placesim.lowering.placement import OPTIMAL
from placesim.names import match_name
from placesim.passes.pins import split_pins
from placesim.results.placement import SearchOutcome
from placesim.results.simulation import Result
from placesim.schedule.workload import Assignment
from placesim.search import policies
from placesim.search.budget import DEFAULT_S, Budget
from placesim.search.list_scheduling import ListSchedule, ListScheduler

_REASONS = {
    "heft": "where it ends first, as HEFT lists the tasks",
    "fill": "on the first device that still has room",
    OPTIMAL: "chosen by the search",
}


class _Replay(NamedTuple):
    """A machine with a plan's choices as pins, below the user's own."""

    machine: Machine
    order: Sequence[int] = ()
    is_applied: bool = False
    """Whether the plan decides the device of any task."""


def simulate_multi_device(request: Request) -> Result:
    """Return the result of a request's policy, or else of its plan's saved choices."""
    machine = _build_machine(request).with_limits(request.placement_pins, {})
    with located(machine.graph.name):
        replay = _Replay(machine) if request.policy else _apply_saved_choices(machine)
        machine = replay.machine
        policies.check_support(machine.work)
        policy = _resolve_policy(machine, request.policy or "vendor")
        schedule = _apply_policy(machine, policy, Budget(DEFAULT_S))
        return machine.simulate(
            "saved" if replay.is_applied else policy,
            _REASONS.get(policy, f"by --policy {policy}"),
            schedule.devices,
            replay.order or schedule.by_start(),
        )


def search(
    request: Request,
    forbidden: Forbidden,
    objective: str,
    budget: Budget,
    seed: int,
    contiguous: bool,
) -> SearchOutcome:
    """Return the best placement that the budget finds."""
    from placesim.search import makespan, period

    machine = _build_machine(request).with_limits(request.placement_pins, forbidden)
    work, policy, contiguous_ms = machine.work, machine.default_policy, None
    with located(machine.graph.name):
        packed = policies.pack(work, budget)
        baseline = _apply_policy(machine, policy, budget)
        starts = _list_starts(machine, budget, packed, objective)
        if objective == "latency":
            solution = makespan.minimise_makespan(work, starts, budget, seed)
        else:
            known = [each.devices for each in starts]
            staged, best = period.minimise_period(
                work, known, budget, seed, any_split=not contiguous
            )
            if (chosen := best or staged) is None:
                raise PlacesimError(
                    "--contiguous: no such split was found that fits. Drop the flag"
                )
            order = ListScheduler(work).schedule_fixed(chosen.assignment).by_start()
            solution, contiguous_ms = chosen._replace(order=order), staged and staged.value_ms
    devices = zip(work.tasks, solution.assignment, strict=True)
    choices = Choices(
        family=machine.family,
        ops={op: Choice(device=work.devices[device]) for op, device in devices},
        order=tuple(work.tasks[task] for task in solution.order),
    )
    settings = None if machine.graph.costs else settings_to_save(request, machine.family)
    return SearchOutcome(
        result=machine.simulate(OPTIMAL, _REASONS[OPTIMAL], solution.assignment, solution.order),
        baseline=machine.simulate(policy, _REASONS[policy], baseline.devices, baseline.by_start()),
        plan=replace(machine.graph, choices=choices, settings=settings),
        bound_ms=solution.bound_ms,
        method=solution.method,
        contiguous_ms=contiguous_ms,
    )


def _build_machine(request: Request) -> Machine:
    graph = request.graph
    unused = {
        "--total-ms": request.total_ms,
        "--compute-units": request.compute_units,
        "--kernels": request.kernels,
        "--set": (graph.costs and request.overrides) or None,
        "a time in --pin": (graph.costs and split_pins(request.pins)[1]) or None,
    }
    for flag in (flag for flag, value in unused.items() if value is not None):
        what = "a task graph" if graph.costs else "a system"
        raise PlacesimError(f"{graph.name}: {flag} is for one chip, and has no meaning for {what}")
    if graph.costs is None:
        from placesim.api.place import systems

        return systems.build_machine(request)
    return Machine(
        request=request,
        graph=at_sizes(graph, request.dims),
        name="its own devices",
        family="tasks",
        work=workloads.from_task_graph(graph, graph.costs),
        units=[Unit("memory", device.memory_bytes) for device in graph.costs.devices],
        default_policy="heft" if graph.costs.rule == "edges" else "fill",
        diagnostics=() if request.hw is None else (warning("place.hw_ignored", hw=request.hw),),
    )


def _apply_saved_choices(machine: Machine) -> _Replay:
    choices, work = machine.graph.choices, machine.work
    if choices is None:
        return _Replay(machine)
    strangers = {choice.device for choice in choices.ops.values()} - set(work.devices)
    if choices.family != machine.family or strangers:
        whose = f"'{min(strangers)}'" if choices.family == machine.family else choices.family
        ignored = warning("place.choices_ignored", whose=whose)
        return _Replay(replace(machine, diagnostics=(*machine.diagnostics, ignored)))
    position = {name: at for at, name in enumerate(work.tasks)}
    pinned = {work.groups[task] for task in machine.reasons}
    allowed = {position[op]: {each.device} for op, each in choices.ops.items()}
    allowed = {task: each for task, each in allowed.items() if work.groups[task] not in pinned}
    order = [position[name] for name in choices.order]
    rank = {task: at for at, task in enumerate(order)}
    for source, targets, _ in work.flows if order else ():
        if early := [task for task in targets if rank[task] < rank[source]]:
            names = f"'{work.tasks[early[0]]}' comes before '{work.tasks[source]}'"
            raise PlacesimError(f"choices.order: {names}, which it needs")
    reasons = {**dict.fromkeys(allowed, "pinned by the plan's saved choice"), **machine.reasons}
    return _Replay(replace(machine.restrict(allowed), reasons=reasons), order, bool(allowed))


def _resolve_policy(machine: Machine, policy: str) -> str:
    """Return 'heft', 'fill' or a device's name, for a policy as the user wrote it."""
    known = ["heft", "fill", "vendor", *machine.work.devices]
    if (policy := match_name(policy, known)) not in known:
        raise unknown_name("policy", policy, [*known, OPTIMAL])
    return machine.default_policy if policy == "vendor" else policy


def _apply_policy(machine: Machine, policy: str, budget: Budget) -> ListSchedule:
    work = machine.work
    if policy == "heft":
        return policies.heft(work, budget)
    if policy == "fill":
        return ListScheduler(work).schedule_fixed(policies.fill(work))
    return ListScheduler(work).schedule_fixed(policies.put_on_one(work, work.devices.index(policy)))


def _list_starts(
    machine: Machine, budget: Budget, packed: Assignment, objective: str
) -> list[ListSchedule]:
    """Return the schedules that fit, of every policy that could beat HEFT and of the plan."""
    work, scheduler = machine.work, ListScheduler(machine.work)
    heft = policies.heft(work, budget)
    to_beat_ms = heft.makespan_ms if objective == "latency" else max(work.loads_ms(heft.devices))
    starts, seen, heft_fits = [heft], set(), work.allows(heft.devices)
    on_one = [policies.put_on_one(work, device) for device in range(len(work.devices))]
    for assignment in (policies.fill(work), *on_one, packed):
        # A schedule is no shorter than its busiest device's own work.
        busy_ms = [0.0] * len(work.devices)
        for costs, device in zip(work.costs_ms, assignment, strict=True):
            busy_ms[device] += costs[device]
        if not (heft_fits and max(busy_ms) > to_beat_ms) and tuple(assignment) not in seen:
            seen.add(tuple(assignment))
            starts.append(scheduler.schedule_fixed(assignment))
    if machine.graph.choices and all(
        (replay := _apply_saved_choices(machine)).machine.work.options
    ):
        saved = _apply_policy(replay.machine, machine.default_policy, budget)
        starts.append(scheduler.schedule_fixed(saved.devices, replay.order or saved.by_start()))
    budget.spend(len(work.tasks) * (10 * len(starts) + 8 * len(work.devices)))
    return [each for each in starts if work.allows(each.devices)]
