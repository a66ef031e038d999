"""Read a config's keys as a `Decoder`, by the entry of its model type."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from placesim.errors import PlacesimError
from placesim.formatting import list_names
from placesim.frontends.llm import quantisation
from placesim.frontends.llm.keys import Keys
from placesim.frontends.llm.layers import LayerReader
from placesim.frontends.llm.model_types import MODEL_TYPES, NESTED_DEFAULTS
from placesim.ir.decoder import Decoder

_MOST_POSITIONS = 2**30
_TEXT_KEYS = ("text_config", "language_config", "llm_config")
# A multimodal config may have these at its top, where they hold for its text model.
_INHERITED = ("tie_word_embeddings", "dtype", "torch_dtype", "quantization_config", "quantization")
_OTHER_MODELS = ("vision_config", "audio_config")
_GENERATES = re.compile(r"(ForCausalLM|ForConditionalGeneration|LMHeadModel)$")
_DTYPES = {"float16": "fp16", "bfloat16": "bf16", "float32": "bf16", "auto": "fp16"}


def read_decoder(name: str, config: Mapping[str, Any]) -> tuple[Decoder, list[str]]:
    """Return the text model of a config, and notes on what of the config is not in it."""
    outer = Keys(config)
    nested = next((key for key in _TEXT_KEYS if config.get(key)), None)
    keys = outer
    if nested:
        inner = outer.table(nested)
        inherited = {key: config[key] for key in _INHERITED if config.get(key) is not None}
        if inner.values.get("dtype") or inner.values.get("torch_dtype"):
            inherited.pop("dtype", None)
        keys = Keys({**inherited, **inner.values}, inner.place)
    type_name = _read_type(keys)
    model_type = MODEL_TYPES[type_name]
    classes = outer.items("architectures", str)
    if classes and not any(map(_GENERATES.search, classes)):
        raise outer.refuse("architectures", "placesim reads only models that generate text")
    keys.defaults = {
        **model_type.defaults,
        **(NESTED_DEFAULTS.get(type_name, {}) if nested else {}),
    }
    for key, allowed in model_type.expected.items():
        keys.expect(key, *allowed)
    keys.get("", *model_type.ignored, *_OTHER_MODELS)
    written_dtype = keys.choice(_DTYPES, "dtype", "torch_dtype", default="float16")
    layers = LayerReader(keys, model_type, _DTYPES[written_dtype])
    has_per_layer = "gemma4" in model_type.features
    decoder = Decoder(
        name=name,
        model_type=type_name,
        vocab=keys.count("vocab_size"),
        width=layers.width,
        layers=layers.read_all(),
        max_context=_read_max_context(keys),
        dtype=_DTYPES[written_dtype],
        norm=model_type.norm,
        is_tied=keys.flag("tie_word_embeddings"),
        has_head_bias="head_bias" in model_type.features,
        has_learnt_positions=model_type.positions == "learnt",
    )
    if has_per_layer:
        decoder = replace(
            decoder,
            per_layer_width=keys.count("hidden_size_per_layer_input", least=0),
            per_layer_vocab=keys.count("vocab_size_per_layer_input"),
        )
    decoder = quantisation.apply(decoder, keys.table("quantization_config", "quantization"))
    return decoder, _list_notes(config, keys, bool(nested), written_dtype)


def _read_type(keys: Keys) -> str:
    if (given := keys.get("model_type")) is None:
        raise PlacesimError(f"{keys.place}model_type: this key is required")
    if (name := str(given).removesuffix("_text")) not in MODEL_TYPES:
        known = ", ".join(sorted(MODEL_TYPES))
        raise keys.refuse("model_type", f"placesim does not know this architecture. It has {known}")
    return name


def _read_max_context(keys: Keys) -> int:
    """Return the stated limit, or the longer one that YaRN stretches the positions to."""
    stated = keys.count("max_position_embeddings", "n_positions", most=_MOST_POSITIONS)
    rope = keys.table("rope_scaling", "rope_parameters")
    if rope.get("rope_type", "type") != "yarn":
        return stated
    trained = rope.count("original_max_position_embeddings", default=stated, most=_MOST_POSITIONS)
    return max(stated, min(int(trained * rope.number("factor", 1)), _MOST_POSITIONS))


def _list_notes(config: Mapping[str, Any], keys: Keys, is_nested: bool, dtype: str) -> list[str]:
    notes = []
    if is_nested or any(map(config.get, _OTHER_MODELS)):
        notes.append("This is the config's text model. Images and audio are not counted.")
    if any(keys.values.get(key) for key in ("num_nextn_predict_layers", "mtp_num_hidden_layers")):
        notes.append("Its layers for multi-token prediction are left out.")
    if dtype == "float32":
        notes.append("Its float32 weights are taken as bf16, as LLM runtimes load them.")
    if unknown := keys.list_unread():
        notes.append(f"These keys are unknown, and taken to change no work: {list_names(unknown)}.")
    return notes
