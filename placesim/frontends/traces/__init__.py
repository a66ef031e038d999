"""Traces: timings of single ops or of whole models."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace

from placesim.errors import PlacesimError, unknown_name
from placesim.formatting import clip, format_ms, list_names
from placesim.frontends import skipped_rows
from placesim.ir import Choice, Graph, Op
from placesim.ir.uncounted import Uncounted

HOST_SHARES = ("call", "copies")
CUT_OFF = "it is cut off"
_MOST_ROWS_NAMED = 8
_LONGEST_CAUSE = 1000


@dataclass(frozen=True, slots=True)
class Row:
    """One measured time, and what it is of."""

    number: int
    """The row's place among the file's records, from 1."""
    name: str
    time_ms: float
    subject: Op | Graph | str
    """What was timed: an op, a whole model, or the path of one."""
    _: KW_ONLY
    dims: Mapping[str, int] = field(default_factory=dict)
    workload: str = ""
    """The model or benchmark of the row, which a fit leaves out as a whole."""
    device: str | None = None
    chip: str | None = None
    host: str | None = None
    """What an op's time includes beside its kernel: the 'call', or that and the 'copies' of its
    inputs and outputs."""
    choice: Choice | None = None
    """The op's tiling, where a benchmark states it."""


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
    cut_row: int | None = None
    """The number of the row within which the file ends. It is none of `rows`, and not `bad`."""
    workloads: Mapping[int, str] = field(default_factory=dict)
    """The workload of each bad row that surely has one, by the row's number."""
    untimed: tuple[Op, ...] = ()
    """Ops that ran too briefly for the profiler to time them."""
    loops: tuple[Uncounted, ...] = ()
    """Loops whose bodies are among the rows only once."""

    @property
    def faults(self) -> list[Fault]:
        """Return the bad rows, and the row that is cut."""
        return [*self.bad, *([(self.cut_row, CUT_OFF)] if self.cut_row else [])]

    def graph(self, model: str | None = None) -> Graph:
        """Return the trace's run, or else its ops as an op table without their times.

        A skipped row does not count if it belongs to another workload than `model`.
        """
        if self.run:
            return self.run
        timed = [(row.subject, row.workload) for row in self.rows if isinstance(row.subject, Op)]
        if not timed:
            raise PlacesimError(
                describe_faults(self.faults) if self.faults else "it times no single op"
            )
        faults = (
            fault
            for fault in (*self.bad, *self.unusable)
            if skipped_rows.may_be_wanted(self.workloads.get(fault[0]), model)
        )
        models = (
            (row.number, "it times a whole model")
            for row in self.rows
            if not isinstance(row.subject, Op) and skipped_rows.may_be_wanted(row.workload, model)
        )
        uncounted = (
            *report_cut(self.cut_row),
            *report_skipped(faults),
            *report_skipped(models, "Simulate that model by itself, and delete its row."),
            *self.loops,
        )
        note = (
            "This trace has no edges, so it is a bag of ops, each costed alone. Its times are not "
            "used here: `placesim validate` compares them with the predictions."
        )
        return Graph(
            self.name,
            (*(replace(op, module=workload or None) for op, workload in timed), *self.untimed),
            structure="bag",
            needs_conversion=True,
            notes=(note,),
            cut_off=self.cut_row is not None,
            uncounted=uncounted,
            format=self.format,
        )


def choose_device(runs: Mapping[str, Sequence[Op]], wanted: str | None) -> tuple[str, list[str]]:
    """Return the wanted or the busiest device, and a note if there are several.

    Devices work side by side, so their times are never added.
    """
    totals = {device: sum(map(_get_measured_ms, ops)) for device, ops in runs.items()}
    device = wanted or max(runs, key=lambda each: (totals[each], len(runs[each])))
    if device not in runs:
        raise PlacesimError(f"--model: {unknown_name('device', device, sorted(runs))}")
    least, most = (format_ms(end(totals.values())) for end in (min, max))
    note = (
        f"The trace has {len(runs)} devices, busy for {least} to {most}. Only device {device} "
        "is simulated; --model takes another's number."
    )
    return device, [note] if len(runs) > 1 else []


def _get_measured_ms(op: Op) -> float:
    return (op.recorded and op.recorded.measured_ms) or 0.0


def describe_faults(faults: Sequence[Fault]) -> str:
    """Describe the first fault in full, and the other rows by number."""
    (number, cause), *others = sorted(faults)
    rows = list_names((f"{other}" for other, _ in others), _MOST_ROWS_NAMED)
    also = f" (also {'rows' if len(others) > 1 else 'row'} {rows})" if others else ""
    return f"row {number}: {clip(cause.rstrip('.'), _LONGEST_CAUSE)}{also}"


def report_skipped(
    faults: Iterable[Fault], fix: str = skipped_rows.MEND_ROW
) -> Iterator[Uncounted]:
    """Yield a record of uncounted work for each cause among the faults."""
    return skipped_rows.report_skipped(
        ((f"row {number}", cause) for number, cause in sorted(faults)), fix
    )


def report_cut(row: int | None) -> Iterator[Uncounted]:
    """Yield the record of a file that ends within this row, or nothing for None."""
    return skipped_rows.report_cut(f"row {row}" if row else None)


def filter_by_device(
    faults: Iterable[Fault], devices: Mapping[int, str], wanted: str | None
) -> list[Fault]:
    """Return the faults that may be of the wanted device. `devices` has each row's, by its number.

    Where no device is wanted, all count, since any skipped row could make its device the busiest.
    """
    return [each for each in faults if wanted is None or devices.get(each[0], wanted) == wanted]
