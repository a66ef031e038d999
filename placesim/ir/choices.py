"""Decisions about how ops run, kept apart from the graph that they apply to."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from placesim.ir.tensor import Layout


@dataclass(frozen=True, slots=True, kw_only=True)
class Choice:
    """How one op runs. What is left empty, the device family decides."""

    device: str
    layout: Layout | None = None
    """The layout of the op's output."""
    tiling: Mapping[str, int] = field(default_factory=dict)
    fidelity: str | None = None
    program: str | None = None
    """Which of the runtime's kernels for this op."""

    @property
    def is_tuned(self) -> bool:
        """Whether the choice sets anything besides the device."""
        return bool(self.layout or self.tiling or self.fidelity or self.program)


@dataclass(frozen=True, slots=True, kw_only=True)
class Choices:
    """A choice for some or all ops, by op name, that holds on one device family."""

    family: str
    ops: Mapping[str, Choice]
    order: tuple[str, ...] = ()
    """Where devices run at once, every op in the order that its device is to take it."""
    added_ops: Mapping[str, Choice] = field(default_factory=dict)
    """Choices for ops that are not in the graph until its precision adds them."""
