"""placesim's own plan: a whole graph as versioned JSON. docs/plan-format.md describes it."""

import dataclasses
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

from pydantic import Field

from placesim.errors import PlacesimError, located
from placesim.frontends.mil.states import update_in_place
from placesim.frontends.plan_spellings import respell
from placesim.frontends.source import Source
from placesim.ir import (
    AttentionDims,
    Attribute,
    Choices,
    Compression,
    ConvDims,
    Graph,
    Layout,
    MatmulDims,
    Op,
    Recorded,
    Recording,
    Tensor,
    jobs,
)
from placesim.ir.export import Export
from placesim.ir.flexible_inputs import FlexibleInput, check_shapes
from placesim.ir.graph import Job, Member, Structure
from placesim.ir.settings import Settings
from placesim.ir.sizes import no_such_size, offer
from placesim.ir.task_costs import Costs
from placesim.ir.tensor import MAX_VALUE_ELEMENTS, Number, check_rank, pack_value
from placesim.ir.uncounted import Uncounted
from placesim.strict_models import Record, check_version, validating

FORMAT = "placesim-plan"
VERSION = 2
# A version-1 plan told of skipped rows only in these words, among its warnings.
_V1_SKIPPED = re.compile(r"Skipped [\d,]+ (of [\d,]+ )?rows?\. At ")
# It told of a changed batch only in a note that starts like this.
_V1_RESIZED = re.compile(r"The batch goes from \d+ to (\d{1,18})\.")
_KEYS_OF_A_JOB = {"format", "version", "name", "notes", "warnings", "uncounted", "job", "ops"}
_DIMS_KEYS = {ConvDims: "conv", MatmulDims: "matmul", AttentionDims: "attention"}
# JSON has no number for infinity, which attention masks hold.
_Number = int | float | Literal["inf", "-inf"]


class _Tensor(Record):
    shape: tuple[int, ...]
    dtype: str
    constant: bool = False
    strides: tuple[int, ...] | None = None
    layout: Layout | None = None
    compression: Compression | None = None
    dynamic: bool = False
    value: tuple[_Number, ...] | None = None


class _Op(Record):
    name: str
    kind: str
    type: str | None = None
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    roles: tuple[str, ...] = ()
    attrs: dict[str, Attribute] = Field(default_factory=dict)
    conv: ConvDims | None = None
    matmul: MatmulDims | None = None
    attention: AttentionDims | None = None
    label: str | None = None
    position: int | None = None
    recorded: Recorded | None = None
    same_as: str | None = None
    module: str | None = None
    scalars: dict[str, _Number] = Field(default_factory=dict)
    sources: tuple[str, ...] = ()


class _Member(Record):
    name: str
    calls: int = 1
    group: str | None = None
    owner: str | None = None
    plan: dict[str, Any]


class _Job(Record):
    members: tuple[_Member, ...] = Field(min_length=1, max_length=jobs.MOST_MODELS)
    one_at_a_time: bool = False


class Plan(Record):
    """A model as a graph of ops. docs/plan-format.md describes each key."""

    format: str
    version: int
    name: str | None = None
    structure: Structure = "dag"
    needs_conversion: bool = False
    export: Export | None = None
    cut_off: bool = False
    uncounted: tuple[Uncounted, ...] = ()
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    recording: Recording | None = None
    choices: Choices | None = None
    settings: Settings | None = None
    anchor: dict[str, Any] | None = None
    costs: Costs | None = None
    job: _Job | None = None
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    batch_size: int | None = None
    flexible_inputs: tuple[FlexibleInput, ...] = ()
    untyped: bool = False
    parameters: dict[str, _Tensor] = Field(default_factory=dict)
    other_weights: dict[str, _Tensor] = Field(default_factory=dict)
    tensors: dict[str, _Tensor] = Field(default_factory=dict)
    ops: tuple[_Op, ...] = Field(fail_fast=True)


def recognises(source: Source) -> bool:
    """Return whether the text is JSON that says it is a plan."""
    return f'"{FORMAT}"' in source.text and (source.json or {}).get("format") == FORMAT


def read(source: Source) -> Graph:
    """Return the graph that a plan holds, as it was given to `write`."""
    graph = _read_graph(source.json or {}, source.name)
    if graph.structure != "chain" and not graph.job and (asked := offer(source.dims, ())):
        raise no_such_size(min(asked), "a plan's shapes are fixed")
    return graph


def _read_graph(data: Mapping[str, Any], name: str) -> Graph:
    check_version(data.get("version"), VERSION, "version")
    with validating():
        plan = Plan.model_validate_json(json.dumps(data))
    if plan.version == 1:
        plan = _upgrade_version_1(plan)
    if plan.job:
        return _read_job(plan, plan.job, name if plan.name is None else plan.name)
    with located("anchor"):
        anchor = _read_graph(plan.anchor, name) if plan.anchor else None
    tensors = _read_tensors("tensors", plan.tensors)
    ops = []
    for index, op in enumerate(plan.ops):
        with located(f"ops.{index}"):
            made = _read_op(op, tensors)
            ops.append(respell(made) if plan.version == 1 else made)
    graph = Graph(
        name if plan.name is None else plan.name,
        tuple(ops),
        _look_up(plan.inputs, tensors),
        _look_up(plan.outputs, tensors),
        structure=plan.structure,
        parameters=tuple(_read_tensors("parameters", plan.parameters).values()),
        other_weights=tuple(_read_tensors("other_weights", plan.other_weights).values()),
        needs_conversion=plan.needs_conversion,
        export=plan.export,
        cut_off=plan.cut_off,
        uncounted=plan.uncounted,
        recording=plan.recording,
        choices=plan.choices,
        settings=plan.settings,
        anchor=anchor,
        costs=plan.costs,
        notes=plan.notes,
        warnings=plan.warnings,
        batch_size=plan.batch_size,
        flexible_inputs=plan.flexible_inputs,
        untyped=plan.untyped,
        format=FORMAT,
    )
    with located("flexible_inputs"):
        check_shapes(graph.flexible_inputs, {each.name: each.shape for each in graph.inputs})
    if unused := tensors.keys() - graph.tensors.keys():
        raise PlacesimError(f"tensors.{min(unused)}: no op, input or output uses this tensor")
    return update_in_place(graph) if plan.version == 1 and graph.has_edges else graph


def _read_job(plan: Plan, saved: _Job, name: str) -> Graph:
    if others := sorted(plan.model_fields_set - _KEYS_OF_A_JOB) or (["ops"] if plan.ops else []):
        raise PlacesimError(f"{others[0]}: a job has this only in the plans of its members")
    members = []
    for at, each in enumerate(saved.members):
        with located(f"job.members.{at}.plan"):
            graph = _read_graph(each.plan, each.name)
        names = {
            "name": each.name,
            "group": each.group or each.name,
            "owner": each.owner or each.name,
        }
        members.append(Member(graph=graph, calls=each.calls, **names))
    job = Job(
        members=tuple(members),
        one_at_a_time=saved.one_at_a_time,
        notes=plan.notes,
        warnings=plan.warnings,
        uncounted=plan.uncounted,
    )
    return jobs.join(name, job, FORMAT)


def _upgrade_version_1(plan: Plan) -> Plan:
    """Return the plan with a gap in the place of each warning that rows were skipped."""
    fix = "Mend those rows in the source, and convert it again."
    skipped = [each for each in plan.warnings if _V1_SKIPPED.match(each)]
    gaps = tuple(Uncounted(code="skipped_row", message=each, fix=fix) for each in skipped)
    warnings = tuple(each for each in plan.warnings if each not in skipped)
    batches = [int(found[1]) for found in map(_V1_RESIZED.match, plan.notes) if found]
    update = {"uncounted": plan.uncounted + gaps, "warnings": warnings}
    return plan.model_copy(update=update | {"batch_size": batches[-1] if batches else None})


def write(graph: Graph) -> str:
    """Return the plan of a graph, with a line for each tensor and op so that plans diff well.

    It has the lowest version that can hold the graph, so that older releases read what they can.
    """
    if graph.job:
        return _write_job(graph.name, graph.job)
    if not (graph.ops or graph.parameters):
        raise PlacesimError(f"{graph.name}: it has no ops, so there is no plan to write")
    weights = {"parameters": graph.parameters, "other_weights": graph.other_weights}
    version = 1 if _fits_version_1(graph) else VERSION
    apart = ("ops", "format", "catalog", "anchor", "origin", "llm", *weights)
    head = {"format": FORMAT, "version": version, **_collect_fields(graph, *apart)}
    parts = [
        *(f"{_write_json(key)}: {_write_json(value)}" for key, value in head.items()),
        *(f'"{key}": {_write_tensors(each)}' for key, each in weights.items() if each),
        *([f'"anchor": {write(graph.anchor).rstrip()}'] if graph.anchor else []),
        f'"tensors": {_write_tensors(graph.tensors.values())}',
        f'"ops": [{_join_lines(_write_json(_encode_op(op)) for op in graph.ops)}]',
    ]
    return "{\n " + ",\n ".join(parts) + "\n}\n"


def _write_job(name: str, job: Job) -> str:
    """Return the plan of a job, which holds a whole plan for each of its models."""
    own = _collect_fields(job, "members", "one_at_a_time")
    head = _write_json({"format": FORMAT, "version": VERSION, "name": name, **own, "ops": []})
    fields = (_write_json(_collect_fields(each, "graph")) for each in job.members)
    plans = (write(each.graph).rstrip() for each in job.members)
    members = (f'{own[:-1]}, "plan": {plan}}}' for own, plan in zip(fields, plans, strict=True))
    loading = f'"one_at_a_time": {_write_json(job.one_at_a_time)}'
    return f'{head[:-1]},\n "job": {{{loading}, "members": [{_join_lines(members)}]}}\n}}\n'


def _fits_version_1(graph: Graph) -> bool:
    added = graph.choices and graph.choices.added_ops
    return not (
        any((graph.settings, graph.uncounted, graph.anchor, graph.batch_size, graph.export, added))
        or graph.flexible_inputs
        or graph.untyped
        or graph.other_weights
        or any(op.scalars or op.sources or respell(op) is not op for op in graph.ops)
        or any(each.value for each in (*graph.tensors.values(), *graph.parameters))
    )


def _read_tensors(key: str, listed: Mapping[str, _Tensor]) -> dict[str, Tensor]:
    tensors = {}
    for name, tensor in listed.items():
        with located(f"{key}.{name}"):
            fields: dict[str, Any] = {**vars(tensor), "value": _read_value(tensor)}
            tensors[name] = Tensor(name, **fields)
    return tensors


def _read_value(tensor: _Tensor) -> tuple[Number, ...] | None:
    if tensor.value is None:
        return None
    check_rank(len(tensor.shape))
    value = pack_value(tensor.value, math.prod(tensor.shape), tensor.dtype)
    if value is None or not tensor.constant:
        raise PlacesimError(
            "a value needs a constant, and one number for all its elements or for each of at "
            f"most {MAX_VALUE_ELEMENTS}"
        )
    return value


def _write_number(number: Number) -> Number | str:
    return str(number) if number in (math.inf, -math.inf) else number


def _encode_tensor(tensor: Tensor) -> dict[str, Any]:
    value = {"value": list(map(_write_number, tensor.value))} if tensor.value else {}
    return _collect_fields(tensor, "name") | value


def _write_tensors(tensors: Iterable[Tensor]) -> str:
    entries = (f"{_write_json(each.name)}: {_write_json(_encode_tensor(each))}" for each in tensors)
    return f"{{{_join_lines(entries)}}}"


def _read_op(op: _Op, tensors: Mapping[str, Tensor]) -> Op:
    dims = [dims for dims in (op.conv, op.matmul, op.attention) if dims]
    if len(dims) > 1:
        raise PlacesimError("give only one of conv, matmul and attention")
    return Op(
        op.name,
        op.kind,
        op.kind if op.type is None else op.type,
        _look_up(op.inputs, tensors),
        _look_up(op.outputs, tensors),
        roles=op.roles,
        attrs=op.attrs,
        dims=dims[0] if dims else None,
        label=op.label,
        position=op.position,
        recorded=op.recorded,
        same_as=op.same_as,
        module=op.module,
        scalars=tuple(
            (role, float(n) if isinstance(n, str) else n) for role, n in op.scalars.items()
        ),
        sources=op.sources,
    )


def _look_up(names: tuple[str, ...], tensors: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
    try:
        return tuple(tensors[name] for name in names)
    except KeyError as error:
        raise PlacesimError(f"tensor '{error.args[0]}' is not listed under 'tensors'") from None


def _encode_op(op: Op) -> dict[str, Any]:
    fields = _collect_fields(op, "dims") | ({_DIMS_KEYS[type(op.dims)]: op.dims} if op.dims else {})
    if op.scalars:
        fields["scalars"] = {role: _write_number(number) for role, number in op.scalars}
    return fields


def _collect_fields(record: Any, *left_out: str) -> dict[str, Any]:
    """Return the fields of a dataclass that differ from their defaults."""
    return {
        field.name: value
        for field in dataclasses.fields(record)
        if field.init
        and field.name not in left_out
        and (value := getattr(record, field.name)) != field.default
        and (value != {} or field.default_factory is dataclasses.MISSING)
    }


def _write_json(value: Any) -> str:
    return json.dumps(value, default=_encode_value, allow_nan=False)


def _encode_value(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    return value.name if isinstance(value, Tensor) else _collect_fields(value)


def _join_lines(items: Iterator[str]) -> str:
    text = ",\n  ".join(items)
    return f"\n  {text}\n " if text else ""
