"""A row of a Tracy trace as an op: its operator, its tensors and its config."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import permutations
from math import prod

from placesim.errors import PlacesimError, unknown_name
from placesim.frontends.mlir import tenstorrent, tt_attention, tt_configs, tt_experts
from placesim.frontends.mlir.dialect import Node
from placesim.integers import ceil_div
from placesim.ir import (
    Attribute,
    Layout,
    MatmulDims,
    Op,
    Tensor,
)
from placesim.ir.operators import KIND_OF, vocabulary
from placesim.names import by_name

_OPERATOR_OF = tenstorrent.OPERATOR_OF | vocabulary(
    {
        "conv": "optimized_conv optimized_conv_new",
        "relayout": """bcast_to clone halo interleaved_to_sharded interleaved_to_sharded_partial
            move reshard sharded_to_interleaved sharded_to_interleaved_partial tilize
            tilize_with_val_padding untilize untilize_with_halo_v2 untilize_with_unpadding""",
        "elementwise": "bcast binary binary_ng eltwise_binary_broadcast unary unary_ng",
        "select": "ternary",
        "max_pool": "max_pool max_pool_new pool2d",
        "resample": "grid_sample",
        "cumsum": "accumulation int_img",
        "reduce_sum": "fast_reduce_nc",
        "reduce_argmax": "arg_max",
        "gather": "embeddings",
        "slice_by_index": "padded_slice",
        "copy": "copy fill_pad slice_write",
        "reshape": "reshape_view",
        "upsample_nearest_neighbor": "up_sample",
        "inverse": "recip",
        "topk": "top_k",
    },
    same="mul split sub",
)
# Names drift from release to release, but keep one of these parts.
_PARTS = {
    "concat_heads": "merge_heads",
    "heads": "split_heads",
    "sparse_matmul": "grouped_matmul",
    "matmul": "matmul",
    "sdpa": "scaled_dot_product_attention",
    "scaled_dot_product": "scaled_dot_product_attention",
    "flash_mla": "scaled_dot_product_attention",
    "token_remap": "gather",
    "norm": "layer_norm",
    "softmax": "softmax",
    "rotary": "rotary_embedding",
    "cache": "cache_update",
    "all_gather": "all_gather",
    "all_reduce": "all_reduce",
    "all_to_all": "all_to_all",
    "reduce_scatter": "reduce_scatter",
    "reduce": "reduce_sum",
}
_OPERANDS = by_name(
    {
        "binary binary_ng": 2,
        "copy interleaved_to_sharded move reshard sharded_to_interleaved unary unary_ng": 1,
    }
)
_DTYPES = {
    "BFLOAT16": "bf16",
    "BFLOAT8_B": "bfp8_b",
    "BFLOAT4_B": "bfp4_b",
    "FLOAT32": "fp32",
    "FP8_E4M3": "fp8_e4m3",
    **{name.upper(): name for name in ("int8", "int32", "uint8", "uint16", "uint32")},
}
# A size is 64, 64.0, or 64[50] where 50 is padded to 64.
_SIZE = re.compile(r"(?:\d{1,12}\[)?(\d{1,12})(?:\]|[.,]0*)?")
_SETTING = re.compile(
    r"\b(in0_block_w|K_block_size|out_block_[hw]|per_core_[MN]|fp32_dest_acc_en|act_block_._ntiles"
    r"|enable_\w{1,9}_double_buffer|num_groups|groups|batch_size|output_channels|transpose_a"
    r"|is_causal|ring_size|nnz|sliding_window_size|[qk]_chunk_size|max_cores_per_head_batch|num_links"
    r"|enable_split_reader|enable_activation_reuse|full_inner_dim|packer_l1_acc|num_cores_c_in"
    r"|transpose_mcast|fuse_batch|out_subblock_[hw]|[MN]_block_size|math_approx_mode|transpose_b"
    r"|inplace"
    r")(?:=|': ')(\d{1,9}|true|false)\b"
)
_RENAMED = {"k_block_size": "in0_block_w", "output_channels": "out_channels"}
_PAIR = re.compile(r"\b(input|window|stride|dilation|pad)_hw=\((\d{1,9})[;,] ?(\d{1,9})\)")
_PAIRS = {"window": "kernel_size", "pad": "padding"}
_PADDING = re.compile(r"\bpadding=\(\((\d{1,9}). (\d{1,9})\). \((\d{1,9}). (\d{1,9})\)")
# A core is written (x=12;y=9), or in newer files 12-9.
CORE = r"(?:\(x=)?(\d{1,3})(?:[;,] ?y=|-)(\d{1,3})\b"
_GRID = re.compile(rf"(?:storage_grid_size=|user_core_coord': '){CORE}")
_TOPOLOGY = re.compile(r"Topology::(\w{1,20})")
_PERMUTATION = re.compile(r"'dims': '[^'\d]{0,16}((?:\d[;,] ?){1,7}\d)[]}]")
_PERMUTATIONS = frozenset(permutations(range(4)))
_SWAPS = {"WH": (0, 1, 3, 2), "HC": (0, 2, 1, 3), "CN": (1, 0, 2, 3)}
_SHARD = re.compile(r"[;,] ?shape=[{\[](\d{1,9})[;,] ?(\d{1,9})[}\]]")
_FUNCTION = re.compile(r"(?:Unary|Binary)OpType::(\w+)")
_MOST_TENSORS = 64


def build_op(number: int, cells: Mapping[str, str]) -> Op:
    """Build the op of a row, with its layouts and the settings that its time depends on.

    The column ATTRIBUTES is C++ text, which is read only by patterns.
    """
    if "OP CODE" not in cells or "CUT OFF" in cells:
        raise PlacesimError("it is cut off, or has no OP CODE")
    code, text = cells["OP CODE"].rpartition("::")[2], cells.get("ATTRIBUTES", "")
    name, kernel = f"{code}@{number}", _shorten_kernel_name(code)
    inputs, outputs = (list(_parse_tensors(cells, side, name)) for side in ("INPUT", "OUTPUT"))
    if not (inputs or outputs):
        raise PlacesimError("it has no shapes")
    # A destination that the caller allocated is listed as one more input.
    if outputs and len(inputs) - 1 == _OPERANDS.get(kernel):
        is_destination = replace(inputs[-1], name=name) == outputs[0]
        inputs = inputs[:-1] if is_destination else inputs
    attrs: dict[str, Attribute] = {"kernel_name": kernel, **dict(_parse_settings(cells, text))}
    node = Node(name, code, inputs, outputs, attrs, operator=_resolve_operator(kernel, text))
    if outputs and (shard := _SHARD.search(text)):
        _set_shard_grid(node, int(shard[1]), int(shard[2]))
    kind = KIND_OF.get(node.operator or "")
    if rule := {
        "conv": _set_conv_dims,
        "matmul": _set_matmul_dims,
        "attention": _set_attention_dims,
        "transpose": _unpad_permute,
    }.get(kind or ""):
        rule(node)
    return node.op()


def parse_count(cells: Mapping[str, str], column: str) -> int:
    """Return the whole number in a column, or 0 if it has none."""
    return int(found[1]) if (found := _SIZE.fullmatch(cells.get(column, ""))) else 0


def _shorten_kernel_name(code: str) -> str:
    """Return a kernel's short name: 'nlp_concat_heads' for 'NLPConcatHeadsDeviceOperation'."""
    bare = re.sub(r"(?:Device)?Op(?:eration)?$", "", code)
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", bare).lower()


def _resolve_operator(kernel: str, text: str) -> str | None:
    operator = _OPERATOR_OF.get(kernel)
    if operator == "elementwise":  # Of a chain of functions, the costliest names it.
        named = [_OPERATOR_OF.get(each.lower(), operator) for each in _FUNCTION.findall(text)]
        ranks = {"transcendental": 2, "activation": 1}
        named = [each for each in named if KIND_OF[each] in (*ranks, "elementwise")]
        return max(named, key=lambda each: ranks.get(KIND_OF[each], 0), default=operator)
    if operator == "grouped_matmul" and "sparse" not in kernel:
        return None  # Fused experts have packed weights of six axes, and Tracy records four.
    if "norm" in kernel and "RMSNORM" in text:
        return "rms_norm"
    if operator == "max_pool" and "AVG_POOL" in text:
        return "avg_pool"
    return operator or next((each for part, each in _PARTS.items() if part in kernel), None)


def _parse_settings(cells: Mapping[str, str], text: str) -> Iterator[tuple[str, Attribute]]:
    if cores := parse_count(cells, "CORE COUNT"):
        yield "core_count", cores
    if "MATH FIDELITY" in cells:
        yield "math_fidelity", cells["MATH FIDELITY"]
    for key, value in _SETTING.findall(text):
        number = int(value) if value.isdecimal() else int(value == "true")
        yield _RENAMED.get(key.lower(), key.lower()), number
    for key, height, width in _PAIR.findall(text):
        if key == "input":
            yield from (("input_height", int(height)), ("input_width", int(width)))
        else:
            yield _PAIRS.get(key, key), (int(height), int(width))
    for key, pattern in (("padding", _PADDING), ("core_grid", _GRID)):
        if found := pattern.search(text):
            yield key, tuple(map(int, found.groups()))
    yield from _parse_names(text)


def _parse_names(text: str) -> Iterator[tuple[str, Attribute]]:
    """Yield the functions, the topology, the order of axes and the program that ATTRIBUTES name."""
    if functions := re.findall(r"UnaryOpType::(\w+)", text):
        yield "functions", tuple(map(str.lower, functions))
    if topology := _TOPOLOGY.search(text):
        yield "topology", topology[1]
    if order := _PERMUTATION.search(text):
        yield "perm", tuple(int(each) for each in order[1] if each.isdecimal())
    yield from (("perm", to) for swap, to in _SWAPS.items() if f"TransposeOpDim::{swap}" in text)
    yield from tt_configs.parse_matmul_program(text).items()


def _parse_tensors(cells: Mapping[str, str], side: str, name: str) -> Iterator[Tensor]:
    for at in range(_MOST_TENSORS):
        key = f"{side} {at}"
        given = [cells.get(f"{key} {a} PAD LOGICAL") or cells.get(f"{key} {a}") for a in "WZYX"]
        if not any(given):
            return
        sizes = [_SIZE.fullmatch(each or "") for each in given]
        dtype = cells.get(f"{key} DATATYPE", "").upper()
        if None in sizes:
            raise PlacesimError(f"{side}_{at} is not four sizes, such as 64 or 64[50]")
        if dtype not in _DTYPES:
            raise PlacesimError(f"{side}_{at}: {unknown_name('DATATYPE', dtype, _DTYPES)}")
        # Shards of any rank are blocks, whose grid follows from the cores that the kernel ran on.
        place = cells.get(f"{key} MEMORY", "").lower().replace("nd_sharded", "block_sharded")
        memory, sharding = (
            re.search(each, place) for each in ("dram|l1", "(?:height|width|block)_sharded")
        )
        layout = Layout(
            block=() if cells.get(f"{key} LAYOUT", "").upper() == "ROW_MAJOR" else (32, 32),
            memory=memory[0] if memory else "system_memory",
            sharding=sharding[0] if sharding else "interleaved",
        )
        label = name if key == "OUTPUT 0" else f"{name}:{side.lower()}{at}"
        shape = tuple(int(size[1]) for size in sizes if size)
        yield Tensor(label, shape, _DTYPES[dtype], layout=layout)


def _set_shard_grid(node: Node, height: int, width: int) -> None:
    """Set the output's shard grid from its shard shape, and that of any input which looks alike."""
    out = node.outputs[0]
    if not (out.layout and out.layout.sharding != "interleaved" and height and width):
        return
    *outer, columns = out.layout.padded_shape(out.shape)
    grid = (max(ceil_div(prod(outer), height), 1), max(ceil_div(columns, width), 1))
    layout = replace(out.layout, shard_grid=grid)
    if node.attrs["kernel_name"] == "halo":  # It prints its input's.
        return
    node.outputs[0] = replace(out, layout=layout)
    for at, each in enumerate(node.inputs):
        if (each.shape, each.layout) == (out.shape, out.layout) and node.operator != "relayout":
            node.inputs[at] = replace(each, layout=layout)


def _unpad_permute(node: Node) -> None:
    """Take the padding off a permute's shapes, which an older file gives in whole tiles."""
    perm = node.attrs.get("perm")
    if node.inputs and node.outputs and isinstance(perm, tuple) and perm in _PERMUTATIONS:
        given, made = node.inputs[0], node.outputs[0]
        sizes = {
            int(at): min(given.shape[int(at)], n) for at, n in zip(perm, made.shape, strict=True)
        }
        node.inputs[0] = replace(given, shape=tuple(sizes[at] for at in sorted(sizes)))
        node.outputs[0] = replace(made, shape=tuple(sizes.values()))


def _set_conv_dims(node: Node) -> None:
    """Set a conv's dimensions from its sliding window, since its input is the halo's output."""
    if "input_height" not in node.attrs:
        raise PlacesimError("its ATTRIBUTES have no sliding_window_config")
    node.dims = tenstorrent.infer_flattened_conv_dims(node, transposed=False, is_padded=True)


def _set_matmul_dims(node: Node) -> None:
    if node.operator == "grouped_matmul":
        tt_experts.describe_sparse_matmul(node)
        return
    left, _, out = node.shapes(2)
    k = left[-2] if node.attrs.get("transpose_a") else left[-1]
    node.dims = MatmulDims(batch=prod(out[:-2]), m=out[-2], k=k, n=out[-1])


def _set_attention_dims(node: Node) -> None:
    tt_attention.describe_attention(node, str(node.attrs["kernel_name"]))
