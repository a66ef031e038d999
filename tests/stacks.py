"""Random models that repeat one block, for tests of folding."""

from hypothesis import strategies as st

from placesim.frontends.net import Net
from placesim.ir import Tensor

LAYERS = (
    *("conv", "linear", "shared_linear", "batch_norm", "layer_norm", "relu", "gelu", "cumsum"),
    *("softmax", "residual", "gate", "transpose", "reshape", "masked", "own_input", "own_output"),
)


def stack(layers, times, shape=(1, 32, 16, 16)):
    """A conv, `times` blocks of these layers, and a linear layer."""
    net, outputs = Net(), []
    x = net.conv("stem", net.input(Tensor("x", shape, "fp16")), shape[1], 3)
    mask = net.input(Tensor("mask", shape, "fp16"))
    shared = net.weight("shared.weight", shape[-1], shape[-1])
    for index in range(times):
        start = x
        for at, layer in enumerate(layers):
            name = f"block.{index}.{at}"
            if layer == "own_output":
                outputs.append(net.op(name, "tanh", {"x": x}))
            else:
                x = _add_layer(net, name, layer, x, start, mask, shared)
    return net.graph("stack", [net.linear("head", x, 10), *outputs])


def _add_layer(net, name, layer, x, start, mask, shared):
    match layer:
        case "conv":
            return net.conv(name, x, x.shape[1], 3)
        case "linear":
            return net.linear(name, x, x.shape[-1])
        case "shared_linear":
            return net.op(name, "linear", {"x": x, "weight": shared})
        case "batch_norm" | "layer_norm":
            return getattr(net, layer)(name, x)
        case "residual" | "masked":
            return net.sum(name, x, start if layer == "residual" else mask)
        case "gate":
            return net.op(name, "mul", {"x": x, "y": net.op(f"{name}:gate", "sigmoid", {"x": x})})
        case "own_input":
            return net.sum(name, x, net.input(Tensor(f"{name}:state", x.shape, "fp16")))
        case "transpose":
            return net.op(name, layer, {"x": x}, perm=(0, 1, 3, 2))
        case "reshape":
            flat = net.op(f"{name}:flat", layer, {"x": x}, (*x.shape[:2], x.shape[2] * x.shape[3]))
            return net.op(name, layer, {"x": flat}, x.shape)
    return net.op(name, layer, {"x": x}, **({"axis": -1} if layer in ("softmax", "cumsum") else {}))


stacks = st.builds(
    stack,
    st.lists(st.sampled_from(LAYERS), min_size=1, max_size=6),
    st.integers(9, 24),
    st.sampled_from([(1, 32, 16, 16), (1, 64, 128, 128), (8, 256, 256, 256)]),
)
