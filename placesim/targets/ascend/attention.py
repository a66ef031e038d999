"""Flash attention, in which the cube and the vector cores pass blocks of scores through GM."""

from placesim.frontends.cann.layouts import FRACTAL_ROWS
from placesim.integers import ceil_div, round_up
from placesim.ir import AttentionDims
from placesim.ir.dtypes import DTYPES
from placesim.ir.kinds import KINDS
from placesim.targets.ascend import matmul_shapes
from placesim.targets.ascend.counters import AiCoreCounters, Pipes, load_of
from placesim.targets.ascend.rules import Chip
from placesim.targets.ascend.signatures import OpSignature

# Assumptions: the queries that a core takes at once, and the bytes that a score moves, out and
# back as fp32 and again as fp16.
_QUERIES = 128
_SCORE_BYTES = 12
# The backward pass has five products, where the forward pass has two.
_BACKWARD = 2.5


def load(chip: Chip, signature: OpSignature, dims: AttentionDims) -> AiCoreCounters:
    """Heads that share keys go together, and a causal mask skips the blocks that it hides."""
    rules, size = chip.rules, DTYPES[signature.dtype].bits / 8
    stored = signature.inputs[1].elements if len(signature.inputs) > 1 else 0
    sharing = min(max(dims.batch * dims.keys * dims.key_size // (stored or 1), 1), dims.batch or 1)
    heads, queries = ceil_div(dims.batch, sharing), max(dims.queries * sharing, 1)
    rows = min(round_up(queries, FRACTAL_ROWS), _QUERIES)
    count = max(heads * ceil_div(queries, rows), 1)
    cores = min(count, rules.cube_cores)
    is_halved = signature.count("is_causal") and dims.queries > 1
    keys = min((dims.keys + _QUERIES) / 2, dims.keys) if is_halved else dims.keys
    passes = _BACKWARD if signature.operator == "attention_backward" else 1
    pairs = ceil_div(count, cores) * keys * passes
    width = sum(round_up(each, FRACTAL_ROWS) for each in (dims.key_size, dims.value_size))
    scores, each = pairs * min(queries, rows), KINDS["softmax"].flops_per_element
    lanes = rules.bytes_per_cycle.vector / 4 * rules.vector_cores / rules.cube_cores
    pipes = Pipes(
        matrix_compute=pairs
        * rows
        * width
        / (FRACTAL_ROWS**2 * matmul_shapes.depth_of(rules, signature)),
        vector_compute=scores * each / lanes,
        core_reads=pairs * width * size / rules.bytes_per_cycle.gm_to_l1,
        block_starts=ceil_div(count, cores) * passes * rules.cycles.transfer * 8,
    )
    share = passes * keys / (dims.keys or 1)
    flops = round(2 * dims.macs * share), round(dims.scores * each * share)
    return load_of(
        chip, signature, cores, pipes, flops=flops, reloaded_bytes=scores * cores * _SCORE_BYTES
    )
