"""The parts of Xcode's report on a MIL program that are read.

It is written by Swift's Codable: an enum is an object with its case as the one key, and a
dictionary whose keys are not strings is a list of keys and values in turn.
"""

import re
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import AliasPath, BeforeValidator, ConfigDict, Field, Json

from placesim.ir import Tensor
from placesim.strict_models import Record

_DEVICES = {"cpu": "cpu", "gpu": "gpu", "neuralEngine": "ane"}
_DTYPES = {"Float16": "fp16", "Float32": "fp32", "Double": "fp64", "Int32": "int32", "Int8": "int8"}
_FILE = re.compile(r"file:\S+|/(?:Users|private|var)/\S+")


def _make_field(*path: str, **options: Any) -> Any:
    return Field(validation_alias=AliasPath(*path), **options)


def _parse_device(data: Any) -> str:
    match data:
        case {"deviceType": dict(cases)} if len(cases) == 1 and cases.keys() <= _DEVICES.keys():
            return _DEVICES[next(iter(cases))]
    raise ValueError(f"must have a deviceType of {', '.join(_DEVICES)}")


def _collect_sentences(data: Any) -> Iterator[str]:
    pending = [data]
    while pending:
        match pending.pop():
            case str(text):
                yield _FILE.sub("(a file)", text)
            case dict(parts):
                pending.extend(reversed(parts.values()))
            case list(parts):
                pending.extend(reversed(parts))


def _parse_rejections(states: Any) -> dict[str, str]:
    """Return the text of each device's state, unless that is 'supported'.

    The cases of a state are not documented, so any text in one is taken.
    """
    if not isinstance(states, list) or len(states) % 2:
        raise ValueError("must list devices and their states in turn")
    texts = {
        _parse_device(device): "; ".join(_collect_sentences(state))
        for device, state in zip(states[::2], states[1::2], strict=True)
        if not (isinstance(state, dict) and "supported" in state)
    }
    return {device: text for device, text in texts.items() if text}


_Device = Annotated[str, BeforeValidator(_parse_device)]


class _Part(Record):
    model_config = ConfigDict(extra="ignore")


class _Usage(_Part):
    preferred: _Device
    supported: list[_Device] | None = None
    rejections: Annotated[dict[str, str], BeforeValidator(_parse_rejections)] = _make_field(
        "allSupportStates", default_factory=dict
    )


class _Variable(_Part):
    name: str


class Operation(_Part):
    """One statement. A constant has neither usage nor weight."""

    operator: str = _make_field("operatorName")
    outputs: list[_Variable] = Field(default_factory=list)
    usage: _Usage | None = _make_field("deviceUsage", default=None)
    weight: Annotated[float, Field(ge=0, le=1.0001)] | None = _make_field(
        "cost", "weight", default=None
    )


class _Function(_Part):
    operations: list[Operation] = _make_field("block", "operations")


class _Input(_Variable):
    shape: Json[list[int]] = Field(default_factory=list)
    dtype: str = _make_field("dataType", default="")


class _Metadata(_Part):
    inputs: list[_Input] = _make_field("inputSchema", default_factory=list)


class Report(_Part):
    """The whole of report.json."""

    machine: str = _make_field("deviceInfo", "modelName", default="an unnamed device")
    model_name: str = _make_field("modelMetadata", "fileName", default="")
    metadata: Json[list[_Metadata]] = _make_field(
        "modelMetadata", "rawMetadata", default_factory=list
    )
    compute_unit: int = _make_field("computeUnit", default=2, ge=0, le=3)
    available: list[_Device] = _make_field(
        "deviceResults", "availableComputeDevices", default_factory=list
    )
    samples: list[Annotated[float, Field(gt=0, lt=1e9)]] = _make_field(
        "deviceResults", "predict", "samples", default_factory=list
    )
    """The times of the predictions, in seconds."""
    functions: dict[str, _Function] = _make_field(
        "deviceResults", "modelStructure", "program", "_0", "functions", default_factory=dict
    )

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """The inputs that are arrays, at their default shapes."""
        return tuple(
            Tensor(each.name, tuple(each.shape), _DTYPES[each.dtype])
            for metadata in self.metadata[:1]
            for each in metadata.inputs
            if each.shape and each.dtype in _DTYPES
        )
