"""Placement where the true cost is expensive to compute, and only nearly a sum over tasks.

An exact search of a model that is such a sum proposes placements. The true cost judges each, and
corrects the model. A second model, which never overstates, says what need not be tried.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from heapq import heappop, heappush
from itertools import groupby, islice
from math import inf
from typing import NamedTuple

from placesim.schedule.workload import Assignment, Workload
from placesim.search import makespan, serial
from placesim.search.budget import Budget
from placesim.search.list_scheduling import ListScheduler
from placesim.search.serial import Serial
from placesim.search.solution import Solution, is_better

_MOST_PROPOSALS = 12
_MOST_NEIGHBOURS = 24
_MOST_SHIFT = 3
_FEW_TRIALS = 6
_MOST_ENUMERATED_TASKS = 200


class Trial(NamedTuple):
    """The outcome of simulating one placement."""

    overflows: bool
    value_ms: float
    times_ms: Sequence[float] = ()
    """The simulated time of each task."""


class Objective(NamedTuple):
    """An objective, as the surrogate models evaluate and optimise it."""

    value_ms: Callable[[Serial, Assignment], float]
    """Evaluates a placement. On the optimistic model, the value is a lower bound."""
    best: Callable[[Serial, Assignment, Budget], Solution | None]
    """Finds the best placement for a model, given the best so far."""
    is_sum: bool


class Refiner:
    """Improves a placement by simulating what a surrogate model proposes.

    `optimistic` is the model that never overstates. A trial takes `steps` of the budget.
    """

    def __init__(
        self,
        optimistic: Serial,
        objective: Objective,
        trial: Callable[[Assignment], Trial],
        steps: float,
    ) -> None:
        self.objective, self.trial, self.steps = objective, trial, steps
        # A bound holds whatever becomes of copies and memories.
        free = replace(optimistic.work, flows=(), room=[inf] * len(optimistic.work.room))
        self.optimistic, self.model = replace(optimistic, work=free), optimistic
        self.costs_ms = [list(costs) for costs in optimistic.work.costs_ms]
        self.tried: set[tuple[int, ...]] = set()
        self.best: Assignment = ()
        self.record = Trial(True, inf)

    def search(self, starts: Sequence[Assignment], budget: Budget) -> Solution:
        """Return the best placement within the budget. Every start is tried, even beyond it."""
        for start in starts:
            self._try(start, budget)
        bound = self.objective.best(self.optimistic, self.best, budget.part(0.1))
        bound_ms, method = bound.bound_ms if bound else 0.0, "the policies"
        for _ in range(_MOST_PROPOSALS):
            if not (self._may_gain(bound_ms) and self._affords(budget)):
                break
            proposal = self.objective.best(self._correct_model(), self.best, budget.part(0.25))
            method = proposal.method if proposal else method
            if proposal is None or tuple(proposal.assignment) in self.tried:
                break
            if self._try(proposal.assignment, budget) is None:
                break
        proposed = self.best
        while self._may_gain(bound_ms) and any(
            self._try_each(self._list_neighbours(budget), budget)
        ):
            continue
        if self.best is not proposed and method != makespan.LOCAL_SEARCH:
            method = f"{method} and local search"
        if self._may_gain(bound_ms) and self._try_all(budget):
            bound_ms, method = self.record.value_ms, "simulating all that could be better"
        return Solution(self.best, self.record.value_ms, bound_ms, method)

    def _may_gain(self, least_ms: float) -> bool:
        return self.record.overflows or is_better(least_ms, self.record.value_ms)

    def _affords(self, budget: Budget) -> bool:
        return budget.spend() and budget.steps > self.steps

    def _try(self, assignment: Assignment, budget: Budget) -> bool | None:
        """Simulate a placement. Return whether it is the best so far, or None if it is skipped."""
        key = tuple(assignment)
        if key in self.tried or not self._may_gain(self.objective.value_ms(self.optimistic, key)):
            return None
        self.tried.add(key)
        budget.spend(self.steps)
        trial, old = self.trial(key), self.record
        for costs, device, time_ms in zip(self.costs_ms, key, trial.times_ms, strict=False):
            costs[device] = time_ms
        is_best = trial.overflows < old.overflows or (
            trial.overflows == old.overflows and is_better(trial.value_ms, old.value_ms)
        )
        if is_best:
            self.best, self.record = key, trial
        return is_best

    def _try_each(self, assignments: Sequence[Assignment], budget: Budget) -> Iterator[bool | None]:
        for assignment in assignments:
            if self._affords(budget):
                yield self._try(assignment, budget)

    def _correct_model(self) -> Serial:
        """Return the model with each cost as it was last seen, or as the best placement has it."""
        for costs, device, ms in zip(self.costs_ms, self.best, self.record.times_ms, strict=False):
            costs[device] = ms
        return replace(self.model, work=replace(self.model.work, costs_ms=self.costs_ms))

    def _list_neighbours(self, budget: Budget) -> list[Assignment]:
        """Return the most promising moves of one segment, or of a few tasks at one of its ends."""
        model, best, scored = self._correct_model(), list(self.best), []
        now_ms, options = self.objective.value_ms(model, best), model.work.options
        for span, device in _list_moves(best, len(model.work.devices)):
            if not budget.spend(2 * len(best) + 2 * len(model.work.flows)):
                break
            moved = list(best)
            for task in (each for each in span if device in options[each]):
                moved[task] = device
            own_ms = sum(self.costs_ms[task][best[task]] for task in span)
            value_ms = self.objective.value_ms(model, moved)
            # The model may be wrong by about the time of the tasks that move.
            if tuple(moved) not in self.tried and value_ms < now_ms + own_ms:
                scored.append((value_ms, span.start, span.stop, moved))
                scored = sorted(scored)[:_MOST_NEIGHBOURS]
        return [each[-1] for each in scored]

    def _try_all(self, budget: Budget) -> bool:
        """Try the placements whose lower bound is below the best. Return whether all were tried."""
        if sum(len(each) > 1 for each in self.optimistic.work.options) > _MOST_ENUMERATED_TASKS:
            return False
        most = int(0.7 * budget.steps / self.steps)
        listing = budget.part(0.25)
        rivals = list(islice(self._by_lower_bound(listing), max(most, 0) + 1))
        is_all = listing.spend() and len(rivals) <= most
        done = list(self._try_each(rivals if is_all else rivals[:_FEW_TRIALS], budget))
        return is_all and len(done) == len(rivals)

    def _by_lower_bound(self, budget: Budget) -> Iterator[Assignment]:
        """Yield the placements that may still gain, lowest bound first if that is a sum."""
        optimistic, weight = self.optimistic, float(self.objective.is_sum)
        tails_ms, costs_ms = optimistic.tails_ms(), optimistic.work.costs_ms
        heap: list[tuple[float, int, float, tuple[int, ...]]] = [(0.0, 0, 0.0, ())]
        while heap and budget.spend(8 + len(heap[0][3]) / 20):
            _, _, so_far_ms, start = heappop(heap)
            if (task := len(start)) == len(costs_ms):
                if self._may_gain(self.objective.value_ms(optimistic, start)):
                    yield start
                continue
            for device in optimistic.work.options[task]:
                at_ms = so_far_ms + optimistic.overhead_ms(start[-1] if start else None, device)
                if self._may_gain(least_ms := weight * (at_ms + tails_ms[task][device])):
                    entry = (least_ms, -task, at_ms + costs_ms[task][device], (*start, device))
                    heappush(heap, entry)


def _list_moves(assignment: Assignment, devices: int) -> Iterator[tuple[range, int]]:
    for own, run in groupby(range(len(assignment)), key=assignment.__getitem__):
        tasks = list(run)
        whole = range(tasks[0], tasks[-1] + 1)
        ends = (part for n in range(1, _MOST_SHIFT + 1) for part in (whole[:n], whole[-n:]))
        for span in dict.fromkeys((whole, *ends)):
            yield from ((span, device) for device in range(devices) if device != own)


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
