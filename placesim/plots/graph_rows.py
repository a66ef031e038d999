"""A long list of ops as a few rows: repeated blocks once, and cheap neighbours together."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

_LONGEST_BLOCK = 1500


class Block(NamedTuple):
    """`times` blocks of `length` items, one after the other."""

    start: int
    length: int
    times: int


@dataclass(slots=True)
class Row:
    """Some items, with their twins in each repeat."""

    items: list[int]
    weight: float
    tags: frozenset[Hashable]
    block: Block | None


def find_blocks(signatures: Sequence[Hashable], cuts: Sequence[int]) -> list[Block]:
    """Return the runs of equal blocks that save most, in order and without overlap.

    `cuts` has how many tensors pass just before each item. A block starts where few do.
    """
    import numpy

    numbers: dict[Hashable, int] = {}
    codes = numpy.array([numbers.setdefault(each, len(numbers)) for each in signatures])
    found = []
    for length in range(1, min(len(codes) // 2, _LONGEST_BLOCK) + 1):
        same = numpy.concatenate(([False], codes[length:] == codes[:-length], [False]))
        runs = numpy.flatnonzero(same[1:] != same[:-1]).reshape(-1, 2)
        for start, stop in runs[runs[:, 1] - runs[:, 0] >= length].tolist():
            times, slack = divmod(stop - start + length, length)
            start = min(range(start + slack, start - 1, -1), key=cuts.__getitem__)
            found.append(Block(start, length, times))
    is_taken, chosen = numpy.zeros(len(codes), bool), []
    for each in sorted(found, key=lambda each: (-each.length * (each.times - 1), each.length)):
        free = numpy.flatnonzero(~is_taken[each.start : each.start + each.length * each.times])
        times = len(free) // each.length
        # What a better run has left of it will do, if that is in one piece.
        if times > 1 and free[-1] - free[0] == len(free) - 1:
            chosen.append(Block(start := each.start + int(free[0]), each.length, times))
            is_taken[start : start + each.length * times] = True
    return sorted(chosen)


def merge_rows(
    repeats: Sequence[Block], weights: Sequence[float], tags: Sequence[Hashable], most: int
) -> list[Row]:
    """Return at most `most` rows. Neighbours with other tags, such as devices, merge last."""
    rows = [
        Row(items, sum(weights[at] for at in items), frozenset([tags[items[0]]]), block)
        for items, block in _list_rows(len(weights), repeats)
    ]
    whole = sum(weights) or 1.0
    while len(rows) > most:
        prices = [(_price_merge(rows, at, whole), at) for at in range(len(rows) - 1)]
        cheapest = sorted(each for each in prices if each[0] < 10 * whole)
        # Far from the goal, many pairs merge at once.
        chosen = {at for _, at in cheapest[: max((len(rows) - most) // 4, 1)]}
        for at in sorted((each for each in chosen if each - 1 not in chosen), reverse=True):
            one, other = rows[at], rows.pop(at + 1)
            block = one.block if one.block == other.block else None
            rows[at] = Row(
                one.items + other.items, one.weight + other.weight, one.tags | other.tags, block
            )
    return rows


def _list_rows(count: int, repeats: Sequence[Block]) -> Iterator[tuple[list[int], Block | None]]:
    at = 0
    for each in repeats:
        yield from (([alone], None) for alone in range(at, each.start))
        at = each.start + each.length * each.times
        for first in range(each.start, each.start + each.length):
            yield list(range(first, at, each.length)), each if each.length > 1 else None
    yield from (([alone], None) for alone in range(at, count))


def _price_merge(rows: Sequence[Row], at: int, whole: float) -> float:
    """Return the cost of merging two rows. A block joins its neighbour only as a single row."""
    one, other = rows[at], rows[at + 1]
    price = one.weight + other.weight + whole * 1e-6 * (len(one.items) + len(other.items))
    if one.block != other.block:
        before, after = rows[at - 1] if at else other, rows[(at + 2) % len(rows)]
        if (one.block and before.block == one.block) or (
            other.block and after.block == other.block
        ):
            return 10 * whole
        price *= 2
    return price + whole * (one.tags != other.tags)
