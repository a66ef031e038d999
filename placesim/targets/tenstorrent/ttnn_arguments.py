"""Write a sequence as the keyword arguments of a ttnn call, in Python."""

import textwrap
from collections.abc import Iterator
from functools import partial

from placesim.integers import ceil_div
from placesim.targets.tenstorrent import matmul
from placesim.targets.tenstorrent.conv import Conv
from placesim.targets.tenstorrent.counters import TensixCounters
from placesim.targets.tenstorrent.knobs import AUTO
from placesim.targets.tenstorrent.matmul import DRAM_SHARDED, Matmul, Program
from placesim.targets.tenstorrent.rules import Chip
from placesim.targets.tenstorrent.sequence import TtnnSequence
from placesim.targets.tenstorrent.storage import BLOCK, SYSTEM, TILE, TensorSpec, largest_divisor

_CLASSES = {
    matmul.MCAST_2D: "MultiCast",
    matmul.MCAST_IN0: "MultiCast1D",
    matmul.MCAST_IN1: "MultiCast1D",
    DRAM_SHARDED: "MultiCastDRAMSharded",
    matmul.REUSE: "",
}
# The engine's registers hold eight tiles, or four in fp32.
_SUBBLOCK_TILES = 8
_LINE_WIDTH = 92


def format_arguments(sequence: TtnnSequence) -> str | None:
    """Return the arguments of a call on the cores, with comments for what is no argument."""
    indents = ((line, "#     " if line[0] == "#" else "    ") for line in _write_lines(sequence))
    wrap = partial(textwrap.fill, width=_LINE_WIDTH, break_long_words=False)
    return "\n".join(wrap(line, subsequent_indent=indent) for line, indent in indents) or None


def _write_lines(sequence: TtnnSequence) -> Iterator[str]:
    chip, main = sequence.chip, sequence.main
    if main is None or not isinstance(main.counters, TensixCounters) or not sequence.results:
        return
    made = result = sequence.outputs[0]
    if sequence.matmul and isinstance(sequence.program_config, Program):
        made = sequence.matmul.out
        yield from _write_matmul(sequence, sequence.matmul, sequence.program_config)
    elif isinstance(sequence.program_config, Conv):
        yield from _write_conv(sequence, sequence.program_config)
    if sequence.config.fidelity and sequence.config.program != AUTO:
        # Given a program config and no more, TT-NN would drop to LoFi.
        conv = sequence.program_config if isinstance(sequence.program_config, Conv) else None
        kernel = sequence.matmul or conv
        accumulation = ", fp32_dest_acc_en=True" if kernel and kernel.in_fp32 else ""
        key = "compute_config" if conv else "compute_kernel_config"
        fidelity = f"math_fidelity=ttnn.MathFidelity.{sequence.config.fidelity}"
        yield f"{key}=ttnn.WormholeComputeKernelConfig({fidelity}{accumulation}),"
    if made.memory != SYSTEM:
        yield f"memory_config={_write_memory_config(chip, made)},"
    if made.memory_config != result.memory_config:
        yield f"# Then ttnn.to_memory_config(result, {_write_memory_config(chip, result)})"


def _write_memory_config(chip: Chip, tensor: TensorSpec) -> str:
    if not tensor.is_sharded:
        return f"ttnn.{tensor.memory.upper()}_MEMORY_CONFIG"
    (rows, columns), (y, x) = tensor.grid, chip.grid
    cores = f"ttnn.num_cores_to_corerangeset({rows * columns}, ttnn.CoreCoord({x}, {y}), True)"
    if tensor.sharding == BLOCK:
        cores = f"ttnn.CoreGrid(x={columns}, y={rows})"
    height, width = (side * (TILE if tensor.tiled else 1) for side in tensor.shard)
    strategy = tensor.sharding.removesuffix("_sharded").upper()
    return (
        f"ttnn.create_sharded_memory_config(({height}, {width}), {cores}, "
        f"ttnn.ShardStrategy.{strategy}, ttnn.ShardOrientation.ROW_MAJOR, "
        "use_height_and_width_as_shard_shape=True)"
    )


def _write_matmul(sequence: TtnnSequence, mm: Matmul, p: Program) -> Iterator[str]:
    chip = sequence.chip
    if sequence.is_conv:
        yield "# A 1x1 conv: these are for ttnn.linear on the flat image."
    if mm.a.memory_config != sequence.slots[0].memory_config:
        yield f"# First ttnn.to_memory_config(input, {_write_memory_config(chip, mm.a)})"
    if p.kind not in _CLASSES or sequence.config.program == AUTO:
        return
    arguments: dict[str, object] = {"in0_block_w": p.block_k, "per_core_M": p.per_m}
    if p.kind == DRAM_SHARDED:
        shard = f"({mm.k * TILE}, {p.per_n * TILE})"
        yield f"# The weights are width sharded over {chip.dram_banks} DRAM banks, {shard} each."
        arguments["per_core_N"] = ceil_div(mm.n, mm.out.grid[1])
    else:
        most = _SUBBLOCK_TILES // (1 + mm.in_fp32)
        width = largest_divisor(p.block_n, most)
        # A sharded output is written in whole rows of its shard, or one row at a time.
        most = 1 if mm.out.is_local and width < p.per_n else most // width
        rows, columns = p.grid if p.kind == matmul.MCAST_2D else chip.grid
        arguments |= {
            "per_core_N": p.per_n,
            "compute_with_storage_grid_size": (columns, rows),
            "out_subblock_h": largest_divisor(p.block_m, most),
            "out_subblock_w": width,
        }
    if p.kind not in (DRAM_SHARDED, matmul.REUSE):
        arguments |= {
            "out_block_h": p.block_m,
            "out_block_w": p.block_n,
            "fuse_batch": mm.batch == 1,
        }
        is_2d = p.kind == matmul.MCAST_2D
        arguments |= (
            {"transpose_mcast": False} if is_2d else {"mcast_in0": p.kind == matmul.MCAST_IN0}
        )
    listed = ", ".join(f"{key}={value}" for key, value in arguments.items())
    yield f"program_config=ttnn.MatmulMultiCoreReuse{_CLASSES[p.kind]}ProgramConfig({listed}),"


def _write_conv(sequence: TtnnSequence, conv: Conv) -> Iterator[str]:
    yield (
        f"conv_config=ttnn.Conv2dConfig(shard_layout=ttnn.TensorMemoryLayout.{conv.sharding.upper()}"
        f", act_block_h_override={conv.block_h * TILE}, enable_act_double_buffer={conv.is_doubled}"
        f", enable_weights_double_buffer={conv.is_doubled}),"
    )
    slicing = "ttnn.Conv2dL1FullSliceConfig"
    if sequence.slicing:
        kind, count = f"ttnn.Conv2dDRAMSlice{sequence.slicing[0].title()}", sequence.slicing[1]
        slicing = f"ttnn.Conv2dSliceConfig(slice_type={kind}, num_slices={count})"
    yield f"slice_config={slicing},"
