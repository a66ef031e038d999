"""The recipe of a conv or a pool: shard, halo, move and the kernel, in slices if need be."""

from bisect import bisect_left
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from placesim.errors import PlacesimError
from placesim.integers import ceil_div, round_up
from placesim.targets.tenstorrent import conv, knobs
from placesim.targets.tenstorrent.conv import Conv, Window
from placesim.targets.tenstorrent.counters import TensixCounters
from placesim.targets.tenstorrent.knobs import WINDOW_PROGRAMS, KernelConfig
from placesim.targets.tenstorrent.rules import Chip, Grid
from placesim.targets.tenstorrent.sequence import KernelSequence, moving_load
from placesim.targets.tenstorrent.signatures import FREE, OpSignature
from placesim.targets.tenstorrent.storage import (
    BLOCK,
    DRAM,
    HEIGHT,
    L1,
    SHARDINGS,
    SYSTEM,
    TILE,
    MemoryConfig,
    TensorSpec,
    largest_divisor,
    line_of,
    used_grid,
)

_PROGRAM_OF = {sharding: name for name, sharding in WINDOW_PROGRAMS.items()}
# From tt-metal's op_slicing.cpp.
_LEAST_WIDTH_TO_SLICE = 200
_ROW_MAJOR_ASPECT = 3


class _Launch(NamedTuple):
    """One slice, or the whole."""

    window: Window
    shard: TensorSpec
    halo: TensorSpec
    out: TensorSpec
    conv: Conv | None
    """None for a pool."""

    @property
    def buffer_bytes(self) -> int:
        return conv.buffer_bytes(self.conv) if self.conv else 0

    @property
    def load(self) -> TensixCounters:
        return conv.load(self.conv) if self.conv else conv.pool_load(self.window, self.out)

    def peak_bytes(self, chip: Chip) -> int:
        later_bytes = self.out.bank_bytes(chip) + self.buffer_bytes
        return self.halo.bank_bytes(chip) + max(self.shard.bank_bytes(chip), later_bytes)


class _Planner(NamedTuple):
    """What TT-NN works out when it is called."""

    chip: Chip
    signature: OpSignature
    x: TensorSpec
    out: TensorSpec
    config: KernelConfig

    def launch(self, window: Window, is_sliced: bool = False) -> _Launch:
        """With the sharding that is asked for, or else the one that takes the least L1."""
        launches = (self.sharded(window, each, is_sliced) for each in self._shardings())
        first, *others = launches
        # A block sharding must really split the channels.
        able = (each for each in others if each.out.sharding != BLOCK or each.out.grid[1] > 1)
        return min((first, *able), key=lambda each: each.peak_bytes(self.chip))

    def sharded(self, window: Window, sharding: str, is_sliced: bool) -> _Launch:
        is_conv, grid = self.signature.kind == "conv", self._grid(window, sharding)
        out = TensorSpec(window.output_shape, self.out.dtype, True, L1, sharding, grid)
        out = out if is_conv and self.out.tiled else out.in_rows()
        dtype = "fp32" if self.x.dtype == "fp32" else "bf16"
        halo = conv.halo(window, sharding, grid, dtype)
        shard = TensorSpec(window.input_shape, self.x.dtype, self.x.tiled, L1, sharding, halo.grid)
        if is_sliced or not shard.tiled:
            shard = shard.in_rows()._replace(shape=(*shard.shape[:3], halo.shape[3]))
        if not is_conv:
            return _Launch(window, shard, halo, out, None)
        return _Launch(window, shard, halo, out, self.conv(window, out, dtype))

    def conv(self, window: Window, out: TensorSpec, dtype: str) -> Conv:
        signature, config = self.signature, self.config
        rows = ceil_div(window.output_shape[2], TILE * out.grid[0])
        asked = config.count("act_block_h") or signature.count("act_block_h_ntiles")
        asked = asked or signature.count("act_block_h_override") // TILE
        # Left to shard by itself, TT-NN takes the least block. Otherwise it takes the whole shard.
        asked = asked or (
            rows
            if signature.mode != FREE and len(self._shardings()) == 1 and not config.lays_out
            else 1
        )
        is_doubled = dict(config.tiling).get(
            "double_buffer", signature.count("enable_act_double_buffer")
        )
        recorded = knobs.fidelity_of(signature.setting("math_fidelity"))
        return Conv(
            window,
            out.sharding if out.is_sharded else HEIGHT,
            out.grid,
            largest_divisor(rows, asked),
            signature.inputs[1].home,
            dtype,
            out,
            config.fidelity or recorded or self.chip.conv_fidelity,
            bool(is_doubled),
            signature.has_bias,
            bool(signature.count("fp32_dest_acc_en")),
            signature.vector_passes,
        )

    def slicing(self, window: Window) -> tuple[str, int]:
        """The axis and the count: as asked, or else the fewest slices of which each fits."""
        axes, (axis, asked) = self._axes(window), self._asked_slices()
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

    def _asked_slices(self) -> tuple[str | None, int]:
        for key, count in reversed(self.config.tiling):
            if key.endswith("slices"):
                return key.removesuffix("slices")[:-1] or None, count
        recorded = str(None if self.config.lays_out else self.signature.setting("slice_type"))
        if recorded in ("dram_height", "dram_width"):
            return recorded.removeprefix("dram_"), self.signature.count("num_slices")
        return None, int(recorded == "l1_full")

    def cut(self, window: Window, axis: str, count: int) -> Window:
        """The largest slice."""
        if axis == "height":
            return window._replace(height=window.height.cut(ceil_div(window.height.out, count)))
        columns = round_up(ceil_div(window.width.out, count), TILE if self.out.tiled else 1)
        return window._replace(width=window.width.cut(columns))

    def _fits(self, window: Window, axis: str, count: int) -> bool:
        launch = self.launch(self.cut(window, axis, count) if count > 1 else window, count > 1)
        return launch.peak_bytes(self.chip) <= self.chip.l1_bank_bytes

    def _axes(self, window: Window) -> dict[str, int]:
        """The most slices along each, with TT-NN's preferred axis first."""
        height, width = window.height.size, window.width.size
        by_height = height > _ROW_MAJOR_ASPECT * width
        if self.out.tiled:
            by_height = width < _LEAST_WIDTH_TO_SLICE or height > width
        columns = ceil_div(window.width.out, TILE if self.out.tiled else 1)
        axes = [("height", window.height.out), ("width", columns)]
        return dict(axes if by_height else axes[::-1])

    def _shardings(self) -> tuple[str, ...]:
        asked = (
            WINDOW_PROGRAMS.get(self.config.program or ""),
            *(each.sharding for each in (self.out, self.x) if each.is_local),
            self.signature.setting("shard_layout"),
        )
        return next(((str(each),) for each in asked if each in SHARDINGS), SHARDINGS)

    def _grid(self, window: Window, sharding: str) -> Grid:
        if self.out.is_local and self.out.sharding == sharding:
            return self.out.grid
        cores = self.config.count("cores") or self.chip.cores
        most = line_of(sharding, cores) or self.chip.grid
        if self.x.is_local and self.x.sharding == sharding and not self.config.program:
            most = self.x.grid
        return used_grid(TensorSpec(window.output_shape, "bf16").tiles, most)


def traced(
    sequence: KernelSequence,
    signature: OpSignature,
    window: Window,
    slots: list[int],
    config: KernelConfig,
) -> list[int]:
    """A kernel of a trace, whose halo is a row of its own."""
    x, out = sequence.slots[slots[0]], signature.outputs[0]
    planner = _Planner(sequence.chip, signature, x, out, config._replace(place=None, program=None))
    made = planner.conv(window, out, x.dtype) if signature.kind == "conv" else None
    sequence.is_inserting, sequence.config = (
        False,
        KernelConfig(out.place, fidelity=made and made.fidelity),
    )
    sequence.add(
        _name(signature), _Launch(window, x, x, out, made).load, tuple(slots), *signature.outputs
    )
    return list(sequence.calls[-1].writes)


def arrange(
    sequence: KernelSequence,
    signature: OpSignature,
    window: Window,
    slots: list[int],
    out: TensorSpec,
    config: KernelConfig,
) -> int:
    """Add all that one call of TT-NN runs. Gives the slot of its result."""
    if sequence.slots[slots[0]].memory == SYSTEM:
        slots[0] = sequence.place(slots[0], MemoryConfig())
    sequence.is_inserting, x = False, sequence.slots[slots[0]]
    planner = _Planner(sequence.chip, signature, x, out, config)
    axis, count = planner.slicing(window)
    # Slices are whole tiles wide, so fewer may cover the image.
    count = ceil_div(window.output_shape[2], planner.cut(window, axis, count).output_shape[2])
    part = planner.cut(window, axis, count) if count > 1 else window
    launch = planner.launch(part, count > 1)
    tiling = {"cores": config.count("cores"), f"{axis}_slices": count * (count > 1)}
    if launch.conv:
        tiling |= {"act_block_h": launch.conv.block_h, "double_buffer": int(launch.conv.is_doubled)}
    overruled = "double_buffer" * signature.count("enable_act_double_buffer")
    settled = tuple((key, value) for key, value in tiling.items() if value or key == overruled)
    fidelity = launch.conv and launch.conv.fidelity
    sequence.config = KernelConfig(out.place, _PROGRAM_OF[launch.out.sharding], settled, fidelity)
    sequence.program_config, first = launch.conv, len(sequence.calls)
    if count == 1:
        return _whole(sequence, signature, launch, slots)
    sequence.slicing = axis, count
    given = x._replace(shape=part.input_shape)
    slicing = moving_load(sequence.chip, "padded_slice", given, launch.shard)
    slots[0] = sequence.add("padded_slice", slicing, (slots[0],), launch.shard)
    made = _whole(sequence, signature, launch, slots)
    writing = moving_load(sequence.chip, "slice_write", launch.out, out)
    made = sequence.add("slice_write", writing, (made,), out._replace(tiled=launch.out.tiled))
    for at, call in enumerate(sequence.calls[first:], first):
        if isinstance(call.work, TensixCounters):
            sequence.calls[at] = call._replace(work=replace(call.work, repeats=count))
    return made


def _whole(
    sequence: KernelSequence, signature: OpSignature, launch: _Launch, slots: list[int]
) -> int:
    given, slot = sequence.slots[slots[0]], slots[0]
    (rows, columns), wanted = given.grid, launch.shard
    # The halo can take rows from any core of the same sharding.
    if (given.sharding, columns) != (wanted.sharding, wanted.grid[1]) or rows < wanted.grid[0] / 2:
        kernel = "reshard" if given.is_sharded else "interleaved_to_sharded"
        slot = sequence.stream(kernel, slot, wanted)
    is_freed = slot >= sequence.input_count or signature.count("deallocate_activation")
    made = sequence.stream("halo", slot, launch.halo)
    if is_freed and sequence.slots[slot].memory == L1:
        made = sequence.stream("move", made, launch.halo)
    kept = () if is_freed else (slot,)
    in_dram = signature.count("config_tensors_in_dram")
    return sequence.add(
        _name(signature),
        launch.load,
        (made, *slots[1:], *kept),
        launch.out,
        buffer_bytes=launch.buffer_bytes,
        small_bytes=0 if in_dram else conv.index_bytes(launch.window, launch.out.grid),
    )


def _name(signature: OpSignature) -> str:
    return "conv2d" if signature.kind == "conv" else "pool2d"
