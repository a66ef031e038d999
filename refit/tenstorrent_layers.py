"""The kernels of LLM layers that were timed op by op, as rows of a trace."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

from placesim.frontends.traces import Row, tracy_ops
from placesim.ir import Op, Recording, Tensor
from refit.tenstorrent_data import FOLDER, Cells, read_trace, table

OPS = "layers/layer_ops.csv"
_SHAPES = Path(__file__).with_name("layer_shapes.txt")
# Falcon3 has Llama's architecture, CLM has Qwen3's, and Kokoro's and Laya's encoders are BERTs.
_FAMILIES = {
    "llama|falcon": "Llama",
    "qwen|clm": "Qwen",
    "bert|laya": "BERT",
    "mistral": "Mistral",
    "deepseek": "DeepSeek",
    "segformer": "SegFormer",
    "resnet": "ResNet",
    "gemma|phi|north|gpt-oss": "Other LLMs",
}
_SHARDS = re.compile(r"(height|width|block)(?:(\d+)x)?(\d+)")


def name_family(model: str) -> str:
    """Return the family of a run, a graph or a published model."""
    return next(family for names, family in _FAMILIES.items() if re.search(names, model.lower()))


def record_run(run: str) -> Recording:
    """Return a run's chip and grid. The compiled runs state none, and fill 12x10 or 8x9 cores."""
    stated = {cells["run"]: cells["chip"] for cells in table("layers/layer_runs.csv")}
    chip, grid, *_ = stated.get(run, "blackhole 12x10" if "_bh_" in run else "wormhole 8x9").split()
    x, y = map(int, grid.split("x"))
    return Recording(family="tenstorrent", chip=chip, setup={"grid_x": x, "grid_y": y})


@cache
def matmuls() -> dict[str, list[Row]]:
    """Return each run's matmuls, with the block size that the table of its ops has for them."""
    blocks = {(c["run"], c["id"]): c["in0_block_w"] for c in table(OPS) if c["in0_block_w"]}
    found: dict[str, list[Row]] = {}
    for path in sorted((FOLDER / "layers" / "matmuls").glob("*.csv")):
        file = f"layers/matmuls/{path.name}"
        for row, cells in zip(read_trace(file).rows, table(file), strict=True):
            op, block = row.subject, blocks.get((path.stem, cells["GLOBAL CALL COUNT"]))
            assert isinstance(op, Op)
            if block:
                op = replace(op, attrs={**op.attrs, "in0_block_w": int(block)})
            found.setdefault(path.stem, []).append(replace(row, subject=op))
    return found


@cache
def other_ops() -> dict[str, list[Row]]:
    """Return each run's other kernels, as far as layer_shapes.txt has their shapes."""
    records = {(cells["run"], cells["id"]): cells for cells in table(OPS)}
    found: dict[str, list[Row]] = {}
    for line in _SHAPES.read_text().splitlines():
        if (line := line.partition("#")[0].strip()).startswith("["):
            found[run := line.strip("[]")] = []
        elif line:
            ids, tensors, *attributes = line.split(" | ")
            found[run] += [_build_row(records[run, at], tensors, *attributes) for at in ids.split()]
    return found


def _build_row(record: Cells, tensors: str, attributes: str = "") -> Row:
    """Build a row from the cells that Tracy would have written for it."""
    inputs, outputs = (side.split() for side in tensors.split(" > "))
    first = inputs[0] + (":l1" if record["in0_memory"] == "L1_INTERLEAVED" else "")
    assert ("SHARDED" in record["in0_memory"]) == bool(_SHARDS.search(first)), record
    inputs, outputs = (
        [first if each == "=" else each for each in side] for side in (["=", *inputs[1:]], outputs)
    )
    cells = {"OP CODE": record["op"], "CORE COUNT": record["cores"], "ATTRIBUTES": attributes}
    for at, text in enumerate(inputs):
        dtype = record["in1_dtype"] if at else record["in0_dtype"]
        cells.update(_list_cells(f"INPUT {at}", text, dtype))
    for at, text in enumerate(outputs):
        cells.update(_list_cells(f"OUTPUT {at}", text, record["out_dtype"]))
    op = tracy_ops.build_op(int(record["id"]), cells)
    op = replace(
        op,
        inputs=tuple(map(_set_shard_grid, op.inputs, inputs)),
        outputs=tuple(map(_set_shard_grid, op.outputs, outputs)),
    )
    chip = record["chip"].split()[0]
    return Row(int(record["id"]), op.name, float(record["device_us"]) / 1e3, op, chip=chip)


def _list_cells(key: str, text: str, dtype: str) -> Iterator[tuple[str, str]]:
    shape, *words = text.split(":")
    sizes = ["1", "1", "1", *shape.split("x")][-4:]
    yield from ((f"{key} {axis}", size) for axis, size in zip("WZYX", sizes, strict=True))
    shards = _SHARDS.search(text)
    yield (
        f"{key} MEMORY",
        f"L1_{shards[1]}_SHARDED" if shards else "L1" if "l1" in words else "DRAM",
    )
    yield f"{key} LAYOUT", "ROW_MAJOR" if "rows" in words else "TILE"
    yield f"{key} DATATYPE", dtype


def _set_shard_grid(tensor: Tensor, text: str) -> Tensor:
    if not (tensor.layout and (shards := _SHARDS.search(text))):
        return tensor
    grid = int(shards[2] or 1), int(shards[3])
    return replace(tensor, layout=replace(tensor.layout, shard_grid=grid))
