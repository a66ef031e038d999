"""The ops of softmax attention with grouped heads."""

from placesim.frontends.llm.decoder_net import DecoderNet
from placesim.ir import Tensor
from placesim.ir.decoder import Attention


def add_attention(net: DecoderNet, name: str, x: Tensor, spec: Attention) -> Tensor:
    """Add a layer's attention, whose result is still to be summed over the ranks."""
    query, gate = _project_query(net, name, x, spec)
    key, value = (None, None) if spec.shares_cache else _project_key_and_value(net, name, x, spec)
    operands = {"query": net.rotate(f"{name}:rotate_query", query, spec.rotated)}
    if key and value:
        key, cached = net.rotate(f"{name}:rotate_key", key, spec.rotated), []
        for role, new in (("key", key), ("value", value)):
            cached.append(net.write_cache(f"{name}:{role}", new, spec.window))
            operands[role] = _repeat_heads(net, f"{name}:repeat_{role}", cached[-1], spec.heads)
        net.last_caches[spec.window] = cached[0], cached[1]
    else:
        for role, shared in zip(("key", "value"), net.last_caches[spec.window], strict=True):
            operands[role] = _repeat_heads(net, f"{name}:repeat_{role}", shared, spec.heads)
    if spec.has_sinks:  # A sink is one more score in each softmax, which costs next to nothing.
        net.weight(f"{name}.sinks", spec.heads)
    y = net.merge_heads(name, net.attend(name, operands, spec.window))
    if gate:
        y = net.multiply(f"{name}:gate", y, net.op(f"{name}:sigmoid", "sigmoid", {"x": gate}))
    return net.linear(f"{name}.o_proj", y, x.shape[-1], spec.has_output_bias)


def _project_query(
    net: DecoderNet, name: str, x: Tensor, spec: Attention
) -> tuple[Tensor, Tensor | None]:
    """Return the queries as heads, and any gate for the result."""
    width, gate = spec.heads * spec.size, None
    query = net.linear(f"{name}.q_proj", x, 2 * width if spec.has_gate else width, spec.has_bias)
    if spec.has_gate:
        query, gate = net.split(f"{name}.q_proj:halves", query, 2, 2)
    return _split_heads(net, name, "q", query, spec), gate


def _project_key_and_value(
    net: DecoderNet, name: str, x: Tensor, spec: Attention
) -> tuple[Tensor, Tensor]:
    width = spec.kv_heads * spec.size
    value = net.linear(f"{name}.k_proj", x, width, spec.has_bias)
    key = _split_heads(net, name, "k", value, spec)
    if not spec.uses_keys_as_values:
        value = net.linear(f"{name}.v_proj", x, width, spec.has_bias)
    value = net.split_heads(f"{name}.v_proj", value, spec.kv_heads)
    if spec.has_value_norm:
        value = net.rms_norm(f"{name}.v_norm", value, has_weight=False)
    return key, value


def _split_heads(net: DecoderNet, name: str, part: str, x: Tensor, spec: Attention) -> Tensor:
    """Return queries or keys as heads, with their norm before or after the split."""
    if spec.qk_norm == "projection":
        x = net.rms_norm(f"{name}.{part}_norm", x, is_sharded=net.split_degrees.tp > 1)
    x = net.split_heads(f"{name}.{part}_proj", x, x.shape[-1] // spec.size)
    return net.rms_norm(f"{name}.{part}_norm", x) if spec.qk_norm == "head" else x


def _repeat_heads(net: DecoderNet, name: str, x: Tensor, heads: int) -> Tensor:
    """Give each head of queries its own keys or values, as a masked prefill does.

    With a cache they stay grouped, so that the cache is read once.
    """
    batch, groups, *matrix = x.shape
    if net.is_fused or net.step.context is not None or heads == groups:
        return x
    shape = (batch, groups, heads // groups, *matrix)
    x = net.reshape(f"{name}_groups", x, (batch, groups, 1, *matrix))
    x = net.op(f"{name}_expand", "broadcast", {"x": x}, shape, shape=shape)
    return net.reshape(name, x, (batch, heads, *matrix))
