"""Simulated annealing of a pipeline's loads, where a device may hold any tasks at all.

A move takes a cluster of tasks that large flows tie together, as moving one alone would cut those.
"""

from math import log
from random import Random

from placesim.schedule.workload import Assignment, Workload
from placesim.search.budget import Budget
from placesim.search.device_loads import DeviceLoads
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
        self.neighbours: list[list[tuple[int, float]]] = [[] for _ in work.tasks]
        routes = [each for row in work.routes for each in row]
        paid = [r for r in routes if r.sender or r.receiver]
        route = min(paid, key=lambda each: each.ms_per_size, default=None)
        for source, targets, size in work.flows if route else ():
            transfer_ms = route.time_ms(size) if route else 0.0
            for target in targets[:_MOST_NEIGHBOURS]:
                self.neighbours[source].append((target, transfer_ms))
                self.neighbours[target].append((source, transfer_ms))
        self.transfers_ms = [
            transfer_ms for each in self.neighbours for _, transfer_ms in each
        ] or [0.0]

    def anneal(
        self, start: Assignment, temperature: float, bound_ms: float, budget: Budget
    ) -> Assignment:
        """Return the best assignment met while cooling from `temperature`, a part of the period."""
        state, random, total = DeviceLoads(self.work, start), self.random.random, budget.steps
        best, best_ms = start, state.period_ms()
        steps = 10 * len(start)
        while is_better(bound_ms, best_ms) and budget.spend(steps):
            left, steps = budget.steps / total, 0
            power, cooled = 4 * 30 ** (1 - left), temperature * 0.01 ** (1 - left)
            energy = _p_norm(state.loads_ms, power)
            for _ in range(50):
                moves, loads_ms = self._moves(state), list(state.loads_ms)
                steps += 12 + 2 * len(moves)
                if not self._fits(state, moves):
                    continue
                undo = [(task, state.devices[task]) for task, _ in moves]
                steps += 2 * sum([state.move(*move) for move in moves])
                now = _p_norm(state.loads_ms, power)
                if now > energy * (1 - cooled * log(1 - random())):
                    for move in undo:
                        state.move(*move)
                    state.loads_ms = loads_ms
                    continue
                energy = now
                if is_better(state.period_ms(), best_ms):
                    best, best_ms = list(state.devices), state.period_ms()
        return best

    def _moves(self, state: DeviceLoads) -> list[tuple[int, int]]:
        """Draw a move of a cluster to another device, at times in exchange for another cluster."""
        random, devices = self.random.random, state.devices
        task = int(random() * len(devices))
        source, options = devices[task], self.work.options[task]
        cluster = self._cluster(task, devices)
        near = [
            devices[n] for each in cluster for n, _ in self.neighbours[each] if devices[n] != source
        ]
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
        least_ms = self.transfers_ms[int(random() * len(self.transfers_ms))] * (random() < 0.7)
        cluster, seen = [first], {first}
        for task in cluster:
            for other, transfer_ms in self.neighbours[task]:
                if len(cluster) + 1 > size:
                    return cluster
                if (
                    transfer_ms >= least_ms
                    and devices[other] == devices[first]
                    and other not in seen
                ):
                    seen.add(other)
                    cluster.append(other)
        return cluster

    def _fits(self, state: DeviceLoads, moves: list[tuple[int, int]]) -> bool:
        held, work = list(state.held), self.work
        for task, device in moves:
            if device not in work.options[task]:
                return False
            held[device] += work.sizes[task]
            held[state.devices[task]] -= work.sizes[task]
        return bool(moves) and all(held[d] <= work.room[d] for d in (moves[0][1], moves[-1][1]))


def _p_norm(loads_ms: list[float], power: float) -> float:
    """Return the p-norm of the loads, which nears the largest load as `power` grows."""
    most_ms = max(loads_ms)
    total: float = sum([(ms / most_ms) ** power for ms in loads_ms if ms > 0])
    return float(most_ms * total ** (1 / power))
