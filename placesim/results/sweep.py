"""What `sweep` returns. docs/what-if.md describes each field, as a JSON key."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from math import inf
from typing import Any

from placesim.formatting import pluralise
from placesim.frames import Rows, Table
from placesim.results.plain_data import as_dict

Row = Mapping[str, Any]
"""The varied keys, the fields of an `Outcome`, and `pareto`."""


@dataclass(frozen=True, slots=True, kw_only=True, repr=False)
class Sweep(Table):
    """A row for each scenario of a grid. The last key changes fastest."""

    model: str
    keys: tuple[str, ...]
    rows: tuple[Row, ...]
    resumed: int
    """How many rows were taken from the output file."""
    warnings: tuple[str, ...]

    def __repr__(self) -> str:
        return f"<Sweep of '{self.model}': {pluralise(len(self.rows), 'scenario')}>"

    def to_dict(self) -> dict[str, Any]:
        """Return what `placesim sweep --json` prints."""
        return as_dict(self)

    def _tables(self) -> dict[str, Rows]:
        return {"rows": self.rows}


def mark_pareto_front(rows: Sequence[Row]) -> list[bool]:
    """Return for each row whether it fits, and none that fits beats it in time and memory."""
    points = [
        (row["latency_ms"], row["peak_bytes"])
        if row["fits"] and None not in (row["latency_ms"], row["peak_bytes"])
        else None
        for row in rows
    ]
    front, least_bytes = set(), inf
    for _, equally_fast in groupby(sorted(filter(None, points)), key=lambda point: point[0]):
        if (best := next(equally_fast))[1] < least_bytes:
            front.add(best)
            least_bytes = best[1]
    return [point in front for point in points]
