"""`tile` on a system. Each chip lays out the whole model, and an op keeps its own chip's choice."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from placesim.api.build_result import build_result
from placesim.api.place.layouts import find_devices
from placesim.api.place.multi_device import make_plan, run_multi_device
from placesim.api.place.systems import list_chip_pins, set_up_members
from placesim.api.saving import with_choices
from placesim.api.tile.single_chip import is_worse, plan_on_chip
from placesim.config.narrowing import qualify
from placesim.config.request import Request
from placesim.errors import PlacesimError
from placesim.hardware.system import load_system, pick_own_figures
from placesim.ir import Graph
from placesim.ir.diagnostics import note
from placesim.lowering.tunable import StoredTensor
from placesim.memory.usage import MemoryUse
from placesim.on_demand import defer, evolve
from placesim.passes.pins import REWRITTEN, keep_choices
from placesim.pipeline import Pipeline, Run
from placesim.report.messages import word, word_all
from placesim.results.multi_device_run import SystemRun
from placesim.results.simulation import Result
from placesim.results.tiling import TiledOp, Tiling


class _ChipPlan(NamedTuple):
    """What `tile` makes of the whole model on one member's chip."""

    tiling: Tiling
    result: Result


class _Attempt(NamedTuple):
    chips: Mapping[str, _ChipPlan]
    plan: Graph
    after: Result


def plan_on_system(request: Request, pipeline: Pipeline) -> tuple[Tiling, Result]:
    """Return the layouts of each chip's own ops, and the simulation of that plan."""
    planner = _Planner(request, pipeline)
    before, found = planner.before, planner.find_plan()
    after, default = found.after, planner.default
    run, main = after.run, found.chips[default.main_member].tiling
    assert isinstance(run, SystemRun)
    settings, is_table = _list_settings(found.chips), run.sized.is_op_table
    ops = tuple(_list_ops(found.chips, run))
    remarks = [note("place.spread", loads=run.loads)]
    remarks += [note("tile.across_chips")] if sum(bool(e.op_count) for e in run.loads) > 1 else []
    remarks += [note("tile.tuned", settings=settings)] if settings else []
    tunable = [each for each in found.chips.values() if each.tiling.config_api]
    apis = dict.fromkeys(str(each.tiling.config_api) for each in tunable)
    notes = (text for each in tunable or found.chips.values() for text in _list_own_notes(each))
    warnings = (
        text
        for tiling, result in found.chips.values()
        for text in tiling.warnings
        if text not in result.warnings
    )
    is_saved, is_recorded = before.policy == "saved", default.sized.is_laid_out
    tiling = defer(
        Tiling,
        {
            key: partial(_list_tensors, found.chips, run, key)
            for key in ("tensors", "default_tensors")
        },
        model=after.model,
        hardware=after.hardware,
        structure=after.structure,
        baseline="saved" if is_saved else "recorded" if is_recorded else "default",
        fits=None if is_table else after.fits,
        default_fits=None if is_table else before.fits,
        latency_ms=after.latency_ms,
        interval_ms=after.interval_ms,
        basis=after.basis,
        default_ms=before.latency_ms,
        default_basis=before.basis,
        saved_ms=(before.latency_ms or 0.0) - (after.latency_ms or 0.0),
        tie_fraction=main.tie_fraction,
        memory=(*after.memory, *(_list_on_chip_memory(run))),
        failures=after.failures,
        notes=tuple(dict.fromkeys((*word_all(remarks, "note"), *notes, *after.notes))),
        warnings=tuple(dict.fromkeys((*after.warnings, *warnings))),
        ops=ops,
        plan=found.plan,
        complete=after.complete,
        uncounted=after.uncounted,
        config_api=" and ".join(apis) or None,
        core_grid=main.core_grid,
        settings=settings,
        rewrites=tuple(each for chip in found.chips.values() for each in chip.tiling.rewrites),
        rewrites_saved_ms=sum((op.saved_ms for op in ops if op.rewritten), 0.0),
    )
    return tiling, after


class _Planner:
    """A request on a system, with its default: the run without its pins of layouts and tilings."""

    def __init__(self, request: Request, pipeline: Pipeline) -> None:
        self.request, self.pipeline, pins = request, pipeline, request.placement_pins
        system = load_system(request.chip, pick_own_figures(request.overrides))
        setups = set_up_members(request.chip, system, request.overrides)
        self.patterns = {name: list_chip_pins(pins, system, each) for name, each in setups.items()}
        self.configs = {p for own in self.patterns.values() for p in own if pins[p] != REWRITTEN}
        self.unpinned = replace(
            request, pins=keep_choices(request.pins, pins.keys() - self.configs)
        )
        default = pipeline.run(self.unpinned)
        assert isinstance(default, SystemRun)
        self.default, self.before = default, build_result(default)

    def find_plan(self) -> _Attempt:
        """Try the graph as a person would write it, then as it stands, and else change nothing."""
        if self.before.policy != "saved":
            with suppress(PlacesimError):  # A rewrite may join ops that pins keep apart.
                found = self._try(may_rewrite=True)
                if self.configs or not is_worse(found.after, self.before):
                    return found
        found = self._try(may_rewrite=False)
        if self.configs or not is_worse(found.after, self.before):
            return found
        chips = {name: _take_defaults(each) for name, each in found.chips.items()}
        return _Attempt(chips, make_plan(self.default), self.before)

    def _try(self, may_rewrite: bool) -> _Attempt:
        busy = self.default.busy_members
        chips = {name: self._plan_chip(name, run, may_rewrite) for name, run in busy.items()}
        layouts = {
            name: {**choices.ops, **choices.added_ops}
            for name, (tiling, _) in chips.items()
            if tiling.plan
            and (choices := tiling.plan.choices)
            and (choices.ops or choices.added_ops)
        }
        tuned = self.unpinned.set(_list_settings(chips))
        plan = make_plan(run_multi_device(tuned, self.pipeline, layouts))
        replay = replace(tuned, graph=evolve(plan, settings=None), dims={}, policy=None)
        return _Attempt(chips, plan, build_result(self.pipeline.run(replay)))

    def _plan_chip(self, member: str, run: Run, may_rewrite: bool) -> _ChipPlan:
        graph, pins = run.sized, keep_choices(self.request.pins, self.patterns[member])
        if not (may_rewrite or graph.choices):  # A graph that has choices is searched as it stands.
            graph = with_choices(graph, run.profile.family, {})
        return _ChipPlan(*plan_on_chip(replace(run.request, graph=graph, pins=pins), self.pipeline))


def _take_defaults(chip: _ChipPlan) -> _ChipPlan:
    tiling = chip.tiling
    ops = (
        replace(op, verdict="default", chosen=op.default, runners_up=(), saved_ms=0.0)
        for op in tiling.ops
    )
    return chip._replace(tiling=evolve(tiling, ops=tuple(ops), tensors=tiling.default_tensors))


def _list_settings(chips: Mapping[str, _ChipPlan]) -> dict[str, str]:
    by_member = (qualify(name, each.tiling.settings) for name, each in chips.items())
    return {key: value for settings in by_member for key, value in settings.items()}


def _list_own_notes(chip: _ChipPlan) -> Iterator[str]:
    """Yield the notes of a chip's search, without those that are worded anew for the system."""
    others = {*chip.result.notes, word(note("tile.tuned", settings=chip.tiling.settings))}
    return (text for text in chip.tiling.notes if text not in others)


def _find_own_ops(run: SystemRun, member: str, chip: _ChipPlan) -> dict[str, str]:
    """Return the device of each op of a chip's graph that is placed on that member."""
    devices, member_of = find_devices(run, chip.result.run), run.system.devices
    return {name: device for name, device in devices.items() if member_of[device] == member}


def _list_ops(chips: Mapping[str, _ChipPlan], run: SystemRun) -> Iterator[TiledOp]:
    for member, chip in chips.items():
        own = _find_own_ops(run, member, chip)
        yield from (replace(op, device=own[op.name]) for op in chip.tiling.ops if op.name in own)


def _list_tensors(
    chips: Mapping[str, _ChipPlan], run: SystemRun, key: str
) -> tuple[StoredTensor, ...]:
    """Return each tensor as the first member that reads or writes it stores it."""
    found: dict[str, StoredTensor] = {}
    for member, chip in chips.items():
        own, graph = _find_own_ops(run, member, chip), chip.result.run.graph
        used = {t.name for op in graph.ops if op.name in own for t in (*op.inputs, *op.outputs)}
        for each in getattr(chip.tiling, key):
            if each.name in used or each.name not in graph.tensors:
                found.setdefault(each.name, each)
    return tuple(found.values())


def _list_on_chip_memory(run: SystemRun) -> Iterator[MemoryUse]:
    """Yield each member's memories of one core, at their peak in the whole model."""
    for member, chip in run.busy_members.items():
        yield from (evolve(use, device=member) for use in chip.memory if use.per_core and use.fits)
