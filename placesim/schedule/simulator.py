"""The event-driven simulator.

Tasks and transfers are both jobs that need one resource: a device, a link, or in a serial problem
the whole machine. A free resource takes the earliest-listed job that is ready, and the clock jumps
from one job's end to the next.
"""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from heapq import heappop, heappush

from placesim.schedule.problem import Problem, Schedule, Slot, Transfer


@dataclass(slots=True)
class _Job:
    device: str
    duration_ms: float
    needs: list[int]
    task: int | None = None
    """The index of its task, or None for a transfer."""
    buffer: str = ""
    source: str = ""
    """For a task, a device that it waits for, if any. For a transfer, where it comes from."""
    unlocks: list[int] = field(default_factory=list)
    held_up_by: int | None = None


def run(problem: Problem) -> Schedule:
    """Simulate a problem."""
    jobs = _jobs(problem)
    slots = _Machine(problem, jobs).run()
    last = max(range(len(jobs)), key=lambda index: (slots[index].end_ms, index), default=None)
    return Schedule(
        slots=tuple(slots[index] for index, job in enumerate(jobs) if job.task is not None),
        transfers=tuple(
            Transfer(job.buffer, job.source, job.device, slots[index].start_ms, slots[index].end_ms)
            for index, job in enumerate(jobs)
            if job.task is None
        ),
        latency_ms=0.0 if last is None else slots[last].end_ms,
        critical_path=_critical_path(jobs, last),
        longest_chain_ms=_longest_chain_ms(jobs),
    )


def _jobs(problem: Problem) -> list[_Job]:
    """The tasks in order, each after the transfers that it is the first to need."""
    jobs: list[_Job] = []
    writer: dict[str, int] = {}
    copies: dict[tuple[str, str], int] = {}
    for index, task in enumerate(problem.tasks):
        job = _Job(task.device, task.duration_ms, [], task=index)
        for name in dict.fromkeys(task.reads):
            if name not in writer:
                continue
            source = jobs[writer[name]].device
            link = problem.links.get((source, task.device))
            if link and (name, task.device) not in copies:
                copy_ms = link.latency_ms + problem.buffers[name].size_bytes / link.bytes_per_ms
                copies[name, task.device] = len(jobs)
                jobs.append(_Job(task.device, copy_ms, [writer[name]], buffer=name, source=source))
            job.needs.append(copies[name, task.device] if link else writer[name])
            if source != task.device:
                job.source = source
        writer.update(dict.fromkeys(task.writes, len(jobs)))
        jobs.append(job)
    for index, job in enumerate(jobs):
        for needed in job.needs:
            jobs[needed].unlocks.append(index)
    return jobs


class _Machine:
    def __init__(self, problem: Problem, jobs: list[_Job]) -> None:
        self.problem = problem
        self.jobs = jobs
        self.slots: dict[int, Slot] = {}
        self.ready: dict[Hashable, list[int]] = defaultdict(list)
        self.busy: set[Hashable] = set()
        self.last_job: dict[Hashable, int] = {}
        self.last_device: dict[Hashable, str] = {}
        self.endings: list[tuple[float, int]] = []

    def run(self) -> dict[int, Slot]:
        unmet = [len(job.needs) for job in self.jobs]
        for index, job in enumerate(self.jobs):
            if not job.needs:
                heappush(self.ready[self._resource(job)], index)
        self._start_ready_jobs(0.0)
        while self.endings:
            now_ms = self.endings[0][0]
            while self.endings and self.endings[0][0] == now_ms:
                job = self.jobs[heappop(self.endings)[1]]
                self.busy.remove(self._resource(job))
                for index in job.unlocks:
                    unmet[index] -= 1
                    if not unmet[index]:
                        heappush(self.ready[self._resource(self.jobs[index])], index)
            self._start_ready_jobs(now_ms)
        return self.slots

    def _resource(self, job: _Job) -> Hashable:
        if not self.problem.concurrent:
            return None
        return job.device if job.task is not None else (job.source, job.device)

    def _start_ready_jobs(self, now_ms: float) -> None:
        for resource, queue in self.ready.items():
            if not queue or resource in self.busy:
                continue
            index = heappop(queue)
            job = self.jobs[index]
            before = [self.last_job[resource]] if resource in self.last_job else []
            job.held_up_by = max(
                before + job.needs, key=lambda other: self.slots[other].end_ms, default=None
            )
            self.slots[index] = self._slot(job, resource, now_ms)
            self.busy.add(resource)
            self.last_job[resource] = index
            heappush(self.endings, (self.slots[index].end_ms, index))

    def _slot(self, job: _Job, resource: Hashable, now_ms: float) -> Slot:
        if job.task is None:
            return Slot(now_ms, now_ms + job.duration_ms)
        previous = self.last_device.get(resource)
        self.last_device[resource] = job.device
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


def _critical_path(jobs: list[_Job], last: int | None) -> tuple[int, ...]:
    path = []
    while last is not None:
        path.append(jobs[last].task)
        last = jobs[last].held_up_by
    return tuple(task for task in reversed(path) if task is not None)


def _longest_chain_ms(jobs: list[_Job]) -> float:
    ends_ms: list[float] = []
    for job in jobs:
        own_ms = 0.0 if job.task is None else job.duration_ms
        ends_ms.append(max((ends_ms[needed] for needed in job.needs), default=0.0) + own_ms)
    return max(ends_ms, default=0.0)
