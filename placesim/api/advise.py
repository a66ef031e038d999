"""Advice: the changes that a user can make, each simulated, and the best few kept."""

from __future__ import annotations

import glob
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from placesim.api.job_levers import confine, merge_levers
from placesim.api.routes import list_other_routes, time_other_routes
from placesim.config.narrowing import edit, qualify, widen
from placesim.config.request import PIN, format_flags
from placesim.errors import PlacesimError
from placesim.formatting import list_names, pluralise
from placesim.ir import Op
from placesim.ir.diagnostics import note
from placesim.ir.provenance import trace_ops
from placesim.lowering.runtime_options import Lever
from placesim.lowering.tunable import TunableTarget
from placesim.on_demand import evolve
from placesim.passes.pins import REWRITTEN, match_ops
from placesim.passes.precision import FLOATS, is_precision_key
from placesim.pipeline import Run
from placesim.report.messages import word
from placesim.results.job_run import JobRun, list_runs
from placesim.results.multi_device_run import SystemRun, find_chip_run
from placesim.results.simulation import Advice, Island, Result

if TYPE_CHECKING:
    from placesim.results.tiling import Tiling

MOST_OPS = 3000
"""Each change costs another simulation, so a larger graph gets advice only on request."""
_MOST_ADVICE = 4
"""Changes of precision come on top, so that they crowd out none that keeps the model's accuracy."""
_MOST_REWRITES = 3
_LEAST_PCT = 2.0
_AS_MUCH_WORK = "if the new ops do no more work"
_OF_COUNTED_WORK = "the work that is not counted comes on top"
_LOADING_ON_TOP = "the time to load each comes on top"
_UNFITTED = "that time rests on few timings or none, and is less sure"


def add_advice(
    result: Result, is_bounded: bool = False, plan: tuple[Tiling, Result] | None = None
) -> Result:
    """Return the result with its advice, or with a note on why it has none.

    With `is_bounded`, a large graph gets none. `plan` is the outcome of `tile`, if that has run.
    """
    run = result.run
    setup = find_chip_run(run).setup
    if not (setup and run.graph.has_shapes) or run.graph.catalog or result.cut_off:
        return result
    if is_bounded and sum(each.graph.op_count for each in list_runs(run)) > MOST_OPS:
        return evolve(
            result, notes=(*result.notes, word(note("advice_skipped", most_ops=MOST_OPS)))
        )
    if isinstance(run, JobRun):
        found = list(_try_for_job(run, result.model_results))
    else:
        levers, rewrites = _list_levers(result)
        found = [
            *_try_levers(run, levers),
            *_drop_idle_joint_rewrite([*_try_levers(run, rewrites)]),
        ]
        if isinstance(setup.target, TunableTarget):
            found += _try_layouts(run, plan)
    if result.route:
        result = evolve(result, route=time_other_routes(run, result.route))
    useful = [each for each in found if _is_useful(each.advice, result)]
    useful.sort(key=_rank)
    return evolve(result, advice=tuple(_keep_best_of_each(useful)))


class _Trial(NamedTuple):
    lever: Lever
    advice: Advice


def _list_levers(result: Result) -> tuple[list[Lever], list[Lever]]:
    """Return the changes of a setting, and the rewrites, that might help one model."""
    run = result.run
    if isinstance(run, SystemRun):
        return list(_list_system_levers(run)), []
    assert run.setup
    options = run.setup.target.options
    levers = [*options.levers(run.graph, run.placement.usable), *_list_fused_ops(run)]
    remedies = _list_remedies(run)
    settings = [each.settings for each in remedies]
    levers = remedies + [each for each in levers if each.settings not in settings]
    levers += list_other_routes(run).values()
    # Where the model's float type keeps all of it off the target, no single op is to blame.
    is_all_off = all(placed.cause for placed in run.placement.ops.values())
    is_its_type = is_all_off and any(each.settings.get("activations") in FLOATS for each in levers)
    return levers, [] if is_its_type else list(_list_rewrites(run.unrolled, result))


def _list_system_levers(run: SystemRun) -> Iterator[Lever]:
    """Yield another policy, and the changes that might help the chip that has most of the work."""
    if run.placement.policy == "fill":
        yield Lever("Put each op on the device where it ends first", {"policy": "heft"})
    member = run.main_member
    chip, first = run.members[member], next(iter(run.system.members.values()))
    assert chip.setup
    # A precision without a member's name is for the chips of the first member.
    is_first = run.system.members[member].profile == first.profile
    for lever in (
        *chip.setup.target.options.levers(chip.graph, chip.placement.usable),
        *_list_fused_ops(chip),
    ):
        if "compute_units" not in lever.settings:
            named = {f"{member}.{key}": value for key, value in lever.settings.items()}
            settings = qualify(member, lever.settings) if is_first else named
            yield lever._replace(settings=settings, least_ms=0.0)


def _list_remedies(run: Run) -> list[Lever]:
    assert run.setup
    is_stuck = run.compiled.memory_plan.failures
    found = run.setup.target.list_remedies(run.unrolled.program) if is_stuck else ()
    return [each._replace(is_remedy=True) for each in found]


def _try_for_job(run: JobRun, results: Sequence[Result]) -> Iterator[_Trial]:
    """Simulate each change on all the models that it might help, and each model's own rewrites."""
    least_ms = run.latency_ms * _LEAST_PCT / 100
    found = [_list_levers(each) for each in results]
    yield from _try_levers(run, merge_levers(run, [levers for levers, _ in found], least_ms))
    for called, (_, rewrites) in zip(run.models, found, strict=True):
        if called.total_ms >= least_ms and called.is_network:
            own = [confine(each, run, [called]) for each in rewrites]
            yield from _drop_idle_joint_rewrite([*_try_levers(run, own)])
    if run.fits is False and (after := run.unload_each()).fits is not False:
        change = "Unload each model before the next is loaded"
        lever = Lever(change, {}, _LOADING_ON_TOP, is_remedy=True)
        yield _Trial(lever, replace(_to_advice(run, lever, after), flags="--one-at-a-time"))


def _try_levers(run: Run, levers: Sequence[Lever]) -> Iterator[_Trial]:
    """Simulate each lever that might help, and that the run's own pins and policy allow."""
    is_plain = run.is_modelled and not run.estimate.is_anchored and run.fits is not False
    for lever in levers:
        if is_plain and lever.least_ms >= run.schedule.latency_ms:
            continue
        try:
            after = run.pipeline.run(edit(run.request, lever.settings))
        except PlacesimError:
            continue
        pairs = zip(list_runs(run), list_runs(after), strict=True)
        if any(
            new.program is not old.program and not _is_only_replanned(old, new)
            for old, new in pairs
        ):
            yield _Trial(lever, _to_advice(run, lever, after))


def _is_only_replanned(before: Run, after: Run) -> bool:
    """Return whether a device was added but stays idle, so that it can have saved nothing."""
    added = set(after.placement.usable) - set(before.placement.usable)
    return bool(added) and not any(kernel.device in added for kernel in after.program.kernels)


def _find_receivers(before: Run, after: Run) -> set[str]:
    """Return the devices that take over an op from another, or that had no op before."""
    old, new = (
        {name: choice.device for name, choice in run.placement.choices.items()}
        for run in (before, after)
    )
    moved_to = {device for name, device in new.items() if old.get(name, device) != device}
    return moved_to | (set(new.values()) - set(old.values()))


def _to_advice(run: Run, lever: Lever, after: Run) -> Advice:
    before_ms, after_ms = run.latency_ms or 0.0, after.latency_ms or 0.0
    is_new = run.estimate.basis != "spec" or after.placement.usable != run.placement.usable
    is_unfitted = is_new and after.estimate.basis == "spec"
    pairs = zip(list_runs(run), list_runs(after), strict=True)
    receivers = {device for old, new in pairs for device in _find_receivers(old, new)}
    if isinstance(after, SystemRun):
        chips = (after.members[after.system.devices[each]].profile for each in receivers)
        is_unfitted |= any(chip.is_barely_known(chip.runtime.accelerator) for chip in chips)
    else:
        is_unfitted |= any(map(after.profile.is_barely_known, receivers))
    caveats = (
        lever.caveat,
        _UNFITTED if is_unfitted else None,
        _OF_COUNTED_WORK if after.uncounted else None,
    )
    return Advice(
        change=lever.change,
        flags=format_flags(widen(after.request), widen(run.request)) or None,
        latency_ms=after_ms,
        saved_ms=before_ms - after_ms,
        saved_pct=100 * (1 - after_ms / before_ms) if before_ms else 0.0,
        fits=after.fits,
        basis=after.estimate.basis,
        caveat="; ".join(filter(None, caveats)) or None,
    )


def _try_layouts(run: Run, plan: tuple[Tiling, Result] | None) -> Iterator[_Trial]:
    from placesim.api.tile.planning import plan_tiling

    try:
        tiling, after = plan or plan_tiling(run.request, run.pipeline)
    except PlacesimError:
        return  # The user's pins leave the search no legal way.
    if changed := sum(op.verdict == "changed" for op in tiling.ops):
        change = f"Give {pluralise(changed, 'op')} the layouts and tilings that placesim tile finds"
        caveat = "its configs have not been compiled"
        if tiling.rewrites:
            caveat += f", and need {pluralise(len(tiling.rewrites), 'rewrite')} of the model's code"
        lever = Lever(change, {}, caveat)
        yield _Trial(lever, replace(_to_advice(run, lever, after.run), flags=None))


def _list_fused_ops(run: Run) -> Iterator[Lever]:
    """Yield the runtime's fused op for each pattern that it leaves spelt out."""
    assert run.setup
    for name, count in run.spelt_out.items():
        change = f"Use {run.profile.runtime.fused_ops[name]} for {name} x{count:,}"
        yield Lever(change, {f"{run.setup.target.fusions_key}.{name}": "fused"})


def _list_rewrites(run: Run, result: Result) -> Iterator[Lever]:
    """Yield a rewrite of each costly cause of leaving the target, and then one of them all."""
    groups: dict[str, list[Island]] = defaultdict(list)
    offered = {each.why.rewrite for each in run.placement.ops.values() if each.why.is_setting}
    for island in result.islands:
        if island.cause == "unsupported" and island.rewrite and island.rewrite not in offered:
            groups[island.rewrite].append(island)
    if sum(island.share_pct or 0.0 for island in result.islands) < _LEAST_PCT:
        return
    ranked = sorted(groups.items(), key=lambda item: -sum(i.share_pct or 0.0 for i in item[1]))
    ops = {name: each.written for name, each in trace_ops(run.graph).items()}
    target = result.target_label
    together: dict[str, str] = {}
    types: list[str] = []
    for rewrite, islands in ranked[:_MOST_REWRITES]:
        names = [name for island in islands for name in island.ops]
        pins = dict.fromkeys(
            (PIN + each for each in _find_patterns(run, [ops[name] for name in names])), REWRITTEN
        )
        together, types = together | pins, [*types, *(ops[name].type for name in names)]
        what, way = list_names(ops[name].type for name in names), rewrite.rstrip(".")
        yield Lever(
            f"Rewrite {what} for the {target}: {way[:1].lower()}{way[1:]}", pins, _AS_MUCH_WORK
        )
    if len(ranked) > 1:
        yield Lever(
            f"Rewrite {list_names(types)} together for the {target}", together, _AS_MUCH_WORK
        )


def _drop_idle_joint_rewrite(rewrites: list[_Trial]) -> list[_Trial]:
    """Drop the last rewrite, which is all of them together, unless it beats each of them alone."""
    savings = [each.advice.saved_pct for each in rewrites]
    is_idle = len(savings) > 1 and savings[-1] < max(savings[:-1]) + _LEAST_PCT
    return rewrites[:-1] if is_idle else rewrites


def _find_patterns(run: Run, ops: Sequence[Op]) -> Iterator[str]:
    """Yield patterns for just these ops: their type if no other op has it, else their names."""
    by_type, names = defaultdict(list), {op.name for op in ops}
    wanted = {op.name for op in run.graph.ops if op.owner in names}
    for op in ops:
        by_type[op.type].append(op.name)
    for op_type, members in by_type.items():
        is_exact = set(match_ops(run.graph, glob.escape(op_type))) <= wanted
        yield from map(glob.escape, [op_type] if is_exact else dict.fromkeys(members))


def _is_useful(advice: Advice, result: Result) -> bool:
    if result.fits is False and advice.fits is not False:
        return True
    return advice.saved_pct >= _LEAST_PCT and (advice.fits is not False or result.fits is False)


def _rank(trial: _Trial) -> tuple[bool, float]:
    """Return a key that puts what fits first: the remedies in their own order, then the fastest."""
    lever, advice = trial
    return advice.fits is False, 0.0 if lever.is_remedy and advice.fits else advice.latency_ms


def _keep_best_of_each(ranked: Sequence[_Trial]) -> Iterator[Advice]:
    """Yield the best advice in order, with only one of the settings of compute units."""
    seen = set[str]()
    for lever, advice in ranked:
        key = next((key for key in lever.settings if key.endswith("compute_units")), advice.change)
        if any(is_precision_key(each.rpartition("/")[2]) for each in lever.settings):
            yield advice
        elif key not in seen and len(seen) < _MOST_ADVICE:
            seen.add(key)
            yield advice
