"""The rows of an op table, collected into a graph with no edges."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from placesim import words
from placesim.errors import PlacesimError
from placesim.formats.source import Source
from placesim.graph import Graph, Op
from placesim.graph.graph import MAX_OPS
from placesim.graph.sizes import offer

_MOST_PLACES = 10


class Bag:
    """Rows stand alone, so one that cannot be read is skipped, and counted in a warning."""

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self._rows = 0
        self._calls = 0
        self._skipped: list[tuple[str, str]] = []

    @contextmanager
    def row(self, place: str) -> Iterator[int]:
        """Read one row. Gives its number, counted from 1."""
        self._rows += 1
        try:
            yield self._rows
        except PlacesimError as error:
            self._skipped.append((place, str(error)))
        if self._calls > MAX_OPS:
            raise PlacesimError(f"{place}: the counts pass the limit of {MAX_OPS:,} ops")

    def add(self, op: Op, count: int = 1) -> None:
        """Add `count` calls of an op."""
        if count == 0:
            raise PlacesimError("its count is 0")
        self._calls += count
        if self._calls <= MAX_OPS:
            self.ops += [op, *(_repeat(op, f"#{call}") for call in range(2, count + 1))]

    def graph(self, source: Source, format_name: str, **fields: Any) -> Graph:
        """The bag. `fields` are further fields of `Graph`."""
        if asked := offer(source.dims, ()):
            raise PlacesimError(f"--dim {min(asked)}: an op table's shapes are fixed")
        if not self.ops:
            raise PlacesimError(": ".join(self._skipped[0]) if self._skipped else "it has no rows")
        calls = f" for {len(self.ops):,} calls" if len(self.ops) > self._rows else ""
        note = (
            f"This table has {words.count(self._rows, 'row')}{calls}, with no edges and no order, "
            "so it is a bag of ops, each costed alone."
        )
        return Graph(
            source.name,
            tuple(self.ops),
            structure="bag",
            needs_conversion=True,
            notes=(note, *self.notes),
            warnings=(*self._skip_warning(), *self.warnings),
            format=format_name,
            **fields,
        )

    def _skip_warning(self) -> Iterator[str]:
        if self._skipped:
            (place, cause), *others = self._skipped
            shown = words.tally((other for other, _ in others), _MOST_PLACES)
            yield (
                f"Skipped {len(self._skipped):,} of {words.count(self._rows, 'row')}. At {place}: "
                f"{cause.rstrip('.')}.{f' Also {shown}.' if others else ''}"
            )


def _repeat(op: Op, ending: str) -> Op:
    outputs = tuple(replace(tensor, name=tensor.name + ending) for tensor in op.outputs)
    return replace(op, name=op.name + ending, outputs=outputs)
