"""Traces: timings of single ops or of whole models."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace

from placesim import words
from placesim.errors import PlacesimError, unknown_name
from placesim.graph import Choice, Graph, Op

HOST_SHARES = ("call", "copies")
_MOST_ROWS_NAMED = 8
_LONGEST_CAUSE = 1000


@dataclass(frozen=True, slots=True)
class Row:
    """One timing."""

    number: int
    """Its place among the file's records, from 1."""
    name: str
    time_ms: float
    subject: Op | Graph | str
    """What was timed: an op, a whole model, or the path of one."""
    _: KW_ONLY
    dims: Mapping[str, int] = field(default_factory=dict)
    workload: str = ""
    """The model or benchmark that it belongs to. A workload is left out of a fit as a whole."""
    device: str | None = None
    chip: str | None = None
    host: str | None = None
    """What an op's time includes beside its kernel: the 'call', or that and the 'copies' of its
    inputs and outputs."""
    choice: Choice | None = None
    """How it was tiled, where a benchmark says so."""


Fault = tuple[int, str]
"""A row's number, and what is wrong with it."""


@dataclass(frozen=True, slots=True)
class Trace:
    """The timings of one file."""

    name: str
    format: str
    rows: tuple[Row, ...]
    bad: tuple[Fault, ...] = ()
    """Rows that hold a mistake."""
    unusable: tuple[Fault, ...] = ()
    """Rows that are as their tool writes them, but that no cost model can use."""
    notes: tuple[str, ...] = ()
    run: Graph | None = None
    """The kernels of one run on one device, with their times, where a profiler recorded them."""

    def graph(self) -> Graph:
        """Its run, or else its ops as a bag without their times."""
        if self.run:
            return self.run
        timed = [(row.subject, row.workload) for row in self.rows if isinstance(row.subject, Op)]
        if not timed:
            raise PlacesimError(first_of(self.bad) if self.bad else "it times no single op")
        others = (row.number for row in self.rows if not isinstance(row.subject, Op))
        models = [(number, "it is a whole model") for number in others]
        note = (
            "This trace has no edges, so it is a bag of ops, each costed alone. Its times are not "
            "used here: `placesim validate` compares them with the predictions."
        )
        return Graph(
            self.name,
            tuple(replace(op, module=workload or None) for op, workload in timed),
            structure="bag",
            needs_conversion=True,
            notes=(note,),
            warnings=tuple(skipped([*self.bad, *self.unusable, *models])),
            format=self.format,
        )


def busiest(runs: Mapping[str, Sequence[Op]], wanted: str | None) -> tuple[str, list[str]]:
    """Devices work side by side, so their times are never added: one stands for all."""
    totals = {device: sum(map(_measured_ms, ops)) for device, ops in runs.items()}
    device = wanted or max(runs, key=lambda each: (totals[each], len(runs[each])))
    if device not in runs:
        raise PlacesimError(f"--model: {unknown_name('device', device, sorted(runs))}")
    least, most = (words.milliseconds(end(totals.values())) for end in (min, max))
    note = (
        f"The trace has {len(runs)} devices, busy for {least} to {most}. Only device {device} "
        "is simulated; --model takes another's number."
    )
    return device, [note] * (len(runs) > 1)


def _measured_ms(op: Op) -> float:
    return (op.recorded and op.recorded.measured_ms) or 0.0


def first_of(faults: Sequence[Fault]) -> str:
    """The first fault in full, and the other rows by number."""
    (number, cause), *others = sorted(faults)
    rows = words.tally((f"{other}" for other, _ in others), _MOST_ROWS_NAMED)
    also = f" (also {'rows' if len(others) > 1 else 'row'} {rows})" if others else ""
    return f"row {number}: {words.clipped(cause.rstrip('.'), _LONGEST_CAUSE)}{also}"


def skipped(faults: Sequence[Fault]) -> Iterator[str]:
    """A warning, if there are any faults."""
    if faults:
        yield f"Skipped {words.count(len(faults), 'row')}. At {first_of(faults)}."
