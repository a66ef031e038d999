"""A search's outcome op by op: the choice, the default and the runners-up."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace

from placesim.api.tile import rewrites
from placesim.cost import anchoring
from placesim.hardware import Profile
from placesim.ir import Choice, Graph, Op
from placesim.ir.diagnostics import Diagnostic, note
from placesim.lowering.search_space import TilingSpace
from placesim.lowering.tunable import Setting, StoredTensor, TunableTarget
from placesim.pipeline import Run
from placesim.results.simulation import Result
from placesim.results.tiling import Alternative, CodeChange, TiledOp
from placesim.search.tiling import Step, Threshold, find_best_plan, follow_defaults

# An assumption, for a profile that has no held-out error of its own.
_UNFITTED_TIE = 0.5
# A change that saves less of the whole, in all layers together, is not worth a line of code.
_LEAST_SHARE = 0.001
_RUNNERS_UP = 3
_SETTING_FIELDS = tuple(each.name for each in fields(Setting))


@dataclass(frozen=True, slots=True)
class TilingOutcome:
    """What a search chose, with the rows that report it."""

    choices: Mapping[str, Choice]
    """The choices that are pinned or differ from the default, by op."""
    ops: tuple[TiledOp, ...]
    tensors: tuple[StoredTensor, ...]
    diagnostics: tuple[Diagnostic, ...]
    tie: float | None = None
    config_api: str | None = None
    core_grid: tuple[int, int] | None = None
    rewrites: tuple[CodeChange, ...] = ()


def tie_fraction(profile: Profile) -> float:
    """Return the cost model's typical error for one op, within which two choices tie."""
    fitted = profile.fitted(profile.runtime.accelerator)
    return fitted.op_error.median_error if fitted and fitted.op_error else _UNFITTED_TIE


def search(run: Run, default: Run, pins: Mapping[str, Choice]) -> TilingOutcome:
    """Search an unrolled run for the best layouts and tilings, and set them beside a default's."""
    assert default.compiled.lowering
    assert run.compiled.lowering
    assert run.setup
    graph, time_ms = run.graph, run.setup.cost_model.time_ms
    space = TilingSpace(run.compiled.lowering, pins, time_ms)
    usual = space if default is run else TilingSpace(default.compiled.lowering, {}, time_ms)
    least_ms = 0.0 if graph.is_op_table else _LEAST_SHARE * (default.latency_ms or 0.0)
    threshold = Threshold(tie_fraction(run.profile), least_ms)
    plan = find_best_plan(space, threshold)
    chosen = [step.option for step in plan]
    program = space.link(chosen)
    changed = [
        at for at, node in enumerate(space.nodes) if node.is_pinned or not chosen[at].is_default
    ]
    # An optimiser would choose anew for the neighbours of what has changed.
    saved = range(len(chosen)) if changed and space.lowering.optimizer else changed
    choices = {space.nodes[at].ops[0]: space.choice(at, chosen[at]) for at in saved}
    measured_ms = anchoring.measured_ms(graph) if run.estimate.basis == "measured" else {}
    return TilingOutcome(
        choices,
        tuple(_compare_plans(space, usual, threshold, plan, measured_ms)),
        tuple(space.target.stored_tensors(program)),
        (*_diagnose(graph, threshold.tie), *space.lowering.report_ignored(program.sequences, pins)),
        threshold.tie,
        space.target.config_api,
        space.target.core_grid,
        tuple(rewrites.list_code_changes(usual.lowering, space.lowering)),
    )


def list_tensors(run: Run) -> tuple[StoredTensor, ...]:
    """Return the tensors of an unrolled run on a tunable target, as they are stored."""
    target = run.compiled.lowering and run.compiled.lowering.target
    assert isinstance(target, TunableTarget)
    return tuple(target.stored_tensors(run.program))


def _diagnose(graph: Graph, tie: float) -> Iterator[Diagnostic]:
    yield note("tile.tie", tie=tie)
    if graph.is_laid_out:
        yield note("tile.unrecorded")
    if graph.is_op_table:
        yield note("tile.op_table")


def _compare_plans(
    space: TilingSpace,
    usual: TilingSpace,
    threshold: Threshold,
    plan: Sequence[Step],
    measured_ms: Mapping[str, float],
) -> Iterator[TiledOp]:
    """Yield each node's row. The times of an op that was measured are scaled to that."""
    defaults, nodes, old_nodes = follow_defaults(usual), space.lowering.nodes, usual.lowering.nodes
    failing = set(space.overflows([step.option for step in plan]))
    old_failing = set(usual.overflows([step.option for step in defaults]))
    for at, olds in enumerate(rewrites.match_nodes(old_nodes, nodes)):
        node, new = space.nodes[at], plan[at]
        old_ms = sum(defaults[each].option.time_ms for each in olds)
        scale = measured_ms.get(node.ops[0], 0.0) / (old_ms or 1) or 1.0
        chosen = _to_alternative(space, new, scale, at not in failing)
        default = _join(
            [_to_alternative(usual, defaults[n], scale, n not in old_failing) for n in olds]
        )
        others = tuple(_list_runners_up(space, at, new, scale, threshold))
        is_rewritten = rewrites.is_rewritten([old_nodes[each] for each in olds], nodes[at])
        is_changed = not new.option.is_default
        if usual is not space:
            is_changed = is_rewritten or (chosen.choice, new.option.time_ms) != (
                default.choice,
                old_ms,
            )
        is_tie = any(each.why_not == "tie" for each in others)
        verdict = "changed" if is_changed else "tie" if is_tie else "default"
        yield replace(
            _make_row(nodes[at].group.ops, chosen, default),
            verdict="pinned" if node.is_pinned else verdict,
            runners_up=others,
            saved_ms=(old_ms - new.option.time_ms) * scale,
            rewritten=is_rewritten,
        )


def _join(ways: Sequence[Alternative]) -> Alternative:
    """Return several ops as one, which has the choice of the costliest and the kernels of all."""
    if len(ways) < 2:
        return ways[0] if ways else Alternative(choice="", duration_ms=0.0)
    return replace(
        max(ways, key=lambda way: way.duration_ms or 0.0),
        kernels=tuple(kernel for way in ways for kernel in way.kernels),
        duration_ms=sum(way.duration_ms or 0.0 for way in ways),
        on_chip_bytes=max(way.on_chip_bytes or 0 for way in ways),
        fits=all(way.fits for way in ways),
    )


def _to_alternative(
    space: TilingSpace, step: Step, scale: float, fits: bool, why_not: str | None = None
) -> Alternative:
    setting = space.setting(step.option)
    return Alternative(
        **{name: getattr(setting, name) for name in _SETTING_FIELDS},
        duration_ms=step.option.time_ms * scale,
        on_chip_bytes=step.peak_bytes,
        fits=fits,
        why_not=why_not,
    )


def _list_runners_up(
    space: TilingSpace, at: int, step: Step, scale: float, threshold: Threshold
) -> Iterator[Alternative]:
    """Yield a node's fastest other options, for its inputs as the plan leaves them."""
    seen, chosen, repeats = (
        {space.setting(step.option).choice},
        step.option,
        space.nodes[at].repeats,
    )
    for option in sorted(space.options(at, step.states), key=lambda each: each.time_ms):
        if len(seen) > _RUNNERS_UP:
            return
        if (choice := space.setting(option).choice) in seen:
            continue
        seen.add(choice)
        other = Step(option, step.states, step.held_bytes)
        fits = other.peak_bytes <= space.capacity_bytes
        is_tie = chosen.is_default and threshold.score_ms(option, repeats) >= chosen.time_ms
        why = "slower" if option.time_ms >= chosen.time_ms else "tie" if is_tie else "neighbours"
        yield _to_alternative(space, other, scale, fits, why if fits else "does not fit")


def _make_row(ops: Sequence[Op], chosen: Alternative, default: Alternative) -> TiledOp:
    output = next(iter(ops[-1].outputs), None)
    return TiledOp(
        name=ops[0].name,
        type=ops[0].type,
        kind=ops[0].kind,
        module=ops[0].module,
        shape=output.shape if output else None,
        output=output.name if output else None,
        fused=tuple(op.name for op in ops[1:]),
        verdict="default",
        chosen=chosen,
        default=default,
    )


def describe_defaults(result: Result) -> TilingOutcome:
    """Return what a runtime that takes no choices is expected to do by itself."""
    graph, profile, buffers = result.run.graph, result.run.profile, result.run.program.buffers
    groups: dict[str, list[Op]] = {}
    rows = {row.name: row for row in result.ops}
    for op in graph.ops:
        groups.setdefault(rows[op.owner].fused_into or op.owner, []).append(op)
    ops = []
    for name, group in groups.items():
        row = rows[name]
        tiling = {"tiles": row.tiles or 1}
        choice = f"{row.device} tiles:{row.tiles}" if tiling["tiles"] > 1 else row.device
        only = Alternative(
            choice=choice, kernels=row.kernels, tiling=tiling, duration_ms=row.duration_ms
        )
        ops.append(_make_row(group, only, only))
    tensors = (
        StoredTensor(
            name=name,
            shape=tensor.shape,
            dtype=tensor.dtype,
            layout="row_major",
            memory=profile.memories[buffers[name].memory].level,
            logical_bytes=tensor.logical_bytes,
            stored_bytes=max(buffers[name].size_bytes, tensor.stored_bytes),
            constant=tensor.constant,
        )
        for name, tensor in graph.tensors.items()
        if name in buffers
    )
    remark = note("tile.not_tunable", chip=profile.name)
    return TilingOutcome({}, tuple(ops), tuple(tensors), (remark,))
