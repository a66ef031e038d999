"""`tile`: the layouts and tilings of a model on a chip or on a system."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from placesim.api.place.optimal import SearchingPipeline
from placesim.api.tile.single_chip import plan_on_chip
from placesim.config.narrowing import narrow
from placesim.config.request import Request
from placesim.gc_paused import gc_paused
from placesim.hardware.loader import is_system
from placesim.ir import Graph
from placesim.ir.jobs import refuse_job
from placesim.pipeline import Pipeline
from placesim.results.simulation import Result
from placesim.results.tiling import Tiling


def tile(
    graph: Graph,
    hw: str | Path | None = None,
    *,
    pins: Mapping[str, str] | None = None,
    overrides: Mapping[str, Any] | None = None,
    kernels: str | Path | None = None,
) -> Tiling:
    """Choose each tensor's memory, sharding or format, and each op's cores, blocks and tiles.

    Args:
        graph: What `load` returns.
        hw: The name or path of a chip's or a system's profile. A plan that was saved for a
            built-in one needs none.
        pins: What the search must keep, by a pattern of op names, types, kinds or modules, such as
            {'conv': 'height_sharded'}.
        overrides: Values of the profile by dotted key, such as {'rules.grid': '8x7'}.
        kernels: CANN's kernel configs, as for `simulate`.

    Raises:
        PlacesimError: For any bad input.
    """
    request = Request(graph, hw, overrides=overrides or {}, pins=pins or {}, kernels=kernels)
    return plan_tiling(request)[0]


@gc_paused()
def plan_tiling(request: Request, pipeline: Pipeline | None = None) -> tuple[Tiling, Result]:
    """Return the outcome of the search, and the simulation of its plan."""
    request, pipeline = narrow(request), pipeline or SearchingPipeline()
    refuse_job(request.graph, "`tile`")
    if is_system(request.chip):
        from placesim.api.tile.systems import plan_on_system

        return plan_on_system(request, pipeline)
    return plan_on_chip(request, pipeline)
