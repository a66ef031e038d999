"""Kernel configs as a bag of ops, at a size that is stated."""

import re
from collections.abc import Iterator, Mapping, Sequence
from math import isqrt

from placesim.errors import PlacesimError, unknown_name
from placesim.formatting import format_shape
from placesim.frontends import gaps
from placesim.frontends.cann import layouts, names
from placesim.ir import (
    AttentionDims,
    ConvDims,
    Dims,
    Graph,
    MatmulDims,
    Op,
    Recorded,
    Recording,
    Tensor,
    Uncounted,
)
from placesim.ir.kernel_catalog import Catalog, OpBinaries, Slot
from placesim.ir.operators import KIND_OF
from placesim.ir.sizes import offer

FORMAT = "cann-kernel-config"

_ELEMENTS = 2**20
_LIST_LENGTH = 2
_PER_COLUMN = re.compile(r"scale|zero_point|offset|bias|gamma|beta|mean|variance|rstd")
_SETTING = re.compile(r"shape|ax[ie]s|perm|size|multiples|padding|begin|^end|stride|^k$|^dims?$")


def graph_of(
    name: str,
    catalog: Catalog,
    dims: Mapping[str, int],
    model: str | None,
    unread: Sequence[tuple[str, str]] = (),
) -> Graph:
    """Return a bag with an op for each binary, at the size that `dims` states or a stand-in.

    `model` picks an op, a chip, or both as 'ascend950/Quantize'. `unread` has the path of each
    config that could not be read, and the cause.
    """
    offer(dims, ["elements"])
    if strangers := dims.keys() - {"elements"}:
        raise PlacesimError(f"--dim: {unknown_name('dimension', min(strangers), ['elements'])}")
    if model is not None:
        catalog = _picked(catalog, model)
    elements = dims.get("elements", _ELEMENTS)
    side = isqrt(elements)
    shape = (elements // side, side) if elements % side == 0 else (1, elements)
    ops: list[Op] = []
    for config in catalog:
        ops += _ops(config, shape, len(ops))
    note = (
        "A kernel config lists compiled kernels and has no sizes. Each kernel is one op here, on "
        f"tensors of {format_shape(shape)}, with one value a column for scales and biases. "
        f"--dim elements=N changes the {elements:,} elements."
    )
    uncounted = list(gaps.report_skipped(unread, "Correct or remove each such file."))
    if "elements" not in dims:
        message = f"A kernel config has no sizes, so {elements:,} elements stand in for them."
        fix = "Give the size of the tensors with --dim elements=N."
        uncounted.append(Uncounted(code="stand_in_size", message=message, fix=fix))
    return Graph(
        name,
        tuple(ops),
        structure="bag",
        needs_conversion=True,
        recording=Recording(family="ascend"),
        notes=(note,),
        uncounted=tuple(uncounted),
        # With --kernels, only the catalog and these warnings reach the model's result.
        warnings=tuple(f"Skipped {path}: {cause.rstrip('.')}." for path, cause in unread),
        format=FORMAT,
        catalog=catalog,
    )


def _picked(catalog: Catalog, model: str) -> Catalog:
    def titles(config: OpBinaries) -> list[str]:
        own = [config.soc, f"{config.soc}/{config.op_type}"] if config.soc else []
        return [config.op_type, *own]

    found = tuple(each for each in catalog if model.lower() in map(str.lower, titles(each)))
    if not found:
        known = sorted({title for each in catalog for title in titles(each)[:2]})
        raise PlacesimError(f"--model: {unknown_name('op or chip', model, known)}")
    return found


def _ops(config: OpBinaries, shape: tuple[int, int], before: int) -> Iterator[Op]:
    operator = names.meaning(config.op_type).operator
    kind = KIND_OF.get(operator or "", "unknown")
    dims = _dims(kind, *shape)
    if kind == "recurrent":
        operator, kind = None, "unknown"
    for number, variant in enumerate(config.variants, before + 1):
        name = f"{config.op_type}#{number}"
        inputs, outputs = (
            tuple(_tensors(f"{name}:{side}", slots, shape, dims))
            for side, slots in (("in", variant.inputs), ("out", variant.outputs))
        )
        yield Op(
            name,
            kind,
            config.op_type,
            inputs,
            outputs or (() if inputs else (Tensor(f"{name}:out", (0,), "uint8"),)),
            dims=dims,
            label=variant.binary,
            recorded=Recorded(backend="cube" if dims else "vector"),
            same_as=operator,
        )


def _dims(kind: str, rows: int, columns: int) -> Dims | None:
    """Return stand-in dimensions, in which a conv is 1 x 1 and an attention has one head."""
    if kind == "matmul":
        return MatmulDims(batch=1, m=rows, k=columns, n=columns)
    if kind == "attention":
        return AttentionDims(batch=1, queries=rows, keys=rows, key_size=columns, value_size=columns)
    if not kind.startswith("conv"):
        return None
    return ConvDims(
        batch=1,
        in_channels=columns,
        out_channels=columns,
        in_size=(rows,),
        out_size=(rows,),
        kernel=(1,),
    )


def _tensors(
    prefix: str, slots: Sequence[Slot | None], shape: tuple[int, int], dims: Dims | None
) -> Iterator[Tensor]:
    for at, slot in enumerate(slots):
        if slot is None:
            continue
        own: tuple[int, ...] = shape
        if slot.shape is not None and min(slot.shape, default=0) >= 0:
            own = slot.shape
        elif at and _PER_COLUMN.search(slot.name):
            own = shape[1:]
        elif slot.dtype in ("int32", "int64") and _SETTING.search(slot.name):
            own = (1,)
        elif (at, prefix[-2:]) == (1, "in") and isinstance(dims, MatmulDims | ConvDims):
            own = (shape[1], shape[1])
        name = slot.format if slot.format == layouts.NZ else layouts.ND
        layout = layouts.layout_of(name, len(own), layouts.usual_c0(slot.dtype))
        for copy in range(_LIST_LENGTH if slot.is_list else 1):
            yield Tensor(f"{prefix}{at}.{copy}", own, slot.dtype, layout=layout)
