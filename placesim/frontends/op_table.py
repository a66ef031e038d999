"""The rows of an op table, collected into a graph with no edges."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from placesim.errors import PlacesimError
from placesim.formatting import pluralise
from placesim.frontends import cells, skipped_rows
from placesim.frontends.source import Source
from placesim.ir import Graph, Op
from placesim.ir.graph import MAX_OPS
from placesim.ir.sizes import offer
from placesim.ir.uncounted import Uncounted


class OpTable:
    """A collector of an op table's rows. One that cannot be read is listed as uncounted."""

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self.uncounted: list[Uncounted] = []
        self._cut_place: str | None = None
        self._rows = 0
        self._calls = 0
        self._skipped: list[tuple[str, str, str | None]] = []

    @contextmanager
    def row(self, place: str, model: str | None = None) -> Iterator[int]:
        """Yield the number of a row of `model`, from 1, and skip the row if the block raises."""
        self._rows += 1
        try:
            yield self._rows
        except PlacesimError as error:
            self._skipped.append((place, str(error), model))
        if self._calls > MAX_OPS:
            raise PlacesimError(f"{place}: the counts pass the limit of {MAX_OPS:,} ops")

    def cut_off(self, place: str) -> None:
        """Record that the file ends within the row at `place`, which is not read."""
        self._cut_place = place

    def add(self, op: Op, count: int = 1) -> list[Op]:
        """Add `count` calls of an op, and return them."""
        self._calls += count
        if count == 0 or self._calls > MAX_OPS:
            return []
        calls = [op, *(_repeat(op, f"#{call}") for call in range(2, count + 1))]
        self.ops += calls
        return calls

    def graph(self, source: Source, format_name: str, **fields: Any) -> Graph:
        """Return the ops as a graph with no edges. `fields` are further fields of `Graph`."""
        if asked := offer(source.dims, ()):
            raise PlacesimError(f"--dim {min(asked)}: an op table's shapes are fixed")
        if not self.ops and self._skipped:
            raise PlacesimError(": ".join(self._skipped[0][:2]))
        if not self.ops and self._cut_place:
            raise PlacesimError(f"{self._cut_place}: the file is cut off before any row is whole")
        if not self.ops:
            raise PlacesimError("no row has a call to cost" if self._rows else cells.NO_ROWS)
        skipped = skipped_rows.report_skipped(
            (place, cause)
            for place, cause, model in self._skipped
            if skipped_rows.may_be_wanted(model, source.model)
        )
        calls = f" for {len(self.ops):,} calls" if len(self.ops) > self._rows else ""
        note = (
            f"This table has {pluralise(self._rows, 'row')}{calls}, with no edges and no order, "
            "so it is a bag of ops, each costed alone."
        )
        return Graph(
            source.name,
            tuple(self.ops),
            structure="bag",
            needs_conversion=True,
            notes=(note, *self.notes),
            cut_off=self._cut_place is not None,
            uncounted=(*skipped_rows.report_cut(self._cut_place), *skipped, *self.uncounted),
            warnings=tuple(self.warnings),
            format=format_name,
            **fields,
        )


def _repeat(op: Op, ending: str) -> Op:
    outputs = tuple(replace(tensor, name=tensor.name + ending) for tensor in op.outputs)
    return replace(op, name=op.name + ending, outputs=outputs)
