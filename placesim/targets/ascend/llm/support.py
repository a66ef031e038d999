"""What vllm-ascend is known to run, by its table of models and its quantisation methods."""

from collections.abc import Iterator, Mapping
from typing import Any

from placesim.formatting import format_bytes
from placesim.ir.decoder import Decoder, DeltaNet, LatentAttention, Mixer
from placesim.ir.diagnostics import Diagnostic, note, warning
from placesim.memory.plans import Failure
from placesim.passes.precision import QUANTISED
from placesim.targets.ascend.llm.kernel_net import Engine
from placesim.targets.ascend.llm.quantisation import Scheme
from placesim.targets.ascend.llm.rules import Generation

_QWEN3_5 = "qwen3_5 qwen3_5_moe"
_ON_ATLAS_A2 = f"""{_QWEN3_5} qwen2 qwen3 qwen3_moe qwen3_next deepseek_v2 deepseek_v3 deepseek_v32
    kimi_k2 glm4_moe minimax_m2 gpt_oss llama mistral phi3 gemma2 gemma3 gemma4"""
# The model types of its supported_models.md and its tutorials.
_MODEL_TYPES: dict[Generation, list[str]] = {
    "A2": _ON_ATLAS_A2.split(),
    "A3": _ON_ATLAS_A2.split(),
    "950": f"{_QWEN3_5} deepseek_v3 gemma4".split(),
    "310P": f"{_QWEN3_5} qwen3 qwen3_moe".split(),
}
# The quantised schemes that it registers, for linear layers and for experts.
_SCHEMES = ("W8A8", "W8A16"), ("W8A8", "W4A8", "W4A16")
_FLOATS_OF_950 = ("MXFP", "FP8 (W8A8)")
_SCHEMES_310P = ("W8A8",), ("W8A8",)


def is_untimed(mixer: Mixer) -> bool:
    """Return whether no timed request had an attention of this kind."""
    return isinstance(mixer, DeltaNet) or bool(isinstance(mixer, LatentAttention) and mixer.indexer)


def is_untimed_scheme(module: str, scheme: Scheme) -> bool:
    """Return whether no timed request had a matrix of this kind in a scheme."""
    timed = ("W8A8", "W4A16") if ".experts." in module else ("W8A8",)
    return scheme.weights in QUANTISED and scheme.name not in timed


def diagnose(
    engine: Engine, decoder: Decoder, schemes: Mapping[str, Scheme], given: Mapping[str, Any]
) -> Iterator[Diagnostic]:
    """Yield each way in which what is simulated is not what vllm-ascend would load as it is."""
    generation, quantisation = engine.generation, engine.quantisation
    if decoder.model_type not in _MODEL_TYPES[generation]:
        yield note("ascend_llm.unlisted", model_type=decoder.model_type, generation=generation)
    if decoder.dtype == "bf16" and generation == "310P":
        yield note("ascend_llm.fp16")
    form = decoder.weight_format
    if form and "weights" not in given:
        scheme = quantisation.choose_for(form).name
        if generation == "950" and form.name.startswith(_FLOATS_OF_950):
            yield note("ascend_llm.narrow_floats", form=form.name, scheme=scheme)
        elif not (form.name.startswith("INT") and scheme in form.name):
            yield note("ascend_llm.requantised", form=form.name, scheme=scheme)
    asked = [str(value).lower() for key, value in given.items() if key.startswith("weights")]
    if generation == "310P" and any(each.startswith("int4") for each in asked):
        yield warning("ascend_llm.no_int4")
    known = _SCHEMES_310P if generation == "310P" else _SCHEMES
    lacking = {
        (scheme.name, "experts" if is_stack else "linear layers"): None
        for module, scheme in schemes.items()
        for is_stack in [".experts." in module]
        if scheme.weights in QUANTISED and scheme.name not in known[is_stack]
    }
    for name, what in lacking:
        yield warning("ascend_llm.no_scheme", scheme=name, what=what)


def refuse_latent_attention() -> Failure:
    """Return the failure with which the 310P's model runner meets MLA."""
    return Failure(
        op="",
        error="unsupported model",
        limit="no MLA on a 310P",
        message="vllm-ascend refuses multi-head latent attention on a 310P",
        change="Use an Atlas A2 or a later chip.",
    )


def refuse_cache(
    level: str, needed_bytes: int, room_bytes: int, state_block: int, *, is_310p: bool
) -> Failure:
    """Return the failure of too few pages. `state_block` is their size in a model with states."""
    message = f"The cache's pages need {format_bytes(needed_bytes)} of {format_bytes(room_bytes)}"
    if is_310p:
        message += ". On a 310P, vllm-ascend keeps the rest of the free memory for workspaces"
    if state_block:
        message += f". A page has {state_block:,} tokens here, and each state is padded to one"
    return Failure(
        op="",
        memory=level,
        error="cache too small",
        limit="the pages of the cache",
        needed_bytes=needed_bytes,
        available_bytes=room_bytes,
        message=message,
    )
