"""The load of a job that is one kernel, other than a matmul or a conv."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from placesim.integers import ceil_div
from placesim.ir import AttentionDims
from placesim.targets.tenstorrent import signatures, streaming
from placesim.targets.tenstorrent.counters import NocTraffic, TensixCounters, fetch, store, traffic
from placesim.targets.tenstorrent.rules import Chip, passes_of
from placesim.targets.tenstorrent.signatures import OpSignature
from placesim.targets.tenstorrent.storage import INTERLEAVED, TILE, TensorSpec, tile_bytes
from placesim.targets.tenstorrent.streaming import StreamPattern

_ON_THE_MATRIX_ENGINE = ("add", "mul", "sub")
_SAMPLING = ("affine", "resample", "resize_bilinear", "upsample_bilinear")
_CORNERS = 4
# Assumptions: a group norm's groups where the file gives none, and the side of attention's chunks.
_GROUPS = 32
_CHUNK_TILES = 4


def load(
    chip: Chip,
    signature: OpSignature,
    inputs: Sequence[TensorSpec],
    outputs: Sequence[TensorSpec],
    fidelity: str,
) -> TensixCounters:
    """`fidelity` is for attention."""
    cores = signature.count("core_count") or None
    if isinstance(signature.dims, AttentionDims) and len(inputs) > 1 and outputs:
        return _attention(
            signature, signature.dims, inputs, outputs[0], cores or chip.cores, fidelity
        )
    if signature.kind == "update" and inputs:
        # It writes its second operand into its first.
        inputs, outputs = inputs[:2][-1:], [inputs[0]._replace(shape=inputs[:2][-1].shape)]
    if (
        signature.setting("kernel_name") in streaming.PATTERNS
    ):  # A further operand is its destination.
        inputs = inputs[:1]
    pattern = _pattern(signature, inputs, outputs)
    if signature.kind == "elementwise" and len(inputs) > 1 and any(map(_is_uneven, inputs)):
        # A binary op then goes page by page, as if its operands were interleaved.
        inputs, outputs = ([_spread(each) for each in some] for some in (inputs, outputs))
    work = streaming.load(chip, pattern, inputs, outputs, cores)
    if signature.operator in ("group_norm", "instance_norm") and outputs:
        return _in_groups(work, signature.count("num_groups") or _GROUPS, outputs[0])
    if signature.kind == "collective":
        return replace(work, linked_bytes=max(each.size_bytes for each in (*inputs, *outputs)))
    if signature.operator in _SAMPLING and inputs and outputs:
        return _sampled(work, inputs[0].in_rows(), outputs[0])
    return work


def _pattern(
    signature: OpSignature, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
) -> StreamPattern:
    if signature.kind == "transpose" and inputs and outputs:
        return streaming.rearranging(inputs[0], outputs[0])
    if named := streaming.PATTERNS.get(str(signature.setting("kernel_name"))):
        return named
    kind = "reduce" if signature.kind == "pool" else signature.kind
    pattern = streaming.BY_KIND.get(kind, streaming.COPY)
    pattern = pattern._replace(cost_class=pattern.cost_class or signature.cost_class)
    functions = signature.setting("functions")
    if isinstance(functions, tuple) and pattern.passes:
        pattern = pattern._replace(vector=sum(map(signatures.vector_passes, map(str, functions))))
    elif signature.kind in ("activation", "transcendental"):
        pattern = pattern._replace(vector=signatures.vector_passes(signature.operator))
    if signature.kind != "elementwise" or not outputs:
        return (
            pattern._replace(cost_class="reduce-running")
            if signature.operator == "cumsum"
            else pattern
        )
    edge = outputs[0].shape[-2:]
    spread = (prod(each.shape) > 1 and each.shape[-2:] != edge for each in inputs[:2])
    if any(spread):
        return pattern._replace(cost_class="elementwise-broadcast", reorders=1, pads=True)
    if signature.operator not in _ON_THE_MATRIX_ENGINE:
        return pattern._replace(cost_class="elementwise-vector", vector=max(pattern.vector, 1))
    return pattern


def _is_uneven(tensor: TensorSpec) -> bool:
    return tensor.is_local and any(
        n % each for n, each in zip(tensor.units, tensor.shard, strict=True) if each
    )


def _spread(tensor: TensorSpec) -> TensorSpec:
    return tensor._replace(sharding=INTERLEAVED, grid=(1, 1))


def _in_groups(work: TensixCounters, groups: int, out: TensorSpec) -> TensixCounters:
    """A core goes over its rows once for each group, and all that share a group then meet."""
    own = ceil_div(groups, out.grid[1])
    meetings = NocTraffic(handshakes=own * work.cores / out.grid[1])
    return replace(
        work,
        cost_class="norm-group",
        blocks=work.blocks * own,
        reader=work.reader.plus(meetings),
        overlaps=False,
    )


def _sampled(work: TensixCounters, image: TensorSpec, out: TensorSpec) -> TensixCounters:
    """Each output pixel waits for the rows of its four neighbours."""
    channels = max(prod(image.shape[-1:]), 1)
    pixels = prod(out.shape) / channels / work.cores
    return replace(
        work,
        cost_class="resize-sampled",
        tile_passes=pixels * ceil_div(channels, TILE),
        reader=fetch(image, _CORNERS * pixels, pixels),
    )


def _attention(
    signature: OpSignature,
    dims: AttentionDims,
    inputs: Sequence[TensorSpec],
    out: TensorSpec,
    cores: int,
    fidelity: str,
) -> TensixCounters:
    """Flash attention: each chunk of queries streams the keys and values past itself."""
    query, *cache = inputs[:3]
    shared = min(max(prod(cache[0].shape) // max(dims.keys * dims.key_size, 1), 1), dims.batch or 1)
    # In a decode step, the heads that share a cache make the rows of one tile.
    heads, rows = (shared, 1) if dims.queries == 1 else (dims.batch, ceil_div(dims.queries, TILE))
    keys = ceil_div(dims.keys, TILE) / (2 if signature.count("is_causal") and rows > 1 else 1)
    depth = ceil_div(dims.key_size, TILE) + ceil_div(dims.value_size, TILE)
    chunks = max(heads * ceil_div(rows, _CHUNK_TILES), 1)
    cores = cores if dims.queries == 1 else min(cores, chunks)
    part = 1 / cores if dims.queries == 1 else ceil_div(chunks, cores) / chunks
    scores, fetched = heads * rows * keys * part, chunks * keys * depth
    blocks = chunks * keys / _CHUNK_TILES * part
    return TensixCounters(
        2 * dims.macs // (2 if signature.count("is_causal") else 1),
        dims.scores,
        0,
        sum(each.size_bytes for each in (query, *cache, out)),
        cost_class="attention",
        dtype=query.dtype,
        cores=cores,
        products=scores * depth,
        fidelity_passes=passes_of(fidelity),
        unpacked_bytes=scores * depth * tile_bytes(cache[0].dtype),
        tile_passes=streaming.BY_KIND["softmax"].passes * scores,
        vector_passes=scores,
        blocks=blocks,
        reader=fetch(cache[0]._replace(tiled=True), fetched * part, 2 * blocks),
        writer=NocTraffic() if out.is_local else store(out, out.pages * part, chunks * part),
        **traffic(
            [(query, query.pages), (cache[0]._replace(tiled=True), fetched)], [(out, out.pages)]
        ),
    )
