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
    from placesim.api.compare import compare
    from placesim.api.hardware import describe_hardware, list_hardware, list_products
    from placesim.api.inspect import inspect
    from placesim.api.llm.search import search_llm
    from placesim.api.llm.sizing import llm
    from placesim.api.place.search import place
    from placesim.api.review import Review, review
    from placesim.api.scenario import Scenario
    from placesim.api.simulate import simulate
    from placesim.api.sweep.grid import sweep
    from placesim.api.tile.planning import tile
    from placesim.api.validation.measuring import calibrate, fit, validate
    from placesim.errors import PlacesimError
    from placesim.ir import Graph, Op, Tensor
    from placesim.loading.reading import from_torch, load, save
    from placesim.report.simulation import render
    from placesim.results.comparison import Comparison
    from placesim.results.inspection import Summary
    from placesim.results.llm import LlmSearch, LlmSizing
    from placesim.results.placement import BestPlacement
    from placesim.results.simulation import Result
    from placesim.results.sweep import Sweep
    from placesim.results.tiling import Tiling
    from placesim.results.validation import FitReport, Validation

# Each name is imported from its module when it is first used.
_MODULES = {
    "api.inspect": ("inspect",),
    "results.inspection": ("Summary",),
    "results.tiling": ("Tiling",),
    "api.tile.planning": ("tile",),
    "loading.reading": ("from_torch", "load", "save"),
    "results.placement": ("BestPlacement",),
    "api.place.search": ("place",),
    "api.hardware": ("describe_hardware", "list_hardware", "list_products"),
    "results.simulation": ("Result",),
    "api.scenario": ("Scenario",),
    "api.simulate": ("simulate",),
    "results.validation": ("FitReport", "Validation"),
    "api.validation.measuring": ("calibrate", "fit", "validate"),
    "api.compare": ("compare",),
    "results.comparison": ("Comparison",),
    "results.sweep": ("Sweep",),
    "api.sweep.grid": ("sweep",),
    "api.llm.sizing": ("llm",),
    "api.llm.search": ("search_llm",),
    "results.llm": ("LlmSearch", "LlmSizing"),
    "errors": ("PlacesimError",),
    "ir": ("Graph", "Op", "Tensor"),
    "api.review": ("Review", "review"),
    "report.simulation": ("render",),
}

__all__ = [
    "BestPlacement",
    "Comparison",
    "FitReport",
    "Graph",
    "LlmSearch",
    "LlmSizing",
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
    "list_products",
    "llm",
    "load",
    "place",
    "plots",
    "render",
    "review",
    "save",
    "search_llm",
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
