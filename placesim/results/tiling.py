"""What `tile` returns. docs/tiling.md describes each field, as a JSON key."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from placesim.formatting import pluralise
from placesim.frames import Rows, Table
from placesim.ir import Graph, Uncounted
from placesim.lowering.tunable import Setting, StoredTensor
from placesim.memory.plans import Failure
from placesim.memory.usage import MemoryUse
from placesim.on_demand import OnDemand
from placesim.results.plain_data import as_dict
from placesim.results.simulation import Part


@dataclass(frozen=True, slots=True, kw_only=True)
class Alternative(Setting):
    """One way to run an op. Its time includes the conversions of its inputs."""

    duration_ms: float | None
    on_chip_bytes: int | None = None
    """The most that is in one core's `buffer` meanwhile, older tensors included."""
    fits: bool | None = None
    why_not: str | None = None
    """For a runner-up: 'slower', 'tie', 'does not fit', or 'neighbours', who would lose more."""


@dataclass(frozen=True, slots=True, kw_only=True)
class TiledOp:
    """An op, with those that are fused onto it."""

    name: str
    type: str
    kind: str
    module: str | None
    shape: tuple[int, ...] | None
    output: str | None
    fused: tuple[str, ...]
    verdict: str
    """'changed', 'pinned', 'tie' or 'default'."""
    chosen: Alternative
    default: Alternative
    runners_up: tuple[Alternative, ...] = ()
    saved_ms: float = 0.0
    rewritten: bool = False
    """Whether the default runs other ops in its place. `default` is then all of those together."""
    device: str | None = None
    """The chip that has it, where a model is placed over a system."""


@dataclass(frozen=True, slots=True)
class CodeChange:
    """A rewrite of the graph that a plan needs, and that the default's compiler does not make."""

    name: str
    count: int
    change: str


@dataclass(frozen=True, slots=True, kw_only=True, repr=False)
class Tiling(Table, OnDemand):
    """A layout for each tensor and a tiling for each op, beside the recorded or default ones."""

    model: str
    hardware: str
    product: str | None = None
    structure: str
    baseline: str
    """What `default` means: 'recorded', 'saved' or 'default'."""
    fits: bool | None
    default_fits: bool | None
    latency_ms: float | None
    interval_ms: tuple[float, float] | None
    basis: str
    default_ms: float | None
    default_basis: str
    saved_ms: float | None
    tie_fraction: float | None
    memory: tuple[MemoryUse, ...]
    failures: tuple[Failure, ...]
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    ops: tuple[TiledOp, ...]
    tensors: tuple[StoredTensor, ...]
    plan: Graph | None = field(compare=False)
    """The graph with these choices, for `simulate` and `save`."""
    config_api: str | None = None
    """What each choice's `config` is."""
    conversions: tuple[Part, ...] = ()
    core_grid: tuple[int, int] | None = None
    """The rows and columns of the cores that shards go to."""
    default_tensors: tuple[StoredTensor, ...] = ()
    """The tensors without the plan, but with any pins."""
    complete: bool = True
    """Whether all work was counted. If not, both latencies are lower bounds."""
    uncounted: tuple[Uncounted, ...] = ()
    settings: Mapping[str, str] = field(default_factory=dict)
    """What the search set beside the user's settings. The plan holds them."""
    rewrites: tuple[CodeChange, ...] = ()
    rewrites_saved_ms: float = 0.0
    """The part of `saved_ms` that is in rewritten ops, with their layouts."""

    def __repr__(self) -> str:
        changed = pluralise(sum(op.verdict in ("changed", "pinned") for op in self.ops), "op")
        return f"<Tiling of '{self.model}' on {self.hardware}: {changed} changed>"

    @property
    def is_op_table(self) -> bool:
        """Whether the input lists ops without edges, so that each is planned alone."""
        return self.structure == "bag"

    def to_dict(self) -> dict[str, Any]:
        """Return what `placesim tile --json` prints."""
        return as_dict(self, "plan", "default_tensors")

    def _tables(self) -> dict[str, Rows]:
        ops = (
            {"name": op.name, "type": op.type, "shape": op.shape, "verdict": op.verdict}
            | {"choice": op.chosen.choice, "duration_ms": op.chosen.duration_ms}
            | {"default": op.default.choice, "default_ms": op.default.duration_ms}
            | {"saved_ms": op.saved_ms, "config": op.chosen.config}
            for op in self.ops
        )
        return {"ops": ops, "tensors": self.tensors, "memory": self.memory}

    def _columns(self) -> tuple[str, ...]:
        return ("name", "type", "shape", "verdict", "choice", "duration_ms", "default_ms")
