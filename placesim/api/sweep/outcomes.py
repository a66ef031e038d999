"""The few figures that a sweep keeps of each scenario."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from placesim.api.build_result import build_result
from placesim.api.place.optimal import SearchingPipeline
from placesim.config.narrowing import narrow
from placesim.config.request import Request, settings_of
from placesim.errors import PlacesimError
from placesim.formatting import printable
from placesim.hardware.system import pick_own_figures
from placesim.pipeline import Run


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


class Evaluator:
    """Runs the edits of one request. No outcome depends on which were asked for before it."""

    def __init__(self, base: Request) -> None:
        self.base, self._pipeline = base, SearchingPipeline()

    def evaluate(self, settings: Mapping[str, Any]) -> Outcome:
        """Return an edit's figures, or else its error."""
        try:
            return _summarise(self._pipeline.run(narrow(self.base.set(settings))))
        except PlacesimError as error:
            return Outcome(error=str(error))
        except (ArithmeticError, MemoryError) as error:
            return Outcome(error=f"the scenario is out of range ({type(error).__name__})")

    def lowering_key(self, settings: Mapping[str, Any]) -> str:
        """Return a key that is equal for edits that differ only in rates, and so share kernels."""
        try:
            request = narrow(self.base.set(settings))
            if request.is_multi_device:
                own = pick_own_figures(request.overrides)
                return repr([each for each in settings_of(request).items() if each[0] not in own])
            is_rate = self._pipeline.set_up(
                Request(request.graph, request.hw)
            ).target.options.is_rate
        except PlacesimError:
            return ""
        return repr([each for each in settings_of(request).items() if not is_rate(each[0])])


def _summarise(run: Run) -> Outcome:
    result = build_result(run)
    remarks = (*(f"{gap.message} {gap.fix}" for gap in run.uncounted), *result.warnings)
    low_ms, high_ms = run.interval_ms or (None, None)
    is_whole = not run.graph.cut_off
    return Outcome(
        latency_ms=result.latency_ms,
        low_ms=low_ms,
        high_ms=high_ms,
        basis=result.basis,
        fits=result.fits,
        complete=not run.uncounted,
        peak_bytes=run.peak_bytes if is_whole else None,
        fallback_pct=run.fallback_pct if is_whole else None,
        warning=printable(" ".join(remarks)) or None,
    )
