"""A kernel of the cube: base blocks that go from GM through L1 to L0A and L0B, and out of L0C."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product as crossed
from typing import NamedTuple

from placesim.frontends.cann.layouts import FRACTAL_ROWS
from placesim.integers import ceil_div, round_up
from placesim.ir.dtypes import DTYPES
from placesim.targets.ascend.counters import AiCoreCounters, Pipes, load_of, moved_bytes
from placesim.targets.ascend.matmul_shapes import CubeMatmul, Side
from placesim.targets.ascend.rules import L0A, L0B, L0C, L1, Chip, Rules
from placesim.targets.ascend.signatures import OpSignature

ACCUMULATOR_BYTES = 4

_SIDES = (256, 128, 64, 32, 16)
# A request to GM is served in lines of this size.
_LINE_BYTES = 512
# In the public GEMM sweep, rows that lie a multiple of this apart load more slowly.
_ALIASING_BYTES = 2**15
# An assumption: a core that shares a sum with others takes at least this many steps of it.
_LEAST_STEPS = 32


class Blocks(NamedTuple):
    """How a product is cut. The names are those of CANN's TCubeTiling."""

    base_m: int
    base_n: int
    base_k: int
    step_ka: int
    step_kb: int
    """How many base blocks of each operand one copy brings into L1."""
    buffers: int
    cores: int
    split_m: int = 0
    split_n: int = 0
    """The grid of cores. With none, the cores take the blocks in turn."""
    split_k: int = 1


def blocks_of(chip: Chip, matmul: CubeMatmul, asked: Mapping[str, int]) -> Blocks:
    """What is not asked for is the usual: the block that is done soonest, and a full L1."""
    if "split_m" in asked or "split_n" in asked:
        grid = asked.get("split_m", 1) * asked.get("split_n", 1) * asked.get("split_k", 1)
        asked = {"split_m": 1, "split_n": 1, **asked, "cores": grid}
    rows, columns = (
        [asked[key]] if key in asked else dict.fromkeys(min(each, size) for each in _SIDES)
        for key, size in (("base_m", matmul.m), ("base_n", matmul.n))
    )
    tried = (_completed(chip, matmul, *base, asked) for base in crossed(rows, columns))
    best = min(tried, key=lambda each: (_excess(chip, matmul, each), _rough(chip, matmul, each)))
    return best if best.split_m else _on_a_grid(matmul, best)


def needs(matmul: CubeMatmul, blocks: Blocks) -> dict[str, int]:
    """The bytes in each buffer. L0C has one block, as in the vendor's advice."""
    a, b = _block_bytes(matmul, blocks.base_m, blocks.base_n, blocks.base_k)
    return {
        L1: (a * blocks.step_ka + b * blocks.step_kb) * blocks.buffers,
        L0A: a * blocks.buffers,
        L0B: b * blocks.buffers,
        L0C: blocks.base_m * blocks.base_n * ACCUMULATOR_BYTES,
    }


def candidates(matmul: CubeMatmul, usual: Blocks) -> Iterator[dict[str, int]]:
    """Changes worth weighing: the neighbouring base blocks, and one buffer."""
    for m, n in ((2, 0.5), (0.5, 2), (1, 0.5), (0.5, 1), (2, 1), (1, 2)):
        sides = ((usual.base_m * m, matmul.m), (usual.base_n * n, matmul.n))
        rows, columns = (min(round_up(int(side), FRACTAL_ROWS), size) for side, size in sides)
        yield {"base_m": rows, "base_n": columns}
    yield {"base_m": usual.base_m, "base_n": usual.base_n, "buffers": 1}


def load(chip: Chip, signature: OpSignature, matmul: CubeMatmul, blocks: Blocks) -> AiCoreCounters:
    """The work of the busiest core."""
    rules, rates, cycles = chip.rules, chip.rules.bytes_per_cycle, chip.rules.cycles
    down, across = ceil_div(matmul.m, blocks.base_m), ceil_div(matmul.n, blocks.base_n)
    rounds, k = _rounds(chip, matmul, blocks), matmul.k / blocks.split_k
    m, n = float(min(blocks.base_m, matmul.m)), float(min(blocks.base_n, matmul.n))
    if rounds > 1:  # The smaller blocks at the edges even out.
        m, n = matmul.m / down, matmul.n / across
    steps = rounds * ceil_div(round(k), blocks.base_k)
    # A second matrix that L1 holds whole stays there from one row of blocks to the next.
    is_kept = matmul.shares_b and blocks.step_kb * blocks.base_k * blocks.buffers >= k
    loads = min(rounds, ceil_div(across, blocks.split_n or blocks.cores)) if is_kept else rounds
    a_bytes, b_bytes = m * k * matmul.a.element_bytes, n * k * matmul.b.element_bytes
    fetched = rounds * a_bytes * matmul.a.fetched + loads * b_bytes * matmul.b.fetched
    bursts = (
        rounds * cycles.burst * _bursts(matmul.a, m, k, blocks.step_ka * blocks.base_k),
        loads * cycles.burst * _bursts(matmul.b, n, k, blocks.step_kb * blocks.base_k),
    )
    width = (
        DTYPES[signature.outputs[0].form.dtype if signature.outputs else signature.dtype].bits / 8
    )
    written = rounds * m * n * (width if blocks.split_k == 1 else ACCUMULATOR_BYTES)
    l0_loads = rounds * _l0_loads(rules, matmul, m, n, k)
    reads = fetched / rates.gm_to_l1
    writes = written / rates.l0c_to_gm
    results = matmul.batch * matmul.m * matmul.n
    after = signature.count("fused") + (signature.cost_class == "matmul-quantized")
    per_core = rules.vector_cores * rates.vector
    pipes = Pipes(
        matrix_compute=rounds * m * n * k / (FRACTAL_ROWS**2 * matmul.depth),
        block_setup=steps * cycles.block,
        l0_loads=l0_loads,
        vector_compute=after * results * ACCUMULATOR_BYTES / per_core,
        core_reads=reads,
        bursts=sum(bursts),
        aliased_rows=(bursts[0] * _aliases(matmul.a) + bursts[1] * _aliases(matmul.b)) / 2,
        stalls=reads + l0_loads if blocks.buffers == 1 else 0,
        pipeline_fill=reads * min(blocks.step_kb / steps, 1),
        # Too few convs are timed to fit how much of their writing stays unhidden.
        core_writes=writes * (signature.kind != "matmul"),
        write_back=writes * (signature.kind == "matmul"),
    )
    if signature.count("quantizes_input"):
        pipes = _with_quantising(chip, signature, matmul, pipes)
    cores = min(blocks.cores, rules.cube_cores, matmul.batch * down * across * blocks.split_k)
    flops = 2 * (signature.dims.macs if signature.dims else 0), after * results
    reloaded = max(fetched * cores - moved_bytes(signature.inputs), 0)
    found = load_of(chip, signature, cores, pipes, flops=flops, reloaded_bytes=reloaded)
    # The rows of blocks all ask for the second matrix before the cache has it.
    raced = sum(each.moved_bytes * each.cold for each in signature.inputs[1:2])
    return (
        replace(found, raced_bytes=round(raced))
        if down > 1 and signature.kind == "matmul"
        else found
    )


def _with_quantising(chip: Chip, signature: OpSignature, matmul: CubeMatmul, pipes: Pipes) -> Pipes:
    """A timing that takes in the kernel before: each row of 16-bit values is scaled to 8 bits."""
    rules, rows = chip.rules, signature.inputs[0].elements / matmul.k
    cores = max(min(rows, rules.vector_cores), 1)
    per_row = matmul.k * 3 / rules.bytes_per_cycle.gm_to_ub
    return pipes._replace(
        quantising=rows / cores * per_row,
        block_starts=cores * rules.cycles.core_start + min(rows, _SIDES[0]) * rules.cycles.row,
    )


def _block_bytes(matmul: CubeMatmul, m: int, n: int, k: int) -> tuple[int, int]:
    return round(m * k * matmul.a.element_bytes), round(n * k * matmul.b.element_bytes)


def _completed(chip: Chip, matmul: CubeMatmul, m: int, n: int, asked: Mapping[str, int]) -> Blocks:
    buffers, cores = asked.get("buffers", 2), asked.get("cores", chip.rules.cube_cores)
    a, b = _block_bytes(matmul, m, n, matmul.c0)
    most = min(chip.buffers[L0A] // (a * buffers), chip.buffers[L0B] // (b * buffers))
    k = asked.get("base_k") or min(max(most, 1) * matmul.c0, matmul.k)
    k = round_up(k, matmul.c0)
    count, split_k = matmul.batch * ceil_div(matmul.m, m) * ceil_div(matmul.n, n), 1
    if matmul.splits_k and "split_m" not in asked:
        split_k = max(min(cores // count, matmul.k // (k * _LEAST_STEPS)), 1)
    split_k = asked.get("split_k", split_k)
    step_ka, step_kb = (
        asked.get(key)
        or max(min(chip.buffers[L1] // (2 * buffers * size), ceil_div(matmul.k, k * split_k)), 1)
        for key, size in zip(("step_ka", "step_kb"), _block_bytes(matmul, m, n, k), strict=True)
    )
    grid = asked.get("split_m", 0), asked.get("split_n", 0)
    return Blocks(m, n, k, step_ka, step_kb, buffers, min(cores, count * split_k), *grid, split_k)


def _excess(chip: Chip, matmul: CubeMatmul, blocks: Blocks) -> float:
    return max(1, *(size / chip.buffers[name] for name, size in needs(matmul, blocks).items()))


def _rough(chip: Chip, matmul: CubeMatmul, blocks: Blocks) -> float:
    """Cycles of arithmetic and loads together, which is all that the usual choice goes by."""
    m, n, k, rules = blocks.base_m, blocks.base_n, matmul.k / blocks.split_k, chip.tuned
    sides = ((matmul.a, m, blocks.step_ka), (matmul.b, n, blocks.step_kb))
    fetched = sum(size * k * side.element_bytes * side.fetched for side, size, _ in sides)
    bursts = sum(_bursts(side, size, k, step * blocks.base_k) for side, size, step in sides)
    loads = max(fetched / rules.bytes_per_cycle.gm_to_l1, bursts * rules.cycles.burst)
    inner = max(m * n * k / (FRACTAL_ROWS**2 * matmul.depth), _l0_loads(rules, matmul, m, n, k))
    return _rounds(chip, matmul, blocks) * (inner + loads)


def _l0_loads(rules: Rules, matmul: CubeMatmul, m: float, n: float, k: float) -> float:
    rates, a, b = rules.bytes_per_cycle, matmul.a, matmul.b
    return k * (m * a.element_bytes / rates.l1_to_l0a + n * b.element_bytes / rates.l1_to_l0b)


def _rounds(chip: Chip, matmul: CubeMatmul, blocks: Blocks) -> int:
    """The blocks of the busiest core. More shares than cores take turns."""
    return _each(matmul, blocks) * ceil_div(blocks.cores, chip.rules.cube_cores)


def _each(matmul: CubeMatmul, blocks: Blocks) -> int:
    down = matmul.batch * ceil_div(matmul.m, blocks.base_m)
    across = ceil_div(matmul.n, blocks.base_n)
    if blocks.split_m:
        return ceil_div(down, blocks.split_m) * ceil_div(across, blocks.split_n)
    return ceil_div(down * across * blocks.split_k, blocks.cores)


def _on_a_grid(matmul: CubeMatmul, blocks: Blocks) -> Blocks:
    """The squarest grid that shares the blocks out as evenly as turns do, if there is one."""
    cores, rounds = blocks.cores // blocks.split_k, _each(matmul, blocks)
    grids = (
        blocks._replace(split_m=rows, split_n=cores // rows)
        for rows in range(1, cores + 1)
        if cores % rows == 0
    )
    even = (each for each in grids if _each(matmul, each) == rounds)
    return min(even, key=lambda each: each.split_m + each.split_n, default=blocks)


def _aliases(side: Side) -> bool:
    return side.stride > 0 and side.stride * side.element_bytes % _ALIASING_BYTES == 0


def _bursts(side: Side, across: float, k: float, step: int) -> float:
    """In ND each row of a copy is a request of its own, and two where it straddles a line."""
    size = across * k * side.element_bytes * side.fetched
    if not side.stride:
        return size / _LINE_BYTES
    run = min(step, k) if side.runs_along_k else across
    if run >= side.stride:  # Whole rows lie side by side.
        return size / _LINE_BYTES
    rows = size / (run * side.element_bytes)
    return max(rows, size / _LINE_BYTES) + rows * (
        side.stride * side.element_bytes % _LINE_BYTES > 0
    )
