"""A trace's rows as samples: lowered and given terms by the code that simulates a graph."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from placesim import schedule
from placesim.config.setup import Setup
from placesim.cost import basis, timing
from placesim.cost.fitting.samples import WHOLE_MODEL, Part, Sample
from placesim.errors import PlacesimError
from placesim.frontends.traces import Row
from placesim.ir import Choice, Graph, Op, Recording
from placesim.lowering import cost_classes
from placesim.lowering.kernels import Kernel, KernelCounters, Target, Terms
from placesim.lowering.placement import place
from placesim.passes import porting

# Assumptions that a fit starts from: a call with no launch in the profile, and a host's copy.
_CALL_MS = 0.01
_COPY_BYTES_PER_MS = 1e7


def of_ops(family: Target, rows: Sequence[Row]) -> Iterator[Sample]:
    """The samples of the rows that time one op. An op runs as timed, with no conversion."""
    timed = [(row, row.subject) for row in rows if isinstance(row.subject, Op)]
    choices = {
        op.name: replace(row.choice or Choice(device=""), device=row.device or _unit(family, op))
        for row, op in timed
    }
    kernels: dict[str, list[Kernel]] = defaultdict(list)
    for graph in _graphs(family, timed):
        for kernel in family.lower(graph, choices).kernels:
            if kernel.ops:
                kernels[kernel.ops[0]].append(kernel)
    for row, op in timed:
        device = choices[op.name].device
        own = kernels[op.name]
        if row.host:  # The launch of a lone kernel cannot be told from the call, which has it.
            own = [each._replace(work=replace(each.work, launches=0)) for each in own]
        parts = (*_parts(family, own), *_host(family, device, op, row.host))
        yield _sample(family, row, device, op.kind, parts, 0.0)


def of_model(family: Target, row: Row, graph: Graph, setup: Setup | None = None) -> Sample:
    """The sample of a whole model, placed as `simulate` would, with the row's device as policy.

    `setup` gives the model the user's precision.
    """
    if not graph.has_shapes:
        raise PlacesimError(f"its time can only be used with its shapes. {graph.shapes_from}")
    if graph.cut_off:
        raise PlacesimError("the file is cut off, so the time is of more than it holds")
    graph = setup.ported(graph) if setup else porting.for_family(graph, family)
    placement = place(graph, family, row.device, None, {})
    problem = timing.modelled(family, lowered := basis.lowered(graph, family, placement)).problem
    done = schedule.run(problem)
    counted = done.critical_path if problem.concurrent else range(len(problem.tasks))
    fixed_ms = done.latency_ms - sum(problem.tasks[at].duration_ms for at in counted)
    parts = _parts(family, [lowered.kernels[at] for at in counted])
    used = [part.device for part in parts]
    device = placement.target if placement.target in used else used[0]
    return _sample(family, row, device, WHOLE_MODEL, parts, max(fixed_ms, 0.0))


def _unit(family: Target, op: Op) -> str:
    """The accelerator, or the one of its partners that takes such an op."""
    runtime = family.profile.runtime
    if not runtime.partners:
        return runtime.accelerator
    return next(each for each in family.usable_devices(None) if not family.refusal(op, each))


def _graphs(family: Target, timed: Sequence[tuple[Row, Op]]) -> Iterator[Graph]:
    """An op that a host calls is a model of its own. Any other stands in the middle of one."""
    recording = Recording(family=family.profile.family)
    if inner := tuple(op for row, op in timed if not row.host):
        yield Graph("trace", inner, structure="bag", recording=recording)
    for op in (op for row, op in timed if row.host):
        yield Graph(
            op.name, (op,), tuple(each for each in op.inputs if not each.constant), op.outputs
        )


def _sample(
    family: Target, row: Row, device: str, kind: str, parts: tuple[Part, ...], fixed_ms: float
) -> Sample:
    return Sample(
        chip=family.profile.name,
        device=device,
        kind=kind,
        workload=row.workload,
        measured_ms=row.time_ms,
        parts=parts,
        fixed_ms=fixed_ms,
        row=row.number,
        name=row.name,
    )


def _parts(family: Target, kernels: Sequence[Kernel]) -> tuple[Part, ...]:
    counts = Counter((kernel.device, kernel.work) for kernel in kernels)
    return tuple(Part(*key, family.terms(*key), count) for key, count in counts.items())


def _host(family: Target, device: str, op: Op, includes: str | None) -> Iterator[Part]:
    if includes is None:
        return
    given, made = (
        sum(each.stored_bytes for each in tensors if not each.constant) * (includes == "copies")
        for tensors in (op.inputs, op.outputs)
    )
    terms = {
        "call": family.profile.runtime.launch_ms.get(device) or _CALL_MS,
        "copy_in": given / _COPY_BYTES_PER_MS,
        "copy_out": made / _COPY_BYTES_PER_MS,
    }
    yield Part(
        device,
        KernelCounters(activation_bytes=given + made, cost_class=cost_classes.HOST),
        Terms((), terms),
    )
