"""Select the kernels of a conv3d, and propose its blocks."""

from collections.abc import Iterator, Sequence

from placesim.errors import PlacesimError
from placesim.integers import ceil_div, round_up
from placesim.lowering.knobs import KernelConfig
from placesim.targets.tenstorrent.kernels import conv3d
from placesim.targets.tenstorrent.kernels.conv3d import BLOCK_WORDS, Blocks, Conv3d
from placesim.targets.tenstorrent.kernels.data_movement import count_move
from placesim.targets.tenstorrent.knobs import TtnnConfig
from placesim.targets.tenstorrent.rules import BY_TT_MLIR, Chip
from placesim.targets.tenstorrent.selection.sequence import TtnnSequence
from placesim.targets.tenstorrent.signatures import FREE, OpSignature
from placesim.targets.tenstorrent.sliding_window import Window
from placesim.targets.tenstorrent.storage import (
    DRAM,
    L1,
    TILE,
    MemoryConfig,
    TensorSpec,
    divisors,
    largest_divisor,
)

_SIDES = (4, 8)
_MOST_OUTPUT_TILES = 4


def describe_conv3d(
    chip: Chip, signature: OpSignature, window: Window, x: TensorSpec, config: TtnnConfig
) -> Conv3d:
    """Return the kernel with the blocks of the config, or else the file's, or else the default."""
    assert window.depth
    is_compiled = signature.mode == FREE and chip.lowering == BY_TT_MLIR
    dtype = "fp32" if x.dtype == "fp32" and not is_compiled else "bf16"
    channels = round_up(window.in_channels // window.depth.kernel, TILE)
    out = signature.outputs[0]
    memory = (config.layout or out).memory if config.layout or signature.mode != FREE else DRAM
    kernel = Conv3d(
        window,
        TensorSpec((*x.shape[:-1], channels), dtype, False, L1 if x.memory == L1 else DRAM),
        TensorSpec(out.shape, dtype, False, L1 if memory == L1 else DRAM),
        Blocks(channels),
        config.fidelity or signature.fidelity or chip.conv_fidelity,
        signature.has_bias,
        is_compiled or bool(signature.number("fp32_dest_acc_en")),
    )
    # The compiler prepares the weights, and a TTNN file is its work.
    usual = conv3d.choose_blocks(chip, kernel, signature.mode != FREE or is_compiled)
    pairs = zip(BLOCK_WORDS, usual, strict=True)
    sizes = (config.size(word) or signature.number(word) or size for word, size in pairs)
    return kernel._replace(blocks=Blocks(*sizes))


def add_call(
    sequence: TtnnSequence,
    signature: OpSignature,
    window: Window,
    slots: list[int],
    out: TensorSpec,
    config: TtnnConfig,
) -> int:
    """Add the kernel after what makes its input rows of whole tiles of channels."""
    chip, slot = sequence.chip, sequence.interleave(slots[0])
    kernel = describe_conv3d(chip, signature, window, sequence.slots[slot], config)
    fault = conv3d.find_fault(chip, kernel)
    if fault and config.tiling:
        raise PlacesimError(fault)
    if (given := sequence.slots[slot]).shape != kernel.x.shape:
        padded = given.with_shape(kernel.x.shape)
        slot = sequence.add("pad", count_move(chip, "copy", given, padded), (slot,), padded)
    slot = sequence.convert(slot, kernel.x)
    sequence.is_inserting, sequence.program_config = False, kernel
    tiling = tuple(zip(BLOCK_WORDS, kernel.blocks, strict=True))
    sequence.config = KernelConfig(out.memory_config, None, tiling, kernel.fidelity)
    return sequence.add(
        "conv3d",
        conv3d.count_conv3d(chip, kernel),
        (slot, *slots[1:]),
        kernel.out,
        buffer_bytes=conv3d.count_buffer_bytes(chip, kernel),
    )


def propose_blocks(
    chip: Chip,
    signature: OpSignature,
    window: Window,
    x: TensorSpec,
    interleaved: Sequence[MemoryConfig | None],
) -> Iterator[TtnnConfig]:
    """Yield, for a few blocks of pixels and outputs, the most input channels that fit in L1."""
    kernel = describe_conv3d(chip, signature, window, x, KernelConfig())
    tiles = largest_divisor(ceil_div(window.out_channels, TILE), _MOST_OUTPUT_TILES)
    for side, outputs in ((_SIDES[0], 1), *((side, tiles) for side in _SIDES)):
        pixels = min(side, window.height.out), min(_SIDES[-1], window.width.out)
        for c_in in divisors(kernel.x.shape[-1]):
            tried = kernel._replace(blocks=Blocks(c_in, outputs * TILE, 1, *pixels))
            if conv3d.find_fault(chip, tried):
                continue
            if conv3d.count_buffer_bytes(chip, tried) <= chip.l1_bank_bytes:
                tiling = tuple(zip(BLOCK_WORDS, tried.blocks, strict=True))
                yield KernelConfig(interleaved[0], None, tiling)
                break
