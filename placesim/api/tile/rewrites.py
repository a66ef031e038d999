"""Compare the graph that `tile` searched with the default's, where the two were ported apart."""

from collections import Counter
from collections.abc import Iterator, Sequence

from placesim.ir import Graph
from placesim.lowering.driver import Lowering
from placesim.lowering.program import Node
from placesim.lowering.tunable import TunableTarget
from placesim.results.tiling import CodeChange


def match_nodes(before: Sequence[Node], after: Sequence[Node]) -> list[list[int]]:
    """Return, for each node of a rewritten graph, the nodes of the default's that it stands for.

    A node that was removed outright goes with the one before it.
    """
    hosts: dict[str, int] = {}
    for at, node in enumerate(after):
        hosts.update((name, at) for op in node.group.ops for name in op.sources)
    hosts.update((op.name, at) for at, node in enumerate(after) for op in node.group.ops)
    matches, host = [list[int]() for _ in after], 0
    for at, node in enumerate(before if after else ()):
        head = node.group.head
        host = next((hosts[name] for name in (head.name, *head.sources) if name in hosts), host)
        matches[host].append(at)
    return matches


def is_rewritten(before: Sequence[Node], after: Node) -> bool:
    """Return whether a node does other work, or on other shapes, than those it stands for."""
    return [*map(_summarise, before)] != [_summarise(after)]


def list_code_changes(before: Lowering, after: Lowering) -> Iterator[CodeChange]:
    """Yield what a user must write to get a graph that the default's runtime does not make."""
    assert isinstance(after.target, TunableTarget)
    (fused, spelt_out), (tuned_fused, tuned_spelt_out) = map(
        _count_patterns, (before.graph, after.graph)
    )
    for name, count in ((tuned_fused - fused) + (spelt_out - tuned_spelt_out)).items():
        if change := after.target.code_changes.get(name):  # Others only tidy up after these.
            yield CodeChange(name, count, change)
    for (head, tail), count in (_count_fusions(after) - _count_fusions(before)).items():
        yield CodeChange(f"{head}+{tail}", count, f"Fuse {tail} into {head}")


def _summarise(node: Node) -> object:
    group = node.group
    return [(op.operator, op.roles) for op in group.ops], [each.shape for each in group.outputs]


def _count_patterns(graph: Graph) -> tuple[Counter[str], Counter[str]]:
    """Return how often the converter fused each pattern, and how often it spelt each out."""
    for each in graph.diagnostics:
        if each.code == "converted_patterns":
            return Counter(each.args["fused"]), Counter(each.args["decomposed"])
    return Counter(), Counter()


def _count_fusions(lowering: Lowering) -> Counter[tuple[str, str]]:
    groups = (node.group for node in lowering.nodes)
    return Counter((group.head.operator, op.operator) for group in groups for op in group.ops[1:])
