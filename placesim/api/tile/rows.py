"""A search's outcome op by op: the choice, the default and the runners-up."""

from collections.abc import Container, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from itertools import count
from typing import Any

from placesim.api.tile import rewrites
from placesim.cost import anchoring
from placesim.hardware import Profile
from placesim.ir import Choice, Graph, Op
from placesim.ir.diagnostics import Diagnostic, note
from placesim.lowering.driver import Lowering
from placesim.lowering.search_space import Option, TilingSpace
from placesim.lowering.tunable import Setting, StoredTensor, TunableTarget
from placesim.pipeline import Run
from placesim.results.simulation import Result
from placesim.results.tiling import Alternative, CodeChange, TiledOp
from placesim.search.tiling import Step, Threshold, find_best_plan, follow_defaults

# An assumption, for a profile that has no held-out error of its own.
_UNFITTED_TIE = 0.5
# A change that saves less of the whole, in all layers together, is not worth a line of code.
_LEAST_SHARE = 0.001
# Other layouts of an op's inputs save little more than a reshard, which is a small part of the op.
_MOST_LAG = 0.5
_RUNNERS_UP = 3
_MOST_REPLAYS = 3
_SETTING_FIELDS = tuple(each.name for each in fields(Setting))


@dataclass(frozen=True, slots=True)
class TilingOutcome:
    """What a search chose, with the rows that report it."""

    choices: Mapping[str, Choice]
    """The choices that are pinned or differ from the default, by op."""
    ops: tuple[TiledOp, ...]
    diagnostics: tuple[Diagnostic, ...]
    tie: float | None = None
    config_api: str | None = None
    core_grid: tuple[int, int] | None = None
    rewrites: tuple[CodeChange, ...] = ()


def tie_fraction(profile: Profile) -> float:
    """Return the cost model's typical error for one op, within which two choices tie."""
    fitted = profile.fitted(profile.runtime.accelerator)
    return fitted.op_error.median_error if fitted and fitted.op_error else _UNFITTED_TIE


def search(lowering: Lowering, default: Run, pins: Mapping[str, Choice]) -> TilingOutcome:
    """Search a lowering for the best layouts and tilings, and set them beside an unrolled run's."""
    assert default.compiled.lowering
    assert default.setup
    graph, time_ms = lowering.graph, default.setup.cost_model.time_ms
    space = usual = TilingSpace(lowering, pins, time_ms)
    if default.compiled.lowering is not lowering:
        usual = TilingSpace(default.compiled.lowering, {}, time_ms)
    least_ms = 0.0 if graph.is_op_table else _LEAST_SHARE * (default.latency_ms or 0.0)
    threshold = Threshold(tie_fraction(default.profile), least_ms)
    if space.target.keeps_tensors_on_chip:
        threshold = threshold._replace(waives_tie_in_chains=True, most_lag=_MOST_LAG)
    plan = find_best_plan(space, threshold)
    sequences, choices = [step.option.sequence for step in plan], _list_choices(space, plan)
    return TilingOutcome(
        choices,
        tuple(_Comparison(space, usual, threshold, default).list_rows(plan, choices)),
        (*_diagnose(graph, threshold.tie), *lowering.report_ignored(sequences, pins)),
        threshold.tie,
        space.target.config_api,
        space.target.core_grid,
        tuple(rewrites.list_code_changes(usual.lowering, lowering)),
    )


def _list_choices(space: TilingSpace, plan: Sequence[Step]) -> dict[str, Choice]:
    """Return what a plan must hold: what has changed, and what an optimiser would then change."""
    nodes, lowering, choices, known = space.nodes, space.lowering, {}, dict[Option, Choice]()
    left = [at for at, n in enumerate(nodes) if n.is_pinned or not plan[at].option.is_default]
    for rounds in count(1):
        for at in left:
            if (option := plan[at].option) not in known:
                known[option] = space.choice(at, option)
            choices[nodes[at].ops[0]] = known[option]
        if not (left and lowering.optimizer):
            break
        replay = lowering.with_choices(lowering.graph, {**lowering.choices, **choices})
        left = [
            at
            for at, sequence in enumerate(replay.compile()[0].sequences)
            if nodes[at].ops[0] not in choices
            and (rounds > _MOST_REPLAYS or sequence.config != plan[at].option.sequence.config)
        ]
    return choices


def list_tensors(run: Run) -> tuple[StoredTensor, ...]:
    """Return the tensors of an unrolled run, as they are stored."""
    target = run.compiled.lowering and run.compiled.lowering.target
    if isinstance(target, TunableTarget):
        return tuple(target.stored_tensors(run.program))
    buffers, memories = run.program.buffers, run.profile.memories
    return tuple(
        StoredTensor(
            name=name,
            shape=tensor.shape,
            dtype=tensor.dtype,
            layout="row_major",
            memory=memories[buffers[name].memory].level,
            logical_bytes=tensor.logical_bytes,
            stored_bytes=max(buffers[name].size_bytes, tensor.stored_bytes),
            constant=tensor.constant,
        )
        for name, tensor in run.graph.tensors.items()
        if name in buffers
    )


def _diagnose(graph: Graph, tie: float) -> Iterator[Diagnostic]:
    yield note("tile.tie", tie=tie)
    if graph.is_laid_out:
        yield note("tile.unrecorded")
    if graph.is_op_table:
        yield note("tile.op_table")


class _Comparison:
    """Sets a plan of one space beside the defaults of another, which may be the same."""

    def __init__(
        self, space: TilingSpace, usual: TilingSpace, threshold: Threshold, default: Run
    ) -> None:
        self.space, self.usual, self.threshold = space, usual, threshold
        self.defaults = follow_defaults(usual)
        self.failing = set(usual.locate(default.compiled.memory_plan.failures))
        is_measured = default.estimate.basis == "measured"
        self.measured_ms = anchoring.measured_ms(default.graph) if is_measured else {}

    def list_rows(self, plan: Sequence[Step], choices: Container[str]) -> Iterator[TiledOp]:
        """Yield each node's row. Nodes that run alike share all but their names."""
        nodes, old_nodes = self.space.lowering.nodes, self.usual.lowering.nodes
        failing = set(self.space.overflows([step.option for step in plan]))
        known: dict[Hashable, dict[str, Any]] = {}
        for at, olds in enumerate(rewrites.match_nodes(old_nodes, nodes)):
            ops, step, fits = nodes[at].group.ops, plan[at], at not in failing
            befores = tuple([(self.defaults[n], n not in self.failing) for n in olds])
            if (key := (step, fits, befores, self.measured_ms.get(ops[0].name))) not in known:
                is_rewritten = rewrites.is_rewritten([old_nodes[n] for n in olds], nodes[at])
                known[key] = self._compare(at, step, fits, befores, is_rewritten)
            row = known[key]
            is_held = ops[0].name in choices and row["verdict"] != "pinned"
            yield _make_row(ops, **row | {"verdict": "changed"} if is_held else row)

    def _compare(
        self,
        at: int,
        step: Step,
        fits: bool,
        befores: Sequence[tuple[Step, bool]],
        is_rewritten: bool,
    ) -> dict[str, Any]:
        """Return the fields of a row. The times of an op that was measured are scaled to that."""
        node, old_ms = self.space.nodes[at], sum(old.option.time_ms for old, _ in befores)
        scale = self.measured_ms.get(node.ops[0], 0.0) / (old_ms or 1) or 1.0
        chosen = _to_alternative(self.space, step, scale, fits)
        default = _join([_to_alternative(self.usual, old, scale, ok) for old, ok in befores])
        others = tuple(_list_runners_up(self.space, at, step, scale, self.threshold))
        # An op that a rewrite adds, or that runs no kernel, has changed only if it takes a choice.
        is_comparable = self.usual is not self.space and befores and (step.option.time_ms or old_ms)
        is_same = (chosen.choice, step.option.time_ms) == (default.choice, old_ms)
        is_changed = is_comparable and (is_rewritten or not is_same)
        is_tie = any(each.why_not == "tie" for each in others)
        verdict = "changed" if is_changed else "tie" if is_tie else "default"
        return {
            "verdict": "pinned" if node.is_pinned else verdict,
            "chosen": chosen,
            "default": default,
            "runners_up": others,
            "saved_ms": (old_ms - step.option.time_ms) * scale,
            "rewritten": is_rewritten,
        }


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


def _make_row(ops: Sequence[Op], **fields: Any) -> TiledOp:
    output = next(iter(ops[-1].outputs), None)
    return TiledOp(
        name=ops[0].name,
        type=ops[0].type,
        kind=ops[0].kind,
        module=ops[0].module,
        shape=output.shape if output else None,
        output=output.name if output else None,
        fused=tuple(op.name for op in ops[1:]),
        **fields,
    )


def describe_defaults(result: Result) -> TilingOutcome:
    """Return what a runtime that takes no choices is expected to do by itself."""
    graph, profile = result.run.graph, result.run.profile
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
        ops.append(_make_row(group, verdict="default", chosen=only, default=only))
    remark = note("tile.not_tunable", chip=profile.name)
    return TilingOutcome({}, tuple(ops), (remark,))
