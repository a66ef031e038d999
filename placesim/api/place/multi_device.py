"""`simulate` and `place` on devices of equal rank: a task graph's own, or a system's."""

from collections.abc import Sequence
from dataclasses import replace

from placesim.api.place import device_limits, workloads
from placesim.api.place.device_limits import Forbidden
from placesim.api.place.machines import Machine, Unit
from placesim.api.saving import settings_to_save
from placesim.api.scenario import Scenario
from placesim.errors import PlacesimError, located, unknown_name
from placesim.ir import Choice, Choices
from placesim.loading.sizing import at_sizes
from placesim.lowering.placement import OPTIMAL
from placesim.names import match_name
from placesim.passes.pins import split_pins
from placesim.results.placement import Searched
from placesim.results.simulation import Result
from placesim.schedule.workload import Assignment
from placesim.search import policies
from placesim.search.budget import DEFAULT_S, Budget
from placesim.search.list_scheduling import ListSchedule, ListScheduler

_REASONS = {
    "heft": "where it ends first, as HEFT lists the tasks",
    "fill": "on the first device that still has room",
    "saved": "pinned by the plan's saved choice",
    OPTIMAL: "chosen by the search",
}


def simulated(scenario: Scenario) -> Result:
    """The result of one policy, or of a plan's saved choices."""
    machine = device_limits.limited(_machine_of(scenario), scenario._placement_pins, {})
    policy, order = scenario.policy or "vendor", None
    with located(machine.graph.name):
        if scenario.policy is None and (saved := _saved(machine)):
            (machine, order), policy = saved, "saved"
        policies.check_support(machine.work)
        return _result(machine, *_by_policy(machine, policy, order, Budget(DEFAULT_S)))


def searched(
    scenario: Scenario,
    forbidden: Forbidden,
    objective: str,
    budget: Budget,
    seed: int,
    contiguous: bool,
) -> Searched:
    """The best placement that the budget finds."""
    from placesim.search import makespan, period

    machine = device_limits.limited(_machine_of(scenario), scenario._placement_pins, forbidden)
    work, contiguous_ms = machine.work, None
    with located(machine.graph.name):
        fitting = policies.pack(work, budget)
        name, usual = _by_policy(machine, "vendor", None, budget)
        starts = _starts(machine, budget, fitting, objective == "latency")
        if objective == "latency":
            found = makespan.minimise_makespan(work, starts, budget, seed)
        else:
            known = [each.devices for each in starts]
            staged, best = period.minimise_period(
                work, known, budget, seed, any_split=not contiguous
            )
            if (chosen := best or staged) is None:
                raise PlacesimError(
                    "--contiguous: no such split was found that fits. Drop the flag"
                )
            found = chosen._replace(
                order=ListScheduler(work).schedule_fixed(chosen.assignment).by_start()
            )
            contiguous_ms = staged and staged.value_ms
    choices = Choices(
        family=machine.family,
        ops={
            op: Choice(device=work.devices[d])
            for op, d in zip(work.tasks, found.assignment, strict=True)
        },
        order=tuple(work.tasks[task] for task in found.order),
    )
    settings = None if machine.graph.costs else settings_to_save(scenario, machine.family)
    return Searched(
        result=machine.result(OPTIMAL, _REASONS[OPTIMAL], found.assignment, found.order),
        baseline=_result(machine, name, usual),
        plan=replace(machine.graph, choices=choices, settings=settings),
        bound_ms=found.bound_ms,
        method=found.method,
        contiguous_ms=contiguous_ms,
    )


def _machine_of(scenario: Scenario) -> Machine:
    graph = scenario.graph
    unused = {
        "--total-ms": scenario.total_ms,
        "--compute-units": scenario.compute_units,
        "--kernels": scenario.kernels,
        "--set": (graph.costs and scenario.overrides) or None,
        "a time in --pin": (graph.costs and split_pins(scenario.pins)[1]) or None,
    }
    for flag in (flag for flag, value in unused.items() if value is not None):
        what = "a task graph" if graph.costs else "a system"
        raise PlacesimError(f"{graph.name}: {flag} is for one chip, and has no meaning for {what}")
    if graph.costs is None:
        from placesim.api.place import systems

        return systems.machine_of(scenario)
    ignored = f"--hw {scenario.hw} is ignored, as a task graph has its own devices and costs."
    return Machine(
        scenario=scenario,
        graph=at_sizes(graph, scenario.dims),
        name="its own devices",
        family="tasks",
        work=workloads.of_tasks(graph, graph.costs),
        units=[Unit("memory", device.memory_bytes) for device in graph.costs.devices],
        default_policy="heft" if graph.costs.rule == "edges" else "fill",
        warnings=[ignored] * (scenario.hw is not None),
    )


def _saved(machine: Machine) -> tuple[Machine, list[int] | None] | None:
    """The machine with a plan's choices as pins, below the user's own, and the plan's order."""
    choices, work = machine.graph.choices, machine.work
    if choices is None:
        return None
    strangers = {choice.device for choice in choices.ops.values()} - set(work.devices)
    if choices.family != machine.family or strangers:
        whose = f"'{min(strangers)}'" if choices.family == machine.family else choices.family
        ignored = f"The plan's choices are ignored: they are for {whose}, which is not here."
        return replace(machine, warnings=[*machine.warnings, ignored]), None
    place = {name: at for at, name in enumerate(work.tasks)}
    pinned = {work.groups[task] for task in machine.reasons}
    allowed = {place[op]: {each.device} for op, each in choices.ops.items()}
    allowed = {task: each for task, each in allowed.items() if work.groups[task] not in pinned}
    order = [place[name] for name in choices.order]
    turn = {task: at for at, task in enumerate(order)}
    for source, targets, _ in work.flows if order else ():
        if early := [task for task in targets if turn[task] < turn[source]]:
            names = f"'{work.tasks[early[0]]}' comes before '{work.tasks[source]}'"
            raise PlacesimError(f"choices.order: {names}, which it needs")
    reasons = {**dict.fromkeys(allowed, _REASONS["saved"]), **machine.reasons}
    return replace(device_limits.confined(machine, allowed), reasons=reasons), order or None


def _by_policy(
    machine: Machine, policy: str, order: Sequence[int] | None, budget: Budget
) -> tuple[str, tuple[Assignment, Sequence[int]]]:
    """The policy's name, and what it makes of the machine."""
    work = machine.work
    known = ["heft", "fill", "vendor", *work.devices]
    if (policy := match_name(policy, known)) not in known and policy != "saved":
        raise unknown_name("policy", policy, [*known, OPTIMAL])
    is_saved = policy == "saved" and _REASONS["saved"] in machine.reasons.values()
    way = machine.default_policy if policy in ("vendor", "saved") else policy
    if way == "heft":
        listed = policies.heft(work, budget)
    else:
        devices = (
            policies.fill(work)
            if way == "fill"
            else policies.put_on_one(work, work.devices.index(way))
        )
        listed = ListScheduler(work).schedule_fixed(devices)
    return "saved" if is_saved else way, (listed.devices, order or listed.by_start())


def _result(machine: Machine, policy: str, placed: tuple[Assignment, Sequence[int]]) -> Result:
    why = _REASONS.get(machine.default_policy if policy == "saved" else policy)
    return machine.result(policy, why or f"by --policy {policy}", *placed)


def _starts(
    machine: Machine, budget: Budget, fitting: Assignment, in_time: bool
) -> list[ListSchedule]:
    """What fits of every policy's placement and of the plan's own. Some need no schedule."""
    work, scheduler = machine.work, ListScheduler(machine.work)
    starts, seen = [policies.heft(work, budget)], set()
    others = [
        policies.fill(work),
        *(policies.put_on_one(work, d) for d in range(len(work.devices))),
    ]
    for assignment in (*others, fitting):
        # A schedule is no shorter than its busiest device's own work.
        busy_ms = [0.0] * len(work.devices)
        for costs, device in zip(work.costs_ms, assignment, strict=True):
            busy_ms[device] += costs[device]
        to_beat = starts[0].makespan_ms if in_time else max(work.loads_ms(starts[0].devices))
        is_hopeless = max(busy_ms) > to_beat and work.allows(starts[0].devices)
        if not is_hopeless and tuple(assignment) not in seen:
            seen.add(tuple(assignment))
            starts.append(scheduler.schedule_fixed(assignment))
    if (saved := _saved(machine)) and all(saved[0].work.options):
        starts.append(scheduler.schedule_fixed(*_by_policy(saved[0], "saved", saved[1], budget)[1]))
    budget.spend(len(work.tasks) * (10 * len(starts) + 8 * len(work.devices)))
    return [each for each in starts if work.allows(each.devices)]
