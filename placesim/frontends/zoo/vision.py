"""ResNet and MobileNetV2, with the modules of torchvision's `resnet.py` and `mobilenetv2.py`."""

from placesim.errors import PlacesimError
from placesim.frontends.net import Net
from placesim.ir import Graph, Tensor

DIMS = {"batch": 1, "size": 224, "classes": 1000}
_TOTAL_STRIDE = 32

# A block's convolutions as (kernel, multiple of the stage's width, whether it takes the stride).
# Version 1.5 puts a bottleneck's stride on its 3x3 convolution.
_BASIC = ((3, 1, True), (3, 1, False))
_BOTTLENECK = ((1, 1, False), (3, 1, True), (1, 4, False))
RESNETS = {
    18: (_BASIC, (2, 2, 2, 2)),
    34: (_BASIC, (3, 4, 6, 3)),
    50: (_BOTTLENECK, (3, 4, 6, 3)),
    101: (_BOTTLENECK, (3, 4, 23, 3)),
    152: (_BOTTLENECK, (3, 8, 36, 3)),
}

# (expansion, channels, blocks, the first block's stride)
_MOBILENET_STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)


def resnet(depth: int, name: str, batch: int, size: int, classes: int) -> Graph:
    """Return the graph of the ResNet with `depth` layers."""
    net = Net()
    block, stages = RESNETS[depth]
    x = net.batch_norm("bn1", net.conv("conv1", _add_image(net, batch, size), 64, 7, 2))
    x = net.max_pool("maxpool", net.op("relu", "relu", {"x": x}), 3, 2)
    for stage, blocks in enumerate(stages):
        for index in range(blocks):
            stride = 2 if stage and not index else 1
            x = _add_residual_block(net, f"layer{stage + 1}.{index}", x, block, 64 << stage, stride)
    return net.graph(name, [net.linear("fc", _add_global_pool(net, "avgpool", x), classes)])


def mobilenet_v2(name: str, batch: int, size: int, classes: int) -> Graph:
    """Return the graph of MobileNetV2 at a width multiplier of 1."""
    net = Net()
    x = _add_conv_relu6(net, "features.0", _add_image(net, batch, size), 32, 3, 2)
    blocks = [
        (expansion, channels, 1 if index else stride)
        for expansion, channels, count, stride in _MOBILENET_STAGES
        for index in range(count)
    ]
    for index, block in enumerate(blocks, 1):
        x = _add_inverted_residual(net, f"features.{index}", x, *block)
    x = _add_conv_relu6(net, f"features.{len(blocks) + 1}", x, 1280, 1)
    return net.graph(
        name, [net.linear("classifier.1", _add_global_pool(net, "features:pool", x), classes)]
    )


def _add_image(net: Net, batch: int, size: int) -> Tensor:
    if size < _TOTAL_STRIDE:
        raise PlacesimError(
            f"--dim size={size}: the model halves its image five times, so needs {_TOTAL_STRIDE} "
            "or more"
        )
    return net.input(Tensor("image", (batch, 3, size, size), "fp16"))


def _add_global_pool(net: Net, name: str, x: Tensor) -> Tensor:
    x = net.op(name, "avg_pool", {"x": x}, (*x.shape[:2], 1, 1), size=(1, 1))
    return net.reshape(f"{name.partition(':')[0]}:flatten", x, x.shape[:2])


def _add_residual_block(
    net: Net,
    name: str,
    x: Tensor,
    block: tuple[tuple[int, int, bool], ...],
    width: int,
    stride: int,
) -> Tensor:
    y = x
    for at, (kernel, multiple, strided) in enumerate(block, 1):
        y = net.conv(f"{name}.conv{at}", y, multiple * width, kernel, stride if strided else 1)
        y = net.batch_norm(f"{name}.bn{at}", y)
        if at < len(block):
            y = net.op(f"{name}.relu:{at}", "relu", {"x": y})
    if x.shape != y.shape:
        x = net.conv(f"{name}.downsample.0", x, y.shape[1], 1, stride)
        x = net.batch_norm(f"{name}.downsample.1", x)
    return net.op(f"{name}.relu:{len(block)}", "relu", {"x": net.sum(f"{name}:add", y, x)})


def _add_conv_relu6(
    net: Net, name: str, x: Tensor, channels: int, kernel: int, stride: int = 1, groups: int = 1
) -> Tensor:
    x = net.batch_norm(f"{name}.1", net.conv(f"{name}.0", x, channels, kernel, stride, groups))
    return net.op(f"{name}.2", "relu6", {"x": x})


def _add_inverted_residual(
    net: Net, name: str, x: Tensor, expansion: int, channels: int, stride: int
) -> Tensor:
    hidden, at = expansion * x.shape[1], int(expansion > 1)
    y = _add_conv_relu6(net, f"{name}.conv.0", x, hidden, 1) if expansion > 1 else x
    y = _add_conv_relu6(net, f"{name}.conv.{at}", y, hidden, 3, stride, groups=hidden)
    y = net.batch_norm(f"{name}.conv.{at + 2}", net.conv(f"{name}.conv.{at + 1}", y, channels, 1))
    return net.sum(f"{name}:add", x, y) if x.shape == y.shape else y
