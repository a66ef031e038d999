"""The model.mlmodel inside an .mlpackage. Reading one needs the `coreml` extra."""

from placesim.errors import missing_extra
from placesim.formats import protobuf
from placesim.formats.source import Source
from placesim.graph import Graph

_FIRST_MODEL_FIELD = 200


def recognises(source: Source) -> bool:
    """Whether the bytes are Core ML's Model message."""
    return max(protobuf.top_level_fields(source.stream), default=0) >= _FIRST_MODEL_FIELD


def read(source: Source) -> Graph:
    """The graph of the model's ML program."""
    raise missing_extra("reading an .mlpackage", "coreml")
