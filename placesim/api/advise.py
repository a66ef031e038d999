"""Advice: the changes that a user can make, each simulated, and the best few kept."""

from __future__ import annotations

import glob
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from placesim.api.scenario import PIN, flags
from placesim.config.setup import Setup
from placesim.errors import PlacesimError
from placesim.formatting import list_names, pluralise
from placesim.lowering.placement import REWRITTEN, matching
from placesim.lowering.runtime_options import Lever
from placesim.lowering.search_space import TunableTarget
from placesim.pipeline import Run, run_of
from placesim.results.simulation import Advice, Island, Result, run_behind
from placesim.targets import runtime_options_of

if TYPE_CHECKING:
    from placesim.results.tiling import Tiling

MOST_OPS = 3000
"""Each change costs another simulation, so a larger graph gets advice only on request."""
_MOST_ADVICE = 4
_MOST_REWRITES = 3
_LEAST_PCT = 2.0
_AS_MUCH_WORK = "if the new ops do no more work"
_OF_COUNTED_WORK = "the work that is not counted comes on top"
_UNFITTED = "that time is from peak rates, and less sure"


def advised(
    result: Result,
    setup: Setup,
    is_bounded: bool = False,
    plan: tuple[Tiling, Result] | None = None,
) -> Result:
    """The result with its advice, or with a note on why it has none. `plan` spares a search."""
    run = run_behind(result)
    if not run.graph.has_shapes or run.graph.catalog or result.cut_off:
        return result
    if is_bounded and len(run.graph.ops) > MOST_OPS:
        note = f"With over {MOST_OPS:,} ops, advice takes a while. Add --advice to get it."
        return replace(result, notes=(*result.notes, note))._of(run)
    levers = [*runtime_options_of(setup.family).levers(run.graph, run.placement.usable)]
    # Where the model's float type keeps all of it off the target, no single op is to blame.
    is_all_off = all(placed.cause for placed in run.placement.ops.values())
    is_its_type = is_all_off and any("activations" in lever.settings for lever in levers)
    rewrites = [] if is_its_type else list(_rewrites(run, result))
    found = [_advice(run, lever, after) for lever, after in _tried(run, levers)]
    found += _worth_joining([_advice(run, lever, after) for lever, after in _tried(run, rewrites)])
    if isinstance(setup.family, TunableTarget):
        found += _layouts(run, plan)
    useful = [each for each in found if _is_useful(each, result)]
    useful.sort(key=lambda each: (each.fits is False, each.latency_ms))
    return replace(result, advice=tuple(_distinct(useful))[:_MOST_ADVICE])._of(run)


def _tried(run: Run, levers: Sequence[Lever]) -> Iterator[tuple[Lever, Run]]:
    """The run with each lever that might help, and that its own pins and policy allow."""
    is_plain = run.is_modelled and not run.timed.is_anchored and run.fits is not False
    for lever in levers:
        if is_plain and lever.least_ms >= run.done.latency_ms:
            continue
        try:
            after = run_of(run.scenario.set(lever.settings), like=run)
        except PlacesimError:
            continue
        if after.lowered is not run.lowered and not _is_only_replanned(run, after):
            yield lever, after


def _is_only_replanned(before: Run, after: Run) -> bool:
    """A further device that stays idle saves nothing, whatever a model of the planner does anew."""
    added = set(after.placement.usable) - set(before.placement.usable)
    return bool(added) and not any(kernel.device in added for kernel in after.lowered.kernels)


def _advice(run: Run, lever: Lever, after: Run) -> Advice:
    before_ms, after_ms = run.latency_ms or 0.0, after.latency_ms or 0.0
    is_new = run.timed.basis != "spec" or after.placement.usable != run.placement.usable
    is_unfitted = is_new and after.timed.basis == "spec"
    caveats = (
        lever.caveat,
        _UNFITTED if is_unfitted else None,
        _OF_COUNTED_WORK if after.uncounted else None,
    )
    return Advice(
        change=lever.change,
        flags=flags(after.scenario, run.scenario) or None,
        latency_ms=after_ms,
        saved_ms=before_ms - after_ms,
        saved_pct=100 * (1 - after_ms / before_ms) if before_ms else 0.0,
        fits=after.fits,
        basis=after.timed.basis,
        caveat="; ".join(filter(None, caveats)) or None,
    )


def _layouts(run: Run, plan: tuple[Tiling, Result] | None) -> Iterator[Advice]:
    from placesim.api.tile.planning import planned

    try:
        tiling, after = plan or planned(run.scenario, run)
    except PlacesimError:
        return  # The user's pins leave the search no legal way.
    if changed := sum(op.verdict == "changed" for op in tiling.ops):
        change = f"Give {pluralise(changed, 'op')} the layouts and tilings that placesim tile finds"
        lever = Lever(change, {}, "its configs have not been compiled")
        yield replace(_advice(run, lever, run_behind(after)), flags=None)


def _rewrites(run: Run, result: Result) -> Iterator[Lever]:
    """Each of the costliest causes of leaving the target, and then all of those together."""
    groups: dict[str, list[Island]] = defaultdict(list)
    for island in result.islands:
        if island.cause == "unsupported" and island.rewrite:
            groups[island.rewrite].append(island)
    if sum(island.share_pct or 0.0 for island in result.islands) < _LEAST_PCT:
        return
    ranked = sorted(groups.items(), key=lambda item: -sum(i.share_pct or 0.0 for i in item[1]))
    ops, target = {op.name: op for op in run.graph.ops}, result.target_label
    together: dict[str, str] = {}
    types: list[str] = []
    for rewrite, islands in ranked[:_MOST_REWRITES]:
        names = [name for island in islands for name in island.ops]
        pins = dict.fromkeys((PIN + each for each in _patterns(run, names)), REWRITTEN)
        together, types = together | pins, [*types, *(ops[name].type for name in names)]
        what, way = list_names(ops[name].type for name in names), rewrite.rstrip(".")
        yield Lever(
            f"Rewrite {what} for the {target}: {way[:1].lower()}{way[1:]}", pins, _AS_MUCH_WORK
        )
    if len(ranked) > 1:
        yield Lever(
            f"Rewrite {list_names(types)} together for the {target}", together, _AS_MUCH_WORK
        )


def _worth_joining(rewrites: list[Advice]) -> list[Advice]:
    """The last is all of them together, which is advice only if it beats each of them alone."""
    savings = [each.saved_pct for each in rewrites]
    is_idle = len(savings) > 1 and savings[-1] < max(savings[:-1]) + _LEAST_PCT
    return rewrites[:-1] if is_idle else rewrites


def _patterns(run: Run, names: Sequence[str]) -> Iterator[str]:
    """Pins for just these ops: their type where that has no others, and else their names."""
    by_type, wanted = defaultdict(list), set(names)
    for op in (each for each in run.graph.ops if each.name in wanted):
        by_type[op.type].append(op.name)
    for op_type, members in by_type.items():
        is_exact = set(matching(run.graph, glob.escape(op_type))) <= wanted
        yield from map(glob.escape, [op_type] if is_exact else members)


def _is_useful(advice: Advice, result: Result) -> bool:
    if result.fits is False and advice.fits is not False:
        return True
    return advice.saved_pct >= _LEAST_PCT and (advice.fits is not False or result.fits is False)


def _distinct(ranked: Sequence[Advice]) -> Iterator[Advice]:
    """The model has one setting of compute units, so only the best is advice."""
    seen = set()
    for advice in ranked:
        key = "units" if (advice.flags or "").startswith("--compute-units") else advice.change
        if key not in seen:
            seen.add(key)
            yield advice
