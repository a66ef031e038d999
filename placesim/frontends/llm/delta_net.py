"""The ops of Gated DeltaNet, the linear attention of Qwen3-Next and Qwen3.5.

One token updates the state directly. Several go by the chunked rule of Yang, Kautz and Hatamizadeh
(2025), in which each matmul is counted once for all chunks.
"""

from collections.abc import Callable

from placesim.frontends.llm.decoder_net import STATE_SUFFIX, DecoderNet
from placesim.integers import ceil_div
from placesim.ir import Tensor
from placesim.ir.decoder import DeltaNet

CHUNK = 64


def add_delta_net(net: DecoderNet, name: str, x: Tensor, spec: DeltaNet) -> Tensor:
    """Add a layer's linear attention, whose result is still to be summed over the ranks."""
    batch, seq, width = x.shape
    heads, key_width = spec.value_heads, spec.key_heads * spec.key_size
    mixed = _convolve(net, name, net.linear(f"{name}.in_proj_qkv", x, spec.conv_width), spec)
    gate = net.linear(f"{name}.in_proj_z", x, heads * spec.value_size)
    beta, decay = _find_rates(net, name, x, heads)
    query, key = (
        _normalise_heads(
            net, f"{name}:{role}", net.slice(f"{name}:{role}", mixed, 2, at, key_width), spec
        )
        for role, at in (("query", 0), ("key", key_width))
    )
    value = net.slice(f"{name}:value", mixed, 2, 2 * key_width, heads * spec.value_size)
    value = net.split_heads(f"{name}.value", value, heads)
    shape = (batch, heads, spec.key_size, spec.value_size)
    state = net.input(Tensor(f"{name}:recurrent{STATE_SUFFIX}", shape, spec.state_dtype))
    y, new = choose_rule(seq)(net, name, query, key, value, beta, decay, state)
    _keep(net, f"{name}:recurrent_update", state, new)
    y = net.merge_heads(name, net.rms_norm(f"{name}.norm", y))
    y = net.multiply(f"{name}:gate", y, net.op(f"{name}:silu", "silu", {"x": gate}))
    return net.linear(f"{name}.out_proj", y, width)


def choose_rule(seq: int) -> Callable[..., tuple[Tensor, Tensor]]:
    """Return the function that adds the delta rule for so many tokens of each sequence."""
    return _update_once if seq == 1 else _update_by_chunks


def _keep(net: DecoderNet, name: str, state: Tensor, new: Tensor) -> None:
    operands = [("x", state), ("update", new)]
    kept = net.emit(name, "cache_update", operands, state.shape, {"axis": 2}, dtype=state.dtype)
    net.results.append(kept)


def _convolve(net: DecoderNet, name: str, x: Tensor, spec: DeltaNet) -> Tensor:
    """Add the short causal convolution of each channel, which starts from the last tokens."""
    batch, seq, width = x.shape
    past = net.input(
        Tensor(f"{name}:conv{STATE_SUFFIX}", (batch, width, spec.kernel - 1), net.dtype)
    )
    x = net.concat(f"{name}:history", [past, net.transpose(f"{name}:channels", x, (0, 2, 1))], 2)
    _keep(net, f"{name}:conv_update", past, net.slice(f"{name}:last", x, 2, seq, spec.kernel - 1))
    operands = {"x": x, "weight": net.weight(f"{name}.conv1d.weight", width, 1, spec.kernel)}
    y = net.op(
        f"{name}.conv1d", "conv", operands, (batch, width, seq), groups=width, pad_type="valid"
    )
    return net.transpose(
        f"{name}:tokens", net.op(f"{name}.conv1d:silu", "silu", {"x": y}), (0, 2, 1)
    )


def _find_rates(net: DecoderNet, name: str, x: Tensor, heads: int) -> tuple[Tensor, Tensor]:
    """Return each token's rate of writing and its decay, as [batch, heads, positions, 1]."""
    beta = net.op(f"{name}:beta", "sigmoid", {"x": net.linear(f"{name}.in_proj_b", x, heads)})
    decay = net.linear(f"{name}.in_proj_a", x, heads)
    decay = net.sum(f"{name}:add_dt", decay, net.weight(f"{name}.dt_bias", heads))
    decay = net.op(f"{name}:softplus", "softplus", {"x": decay})
    decay = net.multiply(f"{name}:log_decay", decay, net.weight(f"{name}.A_log", heads))
    decay = net.op(f"{name}:decay", "exp", {"x": decay})
    return net.split_heads(f"{name}.beta", beta, heads), net.split_heads(
        f"{name}.decay", decay, heads
    )


def _normalise_heads(net: DecoderNet, name: str, x: Tensor, spec: DeltaNet) -> Tensor:
    """Return queries or keys of unit length, with one head for each head of values."""
    module = name.replace(":", ".")
    x = net.rms_norm(f"{module}_norm", net.split_heads(module, x, spec.key_heads), has_weight=False)
    if (copies := spec.value_heads // spec.key_heads) == 1:
        return x
    shape = (x.shape[0], spec.value_heads, *x.shape[2:])
    return net.op(f"{module}:repeat", "tile", {"x": x}, shape, reps=(1, copies, 1, 1))


def _update_once(
    net: DecoderNet,
    name: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    beta: Tensor,
    decay: Tensor,
    state: Tensor,
) -> tuple[Tensor, Tensor]:
    """Return one token's result, and the state after it."""
    state = net.multiply(f"{name}:forget", state, decay)
    error = net.op(
        f"{name}:error", "sub", {"x": value, "y": net.product(f"{name}:recall", key, state)}
    )
    written = net.product(f"{name}:write", key, net.multiply(f"{name}:delta", error, beta), "x")
    state = net.sum(f"{name}:remember", state, written)
    return net.product(f"{name}:read", query, state), state


def _update_by_chunks(
    net: DecoderNet,
    name: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    beta: Tensor,
    decay: Tensor,
    state: Tensor,
) -> tuple[Tensor, Tensor]:
    """Return the results of several tokens, and the state after them."""
    batch, heads, seq, _ = value.shape
    chunks = ceil_div(seq, CHUNK)

    def cut(role: str, x: Tensor) -> Tensor:
        if spare := chunks * CHUNK - seq:
            shape = (batch, heads, chunks * CHUNK, x.shape[3])
            x = net.op(f"{name}:pad_{role}", "pad", {"x": x}, shape, pad=(0, spare), axes=(2,))
        return net.reshape(f"{name}:{role}_chunks", x, (batch, heads * chunks, CHUNK, x.shape[3]))

    query, key, value = cut("query", query), cut("key", key), cut("value", value)
    beta, decay = cut("beta", beta), cut("decay", decay)
    scaled_key, scaled_value = (
        net.multiply(f"{name}:scale_{role}", x, beta)
        for role, x in (("key", key), ("value", value))
    )
    system, scores = (
        net.multiply(f"{name}:decay_{role}", net.product(f"{name}:{role}", x, key, "y"), decay)
        for role, x in (("system", scaled_key), ("scores", query))
    )
    shape = (batch, heads * chunks, *state.shape[2:])
    states = net.op(f"{name}:states", "tile", {"x": state}, shape, reps=(1, chunks, 1, 1))
    solved_value = net.product(f"{name}:solve_values", system, scaled_value)
    recalled = net.product(
        f"{name}:recall", net.product(f"{name}:solve_keys", system, scaled_key), states
    )
    error = net.op(f"{name}:error", "sub", {"x": solved_value, "y": recalled})
    y = net.product(f"{name}:read", net.multiply(f"{name}:decay_query", query, decay), states)
    y = net.sum(f"{name}:attend", y, net.product(f"{name}:within", scores, error))
    written = net.product(
        f"{name}:write", net.multiply(f"{name}:decay_key", key, decay), error, "x"
    )
    state = net.slice(f"{name}:final", net.sum(f"{name}:remember", states, written), 1, 0, heads)
    y = net.reshape(f"{name}:joined", y, (batch, heads, chunks * CHUNK, y.shape[3]))
    return (y if chunks * CHUNK == seq else net.slice(f"{name}:unpad", y, 2, 0, seq)), state
