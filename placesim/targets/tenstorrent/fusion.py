"""What tt-mlir fuses in a framework's graph. One that is laid out has been fused already."""

from collections.abc import Mapping

from placesim.ir import Choice, Graph, Op
from placesim.passes import fusion
from placesim.passes.fusion import FusionGroup
from placesim.targets.tenstorrent.rules import HOST
from placesim.targets.tenstorrent.storage import TILE


def steps_of(graph: Graph, choices: Mapping[str, Choice]) -> list[FusionGroup]:
    """Products take their bias, batch norm and activation, and heads are joined in one kernel."""
    if graph.is_laid_out:
        return fusion.fused(graph, choices, lambda *_: False)
    readers, found = fusion.readers_of(graph), list[FusionGroup]()
    for group in fusion.fused(graph, choices, _fuses, readers):
        last = found[-1] if found else None
        is_alone = last and all(readers[each.name] == {group.head.name} for each in last.outputs)
        if (
            last
            and is_alone
            and last.device == group.device != HOST
            and _joins_heads(last, group.head)
        ):
            last.add(group.head)
        else:
            found.append(group)
    return found


def padded_by_halos(graph: Graph) -> set[str]:
    """The pads that only convs and pools read, which do their own padding."""
    readers = fusion.readers_of(graph)
    windows = {op.name for op in graph.ops if op.kind in ("conv", "pool")}
    pads = (op for op in graph.ops if op.operator == "pad" and op.outputs)
    return {op.name for op in pads if set() < readers[op.outputs[0].name] <= windows}


def _fuses(group: FusionGroup, op: Op) -> bool:
    is_applied = op.kind == "activation" and len(fusion.activation_inputs(op)) == 1
    is_folded = group.head.kind == "conv" or op.operator in ("add", "maximum")
    return group.device != HOST and (is_applied or (is_folded and fusion.is_scale_or_bias(op)))


def _joins_heads(group: FusionGroup, op: Op) -> bool:
    """[B, H, S, D] to [B, S, H, D], and that to [..., H * D]."""
    tensors = (*group.head.inputs[:1], *group.outputs, *op.outputs)
    if (group.ops[-1].operator, op.kind, len(tensors)) != ("transpose", "view", 3):
        return False
    given, turned, made = (each.shape for each in tensors)
    if len(given) != 4 or given[3] % TILE:
        return False
    batch, heads, length, size = given
    return turned == (batch, length, heads, size) and made[-1:] == (heads * size,)
