"""`*.mlcomputeplan.json`, as argmaxtools writes it from Core ML's MLComputePlan.

A plan lists ops in order, each with its device and its percentage of Core ML's static estimate.
It has no shapes and no edges, so it is read as a chain.
"""

import re
from functools import lru_cache, partial
from typing import Annotated, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from placesim.errors import PlacesimError
from placesim.formatting import list_names, pluralise
from placesim.frontends import skipped_rows
from placesim.frontends.mil.vocabulary import COMPRESSION_OF
from placesim.frontends.source import Source
from placesim.ir import Graph, Op, Recorded, Recording
from placesim.ir.operators import KIND_OF
from placesim.names import match_name
from placesim.strict_models import Record, validating

# position_[opset.]operator_parameter_parameter...
_KEY = re.compile(r"(\d{1,9})_(?:\w+\.)?(.+)", re.DOTALL)
_KNOWN_TYPES = {*KIND_OF, *COMPRESSION_OF, "const"}
_LONGEST_TYPE_WORDS = 5

_DEVICES = ("ane", "gpu", "cpu")
_device_of = lru_cache(partial(match_name, known=_DEVICES))
_Device = Annotated[
    Literal["ane", "gpu", "cpu"],
    BeforeValidator(lambda name: _device_of(name) if isinstance(name, str) else name),
]


class _Entry(Record):
    model_config = ConfigDict(extra="allow")

    dispatch: _Device
    supported: list[_Device] | None = None
    cost: Annotated[float, Field(ge=0, le=100.01)] | None = None


def recognises(source: Source) -> bool:
    """Return whether the text is JSON with a plan's entries."""
    entries = (source.json or {}).values()
    return any(isinstance(entry, dict) and "dispatch" in entry for entry in entries)


def read(source: Source) -> Graph:
    """Read the plan's ops as a chain."""
    ops: list[Op] = []
    weights: list[Op] = []
    unread: set[str] = set()
    for key, data in (source.json or {}).items():
        with validating(key):
            entry = _Entry.model_validate(data)
        unread.update(entry.model_extra or ())
        op = _build_op(key, entry)
        (weights if op.type in COMPRESSION_OF or op.type == "const" else ops).append(op)
    ops.sort(key=lambda op: op.position or 0)
    devices = {
        device
        for op in ops
        if op.recorded
        for device in (op.recorded.device, *(op.recorded.supported or ()))
    }
    if "gpu" not in devices:
        devices.add("ane")  # argmaxtools asks for the CPU and the ANE unless told otherwise
    shares = [op.recorded.share_pct for op in (*ops, *weights) if op.recorded]
    total_pct = sum(share or 0 for share in shares)
    return Graph(
        source.name,
        tuple(ops),
        structure="chain",
        recording=Recording(family="apple", devices=tuple(sorted({"cpu", *devices}))),
        uncounted=tuple(skipped_rows.report_missing_shares(total_pct)),
        warnings=tuple(_list_warnings(shares, weights, unread)),
        format="coreml-compute-plan",
    )


def _build_op(key: str, entry: _Entry) -> Op:
    match = _KEY.fullmatch(key)
    if not match:
        raise PlacesimError(f"{key}: a plan's key must look like '7_ios16.conv_weight_x'")
    # Operators and parameters both contain '_', so the longest known operator is the one.
    parts = match[2].split("_")
    starts = ("_".join(parts[:length]) for length in range(_LONGEST_TYPE_WORDS, 0, -1))
    op_type = next((start for start in starts if start in _KNOWN_TYPES), match[2])
    supported = None if entry.supported is None else tuple(dict.fromkeys(entry.supported))
    recorded = Recorded(backend=entry.dispatch, supported=supported, share_pct=entry.cost)
    kind = KIND_OF.get(op_type, "unknown")
    label = key[: match.start(2)] + op_type
    return Op(key, kind, op_type, label=label, position=int(match[1]), recorded=recorded)


def _list_warnings(shares: list[float | None], weights: list[Op], unread: set[str]) -> list[str]:
    total = sum(share for share in shares if share is not None)
    warnings = []
    if missing := shares.count(None):
        warnings.append(f"The plan gives no cost for {pluralise(missing, 'op')}.")
    if total > 101:
        warnings.append(f"The plan's costs add up to {total:.4g}%, and are rescaled to 100%.")
    if weights:
        warnings.append(
            f"{pluralise(len(weights), 'key')} of the plan stand for stored weights "
            f"({list_names(op.type for op in weights)}) and are not counted as ops."
        )
    if unread:
        warnings.append(f"These fields of the plan are not used: {list_names(sorted(unread))}.")
    return warnings
