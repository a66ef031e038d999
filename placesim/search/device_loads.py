"""The loads of an assignment, kept up to date as single tasks move."""

from placesim.schedule.workload import Assignment, Workload

_Charges = tuple[tuple[int, float], ...]


class DeviceLoads:
    """The loads of an assignment, updated as single tasks move.

    A task that is `nowhere` costs nothing yet, and neither do its flows.
    """

    def __init__(self, work: Workload, assignment: Assignment = ()) -> None:
        self.work, self.nowhere = work, len(work.devices)
        self.devices = [self.nowhere] * len(work.tasks)
        self.loads_ms, self.held = [0.0] * (self.nowhere + 1), [0] * (self.nowhere + 1)
        self._costs_ms = [[*costs, 0.0] for costs in work.costs_ms]
        self._sends: list[list[int]] = [[] for _ in work.tasks]
        self._gets: list[list[int]] = [[] for _ in work.tasks]
        is_paid = any(route.sender or route.receiver for row in work.routes for route in row)
        flows = work.flows if is_paid else ()
        for number, flow in enumerate(flows):
            self._sends[flow.source].append(number)
            for target in flow.targets:
                self._gets[target].append(number)
        # By flow: its targets on each device, a bit for each device with any, and what that costs.
        self._counts = [[0] * self.nowhere + [len(flow.targets)] for flow in flows]
        self._masks = [1 << self.nowhere] * len(flows)
        self._charges: list[_Charges] = [()] * len(flows)
        self._known: list[dict[tuple[int, int], _Charges]] = [{} for _ in flows]
        for task, device in enumerate(assignment):
            self.move(task, device)

    def period_ms(self) -> float:
        """Return the largest load."""
        return max(self.loads_ms)

    def move(self, task: int, device: int) -> int:
        """Put a task on another device, and return the budget steps that this took."""
        old, costs, size = self.devices[task], self._costs_ms[task], self.work.sizes[task]
        self.devices[task] = device
        self.loads_ms[old] -= costs[old]
        self.loads_ms[device] += costs[device]
        self.held[old] -= size
        self.held[device] += size
        for flow in self._sends[task]:
            self._recharge(flow)
        for flow in self._gets[task]:
            counts = self._counts[flow]
            counts[old] -= 1
            counts[device] += 1
            flips = (not counts[old]) << old | (counts[device] == 1) << device
            if flips:
                self._masks[flow] ^= flips
                self._recharge(flow)
        return 1 + len(self._sends[task]) + len(self._gets[task])

    def _recharge(self, flow: int) -> None:
        key = (self.devices[self.work.flows[flow][0]], self._masks[flow])
        if (charges := self._known[flow].get(key)) is None:
            charges = self._known[flow][key] = self._charges_of(self.work.flows[flow].size, *key)
        loads_ms = self.loads_ms
        for device, cost_ms in self._charges[flow]:
            loads_ms[device] -= cost_ms
        for device, cost_ms in charges:
            loads_ms[device] += cost_ms
        self._charges[flow] = charges

    def _charges_of(self, size: float, source: int, mask: int) -> _Charges:
        if source == self.nowhere:
            return ()
        routes = [(d, route) for d, route in enumerate(self.work.routes[source]) if mask >> d & 1]
        sent_ms = max((route.sender * route.time_ms(size) for _, route in routes), default=0.0)
        received = ((device, route.receiver * route.time_ms(size)) for device, route in routes)
        return tuple(charge for charge in ((source, sent_ms), *received) if charge[1])
