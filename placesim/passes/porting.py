"""A graph as one device family is to see it: converted, and without other families' records."""

from collections.abc import Callable
from dataclasses import replace
from math import prod

from placesim.errors import PlacesimError
from placesim.ir import ConvDims, Graph, Op, Tensor
from placesim.ir.rewriting import as_view, rewritten
from placesim.lowering.kernels import Target


def for_family(graph: Graph, family: Target) -> Graph:
    """The graph that the family's runtime would be given."""
    name = family.profile.family
    if graph.catalog and graph.recording and graph.recording.family != name:
        raise PlacesimError(
            f"this lists kernels that are compiled for {graph.recording.family} hardware. It is "
            f"no model, and {family.profile.name} can run none of them, so the pairing has no "
            f"meaning. Use `placesim inspect`, or --hw {graph.recording.family}"
        )
    if graph.recording and graph.recording.family != name:
        graph = _without_records(graph, graph.recording.family)
    if graph.choices and graph.choices.family != name:
        # A plan that has settings lists its choices among those that it drops.
        ignored = f"The plan's choices for {graph.choices.family} hardware are ignored."
        warnings = graph.warnings if graph.settings else (*graph.warnings, ignored)
        graph = replace(graph, choices=None, warnings=warnings)
    return family.convert(graph)


def _without_records(graph: Graph, maker: str) -> Graph:
    if not graph.has_shapes:
        raise PlacesimError(
            f"it was made for {maker} hardware, and moving it needs its shapes. {graph.shapes_from}"
        )
    ignored = f"What the file recorded on {maker} hardware is ignored."
    if any(tensor.layout for tensor in graph.tensors.values()):
        ignored = (
            f"The layouts that the file recorded for {maker} hardware are ignored, and ops that "
            "only change them are free."
        )
    graph = rewritten(graph, _logical_tensors(graph), _logical_op)
    return replace(graph, recording=None, warnings=(*graph.warnings, ignored))


def _logical_op(op: Op) -> Op:
    op = replace(op, recorded=None)
    return as_view(op) if op.operator == "relayout" else op


def _logical_tensors(graph: Graph) -> Callable[[Tensor, Op | None], Tensor]:
    """Drops a tensor's layout, and gives an image flattened to [1, 1, N*H*W, C] its axes back."""
    anywhere = {rows: axes for op in graph.ops for rows, axes in _images(op).items()}

    def logical(tensor: Tensor, op: Op | None) -> Tensor:
        if tensor.layout is None:
            return tensor
        shape = tensor.shape
        if len(shape) == 4 and shape[:2] == (1, 1) and not (tensor.constant or tensor.strides):
            axes = (_images(op) if op else {}).get(shape[2]) or anywhere.get(shape[2], shape[:3])
            shape = (*axes, shape[3])
        return replace(tensor, shape=shape, layout=None)

    return logical


def _images(op: Op) -> dict[int, tuple[int, ...]]:
    """The batch, height and width that an op reads or writes, by their product."""
    if isinstance(op.dims, ConvDims):
        found = [(op.dims.batch, *sizes) for sizes in (op.dims.out_size, op.dims.in_size)]
    else:
        given = [op.attrs.get(key) for key in ("batch_size", "input_height", "input_width")]
        found = [tuple(size for size in given if type(size) is int and size > 0)]
    return {prod(axes): axes for axes in found if len(axes) == 3}
