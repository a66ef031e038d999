"""Make the plan that replays a run: its graph, its per-op choices and its settings."""

from collections.abc import Mapping
from dataclasses import replace

from placesim.config.narrowing import Rank, qualify_for
from placesim.config.request import Request
from placesim.hardware.loader import hardware_name
from placesim.hardware.system import pick_own_figures
from placesim.ir import Choice, Choices, Graph
from placesim.ir.settings import OwnTiming, Settings
from placesim.on_demand import evolve
from placesim.passes.pins import REWRITTEN, keep_choices
from placesim.pipeline import Run


def with_choices(
    graph: Graph, family: str, choices: Mapping[str, Choice], order: tuple[str, ...] = ()
) -> Graph:
    """Return the graph with choices, some of which may be for ops that a precision adds."""
    names = {op.name for op in graph.ops}
    own = {name: choice for name, choice in choices.items() if name in names}
    added = {name: choice for name, choice in choices.items() if name not in names}
    return evolve(graph, choices=Choices(family=family, ops=own, order=order, added_ops=added))


def with_settings(graph: Graph, run: Run) -> Graph:
    """Return the graph with the settings of a run on one chip."""
    assert run.setup
    request, own_timing = run.request, None
    if run.latency_ms and (request.total_ms or request.timed_base or request.saved_timing):
        modelled_ms = run.modelled.schedule.latency_ms
        if modelled_ms not in (0, run.latency_ms):
            own_timing = OwnTiming(measured_ms=run.latency_ms, modelled_ms=modelled_ms)
    settings = settings_to_save(request, run.profile.family)
    # Only its collectives tell a replay on the system that the graph is one rank's.
    if isinstance(request, Rank) and any(op.kind == "collective" for op in graph.ops):
        overrides = pick_own_figures(request.asked.overrides) | qualify_for(
            request, request.overrides
        )
        settings = replace(
            settings, hardware=hardware_name(request.asked.chip), overrides=overrides
        )
    return evolve(graph, settings=replace(settings, kernels=run.setup.kernels, timing=own_timing))


def settings_to_save(request: Request, family: str) -> Settings:
    """Return a request's settings, without the pins that per-op choices already hold."""
    rewritten = [each for each, choice in request.placement_pins.items() if choice == REWRITTEN]
    return Settings(
        hardware=hardware_name(request.chip),
        family=family,
        overrides=dict(request.overrides),
        pins=keep_choices(request.pins, rewritten),
        compute_units=request.compute_units,
    )
