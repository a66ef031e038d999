"""Tracy's ops_perf_results CSV: a row for each kernel that TT-NN ran on each device."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from math import isqrt, prod
from statistics import median

from placesim.errors import PlacesimError
from placesim.formatting import pluralise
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
from placesim.frontends.traces.tracy_ops import CORE, build_op, parse_count
from placesim.ir import (
    Graph,
    Op,
    Recorded,
    Recording,
)

Cells = Mapping[str, str]

_TIME = "DEVICE KERNEL DURATION NS"
_HEADER = re.compile(r"(?im)^(?=.*\bOP.CODE\b)(?=.*\bOP.TYPE\b).*$")
_WHOLE = re.compile(
    rf"{_TIME}|CORE COUNT|DEVICE (ID|FW (\w+ CYCLE|DURATION NS))"
    r"|(IN|OUT)PUT \d+ [WZYX]( PAD LOGICAL)?"
)
_FALLBACK_TYPES = ("python_fallback", "tt_dnn_cpu")
_HOST_TYPES = ("signpost", "custom_zone", *_FALLBACK_TYPES)
# Tracy lists every call to PyTorch, also those that only describe a tensor or lay it out.
_NO_ARITHMETIC = re.compile(
    r"\(torch\) (?:__(?:get|getitem|len)__|numel|size|dim|stride|data_ptr|storage_type|detach|to"
    r"|(?:is_)?contiguous|(?:un)?squeeze|view|reshape|permute|transpose|t|cat|split)"
)
_SETTINGS = ("ATTRIBUTES", "CORE COUNT")
# Where the cores' clocks are not in step, Tracy reports hours for a kernel.
_LONGEST_MS = 60_000
# Wormhole runs at 1 GHz and Blackhole at up to 1.35. A Blackhole that is slowed down is not told.
_CLOCKS_GHZ = {"wormhole": (0.97, 1.03), "blackhole": (1.1, 1.4)}
_MOST_PASSES = 16
_LEAST_PASS = 8
_KERNELS_AT_THE_LIMIT = 3
_MOST_CORES, _WORMHOLE_COLUMNS = 4096, 8
_LAST_WORKER = re.compile(rf"worker_grid': '{{\[(?:\(x=0[;,] ?y=0\)|0-0) - {CORE}")


def read(source: Source) -> Trace:
    """Read every timed kernel as a row, and one device's kernels as the run."""
    table = _parse_table(source.text)
    records = [(n, cells, cells.get("OP TYPE", "").lower()) for n, cells in _read_records(table)]
    kernels = [(number, cells) for number, cells, kind in records if kind not in _HOST_TYPES]
    others = Counter(kind for _, _, kind in records if kind in _HOST_TYPES)
    if not kernels:
        raise PlacesimError("no row is a kernel on the device, of OP TYPE tt_dnn_device")
    timed = [cells for _, cells in kernels]
    chip = _identify_architecture(timed)
    rows, bad, untimed = list[Row](), list[Fault](), list[Fault]()
    runs: dict[str, list[Op]] = defaultdict(list)
    devices = {
        n: cells["DEVICE ID"].removesuffix(".0") for n, cells in kernels if "DEVICE ID" in cells
    }
    for number, cells in kernels:
        try:
            if cells.get("OP TYPE", "tt_dnn_device").lower() != "tt_dnn_device":
                raise PlacesimError(f"its OP TYPE '{cells['OP TYPE']}' is not one of Tracy's")
            op, time_ms = build_op(number, cells), _parse_time_ms(cells)
        except PlacesimError as error:
            if number != table.cut_row:
                bad.append((number, str(error)))
            continue
        recorded = Recorded(backend="tensix", measured_ms=time_ms)
        runs[devices.get(number, "0")].append(replace(op, recorded=recorded))
        if number == table.cut_row:
            continue
        if time_ms is None:
            untimed.append((number, "it has no DEVICE KERNEL DURATION"))
        else:
            rows.append(Row(number, op.name, time_ms, op, chip=chip))
    if not runs:
        raise PlacesimError(describe_faults(bad or [(kernels[-1][0], CUT_OFF)]))
    notes = [f"No device time, so left out: {pluralise(n, f'{k} row')}." for k, n in others.items()]
    if lacking := [key for key in _SETTINGS if not any(key in cells for _, cells in kernels)]:
        notes.append(f"There is no {' or '.join(lacking)}, so TT-NN's defaults are taken.")
    notes += table.notes
    known = {number: device for number, device in devices.items() if device in runs}
    skipped = report_skipped(filter_by_device(bad, known, source.model))
    fallbacks = (
        (number, f"{cells.get('OP CODE', 'it')} ran on the host, and has no device time")
        for number, cells, kind in records
        if kind in _FALLBACK_TYPES and not _NO_ARITHMETIC.fullmatch(cells.get("OP CODE", ""))
    )
    on_host = report_skipped(fallbacks, "Delete each such row if it is no part of the model.")
    recording = Recording(family="tenstorrent", chip=chip, setup=_find_grid(timed, chip))
    run = replace(
        _build_run(source, runs, recording, notes),
        cut_off=table.cut_row is not None,
        uncounted=(*report_cut(table.cut_row), *skipped, *on_host),
    )
    return Trace(
        source.name,
        "tracy",
        tuple(rows),
        tuple(bad),
        tuple(untimed),
        tuple(notes),
        run,
        table.cut_row,
    )


def _parse_table(text: str) -> ProfilerTable:
    header = _HEADER.search(text)
    if not header:
        raise PlacesimError("no line is a header with the columns OP CODE and OP TYPE")
    return ProfilerTable(text, header)


def _read_records(table: ProfilerTable) -> Iterator[tuple[int, Cells]]:
    outputs = (at for at, key in enumerate(table.columns) if key.startswith("OUTPUT 0"))
    needed, records = (
        max([table.columns.index(_TIME) if _TIME in table.columns else 0, *outputs]),
        [],
    )
    if table.columns.count(_TIME) > 1:
        raise PlacesimError("the header has two columns for DEVICE KERNEL DURATION")
    for number, row in table.rows:
        given = zip(table.columns, row, strict=False)
        cells = {key: cell for key, cell in given if cell not in ("", "-", "nan")}
        records.append(
            (f"row {number}", cells | ({"CUT OFF": "yes"} if len(row) <= needed else {}))
        )
    normalise_numbers(records, table.delimiter, whole=list(filter(_WHOLE.fullmatch, table.columns)))
    return ((number, cells) for (number, _), (_, cells) in zip(table.rows, records, strict=True))


def _parse_time_ms(cells: Cells) -> float | None:
    if _TIME not in cells:
        return None
    if (time_ms := values.parse_time_ms(cells[_TIME], "ns")) > _LONGEST_MS:
        raise PlacesimError(
            f"its kernel took {time_ms / 1e3:,.0f} s, so the cores' clocks were not in step"
        )
    return time_ms


def _identify_architecture(kernels: Sequence[Cells]) -> str | None:
    """Return the chip's architecture as the file names it, or in an older file from its clock."""
    if named := next((cells["DEVICE ARCH"] for cells in kernels if "DEVICE ARCH" in cells), None):
        return named.lower().removesuffix("_b0")
    clocks = []
    for cells in kernels:
        try:
            start, end = (float(cells[f"DEVICE FW {edge} CYCLE"]) for edge in ("START", "END"))
            clocks.append((end - start) / float(cells["DEVICE FW DURATION NS"]))
        except (KeyError, ValueError, ZeroDivisionError):
            continue
    clock = median(clocks) if clocks else 0.0
    return next((name for name, (low, high) in _CLOCKS_GHZ.items() if low < clock < high), None)


def _find_grid(kernels: Sequence[Cells], chip: str | None) -> dict[str, int]:
    """Return the grid of cores that the run had, or nothing if the file does not show it."""
    texts = {cells.get("ATTRIBUTES", "") for cells in kernels}
    grids = {(int(x) + 1, int(y) + 1) for text in texts for x, y in _LAST_WORKER.findall(text)}
    used = {(parse_count(cells, "CORE COUNT"), cells.get("OP CODE")) for cells in kernels}
    most = max(count for count, _ in used)
    # Different kernels that stop at one count have run out of cores.
    is_limit = sum(count == most for count, _ in used) >= _KERNELS_AT_THE_LIMIT
    cores = max(parse_count(cells, "AVAILABLE WORKER CORE COUNT") for cells in kernels)
    cores = cores or max([most * is_limit, *(x * y for x, y in grids if x * y >= most)])
    if not 0 < cores <= _MOST_CORES:
        return {}
    rows = max(each for each in range(1, isqrt(cores) + 1) if cores % each == 0)
    is_tall = chip == "wormhole" and cores // rows > _WORMHOLE_COLUMNS
    squarest = (rows, cores // rows) if is_tall else (cores // rows, rows)
    x, y = max((each for each in grids if prod(each) == cores), default=squarest)
    return {"grid_x": x, "grid_y": y}


def _build_run(
    source: Source, runs: Mapping[str, list[Op]], recording: Recording, notes: Sequence[str]
) -> Graph:
    device, device_notes = choose_device(runs, source.model)
    notes = [
        "This trace lists kernels as they ran, with no edges between them.",
        *notes,
        *device_notes,
    ]
    warnings = []
    if (passes := _count_passes(runs[device])) > 1:
        repeats = f"The same kernels come {passes} times over, and all of them count."
        warnings.append(f"{repeats} If these are passes of one model, divide by {passes}.")
    return Graph(
        source.name,
        tuple(runs[device]),
        structure="bag",
        needs_conversion=True,
        recording=recording,
        notes=tuple(notes),
        warnings=tuple(warnings),
        format="tracy",
    )


def _count_passes(ops: Sequence[Op]) -> int:
    calls = [(op.type, [(each.shape, each.dtype, each.layout) for each in op.inputs]) for op in ops]
    counts = range(min(_MOST_PASSES, len(calls) // _LEAST_PASS), 1, -1)
    return next((n for n in counts if calls == calls[: len(calls) // n] * n), 1)
