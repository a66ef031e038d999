"""Write calls of TT-NN as their keyword arguments, in Python."""

from collections.abc import Iterator
from typing import Any

from placesim.targets.tenstorrent.calls.planned_calls import describe_calls, describe_result
from placesim.targets.tenstorrent.checker.assertions import check_call
from placesim.targets.tenstorrent.checker.calls import (
    DTYPES,
    LAYOUTS,
    Call,
    Config,
    Cores,
    DeviceTensor,
    Pair,
)
from placesim.targets.tenstorrent.selection.sequence import TtnnSequence

_LINE_WIDTH = 92
# It marks the spaces at which a line may be broken, so that no `name=value` is.
_BREAK = "\0"
_AS_SHARD_SHAPE = "use_height_and_width_as_shard_shape=True"


def format_arguments(sequence: TtnnSequence) -> str | None:
    """Return the arguments of an op's call on the cores, with comments for what is no argument.

    Of several calls, all but the last are comments.
    """
    calls, lines = describe_calls(sequence), list[str]()
    for call in calls:
        lines += [f"# ttnn.{call.function}"] if len(calls) > 1 else []
        own = _write_call(call)
        lines += own if call is calls[-1] else (f"# {line.removeprefix('# ')}" for line in own)
    if calls:
        lines += _write_conversions(calls[-1], describe_result(sequence, calls[-1]))
    return "\n".join(map(_wrap, lines)) or None


def _write_call(call: Call) -> Iterator[str]:
    yield from (f"# {note.replace(' ', _BREAK)}" for note in call.notes)
    for violation in check_call(call) if call.arguments else ():
        yield f"# {violation.message.replace(' ', _BREAK)}"
    for name, tensor in call.operands.items():
        if call.arguments or tensor[2:5] != DeviceTensor((), "")[2:5]:
            start = f"First bring {name} to" if name in call.converted else f"{name} is"
            dtype = DTYPES.get(tensor.dtype, tensor.dtype)
            memory = _write_memory_config(tensor, call.device_grid)
            yield f"# {start} {_join(str(tensor.shape), dtype, LAYOUTS[tensor.layout], memory)}"
    for key, value in call.arguments.items():
        yield f"{key}={_write_value(value, call.device_grid)},"
    if call.takes_memory_config and call.output.buffer_type != "system_memory":
        yield f"memory_config={_write_memory_config(call.output, call.device_grid)},"


def _write_conversions(call: Call, result: DeviceTensor) -> Iterator[str]:
    made = call.output
    if made.layout != result.layout:
        yield f"# Then ttnn.to_layout(result, {LAYOUTS[result.layout]})"
    if made.dtype != result.dtype:
        yield f"# Then ttnn.typecast(result, {DTYPES.get(result.dtype, result.dtype)})"
    old, new = (_write_memory_config(each, call.device_grid) for each in (made, result))
    if old != new and result.buffer_type != "system_memory":
        yield f"# Then ttnn.to_memory_config({_join('result', new)})"


def _write_value(value: Any, device_grid: Pair) -> str:
    if isinstance(value, Config):
        fields = (f"{key}={_write_value(each, device_grid)}" for key, each in value.fields.items())
        return f"ttnn.{value.name}({_join(*fields)})"
    if isinstance(value, Cores):
        is_in_chips_rows = value.grid[0] == min(value.num_cores, device_grid[0])
        x, y = device_grid if is_in_chips_rows else value.grid
        return f"ttnn.num_cores_to_corerangeset({value.num_cores}, ttnn.CoreCoord({x}, {y}), True)"
    return str(value)


def _write_memory_config(tensor: DeviceTensor, device_grid: Pair) -> str:
    spec = tensor.shard_spec
    if not spec:
        return {"l1": "ttnn.L1_MEMORY_CONFIG", "dram": "ttnn.DRAM_MEMORY_CONFIG"}.get(
            tensor.buffer_type, "None"
        )
    order = "COL_MAJOR" if spec.orientation == "col_major" else "ROW_MAJOR"
    orientation, (x, y) = f"ttnn.ShardOrientation.{order}", spec.grid
    if tensor.buffer_type == "dram":
        banks = _write_value(Cores((spec.num_cores, 1), spec.num_cores), (spec.num_cores, 1))
        layout = f"ttnn.TensorMemoryLayout.{tensor.memory_layout.upper()}"
        shards = f"ttnn.ShardSpec({_join(banks, str(spec.shape), orientation)})"
        return f"ttnn.MemoryConfig({_join(layout, 'ttnn.BufferType.DRAM', shards)})"
    strategy = tensor.memory_layout.removesuffix("_sharded").upper()
    cores = f"ttnn.CoreGrid(x={x}, y={y})"
    if strategy != "BLOCK":
        grid = spec.grid if spec.orientation else device_grid
        cores = _write_value(Cores(grid, spec.num_cores), device_grid)
    # The function swaps the sides of a column-major shard.
    shape = spec.shape[::-1] if order == "COL_MAJOR" else spec.shape
    parts = _join(str(shape), cores, f"ttnn.ShardStrategy.{strategy}", orientation, _AS_SHARD_SHAPE)
    return f"ttnn.create_sharded_memory_config({parts})"


def _join(*parts: str) -> str:
    return f",{_BREAK}".join(parts)


def _wrap(line: str) -> str:
    first, *parts = line.split(_BREAK)
    lines, indent = [first], "#     " if line[0] == "#" else "    "
    for part in parts:
        if len(lines[-1]) + len(part) < _LINE_WIDTH:
            lines[-1] += f" {part}"
        else:
            lines.append(indent + part)
    return "\n".join(lines)
