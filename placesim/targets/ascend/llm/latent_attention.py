"""The kernels of latent attention, as in vllm-ascend's mla_v1.py, and of sfa_v1.py's sparse form.

A decode step absorbs the expansion of the latent cache into its queries and its results. A prefill
expands the cache, unless it is sparse, where each token has keys of its own.
"""

from placesim.ir import AttentionDims, MatmulDims, Tensor
from placesim.ir.decoder import Indexer, LatentAttention
from placesim.targets.ascend.llm.kernel_net import KernelNet


def add_latent_attention(net: KernelNet, name: str, x: Tensor, spec: LatentAttention) -> Tensor:
    """Add a layer's attention, whose result is still to be summed over the ranks."""
    width, compressed, last = spec.kv_rank + spec.rotated, x, f"{name}.q_proj"
    if spec.query_rank:
        joined = net.linear(f"{name}.fused_qkv_a_proj", x, spec.query_rank + width)
        compressed = net.cut(f"{name}:compressed", joined, spec.query_rank)
        compressed, last = net.rms_norm(f"{name}.q_a_layernorm", compressed), f"{name}.q_b_proj"
        new = net.cut(f"{name}:latent", joined, width)
    else:
        new = net.linear(f"{name}.kv_a_proj_with_mqa", x, width)
    query = net.linear(last, compressed, spec.heads * (spec.unrotated + spec.rotated))
    rotated = net.cut(f"{name}:query_rest", query, spec.heads * spec.rotated)
    [rotated] = net.rotate_together(f"{name}:rotate_query", [rotated])
    plain = net.cut(f"{name}:query_plain", query, spec.heads * spec.unrotated)
    gamma = net.weight(f"{name}.kv_a_layernorm.weight", spec.kv_rank)
    cache = net.declare_cache(f"{name}:latent", width)
    cache = net.write_pages(f"{name}:write", "KvRmsNormRopeCache", cache, update=new, gamma=gamma)
    operands = {"query": plain, "rotated": rotated}
    if spec.indexer:
        operands["indices"] = _choose_keys(net, f"{name}.indexer", x, compressed, spec.indexer)
    is_absorbed = spec.indexer or net.step.phase == "decode"
    y = (_attend_absorbed if is_absorbed else _attend_expanded)(net, name, operands, cache, spec)
    return net.linear(f"{name}.o_proj", y, x.shape[-1])


def _attend_absorbed(
    net: KernelNet, name: str, operands: dict[str, Tensor], cache: Tensor, spec: LatentAttention
) -> Tensor:
    step, keys = net.step, cache.shape[2]
    query = _apply_by_head(net, f"{name}.kv_b_proj", "keys", operands["query"], spec, spec.kv_rank)
    sequences, queries, kernel = step.batch, step.seq, "FusedInferAttentionScore"
    if spec.indexer:
        # On average, a token of a prefill has half of its own pass before it.
        keys = min(spec.indexer.top_k, keys - (step.seq - 1) // 2)
        sequences, queries, kernel = step.tokens, 1, "SparseFlashAttention"
    dims = AttentionDims(
        batch=sequences * spec.heads,
        queries=queries,
        keys=keys,
        key_size=cache.shape[3],
        value_size=spec.kv_rank,
    )
    operands = operands | {"query": query, "key": cache}
    y = net.attend_by_kernel(f"{name}:attend", kernel, operands, dims, (spec.heads, 1))
    return _apply_by_head(net, f"{name}.kv_b_proj", "values", y, spec, spec.value_size)


def _apply_by_head(
    net: KernelNet, module: str, part: str, x: Tensor, spec: LatentAttention, features: int
) -> Tensor:
    """Multiply each head by its own matrix, which stays in floats."""
    size, name = x.shape[-1] // spec.heads, f"{module}:{part}"
    operands = {"x": x, "y": net.weight(f"{module}.{part}", spec.heads, size, features)}
    dims = MatmulDims(batch=spec.heads, m=net.step.tokens, k=size, n=features)
    shape = (*x.shape[:-1], spec.heads * features)
    return net.launch(name, "TransposeBatchMatMul", "matmul", operands, shape, dims=dims)[0]


def _attend_expanded(
    net: KernelNet, name: str, operands: dict[str, Tensor], cache: Tensor, spec: LatentAttention
) -> Tensor:
    """Attend to every head's own keys and values, which are made anew for earlier chunks too."""
    batch, _, keys, _ = cache.shape
    shape = (batch, keys, spec.kv_rank)
    [latent] = net.launch(f"{name}:load", "GatherPaKvCache", "gather", {"x": cache}, shape)
    both = net.linear(f"{name}.kv_b_proj", latent, spec.heads * (spec.unrotated + spec.value_size))
    key_size = spec.unrotated + spec.rotated
    shape = (batch, keys, spec.heads * key_size)
    [key] = net.launch(f"{name}:keys", "ConcatD", "copy", {"x": both}, shape)
    value = net.cut(f"{name}:values", both, spec.heads * spec.value_size)
    dims = AttentionDims(
        batch=batch * spec.heads,
        queries=net.step.seq,
        keys=keys,
        key_size=key_size,
        value_size=spec.value_size,
    )
    operands, heads = operands | {"key": key, "value": value}, (spec.heads, spec.heads)
    kernel = "FusedInferAttentionScore"
    return net.attend_by_kernel(f"{name}:attend", kernel, operands, dims, heads, is_causal=True)


def _choose_keys(net: KernelNet, name: str, x: Tensor, compressed: Tensor, spec: Indexer) -> Tensor:
    """Add the lightning indexer, and return the positions that it picks for each token."""
    step, query = net.step, net.linear(f"{name}.wq_b", compressed, spec.heads * spec.size)
    [query] = net.rotate_together(f"{name}:rotate_query", [query])
    joined = net.linear(f"{name}.wk_weights_proj", x, spec.size + spec.heads)
    key = net.layer_norm(f"{name}.k_norm", net.cut(f"{name}:key", joined, spec.size))
    [key] = net.rotate_together(f"{name}:rotate_key", [key])
    cache = net.declare_cache(f"{name}:key", spec.size)
    cache = net.write_pages(f"{name}:write", "ScatterNdUpdate", cache, update=key)
    keys = cache.shape[2]
    dims = AttentionDims(
        batch=step.batch * spec.heads, queries=step.seq, keys=keys, key_size=spec.size, value_size=0
    )
    return net.launch(
        f"{name}:choose",
        "LightningIndexer",
        "scaled_dot_product_attention",
        {"query": query, "key": cache, "weights": joined},
        (step.batch, step.seq, min(spec.top_k, keys)),
        dtypes=["int32"],
        dims=dims,
        heads=spec.heads,
        kv_heads=1,
        is_causal=True,
        splits_keys=step.seq == 1,
        fused_operators=("relu", "mul", "reduce_sum"),
    )[0]
