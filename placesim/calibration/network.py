"""A small fp32 network in ONNX's op types, which either runtime can run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import prod

Shape = tuple[int, ...]
Setting = int | list[int]


@dataclass(frozen=True, slots=True)
class Node:
    """One op, named after its output."""

    op_type: str
    inputs: tuple[str, ...]
    output: str
    settings: Mapping[str, Setting]


@dataclass(slots=True)
class Network:
    """A small fp32 network in ONNX's op types.

    Each method adds an op or a tensor, and returns the name of its result.
    """

    name: str
    nodes: list[Node] = field(default_factory=list)
    shapes: dict[str, Shape] = field(default_factory=dict)
    inputs: list[str] = field(default_factory=list)
    weights: dict[str, float] = field(default_factory=dict)
    """The value that fills each weight, by the weight's name."""

    @property
    def outputs(self) -> list[str]:
        """Return the tensors that no op reads."""
        read = {name for node in self.nodes for name in node.inputs}
        return [node.output for node in self.nodes if node.output not in read]

    def input(self, *shape: int) -> str:
        self.inputs.append(self._tensor(shape))
        return self.inputs[-1]

    def weight(self, *shape: int, fan_in: int = 1) -> str:
        """Add a constant that keeps activations near 1, away from slow subnormal arithmetic."""
        name = self._tensor(shape)
        # No two are equal, or a runtime would keep one copy, which would then stay in its cache.
        self.weights[name] = (1 - len(self.weights) * 1e-4) / fan_in
        return name

    def op(self, op_type: str, *inputs: str, shape: Shape = (), **settings: Setting) -> str:
        """Add an op. By default its result is shaped like its first input."""
        output = self._tensor(shape or self.shapes[inputs[0]])
        self.nodes.append(Node(op_type, inputs, output, settings))
        return output

    def conv(self, x: str, channels: int, kernel: int, stride: int = 1, groups: int = 1) -> str:
        """Add a square, padded conv with a bias."""
        each = (self.shapes[x][1] // groups, kernel, kernel)
        operands = x, self.weight(channels, *each, fan_in=prod(each)), self.weight(channels)
        return self._windowed("Conv", operands, channels, kernel, stride, group=groups)

    def conv_relu(self, x: str, channels: int, kernel: int, stride: int = 1) -> str:
        return self.op("Relu", self.conv(x, channels, kernel, stride))

    def pool(self, op_type: str, x: str, kernel: int, stride: int) -> str:
        """Add a pool with a square window."""
        return self._windowed(op_type, (x,), self.shapes[x][1], kernel, stride)

    def batch_norm(self, x: str) -> str:
        channels = self.shapes[x][1]
        statistics = (self.weight(channels, fan_in=fan_in) for fan_in in (1, 1, 9, 1))
        return self.op("BatchNormalization", x, *statistics)

    def concat(self, *parts: str) -> str:
        """Concatenate tensors along their second axis."""
        batch, _, *rest = self.shapes[parts[0]]
        channels = sum(self.shapes[part][1] for part in parts)
        return self.op("Concat", *parts, shape=(batch, channels, *rest), axis=1)

    def dense(self, x: str, features: int) -> str:
        """Add a matmul with a constant matrix."""
        *rows, depth = self.shapes[x]
        weight = self.weight(depth, features, fan_in=depth)
        return self.op("MatMul", x, weight, shape=(*rows, features))

    def _windowed(
        self,
        op_type: str,
        operands: tuple[str, ...],
        channels: int,
        kernel: int,
        stride: int,
        **more: Setting,
    ) -> str:
        pad, (batch, _, *sizes) = (kernel - 1) // 2, self.shapes[operands[0]]
        shape = (batch, channels, *((size + 2 * pad - kernel) // stride + 1 for size in sizes))
        window = {"kernel_shape": [kernel] * 2, "strides": [stride] * 2, "pads": [pad] * 4}
        return self.op(op_type, *operands, shape=shape, **window, **more)

    def _tensor(self, shape: Shape) -> str:
        name = f"t{len(self.shapes)}"
        self.shapes[name] = shape
        return name
