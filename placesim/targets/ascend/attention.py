"""Flash attention, in which the cube and the vector cores pass blocks of scores through GM."""

from placesim.frontends.cann.layouts import FRACTAL_ROWS
from placesim.integers import ceil_div, round_up
from placesim.ir import AttentionDims
from placesim.ir.dtypes import DTYPES
from placesim.ir.kinds import KINDS
from placesim.ir.operators import KIND_OF
from placesim.targets.ascend.counters import AiCoreCounters, Pipes, count_traffic
from placesim.targets.ascend.matmul_shapes import find_cube_depth
from placesim.targets.ascend.rules import Chip
from placesim.targets.ascend.signatures import OpSignature

# The backward pass has five matmuls, where the forward pass has two.
_BACKWARD_PASSES = 5 / 2


def _count_keys_seen(signature: OpSignature, dims: AttentionDims, block: int) -> float:
    """Return the keys that a block of queries works through, on average over the blocks.

    Under a causal mask the queries are the last of the keys, and they see all that are earlier.
    """
    keys, window = float(dims.keys), signature.get_count("window")
    if signature.get_count("is_causal"):
        keys -= max(min(dims.queries, dims.keys) - block, 0) / 2
    return min(keys, window + min(dims.queries, block) - 1) if window else keys


def count_work(chip: Chip, signature: OpSignature, dims: AttentionDims) -> AiCoreCounters:
    """Return the counters. Heads that share keys go together, and hidden blocks are skipped."""
    rules, kernels = chip.rules, chip.rules.attention_kernels
    sharing = signature.get_count("heads_per_key") or 1
    heads, queries = ceil_div(dims.batch, sharing), max(dims.queries * sharing, 1)
    rows = min(round_up(queries, FRACTAL_ROWS), kernels.block_queries)
    blocks = max(heads * ceil_div(queries, rows), 1)
    # Flash decoding gives the cores that have no block a part of some block's keys.
    parts = max(rules.cube_cores // blocks, 1) if signature.get_count("splits_keys") else 1
    parts = min(parts, ceil_div(dims.keys or 1, kernels.block_queries))
    cores = min(blocks * parts, rules.cube_cores)
    keys = _count_keys_seen(signature, dims, kernels.block_queries)
    passes = _BACKWARD_PASSES if signature.operator == "attention_backward" else 1
    rounds = ceil_div(blocks, cores)
    keys_per_core = rounds * keys * passes / parts
    width = round_up(dims.key_size, FRACTAL_ROWS) + round_up(dims.value_size, FRACTAL_ROWS)
    scores, score_flops = keys_per_core * min(queries, rows), KINDS["softmax"].flops_per_element
    fp32_lanes = rules.bytes_per_cycle.vector / 4 * rules.vector_cores / rules.cube_cores
    macs_per_cycle = FRACTAL_ROWS**2 * find_cube_depth(rules, signature)
    element_bytes = DTYPES[signature.dtype].bits / 8
    # A kernel that only scores its keys lists what it does in the place of a softmax.
    steps = signature.fused_operators if not dims.value_size else ("softmax",)
    softmax_cycles = sum(rules.vector_kernels.cycles_per_vector.get(KIND_OF[s], 0) for s in steps)
    pipes = Pipes(
        matrix_compute=keys_per_core * rows * width / macs_per_cycle,
        vector_compute=scores * softmax_cycles / fp32_lanes,
        core_reads=keys_per_core * width * element_bytes / rules.bytes_per_cycle.gm_to_l1,
        block_starts=rounds * passes * rules.cycles.transfer * kernels.block_transfers,
    )
    share = passes * keys / (dims.keys or 1)
    return count_traffic(
        chip,
        signature,
        cores,
        pipes,
        matrix_flops=round(2 * dims.macs * share),
        vector_flops=round(dims.scores * score_flops * share),
        reloaded_bytes=scores * cores * kernels.score_bytes,
    )
