"""Branch and bound: the proven optimum of a small workload."""

from math import inf

from placesim.schedule.workload import Assignment, Workload
from placesim.search.budget import Budget
from placesim.search.coarsening import least_ms, twins
from placesim.search.device_loads import DeviceLoads
from placesim.search.list_scheduling import ListScheduler
from placesim.search.solution import TIE


class ScheduleTree:
    """Branch and bound over every schedule without needless waits, in order of start."""

    def __init__(
        self, work: Workload, prices: list[float], tails_ms: list[list[float]], budget: Budget
    ) -> None:
        self.work, self.prices, self.tails_ms, self.budget = work, prices, tails_ms, budget
        self.scheduler, self.twins, self.least_ms = (
            ListScheduler(work),
            twins(work),
            least_ms(work, prices),
        )
        self.devices, self.ends_ms = [0] * len(work.tasks), [0.0] * len(work.tasks)
        self.unmet = [len(inputs) for inputs in work.inputs]
        self.free_ms, self.left = [0.0] * len(work.devices), list(work.room)
        self.uses = [0] * len(work.devices)
        self.settled: dict[int, int] = {}
        self.order: list[int] = []
        self.best_ms = inf
        self.best: tuple[Assignment, list[int]] | None = None

    def search(self, to_beat_ms: float) -> bool:
        """Keep the best schedule below `to_beat_ms` in `best`. Return whether it is optimal."""
        self.best_ms = to_beat_ms
        return self._extend(0.0, sum(self.least_ms), 0.0)

    def _extend(self, now_ms: float, rest_ms: float, bound_ms: float) -> bool:
        if len(self.order) == len(self.devices):
            self.best_ms, self.best = max(self.ends_ms), (list(self.devices), list(self.order))
            return True
        ways = self._branches(now_ms)
        if not self.budget.spend(8 + 3 * len(ways)):
            return False
        for ahead_ms, start_ms, task, device in sorted(ways):
            if max(ahead_ms, bound_ms) >= self.best_ms * (1 - TIE):
                break
            end_ms, rest = (
                start_ms + self.work.costs_ms[task][device],
                rest_ms - self.least_ms[task],
            )
            was_ms, self.free_ms[device] = self.free_ms[device], end_ms
            busy = zip(self.prices, self.free_ms, strict=True)
            mean_ms = rest + sum([price * max(free_ms, start_ms) for price, free_ms in busy])
            if mean_ms < self.best_ms * (1 - TIE):
                is_first = self._assign(task, device, end_ms)
                if not self._extend(start_ms, rest, max(bound_ms, ahead_ms, mean_ms)):
                    return False
                self._unassign(task, device, is_first)
            self.free_ms[device] = was_ms
        return True

    def _branches(self, now_ms: float) -> list[tuple[float, float, int, int]]:
        """Return each next step with its bound on the makespan, or none if a task cannot end in
        time.
        """
        ways, last = [], self.order[-1] if self.order else -1
        for task in (task for task, unmet in enumerate(self.unmet) if not unmet):
            least_ms, tails_ms = inf, self.tails_ms[task]
            for device in self._options(task):
                ready_ms = self.scheduler.ready_ms(task, device, self.devices, self.ends_ms)
                start_ms = max(ready_ms, self.free_ms[device])
                least_ms = min(least_ms, max(start_ms, now_ms) + tails_ms[device])
                # Of tasks that start at once on different devices, the first listed goes first.
                is_turn = task > last or device == self.devices[last]
                is_spare = (twin := self.twins[device]) is not None and not self.uses[twin]
                if (start_ms > now_ms or (start_ms == now_ms and is_turn)) and not is_spare:
                    ways.append((start_ms + tails_ms[device], start_ms, task, device))
            if least_ms >= self.best_ms * (1 - TIE):
                return []
        return ways

    def _options(self, task: int) -> list[int]:
        if (group := self.work.groups[task]) in self.settled:
            return [self.settled[group]]
        size = self.work.group_sizes[group]
        return [device for device in self.work.options[task] if size <= self.left[device]]

    def _assign(self, task: int, device: int, end_ms: float) -> bool:
        if is_first := (group := self.work.groups[task]) not in self.settled:
            self.settled[group] = device
            self.left[device] -= self.work.group_sizes[group]
        self.devices[task], self.ends_ms[task], self.unmet[task] = device, end_ms, -1
        self.uses[device] += 1
        self.order.append(task)
        for target, _ in self.work.outputs[task]:
            self.unmet[target] -= 1
        return is_first

    def _unassign(self, task: int, device: int, is_first: bool) -> None:
        if is_first:
            del self.settled[group := self.work.groups[task]]
            self.left[device] += self.work.group_sizes[group]
        self.unmet[task] = 0
        self.uses[device] -= 1
        self.order.pop()
        for target, _ in self.work.outputs[task]:
            self.unmet[target] += 1


class AssignmentTree:
    """Branch and bound for the least period of a workload without groups, heaviest task first."""

    def __init__(self, work: Workload, prices: list[float], budget: Budget) -> None:
        self.work, self.prices, self.budget = work, prices, budget
        self.state, self.twins, self.least_ms = (
            DeviceLoads(work),
            twins(work),
            least_ms(work, prices),
        )
        self.order = sorted(range(len(work.tasks)), key=lambda task: -self.least_ms[task])
        self.uses = [0] * len(work.devices)
        self.best_ms = inf
        self.best: Assignment | None = None

    def search(self, to_beat_ms: float) -> bool:
        """Keep the best assignment below `to_beat_ms` in `best`. Return whether it is optimal."""
        self.best_ms = to_beat_ms
        return self._extend(0, sum(self.least_ms))

    def _extend(self, depth: int, rest_ms: float) -> bool:
        state = self.state
        mean_ms = rest_ms + sum([a * b for a, b in zip(self.prices, state.loads_ms, strict=False)])
        if max(mean_ms, state.period_ms()) >= self.best_ms * (1 - TIE):
            return True
        if depth == len(self.order):
            self.best_ms, self.best = state.period_ms(), list(state.devices)
            return True
        task = self.order[depth]
        costs = self.work.costs_ms[task]
        for device in sorted(self.work.options[task], key=lambda d: state.loads_ms[d] + costs[d]):
            is_spare = (twin := self.twins[device]) is not None and not self.uses[twin]
            if is_spare or state.held[device] + self.work.sizes[task] > self.work.room[device]:
                continue
            loads_ms = list(state.loads_ms)
            steps = state.move(task, device)
            self.uses[device] += 1
            if not self.budget.spend(5 + 2 * steps):
                return False
            if not self._extend(depth + 1, rest_ms - self.least_ms[task]):
                return False
            self.uses[device] -= 1
            state.move(task, state.nowhere)
            state.loads_ms = loads_ms
        return True
