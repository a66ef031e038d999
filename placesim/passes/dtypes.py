"""Legalise a graph's element types for a chip, as a vendor's converter does."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from placesim.ir import Graph, Op, Tensor
from placesim.ir.dtypes import DTYPES, is_float
from placesim.ir.rewriting import drop_idle_cast, map_tensors, retype


class DTypePolicy(NamedTuple):
    """What becomes of each element type on one runtime."""

    dtypes: Mapping[str, str] = {}
    """The new type for each type that changes."""
    unpacks_weights: bool = False
    """Whether compressed weights are stored in full."""
    drops_layouts: bool = False


class Conversion(NamedTuple):
    """A type that a graph had, and the type that it has now, which may be the same."""

    old: str
    new: str
    was_unpacked: bool


def map_floats(dtype: str, but: Collection[str] = ()) -> dict[str, str]:
    """Return the entries of a policy that turn every float type, but some, into `dtype`."""
    return {name: dtype for name in DTYPES if is_float(name) and name not in but}


def legalise_dtypes(
    graph: Graph, policy: DTypePolicy, by_name: Mapping[str, str] | None = None
) -> tuple[Graph, list[Conversion]]:
    """Apply a policy, and return what became of each type, in order of first use.

    `by_name` gives some tensors a type of their own. A cast that is left with no work is a view.
    """
    conversions: dict[tuple[str, str, bool], None] = {}
    dtypes, unpacks_weights, drops_layouts = policy

    def convert(tensor: Tensor, _: Op | None) -> Tensor:
        if by_name and tensor.name in by_name:
            return retype(tensor, by_name[tensor.name])
        dtype = dtypes.get(tensor.dtype, tensor.dtype)
        is_unpacked = unpacks_weights and tensor.compression is not None
        conversions[tensor.dtype, dtype, is_unpacked] = None
        layout = None if drops_layouts else tensor.layout
        if not is_unpacked and layout is tensor.layout:
            return tensor if dtype == tensor.dtype else retype(tensor, dtype)
        compression = None if is_unpacked else tensor.compression
        return replace(tensor, dtype=dtype, layout=layout, compression=compression)

    return map_tensors(graph, convert, drop_idle_cast), [Conversion(*each) for each in conversions]
