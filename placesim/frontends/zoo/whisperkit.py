"""Whisper's audio encoder, op for op as WhisperKit exports it to Core ML.

The export keeps activations as [batch, channels, 1, positions], so every linear layer is a 1x1
convolution, and a layer norm's scale and shift are a batch_norm of their own.
"""

from placesim.frontends.net import constant
from placesim.frontends.zoo.whisper import FRAMES, Size
from placesim.ir import Attribute, Graph, Op, Tensor
from placesim.ir.builder import make_op


def count_ops(size: Size) -> int:
    """Return the number of the encoder's ops, without building it."""
    return 7 + 21 * size.layers


def encoder(name: str, size: Size, batch: int) -> Graph:
    """Return the graph of Whisper's audio encoder at one size."""
    net = _Net(size)
    mel = Tensor("mel", (batch, size.mel_bins, 1, FRAMES), "fp16")
    x = net.gelu("gelu1", net.conv("conv1", mel, size.width, kernel=3))
    x = net.gelu("gelu2", net.conv("conv2", x, size.width, kernel=3, stride=2))
    positions = constant("embed_positions.weight", 1, *x.shape[1:])
    x = net.op("embed_positions", "add", {"x": x, "y": positions})
    for index in range(size.layers):
        x = net.layer(f"layers.{index}", x)
    output = net.norm("norm", x)
    return Graph(name, tuple(net.ops), (mel,), (output,), format="zoo")


class _Net:
    def __init__(self, size: Size) -> None:
        self.size = size
        self.ops: list[Op] = []

    def op(
        self,
        name: str,
        op_type: str,
        inputs: dict[str, Tensor],
        shape: tuple[int, ...] | None = None,
        **attrs: Attribute,
    ) -> Tensor:
        output = Tensor(name, shape or inputs["x"].shape, "fp16")
        self.ops.append(make_op(name, op_type, op_type, list(inputs.items()), [output], attrs))
        return output

    def conv(
        self, name: str, x: Tensor, width: int, kernel: int = 1, stride: int = 1, bias: bool = True
    ) -> Tensor:
        batch, channels, _, length = x.shape
        inputs = {"x": x, "weight": constant(f"{name}.weight", width, channels, 1, kernel)}
        if bias:
            inputs["bias"] = constant(f"{name}.bias", width)
        shape = (batch, width, 1, length // stride)
        return self.op(name, "conv", inputs, shape, strides=(1, stride))

    def gelu(self, name: str, x: Tensor) -> Tensor:
        return self.op(name, "gelu", {"x": x})

    def reshape(self, name: str, x: Tensor, shape: tuple[int, ...]) -> Tensor:
        return self.op(name, "reshape", {"x": x}, shape)

    def norm(self, name: str, x: Tensor) -> Tensor:
        width = self.size.width
        inputs = {
            "x": self.op(name, "layer_norm", {"x": x}, axes=(1,)),
            "gamma": constant(f"{name}.gamma", width),
            "beta": constant(f"{name}.beta", width),
            "mean": constant("zeros", width),
            "variance": constant("ones", width),
        }
        return self.op(f"{name}.affine", "batch_norm", inputs)

    def attention(self, name: str, x: Tensor) -> Tensor:
        batch, width, _, length = x.shape
        heads, depth = self.size.heads, width // self.size.heads
        split, square = (batch, heads, depth, length), (batch, heads, length, length)
        q = self.conv(f"{name}.q_proj", x, width)
        k = self.conv(f"{name}.k_proj", x, width, bias=False)
        v = self.conv(f"{name}.v_proj", x, width)
        q = self.reshape(f"{name}.q_heads", q, split)
        q = self.op(f"{name}.q_scaled", "mul", {"x": q, "y": constant("scale")})
        k = self.reshape(f"{name}.k_heads", k, split)
        w = self.op(f"{name}.scores", "matmul", {"x": q, "y": k}, square, transpose_x=True)
        w = self.op(f"{name}.softmax", "softmax", {"x": w}, axis=3)
        v = self.reshape(f"{name}.v_heads", v, split)
        mixed = self.op(f"{name}.mix", "matmul", {"x": v, "y": w}, split, transpose_y=True)
        return self.conv(f"{name}.o_proj", self.reshape(f"{name}.merge", mixed, x.shape), width)

    def layer(self, name: str, x: Tensor) -> Tensor:
        y = self.attention(f"{name}.attn", self.norm(f"{name}.attn_norm", x))
        x = self.op(f"{name}.attn_residual", "add", {"x": x, "y": y})
        y = self.conv(f"{name}.fc1", self.norm(f"{name}.mlp_norm", x), 4 * self.size.width)
        y = self.conv(f"{name}.fc2", self.gelu(f"{name}.gelu", y), self.size.width)
        return self.op(f"{name}.mlp_residual", "add", {"x": x, "y": y})
