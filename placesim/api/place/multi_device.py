"""Policies and searches on devices of equal rank: a task graph's own, or a system's."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from placesim.api.build_result import build_result
from placesim.api.place import workloads
from placesim.api.place.constraints import Forbidden
from placesim.api.place.layouts import Layouts, list_choices
from placesim.api.place.machines import Machine, Unit
from placesim.api.saving import settings_to_save, with_choices
from placesim.config.request import Request
from placesim.errors import PlacesimError, located, unknown_name
from placesim.ir import Graph
from placesim.ir.diagnostics import warning
from placesim.ir.jobs import refuse_job
from placesim.loading.sizing import at_sizes
from placesim.lowering.placement import OPTIMAL
from placesim.names import match_name
from placesim.on_demand import evolve
from placesim.passes.pins import split_pins
from placesim.pipeline import Pipeline, Run
from placesim.results.multi_device_run import SystemRun
from placesim.results.placement import SearchOutcome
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


def run_multi_device(request: Request, pipeline: Pipeline, layouts: Layouts | None = None) -> Run:
    """Return the run of a request's policy, or else of its plan's saved choices.

    On a system, `layouts` replace those of the plan.
    """
    machine = _build_machine(request, pipeline, layouts).with_limits(request.placement_pins, {})
    if request.policy == OPTIMAL:
        return _search(machine, "latency", Budget(DEFAULT_S), 0, False).result.run
    with located(machine.graph.name):
        replay = _Replay(machine) if request.policy else _apply_saved_choices(machine)
        machine = replay.machine
        policies.check_support(machine.work)
        policy = _resolve_policy(machine, request.policy or "vendor")
        schedule = _apply_policy(machine, policy, Budget(DEFAULT_S))
        return machine.run(
            "saved" if replay.is_applied else policy,
            _REASONS.get(policy, f"by --policy {policy}"),
            schedule.devices,
            replay.order or schedule.by_start(),
        )


def search(
    request: Request,
    pipeline: Pipeline,
    forbidden: Forbidden,
    objective: str,
    budget: Budget,
    seed: int,
    contiguous: bool,
) -> SearchOutcome:
    """Return the best placement that the budget finds."""
    machine = _build_machine(request, pipeline).with_limits(request.placement_pins, forbidden)
    return _search(machine, objective, budget, seed, contiguous)


def make_plan(run: Run) -> Graph:
    """Return the graph with the choices and the settings that replay a run."""
    family, is_system = run.profile.family, isinstance(run, SystemRun)
    choices = list_choices(run) if isinstance(run, SystemRun) else run.placement.choices
    order = tuple(kernel.name for kernel in run.program.kernels)
    plan = with_choices(run.sized, family, choices, order)
    return evolve(plan, settings=settings_to_save(run.request, family) if is_system else None)


def _search(
    machine: Machine, objective: str, budget: Budget, seed: int, contiguous: bool
) -> SearchOutcome:
    from placesim.search import makespan, period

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
    found = OPTIMAL, _REASONS[OPTIMAL], solution.assignment, solution.order
    plan = make_plan(run := machine.run(*found))
    if any(each.sized.choices for each in machine.members.values()):
        # An op that moves to another member loses its layout, so its neighbours' costs may change.
        moved = replace(machine.request, graph=plan, dims={})
        costed = _build_machine(moved, machine.pipeline)
        run = replace(machine, work=costed.work, units=costed.units).run(*found)
    usual = machine.run(policy, _REASONS[policy], baseline.devices, baseline.by_start())
    return SearchOutcome(
        result=build_result(run),
        baseline=build_result(usual),
        plan=plan,
        bound_ms=solution.bound_ms,
        method=solution.method,
        contiguous_ms=contiguous_ms,
    )


def check_flags(request: Request) -> None:
    """Refuse the settings that only one chip takes."""
    graph = request.graph
    refuse_job(graph, "a system of chips")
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


def _build_machine(request: Request, pipeline: Pipeline, layouts: Layouts | None = None) -> Machine:
    check_flags(request)
    graph = request.graph
    if graph.costs is None:
        from placesim.api.place import systems

        return systems.build_machine(request, pipeline, layouts)
    return Machine(
        request=request,
        pipeline=pipeline,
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
