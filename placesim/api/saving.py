"""Make the plan that replays a run: its graph, its per-op choices and its settings."""

from collections.abc import Mapping
from dataclasses import replace

from placesim import schedule
from placesim.api.scenario import Scenario
from placesim.config.setup import Setup
from placesim.hardware.loader import hardware_name
from placesim.ir import Choice, Choices, Graph
from placesim.ir.settings import OwnTiming, Settings
from placesim.lowering.placement import REWRITTEN
from placesim.passes.pins import keep_choices
from placesim.pipeline import Run


def with_choices(graph: Graph, family: str, choices: Mapping[str, Choice]) -> Graph:
    """Return the graph with choices, some of which may be for ops that a precision adds."""
    names = {op.name for op in graph.ops}
    own = {name: choice for name, choice in choices.items() if name in names}
    added = {name: choice for name, choice in choices.items() if name not in names}
    return replace(graph, choices=Choices(family=family, ops=own, added_ops=added))


def with_settings(graph: Graph, run: Run, setup: Setup) -> Graph:
    """Return the graph with the settings of a run on one chip."""
    scenario, own_timing = run.scenario, None
    if run.latency_ms and (scenario.total_ms or scenario._timed or scenario._saved_timing):
        modelled = schedule.run(run.modelled.problem)
        if modelled.latency_ms not in (0, run.latency_ms):
            own_timing = OwnTiming(measured_ms=run.latency_ms, modelled_ms=modelled.latency_ms)
    settings = settings_to_save(scenario, run.profile.family)
    return replace(graph, settings=replace(settings, kernels=setup.kernels, timing=own_timing))


def settings_to_save(scenario: Scenario, family: str) -> Settings:
    """Return a scenario's settings, without the pins that per-op choices already hold."""
    rewritten = [each for each, choice in scenario._placement_pins.items() if choice == REWRITTEN]
    return Settings(
        hardware=hardware_name(scenario._chip),
        family=family,
        overrides=dict(scenario.overrides),
        pins=keep_choices(scenario.pins, rewritten),
        compute_units=scenario.compute_units,
    )
