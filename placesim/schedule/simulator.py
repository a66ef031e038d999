"""The simulator.

Tasks and transfers are both jobs that need one resource: a device, a link, or in a serial problem
the whole machine. A free resource takes the earliest-listed job that is ready, and the clock jumps
from one job's end to the next. Where the order is settled, no clock is needed.
"""

from collections import defaultdict
from collections.abc import Hashable
from heapq import heappop, heappush
from typing import NamedTuple

from placesim.schedule.problem import Problem, Schedule, Slot, Transfer


class _Job(NamedTuple):
    resource: Hashable
    device: str
    duration_ms: float
    needs: list[int]
    source: str
    """For a task, a device that it waits for, if any. For a transfer, where it comes from."""
    task: int | None
    """The index of its task, or None for a transfer."""
    buffer: str = ""


def run(problem: Problem) -> Schedule:
    """Simulate a problem."""
    jobs = _jobs(problem)
    machine = _Machine(problem, jobs)
    if problem.in_order or not (problem.concurrent or problem.transit_ms):
        for index in range(len(jobs)):
            machine.start(index)
    else:
        _by_events(machine, jobs)
    slots, ends_ms = machine.slots, machine.ends_ms
    last = max(reversed(range(len(jobs))), key=ends_ms.__getitem__, default=None)
    return Schedule(
        slots=tuple(slots[index] for index, job in enumerate(jobs) if job.task is not None),
        transfers=tuple(
            Transfer(job.buffer, job.source, job.device, slots[index].start_ms, ends_ms[index])
            for index, job in enumerate(jobs)
            if job.task is None
        ),
        latency_ms=0.0 if last is None else ends_ms[last],
        critical_path=machine.path_to(last),
        longest_chain_ms=_longest_chain_ms(jobs),
    )


def _jobs(problem: Problem) -> list[_Job]:
    """The tasks in order, each after the transfers that it is the first to need."""
    jobs: list[_Job] = []
    writer: dict[str, int] = {}
    copies: dict[tuple[str, str], int] = {}
    for index, task in enumerate(problem.tasks):
        device, needs, waits_for = task.device, [], ""
        for name in task.reads:
            if (needed := writer.get(name)) is None:
                continue
            if (source := jobs[needed].device) != device:
                waits_for = source
                if (name, device) not in copies and (
                    copy := _copy(problem, name, source, device, needed)
                ):
                    copies[name, device] = len(jobs)
                    jobs.append(copy)
                needed = copies.get((name, device), needed)
            needs.append(needed)
        for name in task.writes:
            writer[name] = len(jobs)
        resource = problem.concurrent and device
        jobs.append(_Job(resource, device, task.duration_ms, needs, waits_for, index))
    return jobs


def _copy(problem: Problem, name: str, source: str, target: str, writer: int) -> _Job | None:
    if (transit_ms := problem.transit_ms.get((name, target))) is not None:
        return _Job((name, source, target), target, transit_ms, [writer], source, None, name)
    if (link := problem.links.get((source, target))) is None:
        return None
    copy_ms = link.latency_ms + problem.buffers[name].size_bytes / link.bytes_per_ms
    resource = problem.concurrent and (source, target)
    return _Job(resource, target, copy_ms, [writer], source, None, name)


class _Machine:
    def __init__(self, problem: Problem, jobs: list[_Job]) -> None:
        self.problem = problem
        self.jobs = jobs
        self.slots: dict[int, Slot] = {}
        self.ends_ms = [0.0] * len(jobs)
        self.held_up_by: list[int | None] = [None] * len(jobs)
        self.last_job: dict[Hashable, int] = {}
        self.last_device: dict[Hashable, str] = {}

    def start(self, index: int) -> None:
        """Run a job as soon as its resource and all that it needs are done."""
        job, ends_ms = self.jobs[index], self.ends_ms
        before = self.last_job.get(job.resource)
        for needed in job.needs:
            if before is None or ends_ms[needed] > ends_ms[before]:
                before = needed
        slot = self.slots[index] = self._slot(job, 0.0 if before is None else ends_ms[before])
        ends_ms[index], self.held_up_by[index] = slot.end_ms, before
        self.last_job[job.resource] = index

    def path_to(self, last: int | None) -> tuple[int, ...]:
        path = []
        while last is not None:
            path.append(self.jobs[last].task)
            last = self.held_up_by[last]
        return tuple(task for task in reversed(path) if task is not None)

    def _slot(self, job: _Job, now_ms: float) -> Slot:
        if job.task is None:
            return Slot(now_ms, now_ms + job.duration_ms)
        previous = self.last_device.get(job.resource)
        self.last_device[job.resource] = job.device
        if self.problem.concurrent:
            takes_over = bool(job.source)
        else:
            takes_over = previous not in (None, job.device)
        opens = takes_over or previous is None
        launch_ms = self.problem.launch_ms.get(job.device, 0.0) if opens else 0.0
        launch_ms += self.problem.tasks[job.task].launch_ms
        switch_ms = self.problem.switch_ms if takes_over else 0.0
        start_ms = now_ms + switch_ms + launch_ms
        return Slot(start_ms, start_ms + job.duration_ms, launch_ms, switch_ms, opens)


def _by_events(machine: _Machine, jobs: list[_Job]) -> None:
    unmet = [len(job.needs) for job in jobs]
    unlocks = defaultdict(list)
    ready: dict[Hashable, list[int]] = defaultdict(list)
    for index, job in enumerate(jobs):
        for needed in job.needs:
            unlocks[needed].append(index)
        if not job.needs:
            ready[job.resource].append(index)
    busy: set[Hashable] = set()
    endings: list[tuple[float, int]] = []
    while True:
        for resource in [each for each in ready if ready[each] and each not in busy]:
            machine.start(index := heappop(ready[resource]))
            busy.add(resource)
            heappush(endings, (machine.ends_ms[index], index))
        if not endings:
            return
        now_ms = endings[0][0]
        while endings and endings[0][0] == now_ms:
            busy.remove(jobs[ended := heappop(endings)[1]].resource)
            for index in unlocks[ended]:
                unmet[index] -= 1
                if not unmet[index]:
                    heappush(ready[jobs[index].resource], index)


def _longest_chain_ms(jobs: list[_Job]) -> float:
    ends_ms: list[float] = []
    for job in jobs:
        ready_ms = max(map(ends_ms.__getitem__, job.needs)) if job.needs else 0.0
        ends_ms.append(ready_ms if job.task is None else ready_ms + job.duration_ms)
    return max(ends_ms, default=0.0)
