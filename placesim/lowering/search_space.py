"""The choices that a runtime leaves to its user, in the form that a search goes through."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from placesim.ir import Choice, Graph

State = Hashable
"""How a tensor is stored. None is the way that it would be anyhow, in main memory."""


@dataclass(frozen=True, slots=True)
class Node:
    """Ops that get one choice between them, the main one first."""

    ops: tuple[str, ...]
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    is_pinned: bool = False
    repeats: int = 1
    """How many nodes of the graph are just like it, as in the layers of a transformer."""


@dataclass(frozen=True, slots=True, eq=False)
class Option:
    """One way to run a node, with the conversions that its inputs then need."""

    time_ms: float
    peak_bytes: int
    """The most on-chip memory that it takes beside its inputs."""
    states: tuple[State, ...]
    held_bytes: tuple[int, ...]
    """The state of each output, and the on-chip memory that it keeps."""
    is_default: bool
    plan: Any = None
    """The family's own."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Setting:
    """An option in words."""

    choice: str
    """As `--pin` takes it."""
    kernels: tuple[str, ...] = ()
    program: str | None = None
    cores: int | None = None
    tiling: Mapping[str, int] = field(default_factory=dict)
    config: str | None = None
    """Code for the vendor's API, which no compiler has seen."""
    buffer: str | None = "L1"
    """The memory on chip that it mainly takes."""
    buffer_bytes: Mapping[str, int] = field(default_factory=dict)
    """What it takes of each, where a core has several."""


@dataclass(frozen=True, slots=True, kw_only=True)
class StoredTensor:
    """How one tensor is stored. docs/tiling.md describes each field, as a JSON key."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    layout: str
    memory: str
    logical_bytes: int
    stored_bytes: int
    constant: bool = False
    sharding: str | None = None
    tile_grid: tuple[int, ...] | None = None
    shard_grid: tuple[int, ...] | None = None
    shard_shape: tuple[int, ...] | None = None
    bank_bytes: int | None = None
    recorded_shape: tuple[int, ...] | None = None
    recorded_check: str | None = None
    device_shape: tuple[int, ...] | None = None
    padding_pct: float = field(init=False)
    mostly_padding: bool = field(init=False)

    def __post_init__(self) -> None:
        used = min(self.logical_bytes / self.stored_bytes, 1) if self.stored_bytes else 1
        object.__setattr__(self, "padding_pct", 100 * (1 - used))
        object.__setattr__(self, "mostly_padding", used < 0.5)


class Space(Protocol):
    """A graph's nodes in the order that they run, and the options of each."""

    nodes: Sequence[Node]
    capacity_bytes: int
    """Of the memory on chip."""
    warnings: Sequence[str]
    api: str
    """What a setting's code is."""
    grid: tuple[int, int] | None
    """The rows and columns of the cores, where tensors can be sharded over them."""

    def options(self, at: int, states: tuple[State, ...]) -> Sequence[Option]:
        """Those worth weighing for a node whose inputs are in these states. At least one."""

    def default(self, at: int, states: tuple[State, ...]) -> Option:
        """What the file recorded, or else what the runtime would do."""

    def overflows(self, chosen: Sequence[Option]) -> list[int]:
        """The nodes at which the runtime's own allocator would run out of on-chip memory."""

    def choice(self, option: Option) -> Choice:
        """An option as a plan keeps it."""

    def setting(self, at: int, option: Option) -> Setting:
        """An option in words."""

    def tensors(self, chosen: Sequence[Option]) -> list[StoredTensor]:
        """The graph's tensors, with an option for each node."""


@runtime_checkable
class TunableTarget(Protocol):
    """A family whose runtime takes layouts and tilings from its user."""

    def choice_of(self, text: str) -> Choice:
        """What the words of a pin say."""

    def space(
        self, graph: Graph, choices: Mapping[str, Choice], pins: Mapping[str, Choice]
    ) -> Space:
        """`choices` has one for each op, and is the default. No option goes against a pin."""
