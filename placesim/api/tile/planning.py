"""`tile`: search a family's space, and simulate the result beside the default."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from placesim.api.saving import with_choices, with_settings
from placesim.api.scenario import Scenario
from placesim.api.simulate import result_of
from placesim.errors import PlacesimError, located
from placesim.ir import Choice, Graph
from placesim.lowering.placement import REWRITTEN, pinned
from placesim.lowering.search_space import TunableTarget
from placesim.passes.pins import keep_choices
from placesim.pipeline import Run, run_of, setup_of
from placesim.results.simulation import Result, run_behind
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
        hw: A profile's name or path. A plan that was saved for a built-in chip needs none.
        pins: What the search must keep, by a pattern of op names, types, kinds or modules, such as
            {'conv': 'height_sharded'}.
        overrides: Values of the profile by dotted key, such as {'rules.grid': '8x7'}.
        kernels: CANN's kernel configs, as for `simulate`.

    Raises:
        PlacesimError: For any bad input.
    """
    return planned(
        Scenario(graph, hw, overrides=overrides or {}, pins=pins or {}, kernels=kernels)
    )[0]


def planned(scenario: Scenario, like: Run | None = None) -> tuple[Tiling, Result]:
    """The search's outcome, and the simulation of its plan. `like` is as for `run_of`."""
    from placesim.api.tile import rows

    setup, pins, graph = setup_of(scenario), scenario._placement_pins, scenario.graph
    family = setup.family
    if not graph.has_shapes or not graph.ops:
        cause = "it has no ops" if graph.has_shapes else f"it has no shapes. {graph.shapes_from}"
        raise PlacesimError(f"{graph.name}: there is nothing to lay out, as {cause}")
    rewrites = {pattern: text for pattern, text in pins.items() if text == REWRITTEN}
    is_tunable = isinstance(family, TunableTarget)
    moves = {k: v for k, v in pins.items() if v in family.profile.devices or not is_tunable}
    unpinned = replace(scenario, pins=keep_choices(scenario.pins, moves | rewrites))
    run = like if like and like.scenario == unpinned else run_of(unpinned, setup, like)
    graph, ported, before = run.sized, run.graph, result_of(run, setup)
    choices = run.placement.choices
    with located(graph.name):
        if isinstance(family, TunableTarget):
            fixed: dict[str, Choice] = {}
            for pattern in (each for each in pins if each not in moves | rewrites):
                fixed |= pinned(ported, family, pattern, pins[pattern])
            space = family.space(ported, choices, fixed)
            found = rows.searched(family, space, ported, before)
            if fixed:
                space = family.space(ported, run_of(scenario, setup, run).placement.choices, {})
            as_it_is = rows.unplanned(space) if found.choices else found.tensors
        else:
            found = rows.as_the_runtime_does(family, ported, before, run.lowered.buffers)
            as_it_is = found.tensors
        moving = (each for each in moves.items() if each[1] != REWRITTEN)
        moved = {name: choices[name] for each in moving for name in pinned(ported, family, *each)}
    plan, after = graph, before
    if scenario.policy is not None:  # A replay has no policy, so it needs every op's device.
        moved = choices
    if found.choices or moved:
        kept = {**ported.choices.ops, **ported.choices.added_ops} if ported.choices else {}
        plan = with_choices(graph, family.profile.family, {**kept, **moved, **found.choices})
        kept_pins = keep_choices(scenario.pins, rewrites)
        replay = replace(scenario.set(), graph=plan, dims={}, pins=kept_pins, policy=None)
        after = result_of(run_of(replay, setup), setup)
    tiling = Tiling(
        model=graph.name,
        hardware=family.profile.name,
        structure=graph.structure,
        baseline="saved" if ported.choices else "recorded" if ported.is_laid_out else "default",
        fits=_fits(graph, after),
        default_fits=_fits(graph, before),
        latency_ms=after.latency_ms,
        interval_ms=after.interval_ms,
        basis=after.basis,
        default_ms=before.latency_ms,
        default_basis=before.basis,
        saved_ms=(before.latency_ms or 0.0) - (after.latency_ms or 0.0),
        tie_fraction=found.tie,
        memory=after.memory,
        failures=after.failures,
        notes=(*found.notes, *(each for each in after.notes if "`placesim tile`" not in each)),
        warnings=tuple(dict.fromkeys((*before.warnings, *after.warnings, *found.warnings))),
        ops=found.ops,
        tensors=found.tensors,
        plan=with_settings(plan, run_behind(after), setup),
        complete=after.complete,
        uncounted=after.uncounted,
        config_api=found.api,
        conversions=after.conversions,
        core_grid=found.core_grid,
        default_tensors=as_it_is,
    )
    return tiling, after


def _fits(graph: Graph, result: Result) -> bool | None:
    return None if graph.structure == "bag" else result.fits
