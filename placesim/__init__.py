"""placesim: where each op of a neural network runs and why, how long it takes, and if it fits.

    >>> import placesim
    >>> result = placesim.simulate(placesim.load("zoo:whisper-tiny-encoder"), hw="ane")
    >>> result.basis
    'fitted'

The names in `__all__` are the public API. Everything else may change between releases.
"""

from placesim.analysis.accuracy import FitReport, Validation
from placesim.analysis.inspection import Summary, inspect
from placesim.analysis.loading import from_torch, load, save
from placesim.analysis.measuring import calibrate, fit, validate
from placesim.analysis.profiles import describe_hardware, list_hardware
from placesim.analysis.result import Result
from placesim.analysis.simulation import simulate
from placesim.analysis.tiles import Tiling
from placesim.analysis.tiling import tile
from placesim.errors import PlacesimError
from placesim.graph import Graph, Op, Tensor
from placesim.report.simulation import render

__version__ = "0.1.0"

__all__ = [
    "FitReport",
    "Graph",
    "Op",
    "PlacesimError",
    "Result",
    "Summary",
    "Tensor",
    "Tiling",
    "Validation",
    "calibrate",
    "describe_hardware",
    "fit",
    "from_torch",
    "inspect",
    "list_hardware",
    "load",
    "render",
    "save",
    "simulate",
    "tile",
    "validate",
]
