"""placesim: where each op of a neural network runs and why, how long it takes, and if it fits.

    >>> import placesim
    >>> result = placesim.simulate(placesim.load("zoo:whisper-tiny-encoder"), hw="ane")
    >>> result.basis
    'fitted'

The names in `__all__` are the public API. Everything else may change between releases.
"""

# The command line runs this file before it can handle Ctrl-C, so it imports nothing that is slow.
from importlib import import_module

from placesim.version import __version__ as __version__

TYPE_CHECKING = False
if TYPE_CHECKING:
    from placesim import plots
    from placesim.analysis.inspection import Summary, inspect
    from placesim.analysis.layouts.tiles import Tiling
    from placesim.analysis.layouts.tiling import tile
    from placesim.analysis.loading import from_torch, load, save
    from placesim.analysis.placing.best import BestPlacement
    from placesim.analysis.placing.finding import place
    from placesim.analysis.profiles import describe_hardware, list_hardware
    from placesim.analysis.result import Result
    from placesim.analysis.scenario import Scenario
    from placesim.analysis.simulation import simulate
    from placesim.analysis.timings.accuracy import FitReport, Validation
    from placesim.analysis.timings.measuring import calibrate, fit, validate
    from placesim.analysis.whatifs.comparing import compare
    from placesim.analysis.whatifs.comparison import Comparison
    from placesim.analysis.whatifs.grid import Sweep
    from placesim.analysis.whatifs.sweeping import sweep
    from placesim.errors import PlacesimError
    from placesim.graph import Graph, Op, Tensor
    from placesim.report.review import Review, review
    from placesim.report.simulation import render

# Each name is imported from its module when it is first used.
_MODULES = {
    "analysis.inspection": ("Summary", "inspect"),
    "analysis.layouts.tiles": ("Tiling",),
    "analysis.layouts.tiling": ("tile",),
    "analysis.loading": ("from_torch", "load", "save"),
    "analysis.placing.best": ("BestPlacement",),
    "analysis.placing.finding": ("place",),
    "analysis.profiles": ("describe_hardware", "list_hardware"),
    "analysis.result": ("Result",),
    "analysis.scenario": ("Scenario",),
    "analysis.simulation": ("simulate",),
    "analysis.timings.accuracy": ("FitReport", "Validation"),
    "analysis.timings.measuring": ("calibrate", "fit", "validate"),
    "analysis.whatifs.comparing": ("compare",),
    "analysis.whatifs.comparison": ("Comparison",),
    "analysis.whatifs.grid": ("Sweep",),
    "analysis.whatifs.sweeping": ("sweep",),
    "errors": ("PlacesimError",),
    "graph": ("Graph", "Op", "Tensor"),
    "report.review": ("Review", "review"),
    "report.simulation": ("render",),
}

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


def __getattr__(name: str) -> object:
    if name == "plots":
        return import_module("placesim.plots")
    for module, names in _MODULES.items():
        if name in names:
            globals()[name] = getattr(import_module(f"placesim.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module 'placesim' has no attribute '{name}'")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
