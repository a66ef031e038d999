"""A kernel of the cube: base blocks that go from GM through L1 to L0A and L0B, and out of L0C."""

from typing import NamedTuple

from placesim.frontends.cann.layouts import FRACTAL_ROWS
from placesim.integers import ceil_div
from placesim.ir.dtypes import DTYPES
from placesim.targets.ascend.counters import AiCoreCounters, Pipes, count_traffic, sum_moved_bytes
from placesim.targets.ascend.matmul_shapes import CubeMatmul, Matrix
from placesim.targets.ascend.rules import L0A, L0B, L0C, L1, Chip, Rules
from placesim.targets.ascend.signatures import OpSignature, is_inexact
from placesim.targets.ascend.vector_instructions import count_fused_cycles, count_unpacking_cycles

ACCUMULATOR_BYTES = 4

# Quantising reads a 16-bit value and writes an 8-bit one.
_QUANTISING_BYTES = 2 + 1


class Blocks(NamedTuple):
    """This is the tiling of a matmul. The names are those of CANN's TCubeTiling."""

    base_m: int
    base_n: int
    base_k: int
    step_ka: int
    step_kb: int
    """One copy brings this many base blocks of an operand into L1."""
    buffers: int
    cores: int
    split_m: int = 0
    split_n: int = 0
    """These are the grid of cores. With 0, the blocks are dealt out round-robin."""
    split_k: int = 1


def size_buffers(matmul: CubeMatmul, blocks: Blocks) -> dict[str, int]:
    """Return the bytes in each buffer. L0C holds one block, as the vendor advises."""
    a_bytes, b_bytes = size_blocks(matmul, blocks.base_m, blocks.base_n, blocks.base_k)
    return {
        L1: (a_bytes * blocks.step_ka + b_bytes * blocks.step_kb) * blocks.buffers,
        L0A: a_bytes * blocks.buffers,
        L0B: b_bytes * blocks.buffers,
        L0C: blocks.base_m * blocks.base_n * ACCUMULATOR_BYTES,
    }


def count_work(
    chip: Chip, signature: OpSignature, matmul: CubeMatmul, blocks: Blocks
) -> AiCoreCounters:
    """Return the counters of a tiled matmul, with the cycles of its busiest core."""
    rules, rates, cycles = chip.rules, chip.rules.bytes_per_cycle, chip.rules.cycles
    a, b, is_matmul = matmul.a, matmul.b, signature.kind == "matmul"
    down, across = ceil_div(matmul.m, blocks.base_m), ceil_div(matmul.n, blocks.base_n)
    rounds, k = count_rounds(chip, matmul, blocks), matmul.k / blocks.split_k
    m, n = float(min(blocks.base_m, matmul.m)), float(min(blocks.base_n, matmul.n))
    if rounds > 1:  # The smaller blocks at the edges even out.
        m, n = matmul.m / down, matmul.n / across
    steps = rounds * ceil_div(round(k), blocks.base_k)
    # A second matrix that L1 holds whole stays there from one row of blocks to the next.
    is_kept = matmul.shares_b and blocks.step_kb * blocks.base_k * blocks.buffers >= k
    b_loads = min(rounds, ceil_div(across, blocks.split_n or blocks.cores)) if is_kept else rounds
    a_bytes, b_bytes = m * k * a.element_bytes, n * k * b.element_bytes
    fetched_bytes = rounds * a_bytes * a.fetched_fraction + b_loads * b_bytes * b.fetched_fraction
    a_bursts = rounds * cycles.burst * count_bursts(rules, a, m, k, blocks.step_ka * blocks.base_k)
    b_bursts = b_loads * cycles.burst * count_bursts(rules, b, n, k, blocks.step_kb * blocks.base_k)
    nd_bytes = (rounds * a_bytes if a.stride else 0) + (b_loads * b_bytes if b.stride else 0)
    aliased = a_bursts * _is_aliased(rules, a) + b_bursts * _is_aliased(rules, b)
    dtype = signature.outputs[0].format.dtype if signature.outputs else signature.dtype
    result_bytes = DTYPES[dtype].bits / 8 if blocks.split_k == 1 else ACCUMULATOR_BYTES
    l0_loads = rounds * count_l0_cycles(rules, matmul, m, n, k)
    reads, writes = fetched_bytes / rates.gm_to_l1, rounds * m * n * result_bytes / rates.l0c_to_gm
    results = matmul.batch * matmul.m * matmul.n
    vector_flops = len(signature.fused_operators) * results
    passes = rules.cube_kernels.result_passes + (signature.cost_class == "matmul-quantized")
    fused_dtype = signature.dtype if is_inexact(signature.dtype) else "fp16"
    cores = min(blocks.cores, rules.cube_cores, matmul.batch * down * across * blocks.split_k)
    pipes = Pipes(
        matrix_compute=rounds * m * n * k / (FRACTAL_ROWS**2 * matmul.depth),
        block_setup=steps * cycles.block,
        l0_loads=l0_loads,
        vector_compute=passes * results * ACCUMULATOR_BYTES / (rules.vector_cores * rates.vector),
        epilogue=count_fused_cycles(rules, signature, results, fused_dtype) / rules.vector_cores,
        core_reads=reads,
        bursts=a_bursts + b_bursts,
        aliased_rows=aliased * rules.cube_kernels.aliasing_penalty,
        stalls=(reads + l0_loads if blocks.buffers == 1 else 0)
        + (_count_summing_cycles(rules, blocks, results) if is_matmul else 0)
        + signature.get_count("serial_steps") * cycles.recurrent_step,
        first_loads=reads * min(blocks.step_kb / steps, 1),
        core_writes=0.0 if is_matmul else writes,
        write_back=writes if is_matmul else 0.0,
        core_starts=signature.slices * (cores - 1) * cycles.core_start,
        fractal_conversion=0.0 if rules.cube_kernels.loads_nd else nd_bytes / rates.vector,
        result_moves=0.0 if is_matmul else writes * rules.unhidden_fraction,
    )
    if signature.get_count("quantizes_input"):
        pipes = _add_quantising(rules, signature, matmul, pipes)
    if signature.get_count("unpacks_weights"):
        unpacking = count_unpacking_cycles(rules, matmul.batch * matmul.k * matmul.n)
        pipes = pipes._replace(epilogue=pipes.epilogue + unpacking / rules.vector_cores)
    # The rows of blocks all ask for the second matrix before the cache has it.
    has_rows_of_blocks = down > 1 or matmul.m > rules.cube_kernels.advised_base_m
    raced = signature.inputs[1:2] if has_rows_of_blocks and is_matmul else ()
    return count_traffic(
        chip,
        signature,
        cores,
        pipes,
        matrix_flops=2 * signature.dims.macs if signature.dims else 0,
        vector_flops=vector_flops,
        reloaded_bytes=max(fetched_bytes * cores - sum_moved_bytes(signature.inputs), 0),
        raced_bytes=round(sum([each.moved_bytes * each.miss_fraction for each in raced])),
    )


def _count_summing_cycles(rules: Rules, blocks: Blocks, results: int) -> float:
    """Return the cycles after which the vector cores have added up the shares of a split k.

    They start when all the cube cores have finished, and read each share in fp32.
    """
    if blocks.split_k == 1:
        return 0.0
    share_bytes = results * ACCUMULATOR_BYTES / rules.vector_cores
    reads = blocks.split_k * (share_bytes / rules.bytes_per_cycle.gm_to_ub + rules.cycles.transfer)
    return reads + rules.vector_cores * rules.cycles.core_start


def _add_quantising(
    rules: Rules, signature: OpSignature, matmul: CubeMatmul, pipes: Pipes
) -> Pipes:
    """Add the kernel that scales each row of the input to 8 bits, which some timings include."""
    rows, cycles = signature.inputs[0].elements / matmul.k, rules.cycles
    cores = max(min(rows, rules.vector_cores), 1)
    row_cycles = matmul.k * _QUANTISING_BYTES / rules.bytes_per_cycle.gm_to_ub
    setup_cycles = min(rows, rules.cube_kernels.quantised_rows) * cycles.row
    return pipes._replace(
        quantising=rows / cores * row_cycles,
        row_setup=rows / cores * cycles.row,
        block_starts=cores * cycles.core_start + setup_cycles,
    )


def size_blocks(matmul: CubeMatmul, m: int, n: int, k: int) -> tuple[int, int]:
    """Return the bytes of one base block of each operand."""
    return round(m * k * matmul.a.element_bytes), round(n * k * matmul.b.element_bytes)


def count_l0_cycles(rules: Rules, matmul: CubeMatmul, m: float, n: float, k: float) -> float:
    """Return the cycles that bring the operands of an m x n block from L1 to L0A and L0B."""
    rates, a, b = rules.bytes_per_cycle, matmul.a, matmul.b
    return k * (m * a.element_bytes / rates.l1_to_l0a + n * b.element_bytes / rates.l1_to_l0b)


def count_rounds(chip: Chip, matmul: CubeMatmul, blocks: Blocks) -> int:
    """Return the blocks of the busiest core. It runs several shares if there are too few cores."""
    return count_share(matmul, blocks) * ceil_div(blocks.cores, chip.rules.cube_cores)


def count_share(matmul: CubeMatmul, blocks: Blocks) -> int:
    """Return the blocks in the largest of the shares that a tiling makes."""
    down = matmul.batch * ceil_div(matmul.m, blocks.base_m)
    across = ceil_div(matmul.n, blocks.base_n)
    if blocks.split_m:
        return ceil_div(down, blocks.split_m) * ceil_div(across, blocks.split_n)
    return ceil_div(down * across * blocks.split_k, blocks.cores)


def _is_aliased(rules: Rules, matrix: Matrix) -> bool:
    stride_bytes = matrix.stride * matrix.element_bytes
    return stride_bytes > 0 and stride_bytes % rules.cube_kernels.aliasing_bytes == 0


def count_bursts(rules: Rules, matrix: Matrix, across: float, k: float, step: int) -> float:
    """Return the requests to GM. Each row of an ND copy is one, or two if it straddles a line."""
    element_bytes, stride, runs_along_k, fetched_fraction = matrix
    size_bytes = across * k * element_bytes * fetched_fraction
    run, line_bytes = min(step, k) if runs_along_k else across, rules.cube_kernels.line_bytes
    if run >= stride:  # Fractals and whole rows are contiguous.
        return size_bytes / line_bytes
    rows = size_bytes / (run * element_bytes)
    straddling = rows if stride * element_bytes % line_bytes else 0
    return max(rows, size_bytes / line_bytes) + straddling
