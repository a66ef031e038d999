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


class Cost(NamedTuple):
    """What one kernel is expected to take."""

    duration_ms: float
    bound: str | None
    """The largest of the terms that count in the duration."""
    low: float
    high: float
    """The 90% interval, as factors of the duration."""
    basis: str = "spec"
    doubt: str | None = None
    """'unmeasured' or 'extrapolated', on a fitted device whose data does not cover the kernel."""


def cost(profile: Profile, device: str, counters: KernelCounters, terms: Terms) -> Cost:
    """Return a kernel's time and interval, given its terms at the profile's rates."""
    fitted, assumed = profile.fitted(device), profile.uncertainty[device]
    own = fitted.classes.get(counters.cost_class) if fitted else None
    entry = own or find_nearest_class(fitted, counters.cost_class)
    if fitted is None or entry is None:
        duration_ms, term = terms.timed({})
        doubt = "unmeasured" if fitted else None
        return Cost(duration_ms, _name_bound(term), assumed.low, assumed.high, "spec", doubt)
    duration_ms, term = terms.timed(entry.factors, fitted.floor)
    bound = _name_bound(term)
    if own is None or counters.dtype not in own.dtypes:
        low, high = min(assumed.low, 1 / _UNMEASURED), max(assumed.high, _UNMEASURED)
        return Cost(duration_ms, bound, low, high, "fitted", "unmeasured")
    doublings = max(
        _count_doublings(counters.flops, *own.flops), _count_doublings(counters.bytes, *own.bytes)
    )
    interval, wider = own.interval or assumed, _WIDER_PER_DOUBLING**doublings
    doubt = "extrapolated" if doublings > _NOTABLE_DOUBLINGS else None
    return Cost(duration_ms, bound, interval.low / wider, interval.high * wider, "fitted", doubt)


def find_nearest_class(fitted: FittedDevice | None, cost_class: str) -> FittedClass | None:
    """Return the entry of a class, or of its nearest ancestor that has one."""
    entries = fitted.classes if fitted else {}
    for name in cost_classes.lineage(cost_class):
        if name in entries:
            return entries[name]
    return None


def model_interval(
    profile: Profile, kernels: Iterable[tuple[str, Cost, int]]
) -> tuple[float, float]:
    """Return a whole model's interval as factors, from each kernel's device, cost and count.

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
    """Return 'fitted' where most of the kernels' time rests on measurements, else 'spec'."""
    fitted_ms = sum(time_ms for kernel, time_ms in kernels if kernel.basis != "spec")
    return "fitted" if 2 * fitted_ms > sum(time_ms for _, time_ms in kernels) else "spec"


def _name_bound(term: str | None) -> str | None:
    return term and term.replace("_", " ")


def _count_doublings(size: int, least: float, most: float) -> float:
    """Return by how many doublings a size lies outside a range. Sizes below 1 count as 1."""
    if least <= size <= most:
        return 0.0
    size, least, most = max(size, 1), max(least, 1.0), max(most, 1.0)
    return max(0.0, log2(least / size), log2(size / most))
