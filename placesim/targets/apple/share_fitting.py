"""Core ML's estimator, fitted to the shares in compute plans. No time depends on it."""

from collections.abc import Mapping, Sequence
from math import exp, log
from typing import Any

import numpy as np
from scipy import optimize

from placesim.hardware import Profile
from placesim.ir import Graph, Op
from placesim.targets.apple.estimator import PRICES, Estimator

# Plans round shares to four decimals, so a smaller one is not known to a part in twenty.
_LEAST_SHARE_PCT = 0.001
_NOISE = 0.01
_PRIOR_SPREAD = 1.0
_UNMOVED = 1e-5


def list_shares(graph: Graph) -> list[tuple[Op, str, float]]:
    """Return each op with a usable share, its device, and that share."""
    records = ((op, op.recorded) for op in graph.ops if op.recorded)
    shares = ((op, record.device, record.share_pct or 0.0) for op, record in records)
    return [(op, device, share) for op, device, share in shares if share >= _LEAST_SHARE_PCT]


def predict_shares_pct(profile: Profile, graph: Graph) -> list[float]:
    """Return the estimator's share for each op of `list_shares`."""
    ops = list_shares(graph)
    estimates = _estimate_all(Estimator.model_validate(profile.estimator), ops)
    scale = sum(share for *_, share in ops) / sum(estimates)
    return [estimate * scale for estimate in estimates]


def fit_estimator(profile: Profile, graphs: Sequence[Graph]) -> dict[str, float]:
    """Fit the estimator's prices to compute plans, and return those that moved by dotted key.

    Shares have no unit, so the price of moving an element stays, and the others follow it.
    """
    start = Estimator.model_validate(profile.estimator)
    prices = {key: profile.figures[f"estimator.{key}"].value for key in PRICES}
    plans = [_drop_duplicates(start, list_shares(graph)) for graph in graphs]

    def scale_prices(x: Any) -> dict[str, Any]:
        return {key: prices[key] * exp(x[at]) for at, key in enumerate(PRICES)}

    def residuals(x: Any) -> Any:
        estimator, logs = _with_prices(start, scale_prices(x)), []
        for ops, scale in zip(plans, x[len(PRICES) :], strict=True):
            logs += [residual + scale for residual in _log_residuals(estimator, ops)]
        return np.concatenate([np.array(logs) / _NOISE, x[: len(PRICES)] / _PRIOR_SPREAD])

    x = np.array([0.0] * len(PRICES) + [-np.median(_log_residuals(start, ops)) for ops in plans])
    x = optimize.least_squares(residuals, x, loss="soft_l1").x
    return {
        f"estimator.{key}": float(f"{price:.4g}")
        for at, (key, price) in enumerate(scale_prices(x).items())
        if abs(x[at]) > _UNMOVED
    }


def _estimate_all(estimator: Estimator, ops: Sequence[tuple[Op, str, float]]) -> list[float]:
    return [max(estimator.estimate_ms(op, device), 1e-30) for op, device, _ in ops]


def _log_residuals(estimator: Estimator, ops: Sequence[tuple[Op, str, float]]) -> list[float]:
    pairs = zip(_estimate_all(estimator, ops), ops, strict=True)
    return [log(estimate / share) for estimate, (*_, share) in pairs]


def _drop_duplicates(
    estimator: Estimator, ops: Sequence[tuple[Op, str, float]]
) -> list[tuple[Op, str, float]]:
    keys = zip(_estimate_all(estimator, ops), ops, strict=True)
    return list({(each[0].type, estimate, *each[1:]): each for estimate, each in keys}.values())


def _with_prices(estimator: Estimator, prices: Mapping[str, float]) -> Estimator:
    data = estimator.model_dump()
    for key, price in prices.items():
        backend, _, name = key.rpartition(".")
        (data[backend] if backend else data)[name] = price
    return Estimator.model_validate(data)
