"""Multi-head latent attention, which tt-transformers lacks, out of the calls that it has."""

from placesim.ir import Tensor
from placesim.ir.decoder import Indexer, LatentAttention
from placesim.targets.tenstorrent.llm.heads import HeadsNet
from placesim.targets.tenstorrent.passes.dtypes import WEIGHT_DTYPE
from placesim.targets.tenstorrent.storage import TILE

_SWAP_USERS = (0, 2, 1, 3)


def add_latent_attention(net: HeadsNet, name: str, x: Tensor, spec: LatentAttention) -> Tensor:
    """Add a layer's attention, whose result is still to be summed over the chips.

    All heads read the one latent cache, as the expansion is absorbed into queries and results.
    """
    compressed, last = x, f"{name}.q_proj"
    if spec.query_rank:
        compressed, last = net.linear(f"{name}.q_a_proj", x, spec.query_rank), f"{name}.q_b_proj"
        compressed = net.norm_heads(f"{name}.q_a_layernorm", compressed)
    query = _project_heads(net, last, compressed, spec.heads, spec.unrotated + spec.rotated)
    plain, rotated = _cut_and_rotate(net, f"{name}:query", query, spec.rotated)
    plain = _apply_by_head(net, f"{name}.kv_b_proj.keys", plain, spec.kv_rank)
    query = net.concat(f"{name}:query", [plain, rotated], -1)
    new = _project_heads(net, f"{name}.kv_a_proj_with_mqa", x, 1, spec.kv_rank + spec.rotated)
    latent, position = _cut_and_rotate(net, f"{name}:key", new, spec.rotated)
    latent = net.norm_heads(f"{name}.kv_a_layernorm", latent)
    cache = net.write_cache(f"{name}:latent", net.concat(f"{name}:key", [latent, position], -1))
    if spec.indexer:
        _choose_keys(net, f"{name}.indexer", x, compressed, spec.indexer)
    window = spec.indexer.top_k if spec.indexer else 0
    y = net.attend_to(f"{name}:attend", query, cache, cache, window, spec.kv_rank)
    y = _apply_by_head(net, f"{name}.kv_b_proj.values", y, spec.value_size)
    return net.linear(f"{name}.o_proj", net.concat_heads(f"{name}:merge", y), x.shape[-1])


def _project_heads(net: HeadsNet, name: str, x: Tensor, heads: int, size: int) -> Tensor:
    return net.create_heads(f"{name}:heads", net.linear(name, x, heads * size), [heads], size)[0]


def _cut_and_rotate(net: HeadsNet, name: str, x: Tensor, rotated: int) -> tuple[Tensor, Tensor]:
    """Return the first values of each head as they are, and the last ones rotated."""
    kept = x.shape[-1] - rotated
    rest = net.rotate(f"{name}_rotate", net.slice(f"{name}_rest", x, 3, kept, rotated), rotated)
    return net.slice(f"{name}_plain", x, 3, 0, kept), rest


def _apply_by_head(net: HeadsNet, name: str, x: Tensor, features: int) -> Tensor:
    """Multiply each head by its own matrix."""
    x = net.transpose(f"{name}:heads_first", x, _SWAP_USERS) if net.is_decode else x
    operands = {"x": x, "y": net.weight(f"{name}.weight", 1, x.shape[1], x.shape[3], features)}
    weights = net.dtypes.for_checkpoint(net.dtypes.attention, net.find_format(name))
    shape, attrs = (*x.shape[:3], features), {WEIGHT_DTYPE: weights}
    config, dtype = ("reuse", x.dtype) if net.is_decode else ("", net.dtypes.narrowed)
    y = net.call(name, "matmul", operands, shape, config, dtype, **attrs)
    return net.transpose(f"{name}:users_first", y, _SWAP_USERS) if net.is_decode else y


def _choose_keys(net: HeadsNet, name: str, x: Tensor, compressed: Tensor, index: Indexer) -> None:
    """Add the lightning indexer. Its scores cost as much as an attention with thin values."""
    query = _project_heads(net, f"{name}.wq_b", compressed, index.heads, index.size)
    key = net.norm_heads(f"{name}.k_norm", _project_heads(net, f"{name}.wk", x, 1, index.size))
    cache = net.write_cache(f"{name}:key", key)
    net.linear(f"{name}.weights_proj", x, index.heads)
    if net.count_keys() > index.top_k:
        net.attend_to(f"{name}:scores", query, cache, cache, 0, TILE)
