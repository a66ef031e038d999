"""The kernels of Gated DeltaNet, as in vllm-ascend's gdn.py and its Triton pipeline for chunks."""

from placesim.frontends.llm.decoder_net import STATE_SUFFIX
from placesim.frontends.llm.delta_net import CHUNK
from placesim.frontends.net import Shape
from placesim.integers import ceil_div
from placesim.ir import MatmulDims, Tensor
from placesim.ir.decoder import DeltaNet
from placesim.targets.ascend.llm.kernel_net import KernelNet

# Beside its decay, each value of the state is in a recall, an update and a read.
_STATE_OPERATORS = ("mul", "add") * 3


def add_delta_net(net: KernelNet, name: str, x: Tensor, spec: DeltaNet) -> Tensor:
    """Add a layer's linear attention, whose result is still to be summed over the ranks."""
    batch, seq, width = x.shape
    heads, value_width = spec.value_heads, spec.value_heads * spec.value_size
    joined = net.linear(f"{name}.in_proj_qkvz", x, spec.conv_width + value_width)
    rates = net.linear(f"{name}.in_proj_ba", x, 2 * heads)
    shapes = (batch, seq, spec.conv_width), (batch * seq * heads, spec.value_size)
    mixed, gate = net.launch(f"{name}:split", "SplitQkvz", "copy", {"x": joined}, *shapes)
    mixed = _convolve(net, name, mixed, spec)
    operands = {"x": rates, "rates": net.weight(f"{name}.A_log", 2 * heads)}
    [rates] = net.launch(f"{name}:rates", "FusedGdnGating", "softplus", operands, rates.shape)
    operands = {"value": net.cut(f"{name}:value", mixed, value_width), "rates": rates}
    for role in ("query", "key"):
        part = net.cut(f"{name}:{role}", mixed, spec.key_heads * spec.key_size)
        shape: Shape = (batch * seq * spec.key_heads, spec.key_size)
        [operands[role]] = net.launch(
            f"{name}:{role}_norm", "L2Norm", "rms_norm", {"x": part}, shape
        )
    shape = (batch, heads, spec.key_size, spec.value_size)
    state = net.input(
        Tensor(f"{name}:recurrent{STATE_SUFFIX}", shape, _find_state_dtype(net, spec))
    )
    if seq == 1:
        _, y = net.launch(
            f"{name}:update",
            "RecurrentGatedDeltaRule",
            "mul",
            {"x": state, **operands},
            state.shape,
            gate.shape,
            dtypes=[state.dtype],
            fused_operators=_STATE_OPERATORS,
        )
    else:
        y = _update_by_chunks(net, name, operands, state, gate.shape)
    operands = {"x": y, "gamma": net.weight(f"{name}.norm.weight", spec.value_size), "gate": gate}
    shape, fused = (batch, seq, value_width), ("silu", "mul")
    [y] = net.launch(
        f"{name}.norm", "RmsNormGated", "rms_norm", operands, shape, fused_operators=fused
    )
    return net.linear(f"{name}.out_proj", y, width)


def _find_state_dtype(net: KernelNet, spec: DeltaNet) -> str:
    return spec.state_dtype if spec.state_dtype == "fp32" else net.dtype


def _convolve(net: KernelNet, name: str, x: Tensor, spec: DeltaNet) -> Tensor:
    """Add the short causal convolution of each channel with its SiLU, on the vector cores."""
    shape = (x.shape[0], spec.kernel - 1, spec.conv_width)
    operands = {
        "x": x,
        "past": net.input(Tensor(f"{name}:conv{STATE_SUFFIX}", shape, net.dtype)),
        "taps": net.weight(f"{name}.conv1d.weight", spec.kernel * spec.conv_width),
    }
    taps = ("mul", "add") * spec.kernel
    return net.launch(
        f"{name}.conv1d", "CausalConv1d", "silu", operands, x.shape, fused_operators=taps
    )[0]


def _update_by_chunks(
    net: KernelNet, name: str, given: dict[str, Tensor], state: Tensor, result: Shape
) -> Tensor:
    """Add the chunked rule. Each kernel's products are counted as one matmul of equal work."""
    batch, heads, key_size, value_size = state.shape
    chunks, key = ceil_div(net.step.seq, CHUNK), given["key"]
    count = batch * heads * chunks
    # Each chunk's state waits for the one before it, on the core that has its head.
    serial = {"ChunkFwdH": chunks}

    def multiply(kernel: str, shape: Shape, k: int, n: int, **operands: Tensor) -> Tensor:
        dims, steps = MatmulDims(batch=count, m=CHUNK, k=k, n=n), serial.get(kernel, 0)
        return net.launch(
            f"{name}:{kernel}", kernel, "matmul", operands, shape, dims=dims, serial_steps=steps
        )[0]

    rates, square, both = given["rates"], (count, CHUNK, CHUNK), key_size + value_size
    [decay] = net.launch(f"{name}:decay", "ChunkLocalCumsum", "cumsum", {"x": rates}, rates.shape)
    system = multiply("ChunkScaledDotKkt", square, key_size, CHUNK, x=key, y=key, decay=decay)
    system = multiply("SolveTril", square, CHUNK, CHUNK, x=system, y=system)
    shape = (count, CHUNK, both)
    solved = multiply("RecomputeWU", shape, CHUNK, both, x=system, y=given["value"], key=key)
    shape = (count, key_size, value_size)
    states = multiply("ChunkFwdH", shape, 2 * key_size, value_size, x=solved, y=key, state=state)
    depth = key_size + 2 * CHUNK
    return multiply("ChunkFwdO", result, depth, value_size, x=given["query"], y=states, new=solved)
