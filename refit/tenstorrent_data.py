"""The public timings of Tenstorrent's chips, as rows of a trace."""

import csv
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from math import prod

from placesim import frontends
from placesim.frontends.mlir.dialect import Node
from placesim.frontends.traces import Row, Trace
from placesim.integers import round_up
from placesim.ir import Attribute, ConvDims, Dims, Layout, MatmulDims, Op, Tensor
from placesim.targets.tenstorrent.rules import count_fidelity_passes
from refit import DATA

FOLDER = DATA / "tenstorrent"
MODELS = {
    "OFT": (
        "bh20_oft",
        "bh20_oft_integral_image_trace",
        "ops_perf_results_2025_09_18_11_39_20",
    ),
    "CLIP": ("bh_64_clip_encoder_1",),
    "DeepSeek": ("bh_8xp150_deepseek_v3_d_p",),
    "Pairformer": ("pairformer_n320", "pairformer_n512", "pairformer_n512_rowblocked"),
    "SegFormer": ("segformer_encoder_2025_02_16",),
    "MNIST": ("forge_fe_device_perf",),
}
OLD_MODELS = {
    "SegFormer": ("segformer_encoder_2024_10_04",),
    "BERT": ("distilbert_2024_09_13",),
}
"""Traces that are never fitted, as most of their time is in the slow tilize of 2024."""
GEMM = "micro/gemm_flops.csv"
DRAM_SHARDED = tuple(
    f"sweeps/dram_sharded_{name}.csv"
    for name in ("ds_config_sweep", "core_count_sweep", "dtype_w_cores_matrix", "fidelity_sweep")
)
_SWEEPS = (
    *("add_interleaved_train.csv.gz", "add_mixed_moving_rectangle.csv.gz"),
    *("add_sharded_train.csv.gz", "reduce_interleaved.csv.gz", "reduce_sharded.csv.gz"),
    *("relu_interleaved_train.zip", "relu_sharded_train.zip"),
)
# A sweep has thousands of rows of one kernel, and must not outvote the models.
_ROWS_OF_A_SWEEP = 40
_DTYPES = {"bfloat16": "bf16", "bfloat8_b": "bfp8_b", "bfloat4_b": "bfp4_b"}
_Blocks = dict[tuple[int, ...], tuple[int, int]]
# The report's tuned configs, by a core's M, K and N: into how many blocks they cut its part of K,
# and each side of its output (tt-metal's tests/ttnn/unit_tests/benchmarks/test_benchmark.py).
_HALVED: _Blocks = dict.fromkeys([(384, 384, 384), (384, 384, 512)], (2, 1))
_LARGE: _Blocks = {(512,) * 3: (1, 2), (1024,) * 3: (2, 4), (2048,) * 3: (4, 8)}
_GEMM_BLOCKS: dict[str, _Blocks] = {
    "bf16": {
        **_HALVED,
        **_LARGE,
        (256, 384, 384): (2, 1),
        (384,) * 3: (4, 1),
        (384, 512, 512): (2, 1),
    },
    "bfp8_b": {**_HALVED, **_LARGE},
    "bfp4_b": {
        (384, 512, 512): (2, 1),
        (512,) * 3: (2, 1),
        (1024,) * 3: (2, 2),
        (2048,) * 3: (4, 4),
    },
}
_BOARDS = {"n150": ("wormhole", 1.0), "p150": ("blackhole", 1.35)}

Cells = Mapping[str, str]


def trace(name: str) -> tuple[Row, ...]:
    """Return the rows of a model's trace."""
    return read_trace(f"traces/{name}.csv.gz").rows


@cache
def benchmarks() -> dict[str, list[Row]]:
    """Return the rows of each sweep and microbenchmark, by its file."""
    found = {f"sweeps/{name}": _thin_out(read_trace(f"sweeps/{name}").rows) for name in _SWEEPS}
    found["micro/conv2d_ci_targets.csv"] = list(_read_convs())
    found[GEMM] = list(map(gemm, table(GEMM)))
    for path in DRAM_SHARDED:
        found[path] = [row for cells in table(path) for row in decode_matmuls(cells)]
    return found


def table(path: str) -> list[dict[str, str]]:
    """Return the records of a CSV file."""
    return list(csv.DictReader((FOLDER / path).read_text().splitlines()))


def gemm(cells: Cells) -> Row:
    """Return a row of the GEMM report, whose device time follows from its utilisation."""
    m, k, n = (int(cells[key]) for key in "mkn")
    (chip, clock_ghz), (x, y) = _BOARDS[cells["board"]], map(int, re.findall(r"\d+", cells["grid"]))
    dtype, fidelity = _DTYPES[cells["dtype"][9:].lower()], cells["math_fidelity"][13:]
    ideal_ms = (
        m * k * n / 32**3 * 16 * count_fidelity_passes(fidelity) / (x * y) / (clock_ghz * 1e6)
    )
    place = ("l1", "block_sharded", (y, x)) if cells["in0_sharded"] == "True" else ("dram",)
    attrs: dict[str, Attribute] = {"math_fidelity": fidelity, "core_count": x * y}
    attrs |= {"fp32_dest_acc_en": False, "packer_l1_acc": True}
    if cells["config"] == "tuned":
        depths, sides = _GEMM_BLOCKS[dtype].get((m // y, k // x, n // x), (1, 1))
        attrs |= {"program": "mcast_2d", "core_grid": (x, y), "in0_block_w": k // x // 32 // depths}
        attrs |= {"out_block_h": m // y // 32 // sides, "out_block_w": n // x // 32 // sides}
    operands = (
        _make_tensor((m, k), dtype, *place),
        _make_tensor((k, n), dtype),
        _make_tensor((m, n), dtype, *place),
    )
    op = _make_kernel("matmul", operands, attrs, MatmulDims(batch=1, m=m, k=k, n=n))
    time_ms = ideal_ms / float(cells["device_util_pct"]) * 100
    return Row(0, f"{m}x{k}x{n}", time_ms, op, chip=chip)


def decode_matmuls(cells: Cells) -> Iterator[Row]:
    """Yield a sweep's matmuls of 32 rows. What it does not state is as in its sister sweeps."""
    k, n = int(cells.get("K", 23040)), int(cells.get("N", 3072))
    cores = int(cells.get("in0_cores") or cells.get("cores") or 8)
    dtype, is_sharded = cells.get("dtype", "bfp8") + "_b", cells.get("kernel", "ds").lower() == "ds"
    columns = {"us": "LoFi" if "pcc" in cells else "HiFi2", "lofi_us": "LoFi", "hifi2_us": "HiFi2"}
    for column, fidelity in columns.items():
        if cells.get(column):
            place = ("l1", "width_sharded", (1, cores))
            attrs: dict[str, Attribute] = {
                "math_fidelity": fidelity,
                "program": "dram_sharded" if is_sharded else "mcast_in0",
                "in0_block_w": int(cells["in0_block_w"]),
            }
            a = (
                _make_tensor((32, k), "bf16", *place)
                if is_sharded
                else _make_tensor((32, k), "bf16", "l1")
            )
            operands = a, _make_tensor((k, n), dtype), _make_tensor((32, n), "bf16", *place)
            op = _make_kernel("matmul", operands, attrs, MatmulDims(batch=1, m=32, k=k, n=n))
            yield Row(0, f"32x{k}x{n}", float(cells[column]) / 1e3, op, chip="blackhole")


def reported_matmuls(issue: str) -> Iterator[Row]:
    """Yield the bf16 matmuls of a report in tt-metal's tracker, which are never fitted."""
    for cells in table("memory/reported_matmul_timings.csv"):
        if cells["url"].endswith(issue):
            m, k, n = (int(cells[key]) for key in "mkn")
            words = dict(each.split("=") for each in cells["choice"].lower().split()[:3])
            attrs: dict[str, Attribute] = {"math_fidelity": "HiFi2"}
            attrs |= {} if words["core_grid"] == "none" else {"program": "mcast_2d"}
            a, out = (
                _make_tensor((m, k), "bf16", words["in0"]),
                _make_tensor((m, n), "bf16", words["out"]),
            )
            dims = MatmulDims(batch=1, m=m, k=k, n=n)
            op = _make_kernel("matmul", (a, _make_tensor((k, n), "bf16"), out), attrs, dims)
            yield Row(0, cells["choice"], float(cells["time_us"]) / 1e3, op, chip="blackhole")


@cache
def read_trace(path: str) -> Trace:
    """Read a file in Tracy's columns."""
    found = frontends.read_timed(FOLDER / path, {}, None)
    assert isinstance(found, Trace)
    return found


def _read_convs() -> Iterator[Row]:
    """Yield the targets of tt-metal's tests, each the time of a conv kernel on the whole grid."""
    for cells in table("micro/conv2d_ci_targets.csv"):
        n = {key: int(value) for key, value in cells.items() if value.isdecimal()}
        size, kernel = (n["input_height"], n["input_width"]), (n["kernel_h"], n["kernel_w"])
        out = tuple(
            (side + 2 * n[f"pad_{way}"] - taps) // n[f"stride_{way}"] + 1
            for side, taps, way in zip(size, kernel, "hw", strict=True)
        )
        given, made = n["input_channels"], n["output_channels"]
        dims = ConvDims(
            batch=1, in_channels=given, out_channels=made, in_size=size, out_size=out, kernel=kernel
        )
        place = "l1", cells["shard_layout"].lower()
        operands = (
            _make_tensor((prod(size), round_up(given, 32)), "bf16", *place),
            _make_tensor((prod(kernel) * given, made), _DTYPES[cells["weights_dtype"]]),
            _make_tensor((1, made), _DTYPES[cells["weights_dtype"]]),
            _make_tensor((prod(out), made), _DTYPES[cells["output_dtype"]], *place),
        )
        attrs: dict[str, Attribute] = {
            "math_fidelity": cells["math_fidelity"],
            "fp32_dest_acc_en": cells["fp32_accum"] == "True",
            "strides": (n["stride_h"], n["stride_w"]),
        }
        attrs |= {key: cell == "True" for key, cell in cells.items() if key.startswith("enable_")}
        op = _make_kernel("conv", operands, attrs, dims)
        for chip, column in (("wormhole", "wormhole_us"), ("blackhole", "blackhole_p150_us")):
            yield Row(0, cells["test_name"], n[column] / 1e3, op, chip=chip)


def _make_tensor(
    shape: tuple[int, ...],
    dtype: str,
    memory: str = "dram",
    sharding: str = "interleaved",
    grid: tuple[int, ...] = (),
) -> Tensor:
    layout = Layout(block=(32, 32), memory=memory, sharding=sharding, shard_grid=grid)
    return Tensor("", shape, dtype, layout=layout)


def _make_kernel(
    operator: str, tensors: Sequence[Tensor], attrs: dict[str, Attribute], dims: Dims
) -> Op:
    """Build a kernel's op, whose output is the last of the tensors."""
    *inputs, output = tensors
    attrs = attrs | {"kernel_name": operator}
    return Node("", operator, inputs, [output], attrs, operator=operator, dims=dims).op()


def with_unique_names(rows: Sequence[Row]) -> Iterator[Row]:
    """Yield the rows with unique names for their ops and tensors, so that files can be mixed."""
    for at, row in enumerate(rows):
        op = row.subject
        assert isinstance(op, Op)
        tensors = [replace(each, name=f"{at}:{i}") for i, each in enumerate(op.inputs + op.outputs)]
        inputs, outputs = tuple(tensors[: len(op.inputs)]), tuple(tensors[len(op.inputs) :])
        yield replace(
            row, number=at, subject=replace(op, name=str(at), inputs=inputs, outputs=outputs)
        )


def _thin_out(rows: Sequence[Row]) -> list[Row]:
    return [rows[at * len(rows) // _ROWS_OF_A_SWEEP] for at in range(_ROWS_OF_A_SWEEP)]
