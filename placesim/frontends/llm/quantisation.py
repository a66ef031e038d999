"""Read a config's `quantization_config`: which matrices are stored in which format."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from fnmatch import translate
from math import prod
from typing import NamedTuple

from placesim.errors import PlacesimError
from placesim.formatting import clip
from placesim.frontends.llm.keys import Keys
from placesim.ir.decoder import Decoder, DeltaNet, LatentAttention, Layer, WeightFormat

_MXFP4 = WeightFormat("MXFP4", 4, 32, 8)
_FP8 = WeightFormat("FP8", 8, 0, 32, 8)
_MODELOPT = {
    "FP8": _FP8,
    "MXFP8": WeightFormat("MXFP8", 8, 32, 8, 8),
    "NVFP4": WeightFormat("NVFP4", 4, 16, 8, 4),
    "W4A16_NVFP4": WeightFormat("NVFP4", 4, 16, 8),
}
_SPARED = ("modules_to_not_convert", "ignore", "ignored_layers", "exclude_modules")
_HEAD = "lm_head"
_MOST_PATTERNS = 5000
_MOST_REPEATS, _MOST_GROUPS = 4, 6
# The names that checkpoints give to placesim's modules, where they differ.
_OTHER_NAMES = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj"),
    **dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj"),
    "in_proj_qkv": "in_proj_qkvz",
    "in_proj_z": "in_proj_qkvz",
    "shared_experts": "shared_expert",
    "experts": "experts.0",
    "mlp": "block_sparse_moe",
}


class _Rule(NamedTuple):
    matches: Callable[[str], object]
    format: WeightFormat | None


def apply(decoder: Decoder, keys: Keys) -> Decoder:
    """Return the decoder with the format of each quantised module. Routers stay as they are."""
    if not keys.values:
        return decoder
    rules = list(_list_rules(keys))

    def find_format(path: str) -> WeightFormat | None:
        names = list(_spell(path))
        return next((rule.format for rule in rules if any(map(rule.matches, names))), None)

    distinct: dict[Layer, Layer] = {}
    layers = []
    for at, layer in enumerate(decoder.layers):
        found = ((each, find_format(f"model.layers.{at}.{each}")) for each in _list_modules(layer))
        layer = replace(layer, formats=tuple((path, form) for path, form in found if form))
        layers.append(distinct.setdefault(layer, layer))
    head_format = find_format(_HEAD) if _includes_head(keys) else None
    has_narrow_cache = keys.get("kv_cache_scheme", "kv_cache_quant_algo")
    return replace(
        decoder,
        layers=tuple(layers),
        head_format=head_format,
        kv_bits=8 if has_narrow_cache else None,
    )


def _read_method(keys: Keys) -> str:
    """Return the tool that quantised the checkpoint. MLX and older ModelOpt name none."""
    usual = "modelopt" if keys.get("quant_algo") else "mlx" if keys.get("bits") else None
    return keys.choice({*_READERS, "compressed-tensors", "modelopt"}, "quant_method", default=usual)


def _includes_head(keys: Keys) -> bool:
    is_by_targets = _read_method(keys) in ("compressed-tensors", "modelopt", "mlx")
    return is_by_targets or keys.flag(_HEAD)


def _list_rules(keys: Keys) -> Iterator[_Rule]:
    """Yield the rules in order. The first that matches a module gives its format."""
    method = _read_method(keys)
    for key in ("sparsity_config", "dynamic", "extra_config", "modules_in_block_to_quantize"):
        keys.expect(key, {}, [])
    for key in (*_SPARED, "llm_int8_skip_modules"):
        if patterns := keys.items(key, str):
            yield _Rule(_compile(patterns, f"{keys.place}{key}"), None)
    if method in _READERS:
        yield _Rule(bool, _READERS[method](keys))
        return
    by_format: dict[WeightFormat, list[str]] = {}
    listed = keys.table("quantized_layers")
    for name in listed.values:
        by_format.setdefault(_read_modelopt(listed.table(name)), []).append(name)
    groups = keys.table("config_groups")
    for group in map(groups.table, groups.values):
        by_format.setdefault(_read_group(group), []).extend(group.items("targets", str))
    for form, targets in sorted(by_format.items(), key=lambda item: "Linear" in item[1]):
        yield _Rule(bool if "Linear" in targets else _compile(targets, keys.place[:-1]), form)
    if not by_format:
        yield _Rule(bool, _read_modelopt(keys))


def _read_modelopt(keys: Keys) -> WeightFormat:
    return _MODELOPT[keys.choice(_MODELOPT, "quant_algo")]


def _read_group(group: Keys) -> WeightFormat:
    """Return the format of one of compressed-tensors' groups."""
    weights = group.table("weights")
    bits, is_float = weights.count("num_bits", most=16), weights.get("type") == "float"
    activation_bits = group.table("input_activations").count("num_bits", default=16, most=16)
    size = max(weights.count("group_size", default=0, least=-1), 0)
    size = prod(weights.items("block_structure", int)[:2] or [size])
    name = f"{'FP' if is_float else 'INT'}{bits} (W{bits}A{activation_bits})"
    return WeightFormat(
        name, bits, max(size, 0), 8 if is_float and bits < 8 else 16, activation_bits
    )


def _read_grouped_integers(keys: Keys) -> WeightFormat:
    """Return integer codes in groups, each with a 16-bit scale and a zero point."""
    bits, method = keys.count("bits", "w_bit", most=8), _read_method(keys)
    group = max(keys.count("group_size", "q_group_size", default=128, least=-1), 0)
    zero_bits = 16 if method == "mlx" else bits
    return WeightFormat(f"{method.upper()} int{bits}", bits, group, 16 + zero_bits)


def _read_fp8(keys: Keys) -> WeightFormat:
    return _FP8._replace(group=max(prod(keys.items("weight_block_size", int)[:2] or [0]), 0))


def _read_bitsandbytes(keys: Keys) -> WeightFormat:
    if not keys.flag("load_in_4bit", "_load_in_4bit"):
        return WeightFormat("bitsandbytes int8", 8, 0, 32)
    scale_bits = 8 if keys.flag("bnb_4bit_use_double_quant") else 32
    return WeightFormat("bitsandbytes 4-bit", 4, 64, scale_bits)


_READERS: dict[str, Callable[[Keys], WeightFormat]] = {
    **dict.fromkeys(("awq", "gptq", "auto-round", "mlx"), _read_grouped_integers),
    **dict.fromkeys(("fp8", "fbgemm_fp8"), _read_fp8),
    "bitsandbytes": _read_bitsandbytes,
    "mxfp4": lambda _: _MXFP4,
}


def _compile(patterns: Sequence[str], place: str) -> Callable[[str], bool]:
    """Return a test of a module's path against parts of paths, globs, and 're:' expressions."""
    if len(patterns) > _MOST_PATTERNS * 20:
        raise PlacesimError(f"{place}: it has over {_MOST_PATTERNS * 20:,} patterns")
    plain, expressions = set(), []
    for pattern in patterns:
        pattern = re.sub(r"^(model\.)?language_model\.(model\.)?", "model.", pattern)
        if pattern.startswith("re:"):
            expressions.append(_compile_expression(pattern.removeprefix("re:"), place))
        elif "*" in pattern:
            expressions.append(re.compile(translate(f"*{pattern.strip('*')}*")))
        else:
            plain.add(pattern.strip("."))
    if len(expressions) > _MOST_PATTERNS:
        raise PlacesimError(f"{place}: it has over {_MOST_PATTERNS:,} patterns")

    def matches(path: str) -> bool:
        parts = path.split(".")
        ends = range(len(parts) + 1)
        spans = (".".join(parts[start:stop]) for stop in ends for start in range(stop))
        return not plain.isdisjoint(spans) or any(each.match(path) for each in expressions)

    return matches


def _compile_expression(pattern: str, place: str) -> re.Pattern[str]:
    """Compile a regular expression, unless matching it could take exponential time."""
    repeats, groups = len(re.findall(r"[*+{?]", pattern)), pattern.count("(")
    try:
        if repeats > _MOST_REPEATS or groups > _MOST_GROUPS or re.search(r"\)[*+{]", pattern):
            raise re.error("it has too many repeats")
        return re.compile(re.sub(r"language_model\\?\.", "", pattern))
    except (re.error, OverflowError) as error:
        raise PlacesimError(f"{place}: '{clip(pattern, 60)}' cannot be used: {error}") from None


def _spell(path: str) -> Iterator[str]:
    """Yield a module's path as placesim has it, and as checkpoints of other types may."""
    yield path
    parts = path.split(".")
    for at, part in enumerate(parts):
        if part in _OTHER_NAMES:
            yield ".".join((*parts[:at], _OTHER_NAMES[part], *parts[at + 1 :]))
    if ".experts." in path:
        yield path.replace(".experts.", ".experts.0.").replace("gate_up_proj", "gate_proj")


def _list_modules(layer: Layer) -> Iterator[str]:
    """Yield the paths of the linear layers that a checkpoint may quantise."""
    if isinstance(layer.mixer, DeltaNet):
        yield from (f"linear_attn.{each}" for each in ("in_proj_qkv", "in_proj_z", "out_proj"))
    elif isinstance(layer.mixer, LatentAttention):
        names = "q_proj q_a_proj q_b_proj kv_a_proj_with_mqa kv_b_proj o_proj indexer.wq_b"
        yield from (f"self_attn.{each}" for each in names.split())
    else:
        yield from (f"self_attn.{each}_proj" for each in "qkvo")
    mlps = ["mlp"] if layer.mlp else []
    if layer.experts:
        yield from ("mlp.experts.gate_up_proj", "mlp.experts.down_proj")
        mlps += ["mlp.shared_experts"] if layer.experts.shared else []
    yield from (f"{mlp}.{each}_proj" for mlp in mlps for each in ("gate", "up", "down"))
