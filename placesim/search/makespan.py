"""Minimising the makespan of concurrent devices by list scheduling, local search and branching."""

from collections.abc import Iterator, Sequence
from math import inf
from random import Random

from placesim.schedule.workload import Workload
from placesim.search import bounds
from placesim.search.branch_and_bound import ScheduleTree
from placesim.search.budget import Budget
from placesim.search.list_scheduling import ListSchedule, ListScheduler, Penalties
from placesim.search.solution import Solution, is_better

MOST_BRANCHED = 24
LOCAL_SEARCH = "list scheduling and local search"
_LOAD_WEIGHTS = (0.5, 1.0, 2.0, 4.0, 8.0)
_TURNS_PER_TASK = 10


def minimise_makespan(
    work: Workload, starts: Sequence[ListSchedule], budget: Budget, seed: int
) -> Solution:
    """Return the best schedule within the budget. It is no longer than `starts`, which all fit."""
    count, devices = len(work.tasks), len(work.devices)
    prices, steps = bounds.prices(work), (count + sum(map(len, work.inputs))) * devices
    can_look_ahead = steps * devices < budget.steps and budget.spend(steps * devices / 4)
    tails_ms = bounds.tails_ms(work) if can_look_ahead else None
    bound_ms = bounds.makespan_ms(work, prices, tails_ms)
    search = _LocalSearch(work, prices, min(starts, key=lambda each: each.makespan_ms), seed)
    search.explore(search.initial_schedules(tails_ms), bound_ms, budget)
    is_small = count <= MOST_BRANCHED and tails_ms is not None
    turns = _TURNS_PER_TASK * count * 2 ** max(count - 10, 0) if is_small else inf
    search.explore(
        search.neighbour_schedules(turns), bound_ms, budget.part(0.3) if is_small else budget
    )
    method = LOCAL_SEARCH
    if is_small and tails_ms and is_better(bound_ms, search.best.makespan_ms):
        tree = ScheduleTree(work, prices, tails_ms, budget)
        if tree.search(search.best.makespan_ms):
            bound_ms, method = tree.best_ms, "branch and bound"
        if tree.best:
            search.best = search.schedulers[False].schedule_fixed(*tree.best)
    best = search.best
    if best.is_reversed:
        best = search.schedulers[False].schedule_fixed(best.devices, _reverse_order(best))
    return Solution(best.devices, best.makespan_ms, bound_ms, method, best.by_start())


def _reverse_order(schedule: ListSchedule) -> list[int]:
    """Return the tasks by descending end. Scheduled so in reverse time, none is delayed."""
    return sorted(schedule.by_start(), key=schedule.ends_ms.__getitem__)[::-1]


class _LocalSearch:
    """A local search that reschedules in the other direction of time, with some tasks free to move.

    A free task weighs its end against the work that it takes from others, at the devices' prices,
    and against what lies ahead of it, which the last schedule tells.
    """

    def __init__(self, work: Workload, prices: list[float], start: ListSchedule, seed: int) -> None:
        self.work, self.random = work, Random(seed)
        self.schedulers = {way: ListScheduler(work, way) for way in (False, True)}
        self.best = self.current = start
        self.spent_ms = [
            [price * ms if ms < inf else 0.0 for price, ms in zip(prices, costs, strict=True)]
            for costs in work.costs_ms
        ]
        self.steps_per_try = 1.2 + 0.25 * sum(map(len, work.inputs)) / len(work.tasks)

    def explore(
        self, tries: Iterator[tuple[ListSchedule | None, float]], bound_ms: float, budget: Budget
    ) -> None:
        """Keep the best of some schedules, each of which comes with the count of devices tried."""
        count, total = len(self.work.tasks), budget.steps
        while is_better(bound_ms, self.best.makespan_ms) and budget.spend():
            schedule, tried = next(tries, (None, 0.0))
            if not tried:
                return
            budget.spend(30 + 3 * count + self.steps_per_try * tried)
            slack = 0.3 / count * self.random.random() ** 2 * max(budget.steps / total, 0.0)
            if schedule and schedule.makespan_ms <= self.current.makespan_ms * (1 + slack):
                self.current = schedule
                if is_better(schedule.makespan_ms, self.best.makespan_ms):
                    self.best = schedule

    def initial_schedules(
        self, tails_ms: list[list[float]] | None
    ) -> Iterator[tuple[ListSchedule | None, float]]:
        """Yield schedules that are built from scratch."""
        work, scale = self.work, len(self.work.devices)
        tried = len(work.tasks) * scale
        orders = {way: scheduler.by_rank() for way, scheduler in self.schedulers.items()}
        if tails_ms:
            pairs = zip(tails_ms, work.costs_ms, strict=True)
            ahead = [
                [a - b if a < inf else 0.0 for a, b in zip(*each, strict=True)] for each in pairs
            ]
            yield self.schedulers[False].run(orders[False], ahead), tried
        for load_weight in (0.0, *_LOAD_WEIGHTS):
            penalties = [[load_weight * scale * ms for ms in row] for row in self.spent_ms]
            for way, scheduler in self.schedulers.items():
                yield scheduler.run(orders[way], penalties), tried

    def neighbour_schedules(self, turns: float) -> Iterator[tuple[ListSchedule | None, float]]:
        """Yield schedules in the neighbourhood of the current one."""
        self.current = self.best
        while (turns := turns - 1) >= 0:
            now = self.current
            penalties = (
                self._force_move(now) if self.random.random() < 0.4 else self._free_some(now)
            )
            scheduler = self.schedulers[not now.is_reversed]
            free = len(penalties) - penalties.count(None)
            tried = len(penalties) + 2 * free * len(self.work.devices)
            yield scheduler.run(self._order(now), penalties, now.devices), tried

    def _order(self, now: ListSchedule) -> list[int]:
        order, random = _reverse_order(now), self.random.random
        if random() < 0.6:
            return order
        noise_ms = 2 * random() * now.makespan_ms / len(order) * len(self.work.devices)
        keys: dict[int, float] = {}
        inputs = self.schedulers[not now.is_reversed].inputs
        for task in order:
            key = noise_ms * random() - now.ends_ms[task]
            keys[task] = max([key, *[keys[source] for source, _ in inputs[task]]])
        return sorted(order, key=keys.__getitem__)

    def _free_some(self, now: ListSchedule) -> Penalties:
        """Return penalties under which some tasks, at random or adjacent in time, may move."""
        random, count, devices = self.random, len(now.devices), range(len(self.work.devices))
        size = max(round(count ** random.random()), 1)
        if random.random() < 0.5:
            first = random.randrange(count - size + 1)
            tasks = now.by_start()[first : first + size]
        else:
            tasks = random.sample(range(count), size)
        load_weight = random.choice((0.0, *_LOAD_WEIGHTS[:3])) * len(devices)
        lookahead, ready_ms = (
            random.choice((0.0, 0.5, 1.0)),
            self.schedulers[now.is_reversed].ready_ms,
        )
        penalties: list[list[float] | None] = [None] * count
        for task in tasks:
            penalties[task] = [
                load_weight * self.spent_ms[task][device]
                + (lookahead and lookahead * ready_ms(task, device, now.devices, now.ends_ms))
                for device in devices
            ]
        return penalties

    def _force_move(self, now: ListSchedule) -> Penalties:
        """Return penalties that move a critical task, at times with a neighbour or in a swap."""
        random, work = self.random, self.work
        task = random.choice(self._critical_path(now))
        moves = {task: (target := random.choice(work.options[task]))}
        if (kind := random.random()) < 0.5:
            there = [each for each, device in enumerate(now.devices) if device == target]
            there.sort(key=lambda each: abs(now.starts_ms[each] - now.starts_ms[task]))
            moves |= dict.fromkeys(there[int(4 * kind) :][:1], now.devices[task])
        elif kind < 0.75 and (near := work.inputs[task] + work.outputs[task]):
            moves[random.choice(near)[0]] = target
        penalties: list[list[float] | None] = [None] * len(now.devices)
        for moved, device in moves.items():
            row = [2 * now.makespan_ms * (each != device) for each in range(len(work.devices))]
            for member in work.members[work.groups[moved]]:
                penalties[member] = row
        return penalties

    def _critical_path(self, now: ListSchedule) -> list[int]:
        """Return the tasks of the critical path, from the one that ends last."""
        scheduler = self.schedulers[now.is_reversed]
        ending = dict(
            zip(zip(now.devices, now.ends_ms, strict=True), range(len(now.devices)), strict=True)
        )
        path: dict[int, None] = {}
        task: int | None = now.ends_ms.index(now.makespan_ms)
        while task is not None and task not in path:
            path[task] = None
            latest = max(
                scheduler.inputs[task], key=lambda each: now.ends_ms[each[0]], default=(None,)
            )
            task = ending.get((now.devices[task], now.starts_ms[task]), latest[0])
        return list(path)
