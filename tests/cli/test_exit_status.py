"""Status 1 means that a check failed, and no way of ending but a fault gives a traceback."""

import os
import signal
import subprocess
import sys
import time

import pytest

import placesim
from helpers import EXAMPLE, ROOT

PLACESIM = (sys.executable, "-m", "placesim")
SIMULATE = ("simulate", EXAMPLE, "--hw", "ane", "--json")
BATCHES = ",".join(map(str, range(1, 1000)))
LONG_SWEEP = (
    "sweep",
    EXAMPLE,
    "--hw",
    "ane",
    f"--vary=batch={BATCHES}",
    "--vary=weights=fp16,int8",
)
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": ROOT}


@pytest.mark.parametrize(
    ("command", "status"),
    [
        ((*SIMULATE, "--max-ms", "100"), 0),
        ((*SIMULATE, "--max-ms", "0.001"), 1),
        ((*SIMULATE, "--max-ms", "soon"), 2),
        (("--help",), 0),
    ],
)
def test_a_pipe_that_nobody_reads_leaves_the_status_as_it_is(command, status):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*PLACESIM, *command], stdout=writer, stderr=writer, cwd=ROOT)
    os.close(writer)
    assert done.returncode == status


def test_closed_streams_leave_the_status_and_the_output_as_they_are():
    def close():
        os.close(0)
        os.close(2)

    done = subprocess.run([*PLACESIM, *SIMULATE, "--max-ms", "0.001"], preexec_fn=close, **PIPES)
    assert (done.returncode, done.stdout[-2:]) == (1, "}\n")


@pytest.mark.parametrize("fault", [KeyError, EOFError, SystemExit])
def test_a_fault_is_no_failed_check(cli, monkeypatch, fault):
    def load(*_, **__):
        raise fault(1)

    monkeypatch.setattr(placesim, "load", load)
    status, _, error = cli(*SIMULATE)
    assert (status, "internal error" in error) == (3, True)


@pytest.mark.parametrize("module", ["placesim.files", "pydantic"])
def test_ctrl_c_during_an_import(module):
    script = f"""
import runpy, signal, sys
class Interrupter:
    def find_spec(self, name, *_):
        if name == "{module}":
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt as error:
                raise ImportError(name) if name == "pydantic" else error
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Interrupter())
runpy.run_module("placesim", run_name="__main__")
"""
    done = subprocess.run([sys.executable, "-c", script, *SIMULATE], **PIPES)
    assert (done.returncode, done.stderr) == (130, "")


def stop_sweep(out, flags, stop):
    """Call `stop` once a sweep has rows, and return its status and its messages."""
    with subprocess.Popen(
        [*PLACESIM, *LONG_SWEEP, "-o", out, *flags],
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **PIPES,
    ) as process:
        try:
            while not out.exists() and process.poll() is None:
                time.sleep(0.01)
            stop(process)
            error = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert len(out.read_text().splitlines()) > 1
    return process.returncode, [line for line in error.splitlines() if "% " not in line]


@pytest.mark.parametrize("flags", [("--jobs", "2"), ("--dask", "local")])
def test_ctrl_c_reaches_a_sweep_and_its_workers(tmp_path, flags):
    pytest.importorskip("distributed")
    out = tmp_path / "rows.csv"
    ended = stop_sweep(out, flags, lambda process: os.killpg(process.pid, signal.SIGINT))
    assert ended == (130, [f"placesim: stopped. The same command resumes from {out}"])


def test_a_lost_scheduler_gives_one_message_and_keeps_the_rows(tmp_path):
    distributed = pytest.importorskip("distributed")
    loopback = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    # The cluster's worker tries to take leave of the closed scheduler for this long.
    patience = pytest.importorskip("dask").config.set({"distributed.comm.timeouts.connect": "2s"})
    with patience, distributed.LocalCluster(n_workers=1, **loopback) as cluster:
        flags = ("--dask", cluster.scheduler_address)
        status, messages = stop_sweep(
            tmp_path / "rows.csv", flags, lambda _: cluster.sync(cluster.scheduler.close)
        )
    assert (status, len(messages), "scheduler was lost" in messages[0]) == (2, 1, True)
