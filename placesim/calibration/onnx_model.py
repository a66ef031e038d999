"""A network as the bytes of an ONNX model, so that ONNX Runtime alone is enough to calibrate.

The field numbers are those of onnx.proto.
"""

import struct
from collections.abc import Iterable, Mapping

from placesim.calibration.network import Network, Setting, Shape

_IR_VERSION, _OPSET = 8, 17
_FLOAT, _INT64 = 1, 7
_ATTRIBUTE_INT, _ATTRIBUTE_TENSOR, _ATTRIBUTE_INTS = 2, 4, 7

_Value = int | str | bytes


def encode(net: Network) -> bytes:
    """Weights are filled in by the runtime as it loads the model, which keeps the bytes few."""
    sizes = [_tensor(f"{name}_shape", _INT64, "q", net.shapes[name]) for name in net.weights]
    nodes = [_fill(name, value) for name, value in net.weights.items()]
    nodes += [
        _node(n.op_type, n.inputs, n.output, map(_setting, n.settings.items())) for n in net.nodes
    ]
    inputs, outputs = (
        [_typed(n, net.shapes[n]) for n in names] for names in (net.inputs, net.outputs)
    )
    graph = _message({1: nodes, 2: net.name, 5: sizes, 11: inputs, 12: outputs})
    return _message({1: _IR_VERSION, 7: graph, 8: _message({2: _OPSET})})


def _node(op_type: str, inputs: Iterable[str], output: str, attributes: Iterable[bytes]) -> bytes:
    return _message({1: list(inputs), 2: output, 3: output, 4: op_type, 5: list(attributes)})


def _fill(name: str, value: float) -> bytes:
    setting = _message({1: "value", 5: _tensor("", _FLOAT, "f", (value,)), 20: _ATTRIBUTE_TENSOR})
    return _node("ConstantOfShape", [f"{name}_shape"], name, [setting])


def _setting(item: tuple[str, Setting]) -> bytes:
    name, value = item
    if isinstance(value, list):
        return _message({1: name, 8: value, 20: _ATTRIBUTE_INTS})
    return _message({1: name, 3: value, 20: _ATTRIBUTE_INT})


def _tensor(name: str, dtype: int, code: str, values: tuple[float, ...]) -> bytes:
    data = struct.pack(f"<{len(values)}{code}", *values)
    return _message({1: len(values), 2: dtype, 8: name, 9: data})


def _typed(name: str, shape: Shape) -> bytes:
    sizes = _message({1: [_message({1: size}) for size in shape]})
    return _message({1: name, 2: _message({1: _message({1: _FLOAT, 2: sizes})})})


def _message(fields: Mapping[int, _Value | Iterable[_Value]]) -> bytes:
    encoded = b""
    for number, given in fields.items():
        for value in [given] if isinstance(given, int | str | bytes) else given:
            if isinstance(value, int):
                encoded += _varint(number << 3) + _varint(value)
            else:
                data = value.encode() if isinstance(value, str) else value
                encoded += _varint(number << 3 | 2) + _varint(len(data)) + data
    return encoded


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
