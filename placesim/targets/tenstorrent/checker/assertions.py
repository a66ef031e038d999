"""TT-NN's assertions on a call, from the validate functions of tt-metal at commit 622c6fb9.

It shares no code with the planner. Each check notes the quantities that its rules name, and
yields each rule with whether it holds. Sizes that end in t are in tiles.
"""

import re
from collections.abc import Callable, Iterator
from math import prod
from types import SimpleNamespace as Facts
from typing import NamedTuple

from placesim.integers import ceil_div
from placesim.targets.tenstorrent.checker.calls import TILE, Call, DeviceTensor, Pair

_Rules = Iterator[tuple[object, str]]
_Check = Callable[[Call, Facts], _Rules]
_HEIGHT, _WIDTH, _BLOCK = "height_sharded", "width_sharded", "block_sharded"
_NARROW_FLOATS = ("bf16", "bfp8_b", "bfp4_b")


class Violation(NamedTuple):
    """A rule that a call breaks."""

    rule: str
    source: str
    """The file or the issue of tt-metal that has the rule."""
    values: str
    """The quantities that the rule names, as the call has them."""

    @property
    def message(self) -> str:
        """A sentence that gives the rule, the call's values and the source."""
        values = f" Here {self.values}." if self.values else ""
        return f"TT-NN's rule '{self.rule}' does not hold (tt-metal, {self.source}).{values}"


def check_call(call: Call, is_exact: bool = True) -> list[Violation]:
    """Return the rules that a call breaks.

    Unless it `is_exact`, operands pass that a compiler would first cast, pad or cut into parts.
    """
    tensors = [*call.operands.items(), ("output", call.output)]
    violations = [
        violation._replace(values=f"{violation.values} for {name}".strip())
        for name, tensor in tensors
        if tensor.shard_spec or tensor.layout != "tile"
        for violation in _apply(_check_tensor, call._replace(output=tensor), "tensor_spec.cpp")
    ]
    violations += _apply(_check_core_ranges, call, "allocator.cpp")
    if any(0 in tensor.shape for _, tensor in tensors):  # Empty tensors reach no kernel.
        return violations
    for check, source, functions, last_operand in _CHECKS:
        if re.fullmatch(functions, call.function) and last_operand in call.operands:
            violations += _apply(check, call, source)
            if is_exact and source.endswith("device_operation.cpp"):
                violations += _apply(_check_operands, call, source)
    return violations


def _apply(check: _Check, call: Call, source: str) -> Iterator[Violation]:
    facts = Facts(device_grid=call.device_grid)
    for holds, rule in check(call, facts):
        if not holds:
            known, words = vars(facts), dict.fromkeys(re.findall(r"\w+", rule))
            values = ", ".join(f"{word}={known[word]}" for word in words if word in known)
            yield Violation(rule, source, values)


def _is_within(inner: Pair, outer: Pair) -> bool:
    return 0 < inner[0] <= outer[0] and 0 < inner[1] <= outer[1]


def _divides(part: int, whole: int) -> bool:
    return part > 0 and whole % part == 0


def _count_shard_tiles(tensor: DeviceTensor) -> Pair:
    height, width = tensor.shard_spec.shape if tensor.shard_spec else (0, 0)
    return height // TILE, width // TILE


def _check_tensor(call: Call, v: Facts) -> _Rules:
    tensor = call.output
    yield tensor.layout == "tile" or "bfp" not in tensor.dtype, "a block float is in tiles"
    if not (spec := tensor.shard_spec) or 0 in tensor.shape:
        return
    v.shard_grid, v.num_cores, v.shard_shape = spec.grid, spec.num_cores, spec.shape
    v.physical_shape, step = tensor.physical_shape, TILE if tensor.layout == "tile" else 1
    yield all(side and side % step == 0 for side in spec.shape), "shard_shape is in whole tiles"
    v.shards = down, across = tuple(map(ceil_div, v.physical_shape, [s or 1 for s in spec.shape]))
    if tensor.memory_layout == _BLOCK:
        yield prod(spec.grid) == spec.num_cores, "the num_cores of block shards fill shard_grid"
        needed = (down, across) if spec.orientation == "col_major" else (across, down)
        yield _is_within(needed, spec.grid), "the shards lie within shard_grid"
    else:
        axis = int(tensor.memory_layout == _HEIGHT)
        is_whole = v.shards[axis] == 1  # A tensor may be padded up to its shard.
        yield is_whole, f"shard_shape spans the {('height', 'width')[axis]} of physical_shape"
        yield v.shards[1 - axis] <= spec.num_cores, "the shards are at most num_cores"
    # More shards than the chip has cores is an error of the allocator.
    if tensor.buffer_type == "l1" and spec.num_cores <= prod(call.device_grid):
        ways = [spec.grid] if spec.orientation else [spec.grid, spec.grid[::-1]]
        is_placed = spec.orientation or tensor.memory_layout == _BLOCK
        is_on_chip = any(_is_within(each, call.device_grid) for each in ways)
        yield is_on_chip or not is_placed, "shard_grid lies within device_grid"


def _check_core_ranges(call: Call, v: Facts) -> _Rules:
    v.core_ranges = call.core_ranges or (1, 1)
    yield _is_within(v.core_ranges, call.device_grid), "the core_ranges lie within device_grid"


def _check_operands(call: Call, v: Facts) -> _Rules:
    first, *others = call.operands.values()
    v.dtype = first.dtype
    if "attention" in call.function:
        v.dtypes = [each.dtype for each in (first, *others[:2])]
        yield set(v.dtypes) <= set(_NARROW_FLOATS), "the dtypes are bf16, bfp8_b or bfp4_b"
        *outer, v.Sq, v.head_size = 1, 1, 1, *first.shape
        *_, v.kv_heads, v.Sk, _ = 1, 1, 1, *others[0].shape
        is_decode = "decode" in call.function
        v.heads = v.Sq if is_decode else outer[-1]
        yield v.heads % v.kv_heads == 0, "heads % kv_heads == 0"
        if is_decode:
            yield v.kv_heads == 1 or v.dtype == "bf16", "kv_heads > 1 needs a query of dtype bf16"
            v.batch = prod(outer)
            yield v.batch <= prod(call.device_grid), "device_grid has a core for each of the batch"
        else:
            yield v.head_size % TILE == 0, "head_size % 32 == 0"
            yield not call.arguments.get("is_causal") or v.Sq == v.Sk, "is_causal needs Sq == Sk"
    elif call.function == "matmul":
        yield first.dtype in ("fp32", *_NARROW_FLOATS), "the first operand's dtype is a float"
        v.batch_a, v.batch_b = (prod(each.shape[:-2]) for each in (first, others[0]))
        is_reused = len(first.shape) == len(others[0].shape) == 4 and first.shape[1] == 1
        yield v.batch_b in (1, v.batch_a) or is_reused, "batch_b == 1 or batch_b == batch_a"
    elif call.function == "conv3d":
        is_same = v.dtype == others[0].dtype and v.dtype in ("bf16", "fp32")
        yield is_same, "the input's dtype is bf16 or fp32, and is that of the weights"
    elif call.function == "group_norm":
        yield v.dtype == "bf16", "the input's dtype is bf16"
    else:
        yield first.dtype in ("fp32", "bf16", "bfp8_b"), "the input's dtype is fp32, bf16 or bfp8_b"


def _note_matmul(call: Call, v: Facts) -> tuple[DeviceTensor, DeviceTensor]:
    """Note a matmul's sizes and its program config, and return its operands."""
    a, b = call.operands["input_tensor_a"], call.operands["input_tensor_b"]
    (*outer_a, m, k), (*outer_b, rows, n) = a.padded_shape, b.padded_shape
    m, k = (k, m) if call.arguments.get("transpose_a") else (m, k)
    n = rows if call.arguments.get("transpose_b") or len(b.shape) < 2 else n
    v.Mt, v.Kt, v.Nt = (ceil_div(size, TILE) for size in (m, k, n))
    v.batch_a, v.batch_b = prod(outer_a), prod(outer_b)
    v.shard_a, v.shard_b = _count_shard_tiles(a), _count_shard_tiles(b)
    vars(v).update(call.config("program_config").fields)
    return a, b


def _check_matmul(call: Call, v: Facts) -> _Rules:
    (a, b), name = _note_matmul(call, v), call.config("program_config").name
    yield a.layout == b.layout == "tile", "both operands are in tiles"
    if a.shard_spec or b.shard_spec:
        yield not call.arguments.get("activation"), "a sharded operand excludes activation"
    if not name:
        return
    sizes = [value for key, value in vars(v).items() if "block" in key or "per_core" in key]
    yield min(sizes) > 0, "in0_block_w, per_core_M, per_core_N and all other blocks are at least 1"
    if min(sizes) < 1:
        return
    yield v.Kt % v.in0_block_w == 0, "Kt % in0_block_w == 0"
    if "DRAMSharded" in name:
        yield from _check_dram_sharded(a, b, call.output, v)
        return
    compute = call.config("compute_kernel_config").fields
    v.fp32_dest_acc_en = compute.get("fp32_dest_acc_en", call.output.dtype == "fp32")
    registers = (16 if compute.get("dst_full_sync_en") else 8) // (2 if v.fp32_dest_acc_en else 1)
    rule = f"out_subblock_h * out_subblock_w <= {registers}"
    yield v.out_subblock_h * v.out_subblock_w <= registers, rule
    if getattr(v, "gather_in0", False):  # A ring has its own rules, which are not checked.
        return
    is_on_chip = _is_within(v.compute_with_storage_grid_size, call.device_grid)
    yield is_on_chip, "compute_with_storage_grid_size lies within device_grid"
    if call.output.shard_spec:
        is_in_rows = v.out_subblock_w == v.per_core_N or v.out_subblock_h == 1
        rule = "a sharded output needs out_subblock_w == per_core_N or out_subblock_h == 1"
        yield is_in_rows, rule
    yield from (_check_multicast if "MultiCast" in name else _check_reuse)(a, b, call.output, v)


def _check_dram_sharded(a: DeviceTensor, b: DeviceTensor, out: DeviceTensor, v: Facts) -> _Rules:
    v.memory_layouts = a.memory_layout, b.memory_layout, out.memory_layout
    yield set(v.memory_layouts) == {_WIDTH}, "the memory_layouts are all width sharded"
    yield a.buffer_type == out.buffer_type, "the input and the output are in one memory"
    yield v.Mt == v.per_core_M == 1, "Mt == per_core_M == 1"
    if a.shard_spec:
        yield v.shard_a[0] == v.per_core_M, "shard_a is per_core_M tiles high"
        yield v.shard_a[1] % v.in0_block_w == 0, "in0_block_w divides the width of shard_a"
        yield _divides(v.shard_a[1], v.Kt), "the width of shard_a divides Kt"


def _check_reuse(a: DeviceTensor, b: DeviceTensor, out: DeviceTensor, v: Facts) -> _Rules:
    v.total_M = v.batch_a * v.Mt
    yield v.total_M % v.per_core_M == 0, "total_M % per_core_M == 0"
    is_even = not (v.per_core_M % v.Mt and v.Mt % v.per_core_M)
    yield is_even, "per_core_M is a multiple or a divisor of Mt"
    yield v.per_core_N == v.Nt, "per_core_N == Nt"
    yield v.per_core_M % v.out_subblock_h == 0, "per_core_M % out_subblock_h == 0"
    yield v.per_core_N % v.out_subblock_w == 0, "per_core_N % out_subblock_w == 0"
    yield v.batch_a == v.batch_b, "batch_a == batch_b"
    yield v.batch_a == 1 or v.Mt % v.out_subblock_h == 0, "Mt % out_subblock_h == 0"
    yield _WIDTH not in (a.memory_layout, b.memory_layout, out.memory_layout), "no width sharding"
    sharded = [each for each in (a, b, out) if each.shard_spec]
    if a.shard_spec:
        yield v.shard_a == (v.per_core_M, v.Kt), "shard_a is per_core_M by Kt tiles"
        yield v.in0_block_w == v.Kt, "a sharded input needs in0_block_w == Kt"
        yield len({each[3:5] for each in sharded}) == 1, "all sharded tensors are sharded alike"
    if b.shard_spec:
        yield v.per_core_M % v.Mt == 0, "a sharded second operand needs per_core_M % Mt == 0"
        is_whole = v.shard_b[1] == v.Nt and v.shard_b[0] % v.Kt == 0
        yield is_whole, "shard_b is whole matrices of Kt by Nt tiles"
    if sharded and (spec := sharded[0].shard_spec):
        v.blocks, v.num_cores = v.total_M // v.per_core_M, spec.num_cores
        yield _divides(v.num_cores, v.blocks), "blocks % num_cores == 0"


def _check_reuse_blocks(call: Call, v: Facts) -> _Rules:
    """Check what TT-NN does not: a core steps from block to block by a whole matrix."""
    _note_matmul(call, v)
    if call.config("program_config").name == "MatmulMultiCoreReuseProgramConfig":
        v.blocks = v.batch_a * v.Mt // max(v.per_core_M, 1)
        v.num_cores = prod(v.compute_with_storage_grid_size)
        is_right = v.blocks <= v.num_cores or not 0 < v.per_core_M < v.Mt
        yield is_right, "blocks <= num_cores if per_core_M < Mt, or the result is silently wrong"


def _check_batch_loop(call: Call, v: Facts) -> _Rules:
    """Check what TT-NN does not: a shard of the output has room for one pass over the batch."""
    _note_matmul(call, v)
    is_right = getattr(v, "fuse_batch", True) or v.batch_a == 1 or not call.output.shard_spec
    yield is_right, "a sharded output needs fuse_batch or batch_a == 1, or the chip hangs"


def _check_multicast(a: DeviceTensor, b: DeviceTensor, out: DeviceTensor, v: Facts) -> _Rules:
    are_even = not (v.out_block_h % v.out_subblock_h or v.out_block_w % v.out_subblock_w)
    yield are_even, "out_block_h % out_subblock_h == 0 and out_block_w % out_subblock_w == 0"
    are_even = not (v.per_core_M % v.out_block_h or v.per_core_N % v.out_block_w)
    yield are_even, "per_core_M % out_block_h == 0 and per_core_N % out_block_w == 0"
    yield not v.fuse_batch or v.batch_b == 1, "fuse_batch needs batch_b == 1"
    v.Mt *= v.batch_a if v.fuse_batch else 1
    v.blocks = down, across = ceil_div(v.Mt, v.per_core_M), ceil_div(v.Nt, v.per_core_N)
    grid, is_1d = v.compute_with_storage_grid_size, hasattr(v, "mcast_in0")
    own = (_WIDTH if v.mcast_in0 else _HEIGHT) if is_1d else _BLOCK
    is_transposed = not is_1d and v.transpose_mcast
    rule = "the blocks of per_core_M by per_core_N tiles fit compute_with_storage_grid_size"
    needed = (down, across) if is_transposed else (across, down)
    yield prod(needed) <= prod(grid) if is_1d else _is_within(needed, grid), rule
    if own == _WIDTH:
        yield down == 1, "mcast_in0 needs per_core_M >= Mt"
    if spec := a.shard_spec:
        is_column = (own, a.memory_layout, spec.grid[0]) == (_BLOCK, _HEIGHT, 1)
        yield a.memory_layout == own or is_column, f"a sharded input of this program is {own}"
        yield v.fuse_batch, "a sharded input needs fuse_batch"
        wanted = "col_major" if is_transposed else "row_major"
        yield spec.orientation in (None, wanted), f"the input's shards are {wanted}"
        yield v.shard_a[0] == v.per_core_M, "shard_a is per_core_M tiles high"
        yield v.shard_a[1] % v.in0_block_w == 0, "in0_block_w divides the width of shard_a"
        yield not is_column or v.in0_block_w == v.Kt, "a column of shards needs in0_block_w == Kt"
    if b.shard_spec:
        ways = {_WIDTH: [_WIDTH], _BLOCK: [_WIDTH, _HEIGHT]}.get(own, [])
        yield b.memory_layout in ways, "the program takes a second operand that is sharded so"
        yield b.buffer_type == "dram" or v.shard_b[1] == v.per_core_N, "shard_b is per_core_N wide"
    if spec := out.shard_spec:
        is_line = is_1d and out.memory_layout == _BLOCK and spec.grid[own == _WIDTH] == 1
        yield out.memory_layout == own or is_line, f"a sharded output of this program is {own}"
        is_in_rows = v.out_block_w == v.per_core_N or v.out_block_h == 1
        yield is_in_rows, "a sharded output needs out_block_w == per_core_N or out_block_h == 1"
        yield own != _WIDTH or v.per_core_M == v.Mt, "width shards need per_core_M == Mt"
        yield own != _HEIGHT or v.per_core_N == v.Nt, "height shards need per_core_N == Nt"
        v.shard_grid = spec.grid
        is_inside = not spec.orientation or _is_within(spec.grid, grid)
        yield is_inside, "shard_grid lies within compute_with_storage_grid_size"


def _check_conv(call: Call, v: Facts) -> _Rules:
    config, out = call.config("conv_config").fields, call.output
    v.act_block_h_override, v.core_grid = config.get("act_block_h_override", 0), None
    yield v.act_block_h_override % TILE == 0, "act_block_h_override % 32 == 0"
    yield not call.operands["weight_tensor"].shard_spec, "the weights are not sharded"
    if config.get("override_sharding_config"):
        is_whole = config.get("core_grid") and config.get("shard_layout")
        yield is_whole, "override_sharding_config comes with a grid and a shard_layout"
        is_alone = not config.get("reshard_if_not_optimal")
        yield is_alone, "override_sharding_config excludes reshard_if_not_optimal"
        if cores := config.get("core_grid"):
            v.core_grid, v.num_cores = cores.grid, cores.num_cores
            yield _is_within(cores.grid, call.device_grid), "core_grid lies within device_grid"
            v.in_channels_t = ceil_div(call.operands["input_tensor"].shape[-1], TILE)
            if config.get("shard_layout", "").endswith("WIDTH_SHARDED"):
                yield v.num_cores <= v.in_channels_t, "width shards need num_cores <= in_channels_t"
    if config.get("enable_activation_reuse") and call.image:
        v.output_width_t = ceil_div(call.image.width, TILE)
        is_higher = v.act_block_h_override // TILE > v.output_width_t
        yield is_higher, "activation reuse needs act_block_h_override / 32 > output_width_t"
        is_able = out.memory_layout != _BLOCK and config.get("force_split_reader") is not False
        yield is_able, "activation reuse needs height shards and a split reader"
        yield call.image.is_dense, "activation reuse needs a stride and a dilation of 1"
    is_in_rows = config.get("output_layout", "").endswith("ROW_MAJOR_LAYOUT")
    yield not is_in_rows or out.dtype in ("bf16", "fp32"), "a row-major output is bf16 or fp32"


def _check_conv3d(call: Call, v: Facts) -> _Rules:
    x, config = call.operands["input_tensor"], call.config("config").fields
    v.C_in, v.C_out = prod(x.shape[-1:]), ceil_div(prod(call.output.shape[-1:]), TILE) * TILE
    # A block of 0 has all the channels.
    v.C_in_block, v.C_out_block = config.get("C_in_block"), config.get("C_out_block") or v.C_out
    v.grid = config.get("compute_with_storage_grid_size", call.device_grid)
    yield x.layout == "row_major", "the input is row-major"
    yield _is_within(v.grid, call.device_grid), "the config's grid lies within device_grid"
    is_even = _divides(v.C_out_block, v.C_out) and v.C_out_block % TILE == 0
    yield is_even, "C_out % C_out_block == 0 and C_out_block % 32 == 0"
    if v.C_in_block:
        is_even = _divides(v.C_in_block, v.C_in) and v.C_in_block % 16 == 0
        yield is_even, "C_in % C_in_block == 0 and C_in_block % 16 == 0"
        yield v.C_in // v.C_in_block <= prod(v.grid), "the grid has C_in / C_in_block cores"


def _check_slices(call: Call, v: Facts) -> _Rules:
    config = call.config("slice_config" if call.function == "conv2d" else "dram_slice_config")
    if "DRAM" not in (kind := config.fields.get("slice_type", "")) or not call.image:
        return
    x, (height, width, _) = call.operands["input_tensor"], call.image
    is_in_dram = x.buffer_type != "l1" and not x.shard_spec
    yield is_in_dram, "an input that is sliced is interleaved in DRAM"
    v.num_slices, step = config.fields["num_slices"], TILE if call.output.layout == "tile" else 1
    v.max_num_slices = height if kind.endswith("Height") else ceil_div(width, step)
    yield v.num_slices <= v.max_num_slices, "num_slices <= max_num_slices"


def _check_norm(call: Call, v: Facts) -> _Rules:
    x, out, is_softmax = call.operands["input_tensor"], call.output, "softmax" in call.function
    vars(v).update(config := call.config("program_config").fields)
    if is_softmax or (x.shard_spec and call.function != "group_norm"):
        yield x.layout == "tile", "the input is in tiles"
    yield x.shard_spec or not config, "a sharded program config needs a sharded input"
    if not (spec := x.shard_spec) or (is_softmax and not config):
        return
    v.shard, v.shard_grid, v.num_cores = _count_shard_tiles(x), spec.grid, spec.num_cores
    v.tiles = tuple(side // TILE for side in x.physical_shape)
    yield x[3:5] == out[3:5], "the output is sharded as the input is"
    shards = prod(map(ceil_div, x.physical_shape, [side or 1 for side in spec.shape]))
    yield (
        shards == spec.num_cores or not spec.orientation,
        "each of num_cores has a shard of the tiles",
    )
    if is_softmax:
        yield v.shard[1] == v.tiles[1], "a shard has whole rows of the tiles"
    else:
        is_able = x.memory_layout != _HEIGHT or call.function == "group_norm"
        yield is_able, "the input is not height sharded"
        is_full = prod(spec.grid) == spec.num_cores or not spec.orientation
        yield is_full, "the num_cores fill the rectangle of shard_grid"
    if config:
        grid = v.compute_with_storage_grid_size
        is_inside = not spec.orientation or _is_within(spec.grid, grid)
        yield is_inside, "shard_grid lies within compute_with_storage_grid_size"
        is_on_chip = _is_within(grid, call.device_grid)
        yield is_on_chip, "compute_with_storage_grid_size lies within device_grid"
        yield v.shard == (v.block_h, v.block_w), "a shard is block_h by block_w tiles"
        yield _divides(v.subblock_w, v.block_w), "block_w % subblock_w == 0"


def _check_attention(call: Call, v: Facts) -> _Rules:
    q, *cache = (call.operands[f"input_tensor_{each}"] for each in "qkv")
    mask, out, is_decode = call.operands.get("attn_mask"), call.output, "decode" in call.function
    vars(v).update(config := call.config("program_config").fields)
    *_, v.kv_heads, v.Sk, _ = 1, 1, 1, *cache[0].shape
    yield all(each.layout == "tile" for each in cache), "the keys and the values are in tiles"
    yield not (mask and call.arguments.get("is_causal")), "is_causal excludes an attn_mask"
    v.num_cores = prod(config.get("compute_with_storage_grid_size", call.device_grid))
    yield 0 < v.num_cores <= prod(call.device_grid), "device_grid has the config's num_cores"
    v.k_chunk_size = config.get("k_chunk_size", 0)
    yield v.k_chunk_size % TILE == 0, "k_chunk_size % 32 == 0"
    if not is_decode:
        yield q.layout == "tile", "the query is in tiles"
        yield not any(each.shard_spec for each in (q, *cache)), "no operand is sharded"
        yield not mask or mask.buffer_type == "dram", "the mask is in DRAM"
        yield not config or _divides(TILE, v.q_chunk_size), "q_chunk_size % 32 == 0"
        yield not config or v.q_chunk_size * v.k_chunk_size, "q_chunk_size, k_chunk_size >= 32"
        return
    is_placed = q.memory_layout == _HEIGHT if q.shard_spec else q.buffer_type == "dram"
    yield is_placed, "the query is height sharded, or interleaved in DRAM"
    yield all(each.buffer_type == "dram" for each in cache), "the keys and the values are in DRAM"
    is_placed = not out.shard_spec or (out.memory_layout, v.kv_heads) == (_HEIGHT, 1)
    yield is_placed, "a sharded output is height sharded, and needs kv_heads == 1"
    v.batch = prod(q.shape[:-2])
    yield not config or v.batch <= v.num_cores, "batch <= num_cores"
    yield not v.k_chunk_size & (v.k_chunk_size - 1), "k_chunk_size is a power of two"
    if v.k_chunk_size and "paged" not in call.function:
        yield _divides(v.k_chunk_size, cache[0].padded_shape[-2]), "Sk % k_chunk_size == 0"


# Each check, with the file of its rules, its functions, and the last operand that these need.
_CHECKS: tuple[tuple[_Check, str, str, str], ...] = (
    (_check_matmul, "matmul_device_operation.cpp", "matmul", "input_tensor_b"),
    (_check_reuse_blocks, "issues 54798 and 57359", "matmul", "input_tensor_b"),
    (_check_batch_loop, "issue 42572", "matmul", "input_tensor_b"),
    (_check_conv, "conv2d_utils.cpp", "conv2d", "weight_tensor"),
    (_check_conv3d, "conv3d_device_operation.cpp", "conv3d", "weight_tensor"),
    (_check_slices, "op_slicing.cpp", "conv2d|..._pool2d", "input_tensor"),
    (_check_norm, "layernorm_device_operation.cpp", "(layer|rms)_norm", "input_tensor"),
    (_check_norm, "groupnorm_device_operation.cpp", "group_norm", "input_tensor"),
    (_check_norm, "softmax_device_operation.cpp", ".*softmax.*", "input_tensor"),
    (_check_attention, "sdpa_device_operation.cpp", ".*product_attention", "input_tensor_v"),
    (_check_attention, "sdpa_decode_device_operation.cpp", ".*product.*decode", "input_tensor_v"),
)
