"""What a search for a placement returns."""

from collections.abc import Sequence
from typing import NamedTuple

from placesim.schedule.workload import Assignment

TIE = 1e-9
"""Times that differ by less than this fraction are equal."""


class Solution(NamedTuple):
    """The best placement that a search found."""

    assignment: Assignment
    value_ms: float
    bound_ms: float
    """No placement has a lower value."""
    method: str
    order: Sequence[int] = ()
    """The tasks as they start, where the search has decided that."""


def is_better(new_ms: float, old_ms: float) -> bool:
    """Return whether the new time is below the old one by more than rounding."""
    return new_ms < old_ms * (1 - TIE)
