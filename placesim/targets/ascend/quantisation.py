"""A graph whose matmuls and convs with weights take their inputs in int8."""

from collections.abc import Iterator
from dataclasses import replace

from placesim.ir import Graph, Op, Tensor
from placesim.ir.builder import make_op
from placesim.ir.rewriting import rewritten
from placesim.passes.precision import is_float, weight_of

# These write into an older tensor, or do work that is not known, so they cannot change a type.
_KEEP_THEIR_TYPE = ("scatter", "unknown", "update")


def quantise_inputs(graph: Graph, *, fuses: bool) -> Graph:
    """Give each matmul and conv with weights an int8 input.

    With `fuses`, a tensor that only they read is written in int8 and never stored as floats.
    Any other tensor, and each input of the model, stays as it is and gets an int8 copy.
    """
    if fuses and graph.structure != "bag":
        names = _read_only_in_int8(graph)
        graph = rewritten(
            graph,
            lambda each, _: replace(each, dtype="int8") if each.name in names else each,
            lambda op: op,
        )
    return replace(graph, ops=tuple(_insert_quantize_ops(graph)))


def _takes_int8(op: Op, is_alone: bool) -> bool:
    return bool(weight_of(op, is_alone)) and is_float(op.inputs[0]) and not op.inputs[0].constant


def _read_only_in_int8(graph: Graph) -> set[str]:
    """Find the tensors that nothing needs as floats. A view has the type of what it renames."""
    as_int8, as_floats = set[str](), {each.name for each in (*graph.given, *graph.outputs)}
    for op in reversed(graph.ops):
        made = {each.name for each in op.outputs}
        if op.kind in _KEEP_THEIR_TYPE:
            as_floats |= made
        is_narrow_view = op.kind == "view" and made <= as_int8 and made.isdisjoint(as_floats)
        narrow = op.inputs[:1] if is_narrow_view or _takes_int8(op, is_alone=False) else ()
        as_int8.update(each.name for each in narrow if is_float(each) and not each.constant)
        as_floats.update(each.name for each in op.inputs[len(narrow) :])
    names = as_int8 - as_floats
    for op in graph.ops:
        if op.kind == "view" and not (op.inputs and op.inputs[0].name in names):
            names.difference_update(each.name for each in op.outputs)
    return names


def _insert_quantize_ops(graph: Graph) -> Iterator[Op]:
    is_alone, copies = graph.structure == "bag", dict[str, Tensor]()
    for op in graph.ops:
        if not _takes_int8(op, is_alone):
            yield op
            continue
        x = op.inputs[0]
        if x.name not in copies:
            copy = copies[x.name] = replace(x, name=f"{x.name}:int8", dtype="int8", strides=None)
            if not is_alone:
                yield make_op(
                    copy.name, "quantize", "quantize", [("x", x)], [copy], module=op.module
                )
        yield replace(op, inputs=(copies[x.name], *op.inputs[1:]))
