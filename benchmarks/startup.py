"""Time and memory of a whole `placesim simulate`, against importing numpy and pydantic.

Usage: python benchmarks/startup.py PLAN     (needs numpy; Linux or macOS)
"""

import compileall
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import placesim

RUNS = 21
MOST_RATIO = 3.0
MOST_MEGABYTES = 150.0


def measure(command: list[str]) -> tuple[float, float]:
    """Seconds and peak megabytes of one run."""
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"failed: {' '.join(command)}")
    return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def main(plan: str) -> int:
    """Print both medians. The status is 1 if the time or the memory is over its limit."""
    # pip compiles what it installs, but not a checkout in editable mode.
    compileall.compile_dir(Path(placesim.__file__).parent, quiet=1)
    program = str(Path(sys.executable).with_name("placesim"))
    baseline = [sys.executable, "-c", "import numpy; from pydantic import BaseModel"]
    command = [program, "simulate", plan, "--hw", "ane"]
    # The two take turns, so that a busy machine slows both alike.
    pairs = [(measure(baseline), measure(command)) for _ in range(RUNS)]
    baseline_s, command_s = (statistics.median(pair[i][0] for pair in pairs) for i in (0, 1))
    ratio, megabytes = command_s / baseline_s, max(pair[1][1] for pair in pairs)
    print(f"baseline  {baseline_s * 1e3:.0f} ms (median of {RUNS})")
    print(f"placesim  {command_s * 1e3:.0f} ms, {ratio:.2f}x the baseline")
    print(f"memory    {megabytes:.0f} MB at most")
    return int(ratio > MOST_RATIO or megabytes >= MOST_MEGABYTES)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]) if len(sys.argv) == 2 else __doc__)
