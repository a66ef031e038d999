"""What `inspect` says of a user's kernel configs."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class Binary:
    """One compiled kernel. A tensor is its dtype, with its format after a colon unless ND."""

    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attrs: dict[str, list[object]]
    """The values that it is compiled for, of the attributes that have any."""


@dataclass(frozen=True, slots=True, kw_only=True)
class KernelTable:
    """The binaries of one op on one chip."""

    op_type: str
    soc: str | None
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    """In these names and the inputs', '?' marks an optional operand, and '...' a list."""
    rules: tuple[str, ...]
    """How operands are matched, where that is not by their exact dtype or for any shape."""
    binaries: tuple[Binary, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class Lookup:
    """Which binary serves a signature."""

    signature: str
    op_type: str
    soc: str | None
    served_by: tuple[Binary, ...]
    nearest: Binary | None
    """The binary that differs least, if none serves the signature."""
    differences: tuple[str, ...]
