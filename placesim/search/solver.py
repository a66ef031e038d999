"""SciPy's HiGHS, in a process of its own.

It can overrun a time limit, it does not hear Ctrl-C, and it may print to standard output. Apart, it
can be ended at any moment. Run as a program, this file is that process.
"""

import atexit
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_POLL_S = 0.02
_MOST_NODES = 2000
_INFEASIBLE = 2


@dataclass
class Program:
    """The least sum of costs, over variables from 0 to 1."""

    costs: list[float] = field(default_factory=list)
    whole: list[bool] = field(default_factory=list)
    entries: list[tuple[int, int, float]] = field(default_factory=list)
    limits: list[tuple[float, float]] = field(default_factory=list)

    def variable(self, cost: float, *, whole: bool = False) -> int:
        """A new variable's index."""
        self.costs.append(cost)
        self.whole.append(whole)
        return len(self.costs) - 1

    def require(self, terms: Iterable[tuple[int, float]], low: float, high: float) -> None:
        """Hold a sum of variables, each times its factor, between two limits."""
        self.entries += [(len(self.limits), variable, factor) for variable, factor in terms]
        self.limits.append((low, high))


class Solution(NamedTuple):
    """With no values and an infinite bound, it is proof that there is none."""

    values: list[float] | None
    bound: float


_idle: list[subprocess.Popen[bytes]] = []


def solve(program: Program, may_go_on: Callable[[], bool]) -> Solution | None:
    """None if it had to stop. A result never depends on the clock, so it is the same each time."""
    if not may_go_on():
        return None
    process, answers = _idle.pop() if _idle else _started(), list[Any]()

    def ask() -> None:
        assert process.stdin
        assert process.stdout
        try:
            pickle.dump(vars(program), process.stdin)
            process.stdin.flush()
            answers.append(pickle.load(process.stdout))
        except (OSError, EOFError, ValueError, pickle.UnpicklingError):
            pass  # It was ended, and there is no answer.

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    try:
        while thread.is_alive() and may_go_on():
            thread.join(_POLL_S)
    finally:
        if is_done := bool(answers):
            _idle.append(process)
        else:
            _end(process)
    return Solution(*answers[0]) if is_done else None


def _started() -> subprocess.Popen[bytes]:
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    # -P keeps this folder's modules from hiding the standard library's.
    return subprocess.Popen([sys.executable, "-P", __file__], stderr=subprocess.DEVNULL, **pipes)


def _end(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    try:
        process.__exit__(None, None, None)
    except OSError:
        process.wait()


@atexit.register
def _end_the_idle() -> None:
    while _idle:
        _end(_idle.pop())


def _solved(program: Program) -> tuple[list[float] | None, float]:
    import numpy
    from scipy import optimize, sparse

    rows, columns, factors = zip(*program.entries, strict=True)
    shape = (len(program.limits), len(program.costs))
    found = optimize.milp(
        program.costs,
        integrality=program.whole,
        bounds=optimize.Bounds(0, 1),
        constraints=optimize.LinearConstraint(
            sparse.csr_matrix((factors, (rows, columns)), shape), *numpy.array(program.limits).T
        ),
        options={"node_limit": _MOST_NODES, "mip_rel_gap": 1e-9},
    )
    if found.x is None:
        return None, numpy.inf if found.status == _INFEASIBLE else 0.0
    return found.x.tolist(), float(found.mip_dual_bound)


def _serve() -> None:
    """The programs are the parent's own, never a file's."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with os.fdopen(os.dup(1), "wb") as answers:
        os.dup2(2, 1)
        while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
            pickle.dump(_solved(Program(**pickle.load(sys.stdin.buffer))), answers)
            answers.flush()


if __name__ == "__main__":
    _serve()
