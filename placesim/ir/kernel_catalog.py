"""The kernels that a vendor has compiled ahead of time, and the tensors that each takes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, slots=True, kw_only=True)
class Slot:
    """One input or output of a kernel."""

    name: str
    dtype: str
    format: str
    shape: tuple[int, ...] | None = None
    """None takes any rank, and -1 any size."""
    is_optional: bool = False
    is_list: bool = False
    format_mode: str = "default"
    """'agnostic', 'default' or 'fixed'."""
    by_width: bool = False
    """Any dtype of as many bytes will do."""
    queries: tuple[tuple[str, str], ...] = ()
    """The dtypes and formats that it is looked up by, where those are not its own."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Variant:
    """One binary. A slot of None is an optional tensor that it was compiled without."""

    binary: str
    inputs: tuple[Slot | None, ...]
    outputs: tuple[Slot | None, ...]
    attrs: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    """The values that each attribute may have. With none, it may have any."""


@dataclass(frozen=True, slots=True, kw_only=True)
class OpBinaries:
    """The binaries of one op on one chip."""

    op_type: str
    soc: str | None
    """The chip, where a path names it."""
    variants: tuple[Variant, ...]


Catalog = tuple[OpBinaries, ...]


def slot_text(slot: Slot | None) -> str:
    """Return a slot's dtype, with its format unless that is ND, as in 'fp16:FRACTAL_NZ'."""
    if slot is None:
        return "none"
    return slot.dtype if slot.format == "ND" else f"{slot.dtype}:{slot.format}"
