"""The counters of an op that is one kernel, other than a matmul, a conv or attention."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from math import prod

from placesim.integers import ceil_div
from placesim.names import by_name
from placesim.targets.tenstorrent.counters import NocTraffic, TensixCounters, fetch
from placesim.targets.tenstorrent.kernels import (
    collectives,
    data_movement,
    halo,
    sorting,
    streaming,
)
from placesim.targets.tenstorrent.kernels.streaming import StreamPattern
from placesim.targets.tenstorrent.rules import Chip
from placesim.targets.tenstorrent.signatures import OpSignature, count_vector_passes
from placesim.targets.tenstorrent.storage import INTERLEAVED, TILE, TensorSpec, tile_bytes

_ON_THE_MATRIX_ENGINE = ("add", "mul", "sub")
_POINTWISE = ("elementwise", "activation", "transcendental")
_SAMPLING = ("affine", "resample", "resize_bilinear", "upsample_bilinear")
_CORNERS = 4
_HEADS = StreamPattern("transpose-heads", by_rows=True)


def count_kernel(
    chip: Chip,
    signature: OpSignature,
    inputs: Sequence[TensorSpec],
    outputs: Sequence[TensorSpec],
) -> TensixCounters:
    """Return the counters of an op's kernel."""
    kind, operator, kernel = signature.kind, signature.operator, signature.setting("kernel_name")
    if kind == "collective" and (inputs or outputs):
        return collectives.count_collective(chip, signature, inputs, outputs)
    cores = signature.number("core_count") or None
    if kind == "update" and inputs:
        # It writes its second operand into its first. A fused one has two such pairs.
        ends = (2, 4) if "fused" in str(kernel) else (2,)
        pairs = [pair for end in ends if (pair := inputs[end - 2 : end])]
        inputs = [pair[-1] for pair in pairs]
        outputs = [pair[0].with_shape(pair[-1].shape) for pair in pairs]
    if inputs and outputs and (own := _count_own_program(chip, signature, inputs, outputs, cores)):
        return own
    pattern = _choose_pattern(chip, signature, inputs, outputs)
    if kind == "elementwise" and len(inputs) > 1 and any(map(_is_uneven, inputs)):
        # A binary op then goes page by page, as if its operands were interleaved.
        inputs, outputs = ([_interleave(each) for each in some] for some in (inputs, outputs))
    counters = streaming.count_stream(chip, pattern, inputs, outputs, cores)
    if operator in ("group_norm", "instance_norm") and outputs:
        return _count_groups(counters, signature.count_norm_groups(chip), outputs[0])
    if operator in _SAMPLING and inputs and outputs:
        return _count_samples(counters, inputs[0].in_rows(), outputs[0])
    return counters


def _count_own_program(
    chip: Chip,
    signature: OpSignature,
    inputs: Sequence[TensorSpec],
    outputs: Sequence[TensorSpec],
    cores: int | None,
) -> TensixCounters | None:
    """Return the counters of a kernel that does not work as the others of its kind do."""
    operator, kernel, given = signature.operator, signature.setting("kernel_name"), inputs[0]
    if kernel in ("halo", "untilize_with_halo_v2"):
        return halo.count_halo(given, outputs[0])
    if kernel in data_movement.KERNELS:
        # A further operand is its destination.
        return data_movement.count_move(chip, str(kernel), given, outputs[0], cores)
    if operator in ("split_heads", "merge_heads"):
        # A split of queries alone may list keys and values too, and writes neither.
        is_alone = prod(outputs[0].shape) >= sum([prod(each.shape) for each in inputs])
        written = outputs[:1] if is_alone else outputs
        return streaming.count_stream(chip, _HEADS, inputs, written, cores)
    if signature.kind == "transpose":
        perm = signature.setting("perm")
        return data_movement.count_permute(chip, given, outputs[0], perm, cores)
    if signature.kind == "sort":
        return sorting.count_sort(chip, given, list(outputs), operator == "topk")
    if operator in ("reduce_argmax", "reduce_argmin"):
        return sorting.count_argmax(chip, given, list(outputs), cores)
    return None


@lru_cache
def _list_kind_patterns(chip: Chip) -> dict[str, StreamPattern]:
    """Return the pattern of each kind of op that does more than copy. Its class may be empty."""
    figures, in_flight = chip.kernels, chip.kernels.tiles_in_flight
    norm, softmax = figures.norm_passes, figures.softmax_passes
    by_rows = partial(StreamPattern, tiles_at_once=in_flight, by_rows=True)
    return by_name(
        {
            "elementwise": StreamPattern("elementwise", passes=1, rereads=True),
            "activation transcendental": StreamPattern("", passes=1, rereads=True),
            "batch_norm": StreamPattern(
                "batch_norm", passes=figures.batch_norm_passes, reorders=figures.batch_norm_reorders
            ),
            "norm": by_rows("norm", passes=norm, row_blocks=norm),
            "softmax": by_rows("softmax", passes=softmax, vector_passes=1, row_blocks=softmax),
            "reduce pool": StreamPattern("reduce", reduces=True, passes=1),
            "fft": by_rows(
                "sort", passes=figures.sort_passes, vector_passes=figures.sort_vector_passes
            ),
            "resize": StreamPattern("resize", reads_part=True),
            "cast": streaming.PATTERNS["typecast"],
            "gather": StreamPattern("gather", reads_part=True, rereads=True),
            "slice fill": StreamPattern("", rows_at_once=in_flight, reads_part=True),
        }
    )


def _choose_pattern(
    chip: Chip, signature: OpSignature, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
) -> StreamPattern:
    """Return a kind's pattern with the cost class and the passes of one of its ops."""
    kind, operator = signature.kind, signature.operator
    pattern = _list_kind_patterns(chip).get(kind) or StreamPattern("")
    if not pattern.cost_class:
        pattern = pattern._replace(cost_class=signature.cost_class)
    if kind in _POINTWISE and outputs:
        return _adapt_pointwise(chip, signature, pattern, inputs, outputs[0])
    if operator in ("layer_norm", "rms_norm"):
        # An RMS norm takes no mean off, and each further operand is one more pass.
        passes = max(pattern.passes - 2 * (operator == "rms_norm") + len(inputs) - 2, 1)
        return pattern._replace(passes=passes, row_blocks=passes)
    if kind == "softmax" and signature.number("fp32_dest_acc_en"):
        return pattern._replace(vector_passes=chip.kernels.smooth_passes)
    if operator == "cumsum":
        return pattern._replace(cost_class="reduce-running", reduces=False)
    return pattern


def _adapt_pointwise(
    chip: Chip,
    signature: OpSignature,
    pattern: StreamPattern,
    inputs: Sequence[TensorSpec],
    out: TensorSpec,
) -> StreamPattern:
    """Add the functions that the vector engine applies, and any broadcast."""
    functions, operator = signature.setting("functions"), signature.operator
    if not isinstance(functions, tuple):
        functions = () if signature.kind == "elementwise" else (operator,)
    fused = (signature.setting("input_activation"), signature.activation)
    names = [str(each) for each in (*functions, *fused) if each]
    # The packer applies a binary op's lone ReLU.
    is_packed = names == ["relu"] and len(inputs) > 1
    passes = 0 if is_packed else sum([count_vector_passes(chip, each) for each in names])
    cost_class = pattern.cost_class
    if signature.kind == "elementwise" and (passes or operator not in _ON_THE_MATRIX_ENGINE):
        is_smooth = passes >= chip.kernels.smooth_passes
        cost_class, passes = "activation-smooth" if is_smooth else "elementwise-vector", passes or 1
    pattern = pattern._replace(cost_class=cost_class, vector_passes=passes)
    return _add_broadcasts(chip, pattern, inputs[:2], out)


def _add_broadcasts(
    chip: Chip, pattern: StreamPattern, inputs: Sequence[TensorSpec], out: TensorSpec
) -> StreamPattern:
    """Add the spreading of a row over each tile, and of a column once for each row of tiles.

    The engine does that between two set-ups if it can (is_llk_bcast), and else the reader does.
    """
    spread, (height, width) = 0.0, (1, 1, *out.shape)[-2:]
    for each in inputs:
        own_height, own_width = (1, 1, *each.shape)[-2:]
        if own_width < width and prod(each.shape) > 1:
            spread += 1 / ceil_div(width, TILE)
        elif own_height < height and own_width == width:
            spread += 1
    if not spread:
        return pattern
    dtype = inputs[0].dtype
    is_narrow = tile_bytes(dtype) < tile_bytes("fp32")
    if dtype == inputs[-1].dtype and (is_narrow or chip.kernels.unpacker_broadcasts_fp32):
        return pattern._replace(
            cost_class="elementwise-broadcast", passes=1 + spread, tile_blocks=2 * spread
        )
    return pattern._replace(cost_class="elementwise-filled", reorders=spread)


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
