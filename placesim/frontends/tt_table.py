"""tt-torch's tables of TTNN ops: Markdown, a paste of its rendered page, or JSON."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from placesim.errors import PlacesimError
from placesim.formatting import pluralise
from placesim.frontends import cells as table_cells
from placesim.frontends.mlir import attributes, tenstorrent, types
from placesim.frontends.mlir.dialect import Node
from placesim.frontends.op_table import OpTable
from placesim.frontends.source import Source
from placesim.ir import Graph, Op, Recording, Tensor
from placesim.ir.operators import KIND_OF

Cells = Mapping[str, str]

_COLUMNS = (
    "name",
    "input_shapes",
    "input_layouts",
    "attributes",
    "output_shapes",
    "output_layouts",
)
_OP = re.compile(r"ttnn\.\w+")
_TENSOR = re.compile(r"tensor<\s*\[([^\]]*)\]")
_LAYOUT = re.compile(
    r"mapping_from: (\([^()]*\)), mapping_to: (\([^:]*\)), memory_config: \(((?:\d+, )+)([^()]*)\)"
)
_KEY = re.compile(r"(?<![<\w])(\w+): ")
_UNARY = frozenset({"abs", "ceil", "floor", "is_finite", "logical_not", "neg", "round", "sign"})
_LEAST_OPERANDS = {"conv": 2, "matmul": 2, "gather": 2, "scatter": 2, "elementwise": 2}


def read(source: Source) -> Graph:
    """Read an op table, with one op for each row that has a tensor."""
    table, handles = OpTable(), 0
    for place, cells in _read_json_rows(source) if source.records else _read_rows(source.text):
        if cells is None:
            table.cut_off(place)
            continue
        with table.row(place) as number:
            if cells.get("name") == "ttnn.get_device":
                handles += 1
            else:
                table.add(_build_op(cells, number))
    if handles and not table.ops:
        raise PlacesimError("its rows only fetch the device's handle, so there is nothing to cost")
    if handles:
        table.notes.append(f"No work, so not counted: {pluralise(handles, 'ttnn.get_device row')}.")
    return table.graph(source, "tt-torch-op-table", recording=Recording(family="tenstorrent"))


def _read_rows(text: str) -> Iterator[tuple[str, Cells | None]]:
    """Yield each row's place and cells. A row within which the file ends has None for its cells."""
    columns: Sequence[str] = _COLUMNS
    lines, rows, delimiter = text.split("\n"), list[list[str]](), "|"
    last_number, number_above = text.rstrip().count("\n") + 1, None
    for number, line in enumerate(lines, 1):
        found = re.search(r"[|\t]", line) or re.search("[;,]", line)
        cells = [
            " ".join(re.sub(r"<br ?/?>", " ", cell).split())
            for cell in table_cells.split(line, found[0] if found else "|")
        ]
        names = [table_cells.heading(cell) for cell in cells]
        is_row = "tensor<" in line or (len(cells) > 1 and _OP.fullmatch(cells[0]))
        # All that may be left of a row is the start of its op's name.
        is_start = "ttnn.".startswith(cells[0][:5]) if len(cells) == 1 else False
        if "input_shapes" in names:
            columns = names
        elif is_row:
            rows.append(cells)
            number_above, delimiter = number, found[0] if found else delimiter
            width = len(rows[0] if columns is _COLUMNS else columns)
            is_cut = number == last_number and table_cells.is_cut(text, rows, delimiter, width)
            yield f"line {number}", None if is_cut else dict(zip(columns, cells, strict=False))
        elif is_start and number == last_number and number - 1 == number_above:
            yield f"line {number}", None


def _read_json_rows(source: Source) -> Iterator[tuple[str, Cells | None]]:
    records = source.records or []
    for number, record in enumerate(records, 1):
        cells = {table_cells.heading(key): _format_cell(value) for key, value in record.items()}
        yield f"record {number}", cells
    if source.is_last_record_cut:
        yield f"record {len(records) + 1}", None


def _format_cell(value: Any, separator: str = " ") -> str:
    """Return a JSON value as the Markdown table would have it."""
    if isinstance(value, list):
        return separator.join(_format_cell(each) for each in value)
    if not isinstance(value, dict):
        return str(value)
    parts = (
        f"{key}: ({_format_cell(each, ', ')})" if key == "memory_config" else f"{key}: {each}"
        for key, each in value.items()
        if key != "memory_config" or isinstance(each, list)
    )
    return ", ".join(parts)


def _build_op(cells: Cells, number: int) -> Op:
    if not _OP.fullmatch(cells.get("name", "")) or "output_shapes" not in cells:
        raise PlacesimError("a row needs a ttnn op, and its input and output shapes")
    name = f"{cells['name'].removeprefix('ttnn.')}@{number}"
    inputs, outputs = (_parse_tensors(cells, side, name) for side in ("input", "output"))
    if not (inputs or outputs):
        raise PlacesimError("its shapes are empty")
    attrs = attributes.parse(_KEY.sub(r"\1 = ", cells.get("attributes", "")))
    node = Node(name, cells["name"], inputs, outputs, attrs)
    # Older compilers pass each op the tensor that its result goes into.
    if len(inputs) > _count_least_operands(node) and [inputs[-1].shape] == [
        t.shape for t in outputs
    ]:
        inputs.pop()
    tenstorrent.describe(node)
    return node.op()


def _count_least_operands(node: Node) -> int:
    operator = tenstorrent.OPERATOR_OF.get(node.base_name)
    if operator is None or operator == "select":
        return 3 if operator else len(node.inputs)
    least = _LEAST_OPERANDS.get(KIND_OF[operator], 2 if operator == "pow" else 1)
    return 1 if operator in _UNARY else least


def _parse_tensors(cells: Cells, side: str, name: str) -> list[Tensor]:
    text = cells.get(f"{side}_shapes", "")
    found, layouts = _TENSOR.findall(text), _LAYOUT.findall(cells.get(f"{side}_layouts", ""))
    if len(found) != text.count("tensor") or len(layouts) not in (0, len(found)):
        raise PlacesimError(f"each {side} needs a shape, such as tensor<[2,3,bf16]>, and a layout")
    tensors = []
    for at, described in enumerate(found):
        sizes, _, dtype = described.rpartition(",")
        label = name if (side, at) == ("output", 0) else f"{name}:{side}{at}"
        tensor = Tensor(label, types.parse_fixed_sizes(sizes, ","), types.dtype_of(dtype))
        if layouts:
            axes, places, shard, rest = layouts[at]
            index_map, shape = f"{axes} -> {places}", types.parse_fixed_sizes(shard, ",")
            tensor = replace(
                tensor, layout=types.make_tenstorrent_layout(index_map, (), shape, rest)
            )
        tensors.append(tensor)
    return tensors
