"""Simulated annealing of a pipeline's loads, where a device may hold any tasks at all.

A move takes a cluster of tasks that large flows tie together, as moving one alone would cut those.
"""

from math import log
from random import Random

from placesim.schedule.workload import Assignment, Workload
from placesim.search.budget import Budget
from placesim.search.device_loads import Tally
from placesim.search.solution import is_better

_MOST_NEIGHBOURS = 8
_LARGEST_CLUSTER = 200


class Annealer:
    """Lowers the period of a workload without groups by simulated annealing.

    A move takes a cluster of tasks that large flows tie together, as moving one alone would cut
    those.
    """

    def __init__(self, work: Workload, random: Random) -> None:
        self.work, self.random = work, random
        self.ties: list[list[tuple[int, float]]] = [[] for _ in work.tasks]
        routes = [route for row in work.routes for route in row]
        paid = [r for r in routes if r.sender or r.receiver]
        toll = min(paid, key=lambda route: route.ms_per_size, default=None)
        for source, targets, size in work.flows if toll else ():
            for target in targets[:_MOST_NEIGHBOURS] if toll else ():
                self.ties[source].append((target, toll.time_ms(size) if toll else 0.0))
                self.ties[target].append((source, toll.time_ms(size) if toll else 0.0))
        self.tolls_ms = [toll_ms for ties in self.ties for _, toll_ms in ties] or [0.0]

    def annealed(
        self, start: Assignment, heat: float, bound_ms: float, budget: Budget
    ) -> Assignment:
        """Return the best assignment met while cooling from `temperature`, a part of the period."""
        tally, random, total = Tally(self.work, start), self.random.random, budget.steps
        best, best_ms = start, tally.period_ms()
        steps = 10 * len(start)
        while is_better(bound_ms, best_ms) and budget.spend(steps):
            left, steps = budget.steps / total, 0
            power, warmth = 4 * 30 ** (1 - left), heat * 0.01 ** (1 - left)
            strain = _strain(tally.loads_ms, power)
            for _ in range(50):
                moves, loads_ms = self._moves(tally), list(tally.loads_ms)
                steps += 12 + 2 * len(moves)
                if not self._fit(tally, moves):
                    continue
                undo = [(task, tally.devices[task]) for task, _ in moves]
                steps += 2 * sum([tally.move(*move) for move in moves])
                now = _strain(tally.loads_ms, power)
                if now > strain * (1 - warmth * log(1 - random())):
                    for move in undo:
                        tally.move(*move)
                    tally.loads_ms = loads_ms
                    continue
                strain = now
                if is_better(tally.period_ms(), best_ms):
                    best, best_ms = list(tally.devices), tally.period_ms()
        return best

    def _moves(self, tally: Tally) -> list[tuple[int, int]]:
        """Draw a move of a cluster to another device, at times in exchange for another cluster."""
        random, devices = self.random.random, tally.devices
        task = int(random() * len(devices))
        source, options = devices[task], self.work.options[task]
        cluster = self._cluster(task, devices)
        near = [devices[n] for each in cluster for n, _ in self.ties[each] if devices[n] != source]
        choices = near if near and random() < 0.7 else options
        if (target := choices[int(random() * len(choices))]) == source:
            return []
        moves = [(each, target) for each in cluster]
        if random() < 0.4:
            drawn = (int(random() * len(devices)) for _ in range(2 * len(self.work.devices)))
            if (other := next((n for n in drawn if devices[n] == target), None)) is not None:
                moves += [(each, source) for each in self._cluster(other, devices)]
        return moves

    def _cluster(self, first: int, devices: Assignment) -> list[int]:
        random = self.random.random
        size = min(_LARGEST_CLUSTER, len(devices) // 3 + 1) ** random() ** 2
        least_ms = self.tolls_ms[int(random() * len(self.tolls_ms))] * (random() < 0.7)
        cluster, seen = [first], {first}
        for task in cluster:
            for other, toll_ms in self.ties[task]:
                if len(cluster) + 1 > size:
                    return cluster
                if toll_ms >= least_ms and devices[other] == devices[first] and other not in seen:
                    seen.add(other)
                    cluster.append(other)
        return cluster

    def _fit(self, tally: Tally, moves: list[tuple[int, int]]) -> bool:
        held, work = list(tally.held), self.work
        for task, device in moves:
            if device not in work.options[task]:
                return False
            held[device] += work.sizes[task]
            held[tally.devices[task]] -= work.sizes[task]
        return bool(moves) and all(held[d] <= work.room[d] for d in (moves[0][1], moves[-1][1]))


def _strain(loads_ms: list[float], power: float) -> float:
    """Return the p-norm of the loads, which nears the largest load as `power` grows."""
    most_ms = max(loads_ms)
    total: float = sum([(ms / most_ms) ** power for ms in loads_ms if ms > 0])
    return float(most_ms * total ** (1 / power))
