"""Work out the grid, the blocks and the slices of a call of conv2d or of a pool, as TT-NN does.

The rules follow tt-metal's conv2d_utils.cpp, generic_pools.cpp and op_slicing.cpp.
"""

from bisect import bisect_left
from collections.abc import Iterator
from functools import partial
from math import prod
from typing import NamedTuple

from placesim.errors import PlacesimError
from placesim.integers import ceil_div, round_up
from placesim.targets.tenstorrent.kernels import conv, halo, pool
from placesim.targets.tenstorrent.kernels.conv import Conv, ConvOptions
from placesim.targets.tenstorrent.kernels.pool import Pool
from placesim.targets.tenstorrent.knobs import WINDOW_PROGRAMS, TtnnConfig
from placesim.targets.tenstorrent.rules import PLAIN, TUNED, Chip, Grid
from placesim.targets.tenstorrent.signatures import FREE, TRACED, OpSignature
from placesim.targets.tenstorrent.sliding_window import CHANNEL_STEP, Window
from placesim.targets.tenstorrent.storage import (
    BLOCK,
    DRAM,
    HEIGHT,
    L1,
    SHARDINGS,
    TILE,
    WIDTH,
    TensorSpec,
    largest_divisor,
    line_grid,
    used_grid,
)

WHOLE_SHARD = 0
"""The height of a block where no config sets one."""
# What tt-mlir tries where a whole shard does not fit (LegalOpConfigAnalysis.h).
_LOWER_BLOCKS = (2, 1)
_LEAST_WIDTH_TO_SLICE = 200
_ROW_MAJOR_ASPECT = 3


class Plan(NamedTuple):
    """The kernel of a whole image or of its largest slice, and the L1 that it needs."""

    kernel: Conv | Pool
    halo: TensorSpec
    buffer_bytes: int
    running_bytes: int
    """Its halo, its output and its circular buffers."""
    peak_bytes: int
    axis: str = "height"
    slices: int = 1


class Planner:
    """Plans one call, for an input as it is stored and an output as it is wanted."""

    def __init__(
        self,
        chip: Chip,
        signature: OpSignature,
        x: TensorSpec,
        out: TensorSpec,
        config: TtnnConfig,
        is_temporary: bool = False,
    ) -> None:
        """A temporary input was made for this call alone, which may therefore free it."""
        self.chip, self.signature, self.x, self.out, self.config = chip, signature, x, out, config
        self.is_conv, self._sizes = signature.kind == "conv", dict(config.tiling)
        self._is_as_recorded = signature.mode != FREE and not config.lays_out
        self.shardings = self._list_shardings()
        keys = "deallocate_activation", "deallocate_input"
        self._frees_input = is_temporary or any(map(signature.number, keys))
        # A pool writes tiles only if it is told to, as a tuned port does.
        is_told = signature.mode != FREE or chip.lowering == TUNED
        self._is_tiled = out.tiled and (self.is_conv or is_told)
        self._block_h = self._sizes.get("act_block_h") or signature.number("act_block_h_ntiles")
        self._block_h = self._block_h or signature.number("act_block_h_override") // TILE
        # Up to November 2025, a conv that chose its own sharding also took the least block
        # (tt-metal PR 32424). Since December, tt-mlir always says where the tables are.
        is_older = self._is_as_recorded and signature.setting("config_tensors_in_dram") is None
        if is_older and len(self.shardings) > 1:
            self._block_h = self._block_h or 1

    def plan_call(self, window: Window) -> Plan:
        """Return the first plan that fits an empty L1, or else the one that needs the least."""
        plans = []
        for plan in self._list_plans(window):
            if plan.peak_bytes <= self.chip.l1_bank_bytes:
                return plan
            plans.append(plan)
        return min(plans, key=lambda each: each.peak_bytes)

    def describe_kernel(
        self, window: Window, shard: TensorSpec, out: TensorSpec, block_h: int | None = None
    ) -> Conv | Pool:
        """Return the kernel between two sharded tensors, with blocks no higher than asked."""
        signature, chip = self.signature, self.chip
        reallocates = self._read_flag("reallocate_halo", "reallocate_halo_output", True)
        # TT-NN's depthwise conv1d hangs with its tables in DRAM, so tt-mlir leaves a conv1d's.
        is_moved = signature.mode == FREE and chip.lowering != PLAIN
        is_moved = is_moved and not (self.is_conv and window.height.size == 1)
        in_dram = is_moved or bool(signature.number("config_tensors_in_dram"))
        if not self.is_conv:
            is_average = "max" not in signature.operator
            return Pool(window, shard, out, is_average, reallocates, in_dram, self._frees_input)
        rows = ceil_div(window.output_shape[2], TILE * out.grid[0])
        block_h = largest_divisor(rows, (self._block_h if block_h is None else block_h) or rows)
        reuses = self._read_flag("activation_reuse", "enable_activation_reuse")
        fault = reuses and _find_reuse_fault(window, shard.sharding, block_h)
        if fault and self._sizes.get("activation_reuse"):
            raise PlacesimError(f"activation_reuse needs {fault}")
        reuses = reuses and not fault
        can_split = block_h > 1 and shard.sharding != WIDTH and not window.is_depthwise
        is_split = self._read_flag("", "enable_split_reader", True)
        options = ConvOptions(
            self._read_flag("double_buffer", "enable_act_double_buffer") and not reuses,
            self._read_flag("double_buffer", "enable_weights_double_buffer") and not reuses,
            shard.sharding == BLOCK and self._read_flag("full_inner_dim", "full_inner_dim"),
            reuses,
            can_split and (reuses or self._read_flag("", "force_split_reader", is_split)),
            reallocates,
            in_dram,
            self._frees_input,
            False,
            self._read_flag("", "fp32_dest_acc_en", shard.dtype == self._weights.dtype == "fp32"),
            self._read_flag("", "packer_l1_acc"),
        )
        return Conv(
            window,
            shard,
            self._weights,
            out,
            block_h,
            self.config.fidelity or signature.fidelity or chip.conv_fidelity,
            options,
            signature.has_bias,
            signature.activation,
            signature.count_activation_passes(chip),
        )

    def choose_own_grid(
        self, window: Window, sharding: str, is_tiled: bool, block_h: int = 1, cores: int = 0
    ) -> Grid:
        """Return the grid on which TT-NN shards an interleaved input, in whole blocks of rows."""
        chip = self.chip
        most = line_grid(sharding, cores or chip.cores) or chip.grid
        if cores and sharding == BLOCK:
            most = min(max(cores // most[1], 1), most[0]), min(cores, most[1])
        pixels, channels = window.output_shape[2], window.in_channels
        if self.is_conv:
            step = TILE if is_tiled or sharding == WIDTH else CHANNEL_STEP
            return used_grid((ceil_div(pixels, TILE * block_h), ceil_div(channels, step)), most)
        # A pool's columns all have the same channels, in whole or half tiles.
        step = TILE if is_tiled or self._is_tiled else TILE // 2
        rows = used_grid((ceil_div(pixels, TILE if self._is_tiled else 1), 1), most)[0]
        return rows, largest_divisor(ceil_div(channels, step), most[1])

    @property
    def _weights(self) -> TensorSpec:
        return self.signature.inputs[1].default

    def _read_flag(self, word: str, key: str, usual: bool = False) -> bool:
        """Return a switch as the config sets it, or else as the file does."""
        value = self._sizes.get(word)
        if value is None and self.signature.mode != FREE:
            value = None if self.signature.setting(key) is None else self.signature.number(key)
        return usual if value is None else bool(value)

    def _list_plans(self, window: Window) -> Iterator[Plan]:
        """Yield plans in the order in which the file, the compiler or TT-NN would come to them."""
        axes, (axis, asked) = self._count_most_slices(window), self._read_slicing()
        is_able = self.x.memory == self.out.memory == DRAM and not self.x.is_sharded
        if not is_able and asked > 1:
            raise PlacesimError("slices need the input and the output in DRAM")
        heights: tuple[int, ...] = (self._block_h,)
        if self.is_conv and not (self._block_h or self._is_as_recorded):
            heights = (WHOLE_SHARD, *_LOWER_BLOCKS)
        if asked or not is_able:
            axis = axis or next(
                (each for each in axes if asked <= axes[each]), max(axes, key=axes.__getitem__)
            )
            count = min(asked or 1, axes[axis])
            yield from (self._plan_slices(window, axis, height, count) for height in heights)
            return
        # TT-NN cuts an image into slices before it lowers a block, and tt-mlir only after.
        for height in heights[:1] if self.chip.lowering == PLAIN else heights:
            yield self._plan_slices(window, "height", height, 1)
        for height in heights:
            for each in (axis,) if axis else axes:
                plan = partial(self._plan_slices, window, each, height)
                counts, room = range(2, axes[each]), self.chip.l1_bank_bytes
                over = bisect_left(counts, True, key=lambda n: plan(n).peak_bytes <= room)
                yield plan(min(over + 2, axes[each]))

    def _plan_slices(self, window: Window, axis: str, block_h: int, count: int) -> Plan:
        """Return the plan for the sharding that is asked for, or else for that of least L1."""
        part = self._cut(window, axis, count) if count > 1 else window
        # Slices are whole tiles wide, so fewer may cover the image.
        count = ceil_div(window.output_shape[2], part.output_shape[2])
        best = None
        for sharding in self.shardings:
            plan = self._plan_sharding(part if count > 1 else window, sharding, block_h, count > 1)
            kernel = plan.kernel
            # A conv is not sharded by blocks on less than a row of cores.
            cores = max(prod(kernel.shard.grid), prod(kernel.out.grid))
            is_narrow = self.is_conv and sharding == BLOCK and cores < self.chip.grid[1]
            if best is None or (self._weigh(plan) < self._weigh(best) and not is_narrow):
                best = plan
        assert best
        return best._replace(axis=axis, slices=count) if count > 1 else best

    def _weigh(self, plan: Plan) -> int:
        """Return the L1 by which TT-NN compares shardings. That of a pool leaves out its halo."""
        return plan.running_bytes - (0 if self.is_conv else plan.halo.bank_bytes(self.chip))

    def _plan_sharding(self, window: Window, sharding: str, block_h: int, is_sliced: bool) -> Plan:
        chip, x = self.chip, self.x
        shard = self._shard_input(window, sharding, block_h, is_sliced)
        out = TensorSpec(window.output_shape, self.out.dtype, True, L1, sharding, shard.grid)
        if self._is_as_recorded and self.out.is_local and self.out.sharding == sharding:
            out = out._replace(grid=(shard.grid[0], self.out.grid[1]))
        elif self.is_conv:
            most = line_grid(sharding, chip.cores) or chip.grid
            out = out._replace(grid=(shard.grid[0], used_grid(out.tiles, most)[1]))
        if not self.is_conv and out.dtype == "fp32":
            out = out._replace(dtype="bf16")
        out = out if self._is_tiled or (is_sliced and self.is_conv) else out.in_rows()
        kernel = self.describe_kernel(window, shard, out, block_h)
        padded = halo.plan_halo(window, shard, TILE if self.is_conv or out.tiled else 1)
        if isinstance(kernel, Conv):
            own = self.choose_own_grid(
                window, sharding, shard.tiled, 1 if is_sliced else kernel.block_h
            )
            if shard is not x and (x.is_local or own != shard.grid):
                kernel = kernel._replace(options=kernel.options._replace(overrides_grid=True))
            buffer_bytes = conv.count_buffer_bytes(chip, kernel)
        else:
            buffer_bytes = pool.count_buffer_bytes(kernel)
        halo_bytes = padded.bank_bytes(chip)
        running_bytes = halo_bytes + out.bank_bytes(chip) + buffer_bytes
        filling_bytes = halo_bytes + halo.count_buffer_bytes(shard, padded)
        filling_bytes += 0 if shard is x else shard.bank_bytes(chip)
        x_bytes = x.l1_bytes(chip)
        peak_bytes = max(
            running_bytes + (0 if self._frees_input else x_bytes), filling_bytes + x_bytes
        )
        return Plan(kernel, padded, buffer_bytes, running_bytes, peak_bytes)

    def _shard_input(
        self, window: Window, sharding: str, block_h: int, is_sliced: bool
    ) -> TensorSpec:
        """Return the input as the halo gets it. A sharded one keeps its grid unless told not to."""
        x, out, cores = self.x, self.out, self._sizes.get("cores", 0)
        is_tiled = x.tiled and not is_sliced
        step = max(block_h, 1) if self._is_as_recorded and not is_sliced else 1
        grid = self.choose_own_grid(window, sharding, is_tiled, step, cores)
        is_kept = x.is_local and x.sharding == sharding and not cores
        is_kept = is_kept and not self._read_flag("", "reshard_if_not_optimal")
        if out.is_local and out.sharding == sharding:
            is_told = not self._is_as_recorded or self._read_flag("", "override_sharding_config")
            # A pool's output is the smaller tensor, so that is the one to reshard.
            is_near = not self.is_conv and 2 * x.grid[0] >= out.grid[0]
            is_kept = is_kept and (x.grid[0] == out.grid[0] or is_near or not is_told)
            grid = out.grid[0], grid[1]
        step = TILE if sharding == WIDTH or (self._is_tiled and not self.is_conv) else CHANNEL_STEP
        if is_kept and (x.tiled or not x.shard[1] % step):
            return x
        shape = window.input_shape
        if is_tiled:
            return TensorSpec(shape, x.dtype, True, L1, sharding, grid)
        shape = *shape[:3], round_up(shape[3], step * grid[1])
        return TensorSpec(shape, x.dtype, True, L1, sharding, grid).in_rows()

    def _read_slicing(self) -> tuple[str | None, int]:
        for key, count in reversed(self.config.tiling):
            if key.endswith("slices"):
                return key.removesuffix("slices")[:-1] or None, count
        recorded = str(None if self.config.lays_out else self.signature.setting("slice_type"))
        if recorded in ("dram_height", "dram_width"):
            return recorded.removeprefix("dram_"), self.signature.number("num_slices")
        return None, int(recorded == "l1_full")

    def _cut(self, window: Window, axis: str, count: int) -> Window:
        """Return the window of the largest slice."""
        if axis == "height":
            return window._replace(height=window.height.cut(ceil_div(window.height.out, count)))
        columns = round_up(ceil_div(window.width.out, count), TILE if self._is_tiled else 1)
        return window._replace(width=window.width.cut(columns))

    def _count_most_slices(self, window: Window) -> dict[str, int]:
        """Return the most slices along each axis, with TT-NN's preferred axis first."""
        height, width = window.height.size, window.width.size
        by_height = height > _ROW_MAJOR_ASPECT * width
        if self._is_tiled:
            by_height = width < _LEAST_WIDTH_TO_SLICE or height > width
        columns = ceil_div(window.width.out, TILE if self._is_tiled else 1)
        axes = [("height", window.height.out), ("width", columns)]
        return dict(axes if by_height else axes[::-1])

    def _list_shardings(self) -> tuple[str, ...]:
        """Return the sharding that something asks for, or all of them in TT-NN's order."""
        if self.signature.window and self.signature.window.is_depthwise:
            if WINDOW_PROGRAMS.get(self.config.program or "", HEIGHT) != HEIGHT:
                raise PlacesimError("a depthwise conv1d runs only by_height")
            return (HEIGHT,)
        tensors = (self.x, self.out) if self._is_as_recorded else (self.out, self.x)
        if self.signature.mode == TRACED or self._read_flag("", "reshard_if_not_optimal"):
            tensors = self.out, self.x
        asked = (
            WINDOW_PROGRAMS.get(self.config.program or ""),
            *(each.sharding for each in tensors if each.is_local),
            self.signature.setting("shard_layout"),
            self.signature.setting("applied_shard_scheme"),
            HEIGHT if self._sizes.get("activation_reuse") else None,
        )
        usual = (HEIGHT, BLOCK, WIDTH) if self.is_conv else (HEIGHT, WIDTH, BLOCK)
        return next(((str(each),) for each in asked if each in SHARDINGS), usual)


def _find_reuse_fault(window: Window, sharding: str, block_h: int) -> str | None:
    """Return what a conv lacks for the reuse of activations, or None if TT-NN allows it."""
    line = ceil_div(window.width.out, TILE)
    if sharding != HEIGHT or window.is_depthwise:
        return "by_height, and dense weights"
    if any(max(a.stride, a.dilation, a.spread) > 1 for a in (window.height, window.width)):
        return "a conv with no stride and no dilation"
    if block_h <= line:
        return f"an act_block_h over the {line} tiles of an output line, and it is {block_h}"
    return None
