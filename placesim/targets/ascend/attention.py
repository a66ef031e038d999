"""Flash attention, in which the cube and the vector cores pass blocks of scores through GM."""

from placesim.frontends.cann.layouts import FRACTAL_ROWS
from placesim.integers import ceil_div, round_up
from placesim.ir import AttentionDims
from placesim.ir.dtypes import DTYPES
from placesim.ir.kinds import KINDS
from placesim.targets.ascend.counters import AiCoreCounters, Pipes, count_traffic
from placesim.targets.ascend.matmul_shapes import find_cube_depth
from placesim.targets.ascend.rules import Chip
from placesim.targets.ascend.signatures import OpSignature

# The backward pass has five matmuls, where the forward pass has two.
_BACKWARD_PASSES = 5 / 2


def count_work(chip: Chip, signature: OpSignature, dims: AttentionDims) -> AiCoreCounters:
    """Return the counters. Heads that share keys go together, and causal masks skip blocks."""
    rules, kernels = chip.rules, chip.rules.attention_kernels
    stored = signature.inputs[1].elements if len(signature.inputs) > 1 else 0
    sharing = min(max(dims.batch * dims.keys * dims.key_size // (stored or 1), 1), dims.batch or 1)
    heads, queries = ceil_div(dims.batch, sharing), max(dims.queries * sharing, 1)
    rows = min(round_up(queries, FRACTAL_ROWS), kernels.block_queries)
    blocks = max(heads * ceil_div(queries, rows), 1)
    cores = min(blocks, rules.cube_cores)
    is_halved = signature.get_count("is_causal") and dims.queries > 1
    keys = min((dims.keys + kernels.block_queries) / 2, dims.keys) if is_halved else dims.keys
    passes = _BACKWARD_PASSES if signature.operator == "attention_backward" else 1
    rounds = ceil_div(blocks, cores)
    keys_per_core = rounds * keys * passes
    width = round_up(dims.key_size, FRACTAL_ROWS) + round_up(dims.value_size, FRACTAL_ROWS)
    scores, score_flops = keys_per_core * min(queries, rows), KINDS["softmax"].flops_per_element
    fp32_lanes = rules.bytes_per_cycle.vector / 4 * rules.vector_cores / rules.cube_cores
    macs_per_cycle = FRACTAL_ROWS**2 * find_cube_depth(rules, signature)
    element_bytes = DTYPES[signature.dtype].bits / 8
    pipes = Pipes(
        matrix_compute=keys_per_core * rows * width / macs_per_cycle,
        vector_compute=scores * score_flops / fp32_lanes,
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
