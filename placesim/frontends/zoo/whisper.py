"""Whisper's audio encoder, with the modules of Hugging Face's `WhisperEncoder`.

Sizes are from Radford et al. 2022, "Robust Speech Recognition via Large-Scale Weak Supervision",
table 1.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from placesim.frontends.net import Net, stack_layers
from placesim.ir import Graph, Tensor

FRAMES = 3000
"""Thirty seconds of audio, at one frame each 10 ms."""


@dataclass(frozen=True, slots=True)
class Size:
    """The dimensions of one Whisper model."""

    width: int
    heads: int
    layers: int
    mel_bins: int = 80


SIZES = {
    "tiny": Size(384, 6, 4),
    "base": Size(512, 8, 6),
    "small": Size(768, 12, 12),
    "medium": Size(1024, 16, 24),
    "large": Size(1280, 20, 32),
    "large-v3": Size(1280, 20, 32, mel_bins=128),
}


def encoder(name: str, size: Size, batch: int) -> Graph:
    """Return the graph from a mel spectrogram to each position's state."""

    def build(numbers: Sequence[int]) -> Graph:
        net = Net()
        x = net.input(Tensor("mel", (batch, size.mel_bins, FRAMES), "fp16"))
        for stride in (1, 2):
            x = net.conv(f"conv{stride}", x, size.width, 3, stride, bias=True)
            x = net.op(f"conv{stride}:gelu", "gelu", {"x": x})
        x = net.transpose("embed_positions:transpose", x, (0, 2, 1))
        x = net.sum("embed_positions", x, net.weight("embed_positions.weight", *x.shape[1:]))
        for index in numbers:
            x = _add_layer(net, f"layers.{index}", x, size)
        return net.graph(name, [net.layer_norm("layer_norm", x)])

    return stack_layers(size.layers, build)


def _add_layer(net: Net, name: str, x: Tensor, size: Size) -> Tensor:
    y = net.layer_norm(f"{name}.self_attn_layer_norm", x)
    x = net.sum(f"{name}:add_attention", x, _add_attention(net, f"{name}.self_attn", y, size))
    y = net.linear(f"{name}.fc1", net.layer_norm(f"{name}.final_layer_norm", x), 4 * size.width)
    y = net.linear(f"{name}.fc2", net.op(f"{name}.activation_fn", "gelu", {"x": y}), size.width)
    return net.sum(f"{name}:add_mlp", x, y)


def _add_attention(net: Net, name: str, x: Tensor, size: Size) -> Tensor:
    """Add an attention whose queries are scaled before their heads are split."""
    depth = size.width // size.heads
    query = net.linear(f"{name}.q_proj", x, size.width)
    query = net.arithmetic(f"{name}:scale", "mul", query, depth**-0.5)
    operands = {
        "query": net.split_heads(f"{name}.q_proj", query, size.heads),
        "key": net.heads(f"{name}.k_proj", x, size.heads, depth, bias=False),
        "value": net.heads(f"{name}.v_proj", x, size.heads, depth),
    }
    return net.linear(f"{name}.out_proj", net.attention(name, operands, scale=1.0), size.width)
