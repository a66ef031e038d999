"""What `llm` and its search return."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from placesim.formatting import format_ms, format_number, pluralise
from placesim.frames import Rows, Table
from placesim.ir import Uncounted
from placesim.memory.plans import Failure
from placesim.results.plain_data import as_dict


@dataclass(frozen=True, slots=True, kw_only=True)
class LlmMemory:
    """What the fullest chip holds. The first four must together be within the last."""

    weights_bytes: int
    kv_cache_bytes: int
    activation_bytes: int
    reserved_bytes: int
    """What the driver and the stack keep back."""
    capacity_bytes: int

    @property
    def free_bytes(self) -> int:
        """What is left, which is negative if the model does not fit."""
        used_bytes = self.weights_bytes + self.kv_cache_bytes + self.activation_bytes
        return self.capacity_bytes - self.reserved_bytes - used_bytes


@dataclass(frozen=True, slots=True)
class TimePart:
    """What one part of the model takes of a decode step, and of the time to the first token."""

    name: str
    token_ms: float
    ttft_ms: float


@dataclass(frozen=True, slots=True, kw_only=True)
class LlmAdvice:
    """A change that was simulated, and what came of it."""

    change: str
    flags: str
    """What to add to the command to see it."""
    ttft_ms: float
    token_ms: float
    latency_ms: float
    """The `total_ms` after the change. The savings are of that time."""
    saved_ms: float
    saved_pct: float
    fits: bool | None
    basis: str
    caveat: str | None


@dataclass(frozen=True, slots=True, kw_only=True, repr=False)
class LlmFigures:
    """The speed and the memory of one batch on one copy of a model."""

    hardware: str
    stack: str
    precision: str
    chips: int
    tp: int
    pp: int
    ep: int
    batch: int
    ttft_ms: float
    """The prefill of one request, alone."""
    ttft_interval_ms: tuple[float, float] | None
    prefill_ms: float
    """The prefill of the whole batch."""
    token_ms: float
    """One decode step of the batch, as the mean over the output."""
    token_interval_ms: tuple[float, float] | None
    total_ms: float
    tokens_per_s_per_user: float
    tokens_per_s: float
    tokens_per_s_per_chip: float
    communication_pct: float
    """The share of a decode step that collectives take."""
    basis: str
    fits: bool | None
    complete: bool
    memory: LlmMemory
    max_batch: int
    max_context: int


@dataclass(frozen=True, slots=True, kw_only=True, repr=False)
class LlmSizing(LlmFigures, Table):
    """How fast a language model answers on some chips, whether it fits, and what to change."""

    model: str
    product: str | None
    prompt: int
    output: int
    by_part: tuple[TimePart, ...]
    failures: tuple[Failure, ...]
    uncounted: tuple[Uncounted, ...]
    advice: tuple[LlmAdvice, ...] | None
    notes: tuple[str, ...]
    warnings: tuple[str, ...]

    def __repr__(self) -> str:
        fit = {True: "fits", False: "does not fit", None: "may not fit"}[self.fits]
        rate, first = format_number(self.tokens_per_s_per_user), format_ms(self.ttft_ms)
        return f"<{self.model} on {self.hardware}: {rate} tokens/s a user after {first}, {fit}>"

    def to_dict(self) -> dict[str, Any]:
        """Return what `placesim llm --json` prints."""
        return {"model": self.model, **as_dict(self)}

    def _tables(self) -> dict[str, Rows]:
        return {"by_part": self.by_part, "advice": self.advice or ()}


@dataclass(frozen=True, slots=True, kw_only=True, repr=False)
class LlmOption(LlmFigures):
    """One way to run a model that meets the user's limits."""

    chip: str
    """The name of one of its chips, or of the system that the user gave."""
    settings: Mapping[str, Any]
    """The values of --set that give its precision."""
    flags: str
    """The options of `llm` that give these figures."""
    pareto: bool
    """No other option is as fast both for a chip and for a user."""

    def __repr__(self) -> str:
        return f"<Option {self.flags}: {format_number(self.tokens_per_s_per_chip)} tokens/s a chip>"


@dataclass(frozen=True, slots=True, kw_only=True, repr=False)
class LlmSearch(Table):
    """The ways to run a language model, by their tokens a second for each chip."""

    model: str
    prompt: int
    output: int
    verdict: str
    options: tuple[LlmOption, ...]
    """Those that fit and meet the limits, best first."""
    simulated: int
    """How many were simulated, whether they met the limits or not."""
    notes: tuple[str, ...]
    warnings: tuple[str, ...]

    def __repr__(self) -> str:
        return f"<Search for {self.model}: {pluralise(len(self.options), 'option')}>"

    def to_dict(self) -> dict[str, Any]:
        """Return what `placesim llm --search --json` prints."""
        return as_dict(self)

    def _tables(self) -> dict[str, Rows]:
        return {"options": self.options}

    def _columns(self) -> tuple[str, ...]:
        how = ("hardware", "tp", "pp", "ep", "batch", "precision")
        return (*how, "tokens_per_s_per_chip", "tokens_per_s_per_user", "ttft_ms")
