"""The ops of DeepSeek's multi-head latent attention, and of its sparse form.

A prefill expands the latent cache into each head's keys and values. A decode step absorbs that
expansion into its queries and its results, so that all heads read the one latent cache.
"""

from placesim.frontends.llm.decoder_net import DecoderNet
from placesim.ir import Tensor
from placesim.ir.decoder import Indexer, LatentAttention


def add_latent_attention(net: DecoderNet, name: str, x: Tensor, spec: LatentAttention) -> Tensor:
    """Add a layer's attention, whose result is still to be summed over the ranks."""
    compressed, last = x, f"{name}.q_proj"
    if spec.query_rank:
        compressed, last = net.linear(f"{name}.q_a_proj", x, spec.query_rank), f"{name}.q_b_proj"
        compressed = net.rms_norm(f"{name}.q_a_layernorm", compressed)
    query = net.linear(last, compressed, spec.heads * (spec.unrotated + spec.rotated))
    query = net.split_heads(last, query, spec.heads)
    plain, rotated = _cut_and_rotate(net, f"{name}:query", query, spec.rotated)
    new = net.linear(f"{name}.kv_a_proj_with_mqa", x, spec.kv_rank + spec.rotated)
    new = net.reshape(f"{name}:latent", new, (x.shape[0], 1, *new.shape[1:]))
    latent, position = _cut_and_rotate(net, f"{name}:key", new, spec.rotated)
    latent = net.rms_norm(f"{name}.kv_a_layernorm", latent)
    cache = net.write_cache(f"{name}:latent", net.concat(f"{name}:key", [latent, position], -1))
    window = 0
    if spec.indexer:
        chosen = _choose_keys(net, f"{name}.indexer", x, compressed, spec, spec.indexer)
        if net.step.seq == 1:
            shape, operands = (
                (*cache.shape[:2], chosen.shape[-1], cache.shape[3]),
                {"x": cache, "indices": chosen},
            )
            cache = net.op(f"{name}:gather", "gather", operands, shape, axis=2, batch_dims=1)
        else:  # Each query has its own keys, as many as in a window of that size.
            window = spec.indexer.top_k
            net.results.append(chosen)
    if net.step.phase == "decode":
        y = _attend_absorbed(net, name, plain, rotated, cache, spec)
    else:
        query = net.concat(f"{name}:query", [plain, rotated], -1)
        y = net.attend(name, {"query": query, **_expand(net, name, cache, spec)}, window)
    return net.linear(f"{name}.o_proj", net.merge_heads(name, y), x.shape[-1])


def _cut_and_rotate(net: DecoderNet, name: str, x: Tensor, rotated: int) -> tuple[Tensor, Tensor]:
    """Return the first values of each head as they are, and the last ones rotated."""
    kept = x.shape[-1] - rotated
    plain, rest = (
        net.slice(f"{name}_plain", x, 3, 0, kept),
        net.slice(f"{name}_rest", x, 3, kept, rotated),
    )
    return plain, net.rotate(f"{name}_rotate", rest, rotated)


def _expand(net: DecoderNet, name: str, cache: Tensor, spec: LatentAttention) -> dict[str, Tensor]:
    """Return every head's keys and values."""
    batch, _, keys, _ = cache.shape
    latent = net.slice(f"{name}:cached_latent", cache, 3, 0, spec.kv_rank)
    latent = net.reshape(f"{name}:cached_rows", latent, (batch, keys, spec.kv_rank))
    both = net.linear(f"{name}.kv_b_proj", latent, spec.heads * (spec.unrotated + spec.value_size))
    both = net.split_heads(f"{name}.kv_b_proj", both, spec.heads)
    position = net.slice(f"{name}:cached_position", cache, 3, spec.kv_rank, spec.rotated)
    shape = (batch, spec.heads, keys, spec.rotated)
    position = net.op(f"{name}:repeat_position", "broadcast", {"x": position}, shape, shape=shape)
    plain = net.slice(f"{name}:head_keys", both, 3, 0, spec.unrotated)
    return {
        "key": net.concat(f"{name}:keys", [plain, position], -1),
        "value": net.slice(f"{name}:values", both, 3, spec.unrotated, spec.value_size),
    }


def _attend_absorbed(
    net: DecoderNet, name: str, plain: Tensor, rotated: Tensor, cache: Tensor, spec: LatentAttention
) -> Tensor:
    """Attend in the latent space, with all heads as the queries of one."""
    batch, heads, seq, _ = plain.shape
    query = _apply_by_head(net, f"{name}.kv_b_proj.keys", plain, spec.kv_rank)
    query = net.concat(f"{name}:query", [query, rotated], -1)
    query = net.reshape(f"{name}:query_rows", query, (batch, 1, heads * seq, query.shape[-1]))
    operands = {"query": query, "key": cache, "value": cache}
    y = net.op(f"{name}:attend", "scaled_dot_product_attention", operands)
    y = net.slice(f"{name}:attended_latent", y, 3, 0, spec.kv_rank)
    y = net.reshape(f"{name}:attended_heads", y, (batch, heads, seq, spec.kv_rank))
    return _apply_by_head(net, f"{name}.kv_b_proj.values", y, spec.value_size)


def _apply_by_head(net: DecoderNet, name: str, x: Tensor, features: int) -> Tensor:
    """Multiply each head by its own matrix, which runtimes keep unquantised."""
    batch, heads, seq, size = x.shape
    x = net.transpose(f"{name}:heads_first", x, (1, 0, 2, 3))
    x = net.reshape(f"{name}:rows", x, (heads, batch * seq, size))
    x = net.product(name, x, net.weight(f"{name}.weight", heads, size, features))
    x = net.reshape(f"{name}:users", x, (heads, batch, seq, features))
    return net.transpose(f"{name}:batch_first", x, (1, 0, 2, 3))


def _choose_keys(
    net: DecoderNet, name: str, x: Tensor, compressed: Tensor, spec: LatentAttention, index: Indexer
) -> Tensor:
    """Add the lightning indexer, and return the positions that it picks for each query."""
    batch, seq, _ = x.shape
    rotated = min(spec.rotated, index.size // 2 * 2)
    query = net.linear(f"{name}.wq_b", compressed, index.heads * index.size)
    query = net.rotate(
        f"{name}:rotate_query", net.split_heads(f"{name}.wq_b", query, index.heads), rotated
    )
    key = net.layer_norm(f"{name}.k_norm", net.linear(f"{name}.wk", x, index.size))
    key = net.reshape(f"{name}:key_head", key, (batch, 1, seq, index.size))
    key = net.write_cache(f"{name}:key", net.rotate(f"{name}:rotate_key", key, rotated))
    weights, keys = net.linear(f"{name}.weights_proj", x, index.heads), key.shape[2]
    weights = net.reshape(f"{name}:weight_rows", weights, (batch, seq, 1, index.heads))
    shape = (batch, seq, 1, keys)
    if net.is_fused:  # Its kernel works as flash attention does, and stores no head's scores.
        value = net.slice(f"{name}:value", key, 3, 0, 1)
        y = net.attend(name, {"query": query, "key": key, "value": value})
        y = net.product(
            f"{name}:weigh", weights, net.transpose(f"{name}:by_query", y, (0, 2, 1, 3))
        )
        y = net.op(f"{name}:scores", "tile", {"x": y}, shape, reps=(1, 1, 1, keys))
    else:
        y = net.reshape(f"{name}:query_rows", query, (batch, 1, index.heads * seq, index.size))
        y = net.op(f"{name}:relu", "relu", {"x": net.product(f"{name}:scores", y, key, "y")})
        y = net.reshape(f"{name}:by_query", y, (batch, seq, index.heads, keys))
        y = net.product(f"{name}:weigh", weights, y)
    y = net.reshape(f"{name}:rows", y, (batch, seq, keys))
    return net.top_k(f"{name}:choose", y, min(index.top_k, keys))[1]
