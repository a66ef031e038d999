"""How well a graph's shapes explain a compute plan's shares.

A plan's shares are Core ML's estimates up to one unknown scale. Ops that the estimator is
calibrated for must follow it, give or take a factor for each type, since opsets price types
differently. Of other ops it is asked only that equal ops have equal shares.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from statistics import median

from placesim.ir import Op
from placesim.targets.apple.estimator import Estimator, is_calibrated

# An assumption, with room above the 1.37 by which ane-study saw one opset reprice softmax.
_TYPE_FACTOR = 1.45
_TOLERANCE = 0.05
_ROUNDING_PCT = 1e-4


@dataclass(frozen=True, slots=True)
class Misfit:
    """An op whose share its shapes do not explain."""

    op: Op
    share_pct: float
    expected_pct: float


@dataclass(frozen=True, slots=True)
class Match:
    """The outcome of comparing a plan's shares with the estimator's."""

    compared: int
    misfits: tuple[Misfit, ...]
    """The ops that do not fit, the worst first."""
    difference_pct: float
    """The share of the plan that the bare estimator, with no factors, puts on other ops."""


@dataclass(frozen=True, slots=True)
class _Row:
    op: Op
    share_pct: float
    estimate_ms: float
    calibrated: bool
    group: Hashable


def compare(estimator: Estimator, ops: Iterable[Op]) -> Match:
    """Compare the recorded shares of ops that have shapes with the estimator's."""
    rows = [row for op in ops if (row := _make_row(estimator, op))]
    total_pct = sum(row.share_pct for row in rows)
    if not total_pct:
        return Match(0, (), 100.0)
    scale = _find_scale([row for row in rows if row.calibrated]) or _find_scale(rows)
    groups: dict[Hashable, list[_Row]] = defaultdict(list)
    for row in rows:
        groups[row.group].append(row)
    misfits = []
    for group in groups.values():
        ratio = _find_scale(group)
        if group[0].calibrated:
            ratio = min(max(ratio or scale, scale / _TYPE_FACTOR), scale * _TYPE_FACTOR)
        for row in group:
            expected_pct = row.estimate_ms * ratio
            if abs(row.share_pct - expected_pct) > _TOLERANCE * expected_pct + 2 * _ROUNDING_PCT:
                misfits.append(Misfit(row.op, row.share_pct, expected_pct))
    misfits.sort(key=lambda misfit: -abs(misfit.share_pct - misfit.expected_pct))
    total_ms = sum(row.estimate_ms for row in rows)
    apart = sum(abs(row.share_pct / total_pct - row.estimate_ms / total_ms) for row in rows)
    return Match(len(rows), tuple(misfits), 50 * apart)


def _make_row(estimator: Estimator, op: Op) -> _Row | None:
    if op.recorded is None or op.recorded.share_pct is None:
        return None
    device = op.recorded.device
    estimate_ms = estimator.estimate_ms(op, device)
    if not estimate_ms or any(tensor.dynamic for tensor in (*op.inputs, *op.outputs)):
        return None
    calibrated = is_calibrated(op, device)
    # Core ML's estimate depends on how a weight is compressed, in ways that are not known.
    group: Hashable = (op.type, device)
    if not calibrated or any(tensor.compression for tensor in op.inputs):
        operands = tuple((t.shape, t.dtype, t.constant, t.compression) for t in op.inputs)
        group = (group, operands, tuple(tensor.shape for tensor in op.outputs))
        calibrated = False
    return _Row(op, op.recorded.share_pct, estimate_ms, calibrated, group)


def _find_scale(rows: list[_Row]) -> float:
    """Return the typical share of an estimated ms, from shares that rounding has left readable."""
    readable = [row for row in rows if row.share_pct >= 20 * _ROUNDING_PCT] or rows
    return median(row.share_pct / row.estimate_ms for row in readable) if rows else 0.0
