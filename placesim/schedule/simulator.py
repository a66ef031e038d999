"""The event-driven simulator.

Tasks and transfers are both jobs that need one resource: a device, a link, or in a serial problem
the whole machine. A free resource takes the earliest-listed job that is ready, and the clock jumps
from one job's end to the next. Where the order is settled, no clock is needed.
"""

from collections import defaultdict
from collections.abc import Hashable
from functools import reduce
from heapq import heappop, heappush
from operator import add
from typing import NamedTuple

from placesim.schedule.problem import Problem, Schedule, Slot, Transfer


class _Job(NamedTuple):
    resource: Hashable
    device: str
    duration_ms: float
    needs: list[tuple[int, float]]
    """Each job that it waits for, with the time that its result is in transit."""
    source: str
    """For a task, a device that it waits for, if any. For a transfer, where it comes from."""
    task: int | None
    """The index of its task, or None for a transfer."""


_Copies = dict[tuple[str, str], tuple[int, float]]
"""By buffer and target device: the job that copies it, or its writer and the time in transit."""


def run(problem: Problem) -> Schedule:
    """Simulate a problem, and return when each task and transfer runs."""
    if problem.is_serial:
        return _run_serially(problem)
    jobs, copies = _jobs(problem)
    machine = _Machine(problem, jobs)
    if problem.in_order or not problem.concurrent:
        for index in range(len(jobs)):
            machine.start(index)
    else:
        _by_events(machine, jobs)
    slots, ends_ms = machine.slots, machine.ends_ms
    last = max(reversed(range(len(jobs))), key=ends_ms.__getitem__, default=None)
    return Schedule(
        slots=tuple([slots[index] for index, job in enumerate(jobs) if job.task is not None]),
        transfers=tuple(
            Transfer(name, jobs[at].source, target, slots[at].start_ms, ends_ms[at])
            if jobs[at].task is None
            else Transfer(name, jobs[at].device, target, ends_ms[at], ends_ms[at] + transit_ms)
            for (name, target), (at, transit_ms) in copies.items()
        ),
        latency_ms=0.0 if last is None else ends_ms[last],
        critical_path=machine.path_to(last),
    )


def find_longest_chain_ms(problem: Problem) -> float:
    """Return the longest path of task times alone, which no number of devices could beat."""
    ready_ms: dict[str, float] = {}
    longest_ms = 0.0
    for task in problem.tasks:
        end_ms = max([0.0, *[ready_ms.get(name, 0.0) for name in task.reads]]) + task.duration_ms
        ready_ms.update(dict.fromkeys(task.writes, end_ms))
        longest_ms = max(longest_ms, end_ms)
    return longest_ms


def _run_serially(problem: Problem) -> Schedule:
    slots: list[Slot] = []
    repeats = {repeat.stop: repeat for repeat in problem.repeats}
    now_ms, previous = 0.0, None
    for _, device, duration_ms, _, _, launch_ms in problem.tasks:
        switch_ms = 0.0
        if opens := device != previous:
            launch_ms += problem.launch_ms.get(device, 0.0)
            switch_ms, previous = 0.0 if previous is None else problem.switch_ms, device
        start_ms = now_ms + switch_ms + launch_ms
        now_ms = start_ms + duration_ms
        slots.append(Slot(start_ms, now_ms, launch_ms, switch_ms, opens))
        if repeats and (repeat := repeats.get(len(slots))):
            # Adding in the order of the unrolled problem gives its latency to the last bit.
            steady = zip(slots[repeat.start :], problem.tasks[repeat.start :], strict=False)
            steps = [
                ms for s, t in steady for ms in (s.switch_ms, s.launch_ms, t.duration_ms) if ms
            ]
            now_ms = reduce(add, steps * (repeat.times - 1), now_ms)
    return Schedule(
        slots=tuple(slots), transfers=(), latency_ms=now_ms, critical_path=range(len(slots))
    )


def _jobs(problem: Problem) -> tuple[list[_Job], _Copies]:
    """Return the tasks in order, each after the transfers that it is the first to need."""
    jobs: list[_Job] = []
    writer: dict[str, int] = {}
    copies: _Copies = {}
    for index, task in enumerate(problem.tasks):
        device, needs, waits_for = task.device, [], ""
        for name in task.reads:
            if (needed := writer.get(name)) is None:
                continue
            if (source := jobs[needed].device) == device:
                needs.append((needed, 0.0))
                continue
            waits_for, key = source, (name, device)
            if (transit_ms := problem.transit_ms.get(key)) is not None:
                copies[key] = (needed, transit_ms)
            elif key not in copies and (link := problem.links.get((source, device))):
                copy_ms = link.latency_ms + problem.buffers[name].size_bytes / link.bytes_per_ms
                resource = problem.concurrent and (source, device)
                copies[key] = (len(jobs), 0.0)
                jobs.append(_Job(resource, device, copy_ms, [(needed, 0.0)], source, None))
            needs.append(copies.get(key) or (needed, 0.0))
        for name in task.writes:
            writer[name] = len(jobs)
        own = problem.concurrent and device
        jobs.append(_Job(own, device, task.duration_ms, needs, waits_for, index))
    return jobs, copies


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
        ready_ms = 0.0 if before is None else ends_ms[before]
        for needed, transit_ms in job.needs:
            if before is None or ends_ms[needed] + transit_ms > ready_ms:
                before, ready_ms = needed, ends_ms[needed] + transit_ms
        slot = self.slots[index] = self._slot(job, ready_ms)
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
        for needed, _ in job.needs:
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
