"""Minimising the makespan on concurrent devices: list scheduling, local search, branch and bound."""

from collections.abc import Iterator, Sequence
from math import inf
from random import Random

from placesim.schedule.workload import Workload
from placesim.search import bounds
from placesim.search.branching import Schedules
from placesim.search.budget import Budget
from placesim.search.list_scheduling import Listed, Lister, Penalties
from placesim.search.solution import Solution, is_better

MOST_BRANCHED = 24
LOCAL_SEARCH = "list scheduling and local search"
_THRIFTS = (0.5, 1.0, 2.0, 4.0, 8.0)
_TURNS_PER_TASK = 10


def shortest(work: Workload, starts: Sequence[Listed], budget: Budget, seed: int) -> Solution:
    """Return the best schedule within the budget. It is no longer than any of `starts`, which fit."""
    count, devices = len(work.tasks), len(work.devices)
    prices, steps = bounds.prices(work), (count + sum(map(len, work.inputs))) * devices
    can_look_ahead = steps * devices < budget.steps and budget.spend(steps * devices / 4)
    tails_ms = bounds.tails_ms(work) if can_look_ahead else None
    bound_ms = bounds.makespan_ms(work, prices, tails_ms)
    search = _Search(work, prices, min(starts, key=lambda each: each.makespan_ms), seed)
    search.explore(search.openings(tails_ms), bound_ms, budget)
    is_small = count <= MOST_BRANCHED and tails_ms is not None
    turns = _TURNS_PER_TASK * count * 2 ** max(count - 10, 0) if is_small else inf
    search.explore(search.changes(turns), bound_ms, budget.part(0.3) if is_small else budget)
    method = LOCAL_SEARCH
    if is_small and tails_ms and is_better(bound_ms, search.best.makespan_ms):
        tree = Schedules(work, prices, tails_ms, budget)
        if tree.search(search.best.makespan_ms):
            bound_ms, method = tree.best_ms, "branch and bound"
        if tree.best:
            search.best = search.listers[False].fixed(*tree.best)
    best = search.best
    if best.is_reversed:
        best = search.listers[False].fixed(best.devices, _mirrored(best))
    return Solution(best.devices, best.makespan_ms, bound_ms, method, best.by_start())


def _mirrored(listed: Listed) -> list[int]:
    """Return the tasks by descending end. Scheduled so in reverse time, none is delayed."""
    return sorted(listed.by_start(), key=listed.ends_ms.__getitem__)[::-1]


class _Search:
    """A local search that reschedules in the other direction of time, with some tasks free to move.

    A free task weighs its end against the work that it takes from others, at the devices' prices,
    and against what lies ahead of it, which the last schedule tells.
    """

    def __init__(self, work: Workload, prices: list[float], start: Listed, seed: int) -> None:
        self.work, self.random = work, Random(seed)
        self.listers = {way: Lister(work, way) for way in (False, True)}
        self.best = self.current = start
        self.spent_ms = [
            [price * ms if ms < inf else 0.0 for price, ms in zip(prices, costs, strict=True)]
            for costs in work.costs_ms
        ]
        self.steps_per_try = 1.2 + 0.25 * sum(map(len, work.inputs)) / len(work.tasks)

    def explore(
        self, tries: Iterator[tuple[Listed | None, float]], bound_ms: float, budget: Budget
    ) -> None:
        """Keep the best of some schedules, each of which comes with the count of devices tried."""
        count, total = len(self.work.tasks), budget.steps
        while is_better(bound_ms, self.best.makespan_ms) and budget.spend():
            listed, tried = next(tries, (None, 0.0))
            if not tried:
                return
            budget.spend(30 + 3 * count + self.steps_per_try * tried)
            slack = 0.3 / count * self.random.random() ** 2 * max(budget.steps / total, 0.0)
            if listed and listed.makespan_ms <= self.current.makespan_ms * (1 + slack):
                self.current = listed
                if is_better(listed.makespan_ms, self.best.makespan_ms):
                    self.best = listed

    def openings(self, tails_ms: list[list[float]] | None) -> Iterator[tuple[Listed | None, float]]:
        """Yield schedules that are built from scratch."""
        work, scale = self.work, len(self.work.devices)
        tried = len(work.tasks) * scale
        orders = {way: lister.by_rank() for way, lister in self.listers.items()}
        if tails_ms:
            pairs = zip(tails_ms, work.costs_ms, strict=True)
            ahead = [
                [a - b if a < inf else 0.0 for a, b in zip(*each, strict=True)] for each in pairs
            ]
            yield self.listers[False].run(orders[False], ahead), tried
        for thrift in (0.0, *_THRIFTS):
            penalties = [[thrift * scale * ms for ms in row] for row in self.spent_ms]
            for way, lister in self.listers.items():
                yield lister.run(orders[way], penalties), tried

    def changes(self, turns: float) -> Iterator[tuple[Listed | None, float]]:
        """Yield schedules in the neighbourhood of the current one."""
        self.current = self.best
        while (turns := turns - 1) >= 0:
            now = self.current
            penalties = self._forced(now) if self.random.random() < 0.4 else self._freed(now)
            lister = self.listers[not now.is_reversed]
            free = len(penalties) - penalties.count(None)
            tried = len(penalties) + 2 * free * len(self.work.devices)
            yield lister.run(self._order(now), penalties, now.devices), tried

    def _order(self, now: Listed) -> list[int]:
        order, random = _mirrored(now), self.random.random
        if random() < 0.6:
            return order
        noise_ms = 2 * random() * now.makespan_ms / len(order) * len(self.work.devices)
        keys: dict[int, float] = {}
        inputs = self.listers[not now.is_reversed].inputs
        for task in order:
            key = noise_ms * random() - now.ends_ms[task]
            keys[task] = max([key, *[keys[source] for source, _ in inputs[task]]])
        return sorted(order, key=keys.__getitem__)

    def _freed(self, now: Listed) -> Penalties:
        """Return penalties under which some tasks, at random or adjacent in time, may move."""
        random, count, devices = self.random, len(now.devices), range(len(self.work.devices))
        size = max(round(count ** random.random()), 1)
        if random.random() < 0.5:
            first = random.randrange(count - size + 1)
            tasks = now.by_start()[first : first + size]
        else:
            tasks = random.sample(range(count), size)
        thrift = random.choice((0.0, *_THRIFTS[:3])) * len(devices)
        foresight, ready_ms = random.choice((0.0, 0.5, 1.0)), self.listers[now.is_reversed].ready_ms
        penalties: list[list[float] | None] = [None] * count
        for task in tasks:
            penalties[task] = [
                thrift * self.spent_ms[task][device]
                + (foresight and foresight * ready_ms(task, device, now.devices, now.ends_ms))
                for device in devices
            ]
        return penalties

    def _forced(self, now: Listed) -> Penalties:
        """Return penalties that move a critical task, at times with a neighbour or in an exchange."""
        random, work = self.random, self.work
        task = random.choice(self._critical(now))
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

    def _critical(self, now: Listed) -> list[int]:
        """Return the tasks of the critical path, from the one that ends last."""
        lister = self.listers[now.is_reversed]
        ending = dict(
            zip(zip(now.devices, now.ends_ms, strict=True), range(len(now.devices)), strict=True)
        )
        path: dict[int, None] = {}
        task: int | None = now.ends_ms.index(now.makespan_ms)
        while task is not None and task not in path:
            path[task] = None
            latest = max(
                lister.inputs[task], key=lambda each: now.ends_ms[each[0]], default=(None,)
            )
            task = ending.get((now.devices[task], now.starts_ms[task]), latest[0])
        return list(path)
