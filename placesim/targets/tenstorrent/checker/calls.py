"""One call of TT-NN as plain data, in TT-NN's own names. It is both checked and printed."""

import re
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from placesim.integers import round_up

TILE = 32
Pair = tuple[int, int]

DTYPES = {
    "fp32": "ttnn.float32",
    "bf16": "ttnn.bfloat16",
    "bfp8_b": "ttnn.bfloat8_b",
    "bfp4_b": "ttnn.bfloat4_b",
    **{name: f"ttnn.{name}" for name in ("int32", "uint8", "uint16", "uint32")},
    # As tt-mlir spells them in a config.
    **{"f32": "ttnn.float32", "bfp_bf8": "ttnn.bfloat8_b", "bfp_bf4": "ttnn.bfloat4_b"},
}
LAYOUTS = {"tile": "ttnn.TILE_LAYOUT", "row_major": "ttnn.ROW_MAJOR_LAYOUT"}
MATMUL_CLASSES = {
    "reuse": "MatmulMultiCoreReuseProgramConfig",
    "mcast_2d": "MatmulMultiCoreReuseMultiCastProgramConfig",
    "mcast_in0": "MatmulMultiCoreReuseMultiCast1DProgramConfig",
    "mcast_in1": "MatmulMultiCoreReuseMultiCast1DProgramConfig",
    "dram_sharded": "MatmulMultiCoreReuseMultiCastDRAMShardedProgramConfig",
}
# The parameters are those of string_to_unary_with_param in unary_op_utils.cpp.
_ACTIVATIONS = {
    "gelu": "GELU, 0.0",
    "gelu_approx": "GELU, 1.0",
    "sigmoid": "SIGMOID, 4.0, 0.0",
    "sigmoid_hard": "HARDSIGMOID",
    "clip": "RELU6",
}
_NORM_OPERANDS = {"gamma": "weight", "beta": "bias", "residual": "residual_input_tensor"}


class Cores(NamedTuple):
    """A set of cores, which fills the rows of a rectangle in turn."""

    grid: Pair
    """The rectangle, x by y."""
    num_cores: int


class ShardSpec(NamedTuple):
    """How a tensor is dealt out to cores, or to DRAM's banks."""

    grid: Pair
    """The least rectangle that holds the cores, x by y."""
    num_cores: int
    shape: Pair
    """The height and the width of a shard, in elements."""
    orientation: str | None = "row_major"
    """None where a file gives only the number of shards, and not which cores have them."""


class DeviceTensor(NamedTuple):
    """An operand or a result, with its memory config."""

    shape: tuple[int, ...]
    dtype: str
    layout: str = "tile"
    buffer_type: str = "dram"
    memory_layout: str = "interleaved"
    shard_spec: ShardSpec | None = None

    @property
    def padded_shape(self) -> tuple[int, ...]:
        """The shape with at least two axes, which are whole tiles unless it is row-major."""
        *outer, height, width = (1,) * (2 - len(self.shape)) + self.shape
        step = TILE if self.layout == "tile" else 1
        return *outer, round_up(height, step), round_up(width, step)

    @property
    def physical_shape(self) -> Pair:
        """The height and the width of the one matrix that it is stored as."""
        *outer, width = self.padded_shape
        return prod(outer), width


class Config(NamedTuple):
    """An object of one of ttnn's classes, such as a program config."""

    name: str
    fields: Mapping[str, Any]


class Image(NamedTuple):
    """The image that a conv or a pool gives."""

    height: int
    width: int
    is_dense: bool = True
    """The window has a stride and a dilation of 1."""


class Call(NamedTuple):
    """A function of ttnn, with all that decides whether and how it runs."""

    function: str
    device_grid: Pair
    """The cores that the chip runs kernels on, x by y."""
    operands: Mapping[str, DeviceTensor]
    """The tensors by the names of their parameters."""
    output: DeviceTensor
    arguments: Mapping[str, Any]
    """The other keyword arguments. A member of an enum is its name in ttnn, as text."""
    image: Image | None = None
    core_ranges: Pair | None = None
    """The least grid that holds all the cores which a file's layouts name."""
    converted: tuple[str, ...] = ()
    """The operands that have to be converted first."""
    notes: tuple[str, ...] = ()
    """What else has to be done for the call, in words."""

    @property
    def takes_memory_config(self) -> bool:
        """Whether the output's memory config is an argument, and does not follow from others."""
        slicing = self.config("slice_config").name or self.config("dram_slice_config").name
        return not (slicing or self.function.endswith(("in_place", "update_cache")))

    def config(self, argument: str) -> Config:
        """Return an argument that is an object, or one without a name if it is not given."""
        found = self.arguments.get(argument)
        return found if isinstance(found, Config) else Config("", {})


def name_operands(function: str, roles: Sequence[str]) -> list[str]:
    """Return the parameters of a function that take inputs of these roles."""
    known = ["input_tensor"]
    if "matmul" in function:
        known = ["input_tensor_a", "input_tensor_b", "bias"][: 2 if "sparse" in function else 3]
    elif "conv" in function:
        known = ["input_tensor", "weight_tensor", "bias_tensor"]
    elif function == "scale_mask_softmax_in_place":
        known = ["input_tensor", "mask"]
    elif "attention" in function:
        known = ["input_tensor_q", "input_tensor_k", "input_tensor_v"]
    names = known[: len(roles)]
    for role in roles[len(known) :]:
        name = _NORM_OPERANDS.get(role, role if role == "attn_mask" else "")
        names.append(name if name and name not in names else f"input {len(names)}")
    return names


def name_activation(operator: object) -> str | None:
    """Return the `UnaryWithParam` of an activation's name, or None if that is no name."""
    if not isinstance(operator, str) or not re.fullmatch(r"[a-z][a-z0-9_]{0,40}", operator):
        return None
    return f"ttnn.UnaryWithParam(ttnn.UnaryOpType.{_ACTIVATIONS.get(operator, operator.upper())})"


def make_compute_config(fidelity: str, **flags: int) -> Config:
    """Return a compute kernel config. Blackhole's is another name for the same class."""
    fields = {"math_fidelity": f"ttnn.MathFidelity.{fidelity}"}
    return Config("WormholeComputeKernelConfig", fields | {k: bool(v) for k, v in flags.items()})


def make_matmul_config(program: str, grid: Pair, given: Mapping[str, Any]) -> Config:
    """Return a matmul's program config with the fields that its class has, and their defaults."""
    fields = {key: given[key] for key in ("in0_block_w", "per_core_M", "per_core_N")}
    if program != "dram_sharded":
        fields |= {"compute_with_storage_grid_size": grid, "out_subblock_h": 1, "out_subblock_w": 1}
    if program.startswith("mcast"):
        fields |= {"out_block_h": given["per_core_M"], "out_block_w": given["per_core_N"]}
        fields["fuse_batch"] = True
        if program == "mcast_2d":
            fields["transpose_mcast"] = False
        else:
            fields["mcast_in0"] = program == "mcast_in0"
            fields |= {key: True for key in ("gather_in0", "untilize_out") if given.get(key)}
    if program != "reuse":
        fields["fused_activation"] = None
    return Config(
        MATMUL_CLASSES[program], {key: given.get(key, each) for key, each in fields.items()}
    )
