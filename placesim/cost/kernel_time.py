"""A kernel's time and interval: its terms, times the profile's fitted factors.

Simulation, validation and a fit's held-out errors all come through `cost`.
"""

from collections.abc import Iterable, Sequence
from math import log2
from typing import NamedTuple

from placesim.hardware import Profile
from placesim.hardware.schema import FittedClass, FittedDevice
from placesim.lowering import cost_classes
from placesim.lowering.counters import KernelCounters, Terms

# Assumptions: each doubling beyond the fitted range widens the interval by a tenth each way, and
# a result mentions it from two doublings on.
_WIDER_PER_DOUBLING = 1.1
_NOTABLE_DOUBLINGS = 2.0
# A kernel that only follows its relatives may be this many times faster or slower, at the least.
_UNMEASURED = 3.0

Factors = tuple[float, float]


class Cost(NamedTuple):
    """What one kernel is expected to take."""

    duration_ms: float
    bound: str | None
    low: float
    high: float
    """The 90% interval, as factors of the duration."""
    basis: str = "spec"
    doubt: str | None = None
    """'unmeasured' or 'extrapolated', on a fitted device whose data does not cover the kernel."""


def cost(profile: Profile, device: str, work: KernelCounters, terms: Terms) -> Cost:
    """The cost of work whose terms are known."""
    fitted, assumed = profile.fitted(device), profile.uncertainty[device]
    entry = nearest(fitted, work.cost_class)
    duration_ms, term = (
        terms.timed(entry.factors, fitted.floor) if fitted and entry else terms.timed({})
    )
    bound = term and term.replace("_", " ")
    if fitted is None or entry is None:
        doubt = "unmeasured" if fitted else None
        return Cost(duration_ms, bound, assumed.low, assumed.high, "spec", doubt)
    if entry is not fitted.classes.get(work.cost_class) or work.dtype not in entry.dtypes:
        low, high = min(assumed.low, 1 / _UNMEASURED), max(assumed.high, _UNMEASURED)
        return Cost(duration_ms, bound, low, high, "fitted", "unmeasured")
    doublings = max(_beyond(work.flops, entry.flops), _beyond(work.bytes, entry.bytes))
    interval, wider = entry.interval or assumed, _WIDER_PER_DOUBLING**doublings
    doubt = "extrapolated" if doublings > _NOTABLE_DOUBLINGS else None
    return Cost(duration_ms, bound, interval.low / wider, interval.high * wider, "fitted", doubt)


def nearest(fitted: FittedDevice | None, cost_class: str) -> FittedClass | None:
    """The entry of a class, or of its nearest ancestor that has one."""
    entries = fitted.classes if fitted else {}
    return next(
        (entries[name] for name in cost_classes.lineage(cost_class) if name in entries), None
    )


def model_interval(profile: Profile, kernels: Iterable[tuple[str, Cost, int]]) -> Factors:
    """A whole model's interval, from each kernel's device, cost and count.

    The kernels' errors are taken to move together, and models may vary more than single ops do.
    """
    low = high = total = 0.0
    for device, kernel, count in kernels:
        fitted, weight = profile.fitted(device), max(kernel.duration_ms * count, 1e-30)
        whole = (fitted and fitted.model_interval) or kernel
        low += weight * min(kernel.low, whole.low)
        high += weight * max(kernel.high, whole.high)
        total += weight
    return (low / total, high / total) if total else (1.0, 1.0)


def basis(kernels: Sequence[tuple[Cost, float]]) -> str:
    """'fitted' where most of the kernels' time rests on measurements, else 'spec'."""
    fitted_ms = sum(time_ms for kernel, time_ms in kernels if kernel.basis != "spec")
    return "fitted" if 2 * fitted_ms > sum(time_ms for _, time_ms in kernels) else "spec"


def _beyond(size: int, span: list[float]) -> float:
    least, most = (max(end, 1.0) for end in span)
    return max(0.0, log2(least / max(size, 1)), log2(max(size, 1) / most))
