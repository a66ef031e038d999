"""Stretches of a list of ops or kernels that stand for several copies of themselves."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class Repeat(NamedTuple):
    """The items from `start` up to `stop` run `times` times in a row.

    The stretch is one steady instance of a block. The list also holds the instances before and
    after it, so a stage that looks only at an item's neighbours need not know about repeats.
    """

    start: int
    stop: int
    times: int


class NotSteadyError(Exception):
    """A stage cannot treat all instances of a repeat alike, so the graph must be unrolled."""


def count_items(length: int, repeats: Sequence[Repeat]) -> list[int]:
    """Return how many items of the unrolled list each item of a folded list stands for."""
    counts = [1] * length
    for start, stop, times in repeats:
        counts[start:stop] = [times] * (stop - start)
    return counts


def unroll(items: Sequence[T], repeats: Sequence[Repeat]) -> list[T]:
    """Return the items with each repeat written out."""
    unrolled = list(items)
    for start, stop, times in reversed(repeats):
        unrolled[start:stop] *= times
    return unrolled


def refold(items: Sequence[T], repeats: Sequence[Repeat]) -> list[T]:
    """Undo `unroll`, or raise `NotSteadyError` if the instances of a repeat have come to differ."""
    folded = list(items)
    for start, stop, times in repeats:
        end = start + (stop - start) * times
        if folded[start:end] != folded[start:stop] * times:
            raise NotSteadyError
        del folded[stop:end]
    return folded


def check_steady(items: Sequence[object], repeats: Sequence[Repeat]) -> None:
    """Raise `NotSteadyError` unless each repeat equals the instances on both sides of it."""
    for start, stop, _ in repeats:
        length = stop - start
        if start < length or items[start - length : stop] != items[start : stop + length]:
            raise NotSteadyError
