"""The circular buffers of the norms and of softmax, on interleaved tensors.

They follow the program factories in tt-metal's ttnn/cpp/ttnn/operations/normalization. Most keep
whole rows of tiles, and change to a kernel that streams a row if their own estimate passes L1.
"""

from collections.abc import Sequence
from math import prod

from placesim.integers import ceil_div, round_up
from placesim.targets.tenstorrent.kernels.circular_buffers import Buffers
from placesim.targets.tenstorrent.rules import Chip
from placesim.targets.tenstorrent.signatures import FREE, OpSignature
from placesim.targets.tenstorrent.storage import TILE, TensorSpec, largest_divisor, tile_bytes

_BF16, _FP32 = tile_bytes("bf16"), tile_bytes("fp32")
_GENERAL_SOFTMAX_BYTES = 512 * 1024  # L1_512KB, in softmax_device_operation.cpp
_STREAMED_SOFTMAX_TILES = 80
_GROUP_NORM_BLOCK_VALUES, _MOST_GROUP_NORM_BLOCKS = 256 * 256, 256


def size_layer_norm(
    chip: Chip, signature: OpSignature, inputs: Sequence[TensorSpec], result: TensorSpec
) -> Buffers:
    """Return the buffers of a layer norm or an RMS norm, by layernorm_op_multi_core.cpp."""
    x, is_rms = inputs[0], signature.operator == "rms_norm"
    operands = list(zip(inputs[1:], signature.inputs[1:], strict=False))
    residuals = [each for each, operand in operands if _is_residual(each, operand.role, x)]
    weights = [each for each, operand in operands if not _is_residual(each, operand.role, x)][:2]
    # TT-NN accumulates only a layer norm in fp32 by default, and tt-mlir an RMS norm too.
    partial = _size_partial(signature, not is_rms or signature.mode == FREE)
    block, given, made = 8 * _BF16 // partial, tile_bytes(x.dtype), tile_bytes(result.dtype)
    weight = sum(tile_bytes(each.dtype) for each in weights)
    residual = 2 * block * tile_bytes(residuals[0].dtype) if residuals else 0

    def count_operands(row: int, is_streamed: bool) -> int:
        size_bytes = (2 * block if residuals else row) * given + residual + row * weight
        if x.tiled:
            return size_bytes + 2 * block * made + 4 * _BF16
        size_bytes += (block - row) * given + block * made if is_streamed else row * made
        return size_bytes + 2 * block * (given + made) + 4 * _BF16

    def count(row: int, is_streamed: bool) -> int:
        centred = row if residuals or is_streamed or not is_rms else 0
        summed = 0 if is_rms else 2 + (row if residuals else 0)
        tiles = row + centred + summed + (2 * block if weights else 0) + 10 + is_streamed
        return count_operands(row, is_streamed) + tiles * partial

    row = round_up(x.tiles[1], block)
    # The factory's estimate counts every buffer, even those that this call does not have.
    estimate_bytes = count_operands(row, False) + row * (2 - len(weights)) * _BF16
    estimate_bytes += (2 * row + (row if residuals else 2 * block) + 2 * block + 12) * partial
    can_stream = not x.tiled or all(each.tiled for each in weights)
    can_stream = can_stream and (chip.kernels.rms_norm_streams or not is_rms)
    if estimate_bytes < 0.95 * chip.l1_bytes or not can_stream:
        return Buffers(count(row, False))
    piece = (56 if weights or x.dtype == "fp32" else 112) * _BF16 // partial
    return Buffers(count(piece, True), older_bytes=count(row, False) if is_rms else 0)


def size_norm_statistics(
    _: Chip, signature: OpSignature, inputs: Sequence[TensorSpec], result: TensorSpec
) -> Buffers:
    """Return the buffers of the first half of a distributed norm, which never streams a row."""
    row = 1 if signature.mode == FREE else inputs[0].tiles[1]  # A framework's is a plain reduction.
    pair_bytes = tile_bytes(inputs[0].dtype) + _size_partial(signature, False)
    return Buffers(2 * row * pair_bytes + _BF16 + 2 * tile_bytes(result.dtype))


def size_softmax(
    chip: Chip, signature: OpSignature, inputs: Sequence[TensorSpec], result: TensorSpec
) -> Buffers:
    """Return the buffers of the program that softmax_device_operation.cpp selects."""
    x, axis = inputs[0], signature.setting("axis")
    shape, given = (1, 1, *x.shape), tile_bytes(x.dtype)
    partial = _size_partial(signature, x.dtype == "fp32")
    back = axis % max(len(x.shape), 1) - len(x.shape) if isinstance(axis, int) else -1
    if back != -1 or len(x.shape) > 4:
        whole_bytes = 2 * ceil_div(shape[back], TILE) * (given + partial) + 2 * given + 3 * partial
        is_small = back >= -2 and chip.l1_reserved_bytes + whole_bytes <= _GENERAL_SOFTMAX_BYTES
        return Buffers(whole_bytes if is_small else 7 * given + 6 * partial)
    row, mask = x.tiles[1], tile_bytes(inputs[1].dtype) if len(inputs) > 1 else 0
    block = largest_divisor(max(row, 1), 8 * _BF16 // partial)
    is_stable = signature.setting("numericStable") not in (False, 0)
    is_masked = bool(mask or shape[-1] % TILE)

    def count(kept: int, is_streamed: bool) -> int:
        read = kept if is_streamed or (is_stable and not is_masked) else 2 * block
        rows = 1 + (is_streamed or (is_stable and is_masked)) + bool(mask)
        size_bytes = read * given + 2 * block * tile_bytes(result.dtype) + row * mask
        return size_bytes + (rows * kept + 5 + 3 * is_streamed) * partial

    if count(row, False) <= 0.9 * chip.l1_bytes:
        return Buffers(count(row, False))
    piece = _STREAMED_SOFTMAX_TILES // block * block
    return Buffers(count(piece, True) - (row - piece) * mask)


def size_group_norm(
    chip: Chip, signature: OpSignature, inputs: Sequence[TensorSpec], result: TensorSpec
) -> Buffers:
    """Return the buffers on the grid and in the blocks that ttnn.group_norm chooses by itself."""
    x = inputs[0]
    is_flat = signature.mode != FREE or x.shape[:2] == (1, 1) or len(x.shape) < 3
    channels = max(prod(x.shape[-1:]) if is_flat else x.shape[1], 1)
    batch, down = max(prod(x.shape[:1]), 1), ceil_div(prod(x.shape) // channels, TILE)
    groups = min(signature.count_norm_groups(chip), channels)
    rows, columns = _choose_group_norm_grid(chip, down, channels, groups, batch)
    across, size = ceil_div(channels, columns * TILE), channels // groups
    starts = range(0, size * min(groups, TILE), size)
    span = min(max(ceil_div(start % TILE + size, TILE) for start in starts), across)
    wanted = prod(x.shape) // batch // (_GROUP_NORM_BLOCK_VALUES * rows * columns)
    blocks = min(1 << max(wanted - 1, 0).bit_length(), _MOST_GROUP_NORM_BLOCKS)
    height = max(down // max(rows, batch) // (signature.number("num_out_blocks") or blocks), 1)
    strip_bytes = span * (2 * tile_bytes(x.dtype) + tile_bytes(result.dtype) + 4 * _BF16)
    fixed_bytes = (2 * across + 2 * span + 10) * _BF16
    if signature.mode == FREE:  # Its author asks for more blocks, and tt-mlir spells it out.
        return Buffers(strip_bytes + fixed_bytes, height * strip_bytes + fixed_bytes)
    return Buffers(height * strip_bytes + fixed_bytes)


def _choose_group_norm_grid(
    chip: Chip, down: int, channels: int, groups: int, batch: int
) -> tuple[int, int]:
    """Return into how many parts the rows and the channels go, as find_expected_dram_grid does."""
    for width in range(chip.grid[1], 0, -1):
        parts = range(min(width, groups), 0, -1)
        columns = next((n for n in parts if not (channels // n % TILE or groups % n)), 1)
        for height in range(0 if width % columns else chip.grid[0], 0, -1):
            rows = width // columns * height
            if not down % rows and (rows < batch or not rows % batch):
                return rows, columns
    return 1, 1


def _is_residual(tensor: TensorSpec, role: str, x: TensorSpec) -> bool:
    return role == "residual" or (tensor.shape == x.shape and prod(x.shape[:-1]) > 1)


def _size_partial(signature: OpSignature, is_fp32_by_default: bool) -> int:
    """Return the size of an intermediate tile, which follows fp32_dest_acc_en."""
    recorded = signature.setting("fp32_dest_acc_en")
    return _FP32 if (is_fp32_by_default if recorded is None else recorded) else _BF16
