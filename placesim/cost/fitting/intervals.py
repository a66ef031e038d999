"""90% prediction intervals, from the residuals of held-out timings."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from math import exp, log, sqrt

import numpy as np

from placesim.cost.fitting.samples import WHOLE_MODEL, Estimate, Sample
from placesim.hardware.schema import Uncertainty

_QUANTILES = (0.05, 0.95)
# The least and the largest of 19 residuals hold the next one nine times in ten.
_ENOUGH = 19
# Assumptions: a class needs this many residuals to count as much as its device does, and no
# measurement repeats to better than this logarithm.
_CLASS_WEIGHT = 10
_NARROWEST = 0.02
_WIDEST = log(1e5)

_Logs = tuple[float, float]


class Residuals:
    """The log residuals of measured over predicted times, by device and cost class."""

    def __init__(self, cases: Iterable[tuple[Sample, Estimate]] = (), widening: float = 1) -> None:
        self.logs: dict[tuple[str, str], list[float]] = defaultdict(list)
        self.exports: dict[str, set[tuple[str, str]]] = defaultdict(set)
        for sample, estimate in cases:
            if sample.is_model:
                self.exports[sample.device].add((sample.chip, sample.name))
            # An unmeasured kernel gets an assumed interval, and says nothing about the others.
            if estimate.doubt != "unmeasured" and estimate.time_ms:
                residual = log(sample.measured_ms / estimate.time_ms) * widening
                names = [WHOLE_MODEL] if sample.is_model else ["", sample.parts[0].work.cost_class]
                for name in names:
                    self.logs[sample.device, name].append(residual)

    def of_ops(self, device: str, cost_class: str, prior: Uncertainty) -> Uncertainty | None:
        """Return the interval of one class, shrunk towards that of all the device's ops."""
        if not (every := self.logs.get((device, ""))):
            return None
        bounds, own = _find_bounds(every, prior), self.logs.get((device, cost_class))
        if own and cost_class:
            bounds = _interpolate(
                bounds, _find_quantiles(own), len(own) / (len(own) + _CLASS_WEIGHT)
            )
        return make_interval(*bounds)

    def of_models(self, device: str, prior: Uncertainty) -> Uncertainty | None:
        """Return the interval of whole models."""
        if not (logs := self.logs.get((device, WHOLE_MODEL))):
            return None
        if len(self.exports[device]) < _ENOUGH <= len(logs):
            # The sizes of one export miss together, so they are too few to drop any.
            return make_interval(min(logs), max(logs))
        return find_interval(logs, prior)


def find_interval(logs: Sequence[float], prior: Uncertainty) -> Uncertainty:
    """Return the interval of some log residuals. With few of them, the prior counts as one more."""
    return make_interval(*_find_bounds(logs, prior))


def make_interval(low_log: float, high_log: float) -> Uncertainty:
    """Return the interval between two logarithms, widened to hold the prediction itself."""
    low, high = (min(max(side, _NARROWEST), _WIDEST) for side in (-low_log, high_log))
    return Uncertainty(low=float(f"{exp(-low):.3g}"), high=float(f"{exp(high):.3g}"))


def _find_bounds(logs: Sequence[float], prior: Uncertainty) -> _Logs:
    """Return the quantiles of the residuals. With few of them, the prior counts as one more."""
    if len(logs) >= _ENOUGH:
        return _find_quantiles(logs)
    return _interpolate(
        _find_quantiles(logs), (log(prior.low), log(prior.high)), 1 / (len(logs) + 1)
    )


def _find_quantiles(logs: Sequence[float]) -> _Logs:
    """Return the 5% and 95% quantiles, spread out if there are too few residuals to reach them."""
    low, high = np.quantile(logs, _QUANTILES, method="weibull").tolist()
    more = (sqrt(max(_ENOUGH / len(logs), 1.0)) - 1) * (high - low) / 2
    return low - more, high + more


def _interpolate(start: _Logs, end: _Logs, part: float) -> _Logs:
    return start[0] + part * (end[0] - start[0]), start[1] + part * (end[1] - start[1])
