"""An ONNX model without the values of its weights, which the reader never looks at."""

from collections.abc import Iterator
from math import prod
from typing import Any

from onnx import ModelProto

from placesim.frontends.onnx.values import MAX_KNOWN_ELEMENTS
from placesim.frontends.source import Source

_DATA_FIELDS = ("raw_data", "float_data", "double_data", "int32_data", "int64_data", "uint64_data")


def strip_weights(source: Source) -> bytes:
    """Return a smaller file that gives the same graphs as this one, which has been read before."""
    source.stream.seek(0)
    model = ModelProto.FromString(source.stream.read())
    for tensor in _find_tensors(model.graph):
        if prod(tensor.dims) > MAX_KNOWN_ELEMENTS:
            for field in _DATA_FIELDS:
                tensor.ClearField(field)
    return bytes(model.SerializeToString())


def _find_tensors(graph: Any) -> Iterator[Any]:
    yield from graph.initializer
    for attribute in (each for node in graph.node for each in node.attribute):
        if attribute.HasField("t"):
            yield attribute.t
        if attribute.HasField("g"):
            yield from _find_tensors(attribute.g)
