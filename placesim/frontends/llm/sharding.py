"""Tensor, pipeline and expert parallelism: the part of a decoder that one rank holds.

The splits are Megatron's, as vLLM makes them. A projection into heads or into an MLP is cut by its
outputs, and the one out of them by its inputs, so each block ends with one sum over the ranks.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import accumulate, pairwise

from placesim.errors import PlacesimError
from placesim.integers import ceil_div
from placesim.ir.decoder import Attention, Decoder, DeltaNet, Layer, Mixer, Mlp, Split

MOST_CHIPS = 1024

SplitRule = Callable[[Decoder, Split], str | None]
"""Returns why a runtime cannot split a decoder in some way, or None if it can."""


def explain_impossible(decoder: Decoder, split: Split) -> str | None:
    """Return why a decoder's own sizes rule out a split, or None if they do not."""
    tp, pp, ep = split
    if ep > 1 and not decoder.has_experts:
        return "the model has no experts"
    if tp % ep and ep % tp:
        return "one of tp and ep must divide the other"
    if pp > len(decoder.layers):
        return f"the model has {len(decoder.layers)} layers"
    layers = decoder.distinct_layers
    mixers = [layer.mixer for layer in layers]
    if pp > 1 and any(isinstance(each, Attention) and each.shares_cache for each in mixers):
        return "the model's later layers read the caches of earlier ones"
    if pp > 1 and decoder.per_layer_width:
        return "every layer of the model reads an embedding of its own"
    for layer in layers:
        for size, what, parts in _list_cuts(layer, split):
            if size % parts:
                return f"{parts} chips cannot share {size:,} {what} evenly"
    return None


def check_degrees(split: Split) -> None:
    """Raise for a degree that no model can have."""
    for key, degree in split._asdict().items():
        if type(degree) is not int or not 1 <= degree <= MOST_CHIPS:
            raise PlacesimError(f"{key}={degree}: it must be from 1 to {MOST_CHIPS:,}")


def check_split(decoder: Decoder, split: Split, rule: SplitRule = explain_impossible) -> None:
    """Raise for a split that a rule refuses, with the cause and the degrees that would do."""
    check_degrees(split)
    if (cause := rule(decoder, split)) is None:
        return

    def list_possible(base: Split, key: str) -> list[int]:
        degrees = range(1, MOST_CHIPS + 1)
        return [n for n in degrees if rule(decoder, base._replace(**{key: n})) is None]

    # A degree that can be mended alone is named, or else each that fails even alone.
    keys = [key for key, degree in split._asdict().items() if degree > 1]
    ways = {key: found for key in keys if (found := list_possible(split, key))}
    ways = ways or {key: found for key in keys if (found := list_possible(Split(), key))}
    listed = ", or ".join(f"{key} can be {_format_degrees(each)}" for key, each in ways.items())
    raise PlacesimError(f"{format_split(split)} is not possible, as {cause}. {listed}".strip(". "))


def format_split(split: Split) -> str:
    """Return the degrees that are above 1, as in 'tp=4 pp=2'."""
    return " ".join(f"{key}={n}" for key, n in split._asdict().items() if n > 1) or "tp=1"


def _format_degrees(degrees: list[int]) -> str:
    if len(degrees) > 3 and degrees[-1] == len(degrees):
        return f"1 to {degrees[-1]}"
    *others, last = map(str, degrees)
    return f"{', '.join(others)} or {last}" if others else last


def shard(decoder: Decoder, split: Split) -> Decoder:
    """Return a decoder with the heads, widths and vocabulary that one rank has of each layer."""
    if split == decoder.split:
        return decoder
    shards = {layer: _shard_layer(layer, split) for layer in decoder.distinct_layers}
    return replace(
        decoder,
        layers=tuple(map(shards.__getitem__, decoder.layers)),
        vocab=ceil_div(decoder.vocab, split.tp),
        per_layer_vocab=ceil_div(decoder.per_layer_vocab, split.tp),
        split=split,
    )


def list_stages(layers: int, pp: int) -> list[range]:
    """Return each stage's layers. Spare ones go before the last stage, which has the head."""
    share, spare = divmod(layers, pp)
    sizes = (share + 1 if pp - 1 - spare <= at < pp - 1 else share for at in range(pp))
    return [range(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]


def _list_cuts(layer: Layer, split: Split) -> Iterator[tuple[int, str, int]]:
    """Yield each size that a split cuts, with its name and the number of parts."""
    mixer, tp = layer.mixer, split.tp
    if isinstance(mixer, DeltaNet):
        yield mixer.key_heads, "key heads of linear attention", tp
    else:
        yield mixer.heads, "heads", tp
    # With more chips than KV heads, several chips keep a copy of each.
    if isinstance(mixer, Attention) and tp % mixer.kv_heads:
        yield mixer.kv_heads, "KV heads", tp
    if layer.mlp:
        yield layer.mlp.width, "columns of an MLP", tp
    if experts := layer.experts:
        yield experts.count, "experts", split.ep
        yield experts.expert.width, "columns of an expert", _count_expert_parts(split)
        if experts.shared:
            yield experts.shared.width, "columns of the shared experts", tp


def _count_expert_parts(split: Split) -> int:
    return max(split.tp // split.ep, 1)


def _shard_layer(layer: Layer, split: Split) -> Layer:
    experts = layer.experts and replace(
        layer.experts,
        expert=_shard_mlp(layer.experts.expert, _count_expert_parts(split)),
        shared=layer.experts.shared and _shard_mlp(layer.experts.shared, split.tp),
    )
    mixer, mlp = _shard_mixer(layer.mixer, split.tp), layer.mlp and _shard_mlp(layer.mlp, split.tp)
    return replace(layer, mixer=mixer, mlp=mlp, experts=experts)


def _shard_mlp(mlp: Mlp, parts: int) -> Mlp:
    return replace(mlp, width=ceil_div(mlp.width, parts))


def _shard_mixer(mixer: Mixer, tp: int) -> Mixer:
    if isinstance(mixer, DeltaNet):
        return replace(mixer, key_heads=mixer.key_heads // tp, value_heads=mixer.value_heads // tp)
    if isinstance(mixer, Attention):
        return replace(mixer, heads=mixer.heads // tp, kv_heads=max(mixer.kv_heads // tp, 1))
    # Every rank keeps the whole latent cache, and the whole indexer.
    return replace(mixer, heads=mixer.heads // tp)
