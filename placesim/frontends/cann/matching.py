"""The exact look-up by which aclnn finds the binary for a call, and the nearest one on a miss."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from placesim.errors import PlacesimError, unknown_name
from placesim.frontends.cann import layouts, names
from placesim.ir.dtypes import DTYPES
from placesim.ir.kernel_catalog import OpBinaries, Slot, Variant, slot_text
from placesim.names import by_name

_WIDER = by_name(
    {
        "bool uint8": ("uint8", "int16", "int32", "int64", "fp16", "fp32"),
        "int8": ("int16", "int32", "int64", "fp16", "fp32"),
        "int16 uint16": ("int32", "int64", "fp32"),
        "int32 uint32": ("int64",),
        "fp16 bf16": ("fp32",),
    }
)
_TENSOR = re.compile(r"(\w+)(?::(\w+))?(?:\[([0-9]{1,18}(?:[x, ]+[0-9]{1,18})*)?\])?")
_ITEM = re.compile(r"\w+=(?:\[[^]]*\]|[^\s,]+)|[^\s,\[]+(?:\[[^]]*\])?|\[")
_EXAMPLE = "such as 'float16, float32, int8 -> int8'"


class TensorPattern(NamedTuple):
    """A tensor of a signature. A field that is None matches anything."""

    dtype: str | None = None
    format: str | None = None
    shape: tuple[int, ...] | None = None


class Signature(NamedTuple):
    """A call's tensors and attributes.

    An input that is None or left out is absent, while such an output matches anything.
    """

    inputs: tuple[TensorPattern | None, ...]
    outputs: tuple[TensorPattern | None, ...] = ()
    attrs: Mapping[str, Any] = {}


class Difference(NamedTuple):
    """One way in which a call differs from what a binary takes."""

    place: str
    given: str
    wanted: str
    input_at: int | None = None
    """The input's position, if a lossless cast of it would remove the difference."""
    slot_at: int | None = None
    """The position of the binary's input that it is about, if it is about one."""

    def __str__(self) -> str:
        return f"{self.place} is {self.given}, and the kernel takes {self.wanted}"


class LookupResult(NamedTuple):
    """The binaries that serve a call, the nearest binary, and how the call differs from that."""

    served_by: tuple[Variant, ...]
    nearest: Variant
    differences: tuple[Difference, ...]


def parse(text: str) -> Signature:
    """Parse a signature, such as 'float16, float16:NZ, none -> float16 transpose_x1=true'."""
    sides = re.split(r"->|\u2192|\bto\b", re.sub(r"[()]", " ", text))
    items = [_ITEM.findall(side) for side in sides]
    attrs = dict(_parse_attribute(item) for side in items for item in side if "=" in item)
    tensors = [tuple(_parse_tensor(item) for item in side if "=" not in item) for side in items]
    if len(sides) > 2 or not any(tensors):
        raise PlacesimError(f"write the inputs' dtypes and then the outputs', {_EXAMPLE}")
    return Signature(tensors[0], tensors[1] if len(tensors) > 1 else (), attrs)


def look_up(config: OpBinaries, call: Signature) -> LookupResult:
    """Look a call up among an op's binaries.

    The nearest is one that lossless casts reach, and then the narrowest.
    """
    known = {name for variant in config.variants for name in variant.attrs}
    if strangers := call.attrs.keys() - known:
        raise unknown_name(f"attribute of {config.op_type}", min(strangers), sorted(known))
    listed = {
        (side, at, name)
        for variant in config.variants
        for side, slots in (("input", variant.inputs), ("output", variant.outputs))
        for at, slot in enumerate(slots)
        for _, name in _list_keys(slot)
    }
    tried = [(tuple(_find_differences(each, call, listed)), each) for each in config.variants]

    def measure_distance(pair: tuple[tuple[Difference, ...], Variant]) -> tuple[int, ...]:
        found, slots = pair[0], [slot for slot in pair[1].inputs if slot]
        casts = [DTYPES[each.wanted].bits for each in found if each.input_at is not None]
        private = sum(slot.format not in layouts.PLAIN for slot in slots)
        return len(found) - len(casts), len(casts), sum(casts), private, len(slots)

    tried.sort(key=measure_distance)
    return LookupResult(tuple(each for found, each in tried if not found), tried[0][1], tried[0][0])


def wider_dtypes(dtype: str) -> tuple[str, ...]:
    """Return the dtypes that hold every value of `dtype`, the smallest first."""
    return _WIDER.get(dtype, ())


def signature_text(variant: Variant) -> str:
    """Return a binary's signature in the form that `parse` takes."""
    sides = (variant.inputs, variant.outputs)
    return " -> ".join(", ".join(map(slot_text, side)) for side in sides)


def _parse_attribute(item: str) -> tuple[str, Any]:
    name, _, value = item.partition("=")
    try:
        return name, json.loads(value.lower() if value.lower() in ("true", "false") else value)
    except (ValueError, RecursionError):
        return name, value


def _parse_tensor(item: str) -> TensorPattern | None:
    if item.lower() in ("none", "null", "-"):
        return None
    if not (found := _TENSOR.fullmatch(item)):
        raise PlacesimError(f"'{item}' is no tensor. Write dtypes, {_EXAMPLE}")
    shape = tuple(map(int, re.findall(r"[0-9]+", found[3] or ""))) if "[" in item else None
    return TensorPattern(
        names.dtype_of(found[1]), found[2] and layouts.format_name(found[2]), shape
    )


def _list_keys(slot: Slot | None) -> Sequence[tuple[str, str]]:
    return slot.queries or ((slot.dtype, slot.format),) if slot else ()


def _find_differences(
    variant: Variant, call: Signature, listed: set[tuple[str, int, str]]
) -> Iterator[Difference]:
    sides = (("input", variant.inputs, call.inputs), ("output", variant.outputs, call.outputs))
    for side, slots, tensors in sides:
        for at, (slot, given) in enumerate(zip_longest(slots, _collapse_lists(slots, tensors))):
            place = f"{side} {slot.name if slot else at}"
            slot_at = at if side == "input" else None
            if given is None:
                if side == "input" and slot and not slot.is_optional:
                    yield Difference(place, "absent", slot.dtype, None, at)
            elif slot:
                has_own = (side, at, given.format) in listed
                for each in _find_mismatches(slot, given, has_own):
                    is_wider = side == "input" and each[1] in wider_dtypes(each[0])
                    yield Difference(place, *each, at if is_wider else None, slot_at)
            elif given.dtype:
                yield Difference(place, given.dtype, "none")
    for name, value in call.attrs.items():
        if (allowed := variant.attrs.get(name)) and value not in allowed:
            yield Difference(name, json.dumps(value), " or ".join(map(json.dumps, allowed)))


def _collapse_lists(
    slots: Sequence[Slot | None], tensors: Sequence[TensorPattern | None]
) -> list[TensorPattern | None]:
    """Return the tensors with one for each list slot, which may be given once for each member."""
    left = list(tensors)
    for at, slot in enumerate(slots):
        while slot and slot.is_list and len(left) > len(slots) and left[at] == left[at + 1]:
            del left[at + 1]
    return left


def _find_mismatches(slot: Slot, given: TensorPattern, has_own: bool) -> Iterator[tuple[str, str]]:
    """Yield what a tensor has and a slot wants, where they differ.

    A format that no binary lists is taken for ND.
    """

    def takes(dtype: str) -> bool:
        if given.dtype is None or not slot.by_width:
            return given.dtype in (None, dtype)
        return DTYPES[given.dtype].bits == DTYPES[dtype].bits

    def holds(name: str) -> bool:
        is_loose = slot.format_mode == "agnostic" or (slot.format_mode, name) == ("default", "ND")
        return given.format in (None, name) or (is_loose and not has_own)

    typed = [name for dtype, name in _list_keys(slot) if takes(dtype)]
    if not typed:
        yield str(given.dtype), _list_keys(slot)[0][0]
    if not any(map(holds, typed or [name for _, name in _list_keys(slot)])):
        yield str(given.format), slot.format
    if given.shape is not None and slot.shape is not None:
        pairs = zip_longest(slot.shape, given.shape)
        if any(size is None or wanted not in (-1, size) for wanted, size in pairs):
            yield str(list(given.shape)), str(list(slot.shape))
