"""placesim: where each op of a neural network runs and why, how long it takes, and if it fits.

    >>> import placesim
    >>> result = placesim.simulate(placesim.load("zoo:whisper-tiny-encoder"), hw="ane")
    >>> result.basis
    'fitted'

The names in `__all__` are the public API. Everything else may change between releases.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from placesim.analysis.inspection import Summary, inspect
from placesim.analysis.loading import from_torch, load, save
from placesim.analysis.placing.best import BestPlacement
from placesim.analysis.profiles import describe_hardware, list_hardware
from placesim.analysis.result import Result
from placesim.analysis.scenario import Scenario
from placesim.analysis.simulation import simulate
from placesim.errors import PlacesimError
from placesim.graph import Graph, Op, Tensor
from placesim.report.simulation import render
from placesim.tables import by_name
from placesim.version import __version__ as __version__

if TYPE_CHECKING:
    from placesim import plots
    from placesim.analysis.layouts.tiles import Tiling
    from placesim.analysis.layouts.tiling import tile
    from placesim.analysis.placing.finding import place
    from placesim.analysis.timings.accuracy import FitReport, Validation
    from placesim.analysis.timings.measuring import calibrate, fit, validate
    from placesim.analysis.whatifs.comparing import compare
    from placesim.analysis.whatifs.comparison import Comparison
    from placesim.analysis.whatifs.grid import Sweep
    from placesim.analysis.whatifs.sweeping import sweep
    from placesim.report.review import Review, review

# These are imported when they are first used, so that `simulate` starts quickly.
_LAZY = by_name(
    {
        "FitReport Validation": "analysis.timings.accuracy",
        "compare": "analysis.whatifs.comparing",
        "Comparison": "analysis.whatifs.comparison",
        "Sweep": "analysis.whatifs.grid",
        "calibrate fit validate": "analysis.timings.measuring",
        "place": "analysis.placing.finding",
        "sweep": "analysis.whatifs.sweeping",
        "Tiling": "analysis.layouts.tiles",
        "tile": "analysis.layouts.tiling",
        "Review review": "report.review",
    }
)

__all__ = [
    "BestPlacement",
    "Comparison",
    "FitReport",
    "Graph",
    "Op",
    "PlacesimError",
    "Result",
    "Review",
    "Scenario",
    "Summary",
    "Sweep",
    "Tensor",
    "Tiling",
    "Validation",
    "calibrate",
    "compare",
    "describe_hardware",
    "fit",
    "from_torch",
    "inspect",
    "list_hardware",
    "load",
    "place",
    "plots",
    "render",
    "review",
    "save",
    "simulate",
    "sweep",
    "tile",
    "validate",
]


def __getattr__(name: str) -> Any:
    if name == "plots":
        return import_module("placesim.plots")
    if name in _LAZY:
        return getattr(import_module(f"placesim.{_LAZY[name]}"), name)
    raise AttributeError(f"module 'placesim' has no attribute '{name}'")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
