"""ONNX models. Reading one needs the `onnx` extra."""

from placesim.errors import missing_extra
from placesim.frontends import protobuf
from placesim.frontends.source import Source
from placesim.ir import Graph

_GRAPH_FIELD = 7


def recognises(source: Source) -> bool:
    """Return whether the bytes are a ModelProto."""
    return _GRAPH_FIELD in protobuf.top_level_fields(source.stream)


def read(source: Source) -> Graph:
    """Return the model's graph. Raise if the `onnx` extra is not installed."""
    try:
        import onnx  # noqa: F401
    except ImportError:
        raise missing_extra("reading ONNX", "onnx") from None
    from placesim.frontends.onnx import reader

    return reader.read(source)
