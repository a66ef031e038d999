"""ONNX Runtime's profiles: the JSON that `SessionOptions.enable_profiling` writes."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from placesim import words
from placesim.errors import PlacesimError
from placesim.formats.source import Source
from placesim.formats.traces import Fault, Row, Trace, ops, values

_SUFFIX = "_kernel_time"
_CONTAINERS = ("If", "Loop", "Scan")


def read(source: Source) -> Trace:
    """The trace in a file."""
    records = source.records or []
    events = records[0].get("traceEvents") if len(records) == 1 else None
    return trace_of(source.name, events if isinstance(events, list) else records)


def trace_of(name: str, events: Iterable[Any]) -> Trace:
    """Each node's least time. Its row is the event that took that time."""
    runs: dict[str, list[tuple[float, int, Mapping[str, Any]]]] = {}
    bad: list[Fault] = []
    for number, event in enumerate(events, 1):
        match event:
            case {"cat": "Node", "name": str(label), "args": dict(args)} if label.endswith(_SUFFIX):
                shapes = (args.get(key) for key in ("input_type_shape", "output_type_shape"))
                key = repr((label, args.get("node_index"), *shapes))
                try:
                    is_zero = event.get("dur") == 0
                    time_ms = 0.0 if is_zero else values.time_ms(str(event.get("dur", "")), "us")
                    runs.setdefault(key, []).append((time_ms, number, event))
                except PlacesimError as error:
                    bad.append((number, str(error)))
    if not runs and not bad:
        raise PlacesimError("this profile times no node. Run the model before end_profiling()")
    rows, unusable, names = [], [], Counter[str]()
    for timings in runs.values():
        time_ms, number, event = min(timings, key=lambda each: (not each[0], *each[:2]))
        label = event["name"].removesuffix(_SUFFIX)
        names[label] += 1
        try:
            unique = label if names[label] == 1 else f"{label}#{number}"
            rows.append(replace(_row(number, unique, time_ms, event["args"]), name=label))
        except PlacesimError as error:
            unusable.append((number, f"{label}: {error}"))
    most = max(map(len, runs.values()), default=0)
    note = f"Each node's time is its least in {words.count(most, 'run')}."
    note += " A first run is slow, so profile several." * (most == 1)
    return Trace(name, "onnxruntime-profile", tuple(rows), tuple(bad), tuple(unusable), (note,))


def _row(number: int, name: str, time_ms: float, args: Mapping[str, Any]) -> Row:
    op_type = str(args.get("op_name", ""))
    if op_type in _CONTAINERS:
        raise PlacesimError("its time is that of the nodes inside it")
    if not time_ms:
        raise PlacesimError("it took less than the microsecond that the profiler can resolve")
    inputs, outputs = (_tensors(args.get(f"{end}_type_shape")) for end in ("input", "output"))
    provider = str(args.get("provider", "CPU")).removesuffix("ExecutionProvider").lower()
    return Row(
        number, name, time_ms, ops.as_profiled(name, op_type, inputs, outputs), chip=provider
    )


def _tensors(listed: Any) -> list[ops.Typed]:
    if not isinstance(listed, list) or not all(isinstance(each, dict) for each in listed):
        raise PlacesimError("it has no shapes. A newer ONNX Runtime records them")
    found = []
    for dtype, shape in (pair for each in listed for pair in each.items()):
        if not isinstance(shape, list) or any(type(size) is not int for size in shape):
            raise PlacesimError("a shape is not a list of whole numbers")
        found.append((tuple(shape), values.dtype(dtype)))
    return found
