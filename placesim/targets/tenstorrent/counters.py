"""What a kernel asks of its busiest core and of DRAM, and the time of each part.

A core has a reader, a writer and a compute engine, which run at once and pass tiles through
circular buffers. Each is a lane, and so are DRAM and the network that all cores share.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from math import sqrt
from operator import add
from typing import Any, ClassVar, NamedTuple

from placesim.lowering.counters import KernelCounters, Terms
from placesim.targets.tenstorrent.rules import Rules
from placesim.targets.tenstorrent.storage import DRAM, TensorSpec

_NOCS = 2

Visit = tuple[TensorSpec, float]
"""A tensor, and how many of its pages."""


class NocTraffic(NamedTuple):
    """The work of a reader or a writer."""

    dram_reads: float = 0
    dram_writes: float = 0
    l1_trips: float = 0
    """The round trips that it waits for, one after another."""
    requests: float = 0
    noc_bytes: float = 0
    reorders: float = 0
    """Tiles that it puts together from pieces of rows."""
    paddings: float = 0
    """Tiles' worth of padding that it fills in."""
    rows: float = 0
    """Pages of a row-major tensor, whose addresses take longer to work out."""
    gathers: float = 0
    """Reads from the core's own L1."""
    handshakes: float = 0
    """Its meetings with the other cores of a multicast or a reduction."""
    multicast_bytes: float = 0
    hops: float = 0
    """The cores that its multicasts reach, each of which first says that it has room."""

    def plus(self, other: "NocTraffic") -> "NocTraffic":
        """Return the traffic of doing both, one after the other."""
        return other if self is IDLE else NocTraffic._make(map(add, self, other))


IDLE = NocTraffic()


def fetch(tensor: TensorSpec, pages: float, trips: float) -> NocTraffic:
    """Return the traffic of reading pages from outside the core's own L1."""
    dram_trips, l1_trips = (trips, 0) if tensor.memory == DRAM else (0, trips)
    rows = 0 if tensor.tiled else pages
    return NocTraffic(dram_trips, 0, l1_trips, pages, pages * tensor.page_bytes, 0, 0, rows)


def store(tensor: TensorSpec, pages: float, trips: float) -> NocTraffic:
    """Return the traffic of writing pages to outside the core's own L1."""
    dram_trips, _, *rest = fetch(tensor, pages, trips)
    return NocTraffic(0, dram_trips, *rest)


@dataclass(slots=True, unsafe_hash=True, kw_only=True)
class TensixCounters(KernelCounters):
    """A kernel on Tensix cores. Counts are of the busiest core, and bytes in DRAM of all."""

    cores: int = 1
    tile_matmuls: float = 0
    """The multiplications of two 32 x 32 tiles."""
    fidelity_passes: int = 1
    unpacked_bytes: float = 0
    tile_passes: float = 0
    """Tiles through the unpacker and the packer, with at most simple arithmetic."""
    vector_passes: float = 0
    blocks: float = 0
    """How often the compute engine is set up anew."""
    reader: NocTraffic = IDLE
    writer: NocTraffic = IDLE
    stalls: NocTraffic = IDLE
    """Traffic that the engine and the reader both wait for, such as weights in a single buffer."""
    held_passes: float = 0
    """Tile passes that the reader waits for, while its only buffer is being emptied."""
    dram_bytes: float = 0
    dram_written_bytes: float = 0
    """A part of `dram_bytes`."""
    dram_pages: float = 0
    conflict_bytes: float = 0
    """What the banks could move while they idle, as all cores read from a few of them."""
    drained_bytes: float = 0
    drained_l1_bytes: float = 0
    """What all cores write to DRAM, and to interleaved L1, while nothing is read or computed."""
    gathered_bytes: float = 0
    scattered_bytes: float = 0
    """What all cores together read from, and write to, tensors that are interleaved in L1."""
    linked_bytes: float = 0
    """What goes to or comes from other chips."""
    link_hops: float = 0
    """The hops between chips that it waits for, one after another."""
    edge_bytes: float = 0
    """The first block in and the last block out, which nothing overlaps."""
    restarts: int = 0
    """How often the pipeline runs dry, as its writer also fetches for the next block."""
    overlaps: bool = True
    """False where single buffers make the reader, the writer and the engine wait for each other."""
    repeats: int = 1


@dataclass(slots=True, unsafe_hash=True, kw_only=True)
class Transfer(KernelCounters):
    """A copy over PCIe."""

    pages: int
    to_host: bool
    crosses_bus: ClassVar[bool] = True


def time_kernel(rules: Rules, dram_gb_per_s: float, counters: TensixCounters) -> Terms:
    """Return the terms of a kernel at the profile's rates."""
    cycles, width = rules.cycles, rules.noc_bytes_per_cycle
    cycle_ms = counters.repeats / (rules.clock_ghz * 1e6)
    engine = {
        "matrix_compute": counters.tile_matmuls
        * counters.fidelity_passes
        * cycles.tile_product
        * cycle_ms,
        "tile_packing": counters.tile_passes * cycles.tile_pass * cycle_ms,
        "vector_compute": counters.vector_passes * cycles.vector_pass * cycle_ms,
        "block_setup": counters.blocks * cycles.block * cycle_ms,
    }
    reader = _time_traffic(rules, counters.reader, cycle_ms)
    writer = _time_traffic(rules, counters.writer, cycle_ms)
    core = [engine, reader, writer]
    if not counters.overlaps:
        core = [engine | {name: reader[name] + writer[name] for name in reader}]
    dram = {
        "dram_traffic": counters.dram_bytes * counters.repeats / (dram_gb_per_s * 1e6),
        "dram_writing": counters.dram_written_bytes * counters.repeats / (dram_gb_per_s * 1e6),
        "dram_pages": counters.dram_pages / rules.dram_banks * cycles.dram_page * cycle_ms,
    }
    # A cut through the grid crosses one link of each network for each core along its side.
    bisection = _NOCS * sqrt(counters.cores) * width
    # Readers and writers have a network each, and writes to DRAM crowd the links into its banks.
    shared = (
        {"read_congestion": counters.gathered_bytes / bisection * cycle_ms},
        {"write_congestion": counters.scattered_bytes / bisection * cycle_ms},
        {"dram_write_congestion": _NOCS * dram["dram_writing"]},
    )
    unpacker = {"unpacking": counters.unpacked_bytes / (_NOCS * width) * cycle_ms}
    if counters.stalls is not IDLE:
        stalls = _time_traffic(rules, counters.stalls, cycle_ms)
        held = {"tile_packing": counters.held_passes * cycles.tile_pass * cycle_ms}
        core = [engine | stalls, {k: ms + stalls[k] for k, ms in reader.items()} | held, writer]
        unpacker = engine | stalls | unpacker | {"matrix_compute": 0.0}
    drain_ms = counters.drained_bytes * counters.repeats / (dram_gb_per_s * 1e6)
    if counters.conflict_bytes:
        dram["bank_conflicts"] = counters.conflict_bytes * counters.repeats / (dram_gb_per_s * 1e6)
    if drain_ms or counters.drained_l1_bytes:
        congestion_ms = counters.drained_l1_bytes / bisection * cycle_ms
        drain = {"dram_traffic": drain_ms, "write_congestion": congestion_ms}
        core, unpacker = [lane | drain for lane in core], unpacker | drain
    # The first tile passes through the reader, the engine and the writer one after another.
    stages = any(engine.values()) + any(reader.values()) + any(writer.values())
    serial = {
        "dispatch": cycles.start * max(stages, 1) * cycle_ms,
        "pipeline_fill": counters.edge_bytes / width * cycle_ms,
        "output_draining": drain_ms,
        "pipeline_restarts": counters.restarts * (cycles.dram_read + cycles.dram_write) * cycle_ms,
        "ethernet": counters.linked_bytes * counters.repeats / (rules.ethernet_gb_per_s * 1e6),
        "ethernet_latency": counters.link_hops * counters.repeats * rules.ethernet_hop_ms,
    }
    limit_ms = max(engine["matrix_compute"], dram["dram_traffic"])
    return Terms((*core, unpacker, dram, *shared), serial, limit_ms)


def _time_traffic(rules: Rules, moves: NocTraffic, cycle_ms: float) -> dict[str, float]:
    cycles = rules.cycles
    return {
        "dram_latency": moves.dram_reads * cycles.dram_read * cycle_ms,
        "dram_write_latency": moves.dram_writes * cycles.dram_write * cycle_ms,
        "l1_latency": moves.l1_trips * cycles.l1_trip * cycle_ms,
        "noc_requests": moves.requests * cycles.request * cycle_ms,
        "row_addressing": moves.rows * cycles.request * cycle_ms,
        "noc_traffic": moves.noc_bytes / rules.noc_bytes_per_cycle * cycle_ms,
        "reordering": moves.reorders * cycles.reorder * cycle_ms,
        "padding_fill": moves.paddings * cycles.reorder * cycle_ms,
        "window_gathering": moves.gathers * cycles.request * cycle_ms,
        "multicast_traffic": moves.multicast_bytes / rules.noc_bytes_per_cycle * cycle_ms,
        "multicast_hops": moves.hops * cycles.hop * cycle_ms,
        "handshakes": moves.handshakes * cycles.l1_trip * cycle_ms,
    }


def time_transfer(rules: Rules, transfer: Transfer) -> Terms:
    """Return the terms of a copy: the link's rate limits large pages, and latency small ones."""
    pcie = rules.pcie
    gb_per_s = pcie.read_gb_per_s if transfer.to_host else pcie.write_gb_per_s
    link_ms = transfer.bytes / (gb_per_s * 1e6)
    lanes = ({"pcie": link_ms}, {"pcie": transfer.pages * pcie.page_ms})
    return Terms(lanes, {"pcie_latency": pcie.latency_ms}, link_ms)


def count_traffic(reads: Iterable[Visit], writes: Iterable[Visit] = ()) -> dict[str, Any]:
    """Return the fields of a `TensixCounters` for what all cores read and write."""
    read_bytes, read_pages, gathered_bytes = _sum_visits(reads)
    written_bytes, written_pages, scattered_bytes = _sum_visits(writes)
    return {
        "dram_bytes": read_bytes + written_bytes,
        "dram_written_bytes": written_bytes,
        "dram_pages": read_pages + written_pages,
        "gathered_bytes": gathered_bytes,
        "scattered_bytes": scattered_bytes,
    }


def _sum_visits(visits: Iterable[Visit]) -> tuple[int, int, int]:
    """Return the bytes and the pages in DRAM, and the bytes that are interleaved elsewhere."""
    dram_bytes = dram_pages = l1_bytes = 0
    for tensor, pages in visits:
        if tensor.memory == DRAM:
            dram_bytes += round(pages * tensor.page_bytes)
            dram_pages += round(pages)
        elif not tensor.is_sharded:
            l1_bytes += round(pages * tensor.page_bytes)
    return dram_bytes, dram_pages, l1_bytes
