"""A row of CANN's profiler as an op."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from math import prod

from placesim.errors import PlacesimError
from placesim.frontends.cann import layouts, names
from placesim.frontends.traces import msprof_dims
from placesim.frontends.traces.msprof_dims import InferredDims, ListedTensor
from placesim.ir import Attribute, Layout, Op, Tensor
from placesim.ir.kinds import KINDS
from placesim.ir.operators import KIND_OF

Cells = Mapping[str, str]

_SHAPE = re.compile(r"(?:-?\d{1,18}(?:,-?\d{1,18})*)?", re.ASCII)
_WHOLE = re.compile(r"([0-9]{1,12})(?:[.,]0*)?")
_ABSENT = ("", "DT_UNDEFINED", "UNDEFINED", "NULL", "N/A", "RESERVED")
_NOTHING = Tensor("", (0,), "uint8", layout=Layout(format=layouts.ND))
_CONV_ROLES = {"conv_backward": "input", "conv_transpose": "input"}


def type_of(cells: Cells) -> str:
    """Return a row's op type. Level 0 leaves it out, but a kernel's name mostly ends with it."""
    if cells.get("type", "0") != "0":
        return cells["type"]
    parts = re.split(r"[_/-]", cells.get("name", ""))[::-1]
    spellings = (each for part in parts for each in (part, part.rstrip("0123456789")))
    known = (each for each in spellings if each and names.meaning(each).operator)
    return next(known, cells.get("name", "MatMul"))


def shapeless_op(op_type: str, among_others: bool) -> Op:
    """Build an op without shapes. Among ops that have them, it gets an empty tensor."""
    operator = names.meaning(op_type).operator
    kind = KIND_OF.get(operator or "", "unknown")
    if not among_others:
        return Op("", kind, op_type, same_as=operator)
    if KINDS[kind].dims:
        operator, kind = None, "unknown"
    return Op("", kind, op_type, (), (_NOTHING,), same_as=operator)


def op_of(name: str, op_type: str, cells: Cells) -> Op:
    """Build a row's op, with logical shapes. A matmul or conv that fits no rule is unknown."""
    inputs, outputs = (list(_listed(cells, side)) for side in ("input", "output"))
    operator, variant, fused = names.meaning(op_type)
    attrs: dict[str, Attribute] = {"variant": variant} if variant else {}
    attrs |= {"fused": fused} if fused else {}
    if variant == "clear":
        inputs, outputs = [], inputs
    if operator == "pool_backward":  # Its mask of maxima is listed far larger than it is.
        inputs = inputs[:2]
    if variant == "optimizer" and not outputs:  # It updates all that it reads but the gradient.
        outputs = [each for each in inputs if each.shape == inputs[0].shape][:-1]
    if not (inputs or outputs):
        return replace(shapeless_op(op_type, among_others=True), attrs=attrs)
    dims, kind = None, KIND_OF.get(operator or "", "unknown")
    if operator and KINDS[kind].dims:
        try:
            dims, more = _dims(operator, variant, inputs, outputs, cells)
            attrs |= more
        except PlacesimError:
            operator, kind = None, "unknown"
    if operator == "conv_transpose":
        operator = kind = "conv_backward"
    given, made = (
        tuple(
            Tensor(f"{name}:{side}{at}", each.shape, each.dtype, layout=each.layout)
            for at, each in enumerate(listed)
        )
        for side, listed in (("in", inputs), ("out", outputs))
    )
    return Op(name, kind, op_type, given, made, attrs=attrs, dims=dims, same_as=operator)


def _dims(
    operator: str,
    variant: str | None,
    inputs: Sequence[ListedTensor],
    outputs: Sequence[ListedTensor],
    cells: Cells,
) -> InferredDims:
    if KIND_OF[operator] == "attention":
        sizes = {key: parse_count(cells, key) for key in ("batch", "keys")}
        return msprof_dims._attention_dims(inputs, outputs, {k: n for k, n in sizes.items() if n})
    if KIND_OF[operator] == "matmul":
        return msprof_dims._matmul_dims(inputs, outputs)
    return msprof_dims._conv_dims(variant or _CONV_ROLES.get(operator, "output"), inputs, outputs)


def parse_count(cells: Cells, key: str) -> int:
    """Return a cell's whole number, or 0 if it holds none."""
    whole = _WHOLE.fullmatch(cells.get(key, ""))
    return int(whole[1]) if whole else 0


def _listed(cells: Cells, side: str) -> Iterator[ListedTensor]:
    shapes, dtypes, formats = (
        cells.get(f"{side}_{what}", "").strip('"').split(";")
        for what in ("shapes", "dtypes", "formats")
    )
    for text, dtype, given in zip_longest(shapes, dtypes, formats, fillvalue=""):
        text = text.replace(" ", "")
        if not _SHAPE.fullmatch(text):
            raise PlacesimError(f"its {side} shape '{text}' is not of the form 32,1024")
        # A kernel that is launched from outside CANN may leave any number as a dtype.
        if dtype.strip().upper() in _ABSENT or dtype.isdigit():
            if text.strip("0,") and not dtype:
                raise PlacesimError(f"its {side} of shape {text} has no data type")
            continue
        shape, name = tuple(map(int, text.split(","))) if text else (), layouts.format_name(given)
        if min(shape, default=0) < 0:
            raise PlacesimError(f"its {side} shape {text} was not known when it was profiled")
        logical, layout = layouts.logical(shape, name)
        yield ListedTensor(logical, names.dtype_of(dtype), layout, name)


class ReuseTracker:
    """A guess at how long ago each input was last touched, as the bytes moved since.

    A trace has no edges. An input is taken for the latest tensor of its size and dtype that a
    kernel wrote, if no kernel has taken that one since.
    """

    def __init__(self) -> None:
        self.moved_bytes = 0
        self.written: dict[tuple[int, str], int] = {}

    def distances(self, op: Op, moved_bytes: int) -> tuple[int, ...]:
        """Record an op, and return each input's reuse distance in bytes, or -1 if none wrote it."""
        found = [self.written.get((prod(each.shape), each.dtype)) for each in op.inputs]
        distances = tuple(-1 if at is None else self.moved_bytes - at for at in found)
        for tensor in op.outputs:
            self.written[tensor.elements, tensor.dtype] = self.moved_bytes
        self.moved_bytes += moved_bytes
        return distances
