"""What coremltools.optimize makes of a model's weights: palettes, integers and sparse masks.

The sizes and the weights that are skipped follow optimize/coreml/_quantization_passes.py.
"""

from collections import Counter
from collections.abc import Container
from dataclasses import replace
from typing import NamedTuple

from placesim.integers import ceil_div
from placesim.ir import Compression, ConvDims, Graph, MatmulDims, Tensor
from placesim.ir.diagnostics import note
from placesim.ir.dtypes import is_float
from placesim.ir.rewriting import add_diagnostics, map_tensors
from placesim.lowering.runtime_options import WEIGHTED
from placesim.passes import precision
from placesim.passes.precision import BITS, MOST_UNCOMPRESSED, SCALE_BYTES, WeightType
from placesim.targets.apple.compression import find_zero_fraction

_DENSE = Compression(schemes=(), stored_bytes=0)


class StoredAs(NamedTuple):
    """How a weight is stored, in the terms of the settings."""

    name: str
    """A key of `BITS`, such as 'fp16', 'int8' or 'palette4'."""
    is_grouped: bool = False
    """Whether it has several palettes, or several scales to an output channel."""
    zero_fraction: float = 0.0


def find_main_form(graph: Graph) -> StoredAs | None:
    """Return how most of the convs' and matmuls' weights are stored, if any can be compressed."""
    elements = Counter[StoredAs]()
    for op, count in zip(graph.ops, graph.counts, strict=True):
        weight = precision.weight_of(op, graph.is_op_table)
        if weight and weight.elements > MOST_UNCOMPRESSED:
            form = weight.compression or _DENSE
            is_grouped = form.palettes > 1 or "blockwise" in form.schemes
            name = precision.name_type(weight).removeprefix("u")
            stored = StoredAs(name, is_grouped, round(find_zero_fraction(weight), 2))
            elements[stored] += weight.elements * count
    return max(elements, key=elements.__getitem__, default=None)


def compress_weights(
    graph: Graph,
    wanted: WeightType,
    among: Container[str] | None = None,
    every_layer: bool = False,
) -> Graph:
    """Palettise or quantise the weights of all ops, or of some. Pruned ones stay pruned.

    With `every_layer`, no conv or matmul is left out for gaining too little, as in LinearQuantizer.
    """
    channels, undivided = _count_channels(graph), set[str]()

    def compress(weight: Tensor) -> Tensor:
        is_coded = weight.dtype in precision.QUANTISED
        is_done = is_coded and wanted == ("int8", None) and precision.count_bits(weight) == 8
        may_skip = not (every_layer and weight.name in channels)
        if is_done or (may_skip and weight.elements <= MOST_UNCOMPRESSED):
            return precision.narrow_float(weight)
        outputs, inputs = channels.get(weight.name, weight.shape[:2])
        if not (form := choose_form(weight, wanted, outputs, inputs)):
            undivided.add(weight.name)
            return precision.narrow_float(weight)
        if may_skip and form.stored_bytes >= 2 * weight.elements:
            return precision.narrow_float(weight)
        dense = replace(weight, dtype="fp16" if is_coded else weight.dtype, compression=form)
        return _prune(_quantise_tables(dense) if is_coded else dense, find_zero_fraction(weight))

    graph = precision.with_weights(graph, compress, *WEIGHTED, among=among)
    reads = zip(graph.ops, graph.counts, strict=True) if undivided else ()
    if count := sum(n for op, n in reads if any(each.name in undivided for each in op.inputs)):
        is_palette = wanted.name.startswith("palette")
        args = {"count": count, "group": wanted.group, "is_palette": is_palette}
        return add_diagnostics(graph, note("apple.undivided_weights", (), **args))
    return graph


def quantise_palettes(graph: Graph) -> Graph:
    """Hold the entries of every palette in int8, as 8-bit arithmetic needs them."""
    return map_tensors(graph, lambda each, _: _quantise_tables(each))


def prune_weights(graph: Graph, zero_fraction: float, among: Container[str] | None = None) -> Graph:
    """Store the weights of all ops, or of some, as a mask and the values that are not zero."""
    return precision.with_weights(
        graph, lambda weight: _prune(weight, zero_fraction), *WEIGHTED, among=among
    )


def _count_channels(graph: Graph) -> dict[str, tuple[int, int]]:
    """Return the output and the input channels of each conv's and matmul's weight."""
    channels = {}
    for op in graph.ops:
        if weight := precision.weight_of(op, graph.is_op_table):
            if isinstance(dims := op.dims, MatmulDims):
                # Each expert of a stack has its own scales and tables.
                is_stack = op.operator == "grouped_matmul" and weight.shape[2:]
                channels[weight.name] = dims.n * (weight.shape[0] if is_stack else 1), dims.k
            elif isinstance(dims, ConvDims) and dims.transposed:
                channels[weight.name] = dims.out_channels // dims.groups, dims.in_channels
            elif isinstance(dims, ConvDims):
                channels[weight.name] = dims.out_channels, dims.in_channels // dims.groups
    return channels


def choose_form(
    weight: Tensor, wanted: WeightType, outputs: int, inputs: int
) -> Compression | None:
    """Return a weight's dense form, or None if it does not divide into the groups."""
    bits, is_palette = BITS[wanted.name], wanted.name.startswith("palette")
    channels = outputs if is_palette else inputs
    if channels % (wanted.group or 1):
        return None
    groups = max(channels // wanted.group, 1) if wanted.group else 1
    scheme = "palette" if is_palette else "affine" if groups == 1 else "blockwise"
    table_bytes = SCALE_BYTES * groups * (2**bits if is_palette else outputs)
    return Compression(
        schemes=(scheme,),
        stored_bytes=_count_value_bytes(weight.elements, bits, 0) + table_bytes,
        bits=bits,
        palettes=groups if is_palette else 1,
    )


def _quantise_tables(weight: Tensor) -> Tensor:
    """Return a palettised weight with one byte for each entry of its tables, and one scale."""
    form = weight.compression or _DENSE
    if "palette" not in form.schemes or "affine" in form.schemes or not is_float(weight.dtype):
        return weight
    entries = form.palettes * 2 ** precision.count_bits(weight)
    stored_bytes = max(form.stored_bytes - entries, 0) + SCALE_BYTES
    form = replace(form, schemes=("affine", *form.schemes), stored_bytes=stored_bytes)
    return replace(weight, compression=form)


def _prune(weight: Tensor, zero_fraction: float) -> Tensor:
    """Return a weight with this fraction of zeros, and with the tables and scales that it has."""
    form = weight.compression or replace(_DENSE, stored_bytes=weight.stored_bytes)
    old_fraction = find_zero_fraction(weight)
    if weight.elements <= MOST_UNCOMPRESSED or zero_fraction == old_fraction:
        return weight
    bits = precision.count_bits(weight)
    before = _count_value_bytes(weight.elements, bits, old_fraction)
    after = _count_value_bytes(weight.elements, bits, zero_fraction)
    schemes = {*form.schemes, "sparse"} if zero_fraction else {*form.schemes} - {"sparse"}
    form = replace(
        form,
        schemes=tuple(sorted(schemes)),
        stored_bytes=max(form.stored_bytes - before, 0) + after,
        bits=bits,
        zero_fraction=zero_fraction,
    )
    return replace(weight, compression=form if schemes else None)


def _count_value_bytes(elements: int, bits: int, zero_fraction: float) -> int:
    """Return the bytes of a weight's values, and of its mask of one bit each if it is sparse."""
    mask_bytes = ceil_div(elements, 8) if zero_fraction else 0
    return ceil_div(round(elements * (1 - zero_fraction)) * bits, 8) + mask_bytes
