"""What a stage has to tell the user, as data. `report/messages/` has the words for each code."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

Message = str | Callable[..., str]
"""The words for one code: a format string or a function of its arguments, and of `ops` if any."""


class Diagnostic(NamedTuple):
    """A note explains a result. A warning says that something was asked for or recorded in vain."""

    code: str
    severity: Literal["note", "warning"]
    args: Mapping[str, Any]
    ops: Sequence[str] = ()
    """The names of the ops that it is about."""


def note(code: str, ops: Sequence[str] = (), **args: Any) -> Diagnostic:
    """Make a note with the arguments that its code's message takes."""
    return Diagnostic(code, "note", args, ops)


def warning(code: str, ops: Sequence[str] = (), **args: Any) -> Diagnostic:
    """Make a warning with the arguments that its code's message takes."""
    return Diagnostic(code, "warning", args, ops)
