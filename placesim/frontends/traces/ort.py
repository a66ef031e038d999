"""ONNX Runtime's profiles: the JSON that `SessionOptions.enable_profiling` writes."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from placesim.errors import PlacesimError
from placesim.formatting import pluralise
from placesim.frontends.source import Source
from placesim.frontends.traces import Fault, Row, Trace, ops, values
from placesim.ir import Op
from placesim.ir.uncounted import Uncounted

_SUFFIX = "_kernel_time"
_LOOPS = ("Loop", "Scan")
_CONTAINERS = ("If", *_LOOPS)

_Timing = tuple[float, int, Mapping[str, Any]]
"""A time in milliseconds, the number of its event, and the event."""


def read(source: Source) -> Trace:
    """Read a profile of ONNX Runtime as a trace."""
    records = source.records or []
    events = records[0].get("traceEvents") if len(records) == 1 else None
    trace = trace_of(source.name, events if isinstance(events, list) else records)
    return replace(trace, cut_row=len(records) + 1) if source.is_last_record_cut else trace


def trace_of(name: str, events: Iterable[Any]) -> Trace:
    """Return a trace of each node's least time. A row's number is the event that took that time."""
    runs, bad = _group_by_node(events)
    if not runs and not bad:
        raise PlacesimError("this profile times no node. Run the model before end_profiling()")
    rows, unusable, names = [], [], Counter[str]()
    untimed, loops = list[Op](), list[Uncounted]()
    for timings in runs.values():
        time_ms, number, event = min(timings, key=lambda each: (not each[0], *each[:2]))
        label = event["name"].removesuffix(_SUFFIX)
        names[label] += 1
        args = event["args"]
        if args.get("op_name") in _LOOPS:
            loops.append(_report_loop(number, label))
        if args.get("op_name") in _CONTAINERS:  # Its time is that of the nodes inside it.
            continue
        try:
            op = _build_op(label if names[label] == 1 else f"{label}#{number}", args)
        except PlacesimError as error:
            unusable.append((number, f"{label}: {error}"))
            continue
        provider = str(args.get("provider", "CPU")).removesuffix("ExecutionProvider").lower()
        if time_ms:
            rows.append(Row(number, label, time_ms, op, chip=provider))
        else:
            untimed.append(op)
    most = max(map(len, runs.values()), default=0)
    notes = [f"Each node's time is its least in {pluralise(most, 'run')}."]
    if most == 1:
        notes[0] += " A first run is slow, so profile several."
    if untimed:
        notes.append(f"Under the profiler's resolution of 1 us: {pluralise(len(untimed), 'node')}.")
    return Trace(
        name,
        "onnxruntime-profile",
        tuple(rows),
        tuple(bad),
        tuple(unusable),
        tuple(notes),
        untimed=tuple(untimed),
        loops=tuple(loops),
    )


def _group_by_node(events: Iterable[Any]) -> tuple[dict[str, list[_Timing]], list[Fault]]:
    runs: dict[str, list[_Timing]] = {}
    bad: list[Fault] = []
    for number, event in enumerate(events, 1):
        match event:
            case {"cat": "Node", "name": str(label), "args": dict(args)} if label.endswith(_SUFFIX):
                shapes = (args.get(key) for key in ("input_type_shape", "output_type_shape"))
                key = repr((label, args.get("node_index"), *shapes))
                try:
                    is_zero = event.get("dur") == 0
                    time_ms = (
                        0.0 if is_zero else values.parse_time_ms(str(event.get("dur", "")), "us")
                    )
                    runs.setdefault(key, []).append((time_ms, number, event))
                except PlacesimError as error:
                    bad.append((number, str(error)))
    return runs, bad


def _report_loop(number: int, label: str) -> Uncounted:
    return Uncounted(
        code="control_flow",
        message=f"The body of the loop '{label}' in row {number} is counted for one iteration.",
        fix="Export the model with the loop unrolled, and profile that.",
    )


def _build_op(name: str, args: Mapping[str, Any]) -> Op:
    inputs, outputs = (_parse_tensors(args.get(f"{end}_type_shape")) for end in ("input", "output"))
    return ops.as_profiled(name, str(args.get("op_name", "")), inputs, outputs)


def _parse_tensors(listed: Any) -> list[ops.Typed]:
    if not isinstance(listed, list) or not all(isinstance(each, dict) for each in listed):
        raise PlacesimError("it has no shapes. A newer ONNX Runtime records them")
    found = []
    for dtype, shape in (pair for each in listed for pair in each.items()):
        if not isinstance(shape, list) or any(type(size) is not int for size in shape):
            raise PlacesimError("a shape is not a list of whole numbers")
        found.append((tuple(shape), values.parse_dtype(dtype)))
    return found
