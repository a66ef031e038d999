"""`tile`: search a target's layouts and tilings, and simulate the result beside the default."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from placesim.api.build_result import build_result
from placesim.api.place.optimal import SearchingPipeline
from placesim.api.saving import with_choices, with_settings
from placesim.api.tile import rows
from placesim.config.request import Request
from placesim.errors import PlacesimError, located
from placesim.ir import Choice, Graph
from placesim.lowering.placement import resolve_pin
from placesim.lowering.target import Target
from placesim.lowering.tunable import TunableTarget
from placesim.passes.pins import REWRITTEN, keep_choices
from placesim.pipeline import Pipeline
from placesim.report.messages import word, word_all
from placesim.results.simulation import Result
from placesim.results.tiling import Tiling

_POINTS_HERE = ("tenstorrent.default_layouts", "tenstorrent.padding")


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
    request = Request(graph, hw, overrides=overrides or {}, pins=pins or {}, kernels=kernels)
    return plan_tiling(request)[0]


def plan_tiling(request: Request, pipeline: Pipeline | None = None) -> tuple[Tiling, Result]:
    """Return the outcome of the search, and the simulation of its plan."""
    pipeline, graph = pipeline or SearchingPipeline(), request.graph
    setup, pins = pipeline.set_up(request), request.placement_pins
    if not graph.has_shapes or not graph.ops:
        cause = "it has no ops" if graph.has_shapes else f"it has no shapes. {graph.shapes_from}"
        raise PlacesimError(f"{graph.name}: there is nothing to lay out, as {cause}")
    target, is_tunable = setup.target, isinstance(setup.target, TunableTarget)
    rewrites = [pattern for pattern, text in pins.items() if text == REWRITTEN]
    others = {pattern: text for pattern, text in pins.items() if text != REWRITTEN}
    moves = {k: v for k, v in others.items() if v in setup.profile.devices or not is_tunable}
    configs = {pattern: text for pattern, text in others.items() if pattern not in moves}
    unpinned = replace(request, pins=keep_choices(request.pins, [*moves, *rewrites]))
    run = pipeline.run(unpinned, may_fold=False)
    before = after = build_result(run)
    plan, ported, choices, warnings = run.sized, run.graph, run.placement.choices, before.warnings
    with located(plan.name):
        if is_tunable:
            found = rows.search(run, setup, _resolve_pins(ported, target, configs))
        else:
            found = rows.describe_defaults(before)
        moved = {name: choices[name] for name in _resolve_pins(ported, target, moves)}
    default_tensors = found.tensors
    if found.choices:
        pinned = pipeline.run(request, may_fold=False) if configs else run
        default_tensors = rows.list_tensors(pinned)
    if request.policy is not None:  # A replay has no policy, so it needs every op's device.
        moved = dict(choices)
    if found.choices or moved:
        kept = {**ported.choices.ops, **ported.choices.added_ops} if ported.choices else {}
        plan = with_choices(plan, setup.profile.family, {**kept, **moved, **found.choices})
        kept_pins = keep_choices(request.pins, rewrites)
        replay = replace(request.set(), graph=plan, dims={}, pins=kept_pins, policy=None)
        after = build_result(pipeline.run(replay, may_fold=False))
    warnings += (*after.warnings, *word_all(found.diagnostics, "warning"))
    tiling = Tiling(
        model=plan.name,
        hardware=setup.profile.name,
        structure=plan.structure,
        baseline="saved" if ported.choices else "recorded" if ported.is_laid_out else "default",
        fits=None if plan.is_op_table else after.fits,
        default_fits=None if plan.is_op_table else before.fits,
        latency_ms=after.latency_ms,
        interval_ms=after.interval_ms,
        basis=after.basis,
        default_ms=before.latency_ms,
        default_basis=before.basis,
        saved_ms=(before.latency_ms or 0.0) - (after.latency_ms or 0.0),
        tie_fraction=found.tie,
        memory=after.memory,
        failures=after.failures,
        notes=(*word_all(found.diagnostics, "note"), *_keep_notes(after)),
        warnings=tuple(dict.fromkeys(warnings)),
        ops=found.ops,
        tensors=found.tensors,
        plan=with_settings(plan, after.run),
        complete=after.complete,
        uncounted=after.uncounted,
        config_api=found.config_api,
        conversions=after.conversions,
        core_grid=found.core_grid,
        default_tensors=default_tensors,
    )
    return tiling, after


def _resolve_pins(graph: Graph, target: Target, pins: Mapping[str, str]) -> dict[str, Choice]:
    by_pin = (resolve_pin(graph, target, *pin) for pin in pins.items())
    return {name: choice for choices in by_pin for name, choice in choices.items()}


def _keep_notes(result: Result) -> list[str]:
    """Return a result's notes, without those that send the user to this command."""
    pointers = {word(each) for each in result.run.diagnostics if each.code in _POINTS_HERE}
    return [each for each in result.notes if each not in pointers]
