"""Tensors, ops and graphs. Knows no file format and no device."""

from placesim.graph.choices import Choice, Choices
from placesim.graph.dims import AttentionDims, ConvDims, Dims, MatmulDims
from placesim.graph.graph import Graph
from placesim.graph.op import Attribute, Op
from placesim.graph.recording import Activity, Measured, Recorded, Recording
from placesim.graph.tensor import Compression, Layout, Tensor
from placesim.graph.uncounted import Uncounted

__all__ = [
    "Activity",
    "AttentionDims",
    "Attribute",
    "Choice",
    "Choices",
    "Compression",
    "ConvDims",
    "Dims",
    "Graph",
    "Layout",
    "MatmulDims",
    "Measured",
    "Op",
    "Recorded",
    "Recording",
    "Tensor",
    "Uncounted",
]
