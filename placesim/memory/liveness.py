"""The liveness analysis that memory accounting, allocators and the tiling search all use."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar

K = TypeVar("K", bound=Hashable)


class LiveRanges(NamedTuple, Generic[K]):
    """The first and the last step that use each value. It is live in both, and in between."""

    first: dict[K, int]
    last: dict[K, int]


def find_live_ranges(uses: Sequence[Iterable[K]]) -> LiveRanges[K]:
    """Return the live range of each value, given what each step reads or writes."""
    steps = list(enumerate(uses))
    first = {value: at for at, values in reversed(steps) for value in values}
    return LiveRanges(first, {value: at for at, values in steps for value in values})
