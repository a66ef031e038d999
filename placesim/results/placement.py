"""What `place` returns. docs/placement.md describes each field, as a JSON key."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from placesim.formatting import format_ms, format_pct
from placesim.frames import Rows
from placesim.ir import Graph
from placesim.ir.diagnostics import Diagnostic
from placesim.results.plain_data import as_dict
from placesim.results.simulation import Result


class SearchOutcome(NamedTuple):
    """What a search gives on any hardware, before it is compared with its baseline."""

    result: Result
    baseline: Result
    plan: Graph
    bound_ms: float
    method: str
    contiguous_ms: float | None = None
    diagnostics: tuple[Diagnostic, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Move:
    """The ops that leave one device for another, with their own time on each."""

    source: str
    target: str
    ops: tuple[str, ...]
    before_ms: float
    after_ms: float


@dataclass(frozen=True, slots=True, kw_only=True, repr=False)
class BestPlacement(Result):
    """The simulation of the best placement found, with its gain and its distance from the optimum.

    `lower_bound_ms`, `baseline_ms` and the savings are of the objective: the latency or the period.
    """

    objective: str
    optimal: bool
    """Whether it is proven that no placement is better."""
    gap_pct: float
    """The most that another placement could still save."""
    method: str
    baseline: str
    """The policy that the gain is over."""
    baseline_ms: float
    baseline_fits: bool | None
    saved_ms: float
    saved_pct: float
    moves: tuple[Move, ...]
    contiguous_period_ms: float | None
    """The period of the best split found that gives each device one stretch of the model."""
    seed: int
    stopped_by: str | None
    """'clock' or 'interrupt' if the search was cut short. Another run may then differ."""
    plan: Graph = field(compare=False)
    """The graph with this placement, for `save` and `simulate`."""

    @property
    def value_ms(self) -> float:
        """The objective's value."""
        return (self.latency_ms if self.objective == "latency" else self.period_ms) or 0.0

    def __repr__(self) -> str:
        what = "latency" if self.objective == "latency" else "period"
        how = "optimal" if self.optimal else f"within {format_pct(self.gap_pct)} of the optimum"
        time = format_ms(self.value_ms)
        return f"<BestPlacement of '{self.model}' on {self.hardware}: {what} {time}, {how}>"

    def to_dict(self) -> dict[str, Any]:
        """Return what `placesim place --json` prints."""
        return as_dict(self, "plan")

    def _tables(self) -> dict[str, Rows]:
        return Result._tables(self) | {"moves": self.moves}
