"""Select the kernels of a conv or a pool: shard, halo, move and its own, in slices if need be."""

from bisect import bisect_left
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from placesim.errors import PlacesimError
from placesim.integers import ceil_div, round_up
from placesim.lowering.knobs import KernelConfig
from placesim.targets.tenstorrent import conv
from placesim.targets.tenstorrent.conv import Conv
from placesim.targets.tenstorrent.counters import TensixCounters
from placesim.targets.tenstorrent.knobs import WINDOW_PROGRAMS, TtnnConfig
from placesim.targets.tenstorrent.rules import Chip, Grid
from placesim.targets.tenstorrent.sequence import TtnnSequence, count_move
from placesim.targets.tenstorrent.signatures import FREE, OpSignature
from placesim.targets.tenstorrent.sliding_window import Window
from placesim.targets.tenstorrent.storage import (
    BLOCK,
    DRAM,
    HEIGHT,
    IN_DRAM,
    L1,
    SHARDINGS,
    SYSTEM,
    TILE,
    TensorSpec,
    largest_divisor,
    line_grid,
    tile_matrix,
    used_grid,
)

_PROGRAM_OF = {sharding: name for name, sharding in WINDOW_PROGRAMS.items()}
# From tt-metal's op_slicing.cpp.
_LEAST_WIDTH_TO_SLICE = 200
_ROW_MAJOR_ASPECT = 3


class _SlicePlan(NamedTuple):
    """The tensors and the kernel of one slice of an image, or of the whole."""

    window: Window
    shard: TensorSpec
    halo: TensorSpec
    out: TensorSpec
    conv: Conv | None
    """None for a pool."""
    buffer_bytes: int
    peak_bytes: int
    """The most that it takes of a core's L1."""


class _Planner:
    """Works out the sharding, the blocks and the slices of a call, as TT-NN does."""

    def __init__(
        self, chip: Chip, signature: OpSignature, x: TensorSpec, out: TensorSpec, config: TtnnConfig
    ) -> None:
        self.chip, self.signature, self.x, self.out, self.config = chip, signature, x, out, config
        self._shardings = self._list_shardings()
        self._plans: dict[tuple[Window, bool], _SlicePlan] = {}
        self._block_h = config.size("act_block_h") or signature.number("act_block_h_ntiles")
        self._block_h = self._block_h or signature.number("act_block_h_override") // TILE
        # Left to shard by itself, TT-NN takes the least block. Otherwise it takes the whole shard.
        if signature.mode == FREE or len(self._shardings) > 1 or config.lays_out:
            self._block_h = self._block_h or 1
        was_doubled = signature.number("enable_act_double_buffer")
        self._conv_settings = (
            config.fidelity or signature.fidelity or chip.conv_fidelity,
            bool(dict(config.tiling).get("double_buffer", was_doubled)),
            signature.has_bias,
            bool(signature.number("fp32_dest_acc_en")),
            signature.count_activation_passes(chip),
        )

    def plan(self, window: Window, is_sliced: bool) -> _SlicePlan:
        """Return the plan for the sharding that is asked for, or else for that of least L1."""
        if (best := self._plans.get((window, is_sliced))) is None:
            for sharding in self._shardings:
                grid = self._choose_grid(window, sharding)
                # A block sharding must really split the channels.
                if best is None or sharding != BLOCK or grid[1] > 1:
                    plan = self._plan_sharding(window, sharding, grid, is_sliced)
                    best = plan if best is None or plan.peak_bytes < best.peak_bytes else best
            assert best
            self._plans[window, is_sliced] = best
        return best

    def plan_conv(self, window: Window, out: TensorSpec, dtype: str) -> Conv | None:
        """Return the conv kernel that writes a tensor, or None if the op is a pool."""
        if self.signature.kind != "conv":
            return None
        rows = ceil_div(window.output_shape[2], TILE * out.grid[0])
        block_h = largest_divisor(rows, self._block_h or rows)
        sharding, weights = out.sharding if out.is_sharded else HEIGHT, self.signature.inputs[1]
        return Conv(
            window, sharding, out.grid, block_h, weights.default, dtype, out, *self._conv_settings
        )

    def _plan_sharding(
        self, window: Window, sharding: str, grid: Grid, is_sliced: bool
    ) -> _SlicePlan:
        chip, x = self.chip, self.x
        out = TensorSpec(window.output_shape, self.out.dtype, True, L1, sharding, grid)
        out = out if self.signature.kind == "conv" and self.out.tiled else out.in_rows()
        dtype = "fp32" if x.dtype == "fp32" else "bf16"
        halo = conv.plan_halo(window, sharding, grid, dtype)
        shard = TensorSpec(window.input_shape, x.dtype, x.tiled, L1, sharding, halo.grid)
        if is_sliced or not shard.tiled:
            shard = shard.in_rows().with_shape((*shard.shape[:3], halo.shape[3]))
        kernel = self.plan_conv(window, out, dtype)
        buffer_bytes = conv.count_buffer_bytes(kernel) if kernel else 0
        beside_bytes = max(shard.bank_bytes(chip), out.bank_bytes(chip) + buffer_bytes)
        peak_bytes = halo.bank_bytes(chip) + beside_bytes
        return _SlicePlan(window, shard, halo, out, kernel, buffer_bytes, peak_bytes)

    def choose_slicing(self, window: Window) -> tuple[str, int]:
        """Return the axis and the count: as asked, or else the fewest slices of which each fits."""
        axes, (axis, asked) = self._count_most_slices(window), self._read_slicing()
        is_able = self.x.memory == self.out.memory == DRAM and not self.x.is_sharded
        if not is_able and asked > 1:
            raise PlacesimError("slices need the input and the output in DRAM")
        if asked or not is_able:
            axis = axis or next(
                (each for each in axes if asked <= axes[each]), max(axes, key=axes.__getitem__)
            )
            return axis, min(asked or 1, axes[axis])
        for axis, most in axes.items():
            fits = partial(self._fits, window, axis)
            count = 1 if fits(1) else 1 + bisect_left(range(1, most + 1), True, key=fits)
            if count <= most:
                return axis, count
        return next(iter(axes.items()))

    def _read_slicing(self) -> tuple[str | None, int]:
        for key, count in reversed(self.config.tiling):
            if key.endswith("slices"):
                return key.removesuffix("slices")[:-1] or None, count
        recorded = str(None if self.config.lays_out else self.signature.setting("slice_type"))
        if recorded in ("dram_height", "dram_width"):
            return recorded.removeprefix("dram_"), self.signature.number("num_slices")
        return None, int(recorded == "l1_full")

    def cut(self, window: Window, axis: str, count: int) -> Window:
        """Return the window of the largest slice."""
        if axis == "height":
            return window._replace(height=window.height.cut(ceil_div(window.height.out, count)))
        columns = round_up(ceil_div(window.width.out, count), TILE if self.out.tiled else 1)
        return window._replace(width=window.width.cut(columns))

    def _fits(self, window: Window, axis: str, count: int) -> bool:
        plan = self.plan(self.cut(window, axis, count) if count > 1 else window, count > 1)
        return plan.peak_bytes <= self.chip.l1_bank_bytes

    def _count_most_slices(self, window: Window) -> dict[str, int]:
        """Return the most slices along each axis, with TT-NN's preferred axis first."""
        height, width = window.height.size, window.width.size
        by_height = height > _ROW_MAJOR_ASPECT * width
        if self.out.tiled:
            by_height = width < _LEAST_WIDTH_TO_SLICE or height > width
        columns = ceil_div(window.width.out, TILE if self.out.tiled else 1)
        axes = [("height", window.height.out), ("width", columns)]
        return dict(axes if by_height else axes[::-1])

    def _list_shardings(self) -> tuple[str, ...]:
        asked = (
            WINDOW_PROGRAMS.get(self.config.program or ""),
            *(each.sharding for each in (self.out, self.x) if each.is_local),
            self.signature.setting("shard_layout"),
        )
        return next(((str(each),) for each in asked if each in SHARDINGS), SHARDINGS)

    def _choose_grid(self, window: Window, sharding: str) -> Grid:
        if self.out.is_local and self.out.sharding == sharding:
            return self.out.grid
        cores = self.config.size("cores") or self.chip.cores
        most = line_grid(sharding, cores) or self.chip.grid
        if self.x.is_local and self.x.sharding == sharding and not self.config.program:
            most = self.x.grid
        return used_grid(tile_matrix(window.output_shape), most)


def add_traced(
    sequence: TtnnSequence,
    signature: OpSignature,
    window: Window,
    slots: list[int],
    config: TtnnConfig,
) -> list[int]:
    """Add a traced kernel, whose halo is a row of its own, and return its results' slots."""
    x, out = sequence.slots[slots[0]], signature.outputs[0]
    planner = _Planner(sequence.chip, signature, x, out, config._replace(layout=None, program=None))
    kernel = planner.plan_conv(window, out, x.dtype)
    sequence.is_inserting = False
    sequence.config = KernelConfig(out.memory_config, fidelity=kernel.fidelity if kernel else None)
    counters = _count_kernel(window, out, kernel)
    sequence.add(_name_kernel(signature), counters, tuple(slots), *signature.outputs)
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
    sequence.is_inserting, x = False, sequence.slots[slots[0]]
    planner = _Planner(sequence.chip, signature, x, out, config)
    axis, count = planner.choose_slicing(window)
    # Slices are whole tiles wide, so fewer may cover the image.
    count = ceil_div(window.output_shape[2], planner.cut(window, axis, count).output_shape[2])
    part = planner.cut(window, axis, count) if count > 1 else window
    plan = planner.plan(part, count > 1)
    tiling = {"cores": config.size("cores"), f"{axis}_slices": count if count > 1 else 0}
    if plan.conv:
        tiling |= {"act_block_h": plan.conv.block_h, "double_buffer": int(plan.conv.is_doubled)}
    # A 0 is kept where it overrules the file.
    overruled = "double_buffer" if signature.number("enable_act_double_buffer") else None
    settled = tuple((key, value) for key, value in tiling.items() if value or key == overruled)
    fidelity = plan.conv and plan.conv.fidelity
    sequence.config = KernelConfig(
        out.memory_config, _PROGRAM_OF[plan.out.sharding], settled, fidelity
    )
    sequence.program_config, first = plan.conv, len(sequence.launches)
    if count == 1:
        return _add_slice(sequence, signature, plan, slots)
    sequence.slicing = axis, count
    given = x.with_shape(part.input_shape)
    slicing = count_move(sequence.chip, "padded_slice", given, plan.shard)
    slots[0] = sequence.add("padded_slice", slicing, (slots[0],), plan.shard)
    result = _add_slice(sequence, signature, plan, slots)
    writing = count_move(sequence.chip, "slice_write", plan.out, out)
    result = sequence.add("slice_write", writing, (result,), out._replace(tiled=plan.out.tiled))
    for each in sequence.launches[first:]:
        if isinstance(each.counters, TensixCounters):
            each.counters = replace(each.counters, repeats=count)
    return result


def _add_slice(
    sequence: TtnnSequence, signature: OpSignature, plan: _SlicePlan, slots: list[int]
) -> int:
    given, slot = sequence.slots[slots[0]], slots[0]
    (rows, columns), wanted = given.grid, plan.shard
    # The halo can take rows from any core of the same sharding.
    if (given.sharding, columns) != (wanted.sharding, wanted.grid[1]) or rows < wanted.grid[0] / 2:
        kernel = "reshard" if given.is_sharded else "interleaved_to_sharded"
        slot = sequence.stream(kernel, slot, wanted)
    is_freed = slot >= sequence.input_count or signature.number("deallocate_activation")
    result = sequence.stream("halo", slot, plan.halo)
    if is_freed and sequence.slots[slot].memory == L1:
        result = sequence.stream("move", result, plan.halo)
    kept = () if is_freed else (slot,)
    in_dram = signature.number("config_tensors_in_dram")
    return sequence.add(
        _name_kernel(signature),
        _count_kernel(plan.window, plan.out, plan.conv),
        (result, *slots[1:], *kept),
        plan.out,
        buffer_bytes=plan.buffer_bytes,
        small_bytes=0 if in_dram else conv.count_index_bytes(plan.window, plan.out.grid),
    )


def _count_kernel(window: Window, out: TensorSpec, kernel: Conv | None) -> TensixCounters:
    return conv.count_conv(kernel) if kernel else conv.count_pool(window, out)


def _name_kernel(signature: OpSignature) -> str:
    return "conv2d" if signature.kind == "conv" else "pool2d"
