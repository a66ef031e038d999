"""Find the tensors that are a model's cache of keys and values."""

from collections.abc import Collection, Iterable, Iterator

from placesim.ir import Graph, Op, Tensor
from placesim.ir.dtypes import is_float
from placesim.ir.use_def import UseDef

_MOVING_KINDS = frozenset(("view", "transpose", "slice", "copy", "update", "scatter"))
# Batch, heads, length and size.
_CACHE_RANK = 4


def find_kv_caches(graph: Graph) -> set[str]:
    """Return the names of the caches, and of all that is only moved out of them.

    A cache is updated in place, or is an input that is extended and returned, or is the keys or
    the values of an attention that the model is given or returns beside its result.
    """
    index, given = graph.use_def, {each.name for each in graph.inputs}
    caches = set[str]()
    for op in graph.ops:
        if op.kind == "update" and op.inputs:
            caches.add(op.inputs[0].name)
        elif op.operator == "concat" or op.kind == "scatter":
            if op.outputs and op.outputs[0].name in index.returned:
                caches.update(t.name for t in op.inputs if t.name in given and _is_cache_like(t))
        elif op.kind == "attention" and op.inputs:
            sources = (each for operand in op.inputs[1:3] for each in _trace_back(index, operand))
            is_bare_kernel = op.inputs[0].name in given and "page_table" not in op.roles
            is_one_query = op.dims and getattr(op.dims, "queries", 0) == 1
            for each in sources if is_one_query or not is_bare_kernel else ():
                if _is_cache_like(each) and (each.name in given or each.name in index.returned):
                    caches.add(each.name)
    return follow_moves(graph.ops, caches)


def follow_moves(ops: Iterable[Op], names: Collection[str]) -> set[str]:
    """Return some tensors' names, with those of all that later ops only move out of them."""
    found = set(names)
    for op in ops:
        if op.kind in _MOVING_KINDS:
            moved = op.inputs if op.operator == "concat" else op.inputs[:1]
            if any(each.name in found for each in moved):
                found.update(each.name for each in op.outputs)
    return found


def _is_cache_like(tensor: Tensor) -> bool:
    return len(tensor.shape) == _CACHE_RANK and is_float(tensor.dtype) and not tensor.constant


def _trace_back(index: UseDef, tensor: Tensor) -> Iterator[Tensor]:
    """Yield a tensor, and then each that it was only moved out of."""
    yield tensor
    while (op := index.producer(tensor)) and op.kind in _MOVING_KINDS and op.inputs:
        yield (tensor := op.inputs[0])
