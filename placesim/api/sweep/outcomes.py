"""The few figures that a sweep keeps of a scenario, and a short way to them.

A change of rates leaves placement, kernels and memory as they are. On a runtime that runs one
kernel at a time, the latency is then a sum over the few distinct kernels.
"""

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from placesim.api.scenario import Scenario, settings_of
from placesim.api.simulate import result_of, warnings_in
from placesim.config.setup import changed
from placesim.cost import kernel_time
from placesim.errors import PlacesimError
from placesim.formatting import printable
from placesim.hardware import Profile
from placesim.lowering.kernels import KernelCounters
from placesim.lowering.placement import OPTIMAL
from placesim.lowering.runtime_options import RuntimeOptions
from placesim.pipeline import Run, fallback_pct, run_of, setup_of
from placesim.targets import load_target, runtime_options_of

_MOST_KEPT = 256


@dataclass(frozen=True, slots=True, kw_only=True)
class Outcome:
    """One scenario of a sweep."""

    latency_ms: float | None = None
    low_ms: float | None = None
    high_ms: float | None = None
    basis: str | None = None
    fits: bool | None = None
    complete: bool | None = None
    peak_bytes: int | None = None
    fallback_pct: float | None = None
    warning: str | None = None
    error: str | None = None


@dataclass(frozen=True, slots=True)
class _Tally:
    """A run's kernels by their work, and all else that no rate changes."""

    profile: Profile
    target: str
    kernels: Mapping[tuple[str, KernelCounters], int]
    segments: Mapping[str, int]
    gaps_ms: float
    outcome: Outcome

    def at(self, hw: Any, rates: Mapping[str, Any]) -> Outcome:
        family = changed(hw, self.profile, rates)
        profile, runtime = family.profile, family.profile.runtime
        costs = [
            (device, kernel_time.cost(profile, device, work, family.terms(device, work)), count)
            for (device, work), count in self.kernels.items()
        ]
        times_ms = [(device, cost.duration_ms * count) for device, cost, count in costs]
        latency_ms = sum(time_ms for _, time_ms in times_ms) + self.gaps_ms
        latency_ms += sum(runtime.launch_ms.get(name, 0.0) * n for name, n in self.segments.items())
        latency_ms += runtime.switch_ms * (sum(self.segments.values()) - 1)
        low, high = kernel_time.model_interval(profile, costs)
        return replace(
            self.outcome,
            latency_ms=latency_ms,
            low_ms=low * latency_ms,
            high_ms=high * latency_ms,
            basis=kernel_time.basis([(cost, cost.duration_ms * count) for _, cost, count in costs]),
            fallback_pct=fallback_pct(profile, self.target, times_ms, latency_ms),
        )


class Evaluator:
    """Outcomes of the edits of one scenario. None depends on which were asked for before it."""

    def __init__(self, base: Scenario) -> None:
        self.base = base
        self._whatifs: dict[Hashable, RuntimeOptions] = {}
        self._tallies: dict[Hashable, _Tally | None] = {}

    def outcome(self, settings: Mapping[str, Any]) -> Outcome:
        """A scenario that fails has its error, and no figures."""
        try:
            scenario = self.base.set(settings)
            rates, rest = self._split(scenario)
            tally = self._tally(rest) if rates else None
            return tally.at(scenario._chip, rates) if tally else _in_full(scenario)[0]
        except PlacesimError as error:
            return Outcome(error=str(error))
        except (ArithmeticError, MemoryError) as error:
            return Outcome(error=f"the scenario is out of range ({type(error).__name__})")

    def structure(self, settings: Mapping[str, Any]) -> str:
        """Equal for the scenarios that differ only in rates."""
        try:
            return _key(self._split(self.base.set(settings))[1])
        except PlacesimError:
            return ""

    def _split(self, scenario: Scenario) -> tuple[dict[str, Any], Scenario]:
        """The figures that are only rates, and the scenario without them."""
        if scenario._chip not in self._whatifs:
            self._whatifs[scenario._chip] = runtime_options_of(load_target(scenario._chip))
        is_rate = self._whatifs[scenario._chip].is_rate
        rates = {name: value for name, value in scenario.overrides.items() if is_rate(name)}
        return rates, scenario.set(dict.fromkeys(rates))

    def _tally(self, scenario: Scenario) -> _Tally | None:
        if (key := _key(scenario)) not in self._tallies:
            if len(self._tallies) >= _MOST_KEPT:
                del self._tallies[next(iter(self._tallies))]
            outcome, run = _in_full(scenario)
            has_fixed_gaps = type(self._whatifs[scenario._chip])(run.profile).has_fixed_gaps
            self._tallies[key] = _tally_of(outcome, run) if has_fixed_gaps else None
        return self._tallies[key]


def _key(scenario: Scenario) -> str:
    return repr(settings_of(scenario))


def _in_full(scenario: Scenario) -> tuple[Outcome, Run]:
    setup = setup_of(scenario)
    run = run_of(scenario, setup)
    remarks = (*(f"{gap.message} {gap.fix}" for gap in run.uncounted), *warnings_in(run, setup))
    outcome = Outcome(complete=not run.uncounted, warning=printable(" ".join(remarks)) or None)
    if run.graph.cut_off:
        bound = result_of(run, setup)
        return replace(
            outcome, latency_ms=bound.latency_ms, basis=bound.basis, fits=bound.fits
        ), run
    low_ms, high_ms = run.interval_ms or (None, None)
    return replace(
        outcome,
        latency_ms=run.latency_ms,
        low_ms=low_ms,
        high_ms=high_ms,
        basis=run.timed.basis,
        fits=run.fits,
        peak_bytes=run.peak_bytes,
        fallback_pct=run.fallback_pct,
    ), run


def _tally_of(outcome: Outcome, run: Run) -> _Tally | None:
    """None where measurements, concurrency or a search have a part in the time."""
    problem, kernels = run.timed.timing.problem, run.lowered.kernels
    is_sum = run.is_modelled and not (problem.concurrent or problem.links)
    if run.placement.policy == OPTIMAL:
        return None
    if not is_sum or run.timed.is_anchored or run.uncounted or run.pinned_ops:
        return None
    slots = zip(kernels, run.done.slots, strict=True)
    return _Tally(
        run.profile,
        run.placement.target,
        Counter((kernel.device, kernel.work) for kernel in kernels),
        Counter(kernel.device for kernel, slot in slots if slot.opens_segment),
        sum(kernel.launch_ms for kernel in kernels),
        outcome,
    )
