"""The published rates of language models on Apple's chips, each as a request that `llm` takes.

Left out: LFM2.5, whose short convolutions placesim does not read.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any

from placesim.api.llm.deployment import Workload
from placesim.frontends.llm.architecture import read_decoder
from placesim.ir.decoder import Attention, Decoder
from refit import llm
from refit.apple_ops import Record, name_chip
from refit.llm import Timed

ANE_DECODE, ANE_PREFILL = "ANE, decode", "ANE, first token"
COREML_DECODE, COREML_PREFILL = "GPU under Core ML, decode", "GPU under Core ML, first token"
COREAI_DECODE, COREAI_PREFILL = "GPU under Core AI, decode", "GPU under Core AI, first token"
COLD_START = "Not modelled: a short prompt after a cold launch"
OWN_PREFILL = "Not this stack: CoreML-LLM's first token"
PASSED_CACHE = "Not this stack: a cache passed in and out"
ANE_PACKAGE_ON_GPU = "Not this stack: a package for the ANE, on the GPU"
GROUPS = (
    *(ANE_DECODE, ANE_PREFILL, COREML_DECODE, COREML_PREFILL, COREAI_DECODE, COREAI_PREFILL),
    *(COLD_START, OWN_PREFILL, PASSED_CACHE, ANE_PACKAGE_ON_GPU),
)
UNREAD = ("LFM2.5-350M",)

_QWEN2_5_TUNINGS = ("DeepSeek-R1-Distill-Qwen-1.5B", "TinySwallow-1.5B", "VibeThinker-1.5B")
_CONFIGS = {
    "Gemma-3-1B": "gemma-3-1b-it",
    "Gemma-3-4B": "gemma-3-4b-it",
    "Gemma-4-E2B": "gemma-4-E2B-it",
    "Llama-2-7B": "Llama-2-7b-hf",
    "Llama-3.1-8B": "Meta-Llama-3.1-8B",
    "Mistral-7B-v0.3": "Mistral-7B-Instruct-v0.3",
}
_SIZE_KEYS = (
    *("model_type", "num_hidden_layers", "hidden_size", "intermediate_size"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size"),
)
_E4B_LAYERS = (["sliding_attention"] * 5 + ["full_attention"]) * 7
# The models without a config in the data: their values of `_SIZE_KEYS`, and any other keys.
_REBUILT: dict[str, tuple[tuple[Any, ...], dict[str, Any]]] = {
    # Source: litgpt/config.py of github.com/Lightning-AI/litgpt.
    "Qwen2.5-1.5B": (("qwen2", 28, 1536, 8960, 12, 2, 128, 151936), {}),
    "Gemma-3-12B": (("gemma3", 48, 3840, 15360, 16, 8, 256, 262144), {"sliding_window": 1024}),
    # Source: src/maxtext/configs/models of github.com/AI-Hypercomputer/maxtext.
    "Qwen3-VL-2B": (("qwen3", 28, 2048, 6144, 16, 8, 128, 151936), {}),
    "Gemma-4-E4B": (
        ("gemma4", 42, 2560, 10240, 8, 2, 256, 262144),
        {"num_kv_shared_layers": 18, "layer_types": _E4B_LAYERS},
    ),
    # Source: examples/models/qwen3_5/config/2b_config.json of github.com/pytorch/executorch.
    "Qwen3.5-2B": (
        ("qwen3_5", 24, 2048, 6144, 8, 2, 256, 248320),
        {"linear_num_key_heads": 16, "linear_num_value_heads": 16},
    ),
    # Source: the defaults of SmolLM3Config in transformers.
    "SmolLM3-3B": (("smollm3", 36, 2048, 11008, 16, 4, 128, 128256), {}),
    # Source: olmo2_1B_v2 of github.com/allenai/OLMo-core, and issue 900 of allenai/OLMo.
    "OLMo-2-1B": (("olmo2", 16, 2048, 8192, 16, 16, 128, 100352), {"tie_word_embeddings": False}),
    # These two are as public ports of the models state them.
    "Gemma-3-270M": (("gemma3", 18, 640, 2048, 4, 1, 256, 262144), {"sliding_window": 512}),
    "Ministral-3-3B": (("ministral3", 26, 3072, 9216, 32, 8, 128, 131072), {}),
}
# Assumptions, for the rows that give no lengths. Most such rows say "20-30 tokens".
_SHORT_PROMPT, _SHORT_OUTPUT = 25, 128
# The middle of the "227-250 tokens" that some rows give.
_PADDED_PROMPT = 240


@cache
def timings() -> list[Timed]:
    """Return the decode steps and the first tokens of every row whose model can be read."""
    rows = (each for each in llm.read_table("apple.csv") if each["model"] not in UNREAD)
    return [timed for row in rows for timed in _read_row(row)]


def name_runtime(timed: Timed) -> str:
    """Return whose package a timing on the ANE is of."""
    known = ("ANEMLL", "CoreML-LLM", "Core AI")
    return next((each for each in known if each in timed.name), "coreml-llm-cli")


@cache
def _read_model(name: str) -> Decoder:
    if name not in _REBUILT:
        return llm.read_config(_CONFIGS.get(name, name))
    sizes, others = _REBUILT[name]
    usual = {"tie_word_embeddings": True, "max_position_embeddings": 32768}
    config = usual | dict(zip(_SIZE_KEYS, sizes, strict=True)) | others
    return read_decoder(name, config)[0]


def _read_row(row: Record) -> Iterator[Timed]:
    model = "Qwen2.5-1.5B" if row["model"] in _QWEN2_5_TUNINGS else row["model"]
    decoder, work = _read_model(model), _read_workload(row)
    if "local layers keep a full-length cache" in row["note"]:
        decoder = _widen_windows(decoder, int(row["cache_length"]))
    groups = _choose_groups(row)
    first_ms = float(row["ttft_ms"] or 0)
    if row["prefill_tokens_per_s"] and not first_ms:
        first_ms = 1e3 * work.prompt / float(row["prefill_tokens_per_s"])
    decode = Timed(
        name=f"{row['model']}, {row['runtime']}, {row['weights']}",
        family=re.split(r"[-\d]", model.replace("Ministral", "Mistral"))[0],
        group=groups[0],
        decoder=decoder,
        # The author of the rows that say only "M4 family" has an M4 Max.
        chip=name_chip(row["chip"].replace("family", "Max")),
        work=work,
        overrides=_read_settings(row),
        metric="token_ms",
        measured_ms=1e3 / float(row["decode_tokens_per_s"]),
        is_fitted=groups[0] in (ANE_DECODE, COREAI_DECODE) and not _is_odd(row),
    )
    yield decode
    if first_ms:
        yield replace(
            decode, group=groups[1], metric="ttft_ms", measured_ms=first_ms, is_fitted=False
        )


def _choose_groups(row: Record) -> tuple[str, str]:
    """Return the groups of a row's decode step and of its first token."""
    if row["unit"] == "GPU" and row["weights"].startswith("LUT"):
        return ANE_PACKAGE_ON_GPU, ANE_PACKAGE_ON_GPU
    if "cache passed as input and output" in row["note"]:
        return PASSED_CACHE, PASSED_CACHE
    if "CoreML-LLM" in row["runtime"]:
        return ANE_DECODE, OWN_PREFILL
    is_cold = "cold" in row["note"] and int(row["prompt_tokens"] or 0) <= _SHORT_PROMPT
    if row["unit"] == "ANE":
        return ANE_DECODE, COLD_START if is_cold else ANE_PREFILL
    if row["runtime"] == "Core AI":
        return COREAI_DECODE, COLD_START if is_cold else COREAI_PREFILL
    return COREML_DECODE, COREML_PREFILL


def _is_odd(row: Record) -> bool:
    """Return whether a row is of a superseded build, or is the source of `palette_ms`."""
    return "earlier, slower build" in row["note"] or "one table per channel" in row["weights"]


def _read_workload(row: Record) -> Workload:
    usual = _PADDED_PROMPT if "ANEMLL package" in row["runtime"] else _SHORT_PROMPT
    prompt, output = int(row["prompt_tokens"] or usual), int(row["output_tokens"] or _SHORT_OUTPUT)
    if not row["prompt_tokens"] and "long prompt" in row["note"]:
        prompt = int(row["cache_length"]) - output
    return Workload(1, prompt, min(output, int(row["cache_length"] or prompt + output) - prompt))


def _read_settings(row: Record) -> dict[str, Any]:
    """Return what a row says of its package. What it does not say is left to the defaults."""
    settings: dict[str, Any] = {"llm.device": row["unit"].lower()}
    if row["unit"] == "GPU" and row["runtime"] == "Core AI":
        settings["llm.gpu_runtime"] = "coreai"
    if row["cache_length"]:
        settings["llm.cache_length"] = int(row["cache_length"])
    if weights := _read_weights(row):
        settings["weights"] = weights
    return settings


def _read_weights(row: Record) -> str | None:
    text = row["weights"]
    if not (palette := re.match(r"LUT(\d)|(8)-bit", text)):
        return "fp16" if text == "fp16" else None
    dtype = f"palette{palette[1] or palette[2]}"
    if group := re.search(r"groups of (\d+)", text):
        return f"{dtype}_group{group[1]}"
    if "one table per channel" in text:
        return f"{dtype}_group1"
    # The note of that row says that the other rows of its source share a table among 8 channels.
    return f"{dtype}_group8" if "ANEMLL" in row["runtime"] else dtype


def _widen_windows(decoder: Decoder, window: int) -> Decoder:
    layers = (
        replace(each, mixer=replace(each.mixer, window=window))
        if isinstance(each.mixer, Attention) and each.mixer.window
        else each
        for each in decoder.layers
    )
    return replace(decoder, layers=tuple(layers))
