"""What a target adds to be searched by `tile`, and the records in which it reports a choice."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from placesim.lowering.knobs import KernelConfig, Knobs
from placesim.lowering.program import KernelProgram
from placesim.lowering.target import Target


@dataclass(frozen=True, slots=True, kw_only=True)
class Setting:
    """One way to run an op, in the words of a report."""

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


class TunableTarget(Target):
    """A target whose runtime takes layouts and tilings from its user."""

    knobs: Knobs[Any]
    keeps_table_order = True
    config_api: ClassVar[str]
    """What the code in a `Setting` is."""
    on_chip_memories: ClassVar[Collection[str]]
    """The memories that a config can overflow."""
    keeps_tensors_on_chip: ClassVar[bool] = False
    """Whether a result can stay on chip for later ops, so that options compete for room."""
    code_changes: ClassVar[Mapping[str, str]] = {}
    """What a user must write for each rewrite that only `tuned_settings` make."""

    @property
    @abstractmethod
    def on_chip_capacity_bytes(self) -> int:
        """The room for tensors and kernels' buffers on one core."""

    @property
    def core_grid(self) -> tuple[int, int] | None:
        """The rows and columns of the cores, where tensors can be sharded over them."""
        return None

    @property
    def tuned_settings(self) -> Mapping[str, str]:
        """The settings that give a framework's graph as a person would write it for this chip."""
        return {}

    @abstractmethod
    def default_layouts(self, signature: Any) -> Sequence[Hashable]:
        """Return the layouts in which a signature expects its outputs to be left."""

    @abstractmethod
    def candidates(
        self,
        signature: Any,
        layouts: Sequence[Any],
        saved: KernelConfig[Any],
        pin: KernelConfig[Any],
        is_movable: bool,
    ) -> Iterable[KernelConfig[Any]]:
        """Yield the configs that are worth trying beside the saved one, before a pin is applied.

        `is_movable` says whether the output may be in another memory than its default.
        """

    @abstractmethod
    def on_chip_bytes(self, sequence: Any) -> tuple[int, tuple[int, ...]]:
        """Return a sequence's peak on one core, beside its inputs, and what each output keeps."""

    def is_launchable(self, sequence: Any) -> bool:
        """Return whether a sequence could run on an otherwise empty chip."""
        return True

    @abstractmethod
    def setting(self, sequence: Any) -> Setting:
        """Put a sequence into the words of a pin, and of the vendor's API."""

    @abstractmethod
    def stored_tensors(self, program: KernelProgram) -> Iterator[StoredTensor]:
        """Yield each tensor that kernels read or write, as it is stored, in order of first use."""
