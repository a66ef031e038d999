"""The calls of tt-transformers' attention.py."""

from placesim.ir import Attribute, Tensor
from placesim.ir.decoder import Attention
from placesim.targets.tenstorrent.llm.heads import HeadsNet
from placesim.targets.tenstorrent.llm.mesh import SIDE
from placesim.targets.tenstorrent.llm.precision import BF16
from placesim.targets.tenstorrent.llm.ttnn_net import SHORTEST_PREFILL, list_core_counts
from placesim.targets.tenstorrent.storage import L1, TILE

_BLACKHOLE_QKV_ROWS = 10
_MOST_OUTPUT_ROWS = 1024
_GATHERING_CHIPS = 8


def add_attention(net: HeadsNet, name: str, x: Tensor, spec: Attention) -> Tensor:
    """Add a layer's attention, whose result is a chip's own part or still to be summed."""
    heads = [spec.heads] if spec.shares_cache else [spec.heads, spec.kv_heads, spec.kv_heads]
    joined = _project_qkv(net, f"{name}.qkv_proj", x, sum(heads) * spec.size, spec)
    if spec.qk_norm == "projection":
        joined = _norm_projection(net, f"{name}.qk_norm", joined)
    query, *new = net.create_heads(f"{name}:heads", joined, heads, spec.size)
    query = net.norm_heads(f"{name}.q_norm", query) if spec.qk_norm == "head" else query
    query = net.rotate(f"{name}:rotate_query", query, spec.rotated)
    if new:
        key, value = new
        key = net.norm_heads(f"{name}.k_norm", key) if spec.qk_norm == "head" else key
        key = net.rotate(f"{name}:rotate_key", key, spec.rotated)
        value = net.norm_heads(f"{name}.v_norm", value) if spec.has_value_norm else value
        key = net.write_cache(f"{name}:key", key)
        net.last_caches[spec.window] = key, net.write_cache(f"{name}:value", value)
    y = net.attend_to(f"{name}:attend", query, *net.last_caches[spec.window], spec.window)
    y = net.concat_heads(f"{name}:merge", y)
    if spec.has_gate:
        gate = net.linear(f"{name}.gate_proj", x, y.shape[-1])
        y = net.gate(name, [gate, y], "sigmoid", net.choose_layout(y.shape[-1]))
    if net.is_decode:
        y = net.exchange(f"{name}:gather_users", "all_gather", y, net.mesh.down, 0, L1)
    y = _project_output(net, f"{name}.o_proj", y, spec)
    return net.add_bias(f"{name}.o_proj", y) if spec.has_output_bias else y


def _project_qkv(net: HeadsNet, name: str, x: Tensor, features: int, spec: Attention) -> Tensor:
    attrs: dict[str, Attribute] = {}
    if net.is_one_tile:
        config = net.shard_weights(x.shape[-1], features, layout="" if spec.has_bias else L1)
    else:
        attrs["core_grid"] = net.limit_grid(_BLACKHOLE_QKV_ROWS if net.mesh.is_blackhole else SIDE)
        attrs["minimal"] = net.rows > SHORTEST_PREFILL
        config = "" if attrs["minimal"] else net.multicast(x.shape[-1], _MOST_OUTPUT_ROWS, block=1)
    y = net.project(name, x, features, net.dtypes.attention, config, fp32_dest_acc_en=True, **attrs)
    return net.sum_down(f"{name}:all_reduce", net.add_bias(name, y) if spec.has_bias else y)


def _norm_projection(net: HeadsNet, name: str, x: Tensor) -> Tensor:
    """Add a norm over all heads of the queries and of the keys, for which chips share sums."""
    if (chips := net.mesh.across) > 1:
        shape = (*x.shape[:-1], TILE)
        sums = net.call(f"{name}:squares", "reduce_sum", {"x": x}, shape, axes=(-1,))
        net.exchange(f"{name}:sums", "all_gather", sums, chips, TILE * chips)
    operands = {"x": x, "gamma": net.weight(f"{name}.weight", x.shape[-1])}
    return net.call(name, "rms_norm", operands, None, net.choose_layout(x.shape[-1]), axes=(-1,))


def _project_output(net: HeadsNet, name: str, x: Tensor, spec: Attention) -> Tensor:
    """Add the output projection. Eight chips may gather its input, and each make its own part."""
    features, is_gathering = net.input_width, _gathers_heads(net)
    attrs: dict[str, Attribute] = {"fp32_dest_acc_en": True}
    if is_gathering:
        features, width = net.residual_width, x.shape[-1] * _GATHERING_CHIPS
        layout = net.choose_layout(width, SIDE)
        x = net.exchange(f"{name}:all_gather", "all_gather", x, _GATHERING_CHIPS, width, layout)
    depth, dtype = x.shape[-1], BF16
    if not net.is_one_tile:
        config, dtype = net.multicast(depth, _MOST_OUTPUT_ROWS), net.dtypes.narrowed
        attrs["core_grid"] = net.limit_grid()
    elif is_gathering:
        config = f"{net.choose_layout(features, SIDE)} mcast_in0"
    else:  # The input stays where the merge has put it, with a head on each core.
        counts = list_core_counts(depth // TILE, net.setup.grid)
        config = net.shard_weights(depth, features, next(n for n in counts if n <= spec.heads))
    return net.project(name, x, features, net.dtypes.attention, config, dtype, **attrs)


def _gathers_heads(net: HeadsNet) -> bool:
    """Return use_fused_all_gather_matmul. A layer whose blocks share one sum cannot have it."""
    is_even = net.decoder.width % (TILE * _GATHERING_CHIPS * SIDE) == 0
    is_alone = not net.decoder.layers[0].wiring.startswith("parallel")
    return is_even and is_alone and (net.mesh.across, net.mesh.down) == (_GATHERING_CHIPS, 1)
