from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from placesim.ir.repeats import Repeat
from placesim.memory.usage import list_changes, sum_buffers
from placesim.schedule import Buffer, Link, Problem, Task, violations
from placesim.schedule.simulator import find_longest_chain_ms, run

# a feeds b and c, which feed d. Only c is on the CPU.
DIAMOND = Problem(
    tasks=(
        Task("a", "npu", 1, writes=("A",)),
        Task("b", "npu", 4, ("A",), ("B",)),
        Task("c", "cpu", 2, ("A",), ("C",)),
        Task("d", "npu", 1, ("B", "C"), ("D",)),
    ),
    buffers={
        name: Buffer(name, size, "ram") for name, size in zip("ABCD", (100, 20, 3, 50), strict=True)
    },
    launch_ms={"npu": 0.5},
    switch_ms=0.25,
)
LINKED = replace(
    DIAMOND,
    concurrent=True,
    links={("npu", "cpu"): Link(1, 50, "host"), ("cpu", "npu"): Link(1, 3, "ram")},
)


def timeline_of(problem, memory):
    return list_changes(sum_buffers(problem, run(problem)).get(memory, {}).items())


def starts(schedule):
    return [slot.start_ms for slot in schedule.slots]


def test_serial_run_pays_for_each_segment():
    schedule = run(DIAMOND)
    assert starts(schedule) == [0.5, 1.5, 5.75, 8.5]
    assert (schedule.latency_ms, find_longest_chain_ms(DIAMOND)) == (9.5, 6)
    assert list(schedule.critical_path) == [0, 1, 2, 3]


def test_concurrent_run_overlaps_branches():
    schedule = run(replace(DIAMOND, concurrent=True))
    assert starts(schedule) == [0.5, 1.5, 1.75, 6.25]
    assert schedule.critical_path == (0, 1, 3)


def test_transfers_move_the_critical_path():
    schedule = run(LINKED)
    copies = [(copy.buffer, copy.start_ms, copy.end_ms) for copy in schedule.transfers]
    assert copies == [("A", 1.5, 4.5), ("C", 6.75, 8.75)]
    assert (schedule.latency_ms, schedule.critical_path) == (10.5, (0, 2, 3))
    assert timeline_of(LINKED, "host") == ((1.5, 100), (6.75, 0))


def test_memory_timeline():
    timeline = timeline_of(DIAMOND, "ram")
    assert timeline == ((0.5, 100), (1.5, 120), (5.75, 123), (7.75, 23), (8.5, 73), (9.5, 0))


def test_a_repeat_takes_the_time_of_all_its_instances():
    tasks = [Task(f"t{at}", device, 1) for at, device in enumerate(["npu", "cpu"] * 3)]
    problem = replace(DIAMOND, tasks=tuple(tasks), repeats=[Repeat(2, 4, 10)])
    # Twelve pairs take 24 ms, with 12 launches of the NPU and 23 switches.
    assert run(problem).latency_ms == 24 + 12 * 0.5 + 23 * 0.25
    assert violations(problem, run(problem)) == []
    assert violations(problem, run(replace(problem, repeats=[Repeat(2, 4, 9)]))) == [
        "t4 does not wait for 10 runs of its repeat"
    ]


@pytest.mark.parametrize(
    ("problem", "index", "change", "message"),
    [
        (DIAMOND, 1, {"start_ms": 1.0, "end_ms": 5.0}, "b begins before A is ready"),
        (DIAMOND, 2, {"start_ms": 2.0, "end_ms": 4.0}, "c and b overlap"),
        (DIAMOND, 1, {"end_ms": 5.0}, "b does not last its duration"),
        (DIAMOND, 3, {"launch_ms": 0.0}, "d pays the wrong launch cost"),
        (DIAMOND, 2, {"switch_ms": 0.0}, "c pays the wrong switch cost"),
        (LINKED, 2, {"start_ms": 2.0, "end_ms": 4.0}, "c begins before A is ready"),
    ],
)
def test_the_checker_finds_a_spoiled_schedule(problem, index, change, message):
    schedule = run(problem)
    slots = list(schedule.slots)
    slots[index] = slots[index]._replace(**change)
    assert message in violations(problem, replace(schedule, slots=tuple(slots)))


def test_the_checker_finds_a_missing_transfer():
    assert "A is not copied to cpu after it is written" in violations(
        LINKED, replace(run(LINKED), transfers=())
    )


@st.composite
def problems(draw):
    devices, times = st.sampled_from("pqr"), st.sampled_from([0, 0.1, 0.5, 1, 3.7])
    tasks = []
    for index in range(draw(st.integers(1, 12))):
        reads = draw(st.lists(st.integers(0, index - 1), max_size=3)) if index else []
        tasks.append(
            Task(f"t{index}", draw(devices), draw(times), tuple(map(str, reads)), (str(index),))
        )
    pairs = draw(st.sets(st.tuples(devices, devices).filter(lambda pair: pair[0] != pair[1])))
    return Problem(
        tasks=tuple(tasks),
        buffers={
            str(i): Buffer(str(i), draw(st.integers(0, 99)), "ram") for i in range(len(tasks))
        },
        concurrent=draw(st.booleans()),
        launch_ms=draw(st.dictionaries(devices, times)),
        switch_ms=draw(times),
        links={pair: Link(draw(times), 10, "ram") for pair in sorted(pairs)},
    )


@given(problems())
def test_any_schedule_is_valid_and_within_its_bounds(problem):
    schedule = run(problem)
    assert violations(problem, schedule) == []
    busy_ms = sum(s.end_ms - s.start_ms + s.launch_ms + s.switch_ms for s in schedule.slots)
    busy_ms += sum(copy.end_ms - copy.start_ms for copy in schedule.transfers)
    assert find_longest_chain_ms(problem) - 1e-9 <= schedule.latency_ms <= busy_ms + 1e-9
    if not problem.concurrent:
        assert schedule.latency_ms == pytest.approx(busy_ms)
    held = [size for _, size in timeline_of(problem, "ram")]
    assert min(held, default=0) == 0
