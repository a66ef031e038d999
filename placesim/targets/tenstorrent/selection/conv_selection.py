"""Select the kernels of a conv or a pool: shard, halo, move and its own, in slices if need be."""

from dataclasses import replace
from math import prod

from placesim.errors import PlacesimError
from placesim.integers import ceil_div, round_up
from placesim.lowering.knobs import KernelConfig
from placesim.targets.tenstorrent.counters import TensixCounters
from placesim.targets.tenstorrent.kernels import conv, fold, halo, pool
from placesim.targets.tenstorrent.kernels.conv import Conv
from placesim.targets.tenstorrent.kernels.data_movement import count_move
from placesim.targets.tenstorrent.kernels.fold import Fold
from placesim.targets.tenstorrent.kernels.pool import Pool
from placesim.targets.tenstorrent.knobs import WINDOW_PROGRAM_OF, TtnnConfig
from placesim.targets.tenstorrent.selection import conv3d_selection
from placesim.targets.tenstorrent.selection.conv_planning import Plan, Planner
from placesim.targets.tenstorrent.selection.sequence import TtnnSequence
from placesim.targets.tenstorrent.signatures import FREE, OpSignature
from placesim.targets.tenstorrent.sliding_window import Window
from placesim.targets.tenstorrent.storage import (
    HEIGHT,
    IN_DRAM,
    L1,
    SYSTEM,
    TILE,
    MemoryConfig,
    TensorSpec,
    largest_divisor,
    used_grid,
)


def add_traced(
    sequence: TtnnSequence,
    signature: OpSignature,
    window: Window,
    slots: list[int],
    config: TtnnConfig,
) -> list[int]:
    """Add a traced kernel, whose halo is a row of its own, and return its results' slots."""
    x, out = sequence.slots[slots[0]], signature.outputs[0]
    columns = signature.number("num_cores_c_in") or out.grid[1]
    shard = x._replace(sharding=out.sharding if out.is_sharded else HEIGHT)
    shard = shard._replace(grid=(out.grid[0], used_grid(x.tiles, (1, columns))[1]))
    planner = Planner(sequence.chip, signature, x, out, config._replace(layout=None, program=None))
    kernel = planner.describe_kernel(window, shard, out)
    # Older releases have no switch for whole kernels in a block, but the block's width shows them.
    if isinstance(kernel, Conv) and signature.number("act_block_w_ntiles") > 2 * kernel.block_w - 1:
        kernel = kernel._replace(options=kernel.options._replace(full_inner_dim=True))
    sequence.is_inserting = False
    fidelity = kernel.fidelity if isinstance(kernel, Conv) else None
    sequence.config = KernelConfig(out.memory_config, fidelity=fidelity)
    sequence.add(*_count_kernel(kernel), tuple(slots), *signature.outputs)
    return list(sequence.launches[-1].writes)


def add_call(
    sequence: TtnnSequence,
    signature: OpSignature,
    window: Window,
    slots: list[int],
    out: TensorSpec,
    config: TtnnConfig,
) -> int:
    """Add all that one call of TT-NN runs, and return the slot of its result."""
    if sequence.slots[slots[0]].memory == SYSTEM:
        slots[0] = sequence.move(slots[0], IN_DRAM)
    if window.depth:
        return conv3d_selection.add_call(sequence, signature, window, slots, out, config)
    folded = _add_fold(sequence, window, slots, out) if config.size("fold") else None
    x = sequence.slots[slots[0]]
    if signature.kind == "pool" and x.dtype == "fp32":  # Pools take only bf16.
        slots[0] = sequence.convert(slots[0], x := x._replace(dtype="bf16"))
    sequence.is_inserting = False
    is_temporary = sequence.root(slots[0]) >= sequence.input_count
    planner = Planner(sequence.chip, signature, x, out, config, is_temporary)
    plan = planner.plan_call(folded.window if folded else window)
    kernel = plan.kernel._replace(fold=folded) if isinstance(plan.kernel, Conv) else plan.kernel
    sequence.program_config = kernel
    sequence.config = _settle_config(signature, plan, out, config)
    if len(planner.shardings) > 1:
        sequence.remark = "TT-NN picks the sharding that needs the least L1, not the fastest"
    if plan.slices > 1:
        # Slices are cut from whole images, which in tiles have other pages than flat ones.
        height, width = window.height, window.width
        images = window.batch, height.stored, width.stored, window.in_channels
        slots[0] = sequence.transform(slots[0], (("reshape", images),))
        whole = out.with_shape((window.batch, height.out, width.out, window.out_channels))
        result = _add_slices(sequence, planner, plan, slots, whole)
        return sequence.transform(result, (("reshape", out.shape),))
    result = _add_kernels(sequence, plan, slots)
    made = kernel.out
    # Rows can be tilized where they are only if each shard has whole tiles of them.
    if out.tiled and not made.tiled and (made.shard[0] % TILE or made.shard[1] % TILE):
        return sequence.move(result, MemoryConfig(out.memory))
    return result


def _settle_config(
    signature: OpSignature, plan: Plan, out: TensorSpec, config: TtnnConfig
) -> TtnnConfig:
    """Return the config that gives a plan again."""
    kernel, fidelity = plan.kernel, None
    tiling = {"cores": config.size("cores")}
    if plan.slices > 1:
        tiling[f"{plan.axis}_slices"] = plan.slices
    elif any(key.endswith("slices") for key, _ in config.tiling):
        tiling["slices"] = 1
    if isinstance(kernel, Conv):
        options, fidelity = kernel.options, kernel.fidelity
        tiling |= {
            "act_block_h": kernel.block_h,
            "double_buffer": int(options.doubles_input and options.doubles_weights),
            "full_inner_dim": int(options.full_inner_dim),
            "activation_reuse": int(options.reuses_input),
            "fold": config.size("fold"),
        }
    # A 0 is kept where it overrules the file or TT-NN's default.
    asked = dict(config.tiling)
    zeros = asked.keys() & {"reallocate_halo"}
    tiling |= {key: asked[key] for key in zeros}
    if signature.mode != FREE:
        zeros |= asked.keys() & {"double_buffer", "full_inner_dim", "activation_reuse"}
    settled = tuple((key, value) for key, value in tiling.items() if value or key in zeros)
    return KernelConfig(
        out.memory_config, WINDOW_PROGRAM_OF[kernel.out.sharding], settled, fidelity
    )


def _add_fold(sequence: TtnnSequence, window: Window, slots: list[int], out: TensorSpec) -> Fold:
    """Fold an image that is in its framework's order, and put the result in the first slot."""
    chip, image = sequence.chip, sequence.slots[slots[0]]
    folded = fold.plan_fold(chip, window, image.shape)
    if folded is None:
        raise PlacesimError(
            "fold needs a square image of under 32 channels in the order NCHW, with a side that is "
            "a multiple of 8, and a kernel larger than a stride that divides the padded side"
        )
    planes = largest_divisor(prod(image.shape[:2]), chip.cores)
    slot = sequence.move(slots[0], MemoryConfig(L1, HEIGHT, (planes, 1)))
    slot = sequence.convert(slot, image := sequence.slots[slot].in_rows())
    rows = used_grid((ceil_div(window.output_shape[2], TILE), 1), (chip.cores, 1))[0]
    grid = out.grid if out.is_local and out.sharding == HEIGHT else (rows, 1)
    result = TensorSpec(folded.window.input_shape, image.dtype, False, L1, HEIGHT, grid)
    for kernel, counters, made, buffer_bytes in fold.list_steps(folded, image, result):
        slot = sequence.add(kernel, counters, (slot,), made, buffer_bytes=buffer_bytes)
    slots[0] = slot
    return folded


def _add_slices(
    sequence: TtnnSequence, planner: Planner, plan: Plan, slots: list[int], out: TensorSpec
) -> int:
    """Add the kernels of one slice, between two tensors in DRAM, and repeat them for the others."""
    chip, kernel, first = sequence.chip, plan.kernel, len(sequence.launches)
    sequence.slicing = plan.axis, plan.slices
    grid = planner.choose_own_grid(kernel.window, kernel.shard.sharding, is_tiled=False)
    given, shard = planner.x.with_shape(kernel.window.input_shape), kernel.shard._replace(grid=grid)
    slicing = count_move(chip, "padded_slice", given, shard)
    slots[0] = sequence.add("padded_slice", slicing, (slots[0],), shard)
    result = _add_kernels(sequence, plan, slots)
    writing = count_move(chip, "slice_write", kernel.out, out)
    whole = out._replace(dtype=kernel.out.dtype, tiled=out.tiled and kernel.out.tiled)
    result = sequence.add("slice_write", writing, (result,), whole)
    for each in sequence.launches[first:]:
        if isinstance(each.counters, TensixCounters):
            each.counters = replace(each.counters, repeats=plan.slices)
    return result


def _add_kernels(sequence: TtnnSequence, plan: Plan, slots: list[int]) -> int:
    """Shard the input if it is not yet, and add the halo and the kernel."""
    kernel, alignment = plan.kernel, sequence.chip.dram_alignment_bytes
    window, shard, slot, given = kernel.window, kernel.shard, slots[0], sequence.slots[slots[0]]
    if given != shard:
        name = "reshard" if given.is_sharded else "interleaved_to_sharded"
        slot = sequence.stream(name, slot, shard)
    switches = kernel.options if isinstance(kernel, Conv) else kernel
    table_bytes = halo.count_table_bytes(window, shard, plan.halo, alignment)
    buffer_bytes = halo.count_buffer_bytes(shard, plan.halo)
    buffer_bytes += table_bytes if switches.tables_in_dram else 0
    runs = halo.count_runs(window, plan.halo) if window.width.spread > 1 else 1
    counters = halo.count_halo(shard, plan.halo, runs)
    result = sequence.add("halo", counters, (slot,), plan.halo, buffer_bytes=buffer_bytes)
    _keep_tables(sequence, table_bytes, prod(shard.grid), switches.tables_in_dram)
    is_freed = switches.frees_input or plan.slices > 1
    # A move does nothing unless room was freed, and a conv in slices always asks for one.
    if (is_freed or slot != slots[0]) and (switches.reallocates or plan.slices > 1):
        result = sequence.stream("move", result, plan.halo)
    kept = () if is_freed or given.memory != L1 else (slots[0],)
    if isinstance(kernel, Conv):
        index_bytes = conv.count_index_bytes(kernel)
    else:
        index_bytes = pool.count_index_bytes(kernel)
    reads = result, *slots[1:], *kept
    result = sequence.add(*_count_kernel(kernel), reads, kernel.out, buffer_bytes=plan.buffer_bytes)
    _keep_tables(
        sequence, round_up(index_bytes, alignment), prod(shard.grid), switches.tables_in_dram
    )
    return result


def _keep_tables(sequence: TtnnSequence, size_bytes: int, cores: int, in_dram: bool) -> None:
    """Give the last launch its config tensors, which have a page for each core."""
    if in_dram:
        sequence.launches[-1].cached_bytes = size_bytes * ceil_div(cores, sequence.chip.dram_banks)
    else:
        sequence.launches[-1].small_bytes = size_bytes


def _count_kernel(kernel: Conv | Pool) -> tuple[str, TensixCounters]:
    """Return a kernel's name and its counters."""
    if isinstance(kernel, Conv):
        return "conv2d", conv.count_conv(kernel)
    return "pool2d", pool.count_pool(kernel)
