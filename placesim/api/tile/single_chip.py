"""`tile` on one chip: search layouts and tilings, and simulate the result beside the default."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

from placesim.api.build_result import build_result
from placesim.api.saving import with_choices, with_settings
from placesim.api.tile import rows
from placesim.config.narrowing import qualify_for
from placesim.config.request import Request
from placesim.errors import PlacesimError, located
from placesim.ir import Choice, Graph
from placesim.ir.diagnostics import note
from placesim.lowering.placement import OPTIMAL, resolve_pin
from placesim.lowering.target import Target
from placesim.lowering.tunable import StoredTensor, TunableTarget
from placesim.on_demand import defer
from placesim.passes.pins import REWRITTEN, keep_choices
from placesim.pipeline import Pipeline
from placesim.report.messages import word, word_all
from placesim.results.simulation import Result
from placesim.results.tiling import Tiling

_POINTS_HERE = (
    "tenstorrent.compiler_layouts",
    "tenstorrent.default_layouts",
    "tenstorrent.padding",
)


def plan_on_chip(request: Request, pipeline: Pipeline) -> tuple[Tiling, Result]:
    """Return the outcome of the search, and the simulation of its plan."""
    graph, setup = request.graph, pipeline.set_up(request)
    if not graph.has_shapes or not graph.ops:
        cause = "it has no ops" if graph.has_shapes else f"it has no shapes. {graph.shapes_from}"
        raise PlacesimError(f"{graph.name}: there is nothing to lay out, as {cause}")
    planner = _Planner(request, pipeline, setup.target)
    before, ported = planner.before, planner.default.graph
    if not ported.ops:
        raise PlacesimError(f"{graph.name}: there is nothing to lay out, as no op does any work")
    settings = planner.choose_settings()
    found, plan, after = planner.plan(settings)
    if settings and not planner.configs and is_worse(after, before):
        found, plan, after = planner.plan(settings := {})
    settings = qualify_for(request, settings)
    remarks = [*found.diagnostics, *([note("tile.tuned", settings=settings)] if settings else ())]
    latency_ms, default_ms = after.latency_ms or 0.0, before.latency_ms or 0.0
    if latency_ms < default_ms < latency_ms * (1 + (found.tie or 0.0)) and before.fits:
        remarks.insert(1, note("tile.within_error"))
    earlier = word_all(ported.diagnostics, "warning") if settings else before.warnings
    warnings = (*earlier, *after.warnings, *word_all(remarks, "warning"))
    tiling = defer(
        Tiling,
        {
            "tensors": partial(rows.list_tensors, after.run),
            "default_tensors": planner.list_default_tensors,
        },
        model=plan.name,
        hardware=after.hardware,
        product=setup.profile.product,
        structure=plan.structure,
        baseline="saved" if ported.choices else "recorded" if ported.is_laid_out else "default",
        fits=None if plan.is_op_table else after.fits,
        default_fits=None if plan.is_op_table else before.fits,
        latency_ms=after.latency_ms,
        interval_ms=after.interval_ms,
        basis=after.basis,
        default_ms=before.latency_ms,
        default_basis=before.basis,
        saved_ms=default_ms - latency_ms,
        tie_fraction=found.tie,
        memory=after.memory,
        failures=after.failures,
        notes=(*word_all(remarks, "note"), *_keep_notes(after)),
        warnings=tuple(dict.fromkeys(warnings)),
        ops=found.ops,
        plan=with_settings(plan, after.run),
        complete=after.complete,
        uncounted=after.uncounted,
        config_api=found.config_api,
        conversions=after.conversions,
        core_grid=found.core_grid,
        settings=settings,
        rewrites=found.rewrites,
        rewrites_saved_ms=sum((op.saved_ms for op in found.ops if op.rewritten), 0.0),
    )
    return tiling, after


class _Planner:
    """A request whose pins are sorted, with its default: the run without its pins of configs."""

    def __init__(self, request: Request, pipeline: Pipeline, target: Target) -> None:
        self.request, self.pipeline, self.target = request, pipeline, target
        pins, is_tunable = request.placement_pins, isinstance(target, TunableTarget)
        self.rewritten = [pattern for pattern, text in pins.items() if text == REWRITTEN]
        others = {pattern: text for pattern, text in pins.items() if text != REWRITTEN}
        devices = target.profile.devices
        self.moves = {k: v for k, v in others.items() if v in devices or not is_tunable}
        self.configs = {k: v for k, v in others.items() if k not in self.moves}
        kept = keep_choices(request.pins, [*self.moves, *self.rewritten])
        self.unpinned = replace(request, pins=kept)
        self.default = pipeline.run(self.unpinned, may_fold=False)
        self.before = build_result(self.default)

    def choose_settings(self) -> dict[str, str]:
        """Return the settings of a tuned graph, unless the user, a plan or a file has decided."""
        graph = self.default.graph
        is_open = graph.has_edges and not (graph.choices or graph.recording or graph.is_laid_out)
        if (
            not (is_open and isinstance(self.target, TunableTarget))
            or self.request.policy == OPTIMAL
        ):
            return {}
        settings = dict(self.target.tuned_settings)
        return settings if settings.keys().isdisjoint(self.request.overrides) else {}

    def plan(self, settings: Mapping[str, str]) -> tuple[rows.TilingOutcome, Graph, Result]:
        """Search under some settings, and return the outcome, its plan and the plan's replay."""
        request, target, run = self.request, self.target, self.default
        searched = self.unpinned.set(settings)
        lowering = self.pipeline.lower(searched) if settings else run.compiled.lowering
        assert lowering
        plan, ported, choices = run.sized, lowering.graph, lowering.choices
        with located(plan.name):
            if isinstance(target, TunableTarget):
                found = rows.search(lowering, run, _resolve_pins(ported, target, self.configs))
            else:
                found = rows.describe_defaults(self.before)
            moved = {name: choices[name] for name in _resolve_pins(ported, target, self.moves)}
        if request.policy is not None:  # A replay has no policy, so it needs every op's device.
            moved = dict(choices)
        if not (found.choices or moved):
            after = self.pipeline.run(searched, may_fold=False) if settings else run
            return found, plan, build_result(after)
        kept = {**ported.choices.ops, **ported.choices.added_ops} if ported.choices else {}
        plan = with_choices(plan, target.profile.family, {**kept, **moved, **found.choices})
        pins = keep_choices(request.pins, self.rewritten)
        replay = replace(request.set(settings), graph=plan, dims={}, pins=pins, policy=None)
        if settings and not self.configs:  # The graph need not be ported again.
            return found, plan, build_result(self.pipeline.run_plan(replay, lowering))
        return found, plan, build_result(self.pipeline.run(replay, may_fold=False))

    def list_default_tensors(self) -> tuple[StoredTensor, ...]:
        """Return the tensors without a plan, but with the pins if the default's ops take them."""
        with suppress(PlacesimError):
            if self.configs:
                return rows.list_tensors(self.pipeline.run(self.request, may_fold=False))
        return rows.list_tensors(self.default)


def is_worse(after: Result, before: Result) -> bool:
    """Return whether a plan fails, or is slower, where the default does not fail."""
    is_slower = (after.latency_ms or 0.0) > (before.latency_ms or 0.0)
    return before.fits is not False and (is_slower or after.fits is False)


def _resolve_pins(graph: Graph, target: Target, pins: Mapping[str, str]) -> dict[str, Choice]:
    by_pin = (resolve_pin(graph, target, *pin) for pin in pins.items())
    return {name: choice for choices in by_pin for name, choice in choices.items()}


def _keep_notes(result: Result) -> list[str]:
    """Return a result's notes, without those that send the user to this command."""
    pointers = {word(each) for each in result.run.diagnostics if each.code in _POINTS_HERE}
    return [each for each in result.notes if each not in pointers]
