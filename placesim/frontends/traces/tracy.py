"""Tracy's ops_perf_results CSV: a row for each kernel that TT-NN ran on each device."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import permutations
from math import isqrt, prod
from statistics import median

from placesim.errors import PlacesimError, unknown_name
from placesim.formatting import pluralise
from placesim.frontends.cells import ProfilerTable, normalise_numbers
from placesim.frontends.mlir import tenstorrent, tt_attention, tt_configs, tt_experts
from placesim.frontends.mlir.dialect import Node
from placesim.frontends.source import Source
from placesim.frontends.traces import (
    CUT_OFF,
    Fault,
    Row,
    Trace,
    choose_device,
    describe_faults,
    filter_by_device,
    report_cut,
    report_skipped,
    values,
)
from placesim.integers import ceil_div
from placesim.ir import (
    Attribute,
    Graph,
    Layout,
    MatmulDims,
    Op,
    Recorded,
    Recording,
    Tensor,
)
from placesim.ir.operators import KIND_OF, vocabulary
from placesim.names import by_name

Cells = Mapping[str, str]

_TIME = "DEVICE KERNEL DURATION NS"
_HEADER = re.compile(r"(?im)^(?=.*\bOP.CODE\b)(?=.*\bOP.TYPE\b).*$")
_WHOLE = re.compile(
    rf"{_TIME}|CORE COUNT|DEVICE (ID|FW (\w+ CYCLE|DURATION NS))"
    r"|(IN|OUT)PUT \d+ [WZYX]( PAD LOGICAL)?"
)
_FALLBACK_TYPES = ("python_fallback", "tt_dnn_cpu")
_HOST_TYPES = ("signpost", "custom_zone", *_FALLBACK_TYPES)
# Tracy lists every call to PyTorch, also those that only describe a tensor or lay it out.
_NO_ARITHMETIC = re.compile(
    r"\(torch\) (?:__(?:get|getitem|len)__|numel|size|dim|stride|data_ptr|storage_type|detach|to"
    r"|(?:is_)?contiguous|(?:un)?squeeze|view|reshape|permute|transpose|t|cat|split)"
)
_SETTINGS = ("ATTRIBUTES", "CORE COUNT")
# Where the cores' clocks are not in step, Tracy reports hours for a kernel.
_LONGEST_MS = 60_000
# Wormhole runs at 1 GHz and Blackhole at up to 1.35. A Blackhole that is slowed down is not told.
_CLOCKS_GHZ = {"wormhole": (0.97, 1.03), "blackhole": (1.1, 1.4)}
_MOST_PASSES = 16
_LEAST_PASS = 8
_KERNELS_AT_THE_LIMIT = 3
_MOST_CORES, _WORMHOLE_COLUMNS = 4096, 8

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
_CORE = r"(?:\(x=)?(\d{1,3})(?:[;,] ?y=|-)(\d{1,3})\b"
_GRID = re.compile(rf"(?:storage_grid_size=|user_core_coord': '){_CORE}")
_LAST_WORKER = re.compile(rf"worker_grid': '{{\[(?:\(x=0[;,] ?y=0\)|0-0) - {_CORE}")
_TOPOLOGY = re.compile(r"Topology::(\w{1,20})")
_PERMUTATION = re.compile(r"'dims': '[^'\d]{0,16}((?:\d[;,] ?){1,7}\d)[]}]")
_PERMUTATIONS = frozenset(permutations(range(4)))
_SWAPS = {"WH": (0, 1, 3, 2), "HC": (0, 2, 1, 3), "CN": (1, 0, 2, 3)}
_SHARD = re.compile(r"[;,] ?shape=[{\[](\d{1,9})[;,] ?(\d{1,9})[}\]]")
_FUNCTION = re.compile(r"(?:Unary|Binary)OpType::(\w+)")
_MOST_TENSORS = 64


def read(source: Source) -> Trace:
    """Read every timed kernel as a row, and one device's kernels as the run."""
    table = _parse_table(source.text)
    records = [(n, cells, cells.get("OP TYPE", "").lower()) for n, cells in _read_records(table)]
    kernels = [(number, cells) for number, cells, kind in records if kind not in _HOST_TYPES]
    others = Counter(kind for _, _, kind in records if kind in _HOST_TYPES)
    if not kernels:
        raise PlacesimError("no row is a kernel on the device, of OP TYPE tt_dnn_device")
    timed = [cells for _, cells in kernels]
    chip = _identify_architecture(timed)
    rows, bad, untimed = list[Row](), list[Fault](), list[Fault]()
    runs: dict[str, list[Op]] = defaultdict(list)
    devices = {
        n: cells["DEVICE ID"].removesuffix(".0") for n, cells in kernels if "DEVICE ID" in cells
    }
    for number, cells in kernels:
        try:
            if cells.get("OP TYPE", "tt_dnn_device").lower() != "tt_dnn_device":
                raise PlacesimError(f"its OP TYPE '{cells['OP TYPE']}' is not one of Tracy's")
            op, time_ms = build_op(number, cells), _parse_time_ms(cells)
        except PlacesimError as error:
            if number != table.cut_row:
                bad.append((number, str(error)))
            continue
        recorded = Recorded(backend="tensix", measured_ms=time_ms)
        runs[devices.get(number, "0")].append(replace(op, recorded=recorded))
        if number == table.cut_row:
            continue
        if time_ms is None:
            untimed.append((number, "it has no DEVICE KERNEL DURATION"))
        else:
            rows.append(Row(number, op.name, time_ms, op, chip=chip))
    if not runs:
        raise PlacesimError(describe_faults(bad or [(kernels[-1][0], CUT_OFF)]))
    notes = [f"No device time, so left out: {pluralise(n, f'{k} row')}." for k, n in others.items()]
    if lacking := [key for key in _SETTINGS if not any(key in cells for _, cells in kernels)]:
        notes.append(f"There is no {' or '.join(lacking)}, so TT-NN's defaults are taken.")
    notes += table.notes
    known = {number: device for number, device in devices.items() if device in runs}
    skipped = report_skipped(filter_by_device(bad, known, source.model))
    fallbacks = (
        (number, f"{cells.get('OP CODE', 'it')} ran on the host, and has no device time")
        for number, cells, kind in records
        if kind in _FALLBACK_TYPES and not _NO_ARITHMETIC.fullmatch(cells.get("OP CODE", ""))
    )
    on_host = report_skipped(fallbacks, "Delete each such row if it is no part of the model.")
    recording = Recording(family="tenstorrent", chip=chip, setup=_find_grid(timed, chip))
    run = replace(
        _build_run(source, runs, recording, notes),
        cut_off=table.cut_row is not None,
        uncounted=(*report_cut(table.cut_row), *skipped, *on_host),
    )
    return Trace(
        source.name,
        "tracy",
        tuple(rows),
        tuple(bad),
        tuple(untimed),
        tuple(notes),
        run,
        table.cut_row,
    )


def _parse_table(text: str) -> ProfilerTable:
    header = _HEADER.search(text)
    if not header:
        raise PlacesimError("no line is a header with the columns OP CODE and OP TYPE")
    return ProfilerTable(text, header)


def _read_records(table: ProfilerTable) -> Iterator[tuple[int, Cells]]:
    outputs = (at for at, key in enumerate(table.columns) if key.startswith("OUTPUT 0"))
    needed, records = (
        max([table.columns.index(_TIME) if _TIME in table.columns else 0, *outputs]),
        [],
    )
    if table.columns.count(_TIME) > 1:
        raise PlacesimError("the header has two columns for DEVICE KERNEL DURATION")
    for number, row in table.rows:
        given = zip(table.columns, row, strict=False)
        cells = {key: cell for key, cell in given if cell not in ("", "-", "nan")}
        records.append(
            (f"row {number}", cells | ({"CUT OFF": "yes"} if len(row) <= needed else {}))
        )
    normalise_numbers(records, table.delimiter, whole=list(filter(_WHOLE.fullmatch, table.columns)))
    return ((number, cells) for (number, _), (_, cells) in zip(table.rows, records, strict=True))


def _parse_time_ms(cells: Cells) -> float | None:
    if _TIME not in cells:
        return None
    if (time_ms := values.parse_time_ms(cells[_TIME], "ns")) > _LONGEST_MS:
        raise PlacesimError(
            f"its kernel took {time_ms / 1e3:,.0f} s, so the cores' clocks were not in step"
        )
    return time_ms


def _identify_architecture(kernels: Sequence[Cells]) -> str | None:
    """Return the chip's architecture as the file names it, or in an older file from its clock."""
    if named := next((cells["DEVICE ARCH"] for cells in kernels if "DEVICE ARCH" in cells), None):
        return named.lower().removesuffix("_b0")
    clocks = []
    for cells in kernels:
        try:
            start, end = (float(cells[f"DEVICE FW {edge} CYCLE"]) for edge in ("START", "END"))
            clocks.append((end - start) / float(cells["DEVICE FW DURATION NS"]))
        except (KeyError, ValueError, ZeroDivisionError):
            continue
    clock = median(clocks) if clocks else 0.0
    return next((name for name, (low, high) in _CLOCKS_GHZ.items() if low < clock < high), None)


def _find_grid(kernels: Sequence[Cells], chip: str | None) -> dict[str, int]:
    """Return the grid of cores that the run had, or nothing if the file does not show it."""
    texts = {cells.get("ATTRIBUTES", "") for cells in kernels}
    grids = {(int(x) + 1, int(y) + 1) for text in texts for x, y in _LAST_WORKER.findall(text)}
    used = {(_parse_count(cells, "CORE COUNT"), cells.get("OP CODE")) for cells in kernels}
    most = max(count for count, _ in used)
    # Different kernels that stop at one count have run out of cores.
    is_limit = sum(count == most for count, _ in used) >= _KERNELS_AT_THE_LIMIT
    cores = max(_parse_count(cells, "AVAILABLE WORKER CORE COUNT") for cells in kernels)
    cores = cores or max([most * is_limit, *(x * y for x, y in grids if x * y >= most)])
    if not 0 < cores <= _MOST_CORES:
        return {}
    rows = max(each for each in range(1, isqrt(cores) + 1) if cores % each == 0)
    is_tall = chip == "wormhole" and cores // rows > _WORMHOLE_COLUMNS
    squarest = (rows, cores // rows) if is_tall else (cores // rows, rows)
    x, y = max((each for each in grids if prod(each) == cores), default=squarest)
    return {"grid_x": x, "grid_y": y}


def _parse_count(cells: Cells, column: str) -> int:
    return int(found[1]) if (found := _SIZE.fullmatch(cells.get(column, ""))) else 0


def _build_run(
    source: Source, runs: Mapping[str, list[Op]], recording: Recording, notes: Sequence[str]
) -> Graph:
    device, device_notes = choose_device(runs, source.model)
    notes = [
        "This trace lists kernels as they ran, with no edges between them.",
        *notes,
        *device_notes,
    ]
    warnings = []
    if (passes := _count_passes(runs[device])) > 1:
        repeats = f"The same kernels come {passes} times over, and all of them count."
        warnings.append(f"{repeats} If these are passes of one model, divide by {passes}.")
    return Graph(
        source.name,
        tuple(runs[device]),
        structure="bag",
        needs_conversion=True,
        recording=recording,
        notes=tuple(notes),
        warnings=tuple(warnings),
        format="tracy",
    )


def _count_passes(ops: Sequence[Op]) -> int:
    calls = [(op.type, [(each.shape, each.dtype, each.layout) for each in op.inputs]) for op in ops]
    counts = range(min(_MOST_PASSES, len(calls) // _LEAST_PASS), 1, -1)
    return next((n for n in counts if calls == calls[: len(calls) // n] * n), 1)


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
    if cores := _parse_count(cells, "CORE COUNT"):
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
