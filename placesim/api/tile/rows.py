"""A search's outcome op by op: the choice, the default and the runners-up."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace

from placesim.cost import anchoring
from placesim.hardware import Profile
from placesim.ir import Choice, Graph, Op
from placesim.lowering.kernels import Target
from placesim.lowering.search_space import Space, StoredTensor
from placesim.results.simulation import Result
from placesim.results.tiling import Alternative, TiledOp
from placesim.schedule import Buffer
from placesim.search import tiling as search
from placesim.search.tiling import Bar, Step

# An assumption, for a profile that has no held-out error of its own.
_UNFITTED_TIE = 0.5
# A change that saves less of the whole, in all layers together, is not worth a line of code.
_LEAST_SHARE = 0.001
_RUNNERS_UP = 3


@dataclass(frozen=True, slots=True)
class Found:
    """`choices` has those that differ from the default."""

    choices: Mapping[str, Choice]
    ops: tuple[TiledOp, ...]
    tensors: tuple[StoredTensor, ...]
    tie: float | None
    notes: tuple[str, ...]
    warnings: tuple[str, ...] = ()
    api: str | None = None
    core_grid: tuple[int, int] | None = None


def tie_of(profile: Profile) -> float:
    """The model's typical error for one op."""
    fitted = profile.fitted(profile.runtime.accelerator)
    return fitted.op_error.median_error if fitted and fitted.op_error else _UNFITTED_TIE


def searched(family: Target, space: Space, graph: Graph, before: Result) -> Found:
    """`before` is the simulation of the default."""
    is_bag = graph.structure == "bag"
    bar = Bar(tie_of(family.profile), 0.0 if is_bag else _LEAST_SHARE * (before.latency_ms or 0))
    usual, plan = search.defaults(space), search.best(space, bar)
    named = {op.name: op for op in graph.ops}
    measured = anchoring.measured_ms(graph) if before.basis == "measured" else {}
    overflows = [set(space.overflows([step.option for step in each])) for each in (usual, plan)]
    ops, choices = [], {}
    for at, (node, old, new) in enumerate(zip(space.nodes, usual, plan, strict=True)):
        if node.is_pinned or not new.option.is_default:
            choices[node.ops[0]] = space.choice(new.option)
        scale = measured.get(node.ops[0], 0.0) / (old.option.time_ms or 1) or 1.0
        default, chosen = (
            _alternative(space, at, step, scale, at not in failing)
            for step, failing in zip((old, new), overflows, strict=True)
        )
        others = tuple(_runners_up(space, at, new, scale, bar))
        is_tie = any(each.why_not == "tie" for each in others)
        verdict = "changed" if not new.option.is_default else "tie" if is_tie else "default"
        row = _row([named[name] for name in node.ops], chosen, default)
        saved_ms = (old.option.time_ms - new.option.time_ms) * scale
        verdict = "pinned" if node.is_pinned else verdict
        ops.append(replace(row, verdict=verdict, runners_up=others, saved_ms=saved_ms))
    tensors, notes = space.tensors([step.option for step in plan]), _notes(graph, bar.tie)
    remarks = tuple(notes), tuple(space.warnings)
    return Found(choices, tuple(ops), tuple(tensors), bar.tie, *remarks, space.api, space.grid)


def unplanned(space: Space) -> tuple[StoredTensor, ...]:
    """The tensors where nothing is changed."""
    return tuple(space.tensors([step.option for step in search.defaults(space)]))


def _notes(graph: Graph, tie: float) -> Iterator[str]:
    yield (
        f"A choice must be faster by over {tie:.0%}, the model's typical error for an op. Less is "
        "a tie, and the default stays."
    )
    if graph.is_laid_out:
        yield "What the file does not record of an op is taken as the runtime's default."
    if graph.structure == "bag":
        yield "With no edges, each op is planned alone and keeps its tensors' layouts."


def _alternative(space: Space, at: int, step: Step, scale: float, fits: bool) -> Alternative:
    setting = space.setting(at, step.option)
    return Alternative(
        **{each.name: getattr(setting, each.name) for each in fields(setting)},
        duration_ms=step.option.time_ms * scale,
        on_chip_bytes=step.peak_bytes,
        fits=fits,
    )


def _runners_up(space: Space, at: int, step: Step, scale: float, bar: Bar) -> Iterator[Alternative]:
    """The fastest others, for the inputs as the plan leaves them."""
    seen, chosen = {space.setting(at, step.option).choice}, step.option
    for option in sorted(space.options(at, step.states), key=lambda each: each.time_ms):
        if len(seen) > _RUNNERS_UP:
            return
        if (choice := space.setting(at, option).choice) in seen:
            continue
        seen.add(choice)
        other = replace(step, option=option)
        fits = other.peak_bytes <= space.capacity_bytes
        is_tie = (
            chosen.is_default and bar.score_ms(option, space.nodes[at].repeats) >= chosen.time_ms
        )
        why = "slower" if option.time_ms >= chosen.time_ms else "tie" if is_tie else "neighbours"
        yield replace(
            _alternative(space, at, other, scale, fits), why_not=why if fits else "does not fit"
        )


def _row(ops: Sequence[Op], chosen: Alternative, default: Alternative) -> TiledOp:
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


def as_the_runtime_does(
    family: Target, graph: Graph, result: Result, buffers: Mapping[str, Buffer]
) -> Found:
    """For a runtime that takes no choices, what it is expected to do by itself."""
    groups: dict[str, list[Op]] = {}
    rows = {row.name: row for row in result.ops}
    for op in graph.ops:
        groups.setdefault(rows[op.name].fused_into or op.name, []).append(op)
    ops = []
    for name, group in groups.items():
        row = rows[name]
        tiling = {"tiles": row.tiles or 1}
        choice = row.device + f" tiles:{row.tiles}" * (tiling["tiles"] > 1)
        only = Alternative(
            choice=choice, kernels=row.kernels, tiling=tiling, duration_ms=row.duration_ms
        )
        ops.append(_row(group, only, only))
    tensors = (
        StoredTensor(
            name=name,
            shape=tensor.shape,
            dtype=tensor.dtype,
            layout="row_major",
            memory=family.profile.memories[buffers[name].memory].level,
            logical_bytes=tensor.logical_bytes,
            stored_bytes=max(buffers[name].size_bytes, tensor.stored_bytes),
            constant=tensor.constant,
        )
        for name, tensor in graph.tensors.items()
        if name in buffers
    )
    note = (
        f"The runtime of {family.profile.name} takes no layouts or tilings from its user, so this "
        "is what it is expected to do by itself."
    )
    return Found({}, tuple(ops), tuple(tensors), None, (note,))
