"""Tensors, ops and graphs. Knows no file format and no device."""

from placesim.ir.choices import Choice, Choices
from placesim.ir.dims import AttentionDims, ConvDims, Dims, MatmulDims
from placesim.ir.graph import Graph
from placesim.ir.op import Attribute, Op
from placesim.ir.recording import Activity, Measured, Recorded, Recording
from placesim.ir.tensor import Compression, Layout, Tensor
from placesim.ir.uncounted import Uncounted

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
