"""Gated DeltaNet, which tt-transformers lacks, out of the calls that it has."""

from placesim.frontends.llm.decoder_net import STATE_SUFFIX
from placesim.frontends.llm.delta_net import choose_rule
from placesim.ir import Tensor
from placesim.ir.decoder import DeltaNet
from placesim.targets.tenstorrent.llm.heads import HeadsNet
from placesim.targets.tenstorrent.storage import TILE

_SWAP_HEADS = (1, 2, 0, 3)


def add_delta_net(net: HeadsNet, name: str, x: Tensor, spec: DeltaNet) -> Tensor:
    """Add a layer's linear attention, whose result is still to be summed over the chips."""
    heads, users = spec.value_heads, net.users
    mixed = _convolve(net, name, net.linear(f"{name}.in_proj_qkv", x, spec.conv_width), spec)
    gate = net.linear(f"{name}.in_proj_z", x, heads * spec.value_size)
    rates = net.linear(f"{name}.in_proj_ba", x, max(2 * heads, TILE))
    rates = net.call(f"{name}:softplus", "softplus", {"x": rates})
    rates = net.call(f"{name}:decay", "exp", {"x": rates})
    query, key = net.create_heads(f"{name}:heads", mixed, [heads, heads], spec.key_size)
    [value] = net.create_heads(f"{name}:values", mixed, [heads], spec.value_size)
    query, key = net.norm_heads(f"{name}.q_norm", query), net.norm_heads(f"{name}.k_norm", key)
    if net.is_decode:
        query, key, value = (
            net.transpose(f"{each.name}_by_user", each, _SWAP_HEADS) for each in (query, key, value)
        )
    shape = (users, heads, net.step.seq, 1)
    beta, decay = (net.call(f"{name}:{n}", "tile", {"x": rates}, shape) for n in ("beta", "gamma"))
    shape = (users, heads, spec.key_size, spec.value_size)
    state = net.input(Tensor(f"{name}:recurrent{STATE_SUFFIX}", shape, spec.state_dtype))
    y, new = choose_rule(net.step.seq)(net, name, query, key, value, beta, decay, state)
    operands = {"x": state, "update": new}
    net.results.append(net.call(f"{name}:recurrent_update", "cache_update", operands, axis=2))
    y = net.transpose(f"{name}:by_token", y, (2, 0, 1, 3)) if net.is_decode else y
    y = net.concat_heads(f"{name}:merge", net.norm_heads(f"{name}.norm", y))
    y = net.gate(name, [gate, y], "silu", net.choose_layout(y.shape[-1]))
    return net.linear(f"{name}.out_proj", y, x.shape[-1])


def _convolve(net: HeadsNet, name: str, x: Tensor, spec: DeltaNet) -> Tensor:
    """Add the short convolution, as a multiply and an add of all tokens for each of its taps."""
    y, layout = x, net.choose_layout(x.shape[-1])
    for tap in range(spec.kernel):
        operands = {"x": x, "y": net.weight(f"{name}.conv1d.tap{tap}", x.shape[-1])}
        part = net.call(f"{name}.conv1d:multiply{tap}", "mul", operands, None, layout)
        y = net.sum(f"{name}.conv1d:add{tap}", y, part) if tap else part
    return net.call(f"{name}.conv1d:silu", "silu", {"x": y}, None, layout)
