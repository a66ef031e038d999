"""CANN's kernel_details.csv and op_summary*.csv: a row for each task that a device ran."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from placesim.errors import PlacesimError
from placesim.formatting import list_names, pluralise
from placesim.frontends.cann import msprof_ops, traffic
from placesim.frontends.cann.msprof_activity import Span, measure_activity, parse_start_us
from placesim.frontends.cann.msprof_chips import (
    identify_joint_design,
    identify_split_design,
    read_counters,
)
from placesim.frontends.cann.msprof_ops import Cells, ReuseTracker, parse_count
from placesim.frontends.cells import ProfilerTable, normalise_numbers
from placesim.frontends.source import Source
from placesim.frontends.traces import (
    CUT_OFF,
    Fault,
    Row,
    Trace,
    choose_device,
    describe_faults,
    filter_by_device,
    report_cut,
    report_skipped,
    values,
)
from placesim.ir import Attribute, Graph, Op, Recorded, Recording, Tensor, Uncounted
from placesim.ir.kinds import KINDS
from placesim.ir.op import REUSE_BYTES
from placesim.ir.recording import SHAPES_FROM

FORMAT, FAMILY = "msprof", "ascend"

_HEADER = re.compile(r"(?im)^(?=.*\b(?:Accelerator.Core|Task.Type)\b)(?=.*Duration).*$")
_TENSORS = {
    f"{side}_{key}": f"{side.upper()} {column}"
    for side in ("input", "output")
    for key, column in (("shapes", "SHAPES"), ("dtypes", "DATA TYPES"), ("formats", "FORMATS"))
}
_COLUMNS = {
    "name": "NAME|OP NAME",
    "type": "TYPE|OP TYPE",
    "core": "ACCELERATOR CORE|TASK TYPE",
    "start": "START TIME US|TASK START TIME US",
    "blocks": "BLOCK DIM|BLOCK NUM",
    "device": "DEVICE ID",
    "step": "STEP ID|STEP",
    "hf32": "HF32 ELIGIBLE",
    "aic_time": "AICORE TIME US",
    "aic_cycles": "AIC TOTAL CYCLES",
    "aiv_time": "AIV TIME US",
    "aiv_cycles": "AIV TOTAL CYCLES",
    # A sweep of shapes, as aiconfigurator-npu writes one.
    "batch": "BATCH",
    "keys": "SEQ LEN",
    "quant": "QUANT TYPE",
    "experts": "NUM EXPERTS",
    **_TENSORS,
}
_KEY_OF = {column: key for key, columns in _COLUMNS.items() for column in columns.split("|")}
_DURATION = re.compile(r"(TASK |AVERAGE )?DURATION (US|NS|MS|S)")
_DECIMAL = ("duration", "start", "aic_time", "aiv_time")
_WHOLE = ("blocks", "aic_cycles", "aiv_cycles", "batch", "keys")
_SIGNATURE = ("core", "hf32", "blocks", "batch", "keys", "quant", *_TENSORS)
_COMMUNICATION = re.compile(r"(?i)hccl|hcom|communication|MoeDistribute|\w+AicpuKernel")
_SPLIT = re.compile(r"(?i)VECTOR|MIX")
# No chip has more cores of one kind.
_MOST_CORES = 72

_HIDDEN_SLICE = "it lists a whole pool of pages or experts, and not how much of it was read"


@dataclass(slots=True)
class _Device:
    ops: list[Op] = field(default_factory=list)
    cells: list[Cells] = field(default_factory=list)
    compute: list[Span] = field(default_factory=list)
    communication: list[Span] = field(default_factory=list)
    reuse: ReuseTracker = field(default_factory=ReuseTracker)


def read(source: Source) -> Trace:
    """Read every kernel as a row, and one device's kernels as the run."""
    reader = _Reader(source.text)
    for number, cells in reader.records:
        try:
            reader.add(number, cells)
        except PlacesimError as error:
            reader.bad.append((number, str(error)))
    reader.evict_unwritten_inputs()
    cut_row = reader.table.cut_row
    devices = {name: each for name, each in reader.devices.items() if each.ops}
    if not devices:
        faults = reader.bad or reader.unusable
        raise PlacesimError(
            describe_faults(faults) if faults else "no row is a kernel that computes"
        )
    row_devices = {
        n: str(parse_count(cells, "device")) for n, cells in reader.records if "device" in cells
    }
    known = {number: device for number, device in row_devices.items() if device in devices}
    lost = (each for each in (*reader.bad, *reader.unusable) if each[0] != cut_row)
    skipped = report_skipped(filter_by_device(lost, known, source.model))
    name, notes = choose_device({key: each.ops for key, each in devices.items()}, source.model)
    device = devices[name]
    chip, evidence = reader.chip(device)
    facts = (*reader.list_notes(), *evidence, *reader.table.notes)
    activity = measure_activity(device.compute, device.communication)
    run = Graph(
        source.name,
        tuple(device.ops),
        structure="bag" if reader.has_shapes else "chain",
        needs_conversion=True,
        recording=Recording(
            family=FAMILY,
            chip=chip,
            activity=None if reader.is_sweep else activity,
        ),
        notes=("This trace lists kernels as they ran, with no edges between them.", *facts, *notes),
        cut_off=cut_row is not None,
        uncounted=(*report_cut(cut_row), *skipped, *_report_hidden_slices(device.ops)),
        warnings=tuple(reader.list_warnings(device)),
        format=FORMAT,
    )
    rows = tuple(row for row in reader.rows if row.number != cut_row)
    bad, unusable = (
        tuple(fault for fault in faults if fault[0] != cut_row)
        for faults in (reader.bad + reader.unread, reader.unusable + reader.shapeless)
    )
    return Trace(source.name, FORMAT, rows, bad, unusable, facts, run, cut_row)


def _report_hidden_slices(ops: Sequence[Op]) -> Iterator[Uncounted]:
    """Yield the uncounted work of rows that list a pool of pages or experts, but no slice."""
    if hiding := [op for op in ops if op.attrs.get(msprof_ops.HIDES_SLICE)]:
        yield Uncounted(
            code="stand_in_size",
            message=f"The rows of {list_names([op.type for op in hiding])} list a whole pool of "
            "pages or experts, and not how much of it they read, so they are counted at the least.",
            fix=f"Give the time of one such kernel, as in --pin {hiding[0].type}=0.05ms.",
            ops=tuple(op.name for op in hiding),
        )


class _Reader:
    def __init__(self, text: str) -> None:
        header = _HEADER.search(text)
        table = ProfilerTable(text, header) if header else None
        times = [_DURATION.fullmatch(column) for column in table.columns] if table else []
        if not table or not (time := next(filter(None, times), None)):
            raise PlacesimError("no line is a header with the columns Duration(us) and Task Type")
        self.table = table
        self.unit, self.is_sweep = time[2].lower(), time[1] == "AVERAGE "
        self.records = list(_read_records(table, _KEY_OF | {time[0]: "duration"}))
        every = [cells for _, cells in self.records]
        self.has_shapes = any("input_shapes" in c or "output_shapes" in c for c in every)
        self.has_vector_cores = any(map(_SPLIT.search, {c.get("core", "") for c in every}))
        launched = (parse_count(cells, "blocks") for cells in every)
        self.widest = max((each for each in launched if each <= _MOST_CORES), default=0)
        self.devices: dict[str, _Device] = defaultdict(_Device)
        self.rows: list[Row] = []
        self.bad: list[Fault] = []
        self.unusable: list[Fault] = []
        self.shapeless: list[Fault] = []
        self.unread: list[Fault] = []
        """Rows whose tensors cannot be read.

        Like shapeless ones, they replay but are not predicted.
        """
        self._ops: dict[tuple[str | None, ...], tuple[Op, int]] = {}
        """The op of each distinct signature, with the bytes that it moves."""

    def add(self, number: int, cells: Cells) -> None:
        if "cut_off" in cells:
            raise PlacesimError(CUT_OFF)
        if not cells.keys() & {"type", "core", "name"}:
            raise PlacesimError("it names no kernel, and may be a total")
        if "experts" in cells:
            self.unusable.append((number, "it times a whole layer of experts, and no one kernel"))
            return
        time = cells.get("duration", "")
        communicates = any(_COMMUNICATION.match(cells.get(k, "")) for k in ("core", "type", "name"))
        if re.fullmatch(r"0+(\.0*)?", time):
            if not communicates:
                self.unusable.append((number, "the profiler gave it no time"))
            return
        time_ms, device = (
            values.parse_time_ms(time, self.unit),
            self.devices[str(parse_count(cells, "device"))],
        )
        span = parse_start_us(cells), time_ms
        if communicates:
            device.communication.append(span)
            return
        device.compute.append(span)
        self._add_kernel(number, cells, time_ms, device)

    def _add_kernel(self, number: int, cells: Cells, time_ms: float, device: _Device) -> None:
        op = self._build_op(number, cells, time_ms, device.reuse)
        # Clearing memory is the one kernel that lists nothing even at a level that has shapes.
        is_listed = "input_shapes" in cells or "output_shapes" in cells or "variant" in op.attrs
        is_unread = bool(self.unread) and self.unread[-1][0] == number
        if self.has_shapes and (is_unread or not is_listed):
            # Nothing but its measured time tells how much work it is.
            op = replace(op, kind="unknown", same_as=None)
        device.ops.append(op)
        device.cells.append(cells)
        if not (self.has_shapes and is_listed):
            hint = "" if self.has_shapes else f". {SHAPES_FROM[FAMILY]}"
            self.shapeless.append((number, f"it has no shapes{hint}"))
        elif op.attrs.get(msprof_ops.HIDES_SLICE):
            self.shapeless.append((number, _HIDDEN_SLICE))
        elif op.recorded and not is_unread:
            row = Row(number, op.label or op.name, time_ms, op, device=op.recorded.device)
            self.rows.append(row)

    def evict_unwritten_inputs(self) -> None:
        """Take the inputs that no row wrote to be out of the L2 cache, if any row lists a pool.

        Such a row does not say how many pages or experts it read, so a run moves more bytes than
        the trace shows.
        """
        ops = [op for device in self.devices.values() for op in device.ops]
        pools = (t for op in ops if op.attrs.get(msprof_ops.HIDES_SLICE) for t in op.inputs)
        if not (pool_bytes := sum(each.stored_bytes for each in pools)):
            return
        changed = {op.name: msprof_ops.with_first_use_distance(op, pool_bytes) for op in ops}
        for device in self.devices.values():
            device.ops = [changed[op.name] for op in device.ops]
        self.rows = [
            replace(row, subject=changed[row.subject.name])
            for row in self.rows
            if isinstance(row.subject, Op)
        ]

    def chip(self, device: _Device) -> tuple[str | None, list[str]]:
        """Return the chip or its design where the rows show it, and a note of how."""
        if self.has_shapes and (counted := read_counters(device.cells)):
            return counted.chip or counted.architecture, [str(counted)]
        has_vector_work = any(not op.dims and op.kind != "unknown" for op in device.ops)
        blocks = [parse_count(cells, "blocks") for cells in device.cells]
        if self.has_vector_cores:
            return identify_split_design(blocks)
        has_core_types = any("core" in cells for cells in device.cells)
        if has_vector_work and has_core_types:
            return identify_joint_design(blocks, self.widest)
        return None, []

    def list_notes(self) -> Iterator[str]:
        spans = [span for each in self.devices.values() for span in each.communication]
        if spans:
            yield f"Communication is kept apart from compute: {pluralise(len(spans), 'row')}."
        if self.is_sweep:
            yield "Its times are averages of calls in a loop, so they include the call."

    def list_warnings(self, device: _Device) -> Iterator[str]:
        if self.unread:
            faults = describe_faults(self.unread)
            yield f"Replayed without their tensors, which cannot be read: {faults}."
        steps = Counter(cells["step"] for cells in device.cells if "step" in cells)
        if len(steps) > 1:
            yield f"The trace has {len(steps)} steps, and all of them count."

    def _build_op(self, number: int, cells: Cells, time_ms: float, reuse: ReuseTracker) -> Op:
        op_type = msprof_ops.find_op_type(cells)
        name, key = f"{op_type}#{number}", (op_type, *map(cells.get, _SIGNATURE))
        try:
            if self.has_shapes and key not in self._ops:
                op = self._annotate(msprof_ops.op_of(name, op_type, cells), cells)
                read_bytes = traffic.count_read_bytes(op, is_kernel=True)
                self._ops[key] = op, read_bytes + traffic.count_written_bytes(op, is_kernel=True)
        except PlacesimError as error:
            self.unread.append((number, str(error)))
        op, moved_bytes = self._ops.get(key) or (
            msprof_ops.build_shapeless_op(op_type, self.has_shapes),
            0,
        )
        distances = {REUSE_BYTES: each} if (each := reuse.distances(op, moved_bytes)) else {}
        return replace(
            op,
            name=name,
            outputs=tuple(
                Tensor(f"{name}:out{at}", each.shape, each.dtype, layout=each.layout)
                for at, each in enumerate(op.outputs)
            ),
            attrs={**distances, **op.attrs},
            label=cells.get("name"),
            recorded=Recorded(backend=self._identify_unit(op, cells), measured_ms=time_ms),
        )

    def _annotate(self, op: Op, cells: Cells) -> Op:
        attrs: dict[str, Attribute] = dict(op.attrs)
        if blocks := parse_count(cells, "blocks"):
            attrs["blocks"] = blocks
        if op.dims and "hf32" in cells:
            attrs["hf32"] = cells["hf32"].upper() == "YES"
        if "dynamic" in cells.get("quant", ""):
            attrs["quantizes_input"] = True
        if self.is_sweep:
            weights = (op.kind == "matmul" and at == 1 for at in range(len(op.inputs)))
            attrs[REUSE_BYTES] = tuple(-1 if is_weight else 0 for is_weight in weights)
            attrs["in_a_loop"] = True
        return replace(op, attrs=attrs)

    def _identify_unit(self, op: Op, cells: Cells) -> str:
        """Return the unit that ran an op. The first 910 and the 310P call both units AI_CORE."""
        core = cells.get("core", "").upper().replace("_", "")
        if "CPU" in core:
            return "host" if "HOST" in core else "aicpu"
        is_cube = self.has_vector_cores and core in ("AICORE", "MIXAIC") and op.kind == "unknown"
        return "cube" if KINDS[op.kind].dims or is_cube else "vector"


def _read_records(table: ProfilerTable, key_of: dict[str, str]) -> Iterator[tuple[int, Cells]]:
    columns = [(at, key_of[name]) for at, name in enumerate(table.columns) if name in key_of]
    for key, times in Counter(key for _, key in columns).items():
        if times > 1:
            raise PlacesimError(f"the header has two columns for the {key.replace('_', ' ')}")
    needed = max(at for at, key in columns if key == "duration" or key in _TENSORS)
    records = []
    for number, row in table.rows:
        given = ((key, row[at]) for at, key in columns if at < len(row))
        cells = {key: cell for key, cell in given if cell not in ("", "N/A", "NULL", "nan")}
        records.append(
            (f"row {number}", cells | ({"cut_off": "yes"} if len(row) <= needed else {}))
        )
    normalise_numbers(records, table.delimiter, _DECIMAL, _WHOLE)
    return ((number, cells) for (number, _), (_, cells) in zip(table.rows, records, strict=True))
