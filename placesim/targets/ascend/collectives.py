"""HCCL's collectives, as one of the chips that take part sees them."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from placesim.errors import PlacesimError
from placesim.formatting import pluralise
from placesim.ir import Graph
from placesim.ir.diagnostics import Diagnostic, note
from placesim.lowering.counters import KernelCounters, Terms
from placesim.lowering.program import KernelProgram
from placesim.passes import collective_groups
from placesim.passes.collective_groups import LEAST_CHIPS, SIZE_KEYS
from placesim.targets.ascend.hccl_algorithms import Phase, get_link, select_phases, time_phases
from placesim.targets.ascend.hccl_rules import Hccl
from placesim.targets.ascend.rules import Chip
from placesim.targets.ascend.signatures import OpSignature

COST_CLASS = "collective"
"""The class of all-gathers, reduce-scatters and all-reduces in a server. Others are variants."""


@dataclass(slots=True, unsafe_hash=True, kw_only=True)
class LinkCounters(KernelCounters):
    """These count the work of a collective."""

    phases: tuple[Phase, ...]
    description: str
    """This names the algorithm, the link and the ranks, as in 'mesh over HCCS among 8 ranks'."""


def size_groups(graph: Graph, chip: Chip) -> Graph:
    """Return the graph with the number of ranks on each collective."""
    return collective_groups.size_groups(graph, chip.rules.group_size, "the quickest number")


def count_work(chip: Chip, op: OpSignature) -> LinkCounters:
    """Return the counters of a collective."""
    hccl, given = _get_hccl(chip), (op.inputs or op.outputs)[:1]
    given_bytes = sum(each.size_bytes for each in given)

    def count_bytes(ranks: int) -> int:
        return given_bytes * ranks if op.operator == "all_gather" else given_bytes

    def time_ms(ranks: int) -> float:
        phases = select_phases(hccl, op.operator, ranks, count_bytes(ranks))
        return time_phases(hccl, phases).timed({})[0]

    # A result with a stand-in is a lower bound, and in a mesh more ranks have more links.
    in_a_server = range(LEAST_CHIPS, hccl.server.ranks + 1)
    ranks = next(filter(None, map(op.get_count, SIZE_KEYS)), 0) or min(in_a_server, key=time_ms)
    is_direct = bool(op.get_count("is_direct"))
    phases = select_phases(hccl, op.operator, ranks, count_bytes(ranks), is_direct=is_direct)
    ways = " and ".join(f"{p.algorithm} over {get_link(hccl, p.level).name}" for p in phases)
    among = "" if op.operator == "send" else f" among {pluralise(ranks, 'rank')}"
    return LinkCounters(
        activation_bytes=count_bytes(ranks),
        cost_class=_classify(op.operator, phases),
        dtype=op.dtype,
        phases=phases,
        description=f"{ways}{among}" if phases else "a copy within one rank",
    )


def time_links(chip: Chip, counters: LinkCounters) -> Terms:
    """Return the terms of a collective, which also reads and writes its tensor once."""
    copy_ms = 2 * counters.bytes / (chip.hbm_gb_per_s * 1e6)
    return Terms((*time_phases(_get_hccl(chip), counters.phases).lanes, {"local_copy": copy_ms}))


def diagnose(program: KernelProgram) -> Iterator[Diagnostic]:
    """Yield that a graph with collectives is one rank's, and how each of them runs."""
    ways = Counter[tuple[str, str]]()
    for sequence, count in program.count_sequences().items():
        for launch in sequence.launches:
            if isinstance(launch.counters, LinkCounters):
                ways[launch.kernel, launch.counters.description] += count
    if ways:
        yield note("hccl.collectives", ways=dict(ways))


def _get_hccl(chip: Chip) -> Hccl:
    if hccl := chip.rules.hccl or chip.tuned_for.hccl:
        return hccl
    raise PlacesimError(f"{chip.name}: rules.hccl: this table is required for a collective")


def _classify(operator: str, phases: tuple[Phase, ...]) -> str:
    levels = {phase.level for phase in phases}
    if levels - {"server"}:
        return f"{COST_CLASS}-{'cluster' if 'cluster' in levels else 'pair'}"
    is_usual = operator in ("all_gather", "all_reduce", "reduce_scatter")
    return COST_CLASS if is_usual else f"{COST_CLASS}-{operator.removeprefix('collective_')}"
