"""The objectives of a search on one chip, each with the search that suits it."""

from dataclasses import replace
from math import inf

from placesim.schedule.workload import Assignment, Workload
from placesim.search import makespan, serial
from placesim.search.budget import Budget
from placesim.search.list_scheduling import Lister
from placesim.search.refining import Goal
from placesim.search.serial import Serial
from placesim.search.solution import Solution


def in_turn() -> Goal:
    """Return the objective of least latency, where one kernel runs at a time."""
    return Goal(Serial.latency_ms, lambda model, _, budget: serial.quickest(model, budget), True)


def at_once(seed: int) -> Goal:
    """Return the objective of least latency, where devices run concurrently."""

    def best(model: Serial, start: Assignment, budget: Budget) -> Solution:
        lister = Lister(work := _roomy(model))
        return makespan.shortest(work, [lister.heft() or lister.fixed(start)], budget, seed)

    return Goal(_period_ms, best, False)


def pipelined(seed: int) -> Goal:
    """Return the objective of least period, for a pipeline of inputs."""
    from placesim.search import period

    def best(model: Serial, start: Assignment, budget: Budget) -> Solution | None:
        contiguous, free = period.fastest(_roomy(model), [start], budget, seed, any_split=True)
        if contiguous is None or free is None:
            return free
        # The loads leave out launches and switches, of which a contiguous split has fewest.
        tolls_ms = [
            sum(map(model.toll_ms, (None, *each.assignment), each.assignment)) + each.value_ms
            for each in (contiguous, free)
        ]
        return contiguous if tolls_ms[0] <= tolls_ms[1] else free

    return Goal(_period_ms, best, False)


def _period_ms(model: Serial, assignment: Assignment) -> float:
    return max(model.work.loads_ms(assignment))


def _roomy(model: Serial) -> Workload:
    return replace(model.work, room=[inf] * len(model.work.room))
