"""What a kernel asks of an AI Core's pipes and of the memory, and the time that this takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from placesim.lowering.kernels import KernelCounters, Terms
from placesim.targets.ascend.rules import Chip, Rules
from placesim.targets.ascend.signatures import Operand, OpSignature

# Assumptions that the fit starts from: the part of the shorter of arithmetic and HBM traffic that
# the longer does not hide, and a call in a benchmark's loop.
_UNHIDDEN = 0.5
_CALL_MS = 0.003


class Pipes(NamedTuple):
    """Cycles of the busiest core."""

    matrix_compute: float = 0
    block_setup: float = 0
    l0_loads: float = 0
    vector_compute: float = 0
    row_handling: float = 0
    ragged_rows: float = 0
    scalar_compute: float = 0
    core_reads: float = 0
    bursts: float = 0
    index_lookups: float = 0
    core_writes: float = 0
    aliased_rows: float = 0
    stalls: float = 0
    """What a single buffer leaves unhidden."""
    pipeline_fill: float = 0
    write_back: float = 0
    quantising: float = 0
    core_starts: float = 0
    block_starts: float = 0


# Pipes of one lane take turns. The rest hold up the whole kernel.
_LANES = (
    ("matrix_compute", "block_setup"),
    ("l0_loads",),
    ("vector_compute", "row_handling", "ragged_rows", "scalar_compute"),
    ("core_reads", "index_lookups"),
    ("bursts",),
    ("core_writes",),
)
_SERIAL = tuple(name for name in Pipes._fields if not any(name in lane for lane in _LANES))


@dataclass(frozen=True, slots=True, kw_only=True)
class AiCoreCounters(KernelCounters):
    """A kernel on the AI Cores."""

    cores: int
    pipes: Pipes
    l2_bytes: int
    hbm_read_bytes: int
    hbm_written_bytes: int
    raced_bytes: int = 0
    """What several cores miss in the cache at once."""
    is_in_a_loop: bool = False


@dataclass(frozen=True, slots=True)
class Transfer(KernelCounters):
    """A copy over PCIe."""

    crosses_bus: ClassVar[bool] = True


def load_of(
    chip: Chip,
    signature: OpSignature,
    cores: int,
    pipes: Pipes,
    *,
    flops: tuple[int, int],
    reloaded_bytes: float = 0,
    bypasses_l2: bool = False,
) -> AiCoreCounters:
    """`flops` are the cube's and the vector unit's. Reloads come from the L2 cache."""
    read, written = moved_bytes(signature.inputs), moved_bytes(signature.outputs)
    weights = moved_bytes([each for each in signature.inputs if each.constant])
    cold = sum(each.moved_bytes * (1 if bypasses_l2 else each.cold) for each in signature.inputs)
    # The cache writes back only what no longer fits.
    spilled = min(max(written + read * (not bypasses_l2) - chip.rules.l2_bytes, 0), written)
    return AiCoreCounters(
        *flops,
        weights,
        read + written - weights,
        cost_class=signature.cost_class,
        dtype="fp16" if signature.dims and signature.dtype == "bf16" else signature.dtype,
        cores=cores,
        pipes=pipes,
        l2_bytes=round(read + written + reloaded_bytes),
        hbm_read_bytes=round(cold),
        hbm_written_bytes=spilled,
        is_in_a_loop=bool(signature.count("in_a_loop")),
    )


def moved_bytes(operands: Sequence[Operand]) -> int:
    """One pass over the parts that a kernel touches."""
    return sum(each.moved_bytes for each in operands)


def terms(chip: Chip, dispatch_ms: float, load: AiCoreCounters) -> Terms:
    """The pipes run side by side, with the L2 cache and the HBM that all cores share."""
    rules = chip.rules
    per_ms, hbm_per_ms = rules.clock_ghz * 1e6, chip.hbm_gb_per_s * 1e6
    pipes = {name: cycles / per_ms for name, cycles in load.pipes._asdict().items()}
    l2 = {"l2_traffic": load.l2_bytes / (rules.bytes_per_cycle.l2 * rules.cube_cores * per_ms)}
    hbm = {
        "hbm_reads": load.hbm_read_bytes / hbm_per_ms,
        "hbm_writes": load.hbm_written_bytes / hbm_per_ms,
    }
    compute_ms, hbm_ms = max(pipes["matrix_compute"], pipes["vector_compute"]), sum(hbm.values())
    serial = {name: pipes[name] for name in _SERIAL} | {
        "hbm_waits": _UNHIDDEN * compute_ms * hbm_ms / (compute_ms + hbm_ms or 1),
        "hbm_races": _UNHIDDEN * load.raced_bytes / hbm_per_ms,
        "dispatch": dispatch_ms * load.launches,
        "call": _CALL_MS * load.is_in_a_loop,
    }
    lanes = tuple({name: pipes[name] for name in lane} for lane in _LANES)
    uncached_ms = max(load.bytes - rules.l2_bytes, 0) / hbm_per_ms
    return Terms((*lanes, l2, hbm), serial, max(pipes["matrix_compute"], uncached_ms))


def transfer_terms(rules: Rules, work: Transfer) -> Terms:
    """A latency, and then the bytes."""
    copy_ms = work.bytes / (rules.pcie.gb_per_s * 1e6)
    return Terms(({"pcie": copy_ms},), {"pcie_latency": rules.pcie.latency_ms}, copy_ms)
