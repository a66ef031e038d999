"""The call of TT-NN that a file recorded, exactly as it is written."""

from collections.abc import Iterator, Mapping
from math import prod
from typing import Any

from placesim.integers import ceil_div
from placesim.ir import Attribute, Op, Tensor
from placesim.targets.tenstorrent.checker.calls import (
    DTYPES,
    LAYOUTS,
    MATMUL_CLASSES,
    Call,
    Config,
    Cores,
    DeviceTensor,
    Image,
    Pair,
    ShardSpec,
    make_matmul_config,
    name_activation,
    name_operands,
)
from placesim.targets.tenstorrent.storage import SHARDINGS

Attrs = Mapping[str, Attribute]

_SLICE_TYPES = {"dram_height": "DRAMSliceHeight", "dram_width": "DRAMSliceWidth"}
# By a word of its functions: a class, the fields that it has, and those that it may have.
_LAYER_CONFIGS = {
    "attention": (
        "SDPAProgramConfig",
        "q_chunk_size k_chunk_size",
        "exp_approx_mode max_cores_per_head_batch",
    ),
    "norm": ("LayerNormShardedMultiCoreProgramConfig", "subblock_w block_h block_w", "inplace"),
}
_COMPUTE_FLAGS = "math_approx_mode fp32_dest_acc_en packer_l1_acc dst_full_sync_en"
_CONV3D_FIELDS = "C_in_block C_out_block T_out_block H_out_block W_out_block"
_CONV_FIELDS = """deallocate_activation reallocate_halo_output config_tensors_in_dram
    act_block_h_override act_block_w_div reshard_if_not_optimal override_sharding_config
    transpose_shards enable_act_double_buffer enable_weights_double_buffer
    enable_kernel_stride_folding"""


def read_call(op: Op, device_grid: Pair, image: Image | None = None) -> Call | None:
    """Return an op's call, or None if it has no result or its file does not lay its tensors out."""
    if not op.outputs or not all(each.layout for each in (*op.inputs, op.outputs[0])):
        return None
    attrs, function = op.attrs, op.type.rpartition(".")[2]
    function = "matmul" if function == "linear" else function
    names = name_operands(function, op.roles or [""] * len(op.inputs))
    operands = {name: _read_tensor(each) for name, each in zip(names, op.inputs, strict=True)}
    output = _read_tensor(op.outputs[0])
    shape, grid = _read_pair(attrs, "shard_spec_shape"), _read_pair(attrs, "shard_spec_grid")
    if shape and grid and isinstance(cores := attrs.get("shard_spec_cores"), int):
        order = "col_major" if attrs.get("shard_spec_orientation") == "col_major" else "row_major"
        output = output._replace(shard_spec=ShardSpec(grid, cores, shape, order))
    arguments = dict(read_arguments(function, attrs, device_grid))
    if (flags := _take(attrs, _COMPUTE_FLAGS)) or "math_fidelity" in attrs:
        key = "compute_config" if function == "conv2d" else "compute_kernel_config"
        arguments[key] = Config("WormholeComputeKernelConfig", {"fp32_dest_acc_en": False} | flags)
    reach = _read_pair(attrs, "layout_grid")
    return Call(function, device_grid, operands, output, arguments, image, reach)


def read_arguments(function: str, attrs: Attrs, device_grid: Pair) -> Iterator[tuple[str, Any]]:
    """Yield the names and the values of the program's and the conv's configs that a file gives."""
    grid = _read_pair(attrs, "core_grid") or device_grid
    if function == "conv2d":
        yield from _read_conv(attrs)
    elif function == "conv3d" and (blocks := _take(attrs, _CONV3D_FIELDS)):
        yield "config", Config("Conv3dConfig", {**blocks, "compute_with_storage_grid_size": grid})
    elif function == "matmul":
        yield from _read_matmul(attrs, grid)
    elif function == "scaled_dot_product_attention":
        yield from _take(attrs, "is_causal").items()
    for word, (name, required, optional) in _LAYER_CONFIGS.items():
        if word in function and len(sizes := _take(attrs, required)) == len(required.split()):
            fields = {"compute_with_storage_grid_size": grid, **sizes, **_take(attrs, optional)}
            yield "program_config", Config(name, fields)


def _take(attrs: Attrs, keys: str) -> dict[str, int]:
    """Return those of the named attributes that are counts or flags."""
    return {key: value for key in keys.split() if isinstance(value := attrs.get(key.lower()), int)}


def _read_pair(attrs: Attrs, key: str) -> Pair | None:
    match attrs.get(key):
        case (int(first), int(second)):
            return first, second
    return None


def _read_tensor(tensor: Tensor) -> DeviceTensor:
    """Return a tensor with its layout's shards. A layout does not say which cores have them."""
    layout = tensor.layout
    assert layout
    memory = "l1" if layout.memory == "l1_small" else layout.memory or "dram"
    read = DeviceTensor(tensor.shape, tensor.dtype, "tile" if layout.block else "row_major", memory)
    if layout.sharding not in SHARDINGS or not (layout.shard_grid or layout.shard_shape):
        return read
    rows, columns = (1, 1, *layout.shard_grid)[-2:]
    step_h, step_w = (1, 1, *layout.block)[-2:]
    height, width = read.physical_shape
    lines = {"height_sharded": (rows * columns, 1), "width_sharded": (1, rows * columns)}
    down, across = lines.get(layout.sharding, (rows, columns))
    even = ceil_div(height, down * step_h), ceil_div(width, across * step_w)
    units = layout.shard_shape if len(layout.shard_shape) == 2 else even
    shape = units[0] * step_h, units[1] * step_w
    if not layout.shard_grid:
        rows, columns = ceil_div(height, shape[0] or 1), ceil_div(width, shape[1] or 1)
    spec = ShardSpec((columns, rows), rows * columns, shape, None)
    return read._replace(memory_layout=layout.sharding, shard_spec=spec)


def _read_matmul(attrs: Attrs, grid: Pair) -> Iterator[tuple[str, Any]]:
    for name, key in (("transpose_a", "transpose_x"), ("transpose_b", "transpose_y")):
        if attrs.get(key):
            yield name, True
    # The runtime of tt-mlir leaves out an activation that the program config has too.
    if "op_type" not in attrs and (activation := name_activation(attrs.get("activation"))):
        yield "activation", activation
    sizes = _take(attrs, "in0_block_w per_core_M per_core_N")
    if attrs.get("program") in MATMUL_CLASSES and len(sizes) == 3:
        given = "out_subblock_h out_subblock_w out_block_h out_block_w fuse_batch transpose_mcast"
        fields: dict[str, Any] = {**sizes, **_take(attrs, given)}
        fields |= {key: True for key in ("gather_in0", "untilize_out") if attrs.get(key)}
        fields["fused_activation"] = name_activation(attrs.get("op_type"))
        yield "program_config", make_matmul_config(str(attrs["program"]), grid, fields)


def _read_conv(attrs: Attrs) -> Iterator[tuple[str, Any]]:
    fields: dict[str, Any] = {
        "weights_dtype": DTYPES.get(str(attrs.get("weights_dtype"))),
        "activation": name_activation(attrs.get("op_type")),
        **_take(attrs, _CONV_FIELDS),
        "output_layout": LAYOUTS.get(str(attrs.get("output_layout"))),
    }
    if (sharding := attrs.get("shard_layout")) in SHARDINGS:
        fields["shard_layout"] = f"ttnn.TensorMemoryLayout.{str(sharding).upper()}"
    if grid := _read_pair(attrs, "core_grid"):
        fields["core_grid"] = Cores(grid, _take(attrs, "num_cores").get("num_cores", prod(grid)))
    yield "conv_config", Config("Conv2dConfig", {k: v for k, v in fields.items() if v is not None})
    if kind := _SLICE_TYPES.get(str(attrs.get("slice_type"))):
        count = _take(attrs, "num_slices").get("num_slices", 0)
        yield (
            "slice_config",
            Config("Conv2dSliceConfig", {"slice_type": f"ttnn.Conv2d{kind}", "num_slices": count}),
        )
    elif attrs.get("slice_type") == "l1_full":
        yield "slice_config", "ttnn.Conv2dL1FullSliceConfig"
