"""What a user is told of a package: what it is, and where no timing or source covers it."""

from collections.abc import Iterator

from placesim.ir.decoder import Decoder, LatentAttention
from placesim.ir.diagnostics import Diagnostic, note, warning
from placesim.targets.apple.llm.package import Package
from placesim.targets.apple.llm.rules import CoreMlRules

# The architectures that ANEMLL, CoreML-LLM or coreai-models exports, or that have been timed.
_DENSE_TYPES = frozenset(
    ("gemma3", "llama", "mistral", "olmo2", "qwen2", "qwen3", "qwen3_5", "qwen3_vl", "smollm3")
)
_KNOWN_TYPES = {
    "ane": _DENSE_TYPES | {"gemma4"},
    "gpu": _DENSE_TYPES | {"gpt_oss", "ministral3", "mixtral", "phi3", "qwen3_moe"},
}
LONGEST_TIMED = 8192


def describe_ane(package: Package, chunks: int, length: int, tokens: int) -> Diagnostic:
    """Return the note on a package for the ANE, whose prefill takes `tokens` at a time."""
    types = {"layers": package.layers, "head": package.head}
    return note("apple_llm.ane", (), chunks=chunks, length=length, tokens=tokens, **types)


def describe_gpu(package: Package, length: int) -> Diagnostic:
    """Return the note on a package for the GPU."""
    code = "apple_llm.core_ai" if package.is_core_ai else "apple_llm.gpu"
    return note(code, layers=package.layers, length=length)


def list_doubts(
    package: Package, decoder: Decoder, rules: CoreMlRules, length: int
) -> Iterator[Diagnostic]:
    """Yield where a package differs from its checkpoint, or from those that are known to run."""
    if package.obstacle and rules.device == "auto":
        yield note("apple_llm.not_on_ane", obstacle=package.obstacle)
    if package.follows_checkpoint and (form := decoder.weight_format):
        yield note("apple_llm.checkpoint", name=form.name, dtype=package.layers)
    if package.precision.kv_cache not in (None, "fp16"):
        yield warning("apple_llm.state_dtype", dtype=package.precision.kv_cache)
    elif decoder.kv_bits:
        yield note("apple_llm.wider_cache", bits=decoder.kv_bits)
    if decoder.per_layer_width:
        values = decoder.per_layer_vocab * len(decoder.layers) * decoder.per_layer_width
        yield note("apple_llm.mapped_table", size_bytes=values)
    if package.device == "gpu" and _has_palettes(package):
        yield warning("apple_llm.palettes_on_gpu")
    if what := find_untimed(package, decoder, rules):
        yield note("apple_llm.untimed", what=what)
    if decoder.model_type not in _KNOWN_TYPES[package.device]:
        device = package.device.upper()
        yield note("apple_llm.unknown_type", model_type=decoder.model_type, device=device)
    if length > LONGEST_TIMED:
        yield note("apple_llm.long_cache", longest=LONGEST_TIMED)


def find_untimed(package: Package, decoder: Decoder, rules: CoreMlRules) -> str | None:
    """Return what a package has that none of the timed ones had, if anything."""
    precisions, is_on_ane = (package.precision, *package.op_precisions), package.device == "ane"
    has_integers = any(each.name.startswith("int") for each in package.list_types())
    features = {
        "latent attention": any(isinstance(each.mixer, LatentAttention) for each in decoder.layers),
        "several users in a step": rules.most_batch != 1,
        "such activations": any(each.activations not in (None, "fp16") for each in precisions),
        "such a cache": package.precision.kv_cache not in (None, "fp16"),
        "pruned weights": any(float(each.sparsity or 0) for each in precisions),
        "integer weights on the ANE": is_on_ane and has_integers,
        "palettes on the GPU": not is_on_ane and _has_palettes(package),
    }
    return next((what for what, is_there in features.items() if is_there), None)


def _has_palettes(package: Package) -> bool:
    return any(each.name.startswith("palette") for each in package.list_types())
