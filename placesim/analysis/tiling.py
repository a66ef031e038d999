"""`tile`: search a family's space, and simulate the result beside the default."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from placesim.analysis import anchoring, basis, porting
from placesim.analysis.placement import pinned, place
from placesim.analysis.result import Result
from placesim.analysis.simulation import simulate
from placesim.analysis.tiles import Alternative, TiledOp, Tiling
from placesim.devices import Family, load_family
from placesim.devices.space import Option, Space, StoredTensor, Tunable
from placesim.errors import PlacesimError, located
from placesim.graph import Choice, Choices, Graph, Op
from placesim.schedule import Buffer
from placesim.search import tiling as search
from placesim.search.tiling import Step

# An assumption, for a profile that has no held-out error of its own.
_UNFITTED_TIE = 0.5
# A change that saves less of the whole, in all layers together, is not worth a line of code.
_LEAST_SHARE = 0.001
_RUNNERS_UP = 3


@dataclass(frozen=True, slots=True)
class _Found:
    choices: Mapping[str, Choice]
    ops: tuple[TiledOp, ...]
    tensors: tuple[StoredTensor, ...]
    tie: float | None
    notes: tuple[str, ...]
    warnings: tuple[str, ...] = ()


def tile(
    graph: Graph,
    hw: str | Path,
    *,
    pins: Mapping[str, str] | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Tiling:
    """Choose each tensor's memory and sharding, and each op's grid, blocks and slices.

    Args:
        graph: What `load` returns.
        hw: A profile's name or path.
        pins: What the search must keep, by a pattern of op names, types, kinds or modules, such as
            {'conv': 'height_sharded'}.
        overrides: Values of the profile by dotted key, such as {'rules.grid': '8x7'}.

    Raises:
        PlacesimError: For any bad input.
    """
    family, pins = load_family(hw, overrides), pins or {}
    if not graph.has_shapes or not graph.ops:
        cause = "it has no ops" if graph.has_shapes else "it has no shapes. Add --graph model.mil"
        raise PlacesimError(f"{graph.name}: there is nothing to lay out, as {cause}")
    is_tunable = isinstance(family, Tunable)
    moves = {k: v for k, v in pins.items() if v in family.profile.devices or not is_tunable}
    before = simulate(graph, hw, pins=moves, overrides=overrides)
    with located(graph.name):
        ported = porting.for_family(graph, family)
        placement = place(ported, family, None, None, moves)
        choices = {name: placed.choice for name, placed in placement.ops.items()}
        if isinstance(family, Tunable):
            fixed: dict[str, Choice] = {}
            for pattern in (each for each in pins if each not in moves):
                fixed |= pinned(ported, family, pattern, pins[pattern])
            found = _searched(family, family.space(ported, choices, fixed), ported, before)
        else:
            found = _as_the_runtime_does(
                family, ported, before, basis.lowered(ported, family, placement).buffers
            )
        kept = ported.choices.ops if ported.choices else {}
        moved = {
            name: choices[name] for each in moves.items() for name in pinned(ported, family, *each)
        }
    plan, after = graph, before
    if found.choices or moved:
        saved = Choices(family=family.profile.family, ops={**kept, **moved, **found.choices})
        plan = replace(graph, choices=saved)
        after = simulate(plan, hw, overrides=overrides)
    return Tiling(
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
        saved_ms=(before.latency_ms or 0.0) - (after.latency_ms or 0.0),
        tie_fraction=found.tie,
        memory=after.memory,
        failures=after.failures,
        notes=(*found.notes, *(each for each in after.notes if "`placesim tile`" not in each)),
        warnings=tuple(dict.fromkeys((*before.warnings, *after.warnings, *found.warnings))),
        ops=found.ops,
        tensors=found.tensors,
        plan=plan,
    )


def _fits(graph: Graph, result: Result) -> bool | None:
    return None if graph.structure == "bag" else all(use.fits for use in result.memory)


def _searched(family: Family, space: Space, graph: Graph, before: Result) -> _Found:
    fitted = family.profile.fitted(family.profile.runtime.accelerator)
    tie = fitted.op_error.median_error if fitted and fitted.op_error else _UNFITTED_TIE
    least_ms = _LEAST_SHARE * (before.latency_ms or 0.0) * (graph.structure != "bag")
    usual, plan = search.defaults(space), search.best(space, tie, least_ms)
    named = {op.name: op for op in graph.ops}
    measured = anchoring.measured_ms(graph) if before.basis == "measured" else {}
    overflows = [set(space.overflows([step.option for step in each])) for each in (usual, plan)]
    ops, choices = [], {}
    for at, (node, old, new) in enumerate(zip(space.nodes, usual, plan, strict=True)):
        if node.is_pinned or not new.option.is_default:
            choices[node.ops[0]] = space.choice(new.option)
        scale = measured.get(node.ops[0], old.option.time_ms) / (old.option.time_ms or 1) or 1.0
        default, chosen = (
            _alternative(space, at, step, scale, at not in failing)
            for step, failing in zip((old, new), overflows, strict=True)
        )
        others = tuple(
            _runners_up(space, at, new, scale, (tie, least_ms / node.repeats), chosen.choice)
        )
        is_tie = any(each.why_not == "tie" for each in others)
        verdict = "changed" if not new.option.is_default else "tie" if is_tie else "default"
        saved_ms = (old.option.time_ms - new.option.time_ms) * scale
        row = _row([named[name] for name in node.ops], chosen, default)
        verdict = "pinned" if node.is_pinned else verdict
        ops.append(replace(row, verdict=verdict, runners_up=others, saved_ms=saved_ms))
    notes = [
        f"A choice must be faster by over {tie:.0%}, the model's typical error for an op. Less is a "
        "tie, and the default stays."
    ]
    if graph.is_laid_out:
        notes.append("What the file does not record of an op is taken as the runtime's default.")
    if graph.structure == "bag":
        notes.append("With no edges, each op is planned alone and keeps its tensors' layouts.")
    tensors = space.tensors([step.option for step in plan])
    return _Found(choices, tuple(ops), tuple(tensors), tie, tuple(notes), tuple(space.warnings))


def _alternative(space: Space, at: int, step: Step, scale: float, fits: bool) -> Alternative:
    setting = space.setting(at, step.option)
    return Alternative(
        **{each.name: getattr(setting, each.name) for each in fields(setting)},
        duration_ms=step.option.time_ms * scale,
        on_chip_bytes=step.peak_bytes,
        fits=fits,
    )


def _runners_up(
    space: Space, at: int, step: Step, scale: float, bar: tuple[float, float], chosen: str
) -> Iterator[Alternative]:
    """The fastest others, for the inputs as the plan leaves them."""
    seen = {chosen}
    for option in sorted(space.options(at, step.states), key=lambda each: each.time_ms):
        other = replace(step, option=option)
        fits = other.peak_bytes <= space.capacity_bytes
        if len(seen) <= _RUNNERS_UP and space.setting(at, option).choice not in seen:
            found = _alternative(space, at, other, scale, fits)
            seen.add(found.choice)
            yield replace(
                found, why_not=_why_not(option, step.option, *bar) if fits else "does not fit"
            )


def _why_not(option: Option, chosen: Option, tie: float, least_ms: float) -> str:
    if option.time_ms >= chosen.time_ms:
        return "slower"
    return "tie" if option.time_ms * (1 + tie) + least_ms >= chosen.time_ms else "neighbours"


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


def _as_the_runtime_does(
    family: Family, graph: Graph, result: Result, buffers: Mapping[str, Buffer]
) -> _Found:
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
    return _Found({}, tuple(ops), tuple(tensors), None, (note,))
