"""Core ML's placement rule: the shortest path through the ops in file order.

A step costs the op's estimate on a backend, and a toll wherever the backend changes. Where the
file recorded Core ML's estimates and tolls, they are used in place of the model's.
"""

from collections.abc import Hashable, Sequence
from functools import cache
from itertools import pairwise
from math import inf

from placesim.formatting import format_ms
from placesim.ir import Graph, Op, Recording
from placesim.ir.op import form_of
from placesim.ir.recording import device_of
from placesim.lowering.kernels import Reason
from placesim.targets.apple.estimator import Estimator

_TIE_MS = 1e-9
_JOIN_UP = "move the unsupported ops around them, so that they join a longer {0} segment"


class Planner:
    """The planner's view of one graph."""

    def __init__(self, estimator: Estimator, graph: Graph) -> None:
        self.estimator = estimator
        self.graph = graph
        self.recording = graph.recording or Recording(family="apple")
        self._toll_ms = cache(self._charge_ms)

    def place(self, candidates: Sequence[Sequence[str]]) -> list[str]:
        """The device of each op on the cheapest path."""
        totals: dict[str | None, float] = {None: 0.0}
        came_from: list[dict[str | None, str | None]] = []
        known: dict[Hashable, list[tuple[str, float]]] = {}
        for op, devices in zip(self.graph.ops, candidates, strict=True):
            key = op.name if op.recorded else (form_of(op), *devices)
            if (estimates := known.get(key)) is None:
                estimates = [each for at in devices for each in self._estimates(op, at).items()]
                known[key] = estimates
            reached: dict[str | None, float] = {}
            came_from.append(ways := {})
            for backend, estimate_ms in estimates:
                ways[backend], total_ms = self._cheapest_way(totals, backend)
                reached[backend] = total_ms + estimate_ms
            totals = reached
        path = [self._cheapest_way(totals, None)[0]]
        for group in reversed(came_from[1:]):
            path.append(group[path[-1]])
        return [device_of(backend or "") for backend in reversed(path)]

    def explain(self, devices: Sequence[str], run: range, target: str) -> Reason:
        """Why a run of ops that `target` supports is not on it."""
        name, them = target.upper(), "it" if len(run) == 1 else "them"
        before = devices[run.start - 1] if run.start else None
        after = devices[run.stop] if run.stop < len(devices) else None
        now = [before, *devices[run.start : run.stop], after]
        toll_ms = self._tolls_ms([before, target, after]) - self._tolls_ms(now)
        toll = f"the {format_ms(toll_ms)} that it charges for the detour"
        whole_model = before is None and after is None
        rewrite = "give the model more work for each call" if whole_model else _JOIN_UP.format(name)
        if not self.graph.has_shapes:
            if toll_ms <= 0:
                return Reason(f"Core ML's estimate for {them} is lower off the {name}")
            return Reason(f"Core ML expects the {name} to save less than {toll}", rewrite)
        saving_ms = sum(
            self._best_ms(self.graph.ops[at], devices[at])
            - self._best_ms(self.graph.ops[at], target)
            for at in run
        )
        saves = f"the {name} would save {format_ms(saving_ms) if saving_ms > 0 else 'nothing'}"
        if saving_ms > toll_ms + _TIE_MS:
            return Reason(
                "Core ML chose so, but placesim's model of its planner would not: "
                f"it finds the {name} {format_ms(saving_ms - toll_ms)} cheaper"
            )
        is_recorded = all(
            _recorded(self.graph.ops[at], device) for at in run for device in (devices[at], target)
        )
        basis = "Core ML's estimate" if is_recorded else "a model of Core ML's estimate"
        if toll_ms <= 0:
            return Reason(f"by {basis}, {saves}")
        return Reason(f"by {basis} {saves} on {them}, against {toll}", rewrite)

    def _estimates(self, op: Op, device: str) -> dict[str, float]:
        return _recorded(op, device) or {device: self.estimator.estimate_ms(op, device)}

    def _best_ms(self, op: Op, device: str) -> float:
        return min(self._estimates(op, device).values())

    def _cheapest_way(
        self, totals: dict[str | None, float], backend: str | None
    ) -> tuple[str | None, float]:
        best, least_ms = None, inf
        for before, total_ms in totals.items():
            way_ms = total_ms + self._toll_ms(before, backend)
            # Many ops cost the same everywhere. Real plans keep those on the ANE, listed first.
            if way_ms + _TIE_MS < least_ms:
                best, least_ms = before, way_ms
        return best, least_ms

    def _tolls_ms(self, path: Sequence[str | None]) -> float:
        return sum(self._toll_ms(before, after) for before, after in pairwise(path))

    def _charge_ms(self, before: str | None, after: str | None) -> float:
        """The charge between two steps. None is the model's start or end."""
        if after is None:
            return self.estimator.backend(device_of(before or "cpu")).exit_ms
        if before is not None and (
            before in (after, device_of(after)) or after == device_of(before)
        ):
            return 0.0
        usual_ms = self.estimator.backend(device_of(after)).launch_ms
        launch_ms = self.recording.launch_ms.get(after, usual_ms)
        if before is None:
            return launch_ms
        return launch_ms + self.recording.switch_ms.get(
            f"{before}>{after}", self.estimator.switch_ms
        )


def _recorded(op: Op, device: str) -> dict[str, float]:
    return op.recorded.estimates_on(device) if op.recorded else {}
