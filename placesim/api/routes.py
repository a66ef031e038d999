"""The route of a run, for its result, and the times of the routes that it did not take."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from placesim.config.narrowing import edit, widen
from placesim.config.request import format_flags
from placesim.errors import PlacesimError
from placesim.lowering.routes import OtherRoute, Route, Routed
from placesim.lowering.runtime_options import Lever
from placesim.pipeline import Run
from placesim.report.messages import word


def find_route(run: Run) -> Route | None:
    """Return the route that a run's file took, or None if it has only one way to the chip."""
    target = run.setup and run.setup.target
    found = target.describe_route(run.graph) if isinstance(target, Routed) else None
    return replace(found[0], reason=word(found[1])) if found else None


def list_other_routes(run: Run) -> dict[str, Lever]:
    """Return the change that leads to each other route of a run's file, by the route's name."""
    target = run.setup and run.setup.target
    return target.list_other_routes(run.graph) if isinstance(target, Routed) else {}


def time_other_routes(run: Run, route: Route) -> Route:
    """Return a route with the time of each other one that the run's settings allow."""
    return replace(route, others=tuple(_simulate_other_routes(run)))


def _simulate_other_routes(run: Run) -> Iterator[OtherRoute]:
    for name, lever in list_other_routes(run).items():
        with suppress(PlacesimError):
            other = run.pipeline.run(edit(run.request, lever.settings))
            if other.latency_ms and not other.uncounted and other.fits is not False:
                flags = format_flags(widen(other.request), widen(run.request))
                yield OtherRoute(name=name, flags=flags, latency_ms=other.latency_ms)
