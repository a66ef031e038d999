"""Past a limit there is one message, from a process with little memory and time."""

import gzip
import itertools
import json
import subprocess
import sys

import pytest

import placesim
from helpers import EXAMPLE

resource = pytest.importorskip("resource")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux caps memory this way")

PLAN = '{"format": "placesim-plan", "version": 1, '
TASKS = '{"devices": [{"name": "a"}], "tasks": '
TIMINGS = "op,input_shapes,time_ms\n"


def capped(*arguments, megabytes=1000):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (megabytes * 2**20,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))

    command = [sys.executable, "-m", "placesim", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, preexec_fn=cap)


def tensor(shape):
    return PLAN + f'"tensors": {{"x": {{"dtype": "fp16", "shape": {shape}}}}}, "ops": []}}'


CASES = {
    "larger than the limit of 512 MiB": lambda: gzip.compress(b" " * 2**24) * 200,
    "the JSON is nested too deeply": lambda: PLAN + '"ops": ' + "[" * 10**5,
    "nested too deeply": lambda: (
        '[{"name": "ttnn.add", "input_shapes": ' + "[" * 900 + "]" * 900 + "}]"
    ),
    "ops: 1,000,001 pass the limit": lambda: PLAN + f'"ops": {[0] * 1_000_001}}}',
    "tasks.0.nam: unknown key": lambda: TASKS + json.dumps([{"nam": 1}] * 500_000) + "}",
    "the counts pass the limit": lambda: (
        "Operator: aten.relu.default\ncnt: 9e9, ((T([1], f16),), {})"
    ),
    "has rank 17; the limit is 16": lambda: tensor([1] * 17),
    "more than 2^60 elements": lambda: tensor([2**31] * 2),
    "row 1: its time '111": lambda: TIMINGS + "relu,2," + "1" * 10**5 + "x",
    "no line is a header": lambda: "op," * 10**6,
}


@pytest.mark.parametrize("cause", CASES)
def test_a_file_past_a_limit(write, cause):
    done = capped("inspect", path := write(CASES[cause](), "input"))
    assert (done.returncode, done.stdout) == (2, "")
    [line] = done.stderr.splitlines()
    assert line.startswith(f"placesim: error: {path}: ")
    assert cause in line
    assert len(line) < 3100


def test_a_huge_file_is_not_even_read(write):
    with (path := write("")).open("wb") as file:
        file.truncate(2**33)
    assert "larger than the limit of 512 MiB" in capped("inspect", path, megabytes=400).stderr


def test_a_sweep_without_end():
    scenario = placesim.Scenario(placesim.load(EXAMPLE), "ane")
    with pytest.raises(placesim.PlacesimError, match="batch: its values pass the limit of 100,000"):
        placesim.sweep(scenario, {"batch": itertools.count(1)})


def test_a_small_job_needs_little_memory():
    assert "Latency" in capped("simulate", EXAMPLE, "--hw", "ane", megabytes=400).stdout


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        ('"cost_ms": {"a": NaN}', "tasks.0.cost_ms.a: input should be a finite number"),
        ('"cost_ms": {"a": 1e999}', "tasks.0.cost_ms.a: input should be a finite number"),
        ('"cost_ms": {"a": -1}', "the cost of task 't' must be from 0"),
        ('"cost_ms": {"a": 1e300}', "the cost of task 't' must be from 0"),
        ('"cost_ms": {"a": 1}}, {"name": "t", "cost_ms": {"a": 1}', "two ops are named 't'"),
        ('"cost_ms": {"a": 1}}], "edges": [{"from": "t", "to": "u"', "unknown task 'u'"),
        ('"cost_ms": {"a": 1}}], "edges": [{"from": "t", "to": "t"', "cycle: t -> t"),
    ],
)
def test_nonsense_is_named(cli, write, task, cause):
    status, _, error = cli("simulate", write(TASKS + '[{"name": "t", ' + task + "}]}"))
    assert status == 2
    assert cause in error
