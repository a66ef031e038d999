"""How much of each input the L2 cache no longer holds, by the bytes moved since it was touched."""

from collections.abc import Iterator, Sequence

from placesim.ir import Graph
from placesim.passes.fusion import FusionGroup

# An assumption: a tensor starts to leave when the traffic since its last use is this part of the
# cache, and is gone when that traffic is this part.
_FIRST, _LAST = 0.5, 1.25
_GRADES = 8
_NEVER = -1


def moved_bytes(group: FusionGroup) -> int:
    """What it puts through the cache."""
    return 0 if group.is_view else group.head.read_bytes + group.ops[-1].written_bytes


def cold_parts(
    graph: Graph, groups: Sequence[FusionGroup], traffic: Sequence[int], l2_bytes: int
) -> Iterator[list[float]]:
    """For each step's inputs, from each step's moved bytes. A model runs again and again."""
    touched: dict[str, int] = {}
    moved, whole, has_edges = 0, sum(traffic), graph.structure == "dag"
    for group, own in zip(groups, traffic, strict=True):
        if has_edges:
            since = [moved - touched.get(each.name, moved - whole + own) for each in group.inputs]
            last = moved - (since[0] if group.is_view and since else 0)
            touched.update((each.name, last) for each in (*group.inputs, *group.outputs))
            moved += own
        else:
            since = [whole - own if each < 0 else each for each in _as_listed(group)]
        yield [_cold((each + own) / l2_bytes) for each in since]


def _as_listed(group: FusionGroup) -> list[int]:
    """A trace's own guess. Otherwise weights are cold, and the rest was just written."""
    listed, inputs = group.head.attrs.get("reuse_bytes"), group.inputs
    if isinstance(listed, tuple) and len(listed) == len(inputs):
        return [each if isinstance(each, int) else _NEVER for each in listed]
    return [_NEVER if each.constant else 0 for each in inputs]


def _cold(filled: float) -> float:
    return round(min(max((filled - _FIRST) / (_LAST - _FIRST), 0), 1) * _GRADES) / _GRADES
