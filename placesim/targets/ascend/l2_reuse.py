"""How much of each input the L2 cache no longer holds, by the bytes moved since its last use."""

from collections.abc import Iterator, Sequence
from functools import cache
from math import ceil

from placesim.frontends.cann import traffic
from placesim.ir import Graph, Tensor
from placesim.ir.op import REUSE_BYTES, touched_fraction
from placesim.ir.repeats import Repeat
from placesim.passes.fusion import FusionGroup
from placesim.targets.ascend.rules import Rules
from placesim.targets.ascend.signatures import Operand

# Miss fractions are rounded to this many steps, so that similar ops share one signature.
_STEPS = 8
_NEVER = -1
# A tensor counts as used when at least this part of it is.
_MOST = 0.5


def count_traffic_bytes(group: FusionGroup, images: int) -> int:
    """Return the bytes that a group puts through the cache, for one of so many images."""
    if group.is_view:
        return 0
    head, is_kernel = group.head, group.is_isolated
    moved_bytes = traffic.count_read_bytes(head, is_kernel)
    if len(group.ops) == 1:
        moved_bytes += traffic.count_written_bytes(head, is_kernel)
    else:
        others = (each for each in group.inputs if not each.constant and each not in head.inputs)
        moved_bytes += sum(each.stored_bytes for each in (*others, *group.outputs))
    if images == 1:
        return moved_bytes
    weight_bytes = sum(each.stored_bytes for each in head.inputs if each.constant)
    return weight_bytes + (moved_bytes - weight_bytes) // images


def estimate_misses(
    rules: Rules,
    graph: Graph,
    groups: Sequence[FusionGroup],
    traffic_bytes: Sequence[int],
    repeats: Sequence[Repeat],
) -> list[tuple[float, ...]]:
    """Return the miss fraction of each input of each group, for a model that runs in a loop."""
    start, end, l2_bytes = rules.l2_eviction.start, rules.l2_eviction.end, rules.l2_bytes

    @cache
    def to_fraction(distance_bytes: int) -> float:
        evicted = (distance_bytes / l2_bytes - start) / (end - start)
        return round(min(max(evicted, 0), 1) * _STEPS) / _STEPS

    hidden_bytes = (sum(traffic_bytes[first:stop]) * (times - 1) for first, stop, times in repeats)
    run_bytes = sum(traffic_bytes) + sum(hidden_bytes)
    if rules.serves_llm:  # A few layers stand for a model whose weights no cache holds.
        run_bytes += ceil(end * l2_bytes)
    if graph.has_edges:
        distances = _measure_distances(groups, traffic_bytes, repeats, run_bytes)
    else:
        pairs = zip(groups, traffic_bytes, strict=True)
        distances = (_read_distances(group, own_bytes, run_bytes) for group, own_bytes in pairs)
    return [tuple(map(to_fraction, each)) for each in distances]


def mark_just_written(rules: Rules, operand: Operand, slices: int = 1) -> Operand:
    """Return an operand that the kernel before has written, which misses only if it is large."""
    is_evicted = slices == 1 and operand.size_bytes > rules.l2_bytes * rules.l2_eviction.start
    return operand.with_misses(float(is_evicted))


def _measure_distances(
    groups: Sequence[FusionGroup],
    traffic_bytes: Sequence[int],
    repeats: Sequence[Repeat],
    run_bytes: int,
) -> Iterator[list[int]]:
    """Yield each group's reuse distances: the bytes moved since each input's last use.

    The clock is the traffic so far, with every instance of a repeat. A kernel streams through its
    tensors, so on average it uses each of them halfway through.
    """
    used_at: dict[str, int] = {}
    now, ending = 0, {repeat.stop: repeat for repeat in repeats}
    for at, (group, own_bytes) in enumerate(zip(groups, traffic_bytes, strict=True)):
        if at in ending and run_bytes:
            start, stop, times = ending[at]
            body_bytes = sum(traffic_bytes[start:stop])
            hidden_bytes = body_bytes * (times - 1)
            # The steady instance now stands for the last one, so what it or the one before it used
            # is as recent as ever. Any older use lies behind all the hidden instances. A tensor
            # that has not been used yet was last used in the previous run, at a negative time.
            for name in {t.name for g in groups[start:stop] for t in (*g.inputs, *g.outputs)}:
                if used_at[name] % run_bytes >= now - 2 * body_bytes:
                    used_at[name] += hidden_bytes
            now += hidden_bytes
        middle = now + own_bytes // 2
        distances = [middle - used_at.get(each.name, middle - run_bytes) for each in group.inputs]
        for tensor in (*group.inputs, *group.outputs):
            used_at[tensor.name] = middle
        for at, tensors in _list_unused(group):
            used_at.update((each.name, middle - distances[at]) for each in tensors)
        now += own_bytes
        if group.head.operator == "grouped_matmul":
            # Each run chooses other experts, so about all of them pass before one is read again.
            distances = list(map(max, distances, (each.stored_bytes for each in group.inputs)))
        yield distances


def _list_unused(group: FusionGroup) -> Sequence[tuple[int, Sequence[Tensor]]]:
    """Return each input that a group does not bring into the cache, with the tensors that it is.

    A view touches nothing, and an update, a gather or a few experts leave most of a pool alone.
    """
    op, inputs = group.head, group.inputs
    if group.is_view:
        return [(0, (*inputs, *group.outputs))] if inputs else ()
    if op.kind in ("scatter", "update"):
        pairs = zip(traffic.list_overwritten(op, is_kernel=False), op.outputs, strict=False)
        return [(inputs.index(old), (old, new)) for old, new in pairs]
    if op.kind == "gather" or op.operator == "grouped_matmul":
        return [(at, (t,)) for at, t in enumerate(inputs) if touched_fraction(op, t) < _MOST]
    return ()


def _read_distances(group: FusionGroup, own_bytes: int, run_bytes: int) -> list[int]:
    """Return the distances that a trace gives. Without any, only weights are not just written."""
    listed = group.head.attrs.get(REUSE_BYTES)
    if isinstance(listed, tuple) and len(listed) == len(group.inputs):
        gaps = [each if isinstance(each, int) else _NEVER for each in listed]
    else:
        gaps = [_NEVER if each.constant else own_bytes // 2 for each in group.inputs]
    return [run_bytes if each < 0 else each + own_bytes // 2 for each in gaps]
