"""The objectives of a search on one chip, each with the search that suits it."""

from dataclasses import replace
from math import inf

from placesim.schedule.workload import Assignment, Workload
from placesim.search import makespan, serial
from placesim.search.budget import Budget
from placesim.search.list_scheduling import ListScheduler
from placesim.search.refining import Objective
from placesim.search.serial import Serial
from placesim.search.solution import Solution


def serial_latency() -> Objective:
    """Return the objective of least latency, where one kernel runs at a time."""
    return Objective(
        Serial.latency_ms, lambda model, _, budget: serial.minimise_latency(model, budget), True
    )


def concurrent_latency(seed: int) -> Objective:
    """Return the objective of least latency, where devices run concurrently."""

    def best(model: Serial, start: Assignment, budget: Budget) -> Solution:
        scheduler = ListScheduler(work := _without_memory_limits(model))
        return makespan.minimise_makespan(
            work, [scheduler.heft() or scheduler.schedule_fixed(start)], budget, seed
        )

    return Objective(_period_ms, best, False)


def pipeline_period(seed: int) -> Objective:
    """Return the objective of least period, for a pipeline of inputs."""
    from placesim.search import period

    def best(model: Serial, start: Assignment, budget: Budget) -> Solution | None:
        contiguous, free = period.minimise_period(
            _without_memory_limits(model), [start], budget, seed, any_split=True
        )
        if contiguous is None or free is None:
            return free
        # The loads leave out launches and switches, of which a contiguous split has fewest.
        totals_ms = [
            sum(map(model.overhead_ms, (None, *each.assignment), each.assignment)) + each.value_ms
            for each in (contiguous, free)
        ]
        return contiguous if totals_ms[0] <= totals_ms[1] else free

    return Objective(_period_ms, best, False)


def _period_ms(model: Serial, assignment: Assignment) -> float:
    return max(model.work.loads_ms(assignment))


def _without_memory_limits(model: Serial) -> Workload:
    return replace(model.work, room=[inf] * len(model.work.room))
