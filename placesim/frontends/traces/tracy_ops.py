"""One row of Tracy's CSV as an op. Its ATTRIBUTES are C++ text, read only by patterns."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import prod

from placesim.errors import PlacesimError, unknown_name
from placesim.frontends.mlir import tenstorrent
from placesim.frontends.mlir.dialect import Node
from placesim.integers import ceil_div
from placesim.ir import AttentionDims, Attribute, Layout, MatmulDims, Op, Tensor
from placesim.ir.operators import KIND_OF, vocabulary

_OPERATOR_OF = tenstorrent.OPERATOR_OF | vocabulary(
    {
        "conv": "optimized_conv optimized_conv_new",
        "relayout": """bcast_to clone halo interleaved_to_sharded interleaved_to_sharded_partial
            move reshard sharded_to_interleaved sharded_to_interleaved_partial tilize
            tilize_with_val_padding untilize untilize_with_halo_v2 untilize_with_unpadding""",
        "elementwise": "bcast binary binary_ng eltwise_binary_broadcast unary",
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
    "heads": "transpose",
    "matmul": "matmul",
    "sdpa": "scaled_dot_product_attention",
    "scaled_dot_product": "scaled_dot_product_attention",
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
    r"|is_causal|ring_size)(?:=|': ')(\d{1,9}|true|false)\b"
)
_RENAMED = {"k_block_size": "in0_block_w", "output_channels": "out_channels"}
_PAIR = re.compile(r"\b(input|window|stride|dilation|pad)_hw=\((\d{1,9})[;,] ?(\d{1,9})\)")
_PAIRS = {"window": "kernel_size", "pad": "padding"}
_PADDING = re.compile(r"\bpadding=\(\((\d{1,9}). (\d{1,9})\). \((\d{1,9}). (\d{1,9})\)")
_GRID = re.compile(r"(?:storage_grid_size=|user_core_coord': ')\(x=(\d{1,3})[;,] ?y=(\d{1,3})\)")
_SHARD = re.compile(r"[;,] ?shape=[{\[](\d{1,9})[;,] ?(\d{1,9})[}\]]")
_FUNCTION = re.compile(r"(?:Unary|Binary)OpType::(\w+)")
_MOST_TENSORS = 64


def _op_of(number: int, cells: Mapping[str, str]) -> Op:
    """Build the op of a row, with its layouts and the settings that its time depends on.

    The column ATTRIBUTES is C++ text, which is read only by patterns.
    """
    if "OP CODE" not in cells or "CUT OFF" in cells:
        raise PlacesimError("it is cut off, or has no OP CODE")
    code, text = cells["OP CODE"].rpartition("::")[2], cells.get("ATTRIBUTES", "")
    name, kernel = f"{code}@{number}", _kernel_name(code)
    inputs, outputs = (list(_tensors(cells, side, name)) for side in ("INPUT", "OUTPUT"))
    if not (inputs or outputs):
        raise PlacesimError("it has no shapes")
    attrs: dict[str, Attribute] = {"kernel_name": kernel, **dict(_settings(cells, text))}
    node = Node(name, code, inputs, outputs, attrs, operator=_operator(kernel, text))
    if outputs and (shard := _SHARD.search(text)):
        _shard(node, int(shard[1]), int(shard[2]))
    kind = KIND_OF.get(node.operator or "")
    if rule := {"conv": _conv, "matmul": _matmul, "attention": _attention}.get(kind or ""):
        rule(node)
    return node.op()


def _kernel_name(code: str) -> str:
    """Return a kernel's short name: 'nlp_concat_heads' for 'NLPConcatHeadsDeviceOperation'."""
    bare = re.sub(r"(?:Device)?Op(?:eration)?$", "", code)
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", bare).lower()


def _operator(kernel: str, text: str) -> str | None:
    operator = _OPERATOR_OF.get(kernel)
    if operator == "elementwise":  # Of a chain of functions, the costliest names it.
        named = [_OPERATOR_OF.get(each.lower(), operator) for each in _FUNCTION.findall(text)]
        ranks = {"transcendental": 2, "activation": 1}
        named = [each for each in named if KIND_OF[each] in (*ranks, "elementwise")]
        return max(named, key=lambda each: ranks.get(KIND_OF[each], 0), default=operator)
    if operator == "max_pool" and "AVG_POOL" in text:
        return "avg_pool"
    return operator or next((each for part, each in _PARTS.items() if part in kernel), None)


def _settings(cells: Mapping[str, str], text: str) -> Iterator[tuple[str, Attribute]]:
    if (cores := _SIZE.fullmatch(cells.get("CORE COUNT", ""))) and int(cores[1]):
        yield "core_count", int(cores[1])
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
    if functions := re.findall(r"UnaryOpType::(\w+)", text):
        yield "functions", tuple(map(str.lower, functions))
    yield from tenstorrent.matmul_program(text).items()


def _tensors(cells: Mapping[str, str], side: str, name: str) -> Iterator[Tensor]:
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
        place = cells.get(f"{key} MEMORY", "").lower()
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


def _shard(node: Node, height: int, width: int) -> None:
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


def _conv(node: Node) -> None:
    """Set a conv's dimensions from its sliding window, since its input is the halo's output."""
    if "input_height" not in node.attrs:
        raise PlacesimError("its ATTRIBUTES have no sliding_window_config")
    node.dims = tenstorrent.flattened_conv(node, transposed=False, is_padded=True)


def _matmul(node: Node) -> None:
    left, _, out = node.shapes(2)
    k = left[-2] if node.attrs.get("transpose_a") else left[-1]
    node.dims = MatmulDims(batch=prod(out[:-2]), m=out[-2], k=k, n=out[-1])


def _attention(node: Node) -> None:
    query, key, out = node.shapes(2)
    is_decode, ring = "decode" in str(node.attrs["kernel_name"]), node.attrs.get("ring_size", 1)
    keys = key[-2] * (ring if isinstance(ring, int) else 1)
    if is_decode and key[0] > query[1] > 0:  # A paged cache, shared evenly by the users.
        keys *= key[0] // query[1]
    node.dims = AttentionDims(
        batch=prod(query[: -1 if is_decode else -2]),
        queries=1 if is_decode else query[-2],
        keys=keys,
        key_size=query[-1],
        value_size=out[-1],
    )
