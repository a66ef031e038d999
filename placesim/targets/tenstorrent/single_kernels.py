"""The counters of an op that is one kernel, other than a matmul or a conv."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from math import prod

from placesim.integers import ceil_div
from placesim.ir import AttentionDims, Attribute
from placesim.targets.tenstorrent import attention, streaming
from placesim.targets.tenstorrent.counters import (
    NocTraffic,
    TensixCounters,
    fetch,
)
from placesim.targets.tenstorrent.rules import Chip
from placesim.targets.tenstorrent.signatures import OpSignature, count_vector_passes
from placesim.targets.tenstorrent.storage import INTERLEAVED, TILE, TensorSpec
from placesim.targets.tenstorrent.streaming import StreamPattern

_ON_THE_MATRIX_ENGINE = ("add", "mul", "sub")
_SAMPLING = ("affine", "resample", "resize_bilinear", "upsample_bilinear")
_CORNERS = 4


def count_kernel(
    chip: Chip,
    signature: OpSignature,
    inputs: Sequence[TensorSpec],
    outputs: Sequence[TensorSpec],
    fidelity: str,
) -> TensixCounters:
    """Return the counters of an op's kernel. Only attention depends on the fidelity."""
    cores = signature.number("core_count") or None
    if isinstance(signature.dims, AttentionDims) and len(inputs) > 1 and outputs:
        return attention.count_attention(
            chip, signature, signature.dims, inputs, outputs[0], cores or chip.cores, fidelity
        )
    if signature.kind == "update" and inputs:
        # It writes its second operand into its first. A fused one has two such pairs.
        ends = (2, 4) if "fused" in str(signature.setting("kernel_name")) else (2,)
        pairs = [pair for end in ends if (pair := inputs[end - 2 : end])]
        inputs = [pair[-1] for pair in pairs]
        outputs = [pair[0].with_shape(pair[-1].shape) for pair in pairs]
    if signature.setting("kernel_name") in streaming.PATTERNS:
        inputs = inputs[:1]  # A further operand is its destination.
    pattern = _choose_pattern(chip, signature, inputs, outputs)
    if signature.kind == "elementwise" and len(inputs) > 1 and any(map(_is_uneven, inputs)):
        # A binary op then goes page by page, as if its operands were interleaved.
        inputs, outputs = ([_interleave(each) for each in some] for some in (inputs, outputs))
    counters = streaming.count_stream(chip, pattern, inputs, outputs, cores)
    if signature.operator in ("group_norm", "instance_norm") and outputs:
        groups = signature.number("groups") or signature.number("num_groups")
        return _count_groups(counters, groups or chip.kernels.norm_groups, outputs[0])
    if signature.kind == "collective":
        return replace(counters, linked_bytes=max(each.size_bytes for each in (*inputs, *outputs)))
    if signature.operator in _SAMPLING and inputs and outputs:
        return _count_samples(counters, inputs[0].in_rows(), outputs[0])
    return counters


def _choose_pattern(
    chip: Chip, signature: OpSignature, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
) -> StreamPattern:
    if signature.kind == "transpose" and inputs and outputs:
        return streaming.choose_permute_pattern(chip, inputs[0], outputs[0])
    if named := streaming.PATTERNS.get(str(signature.setting("kernel_name"))):
        return named
    is_broadcast = False
    if signature.kind == "elementwise" and outputs:
        edge = outputs[0].shape[-2:]
        is_broadcast = any(each.shape[-2:] != edge and prod(each.shape) > 1 for each in inputs[:2])
    names = signature.kind, signature.operator, signature.cost_class
    return _adapt_pattern(chip, *names, signature.setting("functions"), is_broadcast)


@lru_cache(maxsize=1024)
def _adapt_pattern(
    chip: Chip,
    kind: str,
    operator: str,
    cost_class: str,
    functions: Attribute | None,
    is_broadcast: bool,
) -> StreamPattern:
    """Return a kind's pattern with the cost class and the vector passes of one of its ops."""
    pattern = streaming.list_kind_patterns(chip).get(kind, streaming.COPY)
    passes = pattern.vector_passes
    if isinstance(functions, tuple) and pattern.passes:
        passes = sum(count_vector_passes(chip, str(each)) for each in functions)
    elif kind in ("activation", "transcendental"):
        passes = count_vector_passes(chip, operator)
    pattern = pattern._replace(cost_class=pattern.cost_class or cost_class, vector_passes=passes)
    if is_broadcast:
        return pattern._replace(cost_class="elementwise-broadcast", reorders=1, pads=True)
    if kind == "elementwise" and operator not in _ON_THE_MATRIX_ENGINE:
        return pattern._replace(cost_class="elementwise-vector", vector_passes=max(passes, 1))
    return pattern._replace(cost_class="reduce-running") if operator == "cumsum" else pattern


def _is_uneven(tensor: TensorSpec) -> bool:
    return tensor.is_local and any(
        n % each for n, each in zip(tensor.units, tensor.shard, strict=True) if each
    )


def _interleave(tensor: TensorSpec) -> TensorSpec:
    return tensor._replace(sharding=INTERLEAVED, grid=(1, 1))


def _count_groups(counters: TensixCounters, groups: int, out: TensorSpec) -> TensixCounters:
    """Add a pass over a core's rows for each group, after which the group's cores meet."""
    own = ceil_div(groups, out.grid[1])
    meetings = NocTraffic(handshakes=own * counters.cores / out.grid[1])
    return replace(
        counters,
        cost_class="norm-group",
        blocks=counters.blocks * own,
        reader=counters.reader.plus(meetings),
        overlaps=False,
    )


def _count_samples(counters: TensixCounters, image: TensorSpec, out: TensorSpec) -> TensixCounters:
    """Make each output pixel wait for the rows of its four neighbours."""
    channels = max(prod(image.shape[-1:]), 1)
    pixels = prod(out.shape) / channels / counters.cores
    return replace(
        counters,
        cost_class="resize-sampled",
        tile_passes=pixels * ceil_div(channels, TILE),
        reader=fetch(image, _CORNERS * pixels, pixels),
    )
