"""The algorithm that HCCL selects for a collective, as the steps and bytes of its busiest link.

The selection follows the operators of hcomm's src/algorithm/impl/operator for single calls. The
steps and bytes follow the alpha-beta formulas of HCCL's guide to its algorithms.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from placesim.integers import ceil_div
from placesim.lowering.counters import Terms
from placesim.targets.ascend.hccl_rules import Hccl, HcclLink

Level = Literal["pair", "server", "cluster"]
TERMS = ("link_latency", "link_traffic", "link_reduction", "task_expansion")

AIV, DOUBLE_RING = "AIV mesh", "double ring"
# An all-reduce is a reduce-scatter and an all-gather, and a broadcast a scatter and an all-gather.
_TWO_PASSES = ("all_reduce", "collective_broadcast")
_REDUCING = ("all_reduce", "reduce_scatter")


class Phase(NamedTuple):
    """A phase is the part of a collective that runs over one kind of link."""

    algorithm: str
    level: Level
    steps: int
    sent_bytes: float
    """The busiest link or port carries this much one way, in all steps together."""
    reduced_bytes: float = 0.0


def get_link(hccl: Hccl, level: Level) -> HcclLink:
    """Return the link of a level. A chip with one die has only its server's."""
    return hccl.cluster if level == "cluster" else (level == "pair" and hccl.pair) or hccl.server


def select_phases(
    hccl: Hccl, operator: str, ranks: int, whole_bytes: int, *, is_direct: bool = False
) -> tuple[Phase, ...]:
    """Return a collective's phases. `whole_bytes` is the larger of a rank's input and output.

    The ranks are taken to fill as few servers as they can, evenly. With `is_direct`, a kernel on
    the vector cores writes to every peer itself, whatever the size.
    """
    if ranks == 1:
        return ()
    if operator == "send":
        return (Phase("copy", "server", 1, whole_bytes),)
    servers = ceil_div(ranks, hccl.server.ranks)
    local = ceil_div(ranks, servers)
    level: Level = "pair" if hccl.pair and ranks <= hccl.pair.ranks else "server"
    widest: Level = "cluster" if servers > 1 else level
    limits = {str(name): limit for name, limit in get_link(hccl, widest).aiv_bytes.items()}
    if is_direct and hccl.topology == "mesh" and servers == 1:
        return (_pass_shares(operator, "mesh", level, 1, whole_bytes / ranks),)
    if is_direct or 0 < whole_bytes <= limits.get(operator, 0) * ranks:
        return (_pass_shares(operator, AIV, widest, 1, whole_bytes * (ranks - 1) / ranks),)
    if operator == "all_reduce" and servers == 1 and whole_bytes <= hccl.small_all_reduce_bytes:
        if hccl.topology == "mesh":
            return (Phase("one-shot mesh", level, 1, whole_bytes, whole_bytes),)
        if ranks.bit_count() == 1:
            steps = ranks.bit_length() - 1
            return (Phase("doubling", level, steps, steps * whole_bytes, steps * whole_bytes),)
    inside = _select_in_server(hccl, operator, level, local, whole_bytes)
    if servers == 1:
        return (inside,)
    # Each rank deals with its own counterparts in the other servers.
    away_bytes = whole_bytes * (servers - 1) / servers
    if operator == "all_to_all":
        return inside, Phase("pairwise", "cluster", servers - 1, away_bytes)
    steps = (servers - 1).bit_length()
    return inside, _pass_shares(operator, "NHR", "cluster", steps, away_bytes / local)


def time_phases(hccl: Hccl, phases: tuple[Phase, ...]) -> Terms:
    """Return the terms of some phases: their time on the links, beside the issuing of tasks."""
    latency_ms = traffic_ms = reduction_ms = 0.0
    for phase in phases:
        link = get_link(hccl, phase.level)
        step_ms, gb_per_s = link.step_ms, link.gb_per_s
        if phase.algorithm == AIV:
            step_ms = hccl.aiv_ms + (link.step_ms if phase.level == "cluster" else 0.0)
        elif phase.algorithm == DOUBLE_RING:
            gb_per_s = hccl.double_ring_gb_per_s or gb_per_s
        latency_ms += phase.steps * step_ms
        traffic_ms += phase.sent_bytes / (gb_per_s * 1e6)
        reduction_ms += phase.reduced_bytes / (gb_per_s * 1e6) * hccl.reduction_penalty
    is_expanded = any(phase.algorithm not in (AIV, "copy") for phase in phases)
    on_links: Mapping[str, float] = {
        "link_latency": latency_ms,
        "link_traffic": traffic_ms,
        "link_reduction": reduction_ms,
    }
    return Terms((on_links, {"task_expansion": hccl.expansion_ms if is_expanded else 0.0}))


def _select_in_server(
    hccl: Hccl, operator: str, level: Level, ranks: int, whole_bytes: int
) -> Phase:
    share_bytes = whole_bytes / ranks
    if hccl.topology == "mesh" or level == "pair":
        return _pass_shares(operator, "mesh", level, 1, share_bytes)
    algorithm, steps = "ring", ranks - 1
    if operator == "all_to_all":
        algorithm, steps = ("full mesh", 1) if hccl.topology == "switch" else ("pairwise", steps)
    elif hccl.double_ring_gb_per_s:
        algorithm = DOUBLE_RING
    return _pass_shares(operator, algorithm, level, steps, share_bytes * (ranks - 1))


def _pass_shares(operator: str, algorithm: str, level: Level, steps: int, sent: float) -> Phase:
    """Return a phase, given the steps and the bytes of one pass."""
    passes = 2 if operator in _TWO_PASSES else 1
    reduced_bytes = sent if operator in _REDUCING else 0.0
    return Phase(algorithm, level, passes * steps, passes * sent, reduced_bytes)
